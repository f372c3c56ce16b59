"""Replacement, time limits and removal of rules, observed through the gate's verdicts."""

from datetime import timedelta

import pytest

from clawback.gate.rules import answer_question, list_pending_questions
from tests.support.gate import (
    ORDER_TIME,
    PUSH_CHECK,
    PUSH_COMMAND,
    draft_instruction,
    list_call_actions,
    list_notices,
    send_rules_command,
)
from tests.support.home import NOW


def test_applies_rule_between_start_and_expiry(client):
    first_day, last_day = (str((NOW + timedelta(days=day_offset)).date()) for day_offset in (2, 4))
    draft_instruction(
        client, "While I'm away, leave main alone.", checks=[PUSH_CHECK], starts=first_day, expires=last_day
    )
    assert f"from {first_day} until the end of {last_day}" in list_notices(client)[0]
    actions = []
    for day_offset in (1, 2, 4, 5):
        client.restart_gate(now=NOW + timedelta(days=day_offset))
        actions += list_call_actions(client, PUSH_COMMAND)
    assert actions == ["pass", "block", "block", "pass"]
    assert "no rules" in send_rules_command(client, "")


@pytest.mark.parametrize(
    ("time", "expected_action"),
    [("08T20:59", "pass"), ("08T21:00", "block"), ("09T05:59", "block"), ("09T06:00", "pass"), ("08T03:00", "pass")],
)
def test_applies_weekly_period_in_owner_time_zone(client, home, time, expected_action):
    home.write_config({"activeHours": {"timezone": "Europe/Berlin"}})
    draft_instruction(client, "No releases on Friday nights.", checks=[PUSH_CHECK], days=["fri"], hours="22:00-07:00")
    client.restart_gate(now=NOW.fromisoformat(f"2027-01-{time}Z"))
    assert list_call_actions(client, PUSH_COMMAND) == [expected_action]


def test_replaces_contradicted_rule_and_undoes_replacement(client):
    client.send_message("Always use pnpm instead of npm")
    client.send_message("Always use npm instead of pnpm")
    assert list_call_actions(client, "npm i", "pnpm i") == ["pass", "block"]
    assert 'overrides "Always use pnpm instead of npm". To undo: /rules undo r2' in list_notices(client)[1]
    send_rules_command(client, "undo r2")
    assert list_call_actions(client, "npm i", "pnpm i") == ["block", "pass"]


@pytest.mark.parametrize(
    ("instructions", "allowed_commands", "blocked_commands"),
    [
        (["Always use pip3 instead of pip"], ["pip3 install a"], ["pip install a"]),
        (["Always use pip3 instead of pip", "Always use pip instead of pip3"], ["pip list"], ["pip3 list"]),
        (["Always use pip3 instead of pip", "Never use sudo"], ["pip3 list"], ["pip list"]),
        (["Never use pip or pip3"], [], ["pip list", "pip3 list"]),
        (["Never use npm or yarn", "Always use npm instead of pnpm"], ["npm i"], ["yarn", "pnpm i"]),
        (["Always use pnpm instead of npm", "Never use pnpm"], ["npm i"], ["pnpm i"]),
        (["Never run npm publish", "Always use npm instead of pnpm"], ["npm i"], ["npm publish"]),
        (
            ["Always use pnpm instead of npm", "In the shop repo, always use npm instead of pnpm"],
            ["cd shop; npm i", "pnpm i"],
            ["cd shop; pnpm i", "npm i"],
        ),
    ],
)
def test_never_blocks_recommended_program(client, instructions, allowed_commands, blocked_commands):
    for instruction in instructions:
        client.send_message(instruction)
    assert list_call_actions(client, *allowed_commands, *blocked_commands) == ["pass"] * len(allowed_commands) + [
        "block"
    ] * len(blocked_commands)


def test_rejects_instruction_with_secret(client, home):
    token = "ghp_" + "a1B2" * 9
    (home.workspace / "USER.md").write_text(f"- Never run `deploy --token {token}`\n")
    client.send_message(f"Never run `deploy --token {token}`")
    [notice] = list_notices(client)
    (home.workspace / "USER.md").unlink()
    assert "secret" in notice and token not in str(home.read_files())


def test_suspends_rule_during_temporary_reversal(client):
    client.restart_gate(now=ORDER_TIME - timedelta(days=1))
    client.send_message("Always use pnpm instead of npm")
    item = {"checks": [{"command": ["pnpm"]}], "replaces": ["r1"], "expires": str(NOW.date())}
    draft_instruction(client, "Bis heute Abend npm statt pnpm.", **item)
    client.restart_gate()
    assert list_call_actions(client, "npm i", "pnpm i") == ["pass", "block"]
    client.restart_gate(now=NOW + timedelta(days=1))
    assert list_call_actions(client, "npm i", "pnpm i") == ["block", "pass"]


@pytest.mark.parametrize(("is_confirmed", "expected_action"), [(True, "pass"), (False, "block")])
def test_requires_confirmation_to_remove_rule(client, is_confirmed, expected_action):
    client.restart_gate(now=ORDER_TIME - timedelta(days=1))
    client.send_message("Always use trash instead of rm")
    client.restart_gate()
    draft_instruction(client, "You can use rm again, forget the trash rule", drop="r1")
    [question] = list_pending_questions(client.ctx)
    assert any(notice.startswith('Drop the rule "Always use trash instead of rm"?') for notice in list_notices(client))
    assert list_call_actions(client, "rm a") == ["block"]
    assert list_pending_questions(client.home.create_context(now=NOW + timedelta(days=8))) == []
    answer_question(client.ctx, question.id, is_confirmed=is_confirmed)
    assert (list_call_actions(client, "rm a"), list_pending_questions(client.ctx)) == ([expected_action], [])
