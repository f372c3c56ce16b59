"""Command-line tests of `runtime-gate`, without a gateway."""

import json

import pytest

from tests.support.gate import GateClient
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

CORRECTION = {"event": "user_message", "session": "s", "owner": True, "text": "That's wrong. Never push to main."}
PUSH = {"event": "tool_call", "session": "t", "tool": "exec", "args": {"command": "git push origin main"}}


@pytest.fixture
def client(home):
    return GateClient(home)


def send_requests(home, *requests, options=()):
    stdin = "".join(f"{request if isinstance(request, str) else json.dumps(request)}\n" for request in requests)
    return home.run_program("runtime-gate", *options, stdin=stdin).lines


def test_persists_state_across_processes(home, client):
    home.write_config({"gate": {"closure": "formal"}})
    finalize_request = {"event": "finalize", "session": "s", "text": client.CLOSURE_REPLY, "can_revise": True}
    responses = send_requests(home, CORRECTION) + send_requests(home, finalize_request)
    client.append_lesson()
    responses += send_requests(home, finalize_request) + send_requests(home, PUSH)
    assert [(response["open"], response["action"]) for response in responses] == [
        (True, "steer"),
        (True, "revise"),
        (False, "pass"),
        (False, "block"),
    ]
    assert b"deploy.toml" in home.read_files()[".clawback/lessons.json"]


def test_enforces_plain_rule_without_install_record(home):
    stdin = f"{json.dumps(CORRECTION)}\n{json.dumps(PUSH)}\n"
    assert home.run_program("runtime-gate", stdin=stdin, now=None).lines[-1]["action"] == "block"


def test_passes_invalid_lines_and_continues(home):
    invalid_requests = ["not JSON", "[]", {"event": "nap"}, {"event": "finalize", "text": 5, "id": 7}]
    *error_responses, last_response = send_requests(home, *invalid_requests, CORRECTION)
    assert [(response["action"], bool(response["error"])) for response in error_responses] == [("pass", True)] * 4
    assert (error_responses[-1]["id"], last_response["open"]) == (7, True)


def test_passes_call_and_logs_internal_error(home, client):
    home.run_program("runtime-gate", "add-rule", "Never push to main")
    (home.workspace / ".clawback/gate-rules.json").write_text('{"format": 99}')
    [response] = send_requests(home, PUSH)
    assert response["action"] == "pass" and "Upgrade" in response["error"]
    assert client.event_names[-1] == "gate_fault"


def test_restores_corrupt_rules_from_last_good_copy(home):
    home.run_program("runtime-gate", "add-rule", "Never push to main")
    (home.workspace / ".clawback/gate-rules.json").write_text('{"rules": [')
    assert send_requests(home, PUSH)[0]["action"] == "block"


def test_persists_incident_after_sigkill_and_file_truncation(home):
    home.write_config({"gate": {"closure": "formal"}})
    finalize_request = {"event": "finalize", "session": "s", "text": "Sorry.", "can_revise": True}
    with home.start_program("runtime-gate") as gate:
        print(json.dumps({**CORRECTION, "text": "That's wrong."}), file=gate.stdin, flush=True)
        gate.stdout.readline()
        gate.kill()
    assert send_requests(home, finalize_request)[0]["action"] == "revise"
    (home.workspace / ".clawback/gate-incidents.json").write_bytes(b"")
    assert send_requests(home, finalize_request)[0]["action"] == "revise"


def test_returns_verdicts_without_writing_in_dry_run(home):
    home.write_config({"gate": {"closure": "formal"}})
    finalize_request = {"event": "finalize", "session": "s", "text": "Sorry.", "can_revise": True}
    responses = send_requests(home, CORRECTION, *[finalize_request] * 3, options=["--dry-run"])
    assert [response["action"] for response in responses] == ["steer", "revise", "revise", "pass"]
    home.run_program("runtime-gate", "--dry-run", "add-rule", "Never push to main")
    assert home.read_files() == {}


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_applies_drafted_rule_then_becomes_idle(home, is_scheduled):
    transcript = Transcript()
    transcript.add_request("Nunca faça push na main.")
    transcript.add_reply()
    read_transcript(home, transcript, rules=[{"quote": "Nunca faça push", "checks": [{"command": ["git", "push"]}]}])
    if is_scheduled:
        home.run_program("runtime-gate", "catch-up")
    else:
        send_requests(home, PUSH)
    assert send_requests(home, PUSH)[0]["action"] == "block"
    assert "idle" in home.run_program("runtime-gate", "catch-up", env={"CLAWBACK_DEBUG": "1"}).err


def test_manages_rules_by_subcommand(home):
    run_program = home.run_program
    assert run_program("runtime-gate", "add-rule", "Never", "push", "to", "main").lines[0]["id"] == "r1"
    run_program("runtime-gate", "add-rule", "Leave the cluster alone.", "--check", "{command: ['kubectl']}")
    assert [record["checks"] for record in run_program("runtime-gate", "rules").lines] == [
        [{"command": ["git", "push"], "having": [["main"]]}],
        [{"command": ["kubectl"]}],
    ]
    run_program("runtime-gate", "waive-rule", "r1")
    message_request = {**CORRECTION, "session": "t", "text": "Push it."}
    assert [response["action"] for response in send_requests(home, message_request, PUSH, message_request, PUSH)][
        1::2
    ] == ["pass", "block"]
    run_program("runtime-gate", "remove-rule", "r1")
    assert send_requests(home, PUSH)[0]["action"] == "pass"


@pytest.mark.parametrize(
    ("arguments", "env", "exit_code", "expected_error"),
    [
        (["add-rule", "Be nice."], {}, 1, "need no model"),
        (["add-rule", "No.", "--check", "{"], {}, 2, "--check"),
        (["add-rule", "No.", "--check", "{tool: '*'}"], {}, 2, "every call"),
        (["remove-rule", "r1"], {}, 1, "There are no rules"),
        (["add-rule", "Never push to main"], {"OPENCLAW_SHELL": "exec"}, 1, "Only the owner"),
    ],
)
def test_reports_cause_of_invalid_command(home, arguments, env, exit_code, expected_error):
    assert expected_error in home.run_program("runtime-gate", *arguments, env=env, code=exit_code).err
