from datetime import timedelta

import pytest

from clawback.host.installation import INSTALLATION, Installation
from clawback.lessons.publishing import (
    BRIEFING,
    MAX_BRIEFING_LESSON_CHARS,
    compute_triage_note,
    publish_views,
    refresh_briefing,
)
from clawback.lessons.store import LessonStore
from clawback.text.markdown import strip_injected_text
from tests.support.home import NOW
from tests.support.lessons import add_general_lessons
from tests.support.transcripts import START, Transcript


@pytest.mark.parametrize(
    ("previous_ids", "pending_ids", "expected_display_count"),
    [
        ("", "", None),
        ("", "ab", 3),
        ("a", "ab", 1),  # the agent ignored the earlier entry
        ("ab", "bc", 3),
        ("ab", "b", None),  # the agent has triaged an entry
    ],
)
def test_creates_triage_note_only_for_new_entry(previous_ids, pending_ids, expected_display_count):
    current_note = compute_triage_note(None, set(), set(previous_ids), START)
    note = compute_triage_note(current_note, set(previous_ids), set(pending_ids), NOW)
    assert (note and note.turns) == expected_display_count
    assert compute_triage_note(note, set(pending_ids), set(pending_ids), NOW + timedelta(hours=1)) == note


def test_counts_only_unresolved_failures_since_install(home, ctx):
    INSTALLATION.write_state(ctx, Installation(installed_at=START + timedelta(hours=1)))
    transcript = (
        Transcript()
        .add_request("Go.")
        .add_exec("oldtool", "sh: 1: oldtool: command not found", 127)
        .add_reply()
        .advance_clock(hours=2)
    )
    transcript.add_request("Go on.").add_exec(
        "newtool", "sh: 1: newtool: command not found", 127
    ).add_reply().write_sqlite(home.state)
    home.run_program("sweep-errors", "--init")
    briefing = BRIEFING.read_state(ctx)
    assert "**Pending triage:** 1 new entry" in briefing.note.text
    assert strip_injected_text(briefing.note.text) == ""
    home.run_program("sweep-errors", "--mark", *briefing.pending, "resolved")
    refresh_briefing(ctx)
    assert BRIEFING.read_state(ctx).note is None


def test_lists_publishable_lessons_missing_from_agents_md(ctx):
    add_general_lessons(ctx, "Run the linter before each commit.")
    publish_views(LessonStore(ctx).load_changes())
    add_general_lessons(
        ctx, {"text": "The owner likes tea.", "general": False}, *(f"Check valve {index}." for index in range(200))
    )
    refresh_briefing(ctx)
    text = BRIEFING.read_state(ctx).lessons
    assert "Check valve" in text
    assert "linter" not in text
    assert "tea" not in text
    assert len(text) < MAX_BRIEFING_LESSON_CHARS + 150
    assert strip_injected_text(text) == ""
