"""Replies to the commands that send, read and release messages."""

from typing import NotRequired, TypedDict, final

from teamlog.domain.replies import Reply
from teamlog.projections.views.messages import MessageFields, MessageView
from teamlog.projections.views.waiting import AnswerView


class WatchStatus(TypedDict):
    status: str


class _CliSendFields(TypedDict, total=False):
    """The keys that the CLI adds to a successful reply to `send`."""

    content: str
    watch_result: bool
    watch: WatchStatus


class SentMessageFields(TypedDict):
    """The keys of a `DeliveryReply` that exist with any delivery status."""

    ok: bool
    message_id: str
    route_id: str | None
    leg: int
    priority: str
    note: str | None
    sender: str
    to: str
    target: str
    agent_id: str
    verification: str | None
    stage: None
    reason: str | None
    channel: None


@final
class DeliveryReply(SentMessageFields, _CliSendFields, Reply):
    """The reply to `send` for one recipient."""

    status: str
    message_status: NotRequired[str]
    evidence: NotRequired[str | None]
    waiting_for: NotRequired[str]
    detail: NotRequired[str]
    outcome: NotRequired[AnswerView]  # only with the status `answered`
    # Not `ReadOnly`, because an answer removes them:
    error: NotRequired[str]
    action: NotRequired[str]


class FanOutReply(_CliSendFields, Reply):
    """The reply to `send` for several recipients."""

    status: str
    to: str | list[str]
    targets: list[str]
    deliveries: list[DeliveryReply]
    delivered_count: int
    failed_count: int


SendReply = DeliveryReply | FanOutReply


class RequestHumanReply(Reply):
    message_id: str
    route_id: str | None
    note: str


class ReadMessageReply(MessageFields, Reply):
    length: int  # of the whole message, of which `content` can be a part
    remarks: list[str]


class ReleaseMessageReply(Reply):
    message_id: str
    status: str


class InboxReply(Reply):
    agent_id: str
    messages: list[MessageView]
    since: str | None
    more: bool
