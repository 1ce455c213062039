"""One coordinator process: the real `Server`, driven by method calls instead of its socket."""

from teamlog.infra.coordinator.requests import ClientWait, Peer
from teamlog.infra.coordinator.server import Server
from teamlog.infra.providers.transcript_events import parse_hook_event
from tests.simulation.loop import SimulatedEventLoop


class CoordinatorExitError(SystemExit):
    """Ends the coordinator of `host` at once. asyncio propagates `SystemExit` out of a task."""

    def __init__(self, host, should_restart):
        self.host = host
        self.should_restart = should_restart


class Coordinator:
    def __init__(self, host):
        self._host = host
        self._server = None
        self._connected_agents = []
        self._task_by_request = {}
        self.loop = SimulatedEventLoop(host)
        self.loop.set_exception_handler(
            lambda _, context: host.checker.check_unhandled_error(context.get("exception"))
        )
        self._main_task = self.loop.create_task(self._run_server())

    @property
    def runtime(self):
        """The `WorkspaceRuntime`, or None while the log is not open."""
        return self._server.runtime if self._server else None

    async def _run_server(self):
        """Do what `Server.serve` does, without its socket and its signal handlers."""
        try:
            self._server = Server(self._host.workspace, create_mcp_session=None)
            self._server._schedule_heartbeat()
            await self._server._stop_requested.wait()
            await self._server._drain_commands()
        except Exception as error:
            self._host.checker.check_unhandled_error(error)
        team_runtimes = self.runtime.team_runtimes.values() if self.runtime else []
        self._host.exited_as_only_host = all(
            len(team_runtime.writer.team.hosts) < 2 for team_runtime in team_runtimes
        )
        self._host.kill_coordinator("exits, because it is not needed", should_restart=False)

    def connect_relay(self, agent):
        is_connected = agent in self._connected_agents
        if self.runtime and agent.is_alive and agent.is_ready and not is_connected:
            self._connected_agents.append(agent)
            self.runtime.relay_tokens.append(agent.token)
            self.runtime.notify_agent_controller(agent.token)

    def disconnect_relay(self, agent):
        for request, task in self._task_by_request.items():
            if request.sender is agent:
                task.cancel()
        if self.runtime and agent in self._connected_agents:
            self._connected_agents.remove(agent)
            self.runtime.relay_tokens.remove(agent.token)
            self.runtime.notify_agent_controller(agent.token, delay_s=0.05)

    def receive_hook(self, agent, payload):
        if self.runtime and agent in self._connected_agents:
            self._host.maybe_crash("before a hook")
            self.runtime.notify_agent_controller(agent.token, parse_hook_event(payload))
            self._host.maybe_crash("after a hook")

    def receive_request(self, request):
        if request in self._host.pending_requests and request not in self._task_by_request:
            request.attempt_count += 1
            self._task_by_request[request] = self.loop.create_task(self._serve_request(request))

    async def _serve_request(self, request):
        peer = self._create_peer(request.sender)
        peer.waits[request.command_id] = ClientWait(
            first_sent_at=request.first_sent_at, disconnected=self.loop.create_future()
        )
        reply = await self._server._run_command(
            peer, request.command, request.arguments, request.command_id
        )
        self._host.maybe_crash("before a reply")
        self._host.deliver_reply(request, reply)

    def _create_peer(self, sender):
        """A worker is identified by its token, a leader by its pane. None is the operator."""
        caller_environment = {}
        if sender and not sender.token:
            socket_path = self._host.environment.user_tmux_socket
            caller_environment = {"TMUX": f"{socket_path},1,0", "TMUX_PANE": sender.pane.id}
        return Peer(
            ancestor_pids=[sender.pid] if sender else [],
            token=sender.token if sender else "",
            team=None,
            caller_environment=caller_environment,
            relay_id="",
        )
