"""Loop detection for calls that fail repeatedly with the same result."""

import pytest

from clawback.gate.store import INCIDENTS
from tests.support.gate import GateClient
from tests.support.lessons import add_lessons

LOOP_ACTIONS = ["pass"] * 2 + ["steer"] * 3 + ["block"] * 20
CONNECTION_ERROR = "curl: (7) Failed to connect to localhost port 80 after {n} ms"


@pytest.fixture
def client(home):
    (client := GateClient(home)).send_message("Go.")
    return client


def repeat_failing_call(client, output, run_between_calls=lambda call_index: None):
    actions = []
    for call_index in range(25):
        response = client.send_exec_call("./check.sh")
        response = (
            client.send_exec_result("./check.sh", output.format(n=call_index), 7)
            if response["action"] == "pass"
            else response
        )
        actions.append(response["action"])
        run_between_calls(call_index)
    return actions


@pytest.mark.parametrize(
    "output", ["no route", CONNECTION_ERROR, "3 failed in 0.{n}s", "10:00:{n:02} denied, request id: a{n}"]
)
def test_steers_third_failure_and_blocks_sixth_call(client, output):
    assert repeat_failing_call(client, output) == LOOP_ACTIONS
    assert client.send_exec_call("./other.sh")["action"] == "pass" and "loop_stopped" in client.event_names
    client.send_message("Try again.")
    assert client.send_exec_call("./check.sh")["action"] == "pass"


@pytest.mark.parametrize("command", ["cat log{n}.txt", "sleep {n}", "git status"])
def test_keeps_loop_count_after_read_only_calls(client, command):
    assert (
        repeat_failing_call(
            client, "no route", lambda iteration: client.send_exec_result(command.format(n=iteration), "text")
        )
        == LOOP_ACTIONS
    )


def test_resets_loop_count_once_per_distinct_write(client):
    assert repeat_failing_call(client, "no route", lambda _: client.send_exec_result("systemctl restart web")) == [
        "pass",
        *LOOP_ACTIONS[:-1],
    ]


def test_allows_polling_with_changing_result(client):
    assert set(repeat_failing_call(client, "error: not ready, {n} of 30 replicas")) == {"pass"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda client, iteration: client.send_tool_result(
            "edit", {"path": "a.py", "newText": str(iteration)}, "Edited."
        ),
        lambda client, iteration: client.send_exec_result(f"sed -i s/a/{iteration}/ a.py"),
        lambda client, iteration: client.send_exec_result(f"echo {iteration} > a.py"),
    ],
)
def test_allows_rerun_after_edit(client, edit):
    assert set(repeat_failing_call(client, "1 failed", lambda iteration: edit(client, iteration))) == {"pass"}


@pytest.mark.parametrize("is_owner", [True, False])
def test_shows_private_fix_only_in_private_turn(client, is_owner):
    client.send_failure()
    signature = INCIDENTS.read_state(client.ctx).open[0].failures[0].signature
    add_lessons(client.ctx, {"text": "Deploy with `make release`.", "signatures": (signature,)})
    client.send_message("Deploy.", owner=is_owner)
    responses = [*(client.send_failure(owner=is_owner) for _ in range(5)), client.send_exec_call("make deploy")][2:]
    assert [(response["action"] != "pass", "make release" in response["message"]) for response in responses] == [
        (True, is_owner)
    ] * 4


def test_blocks_incognito_loop_without_writing(home):
    client = GateClient(home, "agent:main:dashboard:incognito-abc")
    client.send_correction()
    assert repeat_failing_call(client, "no route") == LOOP_ACTIONS
    client.send_reply("All done.")
    assert home.read_files() == {}
