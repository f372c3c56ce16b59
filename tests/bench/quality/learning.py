"""Measure the size of `ace-learn`'s prompts, and their coverage of owner messages and labelled failures.

The model is scripted and answers {}. In the second run, the store is seeded with lessons sampled from the transcript
text, so that every prompt lists lessons.
"""

import random
import shutil

from clawback.evidence.failures import build_safe_excerpt, diagnose_call
from clawback.host.feed import Feed
from clawback.text.redaction import redact_text
from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row, build_share_row
from tests.support.lessons import add_lessons
from tests.support.model import ScriptedModel

MAX_PROMPT_CHARS, MAX_CALL_COUNT = 595_000, 40


def is_in_prompts(text, prompts):
    """Return whether every line of `text` occurs in `prompts`, a string with normalized whitespace."""
    return all(" ".join(line.split()).removesuffix("…") in prompts for line in text.splitlines())


def run_evaluation(options):
    for lesson_count in (0, 2000):
        with create_scratch_home() as home:
            yield from measure_prompts(home, options, lesson_count)


def measure_prompts(home, options, lesson_count):
    failure_ids = {
        label["call_id"] for label in options.read_records("labels/failures.jsonl") if label["label"] == "failure"
    }
    model, ctx = ScriptedModel(home, dailyTokens=10**7), home.create_context()
    (sessions_directory := home.state / "agents/main/sessions").mkdir(parents=True)
    for transcript_path in options.transcript_paths:
        shutil.copy(transcript_path, sessions_directory)
    turns = list(Feed(ctx, list(map(str, options.transcript_paths))).iter_turns())
    reply_texts = [turn.answer[:250] for turn in turns if len(turn.answer) > 100]
    add_lessons(ctx, *random.Random(1).choices(reply_texts, k=lesson_count))
    home.run_program("ace-learn", now=None)
    prompts = model.prompts
    home.run_program("ace-learn", now=None)
    call_count, char_count, prompt_text = len(prompts), sum(map(len, prompts)), " ".join(" ".join(prompts).split())
    repeated_count, label_prefix = len(model.calls) - call_count, f"{lesson_count:,} lessons known"
    calls = (call for turn in turns for call in turn.calls if call.id in failure_ids)
    included_ids = {
        call.id for call in calls if is_in_prompts(build_safe_excerpt(diagnose_call(call).cause.line), prompt_text)
    }
    messages = [redact_text(turn.request) for turn in turns if turn.speaker == "owner" and turn.request]
    label = f"{label_prefix}: calls for {len(options.transcript_paths)} transcripts"
    yield Row(label, call_count, str(MAX_CALL_COUNT), call_count <= MAX_CALL_COUNT)
    formatted_value = f"{char_count:,}, longest prompt {max(map(len, prompts)):,}"
    # The target applies only to an empty lesson store, like ACE's measurement.
    target = () if lesson_count else (f"{MAX_PROMPT_CHARS:,}", char_count <= MAX_PROMPT_CHARS)
    yield Row(f"{label_prefix}: characters", formatted_value, *target)
    untruncated_count = sum(is_in_prompts(message, prompt_text) for message in messages)
    yield build_share_row(f"{label_prefix}: owner's messages shown whole", untruncated_count, len(messages), 1)
    yield build_share_row(
        f"{label_prefix}: labelled failures shown with their cause", len(included_ids), len(failure_ids), 1
    )
    yield from (Row("not shown", call_id, is_detail=True) for call_id in sorted(failure_ids - included_ids))
    yield Row(f"{label_prefix}: calls with nothing new", repeated_count, "0", repeated_count == 0)
