"""Results go to stdout, as JSON Lines or as text for a terminal. Summaries, warnings and traces go to stderr."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import IO, Any

lazy import msgspec

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.text.strings import compile_lazily

# These are removed from all text output, so that transcript text cannot send escape sequences to the terminal.
_CONTROL_CHARACTERS = compile_lazily(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_bounded_stream(stream: IO[bytes], name: str, max_megabytes: int) -> bytes:
    """Return all of `stream`. Raise ClawbackError as soon as it exceeds `max_megabytes`."""
    data = stream.read(max_megabytes * 2**20 + 1)
    if len(data) > max_megabytes * 2**20:
        raise ClawbackError(f"{name} exceeds the limit of {max_megabytes} MB, and was not processed. Split the input.")
    return data


def is_json_output(ctx: Context) -> bool:
    return ctx.json or not sys.stdout.isatty()


def emit_result(ctx: Context, record: Mapping[str, Any], text: str | Callable[[], str]) -> None:
    """Print `record` as JSON if stdout is not a TTY or `ctx.json` is set; otherwise print `text`."""
    if is_json_output(ctx):
        emit_json(record)
    else:
        print_stdout(text if isinstance(text, str) else text())


def emit_json(record: Mapping[str, Any]) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")


def print_stdout(text: str) -> None:
    print(_CONTROL_CHARACTERS().sub("", text))


def print_stderr(message: str) -> None:
    print(_CONTROL_CHARACTERS().sub("", message), file=sys.stderr)


def print_warning(message: str) -> None:
    print_stderr(f"Warning: {message}")


def print_trace(ctx: Context, message: str) -> None:
    """Print `message` if CLAWBACK_DEBUG is 1, or lists `ctx.program`."""
    traced_programs = os.environ.get("CLAWBACK_DEBUG", "").replace(",", " ").split()
    if "1" in traced_programs or ctx.program in traced_programs:
        print_stderr(f"[{ctx.program}] {message}")
