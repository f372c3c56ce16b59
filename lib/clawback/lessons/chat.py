"""The chat commands on lessons: resolve the owner's lesson reference, and reply with short text and buttons."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from clawback.core.context import Context
from clawback.interface.actions import ActionResult, Button, Caller, ChoiceError, select_page
from clawback.lessons.blocks import PROMOTION_FILES
from clawback.lessons.editing import (
    HELD_REASON,
    RETIRED_NOTE,
    LessonEdit,
    approve_lesson,
    edit_lessons,
    list_held_lessons,
    select_audience,
    validate_wording,
)
from clawback.lessons.formatting import describe_lesson_sources, describe_limits, quote_lesson
from clawback.lessons.journal import JournalEntry
from clawback.lessons.lesson import (
    MAX_LESSON_CHARS,
    OWNER_STATED_KINDS,
    Lesson,
    get_searchable_text,
    get_statement_time,
)
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count, truncate_line
from clawback.text.markdown import format_excerpt
from clawback.text.similarity import extract_terms

_MAX_CHOICE_COUNT = 3
_stores_by_workspace: dict[Path, LessonStore] = {}

_LESSONS_BUTTON = Button("Lessons", "/clawback lessons")
_HELD_BUTTON = Button("Review", "/clawback held")


def get_cached_store(ctx: Context) -> LessonStore:
    """Return the cached read-only store of `ctx.workspace`, after loading new journal entries."""
    store = _stores_by_workspace.setdefault(ctx.workspace, LessonStore(ctx))
    store.ctx = ctx
    return store.load_changes()


class LessonSelector:
    """Resolves lesson references: the numeric suffix of an id, or the full id if that suffix is ambiguous."""

    def __init__(self, store: LessonStore) -> None:
        self.store = store
        self._number_counts = Counter(map(_get_id_number, store.lessons))

    def get_reference(self, lesson: Lesson) -> str:
        id_number = _get_id_number(lesson.id)
        return id_number if id_number and self._number_counts[id_number] == 1 else lesson.id

    def format_item(self, lesson: Lesson, max_characters: int = 110) -> str:
        """Return `lesson` as `#3 text`. A Markdown list is not used, because the host renumbers it."""
        return f"#{self.get_reference(lesson)} {format_excerpt(lesson.text, max_characters)}"

    def build_button(self, verb: str, lesson: Lesson) -> Button:
        reference = self.get_reference(lesson)
        return Button(f"{verb.capitalize()} #{reference}", f"/clawback {verb} {reference}")

    def select_lessons(self, text: str, candidates: Sequence[Lesson], verb: str) -> list[Lesson]:
        """Return the lessons numbered in `text`, in any status, or else the best match among `candidates`.

        Raise ChoiceError, with a button of `verb` for each choice, unless `text` is unambiguous.
        """
        tokens = [
            token.removeprefix("#")
            for token in re.split(r"[\s,]+", text.lower().strip(" .!?"))
            if token not in ("", "and")
        ]
        if tokens and all(token.isdecimal() or token in self.store.lessons for token in tokens):
            return [self._get_lesson(token, candidates, verb) for token in dict.fromkeys(tokens)]
        query = set(extract_terms(text))
        ranked_matches = rank_by_words(candidates, query)
        best_matches = [lesson for shared_count, lesson in ranked_matches if shared_count == ranked_matches[0][0]]
        if len(best_matches) == 1 and 2 * ranked_matches[0][0] > len(query):
            return best_matches
        heading = (
            "Which one do you mean?"
            if ranked_matches or not query
            else "No lesson has those words. Is it one of these?"
        )
        raise self._build_choice_error(
            heading, [lesson for _, lesson in ranked_matches] or sort_newest_first(candidates), verb
        )

    def select_lesson(self, text: str, candidates: Sequence[Lesson], verb: str) -> Lesson:
        lessons = self.select_lessons(text, candidates, verb)
        if len(lessons) > 1:
            raise self._build_choice_error("One at a time, please.", lessons, verb)
        return lessons[0]

    def _get_lesson(self, token: str, candidates: Sequence[Lesson], verb: str) -> Lesson:
        id_number = token.lstrip("0")
        matches = [
            lesson for key, lesson in self.store.lessons.items() if token == key or id_number == _get_id_number(key)
        ]
        if len(matches) == 1:
            return matches[0]
        heading = "Which one do you mean?" if matches else f"There is no lesson #{truncate_line(token, 20)}."
        raise self._build_choice_error(heading, matches or sort_newest_first(candidates), verb)

    def _build_choice_error(self, heading: str, choices: Sequence[Lesson], verb: str) -> ChoiceError:
        if not (choices := choices[:_MAX_CHOICE_COUNT]):
            return ChoiceError("There is no such lesson, so nothing changed.")
        buttons = [self.build_button("why" if verb == "edit" else verb, lesson) for lesson in choices]
        return ChoiceError("\n".join([heading, *map(self.format_item, choices)]), buttons)


def rank_by_words(lessons: Sequence[Lesson], query: set[str]) -> list[tuple[int, Lesson]]:
    """Return `(shared term count, lesson)` for the `lessons` that match `query`, by descending count."""
    scored_lessons = (
        (len(query.intersection(extract_terms(get_searchable_text(lesson)))), lesson)
        for lesson in (sort_newest_first(lessons) if query else ())
    )
    return sorted((pair for pair in scored_lessons if pair[0]), key=lambda pair: -pair[0])


def sort_newest_first(lessons: Sequence[Lesson]) -> list[Lesson]:
    return sorted(
        lessons, key=lambda lesson: (get_statement_time(lesson), _get_id_number(lesson.id).zfill(12)), reverse=True
    )


def _get_id_number(lesson_id: str) -> str:
    suffix = lesson_id.rpartition("-")[2]
    return suffix.lstrip("0") if suffix.isdecimal() else ""


def render_lesson_page(ctx: Context, query: str, caller: Caller) -> ActionResult:
    selector = LessonSelector(store := get_cached_store(ctx))
    if query:
        lessons = [lesson for _, lesson in rank_by_words(store.list_live_lessons(), set(extract_terms(query)))]
    else:
        lessons = sorted(
            sort_newest_first(store.list_live_lessons()), key=lambda lesson: lesson.kind not in OWNER_STATED_KINDS
        )
    held_count = store.count_held_lessons()
    held_lines = [f"Waiting for your approval: {format_count(held_count, 'lesson')}."] * bool(held_count)
    held_buttons = [_HELD_BUTTON] * bool(held_count)
    if not lessons:
        heading = "No lesson has those words." if query else "I have learned nothing yet. Tell me how you like things."
        return ActionResult("\n".join([heading, *held_lines]), buttons=[_LESSONS_BUTTON] * bool(query) + held_buttons)
    page = select_page(lessons, caller, "lesson")
    max_characters = 300 if caller.interface == "tool" else 110
    lines = [page.heading, *(selector.format_item(lesson, max_characters) for lesson in page.items), *held_lines]
    buttons = [selector.build_button("why", lesson) for lesson in page.items]
    return ActionResult("\n".join(lines), buttons=[*buttons, *page.buttons, *held_buttons])


def explain_selected_lesson(ctx: Context, text: str, caller: Caller) -> ActionResult:
    selector = LessonSelector(store := get_cached_store(ctx))
    lesson = selector.select_lesson(text, store.list_live_lessons(), "why")
    if lesson.status == "held":
        if caller.interface == "tool":
            raise ChoiceError("That lesson waits for the owner's approval. Only they can see it, with /clawback held.")
        return _render_held_lesson(selector, lesson)
    lines = [
        selector.format_item(lesson, MAX_LESSON_CHARS),
        *describe_lesson_sources(ctx, lesson),
        describe_limits(ctx, lesson),
    ]
    if not lesson.is_live(ctx.now):
        lines.append("I no longer use it.")
    elif caller.interface == "chat":
        lines.append(f"To reword it: /clawback edit {selector.get_reference(lesson)} NEW TEXT")
    buttons = [selector.build_button("forget", lesson)] * lesson.is_live(ctx.now)
    return ActionResult("\n".join(filter(None, lines)), buttons=buttons)


def reword_selected_lesson(ctx: Context, reference: str, text: str) -> ActionResult:
    with edit_lessons(ctx) as edit:
        selector = LessonSelector(edit.store)
        if not (reference.removeprefix("#").isdecimal() or reference.lower() in edit.store.lessons):
            raise ChoiceError("Give the lesson's number first: /clawback edit NUMBER NEW TEXT", [_LESSONS_BUTTON])
        lesson = selector.select_lesson(reference, edit.store.list_live_lessons(), "edit")
        _require_status(ctx, lesson, "active")
        fields = validate_wording(text, lesson.trigger)
        if fields["text"] == lesson.text:
            return ActionResult("It says that already.")
        fields |= select_audience(edit, lesson, None, is_reworded=True)
        edit.change.update_lesson(lesson.id, "edit", **fields, verified=True)
    privacy_notice = " Groups no longer see it." * lesson.general
    return _build_change_result(edit, f"It now says {quote_lesson(edit.store[lesson.id])}{privacy_notice}")


def forget_selected_lessons(ctx: Context, text: str) -> ActionResult:
    if text.lower().strip(" .!?") in ("all", "everything"):
        raise ChoiceError(
            "Nothing has changed. Here I forget lessons by number, as in /clawback forget 1 2 3. "
            "To delete all that I have stored, run `clawback uninstall --purge` in a terminal.",
            [_LESSONS_BUTTON],
        )
    with edit_lessons(ctx) as edit:
        lessons = LessonSelector(edit.store).select_lessons(text, edit.store.list_live_lessons(), "forget")
        # Idempotent, so that a retry updates the stale views of an interrupted run.
        lessons = [lesson for lesson in lessons if lesson.status != "archived"]
        for lesson in lessons:
            if lesson.status == "held":
                _require_status(ctx, lesson, "active")
            edit.change.retire_lesson(lesson.id, RETIRED_NOTE)
    if not lessons:
        return ActionResult("That is already forgotten, so nothing changed.", buttons=[_LESSONS_BUTTON])
    skills = [
        lesson.promoted_to for lesson in lessons if lesson.promoted_to and lesson.promoted_to not in PROMOTION_FILES
    ]
    skill_notice = f" The skill made from it stays: {', '.join(skills)}." * bool(skills)
    return _build_change_result(edit, f"Forgotten: {_quote_lessons(lessons)}{skill_notice}")


def render_next_held_lesson(ctx: Context) -> ActionResult:
    store = get_cached_store(ctx)
    if not (held_lessons := sort_newest_first(list_held_lessons(store))):
        return ActionResult("No lesson waits for your approval.")
    return _render_held_lesson(LessonSelector(store), held_lessons[0], other_count=len(held_lessons) - 1)


def decide_held_lessons(ctx: Context, text: str, *, is_approved: bool) -> ActionResult:
    """Approve or reject the lessons numbered in `text`. Search terms in `text` raise ChoiceError."""
    if not re.fullmatch(r"(?i)(?:[\s,#]|and|[\w-]*\d)++", text):
        held_lesson_result = render_next_held_lesson(ctx)
        raise ChoiceError(held_lesson_result.text, held_lesson_result.buttons)
    with edit_lessons(ctx) as edit:
        verb = "approve" if is_approved else "reject"
        lessons = LessonSelector(edit.store).select_lessons(text, (), verb)
        for lesson in lessons:
            _require_status(ctx, lesson, "held")
            if is_approved:
                approve_lesson(edit.change, lesson)
            else:
                edit.change.retire_lesson(lesson.id, RETIRED_NOTE)
    heading = "I will use this from now on" if is_approved else "Dropped"
    next_buttons = [_HELD_BUTTON._replace(label="Next")] * bool(edit.store.count_held_lessons())
    return _build_change_result(edit, f"{heading}: {_quote_lessons(lessons)}", next_buttons)


def undo_revision(ctx: Context, revision: int, caller: Caller) -> ActionResult:
    with edit_lessons(ctx) as edit:
        history = list(edit.store.read_history())
        entry = next((candidate for candidate in history if candidate.revision == revision), None)
        if (
            not entry
            or any(later_entry.reverses == revision for later_entry in history)
            or edit.change.find_conflicts(entry)
        ):
            raise ChoiceError("That was undone or has changed since, so nothing changed.", [_LESSONS_BUTTON])
        edit.change.reverse_entry(entry)
        if caller.interface == "tool" and any(
            _is_owner_only_change(edit, lesson_id) for lesson_id in edit.change.modified_lessons
        ):
            raise ChoiceError(f"Only the owner can undo that, by typing /clawback undo change {revision}")
    lines = [_describe_restored_lesson(ctx, lesson) for lesson in list(edit.change.modified_lessons.values())[:3]]
    return ActionResult(" ".join(["Undone.", *dict.fromkeys(lines)]))


def describe_journal_entry(entry: JournalEntry, lessons: dict[str, Lesson]) -> str:
    """Return a noun phrase for the journal `entry`."""
    lesson = lessons.get(entry.operations[0].id)
    is_quotable = lesson is not None and lesson.status != "held"
    return f"the change to {quote_lesson(lesson, 80)}" if lesson and is_quotable else "the change to a lesson"


def _is_owner_only_change(edit: LessonEdit, lesson_id: str) -> bool:
    """Return whether the pending change publishes the lesson, or involves a held one."""
    old_lesson, new_lesson, now = edit.store.lessons.get(lesson_id), edit.change.get_lesson(lesson_id), edit.change.now
    if any(lesson and lesson.status == "held" for lesson in (old_lesson, new_lesson)):
        return True
    return new_lesson is not None and new_lesson.is_publishable(now) and not (old_lesson and old_lesson.general)


def _describe_restored_lesson(ctx: Context, lesson: Lesson | None) -> str:
    if lesson is None:
        return "That lesson is gone."
    if lesson.status == "held":
        return f"{quote_lesson(lesson)} waits for your approval again."
    return f"I {'go by' if lesson.is_live(ctx.now) else 'no longer use'} {quote_lesson(lesson)}"


def _render_held_lesson(selector: LessonSelector, lesson: Lesson, other_count: int = 0) -> ActionResult:
    lines = [
        selector.format_item(lesson, MAX_LESSON_CHARS),
        *describe_lesson_sources(selector.store.ctx, lesson)[:1],
        HELD_REASON,
    ]
    lines += [f"{other_count:,} more after this one."] * bool(other_count)
    return ActionResult(
        "\n".join(lines), buttons=[selector.build_button(verb, lesson) for verb in ("approve", "reject")]
    )


def _require_status(ctx: Context, lesson: Lesson, expected_status: str) -> None:
    if (status := lesson.get_effective_status(ctx.now)) != expected_status:
        phrase_by_status = {
            "active": "is already in use",
            "held": "waits for your approval",
            "archived": "is already forgotten",
        }
        button = _HELD_BUTTON if "held" in (status, expected_status) else _LESSONS_BUTTON
        raise ChoiceError(f"That lesson {phrase_by_status[status]}, so nothing changed.", [button])


def _quote_lessons(lessons: Sequence[Lesson]) -> str:
    return quote_lesson(lessons[0]) if len(lessons) == 1 else f"{len(lessons):,} lessons."


def _build_change_result(edit: LessonEdit, text: str, buttons: Sequence[Button] = ()) -> ActionResult:
    return ActionResult(text, buttons=[Button("Undo", f"/clawback undo change {edit.revision}"), *buttons])
