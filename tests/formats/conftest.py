from tests.faults.conftest import environment  # noqa: F401
