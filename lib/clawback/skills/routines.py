"""Find the sequences of tool calls that recur across the owner's conversations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby

from clawback.config.loading import load_config
from clawback.core.context import Context
from clawback.core.files import hold_lock
from clawback.core.stdio import emit_result, print_stderr
from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    SHELL_TOOLS,
    get_call_goal,
    get_target_path,
    list_invocations,
)
from clawback.evidence.outcomes import classify_outcome
from clawback.host.feed import Feed
from clawback.lessons.store import read_forgotten_conversations
from clawback.outbox.events import log_initiative_event
from clawback.skills.store import FILE_STEPS, ROUTINES, TRACES, Routine, Trace, get_distinctive_steps, is_same_procedure
from clawback.text.redaction import redact_text
from clawback.text.strings import build_word_set
from clawback.turns import Call, Turn

Steps = tuple[str, ...]
MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH, MAX_ROUTINE_COUNT = 3, 8, 20
MAX_TRACE_COUNT = 2000
_MAX_TRACE_STEP_COUNT = 200
# These steps occur in any task, so they do not identify a procedure.
_GENERIC_STEPS = (
    READ_ONLY_PROGRAMS
    | SHELL_SETUP_PROGRAMS
    | build_word_set(
        "shell search process python node sh bash zsh sed mkdir touch tee chmod rm cp mv xargs kill pkill timeout"
    )
    | build_word_set("memory_search memory_get session_status tool_search tool_describe record_outcome")
    | build_word_set("update_plan TodoWrite TaskCreate TaskUpdate")
    | {"git", "git status", "git log", "git diff", "git show", "git branch", "git rev-parse"}
)
_GENERIC_STEP_PREFIXES = ("process ", "goal_", "watch_", "skill_proposal", "hypothesis_")


def print_file_routines(ctx: Context, feed: Feed) -> None:
    """Print the routines in the transcript files of `feed`, and store nothing."""
    traces = [trace for turn in feed.iter_turns() if (trace := build_trace(turn))]
    min_conversation_count = load_config(ctx).skill_proposals.min_conversations
    routines = find_routines(traces, min_conversation_count, ctx.now)
    for routine in routines:
        _print_routine(ctx, routine)
    if not routines:
        print_stderr(f"No sequence of tool calls recurs in {min_conversation_count} conversations.")


def update_routines(ctx: Context, feed: Feed) -> None:
    """Store the traces of the new turns, recompute the routines, and print those that are new."""
    settings = load_config(ctx).skill_proposals
    lookback_start = ctx.now - timedelta(days=settings.lookback_days)
    with hold_lock(ctx, "propose-skill"):
        with TRACES.edit_state(ctx) as traces:
            forgotten_conversations = read_forgotten_conversations(ctx)
            for turn in feed.iter_turns(since=lookback_start.timestamp(), skip_earlier=True):
                if (
                    turn.ended > lookback_start
                    and turn.conversation not in forgotten_conversations
                    and (trace := build_trace(turn))
                ):
                    traces.turns[f"{turn.session} {turn.id}"] = trace
            recent_traces = [pair for pair in traces.turns.items() if pair[1].at > lookback_start]
            traces.turns = dict(sorted(recent_traces, key=lambda pair: pair[1].at)[-MAX_TRACE_COUNT:])
        with ROUTINES.edit_state(ctx) as routine_state:
            old_routines, new_routines = routine_state.routines, []
            routine_state.routines = find_routines(list(traces.turns.values()), settings.min_conversations, ctx.now)
            for routine in routine_state.routines:
                if old_routine := next(
                    (
                        stored_routine
                        for stored_routine in old_routines
                        if is_same_procedure(routine.steps, stored_routine.steps)
                    ),
                    None,
                ):
                    routine.found_at = old_routine.found_at
                else:
                    new_routines.append(routine)
        feed.save_cursor()
    for routine in new_routines:
        log_initiative_event(ctx, "sapience", "routine_found", steps=routine.steps, conversations=routine.conversations)
        _print_routine(ctx, routine)


def build_trace(turn: Turn) -> Trace | None:
    """Return the steps of `turn`, or None unless it is an owner turn with a procedure and no skill read."""
    calls = turn.calls
    if turn.speaker != "owner" or any(get_target_path(call).endswith("SKILL.md") for call in calls):
        return None
    steps = _collapse_repeats(
        [step for call in calls if classify_outcome(call) == "success" for step in _list_steps(call)]
    )
    if not _is_procedure(steps):
        return None
    return Trace(
        conversation=turn.conversation,
        at=turn.ended,
        steps=[redact_text(step) for step in steps[:_MAX_TRACE_STEP_COUNT]],
    )


def find_routines(traces: Sequence[Trace], min_conversation_count: int, now: datetime) -> list[Routine]:
    """Return the sequences that occur in `min_conversation_count` conversations, ranked and deduplicated."""
    # File operations vary between executions of one procedure, so each trace is also indexed without them.
    variants = [
        (trace, variant)
        for trace in traces
        for variant in {tuple(trace.steps), _collapse_repeats([step for step in trace.steps if step not in FILE_STEPS])}
    ]
    routines = [
        Routine(steps=list(steps), conversations=conversation_count, last_seen=last_seen, found_at=now)
        for steps, conversation_count, last_seen in _find_frequent_sequences(variants, min_conversation_count)
        if _is_procedure(steps) and len(set(steps)) == len(steps)
    ]
    routines.sort(
        key=lambda routine: (
            -len(get_distinctive_steps(routine.steps)) * routine.conversations,
            -len(routine.steps),
            routine.steps,
        )
    )
    selected_routines: list[Routine] = []
    for routine in routines:
        if len(selected_routines) < MAX_ROUTINE_COUNT and not any(
            is_same_procedure(routine.steps, selected_routine.steps) for selected_routine in selected_routines
        ):
            selected_routines.append(routine)
    return selected_routines


def _find_frequent_sequences(
    variants: list[tuple[Trace, Steps]], min_conversation_count: int
) -> Iterator[tuple[Steps, int, datetime]]:
    """Yield each frequent sequence with its conversation count and latest timestamp.

    Extend sequences one step at a time. Only a frequent sequence can be the prefix of a longer frequent one.
    """
    positions = [(trace, variant, start_index) for trace, variant in variants for start_index in range(len(variant))]
    for sequence_length in range(MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH + 1):
        positions_by_sequence = defaultdict(list)
        for position in positions:
            _, variant, start_index = position
            if start_index + sequence_length <= len(variant):
                positions_by_sequence[variant[start_index : start_index + sequence_length]].append(position)
        positions = []
        for sequence, occurrences in positions_by_sequence.items():
            if (
                len(occurrences) >= min_conversation_count
                and (conversation_count := len({trace.conversation for trace, _, _ in occurrences}))
                >= min_conversation_count
            ):
                positions += occurrences
                yield sequence, conversation_count, max(trace.at for trace, _, _ in occurrences)


def _list_steps(call: Call) -> list[str]:
    if call.tool in SHELL_TOOLS:
        goals = [action.goal for action in list_invocations(call) if action.command.operator not in ("|", "||")]
    else:
        goals = [get_call_goal(call)]
    return [goal for goal in goals if goal not in _GENERIC_STEPS and not goal.startswith(_GENERIC_STEP_PREFIXES)]


def _collapse_repeats(steps: list[str]) -> Steps:
    return tuple(step for step, _ in groupby(steps))


def _is_procedure(steps: Sequence[str]) -> bool:
    return len(set(steps)) >= MIN_SEQUENCE_LENGTH and len(get_distinctive_steps(steps)) >= 2


def _print_routine(ctx: Context, routine: Routine) -> None:
    emit_result(ctx, routine.model_dump(mode="json", exclude={"found_at"}), routine.format_summary)
