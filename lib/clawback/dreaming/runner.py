"""Execute a run, replay history as shadow runs, and switch from shadow mode to live mode."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta
from itertools import islice
from time import monotonic
from typing import Any

from clawback.config.schema import STAGES, Profile, Stage
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import print_stderr
from clawback.dreaming.gates import SteeringRules, validate_shadow_runs
from clawback.dreaming.promotion import PromotionResult, list_unmet_criteria, promote_run, publish_changes
from clawback.dreaming.reporting import build_go_live_offer
from clawback.dreaming.review_plan import is_lesson_processed, is_reviewable
from clawback.dreaming.sessions import (
    Attachment,
    RunInput,
    attach_sessions,
    can_read_scope,
    can_write_scope,
    discover_sessions,
    get_session_scopes,
    list_adjustments,
    load_run_input,
    read_transcript_files,
)
from clawback.dreaming.snapshot import LessonSnapshot
from clawback.dreaming.stages import MAX_PROPOSAL_COUNT, STAGE_FUNCTIONS, DreamRunContext, record_verdicts
from clawback.dreaming.store import (
    DREAM_STATE,
    GO_LIVE_OFFER_ID,
    Candidate,
    DreamRun,
    DreamState,
    RunCost,
    StepSummary,
    edit_dream_state,
)
from clawback.interface.command import format_error
from clawback.lessons.lesson import Scope, get_statement_time
from clawback.lessons.store import LessonStore
from clawback.model.backends import is_model_available
from clawback.model.budget import CostSummary, get_remaining_tokens, start_cost_meter
from clawback.outbox.active_hours import load_schedule
from clawback.text.formatting import format_count
lazy from clawback.config.editing import save_settings
lazy from clawback.config.loading import load_config
lazy from clawback.conversation.reader import ReaderContext
lazy from clawback.dreaming.review import review_input
lazy from clawback.outbox.store import enqueue_messages, withdraw_messages

USD_PER_TOKEN = 3e-6  # where the backend reports no price
_STAGES_WITHOUT_REVIEW = ("distill", "self-correction")

_LIVE_SETTINGS: dict[tuple[str, ...], Any] = {
    ("dreaming", "candidateStore", "enabled"): True,
    ("dreaming", "candidateStore", "shadow"): False,
    ("dreaming", "autoPromote", "enabled"): True,
    ("dreaming", "autoRollback", "enabled"): True,
}


@dataclass(frozen=True)
class RunOptions:
    """The command-line options of a run. An empty value defers to the config."""

    sessions: Sequence[str] = ()
    session_scopes: Mapping[str, Scope] = field(default_factory=dict)
    compose: Sequence[Stage] = ()
    steering: Profile | None = None
    max_minutes: float | None = None
    dry_shadow: bool = False
    force: bool = False
    use_model: bool = True


class DreamRunner:
    """Adds gated runs to `dreams`, and only reads the lessons. Its runs share one deadline and one token reserve."""

    def __init__(self, snapshot: LessonSnapshot, dreams: DreamState, run_input: RunInput, options: RunOptions) -> None:
        self.snapshot, self.dreams, self.run_input, self.options = snapshot, dreams, run_input, options
        self.ctx = ctx = snapshot.store.ctx
        self._settings = settings = load_config(ctx).dreaming
        self.has_model = options.use_model and not ctx.dry_run and is_model_available(ctx)
        self._reserved_tokens = get_remaining_tokens(ctx) // 2 if self.has_model else 0
        timeout_minutes = min(settings.max_runtime_minutes, options.max_minutes or settings.max_runtime_minutes)
        self._deadline = monotonic() + timeout_minutes * 60
        self._scopes_by_lessons = get_session_scopes(snapshot.all.values())
        self._known_sessions = {result.session for result in run_input.results}
        self._known_sessions |= {turn.session for turn in run_input.turns}
        self._start_metering()

    def read_files(self, reader_context: ReaderContext, *, for_replay: bool = False) -> None:
        """Read the sessions of `run_input.files` that a run attaches, or all readable ones if `for_replay`."""
        sessions = self._get_readable_sessions() if for_replay else self._attach_sessions(None).attached
        read_transcript_files(self.ctx, self.run_input, list(sessions), reader_context)

    def run_stages(self, replayed_until: datetime | None = None) -> DreamRun:
        """Run the stages and gates, and return the run. With `replayed_until`, it is a shadow run as of that time."""
        settings, options, attachment = self._settings, self.options, self._attach_sessions(replayed_until)
        run = self._begin_run(attachment, replayed_until)
        selected_stages: Sequence[str] = options.compose or [*settings.compose, *["ageing"] * settings.ageing]
        context = DreamRunContext(
            self.ctx,
            self.snapshot,
            self.dreams,
            SteeringRules.from_config(settings.steering, run.steering_profile),
            stages=[stage for stage in STAGES if stage in selected_stages],
            run_input=self.run_input,
            attached=attachment.attached,
            readable=self._get_readable_sessions() | attachment.attached,
            deadline=self._deadline,
            reserved_tokens=self._reserved_tokens,
            replayed_until=replayed_until,
            includes_earlier_findings=not (self.run_input.files or options.sessions),
        )
        steps = {stage: StepSummary(stage=stage) for stage in context.stages}
        run.step_summaries = list(steps.values())
        if self.run_input.error and steps:
            run.has_input, run.step_summaries[0].status = True, "failed"
            run.step_summaries[0].note = self.run_input.error
        if "reflect" in steps and not self.has_model:
            steps["reflect"].status, steps["reflect"].note = "skipped", "It needs a model."
        is_review_due = self.has_model
        for step in run.step_summaries:
            if context.is_past_deadline():
                step.status, step.note = "skipped", "The run's deadline has passed."
                continue
            try:
                if is_review_due and step.stage not in _STAGES_WITHOUT_REVIEW:
                    is_review_due = False
                    run.has_input |= review_input(context, steps)
                run.candidates += _run_stage(context, step)
            except Exception as error:  # noqa: BLE001 - it is recorded, and the other stages still run
                step.status, step.note = "failed", format_error(error)
        _apply_gates(context, run)

        metrics = run.metrics_summary
        metrics.cost, metrics.wall_seconds = (
            _get_cost(self._get_cost_summary()),
            round(monotonic() - self._started_at, 3),
        )
        metrics.active_facts = len(self.snapshot.by_id)
        metrics.open_contradictions = len(list(self.snapshot.find_contradictions()))
        run.timed_out, run.finished_at = context.timed_out, self.ctx.now
        self._start_metering()
        return run

    def _start_metering(self) -> None:
        self._get_cost_summary, self._started_at = start_cost_meter(self.ctx), monotonic()

    def _attach_sessions(self, replayed_until: datetime | None) -> Attachment:
        run_input, sessions = self.run_input, list(self.options.sessions)
        if not sessions and run_input.files and not replayed_until:
            newest_turns = sorted(run_input.turns, key=lambda turn: turn.ended, reverse=True)
            sessions = [turn.session for turn in newest_turns]
        elif not sessions:
            sessions = discover_sessions(run_input.results, self.dreams.processed, replayed_until or self.ctx.now)
        return attach_sessions({session: self._get_scope(session) for session in sessions}, self._settings)

    def _get_readable_sessions(self) -> dict[str, Scope]:
        scopes = {session: self._get_scope(session) for session in self.options.sessions or self._known_sessions}
        boundary = self._settings.permission_boundary
        return {session: scope for session, scope in scopes.items() if scope and can_read_scope(scope, boundary)}

    def _get_scope(self, session: str) -> Scope | None:
        if explicit_scope := self.options.session_scopes.get(session):
            return explicit_scope
        if self._settings.permission_boundary.personal_mode:
            return "global"
        return self._scopes_by_lessons.get(session, "agent" if session in self._known_sessions else None)

    def _begin_run(self, attachment: Attachment, replayed_until: datetime | None) -> DreamRun:
        dreams, options, started_at = self.dreams, self.options, replayed_until or self.ctx.now
        run_id = f"dream-{started_at:%Y%m%dT%H%M%SZ}-{os.getpid()}"
        if duplicate_count := sum(run.dream_run_id.startswith(run_id) for run in dreams.runs):
            run_id += f"-{duplicate_count + 1}"
        if not dreams.runs:
            dreams.journal_revision = self.snapshot.revision
        run = DreamRun(
            dream_run_id=run_id,
            shadow=bool(replayed_until) or ((self._settings.is_shadow or options.dry_shadow) and not options.force),
            is_replayed=bool(replayed_until),
            started_at=started_at,
            input_store_revision=self.snapshot.revision,
            steering_profile=options.steering or self._settings.steering.profile,
            session_ids=list(attachment.attached),
            excluded_sessions=attachment.excluded,
        )
        dreams.runs.append(run)
        DREAM_STATE.write_state(self.ctx, dreams)  # so that a killed run is recorded
        return run


def run_and_promote(runner: DreamRunner, *, should_promote: bool) -> tuple[DreamRun, PromotionResult | None]:
    """Run the stages, and promote the run if `should_promote`, `options.force` or the config requires it.

    A run on the default input first replays history if `is_replay_due`, and afterwards calls `offer_go_live`.
    """
    store, dreams, options = runner.snapshot.store, runner.dreams, runner.options
    settings = load_config(runner.ctx).dreaming
    has_default_input = not (runner.run_input.files or options.sessions or options.compose or options.force)
    if not settings.is_shadow:
        list_unmet_criteria(store, dreams)  # Set `validated_at` before the shadow runs leave the lookback period.
    if has_default_input and is_replay_due(runner):
        print_stderr(f"Replayed {format_count(len(list(replay_history(runner))), 'night')} of history in shadow.")
    run, promotion = runner.run_stages(), None
    is_automatic = settings.promote_after_run
    if is_automatic is None:
        is_automatic = not run.shadow and settings.mode == "autonomous"
    if should_promote or options.force or is_automatic:
        promotion = promote_run(store, dreams, run, force=options.force, snapshot=runner.snapshot)
    if has_default_input:
        offer_go_live(store, dreams, run)
    return run, promotion


def _run_stage(context: DreamRunContext, step: StepSummary) -> list[Candidate]:
    # Skip rolled-back merges and retirements, which every run would otherwise propose again.
    candidates = (
        candidate
        for candidate in STAGE_FUNCTIONS[step.stage](context)
        if candidate.payload or not context.gates.check_rollback_history(candidate)
    )
    proposed_candidates = list(islice(candidates, MAX_PROPOSAL_COUNT * 10))
    proposed_candidates.sort(
        key=lambda candidate: not can_write_scope(candidate.scope, context.settings.permission_boundary)
    )
    step.proposals = min(len(proposed_candidates), MAX_PROPOSAL_COUNT)
    return proposed_candidates[:MAX_PROPOSAL_COUNT]


def _apply_gates(context: DreamRunContext, run: DreamRun) -> None:
    for candidate_number, candidate in enumerate(run.candidates, 1):
        candidate.entry_id = f"{candidate.stage}-{candidate_number}"
    context.gates.check_candidates(run.candidates)
    record_verdicts(context.dreams.findings, run.candidates)
    if run.passed:
        run.status, run.reason = "gated", "shadow" if run.shadow else ""
    elif run.candidates:
        run.status, run.reason = "quarantined", "all_candidates_blocked"
    elif {step.status for step in run.step_summaries} - {"skipped"} == {"failed"}:
        run.status, run.reason = "failed", "every_stage_failed"
    else:
        run.status, run.reason = "gated", "no_candidates"


def _get_cost(cost_summary: CostSummary) -> RunCost:
    cost_usd = sum(cost.tokens * USD_PER_TOKEN if cost.usd is None else cost.usd for cost in cost_summary.costs)
    return RunCost(calls=cost_summary.call_count, tokens=cost_summary.tokens, usd_proxy=round(cost_usd, 6))


def list_unreviewed_day_ends(runner: DreamRunner) -> list[datetime]:
    """Return the end of each past local day, within validation's lookback, with input that no run has reviewed."""
    ctx, dreams = runner.ctx, runner.dreams
    adjustments = list_adjustments(runner.run_input.results, ctx.agent)
    timestamps = [adjustment.at for adjustment in adjustments if not adjustment.has_mark(dreams.processed)]
    lessons = filter(is_reviewable, runner.snapshot.by_id.values())
    timestamps += [
        get_statement_time(lesson) for lesson in lessons if not is_lesson_processed(dreams, lesson, "contradictions")
    ]
    schedule = load_schedule(ctx)
    lookback_start = ctx.now - timedelta(days=load_config(ctx).dreaming.auto_promote.shadow_validation.lookback_days)
    local_dates = {
        schedule.get_local_date(timestamp) for timestamp in timestamps if lookback_start <= timestamp <= ctx.now
    }
    day_ends = {schedule.combine_local_time(local_date + timedelta(days=1), time(0)) for local_date in local_dates}
    # Input that the boundary or `compose` excludes stays unreviewed, and must not be replayed in every run.
    replayed_ends = {run.started_at for run in runner.dreams.runs if run.is_replayed and _is_run_complete(run)}
    return sorted(day_end for day_end in day_ends - replayed_ends if day_end <= ctx.now)


def is_replay_due(runner: DreamRunner) -> bool:
    """Return whether `validated_at` is unset and the unreviewed day count reaches `min_shadow_runs`."""
    rules = load_config(runner.ctx).dreaming.auto_promote.shadow_validation
    is_needed = rules.enabled and not runner.dreams.validated_at and runner.has_model
    return is_needed and len(list_unreviewed_day_ends(runner)) >= max(rules.min_shadow_runs, 2)


def replay_history(runner: DreamRunner) -> Iterator[DreamRun]:
    """Yield a shadow run for each unreviewed day, oldest first. Stop after the first incomplete run."""
    for day_end in list_unreviewed_day_ends(runner):
        yield (run := runner.run_stages(replayed_until=day_end))
        if not _is_run_complete(run):
            return


def _is_run_complete(run: DreamRun) -> bool:
    has_incomplete_step = any(step.status in ("failed", "partial") for step in run.step_summaries)
    return run.finished_at is not None and not run.timed_out and not has_incomplete_step


@dataclass(frozen=True)
class GoLiveResult:
    settings: dict[str, Any]  # what was written to the config, by dotted key
    applied_ids: list[str]  # the lessons that the pending changes added or changed


def offer_go_live(store: LessonStore, dreams: DreamState, run: DreamRun) -> None:
    """Enqueue the go-live offer, once per agent, if shadow validation passes and `run.passed` is not empty."""
    ctx, settings = store.ctx, load_config(store.ctx).dreaming
    if not settings.is_shadow or dreams.validated_at or dreams.offered_at or not run.passed:
        return
    if validate_shadow_runs(dreams, settings.auto_promote.shadow_validation, ctx.now).ok:
        enqueue_messages(ctx, [build_go_live_offer(run.passed, store.lessons, ctx.now)])
        dreams.offered_at = ctx.now


def handle_go_live_answer(ctx: Context, _subject: str, is_accepted: bool) -> str:
    """Apply the owner's answer to the offer, and return the reply. A rejection reverts an earlier acceptance."""
    if is_accepted:
        go_live(ctx)
        return "From now on I apply what I find at night. The weekly digest lists each change."
    if not load_config(replace(ctx)).dreaming.is_shadow:
        save_settings(ctx, {("dreaming", "candidateStore", "shadow"): True})
    return "I will change nothing at night."


def go_live(ctx: Context) -> GoLiveResult:
    """Enable promotion and rollback, and promote the passed shadow candidates. Idempotent; makes no model call.

    Raise `ClawbackError` unless shadow validation passes or `offered_at` is set.
    """
    settings, dreaming_config = dict(_LIVE_SETTINGS), load_config(ctx).dreaming
    if dreaming_config.promote_after_run is False and dreaming_config.mode == "autonomous":
        settings["dreaming", "promoteAfterRun"] = True
    applied_ids: list[str] = []
    with edit_dream_state(ctx) as dreams:
        if dreams.offered_at:
            dreams.validated_at = dreams.validated_at or ctx.now
        if unmet_criteria := list_unmet_criteria(LessonStore(ctx), dreams):
            raise ClawbackError(
                f"Shadow validation does not pass yet: {'; '.join(unmet_criteria)}. Nothing was changed."
            )
        if not ctx.dry_run:
            save_settings(ctx, settings)
        store = LessonStore(replace(ctx)).load_changes()  # a new context loads the new config
        if not ctx.dry_run and dreaming_config.mode == "autonomous" and dreams.runs and dreams.runs[-1].passed:
            runner = DreamRunner(LessonSnapshot(store), dreams, load_run_input(store), RunOptions(use_model=False))
            applied_ids = promote_run(store, dreams, runner.run_stages(), snapshot=runner.snapshot).applied_ids
    if dreams.offered_at:
        withdraw_messages(ctx, [GO_LIVE_OFFER_ID])
    if applied_ids:
        publish_changes(store, dreams)
    return GoLiveResult({".".join(key): value for key, value in settings.items()}, applied_ids)
