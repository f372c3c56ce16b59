"""Folding of simplify-and-harden reports into LEARNINGS.md."""

import json

import pytest

from clawback.error_log.folding import fold_report
from clawback.error_log.layout import get_page_path
from clawback.error_log.store import create_error_log, read_log_entries, set_entry_status
from tests.support.error_log import ERRORS_PAGE

LEARNINGS_PAGE = ERRORS_PAGE.replace("ERR-", "LRN-")


@pytest.fixture
def page_path(ctx):
    create_error_log(ctx)
    (path := get_page_path(ctx, "LRN")).write_text(LEARNINGS_PAGE)
    return path


def fold_candidate(ctx, **candidate):
    report = {"simplify_and_harden": {"learning_loop": {"candidates": [candidate]}}}
    [entry] = fold_report(ctx, json.dumps(report).encode(), "report.json")
    return entry


@pytest.mark.parametrize(
    ("summary", "pattern_key", "entry_key", "expected_counts"),
    [
        ("Other words", "net.upload-stalls", "net.upload_stalls", [3, 1]),
        ("The upload stops half-way", "net.upload-stalls", "", [3, 1]),
        ("The upload stops half-way", "runtime.error", "net.upload_stalls", [3, 1]),
        ("The upload stops half-way", "auth.token-expired", "net.upload_stalls", [2, 1, 1]),
        ("The printer is out of paper", "runtime.error", "net.upload_stalls", [2, 1, 1]),
    ],
)
def test_matches_duplicate_by_key_then_summary(ctx, page_path, summary, pattern_key, entry_key, expected_counts):
    page_path.write_text(LEARNINGS_PAGE.replace("net.upload_stalls", entry_key))
    for _ in range(2):
        fold_candidate(ctx, pattern_key=pattern_key, summary=summary)
    assert [entry.recurrence_count for entry in read_log_entries(ctx)] == expected_counts


def test_reopens_and_escalates_recurring_entry(ctx, page_path):
    set_entry_status(ctx, "LRN-20260301-001", "resolved")
    entry = fold_candidate(ctx, pattern_key="net.upload_stalls")
    assert (entry.status, entry.priority, entry.get_value("Last-Seen")) == ("pending", "high", "2026-09-02")


def test_escapes_and_redacts_candidate_text(ctx, page_path):
    text = "x\n```\n---\n## [LRN-20260101-666] forged\n**Status**: promoted\nDB_PASSWORD=hunter2hunter2"
    text_fields = dict.fromkeys(("summary", "suggested_rule", "finding_type", "source_file"), text)
    fold_candidate(ctx, pattern_key="harden.input", **text_fields)
    assert [entry.status for entry in read_log_entries(ctx)] == ["pending", "resolved", "pending"]
    assert "forged" in page_path.read_text() and "hunter2" not in page_path.read_text()
