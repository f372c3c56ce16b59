import json
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clawback.core import logs
from clawback.core.errors import ClawbackError
from clawback.lessons.journal import JOURNAL, MAX_EVIDENCE_COUNT, UndoConflictError
from clawback.lessons.lesson import Draft, Evidence, Scores
from clawback.lessons.store import CHECKPOINT, LessonStore, delete_conversation, read_forgotten_conversations
from tests.support.home import Home
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.transcripts import START


def undo_last_change(store):
    with store.begin_change("test") as change:
        change.reverse_entry(list(store.read_history())[-1])


def test_builds_ids_from_section_and_shared_counter(ctx):
    lesson_ids = add_lessons(ctx, {"text": "a b", "section": "Web scraping"}, "c d", {"text": "e f", "section": "网络"})
    assert lesson_ids == ["web-00001", "strategy-00002", "lesson-00003"]


def test_discards_change_on_exception(ctx):
    store = LessonStore(ctx)
    with (
        pytest.raises(ClawbackError, match=r"no lesson 'strategy-00002'.*strategy-00001"),
        store.begin_change("test") as change,
    ):
        change.add_lesson(Draft(text="first of two"))
        change.update_lesson("strategy-00002", "edit", text="x")
    assert store.lessons == read_lessons(ctx) == {}


def test_dry_run_modifies_only_memory(home):
    store = LessonStore(home.create_context(dry_run=True))
    with store.begin_change("test") as change:
        change.add_lesson(Draft(text="never stored"))
    assert (len(store.load_changes().lessons), home.read_files()) == (1, {})


def test_loads_changes_across_journal_rotations(ctx, monkeypatch):
    monkeypatch.setattr(logs, "ROTATE_BYTES", 600)
    add_lessons(ctx, *(f"lesson {index}" for index in range(400)))
    other_store = LessonStore(ctx).load_changes()
    for index in range(12):
        add_lessons(ctx, f"later {index}")
        if index % 5 == 0:
            other_store.load_changes()
    assert JOURNAL.list_archives(ctx)
    assert len(CHECKPOINT.read_state(ctx).lessons) == 400
    assert other_store.load_changes().lessons == read_lessons(ctx)
    assert len(other_store.lessons) == 412


def test_rebuilds_corrupt_checkpoint_from_journal(ctx):
    add_lessons(ctx, {"text": "one", "evidence": [build_evidence()]}, "two")
    expected_lessons = read_lessons(ctx)
    for path in (CHECKPOINT.get_path(ctx), *ctx.private_dir.glob("last-good/*")):
        path.write_text("{broken")
    assert read_lessons(ctx) == expected_lessons


def test_ignores_truncated_journal_entry(ctx):
    add_lessons(ctx, "one")
    with JOURNAL.get_path(ctx).open("a") as journal:
        journal.write('{"format":1,"revision":2,"at":"2026')
    add_lessons(ctx, "two")
    assert [lesson.text for lesson in read_lessons(ctx).values()] == ["one", "two"]


def test_rejects_newer_journal_format(ctx):
    add_lessons(ctx, "one")
    with JOURNAL.get_path(ctx).open("a") as journal:
        journal.write(json.dumps({"format": 3, "revision": 2}) + "\n")
    with pytest.raises(ClawbackError, match="format 3"):
        add_lessons(ctx, "two")


def test_stores_all_concurrent_changes(ctx):
    threads = [threading.Thread(target=add_lessons, args=(ctx, f"lesson {index}")) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(read_lessons(ctx)) == [f"strategy-{index:05d}" for index in range(1, 9)]


def test_undo_keeps_later_scores_and_rejects_conflict(ctx):
    (lesson_id,) = add_lessons(ctx, "as it was")
    store = LessonStore(ctx)
    for op, fields in [("edit", {"text": "edited"}), ("score", {"measured": Scores(helpful=2)})]:
        with store.begin_change("test") as change:
            change.update_lesson(lesson_id, op, **fields)
    add_entry, edit_entry, _ = store.read_history()
    with pytest.raises(UndoConflictError, match=lesson_id), store.begin_change("test") as change:
        change.reverse_entry(add_entry)
    with store.begin_change("test") as change:
        change.reverse_entry(edit_entry)
    assert (store[lesson_id].text, store[lesson_id].scores.helpful) == ("as it was", 2)


def test_replaces_live_evidence_and_limits_evidence_count(ctx):
    (lesson_id,) = add_lessons(ctx, {"text": "a b", "evidence": [Evidence(event="call-1", at=START)]})
    with LessonStore(ctx).begin_change("test") as change:
        assert change.update_lesson(lesson_id, "evidence", evidence=[build_evidence("call-1")])
        assert not change.update_lesson(
            lesson_id, "evidence", evidence=[build_evidence("call-1"), Evidence(event="call-1", at=START)]
        )
        assert change[lesson_id].evidence == (build_evidence("call-1"),)
        change.update_lesson(
            lesson_id, "evidence", evidence=[build_evidence(f"c{index}") for index in range(MAX_EVIDENCE_COUNT + 5)]
        )
        assert (len(change[lesson_id].evidence), change[lesson_id].revision) == (MAX_EVIDENCE_COUNT, 1)


STEPS = st.lists(st.tuples(st.sampled_from(["add", "edit", "retire", "evidence"]), st.integers(0, 9)), min_size=1)


@given(STEPS)
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_reversal_restores_lessons_exactly(tmp_path_factory, steps):
    ctx = Home(tmp_path_factory.mktemp("home")).create_context()
    lesson_ids = add_lessons(ctx, {"text": "one", "evidence": [build_evidence()]}, "two")
    lessons_before, store = read_lessons(ctx), LessonStore(ctx)
    with store.begin_change("test") as change:
        change.add_lesson(Draft(text="always one change"))
        for step, index in steps:
            lesson_id = lesson_ids[index % len(lesson_ids)]
            if step == "add":
                lesson_ids.append(
                    change.add_lesson(Draft(text=f"new {index}", evidence=(build_evidence(f"e{index}"),))).id
                )
            elif step == "retire":
                change.retire_lesson(lesson_id, "test reason")
            else:
                change.update_lesson(
                    lesson_id,
                    step,
                    **({"text": f"text {index}"} if step == "edit" else {"evidence": [build_evidence(f"e{index}")]}),
                )
    lessons_after = read_lessons(ctx)
    undo_last_change(store)
    assert read_lessons(ctx) == store.lessons == lessons_before
    undo_last_change(store)
    assert read_lessons(ctx) == lessons_after


def test_delete_conversation_erases_files_and_updates_other_instances(home, ctx):
    exclusive_id, shared_id, live_id = add_lessons(
        ctx,
        {"text": "the diagnosis stays between us", "evidence": [build_evidence("call-secret", "s1")]},
        {"text": "seen twice", "evidence": [build_evidence("call-secret", "s1"), build_evidence("call-2", "s2")]},
        {"text": "another diagnosis, seen live", "evidence": [Evidence(event="call-live", at=START)]},
    )
    other_store = LessonStore(ctx).load_changes()
    assert any(b"diagnosis" in data for data in home.read_files().values())
    assert delete_conversation(LessonStore(ctx), "s1", {"call-live"}) == ([exclusive_id, live_id], [shared_id])
    assert list(other_store.load_changes().lessons) == [shared_id]
    assert other_store.is_forgotten(build_evidence("any", "s1"))
    assert not [name for name, data in home.read_files().items() if b"diagnosis" in data or b"call-secret" in data]


def test_detects_deletion_when_journal_inode_is_reused(ctx, tmp_path):
    (lesson_id,) = add_lessons(ctx, {"text": "to be deleted", "evidence": [build_evidence(session="s1")]})
    other_store, journal_path = LessonStore(ctx).load_changes(), JOURNAL.get_path(ctx)
    (original_inode_path := tmp_path / "original-inode").hardlink_to(journal_path)
    later_ids = add_lessons(ctx, *(f"later lesson {index}" for index in range(5)))
    assert delete_conversation(LessonStore(ctx), "s1", set()) == ([lesson_id], [])
    original_inode_path.write_bytes(journal_path.read_bytes())
    original_inode_path.replace(journal_path)
    assert (list(other_store.load_changes().lessons), other_store.forgotten) == (later_ids, {"s1"})


def test_delete_conversation_keeps_entry_formats_and_drops_truncated_lines(ctx):
    add_lessons(ctx, "stored by an earlier release")
    path = JOURNAL.get_path(ctx)
    path.write_text(path.read_text().replace('"format":2', '"format":1') + '{"format":2,"reason":"private te')
    delete_conversation(LessonStore(ctx), "s1", set())
    assert [json.loads(line)["format"] for line in path.read_text().splitlines() if line] == [1]


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_reads_forgotten_conversations(ctx, is_corrupt):
    assert read_forgotten_conversations(ctx) == set()
    for conversation in ("s1", "s2#reset"):
        delete_conversation(LessonStore(ctx), conversation, set())
    if is_corrupt:
        CHECKPOINT.get_path(ctx).write_text("{broken")
    assert read_forgotten_conversations(ctx) == {"s1", "s2#reset"}
