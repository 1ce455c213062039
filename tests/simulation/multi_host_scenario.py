"""One run on two or three hosts, which share the log over an unreliable network."""

from teamlog.infra.log.stream import compute_state_digest
from tests.simulation.environment import NETWORK_INJECTION_RATES
from tests.simulation.scenario import EMPTY_ENVIRONMENT, Scenario, list_step_names

_STORE_URL = "postgresql://simulated/log"
_CATCH_UP_TIMEOUT_S = 8


class MultiHostScenario(Scenario):
    def __init__(self, seed, run_directory):
        super().__init__(seed, run_directory)
        rng = self._rng
        self._host_names = ["one", "two", "three"][: rng.choice([2, 3])]
        for worker_id in self._worker_ids:
            host_name = rng.choice(self._host_names)
            self._front_matter_by_file[f"agents/{worker_id}.md"] += f"host: {host_name}\n"
        self._step_names += rng.sample(list_step_names(MultiHostScenario), rng.randint(1, 3))
        network_rates = rng.sample(list(NETWORK_INJECTION_RATES.items()), rng.randint(1, 3))
        self._injection_rates.update(network_rates)
        self._time_scale = rng.choice([1, 1, 4])  # a host is recorded as lost only after seconds
        self._rebooted_hosts = []

    def _set_up_hosts(self):
        first_host, *other_hosts = map(self._add_host, self._host_names)
        for host in self._environment.hosts:
            host.workspace.set_store_url(_STORE_URL)

        def join_next_host(reply):
            has_succeeded = "hosts" in reply or "agents" in reply
            self._environment.checker.require(has_succeeded, f"the setup failed: {reply}")
            if other_hosts:
                self._join_host(other_hosts.pop(), on_reply=join_next_host)
            else:
                self._start_injection_phase(reply)

        self._start_team(first_host, on_reply=join_next_host)

    def _join_host(self, host, on_reply=None):
        arguments = {"name": host.name, "consent": True, **EMPTY_ENVIRONMENT}
        host.send_request("join", arguments, on_reply=on_reply)

    def _list_joined_hosts(self):
        return [host for host in self._environment.hosts if host.name in self._team.hosts]

    def _choose_host(self):
        """In the injection phase, the result may be a host that was removed from the team."""
        if self._environment.injection_rates:
            return self._rng.choice(self._environment.hosts)
        return self._rng.choice(self._list_joined_hosts())

    def _choose_placement(self):
        return self._rng.choice([{}, {"host": self._choose_host().name}])

    # Steps

    def do_partition_host(self):
        self._environment.partition_host(self._choose_host())

    def do_restart_database(self):
        self._timeline.log("the database restarts")
        database = self._environment.database
        database.stop()
        self._timeline.call_later(self._rng.uniform(0, 3), setattr, database, "is_down", False)

    def do_pause_coordinator(self):
        self._choose_host().pause_coordinator()

    def do_reboot_host(self):
        host = self._choose_host()
        host.log("reboots")
        self._rebooted_hosts.append(host)
        host.reboot()

    def do_take_over_from_partitioned_leader(self):
        leader_pane = self._team.lease.leader_pane
        for host in self._environment.hosts:
            if leader_pane and leader_pane.host == host.name:
                self._environment.partition_host(host)
        self._schedule_step(self._rng.uniform(0, 8), self.do_claim_leadership)

    def do_remove_host(self):
        host = self._choose_host()
        if self._rng.random() < 0.6:
            self._environment.partition_host(host)
        delay_s = self._rng.uniform(0, 8)
        self._schedule_step(delay_s, self._send_request, "hosts-remove", {"host": host.name})

    def do_remove_and_rejoin_host(self):
        host = self._choose_host()
        self._send_request("hosts-remove", {"host": host.name})
        self._schedule_step(self._rng.uniform(0, 1), self._join_host, host)

    # The recovery phase

    def _iterate_operator_commands(self):
        """Also run `join` on each host that needs it, before the other commands."""
        commands = list(super()._iterate_operator_commands())
        exit_reasons = " ".join(
            self._team.agents[arguments["agent_id"]].process.last_exit_reason or ""
            for command, arguments in commands
            if command == "start-agent"
        )
        for host in self._environment.hosts:
            if self._needs_join(host, exit_reasons):
                self._join_host(host)
        self._rebooted_hosts = []
        yield from commands

    def _needs_join(self, host, exit_reasons):
        """`exit_reasons` contains the last exit reason of each agent that is to be started."""
        team = self._team
        if host.name not in team.hosts:
            return any(team.get_agent_host(agent) == host.name for agent in team.list_members())
        return (
            host in self._rebooted_hosts
            or (host.exited_as_only_host and len(team.hosts) > 1)
            or f"On {host.name}, run: teamlog join" in exit_reasons
        )

    def _finish_run(self, shutdown_reply):
        self._timeline.call_later(_CATCH_UP_TIMEOUT_S, self._check_convergence)
        self._timeline.call_later(_CATCH_UP_TIMEOUT_S, super()._finish_run, shutdown_reply)

    def _check_convergence(self):
        """Every host must reach the final state without a command that makes it catch up."""
        checker = self._environment.checker
        team = self._team
        if len(team.hosts) < 2:
            return
        for host in self._list_joined_hosts():
            checker.require(
                team.is_host_reachable(host.name), f"{host.name} is still recorded as unreachable"
            )
            checker.require(
                host.stream and host.stream.compute_digest() == compute_state_digest(team),
                f"{host.name} ends with a different state digest",
            )
