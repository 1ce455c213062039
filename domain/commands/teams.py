"""Commands that start, stop and inspect a team."""

from teamlog.domain.commands.base import Command


class QuickStart(Command, wire_name="quick-start"):
    """Create or update the team from the files in `team_dir`, and start its agents."""

    team_dir: str
    environment: dict[str, str]
    name: str | None = None
    consent: bool | None = None  # None: the operator has not been asked
    fresh: bool = False
    timeout_s: float = 60


class LaunchCommand(Command):
    """The arguments of a command that launches agents and waits until they are ready."""

    environment: dict[str, str] | None = None  # None: the team's stored environment
    timeout_s: float = 60


class RestartTeam(LaunchCommand, wire_name="restart"):
    """Restart all agents of the team."""

    allow_fresh: bool = False


class ShutDownTeam(Command, wire_name="shutdown"):
    """Stop all agents of the team."""


class GetStatus(Command, wire_name="status"):
    """Return the status of the team, or of one `agent`."""

    agent: str | None = None
    brief: bool = False  # omit the parts that grow with the number of messages and routes
