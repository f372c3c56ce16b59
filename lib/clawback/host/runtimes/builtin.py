"""OpenClaw's built-in runtime, with plain tools or in Code Mode.

Plain tool calls are already in the common form, except those made through Tool Search. In Code Mode the model runs
JavaScript cells with `exec` and `wait`, and the cells call tools. Those nested calls are the records; a cell is
recorded only if it fails by itself, or succeeds after such a failure.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Raw, json
from msgspec.structs import replace

from clawback.core.processes import put_bounded_entry
from clawback.host.runtimes.adapter import LiveResult, Runtime, build_call
from clawback.turns import NO_DETAILS, Call, ResultDetails, Step, Turn
lazy from clawback.host.assembly import StoredTurn

_NESTED_ID_PREFIX = "tool_search_code:"
_WRAPPER_TOOL = "tool_call"

_CELL_RECORD_TOOL = "code"
_CELL_TOOLS = ("exec", "wait")
_MAX_NESTED_ERRORS = 20
_ERROR_MATCH_LENGTH = 40


def is_nested(call: Call) -> bool:
    return call.id.startswith(_NESTED_ID_PREFIX)


def _adapt_plain_result(call: Call, live_result: LiveResult) -> Call | None:
    if live_result.host.wrapper == _WRAPPER_TOOL and is_nested(call):
        return None  # the wrapper's result follows, with the id that the transcript's record has
    if call.tool != _WRAPPER_TOOL:
        return call
    tool, args = str(call.args.get("id", _WRAPPER_TOOL)).rpartition(":")[2], call.args.get("args") or {}
    match live_result.details:
        case {"tool": {"name": str(tool)}, "result": dict(result)}:
            return build_call(call.id, tool, args, result, is_error=call.is_error)
    return build_call(
        call.id, tool, args, {"content": call.output, "details": live_result.details}, is_error=call.is_error
    )


def _adapt_plain_turn(turn: Turn, stored_turn: StoredTurn) -> None:
    """Replace each `tool_call` wrapper with its nested call, which takes the wrapper's id."""
    if not stored_turn.parent_ids:
        return
    wrapper_ids = {call.id for call in turn.calls if call.tool == _WRAPPER_TOOL}.intersection(
        stored_turn.parent_ids.values()
    )
    turn.steps = [step for step in turn.steps if not (type(step) is Call and step.id in wrapper_ids)]
    for call in turn.calls:
        if (parent_id := stored_turn.parent_ids.get(call.id)) in wrapper_ids:
            wrapper_ids.remove(parent_id)
            call.id = parent_id


PLAIN_RUNTIME: Runtime = Runtime(
    name="plain",
    title="plain tools",
    host_id="openclaw",
    get_limit_method=lambda _: "prompt_hook",
    amends_results=True,
    matches=lambda host: host.id == "openclaw",
    adapt_result=_adapt_plain_result,
    adapt_turn=_adapt_plain_turn,
)


@dataclass
class _CallFilter:
    """Converts the calls of one run, in the order in which they ended."""

    nested_errors: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_NESTED_ERRORS))
    has_failed_cell: bool = False
    background_args: dict[str, Raw | None] = field(default_factory=dict)  # by process; None once it has ended

    def convert_cell(self, cell: Call) -> Call | None:
        nested_errors, self.nested_errors = self.nested_errors, deque(maxlen=_MAX_NESTED_ERRORS)
        if cell.details.status == "waiting" or not cell.has_result:
            self.nested_errors = nested_errors
            return None
        if not cell.is_error:
            follows_failure, self.has_failed_cell = self.has_failed_cell, False
            return replace(cell, tool=_CELL_RECORD_TOOL, raw_output=[], details=NO_DETAILS) if follows_failure else None
        error_text = cell.details.error if isinstance(cell.details.error, str) else cell.output
        if any(nested_error in error_text for nested_error in nested_errors):
            return None
        self.has_failed_cell = True
        message = error_text.partition("\n    at ")[0]
        return replace(
            cell, tool=_CELL_RECORD_TOOL, raw_output=[Raw(json.encode(message))], details=ResultDetails(status="error")
        )

    def convert_nested_call(self, call: Call) -> Call | None:
        """Convert a nested `call`. The host detaches a command after 1 s; `process` then reports its result."""
        details = call.details
        if call.is_error and (error := call.output.strip().partition("\n")[0]):
            # The cell's exception repeats this text, but can name the tool differently or add an error code.
            self.nested_errors += (error[:_ERROR_MATCH_LENGTH], error[-_ERROR_MATCH_LENGTH:])
        if call.tool == "exec" and details.status == "running":
            put_bounded_entry(self.background_args, str(details.session_id), call.raw_args)
        elif call.tool == "process" and call.args.get("action") in ("poll", "log"):
            process_id = str(call.args.get("sessionId"))
            if details.status in ("completed", "failed") and process_id in self.background_args:
                args, self.background_args[process_id] = self.background_args[process_id], None
                return None if args is None else replace(call, tool="exec", raw_args=args)
        return call


_filters_by_run: dict[str, _CallFilter] = {}


def _adapt_code_mode_result(call: Call, live_result: LiveResult) -> Call | None:
    call_filter = _filters_by_run.get(live_result.run) or _CallFilter()
    put_bounded_entry(_filters_by_run, live_result.run, call_filter)
    is_cell = call.tool in _CELL_TOOLS and not is_nested(call)
    return call_filter.convert_cell(call) if is_cell else call_filter.convert_nested_call(call)


def _adapt_code_mode_turn(turn: Turn, stored_turn: StoredTurn) -> None:
    if not (stored_turn.parent_ids or stored_turn.has_error):
        return
    outer_ids = set(stored_turn.parent_ids.values())
    if not any(_is_cell(call, outer_ids) for call in turn.calls if call.is_error or call.id in outer_ids):
        return
    call_filter = _CallFilter()
    steps: list[Step | None] = []
    cells: list[Call] = []  # stored before their nested calls, but ended after them
    for step in [*turn.steps, None]:
        if cells and not (type(step) is Call and (step.id in stored_turn.parent_ids or step.batch == cells[0].batch)):
            steps += map(call_filter.convert_cell, cells)
            cells.clear()
        if type(step) is not Call:
            steps.append(step)
        elif step.tool in _CELL_TOOLS and step.id not in stored_turn.parent_ids:
            cells.append(step)
        else:
            steps.append(call_filter.convert_nested_call(step))
    turn.steps = [step for step in steps if step is not None]


def _is_cell(call: Call, outer_ids: Collection[str]) -> bool:
    if call.tool not in _CELL_TOOLS:
        return False
    return call.id in outer_ids or (
        call.details.status == "failed" and "openclaw-code-mode:" in str(call.details.error)
    )


CODE_MODE_RUNTIME: Runtime = replace(
    PLAIN_RUNTIME,
    name="code-mode",
    title="Code Mode",
    matches=lambda host: host.id == "openclaw" and host.wrapper == "code_mode_exec",
    adapt_result=_adapt_code_mode_result,
    adapt_turn=_adapt_code_mode_turn,
)
