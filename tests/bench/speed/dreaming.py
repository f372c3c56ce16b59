"""Benchmark `dream-run` on large stores, excluding model time. The run also reviews 60 adjustments."""

import random
from datetime import timedelta

from tests.bench.measurement import create_scratch_home, measure_process, read_output_lines
from tests.bench.results import Row, build_cost_row
from tests.support.dreaming import KILOMETRES, LIVE_CONFIG, store_adjustment
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence
from tests.support.model import ScriptedModel


def generate_lessons(lesson_count, shape):
    """Return `lesson_count` drafts. `shape` is `varied` (Zipf-distributed words) or `template` (one sentence)."""
    rng = random.Random(lesson_count)
    words = ["".join(rng.choices("bcdfgklmnprtvz", k=3)) + rng.choice(["ax", "on", "ur"]) for _ in range(6000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    sampled_words = rng.choices(words, weights, k=lesson_count * 18)
    if shape == "template":
        template = (
            "When the nightly deploy of service {} to the staging cluster stalls on its health probe, restart {} first."
        )
        texts = [template.format(lesson_index, rng.choice(words)) for lesson_index in range(lesson_count)]
    else:
        texts = [
            " ".join(sampled_words[lesson_index * 18 : lesson_index * 18 + 18]) + "."
            for lesson_index in range(lesson_count)
        ]
    # Five duplicates stay below the limit of ten merges per run, so every lesson is looked up.
    texts[-5:] = [text + "!" for text in texts[:5]]
    return [
        {"text": text, "evidence": [build_evidence(f"call-{index}", f"old-{index % 500}")]}
        for index, text in enumerate(texts)
    ]


def measure_run(home, label, *arguments, max_seconds=None):
    cost = measure_process(home, home.build_argv("dream-run", *arguments, now=NOW + timedelta(hours=1)))
    return build_cost_row(f"{label} ({read_output_lines(home)[0]['status']})", cost, max_seconds)


def run_benchmark(options):
    for unscaled_count, shape, max_seconds in [
        (10_000, "varied", 5),
        (10_000, "template", 5),
        (20_000, "varied", None),
    ]:
        lesson_count = max(10, options.scale_count(unscaled_count))
        label = f"{lesson_count:,} {shape} lessons"
        with create_scratch_home() as home:
            home.write_config({"dreaming": LIVE_CONFIG})
            model = ScriptedModel(home, {"patterns": [{"text": KILOMETRES, "cites": ["a1", "a30", "a60"]}]})
            add_lessons(home.create_context(), *generate_lessons(lesson_count, shape))
            for adjustment_index in range(60):
                store_adjustment(
                    home,
                    f"s{adjustment_index % 20}",
                    KILOMETRES,
                    NOW - timedelta(days=1 + adjustment_index % 20, minutes=adjustment_index),
                )
            yield measure_run(home, f"{label}, shadow run", "--dry-shadow", max_seconds=max_seconds)
            yield Row(f"{label}, model", f"{len(model.calls)} calls, {sum(map(len, model.prompts)):,} characters")
            yield measure_run(home, f"{label}, run and promotion", max_seconds=max_seconds)
            run_id = read_output_lines(home)[0]["dreamRunId"]
            yield measure_run(home, f"{label}, the night after")
            yield measure_run(home, f"{label}, nothing new")
            yield measure_run(home, f"{label}, rollback", "rollback", run_id)
