"""`clawback uninstall`. Its steps are derived from the on-disk state, so they also revert an interrupted install."""

import glob
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

from clawback.admin import agents_file, host_setup
from clawback.admin.migration import list_enabled_addons, reenable_addons
from clawback.admin.scheduler import CRON_LOG_NAME, SCHEDULERS, has_crontab_block
from clawback.admin.steps import (
    YES_ANSWERS,
    Step,
    acquire_setup_lock,
    format_details,
    preview_steps,
    prompt_user,
    run_steps,
)
from clawback.admin.upgrade import DERIVED_PATTERNS, list_configured_paths
from clawback.autonomy.audits import AUDITS, remove_audit_jobs
from clawback.config.loading import load_config, use_last_good_config
from clawback.core.context import CONFIG_NAME, Context
from clawback.core.errors import ClawbackError
from clawback.core.files import read_text, remove_empty_directory
from clawback.core.state import CORRUPT_INFIX
from clawback.core.stdio import print_stderr
from clawback.error_log.layout import get_learnings_directory, get_page_path
from clawback.error_log.ledger import is_sweep_entry
from clawback.error_log.store import PAGE_HEADERS, edit_page, read_log_entries
from clawback.goals.lifecycle import list_goal_skill_paths, withdraw_goal_skills
from clawback.goals.store import get_goals_path
from clawback.host.cli import patch_host_config
from clawback.host.installation import INSTALLATION, Installation, Scheduler, list_served_agents
from clawback.host.paths import get_marker_path
from clawback.host.runtimes.registry import is_agent_shell
from clawback.host.settings import get_include_paths
from clawback.interface.command import define_command
from clawback.lessons.publishing import get_skillbook_directory
from clawback.text.formatting import format_list
from clawback.text.json_values import Tree

_HOST_CONFIG_BACKUP_PREFIX = "openclaw.json."  # these files have the only copy of the comments that the host dropped


@define_command("clawback uninstall", standalone=True)
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--purge", is_flag=True, help="Also delete lessons, rules, goals, logs and the config, for every agent.")
def uninstall_clawback(ctx: Context, yes: bool, purge: bool) -> int:
    """Remove what `clawback install` added. Without --purge, your data and the config stay.

    \b
    Examples:
      clawback uninstall --dry-run
      clawback uninstall --purge
    """
    if purge and is_agent_shell():
        raise ClawbackError("Only the owner can delete Clawback's data. Run this in a terminal of your own.")
    acquire_setup_lock(ctx)
    installation = INSTALLATION.read_state(ctx)
    steps = list_uninstall_steps(ctx, installation)
    purge_steps, kept_paths = plan_purge(ctx, installation) if purge else ([], [])
    if not (steps or purge_steps or installation.python):
        print_stderr(f"Clawback is not installed in {ctx.state_dir}.")
        return 0
    print_stderr("Uninstalling Clawback will:")
    preview_steps(ctx, [*steps, *purge_steps])
    if kept_paths:
        print_stderr(f"Retaining these files, since an add-on of yours uses them too: {format_list(kept_paths, 20)}.")
    if ctx.dry_run:
        print_stderr("Nothing was changed.")
        return 0
    question = "This cannot be undone. To go ahead, type purge" if purge else "Go ahead? [y/N]"
    if not yes and prompt_user(question) not in (("purge",) if purge else YES_ANSWERS):
        raise ClawbackError("Nothing was changed. In a script, use --yes.")
    print_stderr("Uninstalling. The `openclaw` commands can take a minute.")
    # The purge runs only once no job can write, and is planned again because `steps` write files.
    if not run_steps(ctx, steps) or (purge and not run_steps(ctx, plan_purge(ctx, installation)[0])):
        print_stderr("Uninstallation incomplete. Resolve the failed steps and rerun `clawback uninstall`.")
        return 1
    _delete_install_record(ctx)
    if purge:
        print_stderr("Clawback is uninstalled, and its data is deleted.")
    else:
        print_stderr(
            "Clawback is uninstalled. Config and data are retained: `clawback uninstall --purge` deletes them."
        )
    return 0


def list_uninstall_steps(ctx: Context, installation: Installation) -> list[Step]:
    agents = list_served_agents(ctx, installation)
    steps = [plan_unscheduling(ctx, scheduler) for scheduler in installation.schedulers_used]
    if not installation.python and has_crontab_block(ctx):  # the crontab outlives a deleted state directory
        steps.append(plan_unscheduling(ctx, "cron"))
    for agent in agents:
        if any(audit.scheduled for audit in AUDITS.read_state(agent).audits.values()):
            description = f"Remove the weekly audits of agent {agent.agent} from the host's scheduler."
            steps.append(Step(f"audits of {agent.agent}", description, partial(remove_audit_jobs, agent)))
    steps += _plan_extension_removal(ctx, installation)
    for agent in agents:
        use_last_good_config(agent, saves_copy=False)
        if list_goal_skill_paths(agent) and (installation.python or steps):
            description = f"Withdraw the skills of the goals of agent {agent.agent}, which call the plugin's tools."
            steps.append(Step(f"goal skills of {agent.agent}", description, partial(withdraw_goal_skills, agent)))
    if installation.switched_off:
        description = f"Enable the add-ons again: {', '.join(installation.switched_off)}."
        steps.append(Step("add-ons", description, partial(reenable_addons, ctx)))
    for agent in list_served_agents(ctx, installation):
        steps += _plan_block_removal(agent, installation)
    return [*plan_settings_backup(ctx), *steps] if steps else []


def plan_unscheduling(ctx: Context, scheduler: Scheduler) -> Step:
    backend = SCHEDULERS[scheduler]

    def remove_jobs() -> None:
        backend.write_entries(ctx, [])
        with INSTALLATION.edit_state(ctx) as installation:
            installation.schedulers_used = [name for name in installation.schedulers_used if name != scheduler]

    return Step(f"jobs in {backend.title}", f"Remove Clawback's jobs from {backend.title}.", remove_jobs)


def plan_plugin_removal(ctx: Context) -> Iterator[Step]:
    if host_setup.get_plugin_directory(ctx).exists():
        yield Step("plugin", "Uninstall the plugin.", partial(host_setup.remove_plugin, ctx))


def plan_settings_backup(ctx: Context) -> Iterator[Step]:
    if data := host_setup.read_commented_settings(ctx):
        description = "Keep a copy of openclaw.json, since OpenClaw drops its comments when it writes that file."
        create_backup = partial(host_setup.back_up_settings, ctx, data)
        yield Step("copy of openclaw.json", description, create_backup, is_required=True)


def _plan_extension_removal(ctx: Context, installation: Installation) -> Iterator[Step]:
    has_hooks = any((host_setup.get_hook_directory(ctx, name) / "HOOK.md").exists() for name in host_setup.HOOK_NAMES)

    def build_patch() -> Tree:
        return host_setup.build_disable_patch(
            host_setup.read_extension_settings(ctx),
            with_hooks=has_hooks or bool(installation.python),  # otherwise the entries belong to the user's hook pack
            includes=get_include_paths(ctx.state_dir),
        )

    yield from plan_plugin_removal(ctx)
    # `openclaw plugins uninstall` leaves an entry with `enabled: false`, so the patch is built again afterwards.
    if build_patch() or host_setup.get_plugin_directory(ctx).exists():
        description = "Remove Clawback's entries from openclaw.json."
        yield Step("disable", description, lambda: patch_host_config(ctx, build_patch()))
    if has_hooks:
        yield Step("hooks", "Remove the hooks.", partial(host_setup.remove_hooks, ctx))
    if (host_setup.get_skill_directory(ctx) / "SKILL.md").exists():
        yield Step("skill", "Remove the skill.", partial(host_setup.remove_skill, ctx))


def _plan_block_removal(ctx: Context, installation: Installation) -> Iterator[Step]:
    """Yield the steps that remove the blocks from AGENTS.md, except a lesson block that predates the install."""
    path = agents_file.get_agents_file_path(ctx)
    had_block = ctx.agent in installation.agents and installation.agents[ctx.agent].had_block
    titles = {agents_file.AUTO_LEARNING_MARKERS: "Auto-Learning section"}
    if had_block and ctx.paused_flag.exists():
        description = f"Restore the lessons that pausing removed from {path}."
        yield Step(f"lessons of {ctx.agent}", description, partial(_restore_paused_block, ctx))
    elif installation.python and not had_block:
        titles[agents_file.LESSON_MARKERS] = "block of lessons"
    for markers in agents_file.list_blocks_reversed(ctx, titles):
        remove_block = partial(agents_file.remove_block, ctx, markers)
        yield Step(f"{titles[markers]} of {ctx.agent}", f"Remove the {titles[markers]} from {path}.", remove_block)


def _restore_paused_block(ctx: Context) -> None:
    ctx.paused_flag.unlink(missing_ok=True)
    agents_file.fill_blocks(ctx)


def _delete_install_record(ctx: Context) -> None:
    """Delete the install record and the markers. Call only after all steps succeed: a retry needs the record."""
    for name in ("install.json", "last-good/install.json.copy", CRON_LOG_NAME, ctx.paused_flag.name):
        (ctx.gateway_dir / name).unlink(missing_ok=True)
    if (marker_directory := get_marker_path(ctx, "")).exists():
        shutil.rmtree(marker_directory)
    remove_empty_directory(ctx.gateway_dir / "last-good")
    remove_empty_directory(ctx.gateway_dir)


def plan_purge(ctx: Context, installation: Installation) -> tuple[list[Step], list[Path]]:
    """Return the steps of `--purge`, and the existing files that are kept because an add-on uses them."""
    has_addon = bool(installation.switched_off or list_enabled_addons(ctx))
    steps: list[Step] = []
    kept_paths: list[Path] = []
    for agent in {agent.workspace: agent for agent in (ctx, *list_served_agents(ctx, installation))}.values():
        use_last_good_config(agent, saves_copy=False)
        skillbook_directory, log_directory = get_skillbook_directory(agent), get_learnings_directory(agent)
        has_ace_skill = (skillbook_directory / "SKILL.md").exists()
        paths = [agent.private_dir, get_goals_path(agent).parent / "withdrawn"]
        (kept_paths if has_addon else paths).extend(_list_addon_format_files(agent))
        (kept_paths if has_ace_skill else paths).extend(sorted(skillbook_directory.glob("ace_skillbook.*")))
        if log_directory.is_dir() and (_has_sweep_entries(agent) or _is_log_empty(agent)):
            description = f"Delete the failures that Clawback logged in {log_directory}. Other entries stay."
            steps.append(Step(f"log of {agent.agent}", description, partial(_purge_log, agent)))
        steps += _plan_deletion(f"data of {agent.agent}", paths, agent.workspace)
    shared_paths = (path for path in ctx.gateway_dir.glob("*") if not path.name.startswith(_HOST_CONFIG_BACKUP_PREFIX))
    steps += _plan_deletion("settings", [ctx.state_dir / CONFIG_NAME, *sorted(shared_paths)], ctx.state_dir)
    return steps, kept_paths


def _list_addon_format_files(ctx: Context) -> list[Path]:
    """Return the files whose paths and formats the replaced add-ons share, with their archives and corrupt copies."""
    paths = {path for pattern in DERIVED_PATTERNS for path in ctx.workspace.glob(pattern)}
    for path in map(ctx.resolve_path, list_configured_paths(load_config(ctx).model_dump())):
        name, stem = glob.escape(path.name), glob.escape(path.stem)
        for pattern in (name, f"{name}.old", f"{name}{CORRUPT_INFIX}*", f"{stem}-archive-*", f"{stem}-history.jsonl"):
            paths.update(path.parent.glob(pattern))
    return sorted(filter(Path.is_file, paths))


def _plan_deletion(step_name: str, paths: list[Path], root_directory: Path) -> Iterator[Step]:
    if existing_paths := [str(path) for path in paths if path.exists()]:
        description = f"Delete permanently:{format_details(*existing_paths)}"
        yield Step(step_name, description, partial(_delete_paths, paths, root_directory))


def _delete_paths(paths: list[Path], root_directory: Path) -> None:
    """Delete `paths`, and each parent directory below `root` that becomes empty."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path.resolve())
        path.unlink(missing_ok=True)
        for directory in path.parents:
            if directory != root_directory and directory.is_relative_to(root_directory):
                remove_empty_directory(directory)


def _has_sweep_entries(ctx: Context) -> bool:
    return any(map(is_sweep_entry, read_log_entries(ctx, "ERR")))


def _is_log_empty(ctx: Context) -> bool:
    """Return whether `.learnings/` contains only the headers that `create_error_log` wrote."""
    headers = {get_page_path(ctx, kind): header for kind, header in PAGE_HEADERS.items()}
    if any(path not in headers and path.name != ".gitignore" for path in get_learnings_directory(ctx).iterdir()):
        return False
    return all(read_text(path).strip() in ("", header.strip()) for path, header in headers.items())


def _purge_log(ctx: Context) -> None:
    with edit_page(ctx, "ERR") as page:
        for entry in filter(is_sweep_entry, page.entries):
            page.replace_entry(entry, None)
    if _is_log_empty(ctx):
        _delete_paths([get_learnings_directory(ctx)], ctx.workspace)
