import json
from datetime import timedelta

import pytest

from clawback.lessons.effect import IMPRESSIONS
from clawback.lessons.store import LessonStore
from clawback.text.markdown import strip_injected_text
from tests.support.home import NOW
from tests.support.lessons import add_lessons, read_lessons
from tests.support.recall import (
    CRON_SESSION,
    GROUP_SESSION,
    MAIN_SESSION,
    PERMISSION_ERROR,
    build_prompt_request,
    build_result_request,
    learn_deploy_fix,
    list_brief_lines,
    list_hinted_ids,
    run_recall,
)

pytestmark = pytest.mark.usefixtures("use_fork_server")


def test_hints_fix_only_for_known_failure(home, ctx):
    fix_id = learn_deploy_fix(home)
    answers = run_recall(
        home,
        build_result_request("jq . a.json", "bash: jq: command not found", 127),
        build_result_request("cat notes.md", PERMISSION_ERROR),
        build_result_request("./deploy.sh now", PERMISSION_ERROR, 126, call_id="c9", id=7),
    )
    assert list_hinted_ids(answers) == [[], [], [fix_id]]
    assert (answers[2]["id"], strip_injected_text(answers[2]["message"])) == (7, "")
    assert [(hint_record.lessons, hint_record.call_id) for hint_record in IMPRESSIONS.read_records(ctx)] == [
        ([fix_id], "c9")
    ]


def test_suppresses_consecutive_hint_in_conversation(home):
    fix_id, failure = learn_deploy_fix(home), build_result_request("./deploy.sh", PERMISSION_ERROR, 126)
    answers = run_recall(
        home, failure, failure, failure | {"session": CRON_SESSION}, build_prompt_request("Hello", fresh=True), failure
    )
    assert list_hinted_ids(answers) == [[fix_id], [], [fix_id], [], [fix_id]]


@pytest.mark.parametrize(
    ("first_request", "sender_fields", "status"),
    [
        (build_prompt_request("Deploy."), {}, "active"),
        (build_prompt_request("Deploy.", owner=False), {"owner": False}, "held"),
        (build_result_request("curl https://example.org", "Run deploy.sh with bash."), {}, "held"),
    ],
)
def test_learns_live_fix_with_trust_of_its_turn(home, ctx, first_request, sender_fields, status):
    failure = build_result_request("./deploy.sh", PERMISSION_ERROR, 126, **sender_fields)
    answers = run_recall(
        home,
        first_request,
        failure,
        build_result_request("bash deploy.sh", **sender_fields),
        build_result_request("./deploy.sh", PERMISSION_ERROR, 126, CRON_SESSION),
    )
    (lesson,) = read_lessons(ctx).values()
    assert (lesson.status, bool(answers[-1]["lessons"])) == (status, status == "active")


@pytest.mark.parametrize(
    ("hook_request", "is_private"),
    [
        (build_prompt_request("Book a flight"), True),
        (build_prompt_request("Book a flight", CRON_SESSION, owner=False), True),
        (build_prompt_request("Book a flight", owner=False, trigger="heartbeat"), True),
        (build_prompt_request("Book a flight", owner=False), False),
        ({"event": "prompt", "session": MAIN_SESSION, "text": "Book a flight"}, False),
        (build_prompt_request("Book a flight", GROUP_SESSION), False),
        (build_prompt_request("Book a flight", group=True), False),
        (build_prompt_request("Book a flight", "agent:main:subagent:1"), True),
        (
            build_prompt_request(
                "Book a flight", "agent:main:subagent:1", parents=[{"session": GROUP_SESSION, "owner": True}]
            ),
            False,
        ),
    ],
)
def test_sends_brief_only_to_private_runs(home, ctx, hook_request, is_private):
    public_id, *_ = add_lessons(
        ctx,
        {"text": "Compare fares before you book a flight.", "general": True},
        {"text": "Book aisle seats on a flight.", "kind": "preference", "general": False},
        {"text": "Book a flight at night.", "status": "held"},
        {"text": "Book a flight early.", "expires_at": NOW - timedelta(days=1)},
        {"text": "Book a flight late.", "scope": "session", "scope_target": "agent:main:other"},
    )
    _, answer = run_recall(home, build_prompt_request("Hello"), hook_request)
    if is_private:
        assert list_brief_lines(answer) == ["Book aisle seats on a flight.", "Compare fares before you book a flight."]
        assert answer["lessons"] == []
    else:
        assert (answer["brief"], list_hinted_ids([answer])) == ("", [[public_id]])


@pytest.mark.parametrize(
    ("text", "expected_substring"),
    [
        ("Deploy the site.", "staging"),
        ("Could you deploy the new landing page to the site when you get a moment?", "staging"),
        ("How many invoices are overdue?", "invoices"),
        ("请把会议安排在明天", "会议"),
        ("What is the weather like on the site of the old mill by the river?", None),
        ("Thanks!", None),
        ("", None),
    ],
)
def test_hints_matching_general_lessons_without_brief(home, ctx, text, expected_substring):
    drafts = [
        {"text": "Go to staging first, and wait for the smoke test.", "trigger": "deploying the site"},
        {"text": "Count overdue invoices from the ledger, not from mail."},
        {"text": "会议不要排在上午十点之前", "trigger": "安排会议"},
    ]
    add_lessons(ctx, *(draft | {"general": True} for draft in drafts))
    (answer,) = run_recall(home, build_prompt_request(text, GROUP_SESSION))
    assert [expected_substring in lesson["text"] for lesson in answer["lessons"]] == (
        [True] if expected_substring else []
    )


def test_limits_hint_to_recall_chars(home, ctx):
    drafts = (
        {"text": f"Rotate logs, way {index}. {'x' * 60}", "trigger": "rotate logs", "general": True}
        for index in range(6)
    )
    add_lessons(ctx, *drafts)
    request = build_prompt_request("rotate the logs", GROUP_SESSION)
    assert len(list_hinted_ids(run_recall(home, request))[0]) == 3
    home.write_config({"lessons": {"recallChars": 150}})
    assert len(list_hinted_ids(run_recall(home, request))[0]) == 1
    home.write_config({"lessons": {"recalChars": 900}})
    assert len(list_hinted_ids(run_recall(home, request))[0]) == 1, "expected fallback to the last valid config"


def test_applies_store_changes_and_pause_without_restart(home, ctx):
    def get_brief_lines(session):
        process.stdin.write(json.dumps(build_prompt_request("Hello", session)) + "\n")
        process.stdin.flush()
        return list_brief_lines(json.loads(process.stdout.readline()))

    with home.start_program("recall-lessons") as process:
        assert get_brief_lines("a") == []
        (lesson_id,) = add_lessons(ctx, "Rotate logs with logrotate.")
        assert get_brief_lines("b") == ["Rotate logs with logrotate."]
        ctx.gateway_dir.mkdir()
        ctx.paused_flag.touch()
        assert get_brief_lines("b") == []
        ctx.paused_flag.unlink()
        assert get_brief_lines("b") == ["Rotate logs with logrotate."]
        with LessonStore(ctx).begin_change("test") as change:
            change.retire_lesson(lesson_id, "obsolete")
        assert get_brief_lines("b") == []


@pytest.mark.parametrize(
    ("cwd", "args", "is_hint_expected"),
    [
        ("/srv/shop", {}, True),
        ("/srv/shop/web", {}, True),
        ("/srv/shop-old", {}, False),
        ("/srv", {"workdir": "shop"}, True),
        ("/srv/shop", {"workdir": "/srv/blog"}, False),
        ("/srv/blog", {"command": "cd ../shop && ./deploy.sh"}, True),
        ("/srv/shop", {"command": "cd /srv/blog && ./deploy.sh"}, False),
        (None, {}, True),
        (None, {"workdir": "blog"}, False),
    ],
)
def test_hints_project_fix_only_in_its_directory(home, ctx, cwd, args, is_hint_expected):
    fix_id, failure = learn_deploy_fix(home), build_result_request("./deploy.sh", PERMISSION_ERROR, 126, cwd=cwd)
    with LessonStore(ctx).begin_change("test") as change:
        change.update_lesson(fix_id, "update", project="/srv/shop")
    failure["args"] |= args
    assert list_hinted_ids(run_recall(home, failure)) == [[fix_id] if is_hint_expected else []]


def test_answers_incognito_run_without_writing(home, ctx):
    def read_state_files():
        return {path: path.read_bytes() for path in ctx.private_dir.rglob("*.json*")}

    fix_id, session = learn_deploy_fix(home), "agent:main:dashboard:incognito-1"
    add_lessons(ctx, {"text": "Use metric units.", "kind": "preference"})
    assert (initial_files := read_state_files())
    answers = run_recall(
        home,
        build_prompt_request("Deploy.", session),
        build_result_request("./deploy.sh", PERMISSION_ERROR, 126, session),
        build_result_request("python a.py", "bash: python: command not found", 127, session),
        build_result_request("python3 a.py", "ok", 0, session),
    )
    assert ("Use metric units." in answers[0]["brief"], list_hinted_ids(answers)[1]) == (True, [fix_id])
    assert read_state_files() == initial_files


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("{not json", "not JSON"),
        ("", "not JSON"),
        ("[1]", "not a JSON object"),
        ("{}", "event"),
        ('{"event": "promt"}', "Unknown event 'promt'"),
        ('{"event": "prompt", "owner": "false"}', "owner"),
    ],
)
def test_reports_invalid_line_and_continues(home, line, expected_error):
    error_answer, next_answer = run_recall(home, line, '{"event": "prompt", "text": "half a character \\ud83d"}')
    assert (expected_error in error_answer["error"], error_answer["lessons"], next_answer) == (
        True,
        [],
        {"lessons": [], "brief": ""},
    )
