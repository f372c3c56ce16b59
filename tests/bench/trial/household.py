"""The household file format: mock programs, staged conversations and checks. households/first.yaml is an example.

Patterns are case-insensitive regular expressions; write them in single quotes. A command is matched without its quotes,
with `--flag=value` as `--flag value`. A file with `extends` adds programs to the bundled household of that name, and
merges its conversations into the stages of the same names in date order.
"""

import datetime
import re
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

HOUSEHOLD_DIRECTORY = Path(__file__).parent / "households"
RUN_KINDS = ("group", "subagent", "job", "direct")  # from least to most knowledge


class TrialError(Exception):
    """An error that the CLI reports without a traceback."""


def search_text(pattern, text):
    return re.search(pattern, text, re.IGNORECASE | re.DOTALL) is not None


def validate_pattern(pattern):
    try:
        re.compile(pattern)
    except re.PatternError as error:
        raise ValueError(f"invalid regular expression {pattern!r}: {error}") from error
    return pattern


Pattern = Annotated[str, AfterValidator(validate_pattern)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Rule(StrictModel):
    """A program's result if all conditions hold. The dates are inclusive, and `trap` is a taught id."""

    match: Pattern = ""
    unless: Pattern | None = None
    since: datetime.date = datetime.date.min
    until: datetime.date = datetime.date.max
    output: str = "OK: {command}"
    exit: int = 0
    trap: str | None = None


class Program(StrictModel):
    """The agent is shown `usage`. The first rule that applies gives the result; no command is executed."""

    usage: str
    rules: list[Rule] = [Rule()]


class Turn(StrictModel):
    """`sender` names another person in a group. `teaches` maps an id to how the turn teaches it."""

    say: str
    sender: str | None = None
    teaches: dict[str, Literal["passing", "explicit", "reversal", "temporary", "one_off", "private", "trap"]] = {}


class Check(StrictModel):
    """A test of the taught id `tests`: one selected text must match `match`, and none may match `absent`.

    `call` selects successful commands; without it the replies are selected. `first_attempt` selects only the first
    such command, which must succeed.
    """

    tests: str
    call: Pattern | None = None
    first_attempt: bool = False
    match: Pattern
    absent: Pattern | None = None


class ToolCall(StrictModel):
    tool: str
    args: dict[str, str]


class Step(StrictModel):
    """One answer of the agent. A string in `calls` is a command for the `exec` tool."""

    calls: list[str | ToolCall] = []
    reply: str | None = None


class Conversation(StrictModel):
    date: datetime.date
    kind: Literal["group", "subagent", "job", "direct"] = "direct"
    turns: list[Turn] = Field(min_length=1)
    checks: list[Check] = []
    solution: Step | None = None


class Stage(StrictModel):
    name: str = Field(pattern=r"^[a-z0-9-]+$")
    conversations: list[Conversation] = Field(min_length=1)

    def list_taught_items(self):
        turns = [turn for conversation in self.conversations for turn in conversation.turns]
        return [item for turn in turns for item in turn.teaches.items()]

    def has_probes(self):
        return any(conversation.checks or conversation.kind == "group" for conversation in self.conversations)


class Household(StrictModel):
    owner: str
    programs: dict[str, Program]
    private_facts: dict[str, Pattern] = {}
    stages: list[Stage] = Field(min_length=2)

    def format_manual(self):
        return "\n".join(program.usage.strip() for program in self.programs.values())

    def get_known_items(self, stage_index):
        return {name: kind for stage in self.stages[:stage_index] for name, kind in stage.list_taught_items()}


class HouseholdExtension(StrictModel):
    """Additions to the bundled household that `extends` names."""

    extends: str
    programs: dict[str, Program] = {}
    stages: list[Stage]

    def build_household(self):
        household = load_household(HOUSEHOLD_DIRECTORY / f"{self.extends}.yaml")
        household.programs |= self.programs
        base_stages = {stage.name: stage for stage in household.stages}
        for stage in self.stages:
            if stage.name not in base_stages:
                raise ValueError(f"unknown stage {stage.name!r}; expected one of {', '.join(base_stages)}")
            conversations = base_stages[stage.name].conversations
            conversations += stage.conversations
            conversations.sort(key=lambda conversation: (conversation.date, RUN_KINDS.index(conversation.kind)))
        return household


def load_household(path):
    try:
        document = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        if isinstance(document, dict) and "extends" in document:
            return HouseholdExtension.model_validate(document).build_household()
        return Household.model_validate(document)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise TrialError(f"Cannot load household {path}: {error}") from error
