"""The watch records, their alert policies, and their files."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal
lazy from statistics import mean

from pydantic import Field

from clawback.core.context import Context
from clawback.core.records import CaseFolded, Document, EditedList, EditedRecord, LenientTime, MetricReading, Record
from clawback.core.state import StateFile
from clawback.text.formatting import format_number, round_for_display
from clawback.text.markdown import escape_inline
lazy from clawback.config.loading import load_config

PolicyKind = Annotated[Literal["percent", "above", "below", "always", "changes", "contains", "lacks"], CaseFolded]
TEXT_POLICY_KINDS = ("changes", "contains", "lacks")
DEFAULT_THRESHOLD = 20
MAX_READING_COUNT = 30
MAX_CADENCE_HOURS = 366 * 24
# The start time of scheduled runs varies. Without this tolerance, a daily check would drift later each day.
_SCHEDULING_TOLERANCE = timedelta(seconds=30)


class AlertPolicy(EditedRecord):
    kind: PolicyKind = "percent"
    threshold: float | None = None
    text: str = Field("", description="What the policies `contains` and `lacks` look for.")

    @property
    def reads_text(self) -> bool:
        return self.kind in TEXT_POLICY_KINDS

    @property
    def limit(self) -> float:
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold


class TextReading(EditedRecord):
    at: LenientTime
    value: str = Field(description="An excerpt.")
    digest: str = Field("", description="Of a command's whole output.")
    is_match: bool = Field(False, description="The policy's condition holds; for `changes`, the text has changed.")


class Watch(EditedRecord):
    id: str
    name: str
    query_hint: str = ""
    cadence_hours: float = 24
    delta_policy: AlertPolicy = Field(default_factory=AlertPolicy)
    readings: list[MetricReading] = Field([], description="Oldest first.")
    last_text: TextReading | None = Field(None, description="The latest reading under a text policy.")
    created_at: LenientTime
    last_checked: LenientTime | None = None
    failures: int = Field(0, description="The number of consecutive failed checks.")
    last_failure: str | None = None
    put_off: bool = Field(False, description="No run could start at the last check, so each later run tries again.")

    def get_due_time(self, now: datetime) -> datetime:
        """Return when the next check is due. A `last_checked` after `now` is clock skew, and is ignored."""
        if not self.last_checked or self.last_checked > now:
            return min(self.created_at, now)
        return (
            self.last_checked
            + timedelta(hours=min(max(self.cadence_hours, 0), MAX_CADENCE_HOURS))
            - _SCHEDULING_TOLERANCE
        )


class Watches(EditedList[Watch]):
    """The watches and their readings."""


class WatchCommand(Record):
    """A shell command, with the working directory and PATH at its creation, since cron provides neither."""

    line: str
    folder: str
    path: str


class WatchCommands(Document):
    """The owner's shell commands for watches. The file is outside the workspace, which the agent can edit."""

    by_watch: dict[str, WatchCommand] = Field({}, description="By the watch's id.")


WATCHES = StateFile("sapience/watches.json", Watches, hand_edited=True)
WATCH_COMMANDS = StateFile("clawback/watch-commands.*.json", WatchCommands, shared=True)


def get_commands_file(ctx: Context) -> StateFile[WatchCommands]:
    return WATCH_COMMANDS.bind_name(ctx.agent)


def get_watches_path(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).output.watches_path)


def read_watches(ctx: Context) -> list[Watch]:
    return WATCHES.bind_path(get_watches_path(ctx)).read_state(ctx).root


@contextmanager
def edit_watches(ctx: Context) -> Iterator[list[Watch]]:
    with WATCHES.bind_path(get_watches_path(ctx)).edit_state(ctx) as watches:
        yield watches.root


def assess_reading(watch: Watch, reading: MetricReading | TextReading) -> tuple[str, bool]:
    """Return a description of `reading`, which is not yet stored in `watch`, and whether it triggers an alert."""
    name, policy = escape_inline(watch.name), watch.delta_policy
    if isinstance(reading, MetricReading):
        suffix = describe_notable_number(
            policy, [stored_reading.value for stored_reading in watch.readings], reading.value
        )
        return f"{name} is {format_number(reading.value)}{suffix or ''}.", suffix is not None
    was_match = policy.kind != "changes" and watch.last_text is not None and watch.last_text.is_match
    excerpt = f'"{escape_inline(reading.value)}"'
    if not reading.is_match or was_match:
        return f"{name} says {excerpt}.", False
    if policy.kind == "changes":
        return f"{name} has changed to {excerpt}.", True
    verb = "now shows" if policy.kind == "contains" else "no longer shows"
    return f'{name} {verb} "{escape_inline(policy.text)}": {excerpt}.', True


def add_reading(watch: Watch, reading: MetricReading | TextReading) -> None:
    if isinstance(reading, MetricReading):
        watch.readings = [*watch.readings, reading][-MAX_READING_COUNT:]
    else:
        if watch.delta_policy.kind == "changes" and watch.last_text and not reading.is_match:
            reading.value = watch.last_text.value  # Keep the baseline, so that small changes accumulate.
        watch.last_text = reading
    watch.last_checked, watch.failures, watch.last_failure, watch.put_off = reading.at, 0, None, False


def describe_notable_number(policy: AlertPolicy, earlier_values: list[float], value: float) -> str | None:
    """Return the alert's suffix, or None for no alert. `earlier_values` are the stored readings, oldest first."""
    previous_text = f"was {format_number(earlier_values[-1])}" if earlier_values else "first reading"
    if policy.kind == "always":
        return f" ({previous_text})"
    if policy.kind == "percent":
        return _describe_deviation(policy.limit, earlier_values[-MAX_READING_COUNT:], value)
    has_crossed = is_beyond_limit(policy, value) and not (
        earlier_values and is_beyond_limit(policy, earlier_values[-1])
    )
    return f", {policy.kind} {format_number(policy.limit)} ({previous_text})" if has_crossed else None


def is_beyond_limit(policy: AlertPolicy, value: float) -> bool:
    return value > policy.limit if policy.kind == "above" else value < policy.limit


def describe_policy(policy: AlertPolicy) -> str:
    if policy.kind == "changes":
        return "when it changes"
    if policy.reads_text:
        return f'when it {"shows" if policy.kind == "contains" else "no longer shows"} "{policy.text}"'
    if policy.kind == "percent":
        return f"when it is {format_number(policy.limit)}% or more from its mean"
    return (
        "at every reading" if policy.kind == "always" else f"when it goes {policy.kind} {format_number(policy.limit)}"
    )


def _describe_deviation(threshold: float, earlier_values: list[float], value: float) -> str | None:
    if len(earlier_values) < 2:
        return None
    mean_value = mean(earlier_values)
    if not mean_value:
        return ", where its mean is 0" if value else None
    # Round, because 0.12 is slightly less than 20% from 0.1 in floating point.
    percent = round(abs(value - mean_value) / abs(mean_value) * 100, 9)
    if percent < threshold:
        return None
    direction = "above" if value > mean_value else "below"
    percent_text, mean_text = (format_number(round_for_display(number)) for number in (percent, mean_value))
    return f", {percent_text}% {direction} its mean of {mean_text}"
