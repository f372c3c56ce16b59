from datetime import timedelta

import pytest

from clawback.admin.job_runs import JOB_RUNS, JobRun
from clawback.admin.welcome import format_welcome
from tests.support.home import NOW
from tests.support.lessons import add_lessons
from tests.support.transcripts import Transcript

MINUTE = timedelta(minutes=1)


@pytest.fixture
def install_environment(home, plugin, install_environment):
    install_environment.settings = {"commands": {"ownerAllowFrom": ["telegram:1001"]}}
    transcript = (
        Transcript().add_request("Run the report.").add_exec("python report.py", "bash: python: command not found", 127)
    )
    transcript.add_exec("python3 report.py", "Done.").add_reply().write_sqlite(home.state)
    install_environment.run_install()
    return install_environment


def test_sends_one_message_after_first_scheduled_learning_run(install_environment, ctx, plugin, run_in_process):
    assert run_in_process("drain-deliveries", NOW + MINUTE) == []
    add_lessons(ctx, {"text": "Give temperatures in Celsius.", "kind": "preference"})
    with JOB_RUNS.edit_state(ctx) as runs:
        runs.jobs["ace-learn"] = JobRun(started=NOW + 4 * MINUTE, ended=NOW + 5 * MINUTE)
    run_in_process("drain-deliveries", NOW + 5 * MINUTE)
    install_environment.run_install()
    run_in_process("drain-deliveries", NOW + 120 * MINUTE)
    [[heading, preference_line, fix_line, footer]] = [text.splitlines() for text in plugin.texts]
    assert (heading, preference_line) == (
        "Clawback is on, and has learned 2 things from our history:",
        "- Give temperatures in Celsius.",
    )
    assert "python3" in fix_line
    assert footer.endswith("/clawback lessons")


def test_sends_message_after_timeout_without_learning_run(install_environment, plugin, run_in_process):
    run_in_process("drain-deliveries", NOW + 60 * MINUTE)
    assert ["learned 1 thing" in text for text in plugin.texts] == [True]


def test_formats_one_line_for_empty_history():
    assert format_welcome([]).startswith("Clawback is on: from now on")
