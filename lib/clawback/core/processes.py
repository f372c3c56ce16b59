"""Resource limits of a process: its child process groups end with it, and its in-memory caches stay bounded."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
MAX_CACHE_ENTRIES = 200
_child_group_ids: set[int] = set()
_sigterm_received = Event()


def kill_process_group(group_id: int) -> None:
    """Send SIGKILL to a child that was started as a process group leader, and to its descendants."""
    with suppress(ProcessLookupError):  # The group has already exited.
        os.killpg(group_id, signal.SIGKILL)


@contextmanager
def kill_group_on_sigterm(group_id: int) -> Iterator[None]:
    """Register a group that a worker thread waits for, since `exit_on_sigterm` unwinds only the main thread."""
    _child_group_ids.add(group_id)
    try:
        if _sigterm_received.is_set():
            kill_process_group(group_id)
        yield
    finally:
        _child_group_ids.discard(group_id)


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, so that `finally` blocks terminate the child processes."""

    def handle_sigterm(*_: object) -> None:
        _sigterm_received.set()
        for group_id in list(_child_group_ids):
            kill_process_group(group_id)
        sys.exit(SIGTERM_EXIT_CODE)

    signal.signal(signal.SIGTERM, handle_sigterm)


def put_bounded_entry[K, V](cache: dict[K, V], key: K, value: V, max_count: int = MAX_CACHE_ENTRIES) -> V:
    """Set `cache[key]` and return `value`. Above `max_count` entries, evict the least recently set key."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > max_count:
        del cache[next(iter(cache))]
    return value
