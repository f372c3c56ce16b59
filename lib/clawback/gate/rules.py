"""Add, replace, remove and waive rules, and queue the changes that require owner confirmation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.gate.matching import build_call, describe_check, matches_call
from clawback.gate.plain_language import PlainInstruction
from clawback.gate.store import (
    CLOCK_TOLERANCE,
    RULES,
    Check,
    GateEventKind,
    RemovedRule,
    Rule,
    RuleQuestion,
    Rules,
    Waiver,
    log_gate_event,
)
from clawback.text.redaction import has_secret_or_marker
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config
lazy from clawback.outbox.active_hours import load_schedule
lazy from clawback.outbox.store import enqueue_question

MAX_RULE_COUNT = 1000
MAX_REMOVED_RULE_COUNT = 100
WAIVER_TIMEOUT = timedelta(hours=1)
RULE_QUESTION_EFFECT = "rule-question"
QUESTION_TIMEOUT = timedelta(days=7)


class UnenforceableInstructionError(ClawbackError):
    """The message states why an instruction cannot become a rule."""


def build_plain_rule(order: PlainInstruction, now: datetime, **origin: Any) -> Rule:
    rule_text = " ".join(order.text.split())
    return Rule(words=rule_text, checks=order.checks, ask=order.ask, instead=order.instead, created_at=now, **origin)


def add_rules(
    ctx: Context, settings: GateConfig, drafts: Sequence[Rule], replaced_ids: Sequence[str] = ()
) -> list[tuple[Rule, bool]]:
    """Store `drafts`. Return the rule that enforces each one, and whether that rule is new."""
    with _edit_rules(ctx) as rules:
        results = [insert_rule(rules, draft, replaced_ids) for draft in drafts]
    for rule in (rule for rule, is_new in results if is_new):
        log_gate_event(ctx, settings, "rule_added", rule.session, rule=rule.id)
    return results


def insert_rule(rules: Rules, draft: Rule, replaced_ids: Sequence[str] = ()) -> tuple[Rule, bool]:
    """Add `draft` to `rules` in memory, and remove or narrow the older rules that it contradicts."""
    if any(has_secret_or_marker(check.model_dump_json()) for check in draft.checks):
        raise UnenforceableInstructionError("A rule cannot contain a secret. Name the command or the file instead.")
    if covering_rule := find_covering_rule(rules.rules, draft):
        return covering_rule, False
    if len(rules.rules) >= MAX_RULE_COUNT:
        raise UnenforceableInstructionError(
            f"There are already {MAX_RULE_COUNT:,} rules, which is the limit. Remove one first."
        )
    rules.last_number += 1
    rule = draft.model_copy(update={"id": f"r{rules.last_number}"})
    remaining_rules: list[Rule | None] = []
    for old_rule in rules.rules:
        is_explicitly_replaced = (
            old_rule.id in replaced_ids and old_rule.created_at <= rule.created_at + CLOCK_TOLERANCE
        )
        if (
            contradicted_checks := old_rule.checks
            if is_explicitly_replaced
            else list_contradicted_checks(old_rule, rule)
        ):
            rules.removed.append(RemovedRule(rule=old_rule, removed_at=rule.created_at, replaced_by=rule.id))
        remaining_rules.append(_restrict_rule(old_rule, contradicted_checks, rule) if contradicted_checks else old_rule)
    rules.rules = [*filter(None, remaining_rules), rule]
    return rule, True


def find_covering_rule(rules: Sequence[Rule], draft: Rule) -> Rule | None:
    """Return a rule that has all the checks of `draft`, and the same effect for at least as long."""
    for rule in rules:
        has_same_effect = rule.ask == draft.ask and draft.instead in ("", rule.instead)
        limits = (rule.starts_at, rule.expires_at, rule.period)
        covers_period = not any(limits) or limits == (draft.starts_at, draft.expires_at, draft.period)
        if has_same_effect and covers_period and all(check in rule.checks for check in draft.checks):
            return rule
    return None


def list_contradicted_checks(old_rule: Rule, new_rule: Rule) -> tuple[Check, ...]:
    """Return the checks of `old_rule` that `new_rule` redefines, or that block `new_rule.instead`."""
    if _is_recommendation_blocked(new_rule.checks, old_rule):
        return old_rule.checks
    is_restated = old_rule.ask != new_rule.ask or not (new_rule.starts_at or new_rule.expires_at or new_rule.period)
    return tuple(
        check
        for check in old_rule.checks
        if (is_restated and check in new_rule.checks) or _is_recommendation_blocked([check], new_rule)
    )


def _is_recommendation_blocked(checks: Sequence[Check], rule: Rule) -> bool:
    """Return whether one of `checks` matches the command that `rule.instead` recommends."""
    if not rule.instead:
        return False
    scope = _get_scope(rule)
    overlapping_checks = [
        check
        for check in checks
        if check.command and not (check.within and scope and set(scope).isdisjoint(check.within))
    ]
    # A check on `pip` also matches `pip3`, which a rule that recommends `pip3` exempts.
    applicable_checks = [
        check for check in overlapping_checks if check.command[0] == rule.instead.split()[0] or check not in rule.checks
    ]
    unscoped_checks = (check.model_copy(update={"within": ()}) for check in applicable_checks)
    return matches_call(unscoped_checks, build_call("exec", {"command": rule.instead}))


def _restrict_rule(old_rule: Rule, contradicted_checks: Sequence[Check], new_rule: Rule) -> Rule | None:
    """Return `old_rule` without `contradicted_checks`, or narrowed to exclude the period or scope of `new_rule`."""
    new_targets = {check.target for check in new_rule.checks}
    is_restated = any(check.target in new_targets for check in contradicted_checks)
    is_exception = not is_restated or old_rule.ask != new_rule.ask
    if is_exception and new_rule.expires_at and not old_rule.expires_at:
        return old_rule.model_copy(update={"starts_at": new_rule.expires_at})
    checks = [check for check in old_rule.checks if check not in contradicted_checks]
    if is_exception and (scope := _get_scope(new_rule)):
        checks += [
            check.model_copy(update={"outside": (*check.outside, *scope)[-32:]})
            for check in contradicted_checks
            if not check.within
        ]
    return old_rule.model_copy(update={"checks": tuple(checks)}) if checks else None


def _get_scope(rule: Rule) -> tuple[str, ...]:
    """Return the directories to which `rule` is limited; empty if it applies everywhere."""
    directories = tuple(dict.fromkeys(directory for check in rule.checks for directory in check.within))
    return directories if all(check.within for check in rule.checks) else ()


def remove_rule(ctx: Context, rule_id: str, session: str = "", *, restores_replaced: bool = False) -> Rule:
    """Remove and return the rule `rule_id`. `restores_replaced` restores the rules that it replaced or narrowed."""
    with _edit_rules(ctx) as rules:
        rule = _remove_rule(rules, rule_id, ctx.now)
        for entry in [removal for removal in rules.removed if removal.replaced_by == rule.id and restores_replaced]:
            rules.removed.remove(entry)
            rules.rules = [
                *(current_rule for current_rule in rules.rules if current_rule.id != entry.rule.id),
                entry.rule,
            ]
    log_gate_event(ctx, load_config(ctx).gate, "rule_removed", session, rule=rule.id)
    return rule


def restore_rule(ctx: Context, rule_id: str, session: str = "") -> Rule:
    """Restore the removed rule `rule_id`. Raise ClawbackError if it expired or conflicts with a current rule."""
    with _edit_rules(ctx) as rules:
        removals = [
            removal
            for removal in rules.removed
            if removal.rule.id == normalize_rule_id(rule_id) and not removal.replaced_by
        ]
        if not removals or removals[-1].rule.is_expired(ctx.now):
            raise ClawbackError("That rule is in force again or has expired, so nothing changed.")
        rule = removals[-1].rule
        rule.waiver = None
        if conflicting_rule := next(
            (current_rule for current_rule in rules.rules if list_contradicted_checks(rule, current_rule)), None
        ):
            raise ClawbackError(f"Rule {conflicting_rule.id} has taken its place, so nothing changed.")
        rules.removed.remove(removals[-1])
        rules.rules.append(rule)
    log_gate_event(ctx, load_config(ctx).gate, "rule_added", session, rule=rule.id)
    return rule


def waive_rule(ctx: Context, rule_id: str, session: str = "") -> Rule:
    with _edit_rules(ctx) as rules:
        rule = _get_rule(rules, rule_id)
        rule.waiver = Waiver(until=ctx.now + WAIVER_TIMEOUT, session=session)
    log_gate_event(ctx, load_config(ctx).gate, "rule_waived", session, rule=rule.id)
    return rule


def ask_to_remove_rule(ctx: Context, rule_id: str, requested_at: datetime) -> RuleQuestion | None:
    """Queue a confirmation to remove `rule_id`. Return None if the rule is missing or newer than `requested_at`."""
    with _edit_rules(ctx) as rules:
        rule = next((rule for rule in rules.rules if rule.id == rule_id and rule.created_at <= requested_at), None)
        if rule is None:
            return None
        question = next(
            (pending_question for pending_question in rules.questions if pending_question.remove == rule.id), None
        ) or RuleQuestion(
            id=f"q{compute_digest(f'{rule.id} {requested_at}', 4)}",
            text=f'Drop the rule "{rule.quote}"?',
            expires_at=ctx.now + QUESTION_TIMEOUT,
            remove=rule.id,
        )
        rules.questions = [
            *(pending_question for pending_question in rules.questions if pending_question.id != question.id),
            question,
        ]
    send_question(ctx, question)
    return question


def send_question(ctx: Context, question: RuleQuestion) -> None:
    enqueue_question(ctx, question.id, question.text, effect=RULE_QUESTION_EFFECT, subject=question.id)


def apply_rule_answer(ctx: Context, question_id: str, is_confirmed: bool) -> str:
    """Apply `is_confirmed` to `question_id` and return the reply, or "" if the question is not pending."""
    if all(question.id != question_id for question in list_pending_questions(ctx)):
        return ""
    return answer_question(ctx, question_id, is_confirmed=is_confirmed)


def list_pending_questions(ctx: Context) -> list[RuleQuestion]:
    """Return the unexpired questions, oldest first."""
    return [question for question in RULES.read_state(ctx).questions if question.expires_at > ctx.now]


def answer_question(ctx: Context, question_id: str, *, is_confirmed: bool, session: str = "") -> str:
    """Apply `is_confirmed` and return the reply text. An empty `question_id` selects the only pending question.

    The caller must have verified that the answer is the owner's.
    """
    with _edit_rules(ctx) as rules:
        candidates = [question for question in rules.questions if question_id.strip().lower() in ("", question.id)]
        if len(candidates) != 1:
            question_list = " ".join(f"{question.id}: {question.text}" for question in rules.questions)
            raise ClawbackError(
                f"Name one of these questions. {question_list}" if question_list else "No question is pending."
            )
        rules.questions.remove(question := candidates[0])
        if not is_confirmed:
            return "The rules stay as they are."
        removed_rules = [_remove_rule(rules, question.remove, ctx.now)] if question.remove else []
        drafts = (draft.model_copy(update={"created_at": ctx.now}) for draft in question.add)
        added_rules = [insert_rule(rules, draft)[0] for draft in drafts]
    events: tuple[tuple[GateEventKind, list[Rule]], ...] = (
        ("rule_removed", removed_rules),
        ("rule_added", added_rules),
    )
    for kind, changed_rules in events:
        for rule in changed_rules:
            log_gate_event(ctx, load_config(ctx).gate, kind, session, rule=rule.id)
    return " ".join(
        [
            *(f"Removed rule {rule.id}." for rule in removed_rules),
            *(format_rule_addition(ctx, rule) for rule in added_rules),
        ]
    )


def format_rule(ctx: Context, rule: Rule) -> str:
    effect = format_rule_effect(ctx, rule)
    waiver = " It is waived for one turn." if rule.waiver else ""
    return f'{rule.id}: "{rule.words}" {effect[0].upper()}{effect[1:]}.{waiver}'


def format_rule_addition(ctx: Context, rule: Rule, *, quotes_replaced: bool = True) -> str:
    """Return the notice for the added `rule`, with its undo command."""
    notice_text = f'Rule {rule.id} now {format_rule_effect(ctx, rule)}, as you said "{rule.quote}".'
    if replaced_rules := [entry.rule for entry in RULES.read_state(ctx).removed if entry.replaced_by == rule.id]:
        names = (
            f'"{replaced_rule.quote}"' if quotes_replaced else replaced_rule.id for replaced_rule in replaced_rules
        )
        return f"{notice_text} It overrides {' and '.join(names)}. To undo: /rules undo {rule.id}"
    return f"{notice_text} To undo: /rules remove {rule.id}"


def format_rule_effect(ctx: Context, rule: Rule) -> str:
    verb, checks = "asks you before" if rule.ask else "blocks", "; ".join(map(describe_check, rule.checks))
    return f"{verb} {checks} {format_rule_limits(ctx, rule)}".rstrip()


def format_rule_limits(ctx: Context, rule: Rule) -> str:
    """Return the days and times in which `rule` applies, or "" if it always does."""
    parts: list[str] = []
    if period := rule.period:
        parts += [f"on {', '.join(day.title() for day in period.days)}"] if period.days else []
        parts += [f"from {period.start:%H:%M} to {period.end:%H:%M}"] if not period.end.microsecond else []
    if rule.starts_at and rule.starts_at > ctx.now:
        parts.append(f"from {load_schedule(ctx).get_local_date(rule.starts_at)}")
    if rule.expires_at:
        parts.append(f"until the end of {load_schedule(ctx).get_local_date(rule.expires_at - timedelta(seconds=1))}")
    return " ".join(parts)


@contextmanager
def _edit_rules(ctx: Context) -> Iterator[Rules]:
    """Yield the stored rules for editing, and prune expired rules and questions."""
    with RULES.edit_state(ctx) as rules:
        rules.rules = rules.list_current(ctx.now)
        rules.questions = [question for question in rules.questions if question.expires_at > ctx.now]
        yield rules
        valid_ids = {"", *(rule.id for rule in rules.rules)}
        rules.questions = [question for question in rules.questions if question.remove in valid_ids]
        del rules.removed[:-MAX_REMOVED_RULE_COUNT]


def _remove_rule(rules: Rules, rule_id: str, now: datetime) -> Rule:
    rules.rules.remove(rule := _get_rule(rules, rule_id))
    rules.removed.append(RemovedRule(rule=rule, removed_at=now))
    return rule


def normalize_rule_id(rule_id: str) -> str:
    return f"r{rule_id.strip().lower().removeprefix('r')}"


def _get_rule(rules: Rules, rule_id: str) -> Rule:
    if rule := next((rule for rule in rules.rules if rule.id == normalize_rule_id(rule_id)), None):
        return rule
    rule_list = (
        f"The rules are {', '.join(rule.id for rule in rules.rules[-20:])}." if rules.rules else "There are no rules."
    )
    raise ClawbackError(f"There is no rule {rule_id.strip()!r}. {rule_list}")
