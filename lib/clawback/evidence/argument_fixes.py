"""Fix rules for a command's flags, operands and subcommand.

A change is learned only if the error identifies it as the cause: an unknown option or subcommand, a missing argument,
an invalid value or a refused connection. A required switch counts as a confirmation and is not learned.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from clawback.evidence.advice import (
    NO_REUSABLE_FIX,
    PLACEHOLDER,
    SUBCOMMANDS,
    FixProposal,
    Phrase,
    Retry,
    build_fix_proposal,
    describe_time_format,
    format_code,
    is_setting_name,
    is_typo,
    join_phrases,
    list_leading_words,
    mark_added,
    mark_project_value,
    quote_error,
    render_flag,
    render_flag_name,
    render_launcher,
    render_option_value,
    render_package,
    render_subcommand,
    split_flag,
)
from clawback.evidence.calls import READ_ONLY_PROGRAMS, SHELL_SETUP_PROGRAMS, Invocation, is_flag
from clawback.evidence.failures import Diagnosis, classify_cause
from clawback.evidence.safety import is_destructive, is_risky_addition, is_risky_removal
from clawback.text.strings import build_word_set

_COSMETIC_FLAGS = ("-v", "-vv", "-q", "-s", "--verbose", "--quiet", "--silent", "--debug", "--no-color")
_ADDRESS_FLAGS = ("-p", "-P", "-h", "-H", "--port", "--host", "--server", "--url", "--endpoint", "--socket")
_USAGE_CLASSES = ("unknown-name", "missing-input", "invalid-value")
# A required switch is a confirmation unless it is known to be harmless: it carries no other information.
_HARMLESS_SWITCH = (
    r"\S+ --(?:json|csv|plain|text|no-pager|headless|mkpath|parents)|mkdir -p"
    r"|(?:cp|scp|zip|grep|rsync) (?:-[rRa]|--recursive)|(?:grep|sed) -[EFPra]|rg -[FPU]|jq -[Rsr]|curl -[Lg]"
    r"|tar -[xtzjJavf]+"
)
_HARMLESS_GIT_SWITCHES = {"git push": ("-u", "--set-upstream"), "git pull": ("--rebase", "--no-rebase", "--ff-only")}
_IDENTIFIER = r"[A-Za-z][\w:@-]{1,40}"
_NOT_A_TERMINAL = r"(?i)not a (?:tty|terminal)"
_ADDRESS = r"://|\w@\w|\w\.\w+\.[a-z]{2,}"
_ARGUMENT_ERROR = r"(?i)\b(?:usage|option|flag|argument|parameter|specify)"
_LIMIT_EXCEEDED = r"(?i)exceed|too (?:large|big|many|long|low|high)|at (?:most|least)|m(?:ax|in)imum"
_MAX_OPTIONS = 3

_SYNONYMS = tuple(
    map(build_word_set, ("list ls show get view agenda", "add new create", "rm del delete remove", "find search query"))
)
_SCRIPT_RUNNERS = build_word_set("npm pnpm yarn bun make just task")
_MAX_ARGUMENTS = 8


class _Option(Struct, frozen=True):
    word: str  # as given, with any attached value
    name: str
    values: tuple[str, ...]  # the attached value, or else the words up to the next flag


def find_argument_fix(retry: Retry) -> FixProposal | None:
    old_invocation, new_invocation = retry.old_invocation, retry.new_invocation
    if old_invocation.goal != new_invocation.goal or retry.is_check or retry.key == "shell.glob-no-match":
        return None
    # Unless the error is about the arguments, any intermediate command can have caused the success.
    known_goals = {invocation.goal for invocation in retry.diagnosis.invocations} | {
        "git status",
        "git log",
        "git diff",
        "git branch",
    }
    has_unrelated_command = any(
        step.goal not in known_goals and step.command.program not in READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS
        for step in retry.steps
    )
    if has_unrelated_command and retry.key != "shell.bad-usage" and retry.cause_class != "unknown-name":
        return None
    proposal = _find_option_fix(retry)
    if proposal or (retry.is_transient and retry.key != "shell.bad-usage"):
        return proposal
    return _find_missing_operand(retry) or _find_operand_name_fix(retry)


def _find_option_fix(retry: Retry) -> FixProposal | None:
    old_options, new_options = _list_options(retry.old_invocation), _list_options(retry.new_invocation)
    old_names, new_names = (
        {option.name for option in rendered_options} for rendered_options in (old_options, new_options)
    )
    removed_options = [option for option in old_options if option.name not in new_names]
    added_options = [option for option in new_options if option.name not in old_names]
    rejected_options = [
        option for option in removed_options if _is_flag_in_error(option.name, retry.diagnosis.cause.line)
    ]
    target_operands = set(retry.old_invocation.operands) - {
        value for option in removed_options for value in option.values[:1]
    }
    retained_values = {*retry.new_invocation.operands, *(value for option in added_options for value in option.values)}
    if not target_operands <= retained_values and not (rejected_options and target_operands & retained_values):
        return None if removed_options or added_options else _find_value_fix(retry, old_options, new_options)
    if not (rejected_options or added_options):
        return _find_value_fix(retry, old_options, new_options) or _find_option_order_fix(retry, new_options)
    operation = " ".join(retry.old_invocation.command.words[:4])
    is_unreplaced = len(added_options) < len(removed_options)
    if any(_is_risky_option(retry, option) for option in added_options) or any(
        is_risky_removal(option.name, operation)
        and (is_unreplaced or not any(is_risky_removal(option.name, operation) for option in added_options))
        for option in removed_options
    ):
        return NO_REUSABLE_FIX
    is_usage_error = retry.cause_class in _USAGE_CLASSES or re.search(_NOT_A_TERMINAL, retry.diagnosis.cause.line)
    if rejected_options and is_usage_error:
        return _propose_option_replacement(retry, rejected_options, added_options, len(removed_options))
    is_refused_connection = retry.key == "net.connection-refused" and any(
        option.name in _ADDRESS_FLAGS for option in added_options
    )
    is_requested = (
        retry.cause_class in (*_USAGE_CLASSES, "unavailable")
        and not retry.is_transient
        and (
            any(
                _is_flag_in_error(option.name, retry.diagnosis.text) or is_setting_name(option.name)
                for option in added_options
            )
            or (retry.cause_class != "missing-input" and all(len(option.name) == 2 for option in added_options))
            or re.search(_ARGUMENT_ERROR, retry.diagnosis.cause.line) is not None
        )
    )
    required_options = [
        option
        for option in added_options
        if (_is_harmless_switch(retry, option) and not retry.is_transient)
        or (_has_option_value(retry, option) and (is_refused_connection or is_requested))
        or _is_format_header(option)
    ]
    if not required_options or len(required_options) < len(added_options):
        return None
    flag_names = format_code(*(render_flag_name(option.name) for option in required_options))
    is_named_in_error = retry.cause_class == "missing-input" and all(
        option.name in retry.diagnosis.cause.line for option in required_options
    )
    rendered_options = format_code(*(_render_option(retry, option) for option in required_options[:_MAX_OPTIONS]))
    removed_names = format_code(*(render_flag_name(option.name) for option in removed_options[:_MAX_OPTIONS]))
    change = t"add {rendered_options}"
    if removed_options:
        change = t"use {rendered_options} instead of {removed_names}"
    return retry.propose_fix("flag", change, t"asks for {flag_names}" if is_named_in_error else None)


def _is_risky_option(retry: Retry, option: _Option) -> bool:
    """Return whether `option` has a risky name or a mode such as `overwrite`, or raises an exceeded limit."""
    modes = [value for value in option.values[:1] if value.isalpha() and value not in retry.old_invocation.operands]
    raises_limit = re.search(_LIMIT_EXCEEDED, retry.diagnosis.cause.line) and re.search(r"max|min|limit", option.name)
    return bool(raises_limit) or any(map(is_risky_addition, (option.name, *modes)))


def _find_option_order_fix(retry: Retry, options: list[_Option]) -> FixProposal | None:
    """Propose moving the rejected one of `options` before the subcommand."""
    old_words, new_words = retry.old_invocation.command.words, retry.new_invocation.command.words
    if retry.cause_class != "unknown-name" or sorted(old_words) != sorted(new_words):
        return None
    for option in options:
        is_moved_forward = new_words.index(option.word) < old_words.index(option.word)
        if is_moved_forward and _is_flag_in_error(option.name, retry.diagnosis.cause.line):
            flag_name = format_code(render_flag_name(option.name))
            return retry.propose_fix("flag", t"put it before the subcommand", t"rejects {flag_name}")
    return None


def _propose_option_replacement(
    retry: Retry, rejected_options: list[_Option], added_options: list[_Option], removed_count: int
) -> FixProposal:
    if len(added_options) > removed_count and not all(
        _has_option_value(retry, option) or _is_harmless_switch(retry, option) for option in added_options
    ):
        replacements = [
            option
            for option in added_options
            if option.values[:1]
            and any(option.values[:1] == rejected_option.values[:1] for rejected_option in rejected_options)
        ]
        if not replacements:
            return NO_REUSABLE_FIX
        added_options = replacements
    if (
        len(rejected_options) == len(added_options) == 1
        and len(added_options[0].name) > 4
        and is_typo(rejected_options[0].name, added_options[0].name)
    ):
        return NO_REUSABLE_FIX
    flag_names = format_code(*(render_flag_name(option.name) for option in rejected_options[:_MAX_OPTIONS]))
    if added_options:
        rendered_options = format_code(
            *(_render_option(retry, option, rejected_options) for option in added_options[:_MAX_OPTIONS])
        )
        change = t"use {rendered_options} instead"
    elif len(retry.new_invocation.operands) > len(retry.old_invocation.operands):
        added_operands = [word for word in retry.new_invocation.operands if word not in retry.old_invocation.operands]
        if added_operands == [rejected_options[0].name.lstrip("-")]:
            change = t"use the subcommand {format_code(render_subcommand(added_operands[0]))} instead"
        elif rejected_options[0].values:
            change = t"give that value as an operand instead"
        else:
            return NO_REUSABLE_FIX
    else:
        keeps_value = any(value in retry.new_invocation.operands for value in rejected_options[0].values[:1])
        change = t"leave out {flag_names} but keep the word after it" if keeps_value else t"leave out {flag_names}"
    return retry.propose_fix("flag", change, t"rejects {flag_names}")


def _find_value_fix(retry: Retry, old_options: list[_Option], new_options: list[_Option]) -> FixProposal | None:
    """Propose the one option value that differs between `old_options` and `new_options`, or its date format."""
    changed_options = [
        (old_option, new_option)
        for old_option, new_option in zip(old_options, new_options, strict=False)
        if old_option.name == new_option.name
        and old_option.values[:1] != new_option.values[:1]
        and old_option.values
        and new_option.values
    ]
    if len(changed_options) != 1 or retry.cause_class not in _USAGE_CLASSES:
        return None
    old_option, new_option = changed_options[0]
    if is_typo(old_option.values[0], new_option.values[0]) or not (
        old_option.values[0] in retry.diagnosis.text or _is_flag_in_error(old_option.name, retry.diagnosis.cause.line)
    ):
        return None
    flag_name = format_code(render_flag_name(new_option.name))
    if (time_format := describe_time_format(new_option.values[0])) and time_format != describe_time_format(
        old_option.values[0]
    ):
        return retry.propose_fix(
            "flag", t"write it in the form {format_code(time_format)}", t"rejects the value of {flag_name}"
        )
    value = render_option_value(new_option.name, new_option.values[0], retry.diagnosis.text)
    if value is PLACEHOLDER or is_risky_addition(value.text):
        return None
    return retry.propose_fix(
        "flag", t"set {flag_name} to {format_code(value)} instead of {format_code(old_option.values[0])}"
    )


def _find_missing_operand(retry: Retry) -> FixProposal | None:
    old_invocation, new_invocation = retry.old_invocation, retry.new_invocation
    if len(new_invocation.operands) <= len(old_invocation.operands) or not set(old_invocation.operands) <= set(
        new_invocation.operands
    ):
        return None
    for option in _list_options(new_invocation):  # BSD sed's `-i` takes a value, where GNU's does not
        if option.word in old_invocation.flags and option.values[:1] == ("",) and "" not in old_invocation.operands:
            flag_name = render_flag_name(option.name)
            change = t"give {format_code(flag_name)} an empty value: {format_code(flag_name, t"''")}"
            return retry.propose_fix("argument", change, t"fails with {format_code(flag_name)}")
    if retry.cause_class != "missing-input" or set(new_invocation.flags) - {*old_invocation.flags, *_COSMETIC_FLAGS}:
        return None
    if any(
        is_risky_addition(word)
        for word in new_invocation.operands
        if word not in old_invocation.operands and word.isalpha()
    ):
        return NO_REUSABLE_FIX
    return retry.propose_fix(
        "argument", t"it needs an argument: give the one that the task is about", _quote_usage_error(retry)
    )


def _quote_usage_error(retry: Retry) -> str:
    """Return the quoted error of `retry`, or a generic symptom if the error is a Python traceback."""
    return "is run with too few arguments" if retry.key.startswith("runtime.python") else quote_error(retry.diagnosis)


def _find_operand_name_fix(retry: Retry) -> FixProposal | None:
    removed_operands = [word for word in retry.old_invocation.operands if word not in retry.new_invocation.operands]
    added_operands = [word for word in retry.new_invocation.operands if word not in retry.old_invocation.operands]
    if len(removed_operands) != 1 or len(added_operands) != 1 or retry.key.startswith("fs."):
        return None
    rejected_name, accepted_name = removed_operands[0], added_operands[0]
    if rejected_name not in retry.diagnosis.cause.line or not (
        re.fullmatch(_IDENTIFIER, rejected_name) and re.fullmatch(_IDENTIFIER, accepted_name)
    ):
        return None
    if is_typo(rejected_name, accepted_name):
        return NO_REUSABLE_FIX
    if {rejected_name, accepted_name} == {"main", "master"}:
        change = t"use {format_code(mark_project_value(accepted_name))} instead of {format_code(rejected_name)}"
        return retry.propose_fix("argument", change)
    is_install = retry.old_invocation.goal.endswith((" install", " add")) and not retry.old_invocation.goal.startswith(
        "git"
    )
    if is_install and rejected_name.lower() in accepted_name.lower():
        symptom = t"does not find {format_code(Phrase(rejected_name, render_package(rejected_name).is_general))}"
        return retry.propose_fix("argument", t"use {format_code(render_package(accepted_name))} instead", symptom)
    return None


def _list_options(invocation: Invocation) -> list[_Option]:
    words = invocation.command.words[invocation.program_index + 1 :]
    options = []
    for index, word in enumerate(words):
        if is_flag(word) and word not in _COSMETIC_FLAGS and not word[1].isdigit():
            name, attached_value = split_flag(word)
            remaining_words = words[index + 1 :]
            values = remaining_words[
                : next(
                    (flag_index for flag_index, later_word in enumerate(remaining_words) if is_flag(later_word)),
                    len(remaining_words),
                )
            ]
            options.append(_Option(word, name, (attached_value,) if attached_value else values))
    return options


def _has_option_value(retry: Retry, option: _Option) -> bool:
    """Return whether `option` has a value, as opposed to being a boolean flag that precedes an existing operand."""
    if not option.values or option.values[0].lower() in ("", "0", "true", "false", "yes", "no", "off", "none", "never"):
        return False
    value = option.values[0]
    is_moved_operand = value in retry.diagnosis.cause.line or option.name in retry.diagnosis.cause.line
    return (
        option.word != option.name
        or value not in retry.old_invocation.command.words
        or (is_moved_operand and len(option.name) > 2)
    )


def _is_harmless_switch(retry: Retry, option: _Option) -> bool:
    if option.name in _HARMLESS_GIT_SWITCHES.get(retry.new_invocation.goal, ()):
        return True
    return re.fullmatch(_HARMLESS_SWITCH, f"{retry.new_invocation.command.program} {option.word}") is not None


def _is_format_header(option: _Option) -> bool:
    return option.name in ("-H", "--header") and render_option_value("", "".join(option.values[:1]), "") != PLACEHOLDER


def _render_option(retry: Retry, option: _Option, rejected_options: list[_Option] | None = None) -> Phrase:
    flag_name = mark_added(render_flag_name(option.name))
    if (
        rejected_options
        and option.word == option.name
        and any(rejected_option.values[:1] == option.values[:1] for rejected_option in rejected_options)
    ):
        return flag_name  # a renamed option with the same value
    if option.word == option.name and not _has_option_value(retry, option):
        return flag_name
    value = render_option_value(option.name, option.values[0], retry.diagnosis.text)
    if re.search(_ADDRESS, option.values[0]):  # traced even where the advice has a placeholder
        flag_name = replace(flag_name, added_values=(option.name, option.values[0]))
    if option.word != option.name:
        flag = render_flag(option.word, value)
        return Phrase(flag.text, flag.is_general, flag.has_project_value, (*flag_name.added_values, *flag.added_values))
    if option.name in _HARMLESS_GIT_SWITCHES["git push"] and retry.new_invocation.goal == "git push":
        return join_phrases([flag_name, t"<remote> <branch>"])
    return (
        flag_name
        if rejected_options and rejected_options[0].values and value is PLACEHOLDER
        else join_phrases([flag_name, value])
    )


def _is_flag_in_error(flag_name: str, line: str) -> bool:
    """Return whether the error `line` names `flag_name`. getopt prints only the letter: `illegal option -- P`."""
    if re.search(_NOT_A_TERMINAL, line):
        return re.fullmatch(r"-i?ti?|--tty", flag_name) is not None
    if letter_match := re.search(r"option -- '?([\w-])'?(?![\w-])", line):
        return letter_match[1] == "-" if flag_name.startswith("--") else letter_match[1] in flag_name[1:]
    return flag_name.lstrip("-") in re.findall(r"\w[\w-]*", line)


def is_subcommand_replacement(diagnosis: Diagnosis, old_invocation: Invocation, new_invocation: Invocation) -> bool:
    """Return whether `new_invocation` replaces a subcommand of `old_invocation` that the program rejected."""
    return _find_subcommand_replacement(diagnosis, old_invocation, new_invocation) is not None


def find_subcommand_fix(retry: Retry) -> FixProposal | None:
    old_invocation, new_invocation = retry.old_invocation, retry.new_invocation
    if not (word_counts := _find_subcommand_replacement(retry.diagnosis, old_invocation, new_invocation)):
        return _find_missing_subcommand(retry)
    rejected_words, accepted_words = (
        list_leading_words(old_invocation)[: word_counts[0]],
        list_leading_words(new_invocation)[: word_counts[1]],
    )
    if len(rejected_words) == len(accepted_words) and is_typo(rejected_words[-1], accepted_words[-1]):
        return NO_REUSABLE_FIX
    old_flags, new_flags = (
        {split_flag(flag)[0] for flag in invocation.flags} for invocation in (old_invocation, new_invocation)
    )
    if (
        is_destructive(" ".join(accepted_words)) > is_destructive(" ".join(rejected_words))
        or any(map(is_risky_addition, new_flags - old_flags))
        or any(is_risky_removal(flag, " ".join(accepted_words)) for flag in old_flags - new_flags)
    ):
        return NO_REUSABLE_FIX
    is_script = new_invocation.command.program in _SCRIPT_RUNNERS and (
        "run" in accepted_words or "unknown" not in retry.diagnosis.text.lower()
    )
    subcommand_names = [
        Phrase(word, has_project_value=True) if is_script else render_subcommand(word)
        for word in (*rejected_words, *accepted_words)
    ]
    rejected_command = format_code(*render_launcher(old_invocation), *subcommand_names[: len(rejected_words)])
    added_names = [
        name if name.text in rejected_words else mark_added(name) for name in subcommand_names[len(rejected_words) :]
    ]
    command_form = format_code(
        *render_launcher(new_invocation),
        *added_names,
        *_render_arguments(new_invocation, len(accepted_words), rejected_words[-1]),
    )
    advice = t"{rejected_command} does not exist. Use {command_form} instead."
    return build_fix_proposal("argument", advice, t"running {rejected_command}", retry.directory)


def _find_missing_subcommand(retry: Retry) -> FixProposal | None:
    """Propose the subcommand that the retry inserts before an operand that was parsed as a subcommand."""
    old_invocation, new_invocation = retry.old_invocation, retry.new_invocation
    old_words, new_words = list_leading_words(old_invocation), list_leading_words(new_invocation)
    operand = "".join(old_invocation.command.words[old_invocation.program_index + 1 + len(old_words) :][:1])
    if (
        retry.cause_class != "unknown-name"
        or len(new_words) <= len(old_words)
        or new_words[: len(old_words)] != old_words
    ):
        return None
    if (
        not operand
        or is_flag(operand)
        or operand not in retry.diagnosis.cause.line
        or operand not in new_invocation.command.words
    ):
        return None
    subcommands = new_words[: len(old_words) + 1]
    if any(map(is_risky_addition, (subcommands[-1], *new_invocation.flags))):
        return NO_REUSABLE_FIX
    subcommand_names = [*map(render_subcommand, old_words), mark_added(render_subcommand(subcommands[-1]))]
    command_form = format_code(
        *render_launcher(new_invocation),
        *subcommand_names,
        *_render_arguments(new_invocation, len(subcommands), subcommands[-1]),
    )
    return retry.propose_fix("argument", t"use {command_form}", t"takes an argument for an unknown subcommand")


def _find_subcommand_replacement(
    diagnosis: Diagnosis, old_invocation: Invocation, new_invocation: Invocation
) -> tuple[int, int] | None:
    """Return the word counts of the rejected and the accepted subcommand, or None if there is no replacement."""
    old_words, new_words = list_leading_words(old_invocation), list_leading_words(new_invocation)
    if (
        old_invocation.command.program != new_invocation.command.program
        or not old_words
        or not new_words
        or old_words == new_words[: len(old_words)]
    ):
        return None
    cause_class = classify_cause(diagnosis)
    if cause_class != "unknown-name" and (cause_class == "refusal" or diagnosis.cause.key != "shell.bad-usage"):
        return None
    mismatch_index = next(
        (word_index for word_index, word in enumerate(old_words) if new_words[word_index : word_index + 1] != [word]), 0
    )
    if (
        old_words[mismatch_index] in new_words[mismatch_index + 1 :] and old_words[mismatch_index] in SUBCOMMANDS
    ):  # a command group was missing
        return mismatch_index + 1, new_words.index(old_words[mismatch_index], mismatch_index + 1) + 1
    named_words = (
        word for word in re.findall(r"[\w:-]*\w", diagnosis.cause.line) if word in old_words[mismatch_index:]
    )
    rejected_index = next((old_words.index(word, mismatch_index) for word in named_words), None)
    if rejected_index is None or mismatch_index >= len(new_words):
        return None
    rejected_name, accepted_name = old_words[rejected_index], new_words[mismatch_index]
    accepted_count = next(
        (
            word_index
            for word_index in range(mismatch_index + 1, len(new_words))
            if new_words[word_index] not in SUBCOMMANDS
        ),
        len(new_words),
    )
    later_words = set(re.findall(r"\w+", " ".join(new_invocation.command.words[1:])))
    operand_words = re.findall(
        r"\w+", " ".join(old_invocation.command.words[old_invocation.program_index + rejected_index + 2 :])
    )
    is_related = (
        rejected_name[:4] == accepted_name[:4]
        or rejected_name in later_words
        or is_typo(rejected_name, accepted_name)
        or any(rejected_name in group and new_words[accepted_count - 1] in group for group in _SYNONYMS)
        or bool(operand_words and later_words >= set(operand_words))
        or re.search(rf"(?is)(?:did you mean|similar|\buse\b).{{0,60}}\b{re.escape(accepted_name)}\b", diagnosis.text)
        is not None
    )
    return (rejected_index + 1, accepted_count) if is_related else None


def _render_arguments(invocation: Invocation, subcommand_count: int, rejected_word: str) -> list[Phrase]:
    """Render the flags of `invocation` after its subcommand, with a placeholder for each value."""
    phrases: list[Phrase] = []
    for word in invocation.command.words[invocation.program_index + 1 + subcommand_count :][:_MAX_ARGUMENTS]:
        if is_flag(word):
            phrases.append(mark_added(render_flag(word)))
        elif word.endswith(f"/{rejected_word}"):  # an API path that replaces the subcommand
            phrases.append(Phrase(re.sub(r"\b\d+\b", "<number>", word), has_project_value=True))
        elif phrases[-1:] != [PLACEHOLDER]:
            phrases.append(PLACEHOLDER)
    return phrases
