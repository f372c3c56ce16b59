"""The idle check: a scheduled run with unchanged inputs exits before it imports pydantic or any store.

    @define_command("track-goals", skip_if=is_idle)
    def track_goals(ctx):
        file_fingerprints = get_file_fingerprints(ctx, [path])  # before reading `path`
        ...
        mark_idle(ctx, next_run_at, file_fingerprints)

The record is a cache in plain JSON. It is not a `StateFile`, because importing pydantic costs more than an idle run.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from clawback.core.context import Context
from clawback.core.files import get_file_fingerprint, hold_lock, write_file_atomically

FileFingerprints = dict[str, str]
type IdleCondition = tuple[FileFingerprints, datetime | None]  # idle while these files are unchanged, until that time

_INPUTS_CACHE_KEY = "idle_inputs"
_collectors: list[list[IdleCondition | None]] = []


def get_file_fingerprints(ctx: Context, paths: Iterable[Path] = ()) -> FileFingerprints:
    """Fingerprint `paths` and the config file. Call it before reading them, so that a concurrent change is detected."""
    return {str(path): str(get_file_fingerprint(path) or "") for path in [ctx.config_path, *paths]}


def register_idle_inputs(ctx: Context, paths: Iterable[Path]) -> None:
    """Add `paths`, with their current fingerprints, to every idle record that this run writes."""
    ctx.cache[_INPUTS_CACHE_KEY] = get_file_fingerprints(ctx, paths) | ctx.cache.get(_INPUTS_CACHE_KEY, {})


def mark_idle(
    ctx: Context,
    next_run_at: datetime | None,
    file_fingerprints: FileFingerprints,
    input_digest: str | None = None,
    *,
    name: str = "",
) -> None:
    """Skip runs before `next_run_at` unless `file_fingerprints` or `input_digest` changes.

    With `next_run_at=None` no work is scheduled, and with `input_digest=None` the digest is not compared.
    `input_digest` is stored verbatim. `name` selects the record, and defaults to `ctx.program`.
    """
    record = {
        "workspace": str(ctx.workspace),  # in a copy of the workspace, the fingerprints are of the original's files
        "marked_at": ctx.now,
        "next_run_at": next_run_at,
        "file_fingerprints": ctx.cache.get(_INPUTS_CACHE_KEY, {}) | file_fingerprints,
        "input_digest": input_digest,
    }
    _write_record(ctx, name, record)


def is_idle(ctx: Context, input_digest: str = "", *, name: str = "") -> bool:
    """Return whether the conditions of the last `mark_idle` call for `name` still hold."""
    condition = None
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # the full run rewrites an invalid record
        record = json.loads(_get_record_path(ctx, name).read_bytes())
        fingerprints = record["file_fingerprints"]
        next_run_at = None if record["next_run_at"] is None else datetime.fromisoformat(record["next_run_at"])
        if (
            (next_run_at is None or datetime.fromisoformat(record["marked_at"]) <= ctx.now < next_run_at)
            and record["workspace"] == str(ctx.workspace)
            and fingerprints == get_file_fingerprints(ctx, map(Path, fingerprints))
            and record["input_digest"] in (None, input_digest)
        ):
            condition = fingerprints, next_run_at
    for conditions in _collectors:
        conditions.append(condition)
    return condition is not None


def is_unused(ctx: Context, default_path: Path) -> bool:
    """Return whether neither `default_path` nor `ctx.config_path`, which could override it, exists."""
    fingerprints = get_file_fingerprints(ctx, [default_path])
    if any(fingerprints.values()):
        return False
    for conditions in _collectors:
        conditions.append((fingerprints, None))
    return True


@contextmanager
def collect_idle_checks() -> Iterator[list[IdleCondition | None]]:
    """Yield a list that receives the condition of each idle check in the block, or None if `is_idle` is false."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def save_cached_digest(ctx: Context, name: str, key: str, digest: str) -> None:
    """Cache `digest` in the record `name`. A change of `key` invalidates it."""
    _write_record(ctx, name, {key: digest} if key else {})


def load_cached_digest(ctx: Context, name: str, key: str) -> str:
    """Return the digest that was saved with `key`, or "" if there is none."""
    try:
        return str(json.loads(_get_record_path(ctx, name).read_bytes())[key])
    except OSError, ValueError, KeyError, TypeError:
        return ""


def _write_record(ctx: Context, name: str, record: Mapping[str, object]) -> None:
    if not ctx.dry_run:
        with hold_lock(ctx, path := _get_record_path(ctx, name)):
            write_file_atomically(path, json.dumps(record, default=datetime.isoformat).encode(), sync=False)


def _get_record_path(ctx: Context, name: str) -> Path:
    return ctx.private_dir / f"{name or ctx.program}.idle"
