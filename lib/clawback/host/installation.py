"""`install.json`: how hooks and jobs find Clawback's programs, and what `clawback uninstall` must revert."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from clawback.core.context import Context
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.host.paths import get_agent_workspace, list_agent_ids

Scheduler = Literal["cron", "openclaw", "none"]


class InstalledAgent(Record):
    workspace: str
    pinned: bool = Field(False, description="The user named this workspace, so it does not follow the host's config.")
    had_file: bool = Field(True, description="There was an AGENTS.md before the install.")
    had_block: bool = Field(False, description="AGENTS.md held a block of strategies before the install.")


class Installation(Document):
    """What the install chose and changed."""

    python: str = Field("", description="The interpreter that runs our programs. Empty when Clawback is not installed.")
    installed_at: Time | None = Field(None, description="The first install. A reinstall keeps it.")
    version: str = ""
    config: str | None = Field(None, description="The config file, if it is not the usual one.")
    agents: dict[str, InstalledAgent] = Field({})
    initiative: bool = False
    dream: bool = False
    scheduler: Scheduler = "none"
    plugin: bool = True
    environment: dict[str, str] = Field({}, description="Variables that jobs need and cron lacks. Never a secret.")
    schedulers_used: list[Scheduler] = Field([], description="Where jobs of ours may be, until they are removed.")
    switched_off: list[str] = Field([], description="Keys of the host's config that we set to false for an add-on.")
    stopped_jobs: list[str] = Field([], description="Ids of the add-ons' scheduled jobs that we disabled.")

    @property
    def has_plugin(self) -> bool:
        return bool(self.python and self.plugin)


INSTALLATION = StateFile("clawback/install.json", Installation, shared=True)


def get_install_time(ctx: Context) -> datetime | None:
    return INSTALLATION.read_state(ctx).installed_at


def list_served_agents(ctx: Context, installation: Installation) -> list[Context]:
    """Return a context for each currently configured agent, including those absent from `installation.agents`."""
    pinned_workspaces = {agent: Path(entry.workspace) for agent, entry in installation.agents.items() if entry.pinned}
    workspaces = {
        agent: get_agent_workspace(ctx.state_dir, agent) for agent in list_agent_ids(ctx.state_dir)
    } | pinned_workspaces
    config_path = Path(installation.config) if installation.config else ctx.config_path
    return [
        replace(ctx, agent=agent, workspace=workspace.resolve(), config_path=config_path)
        for agent, workspace in workspaces.items()
    ]
