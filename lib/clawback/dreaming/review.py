"""A run's single model call, for the stages `contradictions`, `reflect`, `consolidate` and `ageing`.

Each item of the answer is validated against the prompt's input, and the valid ones are stored as pending changes.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from time import monotonic
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from clawback.config.schema import Stage
from clawback.core.records import Record, format_validation_error
from clawback.dreaming.gates import normalize_label
from clawback.dreaming.review_plan import (
    MIN_REVERSAL_DAY_COUNT,
    PATTERN_SOURCE,
    ReviewPlan,
    plan_review,
    render_review_prompt,
)
from clawback.dreaming.sessions import Adjustment, AdjustmentMark, get_scope_rank
from clawback.dreaming.snapshot import EXPIRED_NOTE, build_merged_draft, extract_literals, find_merge_error
from clawback.dreaming.stages import MAX_PROPOSAL_COUNT, DreamRunContext, PendingFindings
from clawback.dreaming.store import EvidenceSummary, PendingFinding, PendingRetirement, StepStatus, StepSummary
from clawback.lessons.curation import extract_specific_words
from clawback.lessons.lesson import MAX_LESSON_CHARS, Draft, Evidence, Lesson, get_statement_time, sort_evidence
from clawback.model.budget import estimate_tokens, get_remaining_tokens
from clawback.model.client import call_model
from clawback.model.errors import BudgetExhaustedError, InputFailedError, ModelError
from clawback.text.redaction import redact_line
from clawback.text.similarity import extract_terms
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config

PATTERN_IMPORTANCE = 0.7
_PATTERN_LENGTHS = range(20, 501)
_NUMBER = re.compile(r"[1-9]\d*")
_QUANTITY = re.compile(r"\W?\d[\d.,:-]*\W?[^\W\d]{0,8}")
_PLAIN_WORDS = re.compile(r"[^\W\d_]+(?:[-/'’][^\W\d_]+)*|\w\.\w")  # a name, "and/or" or "e.g"
_MAX_KEYWORD_COUNT = 12
_MIN_SUPPORT_PER_COUNTEREXAMPLE = 3

# A prompt that has failed in this many runs is not retried until new input changes it.
MAX_FAILED_RUN_COUNT = 3


def _split_list(value: Any) -> Any:
    return [item.strip(" []") for item in value.split(",")] if isinstance(value, str) else value


_Strings = Annotated[list[str], BeforeValidator(_split_list)]


class ReviewAnswer(Record):
    """Items are validated individually, so that an invalid one does not discard the others."""

    patterns: list[Any] | None = None
    conflicts: list[Any] | None = None
    dated: list[Any] | None = None
    merges: list[Any] | None = None


class PatternItem(Record):
    text: str = ""
    known: str = ""
    cites: _Strings
    against: _Strings = []
    keywords: _Strings = []
    category: str = ""
    confidence: float | str = ""


class ConflictItem(Record):
    old: str
    by: _Strings


class DatedItem(Record):
    id: str
    last_day: date


class MergeItem(Record):
    ids: _Strings
    text: str


class UnsupportedItemError(Exception):
    """The message states why an item of the answer is discarded."""


@dataclass(frozen=True)
class AnswerChecker:
    context: DreamRunContext
    plan: ReviewPlan
    findings: PendingFindings

    def store_items(self, answer: ReviewAnswer) -> Iterator[tuple[Stage, str]]:
        """Yield the stage and the cause of each discarded item."""
        sections: dict[Stage, tuple[list[Any] | None, type[BaseModel], Callable[[Any], None]]] = {
            "contradictions": (answer.conflicts, ConflictItem, self._store_conflict),
            "reflect": (answer.patterns, PatternItem, self._store_pattern),
            "consolidate": (answer.merges, MergeItem, self._store_merge),
            "ageing": (answer.dated, DatedItem, self._store_expiry),
        }
        for stage, (items, item_type, store_item) in sections.items():
            for item in (items or [])[:MAX_PROPOSAL_COUNT] if stage in self.plan.stages else ():
                fields = (
                    {name: value for name, value in item.items() if value is not None}
                    if isinstance(item, dict)
                    else item
                )
                try:
                    store_item(item_type.model_validate(fields))
                except ValidationError as error:
                    yield stage, format_validation_error(error)
                except UnsupportedItemError as cause:
                    yield stage, str(cause)

    def _store_pattern(self, item: PatternItem) -> None:
        plan, context = self.plan, self.context
        if not set(item.cites) <= plan.adjustments.keys() | plan.lessons.keys():
            raise UnsupportedItemError("`cites` contains a label that was not shown in the prompt")
        adjustments = _select_majority_sender_adjustments(self._get_adjustments(item.cites))
        if not item.known:
            self.findings.add_finding(self._build_pattern(item, adjustments))
        elif pending_finding := plan.pending_patterns.get(item.known):
            evidence = [
                adjustment.evidence
                for adjustment in adjustments
                if adjustment.sender_name == pending_finding.draft.stated_by
            ]
            self.findings.add_evidence(pending_finding, evidence)
        elif item.known not in plan.lessons:
            raise UnsupportedItemError("the lesson id was not shown in the prompt")
        for adjustment in adjustments:
            adjustment.set_mark(context.dreams.processed, AdjustmentMark.EXPLAINED)

    def _build_pattern(self, item: PatternItem, adjustments: Sequence[Adjustment]) -> PendingFinding:
        context, text = self.context, redact_line(item.text, _PATTERN_LENGTHS.stop)
        if len(text) not in _PATTERN_LENGTHS:
            raise UnsupportedItemError(f"`text` has {len(text)} characters; expected 20 to 500")
        lessons = [] if adjustments else self._get_generalised_lessons(item.cites, text)
        evidence = [adjustment.evidence for adjustment in adjustments] or [
            evidence_item
            for lesson in lessons
            for evidence_item in lesson.evidence
            if evidence_item.clean and evidence_item.session in context.readable
        ]
        min_days = context.settings.min_pattern_days
        if context.count_days(evidence) < min_days or 0 < len(lessons) < min_days:
            raise UnsupportedItemError(f"the evidence spans fewer than {min_days} days")
        cited_texts = [
            *(f"{adjustment.preferred}\n{adjustment.evidence.quote}" for adjustment in adjustments),
            *(lesson.text for lesson in lessons),
        ]
        _validate_cited_terms(text, "\n".join(cited_texts))
        counterexamples = self._get_adjustments(item.against)
        is_reversed = any(
            adjustment.at > max(evidence_item.at for evidence_item in evidence) for adjustment in counterexamples
        )
        if is_reversed or len(evidence) < _MIN_SUPPORT_PER_COUNTEREXAMPLE * len(counterexamples):
            raise UnsupportedItemError("the adjustments in `against` contradict the pattern")
        keywords = (redact_line(keyword, 40).lower() for keyword in item.keywords if keyword.strip())
        confidence = item.confidence
        draft = Draft(
            kind="preference" if adjustments else "pattern",
            text=text,
            keywords=tuple(dict.fromkeys(keywords))[:_MAX_KEYWORD_COUNT],
            stated_by=adjustments[0].sender_name if adjustments else lessons[0].stated_by,
            tags=tuple(filter(None, [normalize_label(redact_line(item.category, 40))])),
            evidence=sort_evidence(list(set(evidence))),
            confidence=confidence if isinstance(confidence, float) and 0 <= confidence <= 1 else None,
            importance=PATTERN_IMPORTANCE,
            source=PATTERN_SOURCE,
        )
        read_scope = min((context.readable[item.session] for item in evidence), key=get_scope_rank)
        sources = [lesson.id for lesson in lessons]
        return PendingFinding(stage="reflect", draft=draft, at=context.ctx.now, read_as=read_scope, sources=sources)

    def _get_generalised_lessons(self, labels: Sequence[str], text: str) -> list[Lesson]:
        """Return the lessons in `labels` that support `text` and have the same sender.

        Only a lesson that shares a subject with `text` supports it.
        """
        cited_lessons = (self.plan.lessons[label] for label in sorted(self.plan.generalised_ids.intersection(labels)))
        lessons = [
            lesson
            for lesson in cited_lessons
            if not extract_specific_words(text).isdisjoint(extract_terms(lesson.text))
        ]
        return [lesson for lesson in lessons if lesson.stated_by == lessons[0].stated_by]

    def _store_conflict(self, item: ConflictItem) -> None:
        plan = self.plan
        pending_finding = plan.pending_patterns.get(item.old)
        old_draft: Draft = pending_finding.draft if pending_finding else self._get_lesson(item.old)
        old_statement_time = get_statement_time(old_draft)
        cited_lessons = (plan.lessons[label] for label in item.by if label in plan.lessons)
        successor = next(
            (
                lesson
                for lesson in cited_lessons
                if get_statement_time(lesson) > old_statement_time and _can_supersede_draft(lesson, old_draft)
            ),
            None,
        )
        adjustments = self._get_adjustments(item.by) if old_draft.source == PATTERN_SOURCE else []
        evidence = [
            adjustment.evidence
            for adjustment in adjustments
            if adjustment.at > old_statement_time and adjustment.sender_name == old_draft.stated_by
        ]
        if not successor and self.context.count_days(evidence) < MIN_REVERSAL_DAY_COUNT:
            raise UnsupportedItemError("no label in `by` can supersede the lesson in `old`")
        if pending_finding:
            self.findings.remove_finding(pending_finding)
        elif successor:
            rationale = f"{successor.id} says otherwise, and is newer."
            self._store_retirement("contradictions", item.old, successor.evidence, rationale, successor_id=successor.id)
        else:
            self._store_retirement("contradictions", item.old, evidence, "The owner has since asked for the opposite.")

    def _store_expiry(self, item: DatedItem) -> None:
        lesson, schedule = self._get_lesson(item.id), self.context.schedule
        normalized_terms = {term.lstrip("0") for term in extract_terms(lesson.text)}
        is_upcoming = schedule.get_local_date(get_statement_time(lesson)) <= item.last_day < date.max
        if lesson.expires_at or not is_upcoming or str(item.last_day.day) not in normalized_terms:
            raise UnsupportedItemError(f"last_day={item.last_day} is not the lesson's expiry date")
        due_at = schedule.combine_local_time(item.last_day + timedelta(days=1), time(0))
        self._store_retirement("ageing", lesson.id, lesson.evidence, EXPIRED_NOTE, due_at=due_at)

    def _store_merge(self, item: MergeItem) -> None:
        if not set(item.ids) <= self.plan.merge_groups.keys():
            raise UnsupportedItemError("`ids` contains a lesson id that is not a merge candidate")
        sources, text = list(map(self._get_lesson, dict.fromkeys(item.ids))), " ".join(item.text.split())
        if (
            error := f"`text` exceeds {MAX_LESSON_CHARS} characters"
            if len(text) > MAX_LESSON_CHARS
            else find_merge_error(sources, text)
        ):
            raise UnsupportedItemError(error)
        draft, source_ids = build_merged_draft(sources, text), [lesson.id for lesson in sources]
        now = self.context.ctx.now
        self.findings.add_finding(
            PendingFinding(stage="consolidate", draft=draft, at=now, read_as=draft.scope, sources=source_ids)
        )

    def _store_retirement(
        self, stage: Stage, lesson_id: str, evidence: Sequence[Evidence], rationale: str, **fields: Any
    ) -> None:
        lesson, dreams = self._get_lesson(lesson_id), self.context.dreams
        if lesson.pinned or lesson.verified:
            raise UnsupportedItemError(f"lesson {lesson_id} is verified or pinned")
        retirement = PendingRetirement(
            stage=stage,
            lesson_id=lesson_id,
            stated_at=get_statement_time(lesson),
            evidence=EvidenceSummary.from_evidence(evidence, rationale),
            pre_hash=self.context.snapshot.hash_lessons(filter(None, [lesson_id, fields.get("successor_id")])),
            **fields,
        )
        other_retirements = (
            stored_retirement
            for stored_retirement in dreams.retirements
            if (stored_retirement.stage, stored_retirement.lesson_id) != (stage, lesson_id)
        )
        dreams.retirements = [*other_retirements, retirement]

    def _get_lesson(self, lesson_id: str) -> Lesson:
        if lesson_id not in self.plan.lessons:
            raise UnsupportedItemError("the lesson id was not shown in the prompt")
        return self.plan.lessons[lesson_id]

    def _get_adjustments(self, labels: Sequence[str]) -> list[Adjustment]:
        return [adjustment for label, adjustment in self.plan.adjustments.items() if label in labels]


def _select_majority_sender_adjustments(adjustments: Sequence[Adjustment]) -> list[Adjustment]:
    """Return the `adjustments` of the most frequent `sender_name`, because a pattern has a single sender."""
    sender_names = [
        sender_name for sender_name, _ in Counter(adjustment.sender_name for adjustment in adjustments).most_common(1)
    ]
    return [adjustment for adjustment in adjustments if adjustment.sender_name in sender_names]


def _validate_cited_terms(text: str, cited_text: str) -> None:
    """Raise `UnsupportedItemError` unless `cited_text` contains a term and every literal of `text`."""
    cited_terms = set(extract_terms(cited_text))
    if cited_terms.isdisjoint(extract_terms(text)):
        raise UnsupportedItemError("`text` shares no term with the cited evidence")
    cited_numbers = set(_NUMBER.findall(" ".join(cited_terms)))
    for literal in sorted(extract_literals(text)):
        if _QUANTITY.fullmatch(literal):  # "10:00" and "10am" both restate "10"
            is_cited = cited_numbers.issuperset(_NUMBER.findall(literal))
        else:
            is_cited = bool(_PLAIN_WORDS.fullmatch(literal)) or cited_terms.issuperset(extract_terms(literal))
        if not is_cited:
            raise UnsupportedItemError(f"{literal!r} is not in the cited evidence")


def _can_supersede_draft(successor: Lesson, predecessor: Draft) -> bool:
    """Return whether `successor` covers the scope and lifetime of `predecessor`, and has the evidence it requires."""
    is_owner_stated = successor.verified or (
        any(evidence_item.quote for evidence_item in successor.evidence) and successor.source != PATTERN_SOURCE
    )
    requires_owner_statement = predecessor.kind in ("preference", "rule", "edict") or any(
        evidence_item.quote for evidence_item in predecessor.evidence
    )
    scope_fields = ("applies_to", "project", "stated_by", "scope_target")
    covers_scope = all(
        getattr(successor, field_name) in ("", getattr(predecessor, field_name)) for field_name in scope_fields
    )
    covers_lifetime = successor.expires_at is None or (
        predecessor.expires_at is not None and predecessor.expires_at <= successor.expires_at
    )
    return (
        covers_scope
        and covers_lifetime
        and (
            is_owner_stated
            or (successor.conversation_count > 0 and successor.kind != "pattern" and not requires_owner_statement)
        )
    )


def review_input(context: DreamRunContext, steps: Mapping[Stage, StepSummary]) -> bool:
    """Call the model, store its valid items, and update `steps`. Return whether there was new input.

    Input is marked as reviewed only after a model response, so the next run retries it after a failure.
    """
    ctx, dreams, plan = context.ctx, context.dreams, plan_review(context)
    if not plan.stages:
        plan.mark_processed(dreams)
        return plan.has_new_input

    def update_steps(status: StepStatus, note: str, *, used_model: bool = False) -> None:
        for step in (steps[stage] for stage in plan.stages):
            step.status, step.note, step.used_model = status, note, used_model

    prompt = render_review_prompt(context, plan)
    failure_count = dreams.failed_prompts.get(digest := compute_digest(prompt), 0)
    if failure_count >= MAX_FAILED_RUN_COUNT:
        update_steps(
            "partial", f"The model failed on this input in {failure_count} runs. It is retried with new input."
        )
        return False
    # The budget resets before the nightly run, so `reserved_tokens` must remain available to other programs.
    if get_remaining_tokens(ctx) - estimate_tokens(prompt) < context.reserved_tokens:
        update_steps("partial", "A run spends at most half of what is left of model.dailyTokens.")
        return False
    timeout = min(load_config(ctx).model.timeout_seconds, context.deadline - monotonic())
    try:
        model = context.settings.nightly_cycle.model
        answer = call_model(ctx, prompt, ReviewAnswer, purpose="dream", model=model, timeout=timeout)
    except ModelError as error:
        is_deferred = isinstance(error, BudgetExhaustedError) or context.is_past_deadline()
        update_steps(
            "partial" if is_deferred else "failed", f"{error} The input is left for the next run.", used_model=True
        )
        if isinstance(error, InputFailedError) and not is_deferred:
            dreams.failed_prompts = {digest: failure_count + 1}
        return not is_deferred
    update_steps("ok", "", used_model=True)
    for stage, cause in AnswerChecker(context, plan, PendingFindings(context)).store_items(answer):
        steps[stage].note = f"{steps[stage].note} Discarded an item: {cause}.".strip()
    plan.mark_processed(dreams)
    dreams.failed_prompts = {}
    return True
