from datetime import timedelta

import pytest

from tests.support.dreaming import (
    KILOMETRES,
    SHADOW_CONFIG,
    build_duplicate_lessons,
    call_dream_run,
    execute_dream_run,
    store_unapplied_lesson,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons

DAY = timedelta(days=1)


def test_default_command_prints_run_fields(home):
    store_unapplied_lesson(home, "a")
    (run,) = home.run_program("dream-run").lines
    fields = "dreamRunId status shadow sessionIds excludedSessions candidateCount stepSummaries promoteResult timedOut"
    assert set(fields.split()) <= set(run)
    assert run["gateReport"] == {
        "ok": True,
        "wouldPromote": True,
        "decisions": [{"entryId": "distill-1", "pass": True, "reason": None}],
    }
    (details,) = home.run_program("dream-run", "--json", "--agent", "main", "status", run["dreamRunId"]).lines
    assert [(candidate["status"], candidate["text"] == KILOMETRES) for candidate in details["candidates"]] == [
        ("gated_ok", True)
    ]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("stauts", 2, "Did you mean 'status'?"),
        ("missing.jsonl", 1, "No such transcript"),
        ("--compose distil", 2, "Did you mean 'distill'?"),
        ("--session-scopes a:world", 2, "not one of session, agent"),
        ("--sessions ,", 2, "empty"),
        ("--dry-shadow --force-promote", 2, "mutually exclusive"),
        ("status nope", 1, "Unknown run id"),
        ("promote nope", 1, "Unknown run id"),
        ("rollback nope", 1, "Unknown run id"),
        ("observe", 2, "--all"),
        ("observe nope --success-rate nan", 2, "not a number"),
        ("replay", 1, "model"),
        ("go-live", 1, "shadowRuns is 0"),
        ("validate-shadow", 1, "minShadowRuns is 7"),
    ],
)
def test_rejects_invalid_arguments(home, arguments, code, message):
    assert message in call_dream_run(home, *arguments.split(), code=code).err
    assert call_dream_run(home, "status").lines == []


def test_paused_run_writes_nothing(home, ctx):
    ctx.gateway_dir.mkdir()
    ctx.paused_flag.touch()
    assert (call_dream_run(home).out, home.read_files()) == ("", {})


def test_report_sums_runs_within_period(home, ctx):
    home.write_config({"dreaming": SHADOW_CONFIG})
    execute_dream_run(home, now=NOW - 40 * DAY)
    store_unapplied_lesson(home, "a", key="agent:main:cron:1")
    execute_dream_run(home)
    add_lessons(ctx, *build_duplicate_lessons())
    execute_dream_run(home, "--force-promote")
    (report,) = call_dream_run(home, "report", "--limit", "1").lines
    assert report["totals"] == {
        "runs": 2,
        "promoted": 1,
        "rolledBack": 0,
        "quarantined": 1,
        "failed": 0,
        "cost": {"tokens": 0, "usdProxy": 0},
        "candidatePromoteRatio": pytest.approx(1 / 3),
        "blockedBy": {"prevalence_insufficient_sessions": 2},
    }
    assert [record["metricsSummary"]["activeFacts"] for record in report["perRun"]] == [2]
