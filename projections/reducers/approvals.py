"""The reducer of open permission requests."""

from teamlog.domain.events.approvals import (
    ApprovalClosed,
    ApprovalDecided,
    ApprovalEvent,
    ApprovalKeyChosen,
    ApprovalRequested,
)
from teamlog.domain.state.approvals import Approval
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.chat import enqueue_post
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(ApprovalEvent)
def _apply_approval_event(team: Team, event: ApprovalEvent, position: int, timestamp: str) -> None:
    agent = team.get_agent(event.agent_id)
    approval_id = event.approval_id
    match event:
        case ApprovalRequested():
            team.approvals[approval_id] = Approval(
                id=approval_id,
                agent_id=agent.id,
                tool=event.tool,
                dialog_digest=event.dialog,
                served_route_id=agent.turn.served_route_id if agent.turn else None,
                requested_position=position,
                created_at=timestamp,
            )
            enqueue_post(
                team.chat, post_id=approval_id, address=team.chat.default_chat, position=position
            )
        case ApprovalDecided() if team.approvals[approval_id].dialog_digest:
            team.approvals[approval_id].choice = event.choice
        case ApprovalDecided() | ApprovalClosed():
            del team.approvals[approval_id]
        case ApprovalKeyChosen() if agent.pane:
            team.approvals[approval_id].is_key_chosen = True
            agent.pane.key = event.key
            agent.pane.key_position = position
    # The card of a request that is no longer open is not posted, unless it is being sent already.
    post = team.chat.outbox.get(approval_id)
    if post and approval_id not in team.approvals and post.status != "sending":
        del team.chat.outbox[approval_id]
