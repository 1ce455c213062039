"""A workspace's data directory, and the link that associates a workspace directory with it.

Data is stored outside the workspace directory, so `git clean` cannot delete it and a clone cannot
supply it. Every CLI command loads this module, so it imports little.
"""

import fcntl
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

from teamlog.domain.errors import AuthorizationError, StateError, TeamlogError, ValidationError

STORE_VARIABLE = "TEAMLOG_STORE"

_MAX_SOCKET_PATH_BYTES = 100  # the kernel's limit is 104 on macOS
_MAX_SCRATCH_FILE_AGE_S = 86400
_FS_IOC_GETVERSION = 0x80087601


class Workspace:
    """The files in one workspace's private data directory."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.key = os.path.basename(directory)
        self.log_path = f"{directory}/log.db"
        self.projections_path = f"{directory}/projections.db"
        self.lock_path = f"{directory}/coordinator.lock"
        self.coordinator_log_path = f"{directory}/coordinator.log"
        self.socket_path = self._get_socket_path("coordinator")

    @property
    def store_url(self) -> str | None:
        """The log's PostgreSQL URL, including the password, or None if the log is in SQLite."""
        try:
            with open(f"{self.directory}/store", "rb", buffering=0) as file:
                return file.read().decode().strip()
        except FileNotFoundError:
            return None

    def set_store_url(self, url: str | None) -> None:
        """Persist `url` as the log's location. None selects the SQLite file."""
        if url:
            self._write_atomically("store", url)
        else:
            os.unlink(f"{self.directory}/store")
            self._sync_directory()

    @property
    def log_location(self) -> str:
        """The URL or path that opens the log. It can contain a password: do not display it."""
        return self.store_url or self.log_path

    @property
    def log_display_name(self) -> str:
        """The log's URL or path, without any password."""
        url = self.store_url
        if not url:
            return self.log_path
        from teamlog.infra.postgres_url import PostgresUrl

        return str(PostgresUrl(url))

    def get_secret_variable_names(self) -> set[str]:
        """Return the names of the environment variables that would expose the log's password."""
        names = {STORE_VARIABLE} & os.environ.keys()
        if url := self.store_url:
            from teamlog.infra.postgres_url import PostgresUrl

            postgres_url = PostgresUrl(url)
            for name, value in os.environ.items():
                if postgres_url.is_password_exposed(name, value):
                    names.add(name)
        return names

    def get_tmux_socket_path(self, team_id: str) -> str:
        """Return the socket path of the team's own tmux server, whose crash affects no other."""
        return self._get_socket_path(f"t{crc32(team_id.encode()):08x}")

    def list_tmux_sockets(self) -> list[str]:
        from glob import escape, glob

        prefix = escape(self._get_socket_path("t")).removesuffix(".sock")
        return glob(prefix + "[0-9a-f]" * 8 + ".sock")

    def _get_socket_path(self, name: str) -> str:
        if len(os.fsencode(f"{self.directory}/coordinator.sock")) <= _MAX_SOCKET_PATH_BYTES:
            return f"{self.directory}/{name}.sock"
        return f"{_create_private_temporary_directory()}/{self.key}-{name}.sock"

    def get_launch_directory(self, launch_id: str) -> str:
        return f"{self.directory}/launches/{launch_id}"

    @contextmanager
    def reserve_scratch_path(self) -> Iterator[str]:
        """Yield a temporary file path. On exit, delete it and files left by killed commands."""
        scratch_directory = f"{self.directory}/scratch"
        os.makedirs(scratch_directory, exist_ok=True)
        name = os.urandom(8).hex()
        try:
            yield f"{scratch_directory}/{name}"
        finally:
            for entry in os.scandir(scratch_directory):
                with suppress(FileNotFoundError):
                    age_s = time.time() - entry.stat().st_mtime
                    if entry.name.startswith(name) or age_s > _MAX_SCRATCH_FILE_AGE_S:
                        os.unlink(entry.path)

    @contextmanager
    def try_acquire_coordinator_lock(self) -> Iterator[bool]:
        """Yield whether the coordinator lock was acquired. While it is held, none can start."""
        with open(self.lock_path, "a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True

    def get_last_screen_path(self, launch_id: str) -> str:
        return f"{self.get_launch_directory(launch_id)}/last-screen.txt"

    def get_relay_lock_path(self, launch_id: str) -> str:
        """Return the path of the file on which each relay of a worker holds a shared lock."""
        return f"{self.get_launch_directory(launch_id)}/relay.lock"

    def has_lost_relay(self, launch_id: str) -> bool:
        """Return whether a relay was started for the launch, and none is running now."""
        try:
            descriptor = os.open(self.get_relay_lock_path(launch_id), os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            os.close(descriptor)
        return True

    def get_token(self, launch_id: str) -> str:
        return f"{self.key}:{launch_id}"

    def get_agent_variables(self, launch_id: str) -> dict[str, str]:
        """Return the environment with which an agent's commands find this log and authenticate."""
        home_directory = os.path.dirname(os.path.dirname(self.directory))
        return {"TEAMLOG_TOKEN": self.get_token(launch_id), "TEAMLOG_HOME": home_directory}

    def mark_as_root(self) -> None:
        """Make subdirectories of the workspace directory resolve to this workspace too."""
        open(f"{self.directory}/founded", "a").close()

    def read_identity(self) -> tuple[str, str]:
        """Return the workspace directory's path and id, as recorded when it was linked."""
        with open(f"{self.directory}/folder", encoding="utf-8", newline="") as file:
            directory_id, _, path = file.read().partition("\n")
        return path, directory_id

    def bind_directory(self, directory: str) -> None:
        """Record the path and id of the workspace directory."""
        self._write_atomically("folder", f"{_read_directory_id(directory)}\n{directory}")

    def _write_atomically(self, name: str, text: str) -> None:
        temporary_path = f"{self.directory}/{name}.{os.getpid()}"
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, f"{self.directory}/{name}")
        self._sync_directory()

    def _sync_directory(self) -> None:
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_leader_launch_id() -> str:
    """Return a launch id containing the pid of this process, which lives as long as the leader."""
    return f"L{os.getpid()}-{os.urandom(6).hex()}"


def parse_launcher_pid(launch_id: str) -> int | None:
    """Return the launcher's pid from a leader's launch id, or None for any other launch id."""
    pid = launch_id.partition("-")[0].removeprefix("L")
    if launch_id.startswith("L") and pid.isdecimal():
        return int(pid)
    return None


def is_worker_process() -> bool:
    launch_id = os.environ.get("TEAMLOG_TOKEN", "").partition(":")[2]
    return bool(launch_id) and not parse_launcher_pid(launch_id)


def create_no_team_error() -> TeamlogError:
    return StateError(
        reason="no_team",
        message="No team has been started in this workspace.",
        action="teamlog quick-start",
    )


def resolve_workspace_directory(requested_directory: str | None) -> str:
    """Return `requested_directory`, else the nearest enclosing workspace, else the current one.

    A deleted directory is still returned if it had a team.
    """
    start = os.path.realpath(requested_directory or _get_working_directory())
    if not os.path.isdir(start) and not _find_linked_workspace(start):
        raise ValidationError(
            reason="no_workspace",
            message=f"{start} is not a directory.",
            action="Check --workspace.",
        )
    if requested_directory:
        return start
    if "/.team/worktrees/" in start:  # a worktree can contain a copy of .team
        return start.rpartition("/.team/worktrees/")[0] or "/"
    ancestor = start
    while ancestor != "/":
        root_marker = f"{get_link_path(ancestor)}/founded"
        if os.path.isdir(f"{ancestor}/.team") or os.path.exists(root_marker):
            return ancestor
        ancestor = os.path.dirname(ancestor)
    if "TEAMLOG_TOKEN" in os.environ:  # an agent can work outside its workspace
        return os.environ.get("TEAM_AGENT_WORKSPACE", start)
    return start


def find_workspace(directory: str) -> Workspace | None:
    """Return the directory's workspace, if it has one. TEAMLOG_STORE is not applied.

    Raise `StateError` if the directory was deleted, moved or replaced since it was linked.
    """
    if workspace := _find_linked_workspace(directory):
        if not os.path.isdir(directory):
            raise StateError(
                reason="no_workspace",
                message=f"{directory} was deleted or moved.",
                action=f"Restore it, or stop its team: teamlog shutdown --workspace {directory}",
            )
        _, linked_directory_id = workspace.read_identity()
        if linked_directory_id == _read_directory_id(directory):
            return workspace
        message = f"{directory} was replaced by another directory since its team last ran."
    elif workspace := _find_moved_workspace(directory):
        previous_path, _ = workspace.read_identity()
        message = f"{directory} was moved here from {previous_path}, where it had a team."
    else:
        return None
    raise StateError(
        reason="workspace_changed",
        message=message,
        action="teamlog relink (keeps the history), or teamlog relink --fresh (starts a new log)",
    )


def find_unverified_workspace(directory: str) -> Workspace | None:
    """Return the workspace of `directory`, even if the directory was deleted, moved or replaced."""
    return _find_linked_workspace(directory) or _find_moved_workspace(directory)


def find_or_create_workspace(directory: str) -> Workspace:
    return find_workspace(directory) or create_workspace(directory)


def list_workspaces() -> list[Workspace]:
    """Return the current workspace of each linked directory, omitting those it had earlier."""
    workspaces_by_key = {}
    for bound_workspace in _iterate_bound_workspaces():
        path, _ = bound_workspace.read_identity()
        if workspace := _find_linked_workspace(path):
            workspaces_by_key[workspace.key] = workspace
    return list(workspaces_by_key.values())


def create_workspace(directory: str) -> Workspace:
    """Create a workspace for `directory`. Of two concurrent calls, the first to link wins."""
    workspace = create_unlinked_workspace()
    workspace.bind_directory(directory)
    create_link(directory, workspace)
    return _find_linked_workspace(directory) or workspace


def create_unlinked_workspace() -> Workspace:
    home_directory = _get_home_directory()
    os.makedirs(home_directory, mode=0o700, exist_ok=True)
    workspace = Workspace(os.path.realpath(f"{home_directory}/workspaces/{os.urandom(6).hex()}"))
    os.makedirs(workspace.directory, mode=0o700)
    return workspace


def get_link_path(directory: str) -> str:
    """Return the path of the symbolic link that points to the data directory of `directory`."""
    return f"{_get_home_directory()}/links{directory}/@teamlog"


def create_link(directory: str, workspace: Workspace) -> None:
    """Link `directory` to `workspace`. If it is already linked, delete the empty `workspace`."""
    link_path = get_link_path(directory)
    os.makedirs(os.path.dirname(link_path), mode=0o700, exist_ok=True)
    if os.path.islink(link_path) and not os.path.exists(link_path):
        os.unlink(link_path)
    target = os.path.relpath(workspace.directory, os.path.realpath(link_path + "/.."))
    try:
        os.symlink(target, link_path)
    except FileExistsError:
        os.unlink(f"{workspace.directory}/folder")
        os.rmdir(workspace.directory)


def _find_linked_workspace(directory: str) -> Workspace | None:
    link_path = get_link_path(directory)
    return Workspace(os.path.realpath(link_path)) if os.path.isdir(link_path) else None


def _find_moved_workspace(directory: str) -> Workspace | None:
    directory_id = _read_directory_id(directory)
    for workspace in _iterate_bound_workspaces():
        path, linked_directory_id = workspace.read_identity()
        if linked_directory_id == directory_id and path != directory and not os.path.isdir(path):
            return workspace
    return None


def _iterate_bound_workspaces() -> Iterator[Workspace]:
    root = f"{_get_home_directory()}/workspaces"
    if not os.path.isdir(root):
        return
    for key in os.listdir(root):
        if os.path.exists(f"{root}/{key}/folder"):
            yield Workspace(f"{root}/{key}")


def _get_home_directory() -> str:
    if configured_home := os.environ.get("TEAMLOG_HOME"):
        return os.path.abspath(os.path.expanduser(configured_home))
    # Importing platformdirs would add 20% to the run time of every command.
    state_directory = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_directory):
        state_directory = os.path.expanduser("~/.local/state")
    return f"{state_directory}/teamlog"


def _get_working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was deleted, and only the shell still has its path
        return os.environ.get("PWD", "/")


def _read_directory_id(directory: str) -> str:
    """Return the inode number, with a value that differs each time that number is reused."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        file_status = os.fstat(descriptor)
        if sys.platform == "darwin":
            return f"{file_status.st_ino}:{file_status.st_birthtime}"
        try:
            generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))[:4].hex()
        except OSError:
            generation = ""  # this file system has no generation numbers
        return f"{file_status.st_ino}:{generation}"
    finally:
        os.close(descriptor)


def _create_private_temporary_directory() -> str:
    path = f"/tmp/teamlog-{os.getuid()}"
    os.makedirs(path, mode=0o700, exist_ok=True)
    file_status = os.lstat(path)
    if file_status.st_uid != os.getuid() or file_status.st_mode & 0o077:
        raise AuthorizationError(
            reason="socket_directory_unsafe",
            message=f"{path} is accessible to other users.",
            action="Remove it, or set TEAMLOG_HOME to a shorter path.",
        )
    return path
