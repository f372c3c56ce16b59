"""Recurring requests and recurring goal steps. Each is offered once as a job in the host's scheduler."""

from calendar import day_name
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import pairwise
from statistics import median_low
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from clawback.autonomy.findings import has_scheduler_call
from clawback.config.schedule import WEEKDAYS, Schedule
from clawback.config.schema import TimeOfDay, WeekdayName
from clawback.conversation.results import Finding, ReaderResult
from clawback.core.context import Context
from clawback.core.records import Document, Record, Time, format_validation_error
from clawback.core.state import StateFile
from clawback.core.stdio import print_stderr, print_warning
from clawback.model.prompts import render_prompt
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message, QueuedMessage
from clawback.outbox.store import (
    enqueue_messages,
    enqueue_notice,
    erase_messages,
    read_outbox,
    withdraw_matching_messages,
)
from clawback.text.redaction import redact_line
from clawback.text.strings import compute_digest, split_words
lazy from clawback.goals.store import read_goals
lazy from clawback.host import gateway
lazy from clawback.host.cli import build_agent_job
lazy from clawback.host.gateway import GatewayError, GatewayUnavailableError
lazy from clawback.outbox.sending import OwnerAddress, get_owner_address

MAX_TASK_CHARS = 400
ROUTINES_SECTION = "routines"
REQUEST_RETENTION = timedelta(days=100)  # three requests a month apart

_FREQUENT_WINDOW_DAYS, _MIN_FREQUENT_DAY_COUNT, _MIN_FREQUENT_SPAN_DAYS = 14, 5, 7
_MIN_DAILY_WEEKDAY_COUNT = 4
_PERIODIC_DAY_COUNT = 3
_WEEKLY_WINDOW_DAYS = 36
_WEEKLY_GAP_DAYS, _MONTHLY_GAP_DAYS = range(6, 9), range(26, 36)
_LAST_COMMON_MONTH_DAY = 28
_STEP_MINUTES = 15
_WORKDAYS, _ALL_DAYS = [0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 6]
_MAX_NAME_CHARS = 40
_LISTED_NAME_COUNT = 40
_CHANGE_INSTRUCTIONS = (
    'Offered as jobs: {names}. For these add "time": "HH:MM" if the owner names another time, '
    'or "stop": true if they no longer want the job.'
)
_DEFAULT_TIME = time(9)
_RETRY_DELAY = timedelta(minutes=10)
_GUIDANCE = "On a yes Clawback creates the scheduled job within minutes, so do not create one yourself."


class Recurrence(Record):
    time_of_day: time = Field(description="On the owner's clock.")
    weekdays: list[Annotated[int, Field(ge=0, le=6)]] = Field([], description="0 is Monday. Empty for a monthly job.")
    month_day: int = Field(1, ge=1, le=_LAST_COMMON_MONTH_DAY, description="Used if `weekdays` is empty.")

    def format_cron(self) -> str:
        weekdays = ",".join(str((weekday + 1) % 7) for weekday in self.weekdays)
        day_fields = f"* * {weekdays}" if weekdays else f"{self.month_day} * *"
        return f"{self.time_of_day.minute} {self.time_of_day.hour} {day_fields}"

    def format_phrase(self) -> str:
        if not self.weekdays:
            day_description = f"on day {self.month_day} of each month"
        elif self.weekdays in (_WORKDAYS, _ALL_DAYS):
            day_description = "every weekday" if self.weekdays == _WORKDAYS else "every day"
        else:
            day_description = f"every {' and '.join(day_name[weekday] for weekday in self.weekdays)}"
        return f"{day_description} at {self.time_of_day:%H:%M}"


class RoutineRequest(Record):
    at: Time
    conversation: str


class Routine(Record):
    name: str
    task: str = Field("", description="The instruction of the job, which the offer shows whole.")
    task_conversation: str = Field("", description="The conversation that `task` came from.")
    requests: list[RoutineRequest] = Field([], description="The first of each day, until it is offered.")
    goal_id: str = ""
    recurrence: Recurrence | None = None
    status: Literal["observed", "offered", "accepted", "closed"] = "observed"
    job_id: str = Field("", description="Its job in the host's scheduler.")
    job_cron: str = Field("", description="The schedule that the job was given.")

    @property
    def offer_id(self) -> str:
        return f"routine-{compute_digest(self.name, 12)}"


class Routines(Document):
    """Requests that may recur, with the status of the offer to schedule each."""

    routines: dict[str, Routine] = Field({}, description="By name.")


RECURRING_REQUESTS = StateFile(".clawback/recurring-requests.json", Routines)


class RoutineOperation(Record):
    name: str
    task: str = ""
    time: TimeOfDay | None = None
    stop: bool = False


class GoalStep(Record):
    goal: str
    name: str = Field(min_length=1)
    task: str = Field(min_length=1)
    days: list[WeekdayName] = []
    month_day: int | None = Field(None, ge=1, le=31)
    time: TimeOfDay | None = None

    def get_recurrence(self) -> Recurrence | None:
        time_of_day, weekdays = self.time or _DEFAULT_TIME, sorted(set(map(WEEKDAYS.index, self.days)))
        if weekdays:
            return Recurrence(time_of_day=time_of_day, weekdays=weekdays)
        return create_monthly_recurrence(time_of_day, self.month_day) if self.month_day else None


def create_monthly_recurrence(time_of_day: time, month_day: int) -> Recurrence:
    return Recurrence(time_of_day=time_of_day, month_day=min(month_day, _LAST_COMMON_MONTH_DAY))


def infer_recurrence(local_times: Sequence[datetime]) -> Recurrence | None:
    """Infer a recurrence from `local_times`, or return None. It is 15 to 30 minutes before their median time."""
    days = sorted({local_time.date() for local_time in local_times})
    if len(days) < _PERIODIC_DAY_COUNT:
        return None
    median_minutes = median_low(local_time.hour * 60 + local_time.minute for local_time in local_times)
    time_of_day = time(*divmod(max(median_minutes // _STEP_MINUTES - 1, 0) * _STEP_MINUTES, 60))
    if weekdays := _infer_weekdays(days):
        return Recurrence(time_of_day=time_of_day, weekdays=weekdays)
    if _has_regular_intervals(days, _MONTHLY_GAP_DAYS):
        return create_monthly_recurrence(time_of_day, median_low(day.day for day in days[-_PERIODIC_DAY_COUNT:]))
    return None


def _infer_weekdays(days: list[date]) -> list[int]:
    recent_days = [day for day in days if (days[-1] - day).days < _FREQUENT_WINDOW_DAYS]
    # A span below `_MIN_FREQUENT_SPAN_DAYS` cannot determine whether the pattern includes weekends.
    if (
        len(recent_days) >= _MIN_FREQUENT_DAY_COUNT
        and (recent_days[-1] - recent_days[0]).days >= _MIN_FREQUENT_SPAN_DAYS
    ):
        weekdays = sorted({day.weekday() for day in recent_days})
        if len(weekdays) < _MIN_DAILY_WEEKDAY_COUNT:
            return weekdays
        return _WORKDAYS if weekdays[-1] in _WORKDAYS else _ALL_DAYS
    counts_by_weekday = Counter(day.weekday() for day in days if (days[-1] - day).days < _WEEKLY_WINDOW_DAYS)
    if max(counts_by_weekday.values()) >= _PERIODIC_DAY_COUNT:
        return sorted(
            weekday for weekday, day_count in counts_by_weekday.items() if day_count >= _PERIODIC_DAY_COUNT - 1
        )
    if _has_regular_intervals(days, _WEEKLY_GAP_DAYS):
        return [Counter(day.weekday() for day in days[-_PERIODIC_DAY_COUNT:]).most_common(1)[0][0]]
    return []


def _has_regular_intervals(days: list[date], interval_days: range) -> bool:
    return all(
        (next_day - previous_day).days in interval_days
        for previous_day, next_day in pairwise(days[-_PERIODIC_DAY_COUNT:])
    )


def _normalize_routine_name(name: str) -> str:
    return "-".join(split_words(name.casefold()))[:_MAX_NAME_CHARS]


def format_routine_section(routines: dict[str, Routine]) -> str:
    offered_names = [routine.name for routine in routines.values() if routine.status in ("offered", "accepted")]
    other_routines = [routine for routine in routines.values() if routine.name not in offered_names]
    other_routines.sort(
        key=lambda routine: (len(routine.requests) > 1, routine.requests[-1].at.timestamp() if routine.requests else 0)
    )
    lines = []
    if routines:
        names = ", ".join([*(routine.name for routine in other_routines[-_LISTED_NAME_COUNT:]), *offered_names])
        lines.append(f"Reuse these names, and cite any call that schedules one: {names}.")
    if offered_names:
        lines.append(_CHANGE_INSTRUCTIONS.format(names=", ".join(offered_names)))
    return render_prompt(__file__, "routines.txt", known=" ".join(lines))


def apply_routine_results(routines: dict[str, Routine], results: Iterable[ReaderResult], schedule: Schedule) -> None:
    """Update `routines` from the findings in `results` that cite an owner message. Idempotent."""
    for result in results:
        for finding, operation in result.parse_findings(ROUTINES_SECTION, RoutineOperation):
            if not (name := _normalize_routine_name(operation.name)) or not finding.message:
                continue
            routine = routines.setdefault(name, Routine(name=name))
            if operation.stop or has_scheduler_call(finding):
                routine.status = "closed"
            elif routine.status == "observed":
                _add_request(routine, operation, finding, result, schedule)
            elif operation.time and routine.recurrence:
                routine.recurrence.time_of_day = operation.time


def _add_request(
    routine: Routine, operation: RoutineOperation, finding: Finding, result: ReaderResult, schedule: Schedule
) -> None:
    # The task becomes a job with the agent's tools, so it must not contain external content.
    if operation.task.strip() and not finding.is_held:
        routine.task, routine.task_conversation = redact_line(operation.task, MAX_TASK_CHARS), result.conversation
    if all(schedule.get_local_date(request.at) != schedule.get_local_date(finding.at) for request in routine.requests):
        request = RoutineRequest(at=finding.at, conversation=result.conversation)
        routine.requests = sorted([*routine.requests, request], key=lambda routine_request: routine_request.at)


def render_goal_step_instructions() -> str:
    return render_prompt(__file__, "goal_steps.txt")


def record_goal_steps(ctx: Context, items: Any, goal_ids: Mapping[str, str]) -> None:
    """Store each valid step in `items` as a routine. `goal_ids` maps prompt labels to goals with a new plan."""
    with RECURRING_REQUESTS.edit_state(ctx) as state:
        # An edited plan is reprocessed and the model may rename an existing step, so steps match by schedule.
        existing_step_keys = [
            (routine.goal_id, routine.recurrence.format_cron().split()[2:])
            for routine in state.routines.values()
            if routine.recurrence
        ]
        for item in items if isinstance(items, list) else ():
            try:
                step = GoalStep.model_validate(item)
            except ValidationError as error:
                print_warning(
                    f"Skipped an invalid item of the model's 'routines' list: {format_validation_error(error)}."
                )
                continue
            goal_id, recurrence = goal_ids.get(step.goal.strip("[]").upper()), step.get_recurrence()
            if goal_id and recurrence and (goal_id, recurrence.format_cron().split()[2:]) not in existing_step_keys:
                name, task = _normalize_routine_name(step.name), redact_line(step.task, MAX_TASK_CHARS)
                if name not in state.routines or state.routines[name].status == "observed":
                    state.routines[name] = Routine(name=name, task=task, goal_id=goal_id, recurrence=recurrence)


def render_routine_section(ctx: Context, schedule: Schedule, untracked_results: Sequence[ReaderResult]) -> str:
    routines = RECURRING_REQUESTS.read_state(ctx).routines
    apply_routine_results(routines, untracked_results, schedule)
    return format_routine_section(routines)


def track_routines(ctx: Context, results: Sequence[ReaderResult], schedule: Schedule) -> None:
    with RECURRING_REQUESTS.edit_state(ctx) as state:
        apply_routine_results(state.routines, results, schedule)
        for routine in [
            candidate
            for candidate in state.routines.values()
            if candidate.status == "observed" and not candidate.goal_id
        ]:
            routine.requests = [request for request in routine.requests if ctx.now - request.at < REQUEST_RETENTION]
            routine.recurrence = infer_recurrence([schedule.get_local_time(request.at) for request in routine.requests])
            if not routine.requests:
                del state.routines[routine.name]


def advance_routines(ctx: Context, schedule: Schedule) -> datetime | None:
    """Update each routine's status and host job, if an owner address exists. Return the retry time after an error."""
    if not (address := get_owner_address(ctx)):
        return None
    with RECURRING_REQUESTS.edit_state(ctx) as state:
        routines = [routine for routine in state.routines.values() if routine.recurrence]
        if not routines:
            return None
        messages = read_outbox(ctx).letters
        active_goal_ids = {goal.id for goal in read_goals(ctx) if goal.status == "active"}
        retry_at = None
        for routine in routines:
            is_enabled = not routine.goal_id or routine.goal_id in active_goal_ids
            _update_status(ctx, routine, messages.get(routine.offer_id), is_enabled=is_enabled)
            try:
                _reconcile_job(ctx, routine, address, schedule, is_enabled=is_enabled)
            except GatewayError as error:
                retry_at = ctx.now + _RETRY_DELAY
                print_warning(f"Could not update the job of routine {routine.name}. {error}")
                if not isinstance(error, GatewayUnavailableError):
                    text = f"I could not update the schedule for “{routine.task}”, and keep trying."
                    enqueue_notice(ctx, f"{routine.offer_id}-{routine.status}", text)
        closed_ids = {routine.offer_id for routine in routines if routine.status == "closed"}
        withdraw_matching_messages(ctx, lambda message: message.id in closed_ids and message.state == "waiting")
    return retry_at


def _update_status(ctx: Context, routine: Routine, offer: QueuedMessage | None, *, is_enabled: bool) -> None:
    """Advance `routine.status`: enqueue its offer, or apply `offer.answer`, which only the owner sets."""
    if routine.status == "observed" and routine.task and is_enabled:
        enqueue_messages(ctx, [_build_offer(routine)])
        routine.status = "offered"
    elif routine.status == "offered" and offer and offer.answer in ("accepted", "acted_on"):
        routine.status = "accepted"
    elif routine.status == "offered" and (offer is None or not is_enabled):  # outbox retention is 30 days
        routine.status = "closed"


def _build_offer(routine: Routine) -> Message:
    assert routine.recurrence
    reason = "Your goal's plan has this step" if routine.goal_id else "You ask for this regularly"
    text = f"{reason}, so shall I do it {routine.recurrence.format_phrase()}: “{routine.task.removesuffix('.')}”?"
    return Message(id=routine.offer_id, kind="routine", text=text, guidance=_GUIDANCE)


def _reconcile_job(
    ctx: Context, routine: Routine, address: OwnerAddress, schedule: Schedule, *, is_enabled: bool
) -> None:
    """Add or remove the host job if the cron expression differs from `job_cron`. A deleted job is not recreated."""
    assert routine.recurrence
    cron_expression = routine.recurrence.format_cron() if routine.status == "accepted" and is_enabled else ""
    if cron_expression == routine.job_cron:
        return
    if ctx.dry_run:
        print_stderr(f"Would {'schedule' if cron_expression else 'stop'} the routine {routine.name}.")
        return
    if cron_expression:
        zone_name = str(schedule.zone) if schedule.zone else None
        job = build_agent_job(ctx, routine.name, routine.task, cron_expression, zone_name, *address)
        routine.job_id = gateway.add_job(ctx, job, key=f"clawback-{ctx.agent}-{routine.offer_id}")
    else:
        gateway.remove_job(ctx, routine.job_id)
        routine.job_id = ""
    routine.job_cron = cron_expression
    log_initiative_event(
        ctx, "thinking", "routine_scheduled" if cron_expression else "routine_stopped", proposal_id=routine.offer_id
    )


def delete_conversation(ctx: Context, conversation: str) -> None:
    """Delete the requests, tasks and offers derived from `conversation`. Accepted routines are retained."""
    offer_ids = []
    with RECURRING_REQUESTS.edit_state(ctx) as state:
        for routine in list(state.routines.values()):
            routine.requests = [request for request in routine.requests if request.conversation != conversation]
            if routine.task_conversation == conversation and routine.status != "accepted":
                routine.task = routine.task_conversation = ""
                if routine.status != "observed":
                    routine.status = "closed"
                    offer_ids.append(routine.offer_id)
            if not (routine.requests or routine.task or routine.job_id):
                del state.routines[routine.name]
    if offer_ids:
        erase_messages(ctx, lambda message: message.id in offer_ids)
