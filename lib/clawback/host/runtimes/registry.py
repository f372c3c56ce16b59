"""The list of runtimes, and the dispatch of live events and transcript records to their adapters."""

import os
import re
from typing import Any, NamedTuple

import msgspec

from clawback.host.events import Event
from clawback.host.runtimes.adapter import HostFacts, LiveResult, Runtime, build_call
from clawback.host.runtimes.builtin import CODE_MODE_RUNTIME, PLAIN_RUNTIME, is_nested
from clawback.host.runtimes.claude_cli import CLAUDE_CLI_RUNTIME
from clawback.host.runtimes.codex import CODEX_RUNTIME
from clawback.turns import Turn
lazy from clawback.host.assembly import StoredTurn

# The first match is used: a Claude CLI run also reports the built-in runtime's id.
RUNTIMES: tuple[Runtime, ...] = (CLAUDE_CLI_RUNTIME, CODEX_RUNTIME, CODE_MODE_RUNTIME, PLAIN_RUNTIME)
_TURN_ADAPTERS = tuple(runtime.adapt_turn for runtime in RUNTIMES)


class AdaptedEvent(NamedTuple):
    fields: dict[str, Any]
    diagnostics: dict[str, str]  # added to the answer; the plugin records them for `clawback doctor`
    is_ignored: bool = False  # another event reports the same call, or this one has an unknown shape


def select_runtime(host: HostFacts) -> Runtime:
    """Return the adapter that matches `host`, or else a no-op adapter without support for isolated runs."""
    if matching_runtime := next((runtime for runtime in RUNTIMES if runtime.matches(host)), None):
        return matching_runtime
    name = re.sub(r"[^\w-]", "_", host.id)[:40] or "unidentified"
    return Runtime(name=name, title=name, host_id=host.id, amends_results=False, matches=bool)


def adapt_event(fields: dict[str, Any]) -> AdaptedEvent:
    """Convert a request with a `host` field to the common form. Any other request is returned unchanged."""
    if "host" not in fields:
        return AdaptedEvent(fields, {})
    try:
        host = msgspec.convert(fields["host"], HostFacts)
    except msgspec.ValidationError:
        host = HostFacts()
    runtime = select_runtime(host)
    if isinstance(args := fields.get("args"), dict):
        fields["args"] = runtime.adapt_arguments(str(fields.get("tool")), args)
    if fields.get("event") != "tool_result":
        return AdaptedEvent(fields, {})
    diagnostics = {"runtime": runtime.name}
    result = _normalize_result(fields.get("result"), host.error)
    if result is None or not isinstance(fields.get("tool"), str):
        diagnostics["unknown_event"] = f"{runtime.name}.{host.hook or 'tool_result'}"
        return AdaptedEvent(fields | {"tool": "", "result": None}, diagnostics, is_ignored=True)
    is_error = bool(fields.get("is_error") or host.error)
    call = build_call(fields.get("call_id") or "", fields["tool"], fields.get("args"), result, is_error=is_error)
    live_result = LiveResult(host, fields.get("run") or "", fields.get("cwd") or "", result.get("details"))
    adapted_call = runtime.adapt_result(call, live_result)
    if adapted_call is None:
        return AdaptedEvent(fields | {"result": None}, diagnostics, is_ignored=True)
    if adapted_call is not call:
        result = {"content": adapted_call.output, "details": msgspec.to_builtins(adapted_call.details)}
        fields |= {"tool": adapted_call.tool, "args": adapted_call.args}
    # Text added to a nested call is appended to the result of its outer call.
    can_amend = host.hook == "middleware" or (runtime.amends_results and is_nested(call))
    fields |= {"result": result, "is_error": adapted_call.is_error, "can_amend_result": can_amend}
    return AdaptedEvent(fields, diagnostics)


def is_agent_shell() -> bool:
    """Return whether this process runs in an agent shell, based on `shell_variables`. An agent can unset them."""
    return any(all(map(os.environ.get, runtime.shell_variables)) for runtime in RUNTIMES)


def adapt_turn(turn: Turn, stored_turn: StoredTurn) -> None:
    """Convert the steps of `turn` to the common form, in place."""
    for adapter in _TURN_ADAPTERS:
        adapter(turn, stored_turn)


def decode_native_line(line: bytes) -> list[Event] | None:
    """Return the events for a line of a runtime's own transcript, or None if no adapter recognizes it."""
    return next((events for runtime in RUNTIMES if (events := runtime.decode_line(line)) is not None), None)


def _normalize_result(result: Any, error: str | None) -> dict[str, Any] | None:
    """Return `result` as `{content, details}`, or None if it has an unknown shape."""
    if isinstance(result, str | list):
        return {"content": result}
    if isinstance(result, dict) and isinstance(result.get("content"), str | list):
        return result
    return {"content": error or ""} if error or not result else None
