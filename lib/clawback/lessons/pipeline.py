"""The steps of one `ace-learn` run: learn without a model, learn with one, then score and publish."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from clawback.conversation.planning import ReadingOptions
from clawback.conversation.reader import ConversationReader, ReaderContext, ReadingReport
from clawback.core.stdio import emit_result, print_stderr, print_trace
from clawback.evidence.fixes import find_failures
from clawback.host.feed import Feed, SessionReader
from clawback.lessons.curation import CurationOutcome, Curator, learn_fix
from clawback.lessons.editing import ask_about_held_lesson
from clawback.lessons.effect import Effects, apply_scores, count_effects
from clawback.lessons.extraction import LogEntryLearner
from clawback.lessons.learning import apply_new_results
from clawback.lessons.lesson import format_held_notice
from clawback.lessons.notes import has_note_write
from clawback.lessons.publishing import get_skillbook_directory, import_skillbook_file, publish_views, refresh_briefing
from clawback.lessons.reconciliation import reconcile_notes
from clawback.lessons.skillbook import import_processed_list, write_processed_list
from clawback.lessons.store import LessonStore
from clawback.model.backends import choose_backend
from clawback.model.errors import NoModelError
from clawback.text.formatting import format_count, truncate_line
from clawback.turns import Turn

_NOTES_RETRY_DELAY = timedelta(hours=1)

type TurnListener = Callable[[Turn], None]


@dataclass(frozen=True)
class LearningOptions(ReadingOptions):
    """The command-line options of `ace-learn`."""

    no_model: bool = False
    output: Path | None = None
    no_agents: bool = False
    start_fresh: bool = False


class RunSummary:
    """Prints each operation to stdout as it is stored, and the totals to stderr at the end."""

    def __init__(self, store: LessonStore, source_count: int) -> None:
        self._store, self._source_count = store, source_count
        self._initial_ids = {lesson.id for lesson in store.list_live_lessons()}
        self._held_ids: set[str] = set()
        self.rejection_counts: Counter[str] = Counter()  # by reason
        self.processed_sessions: set[str] = set()
        self.skipped_sessions: set[str] = set()  # empty, unreadable, or with no request
        self.written_paths: list[Path] = []
        self.notes: list[str] = []
        self.errors: list[str] = []

    def record_outcomes(self, outcomes: Iterable[CurationOutcome]) -> None:
        for outcome in outcomes:
            if outcome.has_changed and (lesson := outcome.lesson):
                record = {"op": outcome.op, "id": lesson.id, "text": lesson.text}
                emit_result(self._store.ctx, record, f"{outcome.op:<8}  [{lesson.id}] {lesson.text}")
                if outcome.op == "hold":
                    self._held_ids.add(lesson.id)
            elif outcome.op == "refused":
                self.rejection_counts[outcome.reason] += 1
                print_trace(self._store.ctx, f"refused a proposal: {outcome.reason}")
        sys.stdout.flush()

    def record_report(self, report: ReadingReport) -> None:
        self.notes += report.notes
        self.errors += report.errors
        self.rejection_counts += report.discarded
        self.processed_sessions |= report.read_sessions

    def print_totals(self) -> None:
        live_lessons, lessons = self._store.list_live_lessons(), self._store.lessons
        added_lessons = [lesson for lesson in live_lessons if lesson.id not in self._initial_ids]
        if not (self.processed_sessions or added_lessons or self.notes or self.errors):
            print_stderr("There is nothing new to learn from.")
        print_stderr(self._format_session_counts())
        print_stderr(
            f"Lessons: {len(self._initial_ids):,} before, {len(added_lessons):,} added, {len(live_lessons):,} now."
        )
        for lesson in added_lessons[-3:]:
            print_stderr(f"  [{lesson.id}] {truncate_line(lesson.text, 70)}")
        if held_count := sum(
            lesson_id in lessons and lessons[lesson_id].status == "held" for lesson_id in self._held_ids
        ):
            print_stderr(format_held_notice(held_count))
        if self.rejection_counts:
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in self.rejection_counts.most_common())
            print_stderr(f"Refused {format_count(self.rejection_counts.total(), 'proposal')}: {reasons}.")
        for path in self.written_paths:
            print_stderr(f"Wrote {path}")
        for line in [*self.notes, *(f"Error: {error}" for error in self.errors)]:
            print_stderr(line)
        if self._store.ctx.dry_run:
            print_stderr("This was a dry run: nothing was written, and no model was called.")

    def _format_session_counts(self) -> str:
        processed_count = len(self.processed_sessions)
        skipped_count = len(self.skipped_sessions - self.processed_sessions)
        # A pipe is one source, and can contain many sessions.
        total_count = max(self._source_count, processed_count + skipped_count)
        return (
            f"Sessions: {total_count:,} found, {total_count - processed_count - skipped_count:,} already done, "
            f"{processed_count:,} processed, {skipped_count:,} skipped."
        )


class LearningRun:
    """Call `learn_without_model`, `learn_with_model` and `publish_lessons` in that order, under one lock."""

    def __init__(self, store: LessonStore, feed: Feed, options: LearningOptions, context: ReaderContext) -> None:
        self._ctx, self._store, self._feed, self._options, self._context = store.ctx, store, feed, options, context
        self._output_directory = options.output.absolute() if options.output else get_skillbook_directory(self._ctx)
        imported_lessons = import_skillbook_file(store, self._output_directory, start_fresh=options.start_fresh)
        self.summary, self._curator = RunSummary(store, len(feed.sources)), Curator(store)
        self.summary.record_outcomes(CurationOutcome("import", lesson) for lesson in imported_lessons)
        self.reader = ConversationReader(self._ctx, options, context) if self._can_use_model() else None
        self.next_run_at: datetime | None = None  # the earliest time to resume pending work
        self._note_turns: list[Turn] = []  # those that may have written a note file
        self._effects: Effects | None = None

    def learn_without_model(self, on_turn: TurnListener) -> None:
        """Learn fixes and error log entries, and count effects. `on_turn` receives each turn of the host's store."""
        if self._options.files:
            self._learn_from_feed(self._collect_file_turn)
            return
        with count_effects(self._store) as counter:

            def collect_host_turn(turn: Turn) -> None:
                counter.add_turn(turn)
                self._collect_note_turn(turn)
                on_turn(turn)

            if self._options.reprocess or self._options.include_deleted:
                # The run's own feed repeats turns that were already counted, so a default feed supplies the new turns.
                for session_reader in Feed(self._ctx, cursor_name=self._ctx.program).iter_readers():
                    for turn in session_reader:
                        collect_host_turn(turn)
                self._learn_from_feed(lambda _turn: None)
            else:
                self._learn_from_feed(collect_host_turn)
        self._effects = counter.effects

    def learn_with_model(self) -> None:
        """Read the unread conversations and reconcile the agent's notes. Without a model, apply only stored results."""
        self._apply_reader_results()  # those that an interrupted run or another program stored
        report = self._read_conversations(self.reader) if self.reader else None
        use_model = report is not None and not report.errors
        notes_result = reconcile_notes(self._store, self._note_turns, use_model=use_model, model=self._options.model)
        self.summary.record_outcomes(notes_result.outcomes)
        if notes_result.error:
            self.summary.notes.append(
                f"The comparison with the agent's notes waits for a later run. {notes_result.error}"
            )
        self.next_run_at = report.next_run_at if report else None
        if not notes_result.is_complete:
            self.next_run_at = self.next_run_at or self._ctx.now + _NOTES_RETRY_DELAY

    def publish_lessons(self) -> None:
        """Enqueue an approval request for a held lesson, store the scores, and update the views."""
        store, options, summary = self._store, self._options, self.summary
        if not options.files:
            ask_about_held_lesson(store)
        if self._effects:
            summary.record_outcomes(CurationOutcome("retire", lesson) for lesson in apply_scores(store, self._effects))
        summary.written_paths += publish_views(
            store, output_directory=self._output_directory, to_agents=not options.no_agents
        )
        refresh_briefing(self._ctx, store)

    def _can_use_model(self) -> bool:
        """Return whether the model stage runs. A dry run requires no backend, as it only estimates the cost."""
        if self._options.no_model:
            return False
        try:
            choose_backend(self._ctx, self._options.model)
        except NoModelError as error:
            print_stderr(f"{error} Until then this learns only what code can: fixes that worked, and the log.")
            return self._ctx.dry_run
        return True

    def _collect_note_turn(self, turn: Turn) -> None:
        if has_note_write(turn):
            self._note_turns.append(turn)

    def _collect_file_turn(self, turn: Turn) -> None:
        """Buffer `turn` for reconciliation and for the reader, because stdin can be read only once."""
        self._collect_note_turn(turn)
        if self.reader:
            self.reader.add_turn(turn)

    def _learn_from_feed(self, on_turn: TurnListener) -> None:
        """Learn the feed's fixes and the error log's recurring entries, as one change."""
        log_learner = LogEntryLearner(self._ctx)
        fixed_failures = [
            failure
            for reader in self._feed.iter_readers()
            for failure in find_failures(self._iter_turns(reader, log_learner, on_turn), reader.load_turns_before)
            if failure.fix
        ]
        fixed_failures.sort(key=lambda failure: (failure.at, failure.session, failure.call_id))
        with self._store.begin_change("ace-learn") as change:
            outcomes = [learn_fix(self._curator, change, failure, self._ctx.agent) for failure in fixed_failures]
            outcomes += log_learner.learn_entries(self._curator, change)
        log_learner.save_progress()
        self.summary.record_outcomes(_merge_outcomes(outcomes))

    def _iter_turns(self, reader: SessionReader, log_learner: LogEntryLearner, on_turn: TurnListener) -> Iterator[Turn]:
        """Yield the turns of `reader`, record its session in the summary, and then advance the cursor."""
        has_request = bool(reader.marks)
        for turn in reader:
            has_request = has_request or bool(turn.request)
            log_learner.record_authors(turn, reader.load_turns_before)
            if has_request and not turn.seen:
                self.summary.processed_sessions.add(turn.session)
            on_turn(turn)
            yield turn
        if not (has_request or reader.has_running_turn):
            self.summary.skipped_sessions.add(reader.source.session)
        self._feed.advance_cursor(reader)

    def _read_conversations(self, reader: ConversationReader) -> ReadingReport:
        ctx, options, directory = self._ctx, self._options, self._output_directory
        read_until = {} if options.files else import_processed_list(ctx, directory, reset=options.reprocess)
        report = reader.read_conversations(self._apply_reader_results, read_until)
        self.summary.record_report(report)
        if not options.files:
            sessions = report.completed_sessions - self.summary.skipped_sessions
            self.summary.written_paths += write_processed_list(ctx, directory, sessions, reset=options.reprocess)
        return report

    def _apply_reader_results(self) -> None:
        of_files = bool(self._options.files)
        outcomes = apply_new_results(self._store, self._curator, self._context.schedule, of_files=of_files)
        self.summary.record_outcomes(outcomes)


def _merge_outcomes(outcomes: Iterable[CurationOutcome]) -> list[CurationOutcome]:
    """Return one net outcome for each changed lesson: `hold` followed by `confirm` becomes `add`."""
    outcomes_by_id: dict[str, CurationOutcome] = {}
    for outcome in outcomes:
        if outcome.has_changed and outcome.lesson:
            op = outcomes_by_id.get(outcome.lesson.id, outcome).op
            if outcome.op == "confirm":
                op = "add" if op == "hold" else "confirm"
            outcomes_by_id[outcome.lesson.id] = CurationOutcome(op, outcome.lesson)
    return list(outcomes_by_id.values())
