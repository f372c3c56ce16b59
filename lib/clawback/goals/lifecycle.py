"""Create goals, change their status, and keep their messages and temporary skills consistent with it.

Group conversations load skills too, so a goal's skill holds only its id and refers to the private `goal_list` tool.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_text, remove_empty_directory, write_file_atomically, write_text
from clawback.goals.store import Goal, GoalStatus, edit_goals, find_goal, get_goals_path, read_goals
from clawback.text.markdown import escape_inline, format_code_span, format_yaml_string
from clawback.text.strings import compute_digest, normalize_text
lazy from clawback.config.loading import load_config
lazy from clawback.model.prompts import render_prompt
lazy from clawback.outbox.active_hours import load_schedule
lazy from clawback.outbox.events import log_initiative_event
lazy from clawback.outbox.messages import Message
lazy from clawback.outbox.store import withdraw_matching_messages
lazy from clawback.skills.store import slugify_name

_SKILL_PATTERN = "goal-goal-[0-9]*/SKILL.md"
_DESCRIPTION = "Standing instructions for one of the owner's goals"

MAX_UNFINISHED_COUNT = 100


def get_skill_path(ctx: Context, goal: Goal) -> Path:
    return ctx.resolve_path(load_config(ctx).goals.skills_dir) / f"goal-{slugify_name(goal.id)[:100]}" / "SKILL.md"


def rewrite_goal_skill(ctx: Context, goal: Goal) -> None:
    """Regenerate the skill file of `goal` if it is open, and delete the backup of manual edits."""
    if goal.is_open:
        write_text(ctx, get_skill_path(ctx, goal), _render_skill(ctx, goal))
    if not ctx.dry_run:
        _get_backup_path(ctx, get_skill_path(ctx, goal)).unlink(missing_ok=True)


def sync_goal_skills(ctx: Context, goals: list[Goal]) -> None:
    """Write the skills of open goals and withdraw the others. This also covers manual edits of `goals.json`."""
    if ctx.dry_run:
        return
    goals_by_path = {get_skill_path(ctx, goal): goal for goal in goals}
    for path in {*goals_by_path, *ctx.resolve_path(load_config(ctx).goals.skills_dir).glob(_SKILL_PATTERN)}:
        goal, backup_path = goals_by_path.get(path), _get_backup_path(ctx, path)
        if not goal or not goal.is_open:
            _withdraw_skill(ctx, path, goal)
        elif not path.exists() and backup_path.exists():
            write_file_atomically(path, backup_path.read_bytes(), mode=0o644)
            backup_path.unlink()
        elif not path.exists() and goal.instructions:
            write_text(ctx, path, _render_skill(ctx, goal))


def list_goal_skill_paths(ctx: Context) -> list[Path]:
    """Return the sorted paths of the existing goal skill files."""
    paths = {get_skill_path(ctx, goal) for goal in read_goals(ctx)}
    return sorted(
        filter(Path.exists, {*paths, *ctx.resolve_path(load_config(ctx).goals.skills_dir).glob(_SKILL_PATTERN)})
    )


def withdraw_goal_skills(ctx: Context) -> None:
    """Remove all goal skills, which reference the plugin's tools. `sync_goal_skills` restores them."""
    goals_by_path = {get_skill_path(ctx, goal): goal for goal in read_goals(ctx)}
    for path in list_goal_skill_paths(ctx):
        _withdraw_skill(ctx, path, goals_by_path.get(path))
    remove_empty_directory(ctx.resolve_path(load_config(ctx).goals.skills_dir))


def _withdraw_skill(ctx: Context, path: Path, goal: Goal | None) -> None:
    if not path.exists():
        return
    content = path.read_bytes()
    if not goal or content != _render_skill(ctx, goal).encode():  # It was edited manually.
        write_file_atomically(_get_backup_path(ctx, path), content)
    path.unlink()
    remove_empty_directory(path.parent)


def _get_backup_path(ctx: Context, path: Path) -> Path:
    return get_goals_path(ctx).parent / "withdrawn" / f"{path.parent.name}.md"


def migrate_goal_skills(ctx: Context) -> None:
    """Rewrite the skills of format 1, which quoted the goal. Preserve the body of a manually edited skill."""
    for goal in read_goals(ctx):
        for path in (get_skill_path(ctx, goal), _get_backup_path(ctx, get_skill_path(ctx, goal))):
            old_text = read_text(path)
            header, separator, instructions = old_text.partition("\n## Standing instructions\n\n")
            is_generated = re.fullmatch(r"---\n.*\n.*\n---\n\n# .*\n\nApproach: .*\n\n`goal_list` shows .*\n", header)
            if separator and is_generated and instructions.strip() == (goal.instructions or "").strip():
                new_text = _render_skill(ctx, goal)
            else:
                description_pattern = r'(?m)^description: "Standing instructions for the owner\'s goal: [^\r\n]*'
                new_text = re.sub(
                    description_pattern, f"description: {format_yaml_string(_DESCRIPTION)}", old_text, count=1
                )
            if new_text != old_text:
                write_text(ctx, path, new_text)


def _render_skill(ctx: Context, goal: Goal) -> str:
    name, description = get_skill_path(ctx, goal).parent.name, format_yaml_string(_DESCRIPTION)
    return render_prompt(__file__, "skill.md", name=name, description=description, id=format_code_span(goal.id))


def load_goal_schedule(ctx: Context) -> Schedule:
    return load_schedule(ctx, load_config(ctx).goals.active_hours)


def get_next_check_in(ctx: Context, schedule: Schedule) -> datetime:
    """Return the next weekly check-in time after the current local day."""
    settings = load_config(ctx).goals
    tomorrow = schedule.get_local_date(ctx.now) + timedelta(days=1)
    end_of_day = schedule.combine_local_time(tomorrow, time(0)) - timedelta(seconds=1)
    return schedule.get_next_weekly_time(settings.weekly_check_in_day, settings.weekly_check_in_time, end_of_day)


def create_goal(ctx: Context, goals: list[Goal], description: str, schedule: Schedule) -> Goal:
    if sum(not goal.is_finished for goal in goals) >= MAX_UNFINISHED_COUNT:
        raise ClawbackError(
            f"The limit of {MAX_UNFINISHED_COUNT} unfinished goals is reached. Complete or abandon one."
        )
    now = ctx.now
    id_suffix = compute_digest(f"{len(goals)} {normalize_text(description)}", 6)
    goal = Goal(
        id=f"goal-{now.timestamp() * 1000:.0f}-{id_suffix}",
        description=description,
        created_at=now,
        updated_at=now,
        next_status_delivery=get_next_check_in(ctx, schedule),
    )
    goals.append(goal)
    return goal


def build_approach_request(goal: Goal) -> Message:
    """Build the `goal_decompose` message for a `goal` that was created outside a conversation."""
    return Message(
        id=f"goal-decompose-{goal.id}",
        kind="goal_decompose",
        text=f"New goal: {escape_inline(goal.description)}",
        guidance=render_decomposition_guidance(goal, "2 to 4"),
    )


def render_decomposition_guidance(goal: Goal, approach_count: str) -> str:
    return render_prompt(__file__, "decompose.txt", id=repr(goal.id), how_many=approach_count).strip()


@contextmanager
def edit_goal(ctx: Context, goal_id: str) -> Iterator[Goal]:
    """Yield one goal for editing. Then sync its skill, and withdraw its queued messages if its status changed."""
    with hold_lock(ctx, get_goals_path(ctx)):
        with edit_goals(ctx) as goals:
            goal = find_goal(goals, goal_id)
            old_status = goal.status
            yield goal
            goal.updated_at = ctx.now
        sync_goal_skills(ctx, goals)
    if goal.status != old_status:
        id_prefixes = f"goal-decompose-{goal.id}", f"goal-status-{goal.id}-"
        withdraw_matching_messages(ctx, lambda message: message.id.startswith(id_prefixes))


def set_goal_status(ctx: Context, goal: Goal, status: GoalStatus) -> None:
    if status == "active" and goal.status != "active":  # No status is due for the inactive period.
        goal.next_status_delivery = get_next_check_in(ctx, load_goal_schedule(ctx))
    goal.status = status


def log_goal_event(ctx: Context, event_type: str, goal: Goal, /, **fields: Any) -> None:
    log_initiative_event(ctx, "goals", event_type, goal_id=goal.id, **fields)
