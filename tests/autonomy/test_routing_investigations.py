import json

import pytest

from clawback.autonomy.hypotheses import read_live_hypotheses
from clawback.core.errors import ClawbackError
from clawback.interface.actions import Caller
from clawback.outbox.store import read_outbox
from tests.support.chat import call_tool
from tests.support.home import NOW
from tests.support.initiative import (
    append_passes,
    build_hypothesis_item,
    build_pass_line,
    offset_now,
    write_trust_profile,
)
from tests.support.workspace import write_workspace_file

LIST_TOOL, RESOLVE_TOOL = "hypothesis_list", "hypothesis_resolve"
OWNER = Caller("agent:main:main", owner=True)


def route_items(home, run_in_process, *items, at=NOW):
    write_trust_profile(home, "propose")
    append_passes(home, build_pass_line(*items, at=at))
    return [(line["tier"], line["fate"]) for line in run_in_process("route-proposals", at)]


@pytest.mark.parametrize(
    ("reply", "expected_result", "expected_status"),
    [
        ({"verdict": "Supported", "summary": "It doubled.", "n": 12}, ("propose", "queued"), "supported"),
        ({"verdict": "refuted", "summary": "It is flat."}, ("none", "refuted"), "refuted"),
        ({"verdict": "inconclusive"}, ("explore", "queued"), "open"),
        ("junk", ("explore", "queued"), "open"),
        ({"error": "timed out", "kind": "unknown"}, ("explore", "queued"), "open"),
    ],
)
def test_verdict_updates_item_and_hypothesis(
    home, ctx, run_in_process, runner, reply, expected_result, expected_status
):
    runner.reply = lambda _: reply
    assert route_items(home, run_in_process, build_hypothesis_item(1)) == [expected_result]
    [hypothesis], messages = read_live_hypotheses(ctx), read_outbox(ctx).letters
    assert (hypothesis.status, hypothesis.sightings, len(hypothesis.evidence)) == (expected_status, 1, 1)
    assert runner.runs[0]["tools"] == ["read", "memory_search", "memory_get"]
    assert runner.runs[0]["most_calls"] == 3
    assert ("It doubled." in repr(messages), bool(messages)) == (
        expected_status == "supported",
        expected_status != "refuted",
    )


def test_daily_limit_selects_by_priority_and_includes_legacy_count(home, ctx, run_in_process, runner):
    write_workspace_file(home, "sapience/investigation-state.json", {"date": str(NOW.date()), "count": 2})
    route_items(
        home,
        run_in_process,
        build_hypothesis_item(1),
        build_hypothesis_item(2, priority=5),
        build_hypothesis_item(3, priority=2),
    )
    assert [request["key"] for request in runner.runs] == ["investigate-2"]
    assert sorted(hypothesis.id for hypothesis in read_live_hypotheses(ctx)) == ["1", "2"]
    route_items(home, run_in_process, *(build_hypothesis_item(index) for index in range(4, 9)), at=offset_now(days=1))
    assert len(runner.runs) == 4


def test_duplicate_and_outage_consume_no_budget(home, ctx, run_in_process, runner):
    home.write_config({"investigation": {"maxPerDay": 1}})
    runner.stop_server()
    assert route_items(home, run_in_process, build_hypothesis_item(1)) == [("explore", "queued")]
    runner.start_server()
    repeated_item = build_hypothesis_item(2, "The github queue 1 seems to be growing", priority=3)
    assert route_items(home, run_in_process, repeated_item, build_hypothesis_item(3), at=offset_now(hours=2))[0] == (
        "explore",
        "repeat",
    )
    assert [request["key"] for request in runner.runs] == ["investigate-3"]
    assert {hypothesis.id: hypothesis.is_corroborated for hypothesis in read_live_hypotheses(ctx)} == {
        "1": True,
        "3": False,
    }


def test_restricts_tainted_hypothesis_to_read_only_tools(home, run_in_process, runner):
    home.write_config({"investigation": {"tools": ["read", "web_fetch"]}})
    route_items(home, run_in_process, build_hypothesis_item(1, tainted=True), build_hypothesis_item(2, tainted=False))
    assert [request["tools"] for request in runner.runs] == [["read"], ["read", "web_fetch"]]


def test_hypothesis_tools_require_owner(home, ctx, run_in_process):
    route_items(
        home,
        run_in_process,
        build_hypothesis_item(1),
        build_hypothesis_item(2),
        build_hypothesis_item(3, "Backups look slow"),
    )
    assert "Backups look slow" in call_tool(ctx, LIST_TOOL, {}, OWNER)
    arguments = {"match": "GitHub queues", "verdict": "refuted", "note": "Counted."}
    for tool, caller in [
        (LIST_TOOL, Caller()),
        (LIST_TOOL, Caller("agent:main:telegram:group:-5", True)),
        (RESOLVE_TOOL, Caller()),
    ]:
        with pytest.raises(ClawbackError, match="owner"):
            call_tool(ctx, tool, arguments, caller)
    assert "2 hypotheses" in call_tool(ctx, RESOLVE_TOOL, arguments, OWNER)
    assert [message.state for message in read_outbox(ctx).letters.values()] == ["withdrawn", "withdrawn", "waiting"]
    for match in ("the", "github queue"):
        with pytest.raises(ClawbackError, match="Backups look slow"):
            call_tool(ctx, RESOLVE_TOOL, arguments | {"match": match}, OWNER)


def test_preserves_legacy_hypotheses(home, run_in_process):
    timestamps = {"first_seen": "2026-09-01T12:00:00Z", "last_seen": "2026-09-01T14:00:00Z"}
    evidence = [{"at": "2026-09-01T13:00:00Z", "verdict": "inconclusive", "note": "Too few.", "n": 2}]
    hypothesis = {
        "id": "h1",
        "text": "Churn rises",
        "domain": "posthog",
        "status": "open",
        "sightings": 2,
        **timestamps,
    }
    expired_hypothesis = hypothesis | {
        "id": "h0",
        "evidence": [],
        "first_seen": "2026-01-01T12:00:00Z",
        "last_seen": "2026-01-01T12:00:00Z",
    }
    path = write_workspace_file(
        home,
        "sapience/hypotheses.json",
        [expired_hypothesis, hypothesis := hypothesis | {"evidence": evidence, "x": 1}],
    )
    route_items(home, run_in_process, build_hypothesis_item(1))
    assert json.loads(path.read_text())[0].items() >= hypothesis.items()
    assert (
        json.loads((home.workspace / ".clawback/hypotheses-history.jsonl").read_text()).items()
        >= expired_hypothesis.items()
    )
