"""The definition of a fault case, and a scratch home that can be snapshotted and restored."""

import os
import shutil
from collections.abc import Callable
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from clawback import __version__
from tests.support.home import NOW, Home
from tests.support.initiative import FakeAgentPlugin
from tests.support.owner import confirm_answered_items

INPUT_NAMES = ("alder", "birch", "cedar")
VERSIONED_FILE_FAULTS = ("newer format",)  # These need a file with a format version.
STATE_FILE_FAULTS = ("corrupt file", *VERSIONED_FILE_FAULTS)  # These need a JSON file, and not only Markdown.
_PLUGIN_STATE_ATTRIBUTES = ("sent", "notes", "runs", "_keys", "_outcomes")


@dataclass(frozen=True)
class FaultCase:
    """One command that writes.

    `prepare_command(environment, input_name)` creates new input, and returns the command that processes it.
    `list_records(environment)` returns the command's effects, on disk or delivered to the owner.
    Unless `is_idempotent`, the command is rerun only if its effects are missing.
    """

    name: str
    prepare_command: Callable
    list_records: Callable
    is_idempotent: bool = True
    settings: dict = field(default_factory=dict)
    retry_after: timedelta = timedelta(0)
    inapplicable_faults: tuple[str, ...] = ()  # The suite verifies that these have no target.


class Snapshot(NamedTuple):
    directories: set[Path]
    contents: dict[Path, bytes]
    modification_times: dict[Path, int]  # in nanoseconds
    plugin_state: dict


def get_input_time(input_name, **step):
    """Return `NOW` plus one `step` for each earlier name in `INPUT_NAMES`."""
    return NOW + INPUT_NAMES.index(input_name) * timedelta(**step)


class FakeGateway(FakeAgentPlugin):
    def __init__(self, home):
        super().__init__(home)
        self.answer_prompt = confirm_answered_items

    def _handle_ping(self, request):
        return super()._handle_ping(request) | {"version": __version__, "host_version": "2026.9.6"}

    def _handle_runtime(self, _):
        return {"id": "openclaw"}


class FaultEnvironment(Home):
    """A home with a fake gateway, whose programs run in the fork server."""

    def __init__(self, root, run_commands, settings):
        super().__init__(root)
        self._run_commands, self.plugin = run_commands, FakeGateway(self)
        self.write_config({"activeHours": {"timezone": "UTC"}} | settings)
        (self.workspace / "AGENTS.md").write_text("# Our agent\n\nWritten by the owner.\n")

    @property
    def ctx(self):
        """A dry-run context, so that reading a corrupt file does not repair it."""
        return self.create_context(dry_run=True)

    def run_concurrently(self, *commands, **fault):
        results = self._run_commands(self, *commands, **fault)
        for output in (result.out + result.err for result in results):
            assert "Traceback" not in output and "Clawback has a fault" not in output, f"{fault}: {output}"
        return results

    def run_command(self, command, **fault):
        return self.run_concurrently(command, **fault)[0]

    def run_checked(self, command):
        result = self.run_command(command)
        assert not has_failed(result), result.out + result.err
        return result

    def take_snapshot(self):
        directories, file_paths = self._list_paths()
        return Snapshot(
            directories,
            {path: path.read_bytes() for path in file_paths},
            {path: path.stat().st_mtime_ns for path in file_paths},
            deepcopy({name: getattr(self.plugin, name) for name in _PLUGIN_STATE_ATTRIBUTES}),
        )

    def _list_paths(self):
        """Return the directories and the regular files under the root. The plugin's socket is neither."""
        directories, file_paths = set(), set()
        for directory, _, names in self.root.walk():
            directories.add(directory)
            file_paths.update(filter(Path.is_file, (directory / name for name in names)))
        return directories, file_paths

    def restore_snapshot(self, snapshot):
        directories, file_paths = self._list_paths()
        for path in file_paths - snapshot.contents.keys():
            path.unlink()
        for directory in sorted(directories - snapshot.directories, reverse=True):
            shutil.rmtree(directory)
        for directory in sorted(snapshot.directories - directories):
            directory.mkdir()
        for path, data in snapshot.contents.items():
            modified_at = snapshot.modification_times[path]
            if path not in file_paths or path.stat().st_mtime_ns != modified_at or path.read_bytes() != data:
                path.write_bytes(data)
                os.utime(path, ns=(modified_at, modified_at))
        vars(self.plugin).update(deepcopy(snapshot.plugin_state))

    @contextmanager
    def make_read_only(self, directory):
        """Remove write permission from `directory` and its files."""
        modes = {path: path.stat().st_mode for path in [directory, *filter(os.path.isfile, directory.iterdir())]}
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        try:
            yield
        finally:
            for path, mode in modes.items():
                path.chmod(mode)


def has_failed(result):
    """Return whether `result` has a nonzero exit code, or an error field in an output line."""
    return bool(result.code or any(line.get("error") or line.get("is_error") for line in result.lines))
