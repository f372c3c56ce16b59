"""Append-only logs with locked appends of whole lines and rotation: JSON Lines, the event log, and plain text."""

import mmap
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from clawback.core.context import PRIVATE_DIRECTORY_NAME, Context
from clawback.core.files import hold_lock, read_bytes, write_file_atomically
from clawback.core.records import LEADING_FORMAT_FIELD, Document, NewerFormatError, Record, Time, get_format_version
from clawback.core.stdio import print_warning
from clawback.text.formatting import format_count
lazy from clawback.text.redaction import redact_data

ROTATE_BYTES = 5 * 2**20
_ARCHIVE_TIME_FORMAT = "%Y-%m-%d-%H-%M-%S"
_RETAINED_TEXT_LINE_COUNT = 500


@dataclass(frozen=True)
class LogFile[M: BaseModel]:
    """A JSON Lines log of `model` records. Declare it at module level, where the schema generator finds it.

    Above ROTATE_BYTES it is renamed to `<name>-archive-<time>.jsonl`. The newest `max_archives` archives are kept,
    or all with None. In `.clawback/` each line starts with its format version; a `Document` model can increment it.
    """

    relative_path: str
    model: type[M]
    max_archives: int | None = 2

    @cached_property
    def format(self) -> int | None:
        """The format version, or None for a log outside `.clawback/`, whose schema other tools depend on."""
        is_private = Path(self.relative_path).parent.name == PRIVATE_DIRECTORY_NAME
        return get_format_version(self.model) if is_private else None

    def bind_path(self, path: str | Path) -> Self:
        """Return a copy of this declaration for a configured `path`."""
        return replace(self, relative_path=str(path))

    def get_path(self, ctx: Context) -> Path:
        return ctx.resolve_path(self.relative_path)

    def list_archives(self, ctx: Context) -> list[Path]:
        """Return the archives, oldest first."""
        path = self.get_path(ctx)
        return sorted(path.parent.glob(f"{path.stem}-archive-*{path.suffix}"))

    def list_files(self, ctx: Context, *, archived: bool = True) -> list[Path]:
        """Return the files of this log that exist, oldest first."""
        paths = [*(self.list_archives(ctx) if archived else []), self.get_path(ctx)]
        return [path for path in paths if path.exists()]

    def append_records(self, ctx: Context, *records: M, sync: bool = True) -> None:
        """Append `records` in one write. `sync=False` skips the fsync."""
        if ctx.dry_run or not records:
            return
        path = self.get_path(ctx)
        data = b"".join(map(self._encode_record, records))
        with hold_lock(ctx, path):
            self.check_format_version(ctx)
            if _needs_rotation(path):
                self._rotate_file(ctx, path)
            append_lines(path, data, sync=sync)

    def read_records(self, ctx: Context, *, archived: bool = False) -> Iterator[M]:
        """Yield the records, oldest first. Invalid lines are skipped with a warning."""
        for path in self.list_files(ctx, archived=archived):
            invalid_count = 0
            with path.open("rb") as lines:
                for line in lines:
                    try:
                        yield self._decode_record(path, line)
                    except ValidationError:
                        # A last line without a newline is still being written.
                        invalid_count += line.endswith(b"\n") and not line.isspace()
            if invalid_count:
                print_warning(f"Skipped {format_count(invalid_count, 'damaged line')} in {path}.")

    def delete_records(self, ctx: Context, predicate: Callable[[M], bool]) -> None:
        """Delete the records that match `predicate`, from the archives too. All other lines are preserved verbatim."""

        def is_retained(path: Path, line: bytes) -> bool:
            try:
                return not predicate(self._decode_record(path, line))
            except ValidationError:
                return True  # `read_records` reports the line.

        with hold_lock(ctx, self.get_path(ctx)):
            for path in [] if ctx.dry_run else self.list_files(ctx):
                lines = path.read_bytes().splitlines(keepends=True)
                write_file_atomically(path, b"".join(line for line in lines if is_retained(path, line)))

    def rewrite_records(self, ctx: Context, transform: Callable[[M], M]) -> None:
        """Replace each record with `transform(record)`, in the archives too. Invalid lines are dropped."""

        def rewrite_line(path: Path, line: bytes) -> bytes:
            try:
                record = self._decode_record(path, line)
            except ValidationError:
                return b""
            if isinstance(record, Document) and (match := LEADING_FORMAT_FIELD.match(line)):
                record.format = int(match[1])  # a pending migration selects lines by their format
            return self._encode_record(transform(record))

        with hold_lock(ctx, self.get_path(ctx)):
            for path in [] if ctx.dry_run else self.list_files(ctx):
                lines = path.read_bytes().splitlines()
                write_file_atomically(path, b"".join(rewrite_line(path, line) for line in lines))

    def check_format_version(self, ctx: Context) -> None:
        """Raise NewerFormatError if the last line has a newer format. Format versions in a log never decrease."""
        path = self.get_path(ctx)
        if self.format and path.exists() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                line_start = data.rfind(b"\n", 0, len(data) - 1) + 1
                strip_format_field(path, data[line_start : line_start + 100], self.format)

    def _decode_record(self, path: Path, line: bytes) -> M:
        return self.model.model_validate_json(strip_format_field(path, line, self.format) if self.format else line)

    def _encode_record(self, record: M) -> bytes:
        line = record.model_dump_json(by_alias=True).encode() + b"\n"
        if isinstance(record, Document) or not self.format:
            return line
        return b'{"format":%d,%b' % (self.format, line[1:])

    def _rotate_file(self, ctx: Context, path: Path) -> None:
        # Archives are ordered by name, so the new name must sort last even after a clock rollback.
        matches = [re.findall(r"\d{4}(?:-\d\d){5}", archive.name) for archive in self.list_archives(ctx)]
        archive_times = [datetime.strptime(f"{match[-1]}Z", f"{_ARCHIVE_TIME_FORMAT}%z") for match in matches if match]
        timestamp = max([ctx.now, *(archive_time + timedelta(seconds=1) for archive_time in archive_times)])
        path.rename(path.with_name(f"{path.stem}-archive-{timestamp:{_ARCHIVE_TIME_FORMAT}}{path.suffix}"))
        if self.max_archives is not None:
            for archive in self.list_archives(ctx)[: -self.max_archives]:
                archive.unlink()
                print_warning(f"Removed {archive}: only the newest {self.max_archives} archives of this log are kept.")


def strip_format_field(path: Path, line: bytes, max_version: int) -> bytes:
    """Return `line` without the leading `format` field, which could collide with a user's field of that name.

    Raise NewerFormatError if its value exceeds `max_version`.
    """
    if not (match := LEADING_FORMAT_FIELD.match(line)):
        return line
    if int(match[1]) > max_version:
        raise NewerFormatError(path, int(match[1]), max_version)
    return b"{" + line[match.end() :]


def append_lines(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Append all of `data` or none of it, starting on a new line. The caller holds the lock on `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    initial_size = os.fstat(descriptor).st_size
    try:
        if initial_size and os.pread(descriptor, 1, initial_size - 1) != b"\n":
            data = b"\n" + data
        while data:
            data = data[os.write(descriptor, data) :]
        if sync:
            os.fsync(descriptor)
    except OSError as error:
        os.ftruncate(descriptor, initial_size)
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def _needs_rotation(path: Path) -> bool:
    return path.exists() and path.stat().st_size > ROTATE_BYTES


class Event(Record):
    """An entry of an event log, for `status`, `doctor` and the report. Each `type` adds its own fields."""

    model_config = ConfigDict(extra="allow")

    ts: Time
    plugin: str
    type: str

    def get_field(self, name: str, default: Any = None) -> Any:
        return (self.model_extra or {}).get(name, default)


EVENTS = LogFile(".clawback/events.jsonl", Event)


def create_event(ctx: Context, plugin: str, event_type: str, /, **fields: Any) -> Event:
    return Event.model_validate({**redact_data(fields), "ts": ctx.now, "plugin": plugin, "type": event_type})


def record_event(ctx: Context, event_type: str, /, **fields: Any) -> None:
    EVENTS.append_records(ctx, create_event(ctx, ctx.program, event_type, **fields), sync=False)


def append_text(ctx: Context, path: Path, data: bytes) -> None:
    """Append to a text log. Above ROTATE_BYTES it is first copied to `<name>.old` and truncated to its last lines."""
    if ctx.dry_run:
        return
    with hold_lock(ctx, path):
        if _needs_rotation(path):
            write_file_atomically(_get_rotated_path(path), content := path.read_bytes())
            # The size is halved even if lines are long. Otherwise the next append would overwrite the `.old` file.
            lines = content[-ROTATE_BYTES // 2 :].splitlines(keepends=True)[1:]
            write_file_atomically(path, b"".join(lines[-_RETAINED_TEXT_LINE_COUNT:]))
        append_lines(path, data)


def append_text_once(ctx: Context, path: Path, key: str, section: str) -> bool:
    """Append `section` to a Markdown log, unless it has a section with `key`. Return whether it was appended."""
    key_comment = f"<!-- {key} -->\n".encode()
    with hold_lock(ctx, path):
        if key_comment in read_bytes(path):
            return False
        append_text(ctx, path, f"{section.rstrip()}\n".encode("utf-8", "replace") + key_comment + b"\n")
    return True


def list_text_log_files(path: Path) -> list[Path]:
    """Return the existing files among `path` and its rotated `.old` file."""
    return [log_path for log_path in (path, _get_rotated_path(path)) if log_path.exists()]


def _get_rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.old")
