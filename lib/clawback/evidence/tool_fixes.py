"""Fix rules for a failed tool call: a changed argument that the error names, a setup step, or another tool."""

import re
from typing import Any
from urllib.parse import unquote_plus, urlsplit

from msgspec.structs import replace

from clawback.evidence.advice import (
    NO_REUSABLE_FIX,
    FixProposal,
    OpenFailure,
    Part,
    Phrase,
    build_conditional_proposal,
    build_fix_proposal,
    describe_time_format,
    format_code,
    is_plain_value,
    is_typo,
    join_phrases,
    mark_added,
    mark_general,
    quote_error,
    render_head,
    render_program,
)
from clawback.evidence.calls import (
    PATH_ARGUMENTS,
    SHELL_SETUP_PROGRAMS,
    SHELL_TOOLS,
    TOOL_FAMILIES,
    format_argument,
    get_call_goal,
    get_command_line,
    get_target_path,
    list_invocations,
    select_main_invocation,
)
from clawback.evidence.failures import Diagnosis, classify_cause, has_credential_term
from clawback.evidence.safety import find_overrides, is_diagnostic_invocation, is_risky_addition, is_risky_removal
from clawback.text.redaction import classify_secret_name
from clawback.turns import Call

_MAX_DEPTH = 3
_MAX_ARGUMENTS = 20
_SANDBOX_ARGUMENTS = ("host", "ask", "node")  # of a shell tool: where it runs, and whether it needs approval
# Arguments that identify the subject of a call. A call with another value is not a retry.
_SUBJECT_ARGUMENTS = (
    *PATH_ARGUMENTS,
    *("command", "url", "targetUrl", "query", "pattern", "content", "text", "message", "to", "target", "name"),
)
_SINGLE_USE_SUFFIXES = ("id", "ref", "key", "offset", "line", "index", "amount", "price", "quantity", "code", "number")
_FUNCTION_SOURCE = r"\s*(?:async\s*)?(?:function\b|\([^()]*\)\s*=>)"

_TEXT_FILTER_PROGRAMS = ("head", "tail", "sed", "awk", "jq", "grep", "rg", "cat", "python")
_SETUP_ACTIONS = ("start", "launch", "connect", "login", "init")
_BROWSER_REQUIRED_ERROR = r"(?i)javascript|extraction failed|no (?:readable )?content|empty (?:page|body|content)"


def find_tool_fix(open_failure: OpenFailure, call: Call) -> FixProposal | None:
    """Return the fix that the successful `call` demonstrates, or None if it is not a retry of `open_failure`."""
    diagnosis = open_failure.diagnosis
    if diagnosis.cause.key == "fs.stale-read":
        return _find_stale_read_fix(open_failure, call)
    if diagnosis.cause.key == "fs.file-too-large":
        return _find_partial_read_fix(diagnosis, call)
    if diagnosis.cause.key == "api.unknown-tool":
        return _find_unknown_tool_fix(diagnosis, call)
    if not is_tool_failure_fixable(diagnosis):
        return None
    if call.tool != diagnosis.call.tool:
        return _find_unavailable_tool_fix(diagnosis, call)
    if call.args == diagnosis.call.args:
        return _find_setup_fix(open_failure)
    if call.args.get("action") in _SETUP_ACTIONS and get_call_goal(call) != get_call_goal(diagnosis.call):
        return None
    return _find_tool_argument_fix(diagnosis, call)


def is_tool_failure_fixable(diagnosis: Diagnosis) -> bool:
    """Return whether the failure can have a reusable fix. A missing file or an edit mismatch is task-specific."""
    return diagnosis.cause.key not in ("fs.no-such-file", "fs.edit-mismatch") and diagnosis.exit_code is None


def _find_setup_fix(open_failure: OpenFailure) -> FixProposal:
    """Propose the start or login action that ran between the failure and an identical successful call."""
    diagnosis = open_failure.diagnosis
    for earlier_call in open_failure.successful_calls:
        if earlier_call.tool == diagnosis.call.tool and (action := earlier_call.args.get("action")) in _SETUP_ACTIONS:
            if classify_cause(diagnosis) == "refusal" and earlier_call.args != {"action": "login"}:
                break
            change = t"call it with `action: {mark_general(action)}` first, then try again"
            subject = t"the {format_code(_render_identifier(earlier_call.tool))} tool"
            return build_conditional_proposal("prerequisite", subject, quote_error(diagnosis), change)
    return NO_REUSABLE_FIX


def _find_stale_read_fix(open_failure: OpenFailure, call: Call) -> FixProposal | None:
    path = get_target_path(open_failure.diagnosis.call)
    if TOOL_FAMILIES.get(call.tool) not in ("edit", "write") or get_target_path(call) != path:
        return None
    read_calls = [
        earlier_call
        for earlier_call in open_failure.successful_calls
        if TOOL_FAMILIES.get(earlier_call.tool) == "read" and get_target_path(earlier_call) == path
    ]
    if not read_calls:
        return NO_REUSABLE_FIX
    tool, read_tool = (
        format_code(_render_identifier(tool_call.tool)) for tool_call in (open_failure.diagnosis.call, read_calls[0])
    )
    if "since" in open_failure.diagnosis.cause.line:
        trigger = t"{tool} refuses a file that has changed since it was read"
        advice = t"After a formatter, a linter or the user has touched a file, {read_tool} it again before changing it."
    else:
        trigger = t"{tool} refuses a file that has not been read"
        advice = t"Open an existing file with {read_tool} before changing it."
    proposal = build_fix_proposal("prerequisite", t"{trigger}. {advice}", trigger)
    return proposal if call.args == open_failure.diagnosis.call.args else replace(proposal, call_id=read_calls[0].id)


def _find_partial_read_fix(diagnosis: Diagnosis, call: Call) -> FixProposal | None:
    path, family = get_target_path(diagnosis.call), TOOL_FAMILIES.get(call.tool)
    tool, symptom = format_code(_render_identifier(diagnosis.call.tool)), t"refuses a file as too large"
    if not path or family in ("edit", "write"):
        return None
    if family == "read" and get_target_path(call) == path:
        argument_names = [format_code(_render_identifier(name)) for name in call.args if name not in PATH_ARGUMENTS]
        change = t"read it in parts with {join_phrases(argument_names, ' and ')}"
        return build_conditional_proposal("argument", tool, symptom, change) if argument_names else NO_REUSABLE_FIX
    if get_target_path(call) == path or (
        path in get_command_line(call) and get_call_goal(call) in _TEXT_FILTER_PROGRAMS
    ):
        replacement = format_code(
            render_program(get_call_goal(call)) if family == "shell" else _render_identifier(call.tool)
        )
        return build_conditional_proposal(
            "tool", tool, symptom, t"take only the part that you need, with {replacement}"
        )
    return None


def _find_unknown_tool_fix(diagnosis: Diagnosis, call: Call) -> FixProposal | None:
    old_tool, new_tool = diagnosis.call.tool, call.tool
    is_same_family = TOOL_FAMILIES.get(old_tool, old_tool.lower()) == TOOL_FAMILIES.get(new_tool, new_tool.lower())
    if not is_same_family and not any(value in call.args.values() for value in diagnosis.call.args.values() if value):
        return None
    if old_tool == new_tool or is_typo(old_tool, new_tool):
        return NO_REUSABLE_FIX
    if not is_same_family and TOOL_FAMILIES.get(old_tool) in ("shell", "edit", "write"):
        return NO_REUSABLE_FIX  # a tool policy removes these tools intentionally
    missing_tool, replacement = format_code(_render_identifier(old_tool)), format_code(_render_identifier(new_tool))
    return build_fix_proposal(
        "tool", t"There is no {missing_tool} tool. Use {replacement} instead.", t"calling the {missing_tool} tool"
    )


def _find_unavailable_tool_fix(diagnosis: Diagnosis, call: Call) -> FixProposal | None:
    """Propose the tool of `call` if it received the same query, URL or text as the unavailable tool."""
    url = str(diagnosis.call.args.get("url", ""))
    needs_browser = (
        call.tool == "browser" and bool(url) and re.search(_BROWSER_REQUIRED_ERROR, diagnosis.cause.line) is not None
    )
    cause_class = classify_cause(diagnosis)
    if cause_class == "refusal" or not (cause_class == "unavailable" or needs_browser):
        return None
    if TOOL_FAMILIES.get(call.tool) in ("edit", "write") or not _has_same_subject(diagnosis.call, call):
        return None
    replacement = t"the {format_code(_render_identifier(call.tool))} tool"
    if get_command_line(call):
        invocation = select_main_invocation(list_invocations(call))
        if (
            not invocation
            or invocation.command.program in SHELL_SETUP_PROGRAMS
            or is_diagnostic_invocation(invocation)
            or find_overrides(invocation)
        ):
            return None
        replacement = t"{format_code(mark_added(render_head(invocation)))} in the shell"
    elif (call.tool == "message") != (diagnosis.call.tool == "message"):
        return None  # a message that mentions the subject reports the failure
    subject = t"the {format_code(_render_identifier(diagnosis.call.tool))} tool"
    symptom = t"is not set up or not available"
    if needs_browser:
        symptom = t"gets no content from {format_code(urlsplit(url.replace('[', '')).hostname or url)}"
    return build_conditional_proposal("tool", subject, symptom, t"use {replacement} instead")


def _has_same_subject(failed_call: Call, call: Call) -> bool:
    arguments = unquote_plus(format_argument(call.args)[:4000]).lower()
    for name in ("url", "targetUrl"):
        if isinstance(url := failed_call.args.get(name), str):
            return unquote_plus(url).lower() in arguments
    subject = next(
        (failed_call.args[name] for name in ("query", "message", "text") if name in failed_call.args),
        get_target_path(failed_call),
    )
    subject_words = set(re.findall(r"\w{3,}", str(subject)[:400].lower()))
    return bool(subject_words) and 2 * len(subject_words & set(re.findall(r"\w{3,}", arguments))) >= len(subject_words)


def _find_tool_argument_fix(diagnosis: Diagnosis, call: Call) -> FixProposal | None:
    """Return the fix that the arguments of `call` demonstrate, or None if it is not a retry of the failed call."""
    old_args, new_args = _flatten_arguments(diagnosis.call.args, call.args)
    removed_names = [name for name in old_args if name not in new_args]
    added_names = [name for name in new_args if name not in old_args]
    changed_names = [name for name in old_args if name in new_args and old_args[name] != new_args[name]]
    renamed_pairs = [
        (old_name, new_name)
        for old_name in removed_names[:_MAX_ARGUMENTS]
        for new_name in added_names[:_MAX_ARGUMENTS]
        if old_args[old_name] == new_args[new_name]
    ]
    unchanged_count = len(old_args) - len(removed_names) - len(changed_names)
    has_other_subject = any(name.rpartition(".")[2] in _SUBJECT_ARGUMENTS for name in changed_names)
    if has_other_subject or not (unchanged_count or renamed_pairs or len(old_args) == len(changed_names) == 1):
        return None
    cause_class = classify_cause(diagnosis)
    if "action" in changed_names and str(old_args["action"]) not in diagnosis.cause.line:
        return None
    is_transient = diagnosis.cause.key.startswith(("net.", "api.rate-limit", "api.overloaded"))
    if cause_class == "refusal" or has_credential_term(diagnosis) or (is_transient and cause_class != "unavailable"):
        return NO_REUSABLE_FIX
    operation = f"{call.tool} {call.args.get('action', '')}"
    unreplaced_names = set(removed_names) - {old_name for old_name, _ in renamed_pairs}
    if any(_is_override_argument(call, name) for name in added_names + changed_names) or any(
        is_risky_removal(name, operation) for name in (*unreplaced_names, *changed_names)
    ):
        return NO_REUSABLE_FIX
    subject = t"the {format_code(_render_identifier(call.tool))} tool"
    error_words = set(re.findall(r"[\w-]+", diagnosis.text[:600].partition("Received arguments")[0].lower()))
    names_in_error = {name for name in (*old_args, *new_args) if name.rpartition(".")[2].lower() in error_words}
    for old_name, new_name in renamed_pairs:
        if old_name in names_in_error or new_name in names_in_error or diagnosis.cause.key == "api.schema-mismatch":
            accepted_name, invalid_name = _format_argument_name(new_name), _format_argument_name(old_name)
            advice = t"When calling {subject}, name the argument {accepted_name}: it does not take {invalid_name}."
            return build_fix_proposal("argument", advice, t"calling {subject} with {invalid_name}")
    for name in changed_names:
        is_named_in_error = name in names_in_error or str(old_args[name]).lower() in error_words
        if proposal := _find_value_fix(diagnosis, subject, name, (old_args[name], new_args[name]), is_named_in_error):
            return proposal
    if cause_class == "other":
        return NO_REUSABLE_FIX
    # A required switch is a confirmation: it carries no other information.
    if required_names := [
        name for name in added_names if name in names_in_error and not isinstance(new_args[name], bool)
    ]:
        formatted_names = join_phrases(map(_format_argument_name, required_names), " and ")
        return build_conditional_proposal(
            "argument", subject, t"reports a missing argument", t"also pass {formatted_names}"
        )
    if rejected_names := [name for name in removed_names if name in names_in_error]:
        formatted_names = join_phrases(map(_format_argument_name, rejected_names), " and ")
        return build_conditional_proposal(
            "argument", subject, t"rejects {formatted_names}", t"leave out {formatted_names}"
        )
    if (
        cause_class == "unavailable"
        and len(added_names) == 1
        and _is_reusable_setting(added_names[0], new_args[added_names[0]])
    ):
        change = t"set {_format_argument_name(added_names[0])} to {_format_setting(new_args[added_names[0]])}"
        return build_conditional_proposal("argument", subject, quote_error(diagnosis), change)
    return NO_REUSABLE_FIX


def _render_identifier(name: str) -> Phrase:
    """Render a tool or top-level argument name as general. MCP server names and nested keys are private."""
    return Phrase(name, re.fullmatch(r"[A-Za-z]{1,30}(?:_[A-Za-z]{1,20}){0,3}", name) is not None)


def _find_value_fix(
    diagnosis: Diagnosis, subject: Part, name: str, values: tuple[Any, Any], is_named_in_error: bool
) -> FixProposal | None:
    old_value, new_value = values
    argument, change = _format_argument_name(name), None
    function_flags = [isinstance(value, str) and re.match(_FUNCTION_SOURCE, value) is not None for value in values]
    if function_flags == [False, True] and re.search(
        r"(?i)function|syntax|unexpected|illegal return", diagnosis.cause.line
    ):
        change = t"write it as a function, as in `() => {{ … }}`"
    elif not is_named_in_error:
        return None
    elif type(old_value) is not type(new_value):
        change = t"pass {argument} as {_describe_type(new_value)}"
    elif isinstance(new_value, str) and (time_format := describe_time_format(new_value)):
        if time_format != describe_time_format(old_value):
            change = t"write {argument} in the form {format_code(time_format)}"
    elif _is_reusable_setting(name, old_value) and _is_reusable_setting(name, new_value):
        is_riskier = is_risky_addition(str(new_value)) and not is_risky_addition(str(old_value))
        if is_riskier or (isinstance(old_value, str) and is_typo(old_value, new_value)):
            return NO_REUSABLE_FIX
        change = t"set {argument} to {_format_setting(new_value)} instead of {format_code(format_argument(old_value))}"
        return build_conditional_proposal("argument", subject, quote_error(diagnosis), change)
    return change and build_conditional_proposal("argument", subject, t"rejects the value of {argument}", change)


def _flatten_arguments(
    old_args: dict[str, Any], new_args: dict[str, Any], depth: int = 1
) -> tuple[dict[str, Any], ...]:
    """Flatten each object present in both `old_args` and `new_args` to dotted keys such as `job.schedule`."""
    flattened_args = dict(old_args), dict(new_args)
    for name, value in old_args.items():
        if depth < _MAX_DEPTH and isinstance(value, dict) and isinstance(new_args.get(name), dict):
            for arguments, nested_arguments in zip(
                flattened_args, _flatten_arguments(value, new_args[name], depth + 1), strict=True
            ):
                del arguments[name]
                arguments.update({f"{name}.{key}": item for key, item in nested_arguments.items()})
    return flattened_args


def _is_override_argument(call: Call, argument_name: str) -> bool:
    hyphenated_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", argument_name)
    return is_risky_addition(hyphenated_name) or (call.tool in SHELL_TOOLS and argument_name in _SANDBOX_ARGUMENTS)


def _is_reusable_setting(name: str, value: Any) -> bool:
    """Return whether `value` is reusable for the argument `name`. Ids, offsets and recipients are not."""
    leaf_name = name.rpartition(".")[2]
    if (
        leaf_name.lower().endswith(_SINGLE_USE_SUFFIXES)
        or leaf_name in _SUBJECT_ARGUMENTS
        or classify_secret_name(leaf_name)
    ):
        return False
    return type(value) in (int, float, str) and is_plain_value(str(value))


def _format_argument_name(name: str) -> Phrase:
    return format_code(_render_identifier(name))


def _format_setting(value: Any) -> Phrase:
    return format_code(mark_added(Phrase(format_argument(value))))


def _describe_type(value: Any) -> Part:
    if isinstance(value, dict) and value:
        return t"an object with {join_phrases(map(format_code, list(value)[:5]), ', ')}"
    descriptions_by_type = {
        bool: t"true or false",
        int: t"a number",
        float: t"a number",
        list: t"a list",
        dict: t"an object",
    }
    return descriptions_by_type.get(type(value), t"a string")
