"""The gate's stored files: rules, the event log, incidents and the backlog."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from clawback.config.schedule import WEEKDAYS, Weekday, parse_zone
from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.core.files import FileFingerprint, get_file_fingerprint, hold_lock
from clawback.core.logs import LogFile
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import print_warning
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest
from clawback.turns import Speaker, Turn
lazy from clawback.config.loading import load_config
lazy from clawback.outbox.store import OUTBOX, OUTBOX_HISTORY

MAX_CHECK_COUNT = 24
MAX_RULE_CHARS = 500
# The maximum difference between the time at which the gate receives an event and the time that the host stores.
CLOCK_TOLERANCE = timedelta(seconds=10)
# The fields of `Check` that select an operation. The other fields only narrow that selection.
_TARGET_FIELDS = ("command", "paths", "sends", "hosts", "tool")
_LOCK_TIMEOUT_SECONDS = 1  # the plugin's deadline for a verdict is 2 s
_SYNC_DELAY_SECONDS = 2


# A shell-style wildcard, never a regular expression: matching takes time in proportion to the text.
Wildcard = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
AnyOf = Annotated[tuple[Wildcard, ...], Field(max_length=32)]
EachOf = Annotated[tuple[Annotated[AnyOf, Field(min_length=1)], ...], Field(max_length=8)]
FileAccess = Literal["read", "write", "delete"]
MessageMedium = Literal["mail", "chat"]


class Check(Record):
    """A predicate on tool calls: one operation of the call must satisfy every field that is set.

    One of `command`, `paths`, `sends`, `hosts` and `tool` is required.
    """

    # To add a kind of check: declare its field here (and in `_TARGET_FIELDS` if it can stand alone), match and describe
    # it in `matching.py`, and give the model its form in `prompts/drafting.txt`.

    model_config = ConfigDict(extra="forbid", frozen=True)

    command: AnyOf = Field((), description="A program and its subcommands, anywhere in a shell command line.")
    having: EachOf = Field((), description="The command has, from each of these lists, one flag or operand.")
    paths: AnyOf = Field((), description="Files or directories, reached by a file tool or a shell command.")
    access: tuple[FileAccess, ...] = Field(
        ("write", "delete"), min_length=1, description="For `paths`: read, write or delete. Default: write and delete."
    )
    sends: tuple[MessageMedium, ...] = Field((), description="The call sends a message by `mail` or by `chat`.")
    hosts: AnyOf = Field((), description="The call connects to one of these hosts, or to a subdomain.")
    tool: Wildcard | None = Field(None, description="The name of a tool.")
    args: dict[Wildcard, AnyOf] = Field({}, max_length=8, description="Arguments of the tool, each with its values.")
    mentions: AnyOf = Field((), description="The arguments or the standard input contain one of these texts.")
    unless: AnyOf = Field((), description="Flags, operands, paths or texts, any of which exempts the operation.")
    within: AnyOf = Field((), description="The operation is in or below one of these directories.")
    outside: AnyOf = Field((), description="The operation is not in or below any of these directories.")

    @property
    def target(self) -> tuple[object, ...]:
        """The values of `_TARGET_FIELDS`. Checks with equal targets apply to the same operations."""
        return tuple(getattr(self, name) for name in _TARGET_FIELDS)

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if not any(self.target):
            raise ValueError(f"a check needs one of {', '.join(f'`{name}`' for name in _TARGET_FIELDS)}")
        if self.having and not self.command:
            raise ValueError("`having` requires `command`")
        if self.args and not self.tool:
            raise ValueError("`args` requires `tool`")
        if self.command and (" " in self.command[0] or not self.command[0].strip("*?")):
            raise ValueError("`command` must start with the name of a program, and have one word in each item")
        has_any_tool = self.tool and not self.tool.strip("*?") and not (self.args or self.mentions)
        if has_any_tool or not all(path == "*" or path.strip("*?/.") for path in self.paths):
            raise ValueError("the wildcards in `tool` or `paths` match every call")
        return self


class WeeklyPeriod(Record):
    """The weekdays and the times of day in which a rule applies. A `start` after `end` spans midnight."""

    model_config = ConfigDict(frozen=True)

    days: tuple[Weekday, ...] = Field((), description="Empty for every day.")
    start: time = time.min
    end: time = time.max
    timezone: str = Field("", description="Empty for the system's.")

    def contains_time(self, timestamp: datetime) -> bool:
        local_time = timestamp.astimezone(parse_zone(self.timezone) if self.timezone else None)
        if self.start > self.end > local_time.time():
            local_time -= timedelta(days=1)  # the hours after midnight belong to the day on which the period started
        elif local_time.time() < self.start or self.start < self.end <= local_time.time():
            return False
        return not self.days or WEEKDAYS[local_time.weekday()] in self.days


class Waiver(Record):
    """Lifts a rule for the owner's next turn."""

    until: Time = Field(description="It expires if no turn has claimed it by then.")
    session: str = Field("", description="Empty until a turn claims it, if it was given in a shell.")
    run: str | None = Field(None, description="The turn that has claimed it.")


class Rule(Record):
    id: str = ""
    words: str = Field(description="The owner's order, redacted. It is the reason given for a blocked call.")
    checks: tuple[Check, ...] = Field(min_length=1, max_length=MAX_CHECK_COUNT, description="A call must match one.")
    created_at: Time = Field(description="When the owner gave the order.")
    source: Literal["chat", "command"]
    session: str = Field("", description="The key of the session in which it was said.")
    waiver: Waiver | None = None
    event: str = Field("", description="The id of the turn in which it was said, if the reader drafted it.")
    ask: bool = Field(False, description="A matching call runs if the owner approves it.")
    instead: str = Field("", description="The program that the order recommends.")
    starts_at: Time | None = None
    expires_at: Time | None = None
    period: WeeklyPeriod | None = None

    @property
    def quote(self) -> str:
        """`words` without its final punctuation, for quoting within a sentence."""
        return self.words.rstrip(".!")

    def is_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def is_active(self, now: datetime) -> bool:
        has_started = self.starts_at is None or self.starts_at <= now
        return has_started and not self.is_expired(now) and (self.period is None or self.period.contains_time(now))


class RemovedRule(Record):
    """A rule as it was before it was removed, replaced or narrowed."""

    rule: Rule
    removed_at: Time
    replaced_by: str = Field("", description="The id of the rule whose undo restores it.")


class RuleQuestion(Record):
    """A change of the rules that waits for the owner's confirmation."""

    id: str
    text: str
    expires_at: Time
    remove: str = Field("", description="The id of the rule to remove.")
    add: list[Rule] = Field([], description="The rules to add.")


class Rules(Document):
    """The owner's standing rules, with their checks."""

    format: int = 2
    last_number: int = 0
    rules: list[Rule] = Field([])
    removed: list[RemovedRule] = Field([], description="The most recent ones, oldest first.")
    questions: list[RuleQuestion] = Field([])
    offered: list[str] = Field([], description="Digests of the checks that were offered from the agent's notes.")

    @field_validator("format")
    @classmethod
    def _upgrade_format(cls, _stored_format: int) -> int:
        """Upgrade `format` to 2, so that a format 1 reader, which ignores `ask` and `expires_at`, rejects the file."""
        return 2

    def list_current(self, now: datetime) -> list[Rule]:
        return [rule for rule in self.rules if not rule.is_expired(now)]


RULES = StateFile(".clawback/gate-rules.json", Rules)

IncidentTrigger = Literal["correction", "tool_failure"]
ClosurePart = Literal["admission", "root_cause", "prevention_rule", "verification", "saved_lesson"]
GateEventKind = Literal[
    "mistake_opened",
    "mistake_closed",
    "mistake_expired",
    "gate_retry",
    "gate_carry_over",
    "gate_degraded_bypass",
    "failure_disclosed",
    "false_claim",
    "loop_stopped",
    "rule_added",
    "rule_refused",
    "rule_removed",
    "rule_waived",
    "call_blocked",
    "gate_fault",
]


class GateEvent(Record):
    """One action of the gate. The agent can read the log from any conversation, so it has no text or arguments."""

    time: Time
    event: GateEventKind = Field(
        description="`mistake_*`: an incident's transitions. `gate_retry`, `gate_carry_over`, `gate_degraded_bypass` "
        "and `failure_disclosed`: the steps of formal closure. `gate_fault`: an error in the gate or its backlog."
    )
    session: str = ""
    incident: str | None = None
    trigger: IncidentTrigger | None = None
    attempt: int = Field(0, description="The revisions and carry-overs of the incident so far.")
    missing: list[ClosurePart] = Field([])
    reason: str = Field("", description="The cause. For `mistake_closed`: `learned`, `owned` or `mended`.")
    tool: str | None = None
    rule: str | None = None


GATE_EVENT_LOG = LogFile(GateConfig.model_fields["event_log_relative_path"].default, GateEvent)


def get_gate_event_log(settings: GateConfig) -> LogFile[GateEvent]:
    return GATE_EVENT_LOG.bind_path(settings.event_log_relative_path)


class FailedCall(Record):
    """The redacted fields of a failed call that are needed to detect its recovery after a restart."""

    call_id: str
    at: Time
    tool: str
    args: dict[str, Any] = Field({})
    signature: str
    attempt: str = Field("", description="A short description of the call.")
    excerpt: str = ""
    exit_code: int | None = None
    lesson: str = Field("", description="The id of a lesson that already covered it.")
    mended: bool = False
    earlier: bool = Field(False, description="It happened in a turn before the current one.")


class Incident(Record):
    """All direct messages share one session, so an incident belongs to a speaker within it."""

    id: str
    session: str = Field(description="The host's session key.")
    speaker: Speaker
    sender: str = Field("", description="The sender's id, if `speaker` is `other`.")
    group: bool = False
    opened_at: Time
    trigger: IncidentTrigger
    correction: str = Field("", description="The owner's latest correction, redacted.")
    failures: list[FailedCall] = Field([])
    must_own: bool = Field(False, description="Closing it requires a formal reply, even after recovery.")
    attempts: int = Field(0, description="Its revisions and carry-overs so far.")
    missing: list[ClosurePart] = Field([], description="The closure parts that the last reply lacked.")
    revising: bool = Field(False, description="A revision was asked for, and the host has not shown that it runs.")
    carried: bool = Field(False, description="The end of the last turn has been counted.")
    on_turn: bool = Field(True, description="The session's latest turn is its speaker's.")
    baselines: dict[str, str] = Field({}, description="By lesson file: the name of its checksum file at `opened_at`.")
    contested: bool = Field(False, description="Another conversation has since written to a lesson file.")
    clean: bool = Field(True, description="Its turns contain no external sender's text and no network content.")
    last_call: str = Field("", description="The id of a call in its turns, by which forgetting finds its lesson.")


class IncidentTotals(Record):
    opened: int = 0
    closed: int = Field(0, description="Closed with a lesson saved.")
    mended: int = Field(0, description="Closed because the failed call later worked.")
    expired: int = Field(0, description="Ended under quiet closure with neither a lesson nor a working call.")
    bypassed: int = 0
    retries: int = 0
    carry_overs: int = 0


class JobCause(Record):
    """A failure or a rule that stops a job."""

    goal: str = Field(description="What the stopped call was trying to do.")
    description: str = Field(description="Redacted.")
    run_count: int = Field(0, description="The runs that failed with it. 0 for a rule.")
    is_reported: bool = False


class JobStatus(Record):
    """A scheduled job, or the heartbeat, that has not worked since `first_failed_at`."""

    name: str
    first_failed_at: Time
    last_run_at: Time
    failed_run_count: int = 0
    causes: dict[str, JobCause] = Field({}, description="By failure signature or rule id, oldest first.")
    alert_key: str = Field("", description="The outbox key of the last message about it.")
    is_from_transcript: bool = Field(False, description="The live events did not show its last failure.")


class Incidents(Document):
    """Open incidents, the totals of those that have ended, and failing jobs."""

    open: list[Incident] = Field([])
    totals: IncidentTotals = Field(default_factory=IncidentTotals)
    recent: list[GateEvent] = Field([], description="The last events of incidents, oldest first.")
    jobs: dict[str, JobStatus] = Field({}, description="By the host's job id.")


INCIDENTS = StateFile(".clawback/gate-incidents.json", Incidents)


class BacklogJob(Record):
    """Work that is too slow for a turn. It is stored before the verdict is sent, and removed on completion."""

    id: str
    at: Time
    session: str = ""
    text: str = Field(description="Redacted.")
    tries: int = 0
    retry_at: Time | None = None
    problem: str = Field("", description="The error of the last attempt.")

    def is_due(self, now: datetime) -> bool:
        return self.retry_at is None or self.retry_at <= now


class RuleJob(BacklogJob):
    """`text` is an order of the owner's that format 1 queued for drafting. Nothing queues one now."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["rule"] = "rule"


class LessonJob(BacklogJob):
    """`text` is the prevention rule of an incident that closed."""

    kind: Literal["lesson"] = "lesson"
    signatures: tuple[str, ...] = ()
    corrected: bool = False
    clean: bool = False
    event: str = ""


class NoticeJob(BacklogJob):
    """`text` is for the owner."""

    kind: Literal["notice"] = "notice"


class ClaimJob(BacklogJob):
    """`text` is a reply that its turn's calls may contradict."""

    kind: Literal["claim"] = "claim"
    evidence: str = Field(description="The request and the calls, redacted.")


AnyBacklogJob = RuleJob | LessonJob | NoticeJob | ClaimJob


class Backlog(Document):
    """The jobs that the gate has deferred until after their turns."""

    jobs: list[AnyBacklogJob] = Field([])


BACKLOG = StateFile(".clawback/gate-backlog.json", Backlog)


@contextmanager
def warn_on_write_error(path: Path) -> Iterator[None]:
    """Print an `OSError` from writing `path` as a warning, so that a full disk cannot change a verdict."""
    try:
        yield
    except OSError as error:
        print_warning(
            f"Cannot write {path}: {error.strerror}. Verdicts are unaffected. Check its disk and permissions."
        )


def log_gate_event(
    ctx: Context, settings: GateConfig, kind: GateEventKind, session: str, *, reason: str = "", **fields: Any
) -> GateEvent:
    event = GateEvent(event=kind, session=session, reason=redact_text(reason), **({"time": ctx.now} | fields))
    log = get_gate_event_log(settings)
    with warn_on_write_error(log.get_path(ctx)):
        log.append_records(ctx, event, sync=False)
    return event


def enqueue_jobs(ctx: Context, *jobs: AnyBacklogJob) -> None:
    """Add `jobs` to the backlog that `runtime-gate catch-up` processes. A job whose id is queued is skipped."""
    with warn_on_write_error(BACKLOG.get_path(ctx)), BACKLOG.edit_state(ctx) as backlog:
        known_ids = {job.id for job in backlog.jobs}
        backlog.jobs += {job.id: job for job in jobs if job.id not in known_ids}.values()


class CachedStateFile[M: BaseModel]:
    """An in-memory cache of a `StateFile`, for verdicts that must neither wait for the disk nor depend on it.

    A read costs one `stat` while the file is unchanged. A write is not synced, so it survives only a crash of the
    process. A timer thread syncs it and the last good copy `_SYNC_DELAY_SECONDS` later.
    """

    def __init__(self, ctx: Context, file: StateFile[M]) -> None:
        self._ctx, self._file, self.path = ctx, file, file.get_path(ctx)
        self._value: M | None = None
        self.fingerprint: FileFingerprint | None = None
        self._sync_timer: threading.Timer | None = None

    def read_state(self) -> M:
        """Return the same object until the file's fingerprint changes."""
        if (fingerprint := get_file_fingerprint(self.path)) != self.fingerprint or self._value is None:
            self._value, self.fingerprint = self._file.read_state(self._ctx), fingerprint
        return self._value

    @contextmanager
    def edit_state(self) -> Iterator[M]:
        """As `StateFile.edit_state`. In a dry run, or if the disk is full or read-only, only the cache changes."""
        with ExitStack() as stack:
            is_locked = False
            with warn_on_write_error(self.path):
                stack.enter_context(hold_lock(self._ctx, self.path, timeout=_LOCK_TIMEOUT_SECONDS))
                is_locked = True
            value = self.read_state()
            original_json = value.model_dump_json()
            self._value = None  # if the block raises, the next read reloads the file
            yield value
            if is_locked and not self._ctx.dry_run and value.model_dump_json() != original_json:
                with warn_on_write_error(self.path):
                    self._file.write_state(self._ctx, value, sync=False)
                    self._schedule_sync()
            self._value, self.fingerprint = value, get_file_fingerprint(self.path)

    def sync_state(self) -> None:
        """Run a pending sync immediately, and cancel its timer."""
        if timer := self._sync_timer:
            timer.cancel()
            with warn_on_write_error(self.path), hold_lock(self._ctx, self.path):
                self._sync_timer = None
                self._file.write_state(self._ctx, self._file.read_state(self._ctx))

    def _schedule_sync(self) -> None:
        if self._sync_timer is None:
            self._sync_timer = threading.Timer(_SYNC_DELAY_SECONDS, self.sync_state)
            self._sync_timer.daemon = True
            self._sync_timer.start()


def delete_conversation(ctx: Context, turns: Sequence[Turn]) -> list[str]:
    """Delete the rules, incidents, jobs and notices derived from `turns`. Return the ids of the deleted rules.

    The resident gate receives only a session key, which conversations share, so timestamps identify their records.
    """
    with BACKLOG.edit_state(ctx) as backlog:
        backlog.jobs = [job for job in backlog.jobs if not _is_during_turns(turns, job.session, job.at)]
    with INCIDENTS.edit_state(ctx) as incidents:
        incidents.open = [
            incident for incident in incidents.open if not _is_during_turns(turns, incident.session, incident.opened_at)
        ]
    owner_turns = [turn for turn in turns if turn.speaker == "owner"]
    with RULES.edit_state(ctx) as rules:
        all_rules = (*rules.rules, *(entry.rule for entry in rules.removed))
        stated_rules = [rule for rule in all_rules if _is_stated_in_turns(owner_turns, rule)]
        deleted_ids = [rule.id for rule in rules.rules if rule in stated_rules]
        rules.rules = [rule for rule in rules.rules if rule not in stated_rules]
        rules.removed = [entry for entry in rules.removed if entry.rule not in stated_rules]
        rules.questions = [question for question in rules.questions if question.remove not in deleted_ids]
    _delete_notice_texts(ctx, turns, stated_rules)
    return deleted_ids


def _is_during_turns(turns: Sequence[Turn], session_key: str, timestamp: datetime) -> bool:
    return any(
        turn.session_key in (session_key, "")
        and turn.started - CLOCK_TOLERANCE <= timestamp <= turn.ended + CLOCK_TOLERANCE
        for turn in turns
    )


def _is_stated_in_turns(turns: Sequence[Turn], rule: Rule) -> bool:
    return rule.source == "chat" and any(
        rule.event == turn.id
        or (
            _is_during_turns([turn], rule.session, rule.created_at)
            and set(rule.words.split()) <= set(redact_text(turn.request).split())
        )
        for turn in turns
    )


def _delete_notice_texts(ctx: Context, turns: Sequence[Turn], rules: Sequence[Rule]) -> None:
    """Erase the outbox messages about `rules`, and about the rejected instructions and the false claims in `turns`."""
    events = get_gate_event_log(load_config(ctx).gate).read_records(ctx, archived=True)
    claim_events = (
        event for event in events if event.event == "false_claim" and _is_during_turns(turns, event.session, event.time)
    )
    notice_ids = {f"notice-{event.reason}" for event in claim_events} | {f"notice-rule-{rule.id}" for rule in rules}
    owner_turns = [turn for turn in turns if turn.speaker == "owner"]
    refusal_prefixes = tuple(f"notice-no-rule-{compute_digest(turn.id, 8)}" for turn in owner_turns)

    def is_derived(message_id: str, text: str) -> bool:
        if message_id in notice_ids or message_id.startswith(refusal_prefixes):
            return True
        if not (text and message_id.startswith(("notice-rule-", "notice-no-rule-"))):
            return False
        quote = text.partition('"')[2].partition('"')[0].removesuffix("…") or text
        is_quoted = "no-rule" in message_id and any(quote in redact_text(turn.request) for turn in owner_turns)
        return is_quoted or any(rule.quote in text for rule in rules)

    with OUTBOX.edit_state(ctx) as outbox:
        for message in outbox.letters.values():
            if is_derived(message.id, message.text):
                message.text, message.state = "", "withdrawn" if message.state == "waiting" else message.state
    OUTBOX_HISTORY.delete_records(ctx, lambda message: is_derived(message.id, message.text))
