"""`read-sessions`: print the turns of transcripts."""

from datetime import datetime

import click

from clawback.core.context import Context
from clawback.core.stdio import emit_json, is_json_output, print_stderr, print_stdout
from clawback.evidence.credentials import redact_credentials
from clawback.host.assembly import serialize_turn
from clawback.host.feed import Feed
from clawback.interface.command import IsoTime, add_transcript_arguments, define_command
from clawback.text.formatting import format_count
from clawback.text.redaction import redact_line
from clawback.turns import Turn


@define_command("read-sessions", writes=False)
@add_transcript_arguments
@click.option("--since", type=IsoTime(), help="Only turns that ended at or after this time.")
def main(ctx: Context, files: tuple[str, ...], include_deleted: bool, since: datetime | None) -> int:
    """Print an agent's turns, whole and with secrets redacted: from OpenClaw's store, from FILES, or from stdin (-).

    \b
    Each JSON line is one turn:
      id, session, session_key   the request's event id, and the host's session id and key
      conversation               the session id, plus `#` and the id of the last reset
      speaker                    owner, other, cron, heartbeat, subagent or system
      sender, sender_name        who wrote the request
      chat, channel              direct or group, and the channel's name
      external                   the request derives from outside content
      started, ended, cwd, model times are in UTC
      request, answer            without the host's envelope; the text after the last call
      steps                      each has a kind: thinking, text, call, error or aborted;
                                 a call has id, tool, args, result, is_error and details

    \b
    Examples:
      read-sessions --since 2027-01-01
      read-sessions old-session.jsonl | sweep-errors -
    """
    feed = Feed(ctx, files, include_deleted=include_deleted)
    turn_count, conversations = 0, set()
    for turn in redact_credentials(feed.iter_turns(since=since.timestamp() if since and not files else 0)):
        if since is None or turn.ended >= since:
            turn_count += 1
            conversations.add(turn.conversation)
            if is_json_output(ctx):
                emit_json(serialize_turn(turn))
            else:
                print_stdout(_format_turn(turn))
    feed.report_problems()
    print_stderr(f"Read {format_count(turn_count, 'turn')} of {format_count(len(conversations), 'conversation')}.")
    return 1 if feed.read_errors else 0


def _format_turn(turn: Turn) -> str:
    lines = [f"{turn.started:%Y-%m-%d %H:%M}  {turn.session_key or turn.session}"]
    lines.append(f"  {turn.speaker}: {redact_line(turn.request, 100)}")
    if calls := turn.calls:
        lines.append(f"  {format_count(len(calls), 'call')}: {', '.join(dict.fromkeys(call.tool for call in calls))}")
    if answer := turn.answer:
        lines.append(f"  agent: {redact_line(answer, 100)}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
