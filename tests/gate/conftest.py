import pytest

from tests.support.gate import GateClient


@pytest.fixture
def client(home):
    return GateClient(home)
