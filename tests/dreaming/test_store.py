import json

import pytest

from clawback.config.schema import DreamingConfig
from clawback.dreaming.store import (
    MAX_RUN_COUNT,
    DreamState,
    delete_conversation,
    edit_dream_state,
    read_dream_state,
)
from clawback.lessons.store import LessonStore
from tests.support.dreaming import (
    LIVE_CONFIG,
    SHADOW_CONFIG,
    build_runs,
    call_dream_run,
    execute_dream_run,
    store_unapplied_lesson,
)
from tests.support.format_samples import SAMPLES_DIRECTORY
from tests.support.home import NOW
from tests.support.lessons import read_lessons


def test_delete_conversation_removes_text_and_support(home, ctx):
    home.write_config({"dreaming": SHADOW_CONFIG})
    store_unapplied_lesson(home, "regretted")
    for session in ("regretted", "other"):
        store_unapplied_lesson(home, session, "Book aisle seats.", NOW)
    assert len(execute_dream_run(home).passed) == 2
    assert delete_conversation(LessonStore(ctx).load_changes(), "regretted") == 2
    assert [candidate.evidence.sessions for candidate in read_dream_state(ctx).runs[0].candidates] == [["other"]]
    data = b"".join(data for name, data in home.read_files().items() if "dreams" in name)
    assert b"aisle" in data and b"kilometres" not in data and b"regretted" not in data


def test_pending_format_1_fix_is_not_promoted(home, ctx):
    home.write_config({"dreaming": LIVE_CONFIG})
    document = json.loads((SAMPLES_DIRECTORY / "format-1/workspace/.clawback/dreams.json").read_text())
    (run,) = document["runs"]
    run |= {"status": "gated", "promotedAt": None, "promotedRevision": None, "observing": False}
    run["candidates"][0] |= {"status": "gated_ok", "postHash": {}, "reversePlan": {}}
    ctx.private_dir.mkdir()
    (ctx.private_dir / "dreams.json").write_text(json.dumps(document))
    assert execute_dream_run(home).candidates == []
    call_dream_run(home, "promote", run["dreamRunId"], "--force", code=1)
    assert read_lessons(ctx) == {}


def test_eviction_retains_rolled_back_run(ctx):
    with edit_dream_state(ctx) as dreams:
        dreams.runs = build_runs("0" * (MAX_RUN_COUNT + 2))
        dreams.runs[1].rolled_back_at = NOW
    assert [run.dream_run_id for run in read_dream_state(ctx).runs[:2]] == ["run-1", "run-2"]


@pytest.mark.parametrize(
    ("config", "expected_values", "warning"),
    [
        (
            {"frequency": "0 0 2 * * *"},
            {"schedule": "0 0 2 * * *"},
            "Move its value to `dreaming.nightlyCycle.schedule`",
        ),
        ({"frequency": "every day at 3 am"}, {}, "not a cron line"),
        ({"frequency": "0 2 * * *", "nightlyCycle": {"schedule": "0 4 * * *"}}, {"schedule": "0 4 * * *"}, "is set"),
        ({"model": "a/b"}, {"model": "a/b"}, "`dreaming.nightlyCycle.model`"),
        ({"model": {"primary": 1}}, {}, "not a model's name"),
        ({"phases": ["reflect"]}, {"compose": ["reflect"]}, "`dreaming.compose`"),
        ({"phases": ["reflect"], "compose": ["distill"]}, {"compose": ["distill"]}, "is set"),
        ({"phases": ["reflect", "rem", {}]}, {}, "unknown: rem, {}"),
        ({"execution": {"defaults": {}}}, {}, "`dreaming.execution` has no effect"),
        ({"skipNightlyOverlap": True}, {}, "`dreaming.skipNightlyOverlap` has no effect"),
        ({"verboseLogging": False}, {}, "`dreaming.verboseLogging` has no effect"),
    ],
)
def test_deprecated_config_keys_apply_with_warning(config, expected_values, warning):
    def get_values(settings):
        return dict(settings.nightly_cycle) | {"compose": settings.compose}

    settings = DreamingConfig.model_validate(config)
    assert get_values(settings) == get_values(DreamingConfig()) | expected_values
    assert [warning in text for text in settings.list_deprecation_warnings()] == [True]


def test_format_1_reviewed_keys_stay_processed():
    dreams = DreamState.model_validate({"format": 1, "read": {"digest": NOW.isoformat()}})
    assert dreams.format == 2
    for processed in (dreams.processed, dreams.processed_lessons):
        assert processed.is_processed("digest", NOW) and not processed.is_processed("other", NOW)
