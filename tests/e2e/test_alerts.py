"""Alerts reach the operator's command or URL once, together, and with secrets masked."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.e2e.test_plans import build_node, run_plan
from tests.environment import wait_until
from tests.scripts import build_rules, send_and_wait

SCRIPT = build_rules(
    risky={"then": "permission"}, ask={"reply": "NEED: Which one? {task}"}, crash={"then": "exit"}
)


def read_notifications(env):
    path = env.directory / "alerts.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def list_alerts(env):
    return [alert for notification in read_notifications(env) for alert in notification["alerts"]]


def list_posts(env):
    return env.expect_success("chat status")["outbox"]


def test_what_needs_the_operator_is_sent_once_and_a_burst_is_coalesced(env):
    env.variables["DEPLOY_TOKEN"] = "hunter2-hunter2"
    command = "cat >>alerts.jsonl; while test ! -e go; do sleep 0.05; done"
    env.start_team(dict.fromkeys("abcd", SCRIPT), notify_command=command)
    assert run_plan(env, build_node("only", "d"))["ok"]
    wait_until(lambda: list_alerts(env))
    env.send_message("a", "risky")
    env.send_message("b", "ask hunter2-hunter2")
    env.send_message("c", "crash")
    wait_until(lambda: len(list_posts(env)) == 4)
    (env.directory / "go").touch()
    wait_until(lambda: not list_posts(env))

    first, second = read_notifications(env)
    assert [alert["kind"] for alert in first["alerts"]] == ["plan_ended"]
    kinds = sorted(alert["kind"] for alert in second["alerts"])
    assert kinds == ["agent_dead", "approval", "question"]
    assert "Which one?" in second["text"]
    assert "hunter2" not in json.dumps(second)


def test_a_failed_send_is_retried_and_an_interrupted_one_is_not_repeated(env):
    command = (
        "test -e tried || { touch tried; exit 1; }; cat >>alerts.jsonl; test -e go || sleep 600"
    )
    env.start_team({"w": SCRIPT}, notify_command=command)
    send_and_wait(env, "w", "ask")
    wait_until(lambda: list_alerts(env))
    env.kill_coordinator()
    (post,) = wait_until(lambda: env.expect_success("approvals")["posts"])
    assert (post["status"], len(list_alerts(env))) == ("uncertain", 1)
    (env.directory / "go").touch()
    env.expect_success("release", post["id"], "--resend")
    wait_until(lambda: not list_posts(env))
    assert len(list_alerts(env)) == 2


def test_alerts_need_consent(env):
    env.start_team({"w": {}})
    env.write_team({"w": {}}, notify_command="cat", notify_urls=["json://127.0.0.1/secret"])
    failure = env.expect_failure("quick-start")
    assert (failure["reason"], len(failure["grants"])) == ("consent_required", 2)
    assert "secret" not in failure["error"]


def test_an_apprise_url_receives_the_alert_and_is_not_logged(env):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append((self.path, json.loads(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env.variables["HOOK_ID"] = "expanded"
        url = f"json://127.0.0.1:{server.server_port}/private-path/${{HOOK_ID}}"
        env.start_team({"w": SCRIPT}, notify_urls=[url])
        send_and_wait(env, "w", "ask")
        wait_until(lambda: env.list_events("chat.sent"))
        server.shutdown()
    ((path, body),) = requests
    assert path == "/private-path/expanded"
    assert "w needs an answer" in body["message"]
    assert "private-path" not in json.dumps(env.list_events())
