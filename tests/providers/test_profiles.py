"""Which account a launch uses, given a profile and the caller's environment."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from teamlog.domain.approvals.masking import mask_secrets
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDefined
from teamlog.infra import login_files
from teamlog.infra.config.git_ignore import ignore_profiles
from teamlog.infra.config.profiles import load_profile
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.base import LaunchRequest
from teamlog.infra.providers.claude import config
from teamlog.tools.team_template import write_team_template

GATEWAY_URL = "http://127.0.0.1:9/gateway"
NATIVE_NAMES = {
    "claude": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "codex": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "copilot": ("COPILOT_PROVIDER_BASE_URL", "COPILOT_PROVIDER_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
}
CALLER_VARIABLES = {
    "claude": "ANTHROPIC_AUTH_TOKEN ANTHROPIC_CUSTOM_HEADERS ANTHROPIC_PROFILE "
    "ANTHROPIC_UNIX_SOCKET CLAUDE_CODE_OAUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR "
    "CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX CLAUDE_CODE_USE_FOUNDRY CLAUDE_CODE_USE_MANTLE "
    "CLAUDE_CODE_USE_ANTHROPIC_AWS CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD CLAUDE_CODE_USE_GATEWAY",
    "codex": "CODEX_API_KEY CODEX_ACCESS_TOKEN OPENAI_ORGANIZATION OPENAI_IDENTITY_TOKEN_FILE",
    "copilot": "COPILOT_PROVIDER_BEARER_TOKEN COPILOT_PROVIDER_API_KEY_COMMAND "
    "COPILOT_GITHUB_TOKEN COPILOT_PROVIDER_TYPE COPILOT_PROVIDER_WIRE_MODEL "
    "COPILOT_PROVIDERS_CONFIG",
    "gemini": "GOOGLE_API_KEY GOOGLE_GENAI_USE_VERTEXAI GOOGLE_GENAI_USE_GCA "
    "GEMINI_CLI_CUSTOM_HEADERS GOOGLE_CLOUD_ACCESS_TOKEN",
}


@pytest.fixture
def prepare_launch(tmp_path):
    def build_launch(provider, profile_text, auth_mode=None, **caller_variables):
        """Return the `LaunchSpec` and the complete environment of the CLI."""
        (tmp_path / provider).touch(mode=0o700)
        (tmp_path / "p.env").write_text(profile_text)
        agent = AgentDefined("w", provider, "w", "", auth_mode=auth_mode)
        environment = {"HOME": str(tmp_path), "PATH": str(tmp_path), **caller_variables}
        profile = load_profile(str(tmp_path / "p.env"), agent, environment)
        request = LaunchRequest(
            agent=agent,
            system_prompt="",
            working_directory="/",
            is_trusted=False,
            environment=profile.environment,
            launch_directory=str(tmp_path / "launch"),
            relay_command=["relay", "workspace", "token"],
            session_id=None,
            is_resume=False,
            profile=profile.settings,
        )
        launch_spec = CLI_PROVIDERS[provider].build_launch_spec(request)
        return launch_spec, profile.environment | launch_spec.environment

    return build_launch


@pytest.mark.parametrize("uses_native_names", [False, True])
@pytest.mark.parametrize("provider", CLI_PROVIDERS)
def test_a_profile_replaces_every_account_variable(prepare_launch, provider, uses_native_names):
    url_name, key_name = NATIVE_NAMES[provider] if uses_native_names else ("BASE_URL", "API_KEY")
    names = [*NATIVE_NAMES[provider], *CALLER_VARIABLES[provider].split()]
    launch_spec, environment = prepare_launch(
        provider,
        f"{url_name}={GATEWAY_URL}\n{key_name}=profile-key\n",
        EDITOR="vi",
        **dict.fromkeys(names, "caller-value"),
    )
    launch_data = json.dumps([environment, launch_spec.files])
    assert "caller-value" not in launch_data
    assert GATEWAY_URL in launch_data
    assert "profile-key" in launch_data
    assert environment["EDITOR"] == "vi"
    assert "profile-key" not in " ".join(launch_spec.argv)
    assert mask_secrets("echo profile-key", environment) == "echo ***"


def test_a_cloud_profile_replaces_the_callers_provider_and_credentials(prepare_launch):
    launch_spec, environment = prepare_launch(
        "claude",
        "CLAUDE_CODE_USE_BEDROCK=1\nAWS_PROFILE=work\n",
        CLAUDE_CODE_USE_VERTEX="1",
        AWS_ACCESS_KEY_ID="caller-value",
        AWS_BEARER_TOKEN_BEDROCK="caller-value",
    )
    settings = json.loads(launch_spec.files["settings.json"])
    assert settings["env"]["CLAUDE_CODE_USE_BEDROCK"] == "1"
    assert not settings["apiKeyHelper"]
    assert not environment["CLAUDE_CODE_USE_VERTEX"]
    assert "caller-value" not in environment.values()


def test_a_github_token_takes_precedence_over_the_callers(prepare_launch):
    _, environment = prepare_launch(
        "copilot", "GH_TOKEN=own\n", COPILOT_GITHUB_TOKEN="x", COPILOT_PROVIDER_BASE_URL=GATEWAY_URL
    )
    assert environment["COPILOT_GITHUB_TOKEN"] == "own"
    assert GATEWAY_URL not in environment.values()


def test_a_profiles_config_directory_removes_the_callers_key(prepare_launch):
    _, environment = prepare_launch(
        "claude", "CLAUDE_CONFIG_DIR=${HOME}/other\n", ANTHROPIC_API_KEY="x"
    )
    assert "ANTHROPIC_API_KEY" not in environment


@pytest.mark.parametrize(
    ("text", "auth_mode", "expected"),
    [
        ("BASE_URL=\nAPI_KEY=s3cret", None, "no value for BASE_URL"),
        ("ANTHROPIC_BASE_URL=\nAPI_KEY=s3cret", None, "no value for ANTHROPIC_BASE_URL"),
        ("BASE_URL=\nAPI_KEY=\nMODEL=m", None, "no value for BASE_URL and API_KEY"),
        (f"BASE_URL={GATEWAY_URL}\nAPI_KEY=", None, "no value for API_KEY"),
        ("CLAUDE_CODE_OAUTH_TOKEN=", None, "no value for CLAUDE_CODE_OAUTH_TOKEN"),
        ("MODEL=m", "compatible_api", "BASE_URL is missing"),
        ("AUTH_MODE=compatible_api\nAPI_KEY=s3cret", None, "BASE_URL is missing"),
        ("MODEL=m", "official_api", "API_KEY is missing"),
        (f"BASEURL={GATEWAY_URL}\nAPI_KEY=s3cret", None, "BASEURL names an endpoint"),
        (f"ANTHROPIC_BEDROCK_BASE_URL={GATEWAY_URL}", None, "CLAUDE_CODE_USE_BEDROCK"),
        ("BASE_URL=<s3cret>", None, "must begin with http"),
        ("API_KEY=s3cret\nANTHROPIC_API_KEY=other", None, "ANTHROPIC_API_KEY contradicts"),
        ("\nAPI_KEY=s3cret${ABSENT}", None, "p.env:2: ABSENT is not set"),
        ("API_KEY=$ABSENT", None, "write a variable as ${NAME}"),
        ("API_KEY=$(cat s3cret)", None, "write a variable as ${NAME}"),
        ("# nothing", None, "it sets nothing"),
    ],
)
def test_an_incomplete_profile_is_rejected(prepare_launch, text, auth_mode, expected):
    with pytest.raises(TeamlogError) as raised:
        prepare_launch("claude", text, auth_mode)
    assert expected in raised.value.message
    assert "s3cret" not in raised.value.message


@pytest.mark.parametrize("provider", CLI_PROVIDERS)
def test_a_key_is_not_sent_to_an_endpoint_that_only_the_caller_names(prepare_launch, provider):
    url_name = NATIVE_NAMES[provider][0]
    assert "profile-key" in prepare_launch(provider, "API_KEY=profile-key")[1].values()
    with pytest.raises(TeamlogError, match=f"{url_name} names an endpoint"):
        prepare_launch(provider, "API_KEY=profile-key", **{url_name: GATEWAY_URL})


def test_references_are_expanded_except_in_single_quotes(prepare_launch):
    text = "A=${KEY}/x\nB=\"${A}y\"\nC='${KEY}'\nD=${ABSENT:-z}\nE=pa$$word\nF=\n"
    _, environment = prepare_launch("claude", text, KEY="k", F="caller-value")
    expected = ["k/x", "k/xy", "${KEY}", "z", "pa$$word", ""]
    assert [environment[name] for name in "ABCDEF"] == expected


def test_a_profile_with_only_labels_keeps_the_callers_account(prepare_launch):
    text = "AUTH_MODE=subscription\nPROFILE_NAME=mine\n"
    launch_spec, environment = prepare_launch("claude", text, CLAUDE_CODE_OAUTH_TOKEN="login")
    assert environment["CLAUDE_CODE_OAUTH_TOKEN"] == "login"
    assert "key" not in launch_spec.files


def test_codex_keeps_its_home_whenever_it_needs_the_users_login(prepare_launch, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/auth.json").write_text("{}")
    launch_spec, environment = prepare_launch("codex", "MODEL=small")
    assert "CODEX_HOME" not in environment
    assert "--model=small" in launch_spec.argv
    assert "home/auth.json" not in prepare_launch("codex", f"BASE_URL={GATEWAY_URL}")[0].links


@pytest.mark.parametrize("has_newer_login", [False, True])
def test_a_login_that_gemini_refreshes_reaches_the_users_home(
    prepare_launch, tmp_path, has_newer_login
):
    user_login = tmp_path / ".gemini/oauth_creds.json"
    user_login.parent.mkdir()
    user_login.write_text("old")
    launch_spec, _ = prepare_launch("gemini", "MODEL=m")
    launch_spec.write_files(str(tmp_path / "launch"))
    link = tmp_path / "launch/home/.gemini/oauth_creds.json"
    (tmp_path / "refreshed").write_text("refreshed")
    os.replace(tmp_path / "refreshed", link)
    if has_newer_login:
        os.utime(link, (0, 0))
    hooks = json.loads(launch_spec.files["home/.gemini/extensions/teamlog/hooks/hooks.json"])[
        "hooks"
    ]
    subprocess.run(["/bin/sh", "-c", hooks["AfterAgent"][-1]["hooks"][0]["command"]], env={})
    assert user_login.read_text() == ("old" if has_newer_login else "refreshed")
    assert link.readlink() == user_login


def test_a_first_login_in_a_gemini_launch_is_kept(prepare_launch, tmp_path):
    prepare_launch("gemini", "MODEL=m")[0].write_files(str(tmp_path / "launch"))
    (tmp_path / "launch/home/.gemini/oauth_creds.json").write_text("first")
    login_files.restore_links(str(tmp_path / "launch"))
    user_login = tmp_path / ".gemini/oauth_creds.json"
    assert user_login.read_text() == "first"
    assert user_login.stat().st_mode & 0o777 == 0o600
    assert (
        "home/.gemini/oauth_creds.json"
        not in prepare_launch("gemini", f"BASE_URL={GATEWAY_URL}")[0].links
    )


def test_a_managed_mcp_file_is_reported_before_claude_starts(prepare_launch, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MANAGED_MCP_PATH", str(tmp_path / "managed-mcp.json"))
    Path(config.MANAGED_MCP_PATH).write_text("{}")
    with pytest.raises(TeamlogError, match=r"managed-mcp\.json") as raised:
        prepare_launch("claude", "MODEL=m")
    assert "allowedMcpServers" in raised.value.action


@pytest.mark.parametrize("origin", ["init", "new", "existing"])
def test_git_does_not_stage_profiles(tmp_path, origin):
    team_directory = tmp_path / ".team/current"
    (team_directory / "Profiles").mkdir(parents=True)
    if origin == "existing":
        (team_directory / ".gitignore").write_text("*.log")
    if origin == "init":
        write_team_template(str(tmp_path), "fake")
    else:
        ignore_profiles(team_directory)
    for name in ("work.env", "Home.ENV", "notes.txt"):
        (team_directory / "Profiles" / name).touch()
    script = "git init -q && git add -A && git ls-files .team/current/Profiles"
    staged = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert staged.split() == [".team/current/Profiles/notes.txt"]


def test_doctor_and_quick_start_agree_on_a_profile(env):
    (env.team_directory / "profiles").mkdir(parents=True)
    (env.team_directory / "profiles/p.env").write_text("OWN_KEY=${OUTER_KEY}\n")
    env.write_team({"a": {"provider": "fake", "profile": "p"}})
    error = env.expect_failure("doctor")["error"]
    assert "OUTER_KEY" in error
    assert env.expect_failure("quick-start", "--yes")["error"] == error
    assert (env.team_directory / ".gitignore").exists()
    env.expect_success("doctor", env={"OUTER_KEY": "outer"})
    env.expect_success("quick-start", "--yes", env={"OUTER_KEY": "outer"})
    assert env.get_agent_variables("a")["OWN_KEY"] == "outer"
