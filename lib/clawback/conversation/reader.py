"""Send the unread turns to the model, oldest first, and store each verified result as it arrives."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import chain
from typing import Any, Protocol
lazy from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, create_model
lazy from tqdm import tqdm

from clawback.config.schedule import Schedule
from clawback.conversation.log import Batch, Chunk
from clawback.conversation.planning import MAX_FAILED_RUN_COUNT, ReadingOptions, ReadingPlan, pack_chunks
from clawback.conversation.results import Finding, ReaderResult, ReadingProgress
from clawback.conversation.validation import UnsupportedFindingError, verify_item
from clawback.core.context import Context
from clawback.core.logs import record_event
from clawback.core.stdio import print_stderr
from clawback.evidence.credentials import redact_credentials
from clawback.evidence.provenance import ProvenanceIndex
from clawback.host.feed import ConversationLoader, Feed, SessionReader
from clawback.host.installation import get_install_time
from clawback.host.settings import get_owner_addresses
from clawback.model.backends import choose_backend
from clawback.model.budget import (
    estimate_tokens,
    get_budget_renewal_time,
    get_remaining_tokens,
    require_tokens,
    start_cost_meter,
)
from clawback.model.client import call_model, probe_model
from clawback.model.errors import (
    AnswerTruncatedError,
    BudgetExhaustedError,
    InputFailedError,
    ModelError,
    ModelUnavailableError,
)
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.text.formatting import format_count, format_usd
from clawback.turns import Turn
lazy from clawback.config.loading import load_config

SCHEDULED_LOOKBACK = timedelta(days=7)
RETRY_DELAY = timedelta(minutes=30)
PROMPT_OVERHEAD_TOKENS = 2000  # the instructions, the known lessons and an answer
_RESERVED_BUDGET_FRACTION = 0.1  # which a scheduled run leaves to the other programs
_MIN_WINDOW_CHARS = 4000
_MAX_CONSECUTIVE_FAILURE_COUNT = 3
_ANSWER_LIMIT_FACTOR = 4


class ReaderContext(Protocol):
    """The input that the features which consume the results give to the reader."""

    @property
    def schedule(self) -> Schedule: ...

    def get_forgotten_conversations(self) -> Collection[str]: ...

    def is_solved(self, signature: str) -> bool:
        """Return whether an active lesson fixes the failure with `signature`."""

    def render_sections(self, batch: Batch) -> Mapping[str, str]:
        """Return the instructions for each list of the answer, by the list's key."""


@dataclass
class ReadingReport:
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    discarded: Counter[str] = field(default_factory=Counter)  # items of the answers, by cause
    read_sessions: set[str] = field(default_factory=set)  # with a turn that the model read in this run
    completed_sessions: set[str] = field(default_factory=set)  # of the host's store, with nothing left to read
    next_run_at: datetime | None = None  # the earliest time to resume pending work


class ConversationReader:
    """Reads the host's store by itself. With `options.files`, the caller passes their turns to `add_turn`."""

    def __init__(
        self, ctx: Context, options: ReadingOptions, context: ReaderContext, *, is_staged: bool = False
    ) -> None:
        self._ctx, self._options, self._context = ctx, options, context
        settings = load_config(ctx).model
        # A prompt that exceeds a day's budget would never be sent.
        self._max_chars = min(settings.window_chars, max(settings.daily_tokens // 2, _MIN_WINDOW_CHARS))
        self._reserved_tokens = int(settings.daily_tokens * _RESERVED_BUDGET_FRACTION) if options.scheduled else 0
        self._progress = ReadingProgress(ctx, of_files=bool(options.files), is_staged=is_staged)
        self._plan = ReadingPlan(self._progress, options, self._max_chars, context.get_forgotten_conversations())
        self._report = ReadingReport()
        self._consecutive_failure_count = 0
        self._loaders_by_session: defaultdict[str, list[ConversationLoader]] = defaultdict(list)  # one per file
        self._file_turns: defaultdict[str, list[Turn]] = defaultdict(list)  # stdin cannot be read again
        if options.scheduled:
            self._plan.since = (get_install_time(ctx) or ctx.now) - SCHEDULED_LOOKBACK

    def disable_quiet_period(self) -> None:
        """Disable the `QUIET_PERIOD` deferral, so that a scheduled run also reads active conversations."""
        self._plan.waits_for_quiet = False

    def add_turn(self, turn: Turn) -> None:
        self._file_turns[turn.session].append(turn)

    def read_conversations(
        self, on_stored: Callable[[], None] = lambda: None, read_until: Mapping[str, datetime] | None = None
    ) -> ReadingReport:
        """Read all unread turns, and return the report.

        `on_stored` runs after each model call, so that the next prompt lists the lessons from this one. `read_until`
        has, by session, the time up to which another tool has already read it.
        """
        options = self._options
        if options.files:
            for turn in redact_credentials(chain.from_iterable(self._file_turns.values())):
                self._plan.add_turn(turn)
            self._read_plan(on_stored, ())
            return self._report
        cursor_name = "reader-recent" if options.scheduled else "reader-uncut" if options.thorough else "reader"
        from_start = options.reprocess or options.retry
        feed = Feed(self._ctx, cursor_name=cursor_name, include_deleted=options.include_deleted, from_start=from_start)
        session_readers = self._plan_feed(feed, read_until or {})
        self._read_plan(
            on_stored,
            {session_reader.source.session for session_reader in session_readers if session_reader.has_running_turn},
            feed.save_cursor,
        )
        chunks_by_session = self._plan.chunks_by_session.items()
        pending_sessions = {session for session, chunks in chunks_by_session if any(map(self._is_pending, chunks))}
        pending_sources = {
            loader.source.session for session_id in pending_sessions for loader in self._loaders_by_session[session_id]
        }
        for session_reader in session_readers:
            session = session_reader.source.session
            if session_reader.is_finished and session not in pending_sources:
                feed.advance_cursor(session_reader)
                if (
                    session_reader.marks
                    and session not in self._plan.incomplete_sessions
                    and not session_reader.source.is_truncated
                ):
                    self._report.completed_sessions.add(session)
        feed.save_cursor()
        return self._report

    def _plan_feed(self, feed: Feed, read_until: Mapping[str, datetime]) -> list[SessionReader]:
        since = self._plan.since.timestamp() if self._plan.since else 0
        session_readers = list(feed.iter_readers(since=since, skip_earlier=True))
        if not self._options.thorough:
            # Where the cursor has a position in a session, that is more precise than a time.
            new_sessions = {
                session_reader.source.session for session_reader in session_readers if not session_reader.marks
            }
            self._plan.read_until = {
                session: timestamp for session, timestamp in read_until.items() if session in new_sessions
            }
        for session_reader in session_readers:
            sessions = set()
            for turn in redact_credentials(session_reader):
                sessions.add(turn.session)
                self._plan.add_turn(turn)
            for session in sessions:
                self._loaders_by_session[session].append(ConversationLoader(session_reader))
        return session_readers

    def _is_pending(self, chunk: Chunk) -> bool:
        key = chunk.keys[0]
        return key not in self._progress.read_keys and self._progress.failure_counts[key] < MAX_FAILED_RUN_COUNT

    def _read_plan(
        self,
        on_stored: Callable[[], None],
        running_sessions: Collection[str],
        on_planned: Callable[[], None] = lambda: None,
    ) -> None:
        ctx, plan, report = self._ctx, self._plan, self._report
        plan.drop_solved_runs(self._context.is_solved)
        if plan.reset_keys:  # so that a default run completes a --reprocess that was killed
            timestamps = dict.fromkeys(("read_at", "started", "ended"), ctx.now)
            self._progress.store_results(
                [ReaderResult(session="", conversation="", keys=plan.reset_keys, is_reset=True, **timestamps)]
            )
            on_planned()
        if plan.abandoned_count:
            report.notes.append(
                f"Skipped {format_count(plan.abandoned_count, 'turn')} after repeated failures. Use --retry."
            )
        chunks, report.next_run_at = plan.get_ready_chunks(ctx.now, running_sessions)
        if not chunks:
            return
        has_several_owners = _has_several_owners([*plan.owners, *get_owner_addresses(ctx.state_dir)])
        schedule = self._context.schedule
        batches = [Batch(group, schedule, has_several_owners) for group in pack_chunks(chunks, self._max_chars)]
        estimate = f"Estimate: {_describe_batches(batches)}. Today's budget has {get_remaining_tokens(ctx):,} left."
        if ctx.dry_run:
            report.notes.append(estimate)
            return
        print_stderr(estimate)
        self._send_batches(
            _order_batches_by_budget(batches, get_remaining_tokens(ctx) - self._reserved_tokens), on_stored
        )
        if unread_batches := [batch for batch in batches if any(map(self._is_pending, batch.chunks))]:
            report.notes.append(f"Left for a later run: {_describe_batches(unread_batches)}.")
            report.next_run_at = report.next_run_at or ctx.now + RETRY_DELAY

    def _send_batches(self, batches: list[Batch], on_stored: Callable[[], None]) -> None:
        ctx, report, queue = self._ctx, self._report, deque(batches)
        self._backend, get_usage = choose_backend(ctx, self._options.model), start_cost_meter(ctx)
        concurrency, should_continue = 1, True  # the first call runs alone, so an invalid API key fails only once
        with (
            ThreadPoolExecutor(load_config(ctx).model.concurrency) as pool,
            tqdm(total=len(batches), unit="call", disable=None, leave=False) as progress_bar,
        ):
            while queue and should_continue:
                parallel_batches = [queue.popleft() for _ in range(min(concurrency, len(queue)))]
                sections = [self._context.render_sections(batch) for batch in parallel_batches]
                # A single call stays in this thread, where Ctrl-C and SIGTERM end its model command.
                answers = (pool.map if len(parallel_batches) > 1 else map)(
                    self._request_answer, parallel_batches, sections
                )
                for batch, answer in zip(parallel_batches, answers, strict=True):
                    if isinstance(answer, AnswerTruncatedError) and len(batch.chunks) > 1:
                        queue.extendleft(reversed(batch.split_in_half()))
                        progress_bar.total = progress_bar.n + len(queue)
                    elif isinstance(answer, ModelError):
                        should_continue = self._handle_error(batch, answer) and should_continue
                    else:
                        self._store_answer(batch, answer)
                        with progress_bar.external_write_mode():
                            on_stored()
                        progress_bar.update()
                        concurrency, self._consecutive_failure_count = load_config(ctx).model.concurrency, 0
        if (usage := get_usage()).call_count:
            price = f", {format_usd(usage.usd)}" if usage.usd else ""
            calls = format_count(usage.call_count, "call")
            report.notes.append(f"Model: {calls} of {self._backend.name}, {usage.tokens:,} tokens{price}.")
            record_event(ctx, "reflected", calls=usage.call_count, left=len(queue), errors=report.errors)

    def _request_answer(self, batch: Batch, sections: Mapping[str, str]) -> BaseModel | ModelError:
        ctx = self._ctx
        prompt = render_prompt(
            __file__,
            "reader.txt",
            sections="\n\n".join(map(str.strip, sections.values())),
            log=quote_untrusted_text(batch.text),
        )
        answer_fields: dict[str, Any] = dict.fromkeys(sections, (list[Any] | None, None))
        answer_model = create_model("ReaderAnswer", **answer_fields)
        try:
            if self._reserved_tokens:
                require_tokens(ctx, self._reserved_tokens + estimate_tokens(prompt))
            try:
                return call_model(ctx, prompt, answer_model, purpose="read", backend=self._backend)
            except AnswerTruncatedError:
                if len(batch.chunks) > 1 or not self._backend.has_answer_limit:
                    raise
                max_answer_tokens = load_config(ctx).model.answer_tokens * _ANSWER_LIMIT_FACTOR
                return call_model(
                    ctx, prompt, answer_model, purpose="read", backend=self._backend, answer_tokens=max_answer_tokens
                )
        except ModelError as error:
            return error

    def _store_answer(self, batch: Batch, answer: BaseModel) -> None:
        findings: list[tuple[Finding, Chunk]] = []
        provenance_by_conversation = {
            chunks[-1].turn.conversation: ProvenanceIndex(partial(self._load_turns_through, chunks[-1].turn))
            for chunks in batch.group_by_conversation()
        }

        def get_provenance(chunk: Chunk) -> ProvenanceIndex:
            return provenance_by_conversation[chunk.turn.conversation]

        for section, items in answer:
            for item in items or ():
                try:
                    findings.append(verify_item(section, item, batch, get_provenance))
                except UnsupportedFindingError as error:
                    self._report.discarded[str(error)] += 1
        findings.sort(key=lambda pair: pair[0].at)
        results = [self._build_result(chunks) for chunks in batch.group_by_conversation()]
        forgotten_conversations = self._context.get_forgotten_conversations()  # may have changed during the model call
        for result in results:
            result.sections = list(type(answer).model_fields)
            if result.conversation not in forgotten_conversations:
                result.findings = [
                    finding for finding, chunk in findings if chunk.turn.conversation == result.conversation
                ]
        self._progress.store_results(results)
        self._report.read_sessions.update(result.session for result in results)

    def _load_turns_through(self, last_turn: Turn) -> Iterator[Turn]:
        """Yield the conversation up to `last_turn`. Called lazily, for provenance checks."""
        session = last_turn.session
        stored_turns = (loader.load_turns(last_turn.conversation) for loader in self._loaders_by_session[session])
        turns = chain(self._file_turns[session], *stored_turns)
        return (
            turn for turn in turns if turn.conversation == last_turn.conversation and turn.started <= last_turn.started
        )

    def _handle_error(self, batch: Batch, error: ModelError) -> bool:
        """Report `error`, and return whether other batches may still succeed.

        A minimal probe call distinguishes a failure of the model from a failure on the input of `batch`.
        """
        ctx, report = self._ctx, self._report
        if isinstance(error, InputFailedError):
            try:
                if not probe_model(ctx, _ProbeAnswer, backend=self._backend):
                    error = ModelUnavailableError(str(error))
            except BudgetExhaustedError as budget_error:
                report.errors.append(str(error))
                error = budget_error
        if isinstance(error, BudgetExhaustedError):
            report.notes.append(str(error))
            report.next_run_at = get_budget_renewal_time(ctx)
            return False
        if not isinstance(error, InputFailedError):
            report.errors.append(str(error))
            return False
        results = [self._build_result(chunks, str(error)) for chunks in batch.group_by_conversation()]
        self._progress.store_results(results)
        turn_label = f"{batch.chunks[0].turn.id} of conversation {batch.chunks[0].turn.conversation}"
        if is_abandoned := not any(map(self._is_pending, batch.chunks)):
            record_event(ctx, "turn_abandoned", turn=turn_label, cause=str(error))
        outcome = "The turn is skipped until `ace-learn --retry`." if is_abandoned else "The batch stays unread."
        report.errors.append(f"The batch from turn {turn_label} failed: {error} {outcome}")
        self._consecutive_failure_count += 1
        if self._consecutive_failure_count < _MAX_CONSECUTIVE_FAILURE_COUNT:
            return True
        advice = "If the context window is small, lower model.windowChars."
        report.errors.append(f"Stopped after {_MAX_CONSECUTIVE_FAILURE_COUNT} consecutive failures. {advice}")
        return False

    def _build_result(self, chunks: Sequence[Chunk], error: str = "") -> ReaderResult:
        turns = [chunk.turn for chunk in chunks]
        return ReaderResult(
            read_at=self._ctx.now,
            session=turns[0].session,
            conversation=turns[0].conversation,
            session_key=turns[0].session_key,
            channel=turns[-1].channel,
            cwd=turns[-1].cwd,
            is_private=all(turn.audience.is_private for turn in turns),
            started=turns[0].started,
            ended=turns[-1].ended,
            keys=[key for chunk in chunks for key in chunk.keys],
            owners=sorted(
                {f"{turn.channel}:{turn.sender}" for turn in turns if turn.speaker == "owner" and turn.sender}
            ),
            has_outside_content=any(chunk.has_outside_content for chunk in chunks),
            max_turn_chars=max(chunk.turn_chars for chunk in chunks),
            error=error,
        )


class _ProbeAnswer(BaseModel):
    """The empty answer."""


def _has_several_owners(addresses: Collection[str]) -> bool:
    """Return whether two distinct `addresses` share a channel, which implies several owners."""
    counts = Counter(address.partition(":")[0] for address in set(addresses) if ":" in address)
    return any(address_count > 1 for address_count in counts.values())


def _estimate_batch_tokens(batch: Batch) -> int:
    return estimate_tokens(batch.text) + PROMPT_OVERHEAD_TOKENS


def _order_batches_by_budget(batches: list[Batch], available_tokens: int) -> list[Batch]:
    """Return the newest batches within `available_tokens`, oldest first, and then the others, newest first.

    Chronological order lets a newer instruction replace an older one, and a backlog must not delay recent
    conversations.
    """
    new_batches = [batch for batch in batches if not batch.chunks[0].failure_count]
    start = len(new_batches)
    while start and (available_tokens := available_tokens - _estimate_batch_tokens(new_batches[start - 1])) >= 0:
        start -= 1
    return [*new_batches[start:], *reversed(new_batches[:start]), *batches[len(new_batches) :]]


def _describe_batches(batches: Sequence[Batch]) -> str:
    call_count_text = format_count(len(batches), "model call")
    session_count_text = format_count(
        len({chunk.turn.session for batch in batches for chunk in batch.chunks}), "session"
    )
    return f"{call_count_text} for {session_count_text}, about {sum(map(_estimate_batch_tokens, batches)):,} tokens"
