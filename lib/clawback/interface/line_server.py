"""The request loop of the resident programs: one JSON line out for each line in, until stdin closes."""

import gc
import json
import sys
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any
from uuid import uuid4

import msgspec

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import emit_json, print_trace, print_warning
from clawback.host.audience import RunFacts
from clawback.host.events import MAX_EVENT_BYTES, OVERSIZED_LINE, read_stream_lines
from clawback.host.runtimes.adapter import join_texts
from clawback.host.runtimes.registry import adapt_event
from clawback.interface.command import format_error
from clawback.turns import Call, Speaker

HookResponse = Mapping[str, Any]


class ToolResult(msgspec.Struct):
    content: list[Any] | str | None = None
    details: Any = None


class HookRequest(RunFacts, kw_only=True):
    """An event of a turn. Only `event` is required; the plugin adds the other fields where it has them."""

    event: str
    id: Any = None
    text: str | None = ""
    tool: str = ""
    args: Any = None
    result: ToolResult | None = None
    is_error: bool | None = False
    can_amend_result: bool = True  # a `message` in the response to this tool result reaches the model
    can_revise: bool = False
    draft: str | None = None
    run: str | None = None
    call_id: str | None = None
    cwd: str | None = None
    sender: str | int | None = None
    channel: str | None = None
    fresh: bool = False  # the first turn of a conversation, such as after `/new`
    message_count: int | None = None  # in the history before this prompt
    with_audience: bool = False  # add `audience` to the response

    @property
    def speaker(self) -> Speaker:
        return self.audience.speaker

    def build_call(self, at: datetime) -> Call:
        """Return the tool call of this request, as it would be read from the transcript."""
        result, output = self.result or ToolResult(), None
        if self.result is not None:
            output = join_texts(result.content)
        call_id = self.call_id or f"live-{uuid4().hex[:12]}"
        return Call.create_from_values(call_id, self.tool, at, self.args, output, bool(self.is_error), result.details)


def serve_requests(
    ctx: Context,
    handle_request: Callable[[HookRequest], HookResponse],
    *,
    events: Collection[str],
    default_response: HookResponse,
    after_response: Callable[[], None] = lambda: None,
) -> None:
    """Respond to each line of stdin, whose `event` must be one of `events`.

    `default_response` is sent while Clawback is paused, and with an `error` field if a request fails.
    `after_response` runs after each response is flushed, for work that the turn need not wait for.
    """
    gc.freeze()  # Collecting the objects loaded at start-up would delay a request by tens of milliseconds.
    for _, line in read_stream_lines(sys.stdin.buffer):
        metadata: dict[str, Any] = {}
        try:
            fields = parse_request_line(line)
            metadata = {"id": fields["id"]} if "id" in fields else {}
            event = adapt_event(fields)
            metadata |= event.diagnostics
            request = _validate_request(event.fields, events)
            if request.with_audience:
                metadata["audience"] = _serialize_audience(request)
            if not request.audience.is_incognito:
                print_trace(ctx, f"{request.event} in {request.session}")
            response = default_response if event.is_ignored or ctx.paused_flag.exists() else handle_request(request)
        except Exception as error:  # noqa: BLE001 - one failed request must not terminate the server
            response = {**default_response, "error": format_error(error)}
        emit_json({**metadata, **response})
        sys.stdout.flush()
        try:
            after_response()
        except Exception as error:  # noqa: BLE001
            print_warning(format_error(error))


def _serialize_audience(request: HookRequest) -> dict[str, Any]:
    """Return the audience flags for the plugin. `claims_notes` is set only for a private, recorded owner turn."""
    audience = request.audience
    return {
        "speaker": audience.speaker,
        "is_private": audience.is_private,
        "is_shared": audience.is_shared,
        "is_recorded": audience.is_recorded,
        "claims_notes": audience.speaker == "owner" and audience.is_private and audience.is_recorded,
    }


def parse_request_line(line: bytes) -> dict[str, Any]:
    if line == OVERSIZED_LINE:
        raise ClawbackError(f"Request too large: expected at most {MAX_EVENT_BYTES // 2**20} MB.")
    try:
        try:
            fields = msgspec.json.decode(line)
        except ValueError:
            # JavaScript may truncate a string within a surrogate pair, and msgspec rejects the lone surrogate.
            fields = json.loads(json.dumps(json.loads(line), ensure_ascii=False).encode("utf-8", "replace"))
    except (ValueError, RecursionError) as error:
        raise ClawbackError(f"The request is not JSON ({error}); expected one JSON object per line.") from error
    if not isinstance(fields, dict):
        raise ClawbackError("The request is not a JSON object; expected one object per line.")
    return fields


def _validate_request(fields: dict[str, Any], events: Collection[str]) -> HookRequest:
    try:
        request = msgspec.convert(fields, HookRequest)
    except msgspec.ValidationError as error:
        raise ClawbackError(f"Bad request: {error}.") from error
    if request.event not in events:
        raise ClawbackError(f"Unknown event {request.event!r}; expected one of {', '.join(events)}.")
    return request
