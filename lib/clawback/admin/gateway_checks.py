"""Health checks of the shared components: the install, the config, the hooks, the plugin and the scheduler."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from clawback import __version__
from clawback.admin import host_setup
from clawback.admin.diagnosis import (
    CheckContext,
    Finding,
    Level,
    build_fixable_finding,
    build_ok_finding,
    get_latest_mtime,
    run_in_job_environment,
)
from clawback.admin.host_setup import CONTEXT_HOOK, HOOK_NAMES, PLUGIN_ID
from clawback.admin.jobs import JOBS
from clawback.admin.migration import list_enabled_addons
from clawback.admin.scheduler import SCHEDULERS, build_schedule_entries
from clawback.config.loading import load_config
from clawback.config.schedule import parse_time, parse_zone
from clawback.config.schema import Config
from clawback.core.context import Context, get_program_module
from clawback.core.errors import ClawbackError
from clawback.host.cli import HostError, call_gateway_rpc
from clawback.host.feed import Feed
from clawback.host.paths import get_plugin_address_path, has_history
from clawback.host.settings import get_agent_setting, get_host_config_path, get_host_setting, get_owner_addresses
from clawback.text.formatting import format_count, format_list, format_relative_time
from clawback.text.json_values import get_nested_value
from clawback.turns import Turn

# The plugin touches a marker at most once a minute, and a turn's first event may be stored after its hooks ran.
_MARKER_TOLERANCE = timedelta(minutes=2)
_RESTART_ADVICE = "Run `openclaw gateway restart`. If that does not help, look for `clawback` in `openclaw logs`."
_PLUGIN_KEY = f"plugins.entries.{PLUGIN_ID}"
_CONVERSATION_ACCESS_KEY = f"{_PLUGIN_KEY}.hooks.allowConversationAccess"
_EFFECTS_BY_DISABLED_KEY = {
    "plugins.enabled": "All plugins are switched off",
    f"{_PLUGIN_KEY}.enabled": "The plugin is switched off",
    _CONVERSATION_ACCESS_KEY: "The plugin may not see conversations",
    f"{_PLUGIN_KEY}.hooks.allowPromptInjection": "The plugin may not add lessons or messages to prompts",
}
_NON_CHANNEL_KEYS = ("defaults", "modelByChannel")


def check_install_record(check_ctx: CheckContext) -> Iterator[Finding]:
    state_dir, version = check_ctx.command_ctx.state_dir, check_ctx.installation.version
    if not state_dir.is_dir():
        yield Finding("error", f"There is no OpenClaw state directory at {state_dir}.", "Name yours with --state-dir.")
    elif not check_ctx.is_installed:
        yield Finding("error", f"Clawback is not installed in {state_dir}.", "Run `clawback install`.")
    elif version and version != __version__:
        advice = "Run `clawback install`, which updates hooks, plugin and jobs."
        yield Finding("warn", f"The install was made by Clawback {version}, and this is {__version__}.", advice)
    else:
        yield build_ok_finding(f"Clawback {__version__} is installed in {state_dir}.")
    if check_ctx.command_ctx.paused_flag.exists():
        message = "Clawback is paused: it learns nothing, gives no hints and enforces no rules."
        yield Finding("warn", message, "Run `clawback resume`.")


def check_config(check_ctx: CheckContext) -> Iterator[Finding]:
    path, config = check_ctx.ctx.config_path, load_config(check_ctx.ctx)
    warnings = [*list_config_warnings(config), *config.dreaming.list_deprecation_warnings()]
    if check_ctx.installation.config and not path.exists():
        advice = "Restore it, or run `clawback install --config FILE`."
        yield Finding("error", f"The config that the install names, {path}, is missing.", advice)
    elif not warnings:
        yield build_ok_finding(f"{path} is valid." if path.exists() else "There is no config file: the defaults apply.")
    for warning in warnings:
        yield Finding("warn", warning, f"Edit {path}.")


def list_config_warnings(config: Config) -> list[str]:
    """Return the invalid hours and schedules, which the loader accepts and which would fail only when used."""
    warnings = []
    for prefix, section in (("", config), ("thinking.", config.thinking), ("goals.", config.goals)):
        for key, value in (section.active_hours.model_dump() if section.active_hours else {}).items():
            try:
                if key != "timezone":
                    parse_time(value)
                elif value:
                    parse_zone(value)
            except ValueError as error:
                warnings.append(f"{prefix}activeHours.{key}: {error}.")
    errors_by_schedule: dict[str, str] = {}  # several jobs share one schedule
    for job in JOBS:
        try:
            job.get_cron_expression(config)
        except ClawbackError as error:
            errors_by_schedule.setdefault(job.get_schedule(config), str(error))
    return [*warnings, *errors_by_schedule.values()]


def check_python(check_ctx: CheckContext) -> Iterator[Finding]:
    if not (python_path := check_ctx.installation.python):
        return
    if not shutil.which(python_path):
        message = f"The Python that hooks and jobs run, {python_path}, no longer exists."
        yield build_fixable_finding("error", message, "record", "jobs")
    elif check_ctx.is_thorough:
        argv = [python_path, "-P", "-m", get_program_module("cli"), "--version"]
        try:
            version = run_in_job_environment(argv, check_ctx.installation.environment).strip().rpartition(" ")[2]
        except ClawbackError as error:
            yield build_fixable_finding("error", f"{python_path} cannot run Clawback: {error}", "record", "jobs")
            return
        if version == __version__:
            yield build_ok_finding(f"{python_path} runs this Clawback.")
        else:
            message = f"Hooks and jobs run Clawback {version} with {python_path}, and this is {__version__}."
            yield Finding("error", message, "Run `clawback install` from the one that you want to keep.")


def check_installed_files(check_ctx: CheckContext) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    ctx, findings = check_ctx.command_ctx, []
    for name in HOOK_NAMES:
        if difference := _describe_bundle_difference(name, host_setup.get_hook_directory(ctx, name)):
            findings.append(build_fixable_finding("error", f"The hook {name} {difference}.", "hooks"))
    if check_ctx.is_active and (
        difference := _describe_bundle_difference("skill", host_setup.get_skill_directory(ctx))
    ):
        findings.append(build_fixable_finding("warn", f"The skill {difference}.", "skill"))
    plugin_directory = host_setup.get_plugin_directory(ctx)
    if check_ctx.installation.plugin and (difference := _describe_bundle_difference("plugin", plugin_directory)):
        if host_setup.has_same_plugin_contracts(ctx):  # other capabilities need the user's consent
            findings.append(build_fixable_finding("error", f"The plugin {difference}.", "plugin"))
        else:
            advice = "Run `clawback install`, which shows what the plugin asks for. --no-plugin does without it."
            findings.append(Finding("error", f"The plugin {difference}.", advice))
    yield from findings or [build_ok_finding("The host has the files of this release.")]


def _describe_bundle_difference(bundle_name: str, directory: Path) -> str:
    if not directory.is_dir():
        return f"is missing from {directory.parent}"
    modified_paths = host_setup.list_modified_files(bundle_name, directory)
    return f"differs from this release's, in {format_list(modified_paths, 3)}" if modified_paths else ""


def check_addons(check_ctx: CheckContext) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    if addons := list_enabled_addons(check_ctx.command_ctx):
        message = f"Still enabled, so work is done twice: {', '.join(addon.name for addon in addons)}."
        yield Finding("warn", message, "Run `clawback install --replace`.")
    else:
        yield build_ok_finding("None of the add-ons that Clawback replaces is enabled.")


def check_gateway(check_ctx: CheckContext) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    status, has_plugin = check_ctx.plugin_status, check_ctx.installation.plugin
    if status and status.version != __version__:
        message = f"The gateway runs version {status.version} of the plugin, and this is {__version__}."
        yield Finding("error", message, "Run `clawback install`, and then `openclaw gateway restart`.")
    elif status:
        yield build_ok_finding(f"OpenClaw {status.host_version} is running, and the plugin answers.")
    elif not check_ctx.can_run_openclaw:
        advice = "Run `clawback doctor` with `openclaw` on PATH."
        if has_plugin:
            yield Finding("error", "The plugin does not answer: the gateway is down, or has not loaded it.", advice)
        else:
            yield Finding("unchecked", "Only `openclaw` can tell whether the gateway is running.", advice)
    else:
        try:
            call_gateway_rpc(check_ctx.command_ctx, "health")
        except HostError as error:
            yield Finding("error", f"The gateway does not answer. {error}", "Start it: `openclaw gateway start`.")
            return
        if has_plugin:
            advice = f"Fix the findings under `files` and `plugin`, if any. {_RESTART_ADVICE}"
            yield Finding("error", "The gateway is running, and has not loaded the plugin.", advice)
        else:
            yield build_ok_finding("The gateway is running.")


def check_hooks(check_ctx: CheckContext) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    settings = host_setup.read_extension_settings(check_ctx.command_ctx)
    injection_modes = {
        agent.agent: get_agent_setting(agent.state_dir, agent.agent, "contextInjection") or "always"
        for agent in check_ctx.all_agents
    }
    if advice_by_cause := dict(filter(None, (host_setup.explain_disabled_hook(settings, name) for name in HOOK_NAMES))):
        yield from (Finding("error", cause, advice) for cause, advice in advice_by_cause.items())
    elif host_setup.build_enable_patch(settings, with_plugin=False, is_reinstall=True):
        message = "The host's config does not list Clawback's hooks, so they are not loaded."
        yield build_fixable_finding("error", message, "enable")
    elif agent_ids := [agent_id for agent_id, mode in injection_modes.items() if mode != "always"]:
        message = f"`contextInjection` keeps AGENTS.md and the hook's text out of turns of {', '.join(agent_ids)}."
        level: Level = "warn" if "never" in injection_modes.values() else "unchecked"
        yield Finding(level, message, "Unless you want that, set it to `always`.")
    elif check_ctx.is_active:
        yield _check_marker(check_ctx, CONTEXT_HOOK, f"The hook {CONTEXT_HOOK}")


def check_plugin(check_ctx: CheckContext) -> Iterator[Finding]:
    if not check_ctx.is_installed:
        return
    if not check_ctx.installation.plugin:
        yield build_ok_finding("You chose --no-plugin, so there are no hints within a turn, and no rules are enforced.")
    elif host_setup.get_plugin_directory(check_ctx.command_ctx).is_dir():
        if findings := list(_check_plugin_settings(check_ctx.command_ctx)):
            yield from findings
        elif check_ctx.is_active:
            yield _check_marker(check_ctx, "plugin.before_prompt_build", "The plugin")


def _check_plugin_settings(ctx: Context) -> Iterator[Finding]:
    settings = host_setup.read_extension_settings(ctx)
    for key, effect in _EFFECTS_BY_DISABLED_KEY.items():
        if get_nested_value(settings, key.split(".")) is False:
            yield Finding("error", f"{effect}: `{key}` is false.", f"Run `openclaw config set {key} true`.")
    if get_nested_value(settings, _CONVERSATION_ACCESS_KEY.split(".")) is None:
        message = "The plugin may not see conversations: `allowConversationAccess` is missing."
        yield build_fixable_finding("error", message, "enable")
    if PLUGIN_ID not in (get_nested_value(settings, ("plugins", "allow")) or [PLUGIN_ID]):
        yield Finding("error", "`plugins.allow` leaves the plugin out.", f"Add `{PLUGIN_ID}` to it in openclaw.json.")
    if PLUGIN_ID in (get_nested_value(settings, ("plugins", "deny")) or []):
        yield Finding("error", "`plugins.deny` names the plugin.", "Remove it from that list in openclaw.json.")


def _check_marker(check_ctx: CheckContext, marker_name: str, subject: str) -> Finding:
    """Report a problem if an agent run with the current config started after the marker `marker_name` was touched."""
    ctx, fired_at = check_ctx.command_ctx, check_ctx.get_marker_time(marker_name)
    last_run_text = f"last ran {format_relative_time(fired_at, ctx.now)}" if fired_at else "has never run"
    start_time = max(check_ctx.active_since, fired_at + _MARKER_TOLERANCE) if fired_at else check_ctx.active_since
    # A scheduled job or a heartbeat can be configured to run without bootstrap files, and so without the hook.
    missed_run_start = _find_latest_run_start(check_ctx, start_time, is_human_only=marker_name == CONTEXT_HOOK)
    if not missed_run_start:
        state_text = f"{last_run_text}, and has missed no turn" if fired_at else "is on, and waits for a first turn"
        return build_ok_finding(f"{subject} {state_text}.")
    message = f"{subject} {last_run_text}, though a turn began {format_relative_time(missed_run_start, ctx.now)}."
    changed_at = get_latest_mtime([get_host_config_path(ctx.state_dir), get_plugin_address_path(ctx)])
    if changed_at and changed_at > missed_run_start:
        message += " Since then the gateway has restarted, or its config has changed."
        return Finding("warn", message, "Talk to the agent, and run `clawback doctor` again.")
    return Finding("error", message, _RESTART_ADVICE)


def _find_latest_run_start(check_ctx: CheckContext, since: datetime, *, is_human_only: bool) -> datetime | None:
    """Return the start of the latest run of any agent after `since`. Only sessions modified since then are read."""
    latest_start = since
    for ctx in filter(has_history, check_ctx.all_agents):
        with suppress(ClawbackError):  # `check_transcripts` reports unreadable transcripts
            for reader in Feed(ctx).iter_readers(newest_first=True, since=since.timestamp()):
                if reader.source.modified_time < latest_start.timestamp():
                    continue
                for turn in _filter_run_starts(reader):
                    if turn.speaker in ("owner", "other") or not is_human_only:
                        latest_start = max(latest_start, turn.started)
    return latest_start if latest_start > since else None


def _filter_run_starts(turns: Iterable[Turn]) -> Iterator[Turn]:
    """Yield the turns that start an agent run. Exclude chat commands, outbound messages, and messages during a run."""
    previous_run_end = None
    for turn in turns:
        is_agent_run = turn.request and turn.steps and not turn.request.startswith("/")
        if is_agent_run and (previous_run_end is None or turn.started > previous_run_end):
            yield turn
        previous_run_end = turn.ended + timedelta(minutes=1)


def check_schedule(check_ctx: CheckContext) -> Iterator[Finding]:
    ctx, installation = check_ctx.ctx, check_ctx.installation
    if not check_ctx.is_installed:
        return
    if not (backend := SCHEDULERS.get(installation.scheduler)):
        yield build_ok_finding("You chose no scheduler, so jobs run only when you or the agent start them.")
        return
    entries = build_schedule_entries(ctx, installation, load_config(ctx))
    if installation.scheduler == "openclaw" and not check_ctx.can_run_openclaw:
        advice = "Run `clawback doctor` with it on PATH."
        yield Finding("unchecked", f"Only `openclaw` can list {backend.title}.", advice)
        return
    states = backend.read_states(ctx, entries).items()
    missing_jobs = [job for entry, enabled_flags in states if not enabled_flags for job in entry.jobs]
    disabled_jobs = [
        job for entry, enabled_flags in states if enabled_flags and not any(enabled_flags) for job in entry.jobs
    ]
    duplicated_jobs = [job for entry, enabled_flags in states if sum(enabled_flags) > 1 for job in entry.jobs]

    def build_finding(level: Level, message: str) -> Finding:
        if disabled_jobs and installation.scheduler == "cron":  # rewriting the block would enable the disabled lines
            return Finding(level, message, "Run `clawback install`, which also enables the disabled ones.")
        return build_fixable_finding(level, message, "jobs")

    if disabled_jobs:
        advice = "Enable them there. In a crontab, remove the `#` before the line."
        yield Finding("warn", f"Disabled in {backend.title}: {format_list(disabled_jobs)}.", advice)
    if missing_jobs:
        yield build_finding("error", f"Missing or out of date in {backend.title}: {format_list(missing_jobs)}.")
    if duplicated_jobs:
        yield build_finding("warn", f"More than once in {backend.title}: {format_list(duplicated_jobs)}.")
    if not (missing_jobs or disabled_jobs or duplicated_jobs):
        job_count = sum(len(entry.jobs) for entry in entries)
        yield build_ok_finding(f"{format_count(job_count, 'job')} in {backend.title}.")


def check_owner(check_ctx: CheckContext) -> Iterator[Finding]:
    channels = list_enabled_channels(check_ctx.command_ctx)
    if owners := get_owner_addresses(check_ctx.command_ctx.state_dir):
        yield build_ok_finding(f"The owner is {format_list(owners)}.")
    elif channels:
        yield Finding(
            "warn",
            f"`commands.ownerAllowFrom` names nobody, so nobody is the owner on {format_list(channels)}: "
            "what you say there makes no rule or preference, and moves no trust.",
            f"Run `openclaw config set commands.ownerAllowFrom '[\"{channels[0]}:YOUR_ID\"]'`.",
        )
    else:
        yield build_ok_finding("No channel is on, so the owner is whoever uses webchat.")


def list_enabled_channels(ctx: Context) -> list[str]:
    channels: dict[str, Any] = get_host_setting(ctx.state_dir, "channels", {})
    return [
        name
        for name, channel in channels.items()
        if name not in _NON_CHANNEL_KEYS and isinstance(channel, dict) and channel.get("enabled") is not False
    ]


GATEWAY_CHECKS: dict[str, Callable[[CheckContext], Iterable[Finding]]] = {
    "install": check_install_record,
    "config": check_config,
    "python": check_python,
    "files": check_installed_files,
    "add-ons": check_addons,
    "gateway": check_gateway,
    "hooks": check_hooks,
    "plugin": check_plugin,
    "schedule": check_schedule,
    "owner": check_owner,
}
