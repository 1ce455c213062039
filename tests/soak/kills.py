"""Each function sends SIGKILL to a process, and then recovers as an operator would."""

import time

import psutil

from tests.environment import is_running, wait_until
from tests.soak import resource_usage

_MAX_KILL_DELAY_S = 0.08
_TEAM_RESTART_PROBABILITY = 0.1


def kill_coordinator(env, rng):
    # The lookup waits for the coordinator's reply, so the kill interrupts work, not its startup.
    coordinator = resource_usage.get_coordinator_process(env)
    time.sleep(rng.uniform(0, _MAX_KILL_DELAY_S))
    coordinator.kill()
    wait_until(lambda: not is_running(coordinator.pid))


def kill_agent(env, rng):
    name, agent = rng.choice(sorted(_get_agents(env).items()))
    time.sleep(rng.uniform(0, _MAX_KILL_DELAY_S))
    psutil.Process(agent["pid"]).kill()
    if rng.random() < _TEAM_RESTART_PROBABILITY:
        env.expect_success("restart")
    else:
        wait_until(lambda: _get_agents(env)[name]["status"] == "dead")
        env.expect_success("start-agent", name)


def kill_tmux_server(env, rng):
    time.sleep(rng.uniform(0, _MAX_KILL_DELAY_S))
    resource_usage.get_tmux_server_process(env).kill()
    env.expect_success("restart")


def _get_agents(env):
    return env.send_command("status")["agents"]


KILL_FUNCTION_BY_TARGET = {
    "coordinator": kill_coordinator,
    "agent": kill_agent,
    "tmux server": kill_tmux_server,
}
