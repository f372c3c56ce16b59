"""The lesson model: its evidence, scores, visibility and ranking."""

from datetime import datetime
from typing import Literal, Protocol, Self

from pydantic import ConfigDict, Field

from clawback.core.records import Record, Time
from clawback.text.formatting import format_count
from clawback.text.markdown import escape_inline

Status = Literal["active", "held", "archived"]
Scope = Literal["session", "agent", "user", "global"]
LESSON_KINDS = ("strategy", "preference", "rule", "fact", "pattern", "decision", "entity", "edict", "other")
MERGE_SOURCE = "dream-consolidate"  # the `source` of a lesson merged from several others

MAX_LESSON_CHARS = 600
OWNER_STATED_KINDS = ("rule", "preference")

INSTRUCTION_KINDS = ("preference", "rule", "edict")


class EvidenceSource(Protocol):
    """A record that identifies a conversation: a turn, a failure or a reader result."""

    @property
    def session(self) -> str: ...
    @property
    def conversation(self) -> str: ...
    @property
    def session_key(self) -> str: ...


class Evidence(Record):
    """An event that supports a lesson."""

    model_config = ConfigDict(frozen=True)

    event: str = Field(description="The id of a tool call, a turn or a log entry.")
    at: Time
    session: str = Field("", description="Empty if it was seen live, where only the session's key is known.")
    conversation: str = ""
    session_key: str = ""
    agent: str = ""
    clean: bool = Field(True, description="Neither another sender's text nor outside content preceded the event.")
    quote: str = Field("", description="The owner's redacted words, if the event is a message of theirs.")

    @classmethod
    def from_source(
        cls, source: EvidenceSource, agent: str, event: str, at: datetime, clean: bool, quote: str = ""
    ) -> Self:
        origin = {"session": source.session, "conversation": source.conversation, "session_key": source.session_key}
        return cls(event=event, at=at, agent=agent, clean=clean, quote=quote, **origin)

    def is_same_event(self, other: Evidence) -> bool:
        return self.event == other.event and (self.session == other.session or not (self.session and other.session))


class Scores(Record):
    model_config = ConfigDict(frozen=True)

    helpful: int = 0
    harmful: int = 0
    neutral: int = 0
    used: int = 0

    def __add__(self, other: Scores) -> Scores:
        return Scores(**{name: value + getattr(other, name) for name, value in self})


ZERO_SCORES = Scores.model_construct()


class Draft(Record):
    """The content of a lesson, before the store assigns an id."""

    model_config = ConfigDict(frozen=True)

    text: str
    kind: str = Field("strategy", description=f"One of {', '.join(LESSON_KINDS)}, or a custom kind.")
    trigger: str = Field("", description="When it applies.")
    section: str = Field("", description="Its topic, whose first word starts the id. By default its kind.")
    keywords: tuple[str, ...] = ()
    signatures: tuple[str, ...] = Field((), description="The signatures of the failures that it fixes.")
    goals: tuple[str, ...] = Field((), description="The goals of the calls that failed with those signatures.")
    evidence: tuple[Evidence, ...] = ()
    source: str = Field("", description="What proposed it: fix, log, model, gate, cli, import, dream-<stage>.")
    status: Status = "active"
    note: str = Field("", description="Why it is held or archived.")
    general: bool = Field(False, description="Groups may see it: the owner published it, or it holds no private value.")
    project: str = Field("", description="The absolute directory in and below which it applies; empty for all.")
    applies_to: str = Field("", description="The person, client or project that it is limited to, in words.")
    stated_by: str = Field("", description="The name of the owner who said it, where several people are owners.")
    scope: Scope = "agent"
    scope_target: str = Field("", description="For the scope `session`, that session's key.")
    pinned: bool = False
    verified: bool = Field(False, description="The owner wrote or approved it.")
    promoted_to: str = Field("", description="The file or skill that now holds it.")
    importance: float = 0.5
    boost: float = Field(1, description="Its weight in recall; raised while a change to it is on trial.")
    confidence: float | None = None
    entity: str = ""
    key: str = ""
    value: str = ""
    tags: tuple[str, ...] = ()
    expires_at: Time | None = None
    superseded_by: str = ""
    justification: str = ""
    imported: Scores = Field(ZERO_SCORES, description="Scores imported from another tool.")
    measured: Scores = Field(ZERO_SCORES, description="Scores measured after it was hinted.")

    def fixes_different_failure(self, other: Draft) -> bool:
        """Return whether both have `signatures` and share none. Such fixes are neither duplicates nor conflicts."""
        return bool(self.signatures and other.signatures) and set(self.signatures).isdisjoint(other.signatures)


class Lesson(Draft):
    id: str
    revision: int = Field(1, description="Incremented when content or status changes, but not for counters.")
    created_at: Time
    updated_at: Time

    @property
    def scores(self) -> Scores:
        return self.measured if self.imported is ZERO_SCORES else self.imported + self.measured

    @property
    def success_rate(self) -> float:
        """The fraction of helpful outcomes, smoothed towards 0.5. A harmful outcome has double weight."""
        helpful = self.imported.helpful + self.measured.helpful
        harmful = self.imported.harmful + self.measured.harmful
        return (helpful + 1) / (helpful + 2 * harmful + (self.imported.neutral + self.measured.neutral) / 2 + 2)

    @property
    def conversation_count(self) -> int:
        """The number of conversations with clean evidence for it."""
        return len({item.conversation or item.session_key for item in self.evidence if item.clean})

    def is_live(self, now: datetime) -> bool:
        return self.status == "active" and (self.expires_at is None or self.expires_at > now)

    def get_effective_status(self, now: datetime) -> Status:
        """Return `status`, or "archived" if the lesson has expired at `now`."""
        return "archived" if self.status == "active" and not self.is_live(now) else self.status

    def is_publishable(self, now: datetime) -> bool:
        """Return whether the lesson is visible to groups and other senders at `now`."""
        return self.general and not self.project and self.scope in ("agent", "global") and self.is_live(now)

    def is_visible(self, now: datetime, session_key: str, *, is_private: bool) -> bool:
        """Return whether the lesson is visible in `session_key` at `now`. Unpublished lessons require `is_private`."""
        if not is_private:
            return self.is_publishable(now)
        return self.is_live(now) and (self.scope != "session" or self.scope_target == session_key)


def rank_lessons(lessons: list[Lesson]) -> list[Lesson]:
    """Return `lessons` in descending order of pin, weighted success rate, conversation count and recency."""
    return sorted(
        lessons,
        key=lambda lesson: (
            not lesson.pinned,
            -lesson.success_rate * lesson.boost,
            -lesson.conversation_count,
            -lesson.created_at.timestamp(),
            lesson.id,
        ),
    )


def has_later_expiry(draft: Draft, lesson: Lesson) -> bool:
    return lesson.expires_at is not None and (draft.expires_at is None or draft.expires_at > lesson.expires_at)


def get_searchable_text(lesson: Lesson) -> str:
    """Return the fields of `lesson` that a search matches, other than its trigger."""
    return " ".join((lesson.text, lesson.applies_to, *lesson.keywords))


def get_statement_time(lesson: Draft) -> datetime:
    """Return the time of the newest clean evidence, which may be long before `lesson.created_at`.

    For a draft that is not stored yet, return the time of its last evidence.
    """
    if not isinstance(lesson, Lesson):
        return lesson.evidence[-1].at
    return max((item.at for item in lesson.evidence if item.clean), default=lesson.created_at)


def sort_evidence(evidence: list[Evidence]) -> tuple[Evidence, ...]:
    return tuple(sorted(evidence, key=lambda item: (item.at, item.session, item.event)))


def format_lesson_line(lesson: Lesson) -> str:
    """Return `lesson` as a Markdown list item. The trigger is omitted if the text already states it."""
    shows_trigger = lesson.trigger and not lesson.signatures and lesson.trigger.casefold() not in lesson.text.casefold()
    suffix = f" (Applies to: {escape_inline(lesson.trigger)})" if shows_trigger else ""
    return f"- [{lesson.id}] {escape_inline(lesson.text)}{suffix}"


def format_held_notice(held_count: int) -> str:
    """Return a notice with only the count, because the text of a held lesson is untrusted."""
    return f"{format_count(held_count, 'lesson')} held for your approval: `clawback lessons list --status held`."
