from datetime import UTC, datetime

import pytest

from tests.support.lessons import add_general_lessons, add_lessons, read_lessons
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

TEXT = "Deploy to staging before production."


@pytest.fixture
def run_lessons_command(home):
    return lambda *arguments, **options: home.run_program("clawback", "lessons", *arguments, **options)


@pytest.fixture
def read_agents_md(home):
    return lambda: path.read_text() if (path := home.workspace / "AGENTS.md").exists() else ""


def test_records_and_undoes_each_change(ctx, run_lessons_command, read_agents_md):
    lesson_id = run_lessons_command("add", TEXT, "--trigger", "deploying", "--public").lines[0]["id"]
    run_lessons_command("edit", lesson_id, "Deploy to staging first.", "--public")
    run_lessons_command("pin", lesson_id)
    assert "staging first" in read_agents_md()
    assert [row["id"] for row in run_lessons_command("search", "deploy").lines] == [lesson_id]
    run_lessons_command("retire", lesson_id)
    assert (run_lessons_command("list").lines, "staging" in read_agents_md()) == ([], False)
    (record,) = run_lessons_command("show", lesson_id).lines
    assert [entry["op"] for entry in record["history"]] == ["add", "edit", "pin", "retire"]
    assert record["effect"]["verdict"] == "too little data"
    for _ in range(3):
        run_lessons_command("undo")
    assert [(row["kind"], row["text"], row["pinned"]) for row in run_lessons_command("list").lines] == [
        ("strategy", TEXT, False)
    ]
    run_lessons_command("undo")
    assert read_lessons(ctx) == {}
    assert "no change to undo" in run_lessons_command("undo", code=1).err


def test_add_deduplicates_normalized_text(ctx, run_lessons_command):
    (lesson_id,) = add_lessons(ctx, "Book the cafe\u0301  by phone.")
    assert "already says this" in run_lessons_command("add", "book the CAF\u00c9 by phone.").err
    assert list(read_lessons(ctx)) == [lesson_id]


def test_undo_by_id_keeps_other_lessons_of_change(ctx, run_lessons_command):
    first_id, second_id = add_lessons(ctx, "One thing.", "Another thing.")
    run_lessons_command("undo", first_id)
    assert list(read_lessons(ctx)) == [second_id]


def test_approve_activates_held_lesson(ctx, run_lessons_command, read_agents_md):
    (lesson_id,) = add_lessons(ctx, {"text": TEXT, "status": "held", "general": True})
    assert "1 lesson held" in run_lessons_command("list").err
    run_lessons_command("approve", lesson_id)
    assert TEXT in read_agents_md()


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["show", "strategy-0001"], "Did you mean 'strategy-00001'"),
        (["add", "Log in with DB_PASSWORD=hunter2hunter2"], "secret"),
        (["add", " "], "TEXT has 0 characters"),
        (["promote", "strategy-00001", "--skill", "Bad Name"], "not a skill name"),
        (["promote", "strategy-00001", "--skill", "ok", "--output-dir", "../out"], "under the workspace"),
        (["promote", "strategy-00001", "--skill", "ok", "--output-dir", "/out"], "under the workspace"),
        (["promote", "preference-00002"], "--public"),
        (["forget", "strategy-00001"], "`clawback lessons retire strategy-00001`"),
        (["forget", "nowhere"], "no conversation 'nowhere'"),
    ],
)
def test_rejects_invalid_input_without_changes(home, ctx, run_lessons_command, arguments, expected_error):
    add_general_lessons(ctx, TEXT, {"text": "Keep it short.", "kind": "preference", "general": False})
    initial_files = home.read_files()
    assert expected_error in run_lessons_command(*arguments, code=1).err
    assert home.read_files() == initial_files


def find_published_files(home, text):
    public_files = (
        (name, data)
        for name, data in home.read_files().items()
        if not name.startswith(".clawback") or name.endswith("briefing.json")
    )
    return [name for name, data in public_files if text.encode() in data]


def test_keeps_lesson_private_until_published(home, run_lessons_command):
    (added_record,) = run_lessons_command("add", "When booking with Dr Holm, mention Anna's treatment.").lines
    assert (added_record["publishable"], find_published_files(home, "Holm")) == (False, [])
    run_lessons_command("publish", added_record["id"])
    assert "AGENTS.md" in find_published_files(home, "Holm")
    run_lessons_command("promote", added_record["id"], "--to", "SOUL.md")
    run_lessons_command("unpublish", added_record["id"])
    assert (find_published_files(home, "Holm"), len(run_lessons_command("list").lines)) == ([], 1)


def test_edit_makes_new_text_private(home, ctx, run_lessons_command):
    (lesson_id,) = add_general_lessons(ctx, TEXT)
    assert run_lessons_command("edit", lesson_id, "--expires", "2030-01-01").lines[0]["publishable"]
    assert "is now private" in run_lessons_command("edit", lesson_id, "Ask Anna before a deploy.").err
    assert find_published_files(home, "Anna") == []


@pytest.mark.parametrize(
    ("value", "expected_time"),
    [
        ("2027-01-10", "2027-01-10T23:00"),
        ("10 Jan 2027", "2027-01-10T23:00"),
        ("2027-01-10T09:00", "2027-01-10T08:00"),
        ("2027-01-10T09:00Z", "2027-01-10T09:00"),
    ],
)
def test_parses_expiry_in_owner_time_zone(home, run_lessons_command, value, expected_time):
    home.write_config({"activeHours": {"timezone": "Europe/Berlin"}})
    (added_record,) = run_lessons_command("add", "Use Lisbon time.", "--expires", value).lines
    assert added_record["expires_at"].startswith(expected_time)
    assert run_lessons_command("list", now=datetime(2027, 1, 11, tzinfo=UTC)).lines == []
    assert run_lessons_command("edit", added_record["id"], "--expires", "never").lines[0]["expires_at"] is None


@pytest.mark.parametrize("value", ["03/04/2027", "2020-01-01", "soon", "2027", ""])
def test_rejects_invalid_expiry(ctx, run_lessons_command, value):
    assert "--expires" in run_lessons_command("add", TEXT, "--expires", value, code=2).err
    assert read_lessons(ctx) == {}


def test_lists_scope_and_refuses_to_publish_scoped_lesson(ctx, run_lessons_command):
    scope = {"project": "/srv/shop", "applies_to": "the bakery", "stated_by": "Ada"}
    (lesson_id,) = add_lessons(ctx, {"text": TEXT, **scope})
    assert scope.items() <= run_lessons_command("list").lines[0].items()
    assert scope.items() <= run_lessons_command("show", lesson_id).lines[0].items()
    assert "limited to /srv/shop" in run_lessons_command("publish", lesson_id, code=1).err


def test_promote_writes_line_once_and_undo_removes_it(home, ctx, run_lessons_command, read_agents_md):
    (home.workspace / "SOUL.md").write_text("# Soul\n")
    strategy_id, preference_id = add_general_lessons(
        ctx, TEXT, {"text": "Keep it short.", "kind": "preference", "general": False}
    )
    run_lessons_command("promote", strategy_id)
    run_lessons_command("promote", preference_id, "--public")
    assert (read_agents_md().count(TEXT), "Standing Lessons" in read_agents_md()) == (1, True)
    assert "Keep it short." in (home.workspace / "SOUL.md").read_text()
    run_lessons_command("undo")
    assert (home.workspace / "SOUL.md").read_text() == "# Soul\n"


def test_promote_writes_skill(home, ctx, run_lessons_command):
    (lesson_id,) = add_general_lessons(ctx, {"text": TEXT, "trigger": 'deploy: "now"\n---'})
    skill_path = home.workspace / "skills" / "safe-deploy" / "SKILL.md"
    assert "Quick Reference" in run_lessons_command("promote", lesson_id, "--skill", "safe-deploy", "--dry-run").err
    assert not skill_path.exists()
    run_lessons_command("promote", lesson_id, "--skill", "safe-deploy")
    front_matter = ["---", 'name: "safe-deploy"', 'description: "Use for: deploy: \\"now\\" ---"', "---"]
    assert skill_path.read_text().splitlines()[:4] == front_matter
    assert "exists" in run_lessons_command("promote", lesson_id, "--skill", "safe-deploy", code=1).err


def test_forget_deletes_conversation_and_learns_from_next_conversation(home, run_lessons_command):
    (home.workspace / ".learnings").mkdir()
    transcript = (
        Transcript()
        .add_request("Go")
        .add_exec("./hush.sh", "bash: ./hush.sh: Permission denied", 126)
        .add_exec("bash hush.sh")
    )
    transcript.add_reply().write_sqlite(home.state)
    home.run_program("sweep-errors")
    assert len(home.run_program("ace-learn", "--no-model").lines) == 1
    run_lessons_command("forget", "s1")
    transcript.add_reset().add_request("Go").add_exec("python a.py", "bash: python: command not found", 127).add_exec(
        "python3 a.py"
    )
    transcript.add_reply().write_sqlite(home.state)
    home.run_program("sweep-errors")
    home.run_program("ace-learn", "--no-model", "--reprocess")
    assert ["python3" in row["text"] for row in run_lessons_command("list", "--status", "all").lines] == [True]
    assert "command not found" in (home.workspace / ".learnings" / "ERRORS.md").read_text()
    assert [name for name, data in home.read_files().items() if b"hush" in data] == []


def test_add_classifies_first_person_text_as_private_preference(run_lessons_command, read_agents_md):
    assert run_lessons_command("add", "My wife's birthday is in May.").lines[0]["kind"] == "preference"
    assert "birthday" not in read_agents_md()


def test_accepts_options_before_subcommand_and_suggests_command(home, ctx):
    add_lessons(ctx, TEXT)
    assert len(home.run_program("clawback", "--state-dir", home.state, "lessons", "--agent", "main", "list").lines) == 1
    assert "Did you mean 'list'?" in home.run_program("clawback", "lessons", "lst", code=2).err
