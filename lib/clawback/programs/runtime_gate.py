"""`runtime-gate`: read the events of turns and write verdicts. The rule subcommands are in `gate/actions.py`."""

from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.core.stdio import emit_result
from clawback.interface.command import define_command
from clawback.interface.subcommands import IndexedGroup
lazy from clawback.config.loading import use_last_good_config
lazy from clawback.gate.backlog import BacklogWorker, deliver_notices, process_backlog
lazy from clawback.gate.service import DEFAULT_RESPONSE, GATE_EVENTS, Gate
lazy from clawback.interface import line_server


@define_command("runtime-gate catch-up", pausable=True, skip_if=is_idle)
def run_catch_up(ctx: Context) -> int:
    """Apply the rules that the reader drafted, and process the jobs that turns have queued. It runs automatically."""
    use_last_good_config(ctx)
    outcomes = []
    for kind, job_id, outcome in process_backlog(ctx):
        outcomes.append(outcome)
        emit_result(ctx, {"id": job_id, "kind": kind, "outcome": outcome}, f"{kind} {job_id}: {outcome}")
    if outcomes:
        deliver_notices(ctx)
    return int("postponed" in outcomes or "abandoned" in outcomes)


@define_command("runtime-gate", standalone=True)
def serve_requests(ctx: Context) -> None:
    """Answer each event of a turn on stdin with a verdict, one JSON line for each, until stdin closes.

    \b
    A request has `event`, `session` and these fields:
      user_message  owner, text
      tool_call     tool, args
      tool_result   owner, tool, args, result: {content, details}, is_error
      finalize      text, can_revise
      sending       text, draft

    The plugin adds run, trigger, group, sender, cwd, call_id and fresh. Without `run`, an event belongs to the latest
    turn of its session. A response has `open` (the session has an open incident), `action` and `message`, and echoes
    the request's `id`. An invalid request or an internal error gives `pass` with `error`.

    \b
    Actions besides pass:
      block    refuse the call; message is the reason
      confirm  ask the owner to approve the call, with message
      steer    add message to the prompt or the result, or after the reply
      revise   withhold the reply, and send message to the agent

    \b
    Examples:
      echo '{"event": "user_message", "session": "s", "owner": true, "text": "That is wrong."}' | runtime-gate
      runtime-gate add-rule "Never push to main."
    """
    gate, worker = Gate(ctx), BacklogWorker(ctx)

    def run_deferred_work() -> None:
        gate.run_deferred_work()
        worker.start_if_needed()

    line_server.serve_requests(
        ctx,
        gate.handle_request,
        events=GATE_EVENTS,
        default_response=DEFAULT_RESPONSE,
        after_response=run_deferred_work,
    )
    gate.sync_state()
    worker.wait_for_completion()


main = IndexedGroup("runtime-gate", serve_requests, commands=[run_catch_up])

if __name__ == "__main__":
    main()
