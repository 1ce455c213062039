"""A temporary workspace with a team of fake agents, for the demo and the benchmarks."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from teamlog.domain.errors import TeamlogError
from teamlog.infra import client
from teamlog.infra.git.repository import Git
from teamlog.infra.workspace import create_workspace

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.projections.replies.teams import StartTeamReply

_OBJECTIVE = "Show how teamlog works.\n"
_AGENT_ENVIRONMENT = {"PATH": os.environ.get("PATH", os.defpath)}
_COMMAND_TIMEOUT_S = 60
_COORDINATOR_EXIT_TIMEOUT_S = 5
_COORDINATOR_EXIT_POLL_INTERVAL_S = 0.01


class Sandbox:
    """A workspace under `root`, with one fake agent for each entry of `scripts`."""

    def __init__(self, root: Path, scripts: dict[str, dict[str, Any]]) -> None:
        self.home_directory = root / "home"
        self.directory = root / "demo"
        self.team_directory = self.directory / ".team" / "current"
        agents_directory = self.team_directory / "agents"
        agents_directory.mkdir(parents=True)
        (self.team_directory / "TEAM.md").write_text(_OBJECTIVE)
        for name, script in scripts.items():
            role = f"---\nprovider: fake\nrole: Scripted\nscript: {json.dumps(script)}\n---\n"
            (agents_directory / f"{name}.md").write_text(role)
        os.environ["TEAMLOG_HOME"] = str(self.home_directory)
        self.workspace = create_workspace(str(self.directory))

    def send_command(self, command_name: str, /, **arguments: Any) -> Any:
        """Send a command to the coordinator. Raise `TeamlogError` if it fails."""
        reply: Reply = client.send_command(
            self.workspace,
            None,
            command_name,
            arguments,
            arguments.get("timeout_s", _COMMAND_TIMEOUT_S),
        )
        if not reply["ok"]:
            raise TeamlogError.from_reply(reply)
        return reply

    def run_git(self, *arguments: str) -> str:
        return Git(self.directory, _AGENT_ENVIRONMENT).run(*arguments)

    def write_settings(self, **settings: object) -> None:
        """Write TEAM.md with `settings` as its front matter."""
        lines = [f"{name}: {json.dumps(value)}\n" for name, value in settings.items()]
        (self.team_directory / "TEAM.md").write_text(f"---\n{''.join(lines)}---\n{_OBJECTIVE}")

    def create_repository(self, **settings: object) -> None:
        """Commit the workspace's files to a new repository, and give each agent a worktree.

        `settings` are further fields of TEAM.md.
        """
        self.write_settings(**{"worktree": True, **settings})
        self.run_git("init", "--quiet", "--initial-branch=main")
        self.run_git("config", "user.name", "Demo")
        self.run_git("config", "user.email", "demo@example.invalid")
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--message", "Add the project")

    def start(self, timeout_s: float = _COMMAND_TIMEOUT_S) -> StartTeamReply:
        reply: StartTeamReply = self.send_command(
            "quick-start",
            team_dir=str(self.team_directory),
            environment=_AGENT_ENVIRONMENT,
            consent=True,
            timeout_s=timeout_s,
        )
        return reply

    def stop(self) -> None:
        """Shut the team down, wait for the coordinator to exit, and delete the tmux socket."""
        client.send_command(self.workspace, None, "shutdown", {})
        deadline = time.monotonic() + _COORDINATOR_EXIT_TIMEOUT_S
        while time.monotonic() < deadline:
            with self.workspace.try_acquire_coordinator_lock() as has_lock:
                if has_lock:
                    break
            time.sleep(_COORDINATOR_EXIT_POLL_INTERVAL_S)
        Path(self.workspace.get_tmux_socket_path(self.team_directory.name)).unlink(missing_ok=True)


@contextmanager
def create_sandbox(scripts: dict[str, dict[str, Any]]) -> Iterator[Sandbox]:
    """Yield a `Sandbox`, and delete it on exit. This overwrites the process's TEAMLOG_HOME."""
    with tempfile.TemporaryDirectory(prefix="teamlog-") as root:
        instance = Sandbox(Path(root).resolve(), scripts)
        try:
            yield instance
        finally:
            instance.stop()
