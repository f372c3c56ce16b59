"""The one interface through which programs read transcripts: the turns that are new to a program.

A program checks `Feed.is_idle`, takes its lock, iterates `iter_turns` (or `iter_readers` with `advance_cursor`), writes
its results, and only then calls `save_cursor`, so that a crash repeats work but loses none. The idle check imports
neither pydantic nor msgspec, so the modules that need them are imported lazily.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.idle import get_file_fingerprints, is_idle, load_cached_digest, mark_idle, save_cached_digest
from clawback.core.stdio import print_stderr, print_warning
from clawback.host.paths import (
    get_database_path,
    get_sessions_dir,
    get_store_metadata,
    has_history,
    is_agent_session,
    is_store_shared,
    require_state_dir,
)
from clawback.host.sessions import TranscriptSource, TurnMark
from clawback.host.settings import get_owner_addresses
from clawback.text.strings import compute_digest
lazy from clawback.host.assembly import TurnAssembler
lazy from clawback.host.cursor import CURSORS, Cursor, Position
lazy from clawback.host.database import TranscriptDatabase
lazy from clawback.host.events import decode_events, is_request
lazy from clawback.host.jsonl import (
    UnreadableArchiveError,
    add_session_keys,
    create_stdin_source,
    list_directory_sources,
    list_path_sources,
)
lazy from clawback.host.runtimes.registry import adapt_turn, decode_native_line
lazy from clawback.turns import Turn

RETAINED_TURN_COUNT = 200
MIN_TRUNCATION_BYTES = 2 * 2**20

RUNNING_TURN_TIMEOUT = timedelta(minutes=30)
CONTEXT_TURN_COUNT = 3

# A missing session can reappear, from a backup or through `include_deleted`.
_MISSING_SESSION_RETENTION_SECONDS = 90 * 86400


class NoTranscriptsError(ClawbackError):
    """The agent has no session store: it has had no conversation, or its id is wrong."""


class ReaderProgress(NamedTuple):
    """The fields that iterating a `SessionReader` changes, in a form that can be sent between processes."""

    marks: list[TurnMark]
    cwd: str
    last_end_time: float
    problems: Counter[str]
    is_finished: bool
    has_running_turn: bool
    read_error: str
    boundary_count: int


@dataclass
class SessionReader:
    """Iterates the new turns of one session, oldest first, after up to three context turns that have `seen` set.

    A running turn is withheld until it completes or RUNNING_TURN_TIMEOUT passes. A turn that has grown since it was
    yielded is yielded again, whole. Iteration updates only this object; `Feed.advance_cursor` stores the position.
    """

    source: TranscriptSource
    now: datetime
    owners: Collection[str] = ()
    previous_source: TranscriptSource | None = None
    marks: list[TurnMark] = field(default_factory=list)
    cwd: str = ""
    last_end_time: float = 0
    problems: Counter[str] = field(default_factory=Counter)
    is_finished: bool = False  # iterated to the end
    has_running_turn: bool = False  # the last turn was withheld
    read_error: str = ""
    boundary_count: int = 0  # session headers and resets that were read
    turn_offset: int = 0  # of the last turn that was read

    def __iter__(self) -> Iterator[Turn]:
        try:
            yield from self._iter_new_turns()
            self.is_finished = True
        except (OSError, UnreadableArchiveError) as error:
            self.read_error = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)

    def load_turns_before(self, first_turn: Turn) -> Iterator[Turn]:
        """Re-read the turns that precede `first_turn`, this reader's first turn, in its conversation."""
        if first_turn.seen and not self.source.is_pipe:
            turns = takewhile(lambda turn: turn.id != first_turn.id, SessionReader(self.source, self.now, self.owners))
            yield from (turn for turn in turns if turn.conversation == first_turn.conversation)

    def get_progress(self) -> ReaderProgress:
        return ReaderProgress(*(getattr(self, name) for name in ReaderProgress._fields))

    def restore_progress(self, progress: ReaderProgress) -> None:
        vars(self).update(progress._asdict())

    def _iter_new_turns(self) -> Iterator[Turn]:
        assembler, turns, is_resumed = self._open_source()
        yielded_sizes = {turn_id: size for _, turn_id, size, _ in self.marks}
        # Without a valid mark, only the end time distinguishes seen turns from new ones.
        seen_cutoff_time = 0 if is_resumed else self.last_end_time
        copied_ids = set() if is_resumed else self._read_copied_turn_ids()
        context_turns: deque[Turn] = deque(maxlen=CONTEXT_TURN_COUNT)
        latest_turns: deque[tuple[int, Turn]] = deque(maxlen=CONTEXT_TURN_COUNT)
        for offset, turn in turns:
            if assembler.is_running and not self.source.is_closed and self.now - turn.ended < RUNNING_TURN_TIMEOUT:
                self.has_running_turn = True
                break
            end_time, self.turn_offset = turn.ended.timestamp(), offset
            if turn.id in yielded_sizes:
                turn.seen = yielded_sizes[turn.id] == _get_turn_size(turn)
            else:
                is_earlier = end_time < seen_cutoff_time or (end_time == seen_cutoff_time and not turn.request)
                turn.seen = is_earlier or turn.id in copied_ids
            if turn.seen:
                context_turns.append(turn)
            else:
                yield from context_turns
                context_turns.clear()
                yield turn
            latest_turns.append((offset, turn))
            self.last_end_time = max(self.last_end_time, end_time)
        marks = [(offset, turn.id, _get_turn_size(turn), turn.conversation) for offset, turn in latest_turns]
        self.marks, self.cwd = marks or self.marks, assembler.cwd or self.cwd
        self.problems, self.boundary_count = assembler.problems, assembler.boundary_count

    def _open_source(self) -> tuple[TurnAssembler, Iterator[tuple[int, Turn]], bool]:
        """Return an assembler, its turns, and whether they resume at the oldest mark.

        A turn mismatch at that offset indicates a rewritten or migrated session, so reading restarts at offset 0.
        """
        if self.marks:
            offset, turn_id, _, conversation = self.marks[0]
            assembler = self._create_assembler(self.source, conversation, self.cwd)
            turns = assembler.assemble_turns(offset)
            first_entry = next(turns, None)
            if first_entry and (first_entry[0], first_entry[1].id, first_entry[1].conversation) == (
                offset,
                turn_id,
                conversation,
            ):
                return assembler, chain([first_entry], turns), True
        assembler = self._create_assembler(self.source)
        return assembler, assembler.assemble_turns(), False

    def _read_copied_turn_ids(self) -> set[str]:
        """Return the turn ids of `previous_source`. A rewind copies every event, with its id, into a new session."""
        if self.previous_source is None:
            return set()
        return {turn.id for _, turn in self._create_assembler(self.previous_source).assemble_turns()}

    def _create_assembler(self, source: TranscriptSource, conversation: str = "", cwd: str = "") -> TurnAssembler:
        return TurnAssembler(source, decode_native_line, adapt_turn, self.owners, conversation, cwd)


class ConversationLoader:
    """Re-reads single conversations of one session. The first call scans the session; later calls seek."""

    def __init__(self, reader: SessionReader) -> None:
        self.source = reader.source
        self._create_reader = partial(SessionReader, reader.source, reader.now, reader.owners)

    def load_turns(self, conversation: str) -> Iterator[Turn]:
        if not (span := self._spans.get(conversation)):
            return
        for turn in self._create_reader(marks=[span.first_mark], cwd=span.cwd):
            if turn.conversation == conversation:
                yield turn
                if (turn.id, turn.started) == span.last_turn_key:
                    return

    @cached_property
    def _spans(self) -> dict[str, _ConversationSpan]:
        spans: dict[str, _ConversationSpan] = {}
        for turn in (reader := self._create_reader()):
            # The size -1 matches no turn, so a reader that resumes at this mark yields the turn as new.
            first_mark = (reader.turn_offset, turn.id, -1, turn.conversation)
            span = spans.setdefault(turn.conversation, _ConversationSpan(first_mark, turn.cwd))
            span.last_turn_key = (turn.id, turn.started)
        return spans


@dataclass
class _ConversationSpan:
    first_mark: TurnMark
    cwd: str
    last_turn_key: tuple[str, datetime] | None = None


class Feed:
    """The transcripts in `files`, or else in the host's store.

    With a `cursor_name`, the store yields only what that program has not read. A change to the config or to one of
    `extra_inputs` also makes the feed non-idle, even during the run. `rewritten_inputs` are those that the run itself
    writes, so only a change after the run counts.
    """

    def __init__(
        self,
        ctx: Context,
        files: Sequence[str] = (),
        *,
        cursor_name: str | None = None,
        include_deleted: bool = False,
        from_start: bool = False,
        extra_inputs: Sequence[Path] = (),
        rewritten_inputs: Sequence[Path] = (),
    ) -> None:
        self.ctx, self._rewritten_inputs, self._from_start = ctx, rewritten_inputs, from_start
        self._input_fingerprints = get_file_fingerprints(ctx, extra_inputs)
        self._cursor_name = f"{cursor_name}.{ctx.agent}" if cursor_name and not files else None
        self._cursor_path = ctx.private_dir / "cursors" / f"{self._cursor_name}.json"
        self._files, self._include_deleted = files, include_deleted
        # This is read before the store is listed, so that a concurrent write invalidates the cached fingerprint.
        self._store_metadata = "" if files or include_deleted else get_store_metadata(ctx.state_dir, ctx.agent)
        self._cached_fingerprint = load_cached_digest(ctx, f"cursors/store.{ctx.agent}", self._store_metadata)
        if not self._cached_fingerprint:
            _ = self.sources  # A missing or unreadable store is reported by the constructor.
        self.problems: Counter[str] = Counter()
        self.read_errors: list[str] = []
        self._location = ", ".join(files) or ctx.state_dir / "agents" / ctx.agent

    @cached_property
    def sources(self) -> list[TranscriptSource]:
        return _list_argument_sources(self._files) if self._files else list(self._store_sources.values())

    @property
    def fingerprint(self) -> str:
        """A digest that changes whenever one of the transcripts changes.

        It is cached until a store file changes, because listing a year of sessions takes tens of milliseconds.
        """
        if "sources" not in vars(self):
            return self._cached_fingerprint
        return compute_digest("\n".join(f"{source.session} {source.fingerprint}" for source in self.sources), 32)

    def is_idle(self) -> bool:
        """Return whether all inputs are unchanged since the last complete read. No lock is acquired."""
        if not self._cursor_name or self._from_start:
            return False
        return is_idle(self.ctx, self.fingerprint, name=f"cursors/{self._cursor_name}")

    def iter_readers(
        self, *, newest_first: bool = False, since: float = 0, skip_earlier: bool = False
    ) -> Iterator[SessionReader]:
        """Yield a reader for each unread session that was modified at or after the Unix time `since`.

        Without a cursor, a long session can omit turns long before `since`. `skip_earlier` enables that with a cursor
        too, and advances the cursor past the sessions that were last modified before `since`.
        """
        # A first run has no cursor file, so it starts reading without importing pydantic.
        has_cursor = self._cursor_name and ("_cursor" in vars(self) or self._cursor_path.exists())
        positions = self._cursor.sessions if has_cursor else {}
        since = self.ctx.convert_to_file_time(since)
        unread_sources = [
            source
            for source in self.sources
            if source.session not in positions or positions[source.session].stamp != source.fingerprint
        ]
        changed_sources = [
            source for source in unread_sources if source.modified_time >= since or not source.modified_time
        ]
        if skip_earlier:
            for source in unread_sources:
                if 0 < source.modified_time < since:
                    self.advance_cursor(SessionReader(source, self.ctx.now, is_finished=True))
        owners: list[str] = []
        if changed_sources and self._store_sources:
            add_session_keys(get_sessions_dir(self.ctx.state_dir, self.ctx.agent), changed_sources)
            owners = get_owner_addresses(self.ctx.state_dir)
        if self._store_sources or newest_first:
            changed_sources.sort(key=lambda source: (source.modified_time, source.session), reverse=newest_first)
        for source in changed_sources:
            position = positions.get(source.session)
            if since and (skip_earlier or not self._cursor_name) and not (position and position.marks):
                source = _truncate_source(source, since)
            reader = SessionReader(source, self.ctx.now, owners, self._store_sources.get(source.previous_session))
            if position:
                reader.marks, reader.cwd, reader.last_end_time = position.marks, position.cwd, position.reached
            yield reader

    def iter_turns(self, *, since: float = 0, skip_earlier: bool = False) -> Iterator[Turn]:
        """Yield all new turns, without context turns. The cursor advances at the end of each session."""
        for reader in self.iter_readers(since=since, skip_earlier=skip_earlier):
            yield from (turn for turn in reader if not turn.seen)
            self.advance_cursor(reader)

    def advance_cursor(self, reader: SessionReader) -> None:
        """Collect the errors of `reader`, and advance the in-memory cursor if it was iterated to its end."""
        self.problems.update(reader.problems)
        if reader.read_error:
            self.read_errors.append(reader.read_error)
        if reader.is_finished and self._cursor_name:
            fingerprint = "" if reader.has_running_turn else reader.source.fingerprint
            position = Position(stamp=fingerprint, cwd=reader.cwd, marks=reader.marks, reached=reader.last_end_time)
            self._cursor.sessions[reader.source.session] = position

    def save_cursor(self) -> None:
        """Write the cursor, and record the feed as idle if every source was read completely."""
        if not self._cursor_name:
            return
        cursor = self._cursor
        retention_cutoff = self.ctx.now.timestamp() - _MISSING_SESSION_RETENTION_SECONDS
        cursor.sessions = {
            session: position
            for session, position in cursor.sessions.items()
            if session in self._store_sources or position.reached > retention_cutoff
        }
        is_fully_read = all(
            (position := cursor.sessions.get(source.session)) and position.stamp == source.fingerprint
            for source in self.sources
        )
        CURSORS.bind_name(self._cursor_name).write_state(self.ctx, cursor)
        if self.sources:
            save_cached_digest(self.ctx, f"cursors/store.{self.ctx.agent}", self._store_metadata, self.fingerprint)
        if is_fully_read:  # otherwise the idle record is already stale
            fingerprints = get_file_fingerprints(self.ctx, [self._cursor_path, *self._rewritten_inputs])
            fingerprints |= self._input_fingerprints
            mark_idle(self.ctx, None, fingerprints, self.fingerprint, name=f"cursors/{self._cursor_name}")

    def report_problems(self) -> None:
        """Print the read errors and the counts of invalid lines to stderr."""
        if not self._cached_fingerprint and not self.sources:
            print_stderr(f"There are no transcripts in {self._location}.")
        for read_error in self.read_errors:
            print_warning(f"Failed to read a transcript; the next run retries it. {read_error}")
        if self.problems:
            summary = "; ".join(f"{problem}: {count:,}" for problem, count in sorted(self.problems.items()))
            print_warning(f"In the transcripts: {summary}.")

    @cached_property
    def _store_sources(self) -> dict[str, TranscriptSource]:
        return {} if self._files else list_host_sources(self.ctx, include_deleted=self._include_deleted)

    @cached_property
    def _cursor(self) -> Cursor:
        cursor = CURSORS.bind_name(self._cursor_name or "").read_state(self.ctx)
        if self._from_start:
            cursor.sessions.clear()
        return cursor


def list_host_sources(ctx: Context, *, include_deleted: bool = False) -> dict[str, TranscriptSource]:
    """Return the agent's sources by session id. The database takes precedence over a JSONL copy."""
    require_state_dir(ctx.state_dir)
    sessions_directory, database_path = (
        get_sessions_dir(ctx.state_dir, ctx.agent),
        get_database_path(ctx.state_dir, ctx.agent),
    )
    if not has_history(ctx):
        other_agents = ", ".join(
            sorted(path.name for path in ctx.state_dir.glob("agents/*/") if path.name != ctx.agent)
        )
        error_hint = f"--agent can be {other_agents}" if other_agents else "Check the install, or start a conversation"
        raise NoTranscriptsError(
            f"No transcripts of agent {ctx.agent!r}: neither {database_path} nor {sessions_directory} exists. "
            f"{error_hint}."
        )
    sources = list_directory_sources(sessions_directory, include_deleted=include_deleted)
    if database_path.exists():
        sources += TranscriptDatabase(database_path, sessions_directory / "cold").list_sources(
            include_deleted=include_deleted
        )
    indexes: dict[object, Any] = {}
    for source in sources:
        source.ctx, source.indexes = ctx, indexes
    if is_store_shared(ctx.state_dir):
        sources = [source for source in sources if is_agent_session(ctx.state_dir, ctx.agent, source.key)]
    sources_by_session = {source.session: source for source in sources}
    return {session: source for session, source in sources_by_session.items() if source.is_recorded}


def _list_argument_sources(paths: Sequence[str]) -> list[TranscriptSource]:
    """Return the sources in `paths`, where `-` is stdin. A missing path is a warning, unless all are missing."""
    missing_paths = [path for path in paths if path != "-" and not Path(path).exists()]
    if len(missing_paths) == len(paths):
        raise ClawbackError(f"No such transcript: {', '.join(missing_paths)}. Check the path.")
    for path in missing_paths:
        print_warning(f"No such transcript: {path}. Continuing with the other paths.")
    existing_paths = (path for path in dict.fromkeys(paths) if path not in missing_paths)
    return [
        source
        for path in existing_paths
        for source in ([create_stdin_source()] if path == "-" else list_path_sources(Path(path)))
    ]


def _truncate_source(source: TranscriptSource, cutoff_time: float) -> TranscriptSource:
    """Omit the turns more than RETAINED_TURN_COUNT before `cutoff_time`. The host's main session can span years."""
    if source.search_lines is None or source.size < MIN_TRUNCATION_BYTES:
        return source
    requests = filter(is_request, decode_events(source.search_lines('"user"', None), Counter()))
    earlier_offsets = (
        event.offset for event in requests if event.timestamp and event.timestamp.timestamp() < cutoff_time
    )
    start_offset = next(islice(earlier_offsets, RETAINED_TURN_COUNT - 1, None), 0)
    if not start_offset:
        return source
    # The header provides the working directory, and the last reset provides the conversation id.
    resets = (
        line
        for line in source.search_lines('"reset"', start_offset)
        for event in decode_events([line], Counter())
        if event.type == "reset"
    )
    header_lines = [*islice(source.read_lines(0), 1), *islice(resets, 1)]
    return replace(
        source,
        read_lines=lambda offset: (
            source.read_lines(offset) if offset else chain(header_lines, source.read_lines(start_offset))
        ),
        is_truncated=True,
    )


def _get_turn_size(turn: Turn) -> int:
    """Return the step count of `turn` plus the number of its calls that have a result."""
    return len(turn.steps) + sum(call.has_result for call in turn.calls)
