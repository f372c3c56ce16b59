"""A directory of prompts and their answers. Run as a module, it is Clawback's `model.command`."""

import sys
import time
from pathlib import Path

import portalocker

from tests.bench.trial.backends import Backend, BackendError

POLL_SECONDS = 0.5
RELAY_TIMEOUT_SECONDS = 6 * 3600


def write_atomically(path, text):
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(text, encoding="utf-8")
    temporary_path.replace(path)


def is_locked(path):
    try:
        with portalocker.Lock(path, timeout=0, fail_when_locked=True):
            return False
    except portalocker.AlreadyLocked:
        return True


class Spool:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def get_path(self, prompt_number, suffix):
        return self.directory / f"{prompt_number:04}.{suffix}"

    def list_numbers(self, suffix):
        return sorted(int(path.stem) for path in self.directory.glob(f"*.{suffix}"))

    def read_prompt(self, prompt_number):
        return self.get_path(prompt_number, "prompt").read_text(encoding="utf-8")

    def read_prompts(self):
        """Return the prompts that were answered."""
        return [self.read_prompt(prompt_number) for prompt_number in self.list_numbers("answer")]

    def list_pending_numbers(self):
        """Return the numbers of unanswered prompts whose caller is still waiting."""
        unanswered_numbers = sorted(set(self.list_numbers("prompt")) - set(self.list_numbers("answer")))
        return [
            prompt_number for prompt_number in unanswered_numbers if is_locked(self.get_path(prompt_number, "lock"))
        ]

    def write_answer(self, prompt_number, answer):
        write_atomically(self.get_path(prompt_number, "answer"), answer)

    def request_answer(self, prompt, backend):
        with portalocker.Lock(self.directory / "counter", timeout=60):
            prompt_number = max(self.list_numbers("lock"), default=0) + 1
            self.get_path(prompt_number, "lock").touch()
        with portalocker.Lock(self.get_path(prompt_number, "lock"), timeout=60):
            write_atomically(self.get_path(prompt_number, "prompt"), prompt)
            if not backend.is_relay():
                self.write_answer(prompt_number, backend.complete_chat([{"role": "user", "content": prompt}]))
            deadline = time.monotonic() + RELAY_TIMEOUT_SECONDS
            while not self.get_path(prompt_number, "answer").exists():
                if time.monotonic() > deadline:
                    raise BackendError(f"Timed out after {RELAY_TIMEOUT_SECONDS} s waiting for answer {prompt_number}.")
                time.sleep(POLL_SECONDS)
        return self.get_path(prompt_number, "answer").read_text(encoding="utf-8")


if __name__ == "__main__":
    try:
        print(Spool(Path(sys.argv[1])).request_answer(sys.stdin.read(), Backend.model_validate_json(sys.argv[2])))
    except BackendError as error:
        sys.exit(str(error))
