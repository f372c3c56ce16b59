import pytest

from clawback.config.loading import ConfigError, LiveConfig, read_config_file
from tests.support.transcripts import Transcript


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{lesons: {}}", "Unknown key 'lesons'. Did you mean 'lessons'?"),
        ("{lessons: {RecallChars: 500}}", "Unknown key 'lessons.RecallChars'. Did you mean 'recallChars'?"),
        ("{lessons: {recallChars: 5}}", "Bad value for 'lessons.recallChars'"),
        ("{autonomy: {defaultTier: 'propse'}}", "Did you mean 'propose'?"),
        ("{delivery: {target: '1001'}}", "'1001' is not a channel and an address, such as 'telegram:1001'"),
        ("{domains: {'(': 'x'}}", "Bad value for 'domains.(': "),
        ("{lessons: []}", "expected an object"),
        ("{\n\n lessons: {,}}", "line 3"),
    ],
)
def test_reports_invalid_key_or_value(tmp_path, text, message):
    (path := tmp_path / "clawback.json").write_text(text)
    with pytest.raises(ConfigError) as error:
        read_config_file(path)
    assert message in str(error.value)


@pytest.mark.parametrize("text", ["", "\ufeff", "// nothing yet\r\n", "{}"])
def test_empty_config_has_defaults(tmp_path, text):
    (path := tmp_path / "clawback.json").write_text(text)
    assert read_config_file(path) == read_config_file(tmp_path / "absent.json")


def test_live_config_uses_last_good_copy_after_restart(home, ctx):
    home.write_config({"lessons": {"recallChars": 500}})
    assert LiveConfig(ctx).get_config().lessons.recall_chars == 500
    home.write_config({"lessons": {"recalChars": 900}})
    live_config = LiveConfig(ctx)
    assert (live_config.get_config().lessons.recall_chars, "recalChars" in live_config.error_message) == (500, True)


def test_invalid_config_stops_sweep_except_from_hook(home):
    home.write_config({"lesons": {}})
    path = (
        Transcript()
        .add_request("Go")
        .add_exec("nope", "bash: nope: command not found", 127)
        .write_file(home.root / "a.jsonl")
    )
    assert "Did you mean 'lessons'?" in home.run_program("sweep-errors", path, code=1).err
    assert len(home.run_program("sweep-errors", path, "--from-hook").lines) == 1
