"""Normalize a tool call to operations, and derive the files, hosts and messages that each involves.

Quoting, flag order and shorthand do not affect the result. Only the arguments are analysed, never a script's content.
"""

import math
import os.path
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from itertools import pairwise, product, takewhile
from pathlib import Path
from typing import NamedTuple

from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    TOOL_FAMILIES,
    build_invocation,
    find_operand_index,
    format_argument,
    get_exceeded_shell_limit,
    get_target_path,
    get_url_host,
    get_working_directory,
    is_flag,
    list_possible_commands,
)
from clawback.evidence.shell import MAX_WRAPPER_DEPTH, ShellCommand, parse_command_line
from clawback.gate.store import FileAccess, MessageMedium
from clawback.text.strings import build_word_set
from clawback.turns import Call

MAX_LOOP_ITERATIONS = 256
ANALYSIS_TIMEOUT_SECONDS = 0.3  # of CPU time after parsing; the plugin waits 2 s for a verdict
_MAX_WORD_CHARS = 4000
_MAX_BRACE_EXPANSIONS = 64

# Equivalent flags, by the command that has them.
_FLAG_SYNONYMS = {
    "rm": ("-r -R --recursive", "-f --force"),
    **dict.fromkeys(("chmod", "chown", "chgrp"), ("-R --recursive",)),
    "cp": ("-r -R --recursive", "-f --force"),
    "mv": ("-f --force",),
    "sed": ("-i --in-place",),
    "rsync": ("-n --dry-run", "--delete --del --delete-before --delete-during --delete-delay --delete-after"),
    "curl": ("-k --insecure", "-X --request", "-d --data", "-T --upload-file"),
    "git push": ("-f --force --force-with-lease", "-d --delete", "-n --dry-run"),
    "git commit": ("-n --no-verify", "-a --all"),
    "git add": ("-A --all", "-f --force"),
    "git branch": ("-d --delete", "-f --force"),
    "git clean": ("-f --force", "-n --dry-run"),
    **dict.fromkeys(("git checkout", "git rm", "git tag"), ("-f --force",)),
    **dict.fromkeys(("npm", "pnpm", "bun"), ("-g --global", "-D --save-dev")),
    "pip": ("-U --upgrade", "-e --editable"),
    **dict.fromkeys(("apt", "dnf", "yum"), ("-y --yes --assume-yes",)),
    **dict.fromkeys(("docker down", "podman down", "docker rm"), ("-v --volumes",)),
    **dict.fromkeys(("docker prune", "docker rmi"), ("-a --all", "-f --force")),
    "docker": ("-f --force",),
    "kubectl": ("-n --namespace", "-A --all-namespaces"),
    "helm": ("-n --namespace",),
    **dict.fromkeys(("terraform", "tofu"), ("-auto-approve --auto-approve", "-destroy --destroy")),
}
_SUBCOMMAND_ALIASES = {"npm i": "install", "npm add": "install", "pnpm i": "install", "npm x": "exec"}
PROGRAM_ALIASES = {"docker-compose": ("docker", "compose"), "podman-compose": ("podman", "compose")}
_FLAGS_WITHOUT_VALUE = build_word_set("--no-pager --no-optional-locks --verbose --quiet -q -v -y -P")
# These run a package's binary when their first operand is none of their own subcommands.
_IMPLICIT_RUNNERS = build_word_set("pnpm yarn bun")
_PACKAGE_SUBCOMMANDS = build_word_set(
    "add audit build cache config create env help i import info init install link list ls node outdated pack patch"
    " prune publish rebuild remove rm run start store test un uninstall unlink up update upgrade version why"
)
_RUNNER_FLAGS_WITH_VALUE = build_word_set("-C --dir --cwd -F --filter")
_FIND_ACTIONS = build_word_set("-exec -execdir -ok -okdir")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_BRACES = re.compile(r"(?<!\$)\{([^{}\s,]*+(?:,[^{}\s,]*+)++)\}")
# The parser joins the operands of successive `cd` commands, so the home directory can follow another component.
_HOME_PREFIX = re.compile(r"(?s)(?:.*/)?(?:~|\$HOME|\$\{HOME\})(?=/|\Z)")
_CWD_PREFIX = re.compile(r"(?:\$PWD|\$\{PWD\}|\$\(pwd\))(?=/|\Z)")


_DELETERS = build_word_set("rm rmdir unlink shred srm trash trash-put rimraf")
_WRITERS = build_word_set("tee touch mkdir truncate chmod chown chgrp vi vim nano")
_COPIERS = build_word_set("cp install ln rsync scp mv")
_READERS = build_word_set(
    "cat head tail less more bat nl tac strings xxd od base64 source . sort cut diff pdftotext tar zip open sqlite3"
)
_FILTERS = build_word_set("grep egrep fgrep rg sed awk jq yq perl")  # their first operand is a pattern or a script
_COPY_FLAGS_WITH_VALUE = build_word_set("--exclude --include --exclude-from --filter -e --rsh")
_PATCH_HEADER = re.compile(r"^\*\*\* (Add File|Update File|Delete File|Move to): (.+)", re.MULTILINE)
_REDIRECT = re.compile(r"[\d&]?(>[>|]?|<)([^&<].*)")

_MAIL_SENDERS = build_word_set("mail mailx s-nail sendmail msmtp ssmtp mutt neomutt swaks sendemail")
_MAIL_CLIENTS = build_word_set("himalaya gmail outlook aerc smtp")
_CHAT_CLIENTS = build_word_set("message wacli imsg signal-cli telegram telegram-send slack discord whatsapp sms twilio")
_SEND_VERB = re.compile(r"(?:\b|_)(?:send|reply|forward|broadcast)", re.IGNORECASE)
SENDER_NAMES = _MAIL_SENDERS | _MAIL_CLIENTS | _CHAT_CLIENTS

_NETWORK_CLIENTS = build_word_set(
    "curl wget http https xh ssh mosh scp sftp rsync nc telnet ftp ping psql mysql redis-cli"
)
_URL_HOST = re.compile(r"[a-z][a-z+]*://(?:[^/@\s]*@)?([\w.-]+)", re.IGNORECASE)
_BARE_HOST = re.compile(r"(?:[\w.-]+@)?([\w.-]+)(?:[:/]\S*)?")
_SCP_HOST = re.compile(r"(?:[\w.-]+@)?([\w.-]+):\S*")


class Operation(NamedTuple):
    """A tool call, or one program that its command line runs."""

    call: Call
    directory: str
    program: str = ""  # as typed; empty for the call itself and for a bare redirection
    names: frozenset[str] = frozenset()  # `program` and its canonical name, such as `pip` for `pip3`
    arguments: tuple[str, ...] = ()
    flags: frozenset[str] = frozenset()
    operands: tuple[str, ...] = ()
    value_indexes: frozenset[int] = frozenset()  # of the operands that follow a flag, and so may be its value
    redirects: tuple[str, ...] = ()
    input_texts: tuple[str, ...] = ()  # its heredoc, and the words of the commands that pipe into it
    is_command: bool = False
    is_wrapper: bool = False  # it only launches the next operation


class CallAnalysis:
    """The operations of a call. With `is_live`, the current branch is read from the repository."""

    def __init__(self, call: Call, cwd: str, *, is_live: bool) -> None:
        self._call, self._is_live = call, is_live
        self._variables: dict[str, tuple[str, ...]] = {}
        self._branches: dict[str, str] = {}
        self._pipeline: list[Operation] = []
        self.exceeded_limit = get_exceeded_shell_limit(call)
        commands = list_possible_commands(call)
        directory = resolve_path(cwd, get_working_directory(call)) if commands else cwd
        self.operations = [Operation(call, directory)]
        self._deadline = time.thread_time() + ANALYSIS_TIMEOUT_SECONDS
        self._add_commands(commands, directory, depth=0)

    def is_timed_out(self) -> bool:
        """Return whether the CPU deadline has passed, and set `exceeded_limit` if it has."""
        if is_expired := time.thread_time() > self._deadline:
            self.exceeded_limit = self.exceeded_limit or f"{ANALYSIS_TIMEOUT_SECONDS} s of CPU time"
        return is_expired

    def _add_commands(self, commands: Sequence[ShellCommand], directory: str, depth: int) -> None:
        for command in commands:
            if command.operator != "|" and not command.is_nested:
                self._pipeline = []
            if not command.words or command.program in ("export", "local", "declare", "readonly"):
                for name, _, value in (word.partition("=") for word in (*command.env, *command.words[1:])):
                    self._variables[name] = (_expand_variables(value, self._get_first_values(value)),)
            elif command.program == "read" and (paths := self._list_piped_paths()):
                self._variables[command.words[-1]] = paths
            for values in self._list_variable_values(command):
                if self.is_timed_out():
                    return
                self._add_command(_expand_command(command, values), directory, depth)

    def _get_first_values(self, text: str) -> dict[str, str]:
        names = (braced_name or bare_name for braced_name, bare_name in _VARIABLE.findall(text))
        return {name: self._variables[name][0] for name in names if name in self._variables}

    def _list_variable_values(self, command: ShellCommand) -> Iterator[dict[str, str]]:
        """Yield the values of the variables that `command` uses, once for each iteration of the loops around it."""
        choices: dict[str, tuple[str, ...]] = {}
        if self._variables or command.loops:
            text, loops = " ".join((command.cwd, *command.words, *command.redirects)), dict(command.loops)
            for name in dict.fromkeys(braced_name or bare_name for braced_name, bare_name in _VARIABLE.findall(text)):
                if name in loops:
                    values = self._get_first_values(" ".join(loops[name]))
                    choices[name] = tuple(value for item in loops[name] for value in _expand_loop_item(item, values))
                choices[name] = choices.get(name) or self._variables.get(name) or (f"${name}",)
        if math.prod(map(len, choices.values())) > MAX_LOOP_ITERATIONS:
            self.exceeded_limit = f"{MAX_LOOP_ITERATIONS} loop iterations"
        for _, combination in zip(range(MAX_LOOP_ITERATIONS), product(*choices.values()), strict=False):
            yield dict(zip(choices, combination, strict=True))

    def _add_command(self, command: ShellCommand, start_directory: str, depth: int) -> None:
        directory = resolve_path(start_directory, command.cwd) if command.cwd else start_directory
        if "xargs" in command.wrappers:
            paths = self._list_piped_paths() or ("$input",)
            command = replace(command, words=_insert_paths(command.words, paths, should_append=True))
        piped_texts = (
            text
            for upstream_operation in self._pipeline[-1:]
            for text in (upstream_operation.program, *upstream_operation.arguments, *upstream_operation.input_texts)
        )
        input_texts = tuple(filter(None, (command.stdin, *piped_texts)))[:_MAX_BRACE_EXPANSIONS]
        template = Operation(self._call, directory, input_texts=input_texts, is_command=True)
        *launchers, (names, program, arguments) = _list_programs(command)
        wrapper_template = template._replace(is_wrapper=True)
        self.operations += [_build_operation(wrapper_template, *launcher) for launcher in launchers]
        operation = _build_operation(template._replace(redirects=command.redirects), names, program, arguments)
        self.operations.append(self._resolve_git_targets(operation) if "git" in names else operation)
        if "find" in names and not _FIND_ACTIONS.isdisjoint(arguments):
            self._add_find_actions(operation, depth)
        if not command.is_nested:
            self._pipeline.append(operation)

    def _add_find_actions(self, find_operation: Operation, depth: int) -> None:
        if depth == MAX_WRAPPER_DEPTH:
            self.exceeded_limit = f"{MAX_WRAPPER_DEPTH} nested `find -exec` commands"
            return
        arguments, pipeline = iter(find_operation.arguments), self._pipeline
        for argument in arguments:
            if argument in _FIND_ACTIONS:
                words = tuple(takewhile(lambda word: word not in (";", "+"), arguments))
                paths = list_find_paths(find_operation)
                self._variables["1"] = self._variables["0"] = paths  # as in `sh -c 'rm "$1"' _ {}`
                parse_result = parse_command_line(shlex.join(_insert_paths(words, paths, should_append=False)))
                self.exceeded_limit = self.exceeded_limit or parse_result.exceeded_limit
                self._add_commands(parse_result.commands, find_operation.directory, depth + 1)
        self._pipeline = pipeline

    def _list_piped_paths(self) -> tuple[str, ...]:
        """Return the paths that the first command of the current pipeline prints, inferred from its arguments."""
        if not self._pipeline:
            return ()
        source = self._pipeline[0]
        if "find" in source.names:
            return list_find_paths(source)
        return source.operands if source.names & {"ls", "echo", "printf"} else ()

    def _resolve_git_targets(self, git_operation: Operation) -> Operation:
        """Follow `-C` and changes of branch, and add the branches that a push or a commit changes to the operands."""
        subcommand_index = next(
            (
                operand_index
                for operand_index in range(len(git_operation.operands))
                if operand_index not in git_operation.value_indexes
            ),
            len(git_operation.operands),
        )
        subcommand, remaining_operands = (
            "".join(git_operation.operands[subcommand_index : subcommand_index + 1]),
            git_operation.operands[subcommand_index + 1 :],
        )
        options = (
            git_operation.arguments[: git_operation.arguments.index(subcommand)]
            if subcommand in git_operation.arguments
            else ()
        )
        directory = git_operation.directory
        if "-C" in options:
            directory = resolve_path(directory, "".join(options[options.index("-C") + 1 :][:1]))
        flags, operands = git_operation.flags, git_operation.operands
        if subcommand in ("checkout", "switch") and remaining_operands and "--" not in git_operation.arguments:
            if not (
                remaining_operands[0] == "."
                or (self._is_live and os.path.isfile(os.path.join(directory, remaining_operands[0])))
            ):
                self._branches[directory] = remaining_operands[0]
        elif subcommand == "commit":
            operands += (self._get_branch(directory),)
        elif subcommand == "push":
            refspecs = remaining_operands[1:] or (() if "--tags" in flags else ("HEAD",))
            targets = [refspec.lstrip("+").rpartition(":")[2].removeprefix("refs/heads/") for refspec in refspecs]
            if not flags.isdisjoint(("--all", "--mirror", "--branches")):
                targets = ["main", "master"]
            targets = [(_is_current_branch(target) and self._get_branch(directory)) or target for target in targets]
            flags |= {"-f", "--force"} if any(refspec.startswith("+") for refspec in refspecs) else set()
            flags |= {"-d", "--delete"} if any(refspec.startswith(":") for refspec in refspecs) else set()
            operands = (*operands[: subcommand_index + 2], *targets)
        return git_operation._replace(flags=flags, operands=operands, directory=directory)

    def _get_branch(self, directory: str) -> str:
        if directory not in self._branches:
            self._branches[directory] = _read_current_branch(directory) if self._is_live else ""
        return self._branches[directory]


def resolve_path(directory: str, path: str) -> str:
    if "~" in path or "$" in path:
        if home_match := _HOME_PREFIX.match(path):
            path = os.path.expanduser("~") + path[home_match.end() :]
        elif cwd_match := _CWD_PREFIX.match(path):
            path = "." + path[cwd_match.end() :]
    return os.path.normpath(os.path.join(directory, path))


def split_short_flags(flag: str) -> list[str]:
    """Return `-r` and `-f` for `-rf`, and an empty list for a long flag."""
    return [f"-{flag_character}" for flag_character in flag[1:]] if flag[1:].isalpha() and len(flag) <= 6 else []


def list_find_paths(find_operation: Operation) -> tuple[str, ...]:
    """Return globs for the files that `find` selects, in which `**` matches any number of directories."""
    arguments = [word for word in find_operation.arguments if word not in ("-H", "-L", "-P")]
    roots = list(takewhile(lambda word: not word.startswith(("-", "(", "!")), arguments)) or ["."]
    patterns = [
        pattern
        for previous_word, option, pattern in zip(["", *arguments], arguments, arguments[1:], strict=False)
        if option in ("-name", "-iname") and previous_word not in ("!", "-not")
    ]
    depth_glob = "" if ("-maxdepth", "1") in pairwise(arguments) else "**/"
    return tuple(f"{root}/{depth_glob}{pattern}" for root in roots[:16] for pattern in patterns[:16] or ["*"])


def _insert_paths(words: tuple[str, ...], paths: tuple[str, ...], *, should_append: bool) -> tuple[str, ...]:
    if not any("{}" in word for word in words):
        return words + paths if should_append else words
    return tuple(
        new_word for word in words for new_word in (paths if word == "{}" else (word.replace("{}", paths[0]),))
    )


def _expand_command(command: ShellCommand, values: Mapping[str, str]) -> ShellCommand:
    if not values and not any("{" in word or len(word) > _MAX_WORD_CHARS for word in command.words):
        return command
    words = (_expand_variables(word[:_MAX_WORD_CHARS], values) for word in command.words)
    return replace(
        command,
        words=tuple(expansion for word in words for expansion in _expand_braces(word)),
        cwd=_expand_variables(command.cwd, values),
        redirects=tuple(_expand_variables(redirect, values) for redirect in command.redirects),
    )


def _expand_loop_item(item: str, values: Mapping[str, str]) -> list[str]:
    expanded_item = _expand_variables(item, values)
    return expanded_item.split() if _VARIABLE.fullmatch(item) else _expand_braces(expanded_item)


def _expand_variables(word: str, values: Mapping[str, str]) -> str:
    if not values or "$" not in word:
        return word
    return _VARIABLE.sub(lambda match: values.get(match[1] or match[2], match[0])[:200], word)[:_MAX_WORD_CHARS]


def _expand_braces(word: str) -> list[str]:
    parts = _BRACES.split(word) if "{" in word else [word]
    choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
    return [
        "".join(combination) for _, combination in zip(range(_MAX_BRACE_EXPANSIONS), product(*choices), strict=False)
    ]


def _list_programs(command: ShellCommand) -> Iterator[tuple[set[str], str, tuple[str, ...]]]:
    """Yield the names, the typed name and the arguments of each program: `sudo uv run pytest` runs three."""
    yield from (({wrapper}, wrapper, command.words) for wrapper in command.wrappers)
    if not command.words:
        yield set(), "", ()
        return
    words = command.words
    if command.program in _IMPLICIT_RUNNERS and (index := _find_package_binary(words)):
        yield {command.program}, command.program, words[1:]
        words = words[index:]
        command = replace(command, words=words)
    invocation = build_invocation(command)
    if invocation.program_index:
        yield {command.program, command.program.rstrip("0123456789.")}, command.program, words[1:]
    program = words[invocation.program_index].rpartition("/")[2]
    _, *subcommands = PROGRAM_ALIASES.get(program, (program,))
    canonical_name = PROGRAM_ALIASES[program][0] if subcommands else invocation.goal.partition(" ")[0]
    yield {program, canonical_name}, program, (*subcommands, *words[invocation.program_index + 1 :])


def _find_package_binary(words: tuple[str, ...]) -> int:
    """Return the index of `supabase` in `pnpm -C app supabase db reset`, or 0 if no binary is run."""
    index = find_operand_index(words, 1, _RUNNER_FLAGS_WITH_VALUE)
    if index < len(words) and words[index] in ("exec", "dlx", "x"):
        return next(
            (word_index for word_index in range(index + 1, len(words)) if not words[word_index].startswith("-")), 0
        )
    return index if index < len(words) and words[index] not in _PACKAGE_SUBCOMMANDS else 0


def _build_operation(template: Operation, names: set[str], program: str, arguments: tuple[str, ...]) -> Operation:
    flags: set[str] = set()
    operands: list[str] = []
    value_indexes: set[int] = set()
    follows_flag = False
    for index, word in enumerate(arguments):
        if word == "--":
            operands += arguments[index + 1 :]
            break
        if is_flag(word):
            name, separator, value = word.partition("=")
            if value not in ("false", "none"):
                flags |= {word, name, *split_short_flags(name)}
            follows_flag = not separator and word not in _FLAGS_WITHOUT_VALUE
            if value:
                value_indexes.add(len(operands))
                operands.append(value)
        else:
            if follows_flag:
                value_indexes.add(len(operands))
            operands.append(word)
            follows_flag = False
    for name in names:
        if operands:
            operands[0] = _SUBCOMMAND_ALIASES.get(f"{name} {operands[0]}", operands[0])
        for subject in (name, *(f"{name} {operand}" for operand in operands[:6])) if flags else ():
            for synonyms in map(str.split, _FLAG_SYNONYMS.get(subject, ())):
                flags.update(() if flags.isdisjoint(synonyms) else synonyms)
    return template._replace(
        program=program,
        names=frozenset(names),
        arguments=arguments,
        flags=frozenset(flags),
        operands=tuple(operands),
        value_indexes=frozenset(value_indexes),
    )


def _is_current_branch(target: str) -> bool:
    return target in ("HEAD", "@") or "--show-current" in target or target.endswith(" HEAD)")


def _read_current_branch(directory: str) -> str:
    """Return the branch of the repository or worktree that contains `directory`; empty if there is none."""
    for parent in (Path(directory), *Path(directory).parents):
        git_path = parent / ".git"
        if os.path.isfile(git_path):
            git_path = parent / git_path.read_text(errors="replace").removeprefix("gitdir:").strip()
        if os.path.isfile(git_path / "HEAD"):
            return (git_path / "HEAD").read_text(errors="replace").strip().partition("ref: refs/heads/")[2]
    return ""


def list_file_accesses(operation: Operation) -> list[tuple[FileAccess, str]]:
    """Return each access with its absolute path, which may be a glob."""
    if operation.is_wrapper:
        return []
    accesses = _list_command_accesses(operation) if operation.is_command else _list_tool_accesses(operation)
    return [(access, resolve_path(operation.directory, path)) for access, path in accesses if path]


def get_message_medium(operation: Operation) -> MessageMedium | None:
    """Return the kind of message that `operation` sends, if any."""
    call = operation.call
    if operation.is_wrapper:
        return None
    if not operation.is_command:
        # The `message` tool without a recipient is the agent's own reply.
        if call.tool == "message" and not any(map(call.args.get, ("to", "target", "targets", "channelId"))):
            return None
        verbs, subjects = [call.tool, str(call.args.get("action", ""))], re.split(r"[\W_]+", call.tool.lower())
        subjects.append(str(call.args.get("channel", "")))
    elif operation.names & _MAIL_SENDERS:
        return "mail" if operation.operands or operation.input_texts or operation.redirects else None
    elif "curl" in operation.names:
        return "mail" if any(word.startswith(("smtp://", "smtps://")) for word in operation.operands) else None
    elif operation.names & (
        READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS | _READERS | _FILTERS | _COPIERS | _DELETERS | _WRITERS | {"git"}
    ):
        return None
    else:
        subcommands = [word for word in operation.operands[:6] if re.fullmatch(r"\+?[A-Za-z-]+", word)]
        verbs, subjects = [operation.program, *subcommands], [*operation.names, *subcommands]
    if not any(map(_SEND_VERB.search, verbs)):
        return None
    if any("mail" in subject or subject in _MAIL_CLIENTS for subject in subjects):
        return "mail"
    return None if _CHAT_CLIENTS.isdisjoint(subjects) else "chat"


def list_hosts(operation: Operation) -> list[str]:
    if not operation.is_command:
        return [host.partition(":")[0]] if (host := get_url_host(operation.call)) else []
    if operation.is_wrapper or operation.names & (READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS | _FILTERS):
        return []
    patterns = [_URL_HOST, _SCP_HOST] if operation.names & {"git", "scp", "rsync"} else [_URL_HOST]
    if operation.names & _NETWORK_CLIENTS and len(patterns) == 1:
        patterns.append(_BARE_HOST)
    matches = (next(filter(None, (pattern.match(word) for pattern in patterns)), None) for word in operation.operands)
    return [match[1].lower() for match in matches if match]


def get_operation_text(operation: Operation) -> str:
    """Return the arguments and the standard input, case-folded and with single spaces."""
    parts = (*operation.arguments, *operation.input_texts) if operation.is_command else operation.call.args.values()
    return " ".join(" ".join(map(format_argument, parts)).casefold().split())


def _list_tool_accesses(operation: Operation) -> Iterator[tuple[FileAccess, str]]:
    call = operation.call
    if (family := TOOL_FAMILIES.get(call.tool)) in ("read", "edit", "write"):
        yield "read" if family == "read" else "write", get_target_path(call)
    elif "grep" in call.tool.lower():
        yield "read", get_target_path(call)
    if call.tool == "apply_patch":
        for verb, path in _PATCH_HEADER.findall(str(call.args.get("input") or call.args.get("command"))):
            yield "delete" if verb == "Delete File" else "write", path.strip()


def _list_command_accesses(operation: Operation) -> Iterator[tuple[FileAccess, str]]:
    for redirect in filter(None, map(_REDIRECT.fullmatch, operation.redirects)):
        yield "read" if redirect[1] == "<" else "write", redirect[2]
    names, flags, paths = operation.names, operation.flags, operation.operands
    if "git" in names and paths[:1] in (("rm",), ("mv",)) and "--cached" not in flags:
        names, paths = frozenset(paths[:1]), paths[1:]
    elif "gio" in names and paths[:1] in (("trash",), ("remove",)):
        names, paths = frozenset({"rm"}), paths[1:]
    access: FileAccess = "read"
    if names & _DELETERS:
        access = "delete"
    elif "find" in names and "-delete" in flags:
        access, paths = "delete", list_find_paths(operation)
    elif names & _WRITERS:
        access = "write"
    elif "dd" in names:
        yield from (
            ("read" if operand[0] == "i" else "write", operand[3:])
            for operand in paths
            if operand.startswith(("if=", "of="))
        )
        return
    elif names & _COPIERS:
        yield from _list_copy_accesses(operation, names, paths)
        return
    elif names & _FILTERS:
        is_in_place = names & {"sed", "perl", "yq"} and any(flag.startswith(("-i", "--in-place")) for flag in flags)
        access, paths = "write" if is_in_place else "read", paths[1:]
    elif not names & _READERS:
        return
    yield from ((access, path) for path in paths)


def _list_copy_accesses(
    operation: Operation, names: frozenset[str], paths: tuple[str, ...]
) -> Iterator[tuple[FileAccess, str]]:
    options = [word.partition("=")[::2] for word in operation.arguments]
    options += zip(operation.arguments, operation.arguments[1:], strict=False)
    option_values = {value for name, value in options if name in _COPY_FLAGS_WITH_VALUE and "rsync" in names}
    *sources, target = [path for path in paths if path not in option_values] or [""]
    for source in sources:
        is_moved = "mv" in names or "--remove-source-files" in operation.flags
        yield "delete" if is_moved else "read", source
        yield "write", target
        child_path = f"{target}/{source.rpartition('/')[2]}"  # `target` itself if `source` ends with a slash
        if target.endswith(("/", ".")):
            yield "write", child_path
        if "rsync" in names and "--delete" in operation.flags:
            yield "delete", child_path
