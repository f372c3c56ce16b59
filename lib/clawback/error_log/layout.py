"""The file names and the field values of `.learnings/`. Idle sweeps import this; avoid slow imports."""

from pathlib import Path
from typing import Literal, get_args

from clawback.core.context import Context

EntryKind = Literal["LRN", "ERR", "FEAT"]
EntryStatus = Literal["pending", "in_progress", "resolved", "wont_fix", "promoted", "promoted_to_skill"]
ENTRY_STATUSES: tuple[str, ...] = get_args(EntryStatus)
ENTRY_PRIORITIES = ("low", "medium", "high", "critical")
PLACEHOLDER_KEYS = {"runtime.error", "runtime.failure"}  # the Pattern-Keys of an unclassified cause
PAGE_FILE_NAMES: dict[EntryKind, str] = {"LRN": "LEARNINGS.md", "ERR": "ERRORS.md", "FEAT": "FEATURE_REQUESTS.md"}


def get_learnings_directory(ctx: Context) -> Path:
    return ctx.workspace / ".learnings"


def get_page_path(ctx: Context, kind: EntryKind) -> Path:
    return get_learnings_directory(ctx) / PAGE_FILE_NAMES[kind]
