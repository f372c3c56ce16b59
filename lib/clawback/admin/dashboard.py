"""`sapience/dashboard.md`: trust, acts, goals and job health on one Markdown page, built from the stores."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from pathlib import Path

from cronsim import CronSim

from clawback.admin.job_runs import JOB_RUNS
from clawback.admin.jobs import JOBS_BY_NAME, Job, list_enabled_jobs
from clawback.autonomy.acts import ACTS, ExecutedAction, list_executed_actions
from clawback.autonomy.tiers import list_trust_rows
from clawback.autonomy.trust import TrustEntry, TrustProfile, get_calibration_file, load_trust
from clawback.config.loading import load_config
from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import write_text
from clawback.core.logs import Event
from clawback.goals.store import get_goals_path, read_goals
from clawback.host.installation import INSTALLATION
from clawback.outbox.events import get_initiative_log
from clawback.skills.store import list_open_skill_proposals
from clawback.text.formatting import format_number
from clawback.text.markdown import escape_inline, format_table
from clawback.text.redaction import redact_line
from clawback.watches.store import Watch, get_watches_path, read_watches

_DAY = timedelta(days=1)
_MONTH = timedelta(days=30)
_MAX_NOTABLE_EVENT_COUNT = 15
_MAX_TIER_CHANGE_COUNT = 100
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_ROUTINE_EVENT_TYPES = {"pass_completed", "routing_completed", "item_queued", "item_suppressed", "proposals_deduped"}
_EVENT_DETAIL_FIELDS = ("name", "domain", "goal_id", "status", "outcome", "verdict", "value", "reason")
# For each value of an event's `plugin` field: its job, and the event types that indicate a non-idle run.
_JOBS_BY_PLUGIN = {
    "thinking": ("think-pass", {"pass_completed"}),
    "sapience": ("route-proposals", {"routing_completed"}),
    "feedback": ("take-feedback", {"signal_detected"}),
    "goals": ("track-goals", {"status_delivered", "goal_created"}),
}


def get_dashboard_path(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).output.dashboard_path)


def list_dashboard_inputs(ctx: Context) -> list[Path]:
    """Return the paths of the files from which the dashboard is rendered."""
    output_config = load_config(ctx).output
    return [
        *map(ctx.resolve_path, (output_config.action_log_path, output_config.skill_proposals_path)),
        *(file.get_path(ctx) for file in (get_initiative_log(ctx), get_calibration_file(ctx), ACTS)),
        get_goals_path(ctx),
        get_watches_path(ctx),
    ]


def write_dashboard(ctx: Context, schedule: Schedule) -> None:
    now, trust = ctx.now, load_trust(ctx)
    all_events = get_initiative_log(ctx).read_records(ctx, archived=True)
    events = sorted((event for event in all_events if now - _MONTH <= event.ts <= now), key=lambda event: event.ts)
    goal_counts = Counter(goal.status for goal in read_goals(ctx))
    skill_rows = [(skill.name, skill.status, skill.evidence_count) for skill in list_open_skill_proposals(ctx)]
    sections = {
        "Autonomy": escape_inline(trust.read_error) if trust.read_error else _format_trust_table(trust, events),
        "Tier changes, 30 days": _format_tier_changes(events, schedule),
        "Actions": _format_action_counts(list_executed_actions(ctx, now - _MONTH), now),
        "Runs, 24 hours": _format_runs_table(ctx, events, schedule),
        "Goals": _format_redacted_table(["Status", "Goals"], sorted(goal_counts.items())),
        "Watches": _format_watches(read_watches(ctx), schedule),
        "Open skill proposals": _format_redacted_table(["Name", "Status", "Evidence"], skill_rows),
        "Notable events": _format_notable_events(events, schedule),
    }
    header = (
        f"# Dashboard\n\nAs of {_format_local_time(now, schedule)}. Clawback rewrites this file, so edits are lost."
    )
    body = "".join(f"\n\n## {title}\n\n{text or 'None.'}" for title, text in sections.items())
    write_text(ctx, get_dashboard_path(ctx), f"{header}{body}\n")


def _format_trust_table(trust: TrustProfile, events: list[Event]) -> str:
    changes_by_key = defaultdict(list)
    for event in events:
        if event.type == "calibration_change":
            changes_by_key[str(event.get_field("domain")), str(event.get_field("action_class"))].append(event)
    rows = []
    for row in list_trust_rows(trust):
        key = row["domain"], row["action_class"]
        sparkline = _format_sparkline(trust.entries[key], changes_by_key[key], trust.now)
        counts = row["confirmed_count"], row["corrected_count"]
        rows.append((*key, row["tier"], row["in_force"], f"{row['confidence']:.2f}", sparkline, *counts))
    return _format_redacted_table(["Domain", "Class", "Tier", "In force", "Confidence", "7 days", "Yes", "No"], rows)


def _format_sparkline(entry: TrustEntry, changes: list[Event], now: datetime) -> str:
    """Return a bar for each of the last 7 days. A past day's value is the `old_confidence` of the next change."""
    bars = []
    for sample_time in (now - timedelta(days=day_offset) for day_offset in range(6, -1, -1)):
        logged_confidence = next(
            (change.get_field("old_confidence") or 0 for change in changes if change.ts > sample_time), None
        )
        confidence = (
            logged_confidence if isinstance(logged_confidence, int | float) else entry.get_confidence(sample_time)
        )
        bars.append(_SPARKLINE_BARS[round(min(max(confidence, 0), 1) * (len(_SPARKLINE_BARS) - 1))])
    return "".join(bars)


def _format_tier_changes(events: list[Event], schedule: Schedule) -> str:
    field_names = ("domain", "action_class", "old_tier", "new_tier")
    rows = [
        (_format_local_time(event.ts, schedule), *(event.get_field(name) or "" for name in field_names))
        for event in reversed(events)
        if event.type == "calibration_change" and event.get_field("old_tier") != event.get_field("new_tier")
    ]
    return _format_redacted_table(["When", "Domain", "Class", "From", "To"], rows[:_MAX_TIER_CHANGE_COUNT])


def _format_action_counts(actions: list[ExecutedAction], now: datetime) -> str:
    rows = []
    for day_count in (7, 30):
        states = [action.state for action in actions if now - action.at <= timedelta(days=day_count)]
        rows.append((f"{day_count} days", len(states), states.count("done"), states.count("failed")))
    return _format_redacted_table(["Last", "Actions", "Done", "Failed"], rows)


def _format_runs_table(ctx: Context, events: list[Event], schedule: Schedule) -> str:
    start_time, runs, rows = ctx.now - _DAY, JOB_RUNS.read_state(ctx).jobs, []
    for plugin, (job_name, work_types) in _JOBS_BY_PLUGIN.items():
        event_types = [event.type for event in events if event.plugin == plugin and event.ts >= start_time]
        work_count = sum(event_type in work_types for event_type in event_types)
        skip_count = sum(event_type.endswith("_skipped") for event_type in event_types)
        last_run_text = "not by schedule"
        if run := runs.get(job_name):
            last_run_text = f"{_format_local_time(run.started, schedule)} {run.error and f'failed: {run.error}'}"
        expected_runs_text = _describe_expected_runs(ctx, JOBS_BY_NAME[job_name], schedule)
        rows.append((plugin, job_name, work_count, skip_count, expected_runs_text, last_run_text))
    table = _format_redacted_table(["Part", "Program", "Runs with work", "Skips", "Expected", "Last run"], rows)
    note = "Expected runs are those scheduled within the active hours. One that finds nothing new is not logged."
    return f"{table}\n\n{note}"


def _describe_expected_runs(ctx: Context, job: Job, schedule: Schedule) -> str:
    installation, now = INSTALLATION.read_state(ctx), ctx.now
    if installation.python and job not in list_enabled_jobs(installation):
        return f"none: {job.feature} is off"
    try:
        due_times = CronSim(job.get_cron_expression(load_config(ctx)), (now - _DAY).astimezone())
    except ClawbackError:
        return "its schedule is not valid"
    return str(sum(map(schedule.is_active, takewhile(lambda due_at: due_at <= now, due_times))))


def _format_watches(watches: list[Watch], schedule: Schedule) -> str:
    rows = []
    for watch in watches:
        value, time_text = "", ""
        if watch.last_text:
            value, time_text = watch.last_text.value, _format_local_time(watch.last_text.at, schedule)
        elif watch.readings:
            value, time_text = (
                format_number(watch.readings[-1].value),
                _format_local_time(watch.readings[-1].at, schedule),
            )
        rows.append((watch.name, value, time_text, watch.failures))
    return _format_redacted_table(["Name", "Value", "Read", "Failures in a row"], rows)


def _format_notable_events(events: list[Event], schedule: Schedule) -> str:
    lines = []
    for event in reversed(list(filter(_is_notable_event, events))[-_MAX_NOTABLE_EVENT_COUNT:]):
        values = (event.get_field(name) for name in _EVENT_DETAIL_FIELDS)
        details = ", ".join(str(value) for value in values if value not in (None, ""))
        text = escape_inline(redact_line(f"{event.type} {details}", 200))
        lines.append(f"- {_format_local_time(event.ts, schedule)} {text}")
    return "\n".join(lines)


def _is_notable_event(event: Event) -> bool:
    if event.type == "watch_checked":
        return bool(event.get_field("notable"))
    return event.type not in _ROUTINE_EVENT_TYPES and not event.type.endswith("_skipped")


def _format_redacted_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table with redacted cells, or "" if `rows` is empty."""
    return format_table(headers, ([redact_line(str(cell), 200) for cell in row] for row in rows))


def _format_local_time(timestamp: datetime, schedule: Schedule) -> str:
    return f"{schedule.get_local_time(timestamp):%Y-%m-%d %H:%M}"
