"""`clawback lessons forget`: the one caller of each store's `delete_conversation`."""

import click

from clawback.admin.job_runs import JOB_LOG
from clawback.autonomy import acts, feedback, follow_ups, guidance, hypotheses, proposals, routines
from clawback.conversation import results as reader_results
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock
from clawback.core.state import CORRUPT_INFIX
from clawback.core.stdio import emit_result, print_stderr
from clawback.dreaming import store as dream_store
from clawback.error_log import store as error_log_store
from clawback.error_log.ledger import FAILURE_LEDGER
from clawback.gate import store as gate_store
from clawback.host.feed import Feed
from clawback.host.paths import has_history
from clawback.interface.command import define_command
from clawback.lessons import store as lesson_store
from clawback.lessons.blocks import sync_promoted_line
from clawback.lessons.editing import erase_held_questions, import_views
from clawback.lessons.publishing import update_views
from clawback.lessons.store import LessonStore
from clawback.outbox import store as outbox_store
from clawback.skills import store as skill_store
from clawback.text.formatting import format_count, format_suggestion
from clawback.turns import Turn

type IdsByOperation = dict[str, list[str]]


@define_command("clawback lessons forget", standalone=True)
@click.argument("conversation")
def forget_conversation(ctx: Context, conversation: str) -> None:
    """Erase all that was learned from CONVERSATION, and never learn from it again. This cannot be undone.

    CONVERSATION is an id from `clawback lessons show` or `read-sessions`. If it is still going on, learning
    resumes after `/new`. OpenClaw's own transcript is not touched.
    """
    store, turns = LessonStore(ctx).load_changes(), _read_turns(ctx, conversation)
    if not turns:
        _require_known_conversation(store, conversation)
    ids_by_operation = _delete_lessons(store, conversation, turns)
    ids_by_operation["log"] = error_log_store.delete_conversation(ctx, conversation)
    dream_store.delete_conversation(store, conversation)
    reader_results.delete_conversation(ctx, conversation)
    ids_by_operation["rule"] = gate_store.delete_conversation(ctx, turns)
    ids_by_operation |= _delete_initiative_records(ctx, conversation, turns)
    skill_store.delete_conversation(ctx, conversation)
    if not ctx.dry_run:
        _delete_derived_files(ctx, conversation)
    for operation, record_ids in ids_by_operation.items():
        for record_id in record_ids:
            emit_result(ctx, {"op": operation, "id": record_id}, f"{operation:<13}  {record_id}")
    update_views(store)

    erase_verb, keep_verb = ("Would erase", "keep") if ctx.dry_run else ("Erased", "kept")
    summary = f"{erase_verb} {format_count(len(ids_by_operation['erase']), 'lesson')}"
    if kept_count := len(ids_by_operation["drop-evidence"]):
        summary += f", and {keep_verb} {kept_count:,} with evidence from elsewhere"
    if ctx.dry_run:
        print_stderr("This was a dry run: nothing was written.")
    print_stderr(f"{summary}.")


def _read_turns(ctx: Context, conversation: str) -> list[Turn]:
    """Return the turns of `conversation`, or [] if its transcript does not exist."""
    if not has_history(ctx):
        return []
    feed = Feed(ctx, include_deleted=True)
    feed.sources = [source for source in feed.sources if source.session == conversation.partition("#")[0]]
    return [turn for turn in feed.iter_turns() if turn.conversation == conversation]


def _require_known_conversation(store: LessonStore, conversation: str) -> None:
    known_ids = {evidence.conversation for lesson in store.lessons.values() for evidence in lesson.evidence}
    for failure_record in FAILURE_LEDGER.read_state(store.ctx).tallies.values():
        known_ids.update(occurrence.conversation for occurrence in failure_record.occurrences)
    known_ids.discard("")
    if conversation in known_ids or conversation in store.forgotten:
        return
    if conversation.lower() in store.lessons:
        raise ClawbackError(
            f"{conversation} is a lesson id; `forget` expects a conversation id. "
            f"To remove only this lesson, run `clawback lessons retire {conversation.lower()}`."
        )
    raise ClawbackError(f"There is no conversation {conversation!r}.{format_suggestion(conversation, known_ids)}")


def _delete_lessons(store: LessonStore, conversation: str, turns: list[Turn]) -> IdsByOperation:
    import_views(store)
    previous_lessons = dict(store.lessons)
    event_ids = {event_id for turn in turns for event_id in (turn.id, *(call.id for call in turn.calls))}
    erased_ids, kept_ids = lesson_store.delete_conversation(store, conversation, event_ids)
    for lesson_id in erased_ids:
        sync_promoted_line(store.ctx, previous_lessons.get(lesson_id), None)
    erase_held_questions(store.ctx, erased_ids)
    return {"erase": erased_ids, "drop-evidence": kept_ids}


def _delete_initiative_records(ctx: Context, conversation: str, turns: list[Turn]) -> IdsByOperation:
    proposal_ids = proposals.find_proposal_ids(ctx, conversation)
    hypotheses.delete_conversation(ctx, conversation)
    acts.delete_conversation(ctx, proposal_ids)
    outbox_store.delete_conversation(ctx, proposal_ids)
    feedback.delete_conversation(ctx, turns)
    playbook_ids = guidance.delete_conversation(ctx, turns)
    follow_up_ids = follow_ups.delete_conversation(ctx, conversation, proposal_ids)
    routines.delete_conversation(ctx, conversation)
    proposals.delete_conversation(ctx, conversation)  # last, so that an interrupted run finds `proposal_ids` again
    return {"proposal": proposal_ids, "playbook": playbook_ids, "follow-up": follow_up_ids}


def _delete_derived_files(ctx: Context, conversation: str) -> None:
    """Delete the job log and the report, which have no source ids, and corrupt copies that contain `conversation`."""
    with hold_lock(ctx, JOB_LOG.get_path(ctx)), hold_lock(ctx, "report"):
        for path in [*JOB_LOG.list_files(ctx), ctx.private_dir / "report.html"]:
            path.unlink(missing_ok=True)
    for path in list(ctx.private_dir.rglob(f"*{CORRUPT_INFIX}*")):
        if f'"{conversation}"'.encode() in path.read_bytes():
            path.unlink()
