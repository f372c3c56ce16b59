"""The scripted model, also in the wire formats and tool names of Code Mode, Codex and Claude CLI."""

import json
import uuid

from tests.support.gateway.model import Call, HttpError, Request, ScriptedModel

_USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


class NativeCall(Call):
    """A step that is sent with its tool name and arguments unchanged."""


class RuntimeModel(ScriptedModel):
    """Each `Request` has the Chat Completions shape, and `Call("exec")` and `Call("read")` work in every runtime."""

    def _take_step(self, request):
        step = super()._take_step(request)
        return (
            _translate_call(step, request.tools)
            if isinstance(step, Call) and not isinstance(step, NativeCall)
            else step
        )

    def handle_request(self, path, body):
        endpoint = path.partition("?")[0].rpartition("/")[2]
        if endpoint == "count_tokens":
            return 200, "application/json", json.dumps(_USAGE)
        if endpoint not in _FORMATS:
            return super().handle_request(path, body)
        if not body:
            return 426, "application/json", "{}"  # makes Codex fall back from WebSocket to HTTP
        convert_body, list_events = _FORMATS[endpoint]
        request = Request(convert_body(json.loads(body)))
        self.requests.append(request)
        step = self._take_step(request)
        if isinstance(step, HttpError):
            return step.status, "application/json", json.dumps({"error": {"message": step.message}})
        events = list_events(step, uuid.uuid4().hex[:16])
        return (
            200,
            "text/event-stream",
            "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events),
        )


def _translate_call(step, offered_tools):
    if "wait" in offered_tools and not {"read", "exec_command"} & set(offered_tools):
        return NativeCall("exec", code=f"return await {step.tool}({json.dumps(step.args)})")
    if "exec_command" in offered_tools and step.tool in ("exec", "read"):
        return NativeCall("exec_command", cmd=step.args.get("command") or f"cat {step.args['path']}")
    if offered_tools == ["tool_search"]:  # a restricted Codex run, in which the host's tools are deferred
        return NativeCall(f"openclaw.{step.tool}", **step.args)
    if "Bash" in offered_tools and step.tool == "exec":
        return NativeCall("Bash", **step.args)
    if "Read" in offered_tools and step.tool == "read":
        return NativeCall("Read", file_path=step.args["path"])
    bridged_name = f"mcp__openclaw__{step.tool}"
    return NativeCall(bridged_name, **step.args) if bridged_name in offered_tools else step


def _build_body(system, messages, tools):
    tool_names = [
        member.get("name", member.get("type")) for tool in tools or () for member in tool.get("tools", [tool])
    ]
    return {
        "messages": [{"role": "system", "content": system or ""}, *messages],
        "tools": [{"function": {"name": name}} for name in tool_names],
    }


def _convert_anthropic_body(body):
    messages = []
    for message in body["messages"]:
        content = message["content"]
        results = [] if isinstance(content, str) else [block for block in content if block["type"] == "tool_result"]
        messages += [{"role": "tool", "content": block.get("content")} for block in results]
        # Claude adds reminders between the turns, which are not part of its system prompt.
        messages.append({**message, "role": "reminder"} if message["role"] == "system" else message)
    return _build_body(body.get("system"), messages, body.get("tools"))


def _convert_responses_body(body):
    messages = [
        {"role": "tool", "content": item["output"]} if "output" in item else item
        for item in body["input"]
        if "output" in item or "role" in item
    ]
    return _build_body(body.get("instructions"), messages, body.get("tools"))


def _list_anthropic_events(step, id_suffix):
    if isinstance(step, Call):
        block = {"type": "tool_use", "id": f"toolu_{id_suffix}", "name": step.tool, "input": {}}
        delta, stop_reason = {"type": "input_json_delta", "partial_json": json.dumps(step.args)}, "tool_use"
    else:
        block, delta, stop_reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}, "end_turn"
    message = {
        "id": f"msg_{id_suffix}",
        "type": "message",
        "role": "assistant",
        "model": "claude-opus-5",
        "content": [],
    }
    return [
        {"type": "message_start", "message": {**message, "usage": _USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": _USAGE},
        {"type": "message_stop"},
    ]


def _list_responses_events(step, id_suffix):
    if not isinstance(step, Call):
        content = [{"type": "output_text", "text": step}]
        item = {"type": "message", "role": "assistant", "phase": "final_answer", "content": content}
    elif set(step.args) == {"input"}:
        item = {"type": "custom_tool_call", "call_id": f"call_{id_suffix}", "name": step.tool, **step.args}
    else:
        namespace, _, name = step.tool.rpartition(".")
        item = {
            "type": "function_call",
            "call_id": f"call_{id_suffix}",
            "name": name,
            "arguments": json.dumps(step.args),
        }
        item |= {"namespace": namespace} if namespace else {}
    item["id"], response = f"item_{id_suffix}", {"id": f"resp_{id_suffix}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {
            "type": "response.completed",
            "response": {**response, "status": "completed", "output": [item], "usage": _USAGE},
        },
    ]


_FORMATS = {
    "messages": (_convert_anthropic_body, _list_anthropic_events),
    "responses": (_convert_responses_body, _list_responses_events),
}
