import pytest

from clawback.lessons.journal import JournalEntry, JournalOperation, find_undo_target
from tests.support.home import NOW


def build_journal(*changes):
    """Yield an entry for each of `changes`, such as `add:a edit:b`. The prefix `<2` sets `reverses=2`."""
    for revision, change in enumerate(changes, 1):
        tokens = change.split()
        reverses = int(tokens.pop(0)[1:]) if change.startswith("<") else None
        operations = [JournalOperation(op=op, id=lesson_id) for op, lesson_id in (token.split(":") for token in tokens)]
        yield JournalEntry(
            revision=revision, at=NOW, by="test", reverses=reverses, last_number=0, operations=operations
        )


@pytest.mark.parametrize(
    ("changes", "lesson_id", "conflicting_revisions", "expected_target"),
    [
        ([], None, [], None),
        (["add:a", "edit:a"], None, [], (2, "a", True)),
        (["add:a", "score:a", "evidence:a"], None, [], (1, "a", True)),
        (["add:a", "retire:a score:b"], None, [], (2, "ab", True)),
        (["add:a", "edit:a", "<2 undo:a"], None, [], (1, "a", True)),
        (["add:a", "<1 undo:a"], None, [], None),
        (["add:a", "edit:a", "<2 undo:a", "<3 undo:a"], None, [], (2, "a", True)),
        (["add:a", "add:b"], "a", [], (1, "a", True)),
        (["add:a"], "b", [], None),
        (["add:a add:b"], "b", [], (1, "b", False)),
        (["add:a", "edit:a edit:b"], "a", [2], (1, "a", True)),
        (["add:a"], "a", [1], (1, "a", True)),  # returned, so that reversing it reports the conflict
    ],
)
def test_finds_undo_target(changes, lesson_id, conflicting_revisions, expected_target):
    target = find_undo_target(
        list(build_journal(*changes))[::-1], lesson_id, lambda entry: entry.revision in conflicting_revisions
    )
    assert expected_target == (
        target
        and (target.entry.revision, "".join(operation.id for operation in target.entry.operations), target.is_whole)
    )
