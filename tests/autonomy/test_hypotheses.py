import pytest

from clawback.autonomy.hypotheses import (
    HYPOTHESIS_HISTORY,
    edit_hypotheses,
    merge_duplicate_hypotheses,
    read_live_hypotheses,
    record_occurrence,
)
from clawback.autonomy.proposals import Proposal
from tests.support.home import NOW
from tests.support.initiative import offset_now


def build_observation(proposal_id, text="Churn is rising", created_at=NOW):
    return Proposal(str(proposal_id), "observation", text, created_at)


@pytest.mark.parametrize(
    ("interval_minutes", "verdict", "lifetime_days"),
    [(59, None, 3), (60, None, 14), (0, "inconclusive", 3), (0, "supported", 14), (0, "refuted", 7)],
)
def test_lifetime_depends_on_status_and_corroboration(interval_minutes, verdict, lifetime_days):
    hypotheses = []
    record_occurrence(hypotheses, build_observation(1, created_at=offset_now(minutes=-interval_minutes)), "general")
    hypothesis = record_occurrence(hypotheses, build_observation(2), "general")
    if verdict:
        hypothesis.record_verdict(verdict, "", NOW)
    assert (
        hypothesis.is_live(offset_now(days=lifetime_days, seconds=-1)),
        hypothesis.is_live(offset_now(days=lifetime_days)),
    ) == (
        True,
        False,
    )


def test_occurrence_counts_once_and_skips_refuted_hypothesis():
    hypotheses = []
    for proposal_id in (1, 1, 2):
        record_occurrence(hypotheses, build_observation(proposal_id), "general")
    hypotheses[0].record_verdict("refuted", "", NOW)
    record_occurrence(hypotheses, build_observation(3), "general")
    assert [(hypothesis.status, hypothesis.sightings) for hypothesis in hypotheses] == [("refuted", 2), ("open", 1)]
    assert [hypothesis.sightings for hypothesis in merge_duplicate_hypotheses([*hypotheses, hypotheses[1]])] == [2, 2]


def test_archives_all_but_25_latest_hypotheses(ctx):
    with edit_hypotheses(ctx) as hypotheses:
        for item_index in range(30):
            record_occurrence(
                hypotheses,
                build_observation(item_index, f"Queue {item_index} grows", offset_now(minutes=item_index - 30)),
                "general",
            )
    assert [hypothesis.id for hypothesis in read_live_hypotheses(ctx)] == [
        str(item_index) for item_index in range(29, 4, -1)
    ]
    assert [hypothesis.id for hypothesis in HYPOTHESIS_HISTORY.read_records(ctx)] == list("01234")
