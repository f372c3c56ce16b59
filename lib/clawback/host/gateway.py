"""The client of the plugin's Unix socket, through which programs use the running gateway."""

import http
import http.client
import json
import os
import socket
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from clawback.core.context import PAUSED_MESSAGE, Context
from clawback.core.errors import ClawbackError
from clawback.host.paths import get_plugin_address_path
from clawback.text.markdown import mark_injected_text
from clawback.text.redaction import redact_text
lazy from clawback.host.runtimes.registry import RUNTIMES

# The plugin enforces each timeout. The client adds this grace period to its socket timeout.
GRACE_SECONDS = 10
_PING_TIMEOUT_SECONDS = 5
_INJECTION_TIMEOUT_SECONDS = 10
_SCHEDULER_TIMEOUT_SECONDS = 30


class GatewayError(ClawbackError):
    """The gateway rejected the request, or the operation failed."""


class GatewayUnavailableError(GatewayError):
    """The request was not executed: the gateway is unreachable, or Clawback is paused."""


class OutcomeUnknownError(GatewayError):
    """The request timed out or lost its connection, and may have taken effect."""


class ProviderError(GatewayError):
    """The model's provider failed. `status` is the HTTP status, if the host reports it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Usage:
    input_tokens: int  # including cached tokens
    output_tokens: int
    cost_usd: float | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    model: str
    usage: Usage | None  # None if the host does not report it
    is_truncated: bool = False  # the provider reported that the answer ended at a token limit


@dataclass(frozen=True)
class AgentRunResult:
    text: str
    session: str
    usage: Usage | None


@dataclass(frozen=True)
class PluginStatus:
    version: str
    host_version: str
    conversation_access: bool


def ping_plugin(ctx: Context) -> PluginStatus:
    response = _send_request(ctx, "ping", _PING_TIMEOUT_SECONDS)
    return PluginStatus(response["version"], response["host_version"], response["conversation_access"])


def get_runtime_id(ctx: Context) -> str:
    """Return the host's id of the runtime that runs the agent's default model."""
    return str(_send_request(ctx, "runtime", _PING_TIMEOUT_SECONDS)["id"])


def request_completion(ctx: Context, prompt: str, *, max_tokens: int | None = None, timeout: float = 120) -> Completion:
    """Send `prompt` to the agent's model, without tools or a session."""
    response = _send_request(ctx, "complete", timeout, prompt=prompt, max_tokens=max_tokens)
    return Completion(
        response["text"], response["model"], _parse_usage(response), response.get("stop_reason") == "length"
    )


def run_isolated_agent(
    ctx: Context,
    prompt: str,
    *,
    tools: Sequence[str],
    key: str,
    timeout: float = 300,
    max_tool_calls: int | None = None,
    hook_module: str | None = None,
) -> AgentRunResult:
    """Run the agent in a new session, restricted to `tools`, and return its reply without delivering it.

    A `key` runs once, even across restarts; repeating it returns the first outcome. Reaching `timeout` aborts the run.
    Tool calls beyond `max_tool_calls` are rejected, but the run can still reply. The `HOOKS` of `hook_module` receive
    each tool call before it runs, and block it by raising.
    """
    limit_methods = {runtime.host_id: runtime.get_limit_method(tools) for runtime in RUNTIMES}
    limits = {
        "tools": list(tools),
        "most_calls": max_tool_calls,
        "hook_module": hook_module,
        "limit_methods": limit_methods,
    }
    response = _send_request(ctx, "run", timeout, prompt=prompt, key=key, **limits)
    return AgentRunResult(response["text"], response["session"], _parse_usage(response))


def inject_context(
    ctx: Context, text: str, *, key: str, lifetime: timedelta = timedelta(days=7)
) -> Literal["waiting", "taken"]:
    """Queue `text`, marked as injected, for the owner's next direct turn. It persists across resets and restarts.

    The call is idempotent per `key`. Return "taken" if a turn has consumed the text, else "waiting".
    """
    response = _send_request(
        ctx,
        "inject",
        _INJECTION_TIMEOUT_SECONDS,
        text=mark_injected_text(text),
        key=key,
        lifetime=lifetime.total_seconds(),
    )
    return "taken" if response["taken"] else "waiting"


def withdraw_context(ctx: Context, key: str) -> bool:
    """Remove the queued injection `key`. Return False if a turn has already consumed it."""
    return not _send_request(ctx, "withdraw", _INJECTION_TIMEOUT_SECONDS, key=key)["taken"]


def send_message(
    ctx: Context, text: str, *, channel: str, to: str, key: str, account: str | None = None, timeout: float = 30
) -> str:
    """Send `text` without a model call, and return the channel's message id. The host adds it to the transcript.

    The host deduplicates by `key` for several minutes, but not across a restart.
    """
    return str(
        _send_request(ctx, "send", timeout, text=text, channel=channel, to=to, key=key, account=account)["message_id"]
    )


def add_job(ctx: Context, job: dict[str, Any], *, key: str) -> str:
    """Add `job` to the host's scheduler and return its id. Repeating a `key` updates that job."""
    response = _send_request(ctx, "add_job", _SCHEDULER_TIMEOUT_SECONDS, job=job | {"declarationKey": key})
    return str(response["job"]["id"])


def remove_job(ctx: Context, job_id: str) -> None:
    """Remove `job_id` from the host's scheduler. A job that does not exist is ignored."""
    try:
        _send_request(ctx, "remove_job", _SCHEDULER_TIMEOUT_SECONDS, id=job_id)
    except GatewayError as error:
        if "not found" not in str(error):
            raise


def _parse_usage(response: dict[str, Any]) -> Usage | None:
    return Usage(**response["usage"]) if response.get("usage") else None


def _send_request(ctx: Context, operation: str, timeout: float, **fields: Any) -> dict[str, Any]:
    body = json.dumps({"agent": ctx.agent, "timeout": timeout, **fields}).encode()
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout + GRACE_SECONDS)
        _connect_socket(ctx, connection.sock)
        try:
            connection.request("POST", f"/{operation}", body)
            response: dict[str, Any] = json.load(connection.getresponse())
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise OutcomeUnknownError(
                f"The gateway did not answer `{operation}` ({error}): outcome unknown."
            ) from error
    if "error" in response:
        raise _build_error(operation, response)
    return response


def _connect_socket(ctx: Context, client_socket: socket.socket) -> None:
    try:
        socket_path = json.loads(get_plugin_address_path(ctx).read_bytes())["socket"]
        if os.lstat(socket_path).st_uid != os.getuid():
            raise PermissionError(f"{socket_path} belongs to another user")
        client_socket.connect(socket_path)
    except (OSError, ValueError, KeyError) as error:
        raise GatewayUnavailableError(
            f"Cannot reach Clawback's plugin in the gateway ({error}). Start the gateway, or run `clawback doctor`."
        ) from error


def _build_error(operation: str, response: dict[str, Any]) -> GatewayError:
    cause = redact_text(response["error"]).rstrip(".")
    match response.get("kind"):
        case "unknown":
            return OutcomeUnknownError(f"The gateway's `{operation}` {cause}: outcome unknown.")
        case "provider":
            return ProviderError(f"The agent's model failed: {cause}.", response.get("status"))
        case "paused":
            return GatewayUnavailableError(PAUSED_MESSAGE)
    return GatewayError(f"The gateway's `{operation}` failed: {cause}.")
