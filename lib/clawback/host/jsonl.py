"""Transcripts in JSONL: session files, zstd archives, cold storage, and files passed on the command line."""

import fcntl
import io
import os
import re
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import IO
lazy from compression import zstd

lazy import msgspec

from clawback.core.errors import ClawbackError
from clawback.core.stdio import print_warning
from clawback.host.sessions import TranscriptSource
lazy from clawback.host.events import (
    MAX_EVENT_BYTES,
    OVERSIZED_LINE,
    READ_BUFFER_BYTES,
    ColdLine,
    ColdRow,
    Line,
    SessionIndexEntry,
    read_stream_lines,
)

type ArchiveOpener = Callable[[], IO[bytes]]


MAX_ARCHIVE_LINES = 1_000_000
MAX_ARCHIVE_BYTES = 2**30

PART_BYTES = 4 * 2**20
_PIPE_BYTES = 2**20  # the default maximum on Linux
_HEADER_BYTES = 8192
_USER_ROLE = re.compile(rb'"role": ?"user"')
_SESSION_HEADER = re.compile(rb'\n{"type": ?"session",[^\n]{0,40}"id": ?"[^"]')


class UnreadableArchiveError(ClawbackError):
    """An archive is corrupt, or exceeds a limit when decompressed."""


class _LimitExceededError(Exception):
    """The message names the exceeded limit."""


def list_directory_sources(directory: Path, *, include_deleted: bool) -> list[TranscriptSource]:
    """Return a source for each `<id>.jsonl` and `.reset.*` file in `directory`.

    A `.deleted.*` file is included if `include_deleted` is set, or if it belongs to a subagent.
    """
    sources: dict[str, TranscriptSource] = {}
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name) if directory.is_dir() else ():
        session, is_jsonl, suffix = entry.name.partition(".jsonl")
        is_deleted = suffix.startswith(".deleted.")
        if not is_jsonl or (suffix and not is_deleted and not suffix.startswith(".reset.")) or _is_sidecar(session):
            continue
        try:
            if is_deleted and not include_deleted and not _is_subagent_file(entry.path):
                continue
            stat = entry.stat()
        except FileNotFoundError:
            continue  # renamed or deleted since the directory was listed
        # A session that was reset several times under one id has several files.
        source_name = session + suffix if session in sources else session
        fingerprint = f"{stat.st_size}:{stat.st_mtime_ns}{suffix[:2]}"
        sources[source_name] = TranscriptSource(
            session=source_name,
            fingerprint=fingerprint,
            read_lines=partial(_read_file_lines, entry.path),
            modified_time=stat.st_mtime,
            size=stat.st_size,
            is_closed=bool(suffix),
            is_seekable=not suffix.endswith(".zst"),
        )
    return list(sources.values())


def _is_sidecar(name: str) -> bool:
    """Return whether `name` is a trajectory or checkpoint file, which duplicates a transcript."""
    return ".trajectory" in name or ".checkpoint." in name


def _is_subagent_file(path: str) -> bool:
    """Return whether the first request in `path` is a subagent's task. The key of a zstd archive is in the database."""
    if path.endswith(".zst"):
        return False
    with open(path, "rb") as file:
        lines = file.read(_HEADER_BYTES).splitlines()
    return b"[Subagent Context]" in next(filter(_USER_ROLE.search, lines), b"")


def add_session_keys(directory: Path, sources: list[TranscriptSource]) -> None:
    """Set the key, chat type and channel of `sources` from `sessions.json`. Parsing that file can be slow."""
    index_path = directory / "sessions.json"
    if not index_path.exists():
        return
    try:
        entries = msgspec.json.decode(index_path.read_bytes(), type=dict[str, SessionIndexEntry])
    except ValueError as error:
        print_warning(f"{index_path} is invalid ({error}). Speakers are inferred from the transcripts.")
        return
    entries_by_session = {entry.session_id: (key, entry) for key, entry in entries.items()}
    for source in sources:
        if not source.key and (index_entry := entries_by_session.get(source.session.partition("-topic-")[0])):
            source.key, entry = index_entry
            source.is_group = entry.chat_type in ("group", "channel")
            source.channel = (entry.origin and entry.origin.provider) or ""


def list_path_sources(path: Path) -> list[TranscriptSource]:
    """Return the sources in the file `path`, or in all transcripts below the directory `path`."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*.jsonl*") if file.is_file() and ".deleted." not in file.name)
        return [source for file in files if not _is_sidecar(file.name) for source in list_path_sources(file)]
    if _is_sidecar(path.name):
        print_warning(f"Skipped {path}: it is a trajectory or checkpoint, not a transcript.")
        return []
    session = re.split(r"\.jsonl", path.name)[0]
    stat = path.stat()
    file_source = TranscriptSource(
        session=session,
        fingerprint="",
        read_lines=partial(_read_file_lines, str(path)),
        modified_time=stat.st_mtime,
        size=stat.st_size,
        is_closed=True,
        is_user_supplied=True,
        is_pipe=not path.is_file(),
        is_seekable=path.is_file() and path.suffix != ".zst",
    )
    split_offsets = _find_session_offsets(path, stat.st_size) if file_source.is_seekable else []
    if not split_offsets:
        return [file_source]
    return [
        replace(file_source, read_lines=partial(_read_part_lines, str(path), start, end), size=end - start)
        for start, end in pairwise([0, *split_offsets, stat.st_size])
    ]


def create_stdin_source() -> TranscriptSource:
    return TranscriptSource(
        session="stdin",
        fingerprint="",
        read_lines=lambda _: _read_uncompressed_lines(0),
        is_closed=True,
        is_user_supplied=True,
        is_pipe=True,
    )


def _find_session_offsets(path: Path, file_size: int) -> list[int]:
    """Return offsets of session headers at which a large multi-session file can be split for parallel reading."""
    split_offsets = []
    for search_offset in range(PART_BYTES, file_size, PART_BYTES):
        with path.open("rb") as file:
            file.seek(search_offset)
            if header_match := _SESSION_HEADER.search(file.read(PART_BYTES // 8)):
                split_offsets.append(search_offset + header_match.start() + 1)
    return split_offsets


def _read_part_lines(path: str, start_offset: int, end_offset: int, offset: int) -> Iterator[Line]:
    return takewhile(lambda line: line[0] < end_offset, _read_file_lines(path, max(start_offset, offset)))


def _read_file_lines(path: str, offset: int) -> Iterator[Line]:
    if path.endswith(".zst"):
        return read_archive_lines(lambda: open(path, "rb"), path)
    return _read_uncompressed_lines(path, offset)


def _read_uncompressed_lines(path_or_descriptor: str | int, offset: int = 0) -> Iterator[Line]:
    is_path = isinstance(path_or_descriptor, str)
    with open(path_or_descriptor, "rb", buffering=READ_BUFFER_BYTES, closefd=is_path) as file:
        if offset:
            file.seek(offset)
        elif not file.seekable():
            # A larger pipe buffer reduces context switches. F_SETPIPE_SZ exists only on Linux.
            with suppress(AttributeError, OSError):
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        yield from read_stream_lines(file, offset)


def read_archive_lines(open_compressed: ArchiveOpener, name: str) -> Iterator[Line]:
    """Yield the events of a zstd archive. Cold storage wraps each event, and lists the active branch at the end."""
    with _open_archive(open_compressed, name) as stream:
        if not stream.peek(16).startswith(b'{"kind"'):
            yield from _read_nonblank_lines(stream)
            return
        active_seqs = {line.row.event_seq for line in _read_cold_lines(stream) if line.kind == "active"}
    with _open_archive(open_compressed, name) as stream:
        for line in _read_cold_lines(stream):
            if line.kind == "event" and (line.row.seq in active_seqs or line.row.seq == 0 or not active_seqs):
                yield line.row.seq, line.row.event_json.encode()


def _read_nonblank_lines(stream: IO[bytes]) -> Iterator[Line]:
    return (line for line in read_stream_lines(stream) if not line[1].isspace())


def _read_cold_lines(stream: IO[bytes]) -> Iterator[ColdLine]:
    for _, line in _read_nonblank_lines(stream):
        try:
            yield msgspec.json.decode(line, type=ColdLine)
        except ValueError:
            yield ColdLine("event", ColdRow(event_json=line.decode("utf-8", "replace")))  # counted as unreadable


@contextmanager
def _open_archive(open_compressed: ArchiveOpener, archive_name: str) -> Iterator[io.BufferedReader[_BoundedReader]]:
    try:
        with open_compressed() as compressed_file:
            yield io.BufferedReader(_BoundedReader(zstd.ZstdFile(compressed_file)), READ_BUFFER_BYTES)
    except _LimitExceededError as error:
        error_hint = "To read it, decompress it with `zstd -d` and pass the file as an argument."
        raise UnreadableArchiveError(
            f"{archive_name} exceeds the limit of {error} when decompressed. {error_hint}"
        ) from error
    except (zstd.ZstdError, EOFError) as error:
        raise UnreadableArchiveError(f"{archive_name} is corrupt ({error}). Restore it from a backup.") from error


class _BoundedReader(io.RawIOBase):
    """Raises _LimitExceededError once `stream` exceeds MAX_ARCHIVE_BYTES or MAX_ARCHIVE_LINES."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._byte_count = self._line_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        chunk = self._stream.read1(len(view))
        self._byte_count += len(chunk)
        self._line_count += chunk.count(b"\n") + chunk.count(b"\r") - chunk.count(b"\r\n")
        if self._byte_count > MAX_ARCHIVE_BYTES:
            raise _LimitExceededError(f"{MAX_ARCHIVE_BYTES // 2**20:,} MB")
        if self._line_count > MAX_ARCHIVE_LINES:
            raise _LimitExceededError(f"{MAX_ARCHIVE_LINES:,} lines")
        view[: len(chunk)] = chunk
        return len(chunk)


def decompress_event(frame: bytes) -> bytes | None:
    """Return the event in one zstd `frame`: OVERSIZED_LINE if it is too large, None if the frame is corrupt."""
    decompressor = zstd.ZstdDecompressor()
    try:
        if (zstd.get_frame_info(frame).decompressed_size or 0) > MAX_EVENT_BYTES:
            return OVERSIZED_LINE
        event = decompressor.decompress(frame, MAX_EVENT_BYTES + 1)
    except zstd.ZstdError:
        return None
    if len(event) > MAX_EVENT_BYTES:
        return OVERSIZED_LINE
    return event if decompressor.eof else None
