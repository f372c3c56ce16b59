"""Which of the agent's note files the host creates, loads into a run, and truncates."""

from pathlib import Path
from typing import Literal

from clawback.core.context import Context
from clawback.host.paths import has_history
from clawback.host.sessions import parse_session_key
from clawback.host.settings import get_agent_setting, get_host_setting
lazy from clawback.host.feed import list_host_sources
lazy from clawback.host.installation import get_install_time
lazy from clawback.turns import Speaker

RunKind = Literal["direct", "heartbeat", "job", "subagent"]


NOTE_FILES = ("AGENTS.md", "USER.md", "MEMORY.md")
_LOADED_FILES: dict[RunKind, tuple[str, ...]] = {
    "direct": NOTE_FILES,
    "heartbeat": NOTE_FILES,
    "job": ("AGENTS.md", "USER.md"),
    "subagent": ("AGENTS.md",),
}
_DEFAULT_MAX_CHARS = 20_000
_USER_FILE_MAX_CHARS = 4000
_TRUNCATION_MARKER_CHARS = 130


def get_note_paths(ctx: Context) -> list[Path]:
    return [ctx.workspace / name for name in NOTE_FILES]


def get_run_kind(session_key: str, speaker: Speaker) -> RunKind:
    """Classify a run by `session_key`, as the host does. A subagent's result in the parent session is a direct run."""
    match parse_session_key(session_key).speaker:
        case "cron":
            return "job"
        case "subagent":
            return "subagent"
    return "heartbeat" if speaker == "heartbeat" else "direct"


def list_loaded_files(ctx: Context, run_kind: RunKind) -> tuple[str, ...]:
    """Return the names of the note files that every run of `run_kind` has in its system prompt."""
    if get_agent_setting(ctx.state_dir, ctx.agent, "contextInjection") not in (None, "always"):
        return ()
    if run_kind == "heartbeat" and get_agent_setting(ctx.state_dir, ctx.agent, "heartbeat.lightContext"):
        return ()
    return _LOADED_FILES[run_kind]


def get_loaded_parts(ctx: Context, file_name: str, text: str) -> list[str]:
    """Return the substrings of `text` in the prompt: all of it, or a prefix and a suffix if it exceeds the limit."""
    max_chars = get_bootstrap_max_chars(ctx.state_dir, ctx.agent)
    if file_name == "USER.md":
        max_chars = min(max_chars, _USER_FILE_MAX_CHARS)
    text = text.rstrip()
    if count_utf16_units(text) <= max_chars:
        return [text]
    prefix_ratio, suffix_ratio = (0.45, 0.15) if file_name == "AGENTS.md" else (0.75, 0.25)
    char_budget = max(max_chars - _TRUNCATION_MARKER_CHARS, 0)
    code_units = text.encode("utf-16-le", "replace")  # the host counts UTF-16 code units
    prefix_bytes = code_units[: 2 * int(char_budget * prefix_ratio)]
    suffix_bytes = code_units[len(code_units) - 2 * int(char_budget * suffix_ratio) :]
    return [part.decode("utf-16-le", "replace") for part in (prefix_bytes, suffix_bytes)]


def get_bootstrap_max_chars(state_dir: Path, agent: str) -> int:
    """Return the number of characters of a note file above which the host truncates it."""
    return int(get_agent_setting(state_dir, agent, "bootstrapMaxChars") or _DEFAULT_MAX_CHARS)


def count_utf16_units(text: str) -> int:
    """Return the length of `text` as the host measures it, in UTF-16 code units."""
    return len(text.encode("utf-16-le", "replace")) // 2


def is_seeding_pending(ctx: Context) -> bool:
    """Return whether creation of the host's default AGENTS.md is pending. An existing file prevents it."""
    if (ctx.workspace / "AGENTS.md").exists() or not get_install_time(ctx):
        return False
    if get_host_setting(ctx.state_dir, "agents.defaults.skipBootstrap"):
        return False
    return not (has_history(ctx) and list_host_sources(ctx))
