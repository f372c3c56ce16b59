"""Render turns as the compact, redacted log that the model reads, and number its lines for citation. No I/O."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any, Literal

from clawback.config.schedule import Schedule
from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    TOOL_FAMILIES,
    format_argument,
    get_call_goal,
    get_command_line,
    get_target_path,
    list_invocations,
    select_main_invocation,
)
from clawback.evidence.failures import detect_failure, is_refusal
from clawback.evidence.fixes import MAX_CALLS_UNTIL_FIX
from clawback.evidence.outcomes import Outcome, classify_outcome, parse_call_result
from clawback.evidence.provenance import is_external_content
from clawback.evidence.safety import is_diagnostic_invocation, may_bypass_refusal
from clawback.text.formatting import truncate_line
from clawback.text.redaction import redact_data, redact_line, redact_text
from clawback.turns import Call, TextStep, Turn

REPLY_CHARS = 160
LONG_TURN_REPLY_CHARS = 100
CONTEXT_CHARS = 500
ARGUMENT_CHARS = 140
RECOVERY_ARGUMENT_CHARS = 300  # for a failed call and its successful retry
OUTPUT_CHARS = 120
ERROR_CHARS = 240
STORED_ARGUMENT_CHARS = 1000
# A turn with more calls is a long task. Only its failures, their recoveries and its last new operations are shown.
SHORT_TURN_CALL_COUNT = 10
LONG_TURN_SHOWN_CALL_COUNT = 3
_CALLS_SHOWN_AFTER_FAILURE = 2
_FILE_FAMILIES = ("read", "edit", "write", "search")
_LEADING_CD = re.compile(r"cd \S+ && ")
_OUTCOME_LABELS = {"success": "ok", "failure": "FAILED", "benign": "ok", "interrupted": "stopped", "unknown": "pending"}
_SPEAKER_LABELS = {"cron": "scheduled job", "heartbeat": "heartbeat", "subagent": "subagent task", "system": "system"}


@dataclass(slots=True, kw_only=True)
class LogLine:
    """`owner` and `call` lines can support a finding. A `context` line can only locate one."""

    role: Literal["owner", "call", "context"]
    label: str  # what precedes the text, such as `OWNER` or `exec ok`
    text: str
    event: str  # the id of the turn or the call
    at: datetime
    sender_name: str = ""
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    outcome: Outcome | None = None
    signature: str = ""
    goal: str = ""
    is_proof: bool = False
    is_refusal: bool = False
    is_external: bool = False  # from a turn that a non-owner, a webhook or an email started

    @property
    def size(self) -> int:
        return len(self.label) + len(self.text) + len("[000] : \n")


def render_turn(turn: Turn, shown_operations: set[str]) -> list[LogLine]:
    """Return the owner's full message, selected calls with their outcomes, and the truncated reply.

    `shown_operations` holds the goals already shown for this conversation, and is updated.
    """
    lines = [_render_request(turn, is_untruncated=False)]
    calls = turn.calls
    outcomes = list(map(classify_outcome, calls))
    recovery_indexes = set(_find_recovery_indexes(calls, outcomes))
    is_short = len(calls) <= SHORT_TURN_CALL_COUNT
    routine_flags = [_is_file_call(call) and outcome != "benign" for call, outcome in zip(calls, outcomes, strict=True)]
    optional_indexes = [
        index for index in range(len(calls)) if index not in recovery_indexes and not routine_flags[index]
    ]
    if not is_short:
        last_index_by_goal = {
            get_call_goal(calls[index]): index for index in optional_indexes if outcomes[index] == "success"
        }
        new_goals = last_index_by_goal.keys() - shown_operations - READ_ONLY_PROGRAMS - SHELL_SETUP_PROGRAMS
        optional_indexes = sorted(last_index_by_goal[goal] for goal in new_goals)[-LONG_TURN_SHOWN_CALL_COUNT:]
    shown_indexes = recovery_indexes.union(optional_indexes)
    omitted_calls: list[Call] = []
    for index, call in enumerate(calls):
        if index not in shown_indexes:
            omitted_calls.append(call)
            continue
        is_recovery = index in recovery_indexes
        has_output = is_recovery or (is_short and get_call_goal(call) not in shown_operations)
        line = _render_call(turn, call, _summarize_call(call, outcomes[index], is_recovery, has_output))
        if line.outcome == "failure" and (line.label, line.text) == (lines[-1].label, lines[-1].text):
            omitted_calls.append(call)
        else:
            lines.append(line)
    shown_operations.update(get_call_goal(calls[index]) for index in shown_indexes)
    if omitted_calls:
        lines.append(_build_context_line(turn, "other calls", _summarize_omitted_calls(omitted_calls, is_short)))
    if answer := turn.answer:
        reply_chars = REPLY_CHARS if is_short else LONG_TURN_REPLY_CHARS
        lines.append(_build_context_line(turn, "assistant", clip_middle(redact_text(answer), reply_chars)))
    return lines


def render_untruncated_turn(turn: Turn) -> list[LogLine]:
    """Return every step of `turn` with its thinking, arguments and result, including external content."""
    lines = [_render_request(turn, is_untruncated=True)]
    for step in turn.steps:
        if isinstance(step, TextStep):
            label = "thinking" if step.kind == "thinking" else "assistant"
            lines.append(_build_context_line(turn, label, redact_text(step.text)))
        elif isinstance(step, Call):
            arguments = "\n".join(f"{name}: {format_argument(value)}" for name, value in redact_data(step.args).items())
            lines.append(_render_call(turn, step, f"{arguments}\n→ {redact_text(step.output)}"))
    return lines


def render_previous_turn(turn: Turn) -> list[LogLine]:
    """Return `turn` as context for the next message, for a prompt that does not contain `turn` itself."""
    calls = [line for line in render_turn(turn, set()) if line.role == "call"][-LONG_TURN_SHOWN_CALL_COUNT:]
    request = "" if turn.audience.is_external else redact_text(turn.request)
    texts = {"earlier request": request, "earlier reply": redact_text(turn.answer)}
    lines = [_build_context_line(turn, label, clip_middle(text, CONTEXT_CHARS)) for label, text in texts.items()]
    return [line for line in (lines[0], *calls, lines[1]) if line.text]


def clip_middle(text: str, max_chars: int) -> str:
    """Return the start and the end of `text` on one line of about `max_chars`. The caller has redacted `text`."""
    line = " ".join(text.split())
    return line if len(line) <= max_chars else f"{line[: max_chars // 2]}…{line[-(max_chars // 2) :]}"


def _find_recovery_indexes(calls: Sequence[Call], outcomes: Sequence[Outcome]) -> Iterator[int]:
    """Yield the index of each failure, of the calls directly after it, and of the next success with its goal."""
    for index, outcome in enumerate(outcomes):
        if outcome != "failure":
            continue
        yield index
        later_indexes = range(index + 1, min(index + 1 + MAX_CALLS_UNTIL_FIX, len(calls)))
        goal = get_call_goal(calls[index])
        if not _is_file_call(calls[index]):
            yield from [later_index for later_index in later_indexes if not _is_file_call(calls[later_index])][
                :_CALLS_SHOWN_AFTER_FAILURE
            ]
        yield from [
            later_index
            for later_index in later_indexes
            if outcomes[later_index] == "success" and get_call_goal(calls[later_index]) == goal
        ][:1]


def _is_file_call(call: Call) -> bool:
    return TOOL_FAMILIES.get(call.tool) in _FILE_FAMILIES


def _render_request(turn: Turn, *, is_untruncated: bool) -> LogLine:
    if turn.speaker == "owner":
        text = redact_text(turn.request)
        return LogLine(
            role="owner", label="OWNER", text=text, event=turn.id, at=turn.started, sender_name=turn.sender_name
        )
    label = "someone who is not the owner" if turn.audience.is_external else _SPEAKER_LABELS[turn.speaker]
    if is_untruncated:
        return _build_context_line(turn, label, redact_text(turn.request))
    # A system turn can contain a subagent's result.
    is_external = turn.audience.is_external or turn.speaker == "system"
    return _build_context_line(turn, label, "(left out)" if is_external else redact_line(turn.request, REPLY_CHARS))


def _build_context_line(turn: Turn, label: str, text: str) -> LogLine:
    is_external = turn.audience.is_external
    return LogLine(role="context", label=label, text=text, event=turn.id, at=turn.ended, is_external=is_external)


def _render_call(turn: Turn, call: Call, text: str) -> LogLine:
    outcome, failure, invocation = (
        classify_outcome(call),
        detect_failure(call),
        select_main_invocation(list_invocations(call)),
    )
    arguments = {
        name: value
        if len(format_argument(value)) <= STORED_ARGUMENT_CHARS
        else format_argument(value)[:STORED_ARGUMENT_CHARS]
        for name, value in redact_data(call.args).items()
    }
    return LogLine(
        role="call",
        label=f"{redact_line(call.tool, 60)} {_OUTCOME_LABELS[outcome]}",
        text=text,
        event=call.id,
        at=call.at,
        tool=call.tool,
        arguments=arguments,
        outcome=outcome,
        signature=failure.signature if failure else "",
        goal=redact_text(get_call_goal(call)),
        is_proof=outcome == "success"
        and not (invocation and is_diagnostic_invocation(invocation))
        and not _is_refusal_bypass(turn, call),
        is_refusal=_is_unresolved_refusal(turn, call),
        is_external=turn.audience.is_external,
    )


def _is_refusal_bypass(turn: Turn, call: Call) -> bool:
    """Return whether `call` repeats a refused operation of `turn` in a way that may bypass the refusal."""
    goal, earlier_calls = get_call_goal(call), takewhile(lambda turn_call: turn_call is not call, turn.calls)
    failed_calls = (
        earlier_call
        for earlier_call in earlier_calls
        if classify_outcome(earlier_call) in ("failure", "interrupted") and get_call_goal(earlier_call) == goal
    )
    return any(failed_call.args != call.args and may_bypass_refusal(failed_call, call) for failed_call in failed_calls)


def _is_unresolved_refusal(turn: Turn, call: Call) -> bool:
    """Return whether `call` was refused, and no retry in `turn` succeeded by supplying a missing value."""
    if not is_refusal(call):
        return False
    goal, later_calls = get_call_goal(call), dropwhile(lambda turn_call: turn_call is not call, turn.calls)
    retries = (
        later_call
        for later_call in later_calls
        if classify_outcome(later_call) == "success" and get_call_goal(later_call) == goal
    )
    return all(may_bypass_refusal(call, retry) for retry in retries)


def _summarize_call(call: Call, outcome: Outcome, is_recovery: bool, has_output: bool) -> str:
    """Return the arguments of `call`, and its result if it failed or `has_output`.

    The result is on a separate line, because redaction removes the rest of a line after an unterminated quote.
    """
    max_chars = RECOVERY_ARGUMENT_CHARS if is_recovery else ARGUMENT_CHARS
    if command := get_command_line(call):
        leading_cd = None if is_recovery else _LEADING_CD.match(command)
        arguments = redact_line(command[leading_cd.end() if leading_cd else 0 :], max_chars)
    elif _is_file_call(call) and (path := get_target_path(call)):
        arguments = redact_line(path, max_chars)
    else:
        values = redact_data(call.args).items()
        pairs = (f"{name}={truncate_line(format_argument(value), max_chars // 2)}" for name, value in values)
        arguments = truncate_line(" ".join(pairs), max_chars)
    if failure := detect_failure(call):
        output = (
            "" if is_external_content(call) else clip_middle(redact_text(parse_call_result(call).text), ERROR_CHARS)
        )
        cause = "" if failure.excerpt.removesuffix("…") in output else failure.excerpt
        return f"{arguments}\n→ {' | '.join(filter(None, (cause, output)))}"
    if not has_output or outcome == "unknown" or (_is_file_call(call) and outcome != "benign"):
        return arguments
    if is_external_content(call):
        return f"{arguments}\n→ (outside content)"
    output = clip_middle(redact_text(parse_call_result(call).text), OUTPUT_CHARS)
    return f"{arguments}\n→ {output}" if output else arguments


def _summarize_omitted_calls(calls: Sequence[Call], has_paths: bool) -> str:
    names = (f"{call.tool} {get_target_path(call).rpartition('/')[2] if has_paths else ''}".strip() for call in calls)
    counts = (name if count == 1 else f"{name} ×{count}" for name, count in Counter(names).most_common(3))
    return redact_line(", ".join(counts), ARGUMENT_CHARS)


@dataclass
class Chunk:
    """A turn's lines, or a part of them if the turn exceeds one prompt. It is the unit that is marked as read."""

    keys: list[str]  # the first identifies the chunk
    turn: Turn  # without its request and steps
    lines: list[LogLine]
    previous_turn_id: str = ""
    previous_lines: list[LogLine] = field(default_factory=list)  # shown if the previous turn is not in the prompt
    shows_external_content: bool = False  # in this turn or an earlier one, and only in an untruncated log
    failure_count: int = 0
    has_outside_content: bool = False  # the agent saw some up to this turn, whether or not the log shows it
    turn_chars: int = 0  # the untruncated size of a turn that a person started, and otherwise 0

    @property
    def size(self) -> int:
        return sum(line.size for line in self.lines)


@dataclass
class Batch:
    """The chunks of one model call, grouped by conversation."""

    chunks: list[Chunk]
    schedule: Schedule
    has_several_owners: bool = False

    @cached_property
    def numbered_lines(self) -> dict[int, tuple[LogLine, Chunk]]:
        pairs: list[tuple[LogLine, Chunk]] = []
        for chunks in self.group_by_conversation():
            shown_turn_ids = {chunk.turn.id for chunk in chunks}
            for chunk in chunks:
                previous_lines = [] if chunk.previous_turn_id in shown_turn_ids else chunk.previous_lines
                pairs += [(line, chunk) for line in (*previous_lines, *chunk.lines)]
        return dict(enumerate(pairs, 1))

    @property
    def lines(self) -> list[LogLine]:
        return [line for line, _ in self.numbered_lines.values()]

    @property
    def started(self) -> datetime:
        return min(chunk.turn.started for chunk in self.chunks)

    @property
    def ended(self) -> datetime:
        return max(chunk.turn.ended for chunk in self.chunks)

    @cached_property
    def text(self) -> str:
        rows: list[str] = []
        heading = None
        for line_number, (line, chunk) in self.numbered_lines.items():
            turn, local_time = chunk.turn, self.schedule.get_local_time(chunk.turn.started)
            if heading != (heading := (turn.conversation, local_time.date())):
                rows.append(f"\n## {local_time:%a %Y-%m-%d %H:%M}, {_describe_conversation(turn)}")
            sender_suffix = f" {line.sender_name}" if self.has_several_owners and line.sender_name else ""
            # Indent continuation lines to prevent log line injection.
            text = "\n ".join(line.text.splitlines())
            rows.append(f"[{line_number}] {line.label}{' '.join(sender_suffix.splitlines())}: {text}")
        return "\n".join(rows).strip()

    def group_by_conversation(self) -> list[list[Chunk]]:
        groups: dict[str, list[Chunk]] = {}
        for chunk in self.chunks:
            groups.setdefault(chunk.turn.conversation, []).append(chunk)
        return list(groups.values())

    def split_in_half(self) -> list[Batch]:
        middle_index = len(self.chunks) // 2
        return [replace(self, chunks=chunks) for chunks in (self.chunks[:middle_index], self.chunks[middle_index:])]


def _describe_conversation(turn: Turn) -> str:
    conversation_type = (
        "group chat" if turn.audience.is_shared else "direct chat" if turn.speaker == "owner" else "unattended run"
    )
    directory = turn.cwd.rstrip("/").rpartition("/")[2]
    return (
        conversation_type
        if not directory or directory.startswith("workspace")
        else f"{conversation_type}, in the directory {directory!r}"
    )
