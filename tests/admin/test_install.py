import json
import shutil
import sys
from datetime import timedelta

import json5_document
import pytest

from tests.support.home import NOW
from tests.support.lessons import add_general_lessons
from tests.support.transcripts import Transcript, open_database

LESSON_TEXT = "Run the linter before each commit."


def build_failing_transcript(program, session="s1", **options):
    return (
        Transcript(session, **options)
        .add_request("Go.")
        .add_exec(program, f"sh: 1: {program}: command not found", 127)
        .add_reply()
    )


def get_step_statuses(result):
    return {line["step"]: line["status"] for line in result.lines}


def test_installs_extensions_schedules_jobs_and_reads_history(install_environment, home):
    build_failing_transcript("frobnicate").write_sqlite(home.state)
    result = install_environment.run_install()
    assert "conversation access" in result.err
    assert "goal_submit" not in result.err  # the plan describes the tools, and lists no internal name
    assert (home.state / "hooks/clawback-context/HOOK.md").exists()
    assert (home.state / "skills/clawback/SKILL.md").exists()
    assert install_environment.settings == {
        "hooks": {"internal": {"entries": {f"clawback-{name}": {"enabled": True} for name in ("sweep", "context")}}},
        "plugins": {"entries": {"clawback": {"enabled": True, "hooks": {"allowConversationAccess": True}}}},
    }
    assert "frobnicate" in (home.workspace / ".learnings/ERRORS.md").read_text()
    assert "0 lessons so far, and 1 entry in ERRORS.md." in result.err
    assert "Next: send /clawback" in result.err
    assert install_environment.crontab.get_job_line("ace-learn").startswith("*/5 * * * * ")
    assert install_environment.record["python"] == sys.executable
    assert (home.state / "clawback").stat().st_mode & 0o777 == 0o700
    assert get_step_statuses(result)["hook check"] == "unproven"
    assert "The gateway did not answer" in result.err


@pytest.mark.parametrize(("options", "answer", "code"), [(["--dry-run"], "", 0), ([], "n\n", 1), ([], "", 1)])
def test_changes_nothing_without_confirmation(install_environment, home, options, answer, code):
    original_files = install_environment.read_files()
    result = install_environment.run_clawback("install", "--no-agents", *options, stdin=answer, code=code)
    assert "sweep-errors" in result.out + result.err
    assert install_environment.read_files() == original_files


@pytest.mark.parametrize(("answer", "has_initiative"), [("Y\n", False), ("i\n", True)])
def test_confirmation_prompt_offers_initiative(install_environment, home, answer, has_initiative):
    install_environment.run_clawback("install", stdin=answer)
    assert install_environment.record["initiative"] is has_initiative
    assert (" think-pass " in install_environment.crontab.text) is has_initiative


def test_reinstall_keeps_options_and_is_idempotent(install_environment, home):
    install_environment.run_install("--initiative")
    first_state = install_environment.record, install_environment.settings, install_environment.crontab.text
    install_environment.host_calls.clear()
    install_environment.run_install(now=NOW + timedelta(days=3))
    assert (install_environment.record, install_environment.settings, install_environment.crontab.text) == first_state
    assert install_environment.host_calls == ["gateway call"]


@pytest.mark.parametrize("scheduler", ["cron", "none"])
@pytest.mark.parametrize("agents_content", [b"\xef\xbb\xbf# Mine\r\n\r\nBe brief.", b"", None])
def test_uninstall_restores_host_files_and_keeps_data(install_environment, home, ctx, scheduler, agents_content):
    install_environment.settings = original_settings = {"hooks": {"internal": {"entries": {"mine": {"enabled": True}}}}}
    install_environment.crontab.table.write_bytes(table := b"MAILTO=me\n\n# caf\xe9  \n@reboot  start\n")
    if agents_content is not None:
        install_environment.agents_file.write_bytes(agents_content)
    build_failing_transcript("frobnicate").write_sqlite(home.state)
    add_general_lessons(ctx, LESSON_TEXT)
    install_environment.run_install("--scheduler", scheduler)
    assert LESSON_TEXT in install_environment.agents_file.read_text()
    assert ("## Auto-Learning" in install_environment.agents_file.read_text()) is (scheduler == "none")
    install_environment.run_uninstall()
    assert (install_environment.settings, install_environment.crontab.table.read_bytes()) == (original_settings, table)
    assert install_environment.read_files().get(install_environment.agents_file) == agents_content
    assert not any((home.state / name).exists() for name in ("hooks", "skills", "clawback", "extensions/clawback"))
    assert (home.workspace / ".learnings/ERRORS.md").exists()
    assert LESSON_TEXT in install_environment.run_clawback("lessons", "list").out
    assert "not installed" in install_environment.run_uninstall().err


@pytest.mark.parametrize("has_database", [False, True])
def test_install_without_history_defers_agents_md_creation_to_host(install_environment, home, ctx, has_database):
    if has_database:
        open_database(home.state).close()
    add_general_lessons(ctx, LESSON_TEXT)
    install_environment.run_install("--scheduler", "none")
    assert not install_environment.agents_file.exists()
    injected_text = json.loads((home.workspace / ".clawback/briefing.json").read_text())["lessons"]
    assert LESSON_TEXT in injected_text
    assert "## Auto-Learning" in injected_text

    install_environment.agents_file.write_text("# Stock instructions\n")
    build_failing_transcript("frobnicate").write_sqlite(home.state)
    home.run_program("ace-learn", "--no-model")
    assert install_environment.agents_file.read_text().startswith("# Stock instructions\n")
    assert LESSON_TEXT in install_environment.agents_file.read_text()


def test_keeps_ace_sections_in_agents_md_without_duplicating(install_environment):
    ace_content = (
        "## Auto-Learning\nRun it.\n\n<!-- ACE:SKILLBOOK:START -->\n- [web-00001] Wait.\n<!-- ACE:SKILLBOOK:END -->\n"
    )
    install_environment.agents_file.write_text(ace_content)
    install_environment.run_install("--scheduler", "none")
    installed_text = install_environment.agents_file.read_text()
    assert (installed_text.count("## Auto-Learning"), installed_text.count("- [web-00001] Wait.")) == (1, 1)
    install_environment.run_clawback("pause")
    install_environment.run_clawback("resume")
    assert install_environment.agents_file.read_text() == installed_text
    install_environment.run_uninstall()
    assert install_environment.agents_file.read_text() == installed_text


def test_no_agents_option_persists_across_installs(install_environment, home, ctx):
    install_environment.agents_file.write_text("# Mine\n")
    add_general_lessons(ctx, LESSON_TEXT)
    install_environment.run_install("--scheduler", "none", "--no-agents")
    install_environment.run_install()
    build_failing_transcript("frobnicate").write_sqlite(home.state)
    home.run_program("ace-learn", "--no-model", "--reprocess")
    assert install_environment.agents_file.read_text() == "# Mine\n"
    assert LESSON_TEXT in (home.workspace / ".clawback/briefing.json").read_text()


def test_changed_option_reverses_previous_one(install_environment, home):
    install_environment.run_install("--scheduler", "none")
    install_environment.run_install("--scheduler", "cron", "--no-plugin")
    assert not install_environment.agents_file.exists()
    assert not (home.state / "extensions/clawback").exists()
    assert "plugins" not in install_environment.settings
    install_environment.run_install("--scheduler", "none")
    assert install_environment.crontab.text == ""


def test_dream_option_sets_shadow_mode_and_keeps_config_comments(install_environment, home):
    config_path = home.state / "clawback.json"
    config_path.write_text("{\n  // mine\n  dreaming: {nightlyCycle: {schedule: '0 5 2 * * *'}},\n}\n")
    install_environment.run_install("--dream")
    dreaming_config = json5_document.loads(source=config_path.read_text())["dreaming"]
    assert "// mine" in config_path.read_text()
    assert dreaming_config["enabled"] and dreaming_config["candidateStore"] == {"enabled": True, "shadow": True}
    assert install_environment.crontab.get_job_line("dream-run dream-outcome-probe").startswith("5 2 * * * ")
    install_environment.run_install("--no-dream")
    assert "dream-run" not in install_environment.crontab.text


def test_jobs_run_for_agent_added_after_install(install_environment, home):
    install_environment.settings = {"agents": {"entries": {"main": {"default": True}, "ops": {}}}}
    install_environment.run_install()
    build_failing_transcript("frobnicate", key="agent:ops:main").write_sqlite(home.state, agent="ops")
    install_environment.settings = {"agents": {"entries": {"main": {"default": True}, "ops": {}, "late": {}}}}
    build_failing_transcript("latecomer", key="agent:late:main").write_sqlite(home.state, agent="late")
    install_environment.crontab.run_job("sweep-errors")
    assert "frobnicate" in (home.state / "workspace-ops/.learnings/ERRORS.md").read_text()
    assert "frobnicate" not in (home.workspace / ".learnings/ERRORS.md").read_text()
    assert json.loads((home.state / "workspace-late/.clawback/jobs.json").read_text())["jobs"]["sweep-errors"]["ended"]


def test_cron_line_handles_special_characters_in_paths(install_environment, home):
    state_directory, workspace = home.root / 'it\'s 100% \\% "mine" $HOME', home.root / "else where"
    state_directory.mkdir()
    (config_path := home.root / "my.json").write_text("{}")
    install_environment.run_install(
        "--openclaw-home", state_directory, "--workspace", workspace, "--config", config_path
    )
    install_environment.run_install("--state-dir", state_directory)
    build_failing_transcript("frobnicate").write_sqlite(state_directory)
    install_environment.crontab.run_job("sweep-errors")
    assert "frobnicate" in (workspace / ".learnings/ERRORS.md").read_text()
    assert json.loads((state_directory / "clawback/install.json").read_text())["config"] == str(config_path)


def test_backs_up_host_config_with_comments(install_environment, home):
    install_environment.settings_file.write_text(original_text := "{ /* why */ agents: {} }")
    install_environment.run_install()
    (backup_path,) = (home.state / "clawback").glob("openclaw.json.*")
    assert (backup_path.read_text(), backup_path.stat().st_mode & 0o777) == (original_text, 0o600)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"lesons": {}}, [], "Did you mean 'lessons'?"),
        ({"schedule": "* * * * *\n@reboot x"}, [], "is not a cron expression"),
        ({}, ["--openclaw-home", "nowhere"], "no OpenClaw state directory"),
    ],
)
def test_rejects_invalid_input_before_any_change(install_environment, home, config, options, message):
    home.write_config(config)
    original_files = install_environment.read_files()
    assert message in install_environment.run_install("--initiative", *options, code=1).err
    assert install_environment.read_files() == original_files


def test_suggests_other_schedulers_without_crontab(install_environment, home):
    install_environment.available_programs.remove("crontab")
    assert "--scheduler openclaw" in install_environment.run_install(code=1).err
    assert not (home.state / "clawback").exists()


def test_installs_hooks_and_jobs_when_plugin_is_rejected(install_environment, home):
    install_environment.host_errors["plugins install"] = "Plugins are disabled by policy."
    result = install_environment.run_install(code=1)
    assert "disabled by policy" in result.err
    assert [step for step, status in get_step_statuses(result).items() if status == "failed"] == ["plugin"]
    assert install_environment.settings.keys() == {"hooks"}
    assert install_environment.crontab.get_job_line("sweep-errors")


def test_uninstall_keeps_unreadable_crontab_and_can_be_retried(install_environment, home):
    install_environment.run_install()
    table = install_environment.crontab.text
    install_environment.crontab.is_denied = True
    assert "not allowed" in install_environment.run_uninstall(code=1).err
    assert install_environment.crontab.text == table
    install_environment.crontab.is_denied = False
    install_environment.run_uninstall()
    assert install_environment.crontab.text == ""


def test_uninstall_clears_crontab_without_state_directory(install_environment, home):
    install_environment.run_install()
    shutil.rmtree(home.state)
    install_environment.run_uninstall()
    assert install_environment.crontab.text == ""


def test_uninstall_keeps_user_installed_hook_pack(install_environment):
    install_environment.settings = original_settings = {
        "hooks": {"internal": {"enabled": True, "entries": {"clawback-sweep": {}}}}
    }
    assert "not installed" in install_environment.run_uninstall().err
    assert install_environment.settings == original_settings


def test_pause_stops_jobs_and_clears_blocks_until_resume(install_environment, home, ctx):
    install_environment.agents_file.write_text("# Agent\n")
    add_general_lessons(ctx, LESSON_TEXT)
    install_environment.run_install()
    install_environment.agents_file.write_text(
        document := install_environment.agents_file.read_text() + "\n# Mine, below\n"
    )
    build_failing_transcript("frobnicate").write_sqlite(home.state)
    log_path, skill_path = home.workspace / ".learnings/ERRORS.md", home.state / "skills/clawback/SKILL.md"
    install_environment.run_clawback("pause")
    install_environment.run_install()
    install_environment.crontab.run_job("sweep-errors")
    assert "frobnicate" not in log_path.read_text()
    assert LESSON_TEXT not in install_environment.agents_file.read_text()
    assert not skill_path.exists()
    install_environment.run_clawback("resume")
    assert install_environment.agents_file.read_text() == document
    assert skill_path.exists()
    install_environment.crontab.run_job("sweep-errors")
    assert "frobnicate" in log_path.read_text()


def test_resume_does_not_undo_an_uninstall(install_environment, home, ctx):
    add_general_lessons(ctx, LESSON_TEXT)
    install_environment.agents_file.write_text("# Mine\n")
    assert "not installed" in install_environment.run_clawback("resume").err
    assert install_environment.agents_file.read_text() == "# Mine\n"


def test_pause_sets_flag_with_invalid_config(install_environment, home, ctx):
    add_general_lessons(ctx, LESSON_TEXT)
    home.write_config({"lesons": {}})
    install_environment.run_clawback("pause", code=1)
    assert ctx.paused_flag.exists()


def test_imports_addon_settings_and_disables_addons_only_on_request(install_environment, home):
    entries = {
        "sapience-feedback": {"enabled": True, "config": {"memoryEnabled": False, "colour": "red"}},
        "sapience": {"enabled": False, "config": {"digest": {"day": "monday", "time": "09:00"}}},
    }
    hooks = {"internal": {"enabled": True, "entries": {"self-improvement": {"enabled": True}}}}
    install_environment.settings = original_settings = {"plugins": {"entries": entries}, "hooks": hooks}
    home.write_config({"digest": {"day": "sunday"}})
    result = install_environment.run_install()
    assert "feedback.colour" in result.err
    assert "--replace" in result.err
    expected_config = {"digest": {"day": "sunday", "time": "09:00"}, "feedback": {"memoryEnabled": False}}
    assert json.loads((home.state / "clawback.json").read_text()) == expected_config
    assert install_environment.settings["hooks"]["internal"]["entries"]["self-improvement"]["enabled"]

    install_environment.run_install("--replace")
    assert not install_environment.settings["hooks"]["internal"]["entries"]["self-improvement"]["enabled"]
    assert not install_environment.settings["plugins"]["entries"]["sapience-feedback"]["enabled"]
    install_environment.run_uninstall()
    assert install_environment.settings == original_settings


def test_rejects_top_level_include_before_any_change(install_environment, home):
    (home.state / "base.json5").write_text("{}")
    install_environment.settings = {"$include": "base.json5"}
    original_files = install_environment.read_files()
    assert "top-level $include" in install_environment.run_clawback("install", "--yes", code=1).err
    assert install_environment.read_files() == original_files


def test_reports_sandbox_policy_without_changing_it(install_environment):
    install_environment.settings = {"agents": {"defaults": {"sandbox": {"mode": "all"}}}}
    assert "tools.sandbox.tools.alsoAllow" in install_environment.run_install().err
    assert "tools" not in install_environment.settings


def test_records_path_variables_but_no_secret(install_environment, home):
    home.env |= {"STORE_ROOT": str(home.root), "BOT_TOKEN": "plainword"}
    install_environment.settings = {
        "session": {"store": "${STORE_ROOT}/s.json"},
        "channels": {"telegram": {"botToken": "${BOT_TOKEN}"}},
    }
    install_environment.run_install()
    assert install_environment.record["environment"].keys() & {"STORE_ROOT", "BOT_TOKEN"} == {"STORE_ROOT"}
