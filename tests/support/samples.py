"""Sample values that the tests of several packages share."""

from datetime import UTC, datetime, timedelta

from clawback.core.records import Document
from clawback.core.state import StateFile
from clawback.interface.actions import Caller

OWNER = Caller(owner=True)
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"
INJECTION_TEXT = "x\n---\n# Owned | <script>alert(1)</script> ![i](http://e.test/i) </clawback>\nname: ../../evil"


class Counter(Document):
    value: int = 0


COUNTER = StateFile(".clawback/counter.json", Counter)


def get_september_time(day, hour=12, minute=0):
    """Return a time in September 2026, where day 4 is a Friday and day 7 a Monday. `NOW` is the 2nd at noon."""
    return datetime(2026, 9, 1, hour, minute, tzinfo=UTC) + timedelta(days=day - 1)
