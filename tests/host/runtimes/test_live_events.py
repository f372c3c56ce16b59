"""Each runtime's hook events, in the formats that the real host sends, are converted to the same calls."""

import uuid

import pytest
from msgspec import convert

from clawback.evidence.failures import detect_failure
from clawback.evidence.outcomes import classify_outcome
from clawback.host.runtimes.registry import adapt_event, is_agent_shell
from clawback.interface.line_server import HookRequest
from tests.support.home import NOW

PERMISSION_ERROR = "/bin/bash: line 1: ./deploy.sh: Permission denied"
COMMAND = {"command": "./deploy.sh"}
PLAIN_HOST = {"id": "openclaw", "hook": "middleware"}
CELL_HOST = PLAIN_HOST | {"wrapper": "code_mode_exec"}
NESTED_HOST = CELL_HOST | {"hook": "after_tool_call"}
CODEX_HOST = {"id": "codex", "hook": "after_tool_call"}
CLAUDE_HOST = {"id": "openclaw", "provider": "claude-cli", "hook": "after_tool_call"}
NESTED_ID = "tool_search_code:outer:exec:1"


def build_result(text, details):
    return {"content": [{"type": "text", "text": text}], "details": details}


def build_event(host, result, tool="exec", args=COMMAND, **fields):
    return {"event": "tool_result", "tool": tool, "args": args, "result": result, "host": host, **fields}


def convert_events(*events):
    run_id = uuid.uuid4().hex
    adapted_events = [adapt_event({**event, "run": run_id}) for event in events]
    return [convert(event.fields, HookRequest) for event in adapted_events if not event.is_ignored]


FAILED_RESULT = build_result(PERMISSION_ERROR, {"status": "failed", "exitCode": 126})
WRAPPED_RESULT = build_result("{}", {"tool": {"name": "exec"}, "result": FAILED_RESULT})
FAILURE_EVENTS = {
    "plain": [build_event(PLAIN_HOST, FAILED_RESULT, is_error=True)],
    "tool search": [
        build_event(NESTED_HOST | {"wrapper": "tool_call"}, FAILED_RESULT, call_id=NESTED_ID),
        build_event(
            PLAIN_HOST | {"wrapper": "tool_call"}, WRAPPED_RESULT, "tool_call", {"id": "exec", "args": COMMAND}
        ),
    ],
    "code mode": [
        build_event(NESTED_HOST | {"error": PERMISSION_ERROR}, FAILED_RESULT, call_id=NESTED_ID),
        build_event(CELL_HOST, build_result("{}", {"status": "completed"}), args={"code": "x", "command": "x"}),
    ],
    "codex": [
        build_event(
            CODEX_HOST | {"progress": {"result": {"exitCode": 126}}}, build_result(PERMISSION_ERROR, PERMISSION_ERROR)
        )
    ],
    "claude": [build_event(CLAUDE_HOST | {"error": "CLI tool execution failed"}, f"Exit code 126\n{PERMISSION_ERROR}")],
}


@pytest.mark.parametrize("name", FAILURE_EVENTS)
def test_reports_failure_once_with_same_signature(name):
    (request,), (expected_request,) = convert_events(*FAILURE_EVENTS[name]), convert_events(*FAILURE_EVENTS["plain"])
    failure = detect_failure(request.build_call(NOW))
    assert (failure.attempt, failure.exit_code) == ("./deploy.sh", 126)
    assert failure.signature == detect_failure(expected_request.build_call(NOW)).signature
    assert request.can_amend_result == (name not in ("codex", "claude"))


def test_records_cell_only_for_own_error_and_next_success():
    def build_cell(error=None):
        details = {"status": "failed" if error else "completed", "error": error}
        return build_event(CELL_HOST, build_result("{}", details), args={"code": "x"}, is_error=bool(error))

    missing_file_result = build_result("File not found: a.csv.", {"status": "error"})
    requests = convert_events(
        build_event(NESTED_HOST | {"error": "x"}, missing_file_result, "read", {"path": "a.csv"}, call_id=NESTED_ID),
        build_cell("Error: File not found: a.csv. | ENOENT\n    at openclaw-code-mode:user.js:1:14"),
        build_cell("ReferenceError: f is not defined\n    at openclaw-code-mode:user.js:1:1"),
        build_cell(),
        build_cell(),
    )
    outcomes = [(request.tool, classify_outcome(request.build_call(NOW))) for request in requests]
    assert outcomes == [("read", "failure"), ("code", "failure"), ("code", "success")]


def test_background_command_result_comes_from_first_final_poll():
    running_event = build_event(
        NESTED_HOST, build_result("", {"status": "running", "sessionId": "p"}), call_id=NESTED_ID
    )
    poll_event = build_event(
        NESTED_HOST, FAILED_RESULT, "process", {"action": "poll", "sessionId": "p"}, call_id=NESTED_ID
    )
    calls = [request.build_call(NOW) for request in convert_events(running_event, poll_event, poll_event)]
    assert [(call.args, classify_outcome(call)) for call in calls] == [(COMMAND, "unknown"), (COMMAND, "failure")]


def test_codex_command_without_exit_code_has_unknown_outcome():
    (request,) = convert_events(build_event(CODEX_HOST, build_result(PERMISSION_ERROR, PERMISSION_ERROR)))
    assert classify_outcome(request.build_call(NOW)) == "unknown"


def test_renames_codex_patch_argument():
    event = {"event": "tool_call", "tool": "apply_patch", "args": {"command": "*** Begin Patch"}, "host": CODEX_HOST}
    assert adapt_event(event).fields["args"] == {"input": "*** Begin Patch"}


@pytest.mark.parametrize("result", [7, {"output": "text"}, {"content": 7}])
def test_ignores_and_reports_unknown_result_shape(result):
    event = adapt_event(build_event(CODEX_HOST, result))
    assert (event.is_ignored, event.diagnostics["unknown_event"]) == (True, "codex.after_tool_call")


@pytest.mark.parametrize(("host", "name"), [({"id": "../copilot"}, "___copilot"), ([], "unidentified")])
def test_reports_unknown_runtime_and_reads_its_results(host, name):
    event = adapt_event(build_event(host, FAILED_RESULT))
    assert event.diagnostics == {"runtime": name}
    assert classify_outcome(convert(event.fields, HookRequest).build_call(NOW)) == "failure"


@pytest.mark.parametrize(
    ("names", "expected"),
    [("CODEX_THREAD_ID OPENCLAW_CLI", True), ("CLAUDECODE OPENCLAW_CLI", True), ("CLAUDECODE", False), ("", False)],
)
def test_detects_agent_shell(monkeypatch, names, expected):
    monkeypatch.setattr("os.environ", dict.fromkeys(names.split(), "1"))
    assert is_agent_shell() == expected
