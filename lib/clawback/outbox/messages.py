"""The outbox's records, and the detection of messages that repeat an earlier one. No I/O."""

import re
from collections.abc import Hashable
from datetime import date, datetime, timedelta
from typing import Literal

from pydantic import Field

from clawback.config.schema import Priority, TierName
from clawback.core.context import Context
from clawback.core.records import Document, Record, Time
from clawback.text.similarity import SimilarityIndex, extract_terms
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config

ItemAnswer = Literal["acted_on", "accepted", "rejected", "acknowledged"]
MessageKind = Literal[
    "act",  # executed by the main conversation, when no isolated run is possible
    "propose",
    "ask",
    "explore",
    "learning",
    "act_result",
    "watch",
    "skill_proposal",
    "goal_decompose",
    "goal_status",
    "digest",
    "offer",
    "routine",  # an offer to schedule a job
    "reminder",
    "notice",
    "alert",  # a notice that is sent in active hours, without waiting for an owner turn
    "reply_note",  # a notice about the reply that the owner has just read, sent at any hour
]
ITEM_KINDS: frozenset[MessageKind] = frozenset(["act", "propose", "ask", "explore", "learning"])
NOTICE_KINDS: frozenset[MessageKind] = frozenset(["notice", "alert", "reply_note"])
QUESTION_KINDS = ITEM_KINDS | {"offer", "routine"}
DEDUPLICATED_KINDS = ITEM_KINDS | {"watch"}
_URGENT_KINDS = NOTICE_KINDS | {"act_result", "goal_decompose", "goal_status", "digest", "offer", "routine", "reminder"}
DeliveryRoute = Literal["next_turn", "push", "overflow"]
MessageState = Literal["waiting", "sending", "told", "held", "listed", "withdrawn", "expired"]

# An elapsed duration, which deduplication ignores. Other numbers are identifiers, such as an invoice number.
_DURATION = re.compile(r"(?i)(?<![\w#.,-])\d+(?:[.,]\d+)?[ -]?(?=(?:minute|min|hour|hr|day|week|month)s?\b|[hd]\b)")
# A capitalised word inside a sentence, or one at its start that is a possessor or has a third-person verb after it.
_NAME = re.compile(r"(?<=[^.!?:\s] )[^\W\d_a-z]\w+|\b[^\W\d_a-z]\w+(?=['’]s\b| [a-z]*s\b)")
_CANDIDATE_COUNT = 20


class Message(Record):
    """A message for the owner. Delivery adds its marker and, for a routed item, a prefix and a closing question."""

    id: str = Field(description="Each id is delivered once. For a routed item or an act's result, the item's id.")
    kind: MessageKind
    text: str = Field(description="Shown to the owner verbatim. For a routed item, only the item's statement.")
    detail: str = Field("", description="A second paragraph, such as a rationale. Repeat detection ignores it.")
    guidance: str = Field("", description="More instructions for the agent. The owner never sees them.")
    gist: str = Field("", description="Replaces `text` in repeat detection. For a result, the item's text.")
    about: str = Field("", description="Its subject, as a pass named it. An item with the same one is a repeat.")
    priority: Priority = 3
    domain: str = Field("", description="With `action_class`, the trust entry that a reply changes.")
    action_class: str = ""
    pass_id: str = ""
    tier: TierName | None = Field(None, description="The tier that an offer is for.")
    effect: str = Field("", description="For an offer: the name of the handler that the owner's yes or no runs.")
    subject: str = Field("", description="The argument of that handler, such as the id of a rule.")
    expires_at: Time | None = Field(None, description="Not delivered after this. Routed items get the usual expiry.")

    @property
    def is_urgent(self) -> bool:
        """Whether the message is delivered even when `delivery.maxPerDay` is reached."""
        return self.priority == 5 or self.kind in _URGENT_KINDS

    @property
    def is_awaited_question(self) -> bool:
        """Whether this is a priority-5 offer that confirms an owner request, which is exempt from active hours."""
        return self.kind == "offer" and self.priority == 5

    @property
    def is_audit(self) -> bool:
        return self.action_class.endswith("/audit")

    def has_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class QueuedMessage(Message):
    """A message in the outbox, with its delivery state and the owner's answer."""

    state: MessageState = Field("waiting", description="`held` waits for the digest, and `listed` was in one.")
    queued_at: Time
    told_at: Time | None = None
    route: DeliveryRoute | None = None
    parcel: str = Field("", description="The key of its delivery batch.")
    number: int = Field(0, description="Its number in a message with several items.")
    seen_at: Time | None = Field(None, description="When it was sent, or else when a turn of the owner's took it.")
    seen_in: str = Field("", description="The channel that it was sent on, or the session of that turn.")
    followed_by: str = Field("", description="The owner's first message after that, which alone can be a bare reply.")
    answer: ItemAnswer | None = Field(None, description="The owner's own answer, not the agent's report of it.")
    answered_by: str = Field("", description="The key of the owner's message with that answer.")
    answered_at: Time | None = Field(None, description="Also set when the agent records an outcome.")
    dismissed: bool = False
    requeue_key: str = Field("", description="Set once it has been queued again after a snooze.")
    relay_key: str = Field("", description="The owner's message that answered it in another agent's conversation.")
    unrelayed_answer: str = Field("", description="The text of that answer, until it is relayed to this agent.")

    @property
    def is_urgent(self) -> bool:
        return bool(self.requeue_key) or super().is_urgent

    @property
    def is_unseen_note(self) -> bool:
        """Whether it is an item in a note that has not yet been injected into a turn of the owner's."""
        is_note = self.state == "told" and self.route == "next_turn"
        return is_note and self.kind in ITEM_KINDS and not (self.seen_at or self.answered_at)

    @property
    def is_unsent(self) -> bool:
        return self.state in ("waiting", "sending")


class DeliveryBatch(Record):
    """Messages leased for one send. It is stored before the first attempt, so every retry is identical."""

    key: str
    ids: list[str]
    route: DeliveryRoute
    leased_at: Time
    refused: bool = Field(False, description="The channel refused it, so it also waits for the owner's next turn.")


class DailyUsage(Record):
    """The usage of each delivery budget on one local day."""

    day: date | None = None
    attention: int = 0
    learning: int = 0
    pushes: int = 0
    optional_sends: int = Field(0, description="Messages sent outside the budget of pushes.")
    routine_offers: int = 0


class Outbox(Document):
    """Messages for the owner, and the day's budgets."""

    letters: dict[str, QueuedMessage] = {}
    parcels: list[DeliveryBatch] = []
    spent: DailyUsage = Field(default_factory=DailyUsage)
    imported: bool = Field(False, description="Sapience's queue, delivered texts and budgets are imported.")
    old_keys: dict[str, Time] = Field({}, description="Hashes of texts that Sapience delivered.")
    welcome_requested_at: Time | None = Field(None, description="Set from a first install until its message is queued.")
    last_success_at: Time | None = None
    failing_since: Time | None = None
    last_failure: str = ""


class SubjectIndex[Key: Hashable]:
    """Finds items with the same subject: an equal `about`, or a similar text with no conflicting name."""

    def __init__(self) -> None:
        self._index: SimilarityIndex[Key] = SimilarityIndex()
        self._entries: dict[Key, tuple[str, frozenset[str]]] = {}
        self._keys_by_subject: dict[frozenset[str], list[Key]] = {}

    def add_item(self, key: Key, text: str, subject_text: str = "") -> None:
        subject_terms = frozenset(extract_terms(subject_text))
        self._index.add_text(key, _DURATION.sub("", text))
        self._entries[key] = text, subject_terms
        if subject_terms:
            self._keys_by_subject.setdefault(subject_terms, []).append(key)

    def find_repeats(self, text: str, subject_text: str = "") -> list[Key]:
        """Return the keys of the items with the same subject, the closest first."""
        subject_terms = frozenset(extract_terms(subject_text))
        similar_keys = self._index.find_matches(_DURATION.sub("", text), limit=_CANDIDATE_COUNT)
        matching_keys = [
            key for key in similar_keys if not _has_conflicting_subject(text, subject_terms, *self._entries[key])
        ]
        return list(dict.fromkeys([*self._keys_by_subject.get(subject_terms, ()), *matching_keys]))


def _has_conflicting_subject(
    text: str, subject: frozenset[str], other_text: str, other_subject: frozenset[str]
) -> bool:
    """Return whether each text has a name or subject term that the other lacks."""
    if text == other_text:
        return False
    text_terms, other_terms = set(extract_terms(text)), set(extract_terms(other_text))
    text_names = (subject & text_terms) | _extract_proper_nouns(text)
    other_names = (other_subject & other_terms) | _extract_proper_nouns(other_text)
    return bool(text_names - other_terms and other_names - text_terms)


def _extract_proper_nouns(text: str) -> set[str]:
    return {term for name in _NAME.findall(text) if name[0].isupper() for term in extract_terms(name)}


class RepeatDetector:
    """Indexes the queued, recent and dismissed messages. Items match by subject, and watch alerts by their text."""

    def __init__(self, outbox: Outbox, ctx: Context) -> None:
        now, config = ctx.now, load_config(ctx).delivery
        repeat_cutoff = now - timedelta(hours=config.dedupe_window_hours)
        dismissed_cutoff = now - timedelta(days=config.dismissed_quiet_days)
        self._messages = outbox.letters
        self._sapience_keys = {key for key, delivered_at in outbox.old_keys.items() if delivered_at > repeat_cutoff}
        self._items: SubjectIndex[str] = SubjectIndex()
        self._alerts: SimilarityIndex[str] = SimilarityIndex()
        for message in outbox.letters.values():
            if message.dismissed and (message.answered_at or now) > dismissed_cutoff:
                self.add_message(message)
            elif message.is_unsent or message.state == "held":
                if not message.has_expired(now):
                    self.add_message(message)
            elif message.state != "expired" and (message.told_at or message.queued_at) > repeat_cutoff:
                self.add_message(message)

    def add_message(self, message: QueuedMessage) -> None:
        if message.kind == "watch":
            self._alerts.add_text(message.id, message.gist or message.text)
        elif message.kind in ITEM_KINDS or message.gist:
            self._items.add_item(message.id, message.gist or message.text, message.about)

    def find_repeat(self, text: str, subject_text: str = "") -> tuple[Literal["repeat", "dismissed"], str] | None:
        """Return the suppression reason for `text` and the id of the matching message, or None if none matches."""
        if match_ids := [*self._items.find_repeats(text, subject_text), *self._alerts.find_matches(text, limit=3)]:
            dismissed_ids = [message_id for message_id in match_ids if self._messages[message_id].dismissed]
            return ("dismissed", dismissed_ids[0]) if dismissed_ids else ("repeat", match_ids[0])
        return ("repeat", "") if self._sapience_keys and _get_sapience_key(text) in self._sapience_keys else None


def _get_sapience_key(text: str) -> str:
    return compute_digest(" ".join(text.lower().split()))
