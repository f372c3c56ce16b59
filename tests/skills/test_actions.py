import pytest

from clawback.core.errors import ClawbackError
from tests.support.samples import INJECTION_TEXT, SECRET
from tests.support.workspace import list_events, list_outbox_messages, read_json, write_workspace_file

PROPOSALS_PATH, DOCUMENT_PATH = "sapience/skill-proposals.json", "skill-proposals.md"
REPORT = {"name": "Weekly report", "summary": "Export invoices, chart revenue and email it", "spec_markdown": "1. Go"}
SIMILAR_DESCRIPTION = "Export all invoices, chart the monthly revenue and print totals"


def install_skill(home, directory, description, name=None):
    write_workspace_file(
        home,
        f"{directory}/SKILL.md",
        f"---\nname: {name or directory.split('/')[-1]}\ndescription: {description}\n---\n",
    )


def test_enqueues_new_proposal_and_counts_duplicate(home, call_agent_tool):
    write_workspace_file(home, DOCUMENT_PATH, owner_text := "My notes\r\nwithout an end")
    call_agent_tool("skill_proposal", **REPORT)
    initial_document = (home.workspace / DOCUMENT_PATH).read_bytes()
    call_agent_tool("skill_proposal", **REPORT | {"name": " weekly   REPORT"})
    [proposal] = read_json(home, PROPOSALS_PATH)
    assert (len(proposal["id"]), proposal["status"], proposal["evidence_count"]) == (8, "proposed", 2)
    assert [message.id for message in list_outbox_messages(home, "skill_proposal")] == [
        f"skill-proposal-{proposal['id']}"
    ]
    for ref, status in [("weekly report", "building"), (proposal["id"], "declined"), (proposal["id"], "building")]:
        call_agent_tool("skill_proposal_update", ref=ref, status=status)
    document = (home.workspace / DOCUMENT_PATH).read_bytes()
    assert initial_document.startswith(owner_text.encode()) and document.startswith(initial_document)
    assert (document.count(b"\n### Weekly report\n"), document.count(b" is now ")) == (1, 3)
    assert "Weekly report (building, evidence 2)" in call_agent_tool("skill_proposal_list")
    assert not (home.workspace / "skills").exists()


@pytest.mark.parametrize(
    ("directory", "name", "description", "is_justified", "reason"),
    [
        ("skills/weekly-report", None, "Anything", True, "same_name"),
        ("skills/other", "Weekly_Report", "Anything", False, "same_name"),
        ("../agents/main/agent/workshop-skills/revenue", None, SIMILAR_DESCRIPTION, False, "unjustified_overlap"),
        ("skills/revenue", None, SIMILAR_DESCRIPTION, True, None),
        ("skills/revenue", None, "Export invoices", False, None),
        ("skills/weather", None, "Look up the forecast for any city and email it daily", False, None),
        ("skills/goal-1", "weekly-report", SIMILAR_DESCRIPTION, False, None),
    ],
)
def test_rejects_proposal_covered_by_installed_skill(
    home, call_agent_tool, directory, name, description, is_justified, reason
):
    install_skill(home, directory, description, name)
    args = REPORT | {"not_covered_by": "It cannot email" * is_justified}
    if reason:
        with pytest.raises(ClawbackError, match=reason):
            call_agent_tool("skill_proposal", **args)
        assert [event.get_field("reason") for event in list_events(home, "skill_proposal_duplicate_blocked")] == [
            reason
        ]
        assert not (home.workspace / PROPOSALS_PATH).exists() and not (home.workspace / DOCUMENT_PATH).exists()
    else:
        call_agent_tool("skill_proposal", **args)
        assert ("It cannot email" in (home.workspace / DOCUMENT_PATH).read_text()) == is_justified


def test_rejection_names_three_most_similar_skills(home, call_agent_tool):
    for name in "abcd":
        install_skill(home, f"skills/tool-{name}", SIMILAR_DESCRIPTION)
    install_skill(home, "skills/tool-z", REPORT["summary"])
    with pytest.raises(ClawbackError, match="installed: tool-z") as exception_info:
        call_agent_tool("skill_proposal", **REPORT)
    assert str(exception_info.value).count("tool-") == 3


def test_escapes_text_and_rejects_invalid_input(home, call_agent_tool):
    call_agent_tool(
        "skill_proposal", name=INJECTION_TEXT, summary=INJECTION_TEXT, spec_markdown=f"```\n### Forged\n{SECRET}"
    )
    preamble, _, spec = (home.workspace / DOCUMENT_PATH).read_text().partition("````markdown\n")
    assert "<script>" not in preamble and "\n#" not in preamble
    assert "### Forged" in spec.partition("````")[0] and SECRET not in spec
    call_agent_tool("skill_proposal", **REPORT)
    with pytest.raises(ClawbackError, match="Did you mean 'Weekly report'"):
        call_agent_tool("skill_proposal_update", ref="weekly reprot", status="declined")
    with pytest.raises(ClawbackError, match="needs a letter"):
        call_agent_tool("skill_proposal", **REPORT | {"name": "../.."})
