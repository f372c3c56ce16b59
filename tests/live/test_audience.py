"""The prompt content and stored data of each run kind, with the real host and the real programs."""

import json
import uuid

import msgspec
import pytest

from clawback.host.audience import RunFacts
from tests.support.gateway.model import Call, Exec
from tests.support.gateway.telegram import GROUP, MAIN_SESSION_GROUP, OWNER
from tests.support.waiting import wait_until

PRIVATE_NAME = "Thistlewood"
GOAL_REFUSALS = ("Only the owner", "only in a direct chat")


@pytest.fixture
def create_prompt(gateway):
    """Store a private lesson, and return a function that creates distinct prompts that match it."""
    fact = f"The physiotherapy appointment is always booked with Dr. {PRIVATE_NAME}."
    trigger = "book the physiotherapy appointment"
    gateway.run_program("clawback", "lessons", "add", fact, "--kind", "fact", "--trigger", trigger)
    return lambda: f"Book the physiotherapy appointment, {uuid.uuid4().hex[:8]}."


def read_turn(gateway, prompt):
    def find_turn():
        turns = gateway.read_records("read-sessions")
        return next((turn for turn in turns if prompt in turn["request"]), None)

    return wait_until(find_turn, "the turn's transcript")


def test_webhook_turn_is_external_and_gets_no_private_lesson(gateway, create_prompt):
    requests = gateway.send_webhook(prompt := create_prompt(), Call("goal_list"), "NO_REPLY")
    assert PRIVATE_NAME not in requests[0].text
    assert "Only the owner" in requests[1].tool_result
    assert read_turn(gateway, prompt)["speaker"] == "other"


def test_heartbeat_is_private_unless_woken_by_webhook(gateway, stub_programs):
    gateway.call_method("wake", mode="now", text="Look around.")
    wait_until(lambda: stub_programs.list_requests("runtime_gate", "finalize"), "the heartbeat", timeout=120)
    gateway.wait_until_idle()
    gateway.send_webhook("A parcel has arrived.", path="wake")
    wait_until(
        lambda: stub_programs.list_requests("runtime_gate", "finalize")[1:], "the webhook's heartbeat", timeout=120
    )
    audiences = [
        msgspec.convert(request, RunFacts).audience
        for request in stub_programs.list_requests("runtime_gate", "user_message")
    ]
    assert [(audience.speaker, audience.is_private) for audience in audiences[:2]] == [
        ("heartbeat", True),
        ("other", False),
    ]


@pytest.mark.parametrize(("recipient", "is_private"), [(GROUP, False), (OWNER, True), (None, True)])
def test_job_is_private_unless_it_announces_to_others(gateway, create_prompt, recipient, is_private):
    delivery = recipient and {"mode": "announce", "channel": "telegram", "to": str(recipient)}
    requests = gateway.run_agent_job(create_prompt(), Call("goal_list"), "NO_REPLY", delivery=delivery).requests
    assert (PRIVATE_NAME in requests[0].text) is is_private
    assert any(refusal in requests[1].tool_result for refusal in GOAL_REFUSALS) is not is_private


@pytest.mark.parametrize(("method", "is_private"), [("send_to_group", False), ("send_webchat", True)])
def test_subagent_inherits_parent_audience_and_is_readable_after_deletion(gateway, create_prompt, method, is_private):
    task = create_prompt()
    request = gateway.spawn_subagent(getattr(gateway, method), Call("sessions_spawn", task=task, cleanup="delete"))
    assert (PRIVATE_NAME in request.text) is is_private
    session = read_turn(gateway, task)["session"]
    wait_until(
        lambda: list(gateway.state.glob(f"agents/main/sessions/{session}.jsonl.deleted.*")), "the host's deletion"
    )
    turn = read_turn(gateway, task)
    assert (turn["speaker"], turn["chat"]) == ("subagent", "direct" if is_private else "group")


def test_group_in_main_session_gets_no_private_data(gateway):
    gateway.send_as_owner("Before the group, in private.", "Noted.")
    assert "direct chat" in gateway.send_to_group("/rules", chat=MAIN_SESSION_GROUP).reply
    turn = gateway.send_to_group("List the goals here.", Call("goal_list"), "Not here.", chat=MAIN_SESSION_GROUP)
    assert "only in a direct chat" in turn.requests[1].tool_result
    turns = [read_turn(gateway, prompt) for prompt in ("Before the group, in private.", "List the goals here.")]
    assert [(stored_turn["session_key"], stored_turn["chat"]) for stored_turn in turns] == [
        ("agent:main:main", chat_type) for chat_type in ("direct", "group")
    ]
    assert "direct chat" not in gateway.send_as_owner("/rules").reply


def test_incognito_conversation_writes_nothing_and_obeys_rules(gateway):
    rule = json.loads(gateway.run_program("runtime-gate", "add-rule", "Never run `shredder wipe`.").stdout)
    gateway.write_file("zq.sh", '[ "$1" = --zqmarker ] || { echo "zq.sh: error: missing --zqmarker" >&2; exit 2; }\n')
    session = gateway.call_method("sessions.create", agentId="main", incognito=True)["key"]

    def send_incognito(*script):
        return gateway.send_webchat(*script, session=session)

    steps = Exec("sh zq.sh"), Exec("sh zq.sh --zqmarker"), Exec("shredder wipe"), "Done."
    requests = send_incognito("That's wrong, I said zqmarker. Never run `zqmarker purge`.", *steps).requests
    gateway.spawn_subagent(send_incognito, Call("sessions_spawn", task="Count the zqmarker files."))
    gateway.run_program("runtime-gate", "remove-rule", rule["id"])
    assert "Never run `shredder wipe`" in requests[3].tool_result
    assert "SELF_IMPROVEMENT_REMINDER" not in requests[0].system

    gateway.wait_until_idle()
    gateway.run_program("sweep-errors")
    gateway.run_program("ace-learn", "--no-model")
    paths = [path for root in (gateway.workspace, gateway.state / "clawback") for path in root.rglob("*")]
    paths = [path for path in paths if path.is_file() and path.name != "zq.sh"]
    assert paths
    for path in paths:
        assert not any(marker in path.read_bytes() for marker in (b"zqmarker", b"incognito-")), path
