import pytest

from clawback.host.assembly import serialize_turn
from clawback.text.markdown import mark_injected_text
from clawback.turns import StopStep
from tests.support.transcripts import Transcript, list_requests, read_new_turns

GROUP_KEY = "agent:main:telegram:group:-500"


def test_turn_has_complete_steps_in_order():
    long_output = "x y " * 100_000
    transcript = (
        Transcript()
        .add_request("Build it.")
        .add_exec("make", long_output, thinking="Try make.")
        .add_exec("ls", "a")
        .add_reply("Built.")
    )
    (turn,) = transcript.parse_turns()
    steps = serialize_turn(turn)["steps"]
    assert [(step["kind"], step.get("text") or step["args"]) for step in steps] == [
        ("thinking", "Try make."),
        ("call", {"command": "make"}),
        ("call", {"command": "ls"}),
        ("text", "Built."),
    ]
    assert (turn.request, turn.calls[0].output, turn.answer) == ("Build it.", long_output, "Built.")


def test_matches_results_to_calls_in_any_order():
    calls = [{"type": "toolCall", "id": name, "name": "exec", "arguments": {"command": name}} for name in "ab"]
    transcript = Transcript().add_request("Go.").add_message("assistant", calls, stopReason="toolUse")
    (turn,) = (
        transcript.add_message("toolResult", "B", toolCallId="b")
        .add_message("toolResult", "A", toolCallId="a")
        .parse_turns()
    )
    assert [(call.id, call.output, call.batch) for call in turn.calls] == [("a", "A", 1), ("b", "B", 1)]


def test_reset_starts_conversation_in_same_session():
    turns = Transcript().add_request("One").add_reply().add_reset().add_request("Two").add_reply().parse_turns()
    assert [(turn.session, turn.conversation) for turn in turns] == [("s1", "s1"), ("s1", "s1#s1-3")]


def test_nested_call_replaces_wrapper():
    wrapper = {"type": "toolCall", "id": "w", "name": "tool_call", "arguments": {"id": "fetch"}}
    result = {"content": [{"type": "text", "text": "404"}], "details": {"status": "error"}}
    nested_call = {
        "toolName": "fetch",
        "input": {"url": "u"},
        "result": result,
        "isError": True,
        "parentToolCallId": "w",
    }
    transcript = Transcript().add_request("Go.").add_message("assistant", [wrapper], stopReason="toolUse")
    transcript.add_message("custom", "", customType="openclaw.nested-tool.v1", details=nested_call)
    (call,) = (
        transcript.add_message("toolResult", "again 404", toolCallId="w", toolName="tool_call")
        .add_reply()
        .parse_turns()[0]
        .calls
    )
    assert (call.id, call.tool, call.args, call.output, call.is_error) == ("w", "fetch", {"url": "u"}, "404", True)


def test_omits_revised_draft():
    (turn,) = (
        Transcript()
        .add_request("Go.")
        .add_reply("Draft.")
        .add_event("leaf", targetId="s1-1")
        .add_reply("Final.")
        .parse_turns()
    )
    assert turn.answer == "Final."


def test_provider_error_becomes_stop_step():
    (step,) = Transcript().add_request("Go.").add_provider_error("429 rate limit").parse_turns()[0].steps
    assert isinstance(step, StopStep)
    assert (step.reason, step.message) == ("error", "429 rate limit")


def test_strips_injected_text():
    (turn,) = (
        Transcript()
        .add_request(f"{mark_injected_text('A hint')}\nGo.")
        .add_exec("ls", f"a\n{mark_injected_text('A hint')}")
        .add_reply()
        .parse_turns()
    )
    assert (turn.request, turn.calls[0].output) == ("Go.", "a")


@pytest.mark.parametrize(
    ("key", "text", "sender_options", "speaker", "chat"),
    [
        ("agent:main:main", "Hi", {}, "owner", "direct"),
        ("agent:main:main", "Hi", {"owner": False}, "other", "direct"),
        (GROUP_KEY, "Hi", {}, "owner", "group"),
        (GROUP_KEY, "Hi", {"owner": False}, "other", "group"),
        ("agent:main:main", "Hi", {"machine": "heartbeat"}, "heartbeat", "direct"),
        ("agent:main:main", "Hi", {"machine": "cron"}, "cron", "direct"),
        ("agent:main:main", "Hi", {"machine": "exec"}, "system", "direct"),
        ("agent:main:cron:job", "Hi", {}, "cron", "direct"),
        ("agent:main:subagent:1", "Hi", {"owner": False}, "subagent", "direct"),
        ("agent:main:main", "Hi", {"owner": None}, "owner", "direct"),
        (GROUP_KEY, "Hi", {"owner": None}, "other", "group"),
        ("agent:main:main", "Read HEARTBEAT.md if it exists", {"owner": None}, "heartbeat", "direct"),
        ("agent:main:main", "[cron:1 job] I only typed this", {"owner": False}, "other", "direct"),
    ],
)
def test_identifies_speaker_and_chat(home, ctx, key, text, sender_options, speaker, chat):
    Transcript(key=key).add_request(text, **sender_options).add_reply().write_sqlite(home.state)
    (turn,) = read_new_turns(ctx)
    assert (turn.speaker, turn.chat, turn.session_key) == (speaker, chat, key)


def test_strips_jsonl_envelope_from_request():
    envelope = 'Conversation info (untrusted metadata):\n```json\n{"is_group_chat": true, "sender_id": "7"}\n```\n\n'
    turns = (
        Transcript().add_request(f"{envelope}[Sat 2026-01-03 12:17 UTC] Hello", owner=None).add_reply().parse_turns()
    )
    assert (list_requests(turns), turns[0].speaker, turns[0].sender) == (["Hello"], "other", "7")
