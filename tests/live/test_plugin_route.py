"""Each operation of the plugin's socket, through the Python client."""

import json

import pytest

from clawback import __version__
from clawback.host import gateway as host_gateway
from clawback.host.gateway import (
    GatewayUnavailableError,
    OutcomeUnknownError,
    inject_context,
    ping_plugin,
    request_completion,
    run_isolated_agent,
    send_message,
    withdraw_context,
)
from tests.support.gateway.model import Call, Exec, FinishReason, HttpError
from tests.support.gateway.telegram import OWNER
from tests.support.waiting import wait_until


def test_socket_is_private_to_user(gateway, ctx):
    status = ping_plugin(ctx)
    assert (status.host_version, status.conversation_access) == (gateway.version, True)
    assert status.version == __version__
    for name in (".", "gateway.json", "gateway.sock"):
        assert (ctx.gateway_dir / name).stat().st_mode & 0o077 == 0


def test_completion_returns_text_model_and_usage(gateway, ctx):
    gateway.model.completion_handler = lambda prompt: f"{prompt.count('é')} letters"
    answer = request_completion(ctx, "é" * 300_000)
    assert (answer.text, answer.model) == ("300000 letters", "mock/scripted")
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (100, 10)


@pytest.mark.parametrize("status", [401, 429])
def test_provider_error_has_http_status(gateway, ctx, status):
    gateway.model.completion_handler = lambda _: HttpError(status, "not today")
    with pytest.raises(host_gateway.ProviderError, match="not today") as error_info:
        request_completion(ctx, "Hello")
    assert error_info.value.status == status


def test_slow_completion_times_out(gateway, ctx, blocking_step):
    gateway.model.completion_handler = blocking_step
    with pytest.raises(OutcomeUnknownError, match="timed out"):
        request_completion(ctx, "Hello", timeout=0.5)


def test_run_is_limited_to_its_tools_and_executes_once(gateway, ctx):
    steps = Call("write", path="stray", content="x"), Exec("touch stray"), Call("read", path="AGENTS.md"), "Looked."
    requests = gateway.model.add_script("Investigate.", *steps)
    first_result = run_isolated_agent(ctx, "Investigate.", tools=["read"], key="look")
    assert (first_result.text, first_result.usage.output_tokens) == ("Looked.", 40)
    assert ":clawback-" in first_result.session
    assert not {"exec", "write"} & set(requests[0].tools)
    assert "# Agent" in requests[3].tool_result
    assert not (gateway.workspace / "stray").exists()
    assert run_isolated_agent(ctx, "Investigate.", tools=["read"], key="look") == first_result
    assert len(requests) == 4


def test_run_is_refused_calls_over_limit_and_still_replies(gateway, ctx):
    requests = gateway.model.add_script(
        "Keep looking.", *(Exec(f"touch query-{index}") for index in (1, 2, 3)), "Seen enough."
    )
    assert (
        run_isolated_agent(ctx, "Keep looking.", tools=["exec"], key="counted", max_tool_calls=2).text == "Seen enough."
    )
    assert sorted(path.name for path in gateway.workspace.glob("query-*")) == ["query-1", "query-2"]
    assert "has used its 2 tool calls" in requests[3].tool_result


def test_run_is_limited_to_its_tools_without_prompt_hook(gateway, ctx):
    gateway.write_file(ctx.gateway_dir / "install.json", "damaged")
    requests = gateway.model.add_script("Try to write.", Exec("touch stray"), "Refused.")
    run_isolated_agent(ctx, "Try to write.", tools=["read"], key="unnarrowed")
    assert "exec" in requests[0].tools
    assert requests[1].tool_result == "This run may not use exec."


def test_run_sends_only_tool_calls_to_gate(gateway, ctx, stub_programs):
    stub_programs.set_answers(runtime_gate__tool_call=[{}, {"action": "block", "message": "Never."}])
    gateway.update_installation(initiative=True)
    requests = gateway.model.add_script("Act.", Exec("echo acted"), Exec("touch stray"), "Done.")
    run_isolated_agent(ctx, "Act.", tools=["exec"], key="act")
    assert [request.tool_result for request in requests[1:]] == ["acted", "Never."]
    gateway.wait_until_idle()
    events = [
        (program, request["event"])
        for program, request in stub_programs.read_log()
        if ":clawback-" in request.get("session", "")
    ]
    assert events == [("runtime_gate", "tool_call")] * 2
    assert not stub_programs.list_requests("take_feedback", "start")


def test_timed_out_run_is_aborted_and_not_repeated(gateway, ctx, blocking_step):
    requests = gateway.model.add_script("Dawdle.", blocking_step)
    log_length = len(gateway.log)
    for _ in range(2):
        with pytest.raises(OutcomeUnknownError):
            run_isolated_agent(ctx, "Dawdle.", tools=[], key="late", timeout=5)
    assert len(requests) == 1
    wait_until(lambda: "caller_signal_aborted" in gateway.log[log_length:], "the abort")


def test_run_rejected_by_provider_raises_provider_error(gateway, ctx):
    gateway.model.add_script("Hopeless.", HttpError(400, "no good"))
    with pytest.raises(host_gateway.ProviderError) as error_info:
        run_isolated_agent(ctx, "Hopeless.", tools=["read"], key="hopeless")
    assert error_info.value.status == 400


def test_run_with_empty_choices_raises_provider_error(gateway, ctx):
    gateway.model.add_script("Say nothing.", *[FinishReason(None)] * 4)
    with pytest.raises(host_gateway.ProviderError, match="couldn't generate a response"):
        run_isolated_agent(ctx, "Say nothing.", tools=["read"], key="empty")


def test_injection_waits_for_direct_owner_turn(gateway, ctx):
    assert [inject_context(ctx, "Private news.", key="news") for _ in range(2)] == ["waiting"] * 2
    inject_context(ctx, "Stale news.", key="stale")
    assert withdraw_context(ctx, "stale")
    for turn in (
        gateway.send_as_stranger("Any news?"),
        gateway.send_to_group("News, all?"),
        gateway.run_agent_job("Nightly."),
    ):
        assert "Private news." not in turn.requests[0].text
    gateway.send_as_owner("News, despite an outage?", HttpError(400))
    gateway.wait_until_idle()
    assert inject_context(ctx, "Private news.", key="news") == "waiting"
    prompt = gateway.send_as_owner("News for me?").requests[0].text
    assert prompt.count("<clawback>\nPrivate news.\n</clawback>") == 1
    assert "Stale news." not in prompt
    gateway.wait_until_idle()
    assert inject_context(ctx, "Private news.", key="news") == "taken"
    assert not withdraw_context(ctx, "news")
    assert "Private news." not in gateway.send_as_stranger("And now?").requests[0].text


def test_send_calls_no_model_and_deduplicates_by_key(gateway, ctx):
    message_ids = {send_message(ctx, "Disk is full.", channel="telegram", to=str(OWNER), key="disk") for _ in range(2)}
    assert (len(message_ids), gateway.telegram.list_sent_texts(), gateway.model.requests) == (1, ["Disk is full."], [])
    assert "Disk is full." in gateway.get_history("agent:main:main")
    with pytest.raises(host_gateway.GatewayError, match="pigeon") as error_info:
        send_message(ctx, "Coo.", channel="pigeon", to="1", key="coo")
    assert error_info.type is host_gateway.GatewayError


def test_run_prompt_is_absent_from_main_conversation(gateway, ctx):
    gateway.model.add_script("The biopsy is on Friday.", "Noted.")
    run_isolated_agent(ctx, "The biopsy is on Friday.", tools=["read"], key="private")
    assert "biopsy" not in json.dumps(gateway.send_as_stranger("Hello.", "Hi.").requests[0].body)


def test_socket_works_after_plugin_reload(gateway, ctx):
    gateway.run_host_command("plugins", "reload", "clawback")
    gateway.model.add_script("After the reload.", "Still here.")
    assert run_isolated_agent(ctx, "After the reload.", tools=["read"], key="reloaded").text == "Still here."
    # A provider's error is fetched by the call that serves gateways with several agents.
    gateway.model.completion_handler = lambda _: HttpError(401, "bad key")
    with pytest.raises(host_gateway.ProviderError) as error_info:
        request_completion(ctx, "Anything.")
    assert error_info.value.status == 401


def test_socket_refuses_requests_while_paused(gateway, ctx):
    gateway.write_file(ctx.paused_flag, "")
    with pytest.raises(GatewayUnavailableError, match="paused"):
        request_completion(ctx, "Hello")
