"""A parallel scan has the same result as a serial scan."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from clawback.error_log import scanner
from clawback.error_log.scanner import scan_feed
from clawback.evidence import fixes
from clawback.host import chunks, jsonl
from clawback.host.feed import Feed
from tests.support.error_log import build_failing_transcript
from tests.support.transcripts import Transcript


def test_splits_multi_session_file_without_changing_turns(home, ctx, monkeypatch):
    (path := home.root / "all.jsonl").write_bytes(
        b"".join(b"".join(build_failing_transcript(f"s{index}").encode_lines()) for index in range(200))
    )
    expected_turns = list(Feed(ctx, [str(path)]).iter_turns())
    monkeypatch.setattr(jsonl, "PART_BYTES", 10_000)
    feed = Feed(ctx, [str(path)])
    assert len(feed.sources) > 10
    assert list(feed.iter_turns()) == expected_turns


def test_continues_after_exception_in_one_session(home, ctx, monkeypatch):
    def find_failures_or_raise(turns, *args, **options):
        turns = list(turns)
        if turns[0].session == "s0":
            raise ValueError("bad call")
        return find_failures(turns, *args, **options)

    find_failures = fixes.find_failures
    monkeypatch.setattr(scanner, "find_failures", find_failures_or_raise)
    for session in ("s0", "s1"):
        build_failing_transcript(session).write_jsonl(home.state)
    with scan_feed(feed := Feed(ctx, cursor_name="test")) as scanned_failures:
        assert [scanned_failure.failure.session for scanned_failure in scanned_failures] == ["s1"]
    feed.save_cursor()
    assert "Session s0" in feed.read_errors[0]
    assert [reader.source.session for reader in Feed(ctx, cursor_name="test").iter_readers()] == ["s0"]


BOUNDARY_EVENTS = {
    "none": lambda transcript: transcript,
    "reset": Transcript.add_reset,
    "header": lambda transcript: transcript.add_event("session", cwd="/elsewhere"),
    "rewind": lambda transcript: transcript.add_request("Never mind.").add_event("leaf", targetId="gone"),
    "unknown event": lambda transcript: transcript.add_event("novelty"),
}


def build_long_transcript(add_boundary):
    random_generator, transcript = random.Random(1), Transcript()
    for turn_index in range(120):
        transcript.add_request(f"Step {turn_index}.", owner=random_generator.random() < 0.8)
        if random_generator.random() < 0.4:
            transcript.add_exec(f"python job{turn_index}.py", "bash: python: command not found", 127)
        transcript.add_exec(f"python3 job{turn_index - random_generator.randrange(5)}.py", "ok").add_reply()
        if turn_index > 60 and turn_index % 7 == 0:
            add_boundary(transcript)
    return transcript.add_request("And now?").add_exec("python last.py", "bash: python: command not found", 127)


def enable_parallel_scan(monkeypatch):
    """Return the list to which the index of each submitted task is appended."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(scanner, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(scanner, "_MAX_PENDING_TASK_COUNT", 3)
    task_indexes, submit = [], ProcessPoolExecutor.submit

    def submit_and_record(executor, function, index, *arguments):
        task_indexes.append(index)
        return submit(executor, function, index, *arguments)

    monkeypatch.setattr(ProcessPoolExecutor, "submit", submit_and_record)
    return task_indexes


def run_scan(ctx, cursor_name, files=()):
    """Return the failures, the problem counts and the saved cursor."""
    feed = Feed(ctx, files, cursor_name=cursor_name)
    with scan_feed(feed) as scanned_failures:
        failures = list(scanned_failures)
    feed.save_cursor()
    cursor_path = ctx.private_dir / "cursors" / f"{cursor_name}.main.json"
    return failures, feed.problems, None if files else cursor_path.read_text()


@pytest.mark.parametrize("write_transcript", [Transcript.write_jsonl, Transcript.write_sqlite])
def test_matches_serial_scan_across_sessions(home, ctx, monkeypatch, write_transcript):
    for index in range(12):
        write_transcript(build_failing_transcript(f"s{index}", index, fixed=index % 2).add_event("novelty"), home.state)
    expected_result = run_scan(ctx, "serial")
    task_indexes = enable_parallel_scan(monkeypatch)
    monkeypatch.setattr(scanner, "TASK_BYTES", 3 * max(source.size for source in Feed(ctx).sources))
    assert run_scan(ctx, "parallel") == expected_result
    assert len(expected_result[0]) == 12 and 3 < len(task_indexes) < 12


@pytest.mark.parametrize("has_file_arguments", [False, True])
@pytest.mark.parametrize("chunk_bytes", [4000, 9000])
@pytest.mark.parametrize("boundary", BOUNDARY_EVENTS)
def test_matches_serial_scan_within_long_session(home, monkeypatch, boundary, chunk_bytes, has_file_arguments):
    transcript = build_long_transcript(BOUNDARY_EVENTS[boundary])
    paths = [transcript.write_jsonl(home.state), build_failing_transcript("s2").write_jsonl(home.state)]
    ctx, files = home.create_context(now=transcript.now), list(map(str, paths)) if has_file_arguments else []
    expected_result = run_scan(ctx, "serial", files)
    task_indexes = enable_parallel_scan(monkeypatch)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    assert run_scan(ctx, "parallel", files) == expected_result
    assert any(scanned_failure.failure.fix for scanned_failure in expected_result[0]) and task_indexes[-1] > 8


KILLED_SWEEP_SCRIPT = """
import os, signal, sys
from clawback.error_log import scanner
from clawback.programs.sweep_errors import main

os.process_cpu_count = lambda: 2
scanner.MIN_PARALLEL_BYTES = scanner.TASK_BYTES = 0
scanner._ParallelScan.iter_failures = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_stops_workers_when_parent_is_killed(home, errors_path):
    for session in ("s1", "s2"):
        build_failing_transcript(session).write_jsonl(home.state)
    # The workers inherit the output pipes, so this returns only once they have exited.
    process = subprocess.run([sys.executable, "-c", KILLED_SWEEP_SCRIPT], env=home.env, capture_output=True, timeout=60)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert len(home.run_program("sweep-errors").lines) == 2


KILLED_WORKER_SCRIPT = """
import ctypes, os, signal, time
from clawback.error_log import scanner
from clawback.programs.cli import main

def run_task(index, _):
    if index:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # As in a long C call, signals are coalesced.
    ctypes.PyDLL(None).sleep(2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

os.process_cpu_count = lambda: 2
scanner.MIN_PARALLEL_BYTES = scanner.TASK_BYTES = 0
scanner._run_task = run_task
main(["job", "sweep-errors"])
"""


def test_job_fails_without_hanging_when_worker_is_killed(home, errors_path):
    for session in ("s1", "s2"):
        build_failing_transcript(session).write_jsonl(home.state)
    process = subprocess.run(
        [sys.executable, "-c", KILLED_WORKER_SCRIPT], env=home.env, capture_output=True, timeout=15
    )
    assert (process.returncode, b"BrokenProcessPool" in process.stdout) == (1, True), process.stderr
    assert len(home.run_program("sweep-errors").lines) == 2
