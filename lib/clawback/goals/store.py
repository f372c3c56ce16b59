"""The goal records and their file, `goals/goals.json`. Records beyond the retention limit move to a history log."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.logs import LogFile
from clawback.core.records import CaseFolded, EditedList, EditedRecord, LenientTime, MetricReading
from clawback.core.state import StateFile
from clawback.text.formatting import format_suggestion
lazy from clawback.config.loading import load_config

GoalStatus = Annotated[Literal["decomposing", "active", "paused", "completed", "abandoned"], CaseFolded]

MAX_RETAINED_COUNT = 100  # finished goals, and each goal's notes, readings and done todos


class Metric(EditedRecord):
    name: str
    target: float
    unit: str | None = None
    query_hint: str | None = None
    baseline: float | None = None
    readings: list[MetricReading] = Field([], description="The values given with progress notes, oldest first.")


class ProgressNote(EditedRecord):
    timestamp: LenientTime
    summary: str
    actions_taken: list[str] = Field([])
    what_changed: str = ""


class Blocker(EditedRecord):
    description: str
    since: LenientTime
    waiting_on: str = ""


class Todo(EditedRecord):
    id: str
    text: str
    status: Annotated[Literal["open", "done"], CaseFolded] = "open"
    added_at: LenientTime
    done_at: LenientTime | None = None


class Goal(EditedRecord):
    """One goal, with its plan and progress."""

    id: str
    description: str
    decomposed_approaches: list[Any] = Field([])
    active_approach: str = ""
    status: GoalStatus = "decomposing"
    created_at: LenientTime
    updated_at: LenientTime
    next_status_delivery: LenientTime | None = None
    last_status_at: LenientTime | None = None
    instructions: str | None = None
    metric: Metric | None = None
    progress_notes: list[ProgressNote] = Field([])
    blockers: list[Blocker] = Field([])
    todos: list[Todo] = Field([])

    @property
    def is_open(self) -> bool:
        return self.status in ("active", "decomposing")

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "abandoned")

    @property
    def open_todos(self) -> list[Todo]:
        return [todo for todo in self.todos if todo.status == "open"]

    def is_status_due(self, now: datetime) -> bool:
        """Return whether the weekly status is due at `now`."""
        return self.status == "active" and self.next_status_delivery is not None and self.next_status_delivery <= now


class Goals(EditedList[Goal]):
    """The owner's goals."""


GOALS = StateFile("goals/goals.json", Goals, hand_edited=True)
GOAL_HISTORY = LogFile(".clawback/goals-history.jsonl", Goal, max_archives=None)


def get_goals_path(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).goals.output.goals_path)


def read_goals(ctx: Context) -> list[Goal]:
    return GOALS.bind_path(get_goals_path(ctx)).read_state(ctx).root


def list_open_goals(ctx: Context) -> list[Goal]:
    return [goal for goal in read_goals(ctx) if goal.is_open]


@contextmanager
def edit_goals(ctx: Context) -> Iterator[list[Goal]]:
    with GOALS.bind_path(get_goals_path(ctx)).edit_state(ctx) as goals:
        yield goals.root
        GOAL_HISTORY.append_records(ctx, *_evict_old_records(goals.root))


def find_goal(goals: list[Goal], goal_id: str) -> Goal:
    for goal in goals:
        if goal.id.casefold() == goal_id.strip().casefold():
            return goal
    hint = format_suggestion(goal_id[:100], (goal.id for goal in goals), 3) or " There are no goals yet."
    raise ClawbackError(f"Unknown goal id {goal_id[:100]!r}.{hint}")


def select_finished_goals(goals: list[Goal]) -> list[Goal]:
    """Return the finished `goals`, least recently updated first."""
    return sorted((goal for goal in goals if goal.is_finished), key=lambda goal: goal.updated_at)


def _evict_old_records(goals: list[Goal]) -> list[Goal]:
    """Remove the oldest records, and return the removed goals and a full copy of each trimmed goal."""
    finished_goals = select_finished_goals(goals)
    evicted_goals = finished_goals[:-MAX_RETAINED_COUNT]
    evicted_ids = set(map(id, evicted_goals))
    goals[:] = [goal for goal in goals if id(goal) not in evicted_ids]
    for goal in goals:
        done_todos = [todo for todo in goal.todos if todo.status == "done"]
        readings = goal.metric.readings if goal.metric else []
        if max(len(goal.progress_notes), len(done_todos), len(readings)) > MAX_RETAINED_COUNT:
            evicted_goals.append(goal.model_copy(deep=True))
            # Trim to half the limit, so that the goal is not copied again for every new note.
            retained_count = MAX_RETAINED_COUNT // 2
            evicted_todo_ids = set(map(id, done_todos[:-retained_count]))
            goal.todos = [todo for todo in goal.todos if id(todo) not in evicted_todo_ids]
            del goal.progress_notes[:-retained_count], readings[:-retained_count]
    return evicted_goals
