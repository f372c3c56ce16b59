"""`sweep-errors`: find the failures in transcripts, and maintain `.learnings/`."""

from collections.abc import Collection
from typing import IO

import click

from clawback.core.context import Context
from clawback.error_log.layout import (
    ENTRY_PRIORITIES,
    ENTRY_STATUSES,
    EntryStatus,
    get_learnings_directory,
    get_page_path,
)
from clawback.interface.command import add_transcript_arguments, define_command
lazy from clawback.config.loading import use_last_good_config
lazy from clawback.core.stdio import emit_result, print_stderr, print_warning, read_bounded_stream
lazy from clawback.error_log.entries import LogEntry
lazy from clawback.error_log.folding import MAX_REPORT_MEGABYTES, fold_report
lazy from clawback.error_log.ledger import FailureStats
lazy from clawback.error_log.store import (
    create_error_log,
    is_due_for_promotion,
    read_entries_with_stats,
    set_entry_status,
)
lazy from clawback.error_log.sweep import print_failures, sweep_into_log
lazy from clawback.host.feed import Feed
lazy from clawback.lessons.publishing import refresh_triage_note
lazy from clawback.text.formatting import format_count, truncate_line
lazy from clawback.text.redaction import redact_data, redact_text

_STATUS_CHOICE = click.Choice(ENTRY_STATUSES, case_sensitive=False)
_PRIORITY_CHOICE = click.Choice(ENTRY_PRIORITIES, case_sensitive=False)


@define_command("sweep-errors", pausable=True)
@add_transcript_arguments
@click.option("--init", is_flag=True, help="First create what is missing of .learnings/, so that failures are logged.")
@click.option("--list", "listing", is_flag=True, help="List the log instead of sweeping. The filters imply this.")
@click.option("--status", type=_STATUS_CHOICE, multiple=True, help="List only entries with this status.")
@click.option("--priority", type=_PRIORITY_CHOICE, multiple=True, help="List only entries with this priority.")
@click.option("--area", multiple=True, metavar="AREA", help="List only entries in this area, such as infra.")
@click.option("--due", is_flag=True, help="List only entries that are due for promotion.")
@click.option("--mark", type=(str, _STATUS_CHOICE), metavar="ID STATUS", help="Set an entry's status.")
@click.option("--notes", default="", help="With --mark resolved or wont_fix: why.")
@click.option("--commit", default="", help="With --mark resolved: the commit or pull request.")
@click.option("--target", default="", help="With --mark promoted or promoted_to_skill: the file or the skill's path.")
@click.option("--from-hook", is_flag=True, hidden=True)  # an invalid config must not stop a hook
@click.option(
    "--fold",
    type=click.File("rb"),
    help="Log a report's `simplify_and_harden.learning_loop.candidates` in LEARNINGS.md, once for each report. "
    "It is YAML or JSON, up to 1 MB; - reads stdin.",
)
def main(
    ctx: Context,
    files: tuple[str, ...],
    include_deleted: bool,
    init: bool,
    listing: bool,
    status: tuple[str, ...],
    priority: tuple[str, ...],
    area: tuple[str, ...],
    due: bool,
    mark: tuple[str, EntryStatus] | None,
    from_hook: bool,
    fold: IO[bytes] | None,
    **status_details: str,
) -> int:
    """Find an agent's failures and the fixes that worked: in OpenClaw's store, in FILES, or on stdin (-).

    If the workspace has a .learnings directory, each cause gets one entry in ERRORS.md, and the next run reads only
    what is new. Without it, nothing is written. A session that cannot be analysed is named, and the exit code is 1.

    \b
    A terminal shows each cause once. A pipe gets one line for each failure:
      session, conversation, call_id, tool, at, speaker   the failed call
      pattern_key       the kind of failure, as area.symptom
      signature         the cause, stable across paths, process ids and times
      excerpt           the relevant part of the error, redacted
      fix_call_id, fix  the later call that reached the same goal, or null
      fix_clean         false if outside content may have influenced the fix

    \b
    Examples:
      sweep-errors --init
      read-sessions --since 2027-01-01 | sweep-errors -
      sweep-errors --list --status pending --priority high
      sweep-errors --mark ERR-20270101-K7Q resolved --notes "Installed jq."
    """
    listing = listing or due or bool(status or priority or area)
    if sum(map(bool, [files or include_deleted, listing, mark, fold])) > 1:
        raise click.UsageError("FILES, --list with its filters, --mark and --fold are mutually exclusive.")
    if any(status_details.values()) and not mark:
        raise click.UsageError("--notes, --commit and --target require --mark.")
    if init:
        _initialize_log(ctx)
    if listing:
        _list_entries(ctx, status, priority, area, is_due_only=due)
    elif mark:
        _print_entry(ctx, set_entry_status(ctx, mark[0], mark[1], **status_details))
    elif fold:
        _import_report(ctx, fold)
    else:
        return _run_sweep(ctx, files, include_deleted=include_deleted, is_from_hook=from_hook)
    return 0


def _run_sweep(ctx: Context, files: tuple[str, ...], *, include_deleted: bool, is_from_hook: bool) -> int:
    has_log, page_path = get_learnings_directory(ctx).is_dir(), get_page_path(ctx, "ERR")
    cursor_name = "sweep-errors" if has_log else None
    feed = Feed(ctx, files, cursor_name=cursor_name, include_deleted=include_deleted, rewritten_inputs=[page_path])
    if feed.is_idle():
        feed.report_problems()
        print_stderr("Nothing new.")
        return 0
    if is_from_hook and ctx.config_path.exists():
        use_last_good_config(ctx)
    if has_log:
        # The lambda defers the import of `lessons` until the scan's workers have been forked.
        sweep_into_log(ctx, feed, has_cursor=not files, after_write=lambda: refresh_triage_note(ctx))
    else:
        print_failures(ctx, feed)
    return 1 if feed.read_errors else 0


def _initialize_log(ctx: Context) -> None:
    if paths := create_error_log(ctx):
        verb = "Would create" if ctx.dry_run else "Created"
        print_stderr(f"{verb} {', '.join(path.name for path in paths)} in {get_learnings_directory(ctx)}.")


def _list_entries(
    ctx: Context, statuses: Collection[str], priorities: Collection[str], areas: Collection[str], *, is_due_only: bool
) -> None:
    if not get_learnings_directory(ctx).is_dir():
        print_stderr(f"There is no {get_learnings_directory(ctx)}. `sweep-errors --init` creates it.")
        return
    rows = read_entries_with_stats(ctx)
    selected_rows = [
        (entry, failure_counts)
        for entry, failure_counts in rows
        if (not statuses or entry.status in statuses)
        and (not priorities or entry.priority in priorities)
        and (not areas or {area.lower() for area in areas} & set(entry.area.replace(",", " ").split()))
        and (not is_due_only or is_due_for_promotion(entry, failure_counts))
    ]
    ranks_by_priority = {priority: rank for rank, priority in enumerate(ENTRY_PRIORITIES)}
    selected_rows.sort(
        key=lambda row: (ranks_by_priority.get(row[0].priority, 0), row[0].recurrence_count), reverse=True
    )
    for entry, failure_counts in selected_rows:
        _print_entry(ctx, entry, failure_counts)
    for entry, _ in rows:
        for problem in entry.problems:
            print_warning(redact_text(f"In {entry.id}, {problem}."))
    entry_count_text, pending_count = (
        format_count(len(rows), "entry", "entries"),
        sum(entry.status == "pending" for entry, _ in rows),
    )
    print_stderr(f"Listed {len(selected_rows):,} of {entry_count_text}; {pending_count:,} pending in all.")


def _import_report(ctx: Context, report_file: IO[bytes]) -> None:
    entries = fold_report(
        ctx, read_bounded_stream(report_file, report_file.name, MAX_REPORT_MEGABYTES), report_file.name
    )
    for entry in entries:
        _print_entry(ctx, entry)
    print_stderr(f"{'Would log' if ctx.dry_run else 'Logged'} {format_count(len(entries), 'candidate')}.")


def _print_entry(ctx: Context, entry: LogEntry, failure_counts: FailureStats | None = None) -> None:
    record = redact_data(
        {
            "id": entry.id,
            "title": entry.title,
            "status": entry.status,
            "priority": entry.priority,
            "area": entry.area,
            "pattern_key": next(iter(entry.pattern_keys), None),
            "count": entry.recurrence_count,
            "last_seen": f"{entry.last_seen:%Y-%m-%d}" if entry.last_seen else None,
            "due": is_due_for_promotion(entry, failure_counts),
            "summary": entry.summary,
        }
    )
    columns = "{id:<17} {status:<11} {priority:<8} {area:<8} {count:>4}×".format(**record)
    emit_result(ctx, record, f"{columns}  {truncate_line(record['summary'], 70)}")


if __name__ == "__main__":
    main()
