"""Select the turns that the model has to read, render them as chunks, and pack those into calls. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import compress

from clawback.conversation.log import Chunk, LogLine, render_previous_turn, render_turn, render_untruncated_turn
from clawback.conversation.results import ReadingProgress
from clawback.evidence.authorship import split_message_by_author
from clawback.evidence.calls import TOOL_FAMILIES, get_call_goal
from clawback.evidence.failures import detect_failure
from clawback.evidence.fixes import are_failures_resolved
from clawback.evidence.outcomes import classify_outcome
from clawback.evidence.provenance import is_external_content, is_owner_request
from clawback.text.strings import compute_digest
from clawback.turns import Turn

# Each message can add items to the answer, which has a token limit of its own.
MAX_OWNER_MESSAGE_COUNT = 40

MAX_FAILED_RUN_COUNT = 3
QUIET_PERIOD = timedelta(minutes=3)
MAX_READING_DELAY = timedelta(minutes=30)  # for a conversation that is never idle for `QUIET_PERIOD`
# An unattended run without a failure is read only if it has at least this many shell calls.
_MIN_EXPLORATION_CALL_COUNT = 3


@dataclass(frozen=True)
class ReadingOptions:
    files: tuple[str, ...] = ()  # empty for the host's store
    include_deleted: bool = False
    thorough: bool = False
    reprocess: bool = False
    retry: bool = False
    scheduled: bool = False
    model: str | None = None


class ReadingPlan:
    """The chunks to read, by session. Pass each session's turns to `add_turn` in order, including `seen` ones."""

    def __init__(
        self,
        progress: ReadingProgress,
        options: ReadingOptions,
        max_chars: int,
        forgotten_conversations: Collection[str],
    ) -> None:
        self._progress, self._options, self._max_chars, self._forgotten_conversations = (
            progress,
            options,
            max_chars,
            forgotten_conversations,
        )
        self.chunks_by_session: defaultdict[str, list[Chunk]] = defaultdict(list)
        self.since: datetime | None = None  # earlier turns are left for a run without this limit
        self.read_until: dict[str, datetime] = {}  # by session: earlier turns count as read
        self.incomplete_sessions: set[str] = set()  # those with a turn before `since`
        self.reset_keys: list[str] = []  # to store as unread before the first call
        self.abandoned_count = 0
        self.waits_for_quiet = options.scheduled  # defer a conversation until `QUIET_PERIOD` has passed
        self.owners = set(progress.owners)
        self._planned_keys: set[str] = set()
        self._recovered_chunks: list[tuple[Chunk, set[str]]] = []
        self._previous_turn: Turn | None = None
        self._shows_external_content = False
        self._has_external_input = False  # whether or not the log shows it
        self._shown_operations: set[str] = set()

    def add_turn(self, turn: Turn) -> None:
        previous_turn = self._previous_turn
        if previous_turn and (previous_turn.session, previous_turn.conversation) != (turn.session, turn.conversation):
            previous_turn = None
            self._shows_external_content, self._has_external_input, self._shown_operations = False, False, set()
        if turn.conversation in self._forgotten_conversations or turn.session in self._forgotten_conversations:
            return
        if self._options.thorough and not self._shows_external_content:
            self._shows_external_content = turn.audience.is_external or any(map(is_external_content, turn.calls))
        self._has_external_input = self._has_external_input or _has_external_content(turn)
        if not turn.seen and self._is_in_range(turn):
            self._plan_turn(turn, previous_turn)
        # A heartbeat with an empty reply is not used as context for the next owner message.
        if previous_turn is None or turn.speaker == "owner" or len(turn.answer) > len("HEARTBEAT_OK"):
            previous_turn = turn
        self._previous_turn = previous_turn

    def drop_solved_runs(self, is_solved: Callable[[str], bool]) -> None:
        """Remove the chunks of recovered unattended runs whose failure signatures all satisfy `is_solved`."""
        solved_chunk_ids = {
            id(chunk) for chunk, signatures in self._recovered_chunks if all(map(is_solved, signatures))
        }
        for chunks in self.chunks_by_session.values():
            chunks[:] = [chunk for chunk in chunks if id(chunk) not in solved_chunk_ids]

    def get_ready_chunks(self, now: datetime, running_sessions: Collection[str]) -> tuple[list[Chunk], datetime | None]:
        """Return the chunks to read at `now`, and the earliest time at which a deferred conversation is due."""
        ready_chunks: list[Chunk] = []
        due_times = []
        for session, chunks in self.chunks_by_session.items():
            ongoing_chunks = [chunk for chunk in chunks if chunk.turn.conversation == chunks[-1].turn.conversation]
            if self.waits_for_quiet and ongoing_chunks and not self._options.files:
                last_activity = now if session in running_sessions else min(ongoing_chunks[-1].turn.ended, now)
                due_at = min(last_activity + QUIET_PERIOD, ongoing_chunks[0].turn.ended + MAX_READING_DELAY)
                if now < due_at:
                    due_times.append(due_at)
                    chunks = chunks[: -len(ongoing_chunks)]
            ready_chunks += chunks
        return ready_chunks, min(due_times, default=None)

    def _is_in_range(self, turn: Turn) -> bool:
        if self.since and turn.ended < self.since:
            self.incomplete_sessions.add(turn.session)
            return False
        cutoff_times = (
            self.read_until.get(turn.session),
            None if self._options.reprocess else self._progress.watermark,
        )
        return not any(cutoff_time and turn.ended <= cutoff_time for cutoff_time in cutoff_times)

    def _plan_turn(self, turn: Turn, previous_turn: Turn | None) -> None:
        # No session id: a rewind copies turns into a new session.
        turn_key = compute_digest(ascii((turn.id, turn.started.timestamp(), turn.request, len(turn.steps))))
        recovered_signatures: set[str] = set()
        if self._options.thorough:
            keys = [f"uncut-{turn_key}", turn_key]
        elif turn.speaker == "owner" or (turn.speaker == "system" and any(map(detect_failure, turn.calls))):
            keys = [turn_key]
        else:
            behaviour_keys, recovered_signatures = _get_behaviour_keys(turn)
            keys = [] if turn_key in self._progress.read_keys else list(filter(self._is_unread, behaviour_keys))
        if not keys or not self._is_unread(keys[0]):
            return
        self._planned_keys.update(keys)
        if turn.speaker == "owner" and turn.sender:
            self.owners.add(f"{turn.channel}:{turn.sender}")
        lines = render_untruncated_turn(turn) if self._options.thorough else render_turn(turn, self._shown_operations)
        parts, turn_metadata = split_log_lines(lines, self._max_chars), replace(turn, request="", steps=[])
        has_context = previous_turn is not None and turn.speaker == "owner"
        turn_chars = _count_turn_chars(turn) if turn.speaker in ("owner", "other") else 0
        for index, part in enumerate(parts):
            part_keys = keys if len(parts) == 1 else [f"{keys[0]}/{index + 1}/{len(parts)}"]
            if len(parts) > 1 and not self._is_unread(part_keys[0]):
                continue
            chunk = Chunk(part_keys, turn_metadata, part, shows_external_content=self._shows_external_content)
            chunk.has_outside_content, chunk.turn_chars = self._has_external_input, turn_chars
            if previous_turn and has_context and not index:
                chunk.previous_turn_id, chunk.previous_lines = previous_turn.id, render_previous_turn(previous_turn)
            is_retried = self._options.reprocess or self._is_abandoned(part_keys[0])
            chunk.failure_count = 0 if is_retried else self._progress.failure_counts[part_keys[0]]
            self.chunks_by_session[turn.session].append(chunk)
            if recovered_signatures:
                self._recovered_chunks.append((chunk, recovered_signatures))

    def _is_unread(self, key: str) -> bool:
        if key in self._planned_keys:
            return False
        is_read, is_abandoned = key in self._progress.read_keys, self._is_abandoned(key)
        if (self._options.reprocess and (is_read or is_abandoned)) or (self._options.retry and is_abandoned):
            self.reset_keys.append(key)
            return True
        self.abandoned_count += is_abandoned and not is_read
        return not (is_read or is_abandoned)

    def _is_abandoned(self, key: str) -> bool:
        return self._progress.failure_counts[key] >= MAX_FAILED_RUN_COUNT


def _has_external_content(turn: Turn) -> bool:
    if not is_owner_request(turn.audience) or any(map(is_external_content, turn.calls)):
        return True
    return bool(split_message_by_author(turn.request).foreign.strip())


def _count_turn_chars(turn: Turn) -> int:
    return len(turn.request) + len(turn.answer) + sum(len(call.output) for call in turn.calls)


def _get_behaviour_keys(turn: Turn) -> tuple[list[str], set[str]]:
    """Return the deduplication keys of an unattended `turn`, and its failure signatures if all were resolved."""
    calls = turn.calls
    signatures = [failure.signature if (failure := detect_failure(call)) else "" for call in calls]
    if any(signatures):
        is_recovered = are_failures_resolved(calls, compress(range(len(calls)), signatures))
        has_later_success = classify_outcome(calls[-1]) == "success"
        distinct_signatures = sorted(set(signatures) - {""})
        keys = [
            compute_digest(ascii(("failure", signature, is_recovered, has_later_success)))
            for signature in distinct_signatures
        ]
        return keys, set(distinct_signatures) if is_recovered else set()
    goals = [get_call_goal(call) for call in calls if TOOL_FAMILIES.get(call.tool, "shell") == "shell"]
    if len(goals) < _MIN_EXPLORATION_CALL_COUNT or turn.audience.is_external:
        return [], set()
    return [compute_digest(ascii(("operation", goal))) for goal in sorted(set(goals))], set()


def split_log_lines(lines: Iterable[LogLine], max_chars: int) -> list[list[LogLine]]:
    """Split `lines` into parts of about `max_chars` each. A longer line continues in the next part."""
    parts: list[list[LogLine]] = [[]]
    part_chars = 0
    for line in (segment for full_line in lines for segment in _split_line(full_line, max_chars)):
        if part_chars and part_chars + line.size > max_chars:
            parts.append([])
            part_chars = 0
        parts[-1].append(line)
        part_chars += line.size
    return parts


def pack_chunks(chunks: Sequence[Chunk], max_chars: int) -> list[list[Chunk]]:
    """Group consecutive `chunks` into calls of at most `max_chars`.

    After one failure a call holds a single conversation, and after two a single chunk.
    """
    groups: list[list[Chunk]] = []
    group_chars = message_count = 0
    for chunk in sorted(chunks, key=lambda chunk: (chunk.failure_count, chunk.turn.started)):
        last_chunk = groups[-1][-1] if groups else None
        is_full = group_chars + chunk.size > max_chars or message_count >= MAX_OWNER_MESSAGE_COUNT
        if last_chunk is None or is_full or not _can_share_call(last_chunk, chunk):
            groups.append([])
            group_chars = message_count = 0
        groups[-1].append(chunk)
        group_chars += chunk.size
        message_count += chunk.turn.speaker == "owner"
    return groups


def _can_share_call(first_chunk: Chunk, second_chunk: Chunk) -> bool:
    if first_chunk.failure_count != second_chunk.failure_count or first_chunk.failure_count > 1:
        return False
    return not first_chunk.failure_count or first_chunk.turn.conversation == second_chunk.turn.conversation


def _split_line(line: LogLine, max_chars: int) -> Iterator[LogLine]:
    text, start, label = line.text, 0, line.label
    while len(text) - start > max_chars:
        min_end, max_end = start + max_chars // 2, start + max_chars
        end = text.rfind("\n", min_end, max_end) + 1 or text.rfind(" ", min_end, max_end) + 1 or max_end
        yield replace(line, label=label, text=text[start:end])
        start, label = end, f"{line.label} (continued)"
    yield replace(line, label=label, text=text[start:]) if start else line
