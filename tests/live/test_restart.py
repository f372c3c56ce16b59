"""State across a killed gateway, which restarts without Python. A boot is slow, so one test covers all of it."""

import signal
import sys

import pytest

from clawback.config.loading import load_config
from clawback.gate.store import BACKLOG, INCIDENTS, get_gate_event_log
from clawback.host.gateway import GatewayUnavailableError, inject_context, ping_plugin, run_isolated_agent
from clawback.outbox.messages import DeliveryBatch
from clawback.outbox.store import OUTBOX, enqueue_messages, read_outbox
from tests.support.gateway.closure import CLOSING_REPLY, SAVE_RULE_CALL
from tests.support.gateway.model import Exec
from tests.support.owner import build_message
from tests.support.waiting import wait_until

CARRY_OVER_NOTE = "has not been owned"
OUTAGE_ALERT = "rules are not being enforced"


@pytest.fixture
def ctx(gateway):
    gateway.write_config({"gate": {"closure": "formal"}})
    ctx = gateway.create_context()
    for path in (OUTBOX.get_path(ctx), ctx.gateway_dir / "injections.json"):
        path.unlink(missing_ok=True)
    with INCIDENTS.edit_state(ctx) as incidents:
        incidents.open = []
    BACKLOG.get_path(ctx).unlink(missing_ok=True)
    yield ctx
    wait_until(lambda: not BACKLOG.read_state(ctx).jobs, "the gate's backlog")


def send_unacknowledged_message(gateway, ctx, message_id):
    """Send `message_id`, then reset the outbox to simulate a crash before the acknowledgement is stored."""
    enqueue_messages(ctx, [build_message(message_id, priority=4)])
    gateway.run_program("drain-deliveries")
    with OUTBOX.edit_state(ctx) as outbox:
        message = outbox.letters[str(message_id)]
        message.state = "sending"
        outbox.parcels = [DeliveryBatch(key=message.parcel, ids=[str(message_id)], route="push", leased_at=ctx.now)]


def test_restart_loses_no_state_repeats_no_message_and_reports_missing_python(gateway, ctx):
    log = get_gate_event_log(load_config(ctx).gate)
    earlier_count = len(list(log.read_records(ctx)))
    assert gateway.send_as_owner("That's wrong, you named Sydney.", Exec("ls"), "Noted.").reply == "Noted."
    gateway.model.add_script("Once only.", "Did it.")
    run_isolated_agent(ctx, "Once only.", tools=[], key="once")
    inject_context(ctx, "Still here.", key="patient")
    gateway.wait_until_idle()
    send_unacknowledged_message(gateway, ctx, 20)

    gateway.stop_process(signal.SIGKILL)
    with pytest.raises(GatewayUnavailableError):
        ping_plugin(ctx)
    enqueue_messages(ctx, [build_message(21, priority=4)])
    assert gateway.run_program("drain-deliveries", check=False).returncode == 1
    gateway.update_installation(python="/renamed/bin/python")
    gateway.start_process()

    for _ in range(2):
        gateway.run_program("drain-deliveries")
    texts = [text for text in gateway.telegram.list_sent_texts() if OUTAGE_ALERT not in text]
    assert [text.split("\n")[0].split()[-1] for text in texts] == ["Noted.", "20", "21"]
    assert {message.state for message in read_outbox(ctx).letters.values()} == {"told"}
    assert run_isolated_agent(ctx, "Once only.", tools=[], key="once").text == "Did it."

    # Without Python, every turn still gets its reply, the hook logs the fault once, and the owner is alerted.
    for index in range(2):
        gateway.send_to_group("/new")
        assert gateway.send_to_group(f"Are you there, number {index}?", "Yes.").reply == "Yes."
    assert gateway.log.count("[clawback-sweep] cannot start /renamed/bin/python") == 1
    gateway.telegram.wait_for_text(OUTAGE_ALERT, timeout=120)
    gateway.update_installation(python=sys.executable)
    gateway.send_to_group("Start the programs.")
    gateway.wait_until_idle()

    stranger_turn = gateway.send_as_stranger("A guest says hello.", "Hello, guest.")
    assert stranger_turn.reply == "Hello, guest." and CARRY_OVER_NOTE not in stranger_turn.requests[0].text
    prompt = gateway.send_as_owner("So which city is it?", SAVE_RULE_CALL, CLOSING_REPLY).requests[0].text
    assert CARRY_OVER_NOTE in prompt
    assert "Still here." in prompt
    events = [record.event for record in log.read_records(ctx)][earlier_count:]
    assert events == ["mistake_opened", "gate_carry_over", "mistake_closed"]
    gateway.telegram.wait_for_text("Clawback runs again", timeout=120)
    assert len(gateway.telegram.wait_for_text(OUTAGE_ALERT)) == 1
