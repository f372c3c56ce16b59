"""Oversized and deeply nested input to the programs."""

import json
from compression import zstd

import pytest

from clawback.host import jsonl
from clawback.host.jsonl import UnreadableArchiveError, read_archive_lines
from tests.support.error_log import build_failing_transcript
from tests.support.transcripts import Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")


def test_sweeps_session_with_oversized_pipeline(home):
    Transcript("s0").add_request("Go").add_exec("a|" * 50_000, "syntax error", exit=2).add_reply().write_jsonl(
        home.state
    )
    build_failing_transcript().write_jsonl(home.state)
    assert {line["session"] for line in home.run_program("sweep-errors").lines} == {"s0", "s1"}


@pytest.mark.parametrize("program", ["sweep-errors", "read-sessions"])
@pytest.mark.parametrize("depth", [2000, 1_000_000])
def test_reports_nesting_limit_for_deep_arguments(home, program, depth):
    transcript = (
        Transcript().add_request("Go").add_call("notes", {"tree": "NESTED"}, "No such note", error=True).add_reply()
    )
    path = home.root / "s1.jsonl"
    path.write_bytes(b"".join(transcript.encode_lines()).replace(b'"NESTED"', b"[" * depth + b"]" * depth))
    result = home.run_program(program, path)
    assert "64 levels of nesting" in result.err
    assert "No such note" in result.out


@pytest.mark.parametrize("line_end", [b"\n", b"\r"])
def test_rejects_archive_over_line_limit(home, line_end):
    (archive_path := home.root / "s0.jsonl.zst").write_bytes(zstd.compress(line_end * 100_000_000))
    build_failing_transcript().write_file(uncompressed_path := home.root / "s1.jsonl")
    result = home.run_program("sweep-errors", archive_path, uncompressed_path, code=1)
    assert "limit of 1,000,000 lines" in result.err
    assert [line["session"] for line in result.lines] == ["s1"]


def test_rejects_archive_over_byte_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_ARCHIVE_BYTES", 2**20)
    (path := tmp_path / "s.zst").write_bytes(zstd.compress(b"x" * 2**21))
    with pytest.raises(UnreadableArchiveError, match="limit of 1 MB"):
        list(read_archive_lines(lambda: path.open("rb"), "s.zst"))


ALIAS_CHAIN = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [*a{index - 1}, *a{index - 1}]\n" for index in range(1, 40)
)


@pytest.mark.parametrize(
    ("report", "limit"),
    [("x" * 2**21, "limit of 1 MB"), ("[" * 2000, "64 levels"), (ALIAS_CHAIN, "4,000,000 characters")],
    ids=["size", "nesting", "aliases"],
)
def test_rejects_report_over_limit(home, report, limit):
    assert limit in home.run_program("sweep-errors", "--fold", "-", stdin=report, code=1).err


def test_rejects_proposals_over_stdin_limit(home):
    assert "limit of 64 MB" in home.run_program("route-proposals", "-", stdin="x" * (64 * 2**20 + 1), code=1).err


def test_opens_incident_for_failure_with_deep_arguments(home):
    request = {"event": "tool_result", "session": "agent:main:main", "owner": True, "tool": "exec"}
    request |= {"args": {"command": "make", "tree": "NESTED"}, "result": {"content": "No rule"}, "is_error": True}
    line = json.dumps(request).replace('"NESTED"', "[" * 2000 + "]" * 2000)
    result = home.run_program("runtime-gate", stdin=line + "\n")
    assert (result.lines[0]["open"], result.lines[0].get("error")) == (True, None)
    assert "64 levels of nesting" in result.err
