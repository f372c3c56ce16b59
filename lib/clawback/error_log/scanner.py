"""Find the failures in a feed, each once and with its fix. A large input is scanned by a pool of processes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple
lazy import multiprocessing
lazy import signal
lazy import threading
lazy from concurrent.futures import Executor, Future, ProcessPoolExecutor

from clawback.evidence.failures import Failure
from clawback.evidence.fixes import find_failures
from clawback.evidence.outcomes import classify_outcome, is_harmless_exit
from clawback.evidence.provenance import ProvenanceIndex
from clawback.host.chunks import (
    HISTORY_BYTES,
    SessionChunk,
    can_continue_with_next_chunk,
    merge_progress,
    split_into_chunks,
)
from clawback.host.feed import Feed, ReaderProgress, SessionReader
from clawback.interface.command import format_error
from clawback.turns import Turn
lazy from clawback.config.loading import load_config

MIN_PARALLEL_BYTES = 16 * 2**20
TASK_BYTES = 2 * 2**20  # small sessions are grouped into tasks of this size
_WORKER_COUNT = 2
_MAX_PENDING_TASK_COUNT = 32  # bounds the memory of results that the caller has not consumed
_create_index = partial(ProvenanceIndex, max_bytes=HISTORY_BYTES, keeps_evicted=False)


class ScannedFailure(NamedTuple):
    failure: Failure
    is_reread: bool = False  # an earlier run read all or part of its turn
    is_context: bool = False  # an earlier run read all of its turn, possibly in the session that this one copies


type HarmlessExits = Mapping[str, Sequence[int]]
type _Task = list[SessionChunk]
type _TaskResult = list[tuple[list[ScannedFailure], ReaderProgress]]

# Set only in a worker. A chunk holds closures and cannot be pickled, so workers inherit the tasks through `fork`.
_worker_tasks: list[_Task] = []


@contextmanager
def scan_feed(feed: Feed) -> Iterator[Iterator[ScannedFailure]]:
    """Yield an iterator of the failures in feed order, which advances the cursor. Workers start on entry."""
    readers = list(feed.iter_readers())
    harmless_exits = load_config(feed.ctx).gate.harmless_exits if feed.ctx.config_path.exists() else {}
    tasks = _build_tasks(readers) if _is_parallel_scan_useful(readers) else []
    if len(tasks) < _WORKER_COUNT:
        yield _scan_serially(feed, readers, harmless_exits)
        return
    executor = ProcessPoolExecutor(_WORKER_COUNT, multiprocessing.get_context("fork"), _initialize_worker, (tasks,))
    try:
        yield _ParallelScan(executor, tasks, harmless_exits).iter_failures(feed)
    finally:
        executor.shutdown(cancel_futures=True)


def _scan_serially(feed: Feed, readers: list[SessionReader], harmless_exits: HarmlessExits) -> Iterator[ScannedFailure]:
    for reader in readers:
        yield from _scan_chunk(SessionChunk(reader), reader, harmless_exits)
        feed.advance_cursor(reader)


def _scan_chunk(chunk: SessionChunk, reader: SessionReader, harmless_exits: HarmlessExits) -> Iterator[ScannedFailure]:
    """Yield the failures in `reader`, which reads `chunk`. An exception becomes `reader.read_error`."""
    started_turn_ids = {turn_id for _, turn_id, _, _ in reader.marks}
    context_turn_ids: set[str] = set()
    harmless_calls: set[tuple[str, str]] = set()  # turn id and call id

    def iter_turns() -> Iterator[Turn]:
        for turn in reader:
            if turn.seen:
                context_turn_ids.add(turn.id)
            if harmless_exits:
                failed_calls = (call for call in turn.calls if classify_outcome(call) == "failure")
                harmless_calls.update(
                    (turn.id, call.id) for call in failed_calls if is_harmless_exit(call, harmless_exits)
                )
            yield turn
        yield from chunk.iter_following_turns()  # they may contain a fix

    try:
        for failure in find_failures(iter_turns(), chunk.load_turns_before, create_index=_create_index):
            if (failure.turn_id, failure.call_id) not in harmless_calls:
                is_context = failure.turn_id in context_turn_ids
                yield ScannedFailure(failure, is_context or failure.turn_id in started_turn_ids, is_context)
    except Exception as error:  # noqa: BLE001 - the feed reports it, and the other sessions are still scanned
        reader.is_finished, reader.read_error = False, f"Session {reader.source.session}: {format_error(error)}"


def _is_parallel_scan_useful(readers: list[SessionReader]) -> bool:
    unread_bytes = sum(reader.source.size for reader in readers if not reader.marks)
    has_pipe = any(reader.source.is_pipe for reader in readers)
    return unread_bytes > MIN_PARALLEL_BYTES and not has_pipe and (os.process_cpu_count() or 1) >= _WORKER_COUNT


def _build_tasks(readers: list[SessionReader]) -> list[_Task]:
    """Return one task for each chunk of a long session, and one for each `TASK_BYTES` of other sessions."""
    tasks: list[_Task] = []
    free_bytes = 0  # in the last task
    for reader in readers:
        chunks = split_into_chunks(reader)
        if len(chunks) == 1 and reader.source.size < free_bytes:
            tasks[-1] += chunks
            free_bytes -= reader.source.size
        else:
            tasks += ([chunk] for chunk in chunks)
            free_bytes = TASK_BYTES - reader.source.size if len(chunks) == 1 else 0
    return tasks


class _ParallelScan:
    """Submits a sliding window of `tasks` to `executor`, and consumes their results in order."""

    def __init__(self, executor: Executor, tasks: list[_Task], harmless_exits: HarmlessExits) -> None:
        self._executor, self._tasks, self._harmless_exits = executor, tasks, harmless_exits
        self._futures: dict[int, Future[_TaskResult]] = {}  # by task index, in order
        self._next_index = 0
        self._submit_tasks()

    def iter_failures(self, feed: Feed) -> Iterator[ScannedFailure]:
        session_progress: list[ReaderProgress] = []  # of each consumed chunk of the current session
        for chunk, (failures, progress) in self._iter_results():
            if chunk.end and not can_continue_with_next_chunk(progress):
                # The later chunks were read with the wrong session state, so this process reads the rest serially.
                self._cancel_session(chunk.session_reader)
                chunk = chunk.extend_to_end()
                yield from _scan_chunk(chunk, reader := chunk.create_reader(), self._harmless_exits)
                progress = reader.get_progress()
            else:
                yield from failures
            session_progress.append(progress)
            if not chunk.end:
                chunk.session_reader.restore_progress(reduce(merge_progress, session_progress))
                feed.advance_cursor(chunk.session_reader)
                session_progress.clear()

    def _iter_results(self) -> Iterator[tuple[SessionChunk, tuple[list[ScannedFailure], ReaderProgress]]]:
        while self._futures:
            task_index = next(iter(self._futures))
            result = self._futures.pop(task_index).result()
            self._submit_tasks()
            yield from zip(self._tasks[task_index], result, strict=True)

    def _submit_tasks(self) -> None:
        while self._next_index < len(self._tasks) and len(self._futures) < _MAX_PENDING_TASK_COUNT:
            self._futures[self._next_index] = self._executor.submit(_run_task, self._next_index, self._harmless_exits)
            self._next_index += 1

    def _cancel_session(self, reader: SessionReader) -> None:
        """Cancel the remaining tasks of the session that `reader` reads."""
        indexes = [index for index, task in enumerate(self._tasks) if task[0].session_reader is reader]
        for index in self._futures.keys() & indexes:
            self._futures.pop(index).cancel()
        self._next_index = max(self._next_index, indexes[-1] + 1)
        self._submit_tasks()


def _initialize_worker(tasks: list[_Task]) -> None:
    _worker_tasks[:] = tasks
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, exit without a traceback
    # The pool terminates the other workers if one exits. It would catch the SystemExit of the job runner's handler.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process terminates, to release the inherited sweep lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(task_index: int, harmless_exits: HarmlessExits) -> _TaskResult:
    readers = ((chunk, chunk.create_reader()) for chunk in _worker_tasks[task_index])
    return [(list(_scan_chunk(chunk, reader, harmless_exits)), reader.get_progress()) for chunk, reader in readers]
