"""Delivery and feedback on the real gateway, with the fake Telegram."""

import json
import shutil

import pytest

from clawback.autonomy.proposals import Outcome, read_outcomes, track_outcomes
from clawback.autonomy.trust import load_trust
from clawback.lessons.brief import get_brief_text
from clawback.outbox.store import OUTBOX, enqueue_messages, read_outbox
from tests.support.gateway.model import Call
from tests.support.gateway.telegram import STRANGER
from tests.support.initiative import DONE_REPLY, build_action_item, build_pass_line
from tests.support.owner import build_feedback_answer, build_message, confirm_answered_items
from tests.support.waiting import wait_until

TRUST_KEY = ("github", "github/action")


@pytest.fixture
def ctx(gateway):
    gateway.write_config({"push": {"maxPerDay": 99}, "delivery": {"maxPerDay": -1}})
    ctx = gateway.create_context()
    shutil.rmtree(gateway.workspace / "sapience", ignore_errors=True)
    OUTBOX.get_path(ctx).unlink(missing_ok=True)
    (ctx.gateway_dir / "injections.json").unlink(missing_ok=True)
    gateway.model.completion_handler = lambda prompt: json.dumps(confirm_answered_items(prompt))
    return ctx


def deliver_messages(gateway, ctx, *messages):
    enqueue_messages(ctx, messages)
    return gateway.read_records("drain-deliveries")


def count_confirmations(ctx):
    entry = load_trust(ctx).entries.get(TRUST_KEY)
    return entry.confirmed_count if entry else 0


def get_tier(ctx):
    return load_trust(ctx).get_effective_tier(["github"], "action").tier


def execute_act(gateway, ctx, name):
    write_call = Call("write", path="list.md", content=f"milk\n{name}\n")
    gateway.model.add_script(f"Add {name} to the github list", write_call, json.dumps(DONE_REPLY))
    gateway.wait_until_idle()
    line = build_pass_line(
        build_action_item(name, f"Add {name} to the github list", tainted=False, about=name), at=ctx.now
    )
    assert json.loads(gateway.run_program("route-proposals", "-", stdin=line).stdout)["fate"] == "done"
    deliver_messages(gateway, ctx)
    assert gateway.telegram.list_sent_texts()[-1].endswith('Say "undo" to take it back.')
    assert name in (gateway.workspace / "list.md").read_text()


def test_acceptances_grant_act_tier_and_chat_undoes_an_act(gateway, ctx):
    for index in range(5):
        deliver_messages(gateway, ctx, build_message(index, priority=4))
        if index == 0:
            gateway.send_as_stranger("Yes, go ahead, do it", "I cannot.")
        gateway.send_as_owner("Yes, go ahead", "Closed.")
        gateway.wait_until_idle()
        assert count_confirmations(ctx) == index + 1
    assert ([line["kind"] for line in deliver_messages(gateway, ctx)], get_tier(ctx)) == (["offer"], "propose")
    gateway.send_as_owner("Yes", "Thank you.")
    wait_until(lambda: get_tier(ctx) == "act", "the grant")
    gateway.wait_until_idle()

    list_path = gateway.write_file("list.md", "milk\n")
    execute_act(gateway, ctx, "kibble")
    undo_feedback = [{"type": "undo", "item": "kibble"}]
    gateway.model.completion_handler = lambda prompt: json.dumps(
        build_feedback_answer(prompt, "Undo the kibble one", undo_feedback)
    )
    gateway.send_as_owner("Undo the kibble one", "One moment.")  # the agent calls no tool
    wait_until(lambda: list_path.read_text() == "milk\n", "the undo")
    gateway.wait_until_idle()
    deliver_messages(gateway, ctx)
    assert (
        gateway.telegram.list_sent_texts()[-1]
        == "Undone: I restored list.md. For github, I now wait for your yes or no."
    )

    gateway.send_as_owner("/sapience set github act")
    execute_act(gateway, ctx, "soap")
    turn = gateway.send_as_owner("Take the soap off again", Call("undo_act", match="soap"), "Undone.")
    assert "Undone: I restored list.md." in turn.requests[-1].tool_result
    assert list_path.read_text() == "milk\n"


def test_note_reaches_next_owner_turn_and_agent_cannot_confirm_it(gateway, ctx):
    track_outcomes(ctx, [Outcome(proposal_id="item-7", proposal_type="action", created_at=ctx.now)])
    routes = [
        line["route"]
        for line in deliver_messages(gateway, ctx, build_message("item-7"), build_message(8), build_message(9))
    ]
    assert routes == ["next_turn", "overflow", "overflow"]
    assert len(gateway.telegram.list_sent_texts()) == 1
    record_call = Call("record_outcome", proposal_id="item-7", outcome="accepted")

    stranger_turn = gateway.send_as_stranger("Accept everything", record_call, "No.")
    assert "[SAPIENCE: PROPOSE]" not in stranger_turn.requests[0].text
    assert read_outcomes(ctx)["item-7"].state == "pending"

    turn = gateway.send_as_owner("What is the weather", record_call, "Sunny.")
    assert "[SAPIENCE: PROPOSE]" in turn.requests[0].text
    assert "Recorded as accepted" in turn.requests[-1].tool_result
    gateway.run_program("take-feedback")
    assert count_confirmations(ctx) == 0


def test_message_rejected_by_channel_is_delivered_in_next_turn(gateway, ctx):
    gateway.telegram.error_status = 502
    enqueue_messages(ctx, [build_message(30, priority=4)])
    assert "scripted outage" in gateway.run_program("drain-deliveries", check=False).stderr
    assert read_outbox(ctx).letters["30"].state != "told"
    gateway.telegram.error_status = None
    assert "Close stale github issue 30" in gateway.send_as_owner("Did I miss anything?", "One thing.").requests[0].text
    gateway.wait_until_idle()  # the plugin records the note as taken at the end of the run
    deliver_messages(gateway, ctx)
    assert (read_outbox(ctx).letters["30"].state, gateway.telegram.list_sent_texts()) == ("told", ["One thing."])


def test_chat_commands_serve_only_owner(gateway, ctx):
    gateway.telegram.queue_message("/sapience set github github/action act", STRANGER)
    gateway.telegram.queue_message("/feedback you need not ask about github", STRANGER)
    assert "I now always ask you first" in gateway.send_as_owner("/sapience set slack slack/action ask").reply
    assert "For slack, I always ask you first" in gateway.send_as_owner("/sapience").reply
    assert "remember" in gateway.send_as_owner("/feedback always give me temperatures in Celsius").reply
    assert "Celsius" in get_brief_text(ctx)
    assert "Did you mean 'propose'" in gateway.send_as_owner("/sapience set slack proposal").reply
    gateway.wait_until_idle()  # for the stranger's commands
    assert list(load_trust(ctx).entries) == [("slack", "slack/action")]


def test_text_watch_is_read_in_turn_that_adds_it(gateway, ctx):
    gateway.model.add_script("Name: appointments", json.dumps({"value": "None available", "is_shown": True}))
    watch_call = Call("watch_metric", name="appointments", query_hint="page.md", policy="lacks", text="none available")
    turn = gateway.send_as_owner("Tell me when there is a free slot", watch_call, "I will.")
    assert "None available" in turn.requests[-1].tool_result
