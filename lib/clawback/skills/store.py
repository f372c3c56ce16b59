"""The installed skills, the skill proposals, and the recurring tool-call sequences that are their evidence."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
lazy import yaml

from clawback.core.context import Context
from clawback.core.logs import LogFile
from clawback.core.records import CaseFolded, Document, EditedList, EditedRecord, LenientTime, Record, Time
from clawback.core.state import StateFile
from clawback.core.stdio import print_warning
from clawback.text.formatting import truncate_line
from clawback.text.markdown import format_code_span
from clawback.text.strings import split_words
lazy from clawback.config.loading import load_config
lazy from clawback.host.settings import get_host_setting
lazy from clawback.text.redaction import redact_line
lazy from clawback.text.similarity import fold_text

MAX_SKILL_COUNT = 250
_MAX_SEARCH_DEPTH = 6  # the host's search depth
_MAX_HEADER_CHARS = 16_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)

SkillProposalStatus = Annotated[Literal["proposed", "building", "installed", "declined"], CaseFolded]
MAX_CLOSED_PROPOSAL_COUNT = 500

FILE_STEPS = frozenset(["read", "write", "edit"])


@dataclass(frozen=True)
class InstalledSkill:
    name: str
    description: str
    directory: Path


def slugify_name(name: str) -> str:
    """Remove case, accents and punctuation: `Weekly Report!` becomes `weekly-report`, which is safe in a path."""
    return "-".join(split_words(fold_text(name)))


def list_installed_skills(ctx: Context) -> list[InstalledSkill]:
    """Return the skills in the host's order of precedence, excluding goal skills."""
    skills: dict[str, InstalledSkill] = {}
    directories = (path for root in _list_skill_roots(ctx) for path in _find_skill_directories(root, _MAX_SEARCH_DEPTH))
    for directory in directories:
        if directory.name.startswith("goal-"):
            continue
        if len(skills) == MAX_SKILL_COUNT:
            print_warning(f"Only the first {MAX_SKILL_COUNT} installed skills are read; skipped {directory}.")
            break
        try:
            skill = _read_skill(directory)
        except OSError as error:
            print_warning(
                f"{directory / 'SKILL.md'} cannot be read ({error.strerror}), so only its directory name is used."
            )
            skill = InstalledSkill(directory.name, "", directory)
        skills.setdefault(slugify_name(skill.name), skill)
    return list(skills.values())


def _list_skill_roots(ctx: Context) -> list[Path]:
    roots: list[str | Path] = [
        "skills",
        ".agents/skills",
        "~/.agents/skills",
        ctx.state_dir / "skills",
        ctx.state_dir / "agents" / ctx.agent / "agent" / "workshop-skills",
        "~/.openclaw/skills",
        *get_host_setting(ctx.state_dir, "skills.load.extraDirs", []),
        *load_config(ctx).skills_dirs,
        *load_config(ctx).thinking.skills_dirs,
    ]
    return list(dict.fromkeys(map(ctx.resolve_path, roots)))


def _find_skill_directories(directory: Path, remaining_depth: int) -> Iterator[Path]:
    if not os.access(directory, os.R_OK | os.X_OK) or not directory.is_dir():
        return
    if (directory / "SKILL.md").is_file():
        yield directory
    elif remaining_depth:
        for child in sorted(directory.iterdir()):
            if not child.name.startswith(".") and child.name != "node_modules":
                yield from _find_skill_directories(child, remaining_depth - 1)


def _read_skill(directory: Path) -> InstalledSkill:
    # UTF-8 only, because the host loads no other encoding.
    with (directory / "SKILL.md").open(encoding="utf-8-sig", errors="replace") as file:
        match = _FRONT_MATTER.match(file.read(_MAX_HEADER_CHARS))
    front_matter = match[1] if match else ""
    try:
        fields = yaml.load(front_matter, getattr(yaml, "CBaseLoader", yaml.BaseLoader))  # every value stays a string
    except yaml.YAMLError:
        # The host also accepts `description: Use when: ...`, which is invalid YAML.
        fields = dict(re.findall(r"(?m)^(name|description):[ \t]*(.*)", front_matter))
    string_fields = (
        {key: value for key, value in fields.items() if isinstance(value, str)} if isinstance(fields, dict) else {}
    )
    name, description = string_fields.get("name") or directory.name, string_fields.get("description", "")
    return InstalledSkill(truncate_line(name, 100), redact_line(description, 1024), directory)


class SkillProposal(EditedRecord):
    """One proposed skill."""

    id: str
    name: str
    summary: str = ""
    status: SkillProposalStatus = "proposed"
    evidence_count: int = 1
    created_at: LenientTime
    updated_at: LenientTime
    steps: list[str] | None = Field(None, description="The recurring tool calls that are its evidence, if any.")

    @property
    def is_open(self) -> bool:
        return self.status in ("proposed", "building")


class SkillProposals(EditedList[SkillProposal]):
    """The proposed skills and their status."""


SKILL_PROPOSALS = StateFile("sapience/skill-proposals.json", SkillProposals, hand_edited=True)
SKILL_PROPOSAL_HISTORY = LogFile(".clawback/skill-proposals-history.jsonl", SkillProposal, max_archives=None)


def read_skill_proposals(ctx: Context) -> list[SkillProposal]:
    return SKILL_PROPOSALS.bind_path(load_config(ctx).output.skill_proposals_path).read_state(ctx).root


def list_open_skill_proposals(ctx: Context) -> list[SkillProposal]:
    return sorted(
        (proposal for proposal in read_skill_proposals(ctx) if proposal.is_open),
        key=lambda proposal: -proposal.evidence_count,
    )


@contextmanager
def edit_skill_proposals(ctx: Context) -> Iterator[list[SkillProposal]]:
    with SKILL_PROPOSALS.bind_path(load_config(ctx).output.skill_proposals_path).edit_state(ctx) as proposals:
        yield proposals.root
        evicted_proposals = sorted(
            (proposal for proposal in proposals.root if not proposal.is_open), key=lambda proposal: proposal.updated_at
        )[:-MAX_CLOSED_PROPOSAL_COUNT]
        SKILL_PROPOSAL_HISTORY.append_records(ctx, *evicted_proposals)
        evicted_ids = set(map(id, evicted_proposals))
        proposals.root = [proposal for proposal in proposals.root if id(proposal) not in evicted_ids]


class Routine(Record):
    steps: list[str] = Field(description="Each a tool, or a command's program and subcommand. Never its arguments.")
    conversations: int
    last_seen: Time
    found_at: Time

    def format_summary(self) -> str:
        return f"{' → '.join(map(format_code_span, self.steps))}, in {self.conversations} conversations"


class Routines(Document):
    """Sequences of tool calls that recur across conversations."""

    routines: list[Routine] = Field([], description="The best supported first.")


ROUTINES = StateFile(".clawback/routines.json", Routines)


def list_unclaimed_routines(ctx: Context) -> list[Routine]:
    """Return the routines that no proposal, open or closed, has as its evidence."""
    claimed_steps = [proposal.steps for proposal in read_skill_proposals(ctx) if proposal.steps]
    return [
        routine
        for routine in ROUTINES.read_state(ctx).routines
        if not any(is_same_procedure(routine.steps, steps) for steps in claimed_steps)
    ]


def get_distinctive_steps(steps: Sequence[str]) -> set[str]:
    """Return `steps` without the file operations, which occur in any task."""
    return set(steps) - FILE_STEPS


def is_same_procedure(steps: Sequence[str], other_steps: Sequence[str]) -> bool:
    """Return whether the sequences share more than half of the distinctive steps of the shorter one."""
    distinctive_steps, other_distinctive_steps = get_distinctive_steps(steps), get_distinctive_steps(other_steps)
    return len(distinctive_steps & other_distinctive_steps) * 2 > min(
        len(distinctive_steps), len(other_distinctive_steps)
    )


class Trace(Record):
    """The steps of one turn."""

    conversation: str
    at: Time
    steps: list[str]


class Traces(Document):
    """The steps of recent turns, by name only."""

    turns: dict[str, Trace] = Field({}, description="The newest turns of several steps, within the lookback.")


TRACES = StateFile(".clawback/traces.json", Traces)


def delete_conversation(ctx: Context, conversation: str) -> None:
    with TRACES.edit_state(ctx) as traces:
        traces.turns = {key: trace for key, trace in traces.turns.items() if trace.conversation != conversation}
