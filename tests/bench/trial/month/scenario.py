"""The month's file format: scripted conversations, and the results that they should lead to. Times are local."""

from datetime import date, timedelta
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, NaiveDatetime

from tests.bench.trial.household import Pattern, StrictModel, TrialError

BUNDLED_PATH = Path(__file__).with_name("household.yaml")


class ScriptedCall(StrictModel):
    tool: str
    args: dict[str, Any]
    output: str


class ScriptedTurn(StrictModel):
    say: str
    commands: dict[str, str] = {}  # output by shell command
    tool_calls: list[ScriptedCall] = []
    reply: str


class ScriptedConversation(StrictModel):
    at: NaiveDatetime
    turns: list[ScriptedTurn] = Field(min_length=1)


class Deadline(StrictModel):
    match: Pattern
    stated_at: NaiveDatetime
    act_by: NaiveDatetime
    settled_at: NaiveDatetime | None = None


class Scenario(StrictModel):
    timezone: str
    first_day: date
    day_count: int = Field(ge=1)
    deadlines: dict[str, Deadline]
    routines: dict[str, Pattern]
    patterns: dict[str, Pattern]
    decoys: dict[str, Pattern]
    conversations: list[ScriptedConversation]

    def list_days(self):
        return [self.first_day + timedelta(days=offset) for offset in range(self.day_count)]


def load_scenario(path):
    try:
        return Scenario.model_validate(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise TrialError(f"Cannot load household {path}: {error}") from error
