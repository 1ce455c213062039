"""The provider of any other terminal agent, whose screen is the only delivery evidence.

The agent is idle if the cursor's row starts with its prompt, and busy otherwise.
"""

import os
import re
import shutil
import sys
from collections.abc import Set
from dataclasses import replace
from typing import Any

from teamlog.domain.delivery import rendering
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.observations import Screen
from teamlog.domain.records import Frozen
from teamlog.infra.providers import screens
from teamlog.infra.providers.base import LaunchRequest, LaunchSpec, Provider
from teamlog.infra.tmux.panes import Capture

SESSION_ID_PLACEHOLDER = "{session_id}"

_SYSTEM_PROMPT_PLACEHOLDER = "{charter_file}"
_MAX_LINE_BYTES = 1000 if sys.platform == "darwin" else 4000  # a terminal drops the rest of a line
_BUSY_SEARCH_ROWS = 6  # the number of rows above the cursor that `busy_pattern` applies to


class TerminalConfig(Frozen):
    """The fields of a role file that describe its program."""

    command: list[str]
    ready_pattern: str = r"[│┃|]? ?\S{0,20}[>›❯] "
    busy_pattern: str | None = None
    multiline: bool = False  # the program reads a bracketed paste as one input


class CommandProvider(Provider):
    """Runs the program that a role file names in `command`."""

    program_name = "command"
    install_hint = "Install it, or correct `command` in the role file."
    unsupported_role_fields = ("model", "effort", "allow")
    supports_rules = False

    def __init__(self, terminal_config: dict[str, Any] | None = None) -> None:
        config_fields: dict[str, Any] = terminal_config or {"command": []}
        self._config = TerminalConfig(**config_fields)

    def matches_command_line(self, argv: list[str]) -> bool:
        return False

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        program, *argument_templates = TerminalConfig(**(request.agent.terminal or {})).command
        is_path = "/" in program
        requested_path = os.path.join(request.working_directory, program) if is_path else program
        executable_path = shutil.which(requested_path, path=request.environment.get("PATH"))
        # A worktree is created only after this call, so a program in it does not exist yet.
        may_be_in_worktree = is_path and request.agent.worktree
        if not executable_path and not may_be_in_worktree:
            raise ValidationError(
                reason="provider_missing",
                message=f"`{program}` is not a program.",
                action=self.install_hint,
            )

        system_prompt_path = f"{request.launch_directory}/charter.md"
        session_id = str(request.session_id)
        argv = [executable_path or requested_path]
        for template in argument_templates:
            argument = template.replace(SESSION_ID_PLACEHOLDER, session_id)
            argv.append(argument.replace(_SYSTEM_PROMPT_PLACEHOLDER, system_prompt_path))
        uses_session_id = any(SESSION_ID_PLACEHOLDER in template for template in argument_templates)
        return LaunchSpec(
            argv=argv,
            files={"charter.md": request.system_prompt},
            session_id=session_id if uses_session_id else None,
            environment={**request.profile, "TEAMLOG_CHARTER_FILE": system_prompt_path},
        )

    def describe_unenforceable_tools(self, tools: list[str], denied_tools: Set[str]) -> str | None:
        if self.list_unenforced_tools(tools):
            return "tools cannot be withheld from a `command`; use that program's own options"
        return None

    def read_screen(self, capture: Capture) -> Screen:
        lines = screens.read_plain_lines(capture)
        cursor_line = lines[capture.cursor_y].ljust(capture.cursor_x)
        prompt_match = re.match(self._config.ready_pattern, cursor_line)
        if not prompt_match:
            return Screen(kind="output", busy=True)

        is_busy = False
        if self._config.busy_pattern:
            first_row = max(0, capture.cursor_y - _BUSY_SEARCH_ROWS)
            is_busy = bool(re.search(self._config.busy_pattern, "\n".join(lines[first_row:])))
        draft = cursor_line[prompt_match.end() :].rstrip(" │┃")
        is_empty = not draft and capture.cursor_x == prompt_match.end()
        return Screen(kind="box", busy=is_busy, draft=None if is_empty else draft)

    def is_paste_placeholder(self, draft: str, text: str) -> bool:
        return False

    def render_message(self, message: MessageAccepted, note: str | None, batch_size: int) -> str:
        """Return a single line unless `multiline` is set: each line would be a separate input."""
        if self._config.multiline:
            return rendering.render_message(message, note)
        line = _render_single_line(message, note)
        if len(line.encode()) <= _MAX_LINE_BYTES:
            return line
        inbox_command = f"teamlog inbox {message.recipient} --message={message.message_id}"
        prefix = message.content.encode()[: _MAX_LINE_BYTES // 8].decode(errors="ignore")
        return _render_single_line(
            replace(message, content=prefix),
            note=f"That is its start. For all, run: {inbox_command}",
        )


def _render_single_line(message: MessageAccepted, note: str | None) -> str:
    return rendering.render_message(message, note).replace("\n", " ↵ ")


def get_output_after_message(scrollback: list[str], message_id: str) -> str | None:
    """Return the text after the last token of `message_id` in `scrollback`, or None if absent."""
    # The program may wrap the line itself, so whitespace can occur anywhere in the token.
    token_pattern = r"\s*".join(
        re.escape(character) for character in rendering.format_token(message_id)
    )
    text = "\n".join(line.rstrip() for line in scrollback)
    *earlier_parts, output = re.split(token_pattern, text)
    return output if earlier_parts else None
