from datetime import timedelta

import pytest

from clawback.evidence.failures import detect_failure
from clawback.host.feed import Feed
from clawback.lessons.effect import (
    EFFECTS,
    IMPRESSIONS,
    Impression,
    Recurrence,
    apply_scores,
    count_effects,
    summarize_effects,
)
from clawback.lessons.store import LessonStore
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.transcripts import START, Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

FAILING_CALL = ("./deploy.sh", "bash: ./deploy.sh: Permission denied", 126)
FAILURE = detect_failure(Transcript().add_request("Go").add_exec(*FAILING_CALL).parse_turns()[0].calls[0])


@pytest.fixture
def fix_id(home):
    fields = {"text": "Run it with bash.", "signatures": [FAILURE.signature], "goals": [FAILURE.goal]}
    return add_lessons(home.create_context(now=START - timedelta(hours=1)), fields)[0]


def add_hinted_failure(ctx, fix_id, transcript, has_call_id=True):
    transcript.add_request("Deploy.").add_exec(*FAILING_CALL)
    location = {"session_key": transcript.key, "call_id": transcript.call_ids[-1] if has_call_id else ""}
    IMPRESSIONS.append_records(
        ctx,
        Impression(at=transcript.now, lessons=[fix_id], event="tool_result", signature=FAILURE.signature, **location),
    )
    return transcript


def measure_effects(store):
    feed = Feed(store.ctx, cursor_name="effect")
    with count_effects(store) as counter:
        for reader in feed.iter_readers():
            for turn in reader:
                counter.add_turn(turn)
            feed.advance_cursor(reader)
    feed.save_cursor()
    return apply_scores(store, counter.effects)


def measure_lesson(ctx, lesson_id):
    measure_effects(LessonStore(ctx))
    lesson = read_lessons(ctx)[lesson_id]
    return lesson, summarize_effects(ctx, [lesson])[lesson_id]


@pytest.mark.parametrize("has_call_id", [True, False])
@pytest.mark.parametrize(
    ("later_calls", "success_count", "expected_scores"),
    [
        ([("bash deploy.sh",)], 1, (1, 0, 0)),
        ([FAILING_CALL], 0, (0, 1, 0)),
        ([("ls",)], 1, (0, 0, 1)),
        ([], 0, (0, 0, 1)),
    ],
)
def test_scores_hint_by_later_calls(home, ctx, fix_id, has_call_id, later_calls, success_count, expected_scores):
    transcript = add_hinted_failure(ctx, fix_id, Transcript(), has_call_id)
    for call in later_calls:
        transcript.add_exec(*call)
    transcript.add_reply().write_sqlite(home.state)
    lesson, effect = measure_lesson(ctx, fix_id)
    assert (lesson.scores.helpful, lesson.scores.harmful, lesson.scores.neutral) == expected_scores
    assert (effect.showings, effect.next_call_succeeded, effect.verdict) == (1, success_count, "too little data")


def test_counts_citation_once_per_turn(home, ctx, fix_id):
    transcript = (
        Transcript()
        .add_request("Deploy.")
        .add_exec("bash deploy.sh")
        .add_reply(f"Used [{fix_id}], as [{fix_id}] says. [no-00009]")
    )
    transcript.write_sqlite(home.state)
    assert dict(measure_lesson(ctx, fix_id)[0].scores) == {"helpful": 1, "harmful": 0, "neutral": 0, "used": 1}


def test_counts_later_quotes_as_restatements(ctx):
    evidence = [
        build_evidence("m1", quote="metric"),
        build_evidence("m2", quote="I said metric"),
        build_evidence("m1", "s2", quote="km!"),
        build_evidence("c1"),
    ]
    (lesson_id,) = add_lessons(ctx, {"text": "Use metric units.", "kind": "preference", "evidence": evidence})
    assert summarize_effects(ctx, read_lessons(ctx).values())[lesson_id].restatements == 2


@pytest.mark.parametrize("options", [[], ["--reprocess"], ["--include-deleted"]])
def test_ace_learn_counts_each_turn_once(home, ctx, fix_id, options):
    for index in range(3):  # the interval exceeds the watermark retention
        start = START + timedelta(days=10 * index)
        transcript = add_hinted_failure(ctx, fix_id, Transcript(f"s{index}", start=start))
        transcript.add_exec("bash deploy.sh").add_reply().write_sqlite(home.state)
        home.run_program("ace-learn", "--no-model", *options, now=start + timedelta(hours=1))
    assert (read_lessons(ctx)[fix_id].scores.helpful, EFFECTS.read_state(ctx).failures_by_signature.total()) == (3, 3)


def test_counts_nothing_twice_after_cursor_loss(home, ctx, fix_id):
    add_hinted_failure(ctx, fix_id, Transcript()).add_exec("bash deploy.sh").add_reply(f"[{fix_id}]").write_sqlite(
        home.state
    )
    measure_lesson(ctx, fix_id)
    initial_effects = EFFECTS.read_state(ctx)
    assert initial_effects.lessons[fix_id].mended == 1
    (ctx.private_dir / "cursors" / "effect.main.json").unlink()
    measure_lesson(ctx, fix_id)
    assert EFFECTS.read_state(ctx) == initial_effects


def test_computes_recurrence_per_opportunity(home, ctx, fix_id):
    early_transcript, late_transcript = (
        Transcript("early", start=START - timedelta(days=1)).add_request("Go"),
        Transcript("late").add_request("Go"),
    )
    for _ in range(6):
        early_transcript.add_exec(*FAILING_CALL).add_exec("bash deploy.sh").add_exec("ls")
        late_transcript.add_exec("bash deploy.sh").add_exec("bash deploy.sh")
    early_transcript.add_reply().write_sqlite(home.state)
    late_transcript.add_reply().write_sqlite(home.state)
    lesson, effect = measure_lesson(ctx, fix_id)
    assert (effect.recurrence, effect.verdict, lesson.scores.helpful) == (Recurrence(6, 12, 0, 12), "helps", 1)


@pytest.mark.parametrize(
    ("counts", "trend"),
    [
        ((5, 9, 0, 90), "too little data"),
        ((3, 20, 2, 20), "unchanged"),
        ((10, 20, 1, 20), "fell"),
        ((1, 20, 10, 20), "rose"),
    ],
)
def test_requires_significant_difference_for_trend(counts, trend):
    assert Recurrence(*counts).trend == trend


@pytest.mark.parametrize(("hint_count", "status"), [(4, "active"), (5, "archived")])
def test_archives_ineffective_lesson(home, ctx, fix_id, hint_count, status):
    transcript = Transcript()
    for _ in range(hint_count):
        add_hinted_failure(ctx, fix_id, transcript).add_exec(*FAILING_CALL).add_reply()
    transcript.write_sqlite(home.state)
    assert measure_lesson(ctx, fix_id)[0].status == status


def test_archives_only_unused_unverified_lesson_as_stale(home, ctx):
    home.write_config({"lessons": {"briefChars": 500}})
    long_text = "word " * 100
    stale_id, *kept_ids = add_lessons(
        ctx,
        long_text,
        "This one serves silently in the brief.",
        {"text": long_text, "pinned": True},
        {"text": long_text, "kind": "rule"},
        {"text": long_text, "verified": True},
        {"text": long_text, "kind": "fact", "evidence": [build_evidence(quote="my gym")]},
    )
    Transcript().add_request("Hi").add_reply().write_sqlite(home.state)
    assert measure_effects(LessonStore(home.create_context(now=NOW + timedelta(days=179)))) == []
    assert [
        lesson.id for lesson in measure_effects(LessonStore(home.create_context(now=NOW + timedelta(days=181))))
    ] == [stale_id]
    assert list(read_lessons(ctx)) == [stale_id, *kept_ids]
