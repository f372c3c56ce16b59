"""The event log of initiative, `sapience/events.jsonl`."""

from collections.abc import Iterable
from typing import Any, Literal

from clawback.core.context import Context
from clawback.core.logs import Event, LogFile, create_event
lazy from clawback.config.loading import load_config

EventSource = Literal["thinking", "sapience", "feedback", "goals"]
INITIATIVE_EVENTS = LogFile("sapience/events.jsonl", Event)


def get_initiative_log(ctx: Context) -> LogFile[Event]:
    return INITIATIVE_EVENTS.bind_path(load_config(ctx).events_path)


def log_initiative_event(ctx: Context, plugin: EventSource, event_type: str, /, **fields: Any) -> None:
    """Append one event, with `fields` redacted."""
    get_initiative_log(ctx).append_records(ctx, create_event(ctx, plugin, event_type, **fields), sync=False)


def log_initiative_events(ctx: Context, plugin: EventSource, events: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Append `(type, fields)` pairs in one write. `fields` is not redacted, so it must hold no free text."""
    common_fields = {"ts": ctx.now, "plugin": plugin}
    records = [Event.model_validate({**fields, **common_fields, "type": event_type}) for event_type, fields in events]
    get_initiative_log(ctx).append_records(ctx, *records, sync=False)
