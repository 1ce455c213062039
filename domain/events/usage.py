"""Events of token usage and of token budgets."""

from typing import Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event

BudgetKind = Literal["team", "agent", "job"]


class UsageRecorded(Event, wire_name="usage.recorded"):
    """An agent's responses from one model used these tokens. `input` includes `cache_written`."""

    agent_id: str
    route_id: str | None
    job_id: str | None  # set only if a token budget applies to the job
    model: str | None
    at: str  # the time of the last response
    day_ends_at: str  # the first local midnight after `at`
    input: int
    cached: int
    cache_written: int
    output: int
    response_count: int
    # By response id. A response that grows after it was recorded is repeated, with a "+" appended.
    output_by_response: dict[str, int]
    transcript: str
    offset: int  # `transcript` has been read up to this byte
    context_tokens: int | None
    context_window: int | None

    @property
    def total_tokens(self) -> int:
        return self.input + self.cached + self.output

    def list_lookup_keys(self) -> tuple[str, ...]:
        return tuple(f"{key_prefixes.RESPONSE}{key}" for key in self.output_by_response)


class BudgetEvent(Event):
    """Base class of the events of one token budget."""

    kind: BudgetKind
    name: str  # the id of the team, the agent or the job
    limit: int


class BudgetReached(BudgetEvent, wire_name="budget.reached"):
    """The tokens that were spent reached 80 or 100 percent of a budget."""

    percent: int
    spent: int


class BudgetRaised(BudgetEvent, wire_name="budget.raised"):
    """The operator raised a budget: a job's for good, and a daily one until `until`."""

    until: str | None
