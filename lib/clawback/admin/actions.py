"""The actions that span features: help, status, cost, undo, pause and resume, and commands for several agents."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, NamedTuple

from clawback.autonomy.actions import UndoActParams, show_trust, undo_matching_act
from clawback.config.loading import load_config, use_last_good_config
from clawback.core.context import PAUSED_MESSAGE, Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, write_file_atomically
from clawback.core.stdio import is_json_output
from clawback.host.installation import INSTALLATION, list_served_agents
from clawback.host.paths import require_state_dir
from clawback.interface.actions import (
    ActionResult,
    Button,
    Caller,
    ChoiceError,
    Params,
    Positional,
    define_action,
    list_action_modules,
    load_actions,
)
from clawback.interface.command import format_error
from clawback.interface.subcommands import IndexedGroup, build_subcommand
from clawback.text.dates import format_iso_time
from clawback.text.formatting import format_count, format_usd, truncate_line
from clawback.text.markdown import format_excerpt
lazy from clawback.admin import agents_file, host_setup
lazy from clawback.admin.status import (
    build_chat_status,
    build_status_record,
    format_status_screen,
    take_status_snapshot,
)
lazy from clawback.admin.steps import Step, preview_steps, run_steps
lazy from clawback.autonomy.acts import UNDO_PERIOD, read_acts
lazy from clawback.autonomy.feedback import submit_feedback_command
lazy from clawback.gate import actions as rule_actions
lazy from clawback.gate.drafting import add_instruction
lazy from clawback.gate.plain_language import parse_plain_instruction
lazy from clawback.gate.rules import format_rule_effect
lazy from clawback.gate.store import RULES
lazy from clawback.interface.chat import ChatRouter
lazy from clawback.lessons.chat import LessonSelector, describe_journal_entry, get_cached_store, undo_revision
lazy from clawback.lessons.editing import OWNER_AUTHOR
lazy from clawback.lessons.journal import list_undoable_entries
lazy from clawback.model.budget import CostSummary, get_remaining_tokens, summarize_costs
lazy from clawback.outbox.sending import qualify_chat_commands

# A bare `undo` applies to the latest change only if it is this recent.
_RECENT_CHANGE_PERIOD = timedelta(hours=24)
_RULE_PREFIX = re.compile(r"(?i)rule\b:?\s*")
_ANSWER_PREFIX = re.compile(r"(?i)(?:yes|no)\b")
_HELP_TEXT = """Write /clawback and then:
- lessons, why 3, edit 3 NEW TEXT, forget 3, undo
- feedback TEXT: a wish for me to remember
- held: lessons that need your approval
- questions, or yes 1 no 2
- rules, or rules add Never push to main
- trust, watches, goals
- status, brief, cost
- pause, resume
Or just tell me, as in "forget the window seat thing"."""
_TRUST_HELP_TEXT = """Show or set how far the agent may go unasked.

\b
Examples:
  clawback trust
  clawback trust set github action ask
  clawback trust reset github
"""
TRUST_GROUP = IndexedGroup("clawback trust", build_subcommand(show_trust), help=_TRUST_HELP_TEXT)


class TopicParams(Params):
    topic: Annotated[str, Positional()] = ""


class UndoParams(Params):
    target: Annotated[str, Positional("WHAT")] = ""


class InstructionParams(Params):
    text: Annotated[str, Positional("TEXT...", is_variadic=True)]


class AgentCommandParams(Params):
    name: Annotated[str, Positional()] = ""
    command: Annotated[str, Positional()] = "status"


class _UndoChoice(NamedTuple):
    at: datetime
    description: str
    command: str
    undo: Callable[[], ActionResult]


@define_action(chat="clawback help", writes=False)
def show_help(ctx: Context, params: TopicParams) -> ActionResult:
    """List the everyday commands. Every TOPIC gets the same list."""
    buttons = [Button(word.capitalize(), f"/clawback {word}") for word in ("lessons", "rules", "status")]
    return ActionResult(_HELP_TEXT, buttons=buttons)


@define_action(chat=("clawback stop", "clawback off"), writes=False)
def explain_pause(ctx: Context, params: TopicParams) -> ActionResult:
    """Explain how to pause or uninstall Clawback."""
    text = "/clawback pause stops all that I do, your rules included. To remove me: `clawback uninstall` in a terminal."
    return ActionResult(f"Nothing has changed. {text}", buttons=[Button("Pause", "/clawback pause")])


@define_action(chat="clawback doctor", writes=False)
def explain_doctor(ctx: Context, params: TopicParams) -> ActionResult:
    """Explain which commands run the health checks."""
    text = (
        "/clawback status names a failing job, delivery or setting. The full check is `clawback doctor` in a terminal."
    )
    return ActionResult(text, buttons=[Button("Status", "/clawback status")])


@define_action(chat=("clawback settings", "clawback config"), writes=False)
def explain_settings(ctx: Context, params: TopicParams) -> ActionResult:
    """Show the path of the config file."""
    text = f"Here you can change rules and trust. Hours, the digest and the budget are set in {ctx.config_path}"
    return ActionResult(text, buttons=[Button("Rules", "/clawback rules"), Button("Trust", "/clawback trust")])


@define_action(command="clawback status", chat=("clawback", "clawback status"), agent_command="status", writes=False)
def show_status(ctx: Context, caller: Caller) -> ActionResult:
    """Show on one screen what Clawback has learned and spent, what is wrong, and what waits for you.

    It calls no model. It exits with 1 only if a store cannot be read; `clawback doctor` is for monitoring.
    """
    if caller.interface != "shell":
        return build_chat_status(ctx)
    snapshot = take_status_snapshot(ctx)
    text = "" if is_json_output(ctx) else format_status_screen(snapshot)
    return ActionResult(text, [build_status_record(snapshot)], exit_code=int(bool(snapshot.store_errors)))


@define_action(chat=("clawback cost", "clawback costs"), agent_command="cost", writes=False)
def show_cost(ctx: Context) -> ActionResult:
    """Show what Clawback has spent on the model."""
    monthly_costs = summarize_costs(ctx, since=ctx.now - timedelta(days=30))
    lines = []
    for label, day_count in (("Last 24 hours", 1), ("Last 7 days", 7), ("Last 30 days", 30)):
        costs = CostSummary(
            tuple(cost for cost in monthly_costs.costs if ctx.now - cost.ts <= timedelta(days=day_count))
        )
        lines.append(f"{label}: {_describe_costs(costs)}.")
    if not monthly_costs.call_count:
        lines = ["I have made no model call in the last 30 days."]
    daily_limit = format_count(load_config(ctx).model.daily_tokens, "token")
    return ActionResult("\n".join([*lines, f"Left of today's limit: {get_remaining_tokens(ctx):,} of {daily_limit}."]))


def _describe_costs(costs: CostSummary) -> str:
    if not costs.call_count:
        return "nothing"
    token_text = f"{'about ' if costs.is_estimated else ''}{format_count(costs.tokens, 'token')}"
    price_text = "" if costs.usd is None else f", {'at least ' if costs.unpriced_count else ''}{format_usd(costs.usd)}"
    return f"{format_count(costs.call_count, 'model call')}, {token_text}{price_text}"


@define_action(chat="clawback undo", agent_command="undo")
def undo_change(ctx: Context, params: UndoParams, caller: Caller) -> ActionResult:
    """Undo the latest change to a lesson or rule, or thing done unasked. WHAT: a lesson's number, an act's words."""
    target = params.target.lower().strip(" .!#")
    if match := re.fullmatch(r"change (\d{1,12})", target):
        return undo_revision(ctx, int(match[1]), caller)
    if re.fullmatch(r"r\d+", target):
        return _undo_rule(ctx, target, caller)
    if target.isdecimal() or target in get_cached_store(ctx).lessons:
        return _undo_lesson(ctx, target, caller)
    if target not in ("", "that", "it", "this"):
        return undo_matching_act.run_function(ctx, UndoActParams(match=params.target[:500]), caller)
    choices = sorted(_list_undo_choices(ctx, caller), key=lambda choice: choice.at, reverse=True)
    if not choices:
        raise ChoiceError("There is nothing to undo.")
    if ctx.now - choices[0].at < _RECENT_CHANGE_PERIOD:
        return choices[0].undo()
    lines = [f"({label}) {choice.description}" for label, choice in zip("ABCD", choices, strict=False)]
    buttons = [Button(f"Undo {label}", choice.command) for label, choice in zip("ABCD", choices, strict=False)]
    if caller.interface == "tool":
        lines = [f"{choice.description}: {choice.command}" for choice in choices]
    raise ChoiceError("\n".join(["Nothing has changed in the last day. Which one do you mean?", *lines]), buttons)


def _list_undo_choices(ctx: Context, caller: Caller) -> Iterator[_UndoChoice]:
    """Yield the latest owner lesson edit, rule addition, rule removal and executed action, as undo choices."""
    store = get_cached_store(ctx)
    if entry := next(
        (entry for entry in list_undoable_entries(store.read_history()) if entry.by == OWNER_AUTHOR), None
    ):
        undo_callback = partial(undo_revision, ctx, entry.revision, caller)
        description = describe_journal_entry(entry, store.lessons)
        yield _UndoChoice(entry.at, description, f"/clawback undo change {entry.revision}", undo_callback)
    rule_state = RULES.read_state(ctx)
    if rule := max(rule_state.list_current(ctx.now), key=lambda rule: rule.created_at, default=None):
        undo_callback = partial(_undo_rule, ctx, rule.id, caller)
        description = f"adding the rule {rule_actions.quote_rule(rule)}"
        yield _UndoChoice(rule.created_at, description, f"/clawback undo {rule.id}", undo_callback)
    if removal := next((removal for removal in reversed(rule_state.removed) if not removal.replaced_by), None):
        params = rule_actions.RuleParams(id=removal.rule.id)
        undo_callback = partial(rule_actions.restore_rule.run_function, ctx, params, caller)
        description = f"dropping the rule {rule_actions.quote_rule(removal.rule)}"
        yield _UndoChoice(removal.removed_at, description, f"/clawback rules restore {removal.rule.id}", undo_callback)
    acts = [act for act in read_acts(ctx, ctx.now - UNDO_PERIOD) if act.ended_at and not act.undone_at]
    if act := max(acts, key=lambda act: act.ended_at or act.planned_at, default=None):
        undo_callback = partial(undo_matching_act.run_function, ctx, UndoActParams(match=act.item.id), caller)
        description = f'doing "{format_excerpt(act.item.text, 100)}"'
        yield _UndoChoice(act.ended_at or act.planned_at, description, f"/clawback undo {act.item.id}", undo_callback)


def _undo_rule(ctx: Context, rule_id: str, caller: Caller) -> ActionResult:
    """Undo the rule `rule_id`. For a tool call, only request the removal, which the owner must confirm."""
    action = rule_actions.request_rule_removal if caller.interface == "tool" else rule_actions.undo_rule
    return action.run_function(ctx, rule_actions.RuleParams(id=rule_id), caller)


def _undo_lesson(ctx: Context, reference: str, caller: Caller) -> ActionResult:
    """Undo the lesson's latest change, unless that change also affected other lessons."""
    store = get_cached_store(ctx)
    selector = LessonSelector(store)
    lesson = selector.select_lesson(reference, store.list_live_lessons(), "undo")
    for entry in list_undoable_entries(store.read_history()):
        lesson_ids = {operation.id for operation in entry.operations}
        if lesson_ids == {lesson.id}:
            return undo_revision(ctx, entry.revision, caller)
        if lesson.id in lesson_ids:
            break
    button = selector.build_button("forget", lesson)
    raise ChoiceError("That lesson has no change of its own to undo, so nothing changed.", [button])


@define_action(command="clawback pause", chat="clawback pause", owner_only=True)
def pause_clawback(ctx: Context, caller: Caller) -> ActionResult:
    """Switch everything off at once, for every agent: hooks, plugin, jobs, and Clawback's text in the prompt."""
    require_state_dir(ctx.state_dir)
    # The flag stops hooks, plugin and programs. The other steps remove Clawback's text from the agent's prompt.
    steps = [
        Step("pause", "Stop hooks, plugin and jobs.", partial(_write_paused_flag, ctx), is_required=True),
        Step("skill", "Remove the skill.", partial(host_setup.remove_skill, ctx)),
    ]
    for agent in _list_agents_with_workspace(ctx):
        description = f"Empty Clawback's blocks in {agents_file.get_agents_file_path(agent)}."
        steps.append(Step(f"AGENTS.md of {agent.agent}", description, partial(agents_file.clear_blocks, agent)))
    chat_text = "Paused. Until you resume, I learn nothing, send nothing, and your rules are not enforced."
    chat_result = ActionResult(chat_text, buttons=[Button("Resume", "/clawback resume")])
    return _apply_steps(ctx, steps, caller, chat_result, PAUSED_MESSAGE)


@define_action(command="clawback resume", chat="clawback resume")
def resume_clawback(ctx: Context, caller: Caller) -> ActionResult:
    """Switch everything on again after `clawback pause`. The next jobs read what happened meanwhile."""
    require_state_dir(ctx.state_dir)
    delete_flag = partial(ctx.paused_flag.unlink, missing_ok=True)
    steps = [Step("resume", "Start hooks, plugin and jobs.", delete_flag, is_required=True)]
    if is_installed := bool(INSTALLATION.read_state(ctx).python):
        steps.append(Step("skill", "Restore the skill.", partial(host_setup.install_skill, ctx)))
    for agent in _list_agents_with_workspace(ctx):
        if is_installed or agents_file.has_block(agent, agents_file.LESSON_MARKERS):  # never reverse an uninstall
            description = f"Fill Clawback's blocks in {agents_file.get_agents_file_path(agent)}."
            steps.append(Step(f"AGENTS.md of {agent.agent}", description, partial(agents_file.fill_blocks, agent)))
    state_text = "on." if is_installed else "not paused, but it is not installed. Run `clawback install`."
    chat_result = ActionResult("Clawback is on, and your rules are enforced.")
    return _apply_steps(ctx, steps, caller, chat_result, f"Clawback is {state_text}")


def _write_paused_flag(ctx: Context) -> None:
    ctx.gateway_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with hold_lock(ctx, ctx.paused_flag):
        write_file_atomically(ctx.paused_flag, f"{format_iso_time(ctx.now)}\n".encode())


def _list_agents_with_workspace(ctx: Context) -> list[Context]:
    """Return one agent for each existing workspace."""
    agents = [ctx, *list_served_agents(ctx, INSTALLATION.read_state(ctx))]
    return list({agent.workspace: agent for agent in agents if agent.workspace.is_dir()}.values())


def _apply_steps(
    ctx: Context, steps: list[Step], caller: Caller, chat_result: ActionResult, shell_summary: str
) -> ActionResult:
    if ctx.dry_run:
        preview_steps(ctx, steps)
        return ActionResult("")
    is_complete = run_steps(ctx, steps)
    if caller.interface == "shell":
        return ActionResult("", summary=shell_summary, exit_code=int(not is_complete))
    if not is_complete:
        raise ClawbackError(f"{chat_result.text} But I could not update my files; `clawback doctor` says why.")
    return chat_result


@define_action(command="clawback all", chat="clawback all", owner_only=True, calls_model=True)
def give_to_all_agents(ctx: Context, params: InstructionParams) -> ActionResult:
    """Give a rule or a preference to every agent.

    A plainly worded order becomes a rule, and any other TEXT a preference. With `rule` before TEXT, the model drafts
    a rule from it. An agent that is added later does not inherit either.

    \b
    Examples:
      clawback all Never push to main
      clawback all Give temperatures in Celsius
      clawback all rule Keep away from the production database
    """
    prefix_match = _RULE_PREFIX.match(text := " ".join(params.text.split()))
    text = text[prefix_match.end() :] if prefix_match else text
    if not text:
        raise ChoiceError("Say what every agent should do, such as: /clawback all Never push to main")
    is_rule = bool(prefix_match or parse_plain_instruction(text))
    agents = list_served_agents(ctx, INSTALLATION.read_state(ctx))
    outcomes_by_workspace = {}  # agents that share a workspace share its rules and lessons
    buttons, has_failure = [], False
    for agent in agents:
        if agent.workspace in outcomes_by_workspace:
            continue
        try:
            use_last_good_config(agent)
            outcome, rule_ids = _add_rules(agent, text) if is_rule else (submit_feedback_command(agent, text), [])
        except (ClawbackError, OSError) as error:  # continue with the remaining agents
            outcome, rule_ids, has_failure = format_error(error), [], True
        outcomes_by_workspace[agent.workspace] = outcome
        for rule_id in rule_ids:
            buttons.append(Button(f"Undo for {agent.agent}", f"/clawback agent {agent.agent} undo {rule_id}"))
    outcomes = {agent.agent: outcomes_by_workspace[agent.workspace] for agent in agents}
    lines = [
        f"{', '.join(agent_id for agent_id in outcomes if outcomes[agent_id] == outcome)}: {outcome}"
        for outcome in dict.fromkeys(outcomes.values())
    ]
    records = [{"agent": agent_id, "outcome": outcome} for agent_id, outcome in outcomes.items()]
    return ActionResult("\n".join(lines), records, buttons=buttons, exit_code=int(has_failure))


@define_action(chat=("clawback agent", "clawback agents"), writes=False, calls_model=True)
def run_for_agent(ctx: Context, params: AgentCommandParams, caller: Caller) -> ActionResult:
    """Run a /clawback command for the agent NAME. The command itself checks who may run it."""
    agents = {agent.agent.lower(): agent for agent in list_served_agents(ctx, INSTALLATION.read_state(ctx))}
    if not (agent := agents.get(params.name.lower().rstrip(":,"))):
        prefix = f'There is no agent "{truncate_line(params.name, 40)}". ' if params.name else ""
        buttons = [Button(name, f"/clawback agent {name}") for name in agents]
        raise ChoiceError(f"{prefix}Your agents: {', '.join(agents)}. Write /clawback agent NAME COMMAND", buttons)
    command = re.sub(r"(?i)^/(?:clawback\b)?\s*", "", params.command)
    if re.match(r"(?i)agents?\b", command):
        raise ChoiceError("Name only one agent: /clawback agent NAME COMMAND")
    router = ChatRouter(load_actions(list_action_modules()))
    if agent.agent == ctx.agent or _ANSWER_PREFIX.match(command):  # answers are routed to the originating agent
        return router.run_chat_command(ctx, f"clawback {command}", caller)
    use_last_good_config(agent)
    try:
        result = router.run_chat_command(agent, f"clawback {command}", caller)
    except ChoiceError as error:
        result = _qualify_result(ActionResult(str(error), buttons=error.buttons), agent.agent)
        raise ChoiceError(result.text, result.buttons) from error
    return _qualify_result(result, agent.agent)


def _add_rules(ctx: Context, text: str) -> tuple[str, list[str]]:
    """Add the rules parsed from `text`. Return a confirmation message and the ids of the new rules."""
    rule_results = add_instruction(ctx, text)
    effects = dict.fromkeys(format_rule_effect(ctx, rule) for rule, _ in rule_results)
    return f"A rule now {' and '.join(effects)}.", [rule.id for rule, is_new in rule_results if is_new]


def _qualify_result(result: ActionResult, agent_id: str) -> ActionResult:
    """Return `result` with each chat command in its text and buttons qualified with `agent_id`."""
    buttons = [Button(label, qualify_chat_commands(command, agent_id)) for label, command in result.buttons]
    return replace(result, text=f"From {agent_id}: {qualify_chat_commands(result.text, agent_id)}", buttons=buttons)
