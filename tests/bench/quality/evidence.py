"""Evaluate `sweep-errors` against labelled tool results."""

from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row, build_share_row


def sweep_transcript(transcript):
    """Return the failed tool calls that `sweep-errors` reports, by call id. Provider errors have no labels."""
    with create_scratch_home() as home:
        return {
            row["call_id"]: row
            for row in home.run_program("sweep-errors", transcript).lines
            if row["tool"] != "provider"
        }


def run_evaluation(options):
    labels = {(row["file"], row["call_id"]): row for row in options.read_records("labels/failures.jsonl")}
    rows_by_key = {
        (path.relative_to(options.data_directory / "transcripts").as_posix(), call_id): row
        for path in options.transcript_paths
        for call_id, row in sweep_transcript(path).items()
    }
    reported_keys = {key for key in rows_by_key if labels.get(key, {}).get("label") != "unknown"}
    failure_keys = {key for key, row in labels.items() if row["label"] == "failure"}
    reusable_keys = {key for key in failure_keys if labels[key].get("reusable")}
    fixed_keys = {key for key in reported_keys if rows_by_key[key]["fix_call_id"]}
    correct_fix_keys = {
        key
        for key in fixed_keys & failure_keys
        if rows_by_key[key]["fix_call_id"] in [labels[key].get("fix_call_id"), *labels[key].get("also", [])]
    }
    true_positives = reported_keys & failure_keys
    yield build_share_row("failures: precision", len(true_positives), len(reported_keys), 0.95)
    yield build_share_row("failures: recall", len(true_positives), len(failure_keys), 0.95)
    yield build_share_row("fixes: precision", len(correct_fix_keys), len(fixed_keys), 0.85)
    yield build_share_row("fixes: recall", len(correct_fix_keys & reusable_keys), len(reusable_keys), 0.5)
    keys_by_error_type = {
        "not a failure": reported_keys - failure_keys,
        "missed failure": failure_keys - reported_keys,
        "wrong fix": fixed_keys - correct_fix_keys,
        "missed fix": reusable_keys - fixed_keys,
    }
    for label, keys in keys_by_error_type.items():
        for key in sorted(keys):
            yield Row(f"{label}: {' '.join(key)}", rows_by_key.get(key, {}).get("excerpt", ""), is_detail=True)
