import os
from datetime import timedelta

import pytest

from clawback.config.loading import load_config
from clawback.lessons.brief import BriefBuilder
from clawback.lessons.reconciliation import reconcile_notes
from clawback.lessons.store import LessonStore
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.model import ScriptedModel, build_failing_answer
from tests.support.transcripts import Transcript

LESSON_TEXT = "Book window seats on flights."
NOTE = "Prefers the window on planes."
EDITED_NOTE = "Prefers the aisle on planes."
OTHER_NOTE = "Water the ferns on Sundays."


class NotesWorkspace:
    def __init__(self, home):
        self.home, self.model = home, ScriptedModel(home)
        self.now = NOW

    @property
    def ctx(self):
        return self.home.create_context(now=self.now)

    def write_notes(self, *notes, file_name="USER.md"):
        path = self.home.workspace / file_name
        path.write_text("".join(f"- {note}\n" for note in notes))
        os.utime(path, (self.now.timestamp(),) * 2)

    def add_preference(self, text=LESSON_TEXT, **fields):
        return add_lessons(self.ctx, {"text": text, "kind": "preference"} | fields)[0]

    def set_answer(self, note, lesson_id, relation="states"):
        answer = {"pairs": [{"note": "$1", "lesson": lesson_id, "relation": relation}]}
        self.model.add_rule(note, answer, groups=rf"(\d+)\. {note}")

    def run_reconciliation(self, **options):
        result = reconcile_notes(LessonStore(self.ctx), **options)
        self.now += timedelta(minutes=10)
        return result

    def get_brief(self, run_kind="direct"):
        ctx = self.ctx
        return BriefBuilder(LessonStore(ctx)).build_brief(load_config(ctx), run_kind).text

    def record_agent_call(self, tool, args):
        transcript = Transcript(f"s{self.now:%H%M}", start=self.now).add_request("Tidy your notes.")
        transcript.add_call(tool, args).add_reply().write_jsonl(self.home.state)


@pytest.fixture
def workspace(home):
    return NotesWorkspace(home)


@pytest.fixture
def linked_id(workspace):
    lesson_id = workspace.add_preference()
    workspace.write_notes(OTHER_NOTE, NOTE)
    workspace.set_answer(NOTE, lesson_id)
    workspace.run_reconciliation()
    return lesson_id


@pytest.mark.parametrize(
    ("file_name", "expected_kinds"),
    [("USER.md", ["subagent"]), ("MEMORY.md", ["job", "subagent"]), ("AGENTS.md", [])],
)
def test_includes_lesson_in_brief_only_if_note_file_is_not_loaded(workspace, file_name, expected_kinds):
    workspace.set_answer(NOTE, workspace.add_preference())
    workspace.write_notes(NOTE, file_name=file_name)
    workspace.run_reconciliation()
    kinds = ["direct", "heartbeat", "job", "subagent"]
    assert [kind for kind in kinds if LESSON_TEXT in workspace.get_brief(kind)] == expected_kinds


def test_includes_lesson_in_brief_when_note_is_truncated(workspace, linked_id):
    filler = [f"Fact {index}: {'x' * 90}" for index in range(35)]
    workspace.write_notes(*filler, NOTE, *filler)
    assert LESSON_TEXT in workspace.get_brief()


def test_compares_only_changed_items(workspace, linked_id):
    workspace.run_reconciliation()
    assert len(workspace.model.calls) == 1
    workspace.write_notes(OTHER_NOTE, NOTE, "Takes oat milk.")
    workspace.add_preference("Order coffee with oat milk.")
    workspace.run_reconciliation()
    _, prompt = workspace.model.prompts
    assert ("oat milk" in prompt, NOTE in prompt, LESSON_TEXT in prompt) == (True, False, False)


def test_skips_model_call_for_template_text(workspace):
    workspace.write_notes("Prefer ...")
    workspace.add_preference("Prefer short replies.")
    workspace.run_reconciliation()
    assert workspace.model.calls == []


def test_links_identical_texts_without_model(workspace):
    workspace.add_preference()
    workspace.write_notes(LESSON_TEXT.lower())
    workspace.run_reconciliation(use_model=False)
    assert (workspace.get_brief(), workspace.model.calls) == ("", [])


def test_retires_lesson_when_owner_deletes_note(workspace, linked_id):
    workspace.write_notes(OTHER_NOTE)
    assert workspace.get_brief() == workspace.get_brief("subagent") == ""
    assert [outcome.op for outcome in workspace.run_reconciliation().outcomes] == ["retire"]
    assert (read_lessons(workspace.ctx)[linked_id].status, len(workspace.model.calls)) == ("archived", 1)


@pytest.mark.parametrize("kind", ["preference", "rule"])
def test_updates_lesson_as_preference_when_owner_edits_note(workspace, kind):
    lesson_id = workspace.add_preference(kind=kind)
    workspace.write_notes(NOTE)
    workspace.set_answer(NOTE, lesson_id)
    workspace.run_reconciliation()
    workspace.write_notes(EDITED_NOTE)
    assert workspace.get_brief("subagent") == ""
    workspace.set_answer(EDITED_NOTE, lesson_id, "contradicts")
    workspace.run_reconciliation()
    lesson = read_lessons(workspace.ctx)[lesson_id]
    assert (lesson.text, lesson.kind, workspace.get_brief()) == (EDITED_NOTE, "preference", "")
    assert EDITED_NOTE in workspace.get_brief("subagent")


def test_keeps_lesson_when_owner_paraphrases_note(workspace, linked_id):
    workspace.write_notes(OTHER_NOTE, "Window seat, always.")
    workspace.set_answer("Window seat, always.", linked_id)
    assert workspace.run_reconciliation().outcomes == []
    assert (workspace.get_brief(), LESSON_TEXT in workspace.get_brief("subagent")) == ("", True)


@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("write", {"path": "USER.md", "content": f"- {OTHER_NOTE}\n"}),
        ("edit", {"path": "USER.md", "edits": [{"oldText": f"- {NOTE}\n", "newText": ""}]}),
        ("exec", {"command": "sed -i '/window/d' USER.md"}),
    ],
)
def test_includes_lesson_in_brief_when_agent_deletes_note(workspace, linked_id, tool, args):
    workspace.record_agent_call(tool, args)
    workspace.write_notes(OTHER_NOTE)
    assert LESSON_TEXT in workspace.get_brief()
    workspace.run_reconciliation()
    assert (LESSON_TEXT in workspace.get_brief(), len(workspace.model.calls)) == (True, 1)


def test_detects_owner_deletion_despite_unrelated_agent_call(workspace, linked_id):
    workspace.record_agent_call("exec", {"command": "echo '- Has a cat.' >> USER.md"})
    workspace.write_notes(OTHER_NOTE, "Has a cat.")
    workspace.run_reconciliation()
    assert read_lessons(workspace.ctx)[linked_id].status == "archived"


def test_ignores_contradicting_agent_note(workspace, linked_id):
    workspace.record_agent_call("write", {"path": "USER.md", "content": f"- {EDITED_NOTE}\n"})
    workspace.write_notes(EDITED_NOTE)
    workspace.set_answer(EDITED_NOTE, linked_id, "contradicts")
    assert workspace.run_reconciliation().outcomes == []
    assert read_lessons(workspace.ctx)[linked_id].text == LESSON_TEXT


def test_keeps_lessons_when_note_file_is_deleted(workspace, linked_id):
    (workspace.home.workspace / "USER.md").unlink()
    assert (workspace.run_reconciliation().outcomes, LESSON_TEXT in workspace.get_brief()) == ([], True)


def test_lists_outdated_note_until_it_is_deleted(workspace, linked_id):
    with LessonStore(workspace.ctx).begin_change("test") as change:
        change.retire_lesson(linked_id, "The owner withdrew it.")
    assert f"correct your notes:\n- USER.md: {LESSON_TEXT}" in workspace.get_brief()
    workspace.write_notes(OTHER_NOTE)
    assert workspace.get_brief() == ""


def test_marks_note_outdated_by_newer_lesson(workspace):
    workspace.write_notes(EDITED_NOTE)
    workspace.run_reconciliation()
    workspace.set_answer(
        EDITED_NOTE, workspace.add_preference(evidence=[build_evidence(at=workspace.now)]), "contradicts"
    )
    workspace.run_reconciliation()
    assert (
        f"{LESSON_TEXT}\nNo longer true. Ignore it, and correct your notes:\n- USER.md: {EDITED_NOTE}"
        in workspace.get_brief()
    )


def test_retries_comparison_after_model_failure(workspace):
    lesson_id = workspace.add_preference()
    workspace.write_notes(NOTE)
    workspace.model.add_rule("", build_failing_answer())
    result = workspace.run_reconciliation()
    assert (bool(result.error), result.is_complete, LESSON_TEXT in workspace.get_brief()) == (True, False, True)
    workspace.set_answer(NOTE, lesson_id)
    assert (workspace.run_reconciliation().is_complete, workspace.get_brief()) == (True, "")


def test_discards_pair_with_unknown_item(workspace):
    lesson_id = workspace.add_preference()
    workspace.write_notes(NOTE)
    workspace.model.add_rule("", {"pairs": [{"note": 7, "lesson": lesson_id}, {"note": 1, "lesson": "other-00009"}]})
    workspace.run_reconciliation()
    assert LESSON_TEXT in workspace.get_brief()


def test_limits_direct_brief_when_notes_cover_lessons(workspace):
    preferences = [f"Send invoice {index} on day {index}." for index in range(20)]
    add_lessons(workspace.ctx, *({"text": text, "kind": "preference"} for text in preferences))
    add_lessons(workspace.ctx, *(f"Run `tool{index} --sync` from the directory of its config." for index in range(50)))
    workspace.write_notes(*preferences)
    workspace.run_reconciliation(use_model=False)
    assert 1000 < len(workspace.get_brief()) <= 1500 < len(workspace.get_brief("subagent"))


@pytest.mark.parametrize(
    "data",
    [
        f"\ufeff- {NOTE}\r\n- {OTHER_NOTE}\r\n",
        f"* {NOTE}  \n\n\n1. {OTHER_NOTE}",
        "- Prefers the window\n  on planes.\n",
    ],
)
def test_ignores_note_formatting_changes(workspace, linked_id, data):
    (workspace.home.workspace / "USER.md").write_bytes(data.encode())
    assert (workspace.run_reconciliation().outcomes, workspace.get_brief(), len(workspace.model.calls)) == ([], "", 1)


def test_keeps_lessons_when_note_file_is_utf16(workspace, linked_id):
    (workspace.home.workspace / "USER.md").write_text(f"- {NOTE}\n", encoding="utf-16")
    assert (workspace.run_reconciliation().outcomes, LESSON_TEXT in workspace.get_brief()) == ([], True)


def test_ace_learn_reconciles_only_after_note_change(home, workspace):
    lesson_id = workspace.add_preference()
    Transcript().add_request("Hi").add_reply().write_sqlite(home.state)
    home.run_program("ace-learn")
    workspace.write_notes(OTHER_NOTE, NOTE)
    workspace.set_answer(NOTE, lesson_id)
    home.run_program("ace-learn")
    call_count = len(workspace.model.calls)
    assert (workspace.get_brief(), home.run_program("ace-learn").lines) == ("", [])
    workspace.write_notes(OTHER_NOTE)
    assert home.run_program("ace-learn").lines == [{"op": "retire", "id": lesson_id, "text": LESSON_TEXT}]
    assert len(workspace.model.calls) == call_count


def test_ace_learn_attributes_removal_to_call_in_input_file(home, workspace, linked_id):
    transcript = (
        Transcript().add_request("Tidy up.").add_call("write", {"path": "USER.md", "content": f"- {OTHER_NOTE}\n"})
    )
    path = transcript.add_reply().write_jsonl(home.root / "elsewhere")
    workspace.write_notes(OTHER_NOTE)
    home.run_program("ace-learn", "--no-model", str(path))
    assert LESSON_TEXT in workspace.get_brief()


def test_detects_owner_deletion_after_old_agent_call(workspace, linked_id):
    workspace.record_agent_call("exec", {"command": "git pull"})
    workspace.now += timedelta(hours=1)
    workspace.run_reconciliation()
    workspace.write_notes(OTHER_NOTE)
    assert [outcome.op for outcome in workspace.run_reconciliation().outcomes] == ["retire"]
