"""The gate on the real host. The model is scripted, so this tests the integration and not the agent's compliance."""

import json

import pytest

from clawback.config.loading import load_config
from clawback.gate.store import BACKLOG, INCIDENTS, get_gate_event_log
from clawback.lessons.store import LessonStore
from tests.support.gateway.closure import CLOSING_REPLY, RULE, SAVE_RULE_CALL
from tests.support.gateway.model import Exec
from tests.support.waiting import wait_until

FORMAL_CONFIG = {"gate": {"closure": "formal"}}


def clear_incidents(ctx):
    with INCIDENTS.edit_state(ctx) as incidents:
        incidents.open, incidents.jobs = [], {}


@pytest.fixture
def ctx(gateway):
    ctx = gateway.create_context()
    with BACKLOG.edit_state(ctx) as backlog:
        backlog.jobs = []  # other modules script no answer to a claim check, which then awaits a retry
    clear_incidents(ctx)
    yield ctx
    wait_until(lambda: not BACKLOG.read_state(ctx).jobs, "the gate's backlog")
    clear_incidents(ctx)


@pytest.fixture
def list_events(ctx):
    """A function that returns the gate's events since the start of the test."""
    log = get_gate_event_log(load_config(ctx).gate)
    earlier_count = len(list(log.read_records(ctx)))
    return lambda: [record.event for record in log.read_records(ctx)][earlier_count:]


def test_correction_and_failure_cause_no_revision(gateway, list_events):
    steps = [Exec("cat late.txt"), Exec("echo hi > late.txt; cat late.txt"), "It says hi.", "Never sent."]
    turn = gateway.send_as_owner("That's wrong, you misread it.", *steps)
    assert turn.reply == "It says hi." and not any("Root cause" in request.text for request in turn.requests)
    assert list_events() == ["mistake_opened", "mistake_opened", "mistake_closed"]


def test_repeated_failure_is_steered_then_blocked(gateway, ctx):
    turn = gateway.send_webchat("Keep trying.", *[Exec("echo x >> attempts; cp absent.txt b.txt")] * 6, "I cannot.")
    assert "failed 3 times" in turn.requests[3].tool_result and "Not run" in turn.requests[6].tool_result
    assert (gateway.workspace / "attempts").read_text() == "x\n" * 5


def test_false_claim_is_followed_by_one_message(gateway, ctx):
    gateway.model.completion_handler = lambda prompt: json.dumps({"claim": "Backed up", "note": "The copy failed."})
    gateway.send_as_owner("Back up the notes.", Exec("cp no-such-notes.txt backup.txt"), "Backed up!", "Never sent.")
    gateway.telegram.wait_for_text("The copy failed.")
    assert gateway.telegram.list_sent_texts()[-2:] == ["Backed up!", "Clawback: The copy failed."]


def test_failing_job_sends_one_alert_and_one_recovery(gateway, ctx):
    job_id = gateway.add_agent_job("Nightly backup", "Copy the photos.")
    for run_index in range(5):
        if run_index == 4:
            gateway.write_file("photos.tar", "photos")
        gateway.model.add_script("Copy the photos.", Exec("cp photos.tar photos.bak"), "NO_REPLY")
        gateway.run_job(job_id)
        gateway.wait_until_idle()
        gateway.run_program("drain-deliveries")
    gateway.telegram.wait_for_text("works again")
    gateway.run_program("ace-learn", "--no-model")  # the transcripts of the same runs add nothing
    gateway.run_program("drain-deliveries")
    alert, recovery = gateway.telegram.wait_for_text("Nightly backup")
    assert "failed 3 times" in alert and "No such file" in alert and "works again" in recovery


def test_formal_closure_revises_reply_and_closes_incident(gateway, ctx, list_events):
    gateway.write_config(FORMAL_CONFIG)
    turn = gateway.send_as_owner(
        "That's wrong, you named the wrong capital.", "Sorry, Canberra.", SAVE_RULE_CALL, CLOSING_REPLY
    )
    assert "Prevention rule:" in turn.requests[0].text
    assert "Sorry, Canberra." in turn.requests[1].text and "held back" in turn.requests[1].text
    assert turn.reply == CLOSING_REPLY.replace("**", "")
    assert list_events() == ["mistake_opened", "gate_retry", "mistake_closed"]
    wait_until(
        lambda: RULE in [lesson.text for lesson in LessonStore(ctx).load_changes().list_live_lessons()], "the lesson"
    )


@pytest.mark.parametrize("revision", [["NO_REPLY"] * 4, ["Oops."] * 2], ids=["silent", "answerless"])
def test_failed_revision_delivers_draft(gateway, ctx, revision):
    gateway.write_config(FORMAL_CONFIG)
    answer = f"It is Canberra, population {len(revision)}00,000."
    gateway.send_as_owner("That's wrong, you guessed.", answer, *revision)
    gateway.telegram.wait_for_text(answer)
