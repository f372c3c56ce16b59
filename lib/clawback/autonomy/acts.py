"""The journal of acts, with the file snapshots that undo one.

An act is stored before each step, so a crash cannot make it run twice.
"""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from clawback.autonomy.proposals import Proposal
from clawback.autonomy.trust import get_calibration_file
from clawback.config.schema import READ_ONLY_TOOLS
from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import hold_lock, read_bytes, write_file_atomically
from clawback.core.logs import LogFile, append_text_once
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.evidence.calls import FETCH_TOOLS, TOOL_FAMILIES
from clawback.host.paths import resolve_tool_directory
from clawback.outbox.events import log_initiative_event
from clawback.text.dates import format_iso_time, parse_date
from clawback.text.formatting import format_list, truncate_line
from clawback.text.markdown import escape_inline
from clawback.text.redaction import redact_line, redact_text
from clawback.text.similarity import extract_terms
from clawback.text.strings import decode_text
from clawback.turns import Call
lazy from clawback.config.loading import load_config
lazy from clawback.gate.matching import OperationFacts
lazy from clawback.gate.operations import CallAnalysis

ActState = Literal["planned", "started", "done", "failed", "unknown", "handed_over", "called_off"]
UNDO_PERIOD = timedelta(days=30)
RUN_KEY_PREFIX = "act-"
MAX_FILE_COUNT = 200
MAX_TOTAL_BYTES = 50 * 2**20
# A free-text field of an agent run's reply.
ReportText = Annotated[str, BeforeValidator(lambda value: redact_line(str(value or ""), 1500))]

_JOURNAL_RETENTION = timedelta(days=90)
_STATE_LABELS: dict[ActState, str] = {"unknown": "Outcome unknown", "handed_over": "Handed to the main conversation"}
_LOG_SECTION_START = re.compile(r"^## +(?=\d{4}-\d\d-\d\d)", re.MULTILINE)
_LOG_FIELD = re.compile(r"^(?:- )?\*\*([\w/]+):?\*\*:? *(.*)", re.MULTILINE)
_ABORT_DELAY_SECONDS = 30  # between a run's timeout and its last possible write
_TOOLS_WITHOUT_EFFECT = {*READ_ONLY_TOOLS, *FETCH_TOOLS, "web_search"}
_MAX_LISTED_ACT_COUNT = 5


class FileSnapshot(Record):
    """A file that an act changed. A digest is a SHA-256 of the content, and null where there was no file."""

    path: str
    taken_at: float = Field(description="In seconds since 1970 by the machine's clock, to compare with file times.")
    size: int = 0
    mode: int = 0o644
    digest_before: str | None = Field(None, description="Also the name of the copy in `.clawback/snapshots/`.")
    digest_after: str | None = None
    is_sealed: bool = Field(False, description="`digest_after` is what the act left, with no later edit.")


class Act(Record):
    """One unprompted action, from plan to outcome."""

    item: Proposal
    domain: str
    action_class: str
    state: ActState = Field("planned", description="`handed_over` went to the main conversation.")
    planned_at: Time
    started_at: Time | None = None
    ended_at: Time | None = None
    report: str = ""
    undo: str = ""
    files: list[FileSnapshot] = []
    has_other_effects: bool = Field(False, description="It called a tool whose effects no snapshot covers.")
    undo_key: str | None = Field(None, description="The message that asked for undo; empty for a tool or command.")
    undone_at: Time | None = None
    reported: bool = Field(False, description="Its message is in the outbox, so nothing is left to do.")


class ActJournal(Document):
    """Acts that are planned, running or recent."""

    acts: dict[str, Act] = Field({})


ACTS = StateFile(".clawback/acts.json", ActJournal)
ACT_HISTORY = LogFile(".clawback/acts-history.jsonl", Act)


@dataclass(frozen=True)
class ExecutedAction:
    at: datetime
    text: str
    domain: str
    state: ActState
    undo: str = ""


def read_acts(ctx: Context, since: datetime | None = None) -> list[Act]:
    """Return the journaled acts whose `started_at` is at or after `since`, in insertion order."""
    acts = ACTS.read_state(ctx).acts.values()
    return [act for act in acts if act.started_at and act.started_at >= (since or act.started_at)]


def list_pending_acts(ctx: Context) -> list[Act]:
    """Return the acts that have not yet run, or have not yet been reported."""
    return [act for act in ACTS.read_state(ctx).acts.values() if not act.reported]


@contextmanager
def edit_acts(ctx: Context) -> Iterator[dict[str, Act]]:
    cutoff = ctx.now - max(_JOURNAL_RETENTION, load_config(ctx).autonomy.proposal_expiry)
    with ACTS.edit_state(ctx) as journal:
        yield journal.acts
        archived_ids = [act_id for act_id, act in journal.acts.items() if act.reported and act.planned_at < cutoff]
        ACT_HISTORY.append_records(ctx, *(journal.acts.pop(act_id) for act_id in archived_ids))
        _delete_unused_snapshots(ctx, journal)


def delete_conversation(ctx: Context, proposal_ids: Collection[str]) -> None:
    """Delete the planned acts among a forgotten conversation's `proposal_ids`. Started acts are retained."""
    if proposal_ids:
        with edit_acts(ctx) as acts:
            for act_id in [key for key, act in acts.items() if key in proposal_ids and act.state == "planned"]:
                del acts[act_id]


def get_snapshot_directory(ctx: Context) -> Path:
    return ctx.private_dir / "snapshots"


def _delete_unused_snapshots(ctx: Context, journal: ActJournal) -> None:
    """Delete the snapshots that no undoable act references. The caller must hold the journal's lock."""
    if ctx.dry_run or not (paths := list(get_snapshot_directory(ctx).glob("*"))):
        return
    now = ctx.now
    undoable_acts = (
        act for act in journal.acts.values() if not act.undone_at and now - (act.ended_at or now) <= UNDO_PERIOD
    )
    used_names = {snapshot.digest_before for act in undoable_acts for snapshot in act.files}
    for path in paths:
        if path.name not in used_names:
            path.unlink()


def log_action(ctx: Context, act: Act) -> bool:
    """Append `act` to `action-log.md`, and return False if it was already logged."""
    outcome = _STATE_LABELS.get(act.state, act.state.capitalize())
    note = " ".join(filter(None, [f"{outcome}.", act.report, act.undo and f"To undo: {act.undo}"]))
    fields = {
        "Action": act.item.text,
        "Domain/class": f"{act.domain} / {act.action_class}",
        "Tier": "act",
        "Note": note,
    }
    lines = [f"**{label}:** {escape_inline(value)}" for label, value in fields.items()]
    section = "\n".join([f"## {format_iso_time(act.started_at or ctx.now)}", "", *lines, "", "---"])
    deduplication_key = (
        f"act-{act.item.id.encode().hex()}"  # hex-encoded, so an external id cannot close the HTML comment
    )
    return append_text_once(ctx, ctx.resolve_path(load_config(ctx).output.action_log_path), deduplication_key, section)


def list_executed_actions(ctx: Context, since: datetime) -> list[ExecutedAction]:
    """Return the journal's acts and those that Sapience logged in `action-log.md`, oldest first."""
    journal_actions = [
        ExecutedAction(act.started_at or since, act.item.text, act.domain, act.state, act.undo)
        for act in read_acts(ctx, since)
        if act.state != "called_off"
    ]
    now = ctx.now
    return sorted(
        (action for action in (*journal_actions, *_parse_sapience_actions(ctx, since)) if action.at <= now),
        key=lambda action: action.at,
    )


def _parse_sapience_actions(ctx: Context, since: datetime) -> Iterator[ExecutedAction]:
    path = ctx.resolve_path(load_config(ctx).output.action_log_path)
    text = decode_text(read_bytes(path))
    for section in _LOG_SECTION_START.split(text)[1:]:
        timestamp = parse_date(section.split(maxsplit=1)[0])  # None for a user-defined heading
        if (
            timestamp
            and timestamp >= since
            and "<!-- act-" not in section
            and "Action" in (fields := dict(_LOG_FIELD.findall(section)))
        ):
            domain = fields.get("Domain/class", "").partition("/")[0].strip() or "general"
            has_failed = re.match(r"(?i)\W*(?:act |execution )?failed", fields.get("Note", ""))
            yield ExecutedAction(timestamp, redact_text(fields["Action"]), domain, "failed" if has_failed else "done")


def take_call_snapshots(ctx: Context, request: dict[str, Any]) -> str:
    """Handle the plugin's `{key, name, args, cwd}` before a tool call. A `ClawbackError` blocks the call."""
    call = Call.create_from_values(id="", tool=request["name"], at=ctx.now, args=request["args"], output=None)
    tool_family = TOOL_FAMILIES.get(call.tool)
    if call.tool in _TOOLS_WITHOUT_EFFECT or tool_family in ("read", "search"):
        return ""
    paths = list(dict.fromkeys(islice(_list_changed_paths(ctx, call, request.get("cwd")), MAX_FILE_COUNT + 1)))
    is_file_tool = tool_family in ("edit", "write")
    if is_file_tool and not paths:
        raise ClawbackError(f"Cannot take a snapshot for undo: the {call.tool} call has no file path argument.")
    with edit_acts(ctx) as acts:
        act = acts.get(request["key"].removeprefix(RUN_KEY_PREFIX))
        if not act or act.state != "started":
            raise ClawbackError(f"Blocked the {call.tool} call: run {request['key']!r} has no act in state 'started'.")
        act.has_other_effects |= not is_file_tool
        for path in paths:
            if all(snapshot.path != str(path) for snapshot in act.files):
                act.files.append(_take_snapshot(ctx, act, path))
    return ""


def finalize_snapshots(ctx: Context, act: Act) -> None:
    """Set `digest_after` and `is_sealed` on each snapshot of `act`, and drop the snapshots of unchanged files.

    A file modified after the run's deadline, as is possible after a crash, stays unsealed and undo skips it.
    """
    for snapshot in act.files:
        path = Path(snapshot.path)
        deadline = snapshot.taken_at + load_config(ctx).act.timeout_sec + _ABORT_DELAY_SECONDS
        snapshot.is_sealed = not path.exists() or path.stat().st_mtime <= deadline
        snapshot.digest_after = get_file_digest(path)
    act.files = [snapshot for snapshot in act.files if snapshot.digest_after != snapshot.digest_before]


def get_file_digest(path: Path) -> str | None:
    """Return the SHA-256 hex digest of the file `path`, or None if it does not exist."""
    if not path.is_file():
        return "not-a-file" if path.exists() else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_changed_paths(ctx: Context, call: Call, reported_cwd: str | None) -> Iterator[Path]:
    cwd = resolve_tool_directory(ctx, "", reported_cwd or str(ctx.workspace))
    for operation in CallAnalysis(call, cwd, is_live=True).operations:
        for access_mode, path_text in OperationFacts(operation, is_live=True).accesses:
            if access_mode == "read" or (access_mode == "delete" and os.path.islink(path_text)):
                continue
            path = Path(path_text).resolve()
            if access_mode == "delete" and path.is_dir():
                yield from (child for child in path.rglob("*") if child.is_file() and not child.is_symlink())
            elif path.is_file() or not path.exists():
                yield path


def _take_snapshot(ctx: Context, act: Act, path: Path) -> FileSnapshot:
    if path.is_relative_to(ctx.private_dir.resolve()) or path == get_calibration_file(ctx).get_path(ctx).resolve():
        raise ClawbackError(f"An act may not change {path}, which holds Clawback's own state.")
    size_bytes = path.stat().st_size if path.exists() else 0
    if (
        len(act.files) >= MAX_FILE_COUNT
        or size_bytes + sum(file_snapshot.size for file_snapshot in act.files) > MAX_TOTAL_BYTES
    ):
        limit_text = f"{MAX_FILE_COUNT} files and {MAX_TOTAL_BYTES // 2**20} MiB"
        raise ClawbackError(f"An act may change at most {limit_text}, the snapshot limit for undo.")
    snapshot = FileSnapshot(path=str(path), taken_at=time.time(), size=size_bytes)
    if path.exists():
        content = path.read_bytes()
        snapshot.digest_before, snapshot.mode = hashlib.sha256(content).hexdigest(), path.stat().st_mode & 0o777
        write_file_atomically(get_snapshot_directory(ctx) / snapshot.digest_before, content)
    return snapshot


def find_act(ctx: Context, query: str) -> Act:
    """Return the recent act whose id or terms match `query` best, or the latest one for an empty `query`."""
    acts = [act for act in read_acts(ctx, ctx.now - UNDO_PERIOD) if act.ended_at]
    acts.sort(key=lambda act: act.ended_at or act.planned_at)
    if not acts:
        raise ClawbackError(f"I have done nothing unasked in the last {UNDO_PERIOD.days} days.")
    if not query.strip():
        return acts[-1]
    if exact_match := next((act for act in acts if act.item.id == query.strip()), None):
        return exact_match
    query_terms = set(extract_terms(query))
    scores = [len(query_terms.intersection(extract_terms(f"{act.item.text} {act.report}"))) for act in acts]
    matches = [act for act, score in zip(acts, scores, strict=True) if score == max(scores)]
    matches = [act for act in matches if not act.undone_at] or matches[-1:]
    if max(scores) and len(matches) == 1:
        return matches[0]
    choice_listing = "\n".join(
        f"- {truncate_line(act.item.text, 120)}" for act in reversed(matches[-_MAX_LISTED_ACT_COUNT:])
    )
    raise ClawbackError(f"Which one do you mean?\n{choice_listing}")


def undo_act(ctx: Context, act_id: str, *, message_key: str = "") -> str:
    """Restore all files of the act `act_id`, or none on a conflict. Return the result text for the owner.

    With `message_key`, the result is empty if another key, or the agent's tool, has handled the request.
    """
    with edit_acts(ctx) as acts:
        if not (act := acts.get(act_id)):
            return "I have no record of that change, so I undid nothing."
        if message_key and act.undo_key not in (None, message_key):
            return ""
        is_retry, act.undo_key = bool(message_key) and act.undo_key == message_key, message_key
        if act.undone_at and not is_retry:
            return "That is already undone."
        manual_steps = f" To undo it by hand: {act.undo}" if act.undo else ""
        if not act.files or ctx.now - (act.ended_at or ctx.now) > UNDO_PERIOD:
            return f"I have no earlier file content to restore for that, so I undid nothing.{manual_steps}"
        if not act.undone_at:
            if conflicts := [snapshot for snapshot in act.files if _is_modified_after_act(snapshot)]:
                return f"I undid nothing, because {_format_file_names(conflicts)} has been edited since.{manual_steps}"
            if not ctx.dry_run:
                _restore_files(ctx, act.files)
            act.undone_at = ctx.now
            log_initiative_event(
                ctx, "sapience", "act_undone", proposal_id=act_id, domain=act.domain, files=len(act.files)
            )
    restored_snapshots = [snapshot for snapshot in act.files if snapshot.digest_before]
    created_snapshots = [snapshot for snapshot in act.files if not snapshot.digest_before]
    parts = [
        f"{verb} {_format_file_names(snapshots)}"
        for verb, snapshots in (("restored", restored_snapshots), ("removed", created_snapshots))
        if snapshots
    ]
    if act.has_other_effects:
        return f"I {' and '.join(parts)}, but I cannot take back its other steps.{manual_steps}"
    return f"Undone: I {' and '.join(parts)}."


def _is_modified_after_act(snapshot: FileSnapshot) -> bool:
    """Return whether the file's digest differs from both `digest_before` and a sealed `digest_after`."""
    digest = get_file_digest(Path(snapshot.path))
    return digest != snapshot.digest_before and not (snapshot.is_sealed and digest == snapshot.digest_after)


def _restore_files(ctx: Context, snapshots: list[FileSnapshot]) -> None:
    """Restore `snapshots`, skipping files already restored, whose copies an interrupted undo may have deleted."""
    snapshot_directory = get_snapshot_directory(ctx)
    snapshots = [snapshot for snapshot in snapshots if get_file_digest(Path(snapshot.path)) != snapshot.digest_before]
    if unrestorable_snapshots := [
        snapshot
        for snapshot in snapshots
        if snapshot.digest_before
        and get_file_digest(snapshot_directory / snapshot.digest_before) != snapshot.digest_before
    ]:
        raise ClawbackError(
            f"I undid nothing, because my copy of {_format_file_names(unrestorable_snapshots)} is missing or damaged."
        )
    for snapshot in snapshots:
        with hold_lock(ctx, path := Path(snapshot.path)):
            if snapshot.digest_before:
                write_file_atomically(
                    path, (snapshot_directory / snapshot.digest_before).read_bytes(), mode=snapshot.mode
                )
            else:
                path.unlink(missing_ok=True)


def _format_file_names(snapshots: list[FileSnapshot]) -> str:
    return format_list(Path(snapshot.path).name for snapshot in snapshots)


HOOKS = {"before_tool_call": take_call_snapshots}
