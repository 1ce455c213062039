"""Launches Codex."""

import json
import re
import shlex
from collections.abc import Callable, Set
from hashlib import sha256
from typing import Any

import psutil

from teamlog.domain import limits
from teamlog.domain.approvals import rules
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.observations import PermissionDialog, Screen
from teamlog.infra.providers import tool_names
from teamlog.infra.providers.arguments import extract_option
from teamlog.infra.providers.base import (
    MAX_TOOL_WAIT_S,
    LaunchRequest,
    LaunchSpec,
    Provider,
    TokenUsage,
    build_mcp_hook,
)
from teamlog.infra.providers.codex.config import format_toml, get_keymap, load_config
from teamlog.infra.providers.codex.home import (
    ACCOUNT_VARIABLES,
    add_home_overlay,
    relocate_hook_states,
)
from teamlog.infra.providers.codex.rules import (
    KEYRING_PROBLEM,
    has_keyring_login,
    is_sandbox_read_only,
    suggest_rule,
)
from teamlog.infra.providers.codex.screen import parse_rejection_reason, parse_screen
from teamlog.infra.providers.codex.subagents import find_subagent_transcripts
from teamlog.infra.providers.codex.transcript import CodexRecordParser
from teamlog.infra.relay import SERVER_NAME
from teamlog.infra.tmux.keys import Keymap
from teamlog.infra.tmux.panes import Capture

_SHELL_CATEGORIES = {"execute_bash", "fs_read", "fs_list"}  # Codex reads only through its shell

_HOOKS = {
    "UserPromptSubmit": {
        **build_mcp_hook("prompt", turn="turn_id", prompt="prompt"),
        "timeout": 600,
    },
    "Stop": {**build_mcp_hook("end", turn="turn_id"), "timeout": 600},
    "Interrupt": {**build_mcp_hook("end", turn="turn_id"), "timeout": 1},
}
_COMMAND_HOOK = {"type": "command", "async": False, "timeout": 600}


class CodexProvider(Provider):
    """The provider of Codex."""

    program_name = "codex"
    install_hint = "npm install -g @openai/codex"
    minimum_version = "0.177.4"
    tested_versions = ("0.177.4", "0.182.0")
    account_variables = ACCOUNT_VARIABLES
    session_variable_pattern = r"CODEX_(THREAD_ID|SESSION_ID|SANDBOX.*|CI)"
    record_parser_class = CodexRecordParser
    supports_fork = True
    session_arguments = ("resume", "fork")
    launch_retry_count = 2  # first launches race to migrate its database, and the loser exits
    reports_session_after_clear = False

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        agent = request.agent
        settings = _build_settings(request)
        overrides, user_arguments = extract_option(request.arguments, "-c", "--config")
        has_account = ACCOUNT_VARIABLES.has_account(request.profile)
        model = agent.model
        if not model and not has_account:
            # Codex finds a login in the keyring by the path of its home, so that must not change.
            model = request.profile.get("MODEL")

        argv = [self.locate_executable(request.environment.get("PATH"))]
        if request.is_resume and request.session_id:
            argv += ["resume", request.session_id]
        if request.fork_source and request.fork_source.id:
            argv += ["fork", request.fork_source.id]
        argv += _format_overrides(settings)
        for override in overrides:
            # The last override of a key wins, and ours already includes the user's instructions.
            if override.split("=")[0].strip() != "developer_instructions":
                argv += ["-c", override]
        if model:
            argv.append(f"--model={model}")
        if agent.skip_permissions and "sandbox_mode" not in settings:
            argv.append("--dangerously-bypass-approvals-and-sandbox")
        argv += user_arguments

        files = {}
        if _has_outdated_instructions(request):
            files["role.md"] = (
                "These instructions replace those that you had before.\n\n"
                f"{settings['developer_instructions']}"
            )
        return add_home_overlay(LaunchSpec(argv=argv, files=files), request)

    def describe_inexpressible_rule(
        self, rule: str, agent: AgentDefined, environment: dict[str, str]
    ) -> str | None:
        if rule == rules.EDIT_RULE:
            return None
        if not rules.parse_command_rule(rule).is_prefix:
            return f"Codex has only rules with any further arguments; write `{rule} *`"
        if is_sandbox_read_only(agent):
            return "Codex would run the command outside the read-only sandbox of this role"
        if not agent.profile and has_keyring_login(environment):
            return KEYRING_PROBLEM
        return None

    def suggest_rule(self, dialog: PermissionDialog) -> str | None:
        return suggest_rule(dialog.detail)

    def find_endpoint(self, environment: dict[str, str]) -> str | None:
        config = load_config(environment, working_directory="/", arguments=[])
        if config.get("model_provider", "openai") != "openai":
            return "model_provider in Codex's config.toml"
        if config.get("openai_base_url"):
            return "openai_base_url in Codex's config.toml"
        return super().find_endpoint(environment)

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        usable_categories = []
        if _SHELL_CATEGORIES.intersection(tools):
            usable_categories += ["fs_read", "fs_list", "execute_bash"]
            if "fs_write" in tools:
                usable_categories.append("network")
        usable_categories.append("provider_builtin")
        return tool_names.list_missing_categories(tuple(usable_categories), tools)

    def describe_unenforceable_tools(self, tools: list[str], denied_tools: Set[str]) -> str | None:
        unenforced_tools = self.list_unenforced_tools(tools)
        if "fs_write" in tools and "execute_bash" in unenforced_tools:
            return (
                "Codex reads files through its shell, which can run any command once it may write; "
                "allow execute_bash too, take fs_write away, or use another provider"
            )
        conflicts = [tool for tool in unenforced_tools if tool in denied_tools]
        if conflicts:
            return (
                f"Codex cannot be kept from {', '.join(conflicts)}; use `permission_mode: plan` "
                "for its read-only sandbox, or another provider"
            )
        return None

    def _read_keymap(self, capture: Capture, process: psutil.Process) -> Keymap:
        config = load_config(process.environ(), process.cwd(), process.cmdline())
        return get_keymap(config)

    def read_screen(self, capture: Capture) -> Screen:
        return parse_screen(capture)

    def read_rejection_reason(self, capture: Capture) -> str | None:
        return parse_rejection_reason(capture)

    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        return draft.strip() == f"[Pasted Content {len(text)} chars]"

    def read_usage(self, record: dict[str, Any]) -> TokenUsage | None:
        match record:
            case {
                "type": "token_usage_record",
                "payload": {"response_id": response_id, "usage": usage},
            }:
                cached_tokens = usage["cached_input_tokens"]
                return TokenUsage(
                    response_id=response_id,
                    input=usage["input_tokens"] - cached_tokens,
                    cached=cached_tokens,
                    output=usage["output_tokens"],
                    cache_written=usage.get("cache_write_input_tokens") or 0,
                    model=record["payload"].get("model"),
                )
        return None

    def list_subagent_transcripts(
        self, transcript_path: str, is_candidate: Callable[[str], bool]
    ) -> list[str]:
        return find_subagent_transcripts(transcript_path, is_candidate)

    def read_context_window(self, record: dict[str, Any]) -> int | None:
        match record:
            case {"payload": {"type": "task_started", "model_context_window": int(token_count)}}:
                return token_count
        return None


def _build_settings(request: LaunchRequest) -> dict[str, Any]:
    """Return the settings to pass as `-c` overrides, by dotted key.

    Raise `ValidationError` if the instructions are too long for a command-line argument.
    """
    agent = request.agent
    settings: dict[str, Any] = {}
    # For this launch only; answering the trust dialog would edit config.toml.
    if request.is_trusted:
        settings["projects"] = {request.working_directory: {"trust_level": "trusted"}}
    trust_arguments = _format_overrides(settings)

    instructions = _join_instructions(request, [*trust_arguments, *request.arguments])
    if len(format_toml(instructions).encode()) > limits.MAX_PROMPT_ARGUMENT_BYTES:
        raise ValidationError(
            reason="prompt_too_large",
            message=f"The prompt of {agent.agent_id}, with any developer_instructions of yours, "
            "is over 100 KiB, the limit for Codex.",
            action="Shorten it, or have it name a file to read.",
        )
    settings["developer_instructions"] = instructions
    settings["check_for_update_on_startup"] = False
    # By default, a script that calls `wait` returns to the model after 30 s with no answer.
    settings["features.code_mode.default_exec_yield_time_ms"] = MAX_TOOL_WAIT_S * 1000
    settings[f"mcp_servers.{SERVER_NAME}"] = {
        **request.mcp_server_config,
        "default_tools_approval_mode": "approve",
        "tool_timeout_sec": MAX_TOOL_WAIT_S,
    }
    settings |= _build_hook_settings(request)
    if not request.is_leader:
        settings["tui.vim_mode_default"] = False  # in insert mode, Esc does not interrupt
    if agent.effort:
        settings["model_reasoning_effort"] = agent.effort
    if agent.asks_permission or agent.tools is not None:
        settings |= _restrict_user_config(request, trust_arguments)
    if agent.tools is not None:
        settings |= _build_tool_settings(agent.tools)
    if is_sandbox_read_only(agent):
        settings["sandbox_mode"] = "read-only"
        settings["approval_policy"] = "never"  # the agent cannot request an escalation
    elif rules.is_edit_allowed(agent) and not agent.skip_permissions:
        config = load_config(request.environment, request.working_directory, trust_arguments)
        if config.get("sandbox_mode") == "read-only":  # the default already allows edits
            settings["sandbox_mode"] = "workspace-write"
    return settings


def _has_outdated_instructions(request: LaunchRequest) -> bool:
    """A conversation keeps its first instructions, so new ones must come from a hook's output."""
    return request.fork_source is not None or (request.is_leader and request.is_resume)


def _build_hook_settings(request: LaunchRequest) -> dict[str, Any]:
    """Return the settings that define teamlog's hooks and mark them as trusted."""
    hooks = dict(_HOOKS)
    if _has_outdated_instructions(request):
        command = shlex.join(["cat", f"{request.launch_directory}/role.md"])
        hooks["SessionStart"] = {**_COMMAND_HOOK, "command": command}
    settings: dict[str, Any] = {}
    for event, handler in hooks.items():
        settings[f"hooks.{event}"] = [{"hooks": [handler]}]
    settings["hooks.state"] = relocate_hook_states(request) | dict(
        _build_hook_trust_entry(event, handler) for event, handler in hooks.items()
    )
    return settings


def _join_instructions(request: LaunchRequest, arguments: list[str]) -> str:
    """Prepend the user's `developer_instructions` to the system prompt, which replaces them."""
    config = load_config(request.environment, request.working_directory, arguments)
    if user_instructions := config.get("developer_instructions"):
        return f"{user_instructions}\n\n{request.system_prompt}"
    return request.system_prompt


def _format_overrides(settings: dict[str, Any]) -> list[str]:
    arguments = []
    for key, value in settings.items():
        arguments += ["-c", f"{key}={format_toml(value)}"]
    return arguments


def _restrict_user_config(request: LaunchRequest, arguments: list[str]) -> dict[str, Any]:
    """Return overrides for the user's settings that would grant more than the role file."""
    config = load_config(request.environment, request.working_directory, arguments)
    settings: dict[str, Any] = {}
    if request.agent.asks_permission:
        settings["approvals_reviewer"] = "user"
        if config.get("approval_policy") == "never":
            settings["approval_policy"] = "on-request"
        if config.get("sandbox_mode") == "danger-full-access":
            settings["sandbox_mode"] = "workspace-write"
    if request.agent.tools is not None and "provider_builtin" not in request.agent.tools:
        for server_name in config.get("mcp_servers", {}):
            if server_name != SERVER_NAME:
                settings[f"mcp_servers.{server_name}.enabled"] = False
    return settings


def _build_tool_settings(tools: list[str]) -> dict[str, Any]:
    """Return the settings that withhold the shell and the network, unless `tools` has them."""
    settings: dict[str, Any] = {}
    if not _SHELL_CATEGORIES.intersection(tools):
        settings["features.shell_tool"] = False
        settings["features.view_image"] = False
    if "network" not in tools:
        settings["web_search"] = "disabled"
        for feature in ("apps", "browser_use", "computer_use"):
            settings[f"features.{feature}"] = False
    return settings


def _build_hook_trust_entry(event: str, handler: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Return the key and value of the `hooks.state` entry that trusts exactly this hook.

    The value holds the hash that Codex would otherwise ask the operator to approve.
    """
    event_name = re.sub("(?<=.)([A-Z])", r"_\1", event).lower()
    identity = {"event_name": event_name, "hooks": [handler]}
    digest = sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode())
    key = f"/<session-flags>/config.toml:{event_name}:0:0"
    return key, {"trusted_hash": f"sha256:{digest.hexdigest()}"}
