"""A filter or a limit never returns an empty or truncated result silently."""

import json

from teamlog.domain.commands.routes import ListRoutes
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.queries import teams
from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, send_and_wait
from tests.user_tmux import UserTmux


def list_events(env, *filters):
    result = env.run_cli("events", "--json", *filters)
    assert result.returncode == 0, result.stdout
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_position_after_the_end_of_the_log_and_a_reversed_range_are_rejected(env):
    env.start_team({"w": {}})
    for command in ("usage", "events", "export --html"):
        for option in ("--since", "--until"):
            reply = env.expect_failure(command, option, "20270101")
            assert reply["reason"] == "no_such_position"
            assert "2027-01-01" in reply["action"]
        assert env.expect_failure(command, "--since", "1h", "--until", "2h")["reason"] == "bad_time"
        assert env.expect_failure(command, "--since", "3", "--until", "2")["reason"] == "bad_time"
    assert "2027-01-01" in env.expect_failure("replay", "--at", "20270101")["action"]
    env.expect_success("shutdown")
    assert list_events(env, "--since", str(env.get_status()["version"] + 1)) == []


def test_events_resolves_each_name_or_rejects_it(env):
    env.start_team({"coder": {}, "former": {}})
    send_and_wait(env, "coder", "hello")
    assert env.send_command("stop-agent", agent_id="former", mode="forget")["ok"]
    env.expect_success("append", "x.ci", "--data", '{"agent_id": "ci", "route_id": "Build-7"}')
    assert list_events(env, "--route", "R1")[0]["route_id"] == "r1"
    assert env.expect_success("why", "R1")["id"] == "r1"
    assert list_events(env, "--agent", "Former")[0]["agent_id"] == "former"
    assert len(list_events(env, "--agent", "ci", "--route", "Build-7")) == 1
    assert list_events(env, "--type", "x.later") == []
    reply = env.expect_failure("events", "--agent", "codr")
    assert "Did you mean coder?" in reply["error"]
    assert "coder, former" in reply["action"]
    assert env.expect_failure("events", "--route", "r9")["reason"] == "unknown_route"
    assert env.expect_failure("events", "--message", "msg_0")["reason"] == "unknown_message"
    for command in ("events", "events --schema"):
        reply = env.expect_failure(command, "--type", "mesage.*")
        assert "Did you mean message.*?" in reply["error"]


def test_inbox_since_shows_every_message_and_a_limit_reports_more(env):
    env.start_team({"w": {}})
    contents = [f"message {number}" for number in range(25)]
    for content in contents:
        env.send_command("send", to="w", content=content, kind="fyi")

    def read_inbox(*options):
        reply = env.expect_success("inbox", "w", *options)
        return [message["content"] for message in reply["messages"]], reply["more"]

    assert read_inbox("--since", "1h") == read_inbox("--limit", "25") == (contents, False)
    assert read_inbox() == (contents[-20:], True)
    assert read_inbox("--since", "1h", "--limit", "3") == (contents[-3:], True)
    assert read_inbox("--since", env.list_inbox("w")[22]["created_at"]) == (contents[22:], False)
    assert read_inbox("--since", "tomorrow") == ([], False)
    assert "raise --limit" in env.run_cli("inbox", "w").stderr


def test_a_workers_routes_are_filtered_before_the_limit(env):
    transfer = {"tool": "transfer", "to": "b", "content": "yours"}
    env.start_team({"a": build_rules(move={"calls": [transfer]}), "b": {}, "other": {}})
    send_and_wait(env, "a", "stay")
    send_and_wait(env, "a", "move")
    send_and_wait(env, "b", "own")
    for _ in range(3):
        env.send_command("send", to="other", content="task", until="answered")
    repository = TeamRepository(env.workspace, writable=False)

    def list_routes(reader, limit):
        reply = teams.list_routes(
            repository, repository.select_stream(None), ListRoutes(all=True, limit=limit), reader
        )
        return [route["id"] for route in reply["routes"]], reply["more"]

    assert list_routes("a", limit=1) == (["r1"], False)
    assert list_routes("b", limit=2) == (["r2", "r3"], False)
    assert list_routes("b", limit=1) == (["r3"], True)
    assert list_routes("operator", limit=2) == (["r5", "r6"], True)


def test_approvals_filters_by_agent_before_its_limit(env, monkeypatch):
    env.start_team({"a": {"reply": "NEED: first?"}, "b": {"reply": "NEED: second?"}})
    send_and_wait(env, "a", "task")
    send_and_wait(env, "b", "task")
    monkeypatch.setattr("teamlog.projections.views.approvals._MAX_QUESTIONS", 1)
    stream = TeamRepository(env.workspace, writable=False).select_stream(None)
    for agent, expected in ((None, (["a"], True)), ("b", (["b"], False))):
        reply = teams.list_approvals(stream, agent_name=agent)
        assert ([question["agent"] for question in reply["questions"]], reply["more"]) == expected


def test_a_routes_action_does_not_depend_on_the_agents_name(env):
    env.start_team({"status-bot": {}, "busy": {"turn_ms": FOREVER_MS}})
    env.expect_success("stop-agent", "status-bot")
    env.send_message("status-bot", "task")
    env.deliver_message("busy", "first")
    env.wait_for_reason(env.send_message("busy", "second"), "recipient_busy")
    actions = [route["action"] for route in env.expect_success("routes")["routes"]]
    assert actions == ["teamlog start-agent status-bot", None, None]


def test_attach_leader_targets_the_leader_pane(env):
    env.start_team({"w": {}})
    assert env.expect_failure("attach", "leader")["action"] == "teamlog claude"
    assert "Did you mean leader?" in env.expect_failure("attach", "leadr")["error"]
    leader = UserTmux(env).launch_leader()
    wait_until(lambda: env.get_agent("leader")["pane_id"])
    argv = env.expect_success("attach", "Leader")["command"]
    socket = argv[argv.index("-S") + 1]
    assert argv[-4:] == ["attach-session", "-E", "-t", leader.id]
    assert socket != env.workspace.get_tmux_socket_path("current")
    argv = env.expect_success("attach", "leader", env={"TMUX": f"{socket},1,0"})["command"]
    assert argv[-4:] == ["switch-client", "-E", "-t", leader.id]
