"""An OpenAI-compatible model that answers from a script, and records its requests."""

import json
import re
import time
import uuid
from dataclasses import dataclass

from tests.support.gateway.home import HOOKS_DIRECTORY
from tests.support.gateway.server import MockServer

# The host quotes earlier turns in this block, so a phrase inside it is not the current request.
QUOTED_CONTEXT = re.compile(r"<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>.*?<<<END_OPENCLAW_INTERNAL_CONTEXT>>>", re.DOTALL)
CLAWBACK_TOOLS = set(json.loads((HOOKS_DIRECTORY / "plugin/tools.json").read_bytes())["tools"]) - {"clawback"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


class Call:
    """A step that calls a tool, through `tool_call` if Tool Search hides it, or `clawback` if it is not offered."""

    def __init__(self, tool, /, **args):
        self.tool, self.args = tool, args


class Exec(Call):
    """A step that runs a shell command."""

    def __init__(self, command):
        super().__init__("exec", command=command)


@dataclass
class HttpError:
    """A step at which the provider answers with an HTTP error."""

    status: int
    message: str = "scripted failure"


@dataclass
class FinishReason:
    """A step whose answer ends with the finish reason `reason`. With None, the answer has no choices."""

    reason: str | None
    text: str = ""


@dataclass
class Request:
    body: dict
    answered_at: float | None = None  # the monotonic time of a scripted answer that is not a tool call

    def list_texts(self, *roles):
        contents = (
            message.get("content") or "" for message in self.body["messages"] if not roles or message["role"] in roles
        )
        return [
            content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
            for content in contents
        ]

    @property
    def text(self):
        """The text of every message."""
        return "\n".join(self.list_texts())

    @property
    def system(self):
        return "\n".join(self.list_texts("system", "developer"))

    @property
    def tool_result(self):
        """The newest tool result."""
        return self.list_texts("tool")[-1]

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def is_turn(self):
        """Whether this is an agent's request, as opposed to a plain completion."""
        return bool(self.tools) or "running inside OpenClaw" in self.system


class ScriptedModel(MockServer):
    """A step is a reply text, a `Call`, an `HttpError`, or a function from the `Request` to one of these."""

    def __init__(self):
        super().__init__()
        self.reset_state()

    def reset_state(self):
        self.requests = []
        self.completion_handler = lambda prompt: "{}"  # answers plain completions, with a text or an `HttpError`
        self._scripts = {}

    def add_script(self, phrase, *steps):
        """Answer the turn whose prompt contains `phrase` with `steps`, one per request, and then with "OK.".

        Return the list to which that turn's requests are appended.
        """
        requests = []
        self._scripts[phrase] = (iter(steps), requests)
        return requests

    @property
    def completions(self):
        return [request for request in self.requests if not request.is_turn]

    def _take_step(self, request):
        if not request.is_turn:
            return self.completion_handler(request.text)
        for text in reversed(request.list_texts("user")):
            prompt = QUOTED_CONTEXT.sub("", text)
            if phrases := [phrase for phrase in list(self._scripts) if phrase in prompt]:
                steps, requests = self._scripts[
                    max(phrases, key=lambda phrase: (prompt.rfind(phrase) + len(phrase), len(phrase)))
                ]
                requests.append(request)
                step = next(steps, "OK.")
                step = step(request) if callable(step) else step
                request.answered_at = None if isinstance(step, Call) else time.monotonic()
                return step
        return "OK."

    def handle_request(self, path, body):
        if not path.endswith("/chat/completions"):
            return 404, "application/json", "{}"
        request = Request(json.loads(body))
        self.requests.append(request)
        step = self._take_step(request)
        if isinstance(step, HttpError):
            return step.status, "application/json", json.dumps({"error": {"message": step.message}})
        if isinstance(step, Call):
            delta, finish_reason = {"tool_calls": [_build_tool_call(step, request)]}, "tool_calls"
        elif isinstance(step, FinishReason):
            delta, finish_reason = {"content": step.text}, step.reason
        else:
            delta, finish_reason = {"content": step}, "stop"
        header = {"id": uuid.uuid4().hex, "object": "chat.completion.chunk", "model": "scripted"}
        chunks = [
            {**header, "choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]},
            {**header, "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}], "usage": USAGE},
        ]
        chunks = chunks if finish_reason else [{**header, "choices": []}]
        return 200, "text/event-stream", "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _build_tool_call(step, request):
    name, args, offered_tools = step.tool, step.args, request.tools
    if name in CLAWBACK_TOOLS and name not in offered_tools and not re.search(rf"\b{name}\b", request.system):
        name, args = "clawback", {"command": f"{name} {json.dumps(args)}"}
    if name not in offered_tools and "tool_call" in offered_tools:
        name, args = "tool_call", {"id": name, "args": args}
    function = {"name": name, "arguments": json.dumps(args)}
    return {"index": 0, "id": f"call{uuid.uuid4().hex[:16]}", "type": "function", "function": function}
