from datetime import UTC, datetime

import pytest

from clawback.text.dates import parse_date


@pytest.mark.parametrize(
    "text", ["2027-01-31", "2027-01-31t01:00+01:00", "31/01/2027", "Jan 31, 2027", "2027年1月31日"]
)
def test_parses_date(text):
    assert parse_date(text) == datetime(2027, 1, 31, tzinfo=UTC)


@pytest.mark.parametrize("text", ["03/04/2026", "tomorrow", "2027-13-45", ""])
def test_rejects_ambiguous_or_invalid_date(text):
    assert parse_date(text) is None
