"""Fixtures that run the real CLIs with an installed wheel. Run with `make test-agents`."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from teamlog.infra.providers import CLI_PROVIDERS
from tests.agents.model_server import ModelServer
from tests.environment import Environment, wait_until
from tests.probes import read_build_id

INSTALL_DIRECTORY = Path(__file__).parents[2] / ".agents"
MODELS = {
    "claude": "claude-opus-5-6",
    "codex": "gpt-6-sol",
    "copilot": "gpt-5.4",
    "gemini": "gemini-2.5-pro",
}
# Codex draws its input field first, and then is busy while it starts its MCP servers.
STARTED_STATUSES = ("idle", "busy")

CLAUDE_STATE = {"hasCompletedOnboarding": True, "hasSeenAutoDefaultNudge": True}
CODEX_CONFIG = """\
model_provider = "scripted"
[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "SCRIPTED_KEY"
wire_api = "responses"
"""
GEMINI_SETTINGS = """\
// Gemini allows comments.
{"security": {"auth": {"selectedType": "gemini-api-key"}}}
"""


class RealCliEnvironment(Environment):
    """An environment in which each real CLI is configured to use the `ModelServer` `model`."""

    def __init__(self, root, model, **options):
        super().__init__(root, teamlog=str(INSTALL_DIRECTORY / "venv/bin/teamlog"), **options)
        self.build_id = read_build_id(INSTALL_DIRECTORY / "venv/bin/python")
        self.model = model
        program_directories = [
            INSTALL_DIRECTORY / "node_modules/.bin",
            Path(shutil.which("node")).parent,
        ]
        self.variables |= {
            "PATH": os.pathsep.join([*map(str, program_directories), self.variables["PATH"]]),
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_AUTH_TOKEN": "scripted-secret",
            "SCRIPTED_KEY": "scripted-secret",
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_BASE_URL": f"{model.url}/v1",
            "COPILOT_PROVIDER_API_KEY": "scripted-secret",
            "COPILOT_MODEL": "gpt-4.1",
            # Without a shared cache, Copilot unpacks 235 MB into each home directory.
            "COPILOT_PKG_CACHE_HOME": str(INSTALL_DIRECTORY / "copilot"),
            "GOOGLE_GEMINI_BASE_URL": model.url,
            "GEMINI_API_KEY": "scripted-secret",
            "GEMINI_MODEL": "gemini-2.5-flash",
            "NODE_COMPILE_CACHE": str(INSTALL_DIRECTORY / "node-cache"),
        }
        for name in (".claude", ".codex", ".copilot", ".gemini"):
            (self.home_directory / name).mkdir()
        (self.home_directory / ".claude.json").write_text(json.dumps(CLAUDE_STATE))
        self.write_claude_settings(permissions={"defaultMode": "default"})
        (self.home_directory / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=model.url))
        (self.home_directory / ".gemini/settings.json").write_text(GEMINI_SETTINGS)
        # Codex asks about trust only in a repository.
        subprocess.run(["git", "init", "-q"], cwd=self.directory, env=self.variables, check=True)

    def write_claude_settings(self, **settings):
        (self.home_directory / ".claude/settings.json").write_text(json.dumps(settings))

    def write_gemini_settings(self, **settings):
        account = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
        (self.home_directory / ".gemini/settings.json").write_text(json.dumps(account | settings))

    def extend_codex_settings(self, top_level="", tables=""):
        """Prepend the TOML text `top_level` to the user's config.toml, and append `tables`."""
        path = self.home_directory / ".codex/config.toml"
        path.write_text(f"{top_level}\n{path.read_text()}\n{tables}\n")

    def log_in_to_claude(self):
        """Store a subscription login: only a subscription has usage limits with a reset time."""
        del self.variables["ANTHROPIC_AUTH_TOKEN"]
        login = {
            "accessToken": "scripted-secret",
            "refreshToken": "scripted-secret",
            "expiresAt": int(time.time() + 86400) * 1000,
            "scopes": ["user:inference", "user:profile"],
            "subscriptionType": "max",
        }
        (self.home_directory / ".claude/.credentials.json").write_text(
            json.dumps({"claudeAiOauth": login})
        )

    def trust_directory(self):
        """Mark the project directory as trusted in each CLI's configuration."""
        projects = {str(self.directory): {"hasTrustDialogAccepted": True}}
        (self.home_directory / ".claude.json").write_text(
            json.dumps({**CLAUDE_STATE, "projects": projects})
        )
        with open(self.home_directory / ".codex/config.toml", "a") as config:
            config.write(f'[projects."{self.directory}"]\ntrust_level = "trusted"\n')
        directory = str(self.directory)
        (self.home_directory / ".copilot/config.json").write_text(
            json.dumps({"trustedFolders": [directory]})
        )
        (self.home_directory / ".gemini/trustedFolders.json").write_text(
            json.dumps({directory: "TRUST_FOLDER"})
        )

    def start_team_as_non_root(self, agents, **settings):
        """Start the team as uid 1000, because Claude Code does not let root skip permissions."""
        self.write_team(agents, **settings)
        non_root_command = ["unshare", "--map-user=1000", "--map-group=1000", self.executable]
        subprocess.run(
            [*non_root_command, "quick-start", "--yes"],
            cwd=self.directory,
            env=self.variables,
            check=True,
        )

    def wait_until_idle(self, timeout_s=60):
        """Also wait for each turn's answer: a CLI can be idle before its transcript has that."""

        def are_answers_recorded():
            agents = self.get_status()["agents"].values()
            return not any(agent["serves"] and not agent["detail"] for agent in agents)

        super().wait_until_idle(timeout_s)
        wait_until(are_answers_recorded, timeout_s)

    def submit_prompt(self, name, text):
        self.tmux.cmd("set-buffer", text)
        self.run_pane_command(name, "paste-buffer", "-p", "-d")
        wait_until(lambda: text in self.read_screen(name))
        time.sleep(0.3)
        self.run_pane_command(name, "send-keys", "Enter")

    def list_prompts(self, name):
        """Return the prompts that the model received from agent `name`, without resent history."""
        return [text for request in self.model.list_requests(name) for text in request.new_texts]


@pytest.fixture(scope="session", autouse=True)
def require_loopback_only():
    """End the session unless it is in a network namespace with only a loopback interface."""
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if {link.get("ifname") for link in links} - {"lo", None}:
        pytest.exit("These tests need a network namespace: make test-agents", returncode=1)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def env(model, make_env):
    env = make_env(RealCliEnvironment, model=model)
    yield env
    # Print every pane. pytest shows the output if the test failed.
    for server in (env.tmux, *(user_tmux.tmux for user_tmux in env.user_tmux_servers)):
        for pane in server.cmd("list-panes", "-a", "-F", "#{pane_id}").stdout:
            print(*server.cmd("capture-pane", "-p", "-t", pane).stdout, sep="\n")


@pytest.fixture(params=CLI_PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def single_agent_env(env, provider):
    """An environment with a running team of one real, idle agent, `w`."""
    assert (
        env.start_team({"w": {"provider": provider}})["agents"]["w"]["status"] in STARTED_STATUSES
    )
    env.wait_for_status("w", "idle")
    return env
