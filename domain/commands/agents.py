"""Commands that add, start, stop and hand off agents."""

from typing import Literal

from teamlog.domain.commands.base import Command
from teamlog.domain.commands.teams import LaunchCommand


class SpawnCommand(LaunchCommand):
    """The arguments of a command that adds an agent, and may send it a first `task`."""

    task: str | None = None
    return_: Literal["self", "detach", "transfer", "none"] | None = None
    job: str | None = None
    detach: bool = False
    consent: bool = False


class AddAgent(SpawnCommand, wire_name="add-agent"):
    """Add an agent, defined by a role file, by these fields, or by both."""

    new_agent_id: str | None = None
    role_file_path: str | None = None
    role: str | None = None
    prompt: str | None = None
    provider: str | None = None
    model: str | None = None
    directory: str | None = None
    worktree: bool | None = None
    profile: str | None = None
    command: str | None = None
    host: str | None = None
    base: str | None = None  # an agent or a git revision; it implies `worktree`


class ForkAgent(SpawnCommand, wire_name="fork-agent"):
    """Add an agent that starts with a copy of another agent's conversation."""

    source_agent_id: str | None = None  # None: the caller
    as_agent_id: str | None = None
    label: str | None = None


class StartAgent(Command, wire_name="start-agent"):
    """Start an agent that is not running. With `force`, restart one that is."""

    agent_id: str
    environment: dict[str, str] | None = None
    force: bool = False
    allow_fresh: bool = False
    timeout_s: float = 60


class ResetAgent(Command, wire_name="reset-agent"):
    """Restart an agent with its current role file and TEAM.md applied in full."""

    agent_id: str
    environment: dict[str, str] | None = None
    discard_session: bool = False
    consent: bool = False
    timeout_s: float = 60


class StopAgent(Command, wire_name="stop-agent"):
    """Stop an agent (`end`), cancel its task (`interrupt`), or remove it (`forget`)."""

    agent_id: str
    mode: Literal["end", "interrupt", "forget"] = "end"
    force: bool = False


class HandOff(Command, wire_name="handoff"):
    """Move an agent to a new conversation that starts from a brief."""

    agent_id: str | None = None  # None: the caller
    brief: str | None = None
    timeout_s: float = 1800


class InterruptAgent(Command, wire_name="interrupt"):
    """Stop a worker's running turn, and continue its task with `correction`."""

    agent_id: str
    correction: str | None = None
