"""How the client reports each failure of the plugin. tests/live covers the operations themselves."""

import json
import os
import socket
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest

from clawback.host import gateway
from clawback.host.gateway import (
    GatewayUnavailableError,
    OutcomeUnknownError,
    ping_plugin,
    request_completion,
    send_message,
)
from clawback.interface.command import create_context


@pytest.fixture
def ctx(tmp_path):
    ctx = create_context("test", tmp_path, "main", tmp_path)
    ctx.gateway_dir.mkdir()
    return ctx


@pytest.fixture
def plugin(ctx):
    """A server that records `requests` and sends `response`, or closes the connection if `response` is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if server.response is not None:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(server.response).encode())

    with tempfile.TemporaryDirectory() as directory, UnixStreamServer(f"{directory}/s", Handler) as server:
        server.requests = []
        (ctx.gateway_dir / "gateway.json").write_text(json.dumps({"socket": server.server_address}))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("address_json", [None, "", "{}", '{"socket": "/no/such/socket"}'])
def test_unreachable_gateway_raises_unavailable_error(ctx, address_json):
    if address_json is not None:
        (ctx.gateway_dir / "gateway.json").write_text(address_json)
    with pytest.raises(GatewayUnavailableError, match="clawback doctor"):
        ping_plugin(ctx)


def test_rejects_socket_of_another_user(ctx, plugin, monkeypatch):
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    with pytest.raises(GatewayUnavailableError, match="another user"):
        request_completion(ctx, "Private.")
    assert plugin.requests == []


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        (None, OutcomeUnknownError),
        ({"error": "timed out", "kind": "unknown"}, OutcomeUnknownError),
        ({"error": "429 slow down", "kind": "provider", "status": 429}, gateway.ProviderError),
        ({"error": "paused", "kind": "paused"}, GatewayUnavailableError),
        ({"error": "unknown agent"}, gateway.GatewayError),
    ],
)
def test_maps_each_failure_to_its_error_type(ctx, plugin, response, error_type):
    plugin.response = response
    with pytest.raises(error_type) as error_info:
        request_completion(ctx, "Hello.")
    assert error_info.type is error_type
    assert getattr(error_info.value, "status", None) == (response or {}).get("status")


def test_timeout_raises_outcome_unknown_error(ctx, monkeypatch):
    monkeypatch.setattr(gateway, "GRACE_SECONDS", 0)
    with tempfile.TemporaryDirectory() as directory, socket.create_server(f"{directory}/s", family=socket.AF_UNIX):
        (ctx.gateway_dir / "gateway.json").write_text(json.dumps({"socket": f"{directory}/s"}))
        with pytest.raises(OutcomeUnknownError):
            send_message(ctx, "Hello.", channel="telegram", to="1", key="k", timeout=0.05)


def test_redacts_api_key_in_provider_error(ctx, plugin):
    key = "sk-proj-" + "aB3dE5gH7jK9" * 4
    plugin.response = {"error": f"401 bad key {key}", "kind": "provider"}
    with pytest.raises(gateway.ProviderError) as error_info:
        request_completion(ctx, "Hello.")
    assert "401 bad key" in str(error_info.value)
    assert key not in str(error_info.value)
