"""Benchmark goals, skill proposals and the digest at their limits, and the prompt size of the agent tools."""

import json
import random
from datetime import timedelta

from clawback.core.files import get_bundled_directory
from clawback.model.budget import estimate_tokens
from tests.bench.measurement import create_scratch_home, measure_process
from tests.bench.results import Row, build_cost_row
from tests.bench.speed.history import write_goals_and_events
from tests.support.home import NOW
from tests.support.transcripts import Transcript


def populate_workspace(home, goal_count, event_count, conversation_count):
    write_goals_and_events(home.create_context(), goal_count, event_count, timedelta(days=21))
    rng = random.Random(1)
    for conversation_index in range(conversation_count):
        transcript = Transcript(f"s{conversation_index}")
        for _ in range(4):
            transcript.add_request("Go on.")
            for _ in range(10):
                transcript.add_exec(f"tool{rng.randrange(30)} --flag file", "Fine.")
            transcript.add_reply()
        transcript.write_jsonl(home.state)
    home.run_program("check-watches", "add", "one", "--command", "echo 1")


def run_benchmark(options):
    tools = json.loads((get_bundled_directory("hooks") / "plugin" / "tools.json").read_bytes())["tools"]
    text = json.dumps(
        [[name, tool["description"], tool["parameters"]] for name, tool in tools.items()], separators=",:"
    )
    yield Row(
        f"{len(tools)} tools with their parameters", f"{len(text):,} characters, about {estimate_tokens(text):,} tokens"
    )
    goal_count, event_count, conversation_count = map(options.scale_count, (100, 30_000, 500))
    next_week = NOW + timedelta(days=7)
    with create_scratch_home() as home:
        populate_workspace(home, goal_count, event_count, conversation_count)
        for program, label, now in (
            ("check-watches", "one reading", NOW),
            ("propose-skill", f"{conversation_count:,} conversations of 40 commands", NOW),
            ("track-goals", f"{goal_count} goals", NOW),
            ("weekly-digest", f"the dashboard, {event_count:,} events", NOW),
            ("track-goals", "every status", next_week),
            ("weekly-digest", "a digest", next_week),
        ):
            yield build_cost_row(f"{program}, {label}", measure_process(home, home.build_argv(program, now=now)))
