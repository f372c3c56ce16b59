"""dream-run: curate the lessons each night, promote the changes that pass the gates, and roll back regressions."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import click

from clawback.core.context import Context
from clawback.interface.command import add_transcript_arguments, define_command
from clawback.interface.subcommands import Group
lazy from clawback.admin.reader_context import FeatureReaderContext
lazy from clawback.config.loading import load_config
lazy from clawback.config.schema import STAGES
lazy from clawback.core.errors import ClawbackError
lazy from clawback.core.stdio import emit_result, print_stderr, print_warning
lazy from clawback.dreaming.observation import MetricOverrides, observe_runs
lazy from clawback.dreaming.promotion import promote_run, publish_changes, roll_back_run
lazy from clawback.dreaming.reporting import (
    build_candidate_record,
    build_cost_report,
    build_run_record,
    format_cost_report,
    format_run_details,
    format_run_line,
    get_dream_overview,
    print_overview,
)
lazy from clawback.dreaming.runner import (
    DreamRunner,
    RunOptions,
    go_live,
    offer_go_live,
    replay_history,
    run_and_promote,
)
lazy from clawback.dreaming.sessions import SCOPES, load_run_input
lazy from clawback.dreaming.snapshot import LessonSnapshot
lazy from clawback.dreaming.store import DreamRun, edit_dream_state, read_dream_state
lazy from clawback.lessons.store import LessonStore
lazy from clawback.model.backends import choose_backend
lazy from clawback.text.formatting import format_count, format_suggestion
lazy from clawback.text.redaction import redact_text

_DRY_RUN_NOTE = "This was a dry run: nothing was written, and no model was called."


def _parse_comma_separated_list(_ctx: click.Context, _option: click.Parameter, value: str | None) -> list[str]:
    items = [item.strip() for item in (value or "").split(",") if item.strip()]
    if value is not None and not items:
        raise click.BadParameter(f"Expected comma-separated values, got the empty list {value!r}.")
    return items


def _parse_choice(value: str, choices: tuple[Any, ...], option_name: str) -> Any:
    if value.lower() not in choices:
        message = f"{value!r} is not one of {', '.join(choices)}.{format_suggestion(value, choices)}"
        raise click.BadParameter(message, param_hint=option_name)
    return value.lower()


@define_command("dream-run run", pausable=True)
@add_transcript_arguments
@click.option(
    "--sessions",
    metavar="ID,...",
    callback=_parse_comma_separated_list,
    help="The sessions to read. [default: those of the last 7 days]",
)
@click.option(
    "--session-scopes",
    metavar="ID:SCOPE,...",
    callback=_parse_comma_separated_list,
    help="Override the scopes of sessions.",
)
@click.option("--compose", metavar="STAGE,...", callback=_parse_comma_separated_list, help="The stages to run.")
@click.option(
    "--steering",
    type=click.Choice(["personal", "coding", "ops", "custom"], case_sensitive=False),
    help="The steering profile.",
)
@click.option(
    "--max-minutes", type=click.FloatRange(0, min_open=True), help="A time limit below dreaming.maxRuntimeMinutes."
)
@click.option("--dry-shadow", is_flag=True, help="Record a shadow run, even when live.")
@click.option("--promote", "should_promote", is_flag=True, help="Promote the run if it passes the gates.")
@click.option("--force-promote", "force", is_flag=True, help="Promote despite shadow mode and validation.")
def run_curation(
    ctx: Context,
    files: Sequence[str],
    include_deleted: bool,
    session_scopes: list[str],
    compose: list[str],
    should_promote: bool,
    **other_options: Any,
) -> int:
    """Review the reader's results and the lessons, and gate the proposed changes. This is the default.

    With FILES, read those transcripts instead; their lessons become candidates, which `ace-learn` does not apply.
    Exit with 1 if every stage fails, or the promotion does.

    \b
    Stages, in order, each with at most 40 candidates:
      distill          lessons that ace-learn has not applied, and fixes in FILES
      self-correction  corrections that taught no lesson (off by default)
      contradictions   retire the older of two conflicting lessons
      reflect          a preference behind adjustments on several days
      consolidate      merge similar lessons, and widen those that gained support
      ageing           retire expired, unhelpful and unused lessons

    \b
    Examples:
      dream-run --dry-shadow
      dream-run --compose consolidate,ageing --force-promote
    """
    session_scope_pairs = (item.rpartition(":") for item in session_scopes)
    options = RunOptions(
        session_scopes={
            session: _parse_choice(scope, SCOPES, "--session-scopes") for session, _, scope in session_scope_pairs
        },
        compose=[_parse_choice(stage, STAGES, "--compose") for stage in compose],
        **other_options,
    )
    if options.dry_shadow and options.force:
        raise click.UsageError("--dry-shadow and --force-promote are mutually exclusive.")
    with edit_dream_state(ctx) as dream_state:
        store = LessonStore(ctx).load_changes()
        run_input = load_run_input(store, files, include_deleted=include_deleted)
        runner = DreamRunner(LessonSnapshot(store), dream_state, run_input, options)
        if files:
            runner.read_files(FeatureReaderContext(store))
        dream_run, result = run_and_promote(runner, should_promote=should_promote)
    if result and result.applied:
        publish_changes(store, dream_state)

    record = build_run_record(dream_run) | {"promoteResult": result and result.dump_json_fields()}
    emit_result(ctx, record, lambda: format_run_details(dream_run, store.lessons))
    _print_stage_warnings(dream_run)
    if result and dream_run.status == "failed" and dream_run.passed:
        print_warning(f"Nothing was promoted ({result.reason}): {result.detail}")
    print_overview(get_dream_overview(ctx, dream_state))
    if ctx.dry_run:
        print_stderr(_DRY_RUN_NOTE)
    return int(dream_run.status == "failed")


@define_command("dream-run replay", pausable=True)
@add_transcript_arguments
def replay_past_days(ctx: Context, files: Sequence[str], include_deleted: bool) -> int:
    """Record a shadow run for each past day that no run has reviewed, and say whether validation passes.

    \b
    It works from what the reader has read. For all of the last month:
      ace-learn && dream-run replay
    """
    if not ctx.dry_run:
        choose_backend(ctx)  # Fail early if no model is configured.
    with edit_dream_state(ctx) as dream_state:
        store = LessonStore(ctx).load_changes()
        run_input = load_run_input(store, files, include_deleted=include_deleted)
        runner = DreamRunner(LessonSnapshot(store), dream_state, run_input, RunOptions())
        if files:
            runner.read_files(FeatureReaderContext(store), for_replay=True)
        runs = list(replay_history(runner))
        if runs:
            offer_go_live(store, dream_state, runs[-1])
    for dream_run in runs:
        emit_result(ctx, build_run_record(dream_run), format_run_line(dream_run))
        _print_stage_warnings(dream_run)
    if run_input.error and not runs:
        print_warning(run_input.error)
    elif not runs:
        print_stderr("No past day has unreviewed input. `ace-learn` reads the history that the reader has not.")
    print_overview(get_dream_overview(ctx, dream_state))
    if ctx.dry_run:
        print_stderr(_DRY_RUN_NOTE)
    return int(bool(run_input.error) or any(step.status == "failed" for run in runs for step in run.step_summaries))


def _print_stage_warnings(dream_run: DreamRun) -> None:
    """Print one warning for each distinct error of the failed or partial stages of `dream_run`."""
    steps_by_note = {step.note: step for step in dream_run.step_summaries if step.status in ("failed", "partial")}
    for step in steps_by_note.values():
        print_warning(
            f"The stage {step.stage} {'failed' if step.status == 'failed' else 'did not finish'}. {step.note}"
        )


@define_command("dream-run status", writes=False)
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="The maximum number of runs.")
def show_status(ctx: Context, run_id: str | None, limit: int) -> None:
    """List the latest runs. With an ID, show that run's candidates, each with the gate that decided.

    A run is running, then gated, quarantined (every candidate was blocked) or failed. A gated run can become promoted,
    and then rolled_back. JSON keys are camelCase, as in schemas/dreams.schema.json.
    """
    dream_state = read_dream_state(ctx)
    if run_id:
        run, lessons = dream_state.get_run(run_id), LessonStore(ctx).load_changes().lessons
        candidates = [build_candidate_record(candidate, lessons) for candidate in run.candidates]
        emit_result(ctx, build_run_record(run) | {"candidates": candidates}, format_run_details(run, lessons))
        return
    overview = get_dream_overview(ctx, dream_state)
    for run in overview.runs[:limit]:
        emit_result(ctx, build_run_record(run), format_run_line(run))
    if not dream_state.runs:
        print_stderr("There has been no run yet.")
    print_overview(overview)


@define_command("dream-run report", writes=False)
@click.option(
    "--since-days", type=click.FloatRange(0, 36_500), default=30, show_default=True, help="The period, in days."
)
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True, help="The maximum number of runs.")
def show_report(ctx: Context, since_days: float, limit: int) -> None:
    """Summarise the cost and the results of the runs."""
    cutoff_time = ctx.now - timedelta(days=since_days)
    runs = [run for run in reversed(read_dream_state(ctx).runs) if run.started_at >= cutoff_time]
    record = build_cost_report(runs, limit)
    emit_result(ctx, record, format_cost_report(runs[:limit], record["totals"]))


@define_command("dream-run validate-shadow", writes=False)
def validate_shadow(ctx: Context) -> int:
    """Check the shadow runs against the criteria for going live. Exit with 1 if one is unmet."""
    overview = get_dream_overview(ctx)
    validation = overview.validation
    lines = [f"{name:<18} {value:.3g}" for name, value in validation.metrics.items()]
    emit_result(ctx, validation.dump_json_fields(), "\n".join(lines))
    print_stderr(overview.state)
    return int(not validation.ok)


@define_command("dream-run promote")
@click.argument("run_id", metavar="ID")
@click.option("--force", is_flag=True, help="Ignore shadow mode, validation and changed lessons, but no gate.")
def promote_candidates(ctx: Context, run_id: str, force: bool) -> int:
    """Apply the candidates of a run that passed the gates, atomically.

    The gates are checked again. It fails if the text or status of a lesson that the run needs has changed.
    """
    store = LessonStore(ctx)
    with edit_dream_state(ctx) as dream_state:
        result = promote_run(store, dream_state, dream_state.get_run(run_id), force=force)
    if result.status == "promoted":
        publish_changes(store, dream_state)
    summary = f"Promoted {run_id}: {', '.join(result.applied_ids)}."
    emit_result(
        ctx,
        result.dump_json_fields(),
        summary if result.applied else f"Nothing was promoted ({result.reason}). {result.detail}",
    )
    return int(result.status not in ("gated", "promoted"))


@define_command("dream-run rollback")
@click.argument("run_id", metavar="ID")
@click.option("--reason", default="The owner asked for it.", help="The reason to record.")
@click.option("--force", is_flag=True, help="Also mark an unpromoted run as rolled back, so that it is not repeated.")
def roll_back_promotion(ctx: Context, run_id: str, reason: str, force: bool) -> int:
    """Revert a promoted run atomically. A lesson that was edited since is skipped, and the exit code is 1."""
    store = LessonStore(ctx)
    with edit_dream_state(ctx) as dream_state:
        result = roll_back_run(store, dream_state.get_run(run_id), redact_text(reason), force=force)
    publish_changes(store, dream_state)
    emit_result(
        ctx,
        result.dump_json_fields(),
        f"Reverted {format_count(len(result.reversed_ids), 'lesson')}. {run_id} is {result.status}.",
    )
    if result.left:
        print_warning(
            f"Skipped the lessons edited after promotion: {', '.join(result.left)}. See `clawback lessons retire`."
        )
    return int(not result.rolled_back)


@define_command("dream-run observe", pausable=True)
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--all", "observe_all", is_flag=True, help="Evaluate every run under observation.")
@click.option("--apply", "ignore_window", is_flag=True, help="Roll back even before the window has elapsed.")
@click.option("--effect-score", type=click.FloatRange(-1, 1), help="Override the effect: 2 * success rate - 1.")
@click.option("--success-rate", type=click.FloatRange(0, 1), help="Override the success rate.")
@click.option("--retry-rate", type=click.FloatRange(0, 1), help="Override the recorded retry rate.")
@click.option("--sessions", type=click.IntRange(0), help="Override the number of conversations.")
def observe_promotions(
    ctx: Context, run_id: str | None, observe_all: bool, ignore_window: bool, **overrides: Any
) -> int:
    """Compare outcomes before and after a promotion. With autoRollback enabled, revert a regression."""
    if bool(run_id) == observe_all:
        raise click.UsageError("Exactly one of ID and --all is required.")
    if any(math.isnan(value or 0) for value in overrides.values()):
        raise click.UsageError("The value of --effect-score, --success-rate or --retry-rate is not a number.")
    store, is_rollback_enabled = LessonStore(ctx), load_config(ctx).dreaming.auto_rollback.enabled
    with edit_dream_state(ctx) as dream_state:
        runs = [dream_state.get_run(run_id)] if run_id else [run for run in dream_state.runs if run.observing]
        if run_id and runs[0].status != "promoted":
            raise ClawbackError(f"{run_id} is {runs[0].status}. Only a promoted run is observed.")
        results = list(
            observe_runs(store, dream_state, runs, ignore_window=ignore_window, overrides=MetricOverrides(**overrides))
        )
    if not all(run.observing for run in runs):
        publish_changes(store, dream_state)
    for result in results:
        observed_run_id, observation, rollback = result.run.dream_run_id, result.observation, result.rollback
        record = {
            "dreamRunId": observed_run_id,
            "status": result.run.status,
            "applied": bool(rollback and rollback.rolled_back),
        }
        record |= observation.dump_json_fields() | {"rollback": rollback and rollback.dump_json_fields()}
        emit_result(
            ctx, record, f"{observed_run_id}  {observation.decision}: {observation.reason}. It is {result.run.status}."
        )
        if observation.decision == "rollback" and not rollback:
            cause = (
                "its window has not elapsed; --apply does it now"
                if is_rollback_enabled
                else "dreaming.autoRollback is off"
            )
            print_stderr(f"{observed_run_id} was not rolled back: {cause}.")
    if not results:
        print_stderr("No run is being observed.")
    return int(any(result.rollback and not result.rollback.rolled_back for result in results))


@define_command("dream-run go-live")
def enable_live_mode(ctx: Context) -> None:
    """Enable promotion and automatic rollback in the config, and promote what passed in shadow mode.

    Exit with 1 unless shadow validation passes.
    """
    result = go_live(ctx)
    change_text = f", and has changed {format_count(len(result.applied_ids), 'lesson')}" * bool(result.applied_ids)
    summary = "A real run would go live" if ctx.dry_run else f"Dreaming is live{change_text}"
    record = {"live": not ctx.dry_run, "config": str(ctx.config_path), "settings": result.settings}
    revert_hint = f"To go back, set dreaming.candidateStore.shadow to true in {ctx.config_path}."
    emit_result(ctx, record | {"appliedIds": result.applied_ids}, f"{summary}. {revert_hint}")
    if not load_config(ctx).dreaming.enabled:
        print_stderr("No night is scheduled. `clawback install --dream` does that.")


main = Group(
    "dream-run",
    default=run_curation,
    help="Curate the lessons each night: propose, gate, promote, observe, and roll back what does harm.",
    commands=[
        run_curation,
        show_status,
        promote_candidates,
        roll_back_promotion,
        observe_promotions,
        show_report,
        replay_past_days,
        validate_shadow,
        enable_live_mode,
    ],
)

if __name__ == "__main__":
    main()
