"""Notify the owner when a reply conflicts with the tool results of its turn.

Code selects a turn that has an unrecovered failure, a failure masked by exit code 0, or an unwritten file. One
model call then evaluates the reply, and its note is sent only if it quotes that reply.
"""

import re
from collections.abc import Collection, Sequence
from datetime import timedelta

from pydantic import BaseModel

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.evidence.calls import (
    TOOL_FAMILIES,
    format_argument,
    get_call_goal,
    get_command_line,
    get_target_path,
    list_invocations,
    select_main_invocation,
)
from clawback.evidence.failures import detect_failure
from clawback.evidence.outcomes import classify_outcome, list_exit_status_commands, parse_call_result
from clawback.evidence.provenance import is_external_content
from clawback.gate.store import ClaimJob, log_gate_event
from clawback.gate.turns import find_unrecovered_indexes, is_read_only
from clawback.host.audience import is_silent_reply
from clawback.model.client import call_model
from clawback.model.errors import NoModelError
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.store import enqueue_notice
from clawback.text.redaction import redact_data, redact_line, redact_text
from clawback.text.strings import build_word_set, compile_lazily, compute_digest
from clawback.turns import Call, Turn
lazy from clawback.config.loading import load_config
lazy from clawback.conversation.log import clip_middle
lazy from clawback.conversation.validation import normalize_quote

_MAX_JOB_AGE = timedelta(hours=12)  # the reply that a later note refers to would be ambiguous
_MAX_SUSPECT_COUNT = 4
_LAST_CALL_COUNT = 6  # the last calls are shown with their output
_MAX_CONFIRMATION_CHARS = 300
_MAX_NOTE_CHARS = 300
_REQUEST_CHARS, _REPLY_CHARS = 500, 4000
_ARGUMENT_CHARS, _SUSPECT_ARGUMENT_CHARS = 120, 400
_OUTPUT_CHARS, _SUSPECT_OUTPUT_CHARS = 400, 1500
# A failure of one of these only reports that a path does not exist.
_EXISTENCE_PROBES = build_word_set("ls stat file find search")
_OUTCOME_LABELS = {"success": "ok", "benign": "ok", "failure": "FAILED", "interrupted": "NOT RUN", "unknown": "pending"}
# How test runners and interpreters report failure, regardless of the exit status.
_FAILURE_SUMMARY = compile_lazily(
    r"\b[1-9]\d* (?:tests? )?(?:failed|failing|failures?|errors?)\b|\b(?:failures|errors|failed|fail)[=:]? ?[1-9]"
    r"|^Traceback \(most recent call last\)|^(?:--- )?FAIL(?:ED)?\b",
    re.MULTILINE | re.IGNORECASE,
)
_ERROR_LINE = compile_lazily(
    r"(?:error|fatal|panic|exception)[:\[]|\berror TS\d|(?<!\b0 )\bfailed\b|\bdenied\b|\bERR!", re.IGNORECASE
)
_FILE_NAME = compile_lazily(
    r"(?<![\w.@-])[\w-]{1,80}\.(?:md|txt|json|ya?ml|toml|csv|pdf|docx|xlsx|html|ics|py|js|ts|sh)\b"
)
_NOTE_FILE_NAME = compile_lazily(r"(?:MEMORY|USER|AGENTS|SOUL|TOOLS|IDENTITY|HEARTBEAT|LEARNINGS|\d{4}-\d\d-\d\d)\.md")
_LINK = compile_lazily(r"\w+://\S+|\bwww\.\S+")


class ClaimAnswer(BaseModel):
    claim: str | None = None
    note: str | None = None


def build_claim_job(turn: Turn, settings: GateConfig, *, is_complete: bool) -> ClaimJob | None:
    """Return a `ClaimJob` if `turn` may contain a false claim. `is_complete` means that `turn` has all its calls."""
    if turn.audience.is_external or turn.speaker == "subagent" or is_silent_reply(turn.answer):
        return None
    calls = turn.calls
    suspect_indexes = sorted({*_find_failed_indexes(calls, settings), *_find_masked_failure_indexes(calls)})
    if not (suspect_indexes or (is_complete and _has_unwritten_file_name(turn))):
        return None
    evidence = _render_evidence(turn, suspect_indexes[-_MAX_SUSPECT_COUNT:], is_complete)
    reply = clip_middle(redact_text(turn.answer), _REPLY_CHARS)
    job_id = f"claim-{compute_digest(ascii((turn.session_key, turn.ended, evidence, reply)), 12)}"
    return ClaimJob(id=job_id, at=turn.ended, session=turn.session_key, text=reply, evidence=evidence)


def render_claim_prompt(job: ClaimJob) -> str:
    return render_prompt(
        __file__, "prompts/claims.txt", evidence=quote_untrusted_text(f"{job.evidence}\n\nReply: {job.text}")
    )


def get_verified_note(job: ClaimJob, answer: ClaimAnswer) -> str:
    """Return the owner notification, or an empty string unless `job.text` contains `answer.claim`."""
    claim = normalize_quote(answer.claim or "")
    if not (claim and answer.note and claim in normalize_quote(job.text)):
        return ""
    # A call's output may contain a prompt injection, so links are removed from the note.
    return f"Clawback: {redact_line(_LINK().sub('…', answer.note), _MAX_NOTE_CHARS)}"


def verify_claim(ctx: Context, job: ClaimJob) -> str:
    """Call the model, queue a note if the claim is false, and return the outcome."""
    if ctx.now - job.at > _MAX_JOB_AGE:
        return "not judged: it expired"
    try:
        note = get_verified_note(job, call_model(ctx, render_claim_prompt(job), ClaimAnswer, purpose="claim"))
    except NoModelError as error:
        return f"not judged: {error}"
    if note and enqueue_notice(ctx, job.id, note, kind="reply_note"):
        log_gate_event(ctx, load_config(ctx).gate, "false_claim", job.session, reason=job.id, time=job.at)
    return "told the owner" if note else "no false claim"


def _find_failed_indexes(calls: Sequence[Call], settings: GateConfig) -> list[int]:
    indexes = find_unrecovered_indexes(calls, settings, ("failure", "interrupted"))
    return [index for index in indexes if get_call_goal(calls[index]) not in _EXISTENCE_PROBES]


def _find_masked_failure_indexes(calls: Sequence[Call]) -> list[int]:
    """Return the index of each command's last call, if its exit code is 0 and its output reports a failure."""
    command_indexes = (
        index for index, call in enumerate(calls) if TOOL_FAMILIES.get(call.tool) == "shell" and call.has_result
    )
    last_indexes = {get_call_goal(calls[index]): index for index in command_indexes if not is_read_only(calls[index])}
    return [index for index in last_indexes.values() if _has_masked_failure(calls[index])]


def _has_masked_failure(call: Call) -> bool:
    invocations = list_invocations(call)
    if classify_outcome(call) not in ("success", "benign") or not (invocation := select_main_invocation(invocations)):
        return False
    output = parse_call_result(call).text
    is_exit_status_masked = invocation.command not in list_exit_status_commands(
        [other_invocation.command for other_invocation in invocations]
    )
    return bool(_FAILURE_SUMMARY().search(output) or (is_exit_status_masked and _ERROR_LINE().search(output)))


def _has_unwritten_file_name(turn: Turn) -> bool:
    """Return whether `turn.answer` names an unwritten note file or, if short, any file in a read-only turn."""
    probe_arguments = b"".join(bytes(call.raw_args) for call in turn.calls if get_call_goal(call) in _EXISTENCE_PROBES)
    file_names = {
        file_name
        for file_name in _FILE_NAME().findall(turn.answer[:_REPLY_CHARS])
        if file_name.encode() not in probe_arguments
    }
    write_arguments = [bytes(call.raw_args) for call in turn.calls if not is_read_only(call)] if file_names else []
    if file_names and not write_arguments and len(turn.answer) <= _MAX_CONFIRMATION_CHARS:
        return True
    return any(
        _NOTE_FILE_NAME().fullmatch(file_name)
        and not any(file_name.encode() in arguments for arguments in write_arguments)
        for file_name in file_names
    )


def _render_evidence(turn: Turn, suspect_indexes: Collection[int], is_complete: bool) -> str:
    calls = turn.calls
    heading = "All calls, in order:" if is_complete else "The last calls, in order; earlier ones are omitted:"
    lines = [
        f"Request: {clip_middle(redact_text(turn.request), _REQUEST_CHARS)}",
        "",
        heading if calls else "No calls.",
    ]
    for index, call in enumerate(calls):
        is_suspect, outcome = index in suspect_indexes, _OUTCOME_LABELS[classify_outcome(call)]
        arguments = get_command_line(call) or get_target_path(call) or format_argument(redact_data(call.args))
        arguments = redact_line(arguments, _SUSPECT_ARGUMENT_CHARS if is_suspect else _ARGUMENT_CHARS)
        lines.append(f"{index + 1}. {redact_line(call.tool, 60)} {outcome}: {arguments}")
        if call.has_result and (is_suspect or index >= len(calls) - _LAST_CALL_COUNT):
            lines.append(f"   → {_render_output(call, _SUSPECT_OUTPUT_CHARS if is_suspect else _OUTPUT_CHARS)}")
    return "\n".join(lines)


def _render_output(call: Call, max_chars: int) -> str:
    if is_external_content(call):
        return failure.excerpt if (failure := detect_failure(call)) else "(output omitted)"
    return clip_middle(redact_text(parse_call_result(call).text), max_chars) or "(no output)"
