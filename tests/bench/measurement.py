"""Time a process, a function call, or a request to a line server."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click

from tests.support.home import Home

# A child's peak memory starts at its parent's, so a minimal parent process takes the measurement.
_MEASUREMENT_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ProgramError(click.ClickException):
    """A measured program exited with an unexpected code, or returned an error response."""


class Cost(NamedTuple):
    """`cpu` includes child processes. `megabytes` is the peak resident memory of the largest process."""

    wall: float
    cpu: float
    megabytes: float

    def __str__(self):
        return f"{self.wall:.2f} s, {self.cpu:.2f} s CPU, {self.megabytes:.0f} MB"


@contextmanager
def create_scratch_home():
    with tempfile.TemporaryDirectory() as directory:
        yield Home(Path(directory))


def measure_process(home, argv, stdin="", exit_codes=(0,)):
    """Run `argv` to completion and return its `Cost`. `read_output_lines(home)` returns its stdout."""
    with (
        (home.root / "stdout").open("wb") as stdout,
        _start_measured_process(home, argv, stdout, exit_codes) as process,
    ):
        process.stdin.write(stdin.encode())
    return process.cost


def read_output_lines(home):
    with (home.root / "stdout").open("rb") as lines:
        return [json.loads(line) for line in lines]


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


class LineClient:
    """A JSON Lines client of a subprocess. `cost` is available after the process exits."""

    def __init__(self, process):
        self._process = process

    @property
    def cost(self):
        return self._process.cost

    def send_request(self, request):
        """Return the round trip in milliseconds, and the response."""
        line = json.dumps(request).encode() + b"\n"
        start = time.perf_counter()
        self._process.stdin.write(line)
        self._process.stdin.flush()
        response_line = self._process.stdout.readline()
        milliseconds = 1000 * (time.perf_counter() - start)
        if not response_line or "error" in (response := json.loads(response_line)):
            raise ProgramError(f"Request {line[:200]} failed with response {response_line!r}.")
        return milliseconds, response


@contextmanager
def start_line_server(home, argv):
    with _start_measured_process(home, argv, subprocess.PIPE, (0,)) as process:
        yield LineClient(process)


@contextmanager
def _start_measured_process(home, argv, stdout, exit_codes):
    argv = list(map(str, argv))
    with tempfile.NamedTemporaryFile("r") as report, tempfile.TemporaryFile("w+") as stderr:
        wrapper_argv = [sys.executable, "-I", "-S", "-c", _MEASUREMENT_SCRIPT, report.name, *argv]
        pipes = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
        with subprocess.Popen(wrapper_argv, env=home.env, cwd=home.root, **pipes) as process:
            yield process
            process.communicate()
        if process.returncode not in exit_codes:
            stderr.seek(0)
            raise ProgramError(f"{' '.join(argv[:6])} exited with code {process.returncode}: {stderr.read()}")
        process.cost = Cost(*map(float, report.read().split()))
