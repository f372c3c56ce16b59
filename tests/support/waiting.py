"""Polling for a condition that another process makes true."""

import time


def wait_until(condition, description="the condition", timeout=60):
    """Return the first truthy value of `condition()`, or fail the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s waiting for {description}."
        time.sleep(0.05)
    return value
