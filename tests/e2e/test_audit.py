"""The commands that read and maintain the event log, as an operator or a script runs them."""

import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.environment import wait_until
from tests.integration.test_log import execute_sql
from tests.user_tmux import UserTmux

HOSTILE_TEXT = (
    '<script>alert(1)</script><img src=x onerror="alert(1)">\x1b]0;title\x07\x1b[2J\x9b1m'
)


def encode_json_lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def test_scripts_append_custom_events_without_a_team(env):
    first_reply = env.expect_success(
        "append", "x.ci.passed", "--data", '{"build": 7}', env={"USER": "ann"}
    )
    assert (first_reply["version"], first_reply["count"]) == (1, 1)
    batch = (
        b'\xef\xbb\xbf{"Event": "X.Note", "Text": "a"}\r\n\r\n{"event": "x.note", "data": {"n": 1}}'
    )
    reply = env.expect_success("append", "--expect-version", "1", "--key", "k", stdin=batch)
    assert (reply["version"], reply["count"]) == (3, 2)
    env.expect_success("append", "x.later")
    assert env.expect_success("append", "--key", "k", stdin=batch) == {
        **reply,
        "status": "already_stored",
    }
    assert env.expect_failure("append", "x.other", "--key", "k")["reason"] == "duplicate"
    assert env.expect_failure("append", "x.other", "--expect-version", "3")["version"] == 4
    ci_event, note_event, _, _ = env.list_events()
    assert (ci_event["build"], ci_event["actor"], note_event["Text"]) == (7, "operator", "a")
    assert ci_event["appended_by"].startswith("ann@")
    assert env.expect_success("verify")["version"] == 4
    assert env.expect_failure("status")["reason"] == "no_team"
    env.start_team({"w": {}})
    assert env.list_events("team.started")[0]["position"] == 5


def test_appended_message_is_delivered_and_appended_epoch_takes_effect(env):
    env.start_team({"w": {}})
    env.expect_success(
        "append", "message.accepted", "--data", '{"recipient": "W", "content": "by hand"}'
    )
    assert "by hand" in wait_until(lambda: env.list_prompts("w"))[0]
    leader = UserTmux(env).start_unmanaged_cli()
    leader.run_cli("claim-leader")
    env.expect_success("append", "owner_epoch_advanced", "--data", '{"owner_epoch": 2}')
    env.deliver_message("leader", "still yours")
    assert env.get_status()["team_owner"]["owner_epoch"] == 2
    successor = UserTmux(env, "another").start_unmanaged_cli()
    assert successor.run_cli("takeover", "--confirm")["owner_epoch"] == 3


INVALID_LINES = [
    (b'{"event": "x.a",}', "not JSON"),
    (b'["x.a"]', "must be an object"),
    (b'{"event": "x.a", "text": "\xff"}', "not UTF-8"),
    (b'{"event": "x.a", "n": 123456789012345678901234567890}', "too large a number"),
    (b'{"event": "x.a", "n": %b}' % (b"[" * 64 + b"]" * 64), "nested deeper"),
    (b'{"event": "x.a", "n": %b}' % (b"[" * 9999 + b"]" * 9999), "nested deeper"),
    (b'{"event": "x.a", "text": "%b"}' % (b"x" * 2**23), "8 MiB"),
    (b'{"event": "x.a", "text": "%b"}' % (b"x" * 2**24), "8 MiB"),
    (encode_json_lines({"event": "x.a", "actor": "root"}), "`actor` is the log's own"),
    (encode_json_lines({"event": "message.acepted"}), "Did you mean message.accepted?"),
    (
        encode_json_lines({"event": "message.accepted", "recipient": "w", "text": "x"}),
        "`text` is not a field",
    ),
    (
        encode_json_lines({"event": "message.accepted", "recipient": "w", "content": 1}),
        "`content` must be text",
    ),
    (
        encode_json_lines({"event": "message.accepted", "recipient": "z", "content": "x"}),
        "no agent named 'z'",
    ),
    (
        encode_json_lines({"event": "message.accepted", "recipient": "w", "content": "x" * 2**21}),
        "1 MiB",
    ),
    (
        encode_json_lines(
            {"event": "message.accepted", "recipient": "w", "content": "x", "message_id": "m"}
        ),
        "taken",
    ),
    (
        encode_json_lines({"event": "message.delivered", "message_id": "ghost"}),
        "no message 'ghost'",
    ),
    (encode_json_lines({"event": "message.delivered", "message_id": "m"}), "never pasted"),
    (
        encode_json_lines({"event": "message.requeued", "message_id": "m", "reason": "x"}),
        "cannot follow",
    ),
    (
        encode_json_lines({"event": "owner_epoch_advanced", "owner_epoch": 5}),
        "the next epoch is 1, not 5",
    ),
    (encode_json_lines({"event": "route.handed", "route_id": "r9"}), "no route 'r9'"),
    (
        encode_json_lines(
            {"event": "agent.launched", "agent_id": "w", "birth": "b", "pane_id": "%0", "pid": 1}
        ),
        "only it can",
    ),
]


def test_invalid_line_is_reported_with_its_cause_and_its_batch_is_not_stored(env):
    env.start_team({"w": {}})
    valid_line = encode_json_lines(
        {"event": "message.accepted", "recipient": "w", "content": "x", "message_id": "m"}
    )
    digest = env.get_status()["digest"]
    for invalid_line, cause in INVALID_LINES:
        reply = env.expect_failure("append", stdin=valid_line + b"\n" + invalid_line)
        assert reply["line"] == 3, reply
        assert "Line 3" in reply["error"], reply
        assert cause in reply["error"], reply
    late_failure = env.expect_failure(
        "append", stdin=valid_line + encode_json_lines({"event": "x.a"}) * 12_000 + b"oops"
    )
    assert late_failure["line"] == 12_002
    assert env.get_status()["digest"] == digest
    assert not env.list_prompts("w")
    assert not os.listdir(f"{env.workspace.directory}/scratch")


def test_worker_can_append_only_custom_events(env):
    env.start_team({"w": {}})
    output_path = env.root / "out"
    commands = (
        "append x.done",
        "append team.stopped",
        "purge -y",
        f"import {env.team_directory}/TEAM.md",
    )
    script = "; ".join(
        f"{env.executable} {command} --json | tr -d '\\n'; echo" for command in commands
    )
    env.run_pane_command(
        "w",
        "send-keys",
        "-l",
        f"!({script}) >{output_path}.new; mv {output_path}.new {output_path}\r",
    )
    wait_until(output_path.exists)
    custom_reply, *other_replies = map(json.loads, output_path.read_text().splitlines())
    assert custom_reply["ok"]
    assert {reply["reason"] for reply in other_replies} == {"team_owner_mismatch"}
    assert env.list_events("x.done")[0]["actor"] == "w"


def test_eight_randomly_killed_appenders_lose_and_duplicate_nothing(env):
    env.expect_success("append", "x.begin")
    acknowledged = []

    def append_batches(appender_index):
        generator = random.Random(appender_index)
        for batch in (f"{appender_index}-{index}" for index in range(14)):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(
                [env.executable, "append"], cwd=env.directory, env=env.variables, **pipes
            ) as process:
                try:
                    entries = ({"event": "x.n", "batch": batch, "n": index} for index in range(3))
                    timeout_s = generator.choice([60, generator.uniform(0.1, 0.9)])
                    process.communicate(encode_json_lines(*entries), timeout=timeout_s)
                    assert process.returncode == 0
                    acknowledged.append(batch)
                except subprocess.TimeoutExpired:
                    process.kill()

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(append_batches, appender_index) for appender_index in range(8)]

        def is_finished():
            return all(future.done() for future in futures)

        # At a fixed interval, a slow machine's coordinators would all be killed as they start.
        while not is_finished():
            next_kill_count = len(acknowledged) + 5
            while len(acknowledged) < next_kill_count and not is_finished():
                time.sleep(0.1)
            for pid in env.list_coordinator_pids():
                with suppress(ProcessLookupError):  # Without a team, it soon exits by itself.
                    os.kill(pid, signal.SIGKILL)
    env.expect_success("append", "x.end")  # this waits behind any request of a killed appender
    stored = env.list_events("x.n")
    batches = [event["batch"] for event in stored[::3]]
    expected = [(batch, index) for batch in batches for index in range(3)]
    assert [(event["batch"], event["n"]) for event in stored] == expected
    assert len(batches) == len(set(batches))
    assert [future.exception() for future in futures] == [None] * 8
    assert set(acknowledged) <= set(batches)
    assert env.expect_success("verify")["version"] == len(stored) + 2 > 100


def test_events_supports_filters_follow_and_a_closed_pipe(env):
    env.start_team({"a": {}, "b": {}})
    sent = env.expect_success("send", "a", "hello", "--until", "answered")
    env.expect_success("append", stdin=encode_json_lines({"event": "x.n"}) * 5000)

    def list_event_names(*filters):
        return [
            json.loads(line)["event"]
            for line in env.run_cli("events", "--json", *filters).stdout.splitlines()
        ]

    assert list_event_names("--type", "ROUTE.*", "--agent", "A", "--since", "1h") == [
        "route.opened",
        "route.answered",
    ]
    event_names = list_event_names("--message", sent["message_id"], "--type", "*.delivered")
    assert event_names == ["message.delivered"]
    assert {"message.pasted", "turn.ended", "route.handed"} <= {*list_event_names("--route", "r1")}
    assert list_event_names("--until", "yesterday") == []
    assert list_event_names("--since", "2", "--until", "3") == ["agent.defined"] * 2
    assert json.loads(env.run_cli("events", "--schema").stdout)["message.accepted"]["required"]
    for command in ("events", "events --json", "export"):
        piped = subprocess.run(
            f"{env.executable} {command} | head -1",
            shell=True,
            cwd=env.directory,
            env=env.variables,
            capture_output=True,
        )
        assert b"team.started" in piped.stdout
        assert piped.stderr == b""
    follow_argv = [env.executable, "events", "-f", "--json", "--type", "x.*", "--limit", "1"]
    with subprocess.Popen(
        follow_argv, cwd=env.directory, env=env.variables, stdout=subprocess.PIPE
    ) as follower:
        try:
            follower.stdout.readline()
            env.deliver_message("b", "unmatched")
            env.expect_success("append", "x.new")
            assert json.loads(follower.stdout.readline())["event"] == "x.new"
        finally:
            follower.kill()


def test_why_and_diagnose_report_blocked_work_and_the_next_action(env):
    env.start_team({"w": {}, "asks": {"reply": "NEED: a key"}})
    assert env.expect_success("diagnose")["stuck"] == []
    env.run_pane_command("w", "send-keys", "-l", "half a thought")
    wait_until(lambda: "half a thought" in env.read_screen("w"))
    message_id = env.send_message("w", "hello")
    env.wait_for_reason(message_id, "draft")
    env.expect_success("send", "asks", "go", "--until", "answered")
    explanation = env.expect_success("why", message_id)
    assert explanation["kind"] == "message"
    assert explanation["waiting_for"] == "draft"
    assert explanation["action"] == "teamlog attach w"
    assert [step["event"] for step in explanation["steps"]] == [
        "route.opened",
        "message.accepted",
        "message.deferred",
    ]
    assert explanation["steps"][-1]["elapsed_s"] > 0
    assert env.expect_success("why", "r1")["waiting_for"] == "draft"
    assert env.expect_success("why", "W")["waiting_for"] == "draft"
    stuck = env.expect_success("diagnose")["stuck"]
    assert [(item["id"], item["action"]) for item in stuck] == [
        (message_id, "teamlog attach w"),
        ("r2", 'teamlog send asks --re r2 "…"'),
    ]
    assert "next: teamlog attach w" in env.run_cli("diagnose").stdout
    receipt = env.expect_success("why", env.list_inbox("operator")[0]["message_id"])
    assert "turn.ended" in [step["event"] for step in receipt["steps"]]
    assert env.expect_failure("why", "ask")["error"].endswith("Did you mean asks?")


def test_replay_reports_the_past_leader_and_modifies_nothing(env):
    env.start_team({"w": {}})
    user_tmux = UserTmux(env)
    first_pane = user_tmux.start_unmanaged_cli()
    second_pane = user_tmux.start_unmanaged_cli()
    first_pane.run_cli("claim-leader")
    env.wait_for_status("leader", "idle")
    past_status = env.get_status()
    timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 1))
    time.sleep(1)
    second_pane.run_cli("takeover", "--confirm")
    env.deliver_message("w", "hello")
    env.expect_success("shutdown")
    wait_until(lambda: not os.path.exists(env.workspace.socket_path))
    log_bytes = Path(env.workspace.log_path).read_bytes()
    replayed = env.expect_success("replay", "--at", timestamp)
    assert replayed == env.expect_success("replay", "--at", str(past_status["version"]))
    shared_fields = {key: replayed[key] for key in past_status.keys() & replayed.keys()}
    assert shared_fields.items() <= past_status.items()
    assert replayed["digest"] == past_status["digest"]
    assert f"pane {first_pane.id}" in env.run_cli("replay", "--at", timestamp).stdout
    changes = {
        change["path"]: (change["from"], change["to"])
        for change in env.expect_success("replay", "--diff", timestamp)["changes"]
    }
    assert changes["team_owner.pane_id"] == (first_pane.id, second_pane.id)
    assert changes["running"] == (True, False)
    assert env.expect_success("replay", "--diff", "3", "3")["changes"] == []
    assert env.expect_success("why", "epoch:1")["status"] == "over"
    assert env.expect_success("why", "2")["steps"]
    assert env.expect_failure("replay", "--at", "9999")["reason"] == "no_such_position"
    assert not os.path.exists(env.workspace.socket_path)
    assert Path(env.workspace.log_path).read_bytes() == log_bytes


def test_rebuild_is_safe_while_the_team_runs_and_when_it_is_interrupted(env):
    env.start_team({"w": {}})
    env.expect_success("append", stdin=encode_json_lines({"event": "x.n"}) * 150_000)
    for signal_number in (signal.SIGKILL, signal.SIGINT, None):
        with subprocess.Popen(
            [env.executable, "rebuild"], cwd=env.directory, env=env.variables
        ) as rebuild:
            wait_until(lambda: os.listdir(f"{env.workspace.directory}/scratch"))
            env.send_command("send", to="w", content="meanwhile", until="answered")
            if signal_number:
                rebuild.send_signal(signal_number)
    assert rebuild.returncode == 0
    assert len(env.list_received_ids("w")) == 3
    assert env.expect_success("verify")["projections"] == "match"
    assert len(env.list_inbox("w")) == 3


class PageParser(HTMLParser):
    """Collects the tag names, attribute names and text of an HTML page."""

    def __init__(self):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.text = ""

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_message_text_is_escaped_in_the_terminal_and_in_html(env):
    env.start_team({"w": {"reply": "NEED: " + HOSTILE_TEXT}}, name=HOSTILE_TEXT[:25])
    sent = env.expect_success("send", "w", HOSTILE_TEXT, "--until", "answered")
    env.expect_success(
        "append", stdin=encode_json_lines({"event": "x.a", HOSTILE_TEXT: HOSTILE_TEXT})
    )
    UserTmux(env).start_unmanaged_cli().run_cli("claim-leader")
    for command in (
        "events",
        f"why {sent['message_id']}",
        "why r1",
        "diagnose",
        "replay",
        "replay --diff 1",
        "routes",
        "export --html",
    ):
        output = env.run_cli(*command.split()).stdout
        assert "alert" in output, command
        assert not {"\x1b", "\x07", "\x9b"} & {*output}, command
    page = PageParser()
    page.feed(output)
    assert not page.tags & {"script", "img", "link", "a"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "<script>alert(1)</script>" in page.text
    assert "Epoch 1" in page.text
    assert "r1 need" in page.text


def test_exported_team_is_imported_in_the_stopped_state(env, make_env):
    env.start_team({"w": {"rules": [{"match": "long", "turn_ms": 600_000}, {"match": "owe"}]}})
    env.deliver_message("w", "long")
    queued_id = env.send_message("w", "waits")
    env.wait_for_reason(queued_id, "recipient_busy")
    export_path = env.root / "team.jsonl"
    reply = env.expect_success("export", str(export_path))
    assert reply["count"] == len(export_path.read_bytes().splitlines())
    assert export_path.stat().st_mode & 0o077 == 0
    digest = env.expect_success("replay", "--at", str(reply["count"]))["digest"]
    other_env = make_env(directory_name="elsewhere")
    import_reply = other_env.expect_success("import", "-", stdin=export_path.read_bytes())
    assert import_reply["count"] == reply["count"]
    assert other_env.expect_success("replay", "--at", str(reply["count"]))["digest"] == digest
    status = other_env.get_status()
    assert status["running"] is False
    assert status["coordinator"]["pid"] is None
    assert status["agents"]["w"]["pane_id"] is None
    queued = status["queued_messages"]
    statuses = [(message["message_id"], message["status"]) for message in queued]
    assert statuses == [(queued_id, "uncertain")]
    assert env.expect_success("import", str(export_path), "--team", "other")["status"] == "imported"
    assert env.get_agent("w")["status"] == "busy"
    env.expect_success("shutdown", "--team", "current")
    other_env.expect_success("restart")
    other_env.expect_success("release", queued_id, "--drop")
    assert other_env.expect_failure("wait", "r2")["results"][0]["status"] == "canceled"


def test_damaged_log_is_salvaged_into_a_new_log(env):
    env.start_team({"w": {}})
    kept_id = env.expect_success("send", "w", "kept", "--until", "answered")["message_id"]
    assert env.expect_failure("rebuild", "--salvage")["reason"] == "team_running"
    env.deliver_message("w", "spoilt")
    env.expect_success("shutdown")
    wait_until(lambda: not os.path.exists(env.workspace.socket_path))
    assert env.expect_failure("rebuild", "--salvage")["reason"] == "log_whole"
    original_path = Path(env.workspace.log_path)
    env.has_damaged_log = True
    execute_sql(
        original_path, "UPDATE stored_events SET state = replace(state, 'spoilt', 'sploit')"
    )
    damaged_bytes = original_path.read_bytes()
    position = env.expect_failure("verify")["position"]
    assert env.expect_success("rebuild", "--salvage")["count"] == position - 1
    assert original_path.read_bytes() == damaged_bytes
    assert env.get_status()["log"] != str(original_path)
    assert env.expect_success("verify")
    assert [message["message_id"] for message in env.list_inbox("w")] == [kept_id]
    assert env.expect_success("restart")["agents"]["w"]["resumed"]
    assert env.deliver_message("w", "anew")


@pytest.mark.parametrize("is_coordinator_running", [False, True])
def test_purge_deletes_the_history_of_a_stopped_team_only_with_confirm(env, is_coordinator_running):
    env.start_team({"w": {}})
    env.deliver_message("w", "a secret")
    assert env.expect_failure("purge", "--confirm")["reason"] == "team_running"
    env.expect_success("shutdown")
    if is_coordinator_running:
        env.expect_success("quick-start", "--yes", "--team-id", "other")
    else:
        wait_until(lambda: not os.path.exists(env.workspace.socket_path))
    assert env.expect_failure("purge", "--team", "current")["reason"] == "confirm_required"
    assert env.expect_success("purge", "--confirm", "--team", "current")["count"] > 5
    assert not env.run_json("status", "--team", "current")["ok"]
    files = Path(env.workspace.directory).glob("*.db*")
    assert not [file for file in files if b"a secret" in file.read_bytes()]
    assert env.expect_success("quick-start", "--yes")["agents"]["w"]["resumed"] is False
