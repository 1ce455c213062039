"""Every verb and flag, every MCP tool's arguments, and every event's fields."""

import json
from contextlib import closing

import click

from teamlog.tools.cli.main import teamlog
from teamlog.tools.fake.mcp_client import McpClient
from tests.contract.pins import load_pins


def describe_parameter(parameter):
    description = {"type": parameter.type.name, "required": parameter.required}
    if isinstance(parameter, click.Option):
        description["flags"] = sorted([*parameter.opts, *parameter.secondary_opts])
        description["multiple"] = parameter.multiple
    else:
        description["nargs"] = parameter.nargs
    if isinstance(parameter.type, click.Choice):
        description["choices"] = list(parameter.type.choices)
    if isinstance(parameter.default, str | int | float):
        description["default"] = parameter.default
    return description


def describe_commands(group, prefix=""):
    context = click.Context(group)
    descriptions = {}
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        descriptions[prefix + name] = [
            describe_parameter(parameter) for parameter in command.params
        ]
        if isinstance(command, click.Group):
            descriptions |= describe_commands(command, f"{prefix}{name} ")
    return descriptions


def test_verbs_and_flags_are_unchanged():
    actual = describe_commands(teamlog)
    assert actual == load_pins("verbs", actual)


def test_mcp_tool_schemas_are_unchanged(env, monkeypatch):
    env.start_team({"w": {}})
    monkeypatch.setenv("TEAMLOG_HOME", env.variables["TEAMLOG_HOME"])
    argv = [env.executable, "mcp-server", "--workspace", str(env.directory)]
    with closing(McpClient(argv)) as client:
        tools = client.send_request("tools/list")["result"]["tools"]
    actual = {tool["name"]: tool["inputSchema"] for tool in tools}
    assert actual == load_pins("mcp_tools", actual)


def test_event_schemas_are_unchanged(env):
    schemas = json.loads(env.run_cli("events", "--schema").stdout)
    actual = {
        name: {"properties": schema["properties"], "required": schema["required"]}
        for name, schema in schemas.items()
    }
    assert actual == load_pins("events", actual)
