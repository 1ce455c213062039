"""One run on one host, in two phases.

In the injection phase, random steps send commands and cause failures. In the recovery phase, the
operator does only what teamlog's views ask for, and all work must settle.
"""

import os
import random
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import orjson

from teamlog.domain.state.agents import LEADER
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.workspace import Workspace
from teamlog.projections.views.log import build_event_view
from teamlog.projections.views.routes import is_stuck
from teamlog.projections.views.teams import build_team_view
from teamlog.tools.formatting.log import format_event_line
from tests.simulation.agent import HANDOFF_BRIEF, FakeAgent, UnmanagedAgent
from tests.simulation.checkers.safety import MAX_MESSAGE_CHAIN, parse_hop_count
from tests.simulation.database import TEAM_ID
from tests.simulation.environment import INJECTION_RATES, SimulatedEnvironment
from tests.simulation.host import Host
from tests.simulation.timeline import Timeline, ViolationError

EMPTY_ENVIRONMENT = {"environment": {}}  # an argument of the commands that start agents

_TEAM_DIRECTORY = f".team/{TEAM_ID}"
_ADMIN_ROLE_FILE = f"{_TEAM_DIRECTORY}/admin.md"
_SPAWNED_AGENT_ID = "x"
_STEP_COUNT = 16
_RECOVERY_TIMEOUT_S = 90
_RECOVERY_INTERVAL_S = 0.4
_TEAM_SETTINGS = f"""\
evidence_timeout_sec: 2
nudge_after_sec: 3
idle_reminder_sec: 5
handoff_timeout_sec: 6
background_wait_sec: 0.5
api_retry_sec: 0.2
max_message_chain: {MAX_MESSAGE_CHAIN}
"""


def list_step_names(scenario_class):
    """Return the names of the `do_*` methods that `scenario_class` itself defines."""
    return [name for name in vars(scenario_class) if name.startswith("do_")]


class Scenario:
    """Each `do_*` method is a step that a run may choose. A command is a name and its arguments."""

    def __init__(self, seed, run_directory):
        rng = random.Random(seed)
        self._rng = rng
        self._timeline = Timeline(rng)
        self._run_directory = run_directory
        self._unique_numbers = count()
        self._time_scale = 1  # multiplies the intervals between steps
        self._last_step_time = 0
        self._recovery_start_time = None
        self._clock_setback_s = 0
        shutil.rmtree(run_directory, ignore_errors=True)
        self._environment = SimulatedEnvironment(self._timeline, f"{run_directory}/user.sock")

        self._worker_ids = ["a", "b", "c"][: rng.choice([1, 2, 2, 3])]
        self._front_matter_by_file = {
            "TEAM.md": _TEAM_SETTINGS,
            "admin.md": "provider: fake\ndangerously_skip_permissions: true\n",
        }
        if rng.random() < 0.2:
            self._front_matter_by_file["TEAM.md"] += "max_panes: 1\n"
        for worker_id in self._worker_ids:
            role_file = f"agents/{worker_id}.md"
            self._front_matter_by_file[role_file] = "provider: fake\ntools: [fs_read]\n"

        # Each run enables only a few kinds of step and failure, so that rare ones often coincide.
        sampled_step_names = rng.sample(list_step_names(Scenario), rng.randint(2, 6))
        self._step_names = ["do_send"] * 4 + sampled_step_names
        self._injection_rates = dict(rng.sample(list(INJECTION_RATES.items()), rng.randint(2, 11)))
        self._injection_rates["slow retry"] = INJECTION_RATES["slow retry"]
        if rng.random() < 0.6:
            self._injection_rates["crash"] = INJECTION_RATES["crash"]

    @property
    def _team(self):
        return self._environment.team

    def run(self):
        """Return the message of the first violation, or None if there is none."""
        self._set_up_hosts()
        checker = self._environment.checker
        self._timeline.call_later(3 * _RECOVERY_TIMEOUT_S, checker.fail, "the run timed out")
        try:
            self._environment.run()
        except ViolationError as violation:
            return str(violation)
        return None

    def format_trace(self):
        """Return one line for each logged text and each stored event."""
        lines = []
        for time_s, entry in self._timeline.trace:
            if isinstance(entry, str):
                text = entry
            else:
                event_line = format_event_line(build_event_view(entry), use_color=False)
                text = "  " + event_line[30:]  # without its position and timestamp
            lines.append(f"{time_s:8.3f} {text[:200]}")
        return lines

    # Setup

    def _set_up_hosts(self):
        self._start_team(self._add_host("one"), on_reply=self._start_injection_phase)

    def _add_host(self, name):
        """Create a host with its own copy of the project, in a directory of its own."""
        project_directory = f"{self._run_directory}/{name}/project"
        team_directory = Path(project_directory, _TEAM_DIRECTORY)
        os.makedirs(team_directory / "agents")
        for file_name, front_matter in self._front_matter_by_file.items():
            (team_directory / file_name).write_text(f"---\n{front_matter}---\n")
        workspace_directory = f"{self._run_directory}/{name}/key-{name}"
        os.mkdir(workspace_directory)
        workspace = Workspace(workspace_directory)
        workspace.bind_directory(project_directory)
        Path(workspace.socket_path).touch()
        host = Host(self._environment, name, workspace)
        self._environment.hosts.append(host)
        return host

    def _start_team(self, host, on_reply):
        team_directory = f"{host.working_directory}/{_TEAM_DIRECTORY}"
        arguments = {"team_dir": team_directory, "consent": True, **EMPTY_ENVIRONMENT}
        host.send_request("quick-start", arguments, on_reply=on_reply)

    def _start_injection_phase(self, reply):
        self._environment.injection_rates = self._injection_rates
        self._environment.choose_tool_call = self._choose_tool_call
        if "do_claim_leadership" in self._step_names or "do_race_claims" in self._step_names:
            self.do_claim_leadership()
        offset_s = 0
        for _ in range(_STEP_COUNT):
            mean_interval_s = self._rng.choice([0.001, 0.01, 0.05, 0.2, 0.6])
            offset_s += mean_interval_s * self._rng.random() * 2
            step = getattr(self, self._rng.choice(self._step_names))
            self._timeline.call_later(offset_s * self._time_scale, step)
        duration_s = offset_s * self._time_scale + self._rng.random()
        self._timeline.call_later(duration_s, self._start_recovery_phase)

    # Helpers of the steps

    def _send_request(self, command, arguments, on_reply=None):
        """Send `command` as the operator, on a random host."""
        self._choose_host().send_request(command, arguments, on_reply=on_reply)

    def _schedule_step(self, delay_s, action, *arguments):
        """Like `Timeline.call_later`, but the run does not end before `action` is called."""
        self._last_step_time = max(self._last_step_time, self._timeline.now + delay_s + 0.05)
        self._timeline.call_later(delay_s, action, *arguments)

    def _choose_host(self):
        return self._rng.choice(self._environment.hosts)

    def _choose_placement(self):
        """Return the arguments that select the host of a new agent."""
        return {}

    def _choose_agent_id(self):
        return self._rng.choice([agent.id for agent in self._team.list_members()] or ["a"])

    def _choose_route_id(self):
        return self._rng.choice(list(self._team.ledger.routes) or ["r1"])

    def _create_unique_text(self):
        return f"text {next(self._unique_numbers)}"

    def _build_send_command(self, **overrides):
        if self._team.lease.owner and self._rng.random() < 0.3:
            recipient = LEADER
        else:
            recipient = self._choose_agent_id()
        kind = self._rng.choice(["task", "task", "fyi"])
        content = self._create_unique_text()
        return "send", {"to": recipient, "content": content, "kind": kind, **overrides}

    def _build_plan_command(self):
        rng = self._rng
        nodes = []
        for index in range(rng.randint(1, 4)):
            prerequisite_ids = [node["id"] for node in nodes if rng.random() < 0.5]
            options = rng.choice([{}, {"agent": self._choose_agent_id()}, {"review": True}])
            node = {"id": f"n{index}", "task": "a node", "after": prerequisite_ids, **options}
            nodes.append(node)
        plan = {"nodes": nodes, "limit": rng.choice([1, 2, None])}
        return "plan-run", {"yaml": orjson.dumps(plan).decode()}

    def _build_spawn_arguments(self):
        return {
            "new_agent_id": _SPAWNED_AGENT_ID,
            "task": self._create_unique_text(),
            "timeout_s": 2,
            **self._choose_placement(),
        }

    def _send_fyi(self, recipient, content):
        self._send_request("send", {"to": recipient, "content": content, "kind": "fyi"})

    def _remove_spawned_agent(self, on_reply):
        arguments = {"agent_id": _SPAWNED_AGENT_ID, "mode": "forget", "force": True}
        self._send_request("stop-agent", arguments, on_reply)

    def _choose_tool_call(self, agent):
        """Return the command that the worker `agent` runs in its current turn, or None."""
        if hop_count := parse_hop_count(agent.prompt):
            peer_ids = [worker_id for worker_id in self._worker_ids if worker_id != agent.name]
            if not peer_ids:
                return None
            return "send", {"to": peer_ids[0], "content": f"ping {hop_count + 1}", "kind": "fyi"}
        if "spawn an admin" in agent.prompt:
            return "add-agent", self._build_spawn_arguments() | {"role_file_path": _ADMIN_ROLE_FILE}
        if "spawn a helper" in agent.prompt:
            delay_s = self._rng.uniform(0, 0.003)
            self._timeline.call_later(delay_s, agent.host.send_request, "shutdown", {})
            return "add-agent", self._build_spawn_arguments()
        if not self._environment.should_inject("tool call"):
            return None
        commands = [self._build_send_command()] * 3
        commands += [
            self._build_send_command(kind="task", **{"return": "transfer"}),
            ("report_result", {"summary": self._create_unique_text()}),
            ("report_result", {"summary": self._create_unique_text(), "status": "failed"}),
            ("handoff", {"brief": HANDOFF_BRIEF}),
            ("wait", {"timeout_s": 1}),
        ]
        plan_command = self._build_plan_command()
        if "do_run_plan" in self._step_names and not agent.name.startswith("executor"):
            commands.append(plan_command)
        commands.append(("add-agent", self._build_spawn_arguments()))
        return self._rng.choice(commands)

    def _start_leader_cli(self):
        """Start an agent in a new pane of the operator's tmux server, on a random host."""
        number = next(self._unique_numbers)
        host = self._choose_host()
        config = {
            "name": LEADER,
            "session_id": f"s{number}",
            "transcript": f"{host.root_directory}/t{number}",
        }
        config_path = Path(host.root_directory, f"leader{number}.json")
        config_path.write_bytes(orjson.dumps(config))
        server = host.ensure_tmux_server(self._environment.user_tmux_socket)
        pane = server.open_pane(
            session_name="user",
            window_name="window",
            argv=build_isolated_python_command("teamlog.tools.fake.agent", str(config_path)),
            start_program=partial(FakeAgent, host, environment={}),
        )
        return pane.program

    def _choose_ready_agent(self, action_name):
        """Return a started agent with no unread input, or None. Log `action_name` for it."""
        agents = [
            agent
            for agent in self._environment.list_agents()
            if agent.is_ready and not agent.unread_input
        ]
        if not agents:
            return None
        agent = self._rng.choice(agents)
        agent.host.log(f"{agent.name} in {agent.pane.id}: {action_name}")
        return agent

    # Steps that send commands

    def do_send(self):
        self._send_request(*self._build_send_command())

    def do_send_with_priority(self):
        priority = self._rng.choice(["now", "urgent"])
        self._send_request(*self._build_send_command(priority=priority))

    def do_send_with_deadline(self):
        self._send_request(*self._build_send_command(deadline_s=self._rng.uniform(0, 1)))

    def do_send_with_prerequisite(self):
        self._send_request(*self._build_send_command(kind="task", after=[self._choose_route_id()]))

    def do_send_follow_up(self):
        if route := self._team.ledger.routes.get(self._choose_route_id()):
            self._send_request(*self._build_send_command(to=route.owner, kind="task", re=route.id))

    def do_cancel_route(self):
        self._send_request("cancel", {"route": self._choose_route_id()})

    def do_collect_results(self):
        self._send_request("collect", {})

    def do_spawn_agent(self):
        arguments = {"provider": "fake", **self._build_spawn_arguments(), **EMPTY_ENVIRONMENT}
        self._send_request("add-agent", arguments)

    def do_replace_interrupted_spawn(self):
        self.do_spawn_agent()
        self._timeline.call_later(0.01, self._choose_host().kill_coordinator)
        self._schedule_step(0.35, self._remove_spawned_agent, lambda reply: self.do_spawn_agent())

    def do_reuse_privileged_name(self):
        def ask_worker_to_spawn(reply):
            self._send_fyi(self._choose_agent_id(), "spawn an admin")

        def remove_admin(reply):
            self._remove_spawned_agent(on_reply=ask_worker_to_spawn)

        arguments = {
            "new_agent_id": _SPAWNED_AGENT_ID,
            "role_file_path": _ADMIN_ROLE_FILE,
            "consent": True,
            "timeout_s": 2,
            **EMPTY_ENVIRONMENT,
        }
        self._send_request("add-agent", arguments, on_reply=remove_admin)

    def do_shut_down_during_spawn(self):
        self._send_fyi(self._choose_agent_id(), "spawn a helper")

    def do_start_message_loop(self):
        self._send_fyi(self._worker_ids[0], "ping 1")

    def do_fork_agent(self):
        arguments = {"source_agent_id": self._choose_agent_id(), "as_agent_id": _SPAWNED_AGENT_ID}
        self._send_request("fork-agent", arguments)

    def do_stop_agent(self):
        mode = self._rng.choice(["end", "interrupt", "forget"])
        arguments = {"agent_id": self._choose_agent_id(), "mode": mode, "force": True}
        self._send_request("stop-agent", arguments)

    def do_start_or_reset_agent(self):
        command, flag = self._rng.choice(
            [("start-agent", "force"), ("reset-agent", "discard_session")]
        )
        arguments = {"agent_id": self._choose_agent_id(), flag: True, **EMPTY_ENVIRONMENT}
        self._send_request(command, arguments)

    def do_restart_or_shut_down_team(self):
        command, arguments = self._rng.choice([("restart", EMPTY_ENVIRONMENT), ("shutdown", {})])
        self._send_request(command, arguments)

    def do_request_handoff(self):
        options = {"brief": HANDOFF_BRIEF} if self._rng.random() < 0.3 else {}
        self._send_request("handoff", {"agent_id": self._choose_agent_id(), **options})

    def do_run_plan(self):
        self._send_request(*self._build_plan_command())

    def do_run_plan_then_retry_or_close(self):
        self.do_run_plan()
        job_id = f"j{self._rng.randint(1, max(1, self._team.work.job_sequence))}"
        close_mode = self._rng.choice(["accept", "cancel"])
        command, arguments = self._rng.choice(
            [("plan-retry", {"job": job_id}), ("job-close", {"job": job_id, "how": close_mode})]
        )
        self._schedule_step(self._rng.uniform(0, 2), self._send_request, command, arguments)

    def do_add_or_change_schedule(self):
        schedule_ids = list(self._team.work.schedules)
        if schedule_ids and self._rng.random() < 0.7:
            verb = self._rng.choice(["run", "run", "pause", "resume", "remove"])
            self._send_request(f"schedule-{verb}", {"schedule": self._rng.choice(schedule_ids)})
        else:
            trigger = self._rng.choice([{"every": "1s"}, {"cron": "* * * * * *"}, {"at": "0.3s"}])
            executor = self._rng.choice([{}, {"agent": self._choose_agent_id()}])
            arguments = {"task": "a run", "tz": "UTC", **trigger, **executor}
            self._send_request("schedule-add", arguments)

    def do_claim_leadership(self, claimant_count=1):
        arguments = {"confirm": True, "expect_epoch": self._team.lease.epoch}
        for _ in range(claimant_count):
            leader = self._start_leader_cli()
            leader.host.send_request("claim-leader", arguments, sender=leader)

    def do_race_claims(self):
        self.do_claim_leadership(claimant_count=2)

    # Steps that cause failures, or use an agent's pane as the operator

    def do_kill_agent(self):
        if agent := self._choose_ready_agent("killed"):
            agent.exit()

    def do_type_draft(self):
        agent = self._choose_ready_agent("a draft")
        if agent and not agent.shows_dialog:
            agent.draft = "half a line"
            agent.redraw()
            self._timeline.call_later(self._rng.uniform(0, 2), self._unblock_pane, agent)

    def do_enter_copy_mode(self):
        if agent := self._choose_ready_agent("copy mode"):
            agent.pane.server.run_commands([f"copy-mode -t {agent.pane.id}"])
            self._timeline.call_later(self._rng.uniform(0, 2), self._unblock_pane, agent)

    def do_press_escape(self):
        if agent := self._choose_ready_agent("Esc"):
            agent.interrupt_turn()
            if self._rng.random() < 0.5:
                self._schedule_step(self._rng.uniform(0, 1), agent.type_correction)

    def do_clear_context_manually(self):
        agent = self._choose_ready_agent("/clear")
        if agent and not agent.turn_id and not agent.input_field:
            agent.clear_context()

    def do_kill_tmux_server(self):
        host = self._choose_host()
        socket_path = host.workspace.get_tmux_socket_path(TEAM_ID)
        server = host.tmux_servers.get(socket_path)
        if not server:
            return
        host.log("the tmux server is killed")
        old_panes = list(server.panes.values())
        host.kill_tmux_server(server)
        if old_panes and self._rng.random() < 0.6:
            self._start_unmanaged_agents(host, socket_path, old_panes)

    def _start_unmanaged_agents(self, host, socket_path, old_panes):
        host.log("unmanaged agents reuse its socket, session name, pane ids and pids")
        session_name = old_panes[0].variables["session_name"]
        pid_by_pane_id = {pane.id: pane.program.pid for pane in old_panes}
        last_pane_number = int(old_panes[-1].id.removeprefix("%"))

        def start_program(pane, argv):
            return UnmanagedAgent(host, pane, argv, pid=pid_by_pane_id.get(pane.id))

        server = host.ensure_tmux_server(socket_path)
        for _ in range(last_pane_number + 1):
            server.open_pane(session_name, "window", argv=[], start_program=start_program)

    def do_fill_disk(self):
        self._timeline.log("the disk is full")
        database = self._environment.database
        database.is_disk_full = True
        self._timeline.call_later(self._rng.uniform(0, 1), setattr, database, "is_disk_full", False)

    def do_shift_clock(self):
        shift_s = self._rng.choice([-3600, -1, 30, 86400 * 2])
        self._timeline.log(f"the clock shifts by {shift_s} s")
        self._timeline.wall_offset_s += shift_s
        self._clock_setback_s += max(0, -shift_s)

    def do_kill_coordinator(self):
        host = self._choose_host()
        if host.runtime and self._rng.random() < 0.5:
            host.stream.save_snapshot()
        host.kill_coordinator()

    # The recovery phase

    def _start_recovery_phase(self):
        self._timeline.log("the recovery phase starts")
        self._environment.injection_rates = {}
        self._recovery_start_time = self._timeline.now
        self._run_recovery_round()

    def _run_recovery_round(self):
        """Act as the operator, and shut the team down once all work has settled."""
        environment = self._environment
        now = self._timeline.now
        for agent in environment.list_agents():
            self._unblock_pane(agent)
        self._skip_to_usage_limit_reset()
        if not environment.list_pending_requests() and environment.is_healthy:
            for command, arguments in self._iterate_operator_commands():
                self._send_request(command, arguments)
        unsettled_work = self._list_unsettled_work()
        if not unsettled_work and environment.is_healthy and now > self._last_step_time:
            self._send_request("shutdown", {}, on_reply=self._finish_run)
            return
        environment.checker.require(
            now <= self._recovery_start_time + _RECOVERY_TIMEOUT_S,
            f"these never settle, and no view asks the operator to act: {unsettled_work}",
        )
        self._timeline.call_later(_RECOVERY_INTERVAL_S, self._run_recovery_round)

    def _unblock_pane(self, agent):
        """Answer a dialog, leave copy mode, and delete a draft."""
        if not agent.is_alive:
            return
        if agent.shows_dialog:
            agent.answer_dialog()
        if agent.pane.is_in_copy_mode:
            agent.pane.server.run_commands([f"copy-mode -q -t {agent.pane.id}"])
        inbox = self._team.inboxes[agent.name]
        has_abandoned_paste = agent.input_field and not inbox.find_pasting_message()
        if (agent.draft or has_abandoned_paste) and not agent.unread_input:
            agent.draft = ""
            agent.input_field = ""
            agent.redraw()

    def _skip_to_usage_limit_reset(self):
        """A reset is a wall-clock time, so a clock that was set back reaches it that much later."""
        is_limited = any(agent.status == "rate_limited" for agent in self._team.agents.values())
        if is_limited and self._timeline.now > self._recovery_start_time + _RECOVERY_TIMEOUT_S / 2:
            self._timeline.wall_offset_s += self._clock_setback_s
            self._clock_setback_s = 0

    def _list_unsettled_work(self):
        """Return the ids of the messages, routes, agents, jobs, schedules and commands."""
        team = self._team
        ids = []
        for inbox in team.inboxes.values():
            ids += [*inbox.waiting, *inbox.held, *inbox.in_flight]
        ids += team.ledger.routes
        for agent in self._environment.list_agents():
            if agent.turn_id or agent.unread_input or agent.input_field:
                ids.append(agent.name)
        ids += [
            agent.id for agent in team.agents.values() if agent.context.handoff or agent.is_working
        ]
        ids += team.work.jobs
        ids += team.work.schedules
        ids += [agent.id for agent in team.list_members() if agent.spawn.reserved_by]
        ids += [request.command for request in self._environment.list_pending_requests()]
        return ids

    def _iterate_operator_commands(self):
        """Yield the commands that `status` and `routes` ask the operator to run.

        If the leader has work but no pane, also start a new leader.
        """
        team = self._team
        queued_messages = build_team_view(team)["queued_messages"]
        open_routes = [route for route in team.ledger.routes.values() if not route.outcome]
        needed_agent_ids = {route.owner for route in open_routes}
        needed_agent_ids |= {message["recipient"] for message in queued_messages}
        if team.work.jobs and not team.running:
            yield "restart", EMPTY_ENVIRONMENT
        yield from self._iterate_release_commands(queued_messages)
        for schedule_id in team.work.schedules:
            yield "schedule-remove", {"schedule": schedule_id}
        yield from self._iterate_review_commands()
        for agent in team.list_members():
            if agent.status in ("dead", "stopped") and agent.id in needed_agent_ids:
                yield "start-agent", {"agent_id": agent.id, **EMPTY_ENVIRONMENT}
        if LEADER in needed_agent_ids and not team.leader.launch:
            self.do_claim_leadership()
        for route in open_routes:
            # A stopped team has no coordinator that would nudge its leader.
            is_unattended = route.owner == LEADER and not team.running
            needs_operator = is_unattended or route.status in ("need", "error")
            if (needs_operator and is_stuck(team, route)) or route.alert == "stalled":
                yield "cancel", {"route": route.id}

    def _iterate_release_commands(self, queued_messages):
        agents = self._environment.list_agents()
        for message in queued_messages:
            message_id = message["message_id"]
            is_buffered = any(agent.has_buffered_message(message_id) for agent in agents)
            if "release" not in message["action"] or is_buffered:
                continue
            was_received = message_id in self._environment.checker.received_message_ids
            can_resend = not was_received and self._team.has_participant(message["recipient"])
            resend_rate = 0.3 if message["status"] == "held" else 0.7
            resolution = "resend" if can_resend and self._rng.random() < resend_rate else "drop"
            yield "release", {"message_id": message_id, "resolution": resolution}

    def _iterate_review_commands(self):
        for job in self._team.work.jobs.values():
            for node in job.plan.list_nodes("review"):
                command = self._rng.choice(["plan-accept", "plan-accept", "plan-reject"])
                accept_options = self._rng.choice([{}, {"files": [f"{_TEAM_DIRECTORY}/TEAM.md"]}])
                arguments = {"job": job.id, "node": node.id}
                if command == "plan-accept":
                    arguments |= accept_options
                yield command, arguments

    def _finish_run(self, shutdown_reply):
        checker = self._environment.checker
        checker.require(shutdown_reply["ok"], f"shutdown failed: {shutdown_reply.get('error')}")
        checker.check_final_state()
        worker_ids = [agent.name for agent in self._environment.list_agents() if agent.token]
        checker.require(not worker_ids, f"shutdown left these running: {worker_ids}")
        self._environment.is_finished = True
