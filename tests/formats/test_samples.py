"""The current code reads a sample of every format that a release has stored. Never edit a sample to pass a test."""

import json
import re
import shutil

import pytest

from clawback.core.logs import LogFile
from tests.support.format_samples import (
    DECLARED_FILES,
    SAMPLES_DIRECTORY,
    find_declaration,
    get_declared_format,
    list_lost_paths,
    list_samples,
)

DECLARED_SAMPLES = {path: name for path, name in list_samples().items() if find_declaration(name)}
OBSOLETE_FIELDS = (".private", ".names")  # Format 1 used them to decide what is published.
# By file name: the format 1 field that is a `ProcessedKeys` in format 2.
PROCESSED_KEY_FIELDS = {
    "routed.json": "passes",
    "thinking.json": "marks",
    "feedback.json": "remarks",
    "dreams.json": "read",
}


def rename_migrated_fields(file_name, document):
    """Move the fields of a format 1 `document` to their format 2 location."""
    if file_name in PROCESSED_KEY_FIELDS and document["format"] == 1:
        document.update(format=2, processed={"keys": document.pop(PROCESSED_KEY_FIELDS[file_name])})
        if file_name == "feedback.json":
            document["processed"]["watermark"] = document.pop("through")
    elif file_name == "gate-rules.json":
        document["format"] = 2
    elif "sessions" in document:
        document.pop("settled", None)  # A cursor's cache, which is now an idle record.


@pytest.mark.parametrize("pattern", DECLARED_FILES)
def test_declared_file_has_sample_of_current_format(pattern):
    samples = list((SAMPLES_DIRECTORY / f"format-{get_declared_format(DECLARED_FILES[pattern])}").glob(pattern))
    assert samples, "Make `generate_history` write the file, and run `python -m tests.formats.add_samples`."


def test_private_files_start_with_format_version():
    paths = [path for path, name in DECLARED_SAMPLES.items() if {".clawback", "clawback"} & {*name.parts}]
    assert paths
    assert [path for path in paths if not path.read_text().startswith('{"format":')] == []


def test_every_json_sample_has_declaration():
    json_names = {name for name in list_samples().values() if name.suffix in (".json", ".jsonl")}
    assert {name.name for name in json_names - {*DECLARED_SAMPLES.values()}} == {
        "clawback.json",
        "ace_skillbook.json",
        "episodes.jsonl",  # digests of the prompts that format 1 sent, and no user data
    }


@pytest.mark.parametrize("sample", DECLARED_SAMPLES, ids=lambda path: str(path.relative_to(SAMPLES_DIRECTORY)))
def test_reads_sample_without_data_loss(home, ctx, capsys, sample):
    (path := home.state / DECLARED_SAMPLES[sample]).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(sample, path)
    file = find_declaration(DECLARED_SAMPLES[sample]).bind_path(path)
    is_log, data = isinstance(file, LogFile), sample.read_bytes()
    stored_records = [json.loads(text) for text in (data.splitlines() if is_log else [data])]
    rename_migrated_fields(sample.name, stored_records[0])
    models = file.read_records(ctx) if is_log else [file.read_state(ctx)]
    loaded_records = [model.model_dump(mode="json", by_alias=True) for model in models]
    if is_log and file.format:
        directory_format = int(sample.relative_to(SAMPLES_DIRECTORY).parts[0].removeprefix("format-"))
        assert {record.pop("format") for record in stored_records} == {directory_format}
    lost_paths = list_lost_paths(stored_records, loaded_records)
    assert [json_path for json_path in lost_paths if not json_path.endswith(OBSOLETE_FIELDS)] == []
    assert (capsys.readouterr().err, path.read_bytes()) == ("", data)


def test_samples_contain_only_anonymous_paths():
    paths = {path for sample in list_samples() for path in re.findall(r"(?<![\w.~>*])/\w+/\w+", sample.read_text())}
    assert "/home/user" in paths
    assert [path for path in paths if not path.startswith(("/home/user", "/bin/", "/usr/bin"))] == []
