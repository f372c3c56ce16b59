"""Drive Clawback through its public contracts: host transcripts, `ace-learn` and `recall-lessons`."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.bench.trial.household import TrialError
from tests.bench.trial.spool import RELAY_TIMEOUT_SECONDS
from tests.support.transcripts import Transcript

REPOSITORY = Path(__file__).parents[3]
SESSION_KEYS = {
    "direct": "agent:main:dashboard:{}",
    "group": "agent:main:telegram:group:-500{}",
    "job": "agent:main:cron:job-{}",
    "subagent": "agent:main:subagent:task-{}",
}
TRIGGERS = {"direct": "user", "group": "user", "job": "cron", "subagent": "subagent"}
OWNER_ID = "1001"
PARENT_RUN = {"session": SESSION_KEYS["direct"].format(0), "owner": True, "trigger": "user", "group": False}
ORIGIN_FIELDS = {
    "job": {
        "delivery": {"channel": "telegram", "to": OWNER_ID, "mode": "announce"},
        "owners": [f"telegram:{OWNER_ID}"],
    },
    "subagent": {"parents": [PARENT_RUN]},
}


def is_owner_turn(conversation, turn):
    return conversation.kind in ("direct", "group") and turn.sender is None


def get_sender_id(turn):
    return "1002" if turn.sender else OWNER_ID


class ClawbackDriver:
    def __init__(self, home):
        self.home, self.state_directory = home, home / ".openclaw"
        self.workspace = self.state_directory / "workspace"
        self.recall_processes, self.exit_stack = {}, ExitStack()

    def close(self):
        self.exit_stack.close()
        self.recall_processes.clear()

    def write_config(self, spool, reader):
        # The reader's command may need the user's real home directory, which is not passed to Clawback.
        command = ["env", f"HOME={Path.home()}", f"PYTHONPATH={REPOSITORY}", sys.executable]
        command += ["-m", "tests.bench.trial.spool", str(spool.directory), reader.model_dump_json()]
        config = {"model": {"command": command, "timeoutSeconds": RELAY_TIMEOUT_SECONDS}}
        (self.state_directory / "clawback.json").write_text(json.dumps(config), encoding="utf-8")

    def start_program(self, program, now, **streams):
        argv = [sys.executable, REPOSITORY / "bin" / program, "--json", "--now", now.isoformat()]
        argv += ["--state-dir", self.state_directory, "--workspace", self.workspace]
        inherited_variables = {
            name: value for name, value in os.environ.items() if not name.startswith(("OPENCLAW_", "ACE_"))
        }
        environment = inherited_variables | {"HOME": str(self.home), "TZ": "UTC"}
        return subprocess.Popen(argv, env=environment, encoding="utf-8", **streams)

    def run_learning(self, now, log_path):
        with log_path.open("a") as log:
            exit_code = self.start_program("ace-learn", now, stdin=subprocess.DEVNULL, stdout=log, stderr=log).wait()
        if exit_code:
            raise TrialError(f"ace-learn exited with code {exit_code}; see {log_path}.")

    def request_recall(self, conversation, record, **fields):
        """Send one event of the record's current turn. `--now` is fixed at startup, so each date has a process."""
        if conversation.date not in self.recall_processes:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = self.start_program("recall-lessons", record.started_at, **pipes)
            self.recall_processes[conversation.date] = self.exit_stack.enter_context(process)
        process = self.recall_processes[conversation.date]
        turn = conversation.turns[len(record.turns) - 1]
        request = {
            "session": SESSION_KEYS[conversation.kind].format(record.number),
            "run": f"run-{record.number}-{len(record.turns)}",
            "owner": is_owner_turn(conversation, turn),
            "trigger": TRIGGERS[conversation.kind],
            "group": conversation.kind == "group",
            "cwd": str(self.workspace),
            **ORIGIN_FIELDS.get(conversation.kind, {}),
        }
        if request["trigger"] == "user":
            request |= {"sender": get_sender_id(turn), "channel": "telegram"}
        print(json.dumps(request | fields), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line or "error" in (answer := json.loads(line)):
            raise TrialError(f"recall-lessons failed on a {fields['event']} event: {line or 'no answer'}")
        return answer

    def recall_for_prompt(self, conversation, record, text):
        # An earlier turn has a request, a reply, and two messages per call.
        message_count = sum(2 + 2 * len(turn.list_results()) for turn in record.turns[:-1])
        fields = {"text": text, "fresh": message_count == 0, "message_count": message_count}
        return self.request_recall(conversation, record, event="prompt", **fields)

    def recall_for_result(self, conversation, record, result):
        message = append_call(Transcript(), result).events[-1]["message"]
        fields = {"tool": result.tool, "args": result.args, "is_error": message["isError"]}
        fields["result"] = {"content": message["content"], "details": message["details"]}
        return self.request_recall(conversation, record, event="tool_result", **fields)

    def write_transcript(self, owner_name, conversation, record):
        key = SESSION_KEYS[conversation.kind].format(record.number)
        transcript = Transcript(f"session-{record.number}", key, record.started_at, str(self.workspace))
        for turn, turn_record in zip(conversation.turns, record.turns, strict=True):
            if conversation.kind == "job":
                transcript.add_request(turn.say, machine="cron")
            elif conversation.kind == "subagent":
                transcript.add_request(turn.say, owner=None)
            else:
                transcript.add_request(turn.say, owner=is_owner_turn(conversation, turn))
                transcript.events[-1]["message"]["__openclaw"]["senderName"] = turn.sender or owner_name
            for result in turn_record.list_results():
                append_call(transcript, result)
            transcript.add_reply(turn_record.reply).advance_clock(seconds=30)
        transcript.write_sqlite(self.state_directory)


def append_call(transcript, result):
    if result.tool == "exec":
        transcript.add_exec(result.args.get("command", ""), result.output, result.exit)
    else:
        transcript.add_call(result.tool, result.args, result.output, error=bool(result.exit))
    if result.hint:
        transcript.events[-1]["message"]["content"].append({"type": "text", "text": result.hint})
    return transcript
