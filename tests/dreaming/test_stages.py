"""The stages that need no model call of their own."""

from datetime import timedelta

import pytest

from clawback.dreaming.stages import STAGE_FUNCTIONS
from tests.support.dreaming import (
    DUPLICATE_TEXT,
    KILOMETRES,
    KILOMETRES_REQUEST,
    LIVE_CONFIG,
    SHADOW_CONFIG,
    build_duplicate_lessons,
    build_fix_transcript,
    build_request_transcript,
    execute_dream_run,
    store_adjustment,
    store_result,
    store_unapplied_lesson,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.model import ScriptedModel, build_failing_answer
from tests.support.reader import read_transcript
from tests.support.transcripts import START

DAY = timedelta(days=1)
READER_ANSWER = {"lessons": [{"kind": "preference", "text": KILOMETRES, "quote": KILOMETRES_REQUEST}]}


@pytest.fixture
def model(home):
    home.write_config({"dreaming": LIVE_CONFIG | {"autoRollback": {}}})
    return ScriptedModel(home).add_rule(KILOMETRES_REQUEST, READER_ANSWER, purpose="read")


def get_step_statuses(run):
    return {step.stage: step.status for step in run.step_summaries}


def list_active_lessons(ctx):
    return [lesson for lesson in read_lessons(ctx).values() if lesson.status == "active"]


@pytest.mark.parametrize(
    ("settings", "keys", "scope", "reason"),
    [
        (SHADOW_CONFIG, ["agent:main:main"], "session", ""),
        (SHADOW_CONFIG, ["agent:main:main"] * 2, "agent", ""),
        (SHADOW_CONFIG, ["agent:main:cron:backup"], "agent", "prevalence_insufficient_sessions"),
        ({}, ["agent:main:main"] * 2, "session", ""),
        ({}, ["agent:main:main", "agent:main:slack:direct:7"], "agent", "write_scope_agent_exceeds_boundary_session"),
    ],
)
def test_scope_follows_support_and_boundary(home, ctx, settings, keys, scope, reason):
    home.write_config({"dreaming": settings})
    for session_index, session_key in enumerate(keys):
        store_unapplied_lesson(home, f"s{session_index}", key=session_key)
    (candidate,) = execute_dream_run(home).candidates
    assert (candidate.scope, candidate.reason, len(candidate.evidence.sessions)) == (scope, reason, len(keys))
    assert read_lessons(ctx) == {}


def test_skips_results_that_ace_learn_applied(home, ctx, model):
    read_transcript(home, build_request_transcript("a"), **READER_ANSWER)
    home.call_program("clawback", "lessons", "undo")
    run = execute_dream_run(home)
    assert (run.session_ids, run.candidates, model.calls) == (["a"], [], [])


def test_reads_files_once_and_stages_their_lessons(home, ctx, model):
    path = build_request_transcript("a").write_file(home.root / "a.jsonl")
    for _ in range(2):
        assert [candidate.payload.text for candidate in execute_dream_run(home, path, "--dry-shadow").passed] == [
            KILOMETRES
        ]
    assert [call["purpose"] for call in model.calls] == ["read"]
    home.call_program("ace-learn", build_request_transcript("b", "Hello.").write_file(home.root / "b.jsonl"))
    assert read_lessons(ctx) == {}
    home.call_program("ace-learn", path)
    assert [lesson.text for lesson in list_active_lessons(ctx)] == [KILOMETRES]


def test_rereads_file_after_model_failure(home, model):
    path = build_request_transcript("a").write_file(home.root / "a.jsonl")
    model.add_rule("", build_failing_answer("out of credit"))
    assert get_step_statuses(execute_dream_run(home, path))["distill"] == "failed"
    model.add_rule("", READER_ANSWER, purpose="read")
    assert execute_dream_run(home, path).status == "promoted"


def test_fix_from_file_needs_no_model_and_stays_private(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG})
    execute_dream_run(home, *(build_fix_transcript(name).write_file(home.root / f"{name}.jsonl") for name in "ab"))
    assert [("python3" in lesson.text, lesson.scope, lesson.general) for lesson in list_active_lessons(ctx)] == [
        (True, "agent", False)
    ]


def test_non_owner_evidence_fails_provenance_gate(home):
    run = execute_dream_run(home, build_fix_transcript("a", owner=False).write_file(home.root / "a.jsonl"))
    assert (run.status, [candidate.reason for candidate in run.candidates]) == ("quarantined", ["missing_provenance"])


def test_searches_duplicates_only_after_store_change(home, ctx, monkeypatch):
    home.write_config({"dreaming": SHADOW_CONFIG})
    first_lesson, second_lesson = build_duplicate_lessons()
    add_lessons(ctx, first_lesson)
    execute_dream_run(home)
    with monkeypatch.context() as patch:
        patch.delattr("clawback.dreaming.snapshot.SimilarityIndex")
        assert get_step_statuses(execute_dream_run(home))["consolidate"] == "ok"
    add_lessons(ctx, second_lesson)
    assert [[candidate.op for candidate in execute_dream_run(home).candidates] for _ in range(2)] == [
        ["merge"],
        ["merge"],
    ]


def test_second_conversation_widens_session_lesson(home, ctx, model):
    store_unapplied_lesson(home, "a")
    execute_dream_run(home)
    (lesson,) = list_active_lessons(ctx)
    assert (lesson.source, lesson.importance, lesson.scope) == ("dream-distill", 0.6, "session")
    request_line = (
        '{"event": "prompt", "session": "agent:main:main", "owner": true, "text": "distances in kilometres?"}\n'
    )
    assert home.run_program("recall-lessons", stdin=request_line).lines[0]["brief"].count(KILOMETRES) == 1
    store_unapplied_lesson(home, "b", at=NOW)
    assert [candidate.op for candidate in execute_dream_run(home, now=NOW + DAY).passed] == ["boost"]
    assert [(lesson.id, lesson.scope, lesson.conversation_count) for lesson in list_active_lessons(ctx)] == [
        (lesson.id, "agent", 2)
    ]


def test_self_correction_ignores_minor_adjustments(home):
    store_result(home, "a", "corrections", {"preferred": "Use pnpm for installs."})
    store_adjustment(home, "b", "A shorter answer")
    (candidate,) = execute_dream_run(home, "--compose", "self-correction").candidates
    assert (candidate.payload.text, candidate.payload.source) == ("Use pnpm for installs.", "dream-self-correction")
    assert candidate.payload.importance == 0.65


def test_supersedes_lesson_in_one_candidate(home, ctx, model):
    store_unapplied_lesson(home, "a")
    execute_dream_run(home)
    (old_lesson,) = list_active_lessons(ctx)
    store_unapplied_lesson(home, "b", "Never give distances in kilometres.", NOW, replaces=[old_lesson.id])
    assert [candidate.op for candidate in execute_dream_run(home, now=NOW + DAY).passed] == ["supersede"]
    (new_lesson,) = list_active_lessons(ctx)
    assert read_lessons(ctx)[old_lesson.id].superseded_by == new_lesson.id != old_lesson.id


def test_newer_conflicting_finding_supersedes_older(home, model):
    store_unapplied_lesson(home, "a")
    store_unapplied_lesson(home, "c", "Never give distances in kilometres.", START + timedelta(hours=1))
    assert [candidate.payload.text for candidate in execute_dream_run(home).candidates] == [
        "Never give distances in kilometres."
    ]


def test_expired_lesson_is_renewed_when_repeated(home, ctx, model):
    store_unapplied_lesson(home, "a", expires="2026-09-03")
    execute_dream_run(home)
    assert [candidate.stage for candidate in execute_dream_run(home, now=NOW + 2 * DAY).passed] == [
        "ageing"
    ] and list_active_lessons(ctx) == []
    store_unapplied_lesson(home, "b", at=NOW + 3 * DAY, expires="2026-09-09")
    execute_dream_run(home, now=NOW + 4 * DAY)
    assert [lesson.is_live(NOW + 4 * DAY) for lesson in read_lessons(ctx).values()] == [True]


@pytest.mark.parametrize(
    ("older_fields", "newer_fields", "is_retired"),
    [
        ({}, {"source": "cli"}, True),
        ({}, {"evidence": [build_evidence(session=session, at=NOW + DAY) for session in "ab"]}, True),
        ({}, {"evidence": [build_evidence(at=NOW + DAY)]}, False),
        ({}, {}, False),
        ({"verified": True}, {"source": "cli"}, False),
        ({"confidence": 0.9}, {"source": "cli", "confidence": 0.7}, False),
        ({"confidence": 0.9}, {"source": "cli", "confidence": 0.8}, True),
        ({"scope": "global"}, {"source": "cli"}, False),
    ],
)
def test_contradiction_retires_older_lesson(home, ctx, older_fields, newer_fields, is_retired):
    home.write_config({"dreaming": LIVE_CONFIG})
    subject = {"entity": "Owner", "key": "editor"}
    old_id, new_id = add_lessons(
        ctx,
        {"text": "They use vim.", "value": "vim"} | subject | older_fields,
        {"text": "Now zed.", "value": "zed"} | subject | newer_fields,
    )
    execute_dream_run(home)
    assert [lesson.id for lesson in list_active_lessons(ctx)] == ([new_id] if is_retired else [old_id, new_id])


def test_repeated_merges_preserve_text_and_evidence(home, ctx):
    first_id, _ = add_lessons(ctx, *build_duplicate_lessons(keywords=["billing"]))
    home.write_config({"dreaming": LIVE_CONFIG | {"autoRollback": {}}})
    for session_index in range(3):
        add_lessons(ctx, {"text": DUPLICATE_TEXT.upper(), "evidence": [build_evidence(session=f"new-{session_index}")]})
        assert execute_dream_run(home).status == "promoted"
    execute_dream_run(home)
    assert [
        (lesson.id, lesson.text, lesson.conversation_count, lesson.keywords) for lesson in list_active_lessons(ctx)
    ] == [(first_id, DUPLICATE_TEXT, 5, ("billing",))]


LONG_TEXT = " ".join(f"step{chr(97 + index)}x" for index in range(26))


@pytest.mark.parametrize(
    ("first_fields", "second_fields"),
    [
        ({}, {"general": True}),
        ({}, {"scope": "session"}),
        ({"pinned": True}, {"pinned": True}),
        ({"trigger": "a release"}, {"trigger": "an outage"}),
        ({}, {"text": "Do not run the billing migration with the readonly replica paused."}),
        ({"text": LONG_TEXT, "pinned": True}, {"text": f"{LONG_TEXT} for Tilda"}),
        ({"text": f"{LONG_TEXT} on alpha"}, {"text": f"{LONG_TEXT} on omega"}),
    ],
)
def test_does_not_merge_lessons_with_relevant_difference(home, ctx, first_fields, second_fields):
    home.write_config({"dreaming": LIVE_CONFIG})
    add_lessons(ctx, {"text": DUPLICATE_TEXT} | first_fields, {"text": DUPLICATE_TEXT} | second_fields)
    run = execute_dream_run(home)
    assert (run.candidates, get_step_statuses(run)["consolidate"], run.metrics_summary.active_facts) == ([], "ok", 2)


def test_ageing_respects_retire_share_and_owner_lessons(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG})
    protected_ids = add_lessons(
        ctx, {"text": "a", "pinned": True}, {"text": "b", "verified": True}, {"text": "c", "kind": "rule"}
    )
    add_lessons(ctx, *(f"Flush queue {queue_index}." for queue_index in range(17)))
    assert execute_dream_run(home).candidates == []
    run = execute_dream_run(home, now=NOW + 200 * DAY)
    assert [candidate.reason for candidate in run.candidates] == [""] * 2 + ["retire_share_exceeded"] * 15
    assert len(list_active_lessons(ctx)) == 18 and set(protected_ids) <= {
        lesson.id for lesson in list_active_lessons(ctx)
    }


def test_stage_proposes_at_most_40_candidates(home, ctx):
    add_lessons(ctx, *({"text": f"Flush queue {queue_index}.", "expires_at": START} for queue_index in range(50)))
    assert len(execute_dream_run(home).candidates) == 40


def test_failed_stage_does_not_stop_other_stages(home, ctx, model, monkeypatch):
    add_lessons(ctx, *build_duplicate_lessons())
    monkeypatch.setitem(STAGE_FUNCTIONS, "contradictions", lambda *_: 1 / 0)
    run = execute_dream_run(home)
    assert [stage for stage, status in get_step_statuses(run).items() if status != "ok"] == ["contradictions"]
    assert run.status == "promoted"
