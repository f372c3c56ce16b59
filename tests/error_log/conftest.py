import pytest

from clawback.error_log.layout import get_page_path
from clawback.error_log.store import create_error_log


@pytest.fixture
def errors_path(ctx):
    """The path of ERRORS.md in a new `.learnings/` directory."""
    create_error_log(ctx)
    return get_page_path(ctx, "ERR")
