"""`clawback validate`: check the config and the state files against the published schemas."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import click
import pydantic
from jsonschema import Draft202012Validator

from clawback.admin.gateway_checks import list_config_warnings
from clawback.autonomy.guidance import PLAYBOOKS
from clawback.autonomy.hypotheses import HYPOTHESES
from clawback.autonomy.proposals import PROPOSALS
from clawback.autonomy.trust import CALIBRATION
from clawback.config.loading import ConfigError, read_config_file
from clawback.core.context import CONFIG_NAME, Context
from clawback.core.errors import ClawbackError
from clawback.core.files import get_bundled_directory
from clawback.core.logs import EVENTS, LogFile, strip_format_field
from clawback.core.records import NewerFormatError, check_format_version, format_validation_error
from clawback.core.state import StateFile
from clawback.core.stdio import emit_result, print_stderr
from clawback.error_log.ledger import FAILURE_LEDGER
from clawback.gate.store import GATE_EVENT_LOG
from clawback.goals.store import GOALS
from clawback.host.cursor import CURSORS
from clawback.host.paths import require_state_dir
from clawback.interface.command import define_command
from clawback.lessons.effect import EFFECTS, IMPRESSIONS
from clawback.lessons.journal import JOURNAL
from clawback.lessons.store import CHECKPOINT
from clawback.model.budget import COSTS
from clawback.outbox.events import INITIATIVE_EVENTS
from clawback.skills.store import SKILL_PROPOSALS
from clawback.text.formatting import format_count
from clawback.text.json_values import parse_json5
from clawback.text.redaction import redact_line
from clawback.watches.store import WATCHES

type Schema = dict[str, Any]
type StoredFile = StateFile[Any] | LogFile[Any]

_MAX_PROBLEM_COUNT = 10
# These files are valid if their model parses them. For the hand-edited ones the model accepts more than a schema can
# express, and for the large ones it is many times faster.
_HAND_EDITED_FILES = (CALIBRATION, GOALS, HYPOTHESES, PLAYBOOKS, SKILL_PROPOSALS, WATCHES)
_LARGE_STATE_FILES = (CHECKPOINT, CURSORS, EFFECTS, FAILURE_LEDGER)
_LARGE_LOG_FILES = (COSTS, GATE_EVENT_LOG, EVENTS, INITIATIVE_EVENTS, JOURNAL, PROPOSALS, IMPRESSIONS)
_FILES_BY_PATH: dict[str, StoredFile] = {
    file.relative_path: file for file in _HAND_EDITED_FILES + _LARGE_STATE_FILES + _LARGE_LOG_FILES
}


@define_command("clawback validate", writes=False, standalone=True)
@click.argument("files", nargs=-1, type=click.Path(path_type=Path, exists=True, dir_okay=False))
def validate_files(ctx: Context, files: tuple[Path, ...]) -> int:
    """Check the config and the state files, or just FILES, against their schemas. Nothing is changed."""
    targets, invalid_count = list_validated_files(ctx, files), 0
    for path, schema in targets:
        is_config = schema["x-file"] == CONFIG_NAME
        all_problems = _find_config_problems(path) if is_config else _find_file_problems(path, schema)
        problems = list(islice(all_problems, _MAX_PROBLEM_COUNT))
        invalid_count += bool(problems)
        text = "\n".join([f"{'BAD' if problems else 'ok '}  {path}", *(f"     {problem}" for problem in problems)])
        emit_result(ctx, {"file": str(path), "ok": not problems, "problems": problems}, text)
    summary = f"{invalid_count} not valid" if invalid_count else "no problems"
    print_stderr(f"Checked {format_count(len(targets), 'file')}: {summary}.")
    return int(invalid_count > 0)


def list_validated_files(ctx: Context, paths: Sequence[Path] = ()) -> list[tuple[Path, Schema]]:
    """Return `paths`, or else all existing state files, each with its schema."""
    schemas = [json.loads(path.read_bytes()) for path in sorted(get_bundled_directory("schemas").glob("*.schema.json"))]
    if paths:
        return [(path, _find_schema(path, schemas)) for path in paths]
    if not ctx.workspace.is_dir() and not ctx.config_path.exists():
        require_state_dir(ctx.state_dir)
    targets = []
    for schema in schemas:
        base_directory = ctx.state_dir if schema["x-under"] == "state" else ctx.workspace
        matching_paths = (
            [ctx.config_path] if schema["x-file"] == CONFIG_NAME else sorted(base_directory.glob(schema["x-file"]))
        )
        targets += [(path, schema) for path in matching_paths if path.is_file()]
    return targets


def _find_schema(path: Path, schemas: list[Schema]) -> Schema:
    for schema in schemas:
        pattern = schema["x-file"]
        if path.absolute().match(pattern if "*" in pattern else Path(pattern).name):
            return schema
    raise ClawbackError(f"{path} matches no schema's filename pattern. To check a config, pass it with --config.")


def _find_config_problems(path: Path) -> Iterator[str]:
    """Yield the config loader's errors and warnings for `path`. The loader checks more than the schema does."""
    try:
        yield from list_config_warnings(read_config_file(path))
    except ConfigError as error:
        yield str(error).removeprefix(f"{path}: ")


def _find_file_problems(path: Path, schema: Schema) -> Iterator[str]:
    validator, stored_file = Draft202012Validator(schema), _FILES_BY_PATH.get(schema["x-file"])
    supported_format = schema.get("properties", {}).get("format", {}).get("default")
    data, is_log = path.read_bytes(), path.suffix == ".jsonl"
    for line_number, document in enumerate(data.split(b"\n") if is_log else [data], 1):
        if is_log and not document.strip():
            continue
        prefix = f"line {line_number}: " if is_log else ""
        try:
            if is_log and supported_format:
                document = strip_format_field(path, document, supported_format)
            elif supported_format:
                with suppress(ValueError):  # `_validate_document` gives a better message for invalid JSON
                    check_format_version(path, document, supported_format)
            yield from (prefix + problem for problem in _validate_document(document, validator, stored_file))
        except NewerFormatError as error:
            yield f"{prefix}format {error.found} is newer than this Clawback reads. Upgrade Clawback."
        except ValueError as error:
            yield f"{prefix}{error}"


def _validate_document(document: bytes, validator: Draft202012Validator, stored_file: StoredFile | None) -> list[str]:
    """Return the validation errors of `document`. Prefer JSON Schema errors, which include the JSON path."""
    model_errors = []
    try:
        if isinstance(stored_file, StateFile):
            return stored_file.list_entry_errors(stored_file.decode_state(document))
        if stored_file:
            stored_file.model.model_validate_json(document)
            return []
    except pydantic.ValidationError as error:
        model_errors = [format_validation_error(error)]
    errors = islice(validator.iter_errors(parse_json5(document)), _MAX_PROBLEM_COUNT)
    return [f"{error.json_path}: {redact_line(error.message, 160)}" for error in errors] or model_errors
