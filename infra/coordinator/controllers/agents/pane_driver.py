"""The interface between `AgentController` and one kind of pane."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from teamlog.domain.agents import handoffs
from teamlog.domain.approvals import requests
from teamlog.domain.delivery.rendering import render_exact_message
from teamlog.domain.events.agents import AgentDied, AgentStopped
from teamlog.domain.events.messages import MessageAccepted, TransportName
from teamlog.domain.observations import Screen, TurnResult
from teamlog.domain.state.agents import Pane
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.base import Provider
from teamlog.infra.tmux.panes import Capture
from teamlog.infra.tmux.server import TmuxClient

SLOW_POLL_INTERVAL_S = 1.0


class PaneDriver(ABC):
    """Acquires, captures and releases an agent's pane, and decides how often it is polled.

    The implementations are `WorkerPaneDriver` and `LeaderPaneDriver`.
    """

    def __init__(self, context: AgentContext) -> None:
        self.context = context

    # The pane's lifecycle.

    @abstractmethod
    async def acquire_pane(self, launch_id: str) -> None:
        """Obtain the pane of `launch_id`, and store the outcome."""

    @abstractmethod
    async def release_pane(self, pane: Pane) -> bool:
        """Stop using `pane` permanently. Return whether its processes have exited."""

    @abstractmethod
    async def reconcile_without_pane(self) -> float | None:
        """Do what is due while the agent is not running. Return the delay until the next run."""

    async def request_launch(self) -> float:
        """Prepare the launch of a worker that is suspended or has a start request.

        Return the delay until the next run.
        """
        raise NotImplementedError

    async def update_worktree(self, route_id: str) -> None:
        """Give the agent's worktree the commits that a task starts from. Workers only."""
        raise NotImplementedError

    async def abandon_launch(self, launch_id: str) -> None:
        """Clean up a superseded launch, which may have a pane. Workers only."""
        raise NotImplementedError

    async def retry_failed_launch(self, pane: Pane, end_event: AgentStopped | AgentDied) -> bool:
        """Return True if another launch was requested, in which case `end_event` is not stored."""
        return False

    async def has_crashed(self, pane: Pane) -> bool:
        """Return whether the process of `pane` has failed, and its conversation can be resumed."""
        return False

    # The pane's process.

    @property
    def provider(self) -> Provider:
        """The provider of the running process, which an edit of the role file does not change."""
        session = self.context.agent.session
        assert session
        return PROVIDERS[session.provider]

    @abstractmethod
    def is_process_running(self, pane: Pane) -> bool:
        """Return whether the process of `pane` is known to be running."""

    @abstractmethod
    def has_process_exited(self, pane: Pane) -> bool:
        """Return whether the process of `pane` is known to have exited."""

    @abstractmethod
    def find_cli_pid(self, pane: Pane) -> int | None:
        """Return the pid of the CLI, if that process can be inspected for its session."""

    def get_cli_or_pane_pid(self, pane: Pane) -> int:
        return self.find_cli_pid(pane) or pane.pid

    @abstractmethod
    def is_listening(self, pane: Pane) -> bool:
        """Return whether the CLI is known to read its input."""

    def has_lost_relay(self, pane: Pane) -> bool:
        """Return whether the CLI's relay has exited and was not replaced in time."""
        return False

    # The pane's tmux server and screen.

    @abstractmethod
    def get_tmux_client(self, pane: Pane) -> TmuxClient:
        """Return a client of the server that hosts `pane`."""

    async def is_server_lost(self) -> bool:
        """Return whether the team's own tmux server is gone."""
        return False

    @abstractmethod
    async def capture_pane(self, pane: Pane) -> Capture:
        """Raises `PaneNotFoundError` or `TmuxUnreachableError` if `pane` cannot be captured."""

    @abstractmethod
    def find_messages_on_screen(
        self, pane: Pane, capture: Capture, screen: Screen
    ) -> frozenset[str]:
        """Return the ids of the messages that the screen proves, if no better evidence exists."""

    def get_unfinished_turn(self, pane: Pane) -> TurnResult:
        """Return the result that the open turn would have if it ended now."""
        return self.context.get_monitors(pane.launch_id).transcript.turns.build_open_turn_result(
            "final"
        )

    # Polling.

    @abstractmethod
    async def finish_observation(
        self, pane: Pane, capture: Capture, screen: Screen
    ) -> float | None:
        """Called after an observation is stored. Return the delay until the next, if one is due."""

    def get_output_delay_s(self, pane: Pane) -> float:
        """Return how long after tmux reports output from `pane` it is to be observed."""
        return 0

    def reset_backoff(self) -> None:  # noqa: B027
        """Called whenever the controller is woken without a delay."""

    def _is_approval_changing(self, screen: Screen) -> bool:
        """Return whether a permission request is about to be logged, answered or closed."""
        approvals = requests.list_agent_approvals(self.context.writer.team, self.context.agent_id)
        if not approvals:
            return screen.permission_dialog is not None
        return screen.kind != "dialog" or any(approval.choice for approval in approvals)

    # The text to paste.

    def render_paste(self, pane: Pane) -> str:
        """Return the text of the paste in progress, or "" if there is none."""
        messages = self.context.inbox.list_pasting_messages()
        if not messages:
            return ""
        positions_and_notes = [(message.accepted_position, message.note) for message in messages]
        return self.render_messages(pane, positions_and_notes, messages[0].transport)

    def render_messages(
        self,
        pane: Pane,
        positions_and_notes: Iterable[tuple[int, str | None]],
        transport: TransportName,
    ) -> str:
        """Return the text of a batch, given each message's `MessageAccepted` position and note."""
        blocks = []
        for position, note in positions_and_notes:
            message = self.context.writer.stream.get_event(position, MessageAccepted)
            if transport == "paste":
                blocks.append(self._render_message(pane, message, note))
            else:
                blocks.append(render_exact_message(message, note))
        return "\n\n".join(blocks)

    def _render_message(self, pane: Pane, message: MessageAccepted, note: str | None) -> str:
        if message.kind == "clear":
            return handoffs.CLEAR_COMMAND
        return self.provider.render_message(message, note, batch_size=len(pane.prompt_parts) or 1)
