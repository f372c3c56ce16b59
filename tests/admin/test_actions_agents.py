import json

import pytest

from clawback.core.errors import ClawbackError
from clawback.gate.store import RULES
from clawback.interface.actions import Caller, ChoiceError
from clawback.outbox.store import enqueue_messages
from tests.support.chat import send_command
from tests.support.home import NOW
from tests.support.lessons import add_lessons, read_lessons
from tests.support.owner import build_message


def count_rules(*contexts):
    return [len(RULES.read_state(ctx).rules) for ctx in contexts]


def test_all_command_adds_blocking_rule_to_each_agent(home, ctx, work_ctx, plugin):
    result = send_command(ctx, "/clawback all Never push to main")
    assert result.text.startswith("main, work: A rule now blocks")
    call = {"event": "tool_call", "session": "s", "tool": "exec", "args": {"command": "git push origin main"}}
    for agent_id in ("main", "work"):
        assert (
            home.run_program("runtime-gate", "--agent", agent_id, stdin=json.dumps(call) + "\n").lines[0]["action"]
            == "block"
        )
    send_command(ctx, "/clawback all Never push to main")
    assert (count_rules(ctx, work_ctx), plugin.prompts) == ([1, 1], [])
    send_command(ctx, dict(result.buttons)["Undo for work"])
    assert count_rules(ctx, work_ctx) == [1, 0]


def test_all_subcommand_stores_preference_for_each_agent(home, ctx, work_ctx):
    records = home.call_program("clawback", "all", "Give", "temperatures in Celsius").lines
    assert [record["agent"] for record in records] == ["main", "work"]
    assert [lesson.text for agent in (ctx, work_ctx) for lesson in read_lessons(agent).values()] == [
        "Give temperatures in Celsius"
    ] * 2


def test_all_command_continues_after_unreadable_agent_store(home, ctx, work_ctx):
    ctx.private_dir.mkdir()
    ctx.format_marker.touch()
    RULES.get_path(ctx).write_text('{"format": 99}')
    result = send_command(work_ctx, "/clawback all Never push to main")
    assert (result.exit_code, count_rules(work_ctx)) == (1, [1])
    assert "- main: one of its files cannot be read." in send_command(work_ctx, "/clawback status").text


def test_status_shows_every_agent(home, ctx, work_ctx):
    add_lessons(work_ctx, "Sign invoices.", {"text": "Install farecli.", "status": "held"})
    result = send_command(ctx, "/clawback status")
    assert "- work: 1 lesson, 0 rules, 1 waiting for you." in result.text
    work_status = send_command(ctx, dict(result.buttons)["work"])
    assert "Sign invoices." in send_command(ctx, dict(work_status.buttons)["Lessons"]).text
    [summary] = home.call_program("clawback", "status").lines[0]["other_agents"]
    assert (summary["agent"], summary["lessons"]) == ("work", 1)


@pytest.mark.parametrize("line", ["agent", "agent wrok lessons", "agent work agent main", "all", "all rule"])
def test_invalid_arguments_raise_usage_error(ctx, work_ctx, line):
    with pytest.raises(ChoiceError, match="/clawback a"):
        send_command(ctx, f"/clawback {line}")


@pytest.mark.parametrize("caller", [Caller("agent:main:main"), Caller("agent:main:telegram:group:-5", owner=True)])
@pytest.mark.parametrize("line", ["agent work lessons", "all Never push to main"])
def test_rejects_non_owner_and_group_callers(ctx, work_ctx, caller, line):
    with pytest.raises(ClawbackError, match="owner"):
        send_command(ctx, f"/clawback {line}", caller)
    assert count_rules(ctx, work_ctx) == [0, 0]


def test_yes_command_schedules_turn_for_originating_agent(ctx, work_ctx, plugin, run_in_process):
    enqueue_messages(work_ctx, [build_message(1, priority=4)])
    run_in_process("drain-deliveries", NOW, "--agent", "work")
    assert not send_command(ctx, "/clawback yes").starts_turn
    assert [job["agentId"] for job in plugin.jobs.values()] == ["work"]
