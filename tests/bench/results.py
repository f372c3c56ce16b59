"""The options of a benchmark or evaluation, and the result rows that it yields."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

_VERDICTS = {None: "", True: "yes", False: "NO"}


@dataclass(frozen=True)
class BenchmarkOptions:
    data_directory: Path
    round_count: int = 3
    scale: float = 1
    ace_python: str | None = None
    baselines: tuple[Path, ...] = ()

    def scale_count(self, count):
        return max(1, round(count * self.scale))

    @property
    def transcript_paths(self):
        return sorted((self.data_directory / "transcripts").rglob("*.jsonl"))

    def read_records(self, relative_path):
        with (self.data_directory / relative_path).open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]


@dataclass(frozen=True)
class Row:
    label: str
    value: object
    target: str = ""
    meets_target: bool | None = None
    is_detail: bool = False


def build_cost_row(label, cost, max_seconds=None):
    """`max_seconds` is a target for the wall time."""
    return Row(label, cost, f"{max_seconds:g} s", cost.wall <= max_seconds) if max_seconds else Row(label, cost)


def get_p95(values):
    return statistics.quantiles(values, n=20)[-1]


def build_latency_row(label, milliseconds, max_p95=None):
    p95 = get_p95(milliseconds)
    value = f"median {statistics.median(milliseconds):.2f} ms, p95 {p95:.2f} ms"
    return Row(label, value, f"p95 {max_p95} ms", p95 <= max_p95) if max_p95 else Row(label, value)


def build_share_row(label, count, total, min_share=None):
    share = count / max(total, 1)
    value = f"{share:.3f} ({count:,} of {total:,})"
    return Row(label, value, f"{min_share:g} or more", share >= min_share) if min_share else Row(label, value)


def format_text_row(row):
    return f"  {row.label:<56} {row.value!s:<64} {row.target:<14} {_VERDICTS[row.meets_target]}".rstrip()


def format_markdown_row(row):
    cells = (" ".join(str(cell).split()).replace("|", r"\|") for cell in (row.label, row.value, row.target))
    return f"| {' | '.join(cells)} | {_VERDICTS[row.meets_target]} |"
