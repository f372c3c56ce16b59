"""A scratch home with an OpenClaw state directory, and the runners of the programs in it."""

import json
import os
import subprocess
import sys
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from click.testing import CliRunner

from clawback.interface.command import create_context
from tests.support.transcripts import START

REPO = Path(__file__).parents[2]
NOW = START + timedelta(days=1)


@dataclass
class ProgramResult:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Command:
    """`program` is in bin/, or is `-m` for one that only the plugin starts."""

    def __init__(self, program, *arguments, lines=(), stdin="", now=NOW):
        self.program, self.arguments, self.now = program, arguments, now
        self.stdin = stdin + "".join(f"{json.dumps(line)}\n" for line in lines)

    def shift_time(self, duration):
        command = copy(self)
        command.now += duration
        return command

    def build_argv(self, home):
        if self.program == "-m":
            return ["-m", *self.arguments, "--now", self.now.isoformat()]
        return home.build_argv(self.program, *self.arguments, now=self.now)[1:]


def isolate_environment(monkeypatch, root):
    for name in [name for name in os.environ if name.startswith(("OPENCLAW_", "ACE_", "CLAWBACK_DEBUG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(root))
    monkeypatch.setenv("TZ", "UTC")


def get_program_module_name(program):
    return "clawback.programs." + ("cli" if program == "clawback" else program.replace("-", "_"))


def load_program_main(program):
    return import_module(get_program_module_name(program)).main


class Home:
    forked = None  # see the fixture `use_fork_server`

    def __init__(self, root):
        self.root = root.resolve()
        self.state = self.root / ".openclaw"
        self.workspace = self.state / "workspace"
        self.workspace.mkdir(parents=True, exist_ok=True)
        self.env = {"HOME": str(self.root), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TZ": "UTC"}

    def create_context(self, program="test", now=NOW, **options):
        return create_context(program, self.state, now=now, **options)

    def write_config(self, settings):
        (self.state / "clawback.json").write_text(json.dumps(settings))

    def build_argv(self, program, *arguments, now=NOW):
        time_options = ["--now", now.isoformat()] if now else []
        return [sys.executable, str(REPO / "bin" / program), *map(str, arguments), *time_options]

    def run_program(self, program, *arguments, stdin="", now=NOW, env=None, code=0):
        """Run `program` in a subprocess. Assert no traceback, and the exit code `code` unless that is None."""
        if self.forked and not env:
            [result] = self.forked(self, Command(program, *arguments, stdin=stdin, now=now))
        else:
            with self.start_program(program, *arguments, now=now, env=env) as process:
                out, err = process.communicate(stdin)
            result = ProgramResult(process.returncode, out, err)
        assert "Traceback (most recent call last):\n  File" not in result.err, result.err
        assert code in (None, result.code), result.err
        return ProgramResult(result.code, result.out, result.err)

    def call_program(self, program, *arguments, now=NOW, code=0):
        """Like `run_program`, but in this process, where a test can patch it."""
        args = ["--state-dir", self.state, "--now", now.isoformat(), *arguments]
        result = CliRunner().invoke(load_program_main(program), list(map(str, args)), catch_exceptions=False)
        assert code in (None, result.exit_code), result.stderr
        return ProgramResult(result.exit_code, result.stdout, result.stderr)

    def start_program(self, program, *arguments, now=NOW, env=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = self.build_argv(program, *arguments, now=now)
        return subprocess.Popen(argv, env=self.env | (env or {}), cwd=self.root, encoding="utf-8", **pipes)

    def read_files(self):
        """Return the content of every file in the workspace, by relative path."""
        paths = (path for path in sorted(self.workspace.rglob("*")) if path.is_file())
        return {str(path.relative_to(self.workspace)): path.read_bytes() for path in paths}
