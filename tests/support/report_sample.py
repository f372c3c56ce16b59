"""A synthetic month for the report. `python -m tests.support.report_sample` saves docs/report.png."""

import base64
import json
import random
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from clawback.autonomy.acts import Act, edit_acts, log_action
from clawback.autonomy.proposals import parse_proposal_lines
from clawback.autonomy.trust import TrustChange, change_trust
from clawback.error_log.store import create_error_log
from clawback.lessons.lesson import Evidence
from clawback.outbox.store import edit_outbox, enqueue_messages
from tests.support.browser import Browser
from tests.support.home import REPO, Home
from tests.support.lessons import add_lessons
from tests.support.model import ScriptedModel
from tests.support.owner import build_message
from tests.support.transcripts import START, Transcript
from tests.support.workspace import write_workspace_file

DAY_COUNT = 30
END = START + timedelta(days=DAY_COUNT - 1, hours=9)
# The request, the failing command, its output and exit code, and the working command.
TASKS = (
    ("Back up the photos.", "./backup.sh photos", "bash: ./backup.sh: Permission denied", 126, "bash backup.sh photos"),
    ("Run the report.", "python report.py", "bash: python: command not found", 127, "python3 report.py"),
    ("Fetch the prices.", "./prices.sh", "curl: (28) Connection timed out after 30001 milliseconds", 28, None),
)
LEARNING_DAY = 12
DREAMING_CONFIG = {"enabled": True, "candidateStore": {"enabled": True}, "permissionBoundary": {"targetScope": "agent"}}


def simulate_month(home):
    home.write_config({"dreaming": DREAMING_CONFIG})
    ScriptedModel(home)
    create_error_log(home.create_context())
    rng = random.Random(3)
    for first_day, end_day in ((0, LEARNING_DAY), (LEARNING_DAY, DAY_COUNT - 2), (DAY_COUNT - 2, DAY_COUNT)):
        requests = [request for day in range(first_day, end_day) for request in _simulate_day(home, day, rng)]
        now, lines = (
            START + timedelta(days=end_day - 1, hours=8),
            "".join(json.dumps(request) + "\n" for request in requests),
        )
        home.run_program("runtime-gate", stdin=lines, now=now)
        if first_day:
            home.run_program("recall-lessons", stdin=lines, now=now)
        for program in ("sweep-errors", "ace-learn", "dream-run"):
            home.run_program(program, now=now)
    home.run_program("runtime-gate", "add-rule", "Never run `git push --force`.", now=END)
    trust_changes = [TrustChange("confirmation", "github", "github/action")] * 7 + [
        TrustChange("confirmation", "email", "email/action")
    ] * 2
    change_trust(home.create_context(now=END), trust_changes)
    preference = {"text": "Give temperatures in Celsius.", "kind": "preference"}
    evidence = Evidence(event="e1", at=END - timedelta(days=9), quote="Celsius please, I never learned Fahrenheit")
    add_lessons(home.create_context(now=evidence.at), preference | {"evidence": [evidence]})
    texts = {"question": "Renew the domain before it expires on Friday", "act": "Added kibble to the shopping list"}
    add_initiative(home, END, **texts, goal="Run a half marathon", watch="Disk use")


def record_act(ctx, text, domain="github", state="done", undo=""):
    line = json.dumps({"pass_id": "p", "proposed_actions": [{"id": f"act-{ctx.now:%j%M}-{len(text)}", "text": text}]})
    [item] = next(parse_proposal_lines(line.encode())).parse_pass(ctx.now).items
    timestamps = {"planned_at": ctx.now, "started_at": ctx.now}
    act = Act(item=item, domain=domain, action_class=f"{domain}/action", state=state, undo=undo, **timestamps)
    with edit_acts(ctx) as acts:
        acts[act.item.id] = act
    log_action(ctx, act)


def add_initiative(home, now, *, question, act, goal, watch):
    """Store a delivered question, an act, a goal and a watch with these texts."""
    ctx = home.create_context(now=now)
    enqueue_messages(ctx, [build_message("q1", question)])
    with edit_outbox(ctx) as outbox:
        outbox.letters["q1"].state, outbox.letters["q1"].told_at = "told", now
    record_act(ctx, act, undo="remove its line")
    timestamps = {"created_at": now.isoformat(), "updated_at": now.isoformat()}
    todos = [
        {"id": text, "text": text, "added_at": now.isoformat(), **timestamps} for text in ("Run 8 km", "Buy shoes")
    ]
    write_workspace_file(
        home, "goals/goals.json", [{"id": "g1", "description": goal, "status": "active", "todos": todos, **timestamps}]
    )
    readings = [{"at": now.isoformat(), "value": 71}]
    write_workspace_file(
        home, "sapience/watches.json", [{"id": "w1", "name": watch, "readings": readings, **timestamps}]
    )


def _simulate_day(home, day, rng):
    """Write the transcripts of `day`, and yield the plugin requests for each failure that has a fix."""
    for task_index, (request, failing_command, output, code, working_command) in enumerate(TASKS):
        failure_probability = (0.8 if day < LEARNING_DAY else 0.08) if working_command else 0.12
        for repetition in range(rng.randint(1, 3)):
            session_id = f"d{day}-{task_index}-{repetition}"
            transcript = Transcript(
                session_id, start=START + timedelta(days=day, hours=task_index, minutes=10 * repetition)
            ).add_request(request)
            if has_failed := rng.random() < failure_probability:
                transcript.add_exec(failing_command, output, exit=code)
            if has_failed and working_command:
                turn = {"event": "tool_result", "session": f"agent:main:{session_id}", "owner": True, "tool": "exec"}
                for command, text, exit_code in ((failing_command, output, code), (working_command, "Done.", 0)):
                    result = {"content": text, "details": {"exitCode": exit_code}}
                    yield turn | {"args": {"command": command}, "result": result}
                yield {"event": "finalize", "session": turn["session"], "text": "Done.", "can_revise": False}
            if working_command or not has_failed:
                transcript.add_exec(working_command or failing_command, "Done.")
            transcript.add_reply().write_sqlite(home.state)


def save_screenshot(target):
    with tempfile.TemporaryDirectory() as directory, Browser() as browser:
        home = Home(Path(directory))
        simulate_month(home)
        browser.open_page(home.run_program("clawback", "report", now=END).lines[0]["path"], width=960, height=1100)
        # Remove the warning that Clawback is not installed, which shows the temporary directory.
        browser.evaluate_script("document.querySelector('.attention').remove()")
        target.write_bytes(base64.b64decode(browser.call_method("Page.captureScreenshot")["data"]))


if __name__ == "__main__":
    save_screenshot(Path(sys.argv[1]) if sys.argv[1:] else REPO / "docs" / "report.png")
