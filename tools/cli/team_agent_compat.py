"""The team-agent commands that teamlog has renamed or does not support."""

import click

from teamlog.domain.errors import ValidationError
from teamlog.tools.cli.context import Context, define_command

ALIASES = {
    "stop": "shutdown",
    "restart-agent": "reset-agent",
    "clone-agent": "fork-agent",
    "leaders": "teams",
}

_VALIDATION_HINT = "teamlog doctor checks the team's files, and quick-start reads them as they are."
UNSUPPORTED_COMMAND_HINTS = {
    "allow-peer-talk": "Set worker_to_worker in TEAM.md, and run: teamlog quick-start",
    "attach-app-server-leader": "teamlog codex, or in a running Codex: !teamlog claim-leader",
    "compile": _VALIDATION_HINT,
    "coordinator": "It starts by itself. teamlog status shows it.",
    "e2e": "teamlog demo",
    "install-skill": "teamlog PROVIDER, such as teamlog claude, starts a leader that needs none.",
    "preflight": _VALIDATION_HINT,
    "profile": "Write NAME=value lines to .team/current/profiles/NAME.env; name it in `profile`.",
    "repair-state": "teamlog verify, then teamlog rebuild",
    "results": "teamlog collect, or for all that were ever answered: teamlog routes --all",
    "sessions": "teamlog status --json has each agent's session_id and transcript.",
    "settle": "teamlog wait",
    "validate": _VALIDATION_HINT,
    "validate-result": "The report_result tool checks each envelope as it comes.",
    "wait-ready": "teamlog quick-start returns once the agents are ready.",
    "watch": "teamlog events --follow",
}


def create_unsupported_command(name: str) -> click.Command:
    """Return a command that accepts any arguments, and fails with the hint for `name`."""
    hint = UNSUPPORTED_COMMAND_HINTS[name]

    @define_command(name, help=hint, context_settings={"ignore_unknown_options": True})
    @click.argument("arguments", nargs=-1, expose_value=False)
    def reject_command(context: Context) -> None:
        raise ValidationError(
            reason="unsupported_verb", message=f"teamlog has no `{name}` command.", action=hint
        )

    return reject_command
