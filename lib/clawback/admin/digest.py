"""The weekly digest: its schedule, content and size limits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path

from pydantic import Field

from clawback.admin.dashboard import get_dashboard_path, list_dashboard_inputs, write_dashboard
from clawback.admin.migration import read_sapience_digest_date
from clawback.autonomy.acts import ExecutedAction, list_executed_actions, list_pending_acts, read_acts
from clawback.autonomy.proposals import read_outcomes
from clawback.autonomy.trust import describe_domain, get_action_class
from clawback.config.loading import load_config
from clawback.config.schedule import Schedule
from clawback.config.schema import DigestConfig
from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.logs import ROTATE_BYTES, append_text
from clawback.core.records import Document, Time
from clawback.core.state import StateFile
from clawback.core.stdio import emit_result
from clawback.dreaming.reporting import list_digest_lines
from clawback.gate.scheduled_jobs import describe_failing_jobs
from clawback.gate.store import RULES, get_gate_event_log
from clawback.goals.store import Goal, read_goals
from clawback.lessons.brief import BRIEF_IMPRESSIONS
from clawback.lessons.effect import IMPRESSIONS, summarize_effects
from clawback.lessons.lesson import rank_lessons
from clawback.lessons.store import LessonStore
from clawback.model.budget import CostSummary, summarize_costs
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import get_initiative_log, log_initiative_event
from clawback.outbox.messages import ITEM_KINDS, Message, QueuedMessage
from clawback.outbox.store import (
    count_expired_items,
    enqueue_messages,
    list_held_messages,
    list_unanswered_messages,
    mark_listed,
    read_outbox,
    withdraw_messages,
)
from clawback.skills.store import list_open_skill_proposals, list_unclaimed_routines
from clawback.text.formatting import format_count, format_usd
from clawback.text.markdown import escape_inline
from clawback.text.redaction import redact_line, redact_text
from clawback.watches.store import read_watches

MAX_LINE_COUNT = 12
_MAX_LINE_CHARS = 240
_MAX_REQUEST_COUNT = 5
_WEEK = timedelta(days=7)
_EMPTY_DIGEST_TEXT = "A quiet week: nothing was done unasked or learned, and nothing waits for you."
_PROBLEMS_BY_ACT_STATE = {"failed": "I tried this, and it failed", "unknown": "Please check whether this got done"}


class DigestState(Document):
    """When the last digest was queued, and the period that it covered."""

    started_at: Time | None = Field(None, description="The first run with the digest enabled. None is due earlier.")
    last_due: date | None = Field(None, description="The local day on which the last digest was due.")
    last_queued_at: Time | None = None
    covered_from: Time | None = Field(None, description="The start of the period that the last digest covered.")


DIGEST_STATE = StateFile(".clawback/digest.json", DigestState)


@dataclass(frozen=True)
class ComposedDigest:
    text: str
    domain: str  # the subject of its closing question, if it has one
    listed_ids: list[str]  # the ids of the held messages that `text` quotes or counts


def run_weekly_digest(ctx: Context) -> None:
    """Queue the digest if it is due, rotate oversized logs, and rewrite the dashboard."""
    schedule, settings, start_time = load_schedule(ctx), load_config(ctx).digest, ctx.now
    with hold_lock(ctx, "weekly-digest"):
        with DIGEST_STATE.edit_state(ctx) as state:
            if settings.enabled:
                _initialize_state(ctx, state)
            else:
                state.started_at = None  # no digest is due for the period in which it is disabled
            if due_date := get_digest_due_date(state, settings, schedule, ctx.now):
                _queue_digest(ctx, state, due_date, schedule)
        _rotate_logs(ctx)
        input_paths = [DIGEST_STATE.get_path(ctx), *_list_text_logs(ctx)]
        fingerprints = get_file_fingerprints(ctx, [*input_paths, *list_dashboard_inputs(ctx)])
        write_dashboard(ctx, schedule)
        midnight = schedule.combine_local_time(schedule.get_local_date(start_time) + timedelta(days=1), time(0))
        next_run_at = min(midnight, schedule.get_next_weekly_time(settings.day, settings.time, start_time))
        mark_idle(ctx, next_run_at, get_file_fingerprints(ctx, [get_dashboard_path(ctx)]) | fingerprints)


def preview_digest(ctx: Context) -> None:
    digest = compose_digest(ctx, DIGEST_STATE.read_state(ctx).last_queued_at or ctx.now - _WEEK, load_schedule(ctx))
    emit_result(ctx, {"text": digest.text}, digest.text)


def get_digest_due_date(state: DigestState, settings: DigestConfig, schedule: Schedule, now: datetime) -> date | None:
    """Return the date of the digest that is due. A calendar week has at most one, even if `settings` change."""
    due_at = schedule.get_previous_weekly_time(settings.day, settings.time, now)
    if not state.started_at or due_at < state.started_at.replace(second=0, microsecond=0):
        return None
    due_date = schedule.get_local_date(due_at)
    return due_date if not state.last_due or due_date.isocalendar()[:2] > state.last_due.isocalendar()[:2] else None


def _initialize_state(ctx: Context, state: DigestState) -> None:
    """Reset `state` if `started_at` is unset, or if its timestamp is more than 7 days after `ctx.now`."""
    if not state.started_at or (state.last_queued_at or state.started_at) > ctx.now + _WEEK:
        state.started_at, state.last_queued_at, state.covered_from = ctx.now, None, None
        state.last_due = read_sapience_digest_date(ctx)


def _queue_digest(ctx: Context, state: DigestState, due_date: date, schedule: Schedule) -> None:
    """Queue the digest for `due_date`. Cancel any earlier unsent digest and merge its period."""
    message_id = f"digest-{due_date}"
    unsent_ids = [
        message.id
        for message in read_outbox(ctx).letters.values()
        if state.covered_from and message.kind == "digest" and message.state == "waiting" and message.id != message_id
    ]
    since = (state.covered_from if unsent_ids else state.last_queued_at) or ctx.now - _WEEK
    digest = compose_digest(ctx, since, schedule)
    fields = {"id": message_id, "kind": "digest", "text": digest.text}
    if digest.domain:
        fields |= {"domain": digest.domain, "action_class": get_action_class(digest.domain, "action")}
    [receipt] = enqueue_messages(ctx, [Message.model_validate(fields)])
    withdraw_messages(ctx, unsent_ids)
    mark_listed(ctx, digest.listed_ids)
    state.last_due, state.last_queued_at, state.covered_from = due_date, ctx.now, since
    if receipt.status == "queued":
        emit_result(ctx, {"id": message_id, "since": since, "text": digest.text}, digest.text)


def _list_text_logs(ctx: Context) -> list[Path]:
    config = load_config(ctx)
    thinking_output = config.thinking.output
    paths = (
        thinking_output.proposals_path,
        thinking_output.log_path,
        config.output.action_log_path,
        config.feedback.log_path,
    )
    return [ctx.resolve_path(path) for path in paths]


def _rotate_logs(ctx: Context) -> None:
    """Rotate each log that exceeds `ROTATE_BYTES`, which otherwise happens only on its next append."""
    event_log_path = get_initiative_log(ctx).get_path(ctx)
    for path in (event_log_path, *_list_text_logs(ctx)):
        if path.exists() and path.stat().st_size > ROTATE_BYTES:
            if path != event_log_path:
                append_text(ctx, path, b"")
            log_initiative_event(ctx, "sapience", "log_rotated", name=path.name)  # this append rotates the event log


def compose_digest(ctx: Context, since: datetime, schedule: Schedule) -> ComposedDigest:
    """Build the digest of the period after `since`: benefits, owner requests, and one line per other section."""
    store, actions = LessonStore(ctx).load_changes(), list_executed_actions(ctx, since)
    held_messages, expired_count = list_held_messages(ctx), count_expired_items(ctx, since)
    heading = f"Weekly digest, {schedule.get_local_time(since):%-d %b} to {schedule.get_local_time(ctx.now):%-d %b}"
    benefits_line = _format_summary("Saved you", _list_benefit_phrases(store, since))
    done_line = _format_summary("Done unasked", _quote_actions(actions, "done"))
    handed_over_line = _format_summary("Left to our conversation", _quote_actions(actions, "handed_over"))
    held_line = _format_summary("Held back", _quote_held_messages(ctx, held_messages, since))
    expired_phrases = [f"{format_count(expired_count, 'item')} whose time had passed"] if expired_count else []
    summary_lines = [
        f"{done_line} {handed_over_line}".strip(),
        _format_summary("Learned", _quote_new_lessons(store, since)),
        _format_summary("Nightly changes", [line.removesuffix(".") for line in list_digest_lines(store, since)]),
        _format_summary("Goals", _list_goal_updates(ctx, since)),
        f"{held_line} {_format_summary('Dropped', expired_phrases)}".strip(),
    ]
    action_counts = Counter(action.domain for action in actions if action.state != "handed_over")
    domain = max(action_counts, key=action_counts.__getitem__, default="")
    question = domain and f"For {_quote_text(describe_domain(domain))}, shall I go on acting without asking?"
    footer_lines = [_format_cost(summarize_costs(ctx, since=since, until=ctx.now)), question]
    used_line_count = sum(map(bool, [heading, benefits_line, *summary_lines, *footer_lines]))
    request_phrases = [*_iter_failure_phrases(ctx, actions, since), *_iter_pending_decisions(store, since)]
    request_lines = format_requests(request_phrases, MAX_LINE_COUNT - used_line_count)
    body_lines = [line for line in (benefits_line, *request_lines, *summary_lines) if line] or [_EMPTY_DIGEST_TEXT]
    text = "\n".join(filter(None, [heading, *body_lines, *footer_lines]))
    return ComposedDigest(redact_text(text), domain, [message.id for message in held_messages])


def _list_benefit_phrases(store: LessonStore, since: datetime) -> list[str]:
    """Return a phrase for each nonzero count of logged interventions, and one for a lesson with the verdict `helps`."""
    ctx = store.ctx
    gate_events = get_gate_event_log(load_config(ctx).gate).read_records(ctx, archived=True)
    gate_counts = Counter(event.event for event in gate_events if event.time > since)
    injection_records = [record for record in IMPRESSIONS.read_records(ctx, archived=True) if record.at > since]
    briefs = [
        brief for brief in BRIEF_IMPRESSIONS.read_records(ctx, archived=True) if brief.at > since and brief.lesson_ids
    ]
    conversation_count = len({(brief.conversation_key, brief.built_at) for brief in briefs})
    counter_rows = [
        ("your rules stopped {}", gate_counts["call_blocked"], "action"),
        (
            "a known fix was at hand for {}",
            sum(record.event == "tool_result" for record in injection_records),
            "failure",
        ),
        ("I stopped {}", gate_counts["loop_stopped"], "retry loop"),
        ("I caught {} of success", gate_counts["false_claim"], "wrong claim"),
        ("I began {} already knowing what I had learned", conversation_count, "conversation"),
    ]
    phrases = [template.format(format_count(count, noun)) for template, count, noun in counter_rows if count]

    use_counts = Counter(lesson_id for record in injection_records for lesson_id in record.lessons)
    use_counts.update(sorted({lesson_id for brief in briefs for lesson_id in brief.lesson_ids}))
    lessons = [store.lessons[lesson_id] for lesson_id, _ in use_counts.most_common() if lesson_id in store.lessons]
    effects = summarize_effects(ctx, lessons)
    helpful_lessons = [
        lesson for lesson in lessons if lesson.is_live(ctx.now) and effects[lesson.id].verdict == "helps"
    ]
    return phrases + [f"“{_quote_text(lesson.text, 80)}” is helping" for lesson in helpful_lessons[:1]]


def _iter_failure_phrases(ctx: Context, actions: list[ExecutedAction], since: datetime) -> Iterator[str]:
    yield from describe_failing_jobs(ctx, since)
    for action in reversed(actions):
        if action.state in _PROBLEMS_BY_ACT_STATE:
            yield f"{_PROBLEMS_BY_ACT_STATE[action.state]}: {_quote_text(action.text)}"
    for watch in read_watches(ctx):
        if watch.failures >= load_config(ctx).watch.report_after_failures:
            yield f"I cannot read the watch “{_quote_text(watch.name)}”"


def _iter_pending_decisions(store: LessonStore, since: datetime) -> Iterator[str]:
    ctx = store.ctx
    if held_count := store.count_held_lessons():
        yield f"{format_count(held_count, 'lesson')} to approve: /clawback held"
    yield from map(_quote_text, _list_open_questions(ctx))
    goals = [goal for goal in read_goals(ctx) if goal.is_open]
    for goal in goals:
        if goal.status == "decomposing":
            yield f"Pick an approach for “{_quote_text(goal.description)}”"
    for goal in goals:
        if goal.blockers:
            yield f"“{_quote_text(goal.description, 60)}” is blocked: {_quote_text(goal.blockers[-1].description, 80)}"
    for proposal in list_open_skill_proposals(ctx):
        if proposal.status == "proposed":
            yield f"Shall I make a skill of “{_quote_text(proposal.name)}”?"
    if routine := next((routine for routine in list_unclaimed_routines(ctx) if routine.found_at > since), None):
        yield f"I did the same steps in {routine.conversations:,} conversations, which could become a skill"


def _list_open_questions(ctx: Context) -> list[str]:
    messages, now = read_outbox(ctx).letters, ctx.now
    texts = [message.text for message in list_unanswered_messages(ctx)]
    for message in messages.values():
        if message.kind in ITEM_KINDS and message.is_unsent and not message.has_expired(now):
            texts.append(message.text)
    # An item that Sapience delivered has an outcome, but no message in the outbox.
    outcomes = {
        proposal_id: outcome for proposal_id, outcome in read_outcomes(ctx).items() if proposal_id not in messages
    }
    if pending_texts := {
        proposal_id: outcome.text for proposal_id, outcome in outcomes.items() if outcome.state == "pending"
    }:
        events = get_initiative_log(ctx).read_records(ctx)
        handled_ids = {str(event.get_field("proposal_id")) for event in events if event.type == "item_suppressed"}
        handled_ids |= {act.item.id for act in (*read_acts(ctx), *list_pending_acts(ctx))}
        texts += [text for proposal_id, text in pending_texts.items() if text and proposal_id not in handled_ids]
    return list(dict.fromkeys(texts))


def _quote_actions(actions: list[ExecutedAction], state: str) -> list[str]:
    return [_quote_text(action.text) for action in reversed(actions) if action.state == state]


def _quote_held_messages(ctx: Context, held_messages: list[QueuedMessage], since: datetime) -> list[str]:
    """Quote `held_messages` and the messages that an undelivered digest listed. Omit goal statuses, which are stale."""
    messages = read_outbox(ctx).letters.values()
    listed_messages = [
        message for message in messages if message.state == "listed" and (message.told_at or since) > since
    ]
    return [
        _quote_text(message.text) for message in (*held_messages, *listed_messages) if message.kind != "goal_status"
    ]


def _quote_new_lessons(store: LessonStore, since: datetime) -> list[str]:
    lessons = [
        lesson for lesson in store.list_live_lessons() if lesson.created_at > since and lesson.source != "import"
    ]
    texts = [rule.words for rule in RULES.read_state(store.ctx).rules if rule.created_at > since]
    texts += [lesson.text for lesson in rank_lessons(lessons)]
    return list(dict.fromkeys(f"“{_quote_text(text)}”" for text in texts))


def _list_goal_updates(ctx: Context, since: datetime) -> list[str]:
    goals = read_goals(ctx)
    completed_goals = [goal for goal in goals if goal.status == "completed" and goal.updated_at > since]
    return [
        *(f"{_quote_text(goal.description, 60)} (completed)" for goal in completed_goals),
        *(_describe_goal(goal, since) for goal in goals if goal.status == "active"),
    ]


def _describe_goal(goal: Goal, since: datetime) -> str:
    details = []
    if done_count := sum(todo.done_at is not None and todo.done_at > since for todo in goal.todos):
        details.append(f"{format_count(done_count, 'step')} done")
    if next_step := goal.open_todos[0].text if goal.open_todos else goal.active_approach:
        details.append(f"next: {_quote_text(next_step, 60)}")
    return _quote_text(goal.description, 60) + (f" ({', '.join(details)})" if details else "")


def _format_cost(costs: CostSummary) -> str:
    if not costs.call_count:
        return ""
    if costs.usd:
        return f"**Cost:** {'at least ' if costs.unpriced_count else ''}{format_usd(costs.usd)}."
    return f"**Cost:** {'about ' if costs.is_estimated else ''}{format_count(costs.tokens, 'token')}."


def format_requests(phrases: Sequence[str], max_line_count: int) -> list[str]:
    """Format `phrases` in at most `max_line_count` lines, with the count of omitted phrases on the last line."""
    row_count = min(max_line_count - 1, _MAX_REQUEST_COUNT)
    if len(phrases) < 2 or row_count < 2:
        return [_format_summary("Needs you", phrases)] if phrases else []
    rows = [f"- {phrase}" for phrase in phrases[:row_count]]
    if len(phrases) > row_count:
        rows[-1] += f" (and {len(phrases) - row_count:,} more)"
    return ["**Needs you:**", *rows]


def _format_summary(label: str, phrases: Sequence[str]) -> str:
    """Join `phrases` up to `_MAX_LINE_CHARS` and append the omitted count. Return "" if `phrases` is empty."""
    included_phrases = list(phrases[:1])
    for phrase in phrases[1:]:
        if len("; ".join([*included_phrases, phrase])) > _MAX_LINE_CHARS:
            break
        included_phrases.append(phrase)
    if remaining_count := len(phrases) - len(included_phrases):
        included_phrases.append(f"and {remaining_count:,} more")
    return f"**{label}:** {_terminate_sentence('; '.join(included_phrases))}" if included_phrases else ""


def _terminate_sentence(text: str) -> str:
    """Append a period, unless `text` ends with punctuation or a chat command."""
    is_terminated = text.endswith((".", "?", "!", "…")) or " /" in text.rpartition(";")[2]
    return text if is_terminated else f"{text}."


def _quote_text(text: str, max_chars: int = 100) -> str:
    """Return `text` as one redacted, Markdown-escaped line without a final period."""
    return escape_inline(redact_line(text, max_chars).removesuffix("."))
