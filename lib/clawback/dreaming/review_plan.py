"""Select the input and the questions of a run's single model call, and render its prompt."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from heapq import nlargest
from itertools import islice

from clawback.config.schedule import Schedule
from clawback.config.schema import Stage
from clawback.core.records import ProcessedKeys
from clawback.dreaming.sessions import REVIEW_WINDOW, Adjustment, AdjustmentMark, can_read_scope
from clawback.dreaming.snapshot import can_reword, get_scope_key, is_under_observation
from clawback.dreaming.stages import DreamRunContext
from clawback.dreaming.store import DreamState, PendingFinding
from clawback.lessons.brief import BriefBuilder, get_brief_priority
from clawback.lessons.lesson import Draft, Lesson, get_statement_time
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.text.formatting import truncate_line
from clawback.text.similarity import extract_terms
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config

# Adjustments on this many days withdraw a pattern that they contradict.
MIN_REVERSAL_DAY_COUNT = 2
FULL_COMPARISON_DAY_COUNT = 6
_MAX_UNCOMPARED_COUNT, _MAX_EARLIER_COUNT = 120, 30
# A word in more adjustments than both limits, such as "prefers", does not relate them.
_COMMON_WORD_COUNT, _COMMON_WORD_SHARE = 6, 1 / 3

PATTERN_SOURCE = "dream-reflect"
_SECTION_NAMES: dict[Stage, str] = {
    "reflect": "patterns",
    "contradictions": "conflicts",
    "ageing": "dated",
    "consolidate": "merges",
}
_MAX_QUOTE_CHARS = 60
_MAX_SECTION_LESSON_CHARS = 4000
_MAX_COMPARED_LESSON_COUNT = 200
_MIN_GENERALISED_LESSON_COUNT = 12
_YEAR, _DIGIT = re.compile(r"\b20\d\d\b"), re.compile(r"\d")


@dataclass(frozen=True)
class AdjustmentSelector:
    """Selects the adjustments that justify a model call.

    Most adjustments never recur, so a recurring term triggers a small comparison. A periodic full comparison
    finds the patterns whose occurrences share no term.
    """

    adjustments: Sequence[Adjustment]  # oldest first, without those that a pattern or a lesson accounts for
    processed: ProcessedKeys
    schedule: Schedule
    min_day_count: int

    def select_for_full_comparison(self) -> list[Adjustment]:
        """Return the uncompared adjustments and the most related earlier ones, or [] if no comparison is due."""
        uncompared_adjustments = [
            adjustment
            for adjustment in self.adjustments
            if not adjustment.has_mark(self.processed, AdjustmentMark.COMPARED)
        ]
        is_first_comparison = len(uncompared_adjustments) == len(self.adjustments)
        due_day_count = (
            self.min_day_count if is_first_comparison else max(self.min_day_count, FULL_COMPARISON_DAY_COUNT)
        )
        if not self._new_adjustments or self._count_days(uncompared_adjustments) < due_day_count:
            return []
        return self._add_related_adjustments(uncompared_adjustments[-_MAX_UNCOMPARED_COUNT:], self.adjustments)

    def select_recurring_adjustments(self, pattern_texts: Iterable[str]) -> list[Adjustment]:
        """Return the new adjustments with a term that meets its day threshold, and those that share a term."""
        pattern_words = {word for text in pattern_texts for word in extract_terms(text)}

        def is_recurring_word(word: str) -> bool:
            required_day_count = MIN_REVERSAL_DAY_COUNT if word in pattern_words else self.min_day_count
            return self._count_days(self._adjustments_by_word[word]) >= required_day_count

        recurring_adjustments = [
            adjustment
            for adjustment in self._new_adjustments
            if any(map(is_recurring_word, self._get_rare_words(adjustment)))
        ]
        related_adjustments = (
            related_adjustment
            for adjustment in recurring_adjustments
            for word in self._get_rare_words(adjustment)
            for related_adjustment in self._adjustments_by_word[word]
        )
        return self._add_related_adjustments(recurring_adjustments[-_MAX_UNCOMPARED_COUNT:], related_adjustments)

    def _add_related_adjustments(
        self, selected_adjustments: Sequence[Adjustment], related_adjustments: Iterable[Adjustment]
    ) -> list[Adjustment]:
        """Return `selected_adjustments` and the best `related_adjustments`, by shared rare terms, then recency."""
        selected_words = {word for adjustment in selected_adjustments for word in self._get_rare_words(adjustment)}

        def compute_overlap_score(adjustment: Adjustment) -> float:
            shared_words = sorted(self._get_rare_words(adjustment) & selected_words)
            return sum(1 / len(self._adjustments_by_word[word]) for word in shared_words)

        selected_keys = {adjustment.key for adjustment in selected_adjustments}
        candidates = {
            candidate.key: candidate for candidate in related_adjustments if candidate.key not in selected_keys
        }.values()
        best_matches = nlargest(
            _MAX_EARLIER_COUNT, candidates, key=lambda candidate: (compute_overlap_score(candidate), candidate.at)
        )
        selected_keys.update(candidate.key for candidate in best_matches)
        return [adjustment for adjustment in self.adjustments if adjustment.key in selected_keys]

    @cached_property
    def _new_adjustments(self) -> list[Adjustment]:
        return [adjustment for adjustment in self.adjustments if not adjustment.has_mark(self.processed)]

    @cached_property
    def _adjustments_by_word(self) -> dict[str, list[Adjustment]]:
        index = defaultdict(list)
        for adjustment in self.adjustments:
            for word in _extract_adjustment_terms(adjustment):
                index[word].append(adjustment)
        max_count = max(_COMMON_WORD_COUNT, _COMMON_WORD_SHARE * len(self.adjustments))
        return {word: adjustments for word, adjustments in index.items() if len(adjustments) <= max_count}

    def _get_rare_words(self, adjustment: Adjustment) -> set[str]:
        return {word for word in _extract_adjustment_terms(adjustment) if word in self._adjustments_by_word}

    def _count_days(self, adjustments: Iterable[Adjustment]) -> int:
        return len({self.schedule.get_local_date(adjustment.at) for adjustment in adjustments})


def _extract_adjustment_terms(adjustment: Adjustment) -> set[str]:
    return set(extract_terms(adjustment.preferred or adjustment.evidence.quote))


@dataclass
class ReviewPlan:
    """`adjustments`, `lessons` and `pending_patterns` are keyed by their labels in the prompt."""

    stages: list[Stage] = field(default_factory=list)  # the stages that have a section in the prompt
    has_new_input: bool = False
    adjustment_marks: list[tuple[Adjustment, AdjustmentMark]] = field(default_factory=list)  # for `mark_processed`
    lesson_marks: list[tuple[Lesson, str]] = field(default_factory=list)  # each with its purpose, for `mark_processed`
    adjustments: dict[str, Adjustment] = field(default_factory=dict)
    lessons: dict[str, Lesson] = field(default_factory=dict)
    pending_patterns: dict[str, PendingFinding] = field(default_factory=dict)
    generalised_ids: set[str] = field(default_factory=set)  # the lessons that a pattern may cite
    merge_groups: dict[str, str] = field(default_factory=dict)  # by lesson id: a label for its scope

    def add_lessons(self, groups: Iterable[Iterable[Lesson]]) -> list[Lesson]:
        """Add whole `groups` until their text reaches `_MAX_SECTION_LESSON_CHARS`. Return the added lessons."""
        added_lessons: dict[str, Lesson] = {}
        for group in groups:
            added_lessons |= {lesson.id: lesson for lesson in group}
            if sum(len(lesson.text) for lesson in added_lessons.values()) >= _MAX_SECTION_LESSON_CHARS:
                break
        self.lessons |= added_lessons
        return list(added_lessons.values())

    def mark_processed(self, dreams: DreamState) -> None:
        """Record the plan's input as reviewed. Call it only after a model response, or if no call is required."""
        for adjustment, mark in self.adjustment_marks:
            adjustment.set_mark(dreams.processed, mark)
        for lesson, purpose in self.lesson_marks:
            dreams.processed_lessons.mark_processed(_get_lesson_key(lesson, purpose), lesson.updated_at)


def is_lesson_processed(dreams: DreamState, lesson: Lesson, purpose: str) -> bool:
    """Return whether the current text of `lesson` was reviewed for `purpose`, which is a stage or `merge`."""
    return dreams.processed_lessons.is_processed(_get_lesson_key(lesson, purpose), lesson.updated_at)


def _get_lesson_key(lesson: Lesson, purpose: str) -> str:
    return compute_digest(f"{purpose}\n{lesson.id}\n{lesson.text}")


def is_reviewable(lesson: Lesson) -> bool:
    """Return False for fixes, which code validates, and for the output of a run, which is never new input."""
    return lesson.source != "fix" and not lesson.source.startswith("dream-")


def plan_review(context: DreamRunContext) -> ReviewPlan:
    """Return the review's input and stages. It has no stage unless new input can produce a candidate."""
    plan, window_start = ReviewPlan(), context.ctx.now - REVIEW_WINDOW
    recent_lessons = [
        lesson
        for lesson in context.snapshot.by_id.values()
        if is_reviewable(lesson) and lesson.updated_at > window_start
    ]
    recent_lessons = sorted(
        (lesson for lesson in recent_lessons if _is_lesson_visible(context, lesson)),
        key=get_statement_time,
        reverse=True,
    )
    if "reflect" in context.stages:
        _plan_patterns(context, plan, recent_lessons)
    unreviewed_by_stage: dict[Stage, list[Lesson]] = {}
    for stage in (stage for stage in context.stages if stage in _SECTION_NAMES and stage != "reflect"):
        unreviewed_by_stage[stage] = [
            lesson for lesson in recent_lessons if not is_lesson_processed(context.dreams, lesson, stage)
        ]
        plan.lesson_marks += [(lesson, stage) for lesson in unreviewed_by_stage[stage]]
    plan.has_new_input |= bool(plan.lesson_marks)
    compared_lessons = islice(unreviewed_by_stage.get("contradictions", ()), _MAX_COMPARED_LESSON_COUNT)
    groups = (
        [lesson, *related_lessons]
        for lesson in compared_lessons
        if (related_lessons := _find_related_lessons(context, lesson))
    )
    has_patterns = plan.pending_patterns or any(lesson.source == PATTERN_SOURCE for lesson in plan.lessons.values())
    if plan.add_lessons(groups) or (has_patterns and "contradictions" in context.stages):
        plan.stages.append("contradictions")
    if plan.add_lessons(
        [lesson] for lesson in unreviewed_by_stage.get("ageing", ()) if _may_contain_expiry_date(lesson)
    ):
        plan.stages.append("ageing")
    if unreviewed_by_stage.get("consolidate"):
        _plan_merges(context, plan)
    return plan


def render_review_prompt(context: DreamRunContext, plan: ReviewPlan) -> str:
    min_days, steering = context.settings.min_pattern_days, context.steering.format_for_prompt()
    lesson_rule = render_prompt(__file__, "prompts/lesson_patterns.txt", min_days=min_days).strip()
    template_values = {
        "min_days": min_days,
        "lesson_rule": f"\n{lesson_rule}" if plan.generalised_ids else "",
        "steering": f"\n- category: the word below that fits best.\n{steering}" if steering else "",
    }
    sections = (
        render_prompt(__file__, f"prompts/{_SECTION_NAMES[stage]}.txt", **template_values).strip()
        for stage in plan.stages
    )
    drafts_by_label: dict[str, Draft] = {
        lesson.id: lesson for lesson in sorted(plan.lessons.values(), key=get_statement_time)
    }
    drafts_by_label |= {label: finding.draft for label, finding in plan.pending_patterns.items()}
    lesson_lines = [_format_lesson(context, plan, label, draft) for label, draft in drafts_by_label.items()]
    adjustment_lines = [
        _format_adjustment(context, label, adjustment) for label, adjustment in plan.adjustments.items()
    ]
    heading = "\nAdjustments that the owner asked for, each during one task:\n"
    return render_prompt(
        __file__,
        "prompts/review.txt",
        sections="\n\n".join(sections),
        lessons=quote_untrusted_text("\n".join(lesson_lines)) if lesson_lines else "(none)",
        adjustments=heading + quote_untrusted_text("\n".join(adjustment_lines)) if adjustment_lines else "",
    )


def _plan_patterns(context: DreamRunContext, plan: ReviewPlan, recent_lessons: list[Lesson]) -> None:
    processed_keys, min_days = context.dreams.processed, context.settings.min_pattern_days
    newest_at = context.adjustments[-1].at if context.run_input.files and context.adjustments else context.ctx.now
    adjustments = [adjustment for adjustment in context.adjustments if adjustment.at > newest_at - REVIEW_WINDOW]
    new_adjustments = [adjustment for adjustment in adjustments if not adjustment.has_mark(processed_keys)]
    plan.has_new_input = bool(new_adjustments)
    plan.adjustment_marks += [(adjustment, AdjustmentMark.REVIEWED) for adjustment in new_adjustments]
    adjustments = [
        adjustment for adjustment in adjustments if not adjustment.has_mark(processed_keys, AdjustmentMark.EXPLAINED)
    ]
    boundary = context.settings.permission_boundary
    pending_patterns = [
        finding
        for finding in context.dreams.findings
        if finding.stage == "reflect" and can_read_scope(finding.read_as, boundary)
    ]
    patterns = [lesson for lesson in context.snapshot.by_id.values() if lesson.source == PATTERN_SOURCE]
    selector = AdjustmentSelector(adjustments, processed_keys, context.schedule, min_days)
    selected_adjustments = selector.select_for_full_comparison()
    plan.adjustment_marks += [(adjustment, AdjustmentMark.COMPARED) for adjustment in selected_adjustments]
    pattern_texts = [*(lesson.text for lesson in patterns), *(finding.draft.text for finding in pending_patterns)]
    selected_adjustments = selected_adjustments or selector.select_recurring_adjustments(pattern_texts)
    plan.adjustments = {f"a{label_index}": adjustment for label_index, adjustment in enumerate(selected_adjustments, 1)}

    lessons = [
        lesson
        for lesson in recent_lessons
        if not is_lesson_processed(context.dreams, lesson, "reflect")
        and lesson.kind != "pattern"
        and any(evidence_item.clean and evidence_item.session in context.readable for evidence_item in lesson.evidence)
    ]
    day_count = context.count_days(evidence_item for lesson in lessons for evidence_item in lesson.evidence)
    if len(lessons) >= _MIN_GENERALISED_LESSON_COUNT and day_count >= min_days:
        plan.generalised_ids = {added_lesson.id for added_lesson in plan.add_lessons([lesson] for lesson in lessons)}
        plan.lesson_marks += [(lesson, "reflect") for lesson in lessons]
    if not (plan.adjustments or plan.generalised_ids):
        return
    plan.stages.append("reflect")
    plan.pending_patterns = {f"p{label_index}": finding for label_index, finding in enumerate(pending_patterns, 1)}
    plan.add_lessons([lesson] for lesson in sorted(patterns, key=get_statement_time, reverse=True))
    queries = (
        Draft(text=adjustment.preferred or adjustment.evidence.quote)
        for adjustment in reversed(selected_adjustments)
        if not adjustment.has_mark(processed_keys)
    )
    plan.add_lessons(_find_related_lessons(context, query) for query in queries)


def _plan_merges(context: DreamRunContext, plan: ReviewPlan) -> None:
    """Add groups of similar lessons to `plan` if the brief omits a lesson that is not a fix."""
    snapshot, brief_builder = context.snapshot, BriefBuilder(context.snapshot.store)
    brief = brief_builder.build_brief(load_config(context.ctx))
    eligible_lessons = [
        lesson for lesson in snapshot.by_id.values() if brief_builder.is_eligible(lesson.id, brief.coverage, "")
    ]
    if {lesson.id for lesson in eligible_lessons if lesson.source != "fix"}.issubset(brief.lesson_ids):
        return
    pending_ids = {
        lesson_id
        for finding in context.dreams.findings
        if finding.stage == "consolidate"
        for lesson_id in finding.sources
    }
    mergeable_lessons = {
        lesson.id: lesson
        for lesson in sorted(eligible_lessons, key=get_brief_priority, reverse=True)
        if can_reword(lesson)
        and not is_under_observation(lesson)
        and lesson.id not in pending_ids
        and _is_lesson_visible(context, lesson)
    }

    def find_merge_group(lesson: Lesson) -> list[Lesson]:
        plan.lesson_marks.append((lesson, "merge"))
        related_lessons = (
            related_lesson
            for related_lesson in _find_related_lessons(context, lesson)
            if related_lesson.id in mergeable_lessons
        )
        same_scope_lessons = [
            related_lesson
            for related_lesson in related_lessons
            if get_scope_key(related_lesson) == get_scope_key(lesson)
        ]
        return [lesson, *same_scope_lessons] if same_scope_lessons else []

    unreviewed_lessons = (
        lesson for lesson in mergeable_lessons.values() if not is_lesson_processed(context.dreams, lesson, "merge")
    )
    labels_by_scope_key: dict[Hashable, str] = {}
    for lesson in plan.add_lessons(map(find_merge_group, islice(unreviewed_lessons, _MAX_COMPARED_LESSON_COUNT))):
        plan.merge_groups[lesson.id] = labels_by_scope_key.setdefault(
            get_scope_key(lesson), chr(ord("A") + len(labels_by_scope_key) % 26)
        )
    if plan.merge_groups:
        plan.stages.append("consolidate")


def _find_related_lessons(context: DreamRunContext, draft: Draft) -> list[Lesson]:
    return [
        lesson
        for lesson in context.snapshot.find_similar(draft)
        if lesson.source != "fix" and _is_lesson_visible(context, lesson)
    ]


def _is_lesson_visible(context: DreamRunContext, lesson: Lesson) -> bool:
    return can_read_scope(lesson.scope, context.settings.permission_boundary) and context.is_visible(
        get_statement_time(lesson)
    )


def _may_contain_expiry_date(lesson: Lesson) -> bool:
    has_date = (_DIGIT if lesson.kind == "fact" else _YEAR).search(lesson.text)
    return bool(has_date) and not (lesson.expires_at or lesson.pinned or lesson.verified)


def _format_lesson(context: DreamRunContext, plan: ReviewPlan, label: str, draft: Draft) -> str:
    statement_time = get_statement_time(draft)
    last_day = draft.expires_at and context.schedule.get_local_date(draft.expires_at - timedelta(seconds=1))
    constraints = {"for": draft.applies_to or draft.project, "said by": draft.stated_by, "until": last_day}
    attributes = [
        str(context.schedule.get_local_date(statement_time)),
        *(f"{name} {value}" for name, value in constraints.items() if value),
    ]
    group_suffix = f" [{plan.merge_groups[label]}]" if label in plan.merge_groups else ""
    return " ".join(f"{label}{group_suffix} ({'; '.join(attributes)}): {draft.text}".split())


def _format_adjustment(context: DreamRunContext, label: str, adjustment: Adjustment) -> str:
    attribution = f"{context.schedule.get_local_time(adjustment.at):%a %m-%d} {adjustment.sender_name}".strip()
    quote = truncate_line(adjustment.evidence.quote, _MAX_QUOTE_CHARS)
    return " ".join(f'{label} ({attribution}): {adjustment.preferred} "{quote}"'.split())
