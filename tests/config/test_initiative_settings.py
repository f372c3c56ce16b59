import pytest

from clawback.config.loading import ConfigError, load_config


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"digest": {"day": "someday"}}, "'digest.day': 'someday'"),
        ({"goals": {"weeklyCheckInTime": "9"}}, "'goals.weeklyCheckInTime': '9'"),
        ({"autonomy": {"domainFloors": {"github": "proposal"}}}, "Did you mean 'propose'"),
        ({"domains": {"(": "x"}}, "not a regular expression"),
        ({"delivery": {"target": "1001"}}, "delivery.target"),
        ({"thinking": {"activeHours": {"strat": "9am"}}}, "Did you mean 'start'"),
    ],
)
def test_rejects_invalid_setting_by_name(home, settings, expected_error):
    home.write_config(settings)
    with pytest.raises(ConfigError, match=expected_error):
        load_config(home.create_context())
