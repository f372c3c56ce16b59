"""The latency of chat commands through the plugin's running program."""

import sys

from tests.bench.measurement import create_scratch_home, start_line_server
from tests.bench.results import Row, build_latency_row
from tests.bench.speed.history import configure_agents, create_history

_MAX_STATUS_MILLISECONDS = 300
_OWNER = {"session": "agent:main:main", "owner": True}


def run_benchmark(options):
    for label, year_count in (("a new agent", 0), ("a heavy year", options.scale)):
        with create_scratch_home() as home:
            configure_agents(home)
            create_history(home, year_count)
            home.run_program("ace-learn", "--no-model", now=None)  # imports the skillbook
            argv = [sys.executable, "-P", "-m", "clawback.programs.plugin_tools", "--resident"]
            with start_line_server(home, argv) as client:
                client.send_request({})  # as the plugin does when the gateway starts
                for subcommand in ("status", "lessons", "rules"):
                    request = {"command": f"clawback {subcommand}", "caller": _OWNER}
                    latencies, responses = zip(*(client.send_request(request) for _ in range(20)), strict=True)
                    assert not any(response.get("is_error") for response in responses), responses[0]
                    max_p95 = _MAX_STATUS_MILLISECONDS if subcommand == "status" else None
                    yield build_latency_row(f"/clawback {subcommand}, {label}", latencies, max_p95)
            yield Row(f"the whole process, {label}", client.cost)
