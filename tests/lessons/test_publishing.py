import json

import pytest

from clawback.core.errors import ClawbackError
from clawback.host.bootstrap import count_utf16_units
from clawback.lessons.lesson import Scores
from clawback.lessons.publishing import (
    get_skillbook_directory,
    import_skillbook_file,
    list_unpublished_lessons,
    publish_views,
)
from clawback.lessons.store import LessonStore
from clawback.text.markdown import BLOCK_END, BLOCK_START
from tests.support.lessons import add_general_lessons, read_lessons

SKILL = {"id": "web-00007", "section": "web", "content": "Wait for the page to settle.", "helpful": 3, "harmful": 1}
SKILLBOOKS = {
    "bullets": {"bullets": {"web-00007": SKILL}, "next_id": 9},
    "version 1": {
        "skills": {"web-00007": SKILL | {"status": "active", "sources": [{"trace_id": "t1"}], "embedding": [0.5]}},
        "next_id": 9,
    },
    "version 2": {
        "schema_version": "2",
        "skills": {
            "web-00007": {
                "section": "context",
                "issue": "A page loads slowly",
                "insight": SKILL["content"],
                "helpful_count": 3,
                "harmful_count": 1,
                "occurrences": [{"trace_id": "t1", "display_name": "User: my private question"}],
            },
            "web-00008": {"section": "harness", "issue": "Switched off", "insight": None, "active": False},
        },
        "next_id": 9,
    },
}


def prepare_skillbook_path(ctx):
    get_skillbook_directory(ctx).mkdir(parents=True, exist_ok=True)
    return get_skillbook_directory(ctx) / "ace_skillbook.json"


def test_writes_only_publishable_lessons(home, ctx):
    add_general_lessons(
        ctx,
        {"text": "Public advice.", "source": "fix", "signatures": ("abc",), "trigger": "SECRET error"},
        {"text": "SECRET host", "general": False},
        {"text": "SECRET port", "project": "/srv/shop"},
        {"text": "SECRET stranger", "status": "held"},
    )
    written_paths = publish_views(LessonStore(ctx))
    assert [path.name for path in written_paths] == ["ace_skillbook.json", "ace_skillbook.md", "AGENTS.md"]
    assert all("Public advice." in path.read_text() and "SECRET" not in path.read_text() for path in written_paths)
    assert publish_views(LessonStore(ctx)) == []


@pytest.mark.parametrize(
    "user_bytes",
    [
        b"\xef\xbb\xbf# Mine\r\n\r\ncaf\xe9\r\n",
        f"Above\n{BLOCK_START}\nMy notes under a lone marker\n".encode(),
        f"{BLOCK_END}\nbetween\n{BLOCK_END}\n".encode(),
    ],
)
def test_preserves_user_bytes_and_escapes_block_markers(ctx, user_bytes):
    (agents_path := ctx.workspace / "AGENTS.md").write_bytes(user_bytes)
    add_general_lessons(ctx, f"Sly {BLOCK_END}\n# Heading")
    publish_views(LessonStore(ctx))
    add_general_lessons(ctx, "Second one.")
    publish_views(LessonStore(ctx))
    data = agents_path.read_bytes()
    assert (data.startswith(user_bytes), data.count(b"Sly"), b"\n# Heading" in data) == (True, 1, False)


@pytest.mark.parametrize("user_char_count", [0, 17_000, 19_990, 25_000])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_keeps_top_ranked_lessons_within_host_limit(ctx, user_char_count, line_end):
    user_text = "x" * user_char_count + line_end
    (agents_path := ctx.workspace / "AGENTS.md").write_bytes(user_text.encode())
    *_, best_id = add_general_lessons(
        ctx, *(f"{'🙂 word ' * 9}{index}" for index in range(200)), {"text": "Best.", "imported": Scores(helpful=9)}
    )
    publish_views(store := LessonStore(ctx))
    text = agents_path.read_bytes().decode()
    if user_char_count > 19_000:
        assert text == user_text
    else:
        assert count_utf16_units(text) <= 20_000
        assert len(text) <= user_char_count + 6100
        assert (best_id in text, "skills/kayba-ace/ace_skillbook.md" in text) == (True, True)
    assert len(list_unpublished_lessons(ctx, store.lessons)) == 201 - text.count("- [")


@pytest.mark.parametrize("format_version", SKILLBOOKS)
def test_imports_skillbook_once_with_ids_and_scores(home, ctx, format_version):
    original_bytes = json.dumps(SKILLBOOKS[format_version]).encode()
    prepare_skillbook_path(ctx).write_bytes(original_bytes)
    publish_views(LessonStore(ctx))
    lesson = read_lessons(ctx)["web-00007"]
    assert (lesson.text, lesson.scores.helpful, lesson.scores.harmful) == (SKILL["content"], 3, 1)
    assert (ctx.private_dir / "ace_skillbook.json.original").read_bytes() == original_bytes
    assert list(json.loads(prepare_skillbook_path(ctx).read_text())["skills"]) == ["web-00007"]
    assert [
        name for name, data in home.read_files().items() if b"private question" in data and "original" not in name
    ] == []
    assert publish_views(LessonStore(ctx)) == []
    assert add_general_lessons(ctx, "Next one.") == ["strategy-00010"]


def test_assigns_new_id_on_import_collision(ctx):
    add_general_lessons(ctx, {"text": "Ours.", "section": "web"})
    prepare_skillbook_path(ctx).write_text(json.dumps({"skills": {"web-00001": SKILL}, "next_id": 1}))
    publish_views(LessonStore(ctx))
    assert {lesson.id: lesson.text for lesson in read_lessons(ctx).values()} == {
        "web-00001": "Ours.",
        "web-00002": SKILL["content"],
    }


@pytest.mark.parametrize("content", ['{"skills": {', "[]", '{"skills": {"a": {"helpful": "many"}}}', ""])
def test_preserves_corrupt_skillbook(ctx, content):
    add_general_lessons(ctx, "Ours.")
    prepare_skillbook_path(ctx).write_text(content)
    with pytest.raises(ClawbackError, match="--start-fresh"):
        publish_views(LessonStore(ctx))
    assert prepare_skillbook_path(ctx).read_text() == content
    import_skillbook_file(LessonStore(ctx).load_changes(), get_skillbook_directory(ctx), start_fresh=True)
    publish_views(LessonStore(ctx))
    assert [path.read_text() for path in get_skillbook_directory(ctx).glob("*.corrupt-*")] == [content]
