"""take-feedback: update trust scores from owner messages."""

import click

from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.host.feed import Feed
from clawback.interface.command import add_transcript_arguments, define_command
lazy from clawback.admin.reader_context import FeatureReaderContext
lazy from clawback.autonomy.feedback import take_feedback
lazy from clawback.conversation.planning import ReadingOptions
lazy from clawback.lessons.store import LessonStore


def _get_idle_record_name(ctx: Context, read_all: bool) -> str:
    return f"take-feedback.{ctx.agent}.{'all' if read_all else 'replies'}"


def _is_feedback_idle(ctx: Context, read_all: bool) -> bool:
    return is_idle(ctx, Feed(ctx).fingerprint, name=_get_idle_record_name(ctx, read_all))


@define_command("take-feedback", pausable=True, skip_if=_is_feedback_idle, idle_options=["read_all"])
@add_transcript_arguments
@click.option("--read-all", is_flag=True, help="Have the model read every new message now, not only the replies.")
def main(ctx: Context, files: tuple[str, ...], include_deleted: bool, read_all: bool) -> int:
    """Update trust scores from owner messages: in OpenClaw's store, in FILES, or on stdin (-).

    It prints a line for each piece of feedback, with `type`, `source` and `session`, and where they apply
    `proposal_id`, `domain`, `action_class`, `tier` and `confidence`.

    A message counts once, however often it is read. The plugin runs it after each of the owner's turns, and routing
    runs it with --read-all before each act.

    \b
    Examples:
      take-feedback --read-all
      take-feedback session.jsonl
    """
    feed = Feed(ctx, files, cursor_name=ctx.program, include_deleted=include_deleted)
    return take_feedback(
        ctx,
        feed,
        ReadingOptions(files) if files else ReadingOptions(include_deleted=include_deleted, scheduled=True),
        lambda: FeatureReaderContext(LessonStore(ctx), has_feedback=bool(files)),
        read_all=read_all,
        record_name=_get_idle_record_name(ctx, read_all),
    )


if __name__ == "__main__":
    main()
