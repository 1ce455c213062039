"""team-agent's result envelope and task object, which role prompts written for it still produce."""

from typing import Any, NamedTuple

from teamlog.domain import limits, text
from teamlog.domain.commands.messages import AssignTask, SendMessage
from teamlog.domain.commands.routes import ReportResult
from teamlog.domain.errors import create_argument_error
from teamlog.domain.events.routes import OutcomeStatus, RouteAnswered, RouteReport

Envelope = dict[str, Any]


class _ItemSchema(NamedTuple):
    """The fields of an item in one of an envelope's lists."""

    required_field: str  # an item that is a string is the value of this field
    # Field: its default, or a tuple of the allowed values, of which the first is the default.
    optional_fields: dict[str, Any]


_STATUS_SYNONYMS = {
    **dict.fromkeys(["ok", "done", "complete", "completed", "passed"], "success"),
    **dict.fromkeys(["error", "fail", "failure"], "failed"),
}
_OUTCOME_STATUSES: dict[str, OutcomeStatus] = {
    "success": "done",
    "blocked": "failed",
    "failed": "failed",
    "partial": "partial",
}
_ITEM_SCHEMAS = {
    "changes": _ItemSchema(
        "path", {"kind": ("modified", "created", "deleted", "observed"), "description": ""}
    ),
    "tests": _ItemSchema(
        "command", {"status": ("not_run", "passed", "failed", "skipped"), "detail": None}
    ),
    "risks": _ItemSchema("description", {"severity": ("low", "medium", "high")}),
    "artifacts": _ItemSchema("path", {"description": ""}),
    "next_actions": _ItemSchema("description", {}),
}


def _create_envelope(task_id: str, agent_id: str, status: str, summary: str) -> Envelope:
    envelope: Envelope = {
        "schema_version": "result_envelope_v1",
        "task_id": task_id,
        "agent_id": agent_id,
        "status": status,
        "summary": summary,
    }
    for list_name in _ITEM_SCHEMAS:
        envelope[list_name] = []
    return envelope


def normalize_report(report: ReportResult, agent_id: str, task_id: str) -> Envelope:
    """Return `report` as a complete envelope. Raise `ValidationError` if it is malformed.

    `agent_id` and `task_id` override any ids in the report, so no agent can report as another.
    """
    arguments = {name: value for name, value in vars(report).items() if value is not None}
    fields = {**(report.envelope or {}), **arguments}
    summary = fields.get("summary")
    if not isinstance(summary, str) or not summary.strip():
        raise create_argument_error("`summary` must be a non-empty string")
    reported_status = str(fields.get("status") or "success").strip().lower()
    status = _STATUS_SYNONYMS.get(reported_status, reported_status)
    if status not in _OUTCOME_STATUSES:
        status = "partial"
    envelope = _create_envelope(task_id=task_id, agent_id=agent_id, status=status, summary=summary)
    for list_name in _ITEM_SCHEMAS:
        items = fields.get(list_name) or []
        if not isinstance(items, list):
            raise create_argument_error(f"`{list_name}` must be a list")
        envelope[list_name] = [_normalize_item(list_name, item) for item in items]
    limits.check_body_size(len(repr(envelope).encode()))
    if len(ascii(envelope)) > limits.MAX_BODY_BYTES * 3:  # it is stored twice, and escaped
        raise create_argument_error("the report contains too many control characters")
    return envelope


def get_outcome_status(envelope: Envelope) -> OutcomeStatus:
    return _OUTCOME_STATUSES[envelope["status"]]


def _normalize_item(list_name: str, item: object) -> dict[str, str]:
    required_field, optional_fields = _ITEM_SCHEMAS[list_name]
    fields = {required_field: item} if isinstance(item, str) else item
    if not isinstance(fields, dict) or not isinstance(fields.get(required_field), str):
        raise create_argument_error(
            f"each item of `{list_name}` needs `{required_field}`, as a string"
        )
    normalized = {required_field: fields[required_field]}
    for key, default in optional_fields.items():
        value = fields.get(key)
        if isinstance(default, tuple):
            value = str(value or default[0]).lower()
            if value not in default:
                raise create_argument_error(
                    f"`{key}` in `{list_name}` must be one of {', '.join(default)}"
                )
        value = value or default
        if value is not None:
            normalized[key] = str(value)
    return normalized


def format_envelope(envelope: Envelope) -> str:
    """Return `envelope` as the body of an answer."""
    lines = []
    if envelope["status"] != "success":
        lines.append(f"Status: {envelope['status']}")
    lines.append(envelope["summary"])
    for list_name in _ITEM_SCHEMAS:
        if not envelope.get(list_name):
            continue
        lines.append(f"{list_name.replace('_', ' ').capitalize()}:")
        for item in envelope[list_name]:
            lines.append("- " + "; ".join(value for value in item.values() if value))
    return "\n".join(lines)


def convert_report_to_envelope(report: RouteReport, task_id: str) -> Envelope:
    """Return the envelope of `report`, or create one if the answer was only a final text."""
    if isinstance(report, RouteAnswered) and report.envelope:
        return report.envelope
    status = {"done": "success", "need": "blocked"}.get(report.status, "failed")
    return _create_envelope(
        task_id=task_id,
        agent_id=report.owner,
        status=status,
        summary=text.strip_markers(report.body),
    )


def convert_task_to_message(command: AssignTask) -> SendMessage:
    """Return the equivalent `SendMessage`. Raise `ValidationError` if the task is incomplete."""
    task = command.task
    assignee = task.get("assignee")
    if not isinstance(assignee, str):
        raise create_argument_error("`task.assignee` must be an agent's name")
    paragraphs: list[object]
    if command.message:
        paragraphs = [command.message]
    else:
        paragraphs = [task.get("title"), task.get("description")]
    if acceptance := task.get("acceptance"):
        criteria = acceptance if isinstance(acceptance, list) else [acceptance]
        paragraphs.append("\n- ".join(["It is done when:", *map(str, criteria)]))
    content = "\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph)
    if not content:
        raise create_argument_error("give `message`, or `task.title`")
    task_id = task.get("id")
    return SendMessage(
        to=assignee, content=content, kind="task", task_id=None if task_id is None else str(task_id)
    )
