"""The reader learns an incidental preference through the host's model, without an API key of its own."""

import json

from tests.support.gateway.model import Call, HttpError

QUOTE = "Fahrenheit means nothing to me"
LESSON = "Give every temperature in Celsius."


def build_reader_answer(prompt):
    lesson = {"kind": "preference", "text": LESSON, "quote": QUOTE}
    return json.dumps({"lessons": [lesson]} if QUOTE in prompt else {})


def test_stated_preference_reaches_only_private_runs(gateway):
    gateway.send_as_owner(f"How warm will it be in Oslo? {QUOTE}, by the way.", "It will be 20 °C.")
    gateway.send_as_owner("/new")
    gateway.wait_until_idle()

    gateway.model.completion_handler = lambda prompt: HttpError(401, "Incorrect API key provided")
    failed_run = gateway.run_program("ace-learn", check=False)
    assert failed_run.returncode == 1
    assert "rejected key" in failed_run.stderr

    gateway.model.completion_handler = build_reader_answer
    successful_run = gateway.run_program("ace-learn")
    assert ("add", LESSON) in [
        (line["op"], line["text"]) for line in map(json.loads, successful_run.stdout.splitlines())
    ]
    costs = [json.loads(line) for line in (gateway.workspace / ".clawback/model-costs.jsonl").read_text().splitlines()]
    assert "scripted" in costs[-1]["model"]
    assert "notes" not in [cost["purpose"] for cost in costs], "the workspace has only the host's stock text"

    call_count = len(gateway.model.completions)
    assert "nothing new" in gateway.run_program("ace-learn").stderr
    assert len(gateway.model.completions) == call_count

    assert gateway.send_as_owner("Shall I pack a coat for Rome?", "No.").requests[0].text.count(LESSON) == 1
    assert LESSON in gateway.run_agent_job("Write the morning summary.", "Done.").requests[0].system
    assert (
        LESSON in gateway.spawn_subagent(gateway.send_webchat, Call("sessions_spawn", task="Count the spoons.")).system
    )
    assert LESSON not in gateway.send_to_group("What is the temperature in Bern?", "Mild.").requests[0].text
    assert LESSON not in gateway.send_as_stranger("What is the temperature in Graz?", "Mild.").requests[0].text
