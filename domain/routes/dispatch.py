"""The effect of a message on the ledger: it opens, follows up or transfers a route, or has none."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property

from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.errors import StateError, ValidationError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import JobTaskDispatched
from teamlog.domain.events.messages import MessageAccepted, Priority
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import job_rules, ledger
from teamlog.domain.routes.direction import check_direction
from teamlog.domain.routes.legs import create_next_leg, create_route
from teamlog.domain.routes.prerequisites import release_held_route, resolve_prerequisite
from teamlog.domain.routes.send_options import check_send_options
from teamlog.domain.routes.transfers import transfer_route
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.routes import Route

# A message, and the events that store it.
DispatchResult = tuple[MessageAccepted, list[Event]]


class MessageDispatcher:
    """Turns one `SendMessage` command into events, for one recipient at a time.

    No event is applied between recipients, so the instance tracks the route ids and the job budget
    that it has used. The constructor raises `ValidationError` if the command's options conflict.
    """

    def __init__(
        self,
        history: TeamHistory,
        command: SendMessage,
        sender: str,
        now: datetime,
        is_fan_out: bool,
    ) -> None:
        self._history = history
        self._team = history.team
        self._command = command
        self._sender = sender
        self._turn = history.team.find_turn(sender)
        self._deadline: str | None = None
        if command.deadline_s is not None:
            self._deadline = (now + timedelta(seconds=command.deadline_s)).isoformat()
        self._job_dispatch_count = 0
        check_send_options(command, is_fan_out)

    def dispatch_message(self, recipient: str, message_id: str) -> DispatchResult:
        """Return the message for `recipient` and its events, or raise `TeamlogError`."""
        command = self._command
        followed_route = self._find_followed_route(recipient)
        kind = command.kind
        if not kind:
            kind = "task" if followed_route or self._is_task_by_default(recipient) else "fyi"
        message = MessageAccepted(
            message_id=message_id,
            recipient=recipient,
            sender=self._sender,
            content=command.content,
            kind=kind,
            task_id=command.task_id,
            priority=self._select_priority(recipient),
            chat=self._find_chat(recipient),
        )
        if command.return_ == "transfer":
            return transfer_route(self._history, message, self._served_route)
        if followed_route and not followed_route.outcome:
            return self._follow_up_route(followed_route, message)
        if kind == "fyi" or command.return_ == "none":
            message = replace(message, deadline=self._deadline)
            return message, [message]
        return self._open_route(message, followed_route)

    @cached_property
    def parent_route(self) -> Route | None:
        """The parent of the routes that this command opens."""
        if self._command.return_ == "detach":
            return None
        return self._served_route

    @cached_property
    def _served_route(self) -> Route | None:
        """The route that the sender is working on: the one in `for`, or that of its turn."""
        command = self._command
        if command.for_ is not None:
            route = self._history.find_route(command.for_)
            if (
                not route
                or route.outcome
                or route.owner != self._sender
                or not route.delivered_count
            ):
                raise ledger.create_not_owner_error(
                    self._team, caller=self._sender, route_id=command.for_
                )
            return route
        turn = self._turn
        if not turn:
            return None
        route = self._history.find_route(turn.served_route_id)
        if not route:
            return None
        is_canceled = route.outcome is not None and route.outcome.status == "canceled"
        if ledger.is_current_turn(route, self._sender, turn) and not is_canceled:
            return route
        if command.return_ == "detach":
            return None
        change = "canceled" if is_canceled else "transferred"
        raise StateError(
            reason="route_canceled" if is_canceled else "route_moved",
            message=f"This turn served {route.id}, which was {change}.",
            action='End your turn. For work of your own, send with return: "detach".',
        )

    @cached_property
    def _new_route_ids(self) -> Iterator[str]:
        return ledger.generate_route_ids(self._history, self.parent_route)

    def _find_chat(self, recipient: str) -> str | None:
        """Return the chat in which the operator wrote the message, or is to read it."""
        if self._sender == OPERATOR:
            return self._command.chat
        served_route = self._history.find_route(self._turn.served_route_id) if self._turn else None
        if served_route and recipient == OPERATOR:
            return served_route.chat
        return None

    def _is_task_by_default(self, recipient: str) -> bool:
        command = self._command
        if command.check or command.base:
            return True
        if command.for_ or command.after or command.job or command.return_ not in (None, "none"):
            return True
        return self._sender in (LEADER, OPERATOR) and recipient != OPERATOR

    def _select_priority(self, recipient: str) -> Priority:
        """Return the requested priority, or `normal` if it does not apply to `recipient`."""
        requested_priority = self._command.priority
        if self._command.return_ == "transfer" or recipient == OPERATOR:
            return "normal"
        if requested_priority != "urgent":
            return requested_priority
        agent = self._team.get_agent(recipient)
        if not agent.turn or not agent.is_working:
            return "urgent" if agent.status == "idle" else "normal"
        served_route = self._history.find_route(agent.turn.served_route_id)
        is_senders_task = served_route is not None and served_route.receiver == self._sender
        if (agent.turn.receipt_route_ids or is_senders_task) and recipient != LEADER:
            return "urgent"
        return "normal"

    def _find_followed_route(self, recipient: str) -> Route | None:
        """Return the route that the message follows up, explicitly (`re`) or implicitly."""
        if self._command.re is None:
            return self._find_route_awaiting_reply(recipient)
        route = ledger.resolve_route(
            self._history, caller=self._sender, reference=self._command.re, prefer_receipts=True
        )
        if route.receiver != self._sender and self._sender not in (LEADER, OPERATOR):
            raise ledger.create_not_receiver_error(route, action="Send it without `re`.")
        if route.owner != recipient:
            raise ValidationError(
                reason="not_owner",
                message=f"A follow-up to {route.id} must be sent to its owner, {route.owner}.",
                action=f"Send it to {route.owner}.",
                owner=route.owner,
            )
        return route

    def _find_route_awaiting_reply(self, recipient: str) -> Route | None:
        """Return the one route of `recipient` whose question the sender's turn received.

        A message with no options to that agent can only be the reply to the question.
        """
        command = self._command
        options = (command.kind, command.for_, command.after, command.return_, command.job)
        if not self._turn or self._deadline or command.check or command.base or any(options):
            return None
        asking_routes = [
            route
            for route in map(self._history.find_route, self._turn.receipt_route_ids)
            if route and route.owner == recipient and route.status == "need"
        ]
        if len(asking_routes) == 1 and asking_routes[0].receiver == self._sender:
            return asking_routes[0]
        return None

    def _follow_up_route(self, route: Route, message: MessageAccepted) -> DispatchResult:
        if route.status == "held":
            prerequisite_ids = ", ".join(route.pending_prerequisite_ids)
            raise StateError(
                reason="route_held",
                message=f"{route.id} has not been sent yet: it waits for {prerequisite_ids}.",
                action="Cancel it and send it anew, or follow up later.",
            )
        message = create_next_leg(route, message)
        job = job_rules.get_route_job(self._team, route)
        if not job or message.kind != "task" or route.status == "need":
            return message, [message]
        job_rules.check_budget(job, dispatch_count=1)
        dispatched = JobTaskDispatched(
            job_id=job.id, route_id=route.id, agent_id=route.owner, role=None
        )
        return message, [dispatched, message]

    def _open_route(self, message: MessageAccepted, followed_route: Route | None) -> DispatchResult:
        """Open a route. If it has unsettled prerequisites, `RouteOpened` holds `message` back."""
        check_direction(self._history, message, self._served_route, adds_level=True)
        prerequisites = [
            resolve_prerequisite(self._history, self._sender, name)
            for name in self._command.after or ()
        ]
        route_id = next(self._new_route_ids)
        message, opened = create_route(
            message, route_id=route_id, parent=self.parent_route, deadline=self._deadline
        )
        opened = self._add_work_options(opened)
        job_events = self._add_route_to_job(opened, followed_route)
        if not prerequisites:
            return message, [opened, *job_events, message]
        prerequisite_ids = list(dict.fromkeys(route.id for route in prerequisites))
        pending_ids = list(dict.fromkeys(route.id for route in prerequisites if not route.outcome))
        opened = replace(opened, after=prerequisite_ids, awaits=pending_ids, held=message.to_dict())
        events = [opened, *job_events]
        if not pending_ids:
            events.extend(release_held_route(self._history, opened))
        return message, events

    def _add_work_options(self, opened: RouteOpened) -> RouteOpened:
        """Return `opened` with the command's check and base, which its owner must support."""
        command = self._command
        if command.check is None and command.base is None and command.retries is None:
            return opened
        if opened.owner == OPERATOR:
            raise create_argument_error("a task for the operator can have no check and no base")
        is_worker = opened.owner in self._team.agents
        has_worktree = is_worker and self._history.get_agent_definition(opened.owner).worktree
        if command.base and not has_worktree:
            raise ValidationError(
                reason="no_worktree",
                message=f"`base` needs a worktree, and {opened.owner} has none of its own.",
                action="Set `worktree: true` in its role file.",
            )
        return replace(opened, check=command.check, retries=command.retries, base=command.base)

    def _add_route_to_job(self, opened: RouteOpened, followed_route: Route | None) -> list[Event]:
        """Charge a new task to its job, if any. A follow-up that became a task stays in its job."""
        job = job_rules.find_job_by_route(self._history, followed_route)
        if self._command.job:
            job = job_rules.resolve_open_job(self._history, self._command.job)
        if not job or opened.kind != "task":
            return []
        job_rules.require_owner(job, self._sender, operation="give out its tasks")
        if job.plan or opened.owner in (OPERATOR, job.owner):
            if job.plan:
                problem = f"{job.id} runs a plan."
            else:
                problem = f"{opened.owner} cannot be a member of job {job.id}."
            raise StateError(
                reason="wrong_direction", message=problem, action="Send it with no job."
            )
        self._job_dispatch_count += 1
        job_rules.check_budget(job, self._job_dispatch_count)
        return [
            JobTaskDispatched(
                job_id=job.id,
                route_id=opened.route_id,
                agent_id=opened.owner,
                role=self._command.role,
            )
        ]


def find_parent_route(history: TeamHistory, sender: str, now: datetime) -> Route | None:
    """Return the parent that a task from `sender` would have, for a plan or a merge."""
    command = SendMessage(to=COORDINATOR, content="")
    return MessageDispatcher(history, command, sender, now, is_fan_out=False).parent_route
