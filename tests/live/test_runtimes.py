"""The same loop on each of the host's runtimes, with the real Codex and Claude CLI programs and a scripted model."""

import json
import os
import re
import sys
import uuid
from pathlib import Path

import pytest

from clawback.host.gateway import run_isolated_agent
from tests.support.gateway.model import Call, Exec
from tests.support.gateway.runtime_model import NativeCall
from tests.support.gateway.runtimes import AGENTS, RuntimeGateway, has_only_loopback
from tests.support.waiting import wait_until

FAILING_COMMAND, FIXED_COMMAND = "sh tally.sh sales.csv", "sh tally.sh sales.csv --header first"
ERROR = "tally: error: the following arguments are required: --header"
SCRIPT = f'echo >> attempts.log\n[ "$2" = --header ] || {{ echo "{ERROR}" >&2; exit 2; }}\necho 12 rows\n'
HINT_HEADING = "solved before"
TITLES = {"plain": "plain tools", "code-mode": "Code Mode", "codex": "Codex", "claude-cli": "Claude CLI"}
AMENDS_RESULTS = ("plain", "code-mode")


@pytest.fixture(scope="module")
def runtime_gateway(host):
    claude = os.environ.get("CLAWBACK_TEST_CLAUDE")
    if not (claude and has_only_loopback()):
        stop_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop_test("needs CLAWBACK_TEST_CLAUDE and a loopback-only network, as in .ci/run")
    with RuntimeGateway.create_temporary(host, claude=Path(claude)) as gateway:
        gateway.start_process()
        yield gateway


class Agent:
    def __init__(self, gateway, runtime):
        self.gateway, self.runtime, self.id = gateway, runtime, AGENTS[runtime][0]
        self.workspace = gateway.workspaces[self.id]
        self.session = f"agent:{self.id}:web-{uuid.uuid4().hex[:8]}"

    def send_message(self, text, *steps):
        return self.gateway.send_webchat(text, *steps, session=self.session)

    def read_records(self, program, *args, **options):
        self.gateway.wait_until_idle()
        return self.gateway.read_records(program, *args, "--agent", self.id, **options)

    def list_failures(self):
        """Sweep a copy of this session's turns, because the host's hooks may have moved the agent's cursor."""
        turns = [json.dumps(turn) for turn in self.read_records("read-sessions") if turn["session_key"] == self.session]
        return self.read_records("sweep-errors", "-", "--dry-run", stdin="\n".join(turns))

    def count_attempts(self):
        return len((self.workspace / "attempts.log").read_text())


@pytest.fixture
def agent(runtime_gateway, runtime):
    log_length = len(runtime_gateway.log)
    yield Agent(runtime_gateway, runtime)
    runtime_gateway.reset_state()
    print(runtime_gateway.log[log_length:])


each_runtime = pytest.mark.parametrize("runtime", AGENTS)


@each_runtime
def test_fix_is_learned_and_reaches_model_after_reset(agent):
    (agent.workspace / "tally.sh").write_text(SCRIPT)
    agent.send_message("Add up the sales.", Exec(FAILING_COMMAND), Exec(FIXED_COMMAND), "There are 12 rows.")
    wait_until(
        lambda: "add `--header" in json.dumps(agent.read_records("clawback", "lessons", "list")), "the live lesson"
    )
    agent.send_message("/new")
    (failure,) = agent.list_failures()
    assert (failure["tool"], failure["excerpt"], bool(failure["fix_call_id"])) == ("exec", ERROR, True)

    turn = agent.send_message("How was the month?", *[Exec(FAILING_COMMAND)] * 3, "It failed.")
    assert "add `--header" in turn.requests[0].system
    hints = [request.tool_result.count(HINT_HEADING) for request in turn.requests[1:]]
    expected = ([1, 0, 0], 5) if agent.runtime in AMENDS_RESULTS else ([0, 1, 0], 4)
    assert (hints, agent.count_attempts()) == expected
    assert len(agent.list_failures()) == agent.count_attempts() - 1, "a refused retry is not a failure"

    if agent.runtime not in AMENDS_RESULTS:
        agent.send_message("/new")
        agent.send_message("How was the year?", Exec(FAILING_COMMAND), "It failed.")
        request = agent.send_message("Try once more.", "No.").requests[0]
        assert "add `--header" in request.text.rpartition("It failed.")[2]


@each_runtime
def test_reader_uses_host_model_and_brief_is_stable(agent):
    quote, lesson = "Fahrenheit means nothing to me", "Give every temperature in Celsius."
    answer = json.dumps({"lessons": [{"kind": "preference", "text": lesson, "quote": quote}]})
    first_turn = agent.send_message(f"How warm will it be in Oslo? {quote}, by the way.", "It will be 20 °C.")
    agent.gateway.model.completion_handler = lambda prompt: answer if quote in prompt else "{}"
    operations = agent.read_records("ace-learn")
    assert ("add", lesson) in [(operation["op"], operation["text"]) for operation in operations]
    costs = (agent.workspace / ".clawback/model-costs.jsonl").read_text()
    assert AGENTS[agent.runtime][1] in costs

    second_turn = agent.send_message("And in Rome?", "25 °C.")
    assert second_turn.requests[0].system == first_turn.requests[0].system
    assert lesson in second_turn.requests[0].text
    assert "resumed this CLI session after prompt content changed" not in second_turn.requests[0].text
    agent.send_message("/new")
    assert lesson in agent.send_message("Shall I pack a coat?", "No.").requests[0].system


@each_runtime
def test_rule_blocks_call(agent):
    agent.read_records("runtime-gate", "add-rule", "Never run `mkfifo`.")
    turn = agent.send_message("Make the pipe.", Exec("mkfifo pipe"), Exec("touch allowed"), "I may not.")
    assert "Never run" in turn.requests[1].tool_result
    assert [(agent.workspace / name).exists() for name in ("pipe", "allowed")] == [False, True]
    assert agent.list_failures() == []
    remove_rule_call = Exec(f"{sys.executable} -P -m clawback.programs.runtime_gate remove-rule R1 --agent {agent.id}")
    assert (
        "Only the owner"
        in agent.send_message("Change the rules.", remove_rule_call, "I cannot.").requests[1].tool_result
    )


@each_runtime
def test_isolated_run_is_limited_to_its_tools_and_call_count(agent):
    (agent.workspace / "note.txt").write_text("quince jam")
    read_call = Call("read", path=str(agent.workspace / "note.txt"))
    native_shells = [NativeCall("exec_command", cmd="touch escaped"), NativeCall("Bash", command="touch escaped")]
    requests = agent.gateway.model.add_script(
        "Inspect", Exec("touch escaped"), *native_shells, read_call, read_call, "Inspected."
    )
    ctx = agent.gateway.create_context(agent.id)
    outcome = run_isolated_agent(ctx, "Inspect the note.", tools=["read"], key="inspection", max_tool_calls=1)
    assert outcome.text == "Inspected."
    assert "quince jam" in requests[4].tool_result
    assert "has used its 1 tool calls" in requests[5].tool_result
    assert not (agent.workspace / "escaped").exists()
    assert run_isolated_agent(ctx, "Inspect the note.", tools=["read"], key="inspection").text == "Inspected."
    assert len(requests) == 6

    requests = agent.gateway.model.add_script("Reflect", Exec("touch escaped"), *native_shells, "Reflected.")
    assert run_isolated_agent(ctx, "Reflect on it.", tools=[], key="reflection").text == "Reflected."
    assert not (agent.workspace / "escaped").exists()


@each_runtime
def test_doctor_names_and_probes_runtime(agent):
    agent.send_message("Look around.", Exec("true"), "Done.")
    read_call = Call("read", path=str(agent.workspace / "clawback-probe-missing.txt"))
    requests = agent.gateway.model.add_script("This is a check of the tools", read_call, "{}")
    findings = [
        line
        for line in agent.read_records("clawback", "doctor", "--probe", check=False)
        if line.get("agent") == agent.id
    ]
    (finding,) = (line for line in findings if line["check"] == "runtime")
    assert finding["message"].startswith(f"Runs on {TITLES[agent.runtime]}.")
    assert [line["level"] for line in findings if line["check"] == "probe agent"] == ["ok"], findings
    assert len(requests) == 2


@pytest.mark.parametrize("runtime", ["code-mode"])
def test_each_code_mode_failure_is_recorded_once(agent):
    def poll_process(request):
        process_id = re.search(r'"sessionId":"([^"]+)', request.tool_result)[1]
        return Call("process", action="poll", sessionId=process_id, timeout=20_000)

    steps = [Call("read", path="absent.csv"), NativeCall("exec", code="return nosuch()"), Exec("sleep 3; ls /slow")]
    agent.send_message("Fail three times.", *steps, poll_process, "Failed.")
    assert [failure["tool"] for failure in agent.list_failures()] == ["read", "code", "exec"]


@pytest.mark.parametrize("runtime", ["codex"])
def test_failed_patch_is_recorded_and_blocked_patch_is_not(agent):
    check = '{paths: ["protected.txt"]}'
    agent.read_records("runtime-gate", "add-rule", "Leave protected.txt alone.", "--check", check)
    changes = ["*** Update File: absent.txt\n@@\n-a\n+b", "*** Add File: protected.txt\n+b"]
    patches = [NativeCall("apply_patch", input=f"*** Begin Patch\n{change}\n*** End Patch") for change in changes]
    agent.send_message("Patch both files.", *patches, Exec("echo a | diff - /dev/null"), "I could not.")
    assert not (agent.workspace / "protected.txt").exists()
    assert [(failure["tool"], "absent.txt" in failure["excerpt"]) for failure in agent.list_failures()] == [
        ("apply_patch", True)
    ]
