"""Run chat commands and agent tools in-process, as the plugin's program does."""

from functools import cache

from clawback.interface.actions import Caller, list_action_modules, load_actions
from clawback.interface.chat import ChatRouter

OWNER = Caller("agent:main:main", owner=True)


@cache
def get_actions():
    return load_actions(list_action_modules())


def send_command(ctx, line, caller=OWNER):
    """Return the `Result` of `line`, such as `/clawback why 3`."""
    return ChatRouter(get_actions()).run_chat_command(ctx, line.removeprefix("/"), caller)


def send_agent_command(ctx, line, caller=OWNER):
    return ChatRouter(get_actions()).run_agent_command(ctx, line, caller)


def call_tool(ctx, name, arguments, caller=OWNER):
    return next(action for action in get_actions() if action.tool == name).call_tool(ctx, arguments, caller).text
