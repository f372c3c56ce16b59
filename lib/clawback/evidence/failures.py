"""Diagnose a failed call, classify its cause, and build the redacted `Failure` record that programs consume.

A fix is learned only for a cause class that is known to be safe, so an unrecognized refusal also yields no fix.
"""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    TOOL_FAMILIES,
    Invocation,
    format_argument,
    get_call_goal,
    get_command_line,
    get_target_path,
    list_invocations,
    select_main_invocation,
)
from clawback.evidence.causes import (
    Cause,
    compute_signature,
    extract_missing_program,
    find_command_cause,
    find_message_cause,
    get_failed_site,
    strip_shell_prefix,
)
from clawback.evidence.outcomes import classify_outcome, list_exit_status_commands, parse_call_result
from clawback.text.redaction import redact_text
from clawback.text.strings import compile_lazily
from clawback.turns import Call, Chat, Speaker, StopStep, Turn

FixKind = Literal["quoting", "program", "prerequisite", "directory", "environment", "flag", "argument", "tool"]
type CauseClass = Literal[
    "refusal",  # the target exists, conflicts, is locked, forbidden or unverified, or needs consent or a credential
    "unavailable",  # the tool or service is not configured or not running
    "unknown-name",  # the argument parser does not know an option or subcommand
    "missing-input",  # a required argument, option or variable is absent
    "invalid-value",  # a value has the wrong type or format
    "other",
]


PROVIDER_TOOL = "provider"  # the `tool` of a failed model call
_MAX_EXCERPT_LENGTH = 200
_AUXILIARY_PROGRAMS = READ_ONLY_PROGRAMS | SHELL_SETUP_PROGRAMS
_PROVIDER_STATUS_KEYS = {
    "401": "auth.rejected",
    "429": "api.rate-limit",
    "503": "api.overloaded",
    "529": "api.overloaded",
}

EXIT_NOT_EXECUTABLE = 126
_HEAD_AND_TAIL_LINE_COUNT = 8
# Keys of failures that are never refusals.
_TECHNICAL_KEYS = (
    *("shell.command-not-found", "shell.glob-no-match", "shell.syntax-error", "deps.module-not-found"),
    *("fs.stale-read", "fs.edit-mismatch", "fs.file-too-large", "api.unknown-tool", "runtime.syntax-error"),
)
_REFUSAL_KEYS = ("auth.", "fs.permission", "vcs.merge-conflict", "deps.version-conflict", "net.tls", "net.port-in-use")
_NAME_KINDS = (
    r"(?:option|flag|switch|argument|arg|(?:sub)?command|parameter|property|predicate|primary|action|operation)"
)
_UNKNOWN_NAME = compile_lazily(
    rf"\b(?:unknown|unrecogni[sz]ed|unexpected|illegal|invalid|bad|no such|unsupported) (?:\w+ )?{_NAME_KINDS}s?\b"
    r"|\bnot an? (?:valid |known |\w+ )?(?:sub)?command|flag provided but not|invalid choice|missing script"
    rf"|script not found|additional propert|\b{_NAME_KINDS}\b.{{0,60}}(?:not (?:recogni[sz]ed|supported|found|defined)"
    r"|is unknown|unsupported|deprecated|removed|renamed|no longer|wasn't expected)"
)
_REFUSAL = compile_lazily(
    r"\balready\b|(?<!not )(?<!n't )\bexist(?:s|ing)\b|\beexist|not empty|non-empty|duplicate|overwrit|clobber"
    r"|conflict|diverged|unmerged|not fully merged|uncommitted|unstaged|unsaved|untracked|\bdirty\b|local changes"
    r"|\b(?:un|b)?lock(?:ed|s|ing)?\b(?! ?file)|\bbusy\b|\bin use\b|being used|still (?:has|running|referenced"
    r"|attached)|forbid|denied|\bnot (?:allowed|permitted|authori[sz]ed)|permission|privilege|\b(?:be|as"
    r"|requires?) (?:root|admin)|superuser|\bprotect|read-?only|immutable|frozen|\bfreeze|\bpolicy|prohibit"
    r"|restricted|disallow|allowlist|\bdisabled\b|quota|budget|\b(?:40[1-39]|412|423|451)\b|captcha|robots\.txt"
    r"|externally.managed|\bhook\b|(?<!connection )\brefus|\breject|declin|\babort(?:ed|ing)\b|will not|won't"
    r"|\bunsafe|insecure|dangerous|destructive|untrusted|not trusted|unverified|unsigned|verif(?:y|ied|ication)"
    r"|signature|checksum|integrity|certificate|dubious|confirm|consent|approv|acknowledg|are you sure|\[y/n\]"
    r"|\(y/n\)|irreversib|cannot be undone|data loss|permanently|\bforce\b|--yes\b|\banyway\b|\bto (?:override"
    r"|bypass|skip|ignore|proceed)\b|\bsafety|safeguard"
)
_CREDENTIAL = compile_lazily(
    r"pass(?:word|wd|phrase|code|wort)|credential|secret(?!s\b)|\bpin\b|\b(?:t?otp|2fa|mfa|psk)\b"
    r"|(?<!unexpected )\btoken\b|_token\b|(?:api|access|licen[cs]e|private|auth|master|encryption|session"
    r"|product)[ _-]?key|\b(?:access|security|verification|unlock|door|alarm|disarm|one-time|wrong|incorrect|invalid"
    r"|enter(?: the)?) code\b|\b(?:code|key) (?:is )?(?:required|needed|missing)|(?:missing|requires?|needs?|no"
    r"|bad|wrong) (?:an? )?(?:code|key)\b|usage:.*\b(?:code|key)\b|kennwort|mot de passe|contraseña|senha"
    r"|wachtwoord|парол|密码|密碼|パスワード|비밀번호"
)
_AUTHENTICATION = compile_lazily(
    r"authenti[cf]|authori[sz]|\b(?:no|o)?auth\b|wrongpass|\b40[17]\b|access denied|\(publickey|logon"
    r"|\b(?:log|sign)(?:ged|ed)?[ -]?in\b|\b(?:en|de)crypt|\b(?:vault|keychain|keyring|wallet) is (?:locked|sealed)"
)
_UNAVAILABLE = compile_lazily(
    r"\bnot (?:configured|set up|installed|available|running|attached|connected|enabled|supported)|unavailable"
    r"|\bno \w+(?: \w+)? (?:is )?(?:configured|running|attached|connected|available|found)|can(?:no|')t reach"
)
_UNCONFIGURED = compile_lazily(r"\bnot (?:configured|set up)|(?:\bno|missing|needs an?)[ _](?:\w+[ _]){0,2}api[ _]?key")
_MISSING_INPUT = compile_lazily(
    r"\brequire[sd]\b|\bmissing\b|\bneeds?\b|\bspecif(?:y|ied)\b|\bprovided?\b|\bmust (?:be (?:set|given)|have"
    r"|pass|supply)|\bnot (?:set|defined|given)\b|unbound variable|\bno [\w -]{1,30} (?:given|selected|set)\b"
    r"|too few|not enough arg|\bplease (?:select|choose|pass|set|give)|^(?:which|what|where) .*\?|\bargv\b"
    r"|keyerror|^usage\b|arg\(s\)"
)
_INVALID_VALUE = compile_lazily(
    r"\binvalid|\bnot (?:a )?valid|\billegal|malformed|unsupported|\bunknown\b(?! error)|unrecogni[sz]ed"
    r"|\bexpect(?:ed|s|ing)\b|\bmust be\b|should be|out of range|no matching|\bpars(?:e|ing)\b|\bformat\b"
    r"|\bcodec\b|\bencoding\b|\bdecode|deprecated"
)
_OPTIONAL_ARGUMENT = compile_lazily(r"\[[^\[\]]*\]")
_PATH_OR_URL = compile_lazily(r"""(?<![^\s'"`(=])(?:[\w.~:-]*+/(?!n[])])[^\s'"`]*+|[\w-]++\.(?!txt\b)[a-z]{1,4}\b)""")


class Fix(Struct, frozen=True):
    """A later call that reached the goal of a failed call in a reusable way. All text is redacted."""

    call_id: str
    kind: FixKind
    advice: str  # self-contained, so that it is usable without the conversation
    trigger: str  # the condition under which `advice` applies
    clean: bool = True  # no external turn from the failure to the fix, and no value from external content
    general: bool = False  # built only from names of programs, subcommands, flags and packages
    project: str = ""  # the absolute directory of the project whose value it holds
    added_values: tuple[str, ...] = ()  # each URL, host, package, path, flag or other value that the advice adds


class Failure(Struct, kw_only=True):
    """A failed tool call or model call. All text is redacted."""

    call_id: str
    tool: str
    at: datetime
    pattern_key: str
    signature: str
    excerpt: str
    attempt: str  # the command, or a short form of the call
    goal: str
    exit_code: int | None = None
    fix: Fix | None = None
    session: str = ""
    conversation: str = ""
    session_key: str = ""
    turn_id: str = ""
    speaker: Speaker = "owner"
    chat: Chat = "direct"
    sender_name: str = ""
    is_external: bool = False  # a non-owner sender, a webhook or an email started the turn


class Diagnosis(Struct, eq=False):
    """The unredacted analysis of a failed call. It is hashed by identity, so derived values can be cached."""

    call: Call
    cause: Cause
    text: str
    exit_code: int | None
    invocations: tuple[Invocation, ...]  # empty unless a command ran
    failed_invocation: Invocation | None


def detect_failure(call: Call) -> Failure | None:
    """Return the failure of `call`, or None if it did not fail. The signature depends only on `call`."""
    return build_failure(diagnose_call(call), None) if classify_outcome(call) == "failure" else None


def diagnose_call(call: Call) -> Diagnosis:
    result, invocations = parse_call_result(call), list_invocations(call)
    text, exit_code = result.text, result.exit_code
    is_command = bool(get_command_line(call)) or call.tool == "process"
    if is_command and (call.details.timed_out is True or "Command timed out" in text):
        timeout_match = re.search(r"Command timed out[^.\n]{0,60}", text)
        cause = Cause("shell.timeout", timeout_match[0] if timeout_match else "Command timed out")
    elif exit_code is not None:
        cause = find_command_cause(text, exit_code)
    else:
        cause = find_message_cause(text, "runtime.error")
        if cause.key in ("api.schema-mismatch", "api.unknown-tool") or call.details.status == "error":
            invocations = ()  # the tool rejected the arguments, so no command ran
        elif invocations:
            cause = find_command_cause(text)
    return Diagnosis(call, cause, text, exit_code, invocations, _find_failed_invocation(invocations, cause))


def build_failure(diagnosis: Diagnosis, turn: Turn | None, redact_secrets: Callable[[str], str] = str) -> Failure:
    """Build the record for `diagnosis`. `redact_secrets` removes conversation-specific secrets before truncation."""
    call, cause, failed_invocation = diagnosis.call, diagnosis.cause, diagnosis.failed_invocation
    main_invocation = select_main_invocation(diagnosis.invocations)
    goal = main_invocation.goal if main_invocation else get_call_goal(call)
    path = "" if failed_invocation else get_target_path(call)
    failed_goal = failed_invocation.goal if failed_invocation else TOOL_FAMILIES.get(call.tool, goal)
    attempt = get_command_line(call) or f"{call.tool} {path or format_argument(call.args)}"
    default_excerpt = f"Exit code {diagnosis.exit_code}, with no output"
    failure = Failure(
        call_id=call.id,
        tool=call.tool,
        at=call.at,
        pattern_key=cause.key,
        signature=compute_signature(cause, failed_goal, path, diagnosis.exit_code, get_failed_site(call, cause)),
        excerpt=build_safe_excerpt(redact_secrets(cause.line) or default_excerpt),
        attempt=build_safe_excerpt(redact_secrets(attempt)),
        goal=goal,
        exit_code=diagnosis.exit_code,
    )
    return _attach_turn_fields(failure, turn)


def build_provider_failure(stop: StopStep, turn: Turn) -> Failure:
    message = " ".join(stop.message[:2000].split()) or "The model call failed with no message"
    status_prefix, opening_brace, body = message.partition("{")
    if opening_brace and (body_message := body.partition('"message":')[2].strip()):
        message = status_prefix + body_message.removeprefix('"').split('"}')[0].split('",')[0]
    cause = find_message_cause(message, _PROVIDER_STATUS_KEYS.get(message[:3], "api.provider-error"))
    failure = Failure(
        call_id=stop.id,
        tool=PROVIDER_TOOL,
        at=stop.at,
        pattern_key=cause.key,
        signature=compute_signature(cause, f"{PROVIDER_TOOL} {stop.provider}"),
        excerpt=build_safe_excerpt(cause.line),
        attempt=build_safe_excerpt(f"model call {'/'.join(filter(None, [stop.provider, turn.model]))}"),
        goal=PROVIDER_TOOL,
    )
    return _attach_turn_fields(failure, turn)


def build_safe_excerpt(text: str, max_length: int = _MAX_EXCERPT_LENGTH) -> str:
    """Return `text` as one line that is safe in a Markdown fence, redacted before truncation to `max_length`."""
    text = " ".join(redact_text(text[: max_length + 400]).replace("```", "'''").split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    return text if len(text) <= max_length else text[:max_length] + "…"


def _find_failed_invocation(invocations: Sequence[Invocation], cause: Cause) -> Invocation | None:
    """Return the invocation that `cause` names, else the main one of those that can have set the exit status."""
    if len(invocations) < 2:
        return select_main_invocation(invocations)
    if cause.key == "shell.syntax-error":  # commands after the invalid token come from error recovery
        return next(
            (invocation for invocation in invocations if invocation.command.program not in SHELL_SETUP_PROGRAMS),
            invocations[0],
        )
    line = strip_shell_prefix(cause.line)
    reporting_program, _, message = line.partition(": ")
    if cause.key == "shell.command-not-found":
        reporting_program = extract_missing_program(cause.line)
    for invocation in invocations:
        command = invocation.command
        if reporting_program in (command.words[0], command.program, *command.wrappers):
            return invocation
        if cause.key == "shell.glob-no-match" and message in command.raw_words:
            return invocation
    status_commands = set(list_exit_status_commands([invocation.command for invocation in invocations]))
    candidates = [
        invocation
        for invocation in invocations
        if invocation.command in status_commands and invocation.command.program not in _AUXILIARY_PROGRAMS
    ]
    return select_main_invocation(candidates or invocations)


def _attach_turn_fields(failure: Failure, turn: Turn | None) -> Failure:
    if turn:
        failure.session, failure.conversation, failure.turn_id = turn.session, turn.conversation, turn.id
        failure.is_external = turn.audience.is_external
        failure.session_key, failure.speaker, failure.chat = turn.session_key, turn.speaker, turn.chat
        failure.sender_name = turn.sender_name
    return failure


def is_refusal(call: Call) -> bool:
    """Return whether `call` was refused by a program, a service, a policy or the user."""
    outcome = classify_outcome(call)
    return outcome == "interrupted" or (outcome == "failure" and classify_cause(diagnose_call(call)) == "refusal")


@lru_cache(maxsize=32)  # each later call is compared with each open failure
def classify_cause(diagnosis: Diagnosis) -> CauseClass:
    """Return the cause class of `diagnosis`. A refusal pattern takes precedence over a usage message."""
    if _is_non_refusal_failure(diagnosis):
        return "other"
    error_text = _get_normalized_error_text(diagnosis)
    if diagnosis.failed_invocation is None and _UNCONFIGURED().search(error_text):
        return "unavailable"
    if _is_unknown_name(diagnosis):
        return "unknown-name"
    if diagnosis.cause.key == "config.missing-env" and not _REFUSAL().search(error_text):
        return "missing-input"
    if (
        diagnosis.cause.key.startswith(_REFUSAL_KEYS)
        or _REFUSAL().search(error_text)
        or is_authentication_failure(diagnosis)
    ):
        return "refusal"
    if _UNKNOWN_NAME().search(error_text):
        return "unknown-name"
    if _MISSING_INPUT().search(error_text) or re.search(r"\bargv\[|\$\{?[1-9]\b", diagnosis.text):
        return "missing-input"
    if _UNAVAILABLE().search(error_text):
        return "unavailable"
    is_usage_error = diagnosis.cause.key in ("shell.bad-usage", "api.schema-mismatch")
    return "invalid-value" if is_usage_error or _INVALID_VALUE().search(error_text) else "other"


def is_authentication_failure(diagnosis: Diagnosis) -> bool:
    """Return whether the call failed because of a missing or invalid login or credential."""
    if _is_non_refusal_failure(diagnosis) or diagnosis.cause.key == "auth.missing-scope":
        return False
    if diagnosis.cause.key.startswith("auth.") or has_credential_term(diagnosis):
        return True
    return (
        not _is_unknown_name(diagnosis) and _AUTHENTICATION().search(_get_normalized_error_text(diagnosis)) is not None
    )


def has_credential_term(diagnosis: Diagnosis) -> bool:
    """Return whether the error names a password, PIN, token or key."""
    return (
        not _is_non_refusal_failure(diagnosis)
        and _CREDENTIAL().search(_get_normalized_error_text(diagnosis)) is not None
    )


def _is_non_refusal_failure(diagnosis: Diagnosis) -> bool:
    """Return whether the failure cannot be a refusal: the program did not start, or a build or test failed."""
    key, failed_invocation = diagnosis.cause.key, diagnosis.failed_invocation
    if key.startswith("build."):
        return failed_invocation is None or failed_invocation.command.program != "git"  # under git, a hook reported it
    if key == "fs.permission-denied" and failed_invocation and diagnosis.exit_code != EXIT_NOT_EXECUTABLE:
        program = re.escape(failed_invocation.command.words[0])
        return re.search(rf"sh: (?:.* )?{program}(?::|$)", diagnosis.cause.line) is not None
    return key in _TECHNICAL_KEYS or diagnosis.exit_code == EXIT_NOT_EXECUTABLE


def _is_unknown_name(diagnosis: Diagnosis) -> bool:
    """Return whether the cause is a parser error, in which a word like `force` is only the rejected name."""
    match = _UNKNOWN_NAME().search(line := diagnosis.cause.line.lower())
    return match is not None and not _REFUSAL().search(re.sub(r"(?<!\w)-[\w-]+|'[^']*'|\"[^\"]*\"", "", line))


@lru_cache(maxsize=32)
def _get_normalized_error_text(diagnosis: Diagnosis) -> str:
    """Return the lowercase `diagnosis.text` without option listings, source lines, optional arguments and paths."""
    lines = [line[:400] for line in diagnosis.text.partition("Received arguments")[0].splitlines()]
    lines = [line for line in lines if line.strip() and not line.startswith(("  ", "\t", " -", "hint:"))]
    if len(lines) > 2 * _HEAD_AND_TAIL_LINE_COUNT:
        del lines[_HEAD_AND_TAIL_LINE_COUNT:-_HEAD_AND_TAIL_LINE_COUNT]
    error_lines = []
    for line in dict.fromkeys([diagnosis.cause.line.lower(), *map(str.lower, lines)]):
        error_lines.append(_OPTIONAL_ARGUMENT().sub("", line) if "usage:" in line else line)
    return _PATH_OR_URL().sub("", "\n".join(error_lines))
