"""Delivers one notification, to the operator's command or to an Apprise URL."""

import shlex
import sys
from pathlib import Path
from string import Template
from typing import NamedTuple, TypedDict

import orjson

from teamlog.domain import text
from teamlog.domain.approvals.masking import mask_secrets
from teamlog.domain.chat.alerts import Alert, SendStatus
from teamlog.domain.errors import TeamlogError
from teamlog.domain.git.results import CommandResult, format_count
from teamlog.infra.processes import shell

_TIMEOUT_S = 60
_MAX_ALERT_CHARACTERS = 500
_MAX_ALERTS_IN_TEXT = 10


class Notification(TypedDict):
    """The input of `notify_command`."""

    team: str
    workspace: str
    title: str
    text: str
    alerts: list[Alert]


class SendResult(NamedTuple):
    status: SendStatus
    cause: str = ""


def build_notification(
    team_name: str, workspace: Path, alerts: list[Alert], environment: dict[str, str]
) -> Notification:
    """Combine `alerts`, with their secrets masked and their texts shortened."""
    masked_alerts: list[Alert] = []
    for alert in alerts:
        masked_text = mask_secrets(alert["text"], environment)
        masked_alerts.append(
            {**alert, "text": text.truncate_text(masked_text, _MAX_ALERT_CHARACTERS)}
        )
    lines = [f"{alert['text']}\n→ {alert['action']}" for alert in masked_alerts]
    if len(lines) > _MAX_ALERTS_IN_TEXT:
        lines[_MAX_ALERTS_IN_TEXT:] = [f"and {len(lines) - _MAX_ALERTS_IN_TEXT} more"]
    return {
        "team": team_name,
        "workspace": str(workspace),
        "title": f"teamlog {team_name}: {format_count(len(alerts), 'alert')}",
        "text": "\n\n".join(lines),
        "alerts": masked_alerts,
    }


async def send_to_command(
    command: str, notification: Notification, directory: Path, environment: dict[str, str]
) -> SendResult:
    input_bytes = orjson.dumps(notification, option=orjson.OPT_APPEND_NEWLINE)
    result = await shell.run_shell_command(command, directory, environment, _TIMEOUT_S, input_bytes)
    return _convert_result(result)


async def send_to_url(
    team_directory: Path, url_id: str, notification: Notification, environment: dict[str, str]
) -> SendResult:
    """A URL contains a secret, so it is read from TEAM.md, and is in no event or argv."""
    from teamlog.infra.config import alert_urls, team_files  # these import the YAML parser

    try:
        urls = alert_urls.read_urls(team_files.read_team_defaults(team_directory))
        url = Template(urls[url_id]).safe_substitute(environment)
    except TeamlogError as error:
        return SendResult("waiting", error.message)
    except KeyError:
        return SendResult("waiting", "its URL in TEAM.md has changed; run teamlog quick-start")
    if "${" in url:
        return SendResult("failed", "its URL has a variable that the team's environment lacks")
    request = {"url": url, "title": notification["title"], "body": notification["text"]}
    command = shlex.join([sys.executable, "-P", "-m", "teamlog.infra.chat.apprise_process"])
    result = await shell.run_shell_command(
        command, team_directory, environment, _TIMEOUT_S, orjson.dumps(request)
    )
    return _convert_result(result)


def _convert_result(result: CommandResult) -> SendResult:
    """A command that was killed may have sent the alert, so it is not run again."""
    if result.exit_code == 0:
        return SendResult("sent")
    if result.exit_code is None:
        return SendResult("uncertain", f"the command {result.error}")
    last_line = result.output.rpartition("\n")[2]
    return SendResult("waiting", f"exit code {result.exit_code}: {last_line}")
