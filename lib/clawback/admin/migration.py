"""The add-ons that Clawback replaces: detect, disable and re-enable them, and import their settings and state.

Sapience's files are read once and left unchanged. Files that Clawback continues to write, such as ACE's skillbook and
`.learnings/`, belong to their own stores.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from pydantic import Field, ValidationError

from clawback.config.loading import ConfigError, load_config, parse_config
from clawback.core.context import Context
from clawback.core.records import Record, Time, format_validation_error
from clawback.core.stdio import print_warning
from clawback.host.installation import INSTALLATION
from clawback.outbox.messages import ITEM_KINDS, MessageKind, Outbox, QueuedMessage
from clawback.outbox.store import OUTBOX, edit_outbox
from clawback.text.json_values import KeyPath, Tree, build_tree, flatten_tree, get_nested_value, parse_json5
from clawback.text.redaction import redact_text
lazy from clawback.admin.host_setup import read_extension_settings
lazy from clawback.autonomy.proposals import ProposalLine
lazy from clawback.autonomy.routing import RoutingState
lazy from clawback.host.cli import call_gateway_rpc, list_host_jobs, patch_host_config


@dataclass(frozen=True)
class Addon:
    name: str
    entry_key: str  # in openclaw.json
    settings_key: str | None = None  # in openclaw.json
    config_section: KeyPath = ()  # the destination of its settings in clawback.json
    job_prefixes: tuple[str, ...] = ()  # of the names of its scheduled jobs
    is_enabled_by_default: bool = True

    @property
    def enabled_key(self) -> str:
        return f"{self.entry_key}.enabled"

    def is_enabled(self, host_settings: Tree) -> bool:
        entry = get_nested_value(host_settings, self.entry_key.split("."))
        return isinstance(entry, dict) and bool(entry.get("enabled", self.is_enabled_by_default))


def _define_plugin_addon(name: str, *config_section: str, job_prefixes: tuple[str, ...] = ()) -> Addon:
    return Addon(name, f"plugins.entries.{name}", f"plugins.entries.{name}.config", config_section, job_prefixes)


# Of hybrid memory, only dreaming is replaced. ACE has no entry to disable: its `ace-learn` is now Clawback's.
_DREAMING_KEY = "plugins.entries.openclaw-hybrid-memory.config.dreaming"
ADDONS = (
    Addon("self-improvement", "hooks.internal.entries.self-improvement"),
    _define_plugin_addon("self-improvement-runtime", "gate"),
    _define_plugin_addon("sapience", job_prefixes=("sapience-routing", "sapience-delivery")),
    _define_plugin_addon("sapience-thinking", "thinking", job_prefixes=("sapience-thinking",)),
    _define_plugin_addon("sapience-feedback", "feedback"),
    _define_plugin_addon("sapience-goals", "goals", job_prefixes=("sapience-goals-check",)),
    Addon("hybrid memory's dreaming", _DREAMING_KEY, _DREAMING_KEY, ("dreaming",), is_enabled_by_default=False),
)


def list_enabled_addons(ctx: Context) -> list[Addon]:
    host_settings = read_extension_settings(ctx)
    return [addon for addon in ADDONS if addon.is_enabled(host_settings)]


def disable_addons(ctx: Context, addons: Sequence[Addon]) -> None:
    """Disable `addons`, starting with their jobs, which would still consume tokens without their plugin."""
    prefixes = tuple(prefix for addon in addons for prefix in addon.job_prefixes)
    jobs = list_host_jobs(ctx) if prefixes else []
    job_ids = [job["id"] for job in jobs if job["enabled"] and job["name"].startswith(prefixes)]
    with INSTALLATION.edit_state(ctx) as installation:
        installation.switched_off = sorted({*installation.switched_off, *(addon.enabled_key for addon in addons)})
        installation.stopped_jobs = sorted({*installation.stopped_jobs, *job_ids})
    for job_id in job_ids:
        call_gateway_rpc(ctx, "cron.update", id=job_id, patch={"enabled": False})
    patch_host_config(ctx, build_tree((addon.enabled_key.split("."), False) for addon in addons))


def reenable_addons(ctx: Context) -> None:
    """Reverse `disable_addons`, except for entries and jobs that the user has deleted since."""
    installation, host_settings = INSTALLATION.read_state(ctx), read_extension_settings(ctx)
    keys = (key.split(".") for key in installation.switched_off)
    patch_host_config(ctx, build_tree((key, True) for key in keys if get_nested_value(host_settings, key) is False))
    for job in list_host_jobs(ctx) if installation.stopped_jobs else ():
        if job["id"] in installation.stopped_jobs:
            call_gateway_rpc(ctx, "cron.update", id=job["id"], patch={"enabled": True})


def import_addon_settings(ctx: Context, explicit_settings: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Return the add-ons' settings that are valid in clawback.json and do not overlap `explicit_settings`."""
    host_settings = read_extension_settings(ctx)
    imported_settings: dict[KeyPath, Any] = {}
    for addon in ADDONS:
        settings = get_nested_value(host_settings, addon.settings_key.split(".")) if addon.settings_key else None
        for key, value in flatten_tree(settings if isinstance(settings, dict) else {}, addon.config_section):
            if any(key[: len(explicit_key)] == explicit_key[: len(key)] for explicit_key in explicit_settings):
                continue
            candidate_config = build_tree({**explicit_settings, **imported_settings, key: value}.items())
            try:
                parse_config(json.dumps(candidate_config).encode(), ctx.config_path)
            except ConfigError:
                print_warning(f"{addon.name}'s setting {'.'.join(key)} is not valid in Clawback, and is not imported.")
            else:
                imported_settings[key] = value
    return imported_settings


_SAPIENCE_MARKER = re.compile(r"\[SAPIENCE: ([A-Z ]+)\]\s*")
# Any other marker maps to `propose`, including ACT, because Sapience's trust tier is unverified.
_KINDS_BY_MARKER: dict[str, MessageKind] = {
    "ASK": "ask",
    "EXPLORE": "explore",
    "CALIBRATE": "learning",
    "ACT RESULT": "act_result",
    "WATCH": "watch",
    "SKILL PROPOSAL": "skill_proposal",
}


class _PendingDelivery(Record):
    id: str
    kind: str = "item"
    prompt: str
    queued_at: Time
    text: str | None = None


class _DeliveredText(Record):
    key: str
    ts: Time


class _DailyCount(Record):
    date: date
    count: int


class _ProcessedPasses(Record):
    pass_ids: list[str] = []


class _DigestState(Record):
    last_sent_date: date | None = Field(None, alias="lastSentDate")


class _InboxPosition(Record):
    position: int


def read_sapience_digest_date(ctx: Context) -> date | None:
    records = _read_sapience_records(ctx, "sapience/digest-state.json", _DigestState)
    return records[0].last_sent_date if records else None


def read_sapience_inbox_offset(ctx: Context) -> int:
    records = _read_sapience_records(ctx, load_config(ctx).goals.inbox_position_path, _InboxPosition)
    return records[0].position if records else 0


def import_sapience_outbox(ctx: Context) -> None:
    if not OUTBOX.read_state(ctx).imported:
        with edit_outbox(ctx) as outbox:
            merge_sapience_outbox(ctx, outbox)


def merge_sapience_outbox(ctx: Context, outbox: Outbox) -> None:
    """Add Sapience's queue, delivered texts and latest daily counts to `outbox`, unless `outbox.imported` is set."""
    if outbox.imported:
        return
    outbox.imported, output_config = True, load_config(ctx).output
    for delivery in _read_sapience_records(ctx, output_config.pending_deliveries_path, _PendingDelivery):
        outbox.letters.setdefault(delivery.id, _convert_delivery(ctx, delivery))
    delivered_texts = _read_sapience_records(ctx, output_config.delivered_ledger_path, _DeliveredText)
    outbox.old_keys = {text.key: text.ts for text in delivered_texts}
    push_counts = _read_daily_counts(ctx, output_config.push_state_path)
    learning_counts = _read_daily_counts(ctx, output_config.calibrate_state_path)
    if latest_date := max([*push_counts, *learning_counts], default=None):
        usage = outbox.spent
        usage.day, usage.pushes, usage.learning = (
            latest_date,
            push_counts.get(latest_date, 0),
            learning_counts.get(latest_date, 0),
        )


def merge_sapience_routing(ctx: Context, state: RoutingState, lines: Sequence[ProposalLine]) -> None:
    """Mark the `lines` that Sapience routed in `state`, and import its outbox so that routing repeats nothing.

    Sapience stores only its last 1,000 pass ids, and counts every line up to the last of them as routed.
    """
    import_sapience_outbox(ctx)
    output_config = load_config(ctx).output
    records = _read_sapience_records(ctx, output_config.processed_passes_path, _ProcessedPasses)
    pass_ids = {pass_id for record in records for pass_id in record.pass_ids if pass_id}
    routed_count = max(
        (line_number for line_number, line in enumerate(lines, 1) if line.pass_id in pass_ids), default=0
    )
    state.processed.keys |= dict.fromkeys([*pass_ids, *(line.key for line in lines[:routed_count])], ctx.now)
    for day, investigation_count in _read_daily_counts(ctx, output_config.investigation_state_path).items():
        state.day, state.investigations = day, investigation_count


def _read_daily_counts(ctx: Context, relative_path: str) -> dict[date, int]:
    return {record.date: record.count for record in _read_sapience_records(ctx, relative_path, _DailyCount)}


def _convert_delivery(ctx: Context, delivery: _PendingDelivery) -> QueuedMessage:
    marker = _SAPIENCE_MARKER.search(delivery.prompt)
    kind = "digest" if delivery.kind == "digest" else _KINDS_BY_MARKER.get(marker[1] if marker else "", "propose")
    text = redact_text(delivery.text or _SAPIENCE_MARKER.sub("", delivery.prompt))
    message = QueuedMessage(id=delivery.id, kind=kind, text=text, queued_at=delivery.queued_at)
    if kind in ITEM_KINDS:
        message.expires_at = delivery.queued_at + load_config(ctx).autonomy.proposal_expiry
    if not delivery.text:
        message.kind = "notice"  # `prompt` is addressed to the agent, so it must not be pushed to the owner
    return message


def _read_sapience_records[R: Record](ctx: Context, relative_path: str, model: type[R]) -> list[R]:
    """Parse the JSON object or array at `relative_path` as `model` records. Skip invalid entries with a warning."""
    path = ctx.resolve_path(relative_path)
    try:
        content = parse_json5(path.read_bytes()) if path.exists() else []
    except ValueError as error:
        print_warning(f"{path} is {error}, so it was not imported.")
        return []
    records = []
    for entry_number, record in enumerate(content if isinstance(content, list) else [content], 1):
        try:
            records.append(model.model_validate(record))
        except ValidationError as error:
            print_warning(f"{path}: entry {entry_number} was not imported ({format_validation_error(error)}).")
    return records
