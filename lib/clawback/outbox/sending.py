"""Send through the gateway: the owner's address, the text of a batch, its idempotent send, and relayed answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from heapq import nlargest
from typing import Any, NamedTuple

from clawback.core.context import Context
from clawback.core.stdio import print_warning
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.host.settings import get_owner_addresses
from clawback.outbox.messages import (
    ITEM_KINDS,
    NOTICE_KINDS,
    QUESTION_KINDS,
    DeliveryBatch,
    DeliveryRoute,
    MessageKind,
    Outbox,
    QueuedMessage,
)
from clawback.outbox.store import OUTBOX, edit_outbox, read_outbox
from clawback.text.dates import format_iso_time
from clawback.text.formatting import truncate_line
from clawback.text.markdown import escape_host_directives, mark_injected_text
from clawback.text.redaction import redact_text
lazy from clawback.config.loading import load_config
lazy from clawback.host import gateway
lazy from clawback.host.cli import build_agent_job
lazy from clawback.host.feed import list_host_sources
lazy from clawback.host.gateway import (
    GatewayError,
    GatewayUnavailableError,
    OutcomeUnknownError,
    inject_context,
    send_message,
    withdraw_context,
)
lazy from clawback.host.paths import has_history
lazy from clawback.model.prompts import quote_untrusted_text, render_prompt

_DIRECT_SESSION = re.compile(r"agent:[^:]+:([^:]+):(?:([^:]+):)?(?:direct|dm):(.+)")
_CHANNEL_PREFIX = re.compile(r"(?!user:)[\w-]+:.")
_CHANNELS_WITH_USER_PREFIX = ("discord", "mattermost", "msteams", "slack")  # where a bare id names a channel
_CHAT_COMMAND = re.compile(r"(?<!\S)/(?:clawback\b(?! agent\b)|(rules)\b)(?![/.-]\w)")
_MAX_NOTE_ENTRY_CHARS = 20_000
_MAX_ITEM_DETAIL_CHARS = 300
_MAX_DETAILED_COUNT = 3  # a longer list omits the reasons for its items
_DEFAULT_NOTE_LIFETIME = timedelta(days=30)
_SEARCHED_SESSION_COUNT = 20
_OTHER_AGENT_NOTE_LIFETIME = timedelta(days=1)
_JOB_DELAY = timedelta(seconds=5)
_MAX_ANSWER_AGE = timedelta(days=1)  # an older approval is relayed as a note, without an agent turn


class OwnerAddress(NamedTuple):
    channel: str
    to: str
    account: str | None = None


def get_owner_address(ctx: Context) -> OwnerAddress | None:
    """Return the configured address, or None. The last sender is never used, as it may not be the owner."""
    config = load_config(ctx)
    target, account = config.delivery.target, config.delivery.account_id
    session_key = (
        config.delivery.session_key or config.thinking.delivery.session_key or config.goals.delivery.session_key
    )
    if not target and (session_match := _DIRECT_SESSION.fullmatch(session_key or "")):
        return _build_user_address(session_match[1], session_match[3], account or session_match[2])
    owner_addresses = [owner for owner in get_owner_addresses(ctx.state_dir) if _CHANNEL_PREFIX.match(owner)]
    if not (target := target or next(iter(owner_addresses), "")):
        return None
    channel, _, recipient = target.partition(":")
    return (_build_user_address if target in owner_addresses else OwnerAddress)(channel.lower(), recipient, account)


def qualify_chat_commands(text: str, agent_id: str) -> str:
    """Prefix each chat command in `text` with `agent_id`, which overrides the chat's agent binding."""
    return _CHAT_COMMAND.sub(lambda match: f"/clawback agent {agent_id} {match[1] or ''}".strip(), text)


def _build_user_address(channel: str, user_id: str, account: str | None) -> OwnerAddress:
    if channel not in _CHANNELS_WITH_USER_PREFIX or not re.fullmatch(r"[\w-]+", user_id):
        return OwnerAddress(channel, user_id, account)
    # Slack ids are upper case, and a session key is lower case.
    return OwnerAddress(channel, f"user:{user_id.upper() if channel == 'slack' else user_id}", account)


@dataclass(frozen=True)
class OutboxHealth:
    address: OwnerAddress | None  # None if nothing can be pushed
    unsent_count: int
    oldest_unsent_at: datetime | None
    held_count: int
    last_success_at: datetime | None
    failing_since: datetime | None  # None unless the latest attempt failed
    last_failure: str


def get_outbox_health(ctx: Context) -> OutboxHealth:
    outbox = read_outbox(ctx)
    queued_times = [message.queued_at for message in outbox.letters.values() if message.is_unsent]
    return OutboxHealth(
        address=get_owner_address(ctx),
        unsent_count=len(queued_times),
        oldest_unsent_at=min(queued_times, default=None),
        held_count=sum(message.state == "held" for message in outbox.letters.values()),
        last_success_at=outbox.last_success_at,
        failing_since=outbox.failing_since,
        last_failure=outbox.last_failure,
    )


class _MessageTemplate(NamedTuple):
    marker: str
    task: str = "Tell the owner."
    prefix: str = ""
    closing: str = ""


_TEMPLATES: dict[MessageKind, _MessageTemplate] = {
    "act": _MessageTemplate(
        "SAPIENCE: ACT",
        "You may do this unasked, unless the owner objects. Take the route that is easiest to undo, "
        "then say what you did and how to undo it.",
        "To do",
        "I will do this when you next write, unless you say no.",
    ),
    "propose": _MessageTemplate("SAPIENCE: PROPOSE", "Ask for a yes or no, and wait for it.", "Proposal", "Yes or no?"),
    "ask": _MessageTemplate(
        "SAPIENCE: ASK",
        "Ask for the fact that you lack, and wait for it.",
        "Before I do anything",
        "How would you like me to handle this?",
    ),
    "explore": _MessageTemplate(
        "SAPIENCE: EXPLORE",
        "Offer two or three options with their trade-offs, and let the owner choose.",
        "Worth a look",
        "Shall I lay out some options?",
    ),
    "learning": _MessageTemplate(
        "SAPIENCE: CALIBRATE",
        "Say what was seen and what you would do, and ask how much initiative is wanted here. Do nothing yet.",
        "I could do this",
        "Shall I?",
    ),
    "act_result": _MessageTemplate("SAPIENCE: ACT RESULT", "Tell the owner, with the way to undo it."),
    "watch": _MessageTemplate("SAPIENCE: WATCH"),
    "skill_proposal": _MessageTemplate("SAPIENCE: SKILL PROPOSAL", "Tell the owner. Build nothing unasked."),
    "digest": _MessageTemplate("SAPIENCE: WEEKLY DIGEST"),
    "goal_decompose": _MessageTemplate("GOALS: DECOMPOSE", "Start no work yet."),
    "goal_status": _MessageTemplate("GOALS: WEEKLY STATUS"),
    **dict.fromkeys(
        ("offer", "routine"),
        _MessageTemplate("SAPIENCE: OFFER", "Put this to the owner word for word. Only their own reply accepts it."),
    ),
    "reminder": _MessageTemplate("CLAWBACK: REMINDER", prefix="Reminder"),
    **dict.fromkeys(NOTICE_KINDS, _MessageTemplate("CLAWBACK: NOTICE")),
}
# The templates above are worded for an action. These are the prefix and closing question of the other item types.
_PHRASES_BY_ITEM_TYPE = {
    "observation": ("I noticed", "Shall I look into it?"),
    "audit": ("A weekly check that I could run", "Shall I?"),
    "question": ("A question", ""),
}


def format_owner_message(messages: Sequence[QueuedMessage], sender: str = "") -> str:
    """Format `messages` as one chat message. `sender` is the agent id, or empty on a single-agent gateway."""
    if len(messages) == 1:
        [message] = messages
        parts = [_format_headline(message), _get_detail(message, 1), _get_template(message).closing]
    else:
        numbered_lines = (
            part
            for queued_message in messages
            for part in (
                f"{queued_message.number}. {_format_headline(queued_message)}",
                _get_detail(queued_message, len(messages)),
            )
        )
        has_item = any(message.kind in ITEM_KINDS for message in messages)
        closing_line = 'Answer by number, such as "yes to 1, no to 2".' if has_item else ""
        parts = [f"{len(messages)} things for you:", *numbered_lines, closing_line]
    text = "\n".join(filter(None, parts))
    return escape_host_directives(f"From {sender}: {qualify_chat_commands(text, sender)}" if sender else text)


def format_agent_note(messages: Sequence[QueuedMessage], *, is_already_sent: bool = False) -> str:
    entries = "\n\n".join(map(_format_note_entry, messages))
    return render_prompt(__file__, "sent.txt" if is_already_sent else "note.txt", messages=entries).strip()


def format_other_agents_note(messages: Sequence[QueuedMessage], sender: str) -> str:
    """Return the note for an agent that did not send `messages`, but may receive the owner's answer."""
    lines = (
        f"{f'{message.number}. ' * bool(message.number)}{truncate_line(message.text, _MAX_ITEM_DETAIL_CHARS)}"
        for message in messages
    )
    return render_prompt(
        __file__, "other_agent.txt", agent=sender, messages=quote_untrusted_text("\n".join(lines))
    ).strip()


def _get_detail(message: QueuedMessage, message_count: int) -> str:
    if message.kind not in ITEM_KINDS:
        return message.detail
    return truncate_line(message.detail, _MAX_ITEM_DETAIL_CHARS) if message_count <= _MAX_DETAILED_COUNT else ""


def _get_template(message: QueuedMessage) -> _MessageTemplate:
    template, phrases = _TEMPLATES[message.kind], _PHRASES_BY_ITEM_TYPE.get(message.action_class.rpartition("/")[2])
    if not phrases or message.kind not in ITEM_KINDS:
        return template
    prefix, closing_question = phrases
    return template._replace(
        prefix=prefix, closing=template.closing if closing_question and message.kind == "explore" else closing_question
    )


def _format_headline(message: QueuedMessage) -> str:
    prefix = _get_template(message).prefix
    return f"{prefix}: {' '.join(message.text.split())}" if prefix else message.text


def _format_note_entry(message: QueuedMessage) -> str:
    template = _TEMPLATES[message.kind]
    number_instruction = (
        f" Call it number {message.number}." if message.number and message.kind not in NOTICE_KINDS else ""
    )
    content = "\n".join(filter(None, [message.text, message.detail]))
    if len(content) > _MAX_NOTE_ENTRY_CHARS:
        content = f"{content[:_MAX_NOTE_ENTRY_CHARS]} (cut short)"
    lines = [
        f"[{template.marker}] {template.task}{number_instruction}",
        quote_untrusted_text(content),
        message.guidance,
    ]
    if message.kind in ITEM_KINDS:
        argument_text = f"proposal_id {message.id!r}, domain {message.domain!r}, action_class {message.action_class!r}"
        lines.append(f"Once the owner has answered, call record_outcome with {argument_text}.")
    return "\n".join(filter(None, lines))


@dataclass
class BatchSender:
    """Sends one batch under its key, so that a retry never delivers it twice."""

    ctx: Context
    batch: DeliveryBatch
    messages: list[QueuedMessage]
    address: OwnerAddress | None  # None also outside the active hours
    is_retry: bool

    def send_batch(self) -> DeliveryRoute:
        """Return the route used, or raise `GatewayError`. A refusal by the channel sets `batch.refused`."""
        batch = self.batch
        if self.is_retry and _is_in_transcript(self.ctx, batch.key):
            return self._complete_send()
        if batch.route == "next_turn" or not self.address:
            return self._deliver_as_note()
        if batch.refused and self._inject_note() == "taken":
            return "next_turn"
        try:
            return self._send_to_channel(self.address)
        except GatewayUnavailableError, OutcomeUnknownError:
            raise
        except GatewayError:
            batch.refused = True
            self._inject_note()
            raise

    def inject_reply_context(self) -> None:
        """Inject the sent `messages` as a context note, so that each agent can interpret the owner's reply."""
        if context_messages := [message for message in self.messages if message.kind in ITEM_KINDS or message.guidance]:
            note = format_agent_note(context_messages, is_already_sent=True)
            try:
                inject_context(self.ctx, note, key=f"{self.batch.key}-context", lifetime=self._get_note_lifetime())
            except GatewayError as error:
                print_warning(f"Sent batch {self.batch.key}, but could not inject its context note. {error}")
        if questions := [
            message for message in self.messages if message.kind in QUESTION_KINDS and message.kind != "act"
        ]:
            self._notify_other_agents(format_other_agents_note(questions, self.ctx.agent))

    @cached_property
    def _other_agents(self) -> list[Context]:
        return [
            agent_ctx
            for agent_ctx in list_served_agents(self.ctx, INSTALLATION.read_state(self.ctx))
            if agent_ctx.agent != self.ctx.agent
        ]

    def _notify_other_agents(self, note: str) -> None:
        """Inject `note` for every other agent, because the host may route the owner's reply to any of them."""
        for agent_ctx in self._other_agents:
            note_key = f"{self.batch.key}-for-{agent_ctx.agent}"
            try:
                inject_context(
                    agent_ctx, note, key=note_key, lifetime=min(self._get_note_lifetime(), _OTHER_AGENT_NOTE_LIFETIME)
                )
            except GatewayError as error:
                print_warning(f"Could not inject the context note {note_key} for agent {agent_ctx.agent}. {error}")

    def _deliver_as_note(self) -> DeliveryRoute:
        try:
            self._inject_note()
        except GatewayUnavailableError, OutcomeUnknownError:
            raise
        except GatewayError:
            # The host's note queue is full, or its policy denies the plugin prompt injection.
            if not self.address:
                raise
            return self._send_to_channel(self.address)
        return "next_turn"

    def _send_to_channel(self, address: OwnerAddress) -> DeliveryRoute:
        text, idempotency_key = (
            format_owner_message(self.messages, self.ctx.agent if self._other_agents else ""),
            self.batch.key,
        )
        send_message(
            self.ctx, text, channel=address.channel, to=address.to, account=address.account, key=idempotency_key
        )
        return self._complete_send()

    def _complete_send(self) -> DeliveryRoute:
        if self.batch.refused:
            withdraw_context(self.ctx, f"{self.batch.key}-note")
        return "push" if self.batch.route == "push" else "overflow"

    def _inject_note(self) -> str:
        note = format_agent_note(self.messages)
        return inject_context(self.ctx, note, key=f"{self.batch.key}-note", lifetime=self._get_note_lifetime())

    def _get_note_lifetime(self) -> timedelta:
        now = self.ctx.now
        return max(
            message.expires_at - now if message.expires_at else _DEFAULT_NOTE_LIFETIME for message in self.messages
        )


def _is_in_transcript(ctx: Context, key: str) -> bool:
    """Search the transcripts for `key`, because the host's cache evicts it after five minutes or a restart."""
    sources = list_host_sources(ctx) if has_history(ctx) else {}
    recent_sources = nlargest(_SEARCHED_SESSION_COUNT, sources.values(), key=lambda source: source.modified_time)
    quoted_key = f'"{key}"'.encode()
    return any(
        quoted_key in line and b"delivery-mirror" in line
        for source in recent_sources
        for _, line in source.read_lines(0)
    )


def relay_answer(ctx: Context, message_id: str, message_key: str, answer_text: str) -> None:
    """Relay `answer_text` to `ctx.agent`, once for each `message_key`. The caller must record the answer first."""
    with edit_outbox(ctx) as outbox:
        message = outbox.letters.get(message_id)
        if message and message.kind in ITEM_KINDS and message.relay_key != message_key:
            message.relay_key, message.unrelayed_answer = message_key, redact_text(answer_text)
    send_pending_answers(ctx)


def list_pending_answers(outbox: Outbox) -> list[QueuedMessage]:
    return [message for message in outbox.letters.values() if message.unrelayed_answer]


def send_pending_answers(ctx: Context) -> None:
    """Relay each `unrelayed_answer` at most once: dequeue it before sending, and requeue it on a definite failure."""
    if ctx.dry_run:
        return
    for message_id in [message.id for message in list_pending_answers(OUTBOX.read_state(ctx))]:
        with edit_outbox(ctx) as outbox:
            message = outbox.letters[message_id]
            answer_text, message.unrelayed_answer = message.unrelayed_answer, ""
        try:
            if answer_text:
                _send_answer(ctx, message, answer_text)
        except OutcomeUnknownError as error:
            print_warning(f"Agent {ctx.agent} may not have received the answer to message {message_id}. {error}")
        except GatewayError as error:
            print_warning(f"The answer to message {message_id} stays queued for agent {ctx.agent}. {error}")
            with edit_outbox(ctx) as outbox:
                stored_message = outbox.letters[message_id]
                stored_message.unrelayed_answer = stored_message.unrelayed_answer or answer_text


def _send_answer(ctx: Context, message: QueuedMessage, answer_text: str) -> None:
    key, address = f"clawback-{ctx.agent}-answer-{message.relay_key}-{message.id}", get_owner_address(ctx)
    fields = {
        "question": quote_untrusted_text(f"{message.text}\n{message.detail}".strip()),
        "answer": quote_untrusted_text(answer_text),
    }
    is_recent = message.answered_at is not None and ctx.now - message.answered_at < _MAX_ANSWER_AGE
    # An accepted audit is scheduled by `route-proposals`, and needs no turn.
    if address and is_recent and message.answer == "accepted" and not message.is_audit:
        gateway.add_job(
            ctx, _build_relay_job(ctx, render_prompt(__file__, "relay_job.txt", **fields), address), key=key
        )
    else:
        inject_context(ctx, render_prompt(__file__, "relay_note.txt", **fields), key=key)


def _build_relay_job(ctx: Context, prompt: str, address: OwnerAddress) -> dict[str, Any]:
    job = build_agent_job(ctx, "What you approved", mark_injected_text(prompt), "", None, *address)
    return job | {"schedule": {"kind": "at", "at": format_iso_time(ctx.now + _JOB_DELAY)}, "deleteAfterRun": True}
