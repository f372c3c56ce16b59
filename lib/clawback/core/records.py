"""The base classes of stored models: versioned documents, processed keys, and the entries of user-edited lists."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    RootModel,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, to_json

from clawback.core.errors import ClawbackError
from clawback.text.dates import convert_to_utc, parse_date
from clawback.text.strings import normalize_text
lazy from clawback.text.redaction import redact_line

RETAINED_KEY_COUNT = 5000
EVICTION_BATCH_SIZE = 500
LEADING_FORMAT_FIELD = re.compile(rb'\{\s*"format"\s*:\s*(\d{1,9})\s*,?')
_ENTRY_NAME_FIELDS = ("name", "description", "text", "title", "action_class", "id")
_MIN_EPOCH_SECONDS = 10**9  # A smaller number, such as 20270131, is parsed as a date.


def normalize_name(value: Any) -> Any:
    """Apply `normalize_text` to a string. Return any other `value` unchanged, for pydantic to validate."""
    return normalize_text(value) if isinstance(value, str) else value


def _parse_lenient_time(value: Any) -> Any:
    if not (isinstance(value, str) or (isinstance(value, int | float) and value < _MIN_EPOCH_SECONDS)):
        return value
    if timestamp := parse_date(str(value)):
        return timestamp
    raise PydanticCustomError("time", "Input should be one clear time, such as 2027-01-31T09:00:00Z")


Time = Annotated[datetime, AfterValidator(convert_to_utc)]
LenientTime = Annotated[Time, BeforeValidator(_parse_lenient_time)]
CaseFolded = BeforeValidator(normalize_name)


class Record(BaseModel):
    # Validators are built on first use, to reduce import time.
    model_config = ConfigDict(defer_build=True)


def format_validation_error(error: ValidationError) -> str:
    """Return the path and message of the first three errors, without input values, which may be private."""
    return "; ".join(
        f"{'.'.join(map(str, details['loc']))}: {details['msg']}" if details["loc"] else details["msg"]
        for details in error.errors()[:3]
    )


class Document(Record):
    """The root of a state file. Increment the default of `format` when older releases can no longer read the file."""

    format: int = 1


class NewerFormatError(ClawbackError):
    """The file's format version exceeds the maximum that this release supports."""

    def __init__(self, path: Path, version: int, max_version: int) -> None:
        super().__init__(
            f"{path} has format {version}, and this Clawback reads up to format {max_version}. It was left untouched. "
            "Upgrade Clawback to use it."
        )
        self.found = version


def get_format_version(model: type[BaseModel]) -> int:
    """Return the version that `model` writes, which is 1 unless it is a `Document`."""
    return int(model.model_fields["format"].default) if issubclass(model, Document) else 1


def check_format_version(path: Path, data: bytes, max_version: int) -> None:
    """Raise NewerFormatError if the `format` of the JSON object `data` exceeds `max_version`."""
    # Clawback writes this field first, so a large file is not parsed twice.
    match = LEADING_FORMAT_FIELD.match(data)
    version = int(match[1]) if match else Document.model_validate_json(data).format
    if version > max_version:
        raise NewerFormatError(path, version, max_version)


class ProcessedKeys(Record):
    """The inputs that a program has processed: recent ones by key, and evicted ones by a watermark."""

    # Embed it in a Document: `processed: ProcessedKeys = Field(default_factory=ProcessedKeys)`.
    # `at` is the timestamp of the input, which is the same on every run. It is never the current time.

    keys: dict[str, Time] = Field({}, description="The timestamp of each processed input, by its key.")
    watermark: Time | None = Field(None, description="Every input at or before this time counts as processed.")

    @classmethod
    def migrate_document(cls, document: Any, field: str) -> Any:
        """Convert a format 1 `document`, whose `field` maps each key to its processing time, to format 2.

        No input is later than its processing time, so the watermark still covers an evicted key.
        """
        if not isinstance(document, dict) or field not in document:
            return document
        other_fields = {name: value for name, value in document.items() if name != field}
        return other_fields | {"format": 2, "processed": {"keys": document[field]}}

    def is_processed(self, key: str, at: datetime) -> bool:
        return key in self.keys or (self.watermark is not None and at <= self.watermark)

    def mark_processed(self, key: str, at: datetime) -> None:
        """Record `key` with the input timestamp `at`.

        Process a backlog larger than `RETAINED_KEY_COUNT` oldest first: the watermark covers all older inputs.
        """
        is_new = key not in self.keys
        self.keys[key] = max(at, self.keys.get(key, at))
        if is_new and len(self.keys) > RETAINED_KEY_COUNT and len(self.keys) % EVICTION_BATCH_SIZE == 0:
            self._evict_oldest_keys()

    def _evict_oldest_keys(self) -> None:
        """Evict the keys beyond `RETAINED_KEY_COUNT`, and advance the watermark.

        Keys with equal timestamps are evicted together, so the watermark stays below every retained timestamp.
        """
        timestamps = sorted(self.keys.values())
        cutoff_time = timestamps[-RETAINED_KEY_COUNT]
        if evicted_timestamps := [timestamp for timestamp in timestamps if timestamp < cutoff_time]:
            self.watermark = max(evicted_timestamps[-1], self.watermark or evicted_timestamps[-1])
            self.keys = {key: timestamp for key, timestamp in self.keys.items() if timestamp >= cutoff_time}


class EditedRecord(Record):
    """A user-edited object. Unknown fields are preserved, and field names are matched ignoring case.

    A null, or an empty string in a field of another type, counts as a missing field.
    """

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known_fields, values = cls.model_fields, {}
        for key, value in data.items():
            name = normalize_name(key) if key not in known_fields and normalize_name(key) not in data else key
            if name not in known_fields:
                values[key] = value
            elif value is not None and (value != "" or known_fields[name].annotation is str):
                values[name] = value
        return values

    @model_serializer(mode="wrap")
    def _omit_null_fields(self, serialize: SerializerFunctionWrapHandler) -> Any:
        known_fields = type(self).model_fields
        return {key: value for key, value in serialize(self).items() if value is not None or key not in known_fields}


class MetricReading(EditedRecord):
    at: LenientTime
    value: float


class EditedList[E: BaseModel](RootModel[list[E]]):
    """A user-edited JSON array, whose valid entries are in `root`.

    An invalid entry is reported and written back unchanged at its index. An empty one is dropped.
    """

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    root: list[E] = []
    _invalid_entries: dict[int, tuple[Any, list[ErrorDetails]]] = PrivateAttr({})

    @property
    def has_invalid_entries(self) -> bool:
        return bool(self._invalid_entries)

    @property
    def entry_errors(self) -> list[str]:
        """One error message per invalid entry, for delivery to the owner's chat."""
        return [
            f"entry {index + 1}{_format_entry_name(entry)} is invalid and was skipped. "
            + " ".join(map(_format_field_error, errors[:3]))
            for index, (entry, errors) in self._invalid_entries.items()
        ]

    @model_validator(mode="wrap")
    @classmethod
    def _validate_entries(cls, entries: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(entries, list):
            return validate(entries)
        errors: dict[int, list[ErrorDetails]] = {}
        try:
            return validate(entries)
        except ValidationError as error:
            if not any(isinstance(entry, dict) or _is_empty_entry(entry) for entry in entries):
                raise  # An array without objects does not match this file format.
            for error_details in error.errors(include_url=False):
                errors.setdefault(int(error_details["loc"][0]), []).append(error_details)
        edited_list = validate([entry for index, entry in enumerate(entries) if index not in errors])
        edited_list._invalid_entries = {
            index: (entries[index], errors[index]) for index in errors if not _is_empty_entry(entries[index])
        }
        to_json([entries[index] for index in errors])  # An entry that cannot be written back invalidates the file.
        return edited_list

    @model_serializer(mode="wrap")
    def _serialize_entries(self, serialize: SerializerFunctionWrapHandler) -> Any:
        entries = serialize(self)
        for index, (entry, _) in self._invalid_entries.items():
            entries.insert(index, entry)
        return entries


def _is_empty_entry(entry: Any) -> bool:
    return all(value in (None, "", [], {}) for value in (entry.values() if isinstance(entry, dict) else [entry]))


def _format_entry_name(entry: Any) -> str:
    names = [entry[field] for field in _ENTRY_NAME_FIELDS if entry.get(field)] if isinstance(entry, dict) else []
    return f" ({_quote_value(names[0])})" if names else ""


def _format_field_error(error: ErrorDetails) -> str:
    field = ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"][1:])
    if error["type"] == "missing":
        return f"It has no {field}."
    expectation = (
        "should be an object in braces" if error["type"] == "model_type" else error["msg"].removeprefix("Input ")
    )
    return f"{f'Its {field}' if field else 'The value'} {_quote_value(error['input'])} {expectation}."


def _quote_value(value: Any) -> str:
    return repr(redact_line(str(value), 60))
