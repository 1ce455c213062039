"""Commands that add, remove and query a team's hosts."""

from teamlog.domain.commands.base import Command


class JoinHost(Command, wire_name="join"):
    """Add this host to a team whose log is on PostgreSQL."""

    environment: dict[str, str]
    name: str | None = None
    consent: bool = False


class RemoveHost(Command, wire_name="hosts-remove"):
    """Remove `host` and its agents from the team."""

    host: str


class QueryRemoteHost(Command, wire_name="errand"):
    """Run a remote query on `host`."""

    host: str
    request: dict[str, object]
