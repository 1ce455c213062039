"""Identifies and authorizes the sender of a command."""

from contextlib import suppress
from typing import NamedTuple

from teamlog.domain import authorization
from teamlog.domain.errors import AuthorizationError, TeamlogError
from teamlog.domain.leadership.identity import get_caller_pane
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.infra.coordinator.requests import CommandRequest, Peer
from teamlog.infra.coordinator.team_runtime import TeamRuntime
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.processes import identity, tree
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.tmux.server import TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import resolve_socket_path
from teamlog.infra.workspace import parse_launcher_pid


class _Worker(NamedTuple):
    """A worker's address in the workspace."""

    team_id: str
    agent_id: str


class CallerResolver:
    """Maps a client's process ancestry, token and tmux pane to its role in a team."""

    def __init__(self, runtime: WorkspaceRuntime) -> None:
        self._runtime = runtime

    def create_request(self, peer: Peer, command_id: str) -> CommandRequest:
        """Describe the command that `peer` sent as `command_id`.

        Raises `AuthorizationError` if the token is stale, or if a worker names another team.
        """
        launch_id = self._runtime.parse_launch_id(peer.token)
        worker = self._find_worker(peer.ancestor_pids, launch_id)
        if (
            worker
            and peer.team
            and self._runtime.repository.select_stream(peer.team).id != worker.team_id
        ):
            raise AuthorizationError(
                reason="other_team",
                message=f"{worker.agent_id} belongs to team {worker.team_id}.",
                action="Leave out --team.",
            )
        return CommandRequest(
            command_id=peer.relay_id + command_id,
            client_wait=peer.waits[command_id],
            team=worker.team_id if worker else peer.team,
            worker_id=worker.agent_id if worker else None,
            is_from_launched_leader=parse_launcher_pid(launch_id) in peer.ancestor_pids,
            ancestor_pids=peer.ancestor_pids,
            caller_environment=peer.caller_environment,
            is_from_agent=bool(peer.token or peer.relay_id),
        )

    def get_rights(self, peer: Peer) -> set[str]:
        """Return the rights that determine which MCP tools are listed for `peer`."""
        launch_id = self._runtime.parse_launch_id(peer.token)
        try:
            worker = self._find_worker(peer.ancestor_pids, launch_id)
        except TeamlogError:
            return set()
        if not worker:
            return {"lead", "peers"}
        team = self._runtime.team_runtimes[worker.team_id].writer.team
        return {"peers"} if team.config.worker_to_worker else set()

    async def identify_caller(self, team_runtime: TeamRuntime, request: CommandRequest) -> str:
        """Return a worker's id, `LEADER`, `OPERATOR`, or a role that `authorization` rejects.

        The result is valid for the state at the time of the return.
        """
        writer = team_runtime.writer
        if caller := request.worker_id or self._find_leader_role(writer.team, request):
            return caller
        pane_id, _ = get_caller_pane(request.caller_environment)
        is_other_leader = request.is_from_launched_leader
        if pane_id and writer.team.lease.owner and not is_other_leader:
            with suppress(TmuxUnreachableError):
                pane = await team_runtime.pane_finder.find_pane(
                    resolve_socket_path(request.caller_environment), pane_id
                )
                is_other_leader = bool(pane and pane.leader_pane and pane.is_in_workspace)
        if caller := self._find_leader_role(writer.team, request):  # the lease may have changed
            return caller
        return authorization.OTHER_LEADER if is_other_leader else OPERATOR

    async def require_operator(
        self, team_runtime: TeamRuntime, request: CommandRequest, operation: str
    ) -> None:
        """Raise `AuthorizationError` if an agent sent `request`, even one of no or another team."""
        if (
            request.is_from_agent
            or _has_agent_cli(request.ancestor_pids)
            or await self.identify_caller(team_runtime, request) != OPERATOR
        ):
            raise AuthorizationError(
                reason="people_only",
                message=f"Only a person may {operation}, and this comes from an agent.",
                action="The person can run it in a terminal of their own.",
            )

    def require_current_launch(self, team: Team, request: CommandRequest) -> None:
        """Raise `AuthorizationError` if `request` is from a worker that has since been stopped."""
        if request.worker_id and not team.agents[request.worker_id].launch:
            raise _create_stale_token_error()

    def _find_worker(self, ancestor_pids: list[int], launch_id: str) -> _Worker | None:
        """Find the worker by its pane's process, or else by `launch_id`.

        Raises `AuthorizationError` if `launch_id` is of a worker's launch that has ended.
        """
        workers_by_pid: dict[int, _Worker] = {}
        workers_by_launch_id: dict[str, _Worker] = {}
        for team_id, team_runtime in self._runtime.team_runtimes.items():
            for controller in team_runtime.worker_controllers.values():
                agent = controller.agent
                if not agent.launch:
                    continue
                worker = _Worker(team_id=team_id, agent_id=agent.id)
                workers_by_launch_id[agent.launch.birth] = worker
                if agent.pane and agent.is_running:
                    workers_by_pid[agent.pane.pid] = worker
        for pid in ancestor_pids:
            if pid in workers_by_pid:
                return workers_by_pid[pid]
        if launch_id in workers_by_launch_id:
            return workers_by_launch_id[launch_id]
        # Only a leader's token names a launcher.
        if launch_id and not parse_launcher_pid(launch_id):
            raise _create_stale_token_error()
        return None

    def _find_leader_role(self, team: Team, request: CommandRequest) -> str | None:
        """Return the caller's role if its pane is the leader's or a former leader's.

        The pane that the caller runs in takes precedence over the one that its environment names.
        """
        lease = team.lease
        panes = [pane for pane in (lease.leader_pane, *lease.former_panes) if pane]
        if team.hosts:
            panes = [pane for pane in panes if pane.workspace_key == self._runtime.workspace.key]
        if not panes:
            return None
        matches = [
            pane for pane in panes if identity.parse_pid(pane.pane_process) in request.ancestor_pids
        ]
        if not matches:
            tmux_socket = resolve_socket_path(request.caller_environment)
            pane_id, _ = get_caller_pane(request.caller_environment)
            matches = [
                pane for pane in panes if pane.socket == tmux_socket and pane.pane_id == pane_id
            ]
        processes = [
            pane.pane_process for pane in matches if identity.is_running(pane.pane_process)
        ]
        return authorization.identify_leader_caller(lease, processes)


def _has_agent_cli(pids: list[int]) -> bool:
    """Return whether one of `pids` runs the CLI of any provider."""
    for pid in pids:
        arguments = tree.read_argv(pid)
        if any(provider.matches_command_line(arguments) for provider in PROVIDERS.values()):
            return True
    return False


def _create_stale_token_error() -> AuthorizationError:
    return AuthorizationError(
        reason="stale_token",
        message="This process belongs to an agent that has since been stopped or restarted.",
        action="If you are the operator, run it again without TEAMLOG_TOKEN in the environment.",
    )
