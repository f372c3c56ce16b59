"""route-proposals: convert passes to routing decisions, actions and outbox messages."""

import click

from clawback.autonomy.presence import mark_router_present
from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.interface.command import define_command
lazy from clawback.admin.migration import merge_sapience_routing
lazy from clawback.autonomy.audits import run_audit
lazy from clawback.autonomy.routing import route_files, route_new_passes


def _is_routing_idle(ctx: Context) -> bool:
    mark_router_present(ctx)  # Without this, `think-pass` would deliver its items directly.
    return is_idle(ctx)


@define_command("route-proposals", pausable=True, skip_if=_is_routing_idle)
@click.argument("files", nargs=-1)
@click.option("--audit", metavar="NAME", help="Run this accepted audit now, as its weekly job does.")
def main(ctx: Context, files: tuple[str, ...], audit: str | None) -> int:
    """Route the passes that are new in proposals.jsonl, in FILES, or on stdin (-).

    It prints a line for each item, with `id`, `pass_id`, `type`, `domain`, `action_class`, `tier`, `reasons` and
    `fate`. The fate is queued; suppressed as repeat, dismissed, expired or refuted; known from an earlier run; or for
    an act planned, done, failed, unknown or handed_over.

    A pass is routed once, however often it is read. With no FILES, passes wait for the active hours. An invalid line,
    or an item of more than 8,000 characters, is reported and skipped.

    \b
    Examples:
      route-proposals
      think-pass | route-proposals -
      route-proposals --dry-run passes.jsonl
    """
    if audit is not None:
        if files:
            raise click.UsageError("--audit and FILES are mutually exclusive.")
        return run_audit(ctx, audit)
    mark_router_present(ctx)
    return route_files(ctx, files, merge_sapience_routing) if files else route_new_passes(ctx, merge_sapience_routing)


if __name__ == "__main__":
    main()
