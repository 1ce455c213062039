"""Invariants of hosts: each acts only on its own panes, and stores observations only of those."""

from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentBusy,
    AgentDied,
    AgentIdle,
    LaunchRequested,
)
from teamlog.domain.events.leadership import LeaderBinding
from teamlog.domain.events.messages import MessagePasteStarted

_PANE_EVENTS = (AgentIdle, AgentBusy, AgentBlocked, AgentDied, MessagePasteStarted)


class HostChecker:
    def __init__(self, require):
        self._require = require
        self._host_by_launch_id = {}
        self._leader_panes = set()  # the host and the pane id of each leader that was ever bound

    def check_event(self, team, event, host):
        """`team` is the state before `event`, which `host` has stored."""
        if isinstance(event, LaunchRequested):
            self._host_by_launch_id[event.birth] = host
        elif isinstance(event, LeaderBinding):
            pane_host = self._host_by_launch_id.setdefault(event.seat["birth"], host)
            self._leader_panes.add((pane_host, event.seat["pane_id"]))
        elif isinstance(event, _PANE_EVENTS):
            agent_id = event.recipient if isinstance(event, MessagePasteStarted) else event.agent_id
            if pane := team.get_agent(agent_id).pane:
                pane_host = self._host_by_launch_id[pane.launch_id]
                self._require(
                    pane_host is host, f"{host.name} stored an event of a pane on {pane_host.name}"
                )

    def check_launch(self, host, launch_id):
        self._require(
            self._host_by_launch_id.get(launch_id) is host,
            f"{host.name} opened a pane for a launch that it did not request",
        )

    def check_user_pane_access(self, host, pane):
        """Called when `host` sends keys to, or sets an option on, one of the operator's panes."""
        self._require(
            (host, pane.id) in self._leader_panes,
            f"{host.name} modified {pane.id}, in which no leader was ever bound",
        )
