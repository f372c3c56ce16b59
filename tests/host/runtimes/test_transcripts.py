"""Each runtime's transcripts, in the formats that the real programs write, are converted to the same turns."""

import json
from datetime import timedelta

import pytest

from clawback.evidence.fixes import find_failures
from clawback.host.paths import get_database_path
from tests.support.transcripts import START, Transcript, read_file_turns, read_new_turns

PERMISSION_ERROR = "/bin/bash: line 1: ./deploy.sh: Permission denied"
MIRROR_METADATA = {"__openclaw": {"senderIsOwner": True, "mirrorOrigin": "codex-app-server"}}


def write_lines(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries))
    return path


def add_cell(transcript, cell_id, *nested_calls, error=None):
    cell = {"type": "toolCall", "id": cell_id, "name": "exec", "arguments": {"code": "await run()"}}
    transcript.add_message("assistant", [cell], stopReason="toolUse")
    for index, (tool, args, output, details) in enumerate(nested_calls):
        nested_call = {"toolName": tool, "input": args, "result": {"content": output, "details": details}}
        nested_call |= {"toolCallId": f"{cell_id}:{index}", "parentToolCallId": cell_id, "isError": "status" in details}
        transcript.add_message("custom", "", customType="openclaw.nested-tool.v1", details=nested_call)
    details = {"status": "failed", "error": f"{error}\n    at openclaw-code-mode:user.js:1:1"} if error else {}
    transcript.add_message("toolResult", "{}", toolCallId=cell_id, isError=bool(error), details=details)


def test_code_mode_records_nested_calls_and_cell_errors():
    transcript = Transcript().add_request("Deploy.")
    add_cell(
        transcript, "a", ("exec", {"command": "./deploy.sh"}, PERMISSION_ERROR, {"status": "failed", "exitCode": 126})
    )
    add_cell(transcript, "b", ("exec", {"command": "bash deploy.sh"}, "ok", {"exitCode": 0}))
    missing_result = ("read", {"path": "a.csv"}, "File not found: a.csv.", {"status": "error"})
    add_cell(transcript, "c", missing_result, error="Error: File not found: a.csv. | ENOENT")
    add_cell(transcript, "d", error="ReferenceError: run is not defined")
    add_cell(transcript, "e")
    failures = find_failures(transcript.add_reply().parse_turns())
    actual = [(failure.call_id, failure.tool, failure.fix and failure.fix.call_id) for failure in failures]
    assert actual == [("a:0", "exec", "b:0"), ("c:0", "read", None), ("d", "code", None)]


def test_unwraps_codex_commands_and_adds_exit_codes(home, ctx):
    missing_result = (
        "OpenClaw recorded a native Codex tool.call without a matching tool.result before the turn completed."
    )
    transcript = Transcript().add_message("user", "Deploy.", **MIRROR_METADATA)
    transcript.add_call("bash", {"command": "/bin/bash -lc ./deploy.sh"}, PERMISSION_ERROR, error=True)
    transcript.add_call("bash", {"command": "/bin/bash -lc 'bash deploy.sh'"}, "ok")
    empty_output = json.dumps({"status": "failed", "exitCode": 1, "durationMs": 0}, indent=2)
    transcript.add_call("bash", {"command": "/bin/bash -lc 'grep x notes'"}, empty_output, error=True)
    for _ in range(3):
        transcript.add_call("apply_patch", {"input": "*** Begin Patch"}, missing_result, error=True)
    transcript.add_call("message", {"action": "send", "message": "Deployed.", "final": True}, "{}").write_sqlite(
        home.state
    )
    call_ids = transcript.call_ids
    entries = [
        {
            "type": "CommandExecution",
            "id": call_ids[0],
            "status": "failed",
            "stdout": PERMISSION_ERROR,
            "exit_code": 126,
        },
        {"type": "custom_tool_call_output", "call_id": call_ids[3], "output": 'apply_patch verification failed: "a"'},
        {
            "type": "custom_tool_call_output",
            "call_id": call_ids[4],
            "output": "Command blocked by PreToolUse hook: No.",
        },
    ]
    rollout_path = get_database_path(home.state, "main").with_name("codex-home") / "sessions/2027/01/01/rollout-a.jsonl"
    write_lines(rollout_path, entries)

    (turn,) = read_new_turns(home.create_context(now=transcript.now))
    assert turn.answer == "Deployed."
    actual = [
        (failure.call_id, failure.exit_code, failure.fix and failure.fix.call_id) for failure in find_failures([turn])
    ]
    assert actual == [(call_ids[0], 126, call_ids[1]), (call_ids[3], None, None)]


def build_claude_entries(prompt, command, start_time, cwd="/work", entrypoint="sdk-cli"):
    def build_entry(index, role, content, **message):
        timestamp = (start_time + timedelta(milliseconds=100 * index)).isoformat()
        header = {"type": role, "uuid": f"{command}-{index}", "timestamp": timestamp, "sessionId": "c", "cwd": cwd}
        return {**header, "entrypoint": entrypoint, "message": {"role": role, "content": content, **message}}

    def build_call(index, command_line, output, is_error):
        call = {"type": "tool_use", "id": command_line, "name": "Bash", "input": {"command": command_line}}
        result = {"type": "tool_result", "tool_use_id": command_line, "content": output, "is_error": is_error}
        reply = build_entry(index, "assistant", [call], id=f"m{index}", stop_reason="tool_use")
        return [reply, {"type": "attachment", "sessionId": "c"}, build_entry(index + 1, "user", [result])]

    return [
        {"type": "queue-operation", "sessionId": "c"},
        build_entry(0, "user", f"Context from the host.\n\n{prompt}"),
        *build_call(1, f"./{command}", f"Exit code 126\nbash: ./{command}: Permission denied", True),
        *build_call(3, f"bash {command}", "ok", False),
        build_entry(5, "assistant", [{"type": "text", "text": f"Ran {command}."}], stop_reason="end_turn"),
    ]


def test_reads_claude_file_argument(home, ctx, tmp_path):
    path = write_lines(tmp_path / "c.jsonl", build_claude_entries("Deploy.", "deploy.sh", START))
    (turn,), problems = read_file_turns(ctx, path)
    assert (turn["cwd"], problems) == ("/work", {})
    for arguments, stdin in ([str(path)], ""), (["-"], path.read_text()):
        (failure,) = home.run_program("sweep-errors", *arguments, stdin=stdin).lines
        assert (failure["call_id"], failure["fix_call_id"]) == ("./deploy.sh", "bash deploy.sh")


@pytest.fixture
def projects_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    return tmp_path / "claude/projects"


def add_cli_turn(transcript, request, command, is_owner=True):
    entries = build_claude_entries(request, command, transcript.add_request(request, owner=is_owner).now)
    transcript.add_message("assistant", f"Ran {command}.", stopReason="stop", provider="claude-cli")
    return entries


def test_merges_claude_calls_into_turns_across_resets(home, ctx, projects_directory):
    transcript = Transcript()
    first_entries = add_cli_turn(transcript, "Go.", "a.sh") + add_cli_turn(transcript, "Go.", "b.sh", is_owner=False)
    write_lines(projects_directory / "workspace/first.jsonl", first_entries)
    write_lines(projects_directory / "other/concurrent.jsonl", build_claude_entries("Other work.", "x.sh", START))
    transcript.add_reset().advance_clock(hours=1)
    write_lines(projects_directory / "workspace/second.jsonl", add_cli_turn(transcript, "Go.", "c.sh"))
    transcript.write_sqlite(home.state)
    actual = [(turn.speaker, [call.id for call in turn.calls], turn.answer) for turn in read_new_turns(ctx)]
    assert actual == [
        (speaker, [f"./{name}", f"bash {name}"], f"Ran {name}.")
        for speaker, name in (("owner", "a.sh"), ("other", "b.sh"), ("owner", "c.sh"))
    ]


def test_turn_without_claude_file_gets_no_unrelated_calls(home, ctx, projects_directory):
    transcript = Transcript()
    add_cli_turn(transcript, "Go.", "a.sh")
    transcript.write_sqlite(home.state)
    write_lines(projects_directory / "other/concurrent.jsonl", build_claude_entries("Other work.", "x.sh", START))
    write_lines(
        projects_directory / "other/terminal.jsonl", build_claude_entries("Go.", "y.sh", START, entrypoint="cli")
    )
    (projects_directory / "other/empty.jsonl").touch()
    (turn,) = read_new_turns(ctx)
    assert (turn.calls, turn.answer) == ([], "Ran a.sh.")
