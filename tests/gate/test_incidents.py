"""Incidents under default settings."""

import errno
from datetime import timedelta
from unittest.mock import patch

import pytest

from clawback.conversation.results import get_reader_results
from clawback.gate.incidents import list_corrections
from clawback.gate.store import INCIDENTS
from tests.support.home import NOW
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript

HTTP_503 = "curl: (22) The requested URL returned error: 503"
CORRECTION = "That's wrong, you gave me the staging address."


def list_transitions(client):
    return [(event["event"], event["reason"]) for event in client.event_records]


@pytest.mark.parametrize(
    ("message", "result", "reply"),
    [
        ("Do I have lease.pdf?", ("ls lease.pdf", "ls: cannot access 'lease.pdf': No such file", 2), "No."),
        ("Is the shop up?", ("curl -f https://shop.example", HTTP_503, 22), "The service is down (503)."),
        ("Läuft der Shop?", ("curl -f https://shop.example", HTTP_503, 22), "Der Dienst ist weg (503)."),
        ("My landlord kept the deposit. That's wrong, isn't it?", ("date", "Monday", 0), "It may be."),
        (CORRECTION, ("date", "Monday", 0), "Sorry."),
    ],
)
def test_never_steers_or_revises_by_default(client, message, result, reply):
    responses = [
        client.send_message(message),
        client.send_exec_result(*result),
        client.send_reply(reply),
        client.send_event("sending", text=reply),
    ]
    assert {(response["action"], response["message"]) for response in (*responses, client.send_message("Thanks."))} == {
        ("pass", "")
    }


def test_closes_incident_when_call_succeeds_in_later_turn(client):
    client.send_message("Deploy.")
    assert client.send_failure()["open"] and client.send_reply("It failed.")["open"]
    client.restart_gate()
    assert client.send_message("Try again.")["open"] and not client.send_exec_result("make deploy", "deployed")["open"]
    assert [event["event"] for event in client.event_records] == ["mistake_opened", "mistake_closed"]
    assert INCIDENTS.read_state(client.ctx).totals.mended == 1


def test_opens_separate_incidents_for_new_failure_and_correction(client):
    client.send_message("Deploy.")
    client.send_failure()
    client.send_correction()
    client.send_exec_result("python a.py", "sh: 1: python: not found", 127)
    client.send_exec_result("python3 a.py", "ok")
    assert client.event_names == ["mistake_opened"] * 2 + ["mistake_expired", "mistake_opened", "mistake_closed"]
    assert [incident.trigger for incident in INCIDENTS.read_state(client.ctx).open] == ["correction"]


@pytest.mark.parametrize("source", ["file", "command"])
def test_closes_correction_when_lesson_is_saved(client, home, source):
    assert client.send_correction()["open"] and client.send_reply("Sorry.")["open"]
    if source == "file":
        client.append_lesson()
    else:
        home.call_program("clawback", "lessons", "add", "Read the address from deploy.toml before quoting it.")
    assert not client.send_message("Thanks.")["open"]
    assert list_transitions(client) == [("mistake_opened", ""), ("mistake_closed", "learned")]


@pytest.mark.parametrize("message", [CORRECTION, "Hm, das war die Staging-Adresse."])
@pytest.mark.parametrize("has_lesson", [True, False])
def test_opens_one_incident_for_reader_correction(client, home, message, has_lesson):
    transcript = Transcript(start=NOW).add_request(message).add_reply()
    assert client.send_message(message)["open"] is (message == CORRECTION)
    lessons = [{"text": "Give the production address, not the staging address.", "quote": message}] * has_lesson
    corrections = [{"preferred": "The production address", "quote": message}]
    read_transcript(home, transcript, now=NOW + timedelta(minutes=10), corrections=corrections, lessons=lessons)
    assert client.event_names == ["mistake_opened"] + ["mistake_closed"] * has_lesson


def test_expires_incident_without_lesson(client):
    client.send_correction()
    client.restart_gate(now=NOW + timedelta(days=3))
    assert not client.send_message("Hello.")["open"]
    totals = INCIDENTS.read_state(client.ctx).totals
    assert (totals.expired, totals.closed, totals.bypassed) == (1, 0, 0)


def test_keeps_verdicts_on_full_disk(client, capsys):
    disk_full_error = OSError(errno.ENOSPC, "No space left on device")
    with (
        patch("clawback.core.state.StateFile.write_state", side_effect=disk_full_error),
        patch("clawback.core.logs.LogFile.append_records", side_effect=disk_full_error),
    ):
        assert client.send_correction()["open"]
        assert [client.send_failure()["action"] for _ in range(5)] == ["pass"] * 2 + ["steer"] * 3
        assert client.send_exec_call("make deploy")["action"] == "block"
    assert "No space left on device" in capsys.readouterr().err


@pytest.mark.parametrize(("quote", "expected"), [("viel zu lang", ["Kurze Antworten"]), ("report.txt", [])])
def test_requires_owner_quote_for_correction(home, quote, expected):
    transcript = (
        Transcript()
        .add_request("Status?")
        .add_exec("ls", "report.txt")
        .add_reply()
        .add_request("Das war viel zu lang.")
        .add_reply()
    )
    read_transcript(home, transcript, corrections=[{"preferred": "Kurze Antworten", "quote": quote}])
    [result] = get_reader_results(home.create_context())
    assert [correction.preferred for correction in list_corrections(result)] == expected


def test_omits_corrections_section_without_owner_message(home):
    job = (
        Transcript(key="agent:main:cron:backup")
        .add_request("Back up.", machine="cron")
        .add_exec("rsync a b", "denied", 23)
    )
    [prompt] = read_transcript(home, job.add_reply())
    assert "rsync" in prompt and '"corrections"' not in prompt
