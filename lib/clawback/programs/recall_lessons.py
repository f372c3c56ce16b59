"""`recall-lessons`: read prompts and tool results, and print the matching lessons."""

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.stdio import print_warning
from clawback.interface.command import define_command, format_error
from clawback.interface.line_server import serve_requests
from clawback.lessons.recall import EMPTY_ANSWER, RecallService


@define_command("recall-lessons", standalone=True)
def main(ctx: Context) -> None:
    """Answer each JSON line on stdin with the lessons that apply, until stdin closes.

    \b
    A request has at most 64 MB, with `event`, `session`, `owner` and these fields:
      prompt       text
      tool_result  tool, args, result: {content, details}, is_error
      tool_call    tool, args; sent after a response with `deferred`

    \b
    A response echoes the request's `id`, and has:
      lessons  the hint, as a list of {id, text}
      message  the same lessons as text for this turn, within lessons.recallChars
      brief    for a prompt, the text for the system context; empty outside private runs
      error    why the request could not be answered

    \b
    Example:
      echo '{"event": "prompt", "session": "agent:main:main", "owner": true, "text": "Deploy the site"}' |
        recall-lessons
    """
    recall_service = RecallService(ctx)
    try:
        recall_service.load_state()
    except (ClawbackError, OSError) as error:
        print_warning(format_error(error))
    event_types = ("prompt", "tool_call", "tool_result")
    serve_requests(
        ctx,
        recall_service.answer_request,
        events=event_types,
        default_response=EMPTY_ANSWER,
        after_response=recall_service.save_pending_state,
    )


if __name__ == "__main__":
    main()
