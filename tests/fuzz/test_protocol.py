"""Fuzz a real coordinator and relay: each must reply or disconnect, and continue to serve."""

import json
import select
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from teamlog.domain.schema import build_json_schema, inspect_fields, matches_type
from teamlog.infra import client
from teamlog.infra.coordinator import dispatcher  # noqa: F401 (the import fills HANDLERS)
from teamlog.infra.coordinator.handler_registry import HANDLERS
from tests.environment import Environment, wait_until
from tests.fuzz.strategies import generate_json, mutate_json

KNOWN_STRINGS = [
    "",
    "w",
    "operator",
    "r1",
    "*",
    ",",
    "\0",
    "x" * 300,
    "summary",
    "assignee",
    "title",
]
ARBITRARY_VALUES = generate_json(KNOWN_STRINGS) | st.sampled_from(
    [10**400, 2**64, "\ud800", float("nan")]
)
# Commands that read files, or that start or stop processes, are excluded.
COMMAND_NAMES = ["send", "assign_task", "request_human", "read_message", "release", "report_result"]
COMMAND_NAMES += ["wait", "collect", "cancel", "routes", "update_state", "stuck-cancel", "status"]
REQUEST = json.loads(
    client._encode_request(None, "send", {"to": "w", "content": "x"}, replaces_other_build=False)
)
RELAY_HELLO = {"relay": "r", "token": "", "team": "", "origin": {}}
HOOK_ARGUMENTS = {
    "event": "prompt",
    "turn": "t",
    "prompt": "x",
    "session_id": "s",
    "transcript": "",
}
REQUEST_IDS = count()


def build_rpc_request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


MCP_REQUESTS = [
    build_rpc_request("initialize", protocolVersion="2025-11-25"),
    build_rpc_request("tools/list"),
    build_rpc_request(
        "tools/call", name="routes", arguments={"limit": 1}, _meta={"progressToken": 1}
    ),
    build_rpc_request("tools/call", name="_hook", arguments=HOOK_ARGUMENTS),
    build_rpc_request("notifications/cancelled", requestId=1),
]
RELAY_MESSAGES = [
    {"hook": HOOK_ARGUMENTS},
    {"abandon": 1},
    *({"mcp": call, "at": 0} for call in MCP_REQUESTS),
]


def mutate_one_of(*values):
    return st.sampled_from(values).flatmap(lambda value: mutate_json(value, ARBITRARY_VALUES))


def encode_line(value):
    return json.dumps(value).encode() + b"\n"


class RunningTeam(NamedTuple):
    env: Environment
    coordinator_pid: int
    agent_token: str


@pytest.fixture(scope="module")
def team():
    """One team for all examples. It must still deliver a message after the last of them."""
    with tempfile.TemporaryDirectory(prefix="tl-") as root:
        env = Environment(Path(root).resolve())
        try:
            env.start_team({"w": {}})
            yield RunningTeam(
                env=env,
                coordinator_pid=env.get_coordinator_pid(),
                agent_token=env.get_agent_variables("w")["TEAMLOG_TOKEN"],
            )
            message_id = env.deliver_message("w", "still there?")
            wait_until(lambda: message_id in env.list_received_ids("w"))
        finally:
            env.close()
        assert not env.find_verification_error()


def assert_coordinator_healthy(team):
    """Assert that the coordinator has not restarted and has logged nothing."""
    assert team.env.send_command("status")["coordinator"]["pid"] == team.coordinator_pid
    log_text = team.env.read_coordinator_log()
    # Truncate the log, so that an error fails only the example that caused it.
    Path(team.env.workspace.coordinator_log_path).write_text("")
    assert not log_text


def send_bytes(team, data):
    """Send `data` to the coordinator's socket. Return the replies that precede the disconnect."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(team.env.workspace.socket_path)
        connection.settimeout(30)
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return [json.loads(line) for line in replies]


@given(mutate_one_of(REQUEST).map(encode_line) | st.binary())
def test_the_coordinator_survives_any_request(team, data):
    assert all("ok" in reply for reply in send_bytes(team, data))
    assert_coordinator_healthy(team)


@given(
    st.just(None) | mutate_one_of(RELAY_HELLO), st.lists(mutate_one_of(*RELAY_MESSAGES), max_size=3)
)
def test_the_coordinator_survives_any_relay_message(team, hello, messages):
    hello = hello or {**RELAY_HELLO, "token": team.agent_token}
    send_bytes(team, b"".join(map(encode_line, [hello, *messages])))
    assert_coordinator_healthy(team)


def generate_typed_value(hint):
    candidates = [
        *KNOWN_STRINGS,
        -1,
        0,
        2**63 - 1,
        2**64 - 1,
        1e8,
        True,
        [],
        ["w", "w"],
        ["r1"],
        [{"": 1}],
    ]
    schema = build_json_schema(hint)
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if schema.get("type") == "object":
        return st.dictionaries(
            st.sampled_from(KNOWN_STRINGS), generate_json(KNOWN_STRINGS), max_size=3
        )
    return st.sampled_from([value for value in candidates if matches_type(value, hint)])


@st.composite
def generate_command(draw):
    name = draw(st.sampled_from(COMMAND_NAMES))
    hints, required_fields = inspect_fields(HANDLERS[name].command_type)
    fields = list(required_fields)
    if hints:
        fields += draw(st.sets(st.sampled_from([*hints]), max_size=2))
    arguments = {field: draw(generate_typed_value(hints[field])) for field in sorted(fields)}
    if "timeout_s" in hints:
        arguments["timeout_s"] = 0
    return name, arguments


@given(generate_command())
@example(("routes", {"limit": 2**64 - 1}))
def test_well_typed_arguments_never_cause_an_internal_error(team, command):
    name, arguments = command
    reply = team.env.send_command(name, **arguments)
    assert_coordinator_healthy(team)
    assert reply["ok"] or (reply["reason"] != "internal_error" and reply["action"])


@pytest.fixture(scope="module")
def relay(team):
    with subprocess.Popen(
        [team.env.executable, "mcp-server"],
        cwd=team.env.directory,
        env={**team.env.variables, "TEAMLOG_TOKEN": team.agent_token},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield process
        process.kill()


@given(mutate_one_of(*MCP_REQUESTS) | st.binary())
@example(build_rpc_request("tools/call", name="routes", arguments={"limit": 10**400}))
@example(
    build_rpc_request("tools/call", name="_hook", arguments={**HOOK_ARGUMENTS, "prompt": ["x"]})
)
def test_a_relay_replies_to_every_request_after_any_input(team, relay, message):
    ping_id = f"id{next(REQUEST_IDS)}"
    pending_ids = {ping_id}
    if isinstance(message, dict) and message.get("id") == 1 and "method" in message:
        message = {**message, "id": next(REQUEST_IDS) + 2}
        pending_ids.add(message["id"])
    relay.stdin.write(message + b"\n" if isinstance(message, bytes) else encode_line(message))
    relay.stdin.write(encode_line({**build_rpc_request("ping"), "id": ping_id}))
    while pending_ids:
        assert select.select([relay.stdout], [], [], 10)[0], f"no reply to {pending_ids} in 10 s"
        pending_ids.discard(json.loads(relay.stdout.readline())["id"])
    assert_coordinator_healthy(team)
