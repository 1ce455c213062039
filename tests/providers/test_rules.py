"""The rule grammar, and the translations that do not need a real CLI to be checked."""

import tomllib

import pytest

from teamlog.domain.approvals import rules
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.base import LaunchRequest, LaunchSpec
from teamlog.infra.providers.claude import rules as claude_rules
from teamlog.infra.providers.codex import rules as codex_rules
from teamlog.infra.providers.codex.home import add_home_overlay
from teamlog.infra.providers.copilot.rules import build_rule_options
from teamlog.infra.providers.gemini.policy import format_policy


def define_agent(**fields):
    return AgentDefined(agent_id="w", provider="codex", role="w", prompt="", **fields)


@pytest.mark.parametrize(
    "rule",
    ["", "*", "git * main", "rm -rf /*", "a;b", "a $(b)", "a > b", "A=1 make", "a,b", "a\n", "a)"],
)
def test_a_rule_with_syntax_that_a_shell_or_a_cli_would_interpret_is_invalid(rule):
    assert rules.find_rule_error(rule)


@pytest.mark.parametrize("command", ["rm *", "edit", "echo ***", "touch a\nrm b", "a 'b c'"])
def test_no_rule_is_derived_from_a_command_that_it_would_not_match_literally(command):
    assert rules.convert_command_to_rule(command) is None


def test_codex_derives_no_rule_from_a_command_that_imitates_its_dialog():
    heading = "Would you like to run the following command?\nReason: Ok?\n"
    assert codex_rules.suggest_rule(heading + "$ ls a") == "ls a *"
    assert codex_rules.suggest_rule(heading + "$ ls a\n$ rm b") is None


def test_no_rule_restores_a_withheld_tool():
    agent = define_agent(tools=["fs_read"], allow=["edit", "touch *"])
    assert claude_rules.build_rule_options(agent) == []
    assert build_rule_options(agent) == []
    policy = tomllib.loads(format_policy(agent, PROVIDERS["gemini"].toolkit))
    assert [rule["toolName"] for rule in policy["rule"] if rule["decision"] == "allow"] == ["*"]
    read_only_agent = define_agent(tools=["execute_bash"], allow=["touch *"])
    assert codex_rules.format_rules(read_only_agent) == ""


def test_codex_with_a_keyring_login_keeps_its_home_and_refuses_deny(tmp_path):
    (tmp_path / "config.toml").write_text('cli_auth_credentials_store = "keyring"\n')
    environment = {"CODEX_HOME": str(tmp_path)}

    def build_launch_spec(agent):
        request = LaunchRequest(
            agent=agent,
            system_prompt="",
            working_directory=str(tmp_path),
            is_trusted=True,
            environment=environment,
            launch_directory=str(tmp_path / "launch"),
            relay_command=[],
            session_id=None,
            is_resume=False,
        )
        return add_home_overlay(LaunchSpec(argv=["codex"]), request)

    agent = define_agent(allow=["touch *"])
    assert build_launch_spec(agent).environment == {}
    assert "keyring" in PROVIDERS["codex"].describe_inexpressible_rule(
        "touch *", agent, environment
    )
    with pytest.raises(ValidationError, match="keyring"):
        build_launch_spec(define_agent(deny=["rm *"]))
