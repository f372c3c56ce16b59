"""Clawback's extensions in the host: copy the hooks, skill and plugin, enable them, and verify that they run."""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clawback.core.context import PAUSED_MESSAGE, Context
from clawback.core.files import get_bundled_directory, remove_empty_directory, write_file_atomically
from clawback.core.stdio import print_warning
from clawback.host.cli import HostError, call_gateway_rpc, run_openclaw
from clawback.host.gateway import GatewayError, ping_plugin
from clawback.host.paths import get_marker_path
from clawback.host.settings import get_host_config_path, get_host_setting
from clawback.text.json_values import KeyPath, Tree, build_tree, get_nested_value

CONTEXT_HOOK = "clawback-context"
HOOK_NAMES = ("clawback-sweep", CONTEXT_HOOK)
PLUGIN_ID = "clawback"
_HOOKS_KEY = ("hooks", "internal")
_PLUGIN_KEY = ("plugins", "entries", PLUGIN_ID)
# The gateway reloads a changed config asynchronously.
_MAX_ATTEMPTS, _ATTEMPT_TIMEOUT_SECONDS = 3, 6
_RESTART_ADVICE = "Run `openclaw gateway restart`, and then `clawback doctor`."


class Verification(NamedTuple):
    is_verified: bool
    message: str


def get_hook_directory(ctx: Context, name: str) -> Path:
    return ctx.state_dir / "hooks" / name


def get_skill_directory(ctx: Context) -> Path:
    return ctx.state_dir / "skills" / "clawback"


def get_plugin_directory(ctx: Context) -> Path:
    return ctx.state_dir / "extensions" / PLUGIN_ID


def list_modified_files(bundle_name: str, directory: Path) -> list[Path]:
    """Return the files of the bundled hook, skill or plugin that are missing from `directory` or differ there."""
    return sorted(path for path, _ in _read_bundle(bundle_name).items() - _read_directory(directory).items())


def install_hooks(ctx: Context) -> str | None:
    is_upgrade = get_hook_directory(ctx, HOOK_NAMES[0]).exists()
    change_flags = [_copy_bundle(name, get_hook_directory(ctx, name)) for name in HOOK_NAMES]
    return "Restart the gateway to load their new code." if is_upgrade and any(change_flags) else None


def remove_hooks(ctx: Context) -> None:
    for name in HOOK_NAMES:
        _remove_bundle(name, get_hook_directory(ctx, name))


def install_skill(ctx: Context) -> None:
    _copy_bundle("skill", get_skill_directory(ctx))


def remove_skill(ctx: Context) -> None:
    _remove_bundle("skill", get_skill_directory(ctx))


def install_plugin(ctx: Context) -> str | None:
    """Install through `openclaw`, which records the user's consent and updates `plugins.allow`."""
    if not list_modified_files("plugin", get_plugin_directory(ctx)):
        return "It is up to date."
    source_directory = get_bundled_directory("hooks") / "plugin"
    run_openclaw(ctx, "plugins", "install", str(source_directory), "--force", "--accept-capabilities")
    return None


def remove_plugin(ctx: Context) -> None:
    run_openclaw(ctx, "plugins", "uninstall", PLUGIN_ID, "--force")


def has_same_plugin_contracts(ctx: Context) -> bool:
    """Return whether the installed plugin requests exactly the capabilities of the bundled one."""
    try:
        installed_contracts, bundled_contracts = map(
            _read_contracts, (get_plugin_directory(ctx), get_bundled_directory("hooks") / "plugin")
        )
    except OSError, ValueError, KeyError:
        return False
    return bool(installed_contracts == bundled_contracts)


def _read_contracts(plugin_directory: Path) -> Any:
    return json.loads((plugin_directory / "openclaw.plugin.json").read_bytes())["contracts"]


def _read_bundle(name: str) -> dict[Path, bytes]:
    return _read_directory(get_bundled_directory("hooks") / name)


def _read_directory(directory: Path) -> dict[Path, bytes]:
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _copy_bundle(name: str, target_directory: Path) -> bool:
    """Copy the bundle `name` to `target_directory`, and return whether a file changed."""
    change_flags = [
        write_file_atomically(target_directory / path, data, mode=0o644) for path, data in _read_bundle(name).items()
    ]
    return any(change_flags)


def _remove_bundle(name: str, target_directory: Path) -> None:
    # Uninstall detects a bundle by its manifest. Deleting that last lets a retry finish an interrupted removal.
    for path in sorted(_read_bundle(name), key=lambda path: path.name in ("HOOK.md", "SKILL.md")):
        (target_directory / path).unlink(missing_ok=True)
    remove_empty_directory(target_directory)
    remove_empty_directory(target_directory.parent)


def read_commented_settings(ctx: Context) -> bytes | None:
    """Return openclaw.json unless it is strict JSON. The host strips comments on each write."""
    path = get_host_config_path(ctx.state_dir)
    data = path.read_bytes() if path.exists() else b"{}"
    try:
        json.loads(data)
    except ValueError:
        return data
    return None


def back_up_settings(ctx: Context, data: bytes) -> str:
    backup_path = ctx.gateway_dir / f"openclaw.json.{ctx.now:%Y%m%dT%H%M%SZ}"
    ctx.gateway_dir.mkdir(mode=0o700, exist_ok=True)
    write_file_atomically(backup_path, data)
    return f"It is {backup_path}."


def read_extension_settings(ctx: Context) -> Tree:
    return {key: value for key in ("hooks", "plugins", "skills") if (value := get_host_setting(ctx.state_dir, key))}


def build_enable_patch(settings: Tree, *, with_plugin: bool, is_reinstall: bool) -> Tree:
    """Return the patch that enables the hooks and the plugin. `is_reinstall` preserves `false` values.

    While `hooks.internal.enabled` is true and there is no entry, the host loads every hook. The first entry turns the
    entries into an allowlist. So the patch never sets that flag, and adds no entry in that state.
    """
    hooks = get_nested_value(settings, _HOOKS_KEY) or {}
    keys: list[KeyPath] = []
    if hooks.get("enabled") is not True or hooks.get("entries"):
        keys += [(*_HOOKS_KEY, "entries", name, "enabled") for name in HOOK_NAMES]
    if with_plugin:
        keys += [(*_PLUGIN_KEY, "enabled"), (*_PLUGIN_KEY, "hooks", "allowConversationAccess")]
    kept_values = (True, False) if is_reinstall else (True,)
    return build_tree((key, True) for key in keys if get_nested_value(settings, key) not in kept_values)


def build_disable_patch(settings: Tree, *, with_hooks: bool = True, includes: Sequence[KeyPath] = ()) -> Tree:
    """Return the patch that deletes Clawback's entries and the sections that they leave empty.

    The sections in `includes` are kept, because the host refuses to delete an `$include`.
    """
    keys: list[KeyPath] = [_PLUGIN_KEY]
    if with_hooks:
        keys += [(*_HOOKS_KEY, "entries", name) for name in HOOK_NAMES]
        hooks = get_nested_value(settings, _HOOKS_KEY) or {}
        if hooks.get("enabled") and hooks.get("entries") and hooks["entries"].keys() <= set(HOOK_NAMES):
            keys.append((*_HOOKS_KEY, "enabled"))  # `openclaw hooks enable` sets it, and alone it loads every hook
    return _build_deletion_patch(settings, build_tree((key, None) for key in keys), includes)


def _build_deletion_patch(settings: Tree, deletions: Tree, includes: Sequence[KeyPath]) -> Tree:
    patch: Tree = {}
    for key in deletions.keys() & settings.keys():
        child_includes = [path[1:] for path in includes if path[:1] == (key,)]
        if deletions[key] is None:
            patch[key] = None
        elif child_patch := _build_deletion_patch(settings[key], deletions[key], child_includes):
            is_emptied = child_patch.keys() == settings[key].keys() and not any(child_patch.values())
            patch[key] = None if is_emptied and not child_includes else child_patch
    return patch


def explain_disabled_hook(settings: Tree, name: str) -> tuple[str, str] | None:
    """Return the cause and the remediation message if the hook `name` is disabled, or else None."""
    command = f"`openclaw hooks enable {name}`"
    if get_nested_value(settings, (*_HOOKS_KEY, "enabled")) is False:
        advice = f"Enabling them may start other hooks too, so that is left to you: {command}."
        return "All hooks are off in the host's config.", advice
    if get_nested_value(settings, (*_HOOKS_KEY, "entries", name, "enabled")) is False:
        return f"{name} is switched off.", f"Run {command}."
    return None


def verify_hook(ctx: Context) -> Verification:
    """Trigger the context hook in the running gateway without a model call, and verify that it ran."""
    if ctx.paused_flag.exists():
        return Verification(False, PAUSED_MESSAGE)
    if explanation := explain_disabled_hook(read_extension_settings(ctx), CONTEXT_HOOK):
        return Verification(False, " ".join(explanation))
    try:
        has_fired = _trigger_context_hook(ctx)
    except HostError as error:
        if "pairing required" in str(error):
            return Verification(False, "The gateway requires approval of this client: see `openclaw devices list`.")
        return Verification(False, f"The gateway did not answer. Start it, then run `clawback doctor`. ({error})")
    if has_fired:
        return Verification(True, f"{CONTEXT_HOOK} fired in the gateway.")
    return Verification(False, f"The gateway has not loaded {CONTEXT_HOOK}. {_RESTART_ADVICE}")


def verify_plugin(ctx: Context) -> Verification:
    def get_plugin_error() -> str:
        try:
            return "" if ping_plugin(ctx).conversation_access else "The plugin has no conversation access yet."
        except GatewayError:
            return "The plugin does not answer yet."

    if _wait_until(lambda: not get_plugin_error(), _MAX_ATTEMPTS * _ATTEMPT_TIMEOUT_SECONDS):
        return Verification(True, "The plugin answers.")
    return Verification(False, f"{get_plugin_error()} {_RESTART_ADVICE}")


def _trigger_context_hook(ctx: Context) -> bool:
    """Send `/context list`, which loads the bootstrap files without a model call. Return whether the hook fired."""
    marker_path = get_marker_path(ctx, CONTEXT_HOOK)
    session_key = f"agent:{ctx.agent}:clawback-probe"

    def get_marker_mtime() -> int:
        return marker_path.stat().st_mtime_ns if marker_path.exists() else 0

    initial_mtime, has_fired = get_marker_mtime(), False
    for _ in range(_MAX_ATTEMPTS):
        request_id = uuid.uuid4().hex
        call_gateway_rpc(ctx, "chat.send", sessionKey=session_key, message="/context list", idempotencyKey=request_id)
        if has_fired := _wait_until(lambda: get_marker_mtime() != initial_mtime, _ATTEMPT_TIMEOUT_SECONDS):
            break
    try:
        call_gateway_rpc(ctx, "sessions.delete", key=session_key)
    except HostError as error:
        print_warning(f"Cannot delete probe session {session_key}; verification is unaffected. ({error})")
    return has_fired


def _wait_until(predicate: Callable[[], bool], timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
