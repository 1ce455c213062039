"""The actions that the operator can take on each kind of row, by key."""

from teamlog.projections.views.approvals import ApprovalView, QuestionView, ReviewView
from teamlog.tools.top.view_model import Choice, RowAction

ActionsByKey = dict[str, RowAction]

ACTION_KEYS = "adscrmi"


def build_agent_actions(agent_id: str, has_worktree: bool = False) -> ActionsByKey:
    send = RowAction(
        verb="send",
        title=f"Send to {agent_id}",
        body="",
        command="send",
        arguments={"to": agent_id},
        input_argument="content",
    )
    if not has_worktree:
        return {"s": send}
    merge = RowAction(
        verb="merge",
        title=f"Merge the work of {agent_id}?",
        body="It lands only if the team's check passes. A conflict goes back to the agent.",
        command="merge",
        arguments={"sources": [agent_id]},
        choices={"y": Choice("merge", {})},
    )
    return {"s": send, "m": merge}


def build_interrupt_actions(agent_id: str) -> ActionsByKey:
    interrupt = RowAction(
        verb="interrupt",
        title=f"Interrupt {agent_id}? Its task continues with your correction.",
        body="With no correction, it reports where it is and waits.",
        command="interrupt",
        arguments={"agent_id": agent_id},
        input_argument="correction",
        allows_blank_input=True,
    )
    return {"i": interrupt}


def build_approval_actions(approval: ApprovalView) -> ActionsByKey:
    request = f"{approval['agent']} to use {approval['tool']}"
    approve = RowAction(
        verb="approve",
        title=f"Allow {request}?",
        body=approval["detail"],
        command="decide",
        arguments={"approval_id": approval["id"]},
        choices={"y": Choice("allow", {"choice": "allow"})},
    )
    deny = RowAction(
        verb="deny",
        title=f"Forbid {request}? A reason is optional.",
        body=approval["detail"],
        command="decide",
        arguments={"approval_id": approval["id"], "choice": "deny"},
        input_argument="reason",
        allows_blank_input=True,
    )
    return {"a": approve, "d": deny}


def build_question_actions(question: QuestionView) -> ActionsByKey:
    route_id = question["id"]
    if question["kind"] == "ask":
        command = "report_result"
        arguments = {"route": route_id}
        input_argument = "summary"
    else:
        command = "send"
        arguments = {"to": question["agent"], "re": route_id}
        input_argument = "content"
    answer = RowAction(
        verb="answer",
        title=f"Answer {question['agent']} ({route_id})",
        body=question["text"],
        command=command,
        arguments=arguments,
        input_argument=input_argument,
    )
    return {"s": answer, **build_route_actions(route_id, question["text"])}


def build_route_actions(route_id: str, description: str) -> ActionsByKey:
    cancel = RowAction(
        verb="cancel",
        title=f"Cancel {route_id}, and all that was delegated for it?",
        body=description,
        command="cancel",
        arguments={"route": route_id},
        choices={"y": Choice("cancel it", {})},
    )
    return {"c": cancel}


def build_message_actions(message_id: str, status: str, description: str) -> ActionsByKey:
    if status == "exposed":  # its paste is in progress
        return {}
    drop = Choice("drop", {"resolution": "drop"})
    if status == "accepted":
        cancel = RowAction(
            verb="cancel",
            title=f"Drop {message_id}?",
            body=description,
            command="release",
            arguments={"message_id": message_id},
            choices={"y": drop},
        )
        return {"c": cancel}
    release = RowAction(
        verb="release",
        title=f"Release {message_id}?",
        body=description,
        command="release",
        arguments={"message_id": message_id},
        choices={"y": Choice("resend", {"resolution": "resend"}), "x": drop},
    )
    return {"r": release}


def build_job_actions(job_id: str, description: str) -> ActionsByKey:
    cancel = RowAction(
        verb="cancel",
        title=f"Cancel {job_id}, and all its tasks?",
        body=description,
        command="job-close",
        arguments={"job": job_id},
        choices={"y": Choice("cancel it", {"how": "cancel"})},
    )
    return {"c": cancel}


def build_review_actions(review: ReviewView) -> ActionsByKey:
    """`review` is of a plan's node, or of a proposed note."""
    if "node" in review:
        name = review["node"]
        commands = {"accept": "plan-accept", "reject": "plan-reject"}
        arguments = {"job": review["job"], "node": review["node"]}
    else:
        name = "this note"
        commands = {"accept": "note-accept", "reject": "note-remove"}
        arguments = {"note_id": review["id"]}

    def build_action(verb: str) -> RowAction:
        return RowAction(
            verb=verb,
            title=f"{verb.capitalize()} {name}?",
            body=review["text"],
            command=commands[verb],
            arguments=arguments,
            choices={"y": Choice(verb, {})},
        )

    return {"a": build_action("accept"), "d": build_action("reject")}
