"""Decide which waiting messages are delivered now and by which route, and which are held for the digest. No I/O."""

from dataclasses import dataclass
from datetime import datetime

from clawback.config.schedule import Schedule
from clawback.config.schema import Config
from clawback.outbox.messages import (
    ITEM_KINDS,
    NOTICE_KINDS,
    DailyUsage,
    DeliveryBatch,
    DeliveryRoute,
    Outbox,
    QueuedMessage,
)
from clawback.text.strings import compute_digest

# The host limits a note to 32,768 characters. Messages beyond these limits are deferred to the next run.
_MAX_MESSAGE_COUNT, _MAX_BATCH_CHARS = 50, 20_000
_MAX_SEPARATE_COUNT = 3
# A deferrable message is sent only while the daily send count is below this limit.
_OPTIONAL_SEND_LIMIT = 2
_HIGH_PRIORITY = 4
_COMBINED_KINDS = ITEM_KINDS | {"reminder"}  # batched into one message; other kinds are sent separately
_UNBUDGETED_KINDS = NOTICE_KINDS | {"digest", "offer", "routine"}


@dataclass
class DeliveryPlanner:
    """`lease_batches` mutates `outbox`: it adds batches, holds messages, and updates the daily usage."""

    outbox: Outbox
    config: Config
    schedule: Schedule
    now: datetime
    can_send: bool

    def lease_batches(self) -> None:
        if self.outbox.spent.day != (today := self.schedule.get_local_date(self.now)):
            self.outbox.spent = DailyUsage(day=today)
        waiting_messages = sorted(
            (message for message in self.outbox.letters.values() if message.state == "waiting"), key=_get_sort_key
        )
        self._add_batch(_select_notices(waiting_messages, "notice"), "next_turn")
        for digest in (message for message in waiting_messages if message.kind == "digest"):
            self._add_batch([digest], "push")
        route: DeliveryRoute = "push" if self.config.push.enabled else "next_turn"
        for kind in ("reply_note", "alert") if self.schedule.is_active(self.now) else ("reply_note",):
            self._add_batch(_select_notices(waiting_messages, kind), route)
        # While an earlier batch is unacknowledged, new batches would consume the budget and also fail.
        has_pending_batch = any(batch.leased_at < self.now and not batch.refused for batch in self.outbox.parcels)
        if not self.schedule.is_active(self.now) or has_pending_batch:
            self._add_batch([message for message in waiting_messages if message.is_awaited_question][:1], route)
            return
        budgeted_messages = [message for message in waiting_messages if message.kind not in _UNBUDGETED_KINDS]
        push_groups = self._select_pushes(budgeted_messages)
        pushed_ids = {message.id for messages in push_groups for message in messages}
        self._lease_budgeted_batches(
            [message for message in budgeted_messages if message.state == "waiting" and message.id not in pushed_ids],
            push_groups,
        )
        self._lease_offer(waiting_messages, route)

    def _select_pushes(self, waiting_messages: list[QueuedMessage]) -> list[list[QueuedMessage]]:
        """Return the message groups to push, and count them against the daily budget in priority order."""
        push_config, usage = self.config.push, self.outbox.spent
        if not (self.can_send and push_config.enabled):
            return []
        push_groups: list[_MessageGroup] = []
        combined_group = _MessageGroup(_MAX_MESSAGE_COUNT)
        candidates = [
            message
            for message in waiting_messages
            if message.priority >= push_config.min_priority and message.kind != "goal_decompose"
        ]
        for message in sorted(candidates, key=lambda message: (-message.priority, _is_calibration_message(message))):
            is_combined = message.kind in _COMBINED_KINDS or len(push_groups) >= _MAX_SEPARATE_COUNT
            group = combined_group if is_combined else _MessageGroup(1)
            is_new_message, is_optional = not group.messages, _is_calibration_message(message)
            has_budget = usage.pushes < push_config.max_per_day and (not is_optional or self._has_optional_send_quota())
            if is_new_message and not has_budget:
                break
            if self._admit_message(message, group) and is_new_message:
                push_groups.append(group)
                usage.optional_sends += is_optional
                usage.pushes += not is_optional
        return [group.messages for group in push_groups]

    def _lease_budgeted_batches(
        self, waiting_messages: list[QueuedMessage], push_groups: list[list[QueuedMessage]]
    ) -> None:
        """Lease `push_groups`, then `waiting_messages` as notes. The overflow is sent or deferred."""
        max_per_cycle = self.config.delivery.max_per_cycle
        item_note, separate_notes = _MessageGroup(max_per_cycle), _MessageGroup(_MAX_SEPARATE_COUNT)
        overflow_group = _MessageGroup(_MAX_MESSAGE_COUNT)
        is_unlimited = not (self.can_send and max_per_cycle) or self.config.delivery.max_per_day < 0
        can_overflow = is_unlimited or self._has_optional_send_quota()
        unseen_priority = 0 if is_unlimited else self._get_max_unseen_priority()
        for message in waiting_messages:
            groups = [item_note if message.kind in ITEM_KINDS else separate_notes]
            # A `goal_decompose` is addressed to the agent, so it is always a note.
            if can_overflow and message.priority >= unseen_priority and message.kind != "goal_decompose":
                groups.append(overflow_group)
            self._admit_message(message, *groups)
        notes = [item_note.messages, *([message] for message in separate_notes.messages)]
        overflow_messages = overflow_group.messages
        if overflow_messages and self.can_send:
            # A note is delivered only in the next owner turn, so higher-priority notes move to the overflow batch.
            min_priority = min(message.priority for message in overflow_messages)
            promoted_messages = [
                message
                for group in notes
                for message in group
                if message.priority > min_priority and message.kind != "goal_decompose"
            ]
            notes = [[message for message in group if message not in promoted_messages] for group in notes]
            overflow_messages = sorted([*promoted_messages, *overflow_messages], key=_get_sort_key)
            self.outbox.spent.optional_sends += 1
        for messages in push_groups:
            self._add_batch(messages, "push")
        for messages in notes:
            self._add_batch(messages, "next_turn")
        self._add_batch(overflow_messages, "overflow")

    def _lease_offer(self, waiting_messages: list[QueuedMessage], route: DeliveryRoute) -> None:
        """Lease one offer as the last batch, so that a reply is unambiguous. Limit routine offers to one a day."""
        if offers := [message for message in waiting_messages if message.kind == "offer"]:
            self._add_batch(offers[:1], route)
        elif routine_offers := [message for message in waiting_messages if message.kind == "routine"]:
            usage = self.outbox.spent
            if routine_offers[0].requeue_key or (self._has_optional_send_quota() and not usage.routine_offers):
                usage.routine_offers += 1
                usage.optional_sends += 1
                self._add_batch(routine_offers[:1], route)

    def _admit_message(self, message: QueuedMessage, *groups: _MessageGroup) -> bool:
        """Add `message` to the first of `groups` with capacity, and count it, unless the daily budget is exhausted."""
        if not self._is_within_budget(message):
            # With the digest disabled, it is planned again on the next day.
            message.state = "held" if self.config.digest.enabled else "waiting"
            return False
        if not any(group.add_if_fits(message) for group in groups):
            return False
        self.outbox.spent.attention += message.kind != "learning"
        self.outbox.spent.learning += message.kind == "learning"
        return True

    def _is_within_budget(self, message: QueuedMessage) -> bool:
        limits, usage = self.config.delivery, self.outbox.spent
        is_high_priority = message.priority >= _HIGH_PRIORITY
        if message.is_urgent:
            return True
        if message.kind == "learning" and limits.max_calibrate_per_day >= 0:
            # High priorities have a separate quota, which low-priority `learning` messages cannot exhaust.
            return (
                usage.learning < limits.max_calibrate_per_day * (2 if is_high_priority else 1)
                and limits.max_per_day != 0
            )
        # A quarter of the budget is reserved for high priorities, so that earlier items cannot exhaust it.
        reserved_count = 0 if is_high_priority or message.kind == "act" else limits.max_per_day // 4
        used_count = usage.attention + (usage.learning if message.kind == "learning" else 0)
        return limits.max_per_day < 0 or used_count < limits.max_per_day - reserved_count

    def _has_optional_send_quota(self) -> bool:
        return self.outbox.spent.pushes + self.outbox.spent.optional_sends < _OPTIONAL_SEND_LIMIT

    def _get_max_unseen_priority(self) -> int:
        """Return the highest priority among the unexpired messages with `is_unseen_note`, or 0."""
        priorities = (
            message.priority
            for message in self.outbox.letters.values()
            if message.is_unseen_note and not message.has_expired(self.now)
        )
        return max(priorities, default=0)

    def _add_batch(self, messages: list[QueuedMessage], route: DeliveryRoute) -> None:
        if not messages:
            return
        message_ids = [message.id for message in messages]
        batch_key = f"clawback-{compute_digest(repr([message_ids, messages[0].queued_at, self.now]), 24)}"
        route = route if self.can_send else "next_turn"
        self.outbox.parcels.append(DeliveryBatch(key=batch_key, ids=message_ids, route=route, leased_at=self.now))
        for item_number, message in enumerate(messages, 1):
            message.state, message.parcel, message.number = (
                "sending",
                batch_key,
                item_number if len(messages) > 1 else 0,
            )


class _MessageGroup:
    def __init__(self, max_count: int) -> None:
        self.messages: list[QueuedMessage] = []
        self._max_count, self._char_count = min(max_count, _MAX_MESSAGE_COUNT), 0

    def add_if_fits(self, message: QueuedMessage) -> bool:
        char_count = len(message.text) + len(message.detail) + len(message.guidance)
        if len(self.messages) >= self._max_count or (
            self.messages and self._char_count + char_count > _MAX_BATCH_CHARS
        ):
            return False
        self.messages.append(message)
        self._char_count += char_count
        return True


def _select_notices(waiting_messages: list[QueuedMessage], kind: str) -> list[QueuedMessage]:
    group = _MessageGroup(_MAX_MESSAGE_COUNT)
    return [message for message in waiting_messages if message.kind == kind and group.add_if_fits(message)]


def _is_calibration_message(message: QueuedMessage) -> bool:
    return message.kind == "learning" and not message.is_urgent


def _get_sort_key(message: QueuedMessage) -> tuple[bool, int, datetime]:
    return message.kind not in ("act", "act_result"), -message.priority, message.queued_at
