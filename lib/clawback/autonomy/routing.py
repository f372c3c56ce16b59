"""Route passes: collect the new proposals, assign tiers, test hypotheses, execute acts, and enqueue messages.

A pass is marked as routed last, so an interrupted run repeats it, and the outbox and the journal reject known ids.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from clawback.autonomy.acts import ACTS, ReportText, list_pending_acts
from clawback.autonomy.audits import AUDITS, schedule_accepted_audits
from clawback.autonomy.decision import Decision, build_proposal_message, decide_tier
from clawback.autonomy.execution import ActExecutor, plan_acts
from clawback.autonomy.guidance import render_guidance
from clawback.autonomy.hypotheses import (
    MAX_LIVE_HYPOTHESIS_COUNT,
    Hypothesis,
    HypothesisVerdict,
    edit_hypotheses,
    record_occurrence,
)
from clawback.autonomy.proposals import Proposal, ProposalLine, parse_proposal_lines
from clawback.autonomy.trust import TrustProfile, add_trust_entries, load_trust
from clawback.config.schedule import Schedule
from clawback.config.schema import READ_ONLY_TOOLS
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_bytes, try_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.records import CaseFolded, Document, ProcessedKeys
from clawback.core.state import StateFile
from clawback.core.stdio import emit_result, print_stderr, print_warning, read_bounded_stream
from clawback.host.gateway import GatewayError, GatewayUnavailableError
from clawback.model.client import InvalidReplyError, run_agent
from clawback.model.errors import BudgetExhaustedError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.active_hours import has_invalid_hours, load_schedule
from clawback.outbox.events import get_initiative_log, log_initiative_event, log_initiative_events
from clawback.outbox.messages import Outbox, RepeatDetector
from clawback.outbox.store import OUTBOX, edit_outbox, enqueue_messages, read_outbox
from clawback.text.dates import convert_to_utc
from clawback.text.formatting import format_count
from clawback.text.redaction import redact_line, redact_text
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config

PassSource = tuple[str, list[ProposalLine]]  # a file name and its lines
MAX_STDIN_MEGABYTES = 64
MAX_INVESTIGATION_TOOL_CALLS = 3

_LOCK_NAME = "route-proposals"
_MAX_IDLE_DURATION = timedelta(hours=1)


class RoutingState(Document):
    """The passes that are routed, and the day's investigations."""

    format: int = 2
    processed: ProcessedKeys = Field(default_factory=ProcessedKeys, description="By a hash or by Sapience's pass id.")
    day: date | None = None
    investigations: int = Field(0, description="The number of investigations on `day`.")
    investigated: list[str] = Field([], description="Their item ids, so that a repeated run charges none twice.")

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, document: Any) -> Any:
        return ProcessedKeys.migrate_document(document, "passes")

    def is_routed(self, line: ProposalLine) -> bool:
        if line.key in self.processed.keys or line.pass_id in self.processed.keys:
            return True
        timestamp = _get_timestamp(line)
        return timestamp is not None and self.processed.is_processed(line.key, timestamp)

    def mark_routed(self, lines: Iterable[ProposalLine], now: datetime) -> None:
        """Mark `lines` as processed. A missing or future timestamp becomes `now`, so each run defers its eviction."""
        for timestamp, key in sorted((min(_get_timestamp(line) or now, now), line.key) for line in lines):
            if key in self.processed.keys or not self.processed.is_processed(key, timestamp):
                self.processed.mark_processed(key, timestamp)


ROUTING_STATE = StateFile(".clawback/routed.json", RoutingState)


# Fills a new `RoutingState` from the files of a replaced add-on. It also receives the lines of `proposals.jsonl`.
type LegacyImporter = Callable[[Context, RoutingState, Sequence[ProposalLine]], None]


class InvestigationResult(BaseModel):
    verdict: Annotated[HypothesisVerdict, CaseFolded] = "inconclusive"
    summary: ReportText = ""
    n: Any = None


@dataclass
class _CollectedProposals:
    items: list[Proposal] = field(default_factory=list)
    keys: dict[str, None] = field(default_factory=dict)  # of the new lines, including the invalid ones
    pass_count: int = 0
    known_count: int = 0
    invalid_count: int = 0


def route_new_passes(ctx: Context, import_legacy_state: LegacyImporter) -> int:
    """Route the new lines of `proposals.jsonl`, within the active hours. Return the exit code."""
    schedule, config_fingerprints = load_schedule(ctx), get_file_fingerprints(ctx)
    if not schedule.is_active(ctx.now):
        mark_idle(ctx, schedule.get_next_active_time(ctx.now), config_fingerprints)
        return _skip_run(ctx, "outside_hours", "Routing is deferred until the active hours start.")
    with try_lock(ctx, _LOCK_NAME) as is_acquired:
        if not is_acquired:
            return _skip_run(ctx, "already_running", "Another run is still routing.")
        state_paths = [state_file.get_path(ctx) for state_file in (OUTBOX, ACTS, AUDITS)]
        fingerprints = get_file_fingerprints(ctx, [_get_input_path(ctx), *state_paths])
        run = _RoutingRun(ctx, schedule, import_legacy_state)
        if not run.route_sources([]).keys:
            log_initiative_event(ctx, "sapience", "routing_skipped", reason="no_new_passes")
        if not run.has_pending_work:
            mark_idle(ctx, ctx.now + _MAX_IDLE_DURATION, fingerprints)
    return 0


def route_files(ctx: Context, files: Sequence[str], import_legacy_state: LegacyImporter) -> int:
    """Route `files` at any hour; only acts and investigations are deferred. Return 1 if every line is invalid."""
    sources = _read_sources(files)  # before the lock, because the writer of a pipe may take minutes
    with hold_lock(ctx, _LOCK_NAME):
        collection = _RoutingRun(ctx, load_schedule(ctx), import_legacy_state).route_sources(sources)
    if collection.known_count:
        print_stderr(f"{format_count(collection.known_count, 'line')} had been read before.")
    return 1 if collection.invalid_count and not (collection.pass_count or collection.known_count) else 0


@dataclass
class _RoutingRun:
    ctx: Context
    schedule: Schedule
    import_legacy_state: LegacyImporter
    has_pending_work: bool = False

    def route_sources(self, sources: Sequence[PassSource]) -> _CollectedProposals:
        """Route the new passes in `sources`, or in `proposals.jsonl` if `sources` is empty."""
        ctx = self.ctx
        stored_name, stored_lines = _read_file_source(_get_input_path(ctx))
        state = self._load_state(stored_lines)
        collection = _collect_new_proposals(ctx, sources or [(stored_name, stored_lines)], state)
        decisions = self._decide_tiers(collection.items, state) if collection.items else []
        act_decisions = {} if ctx.dry_run else ActExecutor(ctx, self.schedule).execute_pending_acts()
        self._enqueue_decisions(decisions)

        if collection.keys:
            totals = {
                "passes": collection.pass_count,
                "items": len(decisions),
                "by_tier": Counter(decision.tier for decision in decisions),
            }
            log_initiative_events(ctx, "sapience", [("routing_completed", {**totals, "keys": list(collection.keys)})])
        routed_lines = [line for _, lines in sources for line in lines]
        routed_lines += [line for line in stored_lines if not sources or state.is_routed(line)]
        state.mark_routed(routed_lines, ctx.now)
        state.day = state.day or self.schedule.get_local_date(ctx.now)
        ROUTING_STATE.write_state(ctx, state)

        decisions = [act_decisions.pop(decision.item.id, decision) for decision in decisions]
        _emit_decisions(
            ctx,
            decisions + [act_decision for act_decision in act_decisions.values() if act_decision.status != "planned"],
        )
        has_all_jobs = schedule_accepted_audits(ctx, self._outbox.letters.values(), self.schedule)
        self.has_pending_work = not has_all_jobs or bool(list_pending_acts(ctx))
        return collection

    def _load_state(self, stored_lines: Sequence[ProposalLine]) -> RoutingState:
        """Read the routing state. If it is missing, rebuild it from the event log and the legacy files."""
        state = ROUTING_STATE.read_state(self.ctx)
        if state.day is None:
            state.processed.keys = dict.fromkeys(_list_logged_keys(self.ctx, stored_lines), self.ctx.now)
            self.import_legacy_state(self.ctx, state, stored_lines)
        return state

    def _decide_tiers(self, items: list[Proposal], state: RoutingState) -> list[Decision]:
        ctx, trust = self.ctx, self._trust
        handled_ids = self._reconcile_ids(items)
        decisions = [decide_tier(item, trust) for item in items]
        for decision in decisions:
            if decision.item.id in handled_ids:
                decision.status = "known"
        hypothesis_decisions = _record_occurrences(ctx, decisions)
        if self.schedule.is_active(ctx.now) and not (ctx.dry_run or trust.read_error or has_invalid_hours(ctx)):
            _investigate_hypotheses(
                ctx, hypothesis_decisions, trust, state, self.schedule.get_local_date(ctx.now), self._is_repeat
            )
        plan_acts(ctx, decisions, self.schedule, self._is_repeat)
        if not trust.read_error:
            add_trust_entries(ctx, {decision.pair for decision in decisions if decision.tier != "none"})
        return decisions

    def _reconcile_ids(self, items: list[Proposal]) -> set[str]:
        """Make the ids of `items` unique, and return the ids that are in the outbox or the journal.

        An unsent message that `think-pass` queued without a router is deleted, so that its item is routed.
        """
        origins = {key: (message.pass_id, message.text) for key, message in self._outbox.letters.items()}
        origins |= {key: (act.item.pass_id, act.item.text) for key, act in ACTS.read_state(self.ctx).acts.items()}
        _make_ids_unique(items, origins)
        queued_messages = [message for item in items if (message := self._outbox.letters.get(item.id))]
        if unrouted_ids := [
            message.id
            for message in queued_messages
            if message.pass_id and not message.domain and message.state == "waiting"
        ]:
            with edit_outbox(self.ctx) as outbox:
                for message_id in unrouted_ids:
                    if outbox.letters[message_id].state == "waiting":
                        del outbox.letters[message_id], origins[message_id]
            self._outbox = outbox
        return set(origins)

    def _enqueue_decisions(self, decisions: list[Decision]) -> None:
        suppressed_decisions = [
            decision for decision in decisions if decision.status in ("expired", "refuted", "repeat")
        ]
        events = [
            ("item_suppressed", {"proposal_id": decision.item.id, "reason": decision.status})
            for decision in suppressed_decisions
        ]
        log_initiative_events(self.ctx, "sapience", events)
        pending_decisions = [decision for decision in decisions if not decision.status]
        results = enqueue_messages(
            self.ctx, [build_proposal_message(decision, self._trust) for decision in pending_decisions]
        )
        for decision, result in zip(pending_decisions, results, strict=True):
            decision.status = result.status

    def _is_repeat(self, item: Proposal) -> bool:
        return self._repeat_detector.find_repeat(redact_text(item.statement), item.about) is not None

    @cached_property
    def _trust(self) -> TrustProfile:
        return load_trust(self.ctx)

    @cached_property
    def _outbox(self) -> Outbox:
        return read_outbox(self.ctx)

    @cached_property
    def _repeat_detector(self) -> RepeatDetector:
        return RepeatDetector(self._outbox, self.ctx)


def _list_logged_keys(ctx: Context, lines: Sequence[ProposalLine]) -> list[str]:
    """Return the keys of the lines that the event log shows as routed."""
    events = [
        event for event in get_initiative_log(ctx).read_records(ctx, archived=True) if event.type == "routing_completed"
    ]
    keys = [key for event in events for key in event.get_field("keys", [])]
    # Sapience's events have no `keys`, but each of its runs routed every line that existed.
    if cutoff := max((event.ts for event in events if event.get_field("keys") is None), default=None):
        keys += [line.key for line in lines if _is_written_before(line, cutoff)]
    return keys


def _is_written_before(line: ProposalLine, cutoff: datetime) -> bool:
    try:
        return line.parse_pass(cutoff + timedelta(seconds=1)).at <= cutoff
    except ValueError:
        return False  # it stays unrouted, so that its error is reported


def _get_timestamp(line: ProposalLine) -> datetime | None:
    try:
        return convert_to_utc(datetime.fromisoformat(str(line.fields.get("timestamp"))))
    except ValueError, OverflowError:
        return None


def _read_sources(file_names: Iterable[str]) -> list[PassSource]:
    file_names = list(dict.fromkeys(file_names))
    if missing_names := [file_name for file_name in file_names if file_name != "-" and not Path(file_name).exists()]:
        raise ClawbackError(f"No such file of passes: {', '.join(missing_names)}. Check the path.")
    return [
        _read_stdin_source() if file_name == "-" else _read_file_source(Path(file_name)) for file_name in file_names
    ]


def _read_stdin_source() -> PassSource:
    return "stdin", list(parse_proposal_lines(read_bounded_stream(sys.stdin.buffer, "stdin", MAX_STDIN_MEGABYTES)))


def _read_file_source(path: Path) -> PassSource:
    return str(path), list(parse_proposal_lines(read_bytes(path)))


def _get_input_path(ctx: Context) -> Path:
    config = load_config(ctx)
    return ctx.resolve_path(config.proactive_thinking.proposals_path or config.thinking.output.proposals_path)


def _collect_new_proposals(ctx: Context, sources: Sequence[PassSource], state: RoutingState) -> _CollectedProposals:
    collection, now = _CollectedProposals(), ctx.now
    for source_name, lines in sources:
        for line in lines:
            if state.is_routed(line) or line.key in collection.keys:
                collection.known_count += 1
                continue
            collection.keys[line.key] = None
            try:
                thinking_pass = line.parse_pass(now)
            except ValueError as error:
                collection.invalid_count += 1
                print_warning(redact_text(f"{_format_location(source_name, line)} is skipped: {error}."))
                continue
            for problem in thinking_pass.problems:
                print_warning(redact_text(f"{_format_location(source_name, line)}: {problem}, so it is skipped."))
            collection.pass_count += 1
            collection.items += thinking_pass.items
    return collection


def _format_location(source_name: str, line: ProposalLine) -> str:
    return f"{source_name}, line {line.number}" + (f" (pass {line.pass_id[:60]})" if line.pass_id else "")


def _make_ids_unique(items: Iterable[Proposal], origins: Mapping[str, tuple[str, str]]) -> None:
    """Append a digest to each duplicate id in `items`. `origins` maps an id to its pass and text."""
    seen_ids: set[str] = set()
    for item in items:
        pass_id, text = origins.get(item.id, ("", ""))
        if item.id in seen_ids or (pass_id and pass_id != item.pass_id and text != redact_text(item.statement)):
            item.id += f"~{compute_digest(f'{item.pass_id} {item.full_text}', 8)}"
        seen_ids.add(item.id)


def _record_occurrences(ctx: Context, decisions: Sequence[Decision]) -> list[tuple[Decision, Hypothesis]]:
    """Record up to `MAX_LIVE_HYPOTHESIS_COUNT` `hunch` items by priority, and return each with its hypothesis."""
    min_priority = load_config(ctx).investigation.min_priority
    hunch_decisions = [
        decision
        for decision in decisions
        if decision.item.grade == "hunch" and decision.item.priority >= min_priority and not decision.status
    ]
    if not hunch_decisions:
        return []
    hunch_decisions.sort(key=lambda decision: -decision.item.priority)
    with edit_hypotheses(ctx) as hypotheses:
        return [
            (decision, record_occurrence(hypotheses, decision.item, decision.domains[0]))
            for decision in hunch_decisions[:MAX_LIVE_HYPOTHESIS_COUNT]
        ]


def _investigate_hypotheses(
    ctx: Context,
    hypothesis_decisions: Sequence[tuple[Decision, Hypothesis]],
    trust: TrustProfile,
    state: RoutingState,
    today: date,
    is_repeat: Callable[[Proposal], bool],
) -> None:
    """Test the hypotheses within the daily limit, and apply each verdict to its decisions."""
    config = load_config(ctx).investigation
    if state.day != today:
        state.day, state.investigations, state.investigated = today, 0, []
    results: dict[str, InvestigationResult] = {}
    for decision, hypothesis in hypothesis_decisions if config.enabled else ():
        item = decision.item
        is_counted = item.id in state.investigated
        is_eligible = hypothesis.status == "open" and state.investigations < config.max_per_day
        if hypothesis.id not in results and (is_counted or (is_eligible and (item.hypothesis or not is_repeat(item)))):
            try:
                results[hypothesis.id] = _run_investigation(ctx, item, hypothesis.id, state)
            except (GatewayUnavailableError, BudgetExhaustedError) as error:
                print_warning(f"Skipped the remaining investigations; their hypotheses are routed untested. {error}")
                return
        if result := results.get(hypothesis.id):
            _apply_verdict(decision, result, trust)


def _run_investigation(ctx: Context, item: Proposal, hypothesis_id: str, state: RoutingState) -> InvestigationResult:
    config, is_counted = load_config(ctx).investigation, item.id in state.investigated
    if not is_counted:
        state.investigations, state.investigated = state.investigations + 1, [*state.investigated, item.id]
        ROUTING_STATE.write_state(ctx, state)
    # A tainted item is restricted to `READ_ONLY_TOOLS` to prevent data exfiltration.
    tools = [tool for tool in config.tools if not item.tainted or tool in READ_ONLY_TOOLS]
    prompt = render_prompt(
        __file__,
        "investigate.txt",
        hunch=quote_untrusted_text(item.full_text),
        guidance=render_guidance(ctx),
        queries=MAX_INVESTIGATION_TOOL_CALLS,
    )
    try:
        result = run_agent(
            ctx,
            prompt,
            InvestigationResult,
            tools=tools,
            key=f"investigate-{item.id}",
            timeout=config.timeout_sec,
            purpose="investigation",
            max_tool_calls=MAX_INVESTIGATION_TOOL_CALLS,
        )
    except GatewayUnavailableError, BudgetExhaustedError:
        state.investigations -= 1
        state.investigated.remove(item.id)
        raise
    except (GatewayError, InvalidReplyError) as error:
        result = InvestigationResult(summary=str(error))
    with edit_hypotheses(ctx) as hypotheses:
        for hypothesis in hypotheses:
            if hypothesis.id == hypothesis_id and not (is_counted and hypothesis.last_tested):
                hypothesis.record_verdict(result.verdict, result.summary, ctx.now)
    log_initiative_event(
        ctx, "sapience", "investigation_completed", proposal_id=item.id, verdict=result.verdict, n=result.n
    )
    return result


def _apply_verdict(decision: Decision, result: InvestigationResult, trust: TrustProfile) -> None:
    item = decision.item
    if result.verdict == "refuted":
        decision.lower_tier("none", f"an investigation refuted it: {result.summary}", "refuted")
    elif result.verdict == "supported":
        checked_item = replace(item, grade="quick_check", detail=f"{item.detail} Checked: {result.summary}".strip())
        new_decision = decide_tier(
            checked_item,
            trust,
            list(dict.fromkeys([*decision.domains, *trust.domains.find_domains(checked_item.detail)])),
        )
        decision.item, decision.tier = checked_item, new_decision.tier
        decision.reasons = ("an investigation supported it", *new_decision.reasons)
    else:
        decision.reasons += ("an investigation was inconclusive",)


def _skip_run(ctx: Context, reason: str, message: str) -> int:
    log_initiative_event(ctx, "sapience", "routing_skipped", reason=reason)
    print_stderr(message)
    return 0


def _emit_decisions(ctx: Context, decisions: list[Decision]) -> None:
    for decision in decisions:
        domain, action_class = decision.pair
        record = {
            "id": decision.item.id,
            "tier": decision.tier,
            "reasons": decision.reasons,
            "fate": decision.status,
            "type": decision.item.type,
        }
        record |= {"domain": domain, "action_class": action_class, "pass_id": decision.item.pass_id}
        emit_result(ctx, record, partial(_format_decision, decision))
    if decisions:
        status_counts = Counter(decision.status for decision in decisions).most_common()
        summary = ", ".join(f"{decision_count:,} {status}" for status, decision_count in status_counts)
        print_stderr(f"{'Would route' if ctx.dry_run else 'Routed'} {format_count(len(decisions), 'item')}: {summary}.")


def _format_decision(decision: Decision) -> str:
    text = redact_line(decision.item.statement, 90)
    return f"{decision.tier:<9}{decision.status:<12}{text}\n{'':<21}{'; '.join(decision.reasons)}"
