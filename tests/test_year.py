"""A year of scheduled runs, across both clock changes and several outages."""

import os
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from tests.support.workspace import read_json, write_workspace_file

ZONE = ZoneInfo("Europe/Berlin")
FIRST_DAY, WEEK_COUNT = date(2027, 1, 5), 52
# The clocks skip the digest's time on 28 March, and repeat it on 31 October.
CONFIG = {
    "activeHours": {"timezone": "Europe/Berlin"},
    "digest": {"day": "Sun", "time": "2:30am"},
    "goals": {"weeklyCheckInDay": "Mon", "weeklyCheckInTime": "9:15"},
}
HOST_OUTAGES = [(date(2027, 2, 13), 3), (date(2027, 6, 4), 6), (date(2027, 9, 5), 1)]  # (first day, day count)
GATEWAY_OUTAGES = [(date(2027, 4, 17), 4), (date(2027, 11, 13), 5)]
PAUSE_DATES = date(2027, 7, 7), date(2027, 8, 4)


def is_within_spans(spans, day):
    return any(first_day <= day < first_day + timedelta(days=day_count) for first_day, day_count in spans)


def list_run_times(day):
    """Return every quarter hour in the nights of the clock changes, the times around each due time, or noon."""
    if day in (date(2027, 3, 28), date(2027, 10, 31)):
        midnight = datetime.combine(day, time(0), ZONE).astimezone(UTC)
        return [midnight + timedelta(minutes=15 * quarter) for quarter in range(24)]
    times = {6: [time(2, 15), time(2, 30), time(2, 45)], 0: [time(9), time(9, 15), time(9, 30)]}.get(day.weekday())
    return [datetime.combine(day, local_time, ZONE).astimezone(UTC) for local_time in times or [time(12)]]


def test_schedules_and_state_sizes_hold_for_a_year(home, plugin, run_in_process, call_agent_tool, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(
        "clawback.core.logs.ROTATE_BYTES", rotation_bytes := 8000
    )  # forces many rotations within a year
    home.write_config(CONFIG)
    start = list_run_times(FIRST_DAY)[0]
    write_workspace_file(home, "goals/inbox.md", "Write a book\nRun a marathon\nLearn Go\n")
    book_id, marathon_id, _inactive_id = (line["goal_id"] for line in run_in_process("track-goals", start))
    for goal_id in (book_id, marathon_id):
        call_agent_tool("goal_select_approach", start, id=goal_id, approach="A little each day")
    run_in_process("check-watches", start, "add", "pages", "--command", "echo 1", "--cadence-hours", "72")

    digests, statuses, sizes = [], Counter(), {}
    for day in (FIRST_DAY + timedelta(days=day_index) for day_index in range(WEEK_COUNT * 7 + 1)):
        if day.day == 1:
            sizes[day.month] = {name: len(content) for name, content in home.read_files().items()}
        if is_within_spans(HOST_OUTAGES, day):
            continue
        if is_gateway_down := is_within_spans(GATEWAY_OUTAGES, day):
            plugin.stop_server()
        elif is_within_spans(GATEWAY_OUTAGES, day - timedelta(days=1)):
            plugin.start_server()
        for now in list_run_times(day):
            statuses.update((line["goal_id"], day.isocalendar()[:2]) for line in run_in_process("track-goals", now))
            digests += [now.astimezone(ZONE) for _ in run_in_process("weekly-digest", now)]
        run_in_process("check-watches", now)
        if not is_gateway_down:
            run_in_process("drain-deliveries", now)
        call_agent_tool("goal_progress", now, id=book_id, summary="Wrote a page")
        if day in PAUSE_DATES:
            call_agent_tool("goal_update", now, id=marathon_id, status="paused" if day == PAUSE_DATES[0] else "active")

    sundays = [FIRST_DAY + timedelta(days=5, weeks=week) for week in range(WEEK_COUNT)]
    assert len(digests) == WEEK_COUNT
    for sunday, sent_at in zip(sundays, digests, strict=True):
        assert sunday <= sent_at.date() < sunday + timedelta(days=7)
        expected = time(3, 30) if sunday == date(2027, 3, 28) else time(2, 30)
        assert is_within_spans(HOST_OUTAGES, sunday) or (sent_at.date(), sent_at.time(), sent_at.fold) == (
            sunday,
            expected,
            0,
        )
    assert sum(text.startswith("Weekly digest") for text in plugin.texts) == WEEK_COUNT

    mondays = [sunday + timedelta(days=1) for sunday in sundays]
    expected_statuses = [(book_id, day) for day in mondays] + [
        (marathon_id, day) for day in mondays if not PAUSE_DATES[0] < day < PAUSE_DATES[1]
    ]
    assert statuses == {(goal_id, day.isocalendar()[:2]): 1 for goal_id, day in expected_statuses}
    assert sum(note.count("[GOALS: WEEKLY STATUS]") for note in plugin.relay_notes) == len(expected_statuses)

    assert len(read_json(home, "sapience/watches.json")[0]["readings"]) == 30
    assert len(list(home.workspace.glob("sapience/events-archive-*"))) == 2
    assert "goals/goals.json" in sizes[12]
    for name, size in sizes[12].items():
        midyear_size = max(sizes[month].get(name, 0) for month in range(3, 9))
        assert size < 3 * rotation_bytes if name.endswith(".jsonl") else size <= 1.2 * midyear_size, name
