import pytest

from clawback.autonomy import audits
from clawback.autonomy.audits import AUDITS
from clawback.host import cli
from clawback.host.cli import HostError
from clawback.outbox.store import read_outbox
from tests.support.chat import call_tool
from tests.support.home import NOW
from tests.support.initiative import append_passes, build_pass_line, offset_now, write_trust_profile
from tests.support.owner import YES, SimulatedOwner
from tests.support.workspace import list_events

JOB_NAME = "sapience-audit-github-branches"


@pytest.fixture
def jobs(monkeypatch):
    added_jobs = []
    monkeypatch.setattr(audits, "list_host_jobs", lambda _: added_jobs)
    monkeypatch.setattr(cli, "call_gateway_rpc", lambda _, method, **job: added_jobs.append(job))
    return added_jobs


@pytest.fixture
def owner(home, run_in_process, runner):
    write_trust_profile(home, "propose")
    audit = {"id": "a", "domain": "GitHub branches!", "rationale": "Stale ones pile up", "priority": 5}
    append_passes(home, build_pass_line(("audit", audit)))
    run_in_process("route-proposals")
    run_in_process("drain-deliveries")
    return SimulatedOwner(home, run_in_process, NOW, runner)


def test_accepted_audit_creates_one_job_and_delivers_report(home, run_in_process, runner, owner, jobs):
    owner.send_reply("Yes, go ahead", YES)
    for minutes in (5, 90):
        run_in_process("route-proposals", offset_now(minutes=minutes))
    [job] = jobs
    assert (job["name"], job["schedule"]["expr"]) == (JOB_NAME, "0 9 * * 1")
    assert "pile up" not in repr(job)
    runner.reply = lambda _: {"report": "Nine are stale."}
    for days in (5, 5, 12):
        run_in_process("route-proposals", offset_now(days=days), "--audit", JOB_NAME)
        run_in_process("drain-deliveries", offset_now(days=days))
    assert [request["tools"][0] for request in runner.runs] == ["read"] * 2
    assert sum("Nine are stale." in text for text in runner.texts) == 2
    assert f"Did you mean '{JOB_NAME}'" in home.run_program("route-proposals", "--audit", "github", code=1).err


def test_merges_audits_with_same_subject(home, ctx, run_in_process, owner, jobs):
    owner.send_reply("Yes, go ahead", YES)
    audit = {"id": "b", "domain": "github branches", "rationale": "Protection may lapse", "priority": 5}
    append_passes(home, build_pass_line(("audit", audit)))
    run_in_process("route-proposals", owner.chat.now)
    owner.receive_messages()
    owner.send_reply("Yes, go ahead", YES)
    for hours in (1, 3):
        run_in_process("route-proposals", offset_now(hours=hours))
    assert [line[-7:] for line in AUDITS.read_state(ctx).audits[JOB_NAME].text.splitlines()] == ["pile up", "y lapse"]
    assert len(jobs) == 1


def test_ignores_acceptance_by_non_owner_or_agent(ctx, run_in_process, owner, jobs):
    owner.send_reply("Yes, go ahead", YES, owner=False)
    call_tool(ctx, "record_outcome", {"proposal_id": "a", "outcome": "accepted"})
    run_in_process("route-proposals", offset_now(minutes=5))
    assert jobs == []


def test_reports_scheduling_error_once_and_retries(home, ctx, run_in_process, owner, jobs, monkeypatch):
    def raise_host_error(_):
        raise HostError("The gateway is down.")

    owner.send_reply("Yes, go ahead", YES)
    with monkeypatch.context() as patch:
        patch.setattr(audits, "list_host_jobs", raise_host_error)
        for minutes in (5, 6):
            run_in_process("route-proposals", offset_now(minutes=minutes))
    assert len(list_events(home, "audit_schedule_failed")) == 1
    assert "could not schedule" in read_outbox(ctx).letters["notice-audit-a"].text
    run_in_process("route-proposals", offset_now(minutes=7))
    assert len(jobs) == 1
