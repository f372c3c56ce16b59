"""The interface of a runtime adapter, and the inputs that it receives."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from clawback.host.events import LineDecoder
from clawback.turns import Call, Turn
lazy from clawback.host.assembly import StoredTurn

type _TurnAdapter = Callable[[Turn, StoredTurn], None]  # an alias defers the import, which live events do not need
LimitMethod = Literal["prompt_hook", "run_option"]
_NO_TIME = datetime.fromtimestamp(0, UTC)


class HostFacts(Struct):
    """The `host` field of a request: raw facts about the hook and the run."""

    hook: str = ""
    id: str = ""  # the host's id of the runtime
    provider: str = ""
    wrapper: str = ""  # the outer tool through which this run makes nested calls
    error: str | None = None
    progress: dict[str, Any] | None = None  # the host's progress reports on this call


class LiveResult(NamedTuple):
    """The context of a tool result that a hook reported."""

    host: HostFacts
    run: str
    cwd: str
    details: Any  # all of the result's `details`


class Runtime(Struct, frozen=True, kw_only=True):
    """An adapter. `adapt_turn` and `decode_line` receive input from every runtime, and must ignore that of others."""

    name: str
    title: str
    host_id: str
    # How the host enforces an isolated run's tool list; None if it cannot.
    get_limit_method: Callable[[Sequence[str]], LimitMethod | None] = lambda _: None
    amends_results: bool  # whether text can be added to a failed call's result
    matches: Callable[[HostFacts], bool]
    # Returns the call itself if it is already in the common form, and None if another event reports it.
    adapt_result: Callable[[Call, LiveResult], Call | None] = lambda call, _: call
    adapt_arguments: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda _, args: args
    adapt_turn: _TurnAdapter = lambda *_: None
    decode_line: LineDecoder = lambda _: None
    shell_variables: tuple[str, ...] = ("OPENCLAW_SHELL",)  # all are set in the shells that the runtime gives the agent


def build_call(call_id: str, tool: str, args: Any, result: dict[str, Any], *, is_error: bool) -> Call:
    """Build a `Call` from a hook's `result` (`{content, details}`), with a placeholder timestamp."""
    return Call.create_from_values(
        call_id, tool, _NO_TIME, args, join_texts(result.get("content")), is_error, result.get("details")
    )


def join_texts(content: Any) -> str:
    """Return the text of a result's `content`, which is a string or a list of blocks."""
    blocks = content if isinstance(content, list) else [content]
    texts = (block.get("text") if isinstance(block, dict) else block for block in blocks)
    return "\n".join(text for text in texts if isinstance(text, str))
