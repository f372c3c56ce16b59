import pytest

from clawback.core import logs
from clawback.core.errors import ClawbackError
from clawback.core.logs import EVENTS, create_event, record_event


def test_log_redacts_skips_partial_line_and_rotates(ctx, monkeypatch, capsys):
    record_event(ctx, "first", note="token=abcdef0123456789")
    with EVENTS.get_path(ctx).open("a") as log_file:
        log_file.write('{"ts": "2026')
    record_event(ctx, "second")
    assert [(event.type, event.get_field("note")) for event in EVENTS.read_records(ctx)] == [
        ("first", "token=[REDACTED]"),
        ("second", None),
    ]
    assert "1 damaged line" in capsys.readouterr().err
    monkeypatch.setattr(logs, "ROTATE_BYTES", 1)
    for event_type in "abcde":
        record_event(ctx, event_type)
    assert [event.type for event in EVENTS.read_records(ctx, archived=True)] == ["c", "d", "e"]
    assert "Removed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("relative_path", "prefix"), [(".clawback/a.jsonl", '{"format":1,"ts"'), ("theirs/a.jsonl", '{"ts"')]
)
def test_only_private_logs_have_format_field(ctx, relative_path, prefix):
    log, event = EVENTS.bind_path(relative_path), create_event(ctx, "test", "printed", format=7)
    log.append_records(ctx, event)
    assert log.get_path(ctx).read_text().startswith(prefix)
    assert list(log.read_records(ctx)) == [event]


def test_rejects_newer_log_without_modifying_it(home, ctx, monkeypatch):
    record_event(ctx, "first")
    with EVENTS.get_path(ctx).open("a") as log:
        log.write('{"format": 2, "of": "another shape"}\n')
    original_files = home.read_files()
    monkeypatch.setattr(logs, "ROTATE_BYTES", 1)
    for access_log in (lambda: list(EVENTS.read_records(ctx)), lambda: record_event(ctx, "second")):
        with pytest.raises(ClawbackError, match=r"events\.jsonl has format 2"):
            access_log()
    assert home.read_files() == original_files


@pytest.mark.parametrize(("dry_run", "expected"), [(False, "bd"), (True, "abcd")])
def test_deletes_records_from_archives_and_preserves_other_lines(home, ctx, monkeypatch, dry_run, expected):
    EVENTS.append_records(ctx, *(create_event(ctx, "test", event_type) for event_type in "ab"))
    monkeypatch.setattr(logs, "ROTATE_BYTES", 1)
    EVENTS.append_records(ctx, create_event(ctx, "test", "c"))
    unmatched_lines = b'damaged \xff\n{ "type": "d", "plugin": "test", "ts": "2026-09-01T12:00:00Z" }\r\n'
    with EVENTS.get_path(ctx).open("ab") as log_file:
        log_file.write(unmatched_lines)
    EVENTS.delete_records(home.create_context(dry_run=dry_run), lambda event: event.type in "ac")
    assert "".join(event.type for event in EVENTS.read_records(ctx, archived=True)) == expected
    assert EVENTS.list_archives(ctx) and EVENTS.get_path(ctx).read_bytes().endswith(unmatched_lines)


def test_appends_keyed_section_once(ctx):
    path = ctx.resolve_path("log.md")
    assert [logs.append_text_once(ctx, path, key, f"Section {key}") for key in "aba"] == [True, True, False]
    assert path.read_text() == "Section a\n<!-- a -->\n\nSection b\n<!-- b -->\n\n"


def test_text_log_rotation_keeps_full_copy_and_last_lines(ctx, monkeypatch):
    monkeypatch.setattr(logs, "ROTATE_BYTES", 10)
    path = ctx.resolve_path("log.md")
    logs.append_text(ctx, path, b"first\nsecond\n3\n")
    logs.append_text(ctx, path, b"4\n")
    assert [log_path.read_bytes() for log_path in logs.list_text_log_files(path)] == [b"3\n4\n", b"first\nsecond\n3\n"]
