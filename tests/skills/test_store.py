import pytest

from clawback.skills.store import list_installed_skills
from tests.support.workspace import write_workspace_file


@pytest.mark.parametrize(
    "directory",
    [
        "skills/pdf",
        "skills/office/pdf",
        ".agents/skills/pdf",
        "../skills/pdf",
        "../agents/main/agent/workshop-skills/pdf",
        "../../.agents/skills/pdf",
        "../../mine/pdf",
        "../../hosts/pdf",
    ],
)
def test_finds_skills_in_every_root(home, directory):
    home.write_config({"skillsDirs": ["~/mine"]})
    write_workspace_file(home, "../openclaw.json", {"skills": {"load": {"extraDirs": ["~/hosts"]}}})
    for skill_directory in (directory, f"{directory}/examples/inner", "skills/goal-goal-1-abc", "skills/.trash/old"):
        write_workspace_file(home, f"{skill_directory}/SKILL.md", "No front matter.")
    assert [skill.name for skill in list_installed_skills(home.create_context())] == ["pdf"]


@pytest.mark.parametrize(
    ("content", "name", "description"),
    [
        ("---\nname: merge\ndescription: Join files\n---\nBody", "merge", "Join files"),
        ("\ufeff---\r\nname: 'merge'\r\ndescription: >\r\n  Join\r\n  files\r\n---\r\n", "merge", "Join files"),
        ("---\nname: no\ndescription: Use when: joining\n---\n", "no", "Use when: joining"),
        ("---\nname: [a, b]\n---\n", "pdf", ""),
        (b"\xff\xfe\x00", "pdf", ""),
    ],
)
def test_parses_front_matter(home, ctx, content, name, description):
    write_workspace_file(home, "skills/pdf/SKILL.md", content)
    assert [(skill.name, skill.description) for skill in list_installed_skills(ctx)] == [(name, description)]


def test_reads_at_most_250_skills_with_warning(home, ctx, capsys):
    for skill_index in range(251):
        write_workspace_file(home, f"skills/s{skill_index}/SKILL.md", "")
    assert len(list_installed_skills(ctx)) == 250
    assert "first 250" in capsys.readouterr().err
