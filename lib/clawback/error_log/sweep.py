"""One sweep: count the scanned failures in the ledger, update ERRORS.md from it, and print the result.

The page is written before the ledger. After a crash between the two writes, the same changes are applied to a page that
already has them, so every update of the page is idempotent.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import batched
from typing import Any

from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.stdio import emit_json, is_json_output, print_stderr, print_stdout
from clawback.error_log.layout import PLACEHOLDER_KEYS, get_learnings_directory, get_page_path
from clawback.error_log.scanner import ScannedFailure, scan_feed
from clawback.evidence.failures import Failure
from clawback.host.feed import Feed
from clawback.text.formatting import format_count, truncate_line
lazy from clawback.error_log.entries import (
    LogEntry,
    LogPage,
    add_recurrences,
    copy_line_endings,
    generate_entry_id,
    reopen_entry,
    set_entry_section,
    set_entry_value,
)
lazy from clawback.error_log.ledger import (
    FAILURE_LEDGER,
    NO_FIX_TEXT,
    FailureSample,
    FailureStats,
    KnownFix,
    Ledger,
    Occurrence,
    format_fix,
    format_sweep_reference,
    index_entries_by_signature,
    parse_sweep_count,
    render_sweep_entry,
    render_sweep_sections,
)
lazy from clawback.error_log.store import ConcurrentEditError, edit_page

MAX_UNEDITED_ENTRY_COUNT = 200
_MAX_LINK_COUNT = 3
_MAX_PRINTED_CAUSE_COUNT = 40
_BATCH_SIZE = 5_000  # failures per write, so that memory does not grow with the input


def print_failures(ctx: Context, feed: Feed) -> None:
    """Print every failure in `feed` without modifying any file."""
    printer = _FailurePrinter(ctx)
    with scan_feed(feed) as scanned_failures:
        printer.add_failures(scan_result.failure for scan_result in scanned_failures if not scan_result.is_context)
    printer.print_summary(feed, "failure")
    directory = get_learnings_directory(ctx)
    print_stderr(f"Nothing was written, as there is no {directory}. `sweep-errors --init` creates it and keeps a log.")


def sweep_into_log(ctx: Context, feed: Feed, *, has_cursor: bool, after_write: Callable[[], None]) -> None:
    """Record and print the failures in `feed`. `after_write` runs before the cursor is saved, so a crash repeats it."""
    printer, outcome_counts = _FailurePrinter(ctx), Counter[str]()
    with hold_lock(ctx, "sweep-errors") if has_cursor else nullcontext():
        with scan_feed(feed) as scanned_failures:
            for batch in batched(scanned_failures, _BATCH_SIZE, strict=False):
                printer.add_failures(record_failures(ctx, batch, outcome_counts))
        after_write()
        sys.stdout.flush()
        feed.save_cursor()
    printer.print_summary(feed, "new failure" if has_cursor else "failure")
    _print_outcome_counts(ctx, outcome_counts)


def record_failures(ctx: Context, batch: Sequence[ScannedFailure], outcome_counts: Counter[str]) -> list[Failure]:
    """Write `batch`, and add the outcomes to `outcome_counts`. Return the failures that no earlier run has printed."""
    with hold_lock(ctx, FAILURE_LEDGER.get_path(ctx)):
        try:
            changes = _write_batch(ctx, batch, outcome_counts)
        except ConcurrentEditError:
            changes = _write_batch(ctx, batch, outcome_counts)
    recorded_ids = {id(failure) for change in changes.values() for failure in change.failures}
    return [
        scan_result.failure
        for scan_result in batch
        if not scan_result.is_reread or id(scan_result.failure) in recorded_ids
    ]


class FailureStatsChange:
    """The effect of one batch on the `FailureStats` of one signature."""

    def __init__(self, previous_stats: FailureStats | None) -> None:
        self.previous_stats = previous_stats
        self.occurrence_times: list[datetime] = []  # of the new occurrences, oldest first
        self.failures: list[Failure] = []  # those that were counted or had a better fix


def _write_batch(
    ctx: Context, batch: Sequence[ScannedFailure], outcome_counts: Counter[str]
) -> dict[str, FailureStatsChange]:
    ledger = FAILURE_LEDGER.read_state(ctx)
    if changes := _count_failures(ledger, batch):
        with edit_page(ctx, "ERR") as page:
            batch_counts = reconcile_page(page, ledger, changes)
        outcome_counts.update(batch_counts)
    # Written even if unchanged: a killed run may have written the ledger but not its last good copy.
    FAILURE_LEDGER.write_state(ctx, ledger)
    return changes


def _count_failures(ledger: Ledger, batch: Sequence[ScannedFailure]) -> dict[str, FailureStatsChange]:
    """Add `batch` to `ledger`, and return the changes by signature. A failure that is already counted is skipped."""
    forgotten_conversations = set(ledger.forgotten)
    failures_by_signature = defaultdict(list)
    for scanned_failure in sorted(
        batch,
        key=lambda scan_result: (scan_result.failure.at, scan_result.failure.session, scan_result.failure.call_id),
    ):
        if scanned_failure.failure.conversation not in forgotten_conversations:
            failures_by_signature[scanned_failure.failure.signature].append(scanned_failure)
    changes = {
        signature: _update_failure_stats(ledger, signature, group) for signature, group in failures_by_signature.items()
    }
    return {signature: change for signature, change in changes.items() if change.failures}


def _update_failure_stats(ledger: Ledger, signature: str, group: list[ScannedFailure]) -> FailureStatsChange:
    change = FailureStatsChange(old_stats := ledger.tallies.get(signature))
    failure_stats = replace(old_stats, occurrences=[*old_stats.occurrences]) if old_stats else None
    eviction_cutoff = old_stats.horizon if old_stats else ledger.horizon
    counted_keys = {
        key for occurrence in (old_stats.occurrences if old_stats else ()) for key in _get_call_keys(occurrence)
    }
    for failure, _, is_context in group:
        is_evicted = eviction_cutoff is not None and failure.at <= eviction_cutoff
        is_new = not (is_context or is_evicted) and counted_keys.isdisjoint(_get_call_keys(failure))
        if is_new:
            counted_keys.update(_get_call_keys(failure))
            change.occurrence_times.append(failure.at)
            failure_stats = _add_occurrence(failure_stats, failure, eviction_cutoff)
        if failure_stats and (_update_fix(failure_stats, failure) or is_new):
            change.failures.append(failure)
    if failure_stats and change.failures:
        failure_stats.occurrences.sort(key=lambda occurrence: (occurrence.at, occurrence.session, occurrence.call_id))
        ledger.tallies[signature] = failure_stats
    return change


def _get_call_keys(record: Occurrence | Failure) -> tuple[tuple[object, ...], ...]:
    """Return deduplication keys for `record`, by turn id and by timestamp. Some providers reuse call ids."""
    return (record.session, record.call_id, record.turn_id), (record.session, record.call_id, record.at)


def _add_occurrence(
    failure_stats: FailureStats | None, failure: Failure, eviction_cutoff: datetime | None
) -> FailureStats:
    occurrence = Occurrence(
        session=failure.session,
        conversation=failure.conversation,
        turn_id=failure.turn_id,
        call_id=failure.call_id,
        at=failure.at,
        clean=not failure.is_external,
    )
    if failure_stats is None:
        return FailureStats(
            tool=failure.tool,
            pattern_key=failure.pattern_key,
            sample=_build_sample(failure),
            first_seen=failure.at,
            occurrences=[occurrence],
            horizon=eviction_cutoff,
        )
    failure_stats.occurrences.append(occurrence)
    if failure.at < failure_stats.first_seen or not failure_stats.sample.session:
        failure_stats.sample, failure_stats.first_seen = (
            _build_sample(failure),
            min(failure.at, failure_stats.first_seen),
        )
    return failure_stats


def _build_sample(failure: Failure) -> FailureSample:
    return FailureSample(
        session=failure.session,
        conversation=failure.conversation,
        session_key=failure.session_key,
        excerpt=failure.excerpt,
        attempt=failure.attempt,
    )


def _update_fix(failure_stats: FailureStats, failure: Failure) -> bool:
    """Store `failure.fix` if it ranks higher, and return whether it did. The sort key is `clean`, then time."""
    fix, known_fix = failure.fix, failure_stats.fix
    if fix is None:
        return False
    rank = (fix.clean, failure.at, failure.session, fix.call_id)
    if known_fix and rank <= (known_fix.clean, known_fix.at, known_fix.session, known_fix.call_id):
        return False
    failure_stats.fix = KnownFix(
        session=failure.session,
        conversation=failure.conversation,
        call_id=fix.call_id,
        at=failure.at,
        advice=fix.advice,
        clean=fix.clean,
    )
    return True


def reconcile_page(page: LogPage, ledger: Ledger, changes: Mapping[str, FailureStatsChange]) -> Counter[str]:
    """Apply `changes` to `page`. Count the causes: `added`, `updated`, `reopened`, `omitted` and `evicted`."""
    entries = index_entries_by_signature(page.entries, ledger)
    manual_entries = [entry for entry in page.entries if not entry.get_value("Sweep-Ref")]
    evicted_stats = ledger.evict_excess()
    stats_by_signature = ledger.tallies | evicted_stats
    _assign_entry_ids(ledger, entries, {entry.id for entry in page.entries})
    outcome_counts = Counter(evicted=len(evicted_stats))

    unedited_entries = {}
    for signature, entry in entries.items():
        failure_stats, change = stats_by_signature[signature], changes.get(signature)
        # An entry that equals a rendering of its ledger record is unedited, so it can be regenerated or omitted.
        versions = [failure_stats, change.previous_stats] if change and change.previous_stats else [failure_stats]
        related_ids = _find_related_ids(versions[-1], manual_entries) if entry.see_also else []
        renderings = [
            copy_line_endings(render_sweep_entry(signature, version, related_ids), entry) for version in versions
        ]
        if entry in renderings:
            new_entry = unedited_entries[signature] = entry if entry == renderings[0] else renderings[0]
        else:
            new_entry = _update_edited_entry(entry, signature, failure_stats, change) if change else entry
        if new_entry != entry:
            page.replace_entry(entry, new_entry)
            outcome_counts["updated" if new_entry.status == entry.status else "reopened"] += 1

    # A deleted entry is restored only by a failure that is newer than all of those that it counted.
    missing_signatures = {
        signature
        for signature, change in changes.items()
        if signature not in entries
        if not change.previous_stats or stats_by_signature[signature].last_seen > change.previous_stats.last_seen
    }
    candidate_signatures = {*unedited_entries, *missing_signatures}.difference(evicted_stats)
    retained_signatures = set(
        sorted(candidate_signatures, key=lambda signature: (stats_by_signature[signature].retention_time, signature))[
            -MAX_UNEDITED_ENTRY_COUNT:
        ]
    )
    for signature in unedited_entries.keys() - retained_signatures:
        page.replace_entry(unedited_entries[signature], None)
    for signature in sorted(
        missing_signatures & retained_signatures,
        key=lambda signature: (stats_by_signature[signature].first_seen, signature),
    ):
        failure_stats = stats_by_signature[signature]
        page.append_entry(
            render_sweep_entry(signature, failure_stats, _find_related_ids(failure_stats, manual_entries))
        )
    return outcome_counts + Counter(
        added=len(missing_signatures & retained_signatures),
        omitted=len(candidate_signatures) - len(retained_signatures),
    )


def _assign_entry_ids(ledger: Ledger, entries: Mapping[str, LogEntry], page_ids: set[str]) -> None:
    used_ids = {failure_stats.entry_id for failure_stats in ledger.tallies.values()} | page_ids
    for signature, failure_stats in ledger.tallies.items():
        if signature in entries:
            failure_stats.entry_id = entries[signature].id
        elif not failure_stats.entry_id or failure_stats.entry_id in page_ids:
            failure_stats.entry_id = generate_entry_id("ERR", failure_stats.first_seen, signature, used_ids)
            used_ids.add(failure_stats.entry_id)


def _update_edited_entry(
    entry: LogEntry, signature: str, failure_stats: FailureStats, change: FailureStatsChange
) -> LogEntry:
    old_stats, included_count = change.previous_stats, parse_sweep_count(entry)
    if included_count is None:
        included_count = old_stats.count if old_stats else entry.recurrence_count
    added_count = max(0, failure_stats.count - included_count)
    if added_count and entry.status == "resolved" and (resolved_at := _get_resolution_time(entry, old_stats)):
        recurred_at = next((timestamp for timestamp in change.occurrence_times if timestamp > resolved_at), None)
        entry = reopen_entry(entry, recurred_at) if recurred_at else entry
    if change.occurrence_times:
        entry = add_recurrences(entry, added_count, failure_stats.first_seen, failure_stats.last_seen)
        entry = set_entry_value(entry, "Sweep-Ref", format_sweep_reference(signature, failure_stats.count))
    generated_fixes = ("", NO_FIX_TEXT, format_fix(old_stats.fix if old_stats else None))
    if failure_stats.fix and entry.get_section("Suggested Fix") in generated_fixes:
        entry = set_entry_section(entry, "Suggested Fix", format_fix(failure_stats.fix))
    if old_stats and not old_stats.sample.session:  # `delete_conversation` cleared its sample
        for name, old_text in render_sweep_sections(old_stats).items():
            if entry.get_section(name) == old_text:
                entry = set_entry_section(entry, name, render_sweep_sections(failure_stats)[name])
    return entry


def _get_resolution_time(entry: LogEntry, old_stats: FailureStats | None) -> datetime | None:
    """Return the later of the Resolved date and the last counted failure, which the resolution also covers."""
    last_counted_at = old_stats.last_seen if old_stats else entry.last_seen and entry.last_seen + timedelta(days=1)
    return max(filter(None, [entry.resolved_at, last_counted_at]), default=None)


def _find_related_ids(failure_stats: FailureStats, entries: list[LogEntry]) -> list[str]:
    """Return the ids of the `entries` that contain `failure_stats.excerpt`, then of those with its Pattern-Key."""
    quoting_ids = [entry.id for entry in entries if failure_stats.excerpt and failure_stats.excerpt in entry.text]
    same_key_ids = [
        entry.id for entry in entries if failure_stats.pattern_key in set(entry.pattern_keys) - PLACEHOLDER_KEYS
    ]
    return list(dict.fromkeys(quoting_ids + same_key_ids))[:_MAX_LINK_COUNT]


class _FailurePrinter:
    """Prints a JSON line for each failure or, on a terminal, each cause once."""

    def __init__(self, ctx: Context) -> None:
        self._is_json = is_json_output(ctx)
        self._counts = Counter[str]()  # by signature
        self._examples: dict[str, Failure] = {}
        self._fixed_count = 0

    def add_failures(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            self._counts[failure.signature] += 1
            self._fixed_count += failure.fix is not None
            if self._is_json:
                emit_json(_build_failure_record(failure))
            elif failure.fix or failure.signature not in self._examples:
                self._examples[failure.signature] = failure

    def print_summary(self, feed: Feed, noun: str) -> None:
        """Print the most frequent causes, the read errors of `feed`, and the total as a count of `noun`."""
        examples = sorted(
            self._examples.values(), key=lambda failure: (-self._counts[failure.signature], failure.fix is None)
        )
        for failure in examples[:_MAX_PRINTED_CAUSE_COUNT]:
            print_stdout(_format_cause(failure, self._counts[failure.signature]))
        if omitted_count := len(examples[_MAX_PRINTED_CAUSE_COUNT:]):
            print_stdout(f"… and {format_count(omitted_count, 'rarer cause')}. --json prints every failure.")
        sys.stdout.flush()
        feed.report_problems()
        if self._counts:
            failures, causes = format_count(self._counts.total(), noun), format_count(len(self._counts), "cause")
            print_stderr(f"Found {failures} with {causes}; a fix was seen for {self._fixed_count:,}.")
        else:
            print_stderr(f"Found no {noun}s.")


def _print_outcome_counts(ctx: Context, counts: Counter[str]) -> None:
    if parts := [f"{counts[outcome]:,} {outcome}" for outcome in ("added", "updated", "reopened") if counts[outcome]]:
        prefix = "Dry run, nothing written. " if ctx.dry_run else ""
        print_stderr(f"{prefix}Entries in {get_page_path(ctx, 'ERR')}: {', '.join(parts)}.")
    if counts["omitted"]:
        causes = format_count(counts["omitted"], "older cause")
        print_stderr(
            f"ERRORS.md holds {MAX_UNEDITED_ENTRY_COUNT} unedited entries, so it omits {causes} until they recur."
        )
    if counts["evicted"]:
        print_stderr(f"The ledger is full, and has dropped {format_count(counts['evicted'], 'old cause')}.")


def _build_failure_record(failure: Failure) -> dict[str, Any]:
    fix = failure.fix
    return {
        "session": failure.session,
        "call_id": failure.call_id,
        "tool": failure.tool,
        "pattern_key": failure.pattern_key,
        "signature": failure.signature,
        "excerpt": failure.excerpt,
        "fix_call_id": fix.call_id if fix else None,
        "fix": fix.advice if fix else None,
        "fix_clean": fix.clean if fix else None,
        "at": failure.at,
        "conversation": failure.conversation,
        "speaker": failure.speaker,
    }


def _format_cause(failure: Failure, failure_count: int) -> str:
    lines = [f"{failure_count:>4,}×  {failure.pattern_key}  ({failure.tool})", truncate_line(failure.excerpt, 110)]
    if failure.attempt:
        lines.append(f"tried: {truncate_line(failure.attempt, 103)}")
    if fix := failure.fix:
        lines.append(f"{'fix' if fix.clean else 'unconfirmed fix'}: {truncate_line(fix.advice, 220)}")
    return "\n       ".join(lines) + "\n"
