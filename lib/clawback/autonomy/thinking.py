"""One run of `think-pass`: read new conversations, track their findings, run a pass if one is due, and store it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from uuid import NAMESPACE_OID, uuid4, uuid5

from clawback.autonomy.findings import SUMMARIES_SECTION, Summary, iterate_summaries
from clawback.autonomy.follow_ups import enqueue_due_follow_ups, track_follow_ups
from clawback.autonomy.hypotheses import edit_hypotheses, read_live_hypotheses, record_occurrence
from clawback.autonomy.presence import is_router_present
from clawback.autonomy.proposals import (
    Outcome,
    Proposal,
    ThinkingPass,
    format_pass_section,
    read_outcomes,
    read_passes,
    track_outcomes,
    write_pass,
)
from clawback.autonomy.routines import advance_routines, record_goal_steps, track_routines
from clawback.autonomy.thinking_prompt import (
    PromptContext,
    ThinkingAnswer,
    build_prompt_context,
    parse_pass,
    render_thinking_prompt,
)
from clawback.autonomy.triggers import (
    PASS_CONSUMER,
    THINKING_STATE,
    TRACKING_CONSUMER,
    ThinkingState,
    Triggers,
    find_triggers,
    mark_triggers_processed,
)
from clawback.autonomy.trust import load_trust
from clawback.config.schedule import Schedule
from clawback.conversation.planning import ReadingOptions
from clawback.conversation.reader import ConversationReader, ReaderContext, ReadingReport
from clawback.conversation.results import (
    READER_RESULTS,
    ReaderResult,
    get_new_reader_results,
    get_reader_results,
    mark_consumed,
)
from clawback.core.context import Context
from clawback.core.files import hold_lock, try_lock
from clawback.core.idle import get_file_fingerprints, mark_idle, register_idle_inputs
from clawback.core.stdio import emit_result, print_stderr, print_warning
from clawback.goals.store import get_goals_path, list_open_goals
from clawback.host.feed import Feed
from clawback.host.installation import INSTALLATION
from clawback.model.budget import estimate_tokens, get_budget_renewal_time
from clawback.model.client import call_model
from clawback.model.errors import BudgetExhaustedError, InputFailedError, NoModelError
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message, SubjectIndex
from clawback.outbox.store import OUTBOX, enqueue_messages
from clawback.text.formatting import format_count
from clawback.text.redaction import redact_line
lazy from clawback.config.loading import load_config

_REPEAT_WINDOW = timedelta(days=14)
_MAX_HUNCH_COUNT = 3
_MAX_HUNCH_CHARS = 500
_MAX_FAILURE_COUNT = 2
_LAST_PASS_MARGIN = timedelta(hours=1)  # the cooldown ends this long before the active hours do
_MAX_IDLE_DURATION = timedelta(days=1)  # `is_initiative_on` and `clawback doctor` rely on `last_run_at`


@dataclass
class ThinkRun:
    ctx: Context
    feed: Feed | None  # None if the host has no transcripts
    options: ReadingOptions
    force: bool
    create_reader_context: Callable[[], ReaderContext]

    def execute_run(self, input_digest: str) -> int:
        ctx, is_file_input = self.ctx, bool(self.options.files)
        with try_lock(ctx, "think-pass") as is_acquired:
            if not is_acquired:
                log_skipped_pass(ctx, "already_running", "Another pass is still running.")
                return 0
            register_idle_inputs(ctx, [INSTALLATION.get_path(ctx)])
            installation = INSTALLATION.read_state(ctx)
            is_read_by_job = installation.initiative and installation.scheduler != "none"
            if not is_file_input:
                with THINKING_STATE.edit_state(ctx) as state:
                    state.last_run_at = ctx.now
            report = (
                self._read_conversations() if is_file_input or self.force or not is_read_by_job else ReadingReport()
            )
            fingerprints = get_file_fingerprints(
                ctx, [READER_RESULTS.get_path(ctx), get_goals_path(ctx), OUTBOX.get_path(ctx)]
            )
            history, schedule = get_reader_results(ctx, of_files=is_file_input), load_schedule(ctx)
            track_new_results(ctx, schedule, history, is_file_input=is_file_input)
            due_times = [report.next_run_at, enqueue_due_follow_ups(ctx, schedule)]
            has_failed = bool(report.errors or (self.feed and self.feed.read_errors))
            thinking_schedule = load_schedule(ctx, load_config(ctx).thinking.active_hours)
            runner = PassRunner(
                ctx, thinking_schedule, history, is_file_input, self.force, has_failed or self.feed is None
            )
            try:
                due_times.append(runner.run_pass_if_due())
            finally:  # a pass can add a routine, and a failed one must not delay an accepted one
                due_times.append(advance_routines(ctx, schedule))
            if not (is_file_input or has_failed):
                next_run_at = min([ctx.now + _MAX_IDLE_DURATION, *filter(None, due_times)])
                mark_idle(ctx, next_run_at, fingerprints, None if is_read_by_job else input_digest)
        return int(has_failed)

    def _read_conversations(self) -> ReadingReport:
        """Run the conversation reader under the `ace-learn` lock. Both programs share the stored results."""
        ctx, feed, options = self.ctx, self.feed, self.options
        if feed is None:
            return ReadingReport()
        with hold_lock(ctx, "ace-learn") if options.files else try_lock(ctx, "ace-learn") as is_acquired:
            if not (options.files or is_acquired):
                return ReadingReport(next_run_at=ctx.now)
            turns = list(feed.iter_turns()) if options.files else []
            sessions = {turn.session for turn in turns}
            stored_results = [result for result in get_reader_results(ctx, of_files=True) if result.session in sessions]
            summarized_keys = {
                key for result in stored_results if SUMMARIES_SECTION in result.sections for key in result.keys
            }
            if not all(
                summarized_keys.issuperset(result.keys) for result in stored_results
            ):  # processed with initiative disabled
                options = replace(options, reprocess=True)
            reader = ConversationReader(ctx, options, self.create_reader_context())
            if self.force:
                reader.disable_quiet_period()
            for turn in turns:
                reader.add_turn(turn)
            try:
                report = reader.read_conversations()
            except NoModelError as error:  # due follow-ups are still enqueued
                report = ReadingReport(errors=[str(error)])
        if options.files:
            feed.report_problems()
        for note in report.notes:
            print_stderr(note)
        for message in report.errors:
            print_warning(message)
        return report


def track_new_results(
    ctx: Context, schedule: Schedule, history: Sequence[ReaderResult], *, is_file_input: bool
) -> None:
    """Store the follow-ups, routine requests and anomalies of the new results. `history` holds every result."""
    if results := get_new_reader_results(ctx, TRACKING_CONSUMER, of_files=is_file_input):
        track_follow_ups(ctx, results, schedule)
        track_routines(ctx, results, schedule)
        recent_results = _select_recent_results(ctx, results, is_file_input=is_file_input)
        record_anomalies(ctx, iterate_summaries(recent_results, history))
        mark_consumed(ctx, TRACKING_CONSUMER, results[-1], of_files=is_file_input)


@dataclass
class PassRunner:
    ctx: Context
    schedule: Schedule
    history: Sequence[ReaderResult]  # every stored result
    is_file_input: bool
    force: bool
    has_unread_input: bool

    def run_pass_if_due(self) -> datetime | None:
        """Run a pass if a trigger or `force` requires one. Return the retry time if it is deferred."""
        ctx, schedule, now = self.ctx, self.schedule, self.ctx.now
        if not (self.force or schedule.is_active(now)):
            log_skipped_pass(ctx, "outside_hours", "Skipped the pass outside the active hours; --force overrides.")
            return schedule.get_next_active_time(now)
        unconsumed_results = get_new_reader_results(ctx, PASS_CONSUMER, of_files=self.is_file_input)
        recent_results = _select_recent_results(ctx, unconsumed_results, is_file_input=self.is_file_input)
        state, goals, hypotheses = THINKING_STATE.read_state(ctx), list_open_goals(ctx), read_live_hypotheses(ctx)
        summaries = list(iterate_summaries(recent_results, self.history))
        has_conversation = self.force or any(
            schedule.get_local_date(result.ended) == schedule.get_local_date(now) for result in recent_results
        )
        triggers = find_triggers(state, summaries, goals, hypotheses, now, has_conversation=has_conversation)
        if not (triggers or self.force):
            self._mark_consumed(unconsumed_results)
            log_skipped_pass(ctx, "nothing_due", "Skipped the pass: the stored reader results contain no trigger.")
            return None
        if not self.force and state.failures >= _MAX_FAILURE_COUNT and state.failed_input == triggers.digest:
            log_skipped_pass(ctx, "failed_twice", "Skipped the pass after 2 failures on this input; --force retries.")
            return None
        if (cooldown_end := self._get_cooldown_end(state, triggers, now)) > now:
            log_skipped_pass(
                ctx, "cooldown", f"The next pass is at {schedule.get_local_time(cooldown_end):%H:%M}, or with --force."
            )
            return cooldown_end
        lookback_start = now - timedelta(hours=load_config(ctx).thinking.context.lookback_hours)
        prompt_results = [*recent_results, *(result for result in self.history if result.ended >= lookback_start)]
        context = build_prompt_context(
            ctx, schedule, list(iterate_summaries(prompt_results, self.history)), goals, hypotheses, triggers
        )
        try:
            self._run_pass(context, triggers)
        except BudgetExhaustedError as error:
            log_skipped_pass(ctx, "budget_spent", str(error))
            return get_budget_renewal_time(ctx)
        self._mark_consumed(unconsumed_results)
        return None

    def _get_cooldown_end(self, state: ThinkingState, triggers: Triggers, now: datetime) -> datetime:
        """Return the end of the cooldown, capped to today's active hours, or `now` if no cooldown applies."""
        if self.force or self.is_file_input or triggers.is_urgent or not state.last_pass_at or state.last_pass_at > now:
            return now
        cooldown_end = state.last_pass_at + timedelta(hours=load_config(self.ctx).thinking.cooldown_hours)
        return min(cooldown_end, self.schedule.get_active_end(now) - _LAST_PASS_MARGIN)

    def _run_pass(self, context: PromptContext, triggers: Triggers) -> None:
        ctx = self.ctx
        prompt = render_thinking_prompt(ctx, self.schedule, context, has_unread_input=self.has_unread_input)
        if ctx.dry_run:
            unresolved_summaries = format_count(len(triggers.unresolved_summaries), "open end")
            input_summary = f"{unresolved_summaries} and {len(triggers.due_ids)} due goals or hypotheses"
            return print_stderr(
                f"Would think over {input_summary}, in a prompt of about {estimate_tokens(prompt):,} tokens."
            )
        try:
            answer = call_model(ctx, prompt, ThinkingAnswer, purpose="think")
        except InputFailedError as error:
            with THINKING_STATE.edit_state(ctx) as state:
                state.failures, state.failed_input = state.failures + 1, triggers.digest
            if state.failures >= _MAX_FAILURE_COUNT:
                print_warning("The pass failed twice. Its input is retained and retried when new input arrives.")
            log_initiative_event(ctx, "thinking", "pass_failed", reason=str(error))
            raise
        new_pass = parse_pass(answer, context, str(uuid4()), ctx.now, self.schedule)
        record_pass(ctx, new_pass, should_store_empty=True)
        record_goal_steps(ctx, answer.routines, context.planned_goal_ids)
        # Plans omitted by the prompt size limit are deferred to the next pass, unless all were omitted.
        included_plans = {goal_id: triggers.new_plans[goal_id] for goal_id in context.planned_goal_ids.values()}
        with THINKING_STATE.edit_state(ctx) as state:
            mark_triggers_processed(state, replace(triggers, new_plans=included_plans or triggers.new_plans), ctx.now)
        log_initiative_event(ctx, "thinking", "pass_completed", pass_id=new_pass.id, items=len(new_pass.items))
        return print_stderr(f"Raised {format_count(len(new_pass.items), 'item')}.")

    def _mark_consumed(self, results: Sequence[ReaderResult]) -> None:
        if results:
            mark_consumed(self.ctx, PASS_CONSUMER, results[-1], of_files=self.is_file_input)


def _select_recent_results(ctx: Context, results: Sequence[ReaderResult], *, is_file_input: bool) -> list[ReaderResult]:
    """Drop the results that are older than `autonomy.proposalExpiryDays`, unless `is_file_input` is set."""
    cutoff = ctx.now - load_config(ctx).autonomy.proposal_expiry
    return [result for result in results if is_file_input or result.ended > cutoff]


def log_skipped_pass(ctx: Context, reason: str, message: str) -> None:
    log_initiative_event(ctx, "thinking", "pass_skipped", reason=reason)
    print_stderr(message)


def record_pass(ctx: Context, new_pass: ThinkingPass, *, should_store_empty: bool) -> None:
    """Deduplicate and store `new_pass`, and track its items. Also enqueue them if no router is scheduled."""
    _finish_last_pass(ctx)
    for problem in new_pass.problems:
        print_warning(f"In the model's answer, {problem}, so it is skipped.")
    if new_pass.repair_count or new_pass.problems:
        log_initiative_event(
            ctx,
            "thinking",
            "proposals_coerced",
            pass_id=new_pass.id,
            repaired=new_pass.repair_count,
            dropped=len(new_pass.problems),
        )
    if duplicate_items := _remove_duplicates(ctx, new_pass):
        log_initiative_event(ctx, "thinking", "proposals_deduped", pass_id=new_pass.id, dropped=len(duplicate_items))
        _record_occurrences(ctx, duplicate_items)
    if not new_pass.items and not should_store_empty:
        return
    write_pass(ctx, new_pass)
    _track_items(ctx, new_pass)
    emit_result(ctx, new_pass.build_record(), lambda: format_pass_section(new_pass))


def _track_items(ctx: Context, new_pass: ThinkingPass) -> None:
    """Enqueue the items if no router is scheduled, then store their outcomes, which marks `new_pass` complete."""
    if not is_router_present(ctx) and not INSTALLATION.read_state(ctx).initiative:
        _enqueue_without_router(ctx, new_pass)
    track_outcomes(ctx, map(_build_outcome, new_pass.items))


def _finish_last_pass(ctx: Context) -> None:
    """Track the last pass if a crash left it untracked. Otherwise its items would be duplicated."""
    for last_pass in read_passes(ctx, 1) if load_config(ctx).thinking.learning.track_outcomes else ():
        if (
            ctx.now - last_pass.at < timedelta(days=1)
            and {item.id for item in last_pass.items} - read_outcomes(ctx).keys()
        ):
            _track_items(ctx, last_pass)


def _remove_duplicates(ctx: Context, new_pass: ThinkingPass) -> list[Proposal]:
    subject_index: SubjectIndex[str] = SubjectIndex()
    for proposal_id, outcome in read_outcomes(ctx).items() if new_pass.items else ():
        if outcome.text and new_pass.at - outcome.created_at < _REPEAT_WINDOW:
            subject_index.add_item(proposal_id, outcome.text, outcome.about or "")
    duplicate_items: list[Proposal] = []
    # Among items with the same subject, retain the highest `priority`; type `action` breaks ties.
    for item in sorted(new_pass.items, key=lambda item: (-item.priority, item.type != "action")):
        if not item.hypothesis and subject_index.find_repeats(item.statement, item.about):
            duplicate_items.append(item)
        subject_index.add_item(item.id, item.statement, item.about)
    new_pass.items = [item for item in new_pass.items if item not in duplicate_items]
    return duplicate_items


def _record_occurrences(ctx: Context, duplicate_items: list[Proposal]) -> None:
    """Record a hypothesis occurrence for each of `duplicate_items` that has grade `hunch` and cites a conversation."""
    min_priority = load_config(ctx).investigation.min_priority
    hunch_items = [item for item in duplicate_items if item.grade == "hunch" and item.priority >= min_priority]
    if observed_items := [item for item in hunch_items if any(label.startswith("T") for label in item.cites)]:
        domains = load_trust(ctx).domains
        with edit_hypotheses(ctx) as hypotheses:
            for item in observed_items:
                record_occurrence(hypotheses, item, domains.classify_item(item.full_text)[0])


def _build_outcome(item: Proposal) -> Outcome:
    return Outcome(
        proposal_id=item.id,
        proposal_type=item.type,
        pass_id=item.pass_id,
        created_at=item.created_at,
        text=item.statement,
        about=item.about or None,
    )


def _enqueue_without_router(ctx: Context, new_pass: ThinkingPass) -> None:
    config = load_config(ctx).thinking.delivery
    eligible_items = [
        item for item in new_pass.items if item.type != "question" and item.priority >= config.priority_threshold
    ]
    selected_items = sorted(eligible_items, key=lambda item: -item.priority)[: config.max_proposals_per_heartbeat]
    messages = [
        Message(
            id=item.id,
            kind="explore" if item.grade == "hunch" else "propose",
            text=item.statement,
            detail="" if item.type == "audit" else item.detail,
            priority=item.priority,
            pass_id=new_pass.id,
            about=item.about,
            expires_at=item.get_delivery_deadline(),
        )
        for item in selected_items
    ]
    enqueue_messages(ctx, messages if config.heartbeat_trigger else [])


def record_anomalies(ctx: Context, summaries: Iterable[Summary]) -> None:
    """Store the anomalies in `fields.odd` of each summary as a pass of observations, with no model call."""
    config = load_config(ctx).thinking.noticing
    cooldown = timedelta(minutes=config.cooldown_minutes)
    for summary in summaries if config.enabled else ():
        result = summary.result
        if not summary.fields.odd or result.max_turn_chars < max(config.min_turn_chars, 1):
            continue
        noticed_at = THINKING_STATE.read_state(ctx).noticed_at.get(result.session)
        if noticed_at and abs(result.ended - noticed_at) < cooldown:
            continue
        new_pass = _build_anomaly_pass(ctx, summary)
        record_pass(ctx, new_pass, should_store_empty=False)
        with THINKING_STATE.edit_state(ctx) as state:
            state.noticed_at = {
                session_id: timestamp
                for session_id, timestamp in state.noticed_at.items()
                if result.ended - timestamp < cooldown
            }
            state.noticed_at[result.session] = result.ended
        if new_pass.items:
            log_initiative_event(
                ctx, "thinking", "noticed", pass_id=new_pass.id, session=result.session, items=len(new_pass.items)
            )


def _build_anomaly_pass(ctx: Context, summary: Summary) -> ThinkingPass:
    """Build a pass from `summary.fields.odd`. Its ids are deterministic, so a rerun is idempotent."""
    seed, conversations = ascii(summary.result.keys), (summary.result.conversation,)
    pass_id = f"notice-{uuid5(NAMESPACE_OID, seed)}"
    texts = filter(None, (redact_line(text, _MAX_HUNCH_CHARS) for text in summary.fields.odd[:_MAX_HUNCH_COUNT]))
    items = [
        Proposal(
            str(uuid5(NAMESPACE_OID, seed + text)),
            "observation",
            text,
            ctx.now,
            pass_id=pass_id,
            grade="hunch",
            tainted=summary.finding.is_held or summary.is_exposed,
            cites=("T1",),
            conversations=conversations,
        )
        for text in texts
    ]
    return ThinkingPass(pass_id, ctx.now, "Noticed in passing.", items, conversations, tainted=False)
