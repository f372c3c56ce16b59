import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawback.host import feed
from clawback.host.assembly import serialize_turn
from clawback.host.feed import ConversationLoader, Feed
from tests.support.home import Home
from tests.support.transcripts import START, Transcript, list_requests, open_database, read_new_turns, store_session

parametrize_store = pytest.mark.parametrize("write_transcript", [Transcript.write_jsonl, Transcript.write_sqlite])
STEP_BUILDERS = {
    "user": lambda transcript: transcript.add_request("Go on. 续"),
    "call": lambda transcript: transcript.add_exec("make", "é" * 700, exit=2),
    "reply": Transcript.add_reply,
    "reset": Transcript.add_reset,
    "custom event": lambda transcript: transcript.add_event("custom"),
}


@parametrize_store
def test_resumes_session_after_append(home, ctx, write_transcript):
    write_transcript(transcript := Transcript().add_request("One").add_reply(), home.state)
    assert list_requests(read_new_turns(ctx)) == ["One"]
    assert Feed(ctx, cursor_name="test").is_idle()
    write_transcript(transcript.add_reset().add_request("Two").add_reply(), home.state)
    assert list_requests(read_new_turns(ctx)) == ["Two"]
    assert read_new_turns(ctx) == []


def test_resuming_skips_earlier_bytes(home, ctx):
    transcript = Transcript()
    for index in range(10):
        transcript.add_request(f"Turn {index}").add_reply()
    transcript.write_jsonl(home.state)
    read_new_turns(ctx)
    path = transcript.add_request("New").add_reply().write_jsonl(home.state)
    path.write_bytes(b"#" * 500 + path.read_bytes()[500:])
    feed = Feed(ctx, cursor_name="test")
    assert [(turn.request, turn.seen) for reader in feed.iter_readers() for turn in reader] == [
        *((f"Turn {index}", True) for index in (7, 8, 9)),
        ("New", False),
    ]


@parametrize_store
def test_withholds_running_turn_until_timeout(home, write_transcript):
    write_transcript(
        transcript := Transcript().add_request("One").add_reply().add_request("Two").add_exec("sleep 9"), home.state
    )
    assert list_requests(read_new_turns(home.create_context(now=transcript.now + timedelta(minutes=29)))) == ["One"]
    assert list_requests(read_new_turns(home.create_context(now=transcript.now + timedelta(minutes=30)))) == ["Two"]


def test_yields_running_turn_of_argument_file(home):
    path = Transcript().add_request("One").add_exec("sleep 9").write_jsonl(home.state)
    assert list_requests(Feed(home.create_context(now=START), [str(path)]).iter_turns()) == ["One"]


def test_resumes_session_migrated_to_database(home, ctx):
    transcript = Transcript().add_request("One").add_reply()
    transcript.write_jsonl(home.state)
    read_new_turns(ctx)
    transcript.add_request("Two").add_reply().write_sqlite(home.state)
    assert list_requests(read_new_turns(ctx)) == ["Two"]


@parametrize_store
@pytest.mark.parametrize(
    "read_time", [START, START + timedelta(days=1)], ids=["running turns withheld", "running turns timed out"]
)
@settings(max_examples=40)
@given(
    steps=st.lists(st.sampled_from(list(STEP_BUILDERS)), max_size=25), fractions=st.lists(st.floats(0, 1), max_size=6)
)
def test_incremental_read_equals_full_read(write_transcript, read_time, steps, fractions):
    transcript = Transcript()
    for step in steps:
        STEP_BUILDERS[step](transcript)
    events, data = transcript.events, b"".join(transcript.encode_lines())
    with tempfile.TemporaryDirectory() as root:
        home, turns_by_id = Home(Path(root)), {}
        for fraction, now in [
            *((fraction, read_time) for fraction in sorted(fractions)),
            (1, START + timedelta(days=1)),
        ]:
            transcript.events = events[: 1 + int(fraction * len(events))]
            path = write_transcript(transcript, home.state)
            if write_transcript is Transcript.write_jsonl:
                path.write_bytes(data[: int(fraction * len(data))])
            for turn in read_new_turns(home.create_context(now=now)):
                assert turns_by_id.get(turn.id) != serialize_turn(turn), "an unchanged turn was yielded twice"
                turns_by_id[turn.id] = serialize_turn(turn)
        assert list(turns_by_id.values()) == [serialize_turn(turn) for turn in Feed(home.create_context()).iter_turns()]


@pytest.mark.parametrize("reset_indexes", [(), (3, 20), (3, 47), (55,)])
@pytest.mark.parametrize(("first_recent_index", "omitted_count"), [(50, 45), (5, 0), (2, 0)])
def test_since_omits_only_early_turns_of_long_session(
    home, ctx, monkeypatch, reset_indexes, first_recent_index, omitted_count
):
    monkeypatch.setattr(feed, "MIN_TRUNCATION_BYTES", 0)
    monkeypatch.setattr(feed, "RETAINED_TURN_COUNT", 5)
    transcript, inactive_seqs = Transcript(), []
    for index in range(60):
        if index in reset_indexes:
            transcript.add_reset()
        transcript.add_request(f"Step {index}.").add_call("tool", {"role": "user", "type": "reset"}, "ok").add_reply()
        inactive_seqs += [len(transcript.events), len(transcript.events) + 1]
        transcript.add_reset().add_request("On a dead branch.")
    transcript.write_sqlite(home.state, dead=inactive_seqs)
    all_turns = list(Feed(ctx).iter_turns())
    cutoff_time = all_turns[first_recent_index].started.timestamp()
    assert list(Feed(ctx).iter_turns(since=cutoff_time)) == all_turns[omitted_count:]
    assert list(Feed(ctx, cursor_name="test").iter_turns(since=cutoff_time)) == all_turns


def test_skipped_session_is_idle_until_turn_is_appended(home, ctx):
    transcript = Transcript().add_request("Old.").add_reply().write_sqlite(home.state)
    cutoff_time = transcript.advance_clock(hours=1).now.timestamp()

    def read_requests():
        feed = Feed(ctx, cursor_name="test")
        requests = [turn.request for turn in feed.iter_turns(since=cutoff_time, skip_earlier=True)]
        feed.save_cursor()
        return requests

    assert read_requests() == []
    assert Feed(ctx, cursor_name="test").is_idle()
    transcript.add_request("New.").add_reply().write_sqlite(home.state)
    assert read_requests()[-1] == "New."
    assert read_requests() == []


@parametrize_store
def test_idle_check_imports_no_heavy_module(home, ctx, write_transcript):
    write_transcript(Transcript().add_request("One").add_reply(), home.state)
    read_new_turns(ctx)
    script = """if True:
        import pickle, sys
        from clawback.host.feed import Feed
        assert Feed(pickle.load(sys.stdin.buffer), cursor_name="test").is_idle()
        print(*sys.modules)"""
    process = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(ctx), capture_output=True, check=True)
    modules = set(process.stdout.decode().split())
    assert "clawback.host.feed" in modules
    assert modules & {"pydantic", "tree_sitter", "clawback.evidence", "clawback.host.events", "clawback.turns"} == set()


@parametrize_store
def test_idle_check_lists_store_only_after_file_change(home, ctx, write_transcript, monkeypatch):
    write_transcript(transcript := Transcript().add_request("One").add_reply(), home.state)
    for path in (home.state / "agents").rglob("*"):
        os.utime(path, (START.timestamp(), START.timestamp()))
    assert list_requests(read_new_turns(ctx)) == ["One"]
    with monkeypatch.context() as patch:
        patch.setattr(feed, "list_host_sources", pytest.fail)
        assert Feed(ctx, cursor_name="test").is_idle()
    for path in (home.state / "agents").rglob("*.sqlite"):
        path.touch()  # The host also writes tables other than the transcripts.
    assert Feed(ctx, cursor_name="test").is_idle()
    write_transcript(transcript.add_request("Two").add_reply(), home.state)
    assert list_requests(read_new_turns(ctx)) == ["Two"]


def test_reads_database_in_directory_with_uri_characters(tmp_path):
    home = Home(tmp_path / "a b?c#d%41é")
    Transcript().add_request("One").add_reply().write_sqlite(home.state)
    assert list_requests(read_new_turns(home.create_context())) == ["One"]


def test_reads_commit_that_becomes_visible_after_its_log_write(home, ctx):
    """Simulate a commit that is in the WAL but not yet in the `-shm` header, by restoring the previous header."""
    transcript = Transcript().add_request("One").add_reply().write_sqlite(home.state)
    with closing(open_database(home.state)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        writer.execute("SELECT * FROM session_windows").fetchall()
        [index_path] = home.state.rglob("*-shm")
        with index_path.open("r+b", buffering=0) as index_file:
            old_header = os.pread(index_file.fileno(), 96, 0)
            transcript.add_request("Two").add_reply()
            with writer:
                store_session(writer, transcript.session, transcript.key, transcript.encode_lines(), transcript.now)
            new_header = os.pread(index_file.fileno(), 96, 0)
            os.pwrite(index_file.fileno(), old_header, 0)
            for path in index_path.parent.iterdir():
                os.utime(path, (time.time() - 1,) * 2)
            assert list_requests(read_new_turns(ctx)) == ["One"]
            os.pwrite(index_file.fileno(), new_header, 0)
            assert list_requests(read_new_turns(ctx)) == ["Two"]


def build_session_with_resets(*conversations):
    transcript = Transcript()
    for requests in conversations:
        for request in requests:
            transcript.add_request(request).add_reply()
        transcript.add_reset()
    return transcript


@pytest.mark.parametrize("write_transcript", [Transcript.write_jsonl, Transcript.write_sqlite])
def test_loader_reads_only_the_requested_conversation(home, monkeypatch, write_transcript):
    conversations = [["a1", "a2"], ["b1"], [f"c{index}" for index in range(6)], ["d1", "d2"]]
    write_transcript(build_session_with_resets(*conversations), home.state)
    (reader,) = Feed(home.create_context()).iter_readers()
    conversation_ids = list(dict.fromkeys(turn.conversation for turn in reader))
    loader = ConversationLoader(reader)
    assert list(loader.load_turns("unknown")) == []

    assembled_requests = []
    monkeypatch.setattr(feed, "adapt_turn", lambda turn, _: assembled_requests.append(turn.request))
    for conversation_id, requests in reversed([*zip(conversation_ids, conversations, strict=True)]):
        assembled_requests.clear()
        assert [turn.request for turn in loader.load_turns(conversation_id)] == requests
        assert assembled_requests == requests


def test_loader_rereads_a_rewritten_session_from_its_start(home):
    path = build_session_with_resets(["a1"], ["b1", "b2"]).write_file(home.root / "session.jsonl")
    (reader,) = Feed(home.create_context(), [str(path)]).iter_readers()
    conversation_id = list(reader)[-1].conversation
    loader = ConversationLoader(reader)
    assert len(list(loader.load_turns(conversation_id))) == 2
    path.write_bytes(path.read_bytes().replace(b"a1", b"a1" * 200))
    assert [turn.request for turn in loader.load_turns(conversation_id)] == ["b1", "b2"]
