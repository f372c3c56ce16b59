"""The brief: the lessons that a private run gets in its system context before it starts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta, tzinfo

from pydantic import Field

from clawback.config.schedule import parse_zone
from clawback.config.schema import Config
from clawback.core.context import Context
from clawback.core.logs import LogFile
from clawback.core.processes import put_bounded_entry
from clawback.core.records import Document, Time
from clawback.host.bootstrap import RunKind, get_run_kind, list_loaded_files
from clawback.host.settings import get_host_setting
from clawback.lessons.lesson import INSTRUCTION_KINDS, Lesson
from clawback.lessons.notes import Coverage, NotesView
from clawback.lessons.store import LessonStore
from clawback.text.markdown import join_lines, mark_injected_text
from clawback.text.similarity import extract_terms
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config
lazy from clawback.interface.line_server import HookRequest

_INTRODUCTION = "From earlier conversations. Apply it without mentioning it. Where today's request differs, it wins."
_INSTRUCTIONS_HEADING = "How the owner wants things:"
_KNOWLEDGE_HEADING = "How things work here:"
_OUTDATED_HEADING = "No longer true. Ignore it, and correct your notes:"
_TEMPLATE_CHARS = len(mark_injected_text("\n".join([_INTRODUCTION, _INSTRUCTIONS_HEADING, _KNOWLEDGE_HEADING])))

_HOST_TIMEZONE_KEY = "agents.defaults.userTimezone"
_ESSENTIAL_PRIORITY = 100
_ESSENTIAL_IMPORTANCE = 0.8
_MIN_NOTED_COUNT = 5
_MAX_OUTDATED_CHARS = 160
_MAX_SKIPPED_LESSONS = 30

CACHE_LIFETIME = timedelta(hours=1)  # the provider's prompt cache expires after this idle time
MAX_BRIEF_AGE = timedelta(days=1)
_SAVE_INTERVAL = timedelta(minutes=5)


@dataclass(frozen=True, eq=False)
class Brief:
    text: str
    lesson_ids: tuple[str, ...]
    has_overflow: bool  # some eligible lessons did not fit
    coverage: Coverage
    outdated_lines: tuple[str, ...]


def get_brief_text(ctx: Context) -> str:
    """Return the brief text for an internal private run, which loads no note files."""
    return BriefBuilder(LessonStore(ctx)).build_brief(load_config(ctx), loaded_files=()).text


def get_brief_priority(lesson: Lesson) -> float:
    """Return the priority of `lesson`, which increases with importance and decreases with searchability."""
    quote_count = sum(bool(item.quote) for item in lesson.evidence)
    is_instruction = lesson.kind in INSTRUCTION_KINDS
    has_search_terms = bool(lesson.trigger or lesson.keywords)
    is_scoped = bool(lesson.applies_to or lesson.project)
    if lesson.source == "fix":
        priority = 10.0  # also recalled by its signature, at the cost of one failed call
    elif is_instruction:
        priority = 50
    else:
        priority = 40 if quote_count or lesson.verified else 30
    if is_instruction and not has_search_terms and not is_scoped:
        priority += _ESSENTIAL_PRIORITY  # it applies to any request
    if lesson.importance >= _ESSENTIAL_IMPORTANCE:
        priority += 2 * _ESSENTIAL_PRIORITY
    if lesson.pinned:
        priority += 4 * _ESSENTIAL_PRIORITY
    priority -= 15 * is_scoped  # a request that concerns its subject usually names it
    priority -= min(len(lesson.keywords), 8)
    priority -= min(len(lesson.text) / 40, 10)
    priority += 10 * min(max(quote_count - 1, 0), 3)  # restatements by the owner
    priority += 2 * min(lesson.conversation_count, 5) + 20 * (lesson.importance - 0.5)
    return priority + 20 * (min(lesson.success_rate * lesson.boost, 1) - 0.5)


def format_brief_line(lesson: Lesson, timezone: tzinfo | None) -> str:
    """Format `lesson.text` as one line, with labels for the scope and expiry that it omits."""
    text_terms = set(extract_terms(lesson.text))

    def contains_phrase(phrase: str, min_fraction: float) -> bool:
        phrase_terms = set(extract_terms(phrase))
        return len(phrase_terms & text_terms) >= min_fraction * len(phrase_terms)

    labels = []
    if lesson.stated_by:
        labels.append(f"{lesson.stated_by}'s wish" if lesson.kind in INSTRUCTION_KINDS else f"says {lesson.stated_by}")
    if not contains_phrase(lesson.applies_to, 1):
        labels.append(f"only for {lesson.applies_to}")
    if lesson.project and lesson.project not in lesson.text:
        labels.append(f"only in {lesson.project}")
    if not lesson.signatures and not contains_phrase(lesson.trigger, 0.5):
        labels.append(f"when: {lesson.trigger}")
    if lesson.expires_at and (expiry_text := _format_expiry(lesson.expires_at.astimezone(timezone))) not in lesson.text:
        labels.append(f"until {expiry_text}")
    return join_lines(f"- {lesson.text}" + (f" ({'; '.join(labels)})" if labels else ""))


def _format_expiry(expires_at: datetime) -> str:
    if expires_at.time() == time.min or expires_at.time() >= time(23, 59):
        return f"{expires_at - timedelta(seconds=1):%Y-%m-%d}"  # the last valid date
    return f"{expires_at:%Y-%m-%d %H:%M}"


class BriefBuilder:
    """Builds briefs from the current store and note files, and caches them until either changes."""

    def __init__(self, store: LessonStore) -> None:
        self._store = store
        self.notes = NotesView(store.ctx)
        self._sort_keys: dict[str, tuple[float, float, str]] = {}  # of the active lessons
        self._expiry_times: dict[str, datetime] = {}
        self._session_scopes: set[str] = set()
        self._lines: dict[str, str] = {}
        self._briefs: dict[object, Brief] = {}
        self._next_expiry: datetime | None = None
        self._config: Config | None = None
        self._notes_fingerprint: object = None
        store.add_listener(self._index_lesson)

    def build_brief(
        self,
        config: Config,
        run_kind: RunKind = "direct",
        session_key: str = "",
        loaded_files: tuple[str, ...] | None = None,
    ) -> Brief:
        """Return the brief, cached until an input changes. `loaded_files` defaults to those of `run_kind`."""
        ctx = self._store.load_changes().ctx
        self.notes.load_changes()
        now = ctx.now
        has_expired = self._next_expiry is not None and self._next_expiry <= now
        if config is not self._config:
            self._lines.clear()
        if config is not self._config or has_expired or self.notes.fingerprint != self._notes_fingerprint:
            self._briefs.clear()
        self._config, self._notes_fingerprint = config, self.notes.fingerprint
        session_key = session_key if session_key in self._session_scopes else ""
        if (cache_key := (run_kind, session_key, loaded_files)) not in self._briefs:
            self._next_expiry = min(
                (expires_at for expires_at in self._expiry_times.values() if expires_at > now), default=None
            )
            files = list_loaded_files(ctx, run_kind) if loaded_files is None else loaded_files
            coverage = self.notes.get_coverage(self._store.lessons, files, now)
            self._briefs[cache_key] = self._select_lessons(config, coverage, run_kind, session_key)
        return self._briefs[cache_key]

    def is_eligible(self, lesson_id: str, coverage: Coverage, session_key: str) -> bool:
        """Return whether `lesson_id` is active for `session_key` and not in a file that `coverage` includes."""
        return (
            self.is_in_force(lesson_id, coverage, session_key)
            and lesson_id not in coverage.noted_ids
            and lesson_id not in coverage.published_ids
        )

    def is_in_force(self, lesson_id: str, coverage: Coverage, session_key: str) -> bool:
        lesson = self._store.lessons.get(lesson_id)
        return (
            lesson is not None
            and lesson.is_visible(self._store.ctx.now, session_key, is_private=True)
            and lesson_id not in coverage.withheld_ids
        )

    def get_line(self, lesson_id: str, config: Config) -> str:
        if lesson_id not in self._lines:
            lesson = self._store.lessons[lesson_id]
            self._lines[lesson_id] = format_brief_line(
                lesson, self._get_timezone(config) if lesson.expires_at else None
            )
        return self._lines[lesson_id]

    def render_brief(self, config: Config, lesson_ids: Iterable[str], outdated_lines: Sequence[str]) -> str:
        """Render `lesson_ids` oldest first, so that a changed score does not change the text."""
        lessons = sorted(
            (self._store.lessons[lesson_id] for lesson_id in lesson_ids),
            key=lambda lesson: (lesson.created_at, lesson.id),
        )
        sections = {
            _INSTRUCTIONS_HEADING: [
                self.get_line(lesson.id, config) for lesson in lessons if lesson.kind in INSTRUCTION_KINDS
            ],
            _KNOWLEDGE_HEADING: [
                self.get_line(lesson.id, config) for lesson in lessons if lesson.kind not in INSTRUCTION_KINDS
            ],
            _OUTDATED_HEADING: outdated_lines,
        }
        body = [line for heading, lines in sections.items() if lines for line in (heading, *lines)]
        return mark_injected_text("\n".join([_INTRODUCTION, *body])) if body else ""

    def _select_lessons(self, config: Config, coverage: Coverage, run_kind: RunKind, session_key: str) -> Brief:
        max_chars = config.lessons.brief_chars
        if run_kind in ("direct", "heartbeat") and self._has_high_note_coverage(coverage):
            max_chars = min(max_chars, config.lessons.brief_chars_with_notes)
        outdated_lines = _format_outdated_notes(coverage, max_chars // 3)
        used_chars = _TEMPLATE_CHARS + sum(len(line) + 1 for line in outdated_lines)
        used_chars += len(_OUTDATED_HEADING) + 1 if outdated_lines else 0
        lesson_ids: list[str] = []
        skipped_count = 0
        for *_, lesson_id in sorted(self._sort_keys.values()):
            if not self.is_eligible(lesson_id, coverage, session_key):
                continue
            if used_chars + (line_chars := len(self.get_line(lesson_id, config)) + 1) <= max_chars:
                lesson_ids.append(lesson_id)
                used_chars += line_chars
            elif (skipped_count := skipped_count + 1) > _MAX_SKIPPED_LESSONS:
                break
        text = self.render_brief(config, lesson_ids, outdated_lines)
        return Brief(text, tuple(lesson_ids), skipped_count > 0, coverage, outdated_lines)

    def _get_timezone(self, config: Config) -> tzinfo | None:
        """Return the owner's time zone, or None for the system's. An invalid name is reported by `clawback doctor`."""
        for name in (config.active_hours.timezone, get_host_setting(self._store.ctx.state_dir, _HOST_TIMEZONE_KEY)):
            with suppress(ValueError):
                if name:
                    return parse_zone(name)
        return None

    def _has_high_note_coverage(self, coverage: Coverage) -> bool:
        """Return whether the loaded notes state at least half of the owner's instructions."""
        if len(coverage.noted_ids) < _MIN_NOTED_COUNT:
            return False
        instruction_ids = {lesson.id for lesson in self._store.list_live_lessons() if lesson.kind in INSTRUCTION_KINDS}
        return 2 * len(instruction_ids & coverage.noted_ids) >= len(instruction_ids)

    def _index_lesson(self, old_lesson: Lesson | None, new_lesson: Lesson | None) -> None:
        self._briefs.clear()
        if old_lesson:
            for lesson_cache in (self._sort_keys, self._expiry_times, self._lines):
                lesson_cache.pop(old_lesson.id, None)
        if new_lesson and new_lesson.status == "active":
            self._sort_keys[new_lesson.id] = (
                -get_brief_priority(new_lesson),
                -new_lesson.created_at.timestamp(),
                new_lesson.id,
            )
            if new_lesson.expires_at:
                self._expiry_times[new_lesson.id] = new_lesson.expires_at
            if new_lesson.scope == "session":
                self._session_scopes.add(new_lesson.scope_target)


def _format_outdated_notes(coverage: Coverage, max_chars: int) -> tuple[str, ...]:
    """Format the entries of `coverage.outdated_notes` that fit in `max_chars`."""
    lines = []
    for file_name, statement in coverage.outdated_notes:
        line = join_lines(f"- {file_name}: {statement[:_MAX_OUTDATED_CHARS]}")
        if (max_chars := max_chars - len(line) - 1) >= 0:
            lines.append(line)
    return tuple(lines)


class BriefImpression(Document):
    """The brief of a conversation. It holds no text: the lessons in `lesson_ids` reproduce it."""

    at: Time = Field(description="The conversation's latest turn, to within a few minutes.")
    conversation_key: str = Field(description="A digest of the session key.")
    built_at: Time
    lesson_ids: tuple[str, ...]
    text_digest: str
    covered_ids: tuple[str, ...] = Field((), description="Lessons omitted because the run loads them from a file.")
    announced_ids: tuple[str, ...] = Field((), description="Lessons learned since, each added to one turn.")
    message_count: int = Field(0, description="The length of the history. A shorter one has been compacted.")
    last_number: int = Field(description="The store's highest id number when lessons were last announced.")


BRIEF_IMPRESSIONS = LogFile(".clawback/briefs.jsonl", BriefImpression, max_archives=1)


@dataclass(frozen=True)
class _CachedBrief:
    showing: BriefImpression
    brief: Brief | None = None  # None until a record from the log has been validated
    validated_against: Brief | None = None


class ConversationBriefs:
    """Keeps each conversation's brief unchanged, because a changed system prompt invalidates the provider's cache."""

    def __init__(self, store: LessonStore, builder: BriefBuilder) -> None:
        self._store, self._builder = store, builder
        self._entries: dict[str, _CachedBrief] = {}
        self._unsaved_records: list[BriefImpression] = []

    def load_impressions(self) -> None:
        for brief_record in BRIEF_IMPRESSIONS.read_records(self._store.ctx):
            put_bounded_entry(self._entries, brief_record.conversation_key, _CachedBrief(brief_record))

    def save_impressions(self) -> None:
        brief_records, self._unsaved_records = self._unsaved_records, []
        BRIEF_IMPRESSIONS.append_records(self._store.ctx, *brief_records, sync=False)

    def get_brief(self, request: HookRequest, config: Config) -> tuple[Brief, list[str]]:
        """Return the brief for the private `request`, and the lesson ids to inject into this turn only."""
        run_kind = get_run_kind(request.session, request.speaker)
        current_brief = self._builder.build_brief(config, run_kind, request.session)
        if run_kind != "direct":
            return current_brief, []  # heartbeats, jobs and subagents have no per-conversation cache entry
        conversation_key = compute_digest(request.session)
        previous_entry = None if request.fresh else self._entries.get(conversation_key)
        reuse_result = previous_entry and self._reuse_entry(previous_entry, request, config, current_brief)
        entry, new_ids = reuse_result or (self._create_entry(conversation_key, current_brief, request), [])
        put_bounded_entry(self._entries, conversation_key, entry)
        if request.audience.is_recorded and (previous_entry is None or entry.showing is not previous_entry.showing):
            self._unsaved_records.append(entry.showing)
        assert entry.brief is not None
        return entry.brief, new_ids

    def _create_entry(self, conversation_key: str, brief: Brief, request: HookRequest) -> _CachedBrief:
        now = self._store.ctx.now
        showing = BriefImpression(
            at=now,
            conversation_key=conversation_key,
            built_at=now,
            lesson_ids=brief.lesson_ids,
            text_digest=compute_digest(brief.text),
            covered_ids=_list_covered_ids(brief),
            message_count=request.message_count or 0,
            last_number=self._store.last_number,
        )
        return _CachedBrief(showing, brief, brief)

    def _reuse_entry(
        self, entry: _CachedBrief, request: HookRequest, config: Config, current_brief: Brief
    ) -> tuple[_CachedBrief, list[str]] | None:
        """Return the updated `entry` and the ids of new lessons to announce, or None if a new brief is needed."""
        now, brief_record = self._store.ctx.now, entry.showing
        message_count = brief_record.message_count if request.message_count is None else request.message_count
        is_idle = abs(now - brief_record.at) > CACHE_LIFETIME + _SAVE_INTERVAL
        if is_idle or now - brief_record.built_at > MAX_BRIEF_AGE or message_count < brief_record.message_count:
            return None
        brief, new_ids = entry.brief, []
        if entry.validated_against is not current_brief:
            brief = self._restore_brief(brief_record, request.session, config, current_brief)
            new_ids = self._list_new_ids(brief_record, request.session, current_brief)
            new_chars = sum(len(self._builder.get_line(lesson_id, config)) + 1 for lesson_id in new_ids)
            if brief is None or new_chars > config.lessons.recall_chars:
                return None
        if new_ids or now - brief_record.at > _SAVE_INTERVAL or entry.validated_against not in (None, current_brief):
            fields = {
                "at": now,
                "announced_ids": (*brief_record.announced_ids, *new_ids),
                "covered_ids": _list_covered_ids(current_brief),
                "last_number": self._store.last_number,
            }
            brief_record = brief_record.model_copy(update=fields)
        brief_record.message_count = message_count  # changes on every turn, so it does not trigger a write
        return _CachedBrief(brief_record, brief, current_brief), new_ids

    def _restore_brief(
        self, brief_record: BriefImpression, session_key: str, config: Config, current_brief: Brief
    ) -> Brief | None:
        """Rebuild the brief of `brief_record`. Return None if its lessons or their note coverage changed."""
        builder, coverage = self._builder, current_brief.coverage
        if not all(builder.is_in_force(lesson_id, coverage, session_key) for lesson_id in brief_record.lesson_ids):
            return None
        if any(builder.is_eligible(lesson_id, coverage, session_key) for lesson_id in brief_record.covered_ids):
            return None
        text = builder.render_brief(config, brief_record.lesson_ids, current_brief.outdated_lines)
        if compute_digest(text) != brief_record.text_digest:
            return None
        has_overflow = current_brief.has_overflow or not set(current_brief.lesson_ids) <= set(brief_record.lesson_ids)
        return replace(current_brief, text=text, lesson_ids=brief_record.lesson_ids, has_overflow=has_overflow)

    def _list_new_ids(self, brief_record: BriefImpression, session_key: str, current_brief: Brief) -> list[str]:
        lesson_ids = list(current_brief.lesson_ids)
        if current_brief.has_overflow and (added_count := self._store.last_number - brief_record.last_number) > 0:
            newest_ids = list(self._store.lessons)[-added_count:]
            lesson_ids += [
                lesson_id
                for lesson_id in newest_ids
                if self._builder.is_eligible(lesson_id, current_brief.coverage, session_key)
            ]
        # The context hook keeps the conversation's copy of AGENTS.md unchanged too, so it lacks `published_ids`.
        published_ids = sorted(current_brief.coverage.published_ids.difference(brief_record.covered_ids))
        lesson_ids += [
            lesson_id
            for lesson_id in published_ids
            if self._builder.is_in_force(lesson_id, current_brief.coverage, session_key)
        ]
        known_ids = {*brief_record.lesson_ids, *brief_record.announced_ids}
        return [lesson_id for lesson_id in dict.fromkeys(lesson_ids) if lesson_id not in known_ids]


def _list_covered_ids(brief: Brief) -> tuple[str, ...]:
    return tuple(sorted(brief.coverage.noted_ids | brief.coverage.published_ids))
