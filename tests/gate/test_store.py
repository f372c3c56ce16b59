"""Validation of checks, and deletion of a conversation's records."""

from datetime import timedelta

import pytest
from pydantic import ValidationError

from clawback.gate.store import RULES, Check, delete_conversation
from tests.support.gate import PUSH_CHECK, build_instruction_transcript, list_notices
from tests.support.home import NOW
from tests.support.reader import read_transcript


def test_deletes_only_rules_of_given_conversation(client):
    transcripts = []
    for day_offset, instruction in enumerate(["Thanks. Never push to main.", "Never use sudo."]):
        transcripts.append(build_instruction_transcript(instruction, start=NOW + timedelta(days=day_offset)))
        client.restart_gate(now=transcripts[-1].parse_turns()[0].started)
        client.send_message(instruction)
        client.run_catch_up()
    assert delete_conversation(client.ctx, transcripts[0].parse_turns()) == ["r1"]
    assert [rule.id for rule in RULES.read_state(client.ctx).rules] == ["r2"]
    stored_text = str(client.home.read_files())
    assert "Never use sudo" in stored_text and "push to main" not in stored_text


def test_deletes_drafted_rules_of_conversation(client):
    transcript = build_instruction_transcript("Nunca faça push na main.")
    item = {"text": "Proibido enviar para main.", "quote": "Nunca faça push", "checks": [PUSH_CHECK]}
    read_transcript(client.home, transcript, rules=[item])
    client.run_catch_up()
    assert delete_conversation(client.ctx, transcript.parse_turns()) == ["r1"]
    assert list_notices(client) == [""]


@pytest.mark.parametrize(
    "check",
    [{}, {"tool": "*"}, {"paths": ["/"]}, {"command": ["*"]}, {"command": ["git push"]}, {"regex": "(a+)+"}],
)
def test_rejects_invalid_or_unbounded_check(check):
    with pytest.raises(ValidationError):
        Check(**check)
