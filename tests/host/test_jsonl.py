import json
from datetime import timedelta

import pytest

from clawback.host.feed import Feed
from tests.support.transcripts import START, Transcript, list_requests, read_new_turns


@pytest.mark.parametrize(
    ("suffix", "default_count", "count_with_deleted"),
    [
        ("", 1, 1),
        (".reset.2026-09-01T12-00-00.000Z", 1, 1),
        (".deleted.2026-09-01T12-00-00.000Z", 0, 1),
        (".lock", 0, 0),
    ],
)
def test_selects_transcript_files_by_suffix(home, ctx, suffix, default_count, count_with_deleted):
    transcript = Transcript().add_request("One").add_reply()
    directory = transcript.write_jsonl(home.state, suffix).parent
    for sidecar in ("s1.trajectory.jsonl", "s1.checkpoint.7.jsonl"):
        transcript.write_file(directory / sidecar)
    assert len(list(Feed(ctx).iter_turns())) == default_count
    assert len(list(Feed(ctx, include_deleted=True).iter_turns())) == count_with_deleted


def test_resumes_file_renamed_by_reset(home, ctx):
    transcript = Transcript().add_request("One").add_reply()
    path = transcript.write_jsonl(home.state)
    read_new_turns(ctx)
    path.unlink()
    transcript.add_request("Two").add_reply().write_jsonl(home.state, ".reset.1")
    assert list_requests(read_new_turns(ctx)) == ["Two"]


def test_reads_new_turns_of_renamed_file_and_its_replacement(home, ctx):
    transcript = Transcript().add_request("One").add_reply()
    transcript.write_jsonl(home.state)
    read_new_turns(ctx)
    transcript.add_request("Two").add_reply().write_jsonl(home.state, ".reset.1")
    replacement = Transcript(start=START + timedelta(hours=1)).add_request("After reset").add_reply()
    replacement.events = [{**event, "id": f"{event['id']}-new"} for event in replacement.events]
    replacement.write_jsonl(home.state)
    assert {"Two", "After reset"} <= set(list_requests(read_new_turns(ctx)))
    assert Feed(ctx, cursor_name="test").is_idle()


def test_file_renamed_after_listing_is_read_by_next_run(home, ctx):
    path = Transcript().add_request("One").add_reply().write_jsonl(home.state)
    feed = Feed(ctx, cursor_name="test")
    path.rename(f"{path}.reset.1")
    assert (list(feed.iter_turns()), len(feed.read_errors)) == ([], 1)
    feed.save_cursor()
    assert list_requests(read_new_turns(ctx)) == ["One"]


@pytest.mark.parametrize("name", ["s1.jsonl", "s1-topic-7.jsonl", "s1.jsonl.reset.2"])
def test_session_id_ignores_file_suffix(home, ctx, name):
    directory = Transcript(start=START - timedelta(days=1)).write_jsonl(home.state, ".reset.1").parent
    path = Transcript().add_request("One").add_reply().write_file(directory / name)
    assert [turn.session for turn in [*Feed(ctx).iter_turns(), *Feed(ctx, [str(path)]).iter_turns()]] == ["s1", "s1"]


def test_reads_chat_type_from_sessions_json(home, ctx):
    directory = Transcript().add_request("Hi", owner=None).add_reply().write_jsonl(home.state).parent
    (directory / "sessions.json").write_text(json.dumps({"agent:main:x": {"sessionId": "s1", "chatType": "group"}}))
    (turn,) = read_new_turns(ctx)
    assert (turn.session_key, turn.chat, turn.speaker) == ("agent:main:x", "group", "other")


def test_skips_corrupt_archive_and_stays_non_idle(home, ctx):
    directory = Transcript().add_request("One").add_reply().write_jsonl(home.state).parent
    (directory / "s2.jsonl.reset.1.zst").write_bytes(b"not zstd")
    feed = Feed(ctx, cursor_name="test")
    assert list_requests(feed.iter_turns()) == ["One"]
    feed.save_cursor()
    assert "s2.jsonl.reset.1.zst is corrupt" in feed.read_errors[0]
    assert not Feed(ctx, cursor_name="test").is_idle()
