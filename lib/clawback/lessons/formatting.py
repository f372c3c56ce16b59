"""Present a lesson and its sources: as a JSON record, as terminal lines, and as sentences for the chat."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, time, timedelta
from itertools import groupby
from typing import Any, Literal, NamedTuple

from clawback.core.context import Context
from clawback.host.paths import has_history
from clawback.lessons.lesson import Evidence, Lesson
from clawback.lessons.store import LessonStore
from clawback.outbox.active_hours import load_schedule
from clawback.text.dates import format_iso_time
from clawback.text.formatting import format_count
from clawback.text.markdown import escape_inline, format_excerpt
lazy from clawback.evidence.calls import get_command_line
lazy from clawback.evidence.credentials import redact_credentials
lazy from clawback.evidence.failures import build_safe_excerpt
lazy from clawback.evidence.fixes import find_failures
lazy from clawback.evidence.outcomes import classify_outcome
lazy from clawback.host.feed import Feed
lazy from clawback.lessons.effect import describe_effect, summarize_effects
lazy from clawback.turns import Call

type SourceKind = Literal["quote", "call", "conversation", "owner", "import", "unknown"]

_PHRASE_BY_SOURCE_KIND: dict[SourceKind, str] = {
    "quote": "you said",
    "call": "this worked",
    "conversation": "I learned it in a conversation, but cannot quote it",
    "owner": "you added it yourself",
    "import": "it was imported from your files",
    "unknown": "it was added, with no record of why",
}

_MAX_SHOWN_EVIDENCE_COUNT = 10


class LessonSource(NamedTuple):
    """The provenance of a lesson: an owner quote, a successful call, or only the source kind."""

    at: datetime
    kind: SourceKind
    text: str = ""  # redacted, for a `quote` or a `call`; it is private, and not escaped

    def format_sentence(self, date_text: str) -> str:
        """Format the source as one sentence. `date_text` is `self.at` in the owner's time zone."""
        prefix = f"On {date_text} {_PHRASE_BY_SOURCE_KIND[self.kind]}"
        return f'{prefix}: "{self.text}"' if self.text else f"{prefix}."


def explain_lessons(
    ctx: Context, lessons: Sequence[Lesson], max_source_count: int = 3
) -> dict[str, list[LessonSource]]:
    """Return at least one source for each lesson id, newest first. Each cited transcript is read once."""
    evidence_by_id = {lesson.id: _select_evidence(lesson, max_source_count) for lesson in lessons}
    unquoted_evidence = [item for items in evidence_by_id.values() for item in items if not item.quote]
    calls = dict(_find_successful_calls(ctx, {(item.session, item.event) for item in unquoted_evidence}))
    explanations = {}
    for lesson in lessons:
        sources: dict[str, LessonSource] = {}
        for item in evidence_by_id[lesson.id]:
            source = LessonSource(item.at, "quote", item.quote) if item.quote else calls.get((item.session, item.event))
            if source:
                sources.setdefault(source.text, source)
        explanations[lesson.id] = list(sources.values()) or [_get_fallback_source(lesson)]
    return explanations


def _select_evidence(lesson: Lesson, max_count: int) -> list[Evidence]:
    """Return `max_count` items, newest first. Quotes are preferred, and then items that name their session."""
    ranked_evidence = sorted(
        lesson.evidence, key=lambda item: (bool(item.quote), bool(item.session), item.at), reverse=True
    )
    return sorted(ranked_evidence[:max_count], key=lambda item: item.at, reverse=True)


def _find_successful_calls(ctx: Context, keys: set[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], LessonSource]]:
    """For each `(session, call id)` in `keys`, yield that call if it succeeded, or else the call that fixed it."""
    sessions = {session for session, _ in keys if session}
    if not sessions or not has_history(ctx):
        return
    feed = Feed(ctx)
    feed.sources = [source for source in feed.sources if source.session in sessions]
    # Secrets and fixes are tracked per conversation, so one without a cited call needs no analysis.
    for _, conversation in groupby(feed.iter_turns(), key=lambda turn: (turn.session, turn.conversation)):
        turns = list(conversation)
        if not any((turn.session, call.id) in keys for turn in turns for call in turn.calls):
            continue
        turns = list(redact_credentials(turns))
        calls = {(turn.session, call.id): call for turn in turns for call in turn.calls}
        fix_ids = {failure.call_id: failure.fix.call_id for failure in find_failures(turns) if failure.fix}
        for session, call_id in calls.keys() & keys:
            call = calls.get((session, fix_ids.get(call_id, call_id)))
            if call and classify_outcome(call) == "success":
                yield (session, call_id), LessonSource(call.at, "call", _format_call(call))


def _format_call(call: Call) -> str:
    arguments = ", ".join(f"{name}: {value}" for name, value in call.args.items())
    return build_safe_excerpt(get_command_line(call) or f"{call.tool} ({arguments})")


def _get_fallback_source(lesson: Lesson) -> LessonSource:
    """Return the source of a lesson that has neither a quote nor a call in the transcripts."""
    if lesson.source in ("cli", "import"):
        return LessonSource(lesson.created_at, "owner" if lesson.source == "cli" else "import")
    if lesson.evidence:
        return LessonSource(lesson.evidence[-1].at, "conversation")
    return LessonSource(lesson.created_at, "unknown")


def quote_lesson(lesson: Lesson, max_characters: int = 200) -> str:
    return f'"{format_excerpt(lesson.text, max_characters)}"'


def format_day(ctx: Context, timestamp: datetime) -> str:
    local_time = load_schedule(ctx).get_local_time(timestamp)
    return f"{local_time:%-d %b %Y}"


def describe_lesson_sources(ctx: Context, lesson: Lesson) -> list[str]:
    """Return one formatted sentence for each source of `lesson`."""
    sources = explain_lessons(ctx, [lesson], max_source_count=2)[lesson.id]
    return [
        source._replace(text=format_excerpt(source.text, 200)).format_sentence(format_day(ctx, source.at))
        for source in sources
    ]


def describe_lesson_details(store: LessonStore, lesson: Lesson) -> tuple[str, dict[str, Any]]:
    """Return the terminal text and the record of `lesson`, with its evidence, history and effect."""
    ctx = store.ctx
    effect = summarize_effects(ctx, [lesson])[lesson.id]
    history = [
        {"revision": entry.revision, "at": format_iso_time(entry.at), "by": entry.by, "op": op, "reason": entry.reason}
        for entry in store.read_history()
        for op in dict.fromkeys(operation.op for operation in entry.operations if operation.id == lesson.id)
    ]
    reasons = describe_lesson_sources(ctx, lesson)
    attributes = {
        "Trigger": lesson.trigger,
        "Note": lesson.note,
        "Promoted to": lesson.promoted_to,
        "From": lesson.source,
    }
    lines = [format_terminal_line(ctx, lesson), *(f"{name}: {value}" for name, value in attributes.items() if value)]
    lines += ["", "Why", *(f"  {reason}" for reason in reasons), "", f"Evidence ({len(lesson.evidence)})"]
    lines += map(_format_evidence, lesson.evidence[-_MAX_SHOWN_EVIDENCE_COUNT:])
    lines += [
        "",
        "History",
        *("  {revision:>4}  {at}  {op} by {by} {reason}".format(**row).rstrip() for row in history),
    ]
    lines += ["", "Effect", *(f"  {line}" for line in describe_effect(effect))]
    details = {"why": reasons, "history": history, "effect": asdict(effect)}
    return "\n".join(lines), lesson.model_dump(mode="json") | build_lesson_record(ctx, lesson) | details


def _format_evidence(item: Evidence) -> str:
    suffix = "" if item.clean else "  (not trusted)"
    return f"  {format_iso_time(item.at)}  {item.conversation or item.session_key or '-'}  {item.event}{suffix}"


def describe_limits(ctx: Context, lesson: Lesson) -> str:
    """Format the scope and expiry of `lesson` as a sentence, or return "" if it has neither."""
    limits = [
        lesson.applies_to and f"for {lesson.applies_to}",
        lesson.project and f"in {lesson.project}",
        _format_expiry(ctx, lesson) if lesson.is_live(ctx.now) else "",
    ]
    return f"It applies {escape_inline(', '.join(filter(None, limits)))}." if any(limits) else ""


def build_lesson_record(ctx: Context, lesson: Lesson) -> dict[str, Any]:
    return {
        **{name: getattr(lesson, name) for name in ("id", "kind", "text", "trigger", "status", "pinned")},
        **{name: getattr(lesson, name) for name in ("project", "applies_to", "stated_by")},
        "expires_at": lesson.expires_at and format_iso_time(lesson.expires_at),
        "publishable": lesson.is_publishable(ctx.now),
        "conversations": lesson.conversation_count,
        **dict(lesson.scores),
    }


def _format_expiry(ctx: Context, lesson: Lesson) -> str:
    if lesson.expires_at is None:
        return ""
    local_time = load_schedule(ctx).get_local_time(lesson.expires_at)
    # An expiry at midnight is shown as the last day on which the lesson is valid.
    expiry_text = (
        f"{local_time - timedelta(days=1):%Y-%m-%d}" if local_time.time() == time() else f"{local_time:%Y-%m-%d %H:%M}"
    )
    return f"until {expiry_text}" if lesson.expires_at > ctx.now else f"expired after {expiry_text}"


def format_terminal_line(ctx: Context, lesson: Lesson) -> str:
    scores = lesson.scores
    labels = [
        lesson.kind,
        lesson.status != "active" and lesson.status,
        lesson.pinned and "pinned",
        lesson.is_live(ctx.now) and ("published" if lesson.is_publishable(ctx.now) else "only for you"),
        lesson.project and f"in {lesson.project}",
        lesson.applies_to and f"for {lesson.applies_to}",
        lesson.stated_by and f"said by {lesson.stated_by}",
        _format_expiry(ctx, lesson),
        lesson.conversation_count > 1 and format_count(lesson.conversation_count, "conversation"),
        scores.helpful and f"helped {scores.helpful}",
        scores.harmful and f"failed {scores.harmful}",
    ]
    return f"[{lesson.id}] {lesson.text}\n    {', '.join(str(label) for label in labels if label)}"
