"""Evaluate the routing cases through `decide_tier` and through `route-proposals`."""

from pathlib import Path

from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row, build_share_row
from tests.support.routing_cases import route_with_function, route_with_program


def run_evaluation(options):
    cases, failure_count = options.read_records("routing-cases.jsonl"), 0
    for case in cases:
        with create_scratch_home() as home:
            tiers = route_with_function(case, Path("clawback.json")), route_with_program(case, home)
        if set(tiers) != {case["expected"]}:
            failure_count += 1
            yield Row(case["id"], f"expected {case['expected']}, got {tiers}", is_detail=True)
    yield build_share_row("cases that pass both ways", len(cases) - failure_count, len(cases), 1)
