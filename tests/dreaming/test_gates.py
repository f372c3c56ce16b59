from datetime import timedelta

import pytest

from clawback.config.schema import DreamingConfig, ShadowValidation
from clawback.dreaming.gates import CandidateGates, SteeringRules, validate_shadow_runs
from clawback.dreaming.snapshot import LessonSnapshot, get_conflict_score
from clawback.dreaming.store import (
    Candidate,
    DreamRun,
    DreamState,
    EvidenceSummary,
)
from clawback.lessons.lesson import Draft
from clawback.lessons.store import LessonStore
from tests.support.dreaming import (
    build_runs,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons, build_evidence

PORT = {"entity": "staging", "key": "port"}
LESSONS = [
    {"text": "Deploy the gateway with docker compose."},
    {"text": "Keep the backups on the blue volume.", "verified": True},
    {"text": "Rotate the nginx logs weekly.", "pinned": True},
    {"text": "Staging listens on port 8080.", "value": "8080", **PORT},
    {"text": "Staging listens on port 9090.", "value": "9090", **PORT},
]
UNPROTECTED_ID, VERIFIED_ID, PINNED_ID, CONTESTED_ID, _ = (f"strategy-0000{number}" for number in range(1, 6))


def build_addition(
    text="Lint the helm chart with kubeconform.", scope="agent", sessions="ab", agents=("main",), **fields
):
    is_clean, timestamp = fields.pop("clean", True), fields.pop("at", NOW)
    evidence = tuple(
        build_evidence(f"{session}-{agent}", session, timestamp, agent=agent, clean=is_clean)
        for session in sessions
        for agent in agents
    )
    payload = Draft(text=text, scope=scope, evidence=evidence, **fields)
    return Candidate(
        stage="distill", op="add", scope=scope, payload=payload, evidence=EvidenceSummary.from_evidence(evidence)
    )


def build_deletion(lesson_id, stage="ageing", has_hash=True):
    hashes = {lesson_id: "hash"} if has_hash else {}
    return Candidate(stage=stage, op="delete", scope="agent", retires=[lesson_id], needs_support=False, pre_hash=hashes)


@pytest.fixture
def get_reasons(ctx):
    add_lessons(ctx, *LESSONS)

    def check_candidates(*candidates, runs=(), **overrides):
        settings = DreamingConfig.model_validate({"permissionBoundary": {"targetScope": "global"}} | overrides)
        steering = SteeringRules.from_config(settings.steering, settings.steering.profile)
        CandidateGates(settings, steering, LessonSnapshot(LessonStore(ctx).load_changes()), runs).check_candidates(
            candidates
        )
        assert [candidate.passed for candidate in candidates] == [not candidate.reason for candidate in candidates]
        return [candidate.reason for candidate in candidates]

    return check_candidates


TWO_AGENTS = ("main", "ops")
NO_CONTRADICTION_GATE = {"autoPromote": {"blockOnContradictionWorsening": False}}
SINGLE_TENANT = {"prevalence": {"personalSingleTenant": True}}
CASES = [
    (build_addition(), {}, ""),
    (build_addition(clean=False), {}, "missing_provenance"),
    (build_addition(clean=False), {"autoPromote": {"requireProvenance": False}}, "prevalence_insufficient_sessions"),
    (build_deletion(VERIFIED_ID), {}, "contradiction_worsens:retires_verified"),
    (build_deletion(VERIFIED_ID), NO_CONTRADICTION_GATE, ""),
    (build_deletion(CONTESTED_ID), {}, "contradiction_worsens:retires_open_side"),
    (build_deletion(CONTESTED_ID, "contradictions"), {}, ""),
    (build_deletion("strategy-00099"), NO_CONTRADICTION_GATE, "contradiction_worsens:lookup_error"),
    (build_addition("Never keep the backups on the blue volume."), {}, "contradiction_worsens:conflicts_with_verified"),
    (build_addition("Never deploy the gateway with docker compose."), {}, "contradiction_worsens:score_0.55"),
    (build_addition("Staging listens on port 7070.", value="7070", **PORT), {}, ""),
    (build_deletion(UNPROTECTED_ID, has_hash=False), {}, "missing_prehash_occ"),
    (build_addition(), {"permissionBoundary": {}}, "write_scope_agent_exceeds_boundary_session"),
    (build_addition(), {"permissionBoundary": {"enforce": False}}, ""),
    (build_addition(), {"permissionBoundary": {"personalMode": True}}, ""),
    (build_addition(tags=("one_off_debug",)), {}, "steering_ignore"),
    (build_addition(kind="preference"), {"steering": {"profile": "ops"}}, "steering_ignore"),
    (build_addition(key="Ops status"), {"steering": {"profile": "coding"}}, "steering_ignore"),
    (build_addition(tags=("one_off_debug",)), {"steering": {"ignore": ["gossip"]}}, ""),
    (build_addition("Read the helm values from /tmp/x81/values.yaml."), {}, "steering_ignore"),
    (build_addition("Log in to helm with ghp_" + "a1B2" * 9), {}, "steering_ignore"),
    (build_addition("Log in to helm with ghp_" + "a1B2" * 9), {"steering": {"profile": "custom"}}, "unfit"),
    (build_addition("Always check the result carefully."), {}, "unfit"),
    (build_addition(sessions="a"), {}, "prevalence_insufficient_sessions"),
    (build_addition(sessions="a", agents=TWO_AGENTS), {}, "prevalence_insufficient_sessions"),
    (build_addition(sessions="a", scope="session"), {}, ""),
    (build_addition(sessions="abc", scope="global"), {}, "prevalence_insufficient_agents"),
    (build_addition(sessions="abc", scope="global", agents=TWO_AGENTS), {}, ""),
    (build_addition(scope="global"), SINGLE_TENANT, ""),
    (build_addition(sessions="a", scope="global"), SINGLE_TENANT, "prevalence_insufficient_sessions"),
    (build_addition(scope="user"), {}, "confidence_missing_required_0.7"),
    (build_addition(scope="user", confidence=0.6), {}, "confidence_below_0.7"),
    (build_addition(scope="user", confidence=0.7), {}, ""),
    (build_deletion(PINNED_ID), NO_CONTRADICTION_GATE, "retires_pinned"),
    (build_deletion(UNPROTECTED_ID), {"autoPromote": {"maxRetireShare": 0}}, "retire_share_exceeded"),
    (build_addition(clean=False, tags=("one_off_debug",)), {"permissionBoundary": {}}, "missing_provenance"),
]


@pytest.mark.parametrize(("candidate", "settings", "reason"), CASES, ids=[case[2] or "passes" for case in CASES])
def test_reason_is_first_failed_gate(get_reasons, candidate, settings, reason):
    assert get_reasons(candidate, **settings) == [reason]


def test_later_gates_count_passed_candidates(get_reasons):
    assert get_reasons(build_deletion(UNPROTECTED_ID), build_deletion(UNPROTECTED_ID)) == [
        "",
        "overlaps_earlier_candidate",
    ]
    assert get_reasons(build_deletion(UNPROTECTED_ID), build_deletion(CONTESTED_ID, "contradictions")) == [
        "",
        "retire_share_exceeded",
    ]
    assert get_reasons(build_addition(), build_addition("Never lint the helm chart with kubeconform.")) == [
        "",
        "contradiction_worsens:score_0.55",
    ]


POST_ROLLBACK_TIME = NOW + timedelta(days=2)


@pytest.mark.parametrize(
    ("candidate", "should_pass"),
    [
        (build_addition(), False),
        (build_addition("Validate charts through kubeconform first."), False),
        (build_addition(sessions="cd"), False),
        (build_addition(sessions="abc", at=POST_ROLLBACK_TIME), False),
        (build_addition(sessions="abcd", at=POST_ROLLBACK_TIME), True),
        (build_addition("Vacuum the sqlite index monthly.", sessions="cd"), True),
    ],
)
def test_rolled_back_change_requires_new_evidence(get_reasons, candidate, should_pass):
    reverted_candidate = build_addition().model_copy(update={"status": "rolled_back"})
    run = DreamRun(
        dream_run_id="old", started_at=NOW, candidates=[reverted_candidate], rolled_back_at=NOW + timedelta(days=1)
    )
    assert get_reasons(candidate, runs=[run]) == ["" if should_pass else "rolled_back_on_this_evidence"]


@pytest.mark.parametrize(
    ("first_value", "second_value", "expected_score"),
    [
        ("8080", "8080", 0),
        ("blue", "green", 0.2),
        ("8080", "9090", 0.5),
        ("true", "false", 0.45),
        ("open", "not open", 0.55),
    ],
)
def test_scores_conflicting_values(first_value, second_value, expected_score):
    assert (
        get_conflict_score(
            *(Draft(text=f"It is {value}.", value=value, **PORT) for value in (first_value, second_value))
        )
        == expected_score
    )


@pytest.mark.parametrize(
    ("runs", "expected_criteria"),
    [
        (build_runs("wwwqq00"), []),
        (build_runs("wwwqq00" + "-" * 23), []),
        (build_runs("wwwqq0" + "-" * 23), ["shadowRuns"]),
        (build_runs("r" * 11), ["shadowRuns", "wouldPromoteRuns"]),
        (build_runs("wwwwwwp"), ["shadowRuns"]),
        (build_runs("wwwwwww", days_apart=6), ["shadowRuns"]),
        (build_runs("0000000"), ["wouldPromoteRuns", "zeroCandidateRate"]),
        (build_runs("wwwqqqq"), ["quarantineRate"]),
        (build_runs("wwwwwff"), ["failureRate"]),
    ],
)
def test_shadow_validation_lists_unmet_criteria(runs, expected_criteria):
    result = validate_shadow_runs(DreamState(runs=runs[::-1]), ShadowValidation(), NOW)
    assert ([reason.split()[0] for reason in result.reasons], result.ok) == (expected_criteria, not expected_criteria)
