"""One delivery run: prune the outbox, lease batches, send each, and acknowledge it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from clawback.config.loading import load_config, use_last_good_config
from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.logs import EVENTS
from clawback.core.stdio import emit_result, print_stderr, print_warning
from clawback.host.gateway import GatewayError, GatewayUnavailableError, ping_plugin, withdraw_context
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import log_initiative_event, log_initiative_events
from clawback.outbox.messages import NOTICE_KINDS, QUESTION_KINDS, DeliveryBatch, DeliveryRoute, Outbox, QueuedMessage
from clawback.outbox.planning import DeliveryPlanner
from clawback.outbox.sending import (
    BatchSender,
    OwnerAddress,
    get_owner_address,
    list_pending_answers,
    send_pending_answers,
)
from clawback.outbox.store import OUTBOX, OUTBOX_HISTORY, edit_outbox, enqueue_notice
from clawback.text.formatting import format_count, truncate_line
from clawback.text.strings import compute_digest

_MESSAGE_RETENTION = timedelta(days=30)
_MAX_RECOVERY_AGE = timedelta(days=14)  # below _MESSAGE_RETENTION, so that no recovery is reported twice
_MAX_IDLE_DURATION = timedelta(days=1)
_ROUTE_LABELS = {"next_turn": "next turn", "push": "pushed", "overflow": "sent", "held": "for the digest"}


@dataclass(frozen=True)
class DeliveryHooks:
    """The steps of a run that belong to higher layers."""

    import_legacy_messages: Callable[[Context, Outbox], None]
    enqueue_welcome: Callable[[Context], None]
    is_act_allowed: Callable[[Context, QueuedMessage], bool]


def deliver_messages(ctx: Context, hooks: DeliveryHooks, input_digest: str) -> int:
    """Drain the outbox and return the exit code. On a config error, use the last valid config and notify the owner."""
    config_error = use_last_good_config(ctx)
    with hold_lock(ctx, "drain-deliveries"):
        run = _DeliveryRun(ctx, hooks, load_schedule(ctx), get_owner_address(ctx), is_config_valid=not config_error)
        if config_error:  # The gate uses the same key, which deduplicates the notice.
            text = f"Your rules still hold, but I do nothing unasked until this setting is corrected: {config_error}"
            enqueue_notice(ctx, f"config-{compute_digest(config_error, 12)}", text)
        run.drain_outbox()
        if not (config_error or run.last_error):
            _mark_idle_if_drained(ctx, run.schedule, input_digest)
    if config_error:
        print_warning(f"{config_error} The last good config was used.")
    return 1 if run.last_error or config_error else 0


@dataclass
class _DeliveryRun:
    ctx: Context
    hooks: DeliveryHooks
    schedule: Schedule
    address: OwnerAddress | None
    is_config_valid: bool
    last_error: str = ""
    delivered_count: int = 0

    def drain_outbox(self) -> None:
        ctx = self.ctx
        OUTBOX.read_state(ctx)  # recovers a corrupt outbox before `_report_recoveries` reads the events
        _report_recoveries(ctx)
        self.hooks.enqueue_welcome(ctx)
        send_pending_answers(ctx)
        with edit_outbox(ctx) as outbox:
            self._update_outbox(outbox)
        if act_notes := _list_pending_act_notes(ctx, outbox):
            try:
                self._withdraw_revoked_acts(act_notes)
            except GatewayError as error:
                self._record_failure(error)
                return
            outbox = outbox if ctx.dry_run else OUTBOX.read_state(ctx)
        if not (unsent_count := len(_list_unsent_messages(outbox))):
            return
        retry_keys = {batch.key for batch in outbox.parcels}
        try:
            if not ctx.dry_run:
                ping_plugin(ctx)  # no lease is taken during an outage, so the backlog is prioritized after it
            outbox = self._lease_batches()
            unsent_count = len(_list_unsent_messages(outbox))
            for batch in list(outbox.parcels):
                self._deliver_batch(batch, [outbox.letters[key] for key in batch.ids], is_retry=batch.key in retry_keys)
        except GatewayError as error:
            self._record_failure(error)
        if self.delivered_count or self.last_error or ctx.dry_run:
            verb, remaining_count = "Would deliver" if ctx.dry_run else "Delivered", unsent_count - self.delivered_count
            print_stderr(f"{verb} {format_count(self.delivered_count, 'message')}; {remaining_count:,} left waiting.")

    def _update_outbox(self, outbox: Outbox) -> None:
        if not outbox.imported:
            self.hooks.import_legacy_messages(self.ctx, outbox)
        _expire_messages(self.ctx, outbox)
        _archive_messages(self.ctx, outbox)

    def _select_revoked_acts(self, messages: Iterable[QueuedMessage]) -> list[QueuedMessage]:
        """Return the acts in `messages` that are no longer allowed, or all of them unless `is_config_valid`."""
        acts = (message for message in messages if message.kind == "act" and message.domain)
        return [act for act in acts if not (self.is_config_valid and self.hooks.is_act_allowed(self.ctx, act))]

    def _withdraw_revoked_acts(self, act_notes: list[QueuedMessage]) -> None:
        """Demote each revoked act in `act_notes` to a proposal, and requeue the messages of each withdrawn note."""
        for act in self._select_revoked_acts(act_notes):
            note_key = f"{act.parcel}-{'note' if act.route == 'next_turn' else 'context'}"
            is_withdrawn = self.ctx.dry_run or withdraw_context(self.ctx, note_key)
            with edit_outbox(self.ctx) as outbox:
                outbox.letters[act.id].kind = "propose"
                for message in outbox.letters.values():
                    is_in_note = message.parcel == act.parcel and message.route == "next_turn"
                    if is_withdrawn and (message.id == act.id or is_in_note):
                        message.state, message.told_at, message.seen_at = "waiting", None, None

    def _lease_batches(self) -> Outbox:
        ctx = self.ctx
        with edit_outbox(ctx) as outbox:
            self._update_outbox(outbox)  # repeated, because a dry run has not stored the first update
            waiting_messages = [message for message in outbox.letters.values() if message.state == "waiting"]
            for act in self._select_revoked_acts(waiting_messages):
                act.kind = "propose"
            planner = DeliveryPlanner(outbox, load_config(ctx), self.schedule, ctx.now, can_send=bool(self.address))
            planner.lease_batches()
        held_messages = [message for message in waiting_messages if message.state == "held"]
        events = [("item_held", {"proposal_id": message.id}) for message in held_messages]
        if any(message.kind == "learning" for message in held_messages):
            events.append(("calibrate_budget_exhausted", {}))
        log_initiative_events(ctx, "sapience", events)
        _emit_messages(ctx, held_messages, "held")
        return outbox

    def _deliver_batch(self, batch: DeliveryBatch, messages: list[QueuedMessage], *, is_retry: bool) -> None:
        ctx, first_message = self.ctx, messages[0]
        can_send = (
            self.schedule.is_active(ctx.now)
            or first_message.kind in ("digest", "reply_note")
            or first_message.is_awaited_question
        )
        if batch.route != "next_turn" and not can_send:
            return
        sender = BatchSender(ctx, batch, messages, self.address if can_send else None, is_retry)
        try:
            route = batch.route if ctx.dry_run else sender.send_batch()
        except GatewayUnavailableError:
            raise
        except GatewayError as error:
            self._record_failure(error, batch)
            return
        self._acknowledge_batch(batch, route)
        if route != "next_turn" and not ctx.dry_run:
            sender.inject_reply_context()
        self.delivered_count += len(messages)
        _emit_messages(ctx, messages, route)

    def _acknowledge_batch(self, batch: DeliveryBatch, route: DeliveryRoute) -> None:
        now = self.ctx.now
        with edit_outbox(self.ctx) as outbox:
            outbox.parcels = [other_batch for other_batch in outbox.parcels if other_batch.key != batch.key]
            outbox.last_success_at = now
            if not self.last_error:
                outbox.failing_since, outbox.last_failure = None, ""
            messages = [outbox.letters[message_id] for message_id in batch.ids if message_id in outbox.letters]
            for message in messages:
                message.state, message.route = "told", route
                message.told_at = batch.leased_at if batch.refused and route == "next_turn" else now
                if route != "next_turn" and self.address:
                    message.seen_at, message.seen_in = now, self.address.channel
        _log_delivery(self.ctx, messages, route)

    def _record_failure(self, error: GatewayError, batch: DeliveryBatch | None = None) -> None:
        """Store `error` and the `refused` flag of `batch`. A repeated error is logged once."""
        ctx, self.last_error = self.ctx, str(error)
        print_warning(f"{error} The messages stay queued.")
        with edit_outbox(ctx) as outbox:
            outbox.parcels = [
                batch if batch and other_batch.key == batch.key else other_batch for other_batch in outbox.parcels
            ]
            is_new_error = outbox.last_failure != self.last_error
            outbox.failing_since, outbox.last_failure = outbox.failing_since or ctx.now, self.last_error
        if is_new_error:
            log_initiative_event(ctx, "sapience", "delivery_failed", reason=self.last_error, queued=True)


def _report_recoveries(ctx: Context) -> None:
    """Queue a notice for each recently skipped list entry and each recovered state file."""
    cutoff = ctx.now - _MAX_RECOVERY_AGE
    events = [event for event in EVENTS.read_records(ctx) if event.ts > cutoff]
    for event in (logged_event for logged_event in events if logged_event.type == "entry_unreadable"):
        enqueue_notice(ctx, f"entry-{event.get_field('digest')}", f"In {event.get_field('fault')}")
    for event in (logged_event for logged_event in events if logged_event.type == "state_recovered"):
        path, backup_path = str(event.get_field("path")), str(event.get_field("kept_as"))
        text = (
            f"The file {Path(path).name} was damaged, so I went back to its last good copy "
            f"and kept the damaged one as {Path(backup_path).name}."
        )
        enqueue_notice(ctx, f"recovered-{compute_digest(f'{backup_path} {event.ts}', 12)}", text)


def _expire_messages(ctx: Context, outbox: Outbox) -> None:
    """Remove the unsent messages that are past `expires_at` from their batches and from the queue."""
    now = ctx.now
    expired_ids = {message.id for message in outbox.letters.values() if message.has_expired(now)}
    for batch in outbox.parcels:
        for message_id in expired_ids.intersection(batch.ids):
            outbox.letters[message_id].state = "waiting"
        batch.ids = [message_id for message_id in batch.ids if message_id not in expired_ids]
    outbox.parcels = [batch for batch in outbox.parcels if batch.ids]
    expired_messages = [
        message for message in outbox.letters.values() if message.id in expired_ids and message.state == "waiting"
    ]
    for message in expired_messages:
        # The digest lists expired urgent reports, and only counts the other expired messages.
        is_report = message.kind not in QUESTION_KINDS and message.kind != "reminder"
        message.state = "held" if message.is_urgent and is_report else "expired"
    events = [("item_suppressed", {"proposal_id": message.id, "reason": "expired"}) for message in expired_messages]
    log_initiative_events(ctx, "sapience", events)


def _archive_messages(ctx: Context, outbox: Outbox) -> None:
    """Move the finished messages older than the retention and deduplication windows to `OUTBOX_HISTORY`."""
    config = load_config(ctx).delivery
    deduplication_windows = timedelta(hours=config.dedupe_window_hours), timedelta(days=config.dismissed_quiet_days)
    cutoff = ctx.now - max(_MESSAGE_RETENTION, *deduplication_windows)
    archived_messages = [
        message
        for message in outbox.letters.values()
        if not message.is_unsent and (message.answered_at or message.told_at or message.queued_at) < cutoff
    ]
    OUTBOX_HISTORY.append_records(ctx, *archived_messages)
    for message in archived_messages:
        del outbox.letters[message.id]
    outbox.old_keys = {key: delivered_at for key, delivered_at in outbox.old_keys.items() if delivered_at > cutoff}


def _mark_idle_if_drained(ctx: Context, schedule: Schedule, input_digest: str) -> None:
    """Skip later runs until the outbox changes or, if messages are waiting, until the active hours begin."""
    now = ctx.now
    with hold_lock(ctx, path := OUTBOX.get_path(ctx)):
        outbox, fingerprints = OUTBOX.read_state(ctx), get_file_fingerprints(ctx, [path])
    unsent_messages = _list_unsent_messages(outbox)
    has_pending_work = (
        outbox.welcome_requested_at
        or list_pending_answers(outbox)
        or _list_pending_act_notes(ctx, outbox)
        or any(message.kind in ("notice", "digest") for message in unsent_messages)
    )
    if not has_pending_work:
        next_run_at = schedule.get_next_active_time(now) if unsent_messages else now + _MAX_IDLE_DURATION
        mark_idle(ctx, next_run_at, fingerprints, input_digest)


def _list_unsent_messages(outbox: Outbox) -> list[QueuedMessage]:
    return [message for message in outbox.letters.values() if message.is_unsent]


def _list_pending_act_notes(ctx: Context, outbox: Outbox) -> list[QueuedMessage]:
    """Return the delivered acts that the agent will execute in the owner's next turn."""
    return [
        message
        for message in outbox.letters.values()
        if message.kind == "act" and message.state == "told" and message.expires_at and message.expires_at > ctx.now
        if not (message.seen_at if message.route == "next_turn" else message.followed_by)
    ]


def _log_delivery(ctx: Context, messages: list[QueuedMessage], route: DeliveryRoute) -> None:
    events: list[tuple[str, dict[str, Any]]] = [
        (
            "digest_delivered" if message.kind == "digest" else "item_delivered",
            {
                "proposal_id": message.id,
                "kind": message.kind,
                "route": route,
                "domain": message.domain,
                "priority": message.priority,
            },
        )
        for message in messages
        if message.kind not in NOTICE_KINDS
    ]
    if events and route != "next_turn":
        events.append(("push_requested" if route == "push" else "pending_deliveries_drained", {"count": len(messages)}))
    log_initiative_events(ctx, "sapience", events)


def _emit_messages(ctx: Context, messages: list[QueuedMessage], route: str) -> None:
    for message in messages:
        record = {
            "id": message.id,
            "kind": message.kind,
            "priority": message.priority,
            "route": route,
            "text": message.text,
        }
        emit_result(ctx, record, f"{_ROUTE_LABELS[route]:<14}  {message.kind:<14}  {truncate_line(message.text, 80)}")
