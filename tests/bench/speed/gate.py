"""Benchmark the verdict latency of a warm `runtime-gate` process.

Requests are sent without delay, so deferred work after a response counts toward the next request's latency.
"""

import random
from collections import defaultdict

from clawback.gate.store import RULES, Check, Rule, Rules
from tests.bench.measurement import create_scratch_home, start_line_server
from tests.bench.results import build_latency_row
from tests.support.workspace import write_workspace_file

TURN_COUNT, WARMUP_TURN_COUNT = 400, 20
COMMANDS = (
    "cd app && git status && git diff --stat | tail -n {n}",
    "git push -u origin topic-{n}",
    "uv run pytest -q tests/test_{n}.py 2>&1 | tail -20",
    "kubectl -n staging get pods -o wide | grep web-{n}",
    "sed -i 's/a/b/' src/mod{n}.py && cat src/mod{n}.py > out{n}.txt",
    "git push origin release-0 # {n}",
)


def write_rules(ctx, rule_count):
    check_builders = (
        lambda index: Check(command=("git", "push"), having=((f"release-{index}",),)),
        lambda index: Check(command=("kubectl", "delete"), having=((f"prod-{index}*",),)),
        lambda index: Check(command=(f"tool{index}",)),
        lambda index: Check(paths=(f"vault{index}/*.key",)),
        lambda index: Check(tool="message", args={"to": (f"*person{index}*",)}),
    )
    rules = [
        Rule(
            id=f"r{index}",
            words=f"Never do {index}.",
            checks=(check_builders[index % 5](index),),
            created_at=ctx.now,
            source="command",
        )
        for index in range(rule_count)
    ]
    RULES.write_state(ctx, Rules(last_number=rule_count, rules=rules))


def generate_turn(turn_index, rng):
    """Yield the requests of a six-call turn. One turn in 5 has a failure and its fix; one in 20 is a correction."""
    is_correction = turn_index % 20 == 0
    text = (
        "That's wrong, you named the old host."
        if is_correction
        else f"Please look into ticket {turn_index} and sum it up. " * 4
    )
    yield "correction" if is_correction else "user_message", {"event": "user_message", "text": text}
    calls = [
        (rng.choice(COMMANDS).format(n=turn_index * 10 + call_index), "a line of output\n" * 60, 0, "tool_result")
        for call_index in range(6)
    ]
    if turn_index % 5 == 1:
        calls[2:4] = [("python a.py", "sh: 1: python: not found", 127, "failure"), ("python3 a.py", "ok", 0, "fix")]
    for command, output, exit_code, kind in calls:
        call = {"tool": "exec", "args": {"command": command}}
        result = {
            "content": [{"type": "text", "text": output}],
            "details": {"status": "completed", "exitCode": exit_code},
        }
        yield "tool_call", {"event": "tool_call", **call}
        yield kind, {"event": "tool_result", "result": result, **call}
    reply = {"event": "finalize", "text": "Here is the summary. " * 40, "can_revise": True}
    yield "finalize, open" if is_correction else "finalize", reply


def run_benchmark(options):
    latencies, rng = defaultdict(list), random.Random(1)
    with create_scratch_home() as home:
        write_rules(home.create_context(), rule_count := options.scale_count(200))
        write_workspace_file(
            home, ".learnings/LEARNINGS.md", "".join(f"- Lesson {turn_index}.\n" for turn_index in range(2000))
        )
        with start_line_server(home, home.build_argv("runtime-gate", now=None)) as gate:
            for turn_index in range(WARMUP_TURN_COUNT + TURN_COUNT):
                for kind, request in generate_turn(turn_index, rng):
                    milliseconds, _ = gate.send_request(
                        {"session": "agent:main:main", "owner": True, "run": str(turn_index), **request}
                    )
                    latencies[kind] += [milliseconds] if turn_index >= WARMUP_TURN_COUNT else []
    yield build_latency_row(
        f"{rule_count} rules, all verdicts",
        [milliseconds for values in latencies.values() for milliseconds in values],
        2,
    )
    yield from (build_latency_row(f"{rule_count} rules, {kind}", values) for kind, values in latencies.items())
