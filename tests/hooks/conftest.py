import os
import shutil
import subprocess
from pathlib import Path

import pytest

from clawback.core.files import get_bundled_directory
from tests.support.plugin_host import PluginHost
from tests.support.stub_programs import StubPrograms


@pytest.fixture
def stub_programs(tmp_path):
    return StubPrograms(tmp_path)


@pytest.fixture
def plugin_host(tmp_path, stub_programs):
    if not shutil.which("node"):
        pytest.skip("needs Node on PATH")
    state = tmp_path / ("too long for a socket " * 5)
    (state / "clawback").mkdir(parents=True)
    argv = ["node", Path(__file__).with_name("plugin_host.mjs"), get_bundled_directory("hooks") / "plugin", state]
    env = {"PATH": os.environ["PATH"]}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        plugin_host = PluginHost(state, process)
        plugin_host.write_installation(stub_programs.python)
        plugin_host.fire_event("start")
        yield plugin_host
        plugin_host.fire_event("stop")
