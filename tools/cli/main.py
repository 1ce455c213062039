"""The entry point of the `teamlog` command."""

import gc
import io
import sys
from importlib import import_module

import click

from teamlog.infra.provider_names import LEADER_PROVIDER_NAMES
from teamlog.infra.version import VERSION
from teamlog.tools.formatting.terminal import print_json

# Only the module that defines the requested command is imported.
_COMMAND_NAMES_BY_MODULE = {
    "teams": ("demo", "init", "quick-start", "restart", "shutdown", "relink"),
    "leadership": (
        *LEADER_PROVIDER_NAMES,
        "claim-leader",
        "takeover",
        "attach-leader",
        "identity",
    ),
    "agents": (
        "add-agent",
        "fork-agent",
        "start-agent",
        "stop-agent",
        "reset-agent",
        "remove-agent",
        "handoff",
        "interrupt",
    ),
    "messages": ("send", "inbox", "release"),
    "routes": (
        "routes",
        "wait",
        "collect",
        "cancel",
        "answer",
        "stuck-list",
        "stuck-cancel",
        "acknowledge-idle",
    ),
    "jobs": ("job",),
    "plans": ("plan",),
    "merges": ("diff", "merge", "merges", "worktrees"),
    "schedules": ("schedule",),
    "notes": ("note",),
    "approvals": ("approvals", "approve", "deny"),
    "hosts": ("join", "hosts"),
    "chat": ("chat",),
    "top": ("top",),
    "summary": ("summary",),
    "usage": ("usage", "budget"),
    "status": ("status", "teams", "peek", "attach", "doctor", "mcp-server"),
    "history": ("events", "replay", "why", "diagnose"),
    "log": ("append", "verify", "rebuild", "export", "import", "purge", "move-log"),
}


class _LazyGroup(click.Group):
    """A group that imports a command's module when the command is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMAND_NAMES_BY_MODULE.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module_name, command_names in _COMMAND_NAMES_BY_MODULE.items():
            if cmd_name in command_names:
                self._load_commands(module_name)
                return self.commands.get(cmd_name)

        from teamlog.tools.cli import team_agent_compat

        if cmd_name in team_agent_compat.UNSUPPORTED_COMMAND_HINTS:
            return team_agent_compat.create_unsupported_command(cmd_name)
        if cmd_name in team_agent_compat.ALIASES:
            return self.get_command(ctx, team_agent_compat.ALIASES[cmd_name])
        for module_name in _COMMAND_NAMES_BY_MODULE:  # so that click can suggest a similar name
            self._load_commands(module_name)
        return self.commands.get(cmd_name)

    def _load_commands(self, module_name: str) -> None:
        module = import_module(f"{__package__}.commands.{module_name}")
        for value in (*vars(module).values(), *getattr(module, "LAUNCH_COMMANDS", ())):
            if isinstance(value, click.Command):
                self.add_command(value)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION)
def teamlog() -> None:
    """Run a team of coding agents in tmux, on one event log."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale can encode every message
    try:
        sys.exit(teamlog(prog_name="teamlog", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        if "--json" in sys.argv:
            print_json(
                {
                    "ok": False,
                    "reason": "usage",
                    "error": error.format_message(),
                    "action": "teamlog --help",
                }
            )
        error.show()
        sys.exit(error.exit_code)
    finally:
        gc.freeze()  # garbage collection at exit would take 10% of a command's run time
