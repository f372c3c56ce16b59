"""User-edited files in the encodings, line endings and spellings that editors and people produce."""

import json
import os
import re
import unicodedata
from datetime import timedelta
from typing import NamedTuple

import pytest

from clawback.autonomy.guidance import PLAYBOOKS
from clawback.autonomy.hypotheses import HYPOTHESES
from clawback.autonomy.trust import CALIBRATION
from clawback.config.loading import load_config
from clawback.core.logs import EVENTS
from clawback.goals.store import GOALS, read_goals
from clawback.skills.store import SKILL_PROPOSALS
from clawback.text.markdown import BLOCK_END, BLOCK_START
from clawback.watches.store import WATCHES
from tests.support.error_log import ERRORS_PAGE
from tests.support.fault_cases_initiative import list_messages, prepare_watch_addition
from tests.support.fault_cases_learning import list_lessons, prepare_sweep
from tests.support.fault_environment import has_failed
from tests.support.home import NOW, Command
from tests.support.transcripts import Transcript


class EditedFile(NamedTuple):
    relative_path: str
    text: str
    command: Command
    get_result: object = lambda environment, result: result.out
    caseless_words: tuple[str, ...] = ()  # the words whose letter case must not matter


def dump_indented(value):
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def list_agents_file_lines(environment, _result):
    text = (environment.workspace / "AGENTS.md").read_bytes().decode("utf-8-sig", "surrogateescape")
    return [line.strip() for line in text.splitlines() if line.strip()]


TRANSCRIPT = (
    Transcript()
    .add_request("Book the café.")
    .add_exec("python go.py", "python: command not found", 127)
    .add_reply("Voilà.")
)
TRUST = {"domain": "café", "action_class": "café/action", "tier": "act", "confidence": 0.85}
SKILL = {"section": "travel", "content": "Book the café early.", "status": "active", "helpful": 3}
DAY = "2026-03-25"
GOAL = {"id": "g", "description": "Open the café", "status": "active", "created_at": DAY, "updated_at": DAY}
WATCH = {"id": "w", "name": "café", "delta_policy": {"kind": "above", "threshold": 5}, "created_at": DAY}
HYPOTHESIS = {"id": "h", "text": "The café is full", "status": "supported", "first_seen": DAY, "last_seen": DAY}
PROPOSAL = {"id": "p", "name": "café", "status": "building", "created_at": DAY, "updated_at": DAY}
# By user-edited list: a valid entry, and the field to set to an invalid value.
LISTS = {
    GOALS: (GOAL | {"todos": [{"id": "t", "text": "Paint", "status": "done", "added_at": DAY}]}, "status"),
    WATCHES: (WATCH | {"readings": [{"at": DAY, "value": 4}]}, "cadence_hours"),
    HYPOTHESES: (HYPOTHESIS | {"evidence": [{"at": DAY, "verdict": "fine"}]}, "first_seen"),
    SKILL_PROPOSALS: (PROPOSAL, "status"),
    PLAYBOOKS: ({"id": "b", "title": "café", "instruction": "Count the cups.", "added_at": DAY}, "added_at"),
    CALIBRATION: (TRUST | {"last_calibrated": DAY, "offered_at": DAY}, "confirmed_count"),
}
FILES = {
    "transcript": EditedFile(
        "chat.jsonl",
        b"".join(TRANSCRIPT.encode_lines()).decode(),
        Command("read-sessions", ".openclaw/workspace/chat.jsonl"),
    ),
    "config": EditedFile(
        "../clawback.json",
        dump_indented(
            {"autonomy": {"defaultTier": "ask", "domainFloors": {"café": "ask"}}, "digest": {"day": "monday"}}
        ),
        Command("clawback", "trust", "set", "café", "act"),
        lambda environment, result: (result.out, load_config(environment.ctx).model_dump_json()),
        ("ask", "monday", "café"),
    ),
    "calibration": EditedFile(
        "sapience/calibration.json",
        dump_indented([TRUST | {"last_calibrated": "2026-03-25"}]),
        Command("clawback", "trust"),
        caseless_words=("act", "café"),
    ),
    "skillbook": EditedFile(
        "skills/kayba-ace/ace_skillbook.json",
        dump_indented({"skills": {"travel-00001": SKILL | {"created_at": "2026-03-25"}}}),
        Command("clawback", "lessons", "add", "Pack light."),
        lambda environment, _: list_lessons(environment),
        ("active",),
    ),
    "log": EditedFile(
        ".learnings/ERRORS.md",
        ERRORS_PAGE.replace("The upload", "The café upload"),
        Command("sweep-errors", "--list"),
        caseless_words=("Status", "pending", "Priority", "medium", "Summary", "Last-Seen", "upload_stalls"),
    ),
    "AGENTS.md": EditedFile(
        "AGENTS.md",
        f"{BLOCK_START}\nOld.\n{BLOCK_END}\n\nMeet at the café.\n",
        Command("clawback", "lessons", "add", "Pack light.", "--public"),
        list_agents_file_lines,
    ),
    "inbox": EditedFile(
        "goals/inbox.md",
        "# Goals\n\n- Open the café\n- [x] Learn Portuguese\n- Run a marathon\n",
        Command("track-goals"),
        lambda environment, _: [goal.description for goal in read_goals(environment.ctx)],
        ("x",),
    ),
}
SAVE_VARIANTS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "spaces and empty lines": lambda text: (text.replace("\n", " \n") + "\n\n").encode(),
    "NFD": lambda text: unicodedata.normalize("NFD", text).encode(),
}
DATES = ["25/03/2026", "3/25/2026", "25.03.2026", "2026/03/25", "25 Mar 2026", "March 25, 2026", "2026-03-25t00:00z"]


@pytest.fixture
def read_variant(environment):
    snapshot = environment.take_snapshot()

    def read_variant(file, data):
        environment.restore_snapshot(snapshot)
        (path := environment.workspace / file.relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (10**9, 10**9))  # An old mtime, so that an unterminated last line is parsed.
        result = environment.run_command(file.command)
        if has_failed(result) or "Warning" in result.err:
            return result.err
        return unicodedata.normalize("NFC", repr(file.get_result(environment, result)))

    return read_variant


@pytest.mark.parametrize("name", FILES)
def test_variants_give_same_result_as_clean_file(read_variant, name):
    file = FILES[name]
    variants = {variant_name: encode_variant(file.text) for variant_name, encode_variant in SAVE_VARIANTS.items()}
    variants |= {word: re.sub(rf"\b{word}\b", word.upper(), file.text).encode() for word in file.caseless_words}
    variants |= {date: file.text.replace("2026-03-25", date).encode() for date in DATES if "2026-03-25" in file.text}
    expected = read_variant(file, file.text.encode())
    assert "café" in expected
    assert {
        variant_name: result
        for variant_name, data in variants.items()
        if (result := read_variant(file, data)) != expected
    } == {}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_other_encoding_is_read_or_reported(read_variant, name, encoding):
    file = FILES[name]
    result = read_variant(file, file.text.encode(encoding))
    is_preserved = name == "AGENTS.md" and "caf\\udce9" in result  # Bytes outside Clawback's block are preserved.
    assert (
        is_preserved or result == read_variant(file, file.text.encode()) or re.search("UTF-8|broken characters", result)
    )


@pytest.mark.parametrize("name", ["calibration", "log"])
def test_reports_ambiguous_date(read_variant, name):
    assert "'03/04/2026'" in read_variant(FILES[name], FILES[name].text.replace("2026-03-25", "03/04/2026").encode())


def test_preserves_bytes_of_non_utf8_error_log(environment):
    environment.run_checked(prepare_sweep(environment, "alder"))
    path, user_bytes = environment.workspace / ".learnings/ERRORS.md", FILES["log"].text.encode("cp1252")
    path.write_bytes(user_bytes + path.read_bytes().replace(b"alder: command", b"\xe9 alder: command"))
    for command in [
        prepare_sweep(environment, "birch"),
        Command("ace-learn"),
        Command("dream-run"),
        Command("clawback", "report"),
    ]:
        environment.run_checked(command)
    assert path.read_bytes().startswith(user_bytes) and b"birch" in path.read_bytes()


parametrize_lists = pytest.mark.parametrize("file", LISTS, ids=lambda file: file.relative_path)


def save_list(ctx, file, data):
    (path := file.get_path(ctx)).parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


@parametrize_lists
def test_list_variants_parse_like_clean_list(ctx, capsys, file):
    def parse_list(data):
        save_list(ctx, file, data)
        return unicodedata.normalize(
            "NFC", file.read_state(ctx).model_dump_json(exclude={"__all__": {"last_calibrated"}})
        )

    entry = LISTS[file][0]
    text = dump_indented([entry])
    variants = {variant_name: encode_variant(text) for variant_name, encode_variant in SAVE_VARIANTS.items()} | {
        "UTF-16": text.encode("utf-16")
    }
    variants |= {date: text.replace(DAY, date).encode() for date in [*DATES, "20260325"]}
    variants["a number"] = text.replace(f'"{DAY}"', "20260325").encode() if file != CALIBRATION else text.encode()
    variants["empty rows"] = dump_indented(
        [{}, entry, None, dict.fromkeys(entry, "") if file in (GOALS, WATCHES) else ""]
    ).encode()
    variants["capitals"] = re.sub(
        '"(active|done|above|supported|building|act|status)"', lambda match: match[0].upper(), text
    ).encode()
    expected = parse_list(text.encode())
    assert "café" in expected
    assert {
        variant_name: result for variant_name, data in variants.items() if (result := parse_list(data)) != expected
    } == {}
    assert capsys.readouterr().err == ""


@parametrize_lists
def test_invalid_entry_is_reported_preserved_and_skipped(ctx, capsys, file):
    valid_entry, field = LISTS[file]
    invalid_entry = valid_entry | {field: "03/04/2026"}
    path = save_list(ctx, file, dump_indented([valid_entry, invalid_entry, valid_entry]).encode())
    with file.edit_state(ctx) as entries:
        assert len(entries.root) == 2
        entries.root.pop()
    assert len(file.read_state(ctx).root) == 1
    assert json.loads(path.read_text())[1:] == [invalid_entry]
    [warning] = capsys.readouterr().err.splitlines()
    assert all(
        substring in warning for substring in (f"{path}: entry 2 (", "café", f"Its {field} '03/04/2026' should be")
    )
    assert [event.type for event in EVENTS.read_records(ctx)] == ["entry_unreadable"]


def test_notifies_owner_once_of_invalid_entry(environment):
    environment.run_checked(prepare_watch_addition(environment, "alder"))
    environment.run_checked(Command("drain-deliveries"))
    path = WATCHES.get_path(environment.ctx)
    path.write_text(dump_indented([WATCH | {"delta_policy": {"kind": "abve"}}, *json.loads(path.read_text())]))
    assert [
        line["name"] for line in environment.run_checked(Command("check-watches", now=NOW + timedelta(days=1))).lines
    ] == ["alder"]
    for argv in (["drain-deliveries"], ["check-watches", "list"], ["drain-deliveries"]):
        environment.run_checked(Command(*argv))
    [notice] = [text for kind, text in list_messages(environment) if kind == "notice"]
    assert "entry 1 ('café') is invalid and was skipped. Its delta_policy.kind 'abve' should be" in notice
