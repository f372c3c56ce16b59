"""The lesson store: a checkpoint, and the journal entries that came after it.

store = LessonStore(ctx).load_changes()
with store.begin_change("ace-learn") as change:
    change.update_lesson("shell-00001", "pin", pinned=True)
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, Self

import msgspec
from pydantic import Field, field_serializer

from clawback.core.context import Context
from clawback.core.files import FileFingerprint, get_file_fingerprint, hold_lock, read_bytes, write_file_atomically
from clawback.core.records import Document
from clawback.core.state import StateFile
from clawback.lessons.journal import JOURNAL, Change, JournalEntry, build_unknown_lesson_error, read_entries_after
from clawback.lessons.lesson import MERGE_SOURCE, Evidence, Lesson

type LessonListener = Callable[[Lesson | None, Lesson | None], None]


class Checkpoint(Document):
    """The lessons as of one revision. Later revisions are in the journal."""

    format: int = 2  # format 1 published every strategy that was not marked `private`
    revision: int = 0
    last_number: int = 0
    forgotten: list[str] = Field(default_factory=list, description="Conversations never to learn from.")
    lessons: list[Lesson] = Field(default_factory=list)

    @field_serializer("lessons")
    def _serialize_lessons(self, lessons: list[Lesson]) -> list[dict[str, Any]]:
        """Omit default values, which halves the size of the file and the memory needed to parse it."""
        return [lesson.model_dump(mode="json", exclude_defaults=True) for lesson in lessons]


CHECKPOINT = StateFile(".clawback/lessons.json", Checkpoint)


class _ForgottenField(msgspec.Struct):
    forgotten: set[str] = set()


def read_forgotten_conversations(ctx: Context) -> set[str]:
    """Return `Checkpoint.forgotten` without the cost of validating the lessons."""
    try:
        return msgspec.json.decode(read_bytes(CHECKPOINT.get_path(ctx)) or b"{}", type=_ForgottenField).forgotten
    except ValueError:
        return set(CHECKPOINT.read_state(ctx).forgotten)  # recovers a corrupt file, with a warning


class LessonStore:
    """The lessons of one workspace, in memory. It is empty until `load_changes` is called."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.lessons: dict[str, Lesson] = {}
        self.forgotten: set[str] = set()
        self.revision = self.last_number = 0
        self._listeners: list[LessonListener] = []
        self._journal_fingerprint: FileFingerprint | None = None  # at the last read
        self._journal_offset = 0
        self._checkpoint_fingerprint: FileFingerprint | None = None
        self._unsaved_operation_count = 0  # in the journal, but not in the checkpoint

    def __getitem__(self, lesson_id: str) -> Lesson:
        if lesson_id not in self.lessons:
            raise build_unknown_lesson_error(lesson_id, self.lessons)
        return self.lessons[lesson_id]

    def list_live_lessons(self) -> list[Lesson]:
        now = self.ctx.now
        return [lesson for lesson in self.lessons.values() if lesson.is_live(now)]

    def count_held_lessons(self) -> int:
        return sum(lesson.status == "held" for lesson in self.lessons.values())

    def is_forgotten(self, evidence: Evidence) -> bool:
        return evidence.conversation in self.forgotten

    def add_listener(self, listener: LessonListener) -> None:
        """Call `listener(None, lesson)` for each current lesson, and `listener(old, new)` on each later change."""
        self._listeners.append(listener)
        for lesson in self.lessons.values():
            listener(None, lesson)

    def load_changes(self) -> Self:
        """Apply the entries that other processes appended. Takes no lock, and costs one `stat` if there are none."""
        path = JOURNAL.get_path(self.ctx)
        if self._get_journal_fingerprint() == self._journal_fingerprint:
            return self
        previous_fingerprint, self._journal_fingerprint = (
            self._journal_fingerprint,
            None,
        )  # a failed read forces a full reload
        fingerprint = inode, size, _ = self._get_journal_fingerprint()
        has_grown = (
            previous_fingerprint is not None and previous_fingerprint[0] == inode and previous_fingerprint[1] < size
        )
        has_grown = has_grown and not self._has_new_deletion()
        if not has_grown:
            self._checkpoint_fingerprint = get_file_fingerprint(CHECKPOINT.get_path(self.ctx))
            self._load_checkpoint(CHECKPOINT.read_state(self.ctx))
        offset, appended_bytes = self._journal_offset if has_grown else 0, b""
        if inode:
            with path.open("rb") as journal:
                journal.seek(offset)
                appended_bytes = journal.read()
        # An unterminated last line is still being written, or was truncated by a crash and never committed.
        complete_lines = appended_bytes[: appended_bytes.rfind(b"\n") + 1]
        for entry in read_entries_after(self.ctx, self.revision, complete_lines):
            for operation in entry.operations:
                self._set_lesson(operation.id, operation.apply_to_lesson(self.lessons.get(operation.id)))
            self._advance_revision(entry)
        self._journal_fingerprint, self._journal_offset = fingerprint, offset + len(complete_lines)
        return self

    @contextmanager
    def begin_change(self, by: str, reason: str = "") -> Iterator[Change]:
        """Lock the store, and commit the block's operations as one entry. A dry run applies them only in memory."""
        with self.acquire_lock():
            change = Change(self.lessons, self.last_number, self.ctx.now)
            yield change
            if change.operations:
                self._commit_change(change, by, reason)
            # Checkpointing only after 5% of the lessons have changed keeps a series of small changes linear.
            if self._unsaved_operation_count > len(self.lessons) // 20:
                self.save_checkpoint()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the journal's lock for the block, after loading the changes of other processes."""
        with hold_lock(self.ctx, JOURNAL.get_path(self.ctx)):
            self.load_changes()
            yield

    def read_history(self) -> Iterator[JournalEntry]:
        """Yield every journal entry, oldest first."""
        return JOURNAL.read_records(self.ctx, archived=True)

    def save_checkpoint(self) -> None:
        """Write all lessons to the checkpoint file. The caller holds `acquire_lock`."""
        lessons, forgotten_conversations = list(self.lessons.values()), sorted(self.forgotten)
        checkpoint = Checkpoint(
            revision=self.revision, last_number=self.last_number, forgotten=forgotten_conversations, lessons=lessons
        )
        CHECKPOINT.write_state(self.ctx, checkpoint)
        self._unsaved_operation_count = 0

    def erase_lessons(self, lesson_ids: set[str], remaining_evidence: dict[str, tuple[Evidence, ...]]) -> None:
        """Delete `lesson_ids` and set each lesson's `remaining_evidence`, with no journal entry.

        Only `delete_conversation` calls this, while it holds `acquire_lock`.
        """
        for lesson_id, evidence in remaining_evidence.items():
            lesson = self.lessons[lesson_id].model_copy(update={"evidence": evidence})
            self._set_lesson(lesson_id, None if lesson_id in lesson_ids else lesson)
        self.save_checkpoint()
        # Replacing the journal changes its fingerprint, which makes running processes reload the checkpoint.
        path = JOURNAL.get_path(self.ctx)
        write_file_atomically(path, read_bytes(path) + b"\n")
        self._mark_journal_read()

    def _has_new_deletion(self) -> bool:
        """Return whether another process has run `delete_conversation` since the checkpoint was loaded.

        The journal fingerprint is insufficient: the rewritten file may reuse its previous inode number.
        """
        fingerprint = get_file_fingerprint(CHECKPOINT.get_path(self.ctx))
        if fingerprint == self._checkpoint_fingerprint:
            return False
        has_deletion = read_forgotten_conversations(self.ctx) != self.forgotten
        self._checkpoint_fingerprint = fingerprint
        return has_deletion

    def _commit_change(self, change: Change, author: str, reason: str) -> None:
        entry = JournalEntry(
            revision=self.revision + 1,
            at=change.now,
            by=author,
            reason=reason,
            reverses=change.reverses,
            last_number=change.last_number,
            operations=change.operations,
        )
        JOURNAL.append_records(self.ctx, entry)
        self._mark_journal_read()
        for lesson_id, lesson in change.modified_lessons.items():
            self._set_lesson(lesson_id, lesson)
        self._advance_revision(entry)

    def _advance_revision(self, entry: JournalEntry) -> None:
        self.revision, self.last_number = entry.revision, entry.last_number
        self._unsaved_operation_count += len(entry.operations)

    def _mark_journal_read(self) -> None:
        self._journal_fingerprint = self._get_journal_fingerprint()
        _, self._journal_offset, _ = self._journal_fingerprint

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        lessons_by_id = {lesson.id: lesson for lesson in checkpoint.lessons}
        for lesson_id in self.lessons.keys() - lessons_by_id.keys():
            self._set_lesson(lesson_id, None)
        for lesson_id, lesson in lessons_by_id.items():
            if self.lessons.get(lesson_id) != lesson:
                self._set_lesson(lesson_id, lesson)
        self.revision, self.last_number = checkpoint.revision, checkpoint.last_number
        self.forgotten, self._unsaved_operation_count = set(checkpoint.forgotten), 0

    def _set_lesson(self, lesson_id: str, lesson: Lesson | None) -> None:
        old_lesson = self.lessons.get(lesson_id)
        if lesson is None:
            self.lessons.pop(lesson_id, None)
        else:
            self.lessons[lesson_id] = lesson
        for listener in self._listeners:
            listener(old_lesson, lesson)

    def _get_journal_fingerprint(self) -> FileFingerprint:
        return get_file_fingerprint(JOURNAL.get_path(self.ctx)) or (0, 0, 0)


def delete_conversation(store: LessonStore, conversation: str, event_ids: set[str]) -> tuple[list[str], list[str]]:
    """Delete the lessons that depend on `conversation` alone, and its evidence from all others, in the journal too.

    `event_ids` are the ids of its calls and turns, which identify live evidence that names no conversation.
    Return the ids of the deleted lessons, and of those with evidence removed. A second call completes an
    interrupted one.
    """

    def is_from_conversation(item: Evidence) -> bool:
        return item.conversation == conversation or (not item.session and item.event in event_ids)

    with store.acquire_lock():
        remaining_evidence = {
            lesson.id: tuple(filterfalse(is_from_conversation, lesson.evidence))
            for lesson in store.lessons.values()
            if any(map(is_from_conversation, lesson.evidence))
        }
        deleted_ids = {
            key for key, evidence in remaining_evidence.items() if not _has_supporting_evidence(store[key], evidence)
        }
        if not store.ctx.dry_run:
            # A lesson that an undo removed exists only in the journal.
            undone_ids = {
                operation.id
                for entry in store.read_history()
                for operation in entry.operations
                if operation.id not in store.lessons and any(map(is_from_conversation, operation.evidence_added))
            }
            store.forgotten.add(conversation)
            store.save_checkpoint()
            # This also drops partially written lines, which were never committed and may contain the text to delete.
            JOURNAL.rewrite_records(store.ctx, partial(_filter_entry, deleted_ids | undone_ids, is_from_conversation))
            store.erase_lessons(deleted_ids, remaining_evidence)
    return sorted(deleted_ids), sorted(remaining_evidence.keys() - deleted_ids)


def _has_supporting_evidence(lesson: Lesson, remaining_evidence: tuple[Evidence, ...]) -> bool:
    """Return whether the owner wrote or imported `lesson`, or some of `remaining_evidence` is clean."""
    if lesson.source == MERGE_SOURCE:
        return False  # each of its conversations may have contributed a part of its text
    return lesson.source in ("cli", "import") or any(item.clean for item in remaining_evidence)


def _filter_entry(deleted_ids: set[str], is_deleted: Callable[[Evidence], bool], entry: JournalEntry) -> JournalEntry:
    """Remove the operations on `deleted_ids` and the evidence that `is_deleted` from `entry`, and return it.

    An entry that is left with no operations is kept, because revisions must be consecutive.
    """
    entry.operations = [operation for operation in entry.operations if operation.id not in deleted_ids]
    for operation in entry.operations:
        operation.evidence_added = tuple(filterfalse(is_deleted, operation.evidence_added))
        operation.evidence_removed = tuple(filterfalse(is_deleted, operation.evidence_removed))
    return entry
