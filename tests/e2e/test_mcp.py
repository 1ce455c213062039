"""The MCP tools, called through the relay by the official SDK's client."""

import asyncio
import json
import subprocess
import time

from mcp import Client, StdioServerParameters
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from teamlog.tools.mcp.session import PROTOCOL_VERSIONS
from tests.environment import wait_until


def run_mcp_session(env, name, scenario):
    """Await `scenario(client, call_tool)` as the agent `name`, or as the operator if it is None."""
    token = env.get_agent_variables(name)["TEAMLOG_TOKEN"] if name else ""
    server = StdioServerParameters(
        command=env.executable,
        args=["mcp-server"],
        env={**env.variables, "TEAMLOG_TOKEN": token},
        cwd=env.directory,
    )

    async def run_scenario():
        async with Client(server) as client:

            async def call_tool(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                reply = json.loads(result.content[0].text)
                assert result.is_error == (not reply["ok"])
                return reply

            await scenario(client, call_tool)

    asyncio.run(run_scenario())


def test_protocol_versions_match_the_sdk():
    assert PROTOCOL_VERSIONS == HANDSHAKE_PROTOCOL_VERSIONS


def test_agent_sends_as_itself_and_reads_only_its_own_messages(env):
    env.start_team({"a": {}, "b": {}})
    own_id = env.send_message("a", "exact\ttext\x1b")
    foreign_id = env.send_message("b", "private")

    async def scenario(client, call_tool):
        reply = await call_tool("send_message", to=["b"], content="hi", sender="leader")
        assert reply["sender"] == "a"
        env.kill_coordinator()
        assert (await call_tool("read_message", message_id=own_id))["content"] == "exact\ttext\x1b"
        reply = await call_tool("read_message", message_id=own_id, offset=6, limit=4)
        assert reply["content"] == "text"
        reply = await call_tool("read_message", message_id=foreign_id)
        assert reply["reason"] == "unknown_message"

    run_mcp_session(env, "a", scenario)
    env.wait_until_idle()
    assert env.list_prompts("b")[1].startswith("Team Agent message from a:")


def test_invalid_arguments_return_an_actionable_error(env):
    env.start_team({"a": {}, "b": {}})

    async def scenario(client, call_tool):
        reply = await call_tool("send_message", to="b")
        assert "`content` is missing" in reply["error"]
        reply = await call_tool("send_message", to="b", content=1)
        assert "`content` must be text" in reply["error"]
        reply = await call_tool("send_message", to="b", text="x")
        assert "It takes: to, content" in reply["action"]
        reply = await call_tool("send_message", to="a", content="x")
        assert reply["reason"] == "send_to_self"
        reply = await call_tool("send_message", to="b", content="x" * (2**20 + 1))
        assert reply["reason"] == "body_too_large"
        reply = await call_tool("transfer", to="b", content="x", **{"for": 1})
        assert "`for` must be text" in reply["error"]
        reply = await call_tool("send_message", to="b", content="x", priority="high")
        assert "one of normal, now" in reply["error"]
        reply = await call_tool("assign_task", task={"title": "x"})
        assert "`task.assignee`" in reply["error"]
        reply = await call_tool("wait", on=["r7"])
        assert "You await: none" in reply["action"]
        reply = await call_tool("stuck_list", all=True)
        assert "It takes: nothing" in reply["action"]
        reply = await call_tool("send_mesage")
        assert "Did you mean send_message?" in reply["error"]

    run_mcp_session(env, "a", scenario)
    assert not env.list_events("message.accepted")


def test_relay_returns_an_error_for_malformed_requests_and_continues(env):
    env.start_team({"w": {}})
    malformed_lines = [
        "not json",
        "[]",
        "[" * 100_000,
        '{"id": 1, "method": "tools/call", "params": {"name": "\\ud800"}}',
        '{"id": 2, "method": "tools/call", "params": {"name": "%s"}}' % ("x" * 2**23),
        '{"id": [], "method": "ping"}',
        '{"id": 3, "method": "initialize", "params": 7}',
        '{"id": 4, "method": 5}',
        '{"id": 5, "method": "ping", "params": {"a": %s}}' % ("[" * 300 + "]" * 300),
        '{"id": 1e400, "method": "ping"}',
        '{"id": 99999999999999999999999999, "method": "ping"}',
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [env.executable, "mcp-server"], cwd=env.directory, env=env.variables, **pipes
    ) as relay:
        for line in [*malformed_lines, '{"jsonrpc": "2.0", "id": 6, "method": "ping"}']:
            print(line, file=relay.stdin, flush=True)
            reply = json.loads(relay.stdout.readline())
            assert ("error" in reply) == (line in malformed_lines), line[:80]


def test_every_tool_can_be_listed_and_called(env):
    slow_script = {"turn_ms": 600_000}
    env.start_team({"a": slow_script, "b": {}, "c": slow_script})
    first_id = env.deliver_message("a", "the first")
    called_tools = set()

    async def scenario(client, call_tool):
        async def expect_success(tool, **arguments):
            reply = await call_tool(tool, **arguments)
            assert reply["ok"], reply
            called_tools.add(tool)
            return reply

        assert (await expect_success("read_message", message_id=first_id))["route_id"] == "r1"
        await expect_success("update_state", note="splitting it up")
        assert (await expect_success("get_team_status"))["agents"]["a"]["note"] == "splitting it up"
        reply = await expect_success("assign_task", task={"assignee": "b", "title": "x"})
        assert reply["route_id"] == "r1.1"
        assert (await expect_success("wait", on="b"))["results"][0]["body"] == "Done: x"
        await expect_success("send_message", to="c", content="y", kind="ask")
        await expect_success("request_human", question="May I?", agent_id="b")
        reply = await expect_success("routes")
        assert [route["id"] for route in reply["routes"]] == ["r1", "r1.2", "r1.3"]
        assert [route["id"] for route in (await expect_success("stuck_list"))["routes"]] == ["r1.3"]
        assert (await expect_success("stuck_cancel", agent_id="c"))["routes"] == ["r1.2"]
        reply = await call_tool("report_result", summary="x", route="r1.2")
        assert reply["reason"] == "not_owner"
        for child in ("c", "r1.3"):
            await expect_success("cancel", route=child)
        assert (await expect_success("transfer", to="b", content="yours"))["route_id"] == "r1"
        assert (await call_tool("report_result", summary="no longer mine"))["reason"] == "not_owner"
        env.run_pane_command("a", "send-keys", "Escape")
        env.deliver_message("a", "the second")
        reply = await expect_success("report_result", summary="mine", agent_id="b")
        assert reply["route_id"] == "r2"
        assert (await expect_success("add_agent", new_agent_id="child"))["status"] == "idle"
        assert (await expect_success("fork_agent", as_agent_id="twin"))["agent_id"] == "twin"
        reply = await expect_success("stop_agent", agent_id="twin", mode="forget")
        assert reply["status"] == "removed"
        reply = await expect_success("handoff", agent_id="child")
        assert reply["brief"].startswith("Done: Your context")
        assert (await expect_success("job", action="open", title="port it", budget=1))["id"] == "j1"
        assert (await expect_success("job", action="close", job="j1"))["status"] == "closed"
        plan = await expect_success(
            "plan", action="run", yaml="nodes: [{id: one, task: z, agent: b}]"
        )
        assert (await expect_success("wait", on=plan["route_id"]))["results"][0]["status"] == "done"
        reply = await expect_success("job", action="show", job=plan["id"])
        assert reply["nodes"][0]["status"] == "done"
        await expect_success("note", action="add", text="a fact")
        reply = await expect_success("note", action="list")
        assert [note["text"] for note in reply["notes"]] == ["a fact"]
        assert "one of add, list" in (await call_tool("note", action="ad"))["error"]
        assert called_tools == {tool.name for tool in (await client.list_tools()).tools}

    run_mcp_session(env, "a", scenario)
    assert len(called_tools) == 20
    env.expect_success("wait", "r1", "--timeout", "0")
    assert env.expect_success("collect")["collected"][-1]["agent_id"] == "a"


def test_management_tools_are_not_listed_for_a_restricted_worker(env):
    env.start_team({"a": {}}, worker_to_worker=False)
    listed_tools = {}

    async def run_worker_scenario(client, call_tool):
        listed_tools["worker"] = {tool.name for tool in (await client.list_tools()).tools}
        assert (await call_tool("restart"))["reason"] == "team_owner_mismatch"
        assert not (await call_tool("schedule", action="add", task="check", every="1h"))["ok"]

    async def run_operator_scenario(client, call_tool):
        listed_tools["operator"] = {tool.name for tool in (await client.list_tools()).tools}
        added = await call_tool("schedule", action="add", task="check", every="1h")
        listed = (await call_tool("schedule", action="list"))["schedules"]
        assert [schedule["id"] for schedule in listed] == [added["id"]]
        assert (await call_tool("schedule", action="remove", schedule=added["id"]))["ok"]
        assert (await call_tool("stop_agent", agent_id="a"))["status"] == "stopped"
        assert (await call_tool("start_agent", agent_id="a"))["status"] == "idle"
        reply = await call_tool("reset_agent", agent_id="a", discard_session=True)
        assert reply["status"] == "idle"
        assert (await call_tool("restart"))["status"] == "restarted"
        assert (await call_tool("remove_agent", agent_id="a"))["status"] == "removed"

    run_mcp_session(env, "a", run_worker_scenario)
    run_mcp_session(env, None, run_operator_scenario)
    assert listed_tools["operator"] - listed_tools["worker"] == {
        *("start_agent", "reset_agent", "remove_agent", "restart", "schedule", "merge"),
        "interrupt_agent",
        *("add_agent", "fork_agent", "stop_agent", "assign_task", "transfer", "job", "plan"),
    }


def test_wait_consumes_no_result_after_cancellation_or_the_end_of_its_turn(env):
    env.start_team({"w": {"turn_ms": 3000}})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [env.executable, "mcp-server"], cwd=env.directory, env=env.variables, **pipes
    ) as relay:

        def send_request(method, request_id=None, **params):
            message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            print(json.dumps(message), file=relay.stdin, flush=True)

        send_request("ping", 0)
        relay.stdout.readline()
        env.send_message("w", "slow")
        for request_id in (1, 2):
            send_request("tools/call", request_id, name="wait", arguments={})
        time.sleep(0.5)
        send_request("notifications/cancelled", requestId=1)
        send_request("tools/call", 3, name="_hook", arguments={"event": "end"})
        response = json.loads(relay.stdout.readline())
        assert response["id"] == 2
        assert "turn ended" in response["error"]["message"]
        collected = wait_until(lambda: env.expect_success("collect")["collected"])
        assert collected[0]["summary"] == "Done: slow"
