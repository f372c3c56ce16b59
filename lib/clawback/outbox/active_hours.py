"""Load the owner's time zone and active hours from the config and the host's settings."""

from collections.abc import Callable
from pathlib import Path

from clawback.config.schedule import Schedule, parse_time, parse_zone
from clawback.config.schema import ActiveHours
from clawback.core.context import Context
from clawback.core.idle import register_idle_inputs
from clawback.core.records import Document
from clawback.core.state import StateFile, record_error_once
from clawback.core.stdio import print_warning
from clawback.host.installation import INSTALLATION
from clawback.host.settings import get_host_setting, list_host_setting_files
from clawback.outbox.events import log_initiative_event
lazy from clawback.config.loading import load_config

_SYSTEM_ZONE_PATH = Path("/etc/localtime")


class ReportedHours(Document):
    """The invalid `activeHours` values that were logged on `day`, so that each is logged once a day."""

    day: str = ""
    problems: list[str] = []


REPORTED_HOURS = StateFile(".clawback/invalid-hours.json", ReportedHours)


def load_schedule(ctx: Context, overrides: ActiveHours | None = None) -> Schedule:
    """Return `activeHours` with `overrides` applied. An invalid value is reported and replaced by its default."""
    schedule, errors = _parse_hours(ctx, overrides)
    if errors:
        _report_errors(ctx, errors)
    return schedule


def has_invalid_hours(ctx: Context) -> bool:
    """Return whether an `activeHours` value is invalid, in which case no act may start."""
    return any(error_text.startswith("activeHours.") for error_text in _parse_hours(ctx, None)[1])


def _parse_hours(ctx: Context, overrides: ActiveHours | None) -> tuple[Schedule, list[str]]:
    hours = load_config(ctx).active_hours.model_dump() | (overrides.model_dump(exclude_unset=True) if overrides else {})
    errors: list[str] = []

    def parse_setting[T](parse_value: Callable[[object], T], key: str, value: object) -> T | None:
        try:
            return parse_value(value)
        except ValueError as error:
            errors.append(f"{key}: {error}")
            return None

    zone = parse_setting(parse_zone, "activeHours.timezone", hours["timezone"]) if hours["timezone"] else None
    if not zone:
        # A program computes its next run time in this zone. The installation sets `TZ` for jobs.
        register_idle_inputs(
            ctx, [*list_host_setting_files(ctx.state_dir), INSTALLATION.get_path(ctx), _SYSTEM_ZONE_PATH]
        )
    if not zone and (host_zone := get_host_setting(ctx.state_dir, "agents.defaults.userTimezone")):
        zone = parse_setting(parse_zone, "The host's agents.defaults.userTimezone", host_zone)
    start_time, end_time = (parse_setting(parse_time, f"activeHours.{key}", hours[key]) for key in ("start", "end"))
    return Schedule(zone, start_time, end_time) if start_time and end_time else Schedule(zone), errors


def _report_errors(ctx: Context, errors: list[str]) -> None:
    with REPORTED_HOURS.edit_state(ctx) as report_state:
        if report_state.day != (today := ctx.now.date().isoformat()):
            report_state.day, report_state.problems = today, []
        for error_text in errors:
            print_warning(message := f"{error_text}. The default is used instead.")
            if error_text.startswith("activeHours."):
                record_error_once(ctx, f"{ctx.config_path}: {message} No act starts until it is corrected.")
            if error_text not in report_state.problems:
                log_initiative_event(ctx, "sapience", "config_invalid", field="activeHours", reason=error_text)
                report_state.problems.append(error_text)
