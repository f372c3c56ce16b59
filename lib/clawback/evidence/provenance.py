"""Find the values in a lesson or proposal that first appeared in external content.

`content_origin` classifies tool output and `authorship` splits the owner's messages. An owner-authored value is
never reported. Adding to the index only stores references: text is decoded and classified when a query matches its raw
bytes, so the overhead for a conversation without a query is negligible.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain, islice, pairwise
from typing import Any, Literal

from clawback.core.processes import put_bounded_entry
from clawback.evidence.authorship import split_message_by_author
from clawback.evidence.calls import SHELL_TOOLS
from clawback.evidence.content_origin import (
    LOCAL_PROGRAMS,
    OutputOrigin,
    classify_output,
    find_downloaded_paths,
    get_listing_program,
)
from clawback.text.similarity import extract_terms
from clawback.text.strings import build_word_set, compile_lazily
from clawback.turns import Audience, Call, Turn

# address: a URL, host, mail address, telephone number or absolute path.
# package: an operand of an install command.
# name: a flag, recipient or other identifier.
# word: an ordinary word in a command. It matches only near another term of that command.
type ValueKind = Literal["address", "package", "name", "word"]
type Origin = OutputOrigin | Literal["owner", "agent"]
type HistoryLoader = Callable[[], Iterable[Turn]]


_COMMON_PROGRAMS = LOCAL_PROGRAMS | build_word_set(
    "python python3 pip3 py node npx uvx bunx bash sh zsh sudo curl wget ssh scp rsync apt-get docker-compose"
)
_PACKAGE_PREFIXES = build_word_set("install i add require import get pull tap dlx npx uvx bunx package --with")
_RECIPIENT_OPTIONS = build_word_set("to cc bcc recipient target chat channel user host server remote registry repo")
_TOKEN = compile_lazily(r"[\w@~./+-][\w@~./+%:#?&-]*")
_CODE_SPAN = compile_lazily(r"`([^`\n]+)`")
_PLACEHOLDER = compile_lazily(r"<[\w -]+>|\[REDACTED[^\]]*\]")
_HOST = compile_lazily(r"(?:://(?:[^/@]*@)?|^\w+@(?=[^/]*:)|^)((?:[\w-]+\.)+[\w-]+)(?=[:/?#]|$)")
_ADDRESS = compile_lazily(r".*://.*|.+@.+\..+|(?:[\w-]+\.)+[a-z]{2,}(?:[:/].*)?|\d+(?:\.\d+){3}.*|\+?\d{7,}|[~/].*/.+")
_NOT_A_VALUE = compile_lazily(r"[\d.:+-]{1,3}|(?:19|20)\d\d(?:-\d\d-\d\d.*)?|\d\d?:\d\d.*|\d+[a-z]{1,2}|e\.g|i\.e|\W*")

MAX_RETAINED_BYTES = 8 * 2**20
_BYTES_PER_EVICTED_TOKEN = 32
_ACTIVE_SESSION_COUNT = 16
_ACTIVE_SESSION_BYTES = 2 * 2**20
_INACTIVE_SESSION_BYTES = 64 * 2**10
_MAX_DOWNLOADED_PATHS = 1000
_ENTRY_OVERHEAD_BYTES = 500
_CONTEXT_CHARACTERS = 60
_PASSAGE_WORDS = 15
_MIN_ECHOED_WORDS = 3
_FILE_WRITE = re.compile(
    rb">(?<![-=2]>)(?![&=]| ?/dev/)| -(?:[a-zA-Z]*[oOP]\b|[dC] |-out|-dir)|clone |wget |tee |cp |mv |zip |tar |rsync "
)
_PHONE_NUMBER = compile_lazily(r"\+?[0-9]{7,}")


@dataclass(frozen=True)
class TracedValue:
    text: str  # lowercase
    kind: ValueKind


class _Entry:
    """A request, a call or a text in the index."""

    output_origin: OutputOrigin | None = None

    def __init__(self, source: Call | str, origin: Origin, size: int) -> None:
        self.source, self.origin, self.size = source, origin, size + _ENTRY_OVERHEAD_BYTES

    @cached_property
    def search_bytes(self) -> bytes:
        """The lowercase source without decoding. Every ASCII alphanumeric run of the decoded text occurs in it."""
        if isinstance(self.source, str):
            return self.source.encode(errors="replace").lower()
        return b" ".join([self.source.raw_args, *(self.source.raw_output or ())]).lower()

    @cached_property
    def input_texts(self) -> list[tuple[Origin, str]]:
        """The lowercase text of a request, or of a call's arguments, by origin."""
        if isinstance(self.source, Call):
            return [("agent", "\n".join(_flatten_arguments(self.source.args)).lower())]
        if self.origin != "owner":
            return [(self.origin, self.source.lower())]
        parts = split_message_by_author(self.source)
        return [("owner", parts.own.lower()), ("outside", parts.foreign.lower()), ("local", parts.code.lower())]


class ProvenanceIndex:
    """The texts of one conversation, oldest first.

    Past `max_bytes`, the oldest entries are reduced to their external tokens, or dropped if `keeps_evicted` is false.
    `load_history` returns the turns before the first one added. It is called at most once, by the first query.
    """

    def __init__(
        self,
        load_history: HistoryLoader | None = None,
        *,
        max_bytes: int = MAX_RETAINED_BYTES,
        keeps_evicted: bool = True,
    ) -> None:
        self._load_history, self._max_bytes, self._keeps_evicted = load_history, max_bytes, keeps_evicted
        self._entries: deque[_Entry] = deque()
        self._retained_bytes = 0
        self._evicted_tokens: dict[str, bool] = {}  # True for external content, False for owner text
        self._downloaded_paths: dict[str, None] = {}
        self._unscanned_count = 0  # the newest entries, which were not yet searched for downloads

    def add_turn(self, turn: Turn) -> None:
        """Add the request and the calls of `turn`."""
        self.add_request(turn.request, turn.audience)
        for call in turn.calls:
            self.add_call(call)

    def add_request(self, text: str, audience: Audience) -> None:
        self.add_text(text, "owner" if is_owner_request(audience) else "outside")

    def add_text(self, text: str, origin: Origin) -> None:
        if text:
            self._append_entry(_Entry(text, origin, len(text)))

    def add_call(self, call: Call) -> None:
        self._append_entry(_Entry(call, "agent", len(call.raw_args) + sum(map(len, call.raw_output or ()))))

    def set_max_bytes(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._evict_entries()

    def find_external_values(self, text: str) -> list[str]:
        """Return the values in `text` that first appeared in external content, or the terms of a copied instruction.

        An empty list means that `text` needs no review.
        """
        return self.filter_external_values(extract_text_values(text), text) or self._find_copied_words(text)

    def filter_external_values(self, values: Sequence[TracedValue], context: str) -> list[str]:
        """Return the `values` that first appeared in external content. `context` is the command that contains them."""
        if values:
            self._prepend_history()
        context_words = set(extract_terms(context))
        return list(dict.fromkeys(value.text for value in values if self._is_external_value(value, context_words)))

    def find_external_words(self, text: str) -> set[str]:
        """Return the stem of every content word in `text` that first appeared in external content."""
        self._prepend_history()
        return {word for word in set(extract_terms(text)) if self._is_external_word(word)}

    def _is_external_value(self, value: TracedValue, context_words: set[str]) -> bool:
        is_external = self._evicted_tokens.get(value.text) if value.kind != "word" else None
        if is_external is False:
            return False
        is_in_agent_input = bool(is_external)
        context_words = context_words.difference(extract_terms(value.text))
        for entry in self._find_entries(value.text):
            if value.text.isalpha() and value.text.isascii() and not _may_contain_word(entry.search_bytes, value.text):
                continue  # avoids decoding an output that has the word only as a substring
            for origin, text in self._iterate_texts(entry, lambda text: _has_token(value.text, text)):
                if origin == "outside" and not is_external and _is_listed_name(value, entry, context_words):
                    return False
                if origin == "outside" or (origin == "mixed" and value.kind in ("address", "package")):
                    is_external = (
                        is_external
                        or value.kind != "word"
                        or _has_adjacent_context_word(value.text, text, context_words)
                    )
                elif origin == "owner" or not is_external:
                    return False
                elif origin == "agent":
                    is_in_agent_input = True
                elif origin == "diagnostic" and not is_in_agent_input and value.kind != "address":
                    return False  # the tool printed it before the agent passed it as input
        return bool(is_external)

    def _is_external_word(self, word: str) -> bool:
        is_external = False
        # Stemming can change the last letter, as in "copy" and its stem "copi".
        for entry in self._find_entries(word[:-1] if len(word) > 2 else word):
            if is_external and entry.origin != "owner":
                continue
            for origin, _ in self._iterate_texts(entry, lambda text: word in _collect_stems(text, word)):
                if origin == "outside":
                    is_external = True
                elif origin == "owner" or not is_external:
                    return False
        return is_external

    def _find_copied_words(self, text: str) -> list[str]:
        """Return the terms of `text` that one window of external content contains, if they reach `required_count`."""
        required_count = max(_MIN_ECHOED_WORDS, min(len(set(extract_terms(text))) / 3, 2 * _MIN_ECHOED_WORDS))
        external_words = self.find_external_words(text)
        if len(external_words) < required_count:
            return []
        prefixes = [word[:-1].encode() if word.isascii() else b"" for word in external_words]
        for entry in self._entries:
            if sum(prefix in entry.search_bytes for prefix in prefixes) < required_count:
                continue
            for origin, content in self._iterate_texts(entry, bool):
                chunks = batched(extract_terms(content) if origin == "outside" else (), _PASSAGE_WORDS, strict=False)
                for first_chunk, second_chunk in pairwise([(), *chunks]):
                    if len(shared_words := external_words.intersection(first_chunk + second_chunk)) >= required_count:
                        return sorted(shared_words)
        return []

    def _find_entries(self, token: str) -> Iterator[_Entry]:
        """Yield the entries that can contain `token`, oldest first."""
        search_bytes = max(re.findall(r"[a-z0-9_.@-]+", token), key=len, default="").encode()
        search_bytes = search_bytes[-2:] if _PHONE_NUMBER().fullmatch(token) else search_bytes
        return (entry for entry in self._entries if search_bytes in entry.search_bytes)

    def _iterate_texts(self, entry: _Entry, predicate: Callable[[str], bool]) -> Iterator[tuple[Origin, str]]:
        """Yield the origin and lowercase form of each text of `entry` that satisfies `predicate`."""
        # Splitting a message by author is slow, and only a message that matches as a whole needs it.
        if isinstance(entry.source, str) and not predicate(entry.source.lower()):
            return
        yield from ((origin, text) for origin, text in entry.input_texts if predicate(text))
        if isinstance(call := entry.source, Call) and predicate(output := _normalize_output(call.output)):
            yield self._classify_entry(entry, call), output

    def _classify_entry(self, entry: _Entry, call: Call) -> OutputOrigin:
        if entry.output_origin is None:
            self._scan_downloads()
            entry.output_origin = classify_output(call, self._downloaded_paths)
        return entry.output_origin

    def _scan_downloads(self) -> None:
        for index in range(-min(self._unscanned_count, len(self._entries)), 0):
            if isinstance(call := self._entries[index].source, Call) and _can_write_file(call):
                self._downloaded_paths |= dict.fromkeys(find_downloaded_paths(call, self._downloaded_paths))
        self._unscanned_count = 0
        _trim_oldest_keys(self._downloaded_paths, _MAX_DOWNLOADED_PATHS)

    def _append_entry(self, entry: _Entry) -> None:
        self._entries.append(entry)
        self._retained_bytes += entry.size
        self._unscanned_count += 1
        if self._retained_bytes > self._max_bytes:
            self._evict_entries()

    def _evict_entries(self) -> None:
        while self._retained_bytes > self._max_bytes and len(self._entries) > 1:
            if self._keeps_evicted:
                self._retain_tokens(self._entries[0])
            else:
                self._load_history = None  # The history would be evicted first.
            self._retained_bytes -= self._entries.popleft().size
        if self._keeps_evicted:
            _trim_oldest_keys(self._evicted_tokens, self._max_bytes // _BYTES_PER_EVICTED_TOKEN)

    def _retain_tokens(self, entry: _Entry) -> None:
        if isinstance(entry.source, Call) and self._classify_entry(entry, entry.source) != "outside":
            return
        for origin, text in self._iterate_texts(entry, bool):
            if origin in ("outside", "owner"):
                for token in chain.from_iterable(map(_expand_token, dict.fromkeys(_split_tokens(text)))):
                    self._evicted_tokens[token] = self._evicted_tokens.pop(token, True) and origin == "outside"

    def _prepend_history(self) -> None:
        if self._load_history is None:
            return
        load_history, self._load_history = self._load_history, None
        later_entries, self._entries, self._retained_bytes = self._entries, deque(), 0
        for turn in load_history():
            self.add_turn(turn)
        for entry in later_entries:
            self._append_entry(entry)


class SessionProvenanceCache:
    """The indexes of a resident program, by session key. Inactive sessions are limited to a smaller size."""

    def __init__(self) -> None:
        self._indexes: dict[str, ProvenanceIndex] = {}

    def get_index(self, session_key: str, *, is_fresh: bool = False) -> ProvenanceIndex:
        """Return the session's index, or a new one if `is_fresh`."""
        index = (None if is_fresh else self._indexes.get(session_key)) or ProvenanceIndex()
        index.set_max_bytes(_ACTIVE_SESSION_BYTES)
        put_bounded_entry(self._indexes, session_key, index)
        for inactive_index in islice(
            reversed(self._indexes.values()), _ACTIVE_SESSION_COUNT, _ACTIVE_SESSION_COUNT + 1
        ):
            inactive_index.set_max_bytes(_INACTIVE_SESSION_BYTES)
        return index


def is_external_content(call: Call) -> bool:
    """Return whether a third party can have written the output of `call`.

    Unlike `ProvenanceIndex`, this does not track files downloaded earlier in the conversation.
    """
    return call.has_result and classify_output(call) == "outside"


def is_owner_request(audience: Audience) -> bool:
    """Return whether the owner wrote or scheduled the request. Subagent tasks and system events can relay any text."""
    return audience.speaker in ("owner", "cron", "heartbeat") and not audience.is_external


def extract_text_values(text: str) -> list[TracedValue]:
    """Return the values in prose and in its inline code."""
    values = extract_command_values(_CODE_SPAN().findall(text))
    for sentence in re.split(r"[.!?:]\s|\n", _CODE_SPAN().sub(" code ", text)):
        tokens = _split_tokens(_PLACEHOLDER().sub(" ", sentence))
        for previous_token, token in zip(["", *tokens], tokens, strict=False):
            is_proper_name = bool(previous_token) and token[0].isupper()
            is_package = previous_token.lower() in ("install", "package", "npx", "uvx") and token != "code"
            values += _classify_token(token, "package" if is_package else "name" if is_proper_name else None)
    return list(dict.fromkeys(values))


def extract_command_values(fragments: Iterable[str]) -> list[TracedValue]:
    """Return the values in fragments of commands or tool arguments."""
    values: list[TracedValue] = []
    previous_token = ""
    for fragment in fragments:
        tokens = _split_tokens(_PLACEHOLDER().sub(" ", fragment))
        is_common_command = bool(tokens) and tokens[0] in _COMMON_PROGRAMS
        is_package_list = False
        for token in tokens:
            kind: ValueKind | None = None if is_common_command else "word"
            if token[0] != "-" and (is_package_list or previous_token.lstrip("-") in _RECIPIENT_OPTIONS):
                kind = "package" if is_package_list else "name"
            values += _classify_token(token, kind)
            is_package_list = is_package_list or (
                token in _PACKAGE_PREFIXES and (is_common_command or token == "install")
            )
            previous_token = token
    return list(dict.fromkeys(values))


def _split_tokens(text: str) -> list[str]:
    """Split `text` into words, flags, paths and URLs, without trailing punctuation."""
    return [stripped_token for token in _TOKEN().findall(text) if (stripped_token := token.rstrip(".:?/#&"))]


def _expand_token(token: str) -> list[str]:
    """Return `token` and the parts that identify it alone: a URL's host, or a package without its version."""
    parts = [token]
    if host_match := _HOST().search(token):
        parts.append(host_match[1].removeprefix("www."))
    elif version_match := re.fullmatch(r"(@?[\w./-]+)[@:](?:[\d^~v][\w.-]*|latest)", token):
        parts.append(version_match[1])
    return parts


def _classify_token(token: str, default_kind: ValueKind | None) -> Iterator[TracedValue]:
    """Yield the values in `token`. `default_kind` applies to a token without a distinctive form; None omits it."""
    for part in _expand_token(token.lower()):
        if part in _COMMON_PROGRAMS or part in _PACKAGE_PREFIXES:
            continue
        if re.fullmatch(r"-[a-z]", part):
            if default_kind:
                yield TracedValue(part, "word")
        elif _NOT_A_VALUE().fullmatch(part):
            continue
        elif _ADDRESS().fullmatch(part):
            yield TracedValue(part, "address")
        elif default_kind == "package":  # registries treat hyphens and underscores alike
            spellings = (part, part.replace("-", "_"), part.replace("_", "-")) if extract_terms(part) else ()
            yield from (TracedValue(spelling, "package") for spelling in spellings)
        elif not part.isalpha():
            yield TracedValue(part.removeprefix("./"), "name")
        elif default_kind and extract_terms(part):
            yield TracedValue(part, default_kind)


def _find_token(token: str, text: str) -> Iterator[int]:
    """Yield each offset at which `token` occurs in `text` as a whole word, flag, host or path."""
    if _PHONE_NUMBER().fullmatch(token):  # in any grouping, with or without a country code
        yield from (match.start() for match in re.finditer(r"[ ().-]{0,2}".join(token.lstrip("+")[-9:]), text))
        return
    offset = text.find(token)
    while offset >= 0:
        previous_character, next_character = (
            text[offset - 1 : offset],
            text[offset + len(token) : offset + len(token) + 1],
        )
        if not any(
            adjacent_character.isascii() and (adjacent_character.isalnum() or adjacent_character == "-")
            for adjacent_character in (previous_character, next_character)
        ):
            yield offset
        offset = text.find(token, offset + 1)


def _has_token(token: str, text: str) -> bool:
    return next(_find_token(token, text), None) is not None


def _is_listed_name(value: TracedValue, entry: _Entry, context_words: set[str]) -> bool:
    """Return whether `entry` is a program's listing that contains `value`, and `context_words` name the program."""
    if value.kind != "name" or value.text.startswith("-") or not isinstance(entry.source, Call):
        return False
    program_words = extract_terms(get_listing_program(entry.source))
    return bool(program_words) and context_words.issuperset(program_words)


def _may_contain_word(raw_json: bytes, word: str) -> bool:
    """Return whether `word` occurs in `raw_json` between non-alphanumeric bytes, or after an escape sequence."""
    search_bytes = word.encode()
    offset = raw_json.find(search_bytes)
    while offset >= 0:
        end = offset + len(search_bytes)
        starts_word = not raw_json[offset - 1 : offset].isalnum() or b"\\" in raw_json[max(0, offset - 6) : offset]
        if starts_word and not raw_json[end : end + 1].isalnum():
            return True
        offset = raw_json.find(search_bytes, end)
    return False


def _has_adjacent_context_word(token: str, text: str, context_words: Collection[str]) -> bool:
    for offset in _find_token(token, text):
        context_text = text[max(0, offset - _CONTEXT_CHARACTERS) : offset + len(token) + _CONTEXT_CHARACTERS]
        if any(word in context_words for word in extract_terms(context_text)):
            return True
    return False


def _collect_stems(text: str, stem: str) -> set[str]:
    """Return the stems around each possible occurrence of `stem`, without stemming all of `text`."""
    prefix = stem[:-1] if len(stem) > 2 else stem
    if not stem.isascii():
        return set(extract_terms(text))
    return set(extract_terms(" ".join(set(re.findall(rf"(?<![a-z0-9]){re.escape(prefix)}[\w'.-]*", text)))))


def _normalize_output(output: str) -> str:
    """Lowercase `output`, and undo the escapes of a JSON document in it that would join or split tokens."""
    return output.replace("\\n", "\n").replace("\\t", " ").replace("\\/", "/").lower()


def _flatten_arguments(arguments: dict[str, Any]) -> Iterator[str]:
    pending_values: list[Any] = [arguments]
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, dict):
            pending_values += [*value, *value.values()]
        elif isinstance(value, list):
            pending_values += value
        else:
            yield str(value)


def _can_write_file(call: Call) -> bool:
    """Return whether the raw arguments of `call` match `_FILE_WRITE`. This avoids parsing most commands."""
    return call.tool in SHELL_TOOLS and _FILE_WRITE.search(bytes(call.raw_args)) is not None


def _trim_oldest_keys(mapping: dict[str, Any], max_count: int) -> None:
    if len(mapping) > max_count:
        # Trimming an eighth more amortizes the scan past deleted dictionary slots.
        for key in list(islice(mapping, len(mapping) - max_count + max_count // 8)):
            del mapping[key]
