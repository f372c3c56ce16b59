"""The actions on lessons and the brief. A shell names a lesson by its id, and the chat by its number or words."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import click
from pydantic import BeforeValidator, Field

from clawback.core.context import Context
from clawback.core.errors import ClawbackError
from clawback.core.files import write_text
from clawback.core.records import CaseFolded
from clawback.core.stdio import is_json_output, print_stderr
from clawback.host.bootstrap import RunKind
from clawback.interface.actions import ActionResult, Button, Caller, Option, Params, Positional, define_action
from clawback.lessons.blocks import PROMOTION_FILES
from clawback.lessons.editing import (
    RETIRED_NOTE,
    LessonEdit,
    approve_lesson,
    edit_lessons,
    get_public_fields,
    parse_expiry,
    report_remaining_skill,
    require_live_lesson,
    select_audience,
    validate_wording,
)
from clawback.lessons.formatting import build_lesson_record, describe_lesson_details, format_terminal_line
from clawback.lessons.journal import build_unknown_lesson_error, find_undo_target
from clawback.lessons.lesson import LESSON_KINDS, Draft, Lesson, format_held_notice, rank_lessons
from clawback.lessons.store import LessonStore
from clawback.text.formatting import format_count, truncate_line
from clawback.text.markdown import escape_inline, format_yaml_string
lazy from clawback.config.loading import load_config
lazy from clawback.error_log.store import read_log_entries, set_entry_status
lazy from clawback.lessons.brief import BriefBuilder
lazy from clawback.lessons.chat import (
    LessonSelector,
    decide_held_lessons,
    explain_selected_lesson,
    forget_selected_lessons,
    render_lesson_page,
    render_next_held_lesson,
    reword_selected_lesson,
)
lazy from clawback.lessons.curation import get_lesson_identity
lazy from clawback.lessons.search import LessonIndex
lazy from clawback.model.prompts import render_prompt

Kind = Annotated[Literal[LESSON_KINDS] | None, CaseFolded]  # type: ignore[valid-type]
StatusFilter = Annotated[Literal["active", "held", "archived", "all"], CaseFolded]

_OWNER_REFERENCE = re.compile(
    r"(?i)(?<![-\w./])(?:I|me|my|mine|our|(?:owner|user)(?:'s| prefers| likes| wants| is| has))\b"
)
_MAX_CHAT_BRIEF_LESSON_COUNT = 6
_define_shell_action = partial(define_action, standalone=True)


def _normalize_file_name(value: Any) -> Any:
    return next((name for name in PROMOTION_FILES if name.lower() == str(value).lower()), value)


class ListParams(Params):
    status: StatusFilter = "active"
    kind: str = Field("", description="Such as strategy, preference, rule or fact.")


class BrowseParams(Params):
    words: Annotated[str, Positional()] = ""


class SearchParams(Params):
    words: Annotated[str, Positional("WORDS...", is_variadic=True)]
    status: StatusFilter = "active"


class IdParams(Params):
    id: str


class IdListParams(Params):
    ids: list[str]


class ReferenceParams(Params):
    reference: Annotated[str, Positional("NUMBER-OR-WORDS")] = ""


class RewordParams(Params):
    reference: Annotated[str, Positional("NUMBER")]
    text: Annotated[str, Positional("NEW TEXT")]


class _WordingParams(Params):
    kind: Kind = None
    trigger: str | None = Field(None, description="When it applies, in the words that a request would use.")
    private: Annotated[bool | None, Option("--private/--public")] = Field(
        None, description="Whether groups and other senders may see it. [default: private]"
    )
    expires: Annotated[str | None, Option(metavar="DATE")] = Field(
        None, description="The last day on which it holds, in your time zone; or an ISO time; or `never`."
    )

    @classmethod
    def _keeps_blank(cls, field_name: str) -> bool:
        return field_name in ("text", "trigger", "expires")


class AddParams(_WordingParams):
    text: str
    pin: bool = Field(False, description="Rank it first, and never archive it automatically.")


class EditParams(_WordingParams):
    id: str
    text: Annotated[str | None, Positional()] = None


class PinParams(IdListParams):
    off: bool = Field(False, description="Unpin.")


class RetireParams(IdListParams):
    reason: str = RETIRED_NOTE


class UndoParams(Params):
    target: Annotated[str | None, Positional("[ID | REVISION]")] = None


class PromoteParams(IdParams):
    to: Annotated[Literal["AGENTS.md", "SOUL.md"] | None, BeforeValidator(_normalize_file_name)] = Field(
        None, description="AGENTS.md for tools and workflow, SOUL.md for behaviour and style. [default: by its kind]"
    )
    skill: Annotated[str, Option(metavar="NAME")] = Field("", description="Write DIR/NAME/SKILL.md instead.")
    output_dir: Annotated[str, Option(metavar="DIR")] = Field("skills", description="Under the workspace.")
    public: bool = Field(False, description="Promote it although groups and other senders will then see it.")


class BriefParams(Params):
    run: Annotated[RunKind, CaseFolded] = Field(
        "direct", description="The kind of run. Each loads other note files, whose content its brief leaves out."
    )


@_define_shell_action(command="clawback lessons list", writes=False)
def list_lessons(ctx: Context, params: ListParams) -> ActionResult:
    """Print the lessons, best first."""
    store = LessonStore(ctx).load_changes()
    lessons = [
        lesson for lesson in store.lessons.values() if params.status in ("all", lesson.get_effective_status(ctx.now))
    ]
    lessons = [lesson for lesson in lessons if lesson.kind == (params.kind or lesson.kind).lower()]
    notes = [
        f"{format_count(len(lessons), 'lesson')}."
        if store.lessons
        else f"No lessons yet in {ctx.workspace}. Run `ace-learn`."
    ]
    if params.status == "active" and (held_count := store.count_held_lessons()):
        notes.append(format_held_notice(held_count))
    return _build_list_result(ctx, rank_lessons(lessons), "\n".join(notes))


@_define_shell_action(command="clawback lessons search", writes=False)
def search_lessons(ctx: Context, params: SearchParams) -> ActionResult:
    """Print the lessons that best match WORDS."""
    index = LessonIndex(LessonStore(ctx).load_changes())
    matches = index.search_text(
        params.words, lambda lesson: params.status in ("all", lesson.get_effective_status(ctx.now))
    )
    return _build_list_result(
        ctx, [match.lesson for match in matches], f"{format_count(len(matches), 'lesson')} found."
    )


@_define_shell_action(command="clawback lessons show", writes=False)
def show_lesson(ctx: Context, params: IdParams) -> ActionResult:
    """Print one lesson with its evidence, its history and its effect."""
    store = LessonStore(ctx).load_changes()
    text, record = describe_lesson_details(store, store[params.id])
    return ActionResult(text, [record], is_redacted=True)


@_define_shell_action(command="clawback lessons add")
def add_lesson(ctx: Context, params: AddParams) -> ActionResult:
    """Teach a lesson yourself. It is private unless you pass --public.

    Without --kind it is a preference if it speaks of you, and otherwise a strategy.

    \b
    Examples:
      clawback lessons add "Deploy to staging before production." --trigger "deploy the site"
      clawback lessons add "Use Lisbon time." --expires 2027-01-10
    """
    kind = params.kind or ("preference" if _OWNER_REFERENCE.search(params.text) else "strategy")
    fields = validate_wording(params.text, params.trigger or "")
    fields["expires_at"] = parse_expiry(ctx, params.expires)
    draft = Draft(**fields, kind=kind, general=params.private is False, pinned=params.pin, verified=True, source="cli")
    with edit_lessons(ctx) as edit:
        identity = get_lesson_identity(draft)
        if lesson := next(
            (candidate for candidate in edit.store.lessons.values() if get_lesson_identity(candidate) == identity), None
        ):
            edit.notes.append(f"[{lesson.id}] already says this.")
            fields["trigger"] = draft.trigger or lesson.trigger
            is_reworded = fields["trigger"] != lesson.trigger
            fields |= select_audience(edit, lesson, params.private, is_reworded=is_reworded)
            fields |= {"text": lesson.text, "status": "active", "note": "", "pinned": params.pin or lesson.pinned}
            edit.change.update_lesson(lesson.id, "approve", **fields, verified=True)
        else:
            edit.change.add_lesson(draft)
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons edit")
def edit_lesson(ctx: Context, params: EditParams) -> ActionResult:
    """Change a lesson's text, trigger, kind, audience or expiry. A new text or trigger is private without --public."""
    if params.model_fields_set == {"id"}:
        raise click.UsageError("Nothing to change. Give TEXT, --trigger, --kind, --expires, --private or --public.")
    fields: dict[str, Any] = {} if params.expires is None else {"expires_at": parse_expiry(ctx, params.expires)}
    with edit_lessons(ctx) as edit:
        lesson = edit.change[params.id]
        if wording := params.model_dump(include={"text", "trigger"}, exclude_none=True):
            fields |= validate_wording(**{"text": lesson.text, "trigger": lesson.trigger} | wording)
        is_reworded = any(fields[name] != getattr(lesson, name) for name in fields.keys() & {"text", "trigger"})
        fields |= select_audience(edit, lesson, params.private, is_reworded=is_reworded)
        edit.change.update_lesson(lesson.id, "edit", **fields, kind=params.kind or lesson.kind, verified=True)
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons publish", owner_only=True)
def publish_lessons(ctx: Context, params: IdListParams) -> ActionResult:
    """Let groups and other senders see lessons, in AGENTS.md and the skillbook. Their triggers are shown too."""
    with edit_lessons(ctx) as edit:
        for lesson_id in params.ids:
            require_live_lesson(ctx, lesson := edit.change[lesson_id])
            edit.change.update_lesson(lesson_id, "publish", **get_public_fields(lesson), verified=True)
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons unpublish")
def unpublish_lessons(ctx: Context, params: IdListParams) -> ActionResult:
    """Make lessons private. They leave AGENTS.md, SOUL.md and the skillbook, and stay in use for you."""
    with edit_lessons(ctx) as edit:
        for lesson_id in params.ids:
            fields = select_audience(edit, edit.change[lesson_id], private=True)
            edit.change.update_lesson(lesson_id, "unpublish", **fields)
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons pin")
def pin_lessons(ctx: Context, params: PinParams) -> ActionResult:
    """Rank lessons first, and never archive them automatically."""
    with edit_lessons(ctx) as edit:
        for lesson_id in params.ids:
            edit.change.update_lesson(lesson_id, "unpin" if params.off else "pin", pinned=not params.off)
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons approve", owner_only=True)
def approve_lessons(ctx: Context, params: IdListParams) -> ActionResult:
    """Put held or archived lessons to use."""
    with edit_lessons(ctx) as edit:
        for lesson_id in params.ids:
            approve_lesson(edit.change, edit.change[lesson_id])
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons retire")
def retire_lessons(ctx: Context, params: RetireParams) -> ActionResult:
    """Archive lessons. They keep their history, and are not learned again."""
    with edit_lessons(ctx) as edit:
        for lesson_id in params.ids:
            edit.change.retire_lesson(lesson_id, params.reason)
            report_remaining_skill(edit, edit.change[lesson_id])
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons undo")
def undo_lesson_change(ctx: Context, params: UndoParams) -> ActionResult:
    """Undo the last change, the last one to the lesson ID, or the REVISION that `show` lists.

    Repeat it to go further back. A revision is undone for every lesson that it changed. Later scores and evidence stay.
    """
    target = params.target
    with edit_lessons(ctx) as edit:
        change, history = edit.change, list(edit.store.read_history())[::-1]
        if numbered_entry := next((entry for entry in history if str(entry.revision) == target), None):
            change.reverse_entry(numbered_entry)
        elif undo_target := find_undo_target(history, target, lambda entry: bool(change.find_conflicts(entry))):
            change.reverse_entry(undo_target.entry)
            change.reverses = undo_target.entry.revision if undo_target.is_whole else None
        elif target and not target.isdecimal() and target not in edit.store.lessons:
            raise build_unknown_lesson_error(target, edit.store.lessons)
        else:
            raise ClawbackError(f"There is no change to undo{f' for {target}' if target else ''}.")
    return _build_edit_result(edit)


@_define_shell_action(command="clawback lessons promote")
def promote_to_file(ctx: Context, params: PromoteParams) -> ActionResult:
    """Make a proven lesson a standing rule, or a skill. It is then pinned, and leaves the rotating block."""
    if params.to and params.skill:
        raise click.UsageError("Give --to or --skill, not both.")
    return _build_edit_result(_promote_lesson(ctx, params))


@define_action(command="clawback brief", chat="clawback brief", writes=False)
def show_brief(ctx: Context, params: BriefParams, caller: Caller) -> ActionResult:
    """Print what the agent is told before a new private conversation starts.

    \b
    Examples:
      clawback brief
      clawback brief --run subagent
    """
    store = LessonStore(ctx)
    builder = BriefBuilder(store)
    brief = builder.build_brief(load_config(ctx), params.run)
    covered_ids = brief.coverage.noted_ids | brief.coverage.published_ids
    covered_count = sum(builder.is_in_force(lesson_id, brief.coverage, "") for lesson_id in covered_ids)
    overflow_count = sum(builder.is_eligible(lesson_id, brief.coverage, "") for lesson_id in store.lessons) - len(
        brief.lesson_ids
    )
    if caller.interface == "chat":
        return _build_chat_brief(store, brief.lesson_ids, covered_count)
    record = {"brief": brief.text, "lessons": brief.lesson_ids, "in_files": covered_count, "overflow": overflow_count}
    summary = (
        f"{len(brief.text):,} characters. Lessons: {len(brief.lesson_ids):,} in the brief, "
        f"{covered_count:,} in files that the run loads, {overflow_count:,} left to search."
    )
    if not brief.text and not covered_count and not overflow_count:
        summary = "The brief is empty: no lesson is active. `ace-learn` and `clawback lessons add` create lessons."
    return ActionResult(brief.text, [record], summary=summary, is_redacted=True)


@define_action(chat=("clawback lessons", "clawback list"), agent_command="lessons", writes=False)
def browse_lessons(ctx: Context, params: BrowseParams, caller: Caller) -> ActionResult:
    """List or search what has been learned."""
    return render_lesson_page(ctx, params.words, caller)


@define_action(chat="clawback why", agent_command="why", writes=False)
def explain_lesson(ctx: Context, params: ReferenceParams, caller: Caller) -> ActionResult:
    """Show the owner's words or the call that a lesson came from."""
    return explain_selected_lesson(ctx, params.reference, caller)


@define_action(chat="clawback edit")
def reword_lesson(ctx: Context, params: RewordParams) -> ActionResult:
    """Reword a lesson. The agent cannot, since outside content could then write a lesson through it."""
    return reword_selected_lesson(ctx, params.reference, params.text)


@define_action(chat="clawback forget", agent_command="forget")
def forget_lessons(ctx: Context, params: ReferenceParams) -> ActionResult:
    """Stop using a lesson, if the owner asks for that."""
    return forget_selected_lessons(ctx, params.reference)


@define_action(chat="clawback held", writes=False)
def show_held_lesson(ctx: Context) -> ActionResult:
    """Show the next lesson that waits for approval."""
    return render_next_held_lesson(ctx)


@define_action(chat="clawback approve")
def approve_held_lessons(ctx: Context, params: ReferenceParams) -> ActionResult:
    """Use a held lesson."""
    return decide_held_lessons(ctx, params.reference, is_approved=True)


@define_action(chat="clawback reject")
def reject_held_lessons(ctx: Context, params: ReferenceParams) -> ActionResult:
    """Drop a held lesson."""
    return decide_held_lessons(ctx, params.reference, is_approved=False)


def _build_list_result(ctx: Context, lessons: Sequence[Lesson], summary: str) -> ActionResult:
    text = "" if is_json_output(ctx) else "\n".join(format_terminal_line(ctx, lesson) for lesson in lessons)
    return ActionResult(
        text, [build_lesson_record(ctx, lesson) for lesson in lessons], summary=summary, is_redacted=True
    )


def _build_edit_result(edit: LessonEdit) -> ActionResult:
    ctx, lines, records = edit.store.ctx, [], []
    for lesson_id, op in {operation.id: operation.op for operation in edit.change.operations}.items():
        lesson = edit.change.get_lesson(lesson_id)
        lines.append(format_terminal_line(ctx, lesson) if lesson else f"[{lesson_id}] is removed.")
        records.append({"op": op} | (build_lesson_record(ctx, lesson) if lesson else {"id": lesson_id, "text": None}))
    summary = "\n".join([*edit.notes, *["Nothing changed."] * (not records)])
    return ActionResult("\n".join(lines), records, summary=summary, is_redacted=True)


def _build_chat_brief(store: LessonStore, lesson_ids: Sequence[str], covered_count: int) -> ActionResult:
    selector, displayed_ids = LessonSelector(store), lesson_ids[:_MAX_CHAT_BRIEF_LESSON_COUNT]
    lines = ["Before each conversation I read:" if lesson_ids else "There is nothing for me to read beforehand."]
    lines += [selector.format_item(store[lesson_id]) for lesson_id in displayed_ids]
    lines += [f"…and {len(lesson_ids) - len(displayed_ids):,} more."] * (len(lesson_ids) > len(displayed_ids))
    lines += [f"My own files already hold {format_count(covered_count, 'other lesson')}."] * bool(covered_count)
    return ActionResult("\n".join(lines), buttons=[Button("All lessons", "/clawback lessons")])


def _promote_lesson(ctx: Context, params: PromoteParams) -> LessonEdit:
    with edit_lessons(ctx) as edit:
        lesson = edit.change[params.id]
        require_live_lesson(ctx, lesson)
        if not params.public and not lesson.is_publishable(ctx.now):
            raise ClawbackError(
                f"[{lesson.id}] is recalled only for you, and groups and other senders see what is promoted. "
                "Add --public if they may."
            )
        public_fields = get_public_fields(lesson)
        if params.skill:
            promotion_target = _write_skill(ctx, lesson, params.skill, params.output_dir)
        else:
            promotion_target = params.to or ("SOUL.md" if lesson.kind == "preference" else "AGENTS.md")
        edit.change.update_lesson(
            lesson.id, "promote", **public_fields, promoted_to=promotion_target, pinned=True, verified=True
        )
    for entry in read_log_entries(ctx):
        if entry.get_value("Promoted") == f"lesson {lesson.id}" or entry.id in (item.event for item in lesson.evidence):
            set_entry_status(
                ctx, entry.id, "promoted_to_skill" if params.skill else "promoted", target=promotion_target
            )
    edit.notes.append(f"[{lesson.id}] {'would go to' if ctx.dry_run else 'is now in'} {promotion_target}.")
    return edit


def _write_skill(ctx: Context, lesson: Lesson, skill_name: str, output_directory: str) -> str:
    """Write a SKILL.md scaffold for `lesson`. Return its directory, relative to the workspace."""
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", skill_name):
        raise ClawbackError(
            f"--skill {skill_name!r} is not a skill name; expected lower-case letters, digits and hyphens."
        )
    if PurePath(output_directory).is_absolute() or ".." in PurePath(output_directory).parts:
        raise ClawbackError(f"--output-dir {output_directory} must be a directory under the workspace, without `..`.")
    skill_directory = Path(output_directory, skill_name)
    if (ctx.workspace / skill_directory).exists():
        raise ClawbackError(f"{ctx.workspace / skill_directory} exists. Choose another name.")
    trigger = lesson.trigger or lesson.text
    text = render_prompt(
        __file__,
        "skill.md",
        name=skill_name,
        description=format_yaml_string(f"Use for: {truncate_line(trigger, 300)}"),
        title=skill_name.replace("-", " ").capitalize(),
        when=escape_inline(trigger),
        text=escape_inline(lesson.text),
        id=lesson.id,
        learned=f"{lesson.created_at:%Y-%m-%d}",
        conversations=lesson.conversation_count,
    )
    if ctx.dry_run:
        print_stderr(text)
    write_text(ctx, ctx.workspace / skill_directory / "SKILL.md", text)
    return str(skill_directory)
