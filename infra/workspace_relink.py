"""Changes which workspace, and so which log, a directory is linked to."""

import os

from teamlog.domain.errors import ValidationError
from teamlog.infra.workspace import (
    Workspace,
    create_link,
    create_no_team_error,
    create_workspace,
    find_unverified_workspace,
    get_link_path,
)


def get_relinkable_workspace(directory: str) -> Workspace:
    """Return the workspace that `directory` had before it was moved or replaced."""
    if not os.path.isdir(directory):
        raise ValidationError(
            reason="no_workspace",
            message=f"{directory} is not a directory.",
            action="Check --workspace.",
        )
    workspace = find_unverified_workspace(directory)
    if not workspace:
        raise create_no_team_error()
    return workspace


def relink_directory(directory: str, previous_workspace: Workspace, fresh: bool) -> Workspace:
    """Link a moved or replaced `directory` to `previous_workspace`, or if `fresh` to a new one.

    The operator's trust in the previous directory is not carried over.
    """
    previous_path, _ = previous_workspace.read_identity()
    previous_link_path = get_link_path(previous_path)
    if os.path.islink(previous_link_path):
        os.unlink(previous_link_path)
    if fresh:
        return create_workspace(directory)
    previous_workspace.bind_directory(directory)
    create_link(directory, previous_workspace)
    return previous_workspace


def replace_workspace(directory: str, new_workspace: Workspace) -> None:
    """Link `directory` to `new_workspace`. The previous workspace stays on disk."""
    os.unlink(get_link_path(directory))
    new_workspace.bind_directory(directory)
    new_workspace.mark_as_root()
    create_link(directory, new_workspace)
