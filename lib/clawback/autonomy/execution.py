"""Plan and execute acts: the checks before one runs, its isolated run, and its report."""

import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel

from clawback.autonomy.acts import (
    ACTS,
    RUN_KEY_PREFIX,
    Act,
    ActState,
    ReportText,
    edit_acts,
    finalize_snapshots,
    list_pending_acts,
    log_action,
)
from clawback.autonomy.decision import Decision, build_proposal_message, decide_tier
from clawback.autonomy.guidance import render_guidance
from clawback.autonomy.proposals import Proposal
from clawback.autonomy.trust import GENERAL_DOMAIN, TrustProfile, get_action_pair, load_trust
from clawback.config.schedule import Schedule
from clawback.config.schema import ActConfig
from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.core.records import CaseFolded, normalize_name
from clawback.core.stdio import print_warning
from clawback.evidence.provenance import ProvenanceIndex
from clawback.host.gateway import GatewayError, GatewayUnavailableError, ProviderError, ping_plugin
from clawback.host.installation import INSTALLATION
from clawback.host.paths import get_plugin_address_path, has_history
from clawback.model.backends import is_model_available
from clawback.model.client import InvalidReplyError, call_model, run_agent
from clawback.model.errors import BudgetExhaustedError, InputFailedError, ModelUnavailableError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.active_hours import has_invalid_hours
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message, SubjectIndex
from clawback.outbox.store import enqueue_messages
from clawback.text.formatting import truncate_line
from clawback.text.redaction import redact_line, redact_text
from clawback.text.similarity import extract_terms
from clawback.turns import Turn
lazy from clawback.config.loading import load_config
lazy from clawback.host.audience import is_silent_reply
lazy from clawback.host.feed import Feed

_TIMESTAMP_TOLERANCE = timedelta(minutes=1)
_SAPIENCE_TOOLS = {"get_thinking_context", "process_proposals", "check_goals", "get_pending_deliveries"}
_FEEDBACK_TIMEOUT_SECONDS = 300
_MIN_RESULT_PRIORITY = 4


class PreflightAnswer(BaseModel):
    missing_tool: str | None = None
    other_domains: list[str] | None = None
    is_in_scope: bool | None = None


class ActResult(BaseModel):
    status: Annotated[Literal["done", "failed", "declined", "unknown"], CaseFolded] = "unknown"
    report: ReportText = ""
    undo: ReportText = ""


def plan_acts(
    ctx: Context, decisions: Sequence[Decision], schedule: Schedule, is_repeat: Callable[[Proposal], bool]
) -> None:
    """Journal the `act` decisions by priority. Demote those that fail the quota, duplicate or provenance check."""
    candidates = sorted(
        (decision for decision in decisions if decision.tier == "act" and not decision.status),
        key=lambda decision: -decision.item.priority,
    )
    if not candidates:
        return
    now, config = ctx.now, load_config(ctx)
    repeat_cutoff = now - timedelta(hours=config.delivery.dedupe_window_hours)
    provenance = ProvenanceChecker(ctx, min(decision.item.created_at for decision in candidates))
    with edit_acts(ctx) as acts:
        start_dates = [schedule.get_local_date(act.started_at) for act in acts.values() if act.started_at]
        used_count = start_dates.count(schedule.get_local_date(now)) + sum(
            act.state == "planned" for act in acts.values()
        )
        recent_acts = SubjectIndex[str]()
        for act_id, act in acts.items():
            if act.state == "planned" or (act.started_at and act.started_at > repeat_cutoff):
                recent_acts.add_item(act_id, act.item.text, act.item.about)
        for decision in candidates:
            item = decision.item
            if recent_acts.find_repeats(item.text, item.about):
                decision.status = "repeat"
            elif used_count >= config.act.max_per_day:
                decision.lower_tier("propose", f"the day's {config.act.max_per_day} acts are used up")
            elif is_repeat(item):
                decision.lower_tier("propose", "the owner has already been told of it")
            elif item.tainted is None and (denial_reason := provenance.get_denial_reason(item)):
                decision.lower_tier("propose", denial_reason)
            else:
                redacted_item = replace(item, text=redact_text(item.text), detail=redact_text(item.detail))
                domain, action_class = decision.pair
                acts[item.id] = Act(item=redacted_item, domain=domain, action_class=action_class, planned_at=now)
                recent_acts.add_item(item.id, item.text, item.about)
                decision.status = "planned"
                used_count += 1


@dataclass
class ProvenanceChecker:
    """Checks a Sapience item, which has no citations, against the turns in the lookback window before its pass."""

    ctx: Context
    min_created_at: datetime  # over the items to check
    _indexes: dict[datetime, ProvenanceIndex] = field(default_factory=dict)

    def get_denial_reason(self, item: Proposal) -> str:
        """Return why `item` must be proposed instead, or an empty string."""
        if self._turns is None:
            return "a transcript that it may rest on cannot be read"
        created_at = min(item.created_at, self.ctx.now)
        if (index := self._indexes.get(created_at)) is None:
            index = ProvenanceIndex()
            self._indexes = {created_at: index}  # the items of one pass share `created_at`
            for turn in self._turns:
                if turn.ended >= created_at - self._lookback and turn.started <= created_at + _TIMESTAMP_TOLERANCE:
                    index.add_turn(turn)
        has_external_terms = len(index.find_external_words(item.text)) >= max(2, len(set(extract_terms(item.text))) / 3)
        return "it echoes outside content" if has_external_terms or index.find_external_values(item.full_text) else ""

    @property
    def _lookback(self) -> timedelta:
        return timedelta(hours=load_config(self.ctx).thinking.context.lookback_hours)

    @cached_property
    def _turns(self) -> list[Turn] | None:
        if not has_history(self.ctx):
            return []
        feed = Feed(self.ctx)
        since = min(self.min_created_at, self.ctx.now) - self._lookback
        turns = [
            turn for turn in feed.iter_turns(since=since.timestamp()) if turn.ended >= since and _is_pass_input(turn)
        ]
        return None if feed.read_errors else sorted(turns, key=lambda turn: turn.started)


def _is_pass_input(turn: Turn) -> bool:
    """Return whether Sapience's thinking plugin includes `turn` in the prompt of a pass."""
    if turn.speaker in ("owner", "other"):
        return bool(turn.request)
    if turn.speaker == "heartbeat" or any(call.tool in _SAPIENCE_TOOLS for call in turn.calls):
        return False
    return "sapience-" not in turn.request[:120] and (bool(turn.calls) or not is_silent_reply(turn.answer))


@dataclass
class ActExecutor:
    """Runs the act state machine (planned, started, ended, reported), persisting each transition."""

    ctx: Context
    schedule: Schedule

    def execute_pending_acts(self) -> dict[str, Decision]:
        """Advance every pending act, and return the resulting decisions by id."""
        acts = sorted(list_pending_acts(self.ctx), key=lambda act: (act.state == "planned", -act.item.priority))
        return {act.item.id: self._advance_act(act) for act in acts}

    def _advance_act(self, act: Act) -> Decision:
        decision = Decision(act.item, "act", ("the journal holds it from an earlier run",), [act.domain])
        if act.state == "started":
            self._resume_act(act)
        elif act.state == "planned":
            decision = self._start_act(act)
        if act.ended_at:
            self._report_act(act)
        decision.status = decision.status or act.state
        return decision

    def _start_act(self, act: Act) -> Decision:
        ctx = self.ctx
        is_feedback_current = apply_pending_feedback(ctx)
        trust = load_trust(ctx)
        domains = list(dict.fromkeys([act.domain, *trust.domains.find_domains(act.item.full_text)]))
        decision = decide_tier(act.item, trust, domains)
        if decision.tier == "act" and not is_feedback_current and not is_model_available(ctx):
            decision.lower_tier("propose", "no model can read whether the owner has set a limit")
        if decision.tier != "act":
            self._delegate_act(act, decision, trust)
        elif not is_feedback_current or not self.schedule.is_active(ctx.now) or ctx.paused_flag.exists():
            decision.reasons += (
                "it waits for the active hours" if is_feedback_current else "it waits for take-feedback",
            )
        elif has_invalid_hours(ctx):
            decision.reasons += ("it waits for a valid activeHours setting",)
        else:
            try:
                self._check_and_run_act(act, decision, trust)
            except (GatewayUnavailableError, ModelUnavailableError) as error:
                print_warning(f"Deferred act {act.item.id}. {error}")
                decision.reasons += ("it waits for the gateway or the model",)
            except (BudgetExhaustedError, InputFailedError) as error:
                is_exhausted = isinstance(error, BudgetExhaustedError)
                decision.lower_tier(
                    "propose", "the day's model budget is spent" if is_exhausted else f"its check failed: {error}"
                )
                self._delegate_act(act, decision, trust)
        return decision

    def _check_and_run_act(self, act: Act, decision: Decision, trust: TrustProfile) -> None:
        ctx = self.ctx
        config = load_config(ctx).act
        tools = get_allowed_tools(config, decision.domains) if config.execute and _has_plugin(ctx) else None
        if tools is not None:
            ping_plugin(ctx)
        if denial_reason := _run_preflight_check(ctx, act, trust, tools):
            decision.lower_tier("propose", denial_reason)
        elif tools is None:
            decision.reasons += ("no isolated run is possible, so the main conversation is asked",)
        elif (result := self._run_act(act, tools)).status == "declined" and not (act.files or act.has_other_effects):
            decision.lower_tier("propose", f"its run declined it: {result.report}")
        else:
            return self._end_act(act, result)
        return self._delegate_act(act, decision, trust)

    def _run_act(self, act: Act, tools: list[str]) -> ActResult:
        ctx = self.ctx
        action, guidance = quote_untrusted_text(act.item.full_text), render_guidance(ctx)
        prompt = render_prompt(__file__, "act.txt", domain=act.domain, action=action, guidance=guidance)
        act.started_at = ctx.now
        self._save_act(act, "started")
        try:
            result = self._call_agent(act, prompt, tools)
        except GatewayUnavailableError, BudgetExhaustedError:
            act.started_at = None  # the request was not sent
            self._save_act(act, "planned")
            raise
        self._load_snapshots(act)
        return result

    def _load_snapshots(self, act: Act) -> None:
        """Load the snapshots that the tool-call hook stored from another process, and finalize them."""
        stored_act = ACTS.read_state(self.ctx).acts.get(act.item.id, act)
        act.files, act.has_other_effects = stored_act.files, stored_act.has_other_effects
        finalize_snapshots(self.ctx, act)

    def _resume_act(self, act: Act) -> None:
        """End an interrupted `act` with the result that the host cached. On a cache miss, the run is a no-op."""
        try:
            result = self._call_agent(act, render_prompt(__file__, "resume.txt"), [], should_resume=True)
        except GatewayUnavailableError:
            result = ActResult()
        self._load_snapshots(act)
        self._end_act(act, result if result.report else ActResult(report="The run was cut off."))

    def _call_agent(self, act: Act, prompt: str, tools: list[str], *, should_resume: bool = False) -> ActResult:
        run_key, timeout_seconds = f"{RUN_KEY_PREFIX}{act.item.id}", load_config(self.ctx).act.timeout_sec
        try:
            return run_agent(
                self.ctx,
                prompt,
                ActResult,
                tools=tools,
                key=run_key,
                timeout=timeout_seconds,
                purpose="act",
                resume=should_resume,
                hook_module=Act.__module__,
            )
        except GatewayUnavailableError:
            raise
        except ProviderError as error:
            return ActResult(status="unknown" if should_resume else "failed", report=str(error))
        except InvalidReplyError as error:
            return ActResult(
                status="failed", report=f"It gave no clear result, and said: {truncate_line(error.text, 300)}"
            )
        except GatewayError as error:
            return ActResult(report=str(error))

    def _end_act(self, act: Act, result: ActResult) -> None:
        act.report, act.undo, act.ended_at = result.report, result.undo, self.ctx.now
        self._save_act(act, "failed" if result.status == "declined" else result.status)

    def _report_act(self, act: Act) -> None:
        enqueue_messages(self.ctx, [build_result_message(act)])
        self._log_act(act, "act_executed" if act.state == "done" else "act_failed")
        act.reported = True
        self._save_act(act, act.state)

    def _delegate_act(self, act: Act, decision: Decision, trust: TrustProfile) -> None:
        """Queue `act` for the main conversation if its tier is still `act`, or else for the owner."""
        ctx = self.ctx
        if decision.tier == "none":
            log_initiative_event(ctx, "sapience", "item_suppressed", proposal_id=act.item.id, reason=decision.status)
        else:
            [result] = enqueue_messages(ctx, [build_proposal_message(decision, trust)])
            if result.status not in ("queued", "known"):
                decision.status = result.status
        if decision.tier == "act" and not decision.status:
            act.state, act.started_at = "handed_over", ctx.now
            self._log_act(act)
        else:
            act.state, decision.status = "called_off", decision.status or "queued"
        act.reported = True
        self._save_act(act, act.state)

    def _log_act(self, act: Act, *event_types: str) -> None:
        if log_action(self.ctx, act):
            fields = {"proposal_id": act.item.id, "domain": act.domain, "action_class": act.action_class}
            for event_type in ("action_logged", *event_types):
                log_initiative_event(self.ctx, "sapience", event_type, **fields, tier="act", status=act.state)

    def _save_act(self, act: Act, state: ActState) -> None:
        act.state = state
        with edit_acts(self.ctx) as acts:
            acts[act.item.id] = act


def _has_plugin(ctx: Context) -> bool:
    """Return whether the plugin is installed, even during an outage, so that no act runs without a tool allowlist."""
    return INSTALLATION.read_state(ctx).has_plugin or get_plugin_address_path(ctx).exists()


def get_allowed_tools(config: ActConfig, domains: Sequence[str]) -> list[str]:
    """Return the tools of `domains[0]` that the list of every other domain also allows."""
    primary_domain_tools = config.domain_tools.get(domains[0], config.tools)
    return [
        tool
        for tool in primary_domain_tools
        if all(tool in config.domain_tools.get(domain, primary_domain_tools) for domain in domains)
    ]


def apply_pending_feedback(ctx: Context) -> bool:
    """Run `take-feedback` unless its last complete run is current. Return whether all messages are processed.

    If it returns False, an unprocessed message may contain a limit, so no act may start.
    The caller must hold no lock on the outbox, outcomes or calibration.
    """
    if ctx.dry_run or not has_history(ctx) or _is_feedback_current(ctx):
        return True
    try:
        process = subprocess.run(
            ctx.build_argv("take_feedback", "--read-all"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_FEEDBACK_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        print_warning(f"take-feedback timed out after {_FEEDBACK_TIMEOUT_SECONDS} s, so pending acts are deferred.")
        return False
    if process.returncode:
        print_warning(f"take-feedback failed, so pending acts are deferred. {process.stderr.decode(errors='replace')}")
    return _is_feedback_current(ctx)


def _is_feedback_current(ctx: Context) -> bool:
    feed = Feed(ctx)
    return not feed.sources or is_idle(ctx, feed.fingerprint, name=f"take-feedback.{ctx.agent}.all")


def _run_preflight_check(ctx: Context, act: Act, trust: TrustProfile, tools: Sequence[str] | None) -> str:
    """Return why `act` must be proposed instead, or an empty string. The model's errors propagate.

    `tools` is None for an act that the main conversation performs with its usual tools.
    """
    scopes = _get_scopes(trust, act.domain)
    if tools is not None and not tools:
        return "no tool is allowed in all of its domains"
    if not is_model_available(ctx):
        return "no model can check that the grant covers it" if scopes else ""
    prompt = render_prompt(
        __file__,
        "preflight.txt",
        action=quote_untrusted_text(act.item.full_text),
        tools="any that it needs" if tools is None else ", ".join(tools),
        domain=act.domain,
        scopes=quote_untrusted_text("; ".join(scopes)) if scopes else "anything",
        domains=", ".join(name for name in trust.domains.names if name not in (act.domain, GENERAL_DOMAIN)),
    )
    answer = call_model(ctx, prompt, PreflightAnswer, purpose="act-check")
    if answer.missing_tool and tools is not None:
        return f"its tools cannot perform it: {redact_line(answer.missing_tool, 100)}"
    if scopes and not answer.is_in_scope:
        return f"the grant covers only {' and '.join(scopes)}"
    for domain in map(normalize_name, answer.other_domains or ()):
        is_granted = trust.get_effective_tier([domain], "action").tier == "act" and not _get_scopes(trust, domain)
        if domain in trust.domains.names and domain not in (act.domain, GENERAL_DOMAIN) and not is_granted:
            return f"it would also change {domain}, which is not granted"
    return ""


def _get_scopes(trust: TrustProfile, domain: str) -> list[str]:
    entry = trust.entries.get(get_action_pair(domain))
    return entry.scopes if entry and entry.tier == "act" else []


def build_result_message(act: Act) -> Message:
    manual_undo_hint = f"To undo: {act.undo}" if act.undo else ""
    undo_hint = 'Say "undo" to take it back.' if act.files and not act.has_other_effects else manual_undo_hint
    if act.state == "done":
        headline, closing_lines = "Done unasked", [undo_hint or "I know of no way to undo it."]
    elif act.state == "failed":
        headline, closing_lines = "I tried this unasked, and it failed", [undo_hint, "Shall I try another way?"]
    else:
        headline = "Started unasked, outcome unknown"
        closing_lines = ["It may be partly done, so please check. I will not retry.", undo_hint]
    return Message(
        id=act.item.id,
        kind="act_result",
        text=f"{headline}: {act.item.text}",
        detail="\n".join(filter(None, [act.report, *closing_lines])),
        guidance=f"If the owner wants this undone, call undo_act with match {act.item.id!r}." if act.files else "",
        gist=act.item.text,
        about=act.item.about,
        priority=max(_MIN_RESULT_PRIORITY, act.item.priority),
        domain=act.domain,
        action_class=act.action_class,
        pass_id=act.item.pass_id,
    )
