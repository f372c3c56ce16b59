"""`doctor --probe` stores nothing, so it has no fault case. Without a gateway it works in a temporary directory."""

import signal

from tests.support.fault_cases import prepare_install
from tests.support.home import Command

PROBE = Command("clawback", "doctor", "--probe")


def get_loop_check(result):
    return next(line for line in result.lines if line["check"] == "probe loop")


def test_probe_leaves_workspace_unchanged_under_faults(environment):
    environment.run_checked(prepare_install(environment, "alder"))
    (environment.root / "bin/openclaw").unlink()
    environment.plugin.stop_server()
    (temporary_directory := environment.root / "tmp").mkdir()
    environment.env["TMPDIR"] = str(temporary_directory)
    original_files = environment.read_files()

    closed_result = environment.run_command(PROBE, closed=[1])
    assert closed_result.code == 1 and "Broken pipe" not in closed_result.err
    assert original_files and closed_result.disk_full_points
    assert [get_loop_check(result)["level"] for result in environment.run_concurrently(PROBE, PROBE)] == ["ok", "ok"]
    for fault_index in closed_result.disk_full_points:
        check = get_loop_check(environment.run_command(PROBE, full_at=fault_index))
        assert check["level"] == "ok" or "File too large" in check["message"], fault_index
        assert list(temporary_directory.iterdir()) == [], fault_index
    for fault_index in closed_result.kill_points:
        assert environment.run_command(PROBE, kill_at=fault_index).code == -signal.SIGKILL
    assert environment.read_files() == original_files
