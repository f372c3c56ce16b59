"""The gateway's process. A lock file allows one at a time on the machine."""

import fcntl
import json
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.gateway.home import TOKEN, build_environment, build_host_config, copy_clawback, create_temp_directory
from tests.support.gateway.model import ScriptedModel
from tests.support.gateway.rpc import connect_as_operator
from tests.support.gateway.telegram import FakeTelegram
from tests.support.waiting import wait_until

LOCK_PATH = Path(tempfile.gettempdir()) / "clawback-gateway.lock"
_BACKGROUND_PROGRAMS = ("take_feedback", "catch-up", "drain_deliveries", "sweep_errors")


class GatewayProcess:
    model_class = ScriptedModel

    def __init__(self, executable, home, *, is_installed=True):
        self.executable, self.home = executable, home
        self.state = home / ".openclaw"
        self.workspace = self.state / "workspace"
        self.host_config_path = self.state / "openclaw.json"
        self.version = json.loads((executable.resolve().parent / "package.json").read_text())["version"]
        self.env = build_environment(home, executable)
        self.model, self.telegram = self.model_class(), FakeTelegram()
        self._process = self._lock_file = None
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.workspace.mkdir(parents=True)
        create_temp_directory(home)
        (self.workspace / "AGENTS.md").write_text("# Agent\n")
        config = build_host_config(self)
        if is_installed:
            copy_clawback(self.state, self.workspace, config)
        self.host_config_path.write_text(json.dumps(config, indent=2))

    @classmethod
    @contextmanager
    def create_temporary(cls, executable, **options):
        """Yield a gateway in a temporary home. It is not started."""
        with (
            tempfile.TemporaryDirectory(prefix="clawback-", ignore_cleanup_errors=True) as home,
            closing(cls(executable, Path(home).resolve(), **options)) as gateway,
        ):
            yield gateway

    @property
    def log(self):
        """The gateway's output since it last started."""
        return (self.home / "gateway.log").read_text(errors="replace")

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def read_host_config(self):
        return json.loads(self.host_config_path.read_text())

    @contextmanager
    def edit_host_config(self):
        yield (config := self.read_host_config())
        self.host_config_path.write_text(json.dumps(config, indent=2))

    def start_process(self):
        if self.is_running:
            return
        if self._lock_file is None:
            self._lock_file = LOCK_PATH.open("a")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        with (self.home / "gateway.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(
                [self.executable, "gateway", "run"], env=self.env, cwd=self.home, **streams
            )
        wait_until(lambda: "[gateway] ready" in self.log or not self.is_running, "the gateway to start", timeout=240)
        assert self.is_running, self.log

    def stop_process(self, signal_number=signal.SIGTERM):
        """Stop the gateway, but keep the lock for the next `start_process`."""
        if self.is_running:
            self._process.send_signal(signal_number)
            try:
                self._process.wait(60)
            finally:
                self._process.kill()

    def release_lock(self):
        """Stop the gateway and release `LOCK_PATH`, so that another gateway can start."""
        self.stop_process()
        if self._lock_file is not None:
            self._lock_file.close()
            self._lock_file = None

    def close(self):
        self.release_lock()
        self.model.close()
        self.telegram.close()

    def call_method(self, method, /, **params):
        with connect_as_operator(self.port, TOKEN) as connection:
            return connection.call_method(method, params)

    def find_process_ids(self, pattern):
        """Return the id of each descendant process whose command line contains `pattern`."""
        return [process_id for process_id, _, command in self._list_descendants() if pattern in command]

    def wait_until_idle(self):
        """Wait until the host has no run in progress, and every Clawback program has exited or waits for input."""
        if not self.is_running:
            return
        activities = []

        def is_idle():
            # One activity starts the next after a short gap, so two consecutive samples must be empty.
            activities[:] = self._list_activities() or self._list_activities()
            return not activities

        try:
            wait_until(is_idle, "the gateway to become idle", timeout=120)
        except AssertionError as error:
            error.add_note(f"Still active: {activities}")
            raise

    def _list_activities(self):
        blockers = [blocker["message"] for blocker in self.call_method("gateway.restart.preflight")["blockers"]]
        return blockers or [
            command
            for _, state, command in self._list_descendants()
            if "clawback.programs." in command
            and (not state.startswith("S") or any(name in command for name in _BACKGROUND_PROGRAMS))
        ]

    def _list_descendants(self):
        """Return the id, state and command line of each process under the gateway."""
        process_table = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
        rows = [line.split(None, 3) for line in process_table.splitlines()]
        process_ids = {str(self._process.pid)}
        while child_ids := {row[0] for row in rows if row[1] in process_ids} - process_ids:
            process_ids |= child_ids
        return [
            (int(process_id), state, command) for process_id, _, state, command in rows if process_id in process_ids
        ]
