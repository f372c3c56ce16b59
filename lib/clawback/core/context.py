"""The parameters of one program run: its agent, its directories and the common options."""

import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

PRIVATE_DIRECTORY_NAME = ".clawback"
CONFIG_NAME = "clawback.json"
PAUSED_MESSAGE = "Clawback is paused. `clawback resume` switches it on again."


@dataclass(frozen=True)
class Context:
    program: str
    state_dir: Path
    agent: str
    workspace: Path
    config_path: Path
    fixed_now: datetime | None = None
    json: bool = False
    dry_run: bool = False
    # Values that higher layers compute once per run. `dataclasses.replace` returns a context with an empty cache.
    cache: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def now(self) -> datetime:
        return self.fixed_now or datetime.now(UTC)

    @property
    def private_dir(self) -> Path:
        """The directory of this agent's state."""
        return self.workspace / PRIVATE_DIRECTORY_NAME

    @property
    def gateway_dir(self) -> Path:
        """The directory of the state that all agents of the gateway share. It is outside every workspace."""
        return self.state_dir / "clawback"

    @property
    def format_marker(self) -> Path:
        """The file that exists once `private_dir` needs no migration from format 1."""
        return self.private_dir / "format-2.marker"

    @property
    def paused_flag(self) -> Path:
        return self.gateway_dir / "paused"

    @property
    def common_options(self) -> list[str]:
        """The command-line options that pass this context to a Clawback subprocess."""
        options = ["--state-dir", str(self.state_dir), "--agent", self.agent, "--workspace", str(self.workspace)]
        if self.config_path.exists():
            options += ["--config", str(self.config_path)]
        if self.fixed_now:
            options += ["--now", self.fixed_now.isoformat()]
        return options

    def build_argv(self, program_name: str, *arguments: str) -> list[str]:
        """Return the command that runs the module `program_name`, such as `think_pass`, in this context."""
        return [sys.executable, "-P", "-m", get_program_module(program_name), *arguments, *self.common_options]

    def resolve_path(self, configured_path: str | Path) -> Path:
        """Resolve `configured_path` against the workspace, unless it is absolute or starts with `~`."""
        return self.workspace / Path(configured_path).expanduser()

    def get_relative_path(self, path: Path) -> Path:
        """Return `path` relative to the workspace, or unchanged if it is outside."""
        return path.relative_to(self.workspace) if path.is_relative_to(self.workspace) else path

    def convert_to_file_time(self, epoch_seconds: float) -> float:
        """Convert `epoch_seconds` to the system clock that file timestamps use, which `--now` may be ahead of."""
        return epoch_seconds - max(0, self.now.timestamp() - time.time())


def get_program_module(program_name: str) -> str:
    return f"clawback.programs.{program_name}"
