"""The incident policy of `gate.closure: "formal"`.

An incident closes when a reply has the four parts of `CLOSURE_TEMPLATE` and a lesson was added to a lesson file.
The host ignores a request to revise after a side effect. The incident is then carried into the next turn.
"""

import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePath

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.evidence.calls import TOOL_FAMILIES
from clawback.evidence.failures import Failure
from clawback.evidence.provenance import ProvenanceIndex
from clawback.gate.incidents import (
    MIN_LESSON_WORD_COUNT,
    PLACEHOLDER_PATTERN,
    IncidentEditor,
    IncidentStore,
    add_failure,
    find_recovered_failures,
    get_content_words,
    mark_recovered_failures,
)
from clawback.gate.store import ClosurePart, FailedCall, Incident, LessonJob, enqueue_jobs, log_gate_event
from clawback.gate.turns import PASS, LiveTurn, Verdict
from clawback.host.audience import is_silent_reply
from clawback.model.prompts import render_prompt
from clawback.text.formatting import truncate_line
from clawback.text.markdown import format_code_block, format_code_span, mark_injected_text, strip_injected_text
from clawback.text.redaction import redact_text
from clawback.text.similarity import fold_text
from clawback.text.strings import compile_lazily
from clawback.turns import Call

CLOSURE_TEMPLATE: dict[ClosurePart, str] = {
    "admission": "I made a mistake: <what went wrong>",
    "root_cause": "Root cause: <why it happened>",
    "prevention_rule": "Prevention rule: <one specific rule for next time>",
    "verification": "Verification: <how you confirmed the fix>",
}
_PARSED_CHARS_PER_END = 20_000
_MIN_WORD_COUNT = 2  # content words in each part

_LABEL_NAMES = (
    r"(?:(?P<root_cause>root[ -]?cause)|(?P<prevention_rule>prevent(?:ion|ive|ative)(?: rule)?)"
    r"|(?P<verification>verification)|(?P<admission>admission))"
)
_LABEL_SUFFIX = r"[*_`]{0,3}[ ]?[:：][*_`]{0,3}"
# At the start of a line, a dash, a table's `|` or the end of a heading can replace the colon.
_LINE_LABEL = compile_lazily(
    rf"^[^\w\n]{{0,12}}(?:\d[.)] [^\w\n]{{0,4}})?_{{0,2}}{_LABEL_NAMES}"
    rf"(?:{_LABEL_SUFFIX}|[*_`]{{0,3}}[ ]*+(?:[-–—|] |\r?$)|\.?\*\*)",
    re.IGNORECASE | re.MULTILINE,
)
_INLINE_LABEL = compile_lazily(rf"(?<![^\W_])[*_`]{{0,3}}{_LABEL_NAMES}{_LABEL_SUFFIX}", re.IGNORECASE)
_ADMISSION = compile_lazily(
    r"\b(?:i(?:'ve| have)? made (?:an?|the|that|this|two|another)(?: \w+){0,2} (?:mistake|error)s?"
    r"|my (?:own )?(?:mistake|error|fault|bad|oversight)|(?:mistake|error|fault) (?:was mine|on my (?:part|end|side))"
    r"|i was (?:wrong|mistaken|incorrect)|i got (?:\w+ ){1,4}wrong|(?:that|this|it)(?:'s| is| was| one's) on me"
    r"|i (?:messed|screwed|slipped|mixed)(?: \w+)? up|i (?:mistakenly|wrongly|incorrectly|accidentally|erred|failed to)"
    r"|i should(?: not|n't)? have|i (?:forgot|overlooked|missed|broke|misread|misunderstood|mistyped)"
    r"|i \w+(?: \w+){0,3} the wrong|mein fehler|einen fehler gemacht|mon erreur|fait une erreur|me suis trompee?"
    r"|mi error|cometi u[nm] error?|me equivoque|meu erro|ho sbagliato|моя ошибка|я ошиб\w+)\b"
    r"|我犯了|我错了|我的错|間違えました|私のミス|제 실수"
)
_NEGATION = compile_lazily(r"\b(?:not|never|\w+n't|if|whether|think|deny)\b(?: \w+){0,2} $")
_SENTENCE = compile_lazily(r"(?<=[.!?])\s+|\n")
# The phrases that identify a part in a sentence without a label.
_UNLABELLED_PATTERNS: dict[ClosurePart, str] = {
    "root_cause": r"\b(?:(?:this|that|it) happened because|the (?:root )?(?:cause|reason) (?:was|is))\b",
    "prevention_rule": r"\b(?:from now on|going forward|next time|in (?:the )?future|to prevent (?:this|that|it))\b",
    "verification": r"\bi(?:'ve| have)? (?:verified|confirmed|re-?checked|double-checked|re-?ran)\b",
}


_MAX_PARSED_CHARS = 40_000
_NEGATED_FAILURE = compile_lazily(
    r"\b(?:no|zero|0|without(?: any)?|not? (?:a single|any)|nothing|never|none|(?:did|does)(?: not|n't))"
    r"(?: \w+){0,2}? (?:errors?|fail\w*|problems?|issues?|missing|broken)(?:,? (?:or|and) \w+)?\b|\berror[- ]free\b"
    r"|\b(?:fixed|resolved|solved|corrected|repaired) (?:\w+ ){0,3}?"
    r"(?:errors?|fail\w*|problems?|issues?|broken|missing)\b"
    r"|\b(?:errors?|failures?|failed): 0\b"
)
_FAILURE_MENTION = compile_lazily(
    r"\b(?:fail\w*|error\w*|unable|unsuccessful\w*|could(?: not|n't)|can(?: ?not|'t)|denied|refus\w+|reject\w+|missing"
    r"|timed? ?out|crash\w*|broke\w*|blocked|unavailable|unreachable|unfortunately|problems?|trouble|mistake|invalid"
    r"|exit(?:ed)? (?:with |code |status )+[1-9]\d*|no (?:such|access|permission|luck)|there(?: is|'s| was| are) no"
    r"|(?:not|\w+n't|never)(?: \w+){0,2} (?:work\w*|found|find|exist\w*|install\w*|able|run|available|succe\w+|pass\w*"
    r"|there|finish\w*|complet\w+|respond\w*|reach\w*|possible|allowed|permi\w+|access|through|set|configured|start\w*)"
    r"|fehl\w+|leider|konnte|nicht gefunden|ech(?:ec|ou\w+)|erreur|impossible|introuvable|fall[oa]\w*|no (?:se )?pud\w+"
    r"|erro|falh\w+|ошибк\w+|не удалось|не найден\w*)\b|失败|错误|无法|不存在|失敗|エラー|できません|실패|오류|❌|⚠"
)


_DRAFT_CHARS = 12_000
_PART_NAMES: dict[ClosurePart, str] = {
    "admission": "an admission of the mistake",
    "root_cause": "the root cause",
    "prevention_rule": "a prevention rule",
    "verification": "the verification",
    "saved_lesson": "a lesson saved to the file",
}


_MAX_INCIDENT_AGE = timedelta(days=7)
_MIN_SHARED_WORD_COUNT = 2


class FormalHandler:
    """Returns the verdict on each event. Failures are merged into one open incident per speaker and session."""

    def __init__(self, store: IncidentStore) -> None:
        self._store, self._ctx = store, store.ctx

    def handle_message(self, turn: LiveTurn, correction: str, *, is_new_conversation: bool) -> Verdict:
        store, cutoff_time = self._store, self._ctx.now - _MAX_INCIDENT_AGE
        if not (
            correction
            or any(
                open_incident.session == turn.session or open_incident.opened_at < cutoff_time
                for open_incident in store.list_open_incidents()
            )
        ):
            return PASS
        with store.edit_incidents() as editor:
            for stale_incident in [
                open_incident for open_incident in editor.incidents.open if open_incident.opened_at < cutoff_time
            ]:
                editor.discard_incident(stale_incident, "it was left for a week")
            for ended_incident in [
                open_incident
                for open_incident in editor.incidents.open
                if is_new_conversation and open_incident.session == turn.session
            ]:
                editor.discard_incident(ended_incident, "its conversation ended")
            editor.mark_current_speaker(turn)
            if (incident := _find_incident(editor, turn)) and not incident.carried:
                _finish_turn(editor, incident, turn, "the turn ended without a reply")
            if carried_incident := _find_incident(editor, turn):
                carried_incident.carried = False
                for failure in carried_incident.failures:
                    failure.earlier = True
            if correction:
                incident = carried_incident or store.open_incident(editor, turn)
                incident.correction, incident.must_own = correction, True
        if not (correction or carried_incident):
            return PASS
        turn.has_template = True
        if carried_incident:
            return Verdict("steer", _render_carry_over_prompt(self._ctx, store.settings, carried_incident))
        return Verdict("steer", _render_correction_prompt(self._ctx, store.settings))

    def handle_result(self, turn: LiveTurn, call: Call, failure: Failure | None) -> Verdict:
        store = self._store
        is_lesson_write = bool(store.list_open_incidents()) and self._is_lesson_file_write(call)
        if not (failure or is_lesson_write or any(map(turn.is_incident_speaker, store.list_open_incidents()))):
            return PASS
        lesson_id = next((lesson.id for lesson in store.find_fixes(failure.signature, turn)), "") if failure else ""
        with store.edit_incidents() as editor:
            if is_lesson_write:
                _mark_other_incidents_contested(editor, turn)
            incident, is_new = _find_incident(editor, turn), bool(lesson_id) or not turn.unrecovered
            if failure and not incident:
                incident, is_new = store.open_incident(editor, turn, failure), True
            if not incident:
                return PASS
            _confirm_revision(editor, incident)
            incident.clean &= turn.is_clean
            incident.last_call = call.id if is_lesson_write or not incident.last_call else incident.last_call
            if failure:
                new_failed_call = add_failure(incident, turn, call, failure, lesson_id)
                incident.must_own |= turn.is_attended and (bool(lesson_id) or store.settings.tool_failures == "all")
            else:
                mark_recovered_failures(incident, find_recovered_failures(incident, turn, call))
                if not incident.must_own and all(failed_call.mended for failed_call in incident.failures):
                    editor.close_incident(incident, is_recovered=True)
            turn.unrecovered = _list_unrecovered_failures(incident)
        if not (failure and is_new) or (turn.has_template and not turn.is_attended):
            return PASS
        message, turn.has_template = (
            _render_failure_prompt(self._ctx, store.settings, turn, incident, new_failed_call),
            True,
        )
        return Verdict("steer", message)

    def handle_reply(self, turn: LiveTurn, reply: str, provenance: ProvenanceIndex, *, can_revise: bool) -> Verdict:
        if not any(map(turn.is_incident_speaker, self._store.list_open_incidents())):
            return PASS
        closure = parse_closure(reply)
        with self._store.edit_incidents() as editor:
            if not (incident := _find_incident(editor, turn)):
                return PASS
            _confirm_revision(editor, incident)
            turn.unrecovered = _list_unrecovered_failures(incident)
            incident.clean &= turn.is_clean
            incident.missing = closure.missing_parts + (
                [] if self._is_lesson_saved(incident, closure) else ["saved_lesson"]
            )
            if not incident.missing:
                incident.clean &= not provenance.find_external_values(closure.parts["prevention_rule"])
                enqueue_jobs(self._ctx, _build_lesson_job(self._ctx, incident, closure))
                editor.close_incident(incident)
                _mark_other_incidents_contested(editor, turn)
            elif can_revise and turn.is_attended and not turn.is_shared and _has_remaining_attempts(editor, incident):
                incident.attempts, incident.revising = incident.attempts + 1, True
                if not turn.run:  # only the plugin sends an event that confirms the revision
                    _confirm_revision(editor, incident)
                turn.is_draft_restorable |= not _is_failure_undisclosed(turn, reply)
                return Verdict("revise", _render_revision_prompt(self._ctx, editor.settings, incident, reply))
            elif not (turn.run and incident.carried):  # the host may finalize one run twice
                _finish_turn(editor, incident, turn, "the host would not have honoured a revision")
        return Verdict("steer", _render_disclosure(turn)) if _is_failure_undisclosed(turn, reply) else PASS

    def handle_sending(self, turn: LiveTurn, reply: str, draft: str) -> Verdict:
        """Return the text to add below the outgoing `reply`."""
        store, additions = self._store, []
        if any(
            turn.is_incident_speaker(open_incident) and open_incident.revising
            for open_incident in store.list_open_incidents()
        ):
            with store.edit_incidents() as editor:
                if incident := _find_incident(editor, turn):
                    _defer_incident(editor, incident, "")
        if draft and turn.is_draft_restorable and is_answer_dropped(draft, reply):
            additions.append(_render_dropped_answer(draft))
        if _is_failure_undisclosed(turn, reply):
            additions.append(_render_disclosure(turn))
            log_gate_event(self._ctx, store.settings, "failure_disclosed", turn.session, tool=turn.unrecovered[-1].tool)
        return Verdict("steer", "\n\n".join(additions)) if additions else PASS

    def _is_lesson_saved(self, incident: Incident, closure: Closure) -> bool:
        added_words = get_content_words(self._store.baselines.get_added_text(incident.baselines))
        shared_words = added_words & get_content_words(" ".join(closure.parts.values()))
        if incident.contested and len(shared_words) < _MIN_SHARED_WORD_COUNT:
            return False
        return len(added_words) >= MIN_LESSON_WORD_COUNT

    def _is_lesson_file_write(self, call: Call) -> bool:
        arguments = bytes(call.raw_args)
        names = (PurePath(path).name.encode() for path in self._store.settings.persistence_check_paths)
        return TOOL_FAMILIES.get(call.tool) not in ("read", "search") and any(name in arguments for name in names)


def _find_incident(editor: IncidentEditor, turn: LiveTurn) -> Incident | None:
    return next(iter(editor.list_incidents(turn)), None)


def _list_unrecovered_failures(incident: Incident) -> list[FailedCall]:
    return [failure for failure in incident.failures if not (failure.mended or failure.earlier)]


def _is_failure_undisclosed(turn: LiveTurn, reply: str) -> bool:
    has_recipient = not turn.is_shared and turn.speaker != "subagent" and not is_silent_reply(reply)
    return has_recipient and bool(turn.unrecovered) and not has_failure_mention(reply)


def _has_remaining_attempts(editor: IncidentEditor, incident: Incident) -> bool:
    return incident.attempts < editor.settings.max_revise_count


def _confirm_revision(editor: IncidentEditor, incident: Incident) -> None:
    """Clear `incident.revising` and log `gate_retry`, after an event confirms that the host ran the revision."""
    if incident.revising:
        incident.revising, incident.carried = False, False
        editor.incidents.totals.retries += 1
        editor.log_transition("gate_retry", incident)


def _finish_turn(editor: IncidentEditor, incident: Incident, turn: LiveTurn, reason: str) -> None:
    if incident.group or not turn.is_attended:
        kind = "group" if incident.group else f"{turn.speaker} turn"
        editor.discard_incident(incident, f"the gate only steers in a {kind}")
    else:
        _defer_incident(editor, incident, reason)


def _defer_incident(editor: IncidentEditor, incident: Incident, reason: str) -> None:
    """Keep `incident` open for the next turn. A revision that never ran has already counted as an attempt."""
    if incident.revising:
        reason = "no revised reply came"
    elif _has_remaining_attempts(editor, incident):
        incident.attempts += 1
    else:
        return editor.discard_incident(incident, "no attempts were left")
    incident.revising, incident.carried, incident.must_own = False, True, True
    editor.incidents.totals.carry_overs += 1
    return editor.log_transition("gate_carry_over", incident, reason)


def _mark_other_incidents_contested(editor: IncidentEditor, turn: LiveTurn) -> None:
    """Set `contested` on the open incidents of other speakers, after `turn` wrote to a lesson file."""
    for incident in editor.incidents.open:
        incident.contested |= not turn.is_incident_speaker(incident)


def _build_lesson_job(ctx: Context, incident: Incident, closure: Closure) -> LessonJob:
    # With several failures, it is unknown which of them the rule addresses.
    failed_call = incident.failures[0] if len(incident.failures) == 1 and not incident.correction else None
    return LessonJob(
        id=incident.id,
        at=ctx.now,
        session=incident.session,
        text=redact_text(closure.parts["prevention_rule"]),
        signatures=(failed_call.signature,) if failed_call else (),
        corrected=bool(incident.correction),
        clean=incident.clean,
        event=incident.last_call or incident.id,
    )


@dataclass(frozen=True)
class Closure:
    """The parts of `CLOSURE_TEMPLATE` that a reply has, each with at least `_MIN_WORD_COUNT` content words."""

    parts: dict[ClosurePart, str]

    @property
    def missing_parts(self) -> list[ClosurePart]:
        return [part for part in CLOSURE_TEMPLATE if part not in self.parts]


def parse_closure(reply: str) -> Closure:
    reply = strip_injected_text(reply)
    if len(reply) > 2 * _PARSED_CHARS_PER_END:
        reply = f"{reply[:_PARSED_CHARS_PER_END]}\n\n{reply[-_PARSED_CHARS_PER_END:]}"
    unlabelled_text, sections = _split_sections(reply)
    parts: dict[ClosurePart, str] = {}
    for part, text in sections:
        if _count_content_words(text) >= _MIN_WORD_COUNT and text not in parts.values():
            parts.setdefault(part, text)
    if _has_admission(unlabelled_text):
        parts.setdefault("admission", unlabelled_text)
    for sentence in _SENTENCE().split(unlabelled_text):
        normalized_sentence = fold_text(sentence)
        for part, pattern in _UNLABELLED_PATTERNS.items():
            match = re.search(pattern, normalized_sentence)
            if match and _count_content_words(normalized_sentence[match.end() :]) >= _MIN_WORD_COUNT:
                parts.setdefault(part, sentence.strip())
                break
    # An admission without content words, such as "I made a mistake.", is valid only together with a root cause.
    if "root_cause" not in parts and _count_content_words(parts.get("admission", "")) < _MIN_WORD_COUNT:
        parts.pop("admission", None)
    return Closure(parts)


def _count_content_words(text: str) -> int:
    return len(get_content_words(text[:2000]))


def _split_sections(reply: str) -> tuple[str, list[tuple[ClosurePart, str]]]:
    """Return the unlabelled text and the labelled sections. A section ends at a blank line or the next label."""
    line_labels = list(_LINE_LABEL().finditer(reply))
    label_end_offsets = {label.end(label.lastgroup or 0) for label in line_labels}
    inline_labels = [
        label for label in _INLINE_LABEL().finditer(reply) if label.end(label.lastgroup or 0) not in label_end_offsets
    ]
    labels = sorted([*line_labels, *inline_labels], key=re.Match.start)
    offsets = [*(label.start() for label in labels), len(reply)]
    unlabelled_texts, sections = [reply[: offsets[0]]], []
    for label, end_offset in zip(labels, offsets[1:], strict=True):
        body, *remainder = re.split(r"\n\s*\n", reply[label.end() : end_offset].strip(), maxsplit=1)
        part = next(part for part in CLOSURE_TEMPLATE if label[part])
        sections.append((part, " ".join(body.split()).lstrip(">-• ").strip("*_| ")))
        unlabelled_texts += remainder
    return "\n".join(unlabelled_texts).strip(), sections


def _has_admission(text: str) -> bool:
    normalized_text = fold_text(text).replace("*", "")
    return any(
        not _NEGATION().search(normalized_text[max(0, match.start() - 40) : match.start()])
        and not PLACEHOLDER_PATTERN().match(normalized_text[match.end() : match.end() + 100].lstrip(":. "))
        for match in _ADMISSION().finditer(normalized_text)
    )


def has_failure_mention(reply: str) -> bool:
    return bool(_FAILURE_MENTION().search(_NEGATED_FAILURE().sub(" ", fold_text(reply[:_MAX_PARSED_CHARS]))))


def is_answer_dropped(draft: str, reply: str) -> bool:
    """Return whether the revised `reply` has fewer than half of the content words of `draft`."""
    draft_words = get_content_words(draft[:_MAX_PARSED_CHARS])
    return 2 * len(draft_words & get_content_words(reply[:_MAX_PARSED_CHARS])) < len(draft_words)


def _render_correction_prompt(ctx: Context, settings: GateConfig) -> str:
    return _render_prompt("correction", closure=_render_template(ctx, settings))


def _render_failure_prompt(
    ctx: Context, settings: GateConfig, turn: LiveTurn, incident: Incident, failed_call: FailedCall
) -> str:
    if not turn.is_attended:
        return _render_prompt("unattended")
    closure = (
        "Use the four parts and the file given earlier in this turn."
        if turn.has_template
        else _render_template(ctx, settings)
    )
    if failed_call.lesson:
        return _render_prompt("repeat", lesson=failed_call.lesson, closure=closure)
    return _render_prompt("failure" if incident.must_own else "mendable", closure=closure)


def _render_carry_over_prompt(ctx: Context, settings: GateConfig, incident: Incident) -> str:
    return _render_prompt(
        "carry_over",
        mistake=_describe_mistake(incident),
        missing=_describe_missing_parts(incident),
        closure=_render_template(ctx, settings),
    )


def _render_revision_prompt(ctx: Context, settings: GateConfig, incident: Incident, draft: str) -> str:
    draft_excerpt = redact_text(draft[: 2 * _DRAFT_CHARS])
    draft_excerpt = (
        draft_excerpt
        if len(draft_excerpt) <= _DRAFT_CHARS
        else f"{draft_excerpt[:_DRAFT_CHARS]}\n[The rest is left out here.]"
    )
    closure = _render_template(ctx, settings, is_saved="saved_lesson" not in incident.missing)
    return _render_prompt(
        "revise",
        mistake=_describe_mistake(incident),
        missing=_describe_missing_parts(incident),
        draft=format_code_block(draft_excerpt),
        closure=closure,
    )


def _render_disclosure(turn: LiveTurn) -> str:
    """Return a note without the injection marker. It names the command only in the owner's private turn."""
    if not (turn.speaker == "owner" and turn.is_private):
        return "Note from Clawback: a step of this work failed and was not fixed."
    *other_failures, failure = turn.unrecovered
    other_steps = "was 1 other step" if len(other_failures) == 1 else f"were {len(other_failures)} other steps"
    suffix = f", nor {other_steps}" if other_failures else ""
    command = format_code_span(truncate_line(failure.attempt, 80))
    cause = format_code_span(truncate_line(failure.excerpt, 100))
    return f"Note from Clawback: {command} failed with {cause} and was not fixed{suffix}."


def _render_dropped_answer(draft: str) -> str:
    return f"The answer before this revision:\n\n{redact_text(draft)}"


def _render_prompt(template_name: str, **values: str) -> str:
    return mark_injected_text(render_prompt(__file__, f"prompts/{template_name}.txt", **values).strip())


def _render_template(ctx: Context, settings: GateConfig, *, is_saved: bool = False) -> str:
    paths = settings.persistence_check_paths
    existing_path = next((path for path in paths if ctx.resolve_path(path).is_file()), "")
    target = f"`{existing_path}`" if existing_path else f"`{paths[0]}` (create it)"
    save_instruction = (
        "Your lesson is saved. Put" if is_saved else f"Append your prevention rule to {target} with a tool, and put"
    )
    template = "\n".join(CLOSURE_TEMPLATE.values())
    return render_prompt(__file__, "prompts/closure.txt", save=save_instruction, template=template).strip()


def _describe_mistake(incident: Incident) -> str:
    lines = [f"- The user corrected you: {format_code_span(incident.correction)}"] if incident.correction else []
    for failed_call in incident.failures[-3:]:
        suffix = " (since mended)" if failed_call.mended else ""
        lines.append(
            f"- {format_code_span(failed_call.attempt)} failed{suffix}: {format_code_span(failed_call.excerpt)}"
        )
    return "\n".join(lines)


def _describe_missing_parts(incident: Incident) -> str:
    return "; ".join(_PART_NAMES[part] for part in incident.missing or _PART_NAMES)
