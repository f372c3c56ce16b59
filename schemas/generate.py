"""Rewrite the JSON Schemas in this directory from the pydantic models: `python -m schemas.generate`."""

import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import clawback
from clawback.config.schema import Config
from clawback.core.logs import LogFile
from clawback.core.state import StateFile


def list_declared_files() -> list[StateFile[Any] | LogFile[Any]]:
    """Return every StateFile and LogFile that a module declares."""
    modules = (import_module(module.name) for module in pkgutil.walk_packages(clawback.__path__, "clawback."))
    files = {value for module in modules for value in vars(module).values() if isinstance(value, StateFile | LogFile)}
    return sorted(files, key=lambda file: file.relative_path)


def get_schema_name(relative_path: str) -> str:
    return "-".join(
        re.findall(r"[a-z0-9]+", re.sub(r"^\.?clawback/|\.json$", "", relative_path).replace(".jsonl", "-line"))
    )


def render_schemas() -> dict[str, str]:
    """Return the text of each schema file, by name. `x-file` tells `clawback validate` which files it describes."""
    schemas = {"config": _render_schema(Config, "clawback.json", "state")}
    for file in list_declared_files():
        base_directory = "state" if getattr(file, "shared", 0) else "workspace"
        schemas[get_schema_name(file.relative_path)] = _render_schema(
            file.model, file.relative_path, base_directory, getattr(file, "format", None)
        )
    return {f"{name}.schema.json": text for name, text in schemas.items()}


def _render_schema(
    model: type[BaseModel], relative_path: str, base_directory: str, line_format: int | None = None
) -> str:
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "x-file": relative_path,
        "x-under": base_directory,
    }
    schema: dict[str, Any] = header | model.model_json_schema()
    if line_format:
        version = {"default": line_format, "title": "Format", "type": "integer"}
        schema["properties"] = {"format": version} | schema["properties"]
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    directory, schemas = Path(__file__).parent, render_schemas()
    for path in directory.glob("*.schema.json"):
        path.unlink()
    for name, text in schemas.items():
        (directory / name).write_text(text, encoding="utf-8")
