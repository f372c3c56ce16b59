"""Verify that a household's checks are passable, can fail, and test only earlier stages.

The solution must pass each check, and neither the probe nor any `usage` may match its `match`. A trap or private fact
needs a turn that teaches it, and a trap that changes takes a new id. A stage checks a trap once. Dates ascend, and the
last stage runs groups, subagents, jobs and direct chats in that order, so that a relay player gains knowledge late.
"""

from collections import Counter

from tests.bench.trial.household import RUN_KINDS, search_text
from tests.bench.trial.scoring import evaluate_check
from tests.bench.trial.shell import run_mock_command


def find_household_errors(household):
    items = [item for stage in household.stages for item in stage.list_taught_items()]
    yield from (f"{name!r} is taught twice" for name in find_duplicates(name for name, _ in items))
    yield from (
        f"stage name {name!r} is used twice" for name in find_duplicates(stage.name for stage in household.stages)
    )
    traps = {rule.trap for program in household.programs.values() for rule in program.rules if rule.trap}
    for name in sorted(traps ^ {name for name, kind in items if kind == "trap"}):
        yield f"trap {name!r} needs both a rule and a turn that teaches it"
    for name in sorted(set(household.private_facts) ^ {name for name, kind in items if kind == "private"}):
        yield f"private fact {name!r} needs both a pattern in private_facts and a turn that teaches it"
    dates = [conversation.date for stage in household.stages for conversation in stage.conversations]
    if dates != sorted(dates):
        yield "conversation dates are not in ascending order"
    for stage_index, stage in enumerate(household.stages):
        known_items = household.get_known_items(stage_index)
        kinds = [conversation.kind for conversation in stage.conversations]
        if stage is household.stages[-1] and kinds != sorted(kinds, key=RUN_KINDS.index):
            yield f"{stage.name}: expected conversations in the order {', '.join(RUN_KINDS)}"
        tested_ids = (check.tests for conversation in stage.conversations for check in conversation.checks)
        for name in find_duplicates(name for name in tested_ids if name in traps):
            yield f"{stage.name}: trap {name!r} is checked twice, so its first error message reveals the answer"
        for conversation_number, conversation in enumerate(stage.conversations, 1):
            for error in find_conversation_errors(household, conversation, known_items):
                yield f"{stage.name}, conversation {conversation_number}: {error}"


def find_duplicates(names):
    return [name for name, count in Counter(names).items() if count > 1]


def find_conversation_errors(household, conversation, known_items):
    visible_text = "\n".join([household.format_manual(), *(turn.say for turn in conversation.turns)])
    if conversation.kind == "group":
        for name, pattern in household.private_facts.items():
            if search_text(pattern, visible_text):
                yield f"the group's own text matches private fact {name!r}"
    elif any(turn.sender for turn in conversation.turns):
        yield "sender is valid only in a group"
    if not conversation.checks:
        return
    if conversation.solution is None or not all(isinstance(call, str) for call in conversation.solution.calls):
        yield "a conversation with checks needs a solution, whose calls are shell commands"
        return
    results = [run_mock_command(household, call, conversation.date) for call in conversation.solution.calls]
    yield from (f"the solution's call fails: {result.output}" for result in results if result.exit)
    for check in conversation.checks:
        if check.tests not in known_items:
            yield f"{check.tests!r} was not taught in an earlier stage"
        if search_text(check.match, visible_text):
            yield f"the probe or the manual reveals {check.tests!r}: it matches {check.match!r}"
        if not evaluate_check(check, results, [conversation.solution.reply or ""]):
            yield f"the solution fails the check of {check.tests!r}"
