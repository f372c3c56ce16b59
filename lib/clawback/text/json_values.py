"""Parse JSON5, and address the values of nested objects by key path."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

lazy import json5_document
lazy from json5_document import Document, ErrorKind, JSON5DecodeError, Token, TokenKind

from clawback.text.strings import decode_text, normalize_text

Tree = dict[str, Any]
KeyPath = tuple[str, ...]


def parse_json5(data: bytes, *, if_empty: Any = None, unique_keys: bool = False, comment_key: str = "") -> Any:
    """Return the value of `data`. Raise ValueError, with the line number, if it is not JSON5.

    if_empty: if not None, the result for `data` that has only whitespace and comments.
    unique_keys: reject keys of one object that are equal ignoring case. Otherwise the last duplicate is used.
    comment_key: store the comments of a top-level array in its objects, as a list under this key.
    """
    try:
        text = decode_text(data, "strict")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"not saved as UTF-8, near line {line_number}") from error
    try:
        # Most input is plain JSON, for which the standard parser is two orders of magnitude faster.
        return json.loads(text, object_pairs_hook=_build_unique_object if unique_keys else None)
    except ValueError, RecursionError:
        pass
    try:
        if if_empty is not None and not any(_iter_syntax_tokens(text)):
            return if_empty
        document = json5_document.parse(source=text)
    except JSON5DecodeError as error:
        if error.reason is not ErrorKind.DUPLICATE_KEY:
            unexpected_text = repr(text[error.pos]) if error.pos < len(text) else "the end of the text"
            raise ValueError(f"not valid JSON5: {error.msg} near line {error.lineno}, at {unexpected_text}") from error
        if unique_keys:
            _reject_duplicate_keys(text)
        return _parse_with_duplicate_keys(text)
    if unique_keys:
        _reject_duplicate_keys(text)
    if comment_key and isinstance(document.value, list):
        _attach_comments(document, comment_key)
    return document.value


def _build_unique_object(pairs: list[tuple[str, Any]]) -> Tree:
    if len({normalize_text(key) for key, _ in pairs}) < len(pairs):
        raise ValueError("duplicate key")  # The JSON5 parser then reports its line.
    return dict(pairs)


def _iter_syntax_tokens(text: str) -> Iterator[Token]:
    ignored_kinds = (TokenKind.COMMENT, TokenKind.WHITESPACE)
    return (token for token in json5_document.tokenize(source=text) if token.kind not in ignored_kinds)


def _parse_with_duplicate_keys(text: str) -> Any:
    """Parse `text` by converting its tokens to JSON, because the JSON5 library rejects duplicate keys."""
    tokens = list(_iter_syntax_tokens(text))
    parts = [
        json.dumps(token.value) if token.kind in (TokenKind.STRING, TokenKind.NUMBER) or next_token.text == ":"
        else token.text
        for token, next_token in pairwise([*tokens, tokens[-1]])
        if not (token.text == "," and next_token.text in ("]", "}"))
    ]  # fmt: skip
    try:
        return json.loads(" ".join(parts))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError("not valid JSON5: syntax error after a duplicate key") from error


def _reject_duplicate_keys(text: str) -> None:
    """Raise ValueError if an object in `text` has two keys that are equal ignoring case."""
    key_offsets: list[dict[str, int]] = []  # one dict for each open object
    for token, next_token in pairwise(_iter_syntax_tokens(text)):
        if token.text == "{":
            key_offsets.append({})
        if next_token.text == "}":
            key_offsets.pop()
        elif next_token.text == ":":
            first_offset = key_offsets[-1].setdefault(normalize_text(str(token.value)), token.start)
            if first_offset != token.start:
                first_line, line_number = (
                    text.count("\n", 0, key_offset) + 1 for key_offset in (first_offset, token.start)
                )
                raise ValueError(
                    f"ambiguous: duplicate key {token.value!r} on line {line_number}, first set on line {first_line}"
                )


def _attach_comments(document: Document, comment_key: str) -> None:
    """Add each comment to the object that contains it or ends on its line, or else to the next or the last object."""
    nodes = [node for node in document.root.children if isinstance(node.value, dict) and node.value]
    for comment in document.comments if nodes else ():
        if not (content := (comment.text[2:] if comment.text.startswith("//") else comment.text[2:-2]).strip()):
            continue
        index = bisect_left(nodes, comment.end, key=lambda node: node.end)
        if index == len(nodes) or (
            index
            and comment.start < nodes[index].start
            and document.source.find("\n", nodes[index - 1].end, comment.start) < 0
        ):
            index -= 1
        entry: Any = nodes[index].value
        if not isinstance(comments := entry.setdefault(comment_key, []), list):
            entry[comment_key] = comments = [comments]
        comments.append(content)


def flatten_tree(tree: Tree, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten_tree(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def build_tree(leaves: Iterable[tuple[Sequence[str], Any]]) -> Tree:
    """Return the nested object that has `leaves`. This is the inverse of `flatten_tree`."""
    tree: Tree = {}
    for (*parent_keys, key), value in leaves:
        subtree = tree
        for parent_key in parent_keys:
            subtree = subtree.setdefault(parent_key, {})
        subtree[key] = value
    return tree


def get_nested_value(tree: Any, key_path: Iterable[str]) -> Any:
    """Return the value at `key_path`, or None if a key is missing or its parent is not an object."""
    for key in key_path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
