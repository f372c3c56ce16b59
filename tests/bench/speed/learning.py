"""Benchmark `ace-learn` with a model by conversation count, and count the conversations resent after SIGKILL.

Each conversation has a failure with 8 KB of output. The model is a shell script, whose time is included. It logs one
line per call, with the job name of each conversation in the prompt, and returns a lesson for one job in ten.
"""

import time
from collections import Counter
from contextlib import closing

from tests.bench.measurement import create_scratch_home, measure_process, read_output_lines
from tests.bench.results import Row, build_cost_row
from tests.support.transcripts import Transcript, open_database, store_session

MODEL_SCRIPT = r"""
job_names=$(sed -n 's/^\[[0-9]*\] OWNER[^:]*: Run the export \(job[0-9]*\).*/\1/p')
echo $job_names >> "$0"
lessons=
for job in $job_names; do
  fields='"text": "The export '$job' needs its cache '$job'c.", "quote": "Run the export '$job'."'
  case $job in *0) lessons="$lessons${lessons:+, }"'{"kind": "fact", '"$fields}";; esac
done
echo '{"lessons": ['"$lessons]}"
"""


def create_conversations(home, conversation_count, is_single_session):
    log_path = home.root / "calls"
    log_path.touch()
    home.write_config({"model": {"command": ["sh", "-c", MODEL_SCRIPT, str(log_path)], "dailyTokens": 10**9}})
    with closing(open_database(home.state)) as database, database:
        transcript = Transcript()
        for conversation_index in range(conversation_count):
            transcript = (
                transcript.add_reset()
                if is_single_session
                else Transcript(f"s{conversation_index}", start=transcript.now)
            )
            transcript.add_request(f"Run the export job{conversation_index}.").add_exec(
                f"./job{conversation_index}", f"row of {conversation_index}\n" * 700, 3
            )
            transcript.add_exec(
                f"./warm job{conversation_index}c && ./job{conversation_index}", "export done"
            ).add_reply()
            if not is_single_session or conversation_index == conversation_count - 1:
                store_session(database, transcript.session, transcript.key, transcript.encode_lines(), transcript.now)
    return log_path


def run_benchmark(options):
    small_count, large_count = options.scale_count(200), options.scale_count(2000)
    for conversation_count, is_single_session in ((small_count, False), (large_count, False), (large_count, True)):
        with create_scratch_home() as home:
            log_path = create_conversations(home, conversation_count, is_single_session)
            argv = home.build_argv("ace-learn", now=None)
            label = f"{conversation_count:,} conversations{' in one session' * is_single_session}"
            cost = measure_process(home, argv)
            added_count = sum(operation["op"] == "add" for operation in read_output_lines(home))
            sent_count = len(set(log_path.read_text().split()))
            assert sent_count == conversation_count, f"expected {conversation_count} job names, got {sent_count}"
            yield Row(label, f"{cost}; {len(log_path.read_text().splitlines()):,} calls, {added_count} lessons")
            yield build_cost_row(f"{label}, nothing new", measure_process(home, argv))
    with create_scratch_home() as home:
        log_path = create_conversations(home, small_count, is_single_session=False)
        with home.start_program("ace-learn", now=None) as process:
            while len(log_path.read_text().split()) < small_count // 2 and process.poll() is None:
                time.sleep(0.05)
            process.kill()
        home.run_program("ace-learn", now=None)
        send_counts = Counter(log_path.read_text().split())
        yield Row(
            f"kill -9 half-way through {small_count:,}",
            f"{len(send_counts):,} sent, {send_counts.total() - len(send_counts)} repeated",
        )
