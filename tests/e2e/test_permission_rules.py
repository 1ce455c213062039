"""Consent to permission rules, their inheritance, and `approve` with several ids or a rule."""

import pytest

from tests.environment import wait_until
from tests.scripts import build_rules

ASKER = build_rules(risky={"then": "permission"})


def get_rules(env, name):
    definition = env.list_events("agent.defined", agent_id=name)[-1]
    return definition["allow"], definition["deny"]


def create_role(**fields):
    return {"provider": "fake", "script": {"lists_tools": False}, **fields}


def request_approval(env, name):
    env.send_message(name, "risky")
    return wait_until(lambda: env.expect_success("approvals", name)["approvals"])[0]["id"]


def test_rules_need_consent_and_a_restart_applies_only_restrictions(env):
    env.write_team({"w": create_role(allow=["git  commit *", "Edit"])}, allow="make test")
    assert env.expect_failure("quick-start")["grants"] == [
        "w runs `make test` without asking",
        "w runs `git commit *` without asking",
        "w edits the files in its directory without asking",
    ]
    env.expect_success("quick-start", "--yes")
    env.write_team({"w": create_role(allow=["edit", "curl *"], deny=["rm *"])})
    assert "asks for more" in env.expect_success("restart")["notes"][0]
    assert get_rules(env, "w") == (["edit"], ["rm *"])

    env.write_team({"w": create_role(allow=["edit", "curl *"])})
    env.expect_success("restart")
    assert env.expect_failure("reset-agent", "w")["reason"] == "consent_required"
    assert get_rules(env, "w") == (["edit"], ["rm *"])
    env.expect_success("reset-agent", "w", "--yes")
    assert get_rules(env, "w") == (["edit", "curl *"], None)


def test_a_child_has_no_more_than_its_parent_and_a_plan_agent_has_the_teams_rules(env):
    roles = {"w": create_role(allow=["ls *"], deny=["rm *"]), "x": create_role(allow=["curl *"])}
    env.start_team(roles, allow=["edit"], deny=["git push"])
    role_path = env.directory / "child.md"
    role_path.write_text('---\nprovider: fake\nallow: ["ls *", "curl *"]\n---\nHelp.\n')
    worker_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("w")["TEAMLOG_TOKEN"]}
    env.expect_success("add-agent", "child", "--role-file", "child.md", env=worker_variables)
    assert get_rules(env, "child") == (["edit", "ls *"], ["git push", "rm *"])

    env.expect_success("plan run", "-", "--wait", stdin=b"nodes: [{id: node, task: one}]")
    plan_agent_id = env.list_events("agent.defined")[-1]["agent_id"]
    assert get_rules(env, plan_agent_id) == (["edit"], ["git push"])


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"allow": ["touch a && mkdir b"]}, "one command of plain words"),
        ({"deny": ["Bash(rm *)"]}, "such as `make test`"),
        ({"allow": [["ls"]]}, "allow"),
        ({"provider": "command", "command": "cat", "deny": ["rm *"]}, "cannot be enforced"),
    ],
)
def test_a_rule_that_cannot_be_applied_is_refused(env, fields, expected_error):
    env.write_team({"w": {"provider": "fake", **fields}})
    assert expected_error in env.expect_failure("quick-start", "--yes")["error"]


def test_approve_takes_several_ids_and_one_failure_does_not_stop_the_rest(env):
    env.start_team({"a": ASKER, "b": ASKER})
    ids = [request_approval(env, name) for name in ("a", "b")]
    assert [result["id"] for result in env.expect_success("approve", *ids)["results"]] == ids
    reply = env.expect_failure("approve", ids[0], request_approval(env, "a"))
    assert [result["ok"] for result in reply["results"]] == [False, True]
    env.wait_until_idle()


def test_an_added_rule_is_logged_until_the_agent_is_reset(env):
    env.start_team({"w": ASKER})
    approval_id = request_approval(env, "w")
    assert env.expect_failure("approve", approval_id, "--rule", "a; b")["reason"] == "bad_rule"
    worker_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("w")["TEAMLOG_TOKEN"]}
    env.expect_failure("approve", approval_id, "--rule", "ls *", env=worker_variables)
    assert env.expect_success("approve", approval_id, "--rule", "ls *")["rule"] == "ls *"
    env.wait_until_idle()
    env.expect_success("restart")
    env.expect_success("reset-agent", "w")
    assert [event["rules"] for event in env.list_events("agent.rules_changed")] == [["ls *"], []]
