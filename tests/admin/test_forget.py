"""`lessons forget` with records in every store."""

import json
from datetime import timedelta

import pytest

from clawback.admin.jobs import list_enabled_jobs
from clawback.core.state import back_up_corrupt_file
from clawback.dreaming.store import DREAM_STATE
from clawback.host.installation import INSTALLATION, Installation
from clawback.outbox.store import OUTBOX, OUTBOX_HISTORY
from tests.support.dreaming import LIVE_CONFIG
from tests.support.home import NOW
from tests.support.lessons import read_lessons
from tests.support.model import ScriptedModel
from tests.support.transcripts import START, Transcript

MARKER_WORD = "zanzibar"
PREFERENCE = f"From now on give {MARKER_WORD} distances in kilometres."
METHOD = f"Whenever you look at {MARKER_WORD} churn, always segment by plan first."
CORRECTION = f"That's wrong, never close the {MARKER_WORD} github issues."
INSTRUCTION = f"You broke it. Never run `{MARKER_WORD} purge`."


def run_jobs(home, now):
    names = [
        job.name
        for job in list_enabled_jobs(INSTALLATION.read_state(home.create_context()))
        if job.name != "drain-deliveries"
    ]
    assert {line["status"] for line in home.run_program("clawback", "job", *names, now=now).lines} == {"done"}


def find_files_with_marker(home):
    return {name for name, data in home.read_files().items() if MARKER_WORD.encode() in data.lower()}


@pytest.fixture
def populated_stores(home):
    """Store MARKER_WORD from the conversation s1 in every kind of store, beside records of another conversation."""
    home.write_config({"dreaming": LIVE_CONFIG, "activeHours": {"start": "00:00", "end": "23:59"}})
    INSTALLATION.write_state(home.create_context(), Installation(installed_at=START, initiative=True, dream=True))
    (home.workspace / ".learnings").mkdir()
    model = ScriptedModel(home)
    observation = {"text": f"The {MARKER_WORD} backups seem slower", "evidence_grade": "hunch", "cites": []}
    model.add_rule("", {"summary": f"On {MARKER_WORD}", "observations": [observation]}, purpose="think")
    summary = {"open": f"The {MARKER_WORD} backups", "quote": f"Ship {MARKER_WORD}"}
    feedback = [{"type": "method", "quote": quote} for quote in (METHOD, METHOD.replace(MARKER_WORD, "weekly"))]
    feedback.append({"type": "correction", "domains": ["github"], "quote": CORRECTION})
    model.add_rule("", {"summaries": [summary], "feedback": feedback}, purpose="read")
    other_transcript = Transcript("other", "agent:main:other", NOW - timedelta(minutes=20)).add_request(
        "Run the report."
    )
    other_transcript.add_exec("python a.py", "bash: python: command not found", 127).add_exec(
        "python3 a.py"
    ).add_reply()
    other_transcript.add_request(METHOD.replace(MARKER_WORD, "weekly")).add_reply("Noted.").write_sqlite(home.state)
    transcript = Transcript(start=NOW - timedelta(minutes=10)).add_request(f"Ship {MARKER_WORD}.")
    transcript.add_exec(f"./{MARKER_WORD}.sh", f"bash: ./{MARKER_WORD}.sh: Permission denied", 126).add_exec(
        f"bash {MARKER_WORD}.sh"
    )
    transcript.add_exec("git push").add_exec("docker build .").add_reply().add_request(PREFERENCE).add_reply(
        "Noted."
    ).add_request(METHOD).add_reply("Noted.")
    transcript.add_request(CORRECTION).add_reply("Sorry.")
    instruction_time = transcript.add_request(INSTRUCTION).now
    transcript.add_reply("Sorry.").write_sqlite(home.state)
    event = {"event": "user_message", "session": transcript.key, "owner": True, "text": INSTRUCTION}
    home.run_program("runtime-gate", stdin=json.dumps(event) + "\n", now=instruction_time)
    home.run_program("runtime-gate", "catch-up", now=instruction_time)
    run_jobs(home, NOW)
    model.add_rule(
        PREFERENCE,
        {"lessons": [{"text": f"Give {MARKER_WORD} distances in kilometres.", "quote": PREFERENCE}]},
        purpose="read",
    )
    home.run_program("dream-run", transcript.write_file(home.root / "s1.jsonl"))
    ctx = home.create_context()
    home.run_program(
        "clawback",
        "lessons",
        "publish",
        *(lesson.id for lesson in read_lessons(ctx).values() if lesson.source == "fix"),
    )
    home.run_program("clawback", "report")
    OUTBOX_HISTORY.append_records(ctx, *OUTBOX.read_state(ctx).letters.values())  # simulates archival after a month
    back_up_corrupt_file(ctx, DREAM_STATE.get_path(ctx))


def test_erases_conversation_from_all_stores_permanently(home, ctx, populated_stores):
    file_names = {name.rpartition("/")[2] for name in find_files_with_marker(home)}
    assert file_names >= {"lessons-journal.jsonl", "failures.json", "dreams.json", "traces.json", "jobs.jsonl"}
    assert file_names >= {"AGENTS.md", "ERRORS.md", "report.html", "gate-rules.json", "proposals.jsonl"}
    assert file_names >= {"playbooks.json", "outbox-history.jsonl", "feedback.md", "feedback-pointers.md"}
    home.run_program("clawback", "lessons", "forget", "s1")
    assert find_files_with_marker(home) == set()
    assert ["python3" in lesson.text for lesson in read_lessons(ctx).values()] == [True]
    for name in ("feedback.md", "playbooks.json"):
        assert "weekly churn" in (home.workspace / "sapience" / name).read_text()
    run_jobs(home, NOW + timedelta(hours=5))
    assert find_files_with_marker(home) == set()


def test_erases_lesson_from_block_after_publishing_is_disabled(home):
    for session, script in (("s1", MARKER_WORD), ("s2", "backup")):
        transcript = Transcript(session, f"agent:main:{session}").add_request("Go.")
        transcript.add_exec(f"./{script}.sh", f"bash: ./{script}.sh: Permission denied", 126).add_exec(
            f"bash {script}.sh"
        )
        transcript.add_reply().write_jsonl(home.state)
    home.run_program(
        "clawback",
        "lessons",
        "publish",
        *(record["id"] for record in home.run_program("ace-learn", "--no-model").lines),
    )
    home.write_config({"lessons": {"publishToAgents": False}})
    agents_file = home.workspace / "AGENTS.md"
    assert "Would erase 1 lesson." in home.run_program("clawback", "lessons", "forget", "s1", "--dry-run").err
    assert MARKER_WORD in agents_file.read_text()
    home.run_program("clawback", "lessons", "forget", "s1")
    assert (MARKER_WORD in agents_file.read_text(), "backup.sh" in agents_file.read_text()) == (False, True)
    (remaining_lesson,) = home.run_program("clawback", "lessons", "list").lines
    home.run_program("clawback", "lessons", "edit", remaining_lesson["id"], "--private")
    assert "backup.sh" not in agents_file.read_text()
