"""Run one job for one agent, under its lock and timeout, and record the result.

A job is a call of its program's `main` in this process, because a new interpreter would cost more than most runs.
"""

import faulthandler
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import IO

import click
from pydantic import Field

from clawback.core.context import Context, get_program_module
from clawback.core.errors import ClawbackError
from clawback.core.files import try_lock
from clawback.core.logs import LogFile
from clawback.core.processes import SIGTERM_EXIT_CODE
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.interface.command import handle_cli_errors
lazy from clawback.text.redaction import redact_text

MAX_OUTPUT_CHARS = 4000
_UNWIND_TIMEOUT_SECONDS = 60


class JobRun(Record):
    started: Time
    ended: Time | None = Field(None, description="Null while it runs, and if the runner was killed.")
    exit_code: int | None = None
    error: str = ""
    last_success: Time | None = None
    failures_in_a_row: int = 0


class JobRuns(Document):
    """Each job's last start, end and result."""

    jobs: dict[str, JobRun] = Field({}, description="Each job's latest run.")


class JobOutput(Record):
    """The end of a run's output. A run with no result, warning or error is not logged."""

    ts: Time
    job: str
    exit_code: int
    stdout: str
    stderr: str


JOB_RUNS = StateFile(".clawback/jobs.json", JobRuns)
JOB_LOG = LogFile(".clawback/jobs.jsonl", JobOutput, max_archives=1)


def run_job(ctx: Context, name: str, program: str, arguments: Sequence[str], timeout_minutes: float) -> JobRun | None:
    """Run `program` as the job `name` and return its record, or None if the previous run still holds the lock.

    A timeout or SIGTERM is recorded and then exits the process, since threads of the job may still be running.
    """
    with try_lock(ctx, f"job-{name}") as is_acquired:
        if not is_acquired:
            return None
        with JOB_RUNS.edit_state(ctx) as runs:
            previous_run = runs.jobs.get(name) or JobRun(started=ctx.now)
            run = runs.jobs[name] = JobRun(
                started=ctx.now,
                last_success=previous_run.last_success,
                failures_in_a_row=previous_run.failures_in_a_row,
            )
        with _create_capture_file() as stdout, _create_capture_file() as stderr:
            exit_code = SIGTERM_EXIT_CODE  # unless the program returns
            try:
                with redirect_stdout(stdout), redirect_stderr(stderr), _terminate_after(timeout_minutes, stderr):
                    exit_code = _call_program(program, [*arguments, *ctx.common_options], name)
            finally:
                output_tails = {"stdout": _read_tail(stdout), "stderr": _read_tail(stderr)}
                _record_result(ctx, run, JobOutput(ts=ctx.now, job=name, exit_code=exit_code, **output_tails))
        return run


def get_interrupted_start_time(ctx: Context, name: str) -> float:
    """Return the Unix start time of the latest run of job `name` if it was terminated or is unfinished, else 0."""
    try:
        run = JOB_RUNS.read_state(ctx).jobs.get(name)
    except ClawbackError, OSError:
        return 0  # `run_job` raises the same error
    return run.started.timestamp() if run and run.exit_code in (None, SIGTERM_EXIT_CODE) else 0


def _call_program(program: str, arguments: list[str], name: str) -> int:
    """Call the `main` of `program` and return its exit code. Restore `os.environ`, where a backend may add API keys."""
    environment = os.environ.copy()
    try:
        with handle_cli_errors():  # for an error outside the command, such as a failed import
            import_module(get_program_module(program)).main(arguments, name, standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except SystemExit as error:
        if error.code == SIGTERM_EXIT_CODE:
            raise
        return int(error.code or 0)
    finally:
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)
    return 0


@contextmanager
def _terminate_after(timeout_minutes: float, stderr: IO[str]) -> Iterator[None]:
    """Raise SIGTERM at the timeout. If the job does not unwind, as in a blocked C call, a watchdog kills it."""

    def handle_timeout(*_: object) -> None:
        print(f"\nError: Timed out after {timeout_minutes:g} minutes.", file=stderr)
        signal.raise_signal(signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGALRM, handle_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout_minutes * 60)
    faulthandler.dump_traceback_later(timeout_minutes * 60 + _UNWIND_TIMEOUT_SECONDS, exit=True, file=stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _create_capture_file() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace")


def _read_tail(file: IO[str]) -> str:
    """Return the redacted last `MAX_OUTPUT_CHARS` of `file`. Redact before truncating, which could split a secret."""
    file.flush()
    file_size = os.fstat(file.fileno()).st_size
    tail_bytes = os.pread(file.fileno(), 4 * MAX_OUTPUT_CHARS, max(0, file_size - 4 * MAX_OUTPUT_CHARS))
    return redact_text(tail_bytes.decode(errors="replace"))[-MAX_OUTPUT_CHARS:].strip() if tail_bytes else ""


def _record_result(ctx: Context, run: JobRun, output: JobOutput) -> None:
    run.ended, run.exit_code = ctx.now, output.exit_code
    if output.exit_code:
        run.error = _extract_error_message(output)
        run.failures_in_a_row += 1
    else:
        run.last_success, run.failures_in_a_row = run.ended, 0
    with JOB_RUNS.edit_state(ctx) as runs:
        runs.jobs[output.job] = run
    if output.exit_code or output.stdout or "Warning:" in output.stderr:
        JOB_LOG.append_records(ctx, output, sync=False)


def _extract_error_message(output: JobOutput) -> str:
    lines = output.stderr.splitlines()
    if errors := [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]:
        return errors[-1]
    if output.exit_code == SIGTERM_EXIT_CODE:
        return "The job was terminated by a signal, as at a shutdown or a scheduler's timeout."
    warnings = [line for line in lines if line.startswith("Warning: ")]
    return (warnings or lines or [f"The job exited with code {output.exit_code}."])[-1]
