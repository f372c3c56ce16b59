"""Read OpenClaw's `openclaw.json` and `.env` files, with the host's rules for includes and variables."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

lazy from dotenv import dotenv_values

from clawback.core.errors import ClawbackError
from clawback.core.files import get_file_fingerprint
from clawback.text.json_values import get_nested_value, parse_json5
from clawback.text.strings import decode_text

VARIABLE_REFERENCE = re.compile(r"(\$?)\$\{([A-Z_][A-Z0-9_]*)\}")  # `$${NAME}` is the literal `${NAME}`
_MAX_INCLUDE_DEPTH = 10
_SANDBOX_TOOL_KEYS = ("tools.sandbox.tools.allow", "tools.sandbox.tools.alsoAllow")


class _HostConfig(NamedTuple):
    tree: Any  # with includes resolved, and variables not yet substituted
    file_fingerprints: dict[Path, object]

    def is_stale(self) -> bool:
        return any(get_file_fingerprint(path) != fingerprint for path, fingerprint in self.file_fingerprints.items())


_configs_by_path: dict[Path, _HostConfig] = {}


def get_host_config_path(state_dir: Path) -> Path:
    return Path(os.environ.get("OPENCLAW_CONFIG_PATH") or state_dir / "openclaw.json").expanduser()


def get_host_setting(state_dir: Path, dotted_key: str, default: Any = None) -> Any:
    """Return the value of `dotted_key`, or `default`. The config has credentials, so it is never returned whole."""
    value = _substitute_variables(state_dir, get_raw_setting(state_dir, dotted_key))
    return default if value is None else value


def get_raw_setting(state_dir: Path, dotted_key: str) -> Any:
    """Return the value of `dotted_key` without expanding `${NAME}` references. Changed config files are reloaded."""
    return get_nested_value(_load_host_config(state_dir).tree, dotted_key.split("."))


def list_host_setting_files(state_dir: Path) -> list[Path]:
    """Return `openclaw.json`, its included files and the gateway's env files. They need not exist."""
    return [*_load_host_config(state_dir).file_fingerprints, *_list_host_env_files(state_dir)]


def _load_host_config(state_dir: Path) -> _HostConfig:
    path = get_host_config_path(state_dir)
    config = _configs_by_path.get(path)
    if config is None or config.is_stale():
        fingerprints: dict[Path, object] = {path: get_file_fingerprint(path)}
        tree = _load_config_file(path, _MAX_INCLUDE_DEPTH, fingerprints) if path.exists() else None
        config = _configs_by_path[path] = _HostConfig(tree, fingerprints)
    return config


def get_agent_entries(state_dir: Path) -> dict[str, dict[str, Any]]:
    """Return the agents by id, from `agents.entries`, else from `agents.list`, which 2026.9 still reads."""
    legacy_entries = {entry["id"]: entry for entry in get_host_setting(state_dir, "agents.list", []) if "id" in entry}
    entries = get_host_setting(state_dir, "agents.entries", legacy_entries)
    return {name.lower(): entry or {} for name, entry in entries.items()}


def get_agent_setting(state_dir: Path, agent: str, dotted_key: str, defaults_prefix: str = "agents.defaults.") -> Any:
    """Return `dotted_key` from the entry of `agent`, else from the section that `defaults_prefix` names."""
    override = get_nested_value(get_agent_entries(state_dir).get(agent, {}), dotted_key.split("."))
    return get_host_setting(state_dir, defaults_prefix + dotted_key) if override is None else override


def get_owner_addresses(state_dir: Path) -> list[str]:
    """Return the addresses in `commands.ownerAllowFrom`, such as `telegram:1001`."""
    return [str(owner) for owner in get_host_setting(state_dir, "commands.ownerAllowFrom", []) if owner != "*"]


def are_plugin_tools_sandboxed(state_dir: Path, agent: str, plugin_id: str) -> bool:
    """Return whether the agent has sandboxed sessions whose tool policy does not allow the plugin's tools."""
    if get_agent_setting(state_dir, agent, "sandbox.mode") in (None, "off"):
        return False
    allowed_tools, extra_allowed_tools = (
        get_agent_setting(state_dir, agent, key, defaults_prefix="") for key in _SANDBOX_TOOL_KEYS
    )
    # An empty `allow` list allows every tool.
    return allowed_tools != [] and {"*", "group:plugins", plugin_id}.isdisjoint(
        [*(allowed_tools or ()), *(extra_allowed_tools or ())]
    )


def get_include_paths(state_dir: Path) -> list[tuple[str, ...]]:
    """Return the key path of each object in `openclaw.json` that has an `$include`."""

    def find_includes(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for key, item in value.items() if isinstance(value, dict) else ():
            yield from [keys] if key == "$include" else find_includes(item, (*keys, key))

    path = get_host_config_path(state_dir)
    return list(find_includes(parse_json5(path.read_bytes()), ())) if path.exists() else []


def resolve_variable(state_dir: Path, name: str) -> str:
    """Resolve the variable `name` from the environment, the gateway's env files, or the config's `env`."""
    if value := os.environ.get(name):
        return value
    for path in filter(Path.is_file, _list_host_env_files(state_dir)):
        text = decode_text(path.read_bytes())
        # Unlike python-dotenv, the host expands no variable inside a value.
        if name in text and (value := dotenv_values(stream=io.StringIO(text), interpolate=False).get(name)):
            return value
    for key in (f"env.{name}", f"env.vars.{name}"):
        value = get_raw_setting(state_dir, key)
        # The host ignores an `env` entry that itself refers to a variable.
        if isinstance(value, str) and value.strip() and not VARIABLE_REFERENCE.search(value):
            return value
    return ""


def get_environment_value(name: str) -> str:
    """Return the process's variable `name`, stripped. As in the host, "undefined" and "null" count as unset."""
    value = os.environ.get(name, "").strip()
    return "" if value in ("undefined", "null") else value


def get_host_home() -> Path:
    return Path(get_environment_value("OPENCLAW_HOME") or "~").expanduser()


def list_user_env_files(state_dir: Path) -> list[Path]:
    """Return the existing `.env` files of the user and of `state_dir`, lowest precedence first."""
    return [path for path in (Path.home() / ".env", state_dir / ".env") if path.is_file()]


def load_user_environment(state_dir: Path) -> dict[str, str]:
    """Return the process environment merged over `list_user_env_files`, as ACE does. Empty values are omitted."""
    file_contents = (decode_text(path.read_bytes()) for path in list_user_env_files(state_dir))
    layers: list[Mapping[str, str | None]] = [dotenv_values(stream=io.StringIO(text)) for text in file_contents]
    return {name: value for layer in [*layers, os.environ] for name, value in layer.items() if value}


def _list_host_env_files(state_dir: Path) -> list[Path]:
    """Return the files that the gateway reads variables from, highest precedence first. They need not exist."""
    home = get_host_home()
    fallback_paths = [home / ".config/openclaw/gateway.env"] if state_dir == home / ".openclaw" else []
    return [state_dir / ".env", *fallback_paths]


def _load_config_file(path: Path, remaining_depth: int, fingerprints: dict[Path, object]) -> Any:
    if remaining_depth < 0:
        raise ClawbackError(f"{path}: $include exceeds the depth limit of {_MAX_INCLUDE_DEPTH}. Remove the cycle.")
    fingerprints[path] = get_file_fingerprint(path)
    try:
        return _resolve_includes(parse_json5(path.read_bytes()), path, remaining_depth, fingerprints)
    except ValueError as error:
        raise ClawbackError(f"{path} is {error}. Correct it, or run `openclaw doctor`.") from error


def _resolve_includes(value: Any, path: Path, remaining_depth: int, fingerprints: dict[Path, object]) -> Any:
    if isinstance(value, list):
        return [_resolve_includes(item, path, remaining_depth, fingerprints) for item in value]
    if not isinstance(value, dict):
        return value
    inline_values = {key: _resolve_includes(item, path, remaining_depth, fingerprints) for key, item in value.items()}
    include_value = inline_values.pop("$include", [])
    include_names = include_value if isinstance(include_value, list) else [include_value]
    for name in include_names:
        if not (isinstance(name, str) and (path.parent / name).is_file()):
            raise ClawbackError(f"{path}: $include {name!r} is not a file. Correct it, or run `openclaw doctor`.")
    included_values = [
        _load_config_file(path.parent / name, remaining_depth - 1, fingerprints) for name in include_names
    ]
    return reduce(
        _merge_values, [*included_values, inline_values] if inline_values or not included_values else included_values
    )


def _substitute_variables(state_dir: Path, value: Any) -> Any:
    """Expand each `${NAME}` in `value`. As in the host, a reference to an unset variable is kept."""
    if isinstance(value, str):
        return VARIABLE_REFERENCE.sub(
            lambda match: match[0][1:] if match[1] else resolve_variable(state_dir, match[2]) or match[0], value
        )
    if isinstance(value, list):
        return [_substitute_variables(state_dir, item) for item in value]
    if isinstance(value, dict):
        return {key: _substitute_variables(state_dir, item) for key, item in value.items()}
    return value


def _merge_values(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _merge_values(base.get(key), value) for key, value in override.items()}
    return base + override if isinstance(base, list) and isinstance(override, list) else override
