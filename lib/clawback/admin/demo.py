"""`clawback demo`: run the real programs on a sample history, in a scratch state directory."""

import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import click

from clawback.core.context import CONFIG_NAME, Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import emit_json, is_json_output
from clawback.error_log.store import create_error_log
from clawback.host.paths import get_default_sessions_dir
from clawback.interface.command import define_command
from clawback.text.formatting import format_count, truncate_line

_HISTORY_DIRECTORY = Path(__file__).with_name("sample_history")
_REPEATED_FAILURE = {
    "event": "tool_result",
    "session": "agent:main:main",
    "owner": True,
    "tool": "exec",
    "args": {"command": "./backup.sh music"},
    "result": {
        "content": [{"type": "text", "text": "/bin/bash: line 1: ./backup.sh: Permission denied"}],
        "details": {"status": "failed", "exitCode": 126},
    },
    "is_error": True,
}


class _StageOutput(NamedTuple):
    heading: str
    lines: list[str]
    record: dict[str, Any]


@define_command("clawback demo", writes=False, standalone=True)
@click.option("--keep", type=click.Path(path_type=Path), metavar="DIR", help="Work in this new directory, and keep it.")
def run_demo(ctx: Context, keep: Path | None) -> None:
    """Run the real programs on a small made-up history in a temporary directory. It needs no OpenClaw, model or key."""
    if keep and keep.exists() and any(keep.iterdir()):
        raise ClawbackError(f"{keep} is not empty; --keep expects an empty or nonexistent directory.")
    with tempfile.TemporaryDirectory(prefix="clawback-demo-") as temporary_directory:
        scratch_ctx = create_scratch_agent(ctx, keep or Path(temporary_directory))
        shutil.copytree(_HISTORY_DIRECTORY, get_default_sessions_dir(scratch_ctx.state_dir, scratch_ctx.agent))
        for stage_number, run_stage in enumerate((_read_sessions, _sweep_errors, _learn_lessons, _recall_lessons), 1):
            heading, lines, record = run_stage(scratch_ctx)
            if is_json_output(ctx):
                emit_json(record)
            if not ctx.json:
                click.secho(f"\n{stage_number}. {heading}", bold=True, err=is_json_output(ctx))
                click.echo("\n".join(f"   {line}" for line in lines), err=is_json_output(ctx))
    summary = f"Its files are in {keep}." if keep else "Nothing was left on disk."
    click.echo(f"\n{summary} Next: `ace-learn --no-model --dry-run` shows what your own history holds.", err=True)


def create_scratch_agent(ctx: Context, directory: Path) -> Context:
    """Return a context with `directory` as its state directory, the default config and an empty error log."""
    state_dir = directory.resolve()
    scratch_ctx = replace(
        ctx, state_dir=state_dir, agent="main", workspace=state_dir / "workspace", config_path=state_dir / CONFIG_NAME
    )
    create_error_log(scratch_ctx)
    return scratch_ctx


def _read_sessions(ctx: Context) -> _StageOutput:
    turns = sorted(_run_program(ctx, "read_sessions"), key=itemgetter("started"))
    call_count = sum(step["kind"] == "call" for turn in turns for step in turn["steps"])
    return _StageOutput(
        f"read-sessions reads the history: {format_count(len(turns), 'turn')}, {format_count(call_count, 'tool call')}",
        [f"{turn['started'][:10]}  {turn['speaker']:<5}  {turn['request']}" for turn in turns],
        {"step": "read-sessions", "turns": len(turns), "calls": call_count},
    )


def _sweep_errors(ctx: Context) -> _StageOutput:
    failures = _run_program(ctx, "sweep_errors")
    latest_by_signature = {failure["signature"]: failure for failure in failures}
    lines = []
    for signature, count in Counter(failure["signature"] for failure in failures).most_common():
        failure = latest_by_signature[signature]
        status = "fixed" if failure["fix_call_id"] else "open"
        lines.append(f"{count}x  {failure['pattern_key']:<24} {status:<5}  {truncate_line(failure['excerpt'], 60)}")
    heading = f"sweep-errors finds {format_count(len(failures), 'real failure')}, and logs each cause once in ERRORS.md"
    return _StageOutput(heading, lines, {"step": "sweep-errors", "failures": failures})


def _learn_lessons(ctx: Context) -> _StageOutput:
    operations = _run_program(ctx, "ace_learn", "--no-model")
    lines = [_format_lesson(operation) for operation in operations if operation["op"] == "add"]
    if held_lines := [_format_lesson(operation) for operation in operations if operation["op"] == "hold"]:
        lines += ["", "Held until you approve, since it came up in a stranger's turn:", *held_lines]
    heading = "ace-learn turns the fixes that worked into lessons"
    return _StageOutput(heading, lines, {"step": "ace-learn", "operations": operations})


def _recall_lessons(ctx: Context) -> _StageOutput:
    (response,) = _run_program(ctx, "recall_lessons", stdin=json.dumps(_REPEATED_FAILURE))
    lines = ["$ ./backup.sh music", "./backup.sh: Permission denied"]
    lines += [click.style(_format_lesson(lesson), fg="green") for lesson in response["lessons"]]
    heading = "recall-lessons: when it fails again, the fix is in that same tool result"
    return _StageOutput(heading, lines, {"step": "recall-lessons", "lessons": response["lessons"]})


def _format_lesson(record: dict[str, Any]) -> str:
    return f"[{record['id']}] {record['text']}"


def _run_program(ctx: Context, program: str, *arguments: str, stdin: str = "") -> list[dict[str, Any]]:
    environment = {name: value for name, value in os.environ.items() if name != "OPENCLAW_CONFIG_PATH"}
    argv = ctx.build_argv(program, *arguments)
    process = subprocess.run(argv, env=environment, input=stdin, capture_output=True, encoding="utf-8")
    if process.returncode:
        raise ClawbackError(f"{program.replace('_', '-')} failed in the demo: {process.stderr.strip()}")
    return [json.loads(line) for line in process.stdout.splitlines()]
