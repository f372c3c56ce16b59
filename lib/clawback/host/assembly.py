"""Assemble events into turns, and convert turns to and from the JSON form that `read-sessions` prints.

The speaker comes from the host's flags. JSONL transcripts from before 2026.9 have none, so there it is inferred from
the envelope in the request text.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from clawback.core.context import Context
from clawback.host.audience import Delivery, RunFacts
from clawback.host.events import (
    NESTED_CALL_TYPE,
    Event,
    LineDecoder,
    Message,
    ProblemCounts,
    Sender,
    decode_details,
    decode_events,
    decode_nested_call,
    get_content_blocks,
    get_content_texts,
)
from clawback.host.paths import resolve_tool_directory
from clawback.host.sessions import TranscriptSource, parse_session_key
from clawback.text.dates import convert_to_utc
from clawback.text.markdown import strip_injected_text
from clawback.turns import Call, Step, StopStep, TextStep, Turn, decode_json, decode_json_text, limit_nesting
lazy from clawback.text.redaction import redact_data, redact_text

_MachineTrigger = Literal["heartbeat", "cron", "subagent", "system"]


_TIME_PREFIX = re.compile(r"\[\w{3} \d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]{0,20}\] ")
_METADATA_BLOCK = re.compile(r"\s*([^\n]{1,60}) \(untrusted[^\n)]{0,40}\):\n```json\n(.*?)\n```\s*", re.DOTALL)
_TRIGGERS_BY_PREFIX: dict[str, _MachineTrigger] = {
    "[OpenClaw heartbeat poll]": "heartbeat",
    "Read HEARTBEAT.md": "heartbeat",
    "[cron:": "cron",
    "[Subagent Context]": "subagent",
    "[Inter-session message]": "system",
    "[System Message]": "system",
    "System: [": "system",
    "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>": "system",
    "A new session was started via /new or /reset": "system",
    "Pre-compaction memory flush": "system",
}
_TRIGGER_PREFIXES = tuple(_TRIGGERS_BY_PREFIX)
_TRIGGERS_BY_SOURCE_TOOL: dict[str, _MachineTrigger] = {"heartbeat": "heartbeat", "cron": "cron"}
_UNKNOWN_SENDER = Sender()
# The host prefixes webhook and mail text with this. It is the only such indicator in an archive or a file.
_EXTERNAL_NOTICE = "SECURITY NOTICE: The following content is from an EXTERNAL"
_NOTICE_OFFSET_LIMIT = 1000
_MAX_SPAWN_DEPTH = 10

_NULL = Raw(b"null")

# A session can have several files, whose names add a topic or a reset to its id.
_FILE_NAME_SUFFIX = re.compile(r"(-topic-|\.reset\.|\.deleted\.).*")
_HOST_PROVIDER = "openclaw"  # of a message that the host or a plugin wrote
_RUNTIME_CONTEXT = "openclaw.runtime-context"


class StoredTurn(NamedTuple):
    """The context of a turn that was read from a transcript."""

    events: Sequence[Event]
    source: TranscriptSource
    parent_ids: dict[str, str]  # the id of each nested call's outer call
    provider: str  # of the last model reply
    has_error: bool  # a top-level result has `isError`

    def get_index[T](self, index_type: Callable[[Context], T]) -> T | None:
        """Return the `index_type` instance, cached per source listing. None if `source.ctx` is None."""
        source = self.source
        if source.ctx is not None and index_type not in source.indexes:
            source.indexes[index_type] = index_type(source.ctx)
        return source.indexes.get(index_type)


@dataclass
class TurnAssembler:
    """Reads the turns of `source`. `conversation` and `cwd` hold the state before the first event when resuming."""

    source: TranscriptSource
    decode_native_line: LineDecoder
    adapt_turn: Callable[[Turn, StoredTurn], None] = lambda *_: None
    owners: Collection[str] = ()
    conversation: str = ""
    cwd: str = ""
    problems: ProblemCounts = field(default_factory=ProblemCounts)
    is_running: bool = False  # the last yielded turn is incomplete
    boundary_count: int = 0  # session headers and resets so far

    def assemble_turns(self, start_offset: int = 0) -> Iterator[tuple[int, Turn]]:
        """Yield each turn from `start_offset` on, with the offset of its first event."""
        if not self.source.is_recorded:
            return
        self._session = _FILE_NAME_SUFFIX.sub("", self.source.session)
        self._forked_at: datetime | None = None
        self._last_timestamp = datetime.fromtimestamp(self.source.modified_time, UTC)
        self.conversation = self.conversation or self.source.session
        pending_events: list[Event] = []
        for event in decode_events(self.source.read_lines(start_offset), self.problems, self.decode_native_line):
            event_type = event.type
            if event_type == "message":
                if pending_events and event.message is not None and event.message.role == "user":
                    yield from self._flush_turn(pending_events)
            elif event_type == "leaf":
                _discard_inactive_branch(pending_events, event.target_id)
                continue
            elif event_type in ("reset", "session", "turn"):
                yield from self._flush_turn(pending_events)
                yield from self._handle_boundary(event)
                continue
            elif not pending_events:
                continue
            pending_events.append(event)
        yield from self._flush_turn(pending_events, is_last=True)

    def _handle_boundary(self, event: Event) -> Iterator[tuple[int, Turn]]:
        """Apply a reset or session header, or yield the turn that a `turn` event contains."""
        self.boundary_count += event.type != "turn"
        if event.type == "reset":
            self.conversation = f"{self._session}#{event.id or event.offset}"
        elif event.type == "session":
            if self.source.is_user_supplied and event.id:
                self.conversation = self._session = event.id
            self.cwd = event.cwd or ""
            if self.cwd and self.source.ctx and not self.source.is_user_supplied:
                self.cwd = resolve_tool_directory(self.source.ctx, self.source.key, self.cwd)
            is_fork = event.parent_session and not self.source.is_user_supplied
            self._forked_at = event.timestamp if is_fork else None
        else:
            try:
                yield event.offset, _deserialize_turn(event.line)
            except ValueError:
                self.problems["unreadable lines"] += 1

    def _flush_turn(self, pending_events: list[Event], *, is_last: bool = False) -> Iterator[tuple[int, Turn]]:
        if not pending_events:
            return
        turn, is_complete = self._build_turn(pending_events)
        start_offset = pending_events[0].offset
        pending_events.clear()
        # A fork starts with a copy of its parent's turns.
        if (turn.request or turn.steps) and not (self._forked_at and turn.ended < self._forked_at):
            self.is_running = is_last and not is_complete
            yield start_offset, turn

    def _build_turn(self, events: list[Event]) -> tuple[Turn, bool]:
        """Return the turn that `events` form, and whether it is complete."""
        steps: list[Step] = []
        pending_calls: dict[str | None, Call] = {}
        parent_ids: dict[str, str] = {}
        first_event = events[0]
        timestamp = start_time = first_event.timestamp or self._last_timestamp
        model, runtime_context, is_complete, batch_index = "", "", False, 0
        provider, batch_id, has_error = "", None, False
        for event in events:
            message = event.message
            if message is None:
                if event.custom_type == _RUNTIME_CONTEXT and not steps:
                    runtime_context = decode_json_text(event.content)
                continue
            timestamp = event.timestamp or timestamp
            role = message.role
            if role == "toolResult":
                call = pending_calls.pop(message.tool_call_id, None)
                if call is None:
                    call = Call(
                        message.tool_call_id or event.id or "", message.tool_name or "", timestamp, batch=batch_index
                    )
                    steps.append(call)
                call.raw_output = get_content_texts(message.content)
                if message.is_error:
                    call.is_error = has_error = True
                if message.details:
                    call.details = decode_details(message.details)
            elif role == "assistant" and message.model != "delivery-mirror":
                batch_index += batch_id is None or message.batch_id != batch_id
                model, batch_id = message.model or model, message.batch_id
                if message.provider != _HOST_PROVIDER:
                    provider = message.provider or ""
                for block in get_content_blocks(message.content):
                    if (block_type := block.type) == "toolCall":
                        call = pending_calls[block.id] = Call(
                            block.id, block.name, timestamp, block.arguments, batch=batch_index
                        )
                        steps.append(call)
                    elif block_type == "text":
                        steps.append(TextStep("text", block.text))
                    elif block_type == "thinking":
                        steps.append(TextStep("thinking", block.thinking))
                stop_reason = message.stop_reason
                is_complete = stop_reason is not None and stop_reason != "toolUse"
                if stop_reason in ("error", "aborted"):
                    stop_id = event.id or (timestamp.isoformat() if event.timestamp else f"at-{event.offset}")
                    error_message = message.error_message or ""
                    steps.append(
                        StopStep(
                            stop_id,
                            timestamp,
                            "error" if stop_reason == "error" else "aborted",
                            error_message,
                            message.provider or "",
                        )
                    )
            elif message.custom_type == NESTED_CALL_TYPE:
                try:
                    call, parent_id = decode_nested_call(message, event.id or "", timestamp, batch_index)
                except ValueError:
                    self.problems["unreadable lines"] += 1
                else:
                    steps.append(call)
                    parent_ids[call.id] = parent_id
        self._last_timestamp = timestamp
        turn = Turn(
            id=first_event.id or (start_time.isoformat() if first_event.timestamp else f"at-{first_event.offset}"),
            session=self._session,
            conversation=self.conversation,
            session_key=self.source.key,
            cwd=first_event.cwd or self.cwd,
            started=start_time,
            ended=timestamp,
            steps=steps,
            model=model,
        )
        if first_event.message is not None and first_event.message.role == "user":
            _identify_speaker(turn, first_event.message, runtime_context, self.source, self.owners)
        else:
            turn.speaker = "other"  # the request is missing, so the speaker is unverified
        self.adapt_turn(turn, StoredTurn(events, self.source, parent_ids, provider, has_error))
        # An adapter can convert the last call into the answer, which completes the turn.
        return turn, is_complete or (
            bool(steps) and type(steps[-1]) is Call and bool(turn.steps is not steps and turn.answer)
        )


def _discard_inactive_branch(pending_events: list[Event], target_id: str | None) -> None:
    """Apply a `leaf` event: drop the events after `target_id`, or all if it precedes this turn."""
    while pending_events and pending_events[-1].id != target_id:
        pending_events.pop()


def _identify_speaker(
    turn: Turn, message: Message, runtime_context: str, source: TranscriptSource, owners: Collection[str]
) -> None:
    """Set the request, sender and audience of `turn` from its user `message` and the host's `runtime_context`."""
    audience = _read_request(turn, message, runtime_context, source, tuple(owners)).audience
    turn.speaker = audience.speaker
    turn.chat = "group" if audience.is_shared else "direct"
    turn.external = audience.is_external and audience.speaker != "other"


def _read_request(
    turn: Turn,
    message: Message,
    runtime_context: str,
    source: TranscriptSource,
    owners: tuple[str, ...],
    depth: int = 0,
) -> RunFacts:
    """Set the request and sender fields of `turn`, and return the `RunFacts` that determine its audience."""
    content = message.content
    metadata, request = _split_envelope(
        content if isinstance(content, str) else "\n".join(map(decode_json_text, get_content_texts(content)))
    )
    if runtime_context:
        metadata |= _split_envelope(runtime_context)[0]
    sender = message.sender or _UNKNOWN_SENDER
    transport = decode_json(sender.transport) if sender.transport else None
    transport = transport if isinstance(transport, dict) else {}
    turn.request = strip_injected_text(request)
    turn.sender = str(sender.sender_id or metadata.get("sender_id") or "")
    turn.sender_name = str(sender.sender_name or metadata.get("sender") or "")
    turn.channel = str(transport.get("channel") or str(metadata.get("chat_id", "")).partition(":")[0] or source.channel)

    route = source.routes.get(str(transport.get("conversationRef")))
    is_group = route.is_group if route else source.is_group and transport.get("channel") != "webchat"
    facts = RunFacts(source.key, group=is_group or bool(metadata.get("is_group_chat") or metadata.get("group_subject")))
    # Sender text is untrusted, so the host's prefixes apply only to a message without a sender.
    host_text = "" if turn.sender or sender.sender_is_owner else turn.request
    facts.webhook = source.is_external or (_EXTERNAL_NOTICE in host_text[:_NOTICE_OFFSET_LIMIT])
    if message.provenance and message.provenance.get("kind") != "external_user":
        source_tool = str(message.provenance.get("sourceTool"))
        facts.trigger = _TRIGGERS_BY_SOURCE_TOOL.get(source_tool, "system")
        facts.webhook |= source_tool == "hook"
    elif host_text.startswith(_TRIGGER_PREFIXES):
        facts.trigger = next(trigger for prefix, trigger in _TRIGGERS_BY_PREFIX.items() if host_text.startswith(prefix))
    elif sender.sender_is_owner is not None:
        facts.owner = sender.sender_is_owner
    else:
        facts.owner = source.is_user_supplied or _infer_owner_flag(turn, facts, owners)
    if facts.trigger and route and owners:
        facts.delivery, facts.owners = Delivery(route.channel, route.peer), owners
    if parse_session_key(source.key).speaker == "subagent" and depth < _MAX_SPAWN_DEPTH:
        facts.parents = _read_parent_facts(turn, source, owners, depth + 1)
    return facts


def _infer_owner_flag(turn: Turn, facts: RunFacts, owners: tuple[str, ...]) -> bool:
    """Infer the owner flag: true in a direct chat, unless the channel's entries in `owners` exclude the sender."""
    channel_owners = [owner for owner in owners if owner.startswith(f"{turn.channel}:")]
    is_non_owner = turn.sender and channel_owners and f"{turn.channel}:{turn.sender}" not in channel_owners
    return not (is_non_owner or facts.group or parse_session_key(facts.session).is_group)


def _read_parent_facts(
    turn: Turn, source: TranscriptSource, owners: tuple[str, ...], depth: int
) -> tuple[RunFacts, ...]:
    """Return the facts of the turn that spawned a subagent, or else those derived from `source.spawned_by`."""
    if source.find_parent and (parent := source.find_parent(turn.started.timestamp())):
        parent_source, event = parent
        parent_turn = msgspec.structs.replace(turn, started=event.timestamp or turn.started)
        return (_read_request(parent_turn, event.message or Message(), "", parent_source, owners, depth),)
    if not source.spawned_by:
        return ()
    return (RunFacts(source.spawned_by, owner=not parse_session_key(source.spawned_by).is_group),)


def _split_envelope(text: str) -> tuple[dict[str, Any], str]:
    """Return the host's metadata at the start of `text`, and the request without metadata and time prefix."""
    metadata: dict[str, Any] = {}
    offset = 0
    while " (untrusted" in text[offset : offset + 100] and (block_match := _METADATA_BLOCK.match(text, offset)):
        offset = block_match.end()
        if block_match[1] == "Conversation info" and not metadata:
            try:
                metadata = msgspec.json.decode(block_match[2], type=dict[str, Any])
            except ValueError:
                metadata = {"is_group_chat": True}  # invalid metadata gets the least trusted value
    prefix_match = _TIME_PREFIX.match(text, offset)
    return metadata, text[prefix_match.end() if prefix_match else offset :]


class _SerializedStep(Struct):
    kind: Literal["thinking", "text", "call", "error", "aborted"]
    text: Raw = _NULL
    id: str = ""
    at: datetime | None = None
    tool: str = ""
    args: Raw = _NULL
    result: Raw = _NULL
    is_error: bool = False
    details: Raw = _NULL
    batch: int = 0
    provider: str = ""


# `Turn` with `_SerializedStep` in place of `Step`, whose untagged union msgspec cannot decode.
_SerializedTurn: Any = msgspec.defstruct(
    "SerializedTurn",
    [
        *(
            (info.name, info.type) if info.required else (info.name, info.type, info.default)
            for info in msgspec.structs.fields(Turn)
            if info.name not in ("steps", "seen")
        ),
        ("steps", list[_SerializedStep], []),
    ],
    kw_only=True,
)


_decode_serialized_turn = msgspec.json.Decoder(_SerializedTurn).decode


def serialize_turn(turn: Turn) -> dict[str, Any]:
    """Return `turn` as JSON-compatible data, with secrets redacted."""

    def serialize_step(step: Step) -> dict[str, Any]:
        if isinstance(step, TextStep):
            return {"kind": step.kind, "text": redact_text(step.text)}
        if isinstance(step, StopStep):
            return {
                "kind": step.reason,
                "id": step.id,
                "at": step.at,
                "text": redact_text(step.message),
                "provider": step.provider,
            }
        return {
            "kind": "call",
            "id": step.id,
            "at": step.at,
            "batch": step.batch,
            "tool": step.tool,
            "args": redact_data(step.args),
            "result": redact_text(step.output) if step.has_result else None,
            "is_error": step.is_error,
            "details": redact_data(limit_nesting(msgspec.to_builtins(step.details))),
        }

    fields = msgspec.structs.asdict(turn)
    del fields["seen"]
    steps = [serialize_step(step) for step in turn.steps]
    return {
        "type": "turn",
        **fields,
        "request": redact_text(turn.request),
        "steps": steps,
        "answer": redact_text(turn.answer),
    }


def _deserialize_turn(line: bytes) -> Turn:
    turn = Turn(**msgspec.structs.asdict(serialized_turn := _decode_serialized_turn(line)))
    turn.started, turn.ended = convert_to_utc(turn.started), convert_to_utc(turn.ended)
    turn.steps = [_deserialize_step(step, turn.started) for step in serialized_turn.steps]
    return turn


def _deserialize_step(step: _SerializedStep, start_time: datetime) -> Step:
    if step.kind == "thinking" or step.kind == "text":
        return TextStep(step.kind, step.text)
    timestamp = convert_to_utc(step.at or start_time)
    if step.kind == "call":
        output = None if step.result == _NULL else [step.result]
        return Call(
            step.id, step.tool, timestamp, step.args, output, step.is_error, decode_details(step.details), step.batch
        )
    return StopStep(step.id, timestamp, step.kind, decode_json_text(step.text), step.provider)
