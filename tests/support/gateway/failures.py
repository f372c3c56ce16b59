"""A turn with a failing command, and the texts that the context hook adds to the system prompt."""

import uuid

from tests.support.gateway.model import Exec

NOTE, REMINDER = "**Pending triage:**", "Keep your own notes as usual"


def run_failing_turn(gateway, send_message):
    """Run a missing program with a unique name. Return the turn, and a predicate for whether the failure is logged."""
    program = "tool" + "".join(chr(ord("g") + int(digit, 16)) for digit in uuid.uuid4().hex[:8])
    turn = send_message(f"Please run {program}.", Exec(f"{program} --all"), "It is missing.")
    assert turn.reply == "It is missing."
    log_path = gateway.workspace / ".learnings" / "ERRORS.md"
    return turn, lambda: log_path.exists() and program in log_path.read_text()
