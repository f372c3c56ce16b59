"""The plugin between the real host and stub programs: the requests that it sends, and where it inserts the answers."""

import pytest

from clawback.host.runtimes.registry import adapt_event
from tests.support.gateway.model import Call, Exec, HttpError
from tests.support.gateway.telegram import OWNER
from tests.support.waiting import wait_until

REVISE = {"action": "revise", "message": "Own the mistake."}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("send_as_owner", {"owner": True, "trigger": "user", "group": False, "sender": "1001", "channel": "telegram"}),
        ("send_as_stranger", {"owner": False, "trigger": "user", "sender": "1002", "session": "agent:main:main"}),
        ("send_to_group", {"owner": True, "group": True}),
        ("send_webchat", {"owner": True, "trigger": "user", "group": False}),
        ("run_agent_job", {"owner": False, "trigger": "cron"}),
    ],
)
def test_each_event_identifies_sender_and_trigger(gateway, stub_programs, method, expected):
    turn = getattr(gateway, method)(f"Who is it, by {method}?", Exec("echo $((6 * 7)); exit 3"), "No idea.")
    assert (turn.reply, len(turn.requests)) == ("No idea.", 2)
    assert "42" in turn.requests[1].tool_result
    requests = [
        *(stub_programs.list_requests("recall_lessons", event) for event in ("prompt", "tool_result")),
        *(
            stub_programs.list_requests("runtime_gate", event)
            for event in ("user_message", "tool_call", "tool_result", "finalize")
        ),
    ]
    for [request] in requests:
        assert request.items() >= {**expected, "run": requests[0][0]["run"], "cwd": str(gateway.workspace)}.items()
    assert requests[1][0]["result"]["details"]["exitCode"] == 3
    assert requests[1][0]["call_id"] == requests[3][0]["call_id"]
    assert "not-a-secret" not in str(stub_programs.read_log())
    assert (gateway.state / "clawback/fired/plugin.tool_result").exists()


def test_heartbeat_and_subagent_are_not_owner(gateway, stub_programs):
    gateway.call_method("wake", mode="now", text="Look around.")
    wait_until(lambda: stub_programs.list_requests("runtime_gate", "finalize"), "the heartbeat")
    gateway.wait_until_idle()
    gateway.send_webchat("Delegate it.", Call("sessions_spawn", task="Count sheep."), "Delegated.")
    wait_until(lambda: len(stub_programs.list_requests("runtime_gate", "finalize")) >= 4, "the subagent and its report")
    facts = [
        (request["trigger"], request["owner"])
        for request in stub_programs.list_requests("runtime_gate", "user_message")
    ]
    assert facts[:4] == [("heartbeat", False), ("user", True), ("subagent", False), ("subagent", False)]


def test_first_turn_of_conversation_is_fresh(gateway, stub_programs):
    for text in ("/new", "First.", "Second.", "/new", "Third."):
        gateway.send_as_owner(text)
    facts = [(request["text"], request["fresh"]) for request in stub_programs.list_requests("recall_lessons", "prompt")]
    assert facts == [("First.", True), ("Second.", False), ("Third.", True)]


def test_answers_are_inserted_in_prompt_result_and_chat(gateway, stub_programs):
    stub_programs.set_answers(
        recall_lessons__prompt={"message": "[lesson for the prompt]"},
        recall_lessons__tool_result={"message": "[lesson for the result]"},
        runtime_gate__user_message={"action": "steer", "message": "[steer for the prompt]"},
        runtime_gate__tool_result={"action": "steer", "message": "[steer for the result]"},
        runtime_gate__tool_call=[{"action": "pass", "message": "ignored"}, {"action": "block", "message": "Never."}],
        runtime_gate__sending={"action": "steer", "message": "One command failed."},
    )
    turn = gateway.send_as_owner("Place them.", Exec("echo first"), Exec("touch forbidden"), "All good.")
    assert "[lesson for the prompt]\n\n[steer for the prompt]" in turn.requests[0].text
    assert turn.requests[1].tool_result.split("\n") == ["first", "[lesson for the result]", "[steer for the result]"]
    assert turn.requests[2].tool_result == "Never."
    assert not (gateway.workspace / "forbidden").exists()
    wait_until(
        lambda: gateway.telegram.list_sent_texts() == ["All good.", "One command failed."], "the note after the reply"
    )


def test_note_follows_webchat_reply_and_job_announcement(gateway, stub_programs):
    stub_programs.set_answers(runtime_gate__sending={"action": "steer", "message": "It failed."})
    session = gateway.send_webchat("Claim it.", "Fine.").session
    wait_until(lambda: gateway.get_history(session) == ["Claim it.", "Fine.", "It failed."], "the line")
    gateway.run_agent_job(
        "Announce it.", "Backed up.", delivery={"mode": "announce", "channel": "telegram", "to": str(OWNER)}
    )
    wait_until(
        lambda: gateway.telegram.list_sent_texts() == ["Backed up.", "It failed."], "the note after the announcement"
    )


def test_call_through_tool_search_is_reported_once(gateway, stub_programs):
    turn = gateway.send_webchat("List them.", Call("sessions_list", limit=1), "Listed.")
    assert "sessions_list" not in turn.requests[0].tools
    for event in ("tool_call", "tool_result"):
        adapted_events = map(adapt_event, stub_programs.list_requests("runtime_gate", event))
        calls = [
            (adapted_event.fields["tool"], adapted_event.fields["args"])
            for adapted_event in adapted_events
            if not adapted_event.is_ignored
        ]
        assert calls == [("sessions_list", {"limit": 1})]


@pytest.mark.parametrize(
    ("steps", "is_revised"),
    [([], True), ([Call("read", path="AGENTS.md")], True), ([Exec("ls")], False), ([Call("sessions_list")], False)],
)
def test_can_revise_matches_host_behavior(gateway, stub_programs, steps, is_revised):
    stub_programs.set_answers(runtime_gate__finalize=[REVISE])
    turn = gateway.send_webchat("Draft it.", *steps, "Draft.", "Revised.")
    assert stub_programs.list_requests("runtime_gate", "finalize")[0]["can_revise"] is is_revised
    assert turn.reply == ("Revised." if is_revised else "Draft.")
    assert ("Own the mistake." in turn.requests[-1].text) is is_revised
    assert len(stub_programs.list_requests("runtime_gate", "user_message")) == 1


@pytest.mark.parametrize(
    "revision", [["NO_REPLY"] * 4, [""] * 4, [HttpError(400)] * 4], ids=["silent", "empty", "failed"]
)
def test_failed_revision_delivers_draft(gateway, stub_programs, revision):
    stub_programs.set_answers(runtime_gate__finalize=[REVISE])
    gateway.send_as_owner("What is the answer?", "It is 42.", *revision)
    wait_until(lambda: "It is 42." in gateway.telegram.list_sent_texts(), "the draft")
    stub_programs.set_answers(runtime_gate__finalize=REVISE)
    session = gateway.send_webchat("And in webchat?", "Still 42.", *revision, check=False).session
    wait_until(lambda: "Still 42." in gateway.get_history(session), "the draft")


@pytest.mark.parametrize("fault", ["hang", "crash", "invalid_json"])
def test_program_fault_affects_neither_call_nor_reply(gateway, stub_programs, fault):
    stub_programs.set_answers(runtime_gate__tool_call=fault, recall_lessons__prompt=fault)
    turn = gateway.send_webchat("Carry on.", Exec("echo ran"), "Done.")
    assert (turn.requests[1].tool_result, turn.reply) == ("ran", "Done.")


def test_feedback_program_runs_only_after_owner_turn(gateway, stub_programs):
    gateway.send_as_stranger("Well done, from a guest.")
    gateway.send_webchat("Well done.")
    wait_until(lambda: stub_programs.list_requests("take_feedback", "start"))
    gateway.wait_until_idle()
    assert len(stub_programs.list_requests("take_feedback", "start")) == 1


def test_no_program_starts_while_paused(gateway, stub_programs):
    gateway.write_file(gateway.state / "clawback/paused", "")
    assert gateway.send_webchat("Anyone there?", Exec("exit 1"), "Yes.").reply == "Yes."
    gateway.wait_until_idle()
    assert stub_programs.read_log() == []
