"""Add, remove and list watches."""

import uuid
from typing import Annotated, Any

from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.interface.actions import (
    ActionResult,
    Button,
    Caller,
    LineText,
    NameText,
    Number,
    Params,
    Reference,
    define_action,
    select_page,
)
from clawback.text.formatting import format_number, format_suggestion, truncate_line
from clawback.text.markdown import format_excerpt
from clawback.text.strings import normalize_text
from clawback.watches.store import (
    DEFAULT_THRESHOLD,
    MAX_CADENCE_HOURS,
    AlertPolicy,
    PolicyKind,
    Watch,
    WatchCommand,
    add_reading,
    assess_reading,
    describe_policy,
    edit_watches,
    get_commands_file,
    read_watches,
)
lazy from clawback.config.loading import load_config
lazy from clawback.outbox.events import log_initiative_event
lazy from clawback.outbox.store import withdraw_matching_messages
lazy from clawback.watches.checking import build_owner_command, take_reading

MAX_WATCH_COUNT = 100
_FIRST_READING_TIMEOUT_SECONDS = 90  # the plugin ends a tool call after 120 s


class WatchParams(Params):
    name: NameText
    cadence_hours: Number = 24
    policy: PolicyKind = "percent"
    threshold: Annotated[Number, Field(description="Percent from the mean, or the limit")] = DEFAULT_THRESHOLD
    text: str = Field("", max_length=200, description="For contains and lacks")


class AgentWatchParams(WatchParams):
    query_hint: LineText = Field(description="Where to read it")


class ShellWatchParams(WatchParams):
    query_hint: LineText = Field("", description="Where the agent finds the value.")
    command: str = Field("", description="A shell command that prints the value. It costs no model call.")


class WatchNameParams(Params):
    name: Reference


def _has_watch(ctx: Context) -> bool:
    return bool(read_watches(ctx))


@define_action(tool="watch_metric", is_offered=_has_watch, calls_model=True)
def add_agent_watch(ctx: Context, params: AgentWatchParams) -> ActionResult:
    """Check a number, text or state regularly, and alert the owner."""
    return _add_watch(ctx, params, params.query_hint, None)


@define_action(command="check-watches add")
def add_shell_watch(ctx: Context, params: ShellWatchParams) -> ActionResult:
    """Watch a number, a text or a state."""
    if bool(params.command.strip()) == bool(params.query_hint):
        raise ClawbackError("Exactly one of --command and --query-hint is required.")
    return _add_watch(
        ctx, params, params.query_hint, build_owner_command(ctx, params.command) if params.command else None
    )


def _add_watch(ctx: Context, params: WatchParams, query_hint: str, command: WatchCommand | None) -> ActionResult:
    if not 0 < params.cadence_hours <= MAX_CADENCE_HOURS:
        raise ClawbackError(f"cadence_hours must be above 0 and at most {MAX_CADENCE_HOURS:,}, which is a year.")
    if params.policy == "percent" and params.threshold <= 0:
        raise ClawbackError("With the policy percent, threshold must be above 0. For every reading, use always.")
    if bool(params.text.strip()) != (params.policy in ("contains", "lacks")):
        raise ClawbackError("text is required with the policies contains and lacks, and invalid with the others.")
    has_threshold = params.policy in ("percent", "above", "below")
    watch = Watch(
        id=str(uuid.uuid4()),
        name=params.name,
        query_hint=query_hint,
        cadence_hours=params.cadence_hours,
        delta_policy=AlertPolicy(
            kind=params.policy, threshold=params.threshold if has_threshold else None, text=params.text.strip()
        ),
        created_at=ctx.now,
    )
    _check_name_and_limit(read_watches(ctx), watch.name)
    first_reading_text = "" if ctx.dry_run else _take_first_reading(ctx, watch, command)
    with edit_watches(ctx) as watches:
        _check_name_and_limit(watches, watch.name)  # again, since no lock is held during the reading
        watches.append(watch)
        if command:
            with get_commands_file(ctx).edit_state(ctx) as commands:
                commands.by_watch[watch.id] = command
    log_initiative_event(ctx, "sapience", "watch_added", watch_id=watch.id, name=watch.name)
    return ActionResult(
        f"Watching {_describe_watch(watch)} {first_reading_text}".rstrip(), [_build_record(watch, command)]
    )


def _check_name_and_limit(watches: list[Watch], name: str) -> None:
    if duplicate := next((watch for watch in watches if normalize_text(watch.name) == normalize_text(name)), None):
        raise ClawbackError(f"A watch named {duplicate.name!r} already exists. Remove it first, or use another name.")
    if len(watches) >= MAX_WATCH_COUNT:
        raise ClawbackError(f"The limit of {MAX_WATCH_COUNT} watches is reached. Remove one first.")


def _take_first_reading(ctx: Context, watch: Watch, command: WatchCommand | None) -> str:
    """Store a reading in `watch` and describe it. Enqueue no alert, even if the policy condition is met."""
    try:
        reading = take_reading(
            ctx, watch, command, min(load_config(ctx).watch.timeout_sec, _FIRST_READING_TIMEOUT_SECONDS)
        )
    except ClawbackError as error:
        hint = " A watch reads only files and web pages; one that needs a shell takes `check-watches add --command`."
        is_unreachable = not command and type(error) is ClawbackError
        raise ClawbackError(f"No watch was set, because it cannot be read. {error}{hint * is_unreachable}") from error
    text, is_notable = assess_reading(watch, reading)
    add_reading(watch, reading)
    return f"That is already so: {text}" if is_notable and watch.delta_policy.kind != "always" else f"Now: {text}"


@define_action(command="check-watches remove", chat="clawback unwatch", tool="watch_remove", is_offered=_has_watch)
def remove_watch(ctx: Context, params: WatchNameParams) -> ActionResult:
    """Stop a watch, by name or id."""
    with edit_watches(ctx) as watches:
        watch = next(
            (
                watch
                for watch in watches
                if normalize_text(params.name) in (normalize_text(watch.name), normalize_text(watch.id))
            ),
            None,
        )
        if not watch:
            hint = (
                format_suggestion(params.name[:120], (watch.name for watch in watches), 3) or " There are no watches."
            )
            raise ClawbackError(f"Unknown watch {params.name[:120]!r}.{hint}")
        watches.remove(watch)
    with get_commands_file(ctx).edit_state(ctx) as commands:
        command = commands.by_watch.pop(watch.id, None)
    withdraw_matching_messages(ctx, lambda message: message.id.startswith(f"watch-{watch.id}-"))
    log_initiative_event(ctx, "sapience", "watch_removed", watch_id=watch.id, name=watch.name)
    return ActionResult(f"No longer watching {watch.name}.", [_build_record(watch, command)])


@define_action(
    command="check-watches list", chat=("clawback watches", "sapience watches"), agent_command="watches", writes=False
)
def list_watches(ctx: Context, caller: Caller) -> ActionResult:
    """List the watches."""
    watches, commands = read_watches(ctx), get_commands_file(ctx).read_state(ctx).by_watch
    if watches and caller.interface == "chat":
        page = select_page(watches, caller, "watch", "watches")
        buttons = [
            Button(f"Stop {truncate_line(watch.name, 14)}", f"/clawback unwatch {watch.id}") for watch in page.items
        ]
        return ActionResult(
            "\n".join([page.heading, *map(_format_chat_line, page.items)]), buttons=buttons + page.buttons
        )
    if caller.interface == "chat":
        return ActionResult(
            'There are no watches. To start one, say something like "Tell me when the disk is 90% full".'
        )
    lines = [f"- {_describe_watch(watch)} {_describe_state(watch, watch.id in commands)}" for watch in watches]
    return ActionResult(
        "\n".join(lines) or "There are no watches.", [_build_record(watch, commands.get(watch.id)) for watch in watches]
    )


def _format_chat_line(watch: Watch) -> str:
    if watch.failures:
        status_text = "I cannot read it at the moment"
    elif watch.last_text:
        status_text = f'Now "{watch.last_text.value}"'
    else:
        status_text = f"Now {format_number(watch.readings[-1].value)}" if watch.readings else "Not read yet"
    line = f"{watch.name}: I tell you {describe_policy(watch.delta_policy)}. {status_text}."
    return f"- {format_excerpt(line, 160)}"


def _describe_watch(watch: Watch) -> str:
    return (
        f"{watch.name}: read every {format_number(watch.cadence_hours)} h, told {describe_policy(watch.delta_policy)}."
    )


def _describe_state(watch: Watch, has_command: bool) -> str:
    reading_texts = [
        f"Last {format_number(reading.value)}, at {reading.at:%Y-%m-%d %H:%M} UTC." for reading in watch.readings[-1:]
    ]
    if watch.last_text:
        reading_texts.append(f'Last "{watch.last_text.value}", at {watch.last_text.at:%Y-%m-%d %H:%M} UTC.')
    parts = [*(reading_texts or ["No reading yet."]), "Read by your command." if has_command else ""]
    if watch.failures:
        parts.append(f"Failed checks in a row: {watch.failures}. {watch.last_failure or ''}")
    return " ".join(filter(None, parts)).rstrip()


def _build_record(watch: Watch, command: WatchCommand | None) -> dict[str, Any]:
    return watch.model_dump(mode="json") | {"command": command.line if command else None}
