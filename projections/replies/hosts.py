"""Replies to the commands that manage hosts, and to queries of another host."""

from typing import final

from teamlog.domain.replies import Reply
from teamlog.projections.views.hosts import HostView


class HostListReply(Reply):
    hosts: list[HostView]


class JoinHostReply(HostListReply):
    team: str
    host: str | None


@final
class RemoveHostReply(Reply):
    status: str
    host: str
    agents: list[str]
    routes: list[str]


class RemoteScreenReply(Reply):
    text: str


class FileDigestsReply(Reply):
    digests: list[str | None]  # in the order of the requested paths; None: it cannot be hashed
