"""The types that health checks share: the installation under test, a finding, and the runner that isolates a check."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from clawback.admin.host_setup import get_skill_directory
from clawback.core.context import CONFIG_NAME, Context
from clawback.core.errors import ClawbackError
from clawback.host.gateway import GatewayError, PluginStatus, ping_plugin
from clawback.host.installation import INSTALLATION, Installation, list_served_agents
from clawback.host.paths import get_marker_path
from clawback.interface.command import format_error
from clawback.text.formatting import format_count, truncate_line
from clawback.text.redaction import redact_text

_PROGRAM_TIMEOUT_SECONDS = 120

type Level = Literal["error", "warn", "unchecked", "ok"]


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    advice: str = ""
    steps: tuple[str, ...] = ()  # the names of the steps that fix it, if they are safe without confirmation
    check: str = ""
    agent: str | None = None  # None if it concerns the whole gateway


def build_ok_finding(message: str) -> Finding:
    return Finding("ok", message)


def build_fixable_finding(level: Level, message: str, *step_names: str) -> Finding:
    return Finding(level, message, "Run `clawback doctor --fix`.", step_names)


def filter_problems(findings: Iterable[Finding]) -> list[Finding]:
    """Return the errors, then the warnings."""
    problems = (finding for finding in findings if finding.level in ("error", "warn"))
    return sorted(problems, key=lambda finding: finding.level != "error")


def format_problem_counts(findings: Iterable[Finding]) -> str:
    counts = Counter[str](finding.level for finding in findings)
    nouns = {"error": "error", "warn": "warning"}
    phrases = [format_count(counts[level], noun) for level, noun in nouns.items() if counts[level]]
    return " and ".join(phrases) or "No problems found"


@dataclass(frozen=True)
class CheckContext:
    """The installation under test. Each property is computed inside a check, so that its error becomes a finding."""

    command_ctx: Context  # as the command line selects it
    is_thorough: bool = True  # checks may start programs and call `openclaw`, which takes seconds
    is_single_agent: bool = False
    can_call_model: bool = True

    @cached_property
    def installation(self) -> Installation:
        return INSTALLATION.read_state(self.command_ctx)

    @cached_property
    def ctx(self) -> Context:
        return apply_installed_config(self.command_ctx, self.installation)

    @cached_property
    def all_agents(self) -> list[Context]:
        return list_served_agents(self.ctx, self.installation)

    @property
    def agents(self) -> list[Context]:
        return [self.ctx] if self.is_single_agent else self.all_agents

    @property
    def is_installed(self) -> bool:
        return bool(self.installation.python)

    @property
    def is_active(self) -> bool:
        return self.is_installed and not self.command_ctx.paused_flag.exists()

    @cached_property
    def active_since(self) -> datetime:
        """Return the time of the latest install or `clawback resume`, which rewrites the skill."""
        ctx = self.command_ctx
        return get_latest_mtime([INSTALLATION.get_path(ctx), get_skill_directory(ctx) / "SKILL.md"]) or ctx.now

    @cached_property
    def plugin_status(self) -> PluginStatus | None:
        """Return the plugin's status, or None if the ping fails. `check_gateway` reports the cause."""
        try:
            return ping_plugin(self.command_ctx)
        except GatewayError:
            return None

    @property
    def has_openclaw(self) -> bool:
        return shutil.which("openclaw") is not None

    @property
    def can_run_openclaw(self) -> bool:
        return self.is_thorough and self.has_openclaw

    def is_first_agent(self, ctx: Context) -> bool:
        """Return whether `ctx` is the first agent, whose checks also cover the shared files."""
        return ctx.agent == self.agents[0].agent

    def get_marker_time(self, name: str) -> datetime | None:
        """Return the mtime of the marker file of the hook or plugin event handler `name`, or None."""
        return get_latest_mtime([get_marker_path(self.command_ctx, name)])

    def require_known_agent(self) -> None:
        """Raise ClawbackError if the selected agent has no workspace and is not a served agent."""
        ctx = self.command_ctx
        if not ctx.workspace.is_dir() and ctx.agent not in (agent_ids := [agent.agent for agent in self.all_agents]):
            raise ClawbackError(f"There is no agent {ctx.agent!r}. --agent can be {', '.join(agent_ids)}.")


class CheckRunner:
    """Converts a check's exception to an `error` finding, or to `unchecked` if an earlier check had the same cause."""

    def __init__(self) -> None:
        self._check_names_by_cause: dict[str, str] = {}

    def run_check[*Arguments](
        self, name: str, agent_id: str | None, check: Callable[[*Arguments], Iterable[Finding]], *arguments: *Arguments
    ) -> list[Finding]:
        findings: list[Finding] = []
        try:
            findings.extend(check(*arguments))  # retains the findings yielded before an exception
        except Exception as error:  # noqa: BLE001 - a failed check must not abort the remaining checks
            cause = format_error(error)
            if first_name := self._check_names_by_cause.get(cause):
                message = f"The error under `{first_name}` stops this check."
                findings.append(Finding("unchecked", message, "Fix that first."))
            else:
                self._check_names_by_cause[cause] = name
                findings.append(Finding("error", cause, "Fix this, and run `clawback doctor` again."))
        return [
            replace(finding, check=name, agent=agent_id, message=redact_text(finding.message)) for finding in findings
        ]


def apply_installed_config(ctx: Context, installation: Installation) -> Context:
    """Return `ctx` with the config file that hooks and jobs use, unless --config overrides it."""
    if installation.config and has_default_config(ctx):
        return replace(ctx, config_path=Path(installation.config))
    return ctx


def has_default_config(ctx: Context) -> bool:
    return ctx.config_path == ctx.state_dir / CONFIG_NAME


def get_latest_mtime(paths: Iterable[Path]) -> datetime | None:
    mtimes = [path.stat().st_mtime for path in paths if path.exists()]
    return datetime.fromtimestamp(max(mtimes), UTC) if mtimes else None


def run_in_job_environment(argv: Sequence[str], variables: Mapping[str, str], stdin: str = "") -> str:
    """Run `argv` with cron's minimal environment plus `variables`, and return its stdout.

    Raise ClawbackError, with the last line of stderr, if it fails.
    """
    environment = {"HOME": str(Path.home()), "PATH": os.defpath, **variables}
    try:
        process = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=_PROGRAM_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise ClawbackError(f"Timed out after {error.timeout:g} s.") from error
    if process.returncode:
        last_line = truncate_line(process.stderr.strip().rpartition("\n")[2], 400)
        raise ClawbackError(last_line or f"The process exited with code {process.returncode}.")
    return process.stdout
