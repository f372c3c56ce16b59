"""String primitives: decoding, normalization, digests and lazily compiled patterns."""

import re
from collections.abc import Callable
from functools import cache
from json import detect_encoding
lazy import hashlib
lazy import unicodedata

BYTE_ORDER_MARK = "\ufeff"


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop the byte-order mark. `errors` is passed to `bytes.decode`."""
    return data.decode(detect_encoding(data), errors)


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with `?`, so that `text` can be encoded as UTF-8."""
    return text.encode("utf-8", "replace").decode()


def normalize_text(text: str) -> str:
    """Return `text` case-folded and NFC-normalized, with each run of whitespace collapsed to one space."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def split_words(text: str) -> list[str]:
    """Return the runs of letters and digits in `text`. Stored keys contain them, so they must not change."""
    return re.findall(r"[^\W_]+", text)


def compute_digest(content: str | bytes, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256. Stored ids contain them, so they must not change."""
    data = content.encode("utf-8", "replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:length]


def compile_lazily(pattern: str, flags: int = 0) -> Callable[[], re.Pattern[str]]:
    """Return a function that compiles `pattern` on its first call, which keeps the compilation out of import time."""
    return cache(lambda: re.compile(pattern, flags))


def build_word_set(words: str) -> frozenset[str]:
    """Return the set of the whitespace-separated `words`."""
    return frozenset(words.split())
