import errno
import os
import subprocess
from datetime import timedelta

import pytest

from clawback.interface.command import format_error
from clawback.watches.store import Watch, edit_watches
from tests.support.fault_cases_initiative import (
    list_messages,
    list_observations,
    list_proposed_actions,
    prepare_anomaly,
    prepare_thinking,
)
from tests.support.fault_cases_learning import INPUT_TEXTS, list_lessons, prepare_catch_up
from tests.support.home import NOW
from tests.support.model import ScriptedModel, build_failing_answer

NO_SPACE = "No space left on device. Free some disk space and run this again."


def test_gate_retains_lesson_until_store_is_writable(environment):
    command, store_path = prepare_catch_up(environment, "alder"), environment.workspace / ".clawback/lessons.json"
    (environment.state / "clawback/gateway.json").unlink()  # Otherwise each run would also start a delivery.
    store_path.write_text('{"format": 999}')
    for day_index in range(7):
        lines = environment.run_command(command.shift_time(timedelta(day_index))).lines
        assert [line["outcome"] for line in lines if line["kind"] == "lesson"] == ["postponed"]
    store_path.unlink()
    environment.run_checked(command.shift_time(timedelta(7)))
    assert [text for text, *_ in list_lessons(environment)] == [INPUT_TEXTS["alder"]]


def test_killed_thinking_pass_queues_item_once(environment):
    command, snapshot, tested_states = prepare_thinking(environment, "alder"), environment.take_snapshot(), []
    for fault_index in environment.run_checked(command).kill_points:
        environment.restore_snapshot(snapshot)
        environment.run_command(command, kill_at=fault_index)
        # Most points differ only in temporary files, which a rerun does not read.
        file_sizes = {
            name: len(data)
            for name, data in environment.read_files().items()
            if not name.endswith(("-tmp", ".copy", ".lock"))
        }
        if file_sizes in tested_states:
            continue
        tested_states.append(file_sizes)
        environment.run_checked(command)
        assert (
            list_proposed_actions(environment)
            == [text for _, text in list_messages(environment)]
            == [INPUT_TEXTS["alder"]]
        ), fault_index
    assert len(tested_states) > 1


def test_turn_is_reread_after_model_failure(environment):
    command = prepare_anomaly(environment, "alder")
    ScriptedModel(environment, build_failing_answer("No such model"))
    assert "No such model" in environment.run_command(command).err
    assert list_observations(environment) == []
    environment.run_checked(prepare_anomaly(environment, "alder"))
    assert list_observations(environment) == [INPUT_TEXTS["alder"]]


def test_enospc_error_names_path_and_remedy(ctx, monkeypatch):
    """The fault suite simulates a full disk with RLIMIT_FSIZE, which gives EFBIG instead."""

    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_enospc)
    with pytest.raises(OSError) as error_info, edit_watches(ctx) as watches:
        watches.append(Watch(id="a", name="Visits", created_at=NOW))
    assert format_error(error_info.value) == f"{ctx.resolve_path('sapience/watches.json')}: {NO_SPACE}"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="/dev/full exists only on Linux")
@pytest.mark.parametrize(
    "arguments",
    [
        ["clawback", "lessons", "add", INPUT_TEXTS["alder"]],
        ["clawback", "--help"],
        ["sweep-errors", "--help"],
    ],
)
def test_reports_full_disk_on_stdout(home, arguments):
    argv = home.build_argv(*arguments)
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(argv, env=home.env, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (1, f"Error: {NO_SPACE}")
