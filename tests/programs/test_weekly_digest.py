import json

import pytest

from clawback.core.logs import ROTATE_BYTES
from tests.support.home import NOW
from tests.support.samples import get_september_time
from tests.support.transcripts import Transcript
from tests.support.workspace import write_workspace_file

PROGRAMS = ["check-watches", "track-goals", "propose-skill", "weekly-digest"]


@pytest.mark.parametrize(
    "relative_path", ["proactive-thinking/log.md", "sapience/action-log.md", "sapience/feedback.md"]
)
def test_rotation_keeps_last_500_lines_of_markdown_log(home, run_in_process, relative_path):
    lines = [f"{line_index} {'x' * 1000}\n" for line_index in range(ROTATE_BYTES // 1000)]
    path = write_workspace_file(home, relative_path, "".join(lines))
    run_in_process("weekly-digest")
    assert path.read_text() == "".join(lines[-500:])
    assert path.with_name(f"{path.name}.old").read_text() == "".join(lines)


def test_rotation_shrinks_log_of_long_lines_and_keeps_full_copy(home, run_in_process):
    path = write_workspace_file(home, "proactive-thinking/proposals.jsonl", content := ("x" * 20_000 + "\n") * 600)
    run_in_process("weekly-digest")
    run_in_process("weekly-digest", get_september_time(3))
    assert content.endswith(f"\n{path.read_text()}") and 0 < path.stat().st_size < ROTATE_BYTES
    assert path.with_name("proposals.jsonl.old").read_text() == content


def test_rotation_keeps_two_event_archives(home, run_in_process):
    line = json.dumps({"ts": "2026-01-01T00:00:00Z", "plugin": "goals", "type": "old", "pad": "x" * 2**20}) + "\n"
    for hour in (9, 10, 11):
        path = write_workspace_file(home, "sapience/events.jsonl", line * 5)
        run_in_process("weekly-digest", get_september_time(2, hour))
    assert path.stat().st_size < 1000
    archives = sorted(archive.name for archive in path.parent.glob("events-archive-*"))
    assert archives == ["events-archive-2026-09-02-10-00-00.jsonl", "events-archive-2026-09-02-11-00-00.jsonl"]


@pytest.mark.parametrize("has_data", [False, True])
def test_idle_run_changes_no_file_and_imports_no_pydantic(home, run_in_process, has_data):
    Transcript().add_request("Hello").add_reply().write_sqlite(home.state)
    if has_data:
        home.write_config({"digest": {"time": "5pm"}})
        run_in_process("check-watches", NOW, "add", "a", "--command", "echo 1")
        write_workspace_file(home, "goals/inbox.md", "Learn Go\n")
    for program in PROGRAMS:
        run_in_process(program)
    modification_times = {path: path.stat().st_mtime_ns for path in home.state.rglob("*") if ".sqlite" not in path.name}
    for program in PROGRAMS:
        result = home.run_program(program, now=get_september_time(2, 12, 15), env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.out == "" and "clawback.interface.command" in result.err and "pydantic" not in result.err
    assert all(path.is_dir() or path.stat().st_mtime_ns == modification_times[path] for path in modification_times)


@pytest.mark.parametrize("program", PROGRAMS)
def test_paused_program_writes_nothing(home, run_in_process, program):
    write_workspace_file(home, "goals/inbox.md", "Learn Go\n")
    write_workspace_file(home, "../clawback/paused", "")
    assert "paused" in home.run_program(program).err
    assert list(home.read_files()) == ["goals/inbox.md"]
