"""The commands and agent tools for trust, answers, undo, feedback and hypotheses.

Trust is read-only for the agent. Only owner commands and owner messages modify it.
"""

from typing import Annotated

import click
from pydantic import Field

from clawback.autonomy.tiers import (
    SET_USAGE,
    format_trust_profile,
    list_tier_sentences,
    list_trust_rows,
    reset_trust_entries,
    set_tier,
)
from clawback.autonomy.trust import load_trust
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import CaseFolded
from clawback.interface.actions import ActionResult, Caller, Params, Positional, define_action
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import ITEM_KINDS, ItemAnswer
from clawback.text.formatting import format_count, format_suggestion, truncate_line
lazy from clawback.autonomy.acts import UNDO_PERIOD, find_act, read_acts, undo_act
lazy from clawback.autonomy.answers import apply_typed_answers, present_open_items, record_answer
lazy from clawback.autonomy.feedback import submit_feedback_command
lazy from clawback.autonomy.hypotheses import (
    Hypothesis,
    HypothesisVerdict,
    edit_hypotheses,
    find_hypotheses,
    read_live_hypotheses,
)
lazy from clawback.autonomy.proposals import read_outcomes, resolve_outcome
lazy from clawback.model.prompts import add_quoting_notice, quote_untrusted_text
lazy from clawback.outbox.store import edit_outbox, read_outbox, withdraw_messages, withdraw_related_messages


class SetParams(Params):
    words: Annotated[list[str], Positional("DOMAIN [CLASS] TIER")] = []


class ResetParams(Params):
    words: Annotated[list[str], Positional("DOMAIN [CLASS]")] = []


@define_action(command="clawback trust show", chat=("clawback trust", "sapience"), agent_command="trust", writes=False)
def show_trust(ctx: Context, caller: Caller) -> ActionResult:
    """Show how far the agent may go unasked."""
    trust = load_trust(ctx)
    rows = list_trust_rows(trust)
    if caller.interface == "shell":
        return ActionResult(format_trust_profile(trust), rows)
    pairs = [(row["domain"], row["action_class"]) for row in rows if row["in_force"] != "unused"]
    lines = list_tier_sentences(trust, pairs, subject="I") or ["I do nothing unasked: I wait for your yes."]
    return ActionResult(
        "\n".join([*lines, 'To change that, tell me, as in "always ask before you touch my calendar".'])
    )


@define_action(
    command="clawback trust set", chat=("clawback trust set", "sapience set"), private=False, owner_only=True
)
def set_trust(ctx: Context, params: SetParams, caller: Caller) -> ActionResult:
    """Set a tier.

    CLASS is action (the default), audit, observation or question. TIER is act, propose, ask or explore.
    """
    if caller.interface == "shell" and len(params.words) not in (2, 3):
        raise click.UsageError(f"Give {SET_USAGE}")
    row, text = set_tier(ctx, params.words)
    return ActionResult(text, [row])


@define_action(command="clawback trust reset", chat="clawback trust reset", owner_only=True)
def reset_trust(ctx: Context, params: ResetParams) -> ActionResult:
    """Delete what is known of a domain, or of one of its classes."""
    entries = reset_trust_entries(ctx, params.words)
    verb = "would start" if ctx.dry_run else "starts"
    records = [{"domain": entry.domain, "action_class": entry.action_class, "reset": True} for entry in entries]
    return ActionResult("\n".join(f"{' '.join(entry.pair)} {verb} afresh." for entry in entries), records)


class OutcomeParams(Params):
    """The item's own domain and class count. These two are accepted because the notes of Sapience pass them."""

    proposal_id: str
    outcome: ItemAnswer
    domain: str | None = None
    action_class: str | None = None


def _has_open_item(ctx: Context) -> bool:
    return any(
        message.kind in ITEM_KINDS and not (message.answered_at or message.has_expired(ctx.now))
        for message in read_outbox(ctx).letters.values()
    )


def _has_undoable_act(ctx: Context) -> bool:
    return any(not act.undone_at for act in read_acts(ctx, ctx.now - UNDO_PERIOD))


@define_action("Record the owner's answer to a [SAPIENCE] item.", tool="record_outcome", is_offered=_has_open_item)
def record_outcome(ctx: Context, params: OutcomeParams) -> ActionResult:
    """Close the item `proposal_id`. Trust changes only when `take-feedback` reads the owner's answer."""
    proposal_id, outcomes = params.proposal_id.strip(), read_outcomes(ctx)
    with edit_outbox(ctx) as outbox:
        messages_by_id = {
            message.id: message for message in outbox.letters.values() if message.kind in ITEM_KINDS | {"act_result"}
        }
        message = messages_by_id.get(proposal_id)
        if not message and proposal_id not in outcomes:
            suggestion = format_suggestion(proposal_id, [*messages_by_id, *outcomes][-500:], 3)
            raise ClawbackError(f"There is no item {proposal_id!r}.{suggestion}")
        if proposal_id in outcomes and outcomes[proposal_id].state != "pending":
            return ActionResult(f"Nothing changed: that item is already {outcomes[proposal_id].state}.")
        if message and message.answered_at:
            return ActionResult("Nothing changed: that item already has an outcome.")
        if message:
            message.answered_at, message.dismissed = ctx.now, params.outcome == "rejected"
            withdraw_related_messages(ctx, outbox, message)
    resolve_outcome(ctx, proposal_id, params.outcome)
    return ActionResult(f"Recorded as {params.outcome}.")


class UndoActParams(Params):
    match: Annotated[str, Positional("WORDS")] = Field(
        "", max_length=500, description="Its id or words. Default: the latest"
    )


@define_action(
    "Undo what was done unasked. Relay the result.", chat="sapience undo", tool="undo_act", is_offered=_has_undoable_act
)
def undo_matching_act(ctx: Context, params: UndoActParams) -> ActionResult:
    """Undo the act that matches `params.match`, and record a correction, which can only lower trust."""
    act_id = find_act(ctx, params.match).item.id
    undo_summary = undo_act(ctx, act_id)
    tier_summary = record_answer(ctx, act_id, "corrected") if act_id in read_outbox(ctx).letters else ""
    return ActionResult(f"{undo_summary} {tier_summary}".strip())


class TextParams(Params):
    text: Annotated[str, Positional()] = ""


@define_action(chat=("clawback feedback", "clawback remember", "feedback"), private=False)
def give_feedback(ctx: Context, params: TextParams) -> ActionResult:
    """Tell the agent how you want things."""
    return ActionResult(submit_feedback_command(ctx, params.text))


@define_action(chat="clawback questions", agent_command="questions", writes=False)
def list_questions(ctx: Context, caller: Caller) -> ActionResult:
    """List what waits for the owner's answer, with each item's number."""
    return present_open_items(ctx, includes_held=caller.interface == "chat")


@define_action(chat="clawback yes")
def answer_yes(ctx: Context, params: TextParams) -> ActionResult:
    """Answer questions, as in `yes 1 no 2`."""
    return apply_typed_answers(ctx, f"yes {params.text}")


@define_action(chat="clawback no")
def answer_no(ctx: Context, params: TextParams) -> ActionResult:
    """Answer questions, as in `no 1 yes 2`."""
    return apply_typed_answers(ctx, f"no {params.text}")


class ResolveParams(Params):
    match: str = Field(min_length=1, max_length=500, description="An id, or words that its text holds.")
    verdict: Annotated[HypothesisVerdict, CaseFolded]
    note: str = Field(max_length=2000)

    @classmethod
    def _keeps_blank(cls, field_name: str) -> bool:
        return field_name == "note"


def _has_hypothesis(ctx: Context) -> bool:
    return bool(read_live_hypotheses(ctx))


@define_action(tool="hypothesis_list", is_offered=_has_hypothesis, also_for=("cron", "heartbeat"), writes=False)
def list_hypotheses(ctx: Context) -> ActionResult:
    """List the hunches being tracked."""
    hypotheses = read_live_hypotheses(ctx)
    return ActionResult(
        add_quoting_notice(quote_untrusted_text("\n".join(map(_format_hypothesis, hypotheses))))
        if hypotheses
        else "There are no live hypotheses."
    )


@define_action(tool="hypothesis_resolve", is_offered=_has_hypothesis)
def resolve_hypotheses(ctx: Context, params: ResolveParams) -> ActionResult:
    """Settle tracked hunches."""
    with edit_hypotheses(ctx) as hypotheses:
        matches = find_hypotheses(hypotheses, params.match)
        if not matches:
            excerpts = [
                truncate_line(hypothesis.text, 80) for hypothesis in hypotheses if hypothesis.status != "refuted"
            ]
            raise ClawbackError(
                f"No unrefuted hypothesis matches {params.match!r}.{format_suggestion(params.match, excerpts, 3)}"
            )
        for hypothesis in matches:
            hypothesis.record_verdict(params.verdict, params.note, ctx.now)
    if params.verdict == "refuted":
        withdraw_messages(ctx, [message_id for hypothesis in matches for message_id in hypothesis.items])
    log_initiative_event(
        ctx, "sapience", "hypotheses_resolved", verdict=params.verdict, ids=[hypothesis.id for hypothesis in matches]
    )
    return ActionResult(f"Recorded as {params.verdict}: {format_count(len(matches), 'hypothesis', 'hypotheses')}.")


def _format_hypothesis(hypothesis: Hypothesis) -> str:
    status = hypothesis.status if hypothesis.is_corroborated else "open, uncorroborated"
    occurrence_text = format_count(hypothesis.sightings, "sighting")
    last_test_text = f" Last test: {truncate_line(hypothesis.evidence[-1].note, 200)}" if hypothesis.evidence else ""
    return f"- {hypothesis.id} ({status}; {occurrence_text}): {truncate_line(hypothesis.text, 300)}{last_test_text}"
