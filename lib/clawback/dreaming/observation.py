"""Compare turn outcomes before and after each promotion, and roll back a run that caused a regression.

A run is tested daily, and each test risks a false positive. Only the primary test, the first with enough data,
uses `_PRIMARY_Z_THRESHOLD`. The others use the stricter `_INTERIM_Z_THRESHOLD`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import chain, pairwise

from clawback.config.schema import AutoRollback
from clawback.conversation.results import ReaderResult, get_reader_results
from clawback.core.context import Context
from clawback.core.stdio import print_stderr
from clawback.dreaming.promotion import RollbackResult, roll_back_run
from clawback.dreaming.reporting import notify_rollback
from clawback.dreaming.sessions import get_chat_key
from clawback.dreaming.store import (
    ChangeAudience,
    Decision,
    DreamRun,
    DreamState,
    Observation,
    SignalSource,
    WindowMetrics,
)
from clawback.evidence.fixes import are_failures_resolved
from clawback.evidence.outcomes import classify_outcome
from clawback.gate.incidents import list_corrections
from clawback.host.feed import Feed, NoTranscriptsError
from clawback.lessons.store import LessonStore
from clawback.turns import StopStep, Turn
lazy from clawback.config.loading import load_config

# Other senders must not be able to force a rollback, and heartbeat turns would dominate the sample.
_COUNTED_SPEAKERS = ("owner", "cron", "subagent")

BASELINE_PERIOD = timedelta(days=7)
MAX_OBSERVATION_PERIOD = timedelta(days=30)
_PRIMARY_TEST_TURN_COUNT, _FINAL_TEST_TURN_COUNT = 40, 160
_MIN_SESSION_COUNT = 3
_MIN_BLEND_COUNT = 5  # per signal and window; with fewer, one sample would dominate the result
_TASK_WEIGHT = 0.75
_INTERIM_Z_THRESHOLD, _PRIMARY_Z_THRESHOLD = 2.6, 1.85
_MAX_DISPERSION = 2

_MAX_EARLIER_OUTCOME_COUNT = 30


@dataclass(frozen=True)
class TurnOutcome:
    at: datetime
    conversation: str
    task_succeeded: bool | None = None  # None if the turn had no tool call, or its outcome is unknown
    is_accepted: bool | None = None  # False if the owner's next message corrected it; None if none was read
    has_failed_call: bool = False
    session_key: str = ""
    is_private: bool = True

    @property
    def session_day(self) -> tuple[str, date]:
        """The sampling unit. It includes the date, because a conversation can span many days."""
        return self.conversation, self.at.date()

    def is_in_audience(self, audience: ChangeAudience) -> bool:
        return audience.everyone or (self.is_private and (audience.owner or self.session_key in audience.session_keys))


def list_turn_outcomes(turns: Iterable[Turn], results: Iterable[ReaderResult], agent: str) -> Iterator[TurnOutcome]:
    """Yield the outcome of each turn that has a task result or owner feedback.

    `turns` must be chronological within each session. Owner messages outside the periods of `results` are ignored.
    """
    read_periods, correction_keys = defaultdict(list), set()
    for result in results:
        read_periods[result.conversation].append((result.started, result.ended))
        correction_keys |= {
            (result.conversation, correction.turn_id) for correction in list_corrections(result, include_minor=True)
        }
    for turn, next_turn in pairwise(chain(turns, [None])):
        if turn is None or turn.speaker not in _COUNTED_SPEAKERS:
            continue
        is_accepted = None
        has_owner_reply = next_turn and next_turn.conversation == turn.conversation and next_turn.speaker == "owner"
        if (
            next_turn
            and has_owner_reply
            and any(
                period_start <= next_turn.started <= period_end
                for period_start, period_end in read_periods[turn.conversation]
            )
        ):
            is_accepted = (turn.conversation, next_turn.id) not in correction_keys
        task_succeeded, has_failed_call = _get_task_outcome(turn)
        if task_succeeded is not None or is_accepted is not None:
            yield TurnOutcome(
                turn.started,
                turn.conversation,
                task_succeeded=task_succeeded and is_accepted is not False,
                is_accepted=is_accepted,
                has_failed_call=has_failed_call,
                session_key=get_chat_key(turn.session_key, agent),
                is_private=turn.audience.is_private,
            )


def _get_task_outcome(turn: Turn) -> tuple[bool | None, bool]:
    """Return whether every failed call was resolved (None if unknown), and whether any call failed."""
    calls = turn.calls
    call_outcomes = [classify_outcome(call) for call in calls]
    if not calls or call_outcomes[-1] in ("interrupted", "unknown") or isinstance(turn.steps[-1], StopStep):
        return None, False
    failed_indexes = [index for index, outcome in enumerate(call_outcomes) if outcome == "failure"]
    return are_failures_resolved(calls, failed_indexes), bool(failed_indexes)


Turns = Sequence[TurnOutcome]


@dataclass(frozen=True)
class MetricOverrides:
    """Command-line values for the window after promotion. An overridden rate is treated as exact."""

    effect_score: float | None = None
    success_rate: float | None = None
    retry_rate: float | None = None
    sessions: int | None = None


def decide_outcome(
    baseline_turns: Turns,
    observed_turns: Turns,
    rules: AutoRollback,
    promoted_at: datetime,
    now: datetime,
    overrides: MetricOverrides | None = None,
    *,
    had_primary_test: bool = False,
) -> Observation:
    signal_source = _get_shared_source(baseline_turns, observed_turns)
    baseline = compute_window_metrics(
        baseline_turns, signal_source or _get_shared_source(baseline_turns, baseline_turns)
    )
    observed_metrics = _apply_overrides(
        compute_window_metrics(observed_turns, signal_source or _get_shared_source(observed_turns, observed_turns)),
        overrides or MetricOverrides(),
    )
    has_window_elapsed = now >= promoted_at + timedelta(hours=rules.observe_window_hours)
    has_period_ended = now >= promoted_at + MAX_OBSERVATION_PERIOD
    is_overridden = observed_metrics.signal_source == "given"
    decision: Decision = "insufficient_data"
    z_score, is_final, has_enough_data = 0.0, has_period_ended, False
    if observed_metrics.sessions < _MIN_SESSION_COUNT:
        reason = f"{observed_metrics.sessions} of the {_MIN_SESSION_COUNT} conversations needed could see the change"
    elif baseline.signal_source == "none":
        reason = "there is no baseline"
    elif not signal_source and not is_overridden:
        reason = f"the baseline has {baseline.signal_source}, and the time after it {observed_metrics.signal_source}"
    else:
        groups = [_group_by_session_day(window, signal_source) for window in (baseline_turns, observed_turns)]
        z_score = 0 if is_overridden else _compute_z_score(*groups)
        sample_count = sum(map(len, groups[1])) if has_window_elapsed and not is_overridden else 0
        has_enough_data = has_period_ended or sample_count >= _PRIMARY_TEST_TURN_COUNT
        is_final = has_period_ended or sample_count >= _FINAL_TEST_TURN_COUNT
        z_threshold = _PRIMARY_Z_THRESHOLD if has_enough_data and not had_primary_test else _INTERIM_Z_THRESHOLD
        reason = f"the effect went from {baseline.effect_score:.2f} to {observed_metrics.effect_score:.2f}"
        if round(baseline.effect_score - observed_metrics.effect_score, 9) < rules.regression_threshold:
            decision, is_final = "keep", has_enough_data
        elif is_overridden or z_score >= z_threshold:
            decision = "rollback"
        else:
            decision, reason = "keep" if is_final else "insufficient_data", f"{reason}, which may be noise"
    return Observation(
        at=now,
        decision=decision,
        reason=reason,
        window_start=promoted_at,
        window_elapsed=has_window_elapsed,
        baseline=baseline,
        after=observed_metrics,
        z=round(z_score, 3),
        had_main_look=had_primary_test or (has_enough_data and decision != "rollback"),
        final=is_final,
    )


def compute_window_metrics(turns: Turns, source: SignalSource | None) -> WindowMetrics:
    task_turns = [turn for turn in turns if turn.task_succeeded is not None]
    accepted_count, corrected_count = (sum(turn.is_accepted is verdict for turn in turns) for verdict in (True, False))
    metrics = WindowMetrics(
        sessions=len({turn.session_day for turn in turns}),
        tasks=len(task_turns),
        successes=sum(turn.task_succeeded is True for turn in task_turns),
        praise=accepted_count,
        corrections=corrected_count,
        retry_rate=sum(turn.has_failed_call for turn in task_turns) / len(task_turns) if task_turns else None,
    )
    if source:
        task_weight = {"task_success": 1, "feedback_proxy": 0}.get(source, _TASK_WEIGHT)
        feedback_count = max(accepted_count + corrected_count, 1)
        success_rate = (
            task_weight * metrics.successes / max(len(task_turns), 1)
            + (1 - task_weight) * accepted_count / feedback_count
        )
        metrics.signal_source, metrics.success_rate, metrics.effect_score = source, success_rate, 2 * success_rate - 1
    return metrics


def _get_shared_source(baseline_turns: Turns, observed_turns: Turns) -> SignalSource | None:
    """Return the signal source common to `baseline_turns` and `observed_turns`, or None if there is none."""
    task_count = min(
        sum(turn.task_succeeded is not None for turn in window) for window in (baseline_turns, observed_turns)
    )
    feedback_count = min(
        sum(turn.is_accepted is not None for turn in window) for window in (baseline_turns, observed_turns)
    )
    if min(task_count, feedback_count) >= _MIN_BLEND_COUNT:
        return "blended"
    return "feedback_proxy" if feedback_count > task_count else "task_success" if task_count else None


def _apply_overrides(metrics: WindowMetrics, overrides: MetricOverrides) -> WindowMetrics:
    metrics.sessions = metrics.sessions if overrides.sessions is None else overrides.sessions
    metrics.retry_rate = metrics.retry_rate if overrides.retry_rate is None else overrides.retry_rate
    if overrides.success_rate is not None:
        metrics.signal_source, metrics.success_rate = "given", overrides.success_rate
        metrics.effect_score = 2 * overrides.success_rate - 1
    if overrides.effect_score is not None:
        metrics.signal_source, metrics.effect_score = "given", overrides.effect_score
    return metrics


def _group_by_session_day(turns: Turns, source: SignalSource | None) -> list[list[bool]]:
    """Group the turns' success flags by `session_day`. A turn with both signals counts once."""
    groups = defaultdict(list)
    for turn in turns:
        uses_task = source == "task_success" or (source == "blended" and turn.task_succeeded is not None)
        if (is_success := turn.task_succeeded if uses_task else turn.is_accepted) is not None:
            groups[turn.session_day].append(is_success)
    return list(groups.values())


def _compute_z_score(baseline_groups: list[list[bool]], observed_groups: list[list[bool]]) -> float:
    """Return the two-proportion z score, corrected for failures that cluster within conversations."""
    sample_counts = [sum(map(len, window)) for window in (baseline_groups, observed_groups)]
    success_counts = [sum(map(sum, window)) for window in (baseline_groups, observed_groups)]
    # On Anscombe's arcsine scale the variance depends only on the sample size, even for small windows.
    arcsine_rates = [
        2 * math.asin(math.sqrt((success_count + 3 / 8) / (sample_count + 3 / 4)))
        for success_count, sample_count in zip(success_counts, sample_counts, strict=True)
    ]
    variance = sum(1 / (sample_count + 0.5) for sample_count in sample_counts) * _estimate_dispersion(
        baseline_groups, observed_groups
    )
    return (arcsine_rates[0] - arcsine_rates[1]) / math.sqrt(variance)


def _estimate_dispersion(*windows: list[list[bool]]) -> float:
    """Return the overdispersion between conversations: Pearson's statistic, minus half its standard error."""
    chi_squared = degrees_of_freedom = 0.0
    for groups in windows:
        success_rate = sum(map(sum, groups)) / sum(map(len, groups))
        if 0 < success_rate < 1:
            chi_squared += sum(
                (sum(group) - success_rate * len(group)) ** 2 / (len(group) * success_rate * (1 - success_rate))
                for group in groups
            )
            degrees_of_freedom += len(groups) - 1
    return (
        min(max((chi_squared - math.sqrt(degrees_of_freedom / 2)) / degrees_of_freedom, 1), _MAX_DISPERSION)
        if degrees_of_freedom
        else 1
    )


@dataclass(frozen=True)
class ObservationResult:
    run: DreamRun
    observation: Observation
    rollback: RollbackResult | None


def observe_runs(
    store: LessonStore,
    dreams: DreamState,
    runs: Sequence[DreamRun],
    *,
    ignore_window: bool = False,
    overrides: MetricOverrides | None = None,
) -> Iterator[ObservationResult]:
    """Evaluate `runs`. With `ignore_window`, roll back before `observeWindowHours` has elapsed.

    Observation windows overlap, so one harmful run also lowers the metrics of adjacent runs. Evaluate in descending
    z score order, and defer other rollbacks until `suspected_run` is no longer observed or has been rolled back.
    """
    ctx, rules = store.ctx, load_config(store.ctx).dreaming.auto_rollback
    turns = _read_outcomes(ctx, min(map(_get_promotion_time, runs)) - BASELINE_PERIOD) if runs else []
    pending_runs = list(reversed(runs))
    suspected_run: DreamRun | None = None

    def evaluate_run(run: DreamRun) -> tuple[DreamRun, Observation]:
        had_primary_test = bool((last_outcome := run.metrics_summary.outcome) and last_outcome.had_main_look)
        return run, decide_outcome(
            *_split_windows(run, dreams, turns),
            rules,
            _get_promotion_time(run),
            ctx.now,
            overrides,
            had_primary_test=had_primary_test,
        )

    while pending_runs:
        run, observation = max(map(evaluate_run, pending_runs), key=lambda pair: pair[1].z)
        pending_runs.remove(run)
        if suspected_run and observation.decision == "rollback":
            observation.decision = "insufficient_data"
            observation.final = ctx.now >= _get_promotion_time(run) + MAX_OBSERVATION_PERIOD
            observation.reason += f", which {suspected_run.dream_run_id} explains better"
        _record_observation(run, observation, ctx.now)
        rollback = None
        if observation.decision == "rollback" and rules.enabled and (observation.window_elapsed or ignore_window):
            rollback = roll_back_run(store, run, f"Outcomes fell: {observation.reason}.")
            notify_rollback(ctx, run, store.lessons)
        elif run.observing and observation.z > 0:
            suspected_run = suspected_run or run
        yield ObservationResult(run, observation, rollback)


def _read_outcomes(ctx: Context, window_start: datetime) -> list[TurnOutcome]:
    try:
        feed = Feed(ctx)
    except NoTranscriptsError as cause:
        print_stderr(str(cause))
        return []
    now = ctx.now
    turns = (turn for turn in feed.iter_turns(since=window_start.timestamp()) if window_start <= turn.started <= now)
    outcomes = list(list_turn_outcomes(turns, get_reader_results(ctx), ctx.agent))
    feed.report_problems()
    return outcomes


def _split_windows(
    run: DreamRun, dreams: DreamState, turns: list[TurnOutcome]
) -> tuple[list[TurnOutcome], list[TurnOutcome]]:
    """Return the turns of the run's audience before and after promotion, without those of rolled-back periods."""
    promoted_at = _get_promotion_time(run)
    excluded_periods = [
        (other_run.audience, other_run.promoted_at, other_run.rolled_back_at)
        for other_run in dreams.runs
        if other_run is not run and other_run.promoted_at and other_run.rolled_back_at
    ]
    counted_turns = [
        turn
        for turn in turns
        if promoted_at - BASELINE_PERIOD <= turn.at <= promoted_at + MAX_OBSERVATION_PERIOD
        and turn.is_in_audience(run.audience)
        and not any(
            period_start < turn.at <= period_end and turn.is_in_audience(audience)
            for audience, period_start, period_end in excluded_periods
        )
    ]
    return [turn for turn in counted_turns if turn.at < promoted_at], [
        turn for turn in counted_turns if turn.at >= promoted_at
    ]


def _record_observation(run: DreamRun, observation: Observation, now: datetime) -> None:
    metrics = run.metrics_summary
    if metrics.outcome:
        metrics.earlier_outcomes = [*metrics.earlier_outcomes, metrics.outcome][-_MAX_EARLIER_OUTCOME_COUNT:]
    metrics.outcome = observation
    # A regression that was not rolled back remains under observation.
    has_open_regression = observation.decision == "rollback" and now < _get_promotion_time(run) + MAX_OBSERVATION_PERIOD
    run.observing = run.observing and (has_open_regression or not observation.final)


def _get_promotion_time(run: DreamRun) -> datetime:
    assert run.promoted_at is not None, f"run {run.dream_run_id} has promoted_at=None; expected a timestamp"
    return run.promoted_at
