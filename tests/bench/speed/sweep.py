"""`sweep-errors`, whole process, against a bare `json.loads` loop and against bare imports.

The input is made from the data directory's transcripts. Each copy has unique ids and times, and a unique word in
every command and error text, so that no cache helps and nearly every failure has a new signature. Each round runs the
baseline and then the program; a ratio is the median over the rounds.
"""

import json
import re
import shutil
import statistics
import sys
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import count

from tests.bench.measurement import create_scratch_home, measure_process
from tests.bench.results import Row
from tests.support.transcripts import START, Transcript, open_database, store_session

MEGABYTES, MAX_MEMORY_MEGABYTES = 200, 100
JSON_LOADS_SCRIPT = """
import json, sys
for path in sys.argv[1:]:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
"""
IMPORT_SCRIPT = "import click, portalocker; from pydantic import BaseModel"
WORD_PLACEHOLDER, DAY_PLACEHOLDER = "@@word@@", "@@day@@"


def build_template(path):
    """Return the transcript at `path` as JSONL, with placeholders for the values that differ between copies."""
    events = [json.loads(line[line.index("{") :]) for line in path.read_text().split("\n") if "{" in line]
    for event in events:
        message = event.get("message", {})
        event["timestamp"] = DAY_PLACEHOLDER + event.get("timestamp", START.isoformat())[10:]
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        for record in (event, message, *blocks):
            record.update(
                {key: f"{record[key]}{WORD_PLACEHOLDER}" for key in ("id", "parentId", "toolCallId") if record.get(key)}
            )
        for block in blocks:
            if isinstance(command := block.get("arguments", {}).get("command"), str):
                block["arguments"]["command"] = f"JOB={WORD_PLACEHOLDER} {command}"
            if "text" in block and (message.get("isError") or message.get("details", {}).get("exitCode")):
                block["text"] = re.sub(
                    r"(?m)^(?!.*(?i:exit\w* (with )?code)).*\w.*$", rf"\g<0> {WORD_PLACEHOLDER}", block["text"]
                )
    return "".join(json.dumps(event, ensure_ascii=False, separators=(",", ":")) + "\n" for event in events).encode()


def generate_copies(options, megabytes):
    """Yield (session id, JSONL) until the total size reaches `megabytes`."""
    templates = [build_template(path) for path in options.transcript_paths]
    total_bytes = 0
    for copy_index in count():
        unique_word = "zu" + "".join("ghklmnprst"[int(digit)] + "o" for digit in str(copy_index))
        day = f"{START - timedelta(days=400 - copy_index):%Y-%m-%d}"
        for template_index, template in enumerate(templates):
            content = template.replace(WORD_PLACEHOLDER.encode(), unique_word.encode()).replace(
                DAY_PLACEHOLDER.encode(), day.encode()
            )
            yield f"{unique_word}-{template_index}", content
            if (total_bytes := total_bytes + len(content)) >= megabytes * 10**6:
                return


def write_files(home, options, megabytes):
    directory = home.state / "agents" / "main" / "sessions"
    directory.mkdir(parents=True)
    for session, text in generate_copies(options, megabytes):
        (directory / f"{session}.jsonl").write_bytes(text)
    return sorted(directory.iterdir())


def measure_sweep(home, *files, has_error_log=False, resets_workspace=True, uses_pipe=False):
    if resets_workspace:
        shutil.rmtree(home.workspace)
        (home.workspace / (".learnings" if has_error_log else "")).mkdir(parents=True)
    if uses_pipe:
        return measure_process(home, ["sh", "-c", 'cat "$0" | "$@"', *files, *home.build_argv("sweep-errors", "-")])
    return measure_process(home, home.build_argv("sweep-errors", *files))


def build_ratio_row(label, baselines, costs, max_ratio=None):
    pairs = list(zip(baselines, costs, strict=True))
    wall_ratio, cpu_ratio = (
        statistics.median(
            measured_cost[field_index] / baseline_cost[field_index] for baseline_cost, measured_cost in pairs
        )
        for field_index in (0, 1)
    )
    median_seconds, peak_megabytes = (
        statistics.median(cost.wall for cost in costs),
        max(cost.megabytes for cost in costs),
    )
    value = f"{wall_ratio:.2f}× wall, {cpu_ratio:.2f}× CPU; {median_seconds:.2f} s, {peak_megabytes:.0f} MB"
    if max_ratio is None:
        return Row(label, value)
    return Row(
        label,
        value,
        f"{max_ratio:g}×, {MAX_MEMORY_MEGABYTES} MB",
        wall_ratio <= max_ratio and peak_megabytes <= MAX_MEMORY_MEGABYTES,
    )


def measure_throughput(options):
    with create_scratch_home() as home, create_scratch_home() as sqlite_home:
        files = write_files(home, options, options.scale_count(MEGABYTES))
        multi_session_path, single_session_path = home.root / "joined.jsonl", home.root / "one-session.jsonl"
        with (
            multi_session_path.open("wb") as multi_session_file,
            single_session_path.open("wb") as single_session_file,
            closing(open_database(sqlite_home.state)) as database,
            database,
        ):
            for path in files:
                lines = path.read_bytes().splitlines(keepends=True)
                multi_session_file.writelines(lines)
                single_session_file.writelines(lines[path != files[0] :])
                store_session(database, path.stem, f"agent:main:{path.stem}", lines)
        input_variants = {
            f"{len(files):,} files": (partial(measure_sweep, home, *files), 1),
            "one file, many sessions": (partial(measure_sweep, home, multi_session_path), 1),
            "one file, one session": (partial(measure_sweep, home, single_session_path), 1),
            "a pipe": (partial(measure_sweep, home, multi_session_path, uses_pipe=True), 1),
            "JSONL store": (partial(measure_sweep, home), 1),
            "SQLite store": (partial(measure_sweep, sqlite_home), None),
        }
        for name, (measure_variant, max_ratio) in input_variants.items():
            measure_baseline = partial(measure_process, home, [sys.executable, "-c", JSON_LOADS_SCRIPT, *files])
            baselines, costs_without_log, costs_with_log = zip(
                *(
                    (measure_baseline(), measure_variant(), measure_variant(has_error_log=True))
                    for _ in range(options.round_count)
                ),
                strict=True,
            )
            yield build_ratio_row(
                f"{options.scale_count(MEGABYTES)} MB, {name}, no log", baselines, costs_without_log, max_ratio
            )
            yield build_ratio_row(
                f"{options.scale_count(MEGABYTES)} MB, {name}, with log", baselines, costs_with_log, max_ratio
            )


def measure_scaling(options):
    """Compare the sweep time at 1x and 10x the input size. Requires 2.2 GB of disk space."""
    with create_scratch_home() as small_home, create_scratch_home() as large_home:
        write_files(small_home, options, options.scale_count(MEGABYTES))
        write_files(large_home, options, 10 * options.scale_count(MEGABYTES))
        yield build_ratio_row(
            "ten times the input",
            [measure_sweep(small_home, has_error_log=True)],
            [measure_sweep(large_home, has_error_log=True)],
            11,
        )


def measure_idle_run(options):
    with create_scratch_home() as jsonl_home, create_scratch_home() as sqlite_home:
        with closing(open_database(sqlite_home.state)) as database, database:
            for session_index in range(session_count := options.scale_count(5000)):
                transcript = Transcript(f"s{session_index}", f"agent:main:chat{session_index}").add_request("Build it.")
                transcript.add_exec("make", "No rule", exit=2).add_reply().write_jsonl(jsonl_home.state)
                store_session(database, transcript.session, transcript.key, transcript.encode_lines())
        for name, home in (("JSONL", jsonl_home), ("SQLite", sqlite_home)):
            measure_sweep(home, has_error_log=True)
            measure_imports = partial(measure_process, home, [sys.executable, "-c", IMPORT_SCRIPT])
            pairs = [
                (measure_imports(), measure_sweep(home, resets_workspace=False)) for _ in range(3 * options.round_count)
            ]
            yield build_ratio_row(
                f"{session_count:,} conversations, nothing new, {name}", *zip(*pairs, strict=True), 1.5
            )
