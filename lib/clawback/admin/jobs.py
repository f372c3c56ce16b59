"""The table of scheduled jobs, and `clawback job`, which runs them.

A scheduler starts this command every few minutes, and nearly every run is idle. So the idle path imports no pydantic.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple
lazy import shlex

import click
lazy from cronsim import CronSim, CronSimError

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.idle import collect_idle_checks, get_file_fingerprints, is_idle, mark_idle
from clawback.host.paths import (
    get_agent_workspace,
    get_marker_path,
    get_plugin_address_path,
    has_history,
    list_agent_ids,
)
from clawback.interface.command import define_command, format_error
lazy from clawback.admin.job_runs import get_interrupted_start_time, run_job
lazy from clawback.config.schedule import normalize_cron_expression
lazy from clawback.config.schema import Config
lazy from clawback.core.logs import EVENTS
lazy from clawback.core.processes import exit_on_sigterm
lazy from clawback.core.stdio import emit_result, print_warning
lazy from clawback.host.feed import Feed
lazy from clawback.host.installation import INSTALLATION, Installation, list_served_agents
lazy from clawback.host.settings import list_host_setting_files

# Bounds the delay if a program depends on an input that neither its idle record nor `_list_digest_inputs` names.
_MAX_SKIP_DURATION = timedelta(hours=2)

type ScheduleGetter = Callable[[Config], str]
type JobStatus = Literal["planned", "skipped", "running", "done", "failed"]


class Job(NamedTuple):
    name: str
    program: str  # a module of `clawback.programs`
    schedule: str | ScheduleGetter
    arguments: tuple[str, ...] = ()
    feature: Literal["initiative", "dream"] | None = None  # the install option that enables it
    reads_history: bool = True
    timeout_minutes: float = 30  # a hung run holds the job's lock, which blocks all later runs

    def get_schedule(self, config: Config) -> str:
        return self.schedule if isinstance(self.schedule, str) else self.schedule(config)

    def get_cron_expression(self, config: Config) -> str:
        schedule = self.get_schedule(config)
        if expression := normalize_cron_expression(schedule):
            with suppress(CronSimError):
                CronSim(expression, datetime.now(UTC))  # validates the range of each field
                return expression
        raise ClawbackError(
            f"The configured schedule of {self.name}, {schedule!r}, is not a cron expression such as '*/15 * * * *'."
        )


def _get_default_schedule(config: Config) -> str:
    return config.schedule


def _get_nightly_schedule(config: Config) -> str:
    return config.dreaming.nightly_cycle.schedule


# Jobs with the same schedule run sequentially, in this order.
JOBS = (
    Job("sweep-errors", "sweep_errors", "*/15 * * * *"),
    Job("ace-learn", "ace_learn", "*/5 * * * *", ("--scheduled",), timeout_minutes=120),
    Job("gate-catch-up", "runtime_gate", "*/5 * * * *", ("catch-up",), reads_history=False),
    Job("take-feedback", "take_feedback", _get_default_schedule),
    Job("think-pass", "think_pass", lambda config: config.thinking.schedule or config.schedule, feature="initiative"),
    Job("route-proposals", "route_proposals", _get_default_schedule, feature="initiative"),
    Job("check-watches", "check_watches", _get_default_schedule, reads_history=False),
    Job("track-goals", "track_goals", lambda config: config.goals.schedule or config.schedule, reads_history=False),
    Job("propose-skill", "propose_skill", _get_default_schedule, feature="initiative"),
    Job("weekly-digest", "weekly_digest", _get_default_schedule),
    Job("drain-deliveries", "drain_deliveries", "*/5 * * * *", reads_history=False),
    Job("dream-run", "dream_run", _get_nightly_schedule, feature="dream", timeout_minutes=240),
    Job("dream-outcome-probe", "dream_run", _get_nightly_schedule, ("observe", "--all"), feature="dream"),
)
JOBS_BY_NAME = {job.name: job for job in JOBS}
# The installer runs these once, without a model.
INITIAL_JOBS = (JOBS_BY_NAME["sweep-errors"], JOBS_BY_NAME["ace-learn"]._replace(arguments=("--no-model",)))


def list_enabled_jobs(installation: Installation) -> list[Job]:
    return [job for job in JOBS if job.feature is None or getattr(installation, job.feature)]


def get_skip_marker_path(ctx: Context, job_name: str) -> Path:
    """Return the file that is touched, instead of recording a run, when a scheduled run of the job is skipped."""
    return get_marker_path(ctx, f"job.{job_name}")


@define_command("clawback job", pausable=True)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(JOBS_BY_NAME)), metavar="NAME...")
@click.option(
    "--scheduled",
    is_flag=True,
    help="Print no results, always exit with 0, and exit at once if all jobs are idle.",
)
def run_jobs(ctx: Context, names: tuple[str, ...], scheduled: bool) -> int:
    """Run jobs as the scheduler does: in order, for every agent, and never concurrently with their previous run.

    Each run is recorded in the workspace, in .clawback/jobs.json, and its output in .clawback/jobs.jsonl.

    \b
    Example:
      clawback job sweep-errors ace-learn
    """
    options = click.get_current_context().params
    can_skip = scheduled and not (options["agent"] or options["workspace"] or ctx.dry_run)
    idle_record = _load_batch_record(ctx, names) if can_skip else None
    if idle_record and is_idle(idle_record.ctx, idle_record.input_digest, name=idle_record.name):
        for name in names:
            (marker_path := get_skip_marker_path(ctx, name)).parent.mkdir(exist_ok=True)
            marker_path.touch()
        return 0

    exit_on_sigterm()
    installation = INSTALLATION.read_state(ctx)
    _apply_environment(installation.environment)
    agents = list_served_agents(ctx, installation)
    if options["workspace"] or not installation.python:
        agents = [ctx]
    elif options["agent"]:
        agents = [agent for agent in agents if agent.agent == ctx.agent] or [ctx]

    try:
        is_successful = _run_batch(ctx, agents, names, idle_record, is_quiet=scheduled)
    except SystemExit:  # after a timeout or SIGTERM
        if not scheduled:
            raise
        return 0
    # The host disables a job that keeps failing, and with it the jobs that share its entry.
    return int(not (is_successful or scheduled))


def _run_batch(
    ctx: Context, agents: list[Context], names: Sequence[str], idle_record: _BatchIdleRecord | None, *, is_quiet: bool
) -> bool:
    """Run each job for each agent, and write `idle_record` if all were idle. Return whether none failed."""
    fingerprints = get_file_fingerprints(ctx, _list_digest_inputs(ctx, agents)) if idle_record else {}
    next_run_times = [ctx.now + _MAX_SKIP_DURATION]
    is_batch_idle, has_failure = True, False
    batch = [(agent, JOBS_BY_NAME[name]) for name in names for agent in agents]
    # A job timeout or crash terminates this process. Sort interrupted jobs last to prevent starvation.
    for agent, job in sorted(batch, key=lambda pair: get_interrupted_start_time(pair[0], pair[1].name)):
        with collect_idle_checks() as idle_checks:
            status, message = _try_run_job(agent, job)
        if not is_quiet:
            _print_status(agent, job, status, message)
        has_failure |= status == "failed"
        is_batch_idle &= status == "skipped" or (status == "done" and bool(idle_checks) and all(idle_checks))
        for job_fingerprints, next_run_at in filter(None, idle_checks):
            fingerprints = job_fingerprints | fingerprints  # a file's earliest fingerprint takes precedence
            next_run_times += [next_run_at] if next_run_at else []
    if idle_record and is_batch_idle:
        mark_idle(idle_record.ctx, min(next_run_times), fingerprints, idle_record.input_digest, name=idle_record.name)
    return not has_failure


class _BatchIdleRecord(NamedTuple):
    """The union of the idle records of all jobs and agents of one scheduler entry.

    It is written after a batch in which every program exited at its own idle check.
    """

    ctx: Context  # the agent in whose workspace it is stored
    name: str
    input_digest: str


def _load_batch_record(ctx: Context, job_names: Sequence[str]) -> _BatchIdleRecord | None:
    """Return the idle record for `job_names`, or None if an input is unreadable, which the full run then handles."""
    try:
        installation = json.loads((ctx.gateway_dir / "install.json").read_bytes())  # INSTALLATION needs pydantic
        _apply_environment(installation["environment"])
        workspaces = {agent_id: Path(agent["workspace"]) for agent_id, agent in installation["agents"].items()}
        for agent_id in set(list_agent_ids(ctx.state_dir)) - workspaces.keys():
            workspaces[agent_id] = get_agent_workspace(ctx.state_dir, agent_id)
        agents = [replace(ctx, agent=agent_id, workspace=path) for agent_id, path in sorted(workspaces.items())]
        input_digest = " ".join(f"{agent.agent}:{has_history(agent) and Feed(agent).fingerprint}" for agent in agents)
    except ClawbackError, OSError, ValueError, KeyError, TypeError, AttributeError:
        return None
    storage_agent = next((agent for agent in agents if agent.private_dir.is_dir()), None)
    return _BatchIdleRecord(storage_agent, f"jobs.{'+'.join(job_names)}", input_digest) if storage_agent else None


def _list_digest_inputs(ctx: Context, agents: Sequence[Context]) -> Iterator[Path]:
    """Yield the files that select the agents, and the inputs of the programs' input digests except transcripts."""
    yield from (INSTALLATION.get_path(ctx), get_plugin_address_path(ctx))
    yield from (*list_host_setting_files(ctx.state_dir), Path.home() / ".env")
    yield from map(EVENTS.get_path, agents)


def _apply_environment(environment: dict[str, str]) -> None:
    """Apply `environment` to this process, including `TZ` and `PYTHONPATH`, which Python reads only at startup."""
    os.environ.update(environment)
    time.tzset()
    sys.path += [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]


def _try_run_job(ctx: Context, job: Job) -> tuple[JobStatus, str]:
    """Run `job` unless it is skipped, and return its status and a detail message."""
    if ctx.dry_run:
        return "planned", shlex.join(ctx.build_argv(job.program, *job.arguments))
    if job.reads_history and not has_history(ctx):
        return "skipped", "This agent has had no conversation yet."
    try:
        run = run_job(ctx, job.name, job.program, job.arguments, job.timeout_minutes)
    except (ClawbackError, OSError) as error:
        print_warning(f"Cannot run {job.name} for {ctx.agent}: {format_error(error)}")
        return "failed", format_error(error)
    if run is None:
        return "running", "Its previous run has not ended."
    return "failed" if run.exit_code else "done", run.error


def _print_status(ctx: Context, job: Job, status: JobStatus, message: str) -> None:
    label = "skipped" if status == "running" else status
    record = {"job": job.name, "agent": ctx.agent, "status": label, "remark": message}
    emit_result(ctx, record, f"{label:<9}{job.name} for {ctx.agent}{message and ': '}{message}")
