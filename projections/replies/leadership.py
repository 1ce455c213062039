"""Replies to the leadership commands, except `domain.leadership.replies.LeaseReply`."""

from teamlog.domain.replies import Reply, SummaryReply


class StartLeaderReply(Reply):
    team: str
    exports: dict[str, str]  # environment variables for the leader's process


class LaunchLeaderReply(SummaryReply):
    """The reply to `teamlog PROVIDER`."""

    mode: str
    session_name: str


class IdentityReply(Reply):
    uuid_prefix: str
    machine_fingerprint: str
    workspace_abspath: str
    os_user: str
    team_id: str
    source: str
    current_pane_id: str | None
    last_seen_at: str | None
