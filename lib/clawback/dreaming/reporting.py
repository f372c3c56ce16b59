"""Describe the runs: the overview for other programs, messages to the owner, and the output of `dream-run`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any

from clawback.core.context import Context
from clawback.core.stdio import print_stderr, print_warning
from clawback.dreaming.gates import GO_LIVE_COMMAND, ShadowValidationResult, validate_shadow_runs
from clawback.dreaming.store import (
    GO_LIVE_OFFER_ID,
    Candidate,
    DreamRun,
    DreamState,
    get_rollback_key,
    read_dream_state,
)
from clawback.lessons.lesson import Lesson, format_held_notice
from clawback.text.formatting import format_count, truncate_line
lazy from clawback.config.loading import load_config
lazy from clawback.lessons.store import LessonStore
lazy from clawback.outbox.messages import Message
lazy from clawback.outbox.store import enqueue_notice
lazy from clawback.text.markdown import escape_inline
lazy from clawback.text.redaction import redact_line

STALL_DAY_COUNT = 10

_OFFER_LIFETIME = timedelta(days=14)
_MAX_OFFERED_CHANGE_COUNT = 10
_MAX_SUMMARISED_CHANGE_COUNT = 3
_MAX_TEXT_CHARS = 160

type Lessons = Mapping[str, Lesson]

_REPORT_LEGEND = (
    "candidatePromoteRatio is the share of candidates that passed the gates, and blockedBy names the gates that "
    "stopped the rest. Many rollbacks mean that the gates are too loose; many quarantines, that they or the scope are "
    "too tight. usdProxy takes $3 for a million tokens where the model tells no price."
)


@dataclass(frozen=True)
class DreamOverview:
    runs: list[DreamRun]  # newest first
    shadow: bool
    validation: ShadowValidationResult
    state: str  # one line, which names the go-live command once validation passes
    warnings: list[str]
    waiting: list[str]  # the owner's pending actions; empty unless the mode is supervised


def get_dream_overview(ctx: Context, dreams: DreamState | None = None) -> DreamOverview:
    dreams, settings = dreams or read_dream_state(ctx), load_config(ctx).dreaming
    runs = sorted(dreams.runs, key=lambda run: run.started_at)[::-1]
    validation = validate_shadow_runs(dreams, settings.auto_promote.shadow_validation, ctx.now)
    if not settings.is_shadow:
        state = "Dreaming is live."
    elif validation.ok:
        state = f"Dreaming is in shadow, and shadow validation passes. Go live with `{GO_LIVE_COMMAND}`."
    else:
        state = f"Dreaming is in shadow. Shadow validation does not pass yet: {'; '.join(validation.reasons)}."
    warnings = [
        *settings.list_deprecation_warnings(),
        *filter(None, [get_stall_warning(runs)]),
        *_list_regression_warnings(runs),
    ]
    pending_actions = _list_pending_actions(ctx, runs) if settings.mode == "supervised" else []
    return DreamOverview(runs, settings.is_shadow, validation, state, warnings, pending_actions)


def get_stall_warning(runs: list[DreamRun]) -> str:
    """Return a warning if `runs`, newest first, promoted nothing on the last `STALL_DAY_COUNT` run dates."""
    stalled_runs = list(takewhile(lambda run: run.promoted_at is None, runs))
    stalled_runs = [run for run in stalled_runs if not run.is_replayed]
    run_dates = sorted({run.started_at.date() for run in stalled_runs})
    if len(run_dates) < STALL_DAY_COUNT:
        return ""
    recent_runs = [run for run in stalled_runs if run.started_at.date() >= run_dates[-STALL_DAY_COUNT]]
    unpromoted_reasons = [run.reason or "not_promoted" for run in recent_runs if run.passed]
    gate_reasons = [candidate.reason for run in recent_runs for candidate in run.candidates]
    failure_reasons = [
        f"stage_failed:{step.stage}" for run in recent_runs for step in run.step_summaries if step.status == "failed"
    ]
    exclusion_reasons = [
        exclusion.reason for run in recent_runs if not run.session_ids for exclusion in run.excluded_sessions
    ]
    if not (causes := unpromoted_reasons or gate_reasons or failure_reasons or exclusion_reasons):
        return ""  # A run without candidates is not a stall.
    top_cause, occurrence_count = Counter(causes).most_common(1)[0]
    frequency_text = f" ({format_count(occurrence_count, 'time')} in the last {STALL_DAY_COUNT} nights)"
    return (
        f"Nothing was promoted in {len(run_dates)} nights. The gate responsible is `{top_cause}`{frequency_text}. "
        f"See `dream-run status {recent_runs[0].dream_run_id}`."
    )


def _list_regression_warnings(runs: list[DreamRun]) -> list[str]:
    return [
        f"Outcomes fell after {run.dream_run_id}. Undo it with `dream-run rollback {run.dream_run_id}`."
        for run in runs
        if run.observing and (outcome := run.metrics_summary.outcome) and outcome.decision == "rollback"
    ]


def _list_pending_actions(ctx: Context, runs: list[DreamRun]) -> list[str]:
    """Return the pending owner actions in supervised mode, each with its command.

    Only the newest run is listed, because it repeats the unpromoted candidates of earlier runs.
    """
    actions = []
    if (run := next((run for run in runs if run.status != "running"), None)) and run.status == "gated" and run.passed:
        force_option = " --force" if run.shadow or load_config(ctx).dreaming.is_shadow else ""
        change_count_text = format_count(len(run.passed), "change")
        actions.append(f"{change_count_text} passed the gates: `dream-run promote {run.dream_run_id}{force_option}`.")
    if held_count := LessonStore(ctx).load_changes().count_held_lessons():
        actions.append(format_held_notice(held_count))
    return actions


def build_go_live_offer(candidates: Sequence[Candidate], lessons: Lessons, now: datetime) -> Message:
    change_descriptions = _describe_changes(candidates, lessons, _MAX_OFFERED_CHANGE_COUNT)
    return Message(
        id=GO_LIVE_OFFER_ID,
        kind="offer",
        effect=GO_LIVE_OFFER_ID,
        expires_at=now + _OFFER_LIFETIME,
        text="I have been reviewing our conversations at night, without changing anything. Shall I make the changes "
        "below, and apply what I find from now on? I take a change back if things go worse after it.",
        detail="\n".join(f"- {description}" for description in change_descriptions),
    )


def notify_rollback(ctx: Context, run: DreamRun, lessons: Lessons) -> None:
    text = f"Things went worse after a nightly change, so I took it back: {_summarise_changes(run, lessons)}."
    enqueue_notice(ctx, get_rollback_key(run), text)


def list_digest_lines(store: LessonStore, since: datetime) -> list[str]:
    """Return a line for each promotion and each rollback after `since`, rollbacks first."""
    runs = [run for run in read_dream_state(store.ctx).runs if run.promoted_at]
    rollbacks = [("Rolled back", run) for run in runs if run.rolled_back_at and run.rolled_back_at > since]
    promotions = [("Applied", run) for run in runs if run.promoted_at and run.promoted_at > since]
    return [f"{verb}: {_summarise_changes(run, store.lessons)}." for verb, run in (*rollbacks, *promotions)]


def _summarise_changes(run: DreamRun, lessons: Lessons) -> str:
    applied_candidates = [candidate for candidate in run.candidates if candidate.reverse_plan]
    return (
        "; ".join(_describe_changes(applied_candidates, lessons, _MAX_SUMMARISED_CHANGE_COUNT)) or "a forgotten lesson"
    )


def _describe_changes(candidates: Sequence[Candidate], lessons: Lessons, max_count: int) -> list[str]:
    lines = [_describe_change(candidate, lessons) for candidate in candidates[:max_count]]
    return lines + [f"and {len(candidates) - max_count:,} more"] * (len(candidates) > max_count)


def _describe_change(candidate: Candidate, lessons: Lessons) -> str:
    draft = candidate.payload or lessons.get(candidate.retires[0] if candidate.op == "delete" else candidate.target)
    text = f"“{escape_inline(redact_line(draft.text, _MAX_TEXT_CHARS))}”" if draft else "a deleted lesson"
    verbs_by_operation = {"delete": "drop", "merge": "merge similar lessons into", "supersede": "replace a lesson with"}
    return f"{verbs_by_operation.get(candidate.op, 'remember')} {text}"


def build_run_record(run: DreamRun) -> dict[str, Any]:
    decisions = [
        {"entryId": candidate.entry_id, "pass": candidate.passed, "reason": candidate.reason or None}
        for candidate in run.candidates
    ]
    gate_report = {"ok": run.status != "quarantined", "wouldPromote": bool(run.passed), "decisions": decisions}
    return run.dump_json_fields("candidates") | {"candidateCount": len(run.candidates), "gateReport": gate_report}


def build_candidate_record(candidate: Candidate, lessons: Lessons) -> dict[str, Any]:
    return candidate.dump_json_fields() | {"text": _format_candidate_text(candidate, lessons)}


def format_run_line(run: DreamRun) -> str:
    outcome = run.metrics_summary.outcome
    notes = [f"{len(run.passed)} of {len(run.candidates)} passed" if run.candidates else "", run.reason]
    notes += (
        ["shadow"] * (run.shadow and run.reason != "shadow")
        + ["timed out"] * run.timed_out
        + ["replayed"] * run.is_replayed
    )
    notes += [f"observed: {outcome.decision}"] if outcome and run.status == "promoted" else []
    return f"{run.dream_run_id:<32}  {run.status:<11}  {', '.join(filter(None, notes))}"


def format_run_details(run: DreamRun, lessons: Lessons) -> str:
    lines = [format_run_line(run), f"Attached {format_count(len(run.session_ids), 'session')}."]
    for reason, session_count in Counter(exclusion.reason for exclusion in run.excluded_sessions).items():
        session_ids = ", ".join(
            exclusion.session_id for exclusion in run.excluded_sessions if exclusion.reason == reason
        )
        lines.append(f"Left out {session_count}, for {reason}: {truncate_line(session_ids, 120)}")
    lines += [
        f"  {step.stage:<15}  {step.status:<7}  {step.proposals:>2}  {step.note}".rstrip()
        for step in run.step_summaries
    ]
    for candidate in run.candidates:
        support_text = format_count(len(candidate.evidence.sessions), "conversation")
        lines += [
            "",
            f"{candidate.entry_id}: {candidate.op}, scope {candidate.scope}, {support_text}",
            f"  {_format_candidate_text(candidate, lessons)}",
            f"  {candidate.status}{f': {candidate.reason}. {candidate.detail}' if candidate.reason else ''}",
        ]
    if outcome := run.metrics_summary.outcome:
        lines += ["", f"Observed on {outcome.at:%Y-%m-%d}: {outcome.decision}, as {outcome.reason}."]
    return "\n".join(lines)


def print_overview(overview: DreamOverview) -> None:
    for warning in overview.warnings:
        print_warning(warning)
    print_stderr(overview.state)
    for pending_action in overview.waiting:
        print_stderr(f"Waiting for you: {pending_action}")


def _format_candidate_text(candidate: Candidate, lessons: Lessons) -> str:
    retirement_suffix = (
        f" (retires {', '.join(candidate.retires)})" if candidate.retires and candidate.op != "delete" else ""
    )
    if candidate.payload:
        return candidate.payload.text + retirement_suffix
    lesson_id = candidate.retires[0] if candidate.op == "delete" else candidate.target
    return f"[{lesson_id}] {lessons[lesson_id].text if lesson_id in lessons else '(gone)'}{retirement_suffix}"


def build_cost_report(runs: Sequence[DreamRun], limit: int) -> dict[str, Any]:
    """Return the totals over all `runs`, and the records of the first `limit`."""
    status_counts, costs = Counter(run.status for run in runs), [run.metrics_summary.cost for run in runs]
    proposed_count, passed_count = sum(len(run.candidates) for run in runs), sum(len(run.passed) for run in runs)
    totals = {
        "runs": len(runs),
        "cost": {
            "tokens": sum(cost.tokens for cost in costs),
            "usdProxy": round(sum(cost.usd_proxy for cost in costs), 6),
        },
        "promoted": status_counts["promoted"],
        "rolledBack": status_counts["rolled_back"],
        "quarantined": status_counts["quarantined"],
        "failed": status_counts["failed"],
        "candidatePromoteRatio": passed_count / proposed_count if proposed_count else 0,
        "blockedBy": dict(
            Counter(candidate.reason for run in runs for candidate in run.candidates if candidate.reason).most_common()
        ),
    }
    listed_fields = {"dream_run_id", "status", "reason", "shadow", "started_at", "metrics_summary"}
    run_records = [run.model_dump(mode="json", by_alias=True, include=listed_fields) for run in runs[:limit]]
    return {"totals": totals, "perRun": run_records, "howToRead": _REPORT_LEGEND}


def format_cost_report(runs: Sequence[DreamRun], totals: dict[str, Any]) -> str:
    status_text = (
        f"{totals['promoted']} promoted, {totals['rolledBack']} rolled back, {totals['quarantined']} quarantined"
    )
    lines = [
        f"{format_count(totals['runs'], 'run')}: {status_text}, {totals['failed']} failed.",
        f"Cost: {format_count(totals['cost']['tokens'], 'token')}, about ${totals['cost']['usdProxy']:.2f}.",
        f"{totals['candidatePromoteRatio']:.0%} of the candidates passed the gates.",
        *(f"  {blocked_count:>4} stopped by {gate}" for gate, blocked_count in totals["blockedBy"].items()),
    ]
    return "\n".join([*lines, *map(format_run_line, runs)])
