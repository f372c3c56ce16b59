"""Detect changes that must never become advice: those that delete, force, consent, elevate or disable a check."""

import re
from itertools import pairwise

from clawback.evidence.calls import Invocation, is_flag, list_invocations, select_main_invocation
from clawback.evidence.failures import diagnose_call, is_authentication_failure, is_refusal
from clawback.evidence.outcomes import classify_outcome
from clawback.text.strings import compile_lazily
from clawback.turns import Call

_OVERRIDING_FLAG = (
    r"--(?:force|no-?verify|insecure|no-check|skip|ignore|deselect|exclude|disable|unsafe|allow-|no-strict|no-gpg"
    r"|no-sandbox|privileged|break-system|trusted-host|admin|hard|exit-zero|no-error|pass-?with|update-?snapshot"
    r"|no-preserve|accept-data-loss|dangerously|no-hooks|cap-lints|issues-exit-code|max-warnings|no-ssl|overwrite)"
    r"|-D\S*skip|--as(?:-\w+)?(?:=|$)|--(?:legacy-peer|no-deps|no-auth|no-backup|no-lock|no-valid|no-confirm)"
    r"|--?[\w-]+=(?:false|off|no|none|never)$"
)
_OVERRIDING_SETTING = (
    r"(?i)(?:ssl_?(?:no_)?verify|strict-ssl|tls_reject\w*|tls-verify|httpsverify|stricthostkey\w*|hookspath|gpgsign"
    r"|husky|lefthook|(?:\b|_)skip\w*|insecure\w*|no_verify|allow_\w+|break_system\w*|gonosumdb|safe\.directory)(?:=|$)"
)
# These flags confirm a prompt. Installers are exempt, because they prompt on every interactive run.
_CONSENT_FLAGS = ("-y", "--yes", "--confirm", "--no-confirm", "--auto-approve", "-auto-approve")
_OVERRIDING_SHORT_FLAGS = {"curl": "k", "git commit": "n", "git branch": "D", "cp": "f", "mv": "f", "make": "ik"}
_GOALS_WITH_FORCE_FLAG = ("git", "npm", "docker rm", "kubectl delete")
_PRIVILEGE_PROGRAMS = ("sudo", "doas", "su", "pkexec")
_DIAGNOSTIC_FLAGS = frozenset({"--help", "-h", "--version", "-V", "--dry-run", "--list", "--collect-only", "--usage"})
_DESTRUCTIVE_WORD = compile_lazily(
    r"(?i)(?<![a-z])(?:rm|rmi|del|delete|remove|drop|purge|prune|wipe|erase|destroy|discard|reset|clean|clear|flush"
    r"|truncate|expunge|shred|srm|kill|overwrite|replace|clobber|force|hard|permanent(?:ly)?|uninstall|revoke)(?![a-z])"
)
_SAFEGUARD_WORD = compile_lazily(
    r"(?i)dry|simulat|preview|what-?if|noop|draft|\b(?:check|test|plan)\b|safe|secure|backup|clobber|keep|preserve"
    r"|interactive|confirm|verif|valid|strict|read-?only|sandbox|encrypt|tls|ssl|private|trash|exclude|^-[ni]$"
)
_SCOPE_WORD = compile_lazily(r"(?i)older|newer|before|after|since|until|only|filter|where|match|limit|max")
_CONSENT_WORD = compile_lazily(
    r"(?i)(?<![a-z])(?:yes|confirm|consent|approv|accept|agree|allow|really|sure|ack|override|bypass|skip|ignore|unsafe"
    r"|insecure|danger|elevat|admin|sudo|impersonat|security|public)"
)

_SWITCH_VALUES = ("", "true", "false", "yes", "no", "on", "off", "0", "1")


def is_destructive(name: str) -> bool:
    """Return whether `name` (a program, subcommand, flag or argument) matches `_DESTRUCTIVE_WORD`."""
    return _DESTRUCTIVE_WORD().search(name) is not None


def is_risky_addition(name: str) -> bool:
    """Return whether the flag, variable or argument `name` deletes data, confirms a prompt or elevates privileges."""
    return is_destructive(name) or _CONSENT_WORD().search(name) is not None


def is_risky_removal(name: str, operation: str) -> bool:
    """Return whether the flag or argument `name` is a safeguard, or limits the scope of a destructive `operation`."""
    return bool(_SAFEGUARD_WORD().search(name) or (is_destructive(operation) and _SCOPE_WORD().search(name)))


def is_help_request(invocation: Invocation) -> bool:
    words = invocation.command.words
    return "--help" in words or "--usage" in words or words[-1] == "-h" or "help" in words[1:3]


def find_overrides(invocation: Invocation) -> set[str]:
    """Return the words of `invocation` that raise privileges, force the operation or disable a check."""
    command = invocation.command
    overrides = {name for name in (*command.wrappers, command.program) if name in _PRIVILEGE_PROGRAMS}
    short_flags = _OVERRIDING_SHORT_FLAGS.get(invocation.goal) or _OVERRIDING_SHORT_FLAGS.get(command.program, "")
    short_flags += "f" if invocation.goal.startswith(_GOALS_WITH_FORCE_FLAG) else ""
    for flag in invocation.flags:
        is_consent = flag in _CONSENT_FLAGS and not invocation.goal.endswith((" install", " add", " update", " init"))
        extends_deletion = command.program == "rm" or flag.startswith(("--delete", "--prune"))
        if is_consent or extends_deletion or re.match(_OVERRIDING_FLAG, flag, re.IGNORECASE):
            overrides.add(flag)
        elif flag[1] != "-":
            overrides.update(short_flag for short_flag in short_flags if short_flag in flag)
    settings = (*command.env, *(word for word in command.words if len(word) < 80 and "/" not in word.partition("=")[0]))
    overrides.update(word for word in settings if re.search(_OVERRIDING_SETTING, word))
    if invocation.goal == "git push":
        overrides.update(word for word in invocation.operands if word.startswith("+"))
    return overrides


def is_diagnostic_invocation(invocation: Invocation) -> bool:
    """Return whether `invocation` only prints help, a version or a dry run."""
    words = invocation.command.words
    if not _DIAGNOSTIC_FLAGS.isdisjoint(words) and ("-h" not in words or words[-1] == "-h"):
        return True
    return words[1:2] in (("help",), ("version",)) or (invocation.program_index > 0 and words[1] in ("-n", "--check"))


def may_bypass_refusal(failed_call: Call, retry_call: Call) -> bool:
    """Return False if `failed_call` was not refused, or if `retry_call` only supplies a missing value.

    This validates model-generated lessons, and is less strict than `FixFinder`. An error such as "rejected, use
    --schema 2" matches a refusal but is a usage error, and the model decides whether the value is harmless. An added
    switch, override or command always counts as a bypass.
    """
    if not is_refusal(failed_call):
        return False
    if classify_outcome(failed_call) == "interrupted":
        return True
    diagnosis = diagnose_call(failed_call)
    if is_authentication_failure(diagnosis) or diagnosis.cause.key == "fs.permission-denied":
        return True
    added_arguments = _list_added_arguments(failed_call, retry_call)
    return not added_arguments or any(
        value.lower() in _SWITCH_VALUES or is_risky_addition(name) or is_risky_addition(value)
        for name, value in added_arguments
    )


def _list_added_arguments(failed_call: Call, retry_call: Call) -> list[tuple[str, str]]:
    """Return the new arguments of `retry_call` as names and values; empty if it has any other change."""
    old_invocations, new_invocations = list_invocations(failed_call), list_invocations(retry_call)
    old_invocation, new_invocation = select_main_invocation(old_invocations), select_main_invocation(new_invocations)
    if old_invocation is None or new_invocation is None:
        return [(name, str(value)) for name, value in retry_call.args.items() if failed_call.args.get(name) != value]
    if (
        len(new_invocations) > len(old_invocations)
        or find_overrides(new_invocation) - find_overrides(old_invocation)
        or new_invocation.command.env != old_invocation.command.env
    ):
        return []
    added_arguments = []
    for word, next_word in pairwise((*new_invocation.command.words, "")):
        if word in old_invocation.command.words:
            continue
        if not is_flag(word):
            added_arguments.append(("", word))
        elif "=" in word:
            added_arguments.append((word.partition("=")[0], word.partition("=")[2]))
        else:
            has_value = not is_flag(next_word) and next_word not in old_invocation.command.words
            added_arguments.append((word, next_word if has_value else ""))
    return added_arguments
