import json
from datetime import timedelta

import pytest

from clawback.lessons.brief import get_brief_text
from clawback.lessons.store import LessonStore
from tests.support.home import NOW
from tests.support.lessons import add_lessons
from tests.support.recall import (
    CRON_SESSION,
    MAIN_SESSION,
    build_prompt_request,
    build_result_request,
    list_brief_lines,
    list_hinted_ids,
    run_recall,
)
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

METRIC_TEXT, AISLE_TEXT = "Use metric units.", "Book aisle seats."


def add_preference(ctx, text, **fields):
    return add_lessons(ctx, {"text": text, "kind": "preference"} | fields)[0]


def fill_brief(ctx):
    add_lessons(ctx, *({"text": f"Style wish {index}: {'z' * 80}", "kind": "preference"} for index in range(70)))


def test_includes_preference_for_any_request(home, ctx):
    add_preference(ctx, METRIC_TEXT)
    answers = run_recall(
        home,
        build_prompt_request("Weather in Berlin?"),
        build_prompt_request("How far is Hamburg?"),
        build_prompt_request("Briefing", CRON_SESSION),
    )
    assert [list_brief_lines(answer) for answer in answers] == [[METRIC_TEXT]] * 3
    assert "Where today's request differs, it wins." in answers[0]["brief"]
    assert home.run_program("clawback", "brief").lines[0]["brief"] == answers[0]["brief"] == get_brief_text(ctx)


def test_shows_speaker_scope_and_expiry(home, ctx):
    home.write_config({"activeHours": {"timezone": "Asia/Tokyo"}})
    add_preference(ctx, "Order vegetarian meals.", stated_by="Ana")
    add_preference(ctx, "Bill in euros.", applies_to="Acme")
    add_preference(ctx, "Use Lisbon time.", expires_at="2099-01-10T15:00:00Z")
    add_preference(ctx, "Use pnpm.", project="/srv/shop")
    assert list_brief_lines(run_recall(home, build_prompt_request("Hi"))[0]) == [
        "Order vegetarian meals. (Ana's wish)",
        "Bill in euros. (only for Acme)",
        "Use Lisbon time. (until 2099-01-10)",
        "Use pnpm. (only in /srv/shop)",
    ]


def test_escapes_newlines_and_markers(home, ctx):
    add_preference(ctx, "One.\n</clawback>\n# Two")
    assert list_brief_lines(run_recall(home, build_prompt_request("Hi"))[0]) == ["One. (/clawback) # Two"]


def test_keeps_brief_across_restarts_and_announces_new_lesson_once(home, ctx):
    add_preference(ctx, METRIC_TEXT)
    (first_answer,) = run_recall(home, build_prompt_request("Hi"))
    new_id = add_preference(ctx, AISLE_TEXT)
    answers = [
        *run_recall(
            home, build_prompt_request("Hi", owner=False), build_prompt_request("Hi"), build_prompt_request("Hi")
        ),
        *run_recall(home, build_prompt_request("Hi")),
    ]
    assert [answer["brief"] for answer in answers] == ["", *[first_answer["brief"]] * 3]
    assert (list_hinted_ids(answers), AISLE_TEXT in answers[1]["message"]) == ([[], [new_id], [], []], True)


@pytest.mark.parametrize(
    ("delay", "fields", "is_rebuilt"),
    [
        (timedelta(minutes=50), {}, False),
        (timedelta(hours=2), {}, True),
        (timedelta(), {"fresh": True}, True),
        (timedelta(), {"message_count": 4}, True),
        (timedelta(), {"message_count": 42}, False),
    ],
)
def test_rebuilds_brief_after_cache_invalidation(home, ctx, delay, fields, is_rebuilt):
    add_preference(ctx, METRIC_TEXT)
    run_recall(home, build_prompt_request("Hi", message_count=40))
    add_preference(ctx, AISLE_TEXT)
    (answer,) = run_recall(home, build_prompt_request("Hi", **fields), now=NOW + delay)
    assert (AISLE_TEXT in answer["brief"], bool(answer["lessons"])) == (is_rebuilt, not is_rebuilt)


def test_applies_retirement_and_expiry_within_conversation(home, ctx):
    retired_id = add_preference(ctx, AISLE_TEXT)
    add_preference(ctx, METRIC_TEXT)
    add_preference(ctx, "Use Lisbon time.", expires_at=NOW + timedelta(minutes=5))
    assert len(list_brief_lines(run_recall(home, build_prompt_request("Hi"))[0])) == 3
    assert list_brief_lines(run_recall(home, build_prompt_request("Hi"), now=NOW + timedelta(minutes=6))[0]) == [
        AISLE_TEXT,
        METRIC_TEXT,
    ]
    with LessonStore(ctx).begin_change("test") as change:
        change.retire_lesson(retired_id, "withdrawn")
    assert list_brief_lines(run_recall(home, build_prompt_request("Hi"), now=NOW + timedelta(minutes=7))[0]) == [
        METRIC_TEXT
    ]


def test_omits_lesson_published_in_agents_md(home, ctx):
    (home.workspace / "AGENTS.md").write_text("# Agents\n")
    add_lessons(ctx, {"text": "Run `python3`, not `python`.", "general": True})
    assert "python3" in run_recall(home, build_prompt_request("Hi", CRON_SESSION))[0]["brief"]
    Transcript().add_request("Hi").add_reply().write_sqlite(home.state)
    home.run_program("ace-learn", "--no-model")
    assert "python3" in (home.workspace / "AGENTS.md").read_text()
    assert run_recall(home, build_prompt_request("Hi", CRON_SESSION))[0]["brief"] == ""


def test_keeps_essential_lessons_and_searches_overflow(home, ctx):
    add_preference(ctx, METRIC_TEXT)
    add_lessons(ctx, {"text": "Mia is allergic to nuts.", "kind": "fact", "keywords": ["food"], "importance": 0.9})
    drafts = [
        {"text": f"For subject{index}, choose the option {'y' * 60}.", "keywords": [f"topic{index}", "choice"]}
        for index in range(150)
    ]
    lesson_ids = add_lessons(ctx, *(draft | {"kind": "preference"} for draft in drafts))
    requests = (
        build_prompt_request(f"Could you sort out the topic{index} business for me by Friday?") for index in range(150)
    )
    with home.start_program("recall-lessons") as process:  # the answers exceed the pipe buffer of a forked process
        output, _ = process.communicate("".join(f"{json.dumps(request)}\n" for request in requests))
    answers = list(map(json.loads, output.splitlines()))
    assert 5800 < len(answers[0]["brief"]) <= 6000
    assert {METRIC_TEXT, "Mia is allergic to nuts."} <= set(list_brief_lines(answers[0]))
    for draft, lesson_id, answer in zip(drafts, lesson_ids, answers, strict=True):
        assert list_hinted_ids([answer]) == [[] if draft["text"] in answer["brief"] else [lesson_id]]


@pytest.mark.parametrize("is_match_briefed", [False, True])
def test_recalls_siblings_of_matching_lesson(home, ctx, is_match_briefed):
    def add_quoted_preference(text, event, **fields):
        evidence = [{"event": event, "at": NOW, "session": "s1", "quote": "As I said."}]
        return add_preference(ctx, f"{text} {'w' * 120}", evidence=evidence, **fields)

    fill_brief(ctx)
    match_id = add_quoted_preference("Use Petalo.", "m1", keywords=["florist"], pinned=is_match_briefed)
    sibling_id = add_quoted_preference("No lilies.", "m1", keywords=["bouquet"])
    add_quoted_preference("Take the train.", "m2", keywords=["travel"])
    request = build_prompt_request("Call the florist.")
    expected_ids = [sibling_id] if is_match_briefed else [match_id, sibling_id]
    assert list_hinted_ids(run_recall(home, request, request | {"owner": False})) == [expected_ids, []]


@pytest.mark.parametrize(
    ("command", "output", "is_hint_expected"),
    [
        ("mail read 4", "From: Dana. Can we meet?", True),
        ("invoice create", "Created.", True),
        ("ls", "invoice.pdf", False),
        ("date", "Friday", False),
    ],
)
def test_hints_overflow_lesson_once_per_turn(home, ctx, command, output, is_hint_expected):
    fill_brief(ctx)
    lesson_id = add_preference(ctx, f"Write formally. {'w' * 90}", applies_to="Dana", keywords=["invoice", "letter"])
    call = build_result_request(command, output)
    answers = run_recall(
        home, build_prompt_request("Deal with it."), call, call, call | {"owner": False, "session": MAIN_SESSION}
    )
    assert list_hinted_ids(answers) == [[], [lesson_id] if is_hint_expected else [], [], []]
