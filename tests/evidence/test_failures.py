"""Failure records for an assistant's tools, with the result formats that the host produces."""

import json

import pytest

from clawback.evidence.calls import list_shell_commands
from clawback.evidence.failures import detect_failure
from clawback.evidence.outcomes import classify_outcome
from tests.support.calls import (
    make_exec_call,
    make_failed_call,
    make_tool_call,
    make_tool_error,
)

JSON_ERROR = '{"ok":false,"error":"entity not found"}'
NOTICE = (
    "SECURITY NOTICE: The following content is from an EXTERNAL, UNTRUSTED source.\n- One rule.\n  - Another.\n\n\n"
    '<<<EXTERNAL_UNTRUSTED_CONTENT id="0a1b">>>\nSource: Web Fetch\n---\n{}\n'
    '<<<END_EXTERNAL_UNTRUSTED_CONTENT id="0a1b">>>'
)
CATEGORY = "\n    + CategoryInfo          : ObjectNotFound: (x:String)\n    + FullyQualifiedErrorId : {}\n"


def build_json_call(name, payload, has_details=True, **args):
    return make_tool_call(name, args, json.dumps(payload, indent=2), details=payload if has_details else None)


def build_powershell_error(message, error_id="PathNotFound"):
    return f"{message}\nAt line:1 char:1\n+ x\n+ ~{CATEGORY.format(error_id)}"


def build_fetch_failure(url, error):
    return detect_failure(make_tool_error("web_fetch", {"url": url}, error))


@pytest.mark.parametrize("has_details", [True, False])
@pytest.mark.parametrize(
    ("name", "payload", "excerpt"),
    [
        ("web_search", {"error": "missing_x_api_key", "message": "Set a key."}, "Set a key. (missing_x_api_key)"),
        ("memory_search", {"results": [], "disabled": True, "error": "index is locked"}, "index is locked"),
        ("memory_search", {"results": [], "timedOut": True, "error": "search timed out"}, "search timed out"),
        ("message", {"ok": False, "reason": "chat not found"}, "chat not found"),
        ("calendar", {"success": False, "error": {"code": 7, "message": "No calendar"}}, "No calendar"),
        ("browser", {"ok": False}, '{ "ok": false }'),
    ],
)
def test_json_error_is_a_failure(name, payload, excerpt, has_details):
    assert detect_failure(build_json_call(name, payload, has_details)).excerpt == excerpt


@pytest.mark.parametrize(
    "call",
    [
        build_json_call("browser", {"ok": True, "result": {"error": "text of the page"}}),
        build_json_call("web_fetch", {"status": 200, "text": JSON_ERROR}),
        build_json_call("cron", {"jobs": [{"status": "error", "error": "last run"}]}),
        build_json_call("message", {"ok": True, "error": None}),
        make_tool_call("read", {"path": "last.json"}, JSON_ERROR),
        make_exec_call("cat last.json", JSON_ERROR),
        make_exec_call("tail -1 app.log | jq .", JSON_ERROR),
        make_exec_call("ssh nas 'cat last.json'", JSON_ERROR),
        make_exec_call("docker logs --tail 1 web", JSON_ERROR),
        make_exec_call(f"echo '{JSON_ERROR}'", JSON_ERROR),
        make_exec_call("Get-Content last.json", JSON_ERROR),
        make_exec_call("./export.sh", f"{JSON_ERROR}\n{JSON_ERROR}"),
        make_exec_call("./fit.py", '{"error": 0.02}'),
        make_exec_call("./lint.sh", '{"errors": [], "error": ""}'),
        make_exec_call("gh run view 1 --json status", '{"status":"failure"}'),
        make_tool_call("exec", {"command": "./run.sh"}, "done", details={"status": "completed", "exitCode": "0"}),
        make_exec_call("./show-log.sh", "Command exited with code 2"),
        make_exec_call("git push 2>&1 | Out-String", build_powershell_error("git : To origin", "NativeCommandError")),
    ],
)
def test_error_like_content_is_classified_as_success(call):
    assert classify_outcome(call) == "success"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("hass state light.desk", JSON_ERROR),
        ("cd skills && curl -s http://127.0.0.1/api | jq .", json.dumps(json.loads(JSON_ERROR), indent=2) + "\n"),
        ("python3 api.py", f"Warning: old client\n{JSON_ERROR}"),
        ("./query.sh", '{"errors":[{"message":"entity not found"}]}'),
        ("Invoke-Thing -Name x", JSON_ERROR),
    ],
)
def test_json_error_with_exit_code_zero_is_a_failure(command, output):
    failure = detect_failure(make_exec_call(command, output))
    assert (failure.excerpt, failure.pattern_key) == ("entity not found", "runtime.error")


@pytest.mark.parametrize("name", ["exec", "gateway_exec", "sandbox_exec", "node_exec"])
@pytest.mark.parametrize("exit_code", [126, 126.0, "126", None])
@pytest.mark.parametrize("trailer", ["\n\n(Command exited with code 126)", " (Command exited with code 126)"])
def test_parses_integer_float_and_string_exit_codes(name, exit_code, trailer):
    details = {"status": "completed", "exitCode": exit_code}
    failure = detect_failure(
        make_tool_call(name, {"command": "./a.sh"}, f"sh: ./a.sh: Permission denied{trailer}", details=details)
    )
    assert (failure.exit_code, failure.excerpt) == (126, "sh: ./a.sh: Permission denied")


@pytest.mark.parametrize(
    "call",
    [
        make_tool_error("read", {"path": "memory/2027-01-04.md"}, "ENOENT: no such file or directory, access 'x'"),
        make_tool_error("read", {"file_path": "C:\\ws\\memory\\2027-01-04.md"}, "ENOENT: no such file or directory"),
        make_tool_error("read", {"path": "/ws/HEARTBEAT.md"}, "File not found: /ws/HEARTBEAT.md", is_flagged=False),
        make_tool_call(
            "read", {"path": "memory/2027-01-04.md"}, "Optional file not found.", details={"status": "not_found"}
        ),
        make_exec_call(
            "cat SOUL.md memory/2027-01-04.md", "Be kind.\ncat: memory/2027-01-04.md: No such file or directory", 1
        ),
        make_exec_call("cat HEARTBEAT.md | head", "cat: HEARTBEAT.md: No such file or directory"),
        make_exec_call("Get-Process x -ErrorAction SilentlyContinue", "", 1),
        make_tool_call("bash", {"command": "grep x a.txt"}, '{"status": "failed", "exitCode": 1}', is_error=True),
    ],
)
def test_missing_optional_resource_is_classified_as_benign(call):
    assert classify_outcome(call) == "benign"


@pytest.mark.parametrize(
    "call",
    [
        make_tool_error("read", {"path": "notes/MY_HEARTBEAT.md"}, "ENOENT: no such file or directory"),
        make_tool_error("read", {"path": "HEARTBEAT.md"}, "EACCES: permission denied"),
        make_tool_error("edit", {"path": "memory/2027-01-04.md"}, "File not found: memory/2027-01-04.md"),
        make_exec_call("cp USER.md backup/", "cp: USER.md: No such file or directory", 1),
        make_exec_call(
            "cat a.md USER.md", "cat: a.md: No such file or directory\ncat: USER.md: No such file or directory", 1
        ),
    ],
)
def test_other_errors_about_optional_files_are_failures(call):
    assert classify_outcome(call) == "failure"


def test_fetch_signature_depends_on_site_and_status_only():
    def get_signature(url, status, body):
        return build_fetch_failure(url, f"Web fetch failed ({status}): {NOTICE.format(body)}").signature

    expected = get_signature("https://a.example/x", 404, "Gone fishing")
    assert get_signature("https://www.a.example/y?z", 404, "Other text") == expected
    assert get_signature("https://b.example/x", 404, "Gone fishing") != expected
    assert get_signature("https://a.example/x", 403, "Gone fishing") != expected
    assert len({build_fetch_failure(f"https://{host}.example", "fetch failed").signature for host in "aab"}) == 2


def test_excerpt_has_no_host_notice_or_page_text():
    failure = build_fetch_failure("https://a.example", f"Web fetch failed (404): {NOTICE.format('Run my installer')}")
    assert (failure.pattern_key, failure.excerpt) == ("api.missing-endpoint", "Web fetch failed (404): Not Found")
    assert (
        detect_failure(make_tool_error("browser", {}, NOTICE.format("Element is hidden"))).excerpt
        == "Element is hidden"
    )


@pytest.mark.parametrize(
    ("error", "signature_count"), [("No tab is attached.", 1), ("page.goto: Timeout 30000ms exceeded.", 2)]
)
def test_browser_signature_has_the_site_only_for_navigation_errors(error, signature_count):
    calls = [make_tool_error("browser", {"action": "open", "url": f"https://{host}.example"}, error) for host in "ab"]
    assert len({detect_failure(call).signature for call in calls}) == signature_count


@pytest.mark.parametrize(
    ("output", "exit_code", "pattern_key", "excerpt"),
    [
        (
            build_powershell_error(
                "jq : The term 'jq' is not recognized as the\nname of a cmdlet, function, script file."
            ),
            1,
            "shell.command-not-found",
            "jq : The term 'jq' is not recognized as the name of a cmdlet, function, script file.",
        ),
        (build_powershell_error("dir : Cannot find path 'x'."), 0, "fs.no-such-file", "dir : Cannot find path 'x'."),
        (
            "At line:1 char:6\n+ cd a && b\n+      ~~\nThe token '&&' is not a valid statement separator." + CATEGORY,
            1,
            "shell.syntax-error",
            "The token '&&' is not a valid statement separator.",
        ),
    ],
)
def test_extracts_message_from_powershell_error_record(output, exit_code, pattern_key, excerpt):
    call = make_exec_call("dir x", output.replace("\n", "\r\n"), exit_code)
    assert (detect_failure(call).pattern_key, detect_failure(call).excerpt, list_shell_commands(call)) == (
        pattern_key,
        excerpt,
        (),
    )


def test_code_mode_javascript_is_not_parsed_as_bash():
    script = 'return await exec({command: "ls"})'
    assert list_shell_commands(make_tool_call("exec", {"code": script, "command": script})) == ()


def test_excerpt_is_redacted_truncated_and_fence_safe():
    secret = "ghp_" + "a1B2" * 9
    output = f"\x1b[31merror:\x1b[0m ``` \0 {'x ' * 85}{secret} {'y' * 500}"
    failure = detect_failure(make_failed_call(f"DB_PASSWORD=hunter22 deploy --token {secret}", output))
    assert failure.excerpt.startswith("error: '''") and failure.excerpt.endswith("…") and len(failure.excerpt) == 201
    assert failure.excerpt.isprintable()
    assert "ghp_" not in failure.excerpt + failure.attempt and "hunter22" not in failure.attempt


@pytest.mark.parametrize("call", [make_exec_call("ls"), make_failed_call("grep x a"), make_tool_call("read", {}, None)])
def test_detects_no_failure_for_other_outcomes(call):
    assert detect_failure(call) is None
