"""Define a Clawback command: the common options, the pause and idle checks, and error handling."""

import errno
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from clawback.core.context import CONFIG_NAME, PAUSED_MESSAGE, Context
from clawback.core.errors import ClawbackError
lazy from clawback.core.stdio import print_stderr, print_trace, print_warning
lazy from clawback.host import paths
lazy from clawback.text.dates import convert_to_utc
lazy from clawback.text.redaction import redact_text

HELP_OPTIONS = ["-h", "--help"]
_ADVICE_BY_ERRNO = {
    errno.ENOSPC: "Free some disk space and run this again.",
    errno.EDQUOT: "Free some disk space and run this again.",
    errno.EFBIG: "Raise the limit on file size and run this again.",
    errno.EROFS: "Make the directory writable and run this again.",
    errno.EACCES: "Check its owner and permissions.",
    errno.EPERM: "Check its owner and permissions.",
}


class IsoTime(click.ParamType):  # type: ignore[type-arg]
    name = "ISO"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        try:
            return convert_to_utc(value if isinstance(value, datetime) else datetime.fromisoformat(value.upper()))
        except ValueError:
            self.fail(f"{value!r} is not an ISO 8601 time, such as 2027-01-31 or 2027-01-31T09:00:00Z.", param, ctx)


class Command(click.Command):
    full_name = ""  # as typed in a shell, such as `clawback lessons forget`

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with handle_cli_errors():  # --help and --version print while the arguments are parsed.
            return super().parse_args(ctx, args)


def define_command(
    name: str,
    *,
    writes: bool = True,
    pausable: bool = False,
    standalone: bool = False,
    skip_if: Callable[..., bool] | None = None,
    idle_options: Collection[str] = (),
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Return a decorator that wraps `function(ctx, **own_options)` as a click command. It may return an exit code.

    name: as typed in a shell, such as `dream-run status`.
    writes: add the option --dry-run.
    pausable: do nothing after `clawback pause`.
    standalone: do not require the state directory. It is never required if files or a workspace are given.
    skip_if: the idle check `skip_if(ctx)`. A run that sets none of the command's own options exits if it returns True.
    idle_options: the own options that do not disable the idle check. They are passed to it as keyword arguments.
    """

    def create_command(function: Callable[..., int | None]) -> click.Command:
        common_options = build_common_options(writes)

        @functools.wraps(function)
        def run_command(**options: Any) -> None:
            with handle_cli_errors():
                has_input = options.get("files") or options["workspace"] or os.environ.get("OPENCLAW_WORKSPACE")
                ctx = create_context(
                    name.split()[0], **{str(option.name): options.pop(str(option.name)) for option in common_options}
                )
                print_trace(ctx, f"agent {ctx.agent}, state directory {ctx.state_dir}, workspace {ctx.workspace}")
                if not (standalone or has_input):
                    paths.require_state_dir(ctx.state_dir)
                _migrate_if_needed(ctx)
                if pausable and not ctx.dry_run and ctx.paused_flag.exists():
                    return print_stderr(PAUSED_MESSAGE)
                is_forced = any(value for key, value in options.items() if key not in idle_options)
                if skip_if and not is_forced and skip_if(ctx, **{key: options[key] for key in idle_options}):
                    return print_trace(ctx, "idle: no input has changed, and no work is due")
                exit_code = function(ctx, **options)
                sys.stdout.flush()
            return sys.exit(exit_code) if exit_code else None

        decorator = click.command(name.split()[-1], Command, context_settings={"help_option_names": HELP_OPTIONS})
        command = decorator(run_command)
        command.full_name = name
        command.params += common_options
        return command

    return create_command


def build_common_options(writes: bool) -> list[click.Option]:
    directory_type = click.Path(path_type=Path, file_okay=False)
    options = [
        click.Option(["--state-dir"], type=directory_type, help="OpenClaw's state directory. [default: ~/.openclaw]"),
        click.Option(["--agent"], metavar="ID", help="The agent to work for. [default: the host's default agent]"),
        click.Option(
            ["--workspace"], type=directory_type, help="The agent's workspace. [default: from the host's config]"
        ),
        click.Option(
            ["--config"],
            type=click.Path(path_type=Path, exists=True, dir_okay=False),
            help="[default: clawback.json in the state directory]",
        ),
        click.Option(["--now"], type=IsoTime(), help="Use this as the current time."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON Lines, also on a terminal."),
    ]
    dry_run_option = click.Option(["--dry-run"], is_flag=True, help="Write nothing and call no model.")
    return [*options, dry_run_option] if writes else options


def add_transcript_arguments[F: Callable[..., Any]](function: F) -> F:
    """Add the parameters `files` and `include_deleted`, which the command passes to a `Feed`."""
    add_option = click.option("--include-deleted", is_flag=True, help="Also read conversations that were deleted.")
    return click.argument("files", nargs=-1)(add_option(function))


def create_context(
    program: str,
    state_dir: Path | None = None,
    agent: str | None = None,
    workspace: Path | None = None,
    config: Path | None = None,
    now: datetime | None = None,
    as_json: bool = False,
    dry_run: bool = False,
) -> Context:
    """Build the context from the common options. An omitted option defaults to the host's setting."""
    state_dir = (state_dir or paths.get_default_state_dir()).expanduser().resolve()
    agent = (agent or paths.get_default_agent(state_dir)).lower()
    if not re.fullmatch(r"\w[\w-]*", agent):
        raise click.UsageError(f"{agent!r} is not an agent id, which has only letters, digits, '_' and '-'.")
    workspace = Path(workspace or os.environ.get("OPENCLAW_WORKSPACE") or paths.get_agent_workspace(state_dir, agent))
    config = (config or state_dir / CONFIG_NAME).absolute()
    return Context(program, state_dir, agent, workspace.expanduser().resolve(), config, now, as_json, dry_run)


def _migrate_if_needed(ctx: Context) -> None:
    """Upgrade a format 1 workspace. On failure only warn, so that the command still runs; the next run retries."""
    if ctx.dry_run or ctx.format_marker.exists() or not ctx.private_dir.exists():
        return
    try:
        # The migration uses every store, so it is in a higher layer, and is imported by name.
        import_module("clawback.admin.upgrade").upgrade_workspace(ctx)
    except (ClawbackError, OSError) as error:
        print_warning(
            f"The upgrade of {ctx.private_dir} is incomplete, and the next run resumes it. {format_error(error)}"
        )


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Convert any error to a message and exit code 1. With CLAWBACK_DEBUG, an unexpected one keeps its traceback."""
    try:
        yield
    except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
        raise  # Click handles these.
    except Exception as error:
        if os.environ.get("CLAWBACK_DEBUG") and not isinstance(error, ClawbackError):
            raise
        try:
            sys.stdout.flush()
        except OSError:  # The interpreter would flush again at shutdown, print that error, and exit with code 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.ClickException(format_error(error)) from error


def format_error(error: Exception) -> str:
    """Format `error` as a user-facing message with its cause and remediation."""
    if isinstance(error, ClawbackError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror}. {_ADVICE_BY_ERRNO.get(error.errno or 0, '')}".rstrip()
    cause = redact_text(f"{type(error).__name__}: {error}")
    return f"Clawback has a fault ({cause}). Run this again with CLAWBACK_DEBUG=1 and report what it prints."
