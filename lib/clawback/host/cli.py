"""Run the `openclaw` command. Its latency of seconds restricts it to setup, diagnosis and scheduling."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import print_trace
from clawback.text.formatting import truncate_line
from clawback.text.redaction import redact_text

_TIMEOUT_SECONDS = 300
_RPC_TIMEOUT_MS = 60_000


class HostError(ClawbackError):
    """`openclaw` is not on PATH, failed or timed out."""


def run_openclaw(ctx: Context, *arguments: str, stdin: str = "") -> str:
    """Run `openclaw` with `arguments` on `ctx.state_dir`, and return its stdout."""
    command_name = " ".join(["openclaw", *arguments[:2]])
    if not (executable_path := shutil.which("openclaw")):
        raise HostError("`openclaw` is not on PATH. Add its directory to PATH and retry.")
    print_trace(ctx, f"running {command_name}")
    try:
        process = subprocess.run(
            [executable_path, *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"OPENCLAW_STATE_DIR": str(ctx.state_dir), "NO_COLOR": "1"},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise HostError(f"`{command_name}` timed out after {_TIMEOUT_SECONDS} s. Run `openclaw doctor`.") from error
    if process.returncode:
        cause = truncate_line(redact_text(process.stderr.strip() or process.stdout)[-3000:], 500)
        raise HostError(f"`{command_name}` failed: {cause or f'exit code {process.returncode}'}")
    return process.stdout


def call_gateway_rpc(ctx: Context, method: str, /, **params: Any) -> Any:
    """Call `method` on the running gateway. `params` are visible in the process list, so they must not be private."""
    options = ["--json", "--timeout", str(_RPC_TIMEOUT_MS), "--params", json.dumps(params)]
    stdout = run_openclaw(ctx, "gateway", "call", method, *options)
    try:
        return json.loads(stdout)
    except ValueError as error:
        raise HostError(f"The gateway's response to `{method}` is not valid JSON. Run `openclaw doctor`.") from error


def patch_host_config(ctx: Context, patch: dict[str, Any]) -> None:
    """Merge `patch` into the host's config, where None deletes a key. The host validates it and follows includes."""
    # The host rejects a patch that spans an `$include`d section and another section.
    for section, value in patch.items():
        run_openclaw(ctx, "config", "patch", "--stdin", stdin=json.dumps({section: value}))


def list_host_jobs(ctx: Context) -> list[dict[str, Any]]:
    """Return all jobs of the host's scheduler, including disabled ones."""
    jobs: list[dict[str, Any]] = []
    while True:
        page = call_gateway_rpc(ctx, "cron.list", includeDisabled=True, offset=len(jobs))
        jobs += page["jobs"]
        if not page.get("hasMore"):
            return jobs


def add_command_job(
    ctx: Context, name: str, cron_expression: str, argv: Sequence[str], timeout: float, time_zone: str | None = None
) -> None:
    """Schedule `argv`, without a model call or delivery.

    `argv` appears in the process list, so it must contain no private data.
    """
    payload = {"kind": "command", "argv": argv, "timeoutSeconds": timeout}
    call_gateway_rpc(ctx, "cron.add", **_build_job(ctx, name, cron_expression, time_zone, payload, {"mode": "none"}))


def build_agent_job(
    ctx: Context,
    name: str,
    task: str,
    cron_expression: str,
    time_zone: str | None,
    channel: str,
    to: str,
    account: str | None,
) -> dict[str, Any]:
    """Build a job for `gateway.add_job` that runs `task` as an agent turn and delivers the reply only to `to`."""
    delivery = {"mode": "announce", "channel": channel, "to": to} | ({"accountId": account} if account else {})
    return _build_job(ctx, name, cron_expression, time_zone, {"kind": "agentTurn", "message": task}, delivery)


def _build_job(
    ctx: Context,
    name: str,
    cron_expression: str,
    time_zone: str | None,
    payload: dict[str, Any],
    delivery: dict[str, str],
) -> dict[str, Any]:
    return {
        "name": name,
        "agentId": ctx.agent,
        "schedule": {"kind": "cron", "expr": cron_expression} | ({"tz": time_zone} if time_zone else {}),
        "sessionTarget": "isolated",
        "wakeMode": "now",
        "payload": payload,
        "delivery": delivery,
    }


def is_module_job(job: dict[str, Any], module: str) -> bool:
    return module in job["payload"].get("argv", ())
