"""The relay: a person or an interactive assistant answers as the agent or as Clawback's model, one step per command."""

import subprocess
import sys
import time
from itertools import batched

from pydantic import TypeAdapter, ValidationError

from tests.bench.trial.clawback_driver import REPOSITORY
from tests.bench.trial.household import RUN_KINDS, Step, TrialError
from tests.bench.trial.runner import format_section
from tests.bench.trial.spool import POLL_SECONDS, is_locked

PAGE_CHARS = 20_000
STAGE_DONE = "STAGE DONE. Stop here."
ALL_DONE = "ALL DONE. Stop here."
NO_PROMPT_PENDING = "WAIT: no prompt is pending. Run the command again, without --answer."


class LearningMonitor:
    """Starts an arm's pending `ace-learn` in a detached process, which outlives the player's command."""

    def __init__(self, arm):
        self.arm, self.process = arm, None

    def poll_learning(self):
        arm = self.arm
        has_exited = self.process is not None and self.process.poll() is not None
        is_running = (self.process is not None and not has_exited) or is_locked(arm.lock_path)
        arm.load_state()
        if is_running or not arm.state.is_learning:
            return
        log_path = arm.directory / "ace-learn.log"
        if has_exited and self.process.returncode:
            raise TrialError(f"Learning failed in arm {arm.name}; see {log_path}.")
        argv = [sys.executable, "-m", "tests.bench.trial", "learn", arm.directory.parent, arm.name]
        with log_path.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(argv, cwd=REPOSITORY, start_new_session=True, **streams)


def play_stage(arm, stage_name, steps_json, *, batch_size, wait_seconds, is_new_player=False, kinds=()):
    """Apply the player's steps, and return their results with the next pending turns or a status line."""
    stage_names = [stage.name for stage in arm.household.stages]
    if stage_name not in stage_names:
        raise TrialError(f"Unknown stage {stage_name!r}; expected one of {', '.join(stage_names)}.")
    stage_index, deadline = stage_names.index(stage_name), time.monotonic() + wait_seconds
    if kinds and stage_name != stage_names[-1]:
        raise TrialError(f"--kind is valid only in the last stage, {stage_names[-1]!r}.")
    monitor = LearningMonitor(arm)
    while arm.state.stage_index < stage_index or has_earlier_kind_pending(arm, kinds):
        if time.monotonic() > deadline:
            return "WAIT: an earlier player has not finished. Run the same command again."
        monitor.poll_learning()
        time.sleep(POLL_SECONDS)
    if arm.state.stage_index > stage_index or arm.state.is_learning:
        return STAGE_DONE
    with arm.lock_state():
        lines = apply_steps(arm, steps_json) if steps_json else []
        records = arm.open_turns(batch_size)
        if is_new_player:
            arm.state.displayed_context = {}
        if records and arm.get_conversation(records[0]).kind in (kinds or RUN_KINDS):
            awaiting_ids = []
            for record in records:
                # An unanswered turn is printed by every call, so those past PAGE_CHARS are deferred, not lost.
                if record.turns[-1].steps or not awaiting_ids or sum(map(len, lines)) < PAGE_CHARS:
                    lines += format_pending_turn(arm.state.displayed_context, record, is_new_player)
                    awaiting_ids.append(f"c{record.number}")
            lines.append(f"\nAWAITING STEPS: {', '.join(awaiting_ids)}")
        else:
            lines.append(STAGE_DONE)
        arm.save_state()
    monitor.poll_learning()
    return "\n".join(lines)


def has_earlier_kind_pending(arm, kinds):
    """Return whether the current stage has an incomplete conversation whose kind precedes all of `kinds`."""
    if not kinds or (stage := arm.get_stage()) is None:
        return False
    earlier_kinds = RUN_KINDS[: min(map(RUN_KINDS.index, kinds))]
    records = [record for record in arm.state.records if record.stage_index == arm.state.stage_index]
    complete_count = sum(record.is_complete for record in records)
    return complete_count < sum(conversation.kind in earlier_kinds for conversation in stage.conversations)


def apply_steps(arm, steps_json):
    try:
        steps = TypeAdapter(dict[str, Step]).validate_json(steps_json)
    except ValidationError as error:
        raise TrialError(f"No step was applied. Expected an object of conversation ids and steps: {error}") from error
    records = {f"c{record.number}": record for record in arm.list_open_records() if record.turns}
    if unknown_ids := sorted(set(steps) - set(records)):
        raise TrialError(f"No step was applied. {unknown_ids} are not open; expected any of {list(records)}.")
    lines = []
    for conversation_id, record in records.items():
        if conversation_id in steps:
            arm.apply_step(record, steps[conversation_id])
            status = "ended" if record.is_complete else "results"
            lines += [f"--- {conversation_id} {status}", record.turns[-1].steps[-1].format_results()]
    return list(filter(None, lines))


def format_pending_turn(displayed_context, record, is_new_player):
    turn = record.turns[-1]
    if turn.steps and not is_new_player:
        return []
    lines = [format_section(name, text) for name, text in turn.context.items() if displayed_context.get(name) != text]
    displayed_context |= turn.context
    lines.append(f"\n=== c{record.number} (context: {', '.join(turn.context)})")
    for displayed_turn in record.turns if is_new_player else [turn]:
        lines.append(displayed_turn.format_request())
        lines += [f"Your step: {step.answer}\n{step.format_results()}" for step in displayed_turn.steps]
    return lines


def find_pending_prompts(arms):
    """Map the id of each pending prompt to its spool and number. An id is `t<trial index>-<arm>-<number>`."""
    trial_directories = list(dict.fromkeys(arm.directory.parent for arm in arms))
    return {
        f"t{trial_directories.index(arm.directory.parent) + 1}-{arm.name}-{prompt_number}": (arm.spool, prompt_number)
        for arm in arms
        for prompt_number in arm.spool.list_pending_numbers()
    }


def get_pending_prompt(pending_prompts, prompt_id):
    if prompt_id not in pending_prompts:
        raise TrialError(f"Prompt {prompt_id!r} is not pending; pending prompts: {list(pending_prompts)}.")
    return pending_prompts[prompt_id]


def submit_answer(pending_prompts, prompt_id, answer):
    spool, prompt_number = get_pending_prompt(pending_prompts, prompt_id)
    if not answer.strip():
        raise TrialError(f"The answer to prompt {prompt_id} is empty; expected it on stdin.")
    spool.write_answer(prompt_number, answer)


def wait_for_prompt(arms, prompt_id, page_number, wait_seconds):
    """Return a page of `prompt_id` (default: the first pending prompt), or a status line."""
    monitors, deadline = [LearningMonitor(arm) for arm in arms], time.monotonic() + wait_seconds
    while not (pending_prompts := find_pending_prompts(arms)) and prompt_id is None:
        for monitor in monitors:
            monitor.poll_learning()
        if not any(arm.needs_learning_later() for arm in arms):
            return ALL_DONE
        if time.monotonic() > deadline:
            return NO_PROMPT_PENDING
        time.sleep(POLL_SECONDS)
    return format_prompt_page(pending_prompts, prompt_id, page_number)


def format_prompt_page(pending_prompts, prompt_id, page_number):
    prompt_id = prompt_id or next(iter(pending_prompts))
    spool, prompt_number = get_pending_prompt(pending_prompts, prompt_id)
    pages = ["".join(page) for page in batched(spool.read_prompt(prompt_number), PAGE_CHARS, strict=False)]
    if page_number > len(pages):
        raise TrialError(f"Prompt {prompt_id} has {len(pages)} pages; got --page {page_number}.")
    next_options = (
        f"--show {prompt_id} --page {page_number + 1}" if page_number < len(pages) else f"--answer {prompt_id}"
    )
    header = f"=== PROMPT {prompt_id}, page {page_number} of {len(pages)} (pending: {', '.join(pending_prompts)})"
    return f"{header}\n{pages[page_number - 1]}\n=== END OF PAGE. Next: {next_options}"
