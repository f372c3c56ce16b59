import json

import pytest

from clawback.lessons.publishing import get_skillbook_directory, publish_views
from clawback.lessons.store import LessonStore
from clawback.text.markdown import BLOCK_END, BLOCK_START
from tests.support.lessons import add_general_lessons, read_lessons

ACE_BLOCK = """## Learned Strategies

These strategies were learned from earlier sessions. When you apply one,
cite its id, as in [web-00001].

## Browser

### `web-00007`

**Issue:** A page loads slowly

**Insight:** Wait for the page to settle.

*Tags: helpful=3, harmful=1, neutral=0*

- [mail-00008] Send receipts to ada@corp.example. (helpful=2, harmful=0)
"""


@pytest.fixture
def agents_md(ctx):
    return ctx.workspace / "AGENTS.md"


def publish_and_list_texts(ctx):
    publish_views(LessonStore(ctx))
    return [lesson.text for lesson in read_lessons(ctx).values()]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_imports_ace_block_without_skillbook(ctx, agents_md, newline):
    agents_md.write_text(f"# Mine\n\n{BLOCK_START}\n{ACE_BLOCK}{BLOCK_END}\n", newline=newline)
    assert publish_and_list_texts(ctx) == ["Wait for the page to settle.", "Send receipts to ada@corp.example."]
    lesson = read_lessons(ctx)["web-00007"]
    assert (lesson.trigger, lesson.scores.helpful, lesson.scores.harmful) == ("A page loads slowly", 3, 1)
    assert ("settle" in agents_md.read_text(), "ada@" in agents_md.read_text()) == (True, False)
    assert publish_views(LessonStore(ctx)) == []


@pytest.mark.parametrize(
    ("added_line", "expected_text"),
    [
        ("- Water the ferns on Fridays.", "Water the ferns on Fridays."),
        ("Water the ferns on Fridays.", "Water the ferns on Fridays."),
        ("1. Water the ferns\n   on Fridays.", "Water the ferns on Fridays."),
        ("* Keep `a < b` and *ferns* as typed.", "Keep `a < b` and *ferns* as typed."),
        ("- [ ] Water the ferns.", "[ ] Water the ferns."),
        ("### Ferns", "Ferns"),
    ],
)
def test_imports_added_line_once(ctx, agents_md, added_line, expected_text):
    add_general_lessons(ctx, "Run the linter.")
    publish_views(LessonStore(ctx))
    agents_md.write_text(agents_md.read_text().replace(BLOCK_END, f"{added_line}\n{BLOCK_END}"))
    for _ in range(2):
        assert publish_and_list_texts(ctx) == ["Run the linter.", expected_text]
    assert agents_md.read_text().lower().count("ferns") == 1


def test_updates_lesson_from_edited_line(ctx, agents_md):
    add_general_lessons(ctx, "Run the linter.")
    publish_views(LessonStore(ctx))
    agents_md.write_text(agents_md.read_text().replace("the linter", "ruff"))
    assert publish_and_list_texts(ctx) == ["Run ruff."]


def test_ignores_outdated_line(ctx, agents_md):
    (lesson_id,) = add_general_lessons(ctx, "Run the linter.")
    publish_views(store := LessonStore(ctx))
    with store.begin_change("test") as change:
        change.update_lesson(lesson_id, "edit", text="Run ruff.")
    assert publish_and_list_texts(ctx) == ["Run ruff."]


def test_preserves_non_utf8_line(ctx, agents_md):
    add_general_lessons(ctx, "Run the linter.")
    agents_md.write_bytes(f"{BLOCK_START}\n- Try the caf\xe9.\n{BLOCK_END}\n".encode("latin-1"))
    publish_views(LessonStore(ctx))
    assert b"- Try the caf\xe9." in agents_md.read_bytes()
    assert b"Run the linter." in agents_md.read_bytes()


def test_keeps_import_with_private_values_private(home, ctx):
    text = "Ship to 12 Elm Street, tell ada@corp.example and file it in /home/ada/taxes."
    get_skillbook_directory(ctx).mkdir(parents=True)
    (get_skillbook_directory(ctx) / "ace_skillbook.json").write_text(
        json.dumps({"skills": {"mail-00001": {"content": text}}})
    )
    assert publish_and_list_texts(ctx) == [text]
    names = [name for name, data in home.read_files().items() if b"Elm" in data]
    assert names
    assert [name for name in names if not name.startswith(".clawback/")] == []


def test_preserves_lines_of_agents_sharing_file(home, ctx, agents_md):
    workspace = home.state / "workspace-work"
    agents = [{"id": "main", "default": True}, {"id": "work", "workspace": str(workspace)}]
    (home.state / "openclaw.json").write_text(json.dumps({"agents": {"list": agents}}))
    workspace.mkdir()
    agents_md.touch()
    (workspace / "AGENTS.md").symlink_to(agents_md)
    texts = {"main": ["Run the linter.", "Pin versions."], "work": ["Squash commits.", "Tag releases."]}
    for agent, agent_texts in texts.items():
        lesson_id, _ = add_general_lessons(home.create_context(agent=agent), *agent_texts)
        home.call_program("clawback", "lessons", "promote", lesson_id, "--agent", agent)
    for agent, agent_texts in texts.items():
        assert publish_and_list_texts(home.create_context(agent=agent)) == agent_texts
    assert [agents_md.read_text().count(text) for agent_texts in texts.values() for text in agent_texts] == [1] * 4
