"""Builders of passes and trust profiles, and a fake plugin that also runs the agent."""

import json
from datetime import timedelta

from tests.support.home import NOW
from tests.support.owner import FakePlugin
from tests.support.workspace import write_workspace_file

ARRAY_NAMES = {
    "observation": "observations",
    "action": "proposed_actions",
    "audit": "proposed_audits",
    "question": "open_questions",
}
DONE_REPLY = {"status": "done", "report": "Added the label.", "undo": "Remove the label."}


def build_action_item(key, text=None, **fields):
    text = text or f"Label github issue {key} as stale"
    return "action", {"id": str(key), "text": text, "rationale": "It is idle.", "reversible": True} | fields


def build_hypothesis_item(key, text=None, **fields):
    text = text or f"The github queue {key} seems to grow"
    return "observation", {"id": str(key), "text": text, "evidence": "One look.", "evidence_grade": "hunch"} | fields


def build_pass_line(*items, name=None, at=NOW, **fields):
    arrays = {
        array: [entry for entry_type, entry in items if entry_type == item_type]
        for item_type, array in ARRAY_NAMES.items()
    }
    header = {"pass_id": name or f"pass-{items[0][1].get('id')}", "timestamp": at.isoformat(), "summary": ""}
    return json.dumps(header | arrays | fields) + "\n"


def append_passes(home, *lines):
    path = home.workspace / "proactive-thinking/proposals.jsonl"
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(lines)


def write_trust_profile(home, tier="act", domain="github", at=NOW):
    """Write calibration.json with `tier` for every action class of `domain`."""
    entry = {"domain": domain, "tier": tier, "confidence": 0.9, "last_calibrated": at.isoformat()}
    classes = [f"{domain}/action", f"{domain}/audit", "observation", "question"]
    write_workspace_file(home, "sapience/calibration.json", [entry | {"action_class": name} for name in classes])


def offset_now(**duration):
    return NOW + timedelta(**duration)


class FakeAgentPlugin(FakePlugin):
    """Unlike the host, it reruns a key after a restart, so only the act journal prevents a repeated act."""

    def __init__(self, home):
        self.runs, self.reply = [], lambda request: DONE_REPLY
        super().__init__(home)

    def start_server(self):
        self._outcomes = {}
        super().start_server()

    def _handle_run(self, request):
        if request["key"] not in self._outcomes:
            self.runs.append(request)
            reply = self.reply(request) if request["tools"] else {"status": "unknown"}
            reply = {"value": 1} if request["key"].startswith("watch-") and reply is DONE_REPLY else reply
            text = reply if isinstance(reply, str) else json.dumps(reply)
            response = {"text": text, "session": "s", "usage": {"input_tokens": 90, "output_tokens": 10}}
            self._outcomes[request["key"]] = reply if isinstance(reply, dict) and "error" in reply else response
        return self._outcomes[request["key"]]
