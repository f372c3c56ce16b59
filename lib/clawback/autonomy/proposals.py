"""Thinking passes and their proposals: lenient parsing, `proposals.jsonl`, `log.md`, and each proposal's outcome."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from pydantic import ConfigDict, Field, RootModel

from clawback.config.schema import Priority
from clawback.core.context import Context
from clawback.core.files import hold_lock, read_bytes, read_text, write_text
from clawback.core.logs import LogFile, append_text, append_text_once, list_text_log_files
from clawback.core.records import Record, Time
from clawback.core.state import StateFile
from clawback.outbox.events import log_initiative_event
from clawback.outbox.messages import ItemAnswer
from clawback.text.dates import format_iso_time, parse_date
from clawback.text.json_values import parse_json5
from clawback.text.markdown import escape_inline
from clawback.text.strings import BYTE_ORDER_MARK, compute_digest, decode_text
from clawback.turns import NESTING_LIMIT, limit_nesting
lazy from clawback.config.loading import load_config

ProposalType = Literal["observation", "action", "audit", "question"]
EvidenceGrade = Literal["hunch", "quick_check", "replicated"]
Effort = Literal["small", "medium", "large"]
MAX_PROPOSAL_CHARS = 8000

_RELATIVE_DAY = re.compile(r"(?i)\b(?:tonight|tomorrow)\b")
_URGENT_LIFETIME = timedelta(days=3)  # priority 5 denotes a same-day deadline
_MAX_SUBJECT_CHARS = 100
_GRADES: dict[str, EvidenceGrade] = {name: name for name in get_args(EvidenceGrade)}
_EFFORTS: dict[str, Effort] = {name: name for name in get_args(Effort)}
# Group 1 is a lone surrogate, which JavaScript leaves when it truncates a string inside an emoji.
_JSON_ESCAPE = re.compile(r"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)")
_MAX_JSON5_CHARS = 1_000_000  # a longer text must be strict JSON, whose parser is much faster
_OUTCOME_RETENTION = timedelta(days=30)


class ProposalArray(NamedTuple):
    """The keys of one proposal type in `proposals.jsonl`: its array, and its `text` and `detail` fields."""

    name: str
    text: str
    detail: str


PROPOSAL_ARRAYS: dict[ProposalType, ProposalArray] = {
    "observation": ProposalArray("observations", "text", "evidence"),
    "action": ProposalArray("proposed_actions", "text", "rationale"),
    "audit": ProposalArray("proposed_audits", "domain", "rationale"),
    "question": ProposalArray("open_questions", "text", "blocking_what"),
}


@dataclass(slots=True)
class Proposal:
    id: str
    type: ProposalType
    text: str  # for an audit, its subject
    created_at: datetime
    detail: str = ""
    pass_id: str = ""
    priority: int = 3
    grade: EvidenceGrade | None = None
    effort: Effort = "medium"
    reversible: bool | None = None
    tainted: bool | None = None  # None if the pass omits the field
    cites: tuple[str, ...] = ()  # excerpt labels of the prompt; not stored
    conversations: tuple[str, ...] = ()
    hypothesis: str = ""  # the id of the hypothesis that it retests
    about: str = ""  # its subject, for repeat detection
    trust_domain: str = ""  # the domain that the pass assigned
    expires_at: datetime | None = None  # it is dropped after this time

    @property
    def statement(self) -> str:
        """The text that is shown to the owner and used for repeat detection."""
        return f"{self.text}: {self.detail}" if self.type == "audit" and self.detail else self.text

    @property
    def full_text(self) -> str:
        return f"{self.text}\n{self.detail}"

    def get_delivery_deadline(self) -> datetime | None:
        """Return `expires_at`, or else a deadline derived from a relative date in `text` or from priority 5."""
        if self.expires_at:
            return self.expires_at
        if relative_day := _RELATIVE_DAY.search(self.text):
            return self.created_at + timedelta(days=2 if relative_day[0].lower() == "tomorrow" else 1)
        return self.created_at + _URGENT_LIFETIME if self.priority == 5 else None

    def build_record(self) -> dict[str, Any]:
        array = PROPOSAL_ARRAYS[self.type]
        record: dict[str, Any] = {"id": self.id, array.text: self.text, array.detail: self.detail}
        optional_fields = {
            "priority": None if self.type == "question" else self.priority,
            "evidence_grade": self.grade,
            "estimated_effort": self.effort if self.type == "action" else None,
            "reversible": self.reversible,
            "tainted": self.tainted,
            "conversations": list(self.conversations) or None,
            "hypothesis": self.hypothesis or None,
            "trust_domain": self.trust_domain or None,
            "about": self.about or None,
            "expires_at": self.expires_at and format_iso_time(self.expires_at),
        }
        return record | {name: value for name, value in optional_fields.items() if value is not None}


@dataclass(slots=True)
class ThinkingPass:
    id: str
    at: datetime
    summary: str = ""
    items: list[Proposal] = field(default_factory=list)
    conversations: tuple[str, ...] = ()  # the ids of the conversations in its prompt
    tainted: bool = True  # whether `summary` may contain external content
    repair_count: int = 0
    problems: list[str] = field(default_factory=list)  # one for each skipped item

    def build_record(self) -> dict[str, Any]:
        """Return the fields of its line in `proposals.jsonl`."""
        header = {"pass_id": self.id, "timestamp": format_iso_time(self.at), "summary": self.summary}
        arrays = {
            array.name: [item.build_record() for item in self.items if item.type == proposal_type]
            for proposal_type, array in PROPOSAL_ARRAYS.items()
        }
        provenance_fields = {"conversations": list(self.conversations), "tainted": self.tainted}
        return {**header, "nothing_to_report": not self.items, **arrays, **provenance_fields}


_PASS_KEYS = {"summary", "nothing_to_report", *(array.name for array in PROPOSAL_ARRAYS.values())}


@dataclass(slots=True)
class ProposalLine:
    number: int
    content: str
    fields: dict[str, Any]
    problem: str = ""

    @property
    def pass_id(self) -> str:
        return str(self.fields.get("pass_id") or "")

    @property
    def key(self) -> str:
        """The key in `ProcessedKeys`. It includes the timestamp, because two passes can share a model-chosen id."""
        timestamp = self.fields.get("timestamp")
        return compute_digest(f"{self.pass_id} {timestamp}" if self.pass_id and timestamp else self.content.strip())

    def parse_pass(self, now: datetime) -> ThinkingPass:
        """Parse `fields` as a pass. Raise ValueError if the line is invalid."""
        if self.problem:
            raise ValueError(self.problem)
        return repair_pass(self.fields, fallback_id=self.key, now=now)


class _ProposalRecord(Record):
    id: str
    tainted: bool | None = Field(None, description="It may rest on a stranger's words or on network content.")
    conversations: list[str] | None = Field(None, description="The conversations that it came from.")
    about: str | None = Field(None, description="Its subject. An item with the same one is a repeat.")
    trust_domain: str | None = Field(None, description="The domain that it would change, or is about.")
    expires_at: Time | None = Field(None, description="It is dropped if it has not been delivered by then.")


class ObservationRecord(_ProposalRecord):
    text: str
    evidence: str = ""
    priority: Priority = 3
    evidence_grade: EvidenceGrade | None = None
    hypothesis: str | None = Field(None, description="The id of the hypothesis that it retests.")


class ActionRecord(_ProposalRecord):
    text: str
    rationale: str = ""
    estimated_effort: Effort = "medium"
    priority: Priority = 3
    reversible: bool | None = None


class AuditRecord(_ProposalRecord):
    domain: str
    rationale: str = ""
    priority: Priority = 3


class QuestionRecord(_ProposalRecord):
    text: str
    blocking_what: str = ""


class PassRecord(Record):
    """One pass of thinking, with its items."""

    pass_id: str
    timestamp: Time
    summary: str = ""
    nothing_to_report: bool = False
    observations: list[ObservationRecord] = Field([])
    proposed_actions: list[ActionRecord] = Field([])
    proposed_audits: list[AuditRecord] = Field([])
    open_questions: list[QuestionRecord] = Field([])
    conversations: list[str] = Field([], description="The conversations in the pass's prompt.")
    tainted: bool = Field(True, description="The summary may hold a stranger's words or network content.")


class Outcome(Record):
    model_config = ConfigDict(extra="allow")

    proposal_id: str
    proposal_type: str
    pass_id: str = ""
    created_at: Time
    resolved_at: Time | None = None
    state: Literal["pending", "expired"] | ItemAnswer = "pending"
    text: str | None = None
    about: str | None = None
    by_owner: bool = Field(False, description="The owner's own words confirm the outcome, not only the agent's report.")


class Outcomes(RootModel[dict[str, Outcome]]):
    """The outcome of each proposal, by its id."""

    root: dict[str, Outcome] = {}


PROPOSALS = LogFile("proactive-thinking/proposals.jsonl", PassRecord)
OUTCOMES = StateFile("proactive-thinking/outcomes.json", Outcomes)


def parse_proposal_lines(data: bytes) -> Iterator[ProposalLine]:
    """Parse JSON Lines, or one indented pass, or a JSON array of passes."""
    text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n")
    if lines[0].strip() in ("{", "[") or text.startswith("[{"):
        with suppress(ValueError):  # the text is then parsed line by line, which reports the errors
            document = _decode_json(text)
            lines = [
                msgspec.json.encode(pass_document).decode()
                for pass_document in (document if isinstance(document, list) else [document])
            ]
    return (_parse_line(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())


def _parse_line(line_number: int, content: str) -> ProposalLine:
    try:
        document = _decode_json(content.lstrip(BYTE_ORDER_MARK))  # concatenated files have a BOM on inner lines
    except ValueError as error:
        return ProposalLine(line_number, content, {}, f"the line is not JSON ({error})")
    if not isinstance(document, dict):
        return ProposalLine(line_number, content, {}, f"expected a JSON object, got {type(document).__name__}")
    return ProposalLine(line_number, content, unwrap_pass(document))


def _decode_json(text: str) -> Any:
    """Decode `text` as JSON, or else as JSON5. If both fail, raise the JSON decoder's ValueError."""
    try:
        return limit_nesting(msgspec.json.decode(text))
    except RecursionError:
        raise ValueError(f"the JSON document exceeds {NESTING_LIMIT}") from None
    except ValueError:
        if len(text) <= _MAX_JSON5_CHARS:
            with suppress(ValueError):
                return parse_json5(_JSON_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text).encode())
        raise


def unwrap_pass(document: dict[str, Any]) -> dict[str, Any]:
    """Merge the fields nested under `proposals` into the top level of `document`."""
    nested_fields = document.get("proposals")
    return document | nested_fields if isinstance(nested_fields, dict) else document


def repair_pass(document: dict[str, Any], *, fallback_id: str, now: datetime) -> ThinkingPass:
    """Coerce `document` to a pass, or raise ValueError. An invalid item is skipped and added to `problems`.

    Missing ids derive from `fallback_id`.
    """
    if _PASS_KEYS.isdisjoint(document):
        raise ValueError(f"expected at least one of the keys {', '.join(sorted(_PASS_KEYS))}")
    thinking_pass = ThinkingPass(
        _coerce_text(document.get("pass_id")) or fallback_id, _parse_timestamp(document.get("timestamp"), now)
    )
    thinking_pass.summary, thinking_pass.conversations = (
        _coerce_text(document.get("summary")),
        _coerce_string_tuple(document.get("conversations")),
    )
    thinking_pass.tainted = document.get("tainted") is not False
    if document.get("nothing_to_report") is True:
        return thinking_pass
    for proposal_type, array in PROPOSAL_ARRAYS.items():
        entries = document.get(array.name) or []
        if not isinstance(entries, list):
            thinking_pass.problems.append(f"{array.name} is not a list")
            continue
        for entry_number, entry in enumerate(entries, 1):
            try:
                thinking_pass.items.append(
                    _parse_proposal(
                        entry, proposal_type, f"{fallback_id}-{proposal_type}-{entry_number}", thinking_pass
                    )
                )
            except ValueError as error:
                entry_id = _coerce_text(entry.get("id"))[:60] if isinstance(entry, dict) else ""
                thinking_pass.problems.append(
                    f"item {entry_number} of {array.name}{entry_id and f' ({entry_id})'} {error}"
                )
    return thinking_pass


def _parse_proposal(entry: Any, proposal_type: ProposalType, fallback_id: str, thinking_pass: ThinkingPass) -> Proposal:
    if not isinstance(entry, dict):
        raise ValueError(f"has type {type(entry).__name__}; expected a JSON object")
    array, get_field = PROPOSAL_ARRAYS[proposal_type], entry.get
    text, detail = _coerce_text(get_field(array.text)), _coerce_text(get_field(array.detail))
    if not text:
        raise ValueError(f"has no {array.text}")
    if len(text) + len(detail) > MAX_PROPOSAL_CHARS:
        raise ValueError(f"has {len(text) + len(detail):,} characters; expected at most {MAX_PROPOSAL_CHARS:,}")
    item = Proposal(
        _coerce_text(get_field("id")) or fallback_id, proposal_type, text, thinking_pass.at, detail, thinking_pass.id
    )
    if proposal_type != "question":
        item.priority = _coerce_priority(get_field("priority"))
        thinking_pass.repair_count += item.priority != get_field("priority")
    if proposal_type == "observation" and (grade := get_field("evidence_grade")) is not None:
        item.grade = _GRADES.get(_coerce_text(grade).lower())
        thinking_pass.repair_count += item.grade != grade
    if proposal_type == "action":
        item.effort = _EFFORTS.get(_coerce_text(get_field("estimated_effort")).lower(), "medium")
        item.reversible = reversible_value if isinstance(reversible_value := get_field("reversible"), bool) else None
        thinking_pass.repair_count += item.effort != get_field("estimated_effort")
    if "tainted" in entry:
        item.tainted = get_field("tainted") is not False
        item.conversations, item.hypothesis = (
            _coerce_string_tuple(get_field("conversations")),
            _coerce_text(get_field("hypothesis")),
        )
    item.about = _coerce_text(get_field("about"))[:_MAX_SUBJECT_CHARS]
    item.trust_domain = _coerce_text(get_field("trust_domain")).casefold()[:_MAX_SUBJECT_CHARS]
    if expires_at := _coerce_text(get_field("expires_at")):
        item.expires_at = parse_date(expires_at)
    if "cites" in entry:
        item.cites = _coerce_string_tuple(get_field("cites"))
    return item


def _coerce_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list):
        return "; ".join(filter(None, map(_coerce_text, value)))
    return str(value) if type(value) is int else ""


def _coerce_string_tuple(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(_coerce_text, value if isinstance(value, list) else [value])))


def _coerce_priority(value: Any) -> int:
    try:
        return min(5, max(1, math.floor(float(value) + 0.5)))
    except TypeError, ValueError, OverflowError:
        return 3


def _parse_timestamp(value: Any, now: datetime) -> datetime:
    """Parse `value` as a date or epoch time. Return `now` if it is empty, and raise ValueError if it is invalid."""
    if value is None or value == "":
        return now
    timestamp = parse_date(value) if isinstance(value, str) else None
    if type(value) in (int, float):
        with suppress(ValueError, OverflowError, OSError):
            timestamp = datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
    if timestamp is None:
        raise ValueError("invalid timestamp; expected an unambiguous date and time, such as 2027-01-31T09:00:00Z")
    return timestamp


def get_proposals_path(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).thinking.output.proposals_path)


def get_pass_log_path(ctx: Context) -> Path:
    return ctx.resolve_path(load_config(ctx).thinking.output.log_path)


def write_pass(ctx: Context, thinking_pass: ThinkingPass) -> None:
    """Append to `proposals.jsonl` and `log.md`. The caller has redacted the texts."""
    append_text(ctx, get_proposals_path(ctx), serialize_pass(thinking_pass))
    append_text_once(ctx, get_pass_log_path(ctx), thinking_pass.id, format_pass_section(thinking_pass))


def read_passes(ctx: Context, last: int | None = None) -> list[ThinkingPass]:
    """Return all passes or the `last` ones, oldest first. Invalid lines are skipped: routing reports them."""
    path, passes = get_proposals_path(ctx), []
    for line in reversed(list(parse_proposal_lines(read_bytes(path)))):
        with suppress(ValueError):
            passes.append(line.parse_pass(ctx.now))
        if len(passes) == last:
            break
    return passes[::-1]


def serialize_pass(thinking_pass: ThinkingPass) -> bytes:
    return PassRecord.model_validate(thinking_pass.build_record()).model_dump_json(exclude_none=True).encode() + b"\n"


def format_pass_section(thinking_pass: ThinkingPass) -> str:
    lines = [
        f"## {format_iso_time(thinking_pass.at)} — Pass {thinking_pass.id}",
        "",
        escape_inline(thinking_pass.summary) or "No summary.",
        "",
    ]
    for item in thinking_pass.items:
        attributes = [
            item.grade,
            f"priority {item.priority}",
            item.reversible and "reversible",
            item.tainted and "tainted",
        ]
        detail = f" ({escape_inline(item.detail)})" if item.detail else ""
        labels = ", ".join(attribute for attribute in attributes if isinstance(attribute, str))
        lines.append(f"- **{item.type.capitalize()}**, {labels}: {escape_inline(item.text)}{detail}")
    return "\n".join(lines if thinking_pass.items else [*lines, "Nothing to report."])


def read_outcomes(ctx: Context) -> dict[str, Outcome]:
    """Return the outcomes by proposal id, with expiry and retention applied."""
    return _expire_outcomes(ctx, _get_outcomes_file(ctx).read_state(ctx)).root


@contextmanager
def edit_outcomes(ctx: Context) -> Iterator[dict[str, Outcome]]:
    with _get_outcomes_file(ctx).edit_state(ctx) as outcomes:
        yield _expire_outcomes(ctx, outcomes).root


def track_outcomes(ctx: Context, new_outcomes: Iterable[Outcome]) -> None:
    """Store `new_outcomes`, whose text is already redacted. A known id is left unchanged."""
    if load_config(ctx).thinking.learning.track_outcomes:
        with edit_outcomes(ctx) as outcomes:
            for outcome in new_outcomes:
                outcomes.setdefault(outcome.proposal_id, outcome)


def resolve_outcome(ctx: Context, proposal_id: str, answer: ItemAnswer, *, by_owner: bool = False) -> bool:
    """Set a pending proposal's outcome, and return whether `answer` was accepted. Trust is unchanged.

    With `by_owner`, `answer` overrides one that the agent recorded.
    """
    with edit_outcomes(ctx) as outcomes:
        outcome = outcomes.get(proposal_id)
        if not outcome or outcome.state == "expired" or (outcome.state != "pending" and not by_owner):
            return False
        outcome.by_owner = by_owner
        if outcome.state == answer or (outcome.state, answer) == ("acted_on", "accepted"):
            return True
        outcome.state, outcome.resolved_at = answer, ctx.now
    log_initiative_event(ctx, "thinking", "outcome_recorded", proposal_id=proposal_id, outcome=answer)
    return True


def _get_outcomes_file(ctx: Context) -> StateFile[Outcomes]:
    return OUTCOMES.bind_path(load_config(ctx).thinking.output.tracker_path)


def _expire_outcomes(ctx: Context, outcomes: Outcomes) -> Outcomes:
    now = ctx.now
    expiry_cutoff = now - load_config(ctx).autonomy.proposal_expiry
    retention_cutoff = min(expiry_cutoff, now - _OUTCOME_RETENTION)
    outcomes.root = {key: outcome for key, outcome in outcomes.root.items() if outcome.created_at > retention_cutoff}
    for outcome in outcomes.root.values():
        if outcome.state == "pending" and outcome.created_at <= expiry_cutoff:
            outcome.state = "expired"
    return outcomes


def find_proposal_ids(ctx: Context, conversation: str) -> list[str]:
    """Return the ids of the stored proposals derived from `conversation`."""
    passes = [
        thinking_pass
        for path in list_text_log_files(get_proposals_path(ctx))
        for thinking_pass in _find_passes(ctx, path, conversation).values()
    ]
    return list(
        dict.fromkeys(
            item.id for thinking_pass in passes for item in thinking_pass.items if conversation in item.conversations
        )
    )


def delete_conversation(ctx: Context, conversation: str) -> None:
    """Delete the proposals of `conversation` with their outcomes, and the summary of each pass that lists it.

    Call it after the stores that need `find_proposal_ids`, so that an interrupted run finds the ids again.
    """
    with hold_lock(ctx, get_proposals_path(ctx)):
        if proposal_ids := find_proposal_ids(ctx, conversation):
            with edit_outcomes(ctx) as outcomes:
                for proposal_id in proposal_ids:
                    outcomes.pop(proposal_id, None)
        for path in list_text_log_files(get_proposals_path(ctx)):
            if not (passes_by_line := _find_passes(ctx, path, conversation)):
                continue
            for thinking_pass in passes_by_line.values():
                thinking_pass.items = [item for item in thinking_pass.items if conversation not in item.conversations]
                thinking_pass.conversations = tuple(
                    conversation_id
                    for conversation_id in thinking_pass.conversations
                    if conversation_id != conversation
                )
                thinking_pass.summary = ""
            _replace_log_sections(ctx, list(passes_by_line.values()))
            new_lines = {
                line: serialize_pass(updated_pass).decode().rstrip() for line, updated_pass in passes_by_line.items()
            }
            lines = (new_lines.get(line.strip(f"\r{BYTE_ORDER_MARK}"), line) for line in read_text(path).split("\n"))
            write_text(ctx, path, "\n".join(lines))


def _find_passes(ctx: Context, path: Path, conversation: str) -> dict[str, ThinkingPass]:
    """Return the passes in `path` whose `conversations` contains `conversation`, keyed by line content."""
    passes_by_line = {}
    for line in parse_proposal_lines(path.read_bytes()):
        with suppress(ValueError):  # Clawback writes no invalid line, and only its passes name a conversation
            if conversation in (thinking_pass := line.parse_pass(ctx.now)).conversations:
                passes_by_line[line.content] = thinking_pass
    return passes_by_line


def _replace_log_sections(ctx: Context, passes: list[ThinkingPass]) -> None:
    with hold_lock(ctx, log_path := get_pass_log_path(ctx)):
        for path in list_text_log_files(log_path):
            text = read_text(path)
            for thinking_pass in passes:
                pass_id = re.escape(thinking_pass.id)
                if match := re.search(rf"(?ms)^## \S+ — Pass {pass_id}\r?$.*?(?=\r?\n<!-- {pass_id} -->)", text):
                    text = text[: match.start()] + format_pass_section(thinking_pass) + text[match.end() :]
            write_text(ctx, path, text)
