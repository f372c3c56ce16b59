"""The owner's answers to outbox items: which items are open, answers by command, and the effect of an answer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, Self

from clawback.autonomy.proposals import resolve_outcome
from clawback.autonomy.tiers import apply_trust_changes, enqueue_tier_offers, plan_limit
from clawback.autonomy.trust import TrustChange, load_trust
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.interface.actions import ActionResult, Button, ChoiceError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.messages import ITEM_KINDS, QUESTION_KINDS, QueuedMessage
from clawback.outbox.store import OUTBOX, edit_outbox, read_outbox, withdraw_related_messages
from clawback.text.formatting import truncate_line
from clawback.text.markdown import format_excerpt
from clawback.text.strings import compute_digest
from clawback.turns import Turn
lazy from clawback.dreaming.runner import handle_go_live_answer
lazy from clawback.dreaming.store import GO_LIVE_OFFER_ID
lazy from clawback.gate.rules import RULE_QUESTION_EFFECT, apply_rule_answer
lazy from clawback.host.gateway import inject_context
lazy from clawback.lessons.editing import HELD_QUESTION_EFFECT, apply_held_answer
lazy from clawback.outbox.sending import relay_answer

type OwnerAnswer = Literal["accepted", "rejected", "acknowledged", "corrected"]
type AnswerHandler = Callable[[Context, str, bool], str]

_MAX_LISTED_ITEM_COUNT = 3
_CONNECTIVES = ("", "to", "and", "but")
_NO_QUESTION = "No question waits for your answer."


class OwnerMessage(NamedTuple):
    key: str
    at: datetime
    session: str = ""
    session_key: str = ""
    channel: str = ""
    is_shared: bool = False

    @classmethod
    def create_from_turn(cls, turn: Turn) -> Self:
        key = get_message_key(turn.id, turn.started)
        return cls(key, turn.started, turn.session, turn.session_key, turn.channel, turn.audience.is_shared)


class AnswerableItem(NamedTuple):
    ctx: Context  # of the agent whose outbox holds `message`
    message: QueuedMessage

    @property
    def reference(self) -> str:
        """The short digest of the agent id and message id that identifies this item in prompts."""
        return f"i{compute_digest(f'{self.ctx.agent} {self.message.id}', 6)}"


def get_message_key(turn_id: str, at: datetime) -> str:
    """Return a digest of `turn_id` and `at`. It omits the session id, which a rewind changes."""
    return compute_digest(repr((turn_id, at.timestamp())), 12)


def mark_messages_seen(messages: Iterable[QueuedMessage], replies: Iterable[OwnerMessage]) -> None:
    """Set `seen_at` from the direct turn that consumed a note, and `followed_by` from the next owner message."""
    direct_replies = sorted((reply for reply in replies if not reply.is_shared), key=lambda reply: reply.at)
    for message in messages:
        if message.state != "told" or message.followed_by or not message.told_at:
            continue
        for reply in (direct_reply for direct_reply in direct_replies if direct_reply.at >= message.told_at):
            if not message.seen_at:
                message.seen_at, message.seen_in = reply.at, reply.session
            elif message.seen_at < reply.at and _is_in_same_chat(message, reply):
                message.followed_by = reply.key
                break


def _is_in_same_chat(message: QueuedMessage, reply: OwnerMessage) -> bool:
    if message.route == "next_turn":
        return message.seen_in == reply.session
    # The host mirrors a pushed message into the main session, which the owner may read on any channel.
    return reply.channel in ("", message.seen_in) or reply.session_key.endswith(":main")


def is_answerable(message: QueuedMessage) -> bool:
    """Return whether `message` accepts an answer. A digest has a `domain` only if it ends with a trust question."""
    return message.kind in QUESTION_KINDS or (message.kind in ("act_result", "digest") and bool(message.domain))


def list_answerable_items(ctx: Context) -> list[AnswerableItem]:
    return [
        AnswerableItem(agent_ctx, message)
        for agent_ctx in _list_contexts_with_outbox(ctx)
        for message in _select_delivered_messages(
            OUTBOX.read_state(agent_ctx).letters.values(), is_own=agent_ctx is ctx
        )
    ]


def record_seen_items(ctx: Context, replies: Sequence[OwnerMessage]) -> None:
    for agent_ctx in _list_contexts_with_outbox(ctx):
        with edit_outbox(agent_ctx) as outbox:
            mark_messages_seen(_select_delivered_messages(outbox.letters.values(), is_own=agent_ctx is ctx), replies)


def _select_delivered_messages(messages: Iterable[QueuedMessage], *, is_own: bool) -> Iterator[QueuedMessage]:
    """Yield the delivered, answerable `messages`. Unless `is_own`, omit `next_turn` notes and `act` items."""
    delivered_messages = (message for message in messages if message.told_at and is_answerable(message))
    return (
        message
        for message in delivered_messages
        if is_own or (message.route in ("push", "overflow") and message.kind != "act")
    )


def _list_contexts_with_outbox(ctx: Context) -> list[Context]:
    other_contexts = (
        agent_ctx for agent_ctx in list_served_agents(ctx, INSTALLATION.read_state(ctx)) if agent_ctx.agent != ctx.agent
    )
    contexts_by_workspace = {agent_ctx.workspace: agent_ctx for agent_ctx in (*other_contexts, ctx)}
    return [agent_ctx for agent_ctx in contexts_by_workspace.values() if OUTBOX.get_path(agent_ctx).exists()]


def get_answer_handler(effect: str) -> AnswerHandler:
    """Return the handler for `Message.effect`.

    It receives `Message.subject` and whether the answer is yes, and returns a line for the owner or an empty string.
    It must be idempotent.
    """
    handlers: dict[str, AnswerHandler] = {
        HELD_QUESTION_EFFECT: apply_held_answer,
        GO_LIVE_OFFER_ID: handle_go_live_answer,
        RULE_QUESTION_EFFECT: apply_rule_answer,
    }
    return handlers[effect]


def record_answer(
    ctx: Context,
    message_id: str,
    answer: OwnerAnswer,
    *,
    key: str = "",
    at: datetime | None = None,
    source: str = "command",
) -> str:
    """Store and apply the owner's `answer` to `message_id`. Return a summary of the changes, or an empty string.

    `answer` must come from the owner message that `key` and `at` identify. `corrected` rejects and reports an error.
    """
    if not (message := read_outbox(ctx).letters.get(message_id)):
        raise ClawbackError("That question is no longer open.")
    at, key = at or ctx.now, key or compute_digest(f"{message_id} {answer}", 12)
    if is_redundant_answer(message, answer, key, at):
        return ""
    if message.kind == "offer" and answer == "accepted" and message.has_expired(at):
        return "That question has expired, so nothing changed."
    change_summary = ""
    if answer != "acknowledged" and message.effect:
        change_summary = get_answer_handler(message.effect)(ctx, message.subject, answer == "accepted")
    elif changes := _plan_trust_changes(ctx, message, answer, source, key):
        change_summary = apply_trust_changes(ctx, changes, at)
    outcome = "rejected" if answer == "corrected" else answer
    resolve_outcome(ctx, message_id, outcome, by_owner=True)
    with edit_outbox(ctx) as outbox:
        message = outbox.letters.get(message_id, message)
        message.answer, message.answered_by, message.answered_at = outcome, key, at
        message.dismissed = outcome == "rejected"
        withdraw_related_messages(ctx, outbox, message)
    if answer == "accepted" and message.domain:
        enqueue_tier_offers(ctx)
    return change_summary


def is_redundant_answer(message: QueuedMessage, answer: OwnerAnswer, key: str, at: datetime) -> bool:
    """Return whether an owner message other than `key` already gave `answer`, or an answer later than `at`."""
    if not message.answer or message.answered_by == key:
        return False
    is_outdated = message.answered_at is not None and at < message.answered_at
    if message.answer == "acknowledged":
        return answer == "acknowledged"
    return (
        is_outdated
        or answer in ("acknowledged", message.answer)
        or (answer, message.answer) == ("corrected", "rejected")
    )


def _plan_trust_changes(
    ctx: Context, message: QueuedMessage, answer: OwnerAnswer, source: str, message_key: str
) -> list[TrustChange]:
    if not message.domain or answer == "acknowledged":
        return []
    trust_key, is_accepted = (message.domain, message.action_class), answer == "accepted"
    change_key = compute_digest(f"{message_key} {message.id}", 12)  # one message can answer several items of one pair
    if message.kind == "offer" and is_accepted:
        return [TrustChange("tier_adjustment", *trust_key, message.tier, source, change_key, message.subject)]
    if message.kind == "offer" and message.answer != "accepted":
        return []
    if message.kind in ("offer", "digest") and not is_accepted:
        limits = plan_limit(load_trust(ctx), [message.domain], "propose")
        return [
            TrustChange("tier_adjustment", *limited_trust_key, tier, source, change_key)
            for limited_trust_key, tier in limits.items()
        ]
    if answer == "corrected":
        return [TrustChange("correction", *trust_key, None, source, change_key)]
    return [TrustChange("confirmation" if is_accepted else "rejection", *trust_key, None, source, change_key)]


def list_open_items(ctx: Context) -> list[AnswerableItem]:
    """Return the delivered, unanswered and unexpired questions, sorted by `told_at` descending."""
    items = [item for item in list_answerable_items(ctx) if _is_open(item) and not item.message.answered_at]
    return sorted(items, key=lambda item: (item.message.told_at, -item.message.number), reverse=True)


def present_open_items(ctx: Context, header: str = "", *, includes_held: bool = True) -> ActionResult:
    items = [item for item in list_open_items(ctx) if includes_held or item.message.effect != HELD_QUESTION_EFFECT]
    numbers_by_reference = {item.reference: item_number for item_number, item in _get_numbered_items(ctx).items()}
    lines, buttons = [header] if header else [], []
    labels = iter("ABC")  # for items outside the latest numbered message, whose numbers would be ambiguous
    for item in items[:_MAX_LISTED_ITEM_COUNT]:
        label = numbers_by_reference.get(item.reference) or next(labels)
        agent_suffix = "" if item.ctx.agent == ctx.agent else f" ({item.ctx.agent})"
        # An offer has a higher `max_characters`, because accepting it grants more autonomy.
        max_characters = 800 if item.message.kind == "offer" else 200
        lines.append(f"({label}){agent_suffix} {format_excerpt(item.message.text, max_characters)}")
        buttons += [
            Button(f"{answer_keyword.title()} to {label}", f"/clawback {answer_keyword} {item.reference}")
            for answer_keyword in ("yes", "no")
        ]
    if len(items) > _MAX_LISTED_ITEM_COUNT:
        lines.append(f"{len(items) - _MAX_LISTED_ITEM_COUNT:,} more after these.")
    return ActionResult("\n".join(lines if items else [*lines, _NO_QUESTION]), buttons=buttons)


def apply_typed_answers(ctx: Context, text: str) -> ActionResult:
    """Record each answer of `text`, which starts with yes or no. If a token is invalid or stale, record none."""
    try:
        answers = _parse_answers(ctx, text)
    except ChoiceError as error:
        choices = present_open_items(ctx, str(error))
        raise ChoiceError(choices.text, choices.buttons) from error
    answer_key, lines = compute_digest(f"{text} {ctx.now}", 12), []
    for item, is_accepted in answers:
        effect_text = record_answer(
            item.ctx, item.message.id, "accepted" if is_accepted else "rejected", key=answer_key
        )
        quoted_excerpt = f'"{format_excerpt(item.message.text, 100)}"'
        is_self_describing = effect_text and item.message.kind == "offer"
        lines.append(
            effect_text
            if is_self_describing
            else f"{'Yes' if is_accepted else 'No'} to {quoted_excerpt} {effect_text}".strip()
        )
    accepted_items = [item for item, is_accepted in answers if is_accepted and _requires_agent_turn(item)]
    for item in (accepted_item for accepted_item in accepted_items if accepted_item.ctx.agent != ctx.agent):
        relay_answer(item.ctx, item.message.id, answer_key, "Yes")
    accepted_items = [item for item in accepted_items if item.ctx.agent == ctx.agent]
    for item in accepted_items:
        note = render_prompt(
            __file__,
            "accepted.txt",
            item=quote_untrusted_text(item.message.text),
            answers=quote_untrusted_text("\n".join(lines)),
        )
        inject_context(item.ctx, note, key=f"accepted-{item.reference}")
    return ActionResult("\n".join(lines), starts_turn=bool(accepted_items))


def _parse_answers(ctx: Context, text: str) -> list[tuple[AnswerableItem, bool]]:
    tokens = [token for token in re.split(r"[\s,.;!#]+", text.lower()) if token not in _CONNECTIVES]
    items_by_number = _get_numbered_items(ctx)
    if len(tokens) == 1:
        return [(_get_single_item(list_open_items(ctx)), tokens[0] == "yes")]
    if tokens[-1] in ("yes", "no"):
        raise ChoiceError('Put each answer before its number, as in "/clawback yes 1 no 2". Nothing changed.')
    items_by_token = {item.reference: [item] for item in list_answerable_items(ctx)}
    items_by_token |= {str(item_number): [item] for item_number, item in items_by_number.items()}
    items_by_token |= {
        keyword: [item for item in items_by_number.values() if _is_open(item)] for keyword in ("all", "both")
    }
    answers: dict[str, tuple[AnswerableItem, bool]] = {}
    is_accepted = False
    for token in tokens:
        if token in ("yes", "no"):
            is_accepted = token == "yes"
            continue
        if not (items := items_by_token.get(token)):
            raise ChoiceError(f'No open question goes by "{truncate_line(token, 20)}", so nothing changed.')
        for item in items:
            if not _is_open(item):
                raise ChoiceError("That was already answered or has expired, so nothing changed.")
            if answers.setdefault(item.reference, (item, is_accepted))[1] != is_accepted:
                raise ChoiceError("That is both a yes and a no to one question, so nothing changed.")
    return list(answers.values())


def _get_single_item(items: Sequence[AnswerableItem]) -> AnswerableItem:
    if len(items) != 1 or items[0].message.is_unseen_note:
        raise ChoiceError("Which one do you mean?" if items else "Nothing changed.")
    return items[0]


def _get_numbered_items(ctx: Context) -> dict[int, AnswerableItem]:
    """Return the items of the most recently seen multi-item batch, keyed by `number`."""
    items = [item for item in list_answerable_items(ctx) if item.message.number and not item.message.is_unseen_note]
    latest_item = max(items, key=lambda item: item.message.seen_at or item.message.told_at or ctx.now, default=None)
    return {
        item.message.number: item for item in items if latest_item and item.message.parcel == latest_item.message.parcel
    }


def _is_open(item: AnswerableItem) -> bool:
    """Return whether `item` is unanswered and unexpired. `answered_at` alone closes only an item with an `effect`."""
    message = item.message
    is_answered = message.answer in ("accepted", "rejected") or bool(message.effect and message.answered_at)
    return message.kind not in ("act_result", "digest") and not is_answered and not message.has_expired(item.ctx.now)


def _requires_agent_turn(item: AnswerableItem) -> bool:
    """Return whether accepting `item` requires an agent turn. Audits do not: `route-proposals` schedules them."""
    return item.message.kind in ITEM_KINDS and not item.message.is_audit
