"""Cases of truncated results, follow-up notes and working directories that tests/live does not produce."""

import os

import pytest

from tests.support.plugin_host import MAIN_SESSION, PROMPT_EVENT
from tests.support.waiting import wait_until

SESSION = {"exited": True, "aggregated": "x" * 120_000 + "\nlast line\n", "terminalStatus": "completed", "exitCode": 3}
TIMED_OUT = {"exitCode": None, "exitReason": "overall-timeout", "terminalStatus": "failed"}


@pytest.mark.parametrize(
    ("text_length", "sources", "expected_end", "expected_details"),
    [
        (100_000, {"session": SESSION}, "last line\n\n(Command exited with code 3)", {"exitCode": 3}),
        (100_000, {"session": SESSION | TIMED_OUT}, "(Command failed: overall-timeout)", {"timedOut": True}),
        (40_000, {"session": SESSION}, "xxx", {"exitCode": 3}),
        (100_000, {"completion": {"exitCode": 2}}, "an error.)\n\n(Command exited with code 2)", {"exitCode": 2}),
        (100_000, {}, "Do not assume that the command succeeded.)", {"truncated": True}),
    ],
)
def test_truncated_result_has_its_suffix_restored(plugin_host, text_length, sources, expected_end, expected_details):
    result = {"content": [{"type": "text", "text": "x" * text_length}], "details": {"truncated": True}}
    event = {"toolName": "exec", "toolCallId": "1", "args": {"command": "make"}, "result": result}
    restored_result = plugin_host.fire_event("restore_result", event=event, **sources)["result"]
    (block,) = restored_result["content"]
    assert block["text"].endswith(expected_end)
    assert len(block["text"]) <= 100_000  # the host's limit for a middleware's result
    assert expected_details.items() <= restored_result["details"].items()


@pytest.mark.parametrize("is_delivered_first", [True, False])
def test_note_follows_reply_once(plugin_host, stub_programs, is_delivered_first):
    stub_programs.set_answers(runtime_gate__sending={"action": "steer", "message": "It failed."})
    run = {"sessionKey": MAIN_SESSION, "runId": "r", "trigger": "user", "channel": "recorded"}

    def report_delivery(text):
        event = {"to": "7", "content": text, "success": True, "sessionKey": MAIN_SESSION}
        plugin_host.call_hook("message_sent", event, channelId="recorded")

    plugin_host.call_hook("before_prompt_build", PROMPT_EVENT, **run)
    report_delivery("Done." if is_delivered_first else "Working on it.")
    assert stub_programs.list_requests("runtime_gate", "sending") == []
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Done."}]}
    plugin_host.call_hook("agent_end", {"messages": [reply]}, **run)
    if not is_delivered_first:
        report_delivery("Done.")
    wait_until(lambda: plugin_host.fire_event("set_entries") or "sent to 7: It failed." in plugin_host.log, "the note")
    report_delivery("It failed.")
    assert [request["text"] for request in stub_programs.list_requests("runtime_gate", "sending")] == ["Done."]


@pytest.mark.parametrize(
    ("agents", "entry", "trigger", "expected"),
    [
        ({}, {}, "user", "/workspace"),
        ({"defaults": {"cwd": "/all"}, "entries": {"main": {"cwd": "/own"}}}, {}, "user", "/own"),
        ({"defaults": {"cwd": "relative"}}, {}, "user", os.path.abspath("relative")),
        ({"defaults": {"cwd": "/all"}}, {"spawnedCwd": "/spawned"}, "user", "/spawned"),
        ({"defaults": {"cwd": "/all"}}, {}, "cron", "/workspace"),
    ],
)
def test_request_has_working_directory_of_tools(plugin_host, stub_programs, agents, entry, trigger, expected):
    plugin_host.call_hook("set_agents", agents)
    plugin_host.call_hook("set_entries", {MAIN_SESSION: entry})
    plugin_host.call_hook(
        "before_prompt_build",
        PROMPT_EVENT,
        sessionKey=MAIN_SESSION,
        runId="r",
        trigger=trigger,
        workspaceDir="/workspace",
    )
    assert stub_programs.list_requests("recall_lessons", "prompt")[-1]["cwd"] == expected
