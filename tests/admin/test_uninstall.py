import pytest

from clawback.error_log.store import read_log_entries
from tests.support.lessons import add_lessons
from tests.support.transcripts import Transcript
from tests.support.workspace import read_json

USER_ENTRY = "## [ERR-20260101-001] mine\n\n### Summary\nThe printer jams.\n\n---\n"


@pytest.fixture
def skill_path(install_environment, home, ctx, call_agent_tool, run_in_process):
    """Install, store data of several kinds, and return the path of a goal's skill."""
    install_environment.settings = {}
    Transcript().add_request("Go.").add_exec("frob", "sh: 1: frob: command not found", 127).add_reply().write_sqlite(
        home.state
    )
    install_environment.run_install("--dream")
    add_lessons(ctx, "Give temperatures in Celsius.")
    call_agent_tool("goal_submit", description="Learn Go")
    goal_id = read_json(home, "goals/goals.json")[0]["id"]
    call_agent_tool("goal_select_approach", id=goal_id, approach="Daily")
    call_agent_tool("goal_plan", id=goal_id, instructions="Read.", todos=["Chapter 1"])
    run_in_process("check-watches", ctx.now, "add", "Disk", "--command", "echo 1")
    run_in_process("weekly-digest")
    [path] = home.workspace.glob("skills/goal-*/SKILL.md")
    return path


@pytest.mark.parametrize("appended_text", ["", "\nMy own line.\n"])
def test_uninstall_removes_goal_skill_and_reinstall_restores_it(install_environment, skill_path, appended_text):
    skill_path.write_text(text := skill_path.read_text() + appended_text)
    install_environment.run_uninstall()
    assert not list(install_environment.home.state.rglob("SKILL.md"))
    install_environment.run_install()
    assert skill_path.read_text() == text


@pytest.mark.parametrize("is_uninstalled", [False, True])
def test_purge_leaves_only_the_users_files(install_environment, home, skill_path, is_uninstalled):
    (home.workspace / "sapience/events.jsonl.notes").write_text("mine")
    if is_uninstalled:
        install_environment.run_uninstall()
    install_environment.run_uninstall("--purge")
    assert home.read_files() == {"sapience/events.jsonl.notes": b"mine"}
    assert [path.name for path in home.workspace.iterdir()] == ["sapience"]
    assert not list(home.state.glob("clawback*"))


@pytest.mark.parametrize(("options", "answer", "exit_code"), [((), "y\n", 1), ((), "", 1), (("--dry-run",), "", 0)])
def test_purge_changes_nothing_without_its_confirmation(
    install_environment, home, skill_path, options, answer, exit_code
):
    original_files = home.read_files()
    result = install_environment.run_clawback("uninstall", "--purge", *options, stdin=answer, code=exit_code)
    assert "goals/goals.json" in result.out + result.err
    assert home.read_files() == original_files


def test_purge_keeps_user_entries_and_addon_files(install_environment, home, ctx, skill_path):
    with (home.workspace / ".learnings/ERRORS.md").open("a") as page:
        page.write(USER_ENTRY)
    install_environment.settings = install_environment.settings | {
        "plugins": {"entries": {"sapience-goals": {"enabled": True}}}
    }
    result = install_environment.run_clawback("uninstall", "--purge", stdin="purge\n")
    assert [entry.summary for entry in read_log_entries(ctx)] == ["The printer jams."]
    assert read_json(home, "goals/goals.json")[0]["description"] == "Learn Go"
    assert "an add-on of yours uses them" in result.err
    assert not ctx.private_dir.exists()


def test_agent_shell_cannot_purge(install_environment, home, ctx):
    home.env["OPENCLAW_SHELL"] = "exec"
    add_lessons(ctx, "Give temperatures in Celsius.")
    result = install_environment.run_clawback("uninstall", "--purge", "--yes", code=1)
    assert "Only the owner" in result.err
    assert ctx.private_dir.exists()
