"""The state that an agent's controller shares with its pane driver."""

from collections.abc import Container
from typing import NamedTuple

from teamlog.domain.state.agents import Agent, Pane
from teamlog.domain.state.messages import Inbox
from teamlog.infra.coordinator.controllers.agents.screen_monitor import ScreenMonitor
from teamlog.infra.coordinator.controllers.agents.transcript_monitor import TranscriptMonitor
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.prompt_mailbox import PromptMailbox
from teamlog.infra.workspace import Workspace


class LaunchMonitors(NamedTuple):
    """The in-memory state of one launch."""

    transcript: TranscriptMonitor
    screen: ScreenMonitor


class AgentContext:
    """Gives access to one agent's current state, and holds the monitors of its launches."""

    def __init__(
        self, agent_id: str, writer: EventWriter, workspace: Workspace, relay_tokens: Container[str]
    ) -> None:
        """`relay_tokens` is a live view of the launch tokens of the connected relays."""
        self.agent_id = agent_id
        self.writer = writer
        self.workspace = workspace
        self._relay_tokens = relay_tokens
        self._monitors: dict[str, LaunchMonitors] = {}  # by launch id

    @property
    def agent(self) -> Agent:
        """Do not keep the result across an await: a failed commit replaces the state."""
        return self.writer.team.get_agent(self.agent_id)

    @property
    def inbox(self) -> Inbox:
        """Do not keep the result across an await: a failed commit replaces the state."""
        return self.writer.team.inboxes[self.agent_id]

    def is_relay_connected(self, launch_id: str) -> bool:
        return self.workspace.get_token(launch_id) in self._relay_tokens

    def get_mailbox(self, pane: Pane) -> PromptMailbox:
        return PromptMailbox(self.workspace.get_launch_directory(pane.launch_id))

    def get_monitors(self, launch_id: str) -> LaunchMonitors:
        """Return the monitors of `launch_id`, creating them on first use."""
        if launch_id not in self._monitors:
            transcript_monitor = TranscriptMonitor(self.workspace.get_launch_directory(launch_id))
            self._monitors[launch_id] = LaunchMonitors(
                transcript=transcript_monitor, screen=ScreenMonitor(transcript_monitor)
            )
        return self._monitors[launch_id]

    def remove_monitors(self, launch_id: str) -> None:
        del self._monitors[launch_id]
