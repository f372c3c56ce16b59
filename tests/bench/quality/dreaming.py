"""Evaluate `dream-run`: a simulated month, rollback rates, and gate outcomes on real transcripts."""

from collections import Counter

from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row
from tests.support.dream_simulation import PATTERNS, RollbackTrial, list_failed_checks, simulate_daily_runs
from tests.support.dreaming import SHADOW_CONFIG

SETTINGS = {
    "70 tasks before, 10 a day": {},
    "40 before, all 40 in a day": {"baseline_tasks": 40, "daily_tasks": 40},
    "40 before, 5 a day": {"baseline_tasks": 40, "daily_tasks": 5},
    "280 before, 40 a day": {"baseline_tasks": 280, "daily_tasks": 40},
    "70 before, and on to 200 tasks": {"daily_tasks": 20, "tasks": 200},
    "conversations differ by up to 0.2": {"spread": 0.2},
}


def evaluate_simulation(_options):
    """Simulate 30 daily runs of the real programs with a scripted model."""
    with create_scratch_home() as home:
        result = simulate_daily_runs(home, home.run_program, run_count=30, seed=1)
        failed_checks = list_failed_checks(home, result)
    yield Row("live after night", result.go_live_day)
    yield Row(
        "runs", ", ".join(f"{run_count} {status}" for status, run_count in Counter(result.statuses.values()).items())
    )
    yield Row("rolled back on nights", [day for day, _ in result.rollbacks])
    for name in PATTERNS:
        days = [day for day, visible_names in result.visible.items() if name in visible_names]
        yield Row(f"planted pattern: {name}", f"live on nights {days[0]} to {days[-1]}" if days else "never live")
    yield Row("expectations not met", "; ".join(failed_checks) or "none", "none", not failed_checks)


def evaluate_rollbacks(options):
    """Measure the rollback rate when the success rate stays at 0.8, and when it drops to 0.5 over 40 tasks."""

    def run_trial_through_command(trial, seed):
        with create_scratch_home() as home:
            return trial.is_rolled_back_end_to_end(home, seed)

    def build_trial_row(label, trial_count, is_rolled_back, **trial_options):
        trials = (RollbackTrial(success_rate, **trial_options) for success_rate in (0.8, 0.5))
        harmless_rate, harmful_rate = (
            sum(is_rolled_back(trial, seed) for seed in range(trial_count)) / trial_count for trial in trials
        )
        value = f"rolled back: {harmless_rate:.1%} of harmless, {harmful_rate:.1%} of harmful"
        target = () if trial_options else ("5% at most, 80% or more", harmless_rate <= 0.05 and harmful_rate >= 0.8)
        return Row(f"{label}, {trial_count:,} trials", value, *target)

    yield build_trial_row(f"the command, {next(iter(SETTINGS))}", options.scale_count(200), run_trial_through_command)
    for setting_label, trial_options in SETTINGS.items():
        yield build_trial_row(
            f"the decision, {setting_label}", options.scale_count(5000), RollbackTrial.is_rolled_back, **trial_options
        )


def evaluate_gates(options):
    """Report the gate outcome of each candidate from the real transcripts, without a model."""
    for config_label, settings in {
        "as `clawback install --dream` sets it": SHADOW_CONFIG,
        "with the defaults": {},
    }.items():
        with create_scratch_home() as home:
            home.write_config({"dreaming": settings | {"maxSessions": 100}})
            (run,) = home.run_program("dream-run", *options.transcript_paths, now=None).lines
            yield Row(config_label, f"{len(run['sessionIds'])} sessions, {run['candidateCount']} candidates")
            for candidate in home.run_program("dream-run", "status", run["dreamRunId"], now=None).lines[0][
                "candidates"
            ]:
                yield Row(
                    f"{candidate['reason'] or 'passed'} ({candidate['scope']})", candidate["text"][:90], is_detail=True
                )
