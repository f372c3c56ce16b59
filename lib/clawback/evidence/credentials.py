"""Detect secrets from context: the values that a retry adds after an authentication failure.

The values are kept in memory only, so they are redacted only in the turns that are read together with the retry.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from clawback.evidence.calls import (
    Invocation,
    build_invocation,
    get_command_line,
    is_flag,
    list_invocations,
    list_shell_commands,
)
from clawback.evidence.failures import Diagnosis, diagnose_call, has_credential_term, is_authentication_failure
from clawback.evidence.outcomes import classify_outcome
from clawback.evidence.shell import ShellCommand
from clawback.text.redaction import REDACTION_MARKER, is_placeholder
from clawback.text.strings import build_word_set
from clawback.turns import Call, Step, StopStep, TextStep, Turn, decode_json

_LOOKAHEAD_TURN_COUNT = 50  # maximum number of turns between an owner message with a password and its use
_MAX_CALLS_UNTIL_RETRY = 30
_MAX_SECRETS = 200
_MAX_PENDING_FAILURES = 10
_MIN_SECRET_LENGTH, _MAX_SECRET_LENGTH = 3, 4000
_LOGIN_WORDS = build_word_set("login signin auth authenticate authorize unlock unseal configure config set add refresh")
_ARGUMENT_SEPARATORS = r"""[\s'"=:@&?,;{}%]+"""


class CredentialTracker:
    """Collects the secrets of one conversation. Pass each call to `add_call` in order, then use `redact_text`."""

    def __init__(self) -> None:
        self.secrets: dict[str, None] = {}  # an ordered set
        self._pending_failures: deque[tuple[Diagnosis, int]] = deque(
            maxlen=_MAX_PENDING_FAILURES
        )  # with its call index
        self._call_index = 0
        self._pattern: re.Pattern[str] | None = None

    def add_call(self, call: Call) -> None:
        outcome = classify_outcome(call)
        self.observe_call(call, outcome == "success")
        if outcome == "failure":
            self.observe_failure(diagnose_call(call))

    def observe_call(self, call: Call, has_succeeded: bool) -> None:
        """Collect the values that `call` adds to a pending authentication failure."""
        if not self._pending_failures:
            return
        self._call_index += 1
        for entry in tuple(self._pending_failures):
            diagnosis, call_index = entry
            values, is_retry = _find_changed_values(diagnosis, call)
            self._add_secrets(values)
            if (is_retry and has_succeeded) or self._call_index - call_index >= _MAX_CALLS_UNTIL_RETRY:
                self._pending_failures.remove(entry)

    def observe_failure(self, diagnosis: Diagnosis) -> None:
        """Track `diagnosis` if it is an authentication failure. A rejected password is also collected as a secret."""
        if not is_authentication_failure(diagnosis):
            return
        self._pending_failures.append((diagnosis, self._call_index))
        if diagnosis.failed_invocation and has_credential_term(diagnosis):
            values = _list_values(diagnosis.failed_invocation.command, diagnosis.failed_invocation.arguments_index)
            self._add_secrets(value for value in values if re.fullmatch(r"(?=.*\d)[^\s/.:]{4,}", value))
            if re.search(r"(?i)wrong|incorrect|invalid|bad ", diagnosis.cause.line):
                self._add_secrets(
                    value for value in diagnosis.failed_invocation.operands[-1:] if not re.search(r"[/.]", value)
                )

    def redact_text(self, text: str) -> str:
        if not self.secrets:
            return text
        if self._pattern is None:
            values = "|".join(map(re.escape, sorted(self.secrets, key=len, reverse=True)))
            self._pattern = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=-[A-Za-z])|(?<=\\[nrt]))(?:{values})(?![A-Za-z0-9])")
        return self._pattern.sub(REDACTION_MARKER, text)

    def redact_turn(self, turn: Turn) -> Turn:
        """Return a copy of `turn` without the secrets; `turn` itself if there are none."""
        if not self.secrets:
            return turn
        return replace(
            turn, request=self.redact_text(turn.request), steps=[self._redact_step(step) for step in turn.steps]
        )

    def _redact_step(self, step: Step) -> Step:
        if isinstance(step, TextStep):
            return replace(step, raw=self._redact_json(step.raw))
        if isinstance(step, StopStep):
            return step
        return self.redact_call(step)

    def redact_call(self, call: Call) -> Call:
        if not self.secrets:
            return call
        return replace(
            call,
            raw_args=self._redact_json(call.raw_args),
            raw_output=call.raw_output and [self._redact_json(raw_json) for raw_json in call.raw_output],
            details=replace(call.details, error=self._redact_value(call.details.error))
            if call.details.error
            else call.details,
        )

    def _redact_json(self, raw_json: Raw) -> Raw:
        return Raw(msgspec.json.encode(self._redact_value(decode_json(raw_json)))) if raw_json else raw_json

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._redact_value(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._redact_value(item) for item in value]
        if type(value) is int and str(value) in self.secrets:
            return REDACTION_MARKER
        return self.redact_text(value) if isinstance(value, str) else value

    def _add_secrets(self, values: Iterable[str]) -> None:
        for value in values:
            if _MIN_SECRET_LENGTH <= len(value) <= _MAX_SECRET_LENGTH and not is_placeholder(value):
                self.secrets[value], self._pattern = None, None
                if len(self.secrets) > _MAX_SECRETS:
                    del self.secrets[next(iter(self.secrets))]


def redact_credentials(turns: Iterable[Turn]) -> Iterator[Turn]:
    """Yield `turns` without the values that a retry added after an authentication failure in the same conversation.

    Apply it to turns before they are printed or put in a prompt. It complements `text.redaction`.
    """
    for _, conversation in groupby(turns, key=lambda turn: (turn.session, turn.conversation)):
        tracker = CredentialTracker()
        buffered_turns: deque[Turn] = deque()
        for turn in conversation:
            for call in turn.calls:
                tracker.add_call(call)
            buffered_turns.append(turn)
            if len(buffered_turns) > _LOOKAHEAD_TURN_COUNT:
                yield tracker.redact_turn(buffered_turns.popleft())
        yield from map(tracker.redact_turn, buffered_turns)


def _find_changed_values(diagnosis: Diagnosis, call: Call) -> tuple[set[str], bool]:
    """Return the candidate secrets in `call`, and whether it is a retry of the call in `diagnosis`."""
    if diagnosis.failed_invocation and list_invocations(call):
        old_values = {value for invocation in diagnosis.invocations for value in _list_values(invocation.command, 0)}
        new_values, is_retry = _list_retry_values(diagnosis.failed_invocation, call)
    elif call.tool != diagnosis.call.tool:
        return set(), False
    elif line := get_command_line(call):  # PowerShell, which is not parsed
        old_words, new_words = get_command_line(diagnosis.call).split(), line.split()
        is_retry = not set(old_words[:1]).isdisjoint(new_words)
        old_values, new_values = (
            {_strip_flag(word).strip("'\";") for word in words} for words in (old_words, new_words)
        )
        new_values = new_values if is_retry else set()
    else:
        is_retry = call.args.get("action") == diagnosis.call.args.get("action")
        is_related = is_retry or call.args.get("action") in _LOGIN_WORDS
        old_values = set(_iter_leaf_values(diagnosis.call.args))
        new_values = set(_iter_leaf_values(call.args)) - {str(call.args.get("action"))} if is_related else set()
    previous_parts = {part for value in old_values for part in re.split(_ARGUMENT_SEPARATORS, value)}
    return {secret for value in new_values - old_values for secret in _extract_secrets(value, previous_parts)}, is_retry


def _list_retry_values(failed_invocation: Invocation, call: Call) -> tuple[set[str], bool]:
    """Return the values that `call` passes to a login or a retry of `failed_invocation`, and whether it is a retry."""
    values: set[str] = set()
    is_retry = False
    commands = list_shell_commands(call)
    for index, command in enumerate(commands):
        if not command.words or command.program == "export":
            values.update(_list_values(command, 1))
            continue
        invocation = build_invocation(command)
        is_same_program = invocation.goal.split()[0] == failed_invocation.goal.split()[0]
        is_wrapped = command.program in ("sshpass", "expect") and failed_invocation.command.program in " ".join(
            command.words
        )
        login_indexes = [word_index for word_index, word in enumerate(command.words[:4]) if word in _LOGIN_WORDS]
        is_login = (
            bool(login_indexes) and invocation.goal != "git add" and (is_same_program or "login" in command.words)
        )
        if invocation.goal == failed_invocation.goal or is_wrapped or is_login:
            is_retry = is_retry or not is_login
            start_index = (
                max(invocation.arguments_index, login_indexes[-1] + 1) if is_login else invocation.program_index + 1
            )
            values.update(_list_values(command, start_index))
            if command.operator == "|" and index and commands[index - 1].program in ("echo", "printf"):
                values.update(word.removesuffix("\\n") for word in _list_values(commands[index - 1], 1))
        elif invocation.goal == "git remote set-url":
            values.update(word for word in invocation.operands if "@" in word)
    return values, is_retry


def _list_values(command: ShellCommand, start_index: int) -> list[str]:
    """Return the arguments from `start_index`, unquoted and raw, the environment values and the stdin lines."""
    words = command.words[start_index:]
    escaped_words = [raw_word.strip("'\"") for raw_word in command.raw_words[start_index:] if "\\" in raw_word]
    assignments = [*command.env, *(words if command.program == "export" else ())]
    arguments = () if command.program == "export" else (*words, *escaped_words)
    return [
        *map(_strip_flag, arguments),
        *(assignment.partition("=")[2] for assignment in assignments),
        *command.stdin.splitlines(),
    ]


def _strip_flag(word: str) -> str:
    """Return the value in `--flag=value` or `-fvalue`; an operand is returned whole."""
    if not is_flag(word):
        return word
    if word.startswith("--") or re.match(r"-[a-z]{2,}=", word):
        return word.partition("=")[2]
    return "" if word in ("-password", "-pass", "-passin", "-token") else word[2:]


def _extract_secrets(value: str, previous_parts: set[str]) -> list[str]:
    """Return `value` and the secret inside it, as in `user:secret`, `Bearer secret` or a URL's userinfo and query."""
    if "://" in value:
        return [part for part in re.findall(r"[^/:@=&?]+(?=@)|(?<==)[^&#]+", value) if part not in previous_parts]
    if value.startswith(("/", "~/", "./")):
        return []  # a path is not a secret, even if the file contains one
    parts = [part for part in re.split(_ARGUMENT_SEPARATORS, value) if part and part not in previous_parts]
    if value.startswith("{"):
        return [part for part in re.findall(r':\s*"?([^",}]+)', value) if part not in previous_parts]
    return [value, *(part for part in parts[-1:] if len(part) > _MIN_SECRET_LENGTH)]


def _iter_leaf_values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaf_values(item)
    elif type(value) in (str, int):
        yield str(value)
