import json
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawback.autonomy.proposals import (
    PROPOSAL_ARRAYS,
    Outcome,
    parse_proposal_lines,
    read_outcomes,
    repair_pass,
    resolve_outcome,
    serialize_pass,
    track_outcomes,
)
from tests.support.home import NOW


@pytest.mark.parametrize(
    ("value", "expected_priority"),
    [(4.5, 5), ("2", 2), (0, 1), (99, 5), ("high", 3), (None, 3), (float("nan"), 3), ([], 3)],
)
def test_clamps_priority_to_valid_range(value, expected_priority):
    thinking_pass = repair_pass({"observations": [{"text": "x", "priority": value}]}, fallback_id="p", now=NOW)
    assert (thinking_pass.id, thinking_pass.at, thinking_pass.items[0].priority, thinking_pass.repair_count) == (
        "p",
        NOW,
        expected_priority,
        1,
    )


def test_applies_defaults_for_each_proposal_type():
    document = {
        "observations": [{"text": "a", "evidence_grade": "sure"}],
        "proposed_actions": [{"text": "b", "estimated_effort": "vast"}],
        "proposed_audits": [{"domain": "c", "rationale": "d"}],
        "open_questions": [{"text": "e", "priority": 5}],
    }
    observation, action, audit, question = repair_pass(document, fallback_id="p", now=NOW).items
    assert (observation.grade, action.effort, audit.statement, question.priority) == (None, "medium", "c: d", 3)


values = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5) | st.lists(st.text(max_size=2))
fields = ["id", "text", "domain", "rationale", "priority", "evidence_grade", "reversible", "tainted", "conversations"]
entries = st.lists(st.dictionaries(st.sampled_from(fields), values) | values, max_size=3) | values


@given(st.dictionaries(st.sampled_from([array.name for array in PROPOSAL_ARRAYS.values()]), entries, min_size=1))
def test_repaired_pass_serialization_round_trips(document):
    thinking_pass = repair_pass(document, fallback_id="p", now=NOW)
    [line] = parse_proposal_lines(serialize_pass(thinking_pass))
    assert json.loads(serialize_pass(line.parse_pass(NOW))) == json.loads(serialize_pass(thinking_pass))


def test_only_owner_overrides_recorded_outcome(home, ctx):
    track_outcomes(ctx, [Outcome(proposal_id=key, proposal_type="action", created_at=NOW) for key in "ab"])
    assert [resolve_outcome(ctx, "a", "accepted"), resolve_outcome(ctx, "a", "rejected")] == [True, False]
    assert resolve_outcome(ctx, "a", "rejected", by_owner=True)
    later_ctx = home.create_context(now=NOW + timedelta(days=8))
    assert not resolve_outcome(later_ctx, "b", "accepted")
    assert [outcome.state for outcome in read_outcomes(later_ctx).values()] == ["rejected", "expired"]
    assert read_outcomes(home.create_context(now=NOW + timedelta(days=31))) == {}
