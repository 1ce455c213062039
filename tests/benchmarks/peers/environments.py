"""Isolates each orchestrator, with its own home directory, working directory and variables."""

import os
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.benchmarks.delivery import Sender
from tests.environment import TEAMLOG, Environment, wait_until

PEER_BIN_DIRECTORY = Path(__file__).parents[3] / ".peers/bin"


@dataclass(frozen=True)
class Orchestrator:
    """A running teamlog or peer, with one fake agent to send messages to."""

    send_message: Sender
    transcript_path: str  # the recipient's transcript
    server_processes: list[psutil.Process]
    mcp_server: psutil.Process  # one agent's MCP server


@contextmanager
def create_environment(env_type=Environment, **options):
    with (
        tempfile.TemporaryDirectory(prefix="tl-") as root,
        closing(env_type(Path(root).resolve(), **options)) as env,
    ):
        env.executable = TEAMLOG  # the executable that the other sections measure
        env.variables["PATH"] += f"{os.pathsep}{PEER_BIN_DIRECTORY}"
        yield env


def wait_for_relay_process(agent):
    def list_relay_processes():
        children = psutil.Process(agent["pid"]).children()
        return [child for child in children if "teamlog.infra.relay" in " ".join(child.cmdline())]

    return wait_until(list_relay_processes)[0]
