"""track-goals: turn the inbox into goals, and queue their weekly statuses."""

from clawback.core.context import Context
from clawback.core.idle import is_idle, is_unused
from clawback.interface.command import define_command
from clawback.interface.subcommands import IndexedGroup
lazy from clawback.admin.migration import read_sapience_inbox_offset
lazy from clawback.goals.tracking import track_goals


def _has_no_work(ctx: Context) -> bool:
    return is_unused(ctx, ctx.resolve_path("goals")) or is_idle(ctx)


@define_command("track-goals", pausable=True, skip_if=_has_no_work)
def run_tracking(ctx: Context) -> None:
    """Turn new lines of goals/inbox.md into goals, and queue each active goal's weekly status. It calls no model.

    It prints `type`, `goal_id` and `text` for each `goal_created`, `goal_reworded` and `status_delivered` (queued).
    After an outage each goal gets one status. A goal's skill that was edited by hand is kept in goals/withdrawn/
    while the goal is not open.

    \b
    Examples:
      track-goals
      track-goals add "Get the newsletter to 1,000 readers"
      track-goals list
    """
    track_goals(ctx, lambda: read_sapience_inbox_offset(ctx))


main = IndexedGroup("track-goals", run_tracking)

if __name__ == "__main__":
    main()
