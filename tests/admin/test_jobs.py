import sys
from datetime import timedelta
from pathlib import Path

import pytest

from clawback.admin import jobs
from clawback.admin.job_runs import JOB_RUNS, JobRun
from clawback.admin.jobs import get_skip_marker_path, list_enabled_jobs
from clawback.core.files import hold_lock
from clawback.core.processes import SIGTERM_EXIT_CODE
from clawback.host.installation import Installation
from clawback.outbox.store import enqueue_notice
from tests.support.home import NOW
from tests.support.lessons import add_lessons
from tests.support.transcripts import Transcript
from tests.support.workspace import write_workspace_file

pytestmark = pytest.mark.usefixtures("use_fork_server")


def test_skips_locked_job_and_runs_the_next(home, ctx):
    Transcript().add_request("Hi.").add_reply().write_sqlite(home.state)
    with hold_lock(ctx, "job-ace-learn"):
        lines = home.run_program("clawback", "job", "ace-learn", "sweep-errors").lines
    assert [line["status"] for line in lines] == ["skipped", "done"]


def test_failed_job_exits_with_1_unless_scheduled(home, ctx):
    assert home.run_program("clawback", "job", "ace-learn").lines[0]["status"] == "skipped"  # there is no history yet
    Transcript().add_request("Hi.").add_reply().write_sqlite(home.state)
    (home.workspace / "skills/kayba-ace").mkdir(parents=True)
    (home.workspace / "skills/kayba-ace/ace_skillbook.json").write_text("{cut")
    assert "skillbook" in home.run_program("clawback", "job", "ace-learn", code=1).lines[0]["remark"]
    scheduled_result = home.run_program("clawback", "job", "ace-learn", "--scheduled")
    assert (scheduled_result.out, scheduled_result.err) == ("", "")
    assert JOB_RUNS.read_state(ctx).jobs["ace-learn"].failures_in_a_row == 2


def test_runs_every_job_of_the_table(home):
    Transcript().add_request("Hi.").add_reply().write_sqlite(home.state)
    home.write_config({"model": {"command": ["echo", "{}"]}})
    names = [job.name for job in list_enabled_jobs(Installation(initiative=True, dream=True))]
    lines = home.run_program("clawback", "job", *names, code=None).lines
    assert [(line["job"], line["remark"]) for line in lines] == [(name, "") for name in names]


@pytest.mark.parametrize(("options", "expected_code"), [([], SIGTERM_EXIT_CODE), (["--scheduled"], 0)])
def test_terminated_batch_is_a_failure_unless_scheduled(install_environment, monkeypatch, options, expected_code):
    monkeypatch.setattr(jobs, "run_job", lambda *_: sys.exit(SIGTERM_EXIT_CODE))
    assert install_environment.run_clawback("job", "drain-deliveries", *options, code=None).code == expected_code


def test_runs_interrupted_job_last(home, ctx):
    with JOB_RUNS.edit_state(ctx) as runs:
        runs.jobs["gate-catch-up"] = JobRun(started=NOW)
    lines = home.run_program("clawback", "job", "gate-catch-up", "drain-deliveries").lines
    assert [line["job"] for line in lines] == ["drain-deliveries", "gate-catch-up"]


def test_job_that_always_times_out_does_not_starve_other_interrupted_job(home, ctx):
    with JOB_RUNS.edit_state(ctx) as runs:
        runs.jobs["gate-catch-up"] = JobRun(started=NOW, exit_code=SIGTERM_EXIT_CODE)
        runs.jobs["drain-deliveries"] = JobRun(started=NOW - timedelta(hours=1))
    lines = home.run_program("clawback", "job", "gate-catch-up", "drain-deliveries").lines
    assert [line["job"] for line in lines] == ["drain-deliveries", "gate-catch-up"]


@pytest.fixture
def run_scheduled_job(install_environment, home, plugin, monkeypatch):
    """Install, and run all jobs until they are idle. Return a function that returns whether a further batch ran."""
    install_environment.settings = {"commands": {"ownerAllowFrom": ["telegram:1001"]}}
    Transcript().add_request("Hi.").add_reply().write_sqlite(home.state)
    install_environment.run_install("--initiative", "--no-plugin")
    names = [job.name for job in list_enabled_jobs(Installation(initiative=True))]
    run_job, started_names = jobs.run_job, []

    def record_job(ctx, name, *arguments):
        started_names.append(name)
        return run_job(ctx, name, *arguments)

    def run_batch(now=NOW):
        started_names.clear()
        install_environment.run_clawback("job", *names, "--scheduled", now=now)
        return started_names == names

    monkeypatch.setattr(jobs, "run_job", record_job)
    assert run_batch()
    assert not all(run_batch() for _ in range(4))
    return run_batch


def test_skips_idle_batch_and_touches_marker(ctx, run_scheduled_job):
    get_skip_marker_path(ctx, "ace-learn").unlink()
    assert not run_scheduled_job(NOW + timedelta(minutes=5))
    assert get_skip_marker_path(ctx, "ace-learn").exists()


def test_idle_batch_imports_no_pydantic(install_environment, home, run_scheduled_job):
    names = [job.name for job in list_enabled_jobs(Installation(initiative=True))]
    result = home.run_program("clawback", "job", *names, "--scheduled", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "clawback.core.idle" in result.err
    assert "pydantic" not in result.err


INPUT_CHANGES = {
    "turn": lambda home: Transcript("s2").add_request("Hi again.").add_reply().write_sqlite(home.state),
    "JSONL turn": lambda home: Transcript("s3").add_request("Hi again.").add_reply().write_jsonl(home.state),
    "message": lambda home: enqueue_notice(home.create_context(), "n1", "A rule was added."),
    "lesson": lambda home: add_lessons(home.create_context(), "Use the mirror."),
    "goal": lambda home: write_workspace_file(home, "goals/inbox.md", "Learn Go\n"),
    "watch": lambda home: home.call_program("check-watches", "add", "disk", "--command", "echo 1"),
    "learning": lambda home: write_workspace_file(home, ".learnings/LEARNINGS.md", "# Learnings\n\nNew.\n"),
    "note": lambda home: write_workspace_file(home, "MEMORY.md", "Use the mirror.\n"),
    "config": lambda home: home.write_config({"digest": {"day": "monday"}}),
    "host config": lambda home: (home.state / "openclaw.json").write_text("{}"),
    "env file": lambda home: (home.state / ".env").write_text("LANG=C\n"),
    "user env file": lambda home: Path(home.env["HOME"], ".env").write_text("LANG=C\n"),
}


@pytest.mark.parametrize("change_name", INPUT_CHANGES)
def test_runs_batch_after_input_change(home, run_scheduled_job, change_name):
    INPUT_CHANGES[change_name](home)
    assert run_scheduled_job()


def test_runs_batch_after_change_of_included_host_config(home, run_scheduled_job):
    included_path = (home.state / "openclaw.json").rename(home.state / "included.json")
    (home.state / "openclaw.json").write_text('{"$include": "included.json"}')
    assert not all(run_scheduled_job() for _ in range(4))
    included_path.write_text("{}")
    assert run_scheduled_job()


def test_runs_batch_after_maximum_skip_duration(run_scheduled_job):
    assert run_scheduled_job(NOW + timedelta(hours=2))


def test_retries_batch_while_message_is_undeliverable(ctx, plugin, run_scheduled_job):
    plugin.stop_server()
    enqueue_notice(ctx, "n1", "A rule was added.")
    assert [run_scheduled_job() for _ in range(4)] == [True] * 4
