"""The resident server for the plugin's chat commands and tool calls, which thus do not wait for Python to start."""

import os
import sys
from contextlib import redirect_stdout

import click

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import emit_json
from clawback.host.events import read_stream_lines
from clawback.interface.actions import list_action_modules, load_actions
from clawback.interface.command import define_command
from clawback.interface.line_server import parse_request_line
from clawback.interface.plugin import ActionService


@define_command("plugin-tools")
@click.option(
    "--resident", is_flag=True, help="Load everything first, and answer `needs_process` to calls that use a model."
)
def main(ctx: Context, resident: bool) -> None:
    """Answer each JSON line on stdin with one JSON line, until stdin closes."""
    service = ActionService(ctx, load_actions(list_action_modules()), is_resident=resident)
    if resident:
        service.answer_request({"command": "clawback status", "caller": {"owner": True}})  # resolves lazy imports
    with open(os.devnull, "w") as null_stream:
        for _, line in read_stream_lines(sys.stdin.buffer):
            try:
                fields = parse_request_line(line)
                with redirect_stdout(null_stream):  # an action may print progress that is meant for a shell
                    response = {"id": fields.get("id"), **service.answer_request(fields)}
            except ClawbackError as error:
                response = {"error": str(error)}
            emit_json(response)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
