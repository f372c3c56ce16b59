"""Measure whether lessons help: record each hint, count what later transcripts show, and derive scores."""

import math
import re
import zlib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import compress
from typing import Literal

from pydantic import Field

from clawback.core.context import Context
from clawback.core.logs import LogFile
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.evidence.calls import get_call_goal
from clawback.evidence.failures import detect_failure
from clawback.evidence.fixes import are_failures_resolved, is_failure_resolved
from clawback.evidence.outcomes import classify_outcome
from clawback.lessons.brief import BriefBuilder
from clawback.lessons.curation import STALE_NOTE
from clawback.lessons.lesson import INSTRUCTION_KINDS, Lesson, Scores
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count
from clawback.turns import Call, TextStep, Turn
lazy from clawback.config.loading import load_config

MIN_IMPRESSION_COUNT = 5
MIN_OPPORTUNITY_COUNT = 10
_Z_CRITICAL = 1.96  # of a two-sided, two-proportion test at the 5% level
Trend = Literal["fell", "rose", "unchanged", "too little data"]

_CITATION = re.compile(r"(?<![\w.-])[\w.-]{1,80}-\d{5,}")
_CLOCK_TOLERANCE = timedelta(seconds=2)  # the host may store a request just after it has built the prompt

_LAST_NEEDED_RESOLUTION = timedelta(hours=12)
_MAX_TOTAL_COUNT = 20_000
_WATERMARK_RETENTION = timedelta(days=7)


class Impression(Document):
    """A hint: the lessons that recall added to a prompt or to a failed call's result."""

    at: Time
    lessons: list[str]
    event: Literal["prompt", "tool_result"]
    session_key: str
    call_id: str = ""
    signature: str = ""


IMPRESSIONS = LogFile(".clawback/showings.jsonl", Impression)


class LessonCounts(Record):
    showings: int = 0
    citations: int = Field(0, description="Turns in which the agent cited its id.")
    at_failure: int = Field(0, description="Showings with a failure, after which the agent made another call.")
    next_call_succeeded: int = Field(0, description="Of those, how often that call succeeded.")
    mended: int = Field(0, description="Of those, how often the failure was resolved and did not recur.")
    unmended: int = Field(0, description="Of those, how often the failure recurred and was not resolved.")
    cited_well: int = Field(0, description="Other turns that cited it and left no failure unresolved.")
    corrected: int = Field(0, description="Turns that cited it and that the owner then corrected. No longer counted.")
    opportunities_after: int = Field(0, description="Calls with the goal of its failure, since it was learned.")
    failures_after: int = Field(0, description="Of those, the calls that failed with its signature.")
    last_needed: Time | None = None


_ZERO_COUNTS = LessonCounts.model_construct()


@dataclass(slots=True)
class Watermark:
    """The newest counted events of a session.

    The feed yields a turn again when it grows, and each event must count once. One timestamp per session is far smaller
    than `ProcessedKeys` with a key for every call.
    """

    at: Time
    ids: list[str]


class Effects(Document):
    """The counters from which each lesson's scores are computed."""

    lessons: dict[str, LessonCounts] = Field(default_factory=dict)
    calls_by_goal: Counter[str] = Field(default_factory=Counter, description="By the CRC-32 of the goal.")
    failures_by_signature: Counter[str] = Field(default_factory=Counter)
    counted: dict[str, Watermark] = Field(default_factory=dict)

    def get_counts(self, lesson: Lesson) -> LessonCounts:
        """Return the counters of `lesson`. The result may be a shared default, so do not modify it."""
        return self.lessons.get(lesson.id, _ZERO_COUNTS)

    def get_trend(self, lesson: Lesson) -> Trend:
        return self.get_recurrence(lesson).trend if lesson.id in self.lessons else "too little data"

    def get_recurrence(self, lesson: Lesson) -> Recurrence:
        counts = self.get_counts(lesson)
        failure_count = sum(self.failures_by_signature[signature] for signature in lesson.signatures)
        call_count = sum(self.calls_by_goal[hash_goal(goal)] for goal in lesson.goals)
        failures_before = max(failure_count - counts.failures_after, 0)
        return Recurrence(
            failures_before,
            max(call_count - counts.opportunities_after, failures_before),
            counts.failures_after,
            max(counts.opportunities_after, counts.failures_after),
        )


EFFECTS = StateFile(".clawback/effects.json", Effects)


@dataclass(frozen=True)
class Recurrence:
    """A failure's rate per opportunity (a call with the same goal), before and after its lesson was learned."""

    failures_before: int
    opportunities_before: int
    failures_after: int
    opportunities_after: int

    @property
    def trend(self) -> Trend:
        before_count, after_count = self.opportunities_before, self.opportunities_after
        if min(before_count, after_count) < MIN_OPPORTUNITY_COUNT:
            return "too little data"
        pooled_rate = (self.failures_before + self.failures_after) / (before_count + after_count)
        margin = _Z_CRITICAL * math.sqrt(pooled_rate * (1 - pooled_rate) * (1 / before_count + 1 / after_count))
        rate_change = self.failures_after / after_count - self.failures_before / before_count
        return "unchanged" if abs(rate_change) <= margin else "fell" if rate_change < 0 else "rose"


def hash_goal(goal: str) -> str:
    """Return the CRC-32 of `goal`, so that stored totals contain no script or host name."""
    return f"{zlib.crc32(goal.encode('utf-8', 'replace')):08x}"


def count_restatements(lesson: Lesson) -> int:
    """Count the messages in which the owner restated `lesson`, excluding the first statement."""
    return max(len({(item.session, item.event) for item in lesson.evidence if item.quote}) - 1, 0)


def compute_scores(counts: LessonCounts, trend: Trend) -> Scores:
    helpful_count = counts.mended + max(counts.cited_well - counts.corrected, 0)
    harmful_count = counts.unmended + counts.corrected
    return Scores(
        helpful=helpful_count + (trend == "fell"),
        harmful=harmful_count + (trend == "rose"),
        neutral=max(counts.showings - helpful_count - harmful_count, 0),
        used=counts.citations,
    )


def classify_effect(
    counts: LessonCounts, trend: Trend
) -> Literal["helps", "does not help", "unclear", "too little data"]:
    trial_count = counts.at_failure + max(counts.cited_well, counts.corrected)
    success_count = counts.mended + max(counts.cited_well - counts.corrected, 0)
    if trend == "fell" or (trial_count >= MIN_IMPRESSION_COUNT and success_count * 2 > trial_count):
        return "helps"
    if trial_count < MIN_IMPRESSION_COUNT:
        return "too little data"
    return "does not help" if success_count * 5 <= trial_count else "unclear"


def get_archive_reason(
    lesson: Lesson, counts: LessonCounts, trend: Trend, now: datetime, max_idle_time: timedelta
) -> str:
    """Return the reason to archive `lesson`, or "". Pinned, verified and owner-stated lessons are exempt."""
    if lesson.pinned or lesson.kind in INSTRUCTION_KINDS or any(item.quote for item in lesson.evidence):
        return ""
    if not lesson.verified and classify_effect(counts, trend) == "does not help":
        return "It was tried again and again, and did not help."
    use_times = [lesson.updated_at, counts.last_needed, *(item.at for item in lesson.evidence[-1:])]
    return STALE_NOTE if not lesson.verified and now - max(filter(None, use_times)) > max_idle_time else ""


class EffectCounter:
    """Accumulates turns into `effects`. Pass each session's turns in order, including those marked `seen`."""

    def __init__(self, effects: Effects, lessons: Mapping[str, Lesson], showings: Iterable[Impression]) -> None:
        self.effects, self._lessons = effects, lessons
        self.sessions: set[str] = set()  # with at least one counted turn
        self._hints = showings
        self._lessons_by_goal: defaultdict[str, list[Lesson]] = defaultdict(list)
        self._lessons_by_signature: defaultdict[str, list[Lesson]] = defaultdict(list)
        for lesson in lessons.values():
            for goal in lesson.goals:
                self._lessons_by_goal[goal].append(lesson)
            for signature in lesson.signatures:
                self._lessons_by_signature[signature].append(lesson)
        self._hints_by_call_id: dict[str, Impression] = {}
        self._hints_by_session_key: defaultdict[str, list[Impression]] = defaultdict(list)

    def add_turn(self, turn: Turn) -> None:
        if turn.seen:
            return
        if not self.sessions:
            self._index_hints()  # deferred, because many runs have no new turn
        self.sessions.add(turn.session)
        is_new = self._advance_watermark(turn.session, turn.id, turn.started)
        turn_hints = self._pop_turn_hints(turn)
        calls = turn.calls
        hinted_ids: set[str] = set()
        signatures = [failure.signature if (failure := detect_failure(call)) else "" for call in calls]
        for index, (call, signature) in enumerate(zip(calls, signatures, strict=True)):
            if self._advance_watermark(turn.session, call.id, call.at):
                self._count_call(call, signature)
                if signature and (
                    hint := self._hints_by_call_id.pop(call.id, None) or _pop_matching_hint(turn_hints, signature)
                ):
                    hinted_ids.update(hint.lessons)
                    self._count_hint(hint, calls[index:], signatures[index + 1 :])
        if not is_new:
            return
        for hint in turn_hints:
            for counts in self._update_usage_times(hint.lessons if hint.event == "prompt" else (), hint.at):
                counts.showings += 1
        for lesson_id in self._find_cited_ids(turn):
            (counts,) = self._update_usage_times([lesson_id], turn.ended)
            counts.citations += 1
            failure_indexes = compress(range(len(calls)), signatures)
            counts.cited_well += lesson_id not in hinted_ids and are_failures_resolved(calls, failure_indexes)

    def _index_hints(self) -> None:
        for hint in sorted(self._hints, key=_get_hint_time):
            if hint.call_id:
                self._hints_by_call_id[hint.call_id] = hint
            else:
                self._hints_by_session_key[hint.session_key].append(hint)

    def _count_call(self, call: Call, signature: str) -> None:
        goal = get_call_goal(call)
        self.effects.calls_by_goal[hash_goal(goal)] += 1
        if goal in self._lessons_by_goal:
            for counts in self._update_usage_times(
                _list_ids_created_before(self._lessons_by_goal[goal], call.at), call.at
            ):
                counts.opportunities_after += 1
        if signature:
            self.effects.failures_by_signature[signature] += 1
            for counts in self._update_usage_times(
                _list_ids_created_before(self._lessons_by_signature.get(signature, ()), call.at), call.at
            ):
                counts.failures_after += 1

    def _count_hint(self, hint: Impression, calls: list[Call], later_signatures: list[str]) -> None:
        """Count the outcome of `hint`. `calls` are the failed call and the rest of its turn."""
        failed_call, *remaining_calls = calls
        # A call in the same batch as `failed_call` was issued before the hint.
        later_calls = [call for call in remaining_calls if call.has_result and call.batch != failed_call.batch]
        is_resolved = is_failure_resolved(failed_call, later_calls)
        has_recurred = hint.signature in later_signatures[len(remaining_calls) - len(later_calls) :]
        for counts in self._update_usage_times(hint.lessons, failed_call.at):
            counts.showings += 1
            if later_calls:
                counts.at_failure += 1
                counts.next_call_succeeded += classify_outcome(later_calls[0]) == "success"
                counts.mended += is_resolved and not has_recurred
                counts.unmended += has_recurred and not is_resolved

    def _update_usage_times(self, lesson_ids: Iterable[str], used_at: datetime) -> list[LessonCounts]:
        """Return the counters of the `lesson_ids` that exist, with `last_needed` advanced to `used_at`."""
        counts_by_id = self.effects.lessons
        existing_ids = (lesson_id for lesson_id in lesson_ids if lesson_id in self._lessons)
        counters = [
            counts_by_id.get(lesson_id) or counts_by_id.setdefault(lesson_id, LessonCounts())
            for lesson_id in existing_ids
        ]
        for counts in counters:
            counts.last_needed = max(used_at, counts.last_needed or used_at)
        return counters

    def _find_cited_ids(self, turn: Turn) -> list[str]:
        agent_text = " ".join(step.text for step in turn.steps if type(step) is TextStep and b"-0" in bytes(step.raw))
        return [lesson_id for lesson_id in dict.fromkeys(_CITATION.findall(agent_text)) if lesson_id in self._lessons]

    def _pop_turn_hints(self, turn: Turn) -> list[Impression]:
        """Remove and return the hints within the time span of `turn`, so that each counts for one turn."""
        hints = self._hints_by_session_key.get(turn.session_key, [])
        turn_slice = slice(
            bisect_left(hints, turn.started - _CLOCK_TOLERANCE, key=_get_hint_time),
            bisect_right(hints, turn.ended, key=_get_hint_time),
        )
        turn_hints = hints[turn_slice]
        del hints[turn_slice]
        return turn_hints

    def _advance_watermark(self, session: str, event_id: str, timestamp: datetime) -> bool:
        """Advance the watermark of `session` to `timestamp`. Return False if `event_id` was already counted."""
        watermark = self.effects.counted.get(session)
        if watermark is None or timestamp > watermark.at:
            self.effects.counted[session] = Watermark(timestamp, [event_id])
        elif timestamp == watermark.at and event_id not in watermark.ids:
            watermark.ids.append(event_id)
        else:
            return False
        return True


def _get_hint_time(hint: Impression) -> datetime:
    return hint.at


def _pop_matching_hint(hints: list[Impression], signature: str) -> Impression | None:
    """Remove and return the first of `hints` with `signature`, for a hint that has no `call_id`."""
    match = next((hint for hint in hints if hint.signature == signature), None)
    if match:
        hints.remove(match)
    return match


def _list_ids_created_before(lessons: Iterable[Lesson], timestamp: datetime) -> list[str]:
    return [lesson.id for lesson in lessons if lesson.created_at < timestamp]


@contextmanager
def count_effects(store: LessonStore) -> Iterator[EffectCounter]:
    """Yield a counter for new turns, and save its counts. Save the feed's cursor only after the block has ended."""
    ctx = store.ctx
    with EFFECTS.edit_state(ctx) as effects:
        counter = EffectCounter(effects, store.load_changes().lessons, IMPRESSIONS.read_records(ctx, archived=True))
        yield counter
        _update_briefed_usage_times(effects, store)
        if counter.sessions:
            _prune_effects(effects, store, counter.sessions)


def apply_scores(store: LessonStore, effects: Effects) -> list[Lesson]:
    """Store the scores from `effects`, and archive ineffective or stale lessons. Return the archived ones."""
    max_idle_time = timedelta(days=load_config(store.ctx).lessons.stale_days)
    archived_lessons = []
    with store.begin_change("effect") as change:
        for lesson in store.list_live_lessons():
            counts, trend = effects.get_counts(lesson), effects.get_trend(lesson)
            if lesson.id in effects.lessons and (scores := compute_scores(counts, trend)) != lesson.measured:
                change.update_lesson(lesson.id, "score", measured=scores)
            if reason := get_archive_reason(lesson, counts, trend, change.now, max_idle_time):
                change.retire_lesson(lesson.id, reason)
                archived_lessons.append(change[lesson.id])
    return archived_lessons


def _update_briefed_usage_times(effects: Effects, store: LessonStore) -> None:
    """Set `last_needed` for the briefed lessons: they prevent their failure, so they are never hinted or cited."""
    builder, now = BriefBuilder(store), store.ctx.now
    for run_kind in ("direct", "subagent"):
        brief = builder.build_brief(load_config(store.ctx), run_kind)
        for lesson_id in brief.coverage.noted_ids.union(brief.lesson_ids, brief.coverage.published_ids):
            counts = effects.lessons.setdefault(lesson_id, LessonCounts())
            if counts.last_needed is None or now - counts.last_needed > _LAST_NEEDED_RESOLUTION:
                counts.last_needed = now


def _prune_effects(effects: Effects, store: LessonStore, counted_sessions: set[str]) -> None:
    cutoff = store.ctx.now - _WATERMARK_RETENTION
    effects.counted = {
        key: watermark for key, watermark in effects.counted.items() if key in counted_sessions or watermark.at > cutoff
    }
    effects.lessons = {key: counts for key, counts in effects.lessons.items() if key in store.lessons}
    effects.calls_by_goal = Counter(dict(effects.calls_by_goal.most_common(_MAX_TOTAL_COUNT)))
    effects.failures_by_signature = Counter(dict(effects.failures_by_signature.most_common(_MAX_TOTAL_COUNT)))


@dataclass(frozen=True)
class EffectSummary:
    verdict: str
    showings: int
    citations: int
    at_failure: int
    next_call_succeeded: int
    mended: int
    restatements: int
    recurrence: Recurrence
    trend: Trend


def summarize_effects(ctx: Context, lessons: Iterable[Lesson]) -> dict[str, EffectSummary]:
    effects = EFFECTS.read_state(ctx)
    # The log includes hints of unprocessed turns; the counters include hints removed by log rotation.
    logged_counts = Counter(
        lesson_id for hint in IMPRESSIONS.read_records(ctx, archived=True) for lesson_id in hint.lessons
    )
    summaries = {}
    for lesson in lessons:
        counts, recurrence = effects.get_counts(lesson), effects.get_recurrence(lesson)
        summaries[lesson.id] = EffectSummary(
            verdict=classify_effect(counts, recurrence.trend),
            showings=max(counts.showings, logged_counts[lesson.id]),
            citations=counts.citations,
            at_failure=counts.at_failure,
            next_call_succeeded=counts.next_call_succeeded,
            mended=counts.mended,
            restatements=count_restatements(lesson),
            recurrence=recurrence,
            trend=recurrence.trend,
        )
    return summaries


def count_recurred_failures(lessons: Iterable[Lesson], effects: Mapping[str, EffectSummary]) -> int:
    """Return the sum of `failures_after` over `lessons`, deduplicated by failure signatures."""
    counts: dict[tuple[str, ...], int] = {}
    for lesson in lessons:
        key = tuple(sorted(lesson.signatures))
        counts[key] = max(counts.get(key, 0), effects[lesson.id].recurrence.failures_after)
    return sum(counts.values())


def describe_effect(effect: EffectSummary) -> list[str]:
    recurred_count = effect.recurrence.failures_after
    lines = [
        f"Failures that recurred: {recurred_count:,}. Times you said it again: {effect.restatements:,}.",
        f"{effect.verdict.capitalize()}. Hinted {format_count(effect.showings, 'time')}, cited {effect.citations:,}.",
    ]
    if effect.at_failure:
        lines.append(
            f"Of {format_count(effect.at_failure, 'showing')} with a failure, the next call succeeded after "
            f"{effect.next_call_succeeded:,}, and {effect.mended:,} ended with the failure mended."
        )
    if (counts := effect.recurrence).opportunities_before or counts.opportunities_after:
        lines.append(
            f"Its failure hit {counts.failures_before:,} of {counts.opportunities_before:,} such calls before it was "
            f"learned, and {counts.failures_after:,} of {counts.opportunities_after:,} since: {effect.trend}."
        )
    return lines
