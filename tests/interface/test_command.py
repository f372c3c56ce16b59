import pytest

from tests.support.model import ScriptedModel
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

COMMANDS_NEEDING_STATE_DIRECTORY = [
    "ace-learn",
    "check-watches",
    "clawback pause",
    "clawback report",
    "clawback trust",
    "drain-deliveries",
    "dream-run",
    "propose-skill",
    "read-sessions",
    "route-proposals",
    "sweep-errors",
    "take-feedback",
    "think-pass",
    "track-goals",
    "weekly-digest",
]


@pytest.mark.parametrize("command_line", COMMANDS_NEEDING_STATE_DIRECTORY)
def test_reports_missing_state_directory_without_creating_it(home, command_line):
    result = home.run_program(*command_line.split(), "--state-dir", "typo", code=1)
    assert f"no OpenClaw state directory at {home.root}/typo" in result.err
    assert not (home.root / "typo").exists()


@pytest.mark.parametrize(
    "command_line",
    ["read-sessions -", "weekly-digest --workspace mine", "clawback lessons list", "recall-lessons", "runtime-gate"],
)
def test_runs_without_state_directory(home, command_line):
    assert "state directory" not in home.run_program(*command_line.split(), "--state-dir", "none").err


@pytest.mark.parametrize(
    ("command_line", "expected"), [("clawback statsu", "status"), ("dream-run rollbak", "rollback")]
)
def test_suggests_similar_subcommand(home, command_line, expected):
    assert f"'{expected}'" in home.run_program(*command_line.split(), code=2).err.partition("Did you mean")[2]


@pytest.mark.parametrize(
    "command_line",
    [
        *("sweep-errors", "ace-learn --scheduled", "take-feedback --read-all", "think-pass", "route-proposals"),
        *("check-watches", "track-goals", "propose-skill", "weekly-digest", "drain-deliveries"),
    ],
)
def test_idle_run_imports_no_heavy_library(home, plugin, command_line):
    ScriptedModel(home)
    (home.workspace / ".learnings").mkdir()
    Transcript().add_request("Hello").add_reply().write_sqlite(home.state)
    for _ in range(2):
        home.call_program(*command_line.split())
    stderr = home.run_program(*command_line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "clawback.core.idle" in modules
    assert modules.isdisjoint({"pydantic", "msgspec", "portalocker", "urllib.request"})
