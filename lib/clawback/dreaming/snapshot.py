"""A snapshot of the lesson store, and the comparisons of lessons that the stages and gates share. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

from clawback.dreaming.sessions import is_promoted_by_run
from clawback.lessons.curation import Curator
from clawback.lessons.lesson import MERGE_SOURCE, Draft, Lesson, get_statement_time, has_later_expiry, sort_evidence
from clawback.lessons.store import LessonStore
from clawback.text.similarity import (
    EXCLUSIONS,
    ConflictKind,
    SimilarityIndex,
    compute_similarity,
    extract_terms,
    find_conflicts,
    tokenize_text,
)
from clawback.text.strings import compute_digest, normalize_text

TOPIC_SIMILARITY = 0.6
_MAX_RELATED_COUNT = 20
_MAX_SIMILAR_COUNT = 3
_MIN_SIMILARITY = 0.2
_MIN_SHARED_KEY_COUNT = 3
EXPIRED_NOTE = "It has expired."

BLOCKING_CONFLICT_SCORE = 0.55
_BASE_CONFLICT_SCORE = 0.2
# An antonym or a reversed order inverts the meaning, so each has the weight of a negation.
_CONFLICT_WEIGHTS: dict[ConflictKind, float] = {
    "negation": 0.35,
    "outcome": 0.35,
    "order": 0.35,
    "numbers": 0.3,
    "booleans": 0.25,
}

SCOPE_FIELDS = ("scope", "scope_target", "kind", "general", "project", "applies_to", "stated_by", "expires_at")
# `extract_terms` drops these as stop words, although each limits when a lesson applies.
_CONDITION_TOKENS = frozenset(("if", "when", "while")) | EXCLUSIONS
_CODE_SPAN = re.compile(r"`[^`]+`")
_TOKEN = re.compile(r"[^\s,;()\"“”]+")
_IDENTIFIER_CHARACTER = re.compile(r"[\d@/_$€£¥%#=]|\w\.\w|^-")


class LessonSnapshot:
    """The lessons at one store revision. `all` has every status, and `by_id` only the live lessons."""

    def __init__(self, store: LessonStore) -> None:
        self.store, self.revision, self.all = store, store.revision, dict(store.lessons)
        self.by_id = {lesson.id: lesson for lesson in store.list_live_lessons()}

    @cached_property
    def curator(self) -> Curator:
        return Curator(self.store)

    @cached_property
    def similarity_index(self) -> SimilarityIndex[str]:
        index: SimilarityIndex[str] = SimilarityIndex()
        for lesson in self.by_id.values():
            index.add_text(lesson.id, lesson.text)
        return index

    @cached_property
    def by_subject(self) -> dict[tuple[str, str], list[Lesson]]:
        """The lessons that assign a value to each (entity, key), oldest first."""
        lessons_by_subject = defaultdict(list)
        for lesson in sorted(
            filter(get_subject, self.by_id.values()), key=lambda lesson: (get_statement_time(lesson), lesson.id)
        ):
            lessons_by_subject[get_subject(lesson) or ("", "")].append(lesson)
        return dict(lessons_by_subject)

    def find_contradictions(self) -> Iterator[tuple[Lesson, Lesson]]:
        """Yield (older, newest) for live lessons that assign different values to one subject in one scope."""
        for lessons in self.by_subject.values():
            newest_by_scope = {(lesson.scope, lesson.scope_target): lesson for lesson in lessons}
            for older_lesson in lessons:
                if has_conflicting_value(
                    older_lesson, newer_lesson := newest_by_scope[older_lesson.scope, older_lesson.scope_target]
                ):
                    yield older_lesson, newer_lesson

    def find_related(self, draft: Draft) -> list[Lesson]:
        similar_lessons = [
            self.by_id[lesson_id]
            for lesson_id in self.similarity_index.find_matches(draft.text, TOPIC_SIMILARITY, _MAX_RELATED_COUNT)
        ]
        return [*self.by_subject.get(get_subject(draft) or ("", ""), []), *similar_lessons]

    def find_similar(self, draft: Draft) -> list[Lesson]:
        """Return the lessons nearest to `draft` by text similarity, setting key or shared keywords."""
        nearest_matches = self.similarity_index.find_nearest(draft.text, _MAX_SIMILAR_COUNT + 1)
        lesson_ids = [lesson_id for lesson_id, score in nearest_matches if score >= _MIN_SIMILARITY]
        shared_key_counts = Counter(
            lesson_id
            for match_key in _list_match_keys(draft)
            for lesson_id in self._ids_by_match_key.get(match_key, ())
        )
        lesson_ids += [
            lesson_id
            for lesson_id, shared_key_count in shared_key_counts.most_common(_MAX_SIMILAR_COUNT + 1)
            if shared_key_count >= _MIN_SHARED_KEY_COUNT
        ]
        return [self.by_id[lesson_id] for lesson_id in dict.fromkeys(lesson_ids) if self.by_id[lesson_id] is not draft]

    @cached_property
    def _ids_by_match_key(self) -> dict[str, list[str]]:
        lesson_ids = defaultdict(list)
        for lesson in self.by_id.values():
            for match_key in set(_list_match_keys(lesson)):
                lesson_ids[match_key].append(lesson.id)
        return lesson_ids

    def hash_lessons(self, lesson_ids: Iterable[str]) -> dict[str, str]:
        return {lesson_id: hash_lesson(self.all[lesson_id]) for lesson_id in lesson_ids}


def _list_match_keys(draft: Draft) -> list[str]:
    """Return the keywords of `draft`. Its setting key is repeated, so that it alone reaches the minimum count."""
    return [*draft.keywords, *[f"setting:{draft.key}"] * (_MIN_SHARED_KEY_COUNT if draft.key else 0)]


def hash_lesson(lesson: Lesson | None) -> str:
    """Hash the id, revision and text. The revision changes with the status, but not with scores or evidence."""
    if lesson is None:
        return ""
    return compute_digest(f"{lesson.id}\n{lesson.revision}\n{normalize_text(lesson.text)}", 64)


def get_subject(draft: Draft) -> tuple[str, str] | None:
    return (
        (normalize_text(draft.entity), normalize_text(draft.key))
        if draft.entity and draft.key and draft.value
        else None
    )


def has_conflicting_value(first_draft: Draft, second_draft: Draft) -> bool:
    return (
        get_subject(first_draft) is not None
        and get_subject(first_draft) == get_subject(second_draft)
        and normalize_text(first_draft.value) != normalize_text(second_draft.value)
    )


def extends_expiry(draft: Draft, lesson: Lesson) -> bool:
    """Return whether `draft` postpones the expiry of `lesson`, which a run must have promoted."""
    is_renewable = is_promoted_by_run(lesson) and (lesson.status == "active" or lesson.note == EXPIRED_NOTE)
    return is_renewable and has_later_expiry(draft, lesson)


def is_under_observation(lesson: Lesson) -> bool:
    return lesson.boost != 1


def get_conflict_score(first_draft: Draft, second_draft: Draft) -> float:
    """Return 0 unless the drafts assign different values to one subject, or have similar texts that conflict."""
    if first_draft.scope == second_draft.scope == "session" and first_draft.scope_target != second_draft.scope_target:
        return 0
    if first_draft.fixes_different_failure(second_draft):
        return 0
    if has_conflicting_value(first_draft, second_draft):
        conflict_kinds = find_conflicts(first_draft.text, second_draft.text) | find_conflicts(
            first_draft.value, second_draft.value
        )
    elif compute_similarity(first_draft.text, second_draft.text) < TOPIC_SIMILARITY or not (
        conflict_kinds := find_conflicts(first_draft.text, second_draft.text)
    ):
        return 0
    return round(_BASE_CONFLICT_SCORE + sum(_CONFLICT_WEIGHTS[conflict_kind] for conflict_kind in conflict_kinds), 2)


def get_scope_key(lesson: Lesson) -> Hashable:
    """Return a key that is equal for lessons with the same audience, expiry and matching fields."""
    match_fields = lesson.trigger, lesson.key, lesson.entity, lesson.value, lesson.signatures, bool(lesson.keywords)
    return *(getattr(lesson, field_name) for field_name in SCOPE_FIELDS), *match_fields


def can_reword(lesson: Lesson) -> bool:
    """Return False if `lesson` is pinned, verified, published, general or a fix, or has no clean evidence."""
    is_protected = lesson.pinned or lesson.verified or lesson.promoted_to or lesson.general or lesson.source == "fix"
    return not is_protected and any(evidence_item.clean for evidence_item in lesson.evidence)


def extract_literals(text: str) -> set[str]:
    """Return the literals of `text`: code spans, numbers, addresses, paths, flags and capitalised names."""
    literals = set(_CODE_SPAN.findall(text))
    is_sentence_start = True
    for raw_token in _TOKEN.findall(_CODE_SPAN.sub(" code ", text)):
        token = raw_token.rstrip(".!?:").removesuffix("'s").removesuffix("’s")
        if _IDENTIFIER_CHARACTER.search(token) or (token[:1].isupper() and not is_sentence_start):
            literals.add(token)
        is_sentence_start = raw_token.endswith((".", "!", "?", ":"))
    return literals


def find_merge_error(sources: Sequence[Lesson], text: str) -> str:
    """Return why `text` cannot replace `sources`, or an empty string if it can."""
    if len({source.id for source in sources}) < 2 or not all(map(can_reword, sources)):
        return "expected at least two source lessons that may be reworded"
    if len(set(map(get_scope_key, sources))) > 1:
        return "the source lessons differ in scope"
    if len(text) >= sum(len(source.text) for source in sources):
        return "the merged text is no shorter than its sources"
    source_terms, terms = [_extract_merge_terms(source.text) for source in sources], _extract_merge_terms(text)
    source_literals = set().union(*(extract_literals(source.text) for source in sources))
    missing_literals = {
        literal for literal in source_literals if not re.search(rf"(?<!\w){re.escape(literal)}(?!\w)", text)
    }
    if missing_terms := missing_literals or set().union(*source_terms) - terms:
        return f"the merged text omits term {min(missing_terms)!r}"
    if added_terms := terms.difference(*source_terms):
        return f"the merged text adds {min(added_terms)!r}"
    if any(find_conflicts(source.text, text) for source in sources):
        return "the merged text conflicts with a source lesson"
    return "the merged text interleaves its sources" if _has_interleaved_terms(source_terms, text) else ""


def build_merged_draft(sources: Sequence[Lesson], text: str) -> Draft:
    shared_fields = {name: getattr(sources[0], name) for name in (*SCOPE_FIELDS, "trigger", "key", "entity", "value")}
    evidence = sort_evidence(list({evidence_item for source in sources for evidence_item in source.evidence}))
    return Draft(text=text, evidence=evidence, source=MERGE_SOURCE, **shared_fields)


def _extract_merge_terms(text: str) -> set[str]:
    return set(extract_terms(text)) | _CONDITION_TOKENS.intersection(tokenize_text(text))


def _has_interleaved_terms(source_terms: Sequence[set[str]], text: str) -> bool:
    """Return whether the terms unique to one source are split by another's, as when two values are swapped."""
    term_counts = Counter(term for terms in source_terms for term in terms)
    source_indexes = {
        term: index for index, terms in enumerate(source_terms) for term in terms if term_counts[term] == 1
    }
    source_sequence = [
        index
        for index, _ in groupby(
            source_indexes[term_in_text] for term_in_text in extract_terms(text) if term_in_text in source_indexes
        )
    ]
    return len(source_sequence) > len(set(source_sequence))
