"""The MCP tools, each of which wraps a command.

Descriptions are kept short, because they consume every agent's context window.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from teamlog.domain import schema
from teamlog.domain.errors import create_argument_error
from teamlog.domain.json_types import JsonObject
from teamlog.infra.coordinator.handler_registry import HANDLERS
from teamlog.tools.mcp import summaries


@dataclass(frozen=True)
class Tool:
    """The definition of an MCP tool. `arguments` names the command fields that it exposes."""

    command: str
    description: str
    arguments: tuple[str, ...]
    # Arguments of team-agent, which existing role prompts can still tell a model to pass.
    ignored_arguments: tuple[str, ...] = ()
    fixed_arguments: JsonObject = field(default_factory=dict)
    summarize_reply: Callable[[Any], JsonObject] = dict  # takes a successful reply to `command`
    # The tool is listed only for callers that have this permission.
    required_permission: str | None = None
    # If not empty, the tool takes an `action` argument and runs the command COMMAND-ACTION.
    actions: tuple[str, ...] = ()

    def build_input_schema(self) -> dict[str, Any]:
        if self.actions:
            field_types: dict[str, Any] = {}
            for action in self.actions:
                action_field_types, _ = _get_command_fields(f"{self.command}-{action}")
                field_types = action_field_types | field_types  # the earlier action wins
            field_types["action"] = Literal[*self.actions]
            required_fields = ["action"]
        else:
            field_types, required_fields = _get_command_fields(self.command)
        properties = {name: schema.build_json_schema(field_types[name]) for name in self.arguments}
        return {"type": "object", "properties": properties, "required": required_fields}

    def build_command(self, tool_arguments: JsonObject) -> tuple[str, JsonObject]:
        """Return the name and arguments of the command to run. Null arguments are omitted."""
        arguments = {
            name: tool_arguments[name]
            for name in self.arguments
            if tool_arguments.get(name) is not None
        }
        arguments |= self.fixed_arguments
        if not self.actions:
            return self.command, arguments
        action = arguments.pop("action", None)
        if action not in self.actions:
            raise create_argument_error(f"`action` must be one of {', '.join(self.actions)}")
        return f"{self.command}-{action}", arguments


def _get_command_fields(command_name: str) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each field of a command, and the names of its required fields."""
    command_type = HANDLERS[command_name][0]
    return schema.inspect_fields(command_type)


_FORK_TOOL = Tool(
    command="fork-agent",
    description="Start a teammate with a copy of an agent's conversation (default: yours).",
    arguments=("source_agent_id", "as_agent_id", "label", "task", "return"),
    summarize_reply=summaries.summarize_spawned_agent,
    required_permission="peers",
)

TOOLS = {
    "send_message": Tool(
        command="send",
        description=(
            "Send to a teammate, several, `*`, `leader` or `operator`. It is stored at once: send "
            "it once. Kind task or ask opens a route, and its answer comes back as mail; fyi (a "
            "worker's default) gets none. re: the route to follow up. after: routes that must be "
            "done first. for: which route you owe this is for. priority now joins a running turn; "
            "urgent interrupts your own task. check: a configured check that must pass. base: the "
            "agent or git ref to start from."
        ),
        arguments=(
            "to",
            "content",
            "kind",
            "task_id",
            "re",
            "after",
            "for",
            "return",
            "priority",
            "deadline_s",
            "job",
            "role",
            "check",
            "base",
        ),
        ignored_arguments=("sender", "requires_ack", "scope", "mailbox"),
        summarize_reply=summaries.summarize_send,
    ),
    "assign_task": Tool(
        command="assign_task",
        description="Send a task: {assignee, title, description?, id?, acceptance?}.",
        arguments=("task", "message"),
        required_permission="peers",
        summarize_reply=summaries.summarize_send,
    ),
    "report_result": Tool(
        command="report_result",
        description=(
            "Answer your task now, in place of your final text. status: success, partial, blocked "
            "or failed. changes [{path, kind, description}], tests [{command, status}], risks "
            "[{severity, description}], artifacts [{path, description}]."
        ),
        arguments=(
            "summary",
            "status",
            "changes",
            "tests",
            "risks",
            "artifacts",
            "next_actions",
            "task_id",
            "envelope",
            "route",
        ),
        ignored_arguments=("agent_id", "presentation"),
    ),
    "get_team_status": Tool(
        command="status",
        description="Who is doing what.",
        arguments=(),
        fixed_arguments={"brief": True},
        summarize_reply=summaries.summarize_status,
    ),
    "update_state": Tool(
        command="update_state", description="Say in a line what you are doing.", arguments=("note",)
    ),
    "request_human": Tool(
        command="request_human",
        description="Ask the person. The answer comes as mail.",
        arguments=("question", "task_id"),
        ignored_arguments=("agent_id",),
    ),
    "read_message": Tool(
        command="read_message",
        description="The exact text of a message. `offset` and `limit` count characters.",
        arguments=("message_id", "offset", "limit"),
    ),
    "wait": Tool(
        command="wait",
        description=(
            "Get answers within this turn. on: routes or agents (default: all you await); need: "
            "how many (default: all). What it returns does not also come as mail."
        ),
        arguments=("on", "need", "timeout_s"),
    ),
    "routes": Tool(
        command="routes",
        description="Who owes whom an answer.",
        arguments=("all",),
        summarize_reply=summaries.summarize_routes,
    ),
    "transfer": Tool(
        command="send",
        description=(
            "Give your task to a teammate, who answers in your place. Say all that they need."
        ),
        arguments=("to", "content", "for"),
        fixed_arguments={"return": "transfer"},
        required_permission="peers",
        summarize_reply=summaries.summarize_send,
    ),
    "cancel": Tool(
        command="cancel",
        description=(
            "Cancel a route that you await, and all below it. detach: let it run on its own."
        ),
        arguments=("route", "detach"),
    ),
    "stuck_list": Tool(
        command="stuck-list",
        description="Routes and agents that need a push.",
        arguments=(),
        summarize_reply=summaries.summarize_routes,
    ),
    "stuck_cancel": Tool(
        command="stuck-cancel",
        description="Stop nudges and alerts on what an agent owes you.",
        arguments=("agent_id",),
        ignored_arguments=("alert_type",),
    ),
    "add_agent": Tool(
        command="add-agent",
        description=(
            "Start a blank teammate, from a role file or from these. It is named for you if need "
            "be. task: its first task, whose answer comes as mail. worktree: its own git branch."
        ),
        arguments=(
            "new_agent_id",
            "role_file_path",
            "role",
            "prompt",
            "provider",
            "model",
            "worktree",
            "base",
            "host",
            "task",
            "return",
            "job",
            "detach",
        ),
        summarize_reply=summaries.summarize_spawned_agent,
        required_permission="peers",
    ),
    "fork_agent": _FORK_TOOL,
    "clone_agent": replace(_FORK_TOOL, required_permission="never"),  # an unlisted alias
    "stop_agent": Tool(
        command="stop-agent",
        description=(
            "mode end (default) cancels its tasks and closes it; forget removes it from the team; "
            "interrupt only cancels your own tasks."
        ),
        arguments=("agent_id", "mode", "force"),
        required_permission="peers",
    ),
    "handoff": Tool(
        command="handoff",
        description=(
            "Replace a long context with a brief; tasks are kept. For your own, give the brief "
            "(goal, state, next steps) and end your turn. Another agent writes its own."
        ),
        arguments=("brief", "agent_id"),
    ),
    "job": Tool(
        command="job",
        description=(
            "Count the tasks of one piece of work: open it, and pass it to send_message. budget "
            "caps tasks and follow-ups; acceptance names the markers that answers need. show and "
            "close also take a plan."
        ),
        arguments=(
            "action",
            "job",
            "title",
            "acceptance",
            "expected",
            "budget",
            "token_budget",
            "how",
        ),
        actions=("open", "show", "close"),
        summarize_reply=summaries.summarize_job,
        required_permission="peers",
    ),
    "plan": Tool(
        command="plan",
        description=(
            "run a graph of tasks, as yaml or a file: `nodes: [{id, task, agent?, after?, "
            "review?, check?}]`, and `merge: true` to land it. A node with no agent gets a blank "
            "one. End your turn: the result comes "
            "as mail. retry runs what failed; accept or reject a node under review."
        ),
        arguments=("action", "yaml", "file", "dry_run", "job", "node", "files", "reason"),
        actions=("run", "retry", "accept", "reject"),
        summarize_reply=summaries.summarize_job,
        required_permission="peers",
    ),
    "note": Tool(
        command="note",
        description=(
            "Keep a fact for your later conversations; shared proposes it for the team. episodes: "
            "your past briefs and jobs."
        ),
        arguments=("action", "text", "shared", "note_id"),
        actions=("add", "list", "remove", "accept", "episodes"),
    ),
    "schedule": Tool(
        command="schedule",
        description=(
            "Give a task by cron (with tz), every (15m) or once at (14:05, +2h), to an agent or a "
            "blank runner. Each answer comes as mail; with quiet, only if there is news."
        ),
        arguments=(
            "action",
            "schedule",
            "task",
            "cron",
            "tz",
            "every",
            "at",
            "name",
            "agent",
            "like",
            "quiet",
        ),
        actions=("add", "list", "pause", "resume", "remove", "run"),
        required_permission="lead",
    ),
    "interrupt_agent": Tool(
        command="interrupt",
        description="Stop a worker's running turn. Its task continues, with your correction.",
        arguments=("agent_id", "correction"),
        required_permission="lead",
    ),
    "merge": Tool(
        command="merge",
        description=(
            "Merge the commits of routes or agents into the person's branch, if the team's check "
            "passes. Conflicts go back to the worker. End your turn: each result comes as mail."
        ),
        arguments=("sources", "into", "squash"),
        required_permission="lead",
    ),
    "start_agent": Tool(
        command="start-agent",
        description="Start a stopped or dead agent in its own conversation.",
        arguments=("agent_id", "force", "allow_fresh"),
        summarize_reply=summaries.summarize_started_agent,
        required_permission="lead",
    ),
    "reset_agent": Tool(
        command="reset-agent",
        description="Restart an agent from its role file. discard_session: in a new conversation.",
        arguments=("agent_id", "discard_session"),
        summarize_reply=summaries.summarize_started_agent,
        required_permission="lead",
    ),
    "remove_agent": Tool(
        command="stop-agent",
        description="Take an agent out of the team.",
        arguments=("agent_id", "force"),
        fixed_arguments={"mode": "forget"},
        required_permission="lead",
    ),
    "restart": Tool(
        command="restart",
        description="Restart every worker, each in its own conversation.",
        arguments=("allow_fresh",),
        summarize_reply=summaries.summarize_restart,
        required_permission="lead",
    ),
}


def list_tools(permissions: Container[str]) -> list[dict[str, Any]]:
    """Return the `tools/list` entries for a caller that has `permissions`."""
    return [
        {"name": name, "description": tool.description, "inputSchema": tool.build_input_schema()}
        for name, tool in TOOLS.items()
        if tool.required_permission is None or tool.required_permission in permissions
    ]
