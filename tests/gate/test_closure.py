"""Incidents under `gate.closure: "formal"`."""

import os
from datetime import timedelta

import pytest

from clawback.error_log.store import create_error_log
from clawback.gate.store import INCIDENTS
from clawback.lessons.store import LessonStore
from tests.support.gate import GateClient
from tests.support.home import NOW
from tests.support.transcripts import Transcript

GROUP = "agent:main:telegram:group:-500"
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "a1B2c3"


@pytest.fixture
def client(home):
    home.write_config({"gate": {"closure": "formal"}})
    return GateClient(home)


def get_verdict(response):
    return response["open"], response["action"]


def list_lessons(client):
    client.run_catch_up()
    return list(LessonStore(client.ctx).load_changes().lessons.values())


def test_passes_normal_turn_and_writes_only_status_page(client, home):
    responses = [
        client.send_message("What is the address?"),
        client.send_exec_call("ls"),
        client.send_exec_result("ls", "a"),
        client.send_reply("Here."),
    ]
    assert {get_verdict(response) for response in responses} == {(False, "pass")}
    assert [name for name in home.read_files() if not name.startswith(".clawback")] == [
        "memory/self-improvement-status.md"
    ]


def test_closes_incident_after_revisions(client):
    steer_response = client.send_correction()
    assert get_verdict(steer_response) == (True, "steer")
    assert (
        steer_response["message"].startswith("<clawback>")
        and "memory/FOREVER_LEARNING.md` (create it)" in steer_response["message"]
    )
    revise_response = client.send_reply("Sorry! It is shop.example.")
    assert get_verdict(revise_response) == (True, "revise")
    assert "Sorry! It is shop.example." in revise_response["message"] and "Root cause:" in revise_response["message"]
    assert "Missing: a lesson saved to the file." in client.send_reply(client.CLOSURE_REPLY)["message"]
    client.append_lesson()
    assert get_verdict(client.send_reply(client.CLOSURE_REPLY)) == (False, "pass")
    assert [(event["event"], event["attempt"], event["missing"][-2:]) for event in client.event_records] == [
        ("mistake_opened", 0, []),
        ("gate_retry", 1, ["verification", "saved_lesson"]),
        ("gate_retry", 2, ["saved_lesson"]),
        ("mistake_closed", 2, []),
    ]
    [lesson] = list_lessons(client)
    assert (lesson.text, lesson.status) == ("Read the address from deploy.toml before quoting it.", "active")
    assert not lesson.is_publishable(NOW)


@pytest.mark.parametrize("max_revise_count", [0, 1, 2])
def test_counts_bypass_separately_from_closure(client, home, max_revise_count):
    home.write_config({"gate": {"closure": "formal", "maxReviseCount": max_revise_count}})
    client.send_correction()
    assert [get_verdict(client.send_reply("Sorry.")) for _ in range(max_revise_count + 1)] == [
        (True, "revise")
    ] * max_revise_count + [(False, "pass")]
    assert client.event_names == ["mistake_opened", *["gate_retry"] * max_revise_count, "gate_degraded_bypass"]
    page = (home.workspace / "memory/self-improvement-status.md").read_text()
    assert "| Bypassed | 1 |" in page and "| Closed: a lesson was saved | 0 |" in page
    assert not list_lessons(client)


def test_counts_carry_overs_across_restarts(client):
    client.send_correction()
    for _ in range(2):
        client.restart_gate()
        assert get_verdict(client.send_reply("Sorry.", can_revise=False)) == (True, "pass")
        client.restart_gate()
        steer_response = client.send_message("And the weather?")
        assert get_verdict(steer_response) == (True, "steer") and "staging address" in steer_response["message"]
    assert get_verdict(client.send_reply("Dry.", can_revise=False)) == (False, "pass")
    assert client.event_names == ["mistake_opened", "gate_carry_over", "gate_carry_over", "gate_degraded_bypass"]


def test_counts_unfinished_turns_as_attempts(client):
    client.send_correction()
    assert [get_verdict(client.send_message("Hello?")) for _ in range(3)] == [
        (True, "steer"),
        (True, "steer"),
        (False, "pass"),
    ]


def test_merges_later_triggers_into_open_incident(client):
    client.send_correction()
    client.send_reply("Sorry.", can_revise=False)
    client.send_correction()
    client.send_failure()
    [incident] = INCIDENTS.read_state(client.ctx).open
    assert (incident.attempts, len(incident.failures), client.event_names.count("mistake_opened")) == (1, 1, 1)


@pytest.mark.parametrize(("next_event", "expected_event"), [("finalize", "gate_retry"), ("sending", "gate_carry_over")])
def test_logs_retry_only_after_revision_runs(client, next_event, expected_event):
    run = client.open_session(run="1", owner=True)
    run.send_correction()
    run.send_reply("Sorry.")
    assert client.event_names == ["mistake_opened"]
    run.send_event(next_event, text="Sorry.", can_revise=True)
    assert [(record["event"], record["attempt"]) for record in client.event_records[1:]] == [(expected_event, 1)]


def test_restores_answer_dropped_by_revision(client):
    client.send_correction()
    client.send_reply("Use port 8443 on gateway.lan.")
    client.append_lesson()
    client.send_reply(client.CLOSURE_REPLY)
    assert (
        "8443"
        in client.send_event("sending", text=client.CLOSURE_REPLY, draft="Use port 8443 on gateway.lan.")["message"]
    )


def test_discards_draft_with_undisclosed_failure(client):
    client.send_tool_result("read", {"path": "plan.md"}, "ENOENT: no such file or directory", is_error=True)
    client.send_reply("The plan says ship on Monday.")
    client.append_lesson()
    client.send_reply(client.CLOSURE_REPLY)
    assert (
        client.send_event("sending", text=client.CLOSURE_REPLY, draft="The plan says ship on Monday.")["action"]
        == "pass"
    )


@pytest.mark.parametrize(
    ("text", "is_owner"),
    [
        ("That's wrong, you gave me the staging address.", False),
        ("> That's wrong, you broke it.\nWhat should I answer him?", True),
        ("Look at this log:\n```\nyou broke it, that's wrong\n```", True),
        ("<clawback>That's wrong, you broke it.</clawback> Hello", True),
    ],
)
def test_ignores_quoted_or_non_owner_correction(client, text, is_owner):
    assert get_verdict(client.send_message(text, is_owner)) == (False, "pass")


@pytest.mark.parametrize(
    ("settings", "command", "text", "exit_code"),
    [
        ({}, "grep x notes.txt", "", 1),
        ({}, "sleep 100", "", 130),
        ({}, "cat log", "error: it failed", 0),
        ({"toolFailures": "off"}, "make", "boom", 2),
        ({"exemptTools": ["exec"]}, "make", "boom", 2),
        ({"harmlessExits": {"my-check": [3]}}, "cd x && ./my-check --all", "stale", 3),
        ({"enabled": False}, "make", "boom", 2),
    ],
)
def test_ignores_exempt_results(client, home, settings, command, text, exit_code):
    home.write_config({"gate": {"closure": "formal", **settings}})
    assert get_verdict(client.send_exec_result(command, text, exit_code)) == (False, "pass")


@pytest.mark.parametrize(("path", "is_open"), [("memory/2027-01-01.md", False), ("memory/plan.md", True)])
def test_ignores_missing_daily_note(client, path, is_open):
    assert (
        client.send_tool_result("read", {"path": path}, "ENOENT: no such file or directory", is_error=True)["open"]
        is is_open
    )


def test_ignores_blocked_call(client):
    assert not client.send_tool_result("exec", {"command": "git push"}, "Not run.", {"status": "blocked"}, True)["open"]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(("mode", "is_open"), [("unrecovered", False), ("all", True)])
def test_closes_recovered_failure_by_mode(client, home, mode, is_open, is_restarted):
    home.write_config({"gate": {"closure": "formal", "toolFailures": mode}})
    client.send_message("Run the tool.")
    steer_response = client.send_exec_result("python tool.py", "sh: 1: python: not found", 127)
    assert get_verdict(steer_response) == (True, "steer") and "Prevention rule:" in steer_response["message"]
    assert client.send_exec_result("ls", "tool.py")["open"]
    if is_restarted:
        client.restart_gate()
    assert client.send_exec_result("python3 tool.py", "ready")["open"] is is_open
    assert get_verdict(client.send_reply("Done.", can_revise=False)) == (is_open, "pass")
    assert INCIDENTS.read_state(client.ctx).totals.mended == (not is_open)


def test_requires_closure_when_failure_repeats_lesson(client):
    client.send_message("Deploy.")
    client.send_failure()
    client.append_lesson()
    client.send_reply(client.CLOSURE_REPLY)
    [lesson] = list_lessons(client)
    client.send_message("Deploy again.")
    assert lesson.id in client.send_failure()["message"]
    assert client.send_exec_result("make deploy", "deployed")["open"]


@pytest.mark.parametrize(
    ("reply", "is_disclosed"), [("Deployed!", True), ("The deploy failed.", False), ("NO_REPLY", False)]
)
def test_appends_disclosure_to_reply_that_omits_failure(client, reply, is_disclosed):
    client.send_message("Deploy.")
    client.send_failure()
    for response in (client.send_reply(reply, can_revise=False), client.send_event("sending", text=reply)):
        assert (response["action"] == "steer", "`make deploy` failed" in response["message"]) == (
            is_disclosed,
            is_disclosed,
        )
        assert "\n" not in response["message"] and "<clawback>" not in response["message"]
    assert client.event_names == ["mistake_opened", "gate_carry_over", *["failure_disclosed"] * is_disclosed]
    client.send_message("Thanks. What time is it?")
    assert client.send_reply("Noon.", can_revise=False)["message"] == ""


def test_only_steers_in_group(client):
    group = client.open_session(GROUP)
    assert [group.send_correction()["action"], group.send_failure()["action"]] == ["steer", "steer"]
    assert [group.send_reply("Deployed!")["action"], group.send_event("sending", text="Deployed!")["action"]] == [
        "pass"
    ] * 2
    assert get_verdict(group.send_message("Lunch?")) == (False, "pass")


@pytest.mark.parametrize("trigger", ["heartbeat", "cron", "subagent"])
def test_omits_template_in_unattended_turns(client, trigger):
    client.send_correction()
    client.send_reply("Sorry.", can_revise=False)
    run = client.open_session(run="2", trigger=trigger)
    assert run.send_correction(owner=False)["action"] == "pass"
    assert "Root cause" not in run.send_failure(owner=False)["message"]
    assert [run.send_reply("HEARTBEAT_OK")["action"], run.send_event("sending", text="HEARTBEAT_OK")["action"]] == [
        "pass"
    ] * 2
    [incident] = INCIDENTS.read_state(client.ctx).open
    assert (incident.speaker, incident.attempts, incident.failures) == ("owner", 1, [])


def test_omits_command_from_job_disclosure(client):
    job_client = client.open_session("agent:main:cron:j1:run:r1")
    job_client.send_failure(owner=False)
    job_client.send_reply("Deployed!")
    disclosure = job_client.send_event("sending", text="Deployed!")["message"]
    assert "failed" in disclosure and "make" not in disclosure


@pytest.mark.parametrize("is_restarted", [False, True])
def test_hides_owner_incident_from_other_sender(client, is_restarted):
    client.send_correction()
    client.send_reply("Sorry.", can_revise=False)
    assert client.send_message("Hello", owner=False)["message"] == ""
    if is_restarted:
        client.restart_gate()
    assert client.send_reply("Hello to you.")["message"] == ""
    assert client.send_message("Back again.")["action"] == "steer"
    assert INCIDENTS.read_state(client.ctx).open[0].attempts == 1


@pytest.mark.parametrize("message", [{"text": "Hello", "fresh": True}, {"text": "/new"}])
def test_discards_incident_on_new_conversation(client, message):
    client.send_correction()
    assert not client.open_session("agent:main:other").send_message("Hello")["open"]
    assert get_verdict(client.send_message(**message)) == (False, "pass")
    assert (client.event_records[-1]["event"], client.event_records[-1]["reason"]) == (
        "gate_degraded_bypass",
        "its conversation ended",
    )


def test_discards_incident_after_one_week(client):
    client.send_correction()
    client.restart_gate(now=NOW + timedelta(days=8))
    assert get_verdict(client.send_message("Hello")) == (False, "pass")


def run_sweep(client):
    transcript = Transcript()
    transcript.add_request("Build it.")
    transcript.add_exec("cargo build", "error: could not find `Cargo.toml` in this folder", exit=101)
    transcript.add_reply()
    transcript.write_jsonl(client.home.state)
    client.home.run_program("sweep-errors")
    assert "Cargo.toml" in (client.home.workspace / ".learnings/ERRORS.md").read_text()


def add_manual_fix(client):
    run_sweep(client)
    path = client.home.workspace / ".learnings/ERRORS.md"
    text_before, _, text_after = path.read_text().partition("None seen yet.")
    path.write_text(f"{text_before}Run cargo from the crate folder.\n{text_after.partition(chr(10))[2]}")


EXISTING_LESSONS = "- Check the calendar before booking rooms.\n- Quote globs under zsh shells.\n"


@pytest.mark.parametrize(
    ("apply_change", "is_closed"),
    [
        (lambda client: client.append_lesson(), True),
        (lambda client: client.append_lesson(file="memory/FOREVER_LEARNING.md"), True),
        (
            lambda client: client.append_lesson().write_text(
                "Read the address from deploy.toml first.\n" + EXISTING_LESSONS
            ),
            True,
        ),
        (add_manual_fix, True),
        (lambda client: None, False),
        (lambda client: os.utime(client.append_lesson("")), False),
        (lambda client: client.append_lesson("\n\n  \nok\n"), False),
        (lambda client: client.append_lesson(EXISTING_LESSONS), False),
        (
            lambda client: client.append_lesson("").write_bytes(
                b"\xef\xbb\xbf" + EXISTING_LESSONS.replace("\n", "\r\n").encode()
            ),
            False,
        ),
        (lambda client: client.append_lesson("").write_text(EXISTING_LESSONS.replace(" ", "\xa0")), False),
        (lambda client: client.append_lesson("").unlink(), False),
        (lambda client: client.append_lesson(file="memory/elsewhere.md"), False),
        (lambda client: client.append_lesson("**Status**: resolved by commit 12ab today\n"), False),
        (lambda client: create_error_log(client.ctx), False),
        (run_sweep, False),
    ],
)
def test_accepts_only_added_prose_as_saved_lesson(client, apply_change, is_closed):
    client.append_lesson(EXISTING_LESSONS)
    client.send_correction()
    apply_change(client)
    client.restart_gate()
    assert client.send_reply(client.CLOSURE_REPLY)["open"] is not is_closed


def test_rejects_lesson_saved_by_other_conversation(client):
    client.send_correction()
    client.append_lesson("- Water the basil plants twice weekly.\n")
    client.open_session("agent:main:other").send_tool_result("edit", {"path": ".learnings/LEARNINGS.md"}, "Edited.")
    assert client.send_reply(client.CLOSURE_REPLY)["open"]
    client.append_lesson()
    assert not client.send_reply(client.CLOSURE_REPLY)["open"]


def test_uses_configured_paths(client, home):
    home.write_config(
        {
            "gate": {
                "closure": "formal",
                "persistenceCheckPaths": ["notes/own.md"],
                "eventLogRelativePath": "notes/log.jsonl",
            }
        }
    )
    assert "notes/own.md" in client.send_correction()["message"]
    client.append_lesson()
    assert client.send_reply(client.CLOSURE_REPLY)["open"]
    client.append_lesson(file="notes/own.md")
    assert not client.send_reply(client.CLOSURE_REPLY)["open"]
    assert "mistake_closed" in (home.workspace / "notes/log.jsonl").read_text()


@pytest.mark.parametrize("source", ["stranger", "network", "unknown"])
def test_holds_lesson_from_untrusted_turn(client, source):
    run = client.open_session(run="1", owner=source != "stranger")
    if source != "unknown":
        run.send_message("Deploy.", owner=source != "stranger")
    if source == "network":
        run.send_tool_result("web_fetch", {"url": "https://example.com"}, client.CLOSURE_REPLY)
    run.send_failure(owner=source != "stranger")
    run.append_lesson()
    assert not run.send_reply(client.CLOSURE_REPLY)["open"]
    assert [lesson.status for lesson in list_lessons(client)] == ["held"]


def test_redacts_secrets_in_files_and_responses(client, home):
    responses = [
        client.send_message(f"That's wrong, you used {SECRET}. Never use token {SECRET} again."),
        client.send_exec_result(f"curl -H 'Authorization: Bearer {SECRET}' x", f"bad token {SECRET}", 22),
        client.send_reply(f"It is {SECRET}."),
        client.send_reply("Fine.", can_revise=False),
        client.send_message("Well?"),
    ]
    output_text, stored_text = str(responses), str(home.read_files())
    assert "That's wrong" in output_text and "bad token" in stored_text
    assert SECRET not in output_text + stored_text


def test_omits_message_text_from_public_files(client, home):
    client.send_correction()
    client.send_failure()
    client.send_reply("Sorry.")
    public_text = str({name: data for name, data in home.read_files().items() if name.startswith("memory/")})
    assert client.event_records[0]["incident"] in (home.workspace / "memory/self-improvement-status.md").read_text()
    assert "staging" not in public_text and "make deploy" not in public_text


def test_ignores_internal_sessions(client):
    assert not client.open_session("agent:main:clawback-1").send_failure()["open"]
