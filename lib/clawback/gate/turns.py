"""The in-memory state of the turns in progress: their calls, their unrecovered failures and their loops.

State that must outlive the process is stored in an incident.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from clawback.config.schema import GateConfig
from clawback.core.processes import put_bounded_entry
from clawback.evidence.calls import (
    FETCH_TOOLS,
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    TOOL_FAMILIES,
    Invocation,
    list_invocations,
)
from clawback.evidence.credentials import CredentialTracker
from clawback.evidence.failures import Failure
from clawback.evidence.fixes import is_failure_resolved
from clawback.evidence.outcomes import Outcome, classify_outcome, is_harmless_exit
from clawback.evidence.provenance import SessionProvenanceCache
from clawback.gate.store import FailedCall, Incident
from clawback.host.audience import is_silent_reply
from clawback.interface.line_server import HookRequest
from clawback.model.prompts import render_prompt
from clawback.text.markdown import mark_injected_text
from clawback.text.redaction import redact_data
from clawback.text.strings import build_word_set, compile_lazily, compute_digest
from clawback.turns import Call, Speaker, TextStep, Turn

STEER_FAILURE_COUNT = 3
MAX_FAILURE_COUNT = 5


MAX_CALL_COUNT = 100  # of one turn; older calls are dropped


_READ_ONLY_TOOLS = FETCH_TOOLS | build_word_set("web_search memory_get memory_search tool_search tool_describe")
_READ_ONLY_GOALS = READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS | {"git status", "git log", "git diff", "git show"}
_WRITING_FLAGS = build_word_set("-delete -exec -execdir --in-place --inplace")
_COMPARED_CHARS = 20_000  # at each end of an output
# These arguments describe a call, and do not affect its result.
_IGNORED_ARGUMENTS = build_word_set("description title yieldMs")
# What differs between two runs with the same result: times, durations, request ids, addresses and process ids.
_VOLATILE_VALUE = compile_lazily(
    r"\d{1,2}[:_]\d\d[:_]\d\d(?:[._,]\d{1,9})?|\b\d{1,9}(?:\.\d{1,9})? ?(?:[mµn]?s|sec(?:ond)?s?)\b"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b0x[0-9a-f]{6,16}\b|\b[0-9a-f]{10,64}\b|\(node:\d+\)"
    r"|\b(?:pid|(?:request|trace|ray)[ _-]?id)\W{1,4}[\w-]{1,64}",
    re.IGNORECASE,
)
_MAX_ARGUMENT_CHARS = 1000
_MAX_ARGUMENT_COUNT = 16


class Verdict(NamedTuple):
    """The gate's response to one event."""

    action: Literal["pass", "steer", "revise", "block", "confirm"]
    message: str = ""


PASS = Verdict("pass")


@dataclass
class FailureStreak:
    result_digest: str
    failure_count: int = 0
    fix: str = ""


class LoopDetector:
    """Detects a call that repeatedly fails with the same result within one turn."""

    def __init__(self) -> None:
        self._streaks: dict[str, FailureStreak] = {}  # by call key
        self._seen_keys: dict[str, None] = {}

    def check_call(self, call: Call) -> Verdict:
        streak = self._streaks.get(_get_call_key(call)) if self._streaks else None
        if streak is None or streak.failure_count < MAX_FAILURE_COUNT:
            return PASS
        return Verdict("block", _render_loop_message("prompts/loop_stopped.txt", streak))

    def add_result(self, call: Call, failure: Failure | None, find_fix: Callable[[Failure], str]) -> Verdict:
        """Update the failure streak of `call` and return the verdict. `find_fix` returns a lesson's text, or ""."""
        if not (failure or self._streaks) or classify_outcome(call) == "interrupted":
            return PASS
        call_key = _get_call_key(call)
        # A new call with side effects may have fixed the cause. A repeated action does not reset streaks.
        if call_key not in self._seen_keys and self._streaks and not is_read_only(call):
            self._streaks.clear()
        put_bounded_entry(self._seen_keys, call_key, None)
        streak = self._streaks.pop(call_key, None)
        if failure is None:
            return PASS
        digest = _get_result_digest(call, failure)
        if streak is None or streak.result_digest != digest:
            streak = FailureStreak(digest)
        put_bounded_entry(self._streaks, call_key, streak).failure_count += 1
        if streak.failure_count < STEER_FAILURE_COUNT:
            return PASS
        streak.fix = streak.fix or find_fix(failure)
        return Verdict("steer", _render_loop_message("prompts/loop_steered.txt", streak))


@dataclass
class LiveTurn:
    session: str
    run: str
    speaker: Speaker
    sender: str
    is_shared: bool
    is_clean: bool  # the gate received the turn's start, and no external sender, webhook or mail started it
    is_private: bool = False
    is_external: bool = False
    is_speaker_known: bool = True
    is_ended: bool = False
    request: str | None = None  # None if the gate missed the start
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=MAX_CALL_COUNT))
    loops: LoopDetector = field(default_factory=LoopDetector)
    # By call id: each unrecovered failure, followed by the latest calls after it.
    recovery_attempts: dict[str, list[Call]] = field(default_factory=dict)
    # Only formal closure uses these three.
    has_template: bool = False
    unrecovered: list[FailedCall] = field(default_factory=list)
    is_draft_restorable: bool = False  # a draft was withheld, and it hid no failure

    @property
    def is_attended(self) -> bool:
        """Whether a person is waiting for the reply."""
        return self.speaker in ("owner", "other")

    def is_incident_speaker(self, incident: Incident) -> bool:
        return (incident.session, incident.speaker, incident.sender) == (self.session, self.speaker, self.sender)

    def add_call(self, call: Call) -> None:
        """Append `call` to `calls`, and remove the matching pending call."""
        for index, recorded_call in enumerate(self.calls):
            if (
                not recorded_call.has_result
                and recorded_call.tool == call.tool
                and (recorded_call.id == call.id or recorded_call.args == call.args)
            ):
                del self.calls[index]
                break
        self.calls.append(call)

    def build_turn(self, reply: str, now: datetime) -> Turn:
        """Convert this state to a transcript `Turn`. Codex sends its reply with a last `message` call."""
        calls = list(self.calls)
        if calls and is_silent_reply(reply) and calls[-1].tool == "message" and calls[-1].args.get("final") is True:
            reply = str(calls.pop().args.get("message", ""))
        return Turn(
            id=self.run,
            session=self.session,
            conversation=self.session,
            session_key=self.session,
            speaker=self.speaker,
            external=self.is_external,
            started=now,
            ended=now,
            request=self.request or "",
            steps=[*calls, TextStep("text", msgspec.Raw(msgspec.json.encode(reply)))],
        )


class LiveTurnRegistry:
    """`LiveTurn` objects by session and run id. An event without `run` belongs to its session's latest turn."""

    def __init__(self) -> None:
        self._turns: dict[tuple[str, str], LiveTurn] = {}
        self._credentials: dict[str, CredentialTracker] = {}
        self.provenance = SessionProvenanceCache()

    def get_credentials(self, session: str) -> CredentialTracker:
        """Return the tracker of the values that `session` added after an authentication failure."""
        return put_bounded_entry(self._credentials, session, self._credentials.get(session) or CredentialTracker())

    def begin_turn(self, request: HookRequest) -> LiveTurn:
        audience = request.audience
        sender = str(request.sender or "") if audience.speaker == "other" else ""
        is_start = request.event == "user_message"
        # Without the run's `user_message` event, the provenance of its content is unknown.
        is_clean = not audience.is_external and (is_start or not request.run)
        turn = LiveTurn(request.session, request.run or "", audience.speaker, sender, audience.is_shared, is_clean)
        turn.is_private, turn.is_external = audience.is_private, audience.is_external
        turn.request = request.text or "" if is_start else None
        return put_bounded_entry(self._turns, (turn.session, turn.run), turn)

    def get_turn(self, request: HookRequest, incidents: list[Incident]) -> LiveTurn:
        """Return the turn of `request`. After a restart, an open incident identifies the speaker."""
        turn = self._turns.get((request.session, request.run or ""))
        if request.run:
            return turn or self.begin_turn(request)
        has_speaker = request.event == "tool_result" or bool(request.owner)
        if (
            turn
            and (not turn.is_ended or request.event in ("finalize", "sending"))
            and (turn.is_speaker_known or not has_speaker)
            and (turn.speaker == request.speaker or not request.owner)
        ):
            return turn
        turn = self.begin_turn(request)
        incident = next(
            (
                open_incident
                for open_incident in incidents
                if open_incident.session == turn.session and open_incident.on_turn
            ),
            None,
        )
        if incident and not request.owner:
            turn.speaker, turn.sender, turn.is_clean = incident.speaker, incident.sender, incident.clean
            turn.is_shared, turn.is_external = incident.group, incident.speaker == "other"
            turn.is_private = incident.speaker == "owner" and not incident.group
        else:
            turn.is_speaker_known = has_speaker
        return turn


def is_local_read(call: Call) -> bool:
    """Return whether `call` only reads local files or state."""
    if (family := TOOL_FAMILIES.get(call.tool)) != "shell":
        return family in ("read", "search")
    invocations = list_invocations(call)
    return bool(invocations) and all(map(_is_read_only_invocation, invocations))


def is_read_only(call: Call) -> bool:
    """Return whether `call` is known to have no side effects."""
    is_poll = call.tool == "process" and call.args.get("action") in ("poll", "log", "list")
    return is_poll or call.tool in _READ_ONLY_TOOLS or is_local_read(call)


def is_exempt(call: Call, settings: GateConfig) -> bool:
    return call.tool in settings.exempt_tools or is_harmless_exit(call, settings.harmless_exits)


def find_unrecovered_indexes(
    calls: Sequence[Call], settings: GateConfig, outcomes: tuple[Outcome, ...] = ("failure",)
) -> Iterator[int]:
    """Yield the index of each call with one of `outcomes` whose goal no later call reached."""
    for index, call in enumerate(calls):
        if (
            classify_outcome(call) in outcomes
            and not is_exempt(call, settings)
            and not is_failure_resolved(call, calls[index + 1 :])
        ):
            yield index


def get_storable_arguments(call: Call) -> dict[str, Any]:
    """Return the scalar arguments of `call`, redacted and truncated."""
    items = list(call.args.items())[:_MAX_ARGUMENT_COUNT]
    scalars = {name: value for name, value in items if isinstance(value, str | int | float)}
    # Redact before the final truncation, which could otherwise split a secret and prevent its detection.
    return _truncate_values(redact_data(_truncate_values(scalars, 8 * _MAX_ARGUMENT_CHARS)), _MAX_ARGUMENT_CHARS)


def _is_read_only_invocation(invocation: Invocation) -> bool:
    output_redirects = (
        redirect for redirect in invocation.command.redirects if ">" in redirect and ">&" not in redirect
    )
    has_output_file = any(not redirect.endswith("/dev/null") for redirect in output_redirects)
    return invocation.goal in _READ_ONLY_GOALS and not has_output_file and _WRITING_FLAGS.isdisjoint(invocation.flags)


def _get_call_key(call: Call) -> str:
    arguments = {name: value for name, value in call.args.items() if name not in _IGNORED_ARGUMENTS}
    return compute_digest(msgspec.json.encode([call.tool, arguments], order="sorted"), 24)


def _get_result_digest(call: Call, failure: Failure) -> str:
    output = _VOLATILE_VALUE().sub("", f"{call.output[:_COMPARED_CHARS]}\n{call.output[-_COMPARED_CHARS:]}")
    return compute_digest(ascii((failure.exit_code, output)), 24)


def _render_loop_message(template_path: str, streak: FailureStreak) -> str:
    text = render_prompt(__file__, template_path, failure_count=streak.failure_count).strip()
    return mark_injected_text(f"{text}\nKnown fix: {streak.fix}" if streak.fix else text)


def _truncate_values(arguments: dict[str, Any], max_chars: int) -> dict[str, Any]:
    return {name: value[:max_chars] if isinstance(value, str) else value for name, value in arguments.items()}
