"""Doctor reports each fault, and nothing for a healthy install. tests/live/test_doctor.py uses a real gateway."""

import json
import shutil
import sys
from datetime import UTC, datetime, timedelta

import pytest

from clawback.admin.agent_checks import AGENT_CHECKS, run_checks
from clawback.admin.diagnosis import CheckContext
from clawback.admin.gateway_checks import GATEWAY_CHECKS
from clawback.admin.job_runs import JOB_RUNS, JobRun
from clawback.admin.jobs import JOBS
from clawback.autonomy.triggers import THINKING_STATE, ThinkingState
from clawback.dreaming.store import DREAM_STATE, DreamRun, DreamState, StepSummary
from clawback.outbox.store import edit_outbox, enqueue_notice
from tests.support.transcripts import Transcript

PLUGIN_KEY = "plugins.entries.clawback"


def change_setting(key, value):
    return lambda install: install.set_host_setting(key, value)


def write_file(name, text):
    return lambda install: (install.home.state / name).write_text(text)


def remove_directory(name):
    return lambda install: shutil.rmtree(install.home.state / name)


def edit_cron_line(transform):
    def edit_line(install):
        line = install.crontab.get_job_line("ace-learn")
        install.crontab.table.write_text(install.crontab.text.replace(line, transform(line)))

    return edit_line


def replace_python(script):
    def install_script(install):
        (python := install.home.root / "python").write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
        install.update_record(python=str(python), scheduler="none")

    return install_script


def record_delivery_failure(install):
    with edit_outbox(install.home.create_context(now=None)) as outbox:
        outbox.failing_since, outbox.last_failure = datetime.now(UTC), "chat not found"


def record_job_runs(install, age, **overrides):
    """Record a successful run of every job. `overrides` has other field values, by program."""
    started_at = datetime.now(UTC) - age
    with JOB_RUNS.edit_state(install.home.create_context()) as runs:
        for job in JOBS:
            fields = {"started": started_at, "ended": started_at, "exit_code": 0} | overrides.get(job.program, {})
            runs.jobs[job.name] = JobRun(**fields)


# Each value is a function that injects the fault, the start of the expected finding, and optionally a part of it.
FAULTS = {
    "paused": (lambda install: install.run_clawback("pause"), "warn install: Clawback is paused"),
    "upgraded": (
        lambda install: install.update_record(version="0.0.1"),
        "warn install: The install was made by Clawback 0.0.1",
    ),
    "config typo": (write_file("clawback.json", "{modle: {}}"), "error config: ", "Did you mean 'model'?"),
    "deprecated key": (
        write_file("clawback.json", "{dreaming: {execution: 1}}"),
        "warn config: `dreaming.execution` has no",
    ),
    "bad zone": (
        write_file("clawback.json", "{activeHours: {timezone: 'Mars/X'}}"),
        "warn config: activeHours.timezone",
    ),
    "config missing": (
        lambda install: install.update_record(config="/no/such.json"),
        "error config: ",
        "/no/such.json, is missing",
    ),
    "python missing": (
        lambda install: install.update_record(python="/no/python", scheduler="none"),
        "error python: ",
        "no longer exists",
    ),
    "package missing": (
        replace_python("echo No module named clawback >&2; exit 1"),
        "error python: ",
        "No module named",
    ),
    "other release": (replace_python("echo clawback, version 9.9"), "error python: Hooks and jobs run Clawback 9.9"),
    "hook missing": (remove_directory("hooks/clawback-sweep"), "error files: The hook clawback-sweep is missing"),
    "hook edited": (write_file("hooks/clawback-context/handler.js", ""), "error files: ", "in handler.js"),
    "skill missing": (remove_directory("skills/clawback"), "warn files: The skill is missing"),
    "plugin missing": (remove_directory("extensions/clawback"), "error files: The plugin is missing"),
    "add-on": (change_setting("plugins.entries.sapience", {"enabled": True}), "warn add-ons: ", "sapience"),
    "gateway down": (lambda install: install.plugin.stop_server(), "error gateway: The gateway does not answer"),
    "old plugin": (
        lambda install: setattr(install.plugin, "version", "0.0.1"),
        "error gateway: The gateway runs version 0.0.1",
    ),
    "hooks off": (change_setting("hooks.internal.enabled", False), "error hooks: All hooks are off"),
    "hook off": (
        change_setting("hooks.internal.entries.clawback-sweep.enabled", False),
        "error hooks: clawback-sweep is sw",
    ),
    "hooks unlisted": (change_setting("hooks", None), "error hooks: The host's config does not list Clawback's hooks"),
    "no injection": (change_setting("agents.defaults.contextInjection", "never"), "warn hooks: `contextInjection`"),
    "plugin off": (change_setting(f"{PLUGIN_KEY}.enabled", False), "error plugin: The plugin is switched off"),
    "no access": (
        change_setting(f"{PLUGIN_KEY}.hooks", None),
        "error plugin: ",
        "`allowConversationAccess` is missing",
    ),
    "no prompts": (
        change_setting(f"{PLUGIN_KEY}.hooks.allowPromptInjection", False),
        "error plugin: ",
        "Injection` is false",
    ),
    "not allowed": (change_setting("plugins.allow", ["telegram"]), "error plugin: `plugins.allow` leaves"),
    "denied": (change_setting("plugins.deny", ["clawback"]), "error plugin: `plugins.deny`"),
    "job missing": (
        edit_cron_line(lambda line: ""),
        "error schedule: Missing or out of date in your crontab: ace-learn, gate-catch-up, drain-deliveries.",
    ),
    "job disabled": (
        edit_cron_line(lambda line: f"# {line}"),
        "warn schedule: Disabled in your crontab: ace-learn, gate-catch-up, drain-deliveries.",
    ),
    "job twice": (edit_cron_line(lambda line: f"{line}\n{line}"), "warn schedule: More than once"),
    "crontab denied": (lambda install: setattr(install.crontab, "is_denied", True), "error schedule: ", "not allowed"),
    "job failed": (
        lambda install: record_job_runs(
            install, timedelta(), drain_deliveries={"exit_code": 1, "error": "No room.", "failures_in_a_row": 3}
        ),
        "error jobs: drain-deliveries failed just now, 3 times in a row: No room.",
    ),
    "job killed": (
        lambda install: record_job_runs(
            install, timedelta(hours=1), drain_deliveries={"ended": None, "exit_code": None}
        ),
        "error jobs: drain-deliveries failed",
        "killed",
    ),
    "no owner": (change_setting("commands", None), "warn owner: ", "nobody is the owner on telegram"),
    "tools.allow": (
        change_setting("agents.entries.main.tools.allow", ["read"]),
        "warn tools: This agent's `tools.allow` la",
    ),
    "tools.deny": (change_setting("tools.deny", ["group:plugins"]), "warn tools: The host's `tools.deny`"),
    "bad key": (
        lambda install: setattr(install.plugin, "model_error", {"error": "bad key", "kind": "provider", "status": 401}),
        "error model: ",
        "rejected key",
    ),
    "budget": (write_file("clawback.json", "{model: {dailyTokens: 0}}"), "warn model: Today's model budget"),
    "unknown target": (
        write_file("clawback.json", "{delivery: {target: 'irc:me'}}"),
        "warn delivery: ",
        "no channel irc",
    ),
    "no target": (change_setting("commands.ownerAllowFrom", ["1001"]), "warn delivery: ", "names no channel"),
    "sending fails": (record_delivery_failure, "error delivery: ", "chat not found"),
    "unscheduled dreaming": (
        write_file("clawback.json", "{dreaming: {enabled: true}}"),
        "warn dreams: ",
        "no night is",
    ),
    "no log": (remove_directory("workspace/.learnings"), "warn log: ", "no failure is logged"),
    "long AGENTS.md": (write_file("workspace/AGENTS.md", "😀" * 10_001), "warn AGENTS.md: ", "20,002 characters"),
    "read-only": (
        lambda install: (install.home.workspace / ".learnings").chmod(0o555),
        "error permissions: ",
        ".learnings",
    ),
    "not private": (lambda install: install.gateway_dir.chmod(0o755), "warn permissions: Other users can look into"),
    "newer file": (write_file("workspace/.clawback/failures.json", '{"format": 9}'), "error stores: ", "has format 9"),
    "corrupt file": (write_file("workspace/.clawback/effects.json", "{"), "warn quarantine: ", "effects.json.corrupt-"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_reports_only_the_injected_fault(healthy_install, name):
    inject_fault, *expected_texts = FAULTS[name]
    inject_fault(healthy_install)
    (problem,) = healthy_install.list_problems()
    assert problem.startswith(expected_texts[0])
    assert expected_texts[-1] in problem


def test_passes_fresh_install_with_one_small_model_call(healthy_install):
    result = healthy_install.run_doctor(code=0)
    assert {line["level"] for line in result.lines} == {"ok"}
    assert result.err == "No problems found.\n"
    (call,) = healthy_install.plugin.sent
    assert len(call["prompt"]) < 200


def test_dry_run_writes_nothing_and_calls_no_model(healthy_install):
    original_files = healthy_install.read_files()
    assert not healthy_install.list_problems("--dry-run", "--probe")
    assert healthy_install.read_files() == original_files
    assert not healthy_install.plugin.sent


def test_passes_install_that_was_idle_for_a_month(healthy_install):
    healthy_install.backdate_install(days=40)
    healthy_install.add_conversation(days=30)
    healthy_install.touch_markers(days=30)
    healthy_install.run_clawback("job", "sweep-errors", "ace-learn", now=None)
    record_job_runs(healthy_install, timedelta(minutes=3))
    assert not healthy_install.list_problems()


@pytest.mark.parametrize(
    ("turn", "marker_age_minutes", "config_age_minutes", "level"),
    [
        ({"minutes": 10}, 60, 120, "error"),
        ({"minutes": 10}, None, 120, "error"),
        ({"minutes": 10}, 11, 120, None),  # the plugin's marker may be a minute old
        ({"minutes": 10}, 60, 5, "warn"),  # the config changed after the turn
        ({"minutes": 180}, None, 120, None),  # from before the install
        ({"minutes": 10, "text": "/status"}, 60, 120, None),
        ({"minutes": 10, "key": "agent:main:clawback-1f"}, 60, 120, None),
    ],
)
def test_compares_hook_marker_with_latest_turn(healthy_install, turn, marker_age_minutes, config_age_minutes, level):
    healthy_install.update_record(scheduler="none")
    healthy_install.backdate_install(minutes=120)
    if config_age_minutes < 120:
        healthy_install.settings_file.touch()
    healthy_install.add_conversation(**turn)
    if marker_age_minutes:
        healthy_install.touch_markers(minutes=marker_age_minutes)
    findings = [problem.partition(":")[0] for problem in healthy_install.list_problems()]
    assert findings == ([f"{level} hooks", f"{level} plugin"] if level else [])


def test_expects_no_hook_for_message_during_a_run(healthy_install):
    healthy_install.update_record(scheduler="none")
    healthy_install.backdate_install(hours=2)
    transcript = (
        Transcript(start=datetime.now(UTC) - timedelta(minutes=30)).add_request("Build it.").advance_clock(minutes=10)
    )
    transcript.add_exec("make", "built").add_request("Then test it.").add_reply().write_sqlite(
        healthy_install.home.state
    )
    healthy_install.touch_markers(minutes=30)
    assert not healthy_install.list_problems()


def test_reports_no_overdue_jobs_for_new_agent(healthy_install):
    healthy_install.backdate_install(days=9)
    healthy_install.set_host_setting("agents.entries", {"main": {"default": True}, "ops": {}})
    [finding] = [line for line in healthy_install.run_doctor("--agent", "ops").lines if line["check"] == "jobs"]
    assert finding["level"] == "ok"


@pytest.mark.parametrize(("delay", "level"), [({"minutes": 9}, None), ({"hours": 1}, "warn"), ({"days": 2}, "error")])
def test_reports_overdue_jobs_with_cron_output(healthy_install, delay, level):
    (healthy_install.gateway_dir / "cron.log").write_text("sh: python: not found\n")
    findings = healthy_install.list_problems(**delay)
    assert [problem.partition(":")[0] for problem in findings] == ([f"{level} jobs"] if level else [])
    assert all("has not run" in problem and "python: not found" in problem for problem in findings)


def test_reports_no_overdue_jobs_after_resume(healthy_install):
    healthy_install.backdate_install(days=9)
    record_job_runs(healthy_install, timedelta(days=8))
    healthy_install.run_clawback("pause", now=None)
    healthy_install.run_clawback("resume", now=None)
    assert not healthy_install.list_problems()


def test_reports_successful_jobs_whose_cursor_is_stalled(healthy_install):
    healthy_install.backdate_install(days=5)
    healthy_install.add_conversation(days=3)
    healthy_install.touch_markers(days=3)
    record_job_runs(healthy_install, timedelta(minutes=1))
    assert healthy_install.list_problems() == [
        "error progress: A turn from 2 days ago is still unread by sweep-errors and ace-learn."
    ]


@pytest.mark.parametrize("has_pass", [False, True])
def test_reports_stalled_think_pass(healthy_install, has_pass):
    healthy_install.home.write_config({"activeHours": {"start": "00:00", "end": "23:59"}})
    healthy_install.update_record(initiative=True)
    healthy_install.backdate_install(days=5)
    healthy_install.add_conversation(days=3)
    if has_pass:
        THINKING_STATE.write_state(
            healthy_install.home.create_context(), ThinkingState(last_run_at=datetime.now(UTC) - timedelta(days=1))
        )
    (finding,) = (line for line in healthy_install.run_doctor().lines if line["check"] == "thinking")
    assert finding["level"] == ("ok" if has_pass else "error")


def test_reports_conversation_without_transcript(healthy_install):
    healthy_install.update_record(scheduler="none")
    healthy_install.backdate_install(days=5)
    healthy_install.touch_markers("plugin.message", "plugin.agent_end", hours=3)
    (problem,) = healthy_install.list_problems()
    assert problem.startswith("error transcripts: The gateway had a conversation 3 hours ago")


def test_reports_message_undelivered_for_two_days(healthy_install):
    enqueue_notice(
        healthy_install.home.create_context(now=datetime.now(UTC) - timedelta(days=3)), "n1", "A rule was added."
    )
    assert healthy_install.list_problems() == ["warn delivery: 1 message not delivered, the oldest from 3 days ago."]


def test_reports_ten_dream_runs_without_promotion(healthy_install):
    start_times = [datetime.now(UTC) - timedelta(days=offset) for offset in range(10, 0, -1)]
    steps = [StepSummary(stage="reflect", status="failed")]
    runs = [
        DreamRun(dream_run_id=f"n{started_at.day}", status="gated", started_at=started_at, step_summaries=steps)
        for started_at in start_times
    ]
    DREAM_STATE.write_state(healthy_install.home.create_context(), DreamState(runs=runs))
    (problem,) = healthy_install.list_problems()
    assert problem.startswith("warn dreams: Nothing was promoted in 10 nights. The gate responsible is `stage_failed")


def test_checks_every_agent_unless_one_is_named(healthy_install):
    workspaces = {"main": {"workspace": str(healthy_install.home.workspace), "default": True}, "ops": {}}
    healthy_install.set_host_setting("agents.entries", workspaces)
    (finding,) = (line for line in healthy_install.run_doctor().lines if line["level"] != "ok")
    assert (finding["agent"], finding["check"]) == ("ops", "log")
    assert not healthy_install.list_problems("--agent", "main")
    assert "--agent can be main, ops" in healthy_install.run_doctor("--agent", "opps", code=1).err
    assert not healthy_install.list_problems("--fix")


def test_reports_unchecked_findings_without_openclaw(healthy_install):
    healthy_install.available_programs.remove("openclaw")
    healthy_install.plugin.stop_server()
    healthy_install.update_record(scheduler="openclaw", plugin=False)
    healthy_install.home.write_config({"model": {"command": [sys.executable, "-c", "print({})"]}})
    result = healthy_install.run_doctor(code=0)
    assert [line["check"] for line in result.lines if line["level"] != "ok"] == ["gateway", "schedule"]
    assert "2 checks could not be made" in result.err


def test_runs_remaining_checks_after_an_exception(healthy_install, monkeypatch):
    def raise_index_error(_check_ctx):
        yield from [][0]

    monkeypatch.setitem(GATEWAY_CHECKS, "python", raise_index_error)
    findings = {
        finding.check: finding
        for finding in run_checks(
            CheckContext(healthy_install.home.create_context(now=None), is_thorough=False), AGENT_CHECKS
        )
    }
    assert "IndexError" in findings["python"].message
    assert findings["quarantine"].level == "ok"


def test_reports_newer_install_record_once(healthy_install):
    (healthy_install.gateway_dir / "install.json").write_text(json.dumps({"format": 99}))
    (problem,) = healthy_install.list_problems()
    assert "has format 99" in problem


def test_reports_missing_install_and_writes_nothing(install_environment, home):
    errors = [
        line for line in install_environment.run_clawback("doctor", "--fix", code=1).lines if line["level"] != "ok"
    ]
    assert [line["advice"] for line in errors] == ["Run `clawback install`."]
    assert not home.read_files()


@pytest.mark.parametrize(
    ("runtime_id", "observed_runtimes", "expected"),
    [
        ("openclaw", [], "Runs on Code Mode or plain tools."),
        ("openclaw", ["plain", "code-mode", "codex"], "Runs on Code Mode."),
        ("codex", ["plain"], "Runs on Codex."),
        ("claude-cli", [], "on an identical retry or the next prompt"),
    ],
)
def test_reports_agent_runtime(healthy_install, runtime_id, observed_runtimes, expected):
    healthy_install.plugin.runtime_id = runtime_id
    for index, name in enumerate(observed_runtimes):
        healthy_install.touch_markers(f"plugin.runtime.main.{name}", minutes=10 - index)
    (finding,) = (line for line in healthy_install.run_doctor().lines if line.get("check") == "runtime")
    assert (finding["level"], expected in finding["message"]) == ("ok", True)


def test_reports_unknown_runtime_and_event_also_in_status(healthy_install):
    healthy_install.plugin.runtime_id = "copilot"
    healthy_install.touch_markers("plugin.runtime.main.copilot", "plugin.unknown-event.main.codex.after_tool_call")
    healthy_install.touch_markers("plugin.runtime.main.retired", days=8)
    runtime_problem, event_problem = healthy_install.list_problems()
    assert "no adapter for the runtime 'copilot'" in runtime_problem
    assert "'codex' sent a `after_tool_call` event of an unknown shape" in event_problem
    status = healthy_install.run_clawback("status", now=None, code=None).out
    assert "'copilot'" in status
    assert "unknown shape" in status


FIXABLE_FAULTS = (
    "hook missing",
    "hook edited",
    "skill missing",
    "hooks unlisted",
    "no access",
    "job missing",
    "no log",
    "not private",
)


def test_fix_repairs_all_fixable_faults(healthy_install):
    for name in FIXABLE_FAULTS:
        FAULTS[name][0](healthy_install)
    (healthy_install.home.state / "extensions/clawback/turn.js").write_text("// an older release")
    assert len(healthy_install.list_problems()) == len(FIXABLE_FAULTS) + 1

    original_files = healthy_install.read_files()
    planned_steps = [line["step"] for line in healthy_install.run_doctor("--fix", "--dry-run").lines if "step" in line]
    assert planned_steps == ["permissions of main", "hooks", "skill", "plugin", "enable", "history of main", "jobs"]
    assert healthy_install.read_files() == original_files

    record = healthy_install.record
    assert not healthy_install.list_problems("--fix")
    assert healthy_install.record == record


def test_fix_replaces_missing_python(healthy_install):
    healthy_install.update_record(python="/no/python")
    healthy_install.crontab.table.write_text(healthy_install.crontab.text.replace(sys.executable, "/no/python"))
    assert not healthy_install.list_problems("--fix")
    assert healthy_install.record["python"] == sys.executable
    assert "/no/python" not in healthy_install.crontab.text


def test_fix_keeps_user_settings_and_grants_no_capability(healthy_install):
    for name in ("add-on", "hook off", "plugin off", "no prompts", "job disabled", "no access"):
        FAULTS[name][0](healthy_install)
    healthy_install.set_host_setting(f"{PLUGIN_KEY}.hooks.allowConversationAccess", False)
    healthy_install.crontab.table.write_text(
        healthy_install.crontab.text.replace(healthy_install.crontab.get_job_line("sweep-errors"), "")
    )
    manifest_path = healthy_install.home.state / "extensions/clawback/openclaw.plugin.json"
    manifest_path.write_text(json.dumps({"contracts": {"tools": []}}))
    original_state = healthy_install.settings, healthy_install.crontab.text, manifest_path.read_text()
    assert "nothing that --fix can repair" in healthy_install.run_doctor("--fix", code=1).err
    assert (healthy_install.settings, healthy_install.crontab.text, manifest_path.read_text()) == original_state


def test_fix_skips_repair_on_version_mismatch(healthy_install):
    replace_python("echo clawback, version 9.9")(healthy_install)
    shutil.rmtree(hook_directory := healthy_install.home.state / "hooks/clawback-sweep")
    healthy_install.run_doctor("--fix", code=1)
    assert not hook_directory.exists()


def run_probe(healthy_install):
    healthy_install.available_programs.remove("openclaw")
    healthy_install.plugin.stop_server()
    return {
        line["check"]: line for line in healthy_install.run_doctor("--probe").lines if line["check"].startswith("probe")
    }


def test_probe_runs_programs_and_changes_no_file(healthy_install):
    healthy_install.home.write_config({"lessons": {"outputDir": str(healthy_install.home.root / "elsewhere")}})
    original_files = healthy_install.read_files()
    findings = run_probe(healthy_install)
    assert [line["level"] for line in findings.values()] == ["unchecked", "unchecked", "ok"]
    assert healthy_install.read_files() == original_files


def test_probe_reports_program_without_output(healthy_install):
    replace_python(f'case "$3" in clawback.programs.recall_lessons) exit 0;; esac; exec {sys.executable} "$@"')(
        healthy_install
    )
    assert "recall-lessons gave no hint" in run_probe(healthy_install)["probe loop"]["message"]


def test_skipped_scheduled_runs_are_not_reported_as_overdue(healthy_install):
    healthy_install.backdate_install(days=9)
    record_job_runs(healthy_install, timedelta(hours=1))
    assert [problem.partition(":")[0] for problem in healthy_install.list_problems()] == ["warn jobs"]
    healthy_install.touch_markers(*(f"job.{job.name}" for job in JOBS), minutes=1)
    assert healthy_install.list_problems() == []
