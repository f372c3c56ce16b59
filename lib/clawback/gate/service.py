"""The resident gate: dispatch each event of a turn to the rules, the loop detector and the incident policy."""

import re
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

from clawback.config.loading import LiveConfig
from clawback.core.context import Context
from clawback.core.files import get_file_fingerprint, hold_lock, write_file_atomically
from clawback.core.processes import put_bounded_entry
from clawback.evidence.authorship import extract_authored_text
from clawback.evidence.calls import get_working_directory
from clawback.evidence.failures import Failure, detect_failure
from clawback.gate.claims import build_claim_job
from clawback.gate.closure import FormalHandler
from clawback.gate.enforcement import RuleEnforcer
from clawback.gate.incidents import MAX_CORRECTION_CHARS, IncidentStore, QuietHandler
from clawback.gate.plain_language import is_correction
from clawback.gate.scheduled_jobs import identify_job, record_blocked_call, record_runs, summarize_job_run
from clawback.gate.store import Incidents, NoticeJob, Rule, enqueue_jobs, log_gate_event
from clawback.gate.turns import MAX_CALL_COUNT, PASS, LiveTurn, LiveTurnRegistry, Verdict, is_exempt
from clawback.interface.command import format_error
from clawback.interface.line_server import HookRequest
from clawback.lessons.lesson import rank_lessons
from clawback.model.backends import is_model_available
from clawback.text.dates import format_iso_time
from clawback.text.markdown import format_table
from clawback.text.redaction import redact_line
from clawback.text.strings import compute_digest
from clawback.turns import Call, Turn

GATE_EVENTS = ("user_message", "tool_call", "tool_result", "finalize", "sending")
DEFAULT_RESPONSE = {"open": False, "action": "pass", "message": ""}

STATUS_PAGE = "memory/self-improvement-status.md"
_MAX_LISTED_COUNT = 20
_RESET_COMMAND = re.compile(r"\s*/(?:new|reset)(?:@\w+)?(?:\s|$)", re.IGNORECASE)


class Gate:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._config, self._turns = ctx, LiveConfig(ctx), LiveTurnRegistry()
        self._store, self._enforcer = IncidentStore(ctx), RuleEnforcer(ctx)
        self._quiet, self._formal = QuietHandler(self._store), FormalHandler(self._store)
        self._deferred_tasks: deque[Callable[[], None]] = deque()
        self._reported_config_error = ""
        self._status_page_inputs: tuple[object, ...] = ()
        self._checked_job_days: dict[tuple[str, object], None] = {}
        self._has_unsaved_failure = False

    def handle_request(self, request: HookRequest) -> dict[str, Any]:
        settings = self._store.settings = self._enforcer.settings = self._config.get_config().gate
        if not settings.enabled or (request.audience.is_internal and request.event != "tool_call"):
            return DEFAULT_RESPONSE
        handlers: dict[str, Callable[[HookRequest], Verdict]] = {
            "user_message": self._handle_message,
            "tool_call": self._handle_call,
            "tool_result": self._handle_result,
            "finalize": self._handle_reply,
            "sending": self._handle_sending,
        }
        try:
            verdict = handlers[request.event](request)
        except Exception as error:
            if request.audience.is_recorded:
                reason = f"{request.event}: {format_error(error)}"
                log_gate_event(self._ctx, settings, "gate_fault", request.session, reason=reason)
            raise
        is_open = self._has_unsaved_failure or any(
            incident.session == request.session for incident in self._store.list_open_incidents()
        )
        return {"open": is_open, "action": verdict.action, "message": verdict.message}

    def run_deferred_work(self) -> None:
        """Run the tasks that the last request deferred until after its response, and report a new config error."""
        if (config_error := self._config.error_message) != self._reported_config_error:
            self._reported_config_error = config_error
            if config_error:
                text = f"Clawback cannot use its config, and goes on with the last good one. {config_error}"
                job_id = f"config-{compute_digest(config_error, 12)}"
                enqueue_jobs(self._ctx, NoticeJob(id=job_id, at=self._ctx.now, text=text))
        while self._deferred_tasks:
            self._deferred_tasks.popleft()()

    def sync_state(self) -> None:
        self._store.file.sync_state()

    @property
    def _is_formal(self) -> bool:
        return self._store.settings.closure == "formal"

    def _get_turn(self, request: HookRequest) -> LiveTurn:
        return self._turns.get_turn(request, self._store.list_open_incidents())

    def _handle_message(self, request: HookRequest) -> Verdict:
        turn, text = self._turns.begin_turn(request), request.text or ""
        if not request.audience.is_recorded:
            return PASS
        is_new_conversation = request.fresh or bool(_RESET_COMMAND.match(text))
        self._turns.provenance.get_index(turn.session, is_fresh=is_new_conversation).add_request(text, request.audience)
        self._enforcer.begin_turn(request)
        is_corrected = turn.speaker == "owner" and is_correction(text)
        correction = redact_line(extract_authored_text(text), MAX_CORRECTION_CHARS) if is_corrected else ""
        return (self._formal if self._is_formal else self._quiet).handle_message(
            turn, correction, is_new_conversation=is_new_conversation
        )

    def _handle_call(self, request: HookRequest) -> Verdict:
        ctx, turn, call = self._ctx, self._get_turn(request), request.build_call(self._ctx.now)
        rule_verdict, loop_verdict = self._enforcer.check_call(request), turn.loops.check_call(call)
        is_loop_blocked = loop_verdict.action == "block" and rule_verdict.action != "block"
        verdict = loop_verdict if is_loop_blocked else Verdict(rule_verdict.action, rule_verdict.message)
        if not request.audience.is_recorded:
            return verdict
        if verdict.action == "block":
            call = Call.create_from_values(
                call.id, call.tool, call.at, call.args, "Blocked.", True, {"status": "blocked"}
            )
        turn.add_call(call)
        if is_loop_blocked:
            log_gate_event(ctx, self._store.settings, "loop_stopped", turn.session, tool=call.tool)
        elif verdict.action == "block" and (rule := rule_verdict.rule):
            self._deferred_tasks.append(partial(self._report_blocked_call, turn.build_turn("", ctx.now), rule))
        return verdict

    def _handle_result(self, request: HookRequest) -> Verdict:
        turn, call, settings = self._get_turn(request), request.build_call(self._ctx.now), self._store.settings
        credentials = self._turns.get_credentials(turn.session)
        credentials.add_call(call)
        failure = detect_failure(redacted_call := credentials.redact_call(call))
        failure = None if failure and is_exempt(call, settings) else failure
        find_fix = partial(self._find_fix, turn, PurePath(request.cwd or "", get_working_directory(call)))
        verdicts = [turn.loops.add_result(call, failure, find_fix)]
        if request.audience.is_recorded:
            turn.add_call(call)
            self._turns.provenance.get_index(turn.session).add_call(call)
            handler = self._formal if self._is_formal else self._quiet
            tracked_failure = None if settings.tool_failures == "off" else failure
            if tracked_failure and not self._is_formal:
                self._has_unsaved_failure = True
                self._deferred_tasks.append(partial(self._save_failure, turn, redacted_call, tracked_failure))
            else:
                verdicts.append(handler.handle_result(turn, redacted_call, tracked_failure))
        message = "\n".join(verdict.message for verdict in verdicts if verdict.message)
        return Verdict("steer", message) if message else PASS

    def _save_failure(self, turn: LiveTurn, call: Call, failure: Failure) -> None:
        """Record `failure` in an incident. The call is deferred so that the write does not delay the verdict."""
        self._has_unsaved_failure = False
        self._quiet.handle_result(turn, call, failure)

    def _handle_reply(self, request: HookRequest) -> Verdict:
        turn, reply, verdict = self._get_turn(request), request.text or "", PASS
        if not request.audience.is_recorded:
            return PASS
        if self._is_formal:
            provenance = self._turns.provenance.get_index(turn.session)
            verdict = self._formal.handle_reply(turn, reply, provenance, can_revise=request.can_revise)
        else:
            self._quiet.handle_reply(turn)
        # The host may finalize one run twice. The first event clears `turn.calls`.
        was_ended, turn.is_ended = turn.is_ended, verdict.action != "revise"
        if turn.is_ended:
            self._enforcer.finish_turn(request)
            credentials = self._turns.get_credentials(turn.session)
            ended_turn = credentials.redact_turn(turn.build_turn(reply, self._ctx.now))
            self._deferred_tasks.append(partial(self._record_job_run, ended_turn))
            if verdict.action == "pass":  # otherwise formal closure discloses the failure
                is_complete = turn.request is not None and not was_ended and len(turn.calls) < MAX_CALL_COUNT
                self._deferred_tasks.append(partial(self._enqueue_claim_check, ended_turn, is_complete))
            turn.calls.clear()
        self._deferred_tasks.append(self._write_status_page)
        return verdict

    def _handle_sending(self, request: HookRequest) -> Verdict:
        if not (self._is_formal and request.audience.is_recorded):
            return PASS
        self._deferred_tasks.append(self._write_status_page)
        return self._formal.handle_sending(self._get_turn(request), request.text or "", request.draft or "")

    def _find_fix(self, turn: LiveTurn, directory: PurePath, failure: Failure) -> str:
        fixes = rank_lessons(self._store.find_fixes(failure.signature, turn))
        return next(
            (lesson.text for lesson in fixes if not lesson.project or directory.is_relative_to(lesson.project)), ""
        )

    def _report_blocked_call(self, turn: Turn, rule: Rule) -> None:
        ctx = self._ctx
        if identify_job(turn):
            with self._store.file.edit_state() as incidents:
                record_blocked_call(ctx, incidents.jobs, turn, rule)
        elif rule.ask:
            text = f'A call was refused in a run that could not ask for your approval. Your rule: "{rule.words}"'
            enqueue_jobs(ctx, NoticeJob(id=f"refused-{rule.id}-{ctx.now:%F}", at=ctx.now, text=text))

    def _record_job_run(self, turn: Turn) -> None:
        run = summarize_job_run(turn, self._store.settings, is_from_transcript=False)
        if run and (run.failure or run.job_id in self._store.file.read_state().jobs):
            with self._store.file.edit_state() as incidents:
                record_runs(self._ctx, incidents.jobs, [run])

    def _enqueue_claim_check(self, turn: Turn, is_complete: bool) -> None:
        """Queue a claim check for `turn`. A scheduled job is limited to one per day, and none after its alert."""
        ctx, settings, job = self._ctx, self._store.settings, identify_job(turn)
        job_day = (job[0], ctx.now.date()) if job else None
        status = self._store.file.read_state().jobs.get(job[0]) if job else None
        if not settings.check_claims or job_day in self._checked_job_days or (status and status.alert_key):
            return
        if (claim_job := build_claim_job(turn, settings, is_complete=is_complete)) and is_model_available(ctx):
            enqueue_jobs(ctx, claim_job)
            if job_day:
                put_bounded_entry(self._checked_job_days, job_day, None)

    def _write_status_page(self) -> None:
        path, state_file = self._ctx.resolve_path(STATUS_PAGE), self._store.file
        incidents, rule_count = state_file.read_state(), len(self._enforcer.get_rules())
        inputs = state_file.fingerprint, rule_count, get_file_fingerprint(path)
        if not self._ctx.dry_run and inputs != self._status_page_inputs:
            with hold_lock(self._ctx, path):
                write_file_atomically(path, _render_status_page(incidents, rule_count).encode(), sync=False)
            self._status_page_inputs = state_file.fingerprint, rule_count, get_file_fingerprint(path)
            self._store.baselines.delete_unused_baselines(
                name for incident in incidents.open for name in incident.baselines.values()
            )


def _render_status_page(incidents: Incidents, rule_count: int) -> str:
    """Return the content of `STATUS_PAGE`. Like the event log, it has no message text and no arguments."""
    totals = incidents.totals
    counts_by_outcome = {
        "Open now": len(incidents.open),
        "Opened": totals.opened,
        "Closed: a lesson was saved": totals.closed,
        "Closed: the call worked": totals.mended,
        "Expired": totals.expired,
        "Bypassed": totals.bypassed,
        "Revisions": totals.retries,
        "Carry-overs": totals.carry_overs,
        "Rules in force": rule_count,
    }
    open_rows = [
        (
            incident.id,
            format_iso_time(incident.opened_at),
            incident.session,
            incident.trigger,
            incident.attempts,
            ", ".join(incident.missing),
        )
        for incident in incidents.open[-_MAX_LISTED_COUNT:]
    ]
    event_rows = [
        (format_iso_time(event.time), event.event, event.incident, event.reason, ", ".join(event.missing))
        for event in reversed(incidents.recent)
    ]
    return "\n\n".join(
        [
            "# Self-improvement status",
            "Clawback rewrites this page after each turn. Edits to it are lost.",
            "## Open incidents",
            _render_table(("Incident", "Opened", "Session", "Trigger", "Attempts", "Missing"), *open_rows),
            "## Totals",
            _render_table(("Outcome", "Count"), *counts_by_outcome.items()),
            "## Recent events",
            _render_table(("Time", "Event", "Incident", "Reason", "Missing"), *event_rows) + "\n",
        ]
    )


def _render_table(header: tuple[str, ...], *rows: tuple[object, ...]) -> str:
    return format_table(header, rows) or "None."
