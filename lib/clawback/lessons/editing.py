"""The owner's changes to lessons: input validation, the view updates that follow, and approval of held lessons."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import MAXYEAR, UTC, datetime, timedelta
from typing import Any

import click

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.lessons.blocks import PROMOTION_FILES, import_blocks, sync_promoted_line
from clawback.lessons.formatting import quote_lesson
from clawback.lessons.journal import Change
from clawback.lessons.lesson import MAX_LESSON_CHARS, Lesson, get_statement_time
from clawback.lessons.publishing import (
    get_skillbook_directory,
    import_skillbook_file,
    is_block_published,
    update_views,
)
from clawback.lessons.store import LessonStore
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.store import OUTBOX, QUESTION_LIFETIME, close_questions, enqueue_question
from clawback.text.dates import parse_date
from clawback.text.redaction import has_secret

OWNER_AUTHOR = "owner"
RETIRED_NOTE = "The owner retired it."
HELD_QUESTION_EFFECT = "held-lesson"

HELD_REASON = "It came from a page, a message or another person, so I do not use it until you approve."
_MIN_QUESTION_INTERVAL = timedelta(days=1)


@dataclass
class LessonEdit:
    store: LessonStore
    change: Change
    revision: int  # of the journal entry that `change` becomes
    notes: list[str] = field(default_factory=list)  # printed to stderr in a shell


@contextmanager
def edit_lessons(ctx: Context) -> Iterator[LessonEdit]:
    """Store the block's operations as one journal entry, and update all views of the store."""
    store = LessonStore(ctx).load_changes()
    import_views(store)
    with store.begin_change(OWNER_AUTHOR) as change:
        yield LessonEdit(store, change, store.revision + 1)
        held_ids = [
            lesson_id
            for lesson_id in change.modified_lessons
            if lesson_id in store.lessons and store[lesson_id].status == "held"
        ]
        for lesson_id, lesson in change.modified_lessons.items():
            sync_promoted_line(ctx, store.lessons.get(lesson_id), lesson)
    if held_ids:
        close_questions(ctx, HELD_QUESTION_EFFECT, held_ids)
    update_views(store)


def import_views(store: LessonStore) -> None:
    """Import external edits from the skillbook and the Markdown blocks into `store`."""
    import_skillbook_file(store, get_skillbook_directory(store.ctx))
    import_blocks(store, edits_only=not is_block_published(store.ctx))


def require_live_lesson(ctx: Context, lesson: Lesson) -> None:
    if not lesson.is_live(ctx.now):
        raise ClawbackError(f"[{lesson.id}] is not in use. Run `clawback lessons approve {lesson.id}` first.")


def get_public_fields(lesson: Lesson) -> dict[str, Any]:
    """Return the fields that make `lesson` publishable. Raise ClawbackError if its scope is restricted."""
    if restriction := lesson.project or lesson.applies_to or lesson.stated_by:
        raise ClawbackError(
            f"[{lesson.id}] is limited to {restriction}, and a published lesson applies everywhere. "
            "Add a general wording with `clawback lessons add TEXT --public`."
        )
    return {"general": True, "scope": "global" if lesson.scope == "global" else "agent", "scope_target": ""}


def select_audience(
    edit: LessonEdit, lesson: Lesson, private: bool | None, *, is_reworded: bool = False
) -> dict[str, Any]:
    """Return the visibility fields for `private`. If it is None, only `is_reworded` makes `lesson` private."""
    if private is False:
        return get_public_fields(lesson)
    if not private and not is_reworded:
        return {}
    if not private and lesson.general:
        advice = f"To show its new wording to groups: clawback lessons publish {lesson.id}"
        edit.notes.append(f"[{lesson.id}] is now private. {advice}")
    report_remaining_skill(edit, lesson)
    return {"general": False, "promoted_to": "" if lesson.promoted_to in PROMOTION_FILES else lesson.promoted_to}


def report_remaining_skill(edit: LessonEdit, lesson: Lesson) -> None:
    if lesson.promoted_to and lesson.promoted_to not in PROMOTION_FILES:
        edit.notes.append(f"[{lesson.id}] was made into {lesson.promoted_to}, which stays until you remove it.")


def approve_lesson(change: Change, lesson: Lesson) -> None:
    expires_at = lesson.expires_at if lesson.expires_at and lesson.expires_at > change.now else None
    change.update_lesson(lesson.id, "approve", status="active", note="", verified=True, expires_at=expires_at)


def validate_wording(text: str, trigger: str) -> dict[str, Any]:
    """Return `text` and `trigger` with normalized whitespace. Raise ClawbackError for an invalid length or a secret."""
    text, trigger = " ".join(text.split()), " ".join(trigger.split())
    if not text or max(len(text), len(trigger)) > MAX_LESSON_CHARS:
        raise ClawbackError(
            f"TEXT has {len(text):,} characters and the trigger {len(trigger):,}; expected a non-empty TEXT and at "
            f"most {MAX_LESSON_CHARS} characters in each. Write a longer procedure as a skill."
        )
    if has_secret(f"{trigger}\n{text}"):
        raise ClawbackError("The text or trigger contains a secret. State where it is stored instead of its value.")
    return {"text": text, "trigger": trigger}


def parse_expiry(ctx: Context, value: str | None) -> datetime | None:
    """Parse `value` as an expiry timestamp. A date without a time expires at the end of that local day."""
    if value is None or value.strip().lower() == "never":
        return None
    expires_at = parse_date(value)
    # `parse_date` defaults a missing day or month, so `value` must contain at least two numbers.
    if expires_at is None or expires_at.year == MAXYEAR or not re.search(r"\d\D+\d|\d{8}", value):
        expected_format = "an unambiguous date, such as 2027-01-10 or '10 Jan 2027', or `never`"
        raise click.BadParameter(f"got {value!r}; expected {expected_format}.", param_hint="--expires")
    if ":" not in value:
        expires_at += timedelta(days=1)
    if not re.search(r"(?i):\d\d(?:\.\d+)? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$", value.strip()):
        expires_at = expires_at.replace(tzinfo=load_schedule(ctx).zone).astimezone(UTC)
    if expires_at <= ctx.now:
        raise click.BadParameter(f"{value!r} has passed; expected today or a later date.", param_hint="--expires")
    return expires_at


def list_held_lessons(store: LessonStore) -> list[Lesson]:
    return [lesson for lesson in store.lessons.values() if lesson.status == "held"]


def ask_about_held_lesson(store: LessonStore) -> None:
    """Enqueue an approval request for the newest held lesson, at most once per `_MIN_QUESTION_INTERVAL`."""
    ctx, held_lessons = store.ctx, list_held_lessons(store)
    if not held_lessons and not OUTBOX.get_path(ctx).exists():
        return
    questions = [
        message for message in OUTBOX.read_state(ctx).letters.values() if message.effect == HELD_QUESTION_EFFECT
    ]
    open_ids = {
        question.subject for question in questions if not question.answered_at and not question.has_expired(ctx.now)
    }
    held_ids = {lesson.id for lesson in held_lessons}
    if decided_ids := open_ids - held_ids:  # since confirmed by clean evidence
        close_questions(ctx, HELD_QUESTION_EFFECT, decided_ids)
    if open_ids & held_ids or any(ctx.now - question.queued_at < _MIN_QUESTION_INTERVAL for question in questions):
        return
    asked_ids = {question.subject for question in questions}
    unasked_lessons = [
        lesson
        for lesson in held_lessons
        if lesson.id not in asked_ids and ctx.now - lesson.created_at < QUESTION_LIFETIME
    ]
    if lesson := max(unasked_lessons, key=get_statement_time, default=None):
        # Not truncated, because the owner approves the full text.
        text = f"Shall I remember this? {quote_lesson(lesson, MAX_LESSON_CHARS)} {HELD_REASON}"
        enqueue_question(ctx, lesson.id, text, effect=HELD_QUESTION_EFFECT, subject=lesson.id)


def apply_held_answer(ctx: Context, lesson_id: str, is_accepted: bool) -> str:
    """Approve or retire the held lesson `lesson_id`. Return the reply for the owner."""
    with edit_lessons(ctx) as edit:
        lesson = edit.change.get_lesson(lesson_id)
        if lesson is None or lesson.status != "held":
            return "That lesson no longer waits for your approval, so nothing changed."
        if is_accepted:
            approve_lesson(edit.change, lesson)
        else:
            edit.change.retire_lesson(lesson_id, RETIRED_NOTE)
    return "I will use that lesson from now on." if is_accepted else "I dropped that lesson."


def erase_held_questions(ctx: Context, lesson_ids: Collection[str]) -> None:
    """Close the questions that quote erased lessons, and delete their text."""
    if lesson_ids:
        close_questions(ctx, HELD_QUESTION_EFFECT, lesson_ids, erases_text=True)
