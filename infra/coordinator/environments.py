"""The environment variables that a team's agents were started with, for resuming and spawning.

They contain API keys, so they are never written to disk. They are stored as options of the team's
tmux server, which outlives the coordinator.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

import orjson

from teamlog.domain.errors import StateError
from teamlog.infra.providers import SESSION_VARIABLE_PATTERN
from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import SubprocessTmuxClient

Environment = dict[str, str]  # names and values are bytes decoded as Latin-1, for transport in JSON

_TEAM_KEY = ""
# The variables that tie a process to the caller's terminal, identity or conversation.
_CALLER_VARIABLE = re.compile(
    r"TMUX|TMUX_PANE|STY|COLUMNS|LINES|TERMCAP|TERM_PROGRAM.*|TEAM_AGENT_.*|"
    + SESSION_VARIABLE_PATTERN
)


def decode_environment(environment: Environment) -> dict[str, str]:
    """Convert `environment` from its Latin-1 transport encoding to the file system encoding."""
    return {
        os.fsdecode(name.encode("latin-1")): os.fsdecode(value.encode("latin-1"))
        for name, value in environment.items()
    }


def remove_caller_variables(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment` without the variables of the caller's terminal, identity or session."""
    return {
        name: value for name, value in environment.items() if not _CALLER_VARIABLE.fullmatch(name)
    }


def _format_option_name(key: str) -> str:
    return "@environment" + key.encode().hex()


class Environments:
    """A team's default environment, and the overrides of agents that were started separately."""

    def __init__(self, tmux_socket: str) -> None:
        self._tmux = SubprocessTmuxClient(tmux_socket)
        # By agent id or `_TEAM_KEY`. None clears an agent's override.
        self._unsaved: dict[str, Environment | None] = {}

    def set_for_team(self, environment: Environment, started_agent_ids: Iterable[str] = ()) -> None:
        """Set the team's default, and clear the overrides of `started_agent_ids`."""
        self._unsaved[_TEAM_KEY] = environment
        for agent_id in started_agent_ids:
            self._unsaved[agent_id] = None

    def set_for_agent(self, agent_id: str, environment: Environment) -> None:
        self._unsaved[agent_id] = environment

    async def save_to_tmux(self) -> None:
        """Write the unsaved environments to tmux. They stay unsaved if no server is running."""
        batch = dict(self._unsaved)
        commands = [
            f"set -s {_format_option_name(key)} {orjson.dumps(environment).hex()}"
            for key, environment in batch.items()
        ]
        with suppress(TmuxError, TmuxUnreachableError):
            await self._tmux.run(*commands)
            # An entry that was set during the write stays unsaved.
            self._unsaved = {
                key: environment
                for key, environment in self._unsaved.items()
                if key not in batch or batch[key] is not environment
            }

    async def get_for_agent(self, agent_id: str) -> Environment:
        """Return the agent's override, or else the team's default.

        Raises `StateError` if there is neither.
        """
        for key in (agent_id, _TEAM_KEY):
            if key in self._unsaved:
                environment = self._unsaved[key]
            else:
                environment = await self._read_saved(key)
            if environment is not None:
                return environment
        raise StateError(
            reason="no_environment",
            message="The environment that the team was started in went with its tmux server.",
            action="teamlog restart",
        )

    async def _read_saved(self, key: str) -> Environment | None:
        with suppress(TmuxError, TmuxUnreachableError):
            lines = await self._tmux.run(f"show -sqv {_format_option_name(key)}")
            if lines:
                environment: Environment | None = orjson.loads(bytes.fromhex(lines[0]))
                return environment
        return None
