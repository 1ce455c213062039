"""The hosts, the database that they share, and the faults that are injected into them."""

import asyncio
import builtins
import logging
import os
from collections import defaultdict
from unittest.mock import patch

from teamlog.infra.log import repository
from teamlog.infra.log.postgres import peer_channel
from tests.simulation.checkers.invariants import InvariantChecker
from tests.simulation.coordinator import CoordinatorExitError
from tests.simulation.database import FakeDatabase
from tests.simulation.loop import get_current_machine
from tests.simulation.machine import patch_external_systems
from tests.simulation.peer_channel import FakePeerChannel
from tests.simulation.store import FakeEventLog, FakeSnapshotStore

# The probability of each kind of failure at each of its injection points, in a run that enables it.
INJECTION_RATES = {
    "crash": 0.02,
    "slow tmux": 0.15,
    "frozen tmux": 0.002,
    "slow retry": 0.3,
    "no hooks": 0.3,
    "lost hook": 0.2,
    "late hook": 0.2,
    "repeated hook": 0.2,
    "exit at startup": 0.08,
    "slow start": 0.3,
    "stalled input": 0.06,
    "dropped Enter": 0.15,
    "dropped prompt": 0.05,
    "long turn": 0.4,
    "dialog": 0.1,
    "API error": 0.08,
    "transient API error": 0.1,
    "usage limit": 0.08,
    "background task": 0.3,
    "Stop hook": 0.2,
    "question": 0.12,
    "rejected prompt": 0.08,
    "answer without a result": 0.3,
    "slow transcript": 0.3,
    "tool call": 0.35,
}
NETWORK_INJECTION_RATES = {
    "late notification": 0.3,
    "lost acknowledgement": 0.02,
    "late commit": 0.01,
    "pause after a commit": 0.01,
}


class SimulatedEnvironment:
    def __init__(self, timeline, user_tmux_socket):
        """`user_tmux_socket` is the path of the operator's own tmux server, on every host."""
        self.timeline = timeline
        self.rng = timeline.rng
        self.user_tmux_socket = user_tmux_socket
        self.checker = InvariantChecker(self)
        self.database = FakeDatabase(on_commit=self.checker.check_commit)
        self.hosts = []
        self.injection_rates = {}  # those that are enabled now
        self.choose_tool_call = lambda agent: None  # returns a command and its arguments, or None
        self.is_finished = False

    @property
    def team(self):
        """The state that results from folding the stored log."""
        return self.checker.team

    @property
    def is_healthy(self):
        """Whether every host can use the database, and no coordinator is stalled."""
        loops = (host.coordinator.loop for host in self.hosts if host.coordinator)
        return self.database.is_healthy and all(
            loop.stalled_until < self.timeline.now for loop in loops
        )

    def list_agents(self):
        return [agent for host in self.hosts for agent in host.list_agents()]

    def list_pending_requests(self):
        return [request for host in self.hosts for request in host.pending_requests]

    def should_inject(self, kind):
        """Decide at random whether to inject `kind`, a key of the rates above, at this point."""
        return kind in self.injection_rates and self.rng.random() < self.injection_rates[kind]

    def partition_host(self, host):
        """Disconnect `host` from the database: briefly, or until it is recorded as lost."""
        duration_s = self.rng.uniform(0, self.rng.choice([1, 6, 15]))
        host.log(f"is partitioned from the database for {duration_s:.1f} s")
        self.database.partitioned_hosts.append(host)
        self.timeline.call_later(duration_s, self.database.partitioned_hosts.remove, host)

    def run(self):
        """Install the fakes, and run the timeline until `is_finished` is set."""
        snapshot_stores = defaultdict(FakeSnapshotStore)  # by host, so they survive a restart
        with (
            patch_external_systems(self.timeline),
            patch.object(repository, "EventLog", lambda *_: FakeEventLog(get_current_machine())),
            patch.object(
                repository, "SnapshotStore", lambda *_: snapshot_stores[get_current_machine()]
            ),
            patch.object(builtins, "open", self._restrict_to_local_files(open)),
            patch.object(os.path, "isfile", self._restrict_to_local_files(os.path.isfile)),
            patch.object(peer_channel, "PeerChannel", FakePeerChannel),
            patch.object(
                os, "_exit", lambda _: get_current_machine().kill_coordinator("exits to restart")
            ),
            patch.object(logging.root, "error", self.checker.check_logged_error),
        ):
            try:
                while not self.is_finished:
                    self._run_next_action()
            finally:
                for host in self.hosts:
                    if host.coordinator:
                        host.coordinator.loop.abort()

    def _restrict_to_local_files(self, function):
        """Wrap `function(path)` to fail the run if a coordinator passes another host's `path`.

        All hosts are directories of one real file system, so the access itself would succeed.
        """

        def call_with_check(path, *arguments, **options):
            if asyncio._get_running_loop():
                local_host = get_current_machine()
                for host in self.hosts:
                    if host is not local_host and str(path).startswith(f"{host.root_directory}/"):
                        self.checker.fail(
                            f"{local_host.name} accesses a file of {host.name}: {path}"
                        )
            return function(path, *arguments, **options)

        return call_with_check

    def _run_next_action(self):
        try:
            self.timeline.run_next_action()
        except CoordinatorExitError as error:
            error.host.handle_coordinator_exit(error.should_restart)
