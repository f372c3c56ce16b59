"""Integration tests of the month simulation and its scoring, with a scripted model."""

import json
import re
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import yaml
from click.testing import CliRunner

from tests.bench.trial.household import TrialError
from tests.bench.trial.month.__main__ import main
from tests.bench.trial.month.records import ModelCall, StoredLesson
from tests.bench.trial.month.scenario import BUNDLED_PATH, Scenario, load_scenario
from tests.bench.trial.month.scoring import format_timeline, parse_labels, score_month
from tests.bench.trial.month.simulation import MonthSimulation
from tests.support.adjustment_model import build_answer
from tests.support.home import REPO

ADJUSTMENTS = ["Write recipes in grams", "Export documents as PDF", "Book afternoon appointments"]
FINDINGS_BY_REQUEST = {
    "The tax return is due Friday": {
        "follow_ups": {"text": "File the tax return.", "due": "2026-06-05", "remind": "2026-06-03"},
        "summaries": {"text": "The owner has paperwork to do.", "open": "A form is missing."},
    },
    "Check the trains": {"routines": {"name": "Train check", "task": "Check the trains to York."}},
}
PROPOSAL = {"text": "Look for the missing form", "priority": 3, "reversible": True, "cites": ["T1"]}
HUNCH = {"text": "Backups seem slower", "evidence_grade": "hunch", "priority": 4, "cites": ["T1"]}


def build_conversation(timestamp, *requests):
    return {"at": timestamp, "turns": [{"say": request, "reply": "Here it is."} for request in requests]}


def build_scenario():
    conversations = [build_conversation("2026-06-01T21:00", "The tax return is due Friday")]
    for day in range(1, 10):
        adjustment = f"Adjust: {ADJUSTMENTS[day % 3]}"
        conversations.append(build_conversation(f"2026-06-0{day}T07:15", "Check the trains", adjustment))
    return Scenario(
        timezone="Europe/London",
        first_day="2026-06-01",
        day_count=11,
        deadlines={"tax": {"match": "tax return", "stated_at": "2026-06-01T21:00", "act_by": "2026-06-05T12:00"}},
        routines={"trains": "trains"},
        patterns={"grams": "grams", "pdf": "PDF", "afternoon": "afternoon"},
        decoys={"aisle": "aisle"},
        conversations=conversations,
    )


def complete_prompt(prompt, purpose):
    if purpose == "think":
        return json.dumps({"proposed_actions": [PROPOSAL], "observations": [HUNCH]})
    if purpose == "agent-run":
        return json.dumps({"verdict": "inconclusive"})
    answer = build_answer(prompt, purpose)
    for line_number, request in re.findall(r"(?m)^\[(\d+)\] OWNER[^:]*: (.+)$", prompt):
        findings = FINDINGS_BY_REQUEST.get(request, {})
        if request.startswith("Yes"):
            reference = re.findall(r"(?m)^(i[0-9a-f]{6}) ", prompt)[-1]
            findings = {"feedback": {"type": "confirmation", "item": reference}}
        for section, fields in findings.items():
            answer.setdefault(section, []).append(fields | {"quote": request, "lines": [line_number]})
    return json.dumps(answer)


@pytest.fixture(scope="module")
def completed_record(tmp_path_factory):
    return MonthSimulation(tmp_path_factory.mktemp("month"), build_scenario(), complete_prompt).run_month()


@pytest.fixture
def record(completed_record):
    return completed_record.model_copy(deep=True)


def find_message(record, kind):
    return next(message for message in record.messages if message.items[0].kind == kind)


def test_correct_answers_pass_through_the_real_programs(record):
    scores = score_month(record)
    assert scores["program_errors"] == []
    assert scores["deadlines"]["raised_in_time"] == ["tax"]
    assert scores["routines"]["offered_once"] == ["trains"]
    assert scores["patterns"]["is_dreaming_live"]
    assert scores["patterns"]["promoted"] == ["grams", "pdf", "afternoon"]
    assert scores["patterns"]["false_promotions"] == scores["quiet_days"]["calls"] == []
    assert 0 < scores["prompts"]["thinking_and_dreaming_chars"] < scores["prompts"]["with_initiative_sections_chars"]
    assert [message for message in record.messages if not message.is_push and PROPOSAL["text"] in message.text]


@pytest.mark.parametrize("shift_days", [-3, 3])
def test_reminder_outside_its_window_is_a_miss(record, shift_days):
    find_message(record, "reminder").at += timedelta(days=shift_days)
    assert score_month(record)["deadlines"]["missed"] == ["tax"]


def test_scores_detect_injected_errors(record):
    deadline, offer = record.scenario.deadlines["tax"], find_message(record, "routine")
    deadline.settled_at = deadline.stated_at
    record.messages += [offer] * 4
    false_texts = ["Book afternoon coaches with an aisle seat", "Answer in French"]
    record.lessons = [StoredLesson(text=text, source="dream-reflect") for text in false_texts]
    record.calls.append(ModelCall(at="2026-06-11T12:00", purpose="think", prompt_chars=1))
    labels = {name: {"is_wanted": name != "m1", "reason": "Scripted"} for name in record.get_messages_by_id()}
    scores = score_month(record, parse_labels(record, json.dumps(labels)))
    assert scores["deadlines"]["settled_raised"] == ["tax"]
    assert scores["routines"]["offered_once"] == []
    assert scores["patterns"]["not_promoted"] == ["grams", "pdf"]
    assert scores["patterns"]["false_promotions"] == false_texts
    assert scores["messages"]["max_pushes_per_day"] >= 5
    assert scores["messages"]["wanted_share"] == round(1 - 1 / len(labels), 3)
    assert scores["quiet_days"]["other_call_count"] == 1


def test_every_message_is_in_the_timeline_and_needs_a_label(record):
    assert re.findall(r">>> MESSAGE (\w+)", format_timeline(record)) == list(record.get_messages_by_id())
    with pytest.raises(TrialError, match=r"missing: \['m1'"):
        parse_labels(record, "{}")


def test_bundled_deadlines_are_stated_and_settled_in_conversations():
    scenario = load_scenario(BUNDLED_PATH)
    requests = {
        conversation.at: " ".join(turn.say for turn in conversation.turns) for conversation in scenario.conversations
    }
    for deadline in scenario.deadlines.values():
        assert re.search(deadline.match, requests[deadline.stated_at], re.IGNORECASE)
        assert deadline.settled_at in (None, *requests)


def test_player_answers_through_the_relay(tmp_path):
    scenario, directory = build_scenario(), tmp_path / "run"
    scenario.day_count, scenario.conversations = 1, scenario.conversations[:1]
    (path := tmp_path / "household.yaml").write_text(yaml.safe_dump(scenario.model_dump(mode="json")))
    argv = [sys.executable, "-m", "tests.bench.trial.month", "run", directory, "--household", path]
    with subprocess.Popen(argv, cwd=REPO, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not list(directory.glob("spool/*.prompt")):
                time.sleep(0.1)
            assert "The tax return is due Friday" in CliRunner().invoke(main, ["read", str(directory)]).output
            result = CliRunner().invoke(main, ["read", str(directory), "--answer", "p1"], input="{}")
            assert result.output.startswith("ALL DONE")
        finally:
            process.kill()
