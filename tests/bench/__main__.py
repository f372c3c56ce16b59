import os
import pkgutil
import platform
import sys
from pathlib import Path

import click

from tests.bench.results import BenchmarkOptions, format_markdown_row, format_text_row

# Each function takes `BenchmarkOptions` and yields rows. Its module's docstring has the method.
SPEED_BENCHMARKS = {
    "programs": "speed.programs:run_benchmark",
    "sweep": "speed.sweep:measure_throughput",
    "sweep-idle": "speed.sweep:measure_idle_run",
    "chat": "speed.chat:run_benchmark",
    "recall": "speed.recall:run_benchmark",
    "gate": "speed.gate:run_benchmark",
    "learning": "speed.learning:run_benchmark",
    "dreaming": "speed.dreaming:run_benchmark",
    "routing": "speed.routing:run_benchmark",
    "outbox": "speed.outbox:run_benchmark",
    "standing": "speed.standing:run_benchmark",
    "text": "speed.text:run_benchmark",
}
QUALITY_EVALUATIONS = {
    "evidence": "quality.evidence:run_evaluation",
    "safety": "quality.safety:run_evaluation",
    "replay": "quality.replay:run_evaluation",
    "gate-replay": "quality.gate_replay:run_evaluation",
    "prompts": "quality.learning:run_evaluation",
    "routing-cases": "quality.routing:run_evaluation",
    "dream-simulation": "quality.dreaming:evaluate_simulation",
    "dream-gates": "quality.dreaming:evaluate_gates",
}
OPT_IN_BENCHMARKS = {
    "sweep-scale": "speed.sweep:measure_scaling",
    "runtimes": "speed.runtimes:run_benchmark",
    "hostile-text": "speed.text:measure_worst_cases",
    "dream-trials": "quality.dreaming:evaluate_rollbacks",
    "skillbooks": "quality.skillbooks:run_evaluation",
}
GROUPS = {"speed": SPEED_BENCHMARKS, "quality": QUALITY_EVALUATIONS}
BENCHMARKS = SPEED_BENCHMARKS | QUALITY_EVALUATIONS | OPT_IN_BENCHMARKS
DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(
    help=f"""Run benchmarks and evaluations. Exit with 1 if a target is missed.

    DATA is a directory outside the repository, with real transcripts in transcripts/, labels/failures.jsonl,
    labels/corrections.jsonl, routing-cases.jsonl and skillbooks/. `programs` does not read it. Run with Node.js on
    PATH, 2 GB of temporary disk space, and no other load.

    A NAME is `speed` (the default), `quality`, or one of their members.

    speed: {", ".join(SPEED_BENCHMARKS)}.

    quality: {", ".join(QUALITY_EVALUATIONS)}.

    Only by name: {", ".join(OPT_IN_BENCHMARKS)}.
    """
)
@click.argument("data_directory", type=DIRECTORY, metavar="DATA")
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *BENCHMARKS]), metavar="[NAME]...")
@click.option("--markdown", is_flag=True, help="Print Markdown tables.")
@click.option("--details", is_flag=True, help="Also print the individual cases of an evaluation.")
@click.option("--rounds", "round_count", default=3, show_default=True, help="Repetitions of each comparison.")
@click.option("--scale", default=1.0, help="Multiply the input sizes by this. Targets are set for 1.")
@click.option("--ace-python", type=click.Path(exists=True), help="For `skillbooks`: a Python that has ace-framework.")
@click.option(
    "--baseline",
    "baselines",
    type=DIRECTORY,
    multiple=True,
    help="For `programs`: another checkout, installed in its own .venv. May be repeated.",
)
def main(names, markdown, details, **option_values):
    options, missed_count = BenchmarkOptions(**option_values), 0
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in dict.fromkeys(member for group in names or ["speed"] for member in GROUPS.get(group, [group])):
        rows = pkgutil.resolve_name(f"tests.bench.{BENCHMARKS[name]}")(options)
        print(f"\n### {name}\n\n| What | Figure | Target | Met |\n|---|---|---|---|" if markdown else f"\n{name}")
        for row in rows:
            missed_count += row.meets_target is False
            if details or not row.is_detail:
                print(format_markdown_row(row) if markdown else format_text_row(row), flush=True)
    sys.exit(f"Targets missed: {missed_count}." if missed_count else 0)


if __name__ == "__main__":
    main(prog_name="python -m tests.bench")
