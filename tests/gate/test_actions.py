"""The `/rules` chat command."""

import pytest

from clawback.core.errors import ClawbackError
from tests.support.gate import (
    PUSH_COMMAND,
    list_call_actions,
    list_lesson_texts,
    send_rules_command,
)


def test_manages_rules_by_chat_command(client):
    assert "no rules" in send_rules_command(client, "")
    assert "r1 now blocks `git push` with `main`" in send_rules_command(client, "add never push to main")
    assert "never push to main" in send_rules_command(client, "list")
    with pytest.raises(ClawbackError, match="direct chat"):
        send_rules_command(client, "", session="agent:main:telegram:group:-500")
    for arguments, is_owner, expected_error in [
        ("remove r1", False, "Only the owner"),
        ("remove r9", True, "The rules are r1"),
        ("add Never spend more than 50 euros.", True, "cannot be enforced.*kept as a lesson"),
        ("add " + "word " * 200, True, "at most 500"),
        ("yes", True, "No question"),
        ("frobnicate", True, "you can write: add, list"),
    ]:
        with pytest.raises(ClawbackError, match=expected_error):
            send_rules_command(client, arguments, owner=is_owner)
    assert (list_call_actions(client, PUSH_COMMAND), list_lesson_texts(client)) == (
        ["block"],
        ["Never spend more than 50 euros."],
    )
    send_rules_command(client, "remove r1")
    assert list_call_actions(client, PUSH_COMMAND) == ["pass"]
