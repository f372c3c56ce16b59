"""`clawback doctor`: run the health checks, repair with the installer's steps, and probe the loop end to end."""

import json
import shutil
import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import click

from clawback.admin.agent_checks import AGENT_CHECKS, is_exposed_directory, run_checks
from clawback.admin.demo import create_scratch_agent
from clawback.admin.diagnosis import (
    CheckContext,
    CheckRunner,
    Finding,
    build_ok_finding,
    filter_problems,
    format_problem_counts,
    run_in_job_environment,
)
from clawback.admin.host_setup import CONTEXT_HOOK, verify_hook
from clawback.admin.status import read_status_rows
from clawback.admin.steps import Step, preview_steps, run_steps
from clawback.config.loading import load_config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import read_text
from clawback.core.records import Record
from clawback.core.stdio import emit_json, is_json_output, print_stderr, print_stdout
from clawback.error_log.layout import get_page_path
from clawback.host.cli import call_gateway_rpc
from clawback.host.database import TranscriptDatabase
from clawback.host.gateway import GatewayError
from clawback.host.installation import INSTALLATION
from clawback.host.paths import get_database_path, get_default_sessions_dir, get_sessions_dir
from clawback.host.sessions import is_clawback_session
from clawback.interface.command import define_command
from clawback.model.client import InvalidReplyError, run_agent
from clawback.model.prompts import render_prompt
from clawback.text.formatting import format_count
lazy from clawback.admin.install import InstallOptions, InstallPlan, list_install_steps, resolve_install_plan

_PROBE_MARKER = "clawback-probe"
_PROBE_TRANSCRIPT_PATH = Path(__file__).with_name("probe.jsonl")  # a failure and its fix
_PROBE_TIMEOUT_SECONDS = 180
_NO_OPENCLAW_ADVICE = "Put `openclaw` on PATH."
_HOST_CONFIG_STEPS = {"enable", "plugin"}
_MESSAGE_INDENT = " " * 24
_COLORS_BY_LEVEL = {"ok": "green", "warn": "yellow", "error": "red"}


@define_command("clawback doctor", standalone=True)
@click.option("--fix", is_flag=True, help="Repair what is safe to repair without asking, and check again.")
@click.option("--probe", is_flag=True, help="Send a marked failure through the loop. It costs one run of the agent.")
def run_doctor(ctx: Context, fix: bool, probe: bool) -> int:
    """Check that Clawback really works, for every agent, and say what to do where it does not.

    It asks each agent's model one tiny question, except with --dry-run. Any error makes it exit with 1.

    \b
    Examples:
      clawback doctor
      clawback doctor --fix --dry-run
      clawback doctor --probe
    """
    options = click.get_current_context().params
    check_ctx = CheckContext(ctx, is_single_agent=bool(options["agent"] or options["workspace"]))
    if check_ctx.is_single_agent:
        replace(check_ctx).require_known_agent()  # on a copy, so that `check_ctx` caches nothing from before the repair
    if fix:
        _repair_installation(replace(check_ctx, can_call_model=False))
    findings = _print_findings(ctx, _run_all_checks(check_ctx))
    if probe:
        findings += _print_findings(ctx, _run_probe(check_ctx), heading="Probe")

    sentences = [f"{format_problem_counts(findings)}."]
    if unchecked_count := sum(finding.level == "unchecked" for finding in findings):
        sentences.append(f"{format_count(unchecked_count, 'check')} could not be made.")
    if not fix and (fixable_count := sum(bool(finding.steps) for finding in filter_problems(findings))):
        sentences.append(f"`clawback doctor --fix` repairs {fixable_count}.")
    print_stderr(" ".join(sentences))
    return int(any(finding.level == "error" for finding in findings))


def _run_all_checks(check_ctx: CheckContext) -> Iterator[Finding]:
    *first_checks, quarantine_check = AGENT_CHECKS.items()
    return run_checks(check_ctx, dict([*first_checks, ("stores", _check_stores), quarantine_check]))


def _check_stores(_check_ctx: CheckContext, ctx: Context) -> Iterator[Finding]:
    load_config(ctx)  # an invalid config or install record is one error, not an error of every store
    INSTALLATION.read_state(ctx)
    names_by_error = {row.error: name for name, row in read_status_rows(ctx).items() if row.error}
    for error, name in names_by_error.items():
        yield Finding("error", f"The store of {name} cannot be read. {error}", "`clawback validate` checks every file.")
    if not names_by_error:
        yield build_ok_finding("Every store can be read.")


def _print_findings(ctx: Context, findings: Iterable[Finding], heading: str = "") -> list[Finding]:
    """Print `findings` incrementally, and return them as a list."""
    printed_findings, previous_title = [], ""
    width = max(shutil.get_terminal_size().columns - len(_MESSAGE_INDENT), 40)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for finding in findings:
        printed_findings.append(finding)
        if is_json_output(ctx):
            record = asdict(finding)
            record["fixable"] = bool(record.pop("steps"))
            emit_json(record)
            continue
        if (title := heading or (f"Agent {finding.agent}" if finding.agent else "Gateway")) != previous_title:
            click.secho(title, bold=True)
            previous_title = title
        click.secho(f"  {finding.level:<10}", fg=_COLORS_BY_LEVEL.get(finding.level), nl=False)
        lines = [*wrapper.wrap(finding.message), *wrapper.wrap(finding.advice and f"→ {finding.advice}")]
        print_stdout(f"{finding.check:<12}" + f"\n{_MESSAGE_INDENT}".join(lines))
    return printed_findings


def _repair_installation(check_ctx: CheckContext) -> None:
    ctx = check_ctx.command_ctx
    if not (steps := _list_repair_steps(check_ctx, list(_run_all_checks(check_ctx)))):
        print_stderr("There is nothing that --fix can repair now.")
    elif ctx.dry_run:
        preview_steps(ctx, steps)
    else:
        run_steps(ctx, steps)


def _list_repair_steps(check_ctx: CheckContext, findings: Sequence[Finding]) -> list[Step]:
    if not (step_names := {name for finding in findings for name in finding.steps}):
        return []
    steps = [
        Step(name, f"Make Clawback's directories private for {agent.agent}.", partial(_restrict_permissions, agent))
        for agent in check_ctx.agents
        if (name := f"permissions of {agent.agent}") in step_names
    ]
    step_names -= {step.name for step in steps}
    if not step_names or any(map(_is_blocking_error, findings)):
        return steps
    if step_names & _HOST_CONFIG_STEPS:
        step_names.add("copy of openclaw.json")
    # Rewrite the record only for an invalid interpreter, so that jobs do not inherit this shell's Python and PATH.
    if "record" in step_names:
        plan = resolve_install_plan(check_ctx.ctx, InstallOptions())
    else:
        plan = InstallPlan(
            check_ctx.ctx, check_ctx.installation, check_ctx.installation, {}, load_config(check_ctx.ctx)
        )
    return steps + [step for step in list_install_steps(plan) if step.name in step_names]


def _is_blocking_error(finding: Finding) -> bool:
    """Return whether `finding` prevents the installer's steps: an invalid install or config, or a version mismatch."""
    return finding.level == "error" and not finding.steps and finding.check in ("install", "config", "python")


def _restrict_permissions(ctx: Context) -> None:
    for directory in filter(is_exposed_directory, (ctx.private_dir, ctx.gateway_dir)):
        directory.chmod(0o700)


def _run_probe(check_ctx: CheckContext) -> Iterator[Finding]:
    """Trigger one failing tool call of the real agent, in a session that no program reads.

    The installed programs then process a copy of that transcript, and a sample failure with its fix, in a scratch state
    directory. The user's stores are not modified.
    """
    ctx, runner = check_ctx.ctx, CheckRunner()
    if not check_ctx.is_active or ctx.dry_run:
        advice = "It needs Clawback installed and not paused, and no --dry-run."
        yield Finding("unchecked", "The probe was not sent.", advice, check="probe")
        return
    previous_fired_at = check_ctx.get_marker_time(CONTEXT_HOOK)
    yield from runner.run_check("probe agent", ctx.agent, _probe_agent, check_ctx)
    yield from runner.run_check("probe hook", ctx.agent, _probe_hook, check_ctx, previous_fired_at)
    yield from runner.run_check("probe loop", ctx.agent, _probe_programs, check_ctx)


def _probe_agent(check_ctx: CheckContext) -> Iterator[Finding]:
    ctx = check_ctx.ctx
    if not check_ctx.plugin_status:
        yield Finding("unchecked", "The agent is run through the plugin, which does not answer.", "See `gateway`.")
        return
    probe_id, start_time = f"{_PROBE_MARKER}-{uuid.uuid4().hex[:8]}", time.time()
    # The host quotes a run's first 100 characters in the owner's prompts, so the template's request follows those.
    prompt = render_prompt(__file__, "probe.txt", path=f"{probe_id}.txt")
    try:
        with suppress(InvalidReplyError):  # only the tool call is checked
            run_agent(
                ctx, prompt, Record, tools=["read"], key=probe_id, timeout=_PROBE_TIMEOUT_SECONDS, purpose="probe"
            )
    except GatewayError as error:
        yield Finding("error", str(error), "If `model` is fine, run `openclaw gateway restart` and probe again.")
        return
    finally:
        transcripts = _read_probe_transcripts(ctx, start_time, probe_id)
        for session_key in transcripts if check_ctx.has_openclaw else ():
            call_gateway_rpc(ctx, "sessions.delete", key=session_key)
    yield _sweep_probe_transcript(check_ctx, [line for lines in transcripts.values() for line in lines])
    if transcripts and not check_ctx.has_openclaw:
        message = f"The session {', '.join(transcripts)} was not deleted, and is never read."
        yield Finding("unchecked", message, _NO_OPENCLAW_ADVICE)


def _read_probe_transcripts(ctx: Context, since: float, probe_id: str) -> dict[str, list[bytes]]:
    """Return the transcripts that contain `probe_id`, by session key. A failed run does not report its session."""
    if not (path := get_database_path(ctx.state_dir, ctx.agent)).exists():
        return {}
    database = TranscriptDatabase(path, get_sessions_dir(ctx.state_dir, ctx.agent) / "cold")
    transcripts = {
        source.key: [line for _, line in source.read_lines(0)]
        for source in database.list_sources(include_deleted=False)
        if is_clawback_session(source.key) and source.modified_time >= since
    }
    return {key: lines for key, lines in transcripts.items() if any(probe_id.encode() in line for line in lines)}


def _sweep_probe_transcript(check_ctx: CheckContext, lines: list[bytes]) -> Finding:
    if not lines:
        return Finding("error", "The agent ran, and Clawback finds no transcript of that.", "Upgrade Clawback.")
    with _create_probe_agent(check_ctx, b"\n".join(lines) + b"\n") as scratch_ctx:
        if _is_failure_logged(check_ctx, scratch_ctx):
            return build_ok_finding(
                "The agent failed on purpose, and sweep-errors found that in the host's transcript."
            )
    if any(b'"toolResult"' in line for line in lines):
        return Finding("error", "sweep-errors did not find the agent's failure.", "Upgrade Clawback, or report this.")
    return Finding("unchecked", "The agent did not call `read`, so nothing failed.", "Allow it that tool, and retry.")


def _probe_hook(check_ctx: CheckContext, previous_fired_at: datetime | None) -> Iterator[Finding]:
    if check_ctx.get_marker_time(CONTEXT_HOOK) != previous_fired_at:
        yield build_ok_finding(f"{CONTEXT_HOOK} fired in that run.")
    elif not check_ctx.has_openclaw:
        yield Finding("unchecked", "Only `openclaw` can make the gateway fire a hook.", _NO_OPENCLAW_ADVICE)
    else:
        is_verified, message = verify_hook(check_ctx.ctx)
        yield build_ok_finding(message) if is_verified else Finding("error", message, "Then probe again.")


def _probe_programs(check_ctx: CheckContext) -> Iterator[Finding]:
    transcript = _PROBE_TRANSCRIPT_PATH.read_bytes()
    call, result = (json.loads(line)["message"] for line in transcript.splitlines()[2:4])
    event = {"event": "tool_result", "session": "agent:main:main", "owner": True, "tool": "exec", "is_error": True}
    request = json.dumps(event | {"args": call["content"][0]["arguments"], "result": result}) + "\n"
    with _create_probe_agent(check_ctx, transcript) as scratch_ctx:
        run_program = partial(_run_installed_program, check_ctx, scratch_ctx)
        if not _is_failure_logged(check_ctx, scratch_ctx):
            error_message = "sweep-errors did not log the failure"
        elif not any(record.get("op") == "add" for record in run_program("ace_learn", "--no-model")):
            error_message = "ace-learn did not learn its fix"
        elif not any(record.get("lessons") for record in run_program("recall_lessons", stdin=request)):
            error_message = "recall-lessons gave no hint"
        elif not any(record.get("open") for record in run_program("runtime_gate", stdin=request)):
            error_message = "runtime-gate opened no incident"
        else:
            error_message = ""
    if error_message:
        yield Finding(
            "error", f"In the probe, {error_message}.", "Reinstall the package, and report this if it persists."
        )
    else:
        yield build_ok_finding("A failure was logged, its fix learned, and its repeat met with a hint and an incident.")


def _is_failure_logged(check_ctx: CheckContext, scratch_ctx: Context) -> bool:
    _run_installed_program(check_ctx, scratch_ctx, "sweep_errors")
    return _PROBE_MARKER in read_text(get_page_path(scratch_ctx, "ERR"))


def _run_installed_program(
    check_ctx: CheckContext, scratch_ctx: Context, program: str, *arguments: str, stdin: str = ""
) -> list[dict[str, Any]]:
    argv = [check_ctx.installation.python, *scratch_ctx.build_argv(program, *arguments)[1:]]
    variables = dict(check_ctx.installation.environment)
    variables.pop("OPENCLAW_CONFIG_PATH", None)  # it would apply the user's host config to the scratch directory
    prefix = f"{program.replace('_', '-')} failed in the probe"
    try:
        records = [json.loads(line) for line in run_in_job_environment(argv, variables, stdin).splitlines()]
    except ClawbackError as error:
        raise ClawbackError(f"{prefix}: {error}") from error
    # The resident programs report an error in their response, and exit with code 0.
    if errors := [record["error"] for record in records if record.get("error")]:
        raise ClawbackError(f"{prefix}: {errors[0]}")
    return records


@contextmanager
def _create_probe_agent(check_ctx: CheckContext, transcript: bytes) -> Iterator[Context]:
    with tempfile.TemporaryDirectory(prefix="clawback-doctor-") as directory:
        scratch_ctx = create_scratch_agent(replace(check_ctx.ctx, fixed_now=None), Path(directory))
        (sessions_directory := get_default_sessions_dir(scratch_ctx.state_dir, scratch_ctx.agent)).mkdir(parents=True)
        (sessions_directory / "probe.jsonl").write_bytes(transcript)
        yield scratch_ctx
