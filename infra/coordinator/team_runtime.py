"""One team in the coordinator: its event writer, its tmux session and its controllers."""

import asyncio
from collections.abc import Container, Sequence
from typing import Any

from teamlog.domain import hosts
from teamlog.domain.agents import stopping
from teamlog.domain.events.base import Event
from teamlog.domain.json_types import JsonObject
from teamlog.domain.state.agents import LEADER
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.coordinator.controllers.agents.controller import AgentController
from teamlog.infra.coordinator.controllers.agents.leader_pane import LeaderPaneDriver
from teamlog.infra.coordinator.controllers.agents.pane_discovery import PaneFinder
from teamlog.infra.coordinator.controllers.agents.worker_pane import WorkerPaneDriver
from teamlog.infra.coordinator.controllers.agents.worktree_manager import WorktreeManager
from teamlog.infra.coordinator.controllers.alerts import AlertController
from teamlog.infra.coordinator.controllers.base import Controller
from teamlog.infra.coordinator.controllers.checks import CheckController
from teamlog.infra.coordinator.controllers.event_groups import (
    PLACEMENT_EVENTS,
    WORK_ENDED_EVENTS,
    find_affected_agent_id,
)
from teamlog.infra.coordinator.controllers.hosts import HostController
from teamlog.infra.coordinator.controllers.merges import MergeController
from teamlog.infra.coordinator.controllers.plans import PlanController
from teamlog.infra.coordinator.controllers.routes import RouteTimeoutController
from teamlog.infra.coordinator.controllers.schedules import ScheduleController
from teamlog.infra.coordinator.environments import Environments
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.workspace_git import WorkspaceGit
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.tmux.session import TmuxSession
from teamlog.infra.workspace import Workspace


class TeamRuntime:
    """Owns a team's controllers, and passes each commit to those that it affects.

    There is one `AgentController` for each agent on this host.
    """

    def __init__(
        self,
        workspace: Workspace,
        repository: TeamRepository,
        team_id: str,
        relay_tokens: Container[str],
        host_controller: HostController,
    ) -> None:
        """`relay_tokens` is a live view of the launch tokens of the connected relays."""
        self._workspace = workspace
        self._repository = repository
        self._relay_tokens = relay_tokens
        self._host_controller = host_controller
        self.writer = EventWriter(repository, team_id, self.on_stored)
        self.pane_finder = PaneFinder(workspace, team_id)
        self.environments = Environments(workspace.get_tmux_socket_path(team_id))
        self.workspace_git = WorkspaceGit(workspace, self.writer, self.environments)
        self._team_controllers: tuple[Controller, ...] = (
            RouteTimeoutController(self.writer, host_controller.is_primary),
            PlanController(self.writer, host_controller.is_primary, self.query_host),
            ScheduleController(
                self.writer, workspace, self.environments, host_controller.is_primary
            ),
            CheckController(self.writer, self.workspace_git),
            MergeController(self.writer, self.workspace_git),
            AlertController(self.writer, self.workspace_git),
        )
        self._leader_controller: AgentController | None = None
        self.worker_controllers: dict[str, AgentController] = {}  # by agent id
        self._tmux_session: TmuxSession | None = None
        self._teardown_task: asyncio.Task[None] | None = None
        self._is_stopped = False
        self._handle_reload()

    @property
    def agent_controllers(self) -> list[AgentController]:
        """The controllers of the agents on this host, the leader's first."""
        if self._leader_controller:
            return [self._leader_controller, *self.worker_controllers.values()]
        return list(self.worker_controllers.values())

    @property
    def is_active(self) -> bool:
        """Whether the team is running, or a worker on a reachable host may still have a pane."""
        team = self.writer.team
        reachable_agents = (
            agent for agent in team.agents.values() if not team.is_agent_unreachable(agent)
        )
        return team.running or any(
            agent.pane or agent.process.pending_launch_ids for agent in reachable_agents
        )

    @property
    def is_shared(self) -> bool:
        """Whether other hosts can ask this one to start an agent, even if the team is stopped."""
        if not self._host_controller.has_peer_channel:
            return False
        this_host = self.writer.host_name
        return bool(this_host) and any(host != this_host for host in self.writer.team.hosts)

    @property
    def needs_coordinator(self) -> bool:
        """Whether this team keeps the coordinator from exiting."""
        team = self.writer.team
        if self.writer.host_name is None:
            return bool(self._teardown_task and not self._teardown_task.done())
        if self.is_shared or self.is_active:
            return True
        if not team.leader.launch:
            return False
        inbox = team.inboxes[LEADER]
        return bool(
            inbox.waiting
            or inbox.has_unconfirmed_messages()
            or team.leader.is_working
            or team.approvals
        )

    def get_tmux_session(self) -> TmuxSession:
        """Return the team's tmux session. It is replaced if the configured name has changed."""
        team = self.writer.team
        session_name = team.config.session_name
        if not self._tmux_session or self._tmux_session.name != session_name:
            if self._tmux_session:
                self._tmux_session.control_client.close()
            self._tmux_session = TmuxSession(
                self._workspace,
                team_id=team.id,
                name=session_name,
                on_pane_changed=self._handle_pane_change,
            )
        return self._tmux_session

    async def save_environments(self) -> None:
        """Save the agents' environments in the team's tmux server."""
        if self.writer.team.hosts:  # this host may have no agent, and so no server, yet
            await self.get_tmux_session().ensure_server()
        await self.environments.save_to_tmux()

    async def query_host(self, host: str, request: JsonObject) -> Any:
        """Run a remote query on `host`, or here if that is "". No reply yields an error reply.

        The type of the reply depends on `request`, so the caller annotates it.
        """
        team = self.writer.team
        host_key = team.hosts[host].workspace_key if host else self._workspace.key
        reply = await self._host_controller.run_remote_query(host_key, {**request, "team": team.id})
        return reply or hosts.create_unreachable_error(host).to_reply()

    def has_recorded_all_exits(self) -> bool:
        """Return whether the exit of every worker process on this host has been recorded."""
        return not any(
            controller.has_unrecorded_exit() for controller in self.worker_controllers.values()
        )

    async def wait_for_teardown(self) -> None:
        """If this host has been removed from the team, wait until its agents are terminated."""
        # A removal that is only staged has not started the teardown.
        await self.writer.store_events()
        if self._teardown_task:
            await asyncio.shield(self._teardown_task)

    def wake_agent(self, agent_id: str) -> None:
        """Wake the controller of the agent `agent_id`, if that agent is on this host."""
        controller = (
            self._leader_controller if agent_id == LEADER else self.worker_controllers.get(agent_id)
        )
        if controller:
            controller.wake()

    def on_stored(self, events: Sequence[Event] | None) -> None:
        """Notify the controllers of a commit's `events`, or with None of a reload of the state."""
        if self._is_stopped:
            return
        if events is None:
            self._handle_reload()
        else:
            self._handle_events(events)

    def _handle_reload(self) -> None:
        for controller in self._team_controllers:
            controller.on_reload()
        self._update_agent_controllers()
        if self.writer.team.hosts:
            self._host_controller.on_reload()
        for controller in self.agent_controllers:
            controller.on_reload()

    def _handle_events(self, events: Sequence[Event]) -> None:
        for controller in self._team_controllers:
            controller.on_events(events)
        if any(isinstance(event, PLACEMENT_EVENTS) for event in events):
            self._update_agent_controllers()
        if self.writer.team.hosts:
            self._host_controller.on_events(events)
        self._wake_affected_agents(events)

    def _wake_affected_agents(self, events: Sequence[Event]) -> None:
        team = self.writer.team
        if any(isinstance(event, AgentController.event_types) for event in events):
            for controller in self.agent_controllers:
                controller.wake()
        for event in events:
            if agent_id := find_affected_agent_id(event):
                self.wake_agent(agent_id)
        # Those to suspend because `max_panes` is exceeded.
        for agent in stopping.select_agents_to_suspend(team):
            self.wake_agent(agent.id)
        if any(isinstance(event, WORK_ENDED_EVENTS) for event in events):
            for agent in team.agents.values():
                if agent.spawn.reserved_by:
                    self.wake_agent(agent.id)

    def _update_agent_controllers(self) -> None:
        """Start a controller for each agent on this host, and stop the others, even in mid-run."""
        writer = self.writer
        team = writer.team
        local_ids = [agent.id for agent in team.agents.values() if writer.is_local_agent(agent)]
        departed_ids = self.worker_controllers.keys() - local_ids
        for agent_id in sorted(departed_ids):
            self.worker_controllers.pop(agent_id).stop()
        for agent_id in local_ids:
            if agent_id not in self.worker_controllers:
                context = self._create_agent_context(agent_id)
                worktree_manager = WorktreeManager(context, self.workspace_git)
                driver = WorkerPaneDriver(
                    context, self.get_tmux_session, self.environments, worktree_manager
                )
                self.worker_controllers[agent_id] = AgentController(driver)
        is_leader_local = writer.is_local_agent(team.leader)
        if is_leader_local and not self._leader_controller:
            context = self._create_agent_context(LEADER)
            self._leader_controller = AgentController(LeaderPaneDriver(context))
        elif not is_leader_local and self._leader_controller:
            self._leader_controller.stop()
            self._leader_controller = None
        if writer.host_name is not None:
            self._teardown_task = None
        elif team.settings and not self._teardown_task:
            # This host may have been removed from the team while it was disconnected.
            self._teardown_task = asyncio.create_task(self._tear_down_agents())

    def _create_agent_context(self, agent_id: str) -> AgentContext:
        return AgentContext(agent_id, self.writer, self._workspace, self._relay_tokens)

    async def _tear_down_agents(self) -> None:
        # The files are deleted first, so that a pane that is still being opened runs nothing.
        launch_files.delete_stale_launch_files(self._workspace, self._repository)
        await self.get_tmux_session().close_all_launches()

    def _handle_pane_change(self, pane_id: str | None) -> None:
        """A `pane_id` of None means that any pane may have changed."""
        for controller in self.worker_controllers.values():
            if pane_id is None:
                controller.wake()
                continue
            pane = controller.agent.pane
            if pane and pane.id == pane_id:
                controller.on_output(pane)

    def stop_controllers(self) -> None:
        """Stop every controller.

        An interrupted effect is later resolved from the pane's options, as after a crash.
        """
        self._is_stopped = True
        for controller in (*self.agent_controllers, *self._team_controllers):
            controller.stop()
        if self._tmux_session:
            self._tmux_session.control_client.close()
