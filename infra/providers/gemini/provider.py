"""Launches Gemini CLI and reads its screen.

Gemini has no option for hooks or MCP servers, and reads system settings only from files that root
owns. Each launch therefore has its own home directory, which provides them as an extension.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from hashlib import sha256
from pathlib import Path
from typing import Any

import psutil

from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.observations import ApiErrorDialog, PermissionDialog, Screen, TrustDialog
from teamlog.infra.providers import home_overlay, screens, tool_names
from teamlog.infra.providers.base import LaunchRequest, LaunchSpec, Provider, TokenUsage
from teamlog.infra.providers.gemini import config, launch_config, policy
from teamlog.infra.providers.gemini.transcript import GeminiRecordParser, parse_prompt
from teamlog.infra.providers.transcript import RECORD_PARSE_ERRORS
from teamlog.infra.relay import SERVER_NAME
from teamlog.infra.tmux.keys import Keymap
from teamlog.infra.tmux.panes import Capture

_PROMPT = re.compile(r" [>*] ")  # `*` if permission prompts are disabled
_INPUT_HINTS = (
    "Type your message or @path/to/file",
    "Press 'Esc' for NORMAL mode.",
    "Press 'i' for INSERT mode.",
)
_VIM_FOOTER_PREFIXES = (" [INSERT]", " [NORMAL]")
_TEXT_COLUMN = 3
_TRUST_DIALOG = re.compile(
    r"Do you trust the files in this folder\?.*1\. Trust folder \((.+?)\)\n(● )?2\. ", re.DOTALL
)
_PERMISSION_TOOL = re.compile(r"\A\? +(\S+)")
_SELECTED_OPTION = re.compile(r"● +\d+\. (.+)")
_BUSY_TITLE = re.compile("[✦⏲] ")
_RUNNING_HOOKS = re.compile(r"^ +(?:\S )?Executing Hooks?: (.+?)(?:  |$)", re.MULTILINE)
_TEAMLOG_HOOK_NAMES = {"teamlog", "teamlog-start", "teamlog-login"}
_STATUS_ROWS = 5
_API_ERROR = re.compile("(Usage limit reached for)|We are currently experiencing high demand")
_STOP_OPTION = re.compile(r"^(?:● )?(\d)\. Stop$", re.MULTILINE)
_RESET_TIME = re.compile(r"Access resets at\s+(\d+):(\d\d)\s+([AP]M)\s+(\S+)\.")
_UTC_OFFSET = re.compile(r"(?:UTC|GMT)(?:([+-])(\d+)(?::(\d\d))?)?")
_PASTE_PLACEHOLDER = re.compile(r"\[Pasted Text: (\d+ (?:lines|chars))(?: #\d+)?\]")

_CONTEXT_WINDOW_TOKENS = 1_048_576  # the CLI assumes this size for every Gemini model
# The GEMINI_CLI_HOME inherited from a Gemini leader is its overlay, so this keeps the user's home.
_USER_HOME_VARIABLE = "TEAMLOG_GEMINI_HOME"
_TRUSTED_DIRECTORIES_VARIABLE = "GEMINI_CLI_TRUSTED_FOLDERS_PATH"
TOOLKIT = tool_names.Toolkit(
    fs_read="read_file read_many_files grep_search",
    fs_list="list_directory glob",
    fs_write="write_file replace",
    execute_bash="run_shell_command list_background_processes read_background_output",
    network="web_fetch google_web_search",
    provider_builtin="invoke_agent activate_skill ask_user write_todos update_topic "
    "enter_plan_mode exit_plan_mode get_internal_docs read_mcp_resource list_mcp_resources",
)


class GeminiProvider(Provider):
    """The provider of Gemini CLI."""

    program_name = "gemini"
    install_hint = "npm install -g @google/gemini-cli"
    minimum_version = "0.72.0"
    tested_versions = ("0.72.0",)
    account_variables = launch_config.ACCOUNT_VARIABLES
    session_variable_pattern = r"GEMINI_CLI(_IN_SHELL|_NO_RELAUNCH)?"
    toolkit = TOOLKIT
    unsupported_role_fields = ("effort",)
    record_parser_class = GeminiRecordParser
    supports_fork = True
    session_arguments = ("--resume", "-r", "--session-id", "--session-file")
    mention_escape = (r"(?<!\\)@(?=[^ \n])", r"\\@")
    max_paste_bytes = 20_000  # the time to draw a line is quadratic in its length
    records_turn_end = False
    submit_pause_s = 0.1

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        user_home = _get_user_home(request)
        executable_path = self.locate_executable(request.environment.get("PATH"))
        argv = [executable_path, *_build_options(request, user_home), *request.arguments]
        files = launch_config.build_files(request, user_home, TOOLKIT)

        # The directory must exist to be linked, so that sessions outlive the launch directory.
        Path(user_home, ".gemini/tmp").mkdir(parents=True, exist_ok=True)
        links = home_overlay.build_overlay_links(
            source_directory=user_home,
            overlay_path="home",
            excluded_paths=[*files, *launch_config.LOGIN_FILES],
        )
        for link_path, target in launch_config.get_login_targets(request, user_home).items():
            if os.path.exists(target):
                links[link_path] = target
        return LaunchSpec(
            argv=argv,
            files=files,
            session_id=None if request.fork_source else request.session_id,
            environment=_build_environment(request, user_home),
            links=links,
        )

    def can_resume_in(self, directory: str, transcript_path: str) -> bool:
        """The first record has a hash of the directory in which the session began."""
        with open(transcript_path, "rb") as transcript:
            return sha256(os.fsencode(directory)).hexdigest().encode() in transcript.readline()

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        if reachable_by_shell := tool_names.list_reachable_by_shell(tools):
            return reachable_by_shell
        if "git_diff" in tools:
            return tool_names.list_missing_categories(("fs_read", "fs_list"), tools)
        return []

    def suggest_rule(self, dialog: PermissionDialog) -> str | None:
        return policy.suggest_rule(dialog)

    def render_message(self, message: MessageAccepted, note: str | None, batch_size: int) -> str:
        # With one more line, the paste is always collapsed to a placeholder, so no unusual
        # character can prevent recognizing it.
        return super().render_message(message, note, batch_size) + "\n"

    def _read_keymap(self, capture: Capture, process: psutil.Process) -> Keymap:
        return config.load_keymap(process.environ())

    def read_screen(self, capture: Capture) -> Screen:
        lines = screens.read_plain_lines(capture)
        rows_upward = range(capture.cursor_y, -1, -1)
        first_row = next((row for row in rows_upward if lines[row][:_TEXT_COLUMN].strip()), 0)
        has_prompt = _PROMPT.match(lines[first_row].ljust(_TEXT_COLUMN))
        if capture.cursor_x < _TEXT_COLUMN or not has_prompt:
            return _read_dialog(lines, is_action_required=capture.title.startswith("✋"))
        # The title says "Ready" while a Stop hook, which may continue the turn, still runs.
        status_lines = lines[max(0, first_row - _STATUS_ROWS) : first_row]
        is_busy = _is_user_hook_running(status_lines) or bool(_BUSY_TITLE.match(capture.title))
        return Screen(kind="box", busy=is_busy, draft=_read_draft(capture, lines, first_row))

    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        line_count = text.count("\n") + 1
        utf16_length = len(text.encode("utf-16-le")) // 2
        match = _PASTE_PLACEHOLDER.fullmatch(draft.strip())
        return match is not None and match[1] in (f"{line_count} lines", f"{utf16_length} chars")

    def read_usage(self, record: dict[str, Any]) -> TokenUsage | None:
        match record:
            case {"type": "gemini", "id": response_id, "tokens": {"input": int()} as token_counts}:
                return TokenUsage(
                    response_id=response_id,
                    input=token_counts["input"] + token_counts["tool"] - token_counts["cached"],
                    cached=token_counts["cached"],
                    output=token_counts["output"] + token_counts["thoughts"],
                    model=record.get("model"),
                )
        return None

    def list_subagent_transcripts(
        self, transcript_path: str, is_candidate: Callable[[str], bool]
    ) -> list[str]:
        """They are in a directory named after the session id, whose start ends the file's name."""
        path = Path(transcript_path)
        _, _, session_id_prefix = path.stem.rpartition("-")
        paths = map(str, path.parent.glob(f"{session_id_prefix}-*/**/*.jsonl"))
        return list(filter(is_candidate, paths))

    def read_context_window(self, record: dict[str, Any]) -> int | None:
        return _CONTEXT_WINDOW_TOKENS if str(record.get("model")).startswith("gemini-") else None


def _read_draft(capture: Capture, lines: list[str], first_row: int) -> str | None:
    """Return the text of the input field that starts at `first_row`, or None if it is empty."""
    rows_downward = range(capture.cursor_y + 1, len(lines))
    end_row = next((row for row in rows_downward if lines[row][:_TEXT_COLUMN].strip()), len(lines))
    has_row_before_footer = capture.cursor_y + 1 < end_row < len(lines)
    if has_row_before_footer and lines[end_row].startswith(_VIM_FOOTER_PREFIXES):
        end_row -= 1  # exclude the footer's row of labels, which is blank above the vim mode
    text = "\n".join(line[_TEXT_COLUMN:] for line in lines[first_row:end_row])
    is_cursor_at_start = capture.cursor_x == _TEXT_COLUMN and capture.cursor_y == first_row
    if is_cursor_at_start and text.startswith("  ") and " ".join(text.split()) in _INPUT_HINTS:
        return None
    return text


def _is_user_hook_running(status_lines: list[str]) -> bool:
    match = _RUNNING_HOOKS.search("\n".join(status_lines))
    return match is not None and not _TEAMLOG_HOOK_NAMES.issuperset(match[1].split(", "))


def _read_dialog(lines: list[str], is_action_required: bool) -> Screen:
    """Classify the frame that ends the screen. A tool's output can be drawn at the same time."""
    if is_action_required:
        permission_screen = screens.read_framed_permission(
            lines, tool_pattern=_PERMISSION_TOOL, allow_once_pattern="Allow once"
        )
        if permission_screen:
            return permission_screen

    text = "\n".join(screens.read_last_frame(lines))
    error_match = _API_ERROR.match(text)
    stop_match = _STOP_OPTION.search(text)
    if error_match and stop_match:
        api_error = ApiErrorDialog(
            text=text.partition("\n")[0],
            kind="rate_limit" if error_match[1] else "transient",
            reset_time=parse_reset_time(text, datetime.now().astimezone()),
            key=stop_match[1],
        )
        return Screen(kind="dialog", api_error=api_error)

    trust_match = _TRUST_DIALOG.search(text)
    selected_options = _SELECTED_OPTION.findall(text)
    if not trust_match or len(selected_options) != 1:
        return Screen(kind="dialog" if is_action_required or selected_options else "unknown")
    question = TrustDialog(
        directory="".join(trust_match[1].split()),
        selected=selected_options[0],
        key="Enter" if selected_options[0].startswith("Trust folder") else "Up",
    )
    return Screen(kind="dialog", trust_dialog=question)


def parse_reset_time(dialog: str, now: datetime) -> int | None:
    """Return the Unix time at which the usage limit in `dialog` resets, or None if it is unknown.

    The dialog gives a minute and no date, so the result is the end of the next such minute.
    """
    match = _RESET_TIME.search(dialog)
    if not match:
        return None
    hour_text, minute_text, meridiem, zone_name = match.groups()
    if offset_match := _UTC_OFFSET.fullmatch(zone_name):
        offset = timedelta(hours=int(offset_match[2] or 0), minutes=int(offset_match[3] or 0))
        now = now.astimezone(timezone(-offset if offset_match[1] == "-" else offset))
    elif zone_name != now.tzname():
        return None
    hour = int(hour_text) % 12
    if meridiem == "PM":
        hour += 12
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    reset_time = midnight + timedelta(hours=hour, minutes=int(minute_text) + 1)
    if reset_time < now - timedelta(minutes=1):
        reset_time += timedelta(days=1)
    return int(reset_time.timestamp())


def _get_user_home(request: LaunchRequest) -> str:
    """Return the directory that contains the user's `.gemini`."""
    environment = request.environment
    inherited_home = (
        environment.get(_USER_HOME_VARIABLE)
        or environment.get("GEMINI_CLI_HOME")
        or environment["HOME"]
    )
    return request.profile.get(launch_config.ACCOUNT_VARIABLES.home_variable) or inherited_home


def _build_environment(request: LaunchRequest, user_home: str) -> dict[str, str]:
    variables = launch_config.build_account_environment(request)
    variables[_USER_HOME_VARIABLE] = user_home
    variables["GEMINI_CLI_HOME"] = f"{request.launch_directory}/home"
    variables[_TRUSTED_DIRECTORIES_VARIABLE] = request.environment.get(
        _TRUSTED_DIRECTORIES_VARIABLE, f"{user_home}/.gemini/trustedFolders.json"
    )
    if request.is_trusted:
        variables["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    return variables


def _build_options(request: LaunchRequest, user_home: str) -> list[str]:
    agent = request.agent
    options = _build_session_options(request, user_home)
    if agent.model:
        options.append(f"--model={agent.model}")
    if agent.skip_permissions:
        options.append("--approval-mode=yolo")
    elif agent.asks_permission:
        options.append("--approval-mode=default")
    if agent.tools is not None and "provider_builtin" not in agent.tools:
        options.append(f"--allowed-mcp-server-names={SERVER_NAME}")
    return options


def _build_session_options(request: LaunchRequest, user_home: str) -> list[str]:
    if request.fork_source:
        return [f"--session-file={request.fork_source.transcript}"]
    if not request.session_id:
        return []
    if not request.is_resume:
        return [f"--session-id={request.session_id}"]
    transcript_pattern = f"*/chats/session-*-{request.session_id[:8]}.jsonl"
    transcript_paths = Path(user_home, ".gemini/tmp").glob(transcript_pattern)
    # Gemini exits if it is told to resume a session that has no prompt, or only a failed one.
    if any(_contains_prompt(path) for path in transcript_paths):
        return [f"--resume={request.session_id}"]
    return []


def _contains_prompt(transcript_path: Path) -> bool:
    """Return whether the transcript contains a prompt that no `$rewindTo` record has removed."""
    is_prompt_by_id: dict[str, bool] = {}
    for line in transcript_path.read_bytes().splitlines():
        with suppress(*RECORD_PARSE_ERRORS):
            record = json.loads(line)
            if "id" in record:
                is_prompt_by_id[record["id"]] = parse_prompt(record) is not None
            while record.get("$rewindTo") in is_prompt_by_id:
                is_prompt_by_id.popitem()
    return any(is_prompt_by_id.values())
