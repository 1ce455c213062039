"""The tmux session that holds a team's worker panes."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from teamlog.domain.state.agents import Pane
from teamlog.infra.processes import tree
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.control_client import ControlClient
from teamlog.infra.tmux.process_trees import ProcessTrees
from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError, ensure_session
from teamlog.infra.tmux.subprocess_client import NoTmuxServerError, SubprocessTmuxClient
from teamlog.infra.workspace import Workspace

_MAX_OPEN_ATTEMPTS = 5
_UNREACHABLE_RETRY_DELAY_S = 1


class TmuxSession:
    """Opens and closes worker panes on a team's private server, which it starts on demand."""

    def __init__(
        self,
        workspace: Workspace,
        team_id: str,
        name: str,
        on_pane_changed: Callable[[str | None], None],
    ) -> None:
        """`on_pane_changed` receives the id of a pane that changed, or None if any may have."""
        self._workspace = workspace
        self.name = name
        self._socket_path = workspace.get_tmux_socket_path(team_id)
        self._on_pane_changed = on_pane_changed
        self.control_client = ControlClient(self._socket_path, name, self._handle_pane_change)
        self._process_trees = ProcessTrees(self.control_client)
        self._close_lock = asyncio.Lock()
        self._creation_task: asyncio.Task[None] | None = None
        self._has_no_server = not os.path.exists(self._socket_path)

    def _handle_pane_change(self, pane_id: str | None) -> None:
        if pane_id:
            self._process_trees.schedule_scan()
        self._on_pane_changed(pane_id)

    async def open_pane(self, agent_id: str, launch_id: str) -> Pane:
        """Return the pane of `launch_id`, opening it if needed. Raise `TmuxError` on failure."""
        token = self._workspace.get_token(launch_id)
        argv = build_isolated_python_command(
            "teamlog.infra.processes.launcher", self._workspace.get_launch_directory(launch_id)
        )
        error_message = "tmux does not answer"
        # The session may not exist yet, or may end when a restart closes its last pane.
        for attempt_index in range(_MAX_OPEN_ATTEMPTS):
            try:
                if attempt_index > 0 or self._has_no_server:
                    await self._create_session()
                return await panes.open_window(
                    self.control_client,
                    session_name=self.name,
                    window_name=agent_id,
                    launch_id=launch_id,
                    token=token,
                    argv=argv,
                )
            except (TmuxError, TmuxUnreachableError) as error:
                error_message = str(error) or error_message
                await asyncio.sleep(attempt_index / 10)
        raise TmuxError(error_message)

    async def close_pane(self, pane: Pane) -> None:
        """Close `pane`, and return once all its processes have exited."""
        await self._terminate_launch(pane.launch_id, [pane])

    async def close_launch(self, launch_id: str) -> None:
        """Like `close_pane`, for a launch that may or may not have a pane."""
        launch_panes: list[Pane] = []
        with suppress(TmuxError, TmuxUnreachableError):
            launch_panes = await panes.list_launch_panes(
                self.control_client, session_name=self.name, launch_id=launch_id
            )
        await self._terminate_launch(launch_id, launch_panes)

    async def _terminate_launch(self, launch_id: str, launch_panes: list[Pane]) -> None:
        token = self._workspace.get_token(launch_id)
        processes = await asyncio.to_thread(tree.find_processes_by_token, token)
        processes |= await self._process_trees.pop_tree(launch_id)
        async with self._close_lock:  # tmux can crash if a session's last windows close together
            for pane in launch_panes:
                await panes.close_pane(self.control_client, pane)
        await asyncio.to_thread(tree.terminate_processes, processes, token)

    async def is_server_lost(self) -> bool:
        """Return whether the server that teamlog started is gone. Another may have its socket."""
        try:
            output = await SubprocessTmuxClient(self._socket_path).run("show -sv exit-empty")
        except NoTmuxServerError:
            return True
        except (TmuxUnreachableError, TmuxError):
            return False
        return output != ["off"]

    async def close(self) -> None:
        """Close the placeholder window. The server exits unless a user has opened a pane in it."""
        await panes.close_placeholder(self.control_client, self.name)
        with suppress(TmuxUnreachableError, TmuxError):
            await SubprocessTmuxClient(self._socket_path).run("set -s exit-empty on")

    async def ensure_server(self) -> None:
        """Start the server without any agent's pane, so that it can store environments."""
        if await self.is_server_lost():
            await self._create_session()

    async def close_all_launches(self) -> None:
        """Terminate every agent and close the session. Panes that users opened are kept."""
        for launch_id in await self._list_launch_ids():
            await self.close_launch(launch_id)
        await self.close()

    async def _list_launch_ids(self) -> list[str]:
        """Retries while the server is unresponsive, because only it knows of its agents."""
        client = SubprocessTmuxClient(self._socket_path)
        while True:
            try:
                lines = await client.run("list-panes -a -F '#{@birth}'")
            except (TmuxError, NoTmuxServerError):
                return []
            except TmuxUnreachableError:
                await asyncio.sleep(_UNREACHABLE_RETRY_DELAY_S)
            else:
                return [launch_id for launch_id in lines if launch_id]

    async def _create_session(self) -> None:
        """Concurrent callers share one attempt."""
        if not self._creation_task or self._creation_task.done():
            self._creation_task = asyncio.create_task(
                asyncio.to_thread(ensure_session, self._socket_path, self.name)
            )
        await asyncio.shield(self._creation_task)
        self._has_no_server = False
