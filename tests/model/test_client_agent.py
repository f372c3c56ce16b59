import pytest
from pydantic import BaseModel

from clawback.host.gateway import ProviderError
from clawback.model.budget import get_remaining_tokens
from clawback.model.client import MIN_RUN_TOKENS, run_agent
from clawback.model.errors import InputFailedError


class Reply(BaseModel):
    status: str = ""


def run_task(ctx):
    return run_agent(ctx, "Do the task.", Reply, tools=["read"], key="task", timeout=5, purpose="act")


def test_reserves_tokens_during_run_and_charges_usage(ctx, runner):
    initial_tokens, reserved_tokens = get_remaining_tokens(ctx), []
    runner.reply = lambda _: reserved_tokens.append(initial_tokens - get_remaining_tokens(ctx)) or {"status": "done"}
    assert run_task(ctx).status == "done"
    assert reserved_tokens[0] > MIN_RUN_TOKENS
    assert initial_tokens - get_remaining_tokens(ctx) == 100


@pytest.mark.parametrize(
    ("reply", "error", "charged_tokens"),
    [("No JSON.", InputFailedError, 100), ({"error": "no credit", "kind": "provider"}, ProviderError, 0)],
)
def test_failed_run_releases_reservation(ctx, runner, reply, error, charged_tokens):
    initial_tokens, runner.reply = get_remaining_tokens(ctx), lambda _: reply
    with pytest.raises(error):
        run_task(ctx)
    assert initial_tokens - get_remaining_tokens(ctx) == charged_tokens
