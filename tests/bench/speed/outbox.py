"""Benchmark delivery and feedback with 10,000 queued messages."""

from contextlib import closing
from datetime import timedelta

from clawback.outbox.store import enqueue_messages, enqueue_notice
from tests.bench.measurement import create_scratch_home, measure_cpu_seconds, measure_process
from tests.bench.results import Row, build_cost_row
from tests.bench.speed.history import TextGenerator
from tests.support.home import NOW
from tests.support.owner import FakePlugin, build_message, confirm_answered_items
from tests.support.transcripts import Transcript


def run_benchmark(options):
    message_count, generate_text, transcript = options.scale_count(10_000), TextGenerator(1), Transcript(start=NOW)
    texts = [" ".join(generate_text.rng.sample(generate_text.words, 12)) for _ in range(message_count)]
    messages = [
        build_message(index, text, priority=generate_text.rng.randint(1, 4), detail="It is idle.")
        for index, text in enumerate(texts)
    ]
    with create_scratch_home() as home, closing(FakePlugin(home)) as plugin:
        plugin.answer_prompt = confirm_answered_items
        home.write_config({"activeHours": {"timezone": "UTC"}})
        ctx, drain_argv = home.create_context(), home.build_argv("drain-deliveries")

        def measure_feedback(text):
            transcript.add_request(text).add_reply().write_sqlite(home.state)
            return measure_process(home, home.build_argv("take-feedback", now=NOW + timedelta(hours=1)))

        enqueue_messages(ctx, [build_message("first", priority=4)])
        yield build_cost_row("drain-deliveries, one message", measure_process(home, drain_argv))
        yield build_cost_row("take-feedback, a yes", measure_feedback("Yes, go ahead"))
        yield Row(
            f"enqueue, {message_count:,} messages", f"{measure_cpu_seconds(enqueue_messages, ctx, messages):.2f} s CPU"
        )
        yield Row("notify, beside those", f"{measure_cpu_seconds(enqueue_notice, ctx, 'n', 'Rule added.'):.2f} s CPU")
        yield build_cost_row("drain-deliveries, with those", measure_process(home, drain_argv))
        yield build_cost_row("take-feedback, beside those", measure_feedback("Yes to 1"))
        for text in texts[:-1]:
            transcript.add_request(text).add_reply()
        yield build_cost_row(f"take-feedback, {message_count:,} messages of the owner", measure_feedback(texts[-1]))
