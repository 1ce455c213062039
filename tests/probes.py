"""Reads a team's state in the test's own process.

Tests poll these. Starting the CLI for each poll would take most of a suite's CPU time.
"""

import json
import subprocess
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import orjson

from teamlog.infra import supervisor
from teamlog.infra.log.store import EventLog
from teamlog.projections.views.log import build_event_view

_STATUS_TIMEOUT_S = 2


def read_json_lines(path):
    """Return the records of a file that another process appends to, without a partial last line."""
    path = Path(path)
    if not path.exists():
        return []
    *complete_lines, _ = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in complete_lines]


@cache
def read_build_id(python_path):
    """Return the build id of the teamlog that is installed for the interpreter `python_path`."""
    program = "from teamlog.infra.version import BUILD_ID; print(BUILD_ID)"
    return subprocess.check_output([python_path, "-I", "-c", program], text=True).strip()


def query_status(workspace, build_id):
    """Return the reply to `status`, or None unless a coordinator of `build_id` answers it."""
    request = {
        "build": build_id,
        "replace": False,
        "id": "status",
        "at": time.time(),
        "token": None,
        "origin": {},
        "team": None,
        "command": "status",
        "arguments": {},
    }
    with suppress(OSError):
        if connection := supervisor.connect_to_coordinator(workspace):
            with connection, connection.makefile("rb") as reader:
                connection.settimeout(_STATUS_TIMEOUT_S)
                connection.sendall(json.dumps(request).encode() + b"\n")
                line = reader.readline()
                return json.loads(line) if line.endswith(b"\n") else None
    return None


def read_events(workspace):
    """Return what `events --json` prints, or None unless the log has exactly one team."""
    with closing(EventLog(workspace.log_location, writable=False)) as log:
        team_ids = log.list_team_ids()
        if len(team_ids) != 1:
            return None
        views = [build_event_view(record) for record in log.read_records(team_ids[0])]
    return orjson.loads(orjson.dumps(views))
