"""A lesson reaches the real agent when it applies, and only in runs that may see it."""

import json
import os
import signal

import pytest

from tests.support.gateway.model import Exec

FAILING_COMMAND, FIXED_COMMAND = "sh tally.sh sales.csv", "sh tally.sh sales.csv --header first"
ERROR = "tally: error: the following arguments are required: --header"
SCRIPT = f'[ "$2" = --header ] || {{ echo "{ERROR}" >&2; exit 2; }}\necho 12 rows\n'


def list_lessons(gateway):
    return gateway.read_records("clawback", "lessons", "list")


@pytest.fixture
def learned_fix(gateway):
    """Run an owner conversation with a failed command and its fix, then send /new."""
    gateway.write_file("tally.sh", SCRIPT)
    gateway.send_as_owner("Add up the sales.", Exec(FAILING_COMMAND), Exec(FIXED_COMMAND), "There are 12 rows.")
    gateway.send_as_owner("/new")
    gateway.wait_until_idle()


def test_fix_is_in_next_model_request(gateway, learned_fix):
    turn = gateway.send_as_owner(
        "How was the month?", Exec(FAILING_COMMAND), Exec("ls /no/such/folder"), "I could not tell."
    )
    failure, hint = turn.requests[1].tool_result.split("<clawback>", 1)
    assert "arguments are required" in failure
    assert "add `--header" in hint
    assert "No such file" in turn.requests[2].tool_result
    assert "solved before" not in turn.requests[2].tool_result


def test_fix_reaches_scheduled_job(gateway, learned_fix):
    turn = gateway.run_agent_job("Do the nightly figures.", Exec(FAILING_COMMAND), "It failed.")
    assert "add `--header" in turn.requests[1].tool_result


def test_hint_is_not_learned_again(gateway, learned_fix):
    turn = gateway.send_webchat("How was the week?", Exec(FAILING_COMMAND), Exec(FIXED_COMMAND), "There are 12 rows.")
    assert "solved before" in turn.requests[1].tool_result
    sweep_output = gateway.run_program("sweep-errors").stdout + (gateway.workspace / ".learnings/ERRORS.md").read_text()
    assert "arguments are required" in sweep_output
    gateway.run_program("ace-learn", "--thorough")
    reader_prompts = "\n".join(request.text for request in gateway.model.completions)
    assert "How was the week?" in reader_prompts
    stored_lessons = list_lessons(gateway)
    assert len([lesson for lesson in stored_lessons if "add `--header" in lesson["text"]]) == 1
    assert "solved before" not in sweep_output + reader_prompts + json.dumps(stored_lessons)


def test_private_lesson_reaches_only_owner(gateway):
    fact = "The dentist appointment is always booked with Dr. Quillfeather."
    gateway.run_program(
        "clawback", "lessons", "add", fact, "--kind", "fact", "--trigger", "book the dentist appointment"
    )
    prompt = "Book the dentist appointment."
    # Non-private turns run first, so that the audience check, not deduplication, excludes the lesson.
    assert "Quillfeather" not in gateway.send_to_group(prompt).requests[0].text
    assert "Quillfeather" not in gateway.send_as_stranger(prompt).requests[0].text
    assert "Quillfeather" in gateway.send_as_owner(prompt).requests[0].text
    assert "Quillfeather" not in gateway.send_as_stranger(prompt).requests[0].text


def test_new_lesson_is_added_to_one_turn_and_system_prompt_is_unchanged(gateway):
    first_preference, second_preference = "Sign my letters with Wren.", "Round my prices to whole euros."
    gateway.run_program("clawback", "lessons", "add", first_preference, "--kind", "preference")
    first_turn = gateway.send_webchat("Good morning.", "Morning.")
    gateway.run_program("clawback", "lessons", "add", second_preference, "--kind", "preference")
    second_request, third_request = (
        gateway.send_webchat(text, "Yes.", session=first_turn.session).requests[0] for text in ("Awake?", "Sure?")
    )
    assert first_preference in first_turn.requests[0].system
    assert second_request.system == third_request.system == first_turn.requests[0].system
    assert (second_request.text.count(second_preference), third_request.text.count(second_preference)) == (1, 0)


def test_killed_programs_lose_no_reply(gateway, learned_fix):
    killed_ids = []

    def kill_programs(_request):
        for program in ("recall_lessons", "runtime_gate"):
            killed_ids.extend(gateway.find_process_ids(f"clawback.programs.{program}"))
        for process_id in killed_ids:
            os.kill(process_id, signal.SIGKILL)
        return Exec(FAILING_COMMAND)

    turn = gateway.send_as_owner("How was the year?", kill_programs, Exec(FIXED_COMMAND), "There are 12 rows.")
    assert killed_ids
    assert turn.reply.startswith("There are 12 rows.")
    gateway.wait_until_idle()  # for the restarted programs
    assert (
        "add `--header"
        in gateway.send_webchat("And the decade?", Exec(FAILING_COMMAND), "No idea.").requests[1].tool_result
    )
