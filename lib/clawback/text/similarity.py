"""Lexical similarity of texts in any script: terms, contradictions, and an index of near duplicates."""

import threading
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from heapq import nlargest
from itertools import islice
from typing import Literal

from Stemmer import Stemmer

from clawback.text.strings import build_word_set, compile_lazily

ConflictKind = Literal["negation", "numbers", "booleans", "outcome", "order"]
_TermSet = frozenset[str]
_Polarity = tuple[Literal["booleans", "outcome"], int, bool]  # the conflict kind, the antonym pair, and is_positive

_MIN_DUPLICATE_JACCARD = 0.6
# A text with this many terms is also a duplicate of a longer text that contains this fraction of them.
_MIN_CONTAINED_TERM_COUNT, _MIN_CONTAINMENT = 8, 0.65

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words, and Korean attaches particles to them.
_UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
)
# Indic vowel signs are parts of words, although \w does not match them.
_LETTER = rf"(?:[^\W_{_UNSPACED_SCRIPTS}]|[\u0900-\u0963\u0966-\u0dff])"
_ASCII_TOKEN = compile_lazily(r"[a-z][a-z0-9]*(?:'[a-z]+)?|\d+(?:[.,:]\d+)*[a-z0-9]*|[.;:!?,](?!\S)|[()\n]")
_TOKEN = compile_lazily(
    rf"\d+(?:[.,:]\d+)*[a-z0-9]*|{_LETTER}+(?:'[a-z]+)?|[{_UNSPACED_SCRIPTS}]+|[.:](?!\S)|[;!?,()\n。、]"
)
_ACCENTS = compile_lazily("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0640\u00ad\u200b-\u200f\ufeff]")
_UNSPACED_CHARACTER = compile_lazily(f"[{_UNSPACED_SCRIPTS}]")
_QUANTITY = compile_lazily(r"(\d+(?:[.,:]\d+)*)(?:st|nd|rd|th|([a-z]{1,3}))?")
_THOUSANDS = compile_lazily(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_PLAIN_LETTERS = {ord(letter): base_letter for letter, base_letter in zip("’ʼøłđı", "''oldi", strict=True)}
BREAKS = frozenset(".;:!?,()\n。、")  # punctuation that ends a clause
_STOP_WORDS = BREAKS | build_word_set(
    """a an the and or but if so as at by for from in into of on onto to with about than then that this these those
    there here it its is are was were be been being am do does did has have had having will would shall should can
    could may might must i me my we us our you your he him his she her they them their what which who when where while
    how why also just very too please some any each such not no nor never cannot dont instead rather because
    der das und ist ein eine el la los las le les un une une et est de du des en que"""
)
_NUMBER_WORDS = {
    word: str(number)
    for number, word in enumerate(["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], 2)
}
# Forms that a suffix stemmer cannot derive.
_LEMMAS = {"ran": "run", "broken": "break", "broke": "break", "sent": "send", "built": "build", "wrote": "write"}
_LEMMAS |= {"written": "write", "failure": "fail", "failures": "fail"}
_STEMMER = Stemmer("english", 0)  # Snowball, without its own cache
_stemmer_lock = threading.Lock()  # A Stemmer is not thread-safe.

# All word lists are in the form that `fold_text` returns.
_NEGATIONS = build_word_set(
    """not no never cannot dont doesnt didnt isnt arent wasnt cant wont none nothing nobody neither nor unable
    avoid avoids avoiding forbidden prohibited
    nicht nie niemals kein keine keinen keiner keinem nichts ne pas jamais aucun aucune nunca jamas ningun ninguna
    nao nenhum non mai niet nooit geen inte ikke aldrig nigdy degil asla tidak jangan bukan khong
    не нет никогда нельзя ні ніколи δεν μην لا لم لن ليس לא אין नहीं मत"""
)
# These negate only the words after them, as in "pnpm instead of npm".
EXCLUSIONS = build_word_set("without instead rather except ohne statt sans sin sem senza без")
_AUXILIARIES = build_word_set(
    "is are was were be been am do does did has have had will would shall should can could may must"
)
_UNSPACED_NEGATIONS = build_word_set(
    """不 没 沒 别 勿 未 无法 無法 禁止 ない ません なかっ
    않 안돼 못 없 마세요 ไม่ อย่า"""
)
_CONJUNCTIONS = build_word_set("but so because since otherwise unless if when while until or and")
_CLAUSE_ENDS = BREAKS | _CONJUNCTIONS - {"and", "or"}
_NEGATING_PREFIXES = ("un", "in", "im", "dis", "non", "de")
_DIGITS = frozenset("0123456789")

# Words whose operands are not commutative, each with its relation and whether it reverses the operands.
_RELATIONS = {word: (word, False) for word in ("to", "than", "over", "with", "before", "for", "by")}
_RELATIONS |= {"into": ("to", False), "after": ("before", True), "from": ("to", True)}

_BOOLEAN_ANTONYMS = ("true yes enable enabled", "false disable disabled")
_OUTCOME_ANTONYMS = (
    (
        "succeed success successful successfully pass work ok okay fix resolve recover complete finish healthy green"
        " erfolgreich reussi reussie exito exitosa exitoso sucesso успешно успешен 成功 성공",
        "fail break crash abort unhealthy red unsuccessful stall hang"
        " fehlgeschlagen echoue echec fallo fallida fallido falhou ошибка ошибкои 失败 失敗 실패",
    ),
    ("up online reachable available", "down offline unreachable unavailable"),
    (
        "increase rise rose risen grow grew grown up higher more above raise spike",
        "decrease fall fell fallen drop shrink shrank down lower less fewer below reduce decline",
    ),
    ("allow accept approve grant permit", "deny reject refuse block forbid revoke"),
    ("start open resume", "stop close pause"),
    ("add create keep include", "remove delete exclude"),
    ("present exist found", "missing absent"),
    ("like love prefer", "dislike hate"),
    ("short brief concise terse", "long verbose detailed"),
    ("fast faster quick", "slow slower"),
    ("high large big max maximum", "low small min minimum"),
    ("good better improve", "bad worse worsen"),
    ("right correct", "wrong"),
    ("early earlier", "late later"),
    ("full", "empty"),
    ("public", "private"),
    ("buy", "sell"),
)


def fold_text(text: str) -> str:
    """Return `text` case-folded, width-normalized and without diacritics."""
    if text.isascii():
        return text.lower()
    unaccented_text = _ACCENTS().sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", unaccented_text.translate(_PLAIN_LETTERS))


def tokenize_text(text: str) -> list[str]:
    """Return the unstemmed words of the folded `text`, and the punctuation that ends a clause."""
    folded_text = fold_text(text)
    return (_ASCII_TOKEN if folded_text.isascii() else _TOKEN)().findall(folded_text)


def extract_terms(text: str) -> list[str]:
    """Return the folded and stemmed content words of `text` in order, with bigrams for scripts without spaces.

    The stems depend on the release of the stemmer, so never store them.
    """
    return [term for token in tokenize_text(text) for term in _get_token_terms(token)]


@lru_cache(maxsize=1 << 16)
def _get_token_terms(token: str) -> tuple[str, ...]:
    """Return the terms of `token`: none for a stop word, and two for `80gb`."""
    if "'" in token:
        base_word, _, suffix = token.partition("'")
        return (
            ()
            if suffix == "t"
            else _get_token_terms(base_word if suffix in ("s", "d", "m", "re", "ve", "ll") else suffix)
        )
    if token in _STOP_WORDS:
        return ()
    if token.isdigit():
        return (token,)
    if token[0].isdigit() and (quantity_match := _QUANTITY().fullmatch(token)):
        number, unit = quantity_match.groups()
        number = number.replace(",", "") if _THOUSANDS().fullmatch(number) else number
        return (number, unit) if unit else (number,)
    if token.isascii():
        return (_NUMBER_WORDS.get(token) or _stem_word(token),) if token.isalpha() else (token,)
    if _UNSPACED_CHARACTER().match(token):
        return tuple(token[index : index + 2] for index in range(max(1, len(token) - 1)))
    return (token,)


def _stem_word(word: str) -> str:
    with _stemmer_lock:
        return str(_STEMMER.stemWord(_LEMMAS.get(word, word)))


@cache
def _get_polarities_by_term() -> dict[str, list[_Polarity]]:
    polarities: dict[str, list[_Polarity]] = {}
    for pair_index, pair in enumerate((_BOOLEAN_ANTONYMS, *_OUTCOME_ANTONYMS)):
        for words, is_positive in zip(pair, (True, False), strict=True):
            for term in extract_terms(words):
                polarities.setdefault(term, []).append(
                    ("outcome" if pair_index else "booleans", pair_index, is_positive)
                )
    return polarities


class _Statement:
    """A tokenized text. The properties that only a conflict check needs are computed on first use."""

    def __init__(self, text: str) -> None:
        self.tokens = tokenize_text(text)
        # A text without content words, such as "do it" or an emoji, must still match itself.
        self.terms = _collect_terms(self.tokens) or frozenset(text.casefold().split())
        self.numbers = frozenset([term for term in self.terms if not term.isalpha() and _has_digit(term)])

    @cached_property
    def clauses(self) -> list[list[str]]:
        clauses: list[list[str]] = [[]]
        for token in self.tokens:
            if token in _CLAUSE_ENDS:
                clauses.append([])
            else:
                clauses[-1].append(token)
        return clauses

    @cached_property
    def negation_scopes(self) -> list[_TermSet]:
        """For each negation, the terms that it covers and that no other clause affirms."""
        clause_splits = [(clause, _find_negation_start(clause)) for clause in self.clauses]
        affirmed_terms = _collect_terms([token for clause, index in clause_splits for token in clause[:index]])
        scopes = [_collect_terms(clause[index:]) for clause, index in clause_splits]
        return [scope - affirmed_terms or scope for scope in scopes if scope]

    @cached_property
    def negated_terms(self) -> _TermSet:
        return frozenset().union(*self.negation_scopes)

    @cached_property
    def polarities(self) -> set[_Polarity]:
        polarities_by_term = _get_polarities_by_term()
        polarities = {
            polarity for term in self.terms & polarities_by_term.keys() for polarity in polarities_by_term[term]
        }
        for clause in self.clauses:
            # At the end of a clause these words are boolean values. Elsewhere they are function words.
            if clause and clause[-1] in ("on", "off", "no"):
                polarities.add(("booleans", 0, clause[-1] == "on"))
            if "turn" in clause or "switch" in clause:
                polarities.update(("booleans", 0, token == "on") for token in clause if token in ("on", "off"))
        return polarities

    @cached_property
    def relations(self) -> dict[str, tuple[_TermSet, _TermSet]]:
        """The left and right operands of the first occurrence of each relation, such as "before"."""
        tokens = self.tokens
        relations: dict[str, tuple[_TermSet, _TermSet]] = {}
        for index, token in enumerate(tokens):
            if token in _RELATIONS and _RELATIONS[token][0] not in relations:
                relation, is_reversed = _RELATIONS[token]
                end = index + 1
                while end < len(tokens) and not (tokens[end] in BREAKS or tokens[end] in _RELATIONS):
                    end += 1
                left_terms = _collect_terms(tokens[:index]) or _collect_terms(tokens[end:])
                right_terms = _collect_terms(tokens[index + 1 : end])
                left_terms, right_terms = left_terms - right_terms, right_terms - left_terms
                relations[relation] = (right_terms, left_terms) if is_reversed else (left_terms, right_terms)
        return relations


@lru_cache(maxsize=2048)
def _parse_statement(text: str) -> _Statement:
    return _Statement(text)


def compute_similarity(text: str, other_text: str) -> float:
    """Return the Jaccard index of the terms of the two texts, from 0 to 1. It ignores `find_conflicts`."""
    terms, other_terms = _parse_statement(text).terms, _parse_statement(other_text).terms
    return _compute_jaccard_index(len(terms & other_terms), len(terms), len(other_terms))


def is_near_duplicate(text: str, other_text: str) -> bool:
    """Return whether the texts share most of their terms, and have no conflict."""
    statement, other_statement = _parse_statement(text), _parse_statement(other_text)
    shared_count = len(statement.terms & other_statement.terms)
    return _is_duplicate_overlap(
        shared_count, len(statement.terms), len(other_statement.terms)
    ) and not _compare_statements(statement, other_statement)


def find_conflicts(text: str, other_text: str) -> frozenset[ConflictKind]:
    """Return the kinds of contradiction between the texts. Their topics are not compared."""
    return _compare_statements(_parse_statement(text), _parse_statement(other_text))


def _compute_jaccard_index(shared_count: int, term_count: int, other_term_count: int) -> float:
    return shared_count / (term_count + other_term_count - shared_count) if shared_count else 0.0


def _is_duplicate_overlap(shared_count: int, term_count: int, other_term_count: int) -> bool:
    min_term_count = min(term_count, other_term_count)
    is_contained = min_term_count >= _MIN_CONTAINED_TERM_COUNT and shared_count / min_term_count >= _MIN_CONTAINMENT
    return is_contained or _compute_jaccard_index(shared_count, term_count, other_term_count) >= _MIN_DUPLICATE_JACCARD


def _compare_statements(statement: _Statement, other_statement: _Statement) -> frozenset[ConflictKind]:
    if statement.tokens == other_statement.tokens:
        return frozenset()
    conflicts: set[ConflictKind] = set()
    if not (statement.numbers <= other_statement.numbers or other_statement.numbers <= statement.numbers):
        conflicts.add("numbers")
    if _has_unmatched_negation(statement, other_statement) or _has_unmatched_negation(other_statement, statement):
        conflicts.add("negation")
    other_only_polarities = other_statement.polarities - statement.polarities
    for kind, pair_index, is_positive in statement.polarities - other_statement.polarities:
        if (kind, pair_index, not is_positive) in other_only_polarities:
            conflicts.add(kind)
    if _has_negating_prefix(statement, other_statement) or _has_negating_prefix(other_statement, statement):
        conflicts.add("outcome")
    if _has_reversed_relation(statement, other_statement) or _has_swapped_tokens(
        statement.tokens, other_statement.tokens
    ):
        conflicts.add("order")
    return frozenset(conflicts)


def _collect_terms(tokens: list[str]) -> _TermSet:
    return frozenset().union(*map(_get_token_terms, tokens))


def _has_digit(term: str) -> bool:
    return not _DIGITS.isdisjoint(term) or term.isdigit()


def _find_negation_start(clause: list[str]) -> int:
    """Return the index of the first negated token of `clause`, or its length if it has no negation."""
    for index, token in enumerate(clause):
        if token in _NEGATIONS or token in EXCLUSIONS:
            if token == "instead" and clause[index + 1 : index + 2] != ["of"]:
                continue
            is_contrast = token == "not" and clause[index - 1] not in _AUXILIARIES and index + 1 < len(clause)
            return index if is_contrast or token in EXCLUSIONS else 0
        if token.endswith("n't") or (
            not token.isascii() and any(negation in token for negation in _UNSPACED_NEGATIONS)
        ):
            return 0
    return len(clause)


def _has_unmatched_negation(statement: _Statement, other_statement: _Statement) -> bool:
    """Return whether `statement` negates terms of `other_statement`, which negates none of them."""
    return any(
        not scope.isdisjoint(other_statement.terms)
        and (scope & other_statement.terms).isdisjoint(other_statement.negated_terms)
        for scope in statement.negation_scopes
    )


def _has_negating_prefix(statement: _Statement, other_statement: _Statement) -> bool:
    """Return whether `statement` has a word like "unsafe" where `other_statement` has "safe"."""
    unique_terms, other_unique_terms = statement.terms - other_statement.terms, other_statement.terms - statement.terms
    # The prefix is removed before stemming, because the stem of a word depends on its length.
    return any(
        not other_unique_terms.isdisjoint(_get_token_terms(token[len(prefix) :]))
        and not unique_terms.isdisjoint(_get_token_terms(token))
        for token in statement.tokens
        if token.startswith(_NEGATING_PREFIXES)
        for prefix in _NEGATING_PREFIXES
        if token.startswith(prefix) and len(token) > len(prefix) + 2
    )


def _has_reversed_relation(statement: _Statement, other_statement: _Statement) -> bool:
    for relation, (left_terms, right_terms) in statement.relations.items():
        other_left_terms, other_right_terms = other_statement.relations.get(relation, (frozenset(), frozenset()))
        if left_terms & other_right_terms and right_terms & other_left_terms and not right_terms & other_right_terms:
            return True
    return False


def _has_swapped_tokens(tokens: list[str], other_tokens: list[str]) -> bool:
    """Return whether the sequences differ only by two swapped tokens that are not items of one enumeration."""
    words, other_words = (
        [token for token in sequence if token not in (".", "!", "the")] for sequence in (tokens, other_tokens)
    )
    if len(words) != len(other_words):
        return False
    differing_indexes = [index for index, token in enumerate(words) if token != other_words[index]]
    if len(differing_indexes) != 2:
        return False
    first_index, second_index = differing_indexes
    is_enumeration = set(words[first_index + 1 : second_index]) <= {"and", "or", ","}
    return (
        words[first_index] == other_words[second_index]
        and words[second_index] == other_words[first_index]
        and not is_enumeration
    )


class SimilarityIndex[Key: Hashable]:
    """Texts by key, searched with exactly the results of `is_near_duplicate` and `compute_similarity`.

    Each text has a slot number, and a set of slots is a bitset in an integer. Summing the bitsets of a query's terms
    as binary counters gives its overlap with all texts at once. Unlike an inverted index of rare terms this is exact,
    and stays fast when all texts come from one template.
    """

    def __init__(self) -> None:
        self._slots: dict[Key, int] = {}
        self._entries: dict[int, tuple[Key, _Statement]] = {}
        self._statements: dict[str, _Statement] = {}
        self._texts: dict[Key, str] = {}
        self._free_slots: list[int] = []
        # Most terms occur in one text. Such a term is stored as `~slot`, because a bitset would take a kilobyte.
        self._slots_by_term: dict[str, int] = {}
        self._slots_by_size: dict[int, int] = {}
        self._slots_by_number_count: dict[int, int] = {}
        self._used_slots = 0

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: Key) -> bool:
        return key in self._slots

    def add_text(self, key: Key, text: str) -> None:
        """Store `text` under `key`, replacing any previous text."""
        self.remove_text(key)
        slot = self._free_slots.pop() if self._free_slots else len(self._slots)
        statement = self._statements[text] = self._get_statement(text)
        self._slots[key], self._entries[slot], self._texts[key] = slot, (key, statement), text
        slot_mask, slots_by_term = 1 << slot, self._slots_by_term
        for term in statement.terms:
            slots = slots_by_term.get(term)
            slots_by_term[term] = ~slot if slots is None else slot_mask | (slots if slots > 0 else 1 << ~slots)
        self._toggle_slot(statement, slot_mask)

    def remove_text(self, key: Key) -> None:
        """Remove the text of `key`, if there is one."""
        if (slot := self._slots.pop(key, None)) is None:
            return
        _, statement = self._entries.pop(slot)
        self._statements.pop(self._texts.pop(key), None)
        self._free_slots.append(slot)
        slot_mask = 1 << slot
        for term in statement.terms:
            slots = self._slots_by_term.pop(term)
            if slots > 0 and slots != slot_mask:
                self._slots_by_term[term] = slots ^ slot_mask
        self._toggle_slot(statement, slot_mask)

    def find_matches(self, text: str, threshold: float | None = None, limit: int | None = None) -> list[Key]:
        """Return the keys of the near duplicates of `text`, in descending order of shared terms.

        With a `threshold` above 0, match every text with at least that similarity, even a conflicting one.
        The run time is proportional to the result count, which `limit` bounds.
        """
        return list(islice(self._iter_matches(self._get_statement(text), threshold), limit))

    def find_nearest(self, text: str, limit: int = 1) -> list[tuple[Key, float]]:
        """Return the key and similarity of the `limit` most similar texts that share a term with `text`, best first."""
        terms = self._get_statement(text).terms
        nearest_matches: list[tuple[Key, float]] = []
        for shared_count, slots in _group_slots_by_count(self._list_term_slots(terms), self._used_slots, 1):
            if len(nearest_matches) == limit and (not limit or nearest_matches[-1][1] >= shared_count / len(terms)):
                break
            candidates = (
                (self._entries[slot][0], _compute_jaccard_index(shared_count, len(terms), term_count))
                for term_count in sorted(self._slots_by_size)
                for slot in _iter_slots(slots & self._slots_by_size[term_count])
            )
            nearest_matches = nlargest(
                limit, [*nearest_matches, *islice(candidates, limit)], key=lambda match: match[1]
            )
        return nearest_matches

    def _get_statement(self, text: str) -> _Statement:
        return self._statements.get(text) or _parse_statement(text)

    def _toggle_slot(self, statement: _Statement, slot_mask: int) -> None:
        self._used_slots ^= slot_mask
        term_count, number_count = len(statement.terms), len(statement.numbers)
        self._slots_by_size[term_count] = self._slots_by_size.get(term_count, 0) ^ slot_mask
        self._slots_by_number_count[number_count] = self._slots_by_number_count.get(number_count, 0) ^ slot_mask

    def _list_term_slots(self, terms: Iterable[str]) -> list[int]:
        return [slots if slots > 0 else 1 << ~slots for slots in map(self._slots_by_term.get, terms) if slots]

    def _iter_matches(self, query: _Statement, threshold: float | None) -> Iterator[Key]:
        term_count = len(query.terms)
        candidate_slots = (
            self._select_number_compatible_slots(query) if threshold is None and query.numbers else self._used_slots
        )
        if not candidate_slots:
            return
        min_count = _get_min_shared_count(term_count, threshold)
        for shared_count, slots in _group_slots_by_count(
            self._list_term_slots(query.terms), candidate_slots, min_count
        ):
            for other_term_count, size_slots in self._slots_by_size.items():
                if other_term_count >= shared_count and _is_matching_overlap(
                    shared_count, term_count, other_term_count, threshold
                ):
                    for slot in _iter_slots(slots & size_slots):
                        key, statement = self._entries[slot]
                        if threshold is not None or statement is query or not _compare_statements(query, statement):
                            yield key

    def _select_number_compatible_slots(self, query: _Statement) -> int:
        """Return the slots of the texts whose numbers are a superset or a subset of those of `query`."""
        compatible_slots = 0
        for shared_count, slots in _group_slots_by_count(self._list_term_slots(query.numbers), self._used_slots, 0):
            compatible_slots |= (
                slots
                if shared_count == len(query.numbers)
                else slots & self._slots_by_number_count.get(shared_count, 0)
            )
        return compatible_slots


@lru_cache(maxsize=1 << 14)
def _is_matching_overlap(shared_count: int, term_count: int, other_term_count: int, threshold: float | None) -> bool:
    if threshold is None:
        return _is_duplicate_overlap(shared_count, term_count, other_term_count)
    return _compute_jaccard_index(shared_count, term_count, other_term_count) >= threshold


@lru_cache(maxsize=1024)
def _get_min_shared_count(term_count: int, threshold: float | None) -> int:
    """Return the minimum number of terms that a match shares with a text of `term_count` terms."""
    for shared_count in range(1, term_count + 1):
        if any(
            _is_matching_overlap(shared_count, term_count, shared_count + extra_count, threshold)
            for extra_count in range(3)
        ):
            return shared_count
    return term_count + 1


def _group_slots_by_count(bitsets: list[int], candidates: int, min_count: int) -> Iterator[tuple[int, int]]:
    """Yield (count, slots) for the `candidates` that are in `count` of `bitsets`, descending to `min_count`."""
    if len(bitsets) < min_count:
        return
    bit_planes = []
    while bitsets:
        # A carry-save adder sums one binary digit, three bitsets at a time. The carries form the next digit.
        sum_bitset, carries = bitsets.pop(), []
        while bitsets:
            second_bitset, third_bitset = bitsets.pop(), bitsets.pop() if bitsets else 0
            partial_sum = sum_bitset ^ second_bitset
            if carry := sum_bitset & second_bitset | partial_sum & third_bitset:
                carries.append(carry)
            sum_bitset = partial_sum ^ third_bitset
        bit_planes.append(sum_bitset)
        bitsets = carries
    stack = [(len(bit_planes), 0, candidates)]
    while stack:
        plane_index, count, slots = stack.pop()
        if not plane_index:
            if count >= min_count:
                yield count, slots
            continue
        plane_index -= 1
        set_slots = slots & bit_planes[plane_index]
        if count + (1 << plane_index) > min_count and set_slots != slots:
            stack.append((plane_index, count, slots ^ set_slots))
        if set_slots:
            stack.append((plane_index, count + (1 << plane_index), set_slots))


def _iter_slots(slots: int) -> Iterator[int]:
    while slots:
        slot = slots.bit_length() - 1
        yield slot
        slots ^= 1 << slot
