"""Two agents that share one file."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clawback.autonomy.trust import load_trust
from clawback.core.files import LockTimeoutError, hold_lock, read_text, write_text
from tests.support.home import Command
from tests.support.lessons import add_lessons
from tests.support.samples import COUNTER


@pytest.fixture
def contexts(home):
    (other_workspace := home.state / "workspace-other").mkdir()
    return home.create_context(), home.create_context(agent="other", workspace=other_workspace)


def test_concurrent_agents_preserve_all_lines_in_symlinked_file(contexts):
    write_text(contexts[0], contexts[0].resolve_path("AGENTS.md"), "")
    contexts[1].resolve_path("AGENTS.md").symlink_to(contexts[0].resolve_path("AGENTS.md"))

    def append_line(index):
        ctx = contexts[index % 2]
        with hold_lock(ctx, path := ctx.resolve_path("AGENTS.md")):
            text = read_text(path)
            time.sleep(0.002)
            write_text(ctx, path, f"{text}{index}\n")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append_line, range(60)))
    assert sorted(map(int, read_text(contexts[0].resolve_path("AGENTS.md")).split())) == list(range(60))
    assert {path.name for ctx in contexts for path in ctx.workspace.iterdir()} == {".clawback", "AGENTS.md"}


def test_agents_keep_promoted_lessons_in_shared_agents_md(home, run_forked, contexts):
    write_text(contexts[0], contexts[0].resolve_path("AGENTS.md"), "# Agents\n")
    contexts[1].resolve_path("AGENTS.md").symlink_to(contexts[0].resolve_path("AGENTS.md"))
    agents = {ctx.agent: {"workspace": str(ctx.workspace), "default": ctx.agent == "main"} for ctx in contexts}
    (home.state / "openclaw.json").write_text(json.dumps({"agents": {"entries": agents}}))
    texts = ["Run the linter before each commit.", "Check the calendar before booking a trip."]
    commands = [
        Command("clawback", "lessons", "promote", *add_lessons(ctx, text), "--public", "--agent", ctx.agent)
        for ctx, text in zip(contexts, texts, strict=True)
    ]
    assert [result.code for result in run_forked(home, *commands)] == [0, 0]
    assert [read_text(contexts[0].resolve_path("AGENTS.md")).count(text) for text in texts] == [1, 1]


def test_concurrent_agents_preserve_all_calibration_entries(home, run_forked, contexts):
    home.write_config({"output": {"calibrationPath": str(home.root / "shared/calibration.json")}})
    commands = [
        Command("clawback", "trust", "set", f"domain{index}", "ask", "--agent", ctx.agent, "--workspace", ctx.workspace)
        for index, ctx in enumerate(contexts * 30)
    ]
    for start_index in range(0, 60, 6):
        assert [result.code for result in run_forked(home, *commands[start_index : start_index + 6])] == [0] * 6
    assert {domain for domain, _ in load_trust(contexts[1]).entries} == {f"domain{index}" for index in range(60)}
    assert [path.name for path in (home.root / "shared").iterdir()] == ["calibration.json"]


@pytest.mark.parametrize("directory", ["shared", ".openclaw/workspace/data", ".openclaw/workspace/.clawback"])
def test_agents_share_lock_and_last_good_copy(home, contexts, directory):
    state_file = COUNTER.bind_path(path := home.root / directory / "counter.json")
    for ctx in (*contexts, contexts[1]):
        with state_file.edit_state(ctx) as counter:
            counter.value += 1
    path.write_text("{")
    assert state_file.read_state(contexts[0]).value == 3

    def acquire_lock():
        with hold_lock(contexts[1], path, timeout=0):
            pass

    with hold_lock(contexts[0], path), ThreadPoolExecutor(1) as pool, pytest.raises(LockTimeoutError):
        pool.submit(acquire_lock).result()


def test_lock_on_missing_file_leaves_no_directory(ctx):
    with hold_lock(ctx, ctx.resolve_path("notes/daily/today.md")):
        pass
    assert [path.name for path in ctx.workspace.iterdir()] == [".clawback"]
