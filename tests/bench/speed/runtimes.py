"""The latency of the plugin's handlers per tool call and runtime, in the real gateway. See docs/runtimes.md."""

import json
import os
import re
import shutil
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from tests.bench.results import Row, build_latency_row
from tests.support.gateway.model import Exec
from tests.support.gateway.runtimes import AGENTS, RuntimeGateway

CALL_COUNT, CALLS_PER_TURN, TARGET_MS = 100, 20, 5
FAILURE_INTERVAL = 10


def run_benchmark(options):
    host_executable, claude_executable = (
        Path(os.environ[name]) for name in ("CLAWBACK_TEST_HOST", "CLAWBACK_TEST_CLAUDE")
    )
    with RuntimeGateway.create_temporary(host_executable, claude=claude_executable) as gateway:
        entry_path = gateway.state / "extensions/clawback/index.js"
        entry_path.rename(entry_path.with_name("untimed.js"))
        shutil.copyfile(Path(__file__).with_name("timed_plugin.mjs"), entry_path)
        gateway.start_process()
        for runtime in AGENTS:
            yield from measure_runtime(gateway, runtime, options.scale_count(CALL_COUNT))


def measure_runtime(gateway, runtime, call_count):
    agent, log_path = AGENTS[runtime][0], gateway.home / "durations.jsonl"
    gateway.run_program("runtime-gate", "add-rule", "Never run `terraform destroy`.", "--agent", agent)
    run_commands(gateway, agent, range(-3, 1))  # the first call and the first failure import modules
    log_path.unlink()
    step_seconds = []
    for start_index in range(1, call_count + 1, CALLS_PER_TURN):
        step_seconds += run_commands(
            gateway, agent, range(start_index, min(start_index + CALLS_PER_TURN, call_count + 1))
        )
    durations = defaultdict(float)
    for hook, call_id, milliseconds in map(json.loads, log_path.read_text().splitlines()):
        if hook != "after_tool_call" or runtime == "codex":  # no other runtime waits for that hook
            durations[re.sub(r"tool_search_code:([^:]+):.*", r"\1", call_id)] += milliseconds
    assert len(durations) == call_count, f"timed {len(durations)} of {call_count} calls"
    yield build_latency_row(f"{runtime}: Clawback's handlers, for one call", list(durations.values()), TARGET_MS)
    yield Row(
        f"{runtime}: the whole call, with the host's work", f"median {statistics.median(step_seconds) * 1000:.0f} ms"
    )


def run_commands(gateway, agent, indexes):
    """Run one turn with a command for each index, and return the seconds between its model requests."""
    request_times = []

    def build_step(index):
        def request_command(_request):
            request_times.append(time.perf_counter())
            return Exec(f"seq {index + 100} | tail -n 60" if index % FAILURE_INTERVAL else f"cat absent{index}.csv")

        return request_command

    gateway.send_webchat(
        f"Run batch {indexes[0]}.", *map(build_step, indexes), "Done.", session=f"agent:{agent}:b{indexes[0]}"
    )
    gateway.wait_until_idle()
    return [end - start for start, end in pairwise(request_times)]
