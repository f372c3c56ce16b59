"""Split a long session, at requests, into chunks that can be read in parallel.

Each chunk is read as if it directly followed the session header. That holds until the first reset or second header, so
a reader that finds one in its chunk must continue from that chunk's start to the end of the session.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise, takewhile

from clawback.host.events import Line, ProblemCounts, decode_events, is_request
from clawback.host.feed import CONTEXT_TURN_COUNT, ReaderProgress, SessionReader
from clawback.host.sessions import TranscriptSource
from clawback.turns import Turn

CHUNK_BYTES = 8 * 2**20
HISTORY_BYTES = 2**20


@dataclass(frozen=True)
class SessionChunk:
    """The byte range from `start` to `end` of the source of `session_reader`."""

    session_reader: SessionReader
    header: Line | None = None  # None for the first chunk, which contains the header
    start: int = 0
    end: int | None = None

    def create_reader(self) -> SessionReader:
        source = self.session_reader.source
        if self.header or self.end:
            source = replace(source, read_lines=self._read_lines, is_closed=source.is_closed or bool(self.end))
        return replace(self.session_reader, source=source)

    def iter_following_turns(self) -> Iterator[Turn]:
        """Yield the first CONTEXT_TURN_COUNT turns after this chunk, with `seen` set."""
        if self.end:
            remaining_chunk = SessionChunk(
                self.session_reader, self.header or next(self.session_reader.source.read_lines(0)), self.end
            )
            for turn in islice(remaining_chunk.create_reader(), CONTEXT_TURN_COUNT):
                turn.seen = True
                yield turn

    def load_turns_before(self, first_turn: Turn) -> Iterator[Turn]:
        """Re-read the turns in the HISTORY_BYTES before `first_turn`, the first turn of this chunk."""
        if self.header is None:
            return self.session_reader.load_turns_before(first_turn)
        search_offset = self.start - HISTORY_BYTES
        start_offset = (
            (_find_request_offset(self.session_reader.source, search_offset) or self.start) if search_offset > 0 else 0
        )
        return iter(
            SessionChunk(
                self.session_reader, self.header if start_offset else None, start_offset, self.start
            ).create_reader()
        )

    def extend_to_end(self) -> SessionChunk:
        return replace(self, end=None)

    def _read_lines(self, _offset: int) -> Iterator[Line]:
        lines, end_offset = self.session_reader.source.read_lines(self.start), self.end
        return chain(
            [self.header] if self.header else [],
            takewhile(lambda line: line[0] < end_offset, lines) if end_offset else lines,
        )


def split_into_chunks(reader: SessionReader) -> list[SessionChunk]:
    """Return the chunks of `reader`. Only a large seekable file without a cursor position has more than one."""
    source = reader.source
    is_first_read = not (reader.marks or reader.last_end_time or reader.previous_source)
    if not (source.is_seekable and is_first_read and source.size > 2 * CHUNK_BYTES):
        return [SessionChunk(reader)]
    try:
        header, problems = next(source.read_lines(0), (0, b"")), ProblemCounts()
        has_header = [event.type for event in decode_events([header], problems)] == ["session"] and not problems
        search_offsets = range(header[0] + CHUNK_BYTES, header[0] + source.size, CHUNK_BYTES) if has_header else ()
        split_offsets = [
            request_offset for offset in search_offsets if (request_offset := _find_request_offset(source, offset))
        ]
    except OSError:
        return [SessionChunk(reader)]  # the reader gets the same error and reports it
    return [
        SessionChunk(reader, header if start else None, start, end or None)
        for start, end in pairwise([0, *split_offsets, 0])
    ]


def can_continue_with_next_chunk(progress: ReaderProgress) -> bool:
    """Return whether `progress` is finished with no boundary after the header, so the next chunk is independent."""
    return progress.is_finished and progress.boundary_count == 1


def merge_progress(earlier_progress: ReaderProgress, later_progress: ReaderProgress) -> ReaderProgress:
    return later_progress._replace(
        marks=[*earlier_progress.marks, *later_progress.marks][-CONTEXT_TURN_COUNT:],
        last_end_time=max(earlier_progress.last_end_time, later_progress.last_end_time),
        problems=earlier_progress.problems + later_progress.problems,
    )


def _find_request_offset(source: TranscriptSource, offset: int) -> int | None:
    """Return the offset of the first request within a quarter chunk after `offset`, or None."""
    complete_lines = islice(source.read_lines(offset), 1, None)
    candidate_lines = takewhile(lambda line: line[0] < offset + CHUNK_BYTES // 4, complete_lines)
    for event in decode_events((line for line in candidate_lines if b'"user"' in line[1]), ProblemCounts()):
        if is_request(event) and event.timestamp:
            return event.offset
    return None
