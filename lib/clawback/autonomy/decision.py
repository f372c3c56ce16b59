"""The tier of one proposal with its reasons, and the message that presents it. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from clawback.autonomy.proposals import Proposal
from clawback.autonomy.trust import TrustProfile, get_action_class
from clawback.config.schema import TierName
from clawback.outbox.messages import Message

DecisionTier = TierName | Literal["learning", "none"]


@dataclass(slots=True)
class Decision:
    item: Proposal
    tier: DecisionTier
    reasons: tuple[str, ...]
    domains: Sequence[str]  # the item's domains, its own first
    status: str = ""  # the output field `fate`; empty until the item is handled

    @property
    def pair(self) -> tuple[str, str]:
        return self.domains[0], get_action_class(self.domains[0], self.item.type)

    def lower_tier(self, tier: DecisionTier, reason: str, status: str = "") -> None:
        self.tier, self.reasons, self.status = tier, (*self.reasons, reason), status


def decide_tier(item: Proposal, trust: TrustProfile, domains: Sequence[str] = ()) -> Decision:
    """Return the tier from `trust`, capped by the fields of `item`. `domains` defaults to those matched in its text."""
    domains = domains or trust.domains.classify_item(item.full_text, item.trust_domain)
    if item.expires_at and item.expires_at <= trust.now:
        return Decision(item, "none", ("its time has passed",), domains, "expired")
    if get_proposal_expiry(item, trust) <= trust.now:
        expiry_days = trust.config.autonomy.proposal_expiry_days
        return Decision(item, "none", (f"it expired, as proposals do after {expiry_days:g} days",), domains, "expired")
    effective_tier = trust.get_effective_tier(domains, item.type)
    decision = Decision(item, effective_tier.tier, effective_tier.reasons, domains)
    if item.grade == "hunch" and decision.tier in ("act", "propose"):
        decision.lower_tier("explore", "a hunch is only explored")
    if decision.tier == "act" and (denial_reason := _get_denial_reason(item)):
        decision.lower_tier("propose", denial_reason)
    return decision


def get_proposal_expiry(item: Proposal, trust: TrustProfile) -> datetime:
    return min(item.created_at, trust.now) + trust.config.autonomy.proposal_expiry


def _get_denial_reason(item: Proposal) -> str:
    if item.type != "action":
        return "only an action can be done unasked"
    if item.reversible is not True:
        return "it is not marked reversible"
    return "it may rest on outside content" if item.tainted else ""


def build_proposal_message(decision: Decision, trust: TrustProfile) -> Message:
    item, (domain, action_class) = decision.item, decision.pair
    assert decision.tier != "none"
    expiry = get_proposal_expiry(item, trust)
    return Message(
        id=item.id,
        kind=decision.tier,
        text=item.statement,
        detail=_format_detail(item),
        # A confirmed retest must not be suppressed as a duplicate of the original hypothesis.
        gist=item.detail if item.hypothesis and item.grade != "hunch" else "",
        about="" if item.hypothesis else item.about,
        priority=item.priority,
        domain=domain,
        action_class=action_class,
        pass_id=item.pass_id,
        expires_at=min(expiry, item.get_delivery_deadline() or expiry),
    )


def _format_detail(item: Proposal) -> str:
    if item.type == "audit":
        return "With your yes, I check this every Monday."
    return f"Waiting on your answer: {item.detail}" if item.type == "question" and item.detail else item.detail
