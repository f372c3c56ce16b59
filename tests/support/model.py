"""A scripted model behind `model.command`. It tests the integration, not the quality of answers.

model = ScriptedModel(home)                               # answers {} to every prompt; merged into clawback.json
model.add_rule("never push", {"rule": ...})               # if the prompt contains this substring
model.add_rule("", "not JSON", {"a": 1}, purpose="draft") # the answers in sequence; the last one repeats
model.add_rule("poison", build_failing_answer("boom"))
home.write_config({"gate": {...}, **model.build_settings()})  # `write_config` replaces the whole file
"""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

_PROGRAM = Path(__file__).with_name("model_program.py")


def build_failing_answer(message="the model failed", code=1):
    return {"$fail": message, "code": code}


def build_delayed_answer(seconds, answer=None):
    return {"$sleep": seconds, "answer": {} if answer is None else answer}


def build_blocking_answer(release_path):
    """Return an answer that blocks until the file `release_path` exists, and is then {}."""
    return {"$until": str(release_path)}


class ScriptedModel:
    """Answers are JSON values or literal text. The most recently added matching rule applies.

    A rule's `groups` is a regular expression: `$1` in an answer is replaced by its first capture in the prompt.
    """

    def __init__(self, home, *answers, **settings):
        self.directory = home.root / "scripted-model"
        self.directory.mkdir(exist_ok=True)
        self.command = [sys.executable, "-I", "-S", str(_PROGRAM), str(self.directory)]
        self._rules, self._settings = [], settings
        self.add_rule("", *(answers or [{}]))
        config_path = home.state / "clawback.json"
        config_path.write_text(
            json.dumps((json.loads(config_path.read_text()) if config_path.exists() else {}) | self.build_settings())
        )

    def build_settings(self, **overrides):
        return {"model": {"command": self.command, "retryWaitSeconds": 0, **self._settings, **overrides}}

    def add_rule(self, substring, *answers, purpose=None, groups=None):
        rule = {"id": len(self._rules), "words": substring, "purpose": purpose, "groups": groups, "answers": answers}
        self._rules.insert(0, rule)
        temporary_path = self.directory / "rules.new"
        temporary_path.write_text(json.dumps(self._rules))
        temporary_path.replace(self.directory / "rules.json")
        return self

    @property
    def calls(self):
        """Each call's `prompt`, `purpose` and `model`, in the order in which they began."""
        log_path = self.directory / "calls.jsonl"
        lines = log_path.read_bytes().splitlines(keepends=True) if log_path.exists() else []
        return [json.loads(line) for line in lines if line.endswith(b"\n")]

    @property
    def prompts(self):
        return [call["prompt"] for call in self.calls]


class CountAnswer(BaseModel):
    n: int = 0
