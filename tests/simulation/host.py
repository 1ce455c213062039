"""A machine with a coordinator that is killed and restarted, and the clients that wait for it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from tests.simulation.agent import FakeAgent, launch_agent
from tests.simulation.coordinator import Coordinator, CoordinatorExitError
from tests.simulation.database import TEAM_ID
from tests.simulation.machine import Machine, Process


@dataclass(eq=False)
class Request:
    """A client's command, across all its attempts."""

    command_id: str
    command: str
    arguments: dict
    sender: FakeAgent | None  # None: the operator
    on_reply: Callable | None
    first_sent_at: float
    attempt_count: int = 0


class Host(Machine):
    def __init__(self, environment, name, workspace):
        project_directory, _ = workspace.read_identity()
        super().__init__(environment.timeline, name, project_directory)
        self.environment = environment
        self.workspace = workspace
        self.rng = environment.rng
        self.checker = environment.checker
        self.should_inject = environment.should_inject
        self.root_directory = os.path.dirname(workspace.directory)  # contains all its files
        self.pending_requests = []
        self.coordinator = None
        self.is_killing_tmux = False  # the simulator is closing panes, not teamlog
        self.exited_as_only_host = False  # its coordinator exited when the team had no other host
        self._exited_coordinator = None
        self._is_start_scheduled = False

    def log(self, text):
        self.timeline.log(f"[{self.name}] {text}")

    # tmux and processes

    def choose_tmux_delay_s(self, is_paste_or_launch):
        if self.should_inject("frozen tmux"):
            self.log("tmux freezes")
            return self.rng.uniform(2, 12)
        if is_paste_or_launch and self.should_inject("slow tmux"):
            return self.rng.uniform(0.01, 1)
        return super().choose_tmux_delay_s(is_paste_or_launch)

    def start_program(self, pane, argv):
        if argv[0] == "cat":  # the placeholder window
            return Process(self, pane, argv)
        self.checker.host_checker.check_launch(self, launch_id=os.path.basename(argv[-1]))
        return launch_agent(self, pane, argv)

    def list_agents(self):
        return [process for process in self.processes.values() if isinstance(process, FakeAgent)]

    def kill_tmux_server(self, server):
        self.is_killing_tmux = True
        server.kill()
        self.is_killing_tmux = False

    def reboot(self):
        for server in self.tmux_servers.values():
            self.kill_tmux_server(server)
        self.kill_coordinator("is killed by the reboot", should_restart=False)

    # The coordinator

    @property
    def runtime(self):
        """The coordinator's `WorkspaceRuntime`, or None unless it runs and has the log open."""
        return self.coordinator.runtime if self.coordinator else None

    @property
    def stream(self):
        """The coordinator's `Stream` of the team, or None if there is no `runtime`."""
        return self.runtime.repository.streams[TEAM_ID] if self.runtime else None

    def maybe_crash(self, crash_point):
        if self.runtime and self.should_inject("crash"):
            self.kill_coordinator(f"is killed {crash_point}")

    def kill_coordinator(self, description="is killed between iterations", should_restart=True):
        """Raise `CoordinatorExitError` if a coordinator is running."""
        if self.coordinator:
            self.log(f"the coordinator {description}")
            self._exited_coordinator = self.coordinator
            self.coordinator = None
            raise CoordinatorExitError(self, should_restart)

    def pause_coordinator(self):
        """Stall the coordinator, as SIGSTOP or swapping does."""
        if self.coordinator:
            duration_s = self.rng.uniform(0, 9)
            self.log(f"the coordinator pauses for {duration_s:.1f} s")
            self.coordinator.loop.stall(duration_s)

    def handle_coordinator_exit(self, should_restart):
        """Act as the supervisor. Without `should_restart`, only a request starts a coordinator."""
        self._exited_coordinator.loop.abort()
        if self.pending_requests or should_restart:
            self._schedule_coordinator_start(self.rng.uniform(0.01, 0.3))

    def _schedule_coordinator_start(self, delay_s):
        if not self._is_start_scheduled:
            self._is_start_scheduled = True
            self.timeline.call_later(delay_s, self._start_coordinator)

    def _start_coordinator(self):
        coordinator = Coordinator(self)
        self.coordinator = coordinator
        self.exited_as_only_host = False
        self._is_start_scheduled = False
        for agent in self.list_agents():
            coordinator.loop.call_later(self.rng.uniform(0, 0.5), coordinator.connect_relay, agent)
        for request in self.pending_requests:
            delay_s = self.rng.uniform(0, 3 if self.should_inject("slow retry") else 0.03)
            coordinator.loop.call_later(delay_s, coordinator.receive_request, request)

    def _call_coordinator(self, method, *arguments):
        """Schedule the unbound `method` on the coordinator's loop, if a coordinator is running."""
        if self.coordinator:
            self.coordinator.loop.call_soon(method, self.coordinator, *arguments)

    # The coordinator's clients

    def connect_relay(self, agent):
        self._call_coordinator(Coordinator.connect_relay, agent)

    def disconnect_relay(self, agent):
        self.pending_requests = [
            request for request in self.pending_requests if request.sender is not agent
        ]
        self._call_coordinator(Coordinator.disconnect_relay, agent)

    def send_hook(self, agent, payload):
        if self.should_inject("lost hook"):
            return
        delivery_count = 2 if self.should_inject("repeated hook") else 1
        for _ in range(delivery_count):
            delay_s = self.rng.uniform(0, 1.5) if self.should_inject("late hook") else 5e-4
            self.timeline.call_later(
                delay_s, self._call_coordinator, Coordinator.receive_hook, agent, payload
            )

    def send_request(self, command, arguments, sender=None, on_reply=None):
        """Send `command` to each new coordinator, with the same command id, until one replies."""
        request = Request(
            command_id=self.rng.randbytes(6).hex(),
            command=command,
            arguments=arguments,
            sender=sender,
            on_reply=on_reply,
            first_sent_at=self.timeline.get_wall_time(),
        )
        self.log(f"{sender.name if sender else 'operator'} requests {command} {arguments}")
        self.pending_requests.append(request)
        self._call_coordinator(Coordinator.receive_request, request)
        if not self.coordinator:
            self._schedule_coordinator_start(0.01)

    def deliver_reply(self, request, reply):
        if request in self.pending_requests:
            self.pending_requests.remove(request)
            self.log(f"{request.command} → {reply.get('reason') or reply.get('status')}")
            self.checker.check_reply(request, reply)
            if request.on_reply:
                self.timeline.call_later(0, request.on_reply, reply)
