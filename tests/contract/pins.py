"""The files in `pinned/` record the public contract. A change may add to them, and no more.

To add what is new, run the tests with TEAMLOG_UPDATE_PINS=1 and review the diff.
"""

import json
import os
from pathlib import Path

_PINNED_DIRECTORY = Path(__file__).with_name("pinned")
# The keys of these objects are data, such as dates and ids, which differ from run to run.
_MAPPING_PATHS = {
    *("agents", "agent_health", "days", "routes"),
    *("time", "usage", "messages", "results.by_status"),
}


def list_key_paths(value, prefix=""):
    """Return the path of each key in the JSON `value`, such as `routes[].outcome.status`.

    A key of an object in `_MAPPING_PATHS` is written as `*`, such as `days.*.tokens`.
    """
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            name = "*" if prefix in _MAPPING_PATHS else key
            path = f"{prefix}.{name}" if prefix else name
            paths |= {path, *list_key_paths(item, path)}
    elif isinstance(value, list):
        for item in value:
            paths |= list_key_paths(item, f"{prefix}[]")
    return paths


def load_pins(name, actual):
    """Return the contents of `pinned/NAME.json`. With TEAMLOG_UPDATE_PINS, write `actual` first."""
    path = _PINNED_DIRECTORY / f"{name}.json"
    if os.environ.get("TEAMLOG_UPDATE_PINS"):
        lines = [f" {json.dumps(key)}: {json.dumps(actual[key])}" for key in sorted(actual)]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return json.loads(path.read_text())
