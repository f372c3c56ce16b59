"""Enforce the rules on tool calls, and apply the pattern-matched instructions and waivers of each owner turn."""

import re
from itertools import chain
from typing import Literal, NamedTuple

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.processes import put_bounded_entry
from clawback.core.stdio import print_warning
from clawback.evidence.calls import format_argument, get_command_line
from clawback.gate.matching import CheckMatch, CheckMatcher, OperationFacts
from clawback.gate.plain_language import list_plain_instructions
from clawback.gate.rules import (
    UnenforceableInstructionError,
    add_rules,
    build_plain_rule,
    format_rule_addition,
    insert_rule,
)
from clawback.gate.store import (
    RULES,
    CachedStateFile,
    Check,
    NoticeJob,
    Rule,
    Rules,
    Waiver,
    enqueue_jobs,
    log_gate_event,
    warn_on_write_error,
)
from clawback.host.installation import get_install_time
from clawback.host.paths import resolve_tool_directory
from clawback.interface.command import format_error
from clawback.interface.line_server import HookRequest
from clawback.text.formatting import truncate_line
from clawback.text.markdown import mark_injected_text
from clawback.text.redaction import redact_data, redact_line
from clawback.turns import Audience

MAX_APPROVAL_CHARS = 500  # the host blocks a call whose description has more than 512 UTF-16 code units
_NO_WORKAROUND = "Do not get the same effect another way."


class RuleVerdict(NamedTuple):
    """A `block` whose `rule.ask` is true means that the call required approval and no approver was available."""

    action: Literal["pass", "block", "confirm"]
    message: str = ""
    rule: Rule | None = None


class RuleEnforcer:
    """Checks calls against the stored rules. A rule or a waiver that cannot be written is applied from memory."""

    def __init__(self, ctx: Context) -> None:
        self.settings = GateConfig()
        self._ctx, self._file = ctx, CachedStateFile(ctx, RULES)
        self._indexed_rules: Rules | None = None
        self._matcher: CheckMatcher[Rule] = CheckMatcher(())
        self._unsaved_drafts: list[Rule] = []
        self._audiences: dict[str, Audience] = {}  # of each session's latest turn

    def get_rules(self) -> list[Rule]:
        return self._load_rules().list_current(self._ctx.now)

    def begin_turn(self, request: HookRequest) -> None:
        audience = put_bounded_entry(self._audiences, request.session, request.audience)
        is_owner = audience.speaker == "owner"
        if is_owner and self.settings.learn_rules:
            self._add_plain_rules(request)
        self._update_waivers(request, can_claim=is_owner, is_turn_start=True)

    def finish_turn(self, request: HookRequest) -> None:
        self._update_waivers(request, can_claim=False, is_turn_start=False)

    def check_call(self, request: HookRequest) -> RuleVerdict:
        if not self._load_rules().rules:
            return RuleVerdict("pass")
        now = self._ctx.now
        matches = self._matcher.find_matches(request.build_call(now), self._resolve_cwd(request))
        violations = (
            candidate
            for candidate in matches
            if candidate.subject.is_active(now) and not _is_waived(candidate.subject, request)
        )
        first_match = next(violations, None)
        if first_match is None:
            return RuleVerdict("pass")
        # A rule that blocks takes precedence over a rule that asks for approval.
        match = next(
            (candidate for candidate in chain([first_match], violations) if not candidate.subject.ask), first_match
        )
        rule, audience = match.subject, self._get_audience(request)
        # The host posts the approval prompt in the run's chat, so it requires a private, interactive owner turn.
        if rule.ask and audience.speaker == "owner" and audience.is_private and not match.exceeded_limit:
            return RuleVerdict("confirm", _format_approval_request(match), rule)
        if not audience.is_incognito:
            log_gate_event(self._ctx, self.settings, "call_blocked", request.session, rule=rule.id, tool=request.tool)
        return RuleVerdict("block", mark_injected_text(_format_block_reason(match, audience)), rule)

    def _load_rules(self) -> Rules:
        if (rules := self._file.read_state()) is not self._indexed_rules:
            self._index_rules(rules)
        return rules

    def _index_rules(self, rules: Rules) -> None:
        for draft in self._unsaved_drafts:
            insert_rule(rules, draft)
        self._indexed_rules = rules
        self._matcher = CheckMatcher(
            (_add_version_exemption(check, rule), rule) for rule in rules.rules for check in rule.checks
        )

    def _add_plain_rules(self, request: HookRequest) -> None:
        ctx, now, instructions = self._ctx, self._ctx.now, list_plain_instructions(request.text or "")
        if instructions and now >= (get_install_time(ctx) or now):
            drafts = (
                build_plain_rule(instruction, now, source="chat", session=request.session)
                for instruction in instructions
            )
            self._unsaved_drafts += drafts
        elif not self._unsaved_drafts:
            return
        try:
            add_results = add_rules(ctx, self.settings, self._unsaved_drafts)
            if not ctx.dry_run:
                self._unsaved_drafts = []
                new_rules = (rule for rule, is_new in add_results if is_new)
                notices = [
                    NoticeJob(id=f"rule-{rule.id}", at=ctx.now, text=format_rule_addition(ctx, rule))
                    for rule in new_rules
                ]
                enqueue_jobs(ctx, *notices)
        except UnenforceableInstructionError as error:
            self._unsaved_drafts = []
            text = f"Your last message made no rule. {error}"
            enqueue_jobs(ctx, NoticeJob(id=f"no-rule-{ctx.now.timestamp():.0f}", at=ctx.now, text=text))
        except (OSError, ClawbackError) as error:
            print_warning(
                f"Cannot store a new rule; it is enforced from memory and retried next turn. {format_error(error)}"
            )
        self._index_rules(self._load_rules())

    def _update_waivers(self, request: HookRequest, *, can_claim: bool, is_turn_start: bool) -> None:
        """Assign unclaimed waivers to this turn if `can_claim`, and clear those that expired or whose turn ended."""
        changes: dict[str, Waiver | None] = {}
        for rule in self._load_rules().rules:
            if not (waiver := rule.waiver):
                continue
            if waiver.run is not None:
                if waiver.session == request.session and (is_turn_start or _is_waived(rule, request)):
                    changes[rule.id] = rule.waiver = None
            elif waiver.until < self._ctx.now:
                changes[rule.id] = rule.waiver = None
            elif can_claim and waiver.session in ("", request.session):
                waiver_fields = {"session": request.session, "run": request.run or ""}
                changes[rule.id] = rule.waiver = waiver.model_copy(update=waiver_fields)
        if changes:
            with warn_on_write_error(self._file.path), RULES.edit_state(self._ctx) as stored_rules:
                for rule in stored_rules.rules:
                    rule.waiver = changes.get(rule.id, rule.waiver)

    def _get_audience(self, request: HookRequest) -> Audience:
        """Return the audience of `request`. Without run or speaker fields, use that of the session's latest turn."""
        audience = request.audience
        if request.run or request.trigger or request.owner or audience.speaker != "other" or audience.is_shared:
            return audience
        default_audience = Audience(
            speaker="owner", is_incognito=audience.is_incognito, is_internal=audience.is_internal
        )
        return audience if request.webhook else self._audiences.get(request.session, default_audience)

    def _resolve_cwd(self, request: HookRequest) -> str:
        workspace = str(self._ctx.workspace)
        try:
            return resolve_tool_directory(self._ctx, request.session, request.cwd or workspace)
        except (OSError, ClawbackError) as error:
            print_warning(f"Relative paths are resolved in the workspace. {format_error(error)}")
            return workspace


def _is_waived(rule: Rule, request: HookRequest) -> bool:
    return rule.waiver is not None and (rule.waiver.session, rule.waiver.run) == (request.session, request.run or "")


def _add_version_exemption(check: Check, rule: Rule) -> Check:
    """Return `check` with versioned names in `unless` if `rule.words` has both forms, such as `pip` and `pip3`."""
    if not check.command or check.command[0] not in rule.words:
        return check
    suffixes = set(re.findall(rf"(?<![\w-]){re.escape(check.command[0])}(\d*)\b", rule.words))
    versions = [f"{check.command[0]}{suffix}*" for suffix in suffixes if suffix and "" in suffixes]
    return check.model_copy(update={"unless": (*check.unless, *versions)}) if versions else check


def _format_block_reason(match: CheckMatch[Rule], audience: Audience) -> str:
    rule = match.subject
    reason = f'Your owner said: "{rule.words}"' if audience.is_private else f"Your owner's rule {rule.id} applies."
    if match.exceeded_limit:
        return (
            f"This call was not run: it exceeds the limit of {match.exceeded_limit} for checking commands, and it names"
            f" something that a rule covers. {reason}\nSend it as several shorter commands."
        )
    if rule.ask:
        guidance = "It needs the owner's approval, which they can give only in their direct chat. Report that."
    elif audience.is_private:
        guidance = (
            f"If the task needs it, tell the owner, who can send `/rules waive {rule.id}` to allow it for one turn,"
            f" or `/rules remove {rule.id}`."
        )
    else:
        guidance = "Only the owner can lift the rule."
    if rule.instead:
        return f"This call was not run. {reason}\nUse `{rule.instead}` instead. {guidance}"
    return f"This call was not run. {reason}\n{_NO_WORKAROUND} {guidance}"


def _format_approval_request(match: CheckMatch[Rule]) -> str:
    """Return the approval prompt for `match`. A long command line is reduced to the matched operation."""
    operation, max_detail_chars = match.facts.operation, MAX_APPROVAL_CHARS // 2
    if detail := get_command_line(operation.call):
        if len(detail) > max_detail_chars and operation.is_command:
            detail = f"… {' '.join((operation.program, *operation.arguments))} …"
    else:
        detail = ", ".join(
            f"{name}: {format_argument(value)}" for name, value in redact_data(operation.call.args).items()
        )
    effect, detail = _describe_effect(match.facts), redact_line(detail, max_detail_chars)
    text = f'The assistant wants to {effect}: {detail} (You said: "{truncate_line(match.subject.words, 150)}")'
    return text.encode("utf-16-le", "replace")[: 2 * MAX_APPROVAL_CHARS].decode("utf-16-le", "ignore")


def _describe_effect(facts: OperationFacts) -> str:
    if facts.medium:
        return "send an email" if facts.medium == "mail" else "send a message"
    access_kinds = {access for access, path in facts.accesses if not path.startswith("/dev/")}
    for access, phrase in (("delete", "delete or move files"), ("write", "change files"), ("read", "read files")):
        if access in access_kinds:
            return phrase
    call = facts.operation.call
    return "run a command" if get_command_line(call) else f"use the {truncate_line(call.tool, 40)} tool"
