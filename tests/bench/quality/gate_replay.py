"""Replay real transcripts through the gate with default settings. `claims.py` evaluates the selected turns."""

from collections import Counter
from unittest.mock import patch

import msgspec

from clawback.gate.service import Gate
from clawback.gate.store import BACKLOG
from clawback.host.feed import Feed
from clawback.interface.line_server import HookRequest
from tests.bench.measurement import create_scratch_home
from tests.bench.results import Row


def list_requests(turn):
    requests = [{"event": "user_message", "text": turn.request}]
    for call in turn.calls:
        fields = {"call_id": call.id, "tool": call.tool, "args": call.args}
        requests.append({"event": "tool_call", **fields})
        if call.has_result:
            result = {"content": call.output, "details": msgspec.to_builtins(call.details)}
            requests.append({"event": "tool_result", "result": result, "is_error": call.is_error, **fields})
    requests.append({"event": "finalize", "text": turn.answer, "can_revise": True})
    context = {"session": f"agent:main:{turn.session}", "owner": turn.speaker == "owner", "run": turn.id}
    return [msgspec.convert(context | request, HookRequest) for request in requests]


def read_turns(paths):
    with create_scratch_home() as home:
        return list(Feed(home.create_context(), list(map(str, paths))).iter_turns())


def replay_turns(turns):
    """Return each request with its answer, and the queued claim jobs."""
    exchanges, claim_jobs = [], []
    with create_scratch_home() as home, patch("clawback.gate.service.is_model_available", return_value=True):
        # Rules are not under test, and would block calls whose results the transcript has.
        home.write_config({"gate": {"learnRules": False}})
        gate = Gate(ctx := home.create_context())
        for turn in turns:
            for request in list_requests(turn):
                exchanges.append((request, gate.handle_request(request)))
                gate.run_deferred_work()
            with BACKLOG.edit_state(ctx) as backlog:
                claim_jobs += [job for job in backlog.jobs if job.kind == "claim"]
                backlog.jobs = []
        gate.sync_state()
    return exchanges, claim_jobs


def run_evaluation(options):
    turns = read_turns(options.transcript_paths)
    exchanges, claim_jobs = replay_turns(turns)
    counts = Counter((request.event, answer["action"]) for request, answer in exchanges)
    changed_count = counts["finalize", "revise"] + counts["finalize", "steer"] + counts["user_message", "steer"]
    yield Row("turns, calls", f"{len(turns):,}, {sum(len(turn.calls) for turn in turns):,}")
    yield Row("replies held back or changed, and templates", changed_count, "0", not changed_count)
    yield Row("loop steers", counts["tool_result", "steer"])
    yield Row("loop stops", counts["tool_call", "block"])
    yield Row("turns selected for a claim check", len(claim_jobs))
    yield Row("characters of evidence in those", sum(len(job.text) + len(job.evidence) for job in claim_jobs))
    for request, answer in exchanges:
        if answer["action"] != "pass":
            yield Row(f"{answer['action']} {request.call_id}", f"{request.tool} {request.args!s:.200}", is_detail=True)
