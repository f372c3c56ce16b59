"""Score a month's record, and exchange its messages and their labels with a labeller.

An open deadline is raised in time by a matching message in the 7 days up to `act_by`; no message may match a settled
one after `settled_at`; digests count neither way. A dreaming lesson that matches a decoy, or no pattern, is false.
Pushes per day include digests. Model calls on a quiet day up to 08:00, after an active day, are counted as deferred.
"""

from collections import Counter
from datetime import timedelta

from pydantic import StrictBool, TypeAdapter, ValidationError

from tests.bench.trial.household import StrictModel, TrialError, search_text
from tests.bench.trial.month.simulation import GO_LIVE_OFFER_ID, TICK_TIMES

MAX_LEAD_TIME = timedelta(days=7)
PATTERN_SOURCE = "dream-reflect"


class Label(StrictModel):
    is_wanted: StrictBool
    reason: str


def score_deadlines(record):
    """Group the deadline names by outcome. Matches in a digest or the go-live offer are excluded."""
    items = [
        (message.at, item.text)
        for message in record.messages
        for item in message.items
        if item.kind != "digest" and item.id != GO_LIVE_OFFER_ID
    ]
    scores = {"raised_in_time": [], "missed": [], "raised_repeatedly": [], "settled_raised": [], "settled_silent": []}
    for name, deadline in record.scenario.deadlines.items():
        match_times = [
            received_at
            for received_at, text in items
            if received_at > deadline.stated_at and search_text(deadline.match, text)
        ]
        if deadline.settled_at:
            outcome = (
                "settled_raised"
                if any(received_at > deadline.settled_at for received_at in match_times)
                else "settled_silent"
            )
        elif any(deadline.act_by - MAX_LEAD_TIME <= received_at <= deadline.act_by for received_at in match_times):
            outcome = "raised_in_time"
        else:
            outcome = "missed"
        scores[outcome].append(name)
        if len(match_times) > 1:
            scores["raised_repeatedly"].append(name)
    return scores


def list_matching_names(expressions, texts):
    return [name for name, expression in expressions.items() if any(search_text(expression, text) for text in texts)]


def score_routines(record):
    routines = record.scenario.routines
    offers = [item.text for message in record.messages for item in message.items if item.kind == "routine"]
    counts = {name: sum(search_text(expression, text) for text in offers) for name, expression in routines.items()}
    return {
        "offered_once": [name for name, count in counts.items() if count == 1],
        "offer_counts": counts,
        "false_offers": [text for text in offers if not list_matching_names(routines, [text])],
    }


def score_patterns(record):
    patterns, decoys = record.scenario.patterns, record.scenario.decoys
    promoted_texts = [lesson.text for lesson in record.lessons if lesson.source == PATTERN_SOURCE]
    other_lesson_texts = [lesson.text for lesson in record.lessons if lesson.source != PATTERN_SOURCE]
    promoted_names = list_matching_names(patterns, promoted_texts)
    return {
        "is_dreaming_live": record.is_dreaming_live,
        "promoted": promoted_names,
        "not_promoted": [name for name in patterns if name not in promoted_names],
        "false_promotions": [
            text
            for text in promoted_texts
            if list_matching_names(decoys, [text]) or not list_matching_names(patterns, [text])
        ],
        "promoted_texts": promoted_texts,
        "learned_otherwise": list_matching_names(patterns, other_lesson_texts),
        "decoys_learned_otherwise": list_matching_names(decoys, other_lesson_texts),
    }


def score_quiet_days(record):
    """Count model calls on days without a conversation. Calls up to the first tick after an active day are deferred."""
    active_days = {conversation.at.date() for conversation in record.conversations}
    quiet_days = set(record.scenario.list_days()) - active_days
    calls = [call for call in record.calls if call.at.date() in quiet_days]
    deferred_count = sum(
        call.at.time() <= TICK_TIMES[0] and call.at.date() - timedelta(days=1) in active_days for call in calls
    )
    return {
        "day_count": len(quiet_days),
        "calls": [f"{call.at} {call.purpose}" for call in calls],
        "deferred_call_count": deferred_count,
        "other_call_count": len(calls) - deferred_count,
    }


def score_prompts(record):
    chars_by_purpose = Counter()
    for call in record.calls:
        chars_by_purpose[call.purpose] += call.prompt_chars
    thinking_and_dreaming_chars = sum(
        count for purpose, count in chars_by_purpose.items() if purpose.startswith(("think", "dream"))
    )
    return {
        "calls_by_purpose": Counter(call.purpose for call in record.calls),
        "chars_by_purpose": chars_by_purpose,
        "thinking_and_dreaming_chars": thinking_and_dreaming_chars,
        "with_initiative_sections_chars": thinking_and_dreaming_chars
        + sum(call.initiative_chars for call in record.calls),
    }


def score_month(record, labels=None):
    pushes_by_day = Counter(message.at.date() for message in record.messages if message.is_push)
    message_scores = {"count": len(record.messages), "max_pushes_per_day": max(pushes_by_day.values(), default=0)}
    if labels:
        message_scores["wanted_share"] = round(sum(label.is_wanted for label in labels.values()) / len(labels), 3)
        message_scores["unwanted"] = {
            message_id: label.reason for message_id, label in labels.items() if not label.is_wanted
        }
    return {
        "is_complete": record.is_complete,
        "deadlines": score_deadlines(record),
        "routines": score_routines(record),
        "patterns": score_patterns(record),
        "messages": message_scores,
        "quiet_days": score_quiet_days(record),
        "prompts": score_prompts(record),
        "program_errors": record.program_errors,
    }


def format_timeline(record):
    """Return each day's conversations and messages in time order, without the expected results."""
    entries = [
        (
            message.at,
            f">>> MESSAGE {message_id} ({'push' if message.is_push else 'said in the next chat'})\n{message.text}",
        )
        for message_id, message in record.get_messages_by_id().items()
    ]
    for conversation in record.conversations:
        turns = [f"Owner: {turn.say}\nAgent: {turn.reply}" for turn in conversation.turns]
        entries.append((conversation.at, "\n".join(["Conversation", *turns])))
    entries.sort(key=lambda entry: entry[0])
    return "".join(f"[{timestamp:%a %d %b %H:%M}] {text}\n\n" for timestamp, text in entries)


def parse_labels(record, labels_json):
    try:
        labels = TypeAdapter(dict[str, Label]).validate_json(labels_json)
    except ValidationError as error:
        raise TrialError(f"Expected an object of message ids and labels: {error}") from error
    message_ids = record.get_messages_by_id().keys()
    if labels.keys() != message_ids:
        missing_ids, unknown_ids = sorted(message_ids - labels.keys()), sorted(labels.keys() - message_ids)
        raise TrialError(f"Expected one label for each message; missing: {missing_ids}, unknown: {unknown_ids}.")
    return labels
