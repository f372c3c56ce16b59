import pytest

from clawback.dreaming.reporting import get_dream_overview, get_stall_warning
from tests.support.dreaming import (
    LIVE_CONFIG,
    build_duplicate_lessons,
    build_runs,
    execute_dream_run,
)
from tests.support.lessons import add_lessons


@pytest.mark.parametrize(
    ("runs", "gate"),
    [
        (build_runs("q" * 9), ""),
        (build_runs("q" * 20, days_apart=0), ""),
        (build_runs("q" * 9 + "p" + "q" * 9), ""),
        (build_runs("qq00000000p"), "steering_ignore"),
        (build_runs("qqqqqqqqqw"), "shadow"),
        (build_runs("ff00000000"), "stage_failed:distill"),
        (build_runs("0" * 10), ""),
    ],
)
def test_stall_warning_names_most_frequent_cause(runs, gate):
    assert f"`{gate}`" in get_stall_warning(runs) if gate else get_stall_warning(runs) == ""


@pytest.mark.parametrize("mode", ["autonomous", "supervised"])
def test_supervised_mode_lists_pending_actions(home, ctx, mode):
    home.write_config({"dreaming": LIVE_CONFIG | {"mode": mode}})
    add_lessons(ctx, *build_duplicate_lessons(), {"text": "Planted.", "status": "held"})
    run, pending_actions = execute_dream_run(home), get_dream_overview(home.create_context()).waiting
    commands = [f"dream-run promote {run.dream_run_id}", "clawback lessons list --status held"]
    assert (run.status, [action.split("`")[1] for action in pending_actions]) == (
        ("gated", commands) if mode == "supervised" else ("promoted", [])
    )
