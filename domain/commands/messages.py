"""Commands that send, read and release messages."""

from typing import Literal

from teamlog.domain.commands.base import Command


class SendMessage(Command, wire_name="send"):
    """Send a message to one or more recipients."""

    to: str | list[str]
    content: str
    kind: Literal["task", "ask", "fyi"] | None = None
    task_id: str | None = None
    message_id: str | None = None
    priority: Literal["normal", "now", "urgent"] = "normal"
    re: str | None = None
    for_: str | None = None
    return_: Literal["self", "detach", "transfer", "none"] | None = None
    after: list[str] | None = None
    deadline_s: float | None = None
    until: Literal["stored", "delivered", "answered"] = "stored"
    timeout_s: float = 30
    chat: str | None = None  # the address of the chat in which the operator wrote it
    job: str | None = None
    role: Literal["lead", "executor", "reviewer"] | None = None  # the recipient's role in `job`
    check: str | None = None  # a shell command, or the name of a configured one
    retries: int | None = None
    base: str | None = None  # an agent or a git revision


class AssignTask(Command, wire_name="assign_task"):
    """Send a task that is given in team-agent's format."""

    task: dict[str, object]
    message: str | None = None


class RequestHuman(Command, wire_name="request_human"):
    """Ask the operator a question."""

    question: str
    task_id: str | None = None


class ReadMessage(Command, wire_name="read_message"):
    """Return a message, with `limit` characters of its content from `offset`."""

    message_id: str
    offset: int = 0
    limit: int | None = None


class ReleaseMessage(Command, wire_name="release"):
    """Resend or drop a message or a chat post whose delivery cannot proceed."""

    message_id: str
    resolution: Literal["resend", "drop"]
