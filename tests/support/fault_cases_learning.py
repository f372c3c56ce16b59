"""The fault cases of the programs that learn, recall and enforce."""

import json
import re
from datetime import timedelta

from clawback.config.loading import load_config
from clawback.dreaming.store import read_dream_state
from clawback.error_log.store import create_error_log, read_log_entries
from clawback.gate.store import INCIDENTS, RULES
from tests.support.dreaming import LIVE_CONFIG, MANUAL_PROMOTION_CONFIG, store_adjustment
from tests.support.fault_environment import INPUT_NAMES, STATE_FILE_FAULTS, FaultCase, get_input_time
from tests.support.gate import GateClient
from tests.support.home import NOW, Command
from tests.support.lessons import read_lessons
from tests.support.model import ScriptedModel
from tests.support.transcripts import Transcript

INPUT_TEXTS = {
    "alder": "Keep the alder invoices in date order.",
    "birch": "Ask for a window seat on birch trains.",
    "cedar": "Compress cedar photos before sending them.",
}


def format_missing_command(input_name):
    return f"/bin/sh: 1: {input_name}: command not found"


def write_fix_transcript(environment, input_name):
    transcript = Transcript(input_name, start=get_input_time(input_name, minutes=1) - timedelta(hours=1)).add_request(
        "Make the report."
    )
    transcript.add_exec(f"{input_name} report.py", format_missing_command(input_name), exit=127).add_exec(
        f"{input_name}3 report.py", "Wrote report.html"
    )
    transcript.add_reply().write_jsonl(environment.state)


def write_request_transcript(environment, input_name):
    Transcript(input_name).add_request(f"From now on: {INPUT_TEXTS[input_name]}").add_reply("Noted.").write_jsonl(
        environment.state
    )


def prepare_sweep(environment, input_name):
    create_error_log(environment.create_context())
    write_fix_transcript(environment, input_name)
    return Command("sweep-errors")


def prepare_mark(environment, input_name):
    environment.run_checked(prepare_sweep(environment, input_name))
    [entry] = [
        entry
        for entry in read_log_entries(environment.ctx)
        if input_name in entry.get_value("Pattern-Key") + entry.summary
    ]
    return Command("sweep-errors", "--mark", entry.id, "resolved")


def prepare_fold(environment, input_name):
    create_error_log(environment.create_context())
    rules_by_key = {
        f"harden.{input_name}": INPUT_TEXTS[input_name],
        "harden.input_validation": "Validate input at the edge.",
    }
    candidates = [
        {"pattern_key": key, "suggested_rule": rule, "source_file": f"{input_name}.py"}
        for key, rule in rules_by_key.items()
    ]
    return Command(
        "sweep-errors", "--fold", "-", lines=[{"simplify_and_harden": {"learning_loop": {"candidates": candidates}}}]
    )


def list_error_entries(environment):
    return [
        (entry.summary, entry.get_value("Status"), entry.get_value("Recurrence-Count"))
        for entry in read_log_entries(environment.ctx)
    ]


def prepare_learning(environment, input_name):
    write_fix_transcript(environment, input_name)
    return Command("ace-learn", "--no-model")


def prepare_model_learning(environment, input_name):
    model = ScriptedModel(environment)
    for text in INPUT_TEXTS.values():
        model.add_rule(text, {"lessons": [{"kind": "rule", "text": text, "quote": text}]}, purpose="read")
    write_request_transcript(environment, input_name)
    return Command("ace-learn")


def prepare_note_deletion(environment, input_name):
    environment.run_checked(prepare_lesson_addition(environment, input_name))
    (environment.workspace / "USER.md").write_text(f"- {INPUT_TEXTS[input_name]}\n")
    environment.run_checked(prepare_learning(environment, input_name))
    (environment.workspace / "USER.md").write_text("")
    return Command("ace-learn", "--no-model")


def list_lessons(environment):
    lessons = read_lessons(environment.ctx).values()
    return [(lesson.text, lesson.status, lesson.pinned, lesson.promoted_to, len(lesson.evidence)) for lesson in lessons]


def list_published_records(environment):
    """Return the lessons and the lines of AGENTS.md."""
    lines = (environment.workspace / "AGENTS.md").read_text().splitlines()
    return list_lessons(environment) + [re.sub(r"-\d{5}", "", line) for line in lines]


def prepare_recall(_environment, input_name):
    def build_tool_result(command, text, exit_code):
        call_fields = {"args": {"command": command}, "result": {"content": text, "details": {"exitCode": exit_code}}}
        return {
            "event": "tool_result",
            "session": input_name,
            "owner": True,
            "tool": "exec",
            "call_id": command,
        } | call_fields

    lines = [
        build_tool_result(f"{input_name} report.py", format_missing_command(input_name), 127),
        build_tool_result(f"{input_name}3 report.py", "Written.", 0),
    ]
    return Command("recall-lessons", lines=lines)


def prepare_brief(_environment, input_name):
    return Command(
        "recall-lessons", lines=[{"event": "prompt", "session": input_name, "owner": True, "text": "Hello."}]
    )


def prepare_correction(_environment, input_name):
    line = {"event": "user_message", "session": input_name, "owner": True, "text": "That's wrong."}
    return Command("runtime-gate", lines=[line])


def prepare_rule_addition(_environment, input_name):
    return Command("runtime-gate", "add-rule", f"Never run `{input_name}`.")


def build_rule_preparer(verb):
    return lambda environment, input_name: Command(
        "runtime-gate", verb, environment.run_checked(prepare_rule_addition(environment, input_name)).lines[0]["id"]
    )


def prepare_catch_up(environment, input_name):
    environment.write_config({"gate": {"closure": "formal"}})
    client = GateClient(environment, f"agent:main:{input_name}")
    client.send_correction()
    client.append_lesson(f"- {INPUT_TEXTS[input_name]}\n")
    client.send_reply(
        GateClient.CLOSURE_REPLY.replace(
            "Read the address from deploy.toml before quoting it.", INPUT_TEXTS[input_name]
        )
    )
    return Command("runtime-gate", "catch-up")


def list_rules(environment):
    return [
        json.dumps(rule.model_dump(mode="json", exclude={"id"})) for rule in RULES.read_state(environment.ctx).rules
    ]


def get_transcript_path(environment, input_name):
    return environment.state / f"agents/main/sessions/{input_name}.jsonl"


def prepare_dream(environment, input_name):
    write_fix_transcript(environment, input_name)
    return Command("dream-run", get_transcript_path(environment, input_name), now=get_input_time(input_name, days=1))


def prepare_model_dream(environment, input_name):
    prepare_model_learning(environment, input_name)
    return Command("dream-run", get_transcript_path(environment, input_name), now=get_input_time(input_name, days=1))


def prepare_replay(environment, input_name):
    ScriptedModel(environment)
    store_adjustment(
        environment, input_name, INPUT_TEXTS[input_name], get_input_time(input_name, days=1) - timedelta(days=1)
    )
    return Command("dream-run", "replay", now=get_input_time(input_name, days=1))


def list_reviewed_keys(environment):
    return sorted(read_dream_state(environment.ctx).processed.keys)


def build_dream_preparer(verb, *options):
    def prepare_command(environment, input_name):
        return Command(
            "dream-run",
            verb,
            environment.run_checked(prepare_dream(environment, input_name)).lines[0]["dreamRunId"],
            *options,
            now=DREAM_COMMAND_TIME,
        )

    return prepare_command


def prepare_go_live(environment, input_name):
    environment.write_config(
        {
            "dreaming": MANUAL_PROMOTION_CONFIG | {"autoRollback": {"enabled": False}},
            "push": {"maxPerDay": len(input_name)},
        }
    )
    return Command("dream-run", "go-live")


def list_dream_records(environment):
    return list_lessons(environment) + [
        (run.dream_run_id, run.status) for run in read_dream_state(environment.ctx).runs
    ]


def prepare_lesson_addition(_environment, input_name):
    return Command("clawback", "lessons", "add", INPUT_TEXTS[input_name], "--public")


def build_lesson_preparer(verb, *options, setup_verb=""):
    def prepare_command(environment, input_name):
        lesson_id = environment.run_checked(prepare_lesson_addition(environment, input_name)).lines[0]["id"]
        if setup_verb:
            environment.run_checked(Command("clawback", "lessons", setup_verb, lesson_id))
        return Command("clawback", "lessons", verb, lesson_id, *(option.format(input_name) for option in options))

    return prepare_command


def prepare_forget(environment, input_name):
    environment.run_checked(prepare_sweep(environment, input_name))
    environment.run_checked(Command("ace-learn", "--no-model"))
    return Command("clawback", "lessons", "forget", input_name)


DREAM_COMMAND_TIME = NOW + timedelta(days=10 * len(INPUT_NAMES))
LEARNING_CASES = [
    FaultCase("sweep-errors", prepare_sweep, list_error_entries),
    FaultCase("sweep-errors --mark", prepare_mark, list_error_entries, inapplicable_faults=STATE_FILE_FAULTS),
    FaultCase("sweep-errors --fold", prepare_fold, list_error_entries, inapplicable_faults=STATE_FILE_FAULTS),
    FaultCase("ace-learn", prepare_learning, list_published_records),
    FaultCase("ace-learn (with a model)", prepare_model_learning, list_published_records),
    FaultCase("ace-learn (a deleted note)", prepare_note_deletion, list_lessons),
    FaultCase("recall-lessons", prepare_recall, list_lessons),
    FaultCase(
        "runtime-gate",
        prepare_correction,
        lambda environment: [incident.session for incident in INCIDENTS.read_state(environment.ctx).open],
    ),
    FaultCase("runtime-gate add-rule", prepare_rule_addition, list_rules),
    FaultCase(
        "clawback all",
        lambda _environment, input_name: Command("clawback", "all", f"Never run `{input_name}`."),
        list_rules,
    ),
    FaultCase("runtime-gate remove-rule", build_rule_preparer("remove-rule"), list_rules, is_idempotent=False),
    FaultCase("runtime-gate waive-rule", build_rule_preparer("waive-rule"), list_rules),
    FaultCase("runtime-gate catch-up", prepare_catch_up, list_lessons, retry_after=timedelta(minutes=5)),
    FaultCase("dream-run run", prepare_dream, list_published_records, settings={"dreaming": LIVE_CONFIG}),
    FaultCase("dream-run", prepare_model_dream, list_lessons, settings={"dreaming": LIVE_CONFIG}),
    FaultCase("dream-run replay", prepare_replay, list_reviewed_keys),
    FaultCase(
        "dream-run promote",
        build_dream_preparer("promote", "--force"),
        list_published_records,
        settings={"dreaming": MANUAL_PROMOTION_CONFIG},
    ),
    FaultCase(
        "dream-run rollback",
        build_dream_preparer("rollback"),
        list_published_records,
        settings={"dreaming": LIVE_CONFIG},
    ),
    FaultCase(
        "dream-run observe",
        build_dream_preparer("observe", "--effect-score", "-1", "--sessions", "9"),
        list_dream_records,
        is_idempotent=False,
        settings={"dreaming": LIVE_CONFIG},
    ),
    FaultCase(
        "dream-run go-live",
        prepare_go_live,
        lambda environment: load_config(environment.ctx).model_dump_json().split(","),
        inapplicable_faults=STATE_FILE_FAULTS,
    ),
    FaultCase("clawback lessons add", prepare_lesson_addition, list_published_records),
    FaultCase(
        "clawback lessons edit", build_lesson_preparer("edit", "Reworded for {}.", "--public"), list_published_records
    ),
    FaultCase(
        "clawback lessons publish", build_lesson_preparer("publish", setup_verb="unpublish"), list_published_records
    ),
    FaultCase("clawback lessons unpublish", build_lesson_preparer("unpublish"), list_published_records),
    FaultCase("clawback lessons pin", build_lesson_preparer("pin"), list_lessons),
    FaultCase(
        "clawback lessons approve", build_lesson_preparer("approve", setup_verb="retire"), list_published_records
    ),
    FaultCase("clawback lessons retire", build_lesson_preparer("retire"), list_published_records),
    FaultCase(
        "clawback lessons undo", build_lesson_preparer("undo", setup_verb="pin"), list_lessons, is_idempotent=False
    ),
    FaultCase("clawback lessons promote", build_lesson_preparer("promote"), list_published_records),
    FaultCase(
        "clawback lessons forget",
        prepare_forget,
        lambda environment: list_published_records(environment) + list_error_entries(environment),
    ),
]
