"""The hook command for a CLI whose hooks cannot call an MCP tool. It relays one event."""

import json
import os
import sys

from teamlog.infra.relay import Relay
from teamlog.infra.workspace import Workspace


def main(directory: str, token: str, event: str, transcript_pattern: str = "") -> None:
    """Forward `event`, with the hook input on stdin, to the coordinator of workspace `directory`.

    `transcript_pattern` is for a CLI whose hook input has no transcript path. Its last `*` is
    replaced by the session id.
    """
    hook_input = json.load(sys.stdin)
    session_id = hook_input["session_id"]
    transcript_path = session_id.join(transcript_pattern.rsplit("*", 1))
    if not transcript_path:
        transcript_path = hook_input["transcript_path"]
    if not os.path.isdir(os.path.dirname(transcript_path)):
        return  # a subagent has a session id, but no transcript of its own
    hook = {
        "event": event,
        "session_id": session_id,
        "transcript": transcript_path,
        # A provisional id, until the transcript has the actual one.
        "turn": os.urandom(8).hex() if event == "prompt" else "",
        "prompt": hook_input.get("prompt", ""),
    }
    Relay(Workspace(directory), token=token, team_id="").forward_hook(hook)
