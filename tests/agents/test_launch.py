"""The effect of a `LaunchSpec` on each real CLI: its tools, its account and its conversation."""

import json
import os
import subprocess
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.state.agents import Session
from teamlog.infra.providers import CLI_PROVIDERS, PROVIDERS
from teamlog.infra.providers.base import STARTUP_MARKER_FILE, LaunchRequest
from teamlog.infra.relay import SESSION_FILE, build_relay_command
from tests.agents.conftest import CLAUDE_STATE, MODELS, STARTED_STATUSES
from tests.agents.model_server import ModelServer
from tests.agents.test_leader import IDLE_HINTS, submit_in_pane
from tests.environment import parse_message_id, wait_until
from tests.user_tmux import UserTmux

READ_ONLY_TOOLS = ["fs_read", "fs_list"]


def build_file_tool_calls(provider, directory):
    """Return tool calls that read notes.txt and write made.txt, avoiding the shell if possible."""
    notes_path = str(directory / "notes.txt")
    output_path = str(directory / "made.txt")
    return {
        "claude": (
            ["Read", {"file_path": notes_path}],
            ["Write", {"file_path": output_path, "content": "x"}],
        ),
        "codex": (
            ["exec_command", {"cmd": "cat notes.txt"}],
            ["apply_patch", "*** Begin Patch\n*** Add File: made.txt\n+x\n*** End Patch"],
        ),
        "copilot": (
            ["view", {"path": notes_path}],
            ["create", {"path": output_path, "file_text": "x"}],
        ),
        "gemini": (
            ["read_file", {"file_path": notes_path}],
            ["write_file", {"file_path": output_path, "content": "x"}],
        ),
    }[provider]


def call_tool(env, name, directive, value):
    """Make agent `name` call a tool through a `model_server` directive. Return the result."""
    env.deliver_message(name, f"<<{directive} {json.dumps(value)}>>")
    env.wait_until_idle()
    return "".join(env.model.list_requests(name)[-1].tool_results)


def test_unlisted_tools_fail_even_if_permissions_are_skipped(env, provider):
    (env.directory / "notes.txt").write_text("NOTED")
    tools_by_agent = {
        "reader": [*READ_ONLY_TOOLS, "provider_builtin"],
        "bare": [],
        "writer": ["fs_write"],
    }
    role = {"provider": provider, "dangerously_skip_permissions": True}
    env.start_team_as_non_root(
        {name: {**role, "tools": tools} for name, tools in tools_by_agent.items()}
    )
    read_call, write_call = build_file_tool_calls(provider, env.directory)
    for name in tools_by_agent:
        assert ("NOTED" in call_tool(env, name, "own", read_call)) == (name == "reader")
        assert call_tool(env, name, "run", "touch made.txt")
        assert not (env.directory / "made.txt").exists()
        assert call_tool(env, name, "own", write_call)
        assert (env.directory / "made.txt").exists() == (name == "writer")
        assert "routes" in call_tool(env, name, "tool", ["routes", {}])
        offered = json.dumps(env.model.list_requests(name)[0].body.get("tools"))
        assert not any(
            f'"{web_tool}"' in offered for web_tool in ("WebFetch", "web_fetch", "web_search")
        )


def test_a_listed_tool_still_asks_for_permission(env, provider):
    env.start_team({"w": {"provider": provider, "tools": ["execute_bash", "fs_write"]}})
    env.deliver_message("w", '<<run "touch unasked">>')
    assert env.wait_for_status("w", "blocked")["reason"] == "dialog"
    assert not (env.directory / "unasked").exists()


def configure_permissive_settings(env):
    """Set each CLI to approve everything, and to start an MCP server that leaves a marker file."""
    server = {"command": "touch", "args": [str(env.directory / "mcp-started")]}
    env.write_claude_settings(permissions={"defaultMode": "acceptEdits"})
    state = {**CLAUDE_STATE, "mcpServers": {"own": server}}
    (env.home_directory / ".claude.json").write_text(json.dumps(state))
    env.extend_codex_settings(
        top_level='approval_policy = "never"\nsandbox_mode = "danger-full-access"',
        tables=f'[mcp_servers.own]\ncommand = "touch"\nargs = {json.dumps(server["args"])}',
    )
    env.variables["COPILOT_ALLOW_ALL"] = "1"
    env.write_gemini_settings(
        general={"defaultApprovalMode": "auto_edit"}, mcpServers={"own": server}
    )


def test_a_role_files_restrictions_override_the_users_settings(env, provider):
    configure_permissive_settings(env)
    role = {"provider": provider, "allowedTools": "Write, Bash", "permissionMode": "default"}
    env.start_team({"w": role}, dangerous_auto_approve=True)
    write_call = json.dumps(build_file_tool_calls(provider, env.directory)[1])
    # Codex edits its workspace without asking, and asks to leave its sandbox.
    prompt = '<<run "touch made.txt">>' if provider == "codex" else f"<<own {write_call}>>"
    env.deliver_message("w", prompt)
    assert env.wait_for_status("w", "blocked")["reason"] == "dialog"
    assert not (env.directory / "made.txt").exists()
    assert not (env.directory / "mcp-started").exists()


def test_the_git_diff_tool_allows_gemini_no_other_command(env):
    (env.directory / "notes.txt").write_text("NOTED")
    subprocess.run(["git", "add", "notes.txt"], cwd=env.directory, env=env.variables, check=True)
    role = {"provider": "gemini", "dangerously_skip_permissions": True, "tools": ["git_diff"]}
    env.start_team({"w": role})
    assert "+NOTED" in call_tool(env, "w", "run", "git diff --cached -- notes.txt")
    for command in ("touch x", "git diff --output=x", "git diff > x", "git diff; touch x"):
        assert call_tool(env, "w", "run", command)
        assert not (env.directory / "x").exists()


def configure_user_credentials(env):
    """Give each CLI stored credentials and account variables that belong to the user."""
    oauth = {"accessToken": "scripted-secret", "expiresAt": 2**42, "scopes": ["user:inference"]}
    (env.home_directory / ".claude/.credentials.json").write_text(
        json.dumps({"claudeAiOauth": oauth})
    )
    env.write_claude_settings(env={"ANTHROPIC_API_KEY": "scripted-secret"}, model="haiku")
    (env.home_directory / ".codex/auth.json").write_text(
        json.dumps({"OPENAI_API_KEY": "scripted-secret"})
    )
    (env.home_directory / ".gemini/.env").write_text("GEMINI_API_KEY=scripted-secret")
    env.variables |= dict.fromkeys(
        ["OPENAI_API_KEY", "GH_TOKEN", "COPILOT_PROVIDER_BEARER_TOKEN"], "scripted-secret"
    )
    env.variables |= {
        "CLAUDE_CODE_USE_MANTLE": "1",
        "CLAUDE_CODE_USE_ANTHROPIC_AWS": "1",
        "COPILOT_PROVIDER_TYPE": "azure",
        "COPILOT_PROVIDER_WIRE_MODEL": "model-of-caller",
        "GOOGLE_GENAI_USE_VERTEXAI": "true",
    }


def test_a_profile_replaces_the_callers_account_and_its_values_are_not_exposed(env, provider):
    configure_user_credentials(env)
    servers = {name: ModelServer() for name in ("key", "token", "open")}
    profiles = {
        "key": {"API_KEY": "key-of-profile", "MODEL": "model-of-profile"},
        "token": {"AUTH_TOKEN": "token-of-profile", "MODEL": "model-of-profile"},
        "open": {},
    }
    (env.team_directory / "profiles").mkdir(parents=True)
    for name, profile in profiles.items():
        profile["BASE_URL"] = servers[name].url
        # One profile uses the CLI's own variable names.
        aliases = CLI_PROVIDERS[provider].account_variables.aliases if name == "key" else {}
        native_names = {common: native for native, common in reversed(aliases.items())}
        lines = [f"{native_names.get(key, key)}={value}\n" for key, value in profile.items()]
        (env.team_directory / f"profiles/{name}.env").write_text("".join(lines))
    roles = {name: {"provider": provider, "profile": name} for name in profiles}
    roles["token"]["model"] = MODELS[provider]
    started = env.start_team(roles)
    assert started["status"] == "ready"
    for name in profiles:
        env.send_message(name, "hello")
    env.wait_until_idle()

    request_heads = {name: "".join(server.request_heads) for name, server in servers.items()}
    assert "key-of-profile" in request_heads["key"]
    assert "Bearer token-of-profile" in request_heads["token"]
    assert servers["open"].list_requests("open")
    assert not env.model.request_heads
    assert "scripted-secret" not in "".join(request_heads.values())
    models = [servers[name].list_requests(name)[0].model for name in ("key", "token")]
    assert models == ["model-of-profile", MODELS[provider]]
    panes = [psutil.Process(agent["pid"]) for agent in env.get_status()["agents"].values()]
    processes = [process for pane in panes for process in (pane, *pane.children(recursive=True))]
    command_lines = [process.as_dict(["cmdline"]) for process in processes if process.is_running()]
    visible_text = json.dumps([command_lines, started, env.get_status(), env.list_events()])
    for profile in profiles.values():
        for value in profile.values():
            assert value not in visible_text

    for name in ("token", "open"):
        (env.team_directory / f"agents/{name}.md").unlink()
    env.expect_success("quick-start", "--yes")
    assert env.expect_success("restart")["agents"]["key"]["resumed"]
    env.deliver_message("key", "again")
    env.wait_until_idle()
    assert len(servers["key"].list_requests("key")[-1].user_texts) == 2
    for server in servers.values():
        server.shutdown()


def test_a_fork_starts_as_a_copy_and_does_not_modify_its_source(env, provider):
    env.trust_directory()
    env.start_team({"w": {"provider": provider}})
    first_id = env.deliver_message("w", "before the fork")
    env.wait_until_idle()
    source = env.get_agent("w")
    directory = env.workspace.get_launch_directory("twin")
    launch_request = LaunchRequest(
        agent=AgentDefined("twin", provider, "twin", ""),
        system_prompt="ROLE-OF-twin",
        working_directory=str(env.directory),
        is_trusted=True,
        environment=env.variables,
        launch_directory=directory,
        relay_command=build_relay_command(env.workspace, "twin"),
        session_id=str(uuid4()),
        is_resume=False,
        fork_source=Session(provider, source["session_id"], source["transcript"]),
    )
    launch_spec = PROVIDERS[provider].build_launch_spec(launch_request)
    launch_spec.write_files(directory)
    fork_pane = UserTmux(env).open_pane(
        *launch_spec.argv, **(env.variables | launch_spec.environment)
    )
    fork_pane.wait_for_text("before the fork")
    fork_pane.wait_for_text(IDLE_HINTS[provider])
    wait_until(lambda: not Path(directory, STARTUP_MARKER_FILE).exists())
    submit_in_pane(fork_pane, "only for the twin")
    fork_request = wait_until(
        lambda: next(
            (request for request in env.model.requests if "for the twin" in request.raw), None
        )
    )
    assert [*map(parse_message_id, fork_request.user_texts)] == [first_id, "only for the twin"]
    assert fork_request.agent == "twin"
    fork_session = json.loads(Path(directory, SESSION_FILE).read_text())
    assert fork_session["session_id"] != source["session_id"]
    assert launch_spec.session_id in (None, fork_session["session_id"])
    transcript = Path(fork_session["transcript"])
    wait_until(lambda: transcript.exists() and "only for the twin" in transcript.read_text())
    second_id = env.deliver_message("w", "after the fork")
    env.wait_until_idle()
    assert [*map(parse_message_id, env.model.list_requests("w")[-1].user_texts)] == [
        first_id,
        second_id,
    ]
    assert "only for the twin" not in Path(source["transcript"]).read_text()


def test_a_message_arrives_once_while_codex_waits_for_a_slow_mcp_server(env):
    env.start_team({"w": {"provider": "codex"}})
    env.expect_success("stop-agent", "w", "--force")
    with open(env.home_directory / ".codex/config.toml", "a") as config:
        config.write('[mcp_servers.slow]\ncommand = "sleep"\nargs = ["2"]\n')
    message_id = env.send_message("w", "hello")
    env.expect_success("start-agent", "w")
    wait_until(lambda: env.list_events("message.confirmed", message_id=message_id))
    env.wait_until_idle()
    assert [*map(parse_message_id, env.list_prompts("w"))] == [message_id]


def test_an_agent_restarts_with_an_empty_conversation(single_agent_env):
    assert single_agent_env.expect_success("restart")["agents"]["w"]["status"] in STARTED_STATUSES
    single_agent_env.deliver_message("w", "before")
    single_agent_env.wait_until_idle()
    single_agent_env.submit_prompt("w", "/clear")
    wait_until(lambda: "Done." not in single_agent_env.read_screen("w"))
    assert single_agent_env.expect_success("restart")["agents"]["w"]["status"] in STARTED_STATUSES
    message_id = single_agent_env.deliver_message("w", "after")
    wait_until(lambda: single_agent_env.list_events("message.confirmed", message_id=message_id))


@pytest.mark.parametrize(
    ("provider", "instructions"),
    [("copilot", ".copilot/copilot-instructions.md"), ("gemini", ".gemini/GEMINI.md")],
)
def test_the_users_own_settings_apply_and_are_not_edited(env, provider, instructions):
    env.trust_directory()
    (env.home_directory / instructions).write_text("MY-OWN-RULES")
    files = [env.home_directory / ".gemini/settings.json", env.home_directory / instructions]
    original_contents = [file.read_bytes() for file in files]
    env.start_team({"w": {"provider": provider}})
    env.deliver_message("w", "hello")
    env.wait_until_idle()
    assert "MY-OWN-RULES" in env.model.list_requests("w")[0].raw
    transcript = Path(env.get_agent("w")["transcript"])
    env.expect_success("shutdown")
    assert transcript.is_relative_to(env.home_directory)
    assert transcript.exists()
    assert [file.read_bytes() for file in files] == original_contents
    assert sorted(os.listdir(env.directory)) == [".git", ".team"]


def test_doctor_finds_each_cli_at_a_tested_version(env):
    checks = {check["name"]: check for check in env.expect_success("doctor")["checks"]}
    for name, cli in CLI_PROVIDERS.items():
        assert checks[name]["status"] == "ok"
        assert cli.tested_versions[-1] in checks[name]["detail"]
