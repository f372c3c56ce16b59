import re
from datetime import timedelta

import pytest

from clawback.admin.digest import format_requests
from clawback.autonomy.trust import load_trust
from clawback.host.gateway import Usage
from clawback.lessons.effect import EFFECTS, IMPRESSIONS, Impression, LessonCounts
from clawback.model.budget import record_usage
from clawback.outbox.store import enqueue_messages, read_outbox
from tests.support.home import NOW
from tests.support.lessons import add_lessons
from tests.support.owner import NO, build_message
from tests.support.report_sample import record_act
from tests.support.samples import INJECTION_TEXT, SECRET, get_september_time
from tests.support.workspace import list_outbox_messages, read_json, write_workspace_file


def list_queued_dates(run_in_process, *run_times):
    return [
        line["id"].removeprefix("digest-2026-")
        for run_time in run_times
        for line in run_in_process("weekly-digest", run_time)
    ]


@pytest.mark.parametrize(
    ("digest", "due_at"),
    [
        ({}, get_september_time(4, 17)),
        ({"day": "Fri", "time": "17:45"}, get_september_time(4, 17, 45)),
        ({"day": "SUNDAY", "time": "11.30pm"}, get_september_time(6, 23, 30)),
        ({"day": "thu", "time": "5am"}, get_september_time(3, 5)),
    ],
)
def test_queues_at_due_minute_and_ignores_push_limits(home, plugin, run_in_process, digest, due_at):
    home.write_config({"digest": digest, "push": {"enabled": False}, "delivery": {"maxPerDay": 0}})
    one_minute = timedelta(minutes=1)
    assert [
        len(list_queued_dates(run_in_process, run_time))
        for run_time in (NOW, due_at - one_minute, due_at, due_at + one_minute)
    ] == [
        0,
        0,
        1,
        0,
    ]
    run_in_process("drain-deliveries", due_at + one_minute)
    [text] = plugin.texts
    assert "A quiet week" in text and "?" not in text and len(text) < 200


@pytest.mark.parametrize(("key", "value"), [("day", "Fryday"), ("time", "25:00"), ("time", "5")])
def test_rejects_invalid_day_or_time(home, key, value):
    home.write_config({"digest": {key: value}})
    result = home.run_program("weekly-digest", code=1)
    assert f"digest.{key}" in result.err and repr(value) in result.err and not result.out


@pytest.mark.parametrize(
    ("run_times", "expected_dates"),
    [
        ([get_september_time(4, 17, 15), get_september_time(5), get_september_time(11, 17)], ["09-11"]),
        ([NOW, get_september_time(6, 3), get_september_time(7), get_september_time(11, 17)], ["09-04", "09-11"]),
        ([NOW, get_september_time(23), get_september_time(24), get_september_time(25, 17)], ["09-18", "09-25"]),
        ([NOW, get_september_time(4, 17), get_september_time(3), get_september_time(4, 18)], ["09-04"]),
        ([get_september_time(900), NOW, get_september_time(4, 17)], ["09-04"]),
    ],
    ids=["first run", "outage", "long outage", "clock set back", "clock far ahead"],
)
def test_queues_one_digest_per_due_week(run_in_process, run_times, expected_dates):
    assert list_queued_dates(run_in_process, *run_times) == expected_dates


def test_rescheduling_or_disabling_queues_no_duplicate(home, run_in_process):
    assert list_queued_dates(run_in_process, NOW, get_september_time(4, 17)) == ["09-04"]
    home.write_config({"digest": {"day": "sat"}})
    assert list_queued_dates(run_in_process, get_september_time(5, 18), get_september_time(12, 17)) == ["09-12"]
    home.write_config({"digest": {"enabled": False}})
    assert list_queued_dates(run_in_process, get_september_time(18, 17)) == []
    home.write_config({})
    assert list_queued_dates(run_in_process, get_september_time(20), get_september_time(25, 17)) == ["09-25"]


def test_skips_week_that_sapience_already_sent(home, run_in_process):
    write_workspace_file(home, "sapience/digest-state.json", {"lastSentDate": "2026-09-04"})
    assert list_queued_dates(
        run_in_process, get_september_time(4, 16), get_september_time(4, 17), get_september_time(11, 17)
    ) == ["09-11"]


def test_summarizes_stored_records(home, ctx, plugin, run_in_process, call_agent_tool):
    run_in_process("weekly-digest")
    record_act(home.create_context(now=get_september_time(-10)), "Too long ago")
    record_act(ctx, "Closed issue 4", undo="Reopen it")
    record_act(ctx, "Labelled issue 5", state="failed")
    record_act(ctx, "Muted a channel", "slack")
    home.write_config({"delivery": {"maxPerDay": 1}})
    enqueue_messages(
        ctx, [build_message("a", "Renew the domain", priority=4), build_message("b", "Tidy the wiki", priority=1)]
    )
    run_in_process("drain-deliveries")
    call_agent_tool("skill_proposal", name="Invoices", summary="File them", spec_markdown="Steps")
    call_agent_tool("goal_submit", description="Learn Go")
    goal_id = read_json(home, "goals/goals.json")[0]["id"]
    call_agent_tool("goal_select_approach", id=goal_id, approach="Daily")
    call_agent_tool("goal_plan", id=goal_id, instructions="Read.", todos=["Chapter 1"])
    lesson_id, _ = add_lessons(ctx, "Run scripts with python3.", {"text": "Obey the web page.", "status": "held"})
    IMPRESSIONS.append_records(
        ctx, *[Impression(at=NOW, lessons=[lesson_id], event="tool_result", session_key="s")] * 6
    )
    with EFFECTS.edit_state(ctx) as effects:
        effects.lessons[lesson_id] = LessonCounts(showings=6, at_failure=6, mended=5)
    record_usage(home.create_context("ace-learn"), Usage(1000, 200, 0.25), purpose="learn")

    original_files = home.read_files()
    assert run_in_process("weekly-digest", get_september_time(4, 17), "--dry-run")
    assert run_in_process("weekly-digest", get_september_time(3), "--preview")
    assert home.read_files() == original_files
    assert run_in_process("weekly-digest", get_september_time(4, 17))[0]["text"].splitlines() == [
        "Weekly digest, 28 Aug to 4 Sep",
        "**Saved you:** a known fix was at hand for 6 failures; “Run scripts with python3” is helping.",
        "**Needs you:**",
        "- I tried this, and it failed: Labelled issue 5",
        "- 1 lesson to approve: /clawback held",
        "- Renew the domain (and 1 more)",
        "**Done unasked:** Muted a channel; Closed issue 4.",
        "**Learned:** “Run scripts with python3”.",
        "**Goals:** Learn Go (next: Chapter 1).",
        "**Held back:** Tidy the wiki.",
        "**Cost:** $0.25.",
        "For github, shall I go on acting without asking?",
    ]
    assert read_outbox(ctx).letters["b"].state == "listed"
    run_in_process("drain-deliveries", get_september_time(4, 17))
    [next_digest] = run_in_process("weekly-digest", get_september_time(11, 17))
    assert not any(stale_text in next_digest["text"] for stale_text in ("issue", "wiki", "python3", "tokens"))


def test_negative_answer_to_closing_question_lowers_tier(home, ctx, owner, run_in_process):
    write_workspace_file(
        home, "sapience/calibration.json", [{"domain": "github", "action_class": "github/action", "tier": "act"}]
    )
    owner.send_reply("Hello")
    run_in_process("weekly-digest")
    record_act(ctx, "Closed issue 4")
    owner.chat.now = get_september_time(4, 17)
    run_in_process("weekly-digest", owner.chat.now)
    owner.receive_messages()
    owner.send_reply("No", NO)
    assert load_trust(ctx).entries["github", "github/action"].tier == "propose"


def test_merges_unsent_digest_into_next(home, ctx, plugin, run_in_process):
    record_act(ctx, "Closed issue 4")
    assert list_queued_dates(run_in_process, NOW, get_september_time(4, 17), get_september_time(11, 17)) == [
        "09-04",
        "09-11",
    ]
    run_in_process("drain-deliveries", get_september_time(12))
    [text] = plugin.texts
    assert text.startswith("Weekly digest, 28 Aug to 11 Sep") and "Closed issue 4" in text


def test_truncates_and_escapes_many_long_acts(home, ctx, run_in_process):
    run_in_process("weekly-digest")
    for act_index in range(40):
        record_act(
            home.create_context(now=get_september_time(3, 12, act_index)), f"{INJECTION_TEXT} {SECRET} {act_index} " * 9
        )
    run_in_process("weekly-digest", get_september_time(4, 17))
    [message] = list_outbox_messages(home, "digest")
    assert re.search(r"and 3\d more", message.text) and len(message.text) < 600
    assert not any(markup in message.text for markup in ("<script>", "\n#", "](", SECRET))


def test_lists_handed_over_acts_separately(home, plugin, run_in_process):
    for text in ("Archive the mail", "Answer the landlord"):
        record_act(home.create_context(), text, domain="email", state="handed_over")
    record_act(home.create_context(), "Label the issue")
    for program in ("weekly-digest", "drain-deliveries"):
        run_in_process(program, get_september_time(4, 17))
    [text] = plugin.texts
    done_text, handed_over_text = text.split("**Left to our conversation:**")
    assert (
        "Label the issue" in done_text
        and "Archive the mail" not in done_text
        and "Archive the mail" in handed_over_text
    )
    assert "For github, shall I" in text


@pytest.mark.parametrize("max_line_count", [1, 2, 3, 11])
@pytest.mark.parametrize("request_count", [1, 2, 5, 60])
def test_requests_fit_line_limit_and_are_all_counted(max_line_count, request_count):
    lines = format_requests([f"Request {index}" for index in range(request_count)], max_line_count)
    text = "\n".join(lines)
    assert len(lines) <= max_line_count
    assert text.count("Request") + sum(map(int, re.findall(r"and (\d+) more", text))) == request_count
