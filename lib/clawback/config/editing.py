"""Set keys in `clawback.json`, and preserve all other bytes, including comments."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import json5_document

from clawback.config.loading import parse_config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_bytes, read_text, write_file_atomically
from clawback.text.json_values import KeyPath, Tree, build_tree, flatten_tree, parse_json5
from clawback.text.markdown import detect_line_ending
from clawback.text.strings import BYTE_ORDER_MARK


def read_explicit_settings(ctx: Context) -> dict[KeyPath, Any]:
    """Return the values set in `ctx.config_path` by key path, without defaults."""
    return dict(flatten_tree(parse_json5(read_bytes(ctx.config_path), if_empty={})))


def save_settings(ctx: Context, settings: Mapping[KeyPath, Any]) -> None:
    """Apply `settings` to `ctx.config_path`. Raise ConfigError without writing if the result is invalid."""
    with hold_lock(ctx, ctx.config_path):
        text = apply_settings(read_text(ctx.config_path), build_tree(settings.items()))
        data = text.encode("utf-8", "surrogateescape")
        parse_config(data, ctx.config_path)
        write_file_atomically(ctx.config_path, data)


def apply_settings(text: str, settings: Tree) -> str:
    """Return the JSON5 object `text` with each leaf of `settings` replaced or added."""
    if not text.removeprefix(BYTE_ORDER_MARK).strip():
        return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    newline = detect_line_ending(text)
    try:
        if parse_json5(text.encode("utf-8", "replace"), if_empty=()) == ():  # The file has only comments.
            text += f"{newline}{{}}{newline}"
        root = json5_document.parse(source=text).root
    except ValueError as error:
        raise ClawbackError(f"Cannot edit the config ({error}). Add this by hand: {json.dumps(settings)}") from error
    for start, end, replacement in sorted(_iter_edits(root, settings, "\n  "), reverse=True):
        text = text[:start] + replacement.replace("\n", newline) + text[end:]
    return text


def _iter_edits(node: json5_document.Node, settings: Tree, indent: str) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, replacement). New keys are prepended to their object, so their trailing comma is valid."""
    members = {key.value: child for key, child in zip(node.keys, node.children, strict=True)}
    new_members = []
    for key, value in settings.items():
        value_json = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", indent)
        if (member := members.get(key)) is None:
            new_members.append(f"{indent}{json.dumps(key)}: {value_json}")
        elif isinstance(member.value, dict) and isinstance(value, dict):
            yield from _iter_edits(member, value, indent + "  ")
        else:
            yield member.start, member.end, value_json
    if new_members:
        yield node.start + 1, node.start + 1, ",".join(new_members) + ("," if members else indent[:-2])
