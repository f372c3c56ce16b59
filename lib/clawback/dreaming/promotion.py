"""Promote a run, or roll it back. Each is a single entry in the lesson journal, and therefore atomic."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from clawback.core.errors import ClawbackError
from clawback.core.logs import record_event
from clawback.dreaming.gates import CandidateGates, SteeringRules, validate_shadow_runs
from clawback.dreaming.snapshot import LessonSnapshot, extends_expiry, hash_lesson
from clawback.dreaming.store import (
    DREAM_STATE,
    VALIDATION_FAILED,
    CamelCaseRecord,
    Candidate,
    ChangeAudience,
    DreamRun,
    DreamState,
    RunStatus,
)
from clawback.lessons.curation import Curator
from clawback.lessons.journal import Change
from clawback.lessons.lesson import Lesson
from clawback.lessons.publishing import update_views
from clawback.lessons.store import LessonStore
lazy from clawback.config.loading import load_config

CANARY_BOOST = 1.08

_REFUSAL_DETAILS = {
    "shadow": "The run or the config is in shadow mode. Pass --force to promote it.",
    "no_candidates": "It proposed nothing.",
    "already_promoted": "It is promoted already.",
    "quarantined": "The gates blocked every candidate.",
    "failed": "It has failed. Start a new run.",
    "rolled_back": "It was rolled back.",
}


def apply_candidate(change: Change, curator: Curator, candidate: Candidate, tag: str, *, is_observed: bool) -> None:
    """Apply `candidate` to `change`, and set its `post_hash` and `reverse_plan`. An obsolete one is a no-op."""
    first_index = len(change.operations)
    target_id = candidate.target
    if candidate.payload:
        learned_lesson = curator.learn_draft(change, candidate.payload).lesson
        target_id = learned_lesson.id if learned_lesson else ""
        if learned_lesson and extends_expiry(candidate.payload, learned_lesson):
            change.update_lesson(target_id, "renew", status="active", note="", expires_at=candidate.payload.expires_at)
    if candidate.op == "merge":
        if not target_id:
            return
        _merge_lessons(change, change[target_id], [change[lesson_id] for lesson_id in candidate.retires])
    elif candidate.op == "boost" and target_id == candidate.target and change[target_id].scope != candidate.scope:
        change.update_lesson(target_id, "widen", scope=candidate.scope, scope_target="")
    if candidate.op == "delete" or (
        target_id and target_id not in candidate.retires and change[target_id].status == "active"
    ):
        for lesson_id in candidate.retires:
            change.retire_lesson(
                lesson_id, candidate.evidence.rationale or f"{target_id} replaced it.", superseded_by=target_id
            )

    # Evidence alone adds no tag: a tag increments the revision, which would block the rollback of an earlier run.
    operations = change.operations[first_index:]
    if candidate.op == "merge" or any(
        operation.id == target_id and operation.op != "evidence" for operation in operations
    ):
        boost = CANARY_BOOST if is_observed else change[target_id].boost
        change.update_lesson(target_id, "promote", tags=(*change[target_id].tags, tag), boost=boost)
    operations = change.operations[first_index:]
    added_ids = {operation.id for operation in operations if operation.before is None}
    candidate.post_hash = {operation.id: hash_lesson(change[operation.id]) for operation in operations}
    candidate.reverse_plan = {
        lesson_id: "remove" if lesson_id in added_ids else "revive" if lesson_id in candidate.retires else "restore"
        for lesson_id in (operation.id for operation in reversed(operations))
    }


def get_change_audience(change: Change) -> ChangeAudience:
    """Return the audience of the lessons that `change` adds, edits or retires."""
    changed_ids = {operation.id for operation in change.operations if operation.op != "evidence"}
    lessons = [change[lesson_id].model_copy(update={"status": "active"}) for lesson_id in sorted(changed_ids)]
    lessons = [lesson for lesson in lessons if lesson.is_live(change.now)]
    return ChangeAudience(
        everyone=any(lesson.is_publishable(change.now) for lesson in lessons),
        owner=any(lesson.scope != "session" for lesson in lessons),
        session_keys=sorted({lesson.scope_target for lesson in lessons if lesson.scope == "session"}),
    )


def _merge_lessons(change: Change, target: Lesson, sources: list[Lesson]) -> None:
    lessons = [target, *sources]
    fields: dict[str, Any] = {
        field_name: _concatenate_unique_items(getattr(lesson, field_name) for lesson in lessons)
        for field_name in ("keywords", "signatures", "goals")
    }
    fields["trigger"] = next(filter(None, (lesson.trigger for lesson in lessons)), "")
    fields["importance"] = max(lesson.importance for lesson in lessons)
    fields["imported"] = sum((lesson.scores for lesson in sources), target.imported)
    change.update_lesson(
        target.id, "merge", evidence=_concatenate_unique_items(lesson.evidence for lesson in sources), **fields
    )


def _concatenate_unique_items(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


class PromotionResult(CamelCaseRecord):
    dream_run_id: str
    applied: bool = False
    status: RunStatus
    reason: str = ""
    detail: str = ""
    applied_ids: list[str] = Field(default_factory=list)


class RollbackResult(CamelCaseRecord):
    dream_run_id: str
    rolled_back: bool
    status: RunStatus
    reason: str = ""
    reversed_ids: list[str] = Field(default_factory=list)
    left: dict[str, str] = Field(default_factory=dict, description="The lessons that were edited after promotion.")


def promote_run(
    store: LessonStore,
    dreams: DreamState,
    run: DreamRun,
    *,
    force: bool = False,
    snapshot: LessonSnapshot | None = None,
) -> PromotionResult:
    """Apply the passed candidates of `run`. `force` overrides shadow mode, validation and changed input lessons.

    It never overrides a gate, or a changed lesson in a retirement. `snapshot` is reused if its revision is current.
    """
    ctx, settings = store.ctx, load_config(store.ctx).dreaming
    if reason := _get_refusal_reason(run, is_shadow=(run.shadow or settings.is_shadow) and not force):
        return PromotionResult(
            dream_run_id=run.dream_run_id, status=run.status, reason=reason, detail=_REFUSAL_DETAILS[reason]
        )
    if not force and (unmet_criteria := list_unmet_criteria(store, dreams)):
        return _mark_run_failed(run, VALIDATION_FAILED, f"{'; '.join(unmet_criteria)}.")
    with store.begin_change(run.author, "promotion") as change:
        changed_ids = {
            lesson_id
            for candidate in run.passed
            for lesson_id, expected_hash in candidate.pre_hash.items()
            if hash_lesson(change.get_lesson(lesson_id)) != expected_hash
        }
        if changed_ids and not force:
            return _mark_run_failed(
                run, "stale_input_store_revision", f"{', '.join(sorted(changed_ids))} changed after the run."
            )
        if conflicting_ids := changed_ids.intersection(
            lesson_id for candidate in run.passed if candidate.retires for lesson_id in candidate.pre_hash
        ):
            return _mark_run_failed(
                run, "memory_conflict", f"{', '.join(sorted(conflicting_ids))} changed after the run."
            )
        # Repeat the gates, because the store, the config and the rollback history may have changed.
        snapshot = snapshot if snapshot and snapshot.revision == store.revision else LessonSnapshot(store)
        steering = SteeringRules.from_config(settings.steering, run.steering_profile)
        CandidateGates(settings, steering, snapshot, dreams.runs).check_candidates(run.passed)
        if not run.passed:
            run.status, run.reason = "quarantined", "all_candidates_blocked"
            return promote_run(store, dreams, run)
        for candidate in run.passed:
            apply_candidate(change, snapshot.curator, candidate, run.author, is_observed=settings.auto_rollback.enabled)
        run.audience = get_change_audience(change)
        DREAM_STATE.write_state(ctx, dreams)  # Before the commit, so that a crash can lose only the journal entry.
    if not change.operations:
        for candidate in run.passed:
            candidate.status = "skipped"
        run.reason = "nothing_left_to_apply"
        detail = "The store already holds all that it proposed."
        return PromotionResult(dream_run_id=run.dream_run_id, status=run.status, reason=run.reason, detail=detail)
    run.record_promotion(store.revision, change.now)
    record_event(ctx, "dream_promoted", id=run.dream_run_id, lessons=run.changed_lesson_ids)
    return PromotionResult(
        dream_run_id=run.dream_run_id, applied=True, status=run.status, applied_ids=run.changed_lesson_ids
    )


def list_unmet_criteria(store: LessonStore, dreams: DreamState) -> list[str]:
    """Return the unmet criteria of shadow validation. If there are none, set `validated_at` unless already set."""
    rules = load_config(store.ctx).dreaming.auto_promote.shadow_validation
    if not rules.enabled:
        return []
    if not (reasons := validate_shadow_runs(dreams, rules, store.ctx.now).reasons):
        dreams.validated_at = dreams.validated_at or store.ctx.now
    return reasons


def roll_back_run(store: LessonStore, run: DreamRun, reason: str, *, force: bool = False) -> RollbackResult:
    """Revert each lesson that is unchanged since promotion. `force` also marks an unpromoted run as rolled back."""
    if run.status == "rolled_back":
        return RollbackResult(
            dream_run_id=run.dream_run_id, rolled_back=True, status=run.status, reason="already_rolled_back"
        )
    if run.status != "promoted" and not force:
        raise ClawbackError(
            f"{run.dream_run_id} is {run.status}, so it has changed nothing. With --force it is marked as rolled back, "
            "and its candidates are not promoted on the same evidence."
        )
    edited_ids: list[str] = []
    with store.begin_change(run.author, reason) as change:
        if run.promoted_revision is not None:
            entry = next((entry for entry in store.read_history() if entry.revision == run.promoted_revision), None)
            if entry is None:
                raise ClawbackError(
                    f"Revision {run.promoted_revision} is missing from the lesson journal, so nothing was reverted. "
                    f"Use `clawback lessons retire` on {', '.join(run.changed_lesson_ids)}."
                )
            entry.operations = [operation for operation in entry.operations if operation.id not in run.undone]
            edited_ids = change.find_conflicts(entry)
            entry.operations = [operation for operation in entry.operations if operation.id not in edited_ids]
            change.reverse_entry(entry, "rollback")
    run.record_rollback(set(run.changed_lesson_ids) - set(edited_ids), change.now, reason)
    record_event(store.ctx, "dream_rolled_back", id=run.dream_run_id, reason=reason, left=edited_ids)
    return RollbackResult(
        dream_run_id=run.dream_run_id,
        rolled_back=not edited_ids,
        status=run.status,
        reason=reason,
        reversed_ids=list(change.modified_lessons),
        left=dict.fromkeys(edited_ids, "post_hash_drift"),
    )


def publish_changes(store: LessonStore, dreams: DreamState) -> None:
    """Reset the boost of lessons that are no longer observed, and regenerate the published views."""
    observed_tags = {run.author for run in dreams.runs if run.observing}
    with store.begin_change("dream-run", "end of trial") as change:
        for lesson in store.lessons.values():
            if lesson.boost == CANARY_BOOST and observed_tags.isdisjoint(lesson.tags):
                change.update_lesson(lesson.id, "end-trial", boost=1)
    update_views(store)


def _get_refusal_reason(run: DreamRun, *, is_shadow: bool) -> str:
    if run.status != "gated":
        return "already_promoted" if run.status == "promoted" else run.status
    return "no_candidates" if not run.candidates else "shadow" if is_shadow else ""


def _mark_run_failed(run: DreamRun, reason: str, detail: str) -> PromotionResult:
    run.status, run.reason = "failed", reason
    return PromotionResult(dream_run_id=run.dream_run_id, status=run.status, reason=reason, detail=detail)
