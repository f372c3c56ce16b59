"""The `lessons` list of the reader's answer: its instructions, and the checks before an item changes the store."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from clawback.config.schedule import Schedule
from clawback.conversation.log import Batch
from clawback.conversation.results import Finding, ReaderResult, get_new_reader_results, mark_consumed
from clawback.core.records import Record
from clawback.evidence.calls import format_argument
from clawback.lessons.curation import CurationOutcome, Curator, extract_specific_words
from clawback.lessons.journal import Change
from clawback.lessons.lesson import OWNER_STATED_KINDS, Draft, Evidence, Lesson, get_statement_time
from clawback.lessons.search import LessonIndex
from clawback.lessons.store import LessonStore
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.text.formatting import truncate_line
from clawback.text.similarity import extract_terms
from clawback.text.strings import normalize_text

LESSONS_SECTION = "lessons"
KNOWN_LESSON_CHARS = 6000
RELATED_LESSON_CHARS = 10_000  # lessons that share words with the log may exceed `KNOWN_LESSON_CHARS` up to this
# The owner's workaround ("the browser is broken") is retired by this many calls that contradict it.
MIN_CONTRADICTING_CALL_COUNT = 3
_MATCH_COUNT_PER_LINE = 6
_MAX_KEYWORD_COUNT = 12
_CRITICAL_IMPORTANCE, _DEFAULT_IMPORTANCE = 0.9, 0.5
_MIN_PROVEN_CODE_FRACTION = 0.6
_CODE_SPAN = re.compile(r"`([^`]+)`")
_PLACEHOLDER = re.compile(r"<[^<>]*>")


def _split_comma_list(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _truncate_to_date(value: Any) -> Any:
    return value[:10] if isinstance(value, str) else value


_Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class LessonOperation(Record):
    op: Annotated[Literal["add", "update", "replace", "confirm", "retire"], _Lowercase] = "add"
    id: str = ""
    kind: Annotated[Literal["preference", "rule", "fact", "strategy"] | None, _Lowercase] = None
    text: str = ""
    keywords: Annotated[list[str], BeforeValidator(_split_comma_list)] = []
    applies_to: str = Field("", validation_alias=AliasChoices("for", "applies_to"))
    setting: str = ""
    critical: bool = False
    expires: Annotated[date | None, BeforeValidator(_truncate_to_date)] = None
    replaces: Annotated[list[str], BeforeValidator(_split_comma_list)] = []


class RejectedOperationError(Exception):
    """A `LessonOperation` failed validation."""


def render_lessons_section(batch: Batch, store: LessonStore, index: LessonIndex) -> str:
    lines = [_format_known_lesson(lesson, batch.schedule) for lesson in _select_known_lessons(batch, store, index)]
    return render_prompt(
        __file__, "learning.txt", lessons=quote_untrusted_text("\n".join(lines)) if lines else "(none)"
    )


def _select_known_lessons(batch: Batch, store: LessonStore, index: LessonIndex) -> list[Lesson]:
    """Return the lessons related to `batch`, and then the newest. Held lessons are untrusted, and never listed."""
    now = store.ctx.now

    def is_listed(lesson: Lesson) -> bool:
        return lesson.source != "fix" and lesson.is_live(now)

    live_lessons, lines = store.list_live_lessons(), batch.lines
    signatures, failed_goals = {line.signature for line in lines}, {line.goal for line in lines if line.signature}
    fixes = [
        lesson
        for lesson in live_lessons
        if signatures.intersection(lesson.signatures) or failed_goals.intersection(lesson.goals)
    ]
    queries = (line.text for line in lines if line.role != "context")
    ranked_matches = (enumerate(index.search_text(text, is_listed)[:_MATCH_COUNT_PER_LINE]) for text in queries)
    matches = sorted(
        (pair for pairs in ranked_matches for pair in pairs), key=lambda pair: (pair[0], -pair[1].similarity)
    )
    related_lessons = [*fixes, *(match.lesson for _, match in matches)]
    newest_lessons = sorted(filter(is_listed, live_lessons), key=get_statement_time, reverse=True)
    selected_lessons: dict[str, Lesson] = {}
    used_chars = 0
    for candidates, max_chars in ((related_lessons, RELATED_LESSON_CHARS), (newest_lessons, KNOWN_LESSON_CHARS)):
        for lesson in (candidate for candidate in candidates if candidate.id not in selected_lessons):
            if used_chars + (line_chars := len(_format_known_lesson(lesson, batch.schedule))) > max_chars:
                break
            selected_lessons[lesson.id] = lesson
            used_chars += line_chars
    return sorted(selected_lessons.values(), key=get_statement_time)


def _format_known_lesson(lesson: Lesson, schedule: Schedule) -> str:
    expiry_date = lesson.expires_at and schedule.get_local_date(lesson.expires_at - timedelta(seconds=1))
    labels = {"for": lesson.applies_to, "said by": lesson.stated_by, "setting": lesson.key, "expires": expiry_date}
    attributes = [
        str(schedule.get_local_date(get_statement_time(lesson))),
        *(f"{name} {value}" for name, value in labels.items() if value),
    ]
    return f"{lesson.id} ({'; '.join(attributes)}): {' '.join(lesson.text.split())}"


def apply_new_results(
    store: LessonStore, curator: Curator, schedule: Schedule, *, of_files: bool
) -> list[CurationOutcome]:
    """Apply each unconsumed reader result to `store` as one reversible change. Return the outcomes."""
    outcomes: list[CurationOutcome] = []
    results = get_new_reader_results(store.ctx, LESSONS_SECTION, of_files=of_files)
    for result in (candidate for candidate in results if candidate.findings):
        with store.begin_change("ace-learn") as change:
            outcomes += ResultApplier(curator, change, store, result, schedule).apply_operations()
        mark_consumed(store.ctx, LESSONS_SECTION, result, of_files=of_files)
    if results:
        mark_consumed(store.ctx, LESSONS_SECTION, results[-1], of_files=of_files)
    return outcomes


@dataclass(frozen=True)
class ResultApplier:
    """Applies `result` within `change`, idempotently."""

    curator: Curator
    change: Change
    store: LessonStore
    result: ReaderResult
    schedule: Schedule

    def apply_operations(self) -> list[CurationOutcome]:
        outcomes: list[CurationOutcome] = []
        for finding, operation in self.result.parse_findings(LESSONS_SECTION, LessonOperation):
            try:
                if operation.op == "confirm":
                    outcomes.append(self._confirm_lesson(finding, operation))
                elif operation.op == "retire":
                    outcomes.append(self._retire_lesson(finding, operation))
                else:
                    outcomes += self._add_lesson(finding, operation)
            except RejectedOperationError as cause:
                outcomes.append(CurationOutcome("refused", reason=str(cause)))
        return outcomes

    def _add_lesson(self, finding: Finding, operation: LessonOperation) -> list[CurationOutcome]:
        referenced_lessons = [
            candidate
            for lesson_id in (operation.id, *operation.replaces)
            if (candidate := self.change.get_lesson(lesson_id.strip(" []")))
        ]
        draft = self._build_draft(finding, operation, referenced_lessons)
        conflicting_lessons = {
            candidate.id: candidate
            for candidate in (*referenced_lessons, *self._find_lessons_with_same_key(draft))
            if candidate.status == "active"
        }
        conflicting_lessons = {
            lesson_id: candidate
            for lesson_id, candidate in conflicting_lessons.items()
            if normalize_text(candidate.text) != normalize_text(draft.text)
        }
        # Old history can be read after newer conversations, and must not override them.
        if any(
            get_statement_time(conflicting_lesson) > finding.at for conflicting_lesson in conflicting_lessons.values()
        ):
            raise RejectedOperationError("draft conflicts with a newer lesson")
        # A temporary exception keeps the permanent lesson active for after its expiry.
        replaced_lessons = [
            conflicting_lesson
            for conflicting_lesson in conflicting_lessons.values()
            if not finding.is_held
            and _can_override_lesson(finding, conflicting_lesson)
            and (conflicting_lesson.expires_at or not draft.expires_at)
        ]
        if draft.expires_at and draft.expires_at <= self.change.now:
            return [
                self._archive_lesson(conflicting_lesson, "A later statement outdated it.")
                for conflicting_lesson in replaced_lessons
            ]
        # A replaced fix must not count against the limit of fixes for its failure.
        draft = draft.model_copy(update={"signatures": ()}) if replaced_lessons else draft
        outcome = self.curator.learn_draft(self.change, draft)
        if outcome.lesson is None:
            return [outcome]
        outcome = self._restore_lesson(outcome, draft, finding)
        lesson = outcome.lesson
        assert lesson is not None
        if lesson.status != "active":
            return [outcome]
        retire_outcomes = [
            self._archive_lesson(conflicting_lesson, f"{lesson.id} replaced it.", lesson.id)
            for conflicting_lesson in replaced_lessons
        ]
        if replaced_lessons and (signatures := _get_fixed_failures(finding, lesson.kind)["signatures"]):
            self.change.update_lesson(
                lesson.id, "evidence", signatures=tuple(dict.fromkeys(lesson.signatures + signatures))
            )
        return [outcome, *retire_outcomes]

    def _restore_lesson(self, outcome: CurationOutcome, draft: Draft, finding: Finding) -> CurationOutcome:
        """Reactivate `outcome.lesson` if the owner restated it, and update its expiry from `draft`."""
        lesson = outcome.lesson
        assert lesson is not None
        if not finding.message or finding.is_held or finding.at < get_statement_time(lesson):
            return outcome
        successor = self.change.get_lesson(lesson.superseded_by)
        is_restored = (
            lesson.status == "archived" and successor is not None and get_statement_time(successor) < finding.at
        )
        fields: dict[str, Any] = {"status": "active", "note": "", "superseded_by": ""} if is_restored else {}
        if lesson.expires_at:
            fields["expires_at"] = draft.expires_at
        if self.change.update_lesson(lesson.id, "confirm", **fields):
            return CurationOutcome("confirm", self.change[lesson.id])
        return outcome

    def _confirm_lesson(self, finding: Finding, operation: LessonOperation) -> CurationOutcome:
        lesson = self._get_lesson(operation)
        if finding.is_held or not (finding.message or any(call.is_proof for call in finding.calls)):
            raise RejectedOperationError("confirm operation cites no trusted owner message or successful call")
        is_changed = self.change.update_lesson(lesson.id, "evidence", evidence=self._build_evidence(finding)[:1])
        return CurationOutcome("evidence" if is_changed else "known", self.change[lesson.id])

    def _retire_lesson(self, finding: Finding, operation: LessonOperation) -> CurationOutcome:
        lesson = self._get_lesson(operation)
        if lesson.status == "archived":
            return CurationOutcome("known", lesson)
        if finding.is_held or finding.at < get_statement_time(lesson) or not _can_override_lesson(finding, lesson):
            raise RejectedOperationError("retire operation has untrusted, outdated or insufficient evidence")
        cause = "The owner withdrew it." if finding.message else "Later calls contradicted it."
        return self._archive_lesson(lesson, cause)

    def _archive_lesson(self, lesson: Lesson, cause: str, successor_id: str = "") -> CurationOutcome:
        self.change.retire_lesson(lesson.id, cause, superseded_by=successor_id)
        return CurationOutcome("retire", self.change[lesson.id])

    def _get_lesson(self, operation: LessonOperation) -> Lesson:
        if (lesson := self.change.get_lesson(operation.id.strip(" []"))) is None:
            raise RejectedOperationError("`id` matches no lesson")
        return lesson

    def _find_lessons_with_same_key(self, draft: Draft) -> Iterator[Lesson]:
        identity = (draft.key, normalize_text(draft.applies_to))
        for lesson_id in {*self.store.lessons, *self.change.modified_lessons} if draft.key else ():
            lesson = self.change.get_lesson(lesson_id)
            if (
                lesson
                and lesson.stated_by == draft.stated_by
                and (lesson.key, normalize_text(lesson.applies_to)) == identity
            ):
                yield lesson

    def _build_draft(self, finding: Finding, operation: LessonOperation, referenced_lessons: list[Lesson]) -> Draft:
        kind = operation.kind or (
            referenced_lessons[0].kind if referenced_lessons else "preference" if finding.message else "strategy"
        )
        text = " ".join(operation.text.split())
        if not finding.message:
            _check_call_evidence(finding, kind, text)
        keywords = (truncate_line(keyword, 40).lower() for keyword in operation.keywords if keyword.strip())
        expiry_date = operation.expires
        return Draft(
            kind=kind,
            text=text,
            keywords=tuple(dict.fromkeys(keywords))[:_MAX_KEYWORD_COUNT],
            applies_to=truncate_line(operation.applies_to, 80),
            stated_by=finding.message.sender_name if finding.message else "",
            key=normalize_text(truncate_line(operation.setting, 60)),
            expires_at=self.schedule.get_start_of_day(expiry_date, offset_days=1),
            evidence=self._build_evidence(finding),
            importance=_CRITICAL_IMPORTANCE if operation.critical else _DEFAULT_IMPORTANCE,
            source="model",
            **_get_fixed_failures(finding, kind),
        )

    def _build_evidence(self, finding: Finding) -> tuple[Evidence, ...]:
        result, message = self.result, finding.message
        events = [(message.event, message.at, finding.quote)] if message else []
        events = events or [(call.event, call.at, "") for call in reversed(finding.calls)][:3]
        agent, is_clean = self.store.ctx.agent, not finding.is_held
        return tuple(
            Evidence.from_source(result, agent, event, timestamp, is_clean, quote) for event, timestamp, quote in events
        )


def _check_call_evidence(finding: Finding, kind: str, text: str) -> None:
    """Raise `RejectedOperationError` unless a successful call that `finding` cites supports `text`."""
    if kind in OWNER_STATED_KINDS:
        raise RejectedOperationError("rule or preference has no owner quote")
    if any(call.is_refusal for call in finding.calls):
        raise RejectedOperationError("cited calls bypass a refusal")
    successful_calls = [call for call in finding.calls if call.is_proof]
    if not successful_calls:
        raise RejectedOperationError("no cited call verifies the text")
    evidence_terms = set(
        extract_terms(
            " ".join([finding.quote, *(f"{call.tool} {format_argument(call.arguments)}" for call in successful_calls)])
        )
    )
    code_span_terms = [set(extract_terms(_PLACEHOLDER.sub(" ", span_terms))) for span_terms in _CODE_SPAN.findall(text)]
    is_recovery = kind == "strategy" and any(call.outcome == "failure" for call in finding.calls)
    if any(code_span_terms) and not any(
        span_terms and len(span_terms & evidence_terms) >= _MIN_PROVEN_CODE_FRACTION * len(span_terms)
        for span_terms in code_span_terms
    ):
        raise RejectedOperationError("no code span matches a successful call")
    if not is_recovery and extract_specific_words(text).isdisjoint(
        extract_terms(finding.quote) if kind == "fact" else evidence_terms
    ):
        raise RejectedOperationError("text shares no term with the evidence")


def _can_override_lesson(finding: Finding, lesson: Lesson) -> bool:
    """Return whether `finding` may replace or retire `lesson`.

    The owner's message overrides any lesson. Calls override a strategy, and a workaround that they disprove.
    """
    if finding.message:
        return True
    if lesson.pinned or lesson.verified or lesson.kind == "rule":
        return False
    proof_count = sum(call.is_proof for call in finding.calls)
    if lesson.kind == "preference" or (lesson.kind == "fact" and any(item.quote for item in lesson.evidence)):
        return proof_count >= MIN_CONTRADICTING_CALL_COUNT
    return bool(proof_count) or any(call.outcome == "failure" for call in finding.calls)


def _get_fixed_failures(finding: Finding, kind: str) -> dict[str, Any]:
    """Return the `signatures` and `goals` of the failures that precede a strategy's last successful call."""
    last_proof_at = max((call.at for call in finding.calls if call.is_proof), default=None)
    failures = [call for call in finding.calls if call.signature and last_proof_at and call.at <= last_proof_at]
    failures = failures if kind == "strategy" else []
    signatures, goals = (
        dict.fromkeys(call.signature for call in failures),
        dict.fromkeys(call.goal for call in failures),
    )
    return {"signatures": tuple(signatures), "goals": tuple(goals)}
