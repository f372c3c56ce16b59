"""The month's command line."""

import json
import os
import shlex
import sys
import time
from pathlib import Path

import click
import portalocker

import clawback
from tests.bench.trial import relay
from tests.bench.trial.__main__ import TrialGroup, directory_argument, wait_option
from tests.bench.trial.backends import Backend
from tests.bench.trial.household import TrialError
from tests.bench.trial.month.records import load_record
from tests.bench.trial.month.scenario import BUNDLED_PATH, load_scenario
from tests.bench.trial.month.scoring import format_timeline, parse_labels, score_month
from tests.bench.trial.month.simulation import MonthSimulation
from tests.bench.trial.spool import POLL_SECONDS, Spool, is_locked

LOCK_FILE, LABEL_FILE, TIMELINE_FILE, SPOOL_DIRECTORY = "run.lock", "labels.json", "timeline.txt", "spool"


@click.group(cls=TrialGroup)
def main():
    """Score initiative and dreaming over 30 scripted days, through the real programs.

    The days hold 13 deadlines (3 settled early), 3 routines, 5 patterns of small adjustments, 3 decoys and 8 quiet
    days. The owner agrees when dreaming asks to go live, and answers nothing else. A run cannot be resumed.

    \b
    run DIRECTORY --url http://localhost:8000/v1 --model NAME   # or --command "PROGRAM ARG"; or answer with `read`
    label DIRECTORY < labels.json   # {"m1": {"is_wanted": true, "reason": "..."}} for each message in timeline.txt
    score DIRECTORY

    Scoring uses regular expressions, so also read the timeline and the promoted texts.
    """


def restart_with_checkout(checkout):
    """Replace this process, unless it has imported `clawback` from `checkout`."""
    library_directory = (checkout / "lib").resolve()
    if Path(clawback.__file__).resolve().is_relative_to(library_directory):
        return
    if os.environ.get("PYTHONPATH") == str(library_directory):
        raise TrialError(f"Cannot import clawback from {library_directory}; expected --checkout to be a clone.")
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONPATH": str(library_directory)})


@main.command("run")
@directory_argument
@click.option("--household", type=click.Path(path_type=Path), default=BUNDLED_PATH, help="Default: the bundled one.")
@click.option("--url", help="An OpenAI-compatible base URL. The key is read from TRIAL_API_KEY.")
@click.option("--model", help="The model at --url.")
@click.option("--command", help="A command that reads a prompt on stdin and writes the answer to stdout.")
@click.option("--checkout", type=click.Path(path_type=Path), help="Run the programs of another checkout.")
def run_month(directory, household, url, model, command, checkout):
    """Run the month in a new DIRECTORY. With neither --url nor --command, a player answers through `read`."""
    if bool(url) != bool(model) or (url and command):
        raise click.UsageError("Expected --url with --model, or --command, or neither.")
    if directory.exists() and any(directory.iterdir()):
        raise TrialError(f"{directory} is not empty; expected a new directory.")
    if checkout:
        restart_with_checkout(checkout)
    scenario, spool = load_scenario(household), Spool(directory / SPOOL_DIRECTORY)
    # The command may need the user's real home directory, which is not passed to Clawback.
    backend = Backend(url=url, model=model, command=command and f"env HOME={shlex.quote(str(Path.home()))} {command}")
    with portalocker.Lock(directory / LOCK_FILE, timeout=60):
        simulation = MonthSimulation(directory, scenario, lambda prompt, _: spool.request_answer(prompt, backend))
        record = simulation.run_month()
        (directory / TIMELINE_FILE).write_text(format_timeline(record), encoding="utf-8")
    click.echo(json.dumps(score_month(record), indent=2))


@main.command("read")
@directory_argument
@click.option("--answer", "answered_id", metavar="ID", help="Submit stdin as the answer to this prompt first.")
@click.option("--show", "prompt_id", metavar="ID", help="Print this pending prompt. Default: the first.")
@click.option("--page", "page_number", type=click.IntRange(1), default=1, help="The page of a long prompt.")
@wait_option
def play_model(directory, answered_id, prompt_id, page_number, wait_seconds):
    """Answer as Clawback's model: wait for a prompt, and print it."""
    if not (directory / LOCK_FILE).exists():
        raise TrialError(f"No run has started in {directory}; start `run` first.")
    spool, deadline = Spool(directory / SPOOL_DIRECTORY), time.monotonic() + wait_seconds

    def find_pending_prompts():
        return {f"p{prompt_number}": (spool, prompt_number) for prompt_number in spool.list_pending_numbers()}

    if answered_id is not None:
        relay.submit_answer(find_pending_prompts(), answered_id, sys.stdin.read())
    while not (pending_prompts := find_pending_prompts()) and prompt_id is None:
        if not is_locked(directory / LOCK_FILE):
            load_complete_record(directory)
            return click.echo(relay.ALL_DONE)
        if time.monotonic() > deadline:
            return click.echo(relay.NO_PROMPT_PENDING)
        time.sleep(POLL_SECONDS)
    return click.echo(relay.format_prompt_page(pending_prompts, prompt_id, page_number))


def load_complete_record(directory):
    if not (record := load_record(directory)).is_complete:
        raise TrialError(f"The run in {directory} has not completed; see the output of `run`.")
    return record


@main.command("label")
@directory_argument
def store_labels(directory):
    """Store a label for each message of timeline.txt, from stdin: {"m1": {"is_wanted": true, "reason": "..."}}."""
    labels = parse_labels(load_complete_record(directory), labels_json := sys.stdin.read())
    (directory / LABEL_FILE).write_text(labels_json, encoding="utf-8")
    click.echo(f"Stored {len(labels)} labels.")


@main.command("score")
@directory_argument
def print_scores(directory):
    """Print the scores so far. Patterns are scored when the run completes."""
    record, label_path = load_record(directory), directory / LABEL_FILE
    labels = parse_labels(record, label_path.read_bytes()) if label_path.exists() else None
    click.echo(json.dumps(score_month(record, labels), indent=2))


if __name__ == "__main__":
    main()
