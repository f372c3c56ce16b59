"""Background processing of drafted rules, rule proposals from note files, and queued jobs."""

import subprocess
import time
from collections.abc import Iterator
from datetime import timedelta

from clawback.conversation.results import READER_RESULTS
from clawback.core.context import Context
from clawback.core.files import FileFingerprint, get_file_fingerprint, hold_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.records import NewerFormatError
from clawback.core.stdio import print_warning
from clawback.gate.claims import verify_claim
from clawback.gate.drafting import add_instruction, apply_drafted_rules, offer_note_rules
from clawback.gate.rules import UnenforceableInstructionError, format_rule_addition
from clawback.gate.store import BACKLOG, AnyBacklogJob, CachedStateFile, ClaimJob, LessonJob, RuleJob, log_gate_event
from clawback.host.bootstrap import get_note_paths
from clawback.host.paths import get_plugin_address_path
from clawback.interface.command import format_error
from clawback.lessons.curation import Curator
from clawback.lessons.lesson import Draft, Evidence
from clawback.lessons.publishing import update_views
from clawback.lessons.store import LessonStore
from clawback.model.errors import BudgetExhaustedError
from clawback.outbox.store import enqueue_notice
lazy from clawback.config.loading import load_config

MAX_ATTEMPT_COUNT = 5
_FIRST_RETRY_DELAY = timedelta(minutes=5)


_WORKER_RETRY_SECONDS = 300  # after a run that left its input unchanged, which indicates an error


class BacklogWorker:
    """Runs `runtime-gate catch-up` as a subprocess of the resident gate, so that no verdict waits for it."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._backlog = ctx, CachedStateFile(ctx, BACKLOG)
        self._process: subprocess.Popen[bytes] | None = None
        self._results_path = READER_RESULTS.get_path(ctx)
        # The fingerprints of the reader's results and of the backlog when the last run started.
        self._fingerprints: tuple[FileFingerprint | None, FileFingerprint | None] = (None, None)
        self._started_at = 0.0

    def start_if_needed(self) -> None:
        """Start a run if a job is due or the reader has stored a result. An install may have no scheduler."""
        ctx = self._ctx
        if ctx.dry_run or (self._process and self._process.poll() is None):
            return
        has_due_job = any(job.is_due(ctx.now) for job in self._backlog.read_state().jobs)
        fingerprints = get_file_fingerprint(self._results_path), self._backlog.fingerprint
        may_retry = fingerprints != self._fingerprints or time.monotonic() > self._started_at + _WORKER_RETRY_SECONDS
        if (fingerprints[0] != self._fingerprints[0] or (has_due_job and may_retry)) and not ctx.paused_flag.exists():
            self._fingerprints, self._started_at = fingerprints, time.monotonic()
            argv = ctx.build_argv("runtime_gate", "catch-up")
            self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def wait_for_completion(self) -> None:
        """Wait for the current run and for one more if needed, so that all results exist when the gate exits."""
        for _ in range(2):
            self.start_if_needed()
            if self._process:
                self._process.wait()


def process_backlog(ctx: Context) -> Iterator[tuple[str, str, str]]:
    """Process the due items, and yield the kind, the id and the outcome of each. Every step is idempotent."""
    input_paths = [READER_RESULTS.get_path(ctx), BACKLOG.get_path(ctx), *get_note_paths(ctx)]
    fingerprints, settings = get_file_fingerprints(ctx, input_paths), load_config(ctx).gate
    if settings.enabled and settings.learn_rules:
        with hold_lock(ctx, "gate-rules"):  # a separate lock, because a job may be waiting for the model
            yield from (("rule", item_id, outcome) for item_id, outcome in apply_drafted_rules(ctx))
            if question := offer_note_rules(ctx):
                yield "offer", question.id, "asked the owner"
    with hold_lock(ctx, "gate-catch-up"):
        attempted_ids: set[str] = set()
        while job := _find_due_job(ctx, attempted_ids):
            attempted_ids.add(job.id)
            try:
                outcome, retry_job = _run_job(ctx, job), None
            except Exception as error:  # noqa: BLE001 - one failed job must not block the others
                outcome, retry_job = _handle_job_failure(ctx, job, error)
            with BACKLOG.edit_state(ctx) as backlog:
                backlog.jobs = list(
                    filter(None, (retry_job if queued_job.id == job.id else queued_job for queued_job in backlog.jobs))
                )
            yield job.kind, job.id, outcome
        mark_idle(
            ctx,
            min((queued_job.retry_at or ctx.now for queued_job in BACKLOG.read_state(ctx).jobs), default=None),
            fingerprints,
        )


def deliver_notices(ctx: Context) -> None:
    """Run `drain-deliveries` if the gateway is running, to deliver new notices before the owner's next turn."""
    if not ctx.dry_run and get_plugin_address_path(ctx).exists():
        process = subprocess.run(ctx.build_argv("drain_deliveries"), capture_output=True, text=True, check=False)
        if process.returncode:
            print_warning(
                f"drain-deliveries exited with {process.returncode}; notice still queued. {process.stderr.strip()}"
            )


def _find_due_job(ctx: Context, attempted_ids: set[str]) -> AnyBacklogJob | None:
    jobs = BACKLOG.read_state(ctx).jobs
    return next((job for job in jobs if job.id not in attempted_ids and job.is_due(ctx.now)), None)


def _run_job(ctx: Context, job: AnyBacklogJob) -> str:
    if isinstance(job, LessonJob):
        return _store_lesson(ctx, job)
    if isinstance(job, ClaimJob):
        return verify_claim(ctx, job)
    if isinstance(job, RuleJob):
        return _add_queued_instruction(ctx, job)
    enqueue_notice(ctx, job.id, job.text)
    return "told the owner"


def _add_queued_instruction(ctx: Context, job: RuleJob) -> str:
    try:
        rules = [rule for rule, _ in add_instruction(ctx, job.text, session=job.session)]
    except UnenforceableInstructionError as error:
        enqueue_notice(ctx, f"no-rule-{job.id}", f'You said "{job.text}" {error}')
        return "no rule: it is kept as a lesson"
    for rule in rules:
        enqueue_notice(ctx, f"rule-{rule.id}", format_rule_addition(ctx, rule))
    return f"added rule {', '.join(rule.id for rule in rules)}"


def _store_lesson(ctx: Context, job: LessonJob) -> str:
    evidence = Evidence(event=job.event, at=job.at, session_key=job.session, agent=ctx.agent, clean=job.clean)
    # A correction may contain the owner's private preferences or facts, and a lesson of kind `rule` is never published.
    kind = "rule" if job.corrected else "strategy"
    lesson = Draft(text=job.text, kind=kind, signatures=job.signatures, evidence=(evidence,), source="gate")
    store = LessonStore(ctx).load_changes()
    curator = Curator(store)
    with store.begin_change(ctx.program, f"The prevention rule of {job.id}.") as change:
        outcome = curator.learn_draft(change, lesson)
    if not outcome.lesson:
        return f"no lesson: {outcome.reason}"
    update_views(store)
    return f"lesson {outcome.lesson.id}: {outcome.op}"


def _handle_job_failure(ctx: Context, job: AnyBacklogJob, error: Exception) -> tuple[str, AnyBacklogJob | None]:
    """Return the outcome, and the job to retry. A transient error does not count as an attempt."""
    is_transient = isinstance(error, BudgetExhaustedError | NewerFormatError | OSError)
    error_message, attempt_count = format_error(error), job.tries + (not is_transient)
    log_gate_event(ctx, load_config(ctx).gate, "gate_fault", job.session, reason=f"{job.kind} job: {error_message}")
    print_warning(f"The gate's {job.kind} job {job.id} failed. {error_message}")
    if attempt_count < MAX_ATTEMPT_COUNT:
        retry_at = ctx.now + _FIRST_RETRY_DELAY * 4**job.tries
        return "postponed", job.model_copy(
            update={"tries": attempt_count, "retry_at": retry_at, "problem": error_message}
        )
    if isinstance(job, RuleJob):
        enqueue_notice(
            ctx, f"no-rule-{job.id}", f'"{job.text}" is not enforced. {error_message} Try again with /rules add.'
        )
    return "abandoned", None
