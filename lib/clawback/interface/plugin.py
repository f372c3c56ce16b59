"""Handle one plugin request: a chat command, a tool call, a hook, or the list of tools to offer."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from clawback.config.loading import use_last_good_config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import print_warning
from clawback.interface.actions import Action, ActionResult, Button, Caller, ChoiceError
from clawback.interface.chat import ChatRouter
from clawback.interface.command import format_error
from clawback.text.markdown import escape_host_directives, mark_injected_text
from clawback.text.redaction import redact_text

COMMAND_TOOL = "clawback"  # the tool that runs any `agent_command` by name
_MAX_BUTTON_COMMAND_BYTES = 58  # Telegram's limit, minus the host's prefix


class PluginRequest(msgspec.Struct):
    """One of `command`, `tool` and `hook` is set. With none of them, the request lists the tools to offer."""

    agent: str = ""
    workspace: str = ""
    command: str = ""  # as typed, without the slash
    tool: str = ""
    hook: str = ""
    module: str = ""  # the module whose `HOOKS` dict contains `hook`
    args: Any = None
    caller: Caller = msgspec.field(default_factory=Caller)


class ActionService:
    def __init__(self, ctx: Context, actions: Sequence[Action], *, is_resident: bool = False) -> None:
        self._ctx, self._is_resident = ctx, is_resident
        self._router = ChatRouter(actions)
        self._actions_by_tool = {action.tool: action for action in actions if action.tool}

    def answer_request(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `{text, is_error, buttons, ...}`, `{tools}`, or `{needs_process}` for a slow call."""
        try:
            request = msgspec.convert(fields, PluginRequest)
            action = self._find_action(request)
            if action and action.calls_model and self._is_resident:
                return {"needs_process": True}
            ctx = self._build_context(request, action)
            if not (request.command or request.tool or request.hook):
                return {"tools": self._list_offered_tools(ctx)}
            result = self._run_request(ctx, request, fields)
        except Exception as error:  # noqa: BLE001 - one failed request must not terminate the server
            if isinstance(error, ChoiceError) and "tool" in fields:
                return _build_response(
                    mark_injected_text(str(error)), (), fields
                )  # no `is_error`, so it is not logged as a tool failure
            buttons = error.buttons if isinstance(error, ChoiceError) else ()
            return _build_response(format_error(error), buttons, fields) | {"is_error": True}
        flags = {"starts_turn": result.starts_turn, "needs_delivery": result.needs_delivery}
        return _build_response(result.text, result.buttons, fields) | flags

    def _find_action(self, request: PluginRequest) -> Action | None:
        if request.tool == COMMAND_TOOL:
            return self._router.find_agent_action(_get_command_line(request))
        return (
            self._actions_by_tool.get(request.tool) if request.tool else self._router.find_chat_action(request.command)
        )

    def _build_context(self, request: PluginRequest, action: Action | None) -> Context:
        """Return the context for `request`. An invalid config falls back to its last valid copy."""
        program = action.command.split()[0] if action and action.command else "clawback"
        workspace = Path(request.workspace).resolve() if request.workspace else self._ctx.workspace
        ctx = replace(self._ctx, program=program, agent=request.agent or self._ctx.agent, workspace=workspace)
        use_last_good_config(ctx)
        return ctx

    def _list_offered_tools(self, ctx: Context) -> list[str]:
        conditions = {action.is_offered for action in self._actions_by_tool.values()}
        results_by_condition = dict.fromkeys(conditions, False)
        for condition in conditions:
            try:
                results_by_condition[condition] = condition(ctx)
            except (ClawbackError, OSError) as error:
                print_warning(f"A feature's tools are not offered. {format_error(error)}")
        return [name for name, action in self._actions_by_tool.items() if results_by_condition[action.is_offered]]

    def _run_request(self, ctx: Context, request: PluginRequest, fields: dict[str, Any]) -> ActionResult:
        if request.command:
            return self._router.run_chat_command(ctx, request.command, request.caller)
        if ctx.paused_flag.exists():
            raise ClawbackError("Clawback is paused. The owner can type /clawback resume.")
        if request.hook:
            return ActionResult(import_module(request.module).HOOKS[request.hook](ctx, fields))
        if request.tool == COMMAND_TOOL:
            return self._router.run_agent_command(ctx, _get_command_line(request), request.caller)
        if request.tool not in self._actions_by_tool:
            raise ClawbackError("The plugin does not match Clawback's programs. Run `clawback install` again.")
        return self._actions_by_tool[request.tool].call_tool(ctx, request.args, request.caller)


def _get_command_line(request: PluginRequest) -> str:
    return str(request.args.get("command") or "") if isinstance(request.args, dict) else ""


def _build_response(text: str, buttons: Sequence[Button], fields: dict[str, Any]) -> dict[str, Any]:
    if "command" not in fields:
        return {"text": redact_text(text)}
    if (
        buttons and fields.get("channel") == "webchat"
    ):  # the host prints buttons as text on every channel except webchat
        text, buttons = f"{text}\n\n{' · '.join(f'`{button.command}`' for button in buttons)}", ()
    valid_buttons = [
        button._asdict() for button in buttons if len(button.command.encode()) <= _MAX_BUTTON_COMMAND_BYTES
    ]
    return {"text": escape_host_directives(redact_text(text)), "buttons": valid_buttons}
