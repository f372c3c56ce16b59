"""Parse, render and import the marked lesson blocks in AGENTS.md and SOUL.md.

The learned block is rebuilt from the store, after what ACE or a person wrote in it has been imported. A promoted block
survives an uninstall and is never rebuilt: only its individual lines are edited.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_text, write_text
from clawback.core.stdio import print_stderr
from clawback.host.bootstrap import count_utf16_units, get_bootstrap_max_chars
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.lessons.journal import Change
from clawback.lessons.lesson import Draft, Lesson, Scores, format_lesson_line
from clawback.lessons.skillbook import classify_import
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count
from clawback.text.markdown import (
    BLOCK_END,
    BLOCK_START,
    PROMOTED_END,
    PROMOTED_START,
    escape_inline,
    read_block,
    replace_block,
)
from clawback.text.redaction import redact_text
from clawback.text.strings import normalize_text

_BULLET = re.compile(r"\s*(?:[-*+•]|\d{1,9}[.)])\s+")
_HEADING = re.compile(r"\s{0,3}#{1,6}\s+(.*?)[\s#]*")
_FENCE = re.compile(r"\s*(?:```|~~~)")
_LESSON_ID = re.compile(r"(?:\[([\w.-]+-\d+)\]|`([\w.-]+-\d{5})`):?\s*")
_SCORES = re.compile(r"[(*](?:Tags: )?helpful=(\d{1,9}), harmful=(\d{1,9})(?:, neutral=(\d{1,9}))?[)*]$")
_ACE_LABEL = re.compile(r"\*\*(Insight|Issue|Keywords|Justification|Evidence|Occurrences):\*\*\s*")
_TRIGGER_PREFIX = " (Applies to: "
_BOILERPLATE = re.compile(
    r"(?i)#+ (?:Learned Strategies|Standing Lessons|ACE Skillbook)|[-*_ ]*"
    r"|These worked before\. When you use one, cite its id in brackets\."
    r"|The full book is `.*`\. Read it when none of these fits\."
)
_ACE_INTRODUCTION = re.compile(r"(?is).*\bstrateg.*\bcite\b.*|.*\bcite\b.*(?:\bids?\b|\[[\w.-]+-\d+\]).*")

_LEARNED_BLOCK_HEADER = "## Learned Strategies\n\nThese worked before. When you use one, cite its id in brackets.\n"

PROMOTION_FILES = ("AGENTS.md", "SOUL.md")
_PROMOTED_HEADING = "## Standing Lessons"


@dataclass
class BlockItem:
    """One list item, paragraph or code block. `lines` is its source text."""

    lines: list[str]
    text: str
    lesson_id: str = ""
    trigger: str = ""
    section: str = ""
    details: str = ""  # ACE's justification, evidence and keywords
    scores: tuple[int, ...] = (0, 0, 0)  # helpful, harmful, neutral

    def has_wording(self, text: str, trigger: str) -> bool:
        """Return whether this item is a rendering of `text` and `trigger`. A rendering may omit the trigger."""
        if normalize_markdown(self.text) == normalize_markdown(text):
            return not self.trigger or normalize_markdown(self.trigger) == normalize_markdown(trigger)
        return normalize_markdown(f"{self.text}{_TRIGGER_PREFIX}{self.trigger})") == normalize_markdown(text)


def normalize_markdown(text: str) -> str:
    """Return a key that is equal for `text` and for its escaped rendering."""
    return normalize_text(escape_inline(text).replace("\\", ""))


def parse_block(body: str) -> list[BlockItem]:
    """Return every item of `body` except the heading and instructions that Clawback or ACE generated."""
    items: list[BlockItem] = []
    section, ace_skill = "", None
    paragraphs = [
        paragraph
        for paragraph in _split_paragraphs(_strip_ace_introduction(body))
        if not _BOILERPLATE.fullmatch(paragraph[0])
    ]
    for index, lines in enumerate(paragraphs):
        if heading := _HEADING.fullmatch(lines[0]):
            ace_skill = None
            if match := _LESSON_ID.fullmatch(heading[1]):
                items.append(ace_skill := BlockItem(lines, "", match[1] or match[2], section=section))
            elif index + 1 < len(paragraphs) and _is_section_heading(lines[0], paragraphs[index + 1][0]):
                section = heading[1]
            else:
                items.append(BlockItem(lines, heading[1]))
        elif ace_skill:
            _add_ace_paragraph(ace_skill, lines)
            ace_skill = None if _SCORES.search(lines[-1]) else ace_skill
        else:
            items.append(_parse_item(lines, section))
    return [item for item in items if item.text]


def remove_items(body: str, items: Iterable[BlockItem]) -> str:
    """Return `body` without the source lines of `items`, which `parse_block(body)` returned."""
    lines = body.split("\n")
    for item in items:
        stripped_lines = [line.rstrip() for line in lines]
        start = stripped_lines.index(item.lines[0])
        del lines[start : stripped_lines.index(item.lines[-1], start) + 1]
    return "\n".join(lines).rstrip("\n")


def _strip_ace_introduction(body: str) -> str:
    """Return `body` without ACE's citation instruction, the paragraph that follows the title."""
    parts = re.split(r"\n\s*\n", body.strip("\n"), maxsplit=2)
    if len(parts) < 2 or not _BOILERPLATE.fullmatch(parts[0].strip()):
        return body
    lines = parts[1].split("\n")
    if any(_BULLET.match(line) or _BOILERPLATE.fullmatch(line.strip()) for line in lines):
        return body
    return "".join(parts[2:]) if _ACE_INTRODUCTION.fullmatch(parts[1][:1000]) else body


def _split_paragraphs(body: str) -> list[list[str]]:
    """Split `body` into line groups: fenced code blocks, and lines with their continuation lines."""
    paragraphs: list[list[str]] = []
    is_in_fence = can_continue = False
    for line in map(str.rstrip, body.split("\n")):
        if is_in_fence or (can_continue and line and _is_continuation(paragraphs[-1][-1], line)):
            paragraphs[-1].append(line)
        elif line:
            paragraphs.append([line])
        is_in_fence ^= bool(_FENCE.match(line))
        can_continue = bool(line) and not (_HEADING.fullmatch(line) or _BOILERPLATE.fullmatch(line))
    return paragraphs


def _is_continuation(previous_line: str, line: str) -> bool:
    if _BULLET.match(line) or _HEADING.fullmatch(line):
        return False
    if _FENCE.match(line):
        return previous_line.endswith(":")
    return line[0].isspace() or (line[0].islower() and previous_line[-1] not in ".!?)`")


def _is_section_heading(heading: str, next_line: str) -> bool:
    """Return whether `next_line` is content or a subheading of `heading`."""
    return not _HEADING.fullmatch(next_line) or next_line.count("#") > heading.count("#")


def _join_lines(lines: list[str]) -> str:
    text = "\n".join(lines) if any(map(_FENCE.match, lines)) else " ".join(map(str.strip, lines))
    return text.replace("&lt;", "<").replace("&gt;", ">")


def _parse_item(lines: list[str], section: str) -> BlockItem:
    item = BlockItem(lines, _join_lines(lines), section=section)
    if bullet := _BULLET.match(item.text):
        item.text = item.text[bullet.end() :]
    if match := _LESSON_ID.match(item.text):
        item.lesson_id, item.text = match[1] or match[2], item.text[match.end() :]
        item.text = _extract_scores(item, item.text)
        if item.text.endswith(")") and _TRIGGER_PREFIX in item.text:
            item.text, _, item.trigger = item.text[:-1].rpartition(_TRIGGER_PREFIX)
    return item


def _add_ace_paragraph(item: BlockItem, lines: list[str]) -> None:
    item.lines += lines
    text = _extract_scores(item, _join_lines(lines))
    label = _ACE_LABEL.match(text)
    label_name, value = (label[1], text[label.end() :]) if label else ("Insight", text)
    if label_name == "Insight":
        item.text = f"{item.text} {value}".strip()
    elif label_name == "Issue":
        item.trigger = value
    elif label_name != "Occurrences":
        item.details = f"{item.details} {label_name}: {value}".strip()


def _extract_scores(item: BlockItem, text: str) -> str:
    """Set `item.scores` from ACE's counters at the end of `text`, and return `text` without them."""
    if not (match := _SCORES.search(text)):
        return text
    item.scores = tuple(int(count_text or 0) for count_text in match.groups())
    return text[: match.start()].rstrip()


def render_agents_block(
    ranked_lessons: list[Lesson], max_chars: int, skillbook_path: str, kept_lines: Sequence[str] = ()
) -> str | None:
    """Return the learned block within `max_chars`, or None for no block. `kept_lines` are always included."""
    lines: list[str] = []
    used_chars = len(_LEARNED_BLOCK_HEADER)
    for lesson in ranked_lessons:
        line = format_lesson_line(lesson)
        if used_chars + len(line) + 2 > max_chars:
            break
        lines.append(line)
        used_chars += len(line) + 2
    footer = []
    if len(lines) < len(ranked_lessons):
        footer = [f"\nThe full book is `{skillbook_path}`. Read it when none of these fits."]
        while lines and used_chars + len(footer[0]) + 4 > max_chars:
            used_chars -= len(lines.pop()) + 2
    if not ranked_lessons or used_chars + sum(map(len, footer)) > max_chars:
        return "\n".join([_LEARNED_BLOCK_HEADER, *kept_lines]) if kept_lines else None
    # Sorted by id, so that a changed score does not invalidate the provider's prompt cache.
    return "\n".join([_LEARNED_BLOCK_HEADER, *sorted([*lines, *kept_lines]), *footer])


def sync_promoted_line(ctx: Context, old_lesson: Lesson | None, new_lesson: Lesson | None) -> None:
    """Add, update or remove the promoted line for a change from `old_lesson` to `new_lesson`."""
    old_file, new_file = _get_promotion_file(ctx, old_lesson), _get_promotion_file(ctx, new_lesson)
    if (
        old_lesson
        and new_lesson
        and old_file == new_file
        and format_lesson_line(old_lesson) == format_lesson_line(new_lesson)
    ):
        return
    if new_lesson and new_file:
        _edit_promoted_block(
            ctx, new_file, removed_lessons=[old_lesson or new_lesson, new_lesson], added_lesson=new_lesson
        )
    if old_lesson and old_file and old_file != new_file:
        _edit_promoted_block(ctx, old_file, removed_lessons=[old_lesson])


def withdraw_inactive_promotions(ctx: Context, lessons: Iterable[Lesson]) -> None:
    """Remove the lines of the promoted lessons that have expired or were archived."""
    for lesson in lessons:
        if lesson.promoted_to in PROMOTION_FILES and not lesson.is_live(ctx.now):
            _edit_promoted_block(ctx, lesson.promoted_to, removed_lessons=[lesson])


def _get_promotion_file(ctx: Context, lesson: Lesson | None) -> str:
    """Return the name of the file whose promoted block must list `lesson`, or "" if none must."""
    if lesson and lesson.promoted_to in PROMOTION_FILES and lesson.is_publishable(ctx.now):
        return lesson.promoted_to
    return ""


def _edit_promoted_block(
    ctx: Context, file_name: str, *, removed_lessons: list[Lesson], added_lesson: Lesson | None = None
) -> None:
    path = ctx.workspace / file_name
    with hold_lock(ctx, path):
        document = read_text(path)
        body = read_block(document, PROMOTED_START, PROMOTED_END) or _PROMOTED_HEADING
        # Another agent that shares the file may have a lesson with the same id, so the wording must match too.
        items = [
            item
            for item in parse_block(body)
            if any(
                item.lesson_id == lesson.id and item.has_wording(lesson.text, lesson.trigger)
                for lesson in removed_lessons
            )
        ]
        if not items and not added_lesson:
            return
        body = remove_items(body, items)
        if added_lesson:
            body += ("\n\n" if body.strip() == _PROMOTED_HEADING else "\n") + format_lesson_line(added_lesson)
        updated_document = replace_block(
            document, PROMOTED_START, PROMOTED_END, None if body.strip() == _PROMOTED_HEADING else body
        )
        if added_lesson and count_utf16_units(updated_document) > (
            max_chars := get_bootstrap_max_chars(ctx.state_dir, ctx.agent)
        ):
            raise ClawbackError(f"{path} would exceed OpenClaw's limit of {max_chars:,} characters. Shorten the file.")
        if updated_document != document:
            write_text(ctx, path, updated_document)


class RenderedLessons:
    """Recognizes the block items that were rendered from one store, at any revision."""

    def __init__(self, store: LessonStore) -> None:
        self._store = store

    def is_current(self, item: BlockItem) -> bool:
        lesson = self._store.lessons.get(item.lesson_id)
        return lesson is not None and item.has_wording(lesson.text, lesson.trigger)

    def is_outdated(self, item: BlockItem) -> bool:
        """Return whether `item` matches an earlier revision of a lesson, or a lesson that was deleted."""
        if not item.lesson_id:
            return False
        if wordings := self._wordings.get(item.lesson_id):
            return any(item.has_wording(*wording) for wording in wordings)
        # `delete_conversation` leaves no record of a lesson except a gap in the id numbers.
        id_number = item.lesson_id.rpartition("-")[2]
        was_assigned = (
            bool(self._store.forgotten) and len(id_number) == 5 and 0 < int(id_number) <= self._store.last_number
        )
        return was_assigned and not any(lesson_id.endswith(f"-{id_number}") for lesson_id in self._wordings)

    @cached_property
    def _wordings(self) -> dict[str, list[tuple[str, str]]]:
        """Return each lesson's (text, trigger) pairs, oldest first. Reads the whole journal."""
        wordings: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for operation in (operation for entry in self._store.read_history() for operation in entry.operations):
            if (new_fields := operation.after) and ("text" in new_fields or "trigger" in new_fields):
                text, trigger = wordings[operation.id][-1] if wordings[operation.id] else ("", "")
                wordings[operation.id].append((new_fields.get("text", text), new_fields.get("trigger", trigger)))
        return wordings


def import_blocks(store: LessonStore, *, edits_only: bool = False) -> list[str]:
    """Import new and edited items. Return the lines of the learned block that a rebuild must preserve.

    These are the lines of other agents that share the file, and lines that are not valid UTF-8.
    With `edits_only`, new items are not imported, because the block will not be rebuilt.
    """
    ctx = store.ctx
    with store.acquire_lock():
        rendered_lessons = RenderedLessons(store)
        _import_promoted_edits(store, rendered_lessons)
        items = _read_items(ctx, "AGENTS.md", BLOCK_START, BLOCK_END)
        unchanged_ids = {item.lesson_id for item in items if rendered_lessons.is_current(item)}
        new_items, kept_lines = _select_new_items(ctx, "AGENTS.md", items, rendered_lessons)
        if new_items:
            with store.begin_change("import", "from AGENTS.md") as change:
                ids_by_text = {normalize_markdown(lesson.text): lesson.id for lesson in store.lessons.values()}
                for item in new_items:
                    lesson = change.get_lesson(item.lesson_id)
                    if lesson and lesson.is_publishable(ctx.now) and lesson.id not in unchanged_ids:
                        unchanged_ids.add(lesson.id)
                        _update_lesson(ctx, change, lesson, item)
                    elif not edits_only:
                        _add_item(ctx, change, item, ids_by_text)
            _report_import(change)
    return kept_lines


def _read_items(ctx: Context, file_name: str, start_marker: str, end_marker: str) -> list[BlockItem]:
    return parse_block(read_block(read_text(ctx.workspace / file_name), start_marker, end_marker) or "")


def _select_new_items(
    ctx: Context, file_name: str, items: list[BlockItem], rendered_lessons: RenderedLessons
) -> tuple[list[BlockItem], list[str]]:
    """Return the items that no store rendered, and the lines that must be kept verbatim."""
    unknown_items = [item for item in items if not rendered_lessons.is_current(item)]
    other_stores = [RenderedLessons(store) for store in _load_sharing_stores(ctx, file_name)] if unknown_items else []
    new_items, kept_lines = [], []
    for item in unknown_items:
        if any(
            other_store.is_current(item) or other_store.is_outdated(item) for other_store in other_stores
        ) or not _is_utf8(item):
            kept_lines += item.lines
        elif not rendered_lessons.is_outdated(item):
            new_items.append(item)
    return new_items, kept_lines


def _load_sharing_stores(ctx: Context, file_name: str) -> list[LessonStore]:
    """Return the stores of the other agents whose `file_name` is the same file, through a symlink."""
    path = (ctx.workspace / file_name).resolve()
    agent_contexts = (
        agent_ctx
        for agent_ctx in list_served_agents(ctx, INSTALLATION.read_state(ctx))
        if agent_ctx.workspace != ctx.workspace
    )
    return [
        LessonStore(agent_ctx).load_changes()
        for agent_ctx in agent_contexts
        if (agent_ctx.workspace / file_name).resolve() == path
    ]


def _is_utf8(item: BlockItem) -> bool:
    return not any("\ud800" <= character <= "\udfff" for line in item.lines for character in line)


def _import_promoted_edits(store: LessonStore, rendered_lessons: RenderedLessons) -> None:
    """Import edits to existing lesson lines in the promoted blocks. New lines are ignored."""
    for file_name in sorted({lesson.promoted_to for lesson in store.lessons.values()} & {*PROMOTION_FILES}):
        items = _read_items(store.ctx, file_name, PROMOTED_START, PROMOTED_END)
        unchanged_ids = {item.lesson_id for item in items if rendered_lessons.is_current(item)}
        edited_items = [
            item
            for item in items
            if item.lesson_id not in unchanged_ids
            and getattr(store.lessons.get(item.lesson_id), "promoted_to", "") == file_name
        ]
        for item in _select_new_items(store.ctx, file_name, edited_items, rendered_lessons)[0]:
            with store.begin_change("import", f"from {file_name}") as change:
                trigger = redact_text(item.trigger) or change[item.lesson_id].trigger
                change.update_lesson(item.lesson_id, "edit", text=redact_text(item.text), trigger=trigger)


def _update_lesson(ctx: Context, change: Change, lesson: Lesson, item: BlockItem) -> None:
    text, trigger = redact_text(item.text), redact_text(item.trigger)
    is_general = classify_import(Draft(text=text, trigger=trigger), ctx.workspace).general
    # The block omits a fix's trigger, and one that the text contains.
    change.update_lesson(
        lesson.id, "edit", text=text, trigger=trigger or lesson.trigger, general=is_general, verified=True
    )


def _add_item(ctx: Context, change: Change, item: BlockItem, ids_by_text: dict[str, str]) -> None:
    helpful, harmful, neutral = item.scores
    draft = Draft(
        text=redact_text(item.text),
        trigger=redact_text(item.trigger),
        section=redact_text(item.section),
        justification=redact_text(item.details),
        source="import",
        verified=not item.lesson_id,
        imported=Scores(helpful=helpful, harmful=harmful, neutral=neutral),
    )
    draft = classify_import(draft, ctx.workspace)
    normalized_text = normalize_markdown(draft.text)
    if normalized_text not in ids_by_text:
        ids_by_text[normalized_text] = change.add_lesson(draft, op="import", preferred_id=item.lesson_id).id
    elif not item.lesson_id:
        # A matching text reactivates the stored lesson. Its trigger is absent from `item`, so it stays private.
        lesson = change[ids_by_text[normalized_text]]
        is_general = lesson.general or (draft.general and not (lesson.trigger or lesson.project))
        change.update_lesson(lesson.id, "import", status="active", note="", expires_at=None, general=is_general)


def _report_import(change: Change) -> None:
    if change.modified_lessons:
        print_stderr(f"Imported {format_count(len(change.modified_lessons), 'lesson')} from the block in AGENTS.md.")
    if private_ids := [lesson_id for lesson_id in change.modified_lessons if not change[lesson_id].general]:
        print_stderr(
            f"Kept private, as groups see that file: {', '.join(private_ids)}. See `clawback lessons publish --help`."
        )
