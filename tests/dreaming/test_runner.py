"""From shadow to live: validation, replay, the offer and the digest, through the commands."""

from datetime import timedelta

import pytest

from clawback.config.loading import load_config
from clawback.dreaming.runner import go_live, handle_go_live_answer
from clawback.dreaming.store import GO_LIVE_OFFER_ID, delete_conversation
from clawback.lessons.store import LessonStore
from clawback.outbox.store import read_outbox
from tests.support.dreaming import (
    ADJUSTMENT_MODEL,
    LIVE_CONFIG,
    SHADOW_CONFIG,
    build_duplicate_lessons,
    build_request_transcript,
    call_dream_run,
    execute_dream_run,
    store_adjustment,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons, read_lessons
from tests.support.model import ScriptedModel, build_failing_answer
from tests.support.owner import NO, YES

DAY = timedelta(days=1)
# For each preference, the offsets of its adjustments in days before `NOW`.
DAYS_AGO_BY_PREFERENCE = {
    "Keep drafted emails short.": (25, 20, 15),
    "Send reports as a PDF file.": (22, 12, 9, 4),
    "Book the aisle seat on trains.": (18, 6, 2),
}


def list_occurrences():
    return [
        (f"s{days_ago}", text, NOW - days_ago * DAY)
        for text, day_offsets in DAYS_AGO_BY_PREFERENCE.items()
        for days_ago in day_offsets
    ]


@pytest.fixture
def history(home):
    home.write_config({"dreaming": SHADOW_CONFIG, "model": ADJUSTMENT_MODEL})
    for occurrence in list_occurrences():
        store_adjustment(home, *occurrence)


def get_metrics(home, now=NOW):
    return call_dream_run(home, "validate-shadow", now=now, code=None).lines[0]["metrics"]


def test_validation_counts_candidate_once_and_ignores_idle_runs(home, ctx):
    home.write_config({"dreaming": SHADOW_CONFIG})
    model = ScriptedModel(home)
    add_lessons(ctx, *build_duplicate_lessons())
    assert all(execute_dream_run(home, now=NOW + day * DAY).passed for day in range(11))
    expected_metrics = {
        "shadowRuns": 1,
        "wouldPromoteRuns": 1,
        "quarantineRate": 0,
        "failureRate": 0,
        "zeroCandidateRate": 0,
    }
    assert get_metrics(home, NOW + 11 * DAY) == expected_metrics
    assert (len(model.calls), read_outbox(ctx).letters) == (1, {})


def test_replay_validates_without_changing_lessons(home, ctx, history):
    result = call_dream_run(home, "replay")
    assert [line["candidateCount"] for line in result.lines] == [0, 0, 0, 0, 1, 1, 2, 2, 2, 3]
    assert "shadow validation passes" in result.err and read_lessons(ctx) == {}
    metrics = get_metrics(home)
    assert (metrics["shadowRuns"], metrics["wouldPromoteRuns"]) == (10, 3)
    assert call_dream_run(home, "replay").lines == [] and get_metrics(home) == metrics


def test_replays_files_without_host(home, ctx):
    home.write_config({"dreaming": SHADOW_CONFIG, "model": ADJUSTMENT_MODEL})
    files = [
        build_request_transcript(name, f"Adjust: {text}", timestamp).write_file(home.root / f"{name}.jsonl")
        for name, text, timestamp in list_occurrences()
    ]
    assert "shadow validation passes" in call_dream_run(home, "replay", *files).err
    assert len(go_live(home.create_context()).applied_ids) == 3


def test_failed_replay_stops_and_resumes(home, history):
    model = ScriptedModel(home, build_failing_answer("out of credit"), retries=0)
    assert len(call_dream_run(home, "replay", code=1).lines) == 3 and len(model.calls) == 1
    home.write_config({"dreaming": SHADOW_CONFIG, "model": ADJUSTMENT_MODEL})
    assert "shadow validation passes" in call_dream_run(home, "replay").err


def test_first_run_replays_history_and_offers_go_live_once(home, ctx, history):
    assert "Replayed 10 nights" in call_dream_run(home).err
    execute_dream_run(home, now=NOW + DAY)
    (offer,) = read_outbox(ctx).letters.values()
    assert (offer.id, offer.kind) == (GO_LIVE_OFFER_ID, "offer") and all(
        text in offer.detail for text in DAYS_AGO_BY_PREFERENCE
    )
    late_ctx = home.create_context(now=NOW + 40 * DAY)  # the shadow runs are outside the lookback period
    assert len(go_live(late_ctx).applied_ids) == 3 and go_live(late_ctx).applied_ids == []
    assert {lesson.text for lesson in read_lessons(ctx).values()} == set(DAYS_AGO_BY_PREFERENCE)
    settings = load_config(home.create_context()).dreaming
    assert not settings.is_shadow and settings.auto_rollback.enabled


@pytest.mark.parametrize(("answer", "expected_texts"), [(YES, set(DAYS_AGO_BY_PREFERENCE)), (NO, set())])
def test_owner_answer_decides_go_live(home, ctx, owner, plugin, history, answer, expected_texts):
    call_dream_run(home)
    home.write_config({"dreaming": SHADOW_CONFIG})  # the plugin's scripted model reads the answer
    (message,) = owner.receive_messages()
    assert all(text in plugin.texts[-1] for text in DAYS_AGO_BY_PREFERENCE) and message["route"] == "push"
    owner.send_reply("Vale", answer, options=())
    assert {lesson.text for lesson in read_lessons(ctx).values()} == expected_texts


def test_rejection_after_acceptance_restores_shadow(home, history):
    call_dream_run(home, "replay")
    for is_accepted in (False, True, True, False):
        assert handle_go_live_answer(home.create_context(), "", is_accepted)
        assert load_config(home.create_context()).dreaming.is_shadow != is_accepted


def test_excluded_input_is_replayed_once(home, history):
    home.write_config({"dreaming": SHADOW_CONFIG | {"compose": ["consolidate"]}, "model": ADJUSTMENT_MODEL})
    assert ["Replayed" in call_dream_run(home).err for _ in range(2)] == [True, False]


def test_go_live_preserves_config_comments(home, ctx, history):
    call_dream_run(home, "replay")
    config_path = home.state / "clawback.json"
    config_path.write_text(
        "{ // mine\n dreaming: {promoteAfterRun: false, permissionBoundary: {targetScope: 'agent'}} }"
    )
    original_files = home.read_files()
    assert not call_dream_run(home, "go-live", "--dry-run").lines[0]["live"] and home.read_files() == original_files
    assert len(call_dream_run(home, "go-live").lines[0]["appliedIds"]) == 3
    assert "// mine" in config_path.read_text() and read_outbox(ctx).letters[GO_LIVE_OFFER_ID].state == "withdrawn"
    add_lessons(ctx, *build_duplicate_lessons())
    assert execute_dream_run(home, now=NOW + 60 * DAY).status == "promoted"


def test_unvalidated_runs_fail_and_count_as_shadow_runs(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG | {"autoPromote": {"enabled": True, "maxRetireShare": 1}}})
    for day in range(7):
        add_lessons(ctx, *build_duplicate_lessons(f"Flush queue {day} before the billing migration."))
        run = execute_dream_run(home, now=NOW + day * DAY, code=None)
        assert (run.status, run.reason) == ("failed", "shadow_validation_failed")
    assert execute_dream_run(home, now=NOW + 7 * DAY).status == "promoted"


def test_deleting_conversation_removes_offer_quotations(home, ctx, history):
    call_dream_run(home, "replay")
    assert "emails" in read_outbox(ctx).letters[GO_LIVE_OFFER_ID].detail
    delete_conversation(LessonStore(ctx).load_changes(), "s25")
    assert "emails" not in read_outbox(ctx).letters[GO_LIVE_OFFER_ID].detail


def test_digest_lists_promotion_and_rollback(home, history):
    home.write_config({"dreaming": LIVE_CONFIG, "model": ADJUSTMENT_MODEL})
    run = execute_dream_run(home)

    def preview_digest(day_offset):
        return home.call_program("weekly-digest", "--preview", now=NOW + day_offset * DAY).lines[0]["text"]

    assert "** Applied: remember “Send reports as a PDF file.”" in preview_digest(1)
    call_dream_run(home, "rollback", run.dream_run_id, now=NOW + 8 * DAY)
    assert "** Rolled back: remember “Send reports" in preview_digest(9) and "Applied" not in preview_digest(9)
