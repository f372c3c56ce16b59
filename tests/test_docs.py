import re
import shutil
import subprocess

import pytest

from docs.generate import render_pages
from tests.support.home import REPO, Home

PAGE_PATHS = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def list_examples(page_path):
    """Return the command and the expected output of each example in the `console` blocks."""
    blocks = re.findall(r"^```console\n(.*?)^```", page_path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return re.findall(r"^\$ ((?:.*[\\|]\n)*.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)


def matches_output(expected, actual):
    """Return whether `actual` matches `expected`, where `...` matches any text, or any lines if alone on a line."""
    patterns = (
        r"(?:.*\n)*?" if line.strip() == "..." else ".*".join(map(re.escape, line.rstrip().split("..."))) + r" *\n"
        for line in expected.rstrip().splitlines()
    )
    return re.fullmatch("".join(patterns), actual.rstrip() + "\n" if actual.strip() else "") is not None


@pytest.fixture(scope="module")
def demo_state(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("demo"))
    home.run_program("clawback", "demo", "--keep", home.root / "state", now=None)
    return home.root / "state"


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        ("a\n...\nd\n", "a\nb\nc\nd\n", True),
        ("a ... c\n", "a b c\n", True),
        ("a ... c\n", "a b\nb c\n", False),
        ("a\n", "a\nb\n", False),
        ("", "a\n", False),
        ("a\n", "", False),
    ],
)
def test_output_matching(expected, actual, is_match):
    assert matches_output(expected, actual) == is_match


@pytest.mark.parametrize("page_path", [path for path in PAGE_PATHS if list_examples(path)], ids=lambda path: path.name)
def test_examples_print_documented_output(home, demo_state, page_path):
    shutil.copytree(demo_state, home.state, dirs_exist_ok=True)
    for command, expected in list_examples(page_path):
        argv = ["bash", "-o", "pipefail", "-c", command]
        result = subprocess.run(argv, env=home.env, cwd=home.root, capture_output=True, text=True, input="")
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        assert expected.strip() != "...", f"{command}: the expected output matches anything"
        assert matches_output(expected, result.stdout), f"{command}\nexpected:\n{expected}actual:\n{result.stdout}"


def test_relative_links_resolve():
    links = [
        (page_path, target, anchor)
        for page_path in [*PAGE_PATHS, REPO / "CHANGELOG.md"]
        for target, anchor in re.findall(
            r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)",
            re.sub(r"```.*?```", "", page_path.read_text(encoding="utf-8"), flags=re.DOTALL),
        )
    ]
    assert links
    assert [f"{link[0].name}: {link[1]}#{link[2]}" for link in links if not is_valid_link(*link)] == []


def is_valid_link(page_path, target, anchor):
    path = page_path.parent / target if target else page_path
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_readme_links_to_every_page():
    readme = PAGE_PATHS[0].read_text(encoding="utf-8")
    assert [path.name for path in PAGE_PATHS[1:] if f"(docs/{path.name})" not in readme] == []


def test_generated_references_are_current():
    stale_names = [path.name for path, text in render_pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale_names == [], "Run `python -m docs.generate`."
