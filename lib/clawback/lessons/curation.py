"""Validate drafts and add them to the store. A duplicate adds its evidence to the existing lesson.

Only identical texts are duplicates. The model evaluates semantic equivalence.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from clawback.evidence.failures import Failure
from clawback.lessons.journal import Change
from clawback.lessons.lesson import MAX_LESSON_CHARS, OWNER_STATED_KINDS, Draft, Evidence, Lesson, has_later_expiry
from clawback.lessons.store import LessonStore
from clawback.text.redaction import has_secret_or_marker
from clawback.text.similarity import extract_terms
from clawback.text.strings import compile_lazily, normalize_text

_TRUNCATED_ENDING = compile_lazily(
    r"(?i)(?:[,:;(，：、]|\.\.\.|…|\s(?:and|or|but|the|an|because|if|unless|than|instead of|such as))\s*$"
)
_CODE_SPAN = compile_lazily(r"`[^`]*`")
# Words that occur in advice on any task, and so do not identify a subject.
_GENERIC_WORDS = """
    always ever often usually first before after again next then now early later time every all more less most other
    own one same new good best better bad right wrong sure make ensure try use do get go keep take give need want help
    work done start begin finish complete continue proceed move run execute call apply follow avoid prevent remember
    check verify validate confirm review inspect examine test double read look see understand think consider plan know
    ask clarify explain communicate tell say respond answer reply provide report document learn pay attention listen
    careful carefully thorough thoroughly proper properly correct correctly clear clearly appropriate appropriately
    accurate accurately graceful gracefully helpful concise simple
    small smaller large big complex relevant necessary important
    possible available unclear ambiguous unsure doubt unexpected expected existing different alternative robust clean
    efficient efficiently effective effectively systematic systematically incremental incrementally quality practice
    error fail mistake problem issue bug exception fix solve resolve debug handle retry recover occur happen cause root
    success succeed successful successfully result output input message response information detail context feedback
    task step approach method way solution strategy thing something anything everything case edge situation process
    code file command tool function change edit write update implement implementation argument parameter path exist
    user owner agent assistant request instruction requirement question assumption assume documentation log
    break down up out through without it's lesson advice trigger text action specific readable maintainable
"""

MAX_FIXES_PER_FAILURE = 2  # per project
HELD_NOTE = "It came from a stranger's turn, from outside content, or from text whose origin is unknown."
STALE_NOTE = "It was not needed for a long time."
UPGRADE_NOTE = "An upgrade retired it."

type LessonIdentity = tuple[str, str, str, str]


@dataclass(frozen=True)
class CurationOutcome:
    op: str  # add, hold, evidence, confirm, update; or, with no change, known or refused
    lesson: Lesson | None = None
    reason: str = ""

    @property
    def has_changed(self) -> bool:
        return self.op not in ("known", "refused")


class Curator:
    """Adds validated drafts to a `Change`, with an index of `store` for deduplication."""

    def __init__(self, store: LessonStore) -> None:
        self._store = store
        self._by_identity: defaultdict[LessonIdentity, set[str]] = defaultdict(set)
        self._by_signature: defaultdict[str, set[str]] = defaultdict(set)
        store.add_listener(self._index_lesson)

    def learn_draft(self, change: Change, draft: Draft) -> CurationOutcome:
        """Add `draft` to `change`, or merge its evidence into the identical lesson.

        A draft with no clean evidence is held, until the owner approves it or a draft with clean evidence repeats it.
        """
        draft = drop_forgotten_evidence(self._store, draft)
        if reason := get_rejection_reason(draft):
            return CurationOutcome("refused", reason=reason)
        is_clean = any(item.clean for item in draft.evidence)
        if duplicate := self._find_duplicate(change, draft):
            return self._add_evidence(change, duplicate, draft, is_clean)
        if self._count_fixes(change, draft, include_held=not is_clean) >= MAX_FIXES_PER_FAILURE:
            return CurationOutcome("refused", reason="fix limit reached for the failure signature")
        if not is_clean:
            draft = draft.model_copy(update={"status": "held", "note": HELD_NOTE})
        op = "add" if is_clean else "hold"
        lesson = change.add_lesson(draft, op=op)
        self._index_lesson(None, lesson)
        return CurationOutcome(op, lesson)

    def _find_duplicate(self, change: Change, draft: Draft) -> Lesson | None:
        """Return the lesson with the identity of `draft`, preferring one that is not archived."""
        identity = get_lesson_identity(draft)
        matches = [
            lesson
            for lesson in _get_lessons(change, self._by_identity[identity])
            if get_lesson_identity(lesson) == identity
        ]
        return min(matches, key=lambda lesson: lesson.status == "archived", default=None)

    def _count_fixes(self, change: Change, draft: Draft, *, include_held: bool) -> int:
        """Count the lessons in `draft.project` that share a failure signature with `draft`."""
        lessons = _get_lessons(
            change, (lesson_id for signature in draft.signatures for lesson_id in self._by_signature[signature])
        )
        statuses = ("active", "held") if include_held else ("active",)
        return sum(lesson.project == draft.project and lesson.status in statuses for lesson in lessons)

    def _add_evidence(self, change: Change, lesson: Lesson, draft: Draft, is_clean: bool) -> CurationOutcome:
        fields: dict[str, object] = {}
        op = "evidence"
        if is_clean:
            fields["signatures"] = tuple(dict.fromkeys(lesson.signatures + draft.signatures))
            fields["goals"] = tuple(dict.fromkeys(lesson.goals + draft.goals))
            is_newer = any(item.clean and item.at > lesson.updated_at for item in draft.evidence)
            is_restated = lesson.status == "archived" and draft.kind in OWNER_STATED_KINDS
            # The upgrade evaluated only a fix's text, whereas this draft's calls passed the current checks.
            can_reactivate = lesson.note == STALE_NOTE or (
                lesson.note.startswith(UPGRADE_NOTE) and draft.source == "fix"
            )
            if lesson.status == "held" or (is_newer and (can_reactivate or is_restated)):
                # The trigger and keywords of a held lesson are untrusted, so the draft's replace them.
                op = "confirm"
                fields |= draft.model_dump(include={"text", "trigger", "kind", "keywords", "expires_at"})
                fields |= {"status": "active", "note": "", "general": draft.general and not lesson.verified}
                fields["section"] = draft.section or draft.kind
            elif is_newer and lesson.status == "active" and has_later_expiry(draft, lesson):
                op, fields["expires_at"] = "update", draft.expires_at
        if not change.update_lesson(lesson.id, op, evidence=draft.evidence, **fields):
            return CurationOutcome("known", lesson)
        self._index_lesson(None, change[lesson.id])
        return CurationOutcome(op, change[lesson.id])

    def _index_lesson(self, _old_lesson: Lesson | None, new_lesson: Lesson | None) -> None:
        """Index `new_lesson` by identity and signature. Stale entries remain, and are filtered at lookup."""
        if new_lesson is None:
            return
        self._by_identity[get_lesson_identity(new_lesson)].add(new_lesson.id)
        for signature in new_lesson.signatures:
            self._by_signature[signature].add(new_lesson.id)


def get_lesson_identity(draft: Draft) -> LessonIdentity:
    """Return the deduplication key: the normalized text, `project`, `applies_to` and `stated_by`."""
    return (
        normalize_text(draft.text).rstrip(".!。"),
        draft.project,
        normalize_text(draft.applies_to),
        normalize_text(draft.stated_by),
    )


def drop_forgotten_evidence(store: LessonStore, draft: Draft) -> Draft:
    return draft.model_copy(update={"evidence": tuple(item for item in draft.evidence if not store.is_forgotten(item))})


def learn_fix(curator: Curator, change: Change, failure: Failure, agent: str) -> CurationOutcome:
    return curator.learn_draft(change, _build_fix_draft(failure, agent))


def preview_fix_draft(store: LessonStore, failure: Failure) -> Draft | None:
    """Return the draft that `learn_fix` would add, or None if it would be rejected. Nothing is stored."""
    draft = drop_forgotten_evidence(store, _build_fix_draft(failure, store.ctx.agent))
    return None if get_rejection_reason(draft) else draft


def get_rejection_reason(draft: Draft) -> str:
    """Return why `draft` is unsupported, incomplete, generic or unsafe to store, or "" if it is valid."""
    if not draft.evidence:
        return "draft has no evidence"
    all_text = "\n".join([draft.trigger, draft.text, draft.section, draft.justification, *draft.keywords])
    if has_secret_or_marker(all_text):
        return "draft contains a secret"
    if len(draft.text) > MAX_LESSON_CHARS or len(draft.trigger) > MAX_LESSON_CHARS:
        return "text or trigger is too long"
    if draft.source == "fix":
        return ""  # generated from the failed call and its retry
    is_advice = draft.kind in ("strategy", "pattern") and draft.source != "log"
    # `extract_terms` omits stop words, so a complete preference such as "I am vegetarian" has only one.
    min_word_count = 3 if is_advice else 1 if draft.kind in OWNER_STATED_KINDS else 2
    if len(extract_terms(draft.text)) < min_word_count or _is_truncated(draft.text):
        return "text is a fragment"
    # The owner's own rules and preferences may be generic.
    return "text is generic" if draft.kind not in OWNER_STATED_KINDS and _is_generic(draft.text) else ""


def extract_specific_words(text: str) -> set[str]:
    """Return the terms of `text` that are not generic, and so identify a tool, a project or a subject."""
    return set(extract_terms(text)) - _get_generic_terms()


@cache
def _get_generic_terms() -> frozenset[str]:
    return frozenset(extract_terms(_GENERIC_WORDS))


def _is_truncated(text: str) -> bool:
    prose = _CODE_SPAN().sub("x", text)
    return "`" in prose or _TRUNCATED_ENDING().search(prose) is not None


def _is_generic(text: str) -> bool:
    """Return whether `text` has no code span, and both fewer than 3 and under a third of its terms are specific."""
    specific_count = len(extract_specific_words(text))
    return not _CODE_SPAN().search(text) and specific_count < 3 and specific_count * 3 < len(set(extract_terms(text)))


def _get_lessons(change: Change, lesson_ids: Iterable[str]) -> list[Lesson]:
    return [lesson for lesson_id in sorted(set(lesson_ids)) if (lesson := change.get_lesson(lesson_id))]


def _build_fix_draft(failure: Failure, agent: str) -> Draft:
    fix = failure.fix
    assert fix is not None, f"failure.fix is None for call {failure.call_id}"
    evidence = Evidence.from_source(failure, agent, failure.call_id, failure.at, fix.clean)
    return Draft(
        text=fix.advice,
        trigger=fix.trigger,
        section=failure.pattern_key.partition(".")[0],
        keywords=(failure.pattern_key,),
        signatures=(failure.signature,),
        goals=(failure.goal,),
        evidence=(evidence,),
        source="fix",
        general=fix.general,
        project=fix.project,
    )
