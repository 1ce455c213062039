"""`teamlog demo`: fake agents finish a task despite a crash, and their work is merged."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click
import orjson

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.domain.events.messages import MessageAccepted
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.tmux.server import require_tmux
from teamlog.tools.formatting.agents import print_agents
from teamlog.tools.formatting.merges import print_merges
from teamlog.tools.formatting.messages import print_sent_messages
from teamlog.tools.formatting.routes import print_route_tree, print_wait_results
from teamlog.tools.sandbox import Sandbox, create_sandbox

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import MergeListReply
    from teamlog.projections.replies.messages import DeliveryReply
    from teamlog.projections.replies.routes import RouteListReply, WaitReply
    from teamlog.projections.replies.teams import DemoReply, StatusReply

T = TypeVar("T")


class _Subtask(NamedTuple):
    """A task that the planner delegates, with its scripted answer and changes."""

    agent_id: str
    task: str
    answer: str
    edit_command: str


_SUBTASKS = (
    _Subtask(
        agent_id="coder",
        task="Fix the parser",
        answer="The parser is fixed.",
        edit_command="echo 'parse() { echo ok; }' >parser.sh; echo 'Fixed the parser.' >>NEWS",
    ),
    _Subtask(
        agent_id="tester",
        task="Test the parser",
        answer="All 12 tests pass.",
        edit_command="echo '. ./parser.sh && parse' >>test.sh",
    ),
    _Subtask(
        agent_id="writer",
        task="Document the parser",
        answer="The manual is current.",
        edit_command="echo 'Documented the parser.' >>NEWS",
    ),
)
_PROJECT_FILES = {"NEWS": "", "parser.sh": "parse() { :; }\n", "test.sh": ""}
_CHECK_COMMAND = "sh test.sh"
_RESOLVE_COMMAND = (
    "git merge main; grep '^[A-Z]' NEWS >resolved; mv resolved NEWS; git commit -am 'Merge main'"
)
_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.05


def _build_scripts() -> dict[str, dict[str, Any]]:
    """Return the script of each fake agent, by agent id."""
    delegation_calls = [
        {"tool": "send_message", "to": subtask.agent_id, "kind": "task", "content": subtask.task}
        for subtask in _SUBTASKS
    ]
    planner_rules = [
        {"match": "Route", "reply": "{answers}"},
        {"match": "Ship", "calls": delegation_calls, "reply": "Delegated."},
    ]
    scripts: dict[str, dict[str, Any]] = {"planner": {"rules": planner_rules}}
    for index, subtask in enumerate(_SUBTASKS):
        rules = [
            {"match": "conflicts", "shell": _RESOLVE_COMMAND, "reply": "Resolved.", "turn_ms": 0},
            {
                "match": subtask.task,
                "shell": f"{subtask.edit_command}; git commit -am '{subtask.task}'",
            },
        ]
        turn_ms = 900 + 300 * index
        scripts[subtask.agent_id] = {"turn_ms": turn_ms, "reply": subtask.answer, "rules": rules}
    return scripts


def run_demo(verbose: bool) -> DemoReply:
    """Run the demo, and check that each message arrived once. With `verbose`, print each step."""

    def print_step(heading: str) -> None:
        if verbose:
            click.secho(f"\n{heading}", bold=True)

    def print_step_result(heading: str, print_result: Callable[[T], None], result: T) -> None:
        print_step(heading)
        if verbose:
            print_result(result)

    require_tmux()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the sandbox is cleaned up
    with create_sandbox(_build_scripts()) as sandbox:
        for file_name, content in _PROJECT_FILES.items():
            (sandbox.directory / file_name).write_text(content)
        sandbox.create_repository(check=_CHECK_COMMAND)
        start_reply = sandbox.start()
        print_step_result(
            "Four fake agents, each in a git worktree", print_agents, start_reply["agents"]
        )

        send_reply: DeliveryReply = sandbox.send_command(
            "send", to="planner", content="Ship the parser"
        )
        print_step_result('teamlog send planner "Ship the parser"', print_sent_messages, send_reply)

        open_routes = _wait_for_delegation(sandbox)
        print_step_result(
            "teamlog routes: the planner has split it in three", print_route_tree, open_routes
        )

        pid = start_reply["coordinator"]["pid"]
        assert pid
        os.kill(pid, signal.SIGKILL)
        print_step(f"kill -9 {pid}: the coordinator, with all of that under way")

        wait_reply: WaitReply = sandbox.send_command(
            "wait", on=send_reply["route_id"], timeout_s=_TIMEOUT_S
        )
        print_step_result(
            "teamlog wait: the answers climb back all the same", print_wait_results, wait_reply
        )
        print_step_result(
            "teamlog routes --all", print_route_tree, sandbox.send_command("routes", all=True)
        )

        agent_ids = [subtask.agent_id for subtask in _SUBTASKS]
        merge_reply: MergeListReply = sandbox.send_command(
            "merge", sources=agent_ids, wait=True, timeout_s=_TIMEOUT_S
        )
        print_step_result(
            f"teamlog merge {' '.join(agent_ids)} --wait: writer has to resolve a conflict first",
            print_merges,
            merge_reply,
        )
        print_step_result(
            "git log: the checked work is on main",
            click.echo,
            sandbox.run_git("log", "--graph", "--format=%h %s"),
        )

        status: StatusReply = sandbox.send_command("status")
        repository = TeamRepository(sandbox.workspace, writable=False)
        events = [record.event for record in repository.log.read_records(status["team"])]
        received_ids = _read_received_message_ids(status)

    sent_ids = [
        event.message_id
        for event in events
        if isinstance(event, MessageAccepted) and event.recipient != "operator"
    ]
    body = wait_reply["results"][0].get("body", "")
    has_all_answers = all(subtask.answer in body for subtask in _SUBTASKS)
    if not has_all_answers or sorted(sent_ids) != sorted(received_ids):
        return {
            "ok": False,
            "reason": "demo_failed",
            "error": (
                f"The agents were sent {len(sent_ids)} messages, received {len(received_ids)}, "
                f"and answered {body!r}."
            ),
            "action": "teamlog doctor",
        }
    print_step(
        f"The agents' own transcripts hold each of the {len(sent_ids)} messages once. Cleaned up."
    )
    if verbose:
        click.echo("To run your own team: teamlog claude, or teamlog init and teamlog quick-start")
    return {"ok": True, "sent": len(sent_ids), "taken": len(received_ids), "events": len(events)}


def _wait_for_delegation(sandbox: Sandbox) -> RouteListReply:
    """Return the routes once the planner has delegated and ended its turn, or on timeout."""
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        reply: RouteListReply = sandbox.send_command("routes", all=True)
        routes = reply["routes"]
        has_delegated = len(routes) > len(_SUBTASKS) and routes[0]["waiting_for"] != "turn"
        if has_delegated or time.monotonic() > deadline:
            return reply
        time.sleep(_POLL_INTERVAL_S)


def _read_received_message_ids(status: StatusReply) -> list[str]:
    """Return the message ids in the prompts of all agents' transcripts, including duplicates."""
    message_ids: list[str] = []
    for agent in status["agents"].values():
        assert agent["transcript"]
        transcript_path = Path(agent["transcript"])
        if not transcript_path.exists():
            continue
        for line in transcript_path.read_bytes().splitlines():
            entry = orjson.loads(line)
            if "promptSource" in entry:
                message_ids.extend(extract_message_ids(entry["message"]["content"]))
    return message_ids
