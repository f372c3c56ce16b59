import json
import shutil

import pytest

from clawback.autonomy.proposals import parse_proposal_lines
from clawback.autonomy.routing import ROUTING_STATE
from clawback.autonomy.trust import load_trust
from clawback.outbox.store import read_outbox
from tests.support.home import NOW
from tests.support.initiative import append_passes, build_action_item, build_pass_line, offset_now, write_trust_profile
from tests.support.workspace import list_events, write_workspace_file

pytestmark = pytest.mark.usefixtures("use_fork_server")


def index_results_by_id(lines):
    return {line["id"]: (line["tier"], line["fate"]) for line in lines}


def test_routes_first_pass_once_and_adds_trust_entry(home, ctx, run_in_process):
    append_passes(home, build_pass_line(build_action_item(1)))
    assert index_results_by_id(run_in_process("route-proposals")) == {"1": ("learning", "queued")}
    assert [run_in_process("route-proposals", offset_now(minutes=minutes)) for minutes in (1, 2, 3)] == [[]] * 3
    assert list(load_trust(ctx).entries) == [("github", "github/action")]
    assert list_events(home, "routing_completed")[0].get_field("by_tier") == {"learning": 1}
    append_passes(home, build_pass_line(build_action_item(2)))
    assert list(index_results_by_id(run_in_process("route-proposals", offset_now(minutes=4)))) == ["2"]


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("true}", 'true, "priority": NaN,}').encode(),
        lambda text: text.replace("idle.", r"idle \ud83d\ude00 \ud83d").encode(),
        lambda text: f"\n\n{text.strip()}".encode(),
        lambda text: json.dumps(json.loads(text), indent=2).encode(),
        lambda text: json.dumps({"proposals": json.loads(text)}).encode(),
    ],
)
def test_accepts_encoding_and_syntax_variants(home, run_in_process, encode_text):
    (path := home.root / "passes.jsonl").write_bytes(
        encode_text(build_pass_line(build_action_item(1, "Café on github")))
    )
    assert index_results_by_id(run_in_process("route-proposals", NOW, str(path))) == {"1": ("learning", "queued")}


def test_logs_one_event_for_each_item(home, run_in_process):
    write_trust_profile(home, "propose")
    append_passes(
        home,
        build_pass_line(build_action_item("old"), at=offset_now(days=-7)),
        build_pass_line(
            build_action_item("a", "Archive the unused github wiki"),
            build_action_item("b", "Archive that unused wiki on github"),
        ),
        build_pass_line(build_action_item("a", "Rotate the github runner"), name="another"),
        build_pass_line(build_action_item("quiet"), nothing_to_report=True),
    )
    assert list(index_results_by_id(run_in_process("route-proposals")).values()) == [
        ("none", "expired"),
        ("propose", "queued"),
        ("propose", "repeat"),
        ("propose", "queued"),
    ]
    assert len(list_events(home, "item_queued", "item_suppressed")) == 4


@pytest.mark.parametrize(
    "deleted_paths", [[".clawback/routed.json"], [".clawback"], [".clawback/routed.json", "sapience"]]
)
def test_deleted_state_causes_no_replay(home, ctx, run_in_process, runner, deleted_paths):
    write_trust_profile(home)
    append_passes(home, build_pass_line(build_action_item(1), build_action_item(2, reversible=False)))
    run_in_process("route-proposals")
    for path in (home.workspace / name for name in deleted_paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_trust_profile(home)
    statuses = [line["fate"] for line in run_in_process("route-proposals", offset_now(days=4))]
    assert statuses == (["known"] * 2 if "sapience" in deleted_paths else [])
    assert len(runner.runs) == 1
    assert len(read_outbox(ctx).letters) == (0 if deleted_paths == [".clawback"] else 2)


def test_evicted_key_causes_no_replay(home, ctx, monkeypatch):
    monkeypatch.setattr("clawback.core.records.RETAINED_KEY_COUNT", 2)
    monkeypatch.setattr("clawback.core.records.EVICTION_BATCH_SIZE", 1)
    append_passes(home, build_pass_line(build_action_item("undated"), timestamp=None))
    for index in range(6):
        append_passes(home, build_pass_line(build_action_item(index), at=offset_now(minutes=index - 1)))
        lines = home.call_program("route-proposals", now=offset_now(minutes=index)).lines
        assert len(lines) == (1 if index else 2)
    assert len(ROUTING_STATE.read_state(ctx).processed.keys) == 2


def test_format_1_state_prevents_replay(home, ctx, run_in_process):
    append_passes(home, routed_line := build_pass_line(build_action_item(1)), build_pass_line(build_action_item(2)))
    passes = {next(parse_proposal_lines(routed_line.encode())).key: NOW.isoformat()}
    write_workspace_file(home, ".clawback/routed.json", {"format": 1, "passes": passes, "day": str(NOW.date())})
    assert list(index_results_by_id(run_in_process("route-proposals"))) == ["2"]
    assert ROUTING_STATE.read_state(ctx).format == 2


def test_skips_passes_routed_by_sapience(home, run_in_process):
    append_passes(
        home, *(build_pass_line(build_action_item(index), at=offset_now(hours=index - 4)) for index in (1, 2, 3))
    )
    processed_passes_path = write_workspace_file(home, "sapience/processed-passes.json", {"pass_ids": ["pass-2"]})
    assert list(index_results_by_id(run_in_process("route-proposals", NOW, "--dry-run"))) == ["3"]
    processed_passes_path.unlink()
    event = {"ts": offset_now(hours=-2.5).isoformat(), "plugin": "sapience", "type": "routing_completed"}
    (home.workspace / "sapience/events.jsonl").write_text(json.dumps(event) + "\n")
    assert list(index_results_by_id(run_in_process("route-proposals"))) == ["2", "3"]


def test_defers_passes_outside_active_hours(home, run_in_process):
    home.write_config({"activeHours": {"start": "breakfast", "timezone": "UTC"}})
    append_passes(home, build_pass_line(build_action_item(1)))
    assert [run_in_process("route-proposals", offset_now(hours=hours)) for hours in (10, 11)] == [[], []]
    assert [event.get_field("reason") for event in list_events(home, "routing_skipped")] == ["outside_hours"]
    assert list_events(home, "config_invalid")
    assert len(run_in_process("route-proposals", offset_now(hours=20))) == 1


def test_dry_run_writes_and_runs_nothing(home, run_in_process, runner):
    write_trust_profile(home)
    append_passes(home, build_pass_line(build_action_item(1)))
    original_files = home.read_files()
    assert index_results_by_id(run_in_process("route-proposals", NOW, "--dry-run")) == {"1": ("act", "planned")}
    assert (home.read_files(), runner.runs) == (original_files, [])


def test_redacts_secret_in_pass(home, runner):
    secret = "ghp_" + "a1B2" * 9
    write_trust_profile(home)
    runner.reply = lambda _: {"status": "done", "report": f"Used {secret}"}
    line = build_pass_line(
        build_action_item(1, f"Label github with {secret}"), build_action_item(2, f"Ask about {secret}")
    )
    result = home.run_program("route-proposals", "-", stdin=line)
    assert runner.runs
    assert secret not in repr([home.read_files(), result, runner.runs])


@pytest.mark.parametrize(
    ("texts", "subjects", "expected_count"),
    [
        ([f"Chase the plumber, unanswered for {hours} hours" for hours in (26, 27, 28)], [], 1),
        (["The invoice is 3 days overdue", "The invoice is 4 days overdue"], [], 1),
        (["Pay invoice 26", "Pay invoice 27"], [], 2),
        (["Book the dentist for Tilda", "Book the dentist for Jonas"], [], 2),
        ([f"Book the yearly dentist check-up for {name} before school starts" for name in ("Tilda", "Jonas")], [], 2),
        ([f"{name} needs a dentist check-up before school starts" for name in ("Tilda", "Jonas")], [], 2),
        (
            [f"Book the yearly dentist check-up for your {child}" for child in ("son", "daughter")],
            ["son", "daughter"],
            2,
        ),
        (["Klempner seit 26 Stunden still", "Frag beim Klempner nach"], ["Klempner Antwort", "antwort klempner"], 1),
    ],
)
def test_detects_repeat_by_subject(home, run_in_process, texts, subjects, expected_count):
    statuses = []
    for index, text in enumerate(texts):
        append_passes(home, build_pass_line(build_action_item(index, text, about=subjects[index] if subjects else "")))
        statuses += [line["fate"] for line in run_in_process("route-proposals", offset_now(hours=index))]
    assert statuses == ["queued"] * expected_count + ["repeat"] * (len(texts) - expected_count)


@pytest.mark.parametrize(
    "entry",
    [
        build_action_item(1, "Check in for tonight's flight", priority=4),
        build_action_item(1, "Check in for the flight", priority=5),
        build_action_item(1, "Für den Flug einchecken", priority=4, expires_at=offset_now(hours=8).isoformat()),
    ],
)
def test_drops_expired_item_and_counts_it_in_digest(home, run_in_process, plugin, entry):
    run_in_process("weekly-digest", offset_now(days=-3))
    append_passes(home, build_pass_line(entry))
    assert [line["fate"] for line in run_in_process("route-proposals")] == ["queued"]
    assert run_in_process("drain-deliveries", offset_now(days=4)) == []
    for program in ("weekly-digest", "drain-deliveries"):
        run_in_process(program, offset_now(days=10))
    [digest] = plugin.texts
    assert "1 item whose time had passed" in digest
    assert entry[1]["text"] not in digest
