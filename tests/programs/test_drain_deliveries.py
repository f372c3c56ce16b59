import pytest

from clawback.outbox.store import (
    enqueue_messages,
)
from tests.support.home import NOW
from tests.support.owner import build_message


def test_delivers_notice_of_invalid_config(home, plugin):
    home.write_config({"dleivery": {}})
    for _ in range(2):
        assert "Did you mean 'delivery'" in home.run_program("drain-deliveries", code=1).err
    [note] = plugin.notes.values()
    assert "Did you mean 'delivery'" in note


def test_dry_run_prints_plan_and_writes_nothing(home, ctx, plugin):
    enqueue_messages(ctx, [build_message(1, priority=4), build_message(2)])
    original_files = home.read_files()
    lines = home.run_program("drain-deliveries", "--dry-run").lines
    assert {line["id"]: line["route"] for line in lines} == {"1": "push", "2": "next_turn"}
    assert (home.read_files(), plugin.sent, plugin.notes) == (original_files, [], {})


@pytest.mark.parametrize("program", ["drain-deliveries", "take-feedback"])
def test_idle_run_writes_nothing_and_imports_no_pydantic(home, owner, program):
    owner.receive_messages(build_message(1))
    owner.send_reply("Hello", options=())
    home.run_program(program, now=owner.chat.now)
    original_files = home.read_files()
    imports = home.run_program(program, now=owner.chat.now, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "click" in imports
    assert "pydantic" not in imports
    assert home.read_files() == original_files


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("openclaw.json", '{"agents": {"defaults": {"userTimezone": "Asia/Tokyo"}}}'),
        ("defaults.json", '{"userTimezone": "Asia/Tokyo"}'),
        (".env", "OWNER_ZONE=Asia/Tokyo"),
    ],
)
def test_delivers_queued_message_after_time_zone_change(home, ctx, plugin, file_name, text):
    (home.state / "openclaw.json").write_text('{"agents": {"defaults": {"$include": "defaults.json"}}}')
    home.write_config({})  # without `activeHours.timezone`
    (home.state / "defaults.json").write_text('{"userTimezone": "${OWNER_ZONE}"}')
    (home.state / ".env").write_text("OWNER_ZONE=UTC")
    now = NOW.replace(hour=23, minute=30)  # 08:30 in Tokyo
    enqueue_messages(ctx, [build_message(1)])
    assert home.run_program("drain-deliveries", now=now).lines == []
    (home.state / file_name).write_text(text)
    assert [line["id"] for line in home.run_program("drain-deliveries", now=now).lines] == ["1"]
