"""Regenerate the digests of the host's stock notes: `python -m tests.support.stock_notes HOST_PACKAGE_DIRECTORY`."""

import sys
from pathlib import Path

from clawback.lessons.notes import STOCK_NOTES_PATH, parse_notes


def list_template_keys(package_directory):
    templates = Path(package_directory, "docs/reference/templates")
    paths = [*templates.rglob("AGENTS*.md"), *templates.rglob("USER*.md")]
    return {note.key for path in paths for note in parse_notes(path.name, path.read_text(encoding="utf-8"))}


if __name__ == "__main__":
    keys = list_template_keys(sys.argv[1]).union(STOCK_NOTES_PATH.read_text().split())
    STOCK_NOTES_PATH.write_text("".join(f"{key}\n" for key in sorted(keys)))
