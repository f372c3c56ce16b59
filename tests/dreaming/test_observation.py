from datetime import timedelta

import pytest

from clawback.config.schema import AutoRollback
from clawback.conversation.results import get_reader_results
from clawback.dreaming.observation import TurnOutcome, decide_outcome, list_turn_outcomes
from clawback.outbox.store import read_outbox
from tests.support.dream_simulation import build_turn_outcomes
from tests.support.dreaming import (
    DUPLICATE_TEXT,
    LIVE_CONFIG,
    build_duplicate_lessons,
    build_fix_transcript,
    build_request_transcript,
    call_dream_run,
    execute_dream_run,
    load_run,
    store_task_transcripts,
    store_unapplied_lesson,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons, read_lessons
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript

DAY, HOUR = timedelta(days=1), timedelta(hours=1)
MOSTLY_SUCCESSES, MOSTLY_FAILURES = [True] * 4 + [False], [True] + [False] * 4


@pytest.fixture
def promoted_run_id(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG})
    add_lessons(ctx, *build_duplicate_lessons())
    store_task_transcripts(home, "before", NOW - DAY, MOSTLY_SUCCESSES * 8)
    return execute_dream_run(home).dream_run_id


def run_observation(home, *arguments, days=1.0, code=0):
    return call_dream_run(home, "observe", *arguments, now=NOW + days * DAY, code=code).lines


CORRECTION = {"corrections": [{"quote": "Falsch"}]}


@pytest.mark.parametrize(
    ("transcript", "answer", "has_task_succeeded", "is_accepted"),
    [
        (build_fix_transcript("a"), {}, True, None),
        (Transcript().add_request("Build.").add_exec("make", "Error 2", exit=2).add_reply(), {}, False, None),
        (build_fix_transcript("a").add_request("My landlord is wrong, isn't he?").add_reply(), {}, True, True),
        (build_fix_transcript("a").add_request("Falsch.").add_reply(), CORRECTION, False, False),
        (build_fix_transcript("a").add_request("That's wrong.").add_reply(), None, True, None),
        (build_request_transcript("a", "Name a film.").add_request("Falsch.").add_reply(), CORRECTION, None, False),
        (build_fix_transcript("a").add_request("Falsch.", owner=False).add_reply(), CORRECTION, True, None),
        (build_fix_transcript("a").add_reset().add_request("Falsch.").add_reply(), CORRECTION, True, None),
    ],
)
def test_classifies_turn_outcome(home, ctx, transcript, answer, has_task_succeeded, is_accepted):
    if answer is not None:
        read_transcript(home, transcript, **answer)
    outcomes = list_turn_outcomes(transcript.parse_turns(), get_reader_results(ctx), "main")
    assert [(outcome.task_succeeded, outcome.is_accepted) for outcome in outcomes] == [
        (has_task_succeeded, is_accepted)
    ]


@pytest.mark.parametrize(
    "transcript",
    [
        build_request_transcript("a"),
        build_fix_transcript("a", owner=False),
        Transcript().add_request("Tick.", machine="heartbeat").add_exec("true").add_reply(),
        Transcript().add_request("Build.").add_exec("make").add_provider_error("529 overloaded"),
    ],
)
def test_ignores_uncounted_turns(transcript):
    assert len(transcript.parse_turns()) == 1
    assert list(list_turn_outcomes(transcript.parse_turns(), [], "main")) == []


def build_feedback_outcomes(acceptance_flags, timestamp):
    return [
        TurnOutcome(timestamp, f"talk-{conversation_index}", is_accepted=is_accepted)
        for conversation_index, is_accepted in enumerate(acceptance_flags)
    ]


BASELINE_TIME, OBSERVED_TIME = NOW - DAY, NOW + HOUR


@pytest.mark.parametrize(
    ("baseline_turns", "observed_turns", "decision", "source", "effect"),
    [
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, OBSERVED_TIME),
            "keep",
            "task_success",
            0.6,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_FAILURES * 3, OBSERVED_TIME),
            "rollback",
            "task_success",
            -0.6,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_FAILURES * 2, OBSERVED_TIME),
            "insufficient_data",
            "task_success",
            -0.6,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 2 + MOSTLY_FAILURES, OBSERVED_TIME),
            "insufficient_data",
            "task_success",
            0.2,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 6 + MOSTLY_FAILURES * 2, OBSERVED_TIME),
            "insufficient_data",
            "task_success",
            0.3,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 27 + MOSTLY_FAILURES * 5, OBSERVED_TIME),
            "keep",
            "task_success",
            0.4125,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 800, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 720 + MOSTLY_FAILURES * 80, OBSERVED_TIME),
            "keep",
            "task_success",
            0.48,
        ),
        ([], build_turn_outcomes(MOSTLY_FAILURES * 8, OBSERVED_TIME), "insufficient_data", "task_success", -0.6),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME),
            build_feedback_outcomes(MOSTLY_FAILURES * 8, OBSERVED_TIME),
            "insufficient_data",
            "feedback_proxy",
            -0.6,
        ),
        (
            build_feedback_outcomes(MOSTLY_SUCCESSES * 4, BASELINE_TIME),
            build_feedback_outcomes(MOSTLY_FAILURES * 4, OBSERVED_TIME),
            "rollback",
            "feedback_proxy",
            -0.6,
        ),
        (
            build_turn_outcomes(MOSTLY_SUCCESSES * 4, BASELINE_TIME)
            + build_feedback_outcomes(MOSTLY_SUCCESSES * 4, BASELINE_TIME),
            build_turn_outcomes(MOSTLY_SUCCESSES * 4, OBSERVED_TIME)
            + build_feedback_outcomes([False] * 20, OBSERVED_TIME),
            "rollback",
            "blended",
            0.2,
        ),
        (build_turn_outcomes(MOSTLY_SUCCESSES * 8, BASELINE_TIME), [], "insufficient_data", "none", 0),
    ],
)
def test_decides_outcome_from_windows(baseline_turns, observed_turns, decision, source, effect):
    observation = decide_outcome(baseline_turns, observed_turns, AutoRollback(), NOW, NOW + DAY)
    assert (observation.decision, observation.after.signal_source, observation.after.effect_score) == (
        decision,
        source,
        pytest.approx(effect),
    )


def test_ends_observation_and_boost_with_enough_data(home, ctx, promoted_run_id):
    assert [observation["decision"] for observation in run_observation(home, "--all")] == ["insufficient_data"]
    assert {lesson.boost for lesson in read_lessons(ctx).values()} == {1, 1.08}
    store_task_transcripts(home, "after", NOW + 2 * DAY, MOSTLY_SUCCESSES * 8)
    assert [observation["decision"] for observation in run_observation(home, "--all", days=3)] == ["keep"]
    assert {lesson.boost for lesson in read_lessons(ctx).values()} == {1} and run_observation(
        home, "--all", days=4
    ) == []
    metrics = load_run(home, promoted_run_id).metrics_summary
    assert (len(metrics.earlier_outcomes), metrics.outcome.baseline.tasks, metrics.outcome.after.tasks) == (1, 40, 40)


def test_uncertain_regression_is_observed_until_significant(home, promoted_run_id):
    mixed_outcomes = [True] * 3 + [False] * 2
    outcomes_by_day = [mixed_outcomes * 7 + MOSTLY_SUCCESSES, mixed_outcomes * 8, MOSTLY_FAILURES * 8]
    for day_index, successes in enumerate(outcomes_by_day):
        store_task_transcripts(home, f"day{day_index}", NOW + day_index * DAY + HOUR, successes)
        (observation,) = run_observation(home, "--all", days=day_index + 1)
        assert (observation["z"] > 1.85, observation["applied"]) == (day_index > 0, day_index == 2)


def test_observation_without_data_ends_after_30_days(home, promoted_run_id):
    assert run_observation(home, "--all", days=31)[0]["status"] == "promoted"
    assert run_observation(home, "--all", days=32) == []


def test_rollback_waits_for_window_or_apply_and_notifies_owner(home, ctx, promoted_run_id):
    store_task_transcripts(home, "after", NOW + HOUR, MOSTLY_FAILURES * 4)
    assert [
        (observation["decision"], observation["applied"]) for observation in run_observation(home, "--all", days=0.5)
    ] == [("rollback", False)]
    assert run_observation(home, promoted_run_id, "--apply", days=0.5)[0]["status"] == "rolled_back"
    assert [lesson.status for lesson in read_lessons(ctx).values()] == ["active"] * 2
    assert [DUPLICATE_TEXT in message.text for message in read_outbox(ctx).letters.values()] == [True]


def test_only_reports_regression_without_auto_rollback(home, promoted_run_id):
    home.write_config({"dreaming": LIVE_CONFIG | {"autoRollback": {}}})
    store_task_transcripts(home, "after", NOW + HOUR, MOSTLY_FAILURES * 8)
    assert run_observation(home, promoted_run_id, "--apply")[0]["status"] == "promoted"
    assert f"dream-run rollback {promoted_run_id}" in call_dream_run(home, "status").err


def test_counts_only_turns_in_change_audience(home):
    home.write_config({"dreaming": LIVE_CONFIG})
    store_task_transcripts(home, "before", NOW - DAY, MOSTLY_SUCCESSES * 8)
    store_unapplied_lesson(home, "a")
    assert [candidate.scope for candidate in execute_dream_run(home).passed] == ["session"]
    store_task_transcripts(home, "elsewhere", NOW + HOUR, MOSTLY_FAILURES * 8, key="agent:main:slack:direct:7")
    assert run_observation(home, "--all")[0]["after"]["tasks"] == 0
    store_task_transcripts(home, "here", NOW + HOUR, MOSTLY_FAILURES * 8)
    assert run_observation(home, "--all")[0]["applied"]


@pytest.mark.parametrize("harmful_index", [0, 1])
def test_rolls_back_only_run_that_explains_regression(home, ctx, promoted_run_id, harmful_index):
    store_task_transcripts(home, "day1", NOW + HOUR, (MOSTLY_SUCCESSES if harmful_index else MOSTLY_FAILURES) * 4)
    add_lessons(ctx, *build_duplicate_lessons("Water the ferns on Sunday."))
    run_ids = [promoted_run_id, execute_dream_run(home, now=NOW + DAY).dream_run_id]
    store_task_transcripts(home, "day2", NOW + DAY + HOUR, MOSTLY_FAILURES * 6)
    assert [
        observation["dreamRunId"] for observation in run_observation(home, "--all", days=2) if observation["applied"]
    ] == [run_ids[harmful_index]]
    store_task_transcripts(home, "day3", NOW + 2 * DAY + HOUR, MOSTLY_SUCCESSES * 8)
    assert [observation["decision"] for observation in run_observation(home, "--all", days=3)] == ["keep"]


@pytest.mark.parametrize(
    ("options", "decision"),
    [
        ("--effect-score 0.45 --sessions 3", "rollback"),
        ("--success-rate 0.75 --sessions 3 --retry-rate 0.5", "keep"),
        ("--success-rate 0 --sessions 2", "insufficient_data"),
    ],
)
def test_overrides_replace_measured_metrics(home, promoted_run_id, options, decision):
    assert run_observation(home, promoted_run_id, *options.split())[0]["decision"] == decision


def test_partial_rollback_exits_with_1(home, ctx, promoted_run_id):
    home.run_program("clawback", "lessons", "pin", "strategy-00001")
    store_task_transcripts(home, "after", NOW + HOUR, MOSTLY_FAILURES * 8)
    assert run_observation(home, "--all", code=1)[0]["rollback"]["left"] == {"strategy-00001": "post_hash_drift"}
