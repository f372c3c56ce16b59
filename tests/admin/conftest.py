import signal
from contextlib import closing

import pytest

from tests.support.installation import HealthyInstall, InstallEnvironment


@pytest.fixture
def sigterm_handler():
    """Restore the handler that a command installs in the test's process."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.fixture
def install_environment(home, fake_process, monkeypatch, sigterm_handler):
    return InstallEnvironment(home, fake_process, monkeypatch)


@pytest.fixture
def healthy_install(home, fake_process, monkeypatch, sigterm_handler):
    install = HealthyInstall(home, fake_process, monkeypatch)
    with closing(install.plugin):
        yield install
