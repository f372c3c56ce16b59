"""A stub interpreter that replaces every program that the plugin starts. Tests configure it through files."""

import json
import os
import sys
import time
from pathlib import Path


class StubPrograms:
    def __init__(self, directory):
        self._directory = directory
        self.python = directory / "python"
        self.python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{directory}" "$@"\n')
        self.python.chmod(0o700)
        (directory / "requests.jsonl").touch()
        self.set_answers()

    def set_answers(self, **answers_by_event):
        """Each key is `PROGRAM__EVENT`. Its value is an answer, a fault name, or a list of these to use in order."""
        temporary_path = self._directory / "answers.tmp"
        temporary_path.write_text(json.dumps(answers_by_event))
        temporary_path.replace(self._directory / "answers.json")

    def read_log(self):
        """Return `[program, request]` for each request so far. A program's start is logged as the event `start`."""
        *complete_lines, _ = (self._directory / "requests.jsonl").read_text().split("\n")
        return [json.loads(line) for line in complete_lines]

    def list_requests(self, program, event):
        return [request for name, request in self.read_log() if (name, request["event"]) == (program, event)]


def serve_requests(directory, program, argv):
    request_counts = {}

    def select_answer(request):
        # The plugin probes a gate that has crashed, at a time that depends on the clock and not on the test.
        if request["event"] == "finalize" and request["session"].endswith(":clawback-probe"):
            return {"action": "pass"}
        with (directory / "requests.jsonl").open("a") as log:
            log.write(json.dumps([program, request]) + "\n")
        key = f"{program}__{request['event']}"
        answer = json.loads((directory / "answers.json").read_text()).get(key, {})
        if isinstance(answer, list):
            index = request_counts[key] = request_counts.get(key, -1) + 1
            return answer[index] if index < len(answer) else {}
        return answer

    def handle_request(request):
        match answer := select_answer(request):
            case "hang":
                time.sleep(60)
            case "wait_for_release":  # until the test sets other answers
                while "wait_for_release" in (directory / "answers.json").read_text():
                    time.sleep(0.01)
            case "crash":
                sys.exit("MemoryError")
            case "invalid_json":
                print("{not json", flush=True)
            case _ if "id" in request:
                if request.get("with_audience"):
                    answer = {"audience": {"claims_notes": request["owner"] and not request["group"]}, **answer}
                print(json.dumps({"id": request["id"], **answer}), flush=True)

    handle_request({"event": "start", "argv": argv, "pid": os.getpid()})
    for line in sys.stdin:
        handle_request(json.loads(line))


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]), sys.argv[4].removeprefix("clawback.programs."), sys.argv[2:])
