from datetime import timedelta

import pytest

from clawback.text.formatting import format_count, format_list, format_relative_time, format_usd, truncate_line
from tests.support.home import NOW


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (format_count, (1, "fix", "fixes"), "1 fix"),
        (format_count, (0, "fix", "fixes"), "0 fixes"),
        (format_count, (1200, "call"), "1,200 calls"),
        (truncate_line, ("one\n two", 7), "one two"),
        (truncate_line, ("one two", 5), "one…"),
        (format_relative_time, (NOW - timedelta(seconds=59), NOW), "just now"),
        (format_relative_time, (NOW - timedelta(minutes=119), NOW), "2 hours ago"),
        (format_relative_time, (NOW - timedelta(hours=47), NOW), "a day ago"),
        (format_relative_time, (NOW - timedelta(days=2), NOW), "2 days ago"),
        (format_list, ("ab", 2), "a, b"),
        (format_list, ("abcd", 2), "a, b and 2 more"),
        (format_usd, (0,), "$0.00"),
        (format_usd, (0.004,), "under $0.01"),
        (format_usd, (1234.5,), "$1,234.50"),
    ],
)
def test_formats_value(function, arguments, expected):
    assert function(*arguments) == expected
