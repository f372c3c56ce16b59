"""Each job is a Python snippet. It runs in a subprocess, because a timeout or a signal ends the runner."""

import os
import subprocess
import sys

import pytest

from clawback.admin.job_runs import JOB_LOG, JOB_RUNS, MAX_OUTPUT_CHARS
from tests.support.home import NOW

RUNNER_SCRIPT = """
import os, sys, time
from datetime import datetime
from types import SimpleNamespace
import click
from clawback.admin import job_runs
from clawback.core.processes import exit_on_sigterm
from clawback.interface.command import create_context

now, timeout_minutes, *snippets = sys.argv[1:]
job_runs.import_module = lambda _: SimpleNamespace(main=lambda arguments, *_, **__: exec(arguments[0], globals()))
job_runs._UNWIND_TIMEOUT_SECONDS = 2
exit_on_sigterm()
for snippet in snippets:
    ctx = create_context("test", now=datetime.fromisoformat(now))
    job_runs.run_job(ctx, "test", "", [snippet], float(timeout_minutes))
"""


def run_snippets(home, *snippets, timeout_minutes=1):
    """Run each of `snippets` as a job in one subprocess, and return its exit code."""
    argv = [sys.executable, "-c", RUNNER_SCRIPT, NOW.isoformat(), str(timeout_minutes), *snippets]
    return subprocess.run(argv, env=home.env, cwd=home.root, timeout=60).returncode


def get_latest_run(ctx):
    return JOB_RUNS.read_state(ctx).jobs["test"]


@pytest.mark.parametrize(
    ("snippet", "timeout_minutes", "expected_error", "expected_exit_code"),
    [
        ("raise click.ClickException('No model.')", 1, "No model.", 0),
        ("import missing_module", 1, "No module named 'missing_module'", 0),
        ("print('Warning: Disk full.', file=sys.stderr); sys.exit(1)", 1, "Disk full.", 0),
        ("print('Working.', file=sys.stderr); os.kill(os.getpid(), 15)", 1, "terminated by a signal", 143),
        ("time.sleep(600)", 0.002, "Timed out after", 143),
    ],
)
def test_records_failure_until_next_success(home, ctx, snippet, timeout_minutes, expected_error, expected_exit_code):
    for _ in range(2):
        assert run_snippets(home, snippet, timeout_minutes=timeout_minutes) == expected_exit_code
    run = get_latest_run(ctx)
    assert expected_error in run.error
    assert (run.failures_in_a_row, run.last_success) == (2, None)
    run_snippets(home, "pass")
    run = get_latest_run(ctx)
    assert (run.error, run.failures_in_a_row, run.last_success) == ("", 0, NOW)
    assert len(list(JOB_LOG.read_records(ctx))) == 2  # a run without output is not logged


def test_killed_run_has_no_end_time(home, ctx):
    assert run_snippets(home, "os.kill(os.getpid(), 9)") == -9
    assert (get_latest_run(ctx).started, get_latest_run(ctx).ended) == (NOW, None)


def test_watchdog_ends_job_that_does_not_unwind(home, ctx):
    assert run_snippets(home, "try: time.sleep(600)\nfinally: time.sleep(600)", timeout_minutes=0.002) == 1
    assert get_latest_run(ctx).ended is None


def test_sigterm_runs_cleanup_of_job(home, ctx):
    run_snippets(home, "try: os.kill(os.getpid(), 15); time.sleep(600)\nfinally: open('cleaned', 'w').close()")
    assert (home.root / "cleaned").exists()
    assert "terminated by a signal" in get_latest_run(ctx).error


def test_sigterm_kills_model_command_awaited_in_thread(home, ctx):
    snippet = """
from concurrent.futures import ThreadPoolExecutor
from clawback.model.backends import CommandBackend
backend = CommandBackend(["sh", "-c", "echo $$ > pid; sleep 0.1; kill $PPID; exec sleep 30"])
with ThreadPoolExecutor() as pool:
    pool.submit(backend.complete_prompt, SimpleNamespace(prompt="", timeout=30, purpose="", model=None)).result()
"""
    run_snippets(home, snippet, timeout_minutes=0.1)
    assert "terminated by a signal" in get_latest_run(ctx).error
    with pytest.raises(ProcessLookupError):
        os.kill(int((home.root / "pid").read_text()), 0)


def test_logs_redacted_tail_of_output(home, ctx):
    run_snippets(home, "print('word ' * 500_000, 'password=hunter2hunter2 end')")
    (output,) = JOB_LOG.read_records(ctx)
    assert len(output.stdout) <= MAX_OUTPUT_CHARS
    assert output.stdout.endswith("end")
    assert "hunter2" not in output.stdout


def test_restores_environment_between_jobs(home, ctx):
    run_snippets(home, "os.environ['API_KEY'] = 'value'", "print(os.environ.get('API_KEY'))")
    assert [output.stdout for output in JOB_LOG.read_records(ctx)] == ["None"]
