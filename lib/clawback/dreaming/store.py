"""The stored runs and pending changes, `.clawback/dreams.json`.

The lesson journal is authoritative for promotions and rollbacks, and `read_dream_state` replays it into the runs.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from clawback.config.schema import Profile, Stage
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock
from clawback.core.logs import record_event
from clawback.core.records import Document, ProcessedKeys, Record, Time
from clawback.core.state import StateFile
from clawback.lessons.journal import JOURNAL, read_entries_after
from clawback.lessons.lesson import MERGE_SOURCE, Draft, Evidence, Scope
from clawback.text.formatting import format_suggestion
lazy from clawback.lessons.store import LessonStore
lazy from clawback.outbox.store import OUTBOX, OUTBOX_HISTORY, read_outbox

CandidateOperation = Literal["add", "supersede", "delete", "merge", "boost"]
RunStatus = Literal["running", "gated", "promoted", "quarantined", "failed", "rolled_back"]
CandidateStatus = Literal["proposed", "gated_ok", "gated_block", "applied", "rolled_back", "skipped"]
StepStatus = Literal["ok", "partial", "skipped", "failed"]
SignalSource = Literal["task_success", "feedback_proxy", "blended", "given", "none"]
Decision = Literal["keep", "rollback", "insufficient_data"]
VALIDATION_FAILED = "shadow_validation_failed"

MAX_RUN_COUNT = 120
_MAX_FINDING_COUNT = 500
_FINDING_RETENTION = timedelta(days=60)

GO_LIVE_OFFER_ID = "dream-go-live"  # also the message's `effect`, which dispatches the answer

MERGED_NOTE = "It was merged with similar lessons, to fit the brief."


class CamelCaseRecord(Record):
    """A record that is stored and printed with camelCase keys."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    def dump_json_fields(self, *excluded_fields: str) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude=set(excluded_fields))


class EvidenceSummary(CamelCaseRecord):
    """The support for a candidate. Only evidence with `clean` set counts."""

    sessions: list[str] = Field(default_factory=list, description="Conversations, each counted once.")
    day_count: int = Field(0, description="The owner's local days with evidence.")
    agent_count: int = 0
    latest: Time | None = None
    rationale: str = ""

    @property
    def count(self) -> int:
        """The support count. A conversation that spans several days counts once per day."""
        return max(len(self.sessions), self.day_count)

    @classmethod
    def from_evidence(cls, evidence: Iterable[Evidence], rationale: str = "") -> Self:
        clean_evidence = [
            evidence_item for evidence_item in evidence if evidence_item.clean and evidence_item.conversation
        ]
        return cls(
            sessions=sorted({evidence_item.conversation for evidence_item in clean_evidence}),
            agent_count=len({evidence_item.agent for evidence_item in clean_evidence} - {""})
            or int(bool(clean_evidence)),
            latest=max((evidence_item.at for evidence_item in clean_evidence), default=None),
            rationale=rationale,
        )


class Candidate(CamelCaseRecord):
    """A change that passes or fails the gates atomically: a merge includes the retirement of its sources."""

    entry_id: str = ""
    stage: Stage
    op: CandidateOperation
    scope: Scope = Field(description="The scope that it writes.")
    payload: Draft | None = Field(None, description="The lesson to add.")
    target: str = Field("", description="The id of the lesson that is updated or merged into.")
    retires: list[str] = Field(default_factory=list)
    evidence: EvidenceSummary = Field(default_factory=EvidenceSummary)
    needs_support: bool = Field(True, description="False if it adds no claim, or the owner wrote its lesson.")
    pre_hash: dict[str, str] = Field(default_factory=dict, description="The hashes of its input lessons.")
    status: CandidateStatus = "proposed"
    reason: str = Field("", description="The gate that blocked it.")
    detail: str = ""
    post_hash: dict[str, str] = Field(default_factory=dict, description="The hashes of the lessons after promotion.")
    reverse_plan: dict[str, Literal["remove", "revive", "restore"]] = Field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status not in ("proposed", "gated_block")


class SessionExclusion(CamelCaseRecord):
    session_id: str
    reason: str


class StepSummary(CamelCaseRecord):
    stage: Stage
    status: StepStatus = "ok"
    proposals: int = 0
    note: str = Field("", description="The failure's cause, or the discarded items.")
    used_model: bool = Field(False, description="The run's model call had a question for it.")


class ChangeAudience(CamelCaseRecord):
    """The turns to which a run's changes are visible."""

    everyone: bool = False
    owner: bool = Field(False, description="The owner's direct turns and scheduled jobs.")
    session_keys: list[str] = Field(default_factory=list)


class WindowMetrics(CamelCaseRecord):
    """The outcome counts and rates of one observation window."""

    sessions: int = Field(0, description="Conversations, each counted once per day.")
    tasks: int = 0
    successes: int = 0
    praise: int = Field(0, description="Replies that the owner's next message did not correct.")
    corrections: int = 0
    retry_rate: float | None = Field(None, description="The share of tasks in which a call failed.")
    success_rate: float | None = None
    effect_score: float = 0
    signal_source: SignalSource = "none"


class Observation(CamelCaseRecord):
    at: Time
    decision: Decision
    reason: str
    window_start: Time
    window_elapsed: bool
    baseline: WindowMetrics
    after: WindowMetrics
    z: float = Field(0, description="The size of the regression, in standard errors.")
    had_main_look: bool = Field(False, description="The one test with the lower z threshold has been made.")
    final: bool = Field(False, description="The sample is large enough, or the period has ended.")


class RunCost(CamelCaseRecord):
    calls: int = 0
    tokens: int = 0
    usd_proxy: float = 0


class RunMetrics(CamelCaseRecord):
    cost: RunCost = Field(default_factory=RunCost)
    wall_seconds: float = 0
    open_contradictions: int = 0
    active_facts: int = 0
    outcome: Observation | None = Field(None, description="The latest decision.")
    earlier_outcomes: list[Observation] = Field(default_factory=list)


class DreamRun(CamelCaseRecord):
    dream_run_id: str
    status: RunStatus = "running"
    reason: str = Field("", description="The reason for `status`.")
    shadow: bool = True
    is_replayed: bool = Field(False, description="It was made afterwards, from the history up to `startedAt`.")
    has_input: bool = Field(False, description="It reviewed adjustments or lessons that no earlier run had.")
    started_at: Time
    finished_at: Time | None = None
    input_store_revision: int = 0
    steering_profile: Profile = "personal"
    session_ids: list[str] = Field(default_factory=list)
    excluded_sessions: list[SessionExclusion] = Field(default_factory=list)
    step_summaries: list[StepSummary] = Field(default_factory=list)
    timed_out: bool = False
    candidates: list[Candidate] = Field(default_factory=list)
    metrics_summary: RunMetrics = Field(default_factory=RunMetrics)
    audience: ChangeAudience = Field(default_factory=ChangeAudience)
    promoted_at: Time | None = None
    promoted_revision: int | None = Field(None, description="The entry of the lessons' journal that holds its changes.")
    observing: bool = False
    undone: list[str] = Field(default_factory=list, description="The ids of the reverted lessons.")
    rolled_back_at: Time | None = None

    @property
    def author(self) -> str:
        """The run's name in the lesson journal, and the tag on its lessons."""
        return f"dream-run:{self.dream_run_id}"

    @property
    def passed(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.passed]

    @property
    def changed_lesson_ids(self) -> list[str]:
        return list(dict.fromkeys(lesson_id for candidate in self.candidates for lesson_id in candidate.reverse_plan))

    def record_promotion(self, revision: int, at: datetime) -> None:
        self.status, self.reason, self.observing = "promoted", "", self.audience != ChangeAudience()
        self.promoted_revision, self.promoted_at = revision, at
        for candidate in self.passed:
            candidate.status = "applied" if candidate.reverse_plan else "skipped"

    def record_rollback(self, lesson_ids: Iterable[str], at: datetime, reason: str) -> None:
        """Mark `lesson_ids` as reverted. The status stays `promoted` until all changed lessons are."""
        self.undone = sorted({*self.undone, *lesson_ids})
        self.rolled_back_at, self.reason, self.observing = at, reason, False
        for candidate in self.passed:
            if set(candidate.reverse_plan) <= set(self.undone):
                candidate.status = "rolled_back"
        if set(self.changed_lesson_ids) <= set(self.undone):
            self.status = "rolled_back"


class PendingFinding(Record):
    """A draft that is not in the lesson store yet. It accumulates evidence across runs."""

    stage: Stage
    draft: Draft
    at: Time = Field(description="When it last gained evidence.")
    read_as: Scope = Field("agent", description="The narrowest scope among the sessions that it came from.")
    replaces: str = Field("", description="The lesson that it overrules.")
    sources: list[str] = Field(default_factory=list, description="The lessons that it generalises or merges.")
    passed: bool | None = Field(None, description="Whether it passed the gates when it was last proposed.")


class PendingRetirement(Record):
    """A live lesson that the review found to be contradicted or limited to a date."""

    stage: Stage
    lesson_id: str
    stated_at: Time = Field(description="When the lesson was last stated.")
    successor_id: str = ""
    due_at: Time | None = None
    evidence: EvidenceSummary
    pre_hash: dict[str, str]


class DreamState(Document):
    """The nightly runs, oldest first, and the state that they share."""

    format: int = 2
    runs: list[DreamRun] = Field(default_factory=list)
    findings: list[PendingFinding] = Field(default_factory=list)
    retirements: list[PendingRetirement] = Field(default_factory=list)
    # Separate sets, so that a bulk import of lessons cannot move the watermark past unreviewed adjustments.
    processed: ProcessedKeys = Field(default_factory=ProcessedKeys, description="The reviewed adjustments.")
    processed_lessons: ProcessedKeys = Field(default_factory=ProcessedKeys, description="The reviewed lesson texts.")
    failed_prompts: dict[str, int] = Field({}, description="The runs in which the last prompt failed, by its digest.")
    offered_at: Time | None = Field(None, description="When the owner was asked whether to go live.")
    validated_at: Time | None = Field(None, description="When shadow validation let this agent go live.")
    journal_revision: int = Field(0, description="The last journal revision replayed into `runs`.")

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, document: Any) -> Any:
        """Copy `read` of format 1, which mixes adjustment and lesson digests, to both processed key sets."""
        if isinstance(document, dict) and "read" in document:
            document = document | {"processed_lessons": {"keys": document["read"]}}
        return ProcessedKeys.migrate_document(document, "read")

    def get_run(self, run_id: str) -> DreamRun:
        runs_by_id = {run.dream_run_id: run for run in self.runs}
        if run_id not in runs_by_id:
            raise ClawbackError(
                f"Unknown run id {run_id!r}.{format_suggestion(run_id, runs_by_id)} See `dream-run status`."
            )
        return runs_by_id[run_id]


DREAM_STATE = StateFile(".clawback/dreams.json", DreamState)


def read_dream_state(ctx: Context) -> DreamState:
    """Read the state without a lock, and replay the journal entries after `journal_revision`.

    The result is therefore correct after a crash or `clawback lessons undo`.
    """
    dreams = DREAM_STATE.read_state(ctx)
    if dreams.runs and (journal_path := JOURNAL.get_path(ctx)).exists():
        runs_by_author = {run.author: run for run in dreams.runs}
        journal_bytes = journal_path.read_bytes()
        for entry in read_entries_after(ctx, dreams.journal_revision, journal_bytes[: journal_bytes.rfind(b"\n") + 1]):
            if entry.reverses is not None:
                for run in (run for run in dreams.runs if run.promoted_revision == entry.reverses):
                    run.record_rollback(
                        (operation.id for operation in entry.operations), entry.at, entry.reason or "undone"
                    )
            elif (promoted_run := runs_by_author.get(entry.by)) and promoted_run.promoted_revision is None:
                promoted_run.record_promotion(entry.revision, entry.at)
            dreams.journal_revision = entry.revision
    return dreams


@contextmanager
def edit_dream_state(ctx: Context) -> Iterator[DreamState]:
    """Hold the `dream-run` lock, and write the state on exit if it changed."""
    with hold_lock(ctx, "dream-run"):
        dreams = read_dream_state(ctx)
        original_json = dreams.model_dump_json()
        for run in (run for run in dreams.runs if run.status == "running"):
            run.status, run.reason = "failed", "interrupted"  # A live run would hold the lock.
        yield dreams
        if dreams.model_dump_json() != original_json:
            _evict_old_records(ctx, dreams)
            DREAM_STATE.write_state(ctx, dreams)


def _evict_old_records(ctx: Context, dreams: DreamState) -> None:
    retention_cutoff = ctx.now - _FINDING_RETENTION
    recent_findings = sorted(
        (finding for finding in dreams.findings if finding.at > retention_cutoff), key=lambda finding: finding.at
    )
    if evicted_count := len(dreams.findings) - len(recent_findings[-_MAX_FINDING_COUNT:]):
        record_event(ctx, "dream_findings_dropped", count=evicted_count)
    dreams.findings = recent_findings[-_MAX_FINDING_COUNT:]
    # Rolled-back runs are retained, because `check_rollback_history` reads them.
    for run in [run for run in dreams.runs[:-MAX_RUN_COUNT] if not (run.observing or run.rolled_back_at)]:
        record_event(ctx, "dream_run_dropped", id=run.dream_run_id, status=run.status, revision=run.promoted_revision)
        dreams.runs.remove(run)


def withdraw_pending_fixes(ctx: Context) -> None:
    """Block the pending fixes of format 1, which accepted fixes that bypass a refusal.

    `ace-learn` reads the same calls, and learns the fixes that the current checks accept.
    """
    if not DREAM_STATE.get_path(ctx).exists():
        return
    with edit_dream_state(ctx) as dreams:
        dreams.findings = [finding for finding in dreams.findings if finding.draft.source != "fix"]
        for candidate in (candidate for run in dreams.runs if run.status == "gated" for candidate in run.passed):
            if candidate.payload and candidate.payload.source == "fix":
                candidate.status, candidate.reason = "gated_block", "unfit"
                candidate.detail = "An earlier release found this fix, under weaker rules."


def get_rollback_key(run: DreamRun) -> str:
    return f"rollback-{run.dream_run_id}"


def delete_conversation(store: LessonStore, conversation: str) -> int:
    """Delete the evidence from `conversation`, and the findings and candidates without other evidence.

    Return the number of deleted findings and candidates.
    """
    ctx = store.ctx
    if not DREAM_STATE.get_path(ctx).exists():
        return 0
    _restore_merged_lessons(store)
    deleted_count, message_ids = 0, {GO_LIVE_OFFER_ID}
    with edit_dream_state(ctx) as dreams:
        for finding in list(dreams.findings):
            if (stripped_draft := _remove_draft_evidence(finding.draft, conversation)) is None:
                dreams.findings.remove(finding)
                deleted_count += 1
            else:
                finding.draft = stripped_draft
        dreams.retirements = [
            retirement for retirement in dreams.retirements if conversation not in retirement.evidence.sessions
        ]
        for run in dreams.runs:
            retained_candidates = [
                candidate for candidate in run.candidates if _remove_candidate_evidence(candidate, conversation)
            ]
            deleted_count += len(run.candidates) - len(retained_candidates)
            if len(retained_candidates) < len(run.candidates) or any(
                candidate.op == "delete" for candidate in retained_candidates
            ):
                message_ids.add(f"notice-{get_rollback_key(run)}")
            run.candidates = retained_candidates
            run.session_ids = [session for session in run.session_ids if session != conversation]
            run.excluded_sessions = [
                exclusion for exclusion in run.excluded_sessions if exclusion.session_id != conversation
            ]
    _delete_quoting_messages(ctx, message_ids)
    return deleted_count


def _restore_merged_lessons(store: LessonStore) -> None:
    """Reactivate the remaining sources of each merged lesson that has been deleted."""
    with store.begin_change("dream-run", "a merged lesson was forgotten") as change:
        for lesson in store.lessons.values():
            if (
                lesson.status == "archived"
                and lesson.note == MERGED_NOTE
                and not change.get_lesson(lesson.superseded_by)
            ):
                change.update_lesson(lesson.id, "confirm", status="active", note="", superseded_by="")


def _delete_quoting_messages(ctx: Context, message_ids: set[str]) -> None:
    """Delete the rollback notices in `message_ids`, and the list of changes in the go-live offer."""
    if message_ids.intersection(read_outbox(ctx).letters):
        with OUTBOX.edit_state(ctx) as outbox:
            if offer := outbox.letters.get(GO_LIVE_OFFER_ID):
                offer.detail = "`dream-run status` lists the changes."
            for message_id in message_ids - {GO_LIVE_OFFER_ID}:
                outbox.letters.pop(message_id, None)
    OUTBOX_HISTORY.delete_records(ctx, lambda message: message.id in message_ids)


def _remove_candidate_evidence(candidate: Candidate, conversation: str) -> bool:
    """Remove `conversation` from `candidate`, and return whether to retain it. Only a payload holds text."""
    evidence_summary = candidate.evidence
    sessions = [session for session in evidence_summary.sessions if session != conversation]
    candidate.evidence = evidence_summary.model_copy(update={"sessions": sessions})
    if candidate.payload is None:
        return True
    candidate.payload = _remove_draft_evidence(candidate.payload, conversation)
    return candidate.payload is not None


def _remove_draft_evidence(draft: Draft, conversation: str) -> Draft | None:
    other_evidence = tuple(
        evidence_item for evidence_item in draft.evidence if evidence_item.conversation != conversation
    )
    if other_evidence == draft.evidence:
        return draft
    return (
        draft.model_copy(update={"evidence": other_evidence})
        if EvidenceSummary.from_evidence(other_evidence).sessions and draft.source != MERGE_SOURCE
        else None
    )
