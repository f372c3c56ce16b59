"""Claude CLI. The host stores only a turn's request and final answer; the calls are in Claude's own JSONL files.

The host discards Claude's session id at each reset, so a turn is matched by its time and by its request or answer.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
lazy import mmap

import msgspec
from msgspec import Raw, Struct

from clawback.core.context import Context
from clawback.host.events import (
    Block,
    Event,
    Message,
    ProblemCounts,
    decode_events,
    get_content_texts,
    is_request,
    read_stream_lines,
)
from clawback.host.runtimes.adapter import LiveResult, Runtime
from clawback.host.sessions import TranscriptSource
from clawback.host.settings import load_user_environment
from clawback.turns import Call, ResultDetails, TextStep, Turn, decode_json_text
lazy from clawback.host.assembly import StoredTurn, TurnAssembler

# The host stores a request when it starts Claude's process, and the answer after Claude has stored it.
_CLOCK_TOLERANCE_SECONDS = 5
_MAX_STARTUP_SECONDS = 120
_USER_ENTRY = b'"user"'
_INTERACTIVE_ENTRY = b'"entrypoint":"cli"'

_PROVIDER = "claude-cli"
_FAILED_RUN = "run-failed-before-reply"
_BRIDGE_PREFIX = "mcp__openclaw__"
# The names under which the host reports Claude's tools to hooks. It lowercases the others.
_TOOL_NAMES = {"Bash": "exec", "WebFetch": "web_fetch", "WebSearch": "web_search"}
_TYPES_WITHOUT_SESSION = ("summary", "file-history-snapshot")
_GENERATED_PROMPTS = ("<command-", "<local-command-", "<task-notification>", "<bash-", "<system-reminder>")
_INTERRUPTED = "[Request interrupted by user"
_BLOCKED = Raw(b'{"status":"blocked"}')
_RUNNING = Raw(b'{"status":"running"}')
_SUCCEEDED = Raw(b'{"exitCode":0}')


class _Block(Struct):
    type: str = ""
    text: Raw = Raw()
    thinking: Raw = Raw()
    id: str = ""
    name: str = ""
    input: Raw = Raw(b"{}")
    tool_use_id: str = ""
    content: list[Block] | str | None = None
    is_error: bool | None = None


class _Message(Struct):
    id: str | None = None
    model: str | None = None
    content: list[_Block] | str = ""
    stop_reason: str | None = None


class _CommandResult(Struct, rename="camel"):
    stdout: Raw = Raw()
    background_task_id: str | None = None


class _Entry(Struct, rename="camel"):
    type: str
    session_id: str | None = None
    uuid: str | None = None
    timestamp: str | None = None
    cwd: str | None = None
    message: Raw = Raw()
    is_meta: bool | None = None
    is_sidechain: bool | None = None
    is_compact_summary: bool | None = None
    is_api_error_message: bool | None = None
    tool_denial_kind: str | None = None
    tool_use_result: Raw = Raw()


class _Prompt(NamedTuple):
    time: float
    path: Path
    start_offset: int
    end_offset: int


def _decode_line(line: bytes) -> list[Event] | None:
    try:
        entry = msgspec.json.decode(line, type=_Entry)
        if not (entry.session_id or entry.uuid or entry.type in _TYPES_WITHOUT_SESSION):
            return None
        if entry.type not in ("user", "assistant") or entry.is_meta or entry.is_compact_summary:
            return []
        message = msgspec.json.decode(entry.message, type=_Message)
        header = msgspec.convert({"type": "message", "id": entry.uuid, "timestamp": entry.timestamp}, Event)
    except ValueError:
        return None
    content = message.content
    blocks = [_Block("text", Raw(msgspec.json.encode(content)))] if isinstance(content, str) else content
    messages = (
        [_convert_assistant_entry(entry, message, blocks)]
        if entry.type == "assistant"
        else _convert_user_entry(entry, blocks)
    )
    return [msgspec.structs.replace(header, message=converted_message, cwd=entry.cwd) for converted_message in messages]


def _convert_assistant_entry(entry: _Entry, message: _Message, blocks: list[_Block]) -> Message:
    content = [
        Block("toolCall", id=block.id, name=_convert_tool_name(block.name), arguments=block.input)
        if block.type == "tool_use"
        else Block(block.type, block.text, block.thinking)
        for block in blocks
    ]
    if entry.is_api_error_message:
        cause = " ".join(map(decode_json_text, get_content_texts(content)))
        return Message("assistant", stop_reason="error", error_message=cause, provider="anthropic")
    stop_reason = "toolUse" if message.stop_reason == "tool_use" else message.stop_reason
    return Message("assistant", content, stop_reason=stop_reason, model=message.model, batch_id=message.id)


def _convert_user_entry(entry: _Entry, blocks: list[_Block]) -> list[Message]:
    if results := [block for block in blocks if block.type == "tool_result"]:
        details = _get_result_details(entry)
        return [
            Message("toolResult", block.content, block.tool_use_id, is_error=block.is_error, details=details)
            for block in results
        ]
    content = [Block("text", block.text) for block in blocks if block.text]
    last_text = decode_json_text(content[-1].text) if content else ""
    if last_text.startswith(_INTERRUPTED):
        return [Message("assistant", stop_reason="aborted")]
    is_generated = entry.is_sidechain or last_text.startswith(_GENERATED_PROMPTS)
    return [Message("user", content, provenance={"kind": "internal_system"} if is_generated else None)]


def _get_result_details(entry: _Entry) -> Raw:
    if entry.tool_denial_kind:
        return _BLOCKED
    if memoryview(entry.tool_use_result)[:1].tobytes() != b"{":
        return Raw()
    command_result = msgspec.json.decode(entry.tool_use_result, type=_CommandResult)
    return _RUNNING if command_result.background_task_id else _SUCCEEDED if command_result.stdout else Raw()


def _convert_tool_name(name: str) -> str:
    return _TOOL_NAMES.get(name) or name.removeprefix(_BRIDGE_PREFIX).lower()


class _PromptIndex:
    """The prompts in Claude's project directories. Files are scanned in reverse, down to a cutoff time."""

    def __init__(self, ctx: Context) -> None:
        self._workspace = ctx.workspace.resolve()
        config_directory = Path(load_user_environment(ctx.state_dir).get("CLAUDE_CONFIG_DIR", "~/.claude")).expanduser()
        self._modified_times: dict[Path, float] = {}
        for path in config_directory.glob("projects/*/*.jsonl"):
            with suppress(FileNotFoundError):  # Claude deletes old files
                self._modified_times[path] = path.stat().st_mtime
        self._prompts: list[_Prompt] = []
        self._indexed_since = float("inf")

    def find_turn(self, turn: Turn) -> Turn | None:
        """Return Claude's record of the host's `turn`, or None if no transcript file has a match."""
        start_time, end_time = turn.started.timestamp(), turn.ended.timestamp()
        min_time = start_time - _CLOCK_TOLERANCE_SECONDS
        max_time = end_time + (_CLOCK_TOLERANCE_SECONDS if turn.steps else _MAX_STARTUP_SECONDS)
        self._extend_index(min_time)
        start_index, end_index = (
            bisect_left(self._prompts, time, key=lambda prompt: prompt.time) for time in (min_time, max_time)
        )
        request, answer = turn.request.strip(), turn.answer.strip()

        def rank_candidate(native_turn: Turn) -> tuple[int, bool, float]:
            match_count = bool(request and request in native_turn.request) + bool(
                answer and answer == native_turn.answer.strip()
            )
            time_difference = abs(native_turn.ended.timestamp() - end_time) + abs(
                native_turn.started.timestamp() - start_time
            )
            return match_count, Path(native_turn.cwd).is_relative_to(self._workspace), -time_difference

        candidates = (
            native_turn for prompt in self._prompts[start_index:end_index] for native_turn in _read_turns(prompt)
        )
        best_match = max(candidates, key=rank_candidate, default=None)
        return best_match if best_match and rank_candidate(best_match)[0] else None

    def _extend_index(self, cutoff_time: float) -> None:
        if cutoff_time >= self._indexed_since:
            return
        # Doubling the period keeps the total work linear when sessions are read newest first.
        self._indexed_since = cutoff_time = min(
            cutoff_time, 2 * cutoff_time - max(self._modified_times.values(), default=cutoff_time)
        )
        paths = [path for path, modified_time in self._modified_times.items() if modified_time >= cutoff_time]
        self._prompts = sorted(
            prompt
            for path in paths
            for prompt in takewhile(lambda candidate: candidate.time >= cutoff_time, _scan_prompts(path))
        )


def _scan_prompts(path: Path) -> Iterator[_Prompt]:
    """Yield the prompts of a file, newest first, up to the last entry from an interactive CLI session."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if not (end_offset := file.seek(0, 2)):
            return
        with mmap.mmap(file.fileno(), end_offset, access=mmap.ACCESS_READ) as content:
            offset = end_offset
            while (match_offset := content.rfind(_USER_ENTRY, 0, offset)) >= 0:
                offset = content.rfind(b"\n", 0, match_offset) + 1
                content.seek(offset)
                line = content.readline()
                if _INTERACTIVE_ENTRY in line:
                    return
                if b'"tool_use_id":' in line:
                    continue
                for event in filter(is_request, decode_events([(offset, line)], ProblemCounts(), _decode_line)):
                    if event.timestamp and event.message and not event.message.provenance:
                        yield _Prompt(event.timestamp.timestamp(), path, offset, end_offset)
                        end_offset = offset


def _read_turns(prompt: _Prompt) -> Iterator[Turn]:
    """Yield the turn that starts at `prompt`, merged with the turns that Claude's notifications started."""
    with suppress(FileNotFoundError), prompt.path.open("rb") as file:
        file.seek(prompt.start_offset)
        lines = takewhile(lambda line: line[0] < prompt.end_offset, read_stream_lines(file, prompt.start_offset))
        source = TranscriptSource(session=prompt.path.stem, fingerprint="", read_lines=lambda _: lines)
        turns = [turn for _, turn in TurnAssembler(source, _decode_line).assemble_turns()]
        if turns:
            turns[0].steps = [step for turn in turns for step in turn.steps]
            yield turns[0]


def _adapt_result(call: Call, live_result: LiveResult) -> Call:
    if call.tool == "exec" and not call.is_error and live_result.details is None:
        is_running = call.args.get("run_in_background") is True
        return msgspec.structs.replace(
            call, details=ResultDetails(status="running") if is_running else ResultDetails(exit_code=0)
        )
    return call


def _adapt_turn(turn: Turn, stored_turn: StoredTurn) -> None:
    """Insert the steps that Claude recorded for the same prompt before the host's final answer."""
    if (stored_turn.provider != _PROVIDER and stored_turn.events[-1].custom_type != _FAILED_RUN) or turn.calls:
        return
    prompt_index = stored_turn.get_index(_PromptIndex)
    if prompt_index and (native_turn := prompt_index.find_turn(turn)):
        last_index = max(
            (step_index for step_index, step in enumerate(native_turn.steps) if type(step) is not TextStep), default=-1
        )
        turn.steps = [*native_turn.steps[: last_index + 1], *(turn.steps or native_turn.steps[last_index + 1 :])]
        turn.cwd = turn.cwd or native_turn.cwd


CLAUDE_CLI_RUNTIME: Runtime = Runtime(
    name="claude-cli",
    title="Claude CLI",
    host_id="claude-cli",
    # The prompt hook removes the native tools without replacing them, and the run option needs a non-empty list.
    get_limit_method=lambda tools: "run_option" if tools else "prompt_hook",
    amends_results=False,
    matches=lambda host: _PROVIDER in (host.id, host.provider),
    adapt_result=_adapt_result,
    adapt_turn=_adapt_turn,
    decode_line=_decode_line,
    shell_variables=("CLAUDECODE", "OPENCLAW_CLI"),
)
