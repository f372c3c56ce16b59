"""The HOOK.md handlers under Node, without a gateway."""

import json
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from clawback.error_log.entries import LogPage
from clawback.host.installation import INSTALLATION, Installation
from clawback.lessons.publishing import BRIEFING, Briefing
from clawback.text.markdown import BLOCK_END, BLOCK_START, strip_injected_text
from tests.support.home import REPO
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs Node on PATH")
REMINDER, NOTE = "SELF_IMPROVEMENT_REMINDER.md", "**Pending triage:**"


def start_hook(home, hook, events, **env):
    argv = [shutil.which("node"), Path(__file__).with_name("fire.mjs"), REPO / "hooks" / hook / "handler.js"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    node_process = subprocess.Popen(argv, env=home.env | env, text=True, **pipes)
    with node_process.stdin:
        json.dump(events, node_process.stdin)
    return node_process


def fire_events(home, hook, *events, **env):
    """Run `hook` on `events`, and return the mutated events and the handler's stderr."""
    with start_hook(home, hook, events, **env) as node_process:
        stdout, stderr = node_process.stdout.read(), node_process.stderr.read()
    assert node_process.returncode == 0, stderr
    return json.loads(stdout), stderr


def build_event(home, kind, session="agent:main:main", **context):
    event_type, action = kind.split(":", 1)
    context = {"workspaceDir": str(home.workspace), "bootstrapFiles": [], **context}
    return {"type": event_type, "action": action, "sessionKey": session, "context": context}


def get_prompts(home, *sessions):
    events, _ = fire_events(home, "clawback-context", *(build_event(home, "agent:bootstrap", key) for key in sessions))
    return ["\n".join(file["content"] for file in result["context"]["bootstrapFiles"]) for result in events]


@pytest.fixture
def error_log(home):
    """ERRORS.md, before the sweep of a recent failure."""
    transcript = Transcript(start=datetime.now(UTC) - timedelta(minutes=1)).add_request("Go.")
    transcript.add_exec("frobnicate", "sh: 1: frobnicate: command not found", 127).add_reply().write_sqlite(home.state)
    (home.workspace / ".learnings").mkdir()
    return home.workspace / ".learnings" / "ERRORS.md"


def install_fake_python(home, ctx, script):
    program = home.root / "python"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    INSTALLATION.write_state(ctx, Installation(python=str(program)))


@pytest.mark.parametrize("kind", ["command:new", "command:reset", "session:auto-reset", "session:compact:before"])
def test_sweep_hook_without_install_record_uses_program_on_path(home, error_log, kind):
    assert f'"{kind}"' in (REPO / "hooks/clawback-sweep/HOOK.md").read_text()
    assert fire_events(home, "clawback-sweep", build_event(home, kind))[1] == ""
    assert "frobnicate" in error_log.read_text()
    assert (home.state / "clawback/fired/clawback-sweep").exists()


def test_three_direct_conversations_get_and_keep_note(home, error_log):
    fire_events(home, "clawback-sweep", build_event(home, "command:new"))
    other_sessions = ["agent:main:telegram:group:-5", "agent:main:cron:1:run:2", "agent:main:subagent:3"]
    prompts = get_prompts(home, *other_sessions, *["agent:main:main"] * 4) + get_prompts(
        home, *(f"agent:main:{suffix}" for suffix in "abc")
    )
    assert [NOTE in prompt for prompt in prompts] == [False] * 3 + [True] * 6 + [False]
    assert [strip_injected_text(prompt) for prompt in prompts] == [""] * 10
    assert prompts[2] == ""


def build_agents_text(*lessons, user_text="# Mine"):
    lines = [f"- [{lesson[0]}] {lesson}" for lesson in lessons]
    return "\r\n".join([user_text, "", BLOCK_START, *lines, BLOCK_END, ""]) if lessons else f"{user_text}\n"


@pytest.mark.parametrize(
    ("first_text", "second_text", "kind", "is_kept"),
    [
        (build_agents_text(), build_agents_text("a"), "message:sent", True),
        (build_agents_text("a"), build_agents_text("a", "b"), "message:sent", True),
        (build_agents_text("evicted"), build_agents_text("a"), "message:sent", True),
        (build_agents_text("a", "b"), build_agents_text("a"), "message:sent", False),
        (build_agents_text("a"), build_agents_text("a reworded"), "message:sent", False),
        (build_agents_text("a"), build_agents_text("a", "b", user_text="# Edited"), "message:sent", False),
        (build_agents_text("a"), build_agents_text("a", "b"), "command:new", False),
        (build_agents_text("a"), build_agents_text("a", "b"), "session:compact:after", False),
    ],
)
def test_conversation_keeps_agents_md_while_lessons_are_only_added(home, ctx, first_text, second_text, kind, is_kept):
    BRIEFING.write_state(ctx, Briefing(omitted_lines=("- [e] evicted",)))

    def build_bootstrap_event(text, session="agent:main:main"):
        files = [{"name": "AGENTS.md", "path": str(home.workspace / "AGENTS.md"), "content": text}]
        return build_event(home, "agent:bootstrap", session, bootstrapFiles=files)

    events = [
        build_bootstrap_event(first_text),
        build_event(home, kind),
        build_bootstrap_event(second_text),
        build_bootstrap_event(second_text, "agent:main:x"),
    ]
    texts = [
        event["context"]["bootstrapFiles"][0]["content"]
        for event in fire_events(home, "clawback-context", *events)[0][2:]
    ]
    assert texts == [first_text if is_kept else second_text, second_text]


def test_note_is_dropped_when_error_log_is_edited(home, error_log):
    fire_events(home, "clawback-sweep", build_event(home, "command:new"))
    error_log.write_text(error_log.read_text().replace("pending", "resolved"))
    assert NOTE not in get_prompts(home, "agent:main:main")[0]


def test_duplicate_reminders_are_merged_and_foreign_file_is_kept(home):
    def fire_bootstrap(*contents):
        files = [{"name": REMINDER, "path": REMINDER, "content": content} for content in contents]
        (result,), _ = fire_events(home, "clawback-context", build_event(home, "agent:bootstrap", bootstrapFiles=files))
        return [file["content"] for file in result["context"]["bootstrapFiles"]]

    (reminder,) = fire_bootstrap()
    assert "Keep your own notes" in reminder
    assert len(reminder) < 300
    assert fire_bootstrap(reminder, reminder) == [reminder]
    assert fire_bootstrap("Mine.") == ["Mine."]


def test_corrupt_briefing_is_logged_once_and_reminder_is_kept(home, ctx):
    ctx.private_dir.mkdir()
    BRIEFING.get_path(ctx).write_text("{cut")
    events, stderr = fire_events(home, "clawback-context", *[build_event(home, "agent:bootstrap")] * 2)
    assert [len(result["context"]["bootstrapFiles"]) for result in events] == [1, 1]
    assert stderr.count("briefing.json") == 1


@pytest.mark.parametrize("hook", ["clawback-sweep", "clawback-context"])
def test_malformed_events_and_paused_state_change_nothing(home, ctx, error_log, hook):
    malformed_events = [
        None,
        7,
        {},
        {"type": "command", "action": "new"},
        build_event(home, "agent:bootstrap", bootstrapFiles="x"),
    ]
    assert fire_events(home, hook, *malformed_events) == (malformed_events, "")
    home.run_program("clawback", "pause")
    valid_events = [build_event(home, "command:new"), build_event(home, "agent:bootstrap")]
    assert fire_events(home, hook, *valid_events) == (valid_events, "")
    assert not error_log.exists()


@pytest.mark.parametrize(
    ("script", "message"), [(None, "cannot start"), ("echo Broken. >&2; exit 3", "ended with 3: Broken")]
)
def test_missing_or_crashing_python_is_logged_once(home, ctx, script, message):
    install_fake_python(home, ctx, script)
    assert fire_events(home, "clawback-sweep", *[build_event(home, "command:new")] * 3)[1].count(message) == 1


def test_handler_returns_immediately_and_concurrent_sweeps_are_coalesced(home, ctx):
    install_fake_python(home, ctx, 'until [ -e "$HOME/go" ]; do sleep 0.05; done; echo "$*" >>"$HOME/runs"')
    with start_hook(
        home, "clawback-sweep", [build_event(home, "session:compact:before", "agent:ops:main")] * 5
    ) as node:
        assert node.stdout.readline()  # every handler has returned, while Python is still blocked
        (home.root / "go").touch()
    runs = (home.root / "runs").read_text().splitlines()
    assert ["--agent ops" in run for run in runs] == [True, True]


@pytest.mark.parametrize(
    ("env", "is_traced"),
    [
        ({"CLAWBACK_DEBUG": "1"}, True),
        ({"CLAWBACK_DEBUG": "ace-learn,clawback-context"}, True),
        ({"CLAWBACK_DEBUG": "clawback-sweep"}, False),
        ({"SELF_IMPROVEMENT_HOOK_DEBUG": "yes"}, True),
    ],
)
def test_debug_variable_selects_hook_by_name(home, env, is_traced):
    assert (
        "[clawback-context]" in fire_events(home, "clawback-context", build_event(home, "agent:bootstrap"), **env)[1]
    ) is is_traced


def test_skill_example_is_valid_entry():
    example = (REPO / "hooks/skill/SKILL.md").read_text().split("```markdown\n")[1].split("```")[0]
    (entry,) = LogPage(example).entries
    assert (entry.problems, entry.pattern_keys) == ([], ["deps.wrong-package-manager"])
