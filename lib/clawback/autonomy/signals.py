"""The `feedback` list of the reader's answer: its prompt section, and the validation of its findings as signals."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from clawback.autonomy.answers import AnswerableItem, OwnerMessage, list_answerable_items, mark_messages_seen
from clawback.autonomy.tiers import plan_limit
from clawback.autonomy.trust import (
    DOMAIN_NAME_PATTERN,
    GENERAL_DOMAIN,
    TrustKey,
    TrustProfile,
    get_action_pair,
    load_trust,
)
from clawback.config.schema import Tier, TierName
from clawback.conversation.log import Batch, clip_middle
from clawback.conversation.results import Finding
from clawback.core.context import Context
from clawback.core.records import Record, normalize_name
from clawback.host.installation import INSTALLATION
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.messages import QueuedMessage
from clawback.text.formatting import truncate_line
lazy from clawback.config.loading import load_config

FEEDBACK_SECTION = "feedback"
ANSWER_PERIOD = timedelta(days=7)
ReportedType = Literal[
    "confirmation", "rejection", "acknowledgement", "correction", "undo", "tier_adjustment", "method", "no_wish"
]

_REVISION_PERIOD = timedelta(hours=1)  # in which an answered item stays listed, so the owner can revise the answer
_MAX_ITEM_COUNT = 20
_MAX_ITEM_CHARS = 200
_KIND_LABELS = {"act_result": "done unasked", "offer": "a question", "routine": "a question", "digest": "a question"}
_MAX_SCOPE_CHARS = 120


class FeedbackFields(Record):
    type: Annotated[ReportedType, BeforeValidator(normalize_name)]
    item: Annotated[str, BeforeValidator(str)] = ""
    domains: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = Field(
        [], validation_alias=AliasChoices("domains", "domain")
    )
    tier: Tier | None = None
    scope: str = ""
    confidence: float = 1


@dataclass(frozen=True)
class Signal:
    """A validated feedback signal. Type `wish` (a tier increase or possibly pasted limit) requires confirmation."""

    type: ReportedType | Literal["wish"]
    quote: str
    pair: TrustKey | None = None
    tier: TierName | None = None
    item: AnswerableItem | None = None
    scope: str = ""


def is_initiative_in_use(ctx: Context) -> bool:
    config = load_config(ctx)
    if INSTALLATION.read_state(ctx).initiative or config.autonomy.default_tier == "act":
        return True
    trust = load_trust(ctx)
    return bool(trust.entries or trust.read_error) or ctx.resolve_path(config.thinking.output.proposals_path).exists()


def render_feedback_section(batch: Batch, ctx: Context, *, is_requested: bool = False) -> str:
    """Return the instructions, or an empty string unless a question is open or initiative is in use."""
    settings = load_config(ctx).feedback.semantic_detection
    owner_lines = {
        line_number: line_and_chunk
        for line_number, line_and_chunk in batch.numbered_lines.items()
        if line_and_chunk[0].role == "owner"
    }
    if not (owner_lines and settings.enabled):
        return ""
    messages = {
        line_number: OwnerMessage.create_from_turn(chunk.turn) for line_number, (_, chunk) in owner_lines.items()
    }
    items = list_answerable_items(ctx)
    mark_messages_seen(
        (item.message for item in items), messages.values()
    )  # in memory: `take-feedback` may not have run yet
    message_timestamps = [message.at for message in messages.values()]
    items = [item for item in items if _is_open(item.message, min(message_timestamps), max(message_timestamps))]
    has_long_message = any(len(line.text.strip()) >= settings.min_length for line, _ in owner_lines.values())
    if not (items or is_requested or (has_long_message and is_initiative_in_use(ctx))):
        return ""
    line_numbers = {message.key: line_number for line_number, message in reversed(messages.items())}
    items.sort(key=lambda item: (item.message.told_at, item.message.number))
    # Truncation prioritizes the items whose `followed_by` is a message in `batch`.
    selected_items = sorted(items, key=lambda item: item.message.followed_by in line_numbers)[-_MAX_ITEM_COUNT:]
    rows = "\n".join(_format_item(item, ctx, batch, line_numbers) for item in selected_items)
    domains = ", ".join(load_trust(ctx).domains.names)
    return render_prompt(
        __file__, "feedback.txt", items=quote_untrusted_text(rows) if rows else "(none)", domains=domains
    )


def get_shown_time(queued_message: QueuedMessage) -> datetime | None:
    """Return `seen_at`, or `told_at` if `queued_message` was listed in a digest."""
    return queued_message.told_at if queued_message.state == "listed" else queued_message.seen_at


def _is_open(queued_message: QueuedMessage, first_message_at: datetime, last_message_at: datetime) -> bool:
    shown_at = get_shown_time(queued_message)
    if not shown_at or not first_message_at - ANSWER_PERIOD < shown_at < last_message_at:
        return False
    if queued_message.kind == "act_result" or not (queued_message.answered_by and queued_message.answered_at):
        return True
    return first_message_at - queued_message.answered_at < _REVISION_PERIOD


def _format_item(item: AnswerableItem, ctx: Context, batch: Batch, line_numbers: Mapping[str, int]) -> str:
    queued_message, line_number = item.message, line_numbers.get(item.message.followed_by)
    shown_at = batch.schedule.get_local_time(get_shown_time(queued_message) or queued_message.queued_at)
    delivery_label = "left for the assistant to pass on" if queued_message.route == "next_turn" else "sent"
    attributes = [
        _KIND_LABELS.get(queued_message.kind, "a proposal"),
        queued_message.number and f"number {queued_message.number}",
        item.ctx.agent != ctx.agent and f"from the agent {item.ctx.agent}",
        f"{delivery_label} {shown_at:%a %d %H:%M}",
        line_number and f"line {line_number} is the first message after it",
        queued_message.answered_by and "answered",
    ]
    text = queued_message.text.rpartition("\n")[2] if queued_message.kind == "digest" else queued_message.text
    return f"{item.reference} ({'; '.join(map(str, filter(None, attributes)))}): {clip_middle(text, _MAX_ITEM_CHARS)}"


def derive_signals(
    fields: FeedbackFields,
    finding: Finding,
    message: OwnerMessage,
    items: Mapping[str, AnswerableItem],
    trust: TrustProfile,
) -> Iterator[Signal]:
    """Yield the valid signals of `finding`. `items` is keyed by reference. A group message can only lower trust."""
    quote, may_be_pasted = finding.quote, bool(finding.message and finding.message.may_be_pasted)
    item = items.get(fields.item.strip().lower())
    if item and not ((shown_at := get_shown_time(item.message)) and shown_at < message.at):
        item = None
    domains = _select_domains(fields, quote, trust)
    if fields.confidence < trust.config.feedback.semantic_detection.min_confidence or fields.type == "no_wish":
        return
    if fields.type == "method" and not may_be_pasted:
        yield Signal("method", quote)
    elif fields.type == "tier_adjustment" and fields.tier and fields.tier != "act":
        domains = domains or ([item.message.domain] if item and item.message.domain else [])
        for trust_key, tier in plan_limit(trust, domains, fields.tier).items():
            if not may_be_pasted:
                yield Signal("tier_adjustment", quote, trust_key, tier)
            elif trust.get_effective_tier([trust_key[0]], "action").tier == "act":
                yield Signal("wish", quote, trust_key, tier)
    elif (may_be_pasted and not item) or (message.is_shared and fields.type not in ("correction", "undo")):
        return
    elif item and (fields.type != "tier_adjustment" or (item.message.tier == fields.tier and not fields.scope)):
        yield _derive_answer(fields, quote, message, item)
    elif fields.type == "tier_adjustment" and fields.tier:
        scope = truncate_line(" ".join(fields.scope.split()), _MAX_SCOPE_CHARS)
        for domain in domains or [item.message.domain if item and item.message.domain else GENERAL_DOMAIN]:
            yield Signal("wish", quote, get_action_pair(domain), "act", scope=scope)
    elif fields.type in ("confirmation", "correction") and not fields.item:
        yield from (Signal(fields.type, quote, get_action_pair(domain)) for domain in domains)


def _derive_answer(fields: FeedbackFields, quote: str, message: OwnerMessage, item: AnswerableItem) -> Signal:
    queued_message = item.message
    trust_key = (queued_message.domain, queued_message.action_class) if queued_message.domain else None
    if queued_message.kind == "offer" and fields.type in ("confirmation", "tier_adjustment"):
        # An acceptance that is not the direct reply is ambiguous, so the offer is enqueued again.
        is_direct_reply = queued_message.followed_by == message.key or queued_message.answer == "accepted"
        return Signal(
            "confirmation" if is_direct_reply else "wish",
            quote,
            trust_key,
            queued_message.tier,
            item,
            queued_message.subject,
        )
    is_invalid_undo = fields.type == "undo" and queued_message.kind != "act_result"
    return Signal("rejection" if is_invalid_undo else fields.type, quote, trust_key, item=item)


def _select_domains(fields: FeedbackFields, quote: str, trust: TrustProfile) -> list[str]:
    """Return the normalized `fields.domains` that are in `trust` or occur in `quote`."""
    names = dict.fromkeys(str(normalize_name(name)) for name in fields.domains)
    return [
        domain
        for domain in names
        if domain in trust.domains.names
        or (re.fullmatch(DOMAIN_NAME_PATTERN, domain) and domain in normalize_name(quote))
    ]
