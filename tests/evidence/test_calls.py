import pytest

from clawback.evidence.calls import get_call_goal
from tests.support.calls import make_exec_call, make_tool_call


@pytest.mark.parametrize(
    ("goal", "lines"),
    [
        ("deploy.sh", ["./deploy.sh", "bash deploy.sh staging", "chmod +x deploy.sh && ./deploy.sh"]),
        ("report.py", ["python report.py", "pip install x && uv run python3.12 -u bin/report.py a.csv"]),
        ("pytest", ["pytest -q", "python3 -m pytest tests", "cd api && .venv/bin/pytest 2>&1 | tail -5"]),
        ("npm test", ["npm test", "npm run test -- a.ts", "CI=1 timeout 60 npm --prefix web test; echo done"]),
        ("git push", ["git push", "git -C site push origin main", "git commit -am x && git push && git status"]),
        ("gh pr view", ["gh pr view 4", "gh pr view 7 --json title | jq ."]),
        ("gh api", ["gh api user", "gh api repos/a/b"]),
        ("docker compose up", ["docker-compose up", "docker compose -f dev.yml up -d db"]),
        ("pip install", ["pip3 install x", "python -m pip install y"]),
        ("python", ["python -c 'import x'", "python3 - <<EOF\nprint(1)\nEOF"]),
        ("curl example.org", ["curl https://example.org/a?b", "curl -s https://ada:pw@example.org | head"]),
        ("grep", ["grep -r x . | sort | head"]),
        ("shell", ["", "A=1", "$(which x) y"]),
    ],
)
def test_equivalent_commands_have_same_goal(goal, lines):
    assert [get_call_goal(make_exec_call(line)) for line in lines] == [goal] * len(lines)


@pytest.mark.parametrize(
    ("name", "args", "goal"),
    [
        ("Read", {"file_path": "a"}, "read"),
        ("read_file", {}, "read"),
        ("browser", {"action": "open"}, "browser open"),
        ("web_search", None, "web_search"),
        ("shell", {"command": ["bash", "-lc", "go test ./..."]}, "go test"),
        ("exec", {"command": 7}, "shell"),
    ],
)
def test_derives_goal_from_tool_and_arguments(name, args, goal):
    assert get_call_goal(make_tool_call(name, args)) == goal
