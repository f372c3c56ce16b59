import json
import subprocess
import sys
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawback.autonomy.trust import (
    Calibration,
    DomainMatcher,
    TrustChange,
    TrustEntry,
    TrustProfile,
    add_trust_entries,
    apply_trust_change,
    change_trust,
    load_trust,
)
from clawback.config.schema import Config
from clawback.text.dates import format_iso_time
from tests.support.home import NOW

PAIR = ("github", "github/action")


def build_entry(tier="act", confidence=0.8, days=0, domain="github", **fields):
    fields = {"last_calibrated": format_iso_time(NOW - timedelta(days=days)), **fields}
    return TrustEntry(domain=domain, action_class=f"{domain}/action", tier=tier, confidence=confidence, **fields)


def get_tier(*entries, domains=("github",), now=NOW, **settings):
    return (
        TrustProfile(Calibration(list(entries)), Config.model_validate(settings), now)
        .get_effective_tier(domains, "action")
        .tier
    )


@pytest.mark.parametrize(
    ("entries", "options", "expected_tier"),
    [
        ([], {}, "learning"),
        ([build_entry(days=90)], {}, "act"),
        ([build_entry(days=91)], {}, "learning"),
        ([build_entry(confidence=0.5, days=-30)], {}, "act"),
        ([build_entry(last_calibrated="last spring")], {}, "learning"),
        ([build_entry(confidence=80)], {}, "learning"),
        ([build_entry(confidence="high")], {}, "learning"),
        ([build_entry(confidence=None)], {}, "learning"),
        ([build_entry("proposal")], {}, "learning"),
        ([build_entry(), build_entry("ask")], {}, "ask"),
        ([build_entry("ask"), build_entry()], {}, "ask"),
        ([build_entry(confidence=0.1)], {"learning": {"enabled": False}}, "propose"),
        ([build_entry("ask", 0.1)], {"learning": {"enabled": False}, "autonomy": {"defaultTier": "act"}}, "ask"),
        ([], {"learning": {"recalibrateOnNewDomain": False}}, "propose"),
        ([build_entry()], {"domains": ["github", "slack"], "autonomy": {"domainFloors": {"Slack": "ASK"}}}, "ask"),
        ([build_entry(), build_entry("ask", 0, domain="slack", chosen=True)], {"domains": ["github", "slack"]}, "ask"),
        ([build_entry("ask", 0, days=900, chosen=True)], {}, "ask"),
        ([build_entry("act", 0, days=90, chosen=True)], {}, "act"),
        ([build_entry("act", 0, days=91, chosen=True)], {}, "learning"),
    ],
)
def test_computes_effective_tier(entries, options, expected_tier):
    assert get_tier(*entries, **options) == expected_tier


@pytest.mark.parametrize(
    ("entry", "kind", "suggested_tier", "expected_state"),
    [
        (build_entry(days=90), "confirmation", None, ("act", 0.5)),
        (build_entry(confidence=0.95), "confirmation", None, ("act", 1)),
        (build_entry(last_calibrated="never"), "confirmation", None, ("act", 0.1)),
        (build_entry(), "rejection", None, ("act", 0.7)),
        (build_entry(), "correction", None, ("propose", 0.5)),
        (build_entry(), "correction", "ask", ("ask", 0.5)),
        (build_entry("ask", 0.2), "correction", "act", ("ask", 0)),
        (build_entry("ask", days=90), "tier_adjustment", "act", ("act", 0.4)),
    ],
)
def test_applies_decay_before_change(entry, kind, suggested_tier, expected_state):
    apply_trust_change(entry, TrustChange(kind, *PAIR, suggested_tier), NOW)
    assert (entry.tier, entry.confidence) == expected_state


@given(st.lists(st.floats(0, 31), min_size=5, max_size=5))
def test_five_confirmations_within_month_end_learning(days):
    entry = build_entry("propose", 0)
    for day in sorted(days):
        apply_trust_change(entry, TrustChange("confirmation", *PAIR), NOW + timedelta(days=day))
    assert get_tier(entry, now=NOW + timedelta(days=max(days))) == "propose"


def test_older_grant_does_not_override_newer_limit(ctx):
    change_trust(ctx, [TrustChange("tier_adjustment", *PAIR, "ask")])
    change_trust(ctx, [TrustChange("tier_adjustment", *PAIR, "act")], at=NOW - timedelta(minutes=1))
    assert load_trust(ctx).entries[PAIR].tier == "ask"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_hand_edited_file_and_preserves_extra_fields(home, ctx, encoding):
    path = home.workspace / "sapience/calibration.json"
    path.parent.mkdir()
    text = """[ // mine\r\n {domain: 'GitHub', "action_class": "github/action", "tier": "Act", "confidence": "0.9",
      /* today */ "last_calibrated": "2026-09-02", "notes": "née", "ticket": 7,},\r\n]"""
    path.write_text(text, encoding)
    assert load_trust(ctx).get_effective_tier(["github"], "action").tier == "act"
    add_trust_entries(ctx, [PAIR, ("slack", "question")])
    saved_entries = json.loads(path.read_text())
    assert [(entry["domain"], entry["notes"], entry.get("ticket")) for entry in saved_entries] == [
        ("github", "née", 7),
        ("slack", "", None),
    ]


WRITER_SCRIPT = """
import sys
from clawback.autonomy.trust import TrustChange, change_trust
from clawback.interface.command import create_context
from clawback.outbox.messages import Message
from clawback.outbox.store import enqueue_messages
ctx = create_context("test")
for index in range(15):
    change_trust(ctx, [TrustChange("confirmation", "github", "github/action")])
    enqueue_messages(ctx, [Message(id=f"{sys.argv[1]}-{index}", kind="act_result", text="Done.")])
"""


def test_concurrent_writers_lose_no_update(home, ctx):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, name], env=home.env) for name in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert load_trust(ctx).entries[PAIR].confirmed_count == 60
    assert len(json.loads((home.workspace / ".clawback/outbox.json").read_text())["letters"]) == 60


@pytest.mark.parametrize(
    ("text", "expected_domains"),
    [
        ("Rotate the GitHub password", ["github", "credentials"]),
        ("GITHUB_TOKEN is unset", ["github"]),
        ("githubのissue", ["github"]),
        ("A nonlinear landslide in the slacker's deckchair", ["general"]),
        ("Update the Google Doc and the slides for our OKRs", ["google-docs", "slides", "okr-system"]),
        ("Pay the Invoices on Slack", ["billing", "slack"]),
        ("reinvoice them", ["general"]),
        ("the home assistant is down", ["home-assistant"]),
    ],
)
def test_domains_match_whole_words(text, expected_domains):
    assert (
        DomainMatcher({"(?i)invoices?|stripe": "billing"}, ["home-assistant"]).classify_item(text) == expected_domains
    )
