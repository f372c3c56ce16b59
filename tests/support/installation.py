"""Scratch homes for `clawback install`, in which `openclaw` and `crontab` are fakes."""

import json
import os
import shlex
import shutil
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event

from click.testing import CliRunner

from clawback import __version__
from tests.support import fake_openclaw
from tests.support.crontab import Crontab
from tests.support.home import NOW, ProgramResult, load_program_main
from tests.support.owner import FakePlugin
from tests.support.transcripts import Transcript


def install_fake_executables(home):
    """Put a fake `crontab` and `openclaw` on the PATH of `home`, for commands that run in a subprocess."""
    crontab = Crontab(home.root / "bin", home.env)
    command = shlex.join([sys.executable, fake_openclaw.__file__])
    (path := home.root / "bin" / "openclaw").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return crontab


class MockCrontab(Crontab):
    """A crontab that `pytest-subprocess` serves."""

    def __init__(self, home, fake_process):
        self.table, self.home, self.is_denied = home.root / "crontab", str(home.root), False
        self._truncated = Event()
        program = fake_process.program("crontab")
        fake_process.register([program, "-l"], callback=self._list_table)
        fake_process.register([program, "-"], callback=self._truncate_table, stdin_callable=self._write_table)

    def _list_table(self, process):
        if self.is_denied or not self.table.exists():
            process.stderr.write(b"You are not allowed to use this program" if self.is_denied else b"no crontab for me")
            process.returncode = 1
        else:
            process.stdout.write(self.table.read_bytes())
        self._truncated.clear()

    def _truncate_table(self, _process):
        """`pytest-subprocess` calls this in a thread, and calls `_write_table` only for a non-empty stdin."""
        self.table.write_bytes(b"")
        self._truncated.set()

    def _write_table(self, data):
        assert self._truncated.wait(10)
        self.table.write_bytes(data)


class InstallEnvironment:
    """Runs `clawback` in the test's process, where `pytest-subprocess` intercepts `openclaw` and `crontab`."""

    def __init__(self, home, fake_process, monkeypatch):
        self.home, self.crontab = home, MockCrontab(home, fake_process)
        self.settings_file, self.agents_file = home.state / "openclaw.json", home.workspace / "AGENTS.md"
        self.gateway_dir = home.state / "clawback"
        self.available_programs = {"openclaw", "crontab"}
        self.host_calls, self.host_errors = [], {}  # by the first two arguments of `openclaw`
        self._state_dir, self._real_which = home.state, shutil.which
        fake_process.allow_unregistered(True)
        fake_process.keep_last_process(True)
        argv = [fake_process.program("openclaw"), fake_process.any()]
        fake_process.register(argv, callback=self._run_openclaw, stdin_callable=self._patch_config)
        monkeypatch.setattr(shutil, "which", self._find_program)
        monkeypatch.chdir(home.root)

    def run_clawback(self, *arguments, stdin="", now=NOW, code=0):
        arguments = [*map(str, arguments), *(["--now", now.isoformat()] if now else [])]
        environment = dict.fromkeys(os.environ) | self.home.env
        main = load_program_main("clawback")
        result = CliRunner().invoke(main, arguments, stdin, environment, catch_exceptions=False)
        assert code in (None, result.exit_code), result.stderr
        # The runner echoes a prompt's answer to stdout.
        output = "".join(line for line in result.stdout.splitlines(keepends=True) if line.startswith("{"))
        return ProgramResult(result.exit_code, output, result.stderr)

    def run_install(self, *arguments, **options):
        return self.run_clawback("install", "--yes", *arguments, **options)

    def run_uninstall(self, *arguments, **options):
        return self.run_clawback("uninstall", "--yes", *arguments, **options)

    @property
    def settings(self):
        return json.loads(self.settings_file.read_text())

    @settings.setter
    def settings(self, settings):
        self.settings_file.write_text(json.dumps(settings))

    @property
    def record(self):
        return json.loads((self.gateway_dir / "install.json").read_text())

    def read_files(self):
        return {path: path.read_bytes() for path in self.home.root.rglob("*") if path.is_file()}

    def _find_program(self, name, **options):
        """Replace `shutil.which`. A fake resolves to a nonexistent path, so no call can reach the real program."""
        if name not in ("openclaw", "crontab"):
            return self._real_which(name, **options)
        return str(self.home.root / "mock" / name) if name in self.available_programs else None

    def _run_openclaw(self, process):
        arguments, self._state_dir = list(process.args[1:]), Path(process.kwargs["env"]["OPENCLAW_STATE_DIR"])
        self.host_calls.append(command := " ".join(arguments[:2]))
        if error := self.host_errors.get(command) or fake_openclaw.run_command(self._state_dir, arguments):
            process.stderr.write(error)
            process.returncode = 1

    def _patch_config(self, stdin):
        patch = json.loads(stdin)
        assert len(patch) == 1, "The host rejects a patch that spans an $include and another section."
        fake_openclaw.patch_config(self._state_dir, patch)


class HealthyPlugin(FakePlugin):
    version, model_error, runtime_id = __version__, None, "openclaw"

    def _handle_ping(self, _request):
        return {"version": self.version, "host_version": "2026.9.6", "conversation_access": True}

    def _handle_runtime(self, _request):
        return {"id": self.runtime_id}

    def _handle_complete(self, request):
        self.sent.append(request)
        return self.model_error or {"text": "{}", "model": "mock/scripted"}


class HealthyInstall(InstallEnvironment):
    """A completed install with a fake running plugin. It uses the real clock, because doctor reads file times."""

    def __init__(self, home, fake_process, monkeypatch):
        super().__init__(home, fake_process, monkeypatch)
        self.plugin = HealthyPlugin(home)
        self.gateway_dir.chmod(0o700)
        self.settings = {"commands": {"ownerAllowFrom": ["telegram:1001"]}, "channels": {"telegram": {}}}
        self.run_install(now=None)

    def run_doctor(self, *arguments, code=None, **delay):
        now = datetime.now(UTC) + timedelta(**delay) if delay else None
        return self.run_clawback("doctor", *arguments, now=now, code=code)

    def list_problems(self, *arguments, **delay):
        """Return each warning and error of `clawback doctor` as one line."""
        result = self.run_doctor(*arguments, **delay)
        assert result.lines
        problems = [finding for finding in result.lines if finding.get("level") in ("warn", "error")]
        assert result.code == any(problem["level"] == "error" for problem in problems)
        assert all(problem["advice"] for problem in problems)
        return [f"{problem['level']} {problem['check']}: {problem['message']}" for problem in problems]

    def set_host_setting(self, dotted_key, value):
        """Set `dotted_key` in openclaw.json to `value`, or delete the key if `value` is None."""
        settings = section = self.settings
        *parent_keys, last_key = dotted_key.split(".")
        for key in parent_keys:
            section = section.setdefault(key, {})
        section[last_key] = value
        if value is None:
            del section[last_key]
        self.settings = settings

    def update_record(self, **fields):
        (self.gateway_dir / "install.json").write_text(json.dumps(self.record | fields))

    def backdate_install(self, **age):
        paths = [self.gateway_dir / "install.json", self.gateway_dir / "gateway.json", self.settings_file]
        for path in [*paths, self.home.state / "skills/clawback/SKILL.md"]:
            backdate_file(path, **age)

    def add_conversation(self, text="Hello.", key="agent:main:main", **age):
        start = datetime.now(UTC) - timedelta(**age)
        Transcript(f"s{start:%d%H%M%S}", key, start).add_request(text).add_reply().write_sqlite(self.home.state)

    def touch_markers(self, *names, **age):
        (self.gateway_dir / "fired").mkdir(exist_ok=True)
        for name in names or ("clawback-context", "plugin.before_prompt_build"):
            (path := self.gateway_dir / "fired" / name).touch()
            backdate_file(path, **age)


def backdate_file(path, **age):
    timestamp = time.time() - timedelta(**age).total_seconds()
    os.utime(path, (timestamp, timestamp))
