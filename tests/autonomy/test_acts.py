"""The fake gateway runs the real hook before each write. tests/live verifies it on the real host."""

import os
import time

import pytest

from clawback.autonomy import acts
from clawback.autonomy.acts import edit_acts
from clawback.autonomy.trust import TrustChange, change_trust, load_trust
from clawback.core.errors import ClawbackError
from clawback.interface.plugin import ActionService
from clawback.outbox.store import read_outbox
from tests.support.chat import call_tool
from tests.support.home import NOW
from tests.support.initiative import (
    DONE_REPLY,
    append_passes,
    build_action_item,
    build_pass_line,
    offset_now,
    write_trust_profile,
)
from tests.support.owner import SimulatedOwner

ORIGINAL = b"milk\r\n\xff"


@pytest.fixture
def list_path(home):
    write_trust_profile(home)
    (path := home.workspace / "list.md").write_bytes(ORIGINAL)
    return path


@pytest.fixture
def perform_act(home, ctx, run_in_process, runner):
    """Route an act whose run makes one tool call, and then calls `apply_change` unless the hook blocks it."""

    def perform_act(act_id, tool, arguments, apply_change, reply=DONE_REPLY):
        def run_agent(request):
            hook_request = {"hook": "before_tool_call", "key": request["key"], "name": tool, "args": arguments}
            assert request["hook_module"] == acts.__name__
            answer = ActionService(ctx, []).answer_request(hook_request | {"module": request["hook_module"]})
            errors.append(answer["text"] if answer.get("is_error") else None)
            if not errors[-1]:
                apply_change()
            return reply

        errors, runner.reply = [], run_agent
        append_passes(
            home, build_pass_line(build_action_item(act_id, f"Add {act_id} to the github list", about=act_id))
        )
        run_in_process("route-proposals")
        run_in_process("drain-deliveries")
        return errors[0]

    return perform_act


def append_item(perform_act, path, item_name):
    return perform_act(
        item_name, "edit", {"path": path.name}, lambda: path.write_bytes(path.read_bytes() + item_name.encode())
    )


def call_undo(ctx, match=""):
    return call_tool(ctx, "undo_act", {"match": match})


def test_undo_by_reply_restores_act_and_announces_lower_tier(home, run_in_process, runner, perform_act, list_path):
    append_item(perform_act, list_path, "kibble")
    perform_act("soap", "write", {"path": "soap.md"}, (home.workspace / "soap.md").touch)
    assert runner.texts[0].endswith('Say "undo" to take it back.')
    owner = SimulatedOwner(home, run_in_process, NOW, runner)
    owner.send_reply("Undo the kibble one", {"type": "undo", "item": "kibble"}, options=())
    owner.receive_messages()
    assert (list_path.read_bytes(), (home.workspace / "soap.md").exists()) == (ORIGINAL, True)
    assert runner.texts[-1] == "Undone: I restored list.md. For github, I now wait for your yes or no."


def test_undo_by_tool_is_not_repeated_by_reader(home, ctx, run_in_process, runner, perform_act, list_path):
    perform_act("soap", "write", {"path": "soap.md"}, (home.workspace / "soap.md").touch)
    assert call_undo(ctx, "the soap one") == "Undone: I removed soap.md. For github, I now wait for your yes or no."
    assert not (home.workspace / "soap.md").exists()
    SimulatedOwner(home, run_in_process, NOW, runner).send_reply("Undo that", {"type": "undo", "item": "soap"})
    assert list(read_outbox(ctx).letters) == ["soap"]
    assert load_trust(ctx).entries["github", "github/action"].corrected_count == 1
    assert call_undo(ctx) == "That is already undone."


def test_undo_preserves_later_edit(ctx, perform_act, list_path):
    append_item(perform_act, list_path, "kibble")
    append_item(perform_act, list_path, "soap")
    with pytest.raises(ClawbackError, match="Which one"):
        call_undo(ctx, "github list")
    assert "list.md has been edited since" in call_undo(ctx, "kibble")
    assert list_path.read_bytes() == ORIGINAL + b"kibblesoap"
    assert [call_undo(ctx, name)[:7] for name in ("soap", "kibble")] == ["Undone:"] * 2
    assert list_path.read_bytes() == ORIGINAL


def test_file_modified_after_deadline_counts_as_edited(ctx, perform_act, list_path):
    def write_after_deadline():
        list_path.write_text("the owner's edit, before a crashed router resumed")
        os.utime(list_path, (time.time() + 3600,) * 2)

    perform_act("kibble", "edit", {"path": "list.md"}, write_after_deadline)
    assert "edited since" in call_undo(ctx)


def test_restores_deleted_file_with_mode(ctx, perform_act, list_path):
    list_path.chmod(0o700)
    perform_act("kibble", "exec", {"command": "rm *.md && notify"}, list_path.unlink)
    assert "I restored list.md, but I cannot take back its other steps. To undo it by hand" in call_undo(ctx)
    assert (list_path.read_bytes(), list_path.stat().st_mode & 0o777) == (ORIGINAL, 0o700)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [({"path": "list.md"}, "at most 200 files"), ({"path": "sapience/calibration.json"}, "own state"), ({}, "no file")],
)
def test_blocks_write_without_snapshot(monkeypatch, perform_act, list_path, arguments, expected_error):
    monkeypatch.setattr(acts, "MAX_TOTAL_BYTES", 3)
    assert expected_error in perform_act("kibble", "write", arguments, list_path.unlink)


def test_deletes_snapshots_after_undo_period(home, perform_act, list_path):
    append_item(perform_act, list_path, "kibble")
    for days, expected_count in ((29, 1), (31, 0)):
        with edit_acts(home.create_context(now=offset_now(days=days))):
            pass
        assert len(list((home.workspace / ".clawback/snapshots").iterdir())) == expected_count


@pytest.mark.parametrize(
    ("scope", "preflight_answer", "expected_tier"),
    [
        ("", {}, "act"),
        ("", {"missing_tool": "a calendar tool"}, "propose"),
        ("", {"other_domains": ["Calendar"]}, "propose"),
        ("your labels", {}, "propose"),
        ("your labels", {"is_in_scope": True}, "act"),
    ],
)
def test_proposes_act_beyond_tools_or_grant(home, ctx, run_in_process, runner, scope, preflight_answer, expected_tier):
    change_trust(ctx, [TrustChange("tier_adjustment", "github", "github/action", "act", scope=scope)])
    runner.answer_prompt = lambda _: preflight_answer
    append_passes(home, build_pass_line(build_action_item(1)))
    assert [line["tier"] for line in run_in_process("route-proposals")] == [expected_tier]
    assert (len(runner.runs), scope in runner.prompts[0]) == (expected_tier == "act", True)


def test_declined_act_becomes_proposal(ctx, perform_act, list_path):
    perform_act("kibble", "read", {"path": "list.md"}, list, {"status": "declined", "report": "It needs a shell."})
    assert read_outbox(ctx).letters["kibble"].kind == "propose"


def test_act_prompt_includes_lessons(home, run_in_process, runner, list_path):
    home.run_program("clawback", "lessons", "add", "Never schedule anything before 10am", "--kind", "rule")
    append_passes(home, build_pass_line(build_action_item(1, "Schedule the github meeting")))
    run_in_process("route-proposals")
    assert "Never schedule anything before 10am" in runner.runs[0]["prompt"]


@pytest.mark.parametrize(("domain", "expected_tier"), [("tasks", "act"), ("calendar", "learning"), ("", "learning")])
def test_grant_covers_only_assigned_domain(home, run_in_process, runner, domain, expected_tier):
    write_trust_profile(home, domain="tasks")
    append_passes(home, build_pass_line(build_action_item(1, "Add the dentist on Friday", trust_domain=domain)))
    assert [line["tier"] for line in run_in_process("route-proposals")] == [expected_tier]


def test_general_floor_limits_everyday_domain(home, run_in_process, runner):
    home.write_config({"autonomy": {"domainFloors": {"general": "ask"}}})
    write_trust_profile(home, domain="tasks")
    append_passes(home, build_pass_line(build_action_item(1, "Add the dentist on Friday", trust_domain="tasks")))
    assert [line["tier"] for line in run_in_process("route-proposals")] == ["ask"]
