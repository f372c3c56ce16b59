"""An unreadable trust file or config never increases the effective tier."""

import json

import pytest

from clawback.config.loading import LiveConfig
from clawback.outbox.store import enqueue_messages
from tests.support.initiative import (
    append_passes,
    build_action_item,
    build_hypothesis_item,
    build_pass_line,
    offset_now,
)
from tests.support.owner import build_message
from tests.support.workspace import list_outbox_messages

DUPLICATE_KEY_CONFIG = '{\n"autonomy": {"domainFloors": {"github": "ask"}},\n"autonomy": {"offerAfter": 3}\n}'


@pytest.fixture(autouse=True)
def calibration_path(home):
    home.call_program("clawback", "trust", "set", "github", "act")
    return home.workspace / "sapience/calibration.json"


@pytest.mark.parametrize(
    ("replacement", "expected_error"),
    [('"tier": "ask"', "near line 6"), ('"tier": "ask",\n"tier": "act",', "duplicate key 'tier' on line 6")],
)
def test_invalid_file_is_preserved_reported_once_and_blocks_acts(
    home, run_in_process, runner, calibration_path, replacement, expected_error
):
    original_text = calibration_path.read_text()
    calibration_path.write_text(edited_text := original_text.replace('"tier": "act",', replacement))
    for index in range(2):
        append_passes(
            home, build_pass_line(build_action_item(index), build_hypothesis_item(f"hunch-{index}", priority=5))
        )
        assert [line["tier"] for line in run_in_process("route-proposals")] == ["ask", "ask"]
        run_in_process("drain-deliveries")
        run_in_process("weekly-digest")
    [notice] = list_outbox_messages(home, "notice")
    assert expected_error in notice.text
    assert expected_error in home.call_program("clawback", "trust", "set", "slack", "act", code=1).err
    assert (runner.runs, calibration_path.read_text()) == ([], edited_text)

    calibration_path.write_text(original_text)
    append_passes(home, build_pass_line(build_action_item(9, "Archive the old github milestone")))
    assert [line["fate"] for line in run_in_process("route-proposals", offset_now(minutes=5))] == ["done"]


def test_unopenable_file_blocks_acts(home, run_in_process, calibration_path):
    calibration_path.unlink()
    calibration_path.mkdir()
    append_passes(home, build_pass_line(build_action_item(1)))
    assert [line["tier"] for line in run_in_process("route-proposals")] == ["ask"]


def test_invalid_entry_limits_every_domain(home, run_in_process, calibration_path):
    entries = [*json.loads(calibration_path.read_text()), {"domian": "github", "tier": "ask"}]
    calibration_path.write_text(json.dumps(entries))
    append_passes(home, build_pass_line(build_action_item(1)))
    assert [line["tier"] for line in run_in_process("route-proposals")] == ["propose"]


def test_duplicate_config_key_stops_routing(home, runner):
    (home.state / "clawback.json").write_text(DUPLICATE_KEY_CONFIG)
    append_passes(home, build_pass_line(build_action_item(1)))
    assert "duplicate key 'autonomy' on line 3, first set on line 2" in home.call_program("route-proposals", code=1).err
    assert runner.runs == []


@pytest.mark.parametrize("path", ["clawback.json", "workspace/sapience/calibration.json"])
def test_invalid_file_demotes_queued_act_to_proposal(home, ctx, plugin, path):
    enqueue_messages(ctx, [build_message(1, kind="act")])
    (home.state / path).write_text(DUPLICATE_KEY_CONFIG)
    home.call_program("drain-deliveries", code=None)
    notes = "\n".join(plugin.relay_notes)
    assert ("[SAPIENCE: PROPOSE]" in notes, "[SAPIENCE: ACT]" in notes) == (True, False)


def test_gate_uses_last_valid_config(home, ctx):
    home.write_config({"gate": {"toolFailures": "all"}})
    LiveConfig(ctx).get_config()
    (home.state / "clawback.json").write_text(DUPLICATE_KEY_CONFIG)
    gate = (live_config := LiveConfig(ctx)).get_config().gate
    assert (gate.enabled, gate.tool_failures, "'autonomy'" in live_config.error_message) == (True, "all", True)


def test_invalid_active_hours_defer_act(home, run_in_process, runner):
    home.write_config({"activeHours": {"start": "25:00"}})
    append_passes(home, build_pass_line(build_action_item(1)))
    assert [line["fate"] for line in run_in_process("route-proposals")] == ["planned"]
    for days in range(2):
        run_in_process("drain-deliveries", offset_now(days=days))
    [notice] = list_outbox_messages(home, "notice")
    assert "activeHours.start" in notice.text
    home.write_config({})
    assert [line["fate"] for line in run_in_process("route-proposals", offset_now(days=1))] == ["done"]


def test_rewrite_preserves_comments(home, calibration_path):
    calibration_path.write_text(calibration_path.read_text().replace('"tier": "act",', '"tier": "act", // Until May'))
    for domain in ("slack", "linear"):
        home.call_program("clawback", "trust", "set", domain, "ask")
    assert [entry.get("comments") for entry in json.loads(calibration_path.read_text())] == [
        ["Until May"],
        None,
        None,
    ]
