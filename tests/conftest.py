import json
import signal
from contextlib import closing

import pytest
from hypothesis import settings

from tests.support.chat import OWNER, call_tool
from tests.support.forks import start_fork_server
from tests.support.home import NOW, Home, isolate_environment
from tests.support.initiative import FakeAgentPlugin
from tests.support.owner import FakePlugin, SimulatedOwner

# A background process ignores SIGINT, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A scratch home directory with an empty state directory, isolated from the real one."""
    isolate_environment(monkeypatch, tmp_path)
    return Home(tmp_path)


@pytest.fixture
def ctx(home):
    return home.create_context()


@pytest.fixture(scope="session")
def run_forked():
    """A function that runs programs in forks of a preloaded process, with injected faults. See `start_fork_server`."""
    with start_fork_server() as run:
        yield run


@pytest.fixture
def use_fork_server(home, run_forked):
    """Make `home.run_program` use the fork server, except for a run with its own `env`."""
    home.forked = run_forked


@pytest.fixture
def run_in_process(home):
    """A function that runs a program in this process, and returns its JSON output lines."""
    return lambda program, now=NOW, *arguments, code=0: home.call_program(program, *arguments, now=now, code=code).lines


@pytest.fixture
def call_agent_tool(home):
    """A function that calls an agent tool, by default in the owner's turn."""

    def invoke_tool(tool, /, now=NOW, caller=OWNER, **args):
        return call_tool(home.create_context(now=now), tool, args, caller)

    return invoke_tool


@pytest.fixture
def plugin(home):
    home.write_config({"activeHours": {"timezone": "UTC"}, "model": {"retryWaitSeconds": 0}})
    with closing(FakePlugin(home)) as plugin:
        yield plugin


@pytest.fixture
def runner(home):
    with closing(FakeAgentPlugin(home)) as runner:
        yield runner


@pytest.fixture
def owner(home, plugin, run_in_process):
    return SimulatedOwner(home, run_in_process, NOW, plugin)


@pytest.fixture
def work_ctx(home, plugin):
    """Add a second agent, `work`, to the host's config, and return its context."""
    agents = {"list": [{"id": "main"}, {"id": "work", "workspace": str(home.root / "work")}]}
    config = {"commands": {"ownerAllowFrom": ["telegram:1001"]}, "agents": agents}
    (home.state / "openclaw.json").write_text(json.dumps(config))
    return home.create_context(agent="work")
