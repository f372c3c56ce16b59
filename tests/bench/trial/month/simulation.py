"""Run the real programs in this process through each day, with a fake plugin.

Jobs run five minutes after each conversation and four times a day, and dreaming at 03:30. A note counts as received at
the next conversation. Isolated runs get no tools.
"""

import heapq
import json
import os
import traceback
from contextlib import ExitStack, closing
from datetime import datetime, time, timedelta
from importlib.util import find_spec
from unittest.mock import patch
from zoneinfo import ZoneInfo

from click.testing import CliRunner

from clawback.config.loading import load_config
from clawback.host.gateway import Completion
from clawback.host.installation import INSTALLATION, Installation
from clawback.lessons.store import LessonStore
from clawback.model.backends import CommandBackend
from tests.bench.trial.backends import BackendError
from tests.bench.trial.month.records import (
    RECORD_FILE,
    MessageItem,
    ModelCall,
    MonthRecord,
    ReceivedMessage,
    StoredLesson,
)
from tests.bench.trial.month.scenario import ScriptedConversation, ScriptedTurn
from tests.bench.trial.spool import RELAY_TIMEOUT_SECONDS, write_atomically
from tests.support.home import Home, load_program_main
from tests.support.owner import FakePlugin
from tests.support.transcripts import Transcript
lazy from clawback.autonomy.triggers import render_initiative_sections

DREAM_RUN_TIME = time(3, 30)
TICK_TIMES = (time(8), time(12), time(16), time(19))
TICK_COMMANDS = (
    "ace-learn --scheduled",
    "take-feedback",
    "think-pass",
    "route-proposals",
    "track-goals",
    "weekly-digest",
)
GO_LIVE_OFFER_ID = "dream-go-live"
GO_LIVE_ANSWER = ScriptedTurn(say="Yes, go ahead and switch that on.", reply="Will do.")
NO_TOOLS_NOTE = "\n\n(No tool is available in this run. Give your final answer now.)"
DREAMING_CONFIG = {  # as `clawback install --dream` writes it
    "enabled": True,
    "candidateStore": {"enabled": True, "shadow": True},
    "permissionBoundary": {"targetScope": "agent"},
    "prevalence": {"personalSingleTenant": True},
}


class ModelPlugin(FakePlugin):
    """Passes each isolated run of the agent to `request_answer(prompt, purpose)`."""

    def __init__(self, home, request_answer):
        super().__init__(home)
        self.request_answer = request_answer

    def _handle_run(self, request):
        return {"text": self.request_answer(request["prompt"] + NO_TOOLS_NOTE, "agent-run"), "session": "isolated"}


class MonthSimulation:
    """`complete_prompt(prompt, purpose)` returns the model's answer."""

    def __init__(self, directory, scenario, complete_prompt):
        self.directory, self.complete_prompt = directory, complete_prompt
        self.home, self.record = Home(directory / "home"), MonthRecord(scenario=scenario)
        self.timezone, self.now = ZoneInfo(scenario.timezone), datetime.combine(scenario.first_day, time())
        self.has_reader = find_spec("clawback.admin.reader_context") is not None  # false at ab7272f
        self.initiative_sections, self.note_items, self.events, self.event_count = {}, {}, [], 0

    def get_aware_time(self):
        return self.now.replace(tzinfo=self.timezone)

    def schedule_event(self, due_at, handler, *arguments):
        self.event_count += 1
        heapq.heappush(self.events, (due_at, self.event_count, handler, arguments))

    def run_month(self):
        scenario = self.record.scenario
        for conversation in scenario.conversations:
            self.schedule_event(conversation.at, self.play_conversation, conversation)
        for day in scenario.list_days():
            self.schedule_event(datetime.combine(day + timedelta(days=1), DREAM_RUN_TIME), self.execute_dream_run)
            for tick_time in TICK_TIMES:
                self.schedule_event(datetime.combine(day, tick_time), self.run_tick)
        with ExitStack() as stack:
            self.install_clawback(stack)
            while self.events:
                self.now, _, handler, arguments = heapq.heappop(self.events)
                handler(*arguments)
                self.save_record()
            ctx = self.home.create_context(now=self.get_aware_time())
            lessons = LessonStore(ctx).load_changes().list_live_lessons()
            self.record.lessons = [StoredLesson(text=lesson.text, source=lesson.source) for lesson in lessons]
            self.record.is_dreaming_live = not load_config(ctx).dreaming.candidate_store.shadow
        self.record.is_complete = True
        self.save_record()
        return self.record

    def save_record(self):
        write_atomically(self.directory / RECORD_FILE, self.record.model_dump_json())

    def install_clawback(self, stack):
        inherited_variables = {
            name: value for name, value in os.environ.items() if not name.startswith(("OPENCLAW_", "ACE_"))
        }
        stack.enter_context(patch.dict(os.environ, inherited_variables | {"HOME": str(self.home.root)}, clear=True))
        self.plugin = stack.enter_context(closing(ModelPlugin(self.home, self.request_answer)))
        config = {
            "model": {"command": ["trial"], "timeoutSeconds": RELAY_TIMEOUT_SECONDS},
            "activeHours": {"timezone": self.timezone.key},
            "delivery": {"target": "telegram:1001"},
            "dreaming": DREAMING_CONFIG,
        }
        self.home.write_config(config)
        installation = Installation(initiative=True, dream=True, scheduler="cron", installed_at=self.get_aware_time())
        INSTALLATION.write_state(self.home.create_context(now=self.get_aware_time()), installation)

        def complete_request(_model, request):
            return Completion(self.request_answer(request.prompt, request.purpose), "trial", None)

        stack.enter_context(patch.object(CommandBackend, "complete_prompt", complete_request))
        if self.has_reader:

            def record_sections(*arguments):
                self.initiative_sections = render_initiative_sections(*arguments)
                return self.initiative_sections

            stack.enter_context(patch("clawback.admin.reader_context.render_initiative_sections", record_sections))

    def request_answer(self, prompt, purpose):
        call = ModelCall(at=self.now, purpose=purpose, prompt_chars=len(prompt))
        if purpose == "read":
            call.initiative_chars = sum(map(len, self.initiative_sections.values()))
        self.record.calls.append(call)
        return self.complete_prompt(prompt, purpose)

    def run_program(self, command):
        """Run `command` and return its JSON lines. A failure is recorded and the month continues, as under cron."""
        program, *arguments = command.split()
        arguments += ["--json", "--state-dir", str(self.home.state), "--now", self.get_aware_time().isoformat()]
        result = CliRunner().invoke(load_program_main(program), arguments)
        if isinstance(result.exception, BackendError):
            raise result.exception
        if result.exit_code:
            has_crashed = not isinstance(result.exception, SystemExit)
            cause = "".join(traceback.format_exception(result.exception)) if has_crashed else result.stderr
            self.record.program_errors.append(f"{self.now} {command}: exit code {result.exit_code}: {cause.strip()}")
        return [json.loads(line) for line in result.stdout.splitlines()]

    def execute_dream_run(self):
        self.run_program("dream-run")
        self.run_program("dream-run observe --all")

    def run_tick(self):
        for command in TICK_COMMANDS:
            self.run_program(command)
        sent_count = len(self.plugin.sent)
        if not (lines := self.run_program("drain-deliveries")):
            return
        messages_by_id = json.loads((self.home.workspace / ".clawback/outbox.json").read_bytes())["letters"]
        items_by_key = {}
        for line in lines:
            items_by_key.setdefault(messages_by_id[line["id"]].get("parcel"), []).append(
                MessageItem.model_validate(line)
            )
        for request in self.plugin.sent[sent_count:]:
            self.receive_message(request["text"], items_by_key.pop(request["key"]), is_push=True)
        self.note_items |= items_by_key

    def receive_message(self, text, items, *, is_push):
        self.record.messages.append(ReceivedMessage(at=self.now, is_push=is_push, text=text, items=items))
        if any(item.id == GO_LIVE_OFFER_ID for item in items):
            answer = ScriptedConversation(at=self.now + timedelta(minutes=10), turns=[GO_LIVE_ANSWER])
            self.schedule_event(answer.at, self.play_conversation, answer)

    def play_conversation(self, conversation):
        for key in [key for key in self.plugin.notes if key not in self.plugin.taken]:
            self.plugin.taken.add(key)
            if items := self.note_items.pop(key.removesuffix("-note"), None):
                self.receive_message("\n".join(item.text for item in items), items, is_push=False)
        self.record.conversations.append(conversation)
        session = f"session-{len(self.record.conversations)}"
        transcript = Transcript(session, start=self.get_aware_time(), cwd=str(self.home.workspace))
        for turn in conversation.turns:
            transcript.add_request(turn.say)
            for command, output in turn.commands.items():
                transcript.add_exec(command, output)
            for call in turn.tool_calls:
                transcript.add_call(call.tool, call.args, call.output)
            transcript.add_reply(turn.reply).advance_clock(seconds=20)
        if self.has_reader:
            transcript.write_sqlite(self.home.state)
        else:  # ab7272f needs the zstandard package for SQLite transcripts
            os.utime(transcript.write_jsonl(self.home.state), (transcript.now.timestamp(),) * 2)
        self.schedule_event(transcript.now.replace(tzinfo=None) + timedelta(minutes=5), self.run_tick)
