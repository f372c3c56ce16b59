"""Days of conversations, run through the real programs with a scripted reader. Day 0 is Monday 2026-09-07."""

from datetime import UTC, datetime, timedelta

from clawback.host.installation import INSTALLATION, Installation
from clawback.outbox.store import edit_outbox
from tests.support.reader import read_transcript
from tests.support.transcripts import Transcript

MONDAY = datetime(2026, 9, 7, tzinfo=UTC)


def get_time(day, hour=8):
    return MONDAY + timedelta(days=day, hours=hour)


class ReaderSimulation:
    def __init__(self, home, plugin):
        self.home, self.plugin = home, plugin
        INSTALLATION.write_state(
            home.create_context(), Installation(initiative=True, scheduler="cron", installed_at=MONDAY)
        )

    def add_conversation(self, day, hour, text, *, call=None, owner=True, **sections):
        """Run the reader with scripted findings that quote `text` and cite `call`, and return its prompt."""
        transcript = Transcript(f"day-{day}-{hour}", start=get_time(day, hour)).add_request(text, owner=owner)
        if not owner:
            transcript.add_reply().add_request("Hello")
        lines = [call[0]] if call else []
        if call:
            transcript.add_call(*call, '{"ok": true}')
        quote = {"quote": text} if owner else {"lines": [1]}
        answer = {name: [{"lines": lines} | quote | item for item in items] for name, items in sections.items()}
        [prompt] = read_transcript(self.home, transcript.add_reply(), now=get_time(day, hour + 0.1), **answer)
        return prompt

    def run_jobs(self, day, hour=8, code=0):
        """Run `think-pass` and `drain-deliveries` at `day` and `hour`, and return the sent message texts."""
        sent_count = len(self.plugin.sent)
        self.home.call_program("think-pass", now=get_time(day, hour))
        self.home.call_program("drain-deliveries", now=get_time(day, hour), code=code)
        return self.plugin.texts[sent_count:]

    def run_days(self, days):
        """Run the jobs twice on each of `days`, and map each day with messages to their texts."""
        return {day: texts for day in days if (texts := self.run_jobs(day) + self.run_jobs(day, 15))}

    def answer_offer(self, answer):
        with edit_outbox(self.home.create_context()) as outbox:
            [offer] = [message for message in outbox.letters.values() if message.kind == "routine"]
            offer.answer = answer
