"""Finds out which CLIs run in the panes of the operator's own tmux server."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import psutil

from teamlog.domain.leadership.claims import PaneInfo
from teamlog.domain.state.leadership import LeaderPane
from teamlog.infra.processes import identity
from teamlog.infra.processes.launcher import TOKEN_VARIABLE
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.tmux.control_client import quote_argument
from teamlog.infra.tmux.server import TmuxError
from teamlog.infra.tmux.subprocess_client import NoTmuxServerError, SubprocessTmuxClient
from teamlog.infra.workspace import Workspace, parse_launcher_pid

_RECORDED_FIELDS = (
    "pane_id",
    "session_name",
    "window_index",
    "window_name",
    "pane_index",
    "pane_tty",
    "pane_current_command",
)
_SEPARATOR = "<teamlog>"
_PANE_FORMAT = quote_argument(
    _SEPARATOR.join(f"#{{{name}}}" for name in (*_RECORDED_FIELDS, "pane_pid", "@birth"))
)


class PaneFinder:
    """Describes panes as candidates for one team's leader.

    Its methods raise `TmuxUnreachableError` if a server is running but does not reply.
    """

    def __init__(self, workspace: Workspace, team_id: str) -> None:
        self._workspace = workspace
        self._option_prefix = f"teamlog-{workspace.key}{crc32(team_id.encode()):08x}"

    async def find_pane(self, tmux_socket: str, target: str) -> PaneInfo | None:
        """Return the pane that the tmux target `target` names, or None if there is none."""
        # Without `has-session`, `display` would fall back to another pane.
        quoted_target = quote_argument(target)
        command = f"has-session -t {quoted_target} ; display -p -t {quoted_target} {_PANE_FORMAT}"
        pane_infos = await self._query_panes(tmux_socket, command)
        return pane_infos[0] if pane_infos else None

    async def list_panes(self, tmux_socket: str) -> list[PaneInfo]:
        """Return every pane of the server whose process is running."""
        return await self._query_panes(tmux_socket, f"list-panes -a -F {_PANE_FORMAT}")

    async def _query_panes(self, tmux_socket: str, command: str) -> list[PaneInfo]:
        try:
            lines = await SubprocessTmuxClient(tmux_socket).run(command)
        except (NoTmuxServerError, TmuxError):
            return []
        panes_by_process = {}  # a window that is linked into two sessions is listed twice
        for line in lines:
            if _SEPARATOR not in line:
                continue
            *values, pid, worker_launch_id = line.split(_SEPARATOR)
            if len(values) != len(_RECORDED_FIELDS):
                continue
            pane_process = identity.get_process_identity(int(pid))
            if not pane_process:
                continue
            fields = dict(zip(_RECORDED_FIELDS, values, strict=True))
            fields["tmux_socket"] = tmux_socket
            pane_info = PaneInfo(fields=fields, process=pane_process)
            if not worker_launch_id:
                pane_info = self._detect_cli(pane_info)
            panes_by_process[pane_process] = pane_info
        return list(panes_by_process.values())

    def _detect_cli(self, pane_info: PaneInfo) -> PaneInfo:
        """Return `pane_info` with the details of the CLI in its foreground, if there is one."""
        for pid in identity.list_foreground_pids(identity.parse_pid(pane_info.process)):
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                argv = process.cmdline()
                for provider_name, provider in PROVIDERS.items():
                    if provider.matches_command_line(argv) and (
                        cli_identity := identity.get_process_identity(pid)
                    ):
                        return self._describe_cli(pane_info, provider_name, process, cli_identity)
        return pane_info

    def _describe_cli(
        self, pane_info: PaneInfo, provider_name: str, process: psutil.Process, cli_identity: str
    ) -> PaneInfo:
        environment = process.environ()
        workspace_key, _, launch_id = environment.get(TOKEN_VARIABLE, "").partition(":")
        is_started_by_launcher = (
            workspace_key == self._workspace.key and parse_launcher_pid(launch_id) == process.ppid()
        )
        outermost_pid = process.ppid() if is_started_by_launcher else process.pid
        leader_pane = LeaderPane(
            host=socket.gethostname(),
            socket=pane_info.fields["tmux_socket"],
            pane_id=pane_info.pane_id,
            pane_process=pane_info.process,
            cli_process=cli_identity,
            birth=launch_id if is_started_by_launcher else cli_identity,
            marks=self._option_prefix,
            shielded=outermost_pid == identity.parse_pid(pane_info.process),
        )
        working_directory = Path(os.path.realpath(process.cwd()))
        root, _ = self._workspace.read_identity()
        return replace(
            pane_info,
            provider=provider_name,
            leader_pane=leader_pane,
            is_in_workspace=working_directory.is_relative_to(root),
            uuid=environment.get("TEAM_AGENT_LEADER_SESSION_UUID"),
        )
