import pytest

from tests.support.transcripts import Transcript, open_database


def build_transcript():
    return (
        Transcript()
        .add_request("One")
        .add_exec("make", "No rule", exit=2)
        .add_reply()
        .advance_clock(hours=5)
        .add_request("Two")
        .add_reply()
    )


def test_prints_all_turns_on_every_run_and_writes_nothing(home):
    build_transcript().write_sqlite(home.state)
    first_result = home.run_program("read-sessions")
    assert [turn["request"] for turn in first_result.lines] == ["One", "Two"]
    assert first_result.err == "Read 2 turns of 1 conversation.\n"
    assert home.run_program("read-sessions") == first_result
    assert home.read_files() == {}


def test_since_filters_turns(home):
    build_transcript().write_sqlite(home.state)
    assert [turn["request"] for turn in home.run_program("read-sessions", "--since", "2026-09-01T13:00").lines] == [
        "Two"
    ]


def test_reads_files_and_own_output_without_state_dir(home):
    path = build_transcript().write_file(home.root / "talk.jsonl")
    stdout = home.run_program("read-sessions", path, "--state-dir", home.root / "none").out
    assert stdout.count("\n") == 2
    assert home.run_program("read-sessions", "-", stdin=stdout).out == stdout
    assert home.run_program("read-sessions", "-", stdin=path.read_text()).out == stdout


def test_deleted_session_requires_include_deleted(home):
    build_transcript().write_jsonl(home.state, ".deleted.1")
    assert home.run_program("read-sessions").lines == []
    assert len(home.run_program("read-sessions", "--include-deleted").lines) == 2


def test_redacts_secrets_in_all_fields(home):
    secret = "DB_PASSWORD=hunter2hunter2"
    Transcript().add_request(secret).add_exec(secret, secret, thinking=secret).add_reply(secret).write_jsonl(home.state)
    stdout = home.run_program("read-sessions").out
    assert "DB_PASSWORD" in stdout
    assert "hunter2" not in stdout


def test_counts_invalid_lines_on_stderr(home):
    path = build_transcript().write_jsonl(home.state)
    path.write_bytes(b"junk\n" + path.read_bytes())
    assert "unreadable lines: 1" in home.run_program("read-sessions").err


def test_error_names_missing_state_dir(home):
    assert (
        f"no OpenClaw state directory at {home.root}/none"
        in home.run_program("read-sessions", "--state-dir", "none", code=1).err
    )


def test_unknown_agent_error_lists_other_agents(home):
    build_transcript().write_jsonl(home.state, agent="work")
    assert "--agent can be work" in home.run_program("read-sessions", code=1).err


@pytest.mark.parametrize("store_type", ["jsonl", "sqlite"])
def test_reports_empty_store(home, store_type):
    if store_type == "jsonl":
        (home.state / "agents/main/sessions").mkdir(parents=True)
    else:
        open_database(home.state).close()
    assert f"no transcripts in {home.state}/agents/main" in home.run_program("read-sessions").err


def test_error_names_invalid_database(home):
    (path := home.state / "agents/main/agent/openclaw-agent.sqlite").parent.mkdir(parents=True)
    path.write_text("not a database, " * 100)
    assert f"Cannot read {path}" in home.run_program("read-sessions", code=1).err


def test_error_names_missing_file(home):
    assert "No such transcript: gone.jsonl" in home.run_program("read-sessions", "gone.jsonl", code=1).err
