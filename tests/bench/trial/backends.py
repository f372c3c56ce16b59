"""Chat completion backends, independent of the household format."""

import json
import os
import shlex
import subprocess
import urllib
import urllib.request

from pydantic import BaseModel

TIMEOUT_SECONDS = 600


class BackendError(Exception):
    """The endpoint or command failed to return a completion."""


class Backend(BaseModel):
    """An OpenAI-compatible `url` with a `model`, or a `command`. With neither, a player answers through the relay."""

    url: str | None = None
    model: str | None = None
    command: str | None = None

    def is_relay(self):
        return not (self.url or self.command)

    def complete_chat(self, messages):
        try:
            return self.call_endpoint(messages) if self.url else self.call_command(messages)
        except (OSError, ValueError, LookupError, subprocess.TimeoutExpired) as error:
            raise BackendError(f"Model call to {self.url or self.command!r} failed: {error!r}") from error

    def call_endpoint(self, messages):
        headers = {"Content-Type": "application/json"}
        if api_key := os.environ.get("TRIAL_API_KEY"):
            headers["Authorization"] = f"Bearer {api_key}"
        body = json.dumps({"model": self.model, "messages": messages}).encode()
        request = urllib.request.Request(f"{self.url.rstrip('/')}/chat/completions", body, headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)["choices"][0]["message"]["content"] or ""

    def call_command(self, messages):
        sections = [f"<{message['role']}>\n{message['content']}\n</{message['role']}>" for message in messages]
        prompt = messages[0]["content"] if len(messages) == 1 else "\n\n".join(sections)
        argv = shlex.split(self.command)
        process = subprocess.run(argv, input=prompt, capture_output=True, encoding="utf-8", timeout=TIMEOUT_SECONDS)
        if process.returncode:
            raise BackendError(f"{self.command!r} exited with code {process.returncode}: {process.stderr.strip()}")
        return process.stdout
