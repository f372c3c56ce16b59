"""Run the programs of any checkout against a scratch home."""

import shlex
import sys
from pathlib import Path

from tests.bench.measurement import measure_process
from tests.support.crontab import Crontab
from tests.support.home import REPO, Home

_FAKE_HOST_SCRIPT_NAMES = ("fake_openclaw.py", "stand_in_host.py")


class CheckoutHome(Home):
    """`openclaw` and `crontab` are fakes. A baseline checkout uses the interpreter in its own .venv."""

    def __init__(self, root, checkout):
        super().__init__(root)
        self.checkout = checkout
        self.python = Path(sys.executable) if checkout == REPO else checkout / ".venv/bin/python"
        self.env["PATH"] = f"{self.python.parent}:{self.env['PATH']}"
        self.crontab = Crontab(self.root / "bin", self.env)
        # Each release calls `openclaw` differently, so each has its own fake.
        (script_path,) = (path for name in _FAKE_HOST_SCRIPT_NAMES for path in (checkout / "tests").rglob(name))
        executable = self.root / "bin/openclaw"
        executable.write_text(f'#!/bin/sh\nexec {shlex.join([str(self.python), str(script_path)])} "$@"\n')
        executable.chmod(0o755)

    def build_argv(self, program, *arguments, now=None):
        _, _, *options = super().build_argv(program, *arguments, now=now)
        return [str(self.python), str(self.checkout / "bin" / program), *options]

    def measure_command(self, command_line, **options):
        return measure_process(self, self.build_argv(*shlex.split(command_line)), **options)
