"""The subcommands and agent tools for skill proposals. `skill-proposals.md` is append-only and never parsed."""

import re
from collections.abc import Sequence
from typing import Annotated, NoReturn

from pydantic import Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.logs import append_text_once
from clawback.interface.actions import ActionResult, LineText, MultilineText, NameText, Params, Reference, define_action
from clawback.skills.store import (
    ROUTINES,
    InstalledSkill,
    Routine,
    SkillProposal,
    SkillProposalStatus,
    edit_skill_proposals,
    get_distinctive_steps,
    list_installed_skills,
    list_open_skill_proposals,
    list_unclaimed_routines,
    read_skill_proposals,
    slugify_name,
)
from clawback.text.dates import format_iso_time
from clawback.text.formatting import format_suggestion, truncate_line
from clawback.text.markdown import escape_inline, format_code_block, format_excerpt
from clawback.text.strings import compute_digest
lazy from clawback.config.loading import load_config
lazy from clawback.outbox.events import log_initiative_event
lazy from clawback.outbox.messages import Message
lazy from clawback.outbox.store import enqueue_messages, withdraw_messages
lazy from clawback.text.similarity import extract_terms

MAX_OPEN_PROPOSAL_COUNT = 100
_MAX_LISTED_CLOSED_COUNT = 20
_MIN_OVERLAP_RATIO = 0.34
_MIN_WORD_COUNT = 6  # The overlap of a shorter text is not meaningful.
_MAX_OVERLAPPING_COUNT = 3


class ProposalParams(Params):
    name: NameText
    summary: LineText
    spec_markdown: MultilineText
    not_covered_by: Annotated[LineText, Field(description="Why similar installed skills fall short")] = ""


class StatusParams(Params):
    ref: Reference = Field(description="Id or name")
    status: SkillProposalStatus


def _has_open_proposal(ctx: Context) -> bool:
    return bool(list_open_skill_proposals(ctx))


@define_action(command="propose-skill add", tool="skill_proposal", is_offered=_has_open_proposal)
def add_proposal(ctx: Context, params: ProposalParams) -> ActionResult:
    """Propose a skill for repeated multi-step work."""
    if not slugify_name(params.name):
        raise ClawbackError(f"{params.name!r} is not a valid skill name: it needs a letter or a digit.")
    skills = list_installed_skills(ctx)
    if same_name_skill := _find_skill_by_name(params.name, skills):
        _raise_duplicate_error(
            ctx, params, "same_name", [same_name_skill], "Use it, or ask the owner about improving it."
        )
    with edit_skill_proposals(ctx) as proposals:
        existing_proposal = next(
            (proposal for proposal in proposals if _normalize_name(proposal.name) == _normalize_name(params.name)), None
        )
        if existing_proposal:
            existing_proposal.evidence_count, existing_proposal.updated_at = (
                existing_proposal.evidence_count + 1,
                ctx.now,
            )
        else:
            if not params.not_covered_by and (
                overlapping_skills := _find_overlapping_skills(params.name, params.summary, skills)
            ):
                _raise_duplicate_error(
                    ctx,
                    params,
                    "unjustified_overlap",
                    overlapping_skills,
                    "Use one, or give not_covered_by with what they lack.",
                )
            if sum(proposal.is_open for proposal in proposals) >= MAX_OPEN_PROPOSAL_COUNT:
                raise ClawbackError(
                    f"The limit of {MAX_OPEN_PROPOSAL_COUNT} open skill proposals is reached. Decline one first."
                )
            proposals.append(_create_proposal(ctx, params))
    proposal = existing_proposal or proposals[-1]
    event_type = "skill_proposal_evidence" if existing_proposal else "skill_proposal_created"
    log_initiative_event(
        ctx, "sapience", event_type, proposal_id=proposal.id, name=proposal.name, evidence_count=proposal.evidence_count
    )
    if existing_proposal:
        summary = f"{existing_proposal.name} ({existing_proposal.id}) is {existing_proposal.status}"
        text = f"{summary}, and has now come up {existing_proposal.evidence_count} times."
        return _build_result(existing_proposal, text, "Do not raise it with the owner again.")
    return _build_result(
        proposal, f"Proposed as {proposal.id}.", "The owner will be told. Build nothing until they ask."
    )


@define_action(command="propose-skill update", tool="skill_proposal_update", is_offered=_has_open_proposal)
def update_proposal(ctx: Context, params: StatusParams) -> ActionResult:
    """Change a skill proposal's status."""
    proposal = _set_proposal_status(ctx, params.ref, params.status)
    return _build_result(proposal, f"{proposal.name} ({proposal.id}) is {proposal.status}.")


@define_action(
    command="propose-skill list",
    tool="skill_proposal_list",
    also_for=("cron",),
    writes=False,
    is_offered=_has_open_proposal,
)
def list_proposals(ctx: Context) -> ActionResult:
    """List skill proposals and repeated work."""
    proposals = read_skill_proposals(ctx)
    listed_proposals = (
        list_open_skill_proposals(ctx)
        + [proposal for proposal in proposals if not proposal.is_open][-_MAX_LISTED_CLOSED_COUNT:]
    )
    lines = [
        f"{proposal.id} {proposal.name} ({proposal.status}, evidence {proposal.evidence_count}): "
        f"{truncate_line(proposal.summary, 200)}"
        for proposal in listed_proposals
    ]
    lines = lines or ["There are no skill proposals."]
    if routines := list_unclaimed_routines(ctx):
        lines += [
            "Repeated work that no proposal covers:",
            *(f"- {routine.format_summary()}" for routine in routines[:5]),
        ]
    return ActionResult("\n".join(lines), [proposal.model_dump(mode="json") for proposal in proposals])


def close_installed_proposals(ctx: Context) -> None:
    """Set each open proposal to `installed` if a skill with its name exists."""
    if proposals := list_open_skill_proposals(ctx):
        skills = list_installed_skills(ctx)
        for proposal in (proposal for proposal in proposals if _find_skill_by_name(proposal.name, skills)):
            _set_proposal_status(ctx, proposal.id, "installed")


def _set_proposal_status(ctx: Context, reference: str, status: SkillProposalStatus) -> SkillProposal:
    with edit_skill_proposals(ctx) as proposals:
        proposal = _find_proposal(proposals, reference)
        if (old_status := proposal.status) == status:
            return proposal
        label = f"{escape_inline(proposal.name)} ({escape_inline(proposal.id)})"
        line = f"- {format_iso_time(ctx.now)}: {label} is now {status}."
        _append_section(ctx, f"{proposal.updated_at} {proposal.id} {old_status} {line}", line)
        proposal.status, proposal.updated_at = status, ctx.now
    withdraw_messages(ctx, [f"skill-proposal-{proposal.id}"])
    log_initiative_event(
        ctx, "sapience", "skill_proposal_updated", proposal_id=proposal.id, name=proposal.name, status=status
    )
    return proposal


def _find_proposal(proposals: Sequence[SkillProposal], reference: str) -> SkillProposal:
    """Return the proposal whose id or name is `reference`, or raise `ClawbackError`."""
    for proposal in proposals:
        if _normalize_name(reference) in (_normalize_name(proposal.id), _normalize_name(proposal.name)):
            return proposal
    names = [name for proposal in proposals for name in (proposal.id, proposal.name)]
    hint = format_suggestion(reference[:120], names, 3) or " There are none yet."
    raise ClawbackError(f"Unknown skill proposal {reference[:120]!r}.{hint}")


def _find_skill_by_name(name: str, skills: Sequence[InstalledSkill]) -> InstalledSkill | None:
    slug = slugify_name(name)
    return next((skill for skill in skills if slug in map(slugify_name, (skill.name, skill.directory.name))), None)


def _find_overlapping_skills(name: str, summary: str, skills: Sequence[InstalledSkill]) -> list[InstalledSkill]:
    """Return the most similar skills that share `_MIN_OVERLAP_RATIO` of the shorter text's terms."""
    proposed_terms, overlap_ratios = set(extract_terms(f"{name} {summary}")), {}
    for skill in skills:
        installed_terms = set(extract_terms(f"{skill.name} {skill.description}"))
        if (term_count := min(len(proposed_terms), len(installed_terms))) >= _MIN_WORD_COUNT:
            overlap_ratios[skill] = len(proposed_terms & installed_terms) / term_count
    overlapping_skills = [skill for skill, ratio in overlap_ratios.items() if ratio >= _MIN_OVERLAP_RATIO]
    return sorted(overlapping_skills, key=lambda skill: -overlap_ratios[skill])[:_MAX_OVERLAPPING_COUNT]


def _mentions_most_steps(steps: Sequence[str], text: str) -> bool:
    """Return whether `text` names more than half of the distinctive `steps`."""
    distinctive_steps, folded_text = get_distinctive_steps(steps), text.casefold()
    named_count = sum(all(word in folded_text for word in step.casefold().split()) for step in distinctive_steps)
    return named_count * 2 > len(distinctive_steps)


def _create_proposal(ctx: Context, params: ProposalParams) -> SkillProposal:
    """Append the proposal's section and enqueue its message. Idempotent: the id derives from `params.name`."""
    now, text = ctx.now, f"{params.name} {params.summary} {params.spec_markdown}"
    routine = next(
        (routine for routine in ROUTINES.read_state(ctx).routines if _mentions_most_steps(routine.steps, text)), None
    )
    proposal = SkillProposal(
        id=compute_digest(_normalize_name(params.name), 8),
        name=params.name,
        summary=params.summary,
        evidence_count=routine.conversations if routine else 1,
        steps=routine.steps if routine else None,
        created_at=now,
        updated_at=now,
    )
    _append_section(ctx, text, _format_section(proposal, params, routine))
    evidence_text = f"I did this in {routine.conversations} conversations. " if routine else ""
    summary = format_excerpt(proposal.summary, 400)
    message = Message(
        id=f"skill-proposal-{proposal.id}",
        kind="skill_proposal",
        text=f"This could become a skill, {escape_inline(proposal.name)}: {summary}",
        detail=f"{evidence_text}Nothing is built unless you ask for it.",
        guidance=f"Record the owner's decision with skill_proposal_update, ref {proposal.id!r}.",
    )
    enqueue_messages(ctx, [message])
    return proposal


def _format_section(proposal: SkillProposal, params: ProposalParams, routine: Routine | None) -> str:
    parts = [
        f"### {escape_inline(proposal.name)}",
        f"Proposed {format_iso_time(proposal.created_at)} as {proposal.id}. {escape_inline(proposal.summary)}",
        f"Not covered by installed skills: {escape_inline(params.not_covered_by)}" if params.not_covered_by else "",
        f"Evidence: {routine.format_summary()}." if routine else "",
        format_code_block(params.spec_markdown, "markdown"),
    ]
    return "\n\n".join(filter(None, parts))


def _append_section(ctx: Context, deduplication_text: str, section: str) -> None:
    deduplication_key = compute_digest(deduplication_text, 12)
    append_text_once(
        ctx, ctx.resolve_path(load_config(ctx).output.skill_proposals_doc_path), deduplication_key, section
    )


def _raise_duplicate_error(
    ctx: Context, params: ProposalParams, reason: str, skills: list[InstalledSkill], hint: str
) -> NoReturn:
    skill_names = [skill.name for skill in skills]
    log_initiative_event(
        ctx, "sapience", "skill_proposal_duplicate_blocked", name=params.name, reason=reason, skills=skill_names
    )
    skill_list = "; ".join(
        f"{skill.name} ({truncate_line(skill.description, 120)})" if skill.description else skill.name
        for skill in skills
    )
    raise ClawbackError(f"Not proposed ({reason}). Already installed: {skill_list}. {hint}")


def _build_result(proposal: SkillProposal, text: str, guidance: str = "") -> ActionResult:
    return ActionResult(text, [proposal.model_dump(mode="json")], guidance)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())
