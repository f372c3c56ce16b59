import json

import pytest

from clawback.evidence.credentials import redact_credentials
from clawback.host.assembly import serialize_turn
from tests.support.calls import make_exec_call, make_failed_call, make_tool_call, make_tool_error, make_turn

# The secret, the failed command, its error, and the commands that followed.
RETRIES = [
    ("Fir2024x", "mysqldump -u root shop", "Access denied (using password: NO)", "mysqldump -u root -pFir2024x shop"),
    ("larch", "redis-cli get a", "(error) NOAUTH Authentication required.", "redis-cli -a larch get a"),
    ("Fir2024x", "docker push a", "unauthorized: access", "docker login -u ada -p Fir2024x", "docker push a"),
    ("larch", "unzip a.zip", "   skipping: a.txt   unable to get password", "unzip -P larch a.zip"),
    ("7391", "./alarm.sh", "usage: alarm.sh <code>", "./alarm.sh 7391"),
    ("7391", "./alarm.sh", "PIN required", "ls", "./alarm.sh --zone 2 7391"),
    ("7390", "./alarm.sh 7390", "wrong PIN 7390"),
    ("larch tree", "safe open", "Passwort fehlt", "echo 'larch tree' | safe open"),
    ("larch", "safe open", "401 Unauthorized", "K=larch safe open"),
    ("larch", "safe open", "not logged in", "export K=larch", "safe open"),
    ("larch", "safe open", "not logged in", "safe login ada larch", "safe open"),
    ("larch", "safe open", "Enter passphrase:", "safe open <<< larch"),
    ("larch", "curl -f https://a.test/b", "curl: (22) error: 401", "curl -f 'https://a.test/b?k=larch'"),
    ("larch", "curl -f https://a.test/b", "curl: (22) error: 401", "curl -f -H 'X-Id: larch' https://a.test/b"),
    ("larch", "ssh nas ls", "Permission denied (publickey,password).", "sshpass -p larch ssh nas ls"),
]


def serialize_redacted_turns(*turns):
    return json.dumps([serialize_turn(turn) for turn in redact_credentials(turns)], default=str)


@pytest.mark.parametrize("row", RETRIES, ids=lambda row: row[-1])
def test_secret_is_redacted_before_and_after_its_use(row):
    secret, command, error, *retries = row
    output = serialize_redacted_turns(
        make_turn(request=f"Use {secret} if it asks."),
        make_turn(make_failed_call(command, error), *map(make_exec_call, retries)),
        make_turn(make_exec_call("history", f"ran it with\n{secret}.")),
    )
    assert secret not in output
    assert command.split()[0] in output and "if it asks" in output


def test_tool_argument_is_redacted():
    calls = [
        make_tool_error("lock", {"door": "front"}, "PIN required"),
        make_tool_call("lock", {"door": "front", "digits": 7391}),
    ]
    output = serialize_redacted_turns(make_turn(*calls))
    assert "7391" not in output and "front" in output


@pytest.mark.parametrize(
    ("error", "later_command"),
    [
        ("fatal: repository not found", "git push upstream"),
        ("fatal: Authentication failed", "git log upstream"),
        ("usage: git push [--token T] <remote>\n  --password  the password", "git push upstream"),
    ],
)
def test_non_credential_argument_is_not_redacted(error, later_command):
    assert "upstream" in serialize_redacted_turns(
        make_turn(make_failed_call("git push", error), make_exec_call(later_command))
    )
