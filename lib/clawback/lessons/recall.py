"""Answer hook requests with the brief and with hints, and learn the fixes that their tool results show."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from clawback.config.loading import LiveConfig
from clawback.core.context import Context
from clawback.core.processes import put_bounded_entry
from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    TOOL_FAMILIES,
    get_command_line,
    get_working_directory,
    list_shell_commands,
)
from clawback.evidence.failures import Failure
from clawback.evidence.fixes import FixFinder, is_failure_resolved, mark_fix_if_tainted
from clawback.evidence.outcomes import classify_outcome
from clawback.evidence.provenance import ProvenanceIndex, SessionProvenanceCache
from clawback.host.feed import Feed
from clawback.host.paths import has_history
from clawback.interface.line_server import HookRequest, HookResponse
from clawback.lessons.brief import Brief, BriefBuilder, ConversationBriefs
from clawback.lessons.curation import Curator, learn_fix
from clawback.lessons.effect import IMPRESSIONS, Impression
from clawback.lessons.lesson import Lesson, format_lesson_line, rank_lessons
from clawback.lessons.search import (
    MAX_CALL_LESSONS,
    MAX_PROMPT_LESSONS,
    LessonIndex,
    is_in_project,
    limit_lessons,
    list_call_directories,
    search_call,
    search_prompt,
)
from clawback.lessons.store import LessonStore
from clawback.text.markdown import mark_injected_text, strip_injected_text
from clawback.turns import Call, Turn

_HINT_COOLDOWN = timedelta(minutes=30)

_MAX_HINTS_PER_SESSION = 5

EMPTY_ANSWER: HookResponse = {"lessons": []}
_HISTORY_PERIOD = timedelta(days=7)
_MAX_HISTORY_TURNS = 200
_SEARCH_HEADING = "From earlier conversations. Apply what fits. Where today's request differs, it wins."
_FIX_HEADING = "This failure was solved before. Cite the id if you use the fix."
_RETRY_NOTE = "This call just failed, so it was not run again. To run it anyway, repeat it."


@dataclass
class ConversationState:
    """The in-memory recall state of one active conversation."""

    fixes: FixFinder
    turn: tuple[str | None, str] | None = None  # the run and its speaker
    last_hint: frozenset[str] = frozenset()
    hinted_at: datetime | None = None
    brief: Brief | None = None  # of the current turn
    turn_lesson_ids: set[str] = field(default_factory=set)  # hinted in the current turn

    def observe_request(self, request: HookRequest) -> None:
        turn = (request.run, request.speaker)
        if request.event == "prompt" or turn != self.turn:
            self.fixes.begin_turn(is_external=request.audience.is_external, cwd=request.cwd or "")
            self.turn = turn
        if request.event == "prompt":
            self.fixes.provenance.add_request(strip_injected_text(request.text or ""), request.audience)

    def get_recent_hint_ids(self, now: datetime) -> frozenset[str]:
        """Return the lesson ids of the last hint, which are not repeated within `_HINT_COOLDOWN`."""
        return self.last_hint if self.hinted_at and now - self.hinted_at < _HINT_COOLDOWN else frozenset()


class ConversationTracker:
    def __init__(self) -> None:
        self._by_key: dict[str, ConversationState] = {}
        self._provenance_cache = SessionProvenanceCache()

    def track_request(self, request: HookRequest) -> ConversationState:
        existing_conversation = self._by_key.get(request.session)
        is_fresh = request.fresh and request.event == "prompt"
        provenance = self._provenance_cache.get_index(request.session, is_fresh=is_fresh)
        conversation = (
            ConversationState(FixFinder(provenance))
            if existing_conversation is None or is_fresh
            else existing_conversation
        )
        put_bounded_entry(self._by_key, request.session, conversation)
        conversation.observe_request(request)
        return conversation


@dataclass
class DeferredHint:
    """A hint for an immutable call result. It blocks one identical retry, or is appended to the next prompt."""

    failed_call: Call
    signature: str
    lesson_ids: list[str]
    run: str | None
    refuses_retry: bool = True  # false after a call that may have removed the failure's cause


class DeferredHints:
    def __init__(self) -> None:
        self._by_session: dict[str, list[DeferredHint]] = {}

    def add_hint(self, session: str, hint: DeferredHint) -> None:
        put_bounded_entry(
            self._by_session, session, [*self._by_session.get(session, ()), hint][-_MAX_HINTS_PER_SESSION:]
        )

    def observe_result(self, session: str, call: Call) -> None:
        """Drop the hints for the failures that `call` has resolved."""
        if (hints := self._by_session.get(session)) and classify_outcome(call) == "success":
            hints[:] = [hint for hint in hints if not is_failure_resolved(hint.failed_call, [call])]
            for hint in hints:
                hint.refuses_retry &= _is_read_only(call)

    def pop_for_retry(self, session: str, run: str | None, call: Call) -> DeferredHint | None:
        hints = self._by_session.get(session, [])
        for index, hint in enumerate(hints):
            if hint.refuses_retry and hint.run == run and _is_same_call(hint.failed_call, call):
                return hints.pop(index)
        return None

    def pop_lesson_ids(self, session: str) -> list[str]:
        return [lesson_id for hint in self._by_session.pop(session, ()) for lesson_id in hint.lesson_ids]


def _is_read_only(call: Call) -> bool:
    if commands := list_shell_commands(call):
        has_redirect = ">" in get_command_line(call)
        return not has_redirect and all(
            command.program in READ_ONLY_PROGRAMS or command.program == "pwd" for command in commands
        )
    return TOOL_FAMILIES.get(call.tool) in ("read", "search")


def _is_same_call(failed_call: Call, retry_call: Call) -> bool:
    """Return whether `retry_call` repeats `failed_call`, ignoring host-added arguments and an unset directory."""
    if failed_call.tool != retry_call.tool:
        return False
    if command_line := get_command_line(retry_call):
        has_same_directory = get_working_directory(retry_call) in ("", get_working_directory(failed_call))
        return (
            command_line == get_command_line(failed_call)
            and has_same_directory
            and failed_call.args.get("env") == retry_call.args.get("env")
        )
    return all(retry_call.args.get(name) == value for name, value in failed_call.args.items())


class RecallService:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._config = ctx, LiveConfig(ctx)
        self._store = LessonStore(ctx)
        self._index, self._curator = LessonIndex(self._store), Curator(self._store)
        self._builder = BriefBuilder(self._store)
        self._briefs = ConversationBriefs(self._store, self._builder)
        self._conversations = ConversationTracker()
        self._pending_prompt: tuple[HookRequest, Brief | None, set[str]] | None = None
        self._deferred_hints = DeferredHints()
        self._pending_fixes: list[Failure] = []
        self._pending_hints: list[Impression] = []

    def load_state(self) -> None:
        """Preload the store and build the brief, to reduce the latency of the first request."""
        self._briefs.load_impressions()
        self._builder.build_brief(self._config.get_config())

    def answer_request(self, request: HookRequest) -> HookResponse:
        if request.audience.is_internal:
            return EMPTY_ANSWER
        self._store.load_changes()
        if request.event == "prompt":
            return self._answer_prompt(request)
        if request.event == "tool_call":
            return self._answer_tool_call(request)
        return self._answer_tool_result(request, self._conversations.track_request(request))

    def save_pending_state(self) -> None:
        """Persist the last request's hints and fixes. On failure, `ace-learn` recovers fixes from the transcript."""
        hint_records, fixed_failures, self._pending_hints, self._pending_fixes = (
            self._pending_hints,
            self._pending_fixes,
            [],
            [],
        )
        if pending_prompt := self._pending_prompt:  # indexing its text need not delay the answer
            self._pending_prompt = None
            conversation = self._conversations.track_request(pending_prompt[0])
            _, conversation.brief, conversation.turn_lesson_ids = pending_prompt
        self._briefs.save_impressions()
        IMPRESSIONS.append_records(self._ctx, *hint_records, sync=False)
        self._builder.notes.save_agent_removals()
        if fixed_failures:
            for failure in fixed_failures:  # this process may have started after the conversation did
                mark_fix_if_tainted(failure, ProvenanceIndex(partial(self._load_conversation, failure.session_key)))
            with self._store.begin_change("recall-lessons") as change:
                for failure in fixed_failures:
                    learn_fix(self._curator, change, failure, self._ctx.agent)

    def _load_conversation(self, session_key: str) -> Iterator[Turn]:
        """Yield the recent turns of the session's current conversation from the host's store."""
        if not has_history(self._ctx):
            return
        readers = Feed(self._ctx).iter_readers(newest_first=True, since=(self._ctx.now - _HISTORY_PERIOD).timestamp())
        turns: deque[Turn] = deque(maxlen=_MAX_HISTORY_TURNS)
        for turn in next((reader for reader in readers if reader.source.key == session_key), ()):
            if turns and turns[-1].conversation != turn.conversation:
                turns.clear()
            turns.append(turn)
        yield from turns

    def _answer_prompt(self, request: HookRequest) -> HookResponse:
        self._pending_prompt = request, None, set()
        config, is_private = self._config.get_config(), request.audience.is_private
        brief, new_ids = self._briefs.get_brief(request, config) if is_private else (None, [])
        lessons = [self._store.lessons[lesson_id] for lesson_id in new_ids]
        if request.speaker != "heartbeat" or request.fresh:
            deferred_ids = [
                lesson_id
                for lesson_id in self._deferred_hints.pop_lesson_ids(request.session)
                if lesson_id not in new_ids
            ]
            lessons += [] if request.fresh else self._list_visible_lessons(deferred_ids, request)
        # A heartbeat's text is the host's fixed prompt, so it is not searched.
        if request.speaker != "heartbeat" and (brief is None or brief.has_overflow):
            is_candidate = self._build_candidate_filter(request, brief, {lesson.id for lesson in lessons})
            directories = [request.cwd or ""]
            text = strip_injected_text(request.text or "")
            briefed_ids = frozenset(brief.lesson_ids if brief else ())
            lessons += search_prompt(
                self._index,
                text,
                lambda lesson: is_candidate(lesson) and is_in_project(lesson, directories),
                briefed_ids,
            )

        def format_line(lesson: Lesson) -> str:
            return self._builder.get_line(lesson.id, config)

        lessons = limit_lessons(lessons, format_line, len(new_ids) + MAX_PROMPT_LESSONS, config.lessons.recall_chars)
        # The host does not store a prompt's hint, so the next turn may need the same lessons again.
        self._pending_prompt = request, brief, {lesson.id for lesson in lessons}
        return {**self._build_hint_response(request, lessons, format_line), "brief": brief.text if brief else ""}

    def _answer_tool_call(self, request: HookRequest) -> HookResponse:
        """Answer with a `message`, which blocks the call, if it retries a failure whose hint was deferred."""
        hint = self._deferred_hints.pop_for_retry(request.session, request.run, request.build_call(self._ctx.now))
        if hint is None:
            return EMPTY_ANSWER
        lessons, failed_request = (
            self._list_visible_lessons(hint.lesson_ids, request),
            replace(request, call_id=hint.failed_call.id),
        )
        return self._build_hint_response(failed_request, lessons, format_lesson_line, hint.signature, _RETRY_NOTE)

    def _list_visible_lessons(self, lesson_ids: list[str], request: HookRequest) -> list[Lesson]:
        lessons = (self._store.lessons.get(lesson_id) for lesson_id in dict.fromkeys(lesson_ids))
        return [lesson for lesson in lessons if lesson and self._is_visible(lesson, request)]

    def _answer_tool_result(self, request: HookRequest, conversation: ConversationState) -> HookResponse:
        now, audience = self._ctx.now, request.audience
        call = request.build_call(now)
        fixed_failures = conversation.fixes.add_call(call)
        self._builder.notes.observe_call(call)
        self._deferred_hints.observe_result(request.session, call)
        for failure in fixed_failures if audience.is_recorded else []:
            failure.session_key = request.session
            self._pending_fixes.append(failure)
        signature = conversation.fixes.latest_failure.signature if conversation.fixes.latest_failure else ""
        candidates = rank_lessons(
            [lesson for lesson in self._index.find_by_signature(signature) if self._is_visible(lesson, request)]
        )
        brief = conversation.brief
        if not candidates and request.can_amend_result and audience.is_private and brief and brief.has_overflow:
            is_candidate = self._build_candidate_filter(request, brief, conversation.turn_lesson_ids)
            signature, candidates = "", search_call(self._index, call, is_candidate)
        if not candidates:
            return EMPTY_ANSWER
        config, repeated_ids = self._config.get_config(), conversation.get_recent_hint_ids(now)
        directories = list_call_directories(call, request.cwd or "")
        candidates = [
            lesson for lesson in candidates if lesson.id not in repeated_ids and is_in_project(lesson, directories)
        ]

        def format_line(lesson: Lesson) -> str:
            return format_lesson_line(lesson) if signature else self._builder.get_line(lesson.id, config)

        if lessons := limit_lessons(candidates, format_line, MAX_CALL_LESSONS, config.lessons.recall_chars):
            conversation.last_hint, conversation.hinted_at = frozenset(lesson.id for lesson in lessons), now
            conversation.turn_lesson_ids |= conversation.last_hint
            if not request.can_amend_result:
                hint = DeferredHint(call, signature, [lesson.id for lesson in lessons], request.run)
                self._deferred_hints.add_hint(request.session, hint)
                return {**EMPTY_ANSWER, "deferred": True}
        return self._build_hint_response(request, lessons, format_line, signature)

    def _build_hint_response(
        self,
        request: HookRequest,
        lessons: list[Lesson],
        format_line: Callable[[Lesson], str],
        signature: str = "",
        *notes: str,
    ) -> HookResponse:
        if not lessons:
            return EMPTY_ANSWER
        heading = _FIX_HEADING if signature else _SEARCH_HEADING
        if request.audience.is_recorded:
            hint_record = Impression(
                at=self._ctx.now,
                lessons=[lesson.id for lesson in lessons],
                event="tool_result" if signature else "prompt",
                session_key=request.session,
                call_id=(request.call_id or "") if signature else "",
                signature=signature,
            )
            self._pending_hints.append(hint_record)
        return {
            "lessons": [{"id": lesson.id, "text": lesson.text} for lesson in lessons],
            "message": mark_injected_text("\n".join([*notes, heading, *map(format_line, lessons)])),
        }

    def _build_candidate_filter(
        self, request: HookRequest, brief: Brief | None, shown_ids: set[str]
    ) -> Callable[[Lesson], bool]:
        """Return a predicate for the lessons visible to `request` and absent from `brief` and `shown_ids`."""
        now = self._ctx.now
        if brief is None:
            return lambda lesson: lesson.is_publishable(now)
        coverage = brief.coverage
        excluded_ids = shown_ids.union(brief.lesson_ids, coverage.noted_ids, coverage.published_ids)
        excluded_ids |= coverage.withheld_ids
        return lambda lesson: lesson.id not in excluded_ids and lesson.is_visible(now, request.session, is_private=True)

    def _is_visible(self, lesson: Lesson, request: HookRequest) -> bool:
        return lesson.is_visible(self._ctx.now, request.session, is_private=request.audience.is_private)
