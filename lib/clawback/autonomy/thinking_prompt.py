"""The prompt of a thinking pass, and the validation of its answer against the prompt's excerpts."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel

from clawback.autonomy.findings import Summary, parse_local_time
from clawback.autonomy.follow_ups import FOLLOW_UPS
from clawback.autonomy.guidance import list_playbooks, render_guidance
from clawback.autonomy.hypotheses import Hypothesis, merge_duplicate_hypotheses
from clawback.autonomy.proposals import (
    PROPOSAL_ARRAYS,
    Proposal,
    ThinkingPass,
    read_outcomes,
    read_passes,
    repair_pass,
    unwrap_pass,
)
from clawback.autonomy.routines import render_goal_step_instructions
from clawback.autonomy.triggers import Triggers, get_plan_text
from clawback.autonomy.trust import load_trust
from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.evidence.provenance import ProvenanceIndex
from clawback.goals.store import Goal
from clawback.model.prompts import quote_untrusted_text, render_prompt
from clawback.outbox.sending import get_outbox_health
from clawback.skills.store import list_installed_skills, list_open_skill_proposals
from clawback.text.redaction import redact_line, redact_text
from clawback.text.similarity import extract_terms
from clawback.text.strings import decode_text, replace_surrogates
lazy from clawback.config.loading import load_config

CHARS_PER_TOKEN = 4

_LINE_OVERHEAD_CHARS = 8
_SUMMARY_SHARE, _NOTE_SHARE = 0.7, 0.2
_SUMMARY_CHARS, _NOTE_CHARS, _PLAN_CHARS = 500, 1000, 1500
_NOTE_COUNT, _PASS_COUNT, _SKILL_COUNT, _PROPOSAL_COUNT, _HYPOTHESIS_COUNT = 40, 3, 60, 10, 10
_FOLLOW_UP_COUNT = 15
_REFERENCE = re.compile(r" ?[\[(][A-Z]\d+(?:[,–-] ?[A-Z]\d+)*[\])]")


@dataclass(frozen=True)
class Excerpt:
    text: str
    # `background`, such as a skill list, is not evidence. `derived` may paraphrase external content.
    origin: Literal["clean", "tainted", "derived", "background"]
    conversation: str = ""
    hypothesis: str = ""
    goal_id: str = ""


@dataclass
class PromptContext:
    shown: dict[str, Excerpt] = field(default_factory=dict)  # by label
    sections: list[str] = field(default_factory=list)

    def add_section(self, title: str, label_prefix: str, excerpts: Sequence[Excerpt]) -> None:
        first_label_number = sum(label.startswith(label_prefix) for label in self.shown) + 1
        excerpts_by_label = {
            f"{label_prefix}{label_number}": excerpt
            for label_number, excerpt in enumerate(excerpts, first_label_number)
        }
        if excerpts_by_label:
            self.shown |= excerpts_by_label
            lines = "\n".join(f"[{label}] {excerpt.text}" for label, excerpt in excerpts_by_label.items())
            self.sections.append(f"{title}:\n{quote_untrusted_text(lines)}")

    @property
    def planned_goal_ids(self) -> dict[str, str]:
        """The ids of the goals whose excerpt includes a new plan, keyed by excerpt label."""
        return {label: excerpt.goal_id for label, excerpt in self.shown.items() if excerpt.goal_id}

    @cached_property
    def provenance(self) -> ProvenanceIndex:
        """The provenance index of the excerpts. `clean` ones are indexed first, so their terms are untainted."""
        index = ProvenanceIndex()
        for excerpt in sorted(self.shown.values(), key=lambda excerpt: excerpt.origin != "clean"):
            if excerpt.origin != "background":
                index.add_text(excerpt.text, "local" if excerpt.origin == "clean" else "outside")
        return index


class ThinkingAnswer(BaseModel):
    """Any value is accepted, since `repair_pass` is cheaper than a second call."""

    summary: Any = None
    nothing_to_report: Any = None
    observations: Any = None
    proposed_actions: Any = None
    proposed_audits: Any = None
    open_questions: Any = None
    proposals: Any = None
    routines: Any = None


def get_conversations(excerpts: Iterable[Excerpt]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(excerpt.conversation for excerpt in excerpts if excerpt.conversation))


def count_chars(excerpts: Iterable[Excerpt]) -> int:
    return sum(len(excerpt.text) + _LINE_OVERHEAD_CHARS for excerpt in excerpts)


def select_round_robin(excerpt_lists: Sequence[Sequence[Excerpt]], max_chars: float) -> list[list[Excerpt]]:
    """Return a prefix of each list, with `max_chars` in total, selected round-robin to prevent starvation."""
    prefixes: list[list[Excerpt]] = [[] for _ in excerpt_lists]
    for index in range(max(map(len, excerpt_lists), default=0)):
        for excerpts, prefix in zip(excerpt_lists, prefixes, strict=True):
            if len(prefix) == index < len(excerpts) and (char_count := count_chars([excerpts[index]])) <= max_chars:
                prefix.append(excerpts[index])
                max_chars -= char_count
    return prefixes


def build_prompt_context(
    ctx: Context,
    schedule: Schedule,
    summaries: Sequence[Summary],
    goals: Sequence[Goal],
    hypotheses: Sequence[Hypothesis],
    triggers: Triggers,
) -> PromptContext:
    max_chars = load_config(ctx).thinking.context.max_context_tokens * CHARS_PER_TOKEN
    context, due_ids = PromptContext(), triggers.due_ids | triggers.new_plans.keys()
    context.add_section("Conversations, oldest first", "T", _select_summaries(summaries, schedule, max_chars))
    [notes] = select_round_robin([_build_note_excerpts(ctx)], max_chars * _NOTE_SHARE)
    context.add_section("Memory notes, newest first", "M", notes)
    goals = sorted(goals, key=lambda goal: goal.id not in due_ids)
    proposals, skills = list_open_skill_proposals(ctx)[:_PROPOSAL_COUNT], list_installed_skills(ctx)[:_SKILL_COUNT]
    other_sections = {
        ("The owner's goals", "G"): [_build_goal_excerpt(goal, triggers) for goal in goals],
        ("Follow-ups, of which the owner is reminded anyway", "F"): _build_follow_up_excerpts(ctx),
        ("Hypotheses", "H"): _build_hypothesis_excerpts(hypotheses, due_ids),
        ("Your last passes", "P"): _build_pass_excerpts(ctx),
        ("Proposed skills", "S"): [_build_skill_excerpt(proposal.name, proposal.summary) for proposal in proposals],
        ("Installed skills", "S"): [_build_skill_excerpt(skill.name, skill.description) for skill in skills],
    }
    selected_excerpts = select_round_robin(
        list(other_sections.values()), max_chars - count_chars(context.shown.values())
    )
    for (title, label_prefix), excerpts in zip(other_sections, selected_excerpts, strict=True):
        context.add_section(title, label_prefix, excerpts)
    return context


def render_thinking_prompt(ctx: Context, schedule: Schedule, context: PromptContext, *, has_unread_input: bool) -> str:
    playbooks = [
        f"- {playbook.instruction}" if playbook.id.startswith("taught-") else f"- {playbook.id}: {playbook.instruction}"
        for playbook in list_playbooks(ctx)
    ]
    parts = [render_guidance(ctx), *context.sections]
    if has_unread_input:
        parts.append("Warning: some conversations could not be read, so quiet may not mean that nothing happened.")
    if get_outbox_health(ctx).failing_since:
        parts.append("Warning: messages to the owner are failing, so they may not have seen earlier items.")
    if rates := _format_acceptance_rates(ctx):
        parts.append(f"Items that the owner accepted, of those answered: {rates}. Raise fewer of the weak types.")
    return render_prompt(
        __file__,
        "think.txt",
        now=f"{schedule.get_local_time(ctx.now):%A %Y-%m-%d %H:%M %Z}",
        domains=", ".join(load_trust(ctx).domains.names),
        playbooks="\n".join(playbooks),
        material="\n\n".join(filter(None, parts)),
        goal_steps=render_goal_step_instructions() if context.planned_goal_ids else "",
    )


def _select_summaries(summaries: Sequence[Summary], schedule: Schedule, max_chars: int) -> list[Excerpt]:
    """Select summaries by `urgent`, `open` and recency, within `_SUMMARY_SHARE` of `max_chars`, oldest first."""
    ranked_summaries = sorted(
        summaries,
        key=lambda summary: (summary.fields.urgent, bool(summary.fields.open), summary.result.ended),
        reverse=True,
    )
    available_chars, selected_entries = max_chars * _SUMMARY_SHARE, []
    for summary in ranked_summaries:
        excerpts = _build_summary_excerpts(summary, schedule)
        if (available_chars := available_chars - count_chars(excerpts)) < 0:
            break
        selected_entries.append((summary.result.ended, excerpts))
    return [
        excerpt
        for _, excerpts in sorted(selected_entries, key=lambda selected_entry: selected_entry[0])
        for excerpt in excerpts
    ]


def _build_summary_excerpts(summary: Summary, schedule: Schedule) -> list[Excerpt]:
    """Return an excerpt for `summary`, and a separate `clean` excerpt for its verified owner quote."""
    finding, fields, conversation = summary.finding, summary.fields, summary.result.conversation
    text = (
        f"{schedule.get_local_time(summary.result.ended):%a %Y-%m-%d %H:%M}: {redact_line(fields.text, _SUMMARY_CHARS)}"
    )
    text += f" OPEN: {redact_line(fields.open, _SUMMARY_CHARS)}" if fields.open else ""
    excerpts = [
        Excerpt(text, "tainted" if finding.is_held else "derived" if summary.is_exposed else "clean", conversation)
    ]
    if finding.message and fields.open:
        excerpts.append(Excerpt(f"owner: {finding.quote}", "clean", conversation))
    return excerpts


def _build_note_excerpts(ctx: Context) -> list[Excerpt]:
    """Return excerpts of the newest memory notes, marked `tainted` because their provenance is unknown."""
    paths = [path for path in ctx.resolve_path("memory").rglob("*.md") if path.is_file()]
    paths.sort(key=lambda path: (path.stat().st_mtime, path.name), reverse=True)
    texts = ((path.name, redact_line(decode_text(path.read_bytes()), _NOTE_CHARS)) for path in paths[:_NOTE_COUNT])
    return [Excerpt(f"{name}: {text}", "tainted") for name, text in texts if text]


def _build_goal_excerpt(goal: Goal, triggers: Triggers) -> Excerpt:
    has_new_plan = goal.id in triggers.new_plans
    parts = {
        "DUE for review" if goal.id in triggers.due_goal_ids else goal.status: goal.description,
        "approach": "" if has_new_plan else goal.active_approach,
        "to do": "; ".join(todo.text for todo in goal.open_todos[:3]),
        "blocked by": "; ".join(blocker.description for blocker in goal.blockers[-2:]),
    }
    text = " | ".join(f"{name}: {redact_line(value, 300)}" for name, value in parts.items() if value)
    plan = f" | NEW PLAN: {redact_line(get_plan_text(goal), _PLAN_CHARS)}" if has_new_plan else ""
    return Excerpt(text + plan, "clean", goal_id=goal.id if has_new_plan else "")


def _build_follow_up_excerpts(ctx: Context) -> list[Excerpt]:
    open_follow_ups = [
        follow_up for follow_up in FOLLOW_UPS.read_state(ctx).follow_ups.values() if follow_up.is_open(ctx.now)
    ]
    return [
        Excerpt(
            f"{follow_up.due_day or 'undated'}: {redact_line(follow_up.text, 200)}",
            "background",
            next(iter(follow_up.conversations), ""),
        )
        for follow_up in sorted(open_follow_ups, key=lambda follow_up: follow_up.expires_at)[:_FOLLOW_UP_COUNT]
    ]


def _build_hypothesis_excerpts(hypotheses: Sequence[Hypothesis], due_ids: Collection[str]) -> list[Excerpt]:
    ranked_hypotheses = merge_duplicate_hypotheses(
        sorted(hypotheses, key=lambda hypothesis: hypothesis.id not in due_ids)
    )
    return [
        Excerpt(
            f"{'DUE' if hypothesis.id in due_ids else hypothesis.status}, "
            f"seen {hypothesis.sightings}x: {redact_line(hypothesis.text, 300)}",
            "tainted" if hypothesis.tainted else "background",
            next(iter(hypothesis.conversations), ""),
            hypothesis=hypothesis.id if hypothesis.id in due_ids else "",
        )
        for hypothesis in ranked_hypotheses[:_HYPOTHESIS_COUNT]
    ]


def _build_pass_excerpts(ctx: Context) -> list[Excerpt]:
    lines: list[tuple[str, bool]] = []
    for thinking_pass in reversed(read_passes(ctx, last=_PASS_COUNT)):
        lines.append((thinking_pass.summary, thinking_pass.tainted))
        lines += [
            (f"{item.about}: {item.statement}".removeprefix(": "), item.tainted is not False)
            for item in thinking_pass.items
        ]
    return [
        Excerpt(redact_line(text, 200), "tainted" if is_tainted else "background") for text, is_tainted in lines if text
    ]


def _build_skill_excerpt(name: str, description: str) -> Excerpt:
    return Excerpt(redact_line(f"{name}: {description}", 120), "background")


def _format_acceptance_rates(ctx: Context) -> str:
    settings, outcomes = load_config(ctx).thinking.learning, read_outcomes(ctx).values()
    first_created_at = min((outcome.created_at for outcome in outcomes), default=ctx.now)
    if not settings.adjust_prompt_based_on_signal or ctx.now - first_created_at < timedelta(
        days=settings.bootstrap_days
    ):
        return ""
    answered_counts = Counter(
        outcome.proposal_type for outcome in outcomes if outcome.state not in ("pending", "expired")
    )
    accepted_counts = Counter(
        outcome.proposal_type for outcome in outcomes if outcome.state in ("accepted", "acted_on")
    )
    return ", ".join(
        f"{proposal_type} {accepted_counts[proposal_type]} of {answered_count}"
        for proposal_type, answered_count in sorted(answered_counts.items())
    )


def parse_pass(
    answer: ThinkingAnswer, context: PromptContext, pass_id: str, now: datetime, schedule: Schedule
) -> ThinkingPass:
    """Convert `answer` to a pass, overwriting its ids, timestamps and taint flags."""
    document = unwrap_pass(answer.model_dump())
    for entries in (document[array.name] for array in PROPOSAL_ARRAYS.values()):
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                entry["expires_at"] = _parse_expiry(entry.get("until"), schedule)
    new_pass = repair_pass(document | {"pass_id": pass_id, "timestamp": None}, fallback_id=pass_id, now=now)
    new_pass.summary, new_pass.conversations = (
        redact_line(new_pass.summary, 1000),
        get_conversations(context.shown.values()),
    )
    new_pass.tainted = bool(context.provenance.find_external_words(new_pass.summary))
    items, new_pass.items = new_pass.items, []
    for item in items:
        item.cites = tuple(label.strip("[]").upper() for label in item.cites)
        if item.cites and context.shown.keys().isdisjoint(item.cites):
            new_pass.problems.append(
                f"an item cites only labels that are not in the prompt ({redact_line(item.text, 60)})"
            )
        else:
            new_pass.items.append(_finalize_item(item, context))
    return new_pass


def is_from_external_content(item: Proposal, context: PromptContext) -> bool:
    """Return whether `item` cites external content, or contains a term or value that originates in it.

    A prompt injection can control paraphrasing and citations. So if `context` has external content, the `clean`
    excerpts in `item.cites` must contain more than half of the terms of `item.text`.
    """
    if any(label not in context.shown or context.shown[label].origin == "tainted" for label in item.cites):
        return True
    if context.provenance.find_external_words(item.text) or context.provenance.find_external_values(item.full_text):
        return True
    if not any(excerpt.origin in ("tainted", "derived") for excerpt in context.shown.values()):
        return False
    cited_text = " ".join(context.shown[label].text for label in item.cites if context.shown[label].origin == "clean")
    item_terms = set(extract_terms(item.text))
    return 2 * len(item_terms.intersection(extract_terms(cited_text))) <= len(item_terms)


def _parse_expiry(expiry_value: Any, schedule: Schedule) -> str:
    try:
        return parse_local_time(expiry_value).get_end(schedule).isoformat()
    except ValueError:
        return ""  # `until` is optional, and the item then has the default expiry


def _finalize_item(item: Proposal, context: PromptContext) -> Proposal:
    cited_excerpts = [context.shown[label] for label in item.cites if label in context.shown]
    item.id, item.text, item.detail = (
        str(uuid4()),
        _strip_references(item.text, context),
        _strip_references(item.detail, context),
    )
    item.about = _strip_references(item.about, context)
    item.tainted = is_from_external_content(item, context)
    item.conversations = get_conversations(cited_excerpts) or get_conversations(context.shown.values())
    item.hypothesis = next(
        (excerpt.hypothesis for excerpt in cited_excerpts if excerpt.hypothesis and item.grade == "hunch"), ""
    )
    return item


def _strip_references(text: str, context: PromptContext) -> str:
    """Remove references to excerpt labels, such as "[T2]", from `text`, and redact it."""
    text = _REFERENCE.sub(
        lambda match: "" if set(re.findall(r"\w+", match[0])) <= context.shown.keys() else match[0], text
    )
    return redact_text(replace_surrogates(text))
