import pytest

from clawback.autonomy.trust import load_trust

pytestmark = pytest.mark.usefixtures("use_fork_server")


def test_trust_command_sets_shows_and_resets_entry(home):
    assert home.run_program("clawback", "trust").lines == []
    home.run_program("clawback", "trust", "set", "slack", "act", "--dry-run")
    assert home.read_files() == {}
    home.run_program("clawback", "trust", "set", "Jira", "action", "ASK")
    [row] = home.run_program("clawback", "trust").lines
    assert (row["action_class"], row["in_force"], row["confidence"]) == ("jira/action", "ask", 0)
    assert load_trust(home.create_context()).domains.classify_item("Close the Jira ticket") == ["jira"]
    home.run_program("clawback", "trust", "reset", "jira")
    assert home.run_program("clawback", "trust").lines == []


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_error"),
    [
        ("set github action proposal", 1, "Did you mean 'propose'"),
        ("set github general ask", 1, "No item of github has the class 'general'"),
        ("set ../x ask", 1, "is not a domain"),
        ("set github", 2, "DOMAIN [CLASS] TIER"),
        ("reset github", 1, "There is no entry"),
    ],
)
def test_trust_command_rejects_invalid_arguments(home, arguments, exit_code, expected_error):
    assert expected_error in home.run_program("clawback", "trust", *arguments.split(), code=exit_code).err
    assert not (home.workspace / "sapience/calibration.json").exists()
