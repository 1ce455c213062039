"""Every CLI command and MCP tool, on a small team and on one that is large in every dimension."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import click
import orjson

from teamlog.domain.state.teams import Team
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.relay import build_relay_command
from teamlog.projections.replies.messages import DeliveryReply
from teamlog.tools.cli.main import teamlog
from teamlog.tools.fake.mcp_client import McpClient
from teamlog.tools.mcp.catalog import TOOLS
from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks.commands import open_leader_panes
from tests.benchmarks.delivery import open_mcp_client
from tests.benchmarks.histories import populate_log
from tests.benchmarks.measure import (
    TEAMLOG,
    Operation,
    Row,
    measure_prepared_medians_ms,
    prepare_process,
    wait_until,
)


class TeamSize(NamedTuple):
    agent_count: int
    event_count: int
    open_route_count: int
    payload_bytes: int


SMALL = TeamSize(agent_count=5, event_count=1000, open_route_count=10, payload_bytes=100)
LARGE = TeamSize(agent_count=40, event_count=100_000, open_route_count=1000, payload_bytes=100_000)

# The commands that have no step, each with the reason.
EXCLUDED_COMMANDS = {
    "demo": "creates its own team",
    "join": "needs PostgreSQL",
    "move-log": "needs PostgreSQL",
    "top": "has its own section",
    **dict.fromkeys(("interrupt", "interrupt_agent"), "waits for a key press, as `cancel` does"),
    **dict.fromkeys(("diff", "merge"), "needs a repository, and is in the section `merges`"),
    **dict.fromkeys(
        ("claude", "codex", "copilot", "gemini", "fake"), "runs until the operator exits the CLI"
    ),
}

_ROUND_COUNT = 5
_UNIQUE_NUMBERS = count()


@dataclass
class BenchmarkTeam:
    """A running team. The agents `w` and `spare` answer immediately, and `slow` never answers."""

    sandbox: Sandbox
    payload: str
    leader_environments: list[dict[str, str]]  # the variables of two leader panes
    operator_client: McpClient
    slow_agent_client: McpClient

    def prepare_cli(self, *arguments: str, leader_index: int | None = None) -> Operation:
        variables = {} if leader_index is None else self.leader_environments[leader_index]
        return prepare_process(TEAMLOG, *arguments, team=self.sandbox, **variables)

    def prepare_tool(
        self, name: str, /, *, as_agent: bool = False, **arguments: Any
    ) -> Callable[[], Any]:
        """Return a call of the MCP tool `name`, by the agent `slow` if `as_agent` is true."""
        client = self.slow_agent_client if as_agent else self.operator_client

        def call_tool() -> Any:
            result = client.call_tool(name, **arguments)["result"]
            if result.get("isError"):
                raise RuntimeError(f"{name} failed: {result}")
            return orjson.loads(result["content"][0]["text"])

        return call_tool

    def send_task(self, to: str = "slow", until: str = "stored") -> DeliveryReply:
        return self.sandbox.send_command("send", to=to, content=self.payload, until=until)

    def create_open_route(self) -> str:
        return str(self.send_task()["route_id"])

    def create_delivered_route(self) -> str:
        """Return the id of a new route that `slow` has received and not answered."""
        reply = self.sandbox.send_command(
            "send", to="slow", content="one more", priority="urgent", until="delivered", timeout_s=5
        )
        return str(reply["route_id"])

    def create_answered_route(self) -> str:
        return str(self.send_task("w", until="answered")["route_id"])

    def create_question(self) -> str:
        self.create_delivered_route()
        request_human = self.prepare_tool("request_human", as_agent=True, question="May I?")
        return str(request_human()["route_id"])

    def create_approval(self) -> str:
        self.sandbox.send_command("send", to="asker", content="risky", until="delivered")

        def list_approval_ids() -> list[str]:
            return list(_load_team_state(self.sandbox).approvals)

        wait_until(list_approval_ids, poll_interval_s=0.05)
        return list_approval_ids()[0]

    def write_plan_file(self) -> str:
        nodes = [{"id": name, "task": self.payload, "agent": "w"} for name in "abc"]
        path = self.sandbox.directory / "plan.yaml"
        path.write_bytes(orjson.dumps({"nodes": nodes}))
        return str(path)

    def create_empty_directory(self) -> str:
        directory = self.sandbox.home_directory / f"empty{next(_UNIQUE_NUMBERS)}"
        directory.mkdir()
        return str(directory)


# A step does its untimed setup and returns the operation to time. The steps run in the order
# listed, which restores the team's members at the end of each round.
Steps = Mapping[str, Callable[[BenchmarkTeam], Operation]]

_CLI_STEPS: Steps = {
    "send": lambda team: team.prepare_cli("send", "w", team.payload),
    "inbox": lambda team: team.prepare_cli("inbox", "w"),
    "release": lambda team: team.prepare_cli("release", team.send_task()["message_id"], "--drop"),
    "routes": lambda team: team.prepare_cli("routes"),
    "wait": lambda team: team.prepare_cli("wait", team.create_answered_route()),
    "collect": lambda team: team.prepare_cli("collect"),
    "cancel": lambda team: team.prepare_cli("cancel", team.create_open_route()),
    "answer": lambda team: team.prepare_cli("answer", team.create_question(), team.payload),
    "stuck-list": lambda team: team.prepare_cli("stuck-list"),
    "stuck-cancel": lambda team: team.prepare_cli("stuck-cancel", "slow"),
    "acknowledge-idle": lambda team: team.prepare_cli("acknowledge-idle"),
    "approvals": lambda team: team.prepare_cli("approvals"),
    "approve": lambda team: team.prepare_cli("approve", team.create_approval()),
    "deny": lambda team: team.prepare_cli("deny", team.create_approval()),
    "usage": lambda team: team.prepare_cli("usage"),
    "summary": lambda team: team.prepare_cli("summary", "--since", "1m"),
    "budget": lambda team: team.prepare_cli("budget"),
    "chat": lambda team: team.prepare_cli("chat", "status"),
    "job": lambda team: team.prepare_cli("job", "open", "a title"),
    "plan": lambda team: team.prepare_cli("plan", "run", team.write_plan_file(), "--wait"),
    "schedule": lambda team: team.prepare_cli("schedule", "add", team.payload, "--cron", "@yearly"),
    "note": lambda team: team.prepare_cli("note", "add", "a fact", "--agent", "spare"),
    "merges": lambda team: team.prepare_cli("merges"),
    "worktrees": lambda team: team.prepare_cli("worktrees"),
    "status": lambda team: team.prepare_cli("status"),
    "hosts": lambda team: team.prepare_cli("hosts"),
    "teams": lambda team: team.prepare_cli("teams"),
    "peek": lambda team: team.prepare_cli("peek", "w"),
    "attach": lambda team: team.prepare_cli("attach", "--json"),
    "mcp-server": lambda team: team.prepare_cli("mcp-server"),
    "events": lambda team: team.prepare_cli("events", "--limit", "50"),
    "replay": lambda team: team.prepare_cli("replay"),
    "why": lambda team: team.prepare_cli("why", team.create_answered_route()),
    "diagnose": lambda team: team.prepare_cli("diagnose"),
    "append": lambda team: team.prepare_cli(
        "append", "x.note", "--data", f'{{"text": "{team.payload}"}}'
    ),
    "claim-leader": lambda team: team.prepare_cli("claim-leader", "--confirm", leader_index=0),
    "takeover": lambda team: team.prepare_cli("takeover", "--confirm", leader_index=1),
    "attach-leader": lambda team: team.prepare_cli("attach-leader", leader_index=1),
    "identity": lambda team: team.prepare_cli("identity", leader_index=1),
    "add-agent": lambda team: team.prepare_cli("add-agent", "new"),
    "stop-agent": lambda team: team.prepare_cli("stop-agent", "new"),
    "start-agent": lambda team: team.prepare_cli("start-agent", "new"),
    "reset-agent": lambda team: team.prepare_cli("reset-agent", "spare"),
    "remove-agent": lambda team: team.prepare_cli("remove-agent", "new"),
    "fork-agent": lambda team: team.prepare_cli("fork-agent", "spare", "--as", "twin"),
    "handoff": lambda team: team.prepare_cli("handoff", "twin", "--brief", team.payload),
    "init": lambda team: team.prepare_cli(
        "init", "--provider", "fake", "--workspace", team.create_empty_directory()
    ),
}

_MCP_STEPS: Steps = {
    "send_message": lambda team: team.prepare_tool("send_message", to="w", content=team.payload),
    "assign_task": lambda team: team.prepare_tool(
        "assign_task", task={"assignee": "w"}, message=team.payload
    ),
    "request_human": lambda team: team.prepare_tool(
        "request_human", as_agent=True, question=team.payload
    ),
    "report_result": lambda team: team.prepare_tool(
        "report_result", as_agent=True, summary=team.payload, route=team.create_delivered_route()
    ),
    "get_team_status": lambda team: team.prepare_tool("get_team_status"),
    "update_state": lambda team: team.prepare_tool(
        "update_state", as_agent=True, note=f"step {next(_UNIQUE_NUMBERS)}"
    ),
    "read_message": lambda team: team.prepare_tool(
        "read_message", message_id=team.send_task("w")["message_id"]
    ),
    "wait": lambda team: team.prepare_tool("wait", on=[team.create_answered_route()]),
    "routes": lambda team: team.prepare_tool("routes"),
    "transfer": lambda team: team.prepare_tool(
        "transfer",
        as_agent=True,
        to="w",
        content=team.payload,
        **{"for": team.create_delivered_route()},
    ),
    "cancel": lambda team: team.prepare_tool("cancel", route=team.create_open_route()),
    "job": lambda team: team.prepare_tool("job", action="show"),
    "plan": lambda team: team.prepare_tool("plan", action="run", file=team.write_plan_file()),
    "schedule": lambda team: team.prepare_tool(
        "schedule", action="add", task=team.payload, cron="@yearly"
    ),
    "note": lambda team: team.prepare_tool("note", as_agent=True, action="add", text="a fact"),
    "stuck_list": lambda team: team.prepare_tool("stuck_list"),
    "stuck_cancel": lambda team: team.prepare_tool("stuck_cancel", agent_id="slow"),
    "handoff": lambda team: team.prepare_tool("handoff", agent_id="twin", brief=team.payload),
    "stop_agent": lambda team: team.prepare_tool("stop_agent", agent_id="twin"),
    "start_agent": lambda team: team.prepare_tool("start_agent", agent_id="twin", allow_fresh=True),
    "reset_agent": lambda team: team.prepare_tool("reset_agent", agent_id="spare"),
    "remove_agent": lambda team: team.prepare_tool("remove_agent", agent_id="twin", force=True),
}

# These steps run once, because they add agents, take seconds, or shut the team down.
_ONE_SHOT_MCP_STEPS: Steps = {
    "add_agent": lambda team: team.prepare_tool("add_agent"),
    "fork_agent": lambda team: team.prepare_tool("fork_agent", source_agent_id="spare"),
    "clone_agent": lambda team: team.prepare_tool("clone_agent", source_agent_id="spare"),
    "restart": lambda team: team.prepare_tool("restart", allow_fresh=True),
}

_ONE_SHOT_CLI_STEPS: Steps = {
    "doctor": lambda team: team.prepare_cli("doctor"),
    "verify": lambda team: team.prepare_cli("verify"),
    "rebuild": lambda team: team.prepare_cli("rebuild"),
    "export": lambda team: team.prepare_cli("export", "out"),
    "restart": lambda team: team.prepare_cli("restart", "--allow-fresh"),
    "shutdown": lambda team: team.prepare_cli("shutdown"),
    "relink": lambda team: team.prepare_cli("relink"),
    "quick-start": lambda team: team.prepare_cli("quick-start", "--yes"),
    "import": lambda team: team.prepare_cli("import", "out", "--team", "copy"),
    "purge": lambda team: team.prepare_cli("purge", "--team", "copy", "--confirm"),
}


def find_uncovered_commands() -> set[str]:
    """Return the CLI commands and MCP tools that have no step and are not excluded."""
    commands = set(teamlog.list_commands(click.Context(teamlog)))
    uncovered_commands = commands - {*_CLI_STEPS, *_ONE_SHOT_CLI_STEPS, *EXCLUDED_COMMANDS}
    uncovered_tools = TOOLS.keys() - {*_MCP_STEPS, *_ONE_SHOT_MCP_STEPS, *EXCLUDED_COMMANDS}
    return uncovered_commands | uncovered_tools


def measure_all_commands() -> Iterator[Row]:
    if uncovered := find_uncovered_commands():
        sys.exit(f"No benchmark step for {', '.join(sorted(uncovered))}: add one to {__file__}")
    repeated_steps = {**_label_steps("CLI", _CLI_STEPS), **_label_steps("MCP", _MCP_STEPS)}
    one_shot_steps = {
        **_label_steps("MCP", _ONE_SHOT_MCP_STEPS),
        **_label_steps("CLI", _ONE_SHOT_CLI_STEPS),
    }
    with _start_team(SMALL) as small_team, _start_team(LARGE) as large_team:
        for round_count, steps in ((_ROUND_COUNT, repeated_steps), (1, one_shot_steps)):
            factories = [
                partial(step, team) for step in steps.values() for team in (small_team, large_team)
            ]
            medians_ms = measure_prepared_medians_ms(round_count, *factories)
            results = zip(steps, medians_ms[::2], medians_ms[1::2], strict=True)
            for label, small_ms, large_ms in results:
                yield Row(label, large_ms, "small", small_ms, "ms")


def _label_steps(interface: str, steps: Steps) -> Steps:
    return {f"{interface} `{name}`": step for name, step in steps.items()}


def _load_team_state(sandbox: Sandbox) -> Team:
    return TeamRepository(sandbox.workspace, writable=False).select_stream(None).team


@contextmanager
def _start_team(size: TeamSize) -> Iterator[BenchmarkTeam]:
    scripts: dict[str, Any] = {
        "w": {},
        "spare": {},
        "slow": {"turn_ms": 3_600_000},
        "asker": {"rules": [{"match": "risky", "then": "permission"}]},
    }
    scripts |= {f"idle{index}": {} for index in range(size.agent_count - len(scripts))}
    with create_sandbox(scripts) as sandbox, ExitStack() as stack:
        populate_log(sandbox, size.event_count)
        sandbox.send_command("restart", environment={"PATH": os.defpath}, allow_fresh=True)
        sandbox.send_command("send", to="spare", content="hello", until="answered")
        for _ in range(size.open_route_count):
            sandbox.send_command("send", to="slow", content="a long job")
        launch = _load_team_state(sandbox).agents["slow"].launch
        assert launch
        relay_command = build_relay_command(sandbox.workspace, launch.birth)
        yield BenchmarkTeam(
            sandbox=sandbox,
            payload=("a line of text. " * size.payload_bytes)[: size.payload_bytes],
            leader_environments=stack.enter_context(open_leader_panes(sandbox, 2)),
            operator_client=stack.enter_context(open_mcp_client(sandbox.workspace)),
            slow_agent_client=stack.enter_context(closing(McpClient(relay_command))),
        )
