"""Tool calls in the format of each host."""

import json
from itertools import count

from clawback.turns import Call, Turn
from tests.support.transcripts import START

_id_counter = count()


def make_tool_call(name, args, output="ok", is_error=False, details=None):
    return Call.create_from_values(f"call-{next(_id_counter)}", name, START, args, output, is_error, details)


def make_exec_call(command, output="", exit_code=0, **args):
    """Return an `exec` call as OpenClaw 2026.9.6 records it."""
    trailer = {126: "Command not executable (permission denied)", 127: "Command not found"}.get(exit_code)
    text = (
        f"{output}\n\n{trailer or f'(Command exited with code {exit_code})'}" if exit_code else output or "(no output)"
    )
    details = {"status": "failed" if trailer else "completed", "exitCode": exit_code}
    return make_tool_call("exec", {"command": command, **args}, text, bool(trailer), details)


def make_pi_call(command, output="", exit_code=0):
    return make_tool_call(
        "bash",
        {"command": command},
        f"{output}\n\nCommand exited with code {exit_code}" if exit_code else output,
        exit_code > 0,
    )


def make_claude_call(command, output="", exit_code=0):
    return make_tool_call(
        "Bash", {"command": command}, f"Exit code {exit_code}\n{output}" if exit_code else output, exit_code > 0
    )


def make_tool_error(name, args, error, is_flagged=True):
    """Return a call of an OpenClaw tool that raised `error`. Transcripts from 2026.5.7 have `is_flagged` false."""
    payload = {"status": "error", "tool": name, "error": error}
    return make_tool_call(name, args, json.dumps(payload, indent=2), is_flagged, payload)


def make_turn(*steps, conversation="c", **fields):
    fields = {"id": f"turn-{next(_id_counter)}", "cwd": "/home/ada/work"} | fields
    return Turn(session="s", conversation=conversation, started=START, ended=START, steps=list(steps), **fields)


def format_traceback(exception, source="main()"):
    return (
        f'Traceback (most recent call last):\n  File "/home/ada/a.py", line 2, in <module>\n    {source}\n{exception}'
    )


def make_not_found_call(command):
    return make_exec_call(command, f"/bin/bash: line 3: {command.split()[0]}: command not found", 127)


def make_failed_call(command, output="", exit_code=1, **args):
    return make_exec_call(command, output, exit_code, **args)
