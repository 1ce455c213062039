"""One run on one host, in which agents commit in worktrees and their work is checked and merged."""

from collections import Counter

import orjson

from teamlog.domain.events.changes import ChangesRecorded
from teamlog.domain.events.merges import MergeQueued, MergeRequested
from teamlog.domain.git.worktree_names import get_worktree_branch
from tests.simulation.git import BROKEN_FILE, TARGET, FakeRepository
from tests.simulation.scenario import EMPTY_ENVIRONMENT, Scenario, list_step_names

_CHECK_COMMAND = "run-tests"
_CONTESTED_FILES = ("one", "two")


class MergeScenario(Scenario):
    def __init__(self, seed, run_directory):
        super().__init__(seed, run_directory)
        self._repository = FakeRepository(self._timeline, on_move=self._check_move)
        self._front_matter_by_file["TEAM.md"] += f"worktree: true\ncheck: {_CHECK_COMMAND}\n"
        for worker_id in self._worker_ids:  # such an agent's own check does not find its faults
            if self._rng.random() < 0.5:
                self._front_matter_by_file[f"agents/{worker_id}.md"] += "check: none\n"
        self._has_restarted = False
        self._step_names += ["do_merge"] * 5 + self._rng.sample(list_step_names(MergeScenario), 3)

    def run(self):
        with self._repository.patch_git():
            return super().run()

    def _choose_tool_call(self, agent):
        """Also do the work of the turn: resolve a conflict, repair the tree, or change a file."""
        worktree = self._team.agents[agent.name].own_worktree
        if worktree and self._rng.random() < 0.85:
            branch = get_worktree_branch(worktree)
            if "conflicts" in agent.prompt:
                self._repository.resolve_conflicts(branch)
            elif "exit code 1" in agent.prompt:
                self._repository.commit_file(branch, BROKEN_FILE, None)
            else:
                text = self._create_unique_text()
                name = self._rng.choice([text, text, *_CONTESTED_FILES, BROKEN_FILE])
                self._repository.commit_file(branch, name, text)
        return super()._choose_tool_call(agent)

    # Steps

    def do_merge(self):
        choices = [self._choose_agent_id(), self._choose_agent_id(), self._choose_route_id()]
        sources = self._rng.sample(choices, self._rng.randint(1, 3))
        self._send_request("merge", {"sources": sources, "squash": self._rng.random() < 0.3})

    def do_cancel_merge(self):
        if merge_ids := list(self._team.merge_queue.merges):
            self._send_request("cancel", {"route": self._rng.choice(merge_ids)})

    def do_run_merging_plan(self):
        _, arguments = self._build_plan_command()
        plan = orjson.loads(arguments["yaml"]) | {"merge": True}
        plan["nodes"].append({"id": "test", "run": _CHECK_COMMAND, "after": ["n0"]})
        self._send_request("plan-run", {"yaml": orjson.dumps(plan).decode()})

    def do_commit_to_target(self):
        self._timeline.log("the user commits")
        name = self._rng.choice([*_CONTESTED_FILES, "notes"])
        self._repository.commit_file(TARGET, name, self._create_unique_text())

    def do_leave_uncommitted_changes(self):
        self._timeline.log("the user's checkout is dirty")
        self._repository.is_checkout_dirty = True
        delay_s = self._rng.uniform(0, 4)
        self._schedule_step(delay_s, setattr, self._repository, "is_checkout_dirty", False)

    def _iterate_operator_commands(self):
        """A merge or a check waits while the team is stopped, or has lost its environment."""
        team = self._team
        host = self._choose_host()
        server = host.tmux_servers.get(host.workspace.get_tmux_socket_path(team.id))
        is_waiting = team.merge_queue.merges or team.merge_queue.landings or team.ledger.unverified
        has_lost_server = any(agent.process.server_lost for agent in team.list_members())
        is_running = team.running and server and server.is_alive and not has_lost_server
        if is_waiting and not is_running and not self._has_restarted:
            self._has_restarted = True
            yield "restart", EMPTY_ENVIRONMENT
        yield from super()._iterate_operator_commands()

    def _list_unsettled_work(self):
        landings = [landing.commit for landing in self._team.merge_queue.landings]
        return [*super()._list_unsettled_work(), *landings]

    # Invariants

    def _check_move(self, previous_commit, commit):
        require = self._environment.checker.require
        repository = self._repository
        self._timeline.log(f"the target moves from {previous_commit} to {commit}")
        intents = [landing.commit for landing in self._team.merge_queue.landings]
        require(commit in intents, f"the target moves to {commit} with no stored intent")
        require(commit in repository.passed_commits, f"{commit} lands, and has not passed")
        current_commit = repository.branches[TARGET]
        is_descendant = current_commit in repository.commits[commit].ancestors
        require(is_descendant, f"the target loses the commit {current_commit}")

    def _finish_run(self, shutdown_reply):
        """Compare the outcome of each merge and task with what the repository holds."""
        checker = self._environment.checker
        repository = self._repository
        target_line = repository.list_first_parents()
        landed_counts = Counter(map(repository.route_id_by_merge_commit.get, target_line))
        events = [record.event for record in self._environment.database.records]
        queued_commits = {
            event.route_id: event.commit for event in events if isinstance(event, MergeQueued)
        }
        for event in events:
            if isinstance(event, MergeRequested):
                self._check_merge(event, landed_counts[event.route_id], queued_commits)
            elif isinstance(event, ChangesRecorded):
                route = checker.find_route(event.route_id)
                is_broken = BROKEN_FILE in repository.commits[event.commit].tree
                has_check = checker.get_record(event.defined_at).event.check and event.commit_count
                is_done = route.first_outcome.status == "done"
                checker.require(
                    not (has_check and is_done and is_broken), f"{route.id} is done, and broken"
                )
        super()._finish_run(shutdown_reply)

    def _check_merge(self, requested, landed_count, queued_commits):
        checker = self._environment.checker
        route_id = requested.route_id
        is_done = checker.find_route(route_id).outcome.status == "done"
        checker.require(landed_count <= 1, f"{route_id} is applied twice")
        checker.require(is_done or not landed_count, f"{route_id} has landed, and is not done")
        if is_done and not requested.squash:
            target_commit = self._repository.commits[self._repository.branches[TARGET]]
            is_merged = queued_commits[route_id] in target_commit.ancestors
            checker.require(is_merged, f"{route_id} is done, and is not on the target")
