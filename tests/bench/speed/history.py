"""Generate a gateway with three agents and `year_count` years of heavy use, all dated within the last 365 days.

Only the host's database and documented workspace files are written, so every release can open the result.
"""

import json
import random
from contextlib import closing
from datetime import UTC, datetime, timedelta

from tests.support.initiative import append_passes, build_pass_line, write_trust_profile
from tests.support.sapience import PRESERVED_FILES
from tests.support.transcripts import Transcript, open_database, store_session
from tests.support.workspace import write_workspace_file

# A conversation has five turns of three calls. One call in thirty fails, and one turn in fifty is a correction.
COUNTS_PER_YEAR = {"conversations": 2000, "lessons": 1000, "proposals": 1000, "events": 3000, "goals": 8}
AGENT_SHARES = {"main": 1, "work": 0.1, "family": 0.1}
MODEL_COMMAND = ["sh", "-c", "cat >/dev/null; echo {}"]
DOMAINS = ["github", "slack", "posthog", "the deck", "the office"]


class TextGenerator:
    """Random words with a Zipf distribution."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.words = ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(4, 9))) for _ in range(6000)]
        self._corpus = rng.choices(self.words, [1 / rank for rank in range(1, 6001)], k=400_000)

    def __call__(self, word_count):
        start = self.rng.randrange(len(self._corpus) - word_count)
        return " ".join(self._corpus[start : start + word_count])


def configure_agents(home):
    agents = {"entries": {name: {"default": name == "main"} for name in AGENT_SHARES}}
    settings = {"agents": agents, "commands": {"ownerAllowFrom": ["telegram:1001"]}}
    (home.state / "openclaw.json").write_text(json.dumps(settings))
    home.write_config({"model": {"command": MODEL_COMMAND}, "activeHours": {"start": "00:00", "end": "23:59"}})
    for agent in AGENT_SHARES:
        home.create_context(agent=agent).workspace.mkdir(exist_ok=True)


def create_history(home, year_count):
    """Write each agent's history. Half of the conversations are in the main session, separated by resets."""
    for agent, share in AGENT_SHARES.items():
        ctx, generate_text = home.create_context(now=None, agent=agent), TextGenerator(agent)
        counts = {name: max(2, round(year_count * share * count)) for name, count in COUNTS_PER_YEAR.items()}
        _write_conversations(ctx, generate_text, counts["conversations"])
        _write_skillbook(ctx, generate_text, counts["lessons"])
        write_trust_profile(ctx, "propose", at=ctx.now)
        start = ctx.now - timedelta(days=365)
        append_passes(ctx, *generate_passes(generate_text, counts["proposals"], 5, start, ctx.now))
        write_goals_and_events(ctx, counts["goals"], counts["events"], timedelta(days=365))


def append_turn(home):
    """Append a turn with a failure and its fix to the main session."""
    transcript = Transcript("new", start=datetime.now(UTC) - timedelta(seconds=7))
    transcript.add_request("Run the report, please.")
    transcript.add_exec("python report.py", "bash: python: command not found", 127)
    transcript.add_exec("python3 report.py", "ok").add_reply()
    with closing(open_database(home.state)) as database, database:
        (last_seq,) = database.execute("SELECT max(seq) FROM transcript_events WHERE session_id = 'main'").fetchone()
        for seq, line in enumerate(transcript.encode_lines()[1:], last_seq + 1):
            database.execute("INSERT INTO transcript_events VALUES ('main', ?, ?, NULL)", [seq, line.decode()])
            database.execute("INSERT INTO session_transcript_active_events VALUES ('main', ?, ?)", [seq, seq])
        updated_at_ms = int(transcript.now.timestamp() * 1000)
        database.execute(
            "UPDATE session_windows SET transcript_updated_at = ? WHERE session_id = 'main'", [updated_at_ms]
        )


def build_random_proposal(generate_text, _index):
    rng = generate_text.rng
    kind = rng.choice(["observation", "action", "action", "audit", "question"])
    words = rng.choices(generate_text.words, k=11)
    text = " ".join([*words[:6], "in", rng.choice(DOMAINS), *words[6:]])
    fields = {"text": text, "domain": text[:30], "rationale": generate_text(10), "evidence": generate_text(8)}
    return kind, fields | {"reversible": True, "evidence_grade": rng.choice(["hunch", "quick_check"])}


def generate_passes(generate_text, proposal_count, pass_size, start, end, build_proposal=build_random_proposal):
    def build_item(index):
        kind, fields = build_proposal(generate_text, index)
        rng = generate_text.rng
        return kind, fields | {"id": f"{rng.getrandbits(128):032x}", "priority": rng.randint(1, 5)}

    for offset in range(0, proposal_count, pass_size):
        items = map(build_item, range(offset, min(offset + pass_size, proposal_count)))
        yield build_pass_line(*items, at=start + (end - start) * (offset / proposal_count))


def write_goals_and_events(ctx, goal_count, event_count, period):
    template = PRESERVED_FILES["goals/goals.json"][0]
    goal = template | {"progress_notes": template["progress_notes"] * goal_count}
    goals = [goal | {"id": f"goal-{index}-abcdef"} for index in range(goal_count)]
    write_workspace_file(ctx, "goals/goals.json", goals)
    event = {"plugin": "sapience", "type": "item_delivered", "proposal_id": "x" * 36, "domain": "github"}
    timestamps = (ctx.now - period * (index / event_count) for index in reversed(range(event_count)))
    lines = (json.dumps(event | {"ts": timestamp.isoformat()}) + "\n" for timestamp in timestamps)
    write_workspace_file(ctx, "sapience/events.jsonl", "".join(lines))


def _write_skillbook(ctx, generate_text, lesson_count):
    lesson_ids = [f"general-{index:05}" for index in range(1, lesson_count + 1)]
    skills = {
        lesson_id: {"id": lesson_id, "section": "general", "content": f"{generate_text(18)}."}
        for lesson_id in lesson_ids
    }
    skillbook = {"skills": skills, "sections": {"general": lesson_ids}, "next_id": lesson_count}
    write_workspace_file(ctx, "skills/kayba-ace/ace_skillbook.json", skillbook)


def _write_conversations(ctx, generate_text, conversation_count):
    main_lines = Transcript("main", start=ctx.now - timedelta(days=366)).encode_lines()
    with closing(open_database(ctx.state_dir, ctx.agent)) as database, database:
        for index in range(conversation_count):
            start = ctx.now - timedelta(hours=1, days=365 * (conversation_count - 1 - index) / conversation_count)
            is_job = index % 4 == 1
            transcript = Transcript(f"s{index}", f"agent:{ctx.agent}:{'cron' if is_job else 'chat'}:{index}", start)
            if index % 2 == 0:
                transcript.add_reset()
            for _ in range(5):
                _add_random_turn(transcript, generate_text, "cron" if is_job else None)
            if index % 2:
                store_session(database, transcript.session, transcript.key, transcript.encode_lines(), transcript.now)
            else:
                main_lines += transcript.encode_lines()[1:]
        store_session(database, "main", f"agent:{ctx.agent}:main", main_lines, transcript.now)


def _add_random_turn(transcript, generate_text, trigger):
    rng = generate_text.rng
    request = f"That's wrong, you forgot the {generate_text(4)}." if rng.random() < 0.02 else generate_text(20)
    transcript.add_request(request, machine=trigger)
    transcript.add_call("read", {"path": f"notes/{generate_text(1)}.md"}, generate_text(rng.choice([20, 60, 400])))
    tool, word = f"tool{rng.randrange(60)}", generate_text(1)
    if (sample := rng.random()) < 0.03:
        transcript.add_exec(f"./{word}.sh", f"bash: ./{word}.sh: Permission denied", 126)
        transcript.add_exec(f"bash {word}.sh", "Done.")
    elif sample < 0.1:
        transcript.add_exec(f"{tool} sync", f"error: cannot open the {word} queue", 1)
        transcript.add_exec("git status", generate_text(30))
    else:
        transcript.add_exec(f"{tool} show {word}", generate_text(40))
        transcript.add_exec(f"grep -n {word} notes/*.md | head", generate_text(30))
    transcript.add_reply(generate_text(40))
