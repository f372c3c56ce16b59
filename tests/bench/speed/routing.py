"""Benchmark `route-proposals` on unprocessed proposals, and `think-pass` on unread turns."""

from tests.bench.measurement import create_scratch_home, measure_process, read_output_lines
from tests.bench.results import build_cost_row, build_share_row
from tests.bench.speed.history import MODEL_COMMAND, TextGenerator, build_random_proposal, generate_passes
from tests.support.home import NOW
from tests.support.initiative import append_passes, offset_now, write_trust_profile
from tests.support.transcripts import Transcript
from tests.support.workspace import list_events


def build_template_proposal(_generate_text, proposal_index):
    return "action", {
        "text": f"Close stale github issue {proposal_index}",
        "rationale": "It is idle.",
        "reversible": True,
    }


def run_benchmark(options):
    proposal_count, generate_text = options.scale_count(10_000), TextGenerator(3)
    for name, build_proposal, pass_size in (
        ("mixed proposals", build_random_proposal, 10),
        ("acts, one a pass", build_template_proposal, 1),
    ):
        with create_scratch_home() as home:
            write_trust_profile(home)
            append_passes(home, *generate_passes(generate_text, proposal_count, pass_size, NOW, NOW, build_proposal))
            yield build_cost_row(
                f"{proposal_count:,} {name}", measure_process(home, home.build_argv("route-proposals")), max_seconds=2
            )
            logged_ids = {
                event.get_field("proposal_id") for event in list_events(home, "item_queued", "item_suppressed")
            }
            yield build_share_row(
                "of those, printed and logged",
                len(logged_ids & {line["id"] for line in read_output_lines(home)}),
                proposal_count,
                1,
            )
    with create_scratch_home() as home:
        home.write_config({"model": {"command": MODEL_COMMAND}})
        turn_count = options.scale_count(5000)
        transcript = Transcript(start=offset_now(seconds=-5 * turn_count))
        for _ in range(turn_count):
            transcript.add_request(generate_text(15)).add_exec("make", generate_text(150)).add_reply(generate_text(20))
        transcript.write_sqlite(home.state)
        yield build_cost_row(
            f"think-pass with its reading, {turn_count:,} turns", measure_process(home, home.build_argv("think-pass"))
        )
