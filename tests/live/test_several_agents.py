"""A gateway with several agents and an `$include`d `plugins` section, where Clawback is installed before any turn.

The first test needs the first conversation, and the last two stop the gateway.
"""

import base64
import json
import os
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from clawback.host.gateway import inject_context, request_completion
from clawback.model.client import call_model
from clawback.model.errors import InputFailedError
from clawback.outbox.store import OUTBOX, enqueue_messages, read_outbox
from tests.support.browser import Browser
from tests.support.crontab import Crontab
from tests.support.gateway.home import PLUGIN_ENTRY, TOKEN
from tests.support.gateway.model import Call, Exec, FinishReason
from tests.support.gateway.telegram import STRANGER
from tests.support.lessons import add_lessons
from tests.support.model import CountAnswer
from tests.support.owner import build_message, confirm_answered_items
from tests.support.waiting import wait_until

NARROW_CHAT = -600
PLUGINS_INCLUDE = {"$include": "./plugins.json"}
# It replaces `ssh` in the host's SSH sandbox, and runs the remote command on this machine.
SSH_STUB = '#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"\n'
REPORT_PATH = "/plugins/clawback/report"
FRAME_URL_EXPRESSION = "document.querySelector('.plugin-tab-embed__frame')?.src ?? ''"


@pytest.fixture(scope="module")
def installed_gateway(bare_gateway):
    gateway = bare_gateway
    Crontab(gateway.home / "bin", gateway.env)
    (gateway.workspace / "AGENTS.md").unlink()
    (gateway.state / "plugins.json").write_text("{}")
    (ssh_path := gateway.home / "ssh-stub").write_text(SSH_STUB)
    ssh_path.chmod(0o700)
    ssh = {"target": "user@127.0.0.1", "command": str(ssh_path), "workspaceRoot": str(gateway.home / "sandboxes")}
    entries = {
        "main": {"workspace": str(gateway.workspace)},
        "narrow": {"workspace": str(gateway.home / "narrow"), "tools": {"allow": ["read"]}},
        "sandboxed": {"sandbox": {"mode": "all", "backend": "ssh", "ssh": ssh}},
        "work": {"tools": {"profile": "minimal"}},
    }
    with gateway.edit_host_config() as config:
        config["agents"] |= {"ownership": "explicit", "entries": entries}
        # An answer reaches another agent through a one-time job, so the scheduler runs, but without heartbeats.
        config["agents"]["defaults"] |= {"systemAgent": {"agentId": "work"}, "heartbeat": {"every": "0m"}}
        config["cron"] = {"enabled": True}
        config["bindings"] = [
            {"agentId": "narrow", "match": {"channel": "telegram", "peer": {"kind": "group", "id": str(NARROW_CHAT)}}},
            {"agentId": "main", "match": {"channel": "telegram"}},
        ]
        config["hooks"] = {"internal": {"enabled": True, "entries": {"session-memory": {"enabled": False}}}}
        config |= {"plugins": PLUGINS_INCLUDE, "tools": {"profile": "coding"}, "session": {"groupScope": "main"}}
    gateway.run_program("clawback", "install", "--yes", "--scheduler", "none")
    assert not (gateway.workspace / "AGENTS.md").exists(), "the host seeds AGENTS.md only if it is missing"
    gateway.start_process()
    return gateway


@pytest.fixture
def gateway(installed_gateway):
    log_length = len(installed_gateway.log)
    installed_gateway.wait_until_idle()
    yield installed_gateway
    print(installed_gateway.log[log_length:])  # pytest shows it if the test has failed
    installed_gateway.reset_state()


def request_report(gateway, query="", headers=None):
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=120)) as connection:
        connection.request("GET", REPORT_PATH + query, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_install_keeps_include_and_lets_host_seed_agents_md(gateway):
    assert gateway.read_host_config()["plugins"] == PLUGINS_INCLUDE
    # The other gateways get this entry without an install.
    assert json.loads((gateway.state / "plugins.json").read_text())["entries"]["clawback"] == PLUGIN_ENTRY
    system_prompt = gateway.send_webchat("Hello.", "Hi.").requests[0].system
    assert "USER.md" in (gateway.workspace / "AGENTS.md").read_text()
    assert "## Auto-Learning" in system_prompt


@pytest.mark.parametrize(
    ("method", "command", "expected"),
    [
        ("send_as_owner", "rules", "There are no rules"),
        ("run_agent_job", "goal_list", "There are no goals"),
        ("send_as_stranger", "rules", "Only the owner"),
        ("run_agent_job", "rules", "Only the owner"),
        ("send_webchat", "why 7", "no such lesson"),
    ],
)
def test_agent_tool_checks_its_caller(gateway, method, command, expected):
    turn = getattr(gateway, method)(f"Run {command} by {method}.", Call("clawback", command=command), "Used.")
    assert expected in turn.requests[1].tool_result
    assert "clawback_caller" not in turn.requests[0].text


def test_chat_command_serves_only_owner_without_model(gateway):
    assert "no rules" in gateway.send_as_owner("/clawback Rules").reply
    assert "Clawback is on" in gateway.send_webchat("/clawback").reply
    assert "no rules" not in gateway.send_as_stranger("/rules").reply
    assert not gateway.model.requests


def test_group_in_main_session_gets_no_injection(gateway):
    inject_context(gateway.create_context(), "For your eyes.", key="eyes")
    assert "For your eyes." not in gateway.send_to_group("Hello, all.").requests[0].text
    assert "For your eyes." in gateway.send_as_owner("Hello, you.").requests[0].text


def test_default_agent_is_host_system_agent(gateway):
    assert gateway.call_method("agents.list")["defaultId"] == "work"
    gateway.run_program("clawback", "lessons", "add", "Greet clients by surname.", "--kind", "preference")
    prompts = [
        gateway.send_webchat("Hello.", session=f"agent:{agent_id}:new").requests[0].system
        for agent_id in ("work", "main")
    ]
    assert ["by surname" in prompt for prompt in prompts] == [True, False]


def test_sandboxed_session_gets_brief_rules_and_fixes(gateway):
    gateway.run_program("runtime-gate", "add-rule", "Never run `mkfifo`.", "--agent", "sandboxed")
    gateway.run_program("clawback", "lessons", "add", "Sign with Wren.", "--kind", "preference", "--agent", "sandboxed")
    script = '[ "$1" = --header ] || { echo "tally: error: the following arguments are required: --header"; exit 2; }'
    commands = [f"pwd; echo '{script}' > tally.sh", "sh tally.sh", "sh tally.sh --header first", "mkfifo pipe"]
    requests = gateway.send_webchat("Add it up.", *map(Exec, commands), "Done.", session="agent:sandboxed:a").requests
    assert requests[1].tool_result.startswith(str(gateway.home / "sandboxes"))
    assert "Sign with Wren." in requests[0].system
    assert "Never run `mkfifo`" in requests[4].tool_result
    turn = gateway.send_webchat("Add it up again.", Exec("sh tally.sh"), "It failed.", session="agent:sandboxed:b")
    assert "add `--header" in turn.requests[1].tool_result


def test_report_tab_shows_each_agent(gateway):
    work_ctx = gateway.create_context("work")
    add_lessons(work_ctx, "Sign invoices with the company name.")
    add_lessons(gateway.create_context(), "Give temperatures in Celsius.")
    status, body = request_report(gateway, "?agent=work")
    assert (status, "invoices" in body) == (401, False)
    status, body = request_report(gateway, "?agent=work", {"Authorization": f"Bearer {TOKEN}"})
    assert (status, "Sign invoices" in body, "Celsius" in body) == (200, True, False)

    with Browser() as browser:
        browser.open_page(f"http://127.0.0.1:{gateway.port}/clawback#token={TOKEN}", width=390, height=844)
        try:
            wait_until(lambda: browser.evaluate_script(FRAME_URL_EXPRESSION), "the tab's frame", timeout=90)
            wait_until(
                lambda: "Celsius" in browser.evaluate_in_frame(REPORT_PATH, "document.body?.innerText"), "the report"
            )
            assert browser.evaluate_in_frame(REPORT_PATH, "document.documentElement.scrollWidth <= innerWidth")
        finally:
            if screenshot_path := os.environ.get("CLAWBACK_TEST_SCREENSHOT"):
                Path(screenshot_path).write_bytes(
                    base64.b64decode(browser.call_method("Page.captureScreenshot")["data"])
                )
        browser.evaluate_in_frame(REPORT_PATH, "document.querySelector('.agents a:last-child').click()")
        wait_until(
            lambda: "invoices" in browser.evaluate_in_frame(REPORT_PATH, "document.body?.innerText"), "work's report"
        )


def test_answer_reaches_agent_that_asked(gateway):
    gateway.write_config({})
    work_ctx = gateway.create_context("work")
    OUTBOX.get_path(work_ctx).unlink(missing_ok=True)  # it holds the install's welcome message
    gateway.model.completion_handler = lambda prompt: json.dumps(confirm_answered_items(prompt))
    job_requests = gateway.model.add_script("They agreed, in another agent's chat", "I closed issue 41.")
    enqueue_messages(work_ctx, [build_message(41, priority=4)])
    gateway.run_program("drain-deliveries", "--agent", "work")
    assert gateway.telegram.list_sent_texts()[-1].startswith("From work: Proposal: Close stale github issue 41")
    turn = gateway.send_as_owner("Yes, go ahead", "The agent work gets your answer.")
    assert "The agent work sent the owner" in turn.requests[0].text
    wait_until(
        lambda: "I closed issue 41." in gateway.telegram.list_sent_texts(), "the turn of the agent work", timeout=120
    )
    assert read_outbox(work_ctx).letters["41"].answer == "accepted"
    assert all(text in job_requests[0].text for text in ("Close stale github issue 41", "Sign invoices"))


def test_owner_is_recognized_when_tool_policy_hides_plugin_tools(gateway, stub_programs):
    gateway.send_to_group("From the owner.", chat=NARROW_CHAT)
    gateway.send_to_group("From a guest.", sender=STRANGER, chat=NARROW_CHAT)
    for agent in ("narrow", "work"):
        gateway.send_webchat("From webchat.", session=f"agent:{agent}:web")
    facts = [
        (request["session"].split(":")[1], request["owner"])
        for request in stub_programs.list_requests("runtime_gate", "user_message")
    ]
    assert facts == [("narrow", True), ("narrow", False), ("narrow", True), ("work", True)]
    argv = stub_programs.list_requests("runtime_gate", "start")[0]["argv"]
    assert argv[-4:] == ["--agent", "narrow", "--workspace", str(gateway.home / "narrow")]


def test_completion_serves_any_agent(gateway):
    gateway.model.completion_handler = lambda prompt: "Hello back."
    answer = request_completion(gateway.create_context("narrow"), "Hello.")
    assert (answer.text, answer.model) == ("Hello back.", "mock/scripted")


def test_completion_with_empty_choices_reports_no_answer(gateway):
    gateway.write_config({"model": {"retries": 0}})
    gateway.model.completion_handler = lambda prompt: FinishReason(None)
    with pytest.raises(InputFailedError, match="returned no answer"):
        call_model(gateway.create_context(), "How many?", CountAnswer, purpose="count")


def test_reload_replaces_programs_and_keeps_socket(gateway, stub_programs):
    gateway.send_webchat("Before the reload.")
    old_ids = gateway.find_process_ids("clawback.programs.recall_lessons")
    gateway.run_host_command("plugins", "reload", "clawback")
    new_ids = wait_until(lambda: gateway.find_process_ids("clawback.programs.recall_lessons"))
    assert old_ids and not set(old_ids) & set(new_ids)
    inject_context(gateway.create_context(), "After the reload.", key="reload")
    assert "After the reload." in gateway.send_webchat("Still there?").requests[0].text


def test_programs_exit_with_gateway(gateway):
    gateway.send_webchat("Start the programs.")
    assert all(gateway.find_process_ids(name) for name in ("recall_lessons", "runtime_gate"))
    child_ids = ",".join(map(str, gateway.find_process_ids("-m clawback.")))
    gateway.stop_process()
    assert not subprocess.run(["ps", "-o", "args=", "-p", child_ids], capture_output=True, check=False).stdout
    assert not (gateway.state / "clawback/gateway.json").exists()


def test_uninstall_keeps_include(gateway):
    gateway.run_program("clawback", "uninstall", "--yes")
    assert gateway.read_host_config()["plugins"] == PLUGINS_INCLUDE
    assert "clawback" not in (gateway.state / "plugins.json").read_text()
