import os
import re
from datetime import date, timedelta
from pathlib import Path

import pytest

from clawback.admin.report import build_stacked_plot, list_last_days
from clawback.autonomy.trust import add_trust_entries
from clawback.dreaming.store import DREAM_STATE, Candidate, DreamRun, DreamState
from clawback.error_log.store import create_error_log
from clawback.gate.store import INCIDENTS, RULES, Incident, Rule
from clawback.model.budget import COSTS, Cost
from tests.support.browser import CHROMIUM_PATH, Browser
from tests.support.home import NOW, Home
from tests.support.lessons import add_lessons, build_evidence
from tests.support.report_sample import END, add_initiative, simulate_month
from tests.support.transcripts import Transcript

MARKUP = '"></pre></title></svg><img src=x><b id=in>`<i>`{{7*7}}'
SECRET = "ghp_" + "a1B2" * 9


def write_report(home, *options, now=NOW, code=0):
    return Path(home.run_program("clawback", "report", *options, now=now, code=code).lines[0]["path"])


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no `chromium` on PATH")
    with Browser() as instance:
        yield instance


@pytest.fixture(scope="module")
def simulated_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("month"))
    simulate_month(home)
    return home


def get_element_text(browser, selector):
    return browser.evaluate_script(f"document.querySelector({selector!r}).textContent.replace(/\\s+/g, ' ')")


def is_within_viewport(browser):
    return browser.evaluate_script(
        "[...document.querySelectorAll('body *')].every(node => node.getBoundingClientRect().right <= screen.width)"
    )


def test_shows_stored_data_in_each_section(browser, simulated_home):
    browser.open_page(write_report(simulated_home, now=END))
    failures = simulated_home.run_program(
        "sweep-errors", "--dry-run", "-", stdin=simulated_home.run_program("read-sessions", now=END).out, now=END
    ).lines
    assert f"Repeats {len(failures) - 3} First times 3" in get_element_text(browser, "#failures figcaption")
    expected_phrases_by_section = {
        "failures": ["./backup.sh: Permission denied", "learned Sep 12", "no fix yet"],
        "lessons": [
            'you said: "Celsius please',
            'this worked: "python3 report.py',
            "Use python3 instead",
            "helps",
            "python: command not found",
            "since: fell",
        ],
        "incidents": ["Mended", "git push --force"],
        "dreams": ["Dreaming is in shadow", "Sep 30"],
        "trust": ["github action 7 yes, 0 no · confidence 0.70 propose"],
        "brief": ["Give temperatures in Celsius"],
        "messages": ["Renew the domain", "not answered"],
        "acts": ["Added kibble to the shopping list", "To undo: remove its line", "done"],
        "goals": ["Run a half marathon", "0 of 2 steps done", "Next: Run 8 km"],
        "watches": ["Disk use", "71"],
        "cost": ["ace-learn"],
    }
    for section, phrases in expected_phrases_by_section.items():
        assert not [phrase for phrase in phrases if phrase not in get_element_text(browser, f"#{section}")], section
    assert browser.evaluate_script("document.querySelector('#failures rect').getBoundingClientRect().height") > 10


@pytest.mark.parametrize(("scheme", "background_color"), [("light", "rgb(245, 246, 248)"), ("dark", "rgb(17, 21, 26)")])
def test_fits_narrow_viewport_in_both_color_schemes_and_loads_no_resource(
    browser, simulated_home, scheme, background_color
):
    path = write_report(simulated_home, now=END)
    browser.open_page(path, width=320, scheme=scheme)
    assert browser.evaluate_script("getComputedStyle(document.body).backgroundColor") == background_color
    assert is_within_viewport(browser)
    assert [event["request"]["url"] for event in browser.list_events("Network.requestWillBeSent")] == [path.as_uri()]
    assert not browser.list_events("Log.entryAdded")


def test_escapes_and_redacts_stored_text(browser, home, ctx):
    create_error_log(ctx)
    transcript = Transcript().add_request("Go.").add_exec(f"./a {MARKUP}", f"error: {MARKUP}", exit=2).add_reply()
    transcript.add_request("Again.").add_exec(f"./a {MARKUP}", f"error: {MARKUP}", exit=2).add_reply().write_sqlite(
        home.state
    )
    home.run_program("sweep-errors")
    lesson = {
        "text": f"{MARKUP} {SECRET} {'w' * 300}",
        "trigger": MARKUP,
        "kind": MARKUP,
        "evidence": [build_evidence(MARKUP)],
    }
    add_lessons(ctx, lesson)
    with INCIDENTS.edit_state(ctx) as incidents:
        fields = {"session": MARKUP, "speaker": "owner", "trigger": "correction", "correction": MARKUP}
        incidents.open, incidents.totals.opened = [Incident(id="i1", opened_at=NOW, **fields)], 1
    with RULES.edit_state(ctx) as rules:
        rules.rules = [Rule(id="r1", words=MARKUP, checks=[{"tool": "x"}], created_at=NOW, source="chat")]
    candidate = Candidate(stage="distill", op="add", scope="agent", payload={"text": MARKUP})
    DREAM_STATE.write_state(
        ctx, DreamState(runs=[DreamRun(dream_run_id="n1", started_at=NOW, reason=MARKUP, candidates=[candidate])])
    )
    add_trust_entries(ctx, [(MARKUP, "x/action")])
    COSTS.append_records(ctx, Cost(ts=NOW, program=MARKUP, purpose="x", input_tokens=5, usd=0.001))
    add_initiative(home, NOW, question=MARKUP, act=MARKUP, goal=MARKUP, watch=MARKUP)

    browser.open_page(path := write_report(home), width=320)
    assert browser.evaluate_script("document.querySelectorAll('img, script, #in').length") == 0
    for section in (
        "failures",
        "lessons",
        "incidents",
        "dreams",
        "trust",
        "cost",
        "messages",
        "acts",
        "goals",
        "watches",
    ):
        assert "<img src=x>" in get_element_text(browser, f"#{section}"), section
    assert SECRET not in path.read_text()
    assert is_within_viewport(browser)


def test_content_security_policy_blocks_injected_markup(browser, home):
    path = write_report(home)
    path.write_text(path.read_text().replace("<main>", "<main><script>document.title = 'ran'</script><img src=x.png>"))
    browser.open_page(path)
    assert browser.evaluate_script("document.title") != "ran"
    assert [event["blockedReason"] for event in browser.list_events("Network.loadingFailed")] == ["csp"]


def test_groups_consecutive_identical_dream_runs(browser, home, ctx):
    runs = [
        DreamRun(dream_run_id=f"n{day_offset}", started_at=NOW - timedelta(days=day_offset), status="gated")
        for day_offset in range(40)
    ]
    runs[30].candidates = [Candidate(stage="distill", op="add", scope="agent", payload={"text": "Be brief."})]
    DREAM_STATE.write_state(ctx, DreamState(runs=runs))
    browser.open_page(write_report(home))
    assert browser.evaluate_script("document.querySelectorAll('#dreams details').length") == 3
    assert "Aug 4 to Sep 2: nothing to propose 30 nights alike" in get_element_text(browser, "#dreams")


def test_tab_page_is_printed_and_links_to_each_agent(home):
    (home.state / "openclaw.json").write_text('{agents: {list: [{id: "main"}, {id: "work"}]}}')
    [record] = home.run_program("clawback", "report", "--tab").lines
    assert re.findall(r'href="\?agent=(\w+)"', record["html"]) == ["main", "work"]
    assert not (home.workspace / ".clawback/report.html").exists()


def test_shows_placeholder_in_each_empty_section(home):
    assert write_report(home).read_text().count('class="empty"') == 11


def test_writes_file_with_mode_0600(home):
    assert (path := write_report(home)) == home.workspace / ".clawback/report.html"
    (output_path := home.root / "out.html").write_text("old")
    output_path.chmod(0o644)
    write_report(home, "-o", "out.html")
    assert [file.stat().st_mode & 0o777 for file in (path, output_path)] == [0o600, 0o600]


def test_dry_run_writes_nothing(home):
    write_report(home, "--dry-run")
    assert not home.read_files()


def test_unreadable_store_affects_only_its_section(home, ctx):
    add_lessons(ctx, "Use the staging database for trials.")
    (ctx.private_dir / "dreams.json").write_text('{"format": 99}')
    page = write_report(home, code=1).read_text()
    assert "staging database" in page
    assert len(re.findall(r"This cannot be shown\. .*has format 99", page)) == 1


def test_limits_page_size_for_ten_thousand_lessons(home, ctx):
    evidence = [build_evidence(f"call-{index}") for index in range(4)]
    add_lessons(
        ctx, *({"text": f"Lesson {index} " + "says more " * 60, "evidence": evidence} for index in range(10_000))
    )
    page = write_report(home).read_text()
    assert "9,800 more not shown" in page
    assert len(page) < 400_000


@pytest.mark.parametrize(("max_value", "axis_max"), [(0, 2), (1, 2), (7, 8), (20, 20), (21, 30), (41_024, 50_000)])
def test_stacks_bars_below_rounded_axis_maximum(max_value, axis_max):
    days = list_last_days(today := date(2026, 9, 3), 3)
    plot = build_stacked_plot(
        days, {"a": {today: max_value // 2, today - timedelta(days=9): 99}, "b": {today: max_value - max_value // 2}}
    )
    assert (plot.axis_max, sum(plot.totals)) == (axis_max, max_value)
    assert min((bar.y for bar in plot.bars), default=100) == pytest.approx(100 - 100 * max_value / axis_max, abs=0.1)
    assert {bar.x for bar in plot.bars} == ({2} if max_value else set())
