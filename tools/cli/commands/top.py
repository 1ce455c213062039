"""The command that opens the dashboard."""

import gc
import sys

from teamlog.domain.errors import ValidationError
from teamlog.tools.cli.context import Context, define_command


@define_command("top")
def open_dashboard(context: Context) -> None:
    """Open a live dashboard of agents, routes and pending requests."""
    if context.as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ValidationError(
            reason="no_terminal",
            message="The dashboard requires a terminal, and does not support --json.",
            action="teamlog status, or teamlog events --follow",
        )
    from teamlog.tools.top.app import DashboardApp
    from teamlog.tools.top.data_source import DataSource

    app = DashboardApp(DataSource(context.workspace, context.team_id))
    gc.freeze()  # otherwise a collection would traverse every imported object and delay an event
    app.run()
    sys.exit(app.return_code)
