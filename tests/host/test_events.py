import io
import json
import os
import tempfile
import tracemalloc
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawback.host.events import MAX_EVENT_BYTES, READ_BUFFER_BYTES, read_stream_lines
from tests.support.home import Home
from tests.support.transcripts import Transcript, read_file_turns

TRANSCRIPT = (
    Transcript()
    .add_request("One")
    .add_exec("make", "No rule", exit=2, thinking="Hm")
    .add_reply()
    .add_request("Two")
    .add_reply()
)
LINES = TRANSCRIPT.encode_lines()
VALID_JSONL = b"".join(LINES)
RECOVERED_PROBLEM, UNREADABLE_PROBLEM = (
    "lines with invalid UTF-8, a stray prefix or unusual fields recovered",
    "unreadable lines",
)
NESTING_PROBLEM = "events skipped for exceeding the limit of 64 levels of nesting"


def read_jsonl_bytes(data):
    with tempfile.TemporaryDirectory() as root:
        (path := Path(root) / "s1.jsonl").write_bytes(data)
        return read_file_turns(Home(Path(root)).create_context(), path)


@pytest.mark.parametrize(
    ("data", "problems"),
    [
        (VALID_JSONL.replace(b"\n", b"\r\n"), {}),
        (VALID_JSONL.replace(b"\n", b"\r"), {}),
        (VALID_JSONL.replace(b"\n", b"\r", 3), {}),
        (VALID_JSONL.replace(b"\n", b" " * READ_BUFFER_BYTES + b"\r\r").rstrip(), {}),
        (VALID_JSONL.replace(b"\n", b"\n\n  \n"), {}),
        (VALID_JSONL.rstrip(), {}),
        (VALID_JSONL.replace(b'[{"type": "text", "text": "Done."}]', b'"Done."'), {}),
        (b"\xef\xbb\xbf" + VALID_JSONL, {}),
        (b"stray text" + VALID_JSONL, {RECOVERED_PROBLEM: 1}),
        (b"".join([*LINES[:5], LINES[4][:70], *LINES[5:]]), {RECOVERED_PROBLEM: 1}),
        (VALID_JSONL + LINES[1][:40], {UNREADABLE_PROBLEM: 1}),
        (b"stray text\n" + VALID_JSONL, {UNREADABLE_PROBLEM: 1}),
        (b"\xff\xfe\x80\n" + VALID_JSONL, {UNREADABLE_PROBLEM: 1}),
        (b"[1]\nnull\n{}\n" + VALID_JSONL, {UNREADABLE_PROBLEM: 3}),
        (b'{"type":"custom","data":' + b"[" * 100_000 + b"\n" + VALID_JSONL, {NESTING_PROBLEM: 1}),
        (b"".join([*LINES[:3], b'{"type": "novelty"}\n', *LINES[3:]]), {"events of an unknown type": 1}),
    ],
    ids=[
        *("CRLF", "CR", "CR and LF", "CR after long lines"),
        *("empty lines", "no last line end", "string content", "byte-order mark", "text before the header"),
        *(
            "truncated line with the next appended",
            "truncated last line",
            "stray line",
            "invalid UTF-8",
            "other JSON",
            "deep",
        ),
        "unknown type",
    ],
)
def test_malformed_input_yields_same_turns_and_is_counted(data, problems):
    assert read_jsonl_bytes(data) == (read_jsonl_bytes(VALID_JSONL)[0], problems)


@given(st.lists(st.integers(0, 3 * READ_BUFFER_BYTES), min_size=1, max_size=4), st.sampled_from([b"\n", b"\r"]))
def test_yields_complete_lines_with_offsets(sizes, line_ending):
    lines = [b"x" * size + line_ending for size in sizes]
    assert list(read_stream_lines(io.BytesIO(b"".join(lines)))) == list(
        zip(accumulate([0, *map(len, lines)]), lines, strict=False)
    )


@pytest.mark.parametrize("invalid_bytes", [b"\xff", b"\\ud83d", b"\\ude00", b"\x01"])
@pytest.mark.parametrize("word", [b"One", b"make", b"No rule", b"Hm", b"completed", b"telegram"])
def test_recovers_event_with_invalid_character(word, invalid_bytes):
    turns, _ = read_jsonl_bytes(VALID_JSONL.replace(word, word + invalid_bytes + b" ", 1))
    assert [len(turn["steps"]) for turn in turns] == [3, 1]
    assert turns[0]["steps"][1]["result"].startswith("No rule")


@given(st.lists(st.tuples(st.integers(0, len(LINES)), st.binary(max_size=60) | st.text().map(str.encode)), max_size=5))
def test_skips_and_counts_invalid_lines(invalid_lines):
    lines = list(LINES)
    for index, content in invalid_lines:
        lines.insert(index, b"#" + content.translate(None, b"\r\n") + b"\n")
    assert read_jsonl_bytes(b"".join(lines)) == (
        read_jsonl_bytes(VALID_JSONL)[0],
        {UNREADABLE_PROBLEM: len(invalid_lines)} if invalid_lines else {},
    )


def iter_fields(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from iter_fields(child)


UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    1e300,
    10**40,
    "",
    "?",
    "0001-01-01T00:00:00+09:00",
    "9" * 30,
    [],
    [None],
    [[]],
    {},
    {"a": 1},
]


@settings(max_examples=600)
@given(st.data(), st.sampled_from([*map(json.dumps, UNEXPECTED_VALUES), "NaN"]))
def test_unexpected_field_value_does_not_affect_later_turn(data, value_json):
    events = json.loads(json.dumps(TRANSCRIPT.events))
    container, key = data.draw(st.sampled_from(list(iter_fields(events[:5]))))
    container[key] = "<placeholder>"
    turns, _ = read_jsonl_bytes("\n".join(map(json.dumps, events)).replace('"<placeholder>"', value_json).encode())
    assert (turns[-1]["request"], turns[-1]["answer"]) == ("Two", "Done.")


def test_accepts_millisecond_timestamps():
    turns, _ = read_jsonl_bytes(
        b'{"type":"message","timestamp":1788264000000,"message":{"role":"user","content":"Hi"}}'
    )
    assert turns[0]["started"].isoformat() == "2026-09-01T12:00:00+00:00"


def test_generated_turn_id_is_independent_of_mtime(ctx, tmp_path):
    (path := tmp_path / "bare.jsonl").write_text('{"type":"message","message":{"role":"user","content":"Hi"}}\n' * 2)
    ids_before = [turn["id"] for turn in read_file_turns(ctx, path)[0]]
    os.utime(path, (1e9, 1e9))
    assert [turn["id"] for turn in read_file_turns(ctx, path)[0]] == ids_before
    assert len(set(ids_before)) == 2


def test_skips_oversized_event_in_bounded_memory(ctx, tmp_path):
    with (path := tmp_path / "s1.jsonl").open("wb") as file:
        file.writelines([*LINES[:3], b'{"type":"custom","data":"', b"x" * MAX_EVENT_BYTES, b'"}\n', *LINES[3:]])
    expected = read_jsonl_bytes(VALID_JSONL)[0]
    tracemalloc.start()
    actual = read_file_turns(ctx, path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual == (expected, {"events skipped for exceeding 64 MB": 1})
    assert peak_bytes < MAX_EVENT_BYTES / 4


def test_accepts_number_that_overflows_float(home):
    transcript = (
        Transcript().add_request("Go").add_call("exec", {"n": 12345}, "ok", details={"exitCode": 12345}).add_reply()
    )
    (path := home.root / "s1.jsonl").write_bytes(b"".join(transcript.encode_lines()).replace(b"12345", b"1e999"))
    (turn,) = home.run_program("read-sessions", path).lines
    assert turn["steps"][0]["result"] == "ok"
