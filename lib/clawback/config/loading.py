"""Load `clawback.json`, and report each invalid key or value by its key path."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from clawback.config.schema import Config
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_bytes, write_file_atomically
from clawback.core.stdio import print_warning
from clawback.text.formatting import format_suggestion
from clawback.text.json_values import parse_json5


class ConfigError(ClawbackError):
    """The config file is unreadable, or has an invalid key or value."""


def load_config(ctx: Context) -> Config:
    """Return the config at `ctx.config_path`, which is read once per context."""
    if "config" not in ctx.cache:
        ctx.cache["config"] = read_config_file(ctx.config_path)
    config: Config = ctx.cache["config"]
    return config


def read_config_file(path: Path) -> Config:
    return parse_config(read_bytes(path), path)


def parse_config(data: bytes, path: Path, *, unique_keys: bool = True) -> Config:
    """Validate `data`. `path` is used only in the message of a ConfigError."""
    try:
        return Config.model_validate(parse_json5(data, if_empty={}, unique_keys=unique_keys))
    except ValidationError as error:
        raise ConfigError(f"{path}: {' '.join(map(_format_config_error, error.errors()))}") from error
    except ValueError as error:
        raise ConfigError(f"{path} is {error}. Correct the file.") from error


@dataclass
class LiveConfig:
    """The config of a resident program. It is reloaded after each edit; if that fails, the last good copy applies."""

    ctx: Context
    error_message: str = ""  # the read or validation error of the current file; the caller notifies the owner
    _content: bytes | str | None = None  # the bytes of the file, or the error from reading it
    _config: Config = field(init=False)

    def get_config(self) -> Config:
        path = self.ctx.config_path
        try:
            content: bytes | str = read_bytes(path)
        except OSError as error:
            content = f"{path}: {error.strerror}. Check its owner and permissions."
        if content != self._content:
            try:
                if isinstance(content, str):
                    raise ConfigError(content)
                self._config, self.error_message = parse_config(content, path), ""
                self._save_last_good_copy(content)
            except ConfigError as error:
                self._config, self.error_message = self._load_last_good_copy(), str(error)
            self._content = content
        return self._config

    @property
    def _copy_path(self) -> Path:
        return self.ctx.private_dir / "last-good" / "clawback.json.copy"

    def _save_last_good_copy(self, data: bytes) -> None:
        """Write `data` to the last good copy.

        An OSError is logged as a warning, so that rule enforcement continues on a full or read-only file system.
        """
        try:
            if not self.ctx.dry_run and data != read_bytes(self._copy_path):
                with hold_lock(self.ctx, self._copy_path):
                    write_file_atomically(self._copy_path, data)
        except OSError as error:
            print_warning(f"Could not save the last good config to {self._copy_path}: {error.strerror}.")

    def _load_last_good_copy(self) -> Config:
        """Parse the last good copy, or return the defaults.

        The copy may be from a release that accepted duplicate keys.
        """
        try:
            return parse_config(read_bytes(self._copy_path), self._copy_path, unique_keys=False)
        except (ConfigError, OSError) as error:
            print_warning(f"Using the default config, because the last good copy is unreadable too. {error}")
            return Config()


def use_last_good_config(ctx: Context, *, saves_copy: bool = True) -> str:
    """Cache the last valid config for `load_config(ctx)`. Return the error message of the current file, or ""."""
    live_config = LiveConfig(ctx if saves_copy else replace(ctx, dry_run=True))
    ctx.cache["config"] = live_config.get_config()
    return live_config.error_message


def _format_config_error(error: ErrorDetails) -> str:
    location = error["loc"]
    key = ".".join(map(str, location)).removesuffix(".[key]") or "the top level"
    if error["type"] == "extra_forbidden":
        return f"Unknown key {key!r}.{format_suggestion(str(location[-1]), _list_valid_keys(location[:-1]))}"
    suggestion = ""
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").split(", ")
        suggestion = format_suggestion(str(error["input"]), (choice.strip("'") for choice in choices))
    reason = "expected an object" if error["type"] == "model_type" else error["msg"]
    return f"Bad value for {key!r}: {reason.removeprefix('Value error, ').rstrip('.')}.{suggestion}"


def _list_valid_keys(location: tuple[int | str, ...]) -> list[str]:
    """Return the keys of the config section at `location`."""
    section: Any = Config
    for key in location:
        annotations = {field_info.alias: field_info.annotation for field_info in section.model_fields.values()}
        annotation = annotations.get(str(key), section)  # A non-field key indexes a dict or list of sections.
        candidates = (annotation, *get_args(annotation))
        section = next(
            candidate for candidate in candidates if isinstance(candidate, type) and issubclass(candidate, BaseModel)
        )
    return [field_info.alias for field_info in section.model_fields.values()]
