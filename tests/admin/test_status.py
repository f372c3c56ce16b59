import os
import subprocess
from datetime import timedelta

from clawback.dreaming.store import DREAM_STATE, Candidate, DreamRun, DreamState
from clawback.gate.store import BACKLOG, Backlog, RuleJob
from clawback.model.budget import COSTS, Cost
from tests.support.home import NOW
from tests.support.lessons import add_lessons


def get_status(home, *options, **run_options):
    (status_record,) = home.run_program("clawback", "status", *options, **run_options).lines
    return status_record


def test_counts_demo_failures_and_lessons(home):
    home.run_program("clawback", "demo", "--keep", home.root / "demo")
    status = get_status(home, "--state-dir", home.root / "demo", now=NOW + timedelta(days=7))
    assert status["state"] == "not installed"
    assert status["failures"]["week"] > status["failures"]["causes"] > status["failures"]["repeated"] > 0
    assert (status["lessons"]["active"], status["lessons"]["held"], status["lessons"]["showings"]) == (3, 1, 1)
    assert status["waiting"] == ["1 lesson held for your approval: `clawback lessons list --status held`."]


def test_sums_costs_of_last_seven_days(home, ctx):
    costs = (
        Cost(ts=NOW - timedelta(days=offset), program="p", purpose="", input_tokens=10, usd=0.5) for offset in (1, 6, 8)
    )
    COSTS.append_records(ctx, *costs)
    assert get_status(home)["model"] == {"calls_week": 2, "tokens_week": 20, "usd_week": 1.0, "left_today": 200_000}


def test_lists_go_live_command_and_held_lesson_once(home, ctx):
    home.write_config({"dreaming": {"enabled": True, "mode": "supervised"}})
    add_lessons(ctx, {"text": "Use the mirror.", "status": "held"})
    passed_candidates = [Candidate(stage="distill", op="add", scope="agent", status="gated_ok")]
    start_times = [NOW - timedelta(days=offset) for offset in range(7, 0, -1)]
    runs = [
        DreamRun(dream_run_id=f"n{started_at.day}", status="gated", started_at=started_at) for started_at in start_times
    ]
    for run in runs:
        run.candidates = [candidate.model_copy(update={"target": run.dream_run_id}) for candidate in passed_candidates]
    DREAM_STATE.write_state(ctx, DreamState(runs=runs))
    held_notice, go_live_notice, promote_notice = get_status(home)["waiting"]
    assert "held" in held_notice
    assert "`dream-run go-live`" in go_live_notice
    assert "`dream-run promote n1 --force`" in promote_notice


def test_unreadable_store_affects_only_its_row(home, ctx):
    add_lessons(ctx, "Use the mirror.")
    (ctx.private_dir / "failures.json").write_text('{"format": 99}')
    status = get_status(home, code=1)
    assert "has format 99" in status["failures"]["error"]
    assert status["lessons"]["active"] == 1


def test_quotes_unenforced_rule_instruction(home, ctx):
    BACKLOG.write_state(
        ctx, Backlog(jobs=[RuleJob(id="j1", at=NOW, text="Never deploy on Fridays.", problem="No model.")])
    )
    assert '("Never deploy on Fridays."): No model.' in get_status(home)["problems"][-1]["message"]


def test_rejects_unknown_state_directory_or_agent(home):
    assert "no OpenClaw state directory" in home.run_program("clawback", "status", "--state-dir", "nowhere", code=1).err
    assert "--agent can be main" in home.run_program("clawback", "status", "--agent", "mian", code=1).err


def run_status_in_terminal(home, code=0):
    master_fd, slave_fd = os.openpty()
    assert subprocess.run(home.build_argv("clawback", "status"), env=home.env, stdout=slave_fd).returncode == code
    lines = os.read(master_fd, 2**16).decode().splitlines()
    os.close(master_fd), os.close(slave_fd)
    return lines


def test_shows_problem_cause_despite_long_path(home, ctx):
    add_lessons(ctx, "Use the mirror.")
    (ctx.private_dir / "failures.json").write_text('{"format": 99}')
    lines = run_status_in_terminal(home, code=1)
    assert ".clawback/failures.json has format 99" in "".join(lines)
    assert max(map(len, lines)) <= 80


def test_disabled_initiative_names_the_install_option(home):
    assert "Initiative  Off: `clawback install --initiative` starts it" in run_status_in_terminal(home)


def test_fits_one_screen_and_writes_nothing(home):
    lines = run_status_in_terminal(home)
    assert lines[0].endswith("is not installed. Agent: main")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert not home.read_files()
