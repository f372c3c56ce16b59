"""Add, clear and remove the two blocks in AGENTS.md: the lessons, and the instructions for `--scheduler none`."""

from collections.abc import Callable, Iterable
from pathlib import Path

from clawback.config.loading import load_config
from clawback.core.context import Context
from clawback.core.files import hold_lock, read_text, write_text
from clawback.host.bootstrap import is_seeding_pending
from clawback.host.installation import INSTALLATION
from clawback.lessons.blocks import import_blocks
from clawback.lessons.publishing import has_auto_learning_section, render_auto_learning_section, update_views
from clawback.lessons.store import LessonStore
from clawback.text.markdown import BLOCK_END, BLOCK_START, read_block, replace_block

type Markers = tuple[str, str]

AUTO_LEARNING_MARKERS = "<!-- CLAWBACK:AUTO-LEARNING:START -->", "<!-- CLAWBACK:AUTO-LEARNING:END -->"
LESSON_MARKERS = BLOCK_START, BLOCK_END


def get_agents_file_path(ctx: Context) -> Path:
    return ctx.workspace / "AGENTS.md"


def has_block(ctx: Context, markers: Markers) -> bool:
    return bool(list_blocks_reversed(ctx, [markers]))


def list_blocks_reversed(ctx: Context, candidates: Iterable[Markers]) -> list[Markers]:
    """Return the `candidates` that exist, last first. Removing them in this order also removes their separators."""
    text = read_text(get_agents_file_path(ctx))
    existing_markers = (markers for markers in candidates if read_block(text, *markers) is not None)
    return sorted(existing_markers, key=lambda markers: text.rfind(markers[0]), reverse=True)


def add_auto_learning_section(ctx: Context) -> None:
    """Add the Auto-Learning section to AGENTS.md, unless the file has ACE's equivalent section."""
    if is_seeding_pending(ctx):
        return  # the context hook injects the section instead

    def insert_section(text: str) -> str:
        text_without_block = replace_block(text, *AUTO_LEARNING_MARKERS, None)
        if has_auto_learning_section(text_without_block):
            return text_without_block
        return replace_block(text, *AUTO_LEARNING_MARKERS, render_auto_learning_section(ctx))

    _edit_file(ctx, insert_section)


def remove_block(ctx: Context, markers: Markers) -> None:
    """Remove the block between `markers`, and delete AGENTS.md if Clawback created it and it is now empty."""
    path, installed_agent = get_agents_file_path(ctx), INSTALLATION.read_state(ctx).agents.get(ctx.agent)
    if markers == LESSON_MARKERS:
        import_blocks(LessonStore(ctx))
    with hold_lock(ctx, path):
        _edit_file(ctx, lambda text: replace_block(text, *markers, None))
        if installed_agent and not installed_agent.had_file and not read_text(path):
            path.unlink(missing_ok=True)


def clear_blocks(ctx: Context) -> None:
    """Empty each block that can be regenerated. Keep its markers, so that `fill_blocks` restores its position."""
    _replace_block_body(ctx, AUTO_LEARNING_MARKERS, "")
    store = LessonStore(ctx).load_changes()
    if store.revision and load_config(ctx).lessons.publish_to_agents:
        _replace_block_body(ctx, LESSON_MARKERS, "\n".join(import_blocks(store)))


def fill_blocks(ctx: Context) -> None:
    if has_block(ctx, AUTO_LEARNING_MARKERS):
        add_auto_learning_section(ctx)
    update_views(LessonStore(ctx).load_changes())


def _replace_block_body(ctx: Context, markers: Markers, body: str) -> None:
    _edit_file(ctx, lambda text: replace_block(text, *markers, body) if read_block(text, *markers) else text)


def _edit_file(ctx: Context, transform: Callable[[str], str]) -> None:
    path = get_agents_file_path(ctx)
    with hold_lock(ctx, path):
        old_text = read_text(path)
        if (new_text := transform(old_text)) != old_text:
            write_text(ctx, path, new_text)
