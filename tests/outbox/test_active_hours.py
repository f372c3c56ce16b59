from datetime import time

import pytest

from clawback.config.loading import load_config
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import get_initiative_log


def test_uses_host_zone_and_applies_section_overrides(home):
    (home.state / "openclaw.json").write_text('{agents: {defaults: {userTimezone: "Asia/Tokyo"}}}')
    home.write_config({"activeHours": {"end": "6pm"}, "goals": {"activeHours": {"timezone": "Europe/Paris"}}})
    ctx = home.create_context()
    assert str(load_schedule(ctx).zone) == "Asia/Tokyo"
    goal_schedule = load_schedule(ctx, load_config(ctx).goals.active_hours)
    assert (str(goal_schedule.zone), goal_schedule.end) == ("Europe/Paris", time(18))


@pytest.mark.parametrize("hours", [{"start": "25:99", "end": "10:00"}, {"end": 7}, {"timezone": "Mars/Olympus"}])
def test_invalid_hours_use_defaults_and_are_logged_once(home, hours):
    home.write_config({"activeHours": hours})
    ctx = home.create_context()
    load_schedule(ctx)
    schedule = load_schedule(ctx)
    assert (schedule.zone, schedule.start, schedule.end) == (None, time(8), time(20))
    assert [event.type for event in get_initiative_log(ctx).read_records(ctx)] == ["config_invalid"]
