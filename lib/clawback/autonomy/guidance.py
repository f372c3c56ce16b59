"""Persistent owner instructions for Clawback's agent runs: the brief, the rules and the analysis playbooks."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict

from clawback.core.context import Context
from clawback.core.records import EditedList, LenientTime, Record
from clawback.core.state import StateFile
from clawback.outbox.events import log_initiative_event
from clawback.text.formatting import truncate_line
from clawback.text.markdown import join_lines
from clawback.text.redaction import redact_text
from clawback.text.strings import compute_digest, normalize_text
from clawback.turns import Turn
lazy from clawback.config.loading import load_config
lazy from clawback.gate.store import RULES
lazy from clawback.lessons.brief import get_brief_text

MAX_PLAYBOOK_CHARS = 400

_BUILT_IN_PLAYBOOKS = {
    "decompose-on-delta": "When a total moves, split it up to find who or what drove the change.",
    "outlier-check": "Before trusting an average, see whether a few extreme cases make it.",
    "denominator-check": "When a rate moves, see whether its base moved.",
    "seasonality-check": "Compare with the same point of earlier weeks or years before calling something a trend.",
    "case-to-cohort": "When one case stands out, see whether others like it show the same.",
}


class Playbook(Record):
    model_config = ConfigDict(extra="allow")

    id: str
    title: str = ""
    instruction: str
    source: str = "feedback"
    added_at: LenientTime | None = None


class Playbooks(EditedList[Playbook]):
    """The methods of analysis that the owner taught."""


PLAYBOOKS = StateFile("sapience/playbooks.json", Playbooks, hand_edited=True)


def render_guidance(ctx: Context) -> str:
    """Return the brief and the rules, or an empty string. The gate enforces the rules on tool calls as well."""
    brief = get_brief_text(ctx)
    rules = [
        join_lines(f"- {rule.words}") for rule in RULES.read_state(ctx).list_current(ctx.now) if rule.words not in brief
    ]
    parts = [brief, "\n".join(["The owner's rules:", *rules]) if rules else ""]
    text = "\n".join(filter(None, parts))
    return f"{text}\nNeither do nor propose anything against the owner's wishes and rules above." if text else ""


def list_playbooks(ctx: Context) -> list[Playbook]:
    """Return the built-in playbooks, then the user-defined ones."""
    built_in_playbooks = [
        Playbook(id=name, title=name, instruction=text, source="built-in") for name, text in _BUILT_IN_PLAYBOOKS.items()
    ]
    return built_in_playbooks + _get_playbooks_file(ctx).read_state(ctx).root


def add_playbook(ctx: Context, instruction: str) -> Literal["added", "duplicate", "rejected"]:
    """Store `instruction`, unless it is empty, exceeds `MAX_PLAYBOOK_CHARS`, or equals a known one when normalized."""
    text = " ".join(redact_text(instruction).split())
    if not 0 < len(text) <= MAX_PLAYBOOK_CHARS:
        log_initiative_event(
            ctx,
            "feedback",
            "playbook_rejected",
            reason=f"{len(text)} characters; 1 to {MAX_PLAYBOOK_CHARS} are allowed",
        )
        return "rejected"
    playbook_id = f"taught-{compute_digest(text.casefold(), 8)}"
    with _get_playbooks_file(ctx).edit_state(ctx) as playbooks:
        is_duplicate = any(
            normalize_text(playbook.instruction) == normalize_text(text) for playbook in list_playbooks(ctx)
        )
        if not is_duplicate:
            playbooks.root.append(
                Playbook(id=playbook_id, title=truncate_line(text, 60), instruction=text, added_at=ctx.now)
            )
    log_initiative_event(
        ctx, "feedback", "playbook_duplicate" if is_duplicate else "playbook_added", playbook_id=playbook_id
    )
    return "duplicate" if is_duplicate else "added"


def delete_conversation(ctx: Context, turns: Sequence[Turn]) -> list[str]:
    """Delete the playbooks that quote the owner's requests in `turns`, and return their ids."""
    requests = [normalize_text(redact_text(turn.request)) for turn in turns if turn.speaker == "owner"]
    with _get_playbooks_file(ctx).edit_state(ctx) as playbooks:
        owner_playbooks = (
            playbook
            for playbook in playbooks.root
            if playbook.id.startswith("taught-") and playbook.instruction.strip()
        )
        deleted_ids = [
            playbook.id
            for playbook in owner_playbooks
            if any(normalize_text(playbook.instruction) in text for text in requests)
        ]
        playbooks.root = [playbook for playbook in playbooks.root if playbook.id not in deleted_ids]
    return deleted_ids


def _get_playbooks_file(ctx: Context) -> StateFile[Playbooks]:
    return PLAYBOOKS.bind_path(load_config(ctx).feedback.playbooks_path)
