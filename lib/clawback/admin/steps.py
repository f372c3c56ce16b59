"""Steps: idempotent changes that install, uninstall, pause, resume and `doctor --fix` preview first and then apply."""

import fcntl
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import emit_result, is_json_output, print_stderr
from clawback.interface.command import format_error

YES_ANSWERS = ("y", "yes")


@dataclass(frozen=True)
class Step:
    name: str
    description: str
    apply_change: Callable[[], str | None]  # may return a status message for the user
    is_required: bool = False  # if it fails, the later steps do not run


def acquire_setup_lock(ctx: Context) -> None:
    """Serialize installs and uninstalls until the current command exits.

    The lock is on the state directory itself, so it covers all agents and needs no lock file.
    """
    if ctx.state_dir.is_dir() and not ctx.dry_run:
        descriptor = os.open(ctx.state_dir, os.O_RDONLY)
        click.get_current_context().call_on_close(lambda: os.close(descriptor))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print_stderr("Waiting for another install or uninstall to end.")
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def preview_steps(ctx: Context, steps: Sequence[Step]) -> None:
    """Print the descriptions of `steps`: to stdout in a dry run, and otherwise to stderr."""
    for step in steps:
        line = f"  - {step.description}"
        if ctx.dry_run:
            emit_result(ctx, {"step": step.name, "change": step.description, "status": "planned"}, line)
        else:
            print_stderr(line)


def format_details(*lines: str) -> str:
    """Return `lines` indented, for appending to a step's description."""
    return "".join(f"\n      {line}" for line in lines)


def prompt_user(question: str) -> str:
    """Prompt with `question` on stderr, and return the lowercased input, or "" on EOF."""
    try:
        return str(click.prompt(question, default="", show_default=False, err=True)).strip().lower()
    except click.Abort:
        return ""


def run_steps(ctx: Context, steps: Sequence[Step]) -> bool:
    """Apply `steps`, continuing after a failure unless the step is required. Return whether all succeeded."""
    is_complete = True
    for step in steps:
        try:
            status, message = "done", step.apply_change() or ""
        except (ClawbackError, OSError) as error:
            status, message, is_complete = "failed", format_error(error), False
        report_step(ctx, step.name, status, message)
        if step.is_required and status == "failed":
            raise ClawbackError(f"Required step {step.name!r} failed, so the remaining steps were skipped.")
    return is_complete


def report_step(ctx: Context, name: str, status: str, message: str) -> None:
    line = f"{status:<9}{name}{message and ': '}{message}"
    emit_result(ctx, {"step": name, "status": status, "remark": message}, line)
    if message and is_json_output(ctx):
        print_stderr(line)
