import pytest

from clawback.autonomy.routines import infer_recurrence
from tests.support.model import ScriptedModel
from tests.support.simulation import ReaderSimulation, get_time
from tests.support.workspace import write_workspace_file

REQUEST = "What's on my calendar, and anything in the inbox?"
BRIEFING = {"name": "Morning briefing", "task": "Summarise today's calendar and inbox."}
OFFER = "You ask for this regularly, so shall I do it every weekday at 07:15: “Summarise today's calendar and inbox”?"


@pytest.fixture
def simulation(home, plugin):
    return ReaderSimulation(home, plugin)


def send_daily_requests(simulation, days, **options):
    messages = []
    for day in days:
        simulation.add_conversation(day, 7.5, REQUEST, routines=[BRIEFING], **options)
        messages += simulation.run_jobs(day)
    return messages


@pytest.fixture
def simulation_with_offer(simulation):
    assert send_daily_requests(simulation, [0, 1, 3, 4, 7]) == [OFFER]
    return simulation


def test_offers_routine_once_and_adds_no_job_after_rejection(simulation_with_offer, plugin):
    simulation_with_offer.answer_offer("rejected")
    assert send_daily_requests(simulation_with_offer, [8, 9, 11, 14, 15, 17, 18, 50]) == []
    assert plugin.jobs == {}


def test_acceptance_adds_one_job_after_outage(home, simulation_with_offer, plugin):
    simulation_with_offer.answer_offer("accepted")
    plugin.stop_server()
    simulation_with_offer.run_jobs(7, 21)
    plugin.start_server()
    simulation_with_offer.run_jobs(7, 22)
    [job] = plugin.jobs.values()
    assert job["schedule"] == {"kind": "cron", "expr": "15 7 * * 1,2,3,4,5", "tz": "UTC"}
    assert job["payload"] == {"kind": "agentTurn", "message": BRIEFING["task"]}
    assert job["delivery"] == {"mode": "announce", "channel": "telegram", "to": "1001"}
    plugin.jobs.clear()  # simulates deletion by the owner
    simulation_with_offer.run_days([8, 9])
    assert plugin.jobs == {}


def test_owner_reschedules_and_stops_job(simulation_with_offer, plugin):
    simulation_with_offer.answer_offer("accepted")
    simulation_with_offer.run_jobs(7, 9)
    prompt = simulation_with_offer.add_conversation(
        7, 10, "Make it 6:45", routines=[{"name": "morning-briefing", "time": "6:45"}]
    )
    simulation_with_offer.run_jobs(7, 11)
    assert "Offered as jobs: morning-briefing" in prompt
    assert [job["schedule"]["expr"] for job in plugin.jobs.values()] == ["45 6 * * 1,2,3,4,5"]
    simulation_with_offer.add_conversation(
        8, 10, "No more briefings", routines=[{"name": "morning-briefing", "stop": True}]
    )
    simulation_with_offer.run_jobs(8, 11)
    assert plugin.jobs == {}


def test_reports_scheduler_error_once_and_retries(simulation_with_offer, plugin):
    simulation_with_offer.answer_offer("accepted")
    plugin.refused = {"add_job"}
    simulation_with_offer.run_days([8, 9])
    plugin.refused = set()
    simulation_with_offer.run_jobs(10)
    assert (sum("could not update the schedule" in note for note in plugin.relay_notes), len(plugin.jobs)) == (1, 1)


def test_skips_non_owner_and_scheduled_requests(simulation):
    assert send_daily_requests(simulation, [0, 1, 3, 4, 7], owner=False) == []
    assert send_daily_requests(simulation, [8], call=("cron", {"action": "add"})) == []
    assert send_daily_requests(simulation, [9, 10, 11, 14, 15, 16, 17]) == []


def test_offers_goal_step_once_and_removes_job_with_goal(home, simulation, plugin):
    step = {"goal": "G1", "name": "outreach-mail", "task": "Draft one outreach mail.", "days": ["Tuesday"]}
    model = ScriptedModel(home).add_rule(
        "NEW PLAN: Each", {"routines": [step]}, {"routines": [step | {"name": "mail"}]}
    )
    timestamp_fields = dict.fromkeys(["created_at", "updated_at"], get_time(0).isoformat())
    goal = {"id": "g", "description": "Find clients", "status": "active", **timestamp_fields}
    write_workspace_file(home, "goals/goals.json", [goal | {"instructions": "Each Tuesday, draft one mail."}])
    offer = "Your goal's plan has this step, so shall I do it every Tuesday at 09:00: “Draft one outreach mail”?"
    assert simulation.run_days(range(3)) == {0: [offer]}
    simulation.answer_offer("accepted")
    write_workspace_file(home, "goals/goals.json", [goal | {"instructions": "Each Tuesday, draft one short mail."}])
    assert simulation.run_days(range(3, 6)) == {}
    assert (len(model.calls), len(plugin.jobs)) == (2, 1)
    write_workspace_file(home, "goals/goals.json", [goal | {"status": "completed"}])
    simulation.run_jobs(6)
    assert plugin.jobs == {}


@pytest.mark.parametrize(
    ("days", "expected_cron"),
    [
        ([0, 1, 2, 3, 4], None),
        ([0, 1, 3, 4, 7], "45 17 * * 1,2,3,4,5"),
        ([0, 1, 3, 5, 7], "45 17 * * 1,2,3,4,5,6,0"),
        ([0, 2, 4, 7, 9], "45 17 * * 1,3,5"),
        ([4, 11], None),
        ([4, 11, 18], "45 17 * * 5"),
        ([6, 13, 21], "45 17 * * 0"),
        ([1, 4, 8, 11, 15], "45 17 * * 2,5"),
        ([24, 55, 85], "45 17 1 * *"),
        ([0, 3, 16, 29], None),
    ],
)
def test_infers_recurrence_from_request_days(days, expected_cron):
    recurrence = infer_recurrence([get_time(day, 18.1) for day in days])
    assert (recurrence and recurrence.format_cron()) == expected_cron


def test_defers_plan_exceeding_prompt_limit_to_next_pass(home, simulation):
    home.write_config({"thinking": {"context": {"maxContextTokens": 500}}})
    model, timestamp_fields = ScriptedModel(home), dict.fromkeys(["created_at", "updated_at"], get_time(0).isoformat())
    goals = [
        {"id": goal_id, "description": goal_id, "status": "active", "instructions": f"{goal_id} " * 300}
        for goal_id in ("ash", "elm")
    ]
    write_workspace_file(home, "goals/goals.json", [goal | timestamp_fields for goal in goals])
    simulation.run_days(range(3))
    assert [("PLAN: ash" in prompt, "PLAN: elm" in prompt) for prompt in model.prompts] == [
        (True, False),
        (False, True),
    ]
