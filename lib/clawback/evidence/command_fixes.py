"""Fix rules for a failed shell command: quoting, program, directory, environment, timeout and prerequisite steps.

After a refusal, only a step that satisfies the check is learned: a login without arguments, a pull before a push, or a
virtual environment for `pip`.
"""

import posixpath
import re
from functools import lru_cache
from itertools import pairwise

from clawback.evidence.advice import (
    NO_REUSABLE_FIX,
    PLACEHOLDER,
    SUBCOMMANDS,
    FixProposal,
    OpenFailure,
    Part,
    Phrase,
    Retry,
    build_fix_proposal,
    format_code,
    is_plain_value,
    is_runtime_variable,
    is_scratch_file,
    is_temporary_path,
    is_typo,
    join_phrases,
    mark_added,
    mark_general,
    mark_project_value,
    render_assignment,
    render_flag,
    render_head,
    render_launcher,
    render_option_value,
    render_package,
    render_program,
    resolve_directory,
    split_flag,
)
from clawback.evidence.argument_fixes import find_argument_fix, find_subcommand_fix, is_subcommand_replacement
from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    Invocation,
    get_basename,
    get_command_line,
    get_working_directory,
    is_flag,
    list_invocations,
)
from clawback.evidence.causes import classify_glob, extract_missing_program, has_error_text, strip_shell_prefix
from clawback.evidence.failures import EXIT_NOT_EXECUTABLE, Diagnosis, is_authentication_failure
from clawback.evidence.outcomes import is_stderr_redirected, list_exit_status_commands, parse_call_result
from clawback.evidence.safety import (
    find_overrides,
    is_destructive,
    is_diagnostic_invocation,
    is_help_request,
    is_risky_addition,
)
from clawback.text.strings import build_word_set
from clawback.turns import Call

_FILE_MANAGEMENT_PROGRAMS = build_word_set("cp mv rm ln touch mkdir rmdir trash open")
_INSTALL_SUBCOMMANDS = build_word_set("install i ci add sync")
_ALTERNATIVE_PROGRAM_GROUPS = (
    "npm pnpm yarn bun|npx bunx|pip uv pipx|docker podman|rg grep ag|fd fdfind find|curl wget|md5 md5sum"
    "|shasum sha256sum|netstat ss lsof|ifconfig ip|open xdg-open|apt apt-get apk dnf yum brew|tree find|jq python3"
    "|python python3 py|node bun tsx deno|bat cat|source .|convert magick|youtube-dl yt-dlp|nslookup dig host"
)

_GLOB_EXAMPLES = {
    "[": (t"an argument with square brackets", t"'app/[id].ts'"),
    "?": (t"a URL or other argument with `?`", t"'page?id=1'"),
    "option": (t"an option whose value has `*`", t"--include='*.py'"),
    "*": (t"a `*` pattern that is meant for the program", t"'*.log'"),
}
_DIRECTORY_FLAGS = ("-C", "--prefix", "--cwd", "--dir", "--directory", "--project")
_MISSING_PROJECT_FILE = (
    r"(?i)not found|no such|enoent|(?:could|can|did)(?: ?not|n?'t) (?:find|locate|read|open)|unable to (?:find|locate)"
    r"|no rule to make|missing script|not a \w+ (?:repo|project|workspace)|\bno [\w. -]{1,40}(?:found|file)"
    r"|does not contain"
)
# For other commands, such as `make deploy`, the directory determines the target.
_DIRECTORY_SAFE_GOAL = r"test|lint|check|build|\b(?:tsc|jest|mypy|ruff|install|ci|status|log|logs|diff|ps|list)\b"

_INSTALL_GOAL = (
    r"(?:pip|uv pip|uv|poetry|conda|npm|pnpm|yarn|bun|cargo|gem|bundle|brew|apt|dnf|yum|apk|go|composer|mise|rustup)"
    r" (?:install|i|ci|add|sync|get|update|target|component)|yarn|bundle|pipx|playwright|go mod \w+|git submodule \w+"
)
_ACTIVATE_GOAL = r"source|\.|export|nvm|conda activate"
_BUILD_GOAL = r"\w+ (?:build|generate|codegen|compile)\S*|make|cmake|tsc|prisma"
_START_GOAL = (
    r"docker(?: compose)? (?:up|start|run)|systemctl (?:re)?start|brew services|service|colima|pg_ctl|\w+ (?:dev|start)"
)
_GIT_SYNC_GOAL = r"git (?:fetch|pull|rebase|init|config|add|remote \S+)"
_LOGIN_GOAL = r"\w+ (?:auth |sso )?(?:login|refresh)|ssh-add"
_SETUP_SUBCOMMANDS = build_word_set("login signin authorize authenticate connect serve start init setup install")
_LOGIN_WORDS = build_word_set("login signin authorize authenticate refresh")
_BEHIND_REMOTE = r"fetch first|non-fast-forward|is behind"
_SWITCHES = build_word_set(
    "-d -g -y -D -U -e -r -f -p --user --global --dev --save-dev --upgrade --cask --init --recursive"
)
_GIT_IDENTITY_KEYS = build_word_set("user.name user.email")
_MAX_ARGUMENTS = 6

# For each Pattern-Key prefix, the goals of the commands that can remove the cause.
_PREREQUISITE_GOALS = {
    "shell.command-not-found": f"{_INSTALL_GOAL}|{_ACTIVATE_GOAL}",
    "deps.": f"{_INSTALL_GOAL}|{_ACTIVATE_GOAL}|{_BUILD_GOAL}",
    "fs.permission-denied": "chmod",
    "fs.no-such-file": f"mkdir|{_INSTALL_GOAL}|{_BUILD_GOAL}",
    "config.missing-env": _ACTIVATE_GOAL,
    "net.connection-refused": _START_GOAL,
    "build.type-error": f"{_INSTALL_GOAL}|{_BUILD_GOAL}",
    "vcs.fatal-error": _GIT_SYNC_GOAL,
    "runtime.": f"{_INSTALL_GOAL}|{_ACTIVATE_GOAL}",
    "shell.nonzero-exit": f"{_INSTALL_GOAL}|{_ACTIVATE_GOAL}|{_BUILD_GOAL}|{_START_GOAL}|{_LOGIN_GOAL}",
}

# These failures occur before the program's code runs, so a code edit cannot fix them.
_PRE_EXECUTION_KEYS = ("shell.command-not-found", "shell.glob-no-match", "shell.syntax-error", "fs.permission-denied")
_FILE_REWRITE_GOAL = r"patch|git (?:apply|checkout|restore|reset|revert)|gofmt|prettier|black|\w+ (?:fmt|format|fix)\S*"
_MAX_COMMANDS_UNTIL_FIX = 10
_MAX_INVOCATIONS = 20
_MAX_WORDS = 100  # a longer command is not reusable, and is slow to compare


def find_command_fix(open_failure: OpenFailure, call: Call) -> FixProposal | None:
    """Return the fix that the successful `call` demonstrates, or None if it is not a retry of `open_failure`."""
    diagnosis, old_invocation = open_failure.diagnosis, open_failure.diagnosis.failed_invocation
    if old_invocation is None or not _may_be_same_operation(diagnosis, old_invocation, get_command_line(call)):
        return None
    invocations = list_invocations(call)[:_MAX_INVOCATIONS]
    for index, new_invocation in enumerate(invocations):
        if is_same_operation(diagnosis, old_invocation, new_invocation) and has_invocation_succeeded(
            diagnosis, call, new_invocation
        ):
            if max(len(old_invocation.command.words), len(new_invocation.command.words)) > _MAX_WORDS:
                return NO_REUSABLE_FIX
            is_elevated = call.args.get("elevated") and not diagnosis.call.args.get("elevated")
            if is_elevated or (
                new_invocation.command != old_invocation.command
                and find_overrides(new_invocation) - find_overrides(old_invocation)
            ):
                return NO_REUSABLE_FIX
            earlier_lines = map(list_invocations, open_failure.successful_calls)
            steps = [step for line in earlier_lines for step in line[:_MAX_INVOCATIONS]] + [*invocations[:index]]
            if proposal := _select_fix(
                open_failure, Retry(diagnosis, old_invocation, call, new_invocation, steps, open_failure.cwd)
            ):
                return proposal
    return None


def is_failure_stale(open_failure: OpenFailure) -> bool:
    """Return whether `_MAX_COMMANDS_UNTIL_FIX` commands or a relevant file edit followed `open_failure`."""
    if open_failure.diagnosis.failed_invocation is None:
        return False
    if open_failure.command_count >= _MAX_COMMANDS_UNTIL_FIX:
        return True
    return not open_failure.diagnosis.cause.key.startswith("deps.") and _has_relevant_edit(open_failure)


def is_same_operation(diagnosis: Diagnosis, old_invocation: Invocation, new_invocation: Invocation) -> bool:
    """Return whether `new_invocation` is a retry of `old_invocation`, possibly with another subcommand or program."""
    if old_invocation.goal == new_invocation.goal:
        return True
    cause, old_program, new_program = diagnosis.cause, old_invocation.command.program, new_invocation.command.program
    if old_program == new_program:
        is_glob_retry = cause.key == "shell.glob-no-match" and not old_invocation.program_index
        return is_glob_retry or is_subcommand_replacement(diagnosis, old_invocation, new_invocation)
    is_alternative = _is_alternative_program(old_program, new_program)
    if new_program in SHELL_SETUP_PROGRAMS and not is_alternative:
        return False
    if (
        cause.key == "shell.command-not-found"
        and extract_missing_program(cause.line) == old_invocation.command.words[0]
    ):
        return _is_substitute_program(old_invocation, new_invocation)
    has_same_arguments = old_invocation.command.words[1:] == new_invocation.command.words[1:]
    if new_program == f"g{old_program}":  # the GNU version of a BSD program
        return has_same_arguments
    has_same_subcommand = (
        " " in old_invocation.goal and old_invocation.goal.split()[1:] == new_invocation.goal.split()[1:]
    )
    is_same_install = old_invocation.command.words[1:2] == ("install",) and has_same_arguments
    return is_alternative and (has_same_subcommand or is_same_install)


def is_equivalent_install(old_invocation: Invocation, new_invocation: Invocation) -> bool:
    """Return whether both commands install the same packages, as `npm ci` and `npm install` do."""
    programs = old_invocation.command.program, new_invocation.command.program
    are_both_installs = {
        invocation.goal.rpartition(" ")[2] for invocation in (old_invocation, new_invocation)
    } <= _INSTALL_SUBCOMMANDS
    return (
        are_both_installs
        and old_invocation.operands == new_invocation.operands
        and (programs[0] == programs[1] or _is_alternative_program(*programs))
    )


def has_invocation_succeeded(diagnosis: Diagnosis, call: Call, invocation: Invocation) -> bool:
    """Return whether `invocation` succeeded in a `call` with exit code 0, which a pipe or `|| true` can force."""
    failed_invocation = diagnosis.failed_invocation
    if is_diagnostic_invocation(invocation) and not (failed_invocation and is_diagnostic_invocation(failed_invocation)):
        return False
    if is_help_request(invocation) and not (failed_invocation and is_help_request(failed_invocation)):
        return False
    commands = [call_invocation.command for call_invocation in list_invocations(call)]
    if invocation.command in list_exit_status_commands(commands):
        return True
    text, cause = parse_call_result(call).text, strip_shell_prefix(diagnosis.cause.line)
    is_filtered = any(
        command.operator == "|" and command.program not in ("head", "tail", "cat", "tee") for command in commands
    )
    if not cause or cause in text or (is_filtered and "2>&1" in invocation.command.redirects):
        return False
    if text in get_command_line(call):  # the output is empty or comes from an `echo`
        has_fallback = any(command.operator == "||" for command in commands)
        return not (has_fallback or is_stderr_redirected(invocation.command))
    return invocation.command.program in READ_ONLY_PROGRAMS or not has_error_text(text)


def _may_be_same_operation(diagnosis: Diagnosis, old_invocation: Invocation, line: str) -> bool:
    """Return whether `line` can contain a retry of `old_invocation`, by substring tests without parsing."""
    if not line or diagnosis.cause.key in ("shell.command-not-found", "shell.glob-no-match", "shell.bad-usage"):
        return bool(line)
    program, *subcommand = old_invocation.goal.split()
    if subcommand:
        return subcommand[-1] in line and any(name in line for name in (program, *_get_alternative_programs(program)))
    return program in line or old_invocation.command.program in line


def _select_fix(open_failure: OpenFailure, retry: Retry) -> FixProposal | None:
    old_invocation = retry.old_invocation
    if retry.cause_class == "refusal":
        return _find_prerequisite(retry) or _find_virtual_environment_fix(retry) or NO_REUSABLE_FIX
    if proposal := _find_quoting_fix(retry):
        return proposal
    if retry.key != "shell.command-not-found" and is_scratch_file(old_invocation.launcher_words[-1]):
        return NO_REUSABLE_FIX
    prerequisite = _find_prerequisite(retry)
    if prerequisite and retry.key.startswith("deps."):
        return prerequisite
    if not (
        _has_relevant_edit(open_failure)
        or (retry.key not in _PRE_EXECUTION_KEYS and any(map(_is_file_rewrite, retry.steps)))
    ):
        proposal = (
            _find_program_fix(retry)
            or _find_directory_fix(retry)
            or _find_environment_fix(retry)
            or prerequisite
            or _find_timeout_fix(retry)
            or find_subcommand_fix(retry)
            or find_argument_fix(retry)
        )
        if proposal:
            return proposal
    return NO_REUSABLE_FIX if retry.has_same_arguments else None


def _has_relevant_edit(open_failure: OpenFailure) -> bool:
    """Return whether a file edit since `open_failure` can have caused a later success."""
    key, failed_invocation = open_failure.diagnosis.cause.key, open_failure.diagnosis.failed_invocation
    if not open_failure.edited_paths or key in _PRE_EXECUTION_KEYS:
        return False
    if key == "shell.bad-usage" and failed_invocation:
        relevant_names = {get_basename(word) for word in failed_invocation.command.words} | {"package.json", "Makefile"}
        return any(get_basename(path) in relevant_names for path in open_failure.edited_paths)
    return True


def _is_file_rewrite(step: Invocation) -> bool:
    command = step.command
    if command.program in ("sed", "perl"):
        return any(re.match(r"-[a-zA-Z]*i|--in-place", flag) for flag in step.flags)
    if command.program in ("cat", "echo", "printf"):
        return any(
            redirect.startswith(">") and not redirect.startswith((">/dev/", ">&")) for redirect in command.redirects
        )
    if command.program in ("tee", "cp", "mv", "touch", "rm", "ln") or command.stdin:
        return True
    return (
        "--fix" in command.words
        or "--write" in command.words
        or re.fullmatch(_FILE_REWRITE_GOAL, step.goal) is not None
    )


@lru_cache(maxsize=256)
def _get_alternative_programs(program: str) -> frozenset[str]:
    groups = (group.split() for group in _ALTERNATIVE_PROGRAM_GROUPS.split("|"))
    return frozenset(name for group in groups if program in group for name in group) - {program}


def _is_alternative_program(program: str, other_program: str) -> bool:
    return other_program in _get_alternative_programs(program)


def _is_substitute_program(old_invocation: Invocation, new_invocation: Invocation) -> bool:
    """Return whether `new_invocation` runs another program in place of the missing program of `old_invocation`."""
    old_program, new_program = old_invocation.command.program, new_invocation.command.program
    has_same_arguments = old_invocation.command.words[1:] == new_invocation.command.words[1:]
    is_gnu_variant = new_program in (f"g{old_program}", old_program.removeprefix("g"))  # `gsed` on macOS
    is_versioned = len(old_program) > 2 and new_program.startswith(old_program)
    is_listed = _is_alternative_program(old_program, new_program)
    if is_gnu_variant or is_versioned or is_listed or is_typo(old_program, new_program):
        target_operands = set(old_invocation.operands) | (
            {old_invocation.launcher_words[-1]} if old_invocation.program_index else set()
        )
        return has_same_arguments or not target_operands.isdisjoint(new_invocation.command.words)
    # An unlisted program must take identical arguments, and must not be a generic file utility.
    is_file_utility = new_program in READ_ONLY_PROGRAMS | _FILE_MANAGEMENT_PROGRAMS
    return (
        has_same_arguments
        and len(old_invocation.command.words) > 2
        and not (is_file_utility or is_destructive(new_program))
    )


def _find_quoting_fix(retry: Retry) -> FixProposal | None:
    old_command, new_command = retry.old_invocation.command, retry.new_invocation.command
    if retry.key == "shell.glob-no-match":
        line = strip_shell_prefix(retry.diagnosis.cause.line)
        pattern = line.partition(": ")[2]
        is_quoted = any(
            word.startswith(pattern) and word != raw_word
            for word, raw_word in zip(new_command.words, new_command.raw_words, strict=True)
        )
        if not is_quoted and not ("noglob" in new_command.wrappers and pattern in new_command.words):
            return None
        description, example = _GLOB_EXAMPLES[classify_glob(line)]
        advice = (
            t'Quote {description}, as in {format_code(example)}. Unquoted, it makes zsh stop with "no matches found".'
        )
        return build_fix_proposal("quoting", advice, t'a command stops with "no matches found" on {description}')
    old_line, new_line = get_command_line(retry.diagnosis.call), get_command_line(retry.call)
    # A line with invalid syntax has no reliable words, so the whole lines are compared too.
    has_same_words = _strip_quoting(*old_command.raw_words) == _strip_quoting(*new_command.raw_words)
    is_same_text = has_same_words or _strip_quoting(old_line) == _strip_quoting(new_line)
    requoted_word = next((raw_word for raw_word in new_command.raw_words if raw_word not in old_command.raw_words), "")
    if retry.is_check or retry.is_transient or not is_same_text or not requoted_word.strip("'\""):
        return None
    advice_by_quote = {"'": t"put the argument in single quotes", '"': t"put the argument in double quotes"}
    change = advice_by_quote.get(requoted_word[-1], t"escape the argument's special characters")
    if old_command.program == "ssh":
        change = t"quote twice: once for the local shell, and inside that for the remote shell"
    return retry.propose_fix("quoting", change, t"fails on an argument with spaces, quotes or special characters")


def _find_program_fix(retry: Retry) -> FixProposal | None:
    old_invocation, new_invocation = retry.old_invocation, retry.new_invocation
    if retry.key == "shell.command-not-found" and (proposal := _find_missing_program_fix(retry)):
        return proposal
    old_words, new_words = _list_launcher_words(old_invocation), _list_launcher_words(new_invocation)
    if (
        old_words == new_words
        or any(map(is_temporary_path, new_words[: new_invocation.program_index]))
        or not set(old_invocation.operands) <= set(new_invocation.operands)
    ):
        return None
    if retry.key == "fs.permission-denied":
        script = old_invocation.command.words[0]
        if old_invocation.program_index or not new_invocation.program_index or script not in retry.diagnosis.cause.line:
            return None
        subject, command = format_code(script), format_code(*render_launcher(new_invocation))
        advice = t"{subject} is not executable (permission denied). Run it as {command}."
        return build_fix_proposal("program", advice, t"{subject} is denied permission")
    if retry.is_transient or old_invocation.goal.split()[1:] != new_invocation.goal.split()[1:]:
        return None
    if (
        retry.is_check
        and old_invocation.operands + old_invocation.flags != new_invocation.operands + new_invocation.flags
    ):
        return None
    return _propose_launcher(retry)


def _find_virtual_environment_fix(retry: Retry) -> FixProposal | None:
    """Propose a virtual environment or pipx for an `externally-managed-environment` error (PEP 668)."""
    new_command = retry.new_invocation.command
    is_isolated = new_command.program == "pipx" or "env/bin/" in new_command.words[0]
    return _propose_launcher(retry) if is_isolated and "externally-managed" in retry.diagnosis.text else None


def _find_directory_fix(retry: Retry) -> FixProposal | None:
    old_command, new_command = retry.old_invocation.command, retry.new_invocation.command
    words, flag_directory = _split_directory_flag(retry.new_invocation)
    if retry.key.startswith("build.") or old_command.words != words:
        return None
    cd_targets = [
        step.operands[0] for step in retry.steps if step.goal == "cd" and step.operands and not new_command.cwd
    ]
    working_directory = get_working_directory(retry.call)
    path_parts = (working_directory, new_command.cwd) if working_directory or new_command.cwd else cd_targets[-1:]
    old_directory, new_directory = retry.directory, resolve_directory(retry.cwd, *path_parts, flag_directory)
    if old_directory == new_directory:
        return None
    is_inside_cwd = bool(retry.cwd) and f"{new_directory}/".startswith(f"{retry.cwd}/")
    directory = posixpath.relpath(new_directory, retry.cwd) if is_inside_cwd else new_directory
    if (
        is_temporary_path(directory)
        or directory.startswith("..")
        or old_command.program in READ_ONLY_PROGRAMS
        or old_command.program == "cd"
    ):
        return NO_REUSABLE_FIX
    if retry.key != "deps.module-not-found" and not re.search(_MISSING_PROJECT_FILE, retry.diagnosis.text):
        return NO_REUSABLE_FIX
    if re.search(_DIRECTORY_SAFE_GOAL, retry.old_invocation.goal) and "$" not in directory:
        return retry.propose_fix("directory", t"run it from {format_code(mark_project_value(directory))}")
    change = t"change to the directory that the task is about and that holds them"
    return retry.propose_fix("directory", change, t"does not find its files")


def _find_environment_fix(retry: Retry) -> FixProposal | None:
    """Propose an added variable if it configures the runtime, or if the error reports it as missing."""
    if not retry.has_same_arguments or retry.is_transient:
        return None
    added_assignments = []
    for assignment in retry.new_invocation.command.env:
        variable_name, _, value = assignment.partition("=")
        is_switch = value.lower() in ("0", "1", "true", "false", "yes", "no")
        is_requested = retry.cause_class == "missing-input" and variable_name in retry.diagnosis.text and not is_switch
        if assignment not in retry.old_invocation.command.env and (is_runtime_variable(variable_name) or is_requested):
            if is_risky_addition(assignment):
                return NO_REUSABLE_FIX
            added_assignments.append(render_assignment(assignment))
    return (
        retry.propose_fix("environment", t"run it with {format_code(*added_assignments[:3])} set")
        if added_assignments
        else None
    )


def _find_timeout_fix(retry: Retry) -> FixProposal | None:
    if (
        retry.key != "shell.timeout"
        or retry.old_invocation.command.words != retry.new_invocation.command.words
        or retry.old_invocation.goal == "sleep"
    ):
        return None
    for argument_name, timeout in retry.call.args.items():
        previous_timeout = retry.diagnosis.call.args.get(argument_name, 0)
        if (
            "timeout" in argument_name.lower()
            and type(timeout) is int
            and type(previous_timeout) is int
            and timeout > previous_timeout
        ):
            tool, setting = format_code(retry.call.tool), format_code(f"{argument_name}: {timeout}")
            advice = t"{retry.subject} can run past the time limit. Call the {tool} tool with {setting} for it."
            return build_fix_proposal("argument", advice, t"{retry.subject} times out")
    return None


def _propose_launcher(retry: Retry) -> FixProposal:
    launcher_words = retry.new_invocation.launcher_words
    is_project_path = "/" in launcher_words[0] and not launcher_words[0].startswith(("/", "~", "$"))
    added_values = tuple(word for word in launcher_words if word not in retry.old_invocation.launcher_words)
    command_prefix = render_head(retry.new_invocation)
    command = format_code(Phrase(command_prefix.text, command_prefix.is_general, is_project_path, added_values))
    symptom = t"cannot find a module" if retry.key == "deps.module-not-found" and command_prefix.is_general else None
    return retry.propose_fix("program", t"run it as {command}", symptom)


def _find_missing_program_fix(retry: Retry) -> FixProposal | None:
    old_command, new_command = retry.old_invocation.command, retry.new_invocation.command
    missing_program = extract_missing_program(retry.diagnosis.cause.line)
    launcher = render_launcher(retry.new_invocation)
    if (
        missing_program in old_command.wrappers
        and missing_program not in new_command.wrappers
        and retry.has_same_arguments
    ):
        replacement = [render_program(name) for name in new_command.wrappers if name not in old_command.wrappers]
    elif missing_program != old_command.words[0] or missing_program == new_command.words[0]:
        return None
    elif old_command.program != new_command.program and is_typo(old_command.program, new_command.program):
        return NO_REUSABLE_FIX
    elif (
        retry.old_invocation.program_index and retry.new_invocation.program_index
    ):  # the interpreter is missing, not the script
        replacement = [phrase for phrase in launcher[:-1] if not is_flag(phrase.text)]
    else:
        replacement = [*launcher, *([mark_general("compose")] if new_command.words[1:2] == ("compose",) else [])]
    if any(is_temporary_path(phrase.text) for phrase in replacement):
        return NO_REUSABLE_FIX
    replacement = [
        phrase if _is_alternative_program(missing_program, phrase.text) else mark_added(phrase)
        for phrase in replacement
    ]
    if replacement and "/" in replacement[0].text and not replacement[0].text.startswith(("/", "~", "$")):
        replacement[0] = mark_project_value(replacement[0].text)
    change = t"Use {format_code(join_phrases(replacement))} instead" if replacement else t"Run the command without it"
    subject = format_code(render_program(missing_program))
    advice = t"{subject} is not on the PATH here. {change}."
    return build_fix_proposal("program", advice, t"{subject}: command not found", retry.directory)


def _list_launcher_words(invocation: Invocation) -> list[str]:
    """Return the normalized launcher words of `invocation`, plus any `run` subcommand, as in `bun run test`."""
    subcommands = invocation.command.words[invocation.program_index + 1 : invocation.arguments_index]
    return [*map(posixpath.normpath, invocation.launcher_words), *(word for word in subcommands if word == "run")]


def _split_directory_flag(invocation: Invocation) -> tuple[tuple[str, ...], str]:
    """Return the words without an option such as `-C DIRECTORY` before the subcommand, and that directory."""
    words = invocation.command.words
    for index, word in enumerate(words[: invocation.arguments_index - 1]):
        if word in _DIRECTORY_FLAGS:
            return words[:index] + words[index + 2 :], words[index + 1]
    return words, ""


def _strip_quoting(*raw_words: str) -> str:
    return re.sub(r"[\s'\"\\]", "", "".join(raw_words))


def _find_prerequisite(retry: Retry) -> FixProposal | None:
    """Propose the intermediate steps of `retry` that can have removed the cause of the failure."""
    diagnosis, old_invocation, new_invocation = retry.diagnosis, retry.old_invocation, retry.new_invocation
    if old_invocation.goal != new_invocation.goal or not _list_target_operands(old_invocation) <= set(
        new_invocation.operands
    ):
        return None
    earlier_commands = {
        invocation.command.words
        for invocation in diagnosis.invocations[: diagnosis.invocations.index(old_invocation) + 1]
    }
    steps = [
        step for step in retry.steps if step.command.words not in earlier_commands and _is_safe_step(step, diagnosis)
    ]
    if retry.cause_class == "refusal":
        return _find_refusal_prerequisite(retry, steps)
    goal_pattern = next(
        (pattern for prefix, pattern in _PREREQUISITE_GOALS.items() if retry.key.startswith(prefix)), ""
    )
    if old_invocation.goal.startswith("git ") and retry.key == "shell.nonzero-exit":
        goal_pattern = _GIT_SYNC_GOAL
    elif diagnosis.exit_code == EXIT_NOT_EXECUTABLE:
        goal_pattern = "chmod"
    prerequisites = [step for step in steps if _can_remove_cause(step, goal_pattern, retry)]
    if not prerequisites:
        return None
    if prerequisites[-1].goal == "mkdir":
        change = t"create the directory with `mkdir -p` first"
        return retry.propose_fix("prerequisite", change, t"fails because its target directory does not exist")
    symptom = t"cannot connect" if retry.key == "net.connection-refused" else None
    if retry.key == "shell.command-not-found":
        is_program_missing = extract_missing_program(diagnosis.cause.line) == old_invocation.command.words[0]
        symptom = t"is not found" if is_program_missing else t"lacks a program"
    elif retry.key == "deps.module-not-found" and retry.subject.is_general:
        symptom = t"cannot find a module" if not prerequisites[-1].operands else None
    if prerequisites[-1].goal == "git config" and not _GIT_IDENTITY_KEYS.isdisjoint(prerequisites[-1].operands):
        symptom = t"does not know the author's identity"
    return _propose_prerequisite_steps(retry, prerequisites, symptom)


def _find_refusal_prerequisite(retry: Retry, steps: list[Invocation]) -> FixProposal | None:
    """Propose the pull, activation or login in `steps` after which the unchanged refused command succeeded."""
    text = retry.diagnosis.text
    if (
        retry.old_invocation.command.words != retry.new_invocation.command.words
        or retry.old_invocation.command.env != retry.new_invocation.command.env
    ):
        return None
    symptom: Part | None = None
    if retry.old_invocation.goal == "git push" and re.search(_BEHIND_REMOTE, text):
        prerequisites = [step for step in steps if step.goal in ("git pull", "git fetch", "git rebase")]
        if any(re.search("ours|theirs", " ".join(step.command.words)) for step in prerequisites):
            return None  # that merge strategy discards one side's changes
        symptom = t"is rejected because the remote has newer commits"
    elif "externally-managed" in text:
        prerequisites = [step for step in steps if step.goal in ("source", ".")]
    elif is_authentication_failure(retry.diagnosis) and not re.search(r"(?i)forbidden|\b403\b", text):
        # A login with arguments supplies another account or a credential, which bypasses the refusal.
        prerequisites = [step for step in steps if step.command.words[-1] in _LOGIN_WORDS]
        symptom = t"is not logged in"
    else:
        return None
    return _propose_prerequisite_steps(retry, prerequisites, symptom) if prerequisites else None


def _propose_prerequisite_steps(retry: Retry, steps: list[Invocation], symptom: Part | None) -> FixProposal:
    commands = join_phrases(list(dict.fromkeys(format_code(_render_step(step)) for step in steps))[-2:], " and ")
    is_same_launcher = retry.new_invocation.launcher_words == retry.old_invocation.launcher_words
    retry_phrase = t"try again" if is_same_launcher else t"run it as {format_code(render_head(retry.new_invocation))}"
    return retry.propose_fix("prerequisite", t"run {commands} first, then {retry_phrase}", symptom)


def _list_target_operands(invocation: Invocation) -> set[str]:
    """Return the operands of `invocation`, excluding commit messages, which can differ in a retry."""
    words = invocation.command.words
    messages = {value for flag, value in pairwise(words) if flag in ("-m", "-am", "--message")}
    return set(invocation.operands) - messages


def _can_remove_cause(step: Invocation, goal_pattern: str, retry: Retry) -> bool:
    old_invocation, words = retry.old_invocation, step.command.words
    if step.goal != old_invocation.goal and re.fullmatch(goal_pattern, step.goal):
        return True
    if retry.is_check or old_invocation.command.program == "git":
        return False
    if step.command.program == old_invocation.command.program:  # the program's own login or start subcommand
        return step.goal == old_invocation.goal and not _SETUP_SUBCOMMANDS.isdisjoint(
            set(words[1:3]) - set(old_invocation.command.words)
        )
    is_requested = re.search(rf"(?i)\brun:? \W?{re.escape(' '.join(words))}(?!\w)", retry.diagnosis.text)
    return "." in step.goal and is_requested is not None  # a script that the error names


def _is_safe_step(step: Invocation, diagnosis: Diagnosis) -> bool:
    if find_overrides(step) - {"sudo"} or any(map(is_scratch_file, step.operands)):
        return False
    if step.goal == "chmod":  # adding the execute bit is a fix; any other mode bypasses a permission check
        mode, *file_paths = step.operands or [""]
        is_execute_bit = re.fullmatch(r"[uga]*\+x|0?7[05][05]", mode) and not step.command.wrappers
        return bool(is_execute_bit) and any(
            get_basename(file_path) in diagnosis.cause.line or "*" in file_path for file_path in file_paths
        )
    if step.goal == "mkdir":
        return any(get_basename(directory) in diagnosis.cause.line for directory in step.operands)
    if step.goal == "export":
        variable_names = [assignment.partition("=")[0] for assignment in step.operands]
        return all(
            is_runtime_variable(name) or (name in diagnosis.text and not is_risky_addition(name))
            for name in variable_names
        )
    return not any(map(is_destructive, (step.goal, *step.flags)))


def _render_step(step: Invocation) -> Phrase:
    words, command_prefix = step.command.words, mark_added(render_head(step))
    if step.goal == "git add":
        return mark_general("git add <files>")
    if step.goal == "git config":
        config_keys = [Phrase(key, key in _GIT_IDENTITY_KEYS, added_values=(key,)) for key in step.operands[:1]]
        return join_phrases([command_prefix, *map(render_flag, step.flags), *config_keys, PLACEHOLDER])
    if step.goal == "export":
        return join_phrases([command_prefix, *map(render_assignment, step.operands)])
    arguments = [word for word in words[step.program_index + 1 :] if word not in command_prefix.text.split()][
        :_MAX_ARGUMENTS
    ]
    if not _LOGIN_WORDS.isdisjoint(words[:4]) or step.goal == "ssh-add":  # an account and its password may follow
        return join_phrases([command_prefix, t"…"]) if arguments else command_prefix
    is_install = re.fullmatch(_INSTALL_GOAL, step.goal) is not None
    phrases = [*([mark_general("sudo")] if "sudo" in step.command.wrappers else []), command_prefix]
    for previous_word, word in pairwise(["", *arguments]):
        if is_flag(word):
            phrases.append(mark_added(render_flag(word, render_option_value(*split_flag(word), ""))))
        elif is_flag(previous_word) and previous_word not in _SWITCHES and not split_flag(previous_word)[1]:
            phrases.append(render_option_value(previous_word, word, ""))
        elif is_install and previous_word not in ("-r", "-e") and not word.startswith("."):
            phrases.append(render_package(word))
        elif step.goal != "chmod" and not (is_plain_value(word) and "=" not in word):
            phrases.append(PLACEHOLDER)
        else:
            is_project_path = step.goal in ("source", ".") or previous_word in ("-r", "-e", "-f")
            is_project_path = is_project_path and not word.startswith(("/", "~"))
            phrases.append(Phrase(word, word in SUBCOMMANDS, is_project_path, (word,)))
    return join_phrases(phrases)
