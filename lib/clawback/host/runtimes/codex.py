"""Codex. Its hooks and the host's copy of its transcript lack exit codes, which come from other sources.

A patch that Codex rejects fires no hook, so it is found only in the transcript and gets no hint in that turn. While any
plugin has tool hooks, the host starts a relay process before and after each native call.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import mmap
lazy import shlex

from msgspec import Raw, json
from msgspec.structs import replace

from clawback.core.context import Context
from clawback.host.events import Event
from clawback.host.paths import get_database_path, resolve_tool_directory
from clawback.host.runtimes.adapter import LiveResult, Runtime
from clawback.host.settings import get_host_setting
from clawback.text.json_values import get_nested_value
from clawback.turns import Call, ResultDetails, Step, TextStep, Turn
lazy from clawback.host.assembly import StoredTurn
lazy from clawback.host.settings import load_user_environment

_NAME = "codex"
_MIRROR_ORIGIN = "codex-app-server"
_CLOCK_TOLERANCE_SECONDS = 5
_RECIPIENT_ARGUMENTS = {"target", "targets", "to", "channel"}
_SUCCEEDED = ResultDetails(exit_code=0)
_MISSING_RESULT = "OpenClaw recorded a native Codex tool.call without a matching tool.result"
_BLOCKED = "Command blocked by PreToolUse hook"
_EMPTY_OUTPUT = r'\{\s*"status": "\w+",\s*"exitCode": (-?\d+),\s*"durationMs": \w+\s*\}'
# A failed command, or the output of `apply_patch`.
_ROLLOUT_ENTRY = (
    rb'"type":"(?:CommandExecution","id":"(?P<command>[^"]+)"[^\n]*?"status":"failed"[^\n]*?"exit_code":(?P<code>-?\d+)'
    rb'|custom_tool_call_output",(?:"id":"[^"]*",)?"call_id":"(?P<patch>[^"]+)","output":(?P<text>"(?:[^"\\]|\\.)*+"))'
)


class _RolloutIndex:
    """Exit codes and patch results by call id, from Codex's own files. Each file is read at most once."""

    def __init__(self, ctx: Context) -> None:
        codex_home = get_database_path(ctx.state_dir, ctx.agent).with_name("codex-home")
        if get_host_setting(ctx.state_dir, "plugins.entries.codex.config.appServer.homeScope") == "user":
            codex_home = Path(load_user_environment(ctx.state_dir).get("CODEX_HOME", "~/.codex")).expanduser()
        self._unread_files: list[tuple[float, Path]] = []
        for path in codex_home.glob("sessions/*/*/*/rollout-*.jsonl"):
            with suppress(FileNotFoundError):
                if (stat := path.stat()).st_size:
                    self._unread_files.append((stat.st_mtime, path))
        self._unread_files.sort()
        self._results: dict[bytes, int | Raw] = {}

    def find_result(self, call: Call) -> int | Raw | None:
        call_id = call.id.encode()
        file_index = bisect_left(
            self._unread_files, call.at.timestamp() - _CLOCK_TOLERANCE_SECONDS, key=lambda file: file[0]
        )
        while call_id not in self._results and file_index < len(self._unread_files):
            self._read_file(self._unread_files.pop(file_index)[1])
        return self._results.get(call_id)

    def _read_file(self, path: Path) -> None:
        with (
            suppress(FileNotFoundError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            for command_id, exit_code, patch_id, text in re.findall(_ROLLOUT_ENTRY, content):
                self._results[command_id or patch_id] = int(exit_code) if command_id else Raw(text)


def _adapt_arguments(tool: str, args: dict[str, Any]) -> dict[str, Any]:
    return {"input": args["command"]} if tool == "apply_patch" and "command" in args else args


def _adapt_result(call: Call, live_result: LiveResult) -> Call:
    """Return `call` with the exit code and working directory from `live_result.host.progress`."""
    match live_result.host.progress:
        case {"result": {"exitCode": int(exit_code)}} if call.tool == "exec":
            args = _build_arguments(
                call.args.get("command"), get_nested_value(live_result.host.progress, ("args", "cwd")), live_result.cwd
            )
            return replace(call, raw_args=args, is_error=exit_code != 0, details=ResultDetails(exit_code=exit_code))
    if call.tool == "exec" and not call.is_error and isinstance(live_result.details, str):
        return replace(call, details=ResultDetails(status="running"))  # without an exit code, the outcome is unknown
    return call


def _build_arguments(command: Any, directory: Any, default_directory: str) -> Raw:
    workdir = {"workdir": directory} if directory and directory != default_directory else {}
    return Raw(json.encode({"command": command, **workdir}))


def _adapt_turn(turn: Turn, stored_turn: StoredTurn) -> None:
    if not (_is_mirrored(stored_turn.events[0]) or _is_mirrored(stored_turn.events[-1])):
        return
    if not turn.cwd and (ctx := stored_turn.source.ctx):  # the session header has no `cwd`
        turn.cwd = resolve_tool_directory(ctx, turn.session_key, str(ctx.workspace))
    turn.steps = [_convert_call(step, turn, stored_turn) if type(step) is Call else step for step in turn.steps]


def _is_mirrored(event: Event) -> bool:
    return bool(event.message and event.message.sender and event.message.sender.mirror_origin == _MIRROR_ORIGIN)


def _convert_call(call: Call, turn: Turn, stored_turn: StoredTurn) -> Step:
    if call.tool == "bash":
        args = _build_arguments(_unwrap_command(call.args.get("command")), call.args.get("cwd"), turn.cwd)
        call = replace(call, tool="exec", raw_args=args)
        if empty_output := re.fullmatch(_EMPTY_OUTPUT, call.output):
            return replace(call, raw_output=[], details=ResultDetails(exit_code=int(empty_output[1])))
        if not call.is_error:
            return replace(call, details=_SUCCEEDED)
        if isinstance(exit_code := _find_result(call, stored_turn), int):
            return replace(call, details=ResultDetails(exit_code=exit_code))
    if call.is_error and call.output.startswith(_MISSING_RESULT):  # a patch that was invalid or blocked
        if not isinstance(text := _find_result(call, stored_turn), Raw):
            return replace(call, raw_output=None, is_error=False)
        call = replace(call, raw_output=[text])
        return replace(call, details=ResultDetails(status="blocked")) if call.output.startswith(_BLOCKED) else call
    if call.tool == "message" and call.has_result and not call.is_error:
        match call.args:
            case {"action": "send", "final": True, "message": str(reply), **other_args} if (
                not _RECIPIENT_ARGUMENTS & other_args.keys()
            ):
                return TextStep("text", Raw(json.encode(reply)))  # on a channel, this is the turn's answer
    return call


def _unwrap_command(command_line: Any) -> Any:
    """Extract `COMMAND` from a `command_line` in the host's stored form, `SHELL -lc COMMAND`."""
    with suppress(ValueError):  # unbalanced quotes in a truncated line
        match shlex.split(command_line) if isinstance(command_line, str) else None:
            case [_, "-lc" | "-c", command]:
                return command
    return command_line


def _find_result(call: Call, stored_turn: StoredTurn) -> int | Raw | None:
    rollout_index = stored_turn.get_index(_RolloutIndex)
    return rollout_index.find_result(call) if rollout_index else None


CODEX_RUNTIME: Runtime = Runtime(
    name=_NAME,
    title="Codex",
    host_id=_NAME,
    get_limit_method=lambda _: "run_option",
    amends_results=False,
    matches=lambda host: host.id == _NAME,
    adapt_result=_adapt_result,
    adapt_arguments=_adapt_arguments,
    adapt_turn=_adapt_turn,
    shell_variables=("CODEX_THREAD_ID", "OPENCLAW_CLI"),
)
