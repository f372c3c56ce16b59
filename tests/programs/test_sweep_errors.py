"""`sweep-errors` through its command line."""

import os
import pty
import subprocess
import sys

import pytest

from clawback.error_log.layout import get_page_path
from clawback.error_log.store import create_error_log, read_log_entries
from clawback.lessons.publishing import BRIEFING
from tests.support.error_log import ERRORS_PAGE, build_failing_transcript, build_multi_failure_transcript
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

REPORT = """\
simplify_and_harden:
  learning_loop:
    candidates:
      - pattern_key: harden.input_validation
        suggested_rule: Validate input at the edge.
        source_file: {file}
"""


@pytest.fixture
def errors_path(ctx):
    create_error_log(ctx)
    return get_page_path(ctx, "ERR")


def test_prints_all_failures_without_log_directory(home):
    transcript = build_failing_transcript(fixed=True).write_sqlite(home.state)
    result = home.run_program("sweep-errors")
    (line,) = result.lines
    assert (line["session"], line["call_id"], line["fix_call_id"]) == ("s1", *transcript.call_ids)
    assert (line["tool"], line["pattern_key"]) == ("exec", "shell.command-not-found")
    assert "python: command not found" in line["excerpt"]
    assert line["signature"]
    assert "sweep-errors --init" in result.err
    assert home.run_program("sweep-errors") == result
    assert list(home.workspace.iterdir()) == []


def test_creates_log_and_sweeps_with_init(home, ctx):
    build_failing_transcript().write_sqlite(home.state)
    assert "1 added" in home.run_program("sweep-errors", "--init").err
    assert len(read_log_entries(ctx)) == 1


@pytest.mark.parametrize("write_transcript", [Transcript.write_jsonl, Transcript.write_sqlite])
def test_prints_only_new_failures_on_second_run(home, errors_path, write_transcript):
    write_transcript(transcript := build_failing_transcript(), home.state)
    assert [line["fix_call_id"] for line in home.run_program("sweep-errors").lines] == [None]
    old_content = home.read_files()
    assert (home.run_program("sweep-errors").out, home.read_files()) == ("", old_content)
    write_transcript(
        transcript.add_request("Again.").add_exec("jq .", "sh: jq: command not found", exit=127).add_reply(), home.state
    )
    assert [line["call_id"] for line in home.run_program("sweep-errors").lines] == transcript.call_ids[1:]


def test_imports_no_heavy_module_when_idle(home, errors_path):
    build_failing_transcript().write_sqlite(home.state)
    home.run_program("sweep-errors")
    import_log = home.run_program("sweep-errors", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "clawback.interface.command" in import_log
    assert [name for name in ("pydantic", "portalocker", "clawback.evidence") if name in import_log] == []


def test_reprints_failure_of_extended_turn_only_with_fix(home, ctx, errors_path):
    transcript = build_failing_transcript()
    transcript.events.pop()
    transcript.write_jsonl(home.state)
    home.run_program("sweep-errors")
    transcript.add_exec("date", "Monday").write_jsonl(home.state)
    assert home.run_program("sweep-errors").lines == []
    transcript.add_exec("python3 report.py", "Wrote report.html").add_reply().write_jsonl(home.state)
    assert [line["fix_call_id"] for line in home.run_program("sweep-errors").lines] == transcript.call_ids[-1:]
    assert [(entry.recurrence_count, "python3" in entry.advice) for entry in read_log_entries(ctx)] == [(1, True)]


def test_counts_failure_once_across_input_methods(home, ctx, errors_path):
    path = build_failing_transcript().write_jsonl(home.state)
    copy_path = build_failing_transcript().write_file(home.root / "copy.jsonl")
    home.run_program("sweep-errors", path, copy_path)
    old_content = errors_path.read_text()
    assert len(home.run_program("sweep-errors", path).lines) == 1
    assert len(home.run_program("sweep-errors", "-", stdin=home.run_program("read-sessions").out).lines) == 1
    home.run_program("sweep-errors")
    assert (errors_path.read_text(), read_log_entries(ctx)[0].recurrence_count) == (old_content, 1)


def test_skips_failures_copied_by_rewind(home, ctx, errors_path):
    transcript = build_failing_transcript().write_sqlite(home.state)
    transcript.session = "s2"
    transcript.add_request("Something else.").add_reply().write_sqlite(home.state, previous="s1")
    assert len(home.run_program("sweep-errors").lines) == 1
    assert read_log_entries(ctx)[0].recurrence_count == 1


def test_writes_nothing_in_dry_run(home, errors_path):
    build_failing_transcript().write_jsonl(home.state)
    old_content = home.read_files()
    assert len(home.run_program("sweep-errors", "--dry-run").lines) == 1
    assert home.read_files() == old_content


def test_skips_sweep_while_paused(home, ctx, errors_path):
    build_failing_transcript().write_jsonl(home.state)
    ctx.gateway_dir.mkdir()
    ctx.paused_flag.touch()
    assert "paused" in home.run_program("sweep-errors").err
    assert read_log_entries(ctx) == []


def test_refreshes_briefing_after_manual_edit(home, ctx, errors_path):

    build_failing_transcript(day=20).write_jsonl(home.state)
    home.run_program("sweep-errors")
    assert list(BRIEFING.read_state(ctx).pending) == [read_log_entries(ctx)[0].id]
    errors_path.write_text(errors_path.read_text().replace("pending", "resolved"))
    home.run_program("sweep-errors")
    assert list(BRIEFING.read_state(ctx).pending) == []


def test_preserves_unreadable_log_and_retries_failures(home, ctx, errors_path):
    build_failing_transcript().write_jsonl(home.state)
    errors_path.write_bytes(data := ERRORS_PAGE.encode("utf-16"))
    assert "Save it as UTF-8" in home.run_program("sweep-errors", code=1).err
    assert errors_path.read_bytes() == data
    errors_path.write_text(ERRORS_PAGE)
    home.run_program("sweep-errors")
    assert len(read_log_entries(ctx)) == 3


def test_prints_each_cause_once_on_terminal(home):
    build_multi_failure_transcript("s1", ["jq", "yq", "yq"]).write_jsonl(home.state)
    controller_fd, terminal_fd = pty.openpty()
    subprocess.run(home.build_argv("sweep-errors"), stdout=terminal_fd, stderr=sys.stderr, env=home.env, check=True)
    headings = [line.strip() for line in os.read(controller_fd, 10_000).decode().splitlines() if "×" in line]
    os.close(controller_fd)
    os.close(terminal_fd)
    assert headings == ["2×  shell.command-not-found  (exec)", "1×  shell.command-not-found  (exec)"]


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        (["--list"], ["002", "001"]),
        (["--status", "Pending"], ["001"]),
        (["--priority", "high", "--priority", "low"], ["002"]),
        (["--area", "INFRA"], ["001"]),
        (["--area", "infra", "--status", "resolved"], []),
        (["--due"], []),
    ],
)
def test_filters_listed_entries(home, errors_path, options, expected_ids):
    errors_path.write_text(ERRORS_PAGE)
    result = home.run_program("sweep-errors", *options)
    assert [line["id"][-3:] for line in result.lines] == expected_ids
    assert "1 pending" in result.err


def test_reports_invalid_value_in_listing(home, errors_path):
    errors_path.write_text(ERRORS_PAGE.replace("pending", "pendng"))
    assert (
        "In ERR-20260301-001, Status is 'pendng'. Use one of pending," in home.run_program("sweep-errors", "--list").err
    )


def test_marks_entry_as_resolved(home, ctx, errors_path):
    errors_path.write_text(ERRORS_PAGE)
    home.run_program("sweep-errors", "--mark", "ERR-20260301-001", "resolved", "--notes", "Smaller parts.")
    assert (read_log_entries(ctx)[0].status, read_log_entries(ctx)[0].get_value("Notes")) == (
        "resolved",
        "Smaller parts.",
    )


@pytest.mark.parametrize("options", [["a.jsonl", "--list"], ["--notes", "x"], ["--status", "done"]])
def test_rejects_invalid_options(home, options):
    assert "Usage:" in home.run_program("sweep-errors", *options, code=2).err


def test_counts_candidate_once_per_report(home, ctx, errors_path):
    for source_file, expected_count in (("a.py", 1), ("a.py", 1), ("b.py", 2)):
        home.run_program("sweep-errors", "--fold", "-", stdin=REPORT.format(file=source_file))
        (entry,) = read_log_entries(ctx, "LRN")
        assert (entry.recurrence_count, entry.get_value("Source")) == (expected_count, "simplify-and-harden")
    assert entry.advice == "Validate input at the edge."


@pytest.mark.parametrize("report", ["", "a: [", "{}", REPORT.replace("harden.input_validation", "two words")])
def test_rejects_invalid_report(home, errors_path, report):
    assert (
        "is not a simplify-and-harden report"
        in home.run_program("sweep-errors", "--fold", "-", stdin=report, code=1).err
    )


def test_ignores_harmless_exit_and_missing_heartbeat_file(home, ctx, errors_path):
    home.write_config({"gate": {"harmlessExits": {"my-check": [1]}}})
    transcript = Transcript().add_request("Check.", machine="heartbeat")
    transcript.add_call("read", {"path": "HEARTBEAT.md"}, "File not found: HEARTBEAT.md", error=True)
    transcript.add_exec("my-check --all", "2 due", exit=1).add_exec("my-check --all", "crashed", exit=2)
    transcript.add_reply().write_jsonl(home.state)
    assert [line["excerpt"] for line in home.run_program("sweep-errors").lines] == ["crashed"]
    assert len(read_log_entries(ctx)) == 1
