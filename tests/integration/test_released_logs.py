"""A log stored by a release loads completely in every later one. Never change released/."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import fields
from pathlib import Path

from teamlog.domain.events.base import EVENT_TYPES
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log_admin import verify
from teamlog.infra.workspace import Workspace

RELEASED_DIRECTORY = Path(__file__).parent / "released"


def open_released_log(root, name):
    """Restore and verify the SQL dump `name`, and return its stream."""
    workspace = Workspace(str(root))
    with closing(sqlite3.connect(workspace.log_path)) as database:
        database.executescript((RELEASED_DIRECTORY / name).read_text("utf-8"))
        (event_count,) = database.execute("SELECT count(*) FROM stored_events").fetchone()
    assert verify.verify_log(workspace, None, int)["version"] == event_count
    repository = TeamRepository(workspace, writable=True)
    for record in repository.log.read_records("current"):
        assert all(hasattr(record.event, field.name) for field in fields(record.event))
    return repository.select_stream(None)


def test_format_1_with_a_leader_routes_and_an_import_loads(root):
    stream = open_released_log(root, "format-1-routes.sql")
    assert (stream.team.lease.epoch, stream.team.lease.owner["pane_id"]) == (6, "%2")
    assert [(route.id, route.owner) for route in stream.team.ledger.routes.values()] == [
        ("r2.1", "c"),
        ("r3", "c"),
    ]
    assert stream.find_route("r1").outcome.status == "done"
    (note,) = find_records(stream, EventQuery(["x.*"]), None)
    assert (note.appended_by, note.event.fields) == ("ann@box", {"text": "é", "n": [1.5, None]})


def test_format_1_with_agents_and_messages_loads(root):
    stream = open_released_log(root, "format-1.sql")
    assert stream.has_command("command")
    statuses = [stream.build_message_view(message_id)["status"] for message_id in "abcd"]
    assert statuses == ["delivered", "canceled", "failed", "accepted"]
    assert stream.find_accepted_message("d").content == "wäits\n"
    assert [(agent.id, agent.session.id) for agent in stream.team.list_members()] == [("w", "s2")]


def test_format_1_with_spawns_and_a_handoff_loads(root):
    team = open_released_log(root, "format-1-agents.sql").team
    assert [(agent.id, agent.status, agent.spawn.parent) for agent in team.list_members()] == [
        ("a", "stopped", None),
        ("ada", "sleeping", "a"),
    ]
    assert team.agents["ada"].session.fork_of["id"] == "s1"
    assert team.agents["a"].session.id == "s3"
    assert team.agents["a"].worktree == ".team/worktrees/current/a"
    assert "r1" in team.ledger.routes


def test_format_1_with_approvals_and_chat_loads(root):
    team = open_released_log(root, "format-1-chat.sql").team
    assert team.chat.allowed_addresses == [team.ledger.routes["r1"].chat] == ["telegram:7"]
    assert list(team.chat.outbox) == list(team.approvals)
    assert len(team.approvals) == 1


def test_format_1_with_plans_schedules_and_notes_loads(root):
    team = open_released_log(root, "format-1-work.sql").team
    nodes = team.work.jobs["j2"].plan.nodes.values()
    assert [(node.status, node.agent) for node in nodes] == [
        ("done", "w"),
        ("running", "executor-1"),
    ]
    assert team.ledger.routes[team.work.schedules["s1"].route_id].owner == "operator-task-s1"
    assert [note.scope for note in team.notes.values()] == ["shared"]


def test_format_1_with_several_hosts_loads(root):
    team = open_released_log(root, "format-1-hosts.sql").team
    assert {host.name: host.reachable for host in team.hosts.values()} == {"a": True, "b": False}
    assert {agent.id: team.get_agent_host(agent) for agent in team.list_members()} == {
        "w": "a",
        "far": "b",
    }


def test_format_1_with_a_task_between_turns_loads(root):
    stream = open_released_log(root, "format-1-tasks.sql")
    agent = stream.team.agents["a"]
    assert (agent.status, agent.turn.phase) == ("rate_limited", "rate_limited")
    assert agent.background_tasks == {"t2": "r1"}
    assert stream.find_route("r2").outcome.status == "partial"


def test_format_1_with_a_held_message_loads(root):
    (message,) = open_released_log(root, "format-1-chains.sql").team.inboxes["a"].held.values()
    assert (message.sender, message.chain_length) == ("b", 2)


def test_format_1_with_checks_and_a_blocked_merge_loads(root):
    stream = open_released_log(root, "format-1-merges.sql")
    (merge,) = stream.team.merge_queue.merges.values()
    assert (merge.agent_id, merge.target, merge.fix_count) == ("w", "main", 1)
    assert "uncommitted changes" in merge.blocked_cause
    assert stream.find_route("r1.1").outcome.status == "done"


def test_format_1_with_usage_a_raised_budget_and_an_alert_loads(root):
    team = open_released_log(root, "format-1-usage.sql").team
    assert (team.usage.tokens_by_agent, team.usage.team_raise.limit) == ({"w": 1000}, 5000)
    assert [post.chat for post in team.chat.outbox.values()] == ["notify:command"]


def test_format_1_with_permission_rules_and_a_resumed_crash_loads(root):
    stream = open_released_log(root, "format-1-rules.sql")
    agent = stream.team.agents["w"]
    assert (agent.added_rules, agent.process.crash_count) == (["ls *"], 1)
    assert stream.get_agent_definition("w").allow == ["edit"]


def test_every_event_type_is_in_a_released_log():
    text = "".join(path.read_text("utf-8") for path in RELEASED_DIRECTORY.iterdir())
    assert not [name for name in EVENT_TYPES if f"'{name}'" not in text]


def test_every_event_type_is_documented():
    events_page = (Path(__file__).parents[2] / "docs/events.md").read_text()
    # In a new process, which has only the event types that the module itself imports.
    output = subprocess.check_output([sys.executable, "-m", "teamlog.tools.event_docs"], text=True)
    assert events_page == output, "docs/events.md is stale: run make docs"
    assert not [name for name in EVENT_TYPES if f"`{name}`" not in output]
    assert not [name for name, event in EVENT_TYPES.items() if event.__doc__ == event.__name__]
