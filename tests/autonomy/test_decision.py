from pathlib import Path

import pytest

from tests.support.home import NOW
from tests.support.initiative import offset_now
from tests.support.routing_cases import route_with_function, route_with_program

pytestmark = pytest.mark.usefixtures("use_fork_server")

LEARNING_DISABLED = {"learning": {"enabled": False}}


def build_floor_config(**tiers):
    return {"autonomy": {"domainFloors": tiers}}


# The expected tier, then item, entry and config overrides for a reversible github action at tier `act`.
CASES = [
    ("act", {}, {}, {}),
    ("learning", {}, None, {}),
    ("propose", {}, None, LEARNING_DISABLED),
    ("learning", {}, {"last_calibrated": offset_now(days=-200).isoformat()}, {}),
    ("propose", {"reversible": False}, {}, {}),
    ("propose", {"reversible": "true"}, {}, {}),
    ("propose", {"tainted": True}, {}, {}),
    ("propose", {"tainted": "perhaps"}, {}, {}),
    ("propose", {"type": "question"}, {"action_class": "question"}, {}),
    ("explore", {"type": "observation", "evidence_grade": "Hunch"}, {"action_class": "observation"}, {}),
    ("ask", {"text": "Post the password on slack"}, {}, build_floor_config(slack="propose", credentials="ask")),
    ("act", {"text": "Cut the slack-free, nonlinear part"}, {}, build_floor_config(linear="ask")),
    ("learning", {"domain": "githubby"}, {}, {}),
    ("config-error", {}, {}, build_floor_config(github="never")),
]


@pytest.mark.parametrize(("expected_tier", "item", "entry", "config"), CASES)
def test_function_and_program_decide_same_tier(home, expected_tier, item, entry, config):
    trusted_entry = {"domain": "github", "action_class": "github/action", "tier": "act", "confidence": 0.9}
    case = {
        "id": "c1",
        "item": {"type": "action", "domain": "github", "text": "Tidy up", "reversible": True} | item,
        "profile": None if entry is None else trusted_entry | {"last_calibrated": NOW.isoformat()} | entry,
        "config": config,
        "now": NOW.isoformat(),
    }
    assert route_with_function(case, Path("clawback.json")) == route_with_program(case, home) == expected_tier
