from pathlib import Path

import pytest

from clawback.text.privacy import find_private_values

WORKSPACE = Path("/home/ada/work")


@pytest.mark.parametrize(
    "value",
    [
        "ada@mail.example",
        "deploy@buildbox",
        "root@10.0.0.7",
        "@ada_l",
        "https://wiki.acme.io/page?a=1",
        "db1.acme.internal",
        "Acme.COM",
        "nas.local:5000",
        "buildbox:8080",
        "192.168.1.20",
        "fe80::1ff:fe23:4567",
        "+44 20 7946 0958",
        "(415) 555-0132",
        "415.555.0132",
        "555-0132",
        "221B Baker Street",
        "12 rue de la Paix",
        "Hauptstraße 5",
        "/home/ada/taxes/2026.pdf",
        "/home/ada/work-old",
        "/home/ada/work/../diary",
        "/tmp/ada-export",
        "~/Documents/plan.txt",
        "$HOME/photos",
        "../other/notes.md",
        r"C:\Users\ada\notes.txt",
    ],
)
def test_finds_private_value(value):
    assert find_private_values(f"Look at {value}.", WORKSPACE) == [value]


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("ssh -p 22 buildbox uptime", "buildbox"),
        ("scp a.txt vault:/srv", "vault"),
        ("psql -h maindb", "maindb"),
        ("the server prod-db-01 is slow", "prod-db-01"),
    ],
)
def test_finds_host_without_domain(text, host):
    assert find_private_values(text, WORKSPACE) == [host]


@pytest.mark.parametrize(
    "text",
    [
        "Run report.py, build.sh and main.rs; read package.json, README.md, a.tar.gz and .env.local",
        "Use Python 3.11.7, v2.0.1, node@20, react@18.2.0, pkg@latest, @types/node and actions/checkout@v4",
        "#!/usr/bin/env bash, 2>/dev/null, in /tmp or /etc/hosts",
        "Edit src/app/main.ts, ./run and /home/ada/work/notes/a.md and/or **/*.py",
        "On 2026-01-02 at 10:30:15, 1500000 rows, exit 127, main.py:1200",
        "Call os.path.join, user.name and logger.info(x); use @property and std::vec",
        "Bind to 127.0.0.1, 0.0.0.0 or localhost:3000",
        "Use ssh keys, and ssh to the host first",
    ],
)
def test_ignores_public_values(text):
    assert find_private_values(text, WORKSPACE) == []


@pytest.mark.parametrize("text", ["connect to host attic port 22", 'fails with "Could not resolve host: attic"'])
def test_finds_host_in_network_error(text):
    assert find_private_values(text, WORKSPACE) == ["attic"]


def test_finds_argument_of_naming_flag():
    assert find_private_values("Add `--contact Grace --account=work`.", WORKSPACE) == ["Grace", "work"]
    assert find_private_values("If --account is missing, add `--account <value>`.", WORKSPACE) == []


def test_accepts_workspace_path_with_space():
    assert find_private_values("see /srv/my work/a.md and /srv/b", Path("/srv/my work")) == ["/srv/b"]
