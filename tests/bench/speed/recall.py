"""Benchmark the request latency of a warm `recall-lessons` process."""

import random
import re

from clawback.evidence.failures import detect_failure
from clawback.host.feed import Feed
from tests.bench.measurement import create_scratch_home, start_line_server
from tests.bench.results import Row, build_latency_row
from tests.support.lessons import add_lessons, build_evidence
from tests.support.transcripts import Transcript


def build_missing_tool_call(tool_index):
    return f"tool{tool_index} --sync", f"bash: tool{tool_index}: command not found", 127


def populate_store(ctx, vocabulary, lesson_count):
    """Add `lesson_count` lessons with words sampled from `vocabulary`: 50% fixes and 25% preferences."""
    rng = random.Random(1)
    drafts = []
    for lesson_index in range(lesson_count):
        draft = {"text": " ".join(rng.choices(vocabulary, k=24)), "trigger": " ".join(rng.choices(vocabulary, k=5))}
        if lesson_index % 4 == 0:
            draft |= {"kind": "preference", "trigger": "", "keywords": rng.choices(vocabulary, k=8)}
        if lesson_index % 2:
            failure = detect_failure(
                Transcript()
                .add_request("Go")
                .add_exec(*build_missing_tool_call(lesson_index))
                .parse_turns()[0]
                .calls[0]
            )
            draft |= {"signatures": [failure.signature], "source": "fix"}
        drafts.append(draft | {"evidence": [build_evidence(f"call-{lesson_index}", f"session-{lesson_index}")]})
    add_lessons(ctx, *drafts)


def build_requests(turns, lesson_count):
    def build_result_request(tool, args, text, details, is_error):
        result = {"content": [{"type": "text", "text": text}], "details": details}
        return {"event": "tool_result", "tool": tool, "args": args, "result": result, "is_error": is_error}

    calls = [call for turn in turns for call in turn.calls][:1000]
    known_failures = [build_missing_tool_call(tool_index) for tool_index in range(1, min(lesson_count, 1000), 2)]
    return {
        "real requests": [{"event": "prompt", "text": turn.request} for turn in turns],
        "real tool results": [
            build_result_request(call.tool, call.args, call.output, None, call.is_error) for call in calls
        ],
        "known failures": [
            build_result_request("exec", {"command": command}, output, {"exitCode": exit_code}, True)
            for command, output, exit_code in known_failures
        ],
    }


def run_benchmark(options):
    lesson_count = options.scale_count(10_000)
    with create_scratch_home() as home:
        turns = list(Feed(home.create_context(), list(map(str, options.transcript_paths))).iter_turns())
        populate_store(
            home.create_context(),
            re.findall(r"[a-z]{3,12}", " ".join(turn.request[:600] for turn in turns)),
            lesson_count,
        )
        with start_line_server(home, home.build_argv("recall-lessons")) as client:

            def send_request(request_index, request):
                return client.send_request({"session": f"agent:main:chat{request_index % 50}", "owner": True} | request)

            yield Row(
                f"{lesson_count:,} lessons, first answer",
                f"{send_request(0, {'event': 'prompt', 'text': 'hello'})[0]:.0f} ms",
            )
            for name, requests in build_requests(turns, lesson_count).items():
                latencies, answers = zip(*(send_request(*item) for item in enumerate(requests)), strict=True)
                hint_count = sum(bool(answer["lessons"]) for answer in answers)
                is_prompt = requests[0]["event"] == "prompt"
                assert not is_prompt or all(answer["brief"] for answer in answers)
                yield build_latency_row(
                    f"{len(requests):,} {name}, {hint_count} with a hint", latencies, 2 if is_prompt else 5
                )
    yield Row("peak memory", f"{client.cost.megabytes:.0f} MB", "150 MB", client.cost.megabytes <= 150)
