import pytest

from clawback.core.errors import ClawbackError
from clawback.watches.checking import parse_number
from clawback.watches.store import AlertPolicy, describe_notable_number


@pytest.mark.parametrize(
    ("kind", "threshold", "values", "expected_indexes"),
    [
        ("above", 90, [80, 90, 91, 95, 90, 91], [2, 5]),
        ("above", 90, [95, 96], [0]),
        ("below", 0, [1, 0, -1, -2, 3, -1], [2, 5]),
        ("always", None, [0, 0, 1], [0, 1, 2]),
        ("percent", 20, [100, 900], []),
        ("percent", 20, [100, 100, 119], []),
        ("percent", 20, [100, 100, 120], [2]),
        ("percent", None, [100, 100, 80], [2]),
        ("percent", 20, [0.1, 0.1, 0.12], [2]),
        ("percent", 20, [-100, -100, -110, -150], [3]),
        ("percent", 20, [0, 0, 0, 0.001], [3]),
        ("percent", 20, [1e308, 1e308, -1e308], [2]),
    ],
)
def test_policy_selects_notable_readings(kind, threshold, values, expected_indexes):
    policy = AlertPolicy(kind=kind, threshold=threshold)
    assert [
        index
        for index, value in enumerate(values)
        if describe_notable_number(policy, values[:index], value) is not None
    ] == expected_indexes


def test_mean_uses_at_most_30_readings():
    assert describe_notable_number(AlertPolicy(), [1e6] + [100] * 30, 100) is None


@pytest.mark.parametrize(
    ("text", "value"),
    [(" 42\r\n", 42), ("0", 0), ("−3.5", -3.5), (".5", 0.5), ("1e3", 1000), (" 91%", 91), ("$1,234.50", 1234.5)],
)
def test_parses_number(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize("text", ["", "n/a", "NaN", "inf", "1e999", "True", "1,234", "1,5", "12 of 30", "1\n2", "1_0"])
def test_rejects_non_numeric_text(text):
    with pytest.raises(ClawbackError, match="not a number"):
        parse_number(text)
