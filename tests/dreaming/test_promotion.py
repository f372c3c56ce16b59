import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clawback.lessons.store import LessonStore
from tests.support.dreaming import (
    DUPLICATE_TEXT,
    LIVE_CONFIG,
    MANUAL_PROMOTION_CONFIG,
    SHADOW_CONFIG,
    build_duplicate_lessons,
    call_dream_run,
    execute_dream_run,
    load_run,
    store_unapplied_lesson,
)
from tests.support.home import NOW, Command, Home
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.transcripts import START


@pytest.fixture
def gated_run_id(home, ctx):
    """The id of an unpromoted run that adds one lesson and merges two."""
    home.write_config({"dreaming": MANUAL_PROMOTION_CONFIG})
    add_lessons(ctx, *build_duplicate_lessons(), "Water the ferns on Sunday.")
    for name in "ab":
        store_unapplied_lesson(home, name)
    run = execute_dream_run(home)
    assert [candidate.op for candidate in run.passed] == ["add", "merge"]
    return run.dream_run_id


TARGET_ID, SOURCE_ID, UNRELATED_ID, ADDED_ID = "strategy-00001", "strategy-00002", "strategy-00003", "preference-00004"


def edit_lesson(ctx, lesson_id, **fields):
    with LessonStore(ctx).begin_change("test") as change:
        change.update_lesson(lesson_id, "edit", **fields)


@pytest.mark.parametrize("is_store_enabled", [False, True])
@pytest.mark.parametrize("is_shadow", [False, True])
@pytest.mark.parametrize("is_auto_promote", [False, True])
def test_promotes_only_with_all_three_settings(home, ctx, is_store_enabled, is_shadow, is_auto_promote):
    overrides = {"candidateStore": {"enabled": is_store_enabled, "shadow": is_shadow}}
    home.write_config(
        {
            "dreaming": LIVE_CONFIG
            | overrides
            | {"autoPromote": LIVE_CONFIG["autoPromote"] | {"enabled": is_auto_promote}}
        }
    )
    store_unapplied_lesson(home, "a")
    (run,) = call_dream_run(home, "--promote").lines
    is_live = is_store_enabled and is_auto_promote and not is_shadow
    assert run["gateReport"]["wouldPromote"]
    assert (run["shadow"], run["promoteResult"]["applied"], bool(read_lessons(ctx))) == (not is_live, is_live, is_live)


def test_promotion_is_single_idempotent_journal_entry(home, ctx, gated_run_id):
    (home.workspace / "MEMORY.md").write_text("The host's own.")
    revision = LessonStore(ctx).load_changes().revision
    assert call_dream_run(home, "promote", gated_run_id).lines[0]["appliedIds"] == [ADDED_ID, TARGET_ID, SOURCE_ID]
    assert call_dream_run(home, "promote", gated_run_id).lines[0]["reason"] == "already_promoted"
    store = LessonStore(ctx).load_changes()
    assert store.revision == revision + 1
    assert (store[ADDED_ID].boost, store[ADDED_ID].tags[-1], store[SOURCE_ID].superseded_by) == (
        1.08,
        f"dream-run:{gated_run_id}",
        TARGET_ID,
    )
    assert [candidate.reverse_plan for candidate in load_run(home, gated_run_id).candidates] == [
        {ADDED_ID: "remove"},
        {TARGET_ID: "restore", SOURCE_ID: "revive"},
    ]
    assert not store[ADDED_ID].general
    call_dream_run(home, "rollback", gated_run_id)
    assert ADDED_ID not in store.load_changes().lessons
    assert (home.workspace / "MEMORY.md").read_text() == "The host's own."


def test_canary_boost_breaks_recall_tie(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG, "lessons": {"briefChars": 500}})
    competing_text = DUPLICATE_TEXT.replace("paused", "stopped")
    competing_id, promoted_id, *_ = add_lessons(
        ctx, competing_text, *build_duplicate_lessons(), {"text": competing_text, "status": "archived"}
    )
    add_lessons(ctx, {"text": "Water the ferns. " * 16, "pinned": True})  # which fills the brief
    request_line = (
        '{"event": "prompt", "session": "agent:main:main", "owner": true, "text": "billing migration replica"}\n'
    )

    def get_first_recalled_id():
        return home.run_program("recall-lessons", stdin=request_line).lines[0]["lessons"][0]["id"]

    execute_dream_run(home)
    assert get_first_recalled_id() == promoted_id
    edit_lesson(ctx, promoted_id, boost=1)
    assert get_first_recalled_id() == competing_id


@pytest.mark.parametrize(
    ("lesson", "fields", "force_options", "reason"),
    [
        (UNRELATED_ID, {"text": "Water the palms."}, [], ""),
        (SOURCE_ID, {"measured": {"helpful": 3}, "evidence": [build_evidence("more")]}, [], ""),
        (SOURCE_ID, {"text": "Something else."}, [], "stale_input_store_revision"),
        (TARGET_ID, {"status": "archived"}, [], "stale_input_store_revision"),
        (SOURCE_ID, {"pinned": True}, ["--force"], "memory_conflict"),
    ],
)
def test_only_changed_input_lessons_block_promotion(home, ctx, gated_run_id, lesson, fields, force_options, reason):
    edit_lesson(ctx, lesson, **fields)
    original_lessons = read_lessons(ctx)
    assert (
        call_dream_run(home, "promote", gated_run_id, *force_options, code=int(bool(reason))).lines[0]["reason"]
        == reason
    )
    assert (read_lessons(ctx) == original_lessons) == bool(reason)
    assert load_run(home, gated_run_id).status == ("failed" if reason else "promoted")


def test_force_overrides_shadow_but_not_gates(home, ctx):
    home.write_config({"dreaming": SHADOW_CONFIG})
    store_unapplied_lesson(home, "a", key="agent:main:cron:1")
    blocked_run = execute_dream_run(home, "--force-promote")
    assert (
        call_dream_run(home, "promote", blocked_run.dream_run_id, "--force", code=1).lines[0]["reason"] == "quarantined"
    )
    store_unapplied_lesson(home, "b")
    run_id = execute_dream_run(home).dream_run_id
    assert call_dream_run(home, "promote", run_id).lines[0]["reason"] == "shadow" and read_lessons(ctx) == {}
    assert call_dream_run(home, "promote", run_id, "--force").lines[0]["applied"]


def test_promotion_repeats_gates(home, ctx, gated_run_id):
    home.write_config({"dreaming": MANUAL_PROMOTION_CONFIG | {"permissionBoundary": {}}})
    assert call_dream_run(home, "promote", gated_run_id, "--force", code=1).lines[0]["status"] == "quarantined"


def test_rollback_skips_and_reports_edited_lesson(home, ctx, gated_run_id):
    call_dream_run(home, "promote", gated_run_id)
    edit_lesson(ctx, ADDED_ID, text="My own wording.")
    for reversed_ids in ([TARGET_ID, SOURCE_ID], []):
        (result,) = call_dream_run(home, "rollback", gated_run_id, code=1).lines
        assert (result["left"], sorted(result["reversedIds"])) == ({ADDED_ID: "post_hash_drift"}, reversed_ids)
        assert load_run(home, gated_run_id).status == "promoted"
    assert (
        read_lessons(ctx)[ADDED_ID].text,
        read_lessons(ctx)[ADDED_ID].boost,
        read_lessons(ctx)[SOURCE_ID].status,
    ) == (
        "My own wording.",
        1,
        "active",
    )


def test_later_evidence_does_not_block_rollback(home, ctx, gated_run_id):
    call_dream_run(home, "promote", gated_run_id)
    store_unapplied_lesson(home, "c")
    assert [candidate.op for candidate in execute_dream_run(home, "--promote").passed] == ["boost"]
    call_dream_run(home, "rollback", gated_run_id)
    assert ADDED_ID not in read_lessons(ctx)


@pytest.mark.parametrize("undo_command", [("dream-run", "rollback"), ("clawback", "lessons", "undo")])
def test_reverted_change_is_not_promoted_again(home, ctx, gated_run_id, undo_command):
    original_lessons = read_lessons(ctx)
    call_dream_run(home, "promote", gated_run_id)
    home.run_program(*undo_command, *[gated_run_id] * (undo_command[0] == "dream-run"))
    assert call_dream_run(home, "rollback", gated_run_id).lines[0]["reason"] == "already_rolled_back"
    assert call_dream_run(home, "promote", gated_run_id, "--force", code=1).lines[0]["reason"] == "rolled_back"
    next_run = execute_dream_run(home, "--force-promote", now=NOW + timedelta(days=1))
    assert [candidate.reason for candidate in next_run.candidates] == ["rolled_back_on_this_evidence"]
    assert read_lessons(ctx) == original_lessons


def test_force_marks_unpromoted_run_as_rolled_back(home, gated_run_id):
    assert "--force" in call_dream_run(home, "rollback", gated_run_id, code=1).err
    assert (
        call_dream_run(home, "rollback", gated_run_id, "--force", "--reason", "no").lines[0]["status"] == "rolled_back"
    )
    assert execute_dream_run(home).status == "quarantined"


def test_dry_run_writes_nothing(home, gated_run_id):
    original_files = home.read_files()
    assert call_dream_run(home, "--force-promote", "--dry-run").lines[0]["status"] == "promoted"
    assert call_dream_run(home, "promote", gated_run_id, "--dry-run").lines[0]["applied"]
    assert home.read_files() == original_files


LESSONS = st.fixed_dictionaries(
    {
        "text": st.sampled_from(
            [
                DUPLICATE_TEXT,
                DUPLICATE_TEXT.upper(),
                DUPLICATE_TEXT + "!",
                "Water the ferns.",
                "water the ferns",
                "Staging is up.",
            ]
        )
    },
    optional={
        "evidence": st.lists(
            st.builds(build_evidence, st.sampled_from("xyz"), st.sampled_from("abc"), clean=st.booleans()), max_size=3
        ),
        "status": st.sampled_from(["active", "held", "archived"]),
        "pinned": st.booleans(),
        "keywords": st.lists(st.sampled_from("klm"), max_size=2),
        "imported": st.fixed_dictionaries({"helpful": st.integers(0, 5)}),
        "expires_at": st.sampled_from([None, None, START]),
    },
)
FACTS = st.builds(
    lambda value: {"text": f"Port {value}.", "entity": "staging", "key": "port", "value": value, "source": "cli"},
    st.sampled_from(["80", "81"]),
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(LESSONS | FACTS, max_size=12), st.integers(1, 2), st.booleans())
def test_rollback_restores_lessons_exactly(drafts, conversation_count, is_observed):
    with tempfile.TemporaryDirectory() as directory:
        home = Home(Path(directory))
        limits = {"autoPromote": {"maxRetireShare": 0.5}, "autoRollback": {"enabled": is_observed}}
        home.write_config({"dreaming": SHADOW_CONFIG | limits})
        add_lessons(ctx := home.create_context(), *drafts)
        lesson_snapshots, runs = [], []
        for conversation_index in range(conversation_count):
            store_unapplied_lesson(home, f"talk-{conversation_index}")
            lesson_snapshots.append(read_lessons(ctx))
            runs.append(execute_dream_run(home, "--force-promote"))
            assert read_lessons(ctx) != lesson_snapshots[-1]
        for run in reversed(runs):
            call_dream_run(home, "rollback", run.dream_run_id)
            assert read_lessons(ctx) == lesson_snapshots.pop()


@pytest.mark.parametrize(
    ("action", "statuses"), [("promote", ["gated", "promoted"]), ("rollback", ["promoted", "rolled_back"])]
)
def test_promotion_and_rollback_are_atomic_under_kill(home, ctx, gated_run_id, run_forked, action, statuses):
    if action == "rollback":
        call_dream_run(home, "promote", gated_run_id)
    backup_directory, original_lessons = shutil.copytree(home.workspace, home.root / "saved"), read_lessons(ctx)
    [clean_result] = run_forked(home, command := Command("dream-run", action, gated_run_id))
    lesson_snapshots, reached_indexes = [original_lessons, read_lessons(ctx)], set()
    for kill_point in clean_result.kill_points:
        shutil.rmtree(home.workspace)
        shutil.copytree(backup_directory, home.workspace)
        assert run_forked(home, command, kill_at=kill_point)[0].code == -9
        reached_indexes.add(state_index := lesson_snapshots.index(read_lessons(ctx)))
        assert load_run(home, gated_run_id).status == statuses[state_index]
        call_dream_run(home, action, gated_run_id)
        assert read_lessons(ctx) == lesson_snapshots[1]
    assert 1 in reached_indexes and (action == "rollback" or 0 in reached_indexes)


def test_truncated_journal_entry_is_not_a_promotion(home, ctx, gated_run_id):
    journal_path = ctx.private_dir / "lessons-journal.jsonl"
    with journal_path.open("a") as file:
        file.write(f'{{"format":1,"revision":2,"by":"dream-run:{gated_run_id}","operations":[{{"op":"add"')
    assert load_run(home, gated_run_id).status == "gated"
    assert call_dream_run(home, "promote", gated_run_id).lines[0]["applied"]


def test_next_run_marks_killed_run_as_failed(home, run_forked):
    run_forked(home, Command("dream-run"), kill_at=8)
    execute_dream_run(home)
    assert [line["reason"] for line in call_dream_run(home, "status").lines] == ["no_candidates", "interrupted"]
