"""propose-skill: find repeated work as evidence for a skill, and manage the skill proposals."""

from clawback.core.context import Context
from clawback.host.feed import Feed
from clawback.interface.command import add_transcript_arguments, define_command
from clawback.interface.subcommands import IndexedGroup
lazy from clawback.skills.actions import close_installed_proposals
lazy from clawback.skills.routines import print_file_routines, update_routines


@define_command("propose-skill", pausable=True, skip_if=lambda ctx: Feed(ctx, cursor_name=ctx.program).is_idle())
@add_transcript_arguments
def find_repeated_work(ctx: Context, files: tuple[str, ...], include_deleted: bool) -> int:
    """Find sequences of tool calls that recur across conversations, as evidence for a skill. It calls no model.

    Only the owner's turns that read no skill count. With FILES it reads those transcripts instead, and stores nothing.

    Proposals are compared with the skills in `skills/` and `.agents/skills/`, the host's skill directories,
    and `skillsDirs`. A proposal becomes `installed` once a skill with its name appears.

    \b
    Examples:
      propose-skill
      propose-skill old-sessions/*.jsonl
      propose-skill list
      propose-skill update "Weekly report" declined
    """
    feed = Feed(ctx, files, cursor_name=ctx.program, include_deleted=include_deleted)
    if files:
        print_file_routines(ctx, feed)
    else:
        update_routines(ctx, feed)
        close_installed_proposals(ctx)
    feed.report_problems()
    return 1 if feed.read_errors else 0


main = IndexedGroup("propose-skill", find_repeated_work)

if __name__ == "__main__":
    main()
