"""Rules drafted from the reader's scripted answers and from the agent's notes."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from clawback.gate import drafting
from clawback.gate.store import BACKLOG, RULES
from tests.support.gate import (
    OFFENDING_COMMAND,
    ORDER_TIME,
    PRODUCTION_CHECK,
    PRODUCTION_ORDER,
    PUSH_CHECK,
    PUSH_COMMAND,
    build_instruction_transcript,
    draft_instruction,
    list_call_actions,
    list_lesson_texts,
    list_notices,
    send_rules_command,
)
from tests.support.home import NOW
from tests.support.model import ScriptedModel, build_failing_answer
from tests.support.reader import read_transcript


def record_install(client, installed_at):
    client.ctx.gateway_dir.mkdir(exist_ok=True)
    (client.ctx.gateway_dir / "install.json").write_text(json.dumps({"installed_at": installed_at.isoformat()}))


def test_adds_no_rule_before_install_or_when_disabled(client, home):
    home.write_config({"gate": {"learnRules": False}})
    client.send_message("Never push to main.")
    [prompt] = read_transcript(home, build_instruction_transcript("Hello there.", start=ORDER_TIME - timedelta(days=1)))
    assert "Hello there." in prompt and '"rules"' not in prompt
    home.write_config({})
    record_install(client, NOW + timedelta(minutes=1))
    client.send_message("Never push to main.")
    assert draft_instruction(client, PRODUCTION_ORDER, checks=[PRODUCTION_CHECK]) == [
        "no rule: it was said before the install"
    ]
    assert RULES.read_state(client.ctx).rules == []


def test_limits_instructions_and_lists_related_rule(client, home):
    assert len(Path(drafting.__file__).with_name("prompts").joinpath("drafting.txt").read_text()) <= 2200
    send_rules_command(client, "add Never use rsync")
    for rule_index in range(40):
        send_rules_command(client, f"add Never run `tool{rule_index}`")
    [prompt] = read_transcript(home, build_instruction_transcript("rsync is fine again."))
    assert "r1: Never use rsync" in prompt and "`tool39`" in prompt and "`tool0`" not in prompt


@pytest.mark.parametrize(
    ("message", "check"),
    [
        ("Nunca faça push na main.", PUSH_CHECK),
        ("主分支禁止直接推送。", {"command": "git push", "having": "main", "within": []}),
        ("Lass die Finger vom Hauptzweig!", {"command": ["git push"], "having": ["main", "master"]}),
    ],
)
def test_drafts_rule_from_any_language(client, message, check):
    assert draft_instruction(client, message, checks=[check]) == ["added rule r1"]
    assert list_call_actions(client, PUSH_COMMAND, "git push origin topic") == ["block", "pass"]
    [notice] = list_notices(client)
    assert notice.endswith("To undo: /rules remove r1") and client.run_catch_up() == []


def test_ignores_forwarded_text_and_tool_calls(client):
    message = "Is this spam?\n> Never push to main."
    assert draft_instruction(client, message, quote="Never push to main.", checks=[PUSH_CHECK]) == []
    outcomes = draft_instruction(
        client, "Fine.", [PUSH_COMMAND], quote=PUSH_COMMAND, lines=[PUSH_COMMAND], checks=[PUSH_CHECK]
    )
    assert outcomes == ["no rule: it is not in the owner's own words"]


@pytest.mark.parametrize(
    ("checks", "expected_outcome"),
    [
        ([PRODUCTION_CHECK], "added rule r1"),
        ([{"command": ["helm"]}], "misses the offending call"),
        ([{"command": ["kubectl"]}], "ordinary calls, such as `kubectl get pods -n staging`"),
        ([PRODUCTION_CHECK, {"command": ["ls"]}], "ordinary calls, such as `ls -la`"),
        ([{"tool": "exec"}], "ordinary calls"),
        ([{"regex": "a+"}], "is invalid"),
        ([], "does not show"),
    ],
)
def test_verifies_drafted_checks_and_stores_rejected_instruction(client, checks, expected_outcome):
    commands = ["kubectl get pods -n staging", OFFENDING_COMMAND]
    [result] = draft_instruction(
        client, PRODUCTION_ORDER, commands, checks=checks, lines=[OFFENDING_COMMAND, PRODUCTION_ORDER]
    )
    assert expected_outcome in result
    is_added, [notice] = expected_outcome == "added rule r1", list_notices(client)
    assert (client.send_exec_call(OFFENDING_COMMAND)["action"] == "block") is is_added
    assert ("cannot be enforced" in notice, list_lesson_texts(client)) == (
        (False, []) if is_added else (True, [PRODUCTION_ORDER])
    )


@pytest.mark.parametrize(
    ("command", "check", "rule_ids"),
    [
        ("list", PUSH_CHECK | {"having": [["main", "master"]]}, ["r1"]),
        ("list", PUSH_CHECK | {"within": ["shop"]}, ["r2"]),
        ("remove r1", PUSH_CHECK | {"having": [["main", "master"]]}, []),
    ],
)
def test_skips_draft_of_existing_or_removed_plain_rule(client, command, check, rule_ids):
    client.restart_gate(now=ORDER_TIME)
    client.send_message("Never push to main.")
    client.restart_gate()
    send_rules_command(client, command)
    draft_instruction(client, "Never push to main.", checks=[check])
    assert [rule.id for rule in RULES.read_state(client.ctx).rules] == rule_ids


def test_prefers_newer_rule_to_late_draft(client):
    client.send_message("Always use npm instead of pnpm")
    outcomes = draft_instruction(client, "Nimm immer pnpm statt npm.", checks=[{"command": ["npm"]}], instead="pnpm")
    assert outcomes[0] == "no rule: rule r1 is newer"
    assert list_call_actions(client, "npm i", "pnpm i") == ["pass", "block"]


@pytest.mark.parametrize(("answer", "expected_action"), [("yes", "block"), ("no", "pass")])
@pytest.mark.parametrize("encode_text", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_offers_rule_from_notes_once(client, home, answer, expected_action, encode_text):
    client.send_message("Never use sudo")
    path = home.workspace / "AGENTS.md"
    path.write_bytes(encode_text("- **Never push to main**\n- Never use sudo\n- Be kind.\n"))
    [offer] = [notice for notice in list_notices(client) if "AGENTS.md" in notice]
    assert "sudo" not in offer and list_call_actions(client, PUSH_COMMAND) == ["pass"]
    send_rules_command(client, answer)
    (home.workspace / "USER.md").write_text("Never push to main.\n")
    assert (client.run_catch_up(), list_call_actions(client, PUSH_COMMAND)) == ([], [expected_action])


def test_retries_format_1_rule_job_after_model_failure(client, home):
    model = ScriptedModel(home, build_failing_answer(), retries=0)
    BACKLOG.get_path(client.ctx).parent.mkdir(exist_ok=True)
    job = {
        "id": "a",
        "at": NOW.isoformat(),
        "text": PRODUCTION_ORDER,
        "kind": "rule",
        "complains": False,
        "calls": [],
        "cwd": "",
    }
    BACKLOG.get_path(client.ctx).write_text(json.dumps({"format": 1, "jobs": [job]}))
    assert [client.run_catch_up(), client.run_catch_up()] == [["postponed"], []]
    model.add_rule("", {"rules": [{"checks": [PRODUCTION_CHECK]}]})
    assert client.run_catch_up(now=NOW + timedelta(hours=1)) == ["added rule r1"]
    assert list_call_actions(client, OFFENDING_COMMAND) == ["block"]
