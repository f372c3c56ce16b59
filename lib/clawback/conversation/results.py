"""The reader's stored results, and each consumer's position in them.

for result in get_new_reader_results(ctx, "take-feedback"):
    for finding, feedback in result.parse_findings("feedback", Feedback):
        ...
    mark_consumed(ctx, "take-feedback", result)
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.logs import LogFile
from clawback.core.records import Document, Record, Time, format_validation_error
from clawback.core.state import StateFile
from clawback.core.stdio import print_warning
from clawback.evidence.outcomes import Outcome


class CitedMessage(Record):
    """A message of the owner's, in whose own words the finding's quote was verified."""

    event: str = Field(description="The id of its turn.")
    at: Time
    sender_name: str = Field("", description="Set only where several people are owners.")
    may_be_pasted: bool = Field(False, description="The message presents other text, and the quote may lie in that.")


class CitedCall(Record):
    event: str = Field(description="The id of the call.")
    at: Time
    tool: str
    arguments: dict[str, Any] = Field({}, description="Redacted, with long values clipped.")
    outcome: Outcome
    signature: str = Field("", description="Of a call that failed.")
    goal: str = ""
    is_proof: bool = Field(False, description="It succeeded, and neither asked for help nor bypassed a refusal.")
    is_refusal: bool = False


class Finding(Record):
    """One item of the model's answer, whose citations and quote exist in the log."""

    section: str = Field(description="The key of the answer's list, such as `lessons` or `rules`.")
    fields: dict[str, Any] = Field(description="As the model wrote them. The section's consumer validates them.")
    at: Time = Field(description="The time of the quoted line, or else of the last cited line.")
    quote: str = Field("", description="From `message` if that is set, or else from a call that succeeded.")
    message: CitedMessage | None = None
    calls: list[CitedCall] = []
    is_held: bool = Field(False, description="It may derive from outside content or from a stranger's turn.")


class ReaderResult(Document):
    """What one model call found in a segment of one conversation."""

    sequence: int = Field(0, description="Increases with each result.")
    read_at: Time
    session: str
    conversation: str
    session_key: str = ""
    channel: str = ""
    cwd: str = ""
    is_private: bool = Field(True, description="Only the owner could see every turn of the segment.")
    started: Time
    ended: Time
    keys: list[str] = Field(description="The turns, parts of turns and job behaviours that the model was shown.")
    owners: list[str] = Field([], description="Each owner who spoke, as `channel:sender`.")
    sections: list[str] = Field([], description="The lists that the model was asked for.")
    has_outside_content: bool = Field(True, description="The agent saw some, which its replies may paraphrase.")
    max_turn_chars: int = Field(0, description="The uncut size of the longest turn that a person started.")
    findings: list[Finding] = []
    error: str = Field("", description="Set if the call failed on this input. The keys then count as unread.")
    is_reset: bool = Field(False, description="No call was made: the keys count as unread again.")
    is_staged: bool = Field(False, description="It was read for `dream-run FILE...`. No other program consumes it.")

    def parse_findings[M: BaseModel](self, section: str, model: type[M]) -> Iterator[tuple[Finding, M]]:
        """Yield the findings of `section` with their fields as `model`. An invalid one is skipped with a warning."""
        for finding in self.findings:
            if finding.section == section:
                try:
                    yield finding, model.model_validate(finding.fields)
                except ValidationError as error:
                    print_warning(
                        f"Skipped an invalid item of the model's {section!r} list: {format_validation_error(error)}."
                    )


class ConsumerPositions(Document):
    """How far each program has consumed the reader's results."""

    sequences: dict[str, int] = Field({}, description="By consumer: the last result that it has handled.")


READER_RESULTS = LogFile(".clawback/reader-results.jsonl", ReaderResult, max_archives=4)
# Files given by name neither read nor change what is recorded for the host's store.
FILE_RESULTS_PATH = ".clawback/reader-results-of-files.jsonl"
CONSUMER_POSITIONS = StateFile(".clawback/reader-positions.json", ConsumerPositions)


def get_reader_results(ctx: Context, *, of_files: bool = False) -> list[ReaderResult]:
    """Return every retained result of a successful call, in the order of storage."""
    return [
        result
        for result in _get_log(of_files).read_records(ctx, archived=True)
        if not (result.error or result.is_reset)
    ]


def get_new_reader_results(ctx: Context, consumer: str, *, of_files: bool = False) -> list[ReaderResult]:
    """Return the results that `consumer` has not marked as consumed."""
    position = CONSUMER_POSITIONS.read_state(ctx).sequences.get(_get_position_key(consumer, of_files), 0)
    return [
        result
        for result in get_reader_results(ctx, of_files=of_files)
        if result.sequence > position and not result.is_staged
    ]


def mark_consumed(ctx: Context, consumer: str, result: ReaderResult, *, of_files: bool = False) -> None:
    """Advance `consumer` past `result`. Call it after storing the result's effects, which must be idempotent."""
    with CONSUMER_POSITIONS.edit_state(ctx) as positions:
        positions.sequences[_get_position_key(consumer, of_files)] = result.sequence


def delete_conversation(ctx: Context, conversation: str) -> None:
    """Delete the results of `conversation` from both logs and their archives."""
    for of_files in (False, True):
        _get_log(of_files).delete_records(ctx, lambda result: result.conversation == conversation)


@dataclass
class ReadingProgress:
    """The keys that the model has read.

    They are derived from the results instead of a separate `ProcessedKeys`: a result and its keys are one log line, so
    a crash cannot separate them.
    """

    ctx: Context
    of_files: bool
    is_staged: bool = False  # store results as staged, and count the keys of staged results as read
    read_keys: set[str] = field(default_factory=set)
    failure_counts: Counter[str] = field(default_factory=Counter)
    owners: set[str] = field(default_factory=set)
    # The oldest retained result, once rotation has dropped earlier ones. Turns before it count as read.
    watermark: datetime | None = None
    _sequence: int = 0

    def __post_init__(self) -> None:
        log = _get_log(self.of_files)
        has_evicted = len(log.list_archives(self.ctx)) == log.max_archives
        for result in log.read_records(self.ctx, archived=True):
            if has_evicted and self.watermark is None:
                self.watermark = result.read_at
            self._apply_result(result)

    def store_results(self, results: Sequence[ReaderResult]) -> None:
        log = _get_log(self.of_files)
        with hold_lock(self.ctx, log.get_path(self.ctx)):
            # Deleting a conversation may have removed the newest results, whose numbers a consumer has passed.
            self._sequence = max([self._sequence, *CONSUMER_POSITIONS.read_state(self.ctx).sequences.values()])
            for offset, result in enumerate(results, 1):
                result.sequence, result.is_staged = self._sequence + offset, self.is_staged
            log.append_records(self.ctx, *results)
        for result in results:
            self._apply_result(result)

    def _apply_result(self, result: ReaderResult) -> None:
        self._sequence = max(self._sequence, result.sequence)
        if result.is_staged and not self.is_staged:
            return
        self.owners.update(result.owners)
        if result.is_reset:
            self.read_keys.difference_update(result.keys)
            for key in result.keys:
                del self.failure_counts[key]
        elif result.error:
            self.failure_counts.update(result.keys)
        else:
            self.read_keys.update(result.keys)


def _get_log(of_files: bool) -> LogFile[ReaderResult]:
    return READER_RESULTS.bind_path(FILE_RESULTS_PATH) if of_files else READER_RESULTS


def _get_position_key(consumer: str, of_files: bool) -> str:
    return f"{consumer}:files" if of_files else consumer
