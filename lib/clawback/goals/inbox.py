"""Parse `goals/inbox.md` and reconcile its entries with the goals.

An entry is identified by the digest of its text, so the file can be reordered, edited and emptied.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import zip_longest

from pydantic import Field
lazy from markdown_it import MarkdownIt
lazy from markdown_it.tree import SyntaxTreeNode

from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import read_text
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import print_stderr
from clawback.goals.lifecycle import create_goal
from clawback.goals.store import Goal
from clawback.text.formatting import truncate_line
from clawback.text.redaction import redact_text
from clawback.text.similarity import BREAKS, tokenize_text
from clawback.text.strings import compute_digest, decode_text, normalize_text
lazy from clawback.config.loading import load_config

_MIN_WRAPPED_LENGTH = 30  # No editor wraps a shorter line.
_LABEL_LEVEL = 7  # A label such as "Done:" ranks below every heading.
_FRONT_MATTER = re.compile(
    r"\A\s*(---|\+\+\+)[ \t]*\n[\w-]+[ \t]*[:=].*?\n(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE
)
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_UNICODE_SPACE = re.compile(r"[^\S\n\t ]")
_TYPED_BULLET = re.compile(r"^([ \t]*)[•◦–](?=\s)", re.MULTILINE)
_MARKERS = re.compile(r"(?:\d{1,3}[.)]\s+)?(?:\[([ xX-])\](?:\s+|$))?")
_STRIKETHROUGH = re.compile(r"~~[^~]+~~")
_BOLD_LINE = re.compile(r"(\*\*|__)[^*_]+\1:?")
_CLOSED_TITLE = re.compile(
    r"[\W_]*(?:already )?(?:done|completed?|finished|achieved|archived?|abandoned|cancell?ed|dropped)(?![^\W_])",
    re.IGNORECASE,
)

MAX_ENTRY_CHARS = 2000
_MAX_INBOX_BYTES = 2**20
_SETTLE_SECONDS = 60
_REMOVED_LINE_RETENTION = timedelta(days=1)  # A line that is removed and restored within this period is not new.
_MIN_SUBSTITUTION_LENGTH = 7  # In a shorter word, one changed letter usually makes another word.


@dataclass(frozen=True)
class InboxEntry:
    text: str
    first_line: str  # differs from `text` if the entry is wrapped


def parse_inbox(document: str) -> list[InboxEntry]:
    """Return the open goals in order. Code blocks, quotations and an entry's sub-bullets are notes, not goals."""
    document = _COMMENT.sub("", _FRONT_MATTER.sub("", "\n".join(document.splitlines())))
    document = _TYPED_BULLET.sub(r"\1-", _UNICODE_SPACE.sub(" ", document))
    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["code", "inline", "text_join"])
    blocks = SyntaxTreeNode(parser.parse(document)).children
    return list(_InboxWalker(document.split("\n")).walk_blocks(blocks))


@dataclass
class _InboxWalker:
    source_lines: list[str]
    closed_level: int = 0  # the heading level of the enclosing "Done" section, or 0

    def walk_blocks(self, blocks: list[SyntaxTreeNode]) -> Iterator[InboxEntry]:
        is_after_entry = False
        for block, next_block in zip_longest(blocks, blocks[1:]):
            is_detail, is_after_entry = is_after_entry and self._get_indent(block) > 0, False
            if block.type == "heading" and "\n" not in (title := block.children[0].content):
                self._enter_section(title, int(block.tag[1]))
            elif block.type in ("paragraph", "heading"):  # Parse a multiline setext heading as a paragraph.
                for lines in self._group_lines(block, is_list_item=False):
                    is_bold_title = bool(_BOLD_LINE.fullmatch(lines[0])) and _is_list(next_block)
                    is_after_entry = not (lines[-1].endswith(":") or is_bold_title or _is_closed_label(lines))
                    if not is_after_entry:
                        self._enter_section(lines[0], _LABEL_LEVEL)
                    elif not self.closed_level and not re.match(r"#(?!\d)", lines[0]):
                        yield from _build_entry(lines)
                is_after_entry &= not self._get_indent(block)
            elif _is_list(block) and not is_detail and not self.closed_level:
                yield from self._walk_list(block)
            elif block.type == "table" and not self.closed_level:
                for row in (row for body in block.children[1:] for row in body.children):
                    yield from _build_entry(
                        ["; ".join(filter(None, (cell.children[0].content for cell in row.children)))]
                    )

    def _walk_list(self, list_node: SyntaxTreeNode) -> Iterator[InboxEntry]:
        for item in list_node.children:
            if not item.children or item.children[0].type != "paragraph":
                continue
            line_groups = self._group_lines(item.children[0], is_list_item=True)
            sublists = [child for child in item.children if _is_list(child)]
            if sublists and line_groups and _is_category(title := " ".join(line_groups[-1])):
                line_groups.pop()
            else:
                title, sublists = "", []
            for lines in line_groups:
                if _is_closed_label(lines):
                    self._enter_section(lines[0], _LABEL_LEVEL)
                if self.closed_level:
                    return
                if not (lines is not line_groups[0] and lines[-1].endswith(":")):
                    yield from _build_entry(lines)
            for sublist in () if _CLOSED_TITLE.match(title) else sublists:
                yield from self._walk_list(sublist)

    def _enter_section(self, title: str, level: int) -> None:
        if not self.closed_level or level <= self.closed_level:
            self.closed_level = level if _CLOSED_TITLE.match(title) else 0

    def _group_lines(self, block: SyntaxTreeNode, *, is_list_item: bool) -> list[list[str]]:
        """Return the lines of `block` grouped by entry. Only wrapped lines are joined."""
        line_groups: list[list[str]] = []
        first_indent = self._get_indent(block)
        for offset, line in enumerate(map(str.strip, block.children[0].content.split("\n"))):
            is_indented = self._get_indent(block, offset) > first_indent
            is_after_label = bool(line_groups) and not is_list_item and line_groups[-1][-1].endswith(":")
            if line_groups and not is_after_label and (is_indented or _continues_sentence(line_groups[-1], line)):
                line_groups[-1].append(line)
            elif line:
                line_groups.append([line])
                first_indent = self._get_indent(block, offset)
        return line_groups

    def _get_indent(self, block: SyntaxTreeNode, offset: int = 0) -> int:
        line = self.source_lines[(block.map or (0, 0))[0] + offset]
        return len(line) - len(line.lstrip())


def _is_list(block: SyntaxTreeNode | None) -> bool:
    return block is not None and block.type in ("bullet_list", "ordered_list")


def _is_category(title: str) -> bool:
    """Return whether a bullet such as "Health" or "Side projects:" only groups its sub-bullets."""
    return len(title.split()) <= (2 if title.rstrip("*_").endswith(":") else 1) and title.isascii()


def _is_closed_label(lines: list[str]) -> bool:
    match = _CLOSED_TITLE.match(text := " ".join(lines))
    return match is not None and not any(map(str.isalnum, text[match.end() :]))


def _continues_sentence(previous_lines: list[str], line: str) -> bool:
    previous_line = previous_lines[-1]
    starts_in_lowercase = line[:1].islower() and line.split()[0].islower()
    is_wrapped = len(previous_line) >= _MIN_WRAPPED_LENGTH and not previous_line.endswith((".", "!", "?"))
    return starts_in_lowercase and (previous_line.endswith(",") or (is_wrapped and not previous_lines[0][0].islower()))


def _build_entry(lines: list[str]) -> Iterator[InboxEntry]:
    """Yield the entry for `lines`, unless it is checked, starts with strikethrough, or has no words."""
    text = " ".join(lines)
    markers = _MARKERS.match(text)
    text_offset, checkbox = (markers.end(), markers[1]) if markers else (0, None)
    if checkbox in (None, " ") and not _STRIKETHROUGH.match(text[text_offset:].lstrip("*_")):
        text = " ".join(_STRIKETHROUGH.sub("", text[text_offset:]).split())
        if any(map(str.isalnum, text)):
            yield InboxEntry(text, " ".join(lines[0][text_offset:].split()))


class InboxLine(Record):
    goal_id: str = ""
    gone_since: Time | None = None


class InboxState(Document):
    """The goal of each inbox line. A line has no timestamp and can be removed, so this is not a `ProcessedKeys`."""

    imported: bool = Field(False, description="Sapience's inbox offset has been imported.")
    lines: dict[str, InboxLine] = Field({}, description="By the digest of each processed line.")


INBOX_STATE = StateFile(".clawback/goal-inbox.json", InboxState)


class UnreadableInboxError(ClawbackError):
    """The inbox cannot be read. The weekly statuses are still queued."""


@dataclass
class InboxResult:
    created: list[Goal] = field(default_factory=list)
    reworded: list[tuple[Goal, str]] = field(default_factory=list)  # each with its old description
    errors: list[str] = field(default_factory=list)
    has_partial_line: bool = False  # its last line is still being written


def process_inbox(
    ctx: Context, inbox: InboxState, goals: list[Goal], schedule: Schedule, initial_offset: int
) -> InboxResult:
    """Create a goal for each new entry and record it in `inbox`. An edited entry rewords its goal."""
    result = InboxResult()
    text = _read_complete_lines(ctx, result)
    is_first_run, inbox.imported = not inbox.imported, True
    if is_first_run:
        inbox.lines |= {line_key: InboxLine() for line_key in _parse_entries(_get_prefix(text, initial_offset))}
    entries, now = _parse_entries(text), ctx.now
    inbox.lines = {
        line_key: inbox_line
        for line_key, inbox_line in inbox.lines.items()
        if now - (inbox_line.gone_since or now) < _REMOVED_LINE_RETENTION
    }
    for line_key, inbox_line in inbox.lines.items():
        inbox_line.gone_since = None if line_key in entries else inbox_line.gone_since or now
    orphan_ids = {inbox_line.goal_id for inbox_line in inbox.lines.values() if inbox_line.gone_since}
    orphan_ids -= {inbox_line.goal_id for inbox_line in inbox.lines.values() if not inbox_line.gone_since}
    orphaned_goals = [goal for goal in goals if goal.id in orphan_ids and not goal.is_finished]
    goals_by_text = {normalize_text(goal.description): goal for goal in goals}
    finished_ids = {goal.id for goal in goals if goal.is_finished}
    for line_key, entry in entries.items():
        goal = goals_by_text.get(normalize_text(entry_text := entry.text))
        # Sapience and format 1 keyed a wrapped or partly struck-out entry by its first line.
        first_line_record = inbox.lines.get(_get_line_key(entry.first_line))
        if (
            first_line_record
            and line_key not in inbox.lines
            and (not first_line_record.goal_id or first_line_record.goal_id in finished_ids)
        ):
            inbox.lines[line_key] = InboxLine(goal_id=first_line_record.goal_id)
        if line_key in inbox.lines:
            inbox.lines[line_key].goal_id = goal.id if goal else inbox.lines[line_key].goal_id
            continue
        if "\ufffd" in entry_text:
            result.errors.append(f"{truncate_line(entry_text, 60)!r} has broken characters. Save the file as UTF-8.")
            continue
        if len(entry_text) > MAX_ENTRY_CHARS:
            result.errors.append(
                f"{truncate_line(entry_text, 60)!r} has more than {MAX_ENTRY_CHARS:,} characters. Shorten it."
            )
            continue
        if not goal and (
            goal := next(
                (
                    orphaned_goal
                    for orphaned_goal in orphaned_goals
                    if _is_rewording(orphaned_goal.description, entry_text)
                ),
                None,
            )
        ):
            orphaned_goals.remove(goal)
            result.reworded.append((goal, goal.description))
            goal.description, goal.updated_at = entry_text, now
        elif not goal or (goal.is_finished and not is_first_run):  # A finished goal can be added again.
            try:
                result.created.append(goal := create_goal(ctx, goals, entry_text, schedule))
            except ClawbackError as error:
                result.errors.append(f"{truncate_line(entry_text, 60)!r} and the lines after it wait. {error}")
                break
        inbox.lines[line_key] = InboxLine(goal_id=goal.id)
    return result


def _is_rewording(old_text: str, new_text: str) -> bool:
    """Return whether `old_text` is a word subsequence of `new_text`, allowing typos except in proper nouns."""
    proper_nouns = {token for word in old_text.split()[1:] if not word.islower() for token in tokenize_text(word)}
    remaining_words = iter(tokenize_text(new_text))
    return all(
        any(word == new_word or (word not in proper_nouns and _is_typo(word, new_word)) for new_word in remaining_words)
        for word in tokenize_text(old_text)
        if word not in BREAKS
    )


def _is_typo(word: str, other_word: str) -> bool:
    """Return whether the words differ by one inserted, deleted or substituted letter, or by two transposed ones."""
    if len(word) < 4 or not word.isalpha():
        return False
    mismatch_index = next(
        (
            mismatch_index
            for mismatch_index, character in enumerate(word)
            if character != other_word[mismatch_index : mismatch_index + 1]
        ),
        len(word),
    )
    suffix, other_suffix = word[mismatch_index:], other_word[mismatch_index:]
    return (
        suffix[1:] == other_suffix
        or suffix == other_suffix[1:]
        or suffix[1::-1] + suffix[2:] == other_suffix
        or (len(word) >= _MIN_SUBSTITUTION_LENGTH and suffix[1:] == other_suffix[1:])
    )


def _read_complete_lines(ctx: Context, result: InboxResult) -> str:
    """Read the inbox. An unterminated last line is omitted until the file is `_SETTLE_SECONDS` old."""
    path = ctx.resolve_path(load_config(ctx).goals.inbox_path)
    if path.exists() and path.stat().st_size > _MAX_INBOX_BYTES:
        raise UnreadableInboxError(
            f"{path} is larger than 1 MiB. Keep one goal on each line, and delete the old lines."
        )
    try:
        text = read_text(path)
    except ClawbackError as error:
        raise UnreadableInboxError(str(error)) from error
    last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
    if _parse_entries(last_line) and abs(time.time() - path.stat().st_mtime) < _SETTLE_SECONDS:
        print_stderr(f"The last line of {path} is unterminated. It is read once the file is unchanged for a minute.")
        result.has_partial_line = True
        return text.removesuffix(last_line)
    return text


def _parse_entries(text: str) -> dict[str, InboxEntry]:
    decoded_text = decode_text(text.encode("utf-8", "surrogateescape"))
    entries: dict[str, InboxEntry] = {}
    for entry in parse_inbox(redact_text(decoded_text)):
        entries.setdefault(_get_line_key(entry.text), entry)
    return entries


def _get_line_key(line: str) -> str:
    return compute_digest(normalize_text(line))


def _get_prefix(text: str, byte_offset: int) -> str:
    """Return the text before `byte_offset`, or an empty string if that is not at a line boundary."""
    prefix = text.encode("utf-8", "surrogateescape")[: max(byte_offset, 0)]
    return prefix.decode("utf-8", "surrogateescape") if len(prefix) == byte_offset and prefix.endswith(b"\n") else ""
