"""Every program through each of its interfaces (shell, cron, plugin, hook), at two sizes, beside other checkouts.

Each checkout gets its own copy of a generated history. Steps alternate between checkouts, so a ratio compares
measurements that are seconds apart. A step that changes state runs once; any other reports the best of `--rounds`.
The model is a script with no delay. The gateway's socket, `openclaw` and `crontab` are fakes.
"""

import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.bench.measurement import Cost, ProgramError, measure_process, read_output_lines, start_line_server
from tests.bench.results import Row
from tests.bench.speed.checkout import CheckoutHome
from tests.bench.speed.history import AGENT_SHARES, append_turn, configure_agents, create_history
from tests.bench.speed.hooks import measure_hooks
from tests.support.home import REPO
from tests.support.initiative import (
    FakeAgentPlugin,
    append_passes,
    build_action_item,
    build_hypothesis_item,
    build_pass_line,
)

YEAR_COUNTS = (0.1, 1)
MAX_IDLE_CPU_SECONDS = 0.06
PROGRAMS = (
    *("sweep-errors", "ace-learn --scheduled", "take-feedback", "think-pass", "route-proposals"),
    *("check-watches", "track-goals", "propose-skill", "weekly-digest", "drain-deliveries", "dream-run"),
)
READING_COMMANDS = (
    *("sweep-errors --list", "dream-run status", "clawback --help", "clawback status", "clawback report"),
    *("clawback validate", "clawback trust", "clawback lessons list", "clawback lessons search report"),
    "clawback lessons show {id}",
)
WRITING_COMMANDS = (
    *("runtime-gate add-rule 'Never run `frob`.'", "dream-run observe --all", "clawback trust set github action ask"),
    *("clawback lessons edit {id} 'Ask before you pay a bill.'", "clawback lessons pin {id}"),
    *("clawback lessons retire {id}", "clawback lessons undo", "clawback lessons approve {id}"),
    *("clawback lessons promote {id} --public", "clawback lessons forget s1"),
    *("clawback pause", "clawback resume", "clawback demo"),
)
CALLER = {"caller": {"session": "agent:main:main", "owner": True}}
GOAL = {"id": "goal-0-abcdef"}
TOOL_ARGUMENTS = {
    "clawback": {"command": "lessons"},
    **{name: {} for name in ("goal_list", "hypothesis_list", "skill_proposal_list")},
    "watch_metric": {"name": "signups", "query_hint": "Count today's signups."},
    "watch_remove": {"name": "signups"},
    "skill_proposal": {"name": "pay-bills", "summary": "Pay the month's bills.", "spec_markdown": "1. Pay them."},
    "skill_proposal_update": {"ref": "pay-bills", "status": "declined"},
    "hypothesis_resolve": {"match": "github queue", "verdict": "inconclusive", "note": "Too few."},
    "record_outcome": {"proposal_id": "asked", "outcome": "accepted"},
    "goal_submit": {"description": "Run a marathon"},
    "goal_select_approach": GOAL | {"approach": "A little each day"},
    "goal_plan": GOAL | {"instructions": "Write daily.", "todos": ["Outline"]},
    "goal_todo": GOAL | {"action": "add", "text": "Draft"},
    "goal_update": GOAL | {"status": "active"},
    "goal_progress": GOAL | {"summary": "Wrote a page"},
    "goal_blocker": GOAL | {"description": "No desk"},
    "goal_set_metric": GOAL | {"name": "pages", "target": 300},
}
CHAT_COMMANDS = (
    *("sapience", "sapience set slack action ask", "sapience watches", "rules"),
    *("feedback Always ask before touching github.", "clawback brief", "clawback lessons", "clawback cost"),
)


def run_benchmark(options):
    for year_count in YEAR_COUNTS:
        with ExitStack() as stack:
            homes = [_create_home(stack, checkout) for checkout in (REPO, *options.baselines)]
            scenarios = [_run_scenario(home, year_count * options.scale, options.round_count) for home in homes]
            for steps in zip(*scenarios, strict=True):
                yield _build_row(f"{year_count * options.scale:g} years", steps, options.baselines)


def _create_home(stack, checkout):
    home = CheckoutHome(Path(stack.enter_context(tempfile.TemporaryDirectory())), checkout)
    stack.enter_context(closing(FakeAgentPlugin(home)))
    return home


def _build_row(size_label, steps, baselines):
    """Compare `steps`, each a label with a `Cost`, a list of latencies in milliseconds, or an error message."""
    (label, result), *baseline_steps = steps
    if isinstance(result, str):
        return Row(f"{size_label}: {label}", f"refused: {result}", "no refusal", False)
    parts = [str(result) if isinstance(result, Cost) else f"median {statistics.median(result):.2f} ms"]
    for baseline, (_, baseline_result) in zip(baselines, baseline_steps, strict=True):
        if isinstance(baseline_result, str):
            parts.append(f"{baseline.name} refuses it")
        else:
            parts.append(f"{_get_duration(result) / _get_duration(baseline_result):.2f}× {baseline.name}")
    is_idle_run = label.endswith(", idle")
    target = (f"{MAX_IDLE_CPU_SECONDS} s CPU", result.cpu <= MAX_IDLE_CPU_SECONDS) if is_idle_run else ()
    return Row(f"{size_label}: {label}", "; ".join(parts), *target)


def _get_duration(result):
    return result.cpu if isinstance(result, Cost) else statistics.median(result)


def _measure_min_cost(round_count, measure_cost, *arguments):
    return min((measure_cost(*arguments) for _ in range(round_count)), key=lambda cost: cost.cpu)


def _run_scenario(home, year_count, round_count):
    configure_agents(home)
    home.measure_command(f"clawback install --yes --now {(datetime.now(UTC) - timedelta(days=1)).isoformat()}")
    create_history(home, year_count)
    yield from _measure_programs(home, round_count)
    yield from _measure_jobs(home, round_count)
    yield from _measure_plugin_requests(home)
    yield from _measure_commands(home, round_count)
    yield from measure_hooks(home)
    yield "clawback uninstall", home.measure_command("clawback uninstall --yes")


def _measure_programs(home, round_count):
    start = datetime.now(UTC)
    yield "read-sessions, 30 days", home.measure_command(f"read-sessions --since {start - timedelta(days=30):%F}")
    for program in PROGRAMS:
        yield f"{program}, first run", home.measure_command(program)
    append_turn(home)
    yield "read-sessions, one new turn", home.measure_command(f"read-sessions --since {start.isoformat()}")
    for program in PROGRAMS:
        yield f"{program}, one new turn", home.measure_command(program)
        # Measured before the next program runs, since its output can be new input for this one.
        # dream-run has no idle path: it runs once a night, and each run ages lessons and is recorded.
        label = f"{program}, no new input" if program == "dream-run" else f"{program}, idle"
        yield label, _measure_min_cost(round_count, home.measure_command, program)


def _measure_jobs(home, round_count):
    """Run each installed crontab line through `sh`, as cron does. A line serves all agents."""
    for label, command_line in (
        ("default jobs", "clawback install --yes"),
        ("jobs with initiative", "clawback install --yes --initiative"),
    ):
        yield command_line, home.measure_command(command_line)
        entries = [line.split(None, 5) for line in home.crontab.text.splitlines() if line.startswith("*/")]
        jobs = [(60 / int(entry[0].removeprefix("*/")), ["/bin/sh", "-c", entry[5]]) for entry in entries]
        yield f"{label}, first runs", _sum_costs([(1, measure_process(home, argv)) for _, argv in jobs])
        costs = []
        for run_count, argv in jobs:
            # After one idle batch a line is skipped, except for a full pass every two hours. The slowest sample
            # approximates that pass.
            samples = sorted((measure_process(home, argv) for _ in range(round_count + 2)), key=lambda cost: cost.cpu)
            costs += [(run_count - 0.5, samples[0]), (0.5, samples[-1])]
        _require_successful_jobs(home)
        yield f"{label}, an idle hour of {len(AGENT_SHARES)} agents", _sum_costs(costs)


def _sum_costs(weighted_costs):
    wall_seconds = sum(weight * cost.wall for weight, cost in weighted_costs)
    cpu_seconds = sum(weight * cost.cpu for weight, cost in weighted_costs)
    return Cost(wall_seconds, cpu_seconds, max(cost.megabytes for _, cost in weighted_costs))


def _require_successful_jobs(home):
    """Raise `ProgramError` if jobs.json records a failure, since a crontab line always exits with 0."""
    for agent in AGENT_SHARES:
        runs = json.loads((home.create_context(agent=agent).private_dir / "jobs.json").read_bytes())["jobs"]
        if failed_runs := {name: run for name, run in runs.items() if run.get("exit_code")}:
            raise ProgramError(f"Jobs of agent {agent} failed in {home.checkout}: {failed_runs}")


def _measure_plugin_requests(home):
    """Send each request once, as the checkout's plugin does, and yield its latency."""
    items = build_action_item("asked"), build_hypothesis_item("hunch", priority=5)
    append_passes(home, build_pass_line(*items, at=datetime.now(UTC)))
    home.measure_command("route-proposals")
    requests = {f"tool {name}": {"tool": name, "args": arguments} for name, arguments in TOOL_ARGUMENTS.items()}
    requests |= {f"chat /{line[:24]}": {"command": line} for line in CHAT_COMMANDS}
    table = json.loads((home.checkout / "hooks/plugin/tools.json").read_bytes())
    argv = [home.python, "-P", "-m", "clawback.programs.plugin_tools"]
    if "module" in table["tools"]["goal_list"]:
        yield from (
            (label, _measure_one_shot_request(home, argv, table, request)) for label, request in requests.items()
        )
        return
    with start_line_server(home, [*argv, "--resident"]) as client:
        client.send_request({})
        for label, request in requests.items():
            milliseconds, response = client.send_request(request | CALLER)
            if response.get("needs_process"):  # an action that calls a model gets a process of its own
                milliseconds += 1000 * measure_process(home, argv, json.dumps(request | CALLER)).wall
                (response,) = read_output_lines(home)
            yield label, response["text"] if response.get("is_error") else [milliseconds]


def _measure_one_shot_request(home, argv, table, request):
    """Measure `request` with the 0.1.0 protocol: one process per request, with the handler's module in argv."""
    entry = table["tools"].get(request.get("tool"))
    if "command" in request:
        name, _, arguments = request["command"].partition(" ")
        subcommands = table["commands"].get(name, {})
        subcommand = first_word if (first_word := arguments.partition(" ")[0]) in subcommands else ""
        entry = subcommands.get(subcommand)
        request = {"command": name, "word": subcommand, "args": arguments.removeprefix(subcommand).strip()}
    if not entry:
        return "unknown request"
    cost = measure_process(home, [*argv, entry["module"]], json.dumps(request | CALLER))
    return read_output_lines(home)[0].get("error", [cost.wall * 1000])


def _measure_commands(home, round_count):
    cost = home.measure_command("clawback lessons add 'Ask before paying.'")
    lesson_id = read_output_lines(home)[0]["id"]
    yield "clawback lessons add", cost
    for template in (*READING_COMMANDS, *WRITING_COMMANDS):
        run_count = round_count if template in READING_COMMANDS else 1
        cost = _measure_min_cost(run_count, home.measure_command, template.format(id=lesson_id))
        yield template.partition(" {")[0].partition(" '")[0], cost
    # No gateway is running, so doctor reports errors and exits with 1.
    yield "clawback doctor", home.measure_command("clawback doctor", exit_codes=(0, 1))
