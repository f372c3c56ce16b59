"""The subcommands, chat command and agent tools for goals."""

from datetime import datetime
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import CaseFolded, MetricReading
from clawback.goals.store import (
    Blocker,
    Goal,
    GoalStatus,
    Metric,
    ProgressNote,
    Todo,
    edit_goals,
    read_goals,
    select_finished_goals,
)
from clawback.interface.actions import (
    ActionResult,
    Caller,
    LineText,
    MultilineText,
    NameText,
    Number,
    Params,
    Reference,
    define_action,
    select_page,
)
from clawback.text.formatting import format_count, format_suggestion, truncate_line
from clawback.text.markdown import escape_inline
from clawback.text.strings import compute_digest, normalize_text
lazy from clawback.goals.lifecycle import (
    build_approach_request,
    create_goal,
    edit_goal,
    load_goal_schedule,
    log_goal_event,
    render_decomposition_guidance,
    rewrite_goal_skill,
    set_goal_status,
)
lazy from clawback.goals.tracking import format_metric
lazy from clawback.outbox.store import enqueue_messages

MAX_OPEN_TODO_COUNT, MAX_BLOCKER_COUNT = 200, 50
_LAST_TODO_GUIDANCE = (
    "That was the last todo. Sum up for the owner, and ask whether the goal is complete (goal_update) or needs more "
    "todos. If the work is likely to recur, consider skill_proposal."
)

_MAX_LISTED_FINISHED_COUNT = 5


class NewGoalParams(Params):
    description: LineText


class GoalParams(Params):
    id: Reference


class ApproachParams(GoalParams):
    approach: LineText


class PlanParams(GoalParams):
    instructions: MultilineText
    todos: list[LineText] = Field([])


class TodoParams(GoalParams):
    action: Annotated[Literal["add", "done"], CaseFolded]
    text: LineText


class StatusParams(GoalParams):
    status: GoalStatus


class ProgressParams(GoalParams):
    summary: LineText
    what_changed: LineText = ""
    value: Number | None = Field(None, description="The metric's value now")


class BlockerParams(GoalParams):
    description: LineText
    waiting_on: LineText = ""
    cleared: bool = Field(False, description="It no longer blocks")


class MetricParams(GoalParams):
    name: NameText
    target: Number
    unit: NameText | None = None
    query_hint: LineText | None = None
    baseline: Number | None = None


def _has_unfinished_goal(ctx: Context) -> bool:
    return any(not goal.is_finished for goal in read_goals(ctx))


_define_goal_action = partial(define_action, is_offered=_has_unfinished_goal)


@_define_goal_action(tool="goal_submit")
def submit_goal(ctx: Context, params: NewGoalParams) -> ActionResult:
    """Record a long-term aim of the owner's."""
    goal, is_new = _find_or_create_goal(ctx, params.description, "tool")
    if not is_new and goal.status != "decomposing":
        return _build_result(goal, f"That is already the goal {goal.id}, which is {goal.status}.")
    return _build_result(goal, f"The goal's id is {goal.id}.", render_decomposition_guidance(goal, "2 or 3"))


@_define_goal_action(command="track-goals add")
def add_goal(ctx: Context, params: NewGoalParams) -> ActionResult:
    """Add a goal. The agent will offer approaches."""
    goal, is_new = _find_or_create_goal(ctx, params.description, "command")
    if not is_new:
        return _build_result(goal, f"That is already the goal {goal.id}, which is {goal.status}.")
    enqueue_messages(ctx, [build_approach_request(goal)])
    return _build_result(goal, f"Added {goal.id}. The agent will offer approaches when you next write to it.")


@_define_goal_action(
    command="track-goals list", tool="goal_list", chat="clawback goals", also_for=("cron",), writes=False
)
def list_goals(ctx: Context, caller: Caller) -> ActionResult:
    """List goals and todos."""
    if caller.interface != "chat":
        return _list_goal_details(ctx)
    if not (goals := [goal for goal in read_goals(ctx) if not goal.is_finished]):
        return ActionResult("There are no goals. Tell me one, and I will suggest ways to reach it.")
    page = select_page(goals, caller, "goal")
    return ActionResult("\n".join([page.heading, *map(_format_chat_line, page.items)]), buttons=page.buttons)


@_define_goal_action(command="track-goals select", tool="goal_select_approach")
def select_approach(ctx: Context, params: ApproachParams) -> ActionResult:
    """Activate a goal with an approach."""
    with edit_goal(ctx, params.id) as goal:
        goal.active_approach = params.approach
        set_goal_status(ctx, goal, "active")
    log_goal_event(ctx, "goal_activated", goal)
    guidance = "Now call goal_plan with standing instructions and first todos, and goal_set_metric if a number fits."
    return _build_result(goal, f"{goal.id} is active.", guidance)


@_define_goal_action(command="track-goals plan", tool="goal_plan")
def plan_goal(ctx: Context, params: PlanParams) -> ActionResult:
    """Set a goal's standing instructions, and add todos."""
    with edit_goal(ctx, params.id) as goal:
        added_count = _add_todos(goal, params.todos, ctx.now)
        goal.instructions = params.instructions
        rewrite_goal_skill(ctx, goal)
    log_goal_event(ctx, "goal_planned", goal, todos=added_count)
    state_text = "in force" if goal.is_open else f"kept, and not in force while it is {goal.status}"
    return _build_result(goal, f"Added {format_count(added_count, 'todo')}. The instructions are {state_text}.")


@_define_goal_action(command="track-goals todo", tool="goal_todo")
def change_todo(ctx: Context, params: TodoParams) -> ActionResult:
    """Add a todo, or close one by id or text."""
    with edit_goal(ctx, params.id) as goal:
        if params.action == "add":
            has_changed = bool(_add_todos(goal, [params.text], ctx.now))
            todo = _find_todo(goal, params.text)
        elif has_changed := (todo := _find_todo(goal, params.text)).status == "open":
            todo.status, todo.done_at = "done", ctx.now
    if not has_changed:
        return _build_result(goal, f"Todo {todo.id} is already {todo.status}.")
    log_goal_event(ctx, "goal_todo", goal, action=params.action, todo_id=todo.id)
    text = f"Todo {todo.id} is {todo.status}. The goal has {format_count(len(goal.open_todos), 'open todo')}."
    return _build_result(goal, text, "" if goal.open_todos else _LAST_TODO_GUIDANCE)


@_define_goal_action(command="track-goals update", tool="goal_update")
def update_goal(ctx: Context, params: StatusParams) -> ActionResult:
    """Change a goal's status."""
    with edit_goal(ctx, params.id) as goal:
        old_status = goal.status
        set_goal_status(ctx, goal, params.status)
    if old_status != goal.status:
        log_goal_event(ctx, "goal_status_changed", goal, old_status=old_status, status=goal.status)
    return _build_result(goal, f"{goal.id} is {goal.status}.")


@_define_goal_action(command="track-goals progress", tool="goal_progress", also_for=("cron",))
def record_progress(ctx: Context, params: ProgressParams) -> ActionResult:
    """Note progress on a goal."""
    with edit_goal(ctx, params.id) as goal:
        goal.progress_notes.append(
            ProgressNote(timestamp=ctx.now, summary=params.summary, what_changed=params.what_changed)
        )
        if params.value is not None and goal.metric:
            goal.metric.readings.append(MetricReading(at=ctx.now, value=params.value))
    log_goal_event(ctx, "goal_progress", goal)
    is_value_ignored = params.value is not None and not goal.metric
    return _build_result(
        goal, "Noted, but without the value: the goal has no metric." if is_value_ignored else "Noted."
    )


@_define_goal_action(command="track-goals blocker", tool="goal_blocker", also_for=("cron",))
def record_blocker(ctx: Context, params: BlockerParams) -> ActionResult:
    """Note what blocks a goal."""
    with edit_goal(ctx, params.id) as goal:
        existing_blocker = next(
            (
                blocker
                for blocker in goal.blockers
                if normalize_text(blocker.description) == normalize_text(params.description)
            ),
            None,
        )
        if params.cleared and not existing_blocker:
            hint = format_suggestion(params.description, (blocker.description for blocker in goal.blockers), 3)
            raise ClawbackError(f"{goal.id} has no blocker {params.description!r}.{hint}")
        if existing_blocker and params.cleared:
            goal.blockers.remove(existing_blocker)
            goal.progress_notes.append(
                ProgressNote(timestamp=ctx.now, summary=f"No longer blocked: {existing_blocker.description}")
            )
        elif existing_blocker:
            existing_blocker.waiting_on = params.waiting_on or existing_blocker.waiting_on
        elif len(goal.blockers) >= MAX_BLOCKER_COUNT:
            raise ClawbackError(f"{goal.id} has reached the limit of {MAX_BLOCKER_COUNT} blockers. Clear one first.")
        else:
            goal.blockers.append(Blocker(description=params.description, since=ctx.now, waiting_on=params.waiting_on))
    log_goal_event(ctx, "goal_unblocked" if params.cleared else "goal_blocked", goal)
    return _build_result(goal, f"The goal has {format_count(len(goal.blockers), 'blocker')}.")


@_define_goal_action(command="track-goals metric", tool="goal_set_metric")
def set_metric(ctx: Context, params: MetricParams) -> ActionResult:
    """Set the number that measures a goal."""
    with edit_goal(ctx, params.id) as goal:
        metric = Metric(**params.model_dump(exclude={"id"}))
        if goal.metric and normalize_text(goal.metric.name) == normalize_text(metric.name):
            metric = goal.metric.model_copy(update=params.model_dump(exclude={"id"}, exclude_none=True))
        if metric.baseline is not None and not metric.readings:
            metric.readings = [MetricReading(at=ctx.now, value=metric.baseline)]
        goal.metric = metric
    log_goal_event(ctx, "goal_metric_set", goal, name=metric.name, target=metric.target)
    return _build_result(goal, format_metric(metric, metric.readings))


def _find_or_create_goal(ctx: Context, description: str, source: str) -> tuple[Goal, bool]:
    with edit_goals(ctx) as goals:
        for goal in goals:
            if not goal.is_finished and normalize_text(goal.description) == normalize_text(description):
                return goal, False
        goal = create_goal(ctx, goals, description, load_goal_schedule(ctx))
    log_goal_event(ctx, "goal_created", goal, source=source)
    return goal, True


def _add_todos(goal: Goal, texts: list[str], now: datetime) -> int:
    """Append each of `texts` that is not in `goal.open_todos`, and return the number appended."""
    open_keys = {normalize_text(todo.text) for todo in goal.open_todos}
    new_texts = {normalize_text(text): text for text in texts if normalize_text(text) not in open_keys}
    if new_texts and len(open_keys) + len(new_texts) > MAX_OPEN_TODO_COUNT:
        raise ClawbackError(
            f"A goal can have {MAX_OPEN_TODO_COUNT} open todos, and this would be {len(open_keys) + len(new_texts):,}."
        )
    for text in new_texts.values():
        todo_id = compute_digest(f"{now} {len(goal.todos)} {text}", 8)
        goal.todos.append(Todo(id=todo_id, text=text, added_at=now))
    return len(new_texts)


def _find_todo(goal: Goal, reference: str) -> Todo:
    for todo in [*goal.open_todos, *goal.todos]:
        if normalize_text(reference) in (todo.id.casefold(), normalize_text(todo.text)):
            return todo
    hint = format_suggestion(reference, (todo.text for todo in goal.open_todos), 3) or " None is open."
    raise ClawbackError(f"{goal.id} has no todo {reference!r}.{hint}")


def _list_goal_details(ctx: Context) -> ActionResult:
    goals = read_goals(ctx)
    finished_goals = select_finished_goals(goals)
    lines = [line for goal in goals if not goal.is_finished for line in _describe_goal(goal)]
    lines += [_describe_goal(goal)[0] for goal in finished_goals[-_MAX_LISTED_FINISHED_COUNT:]]
    if omitted_count := len(finished_goals[:-_MAX_LISTED_FINISHED_COUNT]):
        lines.append(f"And {format_count(omitted_count, 'goal')} finished earlier.")
    records = [goal.model_dump(mode="json") for goal in goals]
    return ActionResult("\n".join(lines) or "There are no goals.", records)


def _describe_goal(goal: Goal) -> list[str]:
    details = [f"Approach: {goal.active_approach}"] if goal.active_approach else []
    if goal.is_open and goal.instructions:
        details += f"Standing instructions: {goal.instructions}".splitlines()
    if metric := goal.metric:
        details.append(
            format_metric(metric, metric.readings) + (f" See: {metric.query_hint}" if metric.query_hint else "")
        )
    details += [f"Todo {todo.id}: {todo.text}" for todo in goal.open_todos]
    details += [f"Blocked: {blocker.description}" for blocker in goal.blockers]
    details += [f"Last note: {note.summary}" for note in goal.progress_notes[-1:]]
    return [f"{goal.id} ({goal.status}): {goal.description}", *(f"  {line}" for line in details)]


def _format_chat_line(goal: Goal) -> str:
    if goal.status != "active":
        status_text = "Paused." if goal.status == "paused" else "It needs an approach."
    elif goal.blockers:
        status_text = f"Blocked: {goal.blockers[0].description}"
    elif goal.open_todos:
        status_text = f"Next: {goal.open_todos[0].text}"
    else:
        status_text = format_metric(goal.metric, goal.metric.readings) if goal.metric else goal.active_approach
    return f"- {escape_inline(f'{truncate_line(goal.description, 80).rstrip(".")}. {truncate_line(status_text, 70)}')}"


def _build_result(goal: Goal, text: str, guidance: str = "") -> ActionResult:
    return ActionResult(text, [goal.model_dump(mode="json")], guidance)
