"""Deadlines, open commitments and snoozed messages. The reader extracts them; reminders require no model call."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from pydantic import Field

from clawback.autonomy.findings import LocalTime, LocalTimeField, has_scheduler_call
from clawback.config.schedule import Schedule
from clawback.conversation.log import Batch
from clawback.conversation.results import Finding, ReaderResult
from clawback.core.context import Context
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import print_stderr
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.messages import NOTICE_KINDS, Message, QueuedMessage, SubjectIndex
from clawback.outbox.store import (
    enqueue_messages,
    erase_messages,
    read_outbox,
    requeue_message,
    withdraw_matching_messages,
)
from clawback.text.formatting import format_count, truncate_line
from clawback.text.redaction import redact_line
from clawback.text.similarity import extract_terms
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config

FOLLOW_UPS_SECTION = "follow_ups"

_DAY = timedelta(days=1)
_MIN_LEAD_TIME = timedelta(hours=2)
_MIN_DELAY = timedelta(hours=1)  # between the owner's message and its reminder
_ACTIVE_END_MARGIN = timedelta(minutes=30)  # allows for the scheduling delay of the delivery jobs
_MAX_TEXT_CHARS, _LISTED_TEXT_CHARS = 300, 140
_LISTED_FOLLOW_UP_COUNT, _LISTED_MESSAGE_COUNT = 30, 8
_LISTED_MESSAGE_AGE = timedelta(days=3)
_RETENTION = timedelta(days=30)
_GUIDANCE = "If the owner postpones this, Clawback raises it again, so schedule no reminder yourself."


class FollowUp(Record):
    id: str
    text: str = Field(description="For the owner to read. It has no date, which can move.")
    due_day: date | None = None
    due_time: time | None = Field(None, description="On the owner's clock. Unset: the end of `due_day`.")
    raise_at: Time
    expires_at: Time = Field(description="It is not delivered after this.")
    is_raised: bool = Field(False, description="It was put in the outbox for `raise_at`.")
    is_settled: bool = False
    stated_at: Time = Field(description="The time of the message that last changed it.")
    conversations: list[str] = []
    letter_id: str = Field("", description="For a snoozed message, its id in the outbox.")

    @property
    def due(self) -> LocalTime | None:
        return LocalTime(self.due_day, self.due_time) if self.due_day else None

    @property
    def reminder_id(self) -> str:
        """The outbox message id. It includes `raise_at`, so a snoozed reminder is not rejected as a duplicate."""
        return f"follow-up-{self.id}-{self.raise_at:%Y%m%dT%H%M}"

    def is_open(self, now: datetime) -> bool:
        return not self.is_settled and now < self.expires_at


class FollowUps(Document):
    """Deadlines, commitments and snoozed messages, until 30 days after they expire."""

    follow_ups: dict[str, FollowUp] = Field({}, description="By id.")


FOLLOW_UPS = StateFile(".clawback/follow-ups.json", FollowUps)


def get_requested_time(reminder_time: LocalTime, schedule: Schedule) -> datetime:
    """Return the first time in the active hours at or after `reminder_time`."""
    return schedule.get_next_active_time(
        schedule.combine_local_time(reminder_time.day, reminder_time.time_of_day or schedule.start)
    )


def compute_reminder_time(
    due_time: LocalTime, reminder_time: LocalTime | None, stated_at: datetime, schedule: Schedule
) -> datetime:
    """Return the active time nearest to `reminder_time` (default: the day before `due_time`) before the deadline."""
    deadline = due_time.get_end(schedule)
    if (
        reminder_time
        and reminder_time.time_of_day
        and stated_at < (requested_time := get_requested_time(reminder_time, schedule)) < deadline
    ):
        return requested_time
    earliest_time = schedule.get_local_time(stated_at + _MIN_DELAY)
    latest_time = schedule.get_local_time(deadline - _MIN_LEAD_TIME)
    first_day = earliest_time.date() + _DAY * (earliest_time.time() > schedule.start)
    last_day = latest_time.date() - _DAY * (latest_time.time() < schedule.start)
    if first_day <= last_day:
        preferred_day = reminder_time.day if reminder_time else due_time.day - _DAY
        return schedule.combine_local_time(min(max(preferred_day, first_day), last_day), schedule.start)
    # `schedule.start` does not occur between `earliest_time` and `latest_time`.
    window_start = schedule.get_next_active_time(stated_at)
    window_end = min(deadline, schedule.get_active_end(window_start) - _ACTIVE_END_MARGIN)
    return (
        window_start
        if window_start > stated_at or window_end < window_start
        else window_start + (window_end - window_start) / 2
    )


class FollowUpOperation(Record):
    id: str = ""
    text: str = ""
    due: LocalTimeField | None = None
    remind: LocalTimeField | None = None
    done: bool = False


@dataclass
class FollowUpEditor:
    """Mutates `follow_ups` in place. Applying a result is idempotent. No I/O."""

    follow_ups: dict[str, FollowUp]
    messages: Mapping[str, QueuedMessage]
    schedule: Schedule
    undated_lifetime: timedelta

    def apply_results(self, results: Iterable[ReaderResult]) -> None:
        for result in results:
            for finding, operation in result.parse_findings(FOLLOW_UPS_SECTION, FollowUpOperation):
                if follow_up := self.follow_ups.get(operation.id) or self._create_snooze(operation, finding):
                    self._update_follow_up(follow_up, operation, finding, result)
                elif not operation.done:
                    self._add_follow_up(operation, finding, result)

    def render_section(self, batch: Batch) -> str:
        """Render the prompt section of the open follow-ups and recent messages for `batch`, sorted by delivery time."""
        log_terms = set(extract_terms(" ".join(line.text for line in batch.lines if line.role == "owner")))
        open_follow_ups = [
            follow_up
            for follow_up in self.follow_ups.values()
            if follow_up.is_open(batch.started) and follow_up.stated_at <= batch.ended
        ]
        open_follow_ups.sort(
            key=lambda follow_up: (-len(log_terms.intersection(extract_terms(follow_up.text))), follow_up.expires_at)
        )
        entries: dict[str, tuple[datetime | None, str]] = {}
        for follow_up in open_follow_ups[:_LISTED_FOLLOW_UP_COUNT]:
            due_suffix = f" (due {follow_up.due_day})" if follow_up.due_day else ""
            raised_at = follow_up.raise_at if follow_up.is_raised else None
            entries[follow_up.id] = raised_at, truncate_line(follow_up.text, _LISTED_TEXT_CHARS) + due_suffix
        for message in self._list_recent_messages(batch):
            entries[_get_message_key(message)] = message.told_at, truncate_line(message.text, _LISTED_TEXT_CHARS)
        sorted_entries = sorted(entries.items(), key=lambda entry: entry[1][0].timestamp() if entry[1][0] else 0)
        lines = [
            f"{key}{f' (raised {self.schedule.get_local_time(raised_at):%a %H:%M})' if raised_at else ''}: {text}"
            for key, (raised_at, text) in sorted_entries
        ]
        follow_up_listing = (
            render_prompt(__file__, "known_follow_ups.txt", entries=quote_untrusted_text("\n".join(lines)))
            if lines
            else ""
        )
        return render_prompt(__file__, "follow_ups.txt", known=follow_up_listing)

    def _list_recent_messages(self, batch: Batch) -> list[QueuedMessage]:
        recent_messages = [
            message
            for message in self.messages.values()
            if message.kind not in (*NOTICE_KINDS, "digest", "reminder") and message.state == "told" and message.told_at
            if message.told_at <= batch.ended
            and (message.is_unseen_note or (message.seen_at or message.told_at) > batch.started - _LISTED_MESSAGE_AGE)
            and (message.answered_at or batch.started) >= batch.started
            and not message.has_expired(batch.started)
        ]
        return sorted(recent_messages, key=lambda message: message.told_at or message.queued_at)[
            -_LISTED_MESSAGE_COUNT:
        ]

    def _create_snooze(self, operation: FollowUpOperation, finding: Finding) -> FollowUp | None:
        """Return a follow-up for the message that `operation` snoozes. It is stored once it has a valid time."""
        if not (operation.id and operation.remind):
            return None
        message = next(
            (
                queued_message
                for queued_message in self.messages.values()
                if _get_message_key(queued_message) == operation.id
            ),
            None,
        )
        timestamp_fields = dict.fromkeys(("raise_at", "expires_at", "stated_at"), finding.at)
        return (
            FollowUp(id=operation.id, text=message.text, letter_id=message.id, **timestamp_fields) if message else None
        )

    def _add_follow_up(self, operation: FollowUpOperation, finding: Finding, result: ReaderResult) -> None:
        """Add a follow-up from `operation`. Text from untrusted content requires `finding` to cite an owner message."""
        if has_scheduler_call(finding) or not (finding.message or (result.is_private and not finding.is_held)):
            return
        text = redact_line(operation.text, _MAX_TEXT_CHARS)
        time_range = self._compute_time_range(operation.due, operation.remind, finding.at)
        if not text or not time_range or time_range[1] <= result.read_at:
            return
        due_day, due_time = operation.due or (None, None)
        subject_index = SubjectIndex[str]()
        for existing_follow_up in self.follow_ups.values():
            if existing_follow_up.due_day == due_day and (
                existing_follow_up.is_open(finding.at) or existing_follow_up.stated_at >= finding.at
            ):
                subject_index.add_item(existing_follow_up.id, existing_follow_up.text)
        follow_up_id = f"f{compute_digest(ascii((result.keys[:1], text, due_day)), 6)}"
        if follow_up_id not in self.follow_ups and not subject_index.find_repeats(text):
            self.follow_ups[follow_up_id] = FollowUp(
                id=follow_up_id,
                text=text,
                due_day=due_day,
                due_time=due_time,
                raise_at=time_range[0],
                expires_at=time_range[1],
                stated_at=finding.at,
                conversations=[result.conversation],
            )

    def _update_follow_up(
        self, follow_up: FollowUp, operation: FollowUpOperation, finding: Finding, result: ReaderResult
    ) -> None:
        """Apply `operation` if `finding` cites an owner message or, for `done`, a successful call in a private run."""
        has_successful_call = result.is_private and not finding.is_held and any(call.is_proof for call in finding.calls)
        if finding.at < follow_up.stated_at or not (finding.message or (operation.done and has_successful_call)):
            return
        if operation.done or has_scheduler_call(finding):
            follow_up.is_settled, follow_up.stated_at = True, finding.at
            return
        if operation.due and operation.due != follow_up.due:
            time_range = self._compute_time_range(operation.due, operation.remind, finding.at)
            follow_up.due_day, follow_up.due_time = operation.due
            follow_up.is_settled = time_range is None
        else:
            time_range = self._compute_snooze_time_range(follow_up, operation.remind, finding.at)
        if time_range:
            follow_up.is_raised = follow_up.is_raised and time_range[0] == follow_up.raise_at
            follow_up.raise_at, follow_up.expires_at = time_range
            follow_up.is_settled, follow_up.stated_at = False, finding.at
            follow_up.conversations = follow_up.conversations or [result.conversation]
            self.follow_ups[follow_up.id] = follow_up

    def _compute_time_range(
        self, due_time: LocalTime | None, reminder_time: LocalTime | None, stated_at: datetime
    ) -> tuple[datetime, datetime] | None:
        """Return `raise_at` and `expires_at`, or None if the dates are missing or past."""
        if not (target_time := due_time or reminder_time) or target_time.get_end(self.schedule) <= stated_at:
            return None
        if due_time:
            return compute_reminder_time(due_time, reminder_time, stated_at, self.schedule), due_time.get_end(
                self.schedule
            )
        if (
            raise_at := get_requested_time(target_time, self.schedule)
        ) <= stated_at:  # a same-day request whose `raise_at` is in the past
            raise_at = compute_reminder_time(target_time, None, stated_at, self.schedule)
        return raise_at, raise_at + self.undated_lifetime

    def _compute_snooze_time_range(
        self, follow_up: FollowUp, reminder_time: LocalTime | None, stated_at: datetime
    ) -> tuple[datetime, datetime] | None:
        """Return `raise_at` and `expires_at` for `reminder_time`, which may be later than the deadline."""
        if not (time_range := self._compute_time_range(None, reminder_time, stated_at)):
            return None
        deadline = follow_up.due.get_end(self.schedule) if follow_up.due else time_range[0]
        return (time_range[0], deadline) if deadline > time_range[0] else time_range


def _get_message_key(message: QueuedMessage) -> str:
    return f"m{compute_digest(message.id, 6)}"


def render_follow_up_section(ctx: Context, batch: Batch, untracked_results: Sequence[ReaderResult]) -> str:
    """Render the follow-up section for `batch`, with `untracked_results` applied in memory."""
    editor = _create_editor(ctx, FOLLOW_UPS.read_state(ctx), batch.schedule)
    editor.apply_results(untracked_results)
    return editor.render_section(batch)


def track_follow_ups(ctx: Context, results: Sequence[ReaderResult], schedule: Schedule) -> None:
    with FOLLOW_UPS.edit_state(ctx) as state:
        _create_editor(ctx, state, schedule).apply_results(results)
        state.follow_ups = {
            key: follow_up for key, follow_up in state.follow_ups.items() if ctx.now < follow_up.expires_at + _RETENTION
        }


def enqueue_due_follow_ups(ctx: Context, schedule: Schedule) -> datetime | None:
    """Enqueue a reminder for each due follow-up, idempotently. Return the next `raise_at`, or None."""
    with FOLLOW_UPS.edit_state(ctx) as state:
        unsettled_follow_ups = [follow_up for follow_up in state.follow_ups.values() if not follow_up.is_settled]
        current_ids = {follow_up.reminder_id for follow_up in unsettled_follow_ups}
        withdraw_matching_messages(
            ctx,
            lambda message: message.kind == "reminder" and message.state == "waiting" and message.id not in current_ids,
        )
        due_follow_ups = [
            follow_up for follow_up in unsettled_follow_ups if not follow_up.is_raised and follow_up.raise_at <= ctx.now
        ]
        reminders = []
        for follow_up in due_follow_ups:
            if not requeue_message(ctx, follow_up.letter_id, follow_up.reminder_id, follow_up.expires_at):
                reminders.append(_build_reminder(follow_up, schedule, ctx.now))
            follow_up.is_raised = True
        enqueue_messages(ctx, reminders)
    if due_follow_ups:
        print_stderr(f"{format_count(len(due_follow_ups), 'follow-up')} came due.")
    return min((follow_up.raise_at for follow_up in unsettled_follow_ups if not follow_up.is_raised), default=None)


def _create_editor(ctx: Context, state: FollowUps, schedule: Schedule) -> FollowUpEditor:
    return FollowUpEditor(
        state.follow_ups, read_outbox(ctx).letters, schedule, load_config(ctx).autonomy.proposal_expiry
    )


def _build_reminder(follow_up: FollowUp, schedule: Schedule, now: datetime) -> Message:
    text = follow_up.text
    if follow_up.due_day:
        time_of_day = f", {follow_up.due_time:%H:%M}" if follow_up.due_time else ""
        text = f"{text.removesuffix('.')} (due {follow_up.due_day:%A %-d %B}{time_of_day})."
    return Message(
        id=follow_up.reminder_id,
        kind="reminder",
        text=text,
        guidance=_GUIDANCE,
        priority=5 if follow_up.due_day == schedule.get_local_date(now) else 4,
        expires_at=follow_up.expires_at,
    )


def delete_conversation(ctx: Context, conversation: str, proposal_ids: Collection[str]) -> list[str]:
    """Delete the follow-ups that came from `conversation` or snooze one of its `proposal_ids`. Return their ids."""
    with FOLLOW_UPS.edit_state(ctx) as state:
        deleted_ids = [
            follow_up.id
            for follow_up in state.follow_ups.values()
            if conversation in follow_up.conversations or follow_up.letter_id in proposal_ids
        ]
        state.follow_ups = {key: follow_up for key, follow_up in state.follow_ups.items() if key not in deleted_ids}
    if prefixes := tuple(f"follow-up-{key}-" for key in deleted_ids):
        erase_messages(ctx, lambda message: message.id.startswith(prefixes))
    return deleted_ids
