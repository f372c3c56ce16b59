import pytest

from tests.support.home import NOW
from tests.support.samples import SECRET, get_september_time
from tests.support.transcripts import START, Transcript
from tests.support.workspace import list_outbox_messages, read_json, write_workspace_file

PROPOSALS_PATH, DOCUMENT_PATH = "sapience/skill-proposals.json", "skill-proposals.md"
RELEASE = ["npm test", "npm version", "git push", "gh release create"]


def build_release_transcript(session, start=START, **speaker):
    transcript = Transcript(session, start=start).add_request("Ship it.", **speaker).add_exec("ls; cat package.json")
    transcript.add_exec(f"cd /srv/{session} && npm test | tail").add_call("edit", {"path": "CHANGELOG.md"})
    transcript.add_exec("npm publish", "E403", exit=1).add_exec(
        f"npm version 1.{len(session)}.0 && git push --tags"
    ).add_exec("git status")
    return transcript.add_exec(f"GH_TOKEN={SECRET} gh release create v1").add_reply()


def test_routine_is_reported_once_and_becomes_evidence(home, run_in_process, call_agent_tool):
    for session in ("a", "bb"):
        build_release_transcript(session).write_sqlite(home.state)
        assert run_in_process("propose-skill") == []
    build_release_transcript("ccc").write_sqlite(home.state)
    [routine] = run_in_process("propose-skill")
    assert ([step for step in routine["steps"] if step != "edit"], routine["conversations"]) == (RELEASE, 3)
    build_release_transcript("dddd").write_sqlite(home.state)
    assert run_in_process("propose-skill") == []
    assert "`gh release create`, in 4 conversations" in call_agent_tool("skill_proposal_list")
    assert not (home.workspace / PROPOSALS_PATH).exists() and not list_outbox_messages(home, "skill_proposal")
    assert not any(SECRET.encode() in content for content in home.read_files().values())

    call_agent_tool("skill_proposal", name="Release", summary="Ship a version", spec_markdown="\n".join(RELEASE))
    assert read_json(home, PROPOSALS_PATH)[0]["evidence_count"] == 4
    assert "Evidence: `npm test`" in (home.workspace / DOCUMENT_PATH).read_text()
    assert "Repeated work" not in call_agent_tool("skill_proposal_list")
    write_workspace_file(home, "skills/release/SKILL.md", "Ship a version.")
    build_release_transcript("e").write_sqlite(home.state)
    run_in_process("propose-skill")
    assert read_json(home, PROPOSALS_PATH)[0]["status"] == "installed"


@pytest.mark.parametrize(
    "build_transcript",
    [
        lambda name: build_release_transcript(name, owner=False),
        lambda name: build_release_transcript(name, machine="heartbeat"),
        lambda name: build_release_transcript(name, start=get_september_time(-40)),
        lambda name: build_release_transcript(name).add_call("read", {"path": "skills/ship/SKILL.md"}).add_reply(),
        lambda name: (
            Transcript(name)
            .add_request("Fix")
            .add_call("read", {})
            .add_call("edit", {})
            .add_exec("ls")
            .add_call("write", {})
            .add_reply()
        ),
    ],
    ids=["non-owner", "heartbeat", "before lookback", "skill read", "generic steps"],
)
def test_ignores_ineligible_turns(home, run_in_process, build_transcript):
    for name in "abcd":
        build_transcript(name).write_sqlite(home.state)
    assert run_in_process("propose-skill") == []
    for name in "xyz":
        build_release_transcript(name).write_sqlite(home.state)
    assert [line["conversations"] for line in run_in_process("propose-skill")] == [3]


def test_reads_files_without_storing_and_counts_conversation_once(home):
    paths = [build_release_transcript(name).write_file(home.root / f"{name}.jsonl") for name in "abc"]
    assert [line["conversations"] for line in home.run_program("propose-skill", *paths).lines] == [3]
    turn_lines = home.run_program("read-sessions", *paths).out
    assert len(home.run_program("propose-skill", "-", stdin=turn_lines).lines) == 1
    transcript = build_release_transcript("one")
    for _ in range(4):
        transcript.add_request("Again.").add_exec(" && ".join(RELEASE)).add_reply()
    assert home.run_program("propose-skill", transcript.write_file(home.root / "one.jsonl"), now=NOW).lines == []
    assert home.read_files() == {}


@pytest.mark.parametrize(("deleted_conversation", "conversations"), [("other", [3]), ("c", [])])
def test_ignores_forgotten_conversation(home, run_in_process, deleted_conversation, conversations):
    for name in ("c", "other"):
        Transcript(name).add_request("Ship it.").write_sqlite(home.state)
    home.call_program("clawback", "lessons", "forget", deleted_conversation)
    for name in "abc":
        build_release_transcript(name).write_sqlite(home.state)
    assert [line["conversations"] for line in run_in_process("propose-skill")] == conversations
