"""Actions: one declaration of an operation, from which its subcommand, chat command and agent tool are generated.

    @define_action(command="check-watches remove", chat="clawback watches remove", tool="watch_remove")
    def remove_watch(ctx: Context, params: WatchParams) -> ActionResult:
        '''Stop a watch, by name or id.'''

Declare it in the feature's `actions.py`, then run `python -m clawback.interface.generate`.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints, override

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.records import format_validation_error
from clawback.host.audience import RunFacts, Trigger
from clawback.text.formatting import format_count, get_first_paragraph
from clawback.text.redaction import redact_text
from clawback.text.strings import replace_surrogates

type Interface = Literal["shell", "chat", "tool"]

_CHAT_PAGE_SIZE, _TOOL_PAGE_SIZE = 6, 50  # The chat page size targets a mobile viewport.


class Caller(RunFacts, kw_only=True):
    """The run that invokes an action, and the interface through which it does."""

    interface: Interface = "chat"
    page_number: int = 1  # from a trailing `page N`, for an action that only reads


SHELL_CALLER = Caller(owner=True, interface="shell")


class Button(NamedTuple):
    """A chat button. A channel without buttons prints `command`, which Telegram limits to 58 bytes."""

    label: str
    command: str


@dataclass(frozen=True)
class ActionResult:
    text: str  # for a terminal, the chat and the agent
    records: Sequence[Mapping[str, Any]] = ()  # for JSON output, instead of `text`
    guidance: str = ""  # only for the agent
    buttons: Sequence[Button] = ()  # only for the chat
    summary: str = ""  # only for a shell's stderr
    exit_code: int = 0
    is_redacted: bool = False  # `text` and `records` need no further redaction in a shell
    starts_turn: bool = False  # after this chat command, the agent runs a turn
    needs_delivery: bool = False  # the plugin drains the outbox immediately


class ChoiceError(ClawbackError):
    """Invalid or ambiguous input; no state was modified. `buttons` lists the valid choices for a chat."""

    def __init__(self, message: str, buttons: Iterable[Button] = ()) -> None:
        super().__init__(message)
        self.buttons = tuple(buttons)


@dataclass(frozen=True, eq=False)
class Action:
    """See `define_action` for the fields."""

    function: Callable[..., ActionResult]
    help_text: str
    command: str
    chat: tuple[str, ...]
    tool: str
    agent_command: str
    is_offered: Callable[[Context], bool]
    also_for: tuple[Trigger, ...]
    writes: bool
    private: bool
    owner_only: bool
    standalone: bool
    calls_model: bool

    @property
    def summary(self) -> str:
        return get_first_paragraph(self.help_text)

    @property
    def params(self) -> type[BaseModel]:
        model: type[BaseModel] = get_type_hints(self.function).get("params", Params)
        return model

    def run_function(self, ctx: Context, params: BaseModel, caller: Caller) -> ActionResult:
        """Call the function without authorizing `caller`."""
        arguments = {"params": params, "caller": caller}
        _, *parameter_names = inspect.signature(self.function).parameters
        return self.function(ctx, **{name: arguments[name] for name in parameter_names})

    def authorize_caller(self, name: str, caller: Caller) -> None:
        """Raise ClawbackError unless `caller` may use the chat command or tool `name`."""
        audience = caller.audience
        if caller.interface == "chat":
            if not caller.owner or audience.is_external:
                raise ClawbackError(f"Only the owner can use {name}.")
        elif audience.speaker not in ("owner", *self.also_for):
            raise ClawbackError(f"Only the owner can ask for {name}, and this turn is not the owner's.")
        if self.private and not audience.is_private:
            raise ClawbackError(f"{name} is private to the owner, so it works only in a direct chat.")
        if self.writes and not audience.is_recorded:
            raise ClawbackError(f"{name} writes to disk, so it does not work in an incognito or internal session.")

    def call_tool(self, ctx: Context, arguments: Any, caller: Caller) -> ActionResult:
        """Run the action for the agent. The result's `text` includes its `guidance`."""
        name = self.tool or self.agent_command
        caller = msgspec.structs.replace(caller, interface="tool")
        self.authorize_caller(name, caller)
        try:
            params = self.params.model_validate(arguments)
        except ValidationError as error:
            raise ClawbackError(f"Invalid arguments for {name}: {format_validation_error(error)}") from error
        result = self.run_function(ctx, params, caller)
        return replace(result, text=f"{result.text}\n{result.guidance}".strip())


def define_action(
    description: str = "",
    *,
    command: str = "",
    chat: str | tuple[str, ...] = (),
    tool: str = "",
    agent_command: str = "",
    is_offered: Callable[[Context], bool] = lambda _: True,
    also_for: tuple[Trigger, ...] = (),
    writes: bool = True,
    private: bool = True,
    owner_only: bool = False,
    standalone: bool = False,
    calls_model: bool = False,
) -> Callable[[Callable[..., ActionResult]], Action]:
    """Declare `function(ctx, params: Model, caller: Caller)` as an action. `params` and `caller` are optional.

    description: the help text, if not the function's docstring.
    command: the subcommand as typed in a shell, such as `clawback lessons list`.
    chat: the chat command and its aliases without the slash, such as `clawback rules`.
    tool: the name of a dedicated tool, whose schema is in every prompt while `is_offered` returns True.
    agent_command: its name as a command of the `clawback` tool, which adds nothing to the prompt.
    also_for: the triggers whose runs may use the tool, besides the owner's turns.
    writes: it changes state, so the subcommand has --dry-run, and an incognito session may not use it.
    private: only a private run may use it.
    owner_only: the agent's shell may not run the subcommand.
    standalone: the subcommand needs no state directory.
    calls_model: the plugin runs it in a separate process.
    """

    def create_action(function: Callable[..., ActionResult]) -> Action:
        names = (chat,) if isinstance(chat, str) else chat
        help_text = description or inspect.getdoc(function) or ""
        return Action(
            function, help_text, command, names, tool, agent_command, is_offered, also_for,
            writes, private, owner_only, standalone, calls_model,
        )  # fmt: skip

    return create_action


def list_action_modules() -> list[str]:
    """Return the name of each feature's `actions` module."""
    package_directory = Path(__file__).parents[1]
    paths = (path for path in package_directory.glob("*/actions.py") if path != Path(__file__))
    return sorted(".".join(("clawback", *path.relative_to(package_directory).with_suffix("").parts)) for path in paths)


def load_actions(module_names: Iterable[str]) -> list[Action]:
    values = (value for name in module_names for value in vars(import_module(name)).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Action)))


@dataclass(frozen=True)
class Positional:
    """Field metadata: make an optional field a positional argument, like the required fields, instead of an option."""

    metavar: str = ""
    is_variadic: bool = False  # in a shell, a `str` field joins all remaining arguments


@dataclass(frozen=True)
class Option:
    """Field metadata: the declaration of a shell option, such as `--private/--public`, if not the field's name."""

    declaration: str = ""
    metavar: str = ""


def limit_text(max_characters: int, *, one_line: bool = True) -> AfterValidator:
    """Return a validator that limits and redacts stored text. `max_characters` is not included in the tool schema."""

    def validate_text(text: str) -> str:
        if len(text) > max_characters:
            raise ValueError(f"the text has {len(text):,} characters; the limit is {max_characters:,}")
        if not (text := redact_text(replace_surrogates(text.replace("\0", ""))).strip()):
            raise ValueError("expected non-empty text")
        return " ".join(text.split()) if one_line else text

    return AfterValidator(validate_text)


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value!r}")
    return value


NameText = Annotated[str, limit_text(120)]
LineText = Annotated[str, limit_text(2000)]
MultilineText = Annotated[str, limit_text(20_000, one_line=False)]
Reference = Annotated[str, StringConstraints(strip_whitespace=True)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]


class Params(BaseModel):
    """The base class of an action's parameters."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_values(cls, values: Any) -> Any:
        """Remove the null and '' entries of `values`, which models pass for omitted parameters. See `_keeps_blank`."""
        if not isinstance(values, dict):
            return values
        return {
            key: value for key, value in values.items() if value is not None and (value != "" or cls._keeps_blank(key))
        }

    @classmethod
    def _keeps_blank(cls, _field_name: str) -> bool:
        return False


def get_metadata[M](model: type[BaseModel], field_name: str, metadata_type: type[M]) -> M | None:
    return next(
        (metadata for metadata in model.model_fields[field_name].metadata if isinstance(metadata, metadata_type)), None
    )


def list_positional_fields(model: type[BaseModel]) -> list[str]:
    fields = model.model_fields
    return [
        field_name
        for field_name in fields
        if fields[field_name].is_required() or get_metadata(model, field_name, Positional) is not None
    ]


def build_tool_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return a compact JSON schema of `model` with each `$ref` inlined, since some providers reject `$ref`."""
    schema = model.model_json_schema(schema_generator=_CompactSchemaGenerator)
    definitions = schema.pop("$defs", {})
    for definition in (schema, *definitions.values()):
        definition.pop("title", None)
        definition.pop("description", None)
    return dict(_inline_references(schema, definitions))


class _CompactSchemaGenerator(GenerateJsonSchema):
    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    @override
    def default_schema(self, schema: Any) -> dict[str, Any]:
        json_schema = super().default_schema(schema)
        return {key: value for key, value in json_schema.items() if key != "default" or value not in (None, "", [])}


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    referenced_schema = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
    return {
        key: _inline_references(value, definitions)
        for key, value in (referenced_schema | node).items()
        if key != "$ref"
    }


class ListPage[T](NamedTuple):
    heading: str
    items: Sequence[T]
    buttons: list[Button]  # "More", unless this is the last page


def select_page[T](items: Sequence[T], caller: Caller, noun: str, plural: str = "") -> ListPage[T]:
    """Return the page `caller.page_number` of `items`, clamped to the valid range."""
    page_size = _TOOL_PAGE_SIZE if caller.interface == "tool" else _CHAT_PAGE_SIZE
    page_count = max(math.ceil(len(items) / page_size), 1)
    page_number = min(max(caller.page_number, 1), page_count)
    page_suffix = f", page {page_number} of {page_count}" if page_count > 1 else ""
    buttons = [Button("More", f"page {page_number + 1}")] if page_number < page_count else []
    heading = f"{format_count(len(items), noun, plural)}{page_suffix}:"
    return ListPage(heading, items[(page_number - 1) * page_size : page_number * page_size], buttons)
