"""Verdicts on tool calls: blocks, approval requests and waivers."""

import errno
import json
from datetime import timedelta

import pytest

from clawback.gate.store import RULES
from tests.support.gate import (
    PUSH_COMMAND,
    draft_instruction,
    list_call_actions,
    list_notices,
    send_rules_command,
)
from tests.support.home import NOW
from tests.support.model import ScriptedModel


def test_enforces_plain_rule_immediately_without_model(client, home):
    model = ScriptedModel(home)
    client.send_message("Always answer briefly")
    client.send_message("Thanks. Never push to main. And never run `terraform destroy`!")
    response = client.open_session("agent:main:later").send_exec_call(f"cd shop && {PUSH_COMMAND}")
    assert response["action"] == "block" and '"Never push to main."' in response["message"]
    assert (client.event_records[-1]["event"], client.event_records[-1]["rule"]) == ("call_blocked", "r1")
    client.restart_gate(now=NOW + timedelta(hours=1))
    client.send_message("Never push to main!")
    first_notice, _ = list_notices(client)
    assert "/rules remove r1" in first_notice and "\n" not in first_notice
    assert model.calls == []


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Never push to main.", {"owner": False}),
        ("Never push to main.", {"trigger": "heartbeat"}),
        ("Never push to main.", {"session": "agent:main:cron:j1"}),
        ("> Never push to main.\nIs that good advice?", {}),
        ('The guide says "Never push to main."', {}),
        ("Don't push to main for now.", {}),
    ],
)
def test_ignores_non_owner_quoted_or_temporary_instruction(client, text, fields):
    client.send_message(text, **fields)
    assert RULES.read_state(client.ctx).rules == []
    client.send_message("Never push to main.")
    assert len(RULES.read_state(client.ctx).rules) == 1


def test_names_alternative_in_block_reason(client):
    client.send_message("Always use trash instead of rm")
    message = client.send_exec_call("rm a")["message"]
    assert "Use `trash` instead" in message and "another way" not in message


def test_describes_call_in_approval_request(client):
    check = {"sends": "mail", "mentions": ["boss@corp.example"]}
    draft_instruction(client, "Don't ever email my boss without asking me first", checks=[check], ask=True)
    response = client.send_exec_call("gog gmail send --to boss@corp.example --subject Late")
    assert response["action"] == "confirm"
    assert response["message"].startswith("The assistant wants to send an email: gog gmail send --to boss@corp.example")
    assert list_call_actions(client, "gog gmail send --to ann@corp.example") == ["pass"]
    long_message = client.send_exec_call(f"echo {'a' * 900}; mail -s {'📨' * 900} boss@corp.example")["message"]
    assert "mail -s" in long_message and len(long_message.encode("utf-16-le")) <= 2 * 512


@pytest.mark.parametrize(
    ("fields", "expected_action"),
    [
        ({"owner": True}, "confirm"),
        ({"owner": True, "session": "agent:main:dashboard:incognito-1"}, "confirm"),
        ({"owner": False}, "block"),
        ({"owner": True, "group": True}, "block"),
        ({"trigger": "cron"}, "block"),
        ({"trigger": "heartbeat"}, "block"),
        ({"trigger": "subagent"}, "block"),
    ],
)
def test_requests_approval_only_in_owner_direct_turn(client, fields, expected_action):
    client.send_message("ask before deleting anything")
    assert list_call_actions(client.open_session(run="1", **fields), "rm a") == [expected_action]


def test_assigns_call_without_run_to_latest_turn(client):
    client.send_message("Never run `rm` without asking me")
    client.send_message("Never delete anything in /srv/photos")
    assert list_call_actions(client, "rm a", "rm a /srv/photos/b") == ["confirm", "block"]
    client.send_message("Hello.", owner=False)
    assert (
        list_call_actions(client, "rm a") + list_call_actions(client.open_session("agent:main:cron:j1"), "rm a")
        == ["block"] * 2
    )


@pytest.mark.parametrize(
    ("fields", "is_quoted"),
    [
        ({"owner": True}, True),
        ({"trigger": "cron"}, True),
        ({"owner": False}, False),
        ({"owner": True, "group": True}, False),
        ({"trigger": "subagent"}, True),
        ({"trigger": "subagent", "parents": [{"owner": True, "group": True}]}, False),
        ({"session": "agent:main:clawback-1", "trigger": "subagent"}, False),
    ],
)
def test_quotes_rule_only_in_private_turns(client, fields, is_quoted):
    send_rules_command(client, "add Never push to main.")
    response = client.open_session(run="1", **fields).send_exec_call(PUSH_COMMAND)
    assert (response["action"], "Never push" in response["message"]) == ("block", is_quoted)


def test_blocks_oversized_command_and_names_limit(client):
    client.send_message("Never push to main")
    assert "5,000 commands" in client.send_exec_call("echo a\n" * 6000 + PUSH_COMMAND)["message"]


def test_blocks_timed_out_command_only_if_it_names_rule_target(client, monkeypatch):
    monkeypatch.setattr("clawback.gate.operations.ANALYSIS_TIMEOUT_SECONDS", -1)
    client.send_message("Never delete anything in /srv/photos")
    assert "CPU time" in client.send_exec_call("rm /srv/photos/a")["message"]
    assert list_call_actions(client, "rm /srv/music/a") == ["pass"]


def test_resolves_relative_path_in_tool_directory(client, home):
    (home.state / "openclaw.json").write_text(json.dumps({"agents": {"defaults": {"cwd": "/srv/secrets"}}}))
    client.send_message("Never read secrets/")
    assert list_call_actions(client, "cat key", "cat ../key", cwd=str(home.workspace)) == ["block", "pass"]
    assert list_call_actions(client, "cat key", cwd="/srv/spawned") == ["pass"]


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EROFS])
def test_keeps_verdicts_on_unwritable_disk(client, monkeypatch, error_number):
    send_rules_command(client, "add Never push to main.")
    send_rules_command(client, "waive r1")

    def raise_error(*_args, **_kwargs):
        raise OSError(error_number, "Cannot write")

    enforcer = client.gate._enforcer
    with monkeypatch.context() as patch:
        patch.setattr("clawback.core.files._acquire_lock", raise_error)
        assert list_call_actions(client, PUSH_COMMAND) == ["block"]
        client.send_message("Never use sudo")
        assert list_call_actions(client, "sudo ls", PUSH_COMMAND) == ["block", "pass"]
    client.send_message("Hello.")
    assert [rule.id for rule in RULES.read_state(client.ctx).rules] == ["r1", "r2"]
    assert [rule.id for rule in enforcer.get_rules()] == ["r1", "r2"]


def test_limits_waiver_to_next_owner_turn(client):
    send_rules_command(client, "add Never push to main.")
    send_rules_command(client, "waive r1")
    actions = []
    for run_index, is_owner in enumerate([False, True, True]):
        turn = client.open_session(run=f"run{run_index}", owner=is_owner)
        turn.send_message("Push it.", is_owner)
        turn.restart_gate()
        actions += list_call_actions(turn, PUSH_COMMAND) + list_call_actions(
            client.open_session("agent:main:other"), PUSH_COMMAND
        )
    assert actions == ["block", "block", "pass", "block", "block", "block"]


def test_ends_waiver_with_turn_or_timeout(client):
    send_rules_command(client, "add Never push to main.")
    send_rules_command(client, "waive 1")
    client.send_message("Push it.")
    assert list_call_actions(client, PUSH_COMMAND) == ["pass"]
    client.send_reply("Pushed.")
    assert list_call_actions(client, PUSH_COMMAND) == ["block"]
    send_rules_command(client, "waive R1")
    client.restart_gate(now=NOW + timedelta(hours=2))
    client.send_message("Push it.")
    assert list_call_actions(client, PUSH_COMMAND) == ["block"]
