"""Generate the plugin's tool table and manifest, and the subcommand index: `python -m clawback.interface.generate`."""

import json
import pkgutil
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from clawback.core.errors import ClawbackError
from clawback.core.files import get_bundled_directory
from clawback.interface.actions import Action, build_tool_schema, list_action_modules, load_actions
from clawback.interface.command import Command
from clawback.interface.plugin import COMMAND_TOOL
from clawback.interface.subcommands import INDEX_PATH, IndexedGroup
from clawback.text.formatting import get_first_paragraph

# Never offered to the agent. The host passes the sender's owner flag to a tool factory before building the prompt.
OWNER_PROBE = "clawback_caller"
PROFILES = ["coding", "messaging"]
# This entry is in every prompt, so the commands are listed only in the response to `help`.
_COMMAND_TOOL_ENTRY = {
    "description": 'Learned lessons, rules, undo, watches, goals. Run command "help" first.',
    "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    "is_always_offered": True,
}


def build_plugin_table(actions: Sequence[Action]) -> dict[str, Any]:
    tools: dict[str, Any] = {COMMAND_TOOL: _COMMAND_TOOL_ENTRY}
    actions_by_chat_name: dict[str, Action] = {}
    actions_by_agent_command: dict[str, Action] = {}
    for action in actions:
        if action.tool:
            _add_unique_entry(
                tools, action.tool, {"description": action.summary, "parameters": build_tool_schema(action.params)}
            )
        if action.agent_command:
            _add_unique_entry(actions_by_agent_command, action.agent_command, action)
        for name in action.chat:
            _add_unique_entry(actions_by_chat_name, name, action)
    names = sorted({name.split()[0] for name in actions_by_chat_name})
    return {"tools": tools, "commands": {name: {"description": actions_by_chat_name[name].summary} for name in names}}


def build_subcommand_index() -> dict[str, Any]:
    """Return the `module:attribute` and the summary of each subcommand, by group and name."""
    index: dict[str, dict[str, Any]] = {}
    for command, source, help_text in sorted(_iter_subcommands()):
        group, _, name = command.rpartition(" ")
        summary = get_first_paragraph(help_text)
        _add_unique_entry(index.setdefault(group, {}), name, {"source": source, "summary": summary})
    return index


def render_generated_files(plugin_directory: Path) -> dict[Path, str]:
    table = build_plugin_table(load_actions(list_action_modules()))
    manifest = json.loads((plugin_directory / "openclaw.plugin.json").read_bytes())
    manifest["contracts"]["tools"] = [OWNER_PROBE, *table["tools"]]
    # A tool profile, which the host's onboarding sets, hides every plugin tool that does not name it.
    profiles = {OWNER_PROBE: ["minimal", *PROFILES]} | dict.fromkeys(table["tools"], PROFILES)
    manifest["toolMetadata"] = {tool: {"profiles": names} for tool, names in profiles.items()}
    contents = {
        plugin_directory / "tools.json": table,
        plugin_directory / "openclaw.plugin.json": manifest,
        INDEX_PATH: build_subcommand_index(),
    }
    return {path: json.dumps(content, indent=2) + "\n" for path, content in contents.items()}


def _iter_subcommands() -> Iterator[tuple[str, str, str]]:
    """Yield the command, source and help text of each action, and of each command of the `clawback` program."""
    seen_actions: set[Action] = set()
    for module_name in list_action_modules():
        for attribute, value in vars(import_module(module_name)).items():
            if isinstance(value, Action) and value.command and value not in seen_actions:
                seen_actions.add(value)
                yield value.command, f"{module_name}:{attribute}", value.help_text
    admin_modules = pkgutil.iter_modules(import_module("clawback.admin").__path__, "clawback.admin.")
    for module_name in ["clawback.programs.cli", *(module.name for module in admin_modules)]:
        for attribute, value in vars(import_module(module_name)).items():
            if isinstance(value, IndexedGroup):
                if value.name != "clawback":
                    yield str(value.name), f"{module_name}:{attribute}", value.help or ""
            elif isinstance(value, Command) and value.callback.__module__ == module_name:
                yield value.full_name, f"{module_name}:{attribute}", value.help or ""


def _add_unique_entry[T](entries: dict[str, T], name: str, entry: T) -> None:
    if name in entries:
        raise ClawbackError(f"Two actions are named {name!r}; action names must be unique.")
    entries[name] = entry


if __name__ == "__main__":
    for path, text in render_generated_files(get_bundled_directory("hooks") / "plugin").items():
        path.write_text(text)
