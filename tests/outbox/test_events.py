import json

from clawback.outbox.events import log_initiative_event


def test_section_events_path_overrides_log_path(home):
    home.write_config({"feedback": {"eventsPath": "logs/all.jsonl"}})
    log_initiative_event(home.create_context(), "goals", "goal_created", goal_id="g1")
    assert json.loads((home.workspace / "logs/all.jsonl").read_text())["goal_id"] == "g1"
