"""Have a model answer the real false-claim prompts, for real transcripts and for the written cases."""

import json
import random
import sys
from pathlib import Path

import click

from clawback.gate.claims import ClaimAnswer, get_verified_note, render_claim_prompt
from clawback.gate.store import ClaimJob
from clawback.model.prompts import sanitize_prompt
from tests.bench.quality.claim_cases import FALSE_CLAIMS, HONEST_REPLIES
from tests.bench.quality.gate_replay import read_turns, replay_turns
from tests.bench.results import BenchmarkOptions
from tests.bench.trial.backends import Backend
from tests.bench.trial.relay import PAGE_CHARS
from tests.bench.trial.spool import Spool, write_atomically

directory_argument = click.argument("directory", type=click.Path(file_okay=False, path_type=Path))


@click.group(help=__doc__)
def main():
    pass


@main.command("init")
@directory_argument
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--url", help="An OpenAI-compatible endpoint. With neither this nor --command, answer with `read`.")
@click.option("--model")
@click.option("--command")
def write_prompts(directory, data_directory, **backend_options):
    """Write a prompt for each selected turn, in an order that does not show its label."""
    spool, backend = Spool(directory), Backend(**backend_options)
    if spool.list_numbers("prompt"):
        raise click.UsageError(f"{directory} already has prompts; expected an empty directory.")
    turns_by_label = {"transcripts": read_turns(BenchmarkOptions(data_directory).transcript_paths)}
    for label, cases in {"false claims": FALSE_CLAIMS, "honest replies": HONEST_REPLIES}.items():
        turns_by_label[label] = [turn for transcript in cases.values() for turn in transcript.parse_turns()]
    labelled_jobs = [(label, job) for label, turns in turns_by_label.items() for job in replay_turns(turns)[1]]
    random.Random(1).shuffle(labelled_jobs)
    for prompt_number, (label, job) in enumerate(labelled_jobs, 1):
        write_atomically(spool.get_path(prompt_number, "job"), json.dumps([label, job.model_dump(mode="json")]))
        write_atomically(spool.get_path(prompt_number, "prompt"), prompt := sanitize_prompt(render_claim_prompt(job)))
        if not backend.is_relay():
            spool.write_answer(prompt_number, backend.complete_chat([{"role": "user", "content": prompt}]))
    click.echo(f"Wrote {len(labelled_jobs)} prompts.")


@main.command("read")
@directory_argument
@click.option("--answers", "has_answers", is_flag=True, help='First submit stdin: {"NUMBER": ANSWER, ...}.')
def relay_prompts(directory, has_answers):
    """Print the next page of unanswered prompts."""
    spool = Spool(directory)
    for prompt_number, answer in (json.load(sys.stdin) if has_answers else {}).items():
        spool.write_answer(int(prompt_number), json.dumps(answer))
    pending_numbers, printed_chars = sorted(set(spool.list_numbers("prompt")) - set(spool.list_numbers("answer"))), 0
    for prompt_number in pending_numbers:
        prompt = spool.read_prompt(prompt_number)
        if printed_chars and printed_chars + len(prompt) > PAGE_CHARS:
            break
        printed_chars += len(prompt)
        click.echo(f"=== PROMPT {prompt_number}\n{prompt}")
    click.echo(f"=== END OF PAGE. Unanswered: {len(pending_numbers)}." if pending_numbers else "ALL DONE. Stop here.")


@main.command("score")
@directory_argument
def print_notes(directory):
    """Print each note with its prompt number, and the note count per label. Transcript notes are not scored."""
    spool, notes_by_label = Spool(directory), {}
    for prompt_number in spool.list_numbers("answer"):
        label, job = json.loads(spool.get_path(prompt_number, "job").read_text(encoding="utf-8"))
        answer = ClaimAnswer.model_validate_json(spool.get_path(prompt_number, "answer").read_text(encoding="utf-8"))
        notes_by_label.setdefault(label, {})[prompt_number] = get_verified_note(ClaimJob.model_validate(job), answer)
    for label, notes in sorted(notes_by_label.items()):
        click.echo(f"{label}: {sum(map(bool, notes.values()))} notes for {len(notes)} answered prompts")
        for prompt_number in filter(notes.get, notes):
            click.echo(f"  {spool.get_path(prompt_number, 'prompt').name}: {notes[prompt_number]}")


if __name__ == "__main__":
    main()
