from datetime import timedelta

import pytest

from tests.support.dreaming import (
    SHADOW_CONFIG,
    build_fix_transcript,
    build_request_transcript,
    execute_dream_run,
    store_adjustment,
    store_unapplied_lesson,
)
from tests.support.lessons import add_lessons, build_evidence
from tests.support.model import ScriptedModel
from tests.support.transcripts import START


def get_exclusion_reasons(run):
    return {exclusion.session_id: exclusion.reason for exclusion in run.excluded_sessions}


def build_too_private_reasons(target, **scopes):
    return {session: f"acl_{scope}_too_private_for_{target}" for session, scope in scopes.items()}


UNKNOWN_SCOPE_REASONS = {"gone": "unresolved_acl"}


@pytest.mark.parametrize(
    ("boundary", "arguments", "expected_reasons"),
    [
        ({}, [], UNKNOWN_SCOPE_REASONS),
        ({"targetScope": "agent"}, [], UNKNOWN_SCOPE_REASONS | build_too_private_reasons("agent", narrow="session")),
        (
            {"targetScope": "user"},
            [],
            UNKNOWN_SCOPE_REASONS | build_too_private_reasons("user", narrow="session", plain="agent"),
        ),
        (
            {"targetScope": "global"},
            ["--session-scopes", "plain:GLOBAL"],
            UNKNOWN_SCOPE_REASONS | build_too_private_reasons("global", narrow="session", wide="user"),
        ),
        ({"targetScope": "global", "personalMode": True}, [], {}),
        ({"targetScope": "global", "enforce": False}, [], {}),
    ],
)
def test_attaches_only_sessions_within_boundary(home, ctx, boundary, arguments, expected_reasons):
    home.write_config({"dreaming": {"permissionBoundary": boundary}})
    for session in ("plain", "narrow", "wide"):
        store_unapplied_lesson(home, session)
    scopes = [("plain", "global"), ("gone", "global"), ("narrow", "session"), ("narrow", "user"), ("wide", "user")]
    add_lessons(
        ctx,
        *(
            {"text": f"{session} {scope}", "scope": scope, "evidence": [build_evidence(session=session)]}
            for session, scope in scopes
        ),
    )
    run = execute_dream_run(home, "--sessions", "plain, narrow,wide,gone", *arguments)
    assert get_exclusion_reasons(run) == expected_reasons
    assert set(run.session_ids) == {"plain", "narrow", "wide", "gone"} - set(expected_reasons)


def test_discovers_recent_sessions_newest_first_and_jobs_last(home):
    home.write_config({"dreaming": {"maxSessions": 2}})
    for session, hours in {"old": -24 * 8, "first": 0, "second": 1, "third": 2}.items():
        store_unapplied_lesson(home, session, at=START + timedelta(hours=hours))
    store_unapplied_lesson(home, "job", at=START + timedelta(hours=3), key="agent:main:cron:1")
    run = execute_dream_run(home)
    assert (run.session_ids, get_exclusion_reasons(run)) == (
        ["third", "second"],
        {"first": "max_sessions", "job": "max_sessions"},
    )


def test_attaches_unreviewed_adjustment_first(home):
    home.write_config({"dreaming": {"maxSessions": 1}})
    store_adjustment(home, "old", "A shorter email", START - timedelta(days=20))
    store_adjustment(home, "new", None)
    assert execute_dream_run(home).session_ids == ["old"]


def test_reads_nothing_without_attached_sessions(home):
    home.write_config({"dreaming": {"permissionBoundary": {"targetScope": "global"}}})
    model = ScriptedModel(home)
    run = execute_dream_run(
        home,
        build_request_transcript("a").write_file(home.root / "a.jsonl"),
        build_fix_transcript("b").write_file(home.root / "b.jsonl"),
    )
    assert (run.session_ids, run.candidates, model.calls) == ([], [], [])
    assert set(get_exclusion_reasons(run)) == {"a", "b"}


def test_promoted_session_lesson_does_not_exclude_its_session(home):
    home.write_config({"dreaming": SHADOW_CONFIG})
    store_unapplied_lesson(home, "a")
    assert execute_dream_run(home, "--force-promote").candidates[0].scope == "session"
    assert execute_dream_run(home).session_ids == ["a"]


def test_reads_files_without_host(home):
    home.write_config({"dreaming": SHADOW_CONFIG})
    files = [build_fix_transcript(name).write_file(home.root / f"export-{name}.jsonl") for name in "ab"]
    assert [(candidate.scope, candidate.evidence.sessions) for candidate in execute_dream_run(home, *files).passed] == [
        ("agent", ["a", "b"])
    ]
