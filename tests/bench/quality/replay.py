"""Replay real transcripts through `recall-lessons` in chronological order.

It starts with no lessons and no model, and learns as it goes. A hint is right if the fix that the agent then found by
itself is the lesson's, and wrong if the agent fixed it another way or the call is not labelled a failure. Where the
agent never fixed it, the hint is unproven. Requests are replayed too, and the hints that they draw are listed.
"""

import json
from collections import Counter

import msgspec

from clawback.evidence.fixes import find_failures
from clawback.host.feed import Feed
from clawback.text.similarity import is_near_duplicate
from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row


def build_sorted_requests(turns):
    events = []
    for turn in turns:
        context = {"session": f"agent:main:{turn.session}", "owner": True, "run": turn.id}
        events.append((turn.started, context | {"event": "prompt", "text": turn.request}))
        for call in filter(lambda call: call.has_result, turn.calls):
            result = {"content": call.output, "details": msgspec.to_builtins(call.details)}
            fields = {"call_id": call.id, "tool": call.tool, "args": call.args, "is_error": call.is_error}
            events.append((call.at, context | fields | {"event": "tool_result", "result": result}))
    return [request for _, request in sorted(events, key=lambda event: event[0])]


def classify_hint(hint, failure, label):
    if label.get("label") != "failure":
        return "wrong"
    if failure.fix:
        return "right" if any(is_near_duplicate(lesson["text"], failure.fix.advice) for lesson in hint) else "wrong"
    return "unproven"


def run_evaluation(options):
    labels = {row["call_id"]: row for row in options.read_records("labels/failures.jsonl")}
    with create_scratch_home() as home:
        turns = list(Feed(home.create_context(), list(map(str, options.transcript_paths))).iter_turns())
        requests = build_sorted_requests(turns)
        answers = home.run_program(
            "recall-lessons", stdin="".join(json.dumps(request) + "\n" for request in requests)
        ).lines
    failures = {failure.call_id: failure for failure in find_failures(turns)}
    counts, seen_signatures, fixed_signatures, last_hints = Counter(), set(), set(), {}
    for request, answer in zip(requests, answers, strict=True):
        hint, failure = answer["lessons"], failures.get(request.get("call_id"))
        if request["event"] == "prompt":
            counts["requests"] += 1
            counts["requests with a hint"] += bool(hint)
            for lesson in hint:
                yield Row(f"request {request['text'][:70]!r}", f"drew {lesson['text'][:70]!r}", is_detail=True)
        elif failure:
            # Consecutive hints are deduplicated, so fall back to the session's previous hint for this signature.
            hint = last_hints[request["session"], failure.signature] = hint or last_hints.get(
                (request["session"], failure.signature)
            )
            counts["failures"] += 1
            counts["repeated failures"] += failure.signature in seen_signatures
            counts["repeated after a reusable fix"] += failure.signature in fixed_signatures
            if hint:
                counts[f"fix at hand: {classify_hint(hint, failure, labels.get(failure.call_id, {}))}"] += 1
            seen_signatures.add(failure.signature)
            fixed_signatures |= {failure.signature} if failure.fix else set()
        elif hint:
            counts["fix at hand: wrong"] += 1
    for name in sorted({*counts, "fix at hand: wrong"}):
        yield Row(name, counts[name])
