"""Clawback leaves the host's features intact, on a gateway whose config uses the less usual settings."""

import json

import pytest

from clawback.host.paths import get_database_path
from clawback.interface.command import create_context
from clawback.lessons.publishing import BRIEFING, publish_views, refresh_briefing
from clawback.lessons.store import LessonStore
from clawback.model.client import call_model
from clawback.model.errors import AnswerTruncatedError, InputFailedError, ModelUnavailableError
from clawback.text.markdown import BLOCK_START
from tests.support.gateway.home import copy_clawback
from tests.support.gateway.model import Exec, FinishReason, HttpError
from tests.support.lessons import add_general_lessons, add_lessons
from tests.support.model import CountAnswer
from tests.support.waiting import wait_until

TURN_COUNT = 20


@pytest.fixture(scope="module")
def configured_gateway(bare_gateway):
    gateway, config_path = bare_gateway, bare_gateway.host_config_path
    config = json.loads(config_path.read_text())
    copy_clawback(gateway.state, gateway.workspace, config)
    del config["channels"]["telegram"]["streaming"]
    (gateway.home / "project").mkdir()
    (gateway.state / ".env").write_text(f"AGENT_WORKSPACE={gateway.workspace}\n")
    config["env"] = {"vars": {"STORE_DIRECTORY": str(gateway.home / "store")}}
    config["session"] = {"store": "${STORE_DIRECTORY}/{agentId}/sessions.json"}
    config["agents"]["defaults"] |= {"workspace": "${AGENT_WORKSPACE}", "cwd": "~/project"}
    (gateway.state / "agents.json5").write_text(json.dumps(config["agents"]))
    config_path.write_text(json.dumps(config | {"agents": {"$include": "./agents.json5"}}))
    (gateway.state / "clawback.json").write_text(json.dumps({"model": {"retries": 0}}))
    gateway.start_process()
    gateway.warm_up_programs()
    return gateway


@pytest.fixture
def ctx(configured_gateway):
    yield create_context("test", configured_gateway.state, "main")
    print(configured_gateway.log[-1500:])  # pytest shows it if the test has failed
    configured_gateway.reset_state()


def test_telegram_shows_preview_during_turn(configured_gateway, ctx):
    gateway, telegram = configured_gateway, configured_gateway.telegram
    flag_path = gateway.home / "preview-seen"
    requests = gateway.model.add_script(
        "Wait for it.", Exec(f"until [ -e {flag_path} ]; do sleep 0.1; done"), "Finished."
    )
    telegram.queue_message("Wait for it.")
    wait_until(telegram.list_sent_texts, "a preview", timeout=120)
    assert len(requests) == 1  # the model has not written its reply yet
    flag_path.touch()
    wait_until(lambda: "Finished." in [*telegram.list_sent_texts(), *telegram.edits], "the reply")
    wait_until((ctx.gateway_dir / "fired" / "plugin.message_sent").exists, "the plugin to see the reply")


@pytest.mark.parametrize("delay_seconds", [0, 1])
def test_large_failed_result_keeps_last_line_and_exit_code(configured_gateway, ctx, delay_seconds):
    gateway = configured_gateway
    output = "first line\n" + "compiling one more unit\n" * 5000 + "fatal: no space left\n"
    (gateway.home / "project" / "build.log").write_text(output)
    turn = gateway.send_webchat("Build it.", Exec(f"cat build.log; sleep {delay_seconds}; exit 3"), "It failed.")
    result = turn.requests[1].tool_result
    assert result[:10] == "first line"
    assert "fatal: no space left\n\n(Command exited with code 3)" in result[-300:]
    turns = gateway.read_records("read-sessions")
    (stored_turn,) = [turn_record for turn_record in turns if turn_record["session_key"] == turn.session]
    assert [call["details"]["exitCode"] for call in stored_turn["steps"] if call["kind"] == "call"] == [3]
    assert stored_turn["cwd"] == str(gateway.home / "project")


def test_paths_match_host_config(configured_gateway, ctx):
    gateway = configured_gateway
    gateway.send_webchat("Store this.", "Stored.")
    assert ctx.workspace == gateway.workspace
    assert [get_database_path(gateway.state, "main")] == list((gateway.home / "store").rglob("*.sqlite"))
    assert "Store this." in gateway.run_program("read-sessions").stdout


def test_system_prompt_and_tools_are_stable_while_lessons_are_learned(configured_gateway, ctx):
    gateway, session = configured_gateway, "agent:main:long-conversation"
    add_lessons(ctx, "Write dates as day, month, year.")
    requests = []
    for index in range(TURN_COUNT):
        steps = [Exec("frobnicate --all")] if index == 2 else []
        requests += gateway.send_webchat(f"Continue with part {index}.", *steps, "Done.", session=session).requests
        if index == 2:
            gateway.run_program("sweep-errors")
            assert BRIEFING.read_state(ctx).note
        elif index % 4 == 0:
            add_lessons(ctx, f"Name the report of quarter {index} after its client.")
        elif index % 4 == 1:
            add_general_lessons(ctx, f"Run `tool{index}` with `--offline`.")
            refresh_briefing(ctx)  # first in the context hook's file, and two turns later in AGENTS.md
        elif index % 4 == 3:
            add_general_lessons(ctx, f"Run `tool{index}` with `--offline`.")
            publish_views(store := LessonStore(ctx).load_changes())
            refresh_briefing(ctx, store)
    assert "day, month, year" in requests[0].system
    assert {request.system for request in requests} == {requests[0].system}
    assert all(request.body["tools"] == requests[0].body["tools"] for request in requests)
    for text in ("quarter 16", "tool13", "tool15"):
        assert any(text in request.text for request in requests)

    gateway.call_method("sessions.reset", key=session)
    system = gateway.send_webchat("Start again.", "Started.", session=session).requests[0].system
    assert all(text in system for text in (BLOCK_START, "tool15", "quarter 16", "Pending triage"))


@pytest.mark.parametrize(
    ("step", "error_type", "expected"),
    [
        (FinishReason("length", "First, {} would mean"), AnswerTruncatedError, "token limit"),
        (FinishReason("content_filter"), InputFailedError, "content policy"),
        (FinishReason(None), InputFailedError, "returned no answer"),
        (HttpError(403, "Your input was flagged by moderation."), InputFailedError, "content policy"),
        (
            HttpError(429, "You exceeded your current quota, please check your plan."),
            ModelUnavailableError,
            "no quota or credit",
        ),
    ],
)
def test_host_model_reports_cause_of_failure(configured_gateway, ctx, step, error_type, expected):
    configured_gateway.model.completion_handler = lambda prompt: step
    with pytest.raises(error_type, match=expected):
        call_model(ctx, "How many?", CountAnswer, purpose="count")
