"""A `track-goals` run: import the inbox, queue the weekly statuses that are due, and sync the skills."""

from collections.abc import Callable
from datetime import datetime, timedelta

from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.records import MetricReading
from clawback.core.stdio import emit_result, print_stderr
from clawback.goals.inbox import INBOX_STATE, InboxResult, UnreadableInboxError, process_inbox
from clawback.goals.lifecycle import (
    build_approach_request,
    get_next_check_in,
    load_goal_schedule,
    log_goal_event,
    sync_goal_skills,
)
from clawback.goals.store import Goal, Metric, edit_goals, get_goals_path, read_goals
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message
from clawback.outbox.store import enqueue_messages, enqueue_notice, withdraw_matching_messages
from clawback.text.formatting import format_count, format_number, round_for_display
from clawback.text.markdown import escape_inline, format_excerpt
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest, normalize_text
lazy from clawback.config.loading import load_config
lazy from clawback.watches.store import read_watches

WEEK = timedelta(days=7)
_MAX_SECTION_LINE_COUNT = 5


def format_weekly_status(goal: Goal, readings: list[MetricReading], schedule: Schedule, now: datetime) -> str:
    """Format the metric, the last three notes, blockers, next steps and questions."""

    def format_local_date(timestamp: datetime) -> str:
        return f"{schedule.get_local_time(timestamp):%-d %b}"

    parts = [f"Weekly status: {_escape_text(goal.description)}"]
    if goal.metric:
        staleness_note = (
            f" Last read on {format_local_date(readings[-1].at)}." if readings and now - readings[-1].at > WEEK else ""
        )
        parts.append(format_metric(goal.metric, readings) + staleness_note)
    note_lines = [
        f"{format_local_date(note.timestamp)}: {_escape_text(note.summary)}"
        + (f" ({_escape_text(note.what_changed)})" if note.what_changed else "")
        for note in goal.progress_notes[-3:]
    ]
    blocker_lines = [
        f"{_escape_text(blocker.description)} (since {format_local_date(blocker.since)}"
        + (f", waiting on {_escape_text(blocker.waiting_on)})" if blocker.waiting_on else ")")
        for blocker in goal.blockers
    ]
    next_step_lines = [_escape_text(todo.text) for todo in goal.open_todos] or [_escape_text(goal.active_approach)]
    sections = {
        "Progress": note_lines,
        "Blockers": blocker_lines,
        "Next steps": next_step_lines,
        "Questions": _list_questions(goal, now),
    }
    for title, lines in sections.items():
        if lines := [line for line in lines if line]:
            omitted_count = len(lines) - _MAX_SECTION_LINE_COUNT
            overflow_lines = [f"and {omitted_count} more"] if omitted_count > 0 else []
            parts.append("\n- ".join([f"{title}:", *lines[:_MAX_SECTION_LINE_COUNT], *overflow_lines]))
    return "\n\n".join(parts)


def build_status_guidance(goal: Goal, readings: list[MetricReading], now: datetime) -> str:
    if not goal.metric or (readings and now - readings[-1].at <= WEEK):
        return f"Record what the owner answers with the goal tools, under id {goal.id!r}."
    return (
        f"The metric has no recent value. If you can look it up (goal_list tells where), do so first, lead with it, "
        f"and record it as `value` with goal_progress, id {goal.id!r}. Never guess it."
    )


def format_metric(metric: Metric, readings: list[MetricReading]) -> str:
    name, target = _escape_text(metric.name), format_number(metric.target, metric.unit and escape_inline(metric.unit))
    if not readings:
        return f"{name}: no value yet; the target is {target}."
    latest_value = readings[-1].value
    baseline = readings[0].value if metric.baseline is None else metric.baseline
    # A percentage of the target is meaningless for a metric that should decrease.
    is_decreasing = baseline > metric.target
    percentages = [f"{latest_value / metric.target:.0%}"] if metric.target > 0 and not is_decreasing else []
    if baseline != metric.target and baseline and (is_decreasing or metric.baseline is not None):
        percentages.append(
            f"{(latest_value - baseline) / (metric.target - baseline):z.0%} of the way from {format_number(baseline)}"
        )
    percentage_text = f" ({', '.join(percentages)})" if percentages else ""
    is_reached = latest_value <= metric.target if is_decreasing else latest_value >= metric.target
    rate_text = "The target is reached." if is_reached else _format_weekly_rate(metric, readings)
    return f"{name}: {format_number(latest_value)} against a target of {target}{percentage_text}. {rate_text}".rstrip()


def _format_weekly_rate(metric: Metric, readings: list[MetricReading]) -> str:
    """Format the weekly rate since the latest reading that is at least four weeks old, or else since the first."""
    last_reading = readings[-1]
    first_reading = next(
        (reading for reading in reversed(readings) if last_reading.at - reading.at >= 4 * WEEK), readings[0]
    )
    if last_reading.at - first_reading.at < timedelta(days=1):
        return ""
    weekly_rate = (last_reading.value - first_reading.value) / ((last_reading.at - first_reading.at) / WEEK)
    remaining_weeks = (metric.target - last_reading.value) / weekly_rate if weekly_rate else 0
    forecast = (
        f"about {format_count(max(round(remaining_weeks), 1), 'week')} to go"
        if 0 < remaining_weeks < 520
        else "which will not get there"
    )
    return f"Pace: {'+' * (weekly_rate > 0)}{format_number(round_for_display(weekly_rate))} a week, {forecast}."


def _list_questions(goal: Goal, now: datetime) -> list[str]:
    last_activity_at = max([goal.updated_at, *(note.timestamp for note in goal.progress_notes)])
    conditions_by_question = {
        f"Nothing was recorded for {(now - last_activity_at) // WEEK} weeks. Go on, or pause this goal?": (
            now - last_activity_at >= 2 * WEEK
        ),
        "Can you clear a blocker, or should I work around it?": bool(goal.blockers),
        "Every todo is done. Is the goal complete, or what comes next?": bool(goal.todos and not goal.open_todos),
        "What should the first step be?": not goal.todos and not goal.progress_notes,
    }
    return [question for question, is_applicable in conditions_by_question.items() if is_applicable]


def _escape_text(text: str) -> str:
    return format_excerpt(text, 240)


def track_goals(ctx: Context, read_initial_offset: Callable[[], int]) -> None:
    """Import the inbox, queue the due statuses, and sync the goal skills.

    `read_initial_offset` returns how many bytes of the inbox were processed before the first run.
    """
    schedule = load_goal_schedule(ctx)
    fingerprints = get_file_fingerprints(ctx, [ctx.resolve_path(load_config(ctx).goals.inbox_path)])
    with hold_lock(ctx, get_goals_path(ctx)):
        inbox_result = _import_inbox(ctx, schedule, read_initial_offset)
        _queue_statuses(ctx, schedule)
        fingerprints = get_file_fingerprints(ctx, [get_goals_path(ctx)]) | fingerprints
        sync_goal_skills(ctx, goals := read_goals(ctx))
    for error in inbox_result.errors:
        enqueue_notice(ctx, f"inbox-{compute_digest(error, 12)}", f"In the goals' inbox: {error}")
    if not inbox_result.has_partial_line:
        mark_idle(ctx, _get_next_run_time(goals, schedule, ctx.now), fingerprints)
    if inbox_result.errors:
        raise ClawbackError(f"In the goals' inbox: {' '.join(inbox_result.errors)}")


def _import_inbox(ctx: Context, schedule: Schedule, read_initial_offset: Callable[[], int]) -> InboxResult:
    """Create or reword the goals for new inbox entries, and log each change.

    The goals are written before the inbox state. After a crash between the writes, lines match by text.
    """
    try:
        with INBOX_STATE.edit_state(ctx) as inbox, edit_goals(ctx) as goals:
            result = process_inbox(ctx, inbox, goals, schedule, 0 if inbox.imported else read_initial_offset())
            _request_approaches(ctx, result.created, goals)
    except UnreadableInboxError as error:
        return InboxResult(errors=[str(error)])
    changes = [("goal_created", goal, {"source": "inbox"}) for goal in result.created]
    changes += [("goal_reworded", goal, {"was": old_description}) for goal, old_description in result.reworded]
    for event, goal, fields in changes:
        log_goal_event(ctx, event, goal, **fields)
        emit_result(
            ctx, {"type": event, "goal_id": goal.id, "text": goal.description}, f"{goal.id}  {goal.description}"
        )
    return result


def _request_approaches(ctx: Context, created_goals: list[Goal], goals: list[Goal]) -> None:
    if not created_goals:
        return
    # A killed run may have queued a request for a goal that it never stored.
    valid_ids = {build_approach_request(goal).id for goal in goals}
    withdraw_matching_messages(ctx, lambda message: message.kind == "goal_decompose" and message.id not in valid_ids)
    enqueue_messages(ctx, [build_approach_request(goal) for goal in created_goals])


def _queue_statuses(ctx: Context, schedule: Schedule) -> None:
    now, next_check_in = ctx.now, get_next_check_in(ctx, schedule)
    with edit_goals(ctx) as goals:
        for goal in goals:
            if goal.status == "active" and not goal.next_status_delivery:
                goal.next_status_delivery = next_check_in
        due_goals = [goal for goal in goals if goal.is_status_due(now)]
        if due_goals and not schedule.is_active(now):
            print_stderr("Deferred the weekly statuses until the active hours.")
            return log_initiative_event(ctx, "goals", "check_skipped", reason="outside_hours")
        messages = [_build_status_message(ctx, goal, schedule, next_check_in) for goal in due_goals]
        if due_goals:
            # A new status supersedes an undelivered one.
            id_prefixes = tuple(f"goal-status-{goal.id}-" for goal in due_goals)
            new_ids = {message.id for message in messages}
            withdraw_matching_messages(
                ctx, lambda message: message.id.startswith(id_prefixes) and message.id not in new_ids
            )
        enqueue_messages(ctx, messages)
        for goal in due_goals:
            goal.last_status_at, goal.next_status_delivery = now, next_check_in
    for goal, message in zip(due_goals, messages, strict=True):
        log_goal_event(ctx, "status_delivered", goal)
        text = redact_text(message.text)
        emit_result(ctx, {"type": "status_delivered", "goal_id": goal.id, "id": message.id, "text": text}, f"{text}\n")
    return None


def _build_status_message(ctx: Context, goal: Goal, schedule: Schedule, expires_at: datetime) -> Message:
    readings, now = _list_readings(ctx, goal), ctx.now
    return Message(
        id=f"goal-status-{goal.id}-{schedule.get_local_date(goal.next_status_delivery or now)}",
        kind="goal_status",
        text=format_weekly_status(goal, readings, schedule, now),
        guidance=build_status_guidance(goal, readings, now),
        expires_at=expires_at,
    )


def _list_readings(ctx: Context, goal: Goal) -> list[MetricReading]:
    """Return the readings from progress notes and from the watch with the metric's name, oldest first."""
    if not (metric := goal.metric):
        return []
    watch_readings = [
        reading
        for watch in read_watches(ctx)
        if normalize_text(watch.name) == normalize_text(metric.name)
        for reading in watch.readings
    ]
    return sorted([*metric.readings, *watch_readings], key=lambda reading: reading.at)


def _get_next_run_time(goals: list[Goal], schedule: Schedule, now: datetime) -> datetime:
    due_times = [goal.next_status_delivery or now for goal in goals if goal.status == "active"]
    return schedule.get_next_active_time(max(min(due_times), now)) if due_times else now + timedelta(days=365)
