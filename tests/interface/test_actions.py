"""An action through each of its interfaces: the shell, the chat and the agent tool."""

import json
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field

from clawback.core.errors import ClawbackError
from clawback.interface.actions import ActionResult, Caller, Params, Positional, build_tool_schema, define_action
from clawback.interface.chat import ChatRouter
from clawback.interface.subcommands import build_subcommand

OWNER, JOB = Caller(owner=True), Caller(trigger="cron")
GROUP = Caller("agent:main:telegram:group:-5", owner=True)


class Address(BaseModel):
    """A note for programmers, not for the agent."""

    title: str


class GreetingParams(Params):
    name: str = Field(min_length=2, description="Whom to greet.")
    remark: Annotated[str, Positional()] = ""
    tone: Literal["warm", "dry"] = "warm"


@define_action(
    command="sample greet", chat=("sample greet", "hi"), tool="sample_greet", also_for=("cron",), writes=False
)
def greet_person(ctx, params: GreetingParams, caller):
    """Greet someone."""
    text = f"{caller.interface}: {params.name}|{params.remark}|{params.tone}"
    return ActionResult(text, [{"text": text}], guidance="Smile.")


@define_action(command="sample reset", chat="sample", owner_only=True)
def reset_sample(ctx):
    """Reset."""
    return ActionResult("Reset.")


ROUTER = ChatRouter([greet_person, reset_sample])


def run_subcommand(home, declared_action, *arguments, env=None):
    return CliRunner().invoke(build_subcommand(declared_action), [*arguments, "--state-dir", str(home.state)], env=env)


def test_subcommand_has_arguments_and_options(home):
    result = run_subcommand(home, greet_person, "Zoë", "hello", "--tone", "dry")
    assert json.loads(result.stdout) == {"text": "shell: Zoë|hello|dry"}
    assert run_subcommand(home, greet_person, "Zoë", "--tone", "loud").exit_code == 2


def test_agent_shell_cannot_run_owner_only_subcommand(home):
    assert run_subcommand(home, reset_sample).exit_code == 0
    result = run_subcommand(home, reset_sample, env={"OPENCLAW_SHELL": "exec"})
    assert result.exit_code == 1 and "Only the owner" in result.stderr


@pytest.mark.parametrize("line", ["sample greet Zoë see  you", "Sample  GREET Zoë\nsee  you", "hi Zoë see  you"])
def test_chat_command_assigns_remainder_to_last_argument(ctx, line):
    assert ROUTER.run_chat_command(ctx, line, OWNER).text == "chat: Zoë|see  you|warm"


@pytest.mark.parametrize(
    ("line", "caller", "expected"),
    [
        ("hi", OWNER, r"like this: /hi NAME \[REMARK\]"),
        ("hi A", OWNER, "at least 2"),
        ("sample gret", OWNER, "Did you mean /sample greet"),
        ("hi Ada", Caller(), "Only the owner"),
        ("hi Ada", JOB, "Only the owner"),
        ("hi Ada", GROUP, "direct chat"),
        ("sample", Caller("agent:main:dashboard:incognito-1", owner=True), "incognito"),
        ("hi " + "a" * 40_000, OWNER, "the limit is 30,000"),
    ],
    ids=range(8),
)
def test_rejects_invalid_or_unauthorized_chat_command(ctx, line, caller, expected):
    with pytest.raises(ClawbackError, match=expected):
        ROUTER.run_chat_command(ctx, line, caller)


def test_tool_adds_guidance_and_runs_by_name(ctx):
    assert greet_person.call_tool(ctx, {"name": "Ada", "tone": None}, JOB).text == "tool: Ada||warm\nSmile."
    assert "tool: Ada||dry" in ROUTER.run_agent_command(ctx, 'sample_greet {"name": "Ada", "tone": "dry"}', OWNER).text
    assert '"tone"?: warm|dry' in ROUTER.run_agent_command(ctx, "help", OWNER).text
    assert "Nothing was done" in ROUTER.run_agent_command(ctx, "sample", OWNER).text


@pytest.mark.parametrize("caller", [Caller(), Caller(trigger="heartbeat"), GROUP])
def test_rejects_unauthorized_tool_call(ctx, caller):
    with pytest.raises(ClawbackError, match=r"Only the owner|direct chat"):
        ROUTER.run_agent_command(ctx, "sample_greet Ada", caller)


def test_builds_compact_tool_schema():
    class NestedParams(Params):
        tone: Literal["warm", "dry"] = "warm"
        address: Address | None = None

    assert build_tool_schema(NestedParams) == {
        "properties": {
            "tone": {"default": "warm", "enum": ["warm", "dry"], "type": "string"},
            "address": {"properties": {"title": {"type": "string"}}, "required": ["title"], "type": "object"},
        },
        "type": "object",
    }


def test_help_imports_no_subcommand():
    argv = [sys.executable, "-X", "importtime", "-m", "clawback.programs.cli", "--help"]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "install" in process.stdout and "pause" in process.stdout
    assert "..." not in process.stdout.partition("Commands:")[2]
    assert "clawback.interface.subcommands" in process.stderr
    assert "pydantic" not in process.stderr and "clawback.admin" not in process.stderr
