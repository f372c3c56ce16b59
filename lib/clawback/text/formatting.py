"""Format numbers, lists, durations and long texts for display."""

from collections.abc import Iterable
from datetime import datetime, timedelta
lazy from difflib import get_close_matches

lazy import humanize


def format_count(number: int, noun: str, plural: str = "") -> str:
    """Return `number` with `noun` or `plural`, such as '2 fixes'. `plural` defaults to `noun` with an 's'."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_number(value: float, unit: str | None = None) -> str:
    """Return `value` with separators and `unit`, such as '1,234.5 kg'. An integral `value` has no decimals."""
    formatted_value = f"{value:,.12g}"
    return f"{formatted_value}{unit}" if unit == "%" else f"{formatted_value} {unit or ''}".rstrip()


def round_for_display(value: float) -> float:
    """Round a computed `value`, such as a mean, to three significant digits, or to an integer from 100 up."""
    return float(f"{value:.3g}") if abs(value) < 100 else round(value, 0)


def format_usd(usd: float) -> str:
    return "under $0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def format_relative_time(timestamp: datetime, now: datetime) -> str:
    """Return a phrase such as '3 hours ago'. A `timestamp` in the last minute, or after `now`, gives 'just now'."""
    elapsed_time = now - timestamp
    return "just now" if elapsed_time < timedelta(minutes=1) else humanize.naturaltime(elapsed_time, months=False)


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and append the count of the omitted ones."""
    texts = list(map(str, items))
    omitted_count = len(texts) - max_items
    return ", ".join(texts[:max_items]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_suggestion(invalid_name: str, valid_names: Iterable[str], max_suggestions: int = 1) -> str:
    """Return ' Did you mean ...?' with the `valid_names` closest to `invalid_name`, or '' if there are none."""
    names_by_folded_name = {name.casefold(): name for name in valid_names}
    matches = get_close_matches(invalid_name.casefold(), names_by_folded_name, n=max_suggestions, cutoff=0)
    return f" Did you mean {' or '.join(repr(names_by_folded_name[name]) for name in matches)}?" if matches else ""


def get_first_paragraph(text: str) -> str:
    """Return the first paragraph of `text` as one line."""
    return " ".join(text.partition("\n\n")[0].split())


def truncate_line(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` characters. Redact first: a partial secret is undetectable."""
    line = " ".join(text[: max_length * 8].split())
    return line if len(line) <= max_length else line[: max_length - 1].rstrip() + "…"
