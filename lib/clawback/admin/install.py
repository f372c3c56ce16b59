"""`clawback install`: resolve the options into a plan, and apply it as idempotent steps."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from clawback import __version__
from clawback.admin import agents_file, host_setup
from clawback.admin.diagnosis import apply_installed_config, has_default_config
from clawback.admin.job_runs import run_job
from clawback.admin.jobs import INITIAL_JOBS
from clawback.admin.migration import disable_addons, import_addon_settings, list_enabled_addons
from clawback.admin.scheduler import SCHEDULERS, build_schedule_entries, require_crontab
from clawback.admin.steps import (
    YES_ANSWERS,
    Step,
    acquire_setup_lock,
    format_details,
    preview_steps,
    prompt_user,
    report_step,
    run_steps,
)
from clawback.admin.uninstall import plan_plugin_removal, plan_settings_backup, plan_unscheduling
from clawback.admin.welcome import request_welcome
from clawback.config.editing import read_explicit_settings, save_settings
from clawback.config.loading import parse_config, read_config_file
from clawback.config.schema import Config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.processes import exit_on_sigterm
from clawback.core.stdio import print_stderr
from clawback.error_log.store import create_error_log, read_log_entries
from clawback.goals.lifecycle import sync_goal_skills
from clawback.goals.store import read_goals
from clawback.host.cli import patch_host_config
from clawback.host.installation import INSTALLATION, Installation, InstalledAgent, Scheduler, list_served_agents
from clawback.host.paths import get_agent_workspace, has_history, list_agent_ids, list_path_variables, require_state_dir
from clawback.host.settings import are_plugin_tools_sandboxed, get_host_config_path, get_include_paths
from clawback.interface.command import define_command
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count
from clawback.text.json_values import KeyPath, build_tree

type Settings = dict[KeyPath, Any]

_JOB_VARIABLES = (
    *("PATH", "PYTHONPATH", "LANG", "TZ", "ACE_MODEL"),
    *("OPENCLAW_HOME", "OPENCLAW_CONFIG_PATH", "OPENCLAW_WORKSPACE_DIR", "CLAUDE_CONFIG_DIR", "CODEX_HOME"),
)
_PUBLISH_KEY = ("lessons", "publishToAgents")
_DREAM_KEY = ("dreaming", "enabled")
# Shadow mode, with lessons that outlive their session and need no confirmation from a second agent.
_DREAM_DEFAULTS: Settings = {
    ("dreaming", "candidateStore", "enabled"): True,
    ("dreaming", "candidateStore", "shadow"): True,
    ("dreaming", "permissionBoundary", "targetScope"): "agent",
    ("dreaming", "prevalence", "personalSingleTenant"): True,
}
_PLUGIN_CAPABILITIES = (
    "conversation access: it reads prompts and replies, adds lessons, and can ask for a revision",
    "tool results: it adds a known fix to a failed call's result",
    "tool policy: it blocks calls that break a rule of yours",
    "your model and channels: Clawback's programs use them through a socket that only you can open",
    "agent tools: at your request, the agent manages lessons, rules, goals, watches and proposals",
)
_SANDBOX_NOTICE = (
    "Sandboxed sessions get lessons and rules, but not these tools, which run outside the sandbox.",
    'To offer them there, add "clawback" to tools.sandbox.tools.alsoAllow in openclaw.json.',
)


@dataclass(frozen=True)
class InstallOptions:
    """The command-line options. A field that is None retains the previous install's value."""

    scheduler: Scheduler | None = None
    plugin: bool | None = None
    agents: bool | None = None
    initiative: bool | None = None
    dream: bool | None = None


@dataclass(frozen=True)
class InstallPlan:
    ctx: Context
    previous: Installation
    installation: Installation
    new_settings: Settings  # to be written to clawback.json
    config: Config  # with `new_settings` applied

    @property
    def agents(self) -> list[Context]:
        return list_served_agents(self.ctx, self.installation)


def _set_state_dir_default(click_context: click.Context, _option: click.Parameter, home_directory: Path | None) -> None:
    if home_directory:
        click_context.default_map = {
            "state_dir": home_directory / ".openclaw" if (home_directory / ".openclaw").is_dir() else home_directory
        }


@define_command("clawback install")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option(
    "--scheduler",
    type=click.Choice(get_args(Scheduler), case_sensitive=False),
    help="What runs the jobs: your crontab, the gateway's command jobs, or nothing. [default: cron]",
)
@click.option("--initiative/--no-initiative", default=None, help="Think and propose unasked, which spends tokens.")
@click.option(
    "--dream/--no-dream",
    default=None,
    help="Curate lessons each night. Unless you have set them, it sets shadow mode, agent scope and a single owner.",
)
@click.option("--plugin/--no-plugin", default=None, help="Without the plugin, only hooks and jobs work.")
@click.option("--agents/--no-agents", default=None, help="With --no-agents, AGENTS.md is left alone from now on.")
@click.option("--replace", "should_replace", is_flag=True, help="Disable the add-ons that Clawback replaces.")
@click.option(
    "--openclaw-home",
    type=click.Path(path_type=Path, file_okay=False),
    is_eager=True,
    expose_value=False,
    callback=_set_state_dir_default,
    help="The state directory, or the home directory that contains .openclaw.",
)
def install_clawback(ctx: Context, yes: bool, should_replace: bool, **options: Any) -> int:
    """Put Clawback into OpenClaw: hooks, plugin, skill and scheduled jobs, for every agent.

    It shows what it will change and asks first. Run it again after an upgrade or to change an option; the other
    options keep their values. If a step fails, the others still run and the exit code is 1.

    \b
    Examples:
      clawback install --dry-run
      clawback install --yes --scheduler openclaw --dream
    """
    require_state_dir(ctx.state_dir)
    acquire_setup_lock(ctx)
    plan = resolve_install_plan(ctx, InstallOptions(**options))
    addons = list_enabled_addons(ctx)
    addon_names = ", ".join(addon.name for addon in addons)
    replacement_step = Step("add-ons", f"Disable {addon_names}, and their jobs.", partial(disable_addons, ctx, addons))
    overlap_notice = f"Clawback replaces {addon_names}. Work is done twice until you run `clawback install --replace`."
    steps = list_install_steps(plan)
    if plan.installation.scheduler == "cron" and not ctx.dry_run:
        require_crontab()

    print_stderr("Installing Clawback will:")
    preview_steps(ctx, [*steps, replacement_step] if addons and should_replace else steps)
    if ctx.dry_run:
        print_stderr("Nothing was changed.")
        if addons and not should_replace:
            print_stderr(overlap_notice)
        return 0
    if not yes:
        plan = _confirm_plan(
            plan, should_offer_initiative=options["initiative"] is None and not plan.installation.initiative
        )

    print_stderr("Installing. The `openclaw` commands can take a minute.")
    is_complete = run_steps(ctx, list_install_steps(plan))
    # The add-ons are disabled only once their replacement is fully installed.
    if addons and is_complete and (should_replace or (not yes and _confirm_replacement(addon_names))):
        is_complete, addons = run_steps(ctx, [replacement_step]), []
    _verify_install(plan.ctx)
    if addons:
        print_stderr(overlap_notice)
    if not is_complete:
        print_stderr("Installation incomplete. Resolve the failed steps and rerun `clawback install`.")
        return 1
    print_stderr("Next: send /clawback in your chat, or run `clawback lessons list` and `clawback status` here.")
    return 0


def _confirm_plan(plan: InstallPlan, *, should_offer_initiative: bool) -> InstallPlan:
    if should_offer_initiative:
        print_stderr("With initiative, the agent also thinks and proposes unasked, which spends tokens.")
    choices = "[y = yes, i = yes with initiative, N = no]" if should_offer_initiative else "[y/N]"
    answer = prompt_user(f"Go ahead? {choices}")
    if should_offer_initiative and answer == "i":
        return replace(plan, installation=plan.installation.model_copy(update={"initiative": True}))
    if answer not in YES_ANSWERS:
        raise ClawbackError("Nothing was changed. In a script, use --yes.")
    return plan


def _confirm_replacement(addon_names: str) -> bool:
    return prompt_user(f"Disable {addon_names}? `clawback uninstall` would enable them again. [y/N]") in YES_ANSWERS


def _verify_install(ctx: Context) -> None:
    verifiers = {"hook check": host_setup.verify_hook}
    if host_setup.get_plugin_directory(ctx).exists():
        verifiers["plugin check"] = host_setup.verify_plugin
    for name, verifier in verifiers.items():
        is_verified, message = verifier(ctx)
        report_step(ctx, name, "proven" if is_verified else "unproven", message)
        if not is_verified:
            break


def resolve_install_plan(ctx: Context, options: InstallOptions) -> InstallPlan:
    """Merge `options` with the previous install. Raise ClawbackError for an invalid config, before any change."""
    previous_installation = INSTALLATION.read_state(ctx)
    ctx = apply_installed_config(ctx, previous_installation)
    read_config_file(ctx.config_path)
    if not previous_installation.python and () in get_include_paths(ctx.state_dir):
        raise ClawbackError(
            f"{get_host_config_path(ctx.state_dir)} has a top-level $include, so OpenClaw refuses to add a plugin or "
            'hook to it. Include each section separately, as in `agents: {$include: "./agents.json5"}`, and retry.'
        )
    explicit_settings = read_explicit_settings(ctx)
    new_settings = _compute_new_settings(
        ctx, options, explicit_settings, is_first_install=not previous_installation.python
    )
    merged_settings = explicit_settings | new_settings

    variable_names = [*_JOB_VARIABLES, *list_path_variables(ctx.state_dir)]
    scheduler = options.scheduler or (previous_installation.scheduler if previous_installation.python else "cron")
    installation = previous_installation.model_copy(
        update={
            "python": sys.executable,
            "installed_at": previous_installation.installed_at or ctx.now,
            "version": __version__,
            "config": None if has_default_config(ctx) else str(ctx.config_path),
            "agents": _build_agent_records(ctx, previous_installation),
            "initiative": previous_installation.initiative if options.initiative is None else options.initiative,
            "dream": bool(merged_settings.get(_DREAM_KEY)),
            "plugin": previous_installation.plugin if options.plugin is None else options.plugin,
            "scheduler": scheduler,
            "schedulers_used": sorted({*previous_installation.schedulers_used, scheduler} - {"none"}),
            "environment": {name: os.environ[name] for name in variable_names if name in os.environ},
        }
    )
    config = parse_config(json.dumps(build_tree(merged_settings.items())).encode(), ctx.config_path)
    return InstallPlan(ctx, previous_installation, installation, new_settings, config)


def _compute_new_settings(
    ctx: Context, options: InstallOptions, explicit_settings: Settings, *, is_first_install: bool
) -> Settings:
    settings = import_addon_settings(ctx, explicit_settings) if is_first_install else {}
    settings.pop(_DREAM_KEY, None)  # dreaming consumes tokens, so only --dream enables it
    if options.agents is not None:
        settings[_PUBLISH_KEY] = options.agents
    if options.dream is not None and (options.dream or explicit_settings.get(_DREAM_KEY)):
        settings[_DREAM_KEY] = options.dream
    if options.dream:
        settings = {key: value for key, value in _DREAM_DEFAULTS.items() if key not in explicit_settings} | settings
    return {
        key: value for key, value in settings.items() if key not in explicit_settings or explicit_settings[key] != value
    }


def _build_agent_records(ctx: Context, previous_installation: Installation) -> dict[str, InstalledAgent]:
    agents = {agent.agent: agent for agent in list_served_agents(ctx, previous_installation)}
    if not _has_default_workspace(ctx) or ctx.agent not in agents:
        agents[ctx.agent] = ctx
    return {
        agent_id: _build_agent_record(agent, previous_installation.agents.get(agent_id))
        for agent_id, agent in agents.items()
    }


def _build_agent_record(ctx: Context, previous_record: InstalledAgent | None) -> InstalledAgent:
    return InstalledAgent(
        workspace=str(ctx.workspace),
        pinned=not (ctx.agent in list_agent_ids(ctx.state_dir) and _has_default_workspace(ctx)),
        had_file=previous_record.had_file if previous_record else agents_file.get_agents_file_path(ctx).exists(),
        had_block=previous_record.had_block
        if previous_record
        else agents_file.has_block(ctx, agents_file.LESSON_MARKERS),
    )


def _has_default_workspace(ctx: Context) -> bool:
    return ctx.workspace == get_agent_workspace(ctx.state_dir, ctx.agent).resolve()


def list_install_steps(plan: InstallPlan) -> list[Step]:
    planners = (_plan_records, _plan_extensions, _plan_workspaces, _plan_schedule, _plan_welcome)
    return [step for planner in planners for step in planner(plan)]


def _plan_records(plan: InstallPlan) -> Iterator[Step]:
    ctx = plan.ctx
    description = f"Record the install in {INSTALLATION.get_path(ctx)}."
    yield Step("record", description, partial(INSTALLATION.write_state, ctx, plan.installation), is_required=True)
    if plan.new_settings:
        lines = (f"{'.'.join(key)}: {json.dumps(value)}" for key, value in plan.new_settings.items())
        description = f"Set in {ctx.config_path}:{format_details(*lines)}"
        yield Step("config", description, partial(save_settings, ctx, plan.new_settings), is_required=True)


def _plan_extensions(plan: InstallPlan) -> Iterator[Step]:
    ctx = plan.ctx
    description = f"Copy the hooks {' and '.join(host_setup.HOOK_NAMES)} to {ctx.state_dir / 'hooks'}."
    yield Step("hooks", description, partial(host_setup.install_hooks, ctx))
    if not ctx.paused_flag.exists():
        description = f"Copy the skill that teaches the log's format to {host_setup.get_skill_directory(ctx)}."
        yield Step("skill", description, partial(host_setup.install_skill, ctx))
    yield from plan_settings_backup(ctx)
    if plan.installation.plugin:
        description = f"Install the plugin, and grant what it asks for:{format_details(*_PLUGIN_CAPABILITIES)}"
        if any(are_plugin_tools_sandboxed(ctx.state_dir, agent.agent, host_setup.PLUGIN_ID) for agent in plan.agents):
            description += format_details(*_SANDBOX_NOTICE)
        yield Step("plugin", description, partial(host_setup.install_plugin, ctx))
    else:
        yield from plan_plugin_removal(ctx)
    description = "Enable these in the host's config. No other hook is enabled or disabled."
    yield Step("enable", description, partial(_enable_extensions, plan))


def _enable_extensions(plan: InstallPlan) -> None:
    ctx = plan.ctx
    has_plugin = plan.installation.plugin and host_setup.get_plugin_directory(ctx).exists()
    settings, is_reinstall = host_setup.read_extension_settings(ctx), bool(plan.previous.python)
    patch_host_config(ctx, host_setup.build_enable_patch(settings, with_plugin=has_plugin, is_reinstall=is_reinstall))
    if not plan.installation.plugin:
        settings, includes = host_setup.read_extension_settings(ctx), get_include_paths(ctx.state_dir)
        patch_host_config(ctx, host_setup.build_disable_patch(settings, with_hooks=False, includes=includes))


def _plan_workspaces(plan: InstallPlan) -> Iterator[Step]:
    is_publishing = plan.config.lessons.publish_to_agents
    for ctx in plan.agents:
        path, step_name = agents_file.get_agents_file_path(ctx), f"auto-learning of {ctx.agent}"
        if is_publishing and plan.installation.scheduler == "none":
            description = f"Add an Auto-Learning section to {path}, by which the agent runs `ace-learn` itself."
            yield Step(step_name, description, partial(agents_file.add_auto_learning_section, ctx))
        elif is_publishing and agents_file.has_block(ctx, agents_file.AUTO_LEARNING_MARKERS):
            remove_section = partial(agents_file.remove_block, ctx, agents_file.AUTO_LEARNING_MARKERS)
            yield Step(step_name, f"Remove the Auto-Learning section from {path}.", remove_section)
        description = f"Create what is missing of {ctx.workspace / '.learnings'}, and read the history without a model."
        if is_publishing:
            description += format_details("Lessons that are fit for anyone to see go into a marked block of AGENTS.md.")
        yield Step(f"history of {ctx.agent}", description, partial(_read_history, ctx))


def _read_history(ctx: Context) -> str:
    create_error_log(ctx)
    sync_goal_skills(ctx, read_goals(ctx))  # restores the skills that an uninstall removed
    if ctx.paused_flag.exists():
        agents_file.clear_blocks(ctx)
        return "It will be read after `clawback resume`."
    exit_on_sigterm()
    jobs = INITIAL_JOBS if has_history(ctx) else ()
    runs = [run_job(ctx, job.name, job.program, job.arguments, job.timeout_minutes) for job in jobs]
    agents_file.fill_blocks(ctx)
    if errors := [run.error for run in runs if run and run.error]:
        raise ClawbackError(errors[0])
    if not runs:
        return "This agent has had no conversation yet."
    lesson_count_text = format_count(len(LessonStore(ctx).load_changes().list_live_lessons()), "lesson")
    entry_count_text = format_count(len(read_log_entries(ctx, "ERR")), "entry", "entries")
    return f"{lesson_count_text} so far, and {entry_count_text} in ERRORS.md."


def _plan_schedule(plan: InstallPlan) -> Iterator[Step]:
    ctx, installation = plan.ctx, plan.installation
    for scheduler in installation.schedulers_used:
        if scheduler != installation.scheduler:
            yield plan_unscheduling(ctx, scheduler)
    if backend := SCHEDULERS.get(installation.scheduler):
        entries = build_schedule_entries(ctx, installation, plan.config)
        details = format_details(
            *(f"{entry.schedule:<14}{', '.join(entry.jobs)}" for entry in entries),
            "Jobs call a model only when there is something new, within `model.dailyTokens`.",
        )
        yield Step("jobs", f"Schedule in {backend.title}:{details}", partial(backend.write_entries, ctx, entries))


def _plan_welcome(plan: InstallPlan) -> Iterator[Step]:
    if plan.installation.plugin and not plan.previous.python:
        description = "Schedule one chat message, due within an hour, with what was learned from the history."
        yield Step("welcome", description, partial(request_welcome, plan.ctx))
