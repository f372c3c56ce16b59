"""JSON state files. An update is: lock, read, modify, write a temporary file, fsync, rename.

A corrupt file is backed up and replaced by its last good copy. A file with a newer format is rejected unmodified.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

from pydantic import BaseModel, ValidationError

from clawback.core.context import PRIVATE_DIRECTORY_NAME, Context
from clawback.core.errors import ClawbackError
from clawback.core.files import flatten_path, hold_lock, read_bytes, write_file_atomically
from clawback.core.logs import EVENTS, record_event
from clawback.core.records import Document, check_format_version, format_validation_error, get_format_version
from clawback.core.stdio import print_warning
from clawback.text.json_values import parse_json5
from clawback.text.strings import compute_digest

CORRUPT_INFIX = ".corrupt-"
_printed_errors: set[str] = set()  # A run can read one file many times.


class UnreadableStateError(ClawbackError):
    """A `fail_closed` file cannot be parsed. The owner has been notified."""


@dataclass(frozen=True)
class StateFile[M: BaseModel]:
    """A JSON file with one `model` value. Declare it at module level, where the schema generator finds it.

    relative_path: relative to the workspace, or to the state directory if `shared`. `bind_name` replaces a `*` in it.
    model: `model()` is the value of a missing file.
    hand_edited: the file is read as JSON5 and written indented, and the `entry_errors` of an `EditedList` are reported.
    fail_closed: the file limits autonomy, so an older copy must never replace it. While it is unreadable it stays
        unmodified, and `read_state` raises `UnreadableStateError`.
    """

    relative_path: str
    model: type[M]
    hand_edited: bool = False
    shared: bool = False
    fail_closed: bool = False

    def bind_path(self, path: str | Path) -> Self:
        """Return a copy of this declaration for a configured `path`."""
        return replace(self, relative_path=str(path))

    def bind_name(self, name: str) -> Self:
        return self.bind_path(self.relative_path.replace("*", name))

    def get_path(self, ctx: Context) -> Path:
        return ctx.state_dir / self.relative_path if self.shared else ctx.resolve_path(self.relative_path)

    def read_state(self, ctx: Context) -> M:
        path = self.get_path(ctx)
        try:
            value = self._parse_file(path)
        except ValueError:
            # An editor may be saving the file, or another process recovering it, so it is parsed again under the lock.
            with hold_lock(ctx, path):
                value = self._recover_file(ctx, path)
        except OSError as error:
            if self.fail_closed:
                self._raise_unreadable_error(ctx, f"{error.strerror} (check its owner and permissions)")
            raise
        for message in self.list_entry_errors(value):
            _report_error_once(ctx, f"{path}: {message}")
        return value

    def write_state(self, ctx: Context, value: M, *, sync: bool = True) -> None:
        """Write `value` atomically. Use `edit_state` unless the file's lock has been held since the read.

        `sync=False` skips the fsync and the update of the last good copy, so follow it with a synced write.
        """
        if ctx.dry_run:
            return
        path = self.get_path(ctx)
        data = value.model_dump_json(indent=2 if self.hand_edited else None, by_alias=True).encode() + b"\n"
        with hold_lock(ctx, path):
            if self.shared:
                ctx.gateway_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file_atomically(path, data, sync=sync)
            if sync:
                self._write_copy(ctx, data)

    @contextmanager
    def edit_state(self, ctx: Context) -> Iterator[M]:
        """Yield the value for modification in place. Nothing is written if the block raises or changes nothing."""
        with hold_lock(ctx, self.get_path(ctx)):
            value = self.read_state(ctx)
            initial_json = value.model_dump_json()
            yield value
            if value.model_dump_json() != initial_json:
                self.write_state(ctx, value)

    def decode_state(self, data: bytes) -> M:
        if self.hand_edited:
            return self.model.model_validate(parse_json5(data, unique_keys=self.fail_closed, comment_key="comments"))
        return self.model.model_validate_json(data)

    def list_entry_errors(self, value: M) -> list[str]:
        return getattr(value, "entry_errors", []) if self.hand_edited else []

    def _parse_file(self, path: Path, reported_path: Path | None = None) -> M:
        if not path.exists():
            return self.model()
        data = path.read_bytes()
        if issubclass(self.model, Document):
            check_format_version(reported_path or path, data, get_format_version(self.model))
        return self.decode_state(data)

    def _recover_file(self, ctx: Context, path: Path) -> M:
        try:
            return self._parse_file(path)
        except ValueError as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        if self.fail_closed:
            self._raise_unreadable_error(ctx, cause)
        copy_path = self._find_copy(ctx)
        try:
            value = self._parse_file(copy_path, path)
            recovery_message = (
                "Its last good copy is used" if copy_path.exists() else "It has no good copy, so it starts empty"
            )
        except ValueError:
            value, recovery_message = self.model(), "Its last copy is unreadable too, so it starts empty"
            back_up_corrupt_file(ctx, copy_path)
        backup_path = back_up_corrupt_file(ctx, path)
        self.write_state(ctx, value)
        print_warning(
            f"{path} is unreadable ({cause}). {recovery_message}; the damaged file is kept as {backup_path.name}."
        )
        record_event(ctx, "state_recovered", path=str(path), kept_as=str(backup_path), cause=cause)
        return value

    def _raise_unreadable_error(self, ctx: Context, cause: str) -> NoReturn:
        """Report `cause` and raise `UnreadableStateError`. The owner is notified once for each version of the file."""
        path, copy_path = self.get_path(ctx), self._find_copy(ctx)
        hint = f" The last version that Clawback wrote is {copy_path}." if copy_path.exists() else ""
        message = f"{path}: {cause}. Nothing is done unasked until you correct the file.{hint}"
        _report_error_once(ctx, message, revision=str(path.stat().st_mtime_ns if os.path.exists(path) else ""))
        raise UnreadableStateError(message)

    def _write_copy(self, ctx: Context, data: bytes) -> None:
        copy_path, *obsolete_paths = self._get_copy_paths(ctx)
        if copy_path.parent.parent == ctx.gateway_dir:
            ctx.gateway_dir.mkdir(mode=0o700, exist_ok=True)
        write_file_atomically(copy_path, data)
        for obsolete_path in obsolete_paths:
            obsolete_path.unlink(missing_ok=True)

    def _find_copy(self, ctx: Context) -> Path:
        copy_paths = self._get_copy_paths(ctx)
        return next(filter(Path.exists, copy_paths), copy_paths[0])

    def _get_copy_paths(self, ctx: Context) -> list[Path]:
        """Return the canonical path of the last good copy, then the per-agent path if it differs.

        The canonical path is in the workspace that contains the resolved file, or else in `gateway_dir`.
        """
        path = self.get_path(ctx)
        if self.shared:
            return [ctx.gateway_dir / "last-good" / f"{path.name}.copy"]
        real_path, agent_copy_path = path.resolve(), _get_workspace_copy_path(ctx, path)
        workspaces = (
            parent
            for parent in real_path.parents
            if parent == ctx.workspace or os.access(parent / PRIVATE_DIRECTORY_NAME, os.W_OK)
        )
        if workspace := next(workspaces, None):
            copy_path = _get_workspace_copy_path(replace(ctx, workspace=workspace), real_path)
        elif os.access(ctx.state_dir, os.W_OK):
            copy_path = ctx.gateway_dir / "last-good" / f"{real_path.name}.{compute_digest(str(real_path))}.copy"
        else:
            copy_path = agent_copy_path
        return list(dict.fromkeys([copy_path, agent_copy_path]))


def _get_workspace_copy_path(ctx: Context, path: Path) -> Path:
    return ctx.private_dir / "last-good" / f"{flatten_path(ctx, path)}.copy"


def _report_error_once(ctx: Context, message: str, revision: str = "") -> None:
    if message not in _printed_errors:
        _printed_errors.add(message)
        print_warning(message)
    record_error_once(ctx, message, revision)


def record_error_once(ctx: Context, message: str, revision: str = "") -> None:
    """Log `message` once per `revision` as an `entry_unreadable` event, which `drain-deliveries` sends to the owner."""
    digest = compute_digest(message + revision, 12)
    if digest.encode() not in read_bytes(EVENTS.get_path(ctx)):
        record_event(ctx, "entry_unreadable", fault=message, digest=digest)


def back_up_corrupt_file(ctx: Context, path: Path) -> Path:
    """Copy `path` to a timestamped backup and return its path. The source is retained for crash safety."""
    name = f"{path.name}{CORRUPT_INFIX}{ctx.now:%Y%m%dT%H%M%SZ}"
    backup_count = len(list(path.parent.glob(f"{name}*")))
    backup_path = path.with_name(f"{name}-{backup_count}" if backup_count else name)
    if not ctx.dry_run:
        write_file_atomically(backup_path, path.read_bytes())
    return backup_path
