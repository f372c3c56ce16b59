"""Parse and edit the Markdown of a `.learnings/` file, with no I/O.

The parser accepts formatting variants of manually written entries. An edit preserves all other bytes, and requires
Markdown that the caller has already escaped.
"""

import hashlib
import re
import string
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

from clawback.error_log.layout import ENTRY_PRIORITIES, ENTRY_STATUSES
from clawback.text.dates import format_iso_time, parse_date
from clawback.text.markdown import detect_line_ending
from clawback.text.strings import BYTE_ORDER_MARK, split_words

ESCALATION_COUNT = 3  # the Recurrence-Count at which the priority rises

_ENTRY_ID = r"(?:LRN|ERR|FEAT)-\d[\d-]*-\w+"
_ENTRY_HEADING = re.compile(
    rf"{BYTE_ORDER_MARK}? {{0,3}}#{{1,4}}[ \t]*[*`]*\[?({_ENTRY_ID})\]?[*`]*[ \t:：–—-]*(.*)", re.IGNORECASE
)
_HORIZONTAL_RULE = re.compile(r" {0,3}(?:-{3,}|\*{3,}|_{3,})\s*$")
_FENCE = re.compile(BYTE_ORDER_MARK + r"?[ \t]*(`{3,}(?=[^`]*$)|~{3,})(.*)")
_SECTION = re.compile(r" {0,3}#{2,5}[ \t]*([^#\s].*)")
_SECTION_NAMES = {
    *("summary", "details", "suggested_action", "error", "context", "suggested_fix", "metadata", "resolution"),
    *("requested_capability", "user_context", "complexity_estimate", "suggested_implementation"),
}


_LABEL = re.compile(r"[ \t>]*(?:[-*+][ \t]+)?(?:\*\*|__)?([A-Za-z][\w /-]{0,30}?)(?:\*\*|__)? ?[:：](?:\*\*|__)?[ \t]*")
_NEXT_LABEL = re.compile(r"[ \t][ \t|·,;]{0,8}(?=\*\*[A-Za-z][\w -]{0,30}(?:\*\*:|:\*\*))")
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
# These labels are recognized in any section. Others count only among the fields, in Metadata and in Resolution.
_GLOBAL_LABELS = {"pattern_key", "recurrence_count", "first_seen", "last_seen", "see_also", "sweep_ref"}


_OTHER_HEADING = re.compile(r" {0,3}#{1,2}[ \t]")
_ID_CHARACTERS = string.ascii_uppercase + string.digits
_FIELDS = ("Logged", "Priority", "Status", "Area", "Promoted", "Skill-Path")


class ValueSpan(NamedTuple):
    """The offsets of the value after a label such as `**Status**:`. `section` is empty above the first section."""

    name: str
    section: str
    start: int
    end: int


class SectionSpan(NamedTuple):
    name: str
    heading_start: int
    start: int
    end: int


@dataclass(frozen=True)
class LogEntry:
    """`text` is the entry byte for byte, and every property is parsed from it. Lookups ignore case and punctuation."""

    text: str

    @cached_property
    def id(self) -> str:
        return self._heading[1].upper()

    @property
    def kind(self) -> str:
        return self.id.partition("-")[0]

    @property
    def title(self) -> str:
        return self._heading[2].strip()

    def get_section(self, name: str) -> str:
        key = normalize_key(name)
        body = next((self._valid_text[span.start : span.end] for span in self.section_spans if span.name == key), "")
        return "\n".join(body.strip().splitlines())

    def get_values(self, name: str) -> list[str]:
        key = normalize_key(name)
        if key.partition("_")[0] not in self.text.lower():
            return []  # avoids parsing most entries of a long log
        return [
            self._valid_text[value.start : value.end].strip("`*") for value in self.value_spans if value.name == key
        ]

    def get_value(self, name: str) -> str:
        """Return the first field or metadata value with the label `name`, or ""."""
        return next(iter(self.get_values(name)), "")

    @property
    def summary(self) -> str:
        return self.get_section("Summary") or self.get_section("Requested Capability") or self.title

    @property
    def advice(self) -> str:
        return self.get_section("Suggested Fix") or self.get_section("Suggested Action")

    @cached_property
    def status(self) -> str:
        """One of `ENTRY_STATUSES`, or else the normalized text. The default is `pending`."""
        key = normalize_key(self.get_value("Status")).replace("wontfix", "wont_fix") or "pending"
        return _match_choice(key, ENTRY_STATUSES)

    @property
    def priority(self) -> str:
        default_priority = "high" if self.kind == "ERR" else "medium"
        return _match_choice(normalize_key(self.get_value("Priority")), ENTRY_PRIORITIES) or default_priority

    @property
    def area(self) -> str:
        return self.get_value("Area").lower()

    @cached_property
    def pattern_keys(self) -> list[str]:
        keys_text = ",".join(self.get_values("Pattern-Key"))
        return [normalize_pattern_key(key) for key in re.findall(r"[\w-]+(?:\.[\w-]+)+", keys_text)]

    @property
    def see_also(self) -> list[str]:
        return re.findall(_ENTRY_ID, " ".join(self.get_values("See Also")).upper())

    @property
    def recurrence_count(self) -> int:
        """The value of Recurrence-Count, which is user-editable. The authoritative count is in the ledger."""
        count_match = re.search(r"\d{1,9}", self.get_value("Recurrence-Count").replace(",", ""))
        return int(count_match[0]) if count_match else 1

    @property
    def logged_at(self) -> datetime | None:
        return parse_date(self.get_value("Logged")) or parse_date(self.id.partition("-")[2].rpartition("-")[0])

    @property
    def first_seen(self) -> datetime | None:
        return parse_date(self.get_value("First-Seen")) or self.logged_at

    @property
    def last_seen(self) -> datetime | None:
        return parse_date(self.get_value("Last-Seen")) or self.logged_at

    @property
    def resolved_at(self) -> datetime | None:
        return max(filter(None, map(parse_date, self.get_values("Resolved"))), default=None)

    @property
    def problems(self) -> list[str]:
        """A message for each value that is invalid or ambiguous."""
        problems = [
            f"{name} is {value!r}; expected an unambiguous date such as 2027-01-31"
            for name in ("Logged", "First-Seen", "Last-Seen", "Resolved")
            for value in self.get_values(name)
            if value and not parse_date(value)
        ]
        choice_fields = ("Status", self.status, ENTRY_STATUSES), ("Priority", self.priority, ENTRY_PRIORITIES)
        for name, value, choices in choice_fields:
            if value not in choices:
                problems.append(f"{name} is {self.get_value(name)!r}. Use one of {', '.join(choices)}")
        if self._valid_text != self.text:
            problems.append("Some of its characters are not UTF-8. Save the file as UTF-8")
        return problems

    @property
    def value_spans(self) -> list[ValueSpan]:
        return self._layout[0]

    @property
    def section_spans(self) -> list[SectionSpan]:
        return self._layout[1]

    @property
    def body_end(self) -> int:
        """The offset of the closing horizontal rule, or the length of `text` if there is none."""
        return self._layout[2]

    @cached_property
    def _valid_text(self) -> str:
        """`text` with U+FFFD for each byte that is not UTF-8. Offsets are unchanged."""
        return self.text if self.text.isascii() else _INVALID_BYTE.sub("\ufffd", self.text)

    @cached_property
    def _heading(self) -> re.Match[str]:
        heading = _ENTRY_HEADING.match(self._valid_text.splitlines()[0])
        assert heading, "expected LogEntry.text to start with an entry heading"
        return heading

    @cached_property
    def _layout(self) -> tuple[list[ValueSpan], list[SectionSpan], int]:
        values: list[ValueSpan] = []
        headings: list[tuple[str, int, int]] = []
        section, end_offset = "", len(self.text)
        for offset, line in _iter_unfenced_lines(self.text):
            if not offset or line.isspace():
                continue
            if name := _parse_section_heading(line):
                section = name
                headings.append((name, offset, offset + len(line)))
            elif _HORIZONTAL_RULE.match(line) and not self.text[offset + len(line) :].strip():
                end_offset = offset
            else:
                allows_any_label = section in ("", "metadata", "resolution")
                spans = _parse_labelled_values(line, offset, section)
                values += (span for span in spans if allows_any_label or span.name in _GLOBAL_LABELS)
        section_ends = [heading_start for _, heading_start, _ in headings[1:]] + [end_offset]
        return (
            values,
            [SectionSpan(*heading, section_end) for heading, section_end in zip(headings, section_ends, strict=False)],
            end_offset,
        )


class LogPage:
    """One file of the log: its entries and the text between them. Until an edit, `text` equals the input."""

    def __init__(self, text: str) -> None:
        self._newline = detect_line_ending(text)
        self._segments: list[LogEntry | str] = []
        offset = 0
        for start, end in _find_entry_spans(text):
            self._segments += [text[offset:start], LogEntry(text[start:end])]
            offset = end
        self._segments.append(text[offset:])

    @property
    def text(self) -> str:
        return "".join(segment if isinstance(segment, str) else segment.text for segment in self._segments)

    @property
    def entries(self) -> list[LogEntry]:
        return [segment for segment in self._segments if isinstance(segment, LogEntry)]

    def replace_entry(self, old_entry: LogEntry, new_entry: LogEntry | None) -> None:
        """Replace `old_entry`, an element of `entries`, with `new_entry`, or remove it if `new_entry` is None."""
        self._segments[list(map(id, self._segments)).index(id(old_entry))] = new_entry or ""

    def append_entry(self, entry: LogEntry) -> None:
        texts = (segment if isinstance(segment, str) else segment.text for segment in reversed(self._segments))
        trailing_text = next(filter(None, texts), "\n\n")[-4:].replace("\r\n", "\n").replace("\r", "\n")
        separator = "" if trailing_text.endswith("\n\n") else "\n" if trailing_text.endswith("\n") else "\n\n"
        self._segments += [separator.replace("\n", self._newline), LogEntry(entry.text.replace("\n", self._newline))]


def generate_entry_id(kind: str, day: datetime, seed: str, used_ids: Container[str]) -> str:
    """Return an id that is not in `used_ids`. It is derived from `seed`, so a repeated run returns the same one."""
    digest = seed.encode("utf-8", "replace")
    while True:
        digest = hashlib.sha256(digest).digest()
        # The suffix starts with a letter, so it cannot collide with manually assigned sequence numbers.
        suffix = "".join(_ID_CHARACTERS[byte % base] for byte, base in zip(digest, (26, 36, 36), strict=False))
        if (entry_id := f"{kind}-{day:%Y%m%d}-{suffix}") not in used_ids:
            return entry_id


def build_entry(
    entry_id: str,
    title: str,
    logged_at: datetime,
    priority: str,
    area: str,
    sections: Mapping[str, str],
    metadata: Mapping[str, str],
) -> LogEntry:
    fields = (
        f"**Logged**: {format_iso_time(logged_at)}\n**Priority**: {priority}\n**Status**: pending\n**Area**: {area}"
    )
    bullets = "\n".join(f"- {name}: {value}" for name, value in metadata.items() if value)
    bodies = [f"### {name}\n{body}" for name, body in {**sections, "Metadata": bullets}.items()]
    return LogEntry("\n\n".join([f"## [{entry_id}] {title}", fields, *bodies, "---", ""]))


def set_entry_value(entry: LogEntry, name: str, value: str) -> LogEntry:
    """Set a field or a metadata bullet, adding its line if there is none."""
    key = normalize_key(name)
    if span := next((span for span in entry.value_spans if span.name == key), None):
        space = "" if span.start < span.end or entry.text[span.start - 1].isspace() else " "
        return _replace_range(entry, span.start, span.end, space + value)
    if name in _FIELDS:
        fields_end = entry.section_spans[0].heading_start if entry.section_spans else entry.body_end
        return _insert_lines(entry, fields_end, f"**{name}**: {value}")
    if metadata := next((span for span in entry.section_spans if span.name == "metadata"), None):
        return _insert_lines(entry, metadata.end, f"- {name}: {value}")
    return append_entry_section(entry, "Metadata", f"- {name}: {value}")


def set_entry_section(entry: LogEntry, name: str, body: str) -> LogEntry:
    span = next((span for span in entry.section_spans if span.name == normalize_key(name)), None)
    if span is None:
        return append_entry_section(entry, name, body)
    if old_body := entry.text[span.start : span.end].rstrip():
        return _replace_range(entry, span.start, span.start + len(old_body), body)
    return _insert_lines(entry, span.end, body)


def append_entry_section(entry: LogEntry, name: str, body: str) -> LogEntry:
    return _insert_lines(entry, entry.body_end, f"\n### {name}\n{body}")


def add_recurrences(entry: LogEntry, added_count: int, first_time: datetime, last_time: datetime) -> LogEntry:
    """Add `added_count` occurrences from `first_time` to `last_time`. Raise the priority at `ESCALATION_COUNT`."""
    old_count, first_seen, last_seen = entry.recurrence_count, entry.first_seen, entry.last_seen
    entry = set_entry_value(entry, "Recurrence-Count", str(old_count + added_count)) if added_count else entry
    if not entry.get_value("First-Seen") or (first_seen and first_time.date() < first_seen.date()):
        entry = set_entry_value(entry, "First-Seen", f"{min(first_time, first_seen or first_time):%Y-%m-%d}")
    if not entry.get_value("Last-Seen") or not last_seen or last_time.date() > last_seen.date():
        entry = set_entry_value(entry, "Last-Seen", f"{max(last_time, last_seen or last_time):%Y-%m-%d}")
    if old_count < ESCALATION_COUNT <= old_count + added_count and entry.priority in ENTRY_PRIORITIES[:2]:
        entry = set_entry_value(entry, "Priority", ENTRY_PRIORITIES[ENTRY_PRIORITIES.index(entry.priority) + 1])
    return entry


def copy_line_endings(entry: LogEntry, source: LogEntry) -> LogEntry:
    """Return `entry` with the line endings and the trailing blank lines of `source`."""
    trailing_space = source.text[len(source.text.rstrip()) :]
    return LogEntry(entry.text.rstrip().replace("\n", detect_line_ending(source.text)) + trailing_space)


def reopen_entry(entry: LogEntry, reopened_at: datetime) -> LogEntry:
    return set_entry_value(set_entry_value(entry, "Status", "pending"), "Reopened", format_iso_time(reopened_at))


@lru_cache(maxsize=1024)
def normalize_key(name: str) -> str:
    return "_".join(split_words(name.lower().replace("'", "").replace("’", "")))


def normalize_pattern_key(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def _parse_section_heading(line: str) -> str:
    """Return the key of the section that `line` starts, or "". At a level other than 3, only `_SECTION_NAMES` count."""
    if not (heading := _SECTION.match(line)):
        return ""
    name = normalize_key(heading[1])
    return name if name in _SECTION_NAMES or line.lstrip().startswith("### ") else ""


def _iter_unfenced_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and the text of each line outside code fences. An unclosed fence is an ordinary line."""
    lines = text.splitlines(keepends=True)
    offset = fence_end_index = 0
    unclosed_markers: set[str] = set()
    for index, line in enumerate(lines):
        if index >= fence_end_index:
            fence = _FENCE.match(line)
            if fence and (closing_index := _find_closing_fence(lines, index, fence[1], unclosed_markers)):
                fence_end_index = closing_index + 1
            else:
                yield offset, line
        offset += len(line)


def _find_closing_fence(lines: list[str], opening_index: int, marker: str, unclosed_markers: set[str]) -> int:
    """Return the index of the line that closes `marker`, or 0. `unclosed_markers` caches failed searches."""
    if marker in unclosed_markers:
        return 0
    is_in_later_entry = False
    for index in range(opening_index + 1, len(lines)):
        fence = _FENCE.match(lines[index])
        if fence and fence[1].startswith(marker):
            if is_in_later_entry and _parse_section_heading(lines[index - 1].strip() or lines[index - 2]):
                return 0  # this fence opens a block in that entry
            if not fence[2].strip():
                return index
        is_in_later_entry = is_in_later_entry or bool(_ENTRY_HEADING.match(lines[index]))
    unclosed_markers.add(marker)
    return 0


def _parse_labelled_values(line: str, offset: int, section: str) -> Iterator[ValueSpan]:
    """Yield the values in `line`, which starts at `offset`. Multiple values require an empty `section`."""
    position, line_end = 0, len(line.rstrip())
    while label := _LABEL.match(line, position, line_end):
        separator = None if section else _NEXT_LABEL.search(line, label.end())
        value_end, position = separator.span() if separator else (line_end, line_end)
        yield ValueSpan(normalize_key(label[1]), section, offset + label.end(), offset + value_end)


def _match_choice(key: str, choices: tuple[str, ...]) -> str:
    """Return the longest prefix of `key` in `choices`, such as `resolved` for `resolved_in_v2`, or else `key`."""
    return max((choice for choice in choices if f"{key}_".startswith(f"{choice}_")), key=len, default=key)


def _find_entry_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield each entry's offsets. An entry ends after its closing rule and blank lines, or at a level 1-2 heading."""
    start_offset: int | None = None
    rule_end = 0
    for offset, line in _iter_unfenced_lines(text):
        entry_heading = _ENTRY_HEADING.match(line)
        if not entry_heading and _parse_section_heading(line):
            rule_end = 0
        elif entry_heading or _OTHER_HEADING.match(line):
            if start_offset is not None:
                yield start_offset, rule_end or offset
            start_offset, rule_end = (offset + line.startswith(BYTE_ORDER_MARK) if entry_heading else None), 0
        elif (not rule_end and _HORIZONTAL_RULE.match(line)) or (rule_end and rule_end == offset and line.isspace()):
            rule_end = offset + len(line)
    if start_offset is not None:
        yield start_offset, rule_end or len(text)


def _insert_lines(entry: LogEntry, end_offset: int, lines: str) -> LogEntry:
    """Insert `lines` after the last non-blank line before `end_offset`."""
    text_end = len(entry.text[:end_offset].rstrip())
    offset = text_end + len(next(iter(entry.text[text_end:].splitlines()), ""))
    return _replace_range(entry, offset, offset, f"\n{lines}")


def _replace_range(entry: LogEntry, start_offset: int, end_offset: int, replacement: str) -> LogEntry:
    return LogEntry(
        entry.text[:start_offset] + replacement.replace("\n", detect_line_ending(entry.text)) + entry.text[end_offset:]
    )
