"""Draft rules from the reader's `rules` list, from a command and from the agent's notes, and verify the drafts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from itertools import islice
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError

from clawback.config.schedule import Schedule, parse_time, parse_weekday
from clawback.conversation.log import Batch
from clawback.conversation.results import Finding, ReaderResult, get_new_reader_results, mark_consumed
from clawback.conversation.validation import normalize_quote
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import Record, format_validation_error
from clawback.evidence.calls import (
    TOOL_FAMILIES,
    format_argument,
    get_command_line,
    get_target_path,
    is_flag,
    list_shell_commands,
)
from clawback.gate.matching import build_call, describe_check, matches_call
from clawback.gate.plain_language import PlainInstruction, list_plain_instructions, parse_plain_instruction
from clawback.gate.rules import (
    QUESTION_TIMEOUT,
    UnenforceableInstructionError,
    add_rules,
    ask_to_remove_rule,
    build_plain_rule,
    find_covering_rule,
    format_rule_addition,
    format_rule_effect,
    list_contradicted_checks,
    send_question,
)
from clawback.gate.store import (
    MAX_CHECK_COUNT,
    MAX_RULE_CHARS,
    RULES,
    Check,
    Rule,
    RuleQuestion,
    Rules,
    WeeklyPeriod,
    log_gate_event,
)
from clawback.host.feed import Feed
from clawback.host.installation import get_install_time
from clawback.host.paths import has_history
from clawback.lessons.curation import Curator
from clawback.lessons.lesson import Draft, Evidence
from clawback.lessons.notes import read_note_files
from clawback.lessons.store import LessonStore
from clawback.model.client import call_model
from clawback.model.errors import NoModelError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.store import enqueue_notice
from clawback.text.formatting import truncate_line
from clawback.text.redaction import has_secret_or_marker, redact_line, redact_text
from clawback.text.similarity import extract_terms
from clawback.text.strings import compute_digest
from clawback.turns import Call
lazy from clawback.config.loading import load_config

RULES_SECTION = "rules"
RELATED_RULE_CHARS = 1500
# A message in another language shares no term with the rule that it revokes, so the newest rules are listed too.
NEWEST_RULE_CHARS = 400


NOTE_FILE_NAMES = ("AGENTS.md", "USER.md")
MAX_RULES_PER_OFFER = 10
_HISTORY_PERIOD = timedelta(days=90)
_MAX_HISTORY_CALL_COUNT = 20_000
_SAME_MESSAGE_PERIOD = timedelta(minutes=2)  # between the resident gate's clock and the transcript's
_PLAIN_FORMS = (
    "These forms need no model: Never push to main. Never run `terraform destroy`. Never edit .env. "
    "Never use the browser tool."
)

# A rule may block these only if its text names their program or tool. The model evaluates calls with side effects.
_READ_ONLY_COMMANDS = ("ls -la", "cd src", "pwd", "cat a", "grep -rn name .", "echo ready", "git status", "git log")


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value] if value else []


_Day = Annotated[date | None, BeforeValidator(lambda value: str(value)[:10] if value else None)]
_Strings = Annotated[list[str], BeforeValidator(_wrap_in_list)]


class RuleItem(Record):
    """One item as the model wrote it. `checks` are validated one by one."""

    text: str = ""
    ask: bool = False
    checks: Annotated[list[Any], BeforeValidator(_wrap_in_list)] = []
    instead: str = ""
    starts: _Day = None
    expires: _Day = None
    days: _Strings = []
    hours: str = ""
    replaces: _Strings = []
    drop: _Strings = []


class SingleInstructionAnswer(Record):
    rules: list[RuleItem] = []


def render_rules_section(batch: Batch, ctx: Context) -> str:
    """Return the instructions, or an empty string if `batch` cannot yield a rule."""
    messages = [line.text for line in batch.lines if line.role == "owner"]
    if not (messages and load_config(ctx).gate.enabled and load_config(ctx).gate.learn_rules):
        return ""
    return _render_instructions(ctx, "\n".join(messages))


def apply_drafted_rules(ctx: Context) -> Iterator[tuple[str, str]]:
    """Apply the reader's new results, and yield an id and the outcome for each item. It is idempotent."""
    results, install_time = get_new_reader_results(ctx, RULES_SECTION), get_install_time(ctx)
    for result in results:
        items = sorted(result.parse_findings(RULES_SECTION, RuleItem), key=lambda pair: pair[0].at)
        for finding, item in items:
            if finding.message is None:
                outcome = "no rule: it is not in the owner's own words"
            elif install_time and finding.at < install_time:
                outcome = "no rule: it was said before the install"
            else:
                outcome = _apply_rule_item(ctx, result, finding, item)
            yield f"result-{result.sequence}", outcome
        if items or result is results[-1]:
            mark_consumed(ctx, RULES_SECTION, result)


def add_instruction(
    ctx: Context, text: str, checks: Sequence[Check] = (), session: str = "", *, ask: bool = False
) -> list[tuple[Rule, bool]]:
    """Add rules for the instruction `text`, and return `(rule, is_new)` pairs. `checks` are not verified."""
    text = " ".join(redact_text(text).split())
    if not 0 < len(text) <= MAX_RULE_CHARS:
        raise ClawbackError(f"Give the rule as a sentence of at most {MAX_RULE_CHARS} characters. {_PLAIN_FORMS}")
    origin: dict[str, Any] = {"source": "command", "session": session}
    settings = load_config(ctx).gate
    if checks:
        return add_rules(ctx, settings, [Rule(words=text, checks=tuple(checks), ask=ask, created_at=ctx.now, **origin)])
    if instruction := parse_plain_instruction(text):
        return add_rules(ctx, settings, [build_plain_rule(instruction, ctx.now, **origin)])
    try:
        items = _generate_rule_items(ctx, text)
        drafts = [_build_rule(ctx, item, text, (), created_at=ctx.now, **origin) for item in items]
    except UnenforceableInstructionError as error:
        _store_lesson(ctx, text, Evidence(event=compute_digest(text), at=ctx.now, session_key=session, agent=ctx.agent))
        raise UnenforceableInstructionError(
            f"That cannot be enforced: {error}. It is kept as a lesson. {_PLAIN_FORMS}"
        ) from error
    return add_rules(ctx, settings, drafts, [rule_id for item in items for rule_id in item.replaces])


def _generate_rule_items(ctx: Context, text: str) -> list[RuleItem]:
    if ctx.dry_run:
        raise ClawbackError(f"That order needs a model, which a dry run does not call. {_PLAIN_FORMS}")
    today, section = f"{load_schedule(ctx).get_local_time(ctx.now):%a %Y-%m-%d}", _render_instructions(ctx, text)
    prompt = render_prompt(
        __file__, "prompts/single_order.txt", today=today, order=quote_untrusted_text(text), section=section
    )
    try:
        answer = call_model(ctx, prompt, SingleInstructionAnswer, purpose="draft-rule")
    except NoModelError as error:
        raise UnenforceableInstructionError("no model is set up to read it") from error
    return [item for item in answer.rules if item.checks] or [RuleItem()]


def _render_instructions(ctx: Context, owner_text: str) -> str:
    rules = _select_known_rules(RULES.read_state(ctx).list_current(ctx.now), set(extract_terms(owner_text)))
    known_rules = quote_untrusted_text("\n".join(map(_format_rule, rules))) if rules else "(none)"
    return render_prompt(__file__, "prompts/drafting.txt", rules=known_rules)


def _select_known_rules(rules: list[Rule], message_terms: set[str]) -> list[Rule]:
    shared_term_counts = {rule.id: len(message_terms.intersection(extract_terms(rule.words))) for rule in rules}
    related_rules = sorted(
        (rule for rule in reversed(rules) if shared_term_counts[rule.id]), key=lambda rule: -shared_term_counts[rule.id]
    )
    selected_ids: set[str] = set()
    used_chars = 0
    for candidates, max_chars in ((related_rules, RELATED_RULE_CHARS), (rules[::-1], NEWEST_RULE_CHARS)):
        for rule in (candidate for candidate in candidates if candidate.id not in selected_ids):
            if used_chars + (char_count := len(_format_rule(rule))) > max_chars:
                break
            selected_ids.add(rule.id)
            used_chars += char_count
    return [rule for rule in rules if rule.id in selected_ids]


def _format_rule(rule: Rule) -> str:
    return f"{rule.id}: {rule.words}"


def _apply_rule_item(ctx: Context, result: ReaderResult, finding: Finding, item: RuleItem) -> str:
    assert finding.message is not None
    if item.drop:
        pending_removal_ids = [
            rule_id
            for rule_id in item.drop
            if ask_to_remove_rule(ctx, rule_id.strip(), finding.at + _SAME_MESSAGE_PERIOD)
        ]
        return (
            f"asked whether to drop {', '.join(pending_removal_ids)}"
            if pending_removal_ids
            else "no question: there is no such rule"
        )
    # The agent treats `text` as an instruction, so it must not derive from untrusted content.
    if finding.is_held:
        item = item.model_copy(update={"text": "", "instead": ""})
    text, event = truncate_line(item.text or finding.quote, MAX_RULE_CHARS), finding.message.event
    calls = [build_call(call.tool, call.arguments) for call in finding.calls]
    origin = {"source": "chat", "session": result.session_key, "event": event, "created_at": finding.at}
    try:
        draft = _build_rule(ctx, item, text, calls, cwd=result.cwd, **origin)
        if draft.is_expired(ctx.now):
            return "no rule: it has expired"
        replaced_ids = [rule_id.strip() for rule_id in item.replaces]
        if reason := _find_override_reason(RULES.read_state(ctx), draft, finding.quote, replaced_ids):
            return f"no rule: {reason}"
        [(rule, is_new)] = add_rules(ctx, load_config(ctx).gate, [draft], replaced_ids)
    except UnenforceableInstructionError as error:
        log_gate_event(
            ctx, load_config(ctx).gate, "rule_refused", result.session_key, reason=str(error).partition(",")[0]
        )
        if not any(
            other_finding.section == "lessons" and other_finding.message and other_finding.message.event == event
            for other_finding in result.findings
        ):
            location = {"session": result.session, "conversation": result.conversation}
            evidence = Evidence(event=event, at=finding.at, quote=finding.quote, agent=ctx.agent, **location)
            _store_lesson(ctx, text, evidence)
        reason = "I found no reliable check for it" if str(error).startswith("the check drafted") else str(error)
        notice_text = (
            f'"{truncate_line(text.rstrip(".!"), 160)}" is remembered, but cannot be enforced: {reason.rstrip(".")}.'
        )
        enqueue_notice(ctx, f"no-rule-{compute_digest(event, 8)}-{compute_digest(text, 8)}", notice_text)
        return f"no rule: {error}"
    if rule.event == event:
        enqueue_notice(ctx, f"rule-{rule.id}", format_rule_addition(ctx, rule))
    return f"added rule {rule.id}" if is_new else f"rule {rule.id} covers it already"


def _find_override_reason(rules: Rules, draft: Rule, quote: str, replaced_ids: list[str]) -> str:
    """Return why another rule or a removal overrides `draft`, or "". Append refined rule ids to `replaced_ids`."""

    def has_same_sentence(rule: Rule) -> bool:
        is_simultaneous = abs(rule.created_at - draft.created_at) <= _SAME_MESSAGE_PERIOD
        sentence, fragment = normalize_quote(rule.words), normalize_quote(quote)
        return not rule.event and is_simultaneous and fragment in sentence

    removed_rules = [entry.rule for entry in rules.removed if entry.removed_at >= draft.created_at]
    if find_covering_rule(removed_rules, draft) or any(map(has_same_sentence, removed_rules)):
        return "it was removed or replaced after it was said"
    is_limited = draft.expires_at or draft.starts_at or draft.period or any(check.within for check in draft.checks)
    for rule in rules.rules:
        if has_same_sentence(rule) and rule.id not in replaced_ids:
            if not is_limited or any(check.within for check in rule.checks):
                return f"rule {rule.id} was made from the same sentence"
            replaced_ids.append(rule.id)
        elif (
            rule.created_at > draft.created_at and not has_same_sentence(rule) and list_contradicted_checks(draft, rule)
        ):
            return f"rule {rule.id} is newer"
    return ""


def _build_rule(ctx: Context, item: RuleItem, text: str, calls: Sequence[Call], cwd: str = "", **origin: Any) -> Rule:
    schedule = load_schedule(ctx)
    if not item.checks:
        raise UnenforceableInstructionError("a tool call alone does not show whether it is broken")
    try:
        rule = Rule(
            words=text,
            checks=tuple(map(_parse_check, item.checks[:MAX_CHECK_COUNT])),
            ask=item.ask,
            instead=item.instead if re.fullmatch(r"[\w./ -]{1,60}", item.instead) else "",
            starts_at=schedule.get_start_of_day(item.starts),
            expires_at=schedule.get_start_of_day(item.expires, offset_days=1),
            period=_parse_period(item, schedule),
            **origin,
        )
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise UnenforceableInstructionError(f"the check drafted for it is invalid, {cause}") from error
    if defect := find_check_defect(rule, calls, _read_call_history(ctx), cwd or str(ctx.workspace)):
        raise UnenforceableInstructionError(defect.replace("it ", "the check drafted for it ", 1))
    return rule


def _parse_check(raw_check: Any) -> Check:
    """Parse `raw_check` into a `Check`. Coerce strings to lists, and split `command` into subcommands and flags."""
    if not isinstance(raw_check, dict):
        raise ValueError(f"expected a check object, got {type(raw_check).__name__}")
    list_names = {name for name, field in Check.model_fields.items() if isinstance(field.default, tuple)}
    fields = {name: _wrap_in_list(value) if name in list_names else value for name, value in raw_check.items() if value}
    command = [word for item in fields.get("command", []) for word in str(item).split()]
    argument_groups = fields.get("having", [])
    argument_groups = (
        [argument_groups]
        if argument_groups and all(isinstance(group, str) for group in argument_groups)
        else list(map(_wrap_in_list, argument_groups))
    )
    subcommand_count = next((index for index, word in enumerate(command) if is_flag(word)), len(command))
    fields["command"] = command[:subcommand_count]
    fields["having"] = [*([word] for word in command[subcommand_count:]), *filter(None, argument_groups)]
    fields["sends"] = [medium for item in fields.get("sends", []) for medium in str(item).split("|")]
    if isinstance(arguments := raw_check.get("args"), dict):
        fields["args"] = {
            name: [str(alternative) for alternative in _wrap_in_list(value)] for name, value in arguments.items()
        }
    return Check.model_validate(fields)


def _parse_period(item: RuleItem, schedule: Schedule) -> WeeklyPeriod | None:
    if not (item.days or item.hours):
        return None
    start, end = map(parse_time, re.split(r"[-–]", item.hours)) if item.hours else (time.min, time.max)
    return WeeklyPeriod(
        days=tuple(map(parse_weekday, item.days)), start=start, end=end, timezone=str(schedule.zone or "")
    )


def _read_call_history(ctx: Context) -> Iterator[Call]:
    if has_history(ctx):
        readers = Feed(ctx).iter_readers(newest_first=True, since=(ctx.now - _HISTORY_PERIOD).timestamp())
        calls = (call for reader in readers for turn in reader for call in turn.calls)
        yield from islice(calls, _MAX_HISTORY_CALL_COUNT)


def _store_lesson(ctx: Context, text: str, evidence: Evidence) -> None:
    store = LessonStore(ctx).load_changes()
    draft = Draft(text=text, kind="rule", source="gate", evidence=(evidence.model_copy(update={"clean": True}),))
    with store.begin_change(ctx.program, "An order that cannot be enforced.") as change:
        Curator(store).learn_draft(change, draft)


def find_check_defect(rule: Rule, cited_calls: Sequence[Call], history: Iterable[Call], cwd: str) -> str:
    """Return the reason to reject the checks of `rule`, or "" if they are valid. `history` is consumed lazily.

    Only names, such as programs and operands, are compared with `rule.words`, so the test is language-independent.
    """
    instruction_terms = set(extract_terms(rule.words))
    check_terms = {word for check in rule.checks for word in extract_terms(describe_check(check))}
    matching_calls = [call for call in cited_calls if matches_call(rule.checks, call, cwd)]
    if cited_calls and not matching_calls and instruction_terms.isdisjoint(check_terms):
        program_checks = [Check(command=check.command[:1]) for check in rule.checks if check.command]
        if not any(matches_call(program_checks, call) for call in cited_calls):
            return f"it misses the offending call, {_format_call(cited_calls[-1])}"
    if rule.ask:
        return ""
    false_positive = _find_unnamed_read_only_call(rule, instruction_terms)
    if matching_calls and not false_positive:
        false_positive = _find_call_without_named_operand(
            rule, matching_calls[-1], instruction_terms - check_terms, history, cwd
        )
    return f"it would also block ordinary calls, such as {_format_call(false_positive)}" if false_positive else ""


def _find_unnamed_read_only_call(rule: Rule, instruction_terms: set[str]) -> Call | None:
    checks = [check for check in rule.checks if not check.unless]
    calls = [
        *(build_call("exec", {"command": line}) for line in _READ_ONLY_COMMANDS),
        build_call("read", {"path": "a"}),
    ]
    for call in calls:
        names = f"{get_command_line(call).partition(' ')[0]} {call.tool} {TOOL_FAMILIES[call.tool]}"
        if instruction_terms.isdisjoint(extract_terms(names)) and matches_call(checks, call):
            return call
    return None


def _find_call_without_named_operand(
    rule: Rule, matching_call: Call, unchecked_terms: set[str], history: Iterable[Call], cwd: str
) -> Call | None:
    """Return a call in `history` that `rule` blocks although it lacks an operand named in `rule.words`.

    Example: `rule.words` and `matching_call` name `production`, but the check also blocks `kubectl -n staging`.
    """
    checks = [check for check in rule.checks if check.command and not (check.having or check.within or check.mentions)]
    programs = {check.command[0] for check in checks}
    operands = {
        word
        for command in list_shell_commands(matching_call)
        if command.program in programs
        for word in command.words[2:]
    }
    named_operands = [
        operand
        for operand in operands
        if set(extract_terms(operand)) and unchecked_terms.issuperset(extract_terms(operand))
    ]
    if not named_operands or rule.instead:
        return None
    candidates = (call for call in history if not any(operand in get_command_line(call) for operand in named_operands))
    return next((call for call in candidates if matches_call(checks, call, cwd)), None)


def _format_call(call: Call) -> str:
    description = get_command_line(call) or f"{call.tool} {get_target_path(call) or format_argument(call.args)}"
    return f"`{redact_line(description, 80)}`"


def offer_note_rules(ctx: Context) -> RuleQuestion | None:
    """Request owner confirmation, once, to enforce the instructions in the agent-writable `NOTE_FILE_NAMES`."""
    files = read_note_files(ctx)
    drafts = {
        _compute_offer_key(instruction): (name, build_plain_rule(instruction, ctx.now, source="command"))
        for name in NOTE_FILE_NAMES
        for note in files[name].notes.values()
        for instruction in _list_note_instructions(redact_text(note.text))
        if not has_secret_or_marker(instruction.text)
    }
    if not drafts:
        return None
    with RULES.edit_state(ctx) as rules:
        known_rules = [*rules.rules, *(entry.rule for entry in rules.removed)]
        new_keys = [
            key
            for key, (_, draft) in drafts.items()
            if key not in rules.offered and not _is_draft_covered(draft, known_rules)
        ]
        if not (keys := new_keys[:MAX_RULES_PER_OFFER]):
            return None
        file_names = " and ".join(dict.fromkeys(drafts[key][0] for key in keys))
        offered_rules = [drafts[key][1] for key in keys]
        descriptions = "; ".join(f'"{draft.quote}" ({format_rule_effect(ctx, draft)})' for draft in offered_rules)
        question = RuleQuestion(
            id=f"q{compute_digest(' '.join(keys), 4)}",
            text=f"Enforce what is written in {file_names}: {descriptions}?",
            expires_at=ctx.now + QUESTION_TIMEOUT,
            add=offered_rules,
        )
        rules.offered += keys
        rules.questions.append(question)
        send_question(ctx, question)  # before the write, so that the question is queued even after a crash
    return question


def _compute_offer_key(instruction: PlainInstruction) -> str:
    """Return a digest that omits unset fields, so that it does not change when `Check` gains a field."""
    return compute_digest("".join(check.model_dump_json(exclude_defaults=True) for check in instruction.checks), 12)


def _list_note_instructions(note: str) -> list[PlainInstruction]:
    """Parse the instructions in `note`. Unlike in a chat message, a permanence marker is optional."""
    return [instruction] if (instruction := parse_plain_instruction(note)) else list_plain_instructions(note)


def _is_draft_covered(draft: Rule, rules: list[Rule]) -> bool:
    """Return whether `rules` cover the commands and paths of `draft`, regardless of scope and effect."""
    known_targets = {(check.target, check.having) for rule in rules for check in rule.checks}
    return all((check.target, check.having) in known_targets for check in draft.checks)
