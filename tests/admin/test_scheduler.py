import re
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawback.admin.scheduler import (
    ScheduleEntry,
    build_schedule_entries,
    format_cron_command,
    get_scheduled_options,
    replace_crontab_block,
)
from clawback.config.schema import Config
from clawback.core.errors import ClawbackError
from clawback.host.installation import Installation


def write_block(ctx, table, *arguments):
    return replace_crontab_block(
        ctx, table, [ScheduleEntry("* * * * *", (), (*arguments, *get_scheduled_options(ctx)))]
    )


def test_keeps_separate_block_per_state_directory(ctx):
    other_ctx = replace(ctx, state_dir=ctx.state_dir.with_name(".openclaw-work"))
    table = write_block(
        ctx, write_block(other_ctx, write_block(ctx, "A=1\n", "old"), "theirs") + "@daily mine\n", "new"
    )
    assert re.findall(r"\* (old|new|theirs) ", table) == ["new", "theirs"]
    assert replace_crontab_block(ctx, table, []) == write_block(other_ctx, "A=1\n", "theirs") + "@daily mine\n"


def test_keeps_user_lines_with_missing_end_marker(ctx):
    begin_marker, job_line, _end_marker = write_block(ctx, "", "job").splitlines(keepends=True)
    assert (
        replace_crontab_block(ctx, f"{begin_marker}@daily mine\n{job_line}@hourly last", [])
        == "@daily mine\n@hourly last"
    )


@settings(max_examples=40)
@given(st.text("a %\\'\"$`;#é", min_size=1, max_size=8), st.booleans())
def test_quotes_any_argument_for_cron_and_shell(argument, is_debian_cron):
    line = format_cron_command(["printf", "[%s]", argument])
    # Every cron turns `\%` into `%` and ends the command at a bare one. Debian's also halves `\\`.
    escapes = {"\\%": "%", "%": "\n", "\\\\": "\\" if is_debian_cron else "\\\\"}
    command = re.sub(r"\\.|%", lambda match: escapes.get(match[0], match[0]), line)
    assert subprocess.check_output(["sh", "-c", command], encoding="utf-8") == f"[{argument}]"


def test_rejects_line_break_in_argument(ctx):
    with pytest.raises(ClawbackError, match="line break"):
        write_block(ctx, "", "a\n@reboot b")


def test_schedules_follow_install_options_and_config(ctx):
    def get_schedules(config, **options):
        entries = build_schedule_entries(ctx, Installation(python="python", **options), Config.model_validate(config))
        return {job: entry.schedule for entry in entries for job in entry.jobs}

    assert not get_schedules({}).keys() & {"think-pass", "route-proposals", "dream-run"}
    hourly_schedules = get_schedules({"schedule": "0 * * * *"}, initiative=True)
    assert (hourly_schedules["take-feedback"], hourly_schedules["sweep-errors"]) == ("0 * * * *", "*/15 * * * *")
    overridden_schedules = get_schedules(
        {"goals": {"schedule": "0 0 9 * * *"}, "thinking": {"schedule": "5 * * * *"}}, initiative=True
    )
    assert (overridden_schedules["track-goals"], overridden_schedules["think-pass"]) == ("0 9 * * *", "5 * * * *")
    with pytest.raises(ClawbackError, match="track-goals, 'every day at nine am', is not a cron expression"):
        get_schedules({"goals": {"schedule": "every day at nine am"}})
