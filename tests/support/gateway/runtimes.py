"""One gateway with one agent for each runtime."""

import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support.gateway.driver import Gateway
from tests.support.gateway.home import TOKEN
from tests.support.gateway.runtime_model import RuntimeModel
from tests.support.gateway.tls_proxy import TlsProxy

CODEX_PLUGIN = "@openclaw/codex@2026.9.5"
# By runtime: the agent's id and its model.
AGENTS = {
    "plain": ("main", "mock/scripted"),
    "code-mode": ("coder", "mock/code-mode"),
    "codex": ("gpt", "openai/gpt-5.5"),
    "claude-cli": ("opus", "anthropic/claude-opus-5"),
}


def has_only_loopback():
    """Return whether the network namespace is loopback-only, ignoring the default tunnel interfaces."""
    with open("/proc/net/route") as routes:
        return len(routes.readlines()) <= 1 and not any(
            interface_name.startswith(("eth", "en", "wl")) for _, interface_name in socket.if_nameindex()
        )


class RuntimeGateway(Gateway):
    """`claude` is the Claude CLI executable. npm's cache must hold `CODEX_PLUGIN` and its dependencies."""

    model_class = RuntimeModel

    def __init__(self, executable, home, claude):
        assert has_only_loopback(), "Codex and Claude CLI may run only in a network namespace with loopback alone"
        super().__init__(executable, home)
        self.workspaces = {agent: self.state / f"workspace-{agent}" for agent, _ in AGENTS.values()}
        self.workspaces["main"] = self.workspace
        for workspace in self.workspaces.values():
            (workspace / ".learnings").mkdir(parents=True, exist_ok=True)
            (workspace / "AGENTS.md").write_text("# Agent\n")
        self.update_installation(agents={agent: {"workspace": str(path)} for agent, path in self.workspaces.items()})
        self._original_texts.clear()
        self._set_up_claude_cli(claude)
        self._install_codex_plugin()
        with self.edit_host_config() as config:
            self._add_agents(config)
        # With an API key, the host sends a Codex agent's completions to the provider itself, at a fixed address.
        self._proxy = TlsProxy("api.openai.com", self.model, home)
        self.env |= {"HTTPS_PROXY": self._proxy.url, "NO_PROXY": "127.0.0.1,localhost"}
        self.env["NODE_EXTRA_CA_CERTS"] = str(self._proxy.certificate_path)

    def start_process(self):
        """Start the gateway, and warm up all runtimes concurrently to load their plugins and model catalogs."""
        super().start_process()
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda agent: self.send_webchat(f"Hello, {agent}.", session=f"agent:{agent}:warm-up"),
                    self.workspaces,
                )
            )
        self.wait_until_idle()

    def close(self):
        super().close()
        self._proxy.close()

    def _set_up_claude_cli(self, claude):
        """Wrap `claude` in a launcher that sets the variables, which the host clears; restricted runs skip settings."""
        variables = {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": TOKEN,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }
        command = shlex.join(["env", *map("=".join, variables.items()), str(claude)])
        launcher = self.home / "bin" / "claude"
        launcher.parent.mkdir()
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        self.env["PATH"] = f"{launcher.parent}:{self.env['PATH']}"

    def _install_codex_plugin(self):
        """Install `CODEX_PLUGIN` offline through the host's installer, which the host requires to trust a harness."""
        cache_directory = subprocess.check_output(["npm", "config", "get", "cache"], text=True).strip()
        self.env |= {"npm_config_offline": "true", "npm_config_cache": cache_directory, "OPENAI_API_KEY": TOKEN}
        self.run_host_command("plugins", "install", CODEX_PLUGIN, "--accept-capabilities")

    def _add_agents(self, config):
        models = config["models"]["providers"]["mock"]["models"]
        models.append({**models[0], "id": "code-mode", "name": "code-mode", "compat": {"codeMode": "preferred"}})
        config["agents"]["ownership"] = "explicit"
        config["agents"]["entries"] = {
            agent: {"model": model, "workspace": str(self.workspaces[agent])} for agent, model in AGENTS.values()
        }
        config["agents"]["defaults"] |= {
            "systemAgent": {"agentId": "main"},
            "skipBootstrap": True,  # else the host changes the system prompt after the first turn
            "utilityModel": "mock/scripted",
            "models": {AGENTS["claude-cli"][1]: {"agentRuntime": {"id": "claude-cli"}}},
        }
        config["bindings"] = [{"agentId": "main", "match": {"channel": "telegram"}}]
        overrides = [
            f'openai_base_url="{self.model.url}/v1"',
            "analytics.enabled=false",
            "check_for_update_on_startup=false",
        ]
        args = ["app-server", "--listen", "stdio://", *(word for override in overrides for word in ("-c", override))]
        disabled_config = {"enabled": False}
        codex_config = {"appServer": {"args": args}, "discovery": disabled_config, "sessionCatalog": disabled_config}
        config["plugins"]["entries"]["codex"] = {"enabled": True, "config": codex_config}
        config["plugins"]["slots"] = {"memory": "none"}
        config["plugins"]["allow"] = ["telegram", "clawback", "codex", "openai", "anthropic"]
