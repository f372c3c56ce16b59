"""Programs with subcommands, and the subcommand that is generated from an action."""

import json
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, override

import click
lazy from pydantic import BaseModel, ValidationError

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.interface.command import HELP_OPTIONS, Command, build_common_options, define_command
lazy from clawback.core.records import format_validation_error
lazy from clawback.core.stdio import emit_json, is_json_output, print_stderr, print_stdout
lazy from clawback.host.runtimes.registry import is_agent_shell
lazy from clawback.interface.actions import (
    SHELL_CALLER,
    Action,
    ActionResult,
    Option,
    Positional,
    build_tool_schema,
    get_metadata,
    list_positional_fields,
)
lazy from clawback.text.redaction import redact_data, redact_text

INDEX_PATH = Path(__file__).with_name("subcommands.json")


class Group(Command, click.Group):
    """A group that also accepts options before the subcommand's name, and runs `default` if no name is given."""

    def __init__(self, name: str | None, default: click.Command | None = None, **settings: Any) -> None:
        settings.setdefault("help", default and default.help)
        super().__init__(name, context_settings={"help_option_names": HELP_OPTIONS}, **settings)
        self._default = default

    @override
    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if (index := self._find_subcommand_index(args)) is not None:
            args = [args[index], *args[:index], *args[index + 1 :]]
        elif not set(HELP_OPTIONS).isdisjoint(args):
            args = ["--help"]
        elif self._default:
            return self._default.make_context(info_name, args, parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    @override
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # By default, click suggests only from `self.commands`.
            raise click.NoSuchCommand(args[0], possibilities=self.list_commands(ctx), ctx=ctx) from None

    @override
    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    @override
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Command.format_options(self._default or self, ctx, formatter)
        self.format_commands(ctx, formatter)

    def _find_subcommand_index(self, args: list[str]) -> int | None:
        """Return the index of the first positional argument, unless it is a file for the default command."""
        params = self._default.params if self._default else build_common_options(writes=True)
        options = [param for param in params if isinstance(param, click.Option)]
        value_options = {name for option in options if not option.is_flag for name in option.opts}
        has_file_arguments = len(options) < len(params)
        for index, argument in enumerate(args):
            if not argument.startswith("-") and not (index and args[index - 1] in value_options):
                return None if has_file_arguments and self._is_file_argument(argument) else index
        return None

    def _is_file_argument(self, argument: str) -> bool:
        """Return whether `argument` is a file path. An alphabetic word that names no existing file is a subcommand."""
        is_alphabetic = argument.replace("-", "").isalpha()
        return not is_alphabetic or (
            Path(argument).exists() and argument not in self.list_commands(click.Context(self))
        )


class IndexedGroup(Group):
    """A group with its `commands`, and those that the generated index lists under `name`.

    Only the module of the subcommand that runs is imported. `python -m clawback.interface.generate` writes the index.
    """

    @cached_property
    def _index(self) -> dict[str, dict[str, str]]:
        return dict(json.loads(INDEX_PATH.read_bytes()).get(self.name, {}))

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self._index, *self.commands])

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (entry := self._index.get(cmd_name.lower())):
            return self.commands.get(cmd_name)
        module_name, _, attribute = entry["source"].partition(":")
        declaration = getattr(import_module(module_name), attribute)
        return declaration if isinstance(declaration, click.Command) else build_subcommand(declaration)

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # Click wraps `short_help`, whereas it truncates `help` to one line.
        stubs = {name: click.Command(name, short_help=entry["summary"]) for name, entry in self._index.items()}
        click.Group(commands=stubs | dict(self.commands)).format_commands(ctx, formatter)


def build_subcommand(action: Action) -> click.Command:
    """Return a command with one argument or option for each field of `action.params`."""
    model = action.params
    properties = build_tool_schema(model)["properties"]

    def run_action(ctx: Context, /, **values: Any) -> int:
        if action.owner_only and is_agent_shell():
            alternative = f"with /{action.chat[-1]} in a chat, or " if action.chat else ""
            raise ClawbackError(f"Only the owner can run `{action.command}`: {alternative}from their own shell.")
        for name, value in values.items():
            if isinstance(value, tuple):
                values[name] = (list(value) if properties[name]["type"] == "array" else " ".join(value)) or None
        try:
            params = model.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise click.UsageError(format_validation_error(error)) from error
        result = action.run_function(ctx, params, SHELL_CALLER)
        _print_result(ctx, result)
        return result.exit_code

    run_action.__doc__ = action.help_text
    subcommand = define_command(action.command, writes=action.writes, standalone=action.standalone)(run_action)
    subcommand.params[:0] = [_build_parameter(model, name, schema) for name, schema in properties.items()]
    return subcommand


def _print_result(ctx: Context, result: ActionResult) -> None:
    if is_json_output(ctx) and result.records:
        for record in result.records:
            emit_json(record if result.is_redacted else redact_data(dict(record)))
    elif result.text:
        print_text = print_stderr if is_json_output(ctx) else print_stdout
        print_text(result.text if result.is_redacted else redact_text(result.text))
    if result.summary:
        print_stderr(redact_text(result.summary))
    if ctx.dry_run:
        print_stderr("This was a dry run: nothing was written.")


def _build_parameter(model: type[BaseModel], name: str, schema: dict[str, Any]) -> click.Parameter:
    is_array, choices = schema.get("type") == "array", "|".join(schema.get("enum", ()))
    if name in list_positional_fields(model):
        positional = get_metadata(model, name, Positional) or Positional()
        is_required = model.model_fields[name].is_required()
        metavar = positional.metavar or choices or None
        nargs = -1 if is_array or positional.is_variadic else 1
        return click.Argument([name], required=is_required, nargs=nargs, metavar=metavar)
    option = get_metadata(model, name, Option) or Option()
    declarations = [option.declaration or f"--{name.replace('_', '-')}", name]
    default_text = f" [default: {schema['default']}]" if schema.get("default") else ""
    help_text = f"{schema.get('description', '')}{default_text}".strip()
    if schema.get("type") == "boolean":
        return click.Option(declarations, is_flag=True, default=None, help=help_text)
    return click.Option(declarations, multiple=is_array, metavar=option.metavar or choices or "VALUE", help=help_text)
