import pytest

from clawback.outbox.store import read_outbox
from tests.support.dream_simulation import RollbackTrial, list_failed_checks, simulate_daily_runs


def test_goes_live_and_rolls_back_harmful_change(home, use_fork_server):
    result = simulate_daily_runs(home, home.run_program, run_count=14, seed=1)
    assert list_failed_checks(home, result) == [], result
    notices = [
        message.text for message in read_outbox(home.create_context()).letters.values() if message.kind == "notice"
    ]
    assert ["lockfile" in notice for notice in notices] == [True]


@pytest.mark.parametrize(
    "trial",
    [RollbackTrial(0.8), RollbackTrial(0.8, baseline_tasks=40, daily_tasks=40), RollbackTrial(0.8, spread=0.15)],
)
def test_false_rollback_rate_is_at_most_5_percent(trial):
    assert sum(map(trial.is_rolled_back, range(4000))) <= 0.05 * 4000


@pytest.mark.parametrize(
    "trial",
    [RollbackTrial(0.5), RollbackTrial(0.5, baseline_tasks=40, daily_tasks=40), RollbackTrial(0.5, spread=0.15)],
)
def test_detects_at_least_80_percent_of_regressions(trial):
    assert sum(map(trial.is_rolled_back, range(1000))) >= 0.8 * 1000
