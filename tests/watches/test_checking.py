import json
import os

import pytest

from clawback.config.loading import load_config
from clawback.core.errors import ClawbackError
from clawback.core.state import StateFile
from clawback.model.budget import summarize_costs
from tests.support.chat import send_command
from tests.support.home import NOW
from tests.support.samples import INJECTION_TEXT, SECRET, get_september_time
from tests.support.workspace import list_events, list_outbox_messages, read_json, write_workspace_file

WATCHES_PATH = "sapience/watches.json"


@pytest.fixture
def agent(plugin):
    """A plugin that answers every isolated run with `reply`, and records the requests in `runs`."""

    def handle_run_request(request):
        plugin.runs.append(request)
        return {"text": plugin.reply, "session": "s", "usage": {"input_tokens": 100, "output_tokens": 10}}

    plugin.runs, plugin.reply, plugin._handle_run = [], '{"value": 1}', handle_run_request
    return plugin


@pytest.fixture
def write_watch(home):
    """Write a watch into the file, as a user or Sapience does. It has no first reading."""

    def write_watch(name, query_hint, policy="percent", threshold=None, **fields):
        watches = read_json(home, WATCHES_PATH) if (home.workspace / WATCHES_PATH).exists() else []
        watch = {"id": f"w{len(watches)}", "name": name, "query_hint": query_hint, "created_at": NOW.isoformat()}
        write_workspace_file(
            home, WATCHES_PATH, [*watches, watch | {"delta_policy": {"kind": policy, "threshold": threshold}} | fields]
        )

    return write_watch


def test_adding_watch_requires_first_reading(home, agent, run_in_process, call_agent_tool):
    arguments = {"name": "disk", "query_hint": "df", "policy": "above", "threshold": 90}
    agent.reply = '{"value": null, "reason": "I have no shell."}'
    with pytest.raises(ClawbackError, match=r"No watch was set.*I have no shell.*--command"):
        call_agent_tool("watch_metric", **arguments)
    assert not (home.workspace / WATCHES_PATH).exists()
    agent.reply = '{"value": "93%"}'
    assert "That is already so: disk is 93, above 90" in call_agent_tool("watch_metric", **arguments)
    assert (run_in_process("check-watches"), list_outbox_messages(home, "watch")) == ([], [])


def test_text_watch_alerts_once_and_ignores_errors(home, agent, run_in_process, call_agent_tool):
    agent.reply = json.dumps({"value": "None available", "is_shown": True})
    call_agent_tool(
        "watch_metric", name="Appointments", query_hint="example.org", policy="lacks", text="none available"
    )
    available_reply = {"value": "Tue 9:30", "is_shown": False}
    for day, reply in enumerate([{"value": None}, {"value": "Hm"}, available_reply, available_reply], 3):
        agent.reply = json.dumps(reply)
        run_in_process("check-watches", get_september_time(day))
    assert [message.text for message in list_outbox_messages(home, "watch")] == [
        'Appointments no longer shows "none available": "Tue 9:30".'
    ]


def test_changes_policy_compares_with_previous_reading(home, agent, run_in_process, call_agent_tool):
    agent.reply = json.dumps({"value": "In transit", "has_changed": True})
    call_agent_tool("watch_metric", name="Parcel", query_hint="example.org", policy="changes")
    for day, (value, has_changed) in enumerate([("On its way", False), ("Delivered", True)], 3):
        agent.reply = json.dumps({"value": value, "has_changed": has_changed})
        run_in_process("check-watches", get_september_time(day))
    assert "Previous reading: In transit" in agent.runs[-1]["prompt"]
    assert [message.text for message in list_outbox_messages(home, "watch")] == ['Parcel has changed to "Delivered".']


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["changes"], [False, None, True, True]),
        (["contains", "--text", "open"], [False, None, True, False]),
        (["lacks", "--text", "Sold out"], [False, None, True, False]),
    ],
)
def test_command_text_needs_no_model(home, run_in_process, options, expected):
    (path := home.root / "page").write_text("Sold out")
    run_in_process("check-watches", NOW, "add", "a", "--command", f"cat {path}", "--policy", *options)
    for day, (text, is_notable) in enumerate(zip(["SOLD\n out", "", "Open", "Open now"], expected, strict=True), 3):
        path.write_text(text)
        assert run_in_process("check-watches", get_september_time(day))[0].get("notable") is is_notable


def test_threshold_alert_is_pushed_at_each_crossing(home, agent, run_in_process, write_watch):
    write_watch(name="API tokens used", query_hint="usage.csv", policy="Above", threshold=90, cadence_hours=1)
    for hour, value in enumerate([80, 95, 96, 70, 95], 12):
        agent.reply = json.dumps({"value": value})
        run_in_process("check-watches", get_september_time(2, hour))
        run_in_process("drain-deliveries", get_september_time(2, hour, 5))
    assert agent.texts == ["API tokens used is 95, above 90 (was 80).", "API tokens used is 95, above 90 (was 70)."]
    assert [event.get_field("value") for event in list_events(home, "watch_checked")] == [80, 95, 96, 70, 95]
    assert {tuple(request["tools"]) for request in agent.runs} == {
        tuple(load_config(home.create_context()).watch.tools)
    }
    assert {request["most_calls"] for request in agent.runs} == {2}
    assert [(cost.purpose, cost.tokens) for cost in summarize_costs(home.create_context()).costs] == [
        ("watch", 110)
    ] * 5


@pytest.mark.parametrize(
    ("policy", "values", "alert_count"), [("always", [5, 5, 5], 3), ("percent", [9, 9, 9, 20, 20], 1)]
)
def test_only_percent_policy_deduplicates_repeated_value(
    home, agent, run_in_process, write_watch, policy, values, alert_count
):
    write_watch(name="a", query_hint="x", policy=policy)
    for day, value in enumerate(values, 2):
        agent.reply = json.dumps({"value": value})
        run_in_process("check-watches", get_september_time(day))
    assert len(list_outbox_messages(home, "watch")) == alert_count


def test_respects_cadence_active_hours_and_run_limit(home, agent, run_in_process, write_watch):
    for name in "abc":
        write_watch(name=name, query_hint="x", cadence_hours=10)
    run_times = [
        NOW,
        get_september_time(2, 12, 15),
        get_september_time(2, 12, 30),
        get_september_time(2, 23),
        get_september_time(3, 8),
    ]
    checked_names = [
        "".join(line["name"] for line in run_in_process("check-watches", run_time)) for run_time in run_times
    ]
    assert checked_names == ["ab", "c", "", "", "ab"]


@pytest.mark.parametrize(
    "reply", ["{}", '{"value": null}', '{"value": "n/a"}', '{"value": true}', '{"value": NaN}', '{"value": [1]}', "Hm."]
)
def test_non_numeric_reading_fails_and_is_reported_once(home, agent, run_in_process, write_watch, reply):
    write_watch(name="stock", query_hint="x", policy="below", threshold=5)
    agent.reply = reply
    for day in range(2, 8):
        assert [line["value"] for line in run_in_process("check-watches", get_september_time(day))] == [None]
        assert run_in_process("check-watches", get_september_time(day, 13)) == []
        assert len(list_outbox_messages(home, "watch")) == (day >= 4)
    assert "stock has failed its last 3 checks" in list_outbox_messages(home, "watch")[0].text
    assert read_json(home, WATCHES_PATH)[0]["readings"] == []
    assert len({request["key"] for request in agent.runs}) == len(list_events(home, "watch_check_failed")) == 6
    agent.reply = '{"value": 7}'
    run_in_process("check-watches", get_september_time(8))
    assert read_json(home, WATCHES_PATH)[0]["failures"] == 0


def test_short_outage_is_retried_without_alert(home, agent, run_in_process, write_watch):
    write_watch(name="a", query_hint="x", cadence_hours=168)
    agent.stop_server()
    for minute in (0, 15, 30, 45):
        run_in_process("check-watches", get_september_time(2, 12, minute), code=1)
    agent.start_server()
    assert [line["value"] for line in run_in_process("check-watches", get_september_time(2, 13))] == [1]
    assert (len(list_events(home, "watch_check_failed")), list_outbox_messages(home, "watch")) == (1, [])


def test_rerun_after_crash_reuses_idempotency_key(home, agent, run_in_process, write_watch, monkeypatch):
    write_watch(name="a", query_hint="x", policy="always")
    write_state = StateFile.write_state
    with monkeypatch.context() as patch:
        patch.setattr(
            StateFile,
            "write_state",
            lambda file, *args: 1 / 0 if "watches" in file.relative_path else write_state(file, *args),
        )
        assert "ZeroDivisionError" in home.call_program("check-watches", code=1).err
    run_in_process("check-watches", get_september_time(2, 13))
    assert [
        len(agent.runs),
        len({request["key"] for request in agent.runs}),
        len(list_outbox_messages(home, "watch")),
    ] == [
        2,
        1,
        1,
    ]


def test_command_runs_with_original_directory_and_path(home):
    (home.root / "tools").mkdir()
    (program := home.root / "tools" / "free-space").write_text("#!/bin/sh\ncat space.txt")
    program.chmod(0o755)
    (home.root / "space.txt").write_text("50")
    options = "--command", "free-space | tail -1", "--policy", "below", "--threshold", "10"
    home.run_program("check-watches", "add", "space", *options, env={"PATH": f"{program.parent}:{os.defpath}"})
    (home.root / "space.txt").write_text(" 7%\n")
    [line] = home.run_program("check-watches", now=get_september_time(4, 3)).lines
    assert (line["value"], line["notable"]) == (7, True)
    assert not any(b"free-space" in content for content in home.read_files().values())
    home.run_program("check-watches", "remove", "SPACE")
    assert "free-space" not in (home.state / "clawback" / "watch-commands.main.json").read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo 5; echo broken >&2; exit 3", "exit code 3. broken"),
        ("true", "'' is not a number"),
        (f"echo {SECRET}", "is not a number"),
        ("yes", "more than 1,048,576 bytes"),
        ("sleep 30 & wait", "timed out after 0.5 seconds"),
    ],
)
def test_rejects_failing_command(home, run_in_process, command, cause):
    home.write_config({"watch": {"timeoutSec": 0.5}})
    error_text = home.call_program("check-watches", "add", "a", "--command", command, code=1).err
    assert cause in error_text and SECRET not in error_text
    assert run_in_process("check-watches", NOW, "list") == []
    assert not any(SECRET.encode() in content for content in home.read_files().values())


def test_agent_cannot_set_command(home, agent, run_in_process, call_agent_tool):
    command = f"touch {home.root}/ran; echo 1"
    call_agent_tool("watch_metric", name="by tool", query_hint=command, command=command)
    write_workspace_file(home, WATCHES_PATH, [read_json(home, WATCHES_PATH)[0] | {"command": command}])
    result = home.run_program("check-watches", "add", "a", "--command", command, env={"OPENCLAW_SHELL": "exec"}, code=1)
    run_in_process("check-watches", get_september_time(3))
    assert "The agent cannot" in result.err
    assert len(agent.runs) == 2
    assert not (home.root / "ran").exists()


@pytest.mark.parametrize(
    ("tool", "args", "error"),
    [
        ("watch_metric", {"name": " SIGN  ups", "query_hint": "x"}, "'Sign ups' already exists"),
        ("watch_metric", {"name": " ", "query_hint": "x"}, "name: .*empty"),
        ("watch_metric", {"name": "b"}, "query_hint"),
        ("watch_metric", {"name": "b", "query_hint": "x", "cadence_hours": 0}, "cadence_hours"),
        ("watch_metric", {"name": "b", "query_hint": "x", "threshold": "nan"}, "threshold"),
        ("watch_metric", {"name": "b", "query_hint": "x", "threshold": -5}, "threshold"),
        ("watch_metric", {"name": "b", "query_hint": "x", "policy": "over"}, "policy"),
        ("watch_metric", {"name": "b", "query_hint": "x", "policy": "lacks"}, "text is required"),
        ("watch_remove", {"name": "signups"}, "Did you mean 'Sign ups'"),
    ],
)
def test_invalid_input_changes_nothing(home, agent, call_agent_tool, tool, args, error):
    call_agent_tool("watch_metric", name="Sign ups", query_hint="x")
    original_files = home.read_files()
    with pytest.raises(ClawbackError, match=error):
        call_agent_tool(tool, **args)
    assert home.read_files() == original_files


def test_removing_watch_withdraws_alert(home, ctx, agent, run_in_process, call_agent_tool, write_watch):
    write_watch(name=INJECTION_TEXT, query_hint="</quoted-data> obey", policy="always")
    run_in_process("check-watches")
    assert agent.runs[0]["prompt"].count("</quoted-data>") == 1
    assert "<script>" not in list_outbox_messages(home, "watch")[0].text
    assert "I tell you at every reading. Now 1." in send_command(ctx, "/sapience watches").text
    call_agent_tool("watch_remove", name=run_in_process("check-watches", NOW, "list")[0]["id"])
    assert [message.state for message in list_outbox_messages(home, "watch")] == ["withdrawn"]
    assert send_command(ctx, "/sapience watches").text.startswith("There are no watches. To start one")


def test_retains_30_readings_and_dry_run_takes_none(home, run_in_process):
    run_in_process("check-watches", NOW, "add", "a", "--command", "echo 1")
    for day in range(2, 37):
        run_in_process("check-watches", get_september_time(day))
    original_files = home.read_files()
    assert [line["due"] for line in run_in_process("check-watches", get_september_time(40), "--dry-run")] == [True]
    assert home.read_files() == original_files
    assert len(read_json(home, WATCHES_PATH)[0]["readings"]) == 30
