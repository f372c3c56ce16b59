"""Every initiative program runs on the files that the Sapience suite leaves."""

import json

import pytest

from clawback.admin.migration import import_sapience_outbox
from clawback.autonomy.guidance import add_playbook
from clawback.autonomy.hypotheses import edit_hypotheses
from clawback.autonomy.proposals import resolve_outcome
from clawback.autonomy.trust import add_trust_entries
from clawback.outbox.store import enqueue_messages, read_outbox
from tests.support.format_samples import list_lost_paths
from tests.support.home import NOW
from tests.support.owner import build_message
from tests.support.samples import get_september_time
from tests.support.sapience import (
    APPEND_ONLY_FILES,
    DELIVERED,
    GOAL,
    OLD_GOAL,
    PRESERVED_FILES,
    QUEUED,
    READ_ONLY_FILES,
)
from tests.support.transcripts import Transcript
from tests.support.workspace import read_json, write_workspace_file

PROGRAMS = ["take-feedback", "route-proposals", "check-watches", "track-goals", "propose-skill", "weekly-digest"]


@pytest.fixture(params=["as written", "saved on Windows"])
def original_files(home, request):
    for relative_path, content in (PRESERVED_FILES | APPEND_ONLY_FILES | READ_ONLY_FILES).items():
        path = write_workspace_file(home, relative_path, content)
        if request.param == "saved on Windows" and relative_path in PRESERVED_FILES and "outcomes" not in relative_path:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    Transcript().add_request("Hello").add_reply().write_sqlite(home.state)
    return home.read_files()


def test_rewriting_every_file_loses_no_data(home, ctx, original_files, plugin, run_in_process, call_agent_tool):
    outputs = {program: run_in_process(program) for program in [*PROGRAMS, "drain-deliveries"]}
    assert [line["text"] for line in outputs["track-goals"]] == ["Learn Go"]
    assert outputs["route-proposals"] == outputs["check-watches"] == outputs["weekly-digest"] == []

    run_in_process("check-watches", NOW, "add", "Another", "--command", "echo 1")
    call_agent_tool("skill_proposal", name="Another", summary="x", spec_markdown="x")
    add_trust_entries(ctx, [("slack", "question")])
    add_playbook(ctx, "Compare with last year.")
    resolve_outcome(ctx, "item-1", "accepted")
    with edit_hypotheses(ctx) as hypotheses:
        hypotheses[0].sightings += 1

    rewritten_files = home.read_files()
    assert all(rewritten_files[relative_path] != original_files[relative_path] for relative_path in PRESERVED_FILES)
    changed_paths = [
        json_path
        for relative_path, content in PRESERVED_FILES.items()
        for json_path in list_lost_paths(content, read_json(home, relative_path), relative_path)
    ]
    assert changed_paths == ["proactive-thinking/outcomes.json.item-1.state", "sapience/hypotheses.json[0].sightings"]
    assert all(
        rewritten_files[relative_path].startswith(original_files[relative_path]) for relative_path in APPEND_ONLY_FILES
    )
    assert all(rewritten_files[relative_path] == original_files[relative_path] for relative_path in READ_ONLY_FILES)
    assert not [name for name in rewritten_files if ".corrupt-" in name]


def test_pending_work_continues(home, ctx, original_files, plugin, run_in_process, call_agent_tool):
    import_sapience_outbox(ctx)
    assert (read_outbox(ctx).spent.pushes, read_outbox(ctx).spent.learning) == (2, 2)
    assert enqueue_messages(ctx, [build_message("again", DELIVERED)])[0].status == "repeat"
    for program in [*PROGRAMS, "drain-deliveries"]:
        run_in_process(program)
    assert all(text in json.dumps(plugin.relay_notes) for text in (QUEUED, "Old week"))

    [digest] = run_in_process("weekly-digest", get_september_time(4, 17))
    for text in (
        "Closed issue 4",
        DELIVERED,
        QUEUED,
        "Invoice filing",
        "Grow the newsletter",
        "For github, shall I go on",
    ):
        assert text in digest["text"]
    [status] = run_in_process("track-goals", get_september_time(7, 16))
    assert status["goal_id"] == GOAL and "Pitched Ada" in status["text"]
    assert "come up 4 times" in call_agent_tool("skill_proposal", name="invoice filing", summary="x", spec_markdown="x")
    assert "1 open todo" in call_agent_tool("goal_todo", NOW, id=OLD_GOAL, action="add", text="Unpack")
