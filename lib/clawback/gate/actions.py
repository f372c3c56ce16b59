"""List, add, remove and waive rules. Removal by the agent requires owner confirmation."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import click
from pydantic import Field, ValidationError

from clawback.config.loading import use_last_good_config
from clawback.core.context import Context
from clawback.core.records import format_validation_error
from clawback.gate import rules
from clawback.gate.rules import RULE_QUESTION_EFFECT, format_rule_addition, format_rule_limits, normalize_rule_id
from clawback.gate.store import RULES, Check, Rule
from clawback.interface.actions import (
    ActionResult,
    Button,
    Caller,
    ChoiceError,
    Option,
    Params,
    Positional,
    define_action,
    select_page,
)
from clawback.text.formatting import truncate_line
from clawback.text.json_values import parse_json5
from clawback.text.markdown import format_excerpt
lazy from clawback.gate.drafting import add_instruction
lazy from clawback.outbox.store import close_questions, expedite_question

_LIST_BUTTON = Button("Rules", "/clawback rules")


class RuleParams(Params):
    id: str


class AddParams(Params):
    sentence: Annotated[str, Positional("SENTENCE...", is_variadic=True)]
    checks: Annotated[list[str], Option("--check", "JSON")] = Field(
        [], description="Use this check, and draft none. Repeatable."
    )
    ask: bool = Field(False, description="With --check: ask for your approval instead of blocking.")


class RemoveParams(RuleParams):
    restore: bool = Field(False, description="Also restore the rules that it replaced.")


class QuestionParams(Params):
    id: Annotated[str, Positional()] = ""


class ConfirmParams(QuestionParams):
    decline: bool = Field(False, description="Answer no.")


def _build_chat_aliases(*subcommands: str) -> tuple[str, ...]:
    return tuple(
        f"{prefix} {subcommand}".strip()
        for subcommand in subcommands
        for prefix in ("clawback rules", "clawback rule", "rules")
    )


def _document_check_fields[F: Callable[..., ActionResult]](function: F) -> F:
    """Append the fields of `Check` to the docstring of `function`, which is its help text."""
    rows = (f"  {name:<9} {field.description}" for name, field in Check.model_fields.items())
    function.__doc__ = "\n".join([function.__doc__ or "", "\b", *rows])
    return function


# These actions are available in group chats, where their replies omit the rule text.
_owner_action = partial(define_action, private=False, owner_only=True)


@define_action(command="runtime-gate rules", chat=_build_chat_aliases("", "list"), agent_command="rules", writes=False)
def list_rules(ctx: Context, caller: Caller) -> ActionResult:
    """List the rules that block tool calls."""
    use_last_good_config(ctx)
    current_rules, questions = RULES.read_state(ctx).list_current(ctx.now), rules.list_pending_questions(ctx)
    if caller.interface == "shell":
        notes = [f"{question.text} To confirm: runtime-gate confirm-rule {question.id}" for question in questions]
        return _build_result(ctx, current_rules, ["There are no rules."] * (not current_rules) + notes)
    page = select_page(current_rules, caller, "rule")
    lines = [
        page.heading if current_rules else 'There are no rules. To make one, say something like "Never push to main".'
    ]
    lines += [_format_chat_line(ctx, rule) for rule in page.items]
    buttons = [Button(f"Drop {rule.id}", f"/clawback rules remove {rule.id}") for rule in page.items] + page.buttons
    for question in questions[-1:]:
        lines.append(question.text)
        buttons += [Button(answer.capitalize(), f"/clawback rules {answer} {question.id}") for answer in ("yes", "no")]
    return ActionResult("\n".join(lines), buttons=buttons)


@_owner_action(command="runtime-gate add-rule", chat=_build_chat_aliases("add"), calls_model=True)
@_document_check_fields
def add_rule(ctx: Context, params: AddParams, caller: Caller) -> ActionResult:
    """Block the calls that SENTENCE forbids.

    \b
    Examples:
      runtime-gate add-rule 'Never run `terraform destroy`.'
      runtime-gate add-rule "Leave the cluster alone." --check '{command: ["kubectl"], having: [["prod*"]]}'

    A check matches if one command of a call satisfies all of its fields. Values may contain * and ?, and are never
    regular expressions. A relative path matches at any depth.
    """
    if params.ask and not params.checks:
        raise click.UsageError(
            '--ask requires --check. Without --check, request approval in SENTENCE: "Ask before deleting anything."'
        )
    use_last_good_config(ctx)
    add_results = add_instruction(
        ctx, params.sentence, list(map(_parse_check, params.checks)), caller.session, ask=params.ask
    )
    is_shell, is_private = caller.interface == "shell", caller.audience.is_private
    lines = []
    for rule, is_new in add_results:
        line = f"Added rule {rule.id}." if is_shell else format_rule_addition(ctx, rule, quotes_replaced=is_private)
        lines.append(line if is_new else f"Rule {rule.id} covers that already.")
    return _build_result(ctx, [rule for rule, _ in add_results], lines) if is_shell else ActionResult("\n".join(lines))


@_owner_action(command="runtime-gate remove-rule", chat=_build_chat_aliases("remove", "drop"))
def remove_rule(ctx: Context, params: RemoveParams, caller: Caller) -> ActionResult:
    """Remove a rule."""
    use_last_good_config(ctx)
    question_ids = [
        question.id for question in rules.list_pending_questions(ctx) if question.remove == normalize_rule_id(params.id)
    ]
    has_replaced_rules = any(
        entry.replaced_by == normalize_rule_id(params.id) for entry in RULES.read_state(ctx).removed
    )
    rule = rules.remove_rule(ctx, params.id, caller.session, restores_replaced=params.restore)
    if question_ids:
        close_questions(ctx, RULE_QUESTION_EFFECT, question_ids)
    if caller.interface == "shell":
        return _build_result(ctx, [rule], [f"Removed rule {rule.id}."])
    quote = f": {quote_rule(rule)}" if caller.audience.is_private else "."
    if params.restore and has_replaced_rules:
        return ActionResult(f"Removed rule {rule.id}{quote}\nWhat it overrode applies again.")
    return ActionResult(
        f"Removed rule {rule.id}{quote}", buttons=[Button("Undo", f"/clawback rules restore {rule.id}")]
    )


@_owner_action(chat=_build_chat_aliases("undo"))
def undo_rule(ctx: Context, params: RuleParams, caller: Caller) -> ActionResult:
    """Remove a rule, and restore the rules that it replaced."""
    return remove_rule.run_function(ctx, RemoveParams(id=params.id, restore=True), caller)


@define_action(chat=_build_chat_aliases("restore"), agent_command="rules restore")
def restore_rule(ctx: Context, params: RuleParams, caller: Caller) -> ActionResult:
    """Enforce a rule again that the owner removed."""
    return ActionResult(f"I enforce this again: {quote_rule(rules.restore_rule(ctx, params.id, caller.session))}")


@_owner_action(command="runtime-gate waive-rule", chat=_build_chat_aliases("waive"))
def waive_rule(ctx: Context, params: RuleParams, caller: Caller) -> ActionResult:
    """Lift a rule for your next turn, if that starts within the hour."""
    use_last_good_config(ctx)
    rule = rules.waive_rule(ctx, params.id, caller.session)
    if caller.interface == "shell":
        return _build_result(ctx, [rule], [])
    return ActionResult(f"Rule {rule.id} is waived for your next message here.")


@define_action(command="runtime-gate confirm-rule", owner_only=True)
def answer_question(ctx: Context, params: ConfirmParams, caller: Caller) -> ActionResult:
    """Answer a pending question, which `runtime-gate rules` shows: whether to drop a rule, or to enforce a note."""
    use_last_good_config(ctx)
    question_ids = {question.id for question in rules.list_pending_questions(ctx)}
    outcome = rules.answer_question(ctx, params.id, is_confirmed=not params.decline, session=caller.session)
    close_questions(
        ctx, RULE_QUESTION_EFFECT, question_ids - {question.id for question in rules.list_pending_questions(ctx)}
    )
    return ActionResult(outcome, [{"outcome": outcome}])


@define_action(chat=_build_chat_aliases("yes"))
def confirm_question(ctx: Context, params: QuestionParams, caller: Caller) -> ActionResult:
    """Answer yes to a pending question about a rule."""
    return answer_question.run_function(ctx, ConfirmParams(id=params.id), caller)


@define_action(chat=_build_chat_aliases("no"))
def reject_question(ctx: Context, params: QuestionParams, caller: Caller) -> ActionResult:
    """Answer no to a pending question about a rule."""
    return answer_question.run_function(ctx, ConfirmParams(id=params.id, decline=True), caller)


@define_action(agent_command="rules remove")
def request_rule_removal(ctx: Context, params: RuleParams) -> ActionResult:
    """Have the owner asked whether to drop a rule, if they want that. Only their own answer drops it."""
    if not (question := rules.ask_to_remove_rule(ctx, normalize_rule_id(params.id), ctx.now)):
        raise ChoiceError(f"There is no rule {truncate_line(params.id, 20)!r}. `rules` lists them.", [_LIST_BUTTON])
    expedite_question(ctx, RULE_QUESTION_EFFECT, question.id)
    guidance = "Do not ask again, and do not answer for them. They can reply yes, or type /rules yes."
    text = f"The rule still applies. Clawback is asking the owner: {question.text}"
    return ActionResult(text, guidance=guidance, needs_delivery=True)


def quote_rule(rule: Rule) -> str:
    return f'"{format_excerpt(rule.words, 140)}"'


def _format_chat_line(ctx: Context, rule: Rule) -> str:
    """Return the id, quoted text and limits of `rule` on one line, without its checks."""
    notes = ["asks you first" * rule.ask, format_rule_limits(ctx, rule), "waived for one turn" * bool(rule.waiver)]
    return f"{rule.id}: {quote_rule(rule)}{f' ({", ".join(filter(None, notes))})' if any(notes) else ''}"


def _parse_check(text: str) -> Check:
    try:
        return Check.model_validate(parse_json5(text.encode("utf-8", "replace")))
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else f"the value is {error}"
        raise click.BadParameter(cause, param_hint="--check") from error


def _build_result(ctx: Context, listed_rules: list[Rule], notes: list[str]) -> ActionResult:
    text = "\n".join(rules.format_rule(ctx, rule) for rule in listed_rules)
    return ActionResult(text, list(map(_build_rule_record, listed_rules)), summary="\n".join(notes), is_redacted=True)


def _build_rule_record(rule: Rule) -> dict[str, Any]:
    checks = [check.model_dump(mode="json", exclude_defaults=True) for check in rule.checks]
    return rule.model_dump(mode="json") | {"checks": checks}
