"""The registry of a workspace's teams in a running coordinator."""

from contextlib import suppress

from teamlog.domain.errors import TeamlogError
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.controllers.agents.controller import AgentController
from teamlog.infra.coordinator.controllers.hosts import HostController
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.remote_queries import RemoteQueries
from teamlog.infra.coordinator.team_runtime import TeamRuntime
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.providers.transcript_events import TranscriptEvent
from teamlog.infra.workspace import Workspace


class WorkspaceRuntime:
    """Owns the repository and a `TeamRuntime` for each team, and follows other hosts' commits."""

    def __init__(self, workspace: Workspace) -> None:
        """Open the log and start every team's controllers. Raises `TeamlogError` on failure."""
        self.workspace = workspace
        self.repository = TeamRepository(workspace, writable=True)
        self.relay_tokens: list[str] = []  # the token of each connected relay
        self.team_runtimes: dict[str, TeamRuntime] = {}  # by team id
        self.host_controller = HostController(
            workspace,
            self._list_writers,
            self._on_remote_commit,
            self._on_peer_channel_change,
            RemoteQueries(workspace, self.repository).run_query,
        )
        for team_id in self.repository.streams:
            self.ensure_team_runtime(team_id)
        self.remove_stale_launch_files()

    def ensure_team_runtime(self, team_id: str) -> TeamRuntime:
        """Return the runtime of `team_id`, and create it if there is none."""
        if team_id not in self.team_runtimes:
            self.team_runtimes[team_id] = TeamRuntime(
                self.workspace, self.repository, team_id, self.relay_tokens, self.host_controller
            )
        return self.team_runtimes[team_id]

    def list_agent_controllers(self) -> list[AgentController]:
        return [
            controller
            for team_runtime in self.team_runtimes.values()
            for controller in team_runtime.agent_controllers
        ]

    def _list_writers(self) -> list[EventWriter]:
        return [team_runtime.writer for team_runtime in self.team_runtimes.values()]

    def remove_stale_launch_files(self) -> None:
        launch_files.delete_stale_launch_files(self.workspace, self.repository)

    def stop_controllers(self) -> None:
        self.host_controller.task.cancel()
        for team_runtime in self.team_runtimes.values():
            team_runtime.stop_controllers()

    # Other hosts

    def catch_up(self) -> None:
        """Apply other hosts' commits, and raise if the state is invalid.

        The notification of a commit can arrive after a command that depends on that commit.
        """
        if self.host_controller.has_peer_channel:
            for writer in self._list_writers():
                writer.catch_up()
        if self.repository.load_error:
            raise self.repository.load_error.with_traceback(None)

    def _on_remote_commit(self, team_id: str, version: int) -> None:
        # After a storage error the peer channel fails too, and its reconnection catches up.
        with suppress(TeamlogError):
            if not self.repository.load_error:
                self.ensure_team_runtime(team_id).writer.catch_up(version)

    def _on_peer_channel_change(self) -> None:
        """Reconcile all teams after a change of the peer channel, its hosts or the primary lock."""
        with suppress(TeamlogError):
            if self.host_controller.is_peer_channel_connected:
                self.catch_up()
                for team_id in self.repository.log.list_team_ids():
                    self.ensure_team_runtime(team_id)
        for team_runtime in self.team_runtimes.values():
            team_runtime.on_stored(None)
        self.host_controller.wake()

    # Relays and hooks

    def parse_launch_id(self, token: str) -> str:
        """Return the launch id in `token`, or "" if the token is not of this workspace."""
        workspace_key, _, launch_id = token.partition(":")
        return launch_id if workspace_key == self.workspace.key else ""

    def notify_agent_controller(
        self, token: str, hook_event: TranscriptEvent | None = None, delay_s: float = 0
    ) -> None:
        """Pass `hook_event` to the controller of `token`'s launch, and wake it after `delay_s`.

        Does nothing if that launch has ended.
        """
        launch_id = self.parse_launch_id(token)
        for controller in self.list_agent_controllers():
            launch = controller.agent.launch
            pane = controller.agent.pane
            if (launch and launch.birth == launch_id) or (pane and pane.launch_id == launch_id):
                if hook_event:
                    controller.get_transcript_monitor(launch_id).record_hook_event(hook_event)
                controller.wake(delay_s)
