"""Add lessons to a store directly, and read them back."""

from clawback.lessons.lesson import Draft, Evidence
from clawback.lessons.store import LessonStore
from tests.support.transcripts import START


def build_evidence(event="call-1", session="s1", at=START, **fields):
    return Evidence(event=event, session=session, conversation=session, at=at, **fields)


def add_lessons(ctx, *drafts):
    """Add `drafts`, each a text or a dict of `Draft` fields, as one change. Return the lesson ids."""
    with LessonStore(ctx).begin_change("test") as change:
        return [
            change.add_lesson(Draft(**(draft if isinstance(draft, dict) else {"text": draft}))).id for draft in drafts
        ]


def add_general_lessons(ctx, *drafts):
    """As `add_lessons`, with `general=True` as the default."""
    return add_lessons(
        ctx, *({"general": True} | (draft if isinstance(draft, dict) else {"text": draft}) for draft in drafts)
    )


def read_lessons(ctx):
    return LessonStore(ctx).load_changes().lessons
