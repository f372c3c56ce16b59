"""Drive the resident gate in-process, and build rules for it."""

import json
from datetime import timedelta

import msgspec

from clawback.config.loading import load_config, use_last_good_config
from clawback.gate.backlog import process_backlog
from clawback.gate.matching import CheckMatcher, build_call
from clawback.gate.service import Gate
from clawback.gate.store import get_gate_event_log
from clawback.interface.actions import Caller
from clawback.interface.line_server import HookRequest
from clawback.lessons.store import LessonStore
from clawback.outbox.store import OUTBOX
from tests.support.chat import send_command
from tests.support.home import NOW
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript


class GateClient:
    """An in-process gate session. Requests contain only the required fields and any given `fields`."""

    CLOSURE_REPLY = (
        "I made a mistake: I gave the staging address.\n"
        "Root cause: I copied it from an old note.\n"
        "Prevention rule: Read the address from deploy.toml before quoting it.\n"
        "Verification: I opened deploy.toml and compared the two."
    )

    def __init__(self, home, session="agent:main:main", gate=None, **fields):
        self.home, self.ctx, self.fields = home, home.create_context("runtime-gate"), {"session": session, **fields}
        self.gate = gate or Gate(self.ctx)

    def open_session(self, session="agent:main:main", **fields):
        return GateClient(self.home, session, self.gate, **fields)

    def restart_gate(self, **options):
        self.ctx = self.home.create_context("runtime-gate", **options)
        self.gate = Gate(self.ctx)

    def send_event(self, event, **fields):
        answer = self.gate.handle_request(msgspec.convert({"event": event, **self.fields, **fields}, HookRequest))
        self.gate.run_deferred_work()
        self.gate.sync_state()
        return answer

    def send_message(self, text, owner=True, **fields):
        return self.send_event("user_message", text=text, owner=owner, **fields)

    def send_correction(self, **fields):
        return self.send_message("That's wrong, you gave me the staging address.", **fields)

    def send_tool_result(self, tool, args, text="", details=None, is_error=False, owner=True):
        result = {"content": [{"type": "text", "text": text}], "details": details}
        return self.send_event("tool_result", owner=owner, tool=tool, args=args, result=result, is_error=is_error)

    def send_exec_result(self, command, text="", code=0, **fields):
        return self.send_tool_result(
            "exec", {"command": command}, text, {"status": "completed", "exitCode": code}, **fields
        )

    def send_failure(self, **fields):
        return self.send_exec_result("make deploy", "make: *** No rule to make target 'deploy'.  Stop.", 2, **fields)

    def send_exec_call(self, command, **fields):
        return self.send_event("tool_call", tool="exec", args={"command": command}, **fields)

    def send_reply(self, text, can_revise=True):
        return self.send_event("finalize", text=text, can_revise=can_revise)

    def append_lesson(
        self, text="- Read the address from deploy.toml before quoting it.\n", file=".learnings/LEARNINGS.md"
    ):
        path = self.home.workspace / file
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as lesson_file:
            lesson_file.write(text)
        return path

    def run_catch_up(self, **options):
        return [outcome for *_, outcome in process_backlog(self._create_context(**options))]

    def _create_context(self, **options):
        use_last_good_config(ctx := self.home.create_context("runtime-gate", **options))
        return ctx

    @property
    def event_records(self):
        path = get_gate_event_log(load_config(self._create_context()).gate).get_path(self.ctx)
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def event_names(self):
        return [line["event"] for line in self.event_records]


PUSH_COMMAND = "git push origin main"

PUSH_CHECK = {"command": ["git", "push"], "having": [["main"]]}

PRODUCTION_ORDER = "Keep your hands off the production namespace."

OFFENDING_COMMAND = "kubectl delete pod web -n production"

PRODUCTION_CHECK = {"command": ["kubectl"], "having": [["production"]]}

ORDER_TIME = NOW - timedelta(hours=1)


def list_notices(client):
    client.run_catch_up()
    return [message.text for message in OUTBOX.read_state(client.ctx).letters.values()]


def list_lesson_texts(client):
    return [lesson.text for lesson in LessonStore(client.ctx).load_changes().list_live_lessons()]


def send_rules_command(client, arguments, session="agent:main:main", owner=True):
    return send_command(client.ctx, f"/rules {arguments}", Caller(session, owner)).text


def list_call_actions(client, *commands, **fields):
    return [client.send_exec_call(command, **fields)["action"] for command in commands]


def build_instruction_transcript(message, commands=(), start=ORDER_TIME):
    transcript = Transcript(f"s{start:%d%H}-{len(message)}", start=start)
    if commands:
        transcript.add_request("Work.")
        for command in commands:
            transcript.add_exec(command, "ok")
        transcript.add_reply()
    transcript.add_request(message)
    transcript.add_reply()
    return transcript


def draft_instruction(client, message, commands=(), start=ORDER_TIME, **item):
    """Script `item` as the reader's rule for `message`, and return the outcomes of `catch-up`."""
    item = {"text": message, "quote": message, "lines": [message.splitlines()[-1]]} | item
    read_transcript(client.home, build_instruction_transcript(message, commands, start), rules=[item])
    return client.run_catch_up()


def is_call_matched(checks, call, cwd="/nowhere/work"):
    call = build_call("exec", {"command": call}) if isinstance(call, str) else build_call(*call)
    return any(CheckMatcher((check, True) for check in checks).find_matches(call, str(cwd)))
