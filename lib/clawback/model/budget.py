"""The daily token budget that one agent's programs share, and the log of each call's cost."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import partial

from pydantic import Field

from clawback.config.loading import load_config
from clawback.config.schedule import Schedule
from clawback.core.context import Context
from clawback.core.logs import LogFile
from clawback.core.records import Document, Record, Time
from clawback.core.state import StateFile
from clawback.model.errors import BudgetExhaustedError
lazy from clawback.host.gateway import Usage

_BYTES_PER_TOKEN = 3.5  # between the ratios of prose and code; counting bytes also covers non-Latin scripts
_RETAINED_DAY_COUNT = 7


class Budget(Document):
    """Tokens spent, or reserved for calls in progress. A killed call stays charged, as it may have been billed."""

    tokens: dict[date, int] = Field(default_factory=dict, description="By local day.")


class Cost(Record):
    """One model call, or one isolated run of the agent. Each retry has its own record."""

    ts: Time
    program: str
    purpose: str
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = Field(False, description="The backend reported no usage, so tokens were estimated from the text.")
    usd: float | None = Field(None, description="Null where the price is unknown.")
    seconds: float = 0
    failure: str = Field("", description="Why the call gave no usable answer.")

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


BUDGET = StateFile(".clawback/model-budget.json", Budget)
COSTS = LogFile(".clawback/model-costs.jsonl", Cost)


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode("utf-8", "replace")) / _BYTES_PER_TOKEN)


def get_budget_date(ctx: Context) -> date:
    """Return the current date in the system's time zone."""
    return Schedule().get_local_date(ctx.now)


def get_budget_renewal_time(ctx: Context) -> datetime:
    return Schedule().combine_local_time(get_budget_date(ctx) + timedelta(days=1), time(0))


def get_remaining_tokens(ctx: Context) -> int:
    used_tokens = BUDGET.read_state(ctx).tokens.get(get_budget_date(ctx), 0)
    return max(0, load_config(ctx).model.daily_tokens - used_tokens)


def require_tokens(ctx: Context, token_count: int) -> None:
    """Raise BudgetExhaustedError if `token_count` exceeds the remaining daily budget."""
    remaining_tokens, daily_limit = get_remaining_tokens(ctx), load_config(ctx).model.daily_tokens
    if token_count > remaining_tokens:
        hint_prefix = "Raise" if token_count > daily_limit else "Processing resumes tomorrow, or raise"
        raise BudgetExhaustedError(
            f"Today's model budget has {remaining_tokens:,} of {daily_limit:,} tokens left, and the next call "
            f"needs about {token_count:,}. {hint_prefix} model.dailyTokens in {ctx.config_path}."
        )


def reserve_tokens(ctx: Context, token_count: int) -> date:
    """Check and charge `token_count` under one lock, so that concurrent calls respect the limit. Return the date."""
    with BUDGET.edit_state(ctx) as budget:
        require_tokens(ctx, token_count)
        _add_tokens(budget, budget_date := get_budget_date(ctx), token_count)
    return budget_date


def charge_tokens(ctx: Context, day: date, token_count: int) -> None:
    """Charge `token_count` regardless of the limit. A negative count releases part of a reservation."""
    with BUDGET.edit_state(ctx) as budget:
        _add_tokens(budget, day, token_count)


def _add_tokens(budget: Budget, budget_date: date, token_count: int) -> None:
    total_tokens = max(0, budget.tokens.pop(budget_date, 0) + token_count)
    budget.tokens = dict([*budget.tokens.items(), (budget_date, total_tokens)][-_RETAINED_DAY_COUNT:])


def build_cost(ctx: Context, purpose: str, usage: Usage | None, prompt: str, answer: str) -> Cost:
    """Return a `Cost` from `usage`, or estimated from `prompt` and `answer` if `usage` is None."""
    token_usage = usage or Usage(estimate_tokens(prompt), estimate_tokens(answer))
    return Cost(
        ts=ctx.now,
        program=ctx.program,
        purpose=purpose,
        input_tokens=token_usage.input_tokens,
        output_tokens=token_usage.output_tokens,
        estimated=usage is None,
        usd=token_usage.cost_usd,
    )


def record_usage(ctx: Context, usage: Usage | None, *, purpose: str, prompt: str = "", answer: str = "") -> Cost:
    """Charge and log the cost of an isolated run of the agent."""
    cost = build_cost(ctx, purpose, usage, prompt, answer)
    charge_tokens(ctx, get_budget_date(ctx), cost.tokens)
    COSTS.append_records(ctx, cost, sync=False)
    return cost


@dataclass(frozen=True)
class CostSummary:
    costs: tuple[Cost, ...] = ()

    @property
    def call_count(self) -> int:
        return len(self.costs)

    @property
    def failure_count(self) -> int:
        return sum(bool(cost.failure) for cost in self.costs)

    @property
    def tokens(self) -> int:
        return sum(cost.tokens for cost in self.costs)

    @property
    def usd(self) -> float | None:
        """The sum of the known prices, or None if none is known."""
        prices = [cost.usd for cost in self.costs if cost.usd is not None]
        return sum(prices) if prices else None

    @property
    def unpriced_count(self) -> int:
        return sum(cost.usd is None and cost.tokens > 0 for cost in self.costs)

    @property
    def is_estimated(self) -> bool:
        return any(cost.estimated for cost in self.costs)

    def group_by_program(self) -> dict[str, CostSummary]:
        """Return a summary for each program, in descending order of tokens."""
        costs_by_program = defaultdict(list)
        for cost in self.costs:
            costs_by_program[cost.program].append(cost)
        summaries = ((program, CostSummary(tuple(costs))) for program, costs in sorted(costs_by_program.items()))
        return dict(sorted(summaries, key=lambda item: -item[1].tokens))


def summarize_costs(
    ctx: Context, *, since: datetime | None = None, until: datetime | None = None, program: str | None = None
) -> CostSummary:
    """Summarize the cost records from `since` to `until`, both inclusive, in chronological order."""
    return CostSummary(
        tuple(
            cost
            for cost in COSTS.read_records(ctx, archived=True)
            if (since or cost.ts) <= cost.ts <= (until or cost.ts) and program in (None, cost.program)
        )
    )


def start_cost_meter(ctx: Context) -> Callable[[], CostSummary]:
    """Return a function that summarizes the subsequent model calls of `ctx.program`."""
    get_summary = partial(summarize_costs, ctx, since=ctx.now, program=ctx.program)
    initial_count = get_summary().call_count  # With `--now`, another run's calls can have the same timestamp.
    return lambda: CostSummary(get_summary().costs[initial_count:])
