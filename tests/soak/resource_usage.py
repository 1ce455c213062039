"""Measures the memory and open files of teamlog's long-running processes."""

import time
from typing import NamedTuple

import psutil

_SAMPLE_COUNT = 5


class ResourceUsage(NamedTuple):
    memory_mb: float
    open_file_count: int


def get_coordinator_process(env):
    return psutil.Process(env.send_command("status")["coordinator"]["pid"])


def get_tmux_server_process(env):
    return psutil.Process(int(env.tmux.cmd("display", "-p", "#{pid}").stdout[0]))


def measure_usage_by_role(env):
    agents = env.send_command("status")["agents"].values()
    coordinator = get_coordinator_process(env)
    processes_by_role = {
        "supervisor": [coordinator.parent()],
        "coordinator": [coordinator],
        "relays": [relay for agent in agents for relay in psutil.Process(agent["pid"]).children()],
        "tmux server": [get_tmux_server_process(env)],
    }
    return {role: _measure_usage(processes) for role, processes in processes_by_role.items()}


def _measure_usage(processes):
    """The file count is the minimum of several samples, to exclude briefly opened files."""
    file_counts = []
    for _ in range(_SAMPLE_COUNT):
        file_counts.append(sum(process.num_fds() for process in processes))
        time.sleep(0.01)
    rss_bytes = sum(process.memory_info().rss for process in processes)
    return ResourceUsage(memory_mb=rss_bytes / 2**20, open_file_count=min(file_counts))
