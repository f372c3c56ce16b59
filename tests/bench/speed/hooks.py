"""The latency that the hooks and the plugin add to a turn, in Node.js with the real programs. Part of `programs`."""

import shutil
import time
from pathlib import Path

from tests.bench.measurement import ProgramError, start_line_server

TURN_COUNT, START_TIMEOUT_SECONDS = 100, 120
FAILURE = {"content": [{"type": "text", "text": "bash: python: command not found"}], "details": {"exitCode": 127}}
SUCCESS = {"content": [{"type": "text", "text": "a line of output\n" * 60}], "details": {"exitCode": 0}}
EVENTS = {
    "before_prompt_build": {"prompt": "Run the report, please.", "messages": []},
    "before_tool_call": {"toolName": "exec", "params": {"command": "git status && git diff | tail"}},
    "tool_result": {"toolName": "exec", "args": {"command": "git status && git diff | tail"}, "result": SUCCESS},
    "tool_result, failed": {"toolName": "exec", "args": {"command": "python a.py"}, "result": FAILURE, "isError": True},
    "before_agent_finalize": {"lastAssistantMessage": "Here is the summary. " * 40},
    "agent_end": {"messages": []},
}


def measure_hooks(home):
    for program, event in (("recall-lessons", "prompt"), ("runtime-gate", "user_message")):
        with start_line_server(home, home.build_argv(program)) as client:
            client.send_request({"event": event, "session": "agent:main:main", "owner": True, "text": "Hello."})
        yield f"{program}, start and one answer", client.cost
    if not (node := shutil.which("node")):
        raise ProgramError("The hook benchmarks need `node` on PATH.")
    yield from _measure_hook_pack(home, node)
    yield from _measure_plugin(home, node)


def _measure_hook_pack(home, node):
    for hook, event in (("clawback-context", "agent:bootstrap"), ("clawback-sweep", "command:new")):
        kind, action = event.split(":")
        context = {"workspaceDir": str(home.workspace), "bootstrapFiles": []}
        request = {"type": kind, "action": action, "sessionKey": "agent:main:main", "context": context}
        argv = [node, Path(__file__).with_name("fire.mjs"), home.checkout / "hooks" / hook / "handler.js"]
        with start_line_server(home, argv) as host:
            host.send_request(request | {"action": "none"})  # excludes the start of Node.js
            latencies = [host.send_request(request)[0] for _ in range(TURN_COUNT if kind == "agent" else 5)]
        yield f"hook {hook}", latencies


def _measure_plugin(home, node):
    host_path, plugin_directory = home.checkout / "tests/hooks/plugin_host.mjs", home.checkout / "hooks/plugin"
    latencies = {name: [] for name in EVENTS}
    with start_line_server(home, [node, host_path, plugin_directory, home.state, home.workspace]) as host:
        _fire_event(host, "start", {}, "start")
        _wait_until_ready(host)
        for turn_index in range(TURN_COUNT):
            for name, event in EVENTS.items():
                latencies[name].append(_fire_event(host, name, event, f"run{turn_index}")[0])
        _fire_event(host, "stop", {}, "stop")
    yield from ((f"plugin {name}", values) for name, values in latencies.items())


def _fire_event(host, name, event, run_id):
    context = {"agentId": "main", "sessionKey": f"agent:main:{run_id}", "runId": run_id, "trigger": "user"}
    milliseconds, response = host.send_request([name.partition(",")[0], event | {"runId": run_id}, context])
    return milliseconds, str(response["result"])


def _wait_until_ready(host):
    """Poll until the gate blocks `frob` and recall returns the `python` lesson, or raise on timeout."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    for name, event, expected in (
        ("before_tool_call", {"toolName": "exec", "params": {"command": "frob"}}, "blockReason"),
        ("tool_result", EVENTS["tool_result, failed"], "python3"),
    ):
        while expected not in _fire_event(host, name, event, f"start{time.monotonic()}")[1]:
            if time.monotonic() > deadline:
                raise ProgramError(f"Timed out after {START_TIMEOUT_SECONDS} s waiting for {expected!r} from {name}.")
            time.sleep(0.3)
