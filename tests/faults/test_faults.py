"""Inject each kind of fault into each writing command, at every applicable point, directory and file.

`FaultEnvironment.run_concurrently` also checks every run for a traceback and for an unexpected error.
"""

import json
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from fnmatch import fnmatch
from itertools import product
from typing import NamedTuple

import pytest

from clawback.core.logs import LogFile
from clawback.core.records import Document
from clawback.host.paths import MIN_FILE_AGE_SECONDS
from schemas.generate import list_declared_files
from tests.support.fault_cases import FAULT_CASES
from tests.support.fault_environment import INPUT_NAMES, FaultEnvironment, has_failed
from tests.support.home import isolate_environment

DECLARED_FILES = list_declared_files()
CORRUPTIONS = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "binary prefix": lambda data: b"\xff\xfe\x80" + data,
    "wrong type": lambda data: b"[[7]]",
}


class Baseline:
    """A home in which the case's command has run once and has new input, and the result of a run without a fault."""

    def __init__(self, case, environment):
        self.case, self.environment = case, environment
        environment.run_checked(case.prepare_command(environment, INPUT_NAMES[0]))
        self.command = case.prepare_command(environment, INPUT_NAMES[1])
        time.sleep(MIN_FILE_AGE_SECONDS)  # A newer transcript is not cached, which would change the fault points.
        self.snapshot, self.initial_records = environment.take_snapshot(), self.count_records()
        self.result = environment.run_checked(self.command)
        self.expected_records, final_contents = self.count_records(), environment.take_snapshot().contents
        self.changed_paths = [path for path, data in final_contents.items() if data != self.snapshot.contents.get(path)]
        self._recovered_states = []

    def count_records(self):
        return Counter(self.case.list_records(self.environment))

    def assert_recovery(self, result):
        """Assert that no record is lost, that success implies all expected records, and that a rerun adds each once."""
        records = self.count_records()
        assert records >= self.initial_records & self.expected_records
        if not has_failed(result) and "Warning:" not in result.err:
            assert records == self.expected_records
        snapshot = self.environment.take_snapshot()
        if (state := (snapshot.contents, snapshot.plugin_state)) in self._recovered_states:
            return  # An earlier fault left the same bytes, and its rerun passed.
        if self.case.is_idempotent or records != self.expected_records:
            self.environment.run_checked(self.command.shift_time(self.case.retry_after))
            assert self.count_records() == self.expected_records
        self._recovered_states.append(state)


def list_changed_directories(baseline):
    state_directory = baseline.environment.state
    directories = {path.parent for path in baseline.changed_paths if state_directory in path.parents}
    return sorted(directories & baseline.snapshot.directories - {state_directory / "agents/main/sessions"})


def list_state_files(baseline):
    """Return (path, declaration or None) for each existing state file that the command opens."""
    state_files = []
    for path in (baseline.environment.root / name for name in baseline.result.opened_paths):
        declaration = next((file for file in DECLARED_FILES if fnmatch(str(path), f"*/{file.relative_path}")), None)
        is_private = path.parent.name == ".clawback" and path.name != ".gitignore"
        if path in baseline.snapshot.contents and (declaration or is_private):
            state_files.append((path, declaration))
    return state_files


def list_versioned_files(baseline):
    return [
        (path, file)
        for path, file in list_state_files(baseline)
        if file and (file.format if isinstance(file, LogFile) else issubclass(file.model, Document))
    ]


def check_kill(baseline, fault_index):
    result = baseline.environment.run_command(baseline.command, kill_at=fault_index)
    assert result.code == -signal.SIGKILL
    baseline.assert_recovery(result)


def check_concurrent_runs(baseline, input_name):
    """Assert that concurrent runs on two inputs store the same records as sequential runs."""
    environment = baseline.environment
    commands = [baseline.command, baseline.case.prepare_command(environment, input_name)]
    snapshot = environment.take_snapshot()
    for command in commands:
        environment.run_checked(command)
    sequential_records = baseline.count_records()
    environment.restore_snapshot(snapshot)
    for result in environment.run_concurrently(*commands * (2 if baseline.case.is_idempotent else 1)):
        assert not has_failed(result), result.out + result.err
    assert baseline.count_records() == sequential_records


def check_full_disk(baseline, fault_index):
    result = baseline.environment.run_command(baseline.command, full_at=fault_index)
    assert not has_failed(result) or "File too large" in result.out + result.err
    assert not list(baseline.environment.root.rglob("*.clawback-tmp"))
    baseline.assert_recovery(result)


def check_read_only_directory(baseline, directory):
    with baseline.environment.make_read_only(directory):
        result = baseline.environment.run_command(baseline.command, unprivileged=True)
    assert "Permission denied" in result.out + result.err
    baseline.assert_recovery(result)


def check_closed_pipe(baseline, descriptors):
    result = baseline.environment.run_command(baseline.command, closed=descriptors)
    assert result.code in (0, 1) and "Broken pipe" not in result.err
    baseline.assert_recovery(result)


def check_corrupt_file(baseline, target):
    (path, declaration), corruption_name = target
    data, apply_corruption, is_log = path.read_bytes(), CORRUPTIONS[corruption_name], isinstance(declaration, LogFile)
    # A log has no backup copy, and a crash can corrupt only its last line.
    corrupted_bytes = data + apply_corruption(data.splitlines()[-1]) if is_log else apply_corruption(data)
    path.write_bytes(corrupted_bytes)
    if getattr(declaration, "fail_closed", False):
        assert path.name in baseline.environment.run_command(baseline.command).err
        assert path.read_bytes() == corrupted_bytes
        assert not list(path.parent.glob(f"{path.name}.corrupt-*"))
        return
    result = baseline.environment.run_checked(baseline.command)
    assert baseline.count_records() == baseline.expected_records
    if declaration and not is_log:
        assert path.name in result.err
        backups = [backup_path.read_bytes() for backup_path in path.parent.glob(f"{path.name}.corrupt-*")]
        assert backups == [corrupted_bytes] or "forget" in baseline.case.name  # `forget` also deletes these backups.


def check_newer_format(baseline, target):
    path, declaration = target
    original_data = path.read_bytes()
    newer_record = json.dumps({"format": 999, "unknown_field": []}).encode() + b"\n"
    newer_data = original_data + newer_record if isinstance(declaration, LogFile) else newer_record
    path.write_bytes(newer_data)
    result = baseline.environment.run_command(baseline.command)
    assert path.read_bytes() == newer_data
    assert f"{path.name} has format 999" in result.out + result.err
    path.write_bytes(original_data)
    baseline.assert_recovery(result)


class Fault(NamedTuple):
    list_targets: Callable
    check_target: Callable


FAULTS = {
    "kill": Fault(lambda baseline: baseline.result.kill_points, check_kill),
    "concurrency": Fault(lambda _: INPUT_NAMES[2:], check_concurrent_runs),
    "full disk": Fault(lambda baseline: baseline.result.disk_full_points, check_full_disk),
    "read-only directory": Fault(list_changed_directories, check_read_only_directory),
    "closed pipe": Fault(lambda _: [[1], [1, 2]], check_closed_pipe),
    "corrupt file": Fault(lambda baseline: list(product(list_state_files(baseline), CORRUPTIONS)), check_corrupt_file),
    "newer format": Fault(list_versioned_files, check_newer_format),
}
PARAMETERS = [
    pytest.param(case, fault, id=f"{case.name}: {fault_name}", marks=pytest.mark.xdist_group(f"faults-{index}"))
    for index, case in enumerate(FAULT_CASES)
    for fault_name, fault in FAULTS.items()
    if fault_name not in case.inapplicable_faults
]


@pytest.fixture(scope="module")
def baseline(request, run_forked, tmp_path_factory):
    case = request.param
    environment = FaultEnvironment(tmp_path_factory.mktemp("faults"), run_forked, case.settings)
    with closing(environment.plugin), pytest.MonkeyPatch.context() as patch:
        isolate_environment(patch, environment.root)
        baseline = Baseline(case, environment)
        assert baseline.expected_records != baseline.initial_records, "The command changed none of `list_records`."
        for fault_name in case.inapplicable_faults:
            assert not FAULTS[fault_name].list_targets(baseline), f"Remove {fault_name!r} from `inapplicable_faults`."
        yield baseline


@pytest.mark.parametrize(("baseline", "fault"), PARAMETERS, indirect=["baseline"])
def test_recovers_from_fault(baseline, fault):
    targets = fault.list_targets(baseline)
    assert targets, "The fault has no target. Extend the case's input, or list the fault in `inapplicable_faults`."
    for target in targets:
        baseline.environment.restore_snapshot(baseline.snapshot)
        print("Target:", target)
        fault.check_target(baseline, target)
