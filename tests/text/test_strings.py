import pytest

from clawback.text.strings import compute_digest, decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_decodes_unicode_encoding(encoding):
    assert decode_text("Hello, Zoë\r\n".encode(encoding)) == "Hello, Zoë\r\n"


def test_replaces_invalid_bytes():
    assert decode_text(b"caf\xe9 au lait") == "caf\ufffd au lait"


def test_digest_is_stable():
    assert compute_digest("abc") == compute_digest(b"abc") == "ba7816bf8f01cfea"
