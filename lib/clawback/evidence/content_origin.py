"""Classify a tool result by its possible author.

Only programs and tools that are known to print local data are listed. Any other is classified by the structure of its
output, so a mail or chat client needs no entry here.
"""

import posixpath
import re
from collections.abc import Collection
from itertools import pairwise
from typing import Literal

from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    SHELL_TOOLS,
    TOOL_FAMILIES,
    Invocation,
    build_invocation,
    get_command_line,
    get_target_path,
    get_working_directory,
    is_flag,
    list_shell_commands,
)
from clawback.evidence.failures import diagnose_call
from clawback.evidence.outcomes import classify_outcome
from clawback.text.strings import build_word_set, compile_lazily
from clawback.turns import Call

# diagnostic: a tool's own usage, errors or settings.
# mixed: names are the tool's own, but a third party can have supplied an address (a listing, a server's error).
type OutputOrigin = Literal["local", "diagnostic", "mixed", "outside"]


_EXTERNAL_MARKER = "<<<EXTERNAL_UNTRUSTED_CONTENT"
LOCAL_PROGRAMS = (READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS) | build_word_set(
    """sed mkdir rmdir touch chmod chown cp mv rm ln tee tar zip unzip gzip gunzip patch kill base64 xxd od seq hostname
    uptime free mount lsblk lsusb ip ifconfig ss netstat lp lpr lpstat crontab systemctl launchctl defaults sw_vers
    git make cmake gcc clang cargo rustc rustup go java javac mvn gradle dotnet swift tsc eslint prettier biome jest
    vitest pytest ruff mypy black venv pip pipx uv poetry conda npm pnpm yarn bun gem bundle composer brew apt dnf yum
    apk mise nvm docker podman kubectl helm terraform ffmpeg"""
)
# Subcommands of LOCAL_PROGRAMS that print a registry's text or another program's output.
_RELAYING_SUBCOMMANDS = build_word_set("view info search logs exec")
_CONTAINER_PROGRAMS = build_word_set("docker podman kubectl")
_LOCAL_TOOLS = build_word_set(
    """memory_search memory_get session_status agents_list gateway cron automations plugins ToolSearch TodoWrite
    TaskCreate TaskUpdate get_goal create_goal update_goal ask_user AskUserQuestion EnterPlanMode ExitPlanMode Skill"""
)
_RETRIEVAL_TOOL = compile_lazily(
    r"(?i)web|brows|fetch|http|crawl|scrape|search|mail|inbox|message|conversation|session|agent|^task(?:output)?$|pdf|image"
)
_SETTINGS_SUBCOMMANDS = build_word_set(
    "help version config configure settings auth account accounts profile profiles whoami doctor"
)
_WRITE_ACTIONS = build_word_set("send react delete start stop")
_OUTPUT_FLAGS = build_word_set(
    "-o -O -P -d -C --out --output --output-document --output-dir --out-dir --dir --directory"
)
_COPY_PROGRAMS = build_word_set("cp mv tar unzip gunzip")
_INBOUND_PATH = compile_lazily(
    r"(?i)(?:^|[/\\])(?:inbound|downloads|attachments?|maildir|mail|inbox)(?:[/\\]|$)|\.(?:eml|mbox)$"
)
_URL = compile_lazily(r"\bhttps?://(?!localhost\b|127\.0\.0\.1\b)")
_MESSAGE_HEADER = compile_lazily(r"(?im)^\W{0,8}(?:from|sender|subject)\W?: ")
_MESSAGE_STRUCTURE = compile_lazily(
    r"(?im)(?:^|[\"'{,|\t]|  )[ ]?(?:from|sender\w*|author|subject|body|text|snippet|comment)(?:[\"']?[:=]|\t|  | \|)"
    r"|\b\d\d?:\d\d\b[^\n]{0,60}?[^\W\d][:>\]] +\S|://|</\w+>"
)
# Four words in one field, a shell fragment, or a sentence of a script that is written without spaces.
_FREE_TEXT = compile_lazily(
    r"(?<!\S)(?:[^\s\"|]{1,80}+ ){3}[^\s\"|]|\w: \S+ \S+ \S| --\w|`|[\u0e00-\u0e7f\u3040-\u9fff]{8}"
)
_ORIGIN_RANKS: dict[OutputOrigin, int] = {"diagnostic": 0, "local": 1, "mixed": 2, "outside": 3}


def classify_output(call: Call, downloaded_paths: Collection[str] = ()) -> OutputOrigin:
    """Return the origin of `call.output`. Files in `downloaded_paths` contain external content."""
    if _EXTERNAL_MARKER in call.output:
        return "outside"
    has_failed = classify_outcome(call) == "failure"
    if call.tool in SHELL_TOOLS:
        return _classify_shell_output(call, has_failed, downloaded_paths)
    if has_failed:
        return "mixed" if _URL().search(str(call.args.get("url", ""))) else "diagnostic"
    if family := TOOL_FAMILIES.get(call.tool):
        is_read = family in ("read", "search")
        return "outside" if is_read and _is_external_path(get_target_path(call), downloaded_paths) else "local"
    action = str(call.args.get("action"))
    if action in _SETTINGS_SUBCOMMANDS:
        return "diagnostic"
    if call.tool in _LOCAL_TOOLS or (call.tool in ("message", "browser") and action in _WRITE_ACTIONS):
        return "local"
    return "outside" if _RETRIEVAL_TOOL().search(call.tool) else _classify_output_structure(call.output)


def get_listing_program(call: Call) -> str:
    """Return the program of a single command whose output has no message header, URL or markup; otherwise ""."""
    invocations = _list_all_invocations(call)
    if len(invocations) != 1 or _has_url(invocations[0]) or _MESSAGE_STRUCTURE().search(call.output):
        return ""
    program, reads_inbound_file = (
        _get_program(invocations[0]),
        _has_external_input(invocations[0], get_working_directory(call), ()),
    )
    return "" if program in LOCAL_PROGRAMS or _is_script(invocations[0]) or reads_inbound_file else program


def find_downloaded_paths(call: Call, downloaded_paths: Collection[str]) -> list[str]:
    """Return the base names of files and directories to which `call` writes external content."""
    paths: list[str] = []
    is_external = False
    for invocation in _list_all_invocations(call):
        command, program = invocation.command, _get_program(invocation)
        has_external_input = _has_external_input(invocation, get_working_directory(call), downloaded_paths)
        is_remote = _has_url(invocation) or (program not in LOCAL_PROGRAMS and not _is_script(invocation))
        is_external = has_external_input or is_remote or (is_external and command.operator == "|")
        if invocation.goal in ("git clone", "gh repo clone") or (program == "wget" and invocation.operands):
            paths += [operand.removesuffix(".git") for operand in invocation.operands[-1:]]
        if not is_external:
            continue
        paths += [target.lstrip("1&>") for target in command.redirects if target.lstrip("1&").startswith(">")]
        words = [part for word in command.words for part in (word.split("=", 1) if is_flag(word) else [word])]
        for flag, value in pairwise(words):
            if flag in _OUTPUT_FLAGS or re.fullmatch(r"-[a-zA-Z]+[oO]", flag):
                paths.append(value)
        if program in _COPY_PROGRAMS or program in ("tee", "scp", "rsync") or "-O" in words:
            paths += invocation.operands[-1:]
    names = (posixpath.basename(path.rstrip("/")) for path in paths if not path.startswith(("/dev/", "-")))
    return [name for name in names if len(name) > 1 and name not in ("..", "tmp")]


def _classify_shell_output(call: Call, has_failed: bool, downloaded_paths: Collection[str]) -> OutputOrigin:
    invocations = _list_all_invocations(call)
    if not invocations:
        return "diagnostic" if has_failed else _classify_output_structure(call.output)
    failed_invocation = diagnose_call(call).failed_invocation if has_failed else None
    origins: list[OutputOrigin] = []
    for invocation in invocations:
        if _has_external_input(invocation, get_working_directory(call), downloaded_paths):
            origins.append("outside")
        elif has_failed and (failed_invocation is None or invocation.command == failed_invocation.command):
            origins.append(_classify_error(invocation, call.output))
        elif invocation.command.program not in SHELL_SETUP_PROGRAMS and invocation.command.operator != "|":
            origins.append(_classify_command(invocation, call))
        elif (origin := _classify_command(invocation, call)) != "local":
            origins.append(origin)
    return max(origins, key=_ORIGIN_RANKS.__getitem__, default="local")


def _classify_error(invocation: Invocation, output: str) -> OutputOrigin:
    """Classify the `output` of a failed command, which can include a received message or a server's error body."""
    if _get_program(invocation) not in LOCAL_PROGRAMS and _MESSAGE_HEADER().search(output):
        return "outside"
    return "mixed" if _has_url(invocation) else "diagnostic"


def _classify_command(invocation: Invocation, call: Call) -> OutputOrigin:
    program, arguments = _get_program(invocation), invocation.command.words[invocation.program_index + 1 :]
    subcommands = [word for word in arguments if not is_flag(word)]
    if program == "man" or arguments[-1:] in (("--help",), ("-h",), ("--version",)):
        return "local" if program in READ_ONLY_PROGRAMS - {"man"} else "diagnostic"
    if program in LOCAL_PROGRAMS:
        subcommand = invocation.goal.split()[-1]
        if subcommand in _RELAYING_SUBCOMMANDS or (subcommand == "run" and program in _CONTAINER_PROGRAMS):
            return _classify_output_structure(call.output)
        return "mixed" if invocation.goal == "git log" else "local"
    if _has_url(invocation) or (_is_script(invocation) and _URL().search(get_command_line(call))):
        return "outside"
    if subcommands[:1] and subcommands[0] in _SETTINGS_SUBCOMMANDS and len(subcommands) <= 2:
        return "diagnostic"
    return _classify_output_structure(call.output)


def _classify_output_structure(output: str) -> OutputOrigin:
    """Return "outside" if `output` has message headers or free text, and "mixed" for a listing of short fields."""
    return "outside" if _FREE_TEXT().search(output) or _MESSAGE_STRUCTURE().search(output) else "mixed"


def _list_all_invocations(call: Call) -> list[Invocation]:
    """Return every command of a shell call, including those in command substitutions."""
    return [build_invocation(command) for command in list_shell_commands(call) if command.words]


def _get_program(invocation: Invocation) -> str:
    return invocation.goal.partition(" ")[0]


def _is_script(invocation: Invocation) -> bool:
    return "." in invocation.goal or invocation.goal in ("python", "node", "ruby", "perl", "php", "deno")


def _has_url(invocation: Invocation) -> bool:
    """Return whether `invocation` retrieves a URL, as opposed to printing or storing one."""
    program = _get_program(invocation)
    if program in ("curl", "wget"):
        return True
    return program not in LOCAL_PROGRAMS and any(_URL().match(word) for word in invocation.command.words)


def _has_external_input(invocation: Invocation, working_directory: str, downloaded_paths: Collection[str]) -> bool:
    command = invocation.command
    if command.program in SHELL_SETUP_PROGRAMS or command.program in ("ls", "mkdir", "rm", "chmod", "du", "stat"):
        return False
    if _has_url(invocation) or invocation.goal == "git clone":
        return False  # the path is an output
    inputs = [target[1:] for target in command.redirects if target.startswith("<")]
    paths = [word for word in command.words if "/" in word or "." in word or word in downloaded_paths]
    return any(_is_external_path(path, downloaded_paths) for path in (*paths, *inputs, command.cwd, working_directory))


def _is_external_path(path: str, downloaded_paths: Collection[str]) -> bool:
    return bool(_INBOUND_PATH().search(path)) or any(part in downloaded_paths for part in path.split("/"))
