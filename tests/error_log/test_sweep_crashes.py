"""Concurrent sweeps, and a sweep that is killed and repeated, produce the same files as one uninterrupted sweep."""

import shutil
import signal
from itertools import count

import pytest

from tests.support.error_log import build_failing_transcript, build_multi_failure_transcript
from tests.support.home import Command


@pytest.fixture
def expected_files(home, errors_path):
    """The files after one uninterrupted sweep. The workspace is then restored to its state before that sweep."""
    build_multi_failure_transcript("s1", ["jq", "yq"]).write_sqlite(home.state)
    home.run_program("sweep-errors")
    errors_path.write_text(errors_path.read_text().replace("pending", "resolved", 1))
    build_multi_failure_transcript("s2", ["jq", "yq", "zq"], day=20).write_sqlite(home.state)
    build_failing_transcript("s3", day=2, fixed=True).write_sqlite(home.state)
    shutil.copytree(home.workspace, home.root / "before")
    home.run_program("sweep-errors")
    files = read_comparable_files(home)
    restore_workspace(home)
    return files


def restore_workspace(home):
    shutil.rmtree(home.workspace)
    shutil.copytree(home.root / "before", home.workspace)


def read_comparable_files(home):
    """Omit the files that contain modification times, and the last good copies, which can be stale by one write."""
    excluded_fragments = ("briefing", "last-good/", ".idle")
    return {
        name: data for name, data in home.read_files().items() if not any(part in name for part in excluded_fragments)
    }


def test_matches_single_run_after_concurrent_runs(home, expected_files):
    processes = [home.start_program("sweep-errors") for _ in range(8)]
    output = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * 8
    assert (read_comparable_files(home), output.count("\n")) == (expected_files, 4)


def test_counts_all_failures_from_concurrent_file_sweeps(home, errors_path):
    processes = [
        home.start_program(
            "sweep-errors", build_failing_transcript(f"s{index}").write_file(home.root / f"s{index}.jsonl")
        )
        for index in range(8)
    ]
    assert [process.communicate()[0].count("\n") for process in processes] == [1] * 8
    assert (
        errors_path.read_text().count("Recurrence-Count") == errors_path.read_text().count("Recurrence-Count: 8") == 1
    )


def test_recovers_from_kill_before_each_write(home, expected_files, run_forked):
    for kill_index in count():
        if run_forked(home, Command("sweep-errors"), kill_at=kill_index)[0].code != -signal.SIGKILL:
            break
        assert run_forked(home, Command("sweep-errors"))[0].code == 0
        assert read_comparable_files(home) == expected_files, f"killed at kill_index {kill_index}"
        restore_workspace(home)
    assert kill_index >= 15
