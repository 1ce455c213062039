"""Views of a team's hosts."""

from typing import TypedDict

from teamlog.domain.state.teams import Team


class HostView(TypedDict):
    name: str
    status: str
    since: str
    folder: str
    agents: list[str]


def build_host_views(team: Team) -> list[HostView]:
    """Return the JSON view of each host, with the names of the agents on it."""
    agents = team.list_members()
    if team.leader.launch:
        agents = [team.leader, *agents]
    return [
        {
            "name": host.name,
            "status": "reachable" if host.reachable else "unreachable",
            "since": host.since,
            "folder": host.directory,
            "agents": [agent.id for agent in agents if team.get_agent_host(agent) == host.name],
        }
        for host in team.hosts.values()
    ]
