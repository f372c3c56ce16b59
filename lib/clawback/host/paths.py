"""Resolve OpenClaw's state directory, agents, workspaces and session stores by the host's own rules."""

import os
import time
from contextlib import suppress
from pathlib import Path

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.host.settings import (
    VARIABLE_REFERENCE,
    get_agent_entries,
    get_agent_setting,
    get_environment_value,
    get_host_config_path,
    get_host_home,
    get_host_setting,
    get_raw_setting,
    resolve_variable,
)
lazy from clawback.host.sessions import parse_session_key

_DATABASE_STEM = "openclaw-agent"
MIN_FILE_AGE_SECONDS = 0.03
_MIN_WAL_AGE_SECONDS = 30  # a commit becomes visible only after the log is synced, which changes no metadata


def get_default_state_dir() -> Path:
    if configured_path := get_environment_value("OPENCLAW_STATE_DIR"):
        return Path(configured_path).expanduser()
    home, profile = get_host_home(), get_environment_value("OPENCLAW_PROFILE")
    state_dir = home / (f".openclaw-{profile}" if profile and profile.lower() != "default" else ".openclaw")
    # For the host, OPENCLAW_HOME replaces $HOME. For ACE, it is the state directory itself.
    is_home_state_dir = any((home / name).exists() for name in ("agents", "openclaw.json"))
    if get_environment_value("OPENCLAW_HOME") and is_home_state_dir and not state_dir.exists():
        return home
    return state_dir


def get_default_agent(state_dir: Path) -> str:
    if configured_agent := get_environment_value("OPENCLAW_AGENT_ID"):
        return configured_agent
    return _get_system_agent(state_dir)


def _get_system_agent(state_dir: Path) -> str:
    agent_ids = list_agent_ids(state_dir)
    configured_agent: str = get_host_setting(state_dir, "agents.defaults.systemAgent.agentId", "").strip().lower()
    if configured_agent in agent_ids:
        return configured_agent
    return _get_default_workspace_agent(state_dir) or ("main" if "main" in agent_ids else agent_ids[0])


def list_agent_ids(state_dir: Path) -> list[str]:
    return list(get_agent_entries(state_dir)) or ["main"]


def get_agent_workspace(state_dir: Path, agent: str) -> Path:
    if agent_workspace := get_agent_entries(state_dir).get(agent, {}).get("workspace"):
        return _expand_config_path(agent_workspace)
    default_workspace = get_host_setting(state_dir, "agents.defaults.workspace")
    if agent == _get_default_workspace_agent(state_dir):
        configured_path = default_workspace or resolve_variable(state_dir, "OPENCLAW_WORKSPACE_DIR").strip()
        return _expand_config_path(configured_path) if configured_path else state_dir / "workspace"
    return _expand_config_path(default_workspace) / agent if default_workspace else state_dir / f"workspace-{agent}"


def get_sessions_dir(state_dir: Path, agent: str) -> Path:
    """Return the directory of the archives and JSONL transcripts of `agent`."""
    directory = get_database_path(state_dir, agent).parent
    return directory.parent / "sessions" if directory.name == "agent" else directory


def get_default_sessions_dir(state_dir: Path, agent: str) -> Path:
    """Return the sessions directory of a scratch `state_dir`, ignoring `session.store` in OPENCLAW_CONFIG_PATH."""
    return state_dir / "agents" / agent / "sessions"


def get_database_path(state_dir: Path, agent: str) -> Path:
    """Return the database of `agent`. `session.store` is that path, or a JSON path from which the host derives it."""
    if not (store_setting := get_host_setting(state_dir, "session.store")):
        return state_dir / "agents" / agent / "agent" / f"{_DATABASE_STEM}.sqlite"
    path = _expand_config_path(store_setting.replace("{agentId}", agent)).absolute()
    if path.suffix == ".sqlite":
        return path
    if path.match("agents/*/sessions/sessions.json"):
        return path.parent.parent / "agent" / f"{_DATABASE_STEM}.sqlite"
    stem = _DATABASE_STEM if path.name == "sessions.json" else path.stem
    # The store's first agent uses the unsuffixed file name; each other agent's file name includes its id.
    suffixed_path = path.with_name(f"{stem}.{agent}.sqlite")
    return suffixed_path if suffixed_path.exists() else path.with_name(f"{stem}.sqlite")


def get_store_metadata(state_dir: Path, agent: str) -> str:
    """Return the inode, size and mtime of each file that determines the agent's transcripts, without opening any.

    The ctime and an empty write-ahead log are excluded, because a read-only connection can change them.
    Return "" if a file is below its minimum age: a later write could have the same mtime, or be uncommitted.
    """
    database_path, sessions_directory = get_database_path(state_dir, agent), get_sessions_dir(state_dir, agent)
    wal_path = f"{database_path}-wal"
    paths: list[Path | str] = [get_host_config_path(state_dir), database_path, wal_path]
    paths += sorted(entry.path for entry in os.scandir(sessions_directory)) if sessions_directory.is_dir() else []
    metadata_entries = []
    for path in paths:
        with suppress(FileNotFoundError):
            if (stat := os.stat(path)).st_size:
                min_age_seconds = _MIN_WAL_AGE_SECONDS if path == wal_path else MIN_FILE_AGE_SECONDS
                if abs(time.time() - stat.st_mtime) < min_age_seconds:
                    return ""
                metadata_entries.append(f"{os.path.basename(path)}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}")
    return " ".join(metadata_entries)


def is_store_shared(state_dir: Path) -> bool:
    """Return whether all agents use one session store, that is, whether `session.store` lacks `{agentId}`."""
    return "{agentId}" not in (get_host_setting(state_dir, "session.store") or "{agentId}")


def is_agent_session(state_dir: Path, agent: str, session_key: str) -> bool:
    """Return whether the session `session_key` in a shared store belongs to `agent`."""
    if session_key.startswith("agent:"):
        return session_key.startswith(f"agent:{agent}:")
    store_agent = get_host_setting(state_dir, "agents.defaults.sessionStore.agentId", _get_system_agent(state_dir))
    return agent == str(store_agent)


def list_path_variables(state_dir: Path) -> list[str]:
    """Return the names of the variables that the workspace and store paths refer to."""
    entries = get_raw_setting(state_dir, "agents.entries") or {}
    agents = [*entries.values(), *(get_raw_setting(state_dir, "agents.list") or ())]
    values = [get_raw_setting(state_dir, key) for key in ("agents.defaults.workspace", "session.store")]
    values += [(entry or {}).get("workspace") for entry in agents]
    return [name for value in values for _, name in VARIABLE_REFERENCE.findall(value or "")]


def require_state_dir(state_dir: Path) -> None:
    """Raise ClawbackError if `state_dir` does not exist. Only the host creates it."""
    if not state_dir.is_dir():
        raise ClawbackError(
            f"There is no OpenClaw state directory at {state_dir}. "
            "Check that OpenClaw is installed, or pass its state directory with --state-dir."
        )


def get_marker_path(ctx: Context, name: str) -> Path:
    """Return the file that the hook, plugin handler or job `name` touches when it runs."""
    return ctx.gateway_dir / "fired" / name


def get_plugin_address_path(ctx: Context) -> Path:
    """Return the file in which the plugin stores its socket path while the gateway runs."""
    return ctx.gateway_dir / "gateway.json"


def has_history(ctx: Context) -> bool:
    """Return whether the agent has a session store, which the host creates for its first conversation."""
    return any(get_path(ctx.state_dir, ctx.agent).exists() for get_path in (get_sessions_dir, get_database_path))


def _get_default_workspace_agent(state_dir: Path) -> str | None:
    entries = get_agent_entries(state_dir)
    if len(entries) < 2:
        return next(iter(entries), "main")
    if get_host_setting(state_dir, "agents.ownership") == "explicit":
        return None
    default_agent = next((name for name, entry in entries.items() if entry.get("default")), None)
    # With `agents.list`, the host uses the first entry if none has `default`.
    return default_agent or (next(iter(entries)) if get_host_setting(state_dir, "agents.list") else None)


def _expand_config_path(path_text: str) -> Path:
    if variable_match := VARIABLE_REFERENCE.search(path_text := path_text.strip()):
        raise ClawbackError(
            f"The path {path_text!r} in OpenClaw's config needs {variable_match[2]}, which is not set. "
            "Set it in `.env` in OpenClaw's state directory, which both the gateway and scheduled jobs read."
        )
    return get_host_home() / path_text[2:] if path_text == "~" or path_text.startswith("~/") else Path(path_text)


def resolve_tool_directory(ctx: Context, session_key: str, reported_cwd: str) -> str:
    """Return the working directory of a session's tools. The host's `reported_cwd` ignores `agents.*.cwd`."""
    is_outside_workspace = reported_cwd and os.path.realpath(reported_cwd) != str(ctx.workspace)
    if is_outside_workspace or parse_session_key(session_key).speaker == "cron":
        return reported_cwd  # an isolated cron job ignores `agents.*.cwd`
    configured_path = os.path.expanduser(str(get_agent_setting(ctx.state_dir, ctx.agent, "cwd") or ""))
    # A relative path depends on the gateway's working directory, which is available only to the plugin.
    return configured_path if os.path.isabs(configured_path) else reported_cwd
