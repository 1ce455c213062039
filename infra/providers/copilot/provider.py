"""Launches GitHub Copilot CLI and reads its screen."""

import json
import re
from pathlib import Path
from typing import Any

import psutil

from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.observations import Screen
from teamlog.domain.state.agents import Session
from teamlog.infra.providers import screens, tool_names
from teamlog.infra.providers.accounts import ACCOUNT_NAMES, AccountVariables
from teamlog.infra.providers.base import (
    MAX_TOOL_WAIT_S,
    LaunchRequest,
    LaunchSpec,
    Provider,
    TokenUsage,
    format_hook_command,
)
from teamlog.infra.providers.copilot.rules import build_rule_options, describe_inexpressible_rule
from teamlog.infra.providers.copilot.transcript import CopilotRecordParser
from teamlog.infra.providers.gemini.config import read_json_with_comments
from teamlog.infra.relay import SERVER_NAME
from teamlog.infra.tmux.keys import CTRL_C, Keymap
from teamlog.infra.tmux.panes import Capture

_TRUST_DIALOG = re.compile(
    r"^Confirm folder trust\n(.+?)\nCopilot can read", re.MULTILINE | re.DOTALL
)
_PERMISSION_QUESTION = re.compile(r"^Do you want to (?!trust )([^?]+)\?\Z", re.MULTILINE)
_PASTE_PLACEHOLDER = re.compile(r"\[Paste #\d+ - (\d+) lines\]")
# Copilot accepts prompts while it waits for background work, so that status is excluded.
_BUSY_STATUS = re.compile(r"( -- \w+ -- ·)? [●◉◎○] (?!Waiting for background)")
_VIM_MODE = re.compile(r" -- (\w+) --")
_FRAME_BORDER = re.compile("╻▄▄▄|╹▀▀▀")  # drawn if the terminal reports its background color
_FORM_HINT = re.compile(r"enter accept.*esc cancel")
_FORM_HINT_WORD_COUNT = 16

_HOOK_EVENTS = {"UserPromptSubmit": "prompt", "Stop": "end"}  # from Copilot's names to teamlog's
_INSTRUCTIONS_VARIABLE = "COPILOT_CUSTOM_INSTRUCTIONS_DIRS"
_ROLE_DIRECTORY = "teamlog-role"

TOOLKIT = tool_names.Toolkit(
    fs_read="view grep rg",
    fs_list="glob",
    fs_write="create edit apply_patch",
    execute_bash="bash read_bash stop_bash list_bash",
    network="web_fetch web_search",
)
_PROFILE_VARIABLE_NAMES = {
    "BASE_URL": "COPILOT_PROVIDER_BASE_URL",
    "API_KEY": "COPILOT_PROVIDER_API_KEY",
    "AUTH_TOKEN": "COPILOT_PROVIDER_BEARER_TOKEN",
    "MODEL": "COPILOT_MODEL",
}
# In order of precedence.
_GITHUB_TOKEN_VARIABLES = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")
_ACCOUNT_VARIABLES = AccountVariables(
    aliases={_PROFILE_VARIABLE_NAMES[name]: name for name in ACCOUNT_NAMES},
    selectors=(*_GITHUB_TOKEN_VARIABLES, "COPILOT_PROVIDERS_CONFIG", "COPILOT_PROVIDER_GHES_HOST"),
    modifier_pattern=r"COPILOT_(PROVIDER_\w+|API_URL)|GITHUB_COPILOT_\w+_TOKEN",
    home_variable="COPILOT_HOME",
    shared_variables=("GH_TOKEN", "GITHUB_TOKEN"),
)


class CopilotProvider(Provider):
    """The provider of GitHub Copilot CLI."""

    program_name = "copilot"
    install_hint = "npm install -g @github/copilot"
    minimum_version = "1.0.102"
    tested_versions = ("1.0.102",)
    account_variables = _ACCOUNT_VARIABLES
    session_variable_pattern = (
        r"COPILOT_(AGENT_SESSION_ID|LOADER_PID|CLI|CLI_BINARY_VERSION|CLI_RESOLVED_DIST_DIR)"
    )
    toolkit = TOOLKIT
    record_parser_class = CopilotRecordParser
    supports_fork = True
    session_arguments = ("--resume", "-r", "--continue", "--session-id", "--connect")
    mention_escape = (r"(?<![A-Za-z0-9])@(?=\S)", r"@\\")
    max_paste_bytes = 20_000  # for a longer paste, the model receives only a file name
    reports_session_after_clear = False

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        home = (
            request.environment.get("COPILOT_HOME") or f"{request.environment.get('HOME')}/.copilot"
        )
        if request.agent.asks_permission:
            _require_manual_permissions(home)
        executable_path = self.locate_executable(request.environment.get("PATH"))
        transcript_path = None
        if request.session_id:
            transcript_path = _get_transcript_path(home=home, session_id=request.session_id)
            if request.fork_source:
                _copy_session(request.fork_source, Path(transcript_path))

        server = {**request.mcp_server_config, "tools": ["*"], "timeout": MAX_TOOL_WAIT_S * 1000}
        transcript_pattern = _get_transcript_path(home=home, session_id="*")
        hooks = {}
        for cli_event, event in _HOOK_EVENTS.items():
            command = format_hook_command(
                request, event=event, transcript_pattern=transcript_pattern
            )
            hooks[cli_event] = [{"type": "command", "bash": command}]
        files = {
            "mcp.json": json.dumps({"mcpServers": {SERVER_NAME: server}}),
            "plugin/plugin.json": json.dumps({"name": "teamlog", "hooks": "hooks.json"}),
            "plugin/hooks.json": json.dumps({"version": 1, "hooks": hooks}),
            f"{_ROLE_DIRECTORY}/.github/instructions/teamlog.instructions.md": (
                request.system_prompt
            ),
        }
        return LaunchSpec(
            argv=[executable_path, *_build_options(request), *request.arguments],
            files=files,
            session_id=request.session_id,
            transcript_path=transcript_path,
            environment=_build_environment(request),
        )

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        return tool_names.list_reachable_by_shell(tools)

    def describe_inexpressible_rule(
        self, rule: str, agent: AgentDefined, environment: dict[str, str]
    ) -> str | None:
        return describe_inexpressible_rule(rule)

    def _read_keymap(self, capture: Capture, process: psutil.Process) -> Keymap:
        """Return the keys for the vim mode in the footer, which no launch option disables.

        Copilot has no custom keybindings. Ctrl-C interrupts. Esc must be pressed twice, and then
        removes the prompt from the transcript.
        """
        input_field = _find_input_field(capture, screens.read_plain_lines(capture))
        vim_modes = []
        if input_field:
            for line in input_field.lines_below:
                if match := _VIM_MODE.match(line):
                    vim_modes.append(match[1])
        if "INSERT" in vim_modes:
            return Keymap(interrupt=CTRL_C + CTRL_C)  # the first only leaves insert mode
        if "NORMAL" in vim_modes:
            return Keymap(interrupt=CTRL_C, before_paste="i")
        return Keymap(interrupt=CTRL_C)

    def read_screen(self, capture: Capture) -> Screen:
        lines = screens.read_plain_lines(capture)
        if input_field := _find_input_field(capture, lines):
            is_busy = any(_BUSY_STATUS.match(line) for line in input_field.lines_below)
            return Screen(kind="box", busy=is_busy, draft=input_field.draft)
        trailing_text = " ".join(" ".join(lines).split()[-_FORM_HINT_WORD_COUNT:])
        if _FORM_HINT.search(trailing_text):
            return Screen(kind="dialog")
        permission_screen = screens.read_framed_permission(
            lines, tool_pattern=_PERMISSION_QUESTION, allow_once_pattern="Yes"
        )
        if permission_screen:
            return permission_screen
        return screens.read_dialog(
            screens.read_last_frame(lines),
            selection_marker="❯",
            trust_pattern=_TRUST_DIALOG,
            accept_option="Yes",
        )

    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        match = _PASTE_PLACEHOLDER.fullmatch(draft.strip())
        return match is not None and int(match[1]) == text.count("\n") + 1

    def read_usage(self, record: dict[str, Any]) -> TokenUsage | None:
        if record["type"] != "session.usage_record":
            return None
        usage = record["data"]["usage"]
        cached_tokens = usage.get("cacheReadTokens", 0)
        return TokenUsage(
            response_id=record["id"],
            input=usage["inputTokens"] - cached_tokens,
            cached=cached_tokens,
            output=usage["outputTokens"],
            cache_written=usage.get("cacheWriteTokens") or 0,
            model=usage.get("model"),
            is_outside_context=not _is_main_conversation(record),
        )

    def read_context_window(self, record: dict[str, Any]) -> int | None:
        match record:
            case {"data": {"usage": {"maxPromptTokens": int(token_count)}}}:
                if _is_main_conversation(record):
                    return token_count
        return None


def _find_input_field(capture: Capture, lines: list[str]) -> screens.InputField | None:
    framed_field = screens.find_input_field(
        capture, lines, prompt="┃ ", border_pattern=_FRAME_BORDER
    )
    return framed_field or screens.find_input_field(capture, lines, prompt="❯ ")


def _is_main_conversation(record: dict[str, Any]) -> bool:
    return bool(record["data"]["usage"].get("interactionType") == "conversation-agent")


def _build_options(request: LaunchRequest) -> list[str]:
    agent = request.agent
    options = []
    if request.session_id:
        session_flag = "--resume" if request.is_resume or request.fork_source else "--session-id"
        options.append(f"{session_flag}={request.session_id}")
    options.append(f"--additional-mcp-config=@{request.launch_directory}/mcp.json")
    options.append(f"--allow-tool={SERVER_NAME}")
    if agent.tools is not None:
        options += _build_tool_options(agent.tools)
    options += build_rule_options(agent)
    options.append(f"--plugin-dir={request.launch_directory}/plugin")
    options.append("--no-auto-update")
    if agent.model:
        options.append(f"--model={agent.model}")
    if agent.effort:
        options.append(f"--reasoning-effort={agent.effort}")
    if agent.skip_permissions:
        options.append("--allow-all")
    return options


def _build_tool_options(tools: list[str]) -> list[str]:
    if "provider_builtin" not in tools:
        return [f"--available-tools={','.join([SERVER_NAME, *TOOLKIT.list_allowed_names(tools)])}"]
    return [f"--excluded-tools={name}" for name in TOOLKIT.list_withheld_names(tools)]


def _build_environment(request: LaunchRequest) -> dict[str, str]:
    profile = request.profile
    variables = {
        variable_name: profile[setting_name]
        for setting_name, variable_name in _PROFILE_VARIABLE_NAMES.items()
        if setting_name in profile
    }
    github_tokens = [profile[name] for name in _GITHUB_TOKEN_VARIABLES if profile.get(name)]
    token = github_tokens[0] if github_tokens else request.profile_key
    if token and "BASE_URL" not in profile:
        # With no other endpoint, a key is GitHub's. This name takes precedence over the caller's.
        variables["COPILOT_GITHUB_TOKEN"] = token
        variables["COPILOT_OFFLINE"] = "false"
    if request.agent.asks_permission:
        variables["COPILOT_ALLOW_ALL"] = "false"
        variables["COPILOT_ASSISTED_APPROVAL"] = "false"

    # The value inherited from a Copilot leader includes that leader's own role directory.
    directories = [
        directory
        for directory in request.environment.get(_INSTRUCTIONS_VARIABLE, "").split(",")
        if directory and not directory.endswith(_ROLE_DIRECTORY)
    ]
    directories.append(f"{request.launch_directory}/{_ROLE_DIRECTORY}")
    variables[_INSTRUCTIONS_VARIABLE] = ",".join(directories)
    # Draw the input field between two horizontal borders, in every terminal.
    variables["COPILOT_PROMPT_FRAME"] = "0"
    return variables


def _require_manual_permissions(home: str) -> None:
    """Raise `ValidationError` if the user's `defaultPermissionMode` is not `manual`.

    No launch option overrides that setting.
    """
    for path in (Path(home, "settings.json"), Path(home, "config.json")):
        try:
            mode = read_json_with_comments(path)["defaultPermissionMode"]
        except (OSError, ValueError, LookupError, TypeError):
            continue
        if mode != "manual":
            raise ValidationError(
                reason="bad_provider_settings",
                message=f"The role's permission mode cannot be enforced: {path} sets "
                f"defaultPermissionMode to {mode}, which no option of Copilot overrides.",
                action="Set it to manual, or use another provider.",
            )


def _get_transcript_path(home: str, session_id: str) -> str:
    return f"{home}/session-state/{session_id}/events.jsonl"


def _copy_session(source: Session, transcript_path: Path) -> None:
    """Copy the complete records of `source` to `transcript_path`, under the new session id.

    No option forks a session, but a resume needs only the transcript.
    """
    assert source.transcript
    first_line, *other_lines, _ = Path(source.transcript).read_bytes().split(b"\n")
    start_record = json.loads(first_line)
    start_record["data"]["sessionId"] = transcript_path.parent.name
    transcript_path.parent.mkdir(mode=0o700, parents=True)
    transcript_path.write_bytes(b"\n".join([json.dumps(start_record).encode(), *other_lines, b""]))
