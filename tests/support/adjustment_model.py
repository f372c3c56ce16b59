"""A `model.command` that reads "Adjust: X" as an adjustment, and reports each repeated one as a pattern.

It proposes a pattern from the second occurrence on, regardless of date, so that only validation can reject it.
"""

import json
import os
import re
import sys
from collections import defaultdict


def build_answer(prompt, purpose):
    if purpose == "read":
        matches = re.findall(r"(?m)^\[(\d+)\] OWNER[^:]*: Adjust: (.+)$", prompt)
        return {
            "corrections": [
                {"preferred": preferred_text, "minor": True, "quote": preferred_text[:20], "lines": [line_number]}
                for line_number, preferred_text in matches
            ]
        }
    labels_by_text = defaultdict(list)
    for label, text in re.findall(r'(?m)^(a\d+) \([^)]*\): (.+) "', prompt):
        labels_by_text[text].append(label)
    known_labels = {text: label for label, text in re.findall(r"(?m)^(p\d+|\w+-\d+) \([^)]*\): (.+)$", prompt)}
    return {
        "patterns": [
            {"text": text, "known": known_labels.get(text), "cites": labels}
            for text, labels in labels_by_text.items()
            if len(labels) > 1 or text in known_labels
        ]
    }


if __name__ == "__main__":
    print(json.dumps(build_answer(sys.stdin.read(), os.environ["CLAWBACK_PURPOSE"])))
