"""The plugin's handling of program failures. tests/live verifies the same behaviour on the real host."""

import os
import signal
import subprocess

import pytest

from clawback.host import gateway
from clawback.host.gateway import inject_context, run_isolated_agent, send_message
from clawback.interface.command import create_context
from tests.support.waiting import wait_until

BLOCK = {"action": "block", "message": "No."}
BLOCKED = {"block": True, "blockReason": "No."}


def is_running(pid):
    return subprocess.run(["ps", "-p", str(pid)], capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("fault", "expected_log"),
    [
        ("hang", ["did not answer in time"]),
        ("crash", ["ended with code 1. MemoryError"]),
        ("invalid_json", ["not a JSON object", "did not answer in time"]),
        ({**BLOCK, "error": "Bad request."}, ["Bad request."]),
        ({"id": None, "error": "Not JSON."}, ["Not JSON."]),
        ({"action": "block", "message": 7}, []),
    ],
)
def test_program_fault_allows_call_and_is_logged_once(plugin_host, stub_programs, fault, expected_log):
    stub_programs.set_answers(runtime_gate__tool_call=fault)
    assert [plugin_host.check_command() for _ in range(40)] == [None] * 40
    assert len(plugin_host.log) == len(expected_log)
    assert all(part in line for part, line in zip(expected_log, plugin_host.log, strict=True))
    assert len(stub_programs.list_requests("runtime_gate", "start")) <= 3


def test_missing_python_is_logged_once_and_reinstall_recovers(plugin_host, stub_programs):
    plugin_host.write_installation("/no/such/python")
    assert [plugin_host.check_command() for _ in range(5)] == [None] * 5
    [line] = plugin_host.log
    assert "cannot start" in line
    plugin_host.write_installation(stub_programs.python)
    stub_programs.set_answers(runtime_gate__tool_call=BLOCK)
    assert plugin_host.check_command() == BLOCKED


def test_owner_is_notified_once_of_outage_and_of_recovery(plugin_host, stub_programs):
    def list_sent_messages():
        plugin_host.fire_event("set_owners", owners=["recorded:1001"])
        return [line for line in plugin_host.log if line.startswith("sent to 1001: ")]

    plugin_host.fire_event("shorten_long_timers")
    plugin_host.write_installation("/renamed/python", agents={"main": {}, "work": {}})
    for _ in range(2):  # a restart must not repeat the alert
        plugin_host.fire_event("stop")
        list_sent_messages()
        plugin_host.fire_event("start")
        [alert] = wait_until(list_sent_messages)
    assert "rules are not being enforced" in alert and "/renamed/python" in alert
    plugin_host.write_installation(stub_programs.python)
    [recovery] = wait_until(lambda: list_sent_messages()[1:])
    assert "runs again" in recovery
    wait_until(lambda: not (plugin_host.state / "clawback/outage-reported.json").exists())


def test_nothing_runs_without_install_record(plugin_host):
    (plugin_host.state / "clawback/install.json").unlink()
    assert [plugin_host.check_command(), plugin_host.check_command()] == [None, None]
    [line] = plugin_host.log
    assert "clawback install" in line


def test_killed_program_restarts_before_next_turn(plugin_host, stub_programs):
    stub_programs.set_answers(runtime_gate__tool_call=BLOCK)
    for start_count in (2, 3, 4):
        assert plugin_host.check_command() == BLOCKED
        os.kill(stub_programs.list_requests("runtime_gate", "start")[-1]["pid"], signal.SIGKILL)
        wait_until(
            lambda start_count=start_count: len(stub_programs.list_requests("runtime_gate", "start")) == start_count
        )


def test_answers_are_used_again_after_timeout(plugin_host, stub_programs):
    stub_programs.set_answers(runtime_gate__tool_call="invalid_json")
    assert plugin_host.check_command() is None
    stub_programs.set_answers(runtime_gate__tool_call=BLOCK)
    assert wait_until(plugin_host.check_command) == BLOCKED


def test_stop_kills_hung_programs(plugin_host, stub_programs):
    plugin_host.write_installation(stub_programs.python, initiative=True, agents={"main": {}, "other": {}})
    stub_programs.set_answers(runtime_gate__start="hang", take_feedback__start="hang")
    plugin_host.fire_event("stop")
    plugin_host.fire_event("start")
    plugin_host.fire_event("start_owner_run")
    plugin_host.fire_event("agent_end", messages=[])

    def list_process_ids():
        return [
            request["pid"]
            for name in ("runtime_gate", "recall_lessons", "take_feedback")
            for request in stub_programs.list_requests(name, "start")
        ]

    wait_until(lambda: len(list_process_ids()) == 5)
    plugin_host.fire_event("stop")
    assert plugin_host.check_command() is None
    wait_until(lambda: not any(map(is_running, list_process_ids())))
    assert (len(list_process_ids()), plugin_host.log) == (5, [])
    assert not (plugin_host.state / "clawback/gateway.json").exists()


def test_concurrent_after_turn_runs_are_coalesced(plugin_host, stub_programs):
    plugin_host.write_installation(stub_programs.python, initiative=True)
    stub_programs.set_answers(take_feedback__start="wait_for_release")
    plugin_host.fire_event("start_owner_run")
    for _ in range(10):
        plugin_host.fire_event("agent_end", messages=[])
    stub_programs.set_answers()
    last_start_request = wait_until(lambda: stub_programs.list_requests("take_feedback", "start")[1:])[0]
    wait_until(lambda: not is_running(last_start_request["pid"]))
    plugin_host.check_command()
    assert (len(stub_programs.list_requests("take_feedback", "start")), plugin_host.log) == (2, [])


def test_turn_without_finalize_hook_is_finalized_once(plugin_host, stub_programs):
    for _ in range(2):
        plugin_host.fire_event(
            "agent_end", messages=[{"role": "assistant", "content": [{"type": "text", "text": "Saved."}]}]
        )
    plugin_host.check_command()
    assert [
        (request["text"], request["can_revise"]) for request in stub_programs.list_requests("runtime_gate", "finalize")
    ] == [("Saved.", False)]


def test_lone_surrogate_is_replaced(plugin_host, stub_programs):
    plugin_host.check_command("echo \ud83d")
    assert stub_programs.list_requests("runtime_gate", "tool_call")[0]["args"] == {"command": "echo \ufffd"}


def test_injections_are_limited_and_corrupt_file_is_backed_up(plugin_host):
    ctx = create_context("test", plugin_host.state, "main", plugin_host.state)
    (ctx.gateway_dir / "injections.json").write_text("{oops")
    for injection_index in range(32):
        assert inject_context(ctx, "News.", key=str(injection_index)) == "waiting"
    with pytest.raises(gateway.GatewayError, match="already wait"):
        inject_context(ctx, "More.", key="more")
    with pytest.raises(gateway.GatewayError, match="longer than"):
        inject_context(ctx, "x" * 40_000, key="long")
    assert [path.read_text() for path in ctx.gateway_dir.glob("injections.json.corrupt-*")] == ["{oops"]


def test_injections_in_newer_format_are_unchanged(plugin_host):
    ctx = create_context("test", plugin_host.state, "main", plugin_host.state)
    (path := ctx.gateway_dir / "injections.json").write_text('{"format": 2}')
    with pytest.raises(gateway.GatewayError, match="newer Clawback"):
        inject_context(ctx, "News.", key="news")
    assert path.read_text() == '{"format": 2}'


@pytest.mark.parametrize(("code", "attempts"), [("OUTBOUND_DELIVERY_QUEUED", [1, 1, 2, 3]), ("OTHER", [1, 2, 3, 4])])
def test_key_is_not_resent_while_host_queue_may_send_it(plugin_host, tmp_path, code, attempts):
    ctx = create_context("test", plugin_host.state, "main", tmp_path)
    for (minutes, key), attempt_number in zip([(0, "a"), (13, "a"), (0, "b"), (3, "a")], attempts, strict=True):
        plugin_host.fire_event("pass_time", minutes=minutes)
        with pytest.raises(gateway.GatewayError, match=f"failed: try {attempt_number}"):
            send_message(ctx, code, channel="telegram", to="1", key=key)


LIMIT_MESSAGE = "This run has used its 2 tool calls. Reply now, from what you have seen."


@pytest.mark.parametrize(
    ("calls", "max_calls", "expected"),
    [
        ("read read read read", 2, ["ran", "ran", LIMIT_MESSAGE, LIMIT_MESSAGE]),
        ("tool_search tool_call read write read", 2, ["ran", "ran", "ran", "This run may not use write.", "ran"]),
        ("read read read read", None, ["ran"] * 4),
    ],
)
def test_each_isolated_run_has_own_call_count(plugin_host, tmp_path, calls, max_calls, expected):
    ctx = create_context("test", plugin_host.state, "main", tmp_path)
    for key in ("first", "second"):
        assert (
            run_isolated_agent(ctx, calls, tools=["read"], key=key, max_tool_calls=max_calls).text.splitlines()
            == expected
        )


def test_isolated_run_does_not_start_in_unknown_runtime(plugin_host):
    plugin_host.fire_event("set_runtime", id="copilot")
    with pytest.raises(gateway.GatewayError, match='cannot be enforced in the runtime "copilot"'):
        run_isolated_agent(
            create_context("test", plugin_host.state, "main", plugin_host.state), "exec", tools=["read"], key="k"
        )


def test_result_reported_by_two_hooks_is_sent_once(plugin_host, stub_programs):
    event = {"toolName": "exec", "toolCallId": "reused", "result": {"content": [{"type": "image", "data": "x"}]}}
    for hook in ("tool_result", "after_tool_call", "after_tool_call", "tool_result"):
        plugin_host.fire_event(hook, **event)
    plugin_host.fire_event("before_prompt_build", prompt="", messages=[])  # answered after every earlier request
    requests = [
        (request["host"]["hook"], request["result"])
        for request in stub_programs.list_requests("recall_lessons", "tool_result")
    ]
    assert requests == [("middleware", {"content": []}), ("after_tool_call", {"content": []})]


def test_after_tool_call_returns_before_programs_answer(plugin_host, stub_programs):
    stub_programs.set_answers(recall_lessons__tool_result="hang")
    plugin_host.fire_event("after_tool_call", toolName="exec", toolCallId="1", result={"content": []})
    assert plugin_host.log == []
    plugin_host.check_command()
    assert "did not answer in time" in plugin_host.log[0]


def test_answer_is_used_after_gateway_stalls_past_timeout(plugin_host, stub_programs):
    stub_programs.set_answers(runtime_gate__tool_call=BLOCK)
    wait_until(plugin_host.check_command)
    assert plugin_host.fire_event("stall_during_call", milliseconds=2500, toolName="exec", params={}) == BLOCKED
