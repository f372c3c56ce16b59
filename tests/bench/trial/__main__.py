"""The trial's command line."""

import json
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click

from tests.bench.trial import relay
from tests.bench.trial.backends import Backend, BackendError
from tests.bench.trial.household import HOUSEHOLD_DIRECTORY, RUN_KINDS, TrialError, load_household
from tests.bench.trial.runner import ARMS, Arm, ArmLockedError, Settings, create_trial, load_settings, run_arm
from tests.bench.trial.scoring import score_arm
from tests.bench.trial.validation import find_household_errors

directory_argument = click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
wait_option = click.option("--wait", "wait_seconds", default=240.0, show_default=True, help="Seconds to wait for work.")


class TrialGroup(click.Group):
    def invoke(self, ctx):
        try:
            return super().invoke(ctx)
        except (TrialError, BackendError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=TrialGroup)
def main():
    """Measure whether an agent remembers a simulated household's wishes and tool traps.

    The arms are none, notes (the agent keeps its own files), clawback (no note tools) and both. The API key comes
    from TRIAL_API_KEY. The household `first` is for development. `second`, and `second-large` with 150 wishes, have
    been used to fix faults, so a new held-out score needs a new household. household.py has the format.

    \b
    With a model:
      init DIRECTORY --url http://localhost:8000/v1 --model NAME   # or --command "PROGRAM ARG"
      run DIRECTORY                      # resumable; prints a JSON line of scores per arm

    \b
    With a person or an interactive assistant as the model:
      init DIRECTORY
      play DIRECTORY clawback month1     # as the agent: prints the open conversations
      play DIRECTORY clawback month1 -   # submits {"c1": {"calls": ["cab book"], "reply": "Booked."}} from stdin
      read DIRECTORY                     # as Clawback's model: prints a pending prompt
      score DIRECTORY

    Use a fresh player for each arm and stage, and another for `read`. A player sees many conversations at once, so it
    can combine note-keeping calls, and it remembers one probe's context in the next. `play --kind` gives a kind of
    run its own player: a group loads USER.md, which a subagent must not know.
    """


def load_valid_household(name):
    bundled_path = HOUSEHOLD_DIRECTORY / f"{name}.yaml"
    path = bundled_path if bundled_path.is_file() else Path(name)
    household = load_household(path)
    if errors := list(find_household_errors(household)):
        raise TrialError("\n".join([f"Invalid household {path}:", *errors]))
    return household


@main.command("validate")
@click.argument("name")
def validate_household(name):
    """Validate a household, given by name or path, and count its contents."""
    household = load_valid_household(name)
    conversations = [conversation for stage in household.stages for conversation in stage.conversations]
    item_counts = Counter(household.get_known_items(len(household.stages)).values())
    check_counts = Counter(conversation.kind for conversation in conversations for _ in conversation.checks)
    click.echo(json.dumps({"conversations": len(conversations), "taught": item_counts, "checks": check_counts}))


@main.command("init")
@directory_argument
@click.option("--household", default="first", show_default=True, help="A bundled household's name, or a path.")
@click.option("--arm", "arms", multiple=True, type=click.Choice(ARMS), default=ARMS, help="Repeatable. Default: all.")
@click.option("--url", help="An OpenAI-compatible base URL. The key is read from TRIAL_API_KEY.")
@click.option("--model", help="The model at --url.")
@click.option("--command", help="A command that reads a prompt on stdin and writes the answer to stdout.")
@click.option("--reader-model", help="Another model at --url for Clawback's own calls.")
@click.option("--reader-command", help="Another command for Clawback's own calls.")
def initialize_trial(directory, household, arms, url, model, command, reader_model, reader_command):
    """Create a trial in DIRECTORY. With neither --url nor --command, players answer through the relay."""
    if bool(url) != bool(model) or (url and command) or (reader_model and not url):
        raise click.UsageError("Expected --url with --model, or --command, or neither. --reader-model needs --url.")
    agent = Backend(url=url, model=model, command=command)
    reader = agent.model_copy(update={"model": reader_model or model})
    reader = Backend(command=reader_command) if reader_command else reader
    loaded_household = load_valid_household(household)
    create_trial(directory, loaded_household, Settings(arms=list(dict.fromkeys(arms)), agent=agent, reader=reader))
    click.echo(f"Arms: {', '.join(arms)}. Stages: {', '.join(stage.name for stage in loaded_household.stages)}.")


@main.command("run")
@directory_argument
def run_trial(directory):
    """Run or resume every arm against the endpoint or command, and print the scores."""
    settings = load_settings(directory)
    if settings.agent.is_relay():
        raise TrialError(f"{directory} was created without --url or --command; use `play` and `read`.")
    for name in settings.arms:
        run_arm(arm := Arm(directory, name), settings.agent.complete_chat)
        click.echo(json.dumps(score_arm(arm)))


@main.command("score")
@directory_argument
def print_scores(directory):
    """Print one JSON line of scores per arm, with the stage that it has reached."""
    for name in load_settings(directory).arms:
        arm = Arm(directory, name)
        progress = {"stage": stage.name, "learning": arm.state.is_learning} if (stage := arm.get_stage()) else {}
        click.echo(json.dumps(score_arm(arm) | progress))


@main.command("play")
@directory_argument
@click.argument("arm")
@click.argument("stage")
@click.argument("steps", type=click.File(encoding="utf-8"), required=False)
@click.option("--batch-size", type=click.IntRange(1), default=16, show_default=True, help="Open conversations.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice(RUN_KINDS), help="Share the last stage by run kind.")
@wait_option
def play_agent(directory, arm, stage, steps, **options):
    """Answer as the agent. STEPS is a file, or - for stdin. Without it, print all that is open, with its context."""
    steps_json = steps.read() if steps else None
    click.echo(relay.play_stage(Arm(directory, arm), stage, steps_json, is_new_player=not steps, **options))


@main.command("read")
@click.argument("directories", nargs=-1, required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--arm", "arm_names", multiple=True, type=click.Choice(ARMS), default=ARMS, help="Default: all.")
@click.option("--answer", "answered_id", metavar="ID", help="Submit stdin as the answer to this prompt first.")
@click.option("--show", "prompt_id", metavar="ID", help="Print this pending prompt. Default: the first.")
@click.option("--page", "page_number", type=click.IntRange(1), default=1, help="The page of a long prompt.")
@wait_option
def play_reader(directories, arm_names, answered_id, **options):
    """Answer as Clawback's model in one or more trials: list the pending prompts, and print one."""
    arms = [Arm(path, name) for path in directories for name in load_settings(path).arms if name in arm_names]
    if answered_id is not None:
        relay.submit_answer(relay.find_pending_prompts(arms), answered_id, sys.stdin.read())
    click.echo(relay.wait_for_prompt(arms, **options))


@main.command("learn", hidden=True)
@directory_argument
@click.argument("arm_name", metavar="ARM")
def run_pending_learning(directory, arm_name):
    arm = Arm(directory, arm_name)
    # Several waiting players may each start this command; the lock holder does the work.
    with suppress(ArmLockedError), arm.lock_state(timeout_seconds=1):
        if arm.state.is_learning:
            arm.run_learning()


if __name__ == "__main__":
    main()
