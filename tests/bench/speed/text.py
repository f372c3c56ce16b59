"""The shared text functions, in CPU time."""

import json
import random
from collections import deque
from contextlib import suppress
from pathlib import Path

from clawback.evidence.authorship import extract_authored_text
from clawback.gate.plain_language import is_correction, list_plain_instructions
from clawback.text.markdown import escape_inline, format_code_block, replace_block
from clawback.text.privacy import find_private_values
from clawback.text.redaction import redact_text
from clawback.text.similarity import SimilarityIndex, is_near_duplicate
from tests.bench.measurement import measure_cpu_seconds
from tests.bench.results import Row

REPEATED_UNITS = (
    *"a1 \n\\`\"'<[(/.@:-?#é不“",
    *(
        "token=",
        "token=a(",
        'token="',
        "token",
        "password: a ",
        "password is ",
        "--token ",
        "://a:",
        "?a&",
        "eyJ",
        "a.",
    ),
    *(
        "curl -u ",
        "mysql -",
        "cookie:a=",
        "bearer ",
        "a@",
        "1 ",
        "/a",
        "](",
        "<a>\n",
        "<!--",
        "you ",
        "no, ",
        "a1-",
        "\\n",
    ),
    *("-----BEGIN PRIVATE" + " KEY-----", "-----END PRIVATE" + " KEY-----", "sk-", "S\n", "a to ", "i said: ", "${a}"),
)
FUNCTIONS = {
    "redact": redact_text,
    "private_values": lambda text: find_private_values(text, Path("/w")),
    "says_the_same": lambda text: is_near_duplicate(text, text + " not"),
    "markdown": lambda text: (escape_inline(text), format_code_block(text), replace_block(text, "S", "E", text)),
    "corrections": lambda text: (extract_authored_text(text), is_correction(text), list_plain_instructions(text)),
}


def measure_calls(function, inputs):
    return measure_cpu_seconds(deque, map(function, inputs), 0)


def iter_message_texts(options):
    for path in options.transcript_paths:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):
                content = json.loads(line).get("message", {}).get("content")
                yield from (block["text"] for block in content or [] if isinstance(block, dict) and "text" in block)


def generate_corpora(text_count):
    rng = random.Random(1)
    vocabulary = ["".join(rng.choices("bcdfghklmnprtaou", k=7)) for _ in range(5000)]
    for name, words in (("5,000 words", vocabulary), ("50 words", vocabulary[:50])):
        yield name, [" ".join(rng.sample(words, 7)) for _ in range(text_count)]
    yield (
        "numbered template",
        [f"Check why job {job_number} of the billing service is slow" for job_number in range(text_count)],
    )
    yield (
        "worded template",
        [f"Check why the {rng.choice(vocabulary)} billing service is slow" for _ in range(text_count)],
    )


def match_and_index_texts(texts):
    index = SimilarityIndex()
    for key, text in enumerate(texts):
        index.find_matches(text, limit=1)
        index.add_text(key, text)


def run_benchmark(options):
    texts = list(iter_message_texts(options))
    min_seconds = min(measure_calls(redact_text, texts) for _ in range(options.round_count))
    yield Row("redact, transcripts", f"{sum(len(text.encode()) for text in texts) / min_seconds / 1e6:.0f} MB/s")
    line = "Command exited with code 1: no such file or directory"
    yield Row("redact, a short line", f"{measure_calls(redact_text, [line] * 10_000) * 100:.1f} µs")
    for name, corpus in generate_corpora(options.scale_count(10_000)):
        yield Row(
            f"SimilarityIndex, {len(corpus):,} texts, {name}",
            f"{measure_cpu_seconds(match_and_index_texts, corpus):.2f} s CPU",
        )


def measure_worst_cases(options):
    """Time each function on 1 MB of its slowest repeated unit. Linear scaling gives 4x the time for 250 KB."""
    char_count = options.scale_count(10**6)
    for name, function in FUNCTIONS.items():
        quarter_size_seconds, unit = max(
            (measure_calls(function, [unit * (char_count // 4 // len(unit))]), unit) for unit in REPEATED_UNITS
        )
        full_size_seconds = measure_calls(function, [unit * (char_count // len(unit))])
        yield Row(
            f"{name}, slowest on {unit!r}",
            f"{full_size_seconds:.2f} s CPU, {full_size_seconds / quarter_size_seconds:.1f}× a quarter of the input",
        )
