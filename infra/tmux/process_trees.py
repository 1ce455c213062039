"""Tracks the processes that descend from each agent's pane, for cleanup.

The launch token does not identify all of them: a process can clear its environment, and macOS
hides a shell's. Once a pane's process has exited, its tree can no longer be listed.
"""

import asyncio
import os
from contextlib import suppress

import psutil

from teamlog.infra.processes import tree
from teamlog.infra.tmux.server import TmuxClient, TmuxError, TmuxUnreachableError

_SCAN_DELAY_S = 1
_LIST_PANES_COMMAND = "list-panes -a -F '#{pane_dead} #{pane_pid} #{pid} #{@birth}'"


class ProcessTrees:
    """The known processes of each launch on one tmux server."""

    def __init__(self, tmux: TmuxClient) -> None:
        self._tmux = tmux
        self._trees: dict[str, set[psutil.Process]] = {}  # by launch id
        self._scheduled_scan: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._started_scan_count = 0

    def schedule_scan(self) -> None:
        """Schedule a scan unless one is scheduled. Call on pane output, so idle teams cost none."""
        if not self._scheduled_scan:
            self._scheduled_scan = asyncio.create_task(self._scan_after_delay())

    async def pop_tree(self, launch_id: str) -> set[psutil.Process]:
        """Return the running processes of a launch, and stop tracking them."""
        await self._scan_processes()
        return self._trees.pop(launch_id, set())

    async def _scan_after_delay(self) -> None:
        try:
            await asyncio.sleep(_SCAN_DELAY_S)
            await self._scan_processes()
        finally:
            self._scheduled_scan = None

    async def _scan_processes(self) -> None:
        """Update every tree. Callers that wait together, as in a restart, share one scan."""
        scan_count = self._started_scan_count
        async with self._lock:
            if self._started_scan_count > scan_count:
                return
            self._started_scan_count += 1
            roots = await self._find_roots()
            seeds = {
                launch_id: self._trees.get(launch_id, set()) | roots.get(launch_id, set())
                for launch_id in (*self._trees, *roots)
            }
            if seeds:
                trees = await asyncio.to_thread(tree.expand_trees, seeds)
                self._trees = {
                    launch_id: processes for launch_id, processes in trees.items() if processes
                }

    async def _find_roots(self) -> dict[str, set[psutil.Process]]:
        """Return the process of each live pane, by launch id.

        The pid of a dead pane may have been reused.
        """
        roots: dict[str, set[psutil.Process]] = {}
        with suppress(TmuxError, TmuxUnreachableError):
            for line in await self._tmux.run(_LIST_PANES_COMMAND):
                dead_flag, pid, server_pid, launch_id = line.split(" ", 3)
                if dead_flag != "0" or not launch_id:
                    continue
                with suppress(psutil.Error, OSError):
                    process = psutil.Process(int(pid))
                    # Between its fork and its setsid, it is in the tmux server's session.
                    is_session_leader = os.getsid(process.pid) == process.pid
                    if is_session_leader and str(process.ppid()) == server_pid:
                        roots.setdefault(launch_id, set()).add(process)
        return roots
