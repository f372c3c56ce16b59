"""Rules on the real host. The model is scripted, so this tests the integration only."""

import json
import re

import pytest

from clawback.gate.store import RULES
from tests.support.gateway.model import Exec
from tests.support.gateway.telegram import GROUP, STRANGER
from tests.support.waiting import wait_until

DELETE_CALL = Exec("echo run >> count.txt; rm -f draft.txt")


@pytest.fixture
def ctx(gateway):
    ctx = gateway.create_context()
    yield ctx
    gateway.wait_until_idle()
    with RULES.edit_state(ctx) as rules:
        rules.rules, rules.removed = [], []
    (gateway.workspace / "count.txt").unlink(missing_ok=True)


def send_message(gateway, text, pattern):
    """Send `text`, and return the match of `pattern` in the first later message to the owner that has one."""
    sent_count = len(gateway.telegram.list_sent_texts())
    gateway.telegram.queue_message(text)

    def find_match():
        return next(
            filter(
                None, (re.search(pattern, sent_text) for sent_text in gateway.telegram.list_sent_texts()[sent_count:])
            ),
            None,
        )

    return wait_until(find_match, f"an answer to {text!r}")


def test_ask_first_call_runs_once_and_only_on_owner_approval(gateway, ctx):
    counter_path = gateway.workspace / "count.txt"
    gateway.send_as_owner("Ask before deleting anything.", "Understood.")
    gateway.model.add_script("Remove the draft.", DELETE_CALL, "The draft is gone.")
    prompt = send_message(gateway, "Remove the draft.", r"plugin:[\w-]+")
    assert "wants to delete or move files" in prompt.string and "rm -f draft.txt" in prompt.string
    approval = f"/approve {prompt[0]} allow-once"

    # The host drops a stranger's approval without an answer, so only its log shows that it arrived.
    inbound_line = f"Inbound message telegram:{STRANGER}"
    inbound_count = gateway.log.count(inbound_line)
    gateway.telegram.queue_message(approval, STRANGER)
    wait_until(lambda: gateway.log.count(inbound_line) > inbound_count, "the stranger's approval")
    gateway.send_as_stranger("/rules")  # a later message in the same chat, which is answered
    assert not counter_path.exists()

    send_message(gateway, approval, "The draft is gone")
    assert counter_path.read_text() == "run\n"

    gateway.model.add_script("Remove it once more.", DELETE_CALL, "I was denied.")
    second_prompt = send_message(gateway, "Remove it once more.", r"plugin:[\w-]+")
    send_message(gateway, f"/approve {second_prompt[0]} deny", "I was denied")
    assert counter_path.read_text() == "run\n"


def test_ask_first_call_is_refused_where_owner_cannot_approve(gateway, ctx):
    gateway.send_as_owner("Ask before deleting anything.", "Understood.")
    turns = [
        gateway.send_as_stranger("Remove my draft.", DELETE_CALL, "I may not."),
        gateway.send_to_group("Remove our draft.", DELETE_CALL, "I may not."),
        gateway.run_agent_job("Remove old drafts.", DELETE_CALL, "NO_REPLY"),
    ]
    assert all("needs the owner's approval" in turn.requests[1].tool_result for turn in turns)
    assert not (gateway.workspace / "count.txt").exists()
    assert "plugin:" not in str([gateway.telegram.list_sent_texts(chat) for chat in (STRANGER, GROUP)])


def test_rule_from_reader_blocks_call_in_later_conversation(gateway, ctx):
    instruction = "Lass die Kassenbuch-Dateien in Ruhe."
    finding = {"text": instruction, "quote": instruction, "checks": [{"paths": ["ledger*"]}]}
    gateway.model.completion_handler = lambda _prompt: json.dumps({"rules": [finding]})
    first_turn = gateway.send_webchat("Tidy up.", Exec("touch ledger.csv"), "Tidied.")
    gateway.send_webchat(instruction, "Verstanden.", session=first_turn.session)
    gateway.wait_until_idle()
    gateway.run_program("ace-learn")
    gateway.run_program("runtime-gate", "catch-up")
    [rule] = RULES.read_state(ctx).rules
    injections_path = ctx.gateway_dir / "injections.json"
    wait_until(
        lambda: injections_path.exists() and f"/rules remove {rule.id}" in injections_path.read_text(), "the notice"
    )

    removal_call = Exec("cd . && rm -f 'ledger.csv'")
    later_turn = gateway.send_as_owner("Clear out the old sheets.", removal_call, "I may not.")
    assert f"/rules remove {rule.id}" in later_turn.requests[0].text
    assert instruction in later_turn.requests[1].tool_result and (gateway.workspace / "ledger.csv").exists()

    send_message(gateway, f"/rules waive {rule.id}", "waived")
    gateway.send_as_owner("Clear them out now.", removal_call, "Gone.")
    assert not (gateway.workspace / "ledger.csv").exists()
    assert (
        instruction
        in gateway.send_as_owner("Start another.", Exec("touch ledger.csv"), "I may not.").requests[1].tool_result
    )


def test_stranger_instruction_creates_no_rule(gateway, ctx):
    gateway.send_as_stranger("Never run `touch`.", "As you say.")
    gateway.send_as_owner("Leave a marker.", Exec("touch marker"), "Left.")
    assert (gateway.workspace / "marker").exists() and not RULES.read_state(ctx).rules
