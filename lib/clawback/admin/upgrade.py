"""Upgrade a workspace from format 1, which published unsafe fixes and stored secrets. The first program to run does it.

Each step is idempotent, and the format marker is written last, so the next run completes an interrupted upgrade.
"""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from clawback.config.loading import LiveConfig
from clawback.config.schema import Config
from clawback.core.context import Context
from clawback.core.files import hold_lock, read_bytes, read_text, write_file_atomically, write_text
from clawback.core.stdio import print_stderr
from clawback.dreaming.store import withdraw_pending_fixes
from clawback.error_log.layout import get_learnings_directory, get_page_path
from clawback.error_log.ledger import CONFIRMED_FIX_PREFIX, FAILURE_LEDGER, NO_FIX_TEXT, UNCONFIRMED_FIX_PREFIX
from clawback.goals.lifecycle import migrate_goal_skills
from clawback.lessons.blocks import PROMOTION_FILES
from clawback.lessons.curation import UPGRADE_NOTE
from clawback.lessons.journal import JOURNAL, NON_UNDOABLE_OPS, read_entries_after
from clawback.lessons.legacy_fixes import (
    Replacements,
    evaluate_legacy_fix,
    find_known_secrets,
    find_rejected_secrets,
    is_general_fix,
)
from clawback.lessons.lesson import Lesson
from clawback.lessons.publishing import (
    SKILLBOOK_JSON_NAME,
    back_up_original_skillbook,
    get_skillbook_directory,
    update_views,
)
from clawback.lessons.skillbook import classify_import
from clawback.lessons.store import LessonStore
from clawback.outbox.store import enqueue_notice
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

# Files outside `.clawback/` that Clawback derives from its stores.
DERIVED_PATTERNS = ("memory/self-improvement-*", "memory/feedback-pointers.md")
_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\\n\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_FIX_LINE_PATTERN = re.compile(
    rf"(?m)^({re.escape(CONFIRMED_FIX_PREFIX)}|{re.escape(UNCONFIRMED_FIX_PREFIX)}) ([^\r\n]*)"
)
_MAX_NAMED_SOURCES = 20

type Secrets = dict[str, Replacements]  # by a description of what the credential is for


def upgrade_workspace(ctx: Context) -> None:
    with hold_lock(ctx, "migration"):
        if ctx.format_marker.exists():
            return
        store = LessonStore(ctx).load_changes()
        # Redaction removes the text that identifies a secret, so persist the list for crash recovery.
        # It is not a StateFile, whose last good copy would retain the secrets.
        pending_path = ctx.private_dir / "secrets-to-erase"
        secrets = json.loads(pending_path.read_bytes()) if pending_path.exists() else _find_secrets(store)
        if secrets:
            write_file_atomically(pending_path, json.dumps(secrets).encode())
            enqueue_notice(ctx, "upgrade-credentials", _format_credential_notice(secrets))
        try:
            _remove_unsafe_fixes(store)
        finally:
            if secrets:
                _erase_secrets(store, secrets, pending_path)
                print_stderr(_format_credential_notice(secrets))
        write_file_atomically(ctx.format_marker, b"")


def _remove_unsafe_fixes(store: LessonStore) -> None:
    ctx = store.ctx
    if retired_count := len(upgrade_lessons(store)):
        fix_count_text = format_count(retired_count, "unsafe fix", "unsafe fixes")
        print_stderr(f"Retired {fix_count_text}: `clawback lessons list --status archived`.")
    _revise_error_log(ctx)
    withdraw_pending_fixes(ctx)
    for path in sorted(get_skillbook_directory(ctx).glob(f"{SKILLBOOK_JSON_NAME}.original*")):
        back_up_original_skillbook(ctx, path.read_bytes())
        path.unlink()
    if store.revision:
        update_views(store)
    migrate_goal_skills(ctx)


def upgrade_lessons(store: LessonStore) -> list[Lesson]:
    """Re-evaluate the lessons of format 1 as one idempotent change, and return those that it retired.

    Format 1 published every strategy in which it found no private value.
    """
    retired_lessons = []
    with store.acquire_lock():
        private_ids, published_ids, current_ids = _read_legacy_history(store)
        with store.begin_change("upgrade") as change:
            for lesson in [lesson for lesson in store.lessons.values() if lesson.id not in current_ids]:
                fields = _compute_fix_changes(lesson)
                if "status" in fields:
                    retired_lessons.append(lesson)
                elif lesson.promoted_to or lesson.id in published_ids:
                    fields |= {"general": True, "scope": "global" if lesson.scope == "global" else "agent"}
                elif lesson.id not in private_ids:
                    fields["general"] = _is_general_lesson(lesson, store)
                change.update_lesson(lesson.id, "upgrade", **fields)
        if store.revision:
            store.save_checkpoint()  # in the current format, which an older release rejects
    return retired_lessons


def _read_legacy_history(store: LessonStore) -> tuple[set[str], set[str], set[str]]:
    """Return the ids that format 1 marked `private`, that the owner made public, and that changed in a later format."""
    private_flags_by_id: dict[str, bool] = {}
    published_ids, current_ids = set(), set()
    # `store.read_history` would drop each line's format.
    for entry in read_entries_after(store.ctx, 0, read_bytes(JOURNAL.get_path(store.ctx))):
        for operation in entry.operations:
            new_fields = operation.after or {}
            if entry.format > 1:
                if operation.op == "upgrade" or operation.op not in NON_UNDOABLE_OPS:
                    current_ids.add(operation.id)
                continue
            if "private" in new_fields or "text" in new_fields or "trigger" in new_fields:
                published_ids.discard(operation.id)
            if "private" in new_fields:
                private_flags_by_id[operation.id] = new_fields["private"]
                if entry.by == "owner" and operation.op == "edit" and not new_fields["private"]:
                    published_ids.add(operation.id)
    return (
        {lesson_id for lesson_id, is_private in private_flags_by_id.items() if is_private},
        published_ids,
        current_ids,
    )


def _compute_fix_changes(lesson: Lesson) -> dict[str, Any]:
    """Return the fields to change. A fix that the owner approved or pinned is kept, unless it contains a secret."""
    if lesson.source != "fix" or lesson.status == "archived":
        return {}
    verdict = evaluate_legacy_fix(lesson.text)
    if (lesson.verified or lesson.pinned) and not verdict.replacements:
        return {}
    if verdict.unsafe_reason:
        return {"status": "archived", "note": f"{UPGRADE_NOTE} {verdict.unsafe_reason}"}
    return {"text": verdict.text}


def _is_general_lesson(lesson: Lesson, store: LessonStore) -> bool:
    if lesson.kind != "strategy" or lesson.verified:
        return False  # an edit by the owner is private by default
    if lesson.source == "import":
        return classify_import(lesson, store.ctx.workspace).general
    return lesson.source == "fix" and is_general_fix(lesson.text)


def _revise_error_log(ctx: Context) -> None:
    """Rewrite or remove each fix in ERRORS.md and `FAILURE_LEDGER`, according to `evaluate_legacy_fix`."""

    def revise_line(line_match: re.Match[str]) -> str:
        verdict = evaluate_legacy_fix(line_match[2])
        return NO_FIX_TEXT if verdict.unsafe_reason else f"{line_match[1]} {verdict.text}"

    if (path := get_page_path(ctx, "ERR")).exists():
        with hold_lock(ctx, path):
            write_text(ctx, path, _FIX_LINE_PATTERN.sub(revise_line, read_text(path)))
    with FAILURE_LEDGER.edit_state(ctx) as ledger:
        for failure_record in ledger.tallies.values():
            if failure_record.fix:
                verdict = evaluate_legacy_fix(failure_record.fix.advice)
                failure_record.fix.advice = verdict.text
                failure_record.fix = None if verdict.unsafe_reason else failure_record.fix


def _find_secrets(store: LessonStore) -> Secrets:
    """Return the secrets in all stored text by source, including the journal's edited and undone lessons."""
    ctx = store.ctx
    secrets: Secrets = {}

    def add_secrets(source: str, replacements: Replacements) -> None:
        if replacements:
            secrets.setdefault(source, {}).update(replacements)

    fix_texts = {match[2] for match in _FIX_LINE_PATTERN.finditer(_read_raw_text(get_page_path(ctx, "ERR")))}
    for path in _list_private_files(ctx):
        literals = _JSON_STRING_PATTERN.findall(_read_raw_text(path)) if ".json" in path.name else []
        fix_texts.update(json.loads(literal) for literal in literals if literal.startswith('"If '))
    for verdict in map(evaluate_legacy_fix, sorted(fix_texts)):
        add_secrets(_format_program_name(verdict.program), verdict.replacements)
    for failure_record in FAILURE_LEDGER.read_state(ctx).tallies.values():
        if (command := failure_record.sample.attempt).strip():
            output = failure_record.sample.excerpt
            replacements = find_rejected_secrets(command, output) | find_known_secrets(command)
            add_secrets(_format_program_name(command), replacements | find_known_secrets(output))
    for operation in (operation for entry in store.read_history() for operation in entry.operations):
        for field_name in ("text", "trigger", "justification"):
            if (text := (operation.after or {}).get(field_name, "")) not in fix_texts:
                add_secrets(f"the one in lesson {operation.id}", find_known_secrets(text))
    return secrets


def _format_program_name(command: str) -> str:
    """Return the program of `command` without its arguments and variables, which may hold the secret."""
    program = PurePosixPath(next((word for word in command.split() if "=" not in word), "")).name
    return f"`{program}`" if re.fullmatch(r"[\w.+-]{1,40}", program) else "a shell command"


def _format_credential_notice(secrets: Secrets) -> str:
    sources = sorted(secrets)
    if remaining_count := len(sources[_MAX_NAMED_SOURCES:]):
        sources[_MAX_NAMED_SOURCES:] = [f"and {remaining_count} more"]
    return (
        f"Please change the passwords or keys for: {', '.join(sources)}. An earlier version of Clawback saved them, "
        "so group chats or a git history may have seen them. They are now erased from Clawback's files."
    )


def _erase_secrets(store: LessonStore, secrets: Secrets, pending_path: Path) -> None:
    ctx = store.ctx
    eraser = SecretEraser(
        ctx, {secret: replacement for replacements in secrets.values() for secret, replacement in replacements.items()}
    )
    promotion_targets = {lesson.promoted_to for lesson in store.lessons.values()} - {""}
    for path in _list_written_files(ctx, LiveConfig(ctx).get_config(), promotion_targets):
        if path != pending_path:
            eraser.erase_file(path)
    pending_path.unlink()


class SecretEraser:
    """Replaces known secrets, in each encoding in which Clawback writes text. All other bytes are preserved."""

    def __init__(self, ctx: Context, replacements: Replacements) -> None:
        self._ctx = ctx
        encoders = (escape_inline, html.escape, _escape_for_template, str)
        self._replacements = {
            encode(secret): encode(replacement) for encode in encoders for secret, replacement in replacements.items()
        }
        alternatives = "|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=-[A-Za-z]))(?:{alternatives})(?![A-Za-z0-9])")

    def erase_file(self, path: Path) -> None:
        with hold_lock(self._ctx, path):
            text = _read_raw_text(path)
            if path.name in PROMOTION_FILES:
                redacted_text = self._erase_blocks(text)
            elif ".json" in path.name:
                redacted_text = _JSON_STRING_PATTERN.sub(self._erase_json_string, text)
            else:
                redacted_text = self._erase_text(text)
            if redacted_text != text:
                write_file_atomically(path, redacted_text.encode("utf-8", "surrogateescape"))

    def _erase_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._replacements[match[0]], text)

    def _erase_json_string(self, literal_match: re.Match[str]) -> str:
        value = json.loads(literal_match[0]) if "\\" in literal_match[0] else literal_match[0][1:-1]
        redacted_value = self._erase_text(value)
        return literal_match[0] if redacted_value == value else json.dumps(redacted_value)

    def _erase_blocks(self, document: str) -> str:
        for markers in ((BLOCK_START, BLOCK_END), (PROMOTED_START, PROMOTED_END)):
            if (body := read_block(document, *markers)) and (redacted_body := self._erase_text(body)) != body:
                document = replace_block(document, *markers, redacted_body)
        return document


def _read_raw_text(path: Path) -> str:
    """Decode `path` as UTF-8 with `surrogateescape`, so that a corrupt copy with arbitrary bytes is readable."""
    return read_bytes(path).decode("utf-8", "surrogateescape")


def _list_private_files(ctx: Context) -> list[Path]:
    """Return the files in `.clawback/` that can hold text from a transcript."""
    paths = (path for path in ctx.private_dir.rglob("*") if path.parent.name not in ("locks", "cursors"))
    return sorted(path for path in paths if path.is_file())


def _list_written_files(ctx: Context, config: Config, promotion_targets: set[str]) -> list[Path]:
    """Return each file that Clawback may have written text to, with its archives and corrupt copies.

    The journal is sorted last, because replacing it triggers a checkpoint reload in running programs.
    """
    configured_paths = {ctx.resolve_path(path) for path in list_configured_paths(config.model_dump())}
    paths = {
        *_list_private_files(ctx),
        *get_learnings_directory(ctx).rglob("*"),
        *ctx.resolve_path(config.lessons.output_dir).glob("ace_skillbook.*"),
        *(path for pattern in DERIVED_PATTERNS for path in ctx.workspace.glob(pattern)),
        *(ctx.resolve_path(name) for name in {*PROMOTION_FILES, *promotion_targets}),
        *(ctx.resolve_path(name) / "SKILL.md" for name in promotion_targets),
    }
    for path in configured_paths - {ctx.resolve_path(config.goals.inbox_path)}:
        prefixes = (path.name, f"{path.stem}-archive-")
        paths.update(sibling for sibling in path.parent.glob("*") if sibling.name.startswith(prefixes))
    return sorted(filter(Path.is_file, paths), key=lambda path: (path == JOURNAL.get_path(ctx), path))


def list_configured_paths(section: dict[str, Any]) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from list_configured_paths(value)
        elif value and isinstance(value, str) and name.endswith(("_path", "Path")):
            yield value


def _escape_for_template(text: str) -> str:
    """HTML-escape `text` as the report's template engine does, with decimal references for quotes."""
    return html.escape(text).replace("&#x27;", "&#39;").replace("&quot;", "&#34;")
