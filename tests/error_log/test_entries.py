from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawback.error_log.entries import (
    LogPage,
    add_recurrences,
    build_entry,
    generate_entry_id,
    set_entry_section,
    set_entry_value,
)
from clawback.text.dates import parse_date
from tests.support.error_log import ERRORS_PAGE, FIRST_ENTRY, SECOND_ENTRY

DAY = datetime(2026, 3, 25, tzinfo=UTC)
FORMAT_VARIANTS = {
    "as specified": ERRORS_PAGE,
    "CRLF": ERRORS_PAGE.replace("\n", "\r\n"),
    "CR": ERRORS_PAGE.replace("\n", "\r"),
    "byte-order mark before an entry": f"\ufeff{FIRST_ENTRY}\n{SECOND_ENTRY}",
    "upper case": ERRORS_PAGE.upper(),
    "lower case": ERRORS_PAGE.lower(),
    "colon inside the bold": ERRORS_PAGE.replace("**:", ":**"),
    "no bold": ERRORS_PAGE.replace("**", ""),
    "bulleted fields": ERRORS_PAGE.replace("\n**", "\n- **"),
    "fields on one line": ERRORS_PAGE.replace("medium\n**Status**: pending\n", "medium | **Status**: pending | "),
    "no rules": ERRORS_PAGE.replace("\n\n---\n", "\n"),
    "no empty lines": ERRORS_PAGE.replace("\n\n", "\n"),
    "no brackets": ERRORS_PAGE.replace("[", "").replace("]", ":"),
    "no Metadata heading": ERRORS_PAGE.replace("### Metadata\n", ""),
    "trailing spaces": ERRORS_PAGE.replace("\n", "  \n"),
    "decorated status": ERRORS_PAGE.replace(": pending", ": ⏳ `Pending` (for now)"),
    "tildes": ERRORS_PAGE.replace("```", "~~~"),
    "spelled dates": ERRORS_PAGE.replace(": 2026-03-25", ": 25 March 2026"),
}
parametrize_format_variants = pytest.mark.parametrize("text", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)


@parametrize_format_variants
def test_parses_every_format_variant(text):
    page = LogPage(text)
    first_entry, second_entry = page.entries
    assert page.text == text
    assert (first_entry.id, first_entry.title.lower(), first_entry.status, first_entry.priority) == (
        "ERR-20260301-001",
        "deploy",
        "pending",
        "medium",
    )
    assert (first_entry.area, first_entry.pattern_keys, first_entry.recurrence_count) == (
        "infra",
        ["net.upload-stalls"],
        2,
    )
    assert (first_entry.logged_at.hour, first_entry.last_seen, first_entry.problems) == (8, DAY, [])
    assert first_entry.summary.lower() == "the upload stops half-way."
    assert (second_entry.status, second_entry.priority, second_entry.recurrence_count) == ("resolved", "high", 1)


@parametrize_format_variants
def test_changes_only_edited_value(text):
    page = LogPage(text)
    page.replace_entry(page.entries[0], set_entry_value(page.entries[0], "Recurrence-Count", "7"))
    assert [
        (old_character, new_character)
        for old_character, new_character in zip(text, page.text, strict=True)
        if old_character != new_character
    ] == [("2", "7")]


@parametrize_format_variants
@pytest.mark.parametrize("name", ["Promoted", "Reopened"])
def test_inserts_value_without_changing_other_lines(text, name):
    page = LogPage(text)
    page.replace_entry(page.entries[0], set_entry_value(page.entries[0], name, "x"))
    assert LogPage(page.text).entries[0].get_value(name) == "x"
    new_lines = iter(page.text.splitlines(keepends=True))
    assert all(line in new_lines for line in text.splitlines(keepends=True))
    assert page.text.count("\r\n") in (0, page.text.count("\n"))


def test_parses_entry_after_unclosed_fence():
    unclosed_entry = SECOND_ENTRY.replace("disk full\n```", "disk full")
    assert [entry.id for entry in LogPage(f"{unclosed_entry}\n{FIRST_ENTRY}").entries] == [
        "ERR-20260302-002",
        "ERR-20260301-001",
    ]


def test_keeps_text_around_removed_entry():
    page = LogPage(ERRORS_PAGE)
    page.replace_entry(page.entries[0], None)
    assert page.text == ERRORS_PAGE.replace(f"{FIRST_ENTRY}\n", "")


@given(
    st.lists(
        st.sampled_from([*ERRORS_PAGE.splitlines(), "````", "~~~", "\ufeff", "\udcff", "# x", "```sh"]) | st.text()
    ),
    st.sampled_from(["\n", "\r\n"]),
)
def test_preserves_any_text_and_finds_appended_entry(lines, newline):
    page = LogPage(text := newline.join(lines))
    assert page.text == text
    page.append_entry(
        build_entry("ERR-20260101-NEW", "ours", DAY, "low", "infra", {"Error": "```\nx\n```"}, {"Source": "us"})
    )
    assert page.text.startswith(text)
    last_entry = LogPage(page.text).entries[-1]
    assert (last_entry.id, last_entry.get_value("Source")) == ("ERR-20260101-NEW", "us")


@pytest.mark.parametrize("body", ["", "Old words.\n"])
def test_sets_section_body(body):
    (entry,) = LogPage(f"## [ERR-20260301-001] x\n\n### Suggested Fix\n{body}\n---\n").entries
    assert (
        set_entry_section(entry, "Suggested Fix", "New.").text
        == "## [ERR-20260301-001] x\n\n### Suggested Fix\nNew.\n\n---\n"
    )


def test_escalates_priority_once():
    entry = add_recurrences(LogPage(FIRST_ENTRY).entries[0], 1, DAY, DAY.replace(day=28))
    assert (entry.recurrence_count, entry.priority, entry.get_value("First-Seen"), entry.get_value("Last-Seen")) == (
        3,
        "high",
        "2026-03-01",
        "2026-03-28",
    )
    assert add_recurrences(set_entry_value(entry, "Priority", "low"), 1, DAY, DAY).priority == "low"


@pytest.mark.parametrize(
    "date_text",
    [
        "2026-03-25",
        "2026/3/25",
        "20260325",
        "March 25, 2026",
        "25.03.2026",
        "03/25/2026",
        "2026年3月25日",
        "2026-03-25 (Wed)",
        "2026-03-25 02:00 +0200",
        "2026-03-25t00:00:00.000z",
    ],
)
def test_parses_date_formats(date_text):
    assert parse_date(date_text) == DAY


@pytest.mark.parametrize("date_text", ["03/04/2026", "yesterday", "9999999999999999999999"])
def test_reports_ambiguous_date(date_text):
    (entry,) = LogPage(FIRST_ENTRY.replace("2026-03-25", date_text)).entries
    assert entry.problems == [f"Last-Seen is {date_text!r}; expected an unambiguous date such as 2027-01-31"]


def test_generates_deterministic_unused_id():
    first_id = generate_entry_id("ERR", DAY, "seed", ())
    assert first_id == generate_entry_id("ERR", DAY, "seed", ()) != generate_entry_id("ERR", DAY, "seed", {first_id})
    assert first_id.startswith("ERR-20260325-")
