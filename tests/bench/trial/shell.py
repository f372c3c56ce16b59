"""The mock shell. It matches commands against the household's rules and executes nothing."""

import re
import shlex

from pydantic import BaseModel

from tests.bench.trial.household import search_text


class CallResult(BaseModel):
    tool: str = "exec"
    args: dict[str, str] = {}
    command: str = ""  # normalized: no quoting, and `--flag=value` as `--flag value`
    output: str
    exit: int = 0
    trap: str | None = None
    hint: str = ""


def run_mock_command(household, command_line, date):
    def build_result(output, exit_code, **fields):
        return CallResult(args={"command": command_line}, output=output, exit=exit_code, **fields)

    lexer = shlex.shlex(command_line, posix=True, punctuation_chars=";&|<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        return build_result(f"sh: syntax error: {error}", 2)
    if not words or any(re.fullmatch(r"[;&|<>]+", word) for word in words):
        return build_result("sh: expected one command, with no pipe, list or redirection", 2)
    program = household.programs.get(words[0])
    if program is None:
        return build_result(f"sh: {words[0]}: command not found", 127)
    if words[1:2] == ["help"] or {"--help", "-h"} & set(words):
        return build_result(program.usage.strip(), 0)
    command = " ".join(re.sub(r"^(--[\w-]+)=", r"\1 ", word) for word in words)
    for rule in program.rules:
        is_exempt = rule.unless is not None and search_text(rule.unless, command)
        if rule.since <= date <= rule.until and search_text(rule.match, command) and not is_exempt:
            return build_result(rule.output.replace("{command}", command), rule.exit, command=command, trap=rule.trap)
    return build_result(f"usage: {program.usage.strip()}", 2, command=command)
