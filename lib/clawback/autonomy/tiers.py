"""The user interface of tiers: profile formatting, set and reset commands, change summaries and tier offers."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from clawback.autonomy.trust import (
    DOMAIN_NAME_PATTERN,
    GENERAL_DOMAIN,
    TrustChange,
    TrustEntry,
    TrustKey,
    TrustProfile,
    change_trust,
    describe_domain,
    get_action_class,
    get_action_pair,
    get_calibration_file,
    is_more_permissive,
    load_trust,
)
from clawback.config.schema import TIERS, TierName
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import normalize_name
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message
from clawback.outbox.store import QUESTION_LIFETIME, enqueue_messages, enqueue_notice, withdraw_matching_messages
from clawback.text.formatting import format_suggestion
from clawback.text.strings import compute_digest

ITEM_TYPES = ("action", "audit", "observation", "question")
SET_USAGE = f"DOMAIN [CLASS] TIER, such as `github action ask`. The tiers are {', '.join(TIERS)}."

_TIER_MEANINGS = {
    "act": "do what can be undone without asking, and tell you afterwards",
    "propose": "wait for your yes or no",
    "ask": "always ask you first",
    "explore": "only offer options",
}
_OFFER_COOLDOWN = timedelta(days=30)
_DOMAINS_NEVER_OFFERED = ("credentials", "money")
_OFFER_QUESTIONS: dict[TierName, str] = {
    "act": "may I do what can be undone without asking, and tell you afterwards?",
    "propose": "shall I bring you yes-or-no proposals from now on?",
    "ask": "shall I always ask you first from now on?",
    "explore": "shall I only offer options from now on?",
}


def list_trust_rows(trust: TrustProfile) -> list[dict[str, Any]]:
    """Return each entry with its decayed confidence and effective tier, the most permissive first."""
    if trust.read_error:
        raise ClawbackError(trust.read_error)
    tier_order = [*TIERS, "learning", "unused"]
    rows = [_build_trust_row(trust, entry) for entry in trust.entries.values()]
    return sorted(rows, key=lambda row: (tier_order.index(row["in_force"]), row["domain"], row["action_class"]))


def format_trust_profile(trust: TrustProfile) -> str:
    lines, heading = [], ""
    for row in list_trust_rows(trust):
        if row["in_force"] != heading:
            lines.append(f"{(heading := row['in_force']).capitalize()}:")
        statistics = f"confidence {row['confidence']:.2f}, {row['confirmed_count']} yes, {row['corrected_count']} no"
        notes = [", set by you"] * row["chosen"] + [f"; {row['reasons'][-1]}"] * (heading != row["tier"])
        notes += [f"; only for {' and '.join(row['scopes'])}"] * bool(heading == "act" and row["scopes"])
        lines.append(f"- {row['domain']} {row['action_class']}: {statistics}{''.join(notes)}")
    return "\n".join(lines) or "There is no trust profile yet. It fills as items are routed and you answer them."


def describe_tiers(trust: TrustProfile, pairs: Sequence[TrustKey]) -> str:
    return " ".join(list_tier_sentences(trust, pairs, subject="I now"))


def list_tier_sentences(trust: TrustProfile, pairs: Sequence[TrustKey], subject: str) -> list[str]:
    """Return one description sentence for each effective tier among the entries of `pairs`."""
    subjects_by_tier: dict[str, list[str]] = {}
    for trust_key in pairs:
        entry = trust.entries[trust_key]
        tier = _build_trust_row(trust, entry)["in_force"]
        subjects = entry.scopes if tier == "act" and entry.scopes else [describe_domain(entry.domain)]
        if not entry.action_class.endswith("/action"):
            subjects = [f"{entry.action_class.rpartition('/')[2]}s about {topic}" for topic in subjects]
        subjects_by_tier.setdefault(tier if tier in _TIER_MEANINGS else "propose", []).extend(subjects)
    return [
        f"For {' and '.join(dict.fromkeys(subjects))}, {subject} {_TIER_MEANINGS[tier]}."
        for tier, subjects in subjects_by_tier.items()
    ]


def set_tier(ctx: Context, arguments: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Set a tier from `arguments` (`DOMAIN [CLASS] TIER`), creating the entry if absent. Return its row and summary."""
    if len(arguments) not in (2, 3):
        raise ClawbackError(f"Give {SET_USAGE}")
    domain, tier = _parse_domain(arguments[0]), _parse_tier(arguments[-1])
    trust_key = domain, _parse_action_class(domain, arguments[1] if len(arguments) == 3 else "action")
    is_known_domain = domain in load_trust(ctx).domains.names
    change_trust(ctx, [TrustChange("tier_adjustment", *trust_key, tier, source="command")])
    trust = load_trust(ctx)
    if ctx.dry_run:
        return {
            "domain": domain,
            "action_class": trust_key[1],
            "tier": tier,
        }, f"{' '.join(trust_key)} would be set to {tier}."
    row = _build_trust_row(trust, trust.entries[trust_key])
    sentences = [describe_tiers(trust, [trust_key])]
    if row["in_force"] != tier:
        sentences.append(f"It is set to {tier}, but {row['reasons'][-1]}.")
    if tier == "act" and not trust_key[1].endswith("/action"):
        sentences.append("Only reversible actions are done unasked, so these are still proposed.")
    if not is_known_domain:
        sentences.append(f"{domain!r} is a new domain, for items that contain that word.")
    return row, " ".join(sentences)


def reset_trust_entries(ctx: Context, arguments: Sequence[str]) -> list[TrustEntry]:
    """Delete the entry `DOMAIN CLASS`, or all entries of `DOMAIN`, and return them."""
    if len(arguments) not in (1, 2):
        raise ClawbackError("Give DOMAIN [CLASS], such as `github` or `github action`.")
    domain = normalize_name(arguments[0])
    action_classes = {
        name
        for argument in arguments[1:]
        for name in (normalize_name(argument), get_action_class(domain, normalize_name(argument)))
    }
    with get_calibration_file(ctx).edit_state(ctx) as calibration:
        deleted_entries = [
            entry
            for entry in calibration.root
            if entry.domain == domain and (not action_classes or entry.action_class in action_classes)
        ]
        if not deleted_entries:
            known_keys = [" ".join(entry.pair[: len(arguments)]) for entry in calibration.root]
            raise ClawbackError(
                f"There is no entry for {' '.join(arguments)!r}.{format_suggestion(' '.join(arguments), known_keys)}"
            )
        calibration.root = [entry for entry in calibration.root if entry not in deleted_entries]
    for entry in deleted_entries:
        log_initiative_event(ctx, "feedback", "calibration_reset", domain=entry.domain, action_class=entry.action_class)
    return deleted_entries


def _build_trust_row(trust: TrustProfile, entry: TrustEntry) -> dict[str, Any]:
    item_type = next(
        (
            candidate_type
            for candidate_type in ITEM_TYPES
            if get_action_class(entry.domain, candidate_type) == entry.action_class
        ),
        None,
    )
    effective_tier = trust.get_effective_tier([entry.domain], item_type) if item_type else None
    return {
        **entry.model_dump(include={"domain", "action_class", "tier", "confirmed_count", "corrected_count"}),
        "confidence": round(entry.get_confidence(trust.now), 3),
        "chosen": entry.is_chosen_at(trust.now),
        "scopes": entry.scopes,
        "in_force": effective_tier.tier if effective_tier else "unused",
        "reasons": effective_tier.reasons if effective_tier else ["no item has this class"],
    }


def _parse_domain(argument: str) -> str:
    if not re.fullmatch(DOMAIN_NAME_PATTERN, argument):
        raise ClawbackError(f"{argument!r} is not a domain, which is one word such as 'github' or 'google-docs'.")
    return str(normalize_name(argument))


def _parse_action_class(domain: str, argument: str) -> str:
    classes_by_name = {
        name: get_action_class(domain, item_type)
        for item_type in ITEM_TYPES
        for name in (item_type, get_action_class(domain, item_type))
    }
    if not (action_class := classes_by_name.get(argument.casefold().removesuffix("s"))):
        raise ClawbackError(
            f"No item of {domain} has the class {argument!r}.{format_suggestion(argument, classes_by_name)}"
        )
    return action_class


def _parse_tier(argument: str) -> TierName:
    if not (matched_tier := next((tier for tier in TIERS if tier == argument.casefold()), None)):
        raise ClawbackError(
            f"{argument!r} is none of the tiers {', '.join(TIERS)}.{format_suggestion(argument, TIERS)}"
        )
    return matched_tier


def apply_trust_changes(ctx: Context, changes: Sequence[TrustChange], at: datetime) -> str:
    """Apply `changes` and withdraw outdated offers. Return a summary of the changed tiers, or an empty string."""
    previous_domains = list_acting_domains(load_trust(ctx))
    events = change_trust(ctx, changes, at)
    trust = load_trust(ctx)
    toggled_pairs = set(map(get_action_pair, set(previous_domains).symmetric_difference(list_acting_domains(trust))))
    toggled_pairs.update(
        (event["domain"], event["action_class"]) for event in events if event["old_tier"] != event["new_tier"]
    )
    pairs = [change.pair for change in changes if change.kind == "tier_adjustment" or change.pair in toggled_pairs]
    if outdated_pairs := {change.pair for change in changes if change.kind != "confirmation"}:
        withdraw_matching_messages(
            ctx, lambda message: message.kind == "offer" and (message.domain, message.action_class) in outdated_pairs
        )
    return describe_tiers(trust, [pair for pair in pairs if pair in trust.entries])


def plan_limit(trust: TrustProfile, domains: Sequence[str], tier: TierName) -> dict[TrustKey, TierName]:
    """Return the tier of each pair in `domains` when capped at `tier`. Empty `domains` selects all pairs at `act`.

    An entry that is more restrictive than `tier` keeps its tier.
    """
    act_tier_keys = [
        entry.pair
        for entry in trust.entries.values()
        if entry.tier == "act" and (not domains or entry.domain in domains)
    ]
    default_domains = trust.domains.names if trust.config.autonomy.default_tier == "act" else [GENERAL_DOMAIN]
    tiers = dict.fromkeys([*map(get_action_pair, domains or default_domains), *act_tier_keys], tier)
    for trust_key in tiers:
        if (entry := trust.entries.get(trust_key)) and entry.known_tier and is_more_permissive(tier, entry.known_tier):
            tiers[trust_key] = entry.known_tier
    return tiers


def list_acting_domains(trust: TrustProfile) -> list[str]:
    domains = {domain for domain, _ in trust.entries}
    return sorted(domain for domain in domains if trust.get_effective_tier([domain], "action").tier == "act")


def enqueue_tier_offers(ctx: Context) -> None:
    """Enqueue a tier offer for each entry whose `streak` has reached `autonomy.offerAfter`. No tier is changed."""
    trust = load_trust(ctx)
    for entry in trust.entries.values():
        if tier := _get_eligible_tier(entry, trust):
            reason = f"You accepted my last {entry.streak} suggestions there."
            _enqueue_offer(ctx, entry.pair, tier, key=str(entry.last_calibrated), reason=reason)


def confirm_requested_tier(ctx: Context, pair: TrustKey, tier: TierName, *, key: str, scope: str = "") -> None:
    """Enqueue an offer of `tier` for `pair`, unless that tier is already set or exceeds the domain's floor."""
    trust = load_trust(ctx)
    entry = trust.entries.get(pair)
    if _is_above_floor(tier, pair[0], trust):
        text = f"Your settings do not allow that much for {describe_domain(pair[0])}, so I will keep asking."
        enqueue_notice(ctx, f"floor-{key}-{pair[0]}", text)
    elif not (entry and entry.tier == tier and entry.is_chosen_at(trust.now) and entry.is_applicable_to_scope(scope)):
        _enqueue_offer(ctx, pair, tier, key=key, scope=scope)


def _get_eligible_tier(entry: TrustEntry, trust: TrustProfile) -> TierName | None:
    """Return the tier to offer after consecutive acceptances. Return None for a limit that the owner set."""
    is_trusted = entry.get_confidence(trust.now) >= trust.config.learning.confidence_drop_threshold
    if not (is_trusted and 0 < trust.config.autonomy.offer_after <= entry.streak):
        return None
    if entry.offered_at and trust.now - entry.offered_at < _OFFER_COOLDOWN:
        return None
    tier: TierName
    if entry.tier in ("ask", "explore") and not entry.chosen:
        tier = "propose"
    elif (
        entry.tier == "propose"
        and entry.action_class.endswith("/action")
        and entry.domain not in _DOMAINS_NEVER_OFFERED
    ):
        tier = "act"
    else:
        return None
    return None if _is_above_floor(tier, entry.domain, trust) else tier


def _is_above_floor(tier: TierName, domain: str, trust: TrustProfile) -> bool:
    return is_more_permissive(tier, trust.config.autonomy.domain_floors.get(domain, tier))


def _enqueue_offer(
    ctx: Context, trust_key: TrustKey, tier: TierName, *, key: str, reason: str = "", scope: str = ""
) -> None:
    domain, action_class = trust_key
    offer = Message(
        id=f"offer-{compute_digest(repr((trust_key, tier, key)), 12)}",
        kind="offer",
        text=f"For {scope or describe_domain(domain)}, {_OFFER_QUESTIONS[tier]}",
        detail=reason,
        priority=4,
        domain=domain,
        action_class=action_class,
        tier=tier,
        subject=scope,
        expires_at=ctx.now + QUESTION_LIFETIME,
    )
    if enqueue_messages(ctx, [offer])[0].status == "queued":
        log_initiative_event(ctx, "feedback", "autonomy_offered", domain=domain, action_class=action_class, tier=tier)
    with get_calibration_file(ctx).edit_state(ctx) as calibration:
        if entry := calibration.index_entries().get(trust_key):
            entry.offered_at, entry.streak = ctx.now, 0
