"""A fake of the plugin's socket, and a simulated owner. tests/live verifies the same behaviour on the real host."""

import json
import re
import tempfile
import threading
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import UnixStreamServer

from clawback.outbox.messages import Message
from clawback.outbox.store import enqueue_messages
from tests.support.transcripts import Transcript


def build_message(key, text=None, kind="propose", priority=3, domain="github", **fields):
    text = text or f"Close stale {domain} issue {key}"
    trust_fields = {"domain": domain, "action_class": f"{domain}/action"}
    return Message(id=str(key), kind=kind, text=text, priority=priority, **trust_fields | fields)


def get_item_reference(prompt, substring=""):
    """Return the id of the last item in the reader's `prompt` whose line contains `substring`."""
    return [reference for reference, line in re.findall(r"(?m)^(i[0-9a-f]{6}) (.*)", prompt) if substring in line][-1]


def build_feedback_answer(prompt, quote, findings):
    """Build the reader's answer, resolving each finding's `item` substring to its id in `prompt` if listed."""
    resolved_findings = []
    for finding in findings:
        with suppress(IndexError):
            finding = finding | ({"item": get_item_reference(prompt, finding["item"])} if "item" in finding else {})
        resolved_findings.append({"quote": quote} | finding)
    return {"feedback": resolved_findings} if '"feedback":' in prompt else {}


def confirm_answered_items(prompt):
    """Script the reader: a message that starts with "Yes" confirms each item that it directly follows."""
    item_lines = re.findall(r"(?m)^(i[0-9a-f]{6}) .*?line (\d+) is the first message", prompt)
    confirmed_items = [
        (reference, line_number) for reference, line_number in item_lines if f"[{line_number}] OWNER: Yes" in prompt
    ]
    findings = [
        {"type": "confirmation", "item": reference, "lines": [line_number], "quote": "Yes"}
        for reference, line_number in confirmed_items
    ]
    return {"feedback": findings} if findings else {}


YES = {"type": "confirmation", "item": ""}
NO = {"type": "rejection", "item": ""}


class FakePlugin:
    """Like the host, it drops its idempotency keys on restart and records them in a transcript. Notes persist."""

    def __init__(self, home):
        self.home, self.sent, self.notes, self.taken = home, [], {}, set()
        self.refused = set()  # operations that fail
        self.after_send = lambda: None
        self.prompts, self.answer_prompt = [], lambda prompt: {}  # the host's model
        self._directory = tempfile.TemporaryDirectory(prefix="cb-")
        self._socket, self._server = Path(self._directory.name) / "s", None
        (home.state / "clawback").mkdir(exist_ok=True)
        self.jobs = {}  # the scheduler's, by id
        (home.state / "clawback" / "gateway.json").write_text(json.dumps({"socket": str(self._socket)}))
        (home.state / "openclaw.json").write_text('{commands: {ownerAllowFrom: ["telegram:1001"]}}')
        self.start_server()

    def start_server(self):
        plugin, self._keys = self, set()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                name = self.path[1:]
                answer = {"error": "refused"} if name in plugin.refused else getattr(plugin, f"_handle_{name}")(request)
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())

        self._server = UnixStreamServer(str(self._socket), Handler)
        self._server.handle_error = lambda *_: None  # a killed client
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop_server(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self.remove_socket()
            self._server = None

    def remove_socket(self):
        """Refuse new connections. Unlike `stop_server`, it can be called from a request handler."""
        self._socket.unlink(missing_ok=True)

    def close(self):
        self.stop_server()
        self._directory.cleanup()

    @property
    def texts(self):
        return [request["text"] for request in self.sent]

    @property
    def relay_notes(self):
        """The injected notes that instruct the agent to relay a message to the owner."""
        return [text for text in self.notes.values() if "already been sent" not in text]

    def _handle_ping(self, _):
        return {"version": "1", "host_version": "1", "conversation_access": True}

    def _handle_complete(self, request):
        self.prompts.append(request["prompt"])
        return {"text": json.dumps(self.answer_prompt(request["prompt"])), "model": "scripted"}

    def _handle_inject(self, request):
        self.notes.setdefault(request["key"], request["text"])
        return {"taken": request["key"] in self.taken}

    def _handle_withdraw(self, request):
        if request["key"] not in self.taken:
            self.notes.pop(request["key"], None)
        return {"taken": request["key"] in self.taken}

    def _handle_add_job(self, request):
        key = request["job"]["declarationKey"]
        self.jobs[key] = request["job"]
        return {"job": {"id": key}}

    def _handle_remove_job(self, request):
        return {"ok": True} if self.jobs.pop(request["id"], None) else {"error": "id not found"}

    def _handle_send(self, request):
        if request["key"] not in self._keys:
            self._keys.add(request["key"])
            self.sent.append(request)
            mirror = Transcript("mirror")
            for sent_request in self.sent:
                mirror.add_message(
                    "assistant", sent_request["text"], model="delivery-mirror", idempotencyKey=sent_request["key"]
                )
            mirror.write_jsonl(self.home.state)
            self.after_send()
        return {"message_id": len(self.sent)}


class SimulatedOwner:
    """Receives messages and replies, one minute apart. `run(program, now)` runs a program and returns its lines."""

    def __init__(self, home, run, now, plugin):
        self.home, self._run_program, self._plugin = home, run, plugin
        self.chat = Transcript("chat", start=now)

    @property
    def ctx(self):
        return self.home.create_context(now=self.chat.now)

    def receive_messages(self, *messages):
        self.chat.advance_clock(minutes=1)
        enqueue_messages(self.ctx, messages)
        return self._run_program("drain-deliveries", self.chat.now)

    def send_reply(self, text, *findings, answer="Fine.", owner=True, options=("--read-all",)):
        """`findings` is the scripted `feedback` list of the reader's answer."""
        self._plugin.answer_prompt = lambda prompt: build_feedback_answer(prompt, text, findings)
        self.chat.advance_clock(minutes=1).add_request(text, owner=owner).add_reply(answer).write_sqlite(
            self.home.state
        )
        return self._run_program("take-feedback", self.chat.now + timedelta(seconds=1), *options)
