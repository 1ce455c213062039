"""Selects a workspace's store: the one that TEAMLOG_STORE names when its log is created."""

import os
from contextlib import closing

from teamlog.domain.errors import StateError, ValidationError
from teamlog.infra.postgres_url import PostgresUrl, is_same_store
from teamlog.infra.workspace import (
    STORE_VARIABLE,
    Workspace,
    find_or_create_workspace,
    find_workspace,
    list_workspaces,
)

_PARAMETER_BY_VARIABLE = {
    "PGSSLMODE": "sslmode",
    "PGSSLROOTCERT": "sslrootcert",
    "PGSSLCERT": "sslcert",
    "PGSSLKEY": "sslkey",
    "PGSSLCRL": "sslcrl",
    "PGSSLCRLDIR": "sslcrldir",
    "PGSSLMINPROTOCOLVERSION": "ssl_min_protocol_version",
    "PGCHANNELBINDING": "channel_binding",
    "PGGSSENCMODE": "gssencmode",
    "PGREQUIREAUTH": "require_auth",
    "PGREQUIREPEER": "requirepeer",
    "PGPASSFILE": "passfile",
    "PGCONNECT_TIMEOUT": "connect_timeout",
}


def parse_store_setting(setting: str) -> PostgresUrl | None:
    """Parse a value of TEAMLOG_STORE. Return None for `sqlite`.

    libpq's environment variables are copied into the URL, because a coordinator inherits none.
    """
    if setting == "sqlite":
        return None
    address = PostgresUrl(setting)
    if password := os.environ.get("PGPASSWORD"):
        address.passwords.setdefault("password", password)
    for variable, parameter in _PARAMETER_BY_VARIABLE.items():
        if value := os.environ.get(variable):
            address.set_default(parameter, value)
    return address


def apply_store_setting(workspace: Workspace, setting: str) -> None:
    """Make `workspace` use the store that `setting`, a value of TEAMLOG_STORE, names.

    Raises `StateError` if the workspace already has a log in another store.
    """
    requested = parse_store_setting(setting)
    current_url = workspace.store_url
    current = PostgresUrl(current_url) if current_url else None
    has_log = current is not None or os.path.exists(workspace.log_path)
    if has_log and not is_same_store(requested, current):
        raise StateError(
            reason="other_store",
            message=(
                f"{STORE_VARIABLE} names {requested or 'sqlite'}, "
                f"but the log is {workspace.log_display_name}."
            ),
            action=f"Unset {STORE_VARIABLE}; or, to move the log there: teamlog move-log",
        )
    if not requested:
        return
    if current:
        requested.passwords = current.passwords | requested.passwords
    if requested.url != current_url:
        from teamlog.infra.log.store import EventLog

        require_unshared_store(workspace, requested)
        EventLog(requested.url, writable=True).close()  # so that a mistyped URL is not saved
        workspace.set_store_url(requested.url)


def require_unshared_store(workspace: Workspace, address: PostgresUrl) -> None:
    """Raise `StateError` if another workspace on this host keeps its log at `address`.

    A TEAMLOG_STORE that was exported for one workspace is easily left set in the next.
    """
    for other in list_workspaces():
        if other.key == workspace.key or not other.store_url:
            continue
        if is_same_store(PostgresUrl(other.store_url), address):
            raise StateError(
                reason="store_taken",
                message=f"{address} holds the log of {other.read_identity()[0]}.",
                action="Give this workspace its own: add ?schema=NAME",
            )


def find_workspace_to_join(directory: str) -> Workspace:
    """Return the workspace of `directory`, for a host that joins an existing team.

    The directory is bound to a store only after that store is known to hold a team.
    """
    from teamlog.infra.log.store import EventLog

    action = f"Set {STORE_VARIABLE} as on the team's first host."
    if address := parse_store_setting(os.environ.get(STORE_VARIABLE) or "sqlite"):
        with closing(EventLog(address.url, writable=False)) as log:
            if not log.list_team_ids():
                raise ValidationError(
                    reason="no_team", message=f"{address} holds no team.", action=action
                )
    workspace = find_or_create_workspace(directory) if address else find_workspace(directory)
    if not workspace:
        raise ValidationError(
            reason="no_store",
            message=f"{STORE_VARIABLE} names no database, and this directory has no workspace.",
            action=action,
        )
    return workspace
