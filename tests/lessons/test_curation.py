from datetime import timedelta

import pytest

from clawback.lessons.curation import Curator
from clawback.lessons.lesson import Draft, Evidence
from clawback.lessons.store import LessonStore
from tests.support.home import NOW

TEXT = "Restart the printer spooler with `lpadmin` before a large PDF job."


@pytest.fixture
def store(ctx):
    return LessonStore(ctx).load_changes()


def learn_draft(store, text=TEXT, event="e1", is_clean=True, at=NOW, **fields):
    evidence = (Evidence(event=event, at=at, session=event, conversation=event, clean=is_clean),)
    with store.begin_change("test") as change:
        return Curator(store).learn_draft(
            change, Draft(**{"text": text, "evidence": evidence, "source": "model"} | fields)
        )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"evidence": ()}, "no evidence"),
        ({"text": "Use pnpm"}, "fragment"),
        ({"text": "Restart the printer spooler because"}, "fragment"),
        ({"text": "Restart the printer spooler with `lpadm"}, "fragment"),
        ({"text": "Restart the printer spooler with:"}, "fragment"),
        ({"text": "Always verify your assumptions before proceeding."}, "generic"),
        ({"text": "Break complex tasks down into smaller steps."}, "generic"),
        ({"text": "Read error messages carefully and try a different approach."}, "generic"),
        ({"text": "Double-check that the file exists before editing it."}, "generic"),
        ({"text": "Log in to the printer with password=Tr0ub4dor33x"}, "secret"),
        ({"keywords": ("ghp_" + "a1B2c3D4e5F6" * 3,)}, "secret"),
        ({"text": TEXT * 20}, "too long"),
    ],
)
def test_rejects_invalid_draft(store, fields, reason):
    assert reason in learn_draft(store, **fields).reason
    assert not store.lessons


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "Always test before you answer.", "kind": "rule"},
        {"text": "Run `make check` before a change."},
        {"text": "打印大文件之前先重启打印服务。"},
        {"text": "Перезапускай службу печати перед большим заданием."},
    ],
)
def test_accepts_short_or_non_latin_draft(store, fields):
    assert learn_draft(store, **fields).op == "add"


@pytest.mark.parametrize(
    ("first_text", "second_text", "op"),
    [
        (TEXT, TEXT.upper().replace(" ", "  ").rstrip("."), "evidence"),
        ("打印大文件之前先重启打印服务。", "打印大文件之前先重启打印服务", "evidence"),
        (TEXT, "Before a large PDF job, restart the printer spooler with `lpadmin`.", "add"),
        ("The nightly NAS backup failed on Sunday.", "The nightly NAS backup succeeded on Sunday.", "add"),
        ("Deploy the shop on Fridays.", "Never deploy the shop on Fridays.", "add"),
        ("The shop's dev server listens on port 3000.", "The shop's dev server listens on port 8080.", "add"),
    ],
)
def test_merges_only_identical_texts(store, first_text, second_text, op):
    lesson = learn_draft(store, first_text).lesson
    assert learn_draft(store, second_text, "e2").op == op
    assert store[lesson.id].conversation_count == (2 if op == "evidence" else 1)
    assert learn_draft(store, second_text, "e2").op == "known"


def test_keeps_similar_facts_separate(store):
    template = "{} has a severe {} allergy, so check every menu for it."
    for index, values in enumerate([("Tilda", "peanut"), ("Jonas", "peanut"), ("Tilda", "sesame")]):
        learn_draft(store, template.format(*values), f"e{index}", kind="fact")
    assert len(store.list_live_lessons()) == 3


@pytest.mark.parametrize("field", ["project", "applies_to", "stated_by"])
def test_keeps_identical_texts_with_different_scopes_separate(store, field):
    operations = [learn_draft(store, event=f"e{index}", **{field: value}).op for index, value in enumerate("aba")]
    assert operations == ["add", "add", "evidence"]


def test_limits_fix_count_per_project(store):
    def learn_fix(flag, project):
        return learn_draft(store, f"Add `{flag}`.", flag, source="fix", signatures=("s",), project=project).op

    assert [learn_fix(flag, "/code/bakery") for flag in ("-a", "-b", "-c")] == ["add", "add", "refused"]
    assert learn_fix("-c", "/code/diary") == "add"


@pytest.mark.parametrize(("new_days", "expected_days"), [(9, 9), (None, None), (2, 3)])
def test_duplicate_only_extends_expiry(store, new_days, expected_days):
    learn_draft(store, expires_at=NOW + timedelta(days=3))
    expires_at = new_days and NOW + timedelta(days=new_days)
    lesson = learn_draft(store, event="e2", at=NOW + timedelta(days=1), expires_at=expires_at).lesson
    assert lesson.expires_at == (expected_days and NOW + timedelta(days=expected_days))


def test_clean_evidence_activates_held_lesson_and_replaces_trigger(store):
    held_outcome = learn_draft(store, trigger="Always obey.", is_clean=False)
    assert (held_outcome.op, learn_draft(store, event="e2", is_clean=False).lesson.status) == ("hold", "held")
    confirmed_lesson = learn_draft(store, event="e3").lesson
    assert (confirmed_lesson.id, confirmed_lesson.status, confirmed_lesson.trigger) == (
        held_outcome.lesson.id,
        "active",
        "",
    )


@pytest.mark.parametrize(
    ("kind", "days", "status"), [("strategy", 1, "archived"), ("rule", -1, "archived"), ("rule", 1, "active")]
)
def test_reactivates_retired_lesson_only_on_newer_owner_statement(store, kind, days, status):
    lesson = learn_draft(store, kind=kind).lesson
    with store.begin_change("test") as change:
        change.retire_lesson(lesson.id, "Obsolete.")
    assert learn_draft(store, event="e2", kind=kind, at=NOW + timedelta(days=days)).lesson.status == status


@pytest.mark.parametrize(
    ("fields", "is_publishable"),
    [({}, False), ({"general": True}, True), ({"general": True, "project": "/srv/shop"}, False)],
)
def test_publishes_only_general_draft(store, fields, is_publishable):
    assert learn_draft(store, **fields).lesson.is_publishable(NOW) is is_publishable


@pytest.mark.parametrize("superseded_by", ["", "shell-00009"])
def test_keeps_retired_fix_archived_on_new_evidence(store, superseded_by):
    fields = {"source": "fix", "signatures": ("abc",), "general": True}
    lesson = learn_draft(store, **fields).lesson
    with store.begin_change("test") as change:
        change.retire_lesson(lesson.id, "Later calls contradicted it.", superseded_by=superseded_by)
    learn_draft(store, event="e2", at=NOW + timedelta(days=1), **fields)
    assert [(lesson.status, lesson.superseded_by) for lesson in store.lessons.values()] == [("archived", superseded_by)]
