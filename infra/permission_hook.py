"""Claude Code's permission hook. It prints a decision only if the operator made one."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import orjson

from teamlog.domain import limits, text
from teamlog.domain.approvals import rules
from teamlog.domain.approvals.masking import mask_secrets
from teamlog.domain.errors import TeamlogError
from teamlog.infra import client
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.domain.json_types import JsonObject
    from teamlog.projections.replies.approvals import AskPermissionReply

_QUESTION_TOOLS = ("AskUserQuestion",)  # their dialogs take an answer, not a permission decision


def _format_tool_input(tool_input: JsonObject) -> str:
    """Return one line for each argument in `tool_input`, with `command` first."""
    formatted_values = {
        name: value if isinstance(value, str) else orjson.dumps(value).decode()
        for name, value in tool_input.items()
    }
    lines = []
    if "command" in formatted_values:
        lines.append(f"$ {formatted_values.pop('command')}")
    lines += [f"{name}: {value}" for name, value in formatted_values.items()]
    return "\n".join(lines)


def _suggest_rule(hook_input: JsonObject) -> str | None:
    """Return the narrowest rule that covers the tool call. A command with a secret has none."""
    tool_input = hook_input["tool_input"]
    if hook_input["tool_name"] == "Bash":
        return rules.convert_command_to_rule(mask_secrets(tool_input["command"], os.environ))
    if hook_input["tool_name"] in ("Edit", "Write"):
        is_inside = tool_input["file_path"].startswith(f"{hook_input['cwd']}/")
        return rules.EDIT_RULE if is_inside else None
    return None


def main(directory: str, token: str, wait_s: str) -> None:
    """Submit the request on stdin to workspace `directory`, and wait `wait_s` for a decision."""
    hook_input = orjson.loads(sys.stdin.buffer.read())
    if hook_input["tool_name"] in _QUESTION_TOOLS:
        return
    os.environ["TEAMLOG_TOKEN"] = token
    masked_input = mask_secrets(_format_tool_input(hook_input["tool_input"]), os.environ)
    arguments = {
        "tool": hook_input["tool_name"],
        "detail": text.truncate_text(masked_input, limits.MAX_APPROVAL_DETAIL_CHARACTERS - 100),
        "timeout_s": float(wait_s),
        "rule": _suggest_rule(hook_input),
    }
    with suppress(TeamlogError):
        reply: AskPermissionReply = client.send_command(
            Workspace(directory),
            team_id=None,
            command_name="ask-permission",
            arguments=arguments,
            wait_s=float(wait_s),
        )
        if "decision" in reply:
            decision: JsonObject = dict(reply["decision"])
            if decision["behavior"] == "allow":
                # Without it, a dialog that gathers input, such as ExitPlanMode's, stays open.
                decision["updatedInput"] = hook_input["tool_input"]
            output = {"hookEventName": "PermissionRequest", "decision": decision}
            sys.stdout.buffer.write(orjson.dumps({"hookSpecificOutput": output}))


if __name__ == "__main__":
    main(*sys.argv[1:])
