"""check-watches: read each watch that is due, and queue an alert for a notable reading."""

from clawback.core.context import Context
from clawback.core.idle import is_idle, is_unused
from clawback.interface.command import define_command
from clawback.interface.subcommands import IndexedGroup
lazy from clawback.watches.checking import check_watches


def _has_no_work(ctx: Context) -> bool:
    return is_unused(ctx, ctx.resolve_path("sapience/watches.json")) or is_idle(ctx)


@define_command("check-watches", pausable=True, skip_if=_has_no_work)
def check_due_watches(ctx: Context) -> int:
    """Read the watches that are due, and queue an alert for each notable reading.

    It prints `id`, `name`, `value`, and `notable` or `error` for each check. If the gateway is down it exits with 1,
    and every later run retries.

    A numeric reading is one number, such as 42, -3.5, 91% or $1,234.50. A command runs in /bin/sh, with the working
    directory and PATH that it was added with. Its text is compared without regard to case and spacing.

    \b
    Examples:
      check-watches
      check-watches add disk --command 'df --output=pcent / | tail -1' --policy above --threshold 90
      check-watches add slots --query-hint https://example.org/book --policy lacks --text "none available"
      check-watches add signups --query-hint "Yesterday's total in reports/signups.csv"
    """
    return check_watches(ctx)


main = IndexedGroup("check-watches", check_due_watches)

if __name__ == "__main__":
    main()
