"""Incidents: the record of a correction or a failed call, from its opening until a lesson or a recovery closes it.

`QuietHandler` is the default policy. The policy of `gate.closure: "formal"` is in `closure.py`.
"""

import re
import unicodedata
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from clawback.config.schema import GateConfig
from clawback.core.context import Context
from clawback.core.files import FileFingerprint, get_file_fingerprint, write_file_atomically
from clawback.core.processes import put_bounded_entry
from clawback.core.records import Record
from clawback.error_log.entries import LogPage
from clawback.error_log.ledger import CONFIRMED_FIX_PREFIX, UNCONFIRMED_FIX_PREFIX, has_fix, is_sweep_entry
from clawback.evidence.failures import Failure
from clawback.evidence.fixes import is_failure_resolved
from clawback.gate.store import (
    INCIDENTS,
    CachedStateFile,
    FailedCall,
    GateEventKind,
    Incident,
    Incidents,
    IncidentTrigger,
    get_gate_event_log,
    log_gate_event,
    warn_on_write_error,
)
from clawback.gate.turns import PASS, LiveTurn, Verdict, get_storable_arguments
from clawback.lessons.lesson import Lesson
from clawback.lessons.store import LessonStore
from clawback.model.prompts import render_prompt
from clawback.text.markdown import strip_injected_text
from clawback.text.redaction import redact_line
from clawback.text.similarity import extract_terms
from clawback.text.strings import compile_lazily, compute_digest, decode_text
from clawback.turns import Call
lazy from clawback.config.loading import load_config
lazy from clawback.conversation.log import Batch
lazy from clawback.conversation.results import Finding, ReaderResult, get_new_reader_results, mark_consumed

CORRECTIONS_SECTION = "corrections"


MAX_CORRECTION_CHARS = 300


MAX_INCIDENT_AGE = timedelta(days=2)


MIN_LESSON_WORD_COUNT = 3

_MAX_ADDED_CHARS = 50_000
_MAX_SEARCHED_LINE_COUNT = 200
# Not prose: a heading of an entry or a section, a comment, or a field such as `**Status**: resolved`.
_METADATA_LINE = re.compile(
    r"#+ (?:\[\w+-\d.*|\S+(?: \S+)?)$|<!--|[-* ]*(?:logged|priority|status|area|source|tags|related files|see also"
    r"|pattern-key|recurrence-count|(?:first|last)-seen|resolved|promoted|reproducible|commit/pr|sweep-ref)\**:",
    re.IGNORECASE,
)
# The title and the description at the start of a new `.learnings/` file.
_PAGE_HEADER = re.compile(r"\A# (?:Learnings|Errors|Feature Requests)\s++.++\s++---")
_MAX_OPEN_COUNT = 100
_MAX_FAILURE_COUNT = 10
_RECENT_EVENT_COUNT = 10
_RECOVERY_ATTEMPT_COUNT = 4
PLACEHOLDER_PATTERN = compile_lazily(r"(?<!\w)(?:<[^<>\n]{0,80}>|\[[^\[\]\n]{0,80}\](?!\()|\{[^{}\n]{0,80}\})")
_GENERIC_WORDS = frozenset(
    extract_terms(
        """made make mistake error wrong fault bad sorry apologize apologise apologies right ok okay yes done fixed fix
        verified checked confirmed careful carefully more better try harder next time again happen happened will won't
        don't didn't always todo tbd na none unknown something things stuff placeholder fill lorem ipsum see above
        same attention pay oversight human good fine works looks went why root cause prevention rule verification
        one specific"""
    )
)
# The time of a message differs slightly between the live event and the transcript.
_TIME_TOLERANCE = timedelta(seconds=20)


class IncidentStore:
    """The resident gate's access to the incidents, and to the lessons that close them."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.settings = ctx, GateConfig()
        self.file, self.baselines = CachedStateFile(ctx, INCIDENTS), BaselineStore(ctx)

    def list_open_incidents(self) -> list[Incident]:
        return self.file.read_state().open

    @contextmanager
    def edit_incidents(self) -> Iterator[IncidentEditor]:
        with self.file.edit_state() as incidents:
            yield IncidentEditor(self.ctx, self.settings, incidents)

    def open_incident(
        self, editor: IncidentEditor, turn: LiveTurn, failure: Failure | None = None, *, correction: str = ""
    ) -> Incident:
        incident = build_incident(turn.session, "tool_failure" if failure else "correction", self.ctx.now)
        incident.speaker, incident.sender, incident.correction = turn.speaker, turn.sender, correction
        incident.group, incident.clean = turn.is_shared, turn.is_clean
        incident.baselines = self.baselines.record_baselines(self.settings.persistence_check_paths)
        editor.add_incident(incident, failure)
        editor.mark_current_speaker(turn)
        return incident

    def find_fixes(self, signature: str, turn: LiveTurn) -> list[Lesson]:
        """Return the lessons for the failure `signature` that `turn` may be shown."""
        now, lessons = self.ctx.now, self.lessons.load_changes().lessons.values()
        fixes = (lesson for lesson in lessons if signature in lesson.signatures)
        return [lesson for lesson in fixes if lesson.is_visible(now, turn.session, is_private=turn.is_private)]

    @cached_property
    def lessons(self) -> LessonStore:
        return LessonStore(self.ctx)


@dataclass
class IncidentEditor:
    """Incident transitions. Each updates the open list, the totals and the event log. The caller holds the lock."""

    ctx: Context
    settings: GateConfig
    incidents: Incidents

    def list_incidents(self, turn: LiveTurn) -> list[Incident]:
        return list(filter(turn.is_incident_speaker, self.incidents.open))

    def add_incident(self, incident: Incident, failure: Failure | None = None) -> None:
        if len(self.incidents.open) >= _MAX_OPEN_COUNT:
            self.discard_incident(self.incidents.open[0], "too many incidents were open")
        self.incidents.open.append(incident)
        self.incidents.totals.opened += 1
        reason, tool = (failure.pattern_key, failure.tool) if failure else ("", None)
        self.log_transition("mistake_opened", incident, reason, tool=tool, time=incident.opened_at)

    def mark_current_speaker(self, turn: LiveTurn) -> None:
        for incident in self.incidents.open:
            if incident.session == turn.session:
                incident.on_turn = turn.is_incident_speaker(incident)

    def close_incident(self, incident: Incident, *, is_recovered: bool = False) -> None:
        incident.missing = []
        self.incidents.totals.mended += is_recovered
        self.incidents.totals.closed += not is_recovered
        self.incidents.open.remove(incident)
        lesson_reason = "owned" if self.settings.closure == "formal" else "learned"
        self.log_transition("mistake_closed", incident, "mended" if is_recovered else lesson_reason)

    def discard_incident(self, incident: Incident, reason: str) -> None:
        """End `incident` without closing it: a bypass under formal closure, and otherwise an expiry."""
        is_formal = self.settings.closure == "formal"
        self.incidents.totals.bypassed += is_formal
        self.incidents.totals.expired += not is_formal
        self.incidents.open.remove(incident)
        self.log_transition("gate_degraded_bypass" if is_formal else "mistake_expired", incident, reason)

    def log_transition(self, kind: GateEventKind, incident: Incident, reason: str = "", **fields: object) -> None:
        fields |= {"incident": incident.id, "trigger": incident.trigger, "attempt": incident.attempts}
        session, missing_parts = incident.session, incident.missing
        event = log_gate_event(self.ctx, self.settings, kind, session, reason=reason, missing=missing_parts, **fields)
        self.incidents.recent = [*self.incidents.recent, event][-_RECENT_EVENT_COUNT:]


def build_incident(session: str, trigger: IncidentTrigger, opened_at: datetime) -> Incident:
    incident_id = f"inc-{opened_at:%Y%m%d}-{uuid4().hex[:6]}"
    return Incident(id=incident_id, session=session, speaker="owner", opened_at=opened_at, trigger=trigger)


def add_failure(incident: Incident, turn: LiveTurn, call: Call, failure: Failure, lesson_id: str = "") -> FailedCall:
    failed_call = FailedCall(
        call_id=call.id,
        at=call.at,
        tool=call.tool,
        args=get_storable_arguments(call),
        signature=failure.signature,
        attempt=failure.attempt,
        excerpt=failure.excerpt,
        exit_code=failure.exit_code,
        lesson=lesson_id,
    )
    # A repeated failure replaces the earlier one. Above `_MAX_FAILURE_COUNT`, recovered failures are evicted first.
    other_failures = [
        other_failure
        for other_failure in incident.failures
        if (other_failure.signature, other_failure.attempt) != (failed_call.signature, failed_call.attempt)
    ]
    incident.failures = [*sorted(other_failures, key=lambda other_failure: not other_failure.mended), failed_call][
        -_MAX_FAILURE_COUNT:
    ]
    turn.recovery_attempts[call.id] = [call]
    return failed_call


def find_recovered_failures(incident: Incident, turn: LiveTurn, call: Call) -> set[str]:
    """Return the call id of each failure of `incident` whose goal `call` has reached. Call it once for each call."""
    attempts, turn.recovery_attempts = turn.recovery_attempts, {}
    call_ids = set()
    for failure in incident.failures:
        if not failure.mended:
            failed_call, *later_calls = attempts.get(failure.call_id) or [_rebuild_call(failure)]
            later_calls = [*later_calls, call][-_RECOVERY_ATTEMPT_COUNT:]
            if is_failure_resolved(failed_call, later_calls):
                call_ids.add(failure.call_id)
            turn.recovery_attempts[failure.call_id] = [failed_call, *later_calls]
    return call_ids


def mark_recovered_failures(incident: Incident, call_ids: set[str]) -> None:
    for failure in incident.failures:
        failure.mended |= failure.call_id in call_ids


def _rebuild_call(failure: FailedCall) -> Call:
    details = {"exitCode": failure.exit_code}
    return Call.create_from_values(
        failure.call_id, failure.tool, failure.at, failure.args, failure.excerpt, True, details
    )


class QuietHandler:
    """Records incidents, and never steers the agent or withholds a reply.

    Each distinct correction has its own incident. A speaker's failures in one session share one.
    """

    def __init__(self, store: IncidentStore) -> None:
        self._store = store
        self._checked_versions: dict[str, object] = {}  # by incident id

    def handle_message(self, turn: LiveTurn, correction: str, *, is_new_conversation: bool) -> Verdict:
        store = self._store
        self._close_learned_incidents(turn)
        if not (
            correction
            or any(self._is_incident_outdated(open_incident, turn) for open_incident in store.list_open_incidents())
        ):
            return PASS
        with store.edit_incidents() as editor:
            editor.mark_current_speaker(turn)
            _expire_incidents(editor)
            for incident in [
                open_incident for open_incident in editor.incidents.open if open_incident.session == turn.session
            ]:
                # A correction incident stays open after a reset, because the reader stores its lesson later.
                if is_new_conversation and not incident.correction:
                    editor.discard_incident(incident, "its conversation ended")
                for failure in incident.failures:
                    failure.earlier = True
            if correction and all(
                open_incident.correction != correction for open_incident in editor.list_incidents(turn)
            ):
                store.open_incident(editor, turn, correction=correction)
        return PASS

    def handle_result(self, turn: LiveTurn, call: Call, failure: Failure | None) -> Verdict:
        store = self._store
        # Most successes recover nothing, and must not wait for the lock and the serialization of an edit.
        incident = None if failure else _find_failure_incident(store.list_open_incidents(), turn)
        recovered_ids = find_recovered_failures(incident, turn, call) if incident else set()
        if not (failure or recovered_ids):
            return PASS
        with store.edit_incidents() as editor:
            incident = _find_failure_incident(editor.incidents.open, turn)
            if failure:
                if incident and all(
                    failed_call.earlier and failed_call.signature != failure.signature
                    for failed_call in incident.failures
                ):
                    editor.discard_incident(incident, "a later turn failed differently")
                    incident = None
                add_failure(incident or store.open_incident(editor, turn, failure), turn, call, failure)
            elif incident:
                mark_recovered_failures(incident, recovered_ids)
                if all(failed_call.mended for failed_call in incident.failures):
                    editor.close_incident(incident, is_recovered=True)
        return PASS

    def handle_reply(self, turn: LiveTurn) -> None:
        self._close_learned_incidents(turn)
        if not turn.is_attended and any(map(turn.is_incident_speaker, self._store.list_open_incidents())):
            with self._store.edit_incidents() as editor:
                for incident in editor.list_incidents(turn):
                    editor.discard_incident(incident, f"the {turn.speaker} run ended")

    def _is_incident_outdated(self, incident: Incident, turn: LiveTurn) -> bool:
        if self._store.ctx.now - incident.opened_at > MAX_INCIDENT_AGE:
            return True
        is_speaker_changed = incident.on_turn != turn.is_incident_speaker(incident)
        return incident.session == turn.session and (is_speaker_changed or bool(incident.failures))

    def _close_learned_incidents(self, turn: LiveTurn) -> None:
        store = self._store
        if not (incidents := list(filter(turn.is_incident_speaker, store.list_open_incidents()))):
            return
        paths = store.settings.persistence_check_paths
        versions = (
            store.lessons.load_changes().revision,
            *(get_file_fingerprint(store.ctx.resolve_path(path)) for path in paths),
        )
        if learned_ids := {
            open_incident.id for open_incident in incidents if self._has_new_lesson(open_incident, versions)
        }:
            with store.edit_incidents() as editor:
                for incident in [
                    open_incident for open_incident in editor.incidents.open if open_incident.id in learned_ids
                ]:
                    editor.close_incident(incident)

    def _has_new_lesson(self, incident: Incident, versions: object) -> bool:
        """Return whether a lesson was saved for `incident`. Return False if `versions` was already checked."""
        if self._checked_versions.get(incident.id) == versions:
            return False
        put_bounded_entry(self._checked_versions, incident.id, versions)
        added_words = get_content_words(self._store.baselines.get_added_text(incident.baselines))
        return len(added_words) >= MIN_LESSON_WORD_COUNT or _has_lesson(incident, self._store.lessons.lessons.values())


def _find_failure_incident(incidents: list[Incident], turn: LiveTurn) -> Incident | None:
    return next(
        (
            incident
            for incident in incidents
            if turn.is_incident_speaker(incident) and incident.failures and not incident.correction
        ),
        None,
    )


def _expire_incidents(editor: IncidentEditor) -> None:
    for incident in [
        open_incident
        for open_incident in editor.incidents.open
        if editor.ctx.now - open_incident.opened_at > MAX_INCIDENT_AGE
    ]:
        editor.discard_incident(incident, f"it was open for {MAX_INCIDENT_AGE.days} days")


def _has_lesson(incident: Incident, lessons: Collection[Lesson]) -> bool:
    """Return whether an active lesson cites the correction, was added by command after it, or fixes each failure."""
    active_lessons, opened_at = [lesson for lesson in lessons if lesson.status == "active"], incident.opened_at
    if not incident.correction:
        fixed_signatures = {
            signature for lesson in active_lessons if lesson.updated_at > opened_at for signature in lesson.signatures
        }
        return all(failure.mended or failure.signature in fixed_signatures for failure in incident.failures)
    return any(lesson.source == "cli" and lesson.created_at >= opened_at for lesson in active_lessons) or any(
        evidence.session_key == incident.session and abs(evidence.at - opened_at) <= _TIME_TOLERANCE
        for lesson in active_lessons
        for evidence in lesson.evidence
    )


class CorrectionFields(Record):
    """An item of the reader's `corrections` list."""

    preferred: str = ""
    minor: bool = False


class Correction(NamedTuple):
    turn_id: str  # of the owner's message; the turn before it is the one that was corrected
    at: datetime
    preferred: str
    finding: Finding
    is_minor: bool = False  # a choice for one task, which reports no fault


def render_corrections_section(batch: Batch) -> str:
    """Return the instructions, or an empty string if `batch` has no owner message."""
    return (
        render_prompt(__file__, "prompts/corrections.txt") if any(line.role == "owner" for line in batch.lines) else ""
    )


def list_corrections(result: ReaderResult, *, include_minor: bool = False) -> list[Correction]:
    """Return the corrections whose quote was verified against the owner's message text."""
    return [
        Correction(finding.message.event, finding.message.at, fields.preferred, finding, fields.minor)
        for finding, fields in result.parse_findings(CORRECTIONS_SECTION, CorrectionFields)
        if finding.message and (include_minor or not fields.minor)
    ]


def update_incidents(ctx: Context, lessons: LessonStore) -> None:
    """Open an incident for each correction that only the reader found, and close those whose lesson is stored."""
    settings, results = load_config(ctx).gate, get_new_reader_results(ctx, CORRECTIONS_SECTION)
    corrections = [
        (result, correction)
        for result in results
        for correction in list_corrections(result)
        if ctx.now - correction.at < MAX_INCIDENT_AGE
    ]
    if settings.enabled and settings.closure == "quiet" and (corrections or INCIDENTS.read_state(ctx).open):
        with INCIDENTS.edit_state(ctx) as incidents:
            editor = IncidentEditor(ctx, settings, incidents)
            if corrections:
                _open_correction_incidents(editor, corrections)
            for incident in [
                open_incident
                for open_incident in incidents.open
                if _has_lesson(open_incident, lessons.lessons.values())
            ]:
                editor.close_incident(incident)
            _expire_incidents(editor)
    if results:
        mark_consumed(ctx, CORRECTIONS_SECTION, results[-1])


def _open_correction_incidents(editor: IncidentEditor, corrections: list[tuple[ReaderResult, Correction]]) -> None:
    """Open an incident for each of `corrections` that has no `mistake_opened` event yet."""
    events = get_gate_event_log(editor.settings).read_records(editor.ctx)
    open_events = [event for event in events if (event.event, event.trigger) == ("mistake_opened", "correction")]
    for result, correction in corrections:
        session = result.session_key
        if not any(
            event.session == session and abs(event.time - correction.at) <= _TIME_TOLERANCE for event in open_events
        ):
            incident = build_incident(session, "correction", correction.at)
            incident.correction = redact_line(correction.finding.quote, MAX_CORRECTION_CHARS)
            incident.group, incident.on_turn = not result.is_private, False
            editor.add_incident(incident)


class _Snapshot(NamedTuple):
    fingerprint: FileFingerprint | None
    name: str  # of its checksum file; empty for a missing or empty lesson file
    checksums: bytes  # the CRC-32 of each line


class BaselineStore:
    """Line checksums of the lesson files, which show what text was added after an incident opened.

    A checksum file is named by its digest, so an unchanged lesson file is stored once.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._directory = ctx, ctx.private_dir / "gate-baselines"
        self._snapshots: dict[str, _Snapshot] = {}  # the latest, by configured path

    def record_baselines(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the name of a checksum file for each of `paths`."""
        return {path: self._record_baseline(path) for path in paths}

    def get_added_text(self, baselines: dict[str, str]) -> str:
        """Return the lines of prose that are not in `baselines`. Line order and mtime are ignored."""
        added_lines: list[str] = []
        for configured_path, checksum_name in baselines.items():
            path, snapshot = self._ctx.resolve_path(configured_path), self._snapshots.get(configured_path)
            is_unchanged = snapshot and (snapshot.fingerprint, snapshot.name) == (
                get_file_fingerprint(path),
                checksum_name,
            )
            if is_unchanged or self._is_checksum_file_missing(checksum_name):
                continue
            old_checksums, data = set(array("I", self._load_checksums(checksum_name))), _read_normalized_file(path)
            lines = map(bytes.strip, data.splitlines())
            if new_lines := {line.decode().strip() for line in lines if zlib.crc32(line) not in old_checksums}:
                added_lines += _find_new_prose(data.decode(), new_lines)
        return "\n".join(added_lines)[-_MAX_ADDED_CHARS:]

    def delete_unused_baselines(self, used_names: Iterable[str]) -> None:
        if not self._ctx.dry_run:
            retained_names = {*used_names, *(snapshot.name for snapshot in self._snapshots.values())}
            for path in self._directory.glob("*.crc"):
                if path.name not in retained_names:
                    path.unlink(missing_ok=True)

    def _record_baseline(self, configured_path: str) -> str:
        path, snapshot = self._ctx.resolve_path(configured_path), self._snapshots.get(configured_path)
        fingerprint = get_file_fingerprint(path)
        if snapshot is None or snapshot.fingerprint != fingerprint:
            lines = map(bytes.strip, _read_normalized_file(path).splitlines())
            checksums = array("I", map(zlib.crc32, lines)).tobytes()
            name = f"{compute_digest(checksums, 24)}.crc" if checksums else ""
            snapshot = self._snapshots[configured_path] = _Snapshot(fingerprint, name, checksums)
        if self._is_checksum_file_missing(snapshot.name):
            with warn_on_write_error(self._directory):
                write_file_atomically(self._directory / snapshot.name, snapshot.checksums, sync=False)
        return snapshot.name

    def _is_checksum_file_missing(self, checksum_name: str) -> bool:
        return bool(checksum_name) and not self._ctx.dry_run and not (self._directory / checksum_name).exists()

    def _load_checksums(self, checksum_name: str) -> bytes:
        if snapshot := next(
            (snapshot for snapshot in self._snapshots.values() if snapshot.name == checksum_name), None
        ):
            return snapshot.checksums
        return (self._directory / checksum_name).read_bytes() if checksum_name else b""


def _read_normalized_file(path: Path) -> bytes:
    """Return the file as NFKC-normalized UTF-8, so that checksums are independent of its encoding."""
    return unicodedata.normalize("NFKC", decode_text(path.read_bytes())).encode() if path.is_file() else b""


def _find_new_prose(text: str, new_lines: set[str]) -> Iterator[str]:
    lines = map(str.strip, _PAGE_HEADER.sub("", _remove_sweep_entries(text, new_lines)).splitlines())
    return (line for line in lines if line in new_lines and not _METADATA_LINE.match(line))


def _remove_sweep_entries(text: str, new_lines: set[str]) -> str:
    """Return `text` without the entries that the sweep wrote, except for manually added fixes."""
    # The entries before the first of `new_lines` need no parsing.
    offsets = map(text.find, new_lines) if len(new_lines) < _MAX_SEARCHED_LINE_COUNT else ()
    first_offset = min((offset for offset in offsets if offset >= 0), default=0)
    page = LogPage(text[max(text.rfind("\n## [", 0, first_offset), 0) :])
    manual_fixes = []
    for entry in page.entries:
        if not new_lines.isdisjoint(filter(None, map(str.strip, entry.text.splitlines()))) and is_sweep_entry(entry):
            page.replace_entry(entry, None)
            if has_fix(entry) and not entry.advice.startswith((CONFIRMED_FIX_PREFIX, UNCONFIRMED_FIX_PREFIX)):
                manual_fixes.append(entry.advice)
    return strip_injected_text("\n".join([page.text, *manual_fixes]))


def get_content_words(text: str) -> set[str]:
    """Return the terms of `text`, without placeholders and `_GENERIC_WORDS`."""
    return set(extract_terms(PLACEHOLDER_PATTERN().sub(" ", text))) - _GENERIC_WORDS
