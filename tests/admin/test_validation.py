import pytest

from tests.support.home import Command
from tests.support.lessons import add_lessons


def test_accepts_files_written_by_programs(home):
    home.run_program("clawback", "demo", "--keep", home.root / "demo")
    lines = home.run_program("clawback", "validate", "--state-dir", home.root / "demo").lines
    assert {"lessons.json", "failures.json", "showings.jsonl"} <= {line["file"].rpartition("/")[2] for line in lines}


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("clawback.json", "{lesons: {}}", "Did you mean 'lessons'?"),
        ("clawback.json", "{activeHours: {timezone: 'Mars/X'}}", "activeHours.timezone: 'Mars/X' is not a time zone"),
        ("clawback.json", "{goals: {activeHours: {start: '25'}}}", "goals.activeHours.start: '25' is not a time"),
        ("clawback.json", "{schedule: '99 * * * *'}", "'99 * * * *', is not a cron expression"),
        ("clawback.json", "{schedule: 'often'}", "'often', is not a cron expression"),
        ("workspace/.clawback/lessons.json", '{"lessons": [{"id": 5}]}', "$.lessons[0]"),
        ("workspace/.clawback/lessons.json", "{", "not valid JSON"),
        ("workspace/.clawback/lessons.json", '{"format": 99}', "format 99 is newer"),
        ("workspace/.clawback/lessons-journal.jsonl", "\n{}\n", "line 2"),
        ("workspace/.clawback/reader-results.jsonl", '{"format": 2, "other": 1}\n', "line 1: format 2 is newer"),
        ("workspace/.clawback/reader-results.jsonl", "{\n", "line 1: not valid JSON"),
        ("workspace/.clawback/outbox.json", '{"letters": 5}', "$.letters"),
        ("workspace/.clawback/events.jsonl", '{"ts": "noon", "plugin": "a", "type": "b"}', "line 1: ts: "),
        (
            "workspace/sapience/watches.json",
            '[{id: "a", name: "Visits", created_at: "03/04/2026"}]',
            "entry 1 ('Visits')",
        ),
    ],
)
def test_reports_invalid_file_without_changing_it(home, ctx, run_forked, name, content, problem):
    add_lessons(ctx, "Some lesson.")
    (path := home.state / name).parent.mkdir(exist_ok=True)
    path.write_text(content)
    [result] = run_forked(home, Command("clawback", "validate"))
    (invalid_record,) = [line for line in result.lines if not line["ok"]]
    assert result.code == 1
    assert (invalid_record["file"], problem in invalid_record["problems"][0], path.read_text()) == (
        str(path),
        True,
        content,
    )
