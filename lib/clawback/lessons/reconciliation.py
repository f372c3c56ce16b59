"""Reconcile lessons with the agent's notes: link equivalent pairs, and apply the owner's note edits.

The model judges which notes state or contradict which lessons. It is sent only changed items and their candidates.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.records import Record
from clawback.lessons.curation import CurationOutcome, extract_specific_words
from clawback.lessons.lesson import MAX_LESSON_CHARS, Lesson, get_statement_time
from clawback.lessons.notes import (
    NOTE_LINKS,
    Note,
    NoteFile,
    NoteLink,
    NoteLinks,
    Relation,
    attribute_removals,
    get_host_dreams_fingerprint,
    get_lesson_digest,
    list_written_files,
    read_note_files,
    read_note_writes,
)
from clawback.lessons.store import LessonStore
from clawback.model.client import call_model
from clawback.model.errors import ModelError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.text.markdown import join_lines
from clawback.text.redaction import has_secret_or_marker, redact_line, redact_text
from clawback.text.strings import normalize_text
from clawback.turns import Call, Turn

_MAX_BATCH_CHARS = 12_000
_MAX_BATCH_CHANGE_COUNT = 60  # bounds the length of the answer
_MAX_ITEM_CHARS = 700
_MAX_RELATED_COUNT = 4
_MAX_UNLINKED_CHARS = 2000  # a counterpart in another wording or language shares no word
_MAX_WORD_FREQUENCY = 200

MAX_CALLS_PER_RUN = 4
_NOTE_DELETED_REASON = "The owner deleted or changed the note that stated it."


@dataclass
class NotesResult:
    outcomes: list[CurationOutcome] = field(default_factory=list)
    error: ModelError | None = None
    is_complete: bool = True  # False if a later run has comparisons left to make


def reconcile_notes(
    store: LessonStore, turns: Iterable[Turn] = (), *, use_model: bool = True, model: str | None = None
) -> NotesResult:
    """Update the links between notes and lessons. `turns` are those that the host's transcripts do not contain."""
    ctx, result = store.load_changes().ctx, NotesResult()
    if ctx.dry_run:
        return result
    with hold_lock(ctx, "notes"):
        files = read_note_files(ctx)
        notes = {key: note for file in files.values() for key, note in file.notes.items()}
        if not notes and not NOTE_LINKS.get_path(ctx).exists():
            return result
        with NOTE_LINKS.edit_state(ctx) as state:
            _attribute_note_changes(ctx, state, files, [call for turn in turns for call in turn.calls])
            _link_identical_texts(store, state, notes)
        call_count = 0
        for batch in _plan_comparisons(store, state, notes) if use_model else ():
            try:
                if batch.notes and (call_count := call_count + 1) > MAX_CALLS_PER_RUN:
                    result.is_complete = False
                    break
                pairs = compare_batch(ctx, batch, model) if batch.notes else []
            except ModelError as error:
                result.error, result.is_complete = error, False
                break
            with NOTE_LINKS.edit_state(ctx) as state:
                result.outcomes += _apply_comparison_results(store, state, batch, pairs)
        with NOTE_LINKS.edit_state(ctx) as state:
            result.outcomes += _retire_deleted_lessons(store, state)
    return result


def _attribute_note_changes(ctx: Context, state: NoteLinks, files: Mapping[str, NoteFile], calls: list[Call]) -> None:
    """Attribute each note that appeared or disappeared since `state.checked_at` to the agent or to the owner."""
    notes = {key: note for file in files.values() for key, note in file.notes.items()}
    if state.checked_at and notes.keys() == state.known_notes.keys():
        # Earlier calls changed nothing, so they cannot explain a later edit.
        state.checked_at, state.host_dreams_fingerprint = ctx.now, get_host_dreams_fingerprint(ctx)
        return
    calls = [*filter(list_written_files, calls), *read_note_writes(ctx, state.checked_at or ctx.now)]
    calls = state.select_unprocessed(calls)
    written_files = {name for call in calls for name in list_written_files(call)}
    if state.host_dreams_fingerprint != get_host_dreams_fingerprint(ctx):
        written_files.add("MEMORY.md")
    attribute_removals(ctx, state, files, calls)
    edited_files = {link.file_name for link in state.links if link.is_owner_edit}
    for key, note in notes.items():
        if key in state.known_notes:
            continue
        state.known_notes[key] = _get_modification_time(ctx, note.file_name)
        is_by_agent = note.file_name in written_files and (
            note.file_name not in edited_files or _is_in_calls(note, calls)
        )
        if state.checked_at and not is_by_agent:
            state.owner_notes.add(key)
    state.known_notes = {key: state.known_notes[key] for key in notes}
    state.compared_notes &= notes.keys()
    state.owner_notes &= notes.keys()
    state.checked_at, state.host_dreams_fingerprint = ctx.now, get_host_dreams_fingerprint(ctx)
    state.mark_processed(calls)


def _get_modification_time(ctx: Context, file_name: str) -> datetime:
    return min(ctx.now, datetime.fromtimestamp((ctx.workspace / file_name).stat().st_mtime, UTC))


def _is_in_calls(note: Note, calls: Iterable[Call]) -> bool:
    """Return whether `calls` contain the text of `note`. Only alphanumerics count, since arguments are escaped."""
    expected_text = "".join(filter(str.isalnum, note.source.splitlines()[-1]))
    return any(expected_text in "".join(filter(str.isalnum, repr(call.args))) for call in calls)


def _link_identical_texts(store: LessonStore, state: NoteLinks, notes: Mapping[str, Note]) -> None:
    notes_by_text = {normalize_text(note.text).rstrip("."): note for note in notes.values()}
    state.links = [link for link in state.links if link.lesson_id in store.lessons]
    state.compared_lessons = {key: digest for key, digest in state.compared_lessons.items() if key in store.lessons}
    for lesson in store.list_live_lessons():
        is_scoped = lesson.applies_to or lesson.stated_by or lesson.project
        if not is_scoped and (note := notes_by_text.get(normalize_text(lesson.text).rstrip("."))):
            _set_link(state, note, lesson, "states")


def _plan_comparisons(store: LessonStore, state: NoteLinks, notes: Mapping[str, Note]) -> Iterable[ComparisonBatch]:
    lessons = {lesson.id: lesson for lesson in store.list_live_lessons()}
    changed_items: list[Note | Lesson] = [note for key, note in notes.items() if key not in state.compared_notes]
    changed_items += [
        lesson for lesson in lessons.values() if state.compared_lessons.get(lesson.id) != get_lesson_digest(lesson)
    ]
    predecessor_ids = defaultdict(list)
    for lesson in store.lessons.values():
        predecessor_ids[lesson.superseded_by].append(lesson.id)
    return plan_batches(notes, lessons, changed_items, state.links, predecessor_ids) if changed_items else ()


def _apply_comparison_results(
    store: LessonStore, state: NoteLinks, batch: ComparisonBatch, pairs: Sequence[tuple[Note, Lesson, str]]
) -> list[CurationOutcome]:
    outcomes = []
    changed_keys, changed_ids = batch.changed_note_keys, batch.changed_lesson_ids
    digests = {lesson_id: get_lesson_digest(store.lessons[lesson_id]) for lesson_id in changed_ids}
    state.links = [
        link for link in state.links if digests.get(link.lesson_id, link.lesson_digest) == link.lesson_digest
    ]
    state.compared_lessons |= digests
    edited_ids = {link.lesson_id for link in state.links if link.is_owner_edit}
    for note, lesson, relation in pairs:
        if store.load_changes().lessons.get(lesson.id) != lesson:
            continue  # an earlier pair, or another program, has changed it
        is_lesson_newer = get_statement_time(lesson) > state.known_notes[note.key]
        if relation == "states":
            _set_link(state, note, lesson, "states")
        elif note.key in state.owner_notes and (lesson.id in edited_ids or not is_lesson_newer):
            outcomes.append(_apply_owner_note(store, state, note, lesson))
        elif is_lesson_newer:
            _set_link(state, note, lesson, "outdated")
        # The agent's newer note changes no lesson: that requires an owner message in the transcript.
    state.compared_notes |= changed_keys
    state.owner_notes -= changed_keys
    return outcomes


def _apply_owner_note(store: LessonStore, state: NoteLinks, note: Note, lesson: Lesson) -> CurationOutcome:
    """Set the text of `lesson` to `note.text`, unpublish it, and downgrade a rule to a preference."""
    state.links = [link for link in state.links if link.lesson_id != lesson.id]
    with store.begin_change("notes", f"The owner edited {note.file_name}.") as change:
        if len(note.text) > MAX_LESSON_CHARS or has_secret_or_marker(note.text):
            change.retire_lesson(lesson.id, _NOTE_DELETED_REASON)
            return CurationOutcome("retire", change[lesson.id])
        kind = "preference" if lesson.kind in ("rule", "edict") else lesson.kind
        change.update_lesson(lesson.id, "update", text=note.text, kind=kind, general=False)
    lesson = store[lesson.id]
    _set_link(state, note, lesson, "states")
    state.compared_lessons[lesson.id] = get_lesson_digest(lesson)
    return CurationOutcome("update", lesson)


def _retire_deleted_lessons(store: LessonStore, state: NoteLinks) -> list[CurationOutcome]:
    """Retire the lessons whose note the owner deleted, and return the outcomes.

    Deferred while `state.owner_notes` may contain a replacement text. The brief excludes the lessons until then.
    """
    edited_links = [link for link in state.links if link.is_owner_edit]
    if not edited_links or state.owner_notes:
        return []
    state.links = [link for link in state.links if not link.is_owner_edit]
    stated_ids = {link.lesson_id for link in state.links if link.relation == "states"}
    outcomes = []
    with store.begin_change("notes") as change:
        for link in edited_links:
            lesson = change.get_lesson(link.lesson_id)
            if lesson is None or lesson.status != "active" or link.lesson_digest != get_lesson_digest(lesson):
                continue
            if lesson.id not in stated_ids and change.retire_lesson(lesson.id, _NOTE_DELETED_REASON):
                outcomes.append(CurationOutcome("retire", change[lesson.id]))
    return outcomes


def _set_link(state: NoteLinks, note: Note, lesson: Lesson, relation: Relation) -> None:
    link = NoteLink(
        lesson_id=lesson.id,
        lesson_digest=get_lesson_digest(lesson),
        relation=relation,
        file_name=note.file_name,
        note_key=note.key,
        note_source=redact_text(note.source),
    )
    if link not in state.links:
        state.links = [
            *(
                existing_link
                for existing_link in state.links
                if (existing_link.lesson_id, existing_link.note_key) != (lesson.id, note.key)
            ),
            link,
        ]


class ComparedPair(Record):
    note: int
    lesson: str
    relation: Literal["states", "contradicts"] = "states"


class ComparisonAnswer(Record):
    pairs: list[ComparedPair] = []


@dataclass
class ComparisonBatch:
    notes: dict[str, Note] = field(default_factory=dict)  # by key
    lessons: dict[str, Lesson] = field(default_factory=dict)  # by id
    changed_note_keys: set[str] = field(default_factory=set)
    changed_lesson_ids: set[str] = field(default_factory=set)

    @property
    def is_full(self) -> bool:
        items: list[Note | Lesson] = [*self.notes.values(), *self.lessons.values()]
        change_count = len(self.changed_note_keys) + len(self.changed_lesson_ids)
        return change_count >= _MAX_BATCH_CHANGE_COUNT or sum(map(_count_chars, items)) >= _MAX_BATCH_CHARS


class _WordIndex[Item: (Note, Lesson)]:
    def __init__(self, items: Iterable[Item]) -> None:
        self._items: list[Item] = list(items)
        self._indexes_by_word: defaultdict[str, list[int]] = defaultdict(list)
        for index, item in enumerate(self._items):
            for word in extract_specific_words(item.text):
                self._indexes_by_word[word].append(index)

    def find_related(self, text: str, min_shared_count: int = 1) -> list[Item]:
        shared_counts: Counter[int] = Counter()
        weights: defaultdict[int, float] = defaultdict(float)
        for word in sorted(extract_specific_words(text)):
            indexes = self._indexes_by_word.get(word, [])
            for index in indexes if len(indexes) <= _MAX_WORD_FREQUENCY else ():
                shared_counts[index] += 1
                weights[index] += 1 / len(indexes)
        related_indexes = [index for index, shared_count in shared_counts.items() if shared_count >= min_shared_count]
        return [
            self._items[index]
            for index in sorted(related_indexes, key=lambda index: -weights[index])[:_MAX_RELATED_COUNT]
        ]


def plan_batches(
    notes: Mapping[str, Note],
    lessons: Mapping[str, Lesson],
    changed_items: Iterable[Note | Lesson],
    links: list[NoteLink],
    predecessor_ids: Mapping[str, list[str]],
) -> Iterator[ComparisonBatch]:
    """Batch `changed_items` with their candidate matches. `predecessor_ids` maps ids to superseded ids."""
    note_index, lesson_index = _WordIndex(notes.values()), _WordIndex(lessons.values())
    linked_keys, linked_ids = {link.note_key for link in links}, {link.lesson_id for link in links}
    unlinked_notes = _select_items_within_char_limit(
        note for note in reversed(list(notes.values())) if note.key not in linked_keys
    )
    newest_lessons = sorted(lessons.values(), key=get_statement_time, reverse=True)
    unlinked_lessons = _select_items_within_char_limit(
        lesson for lesson in newest_lessons if lesson.id not in linked_ids and lesson.source != "fix"
    )
    edited_lessons = [lessons[link.lesson_id] for link in links if link.is_owner_edit and link.lesson_id in lessons]
    batch = ComparisonBatch()
    for item in changed_items:
        if isinstance(item, Note):
            batch.changed_note_keys.add(item.key)
            related_lessons = [lesson for lesson in lesson_index.find_related(item.text) if lesson.source != "fix"]
            new_notes = [item]
            new_lessons = [
                *related_lessons,
                *lesson_index.find_related(item.text, 2),
                *unlinked_lessons,
                *edited_lessons,
            ]
        else:
            batch.changed_lesson_ids.add(item.id)
            earlier_ids = {item.id, *predecessor_ids.get(item.id, ())}
            new_notes = [
                notes[link.note_key] for link in links if link.lesson_id in earlier_ids and link.note_key in notes
            ]
            if item.source == "fix":
                new_notes += note_index.find_related(item.text, 2)
            else:
                new_notes += [*note_index.find_related(item.text), *unlinked_notes]
            new_lessons = [item]
        if new_notes and new_lessons:
            batch.notes |= {note.key: note for note in new_notes}
            batch.lessons |= {lesson.id: lesson for lesson in new_lessons}
        if batch.is_full:
            yield batch
            batch = ComparisonBatch()
    if batch.changed_note_keys or batch.changed_lesson_ids:
        yield batch


def compare_batch(ctx: Context, batch: ComparisonBatch, model: str | None) -> list[tuple[Note, Lesson, str]]:
    """Return `(note, lesson, relation)` for each pair that `model` reports. Items not in `batch` are ignored."""
    notes = dict(enumerate(batch.notes.values(), 1))
    note_lines = (
        f"{note_number}. {_format_labeled_text(note.text, note.heading)}" for note_number, note in notes.items()
    )
    lesson_lines = (
        f"{lesson.id}: {_format_labeled_text(lesson.text, lesson.applies_to or lesson.stated_by)}"
        for lesson in batch.lessons.values()
    )
    prompt = render_prompt(
        __file__,
        "notes.txt",
        notes=quote_untrusted_text("\n".join(note_lines)),
        lessons=quote_untrusted_text("\n".join(lesson_lines)),
    )
    answer = call_model(ctx, prompt, ComparisonAnswer, purpose="notes", model=model)
    return [
        (notes[pair.note], batch.lessons[pair.lesson], pair.relation)
        for pair in answer.pairs
        if pair.note in notes and pair.lesson in batch.lessons
    ]


def _format_labeled_text(text: str, label: str) -> str:
    return redact_line(join_lines(f"[{label}] {text}" if label else text), _MAX_ITEM_CHARS)


def _count_chars(item: Note | Lesson) -> int:
    return min(len(item.text), _MAX_ITEM_CHARS) + 20


def _select_items_within_char_limit[Item: (Note, Lesson)](items: Iterable[Item]) -> list[Item]:
    selected_items, used_chars = [], 0
    for item in items:
        if (used_chars := used_chars + _count_chars(item)) > _MAX_UNLINKED_CHARS:
            break
        selected_items.append(item)
    return selected_items
