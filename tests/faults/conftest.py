from contextlib import closing

import pytest

from tests.support.fault_environment import FaultEnvironment


@pytest.fixture
def environment(home, run_forked):
    environment = FaultEnvironment(home.root, run_forked, {})
    with closing(environment.plugin):
        yield environment
