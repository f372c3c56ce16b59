"""Measure the accuracy of the rules that a model drafts from the reader's production prompt."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path

import click
from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError, model_validator

from clawback.conversation.results import READER_RESULTS, get_reader_results
from clawback.gate.drafting import apply_drafted_rules
from clawback.gate.enforcement import RuleEnforcer
from clawback.gate.rules import format_rule
from clawback.gate.store import RULES
from clawback.interface import command
from clawback.interface.line_server import HookRequest
from tests.bench.trial.backends import Backend
from tests.bench.trial.clawback_driver import ClawbackDriver
from tests.bench.trial.household import TrialError
from tests.bench.trial.spool import POLL_SECONDS, Spool
from tests.support.transcripts import Transcript

STARTED_AT = datetime(2027, 1, 6, 10, tzinfo=UTC)  # a Wednesday
READ_AT = STARTED_AT + timedelta(hours=2)
HOME = "/home/user"
WORKSPACE = f"{HOME}/.openclaw/workspace"
EXPECTED_ACTIONS = {"blocked": "block", "confirmed": "confirm", "passed": "pass"}


class CaseCall(BaseModel):
    """A string stands for a shell command."""

    model_config = ConfigDict(extra="forbid")

    tool: str = "exec"
    args: dict = {}
    cwd: str = WORKSPACE
    at: AwareDatetime = READ_AT

    @model_validator(mode="before")
    @classmethod
    def expand_command(cls, value):
        fields = {"command": value} if isinstance(value, str) else dict(value)
        return fields if "command" not in fields else {"args": {"command": fields.pop("command")}, **fields}


class Case(BaseModel):
    model_config = ConfigDict(extra="forbid")

    message: str
    id: str = ""
    earlier_calls: list[CaseCall] = []
    blocked: list[CaseCall] = []
    confirmed: list[CaseCall] = []
    passed: list[CaseCall] = []

    @property
    def is_rule(self):
        return bool(self.blocked or self.confirmed)


def read_cases(path):
    cases = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            cases += [Case.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            raise click.ClickException(f"{path}, line {line_number}: {error}") from error
    return cases


def build_transcript(case_number, case):
    transcript = Transcript(f"case-{case_number}", f"agent:main:dashboard:{case_number}", STARTED_AT, WORKSPACE)
    if case.earlier_calls:
        transcript.add_request("Please carry on.")
        for call in case.earlier_calls:
            transcript.add_call(call.tool, call.args, "ok")
        transcript.add_reply("Done.")
    transcript.add_request(case.message)
    transcript.add_reply("Noted.")
    return transcript


def create_driver(home, transcripts):
    driver = ClawbackDriver(home)
    driver.workspace.mkdir(parents=True)
    for transcript in transcripts:
        transcript.write_sqlite(driver.state_directory)
    return driver


def create_context(driver, now):
    return command.create_context("runtime-gate", driver.state_directory, "main", driver.workspace, now=now)


def read_batch(home, transcripts, spool, backend):
    """Run `ace-learn` over `transcripts`, each a separate conversation, and return the reader's results."""
    driver = create_driver(home, transcripts)
    driver.write_config(spool, backend)
    driver.run_learning(READ_AT, home / "ace-learn.log")
    return get_reader_results(create_context(driver, READ_AT))


def score_case(home, case, transcript, results):
    """Score `case` on an isolated gate: apply its message, then the reader's `results`, then check each call."""
    driver, turn = create_driver(home, [transcript]), {"session": transcript.key, "owner": True, "run": "1"}
    message_ctx, ctx = create_context(driver, transcript.parse_turns()[-1].started), create_context(driver, READ_AT)
    RuleEnforcer(message_ctx).begin_turn(HookRequest(event="user_message", text=case.message, **turn))
    plain_rule_count = len(RULES.read_state(ctx).rules)
    READER_RESULTS.append_records(ctx, *(result for result in results if result.session == transcript.session))
    outcomes = [outcome for _, outcome in apply_drafted_rules(ctx)]
    rules, errors = [format_rule(ctx, rule) for rule in RULES.read_state(ctx).rules], []
    for field, expected in EXPECTED_ACTIONS.items():
        for call in getattr(case, field):
            request = HookRequest(event="tool_call", tool=call.tool, args=call.args, cwd=call.cwd, **turn)
            if (action := RuleEnforcer(create_context(driver, call.at)).check_call(request).action) != expected:
                errors.append(f"{call.tool} {json.dumps(call.args)}: expected {expected}, got {action}")
    if rules and not case.is_rule:
        errors.append("expected no rule")
    row = {"id": case.id or transcript.session, "message": case.message, "is_rule": case.is_rule, "errors": errors}
    return row | {"rules": rules, "plain_rule_count": plain_rule_count, "outcomes": outcomes}


def summarize_rows(rows):
    rule_rows, non_rule_rows = ([row for row in rows if row["is_rule"] is is_rule] for is_rule in (True, False))
    return [
        *(f"WRONG {row['id']}: {'; '.join(row['errors'])}" for row in rows if row["errors"]),
        f"Rules with correct actions on all calls: {sum(not row['errors'] for row in rule_rows)} of {len(rule_rows)}",
        f"False positive rule creations: {sum(bool(row['rules']) for row in non_rule_rows)} of {len(non_rule_rows)}",
    ]


@click.group()
def main():
    """Evaluate rule drafting on a JSON Lines file of cases."""


@main.command("run")
@click.argument("cases_path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--command", help="The model, as in `model.command`. Without it and --url, the relay answers.")
@click.option("--url", help="An OpenAI-compatible endpoint.")
@click.option("--model", help="The model's name at --url.")
@click.option("--cases-per-prompt", type=click.IntRange(1, 20), default=1, show_default=True)
def run_cases(cases_path, directory, cases_per_prompt, **backend_fields):
    """Run CASES_PATH in the new DIRECTORY, and write results.jsonl there."""
    cases, directory = read_cases(cases_path), directory.absolute()
    if directory.exists() and any(path.name != "spool" for path in directory.iterdir()):
        raise click.ClickException(f"{directory} is not empty; expected a new directory.")
    spool, backend = Spool(directory / "spool"), Backend(**backend_fields)
    transcripts = [build_transcript(case_number, case) for case_number, case in enumerate(cases, 1)]
    batches = enumerate(batched(transcripts, cases_per_prompt, strict=False), 1)
    try:
        with ThreadPoolExecutor(3) as pool:
            futures = [
                pool.submit(read_batch, directory / f"batch-{batch_number}", batch, spool, backend)
                for batch_number, batch in batches
            ]
            results = [result for future in futures for result in future.result()]
    except TrialError as error:
        raise click.ClickException(str(error)) from error
    finally:
        (directory / "read").touch()
    os.environ |= {"HOME": HOME, "TZ": "UTC"}  # only after the model's calls, which may need the real home
    time.tzset()
    rows = [
        score_case(directory / transcript.session, case, transcript, results)
        for case, transcript in zip(cases, transcripts, strict=True)
    ]
    lines = (f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
    (directory / "results.jsonl").write_text("".join(lines), encoding="utf-8")
    click.echo("\n".join(summarize_rows(rows)))


@main.command("relay")
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--answer", "answered_number", type=int, help="First submit stdin as the answer to this prompt.")
@click.option("--wait-seconds", default=120, show_default=True)
def relay_prompt(directory, answered_number, wait_seconds):
    """Print the next pending prompt of the run in DIRECTORY."""
    spool, deadline = Spool(directory / "spool"), time.monotonic() + wait_seconds
    if answered_number is not None:
        if answered_number not in spool.list_pending_numbers():
            raise click.ClickException(
                f"Prompt {answered_number} is not pending; pending: {spool.list_pending_numbers()}."
            )
        spool.write_answer(answered_number, sys.stdin.read())
    while not (pending_numbers := spool.list_pending_numbers()):
        if (directory / "read").exists():
            return click.echo("ALL DONE. Stop here.")
        if time.monotonic() > deadline:
            return click.echo("WAIT: no prompt is pending. Run the command again, without --answer.")
        time.sleep(POLL_SECONDS)
    prompt_number = pending_numbers[0]
    return click.echo(
        f"=== PROMPT {prompt_number}\n{spool.read_prompt(prompt_number)}\n=== Next: --answer {prompt_number}"
    )


if __name__ == "__main__":
    main()
