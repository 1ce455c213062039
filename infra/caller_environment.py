"""Reads the environment variables that identify a caller and its pane. Standard library only."""

import os

_VARIABLE_NAMES = (
    "TMUX",
    "TMUX_PANE",
    "TMUX_TMPDIR",
    "USER",
    "USERNAME",
    "TZ",
    "TEAM_AGENT_LEADER_PANE_ID",
    "TEAM_AGENT_MACHINE_FINGERPRINT",
    "TEAM_AGENT_LEADER_SESSION_UUID_OVERRIDE",
)


def read_caller_environment() -> dict[str, str]:
    """Return the variables that are set, with every byte that is not UTF-8 replaced."""
    return {
        name: os.environ[name].encode(errors="replace").decode()
        for name in _VARIABLE_NAMES
        if name in os.environ
    }
