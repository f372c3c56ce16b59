from itertools import count, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from clawback.evidence.failures import detect_failure
from clawback.evidence.fixes import find_failures
from tests.support.calls import (
    make_exec_call,
    make_not_found_call,
    make_tool_call,
    make_turn,
)
from tests.support.transcripts import Transcript


def make_failing_turn(**fields):
    return make_turn(make_not_found_call("python a.py"), **fields)


def make_fixing_turn(**fields):
    return make_turn(make_exec_call("python3 a.py"), **fields)


def test_failure_has_turn_and_sender_fields():
    transcript = (
        Transcript(key="agent:main:telegram:group:-5").add_request("Go", owner=False).add_call("web_fetch", {}, "page")
    )
    turns = transcript.add_exec("make", "fatal: no", 2).add_reply().parse_turns()
    (failure,) = find_failures(turns)
    assert (failure.session, failure.turn_id, failure.call_id) == ("s1", turns[0].id, transcript.call_ids[1])
    assert (failure.speaker, failure.sender_name, failure.chat, failure.is_external) == (
        "other",
        "Bob",
        "group",
        True,
    )
    assert (failure.goal, failure.attempt, failure.exit_code) == ("make", "make", 2)
    assert failure.signature == detect_failure(make_exec_call("make", "fatal: no", 2)).signature


@pytest.mark.parametrize(
    ("message", "key", "excerpt"),
    [
        ("429 slow down", "api.rate-limit", "429 slow down"),
        ('529 {"error":{"message":"Overloaded"},"request_id":"req_1"}', "api.overloaded", "529 Overloaded"),
        ("terminated", "api.provider-error", "terminated"),
    ],
)
def test_provider_error_is_failure(message, key, excerpt):
    (failure,) = find_failures(Transcript().add_request("Hi").add_provider_error(message).parse_turns())
    assert (failure.tool, failure.pattern_key, failure.excerpt) == ("provider", key, excerpt)


def test_aborted_model_call_is_not_failure():
    (turn,) = Transcript().add_request("Hi").add_message("assistant", [], stopReason="aborted").parse_turns()
    assert [step.reason for step in turn.steps] == ["aborted"]
    assert list(find_failures([turn])) == []


@pytest.mark.parametrize(("gap_turn_count", "has_fix"), [(0, True), (2, True), (3, False)])
def test_fix_must_be_within_three_turns(gap_turn_count, has_fix):
    (failure,) = find_failures([make_failing_turn(), *(make_turn() for _ in range(gap_turn_count)), make_fixing_turn()])
    assert bool(failure.fix) is has_fix


def test_fix_must_be_in_same_conversation():
    (failure,) = find_failures([make_failing_turn(), make_fixing_turn(conversation="other")])
    assert failure.fix is None


@pytest.mark.parametrize(
    ("turns", "is_clean"),
    [
        ([make_failing_turn(), make_fixing_turn(speaker="cron")], True),
        (
            [
                make_turn(make_tool_call("web_fetch", {})),
                make_failing_turn(),
                make_turn(make_exec_call("python3 a.py"), make_tool_call("web_fetch", {})),
            ],
            True,
        ),
        ([make_failing_turn(speaker="other"), make_fixing_turn()], False),
        ([make_failing_turn(), make_fixing_turn(speaker="other")], False),
        ([make_failing_turn(), make_turn(speaker="other"), make_fixing_turn()], False),
        ([make_turn(make_not_found_call("python a.py"), make_exec_call("curl example.org")), make_fixing_turn()], True),
        ([make_failing_turn(), make_turn(make_tool_call("web_fetch", {}), make_exec_call("python3 a.py"))], True),
        ([make_failing_turn(), make_fixing_turn(speaker="cron", external=True)], False),
    ],
)
def test_external_turn_clears_clean_flag(turns, is_clean):
    (failure,) = find_failures(turns)
    assert failure.fix.clean is is_clean


def test_yields_seen_failure_again_only_with_new_fix():
    assert not list(find_failures([make_failing_turn(seen=True), make_turn()]))
    assert not list(find_failures([make_failing_turn(seen=True), make_fixing_turn(seen=True), make_fixing_turn()]))
    assert [bool(failure.fix) for failure in find_failures([make_failing_turn(seen=True), make_fixing_turn()])] == [
        True
    ]


CALL_BUILDERS = [
    lambda: make_not_found_call("python a.py"),
    lambda: make_not_found_call("jq ."),
    lambda: make_tool_call("edit", {"path": "a.py"}),
    *(
        lambda line=line: make_exec_call(line)
        for line in ("python3 a.py", "brew install jq", "jq .", "curl example.org")
    ),
]


@given(st.lists(st.lists(st.sampled_from(CALL_BUILDERS), max_size=4), max_size=10), st.integers(1, 4))
def test_incremental_search_equals_full_search(builders_by_turn, batch_size):
    turns = [make_turn(*(build_call() for build_call in builders)) for builders in builders_by_turn]
    failures_by_id = {}
    for start_index in range(0, len(turns), batch_size):
        context_turns = [replace(turn, seen=True) for turn in turns[max(start_index - 3, 0) : start_index]]
        failures_by_id |= {
            failure.call_id: failure
            for failure in find_failures(context_turns + turns[start_index : start_index + batch_size])
        }
    assert list(failures_by_id.values()) == list(find_failures(turns))


def test_yields_failures_from_unbounded_input():
    assert len(list(islice(find_failures(make_failing_turn() for _ in count()), 50))) == 50


def test_call_in_same_batch_is_not_fix():
    calls = [make_not_found_call("python a.py"), make_exec_call("python3 a.py")]
    calls[0].batch = calls[1].batch = 1
    assert next(find_failures([make_turn(*calls)])).fix is None
