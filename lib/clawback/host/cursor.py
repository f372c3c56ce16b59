"""The stored position of one program in each session. This module imports pydantic, so `feed` loads it lazily."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from clawback.core.records import Document
from clawback.core.state import StateFile
from clawback.host.sessions import TurnMark


@dataclass(slots=True)  # one per session; a pydantic model needs several times the memory
class Position:
    stamp: Annotated[str, Field(description="The source's fingerprint; empty while a turn is running.")] = ""
    cwd: str = ""
    marks: Annotated[list[TurnMark], Field(description="Offset, id, size and conversation of the last turns.")] = field(
        default_factory=list
    )
    reached: Annotated[float, Field(description="The Unix time at which the newest turn ended.")] = 0


class Cursor(Document):
    """A program's position in an agent's transcripts. Deleting it makes the program read them again."""

    sessions: dict[str, Position] = Field(default_factory=dict)


CURSORS = StateFile(".clawback/cursors/*.json", Cursor)
