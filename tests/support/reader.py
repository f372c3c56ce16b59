"""Run the conversation reader in this process with a scripted answer, which tests the integration, not the model."""

import json
import re
from unittest.mock import patch

from clawback.host.gateway import Completion
from tests.support.home import NOW


class AnswerBackend:
    """A model backend. In an item's `lines`, a string resolves to the last log line that contains it."""

    name, has_answer_limit = "scripted", True

    def __init__(self, answer):
        self.answer, self.prompts = answer, []

    def complete_prompt(self, request):
        if request.purpose != "read":
            return Completion("{}", self.name, None)
        self.prompts.append(request.prompt)
        rows = re.findall(r"(?ms)^\[(\d+)\] (.*?)(?=^\[\d+\] |\Z)", request.prompt)

        def get_line_number(reference):
            return (
                reference
                if isinstance(reference, int)
                else [int(line_number) for line_number, text in rows if reference in text][-1]
            )

        answer = {
            section: [item | {"lines": list(map(get_line_number, item.get("lines", [])))} for item in items]
            for section, items in self.answer.items()
        }
        return Completion(json.dumps(answer), self.name, None)


def run_reader(home, transcript, *options, now=NOW, **answer):
    """Store `transcript` and run `ace-learn` with `answer` as the model's lists. Return its prompts and result."""
    transcript.write_sqlite(home.state)
    backend = AnswerBackend(answer)
    with (
        patch("clawback.conversation.reader.choose_backend", return_value=backend),
        patch("clawback.lessons.pipeline.choose_backend", return_value=backend),
    ):
        result = home.call_program("ace-learn", *options, now=now)
    return backend.prompts, result


def read_transcript(home, transcript, *options, now=NOW, **answer):
    """As `run_reader`, but return only the prompts."""
    prompts, _ = run_reader(home, transcript, *options, now=now, **answer)
    return prompts
