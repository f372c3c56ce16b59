"""Hypotheses in `sapience/hypotheses.json`: their occurrence counts, test results and lifetimes."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from heapq import nlargest
from typing import Annotated, Literal

from pydantic import Field

from clawback.autonomy.proposals import Proposal
from clawback.core.context import Context
from clawback.core.logs import LogFile
from clawback.core.records import CaseFolded, EditedList, EditedRecord, LenientTime
from clawback.core.state import StateFile
from clawback.text.redaction import redact_text
from clawback.text.similarity import extract_terms, is_near_duplicate
lazy from clawback.config.loading import load_config

HypothesisVerdict = Literal["supported", "refuted", "inconclusive"]
MAX_LIVE_HYPOTHESIS_COUNT = 25
RETEST_INTERVAL = timedelta(hours=24)

_RETAINED_ITEM_COUNT = 20


class HypothesisEvidence(EditedRecord):
    at: LenientTime
    verdict: Annotated[str, CaseFolded]
    note: str = ""


class Hypothesis(EditedRecord):
    """One hunch, its sightings and its tests."""

    id: str
    text: str
    domain: Annotated[str, CaseFolded] = "general"
    status: Annotated[Literal["open", "supported", "refuted"], CaseFolded] = "open"
    sightings: int = 1
    evidence: list[HypothesisEvidence] = Field([])
    first_seen: LenientTime
    last_seen: LenientTime
    last_tested: LenientTime | None = None
    items: list[str] = Field([], description="The latest items that were sightings, so that none counts twice.")
    conversations: list[str] = Field([], description="The conversations that its text came from.")
    tainted: bool = Field(True, description="Its text may hold a stranger's words or network content.")

    @property
    def is_corroborated(self) -> bool:
        return self.status != "open" or self.last_seen - self.first_seen >= timedelta(hours=1)

    def is_live(self, now: datetime) -> bool:
        lifetime_days = 7 if self.status == "refuted" else 14 if self.is_corroborated else 3
        return now - (self.last_tested or self.last_seen) < timedelta(days=lifetime_days)

    def is_due(self, now: datetime) -> bool:
        """Return whether `status` is open and `RETEST_INTERVAL` has elapsed since `last_tested` or `first_seen`."""
        return self.status == "open" and now - (self.last_tested or self.first_seen) >= RETEST_INTERVAL

    def record_verdict(self, verdict: HypothesisVerdict, note: str, at: datetime) -> None:
        self.evidence = [*self.evidence, HypothesisEvidence(at=at, verdict=verdict, note=redact_text(note))]
        self.status, self.last_tested = self.status if verdict == "inconclusive" else verdict, at


class Hypotheses(EditedList[Hypothesis]):
    """The hunches that are still live."""


HYPOTHESES = StateFile("sapience/hypotheses.json", Hypotheses, hand_edited=True)
HYPOTHESIS_HISTORY = LogFile(".clawback/hypotheses-history.jsonl", Hypothesis)


def record_occurrence(hypotheses: list[Hypothesis], item: Proposal, domain: str) -> Hypothesis:
    """Add `item` to a similar unrefuted hypothesis, or to a new one. A requested retest is not counted."""
    if existing_hypothesis := next(
        (candidate for candidate in hypotheses if item.id in candidate.items or candidate.id == item.hypothesis), None
    ):
        return existing_hypothesis
    text, observed_at = redact_text(item.text), item.created_at
    hypothesis = next(
        (
            candidate
            for candidate in hypotheses
            if candidate.status != "refuted" and is_near_duplicate(candidate.text, text)
        ),
        None,
    )
    if hypothesis is None:
        hypothesis = Hypothesis(
            id=item.id, text=text, domain=domain, sightings=0, first_seen=observed_at, last_seen=observed_at
        )
        hypothesis.conversations, hypothesis.tainted = list(item.conversations), item.tainted is not False
        hypotheses.append(hypothesis)
    hypothesis.sightings, hypothesis.items = (
        hypothesis.sightings + 1,
        [*hypothesis.items, item.id][-_RETAINED_ITEM_COUNT:],
    )
    hypothesis.first_seen, hypothesis.last_seen = (
        min(hypothesis.first_seen, observed_at),
        max(hypothesis.last_seen, observed_at),
    )
    return hypothesis


def select_live_hypotheses(hypotheses: list[Hypothesis], now: datetime) -> list[Hypothesis]:
    """Return at most `MAX_LIVE_HYPOTHESIS_COUNT` unexpired `hypotheses`, sorted by `last_seen` descending."""
    live_hypotheses = (hypothesis for hypothesis in hypotheses if hypothesis.is_live(now))
    return nlargest(MAX_LIVE_HYPOTHESIS_COUNT, live_hypotheses, key=lambda hypothesis: hypothesis.last_seen)


def merge_duplicate_hypotheses(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Return copies of `hypotheses` with near-duplicates, which Sapience files contain, merged into the first."""
    merged_hypotheses: list[Hypothesis] = []
    for hypothesis in hypotheses:
        if first_duplicate := next(
            (
                candidate
                for candidate in merged_hypotheses
                if candidate.status == hypothesis.status and is_near_duplicate(candidate.text, hypothesis.text)
            ),
            None,
        ):
            first_duplicate.sightings += hypothesis.sightings
        else:
            merged_hypotheses.append(hypothesis.model_copy())
    return merged_hypotheses


def find_hypotheses(hypotheses: list[Hypothesis], query: str) -> list[Hypothesis]:
    """Return the unrefuted hypotheses whose id is `query`, or whose text has all its terms."""
    query_terms = set(extract_terms(query))
    unrefuted_hypotheses = (hypothesis for hypothesis in hypotheses if hypothesis.status != "refuted")
    return [
        hypothesis
        for hypothesis in unrefuted_hypotheses
        if hypothesis.id == query.strip() or (query_terms and query_terms <= set(extract_terms(hypothesis.text)))
    ]


def read_live_hypotheses(ctx: Context) -> list[Hypothesis]:
    return select_live_hypotheses(_get_hypotheses_file(ctx).read_state(ctx).root, ctx.now)


@contextmanager
def edit_hypotheses(ctx: Context) -> Iterator[list[Hypothesis]]:
    """Yield the live hypotheses for editing. Expired and evicted ones are appended to `HYPOTHESIS_HISTORY`."""
    with _get_hypotheses_file(ctx).edit_state(ctx) as state:
        hypotheses = select_live_hypotheses(state.root, ctx.now)
        yield hypotheses
        hypotheses_by_identity = {id(hypothesis): hypothesis for hypothesis in [*state.root, *hypotheses]}
        live_identities = {id(hypothesis) for hypothesis in select_live_hypotheses(hypotheses, ctx.now)}
        HYPOTHESIS_HISTORY.append_records(
            ctx, *(hypothesis for key, hypothesis in hypotheses_by_identity.items() if key not in live_identities)
        )
        state.root = [hypothesis for key, hypothesis in hypotheses_by_identity.items() if key in live_identities]


def delete_conversation(ctx: Context, conversation: str) -> None:
    with _get_hypotheses_file(ctx).edit_state(ctx) as state:
        state.root = [hypothesis for hypothesis in state.root if conversation not in hypothesis.conversations]
    HYPOTHESIS_HISTORY.delete_records(ctx, lambda hypothesis: conversation in hypothesis.conversations)


def _get_hypotheses_file(ctx: Context) -> StateFile[Hypotheses]:
    return HYPOTHESES.bind_path(load_config(ctx).output.hypotheses_path)
