"""Run programs with an injected fault, each in a fork of one server process that has imported them all.

A *fault point* is the position before a program modifies a file, connects to a socket or starts a process. Points are
numbered in execution order, so a fault is reproducible.
"""

import ctypes
import gc
import json
import mmap
import os
import pkgutil
import resource
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile

from pydantic import BaseModel
from tqdm import tqdm

import clawback
from clawback.text.strings import compile_lazily
from tests.support.home import REPO, ProgramResult

_POINT_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.truncate", "os.utime", "socket.connect"}
# An explicit list: importing `litellm` without the provider backend's settings would access the network.
_PRELOADED_LIBRARIES = (
    "portalocker",
    "dateutil.parser",
    "tree_sitter",
    "tree_sitter_bash",
    "markdown_it.tree",
    "yaml",
    "jinja2",
    "multiprocessing.shared_memory",
    "encodings.idna",
)
_TIMEOUT_SECONDS = 120
_FULL_DISK_FILE_SIZE = 16  # nonzero, so that a write is partial before it fails


@dataclass
class ForkResult(ProgramResult):
    point_kinds: list[str]  # for each fault point: `write`, `temporary`, `spawn`, `fsync` or an audit event
    opened_paths: list[str]  # relative to the home

    @property
    def kill_points(self):
        """The indexes of the fault points, excluding `fsync` and `temporary` ones, whose state the next repeats."""
        last_index, redundant_kinds = len(self.point_kinds) - 1, ("fsync", "temporary")
        return [
            index for index, kind in enumerate(self.point_kinds) if kind not in redundant_kinds or index == last_index
        ]

    @property
    def disk_full_points(self):
        """The indexes of the fault points at which a file size limit can first take effect."""
        return [index for index, kind in enumerate(self.point_kinds) if kind in ("write", "temporary", "spawn")]


@contextmanager
def start_fork_server():
    """Yield `run_commands(home, *commands, **fault)`, which runs them concurrently and returns their `ForkResult`s.

    The faults are `kill_at=POINT`, `full_at=POINT`, `unprivileged=True` and `closed=[DESCRIPTOR, ...]`.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=REPO, **pipes) as server:

        def run_commands(home, *commands, **fault):
            shared_fields = {"env": home.env, "root": str(home.root), **fault}
            requests = [
                {"argv": command.build_argv(home), "stdin": command.stdin, **shared_fields} for command in commands
            ]
            print(json.dumps(requests), file=server.stdin, flush=True)
            return [ForkResult(**fields) for fields in json.loads(server.stdout.readline())]

        yield run_commands


def _serve_requests():
    _preload_modules()
    gc.freeze()
    for line in sys.stdin:
        with ExitStack() as stack:
            collectors = [_start_child(stack, **request) for request in json.loads(line)]
            print(json.dumps([collect_result() for collect_result in collectors]), flush=True)


def _preload_modules():
    """Import the modules and build their validators and patterns once, so that no child repeats that work."""
    for module_info in pkgutil.walk_packages(clawback.__path__, "clawback."):
        import_module(module_info.name)
    for name in _PRELOADED_LIBRARIES:
        import_module(name)
    tqdm.set_lock(threading.RLock())  # The default lock starts a resource tracker process in every child.
    _build_validators(BaseModel)
    lazy_pattern = compile_lazily("")
    for value in gc.get_objects():
        if isinstance(value, type(lazy_pattern)) and value.__qualname__ == lazy_pattern.__qualname__:
            value()


def _build_validators(base_model):
    for model in base_model.__subclasses__():
        model.model_rebuild(raise_errors=False)
        _build_validators(model)


def _start_child(stack, argv, stdin, env, root, closed=(), **fault):
    """Fork `argv` and return a result collector. Output must fit the pipe buffers; pipes avoid RLIMIT_FSIZE."""
    stdin_file = stack.enter_context(TemporaryFile())  # noqa: SIM115
    stdin_file.write(stdin.encode())
    stdin_file.seek(0)
    pipes = {stream: os.pipe() for stream in (1, 2, "trace")}
    for stream in closed:
        os.close(pipes[stream][0])
    if not (child_pid := os.fork()):
        try:
            os.setsid()
            signal.alarm(_TIMEOUT_SECONDS)
            for descriptor, source_descriptor in enumerate([stdin_file.fileno(), pipes[1][1], pipes[2][1]]):
                os.dup2(source_descriptor, descriptor)
            os.environ.clear()
            os.environ.update(env)
            os.chdir(root)
            _install_fault_hooks(root, pipes["trace"][1], **fault)
            os._exit(_run_program(argv))
        finally:
            os._exit(120)  # Python's exit code for a failed flush
    for _, write_descriptor in pipes.values():
        os.close(write_descriptor)

    def read_stream(stream):
        if stream in closed:
            return ""
        with open(pipes[stream][0], encoding="utf-8") as pipe:
            return pipe.read()

    def collect_result():
        trace = [line.split(" ", 1) for line in read_stream("trace").splitlines()]
        return {
            "out": read_stream(1),
            "err": read_stream(2),
            "code": os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]),
            "point_kinds": [value for tag, value in trace if tag == "point"],
            "opened_paths": sorted({value for tag, value in trace if tag == "open"}),
        }

    return collect_result


def _run_program(argv):
    """Run `argv` as the interpreter would, and return the exit code."""
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    try:
        try:
            if argv[0] == "-m":
                sys.argv = argv[1:]
                import_module(argv[1]).main()
            else:
                sys.argv = argv
                runpy.run_path(argv[0], run_name="__main__")
        finally:
            sys.stdout.flush()
    except SystemExit as system_exit:
        return system_exit.code or 0
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        return 1
    return 0


def _install_fault_hooks(root, trace_descriptor, kill_at=None, full_at=None, unprivileged=False):
    """Inject the fault, and write a line to `trace_descriptor` for each fault point and each opened file."""
    point_counter = memoryview(mmap.mmap(-1, 8)).cast("Q")  # shared with the processes that the program forks
    original_popen_init, default_limit = subprocess.Popen.__init__, resource.getrlimit(resource.RLIMIT_FSIZE)

    def handle_point(kind):
        if point_counter[0] == kill_at:
            os.killpg(0, signal.SIGKILL)  # the child's own process group, after `setsid`
        if point_counter[0] == full_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (_FULL_DISK_FILE_SIZE, default_limit[1]))
        point_counter[0] += 1
        os.write(trace_descriptor, f"point {kind}\n".encode())

    def handle_audit_event(event, arguments):
        if event == "os.rename" and "__pycache__" in str(arguments[0]):
            return  # Only the first run writes bytecode, so counting it would shift the later points.
        if event == "open" and (path := str(arguments[0])).startswith(root) and not path.endswith(".lock"):
            os.write(trace_descriptor, f"open {Path(path).relative_to(root)}\n".encode())
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                handle_point("temporary" if path.endswith(".clawback-tmp") else "write")
        elif event in _POINT_EVENTS and (event != "os.remove" or os.path.lexists(arguments[0])):
            handle_point(event)

    def spawn_process(process, argv, **options):
        """Wrap `Popen.__init__` so that Clawback's programs inherit RLIMIT_FSIZE and test doubles do not."""
        handle_point("spawn")
        current_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, current_limit if "-m" in argv else default_limit)
        try:
            original_popen_init(process, argv, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, current_limit)

    if unprivileged and os.geteuid() == 0:
        _drop_permission_override()
    os.fsync = lambda _: handle_point("fsync")  # SIGKILL does not lose unsynced data, so a real fsync only costs time.
    subprocess.Popen.__init__ = spawn_process
    sys.addaudithook(handle_audit_event)


def _drop_permission_override():
    """Drop root's CAP_DAC_OVERRIDE, for children too. Another user id might lack read access to the interpreter."""
    libc, cap_dac_override, pr_capbset_drop, capability_version = ctypes.CDLL(None), 1, 24, 0x20080522
    header, capability_sets = (ctypes.c_uint32 * 2)(capability_version, 0), (ctypes.c_uint32 * 6)()
    assert libc.prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == libc.capget(header, capability_sets) == 0
    for set_index in range(3):  # effective, permitted, inheritable
        capability_sets[set_index] &= ~(1 << cap_dac_override)
    assert libc.capset(header, capability_sets) == 0


if __name__ == "__main__":
    _serve_requests()
