"""Read and edit the files of `.learnings/`. The directory is the opt-in, so only `create_error_log` creates it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_text, write_text
from clawback.error_log.entries import LogEntry, LogPage, append_entry_section, set_entry_section, set_entry_value
from clawback.error_log.layout import PAGE_FILE_NAMES, EntryKind, EntryStatus, get_learnings_directory, get_page_path
from clawback.error_log.ledger import (
    FAILURE_LEDGER,
    FailureSample,
    FailureStats,
    KnownFix,
    Occurrence,
    format_sweep_reference,
    has_fix,
    index_entries_by_signature,
    is_sweep_entry,
    parse_sweep_count,
    render_sweep_sections,
)
from clawback.text.dates import format_iso_time
from clawback.text.formatting import format_suggestion
from clawback.text.markdown import escape_inline
from clawback.text.redaction import redact_text

PAGE_HEADERS: dict[EntryKind, str] = {
    "LRN": "# Learnings\n\nCorrections, insights, gaps in knowledge and better ways of working.\n\n---\n\n",
    "ERR": "# Errors\n\nCommands, tools and services that failed, and what mended them.\n\n---\n\n",
    "FEAT": "# Feature Requests\n\nWhat the user wished that the agent could do.\n\n---\n\n",
}


PROMOTION_OCCURRENCE_COUNT = 3
PROMOTION_TASK_COUNT = 2
PROMOTION_WINDOW = timedelta(days=30)


class ConcurrentEditError(ClawbackError):
    """A program that does not use Clawback's lock changed a page during `edit_page`."""


def create_error_log(ctx: Context) -> list[Path]:
    """Create the missing files, and return their paths. A `.gitignore` is added only if no page exists yet."""
    contents = {get_page_path(ctx, kind): header for kind, header in PAGE_HEADERS.items()}
    if not any(path.exists() for path in contents):
        contents = {get_learnings_directory(ctx) / ".gitignore": "*\n", **contents}
    created_paths = []
    for path, text in contents.items():
        with hold_lock(ctx, path):
            if not path.exists():
                write_text(ctx, path, text)
                created_paths.append(path)
    return created_paths


def read_log_entries(ctx: Context, *kinds: EntryKind) -> list[LogEntry]:
    """Return the entries in the pages of `kinds`, by default all three."""
    pages = (LogPage(read_text(get_page_path(ctx, kind))) for kind in kinds or PAGE_FILE_NAMES)
    return [entry for page in pages for entry in page.entries]


@contextmanager
def edit_page(ctx: Context, kind: EntryKind) -> Iterator[LogPage]:
    """Yield the page of `kind` under its lock. Write it on exit, unless it is unchanged or the block raises."""
    if not (directory := get_learnings_directory(ctx)).is_dir():
        raise ClawbackError(f"There is no {directory}. Create it with `sweep-errors --init`.")
    path = get_page_path(ctx, kind)
    with hold_lock(ctx, path):
        stored_text = read_text(path)
        page = LogPage(old_text := stored_text or PAGE_HEADERS[kind])
        yield page
        if (new_text := page.text) != old_text:
            if read_text(path) != stored_text:
                raise ConcurrentEditError(f"{path} changed during the update, and was not overwritten. Run this again.")
            write_text(ctx, path, new_text)


def set_entry_status(
    ctx: Context, entry_id: str, status: EntryStatus, *, notes: str = "", commit: str = "", target: str = ""
) -> LogEntry:
    """Set `status` and return the entry. `notes` and `commit` fill its Resolution; `target` is a promotion path."""
    kinds_by_id = {entry.id: kind for kind in PAGE_FILE_NAMES for entry in read_log_entries(ctx, kind)}
    if kind := kinds_by_id.get(entry_id.upper()):
        with edit_page(ctx, kind) as page:
            for entry in page.entries:
                if entry.id == entry_id.upper():
                    page.replace_entry(entry, new_entry := _apply_status(entry, status, ctx.now, notes, commit, target))
                    return new_entry
    suggestion = format_suggestion(entry_id, kinds_by_id)
    raise ClawbackError(f"There is no entry {entry_id} in {get_learnings_directory(ctx)}.{suggestion}")


def _apply_status(
    entry: LogEntry, status: EntryStatus, now: datetime, notes: str, commit: str, target: str
) -> LogEntry:
    is_changed = entry.status != status
    entry = set_entry_value(entry, "Status", status) if is_changed else entry
    if status in ("resolved", "wont_fix") and is_changed:
        values = {"Resolved": format_iso_time(now), "Commit/PR": sanitize_line(commit), "Notes": sanitize_line(notes)}
        body = "\n".join(f"- **{name}**: {value}" for name, value in values.items() if value)
        return append_entry_section(entry, "Resolution", body)
    if target and status in ("promoted", "promoted_to_skill"):
        return set_entry_value(entry, "Promoted" if status == "promoted" else "Skill-Path", sanitize_line(target))
    return entry


def sanitize_line(text: str) -> str:
    """Return untrusted `text` as one line, with secrets redacted and Markdown escaped."""
    return escape_inline(redact_text(text))


def read_entries_with_stats(ctx: Context) -> list[tuple[LogEntry, FailureStats | None]]:
    """Return every entry of the log with its `FailureStats` from the ledger, or None."""
    entries, ledger = read_log_entries(ctx), FAILURE_LEDGER.read_state(ctx)
    stats_by_entry = {
        id(entry): ledger.tallies[key] for key, entry in index_entries_by_signature(entries, ledger).items()
    }
    return [(entry, stats_by_entry.get(id(entry))) for entry in entries]


def list_untriaged_entries(ctx: Context, since: datetime | None = None) -> list[LogEntry]:
    """Return the sweep's entries that are pending, have no known fix, and were seen at or after `since`."""
    return [
        entry
        for entry, failure_stats in read_entries_with_stats(ctx)
        if is_sweep_entry(entry) and entry.status == "pending" and not has_fix(entry)
        if since is None or ((last_seen := (failure_stats or entry).last_seen) and last_seen >= since)
    ]


def is_due_for_promotion(entry: LogEntry, tally: FailureStats | None = None) -> bool:
    """Return whether `entry` meets the `PROMOTION_*` thresholds: by `tally`, or else by its own count and dates."""
    if entry.kind == "FEAT" or entry.status in ("wont_fix", "promoted", "promoted_to_skill"):
        return False
    if tally:
        return is_recurring(tally.occurrences)
    first_seen, last_seen = entry.first_seen, entry.last_seen
    if entry.recurrence_count < PROMOTION_OCCURRENCE_COUNT or not first_seen or not last_seen:
        return False
    # An entry does not list its tasks, so a second day or a See Also link counts as a second task.
    return last_seen.date() - first_seen.date() <= PROMOTION_WINDOW and (
        last_seen.date() > first_seen.date() or bool(entry.see_also)
    )


def is_recurring(occurrences: Sequence[Occurrence]) -> bool:
    """Return whether `occurrences`, oldest first, meet the `PROMOTION_*` thresholds. A task is a conversation."""
    # Any window that qualifies contains consecutive occurrences that qualify.
    windows = zip(*(occurrences[start:] for start in range(PROMOTION_OCCURRENCE_COUNT)), strict=False)
    return any(
        window[-1].at - window[0].at <= PROMOTION_WINDOW
        and len({occurrence.conversation for occurrence in window}) >= PROMOTION_TASK_COUNT
        for window in windows
    )


def delete_conversation(ctx: Context, conversation: str) -> list[str]:
    """Remove `conversation` from the pages and the ledger, exclude it from later sweeps, and return changed ids."""
    changed_ids: list[str] = []
    with FAILURE_LEDGER.edit_state(ctx) as ledger:
        new_stats_by_signature = {
            signature: _remove_conversation(failure_stats, conversation)
            for signature, failure_stats in ledger.tallies.items()
        }
        for kind in PAGE_FILE_NAMES if get_learnings_directory(ctx).is_dir() else ():
            with edit_page(ctx, kind) as page:
                for signature, entry in index_entries_by_signature(page.entries, ledger).items():
                    old_stats, new_stats = ledger.tallies[signature], new_stats_by_signature[signature]
                    if new_stats is not old_stats:
                        new_entry = _rewrite_entry(entry, signature, old_stats, new_stats) if new_stats else None
                        page.replace_entry(entry, new_entry)
                        changed_ids.append(entry.id)
                for entry in page.entries:
                    if entry.get_value("Session") == conversation:
                        page.replace_entry(entry, None)
                        changed_ids.append(entry.id)
        ledger.tallies = {
            signature: failure_stats for signature, failure_stats in new_stats_by_signature.items() if failure_stats
        }
        ledger.forgotten = sorted({*ledger.forgotten, conversation})
    return changed_ids


def _remove_conversation(failure_stats: FailureStats, conversation: str) -> FailureStats | None:
    """Return `failure_stats` without `conversation`: the same object if unchanged, None if no occurrence remains."""

    def is_deleted(record: Occurrence | FailureSample | KnownFix | None) -> bool:
        return record is not None and record.conversation == conversation

    if not any(map(is_deleted, [failure_stats.sample, failure_stats.fix, *failure_stats.occurrences])):
        return failure_stats
    if not (occurrences := [occurrence for occurrence in failure_stats.occurrences if not is_deleted(occurrence)]):
        return None
    return replace(
        failure_stats,
        occurrences=occurrences,
        first_seen=failure_stats.first_seen if failure_stats.earlier else occurrences[0].at,
        sample=FailureSample() if is_deleted(failure_stats.sample) else failure_stats.sample,
        fix=None if is_deleted(failure_stats.fix) else failure_stats.fix,
    )


def _rewrite_entry(entry: LogEntry, signature: str, old_stats: FailureStats, new_stats: FailureStats) -> LogEntry:
    """Replace the text rendered from `old_stats` with that of `new_stats`, and preserve manual additions."""
    new_sections = render_sweep_sections(new_stats)
    for name, old_text in render_sweep_sections(old_stats).items():
        if old_text != new_sections[name] and old_text in entry.get_section(name):
            entry = set_entry_section(entry, name, entry.get_section(name).replace(old_text, new_sections[name]))
    manual_count = entry.recurrence_count - (parse_sweep_count(entry) or old_stats.count)
    values = {
        "Recurrence-Count": str(max(1, manual_count + new_stats.count)),
        "First-Seen": f"{new_stats.first_seen:%Y-%m-%d}",
        "Last-Seen": f"{new_stats.last_seen:%Y-%m-%d}",
        "Sweep-Ref": format_sweep_reference(signature, new_stats.count),
    }
    for name, value in values.items():
        entry = set_entry_value(entry, name, value)
    return entry
