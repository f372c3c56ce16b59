"""Test the classification of later calls as reusable fixes or as resolutions without a fix."""

import pytest

from clawback.evidence.fixes import FixFinder, find_failures, is_failure_resolved
from tests.support.calls import (
    format_traceback,
    make_claude_call,
    make_exec_call,
    make_failed_call,
    make_not_found_call,
    make_tool_call,
    make_tool_error,
    make_turn,
)


def make_edit_call(path="a.py", old_text="x"):
    return make_tool_call("edit", {"path": path, "oldText": old_text})


PERMISSION_DENIED_CALL = make_failed_call("./deploy.sh", "/bin/bash: line 3: ./deploy.sh: Permission denied", 126)
NO_YAML = make_failed_call("python3 a.py", format_traceback("ModuleNotFoundError: No module named 'yaml'"))
FAILED_TESTS = make_failed_call("pytest", "FAILED tests/test_a.py::test_b - assert 1 == 2")
NO_PACKAGE = make_failed_call("npm test", "npm error enoent Could not read package.json")
HOOK_REJECTION = make_failed_call("git commit -m x", "husky - pre-commit hook refused")
BEHIND_REMOTE = make_failed_call(
    "git push", " ! [rejected] main -> main (fetch first)\nerror: failed to push some refs to 'x'"
)
BAD_CERTIFICATE = make_failed_call("git clone https://a.test/b", "fatal: SSL certificate problem")
NO_FILE = make_failed_call("wc -l data.cvs", "wc: data.cvs: No such file or directory")
MISMATCH = make_tool_error("edit", {"path": "a.py", "oldText": "y"}, "Could not find the exact text in a.py.")
UNREAD = make_tool_call(
    "Edit", {"file_path": "a"}, "<tool_use_error>File has not been read yet.</tool_use_error>", True
)
TIMEOUT = make_tool_call("exec", {"command": "make"}, "Command timed out after 9 seconds.", True, {"timedOut": True})
PAGE = {"url": "https://a.test/b"}
NO_PAGE = make_tool_error("web_fetch", PAGE, "Web fetch failed (403)")
NO_BROWSER = make_tool_error("browser", {"action": "tabs"}, "No browser is running")
BAD_TIME = make_tool_error("remind", {"what": "x", "due": "5 May"}, "Due is not a valid time")

# Each row has the expected advice text, the failed call, and the later calls, of which the last is the fix.
FIXES = [
    ("Use `python3` instead", make_failed_call("python a.py", "zsh:1: command not found: python", 127), "python3 a.py"),
    ("Use `avconv` instead", make_not_found_call("ffmpeg -i a.ogg a.wav"), "avconv -i a.ogg a.wav"),
    ("run `todo login` first", make_failed_call("todo list", "who are you?"), "todo login", "todo list"),
    ("run `todo login …` first", make_failed_call("todo list", "who are you?"), "todo login ada sesame", "todo list"),
    ("run `./seed.sh` first", make_failed_call("./a.sh", "No data yet: run ./seed.sh."), "./seed.sh", "./a.sh"),
    ("add `--port 6380`", make_failed_call("kv get a", "Connection refused"), "kv --port 6380 get a"),
    ("Use `grep` instead", make_failed_call("rg x a", "zsh: command not found: rg", 127), "grep x a"),
    (
        "`python` is not on",
        make_failed_call("python a.py", "bash: línea 1: python: orden no encontrada", 127),
        "python3 a.py",
    ),
    ("`python` is not on", make_failed_call("python a.py", "/bin/bash: 行 1: python：未找到命令", 127), "python3 a.py"),
    (
        "run `chmod +x a.sh`",
        make_failed_call("./a.sh", "bash: ./a.sh: Permiso denegado", 126),
        "chmod +x a.sh",
        "./a.sh",
    ),
    ("Use `.` instead", make_failed_call("source env.sh && make", "sh: 1: source: not found", 127), ". env.sh && make"),
    ("leave out `-t`", make_failed_call("docker run -t a", "the input device is not a TTY"), "docker run a"),
    (
        "-H 'Accept: text/csv'",
        make_failed_call("curl -f a.test", "curl: (22) 406"),
        "curl -f -H 'Accept: text/csv' a.test",
    ),
    (
        "`action: start` first",
        NO_BROWSER,
        make_tool_call("browser", {"action": "start"}),
        make_tool_call("browser", {"action": "tabs"}),
    ),
    (
        "`due` in the form `YYYY-MM-DDThh:mmZ`",
        BAD_TIME,
        make_tool_call("remind", {"what": "x", "due": "2030-05-05T09:00Z"}),
    ),
    (
        "also pass `room`",
        make_tool_error("lamp", {"on": 1}, "Room is required"),
        make_tool_call("lamp", {"on": 1, "room": "a"}),
    ),
    (
        "pass `job.when` as an object with `at`",
        make_tool_error("cron", {"job": {"name": "a", "when": "9"}}, "/job/when: must be object"),
        make_tool_call("cron", {"job": {"name": "a", "when": {"at": "9"}}}),
    ),
    (
        "`./deploy.sh` is not executable (permission denied). Run it as `bash deploy.sh`.",
        PERMISSION_DENIED_CALL,
        "bash deploy.sh now",
    ),
    ("run `chmod +x deploy.sh` first", PERMISSION_DENIED_CALL, "ls -l", "chmod +x deploy.sh", "./deploy.sh"),
    ("run `chmod 755 deploy.sh` first", PERMISSION_DENIED_CALL, "chmod 755 deploy.sh && ./deploy.sh"),
    (
        "`python` is not on the PATH here. Use `python3` instead.",
        make_not_found_call("python a.py"),
        "python3 -u a.py 7",
    ),
    ("Use `python3` instead", make_not_found_call("python -c 'x'"), "which python3", "python3 -c 'y'"),
    ("Use `python3 -m pip` instead", make_not_found_call("pip install x"), "python3 -m pip install x"),
    ("Use `uv run pytest` instead", make_not_found_call("pytest -q"), make_edit_call(), "uv run pytest -q"),
    ("Use `docker compose` instead", make_not_found_call("docker-compose up"), "docker compose up"),
    ("Use `grep` instead", make_not_found_call("rg todo src"), "grep -rn todo src"),
    ("Use `./deploy.sh` instead", make_not_found_call("deploy.sh"), "./deploy.sh"),
    ("`timeout` is not on the PATH here. Use `gtimeout`", make_not_found_call("timeout 5 make"), "gtimeout 5 make"),
    ("Run the command without it", make_not_found_call("timeout 5 make"), "make"),
    ("run `brew install jq` first", make_not_found_call("jq . a"), "brew install jq", "jq . a"),
    (
        "run `source .venv/bin/activate` first",
        make_not_found_call("ruff check"),
        "source .venv/bin/activate && ruff check",
    ),
    ("No module named 'yaml'\", run `pip install pyyaml` first", NO_YAML, "pip install pyyaml", "python3 a.py"),
    ("run `python3 -m pip install pyyaml`", NO_YAML, "python3 -m pip install pyyaml && python3 a.py"),
    ("run it as `.venv/bin/python a.py`", NO_YAML, ".venv/bin/python a.py"),
    ("run it with `PYTHONPATH=lib` set", NO_YAML, "PYTHONPATH=lib python3 a.py"),
    (
        "run `go mod tidy` first",
        make_failed_call("go build", "a.go:3:2: missing go.sum entry"),
        "go mod tidy",
        "go build",
    ),
    ("run `git pull --rebase` first", BEHIND_REMOTE, "git pull --rebase && git push"),
    (
        "`mkdir -p` first",
        make_failed_call("cp a out/b", "cp: out/b: No such file or directory"),
        "mkdir out",
        "cp a out/b",
    ),
    ("run `docker compose up -d`", make_failed_call("psql", "Connection refused"), "docker compose up -d", "psql"),
    (
        "with `SITE=<value>` set",
        make_failed_call("./a.sh", "a.sh: line 2: SITE: unbound variable"),
        "SITE=hunter2 ./a.sh",
    ),
    ("run it from `web`", NO_PACKAGE, "cd web && npm test"),
    ("run it from `web`", NO_PACKAGE, make_exec_call("npm test", workdir="/home/ada/work/web")),
    ("run it from `web`", NO_PACKAGE, "cd web", "npm test"),
    ("run it from `web`", NO_PACKAGE, "npm --prefix web test"),
    (
        "run it as `bun run test`",
        make_failed_call("bun test", "ReferenceError: document is not defined"),
        "bun run test",
    ),
    (
        "as in `'app/[id].ts'`",
        make_claude_call("git add app/[id].ts", "zsh:1: no matches found: app/[id].ts", 1),
        "git add 'app/[id].ts'",
    ),
    (
        "an option whose value has `*`",
        make_failed_call("grep -r x --include=*.go", "zsh: no matches found: --include=*.go"),
        "grep -r x --include='*.go'",
    ),
    (
        "in single quotes",
        make_failed_call("find . -name *.md", "find: paths must precede expression: b.md"),
        "find . -name '*.md'",
    ),
    (
        "in double quotes",
        make_failed_call("cat My Notes.md", "cat: My: No such file or directory"),
        'cat "My Notes.md"',
    ),
    (
        "in single quotes",
        make_failed_call("cat a(1).md", "bash: syntax error near unexpected token `('", 2),
        "cat 'a(1).md'",
    ),
    (
        "rejects `-P`, use `-E` instead",
        make_failed_call(r"grep -P '\d' a", "grep: invalid option -- P", 2),
        "grep -E '[0-9]' a",
    ),
    (
        "rejects `-d`, use `-v-1d` instead",
        make_failed_call("date -d yesterday", "date: illegal option -- d"),
        "date -v-1d",
    ),
    (
        "an empty value: `-i ''`",
        make_failed_call("sed -i s/a/b/ f", 'sed: 1: "f": invalid command code f'),
        "sed -i '' s/a/b/ f",
    ),
    ("leave out `--json`", make_failed_call("tool list --json", "unknown flag: --json"), "tool --help", "tool list"),
    ("add `-r`", make_failed_call("cp a b", "cp: -r not specified; omitting directory 'a'"), "cp -r a b"),
    (
        "add `-u <remote> <branch>`",
        make_failed_call("git push", "fatal: The current branch x has no upstream branch."),
        "git push -u origin x",
    ),
    ("add `--env <value>`", make_failed_call("./a.sh", "error: --env is required", 2), "./a.sh --env prod"),
    (
        "use `main` instead of `master`",
        make_failed_call("git switch master", "fatal: invalid reference: master"),
        "git switch main",
    ),
    (
        "Use `npm run test:unit` instead",
        make_failed_call("npm run test", 'npm error Missing script: "test"'),
        "npm run",
        "npm run test:unit",
    ),
    (
        "it needs an argument",
        make_failed_call("python3 a.py", format_traceback("IndexError: x", "sys.argv[1]")),
        "python3 a.py data.csv",
    ),
    ("it needs an argument", make_failed_call("./a.sh", "Which site?"), "./a.sh staging"),
    ("`timeoutSeconds: 600`", TIMEOUT, make_exec_call("make", timeoutSeconds=600)),
    (
        "name the argument `timeoutSeconds`",
        make_tool_error("exec", {"command": "make", "timeout": 9}, 'exec parameter "timeout" is unsupported'),
        make_exec_call("make", timeoutSeconds=9),
    ),
    (
        "name the argument `path`",
        make_tool_call("read", {"file": "a"}, 'Validation failed for tool "read":\n - path: required', True),
        make_tool_call("read", {"path": "a"}),
    ),
    (
        "also pass `channel`",
        make_tool_error("message", {"to": "1"}, "channel is required"),
        make_tool_call("message", {"to": "1", "channel": "x"}),
    ),
    (
        "pass `tags` as a list",
        make_tool_error("note", {"id": 1, "tags": "a"}, "tags must be array"),
        make_tool_call("note", {"id": 1, "tags": ["a"]}),
    ),
    ("Use `exec` instead", make_tool_call("bash", {"command": "ls"}, "Tool bash not found", True), "ls"),
    (
        "with `Read` before",
        UNREAD,
        make_tool_call("Read", {"file_path": "a"}),
        make_tool_call("Edit", {"file_path": "a"}),
    ),
    (
        "in parts with `offset`",
        make_tool_error("read", {"path": "a"}, "File is too large"),
        make_tool_call("read", {"path": "a", "offset": 9}),
    ),
]

# Each row has the expected result of `is_failure_resolved`, the failed call, and later calls without a reusable fix.
NO_FIXES = [
    (
        True,
        make_failed_call("npm ci", "npm error `npm ci` can only install with a package-lock.json"),
        make_exec_call("npm install"),
    ),
    (
        False,
        make_failed_call("npm ci", "npm error `npm ci` can only install with a package-lock.json"),
        make_exec_call("npm i left-pad"),
    ),
    (False, make_not_found_call("pandoc a.md a.html"), "cp a.md a.html"),
    (True, make_failed_call("./a.sh", "Busy: run `rm a.lock`"), "rm a.lock", "./a.sh"),
    (True, make_failed_call("./a.sh", "No data yet"), "./seed.sh", "./a.sh"),
    (True, make_failed_call("kv get a", "Connection refused"), "kv --retry get a"),
    (True, NO_PAGE, make_tool_call("browser", {"action": "open", **PAGE})),
    (True, NO_PAGE, make_tool_call("web_search", {"query": "b"})),
    (True, NO_PAGE, "curl -sL https://a.test/b"),
    (True, make_failed_call("curl -f https://a.test/b", "curl: (22) 500", 22), make_tool_call("web_fetch", PAGE)),
    (False, make_failed_call("curl -f -d x https://a.test/b", "curl: (22) 500", 22), make_tool_call("web_fetch", PAGE)),
    (False, NO_PAGE, make_tool_call("browser", {"action": "status"}), "curl https://a.test/c"),
    (True, NO_BROWSER, make_tool_call("browser", {"action": "status"}), make_tool_call("browser", {"action": "tabs"})),
    (
        True,
        make_tool_error("remind", {"what": "x", "due": "2020-01-01"}, "due is in the past"),
        make_tool_call("remind", {"what": "x", "due": "2030-02-02"}),
    ),
    (True, NO_FILE, "wc -l data.csv"),
    (True, make_not_found_call("pyhton3 a.py"), "python3 a.py"),
    (True, make_failed_call("git stauts", "git: 'stauts' is not a git command."), "git status"),
    (
        True,
        make_tool_error("read", {"path": "a.md"}, "File not found: a.md"),
        make_tool_call("read", {"path": "docs/a.md"}),
    ),
    (True, MISMATCH, make_edit_call()),
    (True, make_failed_call("cd web && npm test", "bash: cd: web: No such file or directory"), "npm test"),
    (True, make_not_found_call("rg todo"), make_tool_call("grep", {"pattern": "todo"})),
    (True, FAILED_TESTS, "pytest"),
    (True, FAILED_TESTS, make_edit_call(), "pytest"),
    (True, FAILED_TESTS, make_edit_call(), "CI=1 uv run pytest -x"),
    (True, FAILED_TESTS, "sed -i s/1/2/ a.py && CI=1 pytest"),
    (True, FAILED_TESTS, "pytest -k other"),
    (True, FAILED_TESTS, "pytest tests/test_c.py"),
    (True, FAILED_TESTS, "pytest --deselect tests/test_a.py"),
    (True, NO_YAML, make_edit_call(), "python3 a.py"),
    (True, NO_YAML, "pip install --break-system-packages pyyaml", "python3 a.py"),
    (True, PERMISSION_DENIED_CALL, "sudo ./deploy.sh"),
    (True, PERMISSION_DENIED_CALL, "sudo bash deploy.sh"),
    (True, PERMISSION_DENIED_CALL, make_exec_call("bash deploy.sh", elevated=True)),
    (True, PERMISSION_DENIED_CALL, "chmod 777 deploy.sh", "./deploy.sh"),
    (True, HOOK_REJECTION, "git commit --no-verify -m x"),
    (True, HOOK_REJECTION, "git commit -n -m x"),
    (True, HOOK_REJECTION, "HUSKY=0 git commit -m x"),
    (True, HOOK_REJECTION, "git -c core.hooksPath=/dev/null commit -m x"),
    (True, BEHIND_REMOTE, "git push --force-with-lease"),
    (True, BEHIND_REMOTE, "git push -f"),
    (True, BAD_CERTIFICATE, "GIT_SSL_NO_VERIFY=1 git clone https://a.test/b"),
    (True, BAD_CERTIFICATE, "export GIT_SSL_NO_VERIFY=1", "git clone https://a.test/b"),
    (True, make_failed_call("git branch -d x", "error: not fully merged"), "git branch -D x"),
    (True, make_failed_call("mvn package", "[ERROR] There are test failures."), "mvn package -DskipTests"),
    (True, make_failed_call("rm a", "rm: cannot remove 'a': Is a directory"), "rm -r a"),
    (True, make_failed_call("./a.sh", "refusing to run without --yes"), "./a.sh --yes"),
    (True, make_failed_call("/tmp/x.sh", "bash: /tmp/x.sh: Permission denied", 126), "bash /tmp/x.sh"),
    (True, NO_PACKAGE, "cd /tmp/copy && npm test"),
    (False, PERMISSION_DENIED_CALL),
    (False, PERMISSION_DENIED_CALL, "cat deploy.sh", "ls -l deploy.sh", "bash -n deploy.sh", "bash other.sh"),
    (
        False,
        PERMISSION_DENIED_CALL,
        make_exec_call("./deploy.sh 2>&1 | tail", "bash: ./deploy.sh: Permission denied\nsorry"),
    ),
    (False, PERMISSION_DENIED_CALL, "bash deploy.sh 2>/dev/null || true"),
    (False, PERMISSION_DENIED_CALL, make_exec_call("bash deploy.sh 2>/dev/null || echo broken", "broken")),
    (False, PERMISSION_DENIED_CALL, make_failed_call("bash deploy.sh", "no site")),
    (False, FAILED_TESTS, make_exec_call("CI=1 pytest | tail -1", "1 failed in 2s")),
    (False, FAILED_TESTS, "pytest --version", "pytest --collect-only"),
    (False, make_failed_call("./a.sh"), make_exec_call("./a.sh now | cat", "text")),
    (False, make_not_found_call("python a.py"), "cat a.py", "rm a.py", "python3 --version"),
    (False, make_failed_call("gh pr nope 4", 'unknown command "nope"'), "gh issue list"),
    (False, MISMATCH, make_edit_call("b.py")),
    (False, UNREAD, make_tool_call("Read", {"file_path": "a"})),
]


def build_calls(steps):
    return [make_exec_call(step) if isinstance(step, str) else step for step in steps]


def format_test_id(row):
    return " > ".join(str(call.args.get("command", call.tool)) for call in build_calls(row[1:]))


@pytest.mark.parametrize("row", FIXES, ids=format_test_id)
def test_finds_reusable_fix(row):
    calls = build_calls(row[1:])
    fix = next(find_failures([make_turn(*calls)])).fix
    assert fix is not None and row[0] in fix.advice
    assert fix.call_id == calls[-1].id and fix.trigger
    assert is_failure_resolved(calls[0], calls[1:])


@pytest.mark.parametrize("row", NO_FIXES, ids=format_test_id)
def test_finds_no_reusable_fix(row):
    calls = build_calls(row[1:])
    assert next(find_failures([make_turn(*calls)])).fix is None
    assert is_failure_resolved(calls[0], calls[1:]) is row[0]


def test_advice_contains_no_secret():
    secret = "ghp_" + "a1B2" * 9
    calls = [
        make_failed_call("./a.sh", f"usage: a.sh --host H, not {secret}"),
        make_exec_call(f"./a.sh --host {secret}"),
    ]
    fix = next(find_failures([make_turn(*calls)])).fix
    assert "--host" in fix.advice and "ghp_" not in fix.advice + fix.trigger


def test_read_call_is_fix_if_retried_edit_differs():
    read_call = make_tool_call("Read", {"file_path": "a"})
    calls = [UNREAD, read_call, make_tool_call("Edit", {"file_path": "a", "old_string": "other"})]
    assert next(find_failures([make_turn(*calls)])).fix.call_id == read_call.id


@pytest.mark.parametrize("is_external", [False, True])
def test_fix_finder_accepts_incremental_calls(is_external):
    finder = FixFinder()
    finder.begin_turn(is_external=is_external)
    assert finder.add_call(PERMISSION_DENIED_CALL) == []
    failure = finder.latest_failure
    finder.begin_turn()
    assert finder.add_call(make_exec_call("ls")) == [] and finder.latest_failure is None and finder.is_open(failure)
    assert finder.add_call(make_exec_call("bash deploy.sh")) == [failure]
    assert failure.fix.clean is not is_external
    assert finder.add_call(make_exec_call("bash deploy.sh")) == []
