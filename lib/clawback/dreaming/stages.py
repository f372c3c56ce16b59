"""The stages of a run, their shared context, and the pending findings from which they build candidates.

Each stage yields candidates, the best supported first, and none changes the lesson store.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice

from clawback.config.schedule import Schedule
from clawback.config.schema import DreamingConfig, Stage
from clawback.core.context import Context
from clawback.dreaming.gates import CandidateGates, SteeringRules
from clawback.dreaming.sessions import (
    Adjustment,
    AdjustmentMark,
    RunInput,
    can_read_scope,
    can_write_scope,
    get_scope_rank,
    get_supported_scope,
    is_promoted_by_run,
    list_adjustments,
)
from clawback.dreaming.snapshot import (
    BLOCKING_CONFLICT_SCORE,
    EXPIRED_NOTE,
    SCOPE_FIELDS,
    TOPIC_SIMILARITY,
    LessonSnapshot,
    extends_expiry,
    extract_literals,
    find_merge_error,
    get_conflict_score,
    has_conflicting_value,
    is_under_observation,
)
from clawback.dreaming.store import (
    MERGED_NOTE,
    Candidate,
    CandidateOperation,
    DreamState,
    EvidenceSummary,
    PendingFinding,
)
from clawback.lessons.curation import get_lesson_identity, get_rejection_reason, preview_fix_draft
from clawback.lessons.effect import EFFECTS, get_archive_reason
from clawback.lessons.journal import MAX_EVIDENCE_COUNT, Change
from clawback.lessons.lesson import Draft, Evidence, Lesson, Scope, get_statement_time, sort_evidence
from clawback.outbox.active_hours import load_schedule
from clawback.text.similarity import SimilarityIndex, extract_terms, find_conflicts, is_near_duplicate
from clawback.text.strings import normalize_text
lazy from clawback.config.loading import load_config
lazy from clawback.evidence.fixes import find_failures
lazy from clawback.lessons.learning import ResultApplier

MAX_PROPOSAL_COUNT = 40  # per stage

_MIN_IMPORTANCE_BY_STAGE = {"distill": 0.6, "self-correction": 0.65}
_LEARNED_FIELDS = ("text", "kind", "keywords", "signatures", "goals", "applies_to", "stated_by", "key", "expires_at")

_CONTRADICTION_PENALTY = 0.2

_DUPLICATE_SIMILARITY = 0.92
_MAX_MERGE_COUNT = 10
_MAX_COMPARED_COUNT = 30  # for each lesson


@dataclass
class DreamRunContext:
    ctx: Context
    snapshot: LessonSnapshot
    dreams: DreamState
    steering: SteeringRules
    stages: list[Stage]
    run_input: RunInput
    attached: dict[str, Scope]
    readable: dict[str, Scope]  # `attached`, and the other sessions that the boundary and the command line allow
    deadline: float  # by `time.monotonic`
    reserved_tokens: int = 0  # of the day's budget, which the run must not use
    replayed_until: datetime | None = None  # a replayed run excludes later input
    includes_earlier_findings: bool = False  # also propose those that passed earlier and are not promoted
    timed_out: bool = False

    @cached_property
    def settings(self) -> DreamingConfig:
        return load_config(self.ctx).dreaming

    @cached_property
    def gates(self) -> CandidateGates:
        return CandidateGates(self.settings, self.steering, self.snapshot, self.dreams.runs)

    @cached_property
    def schedule(self) -> Schedule:
        return load_schedule(self.ctx)

    @cached_property
    def adjustments(self) -> list[Adjustment]:
        """The adjustments of attached sessions, and the already reviewed ones of other readable sessions."""
        results = (result for result in self.run_input.results if result.session in self.readable)
        return [
            adjustment
            for adjustment in list_adjustments(results, self.ctx.agent)
            if self.is_visible(adjustment.at)
            and (adjustment.evidence.session in self.attached or adjustment.has_mark(self.dreams.processed))
        ]

    def is_visible(self, timestamp: datetime) -> bool:
        return self.replayed_until is None or timestamp < self.replayed_until

    def is_past_deadline(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() >= self.deadline
        return self.timed_out

    def count_days(self, evidence: Iterable[Evidence]) -> int:
        """Count the owner's local days that have clean evidence."""
        return len(
            {
                self.schedule.get_local_date(evidence_item.at)
                for evidence_item in evidence
                if evidence_item.clean and evidence_item.conversation
            }
        )

    def get_support(self, evidence: Sequence[Evidence], rationale: str = "") -> EvidenceSummary:
        return EvidenceSummary.from_evidence(evidence, rationale).model_copy(
            update={"day_count": self.count_days(evidence)}
        )


class PendingFindings:
    """The stored findings that the run's permission boundary allows. Each run rebuilds their candidates."""

    def __init__(self, context: DreamRunContext) -> None:
        self._context = context

    def add_finding(self, finding: PendingFinding) -> None:
        """Store `finding`, or add its evidence to the finding with the same text."""
        lesson_identity = get_lesson_identity(finding.draft)
        existing_finding = next(
            (
                stored_finding
                for stored_finding in self._list_readable_findings()
                if get_lesson_identity(stored_finding.draft) == lesson_identity
            ),
            None,
        )
        if existing_finding is None:
            self._context.dreams.findings.append(finding)
            return
        # A draft without clean evidence is overwritten.
        if not EvidenceSummary.from_evidence(existing_finding.draft.evidence).sessions:
            existing_finding.draft = finding.draft.model_copy(update={"evidence": existing_finding.draft.evidence})
        if finding.draft.evidence[-1].at >= existing_finding.draft.evidence[-1].at:
            existing_finding.draft = existing_finding.draft.model_copy(update={"expires_at": finding.draft.expires_at})
        existing_finding.read_as = min(existing_finding.read_as, finding.read_as, key=get_scope_rank)
        existing_finding.replaces = finding.replaces or existing_finding.replaces
        self.add_evidence(existing_finding, finding.draft.evidence)

    def add_evidence(self, finding: PendingFinding, evidence: Iterable[Evidence]) -> None:
        merged_evidence = sort_evidence(list({*finding.draft.evidence, *evidence}))[-MAX_EVIDENCE_COUNT:]
        if merged_evidence != finding.draft.evidence:
            finding.draft = finding.draft.model_copy(update={"evidence": merged_evidence})
            finding.at = self._context.ctx.now

    def remove_finding(self, finding: PendingFinding) -> None:
        dreams = self._context.dreams
        dreams.findings = [stored_finding for stored_finding in dreams.findings if stored_finding is not finding]

    def build_candidates(self, stage: Stage) -> Iterator[Candidate]:
        """Yield the candidates of `stage` by descending support, and remove superseded or no-op findings."""
        due_findings = [
            finding
            for finding in self._list_readable_findings()
            if finding.stage == stage and self._is_finding_due(finding)
        ]
        due_findings.sort(
            key=lambda finding: (
                -len(EvidenceSummary.from_evidence(finding.draft.evidence).sessions),
                -finding.draft.evidence[-1].at.timestamp(),
            )
        )
        for finding in due_findings:
            if not self._has_newer_conflict(finding.draft) and (candidate := _build_candidate(self._context, finding)):
                yield candidate
            else:
                self.remove_finding(finding)

    def _list_readable_findings(self) -> list[PendingFinding]:
        boundary = self._context.settings.permission_boundary
        return [finding for finding in self._context.dreams.findings if can_read_scope(finding.read_as, boundary)]

    @cached_property
    def _draft_similarity_index(self) -> tuple[SimilarityIndex[int], list[Draft]]:
        drafts = [finding.draft for finding in self._list_readable_findings()]
        similarity_index: SimilarityIndex[int] = SimilarityIndex()
        for draft_index, draft in enumerate(drafts):
            similarity_index.add_text(draft_index, draft.text)
        return similarity_index, drafts

    def _has_newer_conflict(self, draft: Draft) -> bool:
        """Return whether a finding with later evidence conflicts with `draft`."""
        (similarity_index, drafts), latest_time = (
            self._draft_similarity_index,
            EvidenceSummary.from_evidence(draft.evidence).latest,
        )
        similar_drafts = (
            drafts[draft_index] for draft_index in similarity_index.find_matches(draft.text, TOPIC_SIMILARITY)
        )
        conflict_times = (
            EvidenceSummary.from_evidence(similar_draft.evidence).latest
            for similar_draft in similar_drafts
            if get_conflict_score(draft, similar_draft) >= BLOCKING_CONFLICT_SCORE
        )
        return any(latest_time and conflict_time and conflict_time > latest_time for conflict_time in conflict_times)

    def _is_finding_due(self, finding: PendingFinding) -> bool:
        context = self._context
        is_attached = any(evidence_item.session in context.attached for evidence_item in finding.draft.evidence)
        return is_attached or finding.passed is None or (context.includes_earlier_findings and finding.passed)


def build_retirement_candidates(context: DreamRunContext, stage: Stage) -> Iterator[Candidate]:
    """Yield the pending retirements that are due. Remove those whose lessons were changed or restated."""
    snapshot = context.snapshot
    for retirement in [retirement for retirement in context.dreams.retirements if retirement.stage == stage]:
        lesson, hashes = snapshot.by_id.get(retirement.lesson_id), retirement.pre_hash
        is_unchanged = hashes.keys() <= snapshot.by_id.keys() and snapshot.hash_lessons(hashes) == hashes
        if (
            lesson is None
            or not is_unchanged
            or (not retirement.due_at and get_statement_time(lesson) > retirement.stated_at)
        ):
            context.dreams.retirements.remove(retirement)
        elif retirement.due_at is None or retirement.due_at <= (context.replayed_until or context.ctx.now):
            yield Candidate(
                stage=stage,
                op="delete",
                scope=lesson.scope,
                target=retirement.successor_id,
                retires=[lesson.id],
                evidence=retirement.evidence,
                needs_support=False,
                pre_hash=hashes,
            )


def record_verdicts(findings: list[PendingFinding], candidates: list[Candidate]) -> None:
    # A candidate that was only deferred counts as passed, so that the next run proposes it again.
    deferral_reasons = ("retire_share_exceeded", "overlaps_earlier_candidate", "write_scope_")
    verdicts_by_text = {
        candidate.payload.text: candidate.passed or candidate.reason.startswith(deferral_reasons)
        for candidate in candidates
        if candidate.payload
    }
    for finding in findings:
        finding.passed = verdicts_by_text.get(finding.draft.text, finding.passed)


def get_widened_scope(context: DreamRunContext, lesson: Lesson, evidence: tuple[Evidence, ...]) -> Scope:
    """Return the scope that `evidence` supports, for a promoted session lesson that is no longer observed."""
    if lesson.scope != "session" or not is_promoted_by_run(lesson) or is_under_observation(lesson):
        return lesson.scope
    return _get_scope(context, evidence)[0]


def _get_scope(context: DreamRunContext, evidence: tuple[Evidence, ...]) -> tuple[Scope, str]:
    support_count = context.get_support(evidence).count
    return get_supported_scope(evidence, support_count, context.ctx.agent, context.settings.permission_boundary)


def _build_candidate(context: DreamRunContext, finding: PendingFinding) -> Candidate | None:
    snapshot, draft = context.snapshot, finding.draft.model_copy(update={"general": False})
    has_expired = draft.expires_at is not None and draft.expires_at <= context.ctx.now
    if has_expired or not all(source in snapshot.by_id for source in finding.sources):
        return None
    # Simulate the promotion in a change that is never committed.
    outcome = snapshot.curator.learn_draft(Change(snapshot.all, snapshot.store.last_number, context.ctx.now), draft)
    duplicate = snapshot.all.get(outcome.lesson.id) if outcome.lesson else None
    if finding.stage == "consolidate":
        return _build_merge_candidate(context, finding, duplicate)
    if not outcome.has_changed and not get_rejection_reason(draft):
        return None
    if outcome.lesson and duplicate:
        return _build_boost_candidate(context, finding.stage, draft, duplicate, outcome.lesson)
    operation: CandidateOperation = "add"
    scope, scope_target = _get_scope(context, draft.evidence)
    if replaced_lesson := snapshot.by_id.get(finding.replaces):
        # The draft inherits the scope of `replaced_lesson`, so it must meet the threshold of that scope.
        operation, scope, scope_target = "supersede", replaced_lesson.scope, replaced_lesson.scope_target
    retires = [replaced_lesson.id] if replaced_lesson else []
    return Candidate(
        stage=finding.stage,
        op=operation,
        scope=scope,
        payload=draft.model_copy(update={"scope": scope, "scope_target": scope_target}),
        retires=retires,
        evidence=context.get_support(draft.evidence),
        pre_hash=snapshot.hash_lessons([*retires, *finding.sources]),
    )


def _build_merge_candidate(
    context: DreamRunContext, finding: PendingFinding, duplicate: Lesson | None
) -> Candidate | None:
    """Return the merge candidate for `finding`, or None if it is no longer valid.

    Revalidate the text, because a source may have been edited. `duplicate` already has that text.
    """
    sources = [context.snapshot.by_id[lesson_id] for lesson_id in finding.sources]
    if find_merge_error(sources, finding.draft.text) or (duplicate and duplicate not in sources):
        return None
    return Candidate(
        stage="consolidate",
        op="merge",
        scope=finding.draft.scope,
        payload=finding.draft,
        target=duplicate.id if duplicate else "",
        retires=[lesson.id for lesson in sources if lesson is not duplicate],
        evidence=context.get_support(finding.draft.evidence, MERGED_NOTE),
        needs_support=False,
        pre_hash=context.snapshot.hash_lessons(finding.sources),
    )


def _build_boost_candidate(
    context: DreamRunContext, stage: Stage, draft: Draft, duplicate: Lesson, updated_lesson: Lesson
) -> Candidate | None:
    has_new_support = updated_lesson.status == "active" and (
        duplicate.status != "active" or updated_lesson.conversation_count > duplicate.conversation_count
    )
    if not has_new_support and not extends_expiry(draft, duplicate):
        return None
    return Candidate(
        stage=stage,
        op="boost",
        scope=get_widened_scope(context, duplicate, updated_lesson.evidence),
        payload=draft,
        target=duplicate.id,
        evidence=context.get_support(updated_lesson.evidence, f"It repeats {duplicate.id}."),
        pre_hash=context.snapshot.hash_lessons([duplicate.id]),
    )


def propose_lessons(context: DreamRunContext) -> Iterator[Candidate]:
    """Propose the fixes in `run_input.files`, and the reader's lessons that `ace-learn` has not applied."""
    findings = PendingFindings(context)
    turns = [
        turn
        for turn in context.run_input.turns
        if turn.session in context.attached and context.is_visible(turn.started)
    ]
    for failure in find_failures(turns):
        if failure.fix and (draft := preview_fix_draft(context.snapshot.store, failure)):
            findings.add_finding(
                _build_finding(context, "distill", draft.model_copy(update={"tags": ("tool_failure",)}))
            )
    for draft, replaced_id in _list_unapplied_lessons(context):
        findings.add_finding(_build_finding(context, "distill", draft, replaced_id))
    return findings.build_candidates("distill")


def propose_corrections(context: DreamRunContext) -> Iterator[Candidate]:
    """Yield a preference candidate for each correction for which the reader returned no lesson."""
    findings, processed_keys = PendingFindings(context), context.dreams.processed
    for adjustment in context.adjustments:
        is_attached = adjustment.evidence.session in context.attached
        is_new = is_attached and not adjustment.has_mark(processed_keys, AdjustmentMark.PROPOSED)
        if is_new and adjustment.preferred and not (adjustment.is_minor or adjustment.has_lesson):
            draft = Draft(
                kind="preference",
                text=adjustment.preferred,
                stated_by=adjustment.sender_name,
                evidence=(adjustment.evidence,),
            )
            findings.add_finding(_build_finding(context, "self-correction", draft))
            adjustment.set_mark(processed_keys, AdjustmentMark.PROPOSED)
    return findings.build_candidates("self-correction")


def _list_unapplied_lessons(context: DreamRunContext) -> Iterator[tuple[Draft, str]]:
    """Apply the results to a change that is never committed. Yield each draft and the id that it replaces."""
    snapshot = context.snapshot
    change = Change(snapshot.all, snapshot.store.last_number, context.ctx.now)
    for result in context.run_input.unapplied_results:
        if result.session in context.attached:
            visible_result = result.model_copy(
                update={"findings": [finding for finding in result.findings if context.is_visible(finding.at)]}
            )
            ResultApplier(snapshot.curator, change, snapshot.store, visible_result, context.schedule).apply_operations()
    lessons = [lesson for lesson in change.modified_lessons.values() if lesson]
    replaced_ids = {lesson.superseded_by: lesson.id for lesson in lessons if lesson.id in snapshot.by_id}
    for lesson in (lesson for lesson in lessons if lesson.status != "archived"):
        known_evidence = snapshot.all[lesson.id].evidence if lesson.id in snapshot.all else ()
        if evidence := tuple(evidence_item for evidence_item in lesson.evidence if evidence_item not in known_evidence):
            fields = {name: getattr(lesson, name) for name in (*_LEARNED_FIELDS, "project", "importance")}
            yield Draft(evidence=evidence, **fields), replaced_ids.get(lesson.id, "")


def _build_finding(context: DreamRunContext, stage: Stage, draft: Draft, replaced_id: str = "") -> PendingFinding:
    fields = {
        "importance": max(_MIN_IMPORTANCE_BY_STAGE[stage], draft.importance),
        "source": draft.source or f"dream-{stage}",
    }
    return PendingFinding(
        stage=stage,
        draft=draft.model_copy(update=fields),
        at=context.ctx.now,
        read_as=min((context.attached[evidence_item.session] for evidence_item in draft.evidence), key=get_scope_rank),
        replaces=replaced_id,
    )


def propose_resolutions(context: DreamRunContext) -> Iterator[Candidate]:
    """Yield a retirement for the older lesson of each conflict, from the review or `find_contradictions`."""
    yield from build_retirement_candidates(context, "contradictions")
    for older_lesson, newer_lesson in context.snapshot.find_contradictions():
        is_owner_written = newer_lesson.verified or newer_lesson.source == "cli"
        has_direct_evidence = is_owner_written or (
            newer_lesson.conversation_count > 0 and newer_lesson.kind != "pattern"
        )
        has_higher_confidence = _get_confidence(newer_lesson) > round(
            _get_confidence(older_lesson) - _CONTRADICTION_PENALTY, 6
        )
        if has_direct_evidence and has_higher_confidence and not older_lesson.verified and not older_lesson.pinned:
            yield Candidate(
                stage="contradictions",
                op="delete",
                scope=older_lesson.scope,
                target=newer_lesson.id,
                retires=[older_lesson.id],
                evidence=EvidenceSummary.from_evidence(
                    newer_lesson.evidence, f"{newer_lesson.id} says otherwise, and is newer."
                ),
                needs_support=not is_owner_written,
                pre_hash=context.snapshot.hash_lessons([older_lesson.id, newer_lesson.id]),
            )


def _get_confidence(lesson: Lesson) -> float:
    return lesson.confidence if lesson.confidence is not None else 1 if lesson.verified else 0.5


def propose_consolidations(context: DreamRunContext) -> Iterator[Candidate]:
    """Propose the review's merges, merges of near-duplicates, and wider scopes for lessons that gained support."""
    yield from islice(PendingFindings(context).build_candidates("consolidate"), _MAX_MERGE_COUNT)
    if not _can_skip_duplicate_search(context):
        merge_candidates = (
            candidate
            for candidate in _build_duplicate_merges(context)
            if not context.gates.check_rollback_history(candidate)
        )
        yield from islice(merge_candidates, _MAX_MERGE_COUNT)
    for lesson in context.snapshot.by_id.values():
        if (scope := get_widened_scope(context, lesson, lesson.evidence)) != lesson.scope:
            yield Candidate(
                stage="consolidate",
                op="boost",
                scope=scope,
                target=lesson.id,
                evidence=context.get_support(lesson.evidence, "More conversations support it."),
                pre_hash=context.snapshot.hash_lessons([lesson.id]),
            )


def _can_skip_duplicate_search(context: DreamRunContext) -> bool:
    """Return whether a run found no duplicates at this store revision. The search dominates idle run time."""
    runs = (
        run for run in context.dreams.runs if run.finished_at and run.input_store_revision == context.snapshot.revision
    )
    steps = (step for run in runs for step in run.step_summaries if step.stage == "consolidate")
    return any(step.status == "ok" and not step.proposals for step in steps)


def _build_duplicate_merges(context: DreamRunContext) -> Iterator[Candidate]:
    snapshot, boundary = context.snapshot, context.settings.permission_boundary
    unobserved_lessons = [lesson for lesson in snapshot.by_id.values() if not is_under_observation(lesson)]
    merged_ids: set[str] = set()
    # Sort the lessons that the boundary blocks last, or they would exhaust `_MAX_MERGE_COUNT` in every run.
    for lesson in sorted(unobserved_lessons, key=lambda lesson: not can_write_scope(lesson.scope, boundary)):
        if lesson.id in merged_ids or not (duplicates := _find_duplicates(snapshot, lesson, merged_ids)):
            continue
        target = max([lesson, *duplicates], key=_get_merge_target_priority)
        # Compare each source with `target`, because similarity is not transitive.
        sources = [
            lesson
            for lesson in _find_duplicates(snapshot, target, merged_ids)
            if not (lesson.pinned or lesson.verified or lesson.promoted_to)
        ]
        sources = [lesson for lesson in sources if _contains_text(target.text, lesson.text)]
        if sources := sources[: max(context.gates.max_retired_count, 1)]:
            source_ids = [lesson.id for lesson in sources]
            merged_ids.update([target.id, *source_ids])
            evidence = [evidence_item for lesson in (target, *sources) for evidence_item in lesson.evidence]
            yield Candidate(
                stage="consolidate",
                op="merge",
                scope=target.scope,
                target=target.id,
                retires=source_ids,
                evidence=EvidenceSummary.from_evidence(evidence, f"It was merged into {target.id}."),
                needs_support=False,
                pre_hash=snapshot.hash_lessons([target.id, *source_ids]),
            )


def _find_duplicates(snapshot: LessonSnapshot, lesson: Lesson, excluded_ids: set[str]) -> list[Lesson]:
    similar_ids = snapshot.similarity_index.find_matches(lesson.text, _DUPLICATE_SIMILARITY, _MAX_COMPARED_COUNT)
    similar_lessons = (
        snapshot.by_id[lesson_id]
        for lesson_id in similar_ids
        if lesson_id != lesson.id and lesson_id not in excluded_ids
    )
    return [similar_lesson for similar_lesson in similar_lessons if _can_merge_lessons(lesson, similar_lesson)]


def _can_merge_lessons(first_lesson: Lesson, second_lesson: Lesson) -> bool:
    """Return whether the lessons have the same audience, expiry and trigger, and do not conflict."""
    return (
        all(getattr(first_lesson, name) == getattr(second_lesson, name) for name in SCOPE_FIELDS)
        and not is_under_observation(second_lesson)
        and not first_lesson.fixes_different_failure(second_lesson)
        and (
            not (first_lesson.trigger and second_lesson.trigger)
            or is_near_duplicate(first_lesson.trigger, second_lesson.trigger)
        )
        and not has_conflicting_value(first_lesson, second_lesson)
        and not find_conflicts(first_lesson.text, second_lesson.text)
        and _is_word_subset(first_lesson.text, second_lesson.text)
    )


def _is_word_subset(first_text: str, second_text: str) -> bool:
    """Return False if each text has a term that the other lacks. Similarity alone is too coarse for long texts."""
    first_terms, second_terms = set(extract_terms(first_text)), set(extract_terms(second_text))
    return first_terms <= second_terms or second_terms <= first_terms


def _contains_text(target: str, source: str) -> bool:
    """Return whether `target` has every term and literal of `source`. A pinned target may be the shorter text."""
    target_text = normalize_text(target)
    return set(extract_terms(source)) <= set(extract_terms(target)) and all(
        normalize_text(literal) in target_text for literal in extract_literals(source)
    )


def _get_merge_target_priority(lesson: Lesson) -> tuple[bool, bool, bool, int, float, int, float]:
    flags = lesson.pinned, lesson.verified, bool(lesson.promoted_to)
    return (
        *flags,
        len(set(extract_terms(lesson.text))),
        lesson.success_rate,
        lesson.conversation_count,
        -lesson.created_at.timestamp(),
    )


def propose_retirements(context: DreamRunContext) -> Iterator[Candidate]:
    """Propose retiring the lessons that have expired, are unused, or were held and never approved."""
    yield from build_retirement_candidates(context, "ageing")
    now, effects = context.ctx.now, EFFECTS.read_state(context.ctx)
    stale_period = timedelta(days=load_config(context.ctx).lessons.stale_days)
    for lesson in sorted(context.snapshot.all.values(), key=lambda lesson: lesson.updated_at):
        if lesson.status == "archived" or lesson.pinned or lesson.verified:
            continue
        if lesson.expires_at and lesson.expires_at <= now:
            rationale = EXPIRED_NOTE
        else:
            rationale = get_archive_reason(
                lesson, effects.get_counts(lesson), effects.get_trend(lesson), now, stale_period
            )
        if rationale:
            yield Candidate(
                stage="ageing",
                op="delete",
                scope=lesson.scope,
                retires=[lesson.id],
                evidence=EvidenceSummary.from_evidence(lesson.evidence, rationale),
                needs_support=False,
                pre_hash=context.snapshot.hash_lessons([lesson.id]),
            )


STAGE_FUNCTIONS: dict[Stage, Callable[[DreamRunContext], Iterable[Candidate]]] = {
    "distill": propose_lessons,
    "self-correction": propose_corrections,
    "contradictions": propose_resolutions,
    "reflect": lambda context: PendingFindings(context).build_candidates("reflect"),  # stored by the review
    "consolidate": propose_consolidations,
    "ageing": propose_retirements,
}
