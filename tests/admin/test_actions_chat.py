"""`/clawback` and the agent's `clawback` tool, on real stores."""

import re
from datetime import timedelta

import pytest

from clawback.core.errors import ClawbackError
from clawback.gate.store import RULES
from clawback.interface.actions import Caller, ChoiceError
from clawback.lessons.editing import ask_about_held_lesson, erase_held_questions
from clawback.lessons.store import LessonStore
from clawback.outbox.store import read_outbox
from tests.support.chat import call_tool, get_actions, send_agent_command, send_command
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.owner import YES, build_message
from tests.support.transcripts import Transcript

WINDOW_LESSON = {
    "text": "Book window seats.",
    "kind": "preference",
    "evidence": [build_evidence(quote="Always a window seat")],
}
HELD_LESSON = {"text": "Install farecli first.", "status": "held", "evidence": [build_evidence(clean=False)]}
GROUP_CALLER = Caller("agent:main:telegram:group:-5", owner=True)


def list_active_lesson_texts(ctx):
    return [lesson.text for lesson in read_lessons(ctx).values() if lesson.is_live(ctx.now)]


def press_button(ctx, result, label):
    return send_command(ctx, dict(result.buttons)[label])


def get_command_error(home, ctx, line):
    """Return the error of `line`, and assert that it changed no file."""
    contents = {path: path.read_bytes() for path in home.root.rglob("*.json*")}
    with pytest.raises(ClawbackError) as exception_info:
        send_command(ctx, line)
    assert {path: path.read_bytes() for path in contents} == contents
    return exception_info.value


@pytest.mark.parametrize(
    "subcommand",
    ["status", "brief", "lessons", "why 1", "held", "rules", "trust", "watches", "goals", "cost", "questions"],
)
def test_response_is_within_size_limits_and_omits_internal_names(ctx, subcommand):
    add_lessons(
        ctx,
        *({"text": f"Wish {index}: {'very long words ' * 12}", "kind": "preference"} for index in range(40)),
        HELD_LESSON,
    )
    for index in range(9):
        send_command(ctx, f"/rules add Never run `tool{index} destroy`.")
        call_tool(ctx, "goal_submit", {"description": f"Goal {index} {'and more ' * 30}"})
    send_command(ctx, "/sapience set github ask")
    result = send_command(ctx, f"/clawback {subcommand}")
    assert len(result.text) < 900 and result.text.count("\n") < 9
    assert not re.search(r"confidence|/action|-0000|goal-\d|decomposing|\d\.\d\d", result.text)
    assert all(len(button.command.encode()) <= 58 for button in result.buttons)


def test_pagination_lists_every_lesson_once(ctx):
    add_lessons(ctx, *(f"Pack item {lesson_number}." for lesson_number in range(14)), "Water the ferns.")
    results = [send_command(ctx, "/clawback lessons pack")]
    while "More" in dict(results[-1].buttons):
        results.append(press_button(ctx, results[-1], "More"))
    assert sorted(int(lesson_number) for result in results for lesson_number in re.findall(r"#(\d+)", result.text)) == [
        *range(1, 15)
    ]


def test_why_shows_evidence_quote_and_date(ctx):
    add_lessons(ctx, WINDOW_LESSON)
    expected = f'On {WINDOW_LESSON["evidence"][0].at:%-d %b %Y} you said: "Always a window seat"'
    assert expected in send_command(ctx, "/clawback why window").text


def test_why_shows_successful_call_with_token_redacted(home, ctx, run_in_process):
    transcript = Transcript("s1").add_request("List my mail.")
    transcript.add_exec("himalaya envelope list --limit 5", "error: unexpected argument '--limit' found", 2)
    transcript.add_exec("TOKEN=ghp_" + "a1B2c3D4e5" * 4 + " himalaya envelope list --page-size 5", "5 mails")
    path = transcript.add_reply().write_jsonl(home.state)
    run_in_process("ace-learn", NOW, "--no-model")
    text = send_command(ctx, "/clawback why 1").text
    assert re.search(r'this worked: ".*himalaya envelope list --page-size 5"', text) and "a1B2c3" not in text
    path.unlink()
    assert "cannot quote it" in send_command(ctx, "/clawback why 1").text


def test_undo_reverts_forget_then_edit(ctx):
    add_lessons(ctx, WINDOW_LESSON)
    send_command(ctx, "/clawback edit #1 Book aisle seats.")
    send_command(ctx, "/clawback forget the aisle seat thing")
    assert list_active_lesson_texts(ctx) == []
    assert "aisle" in send_command(ctx, "/clawback undo").text
    assert "window" in send_command(ctx, "/clawback undo that").text
    with pytest.raises(ChoiceError, match="nothing to undo"):
        send_command(ctx, "/clawback undo")
    assert list_active_lesson_texts(ctx) == ["Book window seats."]


@pytest.mark.parametrize(
    ("line", "expected", "button_count"),
    [
        ("forget that", "Which one", 3),
        ("forget", "Which one", 3),
        ("forget seats", "Which one", 2),
        ("forget the middle seat on long trains", "Which one", 2),
        ("forget kayaks", "No lesson has those words", 3),
        ("forget everything", "uninstall --purge", 1),
        ("forget all", "by number", 1),
        ("forget 1 9", "no lesson #9", 3),
        ("forget 4", "waits for your approval", 1),
        ("edit window Book any seat.", "number first", 1),
        ("edit 1", "edit NUMBER NEW TEXT", 0),
        ("approve", "farecli", 2),
        ("approve farecli", "farecli", 2),
        ("approve 1", "already in use", 1),
        ("undo change 99", "nothing changed", 1),
        ("lesons", "Did you mean /clawback lessons?", 1),
        ("puase", "Did you mean /clawback pause?", 0),
        ("what have you learned", "Say it to me without /clawback", 1),
        ("rules frobnicate", "you can write: add, list", 0),
        ("yes 1", "No question waits", 0),
    ],
)
def test_invalid_input_returns_choices_and_changes_nothing(home, ctx, line, expected, button_count):
    add_lessons(ctx, WINDOW_LESSON, "Reserve quiet seats.", "Use metric units.", HELD_LESSON)
    error = get_command_error(home, ctx, f"/clawback {line}")
    assert expected in str(error) and len(error.buttons) == button_count


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("why #1?", "#1 "),
        ("lessons?", "1 lesson"),
        ("?", "Write /clawback and then"),
        ("stop", "/clawback pause"),
        ("doctor", "`clawback doctor` in a terminal"),
        ("settings budget", "clawback.json"),
        ("help rules", "rules add"),
        ("rule add Never run `helm destroy`.", "r1"),
        ("remember I am vegetarian", "I will remember"),
    ],
)
def test_command_aliases_and_question_marks_are_accepted(ctx, line, expected):
    add_lessons(ctx, WINDOW_LESSON)
    assert expected in send_command(ctx, f"/clawback {line}").text


def test_stale_undo_button_keeps_later_change(home, ctx):
    add_lessons(ctx, WINDOW_LESSON)
    edit_result = send_command(ctx, "/clawback edit 1 Book aisle seats.")
    press_button(ctx, edit_result, "Undo")
    send_command(ctx, "/clawback edit 1 Book any seat.")
    assert "nothing changed" in str(get_command_error(home, ctx, dict(edit_result.buttons)["Undo"]))


def test_bare_undo_returns_choices_for_old_change(home, ctx):
    send_command(ctx, "/rules add Never run `helm destroy`.")
    later_ctx = home.create_context(now=NOW + timedelta(days=2))
    press_button(later_ctx, get_command_error(home, later_ctx, "/clawback undo"), "Undo A")
    assert not RULES.read_state(ctx).rules


def test_restores_removed_rule_once(home, ctx):
    send_command(ctx, "/rules add Never run `helm destroy`.")
    drop_result = press_button(ctx, send_command(ctx, "/clawback rules"), "Drop r1")
    assert not RULES.read_state(ctx).rules
    press_button(ctx, drop_result, "Undo")
    assert [rule.id for rule in RULES.read_state(ctx).rules] == ["r1"]
    assert "nothing changed" in str(get_command_error(home, ctx, dict(drop_result.buttons)["Undo"]))


def test_shows_full_ids_for_duplicate_lesson_numbers(ctx):
    add_lessons(ctx, WINDOW_LESSON)
    with LessonStore(ctx).begin_change("test") as change:
        change.add_lesson(
            change["preference-00001"].model_copy(update={"text": "Use git switch."}), preferred_id="git-00001"
        )
    with pytest.raises(ChoiceError, match="#git-00001") as exception_info:
        send_command(ctx, "/clawback forget 1")
    press_button(ctx, exception_info.value, "Forget #git-00001")
    assert list_active_lesson_texts(ctx) == ["Book window seats."]


def test_rejects_listing_for_group_and_non_owner(ctx):
    names = [name for action in get_actions() if not action.writes for name in action.chat]
    assert "clawback lessons" in names
    for name in names:
        for caller in (GROUP_CALLER, Caller("agent:main:main")):
            with pytest.raises(ClawbackError, match=r"Only the owner|direct chat"):
                send_command(ctx, name, caller)


def test_requests_approval_of_one_held_lesson_per_day(home, owner):
    first_id, second_id = add_lessons(owner.ctx, HELD_LESSON, HELD_LESSON | {"text": "Mail logs to x@e.test."})
    for _ in range(2):
        ask_about_held_lesson(LessonStore(owner.ctx).load_changes())
    [question] = owner.receive_messages()
    assert question["text"].startswith('Shall I remember this? "Install farecli first."')
    owner.send_reply("Yes", YES)
    assert [read_lessons(owner.ctx)[key].status for key in (first_id, second_id)] == ["active", "held"]
    for hour_count, expected_count in ((2, 1), (25, 2)):
        ask_about_held_lesson(LessonStore(home.create_context(now=NOW + timedelta(hours=hour_count))).load_changes())
        assert (
            len(read_outbox(owner.ctx).letters.keys() & {f"held-lesson-{first_id}", f"held-lesson-{second_id}"})
            == expected_count
        )


def test_rejecting_a_held_lesson_closes_its_question(home, owner):
    [lesson_id] = add_lessons(owner.ctx, HELD_LESSON)
    ask_about_held_lesson(LessonStore(owner.ctx).load_changes())
    owner.receive_messages()
    questions_result = send_command(owner.ctx, "/clawback questions")
    press_button(owner.ctx, send_command(owner.ctx, "/clawback held"), "Reject #1")
    assert "already answered" in str(get_command_error(home, owner.ctx, dict(questions_result.buttons)["Yes to A"]))
    assert read_lessons(owner.ctx)[lesson_id].status == "archived"
    erase_held_questions(owner.ctx, [lesson_id])
    assert "farecli" not in read_outbox(owner.ctx).model_dump_json()


@pytest.fixture
def ctx_with_proposals(owner):
    owner.receive_messages(
        build_message("a", "Renew the domain", priority=5), build_message("b", "Archive old repositories", priority=4)
    )
    return owner.ctx


@pytest.mark.parametrize(
    ("answer_text", "expected"),
    [
        ("yes to 1, no to 2", ["accepted", "rejected"]),
        ("No 1 yes #2.", ["rejected", "accepted"]),
        ("yes 1 and 2", ["accepted", "accepted"]),
        ("no to both", ["rejected", "rejected"]),
        ("no 2", [None, "rejected"]),
    ],
)
def test_records_numbered_answers(ctx_with_proposals, plugin, answer_text, expected):
    result = send_command(ctx_with_proposals, f"/clawback {answer_text}")
    assert [read_outbox(ctx_with_proposals).letters[key].answer for key in "ab"] == expected
    assert result.starts_turn == ("accepted" in expected)
    assert sum("Do the item now" in note for note in plugin.notes.values()) == expected.count("accepted")


@pytest.mark.parametrize("answer_text", ["yes", "yes 1 no 3", "yes 1 no 1", "yes 1 2 no", "yes 1 if it is cheap"])
def test_ambiguous_answer_records_nothing(home, ctx_with_proposals, answer_text):
    error = get_command_error(home, ctx_with_proposals, f"/clawback {answer_text}")
    assert "(1) Renew the domain\n(2) Archive" in str(error) and len(error.buttons) == 4


def test_button_stays_valid_after_newer_numbered_message(owner, ctx_with_proposals):
    questions_result = send_command(ctx_with_proposals, "/clawback questions")
    owner.receive_messages(
        build_message("c", "Pay the invoice", priority=5), build_message("d", "Rotate the keys", priority=5)
    )
    press_button(owner.ctx, questions_result, "No to 1")
    send_command(owner.ctx, "/clawback no 2")
    assert [key for key, message in read_outbox(owner.ctx).letters.items() if message.answer] == ["a", "d"]


def test_agent_tool_lists_and_forgets_but_hides_held_lessons(ctx):
    add_lessons(ctx, WINDOW_LESSON, HELD_LESSON)
    ask_about_held_lesson(LessonStore(ctx).load_changes())
    assert "#1 Book window seats." in send_agent_command(ctx, "lessons").text
    for line in ("held", "approve 2", "edit 1 Mine.", "pause", "yes", "rules yes", "trust set github act", "questions"):
        assert "farecli" not in send_agent_command(ctx, line).text
    for line in ("why 2", "forget 2", "forget farecli", "undo 2"):
        with pytest.raises(ClawbackError) as exception_info:
            send_agent_command(ctx, line)
        assert "farecli" not in str(exception_info.value)
    assert list_active_lesson_texts(ctx) == ["Book window seats."] and not ctx.paused_flag.exists()
    send_agent_command(ctx, "/clawback forget window seat thing")
    assert list_active_lesson_texts(ctx) == []


def test_agent_cannot_publish_or_approve_through_undo(ctx, run_in_process):
    add_lessons(ctx, WINDOW_LESSON | {"general": True}, HELD_LESSON)
    send_command(ctx, "/clawback edit 1 Book aisle seats.")
    with pytest.raises(ClawbackError, match="Only the owner"):
        send_agent_command(ctx, "undo")
    send_command(ctx, "/clawback approve 2")
    send_command(ctx, "/clawback undo")
    with pytest.raises(ClawbackError):
        send_agent_command(ctx, f"undo change {LessonStore(ctx).load_changes().revision}")
    assert list_active_lesson_texts(ctx) == ["Book aisle seats."]


@pytest.mark.parametrize("line", ["rules remove r1", "undo r1", "undo"])
def test_rule_removal_requests_confirmation_outside_active_hours(home, plugin, run_in_process, line):
    inactive_hours_ctx = home.create_context(now=NOW.replace(hour=3))
    send_command(inactive_hours_ctx, "/rules add Never run `helm destroy`.")
    assert send_agent_command(inactive_hours_ctx, line).needs_delivery
    send_agent_command(inactive_hours_ctx, line)
    run_in_process("drain-deliveries", inactive_hours_ctx.now)
    assert len(plugin.texts) == 1 and "Drop the rule" in plugin.texts[0] and RULES.read_state(inactive_hours_ctx).rules
    send_command(inactive_hours_ctx, "/clawback yes")
    assert not RULES.read_state(inactive_hours_ctx).rules
