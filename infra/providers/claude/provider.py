"""Launches Claude Code and reads its screen."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from teamlog.domain.errors import AuthorizationError, ValidationError
from teamlog.domain.observations import Screen
from teamlog.infra.prompt_mailbox import MOD_DIRECTORY
from teamlog.infra.providers import screens, tool_names
from teamlog.infra.providers.accounts import ACCOUNT_NAMES, PROFILE_KEY_VARIABLE, AccountVariables
from teamlog.infra.providers.arguments import extract_option
from teamlog.infra.providers.base import (
    MAX_TOOL_WAIT_S,
    LaunchRequest,
    LaunchSpec,
    Provider,
    TokenUsage,
    build_mcp_hook,
)
from teamlog.infra.providers.claude import config
from teamlog.infra.providers.claude.rules import build_rule_options
from teamlog.infra.providers.claude.transcript import MOD_NAME, ClaudeRecordParser
from teamlog.infra.relay import SERVER_NAME
from teamlog.infra.tmux.keys import Keymap
from teamlog.infra.tmux.panes import Capture

_TRUST_DIALOG = re.compile(
    r"^Trust this (?:folder|repository)\?\n(.+?)\nFiles here can", re.MULTILINE | re.DOTALL
)
_PASTE_PLACEHOLDER = re.compile(r"\[Pasted text #\d+ \+(\d+) lines\]")
_SPINNER = re.compile(r"[·✢✳✶✻✽*] \S+…")

_CONTEXT_WINDOW_FIELD = "context_window.context_window_size"
_HOOKS = {
    "UserPromptSubmit": [{"hooks": [build_mcp_hook("prompt", turn="prompt_id", prompt="prompt")]}],
    "Stop": [{"hooks": [build_mcp_hook("end", turn="prompt_id", window=_CONTEXT_WINDOW_FIELD)]}],
    "StopFailure": [{"hooks": [build_mcp_hook("end", turn="prompt_id")]}],
    # At launch there is no MCP client for a hook to use, and teamlog chooses that session id.
    "SessionStart": [{"matcher": "clear", "hooks": [build_mcp_hook("session")]}],
}
TOOLKIT = tool_names.Toolkit(
    fs_read="Read Grep",
    fs_list="Glob",
    fs_write="Edit Write NotebookEdit EnterWorktree",
    execute_bash="Bash PowerShell Monitor",
    network="WebFetch WebSearch",
)
_PROFILE_VARIABLE_NAMES = {
    "BASE_URL": "ANTHROPIC_BASE_URL",
    "AUTH_TOKEN": "ANTHROPIC_AUTH_TOKEN",
    "MODEL": "ANTHROPIC_MODEL",
}
_CLOUD_PROVIDERS = (
    "BEDROCK",
    "VERTEX",
    "FOUNDRY",
    "MANTLE",
    "ANTHROPIC_AWS",
    "ANTHROPIC_GOOGLE_CLOUD",
)
_ACCOUNT_VARIABLES = AccountVariables(
    aliases={f"ANTHROPIC_{name}": name for name in ACCOUNT_NAMES},
    selectors=(
        *(f"CLAUDE_CODE_USE_{name}" for name in (*_CLOUD_PROVIDERS, "GATEWAY")),
        "CLAUDE_CODE_OAUTH_TOKEN",
        "ANTHROPIC_PROFILE",
        "ANTHROPIC_FEDERATION_RULE_ID",
    ),
    modifiers=(
        "ANTHROPIC_CUSTOM_HEADERS",
        "ANTHROPIC_UNIX_SOCKET",
        "ANTHROPIC_IDENTITY_TOKEN",
        "ANTHROPIC_IDENTITY_TOKEN_FILE",
        "ANTHROPIC_AWS_API_KEY",
        "ANTHROPIC_FOUNDRY_API_KEY",
        "ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        "AWS_BEARER_TOKEN_BEDROCK",
        "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
        *(
            f"ANTHROPIC_{name}_BASE_URL"
            for name in ("BEDROCK", "BEDROCK_MANTLE", "VERTEX", "FOUNDRY", "AWS", "GOOGLE_CLOUD")
        ),
    ),
    modifier_pattern=r"ANTHROPIC_(\w+_(BASE_URL|API_KEY|AUTH_TOKEN)|FOUNDRY_RESOURCE"
    r"|(ORGANIZATION|WORKSPACE|SERVICE_ACCOUNT)_ID)"
    r"|CLAUDE_CODE_(USE_(ANTHROPIC|GATEWAY)_\w+|SKIP_\w+_AUTH|OAUTH_\w+|CUSTOM_OAUTH_URL"
    r"|API_KEY_FILE_DESCRIPTOR|PROVIDER_MANAGED_BY_HOST|HOST_(AUTH_\w+|CREDS_FILE))",
    home_variable="CLAUDE_CONFIG_DIR",
)
_CLAUDE_VARIABLE = re.compile(r"(ANTHROPIC|CLAUDE_CODE|AWS|CLOUD_ML)_\w+")


class ClaudeProvider(Provider):
    """The provider of Claude Code."""

    program_name = "claude"
    install_hint = "npm install -g @anthropic-ai/claude-code"
    minimum_version = "2.1.358"
    tested_versions = ("2.1.358", "2.1.361")
    account_variables = _ACCOUNT_VARIABLES
    # Other CLAUDE_CODE_ variables are settings and credentials (USE_BEDROCK, OAUTH_TOKEN) that a
    # worker needs.
    session_variable_pattern = (
        r"CLAUDECODE|CLAUDE_(EFFORT|PID|PROJECT_DIR|ENV_FILE)"
        r"|CLAUDE_CODE_(.*SESSION.*|MESSAGING_.*|ENTRYPOINT|EXECPATH|SSE_PORT|TASK_LIST_ID|AGENT.*)"
    )
    toolkit = TOOLKIT
    record_parser_class = ClaudeRecordParser
    queue_record_marker = b'"type":"queue-operation"'
    supports_fork = True
    session_arguments = (
        "--resume",
        "-r",
        "--continue",
        "-c",
        "--session-id",
        "--from-pr",
        "--teleport",
    )
    # A dialog that has received no key passes a pasted prompt to the queue.
    accepts_mid_turn_prompts = True

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        self.check_policy()
        variables = _build_variables(request)
        settings = _build_settings(request)
        # Claude Code uses only the last of these options, so the user's file is merged into ours.
        prompt_paths, user_arguments = extract_option(
            request.arguments, "--append-system-prompt-file"
        )
        prompt_sections = []
        if prompt_paths:
            prompt_sections.append(
                _read_prompt_file(Path(request.working_directory, prompt_paths[-1]))
            )
        prompt_sections.append(request.system_prompt)
        if request.agent.transport != "paste":
            # After a mod's prompt, the model is told its environment only with a tool's result.
            prompt_sections.append(f"You were started in {request.working_directory}.")
        executable_path = self.locate_executable(request.environment.get("PATH"))

        files = {}
        if _ACCOUNT_VARIABLES.list_selectors(request.profile) and not request.profile_key:
            settings["apiKeyHelper"] = ""  # the user's helper would take precedence
        elif _ACCOUNT_VARIABLES.has_account(request.profile):
            # A key in the environment opens a dialog, and with none the stored login would be sent.
            files["key"] = request.profile.get("API_KEY") or request.profile_key or "none"
            variables["ANTHROPIC_API_KEY"] = ""
            settings["apiKeyHelper"] = shlex.join(["cat", f"{request.launch_directory}/key"])
        # The `env` of the user's settings overrides the environment, but not this `env`.
        settings["env"] = variables
        # `timeout` overrides MCP_TOOL_TIMEOUT and the idle timeout, for this server only.
        server = {
            **request.mcp_server_config,
            "alwaysLoad": True,
            "timeout": MAX_TOOL_WAIT_S * 1000,
        }
        files["mcp.json"] = json.dumps({"mcpServers": {SERVER_NAME: server}})
        files["settings.json"] = json.dumps(settings)
        files["charter.md"] = "\n\n".join(prompt_sections)
        if request.agent.transport != "paste":
            files |= _build_mod_files()

        transcript_path = None
        if request.session_id:
            transcript_path = _predict_transcript_path(
                request.environment,
                working_directory=request.working_directory,
                session_id=request.session_id,
            )
        environment = dict(variables)
        if "API_KEY" in request.profile:
            # Only values in the environment are masked in approval requests.
            environment[PROFILE_KEY_VARIABLE] = request.profile["API_KEY"]
        return LaunchSpec(
            argv=[executable_path, *_build_options(request), *user_arguments],
            files=files,
            session_id=request.session_id,
            transcript_path=transcript_path,
            environment=environment,
        )

    def check_policy(self) -> None:
        if os.path.exists(config.MANAGED_MCP_PATH):
            raise AuthorizationError(
                reason="provider_managed",
                message=f"{config.MANAGED_MCP_PATH} has exclusive control of Claude Code's MCP "
                "servers, so Claude Code would exit when given teamlog's server.",
                action="Ask your administrator to replace that file with `allowedMcpServers` in "
                "the managed settings, allowing the server team_orchestrator; or use another "
                "provider.",
            )

    def find_endpoint(self, environment: dict[str, str]) -> str | None:
        return super().find_endpoint(environment | config.load_variables(environment))

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        return tool_names.list_reachable_by_shell(tools)

    def find_session(self, process: psutil.Process) -> tuple[str, str] | None:
        environment = process.environ()
        config_directory = config.get_config_directory(environment)
        state = json.loads(Path(config_directory, f"sessions/{process.pid}.json").read_bytes())
        session_id = state["sessionId"]
        transcript_path = _predict_transcript_path(
            environment, working_directory=state["cwd"], session_id=session_id
        )
        return session_id, transcript_path

    def locate_transcript(self, path: str) -> str:
        """Search every project directory: entering or leaving a worktree moves the transcript."""
        expected_path = Path(path)
        if expected_path.exists():
            return path
        moved_paths = expected_path.parent.parent.glob(f"*/{expected_path.name}")
        return str(next(moved_paths, expected_path))

    def _read_keymap(self, capture: Capture, process: psutil.Process) -> Keymap:
        return config.load_keymap(process.environ())

    def read_screen(self, capture: Capture) -> Screen:
        lines = screens.read_plain_lines(capture)
        input_field = screens.find_input_field(capture, lines, prompt="❯\N{NO-BREAK SPACE}")
        if input_field:
            # A draft or a narrow pane hides the footer's hint, but not the spinner.
            has_spinner = bool(_SPINNER.match(input_field.line_above))
            is_busy = has_spinner or "esc to interrupt" in " ".join(input_field.lines_below)
            return Screen(kind="box", busy=is_busy, draft=input_field.draft)
        if draft := screens.find_clipped_draft(capture, lines):
            return Screen(kind="box", draft=draft, is_draft_clipped=True)
        is_in_worktree = any(line.strip() == "Trust this repository?" for line in lines)
        trust_subject = "repository" if is_in_worktree else "folder"
        return screens.read_dialog(
            lines,
            selection_marker="❯",
            trust_pattern=_TRUST_DIALOG,
            accept_option=f"Yes, I trust this {trust_subject}",
        )

    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        match = _PASTE_PLACEHOLDER.fullmatch(draft.strip())
        return match is not None and int(match[1]) == text.count("\n")

    def read_usage(self, record: dict[str, Any]) -> TokenUsage | None:
        match record:
            case {"type": "assistant", "message": {"id": response_id, "usage": usage}}:
                return TokenUsage(
                    response_id=response_id,
                    input=usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0),
                    cached=usage.get("cache_read_input_tokens") or 0,
                    output=usage["output_tokens"],
                    cache_written=usage.get("cache_creation_input_tokens") or 0,
                    model=record["message"].get("model"),
                    is_outside_context=bool(
                        record.get("isSidechain") or record.get("isApiErrorMessage")
                    ),
                )
        return None

    def list_subagent_transcripts(
        self, transcript_path: str, is_candidate: Callable[[str], bool]
    ) -> list[str]:
        session_directory = Path(transcript_path).with_suffix("")
        paths = map(str, session_directory.glob("subagents/**/*.jsonl"))
        return list(filter(is_candidate, paths))


def build_permission_hook_command(request: LaunchRequest) -> list[str]:
    """Return the command line of the permission hook.

    This hook runs rarely and waits long, so it is a process, which survives a coordinator restart.
    """
    module = "teamlog.infra.permission_hook"
    workspace_and_token = request.relay_command[-2:]
    return [sys.executable, "-P", "-m", module, *workspace_and_token, str(MAX_TOOL_WAIT_S)]


def _build_mod_files() -> dict[str, str]:
    source = Path(__file__).with_name("mod.js").read_text(encoding="utf-8")
    return {
        f"{MOD_DIRECTORY}/.claude-plugin/plugin.json": json.dumps({"name": MOD_NAME}),
        f"{MOD_DIRECTORY}/hooks/hooks.json": json.dumps({"modules": ["./register.js"]}),
        f"{MOD_DIRECTORY}/hooks/register.js": source,
    }


def _build_variables(request: LaunchRequest) -> dict[str, str]:
    variables = {
        name: value for name, value in request.profile.items() if _CLAUDE_VARIABLE.fullmatch(name)
    }
    variables |= request.build_profile_variables(_PROFILE_VARIABLE_NAMES, _ACCOUNT_VARIABLES)
    # By default an MCP call moves to the background after 120 s, and `wait` returns no answer.
    variables["CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS"] = "0"
    return variables


def _build_settings(request: LaunchRequest) -> dict[str, Any]:
    """Return the content of settings.json. The caller sets `env` and `apiKeyHelper`."""
    permission_hook = {
        "type": "command",
        "command": shlex.join(build_permission_hook_command(request)),
        "timeout": MAX_TOOL_WAIT_S,
    }
    hooks = {**_HOOKS, "PermissionRequest": [{"hooks": [permission_hook]}]}
    settings: dict[str, Any] = {"hooks": hooks, "env": {}}
    if not request.is_leader:
        settings["editorMode"] = "normal"  # vim mode changes the keys that interrupt and clear
    if request.agent.skip_permissions:
        settings["skipDangerousModePermissionPrompt"] = True
    return settings


def _build_options(request: LaunchRequest) -> list[str]:
    agent = request.agent
    options = _build_session_options(request)
    if agent.tools is not None:
        options += _build_tool_options(agent.tools)
    options += ["--mcp-config", f"{request.launch_directory}/mcp.json"]
    options += ["--allowedTools", f"mcp__{SERVER_NAME}"]
    options += build_rule_options(agent)
    if agent.transport != "paste":
        options += ["--plugin-dir", f"{request.launch_directory}/{MOD_DIRECTORY}"]
    options += ["--settings", f"{request.launch_directory}/settings.json"]
    options += ["--append-system-prompt-file", f"{request.launch_directory}/charter.md"]
    if agent.model:
        options.append(f"--model={agent.model}")
    if agent.effort:
        options.append(f"--effort={agent.effort}")
    if agent.skip_permissions:
        options.append("--dangerously-skip-permissions")
    elif agent.asks_permission:
        options.append("--permission-mode=manual")
    return options


def _build_session_options(request: LaunchRequest) -> list[str]:
    # Without this option, a session keeps the system prompt of its first launch.
    no_snapshot_option = "--system-prompt-snapshot=off"
    if request.is_resume:
        return [f"--resume={request.session_id}", no_snapshot_option]
    if not request.session_id:
        return []
    options = []
    if request.fork_source:
        options += [f"--resume={request.fork_source.id}", "--fork-session", no_snapshot_option]
    options.append(f"--session-id={request.session_id}")
    return options


def _build_tool_options(tools: list[str]) -> list[str]:
    if "provider_builtin" not in tools:
        return [f"--tools={','.join(TOOLKIT.list_allowed_names(tools))}", "--strict-mcp-config"]
    return [f"--disallowedTools={name}" for name in TOOLKIT.list_withheld_names(tools)]


def _read_prompt_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise ValidationError(
            reason="bad_provider_settings",
            message=f"--append-system-prompt-file {path} cannot be read: {error.strerror}.",
            action="Correct the path.",
        ) from None


def _predict_transcript_path(
    environment: dict[str, str], working_directory: str, session_id: str
) -> str:
    """Return the transcript path of a session without hooks. A hook reports the actual path."""
    projects_directory = Path(config.get_config_directory(environment), "projects")
    project_name = re.sub("[^A-Za-z0-9]", "-", working_directory)
    expected_path = projects_directory / project_name / f"{session_id}.jsonl"
    return ClaudeProvider().locate_transcript(str(expected_path))
