"""State records of teams."""

from dataclasses import field

from teamlog.domain.events.teams import TeamStarted, TeamTrusted
from teamlog.domain.records import mutable
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent, Turn
from teamlog.domain.state.approvals import Approval
from teamlog.domain.state.chat import Chat
from teamlog.domain.state.hosts import Host
from teamlog.domain.state.jobs import Work
from teamlog.domain.state.leadership import LeaderPane, Lease
from teamlog.domain.state.merges import MergeQueue
from teamlog.domain.state.messages import Inbox, Message
from teamlog.domain.state.notes import Note
from teamlog.domain.state.routes import Ledger
from teamlog.domain.state.usage import TeamUsage


def _create_leader() -> Agent:
    return Agent(
        id=LEADER, provider="", role=LEADER, model=None, defined_position=0, changed_position=0
    )


@mutable
class Team:
    """The complete in-memory state of a team: the fold of its first `version` events."""

    id: str
    version: int = 0
    running: bool = False
    settings: TeamStarted | None = None
    trust: TeamTrusted | None = None
    imported_position: int = 0  # of the latest `TeamImported`
    agents: dict[str, Agent] = field(default_factory=dict)  # the workers
    leader: Agent = field(default_factory=_create_leader)
    lease: Lease = field(default_factory=Lease)
    ledger: Ledger = field(default_factory=Ledger)
    inboxes: dict[str, Inbox] = field(default_factory=lambda: {LEADER: Inbox()})
    approvals: dict[str, Approval] = field(default_factory=dict)
    chat: Chat = field(default_factory=Chat)
    work: Work = field(default_factory=Work)
    merge_queue: MergeQueue = field(default_factory=MergeQueue)
    usage: TeamUsage = field(default_factory=TeamUsage)
    notes: dict[str, Note] = field(default_factory=dict)
    hosts: dict[str, Host] = field(default_factory=dict)  # if empty, the only host is ""
    host_directories: list[str] = field(default_factory=list)  # of all current and former hosts

    @property
    def config(self) -> TeamStarted:
        """The settings of a team that has been started."""
        assert self.settings, "the team has never been started"
        return self.settings

    def get_agent(self, name: str) -> Agent:
        """Return the leader or a worker, even a removed one. Raise `KeyError` if it is unknown."""
        return self.leader if name == LEADER else self.agents[name]

    def has_participant(self, name: str) -> bool:
        """Return whether `name` is the leader, the operator, or a worker that is not removed."""
        return name in (LEADER, OPERATOR) or (name in self.agents and not self.agents[name].removed)

    def find_turn(self, name: str) -> Turn | None:
        """Return the current turn of `name`, or None if it has none or is not an agent."""
        return self.get_agent(name).turn if name in self.inboxes else None

    def list_members(self) -> list[Agent]:
        """Return the workers that are not removed."""
        return [agent for agent in self.agents.values() if not agent.removed]

    def list_launched_agents(self) -> list[Agent]:
        """Return the workers that should have a running process."""
        return [agent for agent in self.agents.values() if agent.launch]

    def find_unsettled_message(
        self, message_id: str, likely_recipient: str = LEADER
    ) -> Message | None:
        """Search all inboxes for `message_id`, beginning with that of `likely_recipient`."""
        likely_inbox = self.inboxes.get(likely_recipient)
        if likely_inbox and (message := likely_inbox.find_message(message_id)):
            return message
        for inbox in self.inboxes.values():
            if message := inbox.find_message(message_id):
                return message
        return None

    def is_directory_trusted(self, workspace: str, directory_id: str) -> bool:
        """Return whether the operator has trusted the directory with this path and id."""
        directory = (workspace, directory_id)
        if self.trust and directory == (self.trust.workspace, self.trust.folder_id):
            return True
        return any(
            host.trusted and directory == (host.directory, host.directory_id)
            for host in self.hosts.values()
        )

    @property
    def default_host(self) -> str:
        """The name of the team's first host, or "" if it has no hosts."""
        return next(iter(self.hosts), "")

    def find_host_by_key(self, workspace_key: str) -> str | None:
        """Return the name of the host that has `workspace_key`, or None if no host has it.

        Return "" for any key if the team has no hosts.
        """
        if not self.hosts:
            return ""
        return next(
            (host.name for host in self.hosts.values() if host.workspace_key == workspace_key), None
        )

    def get_leader_pane_host(self, leader_pane: LeaderPane | None) -> str:
        """Return the name of the host of `leader_pane`, or `default_host` if that is unknown."""
        host_name = self.find_host_by_key(leader_pane.workspace_key) if leader_pane else None
        return host_name or self.default_host

    def get_agent_host(self, agent: Agent) -> str:
        """Return the only host that may act for `agent`.

        An agent moves to the host of its start request only after its last pane is closed.
        """
        if agent is self.leader:
            return self.get_leader_pane_host(
                agent.pane.leader_pane if agent.pane else self.lease.leader_pane
            )
        if agent.process.start_request and not agent.pane and not agent.process.pending_launch_ids:
            return agent.process.start_request.host
        return agent.host

    def is_host_reachable(self, host: str) -> bool:
        """Return whether `host` is reachable. The implicit host "" always is."""
        if host in self.hosts:
            return self.hosts[host].reachable
        return not host

    def is_agent_unreachable(self, agent: Agent) -> bool:
        """Return whether `agent`'s host is unreachable.

        If so, its state may be stale, and no other host can act for it.
        """
        return not self.is_host_reachable(self.get_agent_host(agent))
