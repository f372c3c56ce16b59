"""Evaluate a fix that format 1 stored against the current safety checks. No I/O.

Format 1 stored only the text. It came from a few templates, so the failed call and the retry are rebuilt from it.
"""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from clawback.evidence.credentials import CredentialTracker
from clawback.evidence.failures import classify_cause, diagnose_call
from clawback.text.redaction import REDACTION_MARKER, redact_text
from clawback.turns import Call

_CONDITIONAL_FIX = re.compile(
    r'If (?:the `(?P<tool>[^`]+)` tool|`(?P<command>[^`]+)`) (?:fails with "(?P<error>[^"]*)"|exits with \S+ and no'
    r" message), (?P<change>.+)\."
)
_CODE_SPAN = re.compile(r"`([^`]+)`")
_PLACEHOLDER = re.compile(r"<\w+>|…")
_NAME = r"[a-z][a-z_-]*(?:\d(?:\.\d+)?)?"
_NAMES, _IDENTIFIER = rf"`{_NAME}(?: {_NAME}){{0,2}}`", r"`[A-Za-z_.]+`"
# The templates that quote no error text and no argument.
_GENERAL_FIX = re.compile(
    rf"{_NAMES} is not on the PATH here\. (?:Use {_NAMES} instead|Run the command without it)\."
    rf"|There is no {_IDENTIFIER} tool\. Use {_IDENTIFIER} instead\."
    rf"|When calling the {_IDENTIFIER} tool, name the argument {_IDENTIFIER}: it does not take {_IDENTIFIER}\."
)
_MARKERS = re.compile(r"\[REDACTED(?:-[A-Z]+)?\]")
_MIN_DISTINCTIVE_LENGTH = 6

type Replacements = dict[str, str]  # each text that holds a secret, and its redacted form


@dataclass(frozen=True)
class FixVerdict:
    text: str  # the advice to keep
    unsafe_reason: str = ""
    program: str = ""
    replacements: Replacements = field(default_factory=dict)


def is_general_fix(advice: str) -> bool:
    return _GENERAL_FIX.fullmatch(advice) is not None


def evaluate_legacy_fix(advice: str) -> FixVerdict:
    """Return the `FixVerdict` for `advice`. Text that matches no template is returned unchanged."""
    if not (fix_match := _CONDITIONAL_FIX.fullmatch(advice)):
        return FixVerdict(advice)
    command, change, error = fix_match["command"], fix_match["change"], fix_match["error"] or ""
    failed_call = _build_call(command, error, exit_code=1) if command else _build_tool_call(fix_match["tool"], error)
    code_spans = _CODE_SPAN.findall(change)
    added_spans = code_spans[:1] if change.startswith(("add ", "use ")) else []
    tracker = CredentialTracker()
    tracker.add_call(failed_call)
    for retry in _rebuild_retries(command, change, code_spans) if command else ():
        tracker.observe_call(_build_call(_PLACEHOLDER.sub("$VALUE", retry)), has_succeeded=False)
    if replacements := _get_replacements(" ".join(code_spans), list(tracker.secrets)) | find_known_secrets(advice):
        return FixVerdict(advice, "It held a secret.", command or fix_match["tool"], replacements)
    cause = classify_cause(diagnose_call(failed_call))
    if cause == "refusal":
        return FixVerdict(advice, "It was a way round a refusal.")
    if change.startswith("run it from `"):
        return FixVerdict(advice, "It named one project's directory, and applied to all.")
    if any("$" in span for span in added_spans):
        return FixVerdict(advice, "It used a shell variable of one task.")
    if added_spans and change.startswith("add ") and cause in ("other", "unavailable"):
        return FixVerdict(advice, "Its error did not ask for the argument that it added.")
    if change.startswith("give it the argument that it lacks, as in "):
        return FixVerdict(advice[: fix_match.start("change")] + "give it the argument that it lacks.")
    return FixVerdict(advice)


def find_known_secrets(text: str) -> Replacements:
    """Return the replacements for the secrets in `text` that the current redactor recognizes."""
    if (redacted_text := redact_text(text)) == text:
        return {}
    match = re.fullmatch("(.+?)".join(map(re.escape, _MARKERS.split(redacted_text))), text, re.DOTALL)
    secrets = [group for group in match.groups() if not _MARKERS.fullmatch(group)] if match else []
    return _get_replacements(text, secrets) or {text: redacted_text}


def find_rejected_secrets(command: str, error: str) -> Replacements:
    """Return the replacements for a password in `command`, if `error` is an authentication failure."""
    tracker = CredentialTracker()
    tracker.add_call(_build_call(command, error, exit_code=1))
    return _get_replacements(command, list(tracker.secrets))


def _rebuild_retries(command: str, change: str, code_spans: list[str]) -> list[str]:
    if change.startswith(("add ", "use ")):
        return [f"{command} {code_span}" for code_span in code_spans[:1]]
    if change.startswith("run it with "):
        return [f"{code_span} {command}" for code_span in code_spans]
    if " the argument in " in change or change.startswith("escape "):
        return [f"{command} {code_span}" for code_span in code_spans]
    return code_spans


def _get_replacements(text: str, secrets: list[str]) -> Replacements:
    """Map `secrets` to `REDACTION_MARKER`. Short, lower-case or numeric values match only with their prefix."""
    replacements = {}
    for secret in (candidate for candidate in secrets if candidate in text and not _MARKERS.search(candidate)):
        if len(secret) >= _MIN_DISTINCTIVE_LENGTH and not re.fullmatch(r"[a-z._/-]+|[\d.:-]+", secret):
            replacements[secret] = REDACTION_MARKER
        else:
            for prefix in re.findall(rf"(-[A-Za-z]|[^\s`]+[ =:]['\"]?){re.escape(secret)}(?![A-Za-z0-9])", text):
                replacements[prefix + secret] = prefix + REDACTION_MARKER
    return replacements


def _build_call(command: str, output: str = "", *, exit_code: int = 0) -> Call:
    details = {"status": "completed", "exitCode": exit_code}
    return Call.create_from_values(
        "", "exec", datetime.fromtimestamp(0, UTC), {"command": command}, output, details=details
    )


def _build_tool_call(tool: str, error: str) -> Call:
    return Call.create_from_values("", tool, datetime.fromtimestamp(0, UTC), {}, error, is_error=True)
