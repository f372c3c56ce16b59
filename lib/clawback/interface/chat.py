"""Map the tokens of a chat command, or of the agent's `clawback` tool, to an action and its parameters."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, get_origin

import msgspec
from pydantic import ValidationError

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import format_validation_error
from clawback.interface.actions import (
    Action,
    ActionResult,
    Button,
    Caller,
    ChoiceError,
    Positional,
    build_tool_schema,
    get_metadata,
    list_positional_fields,
)
from clawback.text.formatting import truncate_line
from clawback.text.markdown import mark_injected_text

MAX_COMMAND_CHARACTERS = 30_000
_HELP_WORDS = ("help", "-h", "--help", "?")


class ChatRouter:
    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions_by_chat_name = {name: action for action in actions for name in action.chat}
        self._actions_by_agent_name = {
            name: action for action in actions for name in (action.agent_command, action.tool) if name
        }

    def find_chat_action(self, line: str) -> Action | None:
        return self._actions_by_chat_name.get(_split_command_name(line, self._actions_by_chat_name)[0])

    def find_agent_action(self, line: str) -> Action | None:
        return self._actions_by_agent_name.get(
            _split_command_name(_strip_command_prefix(line), self._actions_by_agent_name)[0]
        )

    def run_chat_command(self, ctx: Context, line: str, caller: Caller) -> ActionResult:
        """Run `line`, such as `clawback why 3`, for the owner."""
        name, text = _split_command_name(line, self._actions_by_chat_name)
        if not (action := self._actions_by_chat_name.get(name)):
            raise ClawbackError("The plugin does not match Clawback's programs. Run `clawback install` again.")
        action.authorize_caller(f"/{name}", caller)
        if text.lower() in _HELP_WORDS and (subcommands := self._list_subcommands(name)):
            if "help" in subcommands:
                return self.run_chat_command(ctx, f"{name} help", caller)
            return ActionResult(self._format_choices(name, subcommands))
        text, caller = _split_page_number(action, text, caller)
        if (values := _parse_arguments(action, text)) is None:
            raise self._build_usage_error(name, text)
        try:
            params = action.params.model_validate(values)
        except ValidationError as error:
            raise ChoiceError(f"{format_validation_error(error)}. {_format_usage(f'/{name}', action)}") from error
        result = action.run_function(ctx, params, caller)
        return replace(
            result, buttons=[_resolve_button(button, f"/{name} {text}".strip()) for button in result.buttons]
        )

    def run_agent_command(self, ctx: Context, line: str, caller: Caller) -> ActionResult:
        """Run `line`, a command name with positional or JSON arguments. Return the help text if parsing fails."""
        line = _strip_command_prefix(line)
        name, text = _split_command_name(line, self._actions_by_agent_name)
        if not (action := self._actions_by_agent_name.get(name)):
            return ActionResult(mark_injected_text(self._format_agent_help(line)))
        text, caller = _split_page_number(action, text, caller)
        values = _parse_json(text) if text.startswith("{") else _parse_arguments(action, text)
        if values is None:
            return ActionResult(mark_injected_text(self._format_agent_help(line)))
        result = action.call_tool(ctx, values, caller)
        return replace(result, text=mark_injected_text(result.text))  # excludes the output from learning

    def _list_subcommands(self, name: str) -> list[str]:
        """Return the sorted subcommands of `name`, excluding aliases."""
        subcommands_by_action: dict[Action, str] = {}
        for other_name, action in self._actions_by_chat_name.items():
            if other_name.rpartition(" ")[0] == name:
                subcommands_by_action.setdefault(action, other_name.rpartition(" ")[2])
        return sorted(subcommands_by_action.values())

    def _format_choices(self, name: str, subcommands: Sequence[str]) -> str:
        return f"After /{name} you can write: {', '.join(subcommands)}."

    def _build_usage_error(self, name: str, text: str) -> ChoiceError:
        action = self._actions_by_chat_name[name]
        if list_positional_fields(action.params) or not (subcommands := self._list_subcommands(name)):
            return ChoiceError(_format_usage(f"/{name}", action))
        first_token = text.split()[0]
        message_prefix = f'I do not know "{truncate_line(first_token, 40)}".'
        if suggestions := get_close_matches(first_token.lower(), subcommands, n=1, cutoff=0.7):
            command = f"{name} {suggestions[0]}"
            buttons = (
                []
                if self._actions_by_chat_name[command].writes
                else [Button(suggestions[0].capitalize(), f"/{command}")]
            )
            return ChoiceError(f"{message_prefix} Did you mean /{command}?", buttons)
        if "help" in subcommands:
            return ChoiceError(
                f"{message_prefix} Say it to me without /{name}, or see the help.", [Button("Help", f"/{name} help")]
            )
        return ChoiceError(f"{message_prefix} {self._format_choices(name, subcommands)}")

    def _format_agent_help(self, line: str) -> str:
        lines = [] if line.strip().lower() in ("", *_HELP_WORDS) else ["Nothing was done: you have no such command."]
        for name, action in sorted(
            self._actions_by_agent_name.items(), key=lambda entry: (entry[0] == entry[1].tool, entry[0])
        ):
            usage = f"{name} {_format_fields(action)}" if name == action.tool else _format_signature(name, action)
            lines.append(f"{usage}: {action.summary}")
        owner_subcommands = [
            subcommand
            for subcommand in self._list_subcommands("clawback")
            if self._actions_by_chat_name[f"clawback {subcommand}"] not in self._actions_by_agent_name.values()
        ]
        lines.append(f"Only the owner can use these, by typing /clawback and the word: {', '.join(owner_subcommands)}.")
        lines.append("Add `page 2` to a listing for more. Write a {…} as JSON; `?` marks an optional key.")
        lines.append("A wish or a correction that the owner states is learned without any command.")
        return "\n".join(lines)


def _strip_command_prefix(line: str) -> str:
    return re.sub(r"(?i)^\s*/?clawback\b", "", line)


def _split_page_number(action: Action, text: str, caller: Caller) -> tuple[str, Caller]:
    if action.writes or not (match := re.search(r"(?i)\bpage (\d{1,6})$", text)):
        return text, caller
    return text[: match.start()].strip(), msgspec.structs.replace(caller, page_number=int(match[1]))


def _resolve_button(button: Button, command: str) -> Button:
    """Return `button` with `command` prepended if its command is relative (no leading slash), such as `page 2`."""
    return button if button.command.startswith("/") else button._replace(command=f"{command} {button.command}")


def _split_command_name(line: str, actions: Mapping[str, Action]) -> tuple[str, str]:
    """Return the longest key of `actions` that starts `line`, or "", and the remaining text."""
    if len(line) > MAX_COMMAND_CHARACTERS:
        raise ClawbackError(f"The command has {len(line):,} characters; the limit is {MAX_COMMAND_CHARACTERS:,}.")
    for token_count in (3, 2, 1):
        tokens = line.split(maxsplit=token_count)
        if (name := " ".join(tokens[:token_count]).lower().rstrip(".,:!?")) in actions:
            return name, "".join(tokens[token_count:]).strip()
    return "", line


def _parse_arguments(action: Action, text: str) -> dict[str, Any] | None:
    """Split `text` across the positional fields; the last gets the remainder. Return None on an arity mismatch."""
    fields, field_names = action.params.model_fields, list_positional_fields(action.params)
    values: dict[str, Any] = dict(zip(field_names, text.split(maxsplit=len(field_names) - 1), strict=False))
    if (text and not field_names) or any(fields[name].is_required() and name not in values for name in field_names):
        return None
    return {
        name: value.split() if get_origin(fields[name].annotation) is list else value for name, value in values.items()
    }


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ClawbackError(f"The arguments are not a JSON object: {error}.") from error


def _format_signature(name: str, action: Action) -> str:
    tokens = [name]
    for field_name in list_positional_fields(action.params):
        positional = get_metadata(action.params, field_name, Positional) or Positional()
        metavar = positional.metavar or field_name.upper()
        should_omit_brackets = action.params.model_fields[field_name].is_required() or "[" in metavar
        tokens.append(metavar if should_omit_brackets else f"[{metavar}]")
    return " ".join(tokens)


def _format_usage(name: str, action: Action) -> str:
    return f"Write it like this: {_format_signature(name, action).replace('...', '')}\n{action.summary}"


def _format_fields(action: Action) -> str:
    """Return a summary of the JSON parameters, such as `{name, policy?: above|below}`."""
    schema, fields = build_tool_schema(action.params), []
    for name, field in schema["properties"].items():
        type_hint = "|".join(field.get("enum", ())) or field.get("description") or field["type"].replace("string", "")
        fields.append(f'"{name}"{"" if name in schema.get("required", ()) else "?"}{type_hint and ": "}{type_hint}')
    return f"{{{', '.join(fields)}}}"
