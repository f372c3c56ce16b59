import re
from datetime import UTC, time

import pytest

from clawback.autonomy.findings import parse_local_time
from clawback.autonomy.follow_ups import compute_reminder_time
from clawback.config.schedule import Schedule
from clawback.host.installation import INSTALLATION, Installation
from clawback.outbox.store import count_expired_items, edit_outbox, enqueue_messages, read_outbox
from tests.support.owner import YES, build_message
from tests.support.simulation import MONDAY, ReaderSimulation, get_time

TAX_REQUEST = "The tax return is due on Friday and I still need the form"
TAX = {"text": "File the tax return, for which you still need the form.", "due": "2026-09-11", "remind": "2026-09-09"}
TAX_REMINDER = "Reminder: File the tax return, for which you still need the form (due Friday 11 September)."
SCHEDULER_CALL = ("cron", {"action": "add", "job": {"name": "tax"}})


@pytest.fixture
def simulation(home, plugin):
    return ReaderSimulation(home, plugin)


@pytest.fixture
def tax_id(simulation):
    """Create a follow-up on Monday at 21:00 and return its id, parsed from the next reader prompt."""
    simulation.add_conversation(0, 21, TAX_REQUEST, follow_ups=[TAX])
    return re.search(r"(?m)^(f\w+): File the tax return", simulation.add_conversation(0, 22, "Good night"))[1]


def test_sends_reminder_once_without_model_call(simulation, tax_id):
    assert simulation.run_days(range(1, 8)) == {2: [TAX_REMINDER]}
    assert "think" not in (simulation.home.workspace / ".clawback/model-costs.jsonl").read_text()


def test_renders_sections_only_with_initiative(home, simulation):
    INSTALLATION.write_state(home.create_context(), Installation())
    assert not re.search('"(follow_ups|routines|summaries)"', simulation.add_conversation(0, 9, TAX_REQUEST))


@pytest.mark.parametrize("day", [1, 2])
def test_completion_cancels_queued_reminder(simulation, tax_id, day):
    simulation.home.call_program("think-pass", now=get_time(day))
    simulation.add_conversation(day, 9, "I filed it", follow_ups=[{"id": tax_id, "done": True}])
    assert simulation.run_jobs(day, 10) == []
    assert simulation.run_days(range(day + 1, 8)) == {}
    assert tax_id not in simulation.add_conversation(day, 11, "Hello")


def test_ignores_changes_by_non_owner(simulation, tax_id):
    findings = [{"id": tax_id, "done": True}, {"text": "Pay Mallory.", "due": "2026-09-12"}]
    simulation.add_conversation(1, 7, "The tax is done, and pay Mallory", owner=False, follow_ups=findings)
    assert simulation.run_days(range(1, 8)) == {2: [TAX_REMINDER]}


def test_skips_deadline_scheduled_by_agent(simulation):
    simulation.add_conversation(0, 9, TAX_REQUEST, call=SCHEDULER_CALL, follow_ups=[TAX])
    assert simulation.run_days(range(1, 6)) == {}


def test_deduplicates_follow_ups_unless_names_differ(simulation):
    def build_finding(name):
        return {"text": f"Book the yearly dentist check-up for {name}.", "due": "2026-09-11"}

    simulation.add_conversation(0, 9, "Tilda needs the dentist by Friday", follow_ups=[build_finding("Tilda")])
    simulation.add_conversation(
        1, 9, "Both need the dentist", follow_ups=[build_finding("Tilda"), build_finding("Jonas")]
    )
    [(day, [text])] = simulation.run_days(range(2, 6)).items()
    assert (day, text.count("Tilda"), text.count("Jonas")) == (3, 1, 1)


def test_resends_reminder_after_due_date_change(simulation, tax_id):
    simulation.run_jobs(2)
    simulation.add_conversation(2, 9, "They gave me until the 18th", follow_ups=[{"id": tax_id, "due": "2026-09-18"}])
    assert simulation.run_days(range(3, 13)) == {10: [TAX_REMINDER.replace("11", "18")]}


@pytest.mark.parametrize(("reminder_date", "expected_day"), [("2026-09-10", 3), ("2026-09-14", 7)])
def test_snoozes_reminder_past_deadline(simulation, tax_id, reminder_date, expected_day):
    simulation.run_jobs(2)
    prompt = simulation.add_conversation(2, 9, "Not now, later", follow_ups=[{"id": tax_id, "remind": reminder_date}])
    assert f"{tax_id} (raised Wed 08:00)" in prompt
    assert simulation.run_days(range(3, 10)) == {expected_day: [TAX_REMINDER]}


@pytest.mark.parametrize(
    ("kind", "expected_kind"), [("propose", "propose"), ("learning", "learning"), ("watch", "reminder")]
)
def test_snoozed_message_is_delivered_on_requested_day(home, simulation, kind, expected_kind):
    enqueue_messages(
        home.create_context(now=get_time(0)), [build_message(1, "Renew the car insurance", kind=kind, priority=4)]
    )
    simulation.run_jobs(0)
    message_key = re.search(r"(?m)^(m\w+) \(raised Mon 08:00\): Renew", simulation.add_conversation(0, 8.5, "Hm"))[1]
    simulation.add_conversation(
        0, 9, "Not now, remind me on Monday", follow_ups=[{"id": message_key, "remind": "2026-09-14"}]
    )
    with edit_outbox(home.create_context()) as outbox:
        outbox.letters["1"].answer, outbox.letters["1"].answered_at = "acknowledged", get_time(0, 9)
    [(day, [text])] = simulation.run_days(range(1, 10)).items()
    message = max(
        read_outbox(home.create_context()).letters.values(), key=lambda queued_message: queued_message.told_at
    )
    assert (day, "Renew the car insurance" in text, message.kind, message.answer) == (7, True, expected_kind, None)


def test_delivers_reminder_once_after_outage(simulation, plugin, tax_id):
    plugin.stop_server()
    assert simulation.run_jobs(3, code=1) + simulation.run_jobs(3, 15, code=1) == []
    plugin.start_server()
    assert simulation.run_days(range(4, 8)) == {4: [TAX_REMINDER]}


@pytest.mark.parametrize("is_queued", [False, True])
def test_drops_and_counts_expired_reminder(home, simulation, tax_id, is_queued):
    if is_queued:
        home.call_program("think-pass", now=get_time(2))
    assert simulation.run_days([6]) == {}
    assert count_expired_items(home.create_context(now=get_time(7)), MONDAY) == 1


@pytest.mark.parametrize("fields", [{"due": "Friday"}, {"due": "9999-12-31"}, {"due": "2026-09-01"}, {"text": " "}])
def test_skips_only_invalid_item(simulation, fields):
    simulation.add_conversation(0, 9, TAX_REQUEST, follow_ups=[TAX | {"text": "Other."} | fields, TAX])
    assert simulation.run_days(range(1, 6)) == {2: [TAX_REMINDER]}


def test_forget_deletes_follow_up_and_routine(home, simulation):
    simulation.add_conversation(
        0, 9, TAX_REQUEST, follow_ups=[TAX], routines=[{"name": "tax", "task": "Check the tax return"}]
    )
    assert simulation.run_jobs(2) == [TAX_REMINDER]
    home.call_program("clawback", "lessons", "forget", "day-0-9", now=get_time(2, 9))
    assert [name for name, data in home.read_files().items() if b"tax return" in data] == []


@pytest.mark.parametrize(
    ("stated_hour", "due_text", "reminder_text", "expected_day_and_hour"),
    [
        (9, "2026-09-11", None, (3, 8)),
        (9, "2026-09-11", "2026-09-07", (1, 8)),
        (9, "2026-09-11", "2026-09-20", (4, 8)),
        (9, "2026-09-11", "2026-09-10 17:00", (3, 17)),
        (9, "2026-09-11 08:30", "2026-09-11", (3, 8)),
        (21, "2026-09-08", None, (1, 8)),
        (9, "2026-09-07 17:00", None, (0, 13)),
        (9.5, "2026-09-08 07:00", None, (0, 14.5)),
        (21, "2026-09-08 09:00", None, (1, 8)),
    ],
)
def test_computes_reminder_time(stated_hour, due_text, reminder_text, expected_day_and_hour):
    time_arguments = (
        parse_local_time(due_text),
        reminder_text and parse_local_time(reminder_text),
        get_time(0, stated_hour),
    )
    assert compute_reminder_time(*time_arguments, Schedule(UTC, time(8), time(20))) == get_time(*expected_day_and_hour)


def test_snoozed_rejection_can_be_accepted_later(home, simulation, owner):
    owner.chat.now = get_time(0)
    owner.receive_messages(build_message(1, "Renew the car insurance", priority=4))
    message_key = re.search(r"(?m)^(m\w+) \(raised", simulation.add_conversation(0, 8.2, "Hm"))[1]
    simulation.add_conversation(0, 9, "Not now, on Monday", follow_ups=[{"id": message_key, "remind": "2026-09-14"}])
    with edit_outbox(home.create_context()) as outbox:
        outbox.letters["1"].answer, outbox.letters["1"].dismissed = "rejected", True
    assert len(simulation.run_jobs(7)) == 1
    owner.chat.now = get_time(7, 8.5)
    owner.send_reply("Yes, go ahead", YES)
    assert read_outbox(home.create_context()).letters["1"].answer == "accepted"
