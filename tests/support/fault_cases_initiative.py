"""The fault cases of the initiative programs, the agent tools and the chat commands."""

import re
from datetime import timedelta

from clawback.autonomy.acts import Act, edit_acts, finalize_snapshots, take_call_snapshots
from clawback.autonomy.audits import AUDITS, Audit
from clawback.autonomy.execution import build_result_message
from clawback.autonomy.feedback import FEEDBACK_STATE
from clawback.autonomy.hypotheses import HYPOTHESES
from clawback.autonomy.proposals import PROPOSALS, Proposal
from clawback.autonomy.routines import RECURRING_REQUESTS
from clawback.autonomy.trust import load_trust
from clawback.core.files import read_text
from clawback.gate.rules import ask_to_remove_rule
from clawback.gate.store import RULES
from clawback.goals.store import read_goals
from clawback.lessons.store import LessonStore
from clawback.outbox.store import enqueue_messages, read_outbox
from clawback.skills.store import ROUTINES, read_skill_proposals
from clawback.watches.store import read_watches
from tests.support.fault_cases_learning import (
    INPUT_TEXTS,
    list_published_records,
    list_rules,
    prepare_lesson_addition,
    prepare_rule_addition,
)
from tests.support.fault_environment import INPUT_NAMES, VERSIONED_FILE_FAULTS, FaultCase, get_input_time
from tests.support.home import NOW, Command
from tests.support.initiative import (
    append_passes,
    build_action_item,
    build_hypothesis_item,
    build_pass_line,
    write_trust_profile,
)
from tests.support.model import ScriptedModel
from tests.support.owner import build_message
from tests.support.transcripts import Transcript

DOMAINS = dict(zip(INPUT_NAMES, ("github", "slack", "posthog"), strict=True))


def build_tool_command(name, /, **args):
    return _build_plugin_command({"tool": name, "args": args})


def build_chat_command(line):
    return _build_plugin_command({"command": line})


def _build_plugin_command(request):
    caller = {"session": "agent:main:main", "owner": True}
    return Command("-m", "clawback.programs.plugin_tools", lines=[request | {"caller": caller}])


# The same time for every input, because a run that cannot take the lock leaves its input to the lock holder.
THINKING_TIME = NOW + timedelta(hours=1)


def prepare_thinking(environment, input_name):
    model = ScriptedModel(
        environment, {"proposed_actions": [{"text": INPUT_TEXTS[input_name], "priority": 4, "cites": ["T1"]}]}
    )
    model.add_rule(
        "",
        {"lessons": [], "summaries": [{"lines": [1], "open": INPUT_TEXTS[input_name], "urgent": True}]},
        purpose="read",
    )
    Transcript(input_name, start=THINKING_TIME - timedelta(minutes=10)).add_request(
        INPUT_TEXTS[input_name]
    ).add_reply().write_jsonl(environment.state)
    return Command("think-pass", now=THINKING_TIME)


def list_proposed_actions(environment):
    return [
        item["text"]
        for line in PROPOSALS.read_records(environment.ctx)
        for item in line.model_dump().get("proposed_actions", [])
    ]


def prepare_anomaly(environment, input_name):
    ScriptedModel(environment).add_rule(
        input_name, {"lessons": [], "summaries": [{"lines": [1], "odd": [INPUT_TEXTS[input_name]]}]}
    )
    transcript = Transcript(input_name, start=THINKING_TIME - timedelta(minutes=10)).add_request(f"Build {input_name}.")
    transcript.add_exec("make", "compiling\n" * 160).add_reply().write_jsonl(environment.state)
    return Command("think-pass", now=THINKING_TIME)


def list_observations(environment):
    return [
        item["text"] for line in PROPOSALS.read_records(environment.ctx) for item in line.model_dump()["observations"]
    ]


def prepare_follow_up(environment, input_name):
    now = THINKING_TIME
    finding = {
        "quote": INPUT_TEXTS[input_name],
        "text": INPUT_TEXTS[input_name],
        "remind": f"{now - timedelta(minutes=2):%Y-%m-%d %H:%M}",
    }
    routine = {"quote": INPUT_TEXTS[input_name], "name": input_name, "task": INPUT_TEXTS[input_name]}
    ScriptedModel(environment).add_rule(
        INPUT_TEXTS[input_name], {"lessons": [], "follow_ups": [finding], "routines": [routine]}
    )
    Transcript(input_name, start=now - timedelta(minutes=10)).add_request(
        INPUT_TEXTS[input_name]
    ).add_reply().write_jsonl(environment.state)
    return Command("think-pass", now=now)


def list_follow_up_records(environment):
    requests = [
        (routine.name, len(routine.requests))
        for routine in RECURRING_REQUESTS.read_state(environment.ctx).routines.values()
    ]
    return list_messages(environment) + requests


def prepare_audit(environment, input_name):
    with AUDITS.edit_state(environment.create_context()) as audits:
        audits.audits[input_name] = Audit(
            item_id=input_name, text=INPUT_TEXTS[input_name], domain="github", accepted_at=NOW, scheduled=True
        )
    return Command("route-proposals", "--audit", input_name)


def list_audit_messages(environment):
    return [
        (message.text, message.detail)
        for message in read_outbox(environment.ctx).letters.values()
        if message.kind == "watch"
    ]


def prepare_routing(environment, input_name):
    append_passes(
        environment,
        build_pass_line(
            build_action_item(input_name, INPUT_TEXTS[input_name]),
            build_hypothesis_item(f"{input_name}-hunch", f"The {input_name} queue grows"),
        ),
    )
    return Command("route-proposals")


def prepare_act(environment, input_name):
    write_trust_profile(environment)
    append_passes(environment, build_pass_line(build_action_item(input_name, f"On github: {INPUT_TEXTS[input_name]}")))
    return Command("route-proposals")


def list_messages(environment):
    return [(message.kind, message.text) for message in read_outbox(environment.ctx).letters.values()]


def list_hypotheses(environment):
    return [
        (hypothesis.text, hypothesis.status, hypothesis.sightings)
        for hypothesis in HYPOTHESES.read_state(environment.ctx).root
    ]


def list_reported_acts(environment):
    """Assert that no act ran twice, and return the input names in the result and unknown-outcome messages."""
    run_keys = [request["key"] for request in environment.plugin.runs]
    assert len(run_keys) == len(set(run_keys))
    return [input_name for _, text in list_messages(environment) for input_name in INPUT_NAMES if input_name in text]


def prepare_hypothesis_resolution(environment, input_name):
    append_passes(environment, build_pass_line(build_hypothesis_item(input_name, INPUT_TEXTS[input_name])))
    environment.run_checked(Command("route-proposals"))
    return build_tool_command("hypothesis_resolve", match=input_name, verdict="refuted", note="It is not so.")


def prepare_delivery(environment, input_name):
    enqueue_messages(
        environment.create_context(),
        [
            build_message(input_name, INPUT_TEXTS[input_name], priority=5),
            build_message(f"{input_name}-note", input_name * 2, kind="notice"),
        ],
    )
    return Command("drain-deliveries")


def list_delivered_names(environment):
    return re.findall("|".join(INPUT_NAMES), "\n".join(environment.plugin.texts + environment.plugin.relay_notes))


def prepare_feedback(environment, input_name):
    domain, now = DOMAINS[input_name], get_input_time(input_name, minutes=10)
    enqueue_messages(environment.create_context(now=now), [build_message(input_name, domain=domain, priority=5)])
    environment.run_checked(Command("drain-deliveries", now=now))
    transcript = Transcript(input_name, start=now + timedelta(minutes=1)).add_request(f"Yes, close the {domain} issue")
    transcript.add_reply().write_jsonl(environment.state)
    return Command("take-feedback", now=NOW + timedelta(hours=1))


def prepare_outcome(environment, input_name):
    enqueue_messages(environment.create_context(), [build_message(input_name, INPUT_TEXTS[input_name])])
    return build_tool_command("record_outcome", proposal_id=input_name, outcome="accepted")


def list_answered_ids(environment):
    return [message.id for message in read_outbox(environment.ctx).letters.values() if message.answered_at]


def list_trust_entries(environment):
    entries = load_trust(environment.ctx).entries.values()
    return [
        (entry.pair, entry.tier, entry.confidence, entry.confirmed_count, entry.corrected_count) for entry in entries
    ]


METHODS = {
    "alder": "Whenever you look at churn, always segment by plan first.",
    "birch": "When analyzing a spike, check for outliers.",
    "cedar": "Whenever you look at revenue, always compare with last year.",
}


def prepare_playbook(_environment, input_name):
    return build_chat_command(f"feedback {METHODS[input_name]}")


def prepare_undo(environment, input_name):
    """Record an act that modified a file, using the real snapshot hook, and return `input_name`."""
    ctx, path, started_at = (
        environment.create_context(),
        environment.workspace / f"{input_name}.md",
        get_input_time(input_name, seconds=1) - timedelta(hours=1),
    )
    path.write_text("before")
    act = Act(
        item=Proposal(input_name, "action", input_name, NOW),
        domain=input_name,
        action_class=f"{input_name}/action",
        planned_at=started_at,
        state="started",
        started_at=started_at,
    )
    with edit_acts(ctx) as acts:
        acts[input_name] = act
    take_call_snapshots(ctx, {"key": f"act-{input_name}", "name": "write", "args": {"path": path.name}})
    path.write_text("after")
    with edit_acts(ctx) as acts:
        finalize_snapshots(ctx, act := acts[input_name])
        act.state, act.ended_at, act.reported = "done", started_at, True
    enqueue_messages(ctx, [build_result_message(act)])
    return input_name


def list_undo_records(environment):
    restored_names = [
        input_name for input_name in INPUT_NAMES if read_text(environment.workspace / f"{input_name}.md") == "before"
    ]
    return restored_names + list_trust_entries(environment)


def prepare_watch_addition(_environment, input_name):
    return Command("check-watches", "add", input_name, "--command", "echo 5", "--policy", "always")


def chain_preparers(prepare_first, build_command):
    """Return a preparer that runs the command of `prepare_first`, and passes the new id to `build_command`."""
    return lambda environment, input_name: build_command(
        environment.run_checked(prepare_first(environment, input_name)).lines[0]["id"]
    )


def list_watch_records(environment):
    return [(watch.name, len(watch.readings)) for watch in read_watches(environment.ctx)] + list_messages(environment)


def prepare_inbox_goal(environment, input_name):
    (environment.workspace / "goals").mkdir(exist_ok=True)
    with (environment.workspace / "goals/inbox.md").open("a") as inbox:
        inbox.write(f"- {INPUT_TEXTS[input_name]}\n")
    return Command("track-goals")


def prepare_goal_addition(_environment, input_name):
    return Command("track-goals", "add", INPUT_TEXTS[input_name])


def build_goal_case(verb, *arguments, **options):
    prepare_command = chain_preparers(
        prepare_goal_addition, lambda goal_id: Command("track-goals", verb, goal_id, *arguments)
    )
    return FaultCase(f"track-goals {verb}", prepare_command, list_goals, **options)


def list_goals(environment):
    id_fields = {"id": True, "todos": {"__all__": {"id"}}}
    return [goal.model_dump_json(exclude=id_fields) for goal in read_goals(environment.ctx)]


def prepare_repeated_work(environment, input_name):
    for conversation_index in range(3):
        transcript = Transcript(f"{input_name}-{conversation_index}").add_request(INPUT_TEXTS[input_name])
        for step in ("fetch", "sort", "plot", "post"):
            transcript.add_exec(f"{input_name}-{step} data.csv", "ok")
        transcript.add_reply().write_jsonl(environment.state)
    return Command("propose-skill")


def prepare_skill_proposal(_environment, input_name):
    return Command("propose-skill", "add", input_name, INPUT_TEXTS[input_name], "1. Do it.")


def build_decline_command(proposal_id):
    return Command("propose-skill", "update", proposal_id, "declined")


def list_skill_proposals(environment):
    return [
        (proposal.name, proposal.status, proposal.evidence_count) for proposal in read_skill_proposals(environment.ctx)
    ]


def prepare_digest(environment, input_name):
    environment.run_checked(Command("weekly-digest"))
    return Command(
        "weekly-digest",
        now=get_input_time(input_name, weeks=1) + timedelta(weeks=1)
        if input_name == INPUT_NAMES[0]
        else SECOND_DIGEST_TIME,
    )


SECOND_DIGEST_TIME = NOW + timedelta(weeks=2)


def prepare_trust_reset(environment, input_name):
    environment.run_checked(Command("clawback", "trust", "set", DOMAINS[input_name], "ask"))
    return Command("clawback", "trust", "reset", DOMAINS[input_name])


def prepare_rule_confirmation(environment, input_name):
    environment.run_checked(prepare_rule_addition(environment, input_name))
    rule = RULES.read_state(environment.ctx).rules[-1]
    return Command(
        "runtime-gate", "confirm-rule", ask_to_remove_rule(environment.create_context(), rule.id, rule.created_at).id
    )


def prepare_rule_restore(environment, input_name):
    environment.run_checked(prepare_rule_addition(environment, input_name))
    rule_id = RULES.read_state(environment.ctx).rules[-1].id
    environment.run_checked(Command("runtime-gate", "remove-rule", rule_id))
    return build_chat_command(f"rules restore {rule_id}")


def prepare_lesson_change(environment, input_name, verb, text=""):
    environment.run_checked(prepare_lesson_addition(environment, input_name))
    return build_chat_command(f"clawback {verb} {[*LessonStore(environment.ctx).load_changes().lessons][-1]} {text}")


INITIATIVE_CASES = [
    FaultCase(
        "think-pass",
        prepare_thinking,
        lambda environment: list_proposed_actions(environment) + list_messages(environment),
    ),
    FaultCase("think-pass (noticing)", prepare_anomaly, list_observations),
    FaultCase("think-pass (follow-ups)", prepare_follow_up, list_follow_up_records),
    FaultCase("route-proposals --audit", prepare_audit, list_audit_messages),
    FaultCase(
        "route-proposals",
        prepare_routing,
        lambda environment: list_messages(environment) + list_hypotheses(environment),
    ),
    FaultCase("route-proposals (acting)", prepare_act, list_reported_acts),
    FaultCase("drain-deliveries", prepare_delivery, list_delivered_names),
    FaultCase(
        "take-feedback",
        prepare_feedback,
        lambda environment: list_trust_entries(environment) + list_answered_ids(environment),
    ),
    FaultCase(
        "clawback trust reset",
        prepare_trust_reset,
        list_trust_entries,
        is_idempotent=False,
        inapplicable_faults=VERSIONED_FILE_FAULTS,
    ),
    FaultCase(
        "clawback trust set",
        lambda _, input_name: Command("clawback", "trust", "set", DOMAINS[input_name], "ask"),
        list_trust_entries,
        inapplicable_faults=VERSIONED_FILE_FAULTS,
    ),
    FaultCase(
        "check-watches",
        chain_preparers(prepare_watch_addition, lambda _: Command("check-watches", now=NOW + timedelta(days=1))),
        list_watch_records,
    ),
    FaultCase("check-watches add", prepare_watch_addition, list_watch_records, is_idempotent=False),
    FaultCase(
        "check-watches remove",
        chain_preparers(prepare_watch_addition, lambda watch_id: Command("check-watches", "remove", watch_id)),
        list_watch_records,
        False,
    ),
    FaultCase(
        "track-goals",
        prepare_inbox_goal,
        lambda environment: list_goals(environment) + [kind for kind, _ in list_messages(environment)],
    ),
    FaultCase("track-goals add", prepare_goal_addition, list_goals, is_idempotent=False),
    build_goal_case("select", "Start small."),
    build_goal_case("plan", "Work on Mondays.", "--todos", "Draft it.", inapplicable_faults=VERSIONED_FILE_FAULTS),
    build_goal_case("todo", "add", "Draft it.", is_idempotent=False, inapplicable_faults=VERSIONED_FILE_FAULTS),
    build_goal_case("update", "paused"),
    build_goal_case("progress", "Half is done.", is_idempotent=False, inapplicable_faults=VERSIONED_FILE_FAULTS),
    build_goal_case("blocker", "No access.", inapplicable_faults=VERSIONED_FILE_FAULTS),
    build_goal_case("metric", "readers", "1000", inapplicable_faults=VERSIONED_FILE_FAULTS),
    FaultCase(
        "propose-skill",
        prepare_repeated_work,
        lambda environment: [str(routine.steps) for routine in ROUTINES.read_state(environment.ctx).routines],
    ),
    FaultCase("propose-skill add", prepare_skill_proposal, list_skill_proposals, is_idempotent=False),
    FaultCase(
        "propose-skill update", chain_preparers(prepare_skill_proposal, build_decline_command), list_skill_proposals
    ),
    FaultCase(
        "weekly-digest",
        prepare_digest,
        lambda environment: [message.id for message in read_outbox(environment.ctx).letters.values()],
    ),
    # The other tools share their function with a subcommand above.
    FaultCase(
        "goal_submit",
        lambda _, input_name: build_tool_command("goal_submit", description=INPUT_TEXTS[input_name]),
        list_goals,
        False,
        inapplicable_faults=VERSIONED_FILE_FAULTS,
    ),
    FaultCase(
        "watch_metric",
        lambda _, input_name: build_tool_command("watch_metric", name=input_name, query_hint=input_name),
        list_watch_records,
        False,
    ),
    FaultCase("hypothesis_resolve", prepare_hypothesis_resolution, list_hypotheses, is_idempotent=False),
    FaultCase("record_outcome", prepare_outcome, list_answered_ids),
    FaultCase(
        "undo_act",
        lambda environment, input_name: build_tool_command("undo_act", match=prepare_undo(environment, input_name)),
        list_undo_records,
    ),
    FaultCase(
        "/sapience undo",
        lambda environment, input_name: build_chat_command(f"sapience undo {prepare_undo(environment, input_name)}"),
        list_undo_records,
    ),
    FaultCase(
        "/feedback",
        prepare_playbook,
        lambda environment: [command.text for command in FEEDBACK_STATE.read_state(environment.ctx).commands],
    ),
    FaultCase(
        "/sapience set",
        lambda _, input_name: build_chat_command(f"sapience set {DOMAINS[input_name]} ask"),
        list_trust_entries,
        inapplicable_faults=VERSIONED_FILE_FAULTS,
    ),
    FaultCase("runtime-gate confirm-rule", prepare_rule_confirmation, list_rules, is_idempotent=False),
    FaultCase("/rules restore", prepare_rule_restore, list_rules, is_idempotent=False),
    FaultCase(
        "/clawback edit",
        lambda environment, input_name: prepare_lesson_change(
            environment, input_name, "edit", f"Reworded for {input_name}."
        ),
        list_published_records,
    ),
    FaultCase(
        "/clawback forget",
        lambda environment, input_name: prepare_lesson_change(environment, input_name, "forget"),
        list_published_records,
    ),
    FaultCase(
        "/rules",
        lambda _, input_name: build_chat_command(f"rules add {prepare_rule_addition(_, input_name).arguments[1]}"),
        list_rules,
    ),
]
