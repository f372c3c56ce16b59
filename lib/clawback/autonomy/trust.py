"""The trust profile in `calibration.json`: domains, entries, their decay, and the tier that they allow."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal
from unicodedata import normalize

from pydantic import ConfigDict, Field, JsonValue, field_validator

from clawback.config.schema import TIERS, Config, TierName
from clawback.core.context import Context
from clawback.core.records import EditedList, LenientTime, Record, normalize_name
from clawback.core.state import StateFile, UnreadableStateError
from clawback.outbox.events import log_initiative_events
from clawback.text.dates import format_iso_time, parse_date
lazy from clawback.config.loading import load_config
lazy from clawback.outbox.messages import Message

GENERAL_DOMAIN = "general"
DOMAIN_NAME_PATTERN = r"\w[\w.-]{0,59}"
# A model assigns these to an item. Each value is how a message to the owner names the domain.
EVERYDAY_DOMAINS = {
    "calendar": "your calendar",
    "mail": "your mail",
    "tasks": "your tasks and lists",
    "home": "your home",
    "files": "your files",
    "money": "your money",
}
HALF_LIFE = timedelta(days=90)
TrustKey = tuple[str, str]
TrustChangeKind = Literal["confirmation", "rejection", "correction", "tier_adjustment"]

_BUILT_IN_DOMAINS = {
    "github": "github",
    "salesforce": "salesforce",
    "posthog": "posthog",
    "lovable": "lovable",
    "slack": "slack",
    r"google[\s-]?docs?": "google-docs",
    "slides?|decks?": "slides",
    "okrs?": "okr-system",
    "linear": "linear",
    "credentials?|passwords?": "credentials",
}
_CONFIDENCE_STEPS: dict[TrustChangeKind, float] = {
    "confirmation": 0.1,
    "rejection": -0.1,
    "correction": -0.3,
    "tier_adjustment": 0,
}
_RETAINED_KEY_COUNT = 20


def get_action_class(domain: str, item_type: str) -> str:
    """Return the action class component of a `TrustKey`. `item_type` is observation, action, audit or question."""
    return f"{domain}/{item_type}" if item_type in ("action", "audit") else item_type


def get_action_pair(domain: str) -> TrustKey:
    return domain, get_action_class(domain, "action")


def describe_domain(domain: str) -> str:
    return (
        "anything that has no setting of its own" if domain == GENERAL_DOMAIN else EVERYDAY_DOMAINS.get(domain, domain)
    )


class DomainMatcher:
    """Matches `domains_by_pattern`, then the built-in ones, then `literal_names` by their own name."""

    def __init__(self, domains_by_pattern: Mapping[str, str], literal_names: Iterable[str] = ()) -> None:
        self._configured_domains = set(domains_by_pattern.values())
        patterns = [*domains_by_pattern.items(), *_BUILT_IN_DOMAINS.items()]
        known_domains = {domain for _, domain in patterns} | {GENERAL_DOMAIN}
        patterns += [
            (re.escape(name).replace(r"\-", r"[\s-]"), name) for name in literal_names if name not in known_domains
        ]
        self.names = list(dict.fromkeys([*EVERYDAY_DOMAINS, *(domain for _, domain in patterns), GENERAL_DOMAIN]))
        self._patterns = [(_compile_word_pattern(pattern), domain) for pattern, domain in patterns]
        # A substring search for a built-in domain's stem is much faster than its regular expression.
        self._stems = [_list_stems(pattern) if pattern in _BUILT_IN_DOMAINS else [""] for pattern, _ in patterns]

    def find_domains(self, text: str) -> list[str]:
        """Return the domains that match whole words of `text`, in the order of the patterns."""
        text = normalize("NFC", text.lower())
        domains = [
            domain
            for (pattern, domain), stems in zip(self._patterns, self._stems, strict=True)
            for stem in stems
            if stem in text and pattern.search(text)
        ]
        return list(dict.fromkeys(domains))

    def classify_item(self, text: str, assigned_domain: str = "") -> list[str]:
        """Return the domains of `text`, the primary domain first, or `general` if none matches.

        The order of precedence is configured patterns, the model's `assigned_domain`, then other matches.
        """
        matches = self.find_domains(text)
        assigned_matches = (
            [assigned_domain] if assigned_domain in self.names and assigned_domain != GENERAL_DOMAIN else []
        )
        configured_matches = [domain for domain in matches if domain in self._configured_domains]
        return list(dict.fromkeys([*configured_matches, *assigned_matches, *matches])) or [GENERAL_DOMAIN]


def _compile_word_pattern(pattern: str) -> re.Pattern[str]:
    # Word characters are digits and letters of space-delimited scripts: GITHUB_TOKEN and "githubの" match github.
    word_character = r"[0-9a-zÀ-ɏͰ-ԯ]"
    flags, body = re.findall(r"(?s)((?:\(\?[a-z]+\))*)(.*)", normalize("NFC", pattern))[0]
    return re.compile(rf"{flags}(?<!{word_character})(?:{body})(?!{word_character})", re.IGNORECASE)


def _list_stems(pattern: str) -> list[str]:
    return [re.split(r"s\?|\[", alternative)[0] for alternative in pattern.split("|")]


def is_more_permissive(tier: TierName, other_tier: TierName) -> bool:
    return TIERS.index(tier) < TIERS.index(other_tier)


class TrustEntry(Record):
    """Users edit these. An invalid tier, confidence or date voids only its own entry."""

    model_config = ConfigDict(extra="allow")

    domain: str
    action_class: str
    tier: str = Field("propose", description="act, propose, ask or explore.")
    confidence: float | str | None = Field(
        0.0, union_mode="left_to_right", description="From 0 to 1, as it was at `last_calibrated`."
    )
    confirmed_count: int = 0
    corrected_count: int = 0
    last_calibrated: JsonValue = Field(None, description="An ISO 8601 time.")
    notes: JsonValue = ""
    chosen: bool = Field(False, description="The owner named this tier, so it applies at any confidence.")
    scopes: list[str] = Field([], description="If any, `act` covers only these parts of the domain, in plain words.")
    streak: int = Field(0, description="Acceptances in a row since the tier last changed.")
    offered_at: LenientTime | None = Field(None, description="When more autonomy was last offered.")
    counted: list[str] = Field([], description="The keys of the latest changes, so that none is applied twice.")

    @field_validator("domain", "action_class", "tier")
    @classmethod
    def _normalize_field(cls, value: str) -> str:
        return str(normalize_name(value))

    @property
    def pair(self) -> TrustKey:
        return self.domain, self.action_class

    @property
    def known_tier(self) -> TierName | None:
        return next((tier for tier in TIERS if tier == self.tier), None)

    @property
    def calibrated_at(self) -> datetime | None:
        return parse_date(self.last_calibrated) if isinstance(self.last_calibrated, str) else None

    @property
    def validation_error(self) -> str:
        """The error message for the first invalid field, or an empty string."""
        if not self.known_tier:
            return f"tier={self.tier!r} is not one of {', '.join(TIERS)}"
        if not (isinstance(self.confidence, int | float) and 0 <= self.confidence <= 1):
            return f"confidence={self.confidence!r} is not a number from 0 to 1"
        if self.confidence and not self.calibrated_at:
            return f"last_calibrated={self.last_calibrated!r} is not a timestamp such as 2027-01-31T09:00:00Z"
        return ""

    def get_confidence(self, now: datetime) -> float:
        """Return `confidence` decayed to `now`. A future `last_calibrated` leaves it unchanged."""
        if self.validation_error or not (calibrated_at := self.calibrated_at):
            return 0.0
        return round(float(self.confidence or 0) * float(0.5 ** max((now - calibrated_at) / HALF_LIFE, 0)), 9)

    def is_applicable_to_scope(self, scope: str) -> bool:
        """Whether the entry applies to `scope`, which is empty for the whole domain."""
        return not self.scopes or scope in self.scopes

    def is_chosen_at(self, now: datetime) -> bool:
        """Return whether the owner-set tier applies at `now`. Only `act` expires, `HALF_LIFE` after `calibrated_at`."""
        if self.tier != "act":
            return self.chosen and bool(self.known_tier)
        calibrated_at = self.calibrated_at
        return self.chosen and calibrated_at is not None and now - calibrated_at <= HALF_LIFE


class Calibration(EditedList[TrustEntry]):
    """Tier and confidence for each domain and class of item."""

    @property
    def entry_errors(self) -> list[str]:
        messages = (
            f"{' '.join(entry.pair)} counts as no trust, as {entry.validation_error}."
            for entry in self.root
            if entry.validation_error
        )
        return [*super().entry_errors, *messages]

    def index_entries(self) -> dict[TrustKey, TrustEntry]:
        """Return the entries by key. Of two with one key, the more restrictive is used."""
        sorted_entries = sorted(self.root, key=lambda entry: TIERS.index(entry.known_tier or "explore"))
        return {entry.pair: entry for entry in sorted_entries}


@dataclass(frozen=True)
class TrustChange:
    kind: TrustChangeKind
    domain: str
    action_class: str
    tier: TierName | None = None  # required for an adjustment; for a correction, an optional upper limit
    source: str = "feedback"
    key: str = ""  # of the owner's message: a change with the same key is applied once
    scope: str = ""  # the part of the domain that a grant of `act` covers; empty for all of it

    @property
    def pair(self) -> TrustKey:
        return self.domain, self.action_class


def _is_superseded(entry: TrustEntry, change: TrustChange, timestamp: datetime) -> bool:
    """Return whether `change` would relax a limit in `entry` that the owner set after `timestamp`."""
    is_less_restrictive = change.tier is not None and is_more_permissive(change.tier, entry.known_tier or "explore")
    is_set_later = entry.chosen and (entry.calibrated_at or timestamp) > timestamp
    return change.kind == "tier_adjustment" and is_less_restrictive and is_set_later


def apply_trust_change(entry: TrustEntry, change: TrustChange, at: datetime) -> None:
    """Decay the confidence of `entry` to `at`, and then apply `change`."""
    at = max(at, entry.calibrated_at or at)  # an out-of-order message must not apply the decay twice
    entry.confidence = round(min(max(entry.get_confidence(at) + _CONFIDENCE_STEPS[change.kind], 0.0), 1.0), 6)
    entry.chosen = entry.is_chosen_at(at)
    entry.last_calibrated = format_iso_time(at)
    entry.tier = tier = entry.known_tier or "propose"
    entry.streak = entry.streak + 1 if change.kind == "confirmation" else 0
    if change.key and change.key not in entry.counted:
        entry.counted = [*entry.counted, change.key][-_RETAINED_KEY_COUNT:]
    if change.kind == "confirmation":
        entry.confirmed_count += 1
    elif change.kind == "tier_adjustment":
        previous_scopes = entry.scopes if tier == "act" else []
        entry.scopes = list(dict.fromkeys([*previous_scopes, change.scope])) if change.scope else []
        entry.tier, entry.chosen = change.tier or tier, True
    else:
        entry.corrected_count += 1
        if change.kind == "correction":
            limit: TierName = change.tier if change.tier and change.tier != "act" else "propose"
            entry.tier = limit if is_more_permissive(tier, limit) else tier
        # After a rejection or correction, `act` depends on confidence alone.
        entry.chosen = entry.chosen and tier != "act"


@dataclass(frozen=True)
class EffectiveTier:
    tier: TierName | Literal["learning"]
    reasons: tuple[str, ...]


class TrustProfile:
    """The entries at the time `now`. No I/O."""

    def __init__(self, calibration: Calibration, config: Config, now: datetime, read_error: str = "") -> None:
        self.read_error, self._has_invalid_entries = read_error, calibration.has_invalid_entries
        self.entries, self.config, self.now = calibration.index_entries(), config, now
        # A domain with an owner-set limit must match by name, even if it has no pattern.
        literal_names = [
            *config.autonomy.domain_floors,
            *(entry.domain for entry in calibration.root if entry.chosen or entry.validation_error),
        ]
        self.domains = DomainMatcher(config.domains | config.feedback.domains, literal_names)
        self._tier_cache: dict[tuple[str, ...], EffectiveTier] = {}

    def get_effective_tier(self, domains: Sequence[str], item_type: str) -> EffectiveTier:
        """Return the tier for `item_type` in the primary domain `domains[0]`, capped by the limits of all `domains`.

        The caller applies the limits that depend on the item: its grade, reversibility and provenance.
        """
        cache_key = (item_type, *domains)
        if cache_key not in self._tier_cache:
            self._tier_cache[cache_key] = self._compute_effective_tier(domains, item_type)
        return self._tier_cache[cache_key]

    def _compute_effective_tier(self, domains: Sequence[str], item_type: str) -> EffectiveTier:
        entry = self._get_entry(domains[0], item_type)
        tier, reason = self._get_base_tier(entry, f"{domains[0]}/{item_type}")
        if tier == "learning":
            return EffectiveTier(tier, (reason,))
        reasons = [reason]
        if domains[0] in EVERYDAY_DOMAINS and not (entry and entry.chosen):
            # Limits on `general` cover these domains until the owner sets a tier for them.
            domains = [*domains, GENERAL_DOMAIN]
        for domain in domains:
            for limit_name, limit in self._list_limits(domain, item_type):
                if is_more_permissive(tier, limit):
                    tier = limit
                    reasons.append(f"{limit_name} is {limit}")
        return EffectiveTier(tier, tuple(reasons))

    def _get_entry(self, domain: str, item_type: str) -> TrustEntry | None:
        return self.entries.get((domain, get_action_class(domain, item_type)))

    def _list_limits(self, domain: str, item_type: str) -> list[tuple[str, TierName]]:
        """Return the name and tier of each limit on `domain`. An invalid entry imposes the limit `propose`."""
        entry = self._get_entry(domain, item_type)
        is_invalid = entry is not None and entry.validation_error
        limits: dict[str, TierName | None] = {
            f"the floor of {domain}": self.config.autonomy.domain_floors.get(domain),
            f"the owner's setting for {domain}": entry.known_tier if entry and entry.chosen else None,
            f"the limit while the entry for {domain} is invalid": "propose" if is_invalid else None,
            "the limit while the trust file has an invalid entry": "propose" if self._has_invalid_entries else None,
        }
        return [(limit_name, tier) for limit_name, tier in limits.items() if tier]

    def _get_base_tier(self, entry: TrustEntry | None, entry_label: str) -> tuple[TierName | Literal["learning"], str]:
        if self.read_error:
            return "ask", "the trust file is unreadable"
        learning_config, default_tier = self.config.learning, self.config.autonomy.default_tier
        entry_tier = entry.known_tier if entry else None
        confidence, threshold = (
            entry.get_confidence(self.now) if entry else 0,
            learning_config.confidence_drop_threshold,
        )
        if entry and entry_tier and entry.is_chosen_at(self.now):
            return entry_tier, f"the owner set {entry_label} to {entry_tier}"
        if entry and entry_tier and not entry.validation_error and confidence >= threshold:
            return entry_tier, f"{entry_label} is trusted to {entry_tier}, with confidence {confidence:.2f}"
        is_new = not entry or not (entry.confidence or entry.confirmed_count or entry.corrected_count)
        if entry and entry.validation_error:
            reason = f"the entry for {entry_label} counts as no trust, as {entry.validation_error}"
        elif is_new:
            reason = f"there is no feedback on {entry_label} yet"
        else:
            reason = f"confidence in {entry_label} is {confidence:.3f}, under {threshold:g}"
        if learning_config.enabled and (learning_config.recalibrate_on_new_domain or not is_new):
            return "learning", reason
        if entry_tier and is_more_permissive(default_tier, entry_tier):
            return entry_tier, f"{reason}, and its entry is more cautious than the default tier"
        return default_tier, f"{reason}, so the default tier applies"


CALIBRATION = StateFile("sapience/calibration.json", Calibration, hand_edited=True, fail_closed=True)


def get_calibration_file(ctx: Context) -> StateFile[Calibration]:
    return CALIBRATION.bind_path(load_config(ctx).calibration_path)


def load_trust(ctx: Context) -> TrustProfile:
    """Load the trust profile. If its file is unreadable, set `read_error`, which caps every tier at `ask`."""
    try:
        return TrustProfile(get_calibration_file(ctx).read_state(ctx), load_config(ctx), ctx.now)
    except UnreadableStateError as error:
        return TrustProfile(Calibration(), load_config(ctx), ctx.now, read_error=str(error))


def is_act_allowed(ctx: Context, message: Message) -> bool:
    """Return whether the queued act `message` is still at the tier `act`."""
    trust = load_trust(ctx)
    domains = [message.domain, *trust.domains.find_domains(f"{message.text} {message.detail}")]
    return trust.get_effective_tier(domains, "action").tier == "act"


def add_trust_entries(ctx: Context, pairs: Iterable[TrustKey]) -> None:
    """Create an entry with `autonomy.defaultTier` and confidence 0 for each of `pairs` that has none."""
    tier, now = load_config(ctx).autonomy.default_tier, format_iso_time(ctx.now)
    with get_calibration_file(ctx).edit_state(ctx) as calibration:
        for domain, action_class in sorted(set(pairs) - calibration.index_entries().keys()):
            calibration.root.append(
                TrustEntry(domain=domain, action_class=action_class, tier=tier, last_calibrated=now)
            )


def change_trust(ctx: Context, changes: Sequence[TrustChange], at: datetime | None = None) -> list[dict[str, Any]]:
    """Apply the owner's `changes` at timestamp `at` in one write. Return the fields of each logged event."""
    at, events = at or ctx.now, []
    with get_calibration_file(ctx).edit_state(ctx) as calibration:
        applied_keys = {(entry.pair, key) for entry in calibration.root for key in entry.counted}
        for change in changes:
            if (entry := calibration.index_entries().get(change.pair)) is None:
                calibration.root.append(entry := TrustEntry(domain=change.domain, action_class=change.action_class))
            if (entry.pair, change.key) not in applied_keys and not _is_superseded(entry, change, at):
                event: dict[str, Any] = {"domain": entry.domain, "action_class": entry.action_class}
                event |= {"old_confidence": round(entry.get_confidence(at), 6), "old_tier": entry.tier}
                apply_trust_change(entry, change, at)
                event |= {"new_confidence": entry.confidence, "new_tier": entry.tier}
                events.append(event | {"signal": change.kind, "source": change.source})
    log_initiative_events(ctx, "feedback", [("calibration_change", event) for event in events])
    return events
