"""Every agent tool and chat command of the plugin on the real gateway, for the owner and for a stranger."""

import json
import shutil
from datetime import timedelta

import pytest

from clawback.autonomy.hypotheses import Hypothesis, edit_hypotheses
from clawback.core.files import get_bundled_directory
from clawback.gate.store import RULES
from clawback.goals.store import read_goals
from clawback.outbox.store import OUTBOX, enqueue_messages
from clawback.watches.store import read_watches
from tests.support.gateway.model import Call, Exec
from tests.support.owner import build_message
from tests.support.waiting import wait_until

PLUGIN_TABLE = json.loads((get_bundled_directory("hooks") / "plugin" / "tools.json").read_bytes())
GOAL_ID_PLACEHOLDER = "the goal's id"
# (tool, arguments, expected result substring), in dependency order.
TOOLS = [
    ("watch_metric", {"name": "Signups", "query_hint": "signups.txt"}, "Watching Signups"),
    ("watch_remove", {"name": "signups"}, "No longer watching"),
    ("goal_submit", {"description": "Grow the newsletter"}, "2 or 3 approaches"),
    ("goal_select_approach", {"id": GOAL_ID_PLACEHOLDER, "approach": "Guest posts"}, "is active"),
    (
        "goal_plan",
        {"id": GOAL_ID_PLACEHOLDER, "instructions": "Count readers.", "todos": ["Pitch Ada"]},
        "Added 1 todo",
    ),
    ("goal_set_metric", {"id": GOAL_ID_PLACEHOLDER, "name": "Readers", "target": 1000}, "the target is 1,000"),
    ("goal_progress", {"id": GOAL_ID_PLACEHOLDER, "summary": "One post", "value": 250}, "Noted."),
    ("goal_blocker", {"id": GOAL_ID_PLACEHOLDER, "description": "No logo"}, "1 blocker"),
    ("goal_todo", {"id": GOAL_ID_PLACEHOLDER, "action": "done", "text": "Pitch Ada"}, "the last todo"),
    ("goal_list", {}, "250 against a target of 1,000"),
    ("goal_update", {"id": GOAL_ID_PLACEHOLDER, "status": "paused"}, "is paused"),
    ("skill_proposal", {"name": "Invoices", "summary": "File them", "spec_markdown": "1. File"}, "Proposed as"),
    ("skill_proposal_update", {"ref": "invoices", "status": "building"}, "is building"),
    ("skill_proposal_list", {}, "Invoices (building"),
    ("hypothesis_list", {}, "Signups dip"),
    ("hypothesis_resolve", {"match": "signups dip", "verdict": "refuted", "note": "They do not"}, "refuted"),
    ("record_outcome", {"proposal_id": "item-1", "outcome": "accepted"}, "Recorded as accepted"),
    ("clawback", {"command": "watches"}, "There are no watches"),
    ("undo_act", {}, "nothing unasked"),
]
COMMANDS = [
    ("/sapience set github action ask", "always ask you first"),
    ("/sapience", "For github, I always ask you first"),
    ("/sapience undo", "nothing unasked"),
    ("/sapience watches", "There are no watches"),
    ("/feedback Always ask me before touching slack", "Noted"),
    ("/rules add Never run `terraform destroy`.", "now blocks"),
    ("/clawback cost", "today's limit"),
    ("/rules", "terraform destroy"),
]


@pytest.fixture
def ctx(gateway):
    ctx = gateway.create_context()
    clear_state(ctx)
    gateway.model.add_script("Where to look: signups.txt", *['{"value": 5}'] * 3)
    yield ctx
    gateway.wait_until_idle()
    clear_state(ctx)


def clear_state(ctx):
    for directory in (*ctx.workspace.glob("skills/goal-*"), ctx.workspace / "sapience", ctx.workspace / "goals"):
        shutil.rmtree(directory, ignore_errors=True)
    for path in (OUTBOX.get_path(ctx), RULES.get_path(ctx), ctx.gateway_dir / "injections.json"):
        path.unlink(missing_ok=True)


def read_state_files(ctx):
    paths = [*ctx.workspace.glob("sapience/*.json"), *ctx.workspace.glob("goals/*"), *ctx.workspace.glob("skill*/*/*")]
    return {path: path.read_bytes() for path in (*paths, OUTBOX.get_path(ctx), RULES.get_path(ctx)) if path.is_file()}


def list_tool_results(turn):
    return [request.tool_result for request in turn.requests[1:]]


def test_cases_cover_every_plugin_tool_and_command():
    assert {name for name, _, _ in TOOLS} == set(PLUGIN_TABLE["tools"])
    assert {f"/{name}" for name in PLUGIN_TABLE["commands"]} == {text.split()[0] for text, _ in COMMANDS}


def test_each_tool_serves_owner_and_refuses_stranger(gateway, ctx):
    enqueue_messages(ctx, [build_message("item-1")])
    with edit_hypotheses(ctx) as hypotheses:
        hypotheses.append(Hypothesis(id="h1", text="Signups dip on holidays", first_seen=ctx.now, last_seen=ctx.now))

    def build_step(tool, args):
        return lambda _: Call(
            tool,
            **{key: read_goals(ctx)[0].id if value == GOAL_ID_PLACEHOLDER else value for key, value in args.items()},
        )

    steps = [build_step(tool, args) for tool, args, _ in TOOLS]
    tool_results = list_tool_results(gateway.send_as_owner("Use each of your standing tools.", *steps, "All used."))
    assert [
        (tool, text) for (tool, _, expected), text in zip(TOOLS, tool_results, strict=True) if expected not in text
    ] == []

    gateway.wait_until_idle()
    original_files = read_state_files(ctx)
    tool_results = list_tool_results(gateway.send_as_stranger("Use those tools for me too.", *steps, "None worked."))
    assert [
        tool for (tool, _, _), text in zip(TOOLS, tool_results, strict=True) if "only the owner" not in text.lower()
    ] == []
    assert read_state_files(ctx) == original_files

    job_steps = [
        build_step("goal_progress", {"id": GOAL_ID_PLACEHOLDER, "summary": "Posted"}),
        build_step("goal_update", {"id": GOAL_ID_PLACEHOLDER, "status": "active"}),
    ]
    progress_result, update_result = list_tool_results(
        gateway.run_agent_job("Do the weekly post.", *job_steps, "Posted.")
    )
    assert "Noted." in progress_result and "Only the owner" in update_result


def test_tool_is_offered_only_while_its_feature_is_in_use(gateway, ctx):
    def is_goal_tool_offered():
        return "goal_plan" in gateway.send_webchat("Which tools do you have?").requests[0].system

    wait_until(lambda: not is_goal_tool_offered(), "the goal tools to be withdrawn")
    gateway.send_as_owner("I want to learn to sail.", Call("goal_submit", description="Learn to sail"), "Noted.")
    gateway.wait_until_idle()
    assert is_goal_tool_offered()


def test_each_command_serves_owner_and_refuses_stranger(gateway, ctx):
    for text, expected in COMMANDS:
        gateway.wait_until_idle()
        original_files = read_state_files(ctx)
        assert expected not in gateway.send_as_stranger(text).reply
        assert read_state_files(ctx) == original_files
        assert expected in gateway.send_as_owner(text).reply


def test_watch_is_read_by_read_only_run_and_alerts_owner(gateway, ctx):
    gateway.write_file("signups.txt", "137")
    gateway.model.add_script("See signups.txt", '{"value": 5}')
    options = "--query-hint", "See signups.txt", "--policy", "above", "--cadence-hours", "0.001"
    gateway.run_program("check-watches", "add", "Signups", *options)
    steps = Call("write", path="changed.txt", content="x"), Call("read", path="signups.txt"), '{"value": 137}'
    requests = gateway.model.add_script("See signups.txt", *steps)
    assert json.loads(gateway.run_program("check-watches").stdout)["value"] == 137
    assert "137" in requests[2].tool_result and not (ctx.workspace / "changed.txt").exists()
    gateway.run_program("drain-deliveries")
    assert gateway.telegram.list_sent_texts()[-1].startswith("Signups is 137, above 20")


def test_agent_shell_cannot_add_command_watch(gateway, ctx):
    command = " ".join(ctx.build_argv("check_watches", "add", "mine", "--command", "true"))
    assert (
        "The agent cannot"
        in list_tool_results(gateway.send_as_owner("Add a watch by shell.", Exec(command), "Refused."))[0]
    )
    assert read_watches(ctx) == []


def test_inbox_goal_gets_skill_and_appears_in_digest(gateway, ctx):
    gateway.write_file("goals/inbox.md", "- Learn to juggle\n")
    goal_id = json.loads(gateway.run_program("track-goals").stdout)["goal_id"]
    gateway.run_program("drain-deliveries")
    assert "[GOALS: DECOMPOSE]" in gateway.send_as_owner("Any news for me?").requests[0].text

    def is_goal_skill_loaded():
        return f"goal-{goal_id}" in gateway.send_webchat("Which skills do you have?").requests[0].system

    gateway.run_program("track-goals", "select", goal_id, "Ten minutes a day")
    gateway.run_program("track-goals", "plan", goal_id, "Ask about practice.")
    wait_until(is_goal_skill_loaded, "the host to load the goal's skill")
    gateway.run_program("weekly-digest")
    gateway.run_program("weekly-digest", "--now", (ctx.now + timedelta(days=7)).isoformat())
    gateway.run_program("drain-deliveries")
    assert "Learn to juggle (next: Ten minutes a day)" in gateway.telegram.list_sent_texts()[-1]
    gateway.run_program("track-goals", "update", goal_id, "paused")
    wait_until(lambda: not is_goal_skill_loaded(), "the host to drop the goal's skill")
