"""A `crontab` executable that keeps its table in a file, so that no test touches the real one."""

import re
import subprocess

SCRIPT = """#!/bin/sh
table="${0%/*}/table"
if [ -e "$table.denied" ]; then echo "You are not allowed to use this program" >&2; exit 1; fi
if [ "$1" = - ]; then exec cat >"$table"; fi
if [ ! -e "$table" ]; then echo "no crontab for user" >&2; exit 1; fi
cat "$table"
"""


class Crontab:
    def __init__(self, directory, env):
        """Install the script in `directory`, and prepend that to the PATH of `env`."""
        directory.mkdir(exist_ok=True)
        (directory / "crontab").write_text(SCRIPT)
        (directory / "crontab").chmod(0o755)
        env["PATH"] = f"{directory}:{env['PATH']}"
        self.table, self.home = directory / "table", env["HOME"]

    @property
    def text(self):
        return self.table.read_text(errors="replace") if self.table.exists() else ""

    def get_job_line(self, job):
        (line,) = (line for line in self.text.splitlines() if f" {job} " in line)
        return line

    def run_job(self, job):
        """Run the job's line as cron does: up to the first bare `%`, by `sh`, with a minimal environment."""
        command = re.split(r"(?<!\\)%", self.get_job_line(job).split(None, 5)[5])[0].replace(r"\%", "%")
        env = {"HOME": self.home, "PATH": "/usr/bin:/bin"}
        process = subprocess.run(["/bin/sh", "-c", command], env=env, cwd=self.home, capture_output=True, text=True)
        assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
