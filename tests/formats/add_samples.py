"""Add a sample of each format that has none: `python -m tests.formats.add_samples`. Existing samples never change.

The real programs write the samples, from a synthetic history.
"""

import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from clawback.goals.store import MAX_RETAINED_COUNT
from clawback.skills.store import MAX_CLOSED_PROPOSAL_COUNT
from tests.support.dreaming import LIVE_CONFIG
from tests.support.fault_cases import prepare_install
from tests.support.fault_cases_initiative import (
    prepare_act,
    prepare_delivery,
    prepare_digest,
    prepare_feedback,
    prepare_follow_up,
    prepare_goal_addition,
    prepare_inbox_goal,
    prepare_playbook,
    prepare_repeated_work,
    prepare_routing,
    prepare_skill_proposal,
    prepare_thinking,
    prepare_watch_addition,
)
from tests.support.fault_cases_learning import (
    build_lesson_preparer,
    prepare_brief,
    prepare_catch_up,
    prepare_correction,
    prepare_dream,
    prepare_learning,
    prepare_model_learning,
    prepare_recall,
    prepare_rule_addition,
    prepare_sweep,
)
from tests.support.fault_environment import FaultEnvironment
from tests.support.forks import start_fork_server
from tests.support.format_samples import SAMPLES_DIRECTORY, find_declaration, get_declared_format, list_samples
from tests.support.home import NOW, REPO, Command, isolate_environment
from tests.support.initiative import (
    append_passes,
    build_action_item,
    build_hypothesis_item,
    build_pass_line,
    write_trust_profile,
)
from tests.support.transcripts import Transcript
from tests.support.workspace import read_json, write_workspace_file

ENTRY = "## [LRN-20260901-001] best_practice\n\n### Summary\nSlow export.\n\n### Suggested Action\nExport by month.\n"

# The host's files, files that are never read back, and caches.
UNSAMPLED_PATTERNS = (
    *("gateway.json", "openclaw.json.*", "report.html", "dashboard.md", "self-improvement-status.md"),
    *("*.lock", "*.marker", "*.copy", "*.idle", "*.caught-up", "*.crc", "*.original", ".gitignore", ".present"),
    "reader-recent.*.json",  # it has the format of the other cursors
    "reader-results-of-files.jsonl",  # it has the format of reader-results.jsonl
)


def generate_history(environment):
    """Yield at each checkpoint. A file is sampled at the first checkpoint at which it exists."""
    environment.write_config({"activeHours": {"timezone": "UTC"}, "dreaming": LIVE_CONFIG})
    _generate_learning_files(environment)
    _generate_initiative_files(environment)
    yield
    environment.run_checked(prepare_install(environment, "alder"))
    _generate_history_files(environment)
    environment.run_checked(Command("clawback", "pause"))
    yield


def _run_steps(environment, *steps):
    for prepare_command, input_name in steps:
        environment.run_checked(prepare_command(environment, input_name))


def _generate_learning_files(environment):
    (ace_directory := environment.workspace / "skills/kayba-ace").mkdir(parents=True)
    (ace_directory / "ace_processed.txt").write_text("last-spring.jsonl\n")
    _run_steps(environment, (prepare_sweep, "alder"), (prepare_rule_addition, "alder"), (prepare_catch_up, "alder"))
    with (environment.workspace / ".learnings/LEARNINGS.md").open("a") as log:
        log.write(f"\n{ENTRY}")
    note_transcript = (
        Transcript("note")
        .add_request("Note that.")
        .add_call("write", {"path": ".learnings/LEARNINGS.md", "content": ENTRY})
    )
    note_transcript.add_reply().write_jsonl(environment.state)
    _run_steps(environment, (prepare_model_learning, "birch"), (prepare_recall, "alder"), (prepare_dream, "birch"))
    _run_steps(environment, (prepare_learning, "cedar"), (build_lesson_preparer("promote", "--to", "SOUL.md"), "cedar"))
    _run_steps(environment, (prepare_correction, "birch"), (prepare_brief, "alder"))
    prepare_catch_up(environment, "cedar")  # This job remains in the backlog.


def _generate_initiative_files(environment):
    _run_steps(environment, (prepare_thinking, "alder"), (prepare_routing, "alder"), (prepare_act, "birch"))
    for prepare_command in (prepare_feedback, prepare_playbook, prepare_inbox_goal):
        environment.run_checked(prepare_command(environment, "alder"))
    _run_steps(environment, (prepare_follow_up, "birch"))
    _run_steps(environment, (prepare_delivery, "cedar"), (prepare_repeated_work, "alder"))
    _run_steps(
        environment, (prepare_skill_proposal, "alder"), (prepare_watch_addition, "alder"), (prepare_digest, "alder")
    )
    goal_id = environment.run_checked(Command("track-goals", "list")).lines[0]["id"]
    for arguments in (["select", "Start small."], ["plan", "Work on Mondays.", "--todos", "Draft it."]):
        environment.run_checked(Command("track-goals", arguments[0], goal_id, *arguments[1:]))
    for arguments in (["metric", "readers", "1000"], ["progress", "Begun.", "--value", "9"], ["blocker", "No access."]):
        environment.run_checked(Command("track-goals", arguments[0], goal_id, *arguments[1:]))
    environment.run_checked(Command("check-watches"))

    now = NOW + timedelta(days=9)
    audit = {"id": "audit", "domain": "Slack channels", "rationale": "Stale ones pile up", "priority": 5}
    append_passes(environment, build_pass_line(("audit", audit), at=now))
    for program in ("route-proposals", "drain-deliveries"):
        environment.run_checked(Command(program, now=now))
    approval_transcript = Transcript("yes", start=now + timedelta(minutes=1)).add_request(
        "Yes, audit the Slack channels"
    )
    approval_transcript.add_reply().write_jsonl(environment.state)
    for program in ("take-feedback", "route-proposals"):
        environment.run_command(Command(program, now=now + timedelta(minutes=5)))


def _generate_history_files(environment):
    """Fill the history logs with expired records, and with those beyond a retention limit."""
    limits_by_path = {
        "goals/goals.json": ("completed", MAX_RETAINED_COUNT),
        "sapience/skill-proposals.json": ("declined", MAX_CLOSED_PROPOSAL_COUNT),
    }
    for relative_path, (status, max_count) in limits_by_path.items():
        [record] = read_json(environment, relative_path)
        write_workspace_file(
            environment,
            relative_path,
            [record | {"id": f"old-{record_index}", "status": status} for record_index in range(max_count + 1)],
        )
    _run_steps(environment, (prepare_goal_addition, "birch"), (prepare_skill_proposal, "birch"))
    environment.write_config({"activeHours": {"start": "teatime", "timezone": "UTC"}})
    now = NOW + timedelta(days=200)
    write_trust_profile(environment, at=now)
    append_passes(environment, build_pass_line(build_hypothesis_item("late"), build_action_item("later"), at=now))
    environment.run_command(Command("clawback", "job", "sweep-errors", "drain-deliveries", now=now))
    environment.run_command(Command("route-proposals", now=now))


def list_written_files(environment):
    """Return the paths that Clawback wrote, excluding host files and installed code."""
    paths = [
        *environment.workspace.rglob("*"),
        *(environment.state / "clawback").glob("*"),
        environment.state / "clawback.json",
    ]
    return [path for path in sorted(paths) if path.is_file() and not any(map(path.match, UNSAMPLED_PATTERNS))]


def replace_local_paths(data, environment):
    replacements = {environment.root: "/home/user", sys.prefix: "/home/user/venv", REPO: "/home/user/clawback"}
    for local_path, anonymous_path in replacements.items():
        data = data.replace(str(local_path).encode(), anonymous_path.encode())
    return data


def add_missing_samples(environment):
    # Undeclared files are matched by name, because a directory name may contain an id.
    sampled_names = {path.name for path in list_samples()}
    for path in list_written_files(environment):
        relative_path = path.relative_to(environment.state)
        sample_path = (
            SAMPLES_DIRECTORY / f"format-{get_declared_format(file := find_declaration(relative_path))}" / relative_path
        )
        if not sample_path.exists() and (file or path.name not in sampled_names):
            sample_path.parent.mkdir(parents=True, exist_ok=True)
            sample_path.write_bytes(replace_local_paths(path.read_bytes(), environment))
            print(f"Added {sample_path.relative_to(SAMPLES_DIRECTORY)}")


def main():
    with TemporaryDirectory() as root, start_fork_server() as run_commands, pytest.MonkeyPatch.context() as patch:
        environment = FaultEnvironment(Path(root), run_commands, {})
        isolate_environment(patch, environment.root)
        with closing(environment.plugin):
            for _ in generate_history(environment):
                add_missing_samples(environment)


if __name__ == "__main__":
    main()
