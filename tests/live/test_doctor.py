"""`clawback doctor` on a real gateway, healthy and with each injected fault."""

import json
import shutil

import pytest

from clawback.admin.host_setup import install_skill
from clawback.host.gateway import withdraw_context
from clawback.interface.command import create_context
from clawback.outbox.messages import Message
from clawback.outbox.store import enqueue_messages
from tests.support.gateway.model import Call, Exec, HttpError
from tests.support.waiting import wait_until


def run_doctor(gateway, *options):
    result = gateway.run_program("clawback", "doctor", *options, check=False)
    print(result.stdout, result.stderr)
    findings = [finding for finding in map(json.loads, result.stdout.splitlines()) if "check" in finding]
    assert result.returncode == any(finding["level"] == "error" for finding in findings)
    return findings


def describe_problems(gateway, *options):
    findings = (finding for finding in run_doctor(gateway, *options) if finding["level"] in ("warn", "error"))
    return "\n".join(f"{finding['level']} {finding['check']}: {finding['message']}" for finding in findings)


@pytest.fixture(scope="module", autouse=True)
def installed_skill(shared_gateway):
    """Install the skill in the shared gateway for the duration of this module."""
    install_skill(create_context("test", shared_gateway.state))
    yield
    shutil.rmtree(shared_gateway.state / "skills" / "clawback")


def test_healthy_gateway_has_no_problem(gateway):
    gateway.send_as_owner("Good morning, doctor.", "Morning.")
    gateway.wait_until_idle()
    findings = {finding["check"]: finding for finding in run_doctor(gateway)}
    assert {finding["level"] for finding in findings.values()} == {"ok"}
    assert "missed no turn" in findings["hooks"]["message"]
    assert "missed no turn" in findings["plugin"]["message"]
    assert "an answer from the agent's model" in findings["model"]["message"]


def test_probe_runs_through_agent_and_leaves_no_state(gateway):
    def read_workspace_files():
        # The host removes BOOTSTRAP.md by itself.
        ignored_names = ("model-budget", "model-costs", "cursors", "locks", "last-good", "BOOTSTRAP.md")
        files = (
            path
            for path in gateway.workspace.rglob("*")
            if path.is_file() and not any(map(str(path).count, ignored_names))
        )
        return {path: path.read_bytes() for path in files if ".git" not in path.parts}

    gateway.write_config({"gate": {"toolFailures": "off"}})  # an open incident would be updated in the background
    gateway.send_as_owner("Run the lint.", Exec("no-such-linter src"), "It is not installed.")
    gateway.wait_until_idle()
    gateway.write_config({})
    gateway.run_program("sweep-errors")  # queues a triage note for the next turn
    gateway.wait_until_idle()
    original_files = read_workspace_files()
    gateway.model.add_script("This is a check of the tools", Call("read", path="clawback-probe-missing.txt"), "{}")
    probe_findings = [finding for finding in run_doctor(gateway, "--probe") if finding["check"].startswith("probe")]
    assert [finding["level"] for finding in probe_findings] == ["ok"] * 3
    assert read_workspace_files() == original_files
    assert "clawback-" not in json.dumps(
        [session["key"] for session in gateway.call_method("sessions.list")["sessions"]]
    )
    assert "clawback-probe" not in gateway.run_program("read-sessions", "--include-deleted").stdout
    assert "clawback-probe" not in gateway.send_as_owner("Anything new?", "No.").requests[0].text


def inject_api_key_error(gateway):
    gateway.model.completion_handler = lambda prompt: HttpError(401, "Incorrect API key provided")


def build_file_writer(name, text):
    return lambda gateway: gateway.write_file(gateway.state / name, text)


FAULTS = {
    "key": (inject_api_key_error, "error model: The host's model has a missing or rejected key"),
    "python": (lambda gateway: gateway.update_installation(python="/gone/python"), "/gone/python, no longer exists"),
    "paused": (build_file_writer("clawback/paused", ""), "warn install: Clawback is paused"),
    "typo": (
        build_file_writer("clawback.json", "{gate: {enable: true}}"),
        "Unknown key 'gate.enable'. Did you mean 'enabled'?",
    ),
    "hook": (
        build_file_writer("hooks/clawback-sweep/handler.js", "broken"),
        "error files: The hook clawback-sweep differs",
    ),
    "AGENTS.md": (build_file_writer("workspace/AGENTS.md", "Be kind.\n" * 3000), "the host truncates it to 20,000"),
    "newer state": (
        build_file_writer("workspace/.clawback/effects.json", '{"format": 2}'),
        "effects.json has format 2",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_reports_cause_of_fault(gateway, name):
    inject_fault, expected_text = FAULTS[name]
    inject_fault(gateway)
    (problem,) = describe_problems(gateway).splitlines()
    assert expected_text in problem


def test_reports_turn_in_which_no_hook_fired(gateway):
    # The markers are restored, because the plugin writes each at most once a minute.
    marker_directory = gateway.state / "clawback" / "fired"
    marker_directory.move(backup_directory := gateway.home / "fired")
    try:
        paused_flag = gateway.write_file(gateway.state / "clawback" / "paused", "")
        gateway.send_webchat("Nobody is listening.", "Indeed.")
        gateway.wait_until_idle()
        paused_flag.unlink()
        problems = describe_problems(gateway)
    finally:
        backup_directory.move(marker_directory)
    for name in ("clawback-context", "plugin.before_prompt_build"):
        (marker_directory / name).touch()
    assert "hooks: The hook clawback-context has never run, though a turn began just now" in problems
    assert "plugin: The plugin has never run, though a turn began just now" in problems


def test_reports_unreachable_delivery_target(gateway):
    gateway.write_config({"delivery": {"target": "irc:me"}})
    outbox_path = gateway.workspace / ".clawback" / "outbox.json"
    gateway.write_file(outbox_path, outbox_path.read_text() if outbox_path.exists() else "{}")
    enqueue_messages(gateway.create_context(), [Message(id="doctor", kind="digest", text="A quiet week.")])
    gateway.run_program("drain-deliveries", check=False)
    findings = describe_problems(gateway)
    for key in [batch["key"] for batch in json.loads(outbox_path.read_text())["parcels"]]:
        withdraw_context(gateway.create_context(), key)
    assert "error delivery: Sending has failed" in findings
    assert "the host has no channel irc on" in findings


def test_reports_missing_and_disabled_host_jobs(gateway):
    gateway.update_installation(scheduler="openclaw")
    try:
        assert not describe_problems(gateway, "--fix")
        [learn_job], [sweep_job] = gateway.list_jobs("ace-learn"), gateway.list_jobs("sweep-errors")
        gateway.call_method("cron.update", id=learn_job["id"], patch={"enabled": False})
        gateway.call_method("cron.remove", id=sweep_job["id"])
        missing_problem, disabled_problem = sorted(describe_problems(gateway).splitlines())
        assert disabled_problem.startswith("warn schedule: Disabled in the host's scheduler: ace-learn")
        assert missing_problem.startswith(
            "error schedule: Missing or out of date in the host's scheduler: sweep-errors"
        )
    finally:
        for job in gateway.list_jobs("clawback: "):
            gateway.call_method("cron.remove", id=job["id"])


def test_reports_host_config_faults_and_stopped_gateway(gateway_to_stop):
    gateway = gateway_to_stop
    path, config = gateway.host_config_path, gateway.read_host_config()
    try:
        config["plugins"]["entries"]["clawback"] = {"enabled": False, "hooks": {"allowPromptInjection": False}}
        gateway.write_file(path, json.dumps(config))
        wait_until(lambda: not (gateway.state / "clawback" / "gateway.json").exists(), "the host to unload the plugin")
        findings = describe_problems(gateway)
        assert "error gateway: The gateway is running, and has not loaded the plugin" in findings
        assert "`plugins.entries.clawback.enabled` is false" in findings
        assert "`allowConversationAccess` is missing" in findings
        assert "allowPromptInjection` is false" in findings
    finally:
        gateway.stop_process()
    del config["commands"]
    config["tools"] = {"allow": ["read"]}
    config["hooks"]["internal"]["entries"] = {"self-improvement": {"enabled": True}}
    gateway.write_file(path, json.dumps(config))
    findings = describe_problems(gateway)
    assert "error gateway: The gateway does not answer" in findings
    assert "nobody is the owner on telegram" in findings
    assert "`tools.allow` lacks `clawback`" in findings
    assert "work is done twice: self-improvement" in findings
    assert "does not list Clawback's hooks" in findings
