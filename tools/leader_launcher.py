"""Starts a leader, in the current pane or in a new session on the operator's tmux server."""

from __future__ import annotations

import marshal
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from zlib import crc32

from teamlog.domain import notes
from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.teams.system_prompts import LEADER_SYSTEM_PROMPT, build_leader_briefing
from teamlog.infra import client, login_files
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.stream import Stream
from teamlog.infra.processes import identity, job_control, launcher
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.base import LaunchRequest
from teamlog.infra.queries.liveness import observe_stream
from teamlog.infra.relay import build_relay_command
from teamlog.infra.workspace import Workspace, create_leader_launch_id
from teamlog.tools.formatting.terminal import print_note

if TYPE_CHECKING:
    import libtmux

    from teamlog.projections.replies.leadership import LaunchLeaderReply, StartLeaderReply

# Set in the pane of a session that was created for the leader.
_LEADER_SESSION_VARIABLE = "TEAMLOG_LEADER_SESSION"
_CLI_ENTRY_CODE = "from teamlog.tools.cli.main import main; main()"
_MAX_DIRECTORY_NAME_CHARACTERS = 24
_PANE_START_TIMEOUT_S = 5
_PANE_START_POLL_INTERVAL_S = 0.01
_EARLY_EXIT_THRESHOLD_S = 5


def select_start_mode(requested_session: str | None, in_tmux: bool, has_session: bool) -> str:
    """Return the `mode` field of the `start-leader` command."""
    if requested_session:
        return "attach_existing"
    if in_tmux:
        return "exec_provider"
    return "attach_existing" if has_session else "new_tmux_session"


def is_in_leader_session() -> bool:
    """Return whether this process was started by another that has created a session for it."""
    return _LEADER_SESSION_VARIABLE in os.environ


@dataclass(frozen=True)
class LeaderLauncher:
    """Runs the CLI of `provider`, with the operator's `arguments`, as a team's leader."""

    workspace: Workspace
    team_id: str | None
    provider: str
    arguments: tuple[str, ...]
    is_fresh: bool = False  # start a new conversation, even if the last one can be resumed

    def start(self, requested_session: str | None, attach_only: bool) -> LaunchLeaderReply:
        """Start the leader, or attach to its session. Return only if stdin is not a terminal.

        With `requested_session` or `attach_only`, no session is created.
        """
        PROVIDERS[self.provider].check_policy()
        # The leader and tmux inherit this process's environment.
        for variable in self.workspace.get_secret_variable_names():
            del os.environ[variable]
        session_name = requested_session or self._get_default_session_name()
        in_tmux = bool(os.environ.get("TMUX"))
        session_exists = False
        if requested_session or not in_tmux:
            session_exists = _has_tmux_session(session_name)
        mode = select_start_mode(
            requested_session=requested_session, in_tmux=in_tmux, has_session=session_exists
        )
        if mode == "exec_provider":
            sys.exit(self._run_in_current_pane())
        if not session_exists and (requested_session or attach_only):
            raise StateError(
                reason="no_leader_session",
                message=f"tmux has no session {session_name!r}.",
                action=f"teamlog {self.provider}",
            )
        if session_exists and (self.arguments or self.is_fresh):
            raise StateError(
                reason="leader_session_exists",
                message=(
                    f"The leader in session {session_name} is already running, "
                    "so these arguments cannot be passed to it."
                ),
                action=f"teamlog {self.provider} (joins it); or exit it, and run this again.",
            )
        if session_exists:
            self._send_start_leader(mode, session_name=session_name)
        else:
            self._create_session(session_name)

        tmux_command = "switch-client" if in_tmux else "attach-session"
        argv = ["tmux", tmux_command, "-t", f"={session_name}"]
        if sys.stdin.isatty():
            os.execvp(argv[0], argv)
        summary = f"The leader runs in tmux session {session_name}. To see it: {' '.join(argv)}"
        return {"ok": True, "mode": mode, "session_name": session_name, "summary": summary}

    def _get_workspace_directory(self) -> str:
        path, _ = self.workspace.read_identity()
        return path

    def _get_working_directory(self) -> str:
        """Return the current directory if it is in the workspace, else the workspace directory."""
        directory = self._get_workspace_directory()
        return os.getcwd() if Path.cwd().is_relative_to(directory) else directory

    def _get_default_session_name(self) -> str:
        directory = self._get_workspace_directory()
        name = re.sub(r"[^A-Za-z0-9]+", "-", os.path.basename(directory))
        checksum = crc32(os.fsencode(directory))
        return f"teamlog-{self.provider}-{name[:_MAX_DIRECTORY_NAME_CHARACTERS]}-{checksum:08x}"

    def _send_start_leader(self, mode: str, session_name: str | None) -> StartLeaderReply:
        arguments = {"provider": self.provider, "mode": mode, "session_name": session_name}
        reply: StartLeaderReply = client.send_command(
            self.workspace, self.team_id, "start-leader", arguments
        )
        if not reply["ok"]:
            raise TeamlogError.from_reply(reply)
        return reply

    def _create_session(self, session_name: str) -> None:
        """Create a session whose pane runs this same teamlog command.

        The pane gets this process's environment, not the tmux server's.
        """
        exports = self._send_start_leader("new_tmux_session", session_name=session_name)["exports"]
        argv = [sys.executable, "-P", "-c", _CLI_ENTRY_CODE, self.provider]
        argv += ["--workspace", self._get_workspace_directory()]
        argv += ["--team", exports["TEAM_AGENT_TEAM_ID"]]
        if self.is_fresh:
            argv.append("--fresh")
        argv += ["--", *self.arguments]
        environment = {**os.environ, **exports, _LEADER_SESSION_VARIABLE: session_name}
        launch_directory = self.workspace.get_launch_directory(create_leader_launch_id())
        os.makedirs(launch_directory)
        spec_path = Path(launch_directory, launcher.SPEC_FILE)
        spec_path.write_bytes(marshal.dumps((argv, environment, self._get_working_directory())))

        pane_argv = build_isolated_python_command(
            "teamlog.infra.processes.launcher", launch_directory, "TMUX", "TMUX_PANE"
        )
        result = _create_tmux_client().cmd(
            "new-session", "-d", "-s", session_name, "-n", LEADER, "--", *pane_argv
        )
        # The pane deletes the file after reading it. Wait for that, because a launch directory is
        # kept only while the process that created it is running.
        deadline = time.monotonic() + _PANE_START_TIMEOUT_S
        while result.returncode == 0 and spec_path.exists() and time.monotonic() < deadline:
            time.sleep(_PANE_START_POLL_INTERVAL_S)
        if spec_path.exists():
            spec_path.unlink()
            cause = "\n".join(result.stderr).strip() or "no answer"
            raise StateError(
                reason="tmux_failed",
                message=f"tmux could not start the leader: {cause}",
                action="teamlog doctor",
            )

    def read_stream(self) -> Stream:
        """Return the team's stream, in which the agents whose processes are gone are dead."""
        repository = TeamRepository(self.workspace, writable=False)
        stream = repository.select_stream(self.team_id, must_be_started=False)
        return observe_stream(self.workspace, stream)

    def _find_last_session_id(self, leader: Agent) -> str | None:
        """Return the id of the leader's last conversation, if this launch is to resume it."""
        provider = PROVIDERS[self.provider]
        option_names = {argument.partition("=")[0] for argument in self.arguments}
        if self.is_fresh or option_names.intersection(provider.session_arguments):
            return None
        leader_pane = leader.pane.leader_pane if leader.pane else None
        if leader_pane and identity.is_running(leader_pane.cli_process):
            return None  # two processes must not write one transcript
        for session in (leader.session, leader.previous_session):
            if not session or not session.transcript:
                continue
            path = PROVIDERS[session.provider].locate_transcript(session.transcript)
            if not os.path.isfile(path):
                continue
            if session.provider == self.provider and provider.can_resume_in(os.getcwd(), path):
                return session.id
            return None
        return None

    def _run_in_current_pane(self) -> int:
        """Run the agent CLI as a child process, and return its exit status."""
        in_leader_session = bool(os.environ.pop(_LEADER_SESSION_VARIABLE, None))
        exports = {}
        if not in_leader_session:  # otherwise `_create_session` has already sent the command
            exports = self._send_start_leader("exec_provider", session_name=None)["exports"]
        launch_id = create_leader_launch_id()
        os.chdir(self._get_working_directory())
        stream = self.read_stream()
        session_id = self._find_last_session_id(stream.team.leader)
        if session_id:
            print_note(
                f"Resuming the last conversation. For a new one: teamlog {self.provider} --fresh"
            )
        briefing = build_leader_briefing(stream.team) + notes.format_notes_for_prompt(
            stream, LEADER
        )
        settings = stream.team.settings
        definition = AgentDefined(
            agent_id=LEADER,
            provider=self.provider,
            role=LEADER,
            prompt="",
            transport=settings.transport if settings else "auto",
        )
        request = LaunchRequest(
            agent=definition,
            system_prompt=LEADER_SYSTEM_PROMPT + briefing,
            working_directory=os.getcwd(),
            is_trusted=False,
            environment={**os.environ, **exports, **self.workspace.get_agent_variables(launch_id)},
            launch_directory=self.workspace.get_launch_directory(launch_id),
            relay_command=build_relay_command(self.workspace, launch_id),
            session_id=session_id,
            is_resume=session_id is not None,
            arguments=self.arguments,
        )
        launch_spec = PROVIDERS[self.provider].build_launch_spec(request)
        launch_spec.write_files(request.launch_directory)
        environment = {
            **request.environment,
            **launch_spec.environment,
            "PWD": request.working_directory,
        }
        start_time = time.monotonic()
        exit_status = job_control.run_foreground_job(
            launch_spec.argv, environment, self._send_attach_leader
        )
        login_files.restore_links(request.launch_directory)
        exited_early = time.monotonic() - start_time < _EARLY_EXIT_THRESHOLD_S
        if exit_status != 0 and in_leader_session and exited_early:
            input("Press Enter to close.")  # the CLI's error output disappears with the session
        return exit_status

    def _send_attach_leader(self) -> None:
        client.send_command(self.workspace, self.team_id, "attach-leader", {"source": "launch"})


def _create_tmux_client() -> libtmux.Server:
    """Return a client of the operator's tmux server."""
    import libtmux  # takes about 80 ms, which a launch in the current pane does not need

    return libtmux.Server()


def _has_tmux_session(session_name: str) -> bool:
    # `Server.has_session` raises for a name that contains "." or ":", which the operator can pass.
    return _create_tmux_client().cmd("has-session", "-t", f"={session_name}").returncode == 0
