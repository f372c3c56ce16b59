"""Take readings from a shell command or a read-only agent run, store them, and queue the alerts."""

import math
import os
import re
import subprocess
import tempfile
import threading
from datetime import datetime, timedelta

from pydantic import BaseModel, JsonValue

from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock
from clawback.core.idle import get_file_fingerprints, mark_idle
from clawback.core.processes import kill_process_group
from clawback.core.records import MetricReading
from clawback.core.stdio import emit_result, print_stderr, print_warning
from clawback.outbox.active_hours import load_schedule
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import Message
from clawback.outbox.store import enqueue_messages
from clawback.text.formatting import format_count
from clawback.text.markdown import escape_inline
from clawback.text.redaction import redact_line
from clawback.text.strings import compute_digest, decode_text, normalize_text
from clawback.watches.store import (
    TextReading,
    Watch,
    WatchCommand,
    add_reading,
    assess_reading,
    edit_watches,
    get_commands_file,
    get_watches_path,
    read_watches,
)
lazy from clawback.config.loading import load_config
lazy from clawback.host.gateway import GatewayUnavailableError
lazy from clawback.host.runtimes.registry import is_agent_shell
lazy from clawback.model.client import run_agent
lazy from clawback.model.errors import BudgetExhaustedError
lazy from clawback.model.prompts import quote_untrusted_text, render_prompt

_MAX_OUTPUT_BYTES = 2**20
_READING_PRIORITY, _FAILURE_PRIORITY = 4, 3  # Priority 4 is pushed at once, within the active hours.

MAX_QUERY_COUNT = 2
_MAX_EXCERPT_CHARS = 200
_SHOWN_JUDGEMENT = '"is_shown": whether it says or shows what is given under "Look for", in any wording'
_CHANGE_JUDGEMENT = '"has_changed": whether it differs in substance from "Previous reading"'
_NUMBER = re.compile(r"([-+]?)[$€£¥]?(\d*\.?\d+(?:e[-+]?\d+)?|\d{1,3}(?:,\d{3})+(?:\.\d+|,\d{3}))\s?%?", re.IGNORECASE)


def build_owner_command(ctx: Context, line: str) -> WatchCommand:
    if is_agent_shell():
        raise ClawbackError("The agent cannot set --command. Run this in the owner's own shell.")
    if get_commands_file(ctx).get_path(ctx).is_relative_to(ctx.workspace):
        raise ClawbackError("A watch cannot have a command while the state directory is inside the agent's workspace.")
    return WatchCommand(line=line, folder=os.getcwd(), path=os.environ.get("PATH", os.defpath))


def run_watch_command(command: WatchCommand, timeout: float) -> str:
    """Return the stdout of `command`. Kill its process group after `timeout` seconds or `_MAX_OUTPUT_BYTES`."""
    if not os.path.isdir(command.folder):
        raise ClawbackError(f"The command's working directory {command.folder} does not exist. Add the watch again.")
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(
            ["/bin/sh", "-c", command.line],
            cwd=command.folder,
            env=os.environ | {"PATH": command.path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            start_new_session=True,
        ) as process,
    ):
        timeout_event = threading.Event()

        def kill_command() -> None:
            timeout_event.set()
            kill_process_group(process.pid)

        (timer := threading.Timer(timeout, kill_command)).start()
        try:
            output = process.stdout.read(_MAX_OUTPUT_BYTES + 1) if process.stdout else b""
            if len(output) > _MAX_OUTPUT_BYTES:
                raise ClawbackError(f"The command printed more than {_MAX_OUTPUT_BYTES:,} bytes.")
            process.wait()
        finally:
            timer.cancel()
            if process.returncode is None:
                kill_command()
        if timeout_event.is_set():
            raise ClawbackError(f"The command timed out after {timeout:g} seconds.")
        if process.returncode:
            stderr_file.seek(0)
            stderr_text = redact_line(decode_text(stderr_file.read(4096)), 200)
            raise ClawbackError(f"The command failed with exit code {process.returncode}. {stderr_text}".rstrip())
    return decode_text(output)


class ReadingAnswer(BaseModel):
    value: JsonValue = None
    reason: str | None = None
    is_shown: bool | None = None
    has_changed: bool | None = None


def get_check_key(watch: Watch) -> str:
    """Return an idempotency key that is constant until the check is stored, so a rerun repeats no call or alert."""
    return f"watch-{watch.id}-{watch.last_checked.timestamp() if watch.last_checked else 0:.0f}"


def take_reading(
    ctx: Context, watch: Watch, command: WatchCommand | None, timeout: float
) -> MetricReading | TextReading:
    """Return a reading of `watch` from `command` or an agent run.

    Raise `ClawbackError`, with the cause, if there is no usable value.
    """
    policy, started_at = watch.delta_policy, ctx.now
    if policy.kind in ("contains", "lacks") and not policy.text.strip():
        raise ClawbackError(f"The policy {policy.kind} needs a text to look for.")
    if command:
        output = run_watch_command(command, timeout)
        if policy.reads_text:
            return _evaluate_output(watch, output, started_at)
        return MetricReading(at=started_at, value=parse_number(output))
    reply = _run_reading_agent(ctx, watch, timeout)
    if not policy.reads_text:
        return MetricReading(at=started_at, value=parse_number(str(reply.value)))
    if policy.kind == "changes":
        is_match = reply.has_changed if watch.last_text else False
    else:
        is_match = None if reply.is_shown is None else reply.is_shown == (policy.kind == "contains")
    if is_match is None:
        raise ClawbackError("The agent did not say whether the condition holds.")
    return TextReading(at=started_at, value=redact_line(str(reply.value), _MAX_EXCERPT_CHARS), is_match=is_match)


def _run_reading_agent(ctx: Context, watch: Watch, timeout: float) -> ReadingAnswer:
    if not watch.query_hint.strip():
        raise ClawbackError("The watch has neither a command nor a query hint. Remove it, and add it again.")
    policy, lines = watch.delta_policy, [f"Name: {watch.name}", f"Where to look: {watch.query_hint}"]
    if policy.kind == "changes":
        lines.append(f"Previous reading: {watch.last_text.value if watch.last_text else '(none)'}")
    elif policy.reads_text:
        lines.append(f"Look for: {policy.text}")
    prompt = render_prompt(
        __file__,
        "read_text.txt" if policy.reads_text else "read_number.txt",
        watch=quote_untrusted_text("\n".join(lines)),
        queries=MAX_QUERY_COUNT,
        judgement=_CHANGE_JUDGEMENT if policy.kind == "changes" else _SHOWN_JUDGEMENT,
    )
    reply = run_agent(
        ctx,
        prompt,
        ReadingAnswer,
        tools=load_config(ctx).watch.tools,
        key=get_check_key(watch),
        timeout=timeout,
        purpose="watch",
        max_tool_calls=MAX_QUERY_COUNT,
    )
    if reply.value in (None, ""):
        raise ClawbackError(f"The agent found no value. {redact_line(reply.reason or '', 200)}".rstrip())
    return reply


def _evaluate_output(watch: Watch, output: str, read_at: datetime) -> TextReading:
    """Match `output` against the policy, ignoring case and spacing. Raise ClawbackError if it is empty."""
    policy, normalized_output = watch.delta_policy, normalize_text(output)
    if not normalized_output:
        raise ClawbackError("The command printed nothing.")
    digest = compute_digest(normalized_output)
    if policy.kind == "changes":
        is_match = watch.last_text is not None and watch.last_text.digest != digest
    else:
        is_match = (normalize_text(policy.text) in normalized_output) == (policy.kind == "contains")
    return TextReading(at=read_at, value=redact_line(output, _MAX_EXCERPT_CHARS), digest=digest, is_match=is_match)


def parse_number(text: str) -> float:
    """Parse one number with an optional currency or percent sign. `1,234` is ambiguous across locales, and rejected."""
    stripped_text = text.strip().replace("−", "-")
    match = _NUMBER.fullmatch(stripped_text) if len(stripped_text) < 400 else None
    if match and math.isfinite(value := float(match[1] + match[2].replace(",", ""))):
        return value
    hint = " Write it without a comma." if re.fullmatch(r"\d+,\d+", stripped_text) else ""
    raise ClawbackError(f"The reading {redact_line(stripped_text, 60)!r} is not a number.{hint}")


def check_watches(ctx: Context) -> int:
    with hold_lock(ctx, "check-watches"):
        schedule, commands, exit_code = load_schedule(ctx), get_commands_file(ctx).read_state(ctx).by_watch, 0
        now = ctx.now
        due_watches = [
            watch
            for watch in read_watches(ctx)
            if _get_next_check_time(watch, watch.id in commands, schedule, now) <= now
        ]
        agent_watches = sorted(
            (watch for watch in due_watches if watch.id not in commands), key=lambda watch: watch.get_due_time(now)
        )
        selected_watches = [watch for watch in due_watches if watch.id in commands]
        selected_watches += agent_watches[: load_config(ctx).watch.max_checks_per_run]
        for watch in selected_watches:
            if ctx.dry_run:
                emit_result(ctx, {"id": watch.id, "name": watch.name, "due": True}, f"Would read {watch.name}.")
            else:
                exit_code |= _check_watch(ctx, watch, commands.get(watch.id))
        if deferred_count := len(due_watches) - len(selected_watches):
            print_stderr(f"{format_count(deferred_count, 'due watch', 'due watches')} left for the next run.")
        fingerprints, now = (
            get_file_fingerprints(ctx, [get_watches_path(ctx), get_commands_file(ctx).get_path(ctx)]),
            ctx.now,
        )
        commands = get_commands_file(ctx).read_state(ctx).by_watch
        check_times = [_get_next_check_time(watch, watch.id in commands, schedule, now) for watch in read_watches(ctx)]
        mark_idle(ctx, min(check_times, default=now + timedelta(days=365)), fingerprints)
    return exit_code


def _get_next_check_time(watch: Watch, has_command: bool, schedule: Schedule, now: datetime) -> datetime:
    """Return the time of the next check of `watch`.

    Without `has_command`, the check is an agent run that consumes tokens, so it is deferred to the active hours.
    """
    due_at = now if watch.put_off else max(watch.get_due_time(now), now)
    return due_at if has_command else schedule.get_next_active_time(due_at)


def _check_watch(ctx: Context, watch: Watch, command: WatchCommand | None) -> int:
    """Return the exit code, which is 1 only if the gateway is unavailable. Other failures are stored in the watch."""
    started_at = ctx.now
    try:
        reading = take_reading(ctx, watch, command, load_config(ctx).watch.timeout_sec)
    except ClawbackError as error:
        is_deferred = isinstance(error, GatewayUnavailableError | BudgetExhaustedError)
        print_warning(f"The watch {watch.name!r} could not be read. {error}")
        # Retries within one cadence period count as one failure.
        if not is_deferred or watch.get_due_time(started_at) <= started_at:
            _store_failure(ctx, watch.id, started_at, str(error), is_deferred)
        return isinstance(error, GatewayUnavailableError)
    _store_reading(ctx, watch.id, reading)
    return 0


def _store_reading(ctx: Context, watch_id: str, reading: MetricReading | TextReading) -> None:
    with edit_watches(ctx) as watches:
        if not (watch := next((watch for watch in watches if watch.id == watch_id), None)):
            return  # it was removed while it was being read
        (text, is_notable), value = assess_reading(watch, reading), reading.value
        if is_notable:
            # Only `percent` alerts are deduplicated by value. Each threshold crossing is a new alert.
            deduplication_key = f"{watch.id} {value}" if watch.delta_policy.kind == "percent" else ""
            _queue_alert(ctx, watch, text, _READING_PRIORITY, deduplication_key)
        add_reading(watch, reading)
    fields = {"value": value, "notable": is_notable}
    log_initiative_event(ctx, "sapience", "watch_checked", watch_id=watch.id, name=watch.name, **fields)
    emit_result(ctx, {"id": watch.id, "name": watch.name, **fields}, text)


def _store_failure(ctx: Context, watch_id: str, checked_at: datetime, error_text: str, is_deferred: bool) -> None:
    with edit_watches(ctx) as watches:
        if not (watch := next((watch for watch in watches if watch.id == watch_id), None)):
            return
        watch.failures += 1
        if watch.failures == load_config(ctx).watch.report_after_failures:
            count_text = format_count(watch.failures, "check")
            text = (
                f"The watch {escape_inline(watch.name)} has failed its last {count_text}. {escape_inline(error_text)}"
            )
            _queue_alert(ctx, watch, text, _FAILURE_PRIORITY)
        watch.last_checked, watch.last_failure, watch.put_off = checked_at, error_text, is_deferred
    log_initiative_event(ctx, "sapience", "watch_check_failed", watch_id=watch.id, name=watch.name, reason=error_text)
    emit_result(
        ctx,
        {"id": watch.id, "name": watch.name, "value": None, "error": error_text},
        f"{watch.name} has no reading.",
    )


def _queue_alert(ctx: Context, watch: Watch, text: str, priority: int, deduplication_key: str = "") -> None:
    """Queue `text` as an alert for `watch`.

    Alert texts are similar, so `gist` is a single token: the outbox then deduplicates by exact key.
    """
    check_key = get_check_key(watch)
    deduplication_token = f"watch{compute_digest(deduplication_key or check_key)}"
    enqueue_messages(ctx, [Message(id=check_key, kind="watch", text=text, priority=priority, gist=deduplication_token)])
