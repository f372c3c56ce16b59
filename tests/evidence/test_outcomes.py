import pytest

from clawback.evidence.outcomes import classify_outcome
from clawback.text.markdown import mark_injected_text
from tests.support.calls import make_claude_call, make_exec_call, make_pi_call, make_tool_call, make_tool_error


@pytest.mark.parametrize("make_call", [make_exec_call, make_pi_call, make_claude_call])
@pytest.mark.parametrize(
    ("command", "output", "exit_code", "expected"),
    [
        ("cat notes.md", "Error: connection refused\nfatal: x", 0, "success"),
        ("cat log | tail -1", "cp: x: No such file or directory", 0, "success"),
        ("ls gone | head", "ls: cannot access 'gone': No such file or directory", 0, "failure"),
        ("jq . a | head", "bash: line 1: jq: command not found", 0, "failure"),
        ("make", "", 2, "failure"),
        ("./check.sh", "", 1, "failure"),
        ("grep x a", "", 1, "benign"),
        ("grep -c x a", "0", 1, "benign"),
        ("crontab -l", "no crontab for ada", 1, "benign"),
        ("crontab jobs.txt", "bad minute", 1, "failure"),
        ("tmux has-session -t a", "can't find session: a", 1, "benign"),
        ("ssh -p 22 box 'ps ax | grep x'", "", 1, "benign"),
        ("ssh box ./grep-logs.sh", "", 1, "failure"),
        ("ssh box grep x a", "Connection closed", 255, "failure"),
        ("docker compose exec -u app db test -f a", "", 1, "benign"),
        ("kubectl -n a exec b -- sh -c 'pgrep x'", "", 1, "benign"),
        ("docker exec db grep x a", "Error response from daemon: container is not running", 1, "failure"),
        ("docker build test", "", 1, "failure"),
        ("cd src && rg todo", "", 1, "benign"),
        ("ps aux | grep x | grep -v grep", "", 1, "benign"),
        ("grep -q x a && echo yes", "", 1, "benign"),
        ("grep -n error a.go; grep y b", "3: return error", 1, "benign"),
        ("find . | xargs grep x", "", 123, "benign"),
        ("grep x gone", "grep: gone: No such file or directory", 2, "failure"),
        ("cd gone && grep x a", "bash: cd: gone: No such file or directory", 1, "failure"),
        ("grep -r x --include=*.ts", "zsh:1: no matches found: --include=*.ts", 1, "failure"),
        ("go build && grep x a", "a.go:1:2: undefined: y", 1, "failure"),
        ("grep x a; make", "", 1, "failure"),
        ("diff a b", "1c1\n< error: x\n---\n> y", 1, "benign"),
        ("git diff --quiet", "", 1, "benign"),
        ("git diff nope", "", 1, "failure"),
        ("[ -f x ] && cat x", "", 1, "benign"),
        ("[[ -d x ]]", "", 1, "benign"),
        ("command -v bun", "", 1, "benign"),
        ("type bun", "bash: line 1: type: bun: not found", 1, "benign"),
        ("ls a b 2>/dev/null", "a", 2, "benign"),
        ("systemctl is-active db", "inactive", 3, "benign"),
        ("git commit -m x", "On branch main\nnothing to commit, working tree clean", 1, "benign"),
        ("grep x a", "/home/ada/.bashrc: line 9: nvm: command not found", 1, "benign"),
        ("yes", "", 141, "benign"),
        ("npm start", "^C", 130, "interrupted"),
        ("git push", "Aborted: the remote hung up", 1, "failure"),
    ],
)
def test_classifies_command_outcome(make_call, command, output, exit_code, expected):
    assert classify_outcome(make_call(command, output, exit_code)) == expected


def make_exec_result(output, is_error=False, **details):
    return make_tool_call("exec", {"command": "make"}, output, is_error, details or None)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (make_exec_result(None), "unknown"),
        (make_exec_result("", True), "unknown"),
        (make_exec_result("Command still running", status="running"), "unknown"),
        (make_exec_result("Approval required", status="approval-pending"), "unknown"),
        (
            make_exec_result("Never push to main", True, status="blocked", deniedReason="plugin-before-tool-call"),
            "interrupted",
        ),
        (make_tool_error("exec", {}, "exec denied: host=gateway security=deny"), "interrupted"),
        (make_exec_result("building\n\nCommand aborted", True), "interrupted"),
        (make_exec_result("x", True, status="failed", exitReason="manual-cancel"), "interrupted"),
        (make_exec_result("Skipped due to queued user message.", True), "interrupted"),
        (make_exec_result("The user doesn't want to run this.", True), "interrupted"),
        (make_exec_result("<tool_use_error>Cancelled: another call failed</tool_use_error>", True), "interrupted"),
        (make_exec_result("Permission to use Bash with command rm has been denied.", True), "interrupted"),
        (make_exec_result("[openclaw] missing tool result in session history", True), "interrupted"),
        (make_exec_result("Command timed out after 1 seconds.", status="failed", timedOut=True), "failure"),
        (make_exec_result("Command aborted by signal SIGKILL", True, status="failed"), "failure"),
        (make_exec_result("no\n\n(Command exited with code 2)"), "failure"),
        (make_exec_result("no\n\n(Command exited with code 2)", status="completed", exitCode=0), "success"),
        (make_exec_result(f"(Command exited with code 2)\n{mark_injected_text('A hint.')}", exitCode=2), "failure"),
        (make_tool_error("read", {"path": "a"}, "ENOENT", is_flagged=False), "failure"),
        (make_tool_call("read", {}, make_tool_error("read", {}, "ENOENT").output), "failure"),
        (make_tool_call("read", {}, make_tool_error("edit", {}, "a saved reply").output), "success"),
        (make_tool_call("web_fetch", {}, "page", details={"status": 200}), "success"),
        (make_tool_call("odd", {}, "fine", details={"status": {"a": []}, "exitCode": "0"}), "success"),
        (make_tool_call("sessions_spawn", {}, "{}", details={"status": "accepted"}), "success"),
        (make_tool_call("process", {"action": "kill"}, "Killed", details={"status": "failed"}), "benign"),
        (make_tool_call("process", {"action": "poll"}, "boom", details={"status": "failed", "exitCode": 4}), "failure"),
    ],
)
def test_classifies_result_outcome(call, expected):
    assert classify_outcome(call) == expected


@pytest.mark.parametrize(
    "call", [make_exec_call("ls", "a"), make_claude_call("ls", "a"), make_tool_call("read", {"path": "a"}, "Error: x")]
)
def test_success_is_classified_without_decoding(call):
    assert classify_outcome(call) == "success"
    assert not vars(call)
