"""Accepted audits. Each is a weekly job of the host that runs `route-proposals --audit` and reports to the outbox."""

from collections.abc import Iterable
from dataclasses import replace

from pydantic import BaseModel, Field

from clawback.autonomy.acts import ReportText
from clawback.autonomy.guidance import render_guidance
from clawback.config.schedule import Schedule
from clawback.core.context import Context, get_program_module
from clawback.core.errors import ClawbackError
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import emit_result, print_stderr, print_warning
from clawback.host.gateway import GatewayError
from clawback.model.client import InvalidReplyError, run_agent
from clawback.model.errors import BudgetExhaustedError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message, QueuedMessage
from clawback.outbox.store import enqueue_messages, enqueue_notice, read_outbox
from clawback.text.formatting import format_suggestion
lazy from clawback.config.loading import load_config
lazy from clawback.host.cli import HostError, add_command_job, call_gateway_rpc, is_module_job, list_host_jobs
lazy from clawback.skills.store import slugify_name

AUDIT_JOB_PREFIX = "sapience-audit-"
AUDIT_TIMEOUT_SECONDS = 300

_CRON_EXPRESSION = "0 9 * * 1"


class Audit(Record):
    item_id: str
    text: str
    domain: str
    accepted_at: Time
    scheduled: bool = False
    failure: str = Field("", description="Why its job could not be added. It is tried again at each run.")


class Audits(Document):
    """The weekly audits that the owner accepted."""

    audits: dict[str, Audit] = Field({}, description="By the name of the job.")


AUDITS = StateFile(".clawback/audits.json", Audits)


class AuditReport(BaseModel):
    report: ReportText = ""


def schedule_accepted_audits(ctx: Context, messages: Iterable[QueuedMessage], schedule: Schedule) -> bool:
    """Add a host job for each audit that the owner accepted in `messages`. Return whether all are scheduled."""
    accepted_messages = [message for message in messages if message.answer == "accepted" and message.is_audit]
    with AUDITS.edit_state(ctx) as state:
        for message in accepted_messages:
            if message.kind != "offer" and message.text:
                _record_acceptance(state.audits, message)
        for job_name, audit in state.audits.items():
            if not audit.scheduled and not ctx.dry_run:
                _schedule_audit(ctx, job_name, audit, schedule)
        return all(audit.scheduled for audit in state.audits.values())


def run_audit(ctx: Context, name: str) -> int:
    """Run the audit `name` at most once a day, with `investigation.tools`. Return the exit code."""
    audits = AUDITS.read_state(ctx).audits
    if not (audit := audits.get(name)):
        raise ClawbackError(f"There is no accepted audit {name!r}.{format_suggestion(name, audits)}")
    today = load_schedule(ctx).get_local_date(ctx.now)
    message_id = f"{name}-{today}"
    if ctx.dry_run or message_id in read_outbox(ctx).letters:
        print_stderr(f"Would run {name}." if ctx.dry_run else f"{name} has already run today.")
        return 0
    prompt = render_prompt(__file__, "audit.txt", audit=quote_untrusted_text(audit.text), guidance=render_guidance(ctx))
    tools = load_config(ctx).investigation.tools
    try:
        answer = run_agent(
            ctx, prompt, AuditReport, tools=tools, key=message_id, timeout=AUDIT_TIMEOUT_SECONDS, purpose="audit"
        )
        report, exit_code = answer.report or "It found nothing to report.", 0
    except (GatewayError, InvalidReplyError, BudgetExhaustedError) as error:
        report, exit_code = "I could not do it this week.", 1
        print_warning(str(error))
    guidance = f"If the owner wants this check stopped, remove the scheduled job {name}."
    # The date prevents deduplication against the previous report.
    text = f"Weekly audit of {today}. {audit.text}"
    enqueue_messages(
        ctx, [Message(id=message_id, kind="watch", text=text, detail=report, guidance=guidance, priority=4)]
    )
    log_initiative_event(ctx, "sapience", "audit_failed" if exit_code else "audit_completed", name=name)
    emit_result(ctx, {"id": message_id, "audit": name, "report": report}, report)
    return exit_code


def remove_audit_jobs(ctx: Context) -> None:
    """Remove the audits' jobs on uninstall. After a reinstall, `route-proposals` recreates them."""
    with AUDITS.edit_state(ctx) as state:
        scheduled_names = {name for name, audit in state.audits.items() if audit.scheduled}
        for job in list_host_jobs(ctx) if scheduled_names else []:
            if job["name"] in scheduled_names and is_module_job(job, get_program_module("route_proposals")):
                call_gateway_rpc(ctx, "cron.remove", id=job["id"])
                state.audits[job["name"]].scheduled = False


def _add_audit_job(ctx: Context, job_name: str, zone_name: str | None) -> None:
    """Add the job `job_name` if absent, or raise `HostError`. Its argv omits the audit's untrusted text."""
    if any(job["name"] == job_name for job in list_host_jobs(ctx)):
        return
    argv = replace(ctx, fixed_now=None).build_argv("route_proposals", "--audit", job_name)
    add_command_job(ctx, job_name, _CRON_EXPRESSION, argv, AUDIT_TIMEOUT_SECONDS + 60, zone_name)


def _record_acceptance(audits: dict[str, Audit], message: QueuedMessage) -> None:
    """Add the audit that `message` proposed. Audits of one subject share a job."""
    job_name = AUDIT_JOB_PREFIX + (slugify_name(message.text.partition(": ")[0])[:40].strip("-") or message.domain)
    accepted_at, existing_audit = message.answered_at or message.queued_at, audits.get(job_name)
    if existing_audit and existing_audit.accepted_at >= accepted_at and message.text in existing_audit.text:
        return
    text = "\n".join(dict.fromkeys([*([existing_audit.text] if existing_audit else []), message.text]))
    audits[job_name] = Audit(item_id=message.id, text=text, domain=message.domain, accepted_at=accepted_at)


def _schedule_audit(ctx: Context, job_name: str, audit: Audit, schedule: Schedule) -> None:
    try:
        _add_audit_job(ctx, job_name, str(schedule.zone) if schedule.zone else None)
    except HostError as error:
        print_warning(f"Could not add the job {job_name}; the next run retries. {error}")
        if not audit.failure:
            log_initiative_event(
                ctx, "thinking", "audit_schedule_failed", proposal_id=audit.item_id, name=job_name, reason=str(error)
            )
            enqueue_notice(
                ctx,
                f"audit-{audit.item_id}",
                "I could not schedule the weekly check that you accepted, and keep trying.",
            )
        audit.failure = str(error)
    else:
        audit.scheduled, audit.failure = True, ""
        log_initiative_event(ctx, "thinking", "audit_scheduled", proposal_id=audit.item_id, name=job_name)
