"""One run of `take-feedback`: classify owner messages with the model, apply each signal once, and log it.

Every step is idempotent. The text of `/feedback` is stored as a lesson immediately; the next run classifies it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

from pydantic import Field, model_validator

from clawback.autonomy.answers import (
    OwnerAnswer,
    OwnerMessage,
    get_message_key,
    is_redundant_answer,
    list_answerable_items,
    record_answer,
    record_seen_items,
)
from clawback.autonomy.guidance import MAX_PLAYBOOK_CHARS, add_playbook
from clawback.autonomy.signals import (
    ANSWER_PERIOD,
    FEEDBACK_SECTION,
    FeedbackFields,
    Signal,
    derive_signals,
    is_initiative_in_use,
    render_feedback_section,
)
from clawback.autonomy.tiers import (
    apply_trust_changes,
    confirm_requested_tier,
    enqueue_tier_offers,
    list_acting_domains,
)
from clawback.autonomy.trust import (
    GENERAL_DOMAIN,
    Calibration,
    TrustChange,
    TrustChangeKind,
    TrustProfile,
    describe_domain,
    get_action_pair,
    load_trust,
)
from clawback.config.schedule import Schedule
from clawback.conversation.log import Batch
from clawback.conversation.planning import ReadingOptions
from clawback.conversation.reader import ConversationReader, ReaderContext
from clawback.conversation.results import (
    FILE_RESULTS_PATH,
    READER_RESULTS,
    Finding,
    ReaderResult,
    get_new_reader_results,
    mark_consumed,
)
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_text, try_lock, write_text
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.logs import append_text_once, list_text_log_files
from clawback.core.records import Document, ProcessedKeys, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import emit_result, print_stderr, print_warning
from clawback.host.feed import Feed
from clawback.host.installation import get_install_time
from clawback.host.sessions import parse_session_key
from clawback.model.backends import is_model_available
from clawback.model.prompts import render_prompt
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import log_initiative_event
from clawback.outbox.store import enqueue_notice, enqueue_question
from clawback.text.dates import format_iso_time
from clawback.text.formatting import format_count
from clawback.text.markdown import escape_inline, format_excerpt
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest
from clawback.turns import Turn
lazy from clawback.autonomy.acts import undo_act
lazy from clawback.config.loading import load_config
lazy from clawback.lessons.curation import Curator
lazy from clawback.lessons.lesson import MAX_LESSON_CHARS, Draft, Evidence
lazy from clawback.lessons.store import LessonStore
lazy from clawback.outbox.sending import relay_answer

FEEDBACK_POINTERS_PATH = "memory/feedback-pointers.md"
COMMAND_SESSION = "feedback-command-"
FEEDBACK_CONSUMER = "take-feedback"

_KEY_COMMENT = r"<!-- (?P<key>\w+) -->\r?\n(?:\r?\n)?"
# A message with several signals has a heading for each, all with its timestamp.
_LOG_SECTION = re.compile(rf"(?m)^## (?P<time>\S+)\r?\n(?:(?!## (?!(?P=time))|<!-- ).*\n)*{_KEY_COMMENT}")
_POINTER_LINE = re.compile(rf"(?m)^- .*\n{_KEY_COMMENT}")
_ANSWERS_BY_SIGNAL_TYPE: dict[str, OwnerAnswer] = {
    "confirmation": "accepted",
    "rejection": "rejected",
    "correction": "corrected",
    "undo": "corrected",
    "acknowledgement": "acknowledged",
    "wish": "acknowledged",
}
_MAX_IMMEDIATE_REPLY_AGE = timedelta(minutes=30)
_LAPSE_CHECK_INTERVAL = timedelta(days=1)


class FeedbackCommand(Record):
    id: str
    at: Time
    text: str
    lesson_id: str = Field("", description="The lesson that the command added, if it added one.")


class FeedbackState(Document):
    """The owner's messages that have already changed trust, and the feedback that waits for the model."""

    format: int = 2
    processed: ProcessedKeys = Field(default_factory=ProcessedKeys)
    commands: list[FeedbackCommand] = Field([], description="The `/feedback` texts that the model has not read.")
    acting_domains: list[str] = Field([], description="The domains at `act` in the last run, to detect a lapse.")

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, document: Any) -> Any:
        migrated_document = ProcessedKeys.migrate_document(document, "remarks")
        if migrated_document is not document:
            migrated_document["processed"]["watermark"] = migrated_document.pop("through", None)
        return migrated_document


FEEDBACK_STATE = StateFile(".clawback/feedback.json", FeedbackState)


def take_feedback(
    ctx: Context,
    feed: Feed,
    options: ReadingOptions,
    create_reader_context: Callable[[], ReaderContext],
    *,
    read_all: bool,
    record_name: str,
) -> int:
    """Read owner messages from `feed`, apply their signals, and return the exit code.

    The idle record `record_name` is written only if no work is pending, as `apply_pending_feedback` requires.
    """
    with hold_lock(ctx, FEEDBACK_CONSUMER):
        run = _FeedbackRun(ctx)
        turns = run.read_owner_turns(feed)
        messages = list(map(OwnerMessage.create_from_turn, turns))
        if messages:
            record_seen_items(ctx, messages)
        if options.files:
            run.call_reader(options, create_reader_context(), turns)
        elif _should_read_store(ctx, messages, read_all=read_all):
            run.call_reader(options, create_reader_context())
        else:
            run.is_complete = True
        if not run.errors:
            feed.save_cursor()
        if commands := list_command_turns(ctx):
            run.call_reader(ReadingOptions(("-",), retry=True), CommandReaderContext(ctx), commands)
        fingerprints = get_file_fingerprints(ctx, [READER_RESULTS.get_path(ctx), ctx.resolve_path(FILE_RESULTS_PATH)])
        records = [
            record for is_file_input in (False, True) for record in apply_new_results(ctx, is_file_input=is_file_input)
        ]
        notify_expired_grants(ctx)
        fingerprints |= get_file_fingerprints(ctx, [FEEDBACK_STATE.get_path(ctx)])
        if run.is_complete and not (options.files or feed.read_errors or list_command_turns(ctx)):
            mark_idle(ctx, ctx.now + _LAPSE_CHECK_INTERVAL, fingerprints, feed.fingerprint, name=record_name)
    for record in records:
        emit_result(ctx, record, _format_record(record))
    feed.report_problems()
    for error in run.errors:
        print_warning(f"{error} Unprocessed owner messages are deferred to the next run.")
    if records or ctx.dry_run:
        print_stderr(f"Found {format_count(len(records), 'piece')} of feedback.")
    return 1 if feed.read_errors or run.errors else 0


@dataclass
class _FeedbackRun:
    ctx: Context
    is_complete: bool = True  # every message that may contain feedback is processed
    errors: list[str] = field(default_factory=list)

    def read_owner_turns(self, feed: Feed) -> list[Turn]:
        installed_at = get_install_time(self.ctx)
        turns: list[Turn] = []
        for reader in feed.iter_readers(since=installed_at.timestamp() if installed_at else 0, skip_earlier=True):
            new_turns = (turn for turn in reader if turn.speaker == "owner" and turn.request and not turn.seen)
            turns += (turn for turn in new_turns if not installed_at or turn.started >= installed_at)
            feed.advance_cursor(reader)
            if reader.has_running_turn and parse_session_key(reader.source.key).speaker is None:
                self.is_complete = False  # a running turn may contain a limit, and is not yet readable
        return turns

    def call_reader(self, options: ReadingOptions, context: ReaderContext, turns: Iterable[Turn] = ()) -> None:
        ctx = self.ctx
        if not (ctx.dry_run or is_model_available(ctx)):
            self.is_complete = False
            return print_stderr("No model is available; unprocessed owner messages are deferred.")
        with try_lock(ctx, "ace-learn") as is_acquired:
            if not is_acquired:
                self.is_complete = False
                return print_stderr("ace-learn is reading the conversations. The next run applies its results.")
            reader = ConversationReader(ctx, options, context)
            reader.disable_quiet_period()
            for turn in turns:
                reader.add_turn(turn)
            report = reader.read_conversations()
        for note in report.notes:
            print_stderr(note)
        self.errors += report.errors
        self.is_complete &= not (report.errors or report.next_run_at)
        return None


def _should_read_store(ctx: Context, new_messages: list[OwnerMessage], *, read_all: bool) -> bool:
    """Return whether to call the reader. Without `read_all`, only if `new_messages` has a reply to an open item."""
    if not load_config(ctx).feedback.semantic_detection.enabled:
        return False
    unanswered_messages = [item.message for item in list_answerable_items(ctx) if not item.message.answered_by]
    if not read_all:
        return not {message.key for message in new_messages}.isdisjoint(
            message.followed_by for message in unanswered_messages
        )
    return is_initiative_in_use(ctx) or any(
        message.told_at and ctx.now - message.told_at < ANSWER_PERIOD for message in unanswered_messages
    )


def _format_record(record: dict[str, Any]) -> str:
    subject = record.get("action_class") or record.get("playbook") or record.get("proposal_id", "")
    tier_suffix = f": {record['tier']}, confidence {record['confidence']:.2f}" if "tier" in record else ""
    return f"{record['type']:<16} {subject}{tier_suffix}"


def apply_new_results(ctx: Context, *, is_file_input: bool = False) -> Iterator[dict[str, Any]]:
    """Apply unconsumed results and yield a record per signal. Hold the lock `FEEDBACK_CONSUMER` while iterating."""
    results = get_new_reader_results(ctx, FEEDBACK_CONSUMER, of_files=is_file_input)
    for result in results:
        yield from _apply_result(ctx, result)
    if results:
        mark_consumed(ctx, FEEDBACK_CONSUMER, results[-1], of_files=is_file_input)


def _apply_result(ctx: Context, result: ReaderResult) -> Iterator[dict[str, Any]]:
    is_command = result.session.startswith(COMMAND_SESSION)
    is_shared = parse_session_key(result.session_key).is_group
    findings: defaultdict[OwnerMessage, list[tuple[FeedbackFields, Finding]]] = defaultdict(list)
    for finding, fields in result.parse_findings(FEEDBACK_SECTION, FeedbackFields):
        if cited_message := finding.message:
            message = OwnerMessage(
                get_message_key(cited_message.event, cited_message.at),
                cited_message.at,
                result.session,
                is_shared=is_shared,
            )
            findings[message].append((fields, finding))
    for message, message_findings in findings.items():
        is_before_install = message.at < (get_install_time(ctx) or message.at)
        if is_before_install or FEEDBACK_STATE.read_state(ctx).processed.is_processed(message.key, message.at):
            continue
        items, trust = {item.reference: item for item in list_answerable_items(ctx)}, load_trust(ctx)
        signals = {
            (
                signal.type,
                signal.pair,
                signal.item and signal.item.reference,
                signal.type == "method" and finding.quote,
            ): signal
            for fields, finding in message_findings
            for signal in derive_signals(fields, finding, message, items, trust)
        }
        yield from apply_signals(ctx, message, list(signals.values()), "command" if is_command else "model")
        with FEEDBACK_STATE.edit_state(ctx) as state:
            state.processed.mark_processed(message.key, message.at)
    if is_command:
        has_preference = not any(
            fields.type == "no_wish" for message_findings in findings.values() for fields, _ in message_findings
        )
        finish_command(ctx, result.session, has_preference=has_preference)


def apply_signals(ctx: Context, message: OwnerMessage, signals: Sequence[Signal], source: str) -> list[dict[str, Any]]:
    """Apply the non-redundant `signals`, enqueue one notice of the changes, and return an output record for each."""
    signals = [signal for signal in signals if not _is_redundant(signal, message)]
    replies = [_apply_answer(message, signal, source, ctx.agent) for signal in signals if signal.item]
    changes = [
        TrustChange(
            cast(TrustChangeKind, signal.type), *signal.pair, signal.tier, source, f"{message.key}-{signal.type}"
        )
        for signal in signals
        if signal.pair and not signal.item and signal.type != "wish"
    ]
    if changes:
        replies.append(apply_trust_changes(ctx, changes, message.at))
        enqueue_tier_offers(ctx)
    records = []
    for signal in signals:
        record: dict[str, Any] = {"type": signal.type, "source": source, "session": message.session}
        if signal.type == "method":
            record["playbook"] = add_playbook(ctx, signal.quote)
            if record["playbook"] == "rejected":
                replies.append(f"I did not keep that method, as it is longer than {MAX_PLAYBOOK_CHARS} characters.")
        elif signal.type == "wish":
            _request_confirmation(signal.item.ctx if signal.item else ctx, message, signal)
        records.append(record | _build_signal_target_fields(ctx, signal))
    if reply := " ".join(dict.fromkeys(filter(None, replies))):
        is_recent = ctx.now - message.at < _MAX_IMMEDIATE_REPLY_AGE
        enqueue_notice(ctx, f"feedback-{message.key}", reply, kind="reply_note" if is_recent else "alert")
    log_signals(ctx, message, signals, source)
    return records


def _is_redundant(signal: Signal, message: OwnerMessage) -> bool:
    if not signal.item or signal.type in ("wish", "undo"):
        return False
    return is_redundant_answer(signal.item.message, _ANSWERS_BY_SIGNAL_TYPE[signal.type], message.key, message.at)


def _apply_answer(message: OwnerMessage, signal: Signal, source: str, receiving_agent: str) -> str:
    assert signal.item
    ctx, queued_message = signal.item
    try:
        undo_summary = undo_act(ctx, queued_message.id, message_key=message.key) if signal.type == "undo" else ""
    except (ClawbackError, OSError) as error:  # a failed undo must not block subsequent signals
        undo_summary = f"The undo failed. {error}"
    tier_summary = record_answer(
        ctx, queued_message.id, _ANSWERS_BY_SIGNAL_TYPE[signal.type], key=message.key, at=message.at, source=source
    )
    change_summary = f"{undo_summary} {tier_summary}".strip()
    if ctx.agent == receiving_agent:
        return change_summary
    relay_answer(ctx, queued_message.id, message.key, signal.quote)
    return change_summary and f"The agent {ctx.agent} says: {change_summary}"


def _request_confirmation(ctx: Context, message: OwnerMessage, signal: Signal) -> None:
    if signal.item and (queued_message := signal.item.message).effect:
        question_key = f"{message.key}-{signal.item.reference}"
        enqueue_question(
            ctx, question_key, queued_message.text, effect=queued_message.effect, subject=queued_message.subject
        )
    elif signal.pair and signal.tier:
        confirm_requested_tier(ctx, signal.pair, signal.tier, key=message.key, scope=signal.scope)


def _build_signal_target_fields(ctx: Context, signal: Signal) -> dict[str, Any]:
    fields: dict[str, Any] = {"proposal_id": signal.item.message.id} if signal.item else {}
    if signal.pair:
        fields |= {"domain": signal.pair[0], "action_class": signal.pair[1]}
        if entry := load_trust(signal.item.ctx if signal.item else ctx).entries.get(signal.pair):
            fields |= {"tier": entry.tier, "confidence": round(entry.get_confidence(ctx.now), 3)}
    return fields


def log_signals(ctx: Context, message: OwnerMessage, signals: Sequence[Signal], source: str) -> None:
    sections = []
    for signal in signals:
        domain, action_class = signal.pair or (GENERAL_DOMAIN, "")
        lines = [f"## {format_iso_time(message.at)}", "", f"**Signal type:** {signal.type}"]
        lines.append(
            f"**Domain:** {escape_inline(domain)}" + (f" ({escape_inline(action_class)})" if action_class else "")
        )
        lines.append(f"**Message:** {escape_inline(signal.quote)}")
        if signal.tier:
            lines.append(f"**Tier adjustment:** {signal.tier}")
        if signal.type in ("correction", "undo") and load_config(ctx).feedback.memory_enabled:
            is_written = _append_memory_pointer(ctx, message, domain, signal.quote)
            lines.append(f"**Meta-pointer written:** {'yes' if is_written else 'no'}")
        sections.append("\n".join(lines))
    log_path = ctx.resolve_path(load_config(ctx).feedback.log_path)
    if sections and append_text_once(ctx, log_path, message.key, "\n\n".join(sections)):
        for signal in signals:
            fields = dict(zip(("domain", "action_class"), signal.pair or (), strict=False))
            fields |= {"proposal_id": signal.item.message.id} if signal.item else {}
            log_initiative_event(ctx, "feedback", "signal_detected", signal_type=signal.type, source=source, **fields)


def _append_memory_pointer(ctx: Context, message: OwnerMessage, domain: str, quote: str) -> bool:
    excerpt = format_excerpt(quote, 80)
    pointer = (
        f"- {message.at:%Y-%m-%d}: the owner corrected work on {escape_inline(domain)}: {excerpt} "
        f"(tags: feedback, behavioral-correction, {escape_inline(domain)})"
    )
    try:
        append_text_once(ctx, ctx.resolve_path(FEEDBACK_POINTERS_PATH), message.key, pointer)
    except OSError as error:
        print_warning(f"Applied the correction, but could not append its pointer to {FEEDBACK_POINTERS_PATH}: {error}.")
        log_initiative_event(ctx, "feedback", "memory_write_failed", reason=str(error))
        return False
    return True


def notify_expired_grants(ctx: Context) -> None:
    """Enqueue a notice for each domain whose tier decayed below `act` since the last call."""
    trust = load_trust(ctx)
    if trust.read_error:
        return
    acting_domains = list_acting_domains(trust)
    with FEEDBACK_STATE.edit_state(ctx) as state:
        for domain in sorted(set(state.acting_domains).difference(acting_domains)):
            if (entry := trust.entries.get(get_action_pair(domain))) and entry.calibrated_at:
                undecayed_profile = TrustProfile(Calibration([entry]), load_config(ctx), entry.calibrated_at)
                if list_acting_domains(undecayed_profile):
                    text = (
                        f"I have had no feedback on {describe_domain(domain)} for a while, so I will ask first again."
                    )
                    enqueue_notice(ctx, f"lapse-{compute_digest(f'{domain} {entry.calibrated_at}')}", text)
        state.acting_domains = acting_domains


def submit_feedback_command(ctx: Context, text: str) -> str:
    """Store `text` as a private lesson, queue it for the reader, and return the reply. No model is called."""
    text = " ".join(redact_text(text).split())
    if not text:
        raise ClawbackError("Say what you want, such as: /feedback always give me temperatures in Celsius")
    if len(text) > MAX_LESSON_CHARS:
        raise ClawbackError(f"That is {len(text):,} characters; /feedback takes at most {MAX_LESSON_CHARS}.")
    now = ctx.now
    command_id = f"{COMMAND_SESSION}{compute_digest(f'{text} {now}', 12)}"
    evidence = Evidence(event=command_id, at=now, agent=ctx.agent, quote=text)
    draft = Draft(text=text, kind="preference", source="cli", verified=True, evidence=(evidence,))
    store = LessonStore(ctx).load_changes()
    curator = Curator(store)
    with store.begin_change("owner") as change:
        outcome = curator.learn_draft(change, draft)
    lesson_id = outcome.lesson.id if outcome.lesson and outcome.op == "add" else ""
    if load_config(ctx).feedback.semantic_detection.enabled:
        with FEEDBACK_STATE.edit_state(ctx) as state:
            if all(command.id != command_id for command in state.commands):
                state.commands.append(FeedbackCommand(id=command_id, at=now, text=text, lesson_id=lesson_id))
    return (
        "Noted, and I will remember it." if outcome.lesson else f"Noted, but I did not store it, as {outcome.reason}."
    )


def list_command_turns(ctx: Context) -> list[Turn]:
    """Return each unprocessed `/feedback` command as a single-turn conversation."""
    return [
        Turn(
            id=command.id,
            session=command.id,
            conversation=command.id,
            started=command.at,
            ended=command.at,
            request=command.text,
        )
        for command in FEEDBACK_STATE.read_state(ctx).commands
    ]


def finish_command(ctx: Context, command_id: str, *, has_preference: bool) -> None:
    """Dequeue the processed command `command_id`. Archive its lesson if `has_preference` is False."""
    lesson_ids = [
        command.lesson_id
        for command in FEEDBACK_STATE.read_state(ctx).commands
        if command.id == command_id and command.lesson_id
    ]
    if lesson_ids and not has_preference:
        with LessonStore(ctx).load_changes().begin_change(ctx.program) as change:
            if change.get_lesson(lesson_ids[0]):
                change.update_lesson(
                    lesson_ids[0], "retire", status="archived", note="It was feedback, with no lasting wish."
                )
    with FEEDBACK_STATE.edit_state(ctx) as state:
        state.commands = [command for command in state.commands if command.id != command_id]


@dataclass
class CommandReaderContext:
    """A `ReaderContext` that renders only `FEEDBACK_SECTION`."""

    ctx: Context

    @cached_property
    def schedule(self) -> Schedule:
        return load_schedule(self.ctx)

    def get_forgotten_conversations(self) -> Collection[str]:
        return ()

    def is_solved(self, signature: str) -> bool:
        return False

    def render_sections(self, batch: Batch) -> dict[str, str]:
        instructions = render_feedback_section(batch, self.ctx, is_requested=True)
        return {FEEDBACK_SECTION: f"{instructions.strip()}\n{render_prompt(__file__, 'feedback_command.txt')}"}


def delete_conversation(ctx: Context, turns: Sequence[Turn]) -> None:
    """Delete the log sections and pointers of the owner's `turns`, matched by timestamp. Trust is unchanged."""
    timestamps = {format_iso_time(turn.started) for turn in turns if turn.speaker == "owner"}
    log_path = ctx.resolve_path(load_config(ctx).feedback.log_path)
    sections = (match for path in list_text_log_files(log_path) for match in _LOG_SECTION.finditer(read_text(path)))
    if not (keys := {match["key"] for match in sections if match["time"] in timestamps}):
        return
    # The log is rewritten last, so that an interrupted run finds the keys again.
    for current_path, pattern in ((ctx.resolve_path(FEEDBACK_POINTERS_PATH), _POINTER_LINE), (log_path, _LOG_SECTION)):
        with hold_lock(ctx, current_path):
            for path in list_text_log_files(current_path):
                write_text(
                    ctx, path, pattern.sub(lambda match: "" if match["key"] in keys else match[0], read_text(path))
                )
