from clawback.autonomy.trust import TrustChange, change_trust
from clawback.host.installation import INSTALLATION, Installation
from clawback.outbox.events import log_initiative_event
from tests.support.home import NOW
from tests.support.samples import INJECTION_TEXT, SECRET, get_september_time
from tests.support.workspace import write_workspace_file


def read_sections(home):
    section_texts = (home.workspace / "sapience/dashboard.md").read_text().split("\n## ")[1:]
    return dict(section_text.strip().split("\n\n", 1) for section_text in section_texts)


def test_shows_stored_records(home, ctx, run_in_process, call_agent_tool):
    def apply_changes(day, *changes):
        change_trust(
            home.create_context(now=get_september_time(day)),
            [TrustChange(kind, "github", "github/action", tier) for kind, tier in changes],
        )

    apply_changes(-40, ("tier_adjustment", "ask"))
    apply_changes(-1, *[("confirmation", None)] * 6)
    apply_changes(1, ("tier_adjustment", "act"), *[("confirmation", None)] * 4)
    entry_template = (
        "## {:%Y-%m-%dT%H:%M:%S}.000Z\n\n**Action:** Tidied\n**Domain/class:** slack / slack/action\n\n---\n"
    )
    write_workspace_file(
        home, "sapience/action-log.md", "".join(entry_template.format(get_september_time(day)) for day in (-60, -20, 1))
    )
    for hour, kind in [(9, "pass_completed"), (13, "pass_completed"), (14, "pass_skipped")]:
        log_initiative_event(home.create_context(now=get_september_time(1, hour)), "thinking", kind)
    run_record = {"started": "2026-09-02T11:45:00Z", "error": "No model."}
    write_workspace_file(home, ".clawback/jobs.json", {"jobs": {"think-pass": run_record}})
    call_agent_tool("goal_submit", description="Learn Go")
    run_in_process("weekly-digest")

    sections = read_sections(home)
    assert "| github | github/action | act | act | 0.98 | ▁▁▁▅▅██ | 10 | 0 |" in sections["Autonomy"]
    assert sections["Tier changes, 30 days"].endswith(
        "--- |\n| 2026-09-01 12:00 | github | github/action | ask | act |"
    )
    assert "| 7 days | 1 | 1 | 0 |\n| 30 days | 2 | 2 | 0 |" in sections["Actions"]
    assert "| thinking | think-pass | 1 | 1 | 49 | 2026-09-02 11:45 failed: No model. |" in sections["Runs, 24 hours"]
    assert "| decomposing | 1 |" in sections["Goals"]
    assert sections["Notable events"].startswith("- 2026-09-02 12:00 goal_created")
    assert "pass_" not in sections["Notable events"]


def test_rebuilds_after_input_change_deletion_or_new_day(home, run_in_process, runner, call_agent_tool):
    run_in_process("weekly-digest")
    assert read_sections(home)["Watches"] == "None."
    call_agent_tool("watch_metric", name="disk", query_hint="df")
    run_in_process("weekly-digest")
    assert "| disk |" in read_sections(home)["Watches"]
    (path := home.workspace / "sapience/dashboard.md").unlink()
    run_in_process("weekly-digest")
    run_in_process("weekly-digest", get_september_time(3, 0))
    assert "As of 2026-09-03 00:00" in path.read_text()


def test_escapes_and_redacts_malformed_records(home, ctx, run_in_process, runner, call_agent_tool):
    call_agent_tool("watch_metric", name=INJECTION_TEXT, query_hint="x")
    for event_index in range(20):
        log_initiative_event(
            ctx, "feedback", "calibration_change", domain=[event_index], old_confidence="?", new_tier=INJECTION_TEXT
        )
    with (home.workspace / "sapience/events.jsonl").open("a") as log:
        log.write(
            f'torn\n{{"ts": "{NOW.isoformat()}", "plugin": "x", "type": "delivery_failed", "reason": "{SECRET}"}}\n'
        )
    run_in_process("weekly-digest")
    sections = read_sections(home)
    assert len(sections["Notable events"].splitlines()) == 15
    assert sections["Watches"].splitlines()[-1].replace("\\|", "").count("|") == 5
    assert not any(markup in text for text in sections.values() for markup in ("<script>", "\n#", "](", SECRET))


def test_expects_no_runs_of_disabled_job(home, ctx, run_in_process):
    INSTALLATION.write_state(ctx, Installation(python="python3"))
    run_in_process("weekly-digest")
    assert "| think-pass | 0 | 0 | none: initiative is off |" in read_sections(home)["Runs, 24 hours"]
    assert "| track-goals | 0 | 0 | 49 |" in read_sections(home)["Runs, 24 hours"]
