"""Test the skillbook round trip: import each, learn one more lesson, and load the exported file with ACE."""

import json
import shutil
import subprocess

import click

from tests.bench.measurement import create_scratch_home
from tests.bench.results import build_share_row
from tests.support.transcripts import Transcript

LOAD_SCRIPT = """
import json, sys
from ace import Skillbook
skills = Skillbook.load_from_file(sys.argv[1]).skills()
print(json.dumps({skill.id: [skill.helpful_count, skill.harmful_count] for skill in skills}))
"""


def get_scores(skillbook):
    skills = skillbook.get("skills", skillbook.get("bullets"))
    return {
        skill_id: [skill.get(score_name, skill.get(f"{score_name}_count", 0)) for score_name in ("helpful", "harmful")]
        for skill_id, skill in skills.items()
        if skill.get("active", skill.get("status") != "invalid")
    }


def run_evaluation(options):
    if not (python := options.ace_python):
        raise click.UsageError("`skillbooks` needs --ace-python.")
    for source_path in sorted((options.data_directory / "skillbooks").glob("*.json")):
        with create_scratch_home() as home:
            (directory := home.workspace / "skills" / "kayba-ace").mkdir(parents=True)
            shutil.copyfile(source_path, skillbook_path := directory / "ace_skillbook.json")
            transcript = Transcript().add_request("Go").add_exec("python a.py", "bash: python: command not found", 127)
            transcript.add_exec("python3 a.py").add_reply().write_jsonl(home.state)
            home.run_program("ace-learn", "--no-model")
            env = home.env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
            loaded_scores = json.loads(
                subprocess.run([python, "-c", LOAD_SCRIPT, skillbook_path], capture_output=True, env=env).stdout
            )
            expected_scores = get_scores(json.loads(source_path.read_bytes()))
            preserved_count = sum(loaded_scores.get(name) == scores for name, scores in expected_scores.items())
            min_share = 1 if expected_scores else None
            yield build_share_row(
                f"{source_path.name}: kept with id and scores, of {len(loaded_scores)} loaded",
                preserved_count,
                len(expected_scores),
                min_share,
            )
