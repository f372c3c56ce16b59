"""Write transcripts as the host does, in SQLite or JSONL, and read them back as a program does."""

import json
import sqlite3
from compression import zstd
from contextlib import closing
from datetime import UTC, datetime, timedelta

from clawback.host.assembly import serialize_turn
from clawback.host.feed import Feed, SessionReader
from clawback.host.sessions import TranscriptSource

START = datetime(2026, 9, 1, 12, tzinfo=UTC)

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA user_version = 23;
CREATE TABLE IF NOT EXISTS session_windows (
  session_id TEXT PRIMARY KEY, session_key TEXT, previous_session_id TEXT, chat_type TEXT, channel TEXT,
  spawned_by TEXT, hook_external_content_source TEXT, transcript_updated_at INTEGER);
CREATE TABLE IF NOT EXISTS transcript_events (
  session_id TEXT, seq INTEGER, event_json TEXT, event_zstd BLOB, PRIMARY KEY (session_id, seq));
CREATE TABLE IF NOT EXISTS session_transcript_active_events (
  session_id TEXT, active_position INTEGER, event_seq INTEGER, PRIMARY KEY (session_id, active_position));
CREATE UNIQUE INDEX IF NOT EXISTS active_by_seq ON session_transcript_active_events (session_id, event_seq);
CREATE TABLE IF NOT EXISTS transcript_rewrite_watermarks (session_id TEXT PRIMARY KEY, generation TEXT);
CREATE TABLE IF NOT EXISTS session_transcript_archives (
  session_id TEXT, session_key TEXT, reason TEXT, encoding TEXT, archive_blob BLOB, archive_name TEXT,
  created_at INTEGER);
CREATE TABLE IF NOT EXISTS session_transcript_cold_archives (
  session_id TEXT PRIMARY KEY, archive_name TEXT, archive_blob BLOB);
"""


class Transcript:
    """A session builder: `Transcript("s1").add_request("Hi").add_exec("ls", "a.txt").add_reply("One file.")`."""

    def __init__(self, session="s1", key="agent:main:main", start=START, cwd="/home/user/.openclaw/workspace"):
        self.session, self.key, self.now = session, key, start
        self.events = [{"type": "session", "version": 4, "id": session, "timestamp": start.isoformat(), "cwd": cwd}]
        self.call_ids = []

    def add_event(self, kind, **fields):
        self.now += timedelta(seconds=1)
        event_id = f"{self.session}-{len(self.events)}"
        self.events.append({"type": kind, "id": event_id, "timestamp": self.now.isoformat(), **fields})
        return self

    def add_message(self, role, content, **fields):
        return self.add_event("message", message={"role": role, "content": content, **fields})

    def advance_clock(self, **duration):
        self.now += timedelta(**duration)
        return self

    def add_request(self, text, owner=True, machine=None):
        """`machine` is heartbeat or cron. `owner=None` omits the owner flag, as older hosts do."""
        if machine:
            return self.add_message("user", text, provenance={"kind": "internal_system", "sourceTool": machine})
        sender = {"senderIsOwner": owner, "senderId": "1001" if owner else "1002"}
        sender |= {"senderName": "Alice" if owner else "Bob", "transport": {"channel": "telegram"}}
        return self.add_message("user", text, **({} if owner is None else {"__openclaw": sender}))

    def add_call(self, tool, args, output="", error=False, details=None, thinking=None):
        self.call_ids.append(call_id := f"call-{self.session}-{len(self.call_ids) + 1}")
        blocks = [{"type": "thinking", "thinking": thinking}] if thinking else []
        blocks.append({"type": "toolCall", "id": call_id, "name": tool, "arguments": args})
        self.add_message("assistant", blocks, stopReason="toolUse", model="scripted")
        result = {"toolCallId": call_id, "toolName": tool, "isError": error, "details": details or {}}
        return self.add_message("toolResult", [{"type": "text", "text": output}], **result)

    def add_exec(self, command, output="", exit=0, thinking=None):
        has_launch_error = exit in (126, 127)
        if exit and not has_launch_error:
            output += f"\n\n(Command exited with code {exit})"
        details = {"status": "failed" if has_launch_error else "completed", "exitCode": exit}
        return self.add_call("exec", {"command": command}, output, has_launch_error, details, thinking)

    def add_reply(self, text="Done."):
        return self.add_message("assistant", [{"type": "text", "text": text}], stopReason="stop", model="scripted")

    def add_provider_error(self, text):
        return self.add_message("assistant", [], stopReason="error", errorMessage=text, provider="mock")

    def add_reset(self):
        return self.add_event("reset", reason="new")

    def encode_lines(self):
        return [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in self.events]

    def parse_turns(self):
        lines = enumerate(self.encode_lines())
        source = TranscriptSource(
            session=self.session, fingerprint="", read_lines=lambda _: lines, key=self.key, is_closed=True
        )
        return list(SessionReader(source, self.now))

    def write_file(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(self.encode_lines()))
        return path

    def write_jsonl(self, state_dir, ending="", agent="main"):
        return self.write_file(state_dir / "agents" / agent / "sessions" / f"{self.session}.jsonl{ending}")

    def write_sqlite(self, state_dir, agent="main", **options):
        with closing(open_database(state_dir, agent)) as database, database:
            store_session(database, self.session, self.key, self.encode_lines(), self.now, **options)
        return self


def open_database(state_dir, agent="main"):
    path = state_dir / "agents" / agent / "agent" / "openclaw-agent.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path)
    database.executescript(SCHEMA)
    return database


def store_session(database, session, key, lines, updated=START, dead=(), generation="g1", previous=None):
    """Replace a session's rows. Like the host, compress events of 1 KiB or more. `dead` lists the inactive rows."""
    for table in ("transcript_events", "session_transcript_active_events"):
        database.execute(f"DELETE FROM {table} WHERE session_id = ?", [session])
    chat_type = "group" if ":group:" in key else "direct"
    window = [session, key, previous, chat_type, int(updated.timestamp() * 1000)]
    database.execute("REPLACE INTO session_windows VALUES (?, ?, ?, ?, NULL, NULL, NULL, ?)", window)
    database.execute("REPLACE INTO transcript_rewrite_watermarks VALUES (?, ?)", [session, generation])
    for seq, line in enumerate(lines):
        event_columns = (None, zstd.compress(line)) if len(line) >= 1024 else (line.decode(), None)
        database.execute("INSERT INTO transcript_events VALUES (?, ?, ?, ?)", [session, seq, *event_columns])
        if seq and seq not in dead:
            database.execute("INSERT INTO session_transcript_active_events VALUES (?, ?, ?)", [session, seq, seq])


def read_new_turns(ctx, **options):
    """Return the turns that a program with a cursor reads in one run."""
    feed = Feed(ctx, cursor_name="test", **options)
    if feed.is_idle():
        return []
    turns = list(feed.iter_turns())
    feed.save_cursor()
    return turns


def read_file_turns(ctx, path):
    """Return the serialized turns of the file `path`, and its problem counts."""
    feed = Feed(ctx, [str(path)])
    return [serialize_turn(turn) for turn in feed.iter_turns()], dict(feed.problems)


def list_requests(turns):
    return [turn.request for turn in turns]
