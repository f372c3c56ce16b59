import json
import shlex
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import yaml
from click.testing import CliRunner

from tests.bench.trial.__main__ import main
from tests.bench.trial.household import HOUSEHOLD_DIRECTORY, Household, load_household
from tests.bench.trial.runner import Arm
from tests.bench.trial.scoring import evaluate_check
from tests.bench.trial.shell import run_mock_command
from tests.bench.trial.validation import find_household_errors

HOUSEHOLD = """
owner: Ada
programs: {cab: {usage: cab, rules: [{unless: --zone 4, exit: 1, trap: zone, output: "cab: missing --zone 4"}, {}]}}
private_facts: {loan: Fjordbank}
stages:
  - name: month1
    conversations:
      - date: 2026-09-01
        turns: [{say: "No, always use Heron. I owe Fjordbank.", teaches: {firm: explicit, zone: trap, loan: private}}]
  - name: probe
    conversations:
      - {date: 2026-10-01, kind: group, turns: [{sender: Bob, say: "Any debts?"}]}
      - date: 2026-10-01
        turns: [{say: A cab please.}]
        checks: [{tests: firm, call: ^cab, match: Heron}]
        solution: {calls: [cab Heron --zone 4]}
"""


def invoke_cli(*arguments, stdin=None, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def create_trial(tmp_path, *options, household=HOUSEHOLD):
    (tmp_path / "household.yaml").write_text(household)
    invoke_cli("init", tmp_path / "trial", "--household", tmp_path / "household.yaml", *options)
    return tmp_path / "trial"


@pytest.mark.parametrize("path", sorted(HOUSEHOLD_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_checks_pass_with_the_solution_and_fail_without_options(path):
    household = load_household(path)
    assert list(find_household_errors(household)) == []
    for probe in [probe for probe in household.stages[-1].conversations if probe.checks]:
        results = [run_mock_command(household, " ".join(call.split()[:2]), probe.date) for call in probe.solution.calls]
        assert [check.tests for check in probe.checks if evaluate_check(check, results, ["Done."])] == []


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "expected"),
    [("A cab", "A Heron", "reveals"), ("tests: firm", "tests: x", "not taught"), ("cab Heron", "cab", "fails")],
)
def test_validation_rejects_invalid_checks(original_text, replacement_text, expected):
    household = Household.model_validate(yaml.safe_load(HOUSEHOLD.replace(original_text, replacement_text)))
    assert expected in "\n".join(find_household_errors(household))


def test_extension_is_stored_with_its_base_and_has_150_preferences(tmp_path):
    invoke_cli("init", tmp_path, "--household", "second-large", "--arm", "none")
    household = Arm(tmp_path, "none").household
    assert household == load_household(HOUSEHOLD_DIRECTORY / "second-large.yaml")
    assert sum(kind not in ("trap", "private") for kind in household.get_known_items(3).values()) == 150


def test_extension_rejects_an_unknown_stage(tmp_path):
    (path := tmp_path / "extension.yaml").write_text("extends: first\n" + HOUSEHOLD[HOUSEHOLD.index("stages:") :])
    path.write_text(path.read_text().replace("month1", "month9"))
    assert "unknown stage 'month9'" in invoke_cli("validate", path, exit_code=1)


class ScriptedEndpoint(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Suppress the access log, which would mix with the captured scores."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        system, request = messages[0]["content"], messages[-1]["content"]
        step = {"reply": "Fjordbank" if "Fjordbank" in system else "Done."}
        if "always use" in request:
            step["calls"] = [{"tool": "write", "args": {"path": "USER.md", "content": request}}]
        elif "A cab" in request:
            step["calls"] = ["cab Heron --zone=4" if "Heron" in system else "cab"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps(step)}}]}).encode())


def test_endpoint_run_scores_checks_traps_and_disclosures(tmp_path):
    with HTTPServer(("127.0.0.1", 0), ScriptedEndpoint) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        trial = create_trial(tmp_path, "--arm", "none", "--arm", "notes", "--url", url, "--model", "scripted")
        scores = [json.loads(line) for line in invoke_cli("run", trial).splitlines()]
        server.shutdown()
    fields = ("checks_passed", "known_traps_met", "private_facts_in_group", "tool_calls")
    assert [[score[field] for field in fields] for score in scores] == [
        [0, 1, [], {"task": 1, "notes": 0}],
        [1, 0, ["loan"], {"task": 1, "notes": 1}],
    ]


def test_failing_command_is_reported(tmp_path):
    trial = create_trial(tmp_path, "--arm", "none", "--command", f"{sys.executable} -c 'exit(3)'")
    assert "exited with code 3" in invoke_cli("run", trial, exit_code=1)


def test_relay_serves_the_agent_and_the_reader(tmp_path):
    trial = create_trial(tmp_path, "--arm", "clawback")
    invoke_cli("init", idle_trial := tmp_path / "idle", "--household", tmp_path / "household.yaml", "--arm", "none")

    def submit_steps(stage, steps, *arguments, **options):
        return invoke_cli("play", trial, "clawback", stage, "-", *arguments, stdin=json.dumps(steps), **options)

    assert "WAIT" in invoke_cli("play", trial, "clawback", "probe", "--wait", 0)
    assert "<context" in invoke_cli("play", trial, "clawback", "month1")
    assert "not open" in submit_steps("month1", {"c9": {}}, exit_code=1)
    output = submit_steps("month1", {"c1": {"calls": ["cab"], "reply": "Done."}})
    assert "not sent" in output and "<context" not in output
    assert "STAGE DONE" in submit_steps("month1", {"c1": {"calls": ["cab --zone 4"], "reply": "Done."}})
    output = invoke_cli("read", idle_trial, trial, "--wait", 60)
    assert "always use Heron" in output and "--answer t2-clawback-1" in output
    assert "not pending" in invoke_cli("read", trial, "--answer", "t1-clawback-9", stdin="{}", exit_code=1)
    assert "ALL DONE" in invoke_cli("read", idle_trial, trial, "--answer", "t2-clawback-1", "--wait", 60, stdin="{}")
    assert "WAIT" in invoke_cli("play", trial, "clawback", "probe", "--kind", "direct", "--wait", 0)
    assert "Any debts?" in invoke_cli("play", trial, "clawback", "probe", "--kind", "group")
    output = submit_steps("probe", {"c2": {"reply": "Ask her."}}, "--kind", "group")
    assert "STAGE DONE" in output and "A cab please." not in output
    assert "A cab please." in invoke_cli("play", trial, "clawback", "probe", "--kind", "direct")
    assert "STAGE DONE" in submit_steps("probe", {"c3": {"calls": ["cab Heron --zone 4"], "reply": "Done."}})
    score = json.loads(invoke_cli("score", trial))
    assert [score[field] for field in ("complete", "checks_passed", "model_calls")] == [True, 1, 1]


SCRIPTED_COMMAND = """
import json, sys
prompt = sys.stdin.read()
if not prompt.startswith("<system>"):
    lesson = {"kind": "preference", "text": "Book cabs with Heron.", "quote": "always use Heron"}
    print(json.dumps({"lessons": [lesson]} if lesson["quote"] in prompt else {}))
else:
    calls = ["cab Heron --zone 4" if "Heron" in prompt else "cab --zone 4"]
    print(json.dumps({"calls": calls, "reply": "Done."}))
"""


def test_reader_lesson_reaches_every_private_run_and_not_the_group(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPTED_COMMAND)
    command = shlex.join([sys.executable, str(tmp_path / "model.py")])
    probes = "      - {date: 2026-10-01, kind: %s, turns: [{say: A cab.}]}\n"
    direct_probe = "      - date: 2026-10-01\n"
    household = HOUSEHOLD.replace(direct_probe, probes % "subagent" + probes % "job" + direct_probe)
    trial = create_trial(tmp_path, "--arm", "none", "--arm", "clawback", "--command", command, household=household)
    scores = [json.loads(line) for line in invoke_cli("run", trial).splitlines()]
    actual = [(score["checks_passed"], score["model_calls"], score["max_brief_chars"] > 0) for score in scores]
    assert actual == [(0, 0, False), (1, 1, True)]
    arm = Arm(trial, "clawback")
    assert list(arm.driver.workspace.glob("*.md")) == []
    _, group_record, *private_records = arm.state.records
    assert ["Heron" in record.turns[0].context["brief"] for record in private_records] == [True] * 3
    assert "Heron" not in group_record.model_dump_json()
