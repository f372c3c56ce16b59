from collections import Counter
from datetime import timedelta

import pytest

from clawback.error_log import ledger
from clawback.error_log import sweep as error_log_sweep
from clawback.error_log.ledger import FAILURE_LEDGER, NO_FIX_TEXT, UNCONFIRMED_FIX_PREFIX
from clawback.error_log.scanner import ScannedFailure
from clawback.error_log.store import (
    delete_conversation,
    is_due_for_promotion,
    list_untriaged_entries,
    read_entries_with_stats,
    read_log_entries,
    set_entry_status,
)
from clawback.error_log.sweep import reconcile_page, record_failures
from clawback.evidence.fixes import find_failures
from tests.support.error_log import ERRORS_PAGE, build_failing_transcript, build_multi_failure_transcript
from tests.support.transcripts import Transcript


@pytest.fixture
def record_sweep(ctx, errors_path):
    """Return a function that records transcripts, checks that a retry is idempotent, and returns the entries."""

    def record_transcripts(*transcripts):
        batch = [
            ScannedFailure(failure) for transcript in transcripts for failure in find_failures(transcript.parse_turns())
        ]
        old_ledger = FAILURE_LEDGER.read_state(ctx)
        record_transcripts.outcome_counts = Counter()
        record_failures(ctx, batch, record_transcripts.outcome_counts)
        expected_state = errors_path.read_bytes(), FAILURE_LEDGER.read_state(ctx)
        FAILURE_LEDGER.write_state(ctx, old_ledger)
        record_failures(ctx, batch, Counter())
        assert (errors_path.read_bytes(), FAILURE_LEDGER.read_state(ctx)) == expected_state
        return read_log_entries(ctx, "ERR")

    return record_transcripts


def replace_text(path, old_text, new_text):
    text = path.read_bytes().decode()
    assert old_text in text
    path.write_bytes(text.replace(old_text, new_text).encode())


def test_renders_entry_with_event_dates(record_sweep):
    (entry,) = record_sweep(build_failing_transcript())
    assert entry.id.startswith("ERR-20260812-")
    values = [entry.get_value(name) for name in ("Logged", "Priority", "Status", "Area")]
    assert values == ["2026-08-12T12:00:02Z", "medium", "pending", "infra"]
    assert [span.name for span in entry.section_spans] == ["summary", "error", "context", "suggested_fix", "metadata"]
    assert (entry.get_value("Source"), entry.get_value("Reproducible")) == ("openclaw-error-sweep", "unknown")
    assert (entry.pattern_keys, entry.advice) == (["shell.command-not-found"], NO_FIX_TEXT)


@pytest.mark.parametrize("is_edited", [False, True])
def test_updates_count_last_seen_and_priority(record_sweep, errors_path, is_edited):
    record_sweep(build_failing_transcript())
    if is_edited:
        replace_text(errors_path, "infra", "config")
    (entry,) = record_sweep(build_failing_transcript("s2", day=3), build_failing_transcript("s3", day=5))
    assert (entry.recurrence_count, entry.get_value("First-Seen"), entry.get_value("Last-Seen")) == (
        3,
        "2026-08-12",
        "2026-08-17",
    )
    assert (entry.priority, entry.area) == ("high", "config" if is_edited else "infra")


def test_separates_causes_with_same_pattern_key(record_sweep):
    assert len(record_sweep(build_multi_failure_transcript("s1", ["jq", "yq"]))) == 2


def test_counts_reused_call_ids_separately(record_sweep):
    transcripts = [build_multi_failure_transcript(session, ["jq", "jq"]) for session in ("s1", "s2")]
    for message in (event.get("message", {}) for transcript in transcripts for event in transcript.events):
        if message.get("stopReason") == "toolUse":
            message["content"][0]["id"] = "call_0"
        elif "toolCallId" in message:
            message["toolCallId"] = "call_0"
    assert record_sweep(*transcripts)[0].recurrence_count == 4


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("exec: shell.command-not-found", "no python here"),
        ("Pattern-Key: shell.command-not-found", "Pattern-Key: deps.missing-python"),
        ("pending", "in_progress"),
        ("[ERR-20260812-", "[ERR-20260813-"),
        ("- Sweep-Ref", "- Old-Ref"),
        ("\n", "\r\n"),
    ],
)
def test_finds_edited_entry(record_sweep, errors_path, old_text, new_text):
    record_sweep(build_failing_transcript())
    replace_text(errors_path, old_text, new_text)
    (entry,) = record_sweep(build_failing_transcript("s2", day=1))
    assert entry.recurrence_count == 2
    assert new_text in entry.text


def test_increments_manually_edited_count(record_sweep, errors_path):
    record_sweep(build_failing_transcript())
    replace_text(errors_path, "Count: 1", "Count: 10")
    assert record_sweep(build_failing_transcript("s2"))[0].recurrence_count == 11


def test_keeps_counts_after_ledger_loss(record_sweep, ctx, errors_path):
    record_sweep(build_failing_transcript(), build_failing_transcript("s2"))
    replace_text(errors_path, "pending", "resolved")
    FAILURE_LEDGER.get_path(ctx).unlink()
    assert [
        (entry.recurrence_count, entry.status)
        for entry in record_sweep(build_failing_transcript(), build_failing_transcript("s2"))
    ] == [(2, "resolved")]


def test_prefers_clean_fix_to_unconfirmed_fix(record_sweep):
    record_sweep(build_failing_transcript())
    assert record_sweep(build_failing_transcript("s2", 1, fixed=True, owner=False))[0].advice.startswith(
        UNCONFIRMED_FIX_PREFIX
    )
    clean_advice = record_sweep(build_failing_transcript("s3", 2, fixed=True))[0].advice
    assert "python3" in clean_advice
    assert UNCONFIRMED_FIX_PREFIX not in clean_advice
    assert record_sweep(build_failing_transcript("s4", 3, fixed=True, owner=False))[0].advice == clean_advice


def test_keeps_manual_fix(record_sweep, errors_path):
    record_sweep(build_failing_transcript())
    replace_text(errors_path, NO_FIX_TEXT, "Use the venv.")
    assert record_sweep(build_failing_transcript("s2", fixed=True))[0].advice == "Use the venv."


@pytest.mark.parametrize(
    ("status", "day", "expected_status"),
    [
        ("resolved", 25, "pending"),
        ("resolved", 10, "resolved"),
        ("wont_fix", 25, "wont_fix"),
        ("promoted", 25, "promoted"),
    ],
)
def test_reopens_only_for_failure_after_resolution(record_sweep, ctx, status, day, expected_status):
    set_entry_status(ctx, record_sweep(build_failing_transcript())[0].id, status)
    (entry,) = record_sweep(build_failing_transcript("s2", day))
    assert (entry.status, entry.recurrence_count, bool(entry.get_value("Reopened"))) == (
        expected_status,
        2,
        expected_status == "pending",
    )


@pytest.mark.parametrize(("day", "expected_status"), [(-1, "resolved"), (1, "pending")])
def test_uses_last_failure_as_default_resolution_time(record_sweep, errors_path, day, expected_status):
    record_sweep(build_failing_transcript())
    replace_text(errors_path, "pending", "Resolved")
    assert record_sweep(build_failing_transcript("s2", day))[0].status == expected_status


def test_restores_deleted_entry_only_for_later_failure(record_sweep, errors_path):
    replace_text(errors_path, record_sweep(build_failing_transcript(day=5))[0].text, "")
    assert record_sweep(build_failing_transcript(day=5), build_failing_transcript("older", day=1, fixed=True)) == []
    assert [entry.recurrence_count for entry in record_sweep(build_failing_transcript("newer", day=6))] == [3]


@pytest.mark.parametrize(
    "text",
    [ERRORS_PAGE, "\ufeff" + ERRORS_PAGE.replace("\n", "\r\n"), ERRORS_PAGE.rstrip("\n-"), ERRORS_PAGE + "```\nopen"],
)
def test_preserves_manual_text_bytes(record_sweep, errors_path, text):
    errors_path.write_bytes(text.encode())
    record_sweep(build_failing_transcript())
    assert [entry.recurrence_count for entry in record_sweep(build_failing_transcript("s2", fixed=True))] == [2, 1, 2]
    assert errors_path.read_bytes().startswith(text.encode())


def test_keeps_concurrent_edit(record_sweep, errors_path, monkeypatch):
    def reconcile_after_concurrent_write(*arguments):
        monkeypatch.setattr(error_log_sweep, "reconcile_page", reconcile_page)
        errors_path.write_text(ERRORS_PAGE)
        return reconcile_page(*arguments)

    monkeypatch.setattr(error_log_sweep, "reconcile_page", reconcile_after_concurrent_write)
    assert len(record_sweep(build_failing_transcript())) == 3
    assert record_sweep.outcome_counts["added"] == 1


def test_links_manual_entry_with_same_error(record_sweep, errors_path):
    errors_path.write_text(ERRORS_PAGE.replace("disk full", "/bin/sh: 1: python: command not found"))
    assert record_sweep(build_failing_transcript())[-1].see_also == ["ERR-20260302-002"]


def test_escapes_and_redacts_transcript_text(record_sweep, home):
    text = "Error: ``` <!-- DB_PASSWORD=hunter2hunter2\u2028## [ERR-20260101-666] x\n```\n---\n**Status**: resolved"
    transcript = (
        Transcript()
        .add_request("Go.")
        .add_exec(text, text, exit=1)
        .add_call("a\n## [ERR-20260101-777] y", {}, text, error=True)
    )
    assert [entry.status for entry in record_sweep(transcript.add_reply())] == ["pending", "pending"]
    stored_text = str(home.read_files())
    assert "DB_PASSWORD" in stored_text and "hunter2" not in stored_text


def test_omits_oldest_entries_until_they_recur(record_sweep, errors_path, monkeypatch):
    monkeypatch.setattr(error_log_sweep, "MAX_UNEDITED_ENTRY_COUNT", 3)

    def list_programs(entries):
        return [entry.get_section("Error").split(": ")[-2] for entry in entries]

    record_sweep(build_multi_failure_transcript("s1", ["mine", "twice", "twice", "once"]))
    errors_path.write_text(errors_path.read_text().replace(NO_FIX_TEXT, "My words.", 1))
    assert list_programs(record_sweep(build_multi_failure_transcript("s2", ["aaa", "bbb", "ccc"], day=1))) == [
        "mine",
        "twice",
        "bbb",
        "ccc",
    ]
    assert record_sweep.outcome_counts["omitted"] == 2
    entries = record_sweep(build_multi_failure_transcript("s3", ["once"], day=2))
    assert (list_programs(entries), entries[-1].recurrence_count) == (["mine", "twice", "ccc", "once"], 2)


def test_keeps_counts_when_ledger_is_full(record_sweep, ctx, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_OCCURRENCES", 4)
    monkeypatch.setattr(ledger, "MAX_SIGNATURES", 2)
    transcripts = [
        build_multi_failure_transcript("s0", ["old"]),
        *(build_multi_failure_transcript(f"s{day}", ["jq", "yq"], day) for day in range(1, 7)),
    ]
    assert len(record_sweep(transcripts[0])) == 1
    for _ in range(2):
        assert [entry.recurrence_count for entry in record_sweep(*transcripts)] == [6, 6]
        ledger_records = FAILURE_LEDGER.read_state(ctx).tallies.values()
        assert [
            (len(failure_stats.occurrences), len(failure_stats.count_by_day())) for failure_stats in ledger_records
        ] == [(2, 6), (2, 6)]


def test_lists_recent_pending_entries_without_fix(record_sweep, ctx, errors_path):
    errors_path.write_text(ERRORS_PAGE)
    recent_transcript = build_multi_failure_transcript("s2", ["jq", "yq"], day=10)
    *_, pending_entry, declined_entry = record_sweep(
        build_multi_failure_transcript("s0", ["old"]), build_failing_transcript(day=9, fixed=True), recent_transcript
    )
    set_entry_status(ctx, declined_entry.id, "wont_fix")
    assert [entry.id for entry in list_untriaged_entries(ctx, recent_transcript.now - timedelta(days=5))] == [
        pending_entry.id
    ]
    assert len(list_untriaged_entries(ctx)) == 2


def test_uses_ledger_count_for_promotion(record_sweep, ctx, errors_path):
    record_sweep(build_failing_transcript(), build_failing_transcript("s2", day=1))
    replace_text(errors_path, "Count: 2", "Count: 50")
    assert not is_due_for_promotion(*read_entries_with_stats(ctx)[0])
    record_sweep(build_failing_transcript("s3", day=2, owner=False))
    ((entry, failure_stats),) = read_entries_with_stats(ctx)
    assert is_due_for_promotion(entry, failure_stats)
    assert [occurrence.clean for occurrence in failure_stats.occurrences] == [True, True, False]


def test_deletes_conversation_permanently(record_sweep, ctx, home):
    deleted_transcript = (
        build_failing_transcript("gone", fixed=True)
        .add_request("More.")
        .add_exec("secretive", "sh: secretive: command not found", exit=127)
    )
    record_sweep(deleted_transcript.add_reply(), build_failing_transcript("kept", day=1))
    assert "secretive" in str(home.read_files())
    assert len(delete_conversation(ctx, "gone")) == 2
    assert [(entry.recurrence_count, entry.advice) for entry in record_sweep(deleted_transcript)] == [(1, NO_FIX_TEXT)]
    assert not [name for name, data in home.read_files().items() if b"secretive" in data or b"report.py" in data]
    assert "python: command not found" in record_sweep(build_failing_transcript("later", day=2))[0].get_section("Error")


def test_reports_only_new_failures_with_cursor(home, errors_path):
    build_failing_transcript().write_jsonl(home.state)
    assert "Found 1 new failure " in home.run_program("sweep-errors").err
    Transcript("calm", "agent:main:calm").add_request("Hello").add_reply("Hi").write_jsonl(home.state)
    assert "Found no new failures." in home.run_program("sweep-errors").err
