"""State records of hosts."""

from teamlog.domain.records import mutable


@mutable
class Host:
    """A machine that runs agents for the team."""

    name: str
    workspace_key: str  # the key of its workspace
    directory: str
    directory_id: str
    trusted: bool
    reachable: bool = True
    since: str = ""  # when it joined, or `reachable` last changed
