"""`ace-learn`: read turns and print lesson operations."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from clawback.core.context import Context
from clawback.core.idle import get_file_fingerprints, is_idle, mark_idle
from clawback.interface.command import add_transcript_arguments, create_context, define_command
lazy from clawback.admin.reader_context import FeatureReaderContext
lazy from clawback.config.loading import load_config
lazy from clawback.core.files import hold_lock, try_lock
lazy from clawback.core.stdio import print_stderr
lazy from clawback.error_log.layout import get_page_path
lazy from clawback.gate.incidents import update_incidents
lazy from clawback.gate.scheduled_jobs import JobRun, record_transcript_runs, summarize_job_run
lazy from clawback.host.bootstrap import get_note_paths
lazy from clawback.host.feed import Feed
lazy from clawback.host.paths import get_plugin_address_path
lazy from clawback.host.settings import list_user_env_files, load_user_environment
lazy from clawback.lessons.pipeline import LearningOptions, LearningRun
lazy from clawback.lessons.store import LessonStore
lazy from clawback.turns import Turn


@define_command("ace-learn", pausable=True)
@add_transcript_arguments
@click.option("--no-model", is_flag=True, help="Learn only what code can: fixes that worked, and the error log.")
@click.option("--model", metavar="PROVIDER/MODEL", help="Use this provider's model instead of the configured one.")
@click.option(
    "--thorough",
    is_flag=True,
    help="Send every turn uncut, with thinking and outside content. What is learned beside outside content is held.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, file_okay=False),
    help="The directory for the skillbook files. [default: lessons.outputDir]",
)
@click.option("--no-agents", is_flag=True, help="Do not modify AGENTS.md.")
@click.option("--reprocess", is_flag=True, help="Learn from every transcript again. The lessons are kept.")
@click.option("--retry", is_flag=True, help="Resend the turns that were skipped after failing in three runs.")
@click.option("--start-fresh", is_flag=True, help="Rename an unreadable skillbook, and continue without it.")
@click.option(
    "--scheduled",
    is_flag=True,
    help="Wait for conversations to go quiet, skip history older than a week before the install, "
    "and leave a tenth of the token budget to other programs.",
)
@click.option("--opik", is_flag=True, help="Accepted for compatibility with ACE. Nothing is traced.")
def main(ctx: Context, opik: bool, **params: Any) -> int:
    """Learn lessons from an agent's transcripts, and publish them to it.

    Prints a line for each operation: add, hold, confirm, evidence, update, retire or import.
    FILES have their own record of what was read, and do not change ace_processed.txt.

    \b
    Examples:
      ace-learn --dry-run
      ace-learn --thorough one-session.jsonl
      read-sessions --since 2027-01-01 | ace-learn -
    """
    if params["no_model"] and (params["model"] or params["thorough"] or params["retry"]):
        raise click.UsageError("--model, --thorough and --retry need a model, and cannot be combined with --no-model.")
    if params["scheduled"] and params["thorough"]:
        raise click.UsageError("--thorough is for manual runs, and cannot be combined with --scheduled.")
    if not params["scheduled"]:
        ctx = _apply_env_files(ctx)
    if opik:
        print_stderr("Clawback leaves out --opik, so nothing is traced. Each call is in .clawback/model-costs.jsonl.")
    feed = _open_feed(ctx, params)
    if _is_run_idle(feed, params):
        print_stderr("There is nothing new to learn from.")
        return 0
    with ExitStack() as stack:
        if not params["scheduled"]:
            stack.enter_context(hold_lock(ctx, "ace-learn"))
        elif not stack.enter_context(try_lock(ctx, "ace-learn")):
            print_stderr("Skipped this run: another ace-learn process holds the lock.")
            return 0
        run = _run_learning(feed, LearningOptions(**params), _get_idle_record_name(ctx, params))
    feed.report_problems()
    run.summary.print_totals()
    return 1 if feed.read_errors or run.summary.errors else 0


def _run_learning(feed: Feed, options: LearningOptions, idle_record_name: str) -> LearningRun:
    """Run the learning pipeline on `feed`, and update the gate's job runs and incidents."""
    ctx = feed.ctx
    config_fingerprints = get_file_fingerprints(ctx)
    store = LessonStore(ctx).load_changes()
    run = LearningRun(store, feed, options, FeatureReaderContext(store))
    if run.reader and not options.files:
        mark_idle(ctx, ctx.now, config_fingerprints, name=idle_record_name)  # invalidates the record until the run ends
    job_runs: list[JobRun] = []

    def collect_job_run(turn: Turn) -> None:
        if not turn.seen and (job_run := summarize_job_run(turn, load_config(ctx).gate, is_from_transcript=True)):
            job_runs.append(job_run)

    run.learn_without_model(collect_job_run)
    if not options.files:
        record_transcript_runs(ctx, job_runs)
    run.learn_with_model()
    if not options.files:
        update_incidents(ctx, store.load_changes())
    run.publish_lessons()
    # A manual run resumes pending work immediately. A scheduled run is skipped until `next_run_at`.
    if not (options.files or options.no_model) and (options.scheduled or not run.next_run_at):
        mark_idle(ctx, run.next_run_at, config_fingerprints, _get_reader_digest(feed), name=idle_record_name)
    feed.save_cursor()
    return run


def _apply_env_files(ctx: Context) -> Context:
    """Return `ctx` with the agent and workspace that a `.env` file sets, as ACE reads them. Options take precedence."""
    variable_names = ("OPENCLAW_AGENT_ID", "OPENCLAW_WORKSPACE")
    if not any(
        name.encode() in path.read_bytes() for path in list_user_env_files(ctx.state_dir) for name in variable_names
    ):
        return ctx
    params = click.get_current_context().params
    env_agent, env_workspace = map(load_user_environment(ctx.state_dir).get, variable_names)
    agent = params["agent"] or env_agent
    workspace = params["workspace"] or (Path(env_workspace) if env_workspace else None)
    return create_context(
        ctx.program, ctx.state_dir, agent, workspace, ctx.config_path, ctx.fixed_now, ctx.json, ctx.dry_run
    )


def _open_feed(ctx: Context, params: dict[str, Any]) -> Feed:
    # The journal is an input too, because this program publishes the fixes that `recall-lessons` stores.
    journal_path = ctx.private_dir / "lessons-journal.jsonl"
    agents_path = ctx.workspace / "AGENTS.md"
    note_paths = [path for path in get_note_paths(ctx) if path != agents_path]
    return Feed(
        ctx,
        params["files"],
        cursor_name=ctx.program,
        include_deleted=params["include_deleted"],
        from_start=params["reprocess"],
        extra_inputs=[get_page_path(ctx, "LRN"), get_page_path(ctx, "ERR"), *note_paths],
        rewritten_inputs=[journal_path, agents_path],
    )


def _is_run_idle(feed: Feed, params: dict[str, Any]) -> bool:
    """Return whether no option forces a run, and neither the reader nor `feed` has new input."""
    if any(params[name] for name in ("output", "start_fresh", "model", "retry")):
        return False
    record_name = _get_idle_record_name(feed.ctx, params)
    return (params["no_model"] or is_idle(feed.ctx, _get_reader_digest(feed), name=record_name)) and feed.is_idle()


def _get_idle_record_name(ctx: Context, params: dict[str, Any]) -> str:
    """Return the idle record name for the mode in `params`. Each mode reads a different range of the history."""
    mode = "recent" if params["scheduled"] else "uncut" if params["thorough"] else "all"
    return f"ace-learn.{ctx.agent}.{mode}"


def _get_reader_digest(feed: Feed) -> str:
    """Return a digest of the transcripts, and of each setting outside the config that can enable a model."""
    ctx = feed.ctx
    variable_flags = [bool(os.environ.get(name)) for name in ("ACE_MODEL", "AWS_BEARER_TOKEN_BEDROCK")]
    modification_times = [path.stat().st_mtime_ns for path in list_user_env_files(ctx.state_dir)]
    return f"{feed.fingerprint} {get_plugin_address_path(ctx).exists()} {variable_flags} {modification_times}"


if __name__ == "__main__":
    main()
