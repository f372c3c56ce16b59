"""The temporary home of a gateway: its environment, its config, and a copy of Clawback."""

import json
import os
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.support.gateway.telegram import MAIN_SESSION_GROUP, OWNER, STRANGER

HOOKS_DIRECTORY = Path(__file__).parents[3] / "hooks"
TOKEN = "not-a-secret"
WEBHOOK_TOKEN = "not-a-secret-either"
PLUGIN_ENTRY = {"enabled": True, "hooks": {"allowConversationAccess": True}}
# With the default active hours, delivery would depend on the time of day.
BASE_CONFIG = {"activeHours": {"start": "00:00", "end": "23:59"}}


def create_temp_directory(home):
    """Create `home/tmp` with a shared compile cache to reduce startup time. NODE_COMPILE_CACHE would force a fork."""
    cache_directory = Path(tempfile.gettempdir()) / "clawback-node-cache"
    cache_directory.mkdir(exist_ok=True)
    (home / "tmp").mkdir()
    (home / "tmp" / "node-compile-cache").symlink_to(cache_directory)


def build_environment(home, executable):
    node = shutil.which("node")
    assert node, "The live tests need Node.js 26 on PATH."
    directories = [
        Path(node).parent,
        executable.parent,
        Path(sys.executable).parent,
        "/usr/local/bin",
        "/usr/bin",
        "/bin",
    ]
    return {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "PATH": os.pathsep.join(map(str, directories)),
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "SHELL": "/bin/sh",
        "NO_COLOR": "1",
        "DO_NOT_TRACK": "1",
        "OPENCLAW_STATE_DIR": str(home / ".openclaw"),
        "OPENCLAW_DISABLE_BONJOUR": "1",
        "OPENCLAW_NO_AUTO_UPDATE": "1",
        "OPENCLAW_NO_RESPAWN": "1",
    }


def build_host_config(gateway):
    model = {"id": "scripted", "name": "scripted", "contextWindow": 200_000, "maxTokens": 4096}
    provider = {"baseUrl": f"{gateway.model.url}/v1", "apiKey": TOKEN, "api": "openai-completions"}
    main_session_peer = {"kind": "group", "id": str(MAIN_SESSION_GROUP)}
    return {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": gateway.port,
            "auth": {"mode": "token", "token": TOKEN},
            "controlUi": {"enabled": True},
        },
        "update": {"checkOnStart": False},
        "telemetry": {"enabled": False},
        # Disable scheduled runs, because a heartbeat or job reply would interfere with a running test.
        # `cron.run` and `wake` still work.
        "cron": {"enabled": False},
        "skills": {"workshop": {"autonomous": {"mode": "off"}}},  # its hidden runs would consume scripted steps
        "discovery": {"mdns": {"mode": "off"}},
        "logging": {"file": str(gateway.home / "openclaw.log")},
        "browser": {"enabled": False},
        "models": {"providers": {"mock": {**provider, "models": [model]}}, "catalogRefresh": {"enabled": False}},
        "agents": {"defaults": {"model": {"primary": "mock/scripted"}, "workspace": str(gateway.workspace)}},
        "bindings": [
            {
                "agentId": "main",
                "match": {"channel": "telegram", "peer": main_session_peer},
                "session": {"groupScope": "main"},
            }
        ],
        "commands": {"ownerAllowFrom": [f"telegram:{OWNER}"]},
        "channels": {
            "telegram": {
                "enabled": True,
                "botToken": f"1:{TOKEN}",
                "apiRoot": gateway.telegram.url,
                "streaming": {"mode": "off"},
                "dmPolicy": "allowlist",
                "allowFrom": [str(OWNER), str(STRANGER)],
                "groupPolicy": "open",
                "groups": {"*": {"requireMention": False}},
            }
        },
    }


def copy_clawback(state, workspace, config):
    """Write the files that `clawback install` would, without its slow calls to `openclaw`. Updates `config`."""
    hook_directories = [manifest.parent for manifest in HOOKS_DIRECTORY.glob("*/HOOK.md")]
    for hook_directory in hook_directories:
        shutil.copytree(hook_directory, state / "hooks" / hook_directory.name)
    config["hooks"] = {
        "internal": {
            "enabled": True,
            "entries": {hook_directory.name: {"enabled": True} for hook_directory in hook_directories},
        }
    }
    config["hooks"] |= {"enabled": True, "token": WEBHOOK_TOKEN}
    shutil.copytree(HOOKS_DIRECTORY / "plugin", state / "extensions" / "clawback")
    config["plugins"] = {
        "allow": ["telegram", "clawback"],
        "entries": {"clawback": PLUGIN_ENTRY},
    }
    (workspace / ".learnings").mkdir()
    (state / "clawback.json").write_text(json.dumps(BASE_CONFIG))
    install_record = {
        "format": 1,
        "python": sys.executable,
        "installed_at": datetime.now(UTC).isoformat(),
        "config": None,
        "agents": {"main": {"workspace": str(workspace)}},
    }
    (state / "clawback").mkdir(mode=0o700, exist_ok=True)
    (state / "clawback" / "install.json").write_text(json.dumps(install_record))
