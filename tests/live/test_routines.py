"""Follow-ups and routines on the real gateway, with the fake Telegram. The model is scripted."""

import json
from datetime import timedelta

import pytest

from clawback.autonomy.follow_ups import FOLLOW_UPS
from clawback.autonomy.routines import RECURRING_REQUESTS, Routine, RoutineRequest
from clawback.host import gateway as host_gateway
from clawback.outbox.store import OUTBOX, read_outbox
from tests.support.gateway.telegram import STRANGER
from tests.support.owner import YES, build_feedback_answer
from tests.support.waiting import wait_until

TASK = "Summarise the calendar and the inbox."


@pytest.fixture
def ctx(gateway):
    gateway.update_installation(initiative=True)
    ctx = gateway.create_context()
    for file in (OUTBOX, FOLLOW_UPS, RECURRING_REQUESTS):
        file.get_path(ctx).unlink(missing_ok=True)
    (ctx.gateway_dir / "injections.json").unlink(missing_ok=True)
    return ctx


def send_message_and_run_jobs(gateway, text, **sections):
    answer = {name: [{"quote": text} | finding] for name, finding in sections.items()}
    gateway.model.completion_handler = lambda prompt: json.dumps(answer if text in prompt else {})
    gateway.send_as_owner(text, "Noted.")
    gateway.wait_until_idle()
    for program in ("ace-learn", "think-pass", "drain-deliveries"):
        gateway.run_program(program)


def test_accepted_routine_runs_with_brief_reports_to_owner_and_can_be_stopped(gateway, ctx):
    requests = [RoutineRequest(at=ctx.now - timedelta(weeks=weeks), conversation="earlier") for weeks in (2, 1)]
    with RECURRING_REQUESTS.edit_state(ctx) as state:
        state.routines["morning-briefing"] = Routine(name="morning-briefing", requests=requests)
    gateway.run_program("clawback", "lessons", "add", "Put dentist appointments first in any summary")
    send_message_and_run_jobs(
        gateway, "Calendar and inbox, please", routines={"name": "morning-briefing", "task": TASK}
    )
    assert "You ask for this regularly" in gateway.telegram.list_sent_texts()[-1]
    assert gateway.list_jobs("morning-briefing") == []

    gateway.model.completion_handler = lambda prompt: json.dumps(build_feedback_answer(prompt, "Yes please", [YES]))
    gateway.send_as_owner("Yes please", "It will be set up.")
    wait_until(
        lambda: any(message.answer == "accepted" for message in read_outbox(ctx).letters.values()),
        "the yes",
        timeout=120,
    )
    gateway.send_as_stranger("Hello, I wrote last", "Hello.")
    gateway.wait_until_idle()
    gateway.run_program("think-pass")
    [job] = gateway.list_jobs("morning-briefing")
    model_requests = gateway.model.add_script(TASK, "Two meetings and one mail.")
    run = gateway.run_job(job["id"])
    assert run["status"] == "ok", run
    gateway.telegram.wait_for_text("Two meetings")
    assert "dentist appointments first" in model_requests[0].text
    assert not any("Two meetings" in text for text in gateway.telegram.list_sent_texts(STRANGER))

    send_message_and_run_jobs(
        gateway, "Move the briefing to 6:45", routines={"name": "morning-briefing", "time": "6:45"}
    )
    assert [
        (stored_job["id"], stored_job["schedule"]["expr"][:5]) for stored_job in gateway.list_jobs("morning-briefing")
    ] == [(job["id"], "45 6 ")]
    send_message_and_run_jobs(gateway, "No more briefings", routines={"name": "morning-briefing", "stop": True})
    assert gateway.list_jobs("morning-briefing") == []
    host_gateway.remove_job(ctx, job["id"])


def test_follow_up_is_pushed_once(gateway, ctx):
    now = ctx.now
    follow_up = {"text": "File the tax return.", "due": f"{now + timedelta(days=3):%Y-%m-%d}"}
    send_message_and_run_jobs(gateway, "The tax return is due in three days", follow_ups=follow_up)
    for minutes in (0, 15):
        for program in ("think-pass", "drain-deliveries"):
            gateway.run_program(program, "--now", (now + timedelta(days=2, minutes=minutes)).isoformat())
    assert sum(text.startswith("Reminder: File the tax return") for text in gateway.telegram.list_sent_texts()) == 1
