from datetime import UTC, datetime, time, timedelta

import pytest

from clawback.config.schedule import Schedule, normalize_cron_expression, parse_time, parse_weekday, parse_zone

NEW_YORK = Schedule(parse_zone("America/New_York"))


def parse_utc_timestamp(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *[(text, time(17)) for text in ("17:00", "5pm", "5 PM", "5:00 p.m.", "17h", " 17:00:00 ")],
        *[(text, time(17, 45)) for text in ("17:45", "5:45pm", "17.45", "17h45")],
        *[("12am", time(0)), ("12pm", time(12)), ("Noon", time(12)), ("midnight", time(0)), ("9:05", time(9, 5))],
    ],
)
def test_parses_time(value, expected):
    assert parse_time(value) == expected


@pytest.mark.parametrize("value", ["5", 17, 17.45, "25:00", "13pm", "0am", "17:60", "teatime", "", None])
def test_rejects_invalid_time(value):
    with pytest.raises(ValueError, match=f"{value!r} is not a time"):
        parse_time(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("Fri", "friday"), ("FRIDAY ", "friday"), ("Tues.", "tuesday"), ("thurs", "thursday"), ("Mondays", "monday")],
)
def test_parses_weekday(value, expected):
    assert parse_weekday(value) == expected


@pytest.mark.parametrize("value", ["s", "t", "fryday", "weekend", 5, ""])
def test_rejects_invalid_weekday(value):
    with pytest.raises(ValueError, match=f"{value!r} is not a day"):
        parse_weekday(value)


def test_parses_zone_ignoring_case_and_rejects_paths():
    assert str(parse_zone("america/new york")) == "America/New_York"
    for name in ("Mars/Olympus", "../etc", "America"):
        with pytest.raises(ValueError, match="not a time zone"):
            parse_zone(name)


@pytest.mark.parametrize(
    ("start", "end", "time_text", "is_active"),
    [
        (8, 20, "07:59:59", False),
        (8, 20, "08:00", True),
        (8, 20, "20:00:59", True),
        (8, 20, "20:01", False),
        (22, 6, "23:00", True),
        (22, 6, "06:00", True),
        (22, 6, "12:00", False),
    ],
)
def test_checks_active_hours(start, end, time_text, is_active):
    schedule, timestamp = Schedule(UTC, time(start), time(end)), parse_utc_timestamp(f"2027-01-04T{time_text}")
    assert schedule.is_active(timestamp) == is_active
    assert schedule.is_active(schedule.get_next_active_time(timestamp))
    assert (schedule.get_next_active_time(timestamp) > timestamp) != is_active


@pytest.mark.parametrize("time_of_day", [time(1, 30), time(2, 30), time(17)])
def test_weekly_time_occurs_once_per_week_across_dst_changes(time_of_day):
    timestamps = [parse_utc_timestamp("2027-01-03T23:00") + timedelta(hours=hours) for hours in range(364 * 24 - 23)]
    occurrences = sorted(
        {NEW_YORK.get_previous_weekly_time("sunday", time_of_day, timestamp) for timestamp in timestamps}
    )
    assert len(occurrences) == 52
    assert [
        NEW_YORK.get_next_weekly_time("sunday", time_of_day, occurrence) for occurrence in occurrences[:-1]
    ] == occurrences[1:]
    assert sum(NEW_YORK.get_local_time(occurrence).time() != time_of_day for occurrence in occurrences) == (
        time_of_day.hour == 2
    )


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        ("*/15 * * * *", "*/15 * * * *"),
        (" 0  9\t* * MON-FRI\n", "0 9 * * MON-FRI"),
        ("30 5 2 * * *", "5 2 * * *"),
        *[(text, None) for text in ("", "* * * *", "0 0 0 * * * *", "every day at 3 am", "@daily", "0 9 * * *; ls")],
    ],
)
def test_normalizes_cron_expression(value, fields):
    assert normalize_cron_expression(value) == fields
