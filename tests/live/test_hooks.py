"""The HOOK.md hooks in the real gateway."""

import uuid

import pytest

from clawback.lessons.publishing import BRIEFING, Briefing
from clawback.text.markdown import mark_injected_text
from tests.support.gateway.failures import NOTE, REMINDER, run_failing_turn
from tests.support.gateway.model import Call
from tests.support.waiting import wait_until


def test_new_command_logs_failure_and_note_is_shown_a_limited_number_of_times(gateway):
    def read_note():
        return BRIEFING.read_state(gateway.create_context()).note

    _, is_logged = run_failing_turn(gateway, gateway.send_as_owner)
    earlier_note = read_note()
    gateway.send_as_owner("/new")
    wait_until(lambda: is_logged() and read_note() and read_note().id != getattr(earlier_note, "id", None), "the sweep")
    prompts = [gateway.send_webchat(f"Say hello, number {index}.", "Hello.").requests[0].system for index in range(4)]
    assert NOTE in prompts[0]
    assert NOTE not in prompts[-1]
    assert all(prompt.count(REMINDER) == 1 for prompt in prompts)


def test_operator_reset_starts_sweep(gateway):
    turn, is_logged = run_failing_turn(gateway, gateway.send_webchat)
    gateway.call_method("sessions.reset", key=turn.session)
    wait_until(is_logged, "the sweep")
    gateway.wait_until_idle()
    assert not gateway.run_program("sweep-errors").stdout


def test_compaction_starts_sweep(gateway):
    _, is_logged = run_failing_turn(gateway, gateway.send_as_owner)
    gateway.model.completion_handler = lambda prompt: "A summary."
    gateway.telegram.queue_message("/compact")
    wait_until(is_logged, "the sweep")
    gateway.telegram.wait_for_text("ompact")


def write_lesson(gateway):
    text = f"- [test-00001] Check the disk, number {uuid.uuid4().hex[:6]}."
    gateway.write_file(BRIEFING.relative_path, Briefing(lessons=mark_injected_text(text)).model_dump_json())
    return text


@pytest.mark.parametrize("method", ["send_as_owner", "send_to_group", "run_agent_job"])
def test_briefing_reaches_each_kind_of_run(gateway, method):
    if method != "run_agent_job":
        getattr(gateway, method)("/new")  # a conversation caches its initial lessons
        gateway.wait_until_idle()  # for the sweep, which rewrites the briefing
    lesson = write_lesson(gateway)
    system = getattr(gateway, method)(f"Carry on, by {method}.", "Done.").requests[0].system
    assert system.count(lesson) == 1
    assert "# Agent" in system  # the user's AGENTS.md content is preserved


def test_subagent_gets_briefing_without_reminder(gateway):
    lesson = write_lesson(gateway)
    system = gateway.spawn_subagent(gateway.send_webchat, Call("sessions_spawn", task="Count the spoons.")).system
    assert lesson in system
    assert REMINDER not in system
