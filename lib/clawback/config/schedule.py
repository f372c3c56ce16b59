"""Parse weekdays, times and time zones, and compute times in the user's zone. Arguments and results are aware."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal, get_args
lazy from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from clawback.text.strings import compile_lazily

Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)
_NAMED_TIMES = {"noon": time(12), "midday": time(12), "midnight": time(0), "24:00": time(23, 59)}
_TIME_OF_DAY = compile_lazily(r"(\d{1,2})(?:[:.h](\d\d)(?::00)?)?\s*(?:([ap])\.?m\.?|(h))?")
_CRON_EXPRESSION = compile_lazily(r"\s*[\d*][\d*/,-]*(\s+[\w*][\w*/,-]*){4,5}\s*", re.ASCII)


def normalize_cron_expression(expression: str) -> str | None:
    """Return the five crontab fields of `expression`, without a leading seconds field.

    Return None unless it has five or six fields of characters that are safe in a crontab. Ranges are not validated.
    """
    return " ".join(expression.split()[-5:]) if _CRON_EXPRESSION().fullmatch(expression) else None


def parse_weekday(value: object) -> Weekday:
    """Parse a weekday such as 'Friday', 'fri', 'Thurs.' or 'mondays'."""
    prefix = str(value).strip().casefold().removesuffix(".").removesuffix("s")
    matches = [weekday for weekday in WEEKDAYS if len(prefix) > 1 and weekday.startswith(prefix)]
    if not matches:
        raise ValueError(f"{value!r} is not a day of the week, such as 'friday' or 'Fri'")
    return matches[0]


def parse_time(value: object) -> time:
    """Parse a time such as '17:45', '5pm', '5.30 p.m.' or 'noon'. A bare number is ambiguous, and is rejected."""
    text = str(value).strip().casefold()
    if text in _NAMED_TIMES:
        return _NAMED_TIMES[text]
    if isinstance(value, str | time) and (match := _TIME_OF_DAY().fullmatch(text)) and any(match.groups()[1:]):
        hour, minute, meridiem = int(match[1]), int(match[2] or 0), match[3]
        if minute < 60 and (1 <= hour <= 12 if meridiem else hour < 24):
            return time(hour % 12 + 12 * (meridiem == "p") if meridiem else hour, minute)
    raise ValueError(f"{value!r} is not a time of day, such as '17:45' or '5pm'")


def parse_zone(value: object) -> tzinfo:
    """Parse an IANA time zone name, ignoring case."""
    normalized_name = str(value).strip().replace(" ", "_")
    try:
        return ZoneInfo(normalized_name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        for zone_name in available_timezones():
            if zone_name.casefold() == normalized_name.casefold():
                return ZoneInfo(zone_name)
    raise ValueError(f"{value!r} is not a time zone, such as 'Europe/Paris'")


@dataclass(frozen=True)
class Schedule:
    """A time zone (None for the system's), and the active hours from `start` to `end` in it."""

    zone: tzinfo | None = None
    start: time = time(8)
    end: time = time(20)

    def get_local_time(self, timestamp: datetime) -> datetime:
        return timestamp.astimezone(self.zone)

    def get_local_date(self, timestamp: datetime) -> date:
        return self.get_local_time(timestamp).date()

    def combine_local_time(self, day: date, time_of_day: time) -> datetime:
        """Convert `day` and `time_of_day` to UTC. A DST gap adds an hour; a fold selects the first occurrence."""
        return datetime.combine(day, time_of_day, self.zone).astimezone(UTC)

    def get_start_of_day(self, day: date | None, offset_days: int = 0) -> datetime | None:
        """Return local midnight of `day` plus `offset_days`, or None for no `day` or a placeholder year (1 or 9999)."""
        if day is None or not date.min.year < day.year < date.max.year:
            return None
        return self.combine_local_time(day + timedelta(days=offset_days), time.min)

    def is_active(self, timestamp: datetime) -> bool:
        """Return whether `timestamp` is within the active hours.

        Both bounds are inclusive, to the minute. If `start` is after `end`, the active hours span midnight.
        """
        time_of_day = self.get_local_time(timestamp).time().replace(second=0, microsecond=0, fold=0)
        if self.start <= self.end:
            return self.start <= time_of_day <= self.end
        return time_of_day >= self.start or time_of_day <= self.end

    def get_next_active_time(self, timestamp: datetime) -> datetime:
        """Return `timestamp` if it is within the active hours, or else their next start."""
        if self.is_active(timestamp):
            return timestamp
        local_date = self.get_local_date(timestamp)
        start_time = self.combine_local_time(local_date, self.start)
        return (
            start_time
            if start_time > timestamp
            else self.combine_local_time(local_date + timedelta(days=1), self.start)
        )

    def get_active_end(self, timestamp: datetime) -> datetime:
        """Return the end of the active hours that contain `timestamp`, or else of the next ones."""
        local_date = self.get_local_date(timestamp)
        end_time = self.combine_local_time(local_date, self.end)
        has_ended = end_time + timedelta(minutes=1) <= timestamp
        return self.combine_local_time(local_date + timedelta(days=1), self.end) if has_ended else end_time

    def get_previous_weekly_time(self, weekday: Weekday, time_of_day: time, timestamp: datetime) -> datetime:
        """Return the latest occurrence of `weekday` and `time_of_day` at or before `timestamp`."""
        return max(
            occurrence
            for occurrence in self._list_weekly_times(weekday, time_of_day, timestamp)
            if occurrence <= timestamp
        )

    def get_next_weekly_time(self, weekday: Weekday, time_of_day: time, timestamp: datetime) -> datetime:
        """Return the first occurrence of `weekday` and `time_of_day` after `timestamp`."""
        return min(
            occurrence
            for occurrence in self._list_weekly_times(weekday, time_of_day, timestamp)
            if occurrence > timestamp
        )

    def _list_weekly_times(self, weekday: Weekday, time_of_day: time, timestamp: datetime) -> list[datetime]:
        local_date = self.get_local_date(timestamp)
        occurrence_date = local_date + timedelta(days=WEEKDAYS.index(weekday) - local_date.weekday())
        return [
            self.combine_local_time(occurrence_date + timedelta(weeks=week_offset), time_of_day)
            for week_offset in (-2, -1, 0, 1)
        ]
