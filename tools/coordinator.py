"""The entry point and composition root of the coordinator process, which the supervisor starts."""

import asyncio
import gc
import logging
import os
import socket
import sys

from teamlog.infra.coordinator.server import Server
from teamlog.infra.workspace import Workspace
from teamlog.tools.mcp.session import Session

_THREAD_SWITCH_INTERVAL_S = 0.0005  # so that the thread loading the SDK does not delay deliveries


async def run_coordinator(workspace: Workspace, listener: socket.socket) -> None:
    """Serve requests on `listener`, then exit the process."""
    server = Server(workspace, Session)
    gc.freeze()  # the supervisor disabled garbage collection for loading the log, which is done
    gc.enable()
    exit_status = await server.serve(listener)
    os._exit(exit_status)  # all events are stored, so no thread needs to be joined


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)
    directory, listener_descriptor, lock_descriptor = sys.argv[1:]
    for descriptor in (listener_descriptor, lock_descriptor):
        os.set_inheritable(int(descriptor), False)  # tmux would hold it after this process exits
    workspace = Workspace(directory)
    listener = socket.socket(fileno=int(listener_descriptor))
    asyncio.run(run_coordinator(workspace, listener))
