"""Match checks against a tool call, and describe them.

Each field of `Check` has one clause in `_matches_check` and one in `describe_check`.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from clawback.evidence.calls import TOOL_FAMILIES, get_command_line
from clawback.gate.operations import (
    PROGRAM_ALIASES,
    SENDER_NAMES,
    CallAnalysis,
    Operation,
    get_message_medium,
    get_operation_text,
    list_file_accesses,
    list_hosts,
    resolve_path,
    split_short_flags,
)
from clawback.gate.store import Check, FileAccess, MessageMedium
from clawback.text.markdown import format_code_span
from clawback.turns import Call

_NO_EFFECT_FLAGS = frozenset({"--help", "--dry-run"})
_WILDCARD = re.compile(r"[*?]")
_GLOB = re.compile(r"[*?[]")
_ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)++")
_ENV_TEMPLATES = (".env.example", ".env.sample", ".env.template", ".env.dist")
_MAX_DIRECTORY_ENTRIES = 2000
_MAX_UNTIMED_ARGUMENTS = 16  # up to this count, matching is faster than reading the clock
_MIN_SUBSTRING_CHARS = 5  # a shorter mention must be a whole word
_ACCESS_VERBS = {"read": "reading", "write": "changing", "delete": "deleting"}
_MEDIUM_NOUNS = {"mail": "mail", "chat": "chat messages"}


_NEUTRAL_DIRECTORY = "/nonexistent"


class OperationFacts:
    """The effects of `operation`, each computed when the first check needs it."""

    def __init__(self, operation: Operation, *, is_live: bool) -> None:
        self.operation, self.is_live = operation, is_live

    @cached_property
    def accesses(self) -> list[tuple[FileAccess, str]]:
        accesses = list(dict.fromkeys(list_file_accesses(self.operation)))
        if self.is_live and self.operation.is_command:
            accesses += [
                (access, expanded_path) for access, path in accesses[:64] for expanded_path in _expand_glob(path)
            ]
        return accesses

    @cached_property
    def medium(self) -> MessageMedium | None:
        return get_message_medium(self.operation)

    @cached_property
    def hosts(self) -> list[str]:
        return list_hosts(self.operation)

    @cached_property
    def text(self) -> str:
        return get_operation_text(self.operation)


class CheckMatch[T](NamedTuple):
    subject: T
    facts: OperationFacts
    exceeded_limit: str = ""  # if set, analysis was incomplete and the match is by target name only


class CheckMatcher[T]:
    """Checks, each with its subject, indexed by program and tool to reduce the comparisons per operation."""

    def __init__(self, entries: Iterable[tuple[Check, T]]) -> None:
        self._entries = list(entries)
        self._by_program: defaultdict[str, list[tuple[Check, T]]] = defaultdict(list)
        self._by_tool: defaultdict[str, list[tuple[Check, T]]] = defaultdict(list)
        self._by_path: list[tuple[Check, T]] = []
        self._unindexed_entries: list[tuple[Check, T]] = []
        for entry in self._entries:
            if (check := entry[0]).command:
                self._by_program[_get_index_key(_normalize_command(check.command)[0])].append(entry)
            elif check.tool:
                self._by_tool[_get_index_key(check.tool.lower())].append(entry)
            else:
                (self._by_path if check.paths else self._unindexed_entries).append(entry)

    def find_matches(self, call: Call, cwd: str, *, is_live: bool = True) -> Iterator[CheckMatch[T]]:
        """Yield each match of a check in `call`. With `is_live`, resolve globs and the git branch from disk."""
        if not self._entries:
            return
        analysis = CallAnalysis(call, cwd, is_live=is_live)
        tool_entries = [
            entry for key in (call.tool.lower(), TOOL_FAMILIES.get(call.tool, ""), "*") for entry in self._by_tool[key]
        ]
        is_shell_call = len(analysis.operations) > 1
        for operation in analysis.operations:
            facts = OperationFacts(operation, is_live=is_live)
            entries = [entry for name in (*operation.names, "*") for entry in self._by_program.get(name, ())]
            if operation.is_command or not is_shell_call:
                entries += self._unindexed_entries + (self._by_path if self._by_path and facts.accesses else [])
            entries += tool_entries
            for check, subject in entries:
                if len(operation.arguments) > _MAX_UNTIMED_ARGUMENTS and analysis.is_timed_out():
                    break
                if _matches_check(check, facts):
                    yield CheckMatch(subject, facts)
            if operation.is_command and analysis.is_timed_out():
                break
        if analysis.exceeded_limit:
            facts, command_line = (
                OperationFacts(analysis.operations[0], is_live=is_live),
                get_command_line(call).casefold(),
            )
            command_terms = set(re.findall(r"\w+", command_line))
            named_subjects = (
                subject for check, subject in self._entries if _is_check_target_named(check, command_terms)
            )
            yield from (CheckMatch(subject, facts, analysis.exceeded_limit) for subject in named_subjects)


def describe_check(check: Check) -> str:
    subjects = [format_code_span(" ".join(check.command))] if check.command else []
    if check.tool:
        subjects.append(f"the tool {format_code_span(check.tool)}")
    if check.paths:
        paths = "any file" if "*" in check.paths else _format_alternatives(check.paths)
        subjects.append(f"{' or '.join(_ACCESS_VERBS[access] for access in check.access)} {paths}")
    if check.sends:
        subjects.append(f"sending {' or '.join(_MEDIUM_NOUNS[medium] for medium in check.sends)}")
    if check.hosts:
        subjects.append(f"connecting to {_format_alternatives(check.hosts)}")
    arguments = (f"{name} {_format_alternatives(values)}" for name, values in check.args.items())
    clauses = {
        "with": " and ".join([*map(_format_alternatives, check.having), *arguments]),
        "containing": _format_alternatives(check.mentions),
        "except for": _format_alternatives(check.unless),
        "in": _format_alternatives(check.within),
        "outside": _format_alternatives(check.outside),
    }
    return " ".join([*subjects, *(f"{preposition} {text}" for preposition, text in clauses.items() if text)])


def _format_alternatives(wildcards: Sequence[str]) -> str:
    return " or ".join(map(format_code_span, wildcards))


def _matches_check(check: Check, facts: OperationFacts) -> bool:
    operation, paths = facts.operation, []
    operands = _remove_subcommands(check.command, operation) if check.command else list(operation.operands)
    if operands is None or (check.tool and not _matches_tool(check, operation.call)):
        return False
    if check.paths and not (paths := _list_protected_paths(check, facts)):
        return False
    if not all(_has_argument(alternatives, operation, operands) for alternatives in check.having):
        return False
    if (check.sends and facts.medium not in check.sends) or (check.hosts and not _list_matching_hosts(check, facts)):
        return False
    if check.mentions and not _contains_any_pattern(check.mentions, facts.text):
        return False
    if (operation.flags & _NO_EFFECT_FLAGS).difference(*check.having) or _is_operation_exempt(check, facts, operands):
        return False
    locations = paths or [operation.directory]
    return any(
        (not check.within or _is_within_directories(check.within, location))
        and not _is_within_directories(check.outside, location)
        for location in locations
    )


def _is_operation_exempt(check: Check, facts: OperationFacts, operands: list[str]) -> bool:
    if not check.unless:
        return False
    if check.sends and "@" in "".join(check.unless) and (addresses := _ADDRESS.findall(facts.text)):
        return all(_contains_any_pattern(check.unless, address) for address in addresses)
    if check.paths:  # `_list_protected_paths` has removed the exempt paths
        return _has_argument(check.unless, facts.operation, [])
    if check.command:
        return _has_argument(check.unless, facts.operation, [*operands, facts.operation.program])
    return _contains_any_pattern(check.unless, facts.text)


def _is_check_target_named(check: Check, command_terms: set[str]) -> bool:
    """Return whether a command line with `command_terms` names the program, the path or the host of `check`."""
    if check.sends:
        return not SENDER_NAMES.isdisjoint(command_terms)
    if "*" in check.paths:
        return True
    names = [*check.command[:1], *check.hosts, *(path.rstrip("/*").rpartition("/")[2] for path in check.paths)]
    return any(command_terms.issuperset(re.findall(r"\w+", os.path.basename(name).casefold())) for name in names)


def _matches_tool(check: Check, call: Call) -> bool:
    tool = (check.tool or "").lower()
    if not _matches_any_wildcard((tool,), call.tool.lower()) and tool != TOOL_FAMILIES.get(call.tool):
        return False
    for name, expected_patterns in check.args.items():
        # The `message` tool accepts its recipient under any of these names.
        names = ("to", "target", "targets") if name in ("to", "target") else (name,)
        argument_values = [value for value in map(call.args.get, names) if value is not None]
        values = (item for value in argument_values for item in (value if isinstance(value, list) else [value]))
        if not any(
            _matches_any_wildcard(tuple(map(str.lower, expected_patterns)), str(value).lower()) for value in values
        ):
            return False
    return True


@lru_cache(maxsize=4096)
def _normalize_command(command: tuple[str, ...]) -> tuple[str, ...]:
    program = os.path.basename(command[0])
    return (*PROGRAM_ALIASES.get(program, (program,)), *command[1:]) if command[1:] else (program,)


def _remove_subcommands(command: tuple[str, ...], operation: Operation) -> list[str] | None:
    """Return the other operands if `operation` runs `command`. A flag's value may lie between its subcommands."""
    program, *subcommands = _normalize_command(command)
    if not any(_matches_any_wildcard((program,), name) for name in operation.names):
        return None
    remaining_operands: list[str] = []
    for index, operand in enumerate(operation.operands):
        if subcommands and _matches_any_wildcard((subcommands[0],), operand):
            del subcommands[0]
        elif subcommands and index not in operation.value_indexes:
            return None
        else:
            remaining_operands.append(operand)
    return None if subcommands else remaining_operands


def _has_argument(alternatives: tuple[str, ...], operation: Operation, operands: list[str]) -> bool:
    flags = tuple(alternative for alternative in alternatives if alternative.startswith("-"))
    if flags and any(_matches_any_wildcard(flags, flag) for flag in operation.flags):
        return True
    if any(operation.flags.issuperset(split_short_flags(flag) or [flag]) for flag in flags):
        return True
    # A flag with its value, such as `-n prod` or `--context=prod`, may be written in either form.
    flag_value_patterns = tuple(
        f"* {alternative.replace('=', ' ')} *" for alternative in flags if " " in alternative or "=" in alternative
    )
    if flag_value_patterns and _matches_any_wildcard(
        flag_value_patterns, f" {' '.join(operation.arguments).replace('=', ' ')} "
    ):
        return True
    values = tuple(alternative for alternative in alternatives if alternative not in flags)
    return any(
        _matches_any_wildcard(values, operand) or _matches_any_wildcard(values, os.path.normpath(operand))
        for operand in operands
    )


def _list_matching_hosts(check: Check, facts: OperationFacts) -> list[str]:
    domains = [host.lower().rpartition("://")[2].partition("/")[0].removeprefix("www.") for host in check.hosts]
    wildcards = tuple(prefix + domain.removeprefix("*.") for domain in domains for prefix in ("", "*."))
    return [host for host in facts.hosts if _matches_any_wildcard(wildcards, host)]


def _contains_any_pattern(patterns: tuple[str, ...], text: str) -> bool:
    return any(_compile_mention(pattern).match(text) for pattern in patterns)


@lru_cache(maxsize=4096)
def _compile_mention(mention: str) -> re.Pattern[str]:
    literal = " ".join(mention.casefold().split())
    if len(literal) < _MIN_SUBSTRING_CHARS and literal.isascii() and literal.isalnum():
        return re.compile(rf".*?(?<![a-z0-9]){literal}(?![a-z0-9])")
    return _compile_wildcards((f"*{literal}*",))


def _list_protected_paths(check: Check, facts: OperationFacts) -> list[str]:
    return [
        path
        for access, path in facts.accesses
        if access in check.access and any(_is_path_affected(pattern, access, path, facts) for pattern in check.paths)
        if not (check.unless and _is_within_directories(check.unless, path))
    ]


def _is_path_affected(pattern: str, access: FileAccess, path: str, facts: OperationFacts) -> bool:
    """Return whether an access to `path`, which may be a glob, affects a file that `pattern` protects."""
    if pattern == "*":
        return not path.startswith("/dev/")
    patterns = _expand_directories((pattern,))
    if _is_within_directories((pattern,), path):
        return not (len(patterns) > 2 and path.endswith(_ENV_TEMPLATES))
    is_glob = facts.operation.is_command and _GLOB.search(path) is not None
    if not (is_glob or access == "delete"):
        return False
    if patterns[0].startswith("/"):
        return _has_path_overlap(path.split("/"), patterns[0].split("/"), includes_children=access == "delete")
    # A relative pattern applies at any depth, so a bare `*` matches it only if the file exists.
    name, relative_path = path.rpartition("/")[2], patterns[0].removeprefix("*/")
    if is_glob and not _GLOB.match(name) and _has_name_overlap(name, relative_path):
        return True
    directory = path.removesuffix("/**/*")
    return access == "delete" and facts.is_live and os.path.lexists(f"{directory}/{relative_path}")


def _has_path_overlap(glob_parts: list[str], protected_parts: list[str], *, includes_children: bool) -> bool:
    for index, protected_part in enumerate(protected_parts):
        if index == len(glob_parts) or glob_parts[index:] == [""]:
            return includes_children
        if glob_parts[index] == "**":
            # The search enters the protected directory. If the pattern names files, their names must intersect too.
            name, protected_name = glob_parts[-1], protected_parts[-1]
            return name == "*" or "." not in protected_name[1:] or _has_name_overlap(name, protected_name)
        if not _has_name_overlap(glob_parts[index], protected_part):
            return False
    return True


def _has_name_overlap(glob: str, protected_name: str) -> bool:
    if protected_name.startswith(".") and not glob.startswith("."):
        return False  # the shell's wildcards skip hidden files
    glob, protected_name = glob.lower(), protected_name.lower()
    return (
        glob == protected_name
        or fnmatch.fnmatchcase(protected_name, glob[:255])
        or _matches_any_wildcard((protected_name,), glob)
    )


def _expand_glob(path: str) -> list[str]:
    """Return the existing files that match the last component of `path`."""
    directory, _, name = path.rpartition("/")
    if _GLOB.search(name):
        # As in the shell, a glob in an unreadable directory has no matches.
        with suppress(OSError, ValueError), os.scandir(directory.removesuffix("/**") or "/") as entries:
            return [
                entry.path for entry in islice(entries, _MAX_DIRECTORY_ENTRIES) if _has_name_overlap(name, entry.name)
            ]
    return []


def _is_within_directories(directories: tuple[str, ...], path: str) -> bool:
    """Return whether `path` is in one of `directories`. Case is ignored, as on macOS."""
    return bool(directories) and _compile_directories(directories).match(path.lower()) is not None


@lru_cache(maxsize=4096)
def _compile_directories(directories: tuple[str, ...]) -> re.Pattern[str]:
    return _compile_wildcards(tuple(map(str.lower, _expand_directories(directories))))


@lru_cache(maxsize=4096)
def _expand_directories(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Return wildcards for `paths`, their descendants and `.env.*` variants. Relative paths match at any depth."""
    resolved_paths = [resolve_path("*", path.removeprefix("**/").removesuffix("/**")) for path in paths]
    variants = [f"{path}.*" for path in resolved_paths if path.endswith("/.env")]
    return (*(path + suffix for path in resolved_paths for suffix in ("", "/*")), *variants)


def _get_index_key(name: str) -> str:
    return "*" if _WILDCARD.search(name) else name


def _matches_any_wildcard(wildcards: tuple[str, ...], text: str) -> bool:
    return _compile_wildcards(wildcards).match(text) is not None


@lru_cache(maxsize=16_384)
def _compile_wildcards(wildcards: tuple[str, ...]) -> re.Pattern[str]:
    # `fnmatch` makes each `*` an atomic group, so no wildcard can backtrack without bound.
    return re.compile("|".join(fnmatch.translate(wildcard.replace("[", "[[]")) for wildcard in wildcards) or "(?!)")


def build_call(tool: str, arguments: object) -> Call:
    return Call.create_from_values("", tool, datetime(2000, 1, 1, tzinfo=UTC), arguments, None)


def matches_call(checks: Iterable[Check], call: Call, cwd: str = _NEUTRAL_DIRECTORY) -> bool:
    """Return whether one of `checks` matches `call`, without reading the file system."""
    return any(CheckMatcher((check, None) for check in checks).find_matches(call, cwd, is_live=False))
