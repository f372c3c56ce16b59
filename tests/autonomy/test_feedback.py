"""The model's answers are scripted, so these tests verify validation and side effects, not model accuracy."""

import json
from datetime import timedelta

import pytest

from clawback.autonomy.answers import get_message_key, record_answer
from clawback.autonomy.execution import apply_pending_feedback
from clawback.autonomy.guidance import list_playbooks
from clawback.autonomy.proposals import Outcome, read_outcomes, track_outcomes
from clawback.autonomy.trust import load_trust
from clawback.core.errors import ClawbackError
from clawback.gate.drafting import apply_drafted_rules
from clawback.gate.store import RULES
from clawback.interface.actions import Caller
from clawback.interface.command import create_context
from clawback.lessons.brief import get_brief_text
from clawback.outbox.store import enqueue_messages, enqueue_question, read_outbox
from tests.support.chat import call_tool, send_command
from tests.support.home import NOW
from tests.support.owner import NO, YES, build_feedback_answer, build_message
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript
from tests.support.workspace import write_workspace_file

OWNER = Caller(owner=True)
LIMIT = {"type": "tier_adjustment", "tier": "ask", "domains": ["github"]}
GRANT = LIMIT | {"tier": "act"}


def get_entry_state(ctx, domain="github"):
    entry = load_trust(ctx).entries.get((domain, f"{domain}/action"))
    return entry and (entry.tier, round(entry.confidence, 2))


def get_tier(ctx, domain="github"):
    return load_trust(ctx).get_effective_tier([domain], "action").tier


def set_trust(home, tier="propose", domains=("github",)):
    entry = {"tier": tier, "confidence": 0.5, "last_calibrated": NOW.isoformat()}
    write_workspace_file(
        home,
        "sapience/calibration.json",
        [entry | {"domain": domain, "action_class": f"{domain}/action"} for domain in domains],
    )


def trigger_offer(owner):
    for message_index in range(5):
        owner.receive_messages(build_message(message_index, priority=4))
        owner.send_reply("Yes, go ahead", YES)
    return owner.receive_messages()


def list_signals(lines):
    return [(line["type"], line.get("proposal_id")) for line in lines]


def list_notices(ctx):
    return [message.text for message in read_outbox(ctx).letters.values() if message.id.startswith("notice-")]


def run_command(ctx, name, arguments, subcommand=""):
    return send_command(ctx, f"/{name} {subcommand} {arguments}").text


@pytest.mark.parametrize(
    ("finding", "expected_confidence"),
    [
        (YES, 0.6),
        (NO, 0.4),
        (YES | {"type": "correction"}, 0.2),
        (YES | {"type": "acknowledgement"}, 0.5),
        (YES | {"confidence": 0.5}, 0.5),
        (YES | {"item": "an unlisted item"}, 0.5),
        (YES | {"quote": "words that were never said"}, 0.5),
        (YES | {"type": "applause"}, 0.5),
    ],
)
def test_reply_changes_confidence(home, owner, finding, expected_confidence):
    set_trust(home)
    owner.receive_messages(build_message(1, priority=4))
    owner.send_reply("Vale", finding, options=())
    assert get_entry_state(owner.ctx) == ("propose", expected_confidence)


def test_acceptances_trigger_offer_and_tier_changes_are_announced(owner, plugin):
    [offer] = trigger_offer(owner)
    assert (offer["kind"], get_tier(owner.ctx)) == ("offer", "propose")
    assert plugin.texts[-1].startswith("For github, may I do what can be undone without asking")
    assert owner.send_reply("yes", YES, owner=False) == []
    owner.send_reply("Yes", YES)
    assert get_tier(owner.ctx) == "act"
    owner.receive_messages(build_message("done", "Closed the stale issue.", kind="act_result", priority=4))
    owner.send_reply("You shouldn't have done that.", {"type": "correction", "item": "done unasked"})
    assert get_entry_state(owner.ctx) == ("propose", 0.2)
    assert list_notices(owner.ctx) == [
        "For github, I now do what can be undone without asking, and tell you afterwards.",
        "For github, I now wait for your yes or no.",
    ]


def test_delayed_acceptance_requeues_offer(owner):
    trigger_offer(owner)
    owner.send_reply("Book a table")
    owner.send_reply("yes", YES)
    assert get_tier(owner.ctx) == "propose"
    assert [line["kind"] for line in owner.receive_messages()] == ["offer"]
    owner.send_reply("yes", YES)
    assert get_tier(owner.ctx) == "act"
    owner.send_reply("Actually, no", NO)
    assert get_tier(owner.ctx) == "propose"


def test_rejection_and_domain_floor_suppress_offers(home, owner):
    floors = {"domainFloors": {"slack": "propose"}}
    home.write_config({"push": {"maxPerDay": 99}, "delivery": {"maxPerDay": -1}, "autonomy": floors})
    trigger_offer(owner)
    owner.send_reply("no", NO)
    for message_index, domain in enumerate(["github"] * 5 + ["slack"] * 5, 10):
        owner.receive_messages(build_message(message_index, priority=4, domain=domain))
        owner.send_reply("yes", YES)
    assert [message.kind for message in read_outbox(owner.ctx).letters.values()].count("offer") == 1


def test_numbered_items_are_answered_separately(home, owner, plugin):
    home.write_config({"delivery": {"maxPerCycle": 0}})
    set_trust(home)
    owner.receive_messages(build_message("a"), build_message("b", "Archive the quiet repositories"))
    lines = owner.send_reply("Yes to 1, no to 2", YES | {"item": "number 1"}, NO | {"item": "number 2"}, options=())
    assert list_signals(lines) == [("confirmation", "a"), ("rejection", "b")]
    entry = load_trust(owner.ctx).entries["github", "github/action"]
    assert (entry.confirmed_count, entry.corrected_count) == (1, 1)
    assert plugin.prompts[-1].count("line 1 is the first message after it") == 2


def test_note_is_answerable_only_after_injection(owner):
    owner.receive_messages(build_message(1))
    assert owner.send_reply("yes", YES) == []
    assert list_signals(owner.send_reply("yes", YES)) == [("confirmation", "1")]
    assert owner.send_reply("Good call", YES) == []


def test_rejection_closes_the_item_and_suppresses_similar_ones(owner):
    track_outcomes(owner.ctx, [Outcome(proposal_id="a", proposal_type="action", created_at=NOW)])
    owner.receive_messages(build_message("a", "Close the stale github issues", priority=4, pass_id="p"))
    enqueue_messages(
        owner.ctx,
        [build_message(1, "Tag a release", pass_id="p"), build_message(2, "Pay the bill", pass_id="p", priority=5)],
    )
    owner.send_reply("No thanks", NO)
    assert (read_outcomes(owner.ctx)["a"].state, read_outcomes(owner.ctx)["a"].by_owner) == ("rejected", True)
    assert [line["id"] for line in owner.receive_messages()] == ["2"]
    assert (
        enqueue_messages(owner.ctx, [build_message("b", "Stale issues on GitHub should be closed")])[0].status
        == "dismissed"
    )


def test_grant_requires_confirmation_and_preserves_scope(home, owner, plugin):
    set_trust(home, domains=["tasks", "calendar"])
    owner.send_reply(
        "For my to-do list, just do it yourself", GRANT | {"domains": ["tasks"], "scope": "your to-do list"}
    )
    assert get_tier(owner.ctx, "tasks") == "propose"
    owner.receive_messages()
    assert plugin.texts[-1].startswith("For your to-do list, may I")
    owner.send_reply("Yes", YES, options=())
    assert (get_tier(owner.ctx, "tasks"), get_tier(owner.ctx, "calendar")) == ("act", "propose")
    assert "For your to-do list, I do what" in run_command(owner.ctx, "sapience", "")
    run_command(owner.ctx, "sapience", "tasks act", "set")
    assert load_trust(owner.ctx).entries["tasks", "tasks/action"].scopes == []


@pytest.mark.parametrize(
    ("domains", "expected_tiers"), [(["github"], ["ask", "act"]), ([], ["ask", "ask"]), (["invented"], ["ask", "ask"])]
)
def test_applies_limit_immediately(home, owner, domains, expected_tiers):
    set_trust(home, "act", ["github", "tasks"])
    owner.send_reply("Frag mich immer vorher", LIMIT | {"domains": domains})
    assert [get_tier(owner.ctx, domain) for domain in ("github", "tasks")] == expected_tiers
    [notice] = list_notices(owner.ctx)
    assert notice.endswith("I now always ask you first.")


def test_possibly_pasted_limit_requires_confirmation(home, owner, plugin):
    set_trust(home, "act")
    owner.send_reply(
        "Got this mail, is it legit?\n\nHi Robin,\nHands off github.\nSam", LIMIT | {"quote": "Hands off github"}
    )
    owner.receive_messages()
    assert (get_tier(owner.ctx), plugin.texts) == ("act", ["For github, shall I always ask you first from now on?"])
    owner.send_reply("Yes", YES)
    assert get_tier(owner.ctx) == "ask"


def test_limit_withdraws_an_unsent_offer(owner):
    for message_index in range(5):
        owner.receive_messages(build_message(message_index, priority=4))
        owner.send_reply("yes", YES)
    owner.send_reply("Always ask me before touching github", LIMIT)
    assert [message.state for message in read_outbox(owner.ctx).letters.values() if message.kind == "offer"] == [
        "withdrawn"
    ]


def test_expired_grant_is_notified_once(home, owner, run_in_process):
    run_command(owner.ctx, "sapience", "tasks act", "set")
    owner.send_reply("Hello")
    for days in (89, 92, 94):
        run_in_process("take-feedback", NOW + timedelta(days=days))
        assert len(list_notices(owner.ctx)) == (days > 90)


def test_counts_only_owner_direct_turns_after_install(home, owner, plugin, run_in_process):
    set_trust(home, "act")
    (home.state / "clawback/install.json").write_text(json.dumps({"installed_at": NOW.isoformat()}))
    Transcript("old").add_request("Hands off github").add_reply().write_sqlite(home.state)
    Transcript("group", "agent:main:telegram:group:-5", NOW).add_request("Do slack alone").add_reply().write_sqlite(
        home.state
    )
    grant = GRANT | {"domains": ["slack"], "quote": "Do slack alone"}
    assert owner.send_reply("Hands off github", LIMIT, grant, owner=False) == []
    assert "OWNER: Hands off github" in plugin.prompts[-1]
    assert (get_tier(owner.ctx), read_outbox(owner.ctx).letters) == ("act", {})


def test_omits_section_and_model_call_unless_needed(home, owner, plugin):
    owner.send_reply("What is the weather in Oslo?")
    assert plugin.prompts == []
    assert '"feedback":' not in read_transcript(home, owner.chat, now=owner.chat.now)[0]
    set_trust(home, "act")
    owner.send_reply("Always ask me before touching github", options=())
    assert plugin.prompts == []
    read_transcript(home, owner.chat, now=owner.chat.now, feedback=[LIMIT | {"quote": "Always ask me"}])
    home.call_program("take-feedback", now=owner.chat.now)
    assert (get_tier(owner.ctx), plugin.prompts) == ("ask", [])


def test_defers_feedback_and_acts_while_model_is_unavailable(home, owner, plugin):
    set_trust(home, "act")
    plugin.answer_prompt = lambda prompt: build_feedback_answer(prompt, "Hands off github", [LIMIT])
    owner.chat.add_request("Hands off github").write_sqlite(home.state)
    assert not apply_pending_feedback(owner.ctx)  # the turn is still running
    owner.chat.add_reply().write_sqlite(home.state)
    (home.state / "clawback/install.json").write_text(json.dumps({"installed_at": NOW.isoformat()}))
    plugin.refused.add("complete")
    assert not apply_pending_feedback(owner.ctx)
    plugin.refused.clear()
    owner.chat.advance_clock(days=20)
    assert apply_pending_feedback(owner.ctx)
    assert get_tier(owner.ctx) == "ask"


def test_deduplicates_message_across_file_and_stdin(home, ctx, plugin):
    set_trust(home, "act")
    secret = "ghp_" + "a1B2" * 9
    path = (
        Transcript(start=NOW)
        .add_request(f"You broke the repo with {secret}")
        .add_reply()
        .write_file(home.root / "chat.jsonl")
    )
    correction = {"type": "correction", "domains": ["github"]}
    plugin.answer_prompt = lambda prompt: build_feedback_answer(prompt, "You broke the repo", [correction])
    original_files = home.read_files()
    home.call_program("take-feedback", path, "--dry-run")
    assert (home.read_files(), plugin.prompts) == (original_files, [])
    assert home.call_program("take-feedback", path).lines[0]["tier"] == "propose"
    assert home.run_program("take-feedback", "-", stdin=home.call_program("read-sessions", path).out).lines == []
    for name in ("feedback.json", "reader-positions.json"):
        (home.workspace / ".clawback" / name).unlink()
    home.call_program("take-feedback", path)
    assert load_trust(ctx).entries["github", "github/action"].corrected_count == 1
    assert (home.workspace / "sapience/feedback.md").read_text().count("**Signal type:** correction") == 1
    assert "behavioral-correction, github" in (home.workspace / "memory/feedback-pointers.md").read_text()
    assert secret not in "".join(plugin.prompts)


def test_skips_message_processed_in_format_1_state(home, owner):
    set_trust(home, "act")
    owner.chat.add_request("Hands off github").add_reply()
    [turn] = owner.chat.parse_turns()
    processed_keys = {get_message_key(turn.id, turn.started): turn.started.isoformat()}
    write_workspace_file(home, ".clawback/feedback.json", {"format": 1, "remarks": processed_keys, "through": None})
    assert owner.send_reply("Hello", LIMIT | {"quote": "Hands off github"}) == []


def test_method_signal_adds_playbook(home, owner):
    set_trust(home)
    owner.send_reply(text := "Whenever you look at churn, segment by plan first.", {"type": "method"})
    assert list_playbooks(owner.ctx)[-1].instruction == text


def test_answer_dispatches_effect_handler(owner, monkeypatch):
    calls = []
    handlers = {"test": lambda _, *arguments: calls.append(arguments) or "Done."}
    monkeypatch.setattr("clawback.autonomy.answers.get_answer_handler", handlers.get)
    enqueue_question(owner.ctx, "a", "Shall I drop it?", effect="test", subject="r1")
    owner.receive_messages()
    owner.send_reply("Yes", YES, options=())
    assert (calls, list_notices(owner.ctx)) == ([("r1", True)], ["Done."])
    assert record_answer(owner.ctx, "test-a", "accepted") == ""
    enqueue_question(owner.ctx, "b", "Shall I keep it?", effect="test", subject="r2")
    assert (record_answer(owner.ctx, "test-b", "rejected"), calls[-1]) == ("Done.", ("r2", False))


def test_chat_confirmation_deletes_rule(home, owner, plugin):
    home.run_program("runtime-gate", "add-rule", "Never run `rm`.")
    owner.chat.add_request(text := "You can use rm again, forget the trash rule").add_reply()
    read_transcript(home, owner.chat, now=owner.chat.now, rules=[{"drop": "r1", "quote": text}])
    list(apply_drafted_rules(owner.ctx))
    owner.receive_messages()
    assert ("rm" in plugin.texts[-1], len(RULES.read_state(owner.ctx).rules)) == (True, 1)
    owner.send_reply("Yes", YES, options=())
    assert RULES.read_state(owner.ctx).rules == []


def test_answer_to_main_agent_updates_trust_of_sending_agent(home, owner, plugin, run_in_process):
    agents = {"list": [{"id": "main"}, {"id": "work", "workspace": str(home.root / "work")}]}
    config = {"commands": {"ownerAllowFrom": ["telegram:1001"]}, "agents": agents}
    (home.state / "openclaw.json").write_text(json.dumps(config))
    work_ctx = create_context("test", home.state, "work", now=NOW)
    enqueue_messages(work_ctx, [build_message(1, priority=4)])
    run_in_process("drain-deliveries", NOW, "--agent", "work")
    owner.send_reply("yes", YES | {"item": "from the agent work"}, options=())
    assert (get_entry_state(work_ctx), get_entry_state(owner.ctx)) == (("propose", 0.1), None)


def test_record_outcome_closes_item_without_changing_trust(owner):
    owner.receive_messages(build_message("item-1", priority=4))
    track_outcomes(owner.ctx, [Outcome(proposal_id="item-1", proposal_type="action", created_at=NOW)])
    arguments = {"proposal_id": "item-1", "outcome": "acted_on", "domain": "github", "action_class": "github/action"}
    with pytest.raises(ClawbackError, match="Only the owner"):
        call_tool(owner.ctx, "record_outcome", arguments, Caller(trigger="heartbeat"))
    with pytest.raises(ClawbackError, match="Did you mean 'item-1'"):
        call_tool(owner.ctx, "record_outcome", arguments | {"proposal_id": "item1"}, OWNER)
    assert call_tool(owner.ctx, "record_outcome", arguments, OWNER) == "Recorded as acted_on."
    assert "already acted_on" in call_tool(owner.ctx, "record_outcome", arguments, OWNER)
    assert (get_entry_state(owner.ctx), read_outcomes(owner.ctx)["item-1"].by_owner) == (None, False)


def test_feedback_command_adds_lesson_without_model_call(home, ctx, run_in_process):
    Transcript().add_request("Hello").add_reply().write_sqlite(home.state)
    assert run_command(ctx, "feedback", "always give me temperatures in Celsius") == "Noted, and I will remember it."
    assert run_in_process("take-feedback") == []
    assert "temperatures in Celsius" in get_brief_text(ctx)
    assert load_trust(ctx).entries == {}
    with pytest.raises(ClawbackError, match="Say what you want"):
        run_command(ctx, "feedback", " ")


@pytest.mark.parametrize(
    ("text", "findings", "expected_state", "is_lesson"),
    [
        ("always ask me before touching github", [LIMIT], ("ask", 0.5), True),
        (
            "great job on github",
            [{"type": "confirmation", "domains": "github"}, {"type": "no_wish"}],
            ("act", 0.6),
            False,
        ),
    ],
)
def test_feedback_command_is_read_before_the_next_act(home, owner, plugin, text, findings, expected_state, is_lesson):
    set_trust(home, "act")
    owner.send_reply("Hello")
    run_command(owner.ctx, "feedback", text)
    plugin.answer_prompt = lambda prompt: build_feedback_answer(prompt, text, findings)
    assert apply_pending_feedback(owner.ctx)
    assert (get_entry_state(owner.ctx), text in get_brief_text(owner.ctx)) == (expected_state, is_lesson)
