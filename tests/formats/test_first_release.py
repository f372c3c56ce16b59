"""Every program continues from a whole state directory as commit ab7272f wrote it."""

import hashlib
import json
import re
import shutil
from datetime import timedelta

from clawback.autonomy.hypotheses import HYPOTHESES
from clawback.dreaming.store import read_dream_state
from clawback.error_log.store import read_log_entries
from clawback.gate.store import RULES
from clawback.goals.store import read_goals
from clawback.lessons.skillbook import parse_skillbook
from clawback.outbox.store import OUTBOX_HISTORY, read_outbox
from clawback.skills.store import read_skill_proposals
from clawback.text.markdown import BLOCK_END, BLOCK_START, read_block
from clawback.watches.store import read_watches
from tests.support.fault_cases_initiative import list_trust_entries
from tests.support.format_samples import SAMPLES_DIRECTORY
from tests.support.home import NOW, Command
from tests.support.lessons import read_lessons

FORMAT_1_DIRECTORY = SAMPLES_DIRECTORY / "format-1"
# These files also have format 1, but were introduced after ab7272f.
LATER_FILE_NAMES = {
    "briefs.jsonl",
    "follow-ups.json",
    "note-links.json",
    "reader.main.json",
    "reader-positions.json",
    "reader-results.jsonl",
    "recurring-requests.json",
}
# The digest of tests/formats/samples/format-1 at ab7272f.
RELEASE_DIGEST = "c3cc239799388b331dde0746f4243bfac28a8c13d42dcb64cbdd7d7351f9639b"
COMMANDS = [
    "sweep-errors",
    "ace-learn",
    "dream-run",
    "take-feedback",
    "think-pass",
    "route-proposals",
    "track-goals",
    "check-watches --dry-run",  # The sample's command has a working directory that does not exist here.
    "propose-skill",
    "weekly-digest",
    "drain-deliveries",
    "runtime-gate catch-up",
    "clawback validate",
    "clawback status",
    "clawback report",
]


def list_release_files():
    """Return the paths relative to `FORMAT_1_DIRECTORY`."""
    paths = (path for path in FORMAT_1_DIRECTORY.rglob("*") if path.is_file() and path.name not in LATER_FILE_NAMES)
    return sorted(path.relative_to(FORMAT_1_DIRECTORY) for path in paths)


def read_user_records(environment):
    """Return a set of comparable records for each store."""
    ctx = environment.ctx
    skillbook = parse_skillbook(ctx.resolve_path("skills/kayba-ace/ace_skillbook.json").read_bytes())
    agents_block = read_block(ctx.resolve_path("AGENTS.md").read_text(), BLOCK_START, BLOCK_END)
    messages = [*read_outbox(ctx).letters.values(), *OUTBOX_HISTORY.read_records(ctx)]
    return {
        "error log": {(entry.id, entry.recurrence_count, *entry.problems) for entry in read_log_entries(ctx)},
        "lessons": {(lesson.id, lesson.text, lesson.status) for lesson in read_lessons(ctx).values()},
        "skillbook": set(skillbook.skills),
        "AGENTS.md": set(re.findall(r"\[\S+\]", agents_block)),
        "SOUL.md": {ctx.resolve_path("SOUL.md").read_text()},
        "ACE's processed list": {ctx.resolve_path("skills/kayba-ace/ace_processed.txt").read_text()},
        "rules": {rule.model_dump_json() for rule in RULES.read_state(ctx).rules},
        "dream runs": {(run.dream_run_id, run.status) for run in read_dream_state(ctx).runs},
        "trust": set(list_trust_entries(environment)),
        "hypotheses": {(hypothesis.id, hypothesis.text) for hypothesis in HYPOTHESES.read_state(ctx).root},
        "goals": {(goal.id, goal.description, goal.status, len(goal.todos)) for goal in read_goals(ctx)},
        "watches": {watch.model_dump_json() for watch in read_watches(ctx)},
        "skill proposals": {proposal.model_dump_json() for proposal in read_skill_proposals(ctx)},
        "messages": {(message.id, message.text) for message in messages},
    }


def test_samples_are_identical_to_release():
    digest = hashlib.sha256()
    for path in list_release_files():
        digest.update(bytes(path) + b"\0" + (FORMAT_1_DIRECTORY / path).read_bytes())
    assert digest.hexdigest() == RELEASE_DIGEST


def test_programs_preserve_release_state(environment):
    for path in list_release_files():
        if path.name not in ("paused", "install.json"):  # With these, no program would run in this home.
            (environment.state / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(FORMAT_1_DIRECTORY / path, environment.state / path)
    (environment.state / "agents/main/sessions").mkdir(parents=True)
    environment.write_config(json.loads((environment.state / "clawback.json").read_text()) | {"model": {}})
    original_records = read_user_records(environment)
    assert [store for store, records in original_records.items() if not records] == []

    for command_line in COMMANDS:
        result = environment.run_checked(Command(*command_line.split(), now=NOW + timedelta(days=10)))
        # The sample has an audit whose job needs the `openclaw` executable, which this home lacks.
        warnings = [line for line in result.err.splitlines() if "Warning" in line and "is not on PATH" not in line]
        assert warnings == [], command_line

    final_records = read_user_records(environment)
    assert environment.ctx.format_marker.exists() and not list(environment.state.rglob("*.corrupt-*"))
    for store, records in original_records.items():
        assert records <= final_records[store], store
    for store in ("error log", "skillbook", "AGENTS.md", "goals"):
        assert final_records[store] == original_records[store], f"{store}: old input was processed again"
