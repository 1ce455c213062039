"""The documented limits, each with a request that can be built at any size.

A `prepare_*` function does the setup, and returns a function that sends the request and returns
the reply. Only the returned function is measured.
"""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from teamlog.domain.errors import TeamlogError
from tests.environment import wait_until
from tests.scripts import FOREVER_MS

KIB = 1 << 10
MIB = 1 << 20

_ROLE_FRONT_MATTER = "---\nprovider: fake\n---\n"
_MAX_OVERHEAD_BYTES = 2 * KIB  # upper bound on what teamlog adds to an event, request or prompt
_VERSION_POLL_INTERVAL_S = 0.3


class Limit(NamedTuple):
    name: str
    prepare_request: Callable  # (env, size) -> a function that sends the request
    size: int
    expected_text: str  # must occur in the error or the action of a rejection
    margin: int = 0  # a request that is this far below `size` always fits

    @property
    def accepted_size(self):
        return self.size - self.margin

    @property
    def rejected_size(self):
        return self.size + 1

    def is_named_in_error(self, reply):
        return not reply["ok"] and self.expected_text in reply["error"] + reply.get("action", "")


def start_team(env):
    """Start a team with an idle agent `w`, and an agent `busy` whose turn never ends."""
    env.start_team({"w": {}, "busy": {"turn_ms": FOREVER_MS}})
    env.deliver_message("busy", "a turn that does not end")
    wait_until(lambda: env.list_events("message.confirmed"))


def wait_for_stable_version(env):
    """Return the log's version once two consecutive polls agree."""
    previous_version = None
    while True:
        time.sleep(_VERSION_POLL_INTERVAL_S)
        version = env.send_command("status")["version"]
        if version == previous_version:
            return version
        previous_version = version


def _prepare_body(pattern, env, size):
    """The body is `size` bytes of repeated `pattern`; padding replaces a truncated character."""
    text = (pattern * size).encode()[:size].decode(errors="ignore")
    body = text.encode().ljust(size, b"x")
    options = ["--until", "answered", "--timeout", "120"]
    return lambda: env.run_json("send", "w", "-", *options, stdin=body)


def _prepare_message_id(env, size):
    return lambda: env.run_json("send", "w", "x", "--until", "answered", "--message-id", "i" * size)


def _prepare_task_id(env, size):
    return lambda: env.run_json("send", "w", "x", "--until", "answered", "--task", "i" * size)


def _prepare_add_agent(env, role_text, *options, variables=None):
    role_file_count = len(list(env.root.glob("*.md")))
    role_path = env.root / f"a{role_file_count}.md"
    role_path.write_text(role_text)
    return lambda: env.run_json("add-agent", "--role-file", role_path, *options, env=variables)


def _prepare_role_file(env, size):
    return _prepare_add_agent(env, _ROLE_FRONT_MATTER.ljust(size, "x"))


def _prepare_front_matter(env, size):
    fields = "\nprovider: fake\nignored: [".ljust(size - 1, "x").replace("xxx", "x, ") + "]"
    return _prepare_add_agent(env, f"---{fields}\n---\n")


def _prepare_codex_prompt(env, size):
    """The `codex` executable is a stub that shows an empty input field, as Codex does."""
    stub_path = env.root / "codex"
    stub_path.write_text("#!/bin/sh\nprintf '\\n› '; exec sleep 600\n")
    stub_path.chmod(0o700)
    variables = {"PATH": f"{env.root}:{env.variables['PATH']}"}
    role_text = "---\nprovider: codex\n---\n" + "x" * size
    return _prepare_add_agent(env, role_text, "--yes", variables=variables)


def _prepare_profile(env, size):
    (env.team_directory / "profiles").mkdir(exist_ok=True)
    (env.team_directory / "profiles/p.env").write_text("API_KEY=a".ljust(size - 1) + "b")
    return _prepare_add_agent(env, "---\nprovider: fake\nprofile: p\n---\n", "--yes")


def _prepare_event(env, size):
    line = json.dumps({"event": "x.large", "text": "x" * size}).encode()
    return lambda: env.run_json("append", stdin=line)


def _build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def _prepare_nested_event(env, depth):
    line = json.dumps({"event": "x.deep", "value": _build_nested_list(depth - 1)}).encode()
    return lambda: env.run_json("append", stdin=line)


def _prepare_socket_request(env, size):
    def send_request():
        try:
            return env.send_command("start-agent", agent_id="w", environment={"LARGE": "x" * size})
        except TeamlogError as error:
            return error.to_reply()

    return send_request


def prepare_tool_call(env, metadata):
    params = {"name": "routes", "_meta": {"value": metadata}}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})

    def call_tool():
        with subprocess.Popen(
            [env.executable, "mcp-server"],
            cwd=env.directory,
            env=env.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as relay:
            print(line, file=relay.stdin, flush=True)
            reply = json.loads(relay.stdout.readline())
        return {"ok": "result" in reply, "error": reply.get("error", {}).get("message")}

    return call_tool


def _prepare_large_tool_call(env, size):
    return prepare_tool_call(env, "x" * size)


def _prepare_nested_tool_call(env, depth):
    return prepare_tool_call(env, _build_nested_list(depth - 3))


def _prepare_children(env, count):
    variables = {"TEAMLOG_TOKEN": env.get_agent_variables("busy")["TEAMLOG_TOKEN"]}

    def add_children():
        parents = [agent["parent"] for agent in env.send_command("status")["agents"].values()]
        replies = [
            env.run_json("add-agent", "--provider", "fake", env=variables)
            for _ in range(parents.count("busy"), count)
        ]
        return replies[-1]

    return add_children


def _prepare_queued_messages(env, count):
    queued_count = len(env.send_command("status")["queued_messages"])

    def send_messages():
        replies = [
            env.send_command("send", to="busy", content="x") for _ in range(queued_count, count)
        ]
        return replies[-1]

    return send_messages


def _prepare_agents(env, count):
    """`start_team` has already written the role files of two agents."""
    env.write_team({f"n{index}": {} for index in range(count - 2)})
    return lambda: env.run_json("quick-start", "--timeout", "600")


FAST_LIMITS = [
    Limit("body: words", partial(_prepare_body, "some words "), MIB, "1 MiB"),
    Limit("body: control characters", partial(_prepare_body, "\x01"), MIB, "1 MiB"),
    Limit("body: accents", partial(_prepare_body, "\u0301\u0323"), MIB, "1 MiB"),
    Limit("body: lines", partial(_prepare_body, "-\n"), MIB, "1 MiB"),
    Limit("message id", _prepare_message_id, 128, "128"),
    Limit("task id", _prepare_task_id, 128, "128"),
    Limit("role file", _prepare_role_file, MIB, "1 MiB"),
    Limit("front matter", _prepare_front_matter, 64 * KIB, "64 KiB"),
    Limit("profile", _prepare_profile, MIB, "1 MiB"),
    Limit("event", _prepare_event, 8 * MIB, "8 MiB", margin=_MAX_OVERHEAD_BYTES),
    Limit("request", _prepare_socket_request, 8 * MIB, "8 MiB", margin=_MAX_OVERHEAD_BYTES),
    Limit(
        "request over MCP", _prepare_large_tool_call, 8 * MIB, "8 MiB", margin=_MAX_OVERHEAD_BYTES
    ),
    Limit("nesting of an event", _prepare_nested_event, 64, "64"),
    Limit("nesting over MCP", _prepare_nested_tool_call, 64, "64"),
    Limit("live children", _prepare_children, 8, "8 live agents"),
]
SLOW_LIMITS = [
    Limit(
        "Codex prompt", _prepare_codex_prompt, 100 * KIB, "100 KiB", margin=4 * _MAX_OVERHEAD_BYTES
    ),
    Limit("waiting messages", _prepare_queued_messages, 10_000, "10,000"),
    Limit("agents", _prepare_agents, 256, "256"),
]
