import pytest

from clawback.core.errors import ClawbackError
from clawback.host.settings import are_plugin_tools_sandboxed, get_host_setting
from tests.support.host_config import write_host_config


def test_substitutes_variables_with_host_precedence(home, monkeypatch):
    fallback_path = home.root / ".config/openclaw/gateway.env"
    fallback_path.parent.mkdir(parents=True)
    fallback_path.write_text("A=fallback\nB=fallback\nC=fallback\n")
    (home.state / ".env").write_bytes(b'\xef\xbb\xbfexport B="state ${A}" # mine\r\nA=state\r\n')
    (home.root / ".env").write_text("F=not read by the host\n")
    monkeypatch.setenv("A", "process")
    variables = {"vars": dict.fromkeys("ABCD", "config") | {"G": "${A}"}, "E": "inline"}
    write_host_config(home, env=variables, values=[*(f"${{{name}}}" for name in "ABCDEFG"), "$${A}", "${a}"])
    expected = ["process", "state ${A}", "fallback", "config", "inline", "${F}", "${G}", "${A}", "${a}"]
    assert get_host_setting(home.state, "values") == expected


def test_nested_include_is_relative_and_reloaded_on_change(home):
    (home.state / "parts").mkdir()
    (home.state / "parts/commands.json5").write_text("{ownerAllowFrom: {$include: 'owners.json5'}}")
    write_host_config(home, commands={"$include": "parts/commands.json5", "ownerAllowFrom": ["a:1"]})
    with pytest.raises(ClawbackError, match=r"commands\.json5: \$include 'owners\.json5' is not a file"):
        get_host_setting(home.state, "commands")
    for owner in ("b:2", "c:33"):
        (home.state / "parts/owners.json5").write_text(f"['{owner}']")
        assert get_host_setting(home.state, "commands.ownerAllowFrom") == [owner, "a:1"]


@pytest.mark.parametrize(
    ("entry", "policy", "expected"),
    [
        ({}, {}, True),
        ({"sandbox": {"mode": "off"}}, {}, False),
        ({}, {"alsoAllow": ["clawback"]}, False),
        ({}, {"allow": ["group:plugins"]}, False),
        ({"tools": {"sandbox": {"tools": {"alsoAllow": ["web_fetch"]}}}}, {"alsoAllow": ["clawback"]}, True),
    ],
)
def test_detects_sandboxed_plugin_tools(home, entry, policy, expected):
    agents = {"defaults": {"sandbox": {"mode": "non-main"}}, "entries": {"main": entry}}
    write_host_config(home, agents=agents, tools={"sandbox": {"tools": policy}})
    assert are_plugin_tools_sandboxed(home.state, "main", "clawback") is expected
