"""The ledger of the failures that the sweep counted, and the entries of ERRORS.md that are rendered from it.

Unlike the user-editable Recurrence-Count, the ledger is written only by the sweep.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import Annotated

from pydantic import Field

from clawback.core.records import Document, Time
from clawback.core.state import StateFile
from clawback.error_log.entries import ESCALATION_COUNT, LogEntry, build_entry
from clawback.text.formatting import truncate_line
from clawback.text.markdown import format_code_block, format_code_span, format_excerpt
from clawback.text.strings import compute_digest

MAX_SIGNATURES = 2_000
MAX_OCCURRENCES = 10_000


SWEEP_SOURCE = "openclaw-error-sweep"
NO_FIX_TEXT = "None seen yet. Write one here and resolve this entry, or delete the entry if it is noise."
CONFIRMED_FIX_PREFIX = "This worked:"
UNCONFIRMED_FIX_PREFIX = "Unconfirmed, because outside text may have steered it:"
_AREAS = dict.fromkeys(("api", "build", "runtime"), "backend") | {"auth": "config", "config": "config"}


# A ledger has thousands of these records. As pydantic models they would need several times the memory.
@dataclass(slots=True)
class Occurrence:
    session: str
    conversation: str
    turn_id: str
    call_id: str
    at: Time
    clean: Annotated[
        bool, Field(description="No external sender started its turn, and no network content preceded it.")
    ]


@dataclass(slots=True)
class FailureSample:
    """The occurrence that the log entry shows."""

    session: str = ""
    conversation: str = ""
    session_key: str = ""
    excerpt: str = ""
    attempt: str = ""


@dataclass(slots=True)
class KnownFix:
    session: str
    conversation: str
    call_id: str
    at: Annotated[Time, Field(description="The time of the failure that it fixed.")]
    advice: str
    clean: bool


@dataclass(slots=True, kw_only=True)
class FailureStats:
    """All failures with one signature."""

    entry_id: Annotated[str, Field(description="Its entry in ERRORS.md, which may since have been removed.")] = ""
    tool: str
    pattern_key: str
    sample: FailureSample
    fix: KnownFix | None = None
    first_seen: Time
    occurrences: Annotated[list[Occurrence], Field(min_length=1, description="Oldest first.")]
    earlier: Annotated[dict[date, int], Field(description="The count of evicted occurrences by day.")] = field(
        default_factory=dict
    )
    horizon: Annotated[Time | None, Field(description="The time of the newest evicted occurrence.")] = None

    @property
    def excerpt(self) -> str:
        return self.sample.excerpt

    @property
    def count(self) -> int:
        return len(self.occurrences) + sum(self.earlier.values())

    @property
    def last_seen(self) -> datetime:
        return self.occurrences[-1].at

    @property
    def retention_time(self) -> datetime:
        """The sort key for eviction: `last_seen`, plus 30 days if the failure has recurred or has a fix."""
        return self.last_seen + timedelta(days=30 if self.count > 1 or self.fix else 0)

    def count_by_day(self) -> Counter[date]:
        return Counter(self.earlier) + Counter(occurrence.at.date() for occurrence in self.occurrences)


class Ledger(Document):
    """Counted failures by signature. The Recurrence-Counts in ERRORS.md rise with it."""

    tallies: dict[str, FailureStats] = Field(default_factory=dict)
    horizon: Time | None = Field(default=None, description="When the newest dropped signature was last seen.")
    forgotten: list[str] = Field(default_factory=list, description="Conversations never to count again.")

    def evict_excess(self) -> dict[str, FailureStats]:
        """Enforce `MAX_SIGNATURES` and `MAX_OCCURRENCES`, and return the evicted records by signature."""
        signatures = sorted(self.tallies, key=lambda signature: (self.tallies[signature].retention_time, signature))
        evicted_stats = {signature: self.tallies.pop(signature) for signature in signatures[:-MAX_SIGNATURES]}
        self.horizon = max(
            filter(None, [self.horizon, *(failure_stats.last_seen for failure_stats in evicted_stats.values())]),
            default=None,
        )
        counts, max_count = [len(failure_stats.occurrences) for failure_stats in self.tallies.values()], MAX_OCCURRENCES
        while sum(min(count, max_count) for count in counts) > MAX_OCCURRENCES:
            max_count = max_count * 9 // 10
        for failure_stats in self.tallies.values():
            for occurrence in failure_stats.occurrences[:-max_count]:
                day = occurrence.at.date()
                failure_stats.earlier[day], failure_stats.horizon = failure_stats.earlier.get(day, 0) + 1, occurrence.at
            del failure_stats.occurrences[:-max_count]
        return evicted_stats


FAILURE_LEDGER = StateFile(".clawback/failures.json", Ledger)


def render_sweep_entry(signature: str, tally: FailureStats, see_also: Iterable[str] = ()) -> LogEntry:
    metadata = {
        "Source": SWEEP_SOURCE,
        "Reproducible": "unknown",
        "See Also": ", ".join(see_also),
        "Pattern-Key": tally.pattern_key,
        "Recurrence-Count": str(tally.count),
        "First-Seen": f"{tally.first_seen:%Y-%m-%d}",
        "Last-Seen": f"{tally.last_seen:%Y-%m-%d}",
        "Sweep-Ref": format_sweep_reference(signature, tally.count),
    }
    priority = "high" if tally.count >= ESCALATION_COUNT else "medium"
    area = "tests" if "test" in tally.pattern_key else _AREAS.get(tally.pattern_key.partition(".")[0], "infra")
    title = f"{format_excerpt(tally.tool, 60)}: {tally.pattern_key}"
    return build_entry(tally.entry_id, title, tally.first_seen, priority, area, render_sweep_sections(tally), metadata)


def render_sweep_sections(tally: FailureStats) -> dict[str, str]:
    sample = tally.sample
    context = {
        "Tool": tally.tool,
        "Tried": sample.attempt,
        "Session": sample.session,
        "Session key": sample.session_key,
    }
    excerpt = truncate_line(sample.excerpt, 201).replace("```", "'''")
    tool = format_code_span(truncate_line(tally.tool, 60))
    return {
        "Summary": f"A call to {tool} failed: {format_excerpt(excerpt, 100)}".strip(),
        "Error": format_code_block(excerpt),
        "Context": "\n".join(
            f"- {name}: {format_code_span(truncate_line(value, 200))}" for name, value in context.items() if value
        ),
        "Suggested Fix": format_fix(tally.fix),
    }


def format_fix(fix: KnownFix | None) -> str:
    if fix is None:
        return NO_FIX_TEXT
    prefix = CONFIRMED_FIX_PREFIX if fix.clean else UNCONFIRMED_FIX_PREFIX
    return f"{prefix} {format_excerpt(fix.advice, 600)}"


def format_sweep_reference(signature: str, count: int) -> str:
    """Return a Sweep-Ref: the digest of `signature`, and the `count` of occurrences that the entry already includes."""
    return f"{_compute_signature_digest(signature)}/{count}"


def parse_sweep_count(entry: LogEntry) -> int | None:
    match = re.fullmatch(r"\w+/(\d{1,12})", entry.get_value("Sweep-Ref"))
    return int(match[1]) if match else None


def is_sweep_entry(entry: LogEntry) -> bool:
    return bool(entry.get_value("Sweep-Ref")) or entry.get_value("Source").lower() == SWEEP_SOURCE


def has_fix(entry: LogEntry) -> bool:
    """Return whether `entry` has a fix. The add-on's sweep entries have no Sweep-Ref, and only generic advice."""
    return entry.advice not in ("", NO_FIX_TEXT) and (bool(entry.get_value("Sweep-Ref")) or not is_sweep_entry(entry))


def index_entries_by_signature(entries: Iterable[LogEntry], ledger: Ledger) -> dict[str, LogEntry]:
    """Map each signature in `ledger` to its entry, matched by Sweep-Ref or, if that was removed, by entry id."""
    entries_by_key: dict[str, LogEntry] = {}
    for entry in entries:
        entries_by_key.setdefault(entry.get_value("Sweep-Ref").partition("/")[0].lower(), entry)
        entries_by_key.setdefault(entry.id, entry)
    matches = {signature: entries_by_key.get(_compute_signature_digest(signature)) for signature in ledger.tallies}
    matched_ids = {id(entry) for entry in matches.values()}
    for signature, failure_stats in ledger.tallies.items():
        if (
            not matches[signature]
            and failure_stats.entry_id
            and id(entries_by_key.get(failure_stats.entry_id)) not in matched_ids
        ):
            matches[signature] = entries_by_key.get(failure_stats.entry_id)
    return {signature: entry for signature, entry in matches.items() if entry}


def _compute_signature_digest(signature: str) -> str:
    return compute_digest(signature, 12)
