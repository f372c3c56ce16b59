"""Resolve the initiator and recipients of a run, for live events, agent tools, chat commands and transcripts."""

from typing import Literal

from msgspec import Struct

from clawback.host.sessions import parse_session_key
from clawback.text.strings import compile_lazily
from clawback.turns import Audience, Speaker

Trigger = Literal["user", "cron", "heartbeat", "subagent"]


_SILENT_REPLY = compile_lazily(r"\W*(?:(?:NO_REPLY|HEARTBEAT_OK|ANNOUNCE_SKIP|REPLY_SKIP)\W*)?")

# Channels visible only to the gateway's operator. For a run without a channel, the host reports its trigger.
_OPERATOR_CHANNELS = frozenset({"webchat", "heartbeat", "cron-event", "exec-event"})


class Delivery(Struct, frozen=True):
    """The output destination of an unattended run."""

    channel: str = ""
    to: str = ""
    mode: str = ""  # a scheduled job's `delivery.mode`


class RunFacts(Struct):
    """The run metadata that the host reports. A default value means unknown."""

    session: str = ""  # the host's session key
    owner: bool | None = False  # the host identified the sender as an owner
    trigger: Trigger | Literal["system"] | None = None
    group: bool = False  # the message arrived in a group, whatever the session key says
    address: str = ""  # the host's address of a chat command's conversation, such as `discord:channel:5`
    webhook: bool = False  # a webhook or a mail started the run
    delivery: Delivery | None = None
    owners: tuple[str, ...] = ()  # `commands.ownerAllowFrom`, to compare with `delivery`
    parents: tuple[RunFacts, ...] = ()  # the runs that spawned this run or sent its input
    unresolved: bool = False  # the lookup of a fact above failed

    @property
    def audience(self) -> Audience:
        return resolve_audience(self)


def resolve_audience(facts: RunFacts) -> Audience:
    """Classify the run that `facts` describes. A run inherits each restriction of its `parents`."""
    session_key = parse_session_key(facts.session)
    speaker = _resolve_speaker(facts, session_key.speaker)
    is_shared = (
        facts.group
        or facts.unresolved
        or session_key.is_group
        or bool(facts.address and parse_session_key(facts.address).is_group)
        or (facts.delivery is not None and _is_shared_delivery(facts.delivery, facts.owners))
    )
    is_external = speaker == "other" or facts.unresolved
    is_incognito, is_internal = session_key.is_incognito, session_key.is_internal
    for parent_audience in map(resolve_audience, facts.parents):
        is_shared |= parent_audience.is_shared
        is_external |= parent_audience.is_external
        is_incognito |= parent_audience.is_incognito
        is_internal |= parent_audience.is_internal
    return Audience(
        speaker=speaker,
        is_shared=is_shared,
        is_external=is_external,
        is_incognito=is_incognito,
        is_internal=is_internal,
    )


def _resolve_speaker(facts: RunFacts, key_speaker: Speaker | None) -> Speaker:
    if facts.webhook:
        return "other"
    if key_speaker:
        return key_speaker
    if facts.trigger is not None and facts.trigger != "user":
        return facts.trigger
    return "owner" if facts.owner else "other"


def _is_shared_delivery(delivery: Delivery, owners: tuple[str, ...]) -> bool:
    if delivery.mode == "webhook":
        return True
    if delivery.to in ("", delivery.channel) or delivery.channel in _OPERATOR_CHANNELS:
        return False
    recipient = _normalize_recipient(delivery.to, delivery.channel)
    return all(_normalize_recipient(owner, delivery.channel) != recipient for owner in owners)


def _normalize_recipient(address: str, channel: str) -> str:
    """Normalize `address` to a user id on `channel`. An address on another channel keeps its prefix."""
    user_id = address.strip().lower().removeprefix(f"{channel.lower()}:").removeprefix("user:")
    return user_id.partition(":topic:")[0].removeprefix("+").removesuffix("@s.whatsapp.net")


def is_silent_reply(reply: str) -> bool:
    """Return whether `reply` is empty or one of the host's no-reply tokens."""
    return len(reply) < 100 and bool(_SILENT_REPLY().fullmatch(reply))
