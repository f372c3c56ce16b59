import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawback.text.markdown import read_block, replace_block

START, END = "<!-- X:START -->", "<!-- X:END -->"
BLOCK = f"{START}\nnew\n{END}"


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("", f"{BLOCK}\n"),
        ("\ufeff", f"\ufeff{BLOCK}\n"),
        ("a\n", f"a\n\n{BLOCK}\n"),
        ("a\udcff", f"a\udcff\n\n{BLOCK}"),
        ("a\r\n", f"a\n\n{BLOCK}\n".replace("\n", "\r\n")),
        (f"\ufeff{START}\nold\n{END}  \nb", f"\ufeff{BLOCK}  \nb"),
        (f"a\n{START}old{END}\nb", f"a\n{BLOCK}\nb"),
        (f"{START}\nmine\n", f"{START}\nmine\n\n{BLOCK}\n"),
        (f"{END}\nmine\n{START}\n", f"{END}\nmine\n{START}\n\n{BLOCK}\n"),
        (f"{START}\nmine\n{START}\nold\n{END}\nmine\n{END}", f"{START}\nmine\n{BLOCK}\nmine\n{END}"),
        (f"```\n{START}\nmine\n{END}\n```\n", f"```\n{START}\nmine\n{END}\n```\n\n{BLOCK}\n"),
        (f"From `{START}` to `{END}`\n", f"From `{START}` to `{END}`\n\n{BLOCK}\n"),
        ("```\nopen\n", f"```\nopen\n```\n\n{BLOCK}\n"),
    ],
)
def test_replaces_or_appends_block(document, expected):
    assert replace_block(document, START, END, "new") == expected
    assert read_block(expected, START, END) == "new"


@pytest.mark.parametrize(
    "document", ["", "a", "a\n", "a\n\n", "\ufeffa\r\nb", "a\r\n", "a\r", "a\nb\r\n", f"{START}\na\n"]
)
def test_removing_block_restores_document(document):
    assert read_block(document, START, END) is None
    assert replace_block(replace_block(document, START, END, "x\ny"), START, END, None) == document


FRAGMENTS = [f"{START}\n", f"{END}\n", START, END, "mine", "\n", "\r\n", "\r", "```\n", "`", "    ", "\ufeff", "\udc80"]
documents = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


@settings(max_examples=400)
@given(documents, st.none() | documents.map(lambda text: text.replace("mine", "ours")))
def test_replacing_block_is_idempotent_and_preserves_user_text(document, body):
    result = replace_block(document, START, END, body)
    assert replace_block(result, START, END, body) == result
    block = read_block(document, START, END)
    assert result.count("mine") == document.count("mine") - (block or "").count("mine")
    if block is None:
        assert result.startswith(document)
