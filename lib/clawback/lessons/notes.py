"""The agent's note files (USER.md, AGENTS.md, MEMORY.md): their notes, who edited them, and their links to lessons.

A note is a list item or a paragraph. An edit is attributed to the agent if it matches a tool call, and otherwise to
the owner. This module makes no model calls.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from clawback.core.context import Context
from clawback.core.files import get_file_fingerprint, read_bytes
from clawback.core.records import Document, ProcessedKeys, Record, Time
from clawback.core.state import StateFile
from clawback.evidence.calls import (
    TOOL_FAMILIES,
    get_basename,
    get_command_line,
    get_target_path,
    list_possible_commands,
)
from clawback.evidence.outcomes import classify_outcome
from clawback.host.bootstrap import NOTE_FILES, get_loaded_parts, get_note_paths
from clawback.host.settings import get_host_config_path
from clawback.lessons.curation import STALE_NOTE
from clawback.lessons.lesson import Lesson
from clawback.text.markdown import strip_injected_text
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest, normalize_text
from clawback.turns import Call, Turn
lazy from clawback.host.feed import Feed, NoTranscriptsError

STOCK_NOTES_PATH = Path(__file__).with_name("stock_notes.txt")  # the keys of the notes in the host's templates
_LIST_MARKER = re.compile(r"(?:[-*+]|\d{1,9}[.)])(?:\s+|$)")
_SUPERSEDED_STATUS = re.compile(r"status:\s*superseded", re.IGNORECASE)
_PUBLISHED_ID = re.compile(r"^- \[([\w.-]+)\] .*\n", re.MULTILINE)

_CLOCK_TOLERANCE = timedelta(minutes=10)  # a call's timestamp precedes its file write
_NON_WRITING_PROGRAMS = frozenset({"cat", "cd", "echo", "grep", "head", "ls", "printf", "rg", "stat", "tail", "wc"})
_GIT_CHECKOUT = re.compile(
    r"\bgit\b[^\n;&|]{0,200}\b(?:checkout|merge|pull|rebase|reset|restore|revert|stash|switch)\b"
)

Relation = Literal["states", "outdated"]

_MIN_RESET_NOTE_COUNT = 3


@dataclass(frozen=True)
class Note:
    file_name: str
    heading: str
    source: str  # its lines as written, after the metadata comment that precedes it
    text: str  # on one line, without the list marker

    @cached_property
    def key(self) -> str:
        """Return a digest of `text` that is independent of file, position and case."""
        return compute_digest(normalize_text(self.text), 12)


@dataclass(frozen=True)
class NoteFile:
    is_readable: bool
    notes: dict[str, Note]  # by key, without Clawback's own blocks and the host's template text
    loaded_keys: frozenset[str]  # the notes that remain after the host's truncation
    published_ids: frozenset[str]  # the lessons in the loaded parts of Clawback's own blocks


def read_note_files(ctx: Context) -> dict[str, NoteFile]:
    return {name: _read_note_file(ctx, name) for name in NOTE_FILES}


def _read_note_file(ctx: Context, file_name: str) -> NoteFile:
    path = ctx.workspace / file_name
    if not path.is_file() or b"\0" in (data := read_bytes(path)):
        return NoteFile(False, {}, frozenset(), frozenset())
    document = data.decode("utf-8-sig", "replace")  # the host reads UTF-8 only
    loaded_parts = get_loaded_parts(ctx, file_name, document)
    notes = {note.key: note for note in parse_notes(file_name, strip_injected_text(document))}
    notes = {key: note for key, note in notes.items() if key not in _read_template_keys()}
    # A truncated note has another key, so it does not count as loaded.
    loaded_keys = {note.key for part in loaded_parts for note in parse_notes(file_name, strip_injected_text(part))}
    published_ids = {lesson_id for part in loaded_parts for lesson_id in _PUBLISHED_ID.findall(part)}
    return NoteFile(True, notes, frozenset(loaded_keys & notes.keys()), frozenset(published_ids))


@cache
def _read_template_keys() -> frozenset[str]:
    return frozenset(STOCK_NOTES_PATH.read_text(encoding="ascii").split())


def parse_notes(file_name: str, document: str) -> Iterator[Note]:
    """Yield the notes of `document`, except those that the host's `status: superseded` comment precedes."""
    heading = comment = ""
    for lines in _split_blocks(document):
        if lines[0].startswith("#"):
            heading, comment = lines[0].lstrip("# "), ""
        elif _is_comment(lines[0]):
            comment = lines[0]
        else:
            text = " ".join(lines)
            text = text[marker.end() :] if (marker := _LIST_MARKER.match(text)) else text
            if any(map(str.isalnum, text)) and not _SUPERSEDED_STATUS.search(comment):
                yield Note(file_name, heading, "\n".join(filter(None, [comment, *lines])), text)
            comment = ""


def _split_blocks(document: str) -> Iterator[list[str]]:
    """Yield each line, stripped, together with its indented continuation lines."""
    block: list[str] = []
    for line in document.splitlines():
        stripped_line = line.strip()
        is_text = bool(stripped_line) and not _LIST_MARKER.match(stripped_line) and not _is_comment(stripped_line)
        if block and is_text and line[0].isspace() and _LIST_MARKER.match(block[0]):
            block.append(stripped_line)
            continue
        if block:
            yield block
        block = [stripped_line] if stripped_line else []
    if block:
        yield block


def _is_comment(line: str) -> bool:
    return line.startswith("<!--") and line.endswith("-->")


def list_written_files(call: Call) -> list[str]:
    """Return the names of the note files that `call` may have changed."""
    family, raw_args = TOOL_FAMILIES.get(call.tool), bytes(call.raw_args)
    if family not in ("shell", "edit", "write") or not (b".md" in raw_args or b"git" in raw_args):
        return []
    if family == "shell":
        command_line = get_command_line(call)
        if _GIT_CHECKOUT.search(command_line):
            return list(NOTE_FILES)
        return [
            name
            for name in NOTE_FILES
            if name in command_line and (_has_redirect(command_line, name, ">") or _has_writing_command(call))
        ]
    if call.has_result and classify_outcome(call) == "failure":
        return []
    path = get_target_path(call)  # a patch has none, and names its files in its text
    return [name for name in NOTE_FILES if (get_basename(path) == name if path else name.encode() in raw_args)]


def has_note_write(turn: Turn) -> bool:
    return any(map(list_written_files, turn.calls))


def read_note_writes(ctx: Context, since: datetime) -> list[Call]:
    """Return the calls in the host's transcripts that may have changed a note file after `since`."""
    start_time = since - _CLOCK_TOLERANCE
    try:
        feed = Feed(ctx)
    except NoTranscriptsError:
        return []  # an agent that has never run has made no call
    calls = (
        call for reader in feed.iter_readers(since=start_time.timestamp()) for turn in reader for call in turn.calls
    )
    return [call for call in calls if call.at >= start_time and list_written_files(call)]


def is_removed_by_agent(file_name: str, source: str, calls: Iterable[Call]) -> bool:
    """Return whether one of `calls` can have removed or changed the note with the lines `source`."""
    note_lines, is_removed = source.splitlines(), False
    note_keys = {note.key for note in parse_notes(file_name, source)}
    for call in sorted(calls, key=lambda call: call.at):
        if file_name not in list_written_files(call):
            continue
        if command_line := get_command_line(call):
            is_removed |= _has_writing_command(call) or _has_redirect(command_line, file_name, "(?<!>)>(?!>)")
        elif TOOL_FAMILIES[call.tool] == "write" and isinstance(content := call.args.get("content"), str):
            is_removed = note_keys.isdisjoint(note.key for note in parse_notes(file_name, content))
        elif replacements := list(_list_replacements(call.args)):
            removed_lines = set().union(
                *(_get_stripped_lines(old_text) - _get_stripped_lines(new_text) for old_text, new_text in replacements)
            )
            is_removed |= any(removed_line in note_line for removed_line in removed_lines for note_line in note_lines)
        else:
            is_removed = True  # the arguments have an unknown shape
    return is_removed


def _list_replacements(value: object) -> Iterator[tuple[str, str]]:
    """Yield the old and the new text of each replacement in the arguments of an edit tool."""
    if isinstance(value, list):
        for item in value:
            yield from _list_replacements(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.startswith("old") and isinstance(item, str):
                yield item, str(value.get(f"new{key.removeprefix('old')}", ""))
            elif not key.startswith("new"):
                yield from _list_replacements(item)
    elif isinstance(value, str) and value.lstrip().startswith("*** Begin Patch") and "*** Update File" in value:
        lines = value.splitlines()
        old_text, new_text = ("\n".join(line[1:] for line in lines if line.startswith(sign)) for sign in "-+")
        yield old_text, new_text


def _get_stripped_lines(text: str) -> set[str]:
    return set(filter(None, map(str.strip, text.splitlines())))


def _has_writing_command(call: Call) -> bool:
    return any(command.program not in _NON_WRITING_PROGRAMS for command in list_possible_commands(call))


def _has_redirect(line: str, file_name: str, operator_pattern: str) -> bool:
    return re.search(rf"{operator_pattern}\|?\s*[^\s>]{{0,300}}{re.escape(file_name)}", line) is not None


class NoteLink(Record):
    lesson_id: str
    lesson_digest: str = Field(description="The link is invalid once the lesson's text has another digest.")
    relation: Relation = Field("states", description="`outdated`: a newer lesson contradicts it.")
    file_name: str
    note_key: str
    note_source: str
    is_owner_edit: bool = Field(False, description="The owner removed the note, and the lesson is yet to follow.")


class NoteLinks(Document):
    """Which lessons USER.md, AGENTS.md and MEMORY.md state, and what has been compared so far."""

    links: list[NoteLink] = Field(default_factory=list)
    compared_lessons: dict[str, str] = Field(default_factory=dict, description="The digest of each lesson's text.")
    compared_notes: set[str] = Field(default_factory=set)
    owner_notes: set[str] = Field(default_factory=set, description="Notes that the owner added, yet to be compared.")
    known_notes: dict[str, Time] = Field(default_factory=dict, description="When each note was written, at the latest.")
    checked_at: Time | None = None
    processed: ProcessedKeys = Field(default_factory=ProcessedKeys, description="Writes that `known_notes` reflects.")
    host_dreams_fingerprint: str = Field("", description="Of DREAMS.md: it changes when the host rewrites MEMORY.md.")

    def select_unprocessed(self, calls: Iterable[Call]) -> list[Call]:
        return [call for call in calls if not self.processed.is_processed(_get_call_key(call), call.at)]

    def mark_processed(self, calls: Iterable[Call]) -> None:
        """Mark the `calls` that have a result as processed. A pending call may not have written yet."""
        for call in calls:
            if call.has_result:
                self.processed.mark_processed(_get_call_key(call), call.at)


NOTE_LINKS = StateFile(".clawback/note-links.json", NoteLinks)


def get_lesson_digest(lesson: Lesson) -> str:
    return compute_digest(lesson.text, 8)


def get_host_dreams_fingerprint(ctx: Context) -> str:
    """Return a fingerprint that changes when the host's memory consolidation rewrites MEMORY.md."""
    return str([get_file_fingerprint(ctx.workspace / name) for name in ("DREAMS.md", "dreams.md")])


def list_missing_links(links: Iterable[NoteLink], files: Mapping[str, NoteFile]) -> list[NoteLink]:
    return [link for link in links if not any(link.note_key in file.notes for file in files.values())]


def attribute_removals(ctx: Context, state: NoteLinks, files: Mapping[str, NoteFile], calls: Sequence[Call]) -> None:
    """Mark each link of `state` whose note the owner removed, and delete the other links whose note is missing."""
    missing_links = list_missing_links(state.links, files)
    missing_keys = {link.note_key for link in missing_links}
    reset_files = {name for name, file in files.items() if not file.is_readable}
    for name in files:
        # Removal of every linked note indicates a file reset, not individual deletions.
        linked_keys = {link.note_key for link in state.links if link.file_name == name}
        if len(linked_keys) >= _MIN_RESET_NOTE_COUNT and linked_keys <= missing_keys:
            reset_files.add(name)
    if state.host_dreams_fingerprint != get_host_dreams_fingerprint(ctx):
        reset_files.add("MEMORY.md")
    for link in state.links:
        link.is_owner_edit = link.note_key in missing_keys and (
            link.is_owner_edit
            or (
                link.relation == "states"
                and link.file_name not in reset_files
                and not is_removed_by_agent(link.file_name, link.note_source, calls)
            )
        )
    state.links = [link for link in state.links if link.is_owner_edit or link.note_key not in missing_keys]


@dataclass(frozen=True)
class Coverage:
    """How the note files that one run loads relate to the lessons."""

    noted_ids: frozenset[str]  # stated by a loaded note
    published_ids: frozenset[str]  # in a loaded block of Clawback's
    withheld_ids: frozenset[str]  # the owner edited or deleted the note, and reconciliation is pending
    outdated_notes: tuple[tuple[str, str], ...]  # the file name, and the statement that is outdated


class NotesView:
    """The note files and their links, reloaded when one of them changes."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._paths = [*get_note_paths(ctx), NOTE_LINKS.get_path(ctx), get_host_config_path(ctx.state_dir)]
        self._state = NoteLinks()
        self._files: dict[str, NoteFile] = {}
        self._live_writes: list[Call] = []
        self.fingerprint: object = None

    def load_changes(self) -> None:
        if (fingerprint := [get_file_fingerprint(path) for path in self._paths]) == self.fingerprint:
            return
        state, files = NOTE_LINKS.read_state(self._ctx), read_note_files(self._ctx)
        calls = list(self._live_writes)
        if state.checked_at and not all(link.is_owner_edit for link in list_missing_links(state.links, files)):
            calls += read_note_writes(self._ctx, state.checked_at)
        attribute_removals(self._ctx, state, files, state.select_unprocessed(calls))
        self._state, self._files, self.fingerprint = state, files, fingerprint

    def observe_call(self, call: Call) -> None:
        """Buffer `call` if it may have changed a note file, until `save_agent_removals`."""
        if list_written_files(call):
            self._live_writes = [*self._live_writes[-20:], call]

    def save_agent_removals(self) -> None:
        """Delete the links whose note an observed call removed. Its transcript may be deleted before it is read."""
        calls, self._live_writes = self._live_writes, []
        if not calls or not NOTE_LINKS.get_path(self._ctx).exists():
            return
        with NOTE_LINKS.edit_state(self._ctx) as state:
            missing_links = list_missing_links(state.links, read_note_files(self._ctx))
            removed_links = [
                link for link in missing_links if is_removed_by_agent(link.file_name, link.note_source, calls)
            ]
            state.links = [link for link in state.links if link.is_owner_edit or link not in removed_links]

    def get_coverage(self, lessons: Mapping[str, Lesson], loaded_files: Iterable[str], now: datetime) -> Coverage:
        files = {name: self._files[name] for name in loaded_files}
        loaded_notes = {key: file.notes[key] for file in files.values() for key in file.loaded_keys}
        links = [
            (link, lesson)
            for link in self._state.links
            if (lesson := lessons.get(link.lesson_id)) and link.lesson_digest == get_lesson_digest(lesson)
        ]
        stated_pairs = {(link.note_key, lesson.id) for link, lesson in links if link.relation == "states"}
        noted_ids, withheld_ids, outdated_notes = set(), set(), set()
        for link, lesson in links:
            if link.is_owner_edit:
                withheld_ids.add(lesson.id)
            elif (note := loaded_notes.get(link.note_key)) is None:
                continue
            elif link.relation == "outdated":
                if lesson.is_live(now):
                    outdated_notes.add((note.file_name, redact_text(note.text)))
            elif lesson.is_live(now):
                noted_ids.add(lesson.id)
            elif lesson.status != "held" and lesson.note != STALE_NOTE:
                # A successor may be a merged duplicate, which the next comparison determines.
                successor_id = lesson.superseded_by
                is_uncompared = successor_id and successor_id not in self._state.compared_lessons
                if not is_uncompared and (note.key, successor_id) not in stated_pairs:
                    outdated_notes.add((note.file_name, lesson.text))
        withheld_ids -= {lesson.id for link, lesson in links if link.relation == "states" and not link.is_owner_edit}
        published_ids = frozenset().union(*(file.published_ids for file in files.values()))
        return Coverage(frozenset(noted_ids), published_ids, frozenset(withheld_ids), tuple(sorted(outdated_notes)))


def _get_call_key(call: Call) -> str:
    return compute_digest(f"{call.id} {call.at.isoformat()}", 12)
