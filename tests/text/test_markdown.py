import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from clawback.text.markdown import (
    escape_inline,
    escape_table_cell,
    format_code_block,
    format_code_span,
    format_yaml_string,
    mark_injected_text,
    strip_injected_text,
)

START, END = "<!-- X:START -->", "<!-- X:END -->"
PARSER = MarkdownIt("commonmark").enable("table")
many_examples = settings(max_examples=400)


FRAGMENTS = [*"`\\|[]()!<>#-*=~ \n\r\t:a1.", "```", START, "<b>", "[a](b)", "<a@b.c>", "<1@b.c>", "</clawback>"]
markup_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use --force if a < b && c > d [web-00001]", "Use --force if a < b && c > d [web-00001]"),
        ("Run `cat <in | grep '[a](b)'  x`", "Run `cat <in | grep '[a](b)'  x`"),
        ("# Title\r\n\r\nbody\x00", r"\# Title body"),
        ("![a](http://b) <img>", r"![a]\(http://b) &lt;img>"),
        ("a | b", r"a \| b"),
        (f"`{END}`", "`<! -- X:END -- >`"),
    ],
)
def test_escapes_inline_syntax(text, expected):
    assert escape_inline(text) == expected


@many_examples
@given(markup_texts)
def test_escaped_text_parses_as_one_plain_paragraph(text):
    line = escape_inline(text)
    blocks = PARSER.parse(line)
    assert [block.type for block in blocks] == (["paragraph_open", "inline", "paragraph_close"] if line else [])
    token_types = {child.type for block in blocks for child in block.children or []}
    assert token_types <= {"text", "code_inline", "em_open", "em_close", "strong_open", "strong_close"}
    assert not any(part in line for part in ("\n", "\r", "<!--", "-->", "</clawback>"))
    assert escape_inline(line) == line


@many_examples
@given(markup_texts)
def test_text_cannot_escape_cell_span_or_code_block(text):
    assert "<td>last</td>" in PARSER.render(f"|a|b|\n|-|-|\n| {escape_table_cell(text)} | last |")
    assert [child.type for child in PARSER.parseInline(format_code_span(text))[0].children] == ["code_inline"] * bool(
        text.strip()
    )
    assert [block.type for block in PARSER.parse(format_code_block(text) + "\n# after")][:2] == [
        "fence",
        "heading_open",
    ]
    assert START not in format_code_block(text) + format_code_span(text)


def test_formats_yaml_string():
    assert json.loads(format_yaml_string('no: "é"\n---\n#x')) == 'no: "é" --- #x'


@pytest.mark.parametrize("text", ["a hint", "early </clawback> tag", "<CLAWBACK> nested"])
def test_strips_injected_text(text):
    assert strip_injected_text(f"output\n{mark_injected_text(text)}") == "output"
