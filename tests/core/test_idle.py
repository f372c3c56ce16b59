import shutil
import subprocess
import sys
from datetime import timedelta

import pytest

from clawback.core.idle import get_file_fingerprints, is_idle, mark_idle
from tests.support.home import NOW
from tests.support.workspace import write_workspace_file

HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("changed_path", "options", "input_digest", "expected"),
    [
        (None, {}, "old", True),
        ("unrelated.md", {}, "old", True),
        (None, {}, "new", False),
        (None, {}, "", False),
        (None, {"now": NOW + HOUR}, "old", False),
        (None, {"now": NOW - HOUR}, "old", False),
        (None, {"program": "another"}, "old", False),
        ("inbox.md", {}, "old", False),
        ("../clawback.json", {}, "old", False),
        (".clawback/test.idle", {}, "old", False),
    ],
)
def test_changed_input_or_due_work_ends_idle_state(home, ctx, changed_path, options, input_digest, expected):
    mark_idle(ctx, NOW + HOUR, get_file_fingerprints(ctx, [ctx.resolve_path("inbox.md")]), "old")
    if changed_path:
        write_workspace_file(home, changed_path, {})
    assert is_idle(home.create_context(**options), input_digest) is expected


def test_named_record_without_next_run_or_digest_never_expires(home, ctx):
    mark_idle(ctx, None, get_file_fingerprints(ctx), name="reader")
    assert is_idle(home.create_context(now=NOW + 10_000 * HOUR), "any digest", name="reader")
    assert not is_idle(ctx)


def test_idle_check_does_not_import_pydantic():
    script = "import sys, clawback.interface.command, clawback.core.idle; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_record_is_invalid_in_copied_workspace(home, ctx):
    mark_idle(ctx, None, get_file_fingerprints(ctx, [ctx.resolve_path("inbox.md")]))
    copied_workspace = shutil.copytree(home.workspace, home.root / "copy")
    assert is_idle(ctx)
    assert not is_idle(home.create_context(workspace=copied_workspace))
