import json
import sqlite3
from compression import zstd
from contextlib import closing

import pytest

from clawback.core.errors import ClawbackError
from clawback.host.feed import Feed
from tests.support.transcripts import Transcript, list_requests, open_database, read_new_turns, store_session


def build_two_turn_transcript(session="s1"):
    return Transcript(session).add_request("One").add_reply().add_request("Two").add_reply()


def execute_sql(home, statement, *values):
    with closing(open_database(home.state)) as database, database:
        database.execute(statement, values)


def test_reads_compressed_rows(home, ctx):
    Transcript().add_request("Go.").add_exec("cat big", "line\n" * 3000).add_reply().write_sqlite(home.state)
    assert read_new_turns(ctx)[0].calls[0].output == "line\n" * 3000


def test_reads_during_write_transaction_without_modifying_files(home, ctx):
    with closing(open_database(home.state)) as host_connection:
        with host_connection:
            store_session(host_connection, "s1", "agent:main:main", build_two_turn_transcript().encode_lines())
        store_session(
            host_connection, "s2", "agent:main:other", build_two_turn_transcript("s2").encode_lines()
        )  # not committed
        files = [path for path in home.state.glob("agents/main/agent/*") if not path.name.endswith("-shm")]
        contents_before = [path.read_bytes() for path in files]
        assert [turn.session for turn in read_new_turns(ctx)] == ["s1", "s1"]
        assert contents_before and [path.read_bytes() for path in files] == contents_before


def test_reads_only_session_tables(home, ctx, monkeypatch):
    build_two_turn_transcript().write_sqlite(home.state)
    execute_sql(home, "CREATE TABLE auth_profile_store (secret)")
    tables, connect = set(), sqlite3.connect

    def connect_with_authorizer(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_authorizer(lambda action, table, *_: (action == sqlite3.SQLITE_READ and tables.add(table)) or 0)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_authorizer)
    read_new_turns(ctx)
    assert "transcript_events" in tables
    assert all(table.startswith(("transcript_", "session_", "pragma_", "sqlite_")) for table in tables)


def test_omits_inactive_branch(home, ctx):
    build_two_turn_transcript().add_request("Three").add_reply().write_sqlite(home.state, dead={3, 4})
    assert list_requests(read_new_turns(ctx)) == ["One", "Three"]


@pytest.mark.parametrize("reads_before_rewind", [False, True])
def test_yields_turns_copied_by_rewind_once(home, ctx, reads_before_rewind):
    transcript = build_two_turn_transcript().write_sqlite(home.state)
    turns = read_new_turns(ctx) if reads_before_rewind else []
    transcript.session = "s2"
    transcript.add_event("leaf", targetId="s1-2").add_request("Again").add_reply().write_sqlite(
        home.state, dead={3, 4, 5}, previous="s1"
    )
    assert list_requests(turns + read_new_turns(ctx)) == ["One", "Two", "Again"]


def test_rewritten_session_yields_only_new_turns(home, ctx):
    transcript = build_two_turn_transcript().write_sqlite(home.state)
    read_new_turns(ctx)
    transcript.add_request("Three").add_reply()
    del transcript.events[1:3]
    transcript.write_sqlite(home.state, generation="g2")
    assert list_requests(read_new_turns(ctx)) == ["Three"]


def test_deleted_session_requires_include_deleted(home, ctx):
    blob = zstd.compress(b"".join(build_two_turn_transcript().encode_lines()))
    execute_sql(home, "INSERT INTO session_transcript_archives VALUES ('s1', 'k', 'deleted', 'zstd', ?, 'a', 1)", blob)
    assert read_new_turns(ctx) == []
    assert list_requests(read_new_turns(ctx, include_deleted=True)) == ["One", "Two"]


@pytest.mark.parametrize("is_file_archive", [False, True])
def test_resumes_session_moved_to_cold_storage(home, ctx, is_file_archive):
    transcript = Transcript().add_request("One").add_reply().write_sqlite(home.state)
    read_new_turns(ctx)
    lines = transcript.add_request("Dead").add_reply().add_request("Two").add_reply().encode_lines()
    rows = [{"kind": "event", "row": {"seq": seq, "event_json": line.decode()}} for seq, line in enumerate(lines)]
    rows += [{"kind": "active", "row": {"event_seq": seq}} for seq in (1, 2, 5, 6)]
    blob = zstd.compress("\n".join(map(json.dumps, rows)).encode())
    if is_file_archive:
        (directory := home.state / "agents/main/sessions/cold").mkdir(parents=True)
        (directory / "a.jsonl.zst").write_bytes(blob)
    execute_sql(home, "DELETE FROM transcript_events")
    execute_sql(
        home,
        "INSERT INTO session_transcript_cold_archives VALUES ('s1', 'a.jsonl.zst', ?)",
        None if is_file_archive else blob,
    )
    assert list_requests(read_new_turns(ctx)) == ["Two"]


def test_skips_and_counts_corrupt_row(home, ctx):
    build_two_turn_transcript().write_sqlite(home.state)
    execute_sql(home, "UPDATE transcript_events SET event_json = NULL, event_zstd = x'28b52ffd00' WHERE seq = 2")
    feed = Feed(ctx)
    assert [turn.answer for turn in feed.iter_turns()] == ["", "Done."]
    assert feed.problems == {"unreadable lines": 1}


def test_accepts_newer_schema_with_required_columns(home, ctx):
    build_two_turn_transcript().write_sqlite(home.state)
    execute_sql(home, "ALTER TABLE session_windows DROP COLUMN spawned_by")
    execute_sql(home, "ALTER TABLE transcript_events ADD COLUMN novelty")
    execute_sql(home, "PRAGMA user_version = 99")
    assert list_requests(read_new_turns(ctx)) == ["One", "Two"]


def test_unknown_schema_error_names_missing_column(home, ctx):
    execute_sql(home, "ALTER TABLE transcript_events RENAME COLUMN event_json TO body")
    with pytest.raises(
        ClawbackError, match=r"openclaw-agent\.sqlite has an unknown schema.*transcript_events\.event_json"
    ):
        read_new_turns(ctx)


def test_skips_clawback_sessions(home, ctx):
    Transcript("s1", "agent:main:clawback-think").add_request("Internal").add_reply().write_sqlite(home.state)
    Transcript("s2").add_request("From the owner").add_reply().write_sqlite(home.state)
    assert list_requests(read_new_turns(ctx)) == ["From the owner"]
