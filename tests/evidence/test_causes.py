import pytest

from clawback.evidence.failures import detect_failure
from clawback.text.markdown import mark_injected_text
from tests.support.calls import (
    format_traceback,
    make_claude_call,
    make_exec_call,
    make_failed_call,
    make_not_found_call,
    make_pi_call,
    make_tool_call,
    make_tool_error,
)


@pytest.mark.parametrize(
    ("key", "output"),
    [
        # `>>` marks the line that states the cause.
        ("shell.command-not-found", ">>zsh: command not found: jq"),
        ("shell.command-not-found", "> build\n>>sh: 1: tsc: not found"),
        ("shell.glob-no-match", ">>zsh:1: no matches found: a[1]"),
        ("shell.syntax-error", ">>bash: -c: line 1: syntax error near unexpected token `('\nbash: -c: line 1: `a('"),
        ("shell.bad-usage", ">>grep: invalid option -- P\nusage: grep [-abc]"),
        ("shell.bad-usage", "usage: a.py [-h] day\n>>a.py: error: the following arguments are required: day"),
        ("shell.bad-usage", '>>npm error Missing script: "dev"\nnpm error\nnpm error A complete log is in x'),
        ("shell.bad-usage", ">>make: *** No rule to make target 'all'.  Stop."),
        ("shell.nonzero-exit", "starting\n>>that went badly"),
        ("fs.no-such-file", format_traceback(">>FileNotFoundError: [Errno 2] No such file or directory: 'a.csv'")),
        ("fs.no-such-file", "npm error code ENOENT\n>>npm error enoent Could not read package.json"),
        ("fs.permission-denied", ">>mkdir: cannot create directory '/srv/a': Permission denied"),
        ("deps.module-not-found", format_traceback(">>ModuleNotFoundError: No module named 'yaml'")),
        ("deps.module-not-found", "loader:1080\n  throw err;\n\n>>Error: Cannot find module 'zod'\n    at x"),
        ("deps.version-conflict", "npm ERR! code ERESOLVE\n>>npm ERR! ERESOLVE unable to resolve dependency tree"),
        ("deps.npm-error", "npm ERR! code ETARGET\n>>npm ERR! notarget No matching version for a@9"),
        ("runtime.python-exception", format_traceback(">>KeyError: 'a'") + "\ncleaning up"),
        ("runtime.type-error", "a.js:3\n  x.y()\n>>TypeError: x.y is not a function\n    at a.js:3:5"),
        ("build.test-failure", "=== RUN TestA\n    a_test.go:9: no such file\n>>--- FAIL: TestA (0.00s)\nFAIL"),
        ("build.test-failure", "E   assert 1 == 2\n>>FAILED tests/test_a.py::test_b - assert 1 == 2\n1 failed"),
        ("build.test-failure", "running 1 test\n>>test a::b ... FAILED\n\nerror: test failed"),
        ("build.type-error", "   Compiling a\n>>error[E0308]: mismatched types\nerror: could not compile `a`"),
        ("build.check-failure", "# a/b\n>>./main.go:7:2: undefined: x\nmake: *** [all] Error 1"),
        ("vcs.fatal-error", ">>fatal: not a git repository (or any of the parent directories): .git"),
        ("vcs.merge-conflict", "Auto-merging a\n>>CONFLICT (content): Merge conflict in a\nAutomatic merge failed"),
        ("auth.rejected", ">>git@example.org: Permission denied (publickey)."),
        ("config.missing-env", ">>./a.sh: line 4: REGION: unbound variable"),
        ("net.connection-refused", ">>curl: (7) Failed to connect to localhost port 80: Connection refused"),
        ("net.host-not-found", ">>curl: (6) Could not resolve host: example.org"),
        ("api.rate-limit", ">>gh: API rate limit exceeded (HTTP 403)"),
    ],
)
def test_finds_pattern_key_and_excerpt(key, output):
    cause_line = output.partition(">>")[2].partition("\n")[0]
    failure = detect_failure(make_exec_call("work", output.replace(">>", ""), 1))
    assert (failure.pattern_key, failure.excerpt) == (key, " ".join(cause_line.split()))


def make_timeout_call(command, text):
    return make_tool_call("exec", {"command": command}, text, details={"status": "failed", "timedOut": True})


# The calls in one row have the same signature. Different rows have different signatures.
EQUIVALENT_FAILURES = [
    [
        make_not_found_call("python a.py"),
        make_claude_call("cd x && python b.py", "(eval):1: command not found: python", 127),
        make_pi_call("python", "sh: 1: python: not found", 127),
        make_tool_call(
            "exec", {"command": "python c"}, "/bin/bash: line 1: python: command not found\n\nCommand not found", True
        ),
        make_exec_call("python | head", "bash: python: command not found"),
    ],
    [make_not_found_call("jq . a")],
    [
        make_failed_call(f"python3 {name}.py", format_traceback("ModuleNotFoundError: No module named 'yaml'"))
        for name in "ab"
    ],
    [make_failed_call("python3 a.py", format_traceback("ModuleNotFoundError: No module named 'psycopg2'"))],
    [make_failed_call("python3 a.py", format_traceback("KeyError: 'sha256'"))],
    [make_failed_call("python3 a.py", format_traceback("KeyError: 'utf16'"))],
    [make_failed_call("python3 b.py", format_traceback("KeyError: 'utf16'"))],
    [
        make_failed_call("./a.sh"),
        make_pi_call("bash a.sh", "", 1),
        make_tool_call("exec", {"command": "./a.sh"}, mark_injected_text("Hint"), details={"exitCode": 1}),
    ],
    [make_failed_call("./b.sh")],
    [make_exec_call("./b.sh", "", 3)],
    [
        make_failed_call(f"cat {path}", f"cat: {path}: No such file or directory")
        for path in ("/a/x.csv", "b/x.csv", "x.csv")
    ],
    [make_failed_call("cat y.csv", "cat: y.csv: No such file or directory")],
    [
        make_tool_error("read", {"path": "reports/2026-01-02.md"}, "File not found: /a/reports/2026-01-02.md."),
        make_tool_error(
            "read", {"path": "/b/2026-03-04.md"}, "ENOENT: no such file or directory, access '/b'", is_flagged=False
        ),
    ],
    [make_tool_error("read", {"path": "plan.md"}, "File not found: /a/plan.md.")],
    [
        make_tool_error("edit", {"path": path}, f"Could not find the exact text in {path}.\n{path}")
        for path in ("a.md", "/b/c.py")
    ],
    [
        make_failed_call(
            "sync", "2026-01-02T03:04:05Z [811] error: job 3f9a1c2e77 lost /tmp/tmpab_xk1/lock after 1.5s"
        ),
        make_failed_call("sync", "2027-11-12T13:14:15Z [90210] error: job 0badc0de11 lost /var/run/lock after 20ms"),
    ],
    [
        make_failed_call("tsc", f"src/{location}: error TS2304: Cannot find name 'x'.")
        for location in ("a.ts(1,2)", "b/c.ts(30,4)")
    ],
    [make_failed_call("psql", "connection to localhost port 5432 failed: Connection refused")],
    [make_failed_call("psql", "connection to localhost port 6432 failed: Connection refused")],
    [make_failed_call("curl https://example.org", "curl: (22) The requested URL returned error: 500")],
    [make_failed_call("curl https://example.org", "curl: (22) The requested URL returned error: 403")],
    [
        make_failed_call(f"git {verb} {path}", f"zsh:1: no matches found: {path}")
        for verb, path in (("add", "[a]"), ("rm", "b[c]"))
    ],
    [make_failed_call("rm *.log", "zsh:1: no matches found: *.log")],
    [
        make_failed_call("git push", f"fatal: The current branch {name} has no upstream branch.")
        for name in ("one", "fix/two")
    ],
    [make_timeout_call("make", "cc a\n\nCommand timed out after 5 seconds. Retry."), make_timeout_call("make", "")],
    [make_timeout_call("npm ci", "")],
]


def test_signature_is_stable_and_distinguishes_causes():
    signatures = [{detect_failure(call).signature for call in row} for row in EQUIVALENT_FAILURES]
    assert [
        row[0].output
        for row, row_signatures in zip(EQUIVALENT_FAILURES, signatures, strict=True)
        if len(row_signatures) > 1
    ] == []
    assert len(set.union(*signatures)) == len(EQUIVALENT_FAILURES)


def test_finds_cause_at_end_of_large_output():
    assert (
        detect_failure(make_failed_call("job", "row\n" * 1_000_000 + "fatal: out of rows")).excerpt
        == "fatal: out of rows"
    )
