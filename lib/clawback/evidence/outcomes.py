"""Classify the outcome of a call, by the host's flags first and by its output text second.

- `failure`: a non-zero exit, a timeout, a tool's error, invalid arguments or an unknown tool.
- `benign`: the exit status is a result, as for `grep` without a match, or an optional file is absent.
- `interrupted`: the user, a plugin, a policy or a restart stopped the call.
- `unknown`: there is no result, the error has no text, or the command is still running.
- `success`: any other call, even if its output contains "Error:".

A pipeline masks the exit status of its first command. That failure counts only if the whole output is the command's
one-line error, as in `ls missing | head`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from clawback.evidence.calls import (
    HOST_PROCESS_TOOLS,
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    SHELL_TOOLS,
    TOOL_FAMILIES,
    build_invocation,
    get_call_goal,
    get_command_line,
    get_target_path,
    is_powershell,
    is_powershell_file_read,
    is_powershell_probe,
    list_possible_commands,
    list_shell_commands,
)
from clawback.evidence.causes import find_pattern_key
from clawback.evidence.shell import ShellCommand, parse_commands
from clawback.text.strings import build_word_set
from clawback.turns import NO_DETAILS, Call, ResultDetails

Outcome = Literal["success", "failure", "benign", "interrupted", "unknown"]


_MESSAGE_FIELDS = ("message", "detail", "description", "error_description", "reason", "hint")

# Programs state a cause first (compilers, usage errors) or last (tracebacks, summaries).
_HEAD_LENGTH, _TAIL_LENGTH = 2500, 2500
_TRAILER_EXIT_CODES = {"Command not found": 127, "Command not executable (permission denied)": 126}
# Errors from a shell startup file precede the output of every command.
_STARTUP_FILE_ERRORS = (
    r"(?:\S*(?:/\.(?:bashrc|bash_profile|profile|zshrc|zshenv|zprofile)|/shell-snapshots/[\w.-]+):.*\n?)+"
)
_EXIT_LINE = r"\(?(?:(?:Command|Process) e|[Ee])xited with code (-?\d{1,10})\)?\.?|Exit [cC]ode:? (-?\d{1,10})"
_INLINE_EXIT_TRAILER = r" (\(Command exited with code -?\d{1,10}\))\Z"
# The host's warning before external content, and the markers and metadata around that content.
_HOST_NOTICE = (
    r"SECURITY NOTICE:.*(?:\n *- .*)*\s*"
    r"|<<<EXTERNAL_UNTRUSTED_CONTENT[^>\n]{0,80}>>>\s*(?:(?:Source|Task|From|Subject): .*\n){0,4}(?:---\n)?"
    r"|<<<END_EXTERNAL_UNTRUSTED_CONTENT[^>\n]{0,80}>>>"
)

# For these commands, exit status 1 means "false", "not found" or "different".
_LOOKUP_PROGRAMS = build_word_set("which whereis type command hash")
_PREDICATE_GOALS = _LOOKUP_PROGRAMS.union(
    build_word_set(
        "grep egrep fgrep zgrep ggrep rg ag ack pgrep pkill killall pidof lsof fuser test [ [[ diff cmp printenv"
    ),
    ("git grep", "git check-ignore", "git merge-base", "git config", "git show-ref", "npm outdated", "pnpm outdated"),
)
_PREDICATE_FLAGS = {
    "git diff": ("--quiet", "--exit-code", "--no-index"),
    "git diff-index": ("--quiet", "--exit-code"),
    "git rev-parse": ("-q", "--quiet"),
    "jq": ("-e", "--exit-status"),
    "crontab": ("-l",),
    "tmux": ("has-session", "has", "list-sessions", "ls"),
    "screen": ("-ls", "-list"),
    "mountpoint": ("-q",),
    "nc": ("-z", "-zv", "-vz"),
}
_PREDICATE_EXIT_CODES = {
    "systemctl is-active": (3, 4),
    "systemctl is-enabled": (1,),
    "systemctl status": (3,),
    "gh pr checks": (1, 8),
    "terraform plan": (2,),
}
# Programs that execute a remote command and return its exit status, each with its options that take a value.
_REMOTE_EXECUTORS = {
    "ssh": build_word_set("-p -i -l -o -F -J"),
    **dict.fromkeys(("docker", "podman"), build_word_set("-u -w -e -f --user --workdir --env")),
    "kubectl": build_word_set("-n -c --namespace --container --context"),
}
_STORED_TEXT_GOALS = (
    "sed",
    "zcat",
    "journalctl",
    "git show",
    "git cat-file",
    "docker logs",
    "podman logs",
    "kubectl logs",
)
_PREDICATE_PROGRAMS = READ_ONLY_PROGRAMS.union(
    goal.split()[0] for goal in (*_PREDICATE_GOALS, *_PREDICATE_FLAGS, *_PREDICATE_EXIT_CODES)
)
_PROGRAM_ERROR = (
    r"(?m)^(?:fatal|error|[Uu]sage):|^(?:\(eval\):\d+|zsh:\d+|(?:/\S*/)?[\w-]{1,30}): "
    r".{0,300}(?i:no such|denied|not found|no matches|invalid|illegal|unrecog|syntax|parse error|not permitted)"
)
_NOTHING_TO_COMMIT = ("nothing to commit, working tree clean", "nothing to commit, working directory clean")
_ERROR_WORD = r"(?im)\berror\b|\bfail|\bfatal\b|traceback|^\S{1,200}:\d+:\d+: "

# Workspace files that the host tells the agent to read if they exist. MEMORY.md is not listed, because its absence can
# indicate lost memory or a wrong path.
_OPTIONAL_PATH = r"(?<![\w.-])(?:memory[/\\]\d{4}-\d\d-\d\d|USER|HEARTBEAT|BOOTSTRAP|BOOT)\.md(?![\w/-]|\.\w)"

_SUCCESS_STATUSES = (None, "completed", "ok")
_FAILURE_STATUSES = ("failed", "failure", "error", "timeout", "timed_out", "unavailable", "disabled", "invalid")
_PENDING_STATUSES = ("running", "approval-pending")
_INTERRUPTED_STATUSES = (
    *("blocked", "denied", "forbidden", "approval-unavailable"),
    *("aborted", "cancelled", "canceled", "killed", "skipped"),
)
_COMMAND_TOOLS = SHELL_TOOLS | HOST_PROCESS_TOOLS
_SIGINT, _SIGPIPE, _SIGTERM = 130, 141, 143

# Prefixes of the result of a call that a user, a policy or a restart interrupted.
_INTERRUPTED_PREFIX = (
    r"(?i)(?:error: )?\[?(?:(?:the )?user (?:does(?:n't| not) want|did not|reject|denied|declin|cancel|dismiss)"
    r"|(?:th(?:e|is) )?(?:request|operation|tool(?: call| use| execution)?) (?:was |has been )?"
    r"(?:abort|cancel|block|reject|denied|interrupt)"
    r"|.{0,80}\b(?:rejected|denied|cancell?ed|aborted|interrupted|blocked) by (?:the )?(?:user|policy|plugin|hook)"
    r"|cancell?ed\b|aborted\b|interrupted\b|blocked(?: by|:)|skipped due to|sibling tool call|exec (?:denied|blocked)"
    r"|approval (?:required|timed out|denied|cancel)|this command requires approval|(?:hook )?pretooluse\b"
    r"|permission (?:to use|for this) [\s\S]*denied|.{0,20} requested permissions? to|tool permission request"
    r"|openclaw\] missing tool result|no result provided)"
)
_INTERRUPTED_SUFFIXES = (
    "Command aborted",
    "[Request interrupted by user for tool use]",
    "aborted before exit code was captured",
    "aborted before completion</error>",
    *(f"aborted by signal {signal}" for signal in ("SIGINT", "SIGTERM", "SIGHUP")),
)

# These match the JSON string of a result, so that a successful call is never decoded.
_ERROR_FIELD = rb'\\"(?:(?:ok|success)\\": ?false|errors?\\": ?(?:\\"|[{\[t])|status\\": ?\\"error)'
_ERROR_FIELD_BYTES = 4000
_OPEN_BRACE = ord("{")
_OBJECT_ENDINGS = (b'}"', b'}\\n"', b'}\\r\\n"')
_EXIT_TRAILER = b"xited with code "
_POWERSHELL_TRAILER = b"+ FullyQualifiedErrorId"
_OUTPUT_TAIL_BYTES = 400
_SHELL_ERROR_SUFFIXES = tuple(
    words + end
    for words in (b"No such file or directory", b"command not found", b"Permission denied")
    for end in (b'"', b'\\n"')
)


class CallResult(Struct, frozen=True, gc=False):
    """The output and exit code of a call, without the host's envelope."""

    text: str  # the head and tail of a long output, without ANSI escapes
    exit_code: int | None


class _JsonResponse(Struct, gc=False):
    """The top-level fields by which a JSON object conventionally reports an error."""

    ok: Any = None
    success: Any = None
    status: Any = None
    error: Any = None
    errors: Any = None
    data: Any = None
    tool: Any = None
    exit_code: Any = msgspec.field(default=None, name="exitCode")
    message: Any = None
    detail: Any = None
    description: Any = None
    error_description: Any = None
    reason: Any = None
    hint: Any = None

    @property
    def is_error(self) -> bool:
        if self.ok is False or self.success is False:
            return True
        if self.ok is True or self.success is True:
            return False
        has_errors = isinstance(self.errors, list) and bool(self.errors) and self.data is None and self.status is None
        return self.status == "error" or _is_error_value(self.error) or has_errors

    def format_error(self) -> str:
        """Return the error with its first explanation on one line, and further explanations on the following lines."""
        error = self.error or (self.errors[0] if isinstance(self.errors, list) and self.errors else None)
        nested_messages = [error.get(name) for name in _MESSAGE_FIELDS] if isinstance(error, dict) else [error]
        values = [*nested_messages, *(getattr(self, name) for name in _MESSAGE_FIELDS)]
        if isinstance(error, dict):
            values += [error.get("code"), error.get("type")]
        texts = list(dict.fromkeys(value.strip() for value in values if isinstance(value, str) and value.strip()))
        if len(texts) > 1 and " " not in texts[0]:  # an error code, such as `missing_api_key`
            texts[:2] = [f"{texts[1]} ({texts[0]})"]
        return "\n".join(texts)


_decode_response = msgspec.json.Decoder(_JsonResponse, float_hook=float).decode


def classify_outcome(call: Call) -> Outcome:
    """Return the outcome of `call`. The arguments and output of a successful call are not decoded."""
    output, details = call.raw_output, call.details
    if output is None:
        return "unknown"
    is_flagged = call.is_error or (
        details is not NO_DETAILS
        and (
            details.exit_code
            or details.status not in _SUCCESS_STATUSES
            or details.error
            or details.timed_out
            or details.ok is False
            or details.success is False
        )
    )
    if is_flagged and (outcome := _classify_by_details(call)):
        return outcome
    if not output:
        return "success"
    raw_output = memoryview(output[0])
    may_be_object = len(raw_output) > 1 and raw_output[1] == _OPEN_BRACE
    if call.tool in _COMMAND_TOOLS:
        output_tail = raw_output[-_OUTPUT_TAIL_BYTES:].tobytes()
        if outcome := _classify_by_output_tail(call, output_tail):
            return outcome
        may_be_object = may_be_object or output_tail.endswith(_OBJECT_ENDINGS)
    if may_be_object and re.search(_ERROR_FIELD, raw_output[:_ERROR_FIELD_BYTES]) and _has_error_response(call):
        return _classify_error_result(call, CallResult(parse_call_result(call).text, None))
    return "success"


def _classify_by_details(call: Call) -> Outcome | None:
    """Return the outcome that `call.is_error` and `call.details` determine, or None if they are inconclusive."""
    result_details = call.details
    status = result_details.status.strip().lower() if isinstance(result_details.status, str) else None
    if status in _PENDING_STATUSES:
        return "unknown"
    if status in _INTERRUPTED_STATUSES or result_details.denied_reason or result_details.exit_reason == "manual-cancel":
        return "interrupted"
    if not (call.is_error or _has_error_details(result_details, status)):
        return "benign" if status == "not_found" else None
    if call.tool == "process" and call.args.get("action") in ("kill", "remove"):
        return "benign"
    result = parse_call_result(call)
    return _classify_error_result(call, result if result.exit_code else CallResult(result.text, None))


def _has_error_details(details: ResultDetails, status: str | None) -> bool:
    if details.ok is False or details.success is False or _parse_exit_code(details.exit_code):
        return True
    if details.ok is True or details.success is True:
        return False
    is_http_error = type(details.status) is int and 400 <= details.status < 600
    return status in _FAILURE_STATUSES or is_http_error or details.timed_out is True or _is_error_value(details.error)


def _classify_by_output_tail(call: Call, output_tail: bytes) -> Outcome | None:
    """Classify a `call` without an error flag by `output_tail`. Return None if it indicates no failure."""
    if call.details.exit_code is None and call.tool in HOST_PROCESS_TOOLS and _EXIT_TRAILER in output_tail:
        return _classify_error_result(call, result) if (result := parse_call_result(call)).exit_code else None
    if output_tail.endswith(_SHELL_ERROR_SUFFIXES) and len(output_tail) < _OUTPUT_TAIL_BYTES:
        result = parse_call_result(call)
        is_masked = _is_masked_pipeline_failure(list_shell_commands(call), result.text)
        return _classify_error_result(call, CallResult(result.text, None)) if is_masked else None
    # A cmdlet's error leaves the exit code 0. NativeCommandError only wraps what a program wrote to stderr.
    if _POWERSHELL_TRAILER in output_tail and b"NativeCommandError" not in output_tail and is_powershell(call):
        return None if is_powershell_file_read(get_command_line(call)) else "failure"
    return None


def _has_error_response(call: Call) -> bool:
    """Return whether the output is a JSON error of the call itself, and not the content of a file or a log."""
    response = _parse_json_response(call.output)
    if response is None or not response.is_error:
        return False
    if response.tool == call.tool and call.details is NO_DETAILS:
        return True  # the host's envelope for an exception
    if call.tool not in SHELL_TOOLS:
        return call.tool not in TOOL_FAMILIES and call.tool != "process"
    if is_powershell(call):
        return not is_powershell_file_read(get_command_line(call))
    return not _may_print_stored_text(list_shell_commands(call))


def _classify_error_result(call: Call, result: CallResult) -> Outcome:
    text, exit_code = result.text, result.exit_code
    if call.details.timed_out is True:
        return "failure"
    if text.endswith(_INTERRUPTED_SUFFIXES) or (exit_code is None and re.match(_INTERRUPTED_PREFIX, text)):
        return "interrupted"
    if _is_missing_optional_file(call, text):
        return "benign"
    if exit_code is None:
        return "failure" if text else "unknown"
    if exit_code == 1 and not text and is_powershell(call):
        return "benign" if is_powershell_probe(get_command_line(call)) else "failure"
    if exit_code == _SIGINT or (exit_code == _SIGTERM and "timed out" not in text):
        return "interrupted"
    return (
        "benign" if exit_code == _SIGPIPE or _is_benign_exit(list_shell_commands(call), exit_code, text) else "failure"
    )


def parse_call_result(call: Call) -> CallResult:
    """Return the result of `call`. The text supplements `details`, which the host truncates when they are large."""
    text, exit_code = call.output, _parse_exit_code(call.details.exit_code)
    if text.startswith("{") and text.rstrip().endswith("}") and (response := _parse_json_response(text)):
        if exit_code is None and call.is_error and call.tool in SHELL_TOOLS and response.exit_code is not None:
            # Codex stores a command without output as a JSON object.
            return CallResult(response.format_error()[:_HEAD_LENGTH], _parse_exit_code(response.exit_code))
        text = (response.is_error and response.format_error()) or text
    if len(text) > _HEAD_LENGTH + _TAIL_LENGTH:
        head, tail = text[:_HEAD_LENGTH], text[-_TAIL_LENGTH:]
        text = f"{head.rpartition('\n')[0] or head}\n{tail.partition('\n')[2] or tail}"
    if "\x1b" in text:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.strip().removeprefix("<tool_use_error>").removesuffix("</tool_use_error>")
    if "SECURITY NOTICE:" in text or "<<<EXTERNAL_" in text:
        text = re.sub(_HOST_NOTICE, "", text).strip()
    if text.endswith(")"):
        text = re.sub(_INLINE_EXIT_TRAILER, r"\n\1", text)
    first_line, _, text_after_first_line = text.partition("\n")
    text_before_last_line, _, last_line = text.rpartition("\n")
    if "code" in last_line and (exit_match := re.fullmatch(_EXIT_LINE, last_line)):
        text, exit_code = text_before_last_line, exit_code or int(exit_match[1] or exit_match[2])
    elif first_line.startswith(("Exit", "Command exited", "Process exited")) and (
        exit_match := re.fullmatch(_EXIT_LINE, first_line)
    ):
        text, exit_code = text_after_first_line, exit_code or int(exit_match[1] or exit_match[2])
    elif last_line in _TRAILER_EXIT_CODES:
        text, exit_code = text_before_last_line.strip() or last_line, exit_code or _TRAILER_EXIT_CODES[last_line]
    if text.startswith("/") and (startup_errors := re.match(_STARTUP_FILE_ERRORS, text)):
        text = text.replace(startup_errors[0].strip(), "")
    text = text.strip().removeprefix("(no output)")
    if (not exit_code or text.startswith("{")) and (response := _parse_json_response(text)) and response.is_error:
        text = (call.tool in SHELL_TOOLS and not call.is_error and response.format_error()) or text
    if not text and isinstance(call.details.error, str):
        text = call.details.error[:_HEAD_LENGTH]
    return CallResult(text, exit_code)


def _parse_exit_code(value: object) -> int | None:
    """Convert `value` (an integer, a float or a string) to an exit code. Return None if it is invalid."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    match = re.fullmatch(r"(-?[0-9]{1,10})(?:\.0+)?", value.strip()) if isinstance(value, str) else None
    return int(match[1]) if match else None


def _parse_json_response(text: str) -> _JsonResponse | None:
    """Parse the single JSON object in `text`, ignoring leading and trailing plain-text lines; None if invalid."""
    if start_match := re.search(r"(?m)^\{", text):
        try:
            return _decode_response(text[start_match.start() : text.rfind("}") + 1])
        except ValueError, RecursionError:
            return None  # several objects, or not JSON
    return None


def _is_error_value(value: object) -> bool:
    """Return whether `value`, from an `error` field, is True or a non-empty string or object."""
    return value is True or (isinstance(value, str | dict) and bool(value))


def _is_benign_exit(commands: Sequence[ShellCommand], exit_code: int, text: str) -> bool:
    """Return whether the non-zero `exit_code` only means "no match", "different" or "nothing to commit"."""
    status_commands = list_exit_status_commands(commands)
    if exit_code == 1 and text.endswith(_NOTHING_TO_COMMIT):
        return any("commit" in command.words for command in status_commands)
    predicates = {command for command in status_commands if _is_predicate_exit(command, exit_code)}
    if not predicates or not text:
        return bool(predicates)
    if any(command.program in _LOOKUP_PROGRAMS for command in predicates):
        text = re.sub(r"(?m)^.*(?<!command) not found$", "", text)
    if re.search(_PROGRAM_ERROR, text) or (
        # An error of the remote executor itself.
        any(command.program in _REMOTE_EXECUTORS for command in predicates) and re.search(_ERROR_WORD, text)
    ):
        return False
    other_programs = (
        {command.program for command in status_commands if command not in predicates}
        - READ_ONLY_PROGRAMS
        - SHELL_SETUP_PROGRAMS
    )
    return not other_programs or not re.search(_ERROR_WORD, text)


def is_harmless_exit(call: Call, harmless_exits: Mapping[str, Sequence[int]]) -> bool:
    """Return whether `gate.harmlessExits` lists the exit code of `call` for its main or its last program."""
    if not harmless_exits or call.tool not in SHELL_TOOLS or not (exit_code := parse_call_result(call).exit_code):
        return False
    goal = get_call_goal(call)
    programs = {goal, goal.partition(" ")[0], *(command.program for command in list_possible_commands(call)[-1:])}
    return any(exit_code in harmless_exits.get(program, ()) for program in programs)


def _may_print_stored_text(commands: Sequence[ShellCommand], *, is_remote: bool = False) -> bool:
    """Return whether the output may be a file, a log or a literal, instead of a program's response."""
    source_commands = [
        command for command in commands if command.words and not command.is_nested and command.operator != "|"
    ]
    for command in source_commands:
        if (
            command.program in _REMOTE_EXECUTORS
            and not is_remote
            and (remote_commands := _parse_remote_commands(command))
        ):
            if _may_print_stored_text(remote_commands, is_remote=True):
                return True
        elif (
            command.program in READ_ONLY_PROGRAMS
            or build_invocation(command).goal in _STORED_TEXT_GOALS
            or (command.program in ("echo", "printf") and command is commands[-1] and "{" in "".join(command.words))
        ):
            return True
    return all(command.program in SHELL_SETUP_PROGRAMS for command in commands)


def _is_masked_pipeline_failure(commands: Sequence[ShellCommand], text: str) -> bool:
    """Return whether `commands` form one pipeline and `text` is only the error of its first command."""
    pipeline = [command for command in commands if command.program not in SHELL_SETUP_PROGRAMS]
    if len(pipeline) < 2 or "\n" in text or any(command.operator != "|" for command in pipeline[1:]):
        return False
    first_command = pipeline[0]
    return (
        bool(first_command.words)
        and re.match(rf"(?:\S*sh: (?:line )?(?:\d+: )?)?{re.escape(first_command.words[0])}: ", text) is not None
    )


def is_stderr_redirected(command: ShellCommand) -> bool:
    """Return whether `command` redirects stderr to a file or to /dev/null."""
    file_redirects = [redirect for redirect in command.redirects if ">" in redirect and ">&" not in redirect]
    return any(redirect.startswith(("2>", "&>")) for redirect in file_redirects) or (
        bool(file_redirects) and "2>&1" in command.redirects
    )


def list_exit_status_commands(commands: Sequence[ShellCommand]) -> list[ShellCommand]:
    """Return the commands that can set the line's exit status: the end of each pipeline in the last `&&` list."""
    status_commands, next_operator = [], "&&"
    for command in reversed(commands):
        if command.is_nested:
            continue
        if next_operator == "&&":
            status_commands.append(command)
        elif next_operator != "|":
            break
        next_operator = command.operator
    return status_commands[::-1]


def _parse_remote_commands(command: ShellCommand) -> tuple[ShellCommand, ...]:
    """Return the commands that `ssh HOST ...` or `docker exec CONTAINER ...` executes."""
    words, index = command.words, 1
    operands: list[str] = []
    while index < len(words) and (words[index].startswith("-") or not _has_remote_target(command.program, operands)):
        operands += [] if words[index].startswith("-") else [words[index]]
        index += 2 if words[index] in _REMOTE_EXECUTORS[command.program] else 1
    return parse_commands(" ".join(words[index:] if command.program == "ssh" else command.raw_words[index:]))


def _has_remote_target(program: str, operands: list[str]) -> bool:
    return bool(operands) if program == "ssh" else operands[-2:-1] == ["exec"]


def _is_predicate_exit(command: ShellCommand, exit_code: int) -> bool:
    """Return whether `command` tests a condition and `exit_code` means that the condition is false."""
    if command.program in _REMOTE_EXECUTORS:
        return any(
            remote_command.program not in _REMOTE_EXECUTORS and _is_predicate_exit(remote_command, exit_code)
            for remote_command in list_exit_status_commands(_parse_remote_commands(command))
        )
    if command.program not in _PREDICATE_PROGRAMS:
        return False
    goal = command.program if command.program in READ_ONLY_PROGRAMS else build_invocation(command).goal
    if goal in _PREDICATE_EXIT_CODES:
        return exit_code in _PREDICATE_EXIT_CODES[goal]
    if exit_code <= 2 and command.program in READ_ONLY_PROGRAMS and is_stderr_redirected(command):
        return True  # an existence check whose error is expected
    if exit_code != 1 and not (exit_code == 123 and "xargs" in command.wrappers):
        return False
    return goal in _PREDICATE_GOALS or any(flag in command.words for flag in _PREDICATE_FLAGS.get(goal, ()))


def _is_missing_optional_file(call: Call, text: str) -> bool:
    """Return whether the only error in `text` is that an optional file, which `call` tried to read, does not exist."""
    if call.tool in SHELL_TOOLS:
        if ".md" not in text:
            return False
        error_lines = [
            line for line in text.splitlines() if re.match(r"[\w-]{1,30}: ", line) and find_pattern_key(line)
        ]
        programs = {command.program for command in list_exit_status_commands(list_shell_commands(call))}
        is_read_only = bool(programs) and programs <= READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS | {"sed"}
        return is_read_only and bool(error_lines) and all(_is_optional_file_error(line, line) for line in error_lines)
    is_reader = TOOL_FAMILIES.get(call.tool) == "read" or call.tool == "memory_get"
    return is_reader and _is_optional_file_error(text.partition("\n")[0], get_target_path(call))


def _is_optional_file_error(error_line: str, path: str) -> bool:
    return re.search(_OPTIONAL_PATH, path) is not None and find_pattern_key(error_line) == "fs.no-such-file"
