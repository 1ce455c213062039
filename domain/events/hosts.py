"""Events of hosts. A team whose log is on PostgreSQL can span several machines."""

from teamlog.domain.events.base import Event


class HostEvent(Event):
    """Base class of the events that concern one host."""

    name: str


class HostJoined(HostEvent, wire_name="host.joined"):
    """A host joined the team, and runs agents in the directory `folder`."""

    key: str  # the key of its workspace, by which a coordinator identifies its own host
    folder: str
    folder_id: str
    trusted: bool


class HostDisconnected(HostEvent, wire_name="host.lost"):
    """A host's coordinator disconnected from the database. Its agents' state is unknown."""


class HostReconnected(HostEvent, wire_name="host.reached"):
    """A host that was unreachable reconnected."""


class HostRemoved(HostEvent, wire_name="host.removed"):
    """A host was removed, and the sessions on it were discarded."""
