"""ACE's file formats: the skillbook as JSON and Markdown, and its list of processed sessions.

All three generations of the JSON are read, and the newest is written. Clawback writes these same files as views, so
each is imported here before its first write.
"""

import re
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, ValidationError
from pydantic_core import to_json

from clawback.core.context import Context
from clawback.core.files import read_bytes, read_text, write_text
from clawback.core.records import Document, LenientTime, Record, Time, format_validation_error
from clawback.core.state import StateFile
from clawback.core.stdio import print_stderr
from clawback.lessons.journal import Change
from clawback.lessons.legacy_fixes import evaluate_legacy_fix
from clawback.lessons.lesson import Draft, Evidence, Lesson, Scores
from clawback.text.formatting import format_count
from clawback.text.json_values import parse_json5
from clawback.text.markdown import escape_inline
from clawback.text.privacy import find_private_values
from clawback.text.redaction import redact_text
from clawback.text.strings import decode_text

# The first bytes of a skillbook that Clawback wrote. ACE ignores the key, and drops it when it saves.
GENERATED_SKILLBOOK_PREFIX = b'{\n  "generator": "clawback"'

PROCESSED_LIST_NAME = "ace_processed.txt"


def _define_counter_field(*names: str) -> Any:
    return Field(0, validation_alias=AliasChoices(*names))


class _Skill(Record):
    section: str = "context"
    content: str | None = None
    issue: str | None = None
    insight: str | None = None
    keywords: list[str] | None = None
    justification: str | None = None
    evidence: str | None = None
    helpful: int = _define_counter_field("helpful", "helpful_count")
    harmful: int = _define_counter_field("harmful", "harmful_count")
    neutral: int = _define_counter_field("neutral", "neutral_count")
    used_count: int = 0
    status: str = "active"
    active: bool = True
    created_at: LenientTime | None = None
    origins: list[dict[str, Any]] | None = Field(None, validation_alias=AliasChoices("sources", "occurrences"))


class Skillbook(Record):
    skills: dict[str, _Skill] = Field(validation_alias=AliasChoices("skills", "bullets"))
    next_id: int = 0


def parse_skillbook(data: bytes) -> Skillbook:
    """Parse `data`. Raise ValueError with the cause if it is not a valid skillbook."""
    try:
        return Skillbook.model_validate(parse_json5(data))
    except ValidationError as error:
        raise ValueError(format_validation_error(error)) from error


def classify_import(draft: Draft, workspace: Path) -> Draft:
    """Return `draft` with `general` set if none of its published fields has a private value.

    A format 1 view may exist without its store, as in a git clone, so its unsafe fixes are imported as archived.
    """
    if (verdict := evaluate_legacy_fix(draft.text)).unsafe_reason:
        advice = draft.text
        for secret, replacement in verdict.replacements.items():
            advice = advice.replace(secret, replacement)
        fields = {"text": advice, "general": False, "status": "archived", "note": verdict.unsafe_reason}
        return draft.model_copy(update=fields)
    text = "\n".join([draft.text, draft.trigger, draft.section, draft.justification, *draft.keywords])
    return draft.model_copy(update={"general": not find_private_values(text, workspace)})


def import_skillbook(change: Change, skillbook: Skillbook, known_texts: set[str], workspace: Path) -> list[Lesson]:
    """Add the skills whose text is not in `known_texts`, with their ids and scores. Return the new lessons."""
    change.last_number = max(change.last_number, skillbook.next_id)
    drafts = {
        key: classify_import(_convert_skill_to_draft(skill, change.now), workspace)
        for key, skill in skillbook.skills.items()
    }
    return [
        change.add_lesson(
            draft,
            op="import",
            preferred_id=skill_id if re.fullmatch(r"[\w.-]+", skill_id) else "",
            created_at=skillbook.skills[skill_id].created_at,
        )
        for skill_id, draft in drafts.items()
        if draft.text and draft.text not in known_texts
    ]


def _convert_skill_to_draft(skill: _Skill, now: datetime) -> Draft:
    is_active = skill.active and skill.status.lower() == "active"
    trace_ids = [
        str(origin.get("trace_id") or origin.get("trace_uid") or index)
        for index, origin in enumerate(skill.origins or ())
    ]
    return Draft(
        text=redact_text(skill.insight or skill.content or skill.issue or "").strip(),
        trigger=redact_text(skill.issue or "").strip() if skill.insight else "",
        section=redact_text(skill.section),
        keywords=tuple(map(redact_text, skill.keywords or ())),
        justification=redact_text(
            " ".join(filter(None, (skill.justification, skill.evidence and f"Evidence: {skill.evidence}")))
        ),
        evidence=tuple(
            Evidence(event=trace_id, conversation=f"ace:{trace_id}", at=skill.created_at or now)
            for trace_id in trace_ids
        ),
        source="import",
        status="active" if is_active else "archived",
        note="" if is_active else "It was switched off in the imported skillbook.",
        imported=Scores(helpful=skill.helpful, harmful=skill.harmful, neutral=skill.neutral, used=skill.used_count),
    )


def render_skillbook_json(lessons: list[Lesson], last_number: int) -> str:
    skills = {lesson.id: _convert_lesson_to_skill(lesson) for lesson in lessons}
    sections = defaultdict(list)
    for skill in skills.values():
        sections[skill["section"]].append(skill["id"])
    skillbook = {
        "generator": "clawback",
        "schema_version": "2",
        "skills": skills,
        "sections": sections,
        "next_id": last_number,
        "similarity_decisions": {},
    }
    return to_json(skillbook, indent=2).decode() + "\n"


@cache
def _normalize_keyword(text: str) -> str:
    return re.sub(r"\W+", "_", text.lower())


def _convert_lesson_to_skill(lesson: Lesson) -> dict[str, Any]:
    # ACE accepts only two sections, so any other is stored as a keyword.
    is_ace_section = lesson.section in ("context", "harness")
    keywords = (*(() if is_ace_section and lesson.keywords else (lesson.section,)), *lesson.keywords)
    scores = lesson.scores
    return {
        "id": lesson.id,
        "section": lesson.section if is_ace_section else "context",
        "keywords": list(dict.fromkeys(map(_normalize_keyword, keywords))),
        "issue": lesson.trigger or lesson.text,
        "insight": lesson.text,
        "occurrences": [
            {"trace_uid": f"openclaw:{trace}", "source_system": "openclaw", "trace_id": trace}
            for trace in dict.fromkeys(item.conversation or item.event for item in lesson.evidence)
        ],
        "active": True,
        "used_count": scores.used,
        "helpful_count": scores.helpful,
        "harmful_count": scores.harmful,
        "neutral_count": scores.neutral,
        "created_at": lesson.created_at.isoformat(),
        "updated_at": lesson.updated_at.isoformat(),
    }


def render_skillbook_markdown(lessons: list[Lesson]) -> str:
    parts = ["# ACE Skillbook", "Clawback rebuilds this file. Change a lesson with `clawback lessons edit`."]
    sorted_lessons = sorted(lessons, key=lambda lesson: (lesson.section, lesson.id))
    for section, section_lessons in groupby(sorted_lessons, key=lambda lesson: lesson.section):
        parts.append(f"## {escape_inline(section)}")
        for lesson in section_lessons:
            fields = {
                "Keywords": ", ".join(lesson.keywords),
                "Issue": lesson.trigger,
                "Insight": lesson.text,
                "Justification": lesson.justification,
            }
            scores = lesson.scores
            parts.append(f"### `{lesson.id}`")
            parts += [f"**{label}:** {escape_inline(value)}" for label, value in fields.items() if value]
            parts += [f"**Occurrences:** {len(lesson.evidence)}"] if lesson.evidence else []
            parts.append(f"*Tags: helpful={scores.helpful}, harmful={scores.harmful}, neutral={scores.neutral}*")
    return "\n\n".join(parts) + "\n"


class AceProcessedSessions(Document):
    """The sessions that ACE had processed before Clawback was installed. It is written once, at the import."""

    imported: bool = False
    until: dict[str, Time] = Field(default_factory=dict, description="By session: when ACE last wrote its log.")


ACE_PROCESSED_SESSIONS = StateFile(".clawback/done-by-ace.json", AceProcessedSessions)


def import_processed_list(ctx: Context, output_directory: Path, *, reset: bool) -> dict[str, datetime]:
    """Return, by session, the time up to which ACE processed it. `reset` discards those times permanently."""
    with ACE_PROCESSED_SESSIONS.edit_state(ctx) as state:
        # ACE's first layout kept the list in the state directory.
        for directory in () if state.imported else (ctx.state_dir, output_directory):
            if not (path := directory / PROCESSED_LIST_NAME).exists():
                continue
            names, modified_at = _read_processed_names(path), datetime.fromtimestamp(path.stat().st_mtime, UTC)
            state.until |= {name.partition(".jsonl")[0]: modified_at for name in names}
            if directory == output_directory:
                write_text(ctx, path.with_name(f"{PROCESSED_LIST_NAME}.original"), read_text(path))
            print_stderr(f"Imported {format_count(len(names), 'processed session')} from {path}.")
        state.imported = True
        if reset:
            state.until = {}
    return state.until


def write_processed_list(ctx: Context, output_directory: Path, sessions: set[str], *, reset: bool) -> list[Path]:
    """Add `sessions` to the processed list, cleared first if `reset`. Return the changed paths."""
    path = output_directory / PROCESSED_LIST_NAME
    names = {f"{session}.jsonl" for session in sessions} | (set() if reset else _read_processed_names(path))
    if not names and not path.exists():
        return []
    return [path] if write_text(ctx, path, "".join(f"{name}\n" for name in sorted(names))) else []


def _read_processed_names(path: Path) -> set[str]:
    return {Path(line.strip()).name for line in decode_text(read_bytes(path)).splitlines()} - {""}
