"""The features that contribute a list to the reader's response. Register a new one in `render_sections`."""

from collections.abc import Collection
from functools import cached_property

from clawback.autonomy.signals import FEEDBACK_SECTION, render_feedback_section
from clawback.autonomy.triggers import is_initiative_on, render_initiative_sections
from clawback.config.schedule import Schedule
from clawback.conversation.log import Batch
from clawback.gate.drafting import RULES_SECTION, render_rules_section
from clawback.gate.incidents import CORRECTIONS_SECTION, render_corrections_section
from clawback.lessons.learning import LESSONS_SECTION, render_lessons_section
from clawback.lessons.search import LessonIndex
from clawback.lessons.store import LessonStore
from clawback.outbox.active_hours import load_schedule


class FeatureReaderContext:
    """Implements `ReaderContext` over one agent's stores."""

    def __init__(self, store: LessonStore, *, has_initiative: bool = False, has_feedback: bool = False) -> None:
        self._store, self._has_initiative, self._has_feedback = store, has_initiative, has_feedback

    @cached_property
    def schedule(self) -> Schedule:
        return load_schedule(self._store.ctx)

    def get_forgotten_conversations(self) -> Collection[str]:
        return self._store.load_changes().forgotten

    def is_solved(self, signature: str) -> bool:
        now = self._store.ctx.now
        return any(lesson.is_live(now) for lesson in self._index.find_by_signature(signature))

    def render_sections(self, batch: Batch) -> dict[str, str]:
        """Return the non-empty sections for `batch`. Each costs tokens per call, so an idle feature renders none."""
        sections = {
            LESSONS_SECTION: render_lessons_section(batch, self._store.load_changes(), self._index),
            CORRECTIONS_SECTION: render_corrections_section(batch),
            RULES_SECTION: render_rules_section(batch, self._store.ctx),
            FEEDBACK_SECTION: render_feedback_section(batch, self._store.ctx, is_requested=self._has_feedback),
        }
        if self._has_initiative or is_initiative_on(self._store.ctx):
            sections |= render_initiative_sections(self._store.ctx, batch)
        return {key: instructions for key, instructions in sections.items() if instructions}

    @cached_property
    def _index(self) -> LessonIndex:
        return LessonIndex(self._store)
