"""Merge the candidates of a simplify-and-harden report into LEARNINGS.md as recurrences or new entries."""

from collections.abc import Sequence
from datetime import datetime

import yaml
from pydantic import AliasPath, Field, ValidationError

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import Record, format_validation_error
from clawback.error_log.entries import (
    LogEntry,
    LogPage,
    add_recurrences,
    build_entry,
    generate_entry_id,
    normalize_pattern_key,
    reopen_entry,
    set_entry_value,
)
from clawback.error_log.layout import PLACEHOLDER_KEYS
from clawback.error_log.ledger import is_sweep_entry
from clawback.error_log.store import edit_page, sanitize_line
from clawback.text.redaction import redact_text
from clawback.text.similarity import is_near_duplicate
from clawback.text.strings import compute_digest
from clawback.turns import MAX_NESTING_DEPTH, NESTING_LIMIT

MAX_REPORT_MEGABYTES = 1
_MAX_EXPANDED_CHARS = 4_000_000
_MAX_REPORT_ID_COUNT = 20  # in the Events value of an entry


class _Candidate(Record):
    pattern_key: str = Field(pattern=r"^\s*[\w-]+(\.[\w-]+)+\s*$")
    summary: str | None = None
    suggested_rule: str | None = None
    finding_type: str | None = None
    source_file: str | None = None

    @property
    def summary_line(self) -> str:
        return sanitize_line(self.summary or self.suggested_rule or self.pattern_key)


class _Report(Record):
    candidates: list[_Candidate] | None = Field(
        validation_alias=AliasPath("simplify_and_harden", "learning_loop", "candidates")
    )


def fold_report(ctx: Context, data: bytes, name: str) -> list[LogEntry]:
    """Log the YAML or JSON report in `data`, and return each candidate's entry. The merge is idempotent."""
    report_id, candidates = _parse_report(data, name)
    if not candidates:
        return []
    with edit_page(ctx, "LRN") as page:
        return [_merge_candidate(page, candidate, report_id, ctx.now) for candidate in candidates]


def _parse_report(data: bytes, source_name: str) -> tuple[str, list[_Candidate]]:
    """Return a digest of the report's content, and its candidates. `source_name` is used in error messages."""
    try:
        _check_document_limits(data)
        document = yaml.safe_load(data)
        report = _Report.model_validate(document if isinstance(document, dict) else {})
    except (yaml.YAMLError, ValueError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else redact_text(str(error))
        cause = " ".join(cause.split())
        raise ClawbackError(
            f"{source_name} is not a simplify-and-harden report ({cause}). Nothing was logged."
        ) from error
    return compute_digest(repr(document), 8), report.candidates or []


def _check_document_limits(data: bytes) -> None:
    """Raise ValueError if `data` exceeds `MAX_NESTING_DEPTH`, or `_MAX_EXPANDED_CHARS` after alias expansion."""
    expanded_size = 0
    open_collections: list[tuple[str | None, int]] = []  # (anchor, `expanded_size` at its start)
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(data, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, expanded_size))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_size = open_collections.pop()
            anchor_sizes[anchor] = expanded_size - start_size
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value)
        expanded_size += 1 + (
            anchor_sizes.get(event.anchor, 0) if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent) else 0
        )
        if len(open_collections) > MAX_NESTING_DEPTH:
            raise ValueError(f"the document exceeds {NESTING_LIMIT}")
        if expanded_size > _MAX_EXPANDED_CHARS:
            raise ValueError(f"alias expansion exceeds the limit of {_MAX_EXPANDED_CHARS:,} characters")


def _merge_candidate(page: LogPage, candidate: _Candidate, report_id: str, now: datetime) -> LogEntry:
    entries = page.entries
    if duplicate := _find_duplicate_entry(entries, candidate):
        page.replace_entry(duplicate, entry := _count_recurrence(duplicate, report_id, now))
    else:
        page.append_entry(
            entry := _build_candidate_entry(candidate, report_id, now, {page_entry.id for page_entry in entries})
        )
    return entry


def _find_duplicate_entry(entries: Sequence[LogEntry], candidate: _Candidate) -> LogEntry | None:
    """Match by Pattern-Key, or else by summary. The sweep's entries are skipped, because many share one key."""
    entries = [entry for entry in entries if not is_sweep_entry(entry)]
    keys, summary = {normalize_pattern_key(candidate.pattern_key)} - PLACEHOLDER_KEYS, candidate.summary_line
    if entry := next((entry for entry in entries if not keys.isdisjoint(entry.pattern_keys)), None):
        return entry
    # Two different keys mean two different causes, even if the summaries are similar.
    comparable_entries = (entry for entry in entries if not (keys and set(entry.pattern_keys) - PLACEHOLDER_KEYS))
    return next((entry for entry in comparable_entries if is_near_duplicate(entry.summary, summary)), None)


def _count_recurrence(entry: LogEntry, report_id: str, now: datetime) -> LogEntry:
    report_ids = entry.get_value("Events").split()
    if report_id in report_ids:
        return entry
    entry = set_entry_value(entry, "Events", " ".join([*report_ids, report_id][-_MAX_REPORT_ID_COUNT:]))
    entry = add_recurrences(entry, 1, now, now)
    return reopen_entry(entry, now) if entry.status == "resolved" else entry


def _build_candidate_entry(candidate: _Candidate, report_id: str, now: datetime, used_ids: set[str]) -> LogEntry:
    finding_type = candidate.finding_type or candidate.pattern_key
    sections = {
        "Summary": candidate.summary_line,
        "Details": sanitize_line(f"Found by a simplify-and-harden pass: {finding_type}."),
        "Suggested Action": sanitize_line(candidate.suggested_rule or ""),
    }
    metadata = {
        "Source": "simplify-and-harden",
        "Related Files": sanitize_line(candidate.source_file or ""),
        "Pattern-Key": sanitize_line(normalize_pattern_key(candidate.pattern_key)),
        "Recurrence-Count": "1",
        "First-Seen": f"{now:%Y-%m-%d}",
        "Last-Seen": f"{now:%Y-%m-%d}",
        "Events": report_id,
    }
    entry_id = generate_entry_id("LRN", now, candidate.pattern_key, used_ids)
    return build_entry(entry_id, "best_practice", now, "medium", "backend", sections, metadata)
