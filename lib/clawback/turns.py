"""Runtime-neutral records of a turn: one request, with the thinking, tool calls and replies that answer it."""

from datetime import datetime
from functools import cache, cached_property
from typing import Any, Literal, Self

import msgspec
from msgspec import Raw, Struct

from clawback.core.stdio import print_warning
from clawback.text.markdown import strip_injected_text

MAX_NESTING_DEPTH = 64
NESTING_LIMIT = f"the limit of {MAX_NESTING_DEPTH} levels of nesting"

Speaker = Literal["owner", "other", "cron", "heartbeat", "subagent", "system"]
Chat = Literal["direct", "group"]


class Audience(Struct, frozen=True, kw_only=True):
    """The initiator and the recipients of a run. `host.audience.resolve_audience` sets the fields."""

    speaker: Speaker
    is_shared: bool = False  # the output may be visible to a non-owner
    is_external: bool = False  # the request is external content: from a non-owner, webhook or mail, or their task
    is_incognito: bool = False  # nothing about the run may be written to disk
    is_internal: bool = False  # Clawback's own run or the host's hidden review: never input, and given no context

    @property
    def is_private(self) -> bool:
        """Whether the run may access the owner's private lessons, goals and tools."""
        return not (self.is_shared or self.is_external or self.is_internal)

    @property
    def is_recorded(self) -> bool:
        """Whether the run may be learned from, logged or traced."""
        return not (self.is_incognito or self.is_internal)


class ResultDetails(Struct, rename="camel", omit_defaults=True, frozen=True, gc=False):
    """The host's metadata of a tool result. Each tool chooses its own types for these fields."""

    status: Any = None
    exit_code: Any = None
    exit_signal: Any = None
    exit_reason: Any = None
    failure_kind: Any = None
    timed_out: Any = None
    error: Any = None
    denied_reason: Any = None
    session_id: Any = None
    ok: Any = None
    success: Any = None


# With `float_hook`, a number that overflows a float decodes to infinity, as in JavaScript.
decode_json = msgspec.json.Decoder(float_hook=float).decode
NO_DETAILS = ResultDetails()
_NO_ARGS = Raw(b"{}")


class Call(Struct, dict=True):
    """A tool call with its result.

    Arguments and results are most of a transcript's bytes and are rarely read, so they are decoded on first access.
    """

    id: str
    tool: str
    at: datetime
    raw_args: Raw = _NO_ARGS
    raw_output: list[Raw] | None = None  # JSON strings; None while there is no result
    is_error: bool = False
    details: ResultDetails = NO_DETAILS
    batch: int = 0  # calls of a turn with the same value were issued in parallel

    @classmethod
    def create_from_values(
        cls,
        id: str,
        tool: str,
        at: datetime,
        args: Any,
        output: str | None,
        is_error: bool = False,
        details: Any = None,
    ) -> Self:
        """Create a call from decoded values instead of raw JSON."""
        result_details = msgspec.convert(details, ResultDetails) if isinstance(details, dict) else NO_DETAILS
        raw_output = None if output is None else [Raw(msgspec.json.encode(output))]
        return cls(id, tool, at, Raw(msgspec.json.encode(args)), raw_output, is_error, result_details)

    @property
    def has_result(self) -> bool:
        return self.raw_output is not None

    @cached_property
    def args(self) -> dict[str, Any]:
        try:
            value = limit_nesting(decode_json(self.raw_args))
        except RecursionError:
            value = report_omitted_value()
        return value if isinstance(value, dict) else {} if value is None else {"input": value}

    @cached_property
    def output(self) -> str:
        return strip_injected_text("\n".join([decode_json_text(raw_text) for raw_text in self.raw_output or ()]))


class TextStep(Struct, gc=False):
    """The agent's thinking, or a part of its reply."""

    kind: Literal["thinking", "text"]
    raw: Raw

    @property
    def text(self) -> str:
        return strip_injected_text(decode_json_text(self.raw))


class StopStep(Struct, gc=False):
    """A model call that failed at the provider (`error`) or that the user cancelled (`aborted`)."""

    id: str
    at: datetime
    reason: Literal["error", "aborted"]
    message: str = ""
    provider: str = ""


Step = Call | TextStep | StopStep


class Turn(Struct, kw_only=True):
    id: str  # of the request's event; unique within a session
    session: str  # the host's session id
    conversation: str  # the session id, followed after a reset by `#` and the id of that reset
    session_key: str = ""  # empty if the host no longer stores it
    speaker: Speaker = "owner"
    sender: str = ""
    sender_name: str = ""
    chat: Chat = "direct"
    external: bool = False  # the request derives from external content, even if `speaker` is not "other"
    channel: str = ""
    cwd: str = ""
    started: datetime
    ended: datetime
    request: str = ""
    steps: list[Step] = []
    model: str = ""
    seen: bool = False  # processed by an earlier run, and yielded again only as context for later turns

    @property
    def audience(self) -> Audience:
        """The audience derived from `speaker`, `chat` and `external`. `is_incognito` and `is_internal` are false."""
        is_external = self.external or self.speaker == "other"
        return Audience(speaker=self.speaker, is_shared=self.chat == "group", is_external=is_external)

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if type(step) is Call]

    @property
    def answer(self) -> str:
        """The agent's reply text after its last call."""
        texts: list[str] = []
        for step in reversed(self.steps):
            if isinstance(step, Call):
                break
            if isinstance(step, TextStep) and step.kind == "text":
                texts.append(step.text)
        return "\n".join(reversed(texts))


def decode_json_text(raw_json: Raw) -> str:
    value = decode_json(raw_json) if raw_json else None
    return value if isinstance(value, str) else "" if value is None else bytes(raw_json).decode()


def limit_nesting(value: Any, depth: int = 0) -> Any:
    """Return `value` with each list or object nested deeper than MAX_NESTING_DEPTH replaced by a placeholder."""
    if not isinstance(value, dict | list):
        return value
    if depth == MAX_NESTING_DEPTH:
        return report_omitted_value()
    if isinstance(value, list):
        return [limit_nesting(item, depth + 1) for item in value]
    return {key: limit_nesting(item, depth + 1) for key, item in value.items()}


@cache
def report_omitted_value() -> str:
    """Print the nesting-limit warning once per process, and return the placeholder for the omitted value."""
    print_warning(f"Omitted the part of a JSON value that exceeds {NESTING_LIMIT}.")
    return f"[omitted: exceeds {NESTING_LIMIT}]"
