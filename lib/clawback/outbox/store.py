"""The outbox file: enqueue, withdraw, erase and query the messages for the owner."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.logs import LogFile
from clawback.core.state import StateFile
from clawback.outbox.events import get_initiative_log, log_initiative_event, log_initiative_events
from clawback.outbox.messages import (
    DEDUPLICATED_KINDS,
    ITEM_KINDS,
    QUESTION_KINDS,
    Message,
    MessageKind,
    Outbox,
    QueuedMessage,
    RepeatDetector,
)
from clawback.text.redaction import redact_text
from clawback.text.similarity import is_near_duplicate
lazy from clawback.config.loading import load_config

OUTBOX = StateFile(".clawback/outbox.json", Outbox)
OUTBOX_HISTORY = LogFile(".clawback/outbox-history.jsonl", QueuedMessage)
QUESTION_LIFETIME = timedelta(days=7)
_SNOOZED_PRIORITY = 4  # reaches the default `push.minPriority`, because the owner specified the date


class EnqueueResult(NamedTuple):
    """`known` means that `id` is already in the outbox. `repeat` and `dismissed` refer to `duplicate_of`."""

    id: str
    status: Literal["queued", "known", "repeat", "dismissed", "expired"]
    duplicate_of: str = ""


def read_outbox(ctx: Context) -> Outbox:
    return OUTBOX.read_state(ctx)


@contextmanager
def edit_outbox(ctx: Context) -> Iterator[Outbox]:
    with hold_lock(ctx, OUTBOX.get_path(ctx)):
        outbox = read_outbox(ctx)
        yield outbox
        OUTBOX.write_state(ctx, outbox)  # compares bytes, at a third of the cost of `edit_state`


def enqueue_messages(ctx: Context, messages: Sequence[Message]) -> list[EnqueueResult]:
    """Redact and queue `messages` in one write, and return a result for each. An id is accepted once in 30 days."""
    if not messages:
        return []
    now = ctx.now
    default_expiry = now + load_config(ctx).autonomy.proposal_expiry
    with edit_outbox(ctx) as outbox:
        detector = (
            RepeatDetector(outbox, ctx) if any(message.kind in DEDUPLICATED_KINDS for message in messages) else None
        )
        results = [
            _admit_message(outbox, detector, _build_queued_message(message, now, default_expiry))
            for message in messages
        ]
    events = [
        ("item_queued", {"proposal_id": result.id, "kind": message.kind})
        if result.status == "queued"
        else ("item_suppressed", {"proposal_id": result.id, "reason": result.status, "like": result.duplicate_of})
        for message, result in zip(messages, results, strict=True)
        if result.status != "known"
    ]
    log_initiative_events(ctx, "sapience", events)
    return results


def enqueue_notice(ctx: Context, key: str, text: str, *, kind: MessageKind = "notice") -> bool:
    """Enqueue the notice `text`, by default for the next owner turn, once for each `key`. Return whether it is new.

    It reads no config, so it can report an invalid one.
    """
    with OUTBOX.edit_state(ctx) as outbox:
        message = QueuedMessage(id=f"notice-{key}", kind=kind, text=redact_text(text), queued_at=ctx.now)
        return outbox.letters.setdefault(message.id, message) is message


def enqueue_question(ctx: Context, key: str, text: str, *, effect: str, subject: str = "") -> bool:
    """Queue the yes-or-no question `text`, once for each `effect` and `key`. Return whether it is new.

    `effect` selects the handler in `autonomy.answers.get_answer_handler`, which receives `subject`.
    """
    question = Message(
        id=f"{effect}-{key}",
        kind="offer",
        text=text,
        priority=4,
        effect=effect,
        subject=subject,
        expires_at=ctx.now + QUESTION_LIFETIME,
    )
    return enqueue_messages(ctx, [question])[0].status == "queued"


def expedite_question(ctx: Context, effect: str, subject: str) -> None:
    """Set priority 5 on the waiting questions with `effect` and `subject`, which exempts them from active hours."""
    with edit_outbox(ctx) as outbox:
        for message in outbox.letters.values():
            if (message.effect, message.subject, message.state) == (effect, subject, "waiting"):
                message.priority = 5


def close_questions(ctx: Context, effect: str, subjects: Collection[str], *, erases_text: bool = False) -> None:
    """Close the questions on `subjects`, and withdraw the unsent ones. `erases_text` also deletes their text."""
    if not OUTBOX.get_path(ctx).exists():
        return
    with edit_outbox(ctx) as outbox:
        for message in (
            queued_message
            for queued_message in outbox.letters.values()
            if queued_message.effect == effect and queued_message.subject in subjects
        ):
            message.answered_at = message.answered_at or ctx.now
            message.state = "withdrawn" if message.state == "waiting" else message.state
            message.text = "" if erases_text else message.text
    if erases_text:
        OUTBOX_HISTORY.delete_records(ctx, lambda message: message.effect == effect and message.subject in subjects)


def requeue_message(ctx: Context, message_id: str, key: str, expires_at: datetime) -> bool:
    """Queue a snoozed question again, once for each `key`. Return False if `message_id` is no open question.

    `message_id` is preserved, so the answer still applies to its outcome, audit or routine.
    """
    if not message_id:
        return False
    with edit_outbox(ctx) as outbox:
        message = outbox.letters.get(message_id)
        if not message or message.kind not in QUESTION_KINDS or message.answer in ("accepted", "acted_on"):
            return False
        if message.requeue_key != key and message.state == "told":
            fields = {name: getattr(message, name) for name in Message.model_fields}
            fields |= {"expires_at": expires_at, "priority": max(message.priority, _SNOOZED_PRIORITY)}
            fields["kind"] = "propose" if message.kind == "act" else message.kind
            outbox.letters[message_id] = QueuedMessage(**fields, queued_at=ctx.now, requeue_key=key)
    return True


def withdraw_messages(ctx: Context, ids: Iterable[str]) -> list[str]:
    """Withdraw those of `ids` that are waiting or held, and return their ids."""
    with edit_outbox(ctx) as outbox:
        return _mark_messages_withdrawn(
            [outbox.letters[message_id] for message_id in ids if message_id in outbox.letters]
        )


def withdraw_matching_messages(ctx: Context, is_stale: Callable[[QueuedMessage], bool]) -> None:
    if message_ids := [message.id for message in read_outbox(ctx).letters.values() if is_stale(message)]:
        withdraw_messages(ctx, message_ids)


def withdraw_related_messages(ctx: Context, outbox: Outbox, answered_message: QueuedMessage) -> None:
    """Withdraw the queued near-duplicates of `answered_message`, and the non-urgent items of its pass."""
    related_messages = [
        message
        for message in outbox.letters.values()
        if message.kind in ITEM_KINDS and message.state in ("waiting", "held")
        if (message.pass_id and message.pass_id == answered_message.pass_id and not message.is_urgent)
        or is_near_duplicate(message.text, answered_message.gist or answered_message.text)
    ]
    if withdrawn_ids := _mark_messages_withdrawn(related_messages):
        log_initiative_event(
            ctx,
            "thinking",
            "stale_deliveries_dropped",
            proposal_id=answered_message.id,
            dropped=len(withdrawn_ids),
            ids=withdrawn_ids,
        )


def erase_messages(ctx: Context, is_erased: Callable[[QueuedMessage], bool]) -> None:
    """Withdraw the messages matching `is_erased` and erase their text and history, except kind `act_result`."""
    if any(map(is_erased, read_outbox(ctx).letters.values())):
        with edit_outbox(ctx) as outbox:
            for message in filter(is_erased, outbox.letters.values()):
                if message.kind != "act_result" and message.state != "sending":
                    message.text = message.detail = message.gist = message.about = ""
                    message.state = "withdrawn"
    OUTBOX_HISTORY.delete_records(ctx, lambda message: is_erased(message) and message.kind != "act_result")


def delete_conversation(ctx: Context, proposal_ids: Collection[str]) -> None:
    """Erase the messages about `proposal_ids`, the proposals derived from a deleted conversation."""
    if proposal_ids:
        erase_messages(ctx, lambda message: message.id in proposal_ids)


def list_unanswered_messages(ctx: Context) -> list[QueuedMessage]:
    """Return the delivered items and offers that are neither answered nor expired, highest priority first."""
    now = ctx.now
    return _sort_by_priority(
        message
        for message in read_outbox(ctx).letters.values()
        if message.state == "told" and (message.kind in ITEM_KINDS or message.kind == "offer")
        if not message.answered_at and not message.has_expired(now)
    )


def list_held_messages(ctx: Context) -> list[QueuedMessage]:
    """Return the messages that are held for the next digest, expired or not, highest priority first."""
    return _sort_by_priority(message for message in read_outbox(ctx).letters.values() if message.state == "held")


def count_expired_items(ctx: Context, since: datetime) -> int:
    """Count the items that expired after `since` and were neither delivered nor retained for the digest."""
    events = (
        event
        for event in get_initiative_log(ctx).read_records(ctx)
        if event.type == "item_suppressed" and event.ts > since
    )
    expired_ids = {event.get_field("proposal_id") for event in events if event.get_field("reason") == "expired"}
    messages = read_outbox(ctx).letters.values()
    expired_ids |= {
        message.id
        for message in messages
        if message.is_unseen_note and message.has_expired(ctx.now) and not message.has_expired(since)
    }
    return len(expired_ids - {message.id for message in messages if message.state in ("held", "listed")})


def mark_listed(ctx: Context, ids: Iterable[str]) -> None:
    """Mark the held messages `ids` as listed. Call it after queueing the digest that names or counts them."""
    with edit_outbox(ctx) as outbox:
        for message_id in ids:
            if (message := outbox.letters.get(message_id)) and message.state == "held":
                message.state, message.told_at = "listed", ctx.now


def _sort_by_priority(messages: Iterable[QueuedMessage]) -> list[QueuedMessage]:
    return sorted(messages, key=lambda message: (-message.priority, message.queued_at))


def _mark_messages_withdrawn(messages: list[QueuedMessage]) -> list[str]:
    unsent_messages = [message for message in messages if message.state in ("waiting", "held")]
    for message in unsent_messages:
        message.state = "withdrawn"
    return [message.id for message in unsent_messages]


def _build_queued_message(message: Message, now: datetime, default_expiry: datetime) -> QueuedMessage:
    fields: dict[str, Any] = message.__dict__ | {"queued_at": now}
    for field_name in ("text", "detail", "guidance", "gist", "about"):
        if fields[field_name]:
            fields[field_name] = redact_text(fields[field_name])
    if message.kind in ITEM_KINDS and not message.expires_at:
        fields["expires_at"] = default_expiry
    return QueuedMessage.model_validate(fields)


def _admit_message(outbox: Outbox, detector: RepeatDetector | None, message: QueuedMessage) -> EnqueueResult:
    """Add `message` unless it is known, expired or a repeat. It replaces an undelivered one of lower priority."""
    if message.id in outbox.letters:
        return EnqueueResult(message.id, "known")
    if message.has_expired(message.queued_at):
        return EnqueueResult(message.id, "expired")
    is_deduplicated = message.kind in DEDUPLICATED_KINDS
    if (
        detector
        and is_deduplicated
        and (duplicate_match := detector.find_repeat(message.gist or message.text, message.about))
    ):
        reason, existing_id = duplicate_match
        existing_message = outbox.letters.get(existing_id)
        is_undelivered = (
            existing_message
            and not existing_message.dismissed
            and existing_message.state in ("waiting", "held", "withdrawn")
        )
        if not (existing_message and is_undelivered and message.priority > existing_message.priority):
            return EnqueueResult(message.id, reason, existing_id)
        existing_message.state = "withdrawn"
    outbox.letters[message.id] = message
    if detector:
        detector.add_message(message)
    return EnqueueResult(message.id, "queued")
