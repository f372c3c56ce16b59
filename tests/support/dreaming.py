"""Configs, transcripts and in-process runs of `dream-run`, for tests and benchmarks."""

import sys
from datetime import timedelta
from pathlib import Path

from clawback.conversation.results import CitedMessage, Finding, ReaderResult, ReadingProgress
from clawback.dreaming.store import (
    Candidate,
    DreamRun,
    StepSummary,
    read_dream_state,
)
from tests.support.home import NOW
from tests.support.lessons import build_evidence
from tests.support.transcripts import START, Transcript

SHADOW_CONFIG = {"candidateStore": {"enabled": True}, "permissionBoundary": {"targetScope": "agent"}}
LIVE_CONFIG = SHADOW_CONFIG | {
    "candidateStore": {"enabled": True, "shadow": False},
    "autoPromote": {"enabled": True, "shadowValidation": {"enabled": False}},
    "autoRollback": {"enabled": True},
}
MANUAL_PROMOTION_CONFIG = LIVE_CONFIG | {"promoteAfterRun": False}
KILOMETRES_REQUEST = "From now on give distances in kilometres."
KILOMETRES = "Give distances in kilometres."
ADJUSTMENT_MODEL = {"command": [sys.executable, "-I", "-S", str(Path(__file__).with_name("adjustment_model.py"))]}
DUPLICATE_TEXT = "Run the billing migration with the readonly replica paused."


def call_dream_run(home, *arguments, now=NOW, code=0):
    return home.call_program("dream-run", "--workspace", home.workspace, *arguments, now=now, code=code)


def execute_dream_run(home, *arguments, now=NOW, code=0):
    """Execute `dream-run` once, and return the stored run."""
    (record,) = call_dream_run(home, *arguments, now=now, code=code).lines
    return load_run(home, record["dreamRunId"])


def load_run(home, run_id):
    return read_dream_state(home.create_context()).get_run(run_id)


def build_duplicate_lessons(text=DUPLICATE_TEXT, **fields):
    """Return two lessons that the `consolidate` stage merges."""
    return [
        {"text": variant, "evidence": [build_evidence(f"call-{index}", f"old-{index}")], **fields}
        for index, variant in enumerate([text, text + "!"])
    ]


def build_fix_transcript(session, start=START, key="agent:main:main", owner=True):
    """Return a transcript with a failed call and its reusable fix."""
    transcript = Transcript(session, key, start).add_request("Run the report.", owner=owner)
    transcript.add_exec("python report.py", "bash: python: command not found", exit=127)
    return transcript.add_exec("python3 report.py", "written").add_reply()


def build_request_transcript(session, text=KILOMETRES_REQUEST, start=START, key="agent:main:main", owner=True):
    return Transcript(session, key, start).add_request(text, owner=owner).add_reply("Noted.")


def store_result(home, session, section, fields, at=START, key="agent:main:main", sender_name=""):
    """Store a reader result with one finding that quotes an owner message, or none if `fields` is None."""
    message = CitedMessage(event=f"{session}-{at:%j%H%M}", at=at, sender_name=sender_name)
    findings = [Finding(section=section, fields=fields, at=at, quote="as I said", message=message)] if fields else []
    origin = {"session": session, "conversation": session, "session_key": key}
    result = ReaderResult(read_at=at, started=at, ended=at, keys=[message.event], findings=findings, **origin)
    ReadingProgress(home.create_context(), of_files=False).store_results([result])


def store_adjustment(home, session, preferred, at=START, sender_name=""):
    fields = preferred and {"preferred": preferred, "minor": True}
    store_result(home, session, "corrections", fields, at, sender_name=sender_name)


def store_unapplied_lesson(home, session, text=KILOMETRES, at=START, key="agent:main:main", **fields):
    """Store a lesson that `ace-learn` has not applied, which `distill` then proposes."""
    store_result(home, session, "lessons", {"kind": "preference", "text": text} | fields, at, key)


def store_task_transcripts(home, name, start, successes, tasks_per_conversation=5, key="agent:main:main", owner=True):
    """Store one task per item of `successes`, in conversations that start ten minutes apart."""
    for start_index in range(0, len(successes), tasks_per_conversation):
        transcript = Transcript(
            f"{name}-{start_index}", key, start + timedelta(minutes=10 * start_index / tasks_per_conversation)
        )
        for succeeded in successes[start_index : start_index + tasks_per_conversation]:
            transcript.add_request("Build the site.", owner=owner)
            transcript.add_exec(
                "make site", "built" if succeeded else "make: *** [site] Error 2", exit=0 if succeeded else 2
            )
            transcript.add_reply()
        transcript.write_sqlite(home.state)


def build_run_fields(run_code, run_index):
    """Return the fields of a run with a new passed candidate (`w`), a repeated one (`r`), or a blocked one (`q`).

    The other codes are input only (`0`), no input (`-`), failed (`f`) and promoted (`p`).
    """
    fields = {"stage": "consolidate", "op": "merge", "scope": "agent", "target": f"lesson-{run_index}"}
    passed_candidate = Candidate(
        **fields | {"status": "gated_ok", "target": "same" if run_code == "r" else f"new-{run_index}"}
    )
    blocked_candidate = Candidate(**fields, status="gated_block", reason="steering_ignore")
    return {
        "w": {"status": "gated", "reason": "shadow", "candidates": [passed_candidate, blocked_candidate]},
        "r": {"status": "gated", "reason": "shadow", "candidates": [passed_candidate]},
        "q": {"status": "quarantined", "candidates": [blocked_candidate]},
        "0": {"status": "gated", "has_input": True},
        "-": {"status": "gated"},
        "f": {"status": "failed", "step_summaries": [StepSummary(stage="distill", status="failed")]},
        "p": {"status": "promoted", "shadow": False, "promoted_at": NOW},
    }[run_code]


def build_runs(run_codes, days_apart=1):
    """Return one run for each code in `run_codes`, newest first and `days_apart` days apart."""
    return [
        DreamRun(
            dream_run_id=f"run-{index}",
            started_at=NOW - timedelta(days=index * days_apart),
            **build_run_fields(run_code, index),
        )
        for index, run_code in enumerate(run_codes)
    ]
