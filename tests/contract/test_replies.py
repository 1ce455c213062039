"""The JSON keys of each command's and each MCP tool's reply."""

import json
from contextlib import closing, contextmanager

import click

from teamlog.tools.cli.main import teamlog
from teamlog.tools.fake.mcp_client import McpClient
from tests.contract.pins import list_key_paths, load_pins
from tests.environment import wait_until
from tests.repositories import commit_file, create_repository, get_worktree_path
from tests.scripts import FOREVER_MS, build_rules
from tests.user_tmux import UserTmux

AGENTS = {
    "w": {},
    "slow": {"turn_ms": FOREVER_MS},
    "asker": build_rules(risky={"then": "permission"}),
}
BRIEF = "The parser is half done; the lexer works; next comes the error recovery."
PLAN = """\
nodes:
- {id: first, task: one, agent: w, review: true}
- {id: second, task: two, agent: w, after: first, review: true}
"""
# These verbs print no JSON reply, or are checked by the PostgreSQL and chat suites.
UNPINNED_VERBS = {
    *("claude", "codex", "copilot", "gemini", "fake"),
    *("demo", "top", "mcp-server", "events", "join", "move-log"),
}
# These lists hold events, whose types depend on timing. `test_interfaces.py` pins every event.
EVENT_LISTS = ("last_events[]", "steps[]", "changes[]")


class ReplyRecorder:
    """Collects the key paths of replies by command or tool, to compare them with the pins."""

    def __init__(self, env):
        self._env = env
        self.key_paths = {}

    def record_reply(self, label, reply):
        paths = list_key_paths(reply)
        stable_paths = {path for path in paths if not any(name in path for name in EVENT_LISTS)}
        self.key_paths[label] = sorted({*self.key_paths.get(label, ()), *stable_paths})
        return reply

    def run_command(self, command, *arguments, **options):
        return self.record_reply(command, self._env.expect_success(command, *arguments, **options))

    def call_tool(self, client, name, /, **arguments):
        result = client.call_tool(name, **arguments)["result"]
        assert not result.get("isError"), result
        label = f"{name} {arguments['action']}" if "action" in arguments else name
        return self.record_reply(label, json.loads(result["content"][0]["text"]))

    def assert_no_pinned_key_is_missing(self, name):
        pinned = load_pins(name, self.key_paths)
        missing = {
            label: sorted(set(paths) - set(self.key_paths.get(label, ())))
            for label, paths in pinned.items()
        }
        assert {label: paths for label, paths in missing.items() if paths} == {}


@contextmanager
def open_mcp_client(env, monkeypatch, agent_name=None):
    with monkeypatch.context() as patch:
        patch.setenv("TEAMLOG_HOME", env.variables["TEAMLOG_HOME"])
        if agent_name:
            patch.setenv("TEAMLOG_TOKEN", env.get_agent_variables(agent_name)["TEAMLOG_TOKEN"])
        client = McpClient([env.executable, "mcp-server", "--workspace", str(env.directory)])
    with closing(client):
        yield client


def wait_for_review(env, node_id):
    def is_in_review():
        reviews = env.expect_success("approvals")["reviews"]
        return node_id in [review.get("node") for review in reviews]

    wait_until(is_in_review)


def run_route_commands(env, run_command, slow_client):
    run_command("send", "w", "one", "--until", "answered")
    run_command("send", "w,asker", "two", "--until", "answered")
    run_command("wait", run_command("send", "w", "three")["route_id"])
    env.send_message("w", "four")
    env.wait_until_idle()
    run_command("collect")
    running_task = run_command("send", "slow", "five", "--until", "delivered")
    queued_task = run_command("send", "slow", "six")
    response = slow_client.call_tool("request_human", question="May I?")
    question = response["result"]["content"][0]["text"]
    for verb in ("approve", "deny"):
        env.send_message("asker", "risky")
        approval = wait_until(lambda: run_command("approvals")["approvals"])[0]
        run_command("stuck-list")
        run_command("diagnose")
        run_command(verb, approval["id"])
        env.wait_for_status("asker", "idle")
    run_command("status")
    run_command("routes", "--all")
    run_command("inbox", "w")
    run_command("why", queued_task["message_id"])
    run_command("why", running_task["route_id"])
    run_command("why", "slow")
    run_command("release", queued_task["message_id"], "--drop")
    run_command("answer", json.loads(question)["route_id"], "Yes")
    run_command("summary")
    run_command("interrupt", "slow", "Try another way.")
    run_command("stuck-cancel", "slow")
    run_command("acknowledge-idle")
    run_command("cancel", running_task["route_id"])


def run_work_commands(env, run_command):
    job_id = run_command("job open", "a title")["id"]
    env.expect_success("send", "w", "a part", "--job", job_id, "--until", "answered")
    run_command("job show")
    run_command("job show", job_id)
    run_command("job close", job_id)
    (env.directory / "plan.yaml").write_text(PLAN)
    run_command("plan run", "plan.yaml", "--dry-run")
    plan_id = run_command("plan run", "plan.yaml")["id"]
    wait_for_review(env, "first")
    run_command("approvals")
    run_command("plan show", plan_id)
    run_command("plan accept", plan_id, "first")
    wait_for_review(env, "second")
    env.run_json("plan reject", plan_id, "second", "It is wrong.")
    run_command("plan cancel", run_command("plan retry", plan_id)["id"])
    schedule_id = run_command("schedule add", "a run", "--cron", "@yearly", "--agent", "w")["id"]
    for verb in ("run", "pause", "resume"):
        run_command(f"schedule {verb}", schedule_id)
    run_command("schedule list")
    run_command("schedule remove", schedule_id)
    note_id = run_command("note add", "a fact", "--agent", "w")["id"]
    run_command("note list")
    run_command("note remove", note_id)


def run_agent_commands(env, run_command):
    run_command("add-agent", "added", "--task", "a task")
    env.wait_for_status("w", "idle")
    run_command("fork-agent", "w", "--as", "forked")
    run_command("handoff", "w", "--brief", BRIEF)
    run_command("note episodes", "w")
    for verb in ("stop-agent", "start-agent", "reset-agent", "remove-agent"):
        run_command(verb, "forked")
    user_tmux = UserTmux(env)
    first_pane = user_tmux.start_unmanaged_cli()
    second_pane = user_tmux.start_unmanaged_cli()
    run_command("claim-leader", env=first_pane.get_variables())
    run_command("takeover", "--confirm", env=second_pane.get_variables())
    run_command("attach-leader", env=second_pane.get_variables())
    run_command("identity", env=second_pane.get_variables())
    run_command("status")


def run_git_commands(env, run_command):
    run_command("add-agent", "coder", "--worktree")
    route_id = run_command("send", "coder", "one", "--check", "exit 0", "--until", "answered")[
        "route_id"
    ]
    commit_file(env, "change", cwd=get_worktree_path(env, "coder"))
    run_command("status")
    run_command("diff", route_id)
    (merge,) = run_command("merge", "coder", "--wait")["merges"]
    run_command("merges")
    run_command("why", merge["commit"])
    run_command("worktrees")


def run_log_commands(run_command):
    run_command("job open", "limited", "--token-budget", "1M")
    run_command("budget")
    for command in ("usage", "hosts", "teams", "attach", "chat status", "doctor", "replay"):
        run_command(command)
    run_command("peek", "w")
    run_command("replay", "--diff", "5")
    run_command("append", "x.note")
    run_command("verify")
    run_command("rebuild")
    run_command("restart", "--allow-fresh")
    run_command("shutdown")
    run_command("export", "export.jsonl")
    run_command("relink")
    run_command("import", "export.jsonl", "--team", "copy")
    run_command("purge", "--team", "copy", "--confirm")


def test_no_command_loses_a_key_of_its_reply(env, monkeypatch):
    recorder = ReplyRecorder(env)
    run_command = recorder.run_command
    empty_directory = env.root / "empty"
    empty_directory.mkdir()
    run_command("init", "--provider", "fake", "--workspace", str(empty_directory))
    create_repository(env)
    env.write_team(AGENTS)
    run_command("quick-start", "--yes")
    recorder.record_reply("refusal", env.expect_failure("send", "nobody", "text"))
    with open_mcp_client(env, monkeypatch, "slow") as slow_client:
        run_route_commands(env, run_command, slow_client)
    run_work_commands(env, run_command)
    run_agent_commands(env, run_command)
    run_git_commands(env, run_command)
    run_log_commands(run_command)
    recorder.assert_no_pinned_key_is_missing("command_replies")
    verbs = set(teamlog.list_commands(click.Context(teamlog)))
    assert verbs - {label.split()[0] for label in recorder.key_paths} == UNPINNED_VERBS


def test_no_mcp_tool_loses_a_key_of_its_reply(env, monkeypatch):
    create_repository(env)
    env.start_team(AGENTS)
    recorder = ReplyRecorder(env)
    call_tool = recorder.call_tool
    with open_mcp_client(env, monkeypatch, "slow") as worker:
        env.deliver_message("slow", "one")
        call_tool(worker, "update_state", note="a step")
        call_tool(worker, "note", action="add", text="a fact")
        second_task = env.expect_success(
            "send", "slow", "two", "--priority", "urgent", "--until", "delivered"
        )
        call_tool(worker, "report_result", summary="Done.", route=second_task["route_id"])
        call_tool(worker, "transfer", to="w", content="Take it over.", **{"for": "r1"})
        call_tool(worker, "request_human", question="May I?")
    with open_mcp_client(env, monkeypatch) as operator:
        send_reply = call_tool(operator, "send_message", to="w", content="three")
        call_tool(operator, "wait", on=[send_reply["route_id"]])
        call_tool(operator, "read_message", message_id=send_reply["message_id"])
        env.expect_success("send", "slow", "start", "--priority", "urgent", "--until", "delivered")
        env.wait_for_status("slow", "busy")
        queued_task = call_tool(operator, "assign_task", task={"assignee": "slow", "title": "four"})
        for name in ("get_team_status", "routes", "stuck_list"):
            call_tool(operator, name)
        call_tool(operator, "interrupt_agent", agent_id="slow", correction="Try another way.")
        call_tool(operator, "stuck_cancel", agent_id="slow")
        call_tool(operator, "cancel", route=queued_task["route_id"])
        call_tool(operator, "plan", action="run", yaml=PLAN)
        wait_for_review(env, "first")
        call_tool(operator, "job", action="show")
        call_tool(operator, "note", action="list")
        call_tool(operator, "schedule", action="add", task="a run", cron="@yearly")
        call_tool(operator, "schedule", action="list")
        call_tool(operator, "add_agent", new_agent_id="added", worktree=True)
        call_tool(operator, "merge", sources=["added"])
        call_tool(operator, "fork_agent", source_agent_id="w", as_agent_id="forked")
        call_tool(operator, "handoff", agent_id="w", brief=BRIEF)
        for name in ("stop_agent", "start_agent", "reset_agent", "remove_agent"):
            call_tool(operator, name, agent_id="forked")
        call_tool(operator, "restart", allow_fresh=True)
        tools = {tool["name"] for tool in operator.send_request("tools/list")["result"]["tools"]}
    recorder.assert_no_pinned_key_is_missing("tool_replies")
    assert tools == {label.split()[0] for label in recorder.key_paths}
