"""The owner's address, and messages on a gateway with several agents."""

import json
from datetime import timedelta

import pytest

from clawback.outbox.sending import get_owner_address, relay_answer
from clawback.outbox.store import enqueue_messages, enqueue_notice, read_outbox
from tests.support.home import NOW
from tests.support.owner import NO, YES, build_message

FROM_WORK = {"item": "from the agent work"}


@pytest.fixture
def deliver_as_work_agent(work_ctx, run_in_process):
    def deliver_as_work_agent(*messages, now=NOW):
        enqueue_messages(work_ctx, messages)
        run_in_process("drain-deliveries", now, "--agent", "work")

    return deliver_as_work_agent


def test_omits_sender_with_single_agent(owner, plugin):
    owner.receive_messages(build_message(1, priority=4))
    assert plugin.texts == ["Proposal: Close stale github issue 1\nYes or no?"]


def test_prefixes_sender_id_and_notifies_other_agent(deliver_as_work_agent, plugin):
    deliver_as_work_agent(build_message(1, priority=4))
    assert plugin.texts == ["From work: Proposal: Close stale github issue 1\nYes or no?"]
    [note] = [text for key, text in plugin.notes.items() if key.endswith("-for-main")]
    assert "Close stale github issue 1" in note and "do not act on it yourself" in note


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Send /rules remove r1", "Send /clawback agent work rules remove r1"),
        ("To approve: /clawback held", "To approve: /clawback agent work held"),
        ("See /rules/index.md and a/rules", "See /rules/index.md and a/rules"),
    ],
)
def test_qualifies_chat_commands_with_agent_id(work_ctx, deliver_as_work_agent, plugin, text, expected_text):
    enqueue_notice(work_ctx, "key", text, kind="alert")
    deliver_as_work_agent()
    assert plugin.texts == [f"From work: {expected_text}"]


def test_relays_acceptance_as_one_job(work_ctx, deliver_as_work_agent, owner, plugin):
    deliver_as_work_agent(build_message(1, priority=4))
    owner.send_reply("yes please", YES | FROM_WORK, options=())
    [job] = plugin.jobs.values()
    assert (job["agentId"], job["delivery"]["to"], job["deleteAfterRun"]) == ("work", "1001", True)
    assert all(text in job["payload"]["message"] for text in ("Close stale github issue 1", "yes please"))
    plugin.jobs.clear()
    relay_answer(work_ctx, "1", read_outbox(work_ctx).letters["1"].relay_key, "yes please")
    deliver_as_work_agent()
    assert not plugin.jobs


def test_relays_rejection_as_note(deliver_as_work_agent, owner, plugin):
    deliver_as_work_agent(build_message(1, priority=4))
    owner.send_reply("no, leave it open", NO | FROM_WORK, options=())
    assert not plugin.jobs
    assert sum("no, leave it open" in note for note in plugin.notes.values()) == 1


@pytest.mark.parametrize(("delay", "expected_job_count"), [(timedelta(minutes=5), 1), (timedelta(days=2), 0)])
def test_retries_refused_relay(deliver_as_work_agent, owner, plugin, delay, expected_job_count):
    deliver_as_work_agent(build_message(1, priority=4))
    plugin.refused.add("add_job")
    owner.send_reply("yes please", YES | FROM_WORK, options=())
    deliver_as_work_agent(now=NOW + timedelta(minutes=3))
    plugin.refused.clear()
    deliver_as_work_agent(now=NOW + delay)
    assert len(plugin.jobs) == expected_job_count
    assert sum("yes please" in note for note in plugin.notes.values()) == 1 - expected_job_count


@pytest.mark.parametrize("priority", [3, 4])
def test_context_note_lists_message_numbers(home, owner, plugin, priority):
    home.write_config({"activeHours": {"timezone": "UTC"}, "delivery": {"maxPerCycle": 0}})
    owner.receive_messages(
        build_message("a", "Renew the domain", priority=priority),
        build_message("b", "Tidy the wiki", priority=priority),
    )
    assert plugin.texts[0].splitlines()[1:3] == ["1. Proposal: Renew the domain", "2. Proposal: Tidy the wiki"]
    [note] = plugin.notes.values()
    offsets = [note.index(text) for text in ("number 1", "Renew the domain", "number 2", "Tidy the wiki")]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize(
    ("owners", "delivery_config", "expected_address"),
    [
        (["*", "1001", "Telegram:7"], {}, ("telegram", "7", None)),
        (["telegram:7"], {"target": "slack:user:U1", "accountId": "work"}, ("slack", "user:U1", "work")),
        (["telegram:7"], {"sessionKey": "agent:main:signal:direct:+15"}, ("signal", "+15", None)),
        (["telegram:7"], {"sessionKey": "agent:main:telegram:group:-5"}, ("telegram", "7", None)),
        (["discord:123"], {}, ("discord", "user:123", None)),
        (["discord:user:123"], {}, ("discord", "user:123", None)),
        (["user:123", "mattermost:64ifufp"], {}, ("mattermost", "user:64ifufp", None)),
        (["mattermost:@ann"], {}, ("mattermost", "@ann", None)),
        (["discord:123"], {"target": "discord:123"}, ("discord", "user:123", None)),
        (["discord:123"], {"target": "discord:456"}, ("discord", "456", None)),
        ([], {"sessionKey": "agent:main:slack:work:direct:u1"}, ("slack", "user:U1", "work")),
        ([], {}, None),
    ],
)
def test_resolves_owner_address(home, owners, delivery_config, expected_address):
    (home.state / "openclaw.json").write_text(json.dumps({"commands": {"ownerAllowFrom": owners}}))
    home.write_config({"delivery": delivery_config})
    assert get_owner_address(home.create_context()) == expected_address
