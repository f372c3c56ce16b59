"""Read the lines of a transcript and decode them into events. An invalid line is skipped and counted."""

import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, Any
lazy import tempfile

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace
lazy from dateutil.parser import parse as parse_date

from clawback.text.dates import convert_to_utc
from clawback.text.strings import BYTE_ORDER_MARK
from clawback.turns import NESTING_LIMIT, NO_DETAILS, Call, ResultDetails

Line = tuple[int, bytes]  # the offset (a byte position or a row's `seq`) and the content
ProblemCounts = Counter[str]
# Returns the events in a line of a runtime's own transcript format, or None for a line in any other format.
type LineDecoder = Callable[[bytes], list[Event] | None]


MAX_EVENT_BYTES = 64 * 2**20
OVERSIZED_LINE = b"\0oversized"  # replaces a line that exceeds MAX_EVENT_BYTES

_ABSENT = Raw()
_EVENT_START = re.compile(r'{"type": ?"(?:message|session|reset)"')
_KNOWN_TYPES = {
    *("session", "message", "reset", "leaf", "compaction", "custom", "custom_message", "label", "session_info"),
    *("model_change", "thinking_level_change", "branch_summary", "turn"),
}
_decode_details = msgspec.json.Decoder(ResultDetails, float_hook=float).decode

READ_BUFFER_BYTES = 2**18

NESTED_CALL_TYPE = "openclaw.nested-tool.v1"


class Block(Struct, gc=False):
    type: str = ""
    text: Raw = _ABSENT
    thinking: Raw = _ABSENT
    id: str = ""
    name: str = ""
    arguments: Raw = Raw(b"{}")


class Sender(Struct, rename="camel", gc=False):
    sender_is_owner: bool | None = None
    sender_id: str | int | None = None
    sender_name: str | None = None
    transport: Raw = _ABSENT
    mirror_origin: str | None = None  # the runtime from whose own transcript the host copied the message


class Message(Struct, rename="camel", gc=False):
    role: str = ""
    content: list[Block] | str | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    details: Raw = _ABSENT
    stop_reason: str | None = None
    error_message: str | None = None
    provider: str | None = None
    model: str | None = None
    custom_type: str | None = None
    provenance: dict[str, Any] | None = None
    sender: Sender | None = field(default=None, name="__openclaw")
    batch_id: str | None = field(default=None, name="clawback:batch")  # shared by the parts of one model response


class Event(Struct, rename="camel", gc=False):
    type: str
    id: str | None = None
    timestamp: datetime | None = None
    message: Message | None = None
    custom_type: str | None = None
    content: Raw = _ABSENT
    target_id: str | None = None
    cwd: str | None = None
    parent_session: str | None = None
    offset: int = field(default=0, name="clawback:offset")
    line: bytes = field(default=b"", name="clawback:line")  # set only for a turn that `read-sessions` printed


class ColdRow(Struct):
    seq: int = 0
    event_seq: int = 0
    event_json: str = ""


class ColdLine(Struct):
    """A line of a cold storage archive."""

    kind: str = ""
    row: ColdRow = field(default_factory=ColdRow)


class _SessionOrigin(Struct):
    provider: str | None = None


class SessionIndexEntry(Struct, rename="camel"):
    """A value in `sessions.json`."""

    session_id: str | None = None
    chat_type: str | None = None
    origin: _SessionOrigin | None = None


class _NestedResult(Struct):
    content: list[Block] | str | None = None
    details: Raw = _ABSENT


class _NestedCall(Struct, rename="camel"):
    tool_name: str
    tool_call_id: str = ""
    parent_tool_call_id: str = ""
    input: Raw = Raw(b"{}")
    result: _NestedResult | None = None
    is_error: bool | None = None


# Lax mode also accepts a numeric timestamp.
_decode_event = msgspec.json.Decoder(Event, strict=False).decode


def decode_events(
    lines: Iterable[Line], problems: ProblemCounts, decode_native_line: LineDecoder | None = None
) -> Iterator[Event]:
    """Yield the events in `lines`, and count errors in `problems`. `decode_native_line` gets unknown event types."""
    for offset, line in lines:
        try:
            if not line.isascii():
                line.decode()  # msgspec does not validate the UTF-8 of skipped fields
            event: Event | None = _decode_event(line)
        except ValueError, RecursionError:
            if b"}\r{" in line:  # CR line endings mixed with LF
                yield from decode_events(((offset, part) for part in line.splitlines()), problems, decode_native_line)
                continue
            event, line = _recover_event(line, problems)
        if event is None:
            continue
        if (timestamp := event.timestamp) is not None and timestamp.tzinfo is not UTC:
            event.timestamp = convert_to_utc(timestamp) if 1 < timestamp.year < 9999 else None
        if event.type != "message":
            if event.type not in _KNOWN_TYPES:
                if decode_native_line and (native_events := decode_native_line(line)) is not None:
                    yield from (replace(native_event, offset=offset) for native_event in native_events)
                    continue
                problems["events of an unknown type"] += 1
            elif event.type == "turn":
                event.line = line
        event.offset = offset
        yield event


def is_request(event: Event) -> bool:
    return event.type == "message" and event.message is not None and event.message.role == "user"


def decode_details(raw_details: Raw) -> ResultDetails:
    """Decode a result's `details`. Tools can store any JSON value there; only an object has known fields."""
    return _decode_details(raw_details) if raw_details and memoryview(raw_details)[0] == ord("{") else NO_DETAILS


def _recover_event(line: bytes, problems: ProblemCounts) -> tuple[Event | None, bytes]:
    """Decode a `line` with an invalid prefix, characters or field types. Return (event, normalized line)."""
    if line == OVERSIZED_LINE:
        problems[f"events skipped for exceeding {MAX_EVENT_BYTES // 2**20} MB"] += 1
    elif line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) and b"\0" in line[:4]:
        problems["UTF-16 files skipped (convert them to UTF-8)"] += 1
    elif line.strip():
        text = line.decode("utf-8", "replace")
        # After a crash, the host can append the next event to a partially written line.
        for start_offset in sorted({text.find("{"), *(match.start() for match in _EVENT_START.finditer(text))} - {-1})[
            :3
        ]:
            try:
                value = json.loads(text[start_offset:], strict=False, parse_constant=lambda _: None)
                # JavaScript can truncate a string inside a surrogate pair.
                line = json.dumps(_normalize_event(value), ensure_ascii=False).encode("utf-8", "replace")
                event = _decode_event(line)
            except ValueError, OverflowError:
                continue
            except RecursionError:
                problems[f"events skipped for exceeding {NESTING_LIMIT}"] += 1
                return None, line
            if not (start_offset == 1 and text[0] == BYTE_ORDER_MARK):  # a byte-order mark is not counted as an error
                problems["lines with invalid UTF-8, a stray prefix or unusual fields recovered"] += 1
            return event, line
        problems["unreadable lines"] += 1
    return None, line


def _normalize_event(event: Any) -> Any:
    if not isinstance(event, dict):
        return event
    if isinstance(timestamp := event.get("timestamp"), int | float):
        event["timestamp"] = timestamp / 1000  # host timestamps are in milliseconds
    elif isinstance(timestamp, str):
        event["timestamp"] = parse_date(timestamp).isoformat() if timestamp else None
    if isinstance(event.get("id"), int):
        event["id"] = str(event["id"])
    message = event.get("message")
    if isinstance(message, dict) and isinstance(content := message.get("content"), list | dict):
        blocks = content if isinstance(content, list) else [content]
        message["content"] = [
            {key: value for key, value in block.items() if value is not None}
            if isinstance(block, dict)
            else {"type": "text", "text": block}
            for block in blocks
        ]
    return event


def get_content_blocks(content: Any) -> list[Block]:
    if type(content) is list:
        return content
    return [Block("text", Raw(msgspec.json.encode(content)))] if content else []


def get_content_texts(content: list[Block] | str | None) -> list[Raw]:
    if type(content) is list and len(content) == 1:  # fast path for the common case
        return [text] if (text := content[0].text) else []
    return [block.text for block in get_content_blocks(content) if block.text]


def read_stream_lines(stream: IO[bytes], offset: int = 0) -> Iterator[Line]:
    """Yield the lines of `stream`, which is positioned at `offset`. An oversized line is never held in memory."""
    readline = stream.readline
    while line := readline(READ_BUFFER_BYTES):
        if line[-1] == 10:
            yield offset, line
            offset += len(line)
        else:  # a long line, an unterminated last line, or lines that end in CR
            for first_fragment in (fragments := _iter_line_fragments(stream, line)):
                line, size = _join_line_fragments(first_fragment, fragments)
                yield offset, line
                offset += size


def _iter_line_fragments(stream: IO[bytes], data: bytes) -> Iterator[bytes]:
    """Yield `data` and the rest of `stream` up to the next LF, in fragments that do not span a line ending."""
    while data:
        yield from data.splitlines(keepends=True)
        data = b"" if data.endswith(b"\n") else stream.readline(READ_BUFFER_BYTES)


def _join_line_fragments(fragment: bytes, fragments: Iterator[bytes]) -> tuple[bytes, int]:
    if fragment.endswith((b"\n", b"\r")):
        return fragment, len(fragment)
    # The length is known only at the end of the line, so the content is spooled to an anonymous file.
    with tempfile.SpooledTemporaryFile(max_size=16 * READ_BUFFER_BYTES) as spool_file:
        byte_count = spool_file.write(fragment)
        while not fragment.endswith((b"\n", b"\r")) and (fragment := next(fragments, b"")):
            byte_count += len(fragment)
            if byte_count <= MAX_EVENT_BYTES:
                spool_file.write(fragment)
        spool_file.seek(0)
        return (spool_file.read() if byte_count <= MAX_EVENT_BYTES else OVERSIZED_LINE), byte_count


def decode_nested_call(message: Message, event_id: str, timestamp: datetime, batch: int) -> tuple[Call, str]:
    """Return the nested call and the id of its outer call. Raise ValueError if `message.details` is invalid."""
    record = msgspec.json.decode(message.details, type=_NestedCall)
    result = record.result or _NestedResult()
    call = Call(
        record.tool_call_id or event_id,
        record.tool_name,
        timestamp,
        record.input,
        get_content_texts(result.content),
        batch=batch,
    )
    call.is_error, call.details = bool(record.is_error), decode_details(result.details)
    return call, record.parent_tool_call_id
