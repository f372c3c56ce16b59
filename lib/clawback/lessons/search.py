"""Search the lessons by failure signature or by words, and select those that a prompt or a tool call concerns."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import PurePath

from clawback.evidence.calls import format_argument, get_working_directory, list_shell_commands
from clawback.lessons.curation import extract_specific_words
from clawback.lessons.lesson import INSTRUCTION_KINDS, Lesson, get_searchable_text
from clawback.lessons.store import LessonStore
from clawback.text.similarity import extract_terms
from clawback.turns import Call

_QUERY_CHARS = 2000  # from each end of a long query, where a message states its request
_MAX_RARE_WORD_FREQUENCY = 10  # in lessons
_MAX_CUE_WORD_FREQUENCY = 40

MAX_PROMPT_LESSONS = 12
MAX_CALL_LESSONS = 3
_CALL_QUERY_CHARS = 400  # of the arguments, and of the output
_MAX_PROMPT_POSTINGS, _MAX_PROMPT_MATCHES = 800, 16  # these bound the latency in a large store
_MAX_CALL_POSTINGS, _MAX_CALL_MATCHES = 300, 10
_MAX_EXPANDED_MATCHES, _MAX_SIBLINGS = 3, 4  # a message with more lessons lists unrelated instructions
_OWNER_KINDS = (*INSTRUCTION_KINDS, "fact")

type Predicate = Callable[[Lesson], bool]


@dataclass(frozen=True, slots=True)
class LessonMatch:
    lesson: Lesson
    shared_word_count: int  # words that the lesson and the query have in common
    similarity: float  # 0 to 1: the cosine similarity, with words weighted by inverse document frequency
    trigger_coverage: float  # 0 to 1: the weighted fraction of the lesson's trigger that the query contains
    shared_words: tuple[str, ...]


class LessonIndex:
    """An inverted index of all lessons, in any status, that is updated with each change to the store."""

    def __init__(self, store: LessonStore) -> None:
        self._store = store
        self._by_word: defaultdict[str, list[str]] = defaultdict(list)
        self._by_signature: defaultdict[str, list[str]] = defaultdict(list)
        self._by_message: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        # Each lesson's words, starting with those of its trigger, and the number of trigger words.
        self._words_by_id: dict[str, tuple[tuple[str, ...], int]] = {}
        self._get_word_weight = lru_cache(maxsize=2**15)(self._compute_word_weight)
        self._get_total_weights = lru_cache(maxsize=2**14)(self._sum_weights)
        store.add_listener(self._update_index)

    def find_by_signature(self, signature: str) -> list[Lesson]:
        return [self._store.lessons[lesson_id] for lesson_id in self._by_signature.get(signature, ())]

    def list_siblings(self, lesson: Lesson) -> list[Lesson]:
        """Return the other lessons that the owner stated in the same messages as `lesson`."""
        lesson_ids = dict.fromkeys(
            lesson_id for key in _list_message_keys(lesson) for lesson_id in self._by_message[key]
        )
        return [self._store.lessons[lesson_id] for lesson_id in lesson_ids if lesson_id != lesson.id]

    def search_text(
        self,
        text: str,
        is_allowed: Callable[[Lesson], bool] = bool,
        max_postings: int = 5000,
        max_matches: int = 30,
    ) -> list[LessonMatch]:
        """Return the matches for `text` that pass `is_allowed`, in descending order of similarity.

        Candidates come from the rarest words of `text`, whose index entries number at most `max_postings`.
        """
        if len(text) > 2 * _QUERY_CHARS:
            text = f"{text[:_QUERY_CHARS]} {text[-_QUERY_CHARS:]}"
        query = {word: self._get_word_weight(word) for word in extract_terms(text)}
        hit_counts: Counter[str] = Counter()
        remaining_postings = max_postings
        # Process rare words first, so that `max_postings` excludes only the least informative ones.
        for word in sorted(query, key=query.__getitem__, reverse=True):
            postings = self._by_word.get(word, [])
            if hit_counts and len(postings) > remaining_postings:
                break
            hit_counts.update(postings[-remaining_postings:])
            remaining_postings = max(remaining_postings - len(postings), 1)
        query_weight = sum(query.values())
        ranked_ids = sorted(hit_counts, key=hit_counts.__getitem__, reverse=True)[: max_matches * 10]
        candidates = (lesson_id for lesson_id in ranked_ids if is_allowed(self._store.lessons[lesson_id]))
        matches = [self._build_match(lesson_id, query, query_weight) for lesson_id in islice(candidates, max_matches)]
        return sorted(matches, key=lambda match: (-match.similarity, match.lesson.id))

    def list_cue_words(self, match: LessonMatch) -> list[str]:
        """Return the low-frequency `match.shared_words` that occur in `keywords`, `trigger` or `applies_to`."""
        candidates = [word for word in match.shared_words if len(self._by_word[word]) <= _MAX_CUE_WORD_FREQUENCY]
        lesson = match.lesson
        cue_terms = extract_terms(" ".join((lesson.trigger, lesson.applies_to, *lesson.keywords))) if candidates else []
        return [word for word in candidates if word in cue_terms]

    def list_rare_words(self, match: LessonMatch) -> list[str]:
        return [word for word in match.shared_words if len(self._by_word[word]) <= _MAX_RARE_WORD_FREQUENCY]

    def _build_match(self, lesson_id: str, query: dict[str, float], query_weight: float) -> LessonMatch:
        lesson_words, trigger_word_count = self._words_by_id[lesson_id]
        total_weight, trigger_weight = self._get_total_weights(lesson_id)
        shared_words = tuple(filter(query.__contains__, lesson_words))
        trigger_coverage = (
            sum(filter(None, map(query.get, lesson_words[:trigger_word_count]))) / trigger_weight
            if trigger_word_count
            else 0
        )
        similarity = sum(map(query.__getitem__, shared_words)) / math.sqrt(total_weight * query_weight)
        return LessonMatch(
            self._store.lessons[lesson_id], len(shared_words), similarity, trigger_coverage, shared_words
        )

    def _sum_weights(self, lesson_id: str) -> tuple[float, float]:
        """Return the total word weight and the trigger word weight of `lesson_id`."""
        lesson_words, trigger_word_count = self._words_by_id[lesson_id]
        return sum(map(self._get_word_weight, lesson_words)), sum(
            map(self._get_word_weight, lesson_words[:trigger_word_count])
        )

    def _compute_word_weight(self, word: str) -> float:
        # The inverse document frequency. A word that is in no lesson counts as being in one.
        return 1 + math.log((len(self._words_by_id) + 1) / max(len(self._by_word.get(word, ())), 1))

    def _update_index(self, old_lesson: Lesson | None, new_lesson: Lesson | None) -> None:
        if old_lesson and new_lesson and _get_indexed_fields(old_lesson) == _get_indexed_fields(new_lesson):
            return
        self._get_word_weight.cache_clear()
        self._get_total_weights.cache_clear()
        if old_lesson:
            for word in self._words_by_id.pop(old_lesson.id)[0]:
                self._by_word[word].remove(old_lesson.id)
            for signature in old_lesson.signatures:
                self._by_signature[signature].remove(old_lesson.id)
            for message_key in _list_message_keys(old_lesson):
                self._by_message[message_key].remove(old_lesson.id)
        if new_lesson:
            trigger_words = dict.fromkeys(extract_terms(new_lesson.trigger))
            lesson_words = tuple(trigger_words | dict.fromkeys(extract_terms(get_searchable_text(new_lesson))))
            self._words_by_id[new_lesson.id] = lesson_words, len(trigger_words)
            for word in lesson_words:
                self._by_word[word].append(new_lesson.id)
            for signature in new_lesson.signatures:
                self._by_signature[signature].append(new_lesson.id)
            for message_key in _list_message_keys(new_lesson):
                self._by_message[message_key].append(new_lesson.id)


def _get_indexed_fields(lesson: Lesson) -> tuple[object, ...]:
    message_keys = _list_message_keys(lesson)
    return lesson.trigger, lesson.text, lesson.applies_to, lesson.keywords, lesson.signatures, message_keys


def _list_message_keys(lesson: Lesson) -> list[tuple[str, str]]:
    return [(item.session, item.event) for item in lesson.evidence if item.quote]


def search_prompt(index: LessonIndex, text: str, is_allowed: Predicate, briefed_ids: Collection[str]) -> list[Lesson]:
    """Return the lessons for the request `text`, by descending score, excluding `briefed_ids`.

    Recall takes priority over precision, so one distinctive word is sufficient to select an owner-stated
    lesson. Lessons from one message usually concern one task, so a match also selects its siblings, even if the match
    itself is in `briefed_ids`.
    """
    matches = index.search_text(
        text, lambda lesson: lesson.id in briefed_ids or is_allowed(lesson), _MAX_PROMPT_POSTINGS, _MAX_PROMPT_MATCHES
    )
    matches.sort(key=_get_match_score, reverse=True)
    close_matches = [match for match in matches if match.lesson.id not in briefed_ids and _is_close_match(match)]
    # Exclude matches below half of the highest score.
    close_ids = {
        match.lesson.id
        for match in close_matches[:3]
        if 2 * _get_match_score(match) >= _get_match_score(close_matches[0])
    }
    lessons = [match.lesson for match in matches if match.lesson.id in close_ids or _has_distinctive_word(index, match)]
    for siblings in map(index.list_siblings, lessons[:_MAX_EXPANDED_MATCHES]):
        lessons += filter(is_allowed, siblings) if len(siblings) <= _MAX_SIBLINGS else ()
    return list({lesson.id: lesson for lesson in lessons if lesson.id not in briefed_ids}.values())


def search_call(index: LessonIndex, call: Call, is_allowed: Predicate) -> list[Lesson]:
    """Return the owner's instructions and facts whose subject appears in the arguments or the output of `call`."""
    arguments = " ".join(format_argument(value)[:_CALL_QUERY_CHARS] for value in call.args.values())[:_CALL_QUERY_CHARS]
    query = f"{call.tool} {arguments} {call.output[:_CALL_QUERY_CHARS]}"
    lessons = []
    matches = index.search_text(
        query, lambda lesson: lesson.kind in _OWNER_KINDS and is_allowed(lesson), _MAX_CALL_POSTINGS, _MAX_CALL_MATCHES
    )
    for match in matches:
        # Output has many incidental words, so one of them counts only if it names the lesson's subject.
        cue_words = index.list_cue_words(match)
        if len(cue_words) > 1 or (
            cue_words and cue_words[0] in extract_terms(f"{arguments} {match.lesson.applies_to}")
        ):
            lessons.append(match.lesson)
    return lessons


def limit_lessons(
    lessons: Iterable[Lesson], format_line: Callable[[Lesson], str], max_count: int, max_chars: int
) -> list[Lesson]:
    """Return the first `max_count` of `lessons` whose formatted lines fit in `max_chars`."""
    selected_lessons: list[Lesson] = []
    for lesson in lessons:
        if len(selected_lessons) < max_count and (line_chars := len(format_line(lesson)) + 1) <= max_chars:
            selected_lessons.append(lesson)
            max_chars -= line_chars
    return selected_lessons


def list_call_directories(call: Call, cwd: str) -> list[str]:
    """Return the directories in which the commands of `call` ran. A relative one means that `cwd` is unknown."""
    subdirectories = {command.cwd for command in list_shell_commands(call) if command.program != "cd"} or {""}
    base_directory = PurePath(cwd, os.path.expanduser(get_working_directory(call)))
    return [os.path.normpath(base_directory / os.path.expanduser(subdirectory)) for subdirectory in subdirectories]


def is_in_project(lesson: Lesson, directories: Iterable[str]) -> bool:
    """Return whether one of `directories` is, or may be, in `lesson.project`."""
    if not lesson.project:
        return True
    return any(
        path.is_relative_to(lesson.project)
        if path.is_absolute()
        else not path.parts or not set(path.parts).isdisjoint(PurePath(lesson.project).parts)
        for path in map(PurePath, directories)
    )


def _has_distinctive_word(index: LessonIndex, match: LessonMatch) -> bool:
    lesson = match.lesson
    if lesson.kind in _OWNER_KINDS:
        return bool(index.list_cue_words(match) or extract_specific_words(" ".join(index.list_rare_words(match))))
    return lesson.source == "model" and bool(lesson.keywords and index.list_cue_words(match))


def _is_close_match(match: LessonMatch) -> bool:
    if match.lesson.source == "fix":
        # A fix is also recalled by its signature, so a prompt needs a high similarity to select it.
        return match.shared_word_count >= 2 and match.similarity >= 0.4
    if match.shared_word_count == 1:
        return match.similarity >= 0.3 or match.trigger_coverage == 1
    return match.similarity >= 0.22 or match.trigger_coverage >= 0.6


def _get_match_score(match: LessonMatch) -> float:
    lesson = match.lesson
    return (match.similarity + match.trigger_coverage / 2) * (0.5 + lesson.success_rate) * lesson.boost
