"""The reply to the `chat` commands."""

from typing import NotRequired

from teamlog.domain.replies import Reply
from teamlog.projections.views.chat import ChatStatusView


class ChatStatusReply(ChatStatusView, Reply):
    # Only in the reply to `chat pair`:
    expires_at: NotRequired[str]
    phrase: NotRequired[str]  # added by the CLI, because the coordinator gets only its digest
