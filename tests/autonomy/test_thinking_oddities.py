import pytest

from tests.support.initiative import offset_now
from tests.support.model import ScriptedModel
from tests.support.transcripts import Transcript
from tests.support.workspace import list_events


def run_pass_after_long_turn(home, chat, minutes, anomaly_text, **speaker_options):
    """Append a long turn, run `think-pass`, and return its pass records and all recorded prompts."""
    model = ScriptedModel(home, {"summaries": [{"lines": [1], "odd": [anomaly_text]}]})
    chat.now = offset_now(minutes=minutes)
    chat.add_request("Build it", **speaker_options).add_exec(
        "make", "compiling\n" * 160 + "disk 97%"
    ).add_reply().write_sqlite(home.state)
    return home.call_program("think-pass", now=offset_now(minutes=minutes + 4)).lines, model.prompts


def test_long_turn_yields_hypotheses_once_per_cooldown(home, run_in_process):
    chat = Transcript()
    [line], [prompt] = run_pass_after_long_turn(home, chat, 0, "The disk is 97% full")
    assert (line["pass_id"][:7], line["observations"][0]["evidence_grade"]) == ("notice-", "hunch")
    assert "disk 97%" in prompt
    assert "oddities" in prompt
    assert list_events(home, "noticed")
    assert run_pass_after_long_turn(home, chat, 10, "The compiler is outdated")[0] == []
    assert len(run_pass_after_long_turn(home, chat, 20, "A certificate expires")[0]) == 1
    assert [line["tier"] for line in run_in_process("route-proposals", offset_now(minutes=30))] == ["learning"] * 2


@pytest.mark.parametrize(
    ("noticing_config", "speaker_options"),
    [({"enabled": False}, {}), ({"minTurnChars": 5000}, {}), ({}, {"machine": "heartbeat"}), ({}, {"machine": "cron"})],
)
def test_ineligible_turn_yields_no_hypothesis(home, noticing_config, speaker_options):
    home.write_config({"thinking": {"noticing": noticing_config}})
    passes, prompts = run_pass_after_long_turn(home, Transcript(), 0, "The disk is 97% full", **speaker_options)
    assert (passes, [prompt for prompt in prompts if "oddities" in prompt]) == ([], [])
