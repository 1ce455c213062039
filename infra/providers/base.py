"""The `Provider` interface, which adapts an agent CLI to teamlog, and its input and output."""

import os
import re
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from teamlog.domain.delivery import rendering
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.observations import PermissionDialog, Screen
from teamlog.domain.state.agents import LEADER, Session
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.providers.accounts import AccountVariables
from teamlog.infra.providers.tool_names import RESTRICTABLE_TOOLS, Toolkit
from teamlog.infra.providers.transcript_events import RecordParser
from teamlog.infra.relay import HOOK_TOOL, SERVER_NAME
from teamlog.infra.tmux.keys import DEFAULT_KEYMAP, Keymap
from teamlog.infra.tmux.panes import Capture

# While this file exists in a launch directory, the CLI is not ready for a prompt.
STARTUP_MARKER_FILE = "starting"
MAX_TOOL_WAIT_S = 86400  # the longest duration of a call to one of teamlog's MCP tools

_VERSION_TIMEOUT_S = 60  # Copilot unpacks itself on its first run, and Gemini loads slowly
_INTERPRETER_NAME = re.compile(r"node|bun|deno|python\d*|(ba|da|z)?sh")


@dataclass(frozen=True)
class LaunchRequest:
    """The inputs of one launch. A launch never modifies the user's own configuration."""

    agent: AgentDefined
    system_prompt: str
    working_directory: str
    is_trusted: bool  # the operator has trusted the working directory
    environment: dict[str, str]
    launch_directory: str  # holds the files that are private to this launch
    relay_command: list[str]  # its last two items are the workspace directory and the token
    session_id: str | None  # the session to resume, or the id to use if the CLI accepts one
    is_resume: bool
    arguments: tuple[str, ...] = ()  # the operator's own CLI arguments, for a leader
    fork_source: Session | None = None  # the session that the new one starts as a copy of
    profile: dict[str, str] = field(default_factory=dict)  # see `profiles.Profile.settings`

    @property
    def mcp_server_config(self) -> dict[str, Any]:
        """teamlog's MCP server, in the format that the settings of every CLI share."""
        return {"command": self.relay_command[0], "args": self.relay_command[1:]}

    @property
    def is_leader(self) -> bool:
        return self.agent.agent_id == LEADER

    @property
    def profile_key(self) -> str | None:
        """The profile's credential: its `AUTH_TOKEN`, or else its `API_KEY`."""
        return self.profile.get("AUTH_TOKEN") or self.profile.get("API_KEY")

    def build_profile_variables(
        self, variable_names: dict[str, str], account: AccountVariables
    ) -> dict[str, str]:
        """Return the profile as a CLI's environment variables.

        `variable_names` maps each profile setting to the CLI's variable. If the profile has its own
        account, the other variables of `account` are set to the empty string. An empty variable
        counts as unset, and no `.env` or settings file can set it again.
        """
        variables: dict[str, str] = {}
        if account.has_account(self.profile):
            variables = dict.fromkeys(account.names, "")
        for name, value in self.profile.items():
            if account.includes_variable(name):
                variables[name] = value
        for setting_name, variable_name in variable_names.items():
            if setting_name in self.profile:
                variables[variable_name] = self.profile[setting_name]
        return variables


@dataclass(frozen=True)
class LaunchSpec:
    """The command line, files and environment variables that start a CLI."""

    argv: list[str]
    # The content of each file, by path relative to the launch directory.
    files: dict[str, str] = field(default_factory=dict)
    # These two are set only if they are known before the first hook runs.
    session_id: str | None = None
    transcript_path: str | None = None
    environment: dict[str, str] = field(default_factory=dict)  # added to that of the request
    # The target of each symlink, by path relative to the launch directory.
    links: dict[str, str] = field(default_factory=dict)

    def write_files(self, directory: str) -> None:
        """Create `directory`, with `files` and `links` in it."""
        os.makedirs(directory)
        for name in (*self.files, *self.links):
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            Path(directory, name).write_text(text, encoding="utf-8")
        for name, target in self.links.items():
            Path(directory, name).symlink_to(target)


class TokenUsage(NamedTuple):
    """The token counts of one response."""

    response_id: str
    input: int  # excludes the tokens that were read from the cache
    cached: int
    output: int  # includes reasoning tokens
    cache_written: int = 0  # the part of `input` that was written to the cache
    model: str | None = None
    # The response is a subagent's or an internal request's, outside the conversation's context.
    is_outside_context: bool = False

    @property
    def total_tokens(self) -> int:
        return self.input + self.cached + self.output


class Provider(ABC):
    """Launches one agent CLI, and interprets its screen and its transcript."""

    program_name: str
    install_hint: str  # the `action` of the error for a missing or outdated CLI
    minimum_version = "0.0.0"
    tested_versions: tuple[str, ...] = ()
    account_variables = AccountVariables()
    # A regular expression for the environment variables that tie a process to one session of this
    # CLI. A launch removes them from the caller's environment.
    session_variable_pattern = ""
    toolkit: Toolkit | None = None  # the CLI's own tool names, which a role file may use
    unsupported_role_fields: tuple[str, ...] = ()  # these have no effect with this CLI
    record_parser_class: type[RecordParser] = RecordParser
    supports_fork = False
    session_arguments: tuple[str, ...] = ()  # its arguments that select a conversation
    supports_rules = True  # it can enforce `deny`
    launch_retry_count = 0  # how many times to relaunch it if it exits before it is ready
    # It reports the new session id right after a clear, and not only with the next prompt.
    reports_session_after_clear = True
    submit_pause_s = 0.0  # an Enter that follows a paste sooner than this is lost
    # The pattern of a file mention, and its escape.
    mention_escape = rendering.WORD_START_MENTION_ESCAPE
    max_paste_bytes: int | None = None  # set if the CLI's limit is below that of a rendered message
    queue_record_marker = b""  # occurs only in a transcript record of a prompt that is queued
    # If False, the end hook followed by an idle screen substitutes for the transcript record.
    records_turn_end = True
    # A prompt can be added to a running turn, with keys that cannot answer a dialog.
    accepts_mid_turn_prompts = False

    def locate_executable(self, search_path: str | None) -> str:
        """Return the path of the CLI's executable. A search path of None means `$PATH`.

        Raise `ValidationError` if it is not found.
        """
        if executable_path := shutil.which(self.program_name, path=search_path):
            return executable_path
        raise ValidationError(
            reason="provider_missing",
            message=f"`{self.program_name}` is not on the PATH.",
            action=self.install_hint,
        )

    def check_policy(self) -> None:
        """Raise `AuthorizationError` if an administrator's policy excludes the CLI from teams."""
        return

    def find_endpoint(self, environment: dict[str, str]) -> str | None:
        """Return the name of the caller's setting that replaces the vendor's endpoint, if any."""
        for name, common_name in self.account_variables.aliases.items():
            if common_name == "BASE_URL" and environment.get(name):
                return name
        return None

    def read_version(self, search_path: str | None) -> str | None:
        """Return the version that the CLI on the search path reports, or None if it fails to."""
        argv = [self.locate_executable(search_path), "--version"]
        try:
            output = subprocess.check_output(
                argv,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_VERSION_TIMEOUT_S,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        match = re.search(rb"\d+\.\d+\.\d+(-[\w.]*\w)?", output)
        return match[0].decode() if match else None

    def matches_command_line(self, argv: list[str]) -> bool:
        """Return whether `argv` runs this CLI, directly or through an interpreter."""
        names = [os.path.basename(argument).partition(".")[0] for argument in argv[:2]]
        if names and _INTERPRETER_NAME.fullmatch(names[0]):
            return self.program_name in names
        return self.program_name in names[:1]

    def find_session(self, process: psutil.Process) -> tuple[str, str] | None:
        """Return the session id and transcript path of `process`, if the CLI publishes them."""
        return None

    def locate_transcript(self, path: str) -> str:
        """Return the current path of the transcript that was at `path`."""
        return path

    def can_resume_in(self, directory: str, transcript_path: str) -> bool:
        """Return whether the CLI finds the session at `transcript_path` from `directory`."""
        return True

    def read_rejection_reason(self, capture: Capture) -> str | None:
        """Return why a hook rejected the latest prompt, for a CLI that shows it only on screen."""
        return None

    def get_keymap(self, capture: Capture, pid: int) -> Keymap:
        """Return the keys for the CLI process `pid`, whose screen is `capture`.

        The defaults apply if its keybindings file is missing or invalid, as they do in the CLI.
        """
        try:
            return self._read_keymap(capture, psutil.Process(pid))
        except (psutil.Error, OSError, ValueError, LookupError, TypeError, AttributeError):
            return DEFAULT_KEYMAP

    def _read_keymap(self, capture: Capture, process: psutil.Process) -> Keymap:
        return DEFAULT_KEYMAP

    @abstractmethod
    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        """Return the command line, files and environment variables of a launch."""

    @abstractmethod
    def read_screen(self, capture: Capture) -> Screen:
        """Classify `capture` as an input field, a dialog, output or unknown."""

    @abstractmethod
    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        """Return whether `draft` is the collapsed form in which the CLI shows the pasted `text`."""

    def read_usage(self, record: dict[str, Any]) -> TokenUsage | None:
        """Return the token counts in the transcript record `record`, if it has any."""
        return None

    def read_context_window(self, record: dict[str, Any]) -> int | None:
        """Return the size of the context window in tokens, if `record` states it."""
        return None

    def list_subagent_transcripts(
        self, transcript_path: str, is_candidate: Callable[[str], bool]
    ) -> list[str]:
        """Return those transcript paths of a session's subagents that pass `is_candidate`."""
        return []

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        """Return the tool categories that an agent can still use if it is limited to `tools`."""
        return [tool for tool in RESTRICTABLE_TOOLS if tool not in tools]

    def describe_unenforceable_tools(self, tools: list[str], denied_tools: Set[str]) -> str | None:
        """Return why the CLI cannot be limited to `tools`, or None if it can.

        `denied_tools` are those that the role file forbids by name.
        """
        return None

    def describe_inexpressible_rule(
        self, rule: str, agent: AgentDefined, environment: dict[str, str]
    ) -> str | None:
        """Return why the CLI of `agent` cannot take `rule` as an item of `allow`, or None."""
        return None

    def suggest_rule(self, dialog: PermissionDialog) -> str | None:
        """Return the narrowest rule of this CLI that covers `dialog.detail`, if there is one."""
        return None

    def render_message(self, message: MessageAccepted, note: str | None, batch_size: int) -> str:
        """Return the text to paste for `message`, truncated to its share of `max_paste_bytes`.

        `batch_size` is the number of messages in the same paste.
        """
        if not self.max_paste_bytes:
            return rendering.render_message(message, note, mention_escape=self.mention_escape)
        max_bytes = self.max_paste_bytes // batch_size
        max_characters = max_bytes
        while True:
            text = rendering.render_message(
                message, note, max_characters=max_characters, mention_escape=self.mention_escape
            )
            if len(text.encode()) <= max_bytes or not max_characters:
                return text
            max_characters = max_characters * 9 // 10

    def is_text_in_input_field(self, screen: Screen, text: str) -> bool:
        """Return whether the visible part of the input field holds `text` and nothing else."""
        # Line wrapping adds and hides whitespace, so only the other characters are compared.
        draft_parts = (screen.draft or "").split()
        actual = "".join(draft_parts)
        expected = "".join(text.split())
        if screen.is_draft_clipped:
            return bool(rendering.extract_message_ids(actual)) and expected.endswith(actual)
        if actual == expected:
            return True
        return self.is_paste_placeholder(draft=" ".join(draft_parts), text=text)


def build_mcp_hook(event: str, **cli_field_names: str) -> dict[str, Any]:
    """Return the settings of a hook that reports `event` by calling the relay's hook tool.

    `cli_field_names` maps each additional argument of that tool to the CLI's field for its value.
    """
    field_names = {"session_id": "session_id", "transcript": "transcript_path", **cli_field_names}
    arguments = {"event": event}
    for argument_name, field_name in field_names.items():
        arguments[argument_name] = f"${{{field_name}}}"
    return {"type": "mcp_tool", "server": SERVER_NAME, "tool": HOOK_TOOL, "input": arguments}


def format_hook_command(
    request: LaunchRequest, event: str, transcript_pattern: str | None = None
) -> str:
    """Return a shell command that reports `event`, for a CLI whose hooks cannot call MCP tools.

    See `infra.hook.main` for `transcript_pattern`.
    """
    workspace_and_token = request.relay_command[-2:]
    arguments = [*workspace_and_token, event]
    if transcript_pattern is not None:
        arguments.append(transcript_pattern)
    return shlex.join(build_isolated_python_command("teamlog.infra.hook", *arguments))
