"""State records of token usage."""

from dataclasses import field

from teamlog.domain.events.usage import BudgetRaised
from teamlog.domain.records import mutable


@mutable
class UsageCursor:
    """How far the usage in a transcript has been recorded."""

    transcript: str
    offset: int = 0
    route_id: str | None = None  # of the turn that precedes `offset`
    recorded_at: str | None = None
    context_tokens: int | None = None
    context_window: int | None = None


@mutable
class TeamUsage:
    """The totals of a team's `UsageRecorded` events, and the raises of its daily budgets."""

    tokens_by_agent: dict[str, int] = field(default_factory=dict)
    cursor_by_agent: dict[str, UsageCursor] = field(default_factory=dict)
    # Of the latest day with any usage. An agent's tokens include those of the agents it spawned.
    day_ends_at: str = ""
    day_tokens: int = 0
    day_tokens_by_agent: dict[str, int] = field(default_factory=dict)
    team_raise: BudgetRaised | None = None
    raise_by_agent: dict[str, BudgetRaised] = field(default_factory=dict)

    def get_cursor(self, agent_id: str, transcript: str) -> UsageCursor:
        """Return the agent's cursor if it is in `transcript`, or else one at its start."""
        cursor = self.cursor_by_agent.get(agent_id)
        if cursor and cursor.transcript == transcript:
            return cursor
        return UsageCursor(transcript=transcript)
