"""The subprocess of `ScriptedModel`. Imports are minimal to reduce startup time."""

import fcntl
import json
import os
import re
import sys
import time


def main(directory):
    prompt, purpose = sys.stdin.buffer.read().decode(), os.environ.get("CLAWBACK_PURPOSE")
    with open(f"{directory}/rules.json") as rules_file:
        rule = next(
            candidate_rule
            for candidate_rule in json.load(rules_file)
            if candidate_rule["words"] in prompt and candidate_rule["purpose"] in (None, purpose)
        )
    with (
        open(f"{directory}/calls.jsonl", "a") as log_file,
        open(f"{directory}/uses-{rule['id']}", "a") as use_count_file,
    ):
        fcntl.flock(log_file, fcntl.LOCK_EX)
        log_file.write(
            json.dumps({"prompt": prompt, "purpose": purpose, "model": os.environ.get("CLAWBACK_MODEL")}) + "\n"
        )
        answer = rule["answers"][min(os.fstat(use_count_file.fileno()).st_size, len(rule["answers"]) - 1)]
        use_count_file.write(".")
    if isinstance(answer, dict) and "$until" in answer:
        while not os.path.exists(answer["$until"]):
            time.sleep(0.05)
        answer = {}
    if isinstance(answer, dict) and "$sleep" in answer:
        time.sleep(answer["$sleep"])
        answer = answer["answer"]
    if isinstance(answer, dict) and "$fail" in answer:
        print(answer["$fail"], file=sys.stderr)
        return answer["code"]
    text = answer if isinstance(answer, str) else json.dumps(answer)
    if rule["groups"] and (prompt_match := re.search(rule["groups"], prompt)):
        text = re.sub(r"\$(\d)", lambda placeholder_match: prompt_match[int(placeholder_match[1])], text)
    sys.stdout.buffer.write(text.encode())
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
