"""The samples of stored files. `samples/format-N/` is a state directory with the files whose format version is N."""

import re
from pathlib import Path

from clawback.core.records import get_format_version
from schemas.generate import list_declared_files

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "formats/samples"
DECLARED_FILES = {
    file.relative_path if getattr(file, "shared", 0) else f"workspace/{file.relative_path}": file
    for file in list_declared_files()
}


def get_declared_format(file):
    return get_format_version(file.model) if file else 1


def find_declaration(name):
    """Return the declaration that matches `name`, a path relative to the state directory, or None."""
    return next((file for pattern, file in DECLARED_FILES.items() if name.match(pattern)), None)


def list_samples():
    """Map each sample's path to its path relative to the state directory."""
    paths = sorted(path for path in SAMPLES_DIRECTORY.rglob("*") if path.is_file())
    return {path: Path(*path.relative_to(SAMPLES_DIRECTORY).parts[1:]) for path in paths}


def list_lost_paths(stored_value, loaded_value, json_path=""):
    """Return the JSON paths of `stored_value` that are missing or changed in `loaded_value`.

    Objects and lists may grow, and a UTC timestamp may change its notation.
    """
    if isinstance(stored_value, dict) and isinstance(loaded_value, dict):
        children = [(value, loaded_value.get(key), f"{json_path}.{key}") for key, value in stored_value.items()]
    elif isinstance(stored_value, list) and isinstance(loaded_value, list) and len(loaded_value) >= len(stored_value):
        children = [(value, loaded_value[index], f"{json_path}[{index}]") for index, value in enumerate(stored_value)]
    else:
        return [] if _normalize_value(stored_value) == _normalize_value(loaded_value) else [json_path]
    return [lost_path for child in children for lost_path in list_lost_paths(*child)]


def _normalize_value(value):
    return re.sub(r"(\.000)?(Z|\+00:00)$", "Z", value) if isinstance(value, str) else value
