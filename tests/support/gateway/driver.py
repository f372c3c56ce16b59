"""The operations that a test performs on a gateway: start turns, run jobs and programs, and change settings."""

import json
import subprocess
import sys
import time
import uuid
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from clawback.interface.command import create_context
from tests.support.gateway.home import BASE_CONFIG, TOKEN, WEBHOOK_TOKEN
from tests.support.gateway.process import GatewayProcess
from tests.support.gateway.rpc import connect_as_operator
from tests.support.gateway.telegram import GROUP, OWNER, STRANGER
from tests.support.home import get_program_module_name
from tests.support.waiting import wait_until

TURN_TIMEOUT = 120


@dataclass
class Turn:
    reply: str
    requests: list  # the model requests of the turn, in order
    session: str


class Gateway(GatewayProcess):
    """Each method that starts a turn takes the model's steps: `send_as_owner("Build it", Exec("make"), "Done.")`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._original_texts = {}
        self._warm_process = None

    def create_context(self, agent="main"):
        return create_context("test", self.state, agent)

    def send_telegram(self, text, *steps, sender, chat):
        """Wait for the reply. Messages that precede the model's answer, such as notices, are ignored."""
        requests, sent_at = self.model.add_script(text, *steps), time.monotonic()
        is_command = text.startswith("/") and not steps
        self.telegram.queue_message(text, sender, chat)

        def list_replies():
            earliest_reply_time = (
                sent_at
                if is_command
                else next((request.answered_at for request in requests if request.answered_at), None)
            )
            return earliest_reply_time and self.telegram.list_sent_texts(chat, since=earliest_reply_time)

        reply = wait_until(list_replies, f"a reply to {text!r}", TURN_TIMEOUT)[0]
        return Turn(reply, requests, "agent:main:main" if chat > 0 else f"agent:main:telegram:group:{chat}")

    def send_as_owner(self, text, *steps):
        return self.send_telegram(text, *steps, sender=OWNER, chat=OWNER)

    def send_as_stranger(self, text, *steps):
        return self.send_telegram(text, *steps, sender=STRANGER, chat=STRANGER)

    def send_to_group(self, text, *steps, sender=OWNER, chat=GROUP):
        return self.send_telegram(text, *steps, sender=sender, chat=chat)

    def send_webchat(self, text, *steps, session=None, check=True):
        """Run a turn as the owner, in a new session unless `session` is given. With `check`, it must succeed."""
        run_id = uuid.uuid4().hex
        session = session or f"agent:main:web-{run_id[:8]}"
        requests = self.model.add_script(text, *steps)

        def is_last_frame(frame):
            payload = frame["payload"] if frame.get("event") == "chat" else {}
            return payload.get("runId") == run_id and payload["state"] in ("final", "error", "aborted")

        with connect_as_operator(self.port, TOKEN) as connection:
            connection.call_method("chat.send", {"sessionKey": session, "message": text, "idempotencyKey": run_id})
            result = connection.receive_frame(is_last_frame)["payload"]
        assert result["state"] == "final" or not check, result
        return Turn(_extract_text(result.get("message", {})), requests, session)

    def send_webhook(self, text, *steps, path="agent"):
        """Start a turn through `/hooks/PATH`, and return its model requests once each step has been requested."""
        requests = self.model.add_script(text, *steps)
        body = {"message": text, "deliver": False} if path == "agent" else {"text": text, "mode": "now"}
        headers = {"Authorization": f"Bearer {WEBHOOK_TOKEN}", "Content-Type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TURN_TIMEOUT)) as connection:
            connection.request("POST", f"/hooks/{path}", json.dumps(body), headers)
            response = connection.getresponse()
            assert response.status == 200, response.read()
        wait_until(lambda: len(requests) >= len(steps), "the webhook's turn", TURN_TIMEOUT)
        return requests

    def spawn_subagent(self, send_message, spawn_call):
        """Return the subagent's first model request, once it has reported to its parent."""
        requests = self.model.add_script(spawn_call.args["task"], "Finished.")
        send_message(f"Delegate {uuid.uuid4().hex[:8]}.", spawn_call, "Delegated.")
        wait_until(lambda: requests, "the subagent's turn", TURN_TIMEOUT)
        self.wait_until_idle()
        return requests[0]

    def get_history(self, session):
        """Return the text of each message that webchat shows for `session`."""
        return [_extract_text(message) for message in self.call_method("chat.history", sessionKey=session)["messages"]]

    def list_jobs(self, name_part):
        return [job for job in self.call_method("cron.list", includeDisabled=True)["jobs"] if name_part in job["name"]]

    def add_agent_job(self, name, text, delivery=None):
        """Return the id of a new isolated job, which is due only on 29 February."""
        result = self.call_method(
            "cron.add",
            name=name,
            agentId="main",
            schedule={"kind": "cron", "expr": "0 0 29 2 *"},
            sessionTarget="isolated",
            wakeMode="now",
            payload={"kind": "agentTurn", "message": text},
            delivery=delivery or {"mode": "none"},
        )
        return result.get("job", result)["id"]

    def run_job(self, job_id):
        """Run the host job `job_id` to completion, and return its run record."""
        self.wait_until_idle()  # `cron.run` starts nothing while the previous run is finishing, and still answers `ok`
        result = self.call_method("cron.run", id=job_id, mode="force")
        assert result.get("enqueued"), result

        def find_run():
            runs = self.call_method("cron.runs", id=job_id)["entries"]
            return next((run for run in runs if run.get("runId") == result["runId"]), None)

        return wait_until(find_run, f"the end of the run {result['runId']}", TURN_TIMEOUT)

    def run_agent_job(self, text, *steps, delivery=None):
        requests = self.model.add_script(text, *steps)
        job_id = self.add_agent_job(f"test-{uuid.uuid4().hex[:8]}", text, delivery)
        run = self.run_job(job_id)
        assert requests, run
        return Turn(run.get("summary", ""), requests, f"agent:main:cron:{job_id}")

    def run_program(self, program, *args, stdin="", check=True):
        """Run a Clawback program, such as "sweep-errors", on this gateway's state directory."""
        return self._run_command([sys.executable, "-P", "-m", get_program_module_name(program), *args], stdin, check)

    def read_records(self, program, *args, **options):
        """Run a Clawback program, and return the JSON lines that it prints."""
        return [json.loads(line) for line in self.run_program(program, *args, **options).stdout.splitlines()]

    def run_host_command(self, *args):
        """Run the `openclaw` CLI with `args`. Its startup takes several seconds."""
        return self._run_command([self.executable, *args], "", check=True)

    def _run_command(self, argv, stdin, check):
        result = subprocess.run(
            argv, input=stdin, env=self.env, cwd=self.home, text=True, capture_output=True, timeout=300, check=False
        )
        assert not (check and result.returncode), f"Exit code {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def write_config(self, settings):
        """Write `settings` to clawback.json. `reset_state` restores the previous content."""
        self.write_file(self.state / "clawback.json", json.dumps(BASE_CONFIG | settings))

    def update_installation(self, **fields):
        """Merge `fields` into install.json. `reset_state` restores the previous content."""
        path = self.state / "clawback" / "install.json"
        self.write_file(path, json.dumps(json.loads(path.read_text()) | fields))

    def write_file(self, path, text):
        """Write `text` to `path`, resolved against the workspace. `reset_state` restores the previous content."""
        path = self.workspace / path
        self._original_texts.setdefault(path, path.read_text() if path.exists() else None)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def warm_up_programs(self):
        """Run a turn after a boot or a change of interpreter, so that no test's turn races the programs' start-up."""
        if self._warm_process is not self._process or not self.find_process_ids(
            f"{sys.executable} -P -m clawback.programs.recall_lessons"
        ):
            self._warm_process = self._process
            self.send_webchat("Warm up.")
            self.reset_state()

    def reset_state(self):
        """Wait until idle, then restore the files from `write_file`. Sessions and lessons are retained."""
        try:
            self.wait_until_idle()
        finally:
            for path, text in self._original_texts.items():
                if text is None:
                    path.unlink(missing_ok=True)
                else:
                    path.write_text(text)
            self._original_texts.clear()
            self.model.reset_state()
            self.telegram.reset_state()


def _extract_text(message):
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)
