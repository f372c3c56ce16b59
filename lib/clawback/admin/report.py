"""`clawback report`: one self-contained HTML page. This module selects the data, and `templates/` renders it."""

import base64
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from clawback import __version__
from clawback.admin.status import StatusSnapshot, take_status_snapshot
from clawback.autonomy.acts import list_executed_actions
from clawback.autonomy.tiers import list_trust_rows
from clawback.autonomy.trust import load_trust
from clawback.config.loading import load_config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, write_file_atomically
from clawback.core.stdio import emit_json, emit_result, print_warning
from clawback.dreaming.reporting import get_dream_overview
from clawback.dreaming.store import DreamRun
from clawback.error_log.ledger import FAILURE_LEDGER, FailureStats
from clawback.gate.store import INCIDENTS, RULES, get_gate_event_log
from clawback.goals.store import read_goals
from clawback.interface.command import define_command, format_error
from clawback.lessons.brief import get_brief_text
from clawback.lessons.chat import get_cached_store
from clawback.lessons.effect import describe_effect, summarize_effects
from clawback.lessons.formatting import explain_lessons
from clawback.lessons.lesson import Lesson, rank_lessons
from clawback.model.budget import summarize_costs
from clawback.outbox.store import list_unanswered_messages, read_outbox
from clawback.text.formatting import format_count, format_number, format_usd
from clawback.text.redaction import redact_line, redact_text
from clawback.watches.store import read_watches

type Section = dict[str, Any]

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
# Every list has a limit, so the size of the page does not grow with the stores.
_MAX_CAUSE_COUNT, _MAX_ROW_COUNT, _MAX_DREAM_GROUP_COUNT, _MAX_ENDED_INCIDENT_COUNT = 20, 50, 30, 10
_MAX_LESSON_COUNTS = {"held": 30, "active": 200, "archived": 20}
_MAX_COST_SERIES_COUNT = 3
_OUTCOMES_BY_CLOSE_REASON = {"owned": "Learned", "mended": "Mended", "bypassed": "Unresolved"}


@define_command("clawback report")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="[default: .clawback/report.html in the workspace]",
)
@click.option("--days", type=click.IntRange(2, 366), default=30, show_default=True, help="How far back the plots go.")
@click.option(
    "--tab", is_flag=True, hidden=True, help="Print the page for the Control UI as `html`, and write no file."
)
def write_report(ctx: Context, output: Path | None, days: int, tab: bool) -> int:
    """Write one HTML page: the brief, lessons and their effect, failures, acts, goals, watches, trust and cost.

    The page needs no network and runs no script. It quotes your conversations, so only you may read the file.

    \b
    Example:
      clawback report --days 90 -o report.html
    """
    path = (output or ctx.private_dir / "report.html").expanduser().absolute()
    if path.exists() and not path.is_file():
        raise click.BadParameter(f"{path} is not a regular file.", param_hint="--output")
    snapshot = take_status_snapshot(ctx)
    if tab:
        emit_json({"html": render_page(snapshot, days, is_tab=True)})
        return 0
    html_bytes = render_page(snapshot, days).encode("utf-8", "replace")
    if not ctx.dry_run:
        with hold_lock(ctx, "report"):
            if path.exists():
                path.chmod(0o600)
            write_file_atomically(path, html_bytes)
    record = {"path": str(path), "bytes": len(html_bytes), "written": not ctx.dry_run}
    emit_result(ctx, record, f"{'Would write' if ctx.dry_run else 'Wrote'} {path.as_uri()}")
    for error in snapshot.store_errors:
        print_warning(f"The report is incomplete. {error}")
    return int(bool(snapshot.store_errors))


def render_page(snapshot: StatusSnapshot, day_count: int, *, is_tab: bool = False) -> str:
    """Render the report as escaped HTML with a content security policy. `is_tab` adds links to other agents."""
    ctx = snapshot.check_ctx.ctx
    now, style = ctx.now, (_TEMPLATE_DIRECTORY / "style.css").read_text(encoding="utf-8")

    def format_day(day: date) -> str:
        return f"{day:%b} {day.day}" + (f", {day.year}" if day.year != now.year else "")

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": format_count,
        "day": format_day,
        "dollars": format_usd,
        "number": "{:,}".format,
        "figure": format_number,
        "quote": redact_line,  # users edit and import some stores, so their text is redacted again
    }
    return environment.get_template("page.html").render(
        sections=SectionBuilder(ctx, list_last_days(now.date(), day_count)).build_sections(),
        snapshot=snapshot,
        agent=ctx.agent,
        agent_ids=[agent.agent for agent in snapshot.check_ctx.all_agents] if is_tab else [],
        now=now,
        days=day_count,
        version=__version__,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


class SectionBuilder:
    """Builds the variables of each section's template."""

    def __init__(self, ctx: Context, days: list[date]) -> None:
        self._ctx, self._days = ctx, days
        self._start_time = datetime.combine(days[0], time.min, UTC)

    def build_sections(self) -> dict[str, Section]:
        """Return the template variables by section name. A section whose store is unreadable has only `error`."""
        builders = {
            "messages": self._build_messages_section,
            "brief": self._build_brief_section,
            "lessons": self._build_lessons_section,
            "failures": self._build_failures_section,
            "incidents": self._build_incidents_section,
            "acts": self._build_acts_section,
            "goals": self._build_goals_section,
            "watches": self._build_watches_section,
            "dreams": self._build_dreams_section,
            "trust": self._build_trust_section,
            "cost": self._build_cost_section,
        }
        sections: dict[str, Section] = {}
        for name, build_section in builders.items():
            try:
                sections[name] = {"error": "", **build_section()}
            except (ClawbackError, OSError) as error:
                sections[name] = {"error": format_error(error)}
        return sections

    def _build_messages_section(self) -> Section:
        messages = read_outbox(self._ctx).letters.values()
        held_messages = [
            message for message in messages if message.state in ("held", "listed") and not message.answered_at
        ]
        held_messages.sort(key=lambda message: message.queued_at, reverse=True)
        return _limit_rows([*list_unanswered_messages(self._ctx), *held_messages])

    def _build_brief_section(self) -> Section:
        return {"text": redact_text(re.sub(r"</?clawback\b[^>]*>", "", get_brief_text(self._ctx))).strip()}

    def _build_lessons_section(self) -> Section:
        now, lessons_by_status = self._ctx.now, defaultdict[str, list[Lesson]](list)
        for lesson in self._lessons:
            lessons_by_status[lesson.get_effective_status(now)].append(lesson)
        effects = summarize_effects(self._ctx, self._lessons)
        repeat_counts = {key: effect.recurrence.failures_after + effect.restatements for key, effect in effects.items()}
        lessons_by_status["active"].sort(key=lambda lesson: (-repeat_counts[lesson.id], -effects[lesson.id].showings))
        lessons_by_status["archived"].sort(key=lambda lesson: lesson.updated_at, reverse=True)
        visible_lessons_by_status = {
            status: lessons_by_status[status][:limit] for status, limit in _MAX_LESSON_COUNTS.items()
        }
        sources = explain_lessons(
            self._ctx, [lesson for lessons in visible_lessons_by_status.values() for lesson in lessons]
        )

        def build_card(lesson: Lesson) -> Section:
            return {
                "lesson": lesson,
                "private": lesson.is_live(now) and not lesson.is_publishable(now),
                "sources": sources[lesson.id],
                "tally": next(filter(None, map(self._failure_records.get, lesson.signatures)), None),
                "effect": effects[lesson.id],
                "sentences": describe_effect(effects[lesson.id]),
            }

        groups = [
            {"status": status, "total": len(lessons_by_status[status]), "cards": list(map(build_card, lessons))}
            for status, lessons in visible_lessons_by_status.items()
            if lessons
        ]
        return {"groups": groups}

    def _build_failures_section(self) -> Section:
        first_occurrence_counts, repeat_counts, recent_counts = Counter[date](), Counter[date](), Counter[str]()
        for signature, failure_record in self._failure_records.items():
            counts_by_day = failure_record.count_by_day()
            first_occurrence_counts[min(counts_by_day)] += 1
            repeat_counts += counts_by_day - Counter([min(counts_by_day)])
            recent_counts[signature] = sum(count for day, count in counts_by_day.items() if day >= self._days[0])
        repeated_signatures = [
            signature for signature, failure_record in self._failure_records.items() if failure_record.count > 1
        ]
        repeated_signatures.sort(
            key=lambda signature: (-recent_counts[signature], -self._failure_records[signature].count, signature)
        )
        fix_lessons = [lesson for lesson in self._lessons if lesson.signatures and lesson.is_live(self._ctx.now)]
        top_lessons_by_signature = {
            signature: lesson for lesson in reversed(fix_lessons) for signature in lesson.signatures
        }
        causes = []
        for signature in repeated_signatures[:_MAX_CAUSE_COUNT]:
            failure_record, lesson = self._failure_records[signature], top_lessons_by_signature.get(signature)
            learned_date = lesson.created_at.date() if lesson else None
            plot = build_stacked_plot(self._days, {"failures": failure_record.count_by_day()}, learned_date)
            causes.append({"tally": failure_record, "lesson": lesson, "plot": plot})
        plot = build_stacked_plot(self._days, {"Repeats": repeat_counts, "First times": first_occurrence_counts})
        return {
            "plot": plot,
            "causes": causes,
            "repeated": len(repeated_signatures),
            "known": len(self._failure_records),
        }

    def _build_incidents_section(self) -> Section:
        incidents, rules = INCIDENTS.read_state(self._ctx), RULES.read_state(self._ctx).rules
        counts_by_outcome = {outcome: Counter[date]() for outcome in _OUTCOMES_BY_CLOSE_REASON.values()}
        block_counts, ended_incidents = Counter[str | None](), []
        for event in get_gate_event_log(load_config(self._ctx).gate).read_records(self._ctx, archived=True):
            if event.event == "call_blocked":
                block_counts[event.rule] += 1
            elif event.event in ("mistake_closed", "mistake_expired", "gate_degraded_bypass"):
                is_closed = event.event == "mistake_closed"
                outcome = _OUTCOMES_BY_CLOSE_REASON.get(event.reason, "Learned") if is_closed else "Unresolved"
                counts_by_outcome[outcome][event.time.date()] += 1
                ended_incidents.append((event, outcome))
        return {
            "plot": build_stacked_plot(self._days, counts_by_outcome),
            "totals": incidents.totals,
            "open": incidents.open[-_MAX_ROW_COUNT:],
            "ended": ended_incidents[::-1][:_MAX_ENDED_INCIDENT_COUNT],
            "rules": [(rule, block_counts[rule.id]) for rule in rules[-_MAX_ROW_COUNT:]],
            "rule_count": len(rules),
        }

    def _build_acts_section(self) -> Section:
        return _limit_rows(list_executed_actions(self._ctx, self._start_time)[::-1])

    def _build_goals_section(self) -> Section:
        goals = [goal for goal in read_goals(self._ctx) if not goal.is_finished or goal.updated_at >= self._start_time]
        return _limit_rows(sorted(goals, key=lambda goal: (goal.is_open, goal.updated_at), reverse=True))

    def _build_watches_section(self) -> Section:
        return _limit_rows(sorted(read_watches(self._ctx), key=lambda watch: -watch.failures))

    def _build_dreams_section(self) -> Section:
        overview = get_dream_overview(self._ctx)
        groups = [list(runs) for _, runs in groupby(overview.runs, _get_grouping_key)][:_MAX_DREAM_GROUP_COUNT]
        return {"overview": overview, "groups": groups, "enabled": load_config(self._ctx).dreaming.enabled}

    def _build_trust_section(self) -> Section:
        rows = list_trust_rows(load_trust(self._ctx))
        return {"rows": sorted(rows[:_MAX_ROW_COUNT], key=lambda row: row["domain"]), "total": len(rows)}

    def _build_cost_section(self) -> Section:
        costs = summarize_costs(self._ctx, since=self._start_time, until=self._ctx.now)
        program_cost_pairs = list(costs.group_by_program().items())
        series: dict[str, Counter[date]] = defaultdict(Counter)
        for program_index, (program, program_costs) in enumerate(program_cost_pairs):
            for cost in program_costs.costs:
                series[program if program_index < _MAX_COST_SERIES_COUNT else "others"][cost.ts.date()] += cost.tokens
        return {
            "plot": build_stacked_plot(self._days, series),
            "costs": costs,
            "programs": program_cost_pairs[:_MAX_ROW_COUNT],
            "budget": load_config(self._ctx).model.daily_tokens,
        }

    @cached_property
    def _failure_records(self) -> dict[str, FailureStats]:
        return FAILURE_LEDGER.read_state(self._ctx).tallies

    @cached_property
    def _lessons(self) -> list[Lesson]:
        return rank_lessons(list(get_cached_store(self._ctx).lessons.values()))


def _limit_rows(rows: Sequence[object]) -> Section:
    return {"rows": rows[:_MAX_ROW_COUNT], "total": len(rows)}


def _get_grouping_key(run: DreamRun) -> object:
    """Return the key by which consecutive dream runs are grouped into one row."""
    candidates = [
        (
            candidate.op,
            candidate.payload and candidate.payload.text,
            candidate.target,
            candidate.retires,
            candidate.reason,
        )
        for candidate in run.candidates
    ]
    return run.status, run.reason, run.shadow, candidates, run.metrics_summary.outcome


@dataclass(frozen=True)
class Bar:
    """A rectangle in an SVG view box that is 1 unit wide for each day and 100 units high."""

    x: int
    y: float
    height: float
    series_index: int
    label: str


@dataclass(frozen=True)
class Plot:
    days: Sequence[date]
    series_names: list[str]
    totals: list[int]
    axis_max: int
    bars: list[Bar]
    marker_index: int | None = None  # the index of a highlighted day


def list_last_days(today: date, day_count: int) -> list[date]:
    return [today - timedelta(days=offset) for offset in reversed(range(day_count))]


def build_stacked_plot(
    days: Sequence[date], series: Mapping[str, Mapping[date, int]], marked_day: date | None = None
) -> Plot:
    axis_max = _round_axis_max(max(sum(counts.get(day, 0) for counts in series.values()) for day in days))
    bars = []
    for x, day in enumerate(days):
        y = 100.0
        for index, (name, counts) in enumerate(series.items()):
            if count := counts.get(day, 0):
                y -= (height := 100 * count / axis_max)
                bars.append(Bar(x, round(y, 1), round(height, 1), index, f"{day:%b} {day.day}, {name}: {count:,}"))
    totals = [sum(counts.get(day, 0) for day in days) for counts in series.values()]
    return Plot(days, list(series), totals, axis_max, bars, days.index(marked_day) if marked_day in days else None)


def _round_axis_max(max_value: int) -> int:
    """Round up to an even number, so that the middle grid line is an integer too."""
    step_size = 2 if max_value < 20 else 10 ** (len(str(max_value)) - 1)
    return int(max(math.ceil(max_value / step_size), 1) * step_size)
