"""The checks before promotion: steering, the gates for each candidate, and shadow validation. No I/O."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from clawback.config.schema import DreamingConfig, Prevalence, Profile, ShadowValidation, Steering, SupportThreshold
from clawback.core.records import Time
from clawback.dreaming.store import VALIDATION_FAILED, CamelCaseRecord, Candidate, DreamRun, DreamState
from clawback.lessons.curation import get_lesson_identity, get_rejection_reason
from clawback.lessons.lesson import Draft, Scope
lazy from clawback.dreaming.sessions import can_write_scope
lazy from clawback.dreaming.snapshot import BLOCKING_CONFLICT_SCORE, LessonSnapshot, get_conflict_score
lazy from clawback.evidence.advice import is_temporary_path
lazy from clawback.text.redaction import has_secret_or_marker
lazy from clawback.text.similarity import is_near_duplicate

_PROFILES: dict[Profile, tuple[list[str], list[str]]] = {
    "personal": (["preference", "routine", "insight"], ["one_off_debug", "transient_path", "secret_like"]),
    "coding": (["procedure", "tool_failure", "coding_task", "rule"], ["one_off_debug", "transient_path", "ops_status"]),
    "ops": (["monitoring", "ops_status", "procedure", "tool_failure"], ["one_off_debug", "personal", "preference"]),
    "custom": ([], []),
}

Rejection = tuple[str, str] | None  # (reason code, explanation)

GO_LIVE_COMMAND = "dream-run go-live"


@dataclass(frozen=True)
class SteeringRules:
    """Category labels: `promote` is included in the review prompt, and the gates block those in `ignore`."""

    promote: list[str]
    ignore: list[str]
    notes: str = ""

    @classmethod
    def from_config(cls, steering: Steering, profile: Profile) -> SteeringRules:
        promoted_labels, ignored_labels = _PROFILES[profile]
        return cls(steering.promote or promoted_labels, steering.ignore or ignored_labels, steering.notes)

    def format_for_prompt(self) -> str:
        parts = {"Look for": ", ".join(self.promote), "Leave out": ", ".join(self.ignore), "Notes": self.notes}
        return "\n".join(f"{name}: {value}" for name, value in parts.items() if value)

    def find_ignored_label(self, draft: Draft) -> str:
        """Return the first item of `ignore` that matches `draft`, or an empty string."""
        labels = {normalize_label(raw_label) for raw_label in (draft.kind, draft.key, *draft.tags)}
        text = "\n".join([draft.trigger, draft.text, draft.value])
        if has_secret_or_marker(text):
            labels.add("secret_like")
        if is_temporary_path(text):
            labels.add("transient_path")
        return next((label for label in self.ignore if normalize_label(label) in labels - {""}), "")


def normalize_label(label: str) -> str:
    return "_".join(label.casefold().replace("-", " ").split())


class CandidateGates:
    """The gates of one run. The first failed gate sets `reason`; later gates depend on the passed candidates."""

    def __init__(
        self, settings: DreamingConfig, steering: SteeringRules, snapshot: LessonSnapshot, runs: Sequence[DreamRun]
    ) -> None:
        self._settings, self._steering_rules, self._snapshot = settings, steering, snapshot
        self._reverted_changes = [(run, candidate) for run in runs if run.rolled_back_at for candidate in run.passed]
        self._passed_candidates: list[Candidate] = []

    def check_candidates(self, candidates: Iterable[Candidate]) -> None:
        gates = (
            self._check_provenance,
            self._check_contradictions,
            self._check_pre_hash,
            self._check_write_scope,
            self._check_steering,
            self._check_prevalence,
            self._check_confidence,
            self._check_fitness,
            self._check_pinned,
            self.check_rollback_history,
            self._check_overlap,
            self._check_retire_share,
        )
        for candidate in candidates:
            rejection = next(filter(None, (gate(candidate) for gate in gates)), None)
            candidate.reason, candidate.detail = rejection or ("", "")
            candidate.status = "gated_block" if rejection else "gated_ok"
            if not rejection:
                self._passed_candidates.append(candidate)

    def _check_provenance(self, candidate: Candidate) -> Rejection:
        if (
            self._settings.auto_promote.require_provenance
            and candidate.needs_support
            and not candidate.evidence.sessions
        ):
            return "missing_provenance", "No conversation gives clean evidence for it."
        return None

    def _check_contradictions(self, candidate: Candidate) -> Rejection:
        if missing_ids := [
            lesson_id for lesson_id in _list_affected_ids(candidate) if lesson_id not in self._snapshot.all
        ]:
            return "contradiction_worsens:lookup_error", f"{missing_ids[0]} is not in the store."
        if not self._settings.auto_promote.block_on_contradiction_worsening:
            return None
        for lesson_id in candidate.retires:
            if self._snapshot.all[lesson_id].verified:
                return "contradiction_worsens:retires_verified", f"The owner wrote or approved {lesson_id}."
            if lesson_id in self._contested_ids and candidate.stage != "contradictions" and candidate.op != "supersede":
                return "contradiction_worsens:retires_open_side", f"{lesson_id} is one side of an open contradiction."
        return self._check_conflicts(candidate)

    def _check_conflicts(self, candidate: Candidate) -> Rejection:
        # Adding evidence to a live lesson within its scope cannot create a conflict.
        target = self._snapshot.by_id.get(candidate.target)
        if (target and target.scope == candidate.scope) or (source_draft := target or candidate.payload) is None:
            return None
        draft = source_draft.model_copy(update={"scope": candidate.scope})
        lessons = [
            lesson for lesson in self._snapshot.find_related(draft) if lesson.id not in _list_affected_ids(candidate)
        ]
        other_drafts = [(lesson.id, lesson) for lesson in lessons] + [
            (passed_candidate.entry_id, passed_candidate.payload) for passed_candidate in self._passed_candidates
        ]
        for other_id, other_draft in other_drafts:
            if other_draft and (score := get_conflict_score(draft, other_draft)):
                if other_draft.verified:
                    return "contradiction_worsens:conflicts_with_verified", f"It disagrees with {other_id}."
                if score >= BLOCKING_CONFLICT_SCORE:
                    return f"contradiction_worsens:score_{score:.2f}", f"It disagrees with {other_id}."
        return None

    def _check_pre_hash(self, candidate: Candidate) -> Rejection:
        if missing_ids := [lesson_id for lesson_id in candidate.retires if not candidate.pre_hash.get(lesson_id)]:
            return "missing_prehash_occ", f"No hash of {missing_ids[0]} was taken."
        return None

    def _check_write_scope(self, candidate: Candidate) -> Rejection:
        if can_write_scope(candidate.scope, boundary := self._settings.permission_boundary):
            return None
        reason = f"write_scope_{candidate.scope}_exceeds_boundary_{boundary.target_scope}"
        return reason, "The limit is dreaming.permissionBoundary.targetScope."

    def _check_steering(self, candidate: Candidate) -> Rejection:
        label = candidate.payload and self._steering_rules.find_ignored_label(candidate.payload)
        return ("steering_ignore", f"It falls under {label}.") if label else None

    def _check_prevalence(self, candidate: Candidate) -> Rejection:
        threshold = get_prevalence_threshold(candidate.scope, self._settings.prevalence)
        counts = {
            "sessions": (candidate.evidence.count, threshold.min_sessions),
            "agents": (candidate.evidence.agent_count, threshold.min_agents),
        }
        for unit, (actual_count, required_count) in counts.items():
            if candidate.needs_support and actual_count < required_count:
                return (
                    f"prevalence_insufficient_{unit}",
                    f"It has {actual_count}, and the scope {candidate.scope} needs {required_count}.",
                )
        return None

    def _check_confidence(self, candidate: Candidate) -> Rejection:
        min_confidence = get_prevalence_threshold(candidate.scope, self._settings.prevalence).min_confidence
        if (
            min_confidence is None
            or not candidate.needs_support
            or (source_draft := candidate.payload or self._snapshot.all.get(candidate.target)) is None
        ):
            return None
        if source_draft.confidence is None:
            return f"confidence_missing_required_{min_confidence:g}", f"The scope {candidate.scope} needs one."
        return (
            (f"confidence_below_{min_confidence:g}", f"It has {source_draft.confidence:g}.")
            if source_draft.confidence < min_confidence
            else None
        )

    def _check_fitness(self, candidate: Candidate) -> Rejection:
        rejection_reason = candidate.payload and get_rejection_reason(candidate.payload)
        return ("unfit", f"{rejection_reason.capitalize()}.") if rejection_reason else None

    def _check_pinned(self, candidate: Candidate) -> Rejection:
        pinned_ids = [lesson_id for lesson_id in candidate.retires if self._snapshot.all[lesson_id].pinned]
        return ("retires_pinned", f"{pinned_ids[0]} is pinned.") if pinned_ids else None

    def check_rollback_history(self, candidate: Candidate) -> Rejection:
        """Block a rolled-back change until newer conversations alone meet its prevalence threshold."""
        required_count = get_prevalence_threshold(candidate.scope, self._settings.prevalence).min_sessions
        for run, reverted_candidate in self._reverted_changes:
            if _is_same_change(candidate, reverted_candidate):
                is_newer = (
                    candidate.evidence.latest and run.rolled_back_at and candidate.evidence.latest > run.rolled_back_at
                )
                if (
                    not is_newer
                    or len(set(candidate.evidence.sessions) - set(reverted_candidate.evidence.sessions))
                    < required_count
                ):
                    return "rolled_back_on_this_evidence", f"{run.dream_run_id} made this change."
        return None

    def _check_overlap(self, candidate: Candidate) -> Rejection:
        for passed_candidate in self._passed_candidates:
            if (
                shared_ids := set(passed_candidate.retires) & candidate.pre_hash.keys()
                or set(candidate.retires) & passed_candidate.pre_hash.keys()
            ):
                return "overlaps_earlier_candidate", f"{passed_candidate.entry_id} also needs {min(shared_ids)}."
        return None

    def _check_retire_share(self, candidate: Candidate) -> Rejection:
        if (
            candidate.retires
            and sum(map(_count_net_retirements, (*self._passed_candidates, candidate))) > self.max_retired_count
        ):
            return (
                "retire_share_exceeded",
                f"One run retires at most {self.max_retired_count}. The rest wait for the next.",
            )
        return None

    @cached_property
    def max_retired_count(self) -> int:
        lesson_count = sum(lesson.status != "archived" for lesson in self._snapshot.all.values())
        return math.ceil(round(self._settings.auto_promote.max_retire_share * lesson_count, 6))

    @cached_property
    def _contested_ids(self) -> set[str]:
        return {lesson.id for pair in self._snapshot.find_contradictions() for lesson in pair}


def get_prevalence_threshold(scope: Scope, prevalence: Prevalence) -> SupportThreshold:
    if scope == "global" and prevalence.personal_single_tenant:
        return prevalence.global_.model_copy(update={"min_sessions": prevalence.user.min_sessions, "min_agents": 1})
    thresholds = {"session": prevalence.session, "agent": prevalence.agent, "user": prevalence.user}
    return thresholds.get(scope, prevalence.global_)


def _count_net_retirements(candidate: Candidate) -> int:
    """Return the number of retired lessons, minus one if `candidate` merges them into a new lesson."""
    return len(candidate.retires) - (candidate.op == "merge" and not candidate.target)


def _list_affected_ids(candidate: Candidate) -> list[str]:
    return [*filter(None, [candidate.target]), *candidate.retires]


def _is_same_change(candidate: Candidate, reverted_candidate: Candidate) -> bool:
    if candidate.op == reverted_candidate.op and set(candidate.retires or [candidate.target]) & set(
        reverted_candidate.retires or [reverted_candidate.target]
    ) - {""}:
        return True
    if candidate.payload is None or reverted_candidate.payload is None:
        return False
    # The model may return a different text for the same evidence.
    has_no_new_evidence = set(candidate.payload.evidence) <= set(reverted_candidate.payload.evidence)
    return has_no_new_evidence or is_near_duplicate(candidate.payload.text, reverted_candidate.payload.text)


class ShadowValidationResult(CamelCaseRecord):
    ok: bool
    reasons: list[str]
    metrics: dict[str, int | float]
    thresholds: dict[str, bool | int | float]
    validated_at: Time | None = None


def validate_shadow_runs(dreams: DreamState, rules: ShadowValidation, now: datetime) -> ShadowValidationResult:
    """Check the shadow runs within `rules.lookback_days` against the thresholds of `rules`.

    Each candidate counts in one run, and a run with neither new input nor a new candidate is ignored.
    Once `validated_at` is set the result stays ok, because a live agent has no further shadow runs.
    """
    lookback_start = now - timedelta(days=rules.lookback_days)
    # A run that failed only validation counts too, so that an agent added to a live gateway can be validated.
    runs = [run for run in dreams.runs if run.status != "running" and (run.shadow or run.reason == VALIDATION_FAILED)]
    candidates_by_run_id = _assign_candidates(runs)
    runs = [run for run in runs if lookback_start <= run.started_at <= now]
    runs = [run for run in runs if run.has_input or candidates_by_run_id[run.dream_run_id] or _has_run_failed(run)]
    verdicts = [[candidate.passed for candidate in candidates_by_run_id[run.dream_run_id]] for run in runs]
    empty_count = sum(
        not (run_verdicts or _has_run_failed(run)) for run, run_verdicts in zip(runs, verdicts, strict=True)
    )
    quarantined_count = sum(bool(run_verdicts) and not any(run_verdicts) for run_verdicts in verdicts)
    metrics: dict[str, int | float] = {
        "shadowRuns": len(runs),
        "wouldPromoteRuns": sum(map(any, verdicts)),
        "quarantineRate": quarantined_count / max(len(runs), 1),
        "failureRate": sum(map(_has_run_failed, runs)) / max(len(runs), 1),
        "zeroCandidateRate": empty_count / max(len(runs), 1),
    }
    thresholds, reasons = rules.model_dump(by_alias=True), []
    for metric_name, metric_value in metrics.items():
        is_rate = metric_name.endswith("Rate")
        threshold_key = ("max" if is_rate else "min") + metric_name[0].upper() + metric_name[1:]
        if metric_value > thresholds[threshold_key] if is_rate else metric_value < thresholds[threshold_key]:
            reasons.append(f"{metric_name} is {metric_value:.3g}, and {threshold_key} is {thresholds[threshold_key]:g}")
    if dreams.validated_at:
        reasons = []
    return ShadowValidationResult(
        ok=not reasons, reasons=reasons, metrics=metrics, thresholds=thresholds, validated_at=dreams.validated_at
    )


def get_candidate_key(candidate: Candidate) -> Hashable:
    """Return a key that identifies the change, regardless of its evidence, scope and verdict."""
    if candidate.payload and candidate.op != "merge":
        return get_lesson_identity(candidate.payload)
    return candidate.op, frozenset([candidate.target, *candidate.retires])


def _assign_candidates(runs: Sequence[DreamRun]) -> defaultdict[str, list[Candidate]]:
    """Group distinct candidates by the id of the first run that passed each, or else the first that proposed it."""
    assignments: dict[Hashable, tuple[DreamRun, Candidate]] = {}
    for run in runs:
        for candidate in run.candidates:
            previous_assignment = assignments.get(key := get_candidate_key(candidate))
            if previous_assignment is None or (candidate.passed and not previous_assignment[1].passed):
                assignments[key] = run, candidate
    candidates_by_run_id = defaultdict(list)
    for run, candidate in assignments.values():
        candidates_by_run_id[run.dream_run_id].append(candidate)
    return candidates_by_run_id


def _has_run_failed(run: DreamRun) -> bool:
    """Return whether `run` was interrupted or had a failed stage, regardless of its final status."""
    return run.reason == "interrupted" or any(step.status == "failed" for step in run.step_summaries)
