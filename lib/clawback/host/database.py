"""Transcripts in the host's SQLite database. It is opened read-only, and only its session tables are read.

A newer schema is accepted if it has the required columns.
"""

import io
import sqlite3
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from clawback.core.errors import ClawbackError
from clawback.host.jsonl import decompress_event, read_archive_lines
from clawback.host.sessions import ChatRoute, TranscriptSource, parse_session_key
lazy from clawback.host.events import (
    MAX_EVENT_BYTES,
    OVERSIZED_LINE,
    Event,
    Line,
    ProblemCounts,
    decode_events,
    is_request,
)

_ACTIVE_TABLE = "session_transcript_active_events"
_COLD_TABLE = "session_transcript_cold_archives"
_ARCHIVE_TABLE = "session_transcript_archives"
_REWRITE_TABLE = "transcript_rewrite_watermarks"
_INDEX_TABLE = "session_transcript_index_state"
_IDENTITY_TABLE = "transcript_event_identities"
_ROUTE_TABLE = "conversations"
_REQUIRED_COLUMNS = {
    "transcript_events": {"session_id", "seq", "event_json", "event_zstd"},
    "session_windows": {"session_id", "session_key"},
    _ACTIVE_TABLE: {"session_id", "event_seq"},
}
_REQUIRED_COLUMNS_IF_PRESENT = {
    _REWRITE_TABLE: {"session_id", "generation"},
    _INDEX_TABLE: {"session_id", "needs_rebuild"},
    _COLD_TABLE: {"session_id", "archive_name", "archive_blob"},
    _ARCHIVE_TABLE: {"session_id", "session_key", "reason", "encoding", "archive_blob", "archive_name", "created_at"},
}
_OPTIONAL_COLUMNS = {
    _IDENTITY_TABLE: {"session_id", "seq", "created_at"},
    _ROUTE_TABLE: {"conversation_id", "kind", "channel", "peer_id"},
}
_GROUP_TYPES = ("group", "channel")
_SPAWN_WINDOW_MS = 600_000  # the maximum time between a spawn's result and the subagent's first request
_WINDOW_COLUMNS = (
    *("transcript_updated_at", "chat_type", "channel", "previous_session_id"),
    *("spawned_by", "hook_external_content_source"),
)
_EVENT_BYTES_SQL = "CAST(event_json AS BLOB)"
_FIRST_TRANSCRIPT_SCHEMA_VERSION = 4
_KNOWN_SCHEMA_VERSION = 23
_AVERAGE_EVENT_BYTES = 1500


class TranscriptDatabase:
    def __init__(self, path: Path, cold_directory: Path) -> None:
        self.path, self.cold_directory = path, cold_directory
        self._live_sources: dict[str, TranscriptSource] = {}

    def list_sources(self, *, include_deleted: bool) -> list[TranscriptSource]:
        """Return a source for each session with events. The database of a JSONL installation has none."""
        with self._translate_errors():
            has_transcript_tables = self._columns["transcript_events"] or self._columns["session_windows"]
            if not has_transcript_tables and self._get_schema_version() < _FIRST_TRANSCRIPT_SCHEMA_VERSION:
                return []
            self._check_schema()
            self._live_sources = {source.session: source for source in self._iter_live_sources()}
            sources = [*self._iter_archived_sources(include_deleted), *self._live_sources.values()]
            # The sources can be read in a child process, which must not inherit a connection.
            self._connection.close()
            del self._connection
            return sources

    def _iter_live_sources(self) -> Iterator[TranscriptSource]:
        window_columns = ", ".join(
            f"w.{name}" if name in self._columns["session_windows"] else "NULL" for name in _WINDOW_COLUMNS
        )
        query = f"""
            SELECT w.session_id, w.session_key, {window_columns},
                (SELECT max(seq) FROM transcript_events WHERE session_id = w.session_id),
                (SELECT max(event_seq) FROM {_ACTIVE_TABLE} WHERE session_id = w.session_id),
                {self._build_subquery(_REWRITE_TABLE, "generation")},
                {self._build_subquery(_INDEX_TABLE, "needs_rebuild")},
                {self._build_subquery(_COLD_TABLE, "archive_name")}
            FROM session_windows w ORDER BY w.session_id"""
        for row in self._connection.execute(query).fetchall():
            session, key, updated_ms, chat_type, channel, previous_session, parent_key, external_source, *row_state = (
                row
            )
            last_seq, last_active_seq, generation, needs_rebuild, cold_archive = row_state
            if last_seq is None and not cold_archive:
                continue
            # The host indexes the active branch in a separate table, which can be missing or stale.
            has_active_branch = last_active_seq is not None and not needs_rebuild
            yield TranscriptSource(
                session=session,
                fingerprint=f"{generation}:{last_seq}:{last_active_seq}:{needs_rebuild}",
                read_lines=partial(self._read_cold_archive, session, cold_archive)
                if last_seq is None
                else partial(self._read_rows, session, has_active_branch),
                search_lines=partial(self._search_rows, session) if has_active_branch else None,
                modified_time=(updated_ms or 0) / 1000,
                size=(last_seq or 0) * _AVERAGE_EVENT_BYTES,
                key=key,
                is_group=chat_type in _GROUP_TYPES,
                routes=self._routes,
                spawned_by=parent_key or "",
                find_parent=partial(self._find_parent, key),
                channel=channel or "",
                is_external=bool(external_source),
                previous_session=previous_session or "",
                is_closed=last_seq is None,
            )

    def _iter_archived_sources(self, include_deleted: bool) -> Iterator[TranscriptSource]:
        if not self._columns[_ARCHIVE_TABLE]:
            return
        query = f"""SELECT session_id, session_key, archive_name, created_at, reason FROM {_ARCHIVE_TABLE}
            ORDER BY created_at, rowid"""
        for session, key, name, created_ms, reason in self._connection.execute(query).fetchall():
            # The host deletes each subagent session within an hour, so that deletion is not owner-initiated.
            if include_deleted or reason != "deleted" or parse_session_key(key).speaker == "subagent":
                yield TranscriptSource(
                    session=session,
                    fingerprint=name,
                    read_lines=partial(self._read_archive, name),
                    modified_time=created_ms / 1000,
                    key=key,
                    routes=self._routes,
                    find_parent=partial(self._find_parent, key),
                    is_closed=True,
                )

    @cached_property
    def _routes(self) -> dict[str, ChatRoute]:
        if not self._has_optional_table(_ROUTE_TABLE):
            return {}
        rows = self._connection.execute(f"SELECT conversation_id, kind, channel, peer_id FROM {_ROUTE_TABLE}")
        return {
            conversation_ref: ChatRoute(kind in _GROUP_TYPES, channel, peer)
            for conversation_ref, kind, channel, peer in rows
        }

    def _find_parent(self, child_key: str, start_time: float) -> tuple[TranscriptSource, Event] | None:
        """Return the session and request that spawned `child_key`. The spawn result persists after child deletion."""
        with self._translate_errors():
            event_times, started_ms = self._event_times, start_time * 1000
            start_index = bisect_left(event_times, (started_ms - _SPAWN_WINDOW_MS,))
            end_index = bisect_left(event_times, (started_ms + _SPAWN_WINDOW_MS,))
            for _, session, seq in sorted(event_times[start_index:end_index], key=lambda row: abs(row[0] - started_ms)):
                parent_source = self._live_sources.get(session)
                if parent_source is None or parent_source.key == child_key:
                    continue
                lines = self._read_rows_reversed(session, seq)
                _, line = next(lines, (0, b""))
                if child_key.encode() in line and b"childSessionKey" in line and b"sessions_spawn" in line:
                    request = next(filter(is_request, decode_events(lines, ProblemCounts())), None)
                    return (parent_source, request) if request else None
        return None

    @cached_property
    def _event_times(self) -> list[tuple[int, str, int]]:
        if not self._has_optional_table(_IDENTITY_TABLE):
            return []
        return sorted(self._connection.execute(f"SELECT created_at, session_id, seq FROM {_IDENTITY_TABLE}"))

    def _read_rows_reversed(self, session: str, last_seq: int) -> Iterator[Line]:
        query = f"""SELECT seq, {_EVENT_BYTES_SQL}, event_zstd FROM transcript_events
            WHERE session_id = ? AND seq <= ? ORDER BY seq DESC"""
        for seq, event_json, event_zstd in self._connection.execute(query, [session, last_seq]):
            yield seq, (event_json if event_zstd is None else decompress_event(event_zstd)) or b""

    def _has_optional_table(self, table: str) -> bool:
        return _OPTIONAL_COLUMNS[table] <= self._columns[table]

    def _read_rows(self, session: str, is_active_only: bool, offset: int) -> Iterator[Line]:
        size_sql = (
            "octet_length(event_json)" if sqlite3.sqlite_version_info >= (3, 43) else f"length({_EVENT_BYTES_SQL})"
        )
        active_seqs = f"SELECT event_seq FROM {_ACTIVE_TABLE} WHERE session_id = :id AND event_seq >= :seq"
        active_filter = f"AND (seq = 0 OR +seq IN ({active_seqs}))" if is_active_only else ""
        query = f"""
            SELECT seq, iif({size_sql} > {MAX_EVENT_BYTES}, :oversized, {_EVENT_BYTES_SQL}), event_zstd
            FROM transcript_events WHERE session_id = :id AND seq >= :seq {active_filter} ORDER BY seq"""
        query_parameters = {"id": session, "seq": offset, "oversized": OVERSIZED_LINE}
        with self._translate_errors():
            for seq, event_json, event_zstd in self._connection.execute(query, query_parameters):
                if event_zstd is not None:
                    event_json = decompress_event(event_zstd)
                yield seq, event_json or b"corrupt row"  # counted as an unreadable line

    def _search_rows(self, session: str, text: str, before_seq: int | None) -> Iterator[Line]:
        """Yield the active rows that contain `text`, newest first. Compressed rows, which are long, are skipped."""
        query = f"""
            SELECT seq, {_EVENT_BYTES_SQL} FROM transcript_events
            WHERE session_id = :id AND seq < :before AND instr(event_json, :text)
                AND EXISTS (SELECT 1 FROM {_ACTIVE_TABLE} WHERE session_id = :id AND event_seq = seq)
            ORDER BY seq DESC"""
        query_parameters = {"id": session, "text": text, "before": before_seq or sys.maxsize}
        with self._translate_errors():
            yield from self._connection.execute(query, query_parameters)

    def _read_cold_archive(self, session: str, archive_name: str, _offset: int) -> Iterator[Line]:
        (blob,) = self._fetch_archive_row(f"SELECT archive_blob FROM {_COLD_TABLE} WHERE session_id = ?", session)
        path = self.cold_directory / archive_name

        def open_compressed() -> IO[bytes]:
            return io.BytesIO(blob) if blob else path.open("rb")

        return read_archive_lines(open_compressed, str(path))

    def _read_archive(self, archive_name: str, _offset: int) -> Iterator[Line]:
        query = f"SELECT archive_blob, encoding FROM {_ARCHIVE_TABLE} WHERE archive_name = ?"
        blob, encoding = self._fetch_archive_row(query, archive_name)
        if encoding == "zstd":
            return read_archive_lines(lambda: io.BytesIO(blob), f"The archive {archive_name} in {self.path}")
        return enumerate(io.BytesIO(blob))

    def _fetch_archive_row(self, query: str, key: str) -> Any:
        with self._translate_errors():
            if row := self._connection.execute(query, [key]).fetchone():
                return row
        raise FileNotFoundError(2, "The host moved this archive after it was listed", key)

    def _build_subquery(self, table: str, column: str) -> str:
        return f"(SELECT {column} FROM {table} WHERE session_id = w.session_id)" if self._columns[table] else "NULL"

    def _check_schema(self) -> None:
        required_columns = _REQUIRED_COLUMNS | {
            table: column_names for table, column_names in _REQUIRED_COLUMNS_IF_PRESENT.items() if self._columns[table]
        }
        missing_columns = [
            f"{table}.{name}"
            for table, column_names in required_columns.items()
            for name in sorted(column_names - self._columns[table])
        ]
        if missing_columns:
            schema_version = self._get_schema_version()
            upgrade_hint = (
                "Upgrade Clawback."
                if schema_version >= _KNOWN_SCHEMA_VERSION
                else "Upgrade OpenClaw to 2026.9.6 or later."
            )
            raise ClawbackError(
                f"{self.path} has an unknown schema (version {schema_version}): "
                f"it lacks {', '.join(missing_columns)}. {upgrade_hint}"
            )

    def _get_schema_version(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    @cached_property
    def _columns(self) -> dict[str, set[str]]:
        query = "SELECT name FROM pragma_table_info(?)"
        return {
            table: {name for (name,) in self._connection.execute(query, [table])}
            for table in _REQUIRED_COLUMNS | _REQUIRED_COLUMNS_IF_PRESENT | _OPTIONAL_COLUMNS
        }

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        # `Path.as_uri` imports urllib.request, which takes 25 ms.
        escaped_path = str(self.path).replace("%", "%25").replace("?", "%3F").replace("#", "%23")
        # Never `immutable`: recent rows are in the write-ahead log.
        return sqlite3.connect(f"file://{escaped_path}?mode=ro", uri=True, timeout=10)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise ClawbackError(
                f"Cannot read {self.path}: {error}. Check that it is OpenClaw's database and that this user can "
                "access its directory, and run `openclaw doctor`."
            ) from error
