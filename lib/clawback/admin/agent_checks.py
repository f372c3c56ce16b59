"""Health checks of one agent: its runtime, transcripts, jobs, model, delivery and files."""

import os
import shlex
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from cronsim import CronSim

from clawback import __version__
from clawback.admin.diagnosis import (
    CheckContext,
    CheckRunner,
    Finding,
    build_fixable_finding,
    build_ok_finding,
    get_latest_mtime,
)
from clawback.admin.gateway_checks import GATEWAY_CHECKS, list_enabled_channels
from clawback.admin.host_setup import PLUGIN_ID
from clawback.admin.job_runs import JOB_LOG, JOB_RUNS, JobRun
from clawback.admin.jobs import Job, get_skip_marker_path, list_enabled_jobs
from clawback.admin.scheduler import CRON_LOG_NAME
from clawback.autonomy.proposals import read_passes
from clawback.autonomy.triggers import PASS_CONSUMER, THINKING_STATE
from clawback.config.loading import load_config
from clawback.conversation.results import get_new_reader_results
from clawback.core.context import Context
from clawback.core.files import read_text
from clawback.core.logs import EVENTS
from clawback.core.records import Record
from clawback.core.state import CORRUPT_INFIX
from clawback.dreaming.reporting import get_dream_overview
from clawback.error_log.layout import get_learnings_directory
from clawback.gate.store import BACKLOG, get_gate_event_log
from clawback.host.bootstrap import count_utf16_units, get_bootstrap_max_chars
from clawback.host.feed import Feed, list_host_sources
from clawback.host.gateway import get_runtime_id
from clawback.host.paths import get_database_path, get_marker_path, get_sessions_dir, has_history
from clawback.host.runtimes.registry import RUNTIMES
from clawback.host.settings import get_agent_entries, get_host_config_path, get_host_setting, get_owner_addresses
from clawback.model import client
from clawback.model.backends import HostBackend, choose_backend
from clawback.model.budget import get_remaining_tokens
from clawback.model.errors import BudgetExhaustedError, InputFailedError, ModelUnavailableError, NoModelError
from clawback.model.prompts import render_prompt
from clawback.outbox.events import get_initiative_log
from clawback.outbox.sending import get_outbox_health
from clawback.text.formatting import format_count, format_list, format_relative_time, truncate_line

type AgentCheck = Callable[[CheckContext, Context], Iterable[Finding]]

_DAY = timedelta(days=1)
_MAX_RUNTIME_MARKER_AGE = timedelta(days=7)
_JOB_GRACE_PERIOD = timedelta(minutes=5)
_MAX_DELIVERY_DELAY = timedelta(hours=48)
_MODEL_TIMEOUT_SECONDS = 60
_RUNTIME_FEATURES = "Failures, fixes, the brief, rules, the host's model and isolated runs work."
_UPGRADE_ADVICE = "Upgrade Clawback, and report this if it persists. Replies are not affected."
_NO_MODEL_EFFECT = "Until then Clawback learns only what needs no model."


def run_checks(check_ctx: CheckContext, agent_checks: Mapping[str, AgentCheck]) -> Iterator[Finding]:
    """Run the gateway's checks, and then `agent_checks` for each agent."""
    runner = CheckRunner()
    for name, check in GATEWAY_CHECKS.items():
        yield from runner.run_check(name, None, check, check_ctx)
    agents: list[Context] = []

    def load_agents() -> Iterable[Finding]:
        agents.extend(check_ctx.agents)
        return ()

    yield from runner.run_check("agents", None, load_agents)
    for ctx in agents or [check_ctx.command_ctx]:
        for name, agent_check in agent_checks.items():
            yield from runner.run_check(name, ctx.agent, agent_check, check_ctx, ctx)


def check_runtime(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if not (check_ctx.is_active and check_ctx.installation.plugin):
        return
    runtimes_by_name = {runtime.name: runtime for runtime in RUNTIMES}
    observed_names = list(_read_recent_markers(check_ctx, ctx, "runtime"))
    host_id = (
        get_runtime_id(ctx) if check_ctx.plugin_status and check_ctx.plugin_status.version == __version__ else None
    )
    candidates = [runtime for runtime in RUNTIMES if runtime.host_id == host_id]
    # The host does not report whether a model uses Code Mode, so infer it from the agent's latest tool call.
    observed_runtimes = [runtimes_by_name[name] for name in observed_names if name in runtimes_by_name]
    if runtimes := [runtime for runtime in observed_runtimes if not host_id or runtime in candidates][:1] or candidates:
        delivery_text = (
            "in the failed result" if runtimes[0].amends_results else "on an identical retry or the next prompt"
        )
        title = " or ".join(runtime.title for runtime in runtimes)
        yield build_ok_finding(f"Runs on {title}. {_RUNTIME_FEATURES} A known fix reaches the agent {delivery_text}.")
    unknown_names = [name for name in observed_names if name not in runtimes_by_name]
    if host_id and not candidates and host_id not in unknown_names:
        unknown_names.append(host_id)
    for name in unknown_names:
        effect = "failures may be missed, rules hold only for calls that it reports, and isolated runs do not start"
        yield Finding("warn", f"Clawback has no adapter for the runtime {name!r}: {effect}.", _UPGRADE_ADVICE)
    for name, recorded_at in _read_recent_markers(check_ctx, ctx, "unknown-event").items():
        runtime_name, _, hook_name = name.partition(".")
        message = f"The runtime {runtime_name!r} sent a `{hook_name}` event of an unknown shape"
        message += f" {format_relative_time(recorded_at, ctx.now)}. That call's result was not analysed."
        yield Finding("warn", message, _UPGRADE_ADVICE)


def _read_recent_markers(check_ctx: CheckContext, ctx: Context, kind: str) -> dict[str, datetime]:
    """Return the timestamps of the agent's unexpired plugin markers of `kind`, by name, newest first."""
    prefix = f"plugin.{kind}.{ctx.agent}."
    markers = [
        (check_ctx.get_marker_time(path.name), path.name) for path in get_marker_path(ctx, "").glob(f"{prefix}*")
    ]
    recent_markers = [
        (recorded_at, name)
        for recorded_at, name in markers
        if recorded_at and ctx.now - recorded_at < _MAX_RUNTIME_MARKER_AGE
    ]
    return {name.removeprefix(prefix): recorded_at for recorded_at, name in sorted(recent_markers, reverse=True)}


def check_transcripts(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if write_times := _list_session_write_times(ctx):
        age = format_relative_time(max(write_times), ctx.now)
        yield build_ok_finding(f"{format_count(len(write_times), 'session')}, last written {age}.")
    else:
        yield build_ok_finding("This agent has had no conversation yet.")
    # Clawback's own runs have no message, and a chat command has no run. A conversation has both.
    message_at, run_ended_at = (
        check_ctx.get_marker_time("plugin.message"),
        check_ctx.get_marker_time("plugin.agent_end"),
    )
    if message_at and run_ended_at and check_ctx.is_first_agent(ctx):
        conversation_at = min(message_at, run_ended_at)
        all_write_times = (
            write_time for agent in check_ctx.all_agents for write_time in _list_session_write_times(agent)
        )
        if conversation_at - max(all_write_times, default=check_ctx.active_since) > _DAY:
            age = format_relative_time(conversation_at, ctx.now)
            message = f"The gateway had a conversation {age}, and no transcript that Clawback finds contains it."
            yield Finding("error", message, "Unless you deleted it, OpenClaw keeps them elsewhere: upgrade Clawback.")


def _list_session_write_times(ctx: Context) -> list[datetime]:
    sources = list_host_sources(ctx).values() if has_history(ctx) else ()
    return [datetime.fromtimestamp(source.modified_time, UTC) for source in sources]


def check_job_runs(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if not check_ctx.is_active:
        return
    jobs = [job for job in list_enabled_jobs(check_ctx.installation) if has_history(ctx) or not job.reads_history]
    all_runs = JOB_RUNS.read_state(ctx).jobs
    runs = {job.name: all_runs[job.name] for job in jobs if job.name in all_runs}
    if findings := [*_find_failed_jobs(ctx, jobs, runs), *_find_overdue_jobs(check_ctx, ctx, jobs, runs)]:
        yield from findings
    elif runs:
        age = format_relative_time(max(run.started for run in runs.values()), ctx.now)
        yield build_ok_finding(f"No job is failing or late. The last one ran {age}.")
    else:
        yield build_ok_finding("No job has been due yet.")


def _find_failed_jobs(ctx: Context, jobs: list[Job], runs: dict[str, JobRun]) -> Iterator[Finding]:
    names_by_cause = defaultdict(list)
    for job in jobs:
        if (run := runs.get(job.name)) and run.exit_code:
            names_by_cause[run.error].append(job.name)
        elif run and not run.ended and ctx.now > _get_deadline(job, run) + _JOB_GRACE_PERIOD:
            names_by_cause["It was killed before it ended."].append(job.name)
    for cause, job_names in names_by_cause.items():
        run = max((runs[name] for name in job_names), key=lambda run: run.started)
        failure_count_text = f", {run.failures_in_a_row:,} times in a row" if run.failures_in_a_row > 1 else ""
        message = (
            f"{format_list(job_names)} failed {format_relative_time(run.started, ctx.now)}{failure_count_text}: {cause}"
        )
        advice = f"Fix that, and run `clawback job {' '.join(job_names)}`. The output is in {JOB_LOG.get_path(ctx)}."
        yield Finding("error", message, advice)


def _find_overdue_jobs(
    check_ctx: CheckContext, ctx: Context, jobs: list[Job], runs: dict[str, JobRun]
) -> Iterator[Finding]:
    if check_ctx.installation.scheduler == "none":
        return
    due_times = {}
    for job in jobs:
        run = runs.get(job.name)
        last_run_at = (run.ended or _get_deadline(job, run)) if run else _get_eligibility_time(check_ctx, ctx, job)
        last_skip_at = get_latest_mtime([get_skip_marker_path(ctx, job.name)])
        start_time = max(filter(None, (check_ctx.active_since, last_run_at, last_skip_at)))
        if due_at := _find_missed_due_time(job.get_cron_expression(load_config(ctx)), start_time, ctx.now):
            due_times[job.name] = due_at
    if not due_times:
        return
    first_due_at = min(due_times.values())
    age = format_relative_time(first_due_at, ctx.now)
    message = f"The scheduler has not run {format_list(due_times)}, first due {age}."
    advice = "Check that the gateway is running, and see `openclaw cron list`."
    if check_ctx.installation.scheduler == "cron":
        if cron_output := truncate_line(read_text(ctx.gateway_dir / CRON_LOG_NAME), 300):
            message += f" Its last attempt printed: {cron_output}"
        advice = "Check that the cron service is running. Or use `clawback install --scheduler openclaw`."
    yield Finding("error" if ctx.now - first_due_at > _DAY else "warn", message, advice)


def _get_deadline(job: Job, run: JobRun) -> datetime:
    return run.started + timedelta(minutes=job.timeout_minutes)


def _get_eligibility_time(check_ctx: CheckContext, ctx: Context, job: Job) -> datetime | None:
    """Return when `job` became runnable: the agent is configured and, with `reads_history`, has a transcript."""
    paths = [] if ctx.agent in check_ctx.installation.agents else [get_host_config_path(ctx.state_dir)]
    if job.reads_history:
        paths += [get_sessions_dir(ctx.state_dir, ctx.agent), get_database_path(ctx.state_dir, ctx.agent)]
    return get_latest_mtime(paths)


def _find_missed_due_time(cron_expression: str, since: datetime, now: datetime) -> datetime | None:
    """Return the first due time after `since` if two were missed. A suspend or a restart can cause one miss."""
    due_times = list(islice(CronSim(cron_expression, since.astimezone()), 2))
    return due_times[0] if len(due_times) == 2 and due_times[1] + _JOB_GRACE_PERIOD < now else None


def check_progress(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    """Report each program whose transcript cursor has stalled, even if its job exits with code 0."""
    if not (check_ctx.is_active and has_history(ctx)):
        return
    programs = ["sweep-errors", "ace-learn"] if get_learnings_directory(ctx).is_dir() else ["ace-learn"]
    unread_times = {
        program: turn_end_time
        for program in programs
        if (turn_end_time := _find_stale_turn_time(check_ctx, ctx, program))
    }
    if not unread_times:
        yield build_ok_finding("No turn has waited a day to be read.")
        return
    age = format_relative_time(min(unread_times.values()), ctx.now)
    message = f"A turn from {age} is still unread by {' and '.join(unread_times)}."
    if check_ctx.installation.scheduler == "none":
        yield Finding("warn", message, "Nothing schedules them. Run `clawback install --scheduler cron`.")
    else:
        yield Finding("error", message, f"Run `clawback job {' '.join(unread_times)}` and read its output.")


def _find_stale_turn_time(check_ctx: CheckContext, ctx: Context, program: str) -> datetime | None:
    """Return the end time of a turn after `check_ctx.active_since` that is unprocessed by `program` after 24 h."""
    cutoff = ctx.now - _DAY
    if check_ctx.active_since > cutoff:
        return None
    turns = Feed(ctx, cursor_name=program).iter_turns(since=check_ctx.active_since.timestamp())
    return next((turn.ended for turn in turns if turn.ended < cutoff), None)


def check_thinking(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    """Report if `think-pass` has not run, or has not consumed a stored reader result, for two days."""
    if not (check_ctx.is_active and check_ctx.installation.initiative and has_history(ctx)):
        return
    last_run_at = THINKING_STATE.read_state(ctx).last_run_at or check_ctx.active_since
    unconsumed_times = [result.read_at for result in get_new_reader_results(ctx, PASS_CONSUMER)]
    if (stalled_since := max(check_ctx.active_since, min([last_run_at, *unconsumed_times]))) < ctx.now - 2 * _DAY:
        message = f"think-pass has made no progress since {format_relative_time(stalled_since, ctx.now)}."
        advice = f"Its reasons are in {get_initiative_log(ctx).get_path(ctx)}. Try `think-pass --force`."
        yield Finding("error", message, advice)
    elif passes := read_passes(ctx, last=1):
        yield build_ok_finding(f"The last pass was {format_relative_time(passes[0].at, ctx.now)}.")
    else:
        yield build_ok_finding("No pass is overdue.")


def check_tool_policy(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if not check_ctx.installation.has_plugin:
        return
    policies = {
        "The host's": get_host_setting(ctx.state_dir, "tools", {}),
        "This agent's": get_agent_entries(ctx.state_dir).get(ctx.agent, {}).get("tools") or {},
    }
    effect = "so the agent has none of Clawback's tools, and turns in webchat do not count as the owner's."
    findings = []
    for scope, policy in policies.items():
        if policy.get("allow") and not _has_plugin_pattern(policy["allow"]):
            findings.append(Finding("warn", f"{scope} `tools.allow` lacks `{PLUGIN_ID}`, {effect}", "Add it there."))
        if _has_plugin_pattern(policy.get("deny") or []):
            findings.append(
                Finding("warn", f"{scope} `tools.deny` covers `{PLUGIN_ID}`, {effect}", "Narrow that list.")
            )
    yield from findings or [build_ok_finding("The tool policy allows Clawback's tools.")]


def _has_plugin_pattern(patterns: list[str]) -> bool:
    return any(pattern.lower() == "group:plugins" or fnmatch(PLUGIN_ID, pattern.lower()) for pattern in patterns)


def check_model(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    is_unused_agent = ctx.agent != check_ctx.command_ctx.agent and not has_history(ctx)
    if not (check_ctx.is_thorough and check_ctx.can_call_model and check_ctx.is_active) or is_unused_agent:
        return
    try:
        backend = choose_backend(ctx)
    except NoModelError as error:
        if not check_ctx.installation.plugin:
            yield Finding("warn", str(error), _NO_MODEL_EFFECT)
            return
        backend = HostBackend(ctx)
    if isinstance(backend, HostBackend) and not check_ctx.plugin_status:
        yield Finding("unchecked", "The agent's model is reached through the plugin.", "Fix `gateway` first.")
        return
    prompt = render_prompt(client.__file__, "probe.txt")
    try:
        client.call_model(ctx, prompt, Record, purpose="doctor", timeout=_MODEL_TIMEOUT_SECONDS, backend=backend)
    except NoModelError as error:
        yield Finding("unchecked", str(error)) if ctx.dry_run else Finding("error", str(error), _NO_MODEL_EFFECT)
    except BudgetExhaustedError as error:
        yield Finding("warn", str(error), _NO_MODEL_EFFECT)
    except (ModelUnavailableError, InputFailedError) as error:
        advice = f"Fix that, or name another under `model` in {ctx.config_path}. {_NO_MODEL_EFFECT}"
        yield Finding("error", str(error), advice)
    else:
        remaining_tokens = get_remaining_tokens(ctx)
        yield build_ok_finding(
            f"There is an answer from {backend.name}, and {remaining_tokens:,} tokens are left today."
        )


def check_delivery(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    health, channels, findings = get_outbox_health(ctx), list_enabled_channels(ctx), []
    address, target_advice = health.address, f"Set `delivery.target` in {ctx.config_path}, such as `telegram:1001`."
    if health.failing_since:
        age = format_relative_time(health.failing_since, ctx.now)
        advice = "Check the channel and `delivery.target`, then run `drain-deliveries`."
        findings.append(Finding("error", f"Sending has failed since {age}: {health.last_failure}", advice))
    if address and address.channel not in channels:
        message = f"Messages go to {address.channel}:{address.to}, and the host has no channel {address.channel} on."
        findings.append(Finding("warn", message, target_advice))
    if not address and channels and get_owner_addresses(ctx.state_dir):
        message = "`commands.ownerAllowFrom` names no channel, so urgent messages wait for your next turn."
        findings.append(Finding("warn", message, target_advice))
    if check_ctx.is_active and health.oldest_unsent_at and ctx.now - health.oldest_unsent_at > _MAX_DELIVERY_DELAY:
        age = format_relative_time(health.oldest_unsent_at, ctx.now)
        message = f"{format_count(health.unsent_count, 'message')} not delivered, the oldest from {age}."
        findings.append(Finding("warn", message, "Write to the agent in a direct chat, or run `drain-deliveries`."))
    if findings:
        yield from findings
    elif address:
        yield build_ok_finding(f"Urgent messages go to {address.channel}:{address.to}.")
    else:
        yield build_ok_finding("Messages come with your next turn.")


def check_gate(_check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    events = get_gate_event_log(load_config(ctx).gate).read_records(ctx)
    if fault_events := [event for event in events if event.event == "gate_fault" and ctx.now - event.time < _DAY]:
        age = format_relative_time(fault_events[-1].time, ctx.now)
        message = (
            f"{format_count(len(fault_events), 'fault')} in the last day, the latest {age}: {fault_events[-1].reason}"
        )
        yield Finding("warn", message, "The turns went on without the gate. Fix that cause.")
    if blocked_jobs := [job for job in BACKLOG.read_state(ctx).jobs if job.kind == "rule" and job.problem]:
        job, label = blocked_jobs[-1], "the latest: " if len(blocked_jobs) > 1 else ""
        message = f"{format_count(len(blocked_jobs), 'standing order')} of yours not yet enforced"
        message += f' ({label}"{truncate_line(job.text, 60)}"): {job.problem}'
        yield Finding("warn", message, "Fix that cause, and it is retried.")


def check_dreams(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    settings, overview = load_config(ctx).dreaming, get_dream_overview(ctx)
    if not (settings.enabled or overview.runs):
        return
    if check_ctx.is_installed and settings.enabled and not check_ctx.installation.dream:
        yield Finding("warn", "`dreaming.enabled` is true, and no night is scheduled.", "Run `clawback install`.")
    for warning in overview.warnings:
        if warning not in settings.list_deprecation_warnings():  # `check_config` reports those
            message, _, advice = warning.rpartition(". ")
            yield Finding("warn", f"{message}.", advice)
    yield build_ok_finding(overview.state)
    yield from (build_ok_finding(f"Waiting for you: {item}") for item in overview.waiting)


def check_error_log(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    if check_ctx.is_installed and not (directory := get_learnings_directory(ctx)).is_dir():
        message = f"There is no {directory}, so no failure is logged."
        yield build_fixable_finding("warn", message, f"history of {ctx.agent}")


def check_agents_file(_check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    path, max_length = ctx.workspace / "AGENTS.md", get_bootstrap_max_chars(ctx.state_dir, ctx.agent)
    utf16_length = count_utf16_units(read_text(path).rstrip())
    if utf16_length > max_length:
        message = (
            f"{path} has {utf16_length:,} characters, and the host truncates it to {max_length:,}. No lesson fits in."
        )
        yield Finding("warn", message, "Shorten it, or raise `agents.defaults.bootstrapMaxChars` in the host's config.")
    else:
        yield build_ok_finding(f"It has {utf16_length:,} of the {max_length:,} characters that the host passes on.")


def check_permissions(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    findings = []
    private_directories = [ctx.private_dir, ctx.gateway_dir] if check_ctx.is_first_agent(ctx) else [ctx.private_dir]
    paths = [ctx.workspace, get_learnings_directory(ctx), *private_directories]
    for directory in private_directories:
        paths += sorted(directory.rglob("*")) if os.access(directory, os.R_OK | os.X_OK) else []
    if unwritable_paths := list(filter(_is_unwritable_path, paths)):
        operand = shlex.quote(str(unwritable_paths[0])) if len(unwritable_paths) == 1 else "them"
        advice = f"Run this as the gateway's user. If you are, `chown` and `chmod u+rw` {operand}."
        findings.append(Finding("error", f"This user cannot write to {format_list(unwritable_paths, 3)}.", advice))
    if exposed_directories := list(filter(is_exposed_directory, private_directories)):
        message = f"Other users can look into {format_list(exposed_directories)}."
        findings.append(build_fixable_finding("warn", message, f"permissions of {ctx.agent}"))
    yield from findings or [build_ok_finding("Clawback's directories are writable and private.")]


def is_exposed_directory(path: Path) -> bool:
    return path.is_dir() and bool(path.stat().st_mode & 0o077)


def _is_unwritable_path(path: Path) -> bool:
    """Return whether `path` exists and is not writable. Check the mode too, since `os.access` passes for root."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    except PermissionError:
        return True
    return not (mode & stat.S_IWUSR and os.access(path, os.R_OK | os.W_OK))


def check_quarantine(check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    # A workspace may contain whole repositories, so the search is shallow. Other paths come from the event log.
    recoveries = (event for event in EVENTS.read_records(ctx) if event.type == "state_recovered")
    paths = {Path(event.get_field("kept_as", "")) for event in recoveries}
    for prefix in ("", "*/", "skills/*/", ".clawback/*/"):
        paths.update(ctx.workspace.glob(f"{prefix}*{CORRUPT_INFIX}*"))
    if check_ctx.is_first_agent(ctx):
        paths.update(ctx.gateway_dir.rglob(f"*{CORRUPT_INFIX}*"))
    if backup_paths := sorted(filter(Path.is_file, paths)):
        advice = "Each was replaced by its last good copy. Recover what you miss from them, and delete them."
        yield Finding("warn", f"Corrupt files were set aside: {format_list(backup_paths, 3)}.", advice)
    else:
        yield build_ok_finding("No corrupt file has been set aside.")


AGENT_CHECKS: dict[str, AgentCheck] = {
    "runtime": check_runtime,
    "transcripts": check_transcripts,
    "jobs": check_job_runs,
    "progress": check_progress,
    "thinking": check_thinking,
    "tools": check_tool_policy,
    "model": check_model,
    "delivery": check_delivery,
    "gate": check_gate,
    "dreams": check_dreams,
    "log": check_error_log,
    "AGENTS.md": check_agents_file,
    "permissions": check_permissions,
    "quarantine": check_quarantine,  # last, because reading a corrupt file is what quarantines it
}
