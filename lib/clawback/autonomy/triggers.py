"""The model usage of initiative: its sections in the reader's prompt, and the triggers of a thinking pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from pydantic import Field, model_validator

from clawback.autonomy.findings import SUMMARIES_SECTION, Summary, render_summary_section
from clawback.autonomy.hypotheses import Hypothesis
from clawback.conversation.log import Batch
from clawback.conversation.results import get_new_reader_results
from clawback.core.context import Context
from clawback.core.records import Document, ProcessedKeys, Time
from clawback.core.state import StateFile
from clawback.host.installation import INSTALLATION
from clawback.text.strings import compute_digest
lazy from clawback.autonomy.follow_ups import FOLLOW_UPS_SECTION, render_follow_up_section
lazy from clawback.autonomy.routines import ROUTINES_SECTION, render_routine_section
lazy from clawback.config.loading import load_config
lazy from clawback.goals.store import Goal

PASS_CONSUMER = "think-pass"
TRACKING_CONSUMER = "think-pass-tracking"  # follow-ups, routines and anomalies, tracked without a pass

_TURN_OR_CASE_KEY = re.compile(r"[0-9a-f]{16}|.* \d+")
_MANUAL_ACTIVATION_DURATION = timedelta(days=3)
_GOAL_COOLDOWN = timedelta(days=6)


class ThinkingState(Document):
    """The inputs that have already led to a pass."""

    format: int = 2
    processed: ProcessedKeys = Field(default_factory=ProcessedKeys, description="Sightings of hypotheses.")
    goals: dict[str, Time] = Field({}, description="When each goal last led to a pass, by its id.")
    plans: dict[str, str] = Field({}, description="By goal id: a digest of the plan that a pass last saw.")
    failures: int = Field(0, description="Passes in a row whose answer was unusable.")
    failed_input: str = Field("", description="A digest of the input of those passes.")
    last_pass_at: Time | None = None
    last_run_at: Time | None = Field(None, description="The last run on the host's store that was not idle.")
    noticed_at: dict[str, Time] = Field({}, description="By session: the end of the last segment that gave hunches.")

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, document: Any) -> Any:
        """Split the `marks` of format 1 into `goals` and `processed`."""
        if isinstance(document, dict) and isinstance(marks := document.get("marks"), dict):
            document = document | {"goals": {key: marks[key] for key in marks if not _TURN_OR_CASE_KEY.fullmatch(key)}}
        return ProcessedKeys.migrate_document(document, "marks")


THINKING_STATE = StateFile(".clawback/thinking.json", ThinkingState)


@dataclass(frozen=True)
class Triggers:
    """The triggers of a pass: an unresolved summary, a new plan, a due goal, or a hypothesis to retest."""

    unresolved_summaries: list[Summary]
    new_plans: dict[str, str]  # the digest of each changed plan, by goal id
    due_goal_ids: set[str]
    due_hypotheses: list[Hypothesis]

    def __bool__(self) -> bool:
        return bool(self.unresolved_summaries or self.new_plans or self.due_ids)

    @property
    def due_ids(self) -> set[str]:
        return self.due_goal_ids | {hypothesis.id for hypothesis in self.due_hypotheses}

    @property
    def is_urgent(self) -> bool:
        return any(summary.fields.urgent for summary in self.unresolved_summaries)

    @property
    def digest(self) -> str:
        sequences = [summary.result.sequence for summary in self.unresolved_summaries]
        return compute_digest(ascii((sequences, self.new_plans, sorted(self.due_ids))))


def is_initiative_on(ctx: Context) -> bool:
    """Return whether the install schedules `think-pass`, or it ran within `_MANUAL_ACTIVATION_DURATION`."""
    if INSTALLATION.read_state(ctx).initiative:
        return True
    last_run_at = THINKING_STATE.read_state(ctx).last_run_at
    return last_run_at is not None and ctx.now - last_run_at < _MANUAL_ACTIVATION_DURATION


def render_initiative_sections(ctx: Context, batch: Batch) -> dict[str, str]:
    sections = {SUMMARIES_SECTION: render_summary_section(batch, load_config(ctx).thinking.noticing)}
    if any(line.role == "owner" for line in batch.lines):
        untracked_results = get_new_reader_results(ctx, TRACKING_CONSUMER)
        sections[FOLLOW_UPS_SECTION] = render_follow_up_section(ctx, batch, untracked_results)
        sections[ROUTINES_SECTION] = render_routine_section(ctx, batch.schedule, untracked_results)
    return sections


def find_triggers(
    state: ThinkingState,
    summaries: Sequence[Summary],
    goals: Sequence[Goal],
    hypotheses: Sequence[Hypothesis],
    now: datetime,
    *,
    has_conversation: bool,
) -> Triggers:
    """Return the triggers of a pass. Due goals and hypotheses are included only if `has_conversation`."""
    plan_digests = {goal.id: compute_digest(plan) for goal in goals if (plan := get_plan_text(goal))}
    new_plans = {goal_id: digest for goal_id, digest in plan_digests.items() if state.plans.get(goal_id) != digest}
    unresolved_summaries = [summary for summary in summaries if summary.fields.open]
    if not has_conversation:
        return Triggers(unresolved_summaries, new_plans, set(), [])
    due_goal_ids = {goal.id for goal in goals if _is_goal_due(goal, now)} - _get_recent_goals(state, now).keys()
    due_hypotheses = [
        hypothesis
        for hypothesis in hypotheses
        if hypothesis.is_due(now)
        and not state.processed.is_processed(_get_occurrence_key(hypothesis), hypothesis.last_seen)
    ]
    return Triggers(unresolved_summaries, new_plans, due_goal_ids, due_hypotheses)


def mark_triggers_processed(state: ThinkingState, triggers: Triggers, now: datetime) -> None:
    for hypothesis in sorted(triggers.due_hypotheses, key=lambda hypothesis: hypothesis.last_seen):
        state.processed.mark_processed(_get_occurrence_key(hypothesis), hypothesis.last_seen)
    state.goals = _get_recent_goals(state, now) | dict.fromkeys(sorted(triggers.due_goal_ids), now)
    state.plans |= triggers.new_plans
    state.failures, state.failed_input, state.last_pass_at = 0, "", now


def get_plan_text(goal: Goal) -> str:
    return " ".join(filter(None, [goal.active_approach, goal.instructions])) if goal.status == "active" else ""


def _get_occurrence_key(hypothesis: Hypothesis) -> str:
    """Return a deduplication key that limits `hypothesis` to one retest per occurrence."""
    return f"{hypothesis.id} {hypothesis.sightings}"


def _get_recent_goals(state: ThinkingState, now: datetime) -> dict[str, datetime]:
    return {
        goal_id: triggered_at for goal_id, triggered_at in state.goals.items() if now - triggered_at < _GOAL_COOLDOWN
    }


def _is_goal_due(goal: Goal, now: datetime) -> bool:
    """Return whether the weekly status of `goal` is due, or `track-goals` sent it within `_GOAL_COOLDOWN`."""
    was_sent = goal.last_status_at is not None and now - goal.last_status_at < _GOAL_COOLDOWN
    return goal.is_status_due(now) or (goal.status == "active" and was_sent)
