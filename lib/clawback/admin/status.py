"""`clawback status`: one row for each store, the quick health checks, and items pending owner action."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from clawback import __version__
from clawback.admin.agent_checks import AGENT_CHECKS, check_delivery, check_job_runs, run_checks
from clawback.admin.diagnosis import CheckContext, CheckRunner, Finding, filter_problems, format_problem_counts
from clawback.admin.gateway_checks import check_config
from clawback.admin.job_runs import JOB_RUNS
from clawback.autonomy.acts import read_acts
from clawback.autonomy.answers import list_open_items
from clawback.autonomy.proposals import read_passes
from clawback.autonomy.tiers import list_trust_rows
from clawback.autonomy.trust import load_trust
from clawback.config.loading import load_config, use_last_good_config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.dreaming.reporting import get_dream_overview
from clawback.error_log.ledger import FAILURE_LEDGER
from clawback.gate.store import INCIDENTS, RULES
from clawback.goals.store import list_open_goals
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.host.paths import require_state_dir
from clawback.interface.actions import ActionResult, Button
from clawback.interface.command import format_error
from clawback.lessons.chat import get_cached_store
from clawback.lessons.editing import HELD_QUESTION_EFFECT
from clawback.lessons.effect import count_recurred_failures, summarize_effects
from clawback.lessons.lesson import format_held_notice
from clawback.model.budget import get_remaining_tokens, summarize_costs
from clawback.outbox.sending import get_outbox_health
from clawback.outbox.store import list_unanswered_messages
from clawback.skills.store import list_open_skill_proposals
from clawback.text.formatting import format_count, format_relative_time, format_usd, truncate_line
from clawback.watches.store import read_watches

_WEEK = timedelta(days=7)
_MAX_PROBLEM_COUNT = 3

type AgentSummary = dict[str, Any]


@dataclass(frozen=True)
class StatusRow:
    text: str
    metrics: dict[str, Any] = field(default_factory=dict)
    pending_items: Sequence[str] = ()  # items that require owner action
    error: str = ""  # the store's read error


@dataclass(frozen=True)
class StatusSnapshot:
    check_ctx: CheckContext
    rows: dict[str, StatusRow]
    problems: list[Finding]  # from the quick checks and the unreadable stores

    @property
    def state(self) -> str:
        return "on" if self.check_ctx.is_active else "paused" if self.check_ctx.is_installed else "not installed"

    @property
    def pending_items(self) -> list[str]:
        return list(dict.fromkeys(item for row in self.rows.values() for item in row.pending_items))

    @property
    def store_errors(self) -> list[str]:
        return sorted({row.error for row in self.rows.values() if row.error})


def take_status_snapshot(ctx: Context) -> StatusSnapshot:
    if not ctx.workspace.is_dir():
        require_state_dir(ctx.state_dir)
    check_ctx = CheckContext(ctx, is_thorough=False, is_single_agent=True)
    check_ctx.require_known_agent()
    snapshot = StatusSnapshot(
        check_ctx, read_status_rows(check_ctx.ctx), filter_problems(run_checks(check_ctx, AGENT_CHECKS))
    )
    reported_messages = {problem.message for problem in snapshot.problems}
    store_errors = (error for error in snapshot.store_errors if error not in reported_messages)
    snapshot.problems[:0] = [Finding("error", error, check="stores", agent=ctx.agent) for error in store_errors]
    return snapshot


def read_status_rows(ctx: Context) -> dict[str, StatusRow]:
    """Return the status rows by name. A row whose store is unreadable has `error` set."""
    rows = {}
    for name, build_row in _ROW_BUILDERS.items():
        try:
            rows[name] = build_row(ctx)
        except (ClawbackError, OSError) as error:
            rows[name] = StatusRow("Cannot be read", error=format_error(error))
    return rows


def _build_repeats_row(ctx: Context) -> StatusRow:
    """Count the failures that recurred despite a lesson, and the preferences that the owner restated."""
    lessons = get_cached_store(ctx).list_live_lessons()
    effects = summarize_effects(ctx, lessons)
    failure_count = count_recurred_failures(lessons, effects)
    restatement_count = sum(effect.restatements for effect in effects.values())
    text = f"{format_count(failure_count, 'failure')} recurred despite a lesson; "
    text += f"you said {format_count(restatement_count, 'thing')} again"
    metrics = {"recurred_failures": failure_count, "restatements": restatement_count, "lessons": len(lessons)}
    return StatusRow(text, metrics)


def _build_failures_row(ctx: Context) -> StatusRow:
    failure_records, today = FAILURE_LEDGER.read_state(ctx).tallies.values(), ctx.now.date()
    counts_by_week = Counter[int]()
    for failure_record in failure_records:
        for day, count in failure_record.count_by_day().items():
            counts_by_week[(today - day) // _WEEK] += count
    repeated_causes = [failure_record for failure_record in failure_records if failure_record.count > 1]
    unfixed_count = sum(not failure_record.fix for failure_record in repeated_causes)
    text = f"{counts_by_week[0]:,} this week, {counts_by_week[1]:,} the week before; {len(repeated_causes):,} of "
    text += f"{format_count(len(failure_records), 'cause')} repeated, {unfixed_count:,} with no fix"
    metrics = {
        "week": counts_by_week[0],
        "week_before": counts_by_week[1],
        "causes": len(failure_records),
        "repeated": len(repeated_causes),
        "repeated_without_fix": unfixed_count,
    }
    return StatusRow(text if failure_records else "None logged", metrics)


def _build_lessons_row(ctx: Context) -> StatusRow:
    store = get_cached_store(ctx)
    lessons, held_count = store.list_live_lessons(), store.count_held_lessons()
    effects = summarize_effects(ctx, lessons).values()
    hint_count = sum(effect.showings for effect in effects)
    helpful_count = sum(effect.verdict == "helps" for effect in effects)
    text = f"{len(lessons):,} active, hinted {format_count(hint_count, 'time')}; {helpful_count:,} measured to help"
    metrics = {"active": len(lessons), "held": held_count, "showings": hint_count, "helping": helpful_count}
    return StatusRow(text if lessons else "None yet", metrics, [format_held_notice(held_count)] if held_count else [])


def _build_gate_row(ctx: Context) -> StatusRow:
    incidents, rule_count = INCIDENTS.read_state(ctx), _count_rules(ctx)
    totals, is_enabled = incidents.totals, load_config(ctx).gate.enabled
    text = f"{format_count(rule_count, 'rule')}; {format_count(len(incidents.open), 'incident')} open, "
    text += f"{totals.closed:,} with a lesson, {totals.mended:,} fixed, {totals.bypassed + totals.expired:,} unresolved"
    metrics = {"enabled": is_enabled, "rules": rule_count, "open": len(incidents.open), **totals.model_dump()}
    return StatusRow(text if is_enabled else "Off: `gate.enabled` is false", metrics)


def _build_dreams_row(ctx: Context) -> StatusRow:
    overview, is_enabled = get_dream_overview(ctx), load_config(ctx).dreaming.enabled
    runs, is_validated = overview.runs, overview.validation.ok
    last_run_text = "no run yet"
    if runs:
        last_run_text = f"last run {format_relative_time(runs[0].started_at, ctx.now)}, {runs[0].status}"
    text = f"{'In shadow' if overview.shadow else 'Live'}; {last_run_text}"
    metrics = {"enabled": is_enabled, "shadow": overview.shadow, "runs": len(runs), "validated": is_validated}
    can_go_live = is_enabled and overview.shadow and is_validated and runs
    pending_items = [overview.state, *overview.waiting] if can_go_live else overview.waiting
    return StatusRow(text if is_enabled else "Off: `clawback install --dream` starts it", metrics, pending_items)


def _build_initiative_row(ctx: Context) -> StatusRow:
    passes, act_count = read_passes(ctx, last=1), len(read_acts(ctx, since=ctx.now - _WEEK))
    last_pass_at = passes[0].at if passes else None
    last_pass_text = f"Last pass {format_relative_time(last_pass_at, ctx.now)}" if last_pass_at else "No pass yet"
    text = f"{last_pass_text}; {format_count(act_count, 'act')} this week"
    if not (last_pass_at or act_count or INSTALLATION.read_state(ctx).initiative):
        text = "Off: `clawback install --initiative` starts it"
    return StatusRow(text, {"last_pass": last_pass_at, "acts_week": act_count})


def _build_tracking_row(ctx: Context) -> StatusRow:
    goal_count, watch_count = len(list_open_goals(ctx)), len(read_watches(ctx))
    proposal_count = len(list_open_skill_proposals(ctx))
    text = f"{format_count(goal_count, 'goal')}, {format_count(watch_count, 'watch', 'watches')}, "
    text += format_count(proposal_count, "skill proposal")
    return StatusRow(text, {"goals": goal_count, "watches": watch_count, "skill_proposals": proposal_count})


def _build_trust_row(ctx: Context) -> StatusRow:
    counts_by_tier = Counter(row["in_force"] for row in list_trust_rows(load_trust(ctx)))
    text = ", ".join(f"{count:,} at {tier}" for tier, count in counts_by_tier.items())
    return StatusRow(text or "No feedback yet", dict(counts_by_tier))


def _build_outbox_row(ctx: Context) -> StatusRow:
    health, unanswered_count = get_outbox_health(ctx), len(list_unanswered_messages(ctx))
    text = f"{health.unsent_count:,} to deliver, {health.held_count:,} held for the digest"
    metrics = {"waiting": health.unsent_count, "held": health.held_count, "unanswered": unanswered_count}
    notice = f"{format_count(unanswered_count, 'message')} in your chat with no answer yet."
    return StatusRow(text, metrics, [notice] if unanswered_count else [])


def _build_model_row(ctx: Context) -> StatusRow:
    costs, remaining_tokens = summarize_costs(ctx, since=ctx.now - _WEEK), get_remaining_tokens(ctx)
    price_text = "" if costs.usd is None else f", {format_usd(costs.usd)}"
    text = f"{format_count(costs.call_count, 'call')}, {format_count(costs.tokens, 'token')}{price_text} this week; "
    metrics = {"calls_week": costs.call_count, "tokens_week": costs.tokens, "usd_week": costs.usd}
    return StatusRow(f"{text}{remaining_tokens:,} left today", metrics | {"left_today": remaining_tokens})


_ROW_BUILDERS: dict[str, Callable[[Context], StatusRow]] = {
    "repeats": _build_repeats_row,
    "failures": _build_failures_row,
    "lessons": _build_lessons_row,
    "gate": _build_gate_row,
    "dreams": _build_dreams_row,
    "initiative": _build_initiative_row,
    "tracking": _build_tracking_row,
    "trust": _build_trust_row,
    "outbox": _build_outbox_row,
    "model": _build_model_row,
}


def _count_rules(ctx: Context) -> int:
    return len(RULES.read_state(ctx).list_current(ctx.now))


def _summarize_other_agents(ctx: Context) -> list[AgentSummary]:
    agents = list_served_agents(ctx, INSTALLATION.read_state(ctx))
    return [_summarize_agent(agent) for agent in agents if agent.agent != ctx.agent]


def _summarize_agent(ctx: Context) -> AgentSummary:
    try:
        use_last_good_config(ctx, saves_copy=False)
        store = get_cached_store(ctx)
        question_count = sum(message.effect != HELD_QUESTION_EFFECT for message in list_unanswered_messages(ctx))
        return {
            "agent": ctx.agent,
            "lessons": len(store.list_live_lessons()),
            "rules": _count_rules(ctx),
            "waiting": store.count_held_lessons() + question_count,
            "failing_jobs": sum(run.failures_in_a_row > 0 for run in JOB_RUNS.read_state(ctx).jobs.values()),
        }
    except (ClawbackError, OSError) as error:
        return {"agent": ctx.agent, "error": format_error(error)}


def _format_agent_summary(summary: AgentSummary) -> str:
    if "error" in summary:
        return f"{summary['agent']}: one of its files cannot be read."
    phrases = [format_count(summary["lessons"], "lesson"), format_count(summary["rules"], "rule")]
    if summary["waiting"]:
        phrases.append(f"{summary['waiting']:,} waiting for you")
    if summary["failing_jobs"]:
        phrases.append(f"{format_count(summary['failing_jobs'], 'job')} failing")
    return f"{summary['agent']}: {', '.join(phrases)}."


def build_status_record(snapshot: StatusSnapshot) -> dict[str, Any]:
    return {
        "version": __version__,
        "agent": snapshot.check_ctx.ctx.agent,
        "state": snapshot.state,
        **{name: {"error": row.error} if row.error else row.metrics for name, row in snapshot.rows.items()},
        "problems": [
            {"level": problem.level, "check": problem.check, "message": problem.message}
            for problem in snapshot.problems
        ],
        "waiting": snapshot.pending_items,
        "other_agents": _summarize_other_agents(snapshot.check_ctx.ctx),
    }


def format_status_screen(snapshot: StatusSnapshot) -> str:
    ctx = snapshot.check_ctx.ctx
    lines = [f"Clawback {__version__} is {snapshot.state}. Agent: {ctx.agent}"]
    lines += ["", *(f"{name.capitalize():<12}{row.text}" for name, row in snapshot.rows.items()), ""]
    if snapshot.problems:
        lines.append(f"{format_problem_counts(snapshot.problems)}. `clawback doctor` says what to do.")
        # Allow two lines per message, so that truncation preserves the cause after a long name and path.
        width = max(shutil.get_terminal_size().columns, 44)
        wrapper = textwrap.TextWrapper(width, "  - ", "    ", break_on_hyphens=False, max_lines=2, placeholder=" …")
        for problem in snapshot.problems[:_MAX_PROBLEM_COUNT]:
            lines += wrapper.wrap(problem.message.replace(f"{ctx.workspace}/", ""))
    else:
        lines.append("A quick check finds no problem. `clawback doctor` also tries the model.")
    if snapshot.pending_items:
        lines += ["Waiting for you:", *(f"  - {item}" for item in snapshot.pending_items)]
    if summaries := _summarize_other_agents(ctx):
        lines.append("Other agents (--agent ID shows one):")
        lines += [f"  - {_format_agent_summary(summary)}" for summary in summaries]
    return "\n".join(lines)


def build_chat_status(ctx: Context) -> ActionResult:
    """Return the status as a short chat message with buttons."""
    lines, buttons = ["Clawback is on."], []
    if ctx.paused_flag.exists():
        lines = ["Clawback is paused: I learn nothing, and your rules are not enforced."]
        buttons = [Button("Resume", "/clawback resume")]
    try:
        _append_store_counts(ctx, lines, buttons)
    except (ClawbackError, OSError) as error:
        lines.append(f"I cannot read one of my files: {truncate_line(format_error(error), 200)}")
    if problems := _run_chat_checks(ctx):
        lines.append(f"Needs fixing: {truncate_line(problems[0].message, 200)}")
        lines.append(f"`clawback doctor` in a terminal explains {format_count(len(problems), 'problem')}.")
    if summaries := _summarize_other_agents(ctx):
        lines[0] += f" This is the agent {ctx.agent}."
        lines += ["Other agents:", *(f"- {_format_agent_summary(summary)}" for summary in summaries)]
        buttons += [Button(summary["agent"], f"/clawback agent {summary['agent']}") for summary in summaries]
    return ActionResult("\n".join(lines), buttons=[*buttons, Button("Help", "/clawback help")])


def _append_store_counts(ctx: Context, lines: list[str], buttons: list[Button]) -> None:
    store = get_cached_store(ctx)
    counts = {
        ("lesson", "lessons"): len(store.list_live_lessons()),
        ("rule", "rules"): _count_rules(ctx),
        ("goal", "goals"): len(list_open_goals(ctx)),
        ("watch", "watches"): len(read_watches(ctx)),
    }
    phrases = [format_count(count, *nouns) for nouns, count in counts.items() if count]
    lines.append(f"I keep {', '.join(phrases)}." if phrases else "I have learned nothing yet.")
    buttons += [Button(plural.capitalize(), f"/clawback {plural}") for (_, plural), count in counts.items() if count]
    if held_count := store.count_held_lessons():
        lines.append(f"Waiting for your approval: {format_count(held_count, 'lesson')}.")
        buttons.append(Button("Review", "/clawback held"))
    if question_count := sum(item.message.effect != HELD_QUESTION_EFFECT for item in list_open_items(ctx)):
        lines.append(f"Waiting for your answer: {format_count(question_count, 'question')}.")
        buttons.append(Button("Questions", "/clawback questions"))


def _run_chat_checks(ctx: Context) -> list[Finding]:
    """Run the low-latency checks (config, jobs, delivery), and return their errors and warnings."""
    # The copy of `ctx` has no cached config, so `check_config` reads the file and not its last good copy.
    check_ctx, runner = CheckContext(replace(ctx), is_thorough=False, is_single_agent=True), CheckRunner()
    findings = runner.run_check("config", ctx.agent, check_config, check_ctx)
    findings += runner.run_check("jobs", ctx.agent, check_job_runs, check_ctx, ctx)
    findings += runner.run_check("delivery", ctx.agent, check_delivery, check_ctx, ctx)
    return filter_problems(findings)
