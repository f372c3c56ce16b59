"""The marker file that signals to `think-pass` that `route-proposals` is scheduled. Idle runs import this module."""

import os

from clawback.core.context import Context

_MARKER_PATH = "sapience/.present"
_MAX_MARKER_AGE_SECONDS = 2 * 3600


def mark_router_present(ctx: Context) -> None:
    if not ctx.dry_run:
        path, timestamp = ctx.resolve_path(_MARKER_PATH), ctx.now.timestamp()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (timestamp, timestamp))


def is_router_present(ctx: Context) -> bool:
    path = ctx.resolve_path(_MARKER_PATH)
    return path.exists() and ctx.now.timestamp() - path.stat().st_mtime < _MAX_MARKER_AGE_SECONDS
