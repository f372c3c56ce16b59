import pytest

from clawback.core.errors import ClawbackError
from clawback.host.paths import (
    get_agent_workspace,
    get_database_path,
    get_default_agent,
    get_default_state_dir,
    get_sessions_dir,
)
from tests.support.host_config import write_host_config
from tests.support.transcripts import Transcript


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ".openclaw"),
        ({"OPENCLAW_STATE_DIR": "~/state", "OPENCLAW_HOME": "~/svc"}, "state"),
        ({"OPENCLAW_PROFILE": "work"}, ".openclaw-work"),
        ({"OPENCLAW_HOME": "~/svc"}, "svc/.openclaw"),
        ({"OPENCLAW_HOME": "~/ace"}, "ace"),
        ({"OPENCLAW_HOME": "undefined"}, ".openclaw"),
    ],
)
def test_resolves_state_dir_from_environment(home, monkeypatch, variables, expected):
    (home.root / "ace" / "agents").mkdir(parents=True)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_default_state_dir() == home.root / expected


@pytest.mark.parametrize(
    ("agents", "agent", "expected"),
    [
        ("{}", "main", ".openclaw/workspace"),
        ("{defaults: {workspace: '~/ws'}}", "main", "ws"),
        ("{entries: {main: {}, ops: {}}}", "main", ".openclaw/workspace-main"),
        ("{entries: {main: {default: true}, ops: {}}, defaults: {workspace: '~/ws'}}", "ops", "ws/ops"),
        ("{ownership: 'explicit', entries: {main: {default: true}, ops: {}}}", "main", ".openclaw/workspace-main"),
        ("{entries: {main: {}, ops: {}}, defaults: {systemAgent: {agentId: 'ops'}}}", "ops", ".openclaw/workspace-ops"),
        ("{list: [{id: 'main'}, {id: 'ops'}]}", "main", ".openclaw/workspace"),
        ("{$include: ['a.json5'], entries: {main: {}}}", "ops", "included"),
    ],
)
def test_resolves_workspace_from_host_config(home, agents, agent, expected):
    (home.state / "a.json5").write_text("{entries: {ops: {workspace: '${HOME}/included'}}}")
    (home.state / "openclaw.json").write_text(f"// comment\n{{agents: {agents},}}")
    assert get_agent_workspace(home.state, agent) == home.root / expected


def test_error_names_unset_path_variable(home):
    write_host_config(home, agents={"defaults": {"workspace": "${PROJECT_ROOT}/ws"}})
    with pytest.raises(ClawbackError, match="needs PROJECT_ROOT"):
        get_agent_workspace(home.state, "main")


def test_reads_workspace_variable_from_env_file(home):
    (home.state / ".env").write_text("OPENCLAW_WORKSPACE_DIR=~/elsewhere\n")
    assert get_agent_workspace(home.state, "main") == home.root / "elsewhere"


@pytest.mark.parametrize(("system_agent", "expected"), [("Ops", "ops"), ("removed", "main")])
def test_default_agent_is_system_agent(home, system_agent, expected):
    write_host_config(
        home, agents={"entries": {"main": {}, "ops": {}}, "defaults": {"systemAgent": {"agentId": system_agent}}}
    )
    assert get_default_agent(home.state) == expected


@pytest.mark.parametrize(
    ("store", "expected_database", "expected_directory"),
    [
        (
            "~/s/agents/{agentId}/sessions/sessions.json",
            "s/agents/ops/agent/openclaw-agent.sqlite",
            "s/agents/ops/sessions",
        ),
        ("~/s/{agentId}/sessions.json", "s/ops/openclaw-agent.sqlite", "s/ops"),
        ("~/s/{agentId}.json", "s/ops.sqlite", "s"),
        ("~/s/all.sqlite", "s/all.sqlite", "s"),
        ("~/s/shared.json", "s/shared.ops.sqlite", "s"),
    ],
)
def test_session_store_selects_database(home, store, expected_database, expected_directory):
    (home.root / "s").mkdir()
    (home.root / "s/shared.ops.sqlite").touch()
    write_host_config(home, session={"store": store})
    assert get_database_path(home.state, "ops") == home.root / expected_database
    assert get_sessions_dir(home.state, "ops") == home.root / expected_directory


def test_filters_shared_store_by_agent(home):
    for agent in ("main", "ops"):
        Transcript(f"of-{agent}", key=f"agent:{agent}:main").add_request(f"For {agent}.").add_reply().write_sqlite(
            home.state
        )
    write_host_config(home, session={"store": str(get_database_path(home.state, "main"))})
    for agent in ("main", "ops"):
        assert [turn["request"] for turn in home.run_program("read-sessions", "--agent", agent).lines] == [
            f"For {agent}."
        ]


def test_demo_ignores_configured_store(home):
    write_host_config(home, session={"store": "~/store/{agentId}/sessions.json"})
    home.env["OPENCLAW_CONFIG_PATH"] = str(home.state / "openclaw.json")
    assert home.run_program("clawback", "demo").lines[0]["turns"] > 0
    assert not (home.root / "store").exists()
