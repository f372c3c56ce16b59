"""`formats/upgrade` contains the format 1 files for fixes with secrets, private values and refusals."""

import json
import shutil

import pytest

from clawback.admin import upgrade
from clawback.core import files, state
from clawback.core.files import write_file_atomically
from clawback.core.records import NewerFormatError, check_format_version
from clawback.lessons.curation import Curator
from clawback.lessons.journal import JOURNAL
from clawback.lessons.legacy_fixes import evaluate_legacy_fix, is_general_fix
from clawback.lessons.lesson import Draft
from clawback.lessons.store import CHECKPOINT, LessonStore
from clawback.outbox.store import read_outbox
from tests.support.format_samples import SAMPLES_DIRECTORY
from tests.support.home import NOW
from tests.support.lessons import add_general_lessons, build_evidence, read_lessons

SECRETS = ("Fir2024x", "Larch77q", "Oak51zz", "Yew9plum", "alarm.sh 7391")
PRIVATE_VALUES = ("results_anna", "1984-03-12", "basement-nas", "Elm Street", "Dr Holm", "4821", "backup.sh")
UNSAFE_ADVICE = ("--discard-changes", "--drop", "-lock=false", "--as=system:admin", "add `-f`", "--account $a")
PUBLISHED_FILES = ("AGENTS.md", "SOUL.md", "ace_skillbook.md", "ace_skillbook.json", "briefing.json")


@pytest.fixture
def legacy_home(home):
    shutil.copytree(SAMPLES_DIRECTORY.with_name("upgrade") / "format-1", home.state, dirs_exist_ok=True)
    return home


def find_texts(home, texts, suffixes=("",)):
    contents = {name: data for name, data in home.read_files().items() if name.endswith(suffixes)}
    return {text for text in texts for data in contents.values() if text.encode() in data}


def get_notices(ctx):
    return [message.text for message in read_outbox(ctx).letters.values() if "upgrade" in message.id]


def assert_workspace_upgraded(home):
    ctx = home.create_context()
    assert find_texts(home, SECRETS) == set()
    assert find_texts(home, PRIVATE_VALUES + UNSAFE_ADVICE, PUBLISHED_FILES) == set()
    assert list(home.workspace.glob("skills/*/*.original")) == []
    assert find_texts(home, UNSAFE_ADVICE, ("ERRORS.md", "failures.json")) == set()
    lessons = read_lessons(ctx)
    assert len(lessons) == 23
    assert {lesson.id for lesson in lessons.values() if lesson.is_publishable(NOW)} == {
        "web-00001",
        "shell-00018",
        "strategy-00023",
    }
    retired_numbers = {int(lesson.id[-5:]) for lesson in lessons.values() if lesson.status == "archived"}
    assert retired_numbers == {3, 4, 5, 7, 11, 12, 13, 14, 15, 17}
    assert lessons["shell-00016"].text.endswith("give it the argument that it lacks.")
    (notice,) = get_notices(ctx)
    assert all(f"`{program}`" in notice for program in ("alarm.sh", "docker", "mysqldump", "redis-cli", "unzip"))
    assert not any(program in notice for program in ("clinic", "backupctl", "delete_user", "gzip"))
    agents_md = (home.workspace / "AGENTS.md").read_text()
    assert agents_md.startswith("# Our agent\n\nWritten by the owner.\n")
    assert all(text in agents_md for text in ("python3", "Wait for the page", "Run the linter"))


@pytest.mark.parametrize("arguments", [("clawback", "lessons", "list"), ("recall-lessons",), ("runtime-gate",)])
def test_first_program_upgrades_workspace_once(legacy_home, use_fork_server, arguments):
    assert find_texts(legacy_home, SECRETS + PRIVATE_VALUES + UNSAFE_ADVICE) == {
        *SECRETS,
        *PRIVATE_VALUES,
        *UNSAFE_ADVICE,
    }
    result = legacy_home.run_program(*arguments)
    assert not any(secret in result.out + result.err for secret in SECRETS)
    assert_workspace_upgraded(legacy_home)
    assert "Please change" not in legacy_home.run_program(*arguments).err


def test_upgrade_is_idempotent(legacy_home, ctx):
    upgrade.upgrade_workspace(ctx)
    legacy_home.call_program("clawback", "lessons", "unpublish", "shell-00018")
    LessonStore(ctx).load_changes().save_checkpoint()
    original_files = legacy_home.read_files()
    ctx.format_marker.unlink()
    upgrade.upgrade_workspace(ctx)
    assert legacy_home.read_files() == original_files


def test_dry_run_skips_upgrade(legacy_home):
    original_files = legacy_home.read_files()
    legacy_home.call_program("clawback", "lessons", "pin", "shell-00018", "--dry-run")
    assert legacy_home.read_files() == original_files


def test_erases_secrets_from_archives_and_corrupt_copies(legacy_home, ctx):
    journal_path = JOURNAL.get_path(ctx)
    (ctx.private_dir / "lessons.json.corrupt-1").write_bytes(CHECKPOINT.get_path(ctx).read_bytes()[:-900] + b"\0\xff")
    journal_path.rename(journal_path.with_name("lessons-journal-archive-2026-09-02-00-00-00.jsonl"))
    journal_path.touch()
    upgrade.upgrade_workspace(ctx)
    assert_workspace_upgraded(legacy_home)
    assert len(list(LessonStore(ctx).read_history())) == LessonStore(ctx).load_changes().revision


@pytest.mark.parametrize("write_count", range(0, 22, 2))
def test_next_run_completes_interrupted_upgrade(legacy_home, ctx, monkeypatch, write_count):
    written_paths = []

    def write_until_killed(path, *arguments, **options):
        written_paths.append(path)
        if len(written_paths) > write_count:
            raise SystemExit
        return write_file_atomically(path, *arguments, **options)

    with monkeypatch.context() as patch:
        for module in (files, state, upgrade):
            patch.setattr(module, "write_file_atomically", write_until_killed)
        with pytest.raises(SystemExit):
            upgrade.upgrade_workspace(ctx)
    upgrade.upgrade_workspace(ctx)
    assert_workspace_upgraded(legacy_home)


def test_erases_secrets_and_runs_gate_with_invalid_config(legacy_home):
    (config_path := legacy_home.state / "clawback.json").write_text("{lesons: {}}")
    request = {"event": "tool_call", "session": "agent:main:main", "tool": "exec", "args": {"command": "ls"}}
    result = legacy_home.run_program("runtime-gate", stdin=json.dumps(request) + "\n")
    assert (result.lines[0]["action"], find_texts(legacy_home, SECRETS)) == ("pass", set())
    config_path.unlink()
    legacy_home.call_program("clawback", "lessons", "list")
    assert_workspace_upgraded(legacy_home)


def test_format_1_reader_rejects_upgraded_store(legacy_home, ctx):
    upgrade.upgrade_workspace(ctx)
    with pytest.raises(NewerFormatError):
        check_format_version(CHECKPOINT.get_path(ctx), CHECKPOINT.get_path(ctx).read_bytes(), 1)


def test_undo_skips_the_upgrade(legacy_home, ctx):
    legacy_home.call_program("clawback", "lessons", "undo", code=None)
    assert read_lessons(ctx)["shell-00012"].status == "archived"


def test_reactivates_retired_fix_when_learned_again(legacy_home, ctx):
    upgrade.upgrade_workspace(ctx)
    store = LessonStore(ctx).load_changes()
    draft = Draft(text=store["shell-00017"].text, source="fix", evidence=(build_evidence(at=NOW.replace(year=2030)),))
    curator = Curator(store)
    with store.begin_change("test") as change:
        assert curator.learn_draft(change, draft).lesson.status == "active"


@pytest.mark.parametrize(("private_flags", "expected"), [([True], False), ([True, False], True)])
def test_keeps_audience_set_by_owner(legacy_home, ctx, private_flags, expected):
    lesson_id, store = ("mail-00002" if expected else "shell-00018"), LessonStore(ctx).load_changes()
    with JOURNAL.get_path(ctx).open("a") as journal:
        for revision, is_private in enumerate(private_flags, store.revision + 1):
            operation = {
                "op": "edit",
                "id": lesson_id,
                "before": {"private": not is_private},
                "after": {"private": is_private},
            }
            entry = {"format": 1, "revision": revision, "at": NOW.isoformat(), "by": "owner", "last_number": 23}
            print(json.dumps(entry | {"operations": [operation]}), file=journal)
    upgrade.upgrade_workspace(ctx)
    assert read_lessons(ctx)[lesson_id].is_publishable(NOW) is expected


def test_removes_goal_text_from_goal_skill(home, ctx):
    shutil.copytree(SAMPLES_DIRECTORY / "format-1/workspace", home.workspace, dirs_exist_ok=True)
    goal_texts = ["alder invoices", "Work on Mondays"]
    assert find_texts(home, goal_texts, ("SKILL.md",))
    upgrade.upgrade_workspace(ctx)
    assert find_texts(home, goal_texts, ("SKILL.md",)) == set()
    assert get_notices(ctx) == []


def test_evaluates_imported_views_when_store_is_missing(legacy_home, ctx):
    shutil.rmtree(ctx.private_dir)
    legacy_home.call_program("clawback", "lessons", "add", "Pack light.")
    views = ("AGENTS.md", "ace_skillbook.md", "ace_skillbook.json")
    assert find_texts(legacy_home, SECRETS + UNSAFE_ADVICE, views) == set()
    assert find_texts(legacy_home, SECRETS, ("lessons.json", "lessons-journal.jsonl")) == set()


def test_new_workspace_gets_format_marker(ctx):
    add_general_lessons(ctx, "Run the linter before each commit.")
    assert ctx.format_marker.exists()


@pytest.mark.parametrize(
    ("error", "change", "expected"),
    [
        ("password required", "add `-w hunter`", {"-w hunter": "-w [REDACTED]"}),
        ("wrong PIN", "add `--code=0042`", {"--code=0042": "--code=[REDACTED]"}),
        ("not logged in", "run `vault auth Elm44tree` first, then try again", {"Elm44tree": "[REDACTED]"}),
        ("password required", "run it with `VAULT_PW=<value>` set", {}),
        ("unknown option --limit", "use `--max 5` instead of `--limit 5`", {}),
    ],
)
def test_replaces_common_word_or_number_only_in_context(error, change, expected):
    assert evaluate_legacy_fix(f'If `vault` fails with "{error}", {change}.').replacements == expected


@pytest.mark.parametrize(
    ("advice", "expected"),
    [
        ("`docker-compose` is not on the PATH here. Use `docker compose` instead.", True),
        ("`node` is not on the PATH here. Use `/home/ada/bin/node` instead.", False),
        ("There is no `fetch` tool. Use `web_fetch` instead.", True),
        ('If `bank` fails with "no account DE89370400440532013000", leave out `--all`.', False),
    ],
)
def test_classifies_only_fix_built_from_names_as_general(advice, expected):
    assert is_general_fix(advice) is expected
