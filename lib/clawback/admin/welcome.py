"""Queue and format the welcome message, which summarizes the lessons extracted at the first install."""

from datetime import timedelta

from clawback.admin.job_runs import JOB_RUNS
from clawback.core.context import Context
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.lessons.lesson import OWNER_STATED_KINDS, Lesson, rank_lessons
from clawback.lessons.store import LessonStore
from clawback.outbox.store import OUTBOX, edit_outbox, enqueue_notice
from clawback.text.formatting import format_count
from clawback.text.markdown import escape_inline
from clawback.text.redaction import redact_line

_READER_TIMEOUT = timedelta(hours=1)
_MAX_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_CHARS = 140


def request_welcome(ctx: Context) -> None:
    with edit_outbox(ctx) as outbox:
        outbox.welcome_requested_at = ctx.now
    queue_welcome_if_due(ctx)


def queue_welcome_if_due(ctx: Context) -> None:
    """Queue the requested welcome message after each agent's first scheduled `ace-learn`, or `_READER_TIMEOUT`."""
    if not (requested_at := OUTBOX.read_state(ctx).welcome_requested_at):
        return
    installation = INSTALLATION.read_state(ctx)
    agents = list({agent.workspace: agent for agent in (*list_served_agents(ctx, installation), ctx)}.values())
    runs = [JOB_RUNS.read_state(agent).jobs.get("ace-learn") for agent in agents]
    is_history_read = all(run and run.ended and run.started > requested_at for run in runs)
    if is_history_read or installation.scheduler == "none" or ctx.now - requested_at >= _READER_TIMEOUT:
        lessons = [lesson for agent in agents for lesson in LessonStore(agent).load_changes().list_live_lessons()]
        enqueue_notice(ctx, "welcome", format_welcome(lessons), kind="alert")
        with edit_outbox(ctx) as outbox:
            outbox.welcome_requested_at = None


def format_welcome(lessons: list[Lesson]) -> str:
    """Return the welcome message with examples from `lessons`, owner-stated kinds first."""
    ranked_lessons = sorted(rank_lessons(lessons), key=lambda lesson: lesson.kind not in OWNER_STATED_KINDS)
    if not (texts := list(dict.fromkeys(lesson.text for lesson in ranked_lessons))):
        return "Clawback is on: from now on I remember your corrections and what works. To see them: /clawback lessons"
    examples = [f"- {escape_inline(redact_line(text, _MAX_EXAMPLE_CHARS))}" for text in texts[:_MAX_EXAMPLE_COUNT]]
    heading = f"Clawback is on, and has learned {format_count(len(texts), 'thing')} from our history"
    heading += ", such as:" if len(texts) > len(examples) else ":"
    return "\n".join([heading, *examples, "To see or change them: /clawback lessons"])
