"""Write the public views of the store: the skillbook, the block in AGENTS.md, and the context hook's briefing.

Groups and other senders see all of them, so they contain only publishable lessons.
"""

import re
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_text, write_file_atomically, write_text
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile, back_up_corrupt_file
from clawback.core.stdio import print_stderr, print_warning
from clawback.error_log.layout import get_page_path
from clawback.error_log.store import list_untriaged_entries
from clawback.host.bootstrap import count_utf16_units, get_bootstrap_max_chars, is_seeding_pending
from clawback.host.installation import INSTALLATION, get_install_time
from clawback.lessons.blocks import (
    RenderedLessons,
    import_blocks,
    parse_block,
    remove_items,
    render_agents_block,
    withdraw_inactive_promotions,
)
from clawback.lessons.lesson import Lesson, format_lesson_line, rank_lessons
from clawback.lessons.skillbook import (
    GENERATED_SKILLBOOK_PREFIX,
    import_skillbook,
    parse_skillbook,
    render_skillbook_json,
    render_skillbook_markdown,
)
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count
from clawback.text.markdown import BLOCK_END, BLOCK_START, mark_injected_text, read_block, replace_block
from clawback.text.strings import BYTE_ORDER_MARK, compute_digest
lazy from clawback.config.loading import load_config
lazy from clawback.model.prompts import render_prompt

SKILLBOOK_JSON_NAME, SKILLBOOK_MARKDOWN_NAME = "ace_skillbook.json", "ace_skillbook.md"

_AUTO_LEARNING_HEADING = re.compile(r"^## Auto-Learning\s*$", re.MULTILINE | re.IGNORECASE)

TRIAGE_IMPRESSION_COUNT = 3
IGNORED_TRIAGE_IMPRESSION_COUNT = 1
TRIAGE_NOTE_LIFETIME = timedelta(days=7)

MAX_BRIEFING_LESSON_CHARS = 1500  # added to every prompt
_MAX_CANDIDATE_COUNT = 50
_BRIEFING_HEADER = "## More Learned Strategies\n\nWhen you use one, cite its id in brackets.\n"


class TriageNote(Record):
    id: str = Field(description="The hook counts its showings under this name.")
    text: str
    turns: int = Field(description="The number of conversations that get the note.")
    until: Time
    log: str = ""
    log_modified: str = Field("", description="The log's time in nanoseconds. Once it differs, the note is not shown.")


class Briefing(Document):
    """The text that the `clawback-context` hook injects, prepared so that the hook runs no Python."""

    counted_from: Time | None = None
    pending: tuple[str, ...] = ()  # the ids of the untriaged entries at the last refresh
    note: TriageNote | None = None
    lessons: str = ""
    omitted_lines: tuple[str, ...] = ()  # the next best lessons, which a conversation that has one may keep


BRIEFING = StateFile(".clawback/briefing.json", Briefing)


def get_skillbook_directory(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).lessons.output_dir)


def list_publishable_lessons(ctx: Context, lessons: dict[str, Lesson]) -> list[Lesson]:
    now = ctx.now
    return rank_lessons([lesson for lesson in lessons.values() if lesson.is_publishable(now)])


def list_unpublished_lessons(ctx: Context, lessons: dict[str, Lesson]) -> list[Lesson]:
    """Return the publishable lessons that AGENTS.md does not contain, in rank order."""
    document = read_text(ctx.workspace / "AGENTS.md")
    return [
        lesson
        for lesson in list_publishable_lessons(ctx, lessons)
        if not lesson.promoted_to and f"[{lesson.id}]" not in document
    ]


def publish_views(store: LessonStore, *, output_directory: Path | None = None, to_agents: bool = True) -> list[Path]:
    """Update the skillbook files and the block in AGENTS.md. Return the paths that changed."""
    ctx = store.ctx
    output_directory = output_directory or get_skillbook_directory(ctx)
    # AGENTS.md stays locked from the import to the rebuild, as another agent may share the file.
    with store.acquire_lock(), hold_lock(ctx, ctx.workspace / "AGENTS.md"):
        import_skillbook_file(store, output_directory)
        should_rebuild_block = to_agents and is_block_published(ctx)
        kept_lines = import_blocks(store, edits_only=not should_rebuild_block) if to_agents else []
        lessons = [_strip_unreviewed_fields(lesson) for lesson in list_publishable_lessons(ctx, store.lessons)]
        json_path, markdown_path = output_directory / SKILLBOOK_JSON_NAME, output_directory / SKILLBOOK_MARKDOWN_NAME
        views = {}
        if lessons or json_path.exists():
            views[json_path] = render_skillbook_json(sorted(lessons, key=lambda lesson: lesson.id), store.last_number)
            views[markdown_path] = render_skillbook_markdown(lessons)
        written_paths = [path for path, text in views.items() if write_text(ctx, path, text)]
        if store.revision and should_rebuild_block:
            unpromoted_lessons = [lesson for lesson in lessons if not lesson.promoted_to]
            written_paths += _publish_block(ctx, unpromoted_lessons, kept_lines, markdown_path)
        elif to_agents:
            _prune_block(store)
        if to_agents:
            withdraw_inactive_promotions(ctx, store.lessons.values())
    return written_paths


def update_views(store: LessonStore) -> None:
    """Update every view after a change to `store`. The caller must not hold the store's lock."""
    publish_views(store)
    refresh_briefing(store.ctx, store)


def is_block_published(ctx: Context) -> bool:
    return load_config(ctx).lessons.publish_to_agents and not ctx.paused_flag.exists()


def _strip_unreviewed_fields(lesson: Lesson) -> Lesson:
    """Return `lesson` without fields that may be private: a fix's trigger, or model-generated labels."""
    if lesson.source == "import":
        return lesson
    if lesson.source == "fix" and lesson.signatures:
        return lesson.model_copy(update={"trigger": ""})
    return lesson.model_copy(update={"section": lesson.kind, "keywords": (), "justification": ""})


def _prune_block(store: LessonStore) -> None:
    """Remove unpublishable lessons from the AGENTS.md block in place, and preserve its other lines."""
    ctx, rendered_lessons = store.ctx, RenderedLessons(store)
    document = read_text(path := ctx.workspace / "AGENTS.md")
    body = read_block(document, BLOCK_START, BLOCK_END) or ""
    withdrawn_items = [
        item
        for item in parse_block(body)
        if not ((lesson := store.lessons.get(item.lesson_id)) and lesson.is_publishable(ctx.now))
        if rendered_lessons.is_current(item) or rendered_lessons.is_outdated(item)
    ]
    if withdrawn_items:
        write_text(ctx, path, replace_block(document, BLOCK_START, BLOCK_END, remove_items(body, withdrawn_items)))


def import_skillbook_file(store: LessonStore, output_directory: Path, *, start_fresh: bool = False) -> list[Lesson]:
    """Import ACE's skillbook from `output_directory` into `store`. Return the imported lessons."""
    ctx, path = store.ctx, output_directory / SKILLBOOK_JSON_NAME
    legacy_path = ctx.state_dir / SKILLBOOK_JSON_NAME  # the location in ACE's first layout
    if not path.exists() and not legacy_path.exists():
        return []
    source_path = path if path.exists() else legacy_path
    data = source_path.read_bytes()
    if data.startswith(GENERATED_SKILLBOOK_PREFIX) and store.revision:
        if not data.rstrip().endswith(b"\n}"):
            backup_path = back_up_corrupt_file(ctx, source_path)
            print_warning(f"{source_path} is damaged. It is rebuilt from the store, and kept as {backup_path.name}.")
        return []
    try:
        skillbook = parse_skillbook(data)
    except ValueError as error:
        if not start_fresh:
            raise ClawbackError(
                f"{source_path} is not a readable skillbook ({error}). Nothing was changed. Correct it, or run "
                "`ace-learn --start-fresh`, which renames the file and continues without it."
            ) from error
        print_stderr(f"Kept the unreadable skillbook as {back_up_corrupt_file(ctx, source_path)}.")
        if not ctx.dry_run:
            source_path.unlink()
        return []
    with store.begin_change("import", f"from {source_path}") as change:
        imported_lessons = import_skillbook(
            change, skillbook, {lesson.text for lesson in store.lessons.values()}, ctx.workspace
        )
        if source_path == path and not ctx.dry_run:
            back_up_original_skillbook(ctx, data)
    if imported_lessons:
        print_stderr(f"Imported {format_count(len(imported_lessons), 'strategy', 'strategies')} from {source_path}.")
    return imported_lessons


def back_up_original_skillbook(ctx: Context, data: bytes) -> None:
    """Save `data` in the private directory, which git and skill listings ignore, since it may have private values."""
    backup_name = f"{SKILLBOOK_JSON_NAME}.original"
    backup_paths = list(ctx.private_dir.glob(f"{backup_name}*"))
    if not any(path.read_bytes() == data for path in backup_paths):
        suffix = f"-{len(backup_paths) + 1}" if backup_paths else ""
        write_file_atomically(ctx.private_dir / f"{backup_name}{suffix}", data)


def _publish_block(ctx: Context, lessons: list[Lesson], kept_lines: list[str], markdown_path: Path) -> list[Path]:
    """Rebuild the block from `lessons` and `kept_lines`. The caller holds the lock on AGENTS.md."""
    document = read_text(path := ctx.workspace / "AGENTS.md")
    if (not lessons and read_block(document, BLOCK_START, BLOCK_END) is None) or is_seeding_pending(ctx):
        return []
    minimal_document = replace_block(document, BLOCK_START, BLOCK_END, "\n".join(["x", *kept_lines]))
    free_chars = get_bootstrap_max_chars(ctx.state_dir, ctx.agent) - count_utf16_units(minimal_document)
    max_chars = min(load_config(ctx).lessons.agents_block_chars, free_chars)
    skillbook_path = str(ctx.get_relative_path(markdown_path))
    body = render_agents_block(lessons, max_chars, skillbook_path, kept_lines)
    # CRLF line endings and UTF-16 surrogate pairs add length that is known only after rendering.
    kept_length = sum(count_utf16_units(line) + 2 for line in kept_lines)
    while (
        max_chars > 0
        and body
        and (excess_chars := count_utf16_units(body) + body.count("\n") - kept_length - free_chars) > 0
    ):
        max_chars -= excess_chars
        body = render_agents_block(lessons, max_chars, skillbook_path, kept_lines)
    updated_document = replace_block(document, BLOCK_START, BLOCK_END, body)
    return [path] if updated_document != document and write_text(ctx, path, updated_document) else []


def has_auto_learning_section(document: str) -> bool:
    """Return whether `document` contains the Auto-Learning heading."""
    return bool(_AUTO_LEARNING_HEADING.search(document.removeprefix(BYTE_ORDER_MARK)))


def render_auto_learning_section(ctx: Context) -> str:
    return render_prompt(
        __file__, "auto_learning.md", book=Path(load_config(ctx).lessons.output_dir) / SKILLBOOK_MARKDOWN_NAME
    )


def render_deferred_section(ctx: Context) -> str:
    """Return the Auto-Learning section for the context hook if the install found no AGENTS.md, and otherwise ""."""
    installation = INSTALLATION.read_state(ctx)
    agent = installation.agents.get(ctx.agent)
    is_deferred = installation.scheduler == "none" and agent is not None and not agent.had_file
    if not is_deferred or not load_config(ctx).lessons.publish_to_agents:
        return ""
    if has_auto_learning_section(read_text(ctx.workspace / "AGENTS.md")):
        return ""
    return mark_injected_text(render_auto_learning_section(ctx))


def compute_triage_note(
    current_note: TriageNote | None, previous_ids: set[str], pending_ids: set[str], now: datetime
) -> TriageNote | None:
    """Return the note on untriaged entries, given their `previous_ids` and the current `pending_ids`.

    Only a new entry creates a note. It is shown to fewer conversations if all of `previous_ids` are still pending, and
    to none once the agent has triaged an entry.
    """
    if not pending_ids - previous_ids:
        return current_note if pending_ids == previous_ids else None
    text = (
        f"**Pending triage:** {format_count(len(pending_ids), 'new entry', 'new entries')} in `.learnings/ERRORS.md`. "
        "Once in this conversation, after the user's request is done, confirm, fix or delete each. "
        "Do not bring this up in the chat."
    )
    return TriageNote(
        id=compute_digest(f"{now} {sorted(pending_ids)}", 12),
        text=mark_injected_text(text),
        turns=IGNORED_TRIAGE_IMPRESSION_COUNT
        if previous_ids and previous_ids <= pending_ids
        else TRIAGE_IMPRESSION_COUNT,
        until=now + TRIAGE_NOTE_LIFETIME,
    )


def refresh_briefing(ctx: Context, store: LessonStore | None = None) -> None:
    """Rebuild `BRIEFING`. The caller must not hold the lock of the error log, the store or AGENTS.md."""
    if ctx.dry_run:
        return
    with hold_lock(ctx, BRIEFING.get_path(ctx)):
        # The note is saved first, because the turn after `/new` can start before a large store has loaded.
        refresh_triage_note(ctx)
        with BRIEFING.edit_state(ctx) as briefing:
            lessons = (store or LessonStore(ctx)).load_changes().lessons
            candidates = list_unpublished_lessons(ctx, lessons)[:_MAX_CANDIDATE_COUNT]
            text = render_briefing_lessons(candidates)
            briefing.omitted_lines = tuple(line for line in map(format_lesson_line, candidates) if line not in text)
            briefing.lessons = "\n\n".join(filter(None, [text, render_deferred_section(ctx)]))


def refresh_triage_note(ctx: Context) -> None:
    """Update only the briefing's triage note, which suffices after a change to the error log."""
    if not ctx.dry_run:
        with BRIEFING.edit_state(ctx) as briefing:
            _update_triage_note(ctx, briefing)


def render_briefing_lessons(ranked_lessons: list[Lesson]) -> str:
    lines, free_chars = [], MAX_BRIEFING_LESSON_CHARS
    for line in map(format_lesson_line, ranked_lessons):
        if len(line) < free_chars:
            lines.append(line)
            free_chars -= len(line) + 1
    # Sorted by id, so that a changed score does not invalidate the provider's prompt cache.
    return mark_injected_text("\n".join([_BRIEFING_HEADER, *sorted(lines)])) if lines else ""


def _update_triage_note(ctx: Context, briefing: Briefing) -> None:
    # A hook pack without `clawback install` has no install time, so its first sweep covers the last day.
    briefing.counted_from = get_install_time(ctx) or briefing.counted_from or ctx.now - timedelta(days=1)
    log_path = get_page_path(ctx, "ERR")
    modified_ns = log_path.stat().st_mtime_ns if log_path.exists() else 0
    pending_ids = tuple(sorted(entry.id for entry in list_untriaged_entries(ctx, briefing.counted_from)))
    note = compute_triage_note(briefing.note, set(briefing.pending), set(pending_ids), ctx.now)
    briefing.note = note and note.model_copy(update={"log": str(log_path), "log_modified": str(modified_ns)})
    briefing.pending = pending_ids
