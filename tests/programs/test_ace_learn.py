"""End-to-end tests of `ace-learn` with a scripted model."""

import json
import os
import re
import signal
import time
from datetime import timedelta

import pytest

from clawback.lessons.pipeline import LearningRun
from clawback.model.budget import charge_tokens
from tests.support.home import NOW
from tests.support.model import ScriptedModel, build_delayed_answer, build_failing_answer
from tests.support.transcripts import START, Transcript

pytestmark = pytest.mark.usefixtures("use_fork_server")

RULE = "Never book flights before noon."
ANSWER = {"lessons": [{"kind": "rule", "text": RULE, "lines": [1], "quote": RULE}]}
SMALL_WINDOW = {"windowChars": 4000}


def build_failing_transcript(name, transcript=None, days=0):
    """Add a failing turn, whose request length requires a separate model call with `SMALL_WINDOW`."""
    transcript = transcript or Transcript(name, start=START + timedelta(days=days))
    return (
        transcript.add_request(f"Run {name}.{' Take care.' * 200}")
        .add_exec(f"./{name}", f"trouble in <{name}>", 3)
        .add_reply()
    )


def write_sessions(home, *names):
    """Write a session for each of `names`, oldest first."""
    for session_index, name in enumerate(names):
        build_failing_transcript(name, days=session_index / 1000).write_jsonl(home.state)


def list_sent_sessions(model):
    return [
        name
        for prompt in model.prompts
        for name in re.findall(r"(?s)Take care\.\n.{0,80}?trouble in <(\w+)>", re.sub(r"earlier request.*", "", prompt))
    ]


def read_processed_list(home):
    path = home.workspace / "skills/kayba-ace/ace_processed.txt"
    return path.read_text().split() if path.exists() else []


def test_batches_short_conversations_and_reads_them_once(home):
    model = ScriptedModel(home, ANSWER)
    Transcript("rule").add_request(RULE).add_reply().write_jsonl(home.state)
    Transcript("talk", start=START + timedelta(hours=1)).add_request("Hello").add_reply("Hi").write_jsonl(home.state)
    (home.state / "agents/main/sessions/empty.jsonl").write_text("not a transcript\n")
    result = home.run_program("ace-learn")
    assert result.lines == [{"op": "add", "id": "rule-00001", "text": RULE}]
    assert "Estimate: 1 model call" in result.err
    assert "3 found, 0 already done, 2 processed, 1 skipped" in result.err
    assert "0 before, 1 added, 1 now" in result.err
    assert read_processed_list(home) == ["rule.jsonl", "talk.jsonl"]
    assert home.run_program("ace-learn").err == "There is nothing new to learn from.\n"
    assert home.run_program("ace-learn", "--scheduled").lines == []
    assert len(model.calls) == 1


def test_idle_run_does_not_import_pydantic(home):
    write_sessions(home, "a")
    for _ in range(2):
        home.run_program("ace-learn")
        imports = home.run_program("ace-learn", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
        assert "clawback.interface.command" in imports and "pydantic" not in imports
        ScriptedModel(home)


@pytest.mark.parametrize("write_method", ["write_jsonl", "write_sqlite"])
def test_sends_only_new_turns_of_session(home, write_method):
    model, transcript = ScriptedModel(home), build_failing_transcript("a")
    getattr(transcript, write_method)(home.state)
    home.run_program("ace-learn")
    getattr(build_failing_transcript("b", transcript), write_method)(home.state)
    home.run_program("ace-learn")
    assert list_sent_sessions(model) == ["a", "b"]


def test_leaves_sessions_unread_without_model(home):
    write_sessions(home, "a")
    assert "No model is set up" in home.run_program("ace-learn").err
    assert "provider" in home.run_program("ace-learn", env={"ACE_MODEL": "nobody/nothing"}, code=1).err
    model = ScriptedModel(home)
    home.run_program("ace-learn", "--no-model")
    assert (model.calls, read_processed_list(home)) == ([], [])
    home.run_program("ace-learn")
    assert list_sent_sessions(model) == ["a"]


def test_dry_run_prints_estimate_and_writes_nothing(home):
    model = ScriptedModel(home)
    write_sessions(home, "a", "b")
    assert "Estimate: 1 model call for 2 sessions" in home.run_program("ace-learn", "--dry-run", "--reprocess").err
    assert (model.calls, home.read_files()) == ([], {})


def test_reads_turns_in_chronological_order(home):
    model, main_transcript = ScriptedModel(home, **SMALL_WINDOW), build_failing_transcript("old", days=-9)
    build_failing_transcript("middle", days=-5).write_jsonl(home.state)
    build_failing_transcript("new", main_transcript.advance_clock(days=8).add_reset()).write_jsonl(home.state)
    home.run_program("ace-learn")
    assert list_sent_sessions(model) == ["old", "middle", "new"]


def test_scheduled_run_skips_old_history(home):
    model = ScriptedModel(home)
    (home.state / "clawback").mkdir()
    (home.state / "clawback/install.json").write_text(json.dumps({"installed_at": START.isoformat()}))
    build_failing_transcript("recent", build_failing_transcript("old", days=-8).advance_clock(days=2)).write_jsonl(
        home.state
    )
    home.run_program("ace-learn", "--scheduled", now=NOW + timedelta(days=30))
    assert (list_sent_sessions(model), read_processed_list(home)) == (["recent"], [])
    home.run_program("ace-learn")
    assert (list_sent_sessions(model), read_processed_list(home)) == (["recent", "old"], ["old.jsonl"])


def test_thorough_run_sends_each_turn_once(home):
    model = ScriptedModel(home)
    build_failing_transcript("a").add_request("Hello").add_reply("Greetings").write_jsonl(home.state)
    for options in (["--thorough"], ["--thorough"], ["--retry"]):
        home.run_program("ace-learn", *options)
    assert list_sent_sessions(model) == ["a"]
    assert "Greetings" in model.prompts[0]


def test_stops_at_budget_and_resumes_next_day(home):
    model = ScriptedModel(home, dailyTokens=7000)
    write_sessions(home, *"abcde")
    result = home.run_program("ace-learn")
    assert 0 < len(model.calls) < 5
    assert f"Left for a later run: {5 - len(model.calls)} model call" in result.err
    assert len(read_processed_list(home)) == len(model.calls)
    assert "e" in list_sent_sessions(model)  # a backlog does not delay the newest conversation
    for day_offset in (1, 2):
        home.run_program("ace-learn", now=NOW + timedelta(days=day_offset))
    assert sorted(list_sent_sessions(model)) == list("abcde")


def test_scheduled_run_reserves_budget(home):
    model = ScriptedModel(home, dailyTokens=60_000, **SMALL_WINDOW)
    write_sessions(home, *(f"s{session_index}" for session_index in range(60)))
    home.run_program("ace-learn", "--scheduled")
    scheduled_call_count = len(model.calls)
    home.run_program("ace-learn")
    assert len(model.calls) >= scheduled_call_count + 2


@pytest.mark.parametrize(
    ("answer", "expected_error"),
    [
        (build_failing_answer("401 invalid API key"), "rejected key"),
        (build_failing_answer("rate limit exceeded"), "rate limit"),
        (build_delayed_answer(60), "timed out"),
        ("I would rather chat.", "cannot be used"),
    ],
)
def test_reports_model_failure_and_keeps_sessions_unread(home, answer, expected_error):
    model = ScriptedModel(home, answer, retries=0, timeoutSeconds=0.5 if expected_error == "timed out" else 60)
    write_sessions(home, "a", "b")
    for _ in range(3):
        assert expected_error in home.run_program("ace-learn", code=1).err
    assert (list_sent_sessions(model), read_processed_list(home)) == (["a", "b"] * 3, [])
    home.write_config(model.add_rule("", {}).build_settings(timeoutSeconds=60))
    home.run_program("ace-learn")
    assert read_processed_list(home) == ["a.jsonl", "b.jsonl"]


def test_skips_repeatedly_failing_turn_until_retry(home):
    model = ScriptedModel(home, retries=0).add_rule("trouble in <poison>", build_failing_answer())
    build_failing_transcript("poison", build_failing_transcript("neighbour", days=0.5)).write_jsonl(home.state)
    write_sessions(home, "other")
    assert "stays unread" in home.run_program("ace-learn", code=1).err
    home.run_program("ace-learn", code=1)
    assert read_processed_list(home) == ["other.jsonl"]
    assert re.search("neighbour-5 of conversation neighbour.*is skipped", home.run_program("ace-learn", code=1).err)
    home.run_program("ace-learn")
    assert [list_sent_sessions(model).count(name) for name in ("other", "neighbour", "poison")] == [2, 3, 3]
    model.add_rule("trouble in <poison>", {})
    home.run_program("ace-learn", "--retry")
    assert [list_sent_sessions(model).count(name) for name in ("other", "neighbour", "poison")] == [2, 3, 4]


def test_splits_long_message_and_resends_only_failed_part(home):
    model = ScriptedModel(home, retries=0, **SMALL_WINDOW).add_rule(" row 1500\n", build_failing_answer(), {})
    Transcript().add_request("".join(f"row {row_index}\n" for row_index in range(3000))).add_reply().write_jsonl(
        home.state
    )
    home.run_program("ace-learn", code=1)
    assert re.findall(r"row (\d+)", "".join(model.prompts)) == list(map(str, range(3000)))
    call_count = len(model.calls)
    home.run_program("ace-learn")
    assert len(model.calls) == call_count + 1
    assert read_processed_list(home) == ["s1.jsonl"]


def test_splits_batch_after_truncated_answer(home):
    model = ScriptedModel(home).add_rule("for <a>", '{"lessons": [{"text": "Never boo', {})
    Transcript().add_request("Book for <a>").add_reply().add_request("Book for <b>").add_reply().write_jsonl(home.state)
    home.run_program("ace-learn")
    assert [re.findall(r"OWNER: Book for <(.)>", prompt) for prompt in model.prompts] == [["a", "b"], ["a"], ["b"]]


@pytest.mark.parametrize("options", [[], ["--reprocess"]])
def test_repeats_only_interrupted_call_after_sigkill(home, options):
    model = ScriptedModel(home, **SMALL_WINDOW)
    write_sessions(home, *"abcd")
    if options:
        home.run_program("ace-learn")
    start_index = len(model.calls)
    model.add_rule("trouble in <c>", build_delayed_answer(10), {})
    with home.start_program("ace-learn", *options) as process:
        while "c" not in list_sent_sessions(model)[start_index:]:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
        process.communicate()
    home.run_program("ace-learn")
    assert "".join(list_sent_sessions(model)[start_index:]) == "abccd"
    assert len(read_processed_list(home)) == 4


def test_concurrent_calls_read_each_turn_once(home):
    model = ScriptedModel(home, concurrency=3, **SMALL_WINDOW)
    write_sessions(home, *"abcde")
    home.run_program("ace-learn")
    assert sorted(list_sent_sessions(model)) == list("abcde")


def test_scheduled_run_waits_for_inactivity_timeout(home):
    model, transcript = ScriptedModel(home), build_failing_transcript("a")
    transcript.write_sqlite(home.state)
    home.run_program("ace-learn", "--scheduled", now=transcript.now + timedelta(minutes=1))
    assert model.calls == []
    home.run_program("ace-learn", "--scheduled", now=transcript.now + timedelta(minutes=4))
    assert list_sent_sessions(model) == ["a"]


def test_reads_active_conversation_after_max_delay(home):
    model, transcript = ScriptedModel(home), build_failing_transcript("a")
    build_failing_transcript("b", transcript.advance_clock(minutes=31)).write_sqlite(home.state)
    home.run_program("ace-learn", "--scheduled", now=transcript.now)
    assert list_sent_sessions(model) == ["a", "b"]


def write_job_runs(home, run_count, add_calls, start_index=0):
    for index in range(start_index, start_index + run_count):
        transcript = Transcript(f"job{index}", "agent:main:cron:backup", START + timedelta(minutes=index))
        add_calls(transcript.add_request("Run the backup.", machine="cron")).add_reply("NO_REPLY").write_sqlite(
            home.state
        )


def test_skips_job_failure_that_has_fix(home):
    model, error = ScriptedModel(home), "/bin/bash: line 1: ./backup.sh: Permission denied"
    write_job_runs(
        home, 20, lambda transcript: transcript.add_exec("./backup.sh", error, 126).add_exec("bash backup.sh", "saved")
    )
    assert [line["op"] for line in home.run_program("ace-learn").lines] == ["add"]
    assert model.calls == []


@pytest.mark.parametrize(
    "add_calls",
    [
        lambda transcript: (
            transcript.add_exec("vault sync", "archive is offline", 3)
            .add_exec("vault mount", "ok")
            .add_exec("vault sync", "ok")
        ),
        lambda transcript: (
            transcript.add_exec("lpstat -p", "HP_2")
            .add_exec("lpoptions -d HP_2")
            .add_exec("lp -d HP_2 list.txt", "queued")
        ),
    ],
)
def test_reads_repeating_job_once(home, add_calls):
    model = ScriptedModel(home)
    for start_index in (0, 5):
        write_job_runs(home, 5, add_calls, start_index)
        home.run_program("ace-learn")
    assert [prompt.count("scheduled job:") for prompt in model.prompts] == [1]


def test_tracks_file_input_separately_from_host_store(home):
    model = ScriptedModel(home)
    path = build_failing_transcript("a").write_jsonl(home.state)
    for _ in range(2):
        home.run_program("ace-learn", path)
    assert (list_sent_sessions(model), read_processed_list(home)) == (["a"], [])
    home.run_program("ace-learn", path, "--reprocess")
    home.run_program("ace-learn")
    home.run_program("ace-learn", "-", stdin=b"".join(build_failing_transcript("b").encode_lines()).decode())
    assert list_sent_sessions(model) == ["a", "a", "a", "b"]


@pytest.mark.parametrize("list_directory", ["workspace/skills/kayba-ace", "."])
def test_skips_turns_that_ace_processed(home, list_directory):
    model, list_path = ScriptedModel(home), home.state / list_directory / "ace_processed.txt"
    processed_transcript = build_failing_transcript("done")
    processed_transcript.write_jsonl(home.state)
    build_failing_transcript("since", build_failing_transcript("before").advance_clock(hours=2)).write_jsonl(home.state)
    list_path.parent.mkdir(parents=True, exist_ok=True)
    list_path.write_bytes(b"\xef\xbb\xbfbefore.jsonl\r\n\r\ndone.jsonl \r\n")
    os.utime(list_path, ((START + timedelta(hours=1)).timestamp(),) * 2)
    home.run_program("ace-learn")
    build_failing_transcript("grown", processed_transcript).write_jsonl(home.state)
    home.run_program("ace-learn")
    assert (list_sent_sessions(model), read_processed_list(home)) == (
        ["since", "grown"],
        ["before.jsonl", "done.jsonl"],
    )
    home.run_program("ace-learn", "--reprocess")
    assert sorted(list_sent_sessions(model)[2:]) == ["before", "done", "grown", "since"]


def test_forget_deletes_reader_result(home):
    ScriptedModel(home, ANSWER)
    Transcript("rule").add_request(RULE).add_reply().write_jsonl(home.state)
    home.run_program("ace-learn")
    assert any(b"before noon" in content for content in home.read_files().values())
    home.run_program("clawback", "lessons", "forget", "rule")
    assert [name for name, content in home.read_files().items() if b"before noon" in content] == []


def test_skips_forgotten_conversation(home):
    model = ScriptedModel(home)
    write_sessions(home, "a", "b")
    home.run_program("clawback", "lessons", "forget", "a")
    home.run_program("ace-learn")
    assert list_sent_sessions(model) == ["b"]


def test_accepts_ace_variables_and_options(home):
    model, workspace = ScriptedModel(home), home.root / "elsewhere"
    build_failing_transcript("a").write_jsonl(home.state, agent="work")
    (home.root / ".env").write_text(f"OPENCLAW_AGENT_ID=work\nOPENCLAW_WORKSPACE={workspace}\n")
    result = home.run_program("ace-learn", "--opik", "--output", "out", env={"OPENCLAW_HOME": str(home.state)})
    assert "leaves out --opik" in result.err
    assert list_sent_sessions(model) == ["a"]
    assert (home.root / "out/ace_processed.txt").read_text() == "a.jsonl\n"
    assert (workspace / ".clawback").is_dir()
    assert "'main'" in home.run_program("ace-learn", "--agent", "main", code=1).err


@pytest.mark.parametrize("options", [["--no-model", "--thorough"], ["--scheduled", "--thorough"]])
def test_rejects_conflicting_options(home, options):
    assert "--thorough" in home.run_program("ace-learn", *options, code=2).err


@pytest.mark.parametrize("remaining_tokens", [0, 1001])  # insufficient for any call, and for the next call
def test_defers_turns_when_budget_is_exhausted(home, ctx, remaining_tokens):
    model = ScriptedModel(home, dailyTokens=10_000)
    charge_tokens(ctx, NOW.date(), 9000 - remaining_tokens)
    write_sessions(home, "a")
    assert "Left for a later run" in home.run_program("ace-learn", "--scheduled").err
    assert model.calls == []
    home.run_program("ace-learn", "--scheduled", now=NOW + timedelta(days=1))
    assert list_sent_sessions(model) == ["a"]


def test_scheduled_run_is_idle_until_budget_renews(home):
    model = ScriptedModel(home, dailyTokens=7000)
    write_sessions(home, *"abcde")
    assert "Left for a later run" in home.run_program("ace-learn", "--scheduled").err
    assert "nothing new" in home.run_program("ace-learn", "--scheduled").err
    assert "Left for a later run" in home.run_program("ace-learn").err
    first_day_call_count = len(model.calls)
    home.run_program("ace-learn", "--scheduled")
    home.run_program("ace-learn", "--scheduled", now=NOW + timedelta(days=1))
    assert len(model.calls) > first_day_call_count


def test_counts_each_session_of_stdin(home):
    write_sessions(home, "a", "b")
    turns = home.run_program("read-sessions").out
    assert "2 found, 0 already done, 2 processed" in home.run_program("ace-learn", "-", "--no-model", stdin=turns).err


@pytest.mark.parametrize(
    "relative_path", [".learnings/ERRORS.md", ".learnings/LEARNINGS.md", "MEMORY.md", "../clawback.json"]
)
def test_input_written_during_run_is_read_by_next_run(home, monkeypatch, relative_path):
    write_sessions(home, "a")
    path, publish_lessons, run_count = home.workspace / relative_path, LearningRun.publish_lessons, 0

    def write_input_and_publish(run):
        nonlocal run_count
        if (run_count := run_count + 1) == 1:
            path.parent.mkdir(exist_ok=True)
            path.write_text("{}")
        publish_lessons(run)

    monkeypatch.setattr(LearningRun, "publish_lessons", write_input_and_publish)
    for _ in range(3):
        home.call_program("ace-learn", "--no-model")
    assert run_count == 2
