"""Markup: the markers of injected text, the escaping of untrusted text, and marked blocks in user-edited Markdown."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from clawback.text.formatting import truncate_line
from clawback.text.strings import BYTE_ORDER_MARK, compile_lazily

OPEN_TAG, CLOSE_TAG = "<clawback>", "</clawback>"
BLOCK_START, BLOCK_END = "<!-- ACE:SKILLBOOK:START -->", "<!-- ACE:SKILLBOOK:END -->"
PROMOTED_START, PROMOTED_END = "<!-- CLAWBACK:PROMOTED:START -->", "<!-- CLAWBACK:PROMOTED:END -->"
_TAG = compile_lazily(r"<(/?clawback)>", re.IGNORECASE)

_INVISIBLE_CHARACTERS = compile_lazily(
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\U000e0000-\U000e007f]"
)
_MARKER = compile_lazily(r"<!(?=--)|--(?=>)|<(?=/?clawback>)", re.IGNORECASE)
_BLOCK_MARKER = compile_lazily(r"<!(?=--[^>\n]{0,80}\b(?:start|begin|end)\b)|<(?=/?clawback>)", re.IGNORECASE)
_BACKTICKS = compile_lazily(r"`+")
_ESCAPE_OR_BACKTICKS = compile_lazily(r"\\.|`+")
_INLINE_SYNTAX = compile_lazily(r"\\[\\`|]|[`|]|\\$|<(?=[^\s\d=]|[\d=]\S{0,64}@)|(?<=--)>|(?<=\])[(\[]")
_ENTITIES = {"<": "&lt;", ">": "&gt;"}
_BLOCK_START = compile_lazily(r"(?=[#>]|[-+*](?: |$)|[-=_* ]+$|~~~|\[(?:[^\]\\]|\\.)*+\]:)|\d{1,9}(?=[.)](?: |$))")
LINE_ENDING = compile_lazily(r"\r\n|\r|\n")
_LINE = compile_lazily(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_FENCE = compile_lazily(r"[ \t]*+(?:[-*+] |\d{1,9}[.)] )?(`{3,}+(?!.*`)|~{3,}+)")


def mark_injected_text(text: str) -> str:
    """Wrap `text` for the agent's context, so that it is stripped before learning. Tags within it are escaped."""
    content = _TAG().sub(r"(\1)", text)
    return f"{OPEN_TAG}\n{content}\n{CLOSE_TAG}"


def escape_host_directives(text: str) -> str:
    """Escape the directives in a chat message that would make the host attach a file or reroute the message."""
    return re.sub(r"(?i)\bMEDIA(?=:)|\[(?=\[)", r"\g<0> ", text)


def strip_injected_text(text: str) -> str:
    """Remove injected hints, and Clawback's blocks of AGENTS.md where `text` quotes that file."""
    for start_marker, end_marker in ((OPEN_TAG, CLOSE_TAG), (BLOCK_START, BLOCK_END), (PROMOTED_START, PROMOTED_END)):
        if start_marker in text:
            text = _remove_delimited_text(text, start_marker, end_marker)
    return text


def _remove_delimited_text(text: str, start_delimiter: str, end_delimiter: str) -> str:
    prefix, *sections = text.split(start_delimiter)
    parts = [prefix]
    for section in sections:
        _, end_marker, suffix = section.partition(end_delimiter)
        parts.append(suffix if end_marker else start_delimiter + section)
    return "".join(parts).strip("\n")


def escape_inline(text: str) -> str:
    """Return `text` as one line without headings, lists, HTML, markers, links or images. Code spans are preserved."""
    line = join_lines(text).replace("```", "'''")
    parts: list[str] = []
    offset = 0
    for start, end in _find_code_spans(line):
        parts += _escape_syntax(line[offset:start]), _escape_markers(line[start:end])
        offset = end
    line = "".join([*parts, _escape_syntax(line[offset:])])
    block_start_match = _BLOCK_START().match(line)
    return f"{block_start_match[0]}\\{line[block_start_match.end() :]}" if block_start_match else line


def format_excerpt(text: str, max_length: int) -> str:
    """Truncate `text` to one line of `max_length` characters, then escape it, so that no escape sequence is split."""
    return escape_inline(truncate_line(text, max_length))


def escape_table_cell(text: str) -> str:
    """Apply `escape_inline` to `text`, and also escape `|` in code spans, where it would end the cell."""
    return re.sub(r"(?<!\\)\|", r"\\|", escape_inline(text))


def format_table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table, or '' if there are no `rows`."""
    cells = [[escape_table_cell(str(cell)) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *cells]) if cells else ""


def format_code_span(text: str) -> str:
    """Return `text` as a one-line code span, even if it contains backticks. Return '' if it is empty."""
    line = _escape_markers(join_lines(text))
    delimiter = "`" * (_get_max_backtick_count(line) + 1)
    padding = " " if line.startswith("`") or line.endswith("`") else ""
    return f"{delimiter}{padding}{line}{padding}{delimiter}" if line else ""


def format_code_block(text: str, language: str = "") -> str:
    """Return `text` in a fenced code block that it cannot close, with no final newline."""
    content = (
        _BLOCK_MARKER()
        .sub(r"\g<0> ", LINE_ENDING().sub("\n", _INVISIBLE_CHARACTERS().sub("", text)))
        .removesuffix("\n")
    )
    fence = "`" * max(3, _get_max_backtick_count(content) + 1)
    return f"{fence}{language}\n{content}\n{fence}"


def format_yaml_string(text: str) -> str:
    """Return `text` as a one-line YAML string. It is always quoted, so `no` and `1.0` remain strings."""
    return json.dumps(_escape_markers(join_lines(text)), ensure_ascii=False)


def detect_line_ending(text: str) -> str:
    """Return the line ending of the first line of `text`, or LF if there is none."""
    match = LINE_ENDING().search(text)
    return match[0] if match else "\n"


def join_lines(text: str) -> str:
    """Join the lines of `text` with spaces. Inner spaces are preserved, as they can be significant in a command."""
    lines = _INVISIBLE_CHARACTERS().sub("", text).replace("\t", " ").splitlines()
    return " ".join(filter(None, map(str.strip, lines)))


def _escape_markers(text: str) -> str:
    return _MARKER().sub(r"\g<0> ", text)


def _escape_syntax(text: str) -> str:
    return _INLINE_SYNTAX().sub(
        lambda match: match[0] if len(match[0]) == 2 else _ENTITIES.get(match[0], "\\" + match[0]), text
    )


def _get_max_backtick_count(text: str) -> int:
    return max(map(len, _BACKTICKS().findall(text)), default=0)


def _find_code_spans(line: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each code span, pairing runs of backticks as CommonMark does."""
    offsets_by_length: dict[int, list[int]] = {}
    for backtick_match in _BACKTICKS().finditer(line):
        offsets_by_length.setdefault(len(backtick_match[0]), []).append(backtick_match.start())
    offset = 0
    while offsets_by_length and (opener_match := _ESCAPE_OR_BACKTICKS().search(line, offset)):
        offset = opener_match.end()
        closing_offsets = offsets_by_length.get(len(opener_match[0]), []) if opener_match[0][0] == "`" else []
        if (index := bisect_left(closing_offsets, offset)) < len(closing_offsets):
            offset = closing_offsets[index] + len(opener_match[0])
            yield opener_match.start(), offset


def read_block(document: str, start_marker: str, end_marker: str) -> str | None:
    """Return the text between the markers, with LF line endings and none at either end, or None without a block."""
    block_span = _find_block(document, start_marker, end_marker)
    if block_span is None:
        return None
    content = document[block_span[0] + len(start_marker) : block_span[1] - len(end_marker)]
    return LINE_ENDING().sub("\n", content).strip("\n")


def replace_block(document: str, start_marker: str, end_marker: str, body: str | None) -> str:
    """Replace the marked block of `document` with `body`, or append it. If `body` is None, remove the block.

    The block is the first start marker whose next marker is an end marker. Other markers, and those quoted in code or
    in a sentence, are the user's text. Every byte outside the block is preserved.
    """
    newline = detect_line_ending(document)
    block_span = _find_block(document, start_marker, end_marker)
    if body is None:
        if block_span is None:
            return document
        stripped_document = _remove_block(document, *block_span, newline)
        if _find_block(stripped_document, start_marker, end_marker) is None:
            return stripped_document
        body = ""  # Unpaired markers would enclose user text, so an empty block is retained.
    for marker in (start_marker, end_marker):
        body = body.replace(marker, f"{marker[0]} {marker[1:]}")
    body = LINE_ENDING().sub("\n", body).strip("\n")
    lines = filter(None, [start_marker, body, _find_unclosed_fence(f"\n{body}"), end_marker])
    block_text = "\n".join(lines).replace("\n", newline)
    if block_span:
        return document[: block_span[0]] + block_text + document[block_span[1] :]
    if not document.removeprefix(BYTE_ORDER_MARK):
        return document + block_text + newline
    # An unclosed code fence is closed first, since markers inside one are ignored.
    fence = _find_unclosed_fence(document)
    closing_fence = fence and fence + newline
    if document.endswith(("\n", "\r")):
        return document + closing_fence + newline + block_text + newline
    return document + newline + closing_fence + newline + block_text


def _iter_lines(document: str) -> Iterator[tuple[int, str, str]]:
    """Yield each line's offset and text, and the code fence that is open after it, if any."""
    fence = ""
    for line_match in _LINE().finditer(document, int(document.startswith(BYTE_ORDER_MARK))):
        text = line_match[0].rstrip()
        if not fence:
            fence_match = _FENCE().match(text)
            fence = fence_match[1] if fence_match else ""
        elif text.lstrip().startswith(fence) and not text.lstrip().strip(fence[0]):
            fence = ""
        yield line_match.start(), text, fence


def _find_unclosed_fence(document: str) -> str:
    return [(0, "", ""), *_iter_lines(document)][-1][2]


def _find_block(document: str, start_marker: str, end_marker: str) -> tuple[int, int] | None:
    if start_marker not in document:
        return None
    start_offset = None
    for offset, line, fence in _iter_lines(document):
        text = line.lstrip(" ")
        indent = len(line) - len(text)
        if fence or indent > 3:
            continue
        if text == start_marker or (text.startswith(start_marker) and text.endswith(end_marker)):
            start_offset = offset + indent
            if text != start_marker:
                return start_offset, offset + len(line)
        elif start_offset is not None and text.startswith(end_marker):
            return start_offset, offset + indent + len(end_marker)
        elif text.startswith(start_marker):
            start_offset = None
    return None


def _remove_block(document: str, start_offset: int, end_offset: int, newline: str) -> str:
    """Remove the block's lines. At the end of `document`, also remove the blank line that appending added."""
    prefix, suffix = document[:start_offset], document[end_offset:]
    if not suffix:
        return prefix.removesuffix(newline * 2)
    if (
        suffix == newline
        and prefix.endswith((f"\n{newline}", f"\r{newline}"))
        and not (prefix.endswith("\r\n") and newline == "\n")
    ):
        return prefix.removesuffix(newline)
    line_ending = LINE_ENDING().match(suffix)
    return prefix + suffix[line_ending.end() if line_ending else 0 :]
