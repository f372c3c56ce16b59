"""Check each item of the model's answer against the log that the model was shown. No I/O."""

from collections.abc import Callable, Iterable
from typing import Any

from clawback.conversation.log import Batch, Chunk, LogLine
from clawback.conversation.results import CitedCall, CitedMessage, Finding
from clawback.evidence.authorship import extract_authored_text, split_message_by_author
from clawback.evidence.calls import format_argument
from clawback.evidence.provenance import ProvenanceIndex, extract_text_values
from clawback.text.redaction import redact_data
from clawback.text.similarity import extract_terms

MAX_CITED_CALL_COUNT = 6
MAX_QUOTE_CHARS = 500
_MIN_OWNER_WORD_FRACTION = 1 / 3
# These only select or classify an item, and never reach the agent.
_SEARCH_FIELDS = ("op", "id", "kind", "keywords", "setting", "replaces", "expires", "critical")


class UnsupportedFindingError(Exception):
    """An item of the model's answer failed validation against the log."""


def verify_item(
    section: str, item: Any, batch: Batch, get_provenance: Callable[[Chunk], ProvenanceIndex]
) -> tuple[Finding, Chunk]:
    """Return `item` as a finding, with its chunk. Raise `UnsupportedFindingError` if `batch` does not support it."""
    if not isinstance(item, dict):
        raise UnsupportedFindingError("item is not a JSON object")
    fields = {name: value for name, value in redact_data(item).items() if value not in (None, "", [])}
    quote = " ".join(str(fields.pop("quote", "")).split())
    cited_lines = _resolve_citations(fields.pop("lines", []), batch)
    if not (quote or cited_lines):
        raise UnsupportedFindingError("item has neither `quote` nor `lines`")
    quoted_line = _find_quoted_line(quote, cited_lines, batch)
    line, chunk = quoted_line or cited_lines[-1]
    cited_lines = [
        (cited_line, cited_chunk)
        for cited_line, cited_chunk in cited_lines
        if cited_chunk.turn.conversation == chunk.turn.conversation
    ]
    calls = [cited_line for cited_line, _ in cited_lines if cited_line.role == "call"]
    if line.role == "call" and line not in calls:
        calls.append(line)
    is_owner_quote = line.role == "owner" and quoted_line is not None
    claim = "\n".join(format_argument(value) for name, value in fields.items() if name not in _SEARCH_FIELDS)
    if is_owner_quote:
        is_held = _has_added_external_values(claim, line.text, get_provenance(chunk))
    else:
        batch_has_external_content = any(batch_chunk.shows_external_content for batch_chunk in batch.chunks)
        is_external = line.is_external or any(cited_line.is_external for cited_line, _ in cited_lines)
        is_held = is_external or batch_has_external_content or bool(get_provenance(chunk).find_external_values(claim))
    sender_name = line.sender_name if batch.has_several_owners else ""
    message = None
    if is_owner_quote:
        parts = split_message_by_author(line.text)
        may_be_pasted = bool(parts.foreign) and not _is_owner_authored(quote, parts.own)
        message = CitedMessage(event=line.event, at=line.at, sender_name=sender_name, may_be_pasted=may_be_pasted)
    finding = Finding(
        section=section,
        fields=fields,
        at=line.at,
        quote=quote[:MAX_QUOTE_CHARS] if quoted_line else "",
        message=message,
        calls=[_build_cited_call(call) for call in sorted(calls, key=lambda call: call.at)[-MAX_CITED_CALL_COUNT:]],
        is_held=is_held,
    )
    return finding, chunk


def _has_added_external_values(claim: str, message: str, provenance: ProvenanceIndex) -> bool:
    """Return whether `claim` adds to the owner's `message` a value from external content."""
    claim_words = set(extract_terms(claim))
    if len(claim_words.intersection(extract_terms(message))) < _MIN_OWNER_WORD_FRACTION * len(claim_words):
        return bool(provenance.find_external_values(claim))
    # Alphabetic names are exempt: only values such as addresses, packages and flags are checked.
    values = [
        value for value in extract_text_values(claim) if not value.text.isalpha() and value.text not in message.lower()
    ]
    return bool(provenance.filter_external_values(values, claim))


def normalize_quote(text: str) -> str:
    """Return the case-folded alphanumerics of `text`, since a model may alter case, spacing and punctuation."""
    return "".join(filter(str.isalnum, text.casefold())) or "".join(text.split())


def _resolve_citations(line_numbers: Any, batch: Batch) -> list[tuple[LogLine, Chunk]]:
    tokens = (
        str(line_number).strip(" []")
        for line_number in (line_numbers if isinstance(line_numbers, list) else [line_numbers])
    )
    indexes = sorted(
        {int(line_number) if line_number.isdecimal() and len(line_number) < 10 else 0 for line_number in tokens}
    )
    if not all(index in batch.numbered_lines for index in indexes):
        raise UnsupportedFindingError("`lines` has a line number that is not in the log")
    return [batch.numbered_lines[index] for index in indexes]


def _find_quoted_line(
    quote: str, cited_lines: list[tuple[LogLine, Chunk]], batch: Batch
) -> tuple[LogLine, Chunk] | None:
    """Return the line with `quote` in the turns of `cited_lines` (all if empty), or None for an empty `quote`."""
    if not quote:
        return None
    cited_chunk_ids = {id(chunk) for _, chunk in cited_lines}
    candidates = [pair for pair in batch.numbered_lines.values() if not cited_lines or id(pair[1]) in cited_chunk_ids]
    fragments = _split_quote(quote)
    matches = [
        pair
        for pair in (*reversed(cited_lines), *reversed(candidates))
        if _contains_all_fragments(pair[0].text, fragments)
    ]
    for line, chunk in matches:
        if line.role == "owner" and _is_owner_authored(quote, line.text):
            return line, chunk
    for line, chunk in matches:
        if line.role == "call" and line.outcome in ("success", "benign"):
            return line, chunk
    raise UnsupportedFindingError("`quote` matches no owner-authored text and no successful call")


def _split_quote(quote: str) -> list[str]:
    """Return the normalized fragments between the ellipses of `quote`."""
    return [normalize_quote(fragment) for fragment in quote.replace("...", "…").split("…") if fragment.strip()]


def _contains_all_fragments(text: str, fragments: Iterable[str]) -> bool:
    normalized_text = normalize_quote(text) + "".join(text.split())
    return all(fragment in normalized_text for fragment in fragments)


def _is_owner_authored(quote: str, message: str) -> bool:
    """Return whether `quote` lies outside the quotations, code blocks and forwarded text of `message`."""
    authored_text = normalize_quote(extract_authored_text(message))
    fragments = _split_quote(extract_authored_text(quote))
    return bool(fragments) and all(fragment in authored_text or not fragment.isalnum() for fragment in fragments)


def _build_cited_call(line: LogLine) -> CitedCall:
    return CitedCall(
        event=line.event,
        at=line.at,
        tool=line.tool,
        arguments=line.arguments,
        outcome=line.outcome or "unknown",
        signature=line.signature,
        goal=line.goal,
        is_proof=line.is_proof,
        is_refusal=line.is_refusal,
    )
