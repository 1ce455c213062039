"""Stores each bot's secret, and the one team that it serves, in a private file outside the log."""

import os
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import orjson

from teamlog.domain.errors import StateError
from teamlog.infra.chat.service import ChatService
from teamlog.infra.workspace import Workspace

# A key names a module of this package and its optional extra. Its value names the module's class.
SERVICE_CLASS_NAMES = {"telegram": "Telegram", "wecom": "WeCom"}

_READ_ERRORS = (FileNotFoundError, ValueError, TypeError)


class BotAccount(NamedTuple):
    """A bot's credentials. The field names are the JSON keys of its file."""

    service: str
    bot_id: str
    secret: str
    url: str | None
    workspace: str  # the workspace's private directory
    team: str

    def create_client(self) -> ChatService:
        """Return a client for this account. This is slow, because it imports the library."""
        class_name = SERVICE_CLASS_NAMES[self.service]
        try:
            module = import_module(f"{__package__}.{self.service}")
        except ModuleNotFoundError as error:
            raise StateError(
                reason="extra_missing",
                message=f"{class_name} needs `{error.name}`, which is not installed.",
                action=f"In teamlog's clone: pip install '.[{self.service}]'",
            ) from None
        service_class: type[ChatService] = getattr(module, class_name)
        return service_class(bot_id=self.bot_id, secret=self.secret, url=self.url)


def load_account(
    workspace: Workspace, team_id: str, service: str, bot_id: str
) -> BotAccount | None:
    """Return the stored account of a bot, or None if it is missing or unreadable.

    Raise `StateError` if the bot serves another team or workspace.
    """
    try:
        account = _read_account(_get_account_path(workspace, service=service, bot_id=bot_id))
        account_workspace_path = Workspace(account.workspace).read_identity()[0]
    except _READ_ERRORS:
        return None
    if not _belongs_to_team(account, workspace, team_id):
        raise StateError(
            reason="account_taken",
            message=f"This bot serves the team {account.team} in {account_workspace_path}.",
            action="Use another bot, or connect with --force.",
        )
    return account


def save_account(workspace: Workspace, account: BotAccount) -> None:
    """Write `account` atomically, to a file that only its owner can read."""
    path = _get_account_path(workspace, service=account.service, bot_id=account.bot_id)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    temporary_path = f"{path}.new"
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "wb") as file:
        file.write(orjson.dumps(account._asdict()))
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary_path, path)


def delete_unused_accounts(
    workspace: Workspace, team_id: str, bot_id_by_service: Mapping[str, str]
) -> None:
    """Delete each account of `team_id` that is not in `bot_id_by_service`."""
    for path in _get_accounts_directory(workspace).glob("*.json"):
        with suppress(*_READ_ERRORS):
            account = _read_account(path)
            if not _belongs_to_team(account, workspace, team_id):
                continue
            if bot_id_by_service.get(account.service) != account.bot_id:
                path.unlink()


def _belongs_to_team(account: BotAccount, workspace: Workspace, team_id: str) -> bool:
    return account.workspace == workspace.directory and account.team == team_id


def _get_accounts_directory(workspace: Workspace) -> Path:
    return Path(workspace.directory).parents[1] / "chat"


def _get_account_path(workspace: Workspace, service: str, bot_id: str) -> Path:
    bot_digest = sha256(bot_id.encode()).hexdigest()[:16]
    return _get_accounts_directory(workspace) / f"{service}-{bot_digest}.json"


def _read_account(path: Path) -> BotAccount:
    return BotAccount(**orjson.loads(path.read_bytes()))
