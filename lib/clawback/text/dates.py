"""Parse and format timestamps. Every result is timezone-aware and in UTC."""

import re
from datetime import UTC, datetime

lazy from dateutil import parser as date_parser


def convert_to_utc(timestamp: datetime) -> datetime:
    """Return `timestamp` in UTC. A naive value is interpreted as UTC, which is what the host writes."""
    return timestamp.replace(tzinfo=UTC) if timestamp.tzinfo is None else timestamp.astimezone(UTC)


def format_iso_time(timestamp: datetime) -> str:
    return convert_to_utc(timestamp).isoformat(timespec="seconds").replace("+00:00", "Z")


def parse_date(text: str) -> datetime | None:
    """Parse a date in any common notation. Return None if `text` is invalid, or ambiguous like 03/04/2026."""
    text = re.sub(r"\s*\(.*", "", text).strip()
    if not re.search(r"\d{4}", text):
        return None
    try:
        return convert_to_utc(datetime.fromisoformat(text.upper()))
    except ValueError, OverflowError:
        return _parse_free_form_date(re.sub(r"[年月]", "-", text).replace("日", " "))


def _parse_free_form_date(text: str) -> datetime | None:
    day_first_options = [False] if re.match(r"\d{4}", text) else [False, True]
    default_date = datetime(2000, 1, 1, tzinfo=UTC)
    try:
        # Time zone abbreviations are ambiguous, so only a numeric offset is applied.
        candidates = {
            date_parser.parse(text, default=default_date, dayfirst=day_first, tzinfos=lambda _, offset: offset or 0)
            for day_first in day_first_options
        }
        return convert_to_utc(candidates.pop()) if len(candidates) == 1 else None
    except ValueError, OverflowError:
        return None
