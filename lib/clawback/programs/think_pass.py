"""think-pass: generate a pass of proposals from new conversations."""

import click

from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.core.stdio import print_warning
from clawback.host.feed import Feed, NoTranscriptsError
from clawback.host.paths import has_history
from clawback.interface.command import add_transcript_arguments, define_command
lazy from clawback.admin.reader_context import FeatureReaderContext
lazy from clawback.autonomy.thinking import ThinkRun
lazy from clawback.conversation.planning import ReadingOptions
lazy from clawback.lessons.store import LessonStore


def _is_thinking_idle(ctx: Context) -> bool:
    return is_idle(ctx, Feed(ctx).fingerprint if has_history(ctx) else "")


@define_command("think-pass", pausable=True, skip_if=_is_thinking_idle)
@add_transcript_arguments
@click.option("--force", is_flag=True, help="Think now, even with nothing open or outside the active hours.")
def main(ctx: Context, files: tuple[str, ...], include_deleted: bool, force: bool) -> int:
    """Generate and print a pass of proposals from recent conversations: in OpenClaw's store, FILES, or stdin (-).

    It makes one model call, within the active hours, if a conversation left something open or a goal has a new plan.
    It also queues the follow-ups that are due, and offers and schedules routines, which needs no model.

    \b
    Examples:
      think-pass | route-proposals -
      think-pass --dry-run session.jsonl
    """
    try:
        feed = Feed(ctx, files, include_deleted=include_deleted)
    except NoTranscriptsError as error:
        feed = None
        print_warning(str(error))
    options = ReadingOptions(files=files, include_deleted=include_deleted, scheduled=not files)
    run = ThinkRun(
        ctx, feed, options, force, lambda: FeatureReaderContext(LessonStore(ctx).load_changes(), has_initiative=True)
    )
    return run.execute_run(feed.fingerprint if feed else "")


if __name__ == "__main__":
    main()
