"""The input of a run: reader results, the owner's adjustments, and the sessions that the permission boundary allows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum

from clawback.config.schema import DreamingConfig, PermissionBoundary
from clawback.conversation.results import ReaderResult, get_new_reader_results, get_reader_results
from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.records import ProcessedKeys
from clawback.core.stdio import print_stderr
from clawback.dreaming.store import SessionExclusion
from clawback.host.sessions import parse_session_key
from clawback.lessons.lesson import Evidence, Lesson, Scope
from clawback.lessons.store import LessonStore
from clawback.text.formatting import truncate_line
from clawback.text.strings import compute_digest, normalize_text
from clawback.turns import Turn
lazy from clawback.config.loading import load_config
lazy from clawback.conversation.planning import ReadingOptions
lazy from clawback.conversation.reader import ConversationReader, ReaderContext
lazy from clawback.evidence.credentials import redact_credentials
lazy from clawback.gate.incidents import list_corrections
lazy from clawback.host.feed import Feed
lazy from clawback.lessons.learning import LESSONS_SECTION
lazy from clawback.model.backends import is_model_available

SCOPES: tuple[Scope, ...] = ("session", "agent", "user", "global")  # narrowest first
get_scope_rank = SCOPES.index

_MAX_PREFERRED_CHARS = 200

REVIEW_WINDOW = timedelta(days=45)  # Older input is not shown to the model.

_RECENT_WINDOW = timedelta(days=7)
_MAX_DISCOVERED_COUNT = 40


def is_boundary_disabled(boundary: PermissionBoundary) -> bool:
    return boundary.personal_mode or not boundary.enforce


def can_read_scope(scope: Scope, boundary: PermissionBoundary) -> bool:
    return is_boundary_disabled(boundary) or get_scope_rank(scope) >= get_scope_rank(boundary.target_scope)


def can_write_scope(scope: Scope, boundary: PermissionBoundary) -> bool:
    return is_boundary_disabled(boundary) or get_scope_rank(scope) <= get_scope_rank(boundary.target_scope)


def is_promoted_by_run(lesson: Lesson) -> bool:
    return any(tag.startswith("dream-run:") for tag in lesson.tags)


def get_chat_key(session_key: str, agent: str) -> str:
    """Return `session_key`, or the key that all direct messages share if it is empty."""
    return session_key or f"agent:{agent}:main"


def get_supported_scope(
    evidence: Sequence[Evidence], support_count: int, agent: str, boundary: PermissionBoundary
) -> tuple[Scope, str]:
    """Return the widest scope that `evidence` supports, and its target.

    One conversation supports only its chat, whose key persists after `/new`. A group, job or subagent has no later
    turn in which a session lesson could be recalled, so its scope is always `agent`.
    """
    chat_keys = {get_chat_key(evidence_item.session_key, agent) for evidence_item in evidence if evidence_item.clean}
    chat_key = chat_keys.pop() if len(chat_keys) == 1 else ""
    parsed_key = parse_session_key(chat_key)
    is_direct_chat = chat_key and not parsed_key.is_group and not parsed_key.speaker
    if is_direct_chat and (support_count == 1 or not can_write_scope("agent", boundary)):
        return "session", chat_key
    return "agent", ""


class AdjustmentMark(StrEnum):
    """A processing step of an adjustment. The value is the prefix of its key in `DreamState.processed`."""

    REVIEWED = ""
    COMPARED = "compared-"  # It was in a full comparison.
    EXPLAINED = "explained-"  # A pattern or a lesson covers it, so it is not shown again.
    PROPOSED = "proposed-"  # The `self-correction` stage has stored a finding for it.


@dataclass(frozen=True)
class Adjustment:
    """A correction or a minor change request from the owner."""

    key: str
    preferred: str
    evidence: Evidence
    sender_name: str
    is_minor: bool
    has_lesson: bool  # The reader also returned a lesson for the same message.

    @property
    def at(self) -> datetime:
        return self.evidence.at

    def has_mark(self, processed_keys: ProcessedKeys, mark: AdjustmentMark = AdjustmentMark.REVIEWED) -> bool:
        return processed_keys.is_processed(mark + self.key, self.at)

    def set_mark(self, processed_keys: ProcessedKeys, mark: AdjustmentMark) -> None:
        processed_keys.mark_processed(mark + self.key, self.at)


def list_adjustments(results: Iterable[ReaderResult], agent: str) -> list[Adjustment]:
    """Return each adjustment once, oldest first, without those that may derive from external content."""
    adjustments_by_key: dict[str, Adjustment] = {}
    for result in results:
        lesson_turn_ids = {
            finding.message.event
            for finding in result.findings
            if finding.section == LESSONS_SECTION and finding.message
        }
        for correction in list_corrections(result, include_minor=True):
            finding = correction.finding
            if finding.is_held or finding.message is None:
                continue
            evidence = Evidence.from_source(
                result, agent, correction.turn_id, correction.at, clean=True, quote=finding.quote
            )
            key = compute_digest(ascii((correction.turn_id, correction.at.timestamp(), normalize_text(finding.quote))))
            adjustments_by_key[key] = Adjustment(
                key=key,
                preferred=truncate_line(" ".join(correction.preferred.split()), _MAX_PREFERRED_CHARS),
                evidence=evidence,
                sender_name=finding.message.sender_name,
                is_minor=correction.is_minor,
                has_lesson=correction.turn_id in lesson_turn_ids,
            )
    return sorted(adjustments_by_key.values(), key=lambda adjustment: adjustment.at)


@dataclass
class RunInput:
    results: list[ReaderResult] = field(default_factory=list)
    unapplied_results: list[ReaderResult] = field(default_factory=list)  # whose lessons `ace-learn` has not applied
    files: Sequence[str] = ()
    turns: list[Turn] = field(default_factory=list)  # of `files`
    error: str = ""  # why some of `turns` is unread


def load_run_input(store: LessonStore, files: Sequence[str] = (), *, include_deleted: bool = False) -> RunInput:
    """Load the stored results, or the turns of `files`, which `read_transcript_files` converts to results."""
    ctx = store.ctx
    if not files:
        results = [result for result in get_reader_results(ctx) if result.conversation not in store.forgotten]
        unapplied_sequences = {result.sequence for result in get_new_reader_results(ctx, LESSONS_SECTION)}
        return RunInput(results, [result for result in results if result.sequence in unapplied_sequences])
    feed = Feed(ctx, files, include_deleted=include_deleted)
    turns = [
        turn
        for turn in redact_credentials(feed.iter_turns())
        if turn.audience.is_recorded and turn.conversation not in store.forgotten
    ]
    feed.report_problems()
    return RunInput(files=files, turns=turns)


def read_transcript_files(
    ctx: Context, run_input: RunInput, sessions: Sequence[str], reader_context: ReaderContext
) -> None:
    """Run the reader on the unread turns of `sessions`. Its results are staged, so `ace-learn` applies none."""
    if is_model_available(ctx):
        options = ReadingOptions(files=tuple(run_input.files), model=load_config(ctx).dreaming.nightly_cycle.model)
        with hold_lock(ctx, "ace-learn"):  # `ace-learn` writes the same results.
            reader = ConversationReader(ctx, options, reader_context, is_staged=True)
            for turn in run_input.turns:
                if turn.session in sessions:
                    reader.add_turn(turn)
            report = reader.read_conversations()
        run_input.error = " ".join(report.errors)
        for note in report.notes:
            print_stderr(note)
    conversations = {turn.conversation for turn in run_input.turns if turn.session in sessions}
    run_input.results = [
        result for result in get_reader_results(ctx, of_files=True) if result.conversation in conversations
    ]
    run_input.unapplied_results = [result for result in run_input.results if result.is_staged]


@dataclass
class Attachment:
    attached: dict[str, Scope] = field(default_factory=dict)
    excluded: list[SessionExclusion] = field(default_factory=list)


def attach_sessions(sessions: Mapping[str, Scope | None], settings: DreamingConfig) -> Attachment:
    """Select up to `maxSessions` of `sessions`, in order. A session whose scope is None is excluded."""
    boundary, attachment = settings.permission_boundary, Attachment()
    for session, known_scope in sessions.items():
        scope: Scope | None = known_scope or ("session" if is_boundary_disabled(boundary) else None)
        if scope is None:
            reason = "unresolved_acl"
        elif not can_read_scope(scope, boundary):
            reason = f"acl_{scope}_too_private_for_{boundary.target_scope}"
        elif len(attachment.attached) == settings.max_sessions:
            reason = "max_sessions"
        else:
            attachment.attached[session] = scope
            continue
        attachment.excluded.append(SessionExclusion(session_id=session, reason=reason))
    return attachment


def get_session_scopes(lessons: Iterable[Lesson]) -> dict[str, Scope]:
    """Return the narrowest scope among each session's lessons.

    Global lessons are ignored, and so are those that a run limited to `session` because of insufficient evidence.
    """
    scopes: dict[str, Scope] = {}
    for lesson in lessons:
        if lesson.scope != "global" and not (lesson.scope == "session" and is_promoted_by_run(lesson)):
            for session in {lesson.scope_target, *(evidence_item.session for evidence_item in lesson.evidence)} - {""}:
                scopes[session] = min(scopes.get(session, "user"), lesson.scope, key=get_scope_rank)
    return scopes


def discover_sessions(results: Iterable[ReaderResult], processed_keys: ProcessedKeys, now: datetime) -> list[str]:
    """Return the sessions with an unreviewed adjustment, then the other recent ones, each newest first.

    Job sessions sort last, because a scheduled job creates sessions at a high rate.
    """
    sort_keys: dict[str, tuple[bool, bool, float]] = {}
    for result in (result for result in results if now - REVIEW_WINDOW < result.ended and result.started <= now):
        has_unreviewed = any(
            not adjustment.has_mark(processed_keys) and adjustment.at <= now
            for adjustment in list_adjustments([result], "")
        )
        if has_unreviewed or result.ended >= now - _RECENT_WINDOW:
            is_job = parse_session_key(result.session_key).speaker is not None
            sort_key = not has_unreviewed, is_job, -result.ended.timestamp()
            sort_keys[result.session] = min(sort_key, sort_keys.get(result.session, sort_key))
    return sorted(sort_keys, key=sort_keys.__getitem__)[:_MAX_DISCOVERED_COUNT]
