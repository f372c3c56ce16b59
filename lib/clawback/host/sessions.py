"""A session as the host stores it: its key, and the source of its transcript.

The idle check lists sessions, so this module must not import msgspec or pydantic eagerly. A field annotation resolves a
lazy import, but a `type` alias does not.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from clawback.core.context import Context
lazy from clawback.host.events import Event, Line
lazy from clawback.turns import Speaker

type KeySpeaker = Speaker | None
type LineReader = Callable[[int], Iterator[Line]]  # takes the offset of a line, or 0
# Yields the uncompressed lines that contain a text, newest first, before an offset or from the end.
type LineSearcher = Callable[[str, int | None], Iterator[Line]]
# Takes the Unix time at which a subagent started. Returns its parent session and the request that spawned it.
type ParentFinder = Callable[[float], tuple[TranscriptSource, Event] | None]
TurnMark = tuple[int, str, int, str]  # a turn's offset, id, size and conversation

_CLAWBACK_SESSION_PREFIX = "clawback-"
_SPEAKERS_BY_KIND: dict[str, Speaker] = {
    "cron": "cron",
    "subagent": "subagent",
    "acp": "subagent",
    "hook": "other",
    "internal-session-effects": "system",
}


class SessionKey(NamedTuple):
    """The facts in a key such as `agent:main:telegram:group:-500`. They are one input of `resolve_audience`."""

    speaker: KeySpeaker  # the initiator of all turns, for a session without a human sender
    is_group: bool
    is_incognito: bool
    is_internal: bool  # Clawback's own run, or a hidden run of the host such as its skill review


class ChatRoute(NamedTuple):
    """A chat on a channel, as a message's `transport.conversationRef` identifies it."""

    is_group: bool
    channel: str
    peer: str


@dataclass(kw_only=True, slots=True, eq=False, repr=False)
class TranscriptSource:
    """The transcript of one session, in the database, an archive, a file or a pipe."""

    session: str
    fingerprint: str  # changes whenever the transcript does
    read_lines: LineReader
    search_lines: LineSearcher | None = None
    modified_time: float = 0  # Unix time
    size: int = 0  # estimated, in bytes; 0 if unknown
    key: str = ""
    is_group: bool = False  # of the session's latest turn; with `groupScope: "main"`, earlier turns can differ
    routes: Mapping[str, ChatRoute] = field(default_factory=dict)  # by `conversationRef`
    spawned_by: str = ""  # the key of a subagent's parent session
    find_parent: ParentFinder | None = None
    channel: str = ""
    is_external: bool = False  # started by mail or a webhook
    previous_session: str = ""  # the session whose events this one may have copied
    is_closed: bool = False  # no event will be appended, so the last turn is complete
    is_user_supplied: bool = False  # passed on the command line
    is_pipe: bool = False  # can be read only once
    is_truncated: bool = False  # early turns are omitted
    is_seekable: bool = False  # `read_lines` accepts any byte offset
    # For a session in the host's store: its agent, and the runtimes' indexes of their own files, shared by a listing.
    ctx: Context | None = None
    indexes: dict[object, Any] = field(default_factory=dict)

    @property
    def is_recorded(self) -> bool:
        """Whether the session may be read. False for incognito and internal sessions, and for their subagents."""
        keys = map(parse_session_key, (self.key, self.spawned_by))
        return not any(key.is_incognito or key.is_internal for key in keys)


@lru_cache(maxsize=1024)
def parse_session_key(key: str) -> SessionKey:
    key_segments = _split_session_key(key.lower())
    session_kind, session_name = [*key_segments, "", ""][:2]
    is_hidden = session_kind == "internal-session-effects"
    return SessionKey(
        speaker=_SPEAKERS_BY_KIND.get(session_kind),
        is_group=not {"group", "channel"}.isdisjoint(key_segments),
        is_incognito=(is_hidden or session_kind in ("dashboard", "subagent")) and session_name.startswith("incognito-"),
        is_internal=is_hidden or is_clawback_session(key),
    )


def is_clawback_session(key: str) -> bool:
    """Return whether Clawback started the session `key`."""
    return any(part.startswith(_CLAWBACK_SESSION_PREFIX) for part in _split_session_key(key))


def _split_session_key(key: str) -> list[str]:
    parts = key.split(":")
    return parts[2:] if parts[0] == "agent" else parts
