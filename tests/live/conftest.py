"""Fixtures that boot the real host."""

import os
import threading
from pathlib import Path

import pytest

from tests.support.gateway.driver import Gateway
from tests.support.stub_programs import StubPrograms

NO_HOST_MESSAGE = (
    "No OpenClaw to test against. With Node.js 26 on PATH, run `npm install --prefix DIR openclaw@2026.9.6` "
    "and set CLAWBACK_TEST_HOST=DIR/node_modules/.bin/openclaw."
)


@pytest.fixture(scope="session")
def host():
    """The `openclaw` executable."""
    if path := os.environ.get("CLAWBACK_TEST_HOST"):
        return Path(path).absolute()
    if os.environ.get("CI") == "true":
        pytest.fail(NO_HOST_MESSAGE)
    pytest.skip(NO_HOST_MESSAGE)


@pytest.fixture(scope="session")
def shared_gateway(host):
    with Gateway.create_temporary(host) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway, request):
    """The running gateway that most tests share, with the plugin and the hooks."""
    shared_gateway.start_process()
    if "stub_programs" not in request.fixturenames:
        shared_gateway.warm_up_programs()
    log_length = len(shared_gateway.log)
    yield shared_gateway
    print(shared_gateway.log[log_length:])  # pytest shows it if the test has failed
    shared_gateway.reset_state()


@pytest.fixture
def gateway_to_stop(gateway):
    """Return the shared gateway for a test that stops it. Such tests are ordered after the others."""
    return gateway


@pytest.fixture(scope="module")
def bare_gateway(host, shared_gateway):
    """A gateway without Clawback that is not started, for a module that does not use the shared one."""
    shared_gateway.release_lock()
    with Gateway.create_temporary(host, is_installed=False) as gateway:
        yield gateway


@pytest.fixture
def ctx(gateway):
    return gateway.create_context()


@pytest.fixture
def stub_programs(gateway, tmp_path):
    """Make the plugin start stubs in place of Clawback's programs."""
    stub_programs = StubPrograms(tmp_path)
    gateway.update_installation(python=str(stub_programs.python))
    return stub_programs


@pytest.fixture
def blocking_step(gateway):
    """A model step that returns only when the test has ended."""
    test_ended = threading.Event()
    yield lambda _: test_ended.wait(120) and "Too late."
    test_ended.set()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send every test that needs a gateway to one worker, in the order that needs the fewest boots."""
    items.sort(key=lambda item: ("bare_gateway" in item.fixturenames, "gateway_to_stop" in item.fixturenames))
    for item in items:
        if "host" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("gateway"))
