"""A client of tests/hooks/plugin_host.mjs, which runs the plugin under Node without a gateway."""

import json

MAIN_SESSION = "agent:main:main"
PROMPT_EVENT = {"prompt": "Hello.", "messages": []}


class PluginHost:
    def __init__(self, state, process):
        self.state, self._process, self.log = state, process, []

    def write_installation(self, python, **fields):
        record = {"format": 1, "python": str(python), "agents": {}, **fields}
        (self.state / "clawback/install.json").write_text(json.dumps(record))

    def call_hook(self, name, event, **context):
        """Return the hook's result, and update `log`."""
        print(json.dumps([name, event, {"agentId": "main", **context}]), file=self._process.stdin, flush=True)
        response = json.loads(self._process.stdout.readline())
        self.log = response["log"]
        return response["result"]

    def fire_event(self, name, **event):
        """Call a hook within one fixed run of the main session."""
        return self.call_hook(name, event, sessionKey=MAIN_SESSION, runId="r", trigger="user")

    def check_command(self, command="ls"):
        return self.fire_event("before_tool_call", toolName="exec", params={"command": command})
