"""The recorded output of a simulated month. Times are local."""

from pydantic import BaseModel, NaiveDatetime

from tests.bench.trial.household import TrialError
from tests.bench.trial.month.scenario import Scenario, ScriptedConversation

RECORD_FILE = "record.json"


class MessageItem(BaseModel):
    id: str
    kind: str
    text: str


class ReceivedMessage(BaseModel):
    """A push, or a note at the time of the owner's turn that took it."""

    at: NaiveDatetime
    is_push: bool
    text: str
    items: list[MessageItem]


class ModelCall(BaseModel):
    at: NaiveDatetime
    purpose: str
    prompt_chars: int
    initiative_chars: int = 0  # the part of a reader's prompt that only initiative needs


class StoredLesson(BaseModel):
    text: str
    source: str


class MonthRecord(BaseModel):
    scenario: Scenario
    conversations: list[ScriptedConversation] = []  # with the owner's answer to the go-live offer
    messages: list[ReceivedMessage] = []
    calls: list[ModelCall] = []
    lessons: list[StoredLesson] = []
    program_errors: list[str] = []
    is_dreaming_live: bool = False
    is_complete: bool = False

    def get_messages_by_id(self):
        return {f"m{message_number}": message for message_number, message in enumerate(self.messages, 1)}


def load_record(directory):
    try:
        return MonthRecord.model_validate_json((directory / RECORD_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise TrialError(f"Cannot load the run in {directory}: {error}") from error
