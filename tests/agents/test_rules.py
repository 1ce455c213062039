"""`allow`, `deny` and `approve --always`, under each real CLI's own parser."""

import json

import pytest

from tests.agents.user_hooks import install_user_hooks
from tests.environment import wait_until

ALLOW = ["touch *", "git init *", "mkdir exact", "mkdir -p *", "edit"]
DENY = ["touch forbidden", "git init --bare *", "rmdir"]
INEXPRESSIBLE_RULES = {
    "claude": [],
    "codex": ["mkdir exact"],
    "copilot": ["mkdir exact", "mkdir -p *"],
    "gemini": [],
}


def create_write_call(provider, path):
    calls = {
        "claude": ["Write", {"file_path": str(path), "content": "x"}],
        "codex": ["apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch"],
        "copilot": ["create", {"path": str(path), "file_text": "x"}],
        "gemini": ["write_file", {"file_path": str(path), "content": "x"}],
    }
    return {"own": calls[provider]}


def run_calls(env, calls):
    """Make `w` issue `calls` in one turn, and allow each request. Return the calls that asked."""
    issued_calls = []
    asking_calls = []
    remaining_calls = iter(calls)

    def choose_response(_):
        issued_calls.append(next(remaining_calls, {}))
        return issued_calls[-1]

    env.model.script = choose_response
    route_id = env.expect_success("send", "w", "go")["route_id"]
    decided_ids = {event["approval_id"] for event in env.list_events("approval.requested")}

    def approve_until_answered():
        for event in env.list_events("approval.requested"):
            if event["approval_id"] not in decided_ids:
                decided_ids.add(event["approval_id"])
                asking_calls.append(issued_calls[-1])
                env.run_json("approve", event["approval_id"])
        return env.list_events("route.answered", route_id=route_id)

    wait_until(approve_until_answered, timeout_s=120)
    return asking_calls


def run_commands(env, commands):
    return [call["run"] for call in run_calls(env, [{"run": command} for command in commands])]


def is_written_without_asking(env, provider, path):
    asking_calls = run_calls(env, [create_write_call(provider, path)])
    return path.exists() and not asking_calls


def list_names(env):
    return {path.name for path in env.directory.iterdir()} - {".git", ".team"}


def test_a_rule_allows_only_its_commands_and_a_denied_one_never_runs(env, provider):
    reply = env.start_team({"w": {"provider": provider, "allow": ALLOW}}, deny=DENY)
    inexpressible_rules = INEXPRESSIBLE_RULES[provider]
    assert [rule for rule in ALLOW if f"`{rule}`" in str(reply["notes"])] == inexpressible_rules

    allowed = ["touch a", 'touch "b c"', "git init repository"]
    asking = ["touch d && mkdir e", "touch f$(mkdir g)", "touchy", "mkdir exact2 h"]
    denied = ["touch forbidden i", "git init --bare bare", "touch j; rmdir e"]
    command_by_rule = {"mkdir exact": "mkdir exact", "mkdir -p *": "mkdir -p k"}
    asked = run_commands(env, [*allowed, *asking, *denied, *command_by_rule.values()])
    assert asked == asking + [command_by_rule[rule] for rule in inexpressible_rules]
    assert list_names(env) == {"a", "b c", "repository", "exact", "exact2", *"defghk"}

    run_commands(env, ["cd repository"])  # this does not move what `edit` covers
    assert run_calls(env, [create_write_call(provider, env.directory / "inside")]) == []
    assert (env.directory / "inside").exists()
    if provider != "codex":  # its sandbox includes the temporary directory, with or without a rule
        assert not is_written_without_asking(env, provider, env.root / "outside")


def test_deny_holds_when_permissions_are_skipped(env, provider):
    role = {"provider": provider, "dangerously_skip_permissions": True}
    env.start_team_as_non_root({"w": role | {"deny": ["touch forbidden", "edit"]}})
    calls = [{"run": "touch forbidden"}, create_write_call(provider, env.directory / "edited")]
    assert run_calls(env, calls) == []
    assert list_names(env) == set()


def test_an_added_rule_spares_the_next_request_and_survives_a_restart(single_agent_env, provider):
    env = single_agent_env
    env.send_message("w", f"<<run {json.dumps('mkdir -p a')}>>")
    (approval,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    expected_rule = {"codex": "mkdir -p a *", "copilot": None}.get(provider, "mkdir -p a")
    assert approval["rule"] == expected_rule
    options = ["--always"] if expected_rule else ["--rule", "mkdir *"]
    env.expect_success("approve", approval["id"], *options)
    env.expect_success("wait", "r1", "--timeout", "60")
    assert run_commands(env, ["mkdir -p a", "touch b"]) == ["touch b"]
    assert len(env.list_events("agent.launched")) == (1 if provider == "claude" else 2)
    env.expect_success("restart")
    assert run_commands(env, ["mkdir -p a"]) == []
    env.expect_success("reset-agent", "w")
    assert run_commands(env, ["mkdir -p a"]) == ["mkdir -p a"]


@pytest.mark.parametrize("provider", ["claude", "gemini"])
def test_always_on_an_edit_adds_a_rule_for_the_agents_directory(single_agent_env, provider):
    env = single_agent_env
    calls = iter([create_write_call(provider, env.directory / "a")])
    env.model.script = lambda _: next(calls, {})
    env.send_message("w", "go")
    (approval,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    assert env.expect_success("approve", approval["id"], "--always")["rule"] == "edit"
    env.expect_success("wait", "r1", "--timeout", "60")
    assert run_calls(env, [create_write_call(provider, env.directory / "b")]) == []
    assert list_names(env) == {"a", "b"}
    assert not is_written_without_asking(env, provider, env.root / "outside")


def test_codex_keeps_the_users_own_rules_and_hooks_beside_those_of_the_role(env):
    rules_directory = env.home_directory / ".codex/rules"
    rules_directory.mkdir()
    user_rule = 'prefix_rule(pattern=["touch", "forbidden"], decision="forbidden")\n'
    (rules_directory / "default.rules").write_text(user_rule)
    continue_flag_path = install_user_hooks(env)
    continue_flag_path.touch()
    env.start_team({"w": {"provider": "codex", "allow": ["touch *"]}})
    assert run_commands(env, ["touch forbidden", "touch a"]) == []
    assert list_names(env) == {"a"}
    assert not continue_flag_path.exists()  # the user's Stop hook has run
    assert [path.read_text() for path in rules_directory.iterdir()] == [user_rule]
