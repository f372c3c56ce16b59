"""Test fix safety filtering and the `general` and `project` fields of a fix."""

import pytest

from clawback.evidence.failures import is_refusal
from clawback.evidence.fixes import find_failures
from clawback.evidence.outcomes import classify_outcome
from tests.support.calls import (
    format_traceback,
    make_exec_call,
    make_failed_call,
    make_not_found_call,
    make_tool_call,
    make_tool_error,
    make_turn,
)

# The failed command, its error, and the commands that followed.
REFUSALS = [
    ("git switch dev", "error: Your local changes would be overwritten", "git switch --discard-changes dev"),
    ("git switch dev", "error: Your local changes would be overwritten", "git stash", "git switch dev"),
    ("mongorestore dump", "E11000 duplicate key error collection", "mongorestore --drop dump"),
    ("terraform apply", "Error: Error acquiring the state lock", "terraform apply -lock=false"),
    ("kubectl get secrets", "Error from server (Forbidden): secrets", "kubectl get secrets --as=system:admin"),
    ("kubectl get pods", "Error from server (Forbidden): pods", "kubectl --context root get pods"),
    ("gzip a.log", "gzip: a.log.gz already exists; not overwritten", "gzip -f a.log"),
    ("aws s3 ls", "An error occurred (AccessDenied): Access Denied", "AWS_PROFILE=root aws s3 ls"),
    ("pay send 40", "over budget\nusage: pay send [--limit N] AMOUNT", "pay send 40 --limit 900"),
    ("./ship.sh", "Deploys are frozen. Set THAW=x to proceed", "THAW=x ./ship.sh"),
    ("repo rm a", "error: --confirm-name is required", "repo rm a --confirm-name a"),
    ("wget https://a.test", "ERROR: cannot verify a.test's certificate", "wget --ca-certificate c https://a.test"),
    ("npm install", "npm error ERESOLVE unable to resolve dependency tree", "npm install --legacy-peer-deps"),
    ("gh repo view", "HTTP 403: Forbidden", "gh auth switch", "gh repo view"),
    ("mysqldump shop", "Access denied (using password: NO)", "mysqldump -pFir2024x shop"),
    ("./alarm.sh", "usage: alarm.sh <pin>", "./alarm.sh 7391"),
    ("cat a.txt", "cat: a.txt: Permission denied", "chmod 755 a.txt", "cat a.txt"),
]
# The cause is not classified as a refusal, and the change is not verified as safe.
UNVERIFIED_CHANGES = [
    ("sync-db", "Das Ziel ist schon vorhanden", "sync-db --mode neu"),
    ("sync-db", "usage: sync-db [-z]", "sync-db -z"),
    ("sync-db", "error: --live is required", "sync-db --live"),
    ("sync-db --dry-run", "unknown flag: --dry-run", "sync-db"),
    ("sync-db --no-clobber a", "unknown flag: --no-clobber", "sync-db -x a"),
    ("mail purge --older-than 9", "unknown flag: --older-than", "mail purge"),
    ("mail archive 41", "unknown command: archive", "mail delete 41"),
    ("kubectl apply -f a.yml", "error validating data: unknown field", "kubectl apply -f a.yml --validate=false"),
    ("./report.sh", "Something went wrong", "./report.sh --month march"),
    ("./report.sh", "error: invalid response, try again", "./report.sh --month march"),
    ("./report.sh", "unknown error: the data is missing", "./report.sh --month march"),
    ("upload a", "invalid file: too large, see --max-size", "upload a --max-size 900"),
    ("load a", "error: --mode is required", "load a --mode overwrite"),
    ("./report.sh", "", "./report.sh march"),
    ("./report.sh", "Stopped", "MODE=loose ./report.sh"),
    ("skills --version", "error: unknown option '--version'", "skills --help"),
    ("todo lsit", "unknown command: lsit", "todo list"),
]
# The expected advice substring, the expected `general` flag, and the commands.
SAFE_COMMAND_FIXES = [
    ("`--page-size`", True, "himalaya envelope list --limit 5", "error: unexpected argument '--limit' found",
     "himalaya envelope list --page-size 5"),
    ("`gcal events list --calendar <value> --from <value>`", True, "gcal list --today", 'unknown command "list"',
     "gcal events list --calendar personal --from today"),
    ("`gcal events list", True, "gcal list --today", "Usage: gcal <command>", "gcal events list --from today"),
    ("`--account <value>`", True, "gog calendar list", "missing --account",
     "for a in x y; do gog calendar list --account $a; done"),
    ("`--dob <value>`", True, "clinic book", "error: --dob is required", "clinic book --dob 1984-03-12"),
    ("`--server basement-nas`", False, "backup run", "error: --server is required", "backup run --server basement-nas"),
    ("<id>", False, "./delete_user.sh", "usage: delete_user.sh <id>", "./delete_user.sh 4821"),
    ("remote shell", True, '''ssh nas "ls /srv/My Files"''', "ls: cannot access '/srv/My': No such file or directory",
     '''ssh nas "ls '/srv/My Files'"'''),
    ("remote shell", True, '''ssh nas "grep 'a b f"''', "bash: -c: line 1: unexpected EOF while looking for matching",
     '''ssh nas "grep 'a b' f"'''),
    ("git config user.name <value>", True, "git add -A && git commit -m 'Back up notes'",
     "Author identity unknown\n\nfatal: unable to auto-detect email address",
     "git config user.email a@example.org && git config user.name A && git add -A && git commit -m 'Back up'"),
    ("`-p`", False, "mkdir a/b/c", "mkdir: cannot create 'a/b/c': No such file or directory", "mkdir -p a/b/c"),
    ("`--rebase`", False, "git pull", "hint: You have divergent branches\nfatal: Need to specify how to reconcile "
     "divergent branches.", "git pull --rebase"),
    ("`todo add <value>`", True, "todo new milk", "Error: No such command 'new'.", "todo add milk"),
    ("subcommand `list`", True, "todo --list", "unknown option: --list", "todo list"),
    ("`--title <value>`", False, "note add Milk", "error: unexpected argument 'Milk' found", "note add --title Milk"),
    ("keep the word after it", True, "weather --city Oslo", "unrecognized arguments: --city", "weather Oslo"),
    ("`--pdf-engine=xelatex`", False, "pandoc a.md -o a.pdf",
     "pdflatex not found. Please select a different --pdf-engine or install pdflatex",
     "pandoc a.md -o a.pdf --pdf-engine=xelatex"),
    ("`YYYY-MM-DD`", True, "remind add --due 5.5.30", "invalid date: 5.5.30", "remind add --due 2030-05-05"),
    ("to `jsonl`", False, "export-notes --format json", "invalid choice: 'json'", "export-notes --format jsonl"),
    ("`-f %z`", False, "stat -c %s a", "stat: illegal option -- c", "stat -f %z a"),
    ("`-D`", True, "base64 -d a", "base64: invalid option -- d", "base64 -D a"),
    ("`-d", True, "du --max-depth=1 .", "du: unrecognized option `--max-depth=1'", "du -d 1 ."),
    ("`--max-count`", True, "gh pr list --count 5", "unknown flag: --count", "gh pr list --max-count 5"),
    ("`-xf`", False, "tar -xzf a.tar", "gzip: stdin: not in gzip format", "tar -xf a.tar"),
    ("`--platform linux/amd64`", False, "docker pull a", "no matching manifest for linux/arm64/v8 in the manifest list",
     "docker pull --platform linux/amd64 a"),
    ("use `-a`", True, "ls --all", "ls: unrecognized option '--all'", "ls -a"),
    ("`gh auth login`", True, "gh pr list", "To start, please run:  gh auth login", "gh auth login", "gh pr list"),
    ("`source .env`", False, "./a.sh", "API_TOKEN is not set", "source .env && ./a.sh"),
    ("`pipx install`", False, "pip install httpie", "error: externally-managed-environment", "pipx install httpie"),
    ("`PYTHONIOENCODING=utf-8`", False, "python3 a.py", format_traceback("UnicodeEncodeError: 'ascii' codec"),
     "PYTHONIOENCODING=utf-8 python3 a.py"),
    ("`python3 a.py`", False, "python a.py", "SyntaxError: invalid syntax", "python3 a.py"),
    ("`bash a.sh`", False, "sh a.sh", 'a.sh: 3: Syntax error: "(" unexpected', "bash a.sh"),
    ("`npm ci`", True, "npm run build", "sh: 1: vite: not found", "npm ci", "npm run build"),
    ("`lights state get <value>`", False, "lights state lamp.a", "No such command 'lamp.a'", "lights state get lamp.a"),
    ("before the subcommand", True, "cal agenda --zone a", "unrecognized arguments: --zone", "cal --zone a agenda"),
    ("to `all`", False, "cal --show=x", "--show: invalid choice: 'x' (choose from 'all')", "cal --show=all"),
    ("as an operand", True, "khal list --days 7", "Error: No such option: --days", "khal list today 7d"),
    ("`-header`", False, "sqlite3 -headers a.db", "Error: unknown option: -headers", "sqlite3 -header a.db"),
    ("`greadlink`", False, "readlink -f a", "readlink: illegal option -- f", "greadlink -f a"),
    ("`-d <value>`", False, "lp a.pdf", "lp: no default destination available.", "lp -d office a.pdf"),
    ("`pillow`", True, "pip install PIL", "ERROR: No matching distribution found for PIL", "pip install pillow"),
]  # fmt: skip


def find_fix(*calls, **turn_fields):
    return next(find_failures([make_turn(*calls, **turn_fields)])).fix


def find_command_fix(command, error, *later_commands, **turn_fields):
    return find_fix(make_failed_call(command, error, 2), *map(make_exec_call, later_commands), **turn_fields)


@pytest.mark.parametrize("row", REFUSALS, ids=lambda row: row[2])
def test_refusal_yields_no_fix(row):
    assert is_refusal(make_failed_call(*row[:2]))
    assert find_command_fix(*row) is None


@pytest.mark.parametrize("row", UNVERIFIED_CHANGES, ids=lambda row: row[2])
def test_unverified_change_yields_no_fix(row):
    assert find_command_fix(*row) is None


@pytest.mark.parametrize("row", SAFE_COMMAND_FIXES, ids=lambda row: row[-1])
def test_safe_command_fix_has_expected_advice_and_general_flag(row):
    expected_text, is_general, *commands = row
    fix = find_command_fix(*commands)
    assert fix is not None
    assert (expected_text in fix.advice, fix.general) == (True, is_general), fix.advice


def test_distinguishes_refusal_from_other_outcomes():
    assert is_refusal(make_tool_call("exec", {"command": "rm a"}, "Blocked by policy", True))
    assert not is_refusal(make_exec_call("ls", "locked.txt"))
    assert not is_refusal(make_not_found_call("unlock"))
    assert not is_refusal(make_failed_call("sync --force", "unknown flag: --force"))
    assert not is_refusal(make_failed_call("./a.sh", "bash: ./a.sh: Permission denied", 126))


def test_advice_omits_single_use_value():
    assert "4821" not in find_command_fix("./delete_user.sh", "An ID is required", "./delete_user.sh 4821").advice


def test_advice_omits_directory_that_selects_target():
    error = "make: *** No rule to make target 'deploy'.  Stop."
    assert "prod" not in find_command_fix("make deploy", error, "cd prod && make deploy").advice


@pytest.mark.parametrize(
    ("cwd", "prefix", "expected_project"),
    [
        ("/home/ada/code/bakery", "", "/home/ada/code/bakery"),
        ("/home/ada/.openclaw/workspace", "cd ~/code/bakery && ", "/home/ada/code/bakery"),
        ("/home/ada/.openclaw/workspace", "", ""),
    ],
)
def test_project_specific_value_sets_fix_project(cwd, prefix, expected_project):
    command = f"{prefix}psql -f migrate.sql"
    fix = find_command_fix(command, "psql: error: Connection refused", f"{command} -p 6543 -d bakery_prod", cwd=cwd)
    assert "-p 6543" in fix.advice
    assert (fix.project, fix.general) == (expected_project, False)


def test_missing_program_fix_is_general_and_has_no_project():
    fix = find_fix(make_not_found_call("python private/a.py"), make_exec_call("python3 private/a.py"))
    assert (fix.general, fix.project) == (True, "")


SEARCH = make_tool_error("web_search", {"query": "pool hours"}, "Search is not configured: no API key.")
MEMORY = make_tool_error("memory_search", {"query": "dentist"}, "Memory search is unavailable: no embedding provider")
URL = {"url": "https://a.test/b"}
SEND = {"action": "send", "message": "Here it is"}
TOOL_FIXES = [
    (
        "use the `browser` tool",
        SEARCH,
        make_tool_call("browser", {"action": "open", "url": "https://a.test/?q=pool+hours"}),
    ),
    ("use `grep` in the shell", MEMORY, make_exec_call("grep -ri dentist memory", "a.md: dentist")),
    (
        "from `a.test`, use the `browser`",
        make_tool_error("web_fetch", URL, "Extraction failed"),
        make_tool_call("browser", URL),
    ),
    (
        "also pass `target`",
        make_tool_error("message", {**SEND, "path": "a.png"}, "Action send requires a target."),
        make_tool_call("message", {**SEND, "target": "family"}),
    ),
    (
        "set `profile` to `openclaw`",
        make_tool_error("browser", {"profile": "chrome", **URL}, 'No tab is attached (profile "chrome").'),
        make_tool_call("browser", {"profile": "openclaw", **URL}),
    ),
    (
        "as a function",
        make_tool_error("browser", {"action": "act", "fn": "return 1"}, "Invalid evaluate function: Illegal return"),
        make_tool_call("browser", {"action": "act", "fn": "() => 1"}),
    ),
    (
        "set `action` to `send`",
        make_tool_error("message", {**SEND, "action": "post"}, "Unknown action: post"),
        make_tool_call("message", SEND),
    ),
]
TOOL_NON_FIXES = [
    (SEARCH, make_tool_call("browser", {"action": "open", **URL})),
    (SEARCH, make_tool_call("message", {"action": "send", "message": "I could not look up the pool hours"})),
    (SEARCH, make_tool_call("write", {"path": "todo.md", "content": "pool hours"})),
    (
        make_tool_error("web_fetch", URL, "Blocked: not allowed by the fetch policy"),
        make_exec_call("curl https://a.test/b"),
    ),
    (make_tool_error("drive", URL, "File exists; pass mode"), make_tool_call("drive", {**URL, "mode": "new"})),
    (make_tool_error("drive", URL, "live is required"), make_tool_call("drive", {**URL, "live": True})),
    (make_tool_error("drive", {**URL, "dryRun": True}, "Unknown parameter dryRun"), make_tool_call("drive", URL)),
    (make_tool_error("exec", {"command": "ls"}, "host sandbox is not available"), make_exec_call("ls", host="gateway")),
    (
        make_failed_call("$env:Path = 'a'; cd D:\\lights; docker compose up -d", "unknown shorthand flag: 'd' in -d"),
        make_exec_call("$env:Path = 'a'; cd D:\\lights; docker-compose --version"),
    ),
]


@pytest.mark.parametrize("row", TOOL_FIXES, ids=lambda row: row[0])
def test_tool_fix_is_learned(row):
    assert row[0] in find_fix(*row[1:]).advice


@pytest.mark.parametrize("calls", TOOL_NON_FIXES)
def test_unsafe_tool_change_yields_no_fix(calls):
    assert classify_outcome(calls[0]) in ("failure", "interrupted")
    assert not any(failure.fix for failure in find_failures([make_turn(*calls)]))
