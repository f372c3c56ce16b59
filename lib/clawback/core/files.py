"""Atomic file writes, and the locks that serialize their writers."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

lazy import portalocker

from clawback.core.context import PRIVATE_DIRECTORY_NAME, Context
from clawback.core.errors import ClawbackError

LOCK_TIMEOUT_SECONDS = 600
_TEMPORARY_LOCK_SUFFIX = ".clawback.lock"
FileFingerprint = tuple[int, int, int]
_held_locks: set[tuple[int, Path]] = set()  # thread id and lock path


class LockTimeoutError(ClawbackError):
    """Another process held a lock for the whole timeout."""


def get_bundled_directory(name: str) -> Path:
    """Return the `hooks` or `schemas` directory: inside the package in a wheel, and at the root in a checkout."""
    package_directory = Path(__file__).parents[1]
    return package_directory / name if (package_directory / name).is_dir() else package_directory.parents[1] / name


def get_file_fingerprint(path: Path) -> FileFingerprint | None:
    """Return the inode, size and ctime, one of which changes on every write. Return None if `path` does not exist."""
    try:
        stat = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, or b"" if it does not exist."""
    return path.read_bytes() if path.exists() else b""


def read_text(path: Path) -> str:
    """Decode a user-edited file losslessly, so that `write_text` restores every byte. A missing file is empty."""
    data = read_bytes(path)
    if b"\0" in data:
        raise ClawbackError(f"{path} is not UTF-8 text (it may be UTF-16). Save it as UTF-8 and run this again.")
    return data.decode("utf-8", "surrogateescape")


def write_text(ctx: Context, path: Path, text: str) -> bool:
    """Write `text` to `path`; return whether it changed. For read-modify-write, lock `path` before `read_text`."""
    if ctx.dry_run:
        return False
    with hold_lock(ctx, path):
        return write_file_atomically(path, text.encode("utf-8", "surrogateescape"), mode=0o644)


def write_file_atomically(path: Path, data: bytes, *, mode: int = 0o600, sync: bool = True) -> bool:
    """Write a temporary file, fsync it and rename it to `path`. Return whether the content changed.

    The caller holds the lock on `path`. An existing file keeps its permissions, and a symlink keeps its target.
    With `sync=False` the write survives a crash of the process, but not one of the operating system.
    """
    path = path.resolve()
    is_existing_file = path.exists()
    if is_existing_file and path.stat().st_size == len(data) and path.read_bytes() == data:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so the next write removes the temporary file of a killed process.
    temporary_path = path.with_name(f".{path.name}.clawback-tmp")
    temporary_path.unlink(missing_ok=True)
    try:
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if is_existing_file:
                os.fchmod(file.fileno(), path.stat().st_mode & 0o7777)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    if sync:
        _sync_directory(path.parent)
    return True


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_empty_directory(directory: Path) -> None:
    """Remove `directory` unless it has entries or is a symlink."""
    with suppress(FileNotFoundError):
        if not directory.is_symlink() and not any(directory.iterdir()):
            directory.rmdir()


def ensure_private_dir(ctx: Context) -> Path:
    """Create `ctx.private_dir`, readable only by the user and ignored by git, and return it."""
    gitignore_path = ctx.private_dir / ".gitignore"
    if not gitignore_path.exists() or not gitignore_path.stat().st_size:
        ctx.workspace.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            ctx.private_dir.mkdir(mode=0o700)
            ctx.format_marker.touch(mode=0o600)
        gitignore_path.write_text("*\n")
    return ctx.private_dir


def flatten_path(ctx: Context, path: Path) -> str:
    """Encode `path` as one file name, for its lock and its last good copy."""
    return str(ctx.get_relative_path(path)).lstrip("./").replace("/", "+")[-200:]


@contextmanager
def hold_lock(ctx: Context, resource: Path | str, *, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Hold the lock on `resource`, a file or a job name. It is reentrant, and the OS releases it if the process dies.

    A job lock is scoped to the workspace. A file lock is keyed by the resolved path, so agents can share the file.
    """
    lock_path = _get_lock_path(ctx, resource)
    lock_key = (threading.get_ident(), lock_path)
    if ctx.dry_run or lock_key in _held_locks:
        yield
        return

    ensure_private_dir(ctx)
    with ExitStack() as cleanup_stack:
        try:
            _acquire_lock(ctx, lock_path, timeout, cleanup_stack)
        except portalocker.LockException as error:
            raise LockTimeoutError(
                f"Timed out after {timeout:g} s acquiring the lock on {resource}. Another Clawback program holds it. "
                "Try again when that program has exited."
            ) from error
        _held_locks.add(lock_key)
        cleanup_stack.callback(_held_locks.discard, lock_key)
        yield


@contextmanager
def try_lock(ctx: Context, job: str) -> Iterator[bool]:
    """Acquire the lock on `job` without blocking, and yield whether it was acquired."""
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(ctx, job, timeout=0))
        except LockTimeoutError:
            is_acquired = False
        else:
            is_acquired = True
        yield is_acquired


def _get_lock_path(ctx: Context, resource: Path | str) -> Path:
    """Return the path of the lock file for `resource`.

    Every agent derives the same path: in the `.clawback/` that contains the resolved file, or else in its directory.
    """
    if isinstance(resource, Path):
        real_path = resource.resolve()
        if private_dir := next((parent for parent in real_path.parents if parent.name == PRIVATE_DIRECTORY_NAME), None):
            ctx = replace(ctx, workspace=private_dir.parent)
        elif os.access(next(filter(Path.exists, real_path.parents)), os.W_OK):  # Else no process can replace the file.
            return real_path.with_name(f".{real_path.name}{_TEMPORARY_LOCK_SUFFIX}")
        resource = flatten_path(ctx, real_path)
    return ctx.private_dir / "locks" / f"{resource}.lock"


def _acquire_lock(ctx: Context, lock_path: Path, timeout: float, cleanup_stack: ExitStack) -> None:
    """Lock `lock_path` within `timeout` seconds.

    Register the release in `cleanup_stack`. It deletes a temporary lock file and the directories created for it.
    """
    deadline, is_temporary = time.monotonic() + timeout, lock_path.name.endswith(_TEMPORARY_LOCK_SUFFIX)
    while True:
        lock = portalocker.Lock(lock_path, timeout=max(deadline - time.monotonic(), 0), check_interval=0.01)
        # The previous holder deletes a temporary lock file before it unlocks. The unlinked inode gives no exclusion.
        with ExitStack() as attempt_stack, suppress(FileNotFoundError):
            for directory in reversed([*takewhile(lambda parent: not parent.exists(), lock_path.parents)]):
                directory.mkdir(0o700 if directory == ctx.gateway_dir else 0o777, exist_ok=True)
                if is_temporary:
                    cleanup_stack.callback(_try_remove_directory, directory)
            lock_file = attempt_stack.enter_context(lock)
            if os.path.samestat(os.fstat(lock_file.fileno()), lock_path.stat()):
                cleanup_stack.push(attempt_stack.pop_all())
                if is_temporary:
                    cleanup_stack.callback(lock_path.unlink, missing_ok=True)
                return
        if time.monotonic() > deadline:
            raise portalocker.LockException(lock_path)


def _try_remove_directory(directory: Path) -> None:
    with suppress(OSError):  # It is not empty: the locked file now exists, or another lock is held there.
        directory.rmdir()
