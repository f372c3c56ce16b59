"""Every command, tool and chat command that writes has a fault case."""

import click

from tests.support.chat import get_actions
from tests.support.fault_cases import FAULT_CASES
from tests.support.home import REPO, load_program_main

CASE_NAMES = {case.name for case in FAULT_CASES}


def list_writing_commands(name, command):
    """Yield the name of `command` and of each subcommand that has a `--dry-run` option."""
    context = click.Context(command)
    if "--dry-run" in command.get_help(context).partition("Options:")[2].partition("Commands:")[0]:
        yield name
    for subcommand in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from list_writing_commands(f"{name} {subcommand}", command.get_command(context, subcommand))


def test_every_writing_command_has_fault_case():
    command_names = set()
    for program in (REPO / "bin").iterdir():
        command_names.update(list_writing_commands(program.name, load_program_main(program.name)))
    assert "dream-run promote" in command_names
    assert command_names - CASE_NAMES - {name.partition(" --")[0] for name in CASE_NAMES} == set()


def test_every_writing_tool_and_chat_command_has_fault_case():
    uncovered_names = set()
    for action in (action for action in get_actions() if action.writes and not action.command):
        if CASE_NAMES.isdisjoint(names := [*(f"/{name}" for name in action.chat), action.tool, action.agent_command]):
            uncovered_names.add(next(filter(None, names)))
    # Each of these writes only through functions that another case covers.
    assert uncovered_names == {
        *("/clawback approve", "/clawback reject", "/clawback undo", "/clawback yes", "/clawback no"),
        *("/clawback rules undo", "/clawback rules yes", "/clawback rules no", "rules remove"),
    }
