"""Extract the runtime-independent properties of a tool call: tool family, target, commands and goal.

A goal is a short key that is equal for different attempts at one operation. `./deploy.sh` and `bash deploy.sh staging`
have the goal `deploy.sh`; `cd api && uv run pytest -q | tail` has `pytest`.
"""

import re
import shlex
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from clawback.evidence.shell import SHELLS, SHORT_LINE_CHARACTERS, ShellCommand, parse_command_line, parse_commands
from clawback.text.strings import build_word_set
from clawback.turns import Call

ToolFamily = Literal["shell", "read", "edit", "write", "search"]


_MAX_INSPECTED_CHARACTERS = 4000
# Common verbs from PowerShell's approved list, and those of its built-in pipeline cmdlets.
_CMDLET_VERBS = (
    "Add|Clear|Compare|Compress|ConvertFrom|ConvertTo|Copy|Disable|Enable|Expand|Export|ForEach|Format|Get|Group|Import"
    "|Install|Invoke|Join|Measure|Move|New|Out|Pop|Push|Read|Register|Remove|Rename|Resolve|Restart|Select|Set|Sort"
    "|Split|Start|Stop|Tee|Test|Unregister|Update|Wait|Where|Write"
)
# Text that the shell passes to another program: a heredoc with all that follows, a quoted string, or a comment.
_SHELL_LITERAL = r"""(?s)<<.*|'[^']*+'|"(?:[^"\\]|\\.)*+"|(?<!\S)#[^\n]*+"""
_POWERSHELL_SYNTAX = (
    r"\$(?i:env):[A-Za-z_]|\$LASTEXITCODE\b|>[ ]?\$null\b|\[[A-Za-z][\w.]{2,80}\]::\w"
    rf"|(?:^|[;|(\n{{]|&&|= )[ \t]{{0,40}}(?:(?:{_CMDLET_VERBS})-[A-Z][A-Za-z]+(?![\w./=-])"  # a cmdlet
    r"|\$[A-Za-z_]\w{0,80} ?= "  # an assignment
    r"|(?:cd )?(?:[A-Za-z]:|\.{1,2})\\\w)"  # an unquoted Windows path, from which Bash would remove the backslashes
    r"|(?:^|[;\n])[ \t]{0,40}& "  # the call operator
)
_POWERSHELL_ERROR_MARKERS = (b"+ FullyQualifiedErrorId", b"+ CategoryInfo", b" name of a cmdlet, function, script file")
_OUTPUT_RELAY = r"\b(?:ssh|pwsh|powershell|cat|tail|grep)\b"
_POWERSHELL_PROBE = (
    r"(?i)-(?:ErrorAction|EA)[ :](?:SilentlyContinue|Ignore|0)\b|2> ?\$null|\b(?:findstr|where\.exe|rg|grep)\b"
)
_POWERSHELL_FILE_READER = r"(?i)(?:^|[;(\n])\s{0,40}(?:Get-Content|gc|cat|type|Select-String) "

_HOST_EXEC_NAMES = "exec gateway_exec sandbox_exec node_exec"
_TOOL_NAMES_BY_FAMILY: dict[ToolFamily, str] = {
    "shell": f"{_HOST_EXEC_NAMES} bash Bash shell Shell sh run_shell_command exec_command"
    " shell_command execute_command terminal PowerShell powershell",
    "read": "read Read read_file ReadFile view view_file NotebookRead",
    "edit": "edit Edit MultiEdit NotebookEdit edit_file replace str_replace apply_patch",
    "write": "write Write write_file WriteFile create_file",
    "search": "grep Grep glob Glob find ls LS list_directory search_file_content grep_search",
}
TOOL_FAMILIES: dict[str, ToolFamily] = {
    name: family for family, text in _TOOL_NAMES_BY_FAMILY.items() for name in text.split()
}
SHELL_TOOLS = build_word_set(_TOOL_NAMES_BY_FAMILY["shell"])
HOST_PROCESS_TOOLS = build_word_set(f"{_HOST_EXEC_NAMES} process")  # their output ends with any non-zero exit code
FETCH_TOOLS = build_word_set("web_fetch WebFetch fetch")
PATH_ARGUMENTS = ("path", "file_path", "filePath", "absolute_path", "notebook_path", "dir_path", "file")
DIRECTORY_ARGUMENTS = ("workdir", "cwd", "directory", "dir_path")

# Commands that configure the shell or print a message. They are never the main command of a line.
SHELL_SETUP_PROGRAMS = build_word_set(
    "cd pushd popd export unset set setopt source . echo printf sleep true false : exit wait trap"
)
# Programs that print information and modify nothing.
READ_ONLY_PROGRAMS = build_word_set(
    "ls cat head tail wc grep egrep fgrep rg ag find fd stat file pwd which type whereis test [ [[ diff cmp sort uniq"
    " cut tr awk jq yq less more tree du df ps pgrep pidof lsof env printenv date whoami id uname realpath readlink"
    " basename dirname nl column man command"
)
_FILE_PREPARATION_PROGRAMS = build_word_set("mkdir chmod touch tee sed")
_INTERPRETERS = SHELLS | build_word_set("python node ruby perl php tsx ts-node Rscript lua pwsh")
_RUNNERS = build_word_set("npx bunx pnpx uvx")
_TWO_WORD_RUNNERS = frozenset(
    [(program, "run") for program in ("uv", "poetry", "pipenv", "pdm", "hatch", "pipx", "conda")]
    + [(program, "exec") for program in ("pnpm", "npm", "yarn", "bundle", "mise")]
    + [("pnpm", "dlx"), ("yarn", "dlx"), ("bun", "x")]
)
_SCRIPT_RUNNERS = build_word_set("npm pnpm yarn bun mise deno composer")
_SUBCOMMAND_DEPTHS = dict.fromkeys(build_word_set("gh glab aws gcloud az openclaw"), 2) | dict.fromkeys(
    _SCRIPT_RUNNERS
    | build_word_set(
        "git go cargo rustup pip uv poetry conda docker docker-compose podman kubectl helm terraform make just task"
        " brew apt dnf yum apk gem bundle rake rails dotnet mvn gradle swift flutter mix systemctl launchctl turbo nx"
    ),
    1,
)
_COMMAND_GROUPS = build_word_set("compose mod stash remote submodule worktree pip")
_OPTIONS_WITH_VALUE = build_word_set(
    "-C -c -f -F -n -p -R -W -X -r --cwd --dir --directory --prefix --filter --workspace --file --repo --namespace"
    " --context --project --package --with --python --from --git-dir --work-tree --import --require --profile"
)
_ALIASES = {"apt-get": "apt", "gradlew": "gradle", "mvnw": "mvn", "gmake": "make", "nodejs": "node", "py": "python"}


class Invocation(Struct, frozen=True, gc=False):
    """A shell command, divided into launcher, program with subcommands, and arguments."""

    command: ShellCommand
    goal: str  # `pytest` for `uv run pytest -q`, `deploy.sh` for `bash deploy.sh`, `git push` for `git -C x push`
    program_index: int  # of the program or script; the preceding words are its launcher
    arguments_index: int  # of the first word after the program and its subcommands

    @property
    def head(self) -> str:
        """The launcher, program and subcommands with their original quoting."""
        return " ".join(self.command.raw_words[: self.arguments_index])

    @property
    def launcher_words(self) -> tuple[str, ...]:
        return self.command.words[: self.program_index + 1]

    @property
    def flags(self) -> list[str]:
        return [word for word in self.command.words[self.program_index + 1 :] if is_flag(word)]

    @property
    def operands(self) -> list[str]:
        return [word for word in self.command.words[self.arguments_index :] if not is_flag(word)]


def get_command_line(call: Call) -> str:
    """Return the command line of a shell call, or an empty string for any other tool."""
    if call.tool not in SHELL_TOOLS:
        return ""
    line = call.args.get("command") or call.args.get("cmd")
    if isinstance(line, list):
        return shlex.join(map(str, line))
    return line if isinstance(line, str) else ""


def get_target_path(call: Call) -> str:
    """Return the path argument of a file tool, or an empty string."""
    return _get_string_argument(call, PATH_ARGUMENTS)


def get_working_directory(call: Call) -> str:
    return _get_string_argument(call, DIRECTORY_ARGUMENTS)


def get_url_host(call: Call) -> str:
    """Return the host, with its port, of the `url` or `targetUrl` argument of `call`."""
    match = re.match(
        r"\s*https?://(?:[^/?#@]*@)?(?:www\.)?([^/?#\s]+)", _get_string_argument(call, ("url", "targetUrl")).lower()
    )
    return match[1] if match else ""


def _get_string_argument(call: Call, names: tuple[str, ...]) -> str:
    args = call.args
    for name in names:
        if isinstance(value := args.get(name), str):
            return value
    return ""


def get_basename(path: str) -> str:
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]


def format_argument(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def get_bash_line(call: Call) -> str:
    """Return the command line of a call that ran in a POSIX shell; empty for any other language or tool."""
    line = get_command_line(call)
    # In the host's Code Mode, `exec` has the same JavaScript in `code` and `command`.
    return "" if not line or line == call.args.get("code") or is_powershell(call) else line


def list_shell_commands(call: Call) -> tuple[ShellCommand, ...]:
    """Return the commands of a POSIX shell call; empty for PowerShell and for other tools."""
    return parse_commands(line) if (line := get_bash_line(call)) else ()


def list_possible_commands(call: Call) -> tuple[ShellCommand, ...]:
    """Parse the command line of `call` as Bash, regardless of its shell. The result is valid only for rule matching."""
    return parse_commands(line) if (line := get_command_line(call)) else ()


def get_exceeded_shell_limit(call: Call) -> str:
    """Return the limit that made `list_possible_commands` incomplete; empty if it analysed the whole line."""
    return parse_command_line(line).exceeded_limit if (line := get_command_line(call)) else ""


def get_call_goal(call: Call) -> str:
    """Return the goal of the main command of a shell call; for another tool, its family or its name and `action`."""
    if call.tool in SHELL_TOOLS:
        invocation = select_main_invocation(list_invocations(call))
        return invocation.goal if invocation else "shell"
    if family := TOOL_FAMILIES.get(call.tool):
        return family
    action = call.args.get("action")
    return f"{call.tool} {action}" if isinstance(action, str) and _is_subcommand_name(action) else call.tool


def list_invocations(call: Call) -> tuple[Invocation, ...]:
    """Return the top-level commands of a POSIX shell call. The result is empty for PowerShell and other tools."""
    line = get_bash_line(call)
    return (
        (_parse_short_line_invocations if len(line) <= SHORT_LINE_CHARACTERS else _parse_invocations)(line)
        if line
        else ()
    )


def _parse_invocations(line: str) -> tuple[Invocation, ...]:
    return tuple(
        [build_invocation(command) for command in parse_commands(line) if command.words and not command.is_nested]
    )


_parse_short_line_invocations = lru_cache(maxsize=128)(_parse_invocations)


def select_main_invocation(invocations: Sequence[Invocation]) -> Invocation | None:
    """Return the last of the highest-ranked `invocations`. Setup commands and output filters rank lowest."""
    return invocations[0] if len(invocations) == 1 else max(reversed(invocations), key=_rank_invocation, default=None)


def build_invocation(command: ShellCommand) -> Invocation:
    return Invocation(command, *_parse_goal(command.words[:12]))


def is_flag(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and word != "--"


def _rank_invocation(invocation: Invocation) -> int:
    program = invocation.command.program
    if program in SHELL_SETUP_PROGRAMS or program in ("[", "[[", "test"):
        return 0
    if program in READ_ONLY_PROGRAMS or program in _FILE_PREPARATION_PROGRAMS:
        return 1 if invocation.command.operator == "|" else 2 if program in _FILE_PREPARATION_PROGRAMS else 3
    if invocation.command.operator == "||" or invocation.goal in ("git status", "git log", "git diff"):
        return 3
    return 4


def _parse_goal(words: tuple[str, ...]) -> tuple[str, int, int]:
    """Return the `goal`, `program_index` and `arguments_index` of the command `words`."""
    if words[0] in READ_ONLY_PROGRAMS or words[0] in SHELL_SETUP_PROGRAMS:
        return words[0], 0, 1
    program_index = 0
    while (launched_index := _find_launched_index(words, program_index)) < len(words):
        program_index = launched_index
    program_name = _normalize_program_name(words[program_index])
    goal_words, arguments_index, remaining_depth = (
        program_name.split("-") if program_name == "docker-compose" else [program_name],
        program_index + 1,
        _SUBCOMMAND_DEPTHS.get(program_name, 0),
    )
    while (
        remaining_depth
        and (operand_index := find_operand_index(words, arguments_index)) < len(words)
        and _is_subcommand_name(word := words[operand_index])
    ):
        arguments_index = operand_index + 1
        if program_name in _SCRIPT_RUNNERS and word in ("run", "run-script"):
            continue
        goal_words.append(word)
        remaining_depth = 0 if word == "api" else remaining_depth - (word not in _COMMAND_GROUPS or len(goal_words) > 2)
    if program_name in ("curl", "wget") and (
        host_match := re.search(r"https?://(?:[^/@\s]*@)?([\w.-]+)", " ".join(words))
    ):
        goal_words.append(host_match[1])
    return " ".join(goal_words), program_index, arguments_index


def _find_launched_index(words: tuple[str, ...], index: int) -> int:
    """Return the index of the word that the interpreter or runner `words[index]` executes, else `len(words)`."""
    program_name = _normalize_program_name(words[index])
    if program_name in _RUNNERS:
        return find_operand_index(words, index + 1)
    if (program_name, *words[index + 1 : index + 2]) in _TWO_WORD_RUNNERS:
        return find_operand_index(words, index + 2)
    if program_name in _INTERPRETERS:
        script_index = find_operand_index(words, index + 1)
        is_inline_script = not {"-c", "-e", "-p", "--eval", "-"}.isdisjoint(words[index + 1 : script_index + 1])
        return len(words) if is_inline_script else script_index
    return len(words)


def find_operand_index(words: tuple[str, ...], index: int, value_options: Container[str] = _OPTIONS_WITH_VALUE) -> int:
    """Return the first index from `index` on that is neither an option nor the value of one of `value_options`."""
    while index < len(words) and words[index].startswith("-"):
        index += 2 if words[index] in value_options else 1
    return index


@lru_cache(maxsize=512)
def _normalize_program_name(word: str) -> str:
    program_name = word.rpartition("/")[2]
    if program_name.startswith(("python", "pip")) and program_name.rstrip("0123456789.") in ("python", "pip"):
        return program_name.rstrip("0123456789.")
    if not re.fullmatch(r"[\w.+\[:-]{1,40}(@[\w.]+)?", program_name):
        return "shell"
    return _ALIASES.get(program_name) or re.sub(r"@.*|\d{4,}", "", program_name) or "shell"


@lru_cache(maxsize=512)
def _is_subcommand_name(word: str) -> bool:
    return re.fullmatch(r"[A-Za-z][\w:-]{0,30}", word) is not None


def is_powershell(call: Call) -> bool:
    """Return whether a shell call ran in PowerShell, based on its tool name, syntax and error output."""
    if call.tool.lower() in ("powershell", "bash"):
        return call.tool.lower() == "powershell"
    line = get_command_line(call)
    return bool(line) and (_has_powershell_syntax(line) or _has_powershell_error(line, call.raw_output or ()))


def _has_powershell_syntax(line: str) -> bool:
    """Return whether `line` has, outside its literals, a construct that is valid only in PowerShell."""
    return _match_powershell_syntax(line[:_MAX_INSPECTED_CHARACTERS])


@lru_cache(maxsize=128)
def _match_powershell_syntax(code: str) -> bool:
    if "$" not in code and "\\" not in code and "& " not in code and code.islower():
        return False
    # Any remaining quote is unterminated.
    code = re.split(r"""['"]""", re.sub(_SHELL_LITERAL, "_", code), maxsplit=1)[0]
    return re.search(_POWERSHELL_SYNTAX, code) is not None


def _has_powershell_error(line: str, raw_output: Iterable[Raw]) -> bool:
    """Return whether the output has a PowerShell error record that `line` did not relay from another shell or a log."""
    output_tails = [bytes(memoryview(raw_text)[-_MAX_INSPECTED_CHARACTERS:]) for raw_text in raw_output]
    has_marker = any(marker in tail for tail in output_tails for marker in _POWERSHELL_ERROR_MARKERS)
    return has_marker and not re.search(_OUTPUT_RELAY, line)


def is_powershell_probe(line: str) -> bool:
    """Return whether the last statement of `line` searches for something or suppresses its errors."""
    return (
        re.search(_POWERSHELL_PROBE, re.split(r"[;\n]", line[-_MAX_INSPECTED_CHARACTERS:].rstrip("; \n"))[-1])
        is not None
    )


def is_powershell_file_read(line: str) -> bool:
    return re.search(_POWERSHELL_FILE_READER, line[:_MAX_INSPECTED_CHARACTERS]) is not None


def extract_powershell_error(text: str) -> str:
    """Return the message of the first Windows PowerShell error record in `text`; empty if there is none."""
    record, marker, _ = text.partition("+ CategoryInfo")
    if not marker:
        return ""
    leading_text, *trailing_parts = re.split(r"(?m)^At .{1,300} char:\d+ *$", record, maxsplit=1)
    # A parser error states its message after the quoted source. Any other starts with `COMMAND : `, and is wrapped.
    if trailing_lines := [
        line.strip() for line in "".join(trailing_parts).splitlines() if line.strip() and not line.startswith("+")
    ]:
        return " ".join(trailing_lines)
    start_offsets = [match.start() for match in re.finditer(r"(?m)^\S+ : ", leading_text)]
    return " ".join(
        (leading_text[start_offsets[-1] :] if start_offsets else leading_text.strip().rpartition("\n")[2]).split()
    )
