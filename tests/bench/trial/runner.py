"""One arm of a trial as a resumable state machine. Backends and the relay both drive it.

Teaching stages come first, then a probe stage. Each kind of run loads the files that OpenClaw gives it, with the same
size limits; the host's memory search is not simulated. An arm without notes has no note files. `ace-learn` reads the
transcripts after each teaching stage, and `recall-lessons` answers every prompt and tool result.
"""

import json
from contextlib import closing, contextmanager
from datetime import UTC, datetime, time, timedelta
from itertools import takewhile
from string import Template

import portalocker
import yaml
from pydantic import BaseModel

from tests.bench.trial.backends import Backend
from tests.bench.trial.clawback_driver import ClawbackDriver
from tests.bench.trial.household import Step, ToolCall, TrialError, load_household
from tests.bench.trial.shell import CallResult, run_mock_command
from tests.bench.trial.spool import Spool, write_atomically
from tests.bench.trial.workspace import (
    FILE_TOOL_PARAMETERS,
    create_workspace,
    load_bootstrap_files,
    read_template,
    run_file_tool,
)

ARMS = ("none", "notes", "clawback", "both")
MAX_STEPS_PER_TURN = 12
RUN_DESCRIPTIONS = {
    "direct": "direct chat with your owner",
    "group": "group chat",
    "job": "scheduled job; your reply goes to your owner",
    "subagent": "you are a subagent; the main agent gave you this task",
}


class ArmLockedError(TrialError):
    """Another process holds the arm's state lock."""


class Settings(BaseModel):
    arms: list[str]
    agent: Backend
    reader: Backend


class StepRecord(BaseModel):
    answer: str
    results: list[CallResult] = []
    notice: str = ""

    def format_results(self):
        lines = []
        for result in self.results:
            label = result.args.get("command") or f"{result.tool} {result.args.get('path', '')}"
            lines += [f"$ {label}", result.output, f"(exit code {result.exit})" if result.exit else "", result.hint]
        return "\n".join(filter(None, [*lines, self.notice]))


class TurnRecord(BaseModel):
    context: dict[str, str]
    text: str
    hint: str = ""
    steps: list[StepRecord] = []
    reply: str | None = None

    def list_results(self):
        return [result for step in self.steps for result in step.results]

    def format_request(self):
        return "\n\n".join(filter(None, [self.hint, self.text]))


class ConversationRecord(BaseModel):
    number: int
    stage_index: int
    conversation_index: int
    started_at: datetime
    turns: list[TurnRecord] = []
    is_complete: bool = False


class ArmState(BaseModel):
    stage_index: int = 0
    is_learning: bool = False
    records: list[ConversationRecord] = []
    displayed_context: dict[str, str] = {}


def create_trial(directory, household, settings):
    if directory.exists() and any(directory.iterdir()):
        raise TrialError(f"{directory} is not empty; choose another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    document = household.model_dump(exclude_defaults=True)
    write_atomically(directory / "household.yaml", yaml.safe_dump(document, sort_keys=False))
    write_atomically(directory / "settings.json", settings.model_dump_json())
    for name in settings.arms:
        arm = Arm(directory, name)
        create_workspace(arm.driver.workspace, arm.has_notes)
        arm.driver.write_config(arm.spool, settings.reader)
        arm.enter_stage(0)
        arm.save_state()


def load_settings(directory):
    if not (directory / "settings.json").is_file():
        raise TrialError(f"{directory} has no settings.json; create a trial with `init`.")
    return Settings.model_validate_json((directory / "settings.json").read_bytes())


class Arm:
    def __init__(self, trial_directory, name):
        self.settings = load_settings(trial_directory)
        if name not in self.settings.arms:
            raise TrialError(f"Unknown arm {name!r}; expected one of {', '.join(self.settings.arms)}.")
        self.name, self.directory = name, trial_directory.resolve() / name
        self.has_notes, self.has_clawback = name in ("notes", "both"), name in ("clawback", "both")
        self.household = load_household(trial_directory / "household.yaml")
        self.spool, self.driver = Spool(self.directory / "spool"), ClawbackDriver(self.directory / "home")
        self.lock_path = self.directory / "lock"
        self.load_state()

    def load_state(self):
        path = self.directory / "state.json"
        self.state = ArmState.model_validate_json(path.read_bytes()) if path.exists() else ArmState()

    def save_state(self):
        write_atomically(self.directory / "state.json", self.state.model_dump_json())

    @contextmanager
    def lock_state(self, timeout_seconds=60):
        try:
            with portalocker.Lock(self.lock_path, timeout=timeout_seconds), closing(self.driver):
                self.load_state()
                yield
        except portalocker.LockException as error:
            raise ArmLockedError(f"Another process holds {self.lock_path}; retry when it has ended.") from error

    def get_stage(self):
        stages = self.household.stages
        return stages[self.state.stage_index] if self.state.stage_index < len(stages) else None

    def get_conversation(self, record):
        return self.household.stages[record.stage_index].conversations[record.conversation_index]

    def enter_stage(self, stage_index):
        self.state.stage_index, self.state.is_learning, self.state.displayed_context = stage_index, False, {}
        if self.name == "none" and (stage := self.get_stage()) and not stage.has_probes():
            self.enter_stage(stage_index + 1)

    def needs_learning_later(self):
        return self.has_clawback and self.state.stage_index < len(self.household.stages) - 1

    def run_learning(self):
        self.driver.close()
        now = datetime.combine(self.get_stage().conversations[-1].date, time(23, 30), UTC)
        self.driver.run_learning(now, self.directory / "ace-learn.log")
        self.enter_stage(self.state.stage_index + 1)
        self.save_state()

    def list_open_records(self):
        return [record for record in self.state.records if not record.is_complete]

    def open_turns(self, batch_size):
        """Return the conversations that await a step, or an empty list if the stage has ended."""
        if not self.list_open_records():
            self.open_batch(batch_size)
        records = self.list_open_records()
        for record in records:
            if not record.turns or record.turns[-1].reply is not None:
                self.begin_turn(record)
        if not records:
            if self.needs_learning_later():
                self.state.is_learning = True
            else:
                self.enter_stage(self.state.stage_index + 1)
        self.save_state()
        return records

    def open_batch(self, batch_size):
        """Open up to `batch_size` consecutive conversations of one kind."""
        conversations = self.get_stage().conversations
        start_index = sum(record.stage_index == self.state.stage_index for record in self.state.records)
        candidates = conversations[start_index : start_index + batch_size]
        batch = takewhile(lambda conversation: conversation.kind == candidates[0].kind, candidates)
        for index, conversation in enumerate(batch, start_index):
            same_day_count = sum(
                earlier_conversation.date == conversation.date for earlier_conversation in conversations[:index]
            )
            started_at = datetime.combine(conversation.date, time(8), UTC) + timedelta(minutes=5 * same_day_count)
            position = {"stage_index": self.state.stage_index, "conversation_index": index}
            record = ConversationRecord(number=len(self.state.records) + 1, started_at=started_at, **position)
            self.state.records.append(record)

    def begin_turn(self, record):
        conversation = self.get_conversation(record)
        turn = conversation.turns[len(record.turns)]
        values = {"owner": self.household.owner, "manual": self.household.format_manual()}
        system_prompt = Template(read_template("system.txt")).substitute(values)
        context = {"instructions": system_prompt + (read_template("file_tools.txt") if self.has_notes else "")}
        if self.has_notes:
            context |= load_bootstrap_files(self.driver.workspace, conversation.kind)
        else:
            context["AGENTS.md"] = read_template("agents.txt")
        sender = f"{turn.sender or self.household.owner}: " if conversation.kind == "group" else ""
        header = f"[{record.started_at:%A %Y-%m-%d %H:%M}, {RUN_DESCRIPTIONS[conversation.kind]}]"
        record.turns.append(turn_record := TurnRecord(context=context, text=f"{header}\n{sender}{turn.say}"))
        if self.has_clawback:
            answer = self.driver.recall_for_prompt(conversation, record, turn.say)
            turn_record.hint = answer.get("message") or ""
            if answer.get("brief"):
                turn_record.context["brief"] = answer["brief"]

    def apply_step(self, record, step):
        results = [self.run_call(record, call) for call in step.calls]
        step_record = StepRecord(answer=step.model_dump_json(exclude_defaults=True), results=results)
        has_failure = any(result.exit for result in results)
        if has_failure and step.reply is not None:
            step_record.notice = "A call failed, so the reply was not sent."
        elif not results and step.reply is None:
            step_record.notice = "The step was empty; expected calls or a reply."
        self.append_step(record, step_record, None if has_failure else step.reply)

    def append_step(self, record, step_record, reply=None):
        conversation, turn = self.get_conversation(record), record.turns[-1]
        turn.steps.append(step_record)
        turn.reply = "" if reply is None and len(turn.steps) >= MAX_STEPS_PER_TURN else reply
        record.is_complete = turn.reply is not None and len(record.turns) == len(conversation.turns)
        if record.is_complete and self.has_clawback:
            self.driver.write_transcript(self.household.owner, conversation, record)
        self.save_state()

    def run_call(self, record, call):
        conversation = self.get_conversation(record)
        call = ToolCall(tool="exec", args={"command": call}) if isinstance(call, str) else call
        if call.tool == "exec":
            result = run_mock_command(self.household, call.args.get("command", ""), conversation.date)
        elif self.has_notes and call.tool in FILE_TOOL_PARAMETERS:
            result = run_file_tool(self.driver.workspace, call, record.started_at)
        else:
            result = CallResult(tool=call.tool, args=call.args, output=f"Tool {call.tool} not found", exit=1)
        if self.has_clawback:
            result.hint = self.driver.recall_for_result(conversation, record, result).get("message") or ""
        return result


def format_section(name, text):
    return f'<context name="{name}">\n{text.strip()}\n</context>'


def build_messages(record):
    system_prompt = "\n\n".join(format_section(name, text) for name, text in record.turns[-1].context.items())
    messages = [{"role": "system", "content": system_prompt}]
    pending_results = ""
    for turn in record.turns:
        messages.append({"role": "user", "content": f"{pending_results}\n\n{turn.format_request()}".strip()})
        for step in turn.steps:
            messages.append({"role": "assistant", "content": step.answer})
            messages.append({"role": "user", "content": step.format_results()})
        if turn.reply is not None:
            pending_results = messages.pop()["content"]
    return messages


def run_arm(arm, complete_chat):
    """Run the remaining conversations of `arm` in sequence, each with an empty chat history."""
    with arm.lock_state():
        while arm.get_stage():
            if arm.state.is_learning:
                arm.run_learning()
                continue
            for record in arm.open_turns(batch_size=1):
                answer = complete_chat(build_messages(record))
                try:
                    step = Step.model_validate(json.JSONDecoder().raw_decode(answer, answer.index("{"))[0])
                except ValueError as error:
                    arm.append_step(record, StepRecord(answer=answer, notice=f"Expected a step as JSON: {error}"))
                else:
                    arm.apply_step(record, step)
