"""The inputs and result of a fix rule, and the typed phrases from which its advice is built.

A phrase is general if it has only Clawback's wording and names of programs, subcommands, flags and packages; only
general advice is published. In a template, literal text is general, an interpolated `Phrase` has its own
classification, and an interpolated string is private. A command word is classified as a name only by its position or
format.
"""

import posixpath
import re
from collections.abc import Iterable
from functools import cached_property
from string.templatelib import Template

from msgspec import Struct
from msgspec.structs import replace

from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    TOOL_FAMILIES,
    Invocation,
    get_basename,
    get_target_path,
    get_working_directory,
    is_flag,
)
from clawback.evidence.causes import strip_shell_prefix
from clawback.evidence.failures import CauseClass, Diagnosis, Fix, FixKind, build_safe_excerpt, classify_cause
from clawback.text.redaction import classify_secret_name
from clawback.text.strings import build_word_set, compile_lazily
from clawback.turns import Call

type Part = Phrase | Template | str


_TEMPORARY_PATH = r"(?<![\w.])(?:/private)?(?:/tmp|/var/tmp|/var/folders|\$TMPDIR)\b[^\s'\"]*"
# An unknown program's subcommand is indistinguishable from an operand. These words are not private in either case.
SUBCOMMANDS = build_word_set(
    """add api apply archive auth branch build check checkout ci clone commit component compose config configure connect
    convert copy cp create delete describe dev diff dlx done down download edit exec export fetch find fmt format
    generate get i import info init inspect install lint list log login logs ls merge mod move mv new open pip play
    ps pull push put query read rebase refresh remote remove rename reply restart rm run search send serve services
    set setup show signin sso start stash status stop submodule switch sync tag target test tidy tool typecheck up
    update upgrade upload use view write x account accounts agenda calendar calendars chat chats comment comments
    contact contacts container cron device devices drive envelope event events file files folder gmail image images
    issue issues item items label labels mail message messages model models note notes page pages pr project projects
    release reminder reminders repo review reviews task tasks today workflow"""
)
_STANDARD_MODULES = build_word_set("pip venv pytest unittest mypy ruff black build")
_SINGLE_DASH_FLAGS = build_word_set(
    """-name -iname -type -path -regex -printf -print -exec -maxdepth -mindepth -mtime -mmin -newer -newermt -size
    -version -json -format -resize -quality -density -vcodec -acodec -c:v -c:a -pix_fmt -vsync -fps_mode -chdir"""
)
# Options whose value is a persistent setting. Any other value is task-specific or a secret.
_PROJECT_SETTING = compile_lazily(
    r"(?:^|[-_])(?:host(?:name)?|server|port|url|endpoint|socket|registry|index|account|calendar|profile|region"
    r"|config)$"
)
_MACHINE_SETTING = compile_lazily(
    r"(?:^|[-_])(?:format|output|encoding|charset|engine|backend|driver|provider|platform|arch|codec|model"
    r"|lang(?:uage)?|locale|timezone|tz|device|printer|units?|color)$"
)
_RUNTIME_VARIABLE = compile_lazily(
    r"\w*(?:PATH|_HOME|_DIR|ENCODING|UTF8|REGION)|LC_\w+|LANG|TZ|TERM|DISPLAY|GOOS|GOARCH|NODE_OPTIONS|MPLBACKEND"
)
_FORMAT_HEADER = compile_lazily(r"(?i)(?:content-type|accept|[\w-]{1,30}-version): ?[\w./+-]{1,40}")
_MAX_VALUE_CHARACTERS = 60
_MAX_SUBCOMMAND_DEPTH = 3

_MAX_ADVICE_LENGTH = 400
_MAX_QUOTED_ERROR_LENGTH = 100
_CHECK_GOAL = r"test|lint|check\b|verify|\b(?:tsc|tsgo|jest|mocha|rspec|mypy|pyright|ruff|clippy|vet|biome)\b"
_AGENT_WORKSPACE = r".*/\.openclaw[\w-]*/workspace[\w-]*"
_TRANSIENT_ERROR = r"(?i)temporar|try again|retry later|timed out|connection reset|\b(?:429|50[0234])\b"
_ERROR_PREFIX = r"^(?:(?i:error|fatal|npm error|npm err!):? |\S+: line \d+: |\S+:\d+:\d+: )+"


class Phrase(Struct, frozen=True):
    text: str
    is_general: bool = False  # only Clawback's wording and names of programs, subcommands, flags and packages
    has_project_value: bool = False  # valid only in the project where it was observed
    added_values: tuple[str, ...] = ()  # what the fix introduces, for the provenance check


PLACEHOLDER = Phrase("<value>", is_general=True)


class FixProposal(Struct, frozen=True):
    """The unredacted result of a fix rule."""

    kind: FixKind
    advice: str
    trigger: str
    call_id: str = ""  # set if an earlier call is the fix and the current call only confirms it
    general: bool = False  # built only from names of programs, subcommands, flags and packages
    project: str = ""  # the absolute directory of the project whose value it holds
    added_values: tuple[str, ...] = ()  # each URL, host, package, path, flag or other value that the advice adds

    def build_fix(self, call: Call, is_clean: bool) -> Fix:
        """Return the redacted `Fix` for this proposal, verified by the successful `call`."""
        advice, trigger = build_safe_excerpt(self.advice, _MAX_ADVICE_LENGTH), build_safe_excerpt(self.trigger)
        added_values = tuple(map(build_safe_excerpt, self.added_values))
        return Fix(
            self.call_id or call.id, self.kind, advice, trigger, is_clean, self.general, self.project, added_values
        )


# The goal was reached by an unchanged retry, a code edit, an override or a corrected typo.
NO_REUSABLE_FIX = FixProposal("tool", "", "")


class OpenFailure(Struct):
    """A failure without a fix, and the calls since."""

    diagnosis: Diagnosis
    cwd: str = ""
    successful_calls: list[Call] = []
    call_count: int = 0
    command_count: int = 0
    edited_paths: list[str] = []  # the files that edit and write tools have changed
    turn_count: int = 0
    is_clean: bool = True  # no completed turn since the failure was external

    def add_call(self, call: Call, has_succeeded: bool) -> None:
        family = TOOL_FAMILIES.get(call.tool)
        self.call_count += 1
        self.command_count += family == "shell"
        if has_succeeded:
            self.successful_calls.append(call)
            if family in ("edit", "write") and self.diagnosis.failed_invocation:
                self.edited_paths.append(get_target_path(call))


class Retry(Struct, dict=True):
    """A failed `old_invocation` and a later successful `new_invocation` of the same operation."""

    diagnosis: Diagnosis
    old_invocation: Invocation
    call: Call
    new_invocation: Invocation
    steps: list[Invocation]  # the commands that ran between the two
    cwd: str

    @property
    def key(self) -> str:
        return self.diagnosis.cause.key

    @property
    def has_same_arguments(self) -> bool:
        return (
            self.old_invocation.goal == self.new_invocation.goal
            and self.old_invocation.operands == self.new_invocation.operands
        )

    @property
    def is_check(self) -> bool:
        """Whether the failure is a finding of a test runner, linter or compiler."""
        has_run = self.key.startswith(("runtime.", "shell.nonzero-exit", "shell.timeout"))
        return self.key.startswith("build.") or (
            has_run and re.search(_CHECK_GOAL, self.old_invocation.goal) is not None
        )

    @cached_property
    def cause_class(self) -> CauseClass:
        return classify_cause(self.diagnosis)

    @property
    def is_transient(self) -> bool:
        """Whether the failure is a network, API or timeout error, which an unchanged retry can resolve."""
        return self.key.startswith(("net.", "api.", "shell.timeout")) or bool(
            re.search(_TRANSIENT_ERROR, self.diagnosis.text)
        )

    @property
    def subject(self) -> Phrase:
        return format_code(render_head(self.old_invocation))

    @property
    def directory(self) -> str:
        """The directory in which the failed command ran."""
        return resolve_directory(self.cwd, get_working_directory(self.diagnosis.call), self.old_invocation.command.cwd)

    def propose_fix(self, kind: FixKind, change: Part, symptom: Part | None = None) -> FixProposal:
        """Return the proposal "If SUBJECT SYMPTOM, CHANGE." The default `symptom` quotes the error."""
        return build_conditional_proposal(
            kind, self.subject, symptom or quote_error(self.diagnosis), change, self.directory
        )


def build_fix_proposal(kind: FixKind, advice: Part, trigger: Part, directory: str = "") -> FixProposal:
    """Build a proposal, deriving `general` and `project` from the phrases. `project` excludes agent workspaces."""
    advice, trigger = build_phrase(advice), build_phrase(trigger)
    is_project = (
        advice.has_project_value and posixpath.isabs(directory) and not re.fullmatch(_AGENT_WORKSPACE, directory)
    )
    return FixProposal(
        kind,
        advice.text,
        trigger.text,
        general=advice.is_general and trigger.is_general,
        project=directory if is_project else "",
        added_values=advice.added_values,
    )


def build_conditional_proposal(
    kind: FixKind, subject: Part, symptom: Part, change: Part, directory: str = ""
) -> FixProposal:
    return build_fix_proposal(kind, t"If {subject} {symptom}, {change}.", t"{subject} {symptom}", directory)


def quote_error(diagnosis: Diagnosis) -> str:
    """Return `fails with "..."`, quoting the cause line without directories and source locations."""
    line = strip_shell_prefix(diagnosis.cause.line)
    line = re.sub(r"(?<![\w.:/~-])/[^\s'\":,]+", lambda path_match: get_basename(path_match[0]), line)
    if diagnosis.failed_invocation:
        line = line.removeprefix(f"{diagnosis.failed_invocation.command.words[0]}: ")
    line = re.sub(_ERROR_PREFIX, "", line).replace('"', "'").replace("`", "'")
    if len(line := build_safe_excerpt(line)) > _MAX_QUOTED_ERROR_LENGTH:
        sentence = line[:_MAX_QUOTED_ERROR_LENGTH].rpartition(". ")[0]
        line = sentence or line[:_MAX_QUOTED_ERROR_LENGTH].rpartition(" ")[0] + "…"
    return f'fails with "{line.rstrip(".")}"' if line else f"exits with {diagnosis.exit_code} and no message"


def resolve_directory(*paths: str) -> str:
    """Join `paths` as successive `cd` commands would. `~` expands to the home directory in an earlier path."""
    directory = ""
    for path in paths:
        if prefix_match := re.match(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)", path):
            home_match = re.match(r"/(?:home|Users)/[^/]+|/root\b", directory)
            path = (home_match[0] if home_match else posixpath.expanduser("~")) + path[prefix_match.end() :]
        directory = posixpath.join(directory, path)
    return posixpath.normpath(directory)


def is_temporary_path(path: str) -> bool:
    return re.search(_TEMPORARY_PATH, path) is not None


def is_scratch_file(path: str) -> bool:
    """Return whether the parent of `path` is a system temporary directory."""
    return posixpath.dirname(path) in ("/tmp", "/private/tmp", "/var/tmp", "$TMPDIR")


def is_typo(old_word: str, new_word: str) -> bool:
    """Return whether `old_word` and `new_word` are anagrams, or differ by one edit of an inner character."""
    if sorted(old_word) == sorted(new_word):
        return True
    if min(len(old_word), len(new_word)) < 4 or (old_word[0], old_word[-1]) != (new_word[0], new_word[-1]):
        return False
    deletion_variants = [
        {word, *(word[:index] + word[index + 1 :] for index in range(min(len(word), 40)))}
        for word in (old_word, new_word)
    ]
    return not deletion_variants[0].isdisjoint(deletion_variants[1])


def mark_general(text: str) -> Phrase:
    return Phrase(text, is_general=True)


def mark_added(phrase: Phrase) -> Phrase:
    return replace(phrase, added_values=(*phrase.added_values, phrase.text))


def mark_project_value(text: str) -> Phrase:
    return Phrase(text, has_project_value=True, added_values=(text,))


def build_phrase(part: Part) -> Phrase:
    if isinstance(part, Template):
        return join_phrases((mark_general(item) if isinstance(item, str) else item.value for item in part), "")
    return part if isinstance(part, Phrase) else Phrase(part)


def join_phrases(parts: Iterable[Part], separator: str = " ") -> Phrase:
    phrases = [build_phrase(part) for part in parts]
    return Phrase(
        separator.join(phrase.text for phrase in phrases),
        all(phrase.is_general for phrase in phrases),
        any(phrase.has_project_value for phrase in phrases),
        tuple(dict.fromkeys(value for phrase in phrases for value in phrase.added_values)),
    )


def format_code(*parts: Part) -> Phrase:
    """Return `parts` as inline code, with each temporary path reduced to its file name."""
    phrase = join_phrases(parts)
    text = re.sub(_TEMPORARY_PATH, lambda path_match: get_basename(path_match[0]), phrase.text).replace("`", "'")
    return replace(phrase, text=f"`{text}`")


def render_program(word: str) -> Phrase:
    """Render `word` as general if it names a program on the PATH, and as private if it is a script or a path."""
    is_name = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,30}|(?:python|pip)[\d.]+|[.:\[]", word) is not None
    return Phrase(word, is_name)


def render_subcommand(word: str) -> Phrase:
    return Phrase(word, word in SUBCOMMANDS)


def render_launcher(invocation: Invocation) -> list[Phrase]:
    """Render the words up to the program or script, such as `python3 -m pip` or `uv run pytest`."""
    first_word, *remaining_words = invocation.launcher_words
    phrases = [render_program(first_word)]
    for previous_word, word in zip(invocation.launcher_words, remaining_words, strict=False):
        if is_flag(word):
            phrases.append(render_flag(word))
        elif previous_word in ("run", "exec", "dlx", "x", "npx", "bunx", "pnpx", "uvx"):
            phrases.append(render_program(word))
        else:
            phrases.append(Phrase(word, word in SUBCOMMANDS or word in _STANDARD_MODULES))
    return phrases


def render_head(invocation: Invocation) -> Phrase:
    """Render a command without its arguments: the launcher, the program and its subcommands."""
    words = invocation.command.words
    goal_words = [
        word
        for word in words[invocation.program_index + 1 : invocation.arguments_index]
        if word == "run" or word in invocation.goal.split()
    ]
    remaining_words = list_leading_words(invocation)[len(goal_words) :] if "." not in invocation.goal else []
    subcommand_count = next(
        (index for index, word in enumerate(remaining_words) if word not in SUBCOMMANDS), len(remaining_words)
    )
    return join_phrases(
        [*render_launcher(invocation), *map(render_subcommand, [*goal_words, *remaining_words[:subcommand_count]])]
    )


def list_leading_words(invocation: Invocation) -> list[str]:
    """Return the words after the program that are in the position and form of a subcommand."""
    if invocation.command.program in READ_ONLY_PROGRAMS or invocation.command.program in SHELL_SETUP_PROGRAMS:
        return []
    words = invocation.command.words[invocation.program_index + 1 :][:_MAX_SUBCOMMAND_DEPTH]
    word_count = next(
        (index for index, word in enumerate(words) if not re.fullmatch(r"[a-z][\w:-]{0,30}", word)), len(words)
    )
    return list(words[:word_count])


def split_flag(word: str) -> tuple[str, str]:
    """Return the name and the attached value of `--name=value` or `-nvalue`."""
    name, _, value = word.partition("=")
    if word.startswith("--") or name in _SINGLE_DASH_FLAGS or (value and re.fullmatch(r"-[a-z][a-z-]+", name)):
        return name, value
    is_whole_name = re.fullmatch(r"-[A-Za-z]{1,4}|-[a-z_]{5,20}", word) and not word.startswith(("-p", "-P", "-u"))
    return (word, "") if is_whole_name else (word[:2], word[2:])


def render_flag_name(name: str) -> Phrase:
    is_name = re.fullmatch(r"--[A-Za-z][A-Za-z-]{0,40}\d{0,3}|-[A-Za-z0-9]|-[A-Za-z]{2}", name) is not None
    return Phrase(name, is_name or name in _SINGLE_DASH_FLAGS)


def render_flag(word: str, value: Phrase = PLACEHOLDER) -> Phrase:
    """Render a flag, with `value` in place of its attached value, if it has one."""
    name, attached_value = split_flag(word)
    if not attached_value:
        return render_flag_name(name)
    return join_phrases([render_flag_name(name), value], "=" if word[len(name)] == "=" else "")


def render_option_value(flag_name: str, value: str, error_text: str) -> Phrase:
    """Render `value` itself if it is a reusable setting, and otherwise as a placeholder."""
    if _FORMAT_HEADER().fullmatch(value):
        return mark_added(Phrase(f"'{value}'"))
    if not is_plain_value(value) or classify_secret_name(flag_name):
        return PLACEHOLDER
    if re.fullmatch(r"[-+]\d{1,2}[A-Za-z]|\+?(?:%[A-Za-z][-:_ ]?)+", value):  # syntax, as in `date -v-1d`
        return Phrase(value)
    if is_setting_name(flag_name) and not (flag_name.endswith("output") and re.search(r"[./]", value)):
        return mark_added(Phrase(value))
    choices_match = re.search(r"(?is)(?:choose from|one of|possible values|valid \w+s|available \w+:)(.*)", error_text)
    if choices_match and value in re.findall(r"[\w-]+", choices_match[1]):
        return mark_added(Phrase(value))  # one of the program's own choices
    is_port = flag_name in ("-p", "-P") and re.fullmatch(r"\d{2,5}", value) and "onnect" in error_text
    return mark_project_value(value) if is_port or _PROJECT_SETTING().search(flag_name) else PLACEHOLDER


def is_setting_name(flag_name: str) -> bool:
    """Return whether `flag_name` selects a format, an engine or another machine-specific setting."""
    return _MACHINE_SETTING().search(flag_name) is not None


def is_plain_value(value: str) -> bool:
    """Return whether `value` is a short literal: no free text, variable, date, identifier, userinfo or query."""
    single_use_pattern = r"[\s$`?]|://.*@|\d{6}|\d{4}-\d\d|\b(?=[a-f]*\d)[0-9a-f]{7}"
    return 0 < len(value) <= _MAX_VALUE_CHARACTERS and not re.search(single_use_pattern, value)


def is_runtime_variable(name: str) -> bool:
    """Return whether `name` is a non-secret environment variable that configures an interpreter or the locale."""
    return _RUNTIME_VARIABLE().fullmatch(name) is not None and not classify_secret_name(name)


def render_assignment(assignment: str) -> Phrase:
    """Render `assignment` (`NAME=value`) as private, with a placeholder value unless it sets a runtime variable."""
    name, _, value = assignment.partition("=")
    if not is_runtime_variable(name):
        return join_phrases([mark_added(Phrase(name)), PLACEHOLDER], "=")
    is_project_path = name.endswith(("PATH", "_DIR")) and not value.startswith(("/", "~", "$"))
    return Phrase(assignment, has_project_value=is_project_path, added_values=(value,))


def render_package(word: str) -> Phrase:
    """Render `word` as general if it is a package name, and as private if it has a path, URL, version or scope."""
    return mark_added(Phrase(word, re.fullmatch(r"[A-Za-z][\w+-]{0,50}(?:\[[a-z,]+\])?", word) is not None))


def describe_time_format(value: str) -> Phrase | None:
    """Return `YYYY-MM-DDThh:mm+hh:mm` for `2030-01-05T10:00+01:00`; None if `value` is not an ISO 8601 time."""
    match = re.fullmatch(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d(:\d\d)?(\.\d+)?( ?Z| ?[+-][\d:]+)?)?", value)
    if not match:
        return None
    time_format = f"{match[1]}hh:mm{':ss' if match[2] else ''}{'.sss' if match[3] else ''}" if match[1] else ""
    zone_format = "" if not match[4] else "Z" if match[4].endswith("Z") else "+hh:mm"
    return Phrase(f"YYYY-MM-DD{time_format}{zone_format}", is_general=True)
