"""Notify the owner when a scheduled job fails repeatedly or is blocked by a rule, and when it recovers.

The gate receives a run live, and `ace-learn` reads it again from the transcript; it is counted once. The transcript
covers runtimes whose live events have no exit codes, and installs without the plugin.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.core.processes import put_bounded_entry
from clawback.evidence.calls import get_call_goal
from clawback.evidence.credentials import redact_credentials
from clawback.evidence.failures import Failure, detect_failure
from clawback.evidence.outcomes import classify_outcome
from clawback.gate.store import INCIDENTS, JobCause, JobStatus, Rule
from clawback.gate.turns import find_unrecovered_indexes, is_local_read, is_read_only
from clawback.outbox.store import enqueue_notice
from clawback.text.formatting import truncate_line
from clawback.text.markdown import format_code_span
from clawback.text.redaction import redact_line
from clawback.text.strings import compute_digest
from clawback.turns import Turn
lazy from clawback.config.loading import load_config

HEARTBEAT = "heartbeat"
MIN_FAILED_RUN_COUNT = 3
_RARE_JOB_INTERVAL = timedelta(days=2)  # a job that runs this rarely is reported at its second failure
_MAX_RUN_AGE = timedelta(days=35)  # the status of a job is deleted after this period without a run
_MAX_REPORTED_RUN_AGE = timedelta(days=8)
_MAX_CAUSE_COUNT = 10
_MAX_NAME_CHARS = 60
_PROMPT_PREFIX = re.compile(r"\[cron:(?P<id>[^\s\]]+) ?(?P<name>[^\n]{0,200}?)\](?:\s|$)")
_SESSION_KEY = re.compile(r"(?:^|:)cron:([^:]+)")


@dataclass(frozen=True)
class JobRun:
    job_id: str
    name: str
    at: datetime
    failure: Failure | None  # the first unrecovered one; later ones are usually attempts to diagnose it
    succeeded_goals: frozenset[str]
    has_changed_state: bool
    is_interrupted: bool
    is_from_transcript: bool


def identify_job(turn: Turn) -> tuple[str, str] | None:
    """Return the id and the name of the job that started `turn`. The host's prompt starts with `[cron:ID NAME]`."""
    if turn.external or turn.speaker not in ("cron", "heartbeat"):
        return None
    if turn.speaker == "heartbeat":
        return HEARTBEAT, HEARTBEAT
    prefix_match, key_match = _PROMPT_PREFIX.search(turn.request[:400]), _SESSION_KEY.search(turn.session_key)
    job_id = prefix_match["id"] if prefix_match else key_match[1] if key_match else turn.session_key or turn.session
    name = prefix_match["name"] if prefix_match else f"{truncate_line(job_id, 24)}: {turn.request}".removesuffix(": ")
    return job_id, redact_line(name or job_id, _MAX_NAME_CHARS)


def summarize_job_run(turn: Turn, settings: GateConfig, *, is_from_transcript: bool) -> JobRun | None:
    """Return None unless `turn` is a run of a scheduled job or a heartbeat that made a call."""
    if not (job := identify_job(turn)) or not turn.calls:
        return None
    calls = next(redact_credentials([turn])).calls
    outcomes = list(map(classify_outcome, calls))
    success_indexes = [index for index, outcome in enumerate(outcomes) if outcome in ("success", "benign")]
    last_write_index = max((index for index in success_indexes if not is_read_only(calls[index])), default=-1)
    # A file that could not be read was optional if a later write succeeded, or if the run is a heartbeat.
    failed_calls = (
        calls[index]
        for index in find_unrecovered_indexes(calls, settings)
        if not (is_local_read(calls[index]) and (index < last_write_index or job[0] == HEARTBEAT))
    )
    return JobRun(
        *job,
        at=turn.started,
        failure=next(map(detect_failure, failed_calls), None),
        succeeded_goals=frozenset(get_call_goal(calls[index]) for index in success_indexes),
        has_changed_state=last_write_index >= 0,
        is_interrupted="interrupted" in outcomes,
        is_from_transcript=is_from_transcript,
    )


def record_runs(ctx: Context, jobs: dict[str, JobStatus], runs: Iterable[JobRun]) -> None:
    """Apply `runs` to `jobs`, and queue alerts only for the final state, so that old runs cause no stale alert."""
    reported_statuses = {job_id: status for job_id, status in jobs.items() if status.alert_key}
    for run in sorted(runs, key=lambda run: run.at):
        _apply_run(jobs, run)
    for job_id, status in reported_statuses.items():
        if jobs.get(job_id) is not status:
            enqueue_notice(
                ctx, f"{status.alert_key}-recovered", f"{_format_job(job_id, status)} works again.", kind="alert"
            )
    for job_id, status in list(jobs.items()):
        if ctx.now - status.last_run_at > _MAX_RUN_AGE:
            del jobs[job_id]
        elif ctx.now - status.last_run_at <= _MAX_REPORTED_RUN_AGE:
            _report_failure(ctx, job_id, status)


def record_transcript_runs(ctx: Context, runs: list[JobRun]) -> None:
    is_enabled = load_config(ctx).gate.enabled
    if is_enabled and (any(run.failure for run in runs) or (runs and INCIDENTS.read_state(ctx).jobs)):
        with INCIDENTS.edit_state(ctx) as incidents:
            record_runs(ctx, incidents.jobs, runs)


def record_blocked_call(ctx: Context, jobs: dict[str, JobStatus], turn: Turn, rule: Rule) -> None:
    """Report that `rule` blocked the last call of `turn`, if that is a job's run."""
    if not (job := identify_job(turn)):
        return
    job_id, name = job
    status = jobs.setdefault(job_id, JobStatus(name=name, first_failed_at=ctx.now, last_run_at=ctx.now))
    description = f'your rule "{truncate_line(rule.quote, 120)}"'
    cause = _add_cause(status, f"rule-{rule.id}", JobCause(goal=get_call_goal(turn.calls[-1]), description=description))
    status.last_run_at = ctx.now
    # The agent may make the blocked call only in some runs, so the key limits the message to one a week.
    alert_key = f"job-{compute_digest(job_id, 12)}-{rule.id}-{ctx.now:%G-%V}"
    block_reason = "needs your approval, which a job cannot ask for, under" if rule.ask else "was blocked by"
    text = (
        f"{_format_job(job_id, status)} {block_reason} {description}. Change the job, or send /rules remove {rule.id}"
    )
    if not cause.is_reported and enqueue_notice(ctx, alert_key, text, kind="alert"):
        cause.is_reported, status.alert_key = True, alert_key


def describe_failing_jobs(ctx: Context, since: datetime) -> list[str]:
    """Return a line for each job whose last run was after `since` and failed or was blocked."""
    lines = []
    for job_id, status in INCIDENTS.read_state(ctx).jobs.items():
        if status.last_run_at > since and (status.alert_key or status.failed_run_count > 1):
            cause = max(reversed(status.causes.values()), key=lambda job_cause: job_cause.run_count)
            verb = "keeps failing:" if cause.run_count else "is blocked by"
            lines.append(f"{_format_job(job_id, status)} {verb} {cause.description}")
    return lines


def _apply_run(jobs: dict[str, JobStatus], run: JobRun) -> None:
    status = jobs.get(run.job_id)
    if status and run.is_from_transcript and run.at <= status.last_run_at:
        return
    if failure := run.failure:
        status = jobs.setdefault(run.job_id, JobStatus(name=run.name, first_failed_at=run.at, last_run_at=run.at))
        command, output = truncate_line(failure.attempt, 80), truncate_line(failure.excerpt, 160)
        description = f"{format_code_span(command)} gives {format_code_span(output)}"
        _add_cause(status, failure.signature, JobCause(goal=failure.goal, description=description)).run_count += 1
        status.failed_run_count += 1
        status.name, status.last_run_at, status.is_from_transcript = run.name, run.at, run.is_from_transcript
    elif status and _is_recovery(status, run):
        del jobs[run.job_id]


def _is_recovery(status: JobStatus, run: JobRun) -> bool:
    # Live events that missed the failure cannot show its recovery.
    if run.is_interrupted or (status.is_from_transcript and not run.is_from_transcript):
        return False
    has_reached_goal = any(cause.goal in run.succeeded_goals for cause in status.causes.values())
    return has_reached_goal or (run.has_changed_state and run.job_id != HEARTBEAT)


def _add_cause(status: JobStatus, key: str, cause: JobCause) -> JobCause:
    """Return the stored cause for `key`, which becomes the newest."""
    return put_bounded_entry(status.causes, key, status.causes.get(key, cause), _MAX_CAUSE_COUNT)


def _report_failure(ctx: Context, job_id: str, status: JobStatus) -> None:
    """Queue an alert after `MIN_FAILED_RUN_COUNT` failed runs: of any cause first, then of each new cause."""
    unreported_causes = [
        (key, job_cause)
        for key, job_cause in reversed(status.causes.items())
        if job_cause.run_count and not job_cause.is_reported
    ]
    if not unreported_causes:
        return
    signature, cause = max(unreported_causes, key=lambda pair: pair[1].run_count)
    run_count = cause.run_count if status.alert_key else status.failed_run_count
    is_infrequent = not status.alert_key and status.last_run_at - status.first_failed_at >= _RARE_JOB_INTERVAL
    if run_count < MIN_FAILED_RUN_COUNT - is_infrequent:
        return
    # The key limits a job that alternates between failure and success to one message a day.
    key = f"job-{compute_digest(job_id + signature, 12)}-{ctx.now:%F}"
    text = f"{_format_job(job_id, status)} has failed {run_count} times: {cause.description}"
    if enqueue_notice(ctx, key, text, kind="alert"):
        cause.is_reported, status.alert_key = True, key


def _format_job(job_id: str, status: JobStatus) -> str:
    return "The heartbeat" if job_id == HEARTBEAT else f'The scheduled job "{status.name}"'
