"""A workspace written by the Sapience suite on the day before `NOW`."""

import hashlib
import json

AT = "2026-09-01T16:00:00.000Z"
GOAL, OLD_GOAL = "goal-1788000000000-k3x9qa", "goal-1760000000000-zz81mm"
QUEUED, DELIVERED = "Archive the stale slack channels", "Renew the github token before Friday"
PASS = {
    "pass_id": "pass-1",
    "timestamp": AT,
    "summary": "Two things",
    "nothing_to_report": False,
    "observations": [],
    "proposed_actions": [
        {"id": key, "text": text, "rationale": "It is due", "estimated_effort": "small", "priority": 3}
        for key, text in [("item-1", DELIVERED), ("item-2", QUEUED)]
    ],
    "proposed_audits": [],
    "open_questions": [],
}
_GOAL = {
    "id": GOAL,
    "description": "Grow the newsletter",
    "decomposed_approaches": [],
    "active_approach": "Guest posts",
    "status": "active",
    "created_at": AT,
    "updated_at": AT,
    "next_status_delivery": "2026-09-07T16:00:00.000Z",
    "progress_notes": [{"timestamp": AT, "summary": "Pitched Ada", "actions_taken": [], "what_changed": ""}],
    "blockers": [{"description": "No logo", "since": AT, "waiting_on": "Bo"}],
}
_BUDGET = {"date": "2026-09-02", "count": 2}

# Users read and edit these, so their paths and formats are preserved.
PRESERVED_FILES = {
    "proactive-thinking/outcomes.json": {
        "item-1": {
            "proposal_id": "item-1",
            "proposal_type": "action",
            "pass_id": "pass-1",
            "created_at": AT,
            "state": "pending",
            "text": DELIVERED,
        }
    },
    "sapience/calibration.json": [
        {
            "domain": "github",
            "action_class": "github/action",
            "tier": "act",
            "confidence": 0.7,
            "confirmed_count": 8,
            "corrected_count": 1,
            "last_calibrated": AT,
            "notes": "Mine",
        }
    ],
    "sapience/hypotheses.json": [
        {
            "id": "hyp-1",
            "text": "Signups dip on public holidays",
            "domain": "general",
            "status": "open",
            "sightings": 2,
            "evidence": [{"at": AT, "verdict": "inconclusive", "note": "Too few"}],
            "first_seen": AT,
            "last_seen": AT,
            "last_tested": AT,
        }
    ],
    "sapience/watches.json": [
        {
            "id": "watch-1",
            "name": "Signups",
            "query_hint": "PostHog",
            "cadence_hours": 168,
            "delta_policy": {"kind": "always"},
            "readings": [{"at": AT, "value": 41}],
            "created_at": AT,
            "last_checked": AT,
            "my_note": "A field of the user's own",
        }
    ],
    "sapience/skill-proposals.json": [
        {
            "id": "0a1b2c3d",
            "name": "Invoice filing",
            "summary": "File them",
            "status": "proposed",
            "evidence_count": 3,
            "created_at": AT,
            "updated_at": AT,
        }
    ],
    "sapience/playbooks.json": [
        {"id": "taught-1", "title": "Plans", "instruction": "Split by plan", "source": "feedback", "added_at": AT}
    ],
    "goals/goals.json": [
        _GOAL
        | {
            "instructions": "Count readers.",
            "metric": {"name": "Readers", "target": 1000, "unit": "people", "query_hint": "Mail tool", "baseline": 200},
            "todos": [{"id": "t1", "text": "Pitch Cy", "status": "done", "added_at": AT, "done_at": AT}],
        },
        _GOAL | {"id": OLD_GOAL, "description": "Move house", "status": "completed", "active_approach": ""},
    ],
}
APPEND_ONLY_FILES = {
    "proactive-thinking/proposals.jsonl": json.dumps(PASS) + "\n",
    "proactive-thinking/log.md": f"## {AT} — Pass pass-1\n\nTwo things\n",
    "sapience/action-log.md": f"## {AT}\n\n**Action:** Closed issue 4\n**Domain/class:** github / github/action\n"
    "**Tier:** act\n**Note:** done\n\n---\n",
    "sapience/feedback.md": f"## {AT}\n\n**Signal type:** confirmation\n**Domain:** github\n**Message:** Good call\n",
    "sapience/events.jsonl": json.dumps({"ts": AT, "plugin": "sapience", "type": "act_executed", "ok": True}) + "\n",
    "skill-proposals.md": "### Invoice filing\n\nSteps.\n",
}
READ_ONLY_FILES = {
    "sapience/processed-passes.json": {"pass_ids": ["pass-1"]},
    "sapience/delivered-ledger.json": [{"key": hashlib.sha256(DELIVERED.lower().encode()).hexdigest()[:16], "ts": AT}],
    "sapience/pending-deliveries.json": [
        {"id": "item-2", "kind": "item", "prompt": f"[SAPIENCE: PROPOSE] {QUEUED}", "queued_at": AT, "text": QUEUED},
        {"id": "digest-2026-08-28", "kind": "digest", "prompt": "[SAPIENCE: WEEKLY DIGEST] Old week", "queued_at": AT},
    ],
    "sapience/push-state.json": _BUDGET,
    "sapience/calibrate-state.json": _BUDGET,
    "sapience/investigation-state.json": _BUDGET,
    "sapience/digest-state.json": {"lastSentDate": "2026-08-28"},
    "sapience/.routing.lock": {"pid": 999999, "started_at": AT},
    "sapience/.skip-state.json": {"last": "outside_hours"},
    "proactive-thinking/.pass.lock": {"pid": 999999, "started_at": AT},
    "goals/inbox.md": "# Goals\nMove house\nGrow the newsletter\nLearn Go\n",
    "goals/inbox-position.json": {"position": len("# Goals\nMove house\nGrow the newsletter\n")},
    f"skills/goal-{GOAL}/SKILL.md": f"---\nname: goal-{GOAL}\ndescription: In its words\n---\nCount readers.\n",
}
