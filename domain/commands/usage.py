"""The command that raises a token budget."""

from teamlog.domain.commands.base import Command


class RaiseBudget(Command, wire_name="budget-raise"):
    """Raise a token budget to `limit`."""

    limit: int
    name: str | None = None  # an agent or a job; None: the team
