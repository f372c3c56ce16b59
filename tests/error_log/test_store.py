from datetime import timedelta

import pytest

from clawback.core.errors import ClawbackError
from clawback.error_log.entries import LogPage
from clawback.error_log.layout import get_learnings_directory, get_page_path
from clawback.error_log.ledger import Occurrence
from clawback.error_log.store import (
    create_error_log,
    delete_conversation,
    edit_page,
    is_due_for_promotion,
    is_recurring,
    set_entry_status,
)
from tests.support.error_log import ERRORS_PAGE, FIRST_ENTRY
from tests.support.home import NOW


@pytest.fixture
def errors_path(ctx):
    create_error_log(ctx)
    (path := get_page_path(ctx, "ERR")).write_text(ERRORS_PAGE)
    return path


def test_creates_three_pages_and_gitignore(ctx):
    assert [path.name for path in create_error_log(ctx)] == [
        ".gitignore",
        "LEARNINGS.md",
        "ERRORS.md",
        "FEATURE_REQUESTS.md",
    ]
    assert get_page_path(ctx, "FEAT").read_text().startswith("# Feature Requests\n")
    assert create_error_log(ctx) == []


def test_creates_only_missing_pages(ctx):
    get_learnings_directory(ctx).mkdir()
    get_page_path(ctx, "ERR").write_text(ERRORS_PAGE)
    assert [path.name for path in create_error_log(ctx)] == ["LEARNINGS.md", "FEATURE_REQUESTS.md"]
    assert get_page_path(ctx, "ERR").read_text() == ERRORS_PAGE


@pytest.mark.parametrize("status", ["resolved", "wont_fix"])
def test_adds_resolution_once(ctx, errors_path, status):
    for _ in range(2):
        set_entry_status(ctx, "err-20260301-001", status, notes="Smaller\nparts.", commit="abc123")
    resolution = (
        "\n\n### Resolution\n- **Resolved**: 2026-09-02T12:00:00Z\n- **Commit/PR**: abc123\n- **Notes**: Smaller parts."
    )
    assert errors_path.read_text() == ERRORS_PAGE.replace("pending", status).replace(
        "2026-03-25", f"2026-03-25{resolution}"
    )


@pytest.mark.parametrize(("status", "field_name"), [("promoted", "Promoted"), ("promoted_to_skill", "Skill-Path")])
def test_records_promotion_target(ctx, errors_path, status, field_name):
    set_entry_status(ctx, "ERR-20260301-001", status, target="there")
    assert errors_path.read_text() == ERRORS_PAGE.replace("pending", status).replace(
        "infra\n", f"infra\n**{field_name}**: there\n"
    )


def test_suggests_nearest_entry_id(ctx, errors_path):
    with pytest.raises(ClawbackError, match="Did you mean 'ERR-20260301-001'"):
        set_entry_status(ctx, "ERR-20260301-01", "resolved")


def test_preserves_non_utf8_bytes(ctx, errors_path):
    errors_path.write_bytes(data := ERRORS_PAGE.encode().replace(b"notes", b"n\xf6tes"))
    set_entry_status(ctx, "ERR-20260301-001", "in_progress")
    assert errors_path.read_bytes() == data.replace(b"pending", b"in_progress")


def test_rejects_edit_without_log_directory(ctx):
    with pytest.raises(ClawbackError, match=r"There is no .*\.learnings"), edit_page(ctx, "LRN"):
        pass


def test_deletes_entries_of_conversation(ctx, errors_path):
    errors_path.write_text(f"{ERRORS_PAGE}\n## [ERR-20260303-003] x\n\n### Metadata\n- Session: s1#reset\n\n---\n")
    assert len(delete_conversation(ctx, "s1#reset")) == 1
    assert errors_path.read_text().rstrip() == ERRORS_PAGE.rstrip()


@pytest.mark.parametrize(
    ("old_text", "new_text", "is_due"),
    [
        ("", "", True),
        ("Count: 3", "Count: 2", False),
        ("2026-03-25", "2026-03-31", True),
        ("2026-03-25", "2026-04-01", False),
        ("2026-03-25", "2026-03-01", False),
        ("2026-03-25", "2026-03-01\n- See Also: ERR-20260301-002", True),
        ("pending", "promoted", False),
        ("pending", "Won't fix", False),
    ],
)
def test_decides_promotion_from_entry_fields(old_text, new_text, is_due):
    (entry,) = LogPage(FIRST_ENTRY.replace("Count: 2", "Count: 3").replace(old_text, new_text)).entries
    assert is_due_for_promotion(entry) is is_due


@pytest.mark.parametrize(
    ("conversations", "days", "is_due"),
    [
        ("aab", [0, 1, 30], True),
        ("aab", [0, 1, 31], False),
        ("aaa", [0, 1, 2], False),
        ("ab", [0, 1], False),
        ("aaab", [0, 50, 51, 52], True),
    ],
)
def test_decides_promotion_from_occurrences(conversations, days, is_due):
    occurrences = [
        Occurrence(
            session="s",
            conversation=conversation,
            turn_id="t",
            call_id="c",
            at=NOW + timedelta(days=day_offset),
            clean=True,
        )
        for conversation, day_offset in zip(conversations, days, strict=True)
    ]
    assert is_recurring(occurrences) is is_due
