"""A night of work on real Claude Code and Codex, compressed in time, with nobody to approve."""

import json
import os
import re
import signal
import time
from collections import Counter

from tests.environment import wait_until
from tests.reboot import kill_all_processes
from tests.repositories import (
    CHECK,
    assert_target_never_failed_the_check,
    create_repository,
    list_files,
    run_git,
)

AGENTS = ("claude", "codex")
NODE_IDS = [f"n{index:02}" for index in range(30)]
RULES = ["touch *", "git add *", "git commit *", "git mv *"]
BROKEN_NODE_ID = "n05"  # its first answer fails the check
RESPONSE_TOKENS = 11
STEP_TIMEOUT_S = 120


class NightModel:
    """Commits one file for each node. A request can be held, so that a fault meets an open turn."""

    def __init__(self):
        self.response_counts = Counter()
        self.limit_reset_time = 0
        self.held_agents = set()
        self.waiting_agents = set()

    def choose_response(self, request):
        is_limited = request.agent == "claude" and time.time() < self.limit_reset_time
        if request.agent in self.held_agents and not request.tool_results and not is_limited:
            self.waiting_agents.add(request.agent)
            wait_until(lambda: request.agent not in self.held_agents, STEP_TIMEOUT_S)
            return {}  # its process is gone
        if is_limited:
            return {"limit": self.limit_reset_time}
        self.response_counts[request.agent] += 1
        if request.tool_results and not request.new_texts:
            return {}
        if "is not done" in request.new_texts[-1]:
            return {"run": "git mv BROKEN repaired && git commit -m repair"}
        node_id = re.search(r"from operator for (\w+)", request.new_texts[-1])[1]
        names = f"{node_id} BROKEN" if node_id == BROKEN_NODE_ID else node_id
        return {"run": f"touch {names} && git add {names} && git commit -m {node_id}"}

    def hold_next_turns(self, *agents):
        self.held_agents = set(agents)
        wait_until(lambda: self.waiting_agents == set(agents), STEP_TIMEOUT_S)

    def release_turns(self):
        self.held_agents = set()
        self.waiting_agents = set()


def build_plan():
    """Return two chains of nodes, one for each agent."""
    nodes = []
    for index, node_id in enumerate(NODE_IDS):
        node = {"id": node_id, "agent": AGENTS[index % 2], "task": f"WRITE-{node_id}"}
        nodes.append(node | {"after": NODE_IDS[max(0, index - 2) : max(0, index - 1)]})
    return {"merge": True, "nodes": nodes}


def test_a_plan_lands_through_a_limit_two_crashes_a_killed_coordinator_and_a_reboot(env):
    def wait_for_nodes(count):
        wait_until(lambda: len(env.list_events("plan.node_ended")) >= count, STEP_TIMEOUT_S)

    create_repository(env)
    env.log_in_to_claude()
    model = NightModel()
    env.model.script = model.choose_response
    roles = {name: {"provider": name} for name in AGENTS}
    env.start_team(roles, worktree=True, check=CHECK, allow=RULES)
    env.expect_success("plan run", "-", stdin=json.dumps(build_plan()).encode())

    wait_for_nodes(2)
    model.limit_reset_time = int(time.time()) + 10
    wait_until(lambda: env.list_events("agent.rate_limited"))
    for name in reversed(AGENTS):
        model.hold_next_turns(name)
        os.kill(env.get_agent(name)["pid"], signal.SIGKILL)
        wait_until(
            lambda name=name: env.list_events("agent.summoned", agent_id=name, reason="crashed")
        )
        model.release_turns()
    env.kill_coordinator()
    model.hold_next_turns("claude")
    kill_all_processes(env)
    model.release_turns()
    env.expect_success("restart")

    assert env.expect_success("plan show", "j1", "--wait", "--timeout", "400")["status"] == "done"
    assert env.list_events("approval.requested") == []
    assert list_files(env) == [*NODE_IDS, "repaired"]
    assert_target_never_failed_the_check(env)
    summary = env.expect_success("summary")
    assert (summary["needs_you"], summary["failed"]["count"], summary["open"]["count"]) == (
        [],
        0,
        0,
    )
    subjects = run_git(env, "log", "--no-merges", "--format=%s", "main").split("\n")
    assert sorted(subjects[:-2]) == [*NODE_IDS, "repair"]
    assert summary["merged"]["commit_count"] == len(NODE_IDS) + 1
    assert summary["time"]["claude"]["rate_limited_s"] > 0
    assert {name: usage["tokens"] for name, usage in summary["usage"].items()} == {
        name: count * RESPONSE_TOKENS for name, count in model.response_counts.items()
    }
