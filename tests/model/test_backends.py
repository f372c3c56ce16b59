"""The provider backend through the real library, against a server on loopback."""

import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clawback.model.backends import choose_backend
from clawback.model.budget import summarize_costs
from clawback.model.client import call_model
from clawback.model.errors import AnswerTruncatedError, InputFailedError, ModelUnavailableError
from tests.support.model import CountAnswer

CLAUDE = "anthropic/claude-sonnet-4-5"
ANSWER = '{"n": 7}'
# One body that each of the three wire formats can read.
BODY = {
    "id": "1",
    "model": "m",
    "content": [{"type": "text", "text": ANSWER}],
    "stop_reason": "end_turn",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ANSWER}}],
    "output": {"message": {"role": "assistant", "content": [{"text": ANSWER}]}},
    "stopReason": "end_turn",
    "usage": dict.fromkeys(("input_tokens", "prompt_tokens", "inputTokens"), 100)
    | dict.fromkeys(("output_tokens", "completion_tokens", "outputTokens"), 10)
    | dict.fromkeys(("total_tokens", "totalTokens"), 110),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.keys.append(self.headers.get("x-api-key") or self.headers["authorization"].split()[-1])
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:
            self.server.shutdown_event.wait()
            return
        body = BODY if status == 200 else {"error": {"type": "error", "message": f"no to {self.server.keys[-1]}"}}
        body = self.server.body or body
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after", "17")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def environment(home, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(home.env))


@pytest.fixture
def server(home, monkeypatch):
    """A fake provider. Resolving any host other than loopback is blocked, and fails the test."""
    hosts, getaddrinfo = set(), socket.getaddrinfo

    def resolve_loopback_only(host, *args, **options):
        hosts.add(host)
        if host != "127.0.0.1":
            raise OSError("not loopback")
        return getaddrinfo(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = None
        server.keys, server.statuses, server.shutdown_event = [], [], threading.Event()
        home.write_config({"model": {"apiBase": f"http://127.0.0.1:{server.server_port}", "retries": 1}})
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()
    assert hosts <= {"127.0.0.1"}


def send_count_prompt(home, model_name=CLAUDE, **options):
    os.environ["ACE_MODEL"] = model_name
    return call_model(home.create_context(), "How many?", CountAnswer, purpose="count", **options).n


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (CLAUDE, "for-anthropic"),
        ("openrouter/anthropic/claude-sonnet-4", "for-openrouter"),
        ("bedrock/us.anthropic.claude-sonnet-4-20250514-v1:0", "for-bedrock"),
        ("claude-sonnet-4-5", "for-anthropic"),
        ("gpt-4o", "for-openai"),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", "for-bedrock"),
        ("litellm_proxy/any", "for-proxy"),
    ],
)
def test_sends_provider_specific_api_key(home, server, name, key):
    (home.state / ".env").write_text(
        "AWS_BEARER_TOKEN_BEDROCK=for-bedrock\nANTHROPIC_API_KEY=for-anthropic\n"
        "OPENROUTER_API_KEY=for-openrouter\nSPH_LITELLM_KEY=for-proxy\nOPENAI_API_KEY=for-openai\n"
    )
    assert send_count_prompt(home, name) == 7
    assert server.keys == [key]
    assert summarize_costs(home.create_context()).tokens == 110


def test_reads_price_from_bundled_table(home, server):
    os.environ["ANTHROPIC_API_KEY"] = "k"
    send_count_prompt(home)
    assert summarize_costs(home.create_context()).usd > 0


@pytest.mark.parametrize("name", [CLAUDE, "openai/gpt-4o"])
def test_reports_missing_key_without_request(home, server, name):
    with pytest.raises(ModelUnavailableError, match="missing or rejected key"):
        send_count_prompt(home, name)
    assert server.keys == []


def test_does_not_retry_or_print_rejected_key(home, server):
    os.environ["ANTHROPIC_API_KEY"], server.statuses = "plainword", [401]
    with pytest.raises(ModelUnavailableError, match="rejected key") as error_info:
        send_count_prompt(home)
    assert server.keys == ["plainword"]
    assert "plainword" not in str(error_info.value)


@pytest.mark.parametrize("name", [CLAUDE, "openai/gpt-4o"])
def test_honors_retry_after_within_deadline(home, server, monkeypatch, name):
    os.environ["LITELLM_API_KEY"], server.statuses, delays = "some-key", [429, 200, 429], []
    monkeypatch.setattr(time, "sleep", delays.append)
    assert send_count_prompt(home, name) == 7
    with pytest.raises(ModelUnavailableError, match="rate limit"):
        send_count_prompt(home, name, timeout=16)
    assert [delay for delay in delays if delay > 1] == [17]
    assert len(server.keys) == 3


def build_completion_body(finish_reason, content=None, **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    choice["message"] |= message
    return BODY | {"choices": [choice]}


def build_error_body(message, code=None):
    return {"error": {"message": message, "type": code, "code": code}}


GPT, ROUTED = "openai/gpt-4o", "openrouter/openai/gpt-4o"
QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("name", "status", "body", "error_type", "expected_message", "call_count"),
    [
        (GPT, 200, BODY | {"choices": []}, InputFailedError, "returned no answer", 2),
        (ROUTED, 200, BODY | {"choices": []}, InputFailedError, "returned no answer", 2),
        (GPT, 200, build_completion_body("content_filter"), InputFailedError, "content policy", 1),
        (
            GPT,
            200,
            build_completion_body("stop", refusal="I cannot help."),
            InputFailedError,
            "content policy.*cannot help",
            1,
        ),
        (CLAUDE, 200, BODY | {"content": [], "stop_reason": "refusal"}, InputFailedError, "content policy", 1),
        (
            GPT,
            400,
            build_error_body("Rejected by the safety system.", "content_policy_violation"),
            InputFailedError,
            "policy",
            1,
        ),
        (
            ROUTED,
            403,
            build_error_body("This model requires moderation. Your input was flagged."),
            InputFailedError,
            "policy",
            1,
        ),
        (GPT, 429, build_error_body(QUOTA, "insufficient_quota"), ModelUnavailableError, "no quota or credit", 1),
        (GPT, 429, build_error_body(f"{QUOTA} Please retry in 17s."), ModelUnavailableError, "rate limit", 2),
        (
            CLAUDE,
            400,
            build_error_body("Your credit balance is too low."),
            ModelUnavailableError,
            "no quota or credit",
            1,
        ),
        (ROUTED, 402, build_error_body("Add more."), ModelUnavailableError, "no quota or credit", 1),
        (GPT, 200, build_completion_body("length"), AnswerTruncatedError, "answerTokens", 1),
        (GPT, 200, build_completion_body("length", "<think>Perhaps {}, or"), AnswerTruncatedError, "answerTokens", 1),
        (CLAUDE, 200, BODY | {"content": [], "stop_reason": "max_tokens"}, AnswerTruncatedError, "answerTokens", 1),
    ],
)
def test_classifies_provider_failure(
    home, server, monkeypatch, name, status, body, error_type, expected_message, call_count
):
    os.environ["LITELLM_API_KEY"], server.statuses, server.body = "some-key", [status] * 2, body
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.raises(error_type, match=expected_message):
        send_count_prompt(home, name)
    assert len(server.keys) == call_count


def test_reports_timeout(home, server):
    os.environ["ANTHROPIC_API_KEY"], server.statuses = "some-key", [None]
    with pytest.raises(InputFailedError, match="timed out"):
        send_count_prompt(home, timeout=0.3)


def test_rejects_unknown_provider(home, server):
    with pytest.raises(ModelUnavailableError, match="provider/model"):
        send_count_prompt(home, "nobody/nothing")


def test_chooses_backend_by_precedence(home):
    def get_backend_name(model_name=None):
        return choose_backend(home.create_context(), model_name).name

    (home.root / ".env").write_text("ACE_MODEL=a/home\n")
    assert get_backend_name() == "a/home"
    (home.state / ".env").write_bytes(b'\xef\xbb\xbfexport ACE_MODEL="a/state" # mine\r\n')
    assert get_backend_name() == "a/state"
    os.environ["ACE_MODEL"] = "a/environment"
    assert get_backend_name() == "a/environment"
    home.write_config({"model": {"name": "a/config"}})
    assert get_backend_name() == "a/config"
    home.write_config({"model": {"name": "a/config", "command": ["/bin/mine"]}})
    assert (get_backend_name(), get_backend_name("a/option")) == ("mine", "a/option")
