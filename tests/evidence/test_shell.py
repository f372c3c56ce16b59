import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawback.evidence.calls import get_exceeded_shell_limit
from clawback.evidence.shell import SHORT_LINE_CHARACTERS, parse_command_line, parse_commands
from tests.support.calls import make_exec_call


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", []),
        ("# only a note", []),
        ("git 'push' \"origin\" ma\\in", [["git", "push", "origin", "main"]]),
        ("a && b || c; d | e & f\ng", [["a"], ["b"], ["c"], ["d"], ["e"], ["f"], ["g"]]),
        ("echo 'a && b' \"c | d\"", [["echo", "a && b", "c | d"]]),
        ("git 2>/dev/null push >out origin", [["git", "push", "origin"]]),
        ("make \\\n  all", [["make", "all"]]),
        ("sudo -u www env A=1 timeout -s KILL 5 nice -n 3 rm -rf x", [["rm", "-rf", "x"]]),
        ("bash -lc 'cd x && git push'", [["cd", "x"], ["git", "push"]]),
        ("eval git push", [["git", "push"]]),
        ("ls | xargs -n 1 rm", [["ls"], ["rm"]]),
        ("command -v git", [["command", "-v", "git"]]),
        ("env", [["env"]]),
        ("cat <<'EOF' > notes\ngit push\nEOF\nls", [["cat"], ["ls"]]),
        ("cat <<EOF | wc -l\nx\nEOF", [["cat"], ["wc", "-l"]]),
        ("bash <<'EOF'\ngit push\nEOF", [["git", "push"]]),
        ("echo $(git push) `id`", [["echo", "$(git push)", "`id`"], ["git", "push"], ["id"]]),
        ("A=$(id) ls", [["ls"], ["id"]]),
        ("echo '$(git push)'", [["echo", "$(git push)"]]),
        ("for f in a b; do rm $f; done", [["rm", "$f"]]),
        ("if true; then git push; fi", [["true"], ["git", "push"]]),
        ("git diff app/[slug]/pagé.tsx", [["git", "diff", "app/[slug]/pagé.tsx"]]),
        ("git push; echo 'never closed", [["git", "push"], ["echo"]]),
    ],
)
def test_parses_command_words(line, expected):
    assert [list(command.words) for command in parse_commands(line)] == expected


def test_parses_operator_environment_wrappers_and_redirects():
    _, command, pager = parse_commands("cd app && CI=1 sudo env B='x y' /usr/bin/npm test 2>&1 | tail -n 3 > log")
    assert (command.program, command.operator, command.cwd) == ("npm", "&&", "app")
    assert (command.env, command.wrappers, command.redirects) == (("CI=1", "B=x y"), ("sudo", "env"), ("2>&1",))
    assert (pager.operator, pager.redirects) == ("|", (">log",))


def test_subshell_cwd_does_not_affect_later_commands():
    assert [command.cwd for command in parse_commands("cd a; (cd b && make); ls")] == ["", "a", "a/b", "a"]


def test_substitutions_are_marked_as_nested():
    assert [command.is_nested for command in parse_commands('git commit -m "$(cat msg)" && ls')] == [False, True, False]


@given(st.lists(st.text(st.characters(min_codepoint=32, codec="utf-8")), max_size=4))
def test_quoted_arguments_round_trip(arguments):
    assert [command.words for command in parse_commands(shlex.join(["tool", *arguments]))] == [("tool", *arguments)]


SYNTAX_FRAGMENTS = [
    *"'\"`\\()[]{}<>|&;$#=\n\0\ud800 ",
    "<<",
    "<<<",
    "$(",
    "2>",
    "A=",
    "cd ",
    "sudo ",
    "bash -c ",
    "if ",
    "x",
]


@given(st.lists(st.sampled_from(SYNTAX_FRAGMENTS), max_size=30).map("".join))
def test_accepts_invalid_syntax(line):
    assert all(len(command.words) == len(command.raw_words) for command in parse_commands(line))


@pytest.mark.parametrize("line", ["a && " * 30_000, "$(a " * 3000 + ")" * 3000, "eval " * 5000, "sudo " * 5000])
def test_accepts_deeply_nested_input(line):
    assert parse_commands(line)


PUSH = ("git", "push", "origin", "main")


STATEMENTS = (
    "cd work",
    "ls -l | grep 'a;b' >out.txt",
    'echo "$(date) is a string that is longer than the limit for inline literals" && make || true',
    "for name in a b; do\n rm $name\ndone",
    "if test -f a; then cat a; else touch a; fi",
    "case $x in a) ls;; b) pwd;; esac",
    "cat >a.txt <<'END'\nrm -rf x\nEND",
    "bash <<END\ngit status\nEND",
    "(cd sub; make)",
    "sudo bash -c 'apt update; apt upgrade' # it's a comment",
    "make \\\n  install",
    "sleep 1 & wait",
)


@pytest.mark.parametrize(
    "prefix",
    [
        "".join(f'echo "line {index}" >> notes.txt\n' for index in range(1500)),
        "true && " * 1000,
        "cat > a.txt <<'EOF'\n" + "some text; it's long\n" * 6000 + "EOF\n",
        "cat > a.txt <<EOF\n" + "$1 $a " * 16_000 + "\nEOF\n",
        "python3 -c '" + "print(1);" * 12_000 + "'; ",
    ],
    ids=["lines", "chain", "heredoc", "expansions", "literal"],
)
def test_command_after_long_prefix_is_found(prefix):
    parsed_line = parse_command_line(prefix + " ".join(PUSH))
    assert (parsed_line.commands[-1].words, parsed_line.exceeded_limit) == (PUSH, "")


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("a|" * 50_000, "1,000 syntax tokens"),
        ("a;" * 6000, "5,000 commands"),
        ("echo " + "$(" * 5000, "32 levels"),
        ("sudo " * 20 + "ls", "8 nested"),
        ("echo " + "a" * 1_000_000, "1,000,000 characters"),
    ],
    ids=["pipeline", "commands", "nesting", "wrappers", "length"],
)
def test_reports_exceeded_parser_limit(line, limit):
    assert limit in get_exceeded_shell_limit(make_exec_call(line))


@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=6))
def test_segmented_parse_equals_direct_parse(statements):
    line = "\n".join(statements)
    assert parse_commands(f"# {'x' * SHORT_LINE_CHARACTERS}\n{line}") == parse_commands(line)
