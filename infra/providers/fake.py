"""The provider of `tools.fake.agent`, whose screen and transcript imitate Claude Code's."""

import json
import os
import sys
from pathlib import Path
from typing import Literal
from uuid import uuid4

import psutil

from teamlog.domain.records import Frozen
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.providers.base import LaunchRequest, LaunchSpec
from teamlog.infra.providers.claude.provider import ClaudeProvider, build_permission_hook_command
from teamlog.infra.tmux.keys import DEFAULT_KEYMAP, Keymap
from teamlog.infra.tmux.panes import Capture

_AGENT_MODULE = "teamlog.tools.fake.agent"


class Script(Frozen):
    """The `script` of a role file. docs/fake-agent.md describes each key."""

    turn_ms: float = 0
    reply: str = ""
    tokens: int = 0
    rules: list[dict[str, object]] | None = None
    startup_dialog: Literal["trust_yes", "trust_no", "stuck_trust", "login"] | None = None
    deaf_ms: float = 0
    enter: Literal["newline_if_hasty", "drop_first", "needs_focus", "never"] | None = None
    suggestion: str = ""
    stale_spinner: bool = False
    hooks: bool = True
    lists_tools: bool = True
    transcript_lag_ms: float = 0
    late_prompt_record: bool = False
    ignores_decisions: bool = False
    stubborn_child: bool = False
    clear: Literal["ignore", "slow"] | None = None
    exit_at_start: str = ""


class Rule(Frozen):
    """An item of a script's `rules`. It applies to a prompt that contains `match`."""

    match: str
    turn_ms: float = 0
    reply: str = ""
    tokens: int = 0
    send_to: str = ""
    shell: str = ""
    calls: list[dict[str, object]] | None = None
    delay_ms: float = 0
    later_reply: str = ""
    then: (
        Literal[
            "permission",
            "question",
            "background",
            "usage_limit",
            "transient_error",
            "api_error",
            "continue",
            "reject",
            "move_transcript",
            "swallow",
            "exit",
            "hang",
            "mute",
        ]
        | None
    ) = None


class FakeProvider(ClaudeProvider):
    """Launches the scripted agent that ships with teamlog."""

    program_name = "fake"
    supports_fork = True

    def locate_executable(self, search_path: str | None) -> str:
        return sys.executable

    def check_policy(self) -> None:
        return None  # Claude Code's policy does not apply to it

    def list_unenforced_tools(self, tools: list[str]) -> list[str]:
        return []  # it has no tools of its own

    def matches_command_line(self, argv: list[str]) -> bool:
        return argv[1:5] == build_isolated_python_command(_AGENT_MODULE)[1:5]

    def find_session(self, process: psutil.Process) -> tuple[str, str] | None:
        config = json.loads(Path(process.cmdline()[-1]).read_bytes())
        return config["session_id"], config["transcript"]

    def get_keymap(self, capture: Capture, pid: int) -> Keymap:
        return DEFAULT_KEYMAP  # the user's Claude Code keybindings do not apply to it

    def build_launch_spec(self, request: LaunchRequest) -> LaunchSpec:
        session_id = request.session_id or str(uuid4())
        transcript_directory = os.path.normpath(
            f"{request.launch_directory}/../../fake-transcripts"
        )
        transcript_path = self.locate_transcript(f"{transcript_directory}/{session_id}.jsonl")
        script = json.loads(request.arguments[0]) if request.arguments else request.agent.script
        config = {
            "name": request.agent.agent_id,
            "script": script or {},
            "relay": request.relay_command,
            "permission_hook": build_permission_hook_command(request),
            "session_id": session_id,
            "transcript": transcript_path,
            "fork_of": request.fork_source.transcript if request.fork_source else None,
        }
        return LaunchSpec(
            argv=build_isolated_python_command(
                _AGENT_MODULE, f"{request.launch_directory}/fake.json"
            ),
            files={"fake.json": json.dumps(config)},
            session_id=session_id,
            transcript_path=transcript_path,
        )
