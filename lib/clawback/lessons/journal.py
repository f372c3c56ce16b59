"""The lesson journal: operations, atomic changes, and undo.

A change is committed by appending one entry, so a crash leaves it complete or absent. Each operation stores its
inverse, from which undo, rollback and history are derived.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.logs import LogFile
from clawback.core.records import Document, Record, Time, check_format_version, get_format_version
from clawback.core.stdio import print_warning
from clawback.lessons.lesson import Draft, Evidence, Lesson, sort_evidence
from clawback.text.formatting import format_suggestion

MAX_EVIDENCE_COUNT = 200
# Updating only these fields does not increment `Lesson.revision`.
_COUNTER_FIELDS = {"measured", "boost", "signatures", "goals"}
_VERSION_FIELDS = {"revision", "updated_at"}

NON_UNDOABLE_OPS = ("score", "evidence", "upgrade")


class JournalOperation(Record):
    op: str = Field(description="A display name, such as add, evidence, edit, retire or score.")
    id: str
    before: dict[str, Any] | None = Field(None, description="The changed fields as they were; null for a new lesson.")
    after: dict[str, Any] | None = Field(None, description="The same fields now; null for a removed lesson.")
    evidence_added: tuple[Evidence, ...] = ()
    evidence_removed: tuple[Evidence, ...] = ()

    def build_inverse(self, op: str) -> JournalOperation:
        return JournalOperation(
            op=op,
            id=self.id,
            before=self.after,
            after=self.before,
            evidence_added=self.evidence_removed,
            evidence_removed=self.evidence_added,
        )

    def apply_to_lesson(self, lesson: Lesson | None) -> Lesson | None:
        if self.after is None or (lesson is None and self.before is not None):
            return None
        fields = dict(lesson or ()) | self.after
        if self.evidence_added or self.evidence_removed:
            retained_evidence = [item for item in fields.get("evidence", ()) if item not in self.evidence_removed]
            fields["evidence"] = sort_evidence(
                [*retained_evidence, *(item for item in self.evidence_added if item not in retained_evidence)]
            )
        return Lesson.model_validate(fields)


class JournalEntry(Document):
    """One atomic change to the lesson store."""

    format: int = 2  # format 1 published every strategy that was not marked `private`
    revision: int
    at: Time
    by: str
    reason: str = ""
    reverses: int | None = Field(None, description="The revision that this one undoes.")
    last_number: int = Field(description="The highest number given to an id so far.")
    operations: list[JournalOperation]


JOURNAL = LogFile(".clawback/lessons-journal.jsonl", JournalEntry, max_archives=None)


class _RevisionHeader(msgspec.Struct):
    revision: int


def read_entries_after(ctx: Context, revision: int, tail: bytes) -> list[JournalEntry]:
    """Return the entries with a revision above `revision`, oldest first.

    `tail` is the end of the current journal file. Archives are read only if it lacks entry `revision + 1`.
    """
    entries_by_revision: dict[int, JournalEntry] = {}
    for path, line in _iter_lines_newest_first(ctx, tail):
        try:
            check_format_version(path, line, get_format_version(JournalEntry))
            # The last entry is nearly always in the checkpoint already, and can hold thousands of lessons.
            if msgspec.json.decode(line, type=_RevisionHeader).revision <= revision:
                break
            entry = JournalEntry.model_validate_json(line)
        except ValueError:
            print_warning(f"Skipped an invalid journal entry in {path}.")
            continue
        entries_by_revision.setdefault(entry.revision, entry)
        if entry.revision == revision + 1:
            break
    return [entries_by_revision[entry_revision] for entry_revision in sorted(entries_by_revision)]


def _iter_lines_newest_first(ctx: Context, tail: bytes) -> Iterator[tuple[Path, bytes]]:
    yield from _iter_lines_reversed(tail, JOURNAL.get_path(ctx))
    for archive in reversed(JOURNAL.list_archives(ctx)):
        yield from _iter_lines_reversed(archive.read_bytes(), archive)


def _iter_lines_reversed(data: bytes, path: Path) -> Iterator[tuple[Path, bytes]]:
    return ((path, line) for line in reversed(data.split(b"\n")) if line.strip())


class UndoConflictError(ClawbackError):
    """A lesson was modified after the entry that is to be reversed."""


class Change:
    """A transaction, created by `LessonStore.begin_change`. Each operation sees the result of the previous ones."""

    def __init__(self, lessons: Mapping[str, Lesson], last_number: int, now: datetime) -> None:
        self.now, self.last_number = now, last_number
        self.operations: list[JournalOperation] = []
        self.reverses: int | None = None
        self.modified_lessons: dict[str, Lesson | None] = {}
        self._lessons: Mapping[str, Lesson | None] = ChainMap(self.modified_lessons, lessons)  # type: ignore[arg-type]

    def get_lesson(self, lesson_id: str) -> Lesson | None:
        return self._lessons.get(lesson_id)

    def __getitem__(self, lesson_id: str) -> Lesson:
        if (lesson := self.get_lesson(lesson_id)) is None:
            raise build_unknown_lesson_error(lesson_id, self._lessons)
        return lesson

    def add_lesson(
        self, draft: Draft, *, op: str = "add", preferred_id: str = "", created_at: datetime | None = None
    ) -> Lesson:
        """Add `draft` without validation. Drafts from a transcript or a model go through `Curator.learn_draft`."""
        section = draft.section or draft.kind
        if preferred_id and self.get_lesson(preferred_id) is None:
            lesson_id, id_number = preferred_id, preferred_id.rpartition("-")[2]
            self.last_number = max(self.last_number, int(id_number) if id_number.isdecimal() else 0)
        else:
            self.last_number += 1
            lesson_id = f"{next(iter(re.findall(r'[a-z0-9_]+', section.lower())), 'lesson')}-{self.last_number:05d}"
        timestamps = {"created_at": created_at or self.now, "updated_at": self.now}
        lesson = Lesson.model_validate(dict(draft) | {"id": lesson_id, "section": section} | timestamps)
        new_fields = lesson.model_dump(mode="json", exclude={"evidence"}, exclude_defaults=True)
        evidence = sort_evidence(list(dict.fromkeys(draft.evidence)))[-MAX_EVIDENCE_COUNT:]
        self._apply_operation(JournalOperation(op=op, id=lesson_id, after=new_fields, evidence_added=evidence))
        return self[lesson_id]

    def update_lesson(self, lesson_id: str, op: str, *, evidence: Iterable[Evidence] = (), **fields: Any) -> bool:
        """Set `fields` and merge `evidence` into the lesson. Return whether it changed."""
        old_lesson = self[lesson_id]
        new_lesson = Lesson.model_validate(dict(old_lesson) | fields)
        changed_fields = {name for name in fields if getattr(old_lesson, name) != getattr(new_lesson, name)}
        if changed_fields - _COUNTER_FIELDS:
            new_lesson = new_lesson.model_copy(update={"revision": old_lesson.revision + 1, "updated_at": self.now})
            changed_fields |= _VERSION_FIELDS
        merged_evidence = _merge_evidence(old_lesson.evidence, evidence)
        added_evidence = _subtract_evidence(merged_evidence, old_lesson.evidence)
        if not changed_fields and not added_evidence:
            return False
        old_fields, new_fields = (
            lesson.model_dump(mode="json", include=changed_fields) for lesson in (old_lesson, new_lesson)
        )
        removed_evidence = _subtract_evidence(old_lesson.evidence, merged_evidence) if added_evidence else ()
        self._apply_operation(
            JournalOperation(
                op=op,
                id=lesson_id,
                before=old_fields,
                after=new_fields,
                evidence_added=added_evidence,
                evidence_removed=removed_evidence,
            )
        )
        return True

    def retire_lesson(self, lesson_id: str, reason: str, **fields: Any) -> bool:
        """Archive `lesson_id` with `reason`. Its evidence and history are retained, which prevents relearning."""
        return self.update_lesson(lesson_id, "retire", status="archived", note=reason, **fields)

    def reverse_entry(self, entry: JournalEntry, op: str = "undo") -> None:
        """Apply the inverse of each operation of `entry`, last first. Later scores and evidence are kept.

        Raise `UndoConflictError` if `find_conflicts(entry)` is not empty.
        """
        if conflicting_ids := self.find_conflicts(entry):
            raise UndoConflictError(
                f"{', '.join(conflicting_ids)} changed after revision {entry.revision}. Undo the later change first."
            )
        self.reverses = entry.revision
        for operation in reversed(entry.operations):
            lesson = self.get_lesson(operation.id)
            inverse = operation.build_inverse(op)
            if inverse.after is None and lesson is not None:
                # Record the current fields, so that this removal can itself be reversed.
                inverse.before = lesson.model_dump(mode="json", exclude={"evidence"}, exclude_defaults=True)
                inverse.evidence_removed = lesson.evidence
            self._apply_operation(inverse)

    def find_conflicts(self, entry: JournalEntry) -> list[str]:
        """Return the ids of the lessons whose content or status changed after `entry`."""
        expected_revisions: dict[str, int | None] = {}
        for operation in entry.operations:
            if operation.after is None:
                expected_revisions[operation.id] = None
            elif operation.before is None or "revision" in operation.after:
                expected_revisions[operation.id] = operation.after.get("revision", 1)
        current_revisions = {
            lesson_id: getattr(self.get_lesson(lesson_id), "revision", None) for lesson_id in expected_revisions
        }
        return [
            lesson_id for lesson_id, revision in expected_revisions.items() if current_revisions[lesson_id] != revision
        ]

    def _apply_operation(self, operation: JournalOperation) -> None:
        self.modified_lessons[operation.id] = operation.apply_to_lesson(self.get_lesson(operation.id))
        self.operations.append(operation)


def build_unknown_lesson_error(lesson_id: str, known_ids: Iterable[str]) -> ClawbackError:
    return ClawbackError(
        f"There is no lesson {lesson_id!r}.{format_suggestion(lesson_id, known_ids, max_suggestions=3)}"
    )


def _subtract_evidence(items: tuple[Evidence, ...], excluded_items: tuple[Evidence, ...]) -> tuple[Evidence, ...]:
    """Return `items` without `excluded_items`. Compares by identity, because comparing models pairwise is slow."""
    excluded_ids = set(map(id, excluded_items))
    return tuple(item for item in items if id(item) not in excluded_ids)


def _merge_evidence(existing_items: tuple[Evidence, ...], incoming_items: Iterable[Evidence]) -> tuple[Evidence, ...]:
    merged_items = existing_items
    for item in incoming_items:
        duplicate = next((merged_item for merged_item in merged_items if merged_item.is_same_event(item)), None)
        # Live evidence has no `session`, so the transcript's record of the same event replaces it.
        if duplicate is None or (item.session and not duplicate.session):
            merged_items = sort_evidence(
                [*(merged_item for merged_item in merged_items if merged_item is not duplicate), item]
            )[-MAX_EVIDENCE_COUNT:]
    return merged_items


class UndoTarget(NamedTuple):
    entry: JournalEntry  # with only the operations that are to be reversed
    is_whole: bool  # False if `entry` is a subset of the stored entry, which then does not count as undone


def find_undo_target(
    entries_newest_first: Iterable[JournalEntry], lesson_id: str | None, has_conflicts: Callable[[JournalEntry], bool]
) -> UndoTarget | None:
    """Return the newest change that has not been undone, limited to `lesson_id` if that is given.

    A partial undo is not recorded in `reverses`, so `has_conflicts` detects one: its lessons differ from the state in
    which the entry left them.
    """
    for entry in _iter_effective_entries(entries_newest_first):
        operations = [
            operation
            for operation in entry.operations
            if operation.op not in NON_UNDOABLE_OPS and lesson_id in (None, operation.id)
        ]
        if not operations:
            continue
        if all(lesson_id in (None, operation.id) for operation in entry.operations):
            return UndoTarget(entry, is_whole=True)
        if not has_conflicts(partial_entry := entry.model_copy(update={"operations": operations})):
            return UndoTarget(partial_entry, is_whole=False)
    return None


def list_undoable_entries(entries_oldest_first: Iterable[JournalEntry]) -> list[JournalEntry]:
    """Return the entries that change a lesson and have not been undone, newest first."""
    entries = _iter_effective_entries(reversed(list(entries_oldest_first)))
    return [entry for entry in entries if any(operation.op not in NON_UNDOABLE_OPS for operation in entry.operations)]


def _iter_effective_entries(entries_newest_first: Iterable[JournalEntry]) -> Iterator[JournalEntry]:
    """Yield the entries that neither are reversals nor were reversed. A reversed reversal has no effect."""
    undone_revisions: set[int] = set()
    for entry in entries_newest_first:
        if entry.revision in undone_revisions:
            continue
        if entry.reverses:
            undone_revisions.add(entry.reverses)
        else:
            yield entry
