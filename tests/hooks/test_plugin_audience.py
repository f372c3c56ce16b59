"""The facts that the plugin reports where tests/live cannot produce the event order or the fault."""

import msgspec
import pytest

from clawback.host.audience import RunFacts
from tests.support.plugin_host import MAIN_SESSION, PROMPT_EVENT

CHILD = "agent:main:subagent:1"


def get_last_audience(stub_programs, event="user_message"):
    return msgspec.convert(stub_programs.list_requests("runtime_gate", event)[-1], RunFacts).audience


@pytest.mark.parametrize("is_spawn_reported_first", [True, False])
def test_subagent_inherits_facts_of_spawning_run(plugin_host, stub_programs, is_spawn_reported_first):
    plugin_host.call_hook("set_entries", {CHILD: {"spawnedBy": MAIN_SESSION}})
    parent = {
        "sessionKey": MAIN_SESSION,
        "runId": "parent",
        "trigger": "heartbeat",
        "channel": "telegram",
        "chatId": "-5",
    }
    plugin_host.call_hook("before_prompt_build", PROMPT_EVENT, **parent)
    plugin_host.call_hook("before_tool_call", {"toolName": "sessions_spawn", "params": {}}, **parent)
    if is_spawn_reported_first:
        plugin_host.call_hook("subagent_spawned", {}, childSessionKey=CHILD, requesterSessionKey=MAIN_SESSION)
        plugin_host.call_hook(
            "before_prompt_build", PROMPT_EVENT, sessionKey=MAIN_SESSION, runId="later", trigger="heartbeat"
        )
        assert get_last_audience(stub_programs).is_private
    plugin_host.call_hook("before_prompt_build", PROMPT_EVENT, sessionKey=CHILD, runId="child", trigger="user")
    assert [
        parent["delivery"]["to"]
        for parent in stub_programs.list_requests("runtime_gate", "user_message")[-1]["parents"]
    ] == ["-5"]
    assert not get_last_audience(stub_programs).is_private


def test_subagent_with_unknown_parent_is_not_private(plugin_host, stub_programs):
    plugin_host.call_hook("set_entries", {CHILD: {"spawnedBy": MAIN_SESSION}})
    plugin_host.call_hook(
        "before_prompt_build", PROMPT_EVENT, sessionKey=MAIN_SESSION, runId="unrelated", trigger="heartbeat"
    )
    plugin_host.call_hook("before_prompt_build", PROMPT_EVENT, sessionKey=CHILD, runId="child", trigger="user")
    assert not get_last_audience(stub_programs).is_private


def test_job_with_failed_lookup_is_not_private(plugin_host, stub_programs):
    plugin_host.call_hook(
        "before_prompt_build", PROMPT_EVENT, sessionKey="agent:main:cron:7", runId="job", trigger="cron"
    )
    assert not get_last_audience(stub_programs).is_private


def test_run_with_missed_start_is_not_private(plugin_host, stub_programs):
    plugin_host.call_hook(
        "before_tool_call", {"toolName": "exec", "params": {}}, sessionKey=MAIN_SESSION, runId="missed"
    )
    assert not get_last_audience(stub_programs, "tool_call").is_private
