"""No value from a command's arguments or output reaches a published file, and no password reaches any."""

import json
import shutil

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.transcripts import Transcript

PUBLISHED_FILES = ("AGENTS.md", "ace_skillbook.md", "ace_skillbook.json", "briefing.json")
# The failed command, its error, and the commands that followed. `{0}` and `{1}` are values.
FIX_TEMPLATES = [
    ("python {0}", "bash: python: command not found", "python3 {0} {1}"),
    ("python3 ./{0}.py", "usage: {0}.py FILE", "python3 ./{0}.py {1}"),
    ("./{0}", "bash: ./{0}: Permission denied", "bash ./{0} {1}"),
    ("mailer {0} --limit {1}", "unknown flag: --limit in {1}", "mailer {0} --page-size {1}"),
    ("mailer list --limit {0}", "unknown flag: --limit", "mailer list --page-size={1}"),
    ("mailer list -z{0}", "invalid option -- z", "mailer list -y{1}"),
    ("mailer {0}", "unknown command {0}", "mailer show {0} {1}"),
    ("mailer list {0}", "unknown command list", "mailer events list {0} --to {1}"),
    ("mailer find {0}", "unknown command find", "mailer {1} {0}"),
    ("backup run", "account {0}: --server is required", "backup run --server {1}"),
    ("clinic book {0}", "error: --dob is required", "clinic book {0} --dob {1}"),
    ("make {0}", "No rule to make target '{0}'", "cd {1} && make {0}"),
    ("npm test", "Could not read package.json in {0}", "cd {1} && npm test"),
    ("npm run {0}", 'Missing script: "{0}"', "npm run {0}:{1}"),
    ("git -C {0} push", "fatal: The current branch {1} has no upstream branch", "git -C {0} push -u origin {1}"),
    ("ssh {0} ls a {1}", "ls: cannot access 'a'", "ssh {0} \"ls 'a {1}'\""),
    ("git add {0}[1]", "zsh: no matches found: {0}[1]", "git add '{0}[1]'"),
    ("psql {0}", "Connection refused", "docker start {1}", "psql {0}"),
    ("pytest", "No module named '{0}'", "pip install -r {1}", "pytest"),
    ("pytest", "No module named '{0}'", "PYTHONPATH={1} pytest"),
    ("ruff check {0}", "bash: ruff: command not found", "source {1}/activate && ruff check {0}"),
    ("kubectl --kubeconfig {0} get --wide", "unknown flag: --wide", "kubectl --kubeconfig {0} get -o {1}"),
]
# The marker makes a value recognizable in any form; the affixes vary its shape.
VALUES = st.builds(
    "{}zq{}{}".format,
    st.sampled_from(["", "", "anna-", "health/", "1984", "Dr"]),
    st.text("abcdefg", min_size=1, max_size=5),
    st.sampled_from(["", "", ".pdf", "_2", "@example.org", "-03-12"]),
)


def learn_sessions(home, scenarios):
    for index, (command, error, *later_commands) in enumerate(scenarios):
        transcript = Transcript(f"s{index}").add_request("Go on").add_exec(command, error, exit=2)
        for later_command in later_commands:
            transcript.add_exec(later_command, "done")
        transcript.add_reply().write_jsonl(home.state)
    return home.call_program("ace-learn", "--no-model").lines


@settings(max_examples=15, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(VALUES, VALUES), min_size=len(FIX_TEMPLATES), max_size=len(FIX_TEMPLATES)))
def test_publishes_no_argument_values(home, value_pairs):
    shutil.rmtree(home.state)
    home.workspace.mkdir(parents=True)
    (home.workspace / "AGENTS.md").write_text("# Agents\n")
    scenarios = [
        [part.format(*values) for part in template] for template, values in zip(FIX_TEMPLATES, value_pairs, strict=True)
    ]
    (home.workspace / ".learnings").mkdir()
    operations = learn_sessions(home, scenarios)
    home.call_program("sweep-errors")
    published_texts = {path.name: path.read_text() for path in home.state.rglob("*") if path.name in PUBLISHED_FILES}
    assert "python3" in published_texts["AGENTS.md"] and "--page-size" in published_texts["ace_skillbook.md"]
    assert any("zq" in operation["text"] for operation in operations), "expected a marker value in a learned lesson"
    for name, text in published_texts.items():
        assert "zq" not in text, name


@pytest.mark.parametrize(
    ("command", "error", "retry"),
    [
        ("mysqldump -u root shop", "Access denied (using password: NO)", "mysqldump -u root -p{} shop"),
        ("redis-cli ping", "NOAUTH Authentication required.", "redis-cli -a {} ping"),
        ("docker login -u ada", "Error: Password Required", "docker login -u ada -p {}"),
        ("unzip a.zip", "unable to get password", "unzip -P {} a.zip"),
        ("./alarm.sh", "usage: alarm.sh <code>", "./alarm.sh {}"),
    ],
)
def test_omits_password_from_all_files_and_outputs(home, command, error, retry):
    password, retry = "Fir2024x", retry.format("Fir2024x")
    transcript = Transcript().add_request(f"Try {password}").add_exec(command, error, exit=1).add_exec(retry, "done")
    path = transcript.add_exec(f"{retry} --zone 2", "device offline", exit=1).add_reply().write_jsonl(home.state)
    (home.workspace / ".learnings").mkdir(parents=True)
    outputs = [
        home.call_program(*argv).lines for argv in (["ace-learn", "--no-model"], ["sweep-errors"], ["read-sessions"])
    ]
    events = [
        {"event": "tool_result", "session": "agent:main:main", "owner": True, "tool": call.tool, "args": call.args}
        | {"result": {"content": call.output, "details": {"exitCode": call.details.exit_code}}, "is_error": False}
        for call in transcript.parse_turns()[0].calls
    ]
    stdin = "".join(f"{json.dumps(event)}\n" for event in events)
    outputs += [home.run_program(program, stdin=stdin).lines for program in ("recall-lessons", "runtime-gate")]
    assert "device offline" in (home.workspace / ".learnings/ERRORS.md").read_text()
    assert "device offline" in json.dumps(outputs)
    assert password not in json.dumps(outputs)
    files = [
        file_path
        for file_path in home.state.rglob("*")
        if file_path.is_file() and file_path != path and "sessions" not in file_path.parts
    ]
    assert [file_path.name for file_path in files if password.encode() in file_path.read_bytes()] == []
