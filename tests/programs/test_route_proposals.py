import pytest

from clawback.outbox.store import read_outbox
from tests.support.initiative import append_passes, build_action_item, build_pass_line, offset_now

pytestmark = pytest.mark.usefixtures("use_fork_server")


def test_skips_stored_pass_already_routed_from_stdin(home):
    append_passes(home, line := build_pass_line(build_action_item(1)))
    assert len(home.run_program("route-proposals", "-", stdin=line).lines) == 1
    assert home.run_program("route-proposals").lines == []


def test_reports_invalid_passes_once_and_routes_valid_ones(home):
    invalid_items = ("action", "just words"), build_action_item(2, " "), build_action_item(3, "x" * 9000)
    lines = ["{broken\n", "[1]\n", build_pass_line(build_action_item(4), timestamp="last spring"), '{"hello": 1}\n']
    append_passes(home, *lines, build_pass_line(build_action_item(1), *invalid_items, open_questions="none"))
    result = home.run_program("route-proposals")
    assert [line["id"] for line in result.lines] == ["1"]
    for expected_text in (
        "line 1 ",
        "line 2 ",
        "(pass pass-4)",
        "line 4 ",
        "item 2 of",
        "(2) has no text",
        "8,000",
        "open_q",
    ):
        assert expected_text in result.err
    assert "Warning" not in home.run_program("route-proposals", now=offset_now(hours=2)).err
    assert "line 1" in home.run_program("route-proposals", "-", stdin="nonsense", code=1).err
    assert "No such file" in home.run_program("route-proposals", "absent.jsonl", code=1).err


def test_concurrent_runs_enqueue_all_items(home, ctx):
    processes = [home.start_program("route-proposals", "-") for _ in range(4)]
    for process_index, process in enumerate(processes):
        process.stdin.write(build_pass_line(build_action_item(process_index)))
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    assert sorted(read_outbox(ctx).letters) == ["0", "1", "2", "3"]
