"""Scheduled jobs that fail silently."""

from datetime import timedelta

import pytest

from clawback.outbox.store import read_outbox
from tests.support.gate import GateClient
from tests.support.home import NOW
from tests.support.transcripts import Transcript

PROMPT = "[cron:j1 Nightly backup] Back up the photos."
BACKUP_COMMAND = "rsync -a photos nas:/backup"
FAILURE_RESULT = (BACKUP_COMMAND, "ssh: connect to host nas port 22: No route to host", 255)
SUCCESS_RESULT = (BACKUP_COMMAND, "sent 10 bytes", 0)
MISSING_CONFIG_RESULT = ("cat extra.conf", "cat: extra.conf: No such file or directory", 1)


def run_job(home, day_index, *results, sources=("live",), session="agent:main:cron:j1", trigger="cron"):
    start = NOW + timedelta(days=day_index)
    end = start + timedelta(minutes=1)
    if "live" in sources:
        client = GateClient(home, session, trigger=trigger)
        client.restart_gate(now=end)
        client.send_message(PROMPT, owner=False)
        for command, output, exit_code in results:
            if client.send_exec_call(command)["action"] == "pass":
                client.send_exec_result(command, output, exit_code, owner=False)
        client.send_reply("NO_REPLY", can_revise=False)
    if "transcript" in sources:
        transcript = Transcript(f"s{day_index}", session, start).add_request(PROMPT, machine=trigger)
        for result in results:
            transcript.add_exec(*result)
        transcript.add_reply("NO_REPLY").write_sqlite(home.state)
        home.call_program("ace-learn", "--no-model", now=end + timedelta(minutes=5))


def list_alerts(home):
    return [message.text for message in read_outbox(home.create_context()).letters.values() if message.kind == "alert"]


@pytest.mark.parametrize("sources", [("live",), ("transcript",), ("live", "transcript")])
def test_reports_repeated_failure_and_recovery_once(home, sources):
    for day_index in range(7):
        run_job(home, day_index, FAILURE_RESULT, ("ping -c1 nas", "unreachable", 2), sources=sources)
        assert len(list_alerts(home)) == (day_index >= 2)
    [alert] = list_alerts(home)
    assert "Nightly backup" in alert and "No route to host" in alert
    digest = home.call_program("weekly-digest", "--preview", now=NOW + timedelta(days=7)).out
    assert "Nightly backup" in digest and "quiet week" not in digest
    for day_index in (7, 8):
        run_job(home, day_index, SUCCESS_RESULT, sources=sources)
    assert list_alerts(home)[1:] == ['The scheduled job "Nightly backup" works again.']


@pytest.mark.parametrize(
    "runs",
    [
        [[FAILURE_RESULT], [FAILURE_RESULT], [SUCCESS_RESULT]] * 2,
        [[FAILURE_RESULT, SUCCESS_RESULT]] * 4,
        [[MISSING_CONFIG_RESULT, SUCCESS_RESULT]] * 4,
    ],
    ids=["intermittent", "retried", "optional file"],
)
def test_sends_no_alert_for_recovered_failures(home, runs):
    for day_index, results in enumerate(runs):
        run_job(home, day_index, *results)
    assert list_alerts(home) == []


def test_reports_weekly_job_at_second_failure(home):
    for day_index in (0, 7):
        run_job(home, day_index, FAILURE_RESULT)
    assert len(list_alerts(home)) == 1


def test_reports_new_cause_and_ignores_read_only_run(home):
    for day_index in range(8):
        run_job(
            home,
            day_index,
            FAILURE_RESULT if day_index < 4 else (BACKUP_COMMAND, "rsync: write failed: No space left on device", 11),
        )
    run_job(home, 8, ("ls photos", "a.jpg", 0))
    assert ["No space" in alert for alert in list_alerts(home)] == [False, True]


def test_reports_blocking_rule_once(home):
    home.call_program("runtime-gate", "add-rule", "Never use rsync")
    for day_index in range(9):
        run_job(home, day_index, SUCCESS_RESULT)
    [alert] = list_alerts(home)
    assert "Nightly backup" in alert and "Never use rsync" in alert
    home.call_program("runtime-gate", "remove-rule", "r1")
    run_job(home, 9, SUCCESS_RESULT)
    assert "works again" in list_alerts(home)[1]


def test_requires_failed_call_to_succeed_for_heartbeat_recovery(home):
    for day_index, result in enumerate(
        [FAILURE_RESULT, FAILURE_RESULT, ("./mail.sh", "none", 0), FAILURE_RESULT, SUCCESS_RESULT]
    ):
        run_job(home, day_index, MISSING_CONFIG_RESULT, result, session="agent:main:main", trigger="heartbeat")
    assert [alert.partition(":")[0] for alert in list_alerts(home)] == [
        "The heartbeat has failed 3 times",
        "The heartbeat works again.",
    ]


@pytest.mark.parametrize("session", ["agent:main:hook:gmail:123", "agent:main:subagent:incognito-abc"])
def test_ignores_webhook_and_incognito_runs(home, session):
    for day_index in range(4):
        run_job(home, day_index, FAILURE_RESULT, session=session)
    assert list_alerts(home) == []
