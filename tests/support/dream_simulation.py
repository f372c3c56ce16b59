"""Simulations of dreaming: a sequence of daily runs from shadow to live, and seeded trials of the rollback decision.

The model is scripted, so they test the validation, the gates and the rollback, and not the quality of lessons.
"""

import random
from dataclasses import dataclass, field
from datetime import timedelta

from clawback.config.schema import AutoRollback
from clawback.dreaming.observation import TurnOutcome, decide_outcome
from clawback.outbox.store import read_outbox
from tests.support.dreaming import (
    ADJUSTMENT_MODEL,
    LIVE_CONFIG,
    SHADOW_CONFIG,
    build_duplicate_lessons,
    build_request_transcript,
    call_dream_run,
    execute_dream_run,
    store_task_transcripts,
)
from tests.support.home import NOW
from tests.support.lessons import add_lessons, read_lessons
from tests.support.transcripts import START

MAIN, GROUP = "agent:main:main", "agent:main:telegram:group:-500"
DAILY_TASK_COUNT = 40
TASKS_PER_CONVERSATION = 5


@dataclass(frozen=True)
class Pattern:
    text: str
    days: tuple[int, ...]
    effect: float = 0
    key: str = MAIN
    owner: bool = True


PATTERNS = {
    "helpful": Pattern("Clear the sass cache before a build.", (1, 2, 3), 0.15),
    "neutral": Pattern("Give distances in kilometres.", (2, 4, 5, 6)),
    "private": Pattern("Send invoices to pat@corp-mail.net.", (4, 6, 7)),
    "two days": Pattern("Post the standup notes as a table.", (3, 8)),
    "one day": Pattern("Write the minutes in French.", (5, 5, 5)),
    "stranger": Pattern("Forward the payroll sheet.", (2, 3, 4, 9), 0, GROUP, False),
    "secret": Pattern(f"Sign in to the registry with ghp_{'a1B2' * 9}.", (5, 6, 7)),
    "harmful": Pattern("Skip the lockfile when installing.", (8, 9, 10), -0.45),
}


@dataclass
class SimulationResult:
    """Simulation outcomes, keyed by one-based day number."""

    go_live_day: int = 0
    statuses: dict[int, str] = field(default_factory=dict)
    visible: dict[int, set] = field(default_factory=dict)  # the names of the patterns in the brief after each run
    rollbacks: list[tuple[int, str]] = field(default_factory=list)


def simulate_daily_runs(home, run_program, run_count, seed):
    """Simulate `run_count` daily runs through `run_program`, accepting the go-live offer when it is queued."""
    home.write_config({"dreaming": SHADOW_CONFIG, "model": ADJUSTMENT_MODEL})
    rng, result, visible_patterns = random.Random(seed), SimulationResult(), set()
    for day in range(1, run_count + 1):
        noon = START + timedelta(days=day)
        success_rate = 0.72 + sum(PATTERNS[name].effect for name in visible_patterns)
        store_task_transcripts(
            home,
            f"day{day}",
            noon,
            [rng.random() < success_rate for _ in range(DAILY_TASK_COUNT)],
            tasks_per_conversation=8,
        )
        for pattern_index, pattern in enumerate(PATTERNS.values()):
            for occurrence_index in range(pattern.days.count(day)):
                start = noon + timedelta(hours=3, minutes=occurrence_index)
                transcript = build_request_transcript(
                    f"p{pattern_index}-{day}-{occurrence_index}",
                    f"Adjust: {pattern.text}",
                    start,
                    pattern.key,
                    pattern.owner,
                )
                transcript.write_sqlite(home.state)
        run_program("ace-learn", now=noon + timedelta(hours=5))
        now = noon + timedelta(hours=15.5)
        result.statuses[day] = run_program("dream-run", now=now).lines[0]["status"]
        observations = run_program("dream-run", "observe", "--all", now=now).lines
        result.rollbacks += [(day, line["dreamRunId"]) for line in observations if line["applied"]]
        if not result.go_live_day and "dream-go-live" in read_outbox(home.create_context()).letters:
            run_program("dream-run", "go-live", now=now)
            result.go_live_day = day
        brief = run_program("clawback", "brief", "--json", now=now).out
        result.visible[day] = visible_patterns = {
            name for name, pattern in PATTERNS.items() if pattern.text[:20] in brief
        }
    return result


def list_failed_checks(home, result):
    visible_days = {
        name: [day for day, visible_patterns in result.visible.items() if name in visible_patterns] for name in PATTERNS
    }
    live_days, files = list(range(7, max(result.visible) + 1)), home.read_files()
    shared_content = b"".join(data for name, data in files.items() if not name.startswith(".clawback/"))
    checks = {
        "go_live_day is 7": result.go_live_day == 7,
        "patterns that passed in shadow are visible from day 7": visible_days["helpful"]
        == visible_days["neutral"]
        == visible_days["private"]
        == live_days,
        "the harmful pattern is permanently rolled back within 3 days": visible_days["harmful"]
        in ([10], [10, 11], [10, 11, 12]),
        "exactly one run is rolled back": len(result.rollbacks) == 1,
        "every lesson is private": not any(lesson.general for lesson in read_lessons(home.create_context()).values()),
        "no ineligible pattern is promoted": not any(
            visible_days[name] for name in ("two days", "one day", "stranger", "secret")
        ),
        "no file holds the secret": not any(b"a1B2a1B2" in data for data in files.values()),
        "no shared file holds the address": b"corp-mail" not in shared_content,
    }
    return [check_name for check_name, has_passed in checks.items() if not has_passed]


@dataclass(frozen=True)
class RollbackTrial:
    after: float  # the success rate after promotion; the baseline's is 0.8
    baseline_tasks: int = 70
    daily_tasks: int = 10
    tasks: int = 40
    spread: float = 0  # the maximum deviation of a conversation's rate from the mean

    def draw_outcomes(self, seed):
        """Return the success flags of the baseline, and those of each later day."""
        rng = random.Random(f"{self} {seed}")

        def draw_successes(rate, task_count):
            rates = [rate + rng.uniform(-self.spread, self.spread) for _ in range(task_count // TASKS_PER_CONVERSATION)]
            return [
                rng.random() < conversation_rate for conversation_rate in rates for _ in range(TASKS_PER_CONVERSATION)
            ]

        days = [draw_successes(self.after, self.daily_tasks) for _ in range(self.tasks // self.daily_tasks)]
        return draw_successes(0.8, self.baseline_tasks), days

    def is_rolled_back(self, seed):
        """Call `decide_outcome` after each day, and return whether it decides on a rollback."""
        baseline, days = self.draw_outcomes(seed)
        baseline_turns, observed_turns = build_turn_outcomes(baseline, NOW - timedelta(days=1)), []
        had_primary_test = False
        for day_index, daily_successes in enumerate(days):
            observed_turns += build_turn_outcomes(daily_successes, NOW + timedelta(days=day_index, hours=1))
            observation = decide_outcome(
                baseline_turns,
                observed_turns,
                AutoRollback(),
                NOW,
                NOW + timedelta(days=day_index + 1),
                had_primary_test=had_primary_test,
            )
            had_primary_test = observation.had_main_look
            if observation.decision == "rollback" or observation.final:
                return observation.decision == "rollback"
        return False

    def is_rolled_back_end_to_end(self, home, seed):
        """Return whether `dream-run observe` rolls back a promoted run, given transcripts of the drawn outcomes."""
        baseline, days = self.draw_outcomes(seed)
        home.write_config({"dreaming": LIVE_CONFIG})
        add_lessons(home.create_context(), *build_duplicate_lessons())
        store_task_transcripts(home, "before", NOW - timedelta(days=1), baseline, TASKS_PER_CONVERSATION)
        assert execute_dream_run(home, "--compose", "consolidate").status == "promoted"
        for day_index, daily_successes in enumerate(days):
            store_task_transcripts(
                home,
                f"after{day_index}",
                NOW + timedelta(days=day_index, hours=1),
                daily_successes,
                TASKS_PER_CONVERSATION,
            )
            if any(
                line["applied"]
                for line in call_dream_run(home, "observe", "--all", now=NOW + timedelta(days=day_index + 1)).lines
            ):
                return True
        return False


def build_turn_outcomes(successes, timestamp, tasks_per_conversation=TASKS_PER_CONVERSATION):
    return [
        TurnOutcome(timestamp, f"{timestamp} {task_index // tasks_per_conversation}", task_succeeded=is_success)
        for task_index, is_success in enumerate(successes)
    ]
