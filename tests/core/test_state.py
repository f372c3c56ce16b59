import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import RootModel

from clawback.core.errors import ClawbackError
from clawback.core.logs import EVENTS, record_event
from clawback.core.state import StateFile
from tests.support.samples import COUNTER, Counter


class Names(RootModel[list[str]]):
    root: list[str] = []


NAMES = StateFile("names.json", Names, hand_edited=True)


def increment_counter(ctx):
    with COUNTER.edit_state(ctx) as counter:
        counter.value += 1


def test_concurrent_writers_preserve_all_updates_in_private_directory(ctx):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment_counter, [ctx] * 40))
    assert COUNTER.read_state(ctx).value == 40
    assert (ctx.private_dir.stat().st_mode & 0o777, (ctx.private_dir / ".gitignore").read_text()) == (0o700, "*\n")


@pytest.mark.parametrize("content", [b"", b'{"value": 1', b"\xff\xfe", b"[]", b'{"value": "x"}'])
def test_restores_last_good_copy_and_backs_up_corrupt_file(ctx, capsys, content):
    increment_counter(ctx)
    COUNTER.get_path(ctx).write_bytes(content)
    increment_counter(ctx)
    assert COUNTER.read_state(ctx).value == 2
    assert [path.read_bytes() for path in ctx.private_dir.glob("counter.json.corrupt-*")] == [content]
    assert "last good copy" in capsys.readouterr().err
    assert [event.type for event in EVENTS.read_records(ctx)] == ["state_recovered"]


def test_rejects_newer_file_without_modifying_it(home, ctx):
    increment_counter(ctx)
    COUNTER.get_path(ctx).write_text('{"value": {"of": "another shape"}, "format": 2}')
    original_files = home.read_files()
    with pytest.raises(ClawbackError, match="format 2"):
        increment_counter(ctx)
    assert home.read_files() == original_files


def test_full_disk_preserves_old_content_and_reports_path(home, ctx, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    increment_counter(ctx)
    record_event(ctx, "first")
    original_files = home.read_files()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"counter\.json"):
        increment_counter(ctx)
    with pytest.raises(OSError, match=r"events\.jsonl"):
        EVENTS.append_records(ctx, *EVENTS.read_records(ctx))
    assert home.read_files() == original_files


def test_dry_run_writes_nothing(home):
    increment_counter(ctx := home.create_context(dry_run=True))
    record_event(ctx, "nothing")
    assert list(home.workspace.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_hand_edited_json5_in_any_encoding(ctx, encoding):
    NAMES.get_path(ctx).write_text("[ // mine\r\n 'Zoë',\r\n]", encoding=encoding)
    assert NAMES.read_state(ctx).root == ["Zoë"]


def test_unsynced_write_skips_fsync_and_last_good_copy(ctx, monkeypatch):
    increment_counter(ctx)
    monkeypatch.setattr(os, "fsync", pytest.fail)
    COUNTER.write_state(ctx, Counter(value=5), sync=False)
    assert COUNTER.read_state(ctx).value == 5
    assert [COUNTER.decode_state(path.read_bytes()).value for path in ctx.private_dir.glob("last-good/*")] == [1]
