"""Register the jobs with the user's crontab or the host's scheduler: one entry for all jobs that share a schedule."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from clawback.admin.jobs import list_enabled_jobs
from clawback.config.schema import Config
from clawback.core.context import Context, get_program_module
from clawback.core.errors import ClawbackError
from clawback.host.cli import HostError, add_command_job, call_gateway_rpc, is_module_job, list_host_jobs
from clawback.host.installation import Installation

CRON_LOG_NAME = "cron.log"
HOST_JOB_PREFIX = "clawback: "
_HOST_JOB_TIMEOUT_SECONDS = 24 * 3600  # `clawback job` enforces each job's own timeout
_NO_CRONTAB_PATTERN = re.compile(r"no crontab for|can't open '[^']*': No such file", re.IGNORECASE)


class ScheduleEntry(NamedTuple):
    """One line of a crontab, or one job of the host."""

    schedule: str
    jobs: tuple[str, ...]
    argv: tuple[str, ...]


type EntryStates = dict[ScheduleEntry, list[bool]]  # whether each registered copy of an entry is enabled


class SchedulerBackend(NamedTuple):
    title: str
    write_entries: Callable[[Context, Sequence[ScheduleEntry]], None]
    read_states: Callable[[Context, Sequence[ScheduleEntry]], EntryStates]


def build_schedule_entries(ctx: Context, installation: Installation, config: Config) -> list[ScheduleEntry]:
    names_by_schedule = defaultdict[str, list[str]](list)
    for job in list_enabled_jobs(installation):
        names_by_schedule[job.get_cron_expression(config)].append(job.name)
    command = (installation.python, "-P", "-m", get_program_module("cli"), "job")
    return [
        ScheduleEntry(schedule, tuple(names), (*command, *names, *get_scheduled_options(ctx)))
        for schedule, names in names_by_schedule.items()
    ]


def get_scheduled_options(ctx: Context) -> tuple[str, ...]:
    return "--scheduled", "--state-dir", str(ctx.state_dir)


def require_crontab() -> str:
    if program := shutil.which("crontab"):
        return program
    raise ClawbackError("`crontab` not found on PATH. Install cron, or use --scheduler openclaw or --scheduler none.")


def has_crontab_block(ctx: Context) -> bool:
    table = os.fsdecode(_run_crontab("-l").stdout) if shutil.which("crontab") else ""
    return replace_crontab_block(ctx, table, []) != table


def write_crontab_entries(ctx: Context, entries: Sequence[ScheduleEntry]) -> None:
    """Replace the block of `ctx.state_dir` with `entries`, or remove it if there are none."""
    old_table = _read_crontab()
    if (new_table := replace_crontab_block(ctx, old_table, entries)) != old_table:
        process = _run_crontab("-", os.fsencode(new_table))
        if process.returncode:
            raise _build_crontab_error("write", process)


def read_crontab_states(ctx: Context, entries: Sequence[ScheduleEntry]) -> EntryStates:
    """Return, for each of `entries`, whether each matching crontab line is enabled, that is, not commented out."""
    lines = [line.strip() for line in _read_crontab().splitlines()]
    expected_lines = {entry: _format_crontab_line(ctx, entry) for entry in entries}
    return {
        entry: [line == expected_line for line in lines if line.lstrip("# ") == expected_line]
        for entry, expected_line in expected_lines.items()
    }


def replace_crontab_block(ctx: Context, table: str, entries: Sequence[ScheduleEntry]) -> str:
    """Return `table` with `entries` as the block of `ctx.state_dir`. All other lines are unchanged.

    Job lines are matched by their suffix, so user lines are preserved even inside the block or without a marker.
    """
    markers = [f"# {boundary} clawback {json.dumps(str(ctx.state_dir))}" for boundary in ("BEGIN", "END")]
    suffix = f" {_format_logged_command(ctx, get_scheduled_options(ctx))}"
    lines = re.findall(r"[^\n]*\n|[^\n]+", table)
    block_line_indexes = [
        index for index, line in enumerate(lines) if line.strip() in markers or line.rstrip().endswith(suffix)
    ]
    start_index = block_line_indexes[0] if block_line_indexes else len(lines)
    text_before = "".join(lines[:start_index])
    text_after = "".join(
        line for index, line in enumerate(lines[start_index:], start_index) if index not in block_line_indexes
    )
    if not entries:
        return text_before + text_after
    block = [markers[0], *(_format_crontab_line(ctx, entry) for entry in entries), markers[1], text_after]
    return text_before + ("\n" if text_before and not text_before.endswith("\n") else "") + "\n".join(block)


def format_cron_command(arguments: Iterable[str]) -> str:
    return " ".join(map(_quote_cron_argument, arguments))


def _format_crontab_line(ctx: Context, entry: ScheduleEntry) -> str:
    return f"{entry.schedule} {_format_logged_command(ctx, entry.argv)}"


def _format_logged_command(ctx: Context, arguments: Iterable[str]) -> str:
    """Return the cron command for `arguments`, with stdout and stderr overwriting the cron log."""
    return f"{format_cron_command(arguments)} >{_quote_cron_argument(str(ctx.gateway_dir / CRON_LOG_NAME))} 2>&1"


def _quote_cron_argument(argument: str) -> str:
    """Quote `argument` for sh and for any cron: `%` ends a cron command, and backslash handling varies."""
    if "\n" in argument or "\r" in argument:
        raise ClawbackError(f"A crontab cannot contain the line break in {argument!r}. Use --scheduler openclaw.")
    segments = filter(None, re.split(r"(%)|(?<=\\)", argument))
    return "".join(r"\%" if segment == "%" else shlex.quote(segment) for segment in segments)


def _read_crontab() -> str:
    """Return the user's crontab. Raise ClawbackError if it is unreadable, so that it is never overwritten as empty."""
    process = _run_crontab("-l")
    if process.returncode and not _NO_CRONTAB_PATTERN.search(os.fsdecode(process.stderr)):
        raise _build_crontab_error("read", process)
    return "" if process.returncode else os.fsdecode(process.stdout)


def _run_crontab(argument: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    environment = os.environ | {"LC_ALL": "C"}  # `_NO_CRONTAB_PATTERN` matches English messages
    return subprocess.run([require_crontab(), argument], input=stdin, capture_output=True, env=environment)


def _build_crontab_error(operation: str, process: subprocess.CompletedProcess[bytes]) -> ClawbackError:
    cause = " ".join(process.stderr.decode(errors="replace").split()) or f"exit code {process.returncode}"
    return ClawbackError(f"Cannot {operation} your crontab ({cause}). It is unchanged. Try --scheduler openclaw.")


def write_host_entries(ctx: Context, entries: Sequence[ScheduleEntry]) -> None:
    """Replace Clawback's command jobs in the gateway with `entries`. A job that matches one keeps its run history."""
    missing_entries = list(entries)
    try:
        for job in list_host_jobs(ctx):
            if match := next((entry for entry in missing_entries if _is_matching_job(job, entry)), None):
                missing_entries.remove(match)
            elif job["name"].startswith(HOST_JOB_PREFIX) and is_module_job(job, get_program_module("cli")):
                call_gateway_rpc(ctx, "cron.remove", id=job["id"])
        for entry in missing_entries:
            name = HOST_JOB_PREFIX + ", ".join(entry.jobs)
            add_command_job(ctx, name, entry.schedule, entry.argv, _HOST_JOB_TIMEOUT_SECONDS)
    except HostError as error:
        advice = "The host's scheduler needs a running gateway. Start it and run this again, or use --scheduler cron."
        raise HostError(f"{error} {advice}") from error


def read_host_states(ctx: Context, entries: Sequence[ScheduleEntry]) -> EntryStates:
    jobs = list_host_jobs(ctx)
    return {entry: [job["enabled"] for job in jobs if _is_matching_job(job, entry)] for entry in entries}


def _is_matching_job(job: dict[str, Any], entry: ScheduleEntry) -> bool:
    return (job["schedule"].get("expr"), job["payload"].get("argv")) == (entry.schedule, list(entry.argv))


SCHEDULERS = {
    "cron": SchedulerBackend("your crontab", write_crontab_entries, read_crontab_states),
    "openclaw": SchedulerBackend("the host's scheduler", write_host_entries, read_host_states),
}
