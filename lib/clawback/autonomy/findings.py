"""Initiative's view of the reader's findings: local times, scheduler calls, and conversation summaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, PlainValidator

from clawback.config.schedule import Schedule
from clawback.config.schema import NoticingConfig
from clawback.conversation.log import Batch
from clawback.conversation.results import Finding, ReaderResult
from clawback.core.records import Record
from clawback.model.prompts import render_prompt

SUMMARIES_SECTION = "summaries"

_DATE_LENGTH = len("YYYY-MM-DD")
_VALID_YEARS = range(2000, 2200)
_SCHEDULER_TOOLS = ("cron", "automations")
# The period in which a conversation segment may paraphrase external content from an earlier segment.
_EXPOSURE_DURATION = timedelta(hours=24)
_Text = Annotated[
    str, BeforeValidator(lambda value: "; ".join(map(str, value)) if type(value) is list else value or "")
]


class LocalTime(NamedTuple):
    day: date
    time_of_day: time | None = None

    def get_end(self, schedule: Schedule) -> datetime:
        """Return this time as a datetime in the zone of `schedule`; without `time_of_day`, the end of `day`."""
        if self.time_of_day is None:
            return schedule.combine_local_time(self.day + timedelta(days=1), time.min)
        return schedule.combine_local_time(self.day, self.time_of_day)


def parse_local_time(value: Any) -> LocalTime:
    """Parse `YYYY-MM-DD` or `YYYY-MM-DD HH:MM`. An offset is ignored, because prompts contain only local times."""
    text = str(value).strip()
    local_datetime = datetime.fromisoformat(text)
    if local_datetime.year not in _VALID_YEARS:
        raise ValueError(f"year={local_datetime.year}; expected {_VALID_YEARS.start} to {_VALID_YEARS.stop - 1}")
    has_time = len(text) > _DATE_LENGTH and local_datetime.time() != time.min
    return LocalTime(local_datetime.date(), local_datetime.time() if has_time else None)


LocalTimeField = Annotated[LocalTime, PlainValidator(parse_local_time)]


def has_scheduler_call(finding: Finding) -> bool:
    """Return whether `finding` cites a successful call that added a job."""
    return any(
        call.is_proof and call.tool in _SCHEDULER_TOOLS and call.arguments.get("action") in ("add", "create")
        for call in finding.calls
    )


class SummaryFields(Record):
    text: _Text = ""
    open: _Text = ""
    urgent: bool = False
    odd: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])] = []


@dataclass(frozen=True)
class Summary:
    result: ReaderResult
    finding: Finding
    fields: SummaryFields
    is_exposed: bool  # the log's replies may paraphrase external content


def render_summary_section(batch: Batch, noticing_config: NoticingConfig) -> str:
    has_long_turn = max(chunk.turn_chars for chunk in batch.chunks) >= max(noticing_config.min_turn_chars, 1)
    anomaly_instructions = render_prompt(__file__, "oddities.txt") if noticing_config.enabled and has_long_turn else ""
    return render_prompt(__file__, "summaries.txt", oddities=anomaly_instructions)


def iterate_summaries(results: Sequence[ReaderResult], history: Sequence[ReaderResult]) -> Iterator[Summary]:
    """Yield the summaries of `results`. `history` contains all stored results in insertion order."""
    sequences = {result.sequence for result in results}
    exposure_end_times = {}
    for result in history:
        if result.has_outside_content or not result.is_private:
            exposure_end_times[result.conversation] = result.ended + _EXPOSURE_DURATION
        if result.sequence in sequences:
            is_exposed = (
                result.conversation in exposure_end_times and result.started <= exposure_end_times[result.conversation]
            )
            for finding, fields in result.parse_findings(SUMMARIES_SECTION, SummaryFields):
                yield Summary(result, finding, fields, is_exposed)
