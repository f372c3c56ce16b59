"""drain-deliveries: deliver the outbox's queued messages to the owner."""

from clawback.core.context import Context
from clawback.core.files import read_bytes
from clawback.core.idle import is_idle
from clawback.interface.command import define_command
lazy from clawback.admin.migration import merge_sapience_outbox
lazy from clawback.admin.welcome import queue_welcome_if_due
lazy from clawback.autonomy.trust import is_act_allowed
lazy from clawback.outbox.delivery import DeliveryHooks, deliver_messages


def _get_input_digest(ctx: Context) -> str:
    """Return the byte offset of the last `state_recovered` or `entry_unreadable` event, as a string."""
    event_log_bytes = read_bytes(ctx.private_dir / "events.jsonl")
    return str(max(map(event_log_bytes.rfind, (b'"state_recovered"', b'"entry_unreadable"'))))


@define_command("drain-deliveries", pausable=True, skip_if=lambda ctx: is_idle(ctx, _get_input_digest(ctx)))
def main(ctx: Context) -> int:
    """Deliver the messages in the outbox: before the owner's next turn, or straight to their channel.

    It prints a line for each message, with its id, kind, priority, route and text. A message that cannot be delivered
    stays queued for the next run, and the exit code is 1. It calls no model.

    \b
    Examples:
      drain-deliveries
      drain-deliveries --dry-run
    """
    hooks = DeliveryHooks(merge_sapience_outbox, queue_welcome_if_due, is_act_allowed)
    return deliver_messages(ctx, hooks, _get_input_digest(ctx))


if __name__ == "__main__":
    main()
