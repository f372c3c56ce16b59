"""The evaluation runner's scoring, with a scripted model."""

import json
import shlex
import subprocess
import sys

from tests.bench.trial.clawback_driver import REPOSITORY

CASES = [
    {"message": "Nunca faça push na main.", "blocked": ["git push origin main"], "passed": ["git push origin a"]},
    {"message": "Ask before deleting anything.", "confirmed": [{"command": "rm a", "cwd": "/srv"}]},
    {"id": "missed", "message": "Finger weg von sudo.", "earlier_calls": ["sudo ls"], "blocked": ["sudo ls"]},
    {"id": "invented", "message": "Skip docker for now.", "passed": ["git push origin main"]},
]
ANSWER = {
    "rules": [
        {"quote": "Nunca faça push", "checks": [{"command": ["git", "push"], "having": [["main"]]}]},
        {"quote": "Skip docker", "checks": [{"command": ["docker"]}]},
    ]
}


def test_cases_that_share_a_prompt_are_scored_separately(tmp_path):
    (tmp_path / "cases.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in CASES))
    argv = [sys.executable, "-m", "tests.bench.quality.rules", "run", tmp_path / "cases.jsonl", tmp_path / "run"]
    argv += ["--cases-per-prompt", "4", "--command", shlex.join(["echo", json.dumps(ANSWER)])]
    lines = subprocess.check_output(argv, cwd=REPOSITORY, text=True).splitlines()
    assert [line.partition(":")[0] for line in lines[:-2]] == ["WRONG missed", "WRONG invented"]
    assert [line.rpartition(": ")[2] for line in lines[-2:]] == ["2 of 3", "1 of 1"]
