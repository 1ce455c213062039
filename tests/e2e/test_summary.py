"""`summary`, and the top of the HTML export."""

from tests.environment import wait_until
from tests.repositories import CHECK, build_commit_rule, run_git, start_team_in_repository
from tests.scripts import send_and_wait

MARKUP = "<img src=x> [a](b) | \x1b[31m"


def test_it_agrees_with_the_log_and_with_git_in_every_format(env):
    rules = {
        "write": build_commit_rule("file"),
        "give up": {"calls": [{"tool": "report_result", "summary": MARKUP, "status": "failed"}]},
        "limit": {"then": "usage_limit", "delay_ms": 1000},
        "risky": {"then": "permission"},
    }
    start_team_in_repository(env, {"w": rules}, check=CHECK)
    assert "Nothing needs you." in env.run_cli("summary").stdout
    for text in ("write", "give up", "limit"):
        send_and_wait(env, "w", text)
    env.expect_success("merge", "r1", "--wait")
    later_position = env.get_status()["version"]
    env.send_message("w", "risky")
    (approval,) = wait_until(lambda: env.expect_success("approvals")["approvals"])

    summary = env.expect_success("summary")
    assert [item["id"] for item in summary["needs_you"]] == [approval["id"]]
    route_ids = {
        key: [item["id"] for item in summary[key]["items"]]
        for key in ("finished", "failed", "open")
    }
    assert route_ids == {"finished": ["r1", "r3"], "failed": ["r2"], "open": ["r5"]}
    (merge,) = summary["merged"]["items"]
    assert (merge["commit"], merge["task"]) == (run_git(env, "rev-parse", "main"), "write")
    assert summary["total_usage"]["tokens"] == env.expect_success("usage")["total"]["tokens"] > 0
    assert summary["total_usage"]["estimated_cost_usd"] is None
    assert summary["time"]["w"]["rate_limited_s"] > 0
    assert summary["time"]["w"]["blocked_s"] > 0

    later = env.expect_success("summary", "--since", str(later_position + 1))
    assert (later["finished"]["count"], later["merged"]["count"], later["usage"]) == (0, 0, {})
    assert later["time"]["w"]["rate_limited_s"] == 0

    text = env.run_cli("summary").stdout
    markdown = env.run_cli("summary", "--markdown").stdout
    page = env.run_cli("export", "--html").stdout
    for output in (text, markdown, page):
        assert "2 finished, 1 not done, 1 open; 1 commit merged." in output
        assert "\x1b" not in output
    assert r"\<img src=x\> \[a\](b) \|" in markdown
    assert "<img" not in page
    assert '<span class="rate_limited"' in page
