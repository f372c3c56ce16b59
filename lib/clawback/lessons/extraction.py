"""Promote the entries of `.learnings/` that meet the promotion rule to lessons.

The agent writes that log during any sender's turn. An entry's advice is therefore held if it came from external content
or an external turn, or if no transcript has the call that wrote it.
"""

from collections.abc import Callable, Iterable
from functools import partial

from pydantic import Field

from clawback.core.context import Context
from clawback.core.records import Document
from clawback.core.state import StateFile
from clawback.error_log.entries import LogEntry
from clawback.error_log.ledger import FAILURE_LEDGER, format_fix, has_fix, index_entries_by_signature
from clawback.error_log.store import is_due_for_promotion, read_log_entries, set_entry_status
from clawback.evidence.outcomes import classify_outcome
from clawback.evidence.provenance import ProvenanceIndex
from clawback.lessons.curation import CurationOutcome, Curator
from clawback.lessons.journal import Change
from clawback.lessons.lesson import Draft, Evidence
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest, split_words
from clawback.turns import Call, Turn


class AdviceAuthors(Document):
    """The turn that wrote each piece of advice in `.learnings/`, by a digest of its words."""

    by_advice: dict[str, Evidence] = Field(default_factory=dict)


ADVICE_AUTHORS = StateFile(".clawback/log-authors.json", AdviceAuthors)


class LogEntryLearner:
    """Call `record_authors` for each turn, then `learn_entries`, and `save_progress` after the change commits."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        entries, ledger = read_log_entries(ctx, "LRN", "ERR"), FAILURE_LEDGER.read_state(ctx)
        self._failure_stats = {
            entry.id: (key, ledger.tallies[key]) for key, entry in index_entries_by_signature(entries, ledger).items()
        }
        self._entries = [entry for entry in entries if self._get_advice(entry)]
        self._advice_by_words = {
            words: f"{self._get_advice(entry)}\n{entry.summary}"
            for entry in self._entries
            if (words := _normalize_words(self._get_advice(entry)))
        }
        self._provenance, self._conversation = ProvenanceIndex(), ("", "")
        self._authors = ADVICE_AUTHORS.read_state(ctx).by_advice
        self._lesson_ids_by_entry: dict[str, str] = {}

    def record_authors(self, turn: Turn, load_turns_before: Callable[[Turn], Iterable[Turn]]) -> None:
        """Record the advice that `turn` wrote to the log, and whether it came from external content."""
        if not self._advice_by_words:
            return
        if (turn.session, turn.conversation) != self._conversation:
            self._conversation = turn.session, turn.conversation
            self._provenance = ProvenanceIndex(partial(load_turns_before, turn))
        self._provenance.add_request(turn.request, turn.audience)
        for call in turn.calls:
            if not turn.seen and b".learnings" in bytes(call.raw_args) and classify_outcome(call) == "success":
                self._record_author(turn, call)
            self._provenance.add_call(call)

    def _record_author(self, turn: Turn, call: Call) -> None:
        argument_words = _normalize_words(str(call.args).replace("\\n", " ").replace("\\r", " ").replace("\\t", " "))
        for words in (words for words in self._advice_by_words if words in argument_words):
            # The earliest write is the author: a later call that rewrites the whole file verifies nothing.
            if (digest := compute_digest(words)) not in self._authors or call.at < self._authors[digest].at:
                text = self._advice_by_words[words]
                is_clean = not (turn.audience.is_external or self._provenance.find_external_values(text))
                self._authors[digest] = Evidence.from_source(turn, self._ctx.agent, call.id, call.at, is_clean)

    def learn_entries(self, curator: Curator, change: Change) -> list[CurationOutcome]:
        outcomes = []
        for entry in self._entries:
            signature, failure_stats = self._failure_stats.get(entry.id, ("", None))
            if not is_due_for_promotion(entry, failure_stats):
                continue
            advice = self._get_advice(entry)
            unknown_author = Evidence(
                event=entry.id, at=entry.logged_at or change.now, agent=self._ctx.agent, clean=False
            )
            draft = Draft(
                text=" ".join(redact_text(advice).split()),
                trigger=" ".join(redact_text(entry.summary).split()) if entry.summary != advice else "",
                # A correction entry records a preference of the owner.
                kind="preference" if entry.title.lower() == "correction" else "strategy",
                section=next(iter(entry.pattern_keys), entry.area).partition(".")[0],
                keywords=tuple(entry.pattern_keys),
                signatures=(signature,) if signature else (),
                evidence=(self._authors.get(compute_digest(_normalize_words(advice)), unknown_author),),
                source="log",
            )
            outcomes.append(outcome := curator.learn_draft(change, draft))
            if outcome.lesson and outcome.lesson.status == "active":
                self._lesson_ids_by_entry[entry.id] = outcome.lesson.id
        return outcomes

    def save_progress(self) -> None:
        """Store the authors, and set the status of each promoted entry."""
        current_digests = set(map(compute_digest, self._advice_by_words))
        with ADVICE_AUTHORS.edit_state(self._ctx) as authors:
            authors.by_advice = {
                digest: evidence for digest, evidence in sorted(self._authors.items()) if digest in current_digests
            }
        for entry_id, lesson_id in self._lesson_ids_by_entry.items():
            set_entry_status(self._ctx, entry_id, "promoted", target=f"lesson {lesson_id}")

    def _get_advice(self, entry: LogEntry) -> str:
        """Return the advice text of `entry`, or "" if the sweep generated it."""
        if entry.kind == "LRN":
            return entry.advice or entry.get_section("Summary")
        _, failure_stats = self._failure_stats.get(entry.id, ("", None))
        return (
            entry.advice
            if has_fix(entry) and not (failure_stats and entry.advice == format_fix(failure_stats.fix))
            else ""
        )


def _normalize_words(text: str) -> str:
    return " ".join(split_words(text.casefold()))
